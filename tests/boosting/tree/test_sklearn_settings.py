"""The settings of a `DecisionTreeClassifier` that the built-in trees follow, against that tree."""

import numpy as np
import pytest
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb

SETTINGS = [
    {"criterion": "entropy"},
    {"criterion": "log_loss", "max_leaf_nodes": 5},
    {"min_samples_split": 150},
    {"min_samples_split": 0.3},
    {"min_samples_split": 601},
    {"class_weight": "balanced"},
    {"class_weight": {0: 1, 1: 2.5}, "min_weight_fraction_leaf": 0.1},
    {"criterion": "entropy", "min_samples_split": 100, "class_weight": "balanced"},
]


class UnreplacedTree(DecisionTreeClassifier):
    """A subclass, which is always fitted by scikit-learn."""


def make_data(n_classes):
    """Return rows with few enough values for exact bins, and weights that rule out ties."""
    rng = np.random.default_rng(n_classes)
    X = rng.integers(40, size=(600, 5)).astype(float)
    signal = X @ [1, -1, 0.5, 0.2, 0] + 15 * rng.normal(size=600)
    y = np.digitize(signal, np.quantile(signal, [0.7, 0.88][: n_classes - 1]))
    return X, y, rng.uniform(0.5, 2, size=600)


def make_model(tree_class, settings, **options):
    tree = tree_class(max_depth=3, **{"min_samples_leaf": 20} | settings)
    return mb.AdaBoostClassifier(tree, **{"n_estimators": 6, "calibration": None} | options)


@pytest.mark.filterwarnings("ignore:The model never predicts")
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("n_classes", "algorithm"), [(2, "discrete"), (3, "discrete"), (2, "real")]
)
def test_builtin_trees_give_the_scores_of_the_sklearn_tree(settings, n_classes, algorithm):
    X, y, weights = make_data(n_classes)
    if settings.get("min_samples_split", 0) > len(y):
        y = np.where(np.arange(len(y)) % 3, 0, y)  # An unsplit root has an edge in round 1 only.
        algorithm = "discrete"
    ours = make_model(DecisionTreeClassifier, settings, algorithm=algorithm).fit(X, y, weights)
    expected = make_model(UnreplacedTree, settings, algorithm=algorithm).fit(X, y, weights)
    assert ours.to_ensemble().forest is not None
    assert ours.to_ensemble().info.class_weights == expected.to_ensemble().info.class_weights
    np.testing.assert_allclose(ours.estimator_errors_, expected.estimator_errors_, rtol=1e-9)
    np.testing.assert_allclose(ours.decision_function(X), expected.decision_function(X), atol=1e-9)


def test_entropy_is_also_a_criterion_of_the_classifier():
    X, y, weights = make_data(3)
    options = {"n_estimators": 6, "calibration": None, "max_depth": 3, "min_samples_leaf": 20}
    model = mb.AdaBoostClassifier(criterion="entropy", **options).fit(X, y, weights)
    expected = make_model(UnreplacedTree, {"criterion": "entropy"}).fit(X, y, weights)
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-9)
    assert model.estimator_.criterion == "entropy"


def test_saved_model_continues_with_its_tree_settings(tmp_path):
    X, y, weights = make_data(2)
    settings = {"criterion": "entropy", "min_samples_split": 100, "class_weight": {0: 1, 1: 3}}
    make_model(DecisionTreeClassifier, settings).fit(X, y, weights).save(tmp_path / "model.mboost")
    model = mb.AdaBoostClassifier.load(tmp_path / "model.mboost")
    model.set_params(warm_start=True, n_estimators=9).fit(X, y, weights)
    expected = make_model(DecisionTreeClassifier, settings, n_estimators=9).fit(X, y, weights)
    np.testing.assert_allclose(model.decision_function(X), expected.decision_function(X), atol=1e-9)


def test_warm_start_keeps_a_tree_that_sklearn_fitted():
    X, y, weights = make_data(2)
    model = make_model(DecisionTreeClassifier, {"ccp_alpha": 1e-12}).fit(X, y, weights)
    model.set_params(warm_start=True, n_estimators=9, estimator__ccp_alpha=0.0).fit(X, y, weights)
    assert [type(tree) for tree in model.estimators_] == [DecisionTreeClassifier] * 9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"class_weight": {"yes": 2}}, "positions in classes_"),
        ({"min_samples_split": 1}, "min_samples_split"),
        ({"criterion": "variance"}, "criterion"),
    ],
)
def test_invalid_tree_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        make_model(DecisionTreeClassifier, settings).fit(*make_data(2))
