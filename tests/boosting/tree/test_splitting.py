"""`find_node_split` against an exhaustive search over row masks."""

from itertools import combinations

import numpy as np
import pytest
from boosting.data.binned_data import (
    N_CODES,
    compute_histogram,
    compute_left_mask,
    make_local_data,
    make_nodes,
    seeds,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import xlogy

from marginboost.boosting.data.node_record import NONE
from marginboost.boosting.tree.frontier import TreeState
from marginboost.boosting.tree.gini import ENTROPY, ERROR, GINI, NO_GAIN
from marginboost.boosting.tree.splitting import SplitContext, find_node_split, make_splitter
from marginboost.jit.decorators import kernel

NODE_ID = 1  # The node under test. Its parent is node 0 and its sibling is node 2.
methods = st.sampled_from(["histogram", "subtraction", "in-place subtraction", "rows"])


@kernel
def run_find_node_split(splitter, node_id, selects_best):
    gains = splitter.tree.gains[0]
    node = splitter.tree.nodes[node_id]
    find_node_split(splitter, node, gains, (0, len(gains)), selects_best)


def split_node(codes, labels, weights, method="histogram", is_categorical=False, **options):
    """Find the split of a node with these rows, in which each code is also its raw value."""
    codes, labels, weights = map(np.asarray, (codes, labels, weights))
    n_rows, n_features = codes.shape
    counts_rows = options.get("min_rows", 1) > 1
    local_data, pool = make_local_data(codes, labels, weights, counts_rows=counts_rows)
    totals = np.bincount(labels, weights).astype(np.int64)
    nodes, bitsets = make_nodes(3)
    nodes["count"], nodes["feature"], nodes["parent_slot"] = n_rows, NONE, NONE
    nodes["slot"] = range(3)

    pool[1] = compute_histogram(codes, labels, weights, pool.shape[1:])
    if counts_rows:
        channels = np.full(n_rows, len(totals))
        pool[1] += compute_histogram(codes, channels, np.ones_like(weights), pool.shape[1:])
    if method == "rows":
        nodes["slot"] = NONE
        entries = local_data.chunks[0].node_rows.entries
        entries[NODE_ID] = entries[0]
    elif method != "histogram":
        parent_slot = 0 if method == "subtraction" else 1
        nodes["parent_slot"][NODE_ID] = parent_slot
        pool[2] = np.random.default_rng(0).integers(99, size=pool.shape[1:])
        parent_histogram = pool[1] + pool[2]
        pool[1] = -1
        pool[parent_slot] = parent_histogram

    tree = TreeState(
        nodes=nodes,
        totals=np.tile(totals, (3, 1)),
        left_totals=np.zeros((3, len(totals)), np.int64),
        bitsets=bitsets,
        pool=pool,
        pending=np.zeros(1, np.int64),
        gains=np.zeros((2, n_features)),
        scales=np.full(len(totals), 1 / totals.sum()),
        class_factors=np.ones(len(totals)),
        split_scales=np.full(len(totals), 1 / totals.sum()),
    )
    values = np.tile(np.arange(N_CODES, dtype=float), n_features)
    defaults = {"min_rows": 1, "min_fraction": 0.0, "criterion": GINI}
    context = SplitContext(
        offset=local_data.binned.offset,
        is_categorical=np.full(n_features, is_categorical),
        low=values,
        high=values,
        n_sampled=n_features,
        shuffles_ties=False,
        **defaults | options,
    )
    splitter = make_splitter(tree, context, local_data, True, 0)
    run_find_node_split(splitter, NODE_ID, True)
    return splitter


def make_rows(seed, n_classes, n_codes=N_CODES):
    rng = np.random.default_rng(seed)
    codes = rng.integers(n_codes, size=(40, 3))
    codes[rng.random(codes.shape) < 0.1] = 0
    return codes, np.arange(40) % n_classes, rng.integers(1, 1000, size=40)


def compute_gain(labels, weights, goes_left, criterion=GINI):
    """Return the decrease in Gini impurity, entropy or error, as a fraction of the total weight."""

    def compute_loss(mask):
        totals = np.bincount(labels[mask], weights[mask]) / weights.sum()
        if criterion == ENTROPY:
            return -xlogy(totals, totals / totals.sum()).sum()
        return totals.sum() - (
            totals.max() if criterion == ERROR else totals @ totals / totals.sum()
        )

    return compute_loss(slice(None)) - compute_loss(goes_left) - compute_loss(~goes_left)


def iter_threshold_masks(codes):
    for column in codes.T:
        for threshold in np.unique(column[column > 0]):
            yield column <= threshold
            yield (column <= threshold) & (column > 0)


def get_left_mask(splitter, codes, labels, weights):
    """Return the rows that the chosen split sends left, after checking its `left_totals`."""
    tree = splitter.tree
    goes_left = compute_left_mask(codes, tree.nodes[NODE_ID], tree.bitsets[NODE_ID])
    np.testing.assert_array_equal(
        tree.left_totals[NODE_ID], np.bincount(labels, weights * goes_left)
    )
    return goes_left


def test_scan_docstring_example():
    splitter = split_node([[1], [2], [2], [3]], [0, 0, 1, 1], [3, 1, 2, 2])
    assert splitter.scan.prefix_sums[:, :3].tolist() == [[3, 4, 4], [0, 2, 4]]
    assert splitter.scan.gains[:3] == pytest.approx([0.3, 1 / 6, NO_GAIN])
    node = splitter.tree.nodes[NODE_ID]
    assert (node["bin_threshold"], node["threshold"]) == (1, 1.5)


def test_sort_categories_docstring_example():
    rows = [[1], [1], [2], [3], [3]], [0, 1, 0, 0, 1], [1, 3, 4, 2, 2]
    assert split_node(*rows, is_categorical=True).scan.codes[:3].tolist() == [2, 3, 1]


@given(seeds, st.sampled_from([2, 4]), methods, st.sampled_from([1, 8]), st.sampled_from([0, 0.3]))
def test_numeric_split_maximizes_gini_gain(seed, n_classes, method, min_rows, min_fraction):
    codes, labels, weights = rows = make_rows(seed, n_classes)
    splitter = split_node(*rows, method, min_rows=min_rows, min_fraction=min_fraction)

    def is_valid_split(mask):
        min_weight = min_fraction * weights.sum()
        pair = mask, ~mask
        return all(side.sum() >= min_rows and weights[side].sum() >= min_weight for side in pair)

    masks = filter(is_valid_split, iter_threshold_masks(codes))
    expected = max(compute_gain(labels, weights, mask) for mask in masks)
    goes_left = get_left_mask(splitter, *rows)
    assert is_valid_split(goes_left)
    assert compute_gain(labels, weights, goes_left) == pytest.approx(expected)
    assert splitter.tree.nodes[NODE_ID]["gain"] == pytest.approx(expected)


@given(seeds, st.sampled_from([2, 4]), methods, st.sampled_from([ERROR, ENTROPY]), st.booleans())
def test_numeric_split_is_best_by_other_criteria(seed, n_classes, method, criterion, is_skewed):
    codes, labels, weights = make_rows(seed, n_classes)
    rows = codes, labels, weights * np.where(labels == 0, 1, 1000 if is_skewed else 1)
    splitter = split_node(*rows, method, criterion=criterion)
    masks = (mask for mask in iter_threshold_masks(codes) if not mask.all())
    expected = max(compute_gain(*rows[1:], mask, criterion) for mask in masks)
    goes_left = get_left_mask(splitter, *rows)
    assert compute_gain(*rows[1:], goes_left, criterion) == pytest.approx(expected)
    if criterion == ENTROPY:
        assert splitter.tree.nodes[NODE_ID]["gain"] == pytest.approx(expected, rel=1e-9)


@given(seeds, methods)
def test_binary_categorical_split_is_optimal_subset(seed, method):
    codes, labels, weights = rows = make_rows(seed, 2, n_codes=6)
    goes_left = get_left_mask(split_node(*rows, method, is_categorical=True), *rows)
    subsets = [subset for size in (1, 2, 3) for subset in combinations(range(6), size)]
    masks = (np.isin(column, subset) for column in codes.T for subset in subsets)
    expected = max(compute_gain(labels, weights, mask) for mask in masks if 0 < mask.sum() < 40)
    assert compute_gain(labels, weights, goes_left) == pytest.approx(expected)


@pytest.mark.parametrize("is_categorical", [False, True])
@pytest.mark.parametrize("weights", [[3, 1], [1, 3]])
def test_unseen_missing_values_go_to_child_with_larger_weight(is_categorical, weights):
    tree = split_node([[1], [2]], [0, 1], weights, is_categorical=is_categorical).tree
    nan_left, *left = compute_left_mask([[0], [1], [2]], tree.nodes[NODE_ID], tree.bitsets[NODE_ID])
    assert left[0] != left[1]
    assert nan_left == left[np.argmax(weights)]


def test_threshold_is_midpoint_of_node_values():
    node = split_node([[2], [9]], [0, 1], [1, 1]).tree.nodes[NODE_ID]
    assert (node["bin_threshold"], node["threshold"]) == (5, 5.5)


def test_tied_features_resolve_to_lowest_index():
    node = split_node([[1, 1, 1], [1, 2, 2]], [0, 1], [1, 1]).tree.nodes[NODE_ID]
    assert node["feature"] == 1


def test_constant_features_give_no_split():
    assert split_node([[4, 0], [4, 0]], [0, 1], [1, 1]).tree.nodes[NODE_ID]["feature"] == NONE
