"""The `cover` and `gain` of each node of a fitted tree."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import AdaBoostClassifier
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb

pytestmark = pytest.mark.filterwarnings("ignore:The model never predicts")

FIXTURES = Path(__file__).parents[1] / "fixtures"
RNG = np.random.default_rng(0)
X = RNG.integers(0, 40, (400, 3)).astype(float)
Y = np.digitize(X.sum(axis=1) + RNG.normal(0, 10, 400), [50, 70])


def fit_model(**options):
    return mb.AdaBoostClassifier(**{"n_estimators": 4, "max_depth": 2} | options).fit(X, Y)


def test_covers_and_gains_match_sklearn():
    forest = fit_model().to_ensemble().trees
    reference = AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=2), n_estimators=4, random_state=0
    )
    for index, learner in enumerate(reference.fit(X, Y).estimators_):
        actual = forest.slice_trees(index, index + 1)
        tree = learner.tree_
        impurity = tree.impurity * tree.weighted_n_node_samples
        gain = impurity - impurity[tree.children_left] - impurity[tree.children_right]
        gain[tree.children_left == -1] = 0
        np.testing.assert_allclose(np.sort(actual.cover), np.sort(tree.weighted_n_node_samples))
        np.testing.assert_allclose(np.sort(actual.gain), np.sort(gain))


def test_save_pickle_and_warm_start_preserve_covers_and_gains(tmp_path):
    model = fit_model()
    model.save(tmp_path / "model.mboost")
    resumed = fit_model(n_estimators=2).set_params(warm_start=True, n_estimators=4).fit(X, Y)
    for actual in (mb.load(tmp_path / "model.mboost"), pickle.loads(pickle.dumps(model)), resumed):
        for name in ("cover", "gain"):
            expected = getattr(model.to_ensemble().trees, name)
            np.testing.assert_allclose(getattr(actual.to_ensemble().trees, name), expected)


def test_model_without_covers_loads_saves_and_concatenates(tmp_path):
    mb.load(FIXTURES / "version-1.mboost").save(tmp_path / "again.mboost")
    legacy_forest = mb.load(tmp_path / "again.mboost").to_ensemble().trees
    for forest in (legacy_forest, legacy_forest.append_trees(fit_model().to_ensemble().trees)):
        assert forest.cover is None
        assert forest.gain is None


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cover", [1.0], "differ in length"),
        ("cover", [1, -1, 2], "negative"),
        ("gain", [np.nan, 0, 0], "not finite"),
    ],
)
def test_invalid_covers_and_gains_are_rejected(name, values, message):
    stump = fit_model(n_estimators=1, max_depth=1).to_ensemble().trees
    with pytest.raises(mb.InputError, match=message):
        replace(stump, **{name: values})
