"""The third pass: encode the rows as bin codes."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from marginboost.boosting.binning.edges import Bins
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.jit.decorators import kernel, subroutine, to_signed
from marginboost.jit.intrinsics import select_or_zero
from marginboost.jit.struct import Struct
from marginboost.sources.batches import Batch
from marginboost.sources.digitize import rank_columns, rank_value
from marginboost.sources.matrix import Matrix, choose_block_rows
from marginboost.utils.arrays import (
    Array,
    Floats,
    Ints,
    RowIndex,
    as_readonly,
    count_rows,
    find_weighted_rows,
    split_rows,
)
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import map_in_order

_MAX_TRANSPOSED_CELLS = 1 << 26  # Up to this size, `by_feature` is small relative to a batch.
_PADDING_ROWS = 64  # Vector loads read up to this many codes beyond the last row.
_TILE_ROWS = 128  # Their lines of `by_row` stay in the L1 cache while each feature is stored.
# The costs of a histogram that is built from entries, in units of one dense cell.
_ENTRY_COST = 1.5
_ENTRY_ROW_COST = 5
_MAX_ROWS = 2**32 - 1  # Row indices are uint32.


class BinnedRows(Struct):
    """Rows as bin codes. Sparse input has only entries; dense input may have them too.

    Attributes
    ----------
    by_row : ndarray of shape (n_rows + padding, n_features)
        Dense codes, for building histograms. Empty for sparse input.
    by_feature : ndarray of shape (n_features, n_rows + padding)
        The transpose of `by_row`, which is faster for applying a split. It may be empty.
    row_start : ndarray of shape (n_rows + 1,)
        The CSR index pointer into `entry_bins`. If it is not empty, histograms use the entries.
    entry_bins : ndarray of shape (n_entries,)
        The bin index of each stored entry.
    default_code : ndarray of shape (n_features,)
        The code of a cell that has no entry: that of 0 for sparse input, else the most frequent.
    """

    by_row: Array
    by_feature: Array
    row_start: Ints
    entry_bins: Ints
    offset: Ints
    default_code: Ints
    labels: Ints

    @classmethod
    def make_empty(cls, bins: Bins, n_rows: int, is_sparse: bool, omits_transpose: bool) -> Self:
        """Allocate the dense or the sparse layout, with empty arrays for the other one."""
        n_padded, n_features = (0, 0) if is_sparse else (n_rows + _PADDING_ROWS, bins.n_features)
        return cls(
            by_row=np.zeros((n_padded, n_features), bins.code_dtype),
            by_feature=np.zeros((n_features, 0 if omits_transpose else n_padded), bins.code_dtype),
            row_start=np.zeros(n_rows + 1 if is_sparse else 0, np.int64),
            entry_bins=np.empty(0, np.uint32),
            offset=bins.offset,
            default_code=np.array(bins.zero_code),
            labels=np.empty(n_rows, np.uint16),
        )

    def add_entries(self, counts: Ints) -> None:
        """List the dense codes that are not their feature's most frequent, if they are few.

        Flags, counts and categories often repeat one value. `counts` has each bin's row count.
        """
        n_rows, n_features = len(self.labels), len(self.default_code)
        max_counts = np.maximum.reduceat(counts, self.offset[:-1].astype(np.intp))
        n_entries = n_rows * n_features - int(max_counts.sum())
        if _ENTRY_COST * n_entries + _ENTRY_ROW_COST * n_rows >= n_rows * n_features:
            return
        self.default_code[:] = [part.argmax() for part in np.split(counts, self.offset[1:-1])]
        self.row_start = np.zeros(n_rows + 1, np.int64)
        self._fill_entries(n_entries)

    def update_entries(self) -> None:
        """List the entries of dense input again, after its codes have changed."""
        columns = self.by_feature[:, : len(self.labels)]
        is_listed = columns != self.default_code.astype(columns.dtype)[:, None]
        self._fill_entries(int(np.count_nonzero(is_listed)))

    def _fill_entries(self, n_entries: int) -> None:
        self.entry_bins = np.empty(n_entries + 1, np.uint32)
        _list_entries(self)


class BinStats(NamedTuple):
    """The minimum value, maximum value and row count of each bin."""

    low: Floats
    high: Floats
    counts: Ints

    @classmethod
    def make_empty(cls, n_bins: int) -> BinStats:
        return cls(np.full(n_bins, np.inf), np.full(n_bins, -np.inf), np.zeros(n_bins, np.int64))

    def merge_stats(self, other: BinStats) -> BinStats:
        np.minimum(self.low, other.low, out=self.low)
        np.maximum(self.high, other.high, out=self.high)
        np.add(self.counts, other.counts, out=self.counts)
        return self


class Encoder:
    """Encodes the rows with nonzero weight, one batch at a time.

    Each dense block is sorted by class, so that one class's histogram is in the cache at a time.
    For example, with edges [1, 3] the values [3.5, NaN, 1, 2] have the codes [3, 0, 1, 2]. With
    labels [1, 0, 1, 0], `source_indices` is [1, 3, 0, 2] and the stored codes are [0, 2, 3, 1].

    Attributes
    ----------
    source_indices : ndarray of shape (n_rows,)
        The index of each encoded row among all rows of the batches.
    sample_weight : ndarray of shape (n_rows,) or None
        The weight of each encoded row. None if the data is unweighted.
    """

    def __init__(
        self, stats: TrainingStats, bins: Bins, n_rows: int, is_streamed: bool, n_threads: int
    ) -> None:
        if n_rows > _MAX_ROWS:
            raise InputError(f"X must have at most {_MAX_ROWS:,} rows per machine; got {n_rows:,}.")
        self.stats = stats
        self.bins = bins
        self.n_threads = n_threads
        # Streamed data may exceed the available memory, so omit the transposed copy.
        omits_transpose = is_streamed and n_rows * bins.n_features > _MAX_TRANSPOSED_CELLS
        self.binned = BinnedRows.make_empty(bins, n_rows, stats.is_sparse, omits_transpose)
        self.source_indices = np.empty(n_rows, np.uint32)
        self.sample_weight: Floats | None = None
        self.bin_stats = BinStats.make_empty(bins.histogram_width)
        self._entry_bins: list[Array] = []

    def encode_batches(self, batches: Iterable[Batch]) -> None:
        """Store the codes, labels and weights of all rows with a positive weight."""
        start = n_read = 0
        for batch in batches:
            table, labels, weights = self.stats.read_batch(batch)
            kept_rows = find_weighted_rows(weights, table.n_rows)
            stop = start + count_rows(kept_rows)
            if stop - start != self.stats.batch_rows.get(batch.index):
                raise InputError("The data changed while it was being read.")
            if self.stats.is_sparse:
                matrix = table.data if isinstance(kept_rows, slice) else table.data[kept_rows]
                self._encode_sparse(matrix, start)
                self.source_indices[start:stop] = np.arange(table.n_rows)[kept_rows]
            else:
                self._encode_dense(Matrix(table, self.stats.schema), labels, kept_rows, start)
            self.binned.labels[start:stop] = labels[self.source_indices[start:stop]]
            if weights is not None:
                if self.sample_weight is None:
                    self.sample_weight = np.ones(len(self.source_indices))
                self.sample_weight[start:stop] = weights[self.source_indices[start:stop]]
            self.source_indices[start:stop] += n_read
            start = stop
            n_read += table.n_rows
        if start != len(self.source_indices):
            raise InputError("The data changed while it was being read.")
        if self.binned.by_feature.size:  # Without the transpose, memory is scarce.
            self.binned.add_entries(self.bin_stats.counts)
        if self._entry_bins:
            self.binned.entry_bins = np.concatenate(self._entry_bins)
            self._entry_bins.clear()

    def _encode_dense(self, matrix: Matrix, labels: Ints, kept: RowIndex, start: int) -> None:
        """Encode the `kept` rows in parallel blocks, and merge their bin statistics."""
        size = choose_block_rows(len(matrix.features))
        blocks = [(start + index * size, rows) for index, rows in enumerate(split_rows(kept, size))]
        n_chunks = min(self.n_threads, len(blocks))
        chunks = [blocks[index :: self.n_threads] for index in range(n_chunks)]
        encode_chunk = partial(self._encode_blocks, matrix, labels)
        for bin_stats in map_in_order(encode_chunk, chunks, self.n_threads):
            self.bin_stats.merge_stats(bin_stats)

    def _encode_blocks(
        self, matrix: Matrix, labels: Ints, blocks: list[tuple[int, RowIndex]]
    ) -> BinStats:
        """Store each block's codes, sorted by label, and return the blocks' bin statistics."""
        bins = self.bins
        stats = BinStats.make_empty(bins.histogram_width)
        features = np.arange(len(matrix.features))
        for start, rows in blocks:
            values = matrix.read_block(rows)
            codes = np.empty(values.shape, bins.code_dtype)
            rank_columns(values, features, bins.edges, bins.edge_start, codes)
            order = labels[rows].argsort(kind="stable")
            _store_block(values, codes, order, start, self.binned, stats)
            indices = order + rows.start if isinstance(rows, slice) else rows[order]
            self.source_indices[start : start + len(order)] = indices
        return stats

    def _encode_sparse(self, matrix: Any, start: int) -> None:
        """Bin the entries of a CSR `matrix`, and add its implicit zeros to `bin_stats`."""
        bins = self.bins
        stats = self.bin_stats
        row_start = self.binned.row_start
        n_rows = len(matrix.indptr) - 1
        row_start[start : start + n_rows + 1] = row_start[start] + matrix.indptr
        entries = matrix.indices.astype(np.uint32)
        n_absent = n_rows - np.bincount(entries, minlength=bins.n_features)
        values = as_readonly(matrix.data, np.float64)
        _bin_entries(values, bins, entries, stats)
        self._entry_bins.append(entries)
        zero_bins = (bins.offset[:-1] + bins.zero_code)[n_absent > 0]
        stats.low[zero_bins] = stats.low[zero_bins].clip(max=0)
        stats.high[zero_bins] = stats.high[zero_bins].clip(0)
        stats.counts[zero_bins] += n_absent[n_absent > 0]


@subroutine(inline=True)
def _add_value(value: float, index: int, low: Floats, high: Floats, count: Ints) -> None:
    """Add `value` to the `BinStats` of bin `index`. NaN changes only the count."""
    count[index] += 1
    if (value < low[index]) | (value > high[index]):  # This soon becomes rare.
        low[index] = min(low[index], value)
        high[index] = max(high[index], value)


@subroutine
def _add_values(values: Floats, codes: Array, low: Floats, high: Floats, count: Ints) -> None:
    for row in range(len(codes)):
        _add_value(values[row], codes[row], low, high, count)


@kernel
def _store_block(
    values: Floats, codes: Array, order: Ints, start: int, binned: BinnedRows, stats: BinStats
) -> None:
    """Write `codes`, permuted by `order`, from row `start`, and update the bin statistics."""
    low, high, count = stats
    for feature in range(len(codes)):
        offset = binned.offset[feature]
        _add_values(values[feature], codes[feature], low[offset:], high[offset:], count[offset:])
    for first in range(0, len(order), _TILE_ROWS):
        for feature in range(len(codes)):
            tile_order = order[first : first + _TILE_ROWS]
            _store_codes(codes[feature], tile_order, start + first, feature, binned)


@subroutine(inline=True)
def _store_codes(codes: Array, order: Ints, start: int, feature: int, binned: BinnedRows) -> None:
    column = binned.by_feature[feature][start:]
    for row in range(len(order)):
        code = codes[order[row]]
        binned.by_row[start + row, feature] = code
        if len(column):
            column[row] = code


@kernel
def _list_entries(binned: BinnedRows) -> None:
    """Fill `row_start` and `entry_bins`, which needs one spare element, from `by_row`."""
    count = 0
    for row in range(len(binned.labels)):
        codes = binned.by_row[row]
        for feature in range(len(codes)):  # Branchless: each is written, and only some counted.
            binned.entry_bins[count] = binned.offset[feature] + codes[feature]
            count += codes[feature] != binned.default_code[feature]
        binned.row_start[row + 1] = count


@kernel
def _bin_entries(values: Floats, bins: Bins, entries: Ints, stats: BinStats) -> None:
    """Replace the feature index of each sparse entry in `entries` with its bin index."""
    for entry in range(len(values)):
        feature = entries[entry]
        edges = bins.edges[bins.edge_start[feature] : bins.edge_start[feature + 1]]
        entries[entry] = bins.offset[feature] + rank_value(values[entry], edges)
        _add_value(values[entry], entries[entry], stats.low, stats.high, stats.counts)


@subroutine(inline=True)
def find_sparse_code(entry_bins: Ints, first_bin: int, stop_bin: int, default_code: int) -> int:
    """Return one feature's code in a sparse row, by binary search of its `entry_bins`."""
    low = 0
    size = len(entry_bins)
    while size > 0:
        half = (size + 1) >> 1
        low += select_or_zero(entry_bins[low + half - 1] < first_bin, half)
        size -= half
    is_stored = low < len(entry_bins) and entry_bins[low] < stop_bin
    code = (
        to_signed(entry_bins[low]) - to_signed(first_bin) if is_stored else to_signed(default_code)
    )
    return int(code)
