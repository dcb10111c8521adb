"""The `Sweep` of a model whose library finds the leaves. It scores a row once for each state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from marginboost.ensemble.model import BoundRows, Ensemble
from marginboost.ensemble.sweep.grid import FeatureGrid
from marginboost.jit.simd import LANE_COUNT
from marginboost.sources.columns import Categorical, Column, take_cells
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Schema
from marginboost.sources.table import as_table, concatenate_rows, replace_column, take_rows
from marginboost.sources.unseen import UNSEEN_CATEGORY, PreparedRows
from marginboost.utils.arrays import Floats, RowIndex, split_rows

_CHUNK_ROWS = 256  # Short chunks let threads share a small sample.
_MAX_COPIES = 1 << 15  # Rows for each call of the library.
_COPY_COST, _TREE_COST = 1000, 15  # Nanoseconds for each copy.


@runtime_checkable
class ThresholdFinder(Protocol):
    """A `LeafFinder` of trees, whose library lists their thresholds."""

    def list_thresholds(self) -> Mapping[int, Floats]:
        """Return each numeric feature's thresholds, as in `x <= threshold`."""


class LibrarySweep:
    """Sweeps the first `n_trees` trees of `model`. `schema` has the categories of its input."""

    chunk_size = _CHUNK_ROWS

    def __init__(self, model: Ensemble, n_trees: int, schema: Schema) -> None:
        assert isinstance(model.trees, ThresholdFinder)
        thresholds = model.trees.list_thresholds()
        self.model = model
        self.n_trees = n_trees
        self.schema = schema
        self.grids = [
            FeatureGrid.from_splits(index, feature, thresholds.get(index, np.zeros(0)))
            for index, feature in enumerate(schema.features)
        ]
        self.used_features = {grid.index for grid in self.grids if grid.n_states > 1}

    def make_matrix(self, bound: BoundRows, grids: Sequence[FeatureGrid]) -> Matrix:
        features = np.array([grid.index for grid in grids], np.intp)
        return Matrix(as_table(bound.X), self.schema, features)

    def bind_chunk(
        self, bound: BoundRows, rows: RowIndex, values: Floats | None = None
    ) -> _LibraryChunk:
        return _LibraryChunk(self, concatenate_rows([take_rows(bound.X, rows)]))

    def estimate_row_cost(self) -> float:
        n_states = sum(grid.n_states for grid in self.grids)
        return n_states * (_COPY_COST + _TREE_COST * self.model.leaves.n_trees)


class _LibraryChunk:
    """The `ChunkSweep` of the prepared rows `X`, a pandas data frame or an array."""

    def __init__(self, sweep: LibrarySweep, X: Any) -> None:
        self._model = sweep.model.without_verification()
        self._n_trees = sweep.n_trees
        self._X = X
        self._positions = sweep.schema.locate_features(as_table(X)).tolist()

    def sum_curves(self, grids: Sequence[FeatureGrid], weights: Floats | None) -> Floats:
        weights = np.ones(len(self._X)) if weights is None else weights
        sums = [(self._score_rows(self._X) @ weights)[None]]
        for grid in grids:
            values: Column
            if grid.is_categorical:  # The library rejects a missing category.
                sums.append(np.full_like(sums[0], np.nan))
                values = Categorical(np.arange(grid.n_states), [*grid.categories, UNSEEN_CATEGORY])
            else:
                values = np.append(np.nan, _choose_values(grid))
            tiles = self._iter_scores(grid, values)
            sums.append(np.sum([scores @ weights[rows] for rows, scores in tiles], axis=0))
        return np.vstack(sums)

    def iter_row_curves(self, grid: FeatureGrid) -> Iterator[tuple[slice, Floats]]:
        for rows, scores in self._iter_scores(grid, _choose_values(grid)):
            yield rows, np.pad(scores, [(0, 0), (0, 0), (0, -scores.shape[2] % LANE_COUNT)])

    def _iter_scores(self, grid: FeatureGrid, values: Column) -> Iterator[tuple[Any, Floats]]:
        """Yield slices of the rows, with scores of shape (len(values), n_outputs, n_rows)."""
        indices = np.arange(len(self._X))
        for rows in split_rows(slice(0, len(indices)), max(_MAX_COPIES // len(values), 1)):
            n_rows = len(indices[rows])
            copies = take_rows(self._X, np.tile(indices[rows], len(values)))
            column = take_cells(values, np.repeat(np.arange(len(values)), n_rows))
            scores = self._score_rows(replace_column(copies, self._positions[grid.index], column))
            yield rows, np.ascontiguousarray(scores.reshape(-1, len(values), n_rows).swapaxes(0, 1))

    def _score_rows(self, X: Any) -> Floats:
        """Return the trees' scores without the intercept, of shape (n_outputs, n_rows)."""
        bound = self._model.bind_rows(PreparedRows(X))
        bound = replace(bound, intercept=0 * bound.intercept)
        return self._model.score_chunk(bound, slice(0, bound.n_rows), self._n_trees).T


def _choose_values(grid: FeatureGrid) -> Floats:
    """Return one value in each interval of `grid`."""
    bounds = grid.compute_bounds(np.float64)
    return np.append(bounds.highest[:-1], bounds.lowest[-1])
