"""A shard: the binned rows of one process, their weights and their thread pool."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from marginboost.boosting.binning.edges import Bins
from marginboost.boosting.binning.encoding import BinStats, Encoder
from marginboost.boosting.binning.row_keys import compute_row_keys, find_keys
from marginboost.boosting.data import histograms, partitioning, reweighting, subsampling
from marginboost.boosting.data.node_record import NODE, NONE, ROOT
from marginboost.boosting.data.reweighting import RESCALE_FACTOR
from marginboost.boosting.data.training_data import (
    EdgeMove,
    ShardConfig,
    WeightedRows,
    Window,
)
from marginboost.boosting.data.work_grid import LocalData, choose_grid, make_chunks, make_empty_data
from marginboost.ensemble.model import Ensemble
from marginboost.jit.decorators import kernel
from marginboost.jit.thread_pool import ThreadPool
from marginboost.sources.batches import BatchReader
from marginboost.sources.matrix import Matrix
from marginboost.sources.table import as_table
from marginboost.utils.arrays import Array, Floats, Ints, split_rows

_INDEXING_BLOCK_ROWS = 1 << 16  # Fancy indexing of all rows at once would copy them.
_ROOT_SLOTS = np.zeros(1, np.int64)

# The grower calls these from compiled code. Only Dask workers call them from Python.
split_indices = kernel(partitioning.split_indices)
compute_histograms = kernel(histograms.compute_histograms)


class Shard:
    """`TrainingData` for the batches in `batch_indices`, held in this process."""

    def __init__(
        self, config: ShardConfig, read: BatchReader, batch_indices: Iterable[int], n_threads: int
    ) -> None:
        self.config = config
        self.thread_pool = ThreadPool(n_threads)
        self._n_rows = sum(config.stats.batch_rows[index] for index in batch_indices)
        encoder = Encoder(config.stats, config.bins, self._n_rows, config.is_streamed, n_threads)
        encoder.encode_batches(read())
        self._binned = binned = encoder.binned
        self._bin_stats = encoder.bin_stats
        self._sample_weight = encoder.sample_weight
        self._raw_columns: dict[int, Floats] = {}  # From `build_raw_histograms` to `move_edges`.
        self._read = read
        self._source_indices = encoder.source_indices
        self._start_scores: Floats | None = None
        if config.start is not None:
            self._start_scores = self._predict_scores(config.start, n_threads)
        self._task = NONE
        self._classes = self._binned.labels.copy() if config.n_tasks > 1 else self._binned.labels
        self._saved_weights: dict[int, tuple[Floats, Ints]] = {}

        shape = config.histogram_shape
        grid = choose_grid(self._binned, shape, config.histogram_depth, n_threads)
        self._chunks = chunks = make_chunks(binned, grid, shape)
        task_slots = self.thread_pool.task_slots
        self.local = LocalData(
            binned, chunks, grid.n_columns, config.count_channel, task_slots, config.subsample < 1
        )
        self.thread_pool.start(len(self._chunks))

    def select_task(self, task: int) -> None:
        # Copying is cheap relative to growing a tree, and keeps views of these arrays valid.
        chunk = self._chunks[0]
        if self._task != NONE:
            self._saved_weights[self._task] = chunk.weight.copy(), chunk.n_rescales.copy()
        self._task = task
        self._binned.labels[:] = self._classes == task
        if task in self._saved_weights:
            chunk.weight[:], chunk.n_rescales[:] = self._saved_weights.pop(task)
            self.local.copy_weights()
        else:
            chunk.n_rescales.fill(0)

    def get_initial_stats(self) -> tuple[BinStats, Floats]:
        if self._start_scores is None:
            return self._bin_stats, np.zeros(self.config.n_classes)
        max_logs = np.full(self.config.n_classes, -np.inf)
        np.maximum.at(max_logs, self._binned.labels, self._compute_start_log_factors())
        return self._bin_stats, max_logs

    def initialize_weights(self, max_logs: Floats, factors: Floats) -> None:
        labels = self._binned.labels
        weight = self._chunks[0].weight
        n_rescales = self._chunks[0].n_rescales
        for rows in split_rows(slice(0, self._n_rows), _INDEXING_BLOCK_ROWS):
            weight[rows] = factors[labels[rows]]
        if self.config.one_vs_rest is not None:
            weight *= self.config.one_vs_rest[self._classes]
        if self._sample_weight is not None:
            weight *= self._sample_weight
        if self._start_scores is not None:
            log_weights = np.log(weight) + self._compute_start_log_factors() - max_logs[labels]
            n_rescales[:] = np.maximum(-log_weights // np.log(RESCALE_FACTOR) - 1, 0)
            weight[:] = np.exp(log_weights + n_rescales * np.log(RESCALE_FACTOR))
        if self._task in (NONE, self.config.n_tasks - 1):
            self._start_scores = None
        self.local.copy_weights()

    def split_indices(self, nodes: Array, bitsets: Array, node_ids: Ints, n_nodes: int) -> Ints:
        # The tree may grow by one more level, which is partitioned only when it is reweighted.
        self.local.reserve_nodes(2 * n_nodes + 1)
        n_left = np.empty(len(node_ids), np.int64)
        split_indices(self.local, nodes, bitsets, node_ids, n_left)
        return n_left

    def compute_histograms(self, node_ids: Ints, slots: Ints, pool: Ints) -> None:
        compute_histograms(self.local, node_ids, slots, pool)

    def update_weights(
        self, nodes: Array, bitsets: Array, unpartitioned: Ints, table: Floats, pool: Ints
    ) -> None:
        tree = nodes, bitsets, unpartitioned
        reweighting.update_weights(self.local, *tree, table, _ROOT_SLOTS, pool)

    def sum_weights(self, nodes: Array, bitsets: Array, unpartitioned: Ints, table: Floats) -> Ints:
        sums = np.zeros(self.config.n_classes + 1, np.int64)
        for chunk in self.local.first_column:
            reweighting.sum_weights(self._binned, chunk, nodes, bitsets, unpartitioned, table, sums)
        return sums

    def subsample_rows(self, seed: int) -> int:
        subsampling.subsample_rows(self.local, self._row_keys, seed, self.config.subsample)
        return sum(int(chunk.node_rows.entries[ROOT]["count"]) for chunk in self.local.first_column)

    def sum_leaves(
        self, nodes: Array, bitsets: Array, unpartitioned: Ints, skipped_leaf: int
    ) -> Ints:
        for chunk in self._chunks:
            chunk.node_rows.select_all_rows()
        n_leaves = (len(nodes) + 1) // 2
        table = (np.arange(n_leaves, dtype=np.float64) - skipped_leaf)[:, None]
        sums = np.zeros((len(self._chunks), n_leaves, self.config.n_classes), np.int64)
        subsampling.sum_leaves(self.local, nodes, bitsets, unpartitioned, table, sums)
        return np.asarray(sums[:: self.local.n_columns].sum(axis=0))

    def compute_max_ratios(self) -> Floats:
        chunk = self._chunks[0]
        maxima = np.zeros(self.config.n_classes)
        row_weight = np.empty(0) if self._sample_weight is None else self._sample_weight
        labels = self._binned.labels
        reweighting.compute_max_ratios(labels, chunk.weight, chunk.n_rescales, row_weight, maxima)
        return maxima

    def sum_squared_weights(self, scales: Floats) -> int:
        copies = self._sample_weight
        if copies is None or not self.config.stats.has_integer_weights:
            copies = np.empty(0)
        weight = self._chunks[0].weight
        return reweighting.sum_squared_weights(self._binned.labels, weight, copies, scales)

    def sum_high_weight_rows(self, scales: Floats, min_weight: float) -> float:
        rows = self._find_high_weight_rows(scales, min_weight)
        return float(self._compute_weights(rows, scales).sum())

    def list_high_weight_keys(self, scales: Floats, min_weight: float) -> Array:
        return np.unique(self._row_keys[self._find_high_weight_rows(scales, min_weight)])

    def list_copies(self, keys: Array, scales: Floats) -> WeightedRows:
        rows = find_keys(self._row_keys, keys)
        weights = self._compute_weights(rows, scales)
        initial = np.ones(len(rows)) if self._sample_weight is None else self._sample_weight[rows]
        return WeightedRows(self._row_keys[rows], self._binned.labels[rows], weights, initial)

    def remove_rows(self, keys: Array) -> None:
        self._chunks[0].weight[find_keys(self._row_keys, keys)] = 0
        self.local.copy_weights()

    def build_raw_histograms(self, windows: Sequence[Window]) -> list[tuple[Floats, Ints]]:
        self._load_raw_columns(windows)
        return [self._build_raw_histogram(window) for window in windows]

    def move_edges(self, moves: Sequence[EdgeMove]) -> BinStats:
        stats = BinStats.make_empty(2 * len(moves))
        binned = self._binned
        for index, (window, code, edge) in enumerate(moves):
            values = self._raw_columns[window.feature]
            rows = np.flatnonzero((values >= window.low) & (values <= window.high))
            is_above = values[rows] > edge
            np.minimum.at(stats.low, 2 * index + is_above, values[rows])
            np.maximum.at(stats.high, 2 * index + is_above, values[rows])
            np.add.at(stats.counts, 2 * index + is_above, 1)
            if self.config.stats.is_sparse:
                if window.low <= 0 <= window.high:
                    binned.default_code[window.feature] = code + (edge < 0)
                lower_bin = int(binned.offset[window.feature]) + code
                entry_bins = binned.entry_bins
                entries = np.flatnonzero((entry_bins == lower_bin) | (entry_bins == lower_bin + 1))
                entry_rows = binned.row_start.searchsorted(entries, "right") - 1
                entry_bins[entries] = lower_bin + (values[entry_rows] > edge)
            else:
                binned.by_row[rows, window.feature] = code + is_above
                if binned.by_feature.size:
                    binned.by_feature[window.feature, rows] = code + is_above
        if moves and len(binned.row_start) and not self.config.stats.is_sparse:
            binned.update_entries()
        self._raw_columns = {}
        return stats

    def close(self) -> None:
        self.thread_pool.close()

    @cached_property
    def _row_keys(self) -> Array:
        schema = self.config.stats.schema
        keys = [compute_row_keys(as_table(batch.X), schema) for batch in self._read()]
        return np.asarray(np.concatenate(keys)[self._source_indices])

    def _compute_weights(self, rows: Ints, scales: Floats) -> Floats:
        """Return the normalized weights of `rows`, as fractions of the round's total."""
        return np.asarray(self._chunks[0].weight[rows] * scales[self._binned.labels[rows]])

    def _find_high_weight_rows(self, scales: Floats, min_weight: float) -> Ints:
        """Return the rows whose weight per unit of sample weight exceeds `min_weight`."""
        stored_weights = self._chunks[0].weight
        limit = min_weight if self._sample_weight is None else min_weight * self._sample_weight
        # Filter by the maximum scale first, which rejects most rows without a label lookup.
        rows = np.flatnonzero(stored_weights > limit / scales.max())
        row_limits = np.broadcast_to(limit, stored_weights.shape)[rows]
        return np.asarray(rows[self._compute_weights(rows, scales) > row_limits])

    def _predict_scores(self, model: Ensemble, n_threads: int) -> Floats:
        scores = np.vstack([model.scores(batch.X, n_jobs=n_threads) for batch in self._read()])
        return np.asarray(scores[self._source_indices])

    def _compute_start_log_factors(self) -> Floats:
        assert self._start_scores is not None
        outputs = slice(None) if self._task == NONE else slice(self._task, self._task + 1)
        return compute_log_factors(self._start_scores[:, outputs], self._binned.labels)

    def _get_node_rows(self, node: int) -> Ints:
        chunks = self.local.first_column
        return np.concatenate([chunk.node_rows.collect_rows(node) for chunk in chunks])

    def _load_raw_columns(self, windows: Sequence[Window]) -> None:
        """Reread the unbinned features of `windows`, and cache them in the shard's row order."""
        features = np.unique([window.feature for window in windows])
        schema = self.config.stats.schema
        matrices = (Matrix(as_table(batch.X), schema, features) for batch in self._read())
        blocks = [matrix.read_block(slice(0, matrix.n_rows)) for matrix in matrices]
        columns = np.hstack(blocks)[:, self._source_indices]
        self._raw_columns = dict(zip(features.tolist(), columns, strict=True))

    def _build_raw_histogram(self, window: Window) -> tuple[Floats, Ints]:
        """Return the distinct values in `window`, and each class's weight at each."""
        rows = self._get_node_rows(window.node)
        values = self._raw_columns[window.feature][rows]
        is_inside = (values >= window.low) & (values <= window.high)
        rows = rows[is_inside]
        unique_values, inverse = np.unique(values[is_inside], return_inverse=True)
        histogram = np.zeros((self.config.n_classes, len(unique_values)), np.int64)
        quantized = (self._chunks[0].weight[rows] + 0.5).astype(np.int64)
        np.add.at(histogram, (self._binned.labels[rows], inverse), quantized)
        return unique_values, histogram


def compute_log_factors(scores: Floats, labels: Ints) -> Floats:
    """Return the log of each row's boosting factor: -2 times its class's score, plus a constant."""
    if scores.shape[1] == 1:
        return np.where(labels == 1, -scores[:, 0], scores[:, 0])
    return np.asarray(-2 * scores[np.arange(len(labels)), labels])


def compile_row_kernels(n_values: int, compiles_all: bool) -> None:
    """Compile the weight update for features with `n_values` bins, by calling it on no rows.

    With `compiles_all`, also compile the kernels that only Dask workers and very long fits call.
    """
    offset = np.array([0, 1], np.uint32)
    bins = Bins(np.zeros(0), np.array([0, n_values]), offset, offset[:1], np.zeros(1, bool))
    local = make_empty_data(bins, (1, bins.histogram_width), ThreadPool(1))
    pool = np.zeros((1, 1, bins.histogram_width), np.int64)
    no_indices = np.zeros(0, np.int64)
    tree = np.zeros(0, NODE), np.zeros((0, 0), np.uint8), no_indices
    table = np.zeros((0, 0))
    reweighting.update_weights(local, *tree, table, np.zeros(1, np.int64), pool)
    if compiles_all:
        reweighting.sum_weights(local.binned, local.chunks[0], *tree, table, no_indices)
        split_indices(local, *tree, no_indices)
        compute_histograms(local, no_indices, no_indices, pool)
