"""Simple, slow reference implementations that share no code with the package."""

import math

import numpy as np


def goes_left(forest, node, row):
    """Return whether `row` goes left at `node`, by the documented rules of `Forest`."""
    value, set_index = row[forest.feature[node]], forest.category_set[node]
    if math.isnan(value):
        return forest.missing_left[node]
    if set_index >= 0:
        members = forest.set_members[forest.set_start[set_index] : forest.set_start[set_index + 1]]
        return 0 <= value < math.inf and int(value) in members
    return value <= forest.threshold[node]


def find_leaf(forest, tree, row):
    root = node = forest.tree_start[tree]
    while forest.feature[node] >= 0:
        node = root + forest.left[node] + (0 if goes_left(forest, node, row) else 1)
    return int(np.sum(forest.feature[root:node] < 0))


def compute_staged_scores(ensemble, X):
    """Return the scores of an `Ensemble` on a numeric matrix, of shape (rounds, rows, outputs)."""
    leaves = ensemble.leaves
    score, stages = np.tile(leaves.intercept, (len(X), 1)), []
    for first_tree, stop_tree in zip(leaves.round_start[:-1], leaves.round_start[1:], strict=True):
        for tree in range(first_tree, stop_tree):
            for index, row in enumerate(X):
                leaf = leaves.leaf_start[tree] + find_leaf(ensemble.trees, tree, row)
                for column, value in enumerate(leaves.value[leaf]):
                    score[index, leaves.output[leaf] + column] += value
        stages.append(score.copy())
    return np.array(stages)


def compute_raw_margins(scores, codes):
    """Return raw margins from `scores` of shape (rows,), (rows, 1) or (rows, classes)."""
    scores, codes = np.array(scores, float).reshape(len(codes), -1), np.asarray(codes)
    if scores.shape[1] == 1:
        return np.where(codes == 1, scores[:, 0], -scores[:, 0])
    true_scores = scores[np.arange(len(codes)), codes]
    scores[np.arange(len(codes)), codes] = -np.inf
    return true_scores - scores.max(axis=1)


def summarize_round(raw, total_weight, weights, threshold, quantiles, tolerance=1e-12):
    """Return one round's statistics from raw margins. Integer `weights` repeat rows."""
    raw = np.repeat(np.where(np.abs(raw) < tolerance, 0, raw), weights)
    normalized = raw / total_weight if total_weight else raw * 0
    return {
        "error": np.mean(raw <= 0),
        "tail": np.mean(normalized <= threshold + tolerance),
        "exp_loss": np.mean(np.exp(-raw)),
        "min_margin": normalized.min(),
        "mean_margin": normalized.mean(),
        "quantiles": np.quantile(normalized, quantiles, method="inverted_cdf"),
        "normalized": normalized,
    }


def compute_gini_gain(weights, codes, goes_left):
    """Return the decrease in weighted Gini impurity from one split."""

    def compute_impurity(mask):
        class_weights = np.bincount(codes[mask], weights[mask])
        return class_weights.sum() - (class_weights**2).sum() / class_weights.sum()

    return (
        compute_impurity(np.ones(len(codes), bool))
        - compute_impurity(goes_left)
        - compute_impurity(~goes_left)
    )


def find_best_gain(X, codes, weights, min_rows=1):
    """Return the maximum gain over all thresholds, with missing values on either side."""
    best_gain = -1.0
    for column in X.T:
        is_missing = np.isnan(column)
        for threshold in np.unique(column[~is_missing]):
            for goes_left in (column <= threshold, (column <= threshold) | is_missing):
                if min_rows <= goes_left.sum() <= len(codes) - min_rows:
                    best_gain = max(best_gain, compute_gini_gain(weights, codes, goes_left))
    return best_gain
