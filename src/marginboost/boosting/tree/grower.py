"""Grow one tree from histograms, with the training data in this process or on Dask workers.

A tree is an array of node records in creation order, so siblings are adjacent. Each chunk's
`NodeRows` holds a node's rows. Its histogram, if any, is a *slot* of the pool::

          0           tree.nodes    |  0  |  1  |  2  |  3  |  4  |
         / \\            left           1     3     -     -     -
        1   2           slot           0     -     1     3     2
       / \\
      3   4

    tree.pool[slot]     feature 0     feature 1         total
      channel 0       | NaN | 1 | 2 | NaN | 1 | 2 | 3 |       |   weight of class 0
      channel 1       | NaN | 1 | 2 | NaN | 1 | 2 | 3 |       |   weight of class 1
      channel 2       | NaN | 1 | 2 | NaN | 1 | 2 | 3 |       |   rows, if min_samples_leaf > 1

Slot 0 always holds the root's histogram, which `RowWeights` updates between rounds. Growth repeats
five steps, one depth at a time or, with `max_leaf_nodes`, one node at a time:

FIND        Find the best split of each node in `tree.pending`.
SPLIT       Create the children of those nodes.
PARTITION   Partition their rows, unless both children must be leaves.
ASSIGN      Mark the children as pending, and choose which of them get histograms.
HISTOGRAMS  Build each smaller child's histogram; the larger child's follows by subtraction.
            Small nodes get none, and their splits are found directly from their rows.

The loop is one kernel, so a small tree costs one call from Python. The kernel returns early if the
arrays are full or the rows are remote. `TreeGrower` then handles that step and resumes it.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from marginboost.boosting.binning.encoding import BinStats
from marginboost.boosting.data.histograms import compute_histograms
from marginboost.boosting.data.node_record import NODE, ROOT
from marginboost.boosting.data.node_rows import INITIAL_NODE_CAPACITY
from marginboost.boosting.data.partitioning import split_indices
from marginboost.boosting.data.training_data import ShardConfig, TrainingData
from marginboost.boosting.tree.frontier import (
    COUNTS,
    FINAL_NODE,
    SUMMARY,
    FinalTree,
    Frontier,
    TreeState,
    apply_splits,
    assign_slots,
    finalize_tree,
    initialize_root,
    set_totals,
)
from marginboost.boosting.tree.gini import CRITERIA
from marginboost.boosting.tree.splitting import SplitContext, Splitter, find_splits, make_splitter
from marginboost.jit.decorators import kernel, subroutine, to_signed
from marginboost.jit.struct import Struct
from marginboost.jit.thread_pool import parallel_for
from marginboost.utils.arrays import Array, Floats, Ints, compute_offsets

START, FIND, SPLIT, PARTITION, ASSIGN, HISTOGRAMS, FINISH, DONE = range(8)

# Costs, in units of scanning one histogram cell.
_ROW_READ_COST = 4  # Reading one row for one feature.
_CATEGORY_SORT_COST = 15  # Sorting one category, unless a bound rules its feature out.
_FEATURE_COST = 50  # The overhead of scanning one feature.
_THREAD_START_COST = 25_000  # Per tree. Less work would not amortize in a short fit.
_MIN_CELLS_PER_THREAD = 6000  # With fewer, dispatching costs more than it saves.
_MIN_PAIRS_PER_THREAD = 4  # With fewer, dividing the nodes among threads balances poorly.
_MIN_FEATURES_PER_THREAD = 4  # Likewise for dividing the features.

_MAX_LOG2_WIDTH = 30  # A wider tree could have more nodes than an int32 can index.
_MAX_PAIRS = 4096  # Per step. Larger batches would save a negligible number of calls.
_MAX_GAINS = 1 << 19  # Pairs times features, which keeps `tree.gains` within 8 MiB.
_CODES_PER_POOL_CELL = 4  # A cell has 8 bytes, so the pool matches two copies of the codes.
_MIN_POOL_CELLS = 1 << 20  # 8 MiB is acceptable for data of any size.
_MIN_SLOTS = 4  # For the root, two children, and one more to descend.
_MIN_HISTOGRAM_ROWS = 16  # Fewer rows are faster to read directly, for any bin count.


class GrowerState(Struct):
    """The arguments of `run_growth_steps`.

    Attributes
    ----------
    splitters : tuple of Splitter
        One per thread. All refer to the same tree, context and data.
    scan_costs : ndarray of shape (n_features + 1,)
        The cumulative cost, in cells, of scanning the features' histograms.
    is_remote : bool
        Whether the rows are on other machines.
    """

    splitters: tuple[Splitter, ...]
    frontier: Frontier
    final_tree: FinalTree
    n_rows: int
    scan_costs: Ints
    is_remote: bool


@kernel
def run_growth_steps(state: GrowerState, step: int, stop: int, seed: int) -> int:
    """Run the steps from `step` up to `stop`. Return `stop`, or the step that needs Python."""
    tree = state.splitters[0].tree
    local = state.splitters[0].local
    frontier = state.frontier
    counts = frontier.counts[0]
    while step != stop:
        if state.is_remote and (step == PARTITION or step == HISTOGRAMS):  # noqa: SIM109
            break
        if step == START:
            initialize_root(tree, frontier, state.n_rows, seed)
        elif step == FIND:
            _find_pending_splits(state)
        elif step == SPLIT:
            if not apply_splits(tree, frontier):
                break
            if not counts["split"]:
                step = FINISH
                continue
        elif step == PARTITION:
            parents = frontier.to_partition[: counts["split"]]
            split_indices(local, tree.nodes, tree.bitsets, parents, frontier.n_left)
        elif step == ASSIGN:
            assign_slots(tree, frontier)
        elif step == HISTOGRAMS:
            node_ids = frontier.to_compute[: counts["computed"]]
            compute_histograms(local, node_ids, frontier.slots[: len(node_ids)], tree.pool)
        else:
            finalize_tree(tree, state.final_tree)
        step = get_next_step(step)
    return step


@subroutine
def get_next_step(step: int) -> int:
    return FIND if step == HISTOGRAMS else step + 1


@subroutine
def _find_pending_splits(state: GrowerState) -> None:
    """Find the splits of the pending nodes, in parallel over nodes or over features."""
    task_slots = state.splitters[0].local.task_slots
    counts = state.frontier.counts[0]
    n_pairs = counts["pending"]
    n_features = len(state.splitters[0].context.is_categorical)
    scan_cost = 2 * counts["computed"] * state.scan_costs[-1]
    read_cost = _ROW_READ_COST * counts["read"] * n_features
    n_chunks = min(len(state.splitters), 1 + (scan_cost + read_cost) // _MIN_CELLS_PER_THREAD)
    # A thread that always scans the same features has their histograms in its cache.
    prefers_features = scan_cost > read_cost and n_features >= _MIN_FEATURES_PER_THREAD * n_chunks
    by_features = n_chunks > 1 and (prefers_features or n_pairs < _MIN_PAIRS_PER_THREAD * n_chunks)
    if by_features:
        parallel_for(task_slots, n_chunks, _compute_chunk_gains, (state, n_pairs, n_chunks))
        n_chunks = min(n_chunks, n_pairs)
    parallel_for(task_slots, n_chunks, _choose_splits, (state, n_pairs, n_chunks, by_features))


@subroutine
def _compute_chunk_gains(chunk_index: int, state: GrowerState, n_pairs: int, n_chunks: int) -> None:
    """Compute the gains of one chunk of the features, in every pending node."""
    splitter = state.splitters[chunk_index]
    first = _find_first_feature(state.scan_costs, chunk_index, n_chunks)
    stop = _find_first_feature(state.scan_costs, chunk_index + 1, n_chunks)
    find_splits(splitter, (n_pairs, 0, 1), (first, stop), False)


@subroutine(optimize="size")
def _find_first_feature(scan_costs: Ints, chunk_index: int, n_chunks: int) -> int:
    """Return the first feature of a chunk, for chunks of about equal cost."""
    target = 2 * scan_costs[-1] * chunk_index // n_chunks
    feature = 0
    while feature < len(scan_costs) - 1 and scan_costs[feature] + scan_costs[feature + 1] < target:
        feature += 1
    return feature


@subroutine
def _choose_splits(
    chunk_index: int, state: GrowerState, n_pairs: int, n_chunks: int, has_gains: bool
) -> None:
    """Choose the splits of one chunk of the pending nodes."""
    splitter = state.splitters[chunk_index]
    n_remaining = 0 if has_gains else len(splitter.context.is_categorical)
    find_splits(splitter, (n_pairs, chunk_index, n_chunks), (0, n_remaining), True)


@dataclass(frozen=True)
class TreeParams:
    """The hyperparameters of tree growth. None means no limit."""

    max_depth: int | None
    min_samples_leaf: int
    min_weight_fraction_leaf: float
    max_leaf_nodes: int | None
    max_features: int
    criterion: str
    subsample: float
    seed: int
    min_samples_split: int
    class_factors: Floats | None

    @property
    def is_stump(self) -> bool:
        return self.max_depth == 1 or self.max_leaf_nodes == 2


class GrownTree(NamedTuple):
    """A tree, as views of a `FinalTree` that the next tree overwrites."""

    nodes: Array
    unpartitioned: Ints
    weights: Floats
    votes: Ints
    misclassified: Ints
    error: float
    within_bin_error: float


class TreeGrower:
    """Grows the trees of a fit. `tree.pool[0]` must hold the root's histogram."""

    def __init__(
        self, config: ShardConfig, params: TreeParams, data: TrainingData, bin_stats: BinStats
    ) -> None:
        self.data = data
        self.bin_stats = bin_stats
        self.n_rows = config.stats.n_rows
        self._seed = params.seed

        depth = min(params.max_depth or self.n_rows, self.n_rows)
        self.context = _make_context(config, params)
        self.update_value_ranges()
        self.tree = _make_tree(config, params, depth)

        bin_costs = self.tree.pool.shape[1] + _CATEGORY_SORT_COST * config.bins.is_categorical
        scan_costs = compute_offsets(np.diff(config.bins.offset) * bin_costs + _FEATURE_COST)
        tree_cost = int(scan_costs[-1]) * (2**config.histogram_depth - 1)
        n_threads = max(len(data.local.chunks), 1 + tree_cost // _THREAD_START_COST)
        n_threads = min(n_threads, data.thread_pool.size)
        data.thread_pool.start(n_threads)

        is_remote = len(data.local.binned.labels) < self.n_rows
        can_read_rows = not (is_remote or config.stats.is_sparse)
        reads_rows = can_read_rows and depth > 1
        make_for_thread = partial(make_splitter, self.tree, self.context, data.local, reads_rows)
        self._state = GrowerState(
            splitters=tuple(map(make_for_thread, range(n_threads))),
            frontier=_make_frontier(self.tree, params, depth, can_read_rows),
            final_tree=_make_final_tree(self.tree),
            n_rows=self.n_rows,
            scan_costs=scan_costs,
            is_remote=is_remote,
        )

    def grow_tree(self, round_number: int) -> GrownTree:
        return self._grow_from(START, self._seed + round_number)

    def subsample_rows(self, round_number: int) -> None:
        """Restrict growth to a subsample of the rows, until `evaluate_on_all_rows`."""
        self._all_totals = self._get_root_totals().copy()
        self._state.n_rows = self.data.subsample_rows(self._seed + round_number)
        self.compute_root_histogram()

    def evaluate_on_all_rows(self, grown: GrownTree) -> GrownTree:
        """Return `grown` with all rows' weights. Only the root histogram's totals stay valid."""
        tree = self.tree
        n_nodes = len(grown.nodes)
        # The leaf with the most weight tends to have the most rows, and follows by subtraction.
        major_leaf = int(grown.weights.sum(axis=1).argmax())
        nodes, bitsets = tree.nodes[:n_nodes], tree.bitsets[:n_nodes]
        sums = self.data.sum_leaves(nodes, bitsets, grown.unpartitioned, major_leaf)
        sums[major_leaf] = self._all_totals - sums.sum(axis=0)
        set_totals(tree, grown.nodes, sums)
        self._get_root_totals()[:] = self._all_totals
        self._state.n_rows = self.n_rows
        return self._grow_from(FINISH, 0)

    def compute_root_histogram(self) -> None:
        """Rebuild slot 0 from the rows."""
        frontier = self._state.frontier
        frontier.to_compute[0] = ROOT
        frontier.slots[0] = 0
        frontier.counts["computed"] = 1
        self._run_until(HISTOGRAMS, FIND, 0)

    def update_value_ranges(self) -> None:
        """Recompute `context.low` and `context.high` from `bin_stats`."""
        stats, context = self.bin_stats, self.context
        _fill_empty_bins(stats.low, stats.high, context.offset, context.low, context.high)

    def _get_root_totals(self) -> Ints:
        return self.tree.pool[0, : len(self.tree.scales), -1]

    def _run_until(self, step: int, stop: int, seed: int) -> None:
        """Run from `step` to `stop`, handling reallocation and remote steps in Python."""
        while (step := run_growth_steps(self._state, step, stop, seed)) != stop:
            if step == SPLIT:
                self._expand_capacity()
            else:
                self._run_remote_step(step)
                step = get_next_step(step)

    def _grow_from(self, step: int, seed: int) -> GrownTree:
        """Finish the tree from `step`, and return it as views of the reused buffers."""
        self._run_until(step, DONE, seed)
        result = self._state.final_tree
        n_nodes, n_unpartitioned, *errors = result.summary.item()
        n_leaves = (n_nodes + 1) // 2
        nodes, unpartitioned = result.nodes[:n_nodes], result.unpartitioned[:n_unpartitioned]
        weights, votes = result.weights[:n_leaves], result.votes[:n_leaves]
        return GrownTree(nodes, unpartitioned, weights, votes, result.misclassified, *errors)

    def _run_remote_step(self, step: int) -> None:
        """Run PARTITION or HISTOGRAMS on the workers."""
        tree = self.tree
        frontier = self._state.frontier
        counts = frontier.counts[0]
        if step == PARTITION:
            parents = frontier.to_partition[: counts["split"]]
            n_left = self.data.split_indices(tree.nodes, tree.bitsets, parents, len(tree.nodes))
            frontier.n_left[: len(parents)] = n_left
        elif count := counts["computed"]:
            node_ids = frontier.to_compute[:count]
            self.data.compute_histograms(node_ids, frontier.slots[:count], tree.pool)

    def _expand_capacity(self) -> None:
        """Double the node arrays if they are full, and otherwise the histogram pool."""
        tree = self.tree
        frontier = self._state.frontier
        counts = frontier.counts[0]
        if counts["nodes"] + 2 * counts["ready"] > len(tree.nodes):
            for name in ("nodes", "totals", "left_totals", "bitsets"):
                setattr(tree, name, _double_length(getattr(tree, name)))
            frontier.ready = _double_length(frontier.ready)
            self._state.final_tree = _make_final_tree(tree)
            self.data.local.reserve_nodes(len(tree.nodes))
            return
        n_slots = len(tree.pool)
        n_free = int(counts["free"])
        frontier.free = _double_length(frontier.free)
        frontier.free[n_free : n_free + n_slots] = np.arange(n_slots, 2 * n_slots)
        counts["free"] += n_slots
        tree.pool = _double_length(tree.pool)


def _make_context(config: ShardConfig, params: TreeParams) -> SplitContext:
    """Collect the bin layout and split constraints, leaving `low` and `high` uninitialized."""
    bins = config.bins
    return SplitContext(
        offset=bins.offset,
        is_categorical=bins.is_categorical,
        low=np.empty(bins.histogram_width),
        high=np.empty(bins.histogram_width),
        min_rows=params.min_samples_leaf,
        min_fraction=params.min_weight_fraction_leaf,
        n_sampled=params.max_features,
        criterion=CRITERIA.index(params.criterion),
        # Small nodes often tie. A fixed order would make all trees repeat the same errors.
        shuffles_ties=not params.is_stump,
    )


def _make_tree(config: ShardConfig, params: TreeParams, depth: int) -> TreeState:
    """Allocate the initial nodes, and a histogram pool sized by the depth and the data."""
    n_rows = config.stats.n_rows
    n_features = config.bins.n_features
    max_width = min(2 ** min(depth - 1, _MAX_LOG2_WIDTH), params.max_leaf_nodes or n_rows, n_rows)
    n_pairs = min(max_width, max(_MAX_GAINS // n_features, 1), _MAX_PAIRS)
    pool_cells = max(n_rows * n_features // _CODES_PER_POOL_CELL, _MIN_POOL_CELLS)
    max_slots = max(pool_cells // math.prod(config.histogram_shape), _MIN_SLOTS)
    n_slots = 1 if depth == 1 else min(max_width + 1, max_slots)
    max_categories = int(np.diff(config.bins.offset)[config.bins.is_categorical].max(initial=0))
    n_nodes = INITIAL_NODE_CAPACITY  # It doubles on demand.
    return TreeState(
        nodes=np.zeros(n_nodes, NODE),
        totals=np.zeros((n_nodes, config.n_classes), np.int64),
        left_totals=np.zeros((n_nodes, config.n_classes), np.int64),
        bitsets=np.zeros((n_nodes, math.ceil(max_categories / 8)), np.uint8),
        pool=np.zeros((n_slots, *config.histogram_shape), np.int64),
        pending=np.zeros(n_pairs, np.int64),
        gains=np.zeros((2 * n_pairs, n_features)),
        scales=np.zeros(config.n_classes),
        class_factors=np.ones(config.n_classes)
        if params.class_factors is None
        else params.class_factors,
        split_scales=np.zeros(config.n_classes),
    )


def _make_frontier(
    tree: TreeState, params: TreeParams, depth: int, can_read_rows: bool
) -> Frontier:
    """Allocate the node queues, and set the minimum row count for building a histogram."""
    # A histogram is faster once a node has more rows than one feature has cells.
    cells_per_feature = tree.pool[0].size // tree.gains.shape[1]
    min_histogram_rows = max(cells_per_feature, _MIN_HISTOGRAM_ROWS) if can_read_rows else 0
    return Frontier(
        counts=np.zeros(1, COUNTS),
        ready=np.zeros(len(tree.nodes), np.int64),
        free=np.zeros(len(tree.pool), np.int64),
        to_partition=np.zeros_like(tree.pending),
        n_left=np.zeros_like(tree.pending),
        to_compute=np.zeros_like(tree.pending),
        slots=np.zeros_like(tree.pending),
        max_depth=depth,
        max_leaves=params.max_leaf_nodes or 0,
        min_split_rows=max(params.min_samples_split, 2 * params.min_samples_leaf),
        min_histogram_rows=min_histogram_rows,
    )


def _make_final_tree(tree: TreeState) -> FinalTree:
    """Allocate the output arrays for as many nodes as `tree` can hold."""
    n_nodes, n_classes = tree.totals.shape
    n_leaves = n_nodes // 2 + 1
    return FinalTree(
        nodes=np.zeros(n_nodes, FINAL_NODE),
        unpartitioned=np.zeros(n_nodes, np.int64),
        weights=np.zeros((n_leaves, n_classes)),
        votes=np.zeros(n_leaves, np.int32),
        misclassified=np.zeros(n_classes, np.int64),
        summary=np.zeros(1, SUMMARY),
    )


def _double_length(array: Array) -> Array:
    resized_array = np.zeros((2 * len(array), *array.shape[1:]), array.dtype)
    resized_array[: len(array)] = array
    return resized_array


@kernel
def _fill_empty_bins(
    low: Floats, high: Floats, offset: Ints, next_low: Floats, last_high: Floats
) -> None:
    """Write each feature's suffix minima to `next_low`, and its prefix maxima to `last_high`."""
    for feature in range(len(offset) - 1):
        first, stop = to_signed(offset[feature]), to_signed(offset[feature + 1])
        minimum = np.inf
        maximum = -np.inf
        for step in range(stop - first):
            minimum = min(minimum, low[stop - 1 - step])
            next_low[stop - 1 - step] = minimum
            maximum = max(maximum, high[first + step])
            last_high[first + step] = maximum
