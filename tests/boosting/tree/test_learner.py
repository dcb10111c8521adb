"""The trees and the boosting arithmetic, against brute force and against scikit-learn."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import make_classification, make_hastie_10_2
from sklearn.ensemble import AdaBoostClassifier as SklearnAdaBoost
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb

import naive

pytestmark = pytest.mark.filterwarnings("ignore:The model never predicts", "ignore:No learner")
seeds = st.integers(0, 2**32 - 1)


def fit_model(X, y, sample_weight=None, **options):
    return mb.AdaBoostClassifier(**options).fit(X, y, sample_weight)


def assert_same_model(actual_model, expected_model, exact=True):
    actual, expected = actual_model.to_ensemble(), expected_model.to_ensemble()
    for name, array in actual.trees.to_arrays().items():
        if name in ("cover", "gain") and not exact:  # These depend on weight rounding.
            np.testing.assert_allclose(
                array, expected.trees.to_arrays()[name], atol=1e-8, err_msg=name
            )
        else:
            np.testing.assert_array_equal(array, expected.trees.to_arrays()[name], err_msg=name)
    np.testing.assert_allclose(
        actual.leaves.value, expected.leaves.value, rtol=0 if exact else 1e-8
    )


def iter_round_weights(model, X, codes, initial_weights):
    """Yield the standard AdaBoost weights before each round, from the model's staged scores."""
    ensemble = model.to_ensemble()
    prior = np.tile(ensemble.leaves.intercept, (len(codes), 1))
    for scores in [prior, *ensemble.staged_scores(X)][:-1]:
        scores = np.hstack([-scores, scores]) / 2 if scores.shape[1] == 1 else scores
        log_weights = -2 * scores[np.arange(len(codes)), codes]
        weights = initial_weights * np.exp(log_weights - log_weights.max())
        yield weights / weights.sum()


@given(
    seeds, st.sampled_from([2, 4]), st.sampled_from([1, 3]), st.sampled_from(["discrete", "real"])
)
def test_splits_and_errors_match_brute_force(seed, n_classes, min_rows, algorithm):
    rng = np.random.default_rng(seed)
    X = rng.integers(12, size=(90, 3)).astype(float)
    X[rng.random(X.shape) < 0.15] = np.nan
    codes, initial_weights = np.arange(90) % n_classes, rng.random(90) + 0.1
    options = {"min_samples_leaf": min_rows, "algorithm": algorithm, "learning_rate": 0.7}
    model = fit_model(X, codes, initial_weights, n_estimators=3, max_depth=3, **options)
    forest = model.to_ensemble().trees
    for tree, weights in enumerate(iter_round_weights(model, X, codes, initial_weights)):
        root, error, row_masks = forest.tree_start[tree], 0.0, {0: np.ones(90, bool)}
        for node in range(root, forest.tree_start[tree + 1]):
            rows = row_masks[node - root]
            assert rows.sum() >= min_rows
            if forest.feature[node] < 0:
                error += weights[rows].sum() - np.bincount(codes[rows], weights[rows]).max()
                continue
            column = X[:, forest.feature[node]]
            left = np.where(
                np.isnan(column), forest.missing_left[node], column <= forest.threshold[node]
            )
            gain = naive.compute_gini_gain(weights[rows], codes[rows], left[rows])
            best_gain = naive.find_best_gain(X[rows], codes[rows], weights[rows], min_rows)
            assert gain == pytest.approx(best_gain, rel=1e-7, abs=1e-14)
            row_masks[forest.left[node]], row_masks[forest.left[node] + 1] = (
                rows & left,
                rows & ~left,
            )
        assert model.estimator_errors_[tree] == pytest.approx(error)


@given(seeds)
def test_binary_categorical_split_is_optimal_subset(seed):
    rng = np.random.default_rng(seed)
    categories, codes, weights = rng.integers(6, size=60), np.arange(60) % 2, rng.random(60)
    column = np.where(categories == 5, np.nan, categories)[:, None]
    model = fit_model(
        column, codes, weights, n_estimators=1, categorical_features=[0], algorithm="real"
    )
    scores = model.decision_function(column)
    weights = next(iter_round_weights(model, column, codes, weights))
    subsets = (
        np.isin(categories, subset)
        for n in (1, 2, 3)
        for subset in itertools.combinations(range(6), n)
    )
    best_gain = max(
        naive.compute_gini_gain(weights, codes, mask) for mask in subsets if 0 < mask.sum() < 60
    )
    assert naive.compute_gini_gain(weights, codes, scores == scores[0]) == pytest.approx(best_gain)


@pytest.mark.parametrize(
    "tree_params",
    [
        {"max_depth": 1},
        {"max_depth": 3},
        {"max_depth": 4, "min_samples_leaf": 20},
        {"max_leaf_nodes": 6},
        {"max_depth": 4, "min_weight_fraction_leaf": 0.05},
    ],
)
def test_exact_search_matches_sklearn_splits_errors_and_weights(tree_params):
    X, y = make_hastie_10_2(n_samples=3000, random_state=0)
    X = X.astype(np.float32)
    reference = SklearnAdaBoost(
        DecisionTreeClassifier(**tree_params), n_estimators=20, random_state=0
    ).fit(X, y)
    model = fit_model(X, y, n_estimators=20, max_bins=None, **tree_params)
    np.testing.assert_allclose(model.estimator_errors_, reference.estimator_errors_, rtol=1e-12)
    np.testing.assert_allclose(model.alphas_, reference.estimator_weights_ / 2, rtol=1e-10)
    np.testing.assert_allclose(model.estimator_weights_, reference.estimator_weights_, rtol=1e-10)
    np.testing.assert_allclose(
        model.feature_importances_, reference.feature_importances_, atol=2e-3
    )
    np.testing.assert_array_equal(model.predict(X), reference.predict(X))
    actual, expected = model.estimators_[5].trees, reference.estimators_[5].tree_
    assert sorted(actual.threshold[actual.feature >= 0]) == sorted(
        expected.threshold[expected.feature >= 0]
    )


def test_samme_matches_sklearn():
    X, y = make_classification(2000, 8, n_informative=6, n_classes=4, random_state=0)
    X, tree = X.astype(np.float32), DecisionTreeClassifier(max_depth=2)
    reference = SklearnAdaBoost(tree, n_estimators=20, learning_rate=0.5).fit(X, y)
    model = fit_model(X, y, estimator=tree, n_estimators=20, learning_rate=0.5, max_bins=None)
    np.testing.assert_allclose(model.alphas_, reference.estimator_weights_ / 2, rtol=1e-10)
    np.testing.assert_array_equal(model.predict(X), reference.predict(X))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((80_000, 12), {"max_depth": 1}),
        ((80_000, 12), {"max_depth": 12, "min_samples_leaf": 2}),
        ((80_000, 12), {"max_depth": 4, "algorithm": "real", "max_features": 4}),
        ((80_000, 12), {"max_depth": 3, "max_bins": None}),
        ((5000, 200), {"max_leaf_nodes": 9}),
    ],
)
def test_model_does_not_depend_on_n_jobs(shape, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = np.digitize(X[:, :5].sum(axis=1) + rng.normal(size=len(X)), [-1, 1])
    X[rng.random(shape) < 0.05] = np.nan
    serial_model, parallel_model = (
        fit_model(X, y, n_estimators=4, n_jobs=n, random_state=0, **options) for n in (1, 3)
    )
    assert_same_model(serial_model, parallel_model)


@given(seeds, st.sampled_from([3, 255]))
def test_sample_weight_equals_repeated_rows(seed, max_bins):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.random((15, 4)), rng.integers(3, size=15), rng.integers(5, size=15)
    options = {"n_estimators": 8, "max_depth": 2, "max_bins": max_bins}
    repeated_model = fit_model(X.repeat(weights, axis=0), y.repeat(weights), **options)
    assert_same_model(fit_model(X, y, weights, **options), repeated_model, exact=False)


@given(seeds, st.sampled_from([2, 3]))
def test_sample_weight_equals_repeated_rows_with_near_zero_row_weights(seed, n_classes):
    rng = np.random.default_rng(seed)
    X, y, weights = rng.random((40, 3)), np.arange(40) % n_classes, rng.integers(1, 5, size=40)
    options = {"n_estimators": 40, "max_depth": 3, "algorithm": "real"}
    repeated_model = fit_model(X.repeat(weights, axis=0), y.repeat(weights), **options)
    scores = fit_model(X, y, weights, **options).decision_function(X)
    np.testing.assert_allclose(scores, repeated_model.decision_function(X), atol=1e-3)


@pytest.mark.parametrize(("n_rows", "max_weight"), [(50_000, 4), (5000, 21)])
def test_sample_weight_equals_repeated_rows_with_subsampled_binning(n_rows, max_weight):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(n_rows, 2)), rng.integers(max_weight, size=n_rows)
    y = X.sum(axis=1) + rng.normal(size=len(X)) > 0
    repeated_model = fit_model(X.repeat(weights, axis=0), y.repeat(weights), n_estimators=10)
    assert_same_model(fit_model(X, y, weights, n_estimators=10), repeated_model, exact=False)


@pytest.mark.parametrize(
    "options", [{}, {"max_depth": 9, "min_samples_leaf": 3}, {"max_leaf_nodes": 7}]
)
@pytest.mark.parametrize("density", [0.1, 0.6])
def test_sparse_equals_dense(options, density):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 30)) * (rng.random((6000, 30)) < density)
    y = (X[:, 0] > 0.3) | (X[:, 1] < -0.001) | (X[:, 2:9].sum(axis=1) > 1.5)
    dense_model, sparse_model = (
        fit_model(matrix, y, n_estimators=12, **options) for matrix in (X, sparse.csc_array(X))
    )
    assert_same_model(dense_model, sparse_model)
    np.testing.assert_array_equal(
        sparse_model.predict_proba(sparse.coo_matrix(X)), dense_model.predict_proba(X)
    )


@pytest.mark.parametrize(
    ("rule", "depth"),
    [
        (lambda X: X[:, 0] > 0.3, 1),
        (lambda X: (X[:, 0] > 0.3) & (X[:, 0] < 0.6), 1),
        (lambda X: (X[:, 0] > 0.3) & (X[:, 1] < 0.77), 1),
        (lambda X: (X[:, 0] > 0.3) ^ (X[:, 1] < 0.77), 2),
    ],
)
def test_bin_refinement_fits_exact_threshold_rules(rule, depth):
    X = np.random.default_rng(0).random((100_000, 3))
    assert fit_model(X, rule(X), max_depth=depth).score(X, rule(X)) == 1


@pytest.mark.parametrize("depth", [1, 9])
def test_streamed_fit_without_transposed_codes_gives_same_model(depth, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.random(9000), "z": rng.random(9000), "kind": rng.choice(list("abc"), 9000)}
    )
    frame["y"] = (frame["x"] > 0.3) & ((frame["kind"] == "b") | (frame["z"] < frame["x"]))
    frame.astype({"y": int}).to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr("marginboost.boosting.binning.encoding._MAX_TRANSPOSED_CELLS", 0)
    streamed_model = fit_model(tmp_path / "rows.parquet", "y", max_depth=depth)
    assert_same_model(streamed_model, fit_model(frame, "y", max_depth=depth))


def test_value_absent_from_binning_sample_is_learned():
    X = np.zeros((300_000, 2))
    X[[7, 11], 1] = 1
    assert fit_model(X, X[:, 1]).score(X, X[:, 1]) == 1


@pytest.mark.parametrize(("depth", "n_rounds"), [(1, 4000), (3, 2500)])
def test_exp_loss_identity_holds_beyond_float64_weight_range(depth, n_rounds):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60 if depth == 1 else 400, 5))
    y = X[:, :3].sum(axis=1) > 0
    model = fit_model(X, y, n_estimators=n_rounds, max_depth=depth)
    errors, trace = model.estimator_errors_, mb.trace(model, X, y, scale="raw", quantiles=[])
    assert len(errors) == n_rounds
    assert trace.max_margin[-1] - trace.min_margin[-1] > 750  # exp(750) overflows float64.
    expected = np.cumsum(np.log(2 * np.sqrt(errors * (1 - errors))))
    np.testing.assert_allclose(trace.log_exp_loss, expected, rtol=1e-9)


def test_error_below_histogram_resolution_is_not_rounded_to_zero():
    X, y = [[0], [1], [1]], [0, 1, 0]
    model = fit_model(X, y, [1, 1, 1e-30], n_estimators=1)
    assert model.estimator_errors_ == pytest.approx([0.5e-30], rel=1e-9, abs=0)


def test_high_cardinality_noise_feature_does_not_reduce_accuracy():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(8000, 4)), columns=list("abcd"))
    y = np.digitize(frame.sum(axis=1) + rng.normal(size=8000), [-1.5, 0, 1.5])
    noisy_frame = frame.assign(code=pd.Categorical(rng.integers(600, size=8000)))
    clean_accuracy, noisy_accuracy = (
        fit_model(X[:4000], y[:4000], n_estimators=100).score(X[4000:], y[4000:])
        for X in (frame, noisy_frame)
    )
    assert noisy_accuracy > clean_accuracy - 0.02


def test_high_cardinality_informative_feature_is_learned_with_many_classes():
    rng = np.random.default_rng(0)
    categories = rng.integers(400, size=12_000)
    frame, y = (
        pd.DataFrame({"code": categories.astype(str), "x": rng.random(12_000)}),
        categories % 12,
    )
    assert fit_model(frame[:9000], y[:9000]).score(frame[9000:], y[9000:]) > 0.99
