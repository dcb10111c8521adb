"""The TreeSHAP kernel against the definition of Shapley values."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesClassifier

import marginboost as mb
from marginboost.ensemble.forest import build_forest
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.sources.schema import Feature, Schema

import naive_shapley
from random_models import make_random_ensemble, make_random_rows


def add_random_covers(model, rng):
    """Return `model` with random covers. 40% are 0, so that entire subtrees are empty."""
    n_leaves = model.trees.leaf_start[-1]
    covers = rng.exponential(size=n_leaves) * (rng.random(n_leaves) < 0.6)
    covers[0] += 1
    return replace(model, trees=model.trees.with_leaf_covers(covers))


def assert_matches_definition(model, X, row_indices, at_round=None):
    result = mb.contributions(model, X, scale="raw", at_round=at_round)
    for row in row_indices:
        values, base = naive_shapley.compute_shapley_values(
            model.slice_rounds(0, result.round), X[row]
        )
        np.testing.assert_allclose(result.values[row].reshape(values.shape), values, atol=1e-12)
        np.testing.assert_allclose(result.base[row], base, atol=1e-12)


@given(
    seed=st.integers(0, 2**32 - 1),
    n_classes=st.sampled_from([2, 3]),
    leaves=st.sampled_from(["scalar", "vote", "vector"]),
    max_splits=st.sampled_from([0, 1, 6, 25]),
    n_rows=st.sampled_from([1, 9, 64, 131]),
    at_round=st.sampled_from([1, 2]),
)
def test_values_equal_the_sum_over_all_subsets(
    seed, n_classes, leaves, max_splits, n_rows, at_round
):
    rng = np.random.default_rng(seed)
    model = add_random_covers(make_random_ensemble(rng, 2, n_classes, max_splits, leaves), rng)
    assert_matches_definition(
        model, make_random_rows(rng, n_rows), {0, n_rows // 2, n_rows - 1}, at_round
    )


def make_chain_model(depth, rng):
    """Return one tree that splits on a different feature at each depth."""
    node_ids = np.arange(2 * depth + 1)
    forest, _ = build_forest(
        [len(node_ids)],
        is_leaf=(node_ids % 2 == 1) | (node_ids == 2 * depth),
        left=node_ids + 1,
        right=node_ids + 2,
        feature=node_ids // 2,
        threshold=np.full(len(node_ids), -1.0),
        missing_left=np.zeros(len(node_ids)),
        cover=rng.random(len(node_ids)),
    )
    leaf_values = rng.normal(size=(depth + 1, 1))
    leaves = Leaves([0, 1], forest.leaf_start, leaf_values, np.zeros(depth + 1), [0.0])
    return mb.Ensemble(forest, leaves, (0, 1), Schema((Feature(),) * depth), ModelInfo("chain"))


@pytest.mark.parametrize("depth", [5, 8, 9])
def test_quadrature_is_exact_for_paths_with_many_features(depth):
    rng = np.random.default_rng(depth)
    assert_matches_definition(make_chain_model(depth, rng), rng.normal(size=(2, depth)), range(2))


def test_max_depth_tree_is_additive_and_a_deeper_one_is_rejected():
    rng = np.random.default_rng(0)
    model, X = make_chain_model(1000, rng), np.zeros((1, 1000))
    result = mb.contributions(model, X, scale="raw")
    np.testing.assert_allclose(result.values.sum() + result.base, model.scores(X)[0], atol=1e-8)
    with pytest.raises(mb.InputError, match="depth of 1,000"):
        mb.contributions(make_chain_model(1001, rng), np.zeros((1, 1001)))


@pytest.mark.parametrize("depth", [20, None])
def test_values_of_deep_trees_sum_to_the_score(depth):
    rng = np.random.default_rng(0)
    X, y = rng.exponential(size=(3000, 40)) ** 3, rng.integers(3, size=3000)
    model = ExtraTreesClassifier(3, max_depth=depth, max_features=1, random_state=0).fit(X, y)
    assert min(tree.get_depth() for tree in model.estimators_) >= (depth or 30)
    result = mb.contributions(model, X[:200])
    actual = result.values.sum(axis=1) + result.base
    np.testing.assert_allclose(actual, model.predict_proba(X[:200]), atol=1e-13)


def test_kernel_runs_with_jit_disabled():
    directories = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "NUMBA_DISABLE_JIT": "1",
        "PYTHONPATH": os.pathsep.join(directories),
    }
    command = [sys.executable, "-W", "error::RuntimeWarning", __file__]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr


if __name__ == "__main__":
    rng = np.random.default_rng(1)
    model = add_random_covers(make_random_ensemble(rng, 3, 3, 25, "vector"), rng)
    assert_matches_definition(model, make_random_rows(rng, 70), [0, 63, 69])
