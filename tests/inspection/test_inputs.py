"""The `inputs` check: each kind of fault, with and without a training sample and labels."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from review_data import (
    fit_lightgbm,
    get_figures,
    get_outcome,
    list_codes,
    make_applications,
    make_lightgbm,
    run_review,
)
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import marginboost as mb

TRAIN, TEST = make_applications(0, 3000), make_applications(1, 1200)
COLUMNS = list(TRAIN.columns[:-1])
IS_AFFECTED = TEST.index % 3 == 0
# By name: the expected kind, and the faulty columns.
FAULTS = {
    "missing": ("missing", {"salary": np.nan}),
    "partly missing": ("missing", {"salary": TEST["salary"].mask(IS_AFFECTED)}),
    "constant": ("constant", {"utilization": 0.0}),
    "placeholder": ("constant", {"age": TEST["age"].mask(TEST.index % 8 == 0, -1)}),
    "offset": ("out of range", {"age": TEST["age"] + 100}),
    "rescaled": ("rescaled", {"salary": TEST["salary"] / 1000}),
    "swapped": ("swapped", {"age": TEST["tenure"], "tenure": TEST["age"]}),
    "respelled": ("respelled", {"housing": TEST["housing"].cat.rename_categories(str.upper)}),
}


@pytest.fixture(scope="module")
def models():
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["housing"]), (SimpleImputer(), COLUMNS[:-1])
    )
    estimators = {
        "LightGBM": make_lightgbm(n_estimators=50, learning_rate=0.2),
        "XGBoost": xgb.XGBClassifier(
            n_estimators=40, max_depth=2, enable_categorical=True, n_jobs=1
        ),
        "AdaBoost": mb.AdaBoostClassifier(n_estimators=100),
        "pipeline": make_pipeline(encoder, make_lightgbm(n_estimators=50, learning_rate=0.2)),
    }
    return {
        name: mb.import_model(estimator.fit(TRAIN[COLUMNS], TRAIN["y"]))
        for name, estimator in estimators.items()
    }


def assert_data_error(result, features):
    assert get_outcome(result, "inputs") == ("fail", "faulty_inputs"), result
    assert (result.outcome, list_codes(result)) == ("fail", ["data_error"]), result
    assert set(result.causes[0].features) == set(features), result


@pytest.mark.parametrize(
    ("library", "has_labels", "name"),
    [
        *(("LightGBM", False, name) for name in FAULTS),
        *(
            ("LightGBM", True, name)
            for name in ("partly missing", "offset", "swapped", "respelled")
        ),
        *(("pipeline", False, name) for name in ("partly missing", "rescaled", "respelled")),
    ],
)
def test_fault_is_found_by_comparison_with_the_training_sample(models, library, has_labels, name):
    kind, columns = FAULTS[name]
    test = TEST.assign(**columns)
    result = run_review(models[library], train=TRAIN, test=test if has_labels else test[COLUMNS])
    assert_data_error(result, columns)
    assert get_figures(result, "inputs")["faults"][0]["kind"] == kind


@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("LightGBM", name) for name in ("missing", "constant", "offset", "rescaled")),
        *((library, "respelled") for library in ("LightGBM", "XGBoost", "AdaBoost", "pipeline")),
        *((library, "rescaled") for library in ("XGBoost", "AdaBoost", "pipeline")),
    ],
)
def test_fault_is_found_from_node_covers_without_labels(models, library, name):
    columns = FAULTS[name][1]
    result = mb.review(models[library], test=TEST[COLUMNS].assign(**columns), n_jobs=1)
    assert_data_error(result, columns)


@pytest.mark.parametrize("name", ["partly missing", "swapped"])
def test_fault_is_found_from_node_covers_with_labels(models, name):
    columns = FAULTS[name][1]
    result = run_review(models["LightGBM"], train=None, test=TEST.assign(**columns))
    assert_data_error(result, columns)


@pytest.mark.parametrize("library", ["LightGBM", "XGBoost", "AdaBoost", "pipeline"])
def test_valid_inputs_pass_even_after_a_prior_shift(models, library):
    shifted = TEST[(TEST["y"] == 1) | IS_AFFECTED]
    for train in (TRAIN[COLUMNS], None):
        result = mb.review(models[library], train=train, test=shifted[COLUMNS], n_jobs=1)
        assert get_outcome(result, "inputs") == ("pass", "ok"), result


@pytest.mark.parametrize("train", [TRAIN, None], ids=["training sample", "covers"])
def test_missing_column_is_seen_before_the_imputer(models, train):
    result = run_review(models["pipeline"], train=train, test=TEST.assign(salary=np.nan))
    (fault,) = get_figures(result, "inputs")["faults"]
    assert (fault["kind"], fault["features"]) == ("missing", ("salary",))


def test_faults_are_ranked_by_the_decisions_that_they_change():
    model = fit_lightgbm(TRAIN, COLUMNS)
    result = run_review(model, train=TRAIN, test=TEST.assign(tenure=np.nan, utilization=np.nan))
    faults = get_figures(result, "inputs")["faults"]
    decisions = model.predict(TEST[COLUMNS])
    expected = {
        name: np.mean(model.predict(TEST[COLUMNS].assign(**{name: np.nan})) != decisions)
        for name in ("tenure", "utilization")
    }
    assert result.causes[0].features == tuple(sorted(expected, key=expected.get, reverse=True))
    actual = {fault["features"][0]: fault["changed_decisions"] for fault in faults}
    assert actual == pytest.approx(expected, abs=0.025)


def test_minor_feature_is_named_and_fails_only_above_the_limit(models):
    samples = {"train": TRAIN, "test": TEST[COLUMNS].assign(tenure=np.nan)}
    assert_data_error(run_review(models["LightGBM"], **samples), ["tenure"])
    result = run_review(models["LightGBM"], **samples, limits={"inputs": 0.5})
    assert result.checks["inputs"].status == "warn"


def test_fault_in_a_feature_that_no_tree_reads_does_not_fail():
    model = fit_lightgbm(TRAIN, COLUMNS, n_estimators=3, num_leaves=2)
    assert model.feature_importances_[COLUMNS.index("tenure")] == 0
    for train in (TRAIN, None):
        result = run_review(model, train=train, test=TEST.assign(tenure=np.nan))
        assert result.checks["inputs"].status == "pass"
        assert "data_error" not in list_codes(result)


@pytest.mark.parametrize("train", [TRAIN, None], ids=["training sample", "covers"])
def test_unseen_category_is_in_the_page_and_the_json(models, train, tmp_path):
    housing = TEST["housing"].cat.add_categories("Houseboat").mask(IS_AFFECTED, "Houseboat")
    result = run_review(models["LightGBM"], train=train, test=TEST.assign(housing=housing))
    assert result.checks["inputs"].status in ("warn", "fail")
    (fault,) = json.loads(result.to_json())["checks"]["inputs"]["samples"][0]["figures"]["faults"]
    assert (fault["kind"], fault["features"]) == ("new category", ["housing"])
    assert fault["rows"] == pytest.approx(1 / 3, abs=0.01)
    assert "Houseboat" in result.save(tmp_path / "page.html").read_text("utf-8")


def test_permuted_category_codes_are_found_from_the_labels(models):
    mapping = {"Own": "Rent", "Rent": "Own", "Family": "Family"}
    housing = pd.Categorical(TEST["housing"].astype(str).map(mapping))
    result = run_review(models["LightGBM"], train=TRAIN, test=TEST.assign(housing=housing))
    assert_data_error(result, ["housing"])
    assert get_figures(result, "inputs")["faults"][0]["kind"] == "recoded"


@pytest.mark.parametrize("library", ["LightGBM", "AdaBoost"])
def test_text_in_a_numeric_column_is_rejected_by_name(models, library):
    test = TEST.assign(salary=TEST["salary"].map("${:,.0f}".format))
    with pytest.raises(mb.InputError, match="salary"):
        run_review(models[library], train=TRAIN, test=test)
