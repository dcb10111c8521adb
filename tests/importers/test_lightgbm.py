import lightgbm as lgb
import numpy as np
import pytest
import scipy.sparse as sp
from imported import (
    add_threshold_rows,
    as_named_frame,
    assert_same_scores,
    assert_staged_scores,
    make_frame_variants,
    make_mixed_data,
    make_numeric_data,
)

import marginboost as mb

DEFAULT_PARAMS = {"verbose": -1, "n_jobs": 1, "num_leaves": 7, "min_child_samples": 5}
CATEGORICAL_PARAMS = {"min_data_per_group": 5, "cat_smooth": 1}


def fit_model(X, y, categorical="auto", **params):
    model = lgb.LGBMClassifier(**{"n_estimators": 5} | DEFAULT_PARAMS | CATEGORICAL_PARAMS | params)
    return model.fit(X, y, categorical_feature=categorical)


def assert_native_scores(model, X, native_model=None, factor=0.5):
    booster = getattr(native_model or model, "booster_", native_model or model)
    stops = range(1, booster.current_iteration() + 1)
    native_scores = [booster.predict(X, raw_score=True, num_iteration=stop) for stop in stops]
    assert_staged_scores(model, X, native_scores, factor)


@pytest.mark.parametrize(
    ("n_classes", "params", "factor"),
    [
        (2, {}, 0.5),
        (4, {}, 0.5),
        (2, {"sigmoid": 0.7}, 0.35),
        (2, {"objective": "cross_entropy"}, 0.5),
        (2, {"objective": "cross_entropy_lambda"}, 1),
        (2, {"objective": "multiclass", "num_class": 2}, 0.5),
        (3, {"objective": "multiclassova", "sigmoid": 2}, 1),
        (2, {"zero_as_missing": True}, 0.5),
        (2, {"use_missing": False, "is_unbalance": True}, 0.5),
        (2, {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0}, 0.5),
        (3, {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}, 0.1),
        (2, {"min_child_samples": 1000}, 0.5),  # One leaf, and training ends early.
    ],
)
def test_staged_scores_match_for_live_model_and_file(n_classes, params, factor, tmp_path):
    X, y = make_numeric_data(n_classes, missing=0.1)
    model = fit_model(X, y, **params)
    model.booster_.save_model(tmp_path / "model")
    edge_values = (0.0, 1e-36, -1e-36, float(np.float32(-1e-35)), np.nan, np.inf, -np.inf)
    rows = add_threshold_rows(mb.import_model(model), X, edge_values)
    assert_native_scores(model, rows, factor=factor)
    assert_native_scores(tmp_path / "model", rows, model, factor)
    assert mb.load(tmp_path / "model").info.prefixes_only == ("boosting_type" in params)


@pytest.mark.parametrize(
    "params", [{"sigmoid": 0.7}, {"boosting_type": "rf", "subsample": 0.7, "subsample_freq": 1}]
)
def test_score_is_half_the_log_odds(params):
    X, y = make_numeric_data()
    model = fit_model(X, np.array(["no", "yes"])[y], **params)
    imported = mb.import_model(model)
    assert imported.classes == ("no", "yes")
    probability = 1 / (1 + np.exp(-2 * imported.scores(X)[:, 0]))
    np.testing.assert_allclose(probability, model.booster_.predict(X))


def test_custom_objective_is_not_rescaled():
    X, y = make_numeric_data()
    model = fit_model(
        X, y, objective=lambda label, score: (score - 2 * label + 1, np.ones(len(score)))
    )
    assert_native_scores(model, X, factor=1)
    assert not mb.import_model(model).info.is_log_odds


@pytest.mark.parametrize("n_classes", [2, 3])
def test_linear_trees_have_scores_but_no_normalizer(n_classes, tmp_path):
    X, y = make_numeric_data(n_classes, missing=0.1)
    model = fit_model(X, y, linear_tree=True)
    model.booster_.save_model(tmp_path / "model")
    assert_native_scores(model, X)
    assert_native_scores(tmp_path / "model", X, model)
    assert mb.import_model(model).total_weight is None


def test_integer_arrays_are_cast_to_float32_but_frames_are_not():
    X = 2**25 + np.random.default_rng(0).integers(40, size=(300, 4))
    model = fit_model(as_named_frame(X), X[:, 0] % 2, num_leaves=31)
    imported = mb.import_model(model)
    assert_native_scores(model, X)
    assert_native_scores(model, as_named_frame(X))
    assert (imported.scores(X) != imported.scores(as_named_frame(X))).any()


def test_absent_sparse_entries_are_zero():
    X, y = make_numeric_data()
    assert_native_scores(fit_model(sp.csr_matrix(X), y), sp.csr_matrix(X))


def test_column_names_with_spaces_are_matched():
    X, y = make_numeric_data()
    model = fit_model(as_named_frame(X), y)
    assert_same_scores(model, X, *make_frame_variants(as_named_frame(X)))
    assert_same_scores(fit_model(X, y), X, as_named_frame(X))
    with pytest.raises(mb.InputError, match="absent: 'debt'"):
        mb.import_model(model).scores(as_named_frame(X).drop(columns="debt"))


def test_categories_are_matched_by_value_and_arrays_hold_codes(tmp_path):
    X, y = make_mixed_data(3, cities=("Malmö", "Lund", "Åre", "Umeå", "Ystad"))
    model = fit_model(X, y)
    model.booster_.save_model(tmp_path / "model")
    X_unseen = X.assign(city=X["city"].cat.rename_categories({"Lund": "nowhere"}))
    codes = X.assign(city=0, shop=X["shop"].cat.codes).to_numpy(float)
    codes[:, 1] = np.resize([0, 1, 2.5, -1, -0.5, 99, np.nan, np.inf], len(codes))
    for rows in (X, X_unseen, codes):
        assert_native_scores(model, rows)
        assert_native_scores(tmp_path / "model", rows, model)
    assert_same_scores(model, X, *make_frame_variants(X))


def test_categories_are_assigned_by_dtype_when_declared_features_differ():
    X, y = make_mixed_data()
    ordered = X.assign(city=X["city"].cat.as_ordered())
    for rows, model in [(ordered, fit_model(ordered, y)), (X, fit_model(X, y, ["flag", "shop"]))]:
        assert_native_scores(model, rows)
    assert_same_scores(fit_model(ordered, y), ordered, *make_frame_variants(ordered))


def test_ambiguous_categories_require_categories_option():
    X, y = make_mixed_data()
    X["shop"] = X["shop"].cat.as_ordered()
    model, X_integer = fit_model(X, y), X.astype({"shop": int})
    with pytest.raises(mb.InputError, match="does not record which"):
        mb.import_model(model).scores(X_integer)
    categories = {name: X[name].cat.categories for name in ("city", "shop")}
    scores = mb.import_model(model, categories=categories).scores(X_integer)
    np.testing.assert_allclose(scores[:, 0], model.predict(X, raw_score=True) / 2)


@pytest.mark.parametrize("keep_booster", [False, True])
def test_early_stopping_round_is_recorded(keep_booster):
    data = lgb.Dataset(*make_numeric_data())
    booster = lgb.train(
        {"objective": "binary", "learning_rate": 0.9, **DEFAULT_PARAMS},
        data,
        valid_sets=[data.create_valid(*make_numeric_data(seed=1))],
        callbacks=[lgb.early_stopping(3, verbose=False)],
        keep_training_booster=keep_booster,
    )
    assert_native_scores(booster, make_numeric_data()[0])
    imported = mb.import_model(booster)
    assert imported.info.early_stopping_round == booster.best_iteration
    assert imported.n_rounds == booster.best_iteration + 3 * keep_booster


def test_file_with_bom_and_crlf_loads(tmp_path):
    X, y = make_mixed_data()
    model = fit_model(X, y)
    (tmp_path / "model").write_text(model.booster_.model_to_string(), "utf-8-sig", newline="\r\n")
    assert_native_scores(tmp_path / "model", X, model)


def test_non_classifier_raises_specific_error():
    X, y = make_numeric_data()
    ranking_data = lgb.Dataset(X, y, group=[len(y)])
    for model, message in [
        (lgb.LGBMClassifier(), "LGBMClassifier is not fitted"),
        (lgb.LGBMRegressor(), "LGBMRegressor"),
        (lgb.train({"objective": "l2", **DEFAULT_PARAMS}, lgb.Dataset(X, y), 1), "regressor"),
        (lgb.train({"objective": "lambdarank", **DEFAULT_PARAMS}, ranking_data, 1), "ranker"),
        (lgb.Booster({"objective": "binary", **DEFAULT_PARAMS}, lgb.Dataset(X, y)), "no rounds"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            mb.import_model(model)


def test_live_model_imports_without_temporary_directory(tmp_path, monkeypatch):
    X, y = make_numeric_data()
    model = fit_model(X, y)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    assert_native_scores(model, X)


@pytest.mark.parametrize(
    "footer",
    [
        "",
        "\nfeature importances:\nColumn_0=3\n",
        "\nfeature importances:\n\npandas_categorical:null\n",
    ],
)
def test_v2_text_without_end_markers_loads(footer, tmp_path):
    X, y = make_numeric_data()
    booster = lgb.train({"objective": "binary", "verbose": -1}, lgb.Dataset(X, y), 3)
    text = (
        booster.model_to_string().replace("version=v4", "version=v2").partition("end of trees")[0]
    )
    (path := tmp_path / "model.txt").write_text(text + footer)
    expected = lgb.Booster(model_file=path).predict(X, raw_score=True)
    np.testing.assert_allclose(2 * mb.load(path).scores(X)[:, 0], expected)
    for length in (text.index("Tree=2"), text.rindex("leaf_count"), text.rindex("shrinkage")):
        path.write_text(text[:length])
        with pytest.raises(mb.InputError, match="malformed"):
            mb.load(path)
