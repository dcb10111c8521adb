"""The interface of a sweep, whether marginboost or the model's library evaluates the trees."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from marginboost.ensemble.model import BoundRows, Ensemble
from marginboost.ensemble.sweep.grid import FeatureGrid
from marginboost.sources.matrix import Matrix
from marginboost.utils.arrays import Floats, RowIndex


class ChunkSweep(Protocol):
    """A sweep that is bound to one chunk of rows. Only one thread may use it."""

    def sum_curves(self, grids: Sequence[FeatureGrid], weights: Floats | None) -> Floats:
        """Return the weighted sum of the trees' scores, with one feature set to each state.

        The result has `n_outputs` columns. Its first row is for the rows as they are. Each grid
        then has one row for missing and one for each state.
        """

    def iter_row_curves(self, grid: FeatureGrid) -> Iterator[tuple[slice, Floats]]:
        """Yield slices of the chunk, with each row's score at each state of a numeric feature.

        The scores have the shape (n_states, n_outputs, n_rows), with rows padded to whole SIMD
        vectors. They are exact up to a constant for each row and output, and are valid until the
        next are requested.
        """


class Sweep(Protocol):
    """Evaluates the first `n_trees` trees of `model` at every state of a feature.

    Attributes
    ----------
    grids : list of FeatureGrid
        One for each feature of the model.
    used_features : set of int
        The features on which the score may depend.
    chunk_size : int
        The number of rows to pass to `bind_chunk` at a time.
    """

    model: Ensemble
    n_trees: int
    grids: list[FeatureGrid]
    used_features: set[int]
    chunk_size: int

    def make_matrix(self, bound: BoundRows, grids: Sequence[FeatureGrid]) -> Matrix:
        """Return the features of `grids`, encoded as those grids expect."""

    def bind_chunk(
        self, bound: BoundRows, rows: RowIndex, values: Floats | None = None
    ) -> ChunkSweep:
        """Bind `rows`. `values` is their block of `bound.matrix`, if the caller has read it."""

    def estimate_row_cost(self) -> float:
        """Return the approximate nanoseconds that all curves of one row take."""
