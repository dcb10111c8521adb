"""Shapley values of a model's bound rows, from its `Forest` or else from its library."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np

from marginboost.ensemble.forest import Forest
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import BoundRows, Ensemble
from marginboost.ensemble.predictor import TreePredictor
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.tree_shap.program import make_program
from marginboost.ensemble.tree_shap.quadrature import TILE, add_contributions, make_scratch
from marginboost.jit.simd import LANE_COUNT
from marginboost.sources.batches import Batch, Source, make_no_rows_error
from marginboost.sources.matrix import Matrix
from marginboost.sources.table import as_table, take_rows
from marginboost.utils.arrays import Floats, Ints, RowIndex, allocate_aligned_zeros, count_rows
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import map_in_order

_CHUNK_CELLS = 1 << 17  # 1 MiB of sums stays in the L2 cache.
_MIN_TILES = 4  # Per chunk. With fewer, computing each split's constants would be significant.
_MAX_TILES = 32
_LIBRARY_CHUNK_CELLS = 1 << 22  # Large, since a library preprocesses its trees on each call.
_LIBRARY_TOLERANCE = 1e-6  # Relative to the total weight.

# Each forest's last leaves and explainer. Building one takes longer than explaining 100 rows.
_EXPLAINER_CACHE: WeakKeyDictionary[Forest, tuple[Leaves, int, TreeExplainer]] = WeakKeyDictionary()


@runtime_checkable
class ShapFinder(Protocol):
    """A `LeafFinder` whose library also computes Shapley values."""

    def make_shap_function(self, n_trees: int, n_threads: int) -> Callable[[Any], Floats]:
        """Return a function from rows to their Shapley values in the first `n_trees` trees.

        Its result is on the textbook scale, of shape (n_outputs, n_features + 1, n_rows). The last
        entry on axis 1 is the trees' expected value.
        """


@runtime_checkable
class ConvertibleLearners(Protocol):
    """A `LeafFinder`, or the stages of `StagedScores`, whose weak learners may be trees."""

    def with_forest(self, model: Any) -> Ensemble | None:
        """Return `model` with a `Forest`, or None if the learners are not convertible."""


class ShapValues(NamedTuple):
    """The Shapley values of a chunk of rows.

    Attributes
    ----------
    values : ndarray of shape (n_outputs, n_features, at least n_rows)
        For the explainer's `features`. Columns after `n_rows` are padding.
    mean : ndarray of shape (n_outputs,)
        The trees' expected value. With a row's values, it sums to the trees' score for that row.
    data : ndarray of shape (n_features, n_rows)
        The feature values as the model reads them, or NaN where only its library can.
    """

    values: Floats
    mean: Floats
    data: Floats


class Explainer(Protocol):
    """Computes the Shapley values of `features`, for up to `chunk_size` rows per call."""

    features: Ints
    chunk_size: int

    def __call__(self, bound: BoundRows, rows: RowIndex) -> ShapValues: ...


class TreeExplainer:
    """Runs `add_contributions` on the first `n_rounds` rounds of a forest that has covers."""

    def __init__(self, model: Ensemble, n_rounds: int) -> None:
        truncated_model = model.truncate_rounds(n_rounds)
        forest = truncated_model.forest
        assert model.forest is not None
        assert forest is not None
        assert forest.cover is not None
        self.features = forest.used_features
        self._feature_indices = np.searchsorted(model.forest.used_features, self.features)
        self._max_nodes = int(np.diff(forest.tree_start).max())
        self._program, self._mean = make_program(forest, truncated_model.leaves, forest.cover)
        self._quantized = TreePredictor(forest).quantized
        cells_per_tile = TILE * len(self._mean) * (len(self.features) + 1)
        self.chunk_size = TILE * min(max(_CHUNK_CELLS // cells_per_tile, _MIN_TILES), _MAX_TILES)

    def __call__(self, bound: BoundRows, rows: RowIndex) -> ShapValues:
        assert bound.matrix is not None
        data = bound.matrix.read_block(rows)
        if len(data) > len(self._feature_indices):  # Later rounds use more features.
            data = data[self._feature_indices]
        n_rows = count_rows(rows)
        # A stride of an odd number of vectors avoids cache set conflicts.
        width = ((n_rows // LANE_COUNT + 1) | 1) * LANE_COUNT
        sums = allocate_aligned_zeros((len(self._mean), len(data), width))
        scratch = make_scratch(self._program, self._max_nodes, n_rows)
        planes = self._quantized.quantize_rows(data)
        add_contributions(self._program, self._quantized.tests, planes, n_rows, scratch, sums)
        return ShapValues(sums, self._mean, data)


class LibraryExplainer:
    """Delegates to the library, for a model that has no `Forest`."""

    def __init__(self, model: Ensemble, n_rounds: int, n_threads: int) -> None:
        assert isinstance(model.trees, ShapFinder)
        assert model.schema is not None
        self._model = model
        self._schema = model.schema
        self._n_trees = int(model.leaves.round_start[n_rounds])
        self._compute_values = model.trees.make_shap_function(self._n_trees, n_threads)
        self._numeric = np.flatnonzero([not item.is_untyped for item in model.schema.features])
        self.features: Ints = np.arange(len(model.schema.features))
        cells_per_row = model.leaves.n_outputs * len(self.features)
        self.chunk_size = max(_LIBRARY_CHUNK_CELLS // cells_per_row, 1)

    def __call__(self, bound: BoundRows, rows: RowIndex) -> ShapValues:
        X = take_rows(bound.X, rows)
        values = self._compute_values(X)
        self._check_additivity(values.sum(axis=1).T, bound, rows)
        data = np.full((len(self.features), count_rows(rows)), np.nan)
        matrix = Matrix(as_table(X), self._schema, self._numeric)
        data[self._numeric] = matrix.read_block(slice(0, matrix.n_rows))
        return ShapValues(np.ascontiguousarray(values[:, :-1]), values[:, -1, 0], data)

    def _check_additivity(self, sums: Floats, bound: BoundRows, rows: RowIndex) -> None:
        """Raise unless `sums` match the scores. CatBoost's do not for some asymmetric trees."""
        zeroed_rows = replace(bound, intercept=0 * bound.intercept, offset=None)
        max_error = np.abs(sums - self._model.score_chunk(zeroed_rows, rows, self._n_trees)).max()
        if not max_error <= _LIBRARY_TOLERANCE * self._model.total_weight[-1]:
            raise InputError(
                f"Only its library can explain this {self._model.info.kind} model, and the "
                "library's Shapley values do not add up to its score. A model with symmetric "
                "trees, or with only numeric features, can be explained."
            )


def convert_to_forest(model: Model) -> Model:
    """Return `model` with a `Forest` in place of another library's trees, if it can have one."""
    learners = model.trees if isinstance(model, Ensemble) else getattr(model, "stages", None)
    return (isinstance(learners, ConvertibleLearners) and learners.with_forest(model)) or model


def require_explainable(model: Model) -> Ensemble:
    """Return `model` in a form that has Shapley values, or raise `InputError`."""
    model = convert_to_forest(model)
    if not isinstance(model, Ensemble) or not isinstance(model.trees, Forest | ShapFinder):
        raise InputError(
            "Contributions need trees with a constant in each leaf, and this "
            f"{model.info.kind} model has other learners, linear leaves, or only votes or scores. "
            "Use a method that takes any model, such as shap.Explainer on its predictions."
        )
    if len(model.classes) < 2:
        raise InputError("The model was fitted on one class, so no feature moves its score.")
    return model


def needs_covers(model: Model) -> bool:
    """Return whether `model` has a `Forest` without node covers."""
    return model.forest is not None and model.forest.cover is None


def make_explainer(model: Ensemble, n_rounds: int, n_threads: int) -> Explainer:
    """Return a cached `TreeExplainer`, or a `LibraryExplainer` if the model has no forest."""
    if model.forest is None:
        return LibraryExplainer(model, n_rounds, n_threads)
    entry = _EXPLAINER_CACHE.get(model.forest)
    if entry is None or entry[0] is not model.leaves or entry[1] != n_rounds:
        entry = model.leaves, n_rounds, TreeExplainer(model, n_rounds)
        _EXPLAINER_CACHE[model.forest] = entry
    return entry[2]


def with_counted_covers(model: Ensemble, source: Source, n_threads: int) -> tuple[Ensemble, int]:
    """Return `model` with covers counted on `source`, and the number of rows with weight."""
    assert model.forest is not None
    task = partial(_count_leaves, model)
    counts: Floats = source.reduce_prepared(model.prepare_rows, task, operator.add, n_threads)
    if not counts[-1]:
        raise make_no_rows_error()
    return replace(model, trees=model.forest.with_leaf_covers(counts[:-1])), int(counts[-1])


def _count_leaves(model: Ensemble, batch: Batch, n_threads: int) -> Floats:
    """Return the total weight in each leaf, followed by the number of rows with weight."""
    bound = model.bind_rows(batch.X)
    weights = batch.read_weights(bound.n_rows)
    leaf_start = model.leaves.leaf_start

    def count_chunk(rows: RowIndex) -> Floats:
        leaves = bound.find_leaves(rows) + leaf_start[:-1, None]
        tiled_weights = None if weights is None else np.tile(weights[rows], len(leaves))
        return np.bincount(leaves.ravel(), tiled_weights, leaf_start[-1]).astype(np.float64)

    chunk_counts = map_in_order(count_chunk, bound.split_chunks(), n_threads)
    n_rows = bound.n_rows if weights is None else np.count_nonzero(weights)
    return np.append(sum(chunk_counts, np.zeros(leaf_start[-1])), n_rows)
