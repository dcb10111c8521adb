"""Kernel inputs built from a matrix of bin codes, and NumPy oracles for the kernels."""

import numpy as np
from hypothesis import strategies as st

from marginboost.boosting.binning.edges import Bins
from marginboost.boosting.binning.encoding import BinnedRows
from marginboost.boosting.data.node_record import NODE, NONE
from marginboost.boosting.data.work_grid import Grid, LocalData, make_chunks
from marginboost.jit.thread_pool import ThreadPool

N_CODES = 16  # Per feature, including code 0 for missing values.
ZERO_CODE = 3  # The code that the sparse layout does not store.
SINGLE_CHUNK = Grid(1, 1)

seeds = st.integers(0, 2**32 - 1)
grids = st.builds(Grid, st.integers(1, 3), st.integers(1, 2))
layouts = st.sampled_from(["dense", "row-major only", "dense with entries", "sparse"])


def make_local_data(codes, labels, weights, layout="dense", grid=SINGLE_CHUNK, counts_rows=False):
    """Return the `LocalData` of `codes`, shape (n_rows, n_features), and an empty pool."""
    codes = np.asarray(codes)
    n_rows, n_features = codes.shape
    offset = np.arange(n_features + 1, dtype=np.uint32) * N_CODES
    bins = Bins(
        edges=np.zeros(0),
        edge_start=np.zeros(n_features + 1, np.int64),
        offset=offset,
        zero_code=np.full(n_features, ZERO_CODE, np.uint32),
        is_categorical=np.zeros(n_features, bool),
    )
    binned = BinnedRows.make_empty(bins, n_rows, layout == "sparse", layout == "row-major only")
    binned.labels[:] = labels
    if layout == "sparse":
        is_stored = codes != ZERO_CODE
        binned.row_start[1:] = is_stored.sum(axis=1).cumsum()
        binned.entry_bins = (codes + offset[:-1])[is_stored].astype(np.uint32)
    else:
        binned.by_row[:n_rows] = codes
        if layout != "row-major only":
            binned.by_feature[:, :n_rows] = codes.T
    if layout == "dense with entries":
        binned.row_start = np.zeros(n_rows + 1, np.int64)
        binned.update_entries()
    if len(binned.row_start):
        grid = Grid(grid.n_rows, 1)  # Entries are divided only by rows.

    n_classes = max(np.max(labels) + 1, 2)
    shape = n_classes + counts_rows, bins.histogram_width
    chunks = make_chunks(binned, grid, shape)
    count_channel = n_classes if counts_rows else NONE
    task_slots = ThreadPool(len(chunks)).task_slots
    local_data = LocalData(binned, chunks, grid.n_columns, count_channel, task_slots)
    chunks[0].weight[:] = weights
    local_data.copy_weights()
    return local_data, np.zeros((3, *shape), np.int64)


def make_nodes(n_nodes):
    """Return the records of a complete binary tree, and empty bitsets."""
    nodes = np.zeros(n_nodes, NODE)
    nodes["id"] = np.arange(n_nodes)
    nodes["left"] = 2 * nodes["id"] + 1
    return nodes, np.zeros((n_nodes, N_CODES // 8), np.uint8)


def compute_left_mask(codes, node, bitset):
    """Return whether the split of `node` sends each row of `codes` left."""
    column = np.asarray(codes)[:, node["feature"]]
    if node["is_categorical"]:
        return np.unpackbits(bitset, bitorder="little")[column] == 1
    return np.where(column == 0, node["missing_left"], column <= node["bin_threshold"])


def compute_histogram(codes, channels, weights, shape):
    """Return the sum of the integer `weights` by channel and bin, without the totals."""
    histogram = np.zeros(shape, np.int64)
    bin_indices = codes + np.arange(codes.shape[1]) * N_CODES
    np.add.at(histogram, (channels[:, None], bin_indices), weights[:, None])
    return histogram
