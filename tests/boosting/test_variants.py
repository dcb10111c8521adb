"""One-vs-rest, gentle AdaBoost, subsampling and the error split criterion."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog
from sklearn.datasets import load_iris, make_classification
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeRegressor

import marginboost as mb

pytestmark = pytest.mark.filterwarnings("ignore:The model never predicts", "ignore:No learner")
seeds = st.integers(0, 2**32 - 1)
X, y = make_classification(400, 6, n_informative=4, n_classes=4, flip_y=0.1, random_state=0)
WEIGHTS = np.random.default_rng(0).random(400)


def fit_model(X, y, sample_weight=None, **options):
    options = {"n_estimators": 10, "calibration": None, "random_state": 0} | options
    return mb.AdaBoostClassifier(**options).fit(X, y, sample_weight)


@pytest.mark.parametrize("algorithm", ["discrete", "real", "gentle"])
def test_one_vs_rest_matches_binary_model_per_class(algorithm):
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=((y + np.arange(400) % 3) % 5).astype(str))
    options = {"algorithm": algorithm, "max_depth": 3, "max_bins": None, "min_samples_leaf": 3}
    model = fit_model(frame, y, WEIGHTS, multiclass="ovr", class_weight={2: 3}, **options)
    weights = WEIGHTS * np.where(y == 2, 3, 1)
    binary_models = [fit_model(frame, y == label, weights, **options) for label in range(4)]
    scores = np.column_stack([binary.decision_function(frame) for binary in binary_models])
    np.testing.assert_allclose(model.decision_function(frame), scores, atol=1e-9)
    errors = np.mean([binary.estimator_errors_ for binary in binary_models], axis=0)
    np.testing.assert_allclose(model.estimator_errors_, errors)
    np.testing.assert_allclose(
        mb.trace(model, frame, y).error, 1 - np.array(list(model.staged_score(frame, y)))
    )


def test_separable_class_stops_while_other_classes_continue(tmp_path):
    X, y = load_iris(return_X_y=True)
    model = fit_model(X, y, multiclass="ovr", algorithm="real", max_depth=2, n_estimators=20)
    model.save(tmp_path / "model.mboost")
    assert np.diff(model.to_ensemble().leaves.round_start).tolist()[:3] == [3, 2, 2]
    assert mb.load(tmp_path / "model.mboost").score(X, y) == 1
    assert mb.trace(model, X, y).error[-1] == 0


def test_bin_refinement_for_one_class_keeps_other_classes_correct():
    X = np.random.default_rng(0).random((20_000, 2))
    y = np.digitize(X[:, 0], [0.3, 0.77])
    assert fit_model(X, y, multiclass="ovr", max_depth=1, n_estimators=30).score(X, y) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"multiclass": "ovr", "algorithm": "real", "max_features": 3},
        {"algorithm": "gentle", "subsample": 0.6},
    ],
)
def test_warm_start_matches_single_fit(options):
    options = options | {"max_bins": None, "max_depth": 2}
    model = fit_model(X, y, n_estimators=4, warm_start=True, **options)
    scores = model.set_params(n_estimators=10).fit(X, y).decision_function(X)
    np.testing.assert_allclose(scores, fit_model(X, y, **options).decision_function(X), atol=1e-8)


def test_early_stopping_scores_complete_one_vs_rest_rounds():
    options = {"multiclass": "ovr", "algorithm": "real", "n_estimators": 40, "max_depth": 1}
    model = mb.AdaBoostClassifier(n_iter_no_change=7, **options)
    model.fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    errors = 1 - np.array(
        list(fit_model(X[:300], y[:300], **options).staged_score(X[300:], y[300:]))
    )
    assert len(model.validation_errors_) > 7
    np.testing.assert_allclose(model.validation_errors_, errors[: len(model.validation_errors_)])


def test_gentle_adaboost_is_weighted_least_squares():
    X_32 = X.astype(np.float32)
    signs = np.where(y > 0, 1, -1)
    scores = np.full(400, np.log(WEIGHTS[y > 0].sum() / WEIGHTS[y == 0].sum()) / 2)
    for _ in range(10):
        tree = DecisionTreeRegressor(max_depth=2, min_samples_leaf=10)
        scores += 0.5 * tree.fit(X_32, signs, WEIGHTS * np.exp(-signs * scores)).predict(X_32)
    options = {"max_depth": 2, "min_samples_leaf": 10, "max_bins": None, "learning_rate": 0.5}
    model = fit_model(X_32, signs, WEIGHTS, algorithm="gentle", **options)
    np.testing.assert_allclose(model.decision_function(X_32), scores, atol=1e-9)


def test_gentle_steps_decrease_multiclass_loss():
    staged_scores = fit_model(X, y, algorithm="gentle").staged_decision_function(X)
    losses = [np.exp(-2 * scores[np.arange(400), y]).mean() for scores in staged_scores]
    assert (np.diff(losses) < 0).all()


@pytest.mark.parametrize("depth", [1, 4])
def test_subsample_chooses_splits_and_all_rows_determine_alpha(depth):
    model, same_seed_model, other_seed_model = (
        fit_model(X, y > 1, subsample=0.3, max_depth=depth, random_state=seed)
        for seed in (0, 0, 50)
    )
    errors = model.estimator_errors_
    losses = mb.trace(model, X, y > 1).exp_loss
    np.testing.assert_allclose(losses, np.cumprod(2 * np.sqrt(errors * (1 - errors))))
    assert (
        errors.tolist()
        == same_seed_model.estimator_errors_.tolist()
        != other_seed_model.estimator_errors_.tolist()
    )


def test_subsample_uses_requested_fraction_of_rows():
    rng = np.random.default_rng(0)
    X, y_random = rng.random((3000, 2)), rng.integers(2, size=3000)
    model = fit_model(X, y_random, subsample=0.4, max_depth=None, max_bins=None, n_estimators=1)
    assert model.estimator_errors_[0] == pytest.approx(0.6 / 2, abs=0.04)


def test_subsample_without_edge_does_not_stop_fit():
    X, y = [[0], [0], [0], [1], [1]], [0, 0, 1, 1, 1]
    assert fit_model(X, y, subsample=1e-9).score(X, y) == 0.8


@given(seeds, st.sampled_from([{"multiclass": "ovr"}, {"subsample": 0.7}, {"criterion": "error"}]))
def test_sample_weight_equals_repeated_rows(seed, options):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.random((30, 3)), np.arange(30) % 3, rng.integers(1, 5, size=30)
    options = options | {"algorithm": ["discrete", "real", "gentle"][seed % 3], "max_depth": 2}
    scores = fit_model(X.repeat(weights, axis=0), y.repeat(weights), **options).decision_function(X)
    np.testing.assert_allclose(
        fit_model(X, y, weights, **options).decision_function(X), scores, atol=1e-7
    )


@pytest.mark.parametrize("shape", [(60_000, 12), (3500, 200)])
def test_result_is_independent_of_n_jobs_and_sparsity(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) * (rng.random(shape) < 0.2)
    y = np.digitize(X[:, :5].sum(axis=1) + rng.normal(size=len(X)), [-1, 1])
    options = {"multiclass": "ovr", "subsample": 0.5, "criterion": "error", "n_estimators": 3}
    expected, *other_scores = (
        fit_model(matrix, y, n_jobs=n_jobs, **options).decision_function(X)
        for matrix, n_jobs in ((X, 1), (X, 3), (sparse.csr_array(X), 2))
    )
    np.testing.assert_array_equal(other_scores, [expected, expected])


def iter_stump_masks(X):
    """Yield the mask of the rows that go left, for each possible split."""
    for column in X.T:
        for threshold in np.unique(column[~np.isnan(column)]):
            yield column <= threshold
            yield (column <= threshold) | np.isnan(column)


@given(seeds, st.sampled_from([2, 4]))
def test_error_criterion_minimizes_weighted_error(seed, n_classes):
    rng = np.random.default_rng(seed)
    X = np.where(rng.random((50, 3)) < 0.1, np.nan, rng.integers(20, size=(50, 3)))
    y, weights = np.arange(50) % n_classes, rng.random(50)
    max_correct = max(
        sum(np.bincount(y[mask], weights[mask], 1).max() for mask in (left, ~left))
        for left in iter_stump_masks(X)
    )
    model = fit_model(X, y, weights, criterion="error", max_depth=1, n_estimators=1)
    assert model.estimator_errors_[0] == pytest.approx(1 - max_correct / weights.sum(), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"algorithm": "arc-gv"}, 0.015), ({"algorithm": "adaboost-star", "nu": 0.02}, 0.02)],
)
def test_margin_rules_approach_optimal_margin_over_all_stumps(options, tolerance):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 12))
    signs = np.where(X[:, :6].sum(axis=1) + rng.normal(size=80) > 0, 1, -1)
    votes = np.where(np.unique(list(iter_stump_masks(X)), axis=0), signs, -signs)
    # The minimum, over row weightings, of the maximum edge.
    A_ub = np.column_stack([np.vstack([votes, -votes]), -np.ones(2 * len(votes))])
    optimum = linprog([0] * 80 + [1], A_ub, np.zeros(len(A_ub)), [[1] * 80 + [0]], [1]).fun
    model = fit_model(X, signs, n_estimators=3000, **options)
    assert optimum - tolerance <= mb.margins(model, X, signs).normalized.min() <= optimum
    staged_scores = np.array(list(model.staged_decision_function(X))[:50])
    weights = np.exp(-signs * staged_scores)
    max_edges = np.abs(weights @ votes.T).max(axis=1) / weights.sum(axis=1)
    np.testing.assert_allclose(1 - 2 * model.estimator_errors_[1:51], max_edges, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multiclass": "ovo"}, "multiclass must be one of"),
        ({"criterion": "variance"}, "criterion must be one of"),
        ({"subsample": 0}, "subsample must be above 0"),
        ({"subsample": 50}, "subsample must be above 0"),
        ({"multiclass": "ovr", "algorithm": "arc-gv"}, "needs two classes"),
        (
            {"estimator": GaussianNB(), "multiclass": "ovr"},
            "multiclass='ovr' needs the built-in tree",
        ),
        ({"estimator": GaussianNB(), "subsample": 0.5}, "subsample=0.5 needs"),
        ({"estimator": GaussianNB(), "criterion": "error"}, "criterion='error' needs"),
        ({"estimator": GaussianNB(), "algorithm": "gentle"}, "algorithm='gentle' needs"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(mb.InputError, match=message):
        fit_model(X, y, **options)
