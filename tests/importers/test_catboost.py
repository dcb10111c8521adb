import warnings

import numpy as np
import pandas as pd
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
from marginboost.importers.catboost import _build_oblivious_document

from optional import catboost, requires_catboost

pytestmark = requires_catboost

DEFAULT_PARAMS = {
    "iterations": 5,
    "depth": 3,
    "verbose": 0,
    "allow_writing_files": False,
    "thread_count": 1,
}


class SquaredLoss:
    def calc_ders_range(self, scores, labels, weights):
        return [(2 * labels[row] - 1 - scores[row], -1.0) for row in range(len(scores))]


def fit_model(X, y, **params):
    return catboost.CatBoostClassifier(**DEFAULT_PARAMS | params).fit(X, y)


def assert_native_scores(model, X, native_model=None):
    assert_staged_scores(model, X, list((native_model or model).staged_predict(X, "RawFormulaVal")))


def make_string_category_data(n_classes):
    X, y = make_mixed_data(n_classes)
    return X.assign(city=X["city"].astype(object).fillna("none"), shop=X["shop"].astype(int)), y


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [
        (2, {"boost_from_average": True}),
        (4, {"nan_mode": "Max"}),  # The last column has no NaN in training, so this skips it.
        (2, {"grow_policy": "Depthwise"}),
        (3, {"grow_policy": "Lossguide", "nan_mode": "Max"}),
        (2, {"loss_function": "MultiClass"}),
        (2, {"loss_function": "CrossEntropy"}),
        (3, {"loss_function": "MultiClassOneVsAll"}),
        (2, {"model_shrink_rate": 0.1}),
        (2, {"depth": 0}),
    ],
)
def test_staged_scores_match_for_live_model_and_json(n_classes, params, tmp_path):
    X, y = make_numeric_data(n_classes, missing=0.1)
    model = fit_model(X, y, **params)
    model.save_model(str(tmp_path / "model"), format="json")
    rows = add_threshold_rows(mb.import_model(model), X, (np.nan, np.inf, -np.inf, 0.0))
    assert_native_scores(model, rows)
    assert_native_scores(tmp_path / "model", rows, model)
    assert mb.load(tmp_path / "model").info.prefixes_only == ("model_shrink_rate" in params)


def test_scale_bias_sparse_input_and_names():
    X, y = make_numeric_data()
    model = fit_model(as_named_frame(X), y)
    model.set_scale_and_bias(1.5, -0.25)
    assert_native_scores(model, X)
    assert_same_scores(model, X, sp.csr_array(X), *make_frame_variants(as_named_frame(X)))
    assert_same_scores(fit_model(X, y), X, as_named_frame(X))


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [(2, {}), (3, {}), (2, {"one_hot_max_size": 50}), (3, {"grow_policy": "Lossguide"})],
)
def test_categorical_model_uses_native_leaf_indices(n_classes, params):
    X, y = make_string_category_data(n_classes)
    model = fit_model(X, y, cat_features=["city", "shop"], **params)
    assert_native_scores(model, X)
    with warnings.catch_warnings(action="ignore"):
        assert_native_scores(
            mb.import_model(model, allow_unseen=True), X.assign(city="nowhere"), model
        )
    assert_same_scores(model, X, *make_frame_variants(X))
    X_resampled = X.sample(40_000, replace=True, random_state=0)
    scores = mb.import_model(model).scores(X_resampled, n_jobs=4)
    np.testing.assert_allclose(scores, mb.import_model(model).scores(X)[X_resampled.index])
    with pytest.raises(mb.InputError, match=r"no missing categories.*city"):
        mb.import_model(model).scores(X.assign(city=np.nan))


@pytest.mark.parametrize(
    ("columns", "file_format"), [([], "cbm"), (["city"], "cbm"), (["city"], "json")]
)
def test_files_that_require_catboost_package(columns, file_format, tmp_path):
    X, y = make_string_category_data(2)
    X = X[["net income", *columns]]
    model = fit_model(X, y, cat_features=columns)
    model.save_model(str(tmp_path / "model"), format=file_format)
    assert_native_scores(tmp_path / "model", X, model)


@pytest.mark.parametrize(
    "params",
    [
        {"cat_features": ["city", "shop"], "depth": 6, "iterations": 30},
        {"cat_features": ["city", "shop"], "one_hot_max_size": 10, "grow_policy": "Depthwise"},
        {"cat_features": ["shop"], "text_features": ["city"]},
    ],
)
def test_cbm_file_preserves_scores_labels_and_names(params, tmp_path):
    X, y = make_string_category_data(3)
    X["city"] += " town"
    model = fit_model(X, np.array(["c", "a", "b"])[y], **params)
    model.save_model(str(tmp_path / "model"))
    loaded, live = mb.load(tmp_path / "model"), mb.import_model(model)
    X.loc[:20, ["city", "shop"]] = "nowhere", 1
    assert_native_scores(loaded, X, model)
    assert (loaded.classes, loaded.schema, loaded.info) == (live.classes, live.schema, live.info)


@pytest.mark.parametrize(
    ("labels", "params"),
    [
        (["paid", "late"], {"class_names": ["paid", "late"]}),
        ([False, True], {}),
        ([-1, 1], {}),
        ([2.0, 5.0, 7.0], {}),
        ([0, 2, 3], {"classes_count": 5, "loss_function": "MultiClass"}),
    ],
)
def test_labels_are_in_output_order(labels, params, tmp_path):
    X, y = make_numeric_data(len(labels))
    model = fit_model(X, np.array(labels)[y], **params)
    model.save_model(str(tmp_path / "model"), format="json")
    for imported in (mb.import_model(model), mb.load(tmp_path / "model")):
        scores = imported.scores(X)
        class_indices = scores.argmax(axis=1) if len(labels) > 2 else (scores[:, 0] > 0).astype(int)
        assert imported.classes == tuple(labels)
        np.testing.assert_array_equal(np.array(labels)[class_indices], model.predict(X).ravel())


def test_best_iteration_and_probability_threshold_are_imported(tmp_path):
    X, y = make_numeric_data()
    model = catboost.CatBoostClassifier(**DEFAULT_PARAMS | {"iterations": 40, "learning_rate": 1})
    model.fit(X, y, eval_set=make_numeric_data(seed=1)).set_probability_threshold(0.3)
    model.save_model(str(tmp_path / "model"), format="json")
    for imported in (mb.import_model(model), mb.load(tmp_path / "model")):
        assert imported.info.early_stopping_round == model.best_iteration_ + 1 < 40
        assert mb.margins(imported, X, y).error == pytest.approx(1 - model.score(X, y))
    assert mb.import_model(fit_model(X, y)).info.list_caveats() == ()


@pytest.mark.filterwarnings("ignore:Can't optimze")
def test_custom_loss_and_summed_models_are_not_rescaled():
    X, y = make_numeric_data()
    custom_model = fit_model(X, y, loss_function=SquaredLoss(), eval_metric="Accuracy")
    summed_model = catboost.sum_models([fit_model(X, y), fit_model(X, y, depth=1)])
    with pytest.raises(mb.InputError, match="pass its classes"):
        mb.import_model(summed_model)
    for model, options in [(custom_model, {}), (summed_model, {"classes": [0, 1]})]:
        imported = mb.import_model(model, **options)
        assert_staged_scores(imported, X, list(model.staged_predict(X, "RawFormulaVal")), factor=1)
        assert not imported.info.is_log_odds


def test_non_classifier_raises_specific_error():
    X, y = make_numeric_data()
    for model, message in [
        (catboost.CatBoostClassifier(), "CatBoostClassifier is not fitted"),
        (catboost.CatBoostRegressor(**DEFAULT_PARAMS).fit(X, y), r"regressor.*\(RMSE\)"),
        (fit_model(X, np.c_[y, 1 - y], loss_function="MultiLogloss"), "MultiLogloss"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            mb.import_model(model)


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [(2, {"depth": 6}), (2, {"depth": 0}), (2, {"nan_mode": "Max"}), (3, {"nan_mode": "Min"})],
)
def test_live_model_and_json_file_import_identically(n_classes, params, tmp_path):
    X, y = make_numeric_data(n_classes, missing=0.1)
    X[:, 1] = 1.0  # A feature with no borders.
    model = fit_model(as_named_frame(X), y, **params)
    model.set_scale_and_bias(0.5, np.ones(np.size(model.get_scale_and_bias()[1])).tolist())
    assert _build_oblivious_document(model, {}) is not None
    model.save_model(str(tmp_path / "model"), format="json")
    live, saved = mb.import_model(model), mb.import_model(tmp_path / "model")
    assert (live.schema, live.info, live.classes) == (saved.schema, saved.info, saved.classes)
    for actual, expected in ((live.trees, saved.trees), (live.leaves, saved.leaves)):
        assert actual.to_arrays().keys() == expected.to_arrays().keys()
        for name, values in actual.to_arrays().items():
            np.testing.assert_allclose(values, expected.to_arrays()[name], rtol=1e-14, err_msg=name)


def test_non_contiguous_feature_indices_are_rejected():
    X, y = make_numeric_data()
    model = fit_model(X, y, ignored_features=[0])
    model.drop_unused_features()
    with pytest.raises(mb.InputError, match="features are out of order"):
        mb.import_model(model)


def make_category_rows(categories, n_rows=400):
    rng = np.random.default_rng(0)
    indices = rng.integers(len(categories), size=n_rows)
    frame = pd.DataFrame({"x": rng.normal(size=n_rows), "kind": np.array(categories)[indices]})
    return frame, indices % 2 ^ (rng.random(n_rows) < 0.1)


@pytest.mark.filterwarnings("error::marginboost.utils.errors.InputWarning")
@pytest.mark.parametrize(
    "categories", [["north", "süd", "east", "west"], ["m", "f"], [5, -7, 10**12]]
)
@pytest.mark.parametrize("is_saved", [False, True])
def test_renamed_categories_are_rejected(categories, is_saved, tmp_path):
    X, y = make_category_rows(categories)
    model = fit_model(X, y, cat_features=["kind"])
    if is_saved:
        model.save_model(str(tmp_path / "model.cbm"))
    imported = mb.import_model(tmp_path / "model.cbm" if is_saved else model)
    assert mb.margins(imported, X, y).error < 0.2
    for category in categories:  # A one-hot feature does not list all of its categories.
        mb.margins(imported, X[X["kind"] == category])
    with pytest.raises(
        mb.InputError, match="'kind' has a category that the model never saw in 400"
    ):
        mb.margins(imported, X.assign(kind=X["kind"].astype(str) + "_"), y)


def test_minority_of_unseen_categories_warns():
    X, y = make_category_rows(["north", "south", "east", "west"])
    model = fit_model(X, y, cat_features=["kind"])
    X.loc[:29, "kind"] = "North"
    with pytest.warns(UserWarning, match="in 30 of 400 rows, such as 'North'"):
        mb.margins(model, X, y)


def test_renamed_one_hot_categories_are_rejected():
    codes = np.arange(400) % 8
    X = pd.DataFrame({"city": np.array(list("abcdefgh"))[codes]})
    model = fit_model(X, codes % 2, cat_features=["city"], one_hot_max_size=255)
    with pytest.raises(mb.InputError, match="never saw"):
        mb.import_model(model).scores(X.assign(city=X.city.str.upper()))
