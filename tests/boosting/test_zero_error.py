"""A tree with zero training error neither replaces the ensemble nor stops boosting."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb
from marginboost import AdaBoostClassifier


@pytest.mark.parametrize(
    ("load", "depth", "sklearn_error"), [(load_breast_cancer, 5, 0.044), (load_wine, "auto", 0.060)]
)
def test_small_dataset_error_is_lower_than_sklearn(load, depth, sklearn_error):
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=4, random_state=0)
    accuracies = cross_val_score(
        AdaBoostClassifier(max_depth=depth), *load(return_X_y=True), cv=folds
    )
    assert 1 - accuracies.mean() < 0.85 * sklearn_error


def test_boosting_continues_after_zero_error_tree():
    X, y = load_breast_cancer(return_X_y=True)
    model = AdaBoostClassifier(max_depth=None, n_estimators=20).fit(X, y)
    assert (model.estimator_errors_[0], model.n_estimators_) == (0, 20)
    assert model.alphas_[0] == pytest.approx(np.log(2 * len(y) - 1) / 2)
    assert model.score(X, y) == 1


@pytest.mark.filterwarnings("ignore:The model never predicts")
@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 3]), st.sampled_from(["discrete", "real"]))
def test_training_error_is_zero_after_zero_error_tree(seed, n_classes, algorithm):
    rng = np.random.default_rng(seed)
    X, y = rng.random((14, 3)), np.arange(14) % n_classes
    options = {"algorithm": algorithm, "n_estimators": int(rng.integers(2, 12))}
    model = AdaBoostClassifier(max_depth=4, **options).fit(X, y, rng.random(14) ** 6)
    assert model.estimator_errors_.all() or model.score(X, y) == 1


@pytest.mark.parametrize("learner", [None, DecisionTreeClassifier(max_depth=2, ccp_alpha=1e-99)])
def test_zero_error_tree_is_rescaled_minimally(learner):
    X, y = np.array([[2, 2], [2, 1], [0, 0], [4, 0], [3, 4]]), [0, 1, 0, 0, 0]
    # The features tie, and in reverse order the first built-in tree has a nonzero error.
    if learner is None:
        X = X[:, ::-1]
    params = {"max_depth": 2} if learner is None else {"random_state": 0}
    model = AdaBoostClassifier(learner, n_estimators=3, **params).fit(X, y, [1e-3, 1e-5, 1, 1, 1])
    assert model.estimator_errors_[0] > model.estimator_errors_.min() == 0
    assert 0 < mb.margins(model, X, y).normalized.min() < 1e-5
