"""Sweeps of each library's models, against brute force with that library's own `predict`."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMClassifier
from sklearn import ensemble, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from xgboost import DMatrix, XGBClassifier

import marginboost as mb

import naive_sweeps
from optional import catboost, requires_catboost

CITIES = ["bath", "ely", "hull", "york"]
NUMBERS = ["size", "rate", "count"]
SMALL = {"n_estimators": 8, "max_depth": 3}
LIGHTGBM = SMALL | {"verbose": -1, "n_jobs": 1, "min_child_samples": 5, "learning_rate": 0.5}
XGBOOST = SMALL | {"n_jobs": 1, "enable_categorical": True}
CATBOOST = {"iterations": 8, "depth": 3, "verbose": 0, "allow_writing_files": False}
CATBOOST |= {"thread_count": 1, "learning_rate": 0.5}


def make_data(seed, n_rows, n_classes=2, missing=0.1, city="category"):
    """`size` is float64, `rate` float32 and `count` an integer. All repeat their values."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": rng.integers(-20, 20, n_rows) / 10,
            "rate": (rng.integers(30, size=n_rows) / 7).astype(np.float32),
            "count": rng.integers(6, size=n_rows),
            "city": pd.Categorical.from_codes(rng.integers(4, size=n_rows), CITIES),
        }
    )
    signal = np.sin(2 * X["size"]) * X["rate"] + X["count"] / 2 - X["city"].cat.codes % 2 * 2
    y = pd.qcut(signal + rng.normal(size=n_rows), n_classes, labels=False) if n_rows > 9 else None
    X["size"] = X["size"].mask(rng.random(n_rows) < missing)
    return (X.astype({"city": city}) if city else X[NUMBERS]), y


def make_encoder(numeric_step, encoder):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), numeric_step)
    return make_column_transformer((encoder, ["city"]), (numbers, NUMBERS))


class Case(NamedTuple):
    """`score` is the library's score of a fitted model, on marginboost's `scale`."""

    model: Any
    score: Any
    scale: str = "log-odds"
    data: dict = {}  # noqa: RUF012


def score_xgboost(model, X):
    return model.predict(X, output_margin=True)


def score_lightgbm(model, X):
    return model.predict(X, raw_score=True)


def score_catboost(model, X):
    return model.predict(X, prediction_type="RawFormulaVal", thread_count=1)


def score_decision(model, X):
    return model.decision_function(X)


def score_votes(model, X):
    return np.diff(model.predict_proba(X))


def score_own_model(model, X):
    return model.to_ensemble().scores(X)


def score_own_learners(model, X):
    return mb.import_model(model).scores(X)


NO_CITY = {"city": None}
FINITE = {"city": None, "missing": 0}
PRUNED_TREE = DecisionTreeClassifier(max_depth=3, ccp_alpha=1e-9)
CASES = {
    "xgboost": Case(XGBClassifier(**XGBOOST), score_xgboost),
    "xgboost, 3 classes": Case(XGBClassifier(**XGBOOST), score_xgboost, data={"n_classes": 3}),
    "lightgbm": Case(LGBMClassifier(**LIGHTGBM), score_lightgbm),
    "lightgbm, 3 classes": Case(LGBMClassifier(**LIGHTGBM), score_lightgbm, data={"n_classes": 3}),
    "catboost": Case(catboost.CatBoostClassifier(**CATBOOST), score_catboost, data=NO_CITY),
    "catboost, categories": Case(
        catboost.CatBoostClassifier(**CATBOOST, cat_features=["city"]),
        score_catboost,
        data={"city": "str"},
    ),
    "histogram": Case(
        ensemble.HistGradientBoostingClassifier(max_iter=8, learning_rate=0.5, max_depth=3),
        score_decision,
    ),
    "gradient boosting": Case(
        ensemble.GradientBoostingClassifier(**SMALL, learning_rate=0.5, random_state=0),
        score_decision,
        data=FINITE,
    ),
    "forest": Case(
        ensemble.RandomForestClassifier(**SMALL, random_state=0), score_votes, "normalized", NO_CITY
    ),
    "own": Case(mb.AdaBoostClassifier(**SMALL), score_own_model, "raw"),
    "own, 3 classes": Case(
        mb.AdaBoostClassifier(**SMALL), score_own_model, "raw", {"n_classes": 3}
    ),
    "own, other trees": Case(
        mb.AdaBoostClassifier(PRUNED_TREE, n_estimators=5), score_own_learners, "raw", NO_CITY
    ),
    "own, other real trees": Case(
        mb.AdaBoostClassifier(PRUNED_TREE, n_estimators=5, algorithm="real"),
        score_own_learners,
        "raw",
        NO_CITY,
    ),
    "pipeline, one-hot": Case(
        make_pipeline(
            make_encoder(preprocessing.StandardScaler(), preprocessing.OneHotEncoder()),
            XGBClassifier(**XGBOOST),
        ),
        score_xgboost,
        data={"city": "str"},
    ),
    "pipeline, ordinal": Case(
        make_pipeline(
            make_encoder(preprocessing.PowerTransformer(), preprocessing.OrdinalEncoder()),
            ensemble.GradientBoostingClassifier(**SMALL, learning_rate=0.5, random_state=0),
        ),
        score_decision,
        data={"city": "str"},
    ),
}
each_case = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[requires_catboost] * ("catboost" in n)) for n in CASES]
)


@cache
def fit_case(name):
    """Return the fitted model, and the imported one."""
    model = CASES[name].model.fit(*make_data(0, 500, **CASES[name].data))
    return model, mb.import_model(model)


def list_candidates(X, column, effects):
    """Return a fixed grid, and the nearest values of the dtype on each side of each threshold."""
    dtype = X.dtypes.iloc[column]
    if dtype.kind == "i":
        return np.arange(-2, 9)
    thresholds = effects.curves[X.columns[column]].thresholds.astype(dtype)
    neighbours = [np.nextafter(thresholds, dtype.type(end)) for end in (-np.inf, np.inf)]
    grid = (np.arange(-21, 45, 3) / 10).astype(dtype)
    return np.unique(np.concatenate([thresholds, *neighbours, grid]))


@each_case
@settings(max_examples=2)
@given(seed=st.integers(1, 1000))
def test_sweeps_equal_library_predictions(name, seed):
    case = CASES[name]
    model, imported_model = fit_case(name)
    X, _ = make_data(seed, 25, **case.data)
    weights = np.random.default_rng(seed).random(len(X))

    def score(rows):
        return case.score(model, rows)

    effects = mb.compute_feature_effects(imported_model, X, sample_weight=weights, scale=case.scale)
    flips = mb.compute_flip_distances(imported_model, X)
    directions = dict.fromkeys(NUMBERS, 1)
    violations = mb.find_monotonicity_violations(imported_model, X, directions, scale=case.scale)
    assert set(effects.curves) == set(X.columns)
    assert flips["distance"].notna().any()
    assert len(violations)
    for column, feature in enumerate(X.columns):
        values = np.array(CITIES) if feature == "city" else list_candidates(X, column, effects)
        has_missing = feature == "size" and case.data.get("missing", True)
        effect_values = np.append(values, np.nan) if has_missing else values
        expected = naive_sweeps.compute_effects(score, X, column, effect_values, weights)
        actual = naive_sweeps.look_up_effects(effects.get_curve(feature), effect_values)
        np.testing.assert_allclose(actual, expected, atol=2e-6)
        if feature != "city":
            assert_flips(model, X, column, values, flips[flips["feature"] == feature])
            assert_violations(score, X, column, values, violations.query("feature == @feature"))


def assert_flips(model, X, column, values, flips):
    expected = naive_sweeps.compute_flip_distances(model.predict, X, column, values)
    np.testing.assert_allclose(flips["distance"], expected, atol=3e-7)
    flips = flips.dropna()
    if len(rows := flips["row"].to_numpy()):
        changed = naive_sweeps.assign_feature(X, rows, column, flips["flip_value"].to_numpy())
        assert (np.ravel(model.predict(changed)) != np.ravel(model.predict(X))[rows]).all()


def assert_violations(score, X, column, values, violations):
    rows = violations["row"].to_numpy()
    outputs = violations["class"].to_numpy() if "class" in violations else 0 * rows
    expected = naive_sweeps.compute_largest_reversals(score, X, column, values, 1)
    actual = np.zeros(expected.shape)
    actual[rows, outputs] = -violations["change"]
    np.testing.assert_allclose(actual, expected, atol=5e-6)
    if len(rows):
        before, after = (
            score(naive_sweeps.assign_feature(X, rows, column, violations[name].to_numpy()))
            for name in ("from_value", "to_value")
        )
        changes = np.reshape(after - before, (len(rows), -1))[np.arange(len(rows)), outputs]
        assert (changes < 0).all()
        np.testing.assert_allclose(changes, violations["change"], atol=5e-6)


DIRECTIONS = {"size": 1, "rate": -1}


@pytest.mark.parametrize(
    "model",
    [
        XGBClassifier(n_estimators=60, n_jobs=1, monotone_constraints=DIRECTIONS),
        LGBMClassifier(n_estimators=60, n_jobs=1, verbose=-1, monotone_constraints=[1, -1, 0]),
        ensemble.HistGradientBoostingClassifier(max_iter=30, monotonic_cst=DIRECTIONS),
        ensemble.RandomForestClassifier(10, monotonic_cst=[1, -1, 0]),
        pytest.param(
            catboost.CatBoostClassifier(**CATBOOST, monotone_constraints=DIRECTIONS),
            marks=requires_catboost,
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_constrained_model_has_no_violation(model):
    is_forest = isinstance(model, ensemble.RandomForestClassifier)
    X, y = make_data(0, 1000, city=None, missing=0 if is_forest else 0.1)
    model.fit(X, y)
    assert mb.import_model(model).info.monotone_constraints == ((0, 1), (1, -1))
    assert mb.find_monotonicity_violations(model, X).empty
    assert not mb.find_monotonicity_violations(model, X, {"size": -1}).empty


@pytest.mark.parametrize(
    "model", [XGBClassifier(**XGBOOST, missing=0), LGBMClassifier(**LIGHTGBM, zero_as_missing=True)]
)
def test_missing_marker_has_missing_effect_and_is_never_a_flip_value(model):
    X, y = make_data(0, 500, **FINITE)
    model.fit(X, y)
    score = score_xgboost if isinstance(model, XGBClassifier) else score_lightgbm
    expected = naive_sweeps.compute_effects(lambda rows: score(model, rows), X, 2, np.arange(6))
    curve = mb.compute_feature_effects(model, X).get_curve("count")
    np.testing.assert_allclose(naive_sweeps.look_up_effects(curve, range(6)), expected, atol=2e-6)
    flips = mb.compute_flip_distances(model, X, features="count").dropna()
    assert len(flips)
    assert (flips["flip_value"] != 0).all()


def test_category_codes_without_names_are_swept_as_categories():
    X, y = make_data(0, 500)
    X = X.assign(city=X["city"].cat.codes).to_numpy(np.float64)
    model = LGBMClassifier(**LIGHTGBM).fit(X, y, categorical_feature=[3])
    curve = mb.compute_feature_effects(model, X).get_curve("x3")
    expected = naive_sweeps.compute_effects(
        lambda rows: score_lightgbm(model, rows), X, 3, range(4)
    )
    assert curve["lower"].tolist() == [0, 1, 2, 3, None]
    np.testing.assert_allclose(curve["effect"][:4], expected[:, 0])


def test_sparse_one_hot_pipeline_reports_input_columns():
    X, y = make_data(0, 500, city="str", missing=0)
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    steps = make_column_transformer(
        (encoder, ["city"]), remainder="passthrough", sparse_threshold=1
    )
    model = make_pipeline(steps, XGBClassifier(**XGBOOST)).fit(X, y)
    X.loc[:9, "city"] = "leeds"
    with pytest.warns(UserWarning, match="never saw") as caught:
        effects = mb.compute_feature_effects(model, X)
    assert len(caught) == 1
    for column, values in ((2, np.arange(6)), (3, np.array([*CITIES, "(other)"]))):
        expected = naive_sweeps.compute_effects(
            lambda rows: score_xgboost(model, rows), X, column, values
        )
        actual = naive_sweeps.look_up_effects(effects.get_curve(X.columns[column]), values)
        np.testing.assert_allclose(actual, expected, atol=2e-6)


@pytest.mark.parametrize(
    "step",
    [
        PCA(2),
        SimpleImputer(missing_values=7),
        preprocessing.PolynomialFeatures(),
        preprocessing.FunctionTransformer(np.cos, feature_names_out="one-to-one"),
    ],
)
def test_pipeline_that_mixes_or_folds_columns_reports_last_step(step):
    X, y = make_data(0, 500, **FINITE)
    model = make_pipeline(step, XGBClassifier(**XGBOOST)).fit(X, y)
    effects = mb.compute_feature_effects(model, X)
    assert "hand to its classifier" in effects.notes[0]
    names = (name + " (transformed)" * (name in X) for name in step.get_feature_names_out())
    assert set(effects.curves) == set(names)
    expected = mb.compute_feature_effects(model[-1], step.transform(X))
    np.testing.assert_array_equal(effects.importance, expected.importance)


def test_pipeline_with_a_logarithm_reports_input_columns():
    X, y = make_data(0, 500, **FINITE)
    logarithm = preprocessing.FunctionTransformer(np.log1p), ["count"]
    booster = ensemble.GradientBoostingClassifier(**SMALL, learning_rate=0.5, random_state=0)
    model = make_pipeline(make_column_transformer(logarithm, remainder="passthrough"), booster)
    flips = mb.compute_flip_distances(model.fit(X, y), X, features="count")
    assert_flips(model, X, 2, np.arange(9), flips)


@pytest.mark.parametrize("method", ["sigmoid", "isotonic"])
def test_flips_use_calibrated_decision_by_default(method):
    X, y = make_data(0, 500, **NO_CITY)
    booster = LGBMClassifier(**LIGHTGBM, scale_pos_weight=5)
    model = CalibratedClassifierCV(booster, ensemble=False, method=method, cv=2).fit(X, y)
    assert_flips(model, X, 2, np.arange(-2, 9), mb.compute_flip_distances(model, X, features=2))


@pytest.mark.parametrize("wrapper", ["threshold", "calibrator", "cutoff"])
def test_flips_use_deployed_decision(wrapper):
    X, y = make_data(0, 500, **NO_CITY)
    model = LGBMClassifier(**LIGHTGBM)
    if wrapper == "calibrator":
        model = CalibratedClassifierCV(model, ensemble=False, method="isotonic", cv=2)
    model = FixedThresholdClassifier(model, threshold=0.3).fit(X, y)
    if wrapper == "cutoff":
        flips = mb.compute_flip_distances(model.estimator_, X, features="count", cutoff=0.3)
    else:
        flips = mb.compute_flip_distances(model, X, features="count")
    assert flips["distance"].notna().any()
    assert_flips(model, X, 2, np.arange(-2, 9), flips)


def test_unsupported_models_are_rejected():
    X, y = make_data(0, 200, **FINITE)
    folds = CalibratedClassifierCV(LGBMClassifier(**LIGHTGBM), cv=2).fit(X, y)
    with pytest.raises(mb.InputError, match="no exact flip distances"):
        mb.compute_flip_distances(folds, X)
    assert "first fold" in mb.compute_feature_effects(folds, X).notes[0]
    with pytest.raises(mb.InputError, match="linear leaves"):
        mb.compute_feature_effects(LGBMClassifier(**LIGHTGBM, linear_tree=True).fit(X, y), X)
    with pytest.raises(mb.InputError, match="X is a DMatrix"):
        mb.compute_feature_effects(XGBClassifier(**XGBOOST).fit(X, y), DMatrix(X))
    with_init = ensemble.GradientBoostingClassifier(**SMALL, init=LogisticRegression()).fit(X, y)
    with pytest.raises(mb.InputError, match="another estimator's score"):
        mb.compute_feature_effects(with_init, X)
