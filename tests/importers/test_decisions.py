"""Predictions equal the native `predict`, and a cutoff applies to the reported probability."""

import csv
import io
import pickle
from functools import cache

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn import ensemble
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import marginboost as mb
from marginboost.cli.app import app

from optional import catboost, imblearn, requires_catboost, requires_imblearn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def make_rows(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    return X, (rng.random(n_rows) < expit(1.5 * X[:, 0] - X[:, 1] - 0.5)).astype(int)


X_TRAIN, Y_TRAIN = make_rows(400, 0)
X, Y = make_rows(300, 1)


def compute_logistic_gradients(y, raw_scores):
    proba = expit(raw_scores)
    return proba - y, proba * (1 - proba)


def make_xgboost(**params):
    return xgb.XGBClassifier(n_estimators=12, max_depth=3, n_jobs=1, **params)


def make_lightgbm(**params):
    return lgb.LGBMClassifier(n_estimators=12, num_leaves=6, n_jobs=1, verbose=-1, **params)


def make_catboost(**params):
    base_params = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    return catboost.CatBoostClassifier(12, depth=3, learning_rate=0.5, **base_params, **params)


def fit_model(model):
    return model.fit(X_TRAIN, Y_TRAIN)


def fit_xgboost_with_early_stopping():
    model = make_xgboost(early_stopping_rounds=5, learning_rate=1)
    return model.fit(X_TRAIN, Y_TRAIN, eval_set=[(X, Y)], verbose=False)


def fit_xgboost_with_best_iteration():
    model = fit_model(make_xgboost())
    model.get_booster().best_iteration = 2
    return model


def fit_lightgbm_with_early_stopping():
    callbacks = [lgb.early_stopping(3, verbose=False)]
    return make_lightgbm(learning_rate=1).fit(
        X_TRAIN, Y_TRAIN, eval_set=[(X, Y)], callbacks=callbacks
    )


def fit_catboost_with_threshold(**params):
    model = fit_model(make_catboost(**params))
    model.set_probability_threshold(0.35)
    return model


FOCAL_LOSS = "Focal:focal_alpha=0.4;focal_gamma=2"
SMALL_PARAMS = {"n_estimators": 10, "random_state": 0}
# These models have `predict_proba`, so every wrapper applies to them.
PROBABILITY_MODELS = {
    "builtin": lambda: fit_model(mb.AdaBoostClassifier(n_estimators=10, max_depth=4)),
    "builtin real": lambda: fit_model(mb.AdaBoostClassifier(n_estimators=10, algorithm="real")),
    "builtin with cutoff": lambda: fit_model(mb.AdaBoostClassifier(n_estimators=10, cutoff=0.3)),
    "builtin with estimator": lambda: fit_model(
        mb.AdaBoostClassifier(GaussianNB(), algorithm="real", **SMALL_PARAMS)
    ),
    "adaboost": lambda: fit_model(ensemble.AdaBoostClassifier(**SMALL_PARAMS)),
    "gradient": lambda: fit_model(ensemble.GradientBoostingClassifier(**SMALL_PARAMS)),
    "gradient exponential": lambda: fit_model(
        ensemble.GradientBoostingClassifier(loss="exponential", **SMALL_PARAMS)
    ),
    "histogram": lambda: fit_model(ensemble.HistGradientBoostingClassifier(max_iter=10)),
    "forest": lambda: fit_model(ensemble.RandomForestClassifier(11, random_state=0)),
    "bagging": lambda: fit_model(ensemble.BaggingClassifier(GaussianNB(), **SMALL_PARAMS)),
    "imblearn": lambda: fit_model(imblearn.ensemble.RUSBoostClassifier(**SMALL_PARAMS)),
    "xgboost": lambda: fit_model(make_xgboost()),
    "xgboost logitraw": lambda: fit_model(make_xgboost(objective="binary:logitraw")),
    "xgboost dart": lambda: fit_model(make_xgboost(rate_drop=0.3)),
    "xgboost stopped": fit_xgboost_with_early_stopping,
    "xgboost best iteration": fit_xgboost_with_best_iteration,
    "lightgbm": lambda: fit_model(make_lightgbm(sigmoid=2)),
    "lightgbm cross entropy": lambda: fit_model(make_lightgbm(objective="cross_entropy")),
    "lightgbm forest": lambda: fit_model(
        make_lightgbm(boosting_type="rf", subsample=0.6, subsample_freq=1)
    ),
    "lightgbm linear": lambda: fit_model(make_lightgbm(linear_tree=True)),
    "lightgbm stopped": fit_lightgbm_with_early_stopping,
    "catboost": lambda: fit_model(make_catboost()),
    "catboost multiclass": lambda: fit_model(make_catboost(loss_function="MultiClass")),
    "catboost threshold": fit_catboost_with_threshold,
}
SCORE_MODELS = {
    "builtin arc-gv": lambda: fit_model(mb.AdaBoostClassifier(n_estimators=10, algorithm="arc-gv")),
    "xgboost hinge": lambda: fit_model(make_xgboost(objective="binary:hinge")),
    "xgboost custom": lambda: fit_model(make_xgboost(objective=compute_logistic_gradients)),
    "lightgbm lambda": lambda: fit_model(make_lightgbm(objective="cross_entropy_lambda")),
    "catboost focal": lambda: fit_model(make_catboost(loss_function=FOCAL_LOSS)),
    "catboost focal threshold": lambda: fit_catboost_with_threshold(loss_function=FOCAL_LOSS),
}
SKIP_MARKS = {"catboost": requires_catboost, "imblearn": requires_imblearn}


def list_params(names):
    return [pytest.param(name, marks=SKIP_MARKS.get(name.split()[0], ())) for name in names]


@cache
def get_model(name):
    return (PROBABILITY_MODELS | SCORE_MODELS)[name]()


def wrap_model(name, wrapper, method, threshold, pos_label):
    """Return the fitted model inside a wrapper. `threshold` is a probability."""
    model = get_model(name)
    if not hasattr(model, method) or (name in SCORE_MODELS and wrapper != "pipeline"):
        method = "decision_function" if name in SCORE_MODELS else "predict_proba"
    if wrapper == "none" or not hasattr(model, method):
        return model
    frozen_model = FrozenEstimator(model)
    if wrapper == "pipeline":
        return fit_model(make_pipeline(StandardScaler(with_std=False), frozen_model))
    if wrapper == "tuned":
        options = {"cv": "prefit", "refit": False, "response_method": method, "thresholds": 12}
        return fit_model(TunedThresholdClassifierCV(model, **options))
    if method == "decision_function":
        threshold = 2 * threshold - 1
    options = {"threshold": "auto" if wrapper == "auto" else threshold, "pos_label": pos_label}
    return fit_model(FixedThresholdClassifier(frozen_model, response_method=method, **options))


@pytest.mark.parametrize("name", list_params(PROBABILITY_MODELS | SCORE_MODELS))
@settings(max_examples=12)
@given(
    wrapper=st.sampled_from(["none", "fixed", "pipeline", "auto", "tuned"]),
    method=st.sampled_from(["predict_proba", "decision_function"]),
    threshold=st.sampled_from([0.3, 0.45, 0.6, 3 / 11]),  # The forest has ties at 3 / 11.
    pos_label=st.sampled_from([None, 0, 1]),
)
def test_decision_equals_predict(name, wrapper, method, threshold, pos_label):
    model = wrap_model(name, wrapper, method, threshold, pos_label)
    expected = np.ravel(model.predict(X))
    margins = mb.margins(model, X, Y)
    np.testing.assert_array_equal(margins.predictions.predicted, expected)
    np.testing.assert_array_equal(margins.is_error, expected != Y)
    trace = mb.trace(model, X, Y, quantiles=[], scale="raw")
    assert trace.error[margins.round - 1] == pytest.approx(np.mean(expected != Y))


@pytest.mark.parametrize("pos_label", [0, 1])
@pytest.mark.parametrize("direction", [0, 1])
def test_threshold_adjacent_to_vote_fraction_equals_predict(direction, pos_label):
    threshold = np.nextafter(5 / len(get_model("forest").estimators_), direction)
    model = wrap_model("forest", "fixed", "predict_proba", threshold, pos_label)
    np.testing.assert_array_equal(mb.margins(model, X, Y).predictions.predicted, model.predict(X))


@pytest.mark.parametrize("name", list_params(PROBABILITY_MODELS))
def test_cutoff_is_on_scale_of_reported_probability(name, tmp_path):
    model = get_model(name)
    np.testing.assert_allclose(
        mb.margins(model, X).probability, model.predict_proba(X)[:, 1], atol=1e-6
    )
    cutoff = 0.4321
    trace = mb.trace(model, X, Y, cutoff=cutoff)
    for at_round in (1, min(3, trace.n_rounds), trace.n_rounds):
        margins = mb.margins(model, X, Y, cutoff=cutoff, at_round=at_round)
        np.testing.assert_array_equal(margins.predictions.predicted, margins.probability > cutoff)
        assert trace.error[at_round - 1] == pytest.approx(
            np.mean(margins.predictions.predicted != Y)
        )
        assert trace.log_loss[at_round - 1] == pytest.approx(margins.log_loss)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps(model))
    pd.DataFrame(X).add_prefix("x").to_csv(tmp_path / "rows.csv", index=False)
    paths = [str(tmp_path / file) for file in ("model.pkl", "rows.csv")]
    output = CliRunner().invoke(app, ["predict", *paths, "--allow-pickle", "--cutoff", str(cutoff)])
    rows = list(csv.DictReader(io.StringIO(output.stdout)))
    proba = np.array([float(row["probability_1"]) for row in rows])
    np.testing.assert_allclose(proba, model.predict_proba(X)[:, 1], atol=1e-6)
    np.testing.assert_array_equal([int(row["prediction"]) for row in rows], proba > cutoff)


@pytest.mark.parametrize(
    "name", list_params(name for name in PROBABILITY_MODELS | SCORE_MODELS if "boost " in name)
)
def test_saved_file_predictions_equal_model_predictions(name, tmp_path):
    model = get_model(name)
    model.save_model(
        str(path := tmp_path / "model.json"), **({"format": "json"} if "cat" in name else {})
    )
    np.testing.assert_array_equal(
        mb.margins(path, X, Y).predictions.predicted, np.ravel(model.predict(X))
    )


@pytest.mark.parametrize(
    "model",
    [
        TunedThresholdClassifierCV(make_lightgbm(), cv=0.3, refit=False, random_state=0),
        GridSearchCV(FixedThresholdClassifier(make_xgboost()), {"threshold": [0.2, 0.7]}, cv=2),
    ],
)
def test_threshold_wrapper_with_unfitted_estimator(model):
    np.testing.assert_array_equal(
        mb.margins(fit_model(model), X, Y).predictions.predicted, model.predict(X)
    )


@pytest.mark.parametrize("threshold", [0.001, 0.3, 0.7])
def test_threshold_around_sklearn_adaboost_is_the_cutoff(threshold):
    model = fit_model(
        FixedThresholdClassifier(ensemble.AdaBoostClassifier(**SMALL_PARAMS), threshold=threshold)
    )
    margins = mb.margins(model, X, Y)
    assert margins.cutoff == threshold
    costs = np.where(Y, 2 * (1 - threshold), 2 * threshold)
    assert margins.cost == pytest.approx(np.mean(costs * (model.predict(X) != Y)))


def test_threshold_on_unknown_probability_scale_is_rejected():
    model = fit_model(
        FixedThresholdClassifier(make_xgboost(objective="binary:hinge"), threshold=0.3)
    )
    with pytest.raises(mb.InputError, match=r"Pass model\.estimator_"):
        mb.import_model(model)


def test_lightgbm_forest_stages_are_means():
    model = get_model("lightgbm forest")
    stages = [model.predict_proba(X, num_iteration=n_rounds)[:, 1] for n_rounds in range(1, 13)]
    np.testing.assert_allclose(mb.margins(model, X, Y, at_round=2).probability, stages[1])
    np.testing.assert_allclose(
        mb.trace(model, X, Y).log_loss, [log_loss(Y, proba) for proba in stages]
    )


def test_histogram_class_weight_is_keyed_by_encoded_labels():
    model = ensemble.HistGradientBoostingClassifier(max_iter=2, class_weight={0: 1, 1: 10})
    assert mb.import_model(model.fit(X, Y + 1)).info.class_weights == (1, 10)


@pytest.mark.parametrize("n_unused", [0, 1])
def test_lightgbm_one_based_category_codes_require_mapping(n_unused, tmp_path):
    rng = np.random.default_rng(0)
    indices = rng.integers(3, size=1500)
    y = (rng.random(1500) < np.where(indices == 1, 0.85, 0.25)).astype(int)
    codes = indices[:, None] + 1.0
    rows = lgb.Dataset(codes, y, feature_name=["grade"], categorical_feature=["grade"])
    booster = lgb.train({"objective": "binary", "verbose": -1}, rows, 10)
    booster.save_model(path := tmp_path / "model.txt")
    categories = ["low", "mid", "high", "other"][: 3 + n_unused]
    frame = pd.DataFrame({"grade": pd.Categorical.from_codes(indices, categories)})
    with pytest.raises(mb.InputError, match=r"codes 1, 2, 3.*categories=\{'grade': \{'low': 1"):
        mb.load(path, categories={"grade": categories})
    with pytest.raises(mb.InputError, match="categories="):
        mb.margins(path, frame, y)
    model = mb.load(path, categories={"grade": {"low": 1, "mid": 2, "high": 3}})
    np.testing.assert_allclose(mb.margins(model, frame, y).probability, booster.predict(codes))


@pytest.mark.parametrize("codes", [{}, {"a": 1, "b": 1}, {"a": -1}, {"a": 0.5}, {"a": 2**40}])
def test_invalid_category_codes_are_rejected(codes):
    with pytest.raises(mb.InputError, match="must be different integers"):
        mb.import_model(get_model("lightgbm").booster_, categories={0: codes})


@pytest.fixture(scope="module")
def imbalanced_adaboost():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 4))
    labels = (rows.sum(axis=1) + rng.normal(size=3000) > 1.8).astype(int)
    model = ensemble.AdaBoostClassifier(n_estimators=30).fit(rows[:2000], labels[:2000])
    return model, rows[2000:], labels[2000:]


def test_base_rate_is_mapped_to_normalized_probabilities(imbalanced_adaboost):
    model, rows, labels = imbalanced_adaboost
    trace = mb.trace(model, rows, labels, cutoff="base-rate")
    is_positive = model.predict_proba(rows)[:, 1] > trace.cutoff
    assert trace.error[-1] == pytest.approx(np.mean(is_positive != labels))
    assert labels.mean() < is_positive.mean() < 0.5
    costs = np.where(labels, 1 - labels.mean(), labels.mean()) * 2
    assert trace.cost[-1] == pytest.approx(np.mean(costs * (is_positive != labels)))


def test_shrinking_probabilities_are_not_reported_as_overfitting(imbalanced_adaboost):
    model, rows, labels = imbalanced_adaboost
    review = mb.review(model, test=(rows, labels), cutoff=0.3)
    assert review.checks["overfit"].reason == "loss_still_falling"
    assert "overfitting" not in [cause.code for cause in review.causes]


def test_unpickling_trace_restores_missing_shifts(imbalanced_adaboost):
    _, rows, labels = imbalanced_adaboost
    trace = mb.trace(mb.AdaBoostClassifier().fit(rows, labels), rows, labels, cutoff=0.3)
    shifts = trace.series.shifts
    vars(trace)["series"] = type(trace.series)(*trace.series[:-1])
    # Only a pickle that names the former module lacks shifts. Protocol 2 stores names as text.
    content = pickle.dumps(trace, protocol=2)
    content = content.replace(b".trace\nTrace\n", b".results.trace\nTrace\n")
    np.testing.assert_allclose(pickle.loads(content).series.shifts, shifts)
