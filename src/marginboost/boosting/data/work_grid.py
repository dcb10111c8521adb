"""Divide a shard's work among threads, as a grid of chunks of rows and features::

                  features 0-13   features 14-26
    first rows   |    chunk 0    |    chunk 1    |    write to the pool
    other rows   |    chunk 2    |    chunk 3    |    write to private histograms, merged later

Chunks in one grid column share their per-row arrays. Each additional column has a copy of those
arrays, and repeats the small amount of per-row work.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from marginboost.boosting.binning.edges import Bins
from marginboost.boosting.binning.encoding import BinnedRows
from marginboost.boosting.data.node_record import NONE
from marginboost.boosting.data.node_rows import (
    WORD_BITS,
    NodeRows,
    allocate_row_list,
    make_node_rows,
)
from marginboost.jit.struct import Struct
from marginboost.jit.thread_pool import ThreadPool
from marginboost.utils.arrays import Array, Floats, Ints, allocate_aligned, allocate_aligned_zeros

BLOCK_ROWS = 4096  # Rows are processed in blocks whose buffers stay in the cache.

# The cost model, in CPU cycles.
_ROW_COST = 3.0  # Per row and depth: partitioning and reweighting.
_CELL_COST = 0.4  # Per cell and depth: one cycle, but only for the smaller child's rows.
_BIN_MERGE_COST = 1.0
_DISPATCH_COST = 4000.0  # Per thread and depth: dispatching a chunk and waiting for it.
_CACHE_TRANSFER_COST = 25_000.0  # Per thread and tree: fetching its writes from its cache.
_SPARSE_ROW_OVERHEAD = 8  # In cells, in addition to the stored entries.

_MIN_FEATURES_PER_COLUMN = 4  # Keeps a column's per-row arrays smaller than its raw values.
# Limits on the private histograms of one grid row.
_PRIVATE_HISTOGRAM_CELLS = 1 << 19
_MAX_PRIVATE_HISTOGRAMS = 64


class Chunk(Struct):
    """One thread's rows, feature range and buffers.

    Attributes
    ----------
    weight, n_rescales, row_leaves : ndarray of shape (n_rows,)
        Indexed by the shard's rows. `row_leaves` has the leaf of each row that is to be reweighted.
    private : ndarray of shape (n_slots, n_channels, n_bins)
        Thread-local histograms. Empty for a chunk that writes to the pool.
    row_buffer : ndarray
        Room for one list of this chunk's rows.
    code_ranges : ndarray of shape (WORD_BITS, 2)
        The first and the last code of each range that the current split sends left.
    selected, quantized, goes_left : ndarray
        For the current block: the reweighted rows, their histogram increments, and split sides.
    """

    node_rows: NodeRows
    first_feature: int
    stop_feature: int
    weight: Floats
    n_rescales: Ints
    row_leaves: Ints
    private: Ints
    row_buffer: Ints
    code_ranges: Ints
    selected: Ints
    quantized: Ints
    goes_left: Array


class LocalData(Struct):
    """The rows in this process, and their chunks in row-major grid order.

    `count_channel` is the histogram channel of row counts, or NONE. `task_slots` belongs to the
    `ThreadPool` that processes the chunks. With `is_subsampled`, a weight update maintains only
    the totals of the root's histogram.
    """

    binned: BinnedRows
    chunks: tuple[Chunk, ...]
    n_columns: int
    count_channel: int
    task_slots: Ints
    is_subsampled: bool = False

    @property
    def first_column(self) -> tuple[Chunk, ...]:
        """The chunks of the first grid column, which together cover each row once."""
        return self.chunks[:: self.n_columns]

    def reserve_nodes(self, n_nodes: int) -> None:
        for chunk in self.chunks:
            chunk.node_rows.reserve_nodes(n_nodes)

    def copy_weights(self) -> None:
        """Copy the first grid column's weights to the other columns."""
        first_chunk, *other_chunks = self.chunks[: self.n_columns]
        for chunk in other_chunks:
            chunk.weight[:] = first_chunk.weight
            chunk.n_rescales[:] = first_chunk.n_rescales


class Grid(NamedTuple):
    n_rows: int
    n_columns: int


def choose_grid(binned: BinnedRows, shape: tuple[int, int], depth: int, n_threads: int) -> Grid:
    """Return the grid of at most `n_threads` chunks with the lowest estimated cost per tree.

    `shape` is the shape of a histogram, and `depth` is `ShardConfig.histogram_depth`.
    """
    n_rows = len(binned.labels)
    n_features = len(binned.default_code)
    has_entries = len(binned.row_start) > 0
    n_cells = n_rows * n_features
    if has_entries:
        n_cells = len(binned.entry_bins) + _SPARSE_ROW_OVERHEAD * n_rows
    n_bins = math.prod(shape) * 2 ** (depth - 1)

    def estimate_cycles(grid: Grid) -> float:
        """Estimate the cost of one tree on `grid`, including dispatch and merge overhead."""
        n_chunks = grid.n_rows * grid.n_columns
        feature_fraction = math.ceil(n_features / grid.n_columns) / n_features
        row_cost = _ROW_COST * n_rows + _CELL_COST * n_cells * feature_fraction
        depth_cost = row_cost / grid.n_rows + _DISPATCH_COST * (n_chunks - 1)
        merge_cost = _BIN_MERGE_COST * n_bins * (grid.n_rows - 1) / n_chunks
        return float(depth * depth_cost + merge_cost + _CACHE_TRANSFER_COST * (n_chunks - 1))

    max_columns = 1 if has_entries else max(n_features // _MIN_FEATURES_PER_COLUMN, 1)
    grids = [
        Grid(height, width)
        for width in range(1, min(n_threads, max_columns) + 1)
        for height in range(1, n_threads // width + 1)
    ]
    return min(grids, key=estimate_cycles)


def make_chunks(binned: BinnedRows, grid: Grid, shape: tuple[int, int]) -> tuple[Chunk, ...]:
    """Allocate the chunks of `grid` in row-major order; a column shares its per-row arrays."""
    n_rows = len(binned.labels)
    columns = [
        {
            "first_feature": first,
            "stop_feature": stop,
            "weight": np.empty(n_rows),
            "n_rescales": np.zeros(n_rows, np.int16),
            "row_leaves": np.empty(n_rows, np.uint32),
        }
        for first, stop in _split_evenly(len(binned.default_code), grid.n_columns)
    ]
    n_private = min(max(_PRIVATE_HISTOGRAM_CELLS // math.prod(shape), 1), _MAX_PRIVATE_HISTOGRAMS)
    chunks = []
    for grid_row, (first_row, stop_row) in enumerate(_split_evenly(n_rows, grid.n_rows)):
        private = np.zeros((n_private if grid_row else 0, *shape), np.int64)
        chunks += [
            Chunk(
                node_rows=make_node_rows(first_row, stop_row, binned.by_feature.size > 0),
                private=private,
                row_buffer=allocate_row_list(stop_row - first_row),
                code_ranges=allocate_aligned((WORD_BITS, 2), np.int64),
                selected=allocate_aligned((BLOCK_ROWS,), np.uint32),
                quantized=allocate_aligned((BLOCK_ROWS,), np.int64),
                goes_left=allocate_aligned_zeros((BLOCK_ROWS + WORD_BITS,), np.uint8),
                **column,  # type: ignore[arg-type]
            )
            for column in columns
        ]
    return tuple(chunks)


def make_empty_data(bins: Bins, shape: tuple[int, int], thread_pool: ThreadPool) -> LocalData:
    """Return a placeholder with no rows, for kernels whose data is on other machines."""
    binned = BinnedRows.make_empty(bins, 0, is_sparse=False, omits_transpose=True)
    chunks = make_chunks(binned, Grid(1, 1), shape)
    return LocalData(binned, chunks, 1, NONE, thread_pool.task_slots)


def _split_evenly(total: int, count: int) -> list[tuple[int, int]]:
    return list(pairwise(total * index // count for index in range(count + 1)))
