"""The built-in tree learner of the boosting loop.

A fit has one *task*, or with `multiclass="ovr"` one per class. All tasks share one grower and one
copy of the binned rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from marginboost.boosting.algorithms import Candidate, Step, build_leaves, compute_prior_scores
from marginboost.boosting.binning.edges import Bins
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.boosting.data.remote import bin_training_data
from marginboost.boosting.data.training_data import SQUARES_SCALE, ShardConfig, TrainingData
from marginboost.boosting.tree.bin_refinement import BinRefiner
from marginboost.boosting.tree.category_order import HIGH_CARDINALITY_BINS
from marginboost.boosting.tree.conflicts import ConflictRemover
from marginboost.boosting.tree.frontier import FINAL_NODE
from marginboost.boosting.tree.grower import GrownTree, TreeGrower, TreeParams
from marginboost.boosting.tree.weights import RowWeights
from marginboost.ensemble.forest import NUMERIC, Forest
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.model import Ensemble
from marginboost.sources.batches import Source
from marginboost.utils.arrays import Array, Floats, Ints, compute_offsets

_ROW_WEIGHT_INTERVAL = 8  # In rounds. `row_weight` changes slowly, and costs a pass over the rows.
_MAX_HISTOGRAM_DEPTH = 6  # Most deeper nodes are small enough to be read directly from their rows.
# After a tree with zero error, the minimum leaf weight is this multiple of the smallest leaf's.
_LEAF_GROWTH_FACTOR = 1.5
_MIN_ENLARGED_FRACTION = 1e-4  # Smaller limits would each cost a round and have no effect.
_MAX_ENLARGED_FRACTION = 0.15


class TreeLearner:
    """Bins the rows once, then grows each round's trees. `Learner` documents the methods.

    With `is_confidence_rated` and no `start` model, the scores start from the class prior.
    """

    def __init__(
        self,
        source: Source,
        stats: TrainingStats,
        bins: Bins,
        class_factors: Floats,
        params: TreeParams,
        start: Ensemble | None,
        n_threads: int,
        *,
        is_confidence_rated: bool,
        is_one_vs_rest: bool,
        removes_conflicts: bool,
    ) -> None:
        depth = min(params.max_depth or _MAX_HISTOGRAM_DEPTH, _MAX_HISTOGRAM_DEPTH)
        self._config = config = ShardConfig(
            stats=stats,
            bins=bins,
            counts_rows=params.min_samples_leaf > 1,
            histogram_depth=depth,
            is_streamed=source.single_batch is None,
            start=start,
            one_vs_rest=class_factors if is_one_vs_rest else None,
            subsample=params.subsample,
        )
        self.n_tasks = config.n_tasks
        self.n_classes = config.n_classes
        self._priors = None
        if is_confidence_rated and start is None and len(stats.classes) > 1:
            weight = stats.class_weight * class_factors
            task_totals = to_one_vs_rest(weight) if is_one_vs_rest else weight[None]
            self._priors = compute_prior_scores(task_totals)
        self._data = bin_training_data(source, config, n_threads)
        try:
            self._tasks = TaskSwitcher(config, params, self._data, class_factors, self._priors)
        except BaseException:
            self._data.close()
            raise
        self._grower = self._tasks.grower
        self._class_factors = class_factors
        self._conflict_removers: list[ConflictRemover] = []
        if removes_conflicts and len(stats.classes) > 1:
            weight = stats.class_weight
            task_totals = to_one_vs_rest(weight) if is_one_vs_rest else weight[None]
            self._conflict_removers = [
                ConflictRemover(self._data, weights, class_weight)
                for weights, class_weight in zip(self._tasks.task_weights, task_totals, strict=True)
            ]
        self._has_categories = bool(bins.is_categorical.any())
        bin_counts = np.diff(bins.offset)[bins.is_categorical]
        self._has_high_cardinality = bool((bin_counts >= HIGH_CARDINALITY_BINS).any())
        self._first_round = 1 if start is None else start.n_rounds + 1
        self._round_number = 0
        self._last_accepted_round = 0
        self._first_trees: list[int] = []  # Per round. The lists below have one item per tree.
        self._steps: list[Step] = []
        self._tree_tasks: list[int] = []
        self._trees: list[bytes] = []
        self._bitsets: list[Array] = []

    @property
    def conflict_fraction(self) -> float:
        factors = self._class_factors if self.n_tasks == 1 else np.ones(2)
        removers = self._conflict_removers
        return max((remover.compute_removed_fraction(factors) for remover in removers), default=0.0)

    def fit_candidate(self, round_number: int, task: int) -> Candidate:
        grower = self._grower
        self._tasks.select_task(task)
        if self._conflict_removers:
            self._conflict_removers[task].start_round(grower.tree.scales)
        is_due = (round_number - self._first_round) % _ROW_WEIGHT_INTERVAL == 0
        if self._has_high_cardinality and is_due:
            squares = self._data.sum_squared_weights(grower.tree.scales)
            grower.context.row_weight = squares / SQUARES_SCALE
        self._round_number = round_number
        tree_index = round_number * self.n_tasks + task
        if self._config.subsample < 1:
            grower.subsample_rows(tree_index)
            grown = self._tasks.refiner.grow_tree(tree_index)
            candidate = self._make_candidate(grower.evaluate_on_all_rows(grown))
            if candidate.has_edge:
                return candidate
            grower.compute_root_histogram()  # Retry on all rows, so one draw cannot end the fit.
        return self._make_candidate(self._tasks.refiner.grow_tree(tree_index))

    def accept_step(self, step: Step, is_last: bool) -> None:
        nodes = self._grown.nodes
        if self._round_number != self._last_accepted_round:
            self._last_accepted_round = self._round_number
            self._first_trees.append(len(self._trees))
        self._steps.append(step)
        self._tree_tasks.append(self._tasks.current)
        self._trees.append(nodes.tobytes())
        if self._has_categories:
            self._bitsets.append(self._grower.tree.bitsets[nodes["id"][nodes["is_categorical"]]])
        if not is_last:
            self._tasks.weights.apply_step(self._grown, step.output, step.value)

    def enlarge_leaves(self) -> bool:
        """Raise the minimum leaf weight; a row limit would make weights differ from copies."""
        weights = self._grown.weights
        min_leaf_weight = float(weights.sum(axis=1).min())
        fraction = max(_LEAF_GROWTH_FACTOR * min_leaf_weight, _MIN_ENLARGED_FRACTION)
        # A tree with one leaf per class, or with only large leaves, is not overfitted.
        if len(weights) <= weights.shape[1] or fraction > _MAX_ENLARGED_FRACTION:
            return False
        self._grower.context.min_fraction = fraction
        return True

    def compute_min_log_factor(self) -> float:
        return self._tasks.weights.compute_min_log_factor()

    def build_model(self, first: int, stop: int, info: ModelInfo) -> Ensemble:
        round_start = self._get_round_starts(first, stop)
        trees = slice(round_start[0], round_start[-1])
        nodes, tree_start = self._join_nodes(trees)
        set_start, categories = self._decode_bitsets(nodes, self._bitsets[trees])
        forest = Forest(
            tree_start,
            nodes["feature"],
            nodes["threshold"],
            nodes["left"],
            nodes["missing_left"],
            np.where(nodes["is_categorical"], np.cumsum(nodes["is_categorical"]) - 1, NUMERIC),
            set_start,
            categories,
            cover=nodes["cover"],
            gain=nodes["gain"],
        )
        priors = self._priors
        if first or priors is None:
            priors = np.zeros((self.n_tasks, self.n_classes))
        leaves = build_leaves(self._steps[trees], self.n_classes, priors[0])
        if self.n_tasks > 1:  # Each task's binary score becomes the score of its class.
            leaves = replace(
                leaves,
                round_start=round_start - round_start[0],
                output=np.repeat(self._tree_tasks[trees], np.diff(leaves.leaf_start)),
                intercept=np.diff(priors)[:, 0],
            )
        return Ensemble(forest, leaves, self._config.stats.classes, self._config.stats.schema, info)

    def compute_importances(self, stop: int) -> tuple[Array, Array, Floats]:
        round_start = self._get_round_starts(0, stop)
        nodes, tree_start = self._join_nodes(slice(0, round_start[-1]))
        rounds = np.repeat(np.arange(stop), np.diff(tree_start[round_start]))[nodes["gain"] > 0]
        nodes = nodes[nodes["gain"] > 0]
        return rounds, nodes["feature"], nodes["gain"] / np.bincount(rounds, nodes["gain"])[rounds]

    def close(self) -> None:
        self._data.close()

    def _make_candidate(self, grown: GrownTree) -> Candidate:
        self._grown = grown
        weights = grown.weights * self._grower.tree.class_factors
        return Candidate(weights, grown.votes, self._tasks.weights.compute_error(grown))

    def _get_round_starts(self, first: int, stop: int) -> Array:
        return np.array([*self._first_trees, len(self._trees)][first : stop + 1])

    def _join_nodes(self, span: slice) -> tuple[Array, Array]:
        trees = self._trees[span]
        node_counts = [len(tree) // FINAL_NODE.itemsize for tree in trees]
        return np.frombuffer(b"".join(trees), FINAL_NODE), compute_offsets(node_counts)

    def _decode_bitsets(self, nodes: Array, bitsets: Sequence[Array]) -> tuple[Array, Array]:
        """Convert bitsets of codes to offsets and concatenated lists of category indices."""
        if not bitsets:
            return np.zeros(1), np.zeros(0)
        features = self._config.stats.schema.features
        n_categories = np.array([len(feature.levels or ()) for feature in features])
        goes_left = np.unpackbits(np.concatenate(bitsets), axis=1, bitorder="little")[:, 1:]
        splits, categories = np.nonzero(goes_left)
        is_valid = categories < n_categories[nodes["feature"][nodes["is_categorical"]]][splits]
        set_sizes = np.bincount(splits[is_valid], minlength=len(goes_left))
        return compute_offsets(set_sizes), categories[is_valid]


@dataclass(frozen=True)
class _TaskState:
    """The grower's state for an inactive task."""

    root_histogram: Ints
    scales: Floats
    min_fraction: float
    row_weight: float
    n_moves: int


class TaskSwitcher:
    """Initializes each task's weights, and switches the grower between tasks.

    `priors` has shape (n_tasks, n_classes) and holds the initial scores, or is None. `current` is
    the index of the active task, and `weights` is that task's `RowWeights`.
    """

    def __init__(
        self,
        config: ShardConfig,
        params: TreeParams,
        data: TrainingData,
        class_factors: Floats,
        priors: Floats | None,
    ) -> None:
        self.task_weights: list[RowWeights] = []
        self._saved: dict[int, _TaskState] = {}
        class_weight = config.stats.class_weight
        for task in range(config.n_tasks):
            factors = class_factors
            if config.one_vs_rest is not None:
                data.select_task(task)
                class_weight = to_one_vs_rest(config.stats.class_weight * class_factors)[task]
                factors = np.ones(2)  # The row weights already include `class_factors`.
            bin_stats, max_logs = data.get_initial_stats()
            if task:
                self._save_state()
            else:
                self.grower = TreeGrower(config, params, data, bin_stats)
                self.refiner = BinRefiner(self.grower)
            if priors is not None:
                factors = factors * np.exp(-2 * priors[task])
            self.task_weights.append(RowWeights(self.grower, class_weight, factors, max_logs))
            self.current = task
        self.weights = self.task_weights[-1]

    def select_task(self, task: int) -> None:
        if task == self.current:
            return
        grower = self.grower
        self._save_state()
        self.current = task
        self.weights = self.task_weights[task]
        saved_state = self._saved.pop(task)
        grower.data.select_task(task)
        grower.context.min_fraction = saved_state.min_fraction
        grower.context.row_weight = saved_state.row_weight
        grower.tree.scales[:] = saved_state.scales
        grower.tree.pool[0] = saved_state.root_histogram
        if saved_state.n_moves != self.refiner.n_moves:
            grower.compute_root_histogram()

    def _save_state(self) -> None:
        """Save the current task's root histogram, scales and split limits."""
        grower = self.grower
        self._saved[self.current] = _TaskState(
            root_histogram=grower.tree.pool[0].copy(),
            scales=grower.tree.scales.copy(),
            min_fraction=grower.context.min_fraction,
            row_weight=grower.context.row_weight,
            n_moves=self.refiner.n_moves,
        )


def to_one_vs_rest(class_weight: Floats) -> Floats:
    """Return shape (n_classes, 2): the weight of all other classes, and that of the class."""
    off_diagonal = ~np.eye(len(class_weight), dtype=bool)
    return np.column_stack([off_diagonal @ class_weight, class_weight])
