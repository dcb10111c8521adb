"""Random ensembles, and random rows whose values equal their thresholds."""

import numpy as np

from marginboost.ensemble.forest import build_forest
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble
from marginboost.sources.schema import Feature, Schema

N_FEATURES = 4


def make_random_rows(rng, n_rows, grid=8):
    X = rng.integers(-grid, grid, (n_rows, N_FEATURES)) / 2
    is_special = rng.random(X.shape) < 0.1
    X[is_special] = rng.choice([np.nan, np.inf, -np.inf], is_special.sum())
    return X


def make_random_forest(rng, n_trees, max_splits, grid=8):
    node_counts, left, right = [], [], []
    for _ in range(n_trees):
        children, leaf_nodes = [(-1, -1)], [0]
        for _ in range(rng.integers(max_splits + 1)):
            node = leaf_nodes.pop(rng.integers(len(leaf_nodes)))
            children[node] = (len(children) + 1, len(children))
            leaf_nodes += children[node]
            children += [(-1, -1)] * 2
        node_counts.append(len(children))
        left += [pair[0] for pair in children]
        right += [pair[1] for pair in children]
    n_nodes = len(left)
    category_sets = [np.flatnonzero(rng.random(5) < 0.5) for _ in range(12)]
    threshold = rng.integers(-grid, grid, n_nodes) / 2
    threshold[rng.random(n_nodes) < 0.03] = np.inf
    return build_forest(
        node_counts,
        is_leaf=np.array(left) < 0,
        left=left,
        right=right,
        feature=rng.integers(N_FEATURES, size=n_nodes),
        threshold=threshold,
        missing_left=rng.random(n_nodes) < 0.5,
        category_set=np.where(rng.random(n_nodes) < 0.25, rng.integers(12, size=n_nodes), -1),
        sets=category_sets,
    )[0]


def make_random_ensemble(rng, n_rounds=6, n_classes=2, max_splits=6, leaves="scalar", grid=8):
    """`leaves` is "scalar" (a tree for each class), "vote" or "vector"."""
    n_outputs = n_classes if n_classes > 2 else 1
    trees_per_round = n_outputs if leaves == "scalar" else 1
    forest = make_random_forest(rng, n_rounds * trees_per_round, max_splits, grid)
    leaf_counts = np.diff(forest.leaf_start)
    value = rng.normal(size=(leaf_counts.sum(), n_outputs if leaves == "vector" else 1))
    output = np.repeat(np.arange(forest.n_trees) % trees_per_round, leaf_counts)
    if leaves == "vote" and n_outputs > 1:
        value = np.repeat(rng.random(n_rounds), leaf_counts)[:, None]
        output = rng.integers(n_outputs, size=len(value))
    round_start = np.arange(n_rounds + 1) * trees_per_round
    return Ensemble(
        forest,
        Leaves(round_start, forest.leaf_start, value, output, rng.normal(size=n_outputs)),
        tuple(range(n_classes)),
        Schema((Feature(),) * N_FEATURES),
        ModelInfo("random", is_voting=True),
    )
