"""The `Sweep` of a model with a `Forest`: it prepares the inputs of `sweep_feature`."""

from collections.abc import Iterator, Sequence

import numpy as np

from marginboost.ensemble.forest import LEAF, NUMERIC, Forest
from marginboost.ensemble.model import BoundRows, Ensemble
from marginboost.ensemble.predictor import encode_conditions
from marginboost.ensemble.sweep.grid import FeatureGrid
from marginboost.ensemble.sweep.walk import (
    FIRST_STATE_ROW,
    FRAME,
    N_EXTRA_ROWS,
    NO_FEATURE,
    NO_NODE,
    NODE,
    WORD_BITS,
    ForestPlan,
    Workspace,
    apply_tests,
    sweep_feature,
)
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Feature
from marginboost.utils.arrays import (
    Array,
    Bools,
    BufferPool,
    Floats,
    Ints,
    RowIndex,
    allocate_aligned,
    compute_offsets,
)

_CHUNK_WORDS = 4, 64  # (min, max). More words amortize the overhead of visiting a node.
_MAX_MASK_WORDS = 1 << 22  # For all tests of a chunk.
_TILE_CELLS = 1 << 19  # The curves of a tile of rows stay in the cache.
_MIN_TILE_WORDS = 4
_MAX_TILE_CELLS = 1 << 23  # Beyond this, a tile has fewer than `_MIN_TILE_WORDS`.
_NO_CODES = np.zeros(0)
_VISIT_COST, _STATE_COST = 0.2, 0.5  # Nanoseconds for each row.


class ForestSweep:
    """Sweeps the first `n_trees` trees of `model`, whose input has the types of `features`."""

    def __init__(self, model: Ensemble, n_trees: int, features: Sequence[Feature]) -> None:
        forest = model.forest
        assert forest is not None
        self.model = model
        self.n_trees = n_trees
        nodes = np.zeros(len(forest.feature), NODE)
        splits = np.flatnonzero(forest.feature != LEAF)
        left = forest.compute_left_children()[splits]
        parent = np.full(len(nodes), NO_NODE)
        parent[left] = parent[left + 1] = splits
        nodes["feature"] = forest.feature
        nodes["parent"] = parent
        nodes["item"] = np.cumsum(forest.feature == LEAF) - 1
        nodes["item"][splits] = left
        nodes["missing_right"] = ~forest.missing_left
        self.tests, nodes["test"][splits] = _list_distinct_tests(model.predictor.quantized.tests)
        chunk_words = np.clip(_MAX_MASK_WORDS // max(len(self.tests), 1), *_CHUNK_WORDS)
        self.chunk_size = int(chunk_words) * WORD_BITS

        splits = splits[splits < forest.tree_start[n_trees]]
        # In the order of their thresholds, consecutive subtrees update the same cache lines.
        splits = splits[np.lexsort((forest.threshold[splits], forest.feature[splits]))]
        is_topmost, self.max_depth = _find_topmost_splits(forest, parent, splits)
        offsets = np.searchsorted(forest.feature[splits], np.arange(len(features) + 1)).tolist()
        self.grids: list[FeatureGrid] = []
        self.subtrees: dict[int, Ints] = {}
        for index, feature in enumerate(features):
            span = slice(offsets[index], offsets[index + 1])
            own_splits = splits[span]
            grid = _make_grid(forest, index, feature, own_splits)
            self.grids.append(grid)
            if len(own_splits):
                thresholds = forest.threshold[own_splits]
                nodes["n_left_states"][own_splits] = grid.count_left_states(thresholds)
                self.subtrees[index] = own_splits[is_topmost[span]]
        self.used_features = set(self.subtrees)
        self.roots = forest.tree_start[:n_trees].copy()
        self.plan = ForestPlan(
            nodes=nodes,
            splits=model.predictor.nodes,
            set_start=forest.set_start,
            set_members=forest.set_members,
            value=model.leaves.value,
            output=model.leaves.output,
        )
        self.max_states = max((grid.n_states for grid in self.grids), default=1)
        self.buffer_pool = BufferPool()

    def make_matrix(self, bound: BoundRows, grids: Sequence[FeatureGrid]) -> Matrix:
        matrix = bound.matrix
        assert matrix is not None
        features = np.array([grid.index for grid in grids], np.intp)
        is_same = np.array_equal(features, matrix.features)
        return matrix if is_same else Matrix(matrix.table, matrix.schema, features)

    def bind_chunk(
        self, bound: BoundRows, rows: RowIndex, values: Floats | None = None
    ) -> _ForestChunk:
        assert bound.matrix is not None
        return _ForestChunk(self, bound.matrix.read_block(rows) if values is None else values)

    def sum_subtrees(self, grid: FeatureGrid) -> Floats:
        """Return what a feature's stumps add to any row's score if missing and at each state."""
        assert self.model.forest is not None
        any_row = np.zeros((len(self.model.forest.used_features), 1))
        # No walk has filled the leaves' weights, so the row's own score is not subtracted.
        curves = np.empty((grid.n_states + N_EXTRA_ROWS, self.model.leaves.n_outputs, 1))
        _ForestChunk(self, any_row).sum_feature(grid, curves)
        return curves[:-1, :, 0]

    def estimate_row_cost(self) -> float:
        n_cells = sum(grid.n_states for grid in self.grids) * self.model.leaves.n_outputs
        n_visits = len(self.plan.nodes) * self.max_depth  # A node is visited for each ancestor.
        return _VISIT_COST * n_visits + _STATE_COST * n_cells


def _list_distinct_tests(tests: Array) -> tuple[Array, Ints]:
    """Return the `tests` that differ in their condition, and each test's index among those."""
    keys = encode_conditions(tests)
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return tests[first_indices], inverse


def _find_topmost_splits(forest: Forest, parent: Ints, splits: Ints) -> tuple[Bools, int]:
    """Return which `splits` have no ancestor with the same feature, and the maximum depth."""
    is_topmost = np.ones(len(splits), bool)
    features = forest.feature[splits]
    indices, ancestors = np.arange(len(splits)), splits
    depth = 0
    while len(indices):
        ancestors = parent[ancestors]
        has_ancestor = ancestors != NO_NODE
        indices, ancestors = indices[has_ancestor], ancestors[has_ancestor]
        is_topmost[indices[forest.feature[ancestors] == features[indices]]] = False
        depth += 1
    return is_topmost, depth


def _make_grid(forest: Forest, index: int, feature: Feature, splits: Ints) -> FeatureGrid:
    sets = forest.category_set[splits]
    codes = None
    if feature.levels is None and (sets != NUMERIC).any():
        is_used = np.isin(np.arange(len(forest.set_start) - 1), sets)
        codes = forest.set_members[np.repeat(is_used, np.diff(forest.set_start))]
    return FeatureGrid.from_splits(index, feature, forest.threshold[splits], codes)


class _ForestChunk:
    """The `ChunkSweep` of `values`, of shape (n_used_features, n_rows)."""

    def __init__(self, sweep: ForestSweep, values: Floats) -> None:
        self._sweep = sweep
        self._n_rows = values.shape[1]
        self._n_words = n_words = -(-self._n_rows // WORD_BITS)
        self._n_outputs = sweep.model.leaves.n_outputs
        is_row = np.arange(n_words * WORD_BITS) < self._n_rows
        planes = sweep.model.predictor.quantized.quantize_rows(values)
        right_masks = allocate_aligned((len(sweep.tests), n_words), np.int64)
        apply_tests(planes, sweep.tests, np.empty(len(is_row), np.uint8), right_masks)
        self._workspace = Workspace(
            right_masks=right_masks,
            row_masks=np.packbits(is_row, bitorder="little").view("<i8"),
            weights=np.zeros(0),
            leaf_weights=np.zeros(len(sweep.plan.value)),
            masks=allocate_aligned((sweep.max_depth + 1, n_words), np.int64),
            frames=np.empty(sweep.max_depth + 1, FRAME),
            order=np.empty(sweep.max_states, np.int64),
        )
        self._inputs = sweep.plan, self._workspace

    def sum_curves(self, grids: Sequence[FeatureGrid], weights: Floats | None) -> Floats:
        sweep = self._sweep
        if weights is not None:
            self._workspace.weights = np.pad(weights, (0, -self._n_rows % WORD_BITS))
        totals = np.empty((1 + N_EXTRA_ROWS, self._n_outputs, 1))
        sweep_feature(*self._inputs, NO_FEATURE, sweep.roots, _NO_CODES, 0, self._n_words, totals)
        sizes = [FIRST_STATE_ROW + grid.n_states for grid in grids]
        offsets = (1 + compute_offsets(sizes)).tolist()
        sums = np.zeros((offsets[-1] + 1, self._n_outputs, 1))
        # A grid's last row is scratch, which the next grid overwrites.
        for grid, start in zip(grids, offsets, strict=False):
            self.sum_feature(grid, sums[start : start + grid.n_states + N_EXTRA_ROWS])
        return np.asarray(sums[:-1, :, 0] + totals[FIRST_STATE_ROW, :, 0])

    def sum_feature(self, grid: FeatureGrid, curves: Floats) -> None:
        subtrees = self._sweep.subtrees[grid.index]
        sweep_feature(*self._inputs, grid.index, subtrees, grid.codes, 0, self._n_words, curves)

    def iter_row_curves(self, grid: FeatureGrid) -> Iterator[tuple[slice, Floats]]:
        shape = grid.n_states + N_EXTRA_ROWS, self._n_outputs
        cells_per_word = shape[0] * shape[1] * WORD_BITS
        min_words = min(max(_MAX_TILE_CELLS // cells_per_word, 1), _MIN_TILE_WORDS)
        tile_words = min(max(_TILE_CELLS // cells_per_word, min_words), self._n_words)
        curves = self._sweep.buffer_pool.acquire((*shape, tile_words * WORD_BITS))
        subtrees = self._sweep.subtrees[grid.index]
        for first_word in range(0, self._n_words, tile_words):
            n_words = min(tile_words, self._n_words - first_word)
            sweep_feature(
                *self._inputs, grid.index, subtrees, _NO_CODES, first_word, n_words, curves
            )
            start = first_word * WORD_BITS
            rows = slice(start, min(start + n_words * WORD_BITS, self._n_rows))
            yield rows, curves[FIRST_STATE_ROW:-1]
        self._sweep.buffer_pool.release(curves)
