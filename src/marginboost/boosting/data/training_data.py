"""The interface through which a tree learner queries and updates the training data.

Every result is a sum, a maximum or a list, so `remote` can reduce the results of many shards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from marginboost.boosting.binning.edges import Bins
from marginboost.boosting.binning.encoding import BinStats
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.boosting.data.node_record import NONE
from marginboost.boosting.data.work_grid import LocalData
from marginboost.ensemble.model import Ensemble
from marginboost.jit.thread_pool import ThreadPool
from marginboost.utils.arrays import Array, Floats, Ints

SQUARES_SCALE = 2**60  # Fixed-point scale: squared fractions sum to at most 1, exactly in int64.


@dataclass(frozen=True)
class ShardConfig:
    """The settings that a shard needs before it reads its rows.

    Attributes
    ----------
    counts_rows : bool
        Whether histograms have a row count channel.
    histogram_depth : int
        The approximate tree depth down to which nodes have histograms.
    start : Ensemble or None
        The model to warm start from.
    one_vs_rest : ndarray of shape (n_classes,) or None
        For one-vs-rest fits, the `class_weight` factor of each class.
    subsample : float
        The fraction of the rows that each tree is grown on.
    """

    stats: TrainingStats
    bins: Bins
    counts_rows: bool
    histogram_depth: int
    is_streamed: bool
    start: Ensemble | None
    one_vs_rest: Floats | None
    subsample: float

    @property
    def n_tasks(self) -> int:
        """The number of trees per round. Each task has its own labels and weights."""
        return 1 if self.one_vs_rest is None else len(self.one_vs_rest)

    @property
    def n_classes(self) -> int:
        """The number of classes in one task."""
        return max(len(self.stats.classes), 2) if self.one_vs_rest is None else 2

    @property
    def count_channel(self) -> int:
        """The index of the row count channel, which follows the class channels, or NONE."""
        return self.n_classes if self.counts_rows else NONE

    @property
    def histogram_shape(self) -> tuple[int, int]:
        n_channels = self.n_classes + self.counts_rows
        return n_channels, self.bins.histogram_width


class Window(NamedTuple):
    """A range of one feature's raw values among one node's rows."""

    node: int
    feature: int
    low: float
    high: float


class EdgeMove(NamedTuple):
    """A new upper `edge` for the bin `code`. That bin and the next cover `window`."""

    window: Window
    code: int
    edge: float


class WeightedRows(NamedTuple):
    """The keys, labels, normalized weights and `sample_weight` values of selected rows."""

    keys: Array
    labels: Ints
    weights: Floats
    sample_weights: Floats


class TrainingData(Protocol):
    """The binned rows of a fit and their weights, local or distributed.

    `unpartitioned` lists the nodes that still hold rows: leaves, and parents of two leaves.

    Attributes
    ----------
    thread_pool : ThreadPool
        The threads of this process, which split finding also uses.
    local : LocalData
        The rows in this process: either all or none.
    """

    thread_pool: ThreadPool
    local: LocalData

    def select_task(self, task: int) -> None:
        """Save the current weights, and load the labels and weights of `task`."""

    def get_initial_stats(self) -> tuple[BinStats, Floats]:
        """Return the bin statistics, and each class's maximum log factor under `config.start`."""

    def initialize_weights(self, max_logs: Floats, factors: Floats) -> None:
        """Set the weights, relative to each class's `max_logs` and multiplied by `factors`."""

    def split_indices(self, nodes: Array, bitsets: Array, node_ids: Ints, n_nodes: int) -> Ints:
        """Partition the rows of `nodes[node_ids]`, and return left counts. IDs are < `n_nodes`."""

    def compute_histograms(self, node_ids: Ints, slots: Ints, pool: Ints) -> None:
        """Set `pool[slots[i]]` to the histogram of node `node_ids[i]`."""

    def update_weights(
        self, nodes: Array, bitsets: Array, unpartitioned: Ints, table: Floats, pool: Ints
    ) -> None:
        """Multiply weights by `table[leaf, class]`, and add the change to `pool[0]`."""

    def sum_weights(self, nodes: Array, bitsets: Array, unpartitioned: Ints, table: Floats) -> Ints:
        """Return each class's sum of weight * `table[leaf, class]`, then the nonzero term count."""

    def subsample_rows(self, seed: int) -> int:
        """Restrict the root to the subsample for `seed`, and return its row count."""

    def sum_leaves(
        self, nodes: Array, bitsets: Array, unpartitioned: Ints, skipped_leaf: int
    ) -> Ints:
        """Undo `subsample_rows`, and return the weight totals, shape (n_leaves, n_classes).

        `nodes` holds exactly the tree's nodes. The totals of `skipped_leaf` are left at 0.
        """

    def compute_max_ratios(self) -> Floats:
        """Return each class's maximum ratio of a row's weight to its `sample_weight`."""

    def sum_squared_weights(self, scales: Floats) -> int:
        """Sum squared weight fractions, times `SQUARES_SCALE`. Integer weights count as copies."""

    def sum_high_weight_rows(self, scales: Floats, min_weight: float) -> float:
        """Sum the weight of the rows that are above `min_weight` times their sample weight."""

    def list_high_weight_keys(self, scales: Floats, min_weight: float) -> Array:
        """Return the distinct keys of the high-weight rows."""

    def list_copies(self, keys: Array, scales: Floats) -> WeightedRows:
        """Return every row whose key is in `keys`."""

    def remove_rows(self, keys: Array) -> None:
        """Zero the weight of every row whose key is in `keys`."""

    def build_raw_histograms(self, windows: Sequence[Window]) -> list[tuple[Floats, Ints]]:
        """Return each window's distinct raw values and their (n_classes, n_values) histogram."""

    def move_edges(self, moves: Sequence[EdgeMove]) -> BinStats:
        """Re-encode windows of the last `build_raw_histograms` call; return two bins per move."""

    def close(self) -> None:
        """Release threads and workers."""
