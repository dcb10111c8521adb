"""Training data on a Dask cluster: each call goes to all shards, and the results are reduced."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from marginboost.boosting.binning.encoding import BinStats
from marginboost.boosting.data.shard import Shard
from marginboost.boosting.data.training_data import (
    EdgeMove,
    ShardConfig,
    TrainingData,
    WeightedRows,
    Window,
)
from marginboost.boosting.data.work_grid import make_empty_data
from marginboost.jit.thread_pool import ThreadPool
from marginboost.sources.batches import Source
from marginboost.utils.arrays import Array, Floats, Ints

if TYPE_CHECKING:
    from marginboost.sources.dask.actors import Actors


def bin_training_data(source: Source, config: ShardConfig, n_threads: int) -> TrainingData:
    """Encode the rows of `source` where they are stored: in this process, or on its workers."""
    actors = source.start_actors(partial(_WorkerShard, config))
    if actors is not None:
        return RemoteData(config, actors, n_threads)
    return Shard(config, source.read_batches, config.stats.batch_rows, n_threads)


class _WorkerShard(Shard):
    """A shard that returns its histograms, since it cannot write to the client's pool."""

    def build_histograms(self, node_ids: Ints) -> Ints:
        pool = np.empty((len(node_ids), *self.config.histogram_shape), np.int64)
        self.compute_histograms(node_ids, np.arange(len(node_ids)), pool)
        return pool

    def compute_root_delta(self, nodes: Array, bitsets: Array, table: Floats) -> Ints:
        pool = np.zeros((1, *self.config.histogram_shape), np.int64)
        self.update_weights(nodes, bitsets, np.arange(len(nodes)), table, pool)
        return pool


class RemoteData:
    """`TrainingData` for shards on workers. Only the nodes that a call needs are sent."""

    def __init__(self, config: ShardConfig, actors: Actors, n_threads: int) -> None:
        self.thread_pool = ThreadPool(n_threads)
        self.local = make_empty_data(config.bins, config.histogram_shape, self.thread_pool)
        self._config = config
        self._actors = actors

    def select_task(self, task: int) -> None:
        self._actors.call_method("select_task", task)

    def get_initial_stats(self) -> tuple[BinStats, Floats]:
        bin_stats, max_logs = zip(*self._actors.call_method("get_initial_stats"), strict=True)
        empty_stats = BinStats.make_empty(self._config.bins.histogram_width)
        return reduce(BinStats.merge_stats, bin_stats, empty_stats), np.max(max_logs, axis=0)

    def initialize_weights(self, max_logs: Floats, factors: Floats) -> None:
        self._actors.call_method("initialize_weights", max_logs, factors)

    def split_indices(self, nodes: Array, bitsets: Array, node_ids: Ints, n_nodes: int) -> Ints:
        return self._sum_over_nodes("split_indices", nodes, bitsets, node_ids, n_nodes)

    def compute_histograms(self, node_ids: Ints, slots: Ints, pool: Ints) -> None:
        pool[slots] = self._sum_results("build_histograms", node_ids)

    def update_weights(
        self, nodes: Array, bitsets: Array, unpartitioned: Ints, table: Floats, pool: Ints
    ) -> None:
        tree = nodes[unpartitioned], bitsets[unpartitioned]
        pool[:1] += self._sum_results("compute_root_delta", *tree, table)

    def sum_weights(self, nodes: Array, bitsets: Array, unpartitioned: Ints, table: Floats) -> Ints:
        return self._sum_over_nodes("sum_weights", nodes, bitsets, unpartitioned, table)

    def subsample_rows(self, seed: int) -> int:
        return int(self._sum_results("subsample_rows", seed))

    def sum_leaves(
        self, nodes: Array, bitsets: Array, unpartitioned: Ints, skipped_leaf: int
    ) -> Ints:
        return np.asarray(
            self._sum_results("sum_leaves", nodes, bitsets, unpartitioned, skipped_leaf)
        )

    def compute_max_ratios(self) -> Floats:
        return np.asarray(np.max(self._actors.call_method("compute_max_ratios"), axis=0))

    def sum_squared_weights(self, scales: Floats) -> int:
        return int(self._sum_results("sum_squared_weights", scales))

    def sum_high_weight_rows(self, scales: Floats, min_weight: float) -> float:
        return float(self._sum_results("sum_high_weight_rows", scales, min_weight))

    def list_high_weight_keys(self, scales: Floats, min_weight: float) -> Array:
        keys = self._actors.call_method("list_high_weight_keys", scales, min_weight)
        return np.unique(np.concatenate(keys))

    def list_copies(self, keys: Array, scales: Floats) -> WeightedRows:
        results = self._actors.call_method("list_copies", keys, scales)
        return WeightedRows(*map(np.concatenate, zip(*results, strict=True)))

    def remove_rows(self, keys: Array) -> None:
        self._actors.call_method("remove_rows", keys)

    def build_raw_histograms(self, windows: Sequence[Window]) -> list[tuple[Floats, Ints]]:
        histograms: list[tuple[Floats, Ints]] = []
        for results in zip(*self._actors.call_method("build_raw_histograms", windows), strict=True):
            values, counts = zip(*results, strict=True)
            unique_values, inverse = np.unique(np.concatenate(values), return_inverse=True)
            histogram = np.zeros((len(unique_values), self._config.n_classes), np.int64)
            np.add.at(histogram, inverse, np.hstack(counts).T)
            histograms.append((unique_values, histogram.T))
        return histograms

    def move_edges(self, moves: Sequence[EdgeMove]) -> BinStats:
        results = self._actors.call_method("move_edges", moves)
        return reduce(BinStats.merge_stats, results, BinStats.make_empty(2 * len(moves)))

    def close(self) -> None:
        self.thread_pool.close()
        self._actors.close()

    def _sum_over_nodes(
        self, method: str, nodes: Array, bitsets: Array, ids: Ints, argument: Any
    ) -> Ints:
        """Call `method(nodes, bitsets, ids, argument)`, sending only the nodes in `ids`."""
        tree = nodes[ids], bitsets[ids], np.arange(len(ids))
        return np.asarray(self._sum_results(method, *tree, argument))

    def _sum_results(self, method: str, *arguments: Any) -> Any:
        return sum(self._actors.call_method(method, *arguments))
