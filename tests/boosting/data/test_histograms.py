"""Histogram building and incremental updates, against `np.add.at`."""

import numpy as np
from boosting.data.binned_data import (
    N_CODES,
    compute_histogram,
    compute_left_mask,
    grids,
    layouts,
    make_local_data,
    make_nodes,
    seeds,
)
from hypothesis import given
from hypothesis import strategies as st

from marginboost.boosting.data.reweighting import update_weights
from marginboost.boosting.data.shard import compute_histograms, split_indices
from marginboost.boosting.data.subsampling import subsample_rows
from marginboost.boosting.data.work_grid import BLOCK_ROWS

ROOT_ONLY = np.zeros(1, np.int64)
row_counts = st.sampled_from([3, 100, BLOCK_ROWS + 9])


def make_rows(seed, n_rows):
    """Return codes, labels and weights. 37 features make two groups of words and a rest."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(N_CODES, size=(n_rows, 37))
    return codes, np.arange(n_rows) % 3, rng.random(n_rows) * 2**40


def compute_reference(codes, labels, weights, shape, has_totals=True):
    """Return the histogram of three classes, and of row counts if `shape` has that channel."""
    int_weights = np.floor(weights + 0.5).astype(np.int64)
    expected = compute_histogram(codes, labels, int_weights, shape)
    if shape[0] > 3:
        expected += compute_histogram(codes, np.full_like(labels, 3), np.ones_like(labels), shape)
    if has_totals:
        expected[:, -1] = expected[:, :N_CODES].sum(axis=1)
    return expected


def test_compute_histograms_docstring_example():
    local_data, pool = make_local_data([[1], [2], [1], [0]], [0, 0, 1, 1], [5, 3, 2, 4])
    compute_histograms(local_data, ROOT_ONLY, ROOT_ONLY, pool)
    assert pool[0, :, :3].tolist() == [[0, 5, 3], [4, 2, 0]]
    assert pool[0, :, -1].tolist() == [8, 6]


def test_weights_are_rounded_per_row():
    local_data, pool = make_local_data([[1], [1], [2], [2]], 0, [0.4, 0.4, 0.5, 2.5])
    compute_histograms(local_data, ROOT_ONLY, ROOT_ONLY, pool)
    assert pool[0, 0, :3].tolist() == [0, 0, 4]


@given(seeds, row_counts, layouts, grids, st.booleans())
def test_root_and_child_histograms_match_numpy(seed, n_rows, layout, grid, counts_rows):
    codes, labels, weights = make_rows(seed, n_rows)
    local_data, pool = make_local_data(codes, labels, weights, layout, grid, counts_rows)
    pool[:] = -1  # Stale contents must be overwritten.
    nodes, bitsets = make_nodes(3)
    nodes["feature"], nodes["bin_threshold"] = 5, 6
    compute_histograms(local_data, ROOT_ONLY, ROOT_ONLY, pool)
    split_indices(local_data, nodes, bitsets, ROOT_ONLY, np.zeros(1, np.int64))
    compute_histograms(local_data, np.array([1, 2]), np.array([2, 1]), pool)

    shape = pool.shape[1:]
    np.testing.assert_array_equal(pool[0], compute_reference(codes, labels, weights, shape))
    goes_left = compute_left_mask(codes, nodes[0], bitsets[0])
    for slot, mask in [(2, goes_left), (1, ~goes_left)]:
        rows = codes[mask], labels[mask], weights[mask]
        expected = compute_reference(*rows, shape, has_totals=len(local_data.binned.row_start) > 0)
        np.testing.assert_array_equal(pool[slot], expected)


@given(seeds, row_counts, layouts, grids, st.sampled_from([(), (0,), (1,)]), st.booleans())
def test_update_weights_equals_rebuild(
    seed, n_rows, layout, grid, unchanged_leaves, is_categorical
):
    codes, labels, weights = make_rows(seed, n_rows)
    local_data, pool = make_local_data(codes, labels, weights, layout, grid)
    compute_histograms(local_data, ROOT_ONLY, ROOT_ONLY, pool)
    nodes, bitsets = make_nodes(3)
    nodes["bin_threshold"], nodes["is_categorical"] = 6, is_categorical and layout != "sparse"
    bitsets[0] = 0b1001_0101
    multipliers = np.random.default_rng(seed).uniform(0.1, 3, size=(2, 3))
    multipliers[list(unchanged_leaves)] = 1
    update_weights(local_data, nodes, bitsets, ROOT_ONLY, multipliers, ROOT_ONLY, pool)

    leaves = np.where(compute_left_mask(codes, nodes[0], bitsets[0]), 0, 1)
    weights = weights * multipliers[leaves, labels]
    for chunk in local_data.chunks:
        np.testing.assert_array_equal(chunk.weight, weights)
    expected = compute_reference(codes, labels, weights, pool.shape[1:])
    np.testing.assert_array_equal(pool[0], expected)


@given(seeds, row_counts, layouts, grids, st.booleans())
def test_update_weights_can_be_repeated_on_a_deeper_tree(seed, n_rows, layout, grid, has_twins):
    codes, labels, weights = make_rows(seed, n_rows)
    local_data, pool = make_local_data(codes, labels, weights, layout, grid)
    compute_histograms(local_data, ROOT_ONLY, ROOT_ONLY, pool)
    nodes, bitsets = make_nodes(7)
    nodes["feature"], nodes["bin_threshold"][:3], nodes["leaf"][1:3] = range(7), (14, 1, 8), (0, 2)
    split_indices(local_data, nodes, bitsets, ROOT_ONLY, np.zeros(1, np.int64))
    in_left, in_first, in_third = (compute_left_mask(codes, nodes[i], bitsets[i]) for i in range(3))
    leaves = np.where(in_left, 1 - in_first, 3 - in_third)
    rng = np.random.default_rng(seed)
    for are_equal in (has_twins, not has_twins):  # Leaves with equal factors are not separated.
        multipliers = rng.uniform(0.1, 3, size=(4, 3))
        multipliers[1] = multipliers[0] if are_equal else 1
        update_weights(local_data, nodes, bitsets, np.array([1, 2]), multipliers, ROOT_ONLY, pool)
        weights = weights * multipliers[leaves, labels]
        np.testing.assert_array_equal(local_data.chunks[-1].weight, weights)
        expected = compute_reference(codes, labels, weights, pool.shape[1:])
        np.testing.assert_array_equal(pool[0], expected)


@given(seeds, row_counts, layouts, grids)
def test_root_histogram_of_a_subsample_has_only_its_rows(seed, n_rows, layout, grid):
    codes, labels, weights = make_rows(seed, n_rows)
    local_data, pool = make_local_data(codes, labels, weights, layout, grid, counts_rows=True)
    subsample_rows(local_data, np.arange(n_rows, dtype=np.uint64) // 2, seed, 0.3)
    compute_histograms(local_data, ROOT_ONLY, ROOT_ONLY, pool)
    rows = np.concatenate([chunk.node_rows.collect_rows(0) for chunk in local_data.first_column])
    expected = compute_reference(codes[rows], labels[rows], weights[rows], pool.shape[1:])
    np.testing.assert_array_equal(pool[0], expected)
    assert set(rows ^ 1) - {n_rows} <= set(rows)  # Rows with equal keys are drawn together.
    assert abs(len(rows) - 0.3 * n_rows) <= 4 * np.sqrt(n_rows)
