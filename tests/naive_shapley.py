"""Shapley values by their definition: a sum over all subsets of the features."""

import math
from itertools import combinations

import numpy as np

import naive


def compute_expected_score(model, row, subset):
    """Return the expected score given only the features in `subset`; other splits use covers."""
    forest, leaves = model.trees, model.leaves
    score = leaves.intercept.copy()

    def visit_node(tree, node, weight):
        root = forest.tree_start[tree]
        if forest.feature[node] < 0:
            leaf = leaves.leaf_start[tree] + np.sum(forest.feature[root:node] < 0)
            for column, value in enumerate(leaves.value[leaf]):
                score[leaves.output[leaf] + column] += weight * value
            return
        left = root + forest.left[node]
        total_cover = forest.cover[left] + forest.cover[left + 1]
        if forest.feature[node] in subset:
            p_left = float(naive.goes_left(forest, node, row))
        else:
            p_left = forest.cover[left] / total_cover if total_cover else 0.5
        visit_node(tree, left, weight * p_left)
        visit_node(tree, left + 1, weight * (1 - p_left))

    for tree in range(forest.n_trees):
        visit_node(tree, forest.tree_start[tree], 1.0)
    return score


def compute_shapley_values(model, row):
    """Return each feature's Shapley value for each output, and the base value."""
    n_cols = len(row)
    subsets = [subset for size in range(n_cols + 1) for subset in combinations(range(n_cols), size)]
    scores = {frozenset(subset): compute_expected_score(model, row, subset) for subset in subsets}
    values = np.zeros((n_cols, model.leaves.n_outputs))
    for subset, score in scores.items():
        for feature in set(range(n_cols)) - subset:
            contribution = scores[subset | {feature}] - score
            values[feature] += contribution / (n_cols * math.comb(n_cols - 1, len(subset)))
    return values, scores[frozenset()]
