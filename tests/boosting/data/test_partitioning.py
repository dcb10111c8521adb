"""`split_indices` against boolean indexing."""

import numpy as np
from boosting.data.binned_data import (
    N_CODES,
    compute_left_mask,
    grids,
    layouts,
    make_local_data,
    make_nodes,
    seeds,
)
from hypothesis import given
from hypothesis import strategies as st

from marginboost.boosting.data.shard import split_indices
from marginboost.boosting.data.work_grid import BLOCK_ROWS


def split_nodes(data, nodes, bitsets, node_ids):
    n_left = np.zeros(len(node_ids), np.int64)
    split_indices(data, nodes, bitsets, np.array(node_ids), n_left)
    return n_left.tolist()


def get_node_rows(data, node_id, column=0):
    chunks = data.chunks[column :: data.n_columns]
    return np.concatenate([chunk.node_rows.collect_rows(node_id) for chunk in chunks]).tolist()


def test_split_sends_low_and_missing_codes_left():
    data, _ = make_local_data([[3], [1], [0], [2], [1], [3]], 0, 1)
    nodes, bitsets = make_nodes(3)
    nodes["bin_threshold"], nodes["missing_left"] = 1, True
    assert split_nodes(data, nodes, bitsets, [0]) == [3]
    assert (get_node_rows(data, 1), get_node_rows(data, 2)) == ([1, 2, 4], [0, 3, 5])


@given(seeds, st.sampled_from([1, 7, 8, 9, 200, 2 * BLOCK_ROWS + 5]), layouts, grids)
def test_split_indices_is_stable_partition(seed, n_rows, layout, grid):
    rng = np.random.default_rng(seed)
    codes = rng.integers(N_CODES, size=(n_rows, 3))
    data, _ = make_local_data(codes, 0, 1, layout, grid)
    nodes, bitsets = make_nodes(7)
    for _ in range(2):  # The second tree reuses the storage of the first tree.
        nodes["feature"] = rng.integers(3, size=7)
        nodes["bin_threshold"] = rng.integers(1, N_CODES, size=7)
        nodes["missing_left"] = rng.random(7) < 0.5
        nodes["is_categorical"] = (rng.random(7) < 0.4) & (layout != "sparse")
        bitsets[:] = rng.integers(256, size=bitsets.shape)
        expected = [np.arange(n_rows)]
        for node_id, rows in zip(range(3), expected, strict=False):
            goes_left = compute_left_mask(codes[rows], nodes[node_id], bitsets[node_id])
            expected += [rows[goes_left], rows[~goes_left]]

        assert split_nodes(data, nodes, bitsets, [0]) == [len(expected[1])]
        assert split_nodes(data, nodes, bitsets, [2, 1]) == [len(expected[5]), len(expected[3])]
        for column in range(data.n_columns):
            for leaf in range(3, 7):
                assert get_node_rows(data, leaf, column) == expected[leaf].tolist()


@given(layouts, st.booleans())
def test_maximum_bin_threshold_sends_only_missing_values_right(layout, is_root):
    data, _ = make_local_data([[0], [N_CODES - 1], [1], [0]], 0, 1, layout)
    nodes, bitsets = make_nodes(5)
    nodes["bin_threshold"] = 2**32 - 1
    nodes["missing_left"][0] = not is_root  # Route all rows to node 1.
    split_nodes(data, nodes, bitsets, [0])
    if not is_root:
        split_nodes(data, nodes, bitsets, [1])
    assert get_node_rows(data, 2 if is_root else 4) == [0, 3]


@given(seeds, st.sampled_from([64, 5000]), grids)
def test_deep_tree_passes_from_masks_to_lists(seed, n_rows, grid):
    rng = np.random.default_rng(seed)
    codes = rng.integers(N_CODES, size=(n_rows, 7))
    data, _ = make_local_data(codes, 0, 1, "dense", grid)
    n_splits = 127
    nodes, bitsets = make_nodes(2 * n_splits + 1)
    data.reserve_nodes(len(nodes))
    nodes["feature"] = np.log2(nodes["id"] + 1).astype(int) % 7
    nodes["bin_threshold"] = rng.integers(5, 11, size=len(nodes))
    nodes["is_categorical"] = rng.random(len(nodes)) < 0.3
    bitsets[:] = rng.integers(256, size=bitsets.shape)
    expected = [np.arange(n_rows)]
    for node_id, rows in zip(range(n_splits), expected, strict=False):
        goes_left = compute_left_mask(codes[rows], nodes[node_id], bitsets[node_id])
        expected += [rows[goes_left], rows[~goes_left]]

    n_left = split_nodes(data, nodes, bitsets, range(n_splits))
    assert n_left == [len(rows) for rows in expected[1::2]]
    for node_id, rows in enumerate(expected):
        assert sorted(get_node_rows(data, node_id)) == rows.tolist()
