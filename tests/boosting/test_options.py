"""Each option has its documented effect, for the built-in trees and for scikit-learn learners."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import ExtraTreeClassifier

import marginboost as mb
from marginboost import AdaBoostClassifier

X, y = load_breast_cancer(return_X_y=True)
WEIGHTS = np.random.default_rng(0).random(len(y))


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("factor", [1, 5])
def test_sklearn_learner_starts_from_sample_and_class_weights(weights, factor):
    model = AdaBoostClassifier(GaussianNB(), n_estimators=1, class_weight={0: factor}).fit(
        X, y, weights
    )
    initial_weights = np.where(y == 0, factor, 1) * (1 if weights is None else weights)
    reference = GaussianNB().fit(X, y, initial_weights)
    np.testing.assert_allclose(model.estimators_[0].class_prior_, reference.class_prior_)
    assert model.estimator_errors_ == pytest.approx([1 - reference.score(X, y, initial_weights)])


def test_sklearn_learner_gets_new_seed_each_round():
    model = AdaBoostClassifier(
        ExtraTreeClassifier(max_depth=2), n_estimators=5, random_state=0
    ).fit(X, y)
    assert len({learner.random_state for learner in model.estimators_}) == 5


def test_features_are_resampled_each_round():
    model = AdaBoostClassifier(n_estimators=20, max_features=1, random_state=0).fit(X, y)
    assert np.count_nonzero(model.feature_importances_) > 8


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("max_features", "sqrt", 5),
        ("max_features", "log2", 4),
        ("max_features", 0.25, 7),
        ("min_samples_leaf", 0.01, 6),
    ],
)
def test_fraction_and_string_limits_resolve_as_in_sklearn(name, value, expected):
    model, reference = (
        AdaBoostClassifier(n_estimators=10, max_depth=4, random_state=0, **{name: limit}).fit(X, y)
        for limit in (value, expected)
    )
    np.testing.assert_array_equal(model.alphas_, reference.alphas_)


def test_prior_only_model_uses_class_weight():
    with pytest.warns(UserWarning, match="class priors"):
        model = AdaBoostClassifier(class_weight="balanced").fit(np.zeros((4, 1)), [0, 0, 0, 1])
    np.testing.assert_allclose(model.predict_proba([[0]]), [[0.5, 0.5]])


@pytest.mark.parametrize("majority_class", [0, 1])
def test_unseen_missing_value_goes_to_child_with_larger_weight(majority_class):
    weights = np.where(np.arange(2) == majority_class, 3, 1)
    model = AdaBoostClassifier().fit([[0], [1]], [0, 1], weights)
    assert model.predict([[np.nan]]) == [majority_class]


def test_warm_start_keeps_importances_of_earlier_rounds():
    reference = AdaBoostClassifier(n_estimators=20, max_bins=None).fit(X, y)
    model = AdaBoostClassifier(n_estimators=10, max_bins=None, warm_start=True).fit(X, y)
    model.set_params(n_estimators=20).fit(X, y)
    np.testing.assert_allclose(model.feature_importances_, reference.feature_importances_)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (y + 1, {}, "same classes"),
        (y, {"algorithm": "real"}, "cannot continue"),
        (y, {"estimator": GaussianNB()}, "cannot continue"),
    ],
)
def test_warm_start_rejects_different_classes_or_algorithm(labels, options, message):
    model = AdaBoostClassifier(n_estimators=2, warm_start=True).fit(X, y)
    with pytest.raises(mb.InputError, match=message):
        model.set_params(n_estimators=4, **options).fit(X, labels)
