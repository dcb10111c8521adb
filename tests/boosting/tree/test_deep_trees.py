"""Deep trees on duplicate rows with conflicting labels, label noise and tied features."""

import dask.array as da
import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits, load_iris, make_classification
from sklearn.ensemble import AdaBoostClassifier as SklearnAdaBoost
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb

pytestmark = pytest.mark.filterwarnings("ignore:The model never predicts")

DIGITS = load_digits(return_X_y=True)
BINARY = make_classification(2000, 20, n_informative=12, flip_y=0, random_state=0)


def fit_model(X, y, sample_weight=None, **params):
    defaults = {"max_depth": None, "n_estimators": 100, "calibration": None}
    return mb.AdaBoostClassifier(**defaults | params).fit(X, y, sample_weight)


def add_conflicts(X, y, n_conflicts=1):
    """Append duplicates of the first `n_conflicts` rows with a different label."""
    return np.vstack([X, X[:n_conflicts]]), np.append(y, (y[:n_conflicts] + 1) % (y.max() + 1))


def test_digits_with_one_conflicting_row():
    X, y = DIGITS
    assert 1 - fit_model(*add_conflicts(X[::2], y[::2])).score(X[1::2], y[1::2]) < 0.04


@pytest.mark.parametrize("data", [BINARY, DIGITS], ids=["binary", "digits"])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"max_depth": 8},
        {"min_samples_leaf": 2},
        {"algorithm": "real"},
        {"subsample": 0.7, "random_state": 0},
    ],
    ids=str,
)
def test_few_conflicts_do_not_reduce_accuracy(data, params):
    X, y = data
    clean_model = fit_model(X[::2], y[::2], **params)
    noisy_model = fit_model(*add_conflicts(X[::2], y[::2], 3), **params)
    assert noisy_model.score(X[1::2], y[1::2]) > clean_model.score(X[1::2], y[1::2]) - 0.02
    assert clean_model.conflict_fraction_ == 0
    assert 0 < noisy_model.conflict_fraction_ <= 6 / (len(y[::2]) + 3) + 1e-12


def test_conflict_removal_is_independent_of_row_order_and_input_format(tmp_path):
    X, y = add_conflicts(BINARY[0][:400], BINARY[1][:400], 2)
    weights = np.random.default_rng(0).integers(1, 4, len(y))
    rows = np.random.default_rng(0).permutation(np.arange(len(y)).repeat(weights))
    expected = fit_model(X, y, weights, n_estimators=12, n_jobs=1)
    expected.save(tmp_path / "model.mboost")
    assert expected.conflict_fraction_ > 0
    for model in (
        fit_model(X[rows], y[rows], n_estimators=12, n_jobs=5),
        fit_model(sparse.csr_array(X), y, weights, n_estimators=12),
        fit_model(*(da.from_array(part, 150) for part in (X[rows], y[rows])), n_estimators=12),
        mb.load(tmp_path / "model.mboost"),
    ):
        np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X))
        assert model.conflict_fraction_ == pytest.approx(expected.conflict_fraction_)


def test_tail_bound_counts_removed_rows():
    X, y = add_conflicts(BINARY[0][:600], BINARY[1][:600], 3)
    model = fit_model(X, y, max_depth=5)
    assert model.conflict_fraction_ > 0
    assert (mb.trace(model, X, y).tail(0.1) <= mb.tail_bound(model, 0.1)).all()


def test_frequent_conflicts_remain_and_give_class_probabilities():
    rng = np.random.default_rng(0)
    group_ids = rng.integers(200, size=20_000)
    y = rng.random(20_000) < np.where(group_ids < 2, 0.4, 0)
    model = fit_model(group_ids[:, None], y)
    assert model.conflict_fraction_ == 0
    np.testing.assert_allclose(model.predict_proba([[0], [1]])[:, 1], 0.4, atol=0.1)


@pytest.mark.parametrize(
    "params", [{"n_estimators": 200}, {"n_estimators": 40, "multiclass": "ovr"}]
)
def test_long_fit_with_one_conflicting_row(params):
    X, y = add_conflicts(DIGITS[0][:100], DIGITS[1][:100])
    assert fit_model(X, y, **params).score(X, y) > 0.97


def test_default_trees_on_19_classes_with_many_conflicts():
    rng = np.random.default_rng(0)
    y = np.arange(380) % 19
    X = (y[:, None] >> np.arange(5) & 1) ^ (rng.random((380, 5)) < 0.02)
    model = mb.AdaBoostClassifier(n_estimators=700).fit(X, y)
    assert np.isfinite(model.trees_to_frame()["gain"].dropna()).all()
    assert model.score(X, y) > 0.8


def test_label_noise_is_no_worse_than_in_sklearn():
    X, y = DIGITS
    rng = np.random.default_rng(0)
    y_noisy = (y + (rng.random(len(y)) < 0.05) * rng.integers(1, 10, len(y))) % 10
    tree = DecisionTreeClassifier(min_samples_leaf=2)
    reference = SklearnAdaBoost(tree, random_state=0).fit(X[::2], y_noisy[::2])
    model = fit_model(X[::2], y_noisy[::2], min_samples_leaf=2, n_estimators=50)
    assert model.score(X[1::2], y[1::2]) > reference.score(X[1::2], y[1::2]) - 0.01


def test_no_leaf_has_negligible_weight():
    assert (
        fit_model(*DIGITS, max_depth=12, n_estimators=30).trees_to_frame()["cover"].min() > 0.99e-7
    )


def test_tied_features_get_equal_importance_in_deep_trees():
    X, y = BINARY
    importances = fit_model(np.tile(X[:, :4], 3), y, max_depth=5).feature_importances_
    np.testing.assert_allclose(importances.reshape(3, 4).sum(axis=1), 1 / 3, atol=0.06)


def test_grid_search_with_one_row_class():
    X, y = load_iris(return_X_y=True)
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(mb.AdaBoostClassifier(max_depth=1), {"n_estimators": [1, 50]}, cv=folds)
    search.fit(np.vstack([X, X[:1] + 0.05]), np.append(y, 3))
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert search.best_params_ == {"n_estimators": 50}
