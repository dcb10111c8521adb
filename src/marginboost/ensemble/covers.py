"""Comparison of new rows with the node covers, which record where the training rows went."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from marginboost.ensemble.forest import LEAF, Forest
from marginboost.ensemble.link import add_trees, compute_softmax
from marginboost.ensemble.model import Ensemble
from marginboost.utils.arrays import Floats, Ints


class SplitDiscrepancies(NamedTuple):
    """One value for each split that both the training rows and the new rows reach.

    Attributes
    ----------
    features : ndarray of int
        The split's feature, as an index into `Forest.used_features`.
    squared_angles : ndarray
        The squared difference of the arcsine-transformed fractions that go left. For rows like the
        training rows, its expectation is `1 / n_rows`.
    """

    nodes: Ints
    features: Ints
    n_rows: Floats
    squared_angles: Floats


def compare_with_covers(forest: Forest, leaf_indices: Ints, weights: Floats) -> SplitDiscrepancies:
    """Compare each split's left fraction. `leaf_indices` and `weights` are (trees, rows)."""
    assert forest.cover is not None
    flat_indices = (leaf_indices + forest.leaf_start[:-1, None]).ravel()
    n_leaves = int(forest.leaf_start[-1])
    node_sums = forest.sum_leaf_values(np.bincount(flat_indices, weights.ravel(), n_leaves))
    n_rows = forest.sum_leaf_values(np.bincount(flat_indices, minlength=n_leaves))

    splits = np.flatnonzero((forest.feature != LEAF) & (node_sums > 0) & (forest.cover > 0))
    left = forest.compute_left_children()[splits]
    observed_angle = 2 * np.arcsin(np.sqrt(np.minimum(node_sums[left] / node_sums[splits], 1)))
    cover_angle = 2 * np.arcsin(np.sqrt(np.minimum(forest.cover[left] / forest.cover[splits], 1)))
    features = np.searchsorted(forest.used_features, forest.feature[splits])
    squared_angles = np.square(observed_angle - cover_angle)
    return SplitDiscrepancies(splits, features, n_rows[splits], squared_angles)


def compute_hessians(model: Ensemble, leaf_indices: Ints) -> Floats:
    """Return the log loss's Hessian for each tree and row, up to a factor: shape (trees, rows)."""
    hessians = np.ones(leaf_indices.shape)
    if not model.info.is_log_odds:
        return hessians
    leaves = model.leaves
    scores = np.repeat(leaves.intercept[:, None], leaf_indices.shape[1], axis=1)
    for first, stop in pairwise(leaves.round_start.tolist()):
        proba = compute_softmax(scores.T).T
        outputs = leaves.output[leaves.leaf_start[first:stop]]
        hessians[first:stop] = (proba * (1 - proba))[outputs]
        add_trees(leaf_indices, first, stop, leaves.leaf_start, leaves.value, leaves.output, scores)
    return hessians
