"""Partitioning of the training data across threads."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marginboost as mb
from marginboost.boosting.binning.edges import FULL_BIN_COUNT, Bins
from marginboost.boosting.binning.encoding import BinnedRows
from marginboost.boosting.data import shard
from marginboost.boosting.data.node_record import NODE
from marginboost.boosting.data.work_grid import Grid, LocalData, choose_grid, make_chunks
from marginboost.jit.thread_pool import ThreadPool
from marginboost.utils.arrays import compute_offsets

grids = st.builds(Grid, st.integers(1, 4), st.integers(1, 3))


def make_empty_rows(n_bins, n_rows):
    offset = compute_offsets(n_bins).astype(np.uint32)
    edge_start = np.zeros(len(n_bins) + 1, int)
    bins = Bins(np.zeros(0), edge_start, offset, offset[1:] * 0, np.zeros(len(n_bins), bool))
    return BinnedRows.make_empty(bins, n_rows, is_sparse=False, omits_transpose=False), bins


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([1, 7, 8, 9, 130, 9000]),
    st.lists(st.sampled_from([3, 40] + [FULL_BIN_COUNT] * 12), min_size=3, max_size=25),
    grids,
    st.booleans(),
)
def test_partitions_and_histograms_match_numpy_on_any_grid(
    seed, n_rows, n_bins, grid, missing_left
):
    rng = np.random.default_rng(seed)
    binned, bins = make_empty_rows(n_bins, n_rows)
    binned.by_row[:n_rows] = codes = rng.integers(
        np.minimum(n_bins, 256), size=(n_rows, len(n_bins))
    )
    binned.by_feature[:, :n_rows] = codes.T
    binned.labels[:] = labels = rng.integers(3, size=n_rows)
    weights = rng.integers(2**40, size=n_rows)
    shape = 3, bins.histogram_width
    chunks = make_chunks(binned, grid, shape)
    local_data = LocalData(binned, chunks, grid.n_columns, -1, ThreadPool(len(chunks)).task_slots)
    chunks[0].weight[:] = weights
    local_data.copy_weights()

    nodes = np.zeros(5, NODE)
    nodes["id"], nodes["missing_left"] = range(5), missing_left
    nodes["left"][:2], nodes["feature"][:2], nodes["bin_threshold"][:2] = [1, 3], [0, 2], [200, 2]
    in_node_1 = (codes[:, 0] <= 200) & ((codes[:, 0] > 0) | missing_left)
    in_node_3 = in_node_1 & (codes[:, 2] <= 2) & ((codes[:, 2] > 0) | missing_left)
    n_left = np.zeros(1, np.int64)
    for node, expected in enumerate([in_node_1, in_node_3]):
        shard.split_indices(local_data, nodes, np.zeros((5, 0), np.uint8), np.array([node]), n_left)
        assert n_left[0] == expected.sum()

    pool = np.full((3, *shape), -1)
    shard.compute_histograms(local_data, np.array([2, 3, 4]), np.array([2, 0, 1]), pool)
    for histogram, mask in zip(pool, [in_node_3, in_node_1 & ~in_node_3, ~in_node_1], strict=True):
        expected = np.zeros(shape, np.int64)
        bin_indices = labels[mask, None], codes[mask] + bins.offset[:-1]
        np.add.at(expected, bin_indices, weights[mask, None])
        np.testing.assert_array_equal(histogram, expected)


@pytest.mark.parametrize("grid", [Grid(3, 1), Grid(1, 3), Grid(2, 2), Grid(4, 3)])
@pytest.mark.parametrize(
    "options",
    [
        {"max_depth": 1},
        {"max_depth": 8, "min_samples_leaf": 3},
        {"max_depth": 3, "algorithm": "real", "multiclass": "ovr", "subsample": 0.6},
    ],
)
def test_every_grid_gives_the_same_model(monkeypatch, grid, options):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(12_000, 13))).add_prefix("x")
    y = np.digitize(X.sum(axis=1) + rng.normal(size=len(X)), [-2, 2])
    X = X.assign(x0=X["x0"].round().astype(str), x5=X["x5"].mask(X["x6"] > 1))
    model = mb.AdaBoostClassifier(n_estimators=4, random_state=0, calibration=None, **options)
    expected = model.set_params(n_jobs=1).fit(X, y).decision_function(X)
    monkeypatch.setattr(shard, "choose_grid", lambda *_: grid)
    parallel_model = model.set_params(n_jobs=grid.n_rows * grid.n_columns).fit(X, y)
    np.testing.assert_array_equal(parallel_model.decision_function(X), expected)


def test_choose_grid_uses_only_threads_that_reduce_cost():
    def get_grid(n_rows, n_features, n_threads):
        binned, bins = make_empty_rows([FULL_BIN_COUNT] * n_features, n_rows)
        return choose_grid(binned, (2, bins.histogram_width), 3, n_threads)

    assert get_grid(300, 10, 64) == (1, 1)
    assert get_grid(1_000_000, 10, 8) == (8, 1)
    assert get_grid(2000, 2000, 8) == (1, 8)
