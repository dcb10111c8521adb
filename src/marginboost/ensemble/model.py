"""`Ensemble`: trees or learners that map rows to leaves, and the values of those leaves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from marginboost.ensemble.forest import Forest, make_model_error
from marginboost.ensemble.info import LiveModel, ModelInfo, resolve_round
from marginboost.ensemble.leaves import Leaves, compute_intercept_weight, count_outputs
from marginboost.ensemble.link import add_trees
from marginboost.ensemble.predictor import TreePredictor
from marginboost.ensemble.protocol import ensure_prepared
from marginboost.sources.columns import Category
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table, take_rows
from marginboost.sources.unseen import PreparedRows, UnseenCounts, apply_transform
from marginboost.utils.arrays import (
    Array,
    BufferPool,
    Floats,
    Ints,
    RowIndex,
    allocate_aligned,
    as_readonly,
    count_rows,
    split_rows,
)
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import map_in_order, resolve_n_threads

_CHUNK_CELLS = 1 << 21  # Leaf indices in memory at a time, per thread.
_STAGED_CELLS = 1 << 24


class LeafFinder(Protocol):
    """A library's model that finds leaves, or casts votes, where a `Forest` cannot replace it."""

    def __call__(self, X: Any, /) -> Ints:
        """Return the leaf indices of the prepared rows `X`, of shape (n_trees, n_rows)."""


class LeafSource(Protocol):
    def __call__(self, rows: RowIndex, buffer_pool: BufferPool | None = None) -> Ints:
        """Return the validated leaf indices of the bound `rows`, of shape (n_trees, n_rows)."""


@runtime_checkable
class NamedTransformer(Protocol):
    """A `LiveModel.prepare` that may know the names of its output columns."""

    def get_output_names(self) -> tuple[str, ...] | None: ...


@dataclass(frozen=True)
class BoundRows:
    """An input table bound to one model.

    Attributes
    ----------
    intercept : ndarray
        The initial score of all rows: the model's, unless an offset replaces it.
    offset : ndarray, optional
        An initial score for each row, of shape (n_rows, n_outputs), added to the intercept.
    chunk_size : int
        The number of rows to pass to `find_leaves` at a time.
    X : object
        The model's input table, after any pipeline transformers.
    matrix : Matrix, optional
        The used features as a `TreePredictor` reads them; None for a `LeafFinder`.
    """

    n_rows: int
    find_leaves: LeafSource
    intercept: Floats
    offset: Floats | None
    chunk_size: int
    X: Any
    matrix: Matrix | None

    def split_chunks(self) -> list[RowIndex]:
        return split_rows(slice(0, self.n_rows), self.chunk_size)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A boosted classifier from any library, on the textbook scale.

    Attributes
    ----------
    trees : Forest or LeafFinder
        The tree arrays, or a library's model that finds the leaves.
    leaves : Leaves
        The leaf values, and the grouping of trees into rounds.
    classes : tuple of labels
        The labels, in the order of the outputs.
    schema : Schema, optional
        The input columns. A `LeafFinder` reads its own input, so there it is optional.
    """

    trees: Forest | LeafFinder
    leaves: Leaves
    classes: tuple[Category, ...]
    schema: Schema | None
    info: ModelInfo
    live: LiveModel = field(default_factory=LiveModel)

    def __post_init__(self) -> None:
        n_classes = len(self.classes)
        if (n_outputs := self.leaves.n_outputs) != count_outputs(n_classes):
            raise make_model_error(f"it has {n_outputs} outputs for {n_classes} classes")
        if not n_classes or len(set(self.classes)) < n_classes:
            raise make_model_error("its class labels are missing or duplicated")
        if not self.n_rounds:
            raise InputError("The model has no rounds.")
        if self.forest is not None:
            if not np.array_equal(self.forest.leaf_start, self.leaves.leaf_start):
                raise make_model_error("its trees and its leaf values do not match")
            if self.schema is None or self.forest.feature.max() >= len(self.schema.features):
                raise make_model_error("a feature index is out of range")
            if self.schema.names and len(self.schema.names) != len(self.schema.features):
                raise make_model_error("its feature names and its features differ in number")

    def __reduce__(self) -> tuple[Any, ...]:
        return Ensemble, tuple(getattr(self, item.name) for item in fields(self))

    def __repr__(self) -> str:
        return f"<Ensemble: {self.info.kind}, {self.n_rounds} rounds, {len(self.classes)} classes>"

    @property
    def has_leaves(self) -> bool:
        return True

    @property
    def forest(self) -> Forest | None:
        """`trees` if it is a `Forest`; None if it is a `LeafFinder`."""
        return self.trees if isinstance(self.trees, Forest) else None

    @property
    def n_rounds(self) -> int:
        return self.leaves.n_rounds

    @property
    def deployed_round(self) -> int:
        """The round with which the model's own library predicts."""
        return self.info.deployed_round or self.n_rounds

    @property
    def alphas(self) -> Floats:
        """Each round's weight: its maximum absolute change to a raw margin."""
        return self.leaves.alphas

    @property
    def total_weight(self) -> Floats:
        """The normalizer after each round. It includes the intercept's weight."""
        initial_weight = compute_intercept_weight(self.leaves.intercept)
        return np.cumsum(np.append(initial_weight, self.alphas))[1:]

    def copy_with(self, **changes: Any) -> Self:
        """Return a copy with other `classes`, `schema`, `info` or `live`."""
        return replace(self, **changes)

    def slice_rounds(self, first: int, stop: int) -> Ensemble:
        """Return the model of the 0-based rounds in `range(first, stop)`."""
        span = slice(int(self.leaves.round_start[first]), int(self.leaves.round_start[stop]))
        trees: Forest | LeafFinder
        if isinstance(self.trees, Forest):
            trees = self.trees.slice_trees(span.start, span.stop)
        else:
            trees = _SlicedFinder(self.trees, span)
        leaves = self.leaves.slice_rounds(first, stop)
        info = replace(self.info, deployed_round=None)
        live = self.live.without_verification()
        return replace(self, trees=trees, leaves=leaves, info=info, live=live)

    def truncate_rounds(self, n_rounds: int) -> Ensemble:
        """Return the model of the first `n_rounds` rounds; `self` if that is all of them."""
        return self if n_rounds == self.n_rounds else self.slice_rounds(0, n_rounds)

    def get_intercept(self, has_offsets: bool) -> Floats:
        """Return the initial score of all rows. Some libraries drop it if `has_offsets`."""
        is_replaced = has_offsets and self.info.offset_replaces_intercept
        return self.leaves.intercept * (not is_replaced)

    def prepare_rows(self, X: Any) -> PreparedRows:
        """Convert `X` to the model's input and count its unseen categories, without a warning."""
        rows = apply_transform(self.live.prepare, X)
        matrix = self._read_matrix(rows.X)
        unseen = rows.unseen
        if matrix is not None:
            unseen = unseen.union(UnseenCounts(matrix.n_rows, matrix.unseen))
        return PreparedRows(rows.X, unseen.with_allowed(self.live.allow_unseen), matrix, X)

    def bind_rows(self, X: Any, offset: Any = None) -> BoundRows:
        """Match `X` to the model's input, and verify the score against the library's."""
        prepared_rows = ensure_prepared(self, X)
        X, matrix = prepared_rows.X, prepared_rows.matrix
        forest = self.forest
        if forest is not None and (matrix is None or matrix.features is not forest.used_features):
            matrix = self._read_matrix(X)  # The rows were prepared for other rounds of the model.
        table = as_table(X) if matrix is None else matrix.table
        if self.live.verify is not None:
            self.live.verify_sample(self._unverified, X, table.n_rows)
        row_offset = self.live.row_offset(X) if self.live.row_offset and table.n_rows else None
        if offset is not None:
            user_offset = self.info.read_offset(offset, (table.n_rows, self.leaves.n_outputs))
            row_offset = user_offset if row_offset is None else row_offset + user_offset
        if matrix is not None:
            find_leaves: LeafSource = partial(self.predictor.find_matrix_leaves, matrix)
        else:
            X = table.data if table.is_sparse else X

            def find_leaves(rows: RowIndex, buffer_pool: BufferPool | None = None) -> Ints:
                return self._find_leaves(take_rows(X, rows), count_rows(rows), buffer_pool)

        chunk_size = min(max(_CHUNK_CELLS // self.leaves.n_trees // 1024, 1), 8) * 1024
        intercept = self.get_intercept(offset is not None)
        return BoundRows(table.n_rows, find_leaves, intercept, row_offset, chunk_size, X, matrix)

    def read_features(self, bound: BoundRows) -> tuple[tuple[str, ...] | None, tuple[Feature, ...]]:
        """Return the feature names, or None if unknown, and the `Feature` of each."""
        assert self.schema is not None
        schema = self.schema if bound.matrix is None else bound.matrix.schema
        table = as_table(bound.X) if bound.matrix is None else bound.matrix.table
        names = schema.names
        if table.names is not None:  # A library may store no names, or replace their spaces.
            names = tuple(table.names[index] for index in schema.locate_features(table).tolist())
        elif names is None and isinstance(self.live.prepare, NamedTransformer):
            names = self.live.prepare.get_output_names()
        return names if names and len(names) == len(schema.features) else None, schema.features

    def scores(
        self, X: Any, at_round: int | None = None, n_jobs: int | None = None, offset: Any = None
    ) -> Floats:
        """Return the scores after a round, by default the deployed one.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix
            The rows, in memory.
        at_round : int, optional
            The 1-based round.
        n_jobs : int, optional
            The number of threads; all cores by default.
        offset : array-like, optional
            Each row's initial score, in the library's own units.

        Returns
        -------
        ndarray of shape (n_samples, n_outputs)
        """
        return self.map_scores(np.asarray, X, at_round, n_jobs, offset)

    def compute_round_scores(
        self, X: Any, at_round: int | None = None, n_jobs: int | None = None, offset: Any = None
    ) -> tuple[int, Floats]:
        """Return the 1-based round that `scores` uses, and those scores."""
        return at_round or self.deployed_round, self.scores(X, at_round, n_jobs, offset)

    def map_scores(
        self,
        transform: Callable[[Floats], Array],
        X: Any,
        at_round: int | None = None,
        n_jobs: int | None = None,
        offset: Any = None,
    ) -> Array:
        """Return `transform(scores)`, holding only one chunk of scores for each thread."""
        at_round = self.deployed_round if at_round is None else at_round
        n_trees = int(self.leaves.round_start[resolve_round(at_round, self.n_rounds)])
        bound = self.bind_rows(X, offset)
        if 0 < bound.n_rows <= bound.chunk_size:
            scores = self.score_chunk(bound, slice(0, bound.n_rows), n_trees)
            return np.ascontiguousarray(transform(np.ascontiguousarray(scores)))
        template = transform(np.zeros((0, self.leaves.n_outputs)))
        result = np.empty((bound.n_rows, *template.shape[1:]), template.dtype)

        def transform_chunk(rows: RowIndex, scores: Floats) -> None:
            # One memory layout for every chunk size keeps the summation order and the rounding.
            result[rows] = transform(np.ascontiguousarray(scores))

        list(self.map_chunks(transform_chunk, bound, n_trees, resolve_n_threads(n_jobs)))
        return result

    def make_row_scorer(self, X: Any, n_threads: int) -> Callable[[Ints], Floats]:
        bound = self.bind_rows(self.prepare_rows(X))
        options = bound, self.leaves.n_trees, n_threads
        return lambda rows: np.vstack([*self.map_chunks(lambda _, scores: scores, *options, rows)])

    def map_chunks[Result](
        self,
        task: Callable[[RowIndex, Floats], Result],
        bound: BoundRows,
        n_trees: int,
        n_threads: int,
        rows: Ints | None = None,
    ) -> Iterator[Result]:
        """Yield `task(chunk, scores)` for each chunk of `rows`, by default all the bound rows."""
        chunks = bound.split_chunks() if rows is None else split_rows(rows, bound.chunk_size)
        return map_in_order(
            lambda chunk: task(chunk, self.score_chunk(bound, chunk, n_trees)), chunks, n_threads
        )

    def score_chunk(self, bound: BoundRows, rows: RowIndex, n_trees: int) -> Floats:
        """Return the scores of the first `n_trees` trees for one chunk of the bound rows."""
        scores = self._init_scores(bound, rows)
        self._add_trees(bound.find_leaves(rows), 0, n_trees, scores)
        return scores.T

    def staged_scores(self, X: Any) -> Iterator[Floats]:
        """Yield the scores after each round.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix
            The rows, in memory.

        Returns
        -------
        iterator of ndarray of shape (n_samples, n_outputs)
        """
        X = ensure_prepared(self, X)
        bound = self.bind_rows(X)
        scores = self._init_scores(bound, slice(0, bound.n_rows))
        round_start = self.leaves.round_start.tolist()
        step = max(1, _STAGED_CELLS * self.n_rounds // (bound.n_rows * round_start[-1] + 1))
        # A `LeafFinder` evaluates all trees at once, so one call per span would be quadratic.
        step = self.n_rounds if self.forest is None else step
        for first in range(0, self.n_rounds, step):
            stop = min(first + step, self.n_rounds)
            model = self
            if step < self.n_rounds:
                model = self._unverified.slice_rounds(first, stop)
                bound = model.bind_rows(X)
            chunks = [bound.find_leaves(rows) for rows in bound.split_chunks()]
            indices = np.hstack(chunks) if chunks else np.zeros((model.leaves.n_trees, 0), np.uint8)
            offsets = model.leaves.round_start.tolist()
            for index in range(stop - first):
                model._add_trees(indices, offsets[index], offsets[index + 1], scores)
                yield scores.T.copy()

    def without_verification(self, live: LiveModel | None = None) -> Ensemble:
        """Return a copy that is not verified against the library. It shares the predictor."""
        copy = replace(self, live=live or self.live.without_verification())
        if self.forest is not None:
            vars(copy)["predictor"] = self.predictor
        return copy

    @cached_property
    def predictor(self) -> TreePredictor:
        assert self.forest is not None
        return TreePredictor(self.forest)

    @cached_property
    def _unverified(self) -> Ensemble:
        return self.without_verification(self.live.without_preparation())

    def _read_matrix(self, X: Any) -> Matrix | None:
        if self.forest is None or self.schema is None:
            return None
        table = as_table(X)
        schema = self.live.resolve_schema(table, self.schema)
        return Matrix(table, schema, self.forest.used_features)

    def _find_leaves(self, X: Any, n_rows: int, buffer_pool: BufferPool | None) -> Ints:
        """Call the leaf finder, and return a validated copy of its (trees, rows) indices."""
        assert not isinstance(self.trees, Forest)
        indices = np.asarray(self.trees(X))
        n_leaves = np.diff(self.leaves.leaf_start)
        shape = len(n_leaves), n_rows
        if indices.shape != shape or indices.min() < 0 or (indices.max(1) >= n_leaves).any():
            raise make_model_error("its library returned leaf indices that are out of range")
        dtype = np.uint8 if n_leaves.max() <= 256 else np.uint32
        buffer = (buffer_pool or BufferPool()).acquire(shape, dtype)
        buffer[:] = indices
        return buffer

    def _init_scores(self, bound: BoundRows, rows: RowIndex) -> Floats:
        scores = allocate_aligned((self.leaves.n_outputs, count_rows(rows)))
        scores[:] = bound.intercept[:, None]
        if bound.offset is not None:
            scores += bound.offset[rows].T
        return scores

    def _add_trees(self, leaf_indices: Ints, first: int, stop: int, scores: Floats) -> None:
        leaves = self.leaves
        add_trees(leaf_indices, first, stop, leaves.leaf_start, leaves.value, leaves.output, scores)


@dataclass(frozen=True)
class _SlicedFinder:
    finder: LeafFinder
    span: slice

    def __call__(self, X: Any, /) -> Ints:
        return as_readonly(self.finder(X)[self.span])
