import json

import numpy as np
import pytest
import scipy.sparse as sp
import xgboost as xgb
from imported import (
    add_threshold_rows,
    assert_same_scores,
    assert_staged_scores,
    make_frame_variants,
    make_mixed_data,
    make_numeric_data,
)

import marginboost as mb


def fit_model(X, y, **params):
    defaults = {"n_estimators": 5, "max_depth": 3, "n_jobs": 1, "enable_categorical": True}
    return xgb.XGBClassifier(**defaults | params).fit(X, y)


def assert_native_scores(model, X, native_model=None, rows=None, factor=0.5, **params):
    booster = native_model or model
    booster = booster if isinstance(booster, xgb.Booster) else booster.get_booster()
    rows = X if rows is None else rows
    native_scores = [
        booster.inplace_predict(
            rows, iteration_range=(0, stop + 1), predict_type="margin", **params
        )
        for stop in range(booster.num_boosted_rounds())
    ]
    assert_staged_scores(model, X, native_scores, factor, atol=3e-6)


def dump_document(model):
    return json.loads(model.get_booster().save_raw("json"))


def write_document(document, directory):
    (directory / "edited.json").write_text(json.dumps(document))
    return directory / "edited.json"


def compute_squared_error_gradients(predicted, data):
    return predicted - (2 * data.get_label() - 1), np.ones(len(predicted))


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [
        (2, {}),
        (4, {}),
        # Pruning leaves deleted nodes in the arrays.
        (2, {"tree_method": "exact", "gamma": 4, "enable_categorical": False}),
        (2, {"objective": "binary:logitraw", "base_score": 0.3}),
        (2, {"objective": "reg:logistic"}),
        (3, {"objective": "multi:softmax", "num_parallel_tree": 2, "subsample": 0.7}),
        (2, {"objective": "multi:softprob", "num_class": 2}),
        (3, {"multi_strategy": "multi_output_tree", "enable_categorical": False}),
        (3, {"booster": "dart", "rate_drop": 0.5}),
        (2, {"gamma": 1e6}),  # One leaf per tree.
    ],
)
def test_staged_scores_match_for_live_model_and_files(n_classes, params, tmp_path):
    X, y = make_numeric_data(n_classes, missing=0.1)
    model = fit_model(X, y, **params)
    rows = add_threshold_rows(mb.import_model(model), X)
    assert_native_scores(model, rows)
    for name in ("model.json", "model.ubj"):
        model.save_model(tmp_path / name)
        assert_native_scores((tmp_path / name).rename(tmp_path / "model.bin"), rows, model)
    assert mb.import_model(model).info.prefixes_only == ("rate_drop" in params)


def test_score_is_half_the_log_odds():
    X, y = make_numeric_data()
    model = fit_model(X, y)
    score = mb.import_model(model).scores(X)[:, 0]
    np.testing.assert_allclose(1 / (1 + np.exp(-2 * score)), model.predict_proba(X)[:, 1], 1e-5)


def test_hinge_and_custom_objectives_are_not_rescaled():
    X, y = make_numeric_data()
    custom_model = fit_model(
        X, y, objective=lambda label, score: (score - 2 * label + 1, np.ones(len(score)))
    )
    booster = xgb.train({"nthread": 1}, xgb.DMatrix(X, y), 3, obj=compute_squared_error_gradients)
    with pytest.raises(mb.InputError, match=r"regressor.*pass its classes"):
        mb.import_model(booster)
    for model in (fit_model(X, y, objective="binary:hinge"), custom_model, booster):
        imported = mb.import_model(model, classes=[0, 1])
        assert_native_scores(imported, X, model, factor=1)
        assert not imported.info.is_log_odds


def test_random_forest_is_one_round():
    X, y = make_numeric_data(3)
    model = xgb.XGBRFClassifier(n_estimators=4, max_depth=2, n_jobs=1).fit(X, y)
    assert_native_scores(model, X)
    assert mb.import_model(model).n_rounds == 1


def test_early_stopping_keeps_later_rounds_and_records_best_round(tmp_path):
    X, y = make_numeric_data()
    model = xgb.XGBClassifier(early_stopping_rounds=3, learning_rate=1, n_jobs=1)
    model.fit(X, y, eval_set=[make_numeric_data(seed=1)], verbose=False).save_model(
        tmp_path / "m.json"
    )
    assert_native_scores(model, X)
    imported = mb.load(tmp_path / "m.json")
    best_round = imported.info.early_stopping_round
    assert best_round == model.best_iteration + 1 == imported.n_rounds - 3
    expected = model.predict(X, output_margin=True) / 2
    np.testing.assert_allclose(imported.scores(X, best_round)[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("missing", [0.0, -999.9])
def test_missing_value_comes_from_the_wrapper_or_an_option(missing, tmp_path):
    X, y = make_numeric_data(missing=0.1)
    X[X == 0] = missing
    X[:20, 2] = np.nextafter(missing, 1)  # Equal after the cast to float32.
    model = fit_model(X, y, missing=missing)
    model.save_model(tmp_path / "m.json")
    assert_native_scores(model, X, missing=missing)
    assert_native_scores(mb.load(tmp_path / "m.json", missing=missing), X, model, missing=missing)


def test_absent_sparse_entries_are_missing_and_stored_zeros_are_values():
    X, y = make_numeric_data()
    rows = sp.csr_matrix(X)
    rows.data[::7] = 0
    model = fit_model(rows, y)
    assert_native_scores(model, rows)
    assert_same_scores(model, rows, sp.csc_array(rows))


@pytest.mark.parametrize("max_cat_to_onehot", [1, 100])
def test_categories_are_matched_by_value(max_cat_to_onehot, tmp_path):
    X, y = make_mixed_data(3)
    model = fit_model(X, y, max_cat_to_onehot=max_cat_to_onehot)
    model.save_model(tmp_path / "m.json")
    assert_native_scores(model, X)
    assert_native_scores(tmp_path / "m.json", X, model)
    X_reordered = X.assign(city=X["city"].cat.reorder_categories(sorted(X["city"].cat.categories)))
    assert_same_scores(model, X, X_reordered, *make_frame_variants(X))

    codes = X.assign(city=X["city"].cat.codes, shop=X["shop"].cat.codes).to_numpy(float)
    codes[:, 1] = 99
    lenient_model = mb.import_model(model, allow_unseen=True)
    assert_native_scores(
        lenient_model, X.assign(city="nowhere"), model, rows=codes, validate_features=False
    )
    codes[:, 1] = np.resize([0, 1, 2.5, -1, -0.5, 99, np.nan], len(codes))
    assert_native_scores(model, codes, validate_features=False)


def test_unrecorded_categories_require_categories_option(tmp_path):
    X, y = make_mixed_data(cities=("Malmö", "Lund", "Åre", "Umeå"))
    model = fit_model(X, y)
    document = dump_document(model) | {"version": [3, 2, 0]}
    with pytest.raises(mb.InputError, match="categories of 'city'"):
        mb.load(write_document(document, tmp_path)).scores(X)
    del document["learner"]["gradient_booster"]["model"]["cats"]  # As before version 3.1.
    with pytest.raises(mb.InputError, match="categories of 'city', 'shop'"):
        mb.load(write_document(document, tmp_path)).scores(X)
    categories = {name: X[name].cat.categories for name in ("city", "shop")}
    codes = X.assign(**{name: X[name].cat.codes for name in categories}).to_numpy(float)
    codes[codes[:, 1] < 0, 1] = np.nan
    for source in (model, write_document(document, tmp_path)):
        assert_native_scores(
            mb.import_model(source, categories=categories), X, model, codes, validate_features=False
        )


@pytest.mark.parametrize("version", ["3.3", "3.4"])
def test_dart_weights_are_found_in_each_layout(version, tmp_path):
    X, y = make_numeric_data()
    model = fit_model(X, y, booster="dart", rate_drop=0.5)
    document = dump_document(model)
    booster_document = document["learner"]["gradient_booster"]
    trees = booster_document.get("gbtree", booster_document)["model"]
    weights = {"weight_drop": booster_document.get("weight_drop") or trees.pop("weight_drop")}
    booster_fields = {"model": trees, **weights} if version == "3.3" else {"model": trees | weights}
    document["learner"]["gradient_booster"] = {"name": "gbtree", **booster_fields}
    assert_native_scores(write_document(document, tmp_path), X, model)


def test_legacy_file_with_scalar_base_score_and_per_node_leaf_weights_loads(tmp_path):
    X, y = make_numeric_data(3)
    model = fit_model(
        X, y, multi_strategy="multi_output_tree", base_score=0.5, enable_categorical=False
    )
    document = dump_document(model)
    document["learner"]["learner_model_param"]["base_score"] = "5E-1"
    for tree in document["learner"]["gradient_booster"]["model"]["trees"]:
        leaf_weights = np.reshape(tree.pop("leaf_weights"), (-1, 3))
        is_leaf = np.array(tree["left_children"]) == -1
        tree["base_weights"] = leaf_weights[is_leaf * tree["right_children"]].ravel().tolist()
        tree["split_conditions"] = np.where(is_leaf, np.nan, tree["split_conditions"]).tolist()
    assert_native_scores(write_document(document, tmp_path), X, model)


def test_negative_infinite_threshold_sends_no_row_left(tmp_path):
    X, y = make_numeric_data()
    document = dump_document(fit_model(X, y))
    first_tree = document["learner"]["gradient_booster"]["model"]["trees"][0]
    first_tree["split_conditions"][0] = -np.inf
    X[:50, first_tree["split_indices"][0]] = -np.inf
    path = write_document(document, tmp_path)
    assert_native_scores(path, X, xgb.Booster(model_file=path))


def test_non_tree_classifier_raises_specific_error(tmp_path):
    X, y = make_numeric_data()
    data, params = xgb.DMatrix(X, y), {"n_estimators": 2, "n_jobs": 1}
    xgb.XGBRegressor(objective="reg:logistic", **params).fit(X, y).save_model(tmp_path / "m.json")
    for model, message in [
        (xgb.XGBClassifier(), "XGBClassifier is not fitted"),
        (xgb.Booster(), "Booster is not fitted"),
        (xgb.XGBRegressor(**params).fit(X, y), "XGBRegressor"),
        (tmp_path / "m.json", "XGBRegressor"),
        (xgb.XGBRanker(), "XGBRanker"),
        (xgb.train({"objective": "rank:pairwise"}, data, 1), "ranker"),
        (xgb.train({"objective": "count:poisson"}, data, 1), "regressor"),
        (xgb.train({"objective": "binary:logistic"}, data, 0), "no rounds"),
        (xgb.XGBClassifier(booster="gblinear", **params).fit(X, y), "gblinear"),
        (fit_model(X, np.c_[y, 1 - y]), "multilabel"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            mb.import_model(model)
