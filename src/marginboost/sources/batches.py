"""Datasets of any size as re-iterable sequences of batches."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from marginboost.sources.columns import (
    MAX_EXACT_INTEGER,
    Categorical,
    Category,
    as_floats,
    read_categories,
    read_numbers,
)
from marginboost.sources.schema import Schema, Spelling
from marginboost.sources.table import drop_columns, get_column_names
from marginboost.sources.unseen import NO_UNSEEN, PreparedRows, UnseenCounts
from marginboost.utils.arrays import Floats, Ints, find_weighted_rows
from marginboost.utils.errors import (
    InputError,
    MissingLabelError,
    Parameter,
    format_values,
    make_unknown_column_error,
)

BY_CLASS = "class"
ROLE_PARAMETERS = ("y", "sample_weight", "by", "offset")  # One for each field of `ColumnRoles`.
type ExtraType = Literal["nominal", "inferred"]  # How a text file's extra column is parsed.
_SAMPLE_WEIGHT = Parameter("sample_weight")
_SAFE_WEIGHT_RANGE = 1e-100, 1e100  # Their sums and squares stay in the float64 range.


class ColumnRoles(NamedTuple):
    """The names of the columns with a special role, in the order of `open_source`'s arguments."""

    label: str | None = None
    weight: str | None = None
    segment: str | None = None
    offset: str | None = None


@dataclass(frozen=True)
class Batch:
    """Rows of a dataset, in the types that the user passed, and the batch's index in its source.

    `extras` holds further columns by name, such as a review's `group`.
    """

    X: Any
    y: Any = None
    weight: Any = None
    segment: Any = None
    offset: Any = None
    index: int = 0
    is_full_dataset: bool = False
    extras: Mapping[str, Any] = field(default_factory=dict)

    def read_labels(self, n_rows: int) -> Categorical:
        """Return `y` as categories, requiring `n_rows` labels and none missing."""
        if self.y is None:
            raise InputError("This call requires y to be passed, but the target y is None.")
        labels = read_categories(self.y, "y")
        require_length(len(labels), n_rows, "y")
        if n_rows and labels.codes.min() < 0:
            row = np.argmax(labels.codes < 0)
            raise MissingLabelError(
                f"y has a missing label (NaN or None) at {self._describe_row(row)}."
            )
        return labels

    def encode_labels(
        self, classes: Sequence[Category], n_rows: int, all_rows: bool = False
    ) -> Ints:
        """Return each row's label as an int32 index into `classes`.

        A row of zero weight may have an unknown label, unless `all_rows` is true.
        """
        labels = self.read_labels(n_rows)
        class_indices = {label: index for index, label in enumerate(classes)}
        observed = labels.list_observed()
        if not all_rows and any(label not in class_indices for label in observed):
            weighted_rows = find_weighted_rows(self.read_weights(n_rows), n_rows)
            observed = replace(labels, codes=labels.codes[weighted_rows]).list_observed()
        unknown_labels = [label for label in observed if label not in class_indices]
        if unknown_labels:
            option = Parameter("classes", owner="load")
            advice = " Pass the model's labels, in class order, as ", option, "."
            raise InputError(
                f"The model never saw the label {format_values(unknown_labels)}. Its labels are "
                f"{format_values(classes)}; this dataset's are {format_values(observed)}.",
                *(advice if tuple(classes) == tuple(range(len(classes))) else ()),
            )
        indices = [class_indices.get(label, 0) for label in labels.categories]
        return labels.recode(indices, 0, np.int32)

    def read_weights(self, n_rows: int) -> Floats | None:
        """Return validated weights or None, rescaling extreme ones if this is the full dataset."""
        if self.weight is None:
            return None
        values = np.full(n_rows, self.weight) if np.isscalar(self.weight) else self.weight
        weights = read_numbers(values, "sample_weight")
        if weights.dtype.kind == "M":
            raise InputError(_SAMPLE_WEIGHT, " must hold numbers, but holds dates.")
        weights = as_floats(weights)
        require_length(len(weights), n_rows, "sample_weight")
        is_valid = np.isfinite(weights) & (weights >= 0)
        if not is_valid.all():
            row = np.argmin(is_valid)
            actual = f"{weights[row]} at {self._describe_row(row)}"
            raise InputError(_SAMPLE_WEIGHT, f" must be finite and not negative, but is {actual}.")
        max_weight = weights.max(initial=0.0)
        low, high = _SAFE_WEIGHT_RANGE
        if max_weight == 0 or low < max_weight < high:
            return weights
        if not self.is_full_dataset:
            problem = f": {max_weight:g} is not from {low} to {high}."
            raise InputError("Rescale ", _SAMPLE_WEIGHT, problem)
        return np.asarray(weights / max_weight)

    def read_weights_or_ones(self, n_rows: int) -> Floats:
        weights = self.read_weights(n_rows)
        return np.ones(n_rows) if weights is None else weights

    def _describe_row(self, row: Any) -> str:
        return f"position {row}" + (f" of batch {self.index + 1}" if self.index else "")


type Task[Result] = Callable[[Batch, int], Result]  # Takes a batch and `n_threads`.
type Merge[Result] = Callable[[Result, Result], Result]
type BatchReader = Callable[[], Iterable[Batch]]
type ActorFactory = Callable[[BatchReader, list[int], int], Any]  # Batch indices, `n_threads`.
type Preparer = Callable[[Any], PreparedRows]  # A model's `prepare_rows`.
type _Counted[Result] = tuple[Result, UnseenCounts]


def make_no_rows_error() -> InputError:
    return InputError("There are no rows, or ", _SAMPLE_WEIGHT, " is zero for them all.")


def are_exact_integers(weights: Floats) -> bool:
    """Return whether `weights` are integers whose float64 sum is exact."""
    return bool((weights == np.rint(weights)).all() and weights.sum() < MAX_EXACT_INTEGER)


def require_length(length: int, n_rows: int, name: str) -> None:
    if length != n_rows:
        raise InputError(f"{name} has {length} values, but X has {n_rows} rows.")


def make_batch(X: Any, y: Any, weight: Any, by: Any, offset: Any, index: int = 0) -> Batch:
    """Build a batch, resolving each string argument to the column of `X` with that name.

    Those columns are dropped from `X`, except that of `by`. `by="class"` selects the labels,
    unless a column has that name.
    """
    if type(X).__name__ == "LazyFrame":  # Run its query once: the row order can vary.
        X = X.collect()
    inputs = [y, weight, by, offset]
    if not any(isinstance(value, str) for value in inputs):
        return Batch(X, y, weight, by, offset, index)
    names = get_column_names(X)
    if isinstance(by, str) and by == BY_CLASS and by not in names:
        inputs[2] = y
    for value in inputs:
        if isinstance(value, str) and value not in names:
            raise make_unknown_column_error(value, [str(name) for name in names])
    excluded = {value for value in (y, weight, offset) if isinstance(value, str)}
    y, weight, by, offset = (X[value] if isinstance(value, str) else value for value in inputs)
    return Batch(drop_columns(X, sorted(excluded)), y, weight, by, offset, index)


def extract_extras(names: Collection[str], schema: Schema | None, batch: Batch) -> Batch:
    """Copy the columns `names` to `extras`, and drop from `X` those that `schema` does not read."""
    available = get_column_names(batch.X)
    for name in names:
        if name not in available:
            raise make_unknown_column_error(name, list(map(str, available)))
    features = (schema and schema.names) or ()
    if schema and len(schema.features) == len(available):
        features = tuple(available)
    X = drop_columns(batch.X, [name for name in names if name not in features])
    return replace(batch, X=X, extras={name: batch.X[name] for name in names})


@dataclass(frozen=True)
class SourceMetadata:
    """Properties that all batches of a source have in common.

    Attributes
    ----------
    spelling : Spelling
        The number format and missing-value markers that the user specified for a file.
    date_formats : dict
        The date format of each column of a file, or None if it has no dates.
    categorical_columns : list of str
        The columns that the user declared categorical.
    file_name : str, optional
        The name of the file in messages.
    """

    has_segments: bool = False
    has_offsets: bool = False
    spelling: Spelling = field(default_factory=Spelling)
    date_formats: Mapping[str, str | None] = field(default_factory=dict)
    categorical_columns: Sequence[str] = ()
    file_name: str | None = None
    segment_column: str | None = None


@dataclass(eq=False, repr=False)
class Source:
    """A re-iterable sequence of batches, read in the current process.

    `ClusterSource` overrides the methods that run tasks or transform batches.

    Attributes
    ----------
    read_batches : callable
        Returns a new iterable over all batches.
    single_batch : Batch, optional
        The only batch, if the dataset is in memory.
    loaders : list of callable
        If not empty, picklable functions that load the same rows on any machine.
    get_batch_sizes : callable, optional
        Returns the row count of each batch, or None if that requires a pass over the data.
    has_reported_unseen : bool
        Whether unseen categories have been reported, which happens once per source.
    """

    read_batches: BatchReader
    metadata: SourceMetadata
    single_batch: Batch | None = None
    loaders: Sequence[Callable[[], Batch]] = ()
    get_batch_sizes: Callable[[], Sequence[int] | None] | None = None
    has_reported_unseen: bool = False

    def map_batches[Result](self, task: Task[Result], n_threads: int) -> Iterator[Result]:
        """Yield `task(batch, n_threads)` for each batch, in order."""
        return (task(batch, n_threads) for batch in self.read_batches())

    def reduce_batches[Result](
        self, task: Task[Result], merge: Merge[Result], n_threads: int
    ) -> Result:
        """Merge the results of `task` in batch order. `merge` may mutate its first argument."""
        return reduce(merge, self.map_batches(task, n_threads))

    def map_prepared[Result](
        self, prepare: Preparer, task: Task[Result], n_threads: int
    ) -> Iterator[Result]:
        """Call `map_batches` with each `X` prepared for a model, and report unseen categories."""
        total_unseen = NO_UNSEEN
        for result, counts in self.map_batches(partial(_run_prepared, prepare, task), n_threads):
            total_unseen = total_unseen.merge(counts)
            yield result
        self._report_unseen(total_unseen)

    def reduce_prepared[Result](
        self, prepare: Preparer, task: Task[Result], merge: Merge[Result], n_threads: int
    ) -> Result:
        """Call `reduce_batches` with each `X` prepared, and report unseen categories."""
        result: Result
        run_task = partial(_run_prepared, prepare, task)
        result, total = self.reduce_batches(run_task, partial(_merge_with_counts, merge), n_threads)
        self._report_unseen(total)
        return result

    def transform_batches(self, transform: Callable[[Batch], Batch]) -> Source:
        """Return the source of `transform(batch)`, a picklable function that keeps every row."""
        if self.single_batch is not None:
            batch = transform(self.single_batch)
            return replace(self, read_batches=lambda: [batch], single_batch=batch, loaders=())
        return replace(self, read_batches=lambda: map(transform, self.read_batches()), loaders=())

    def start_actors(self, build: ActorFactory) -> Any:
        """Build a stateful object on each worker. Return None for a local source."""
        return None

    def _report_unseen(self, counts: UnseenCounts) -> None:
        if not self.has_reported_unseen:
            counts.report(self.metadata.file_name)
        self.has_reported_unseen |= bool(counts.columns)


def _run_prepared[Result](
    prepare: Preparer, task: Task[Result], batch: Batch, n_threads: int
) -> _Counted[Result]:
    rows = prepare(batch.X)
    return task(replace(batch, X=rows), n_threads), rows.unseen


def _merge_with_counts[Result](
    merge: Merge[Result], first: _Counted[Result], second: _Counted[Result]
) -> _Counted[Result]:
    return merge(first[0], second[0]), first[1].merge(second[1])


def is_dask(X: Any) -> bool:
    return hasattr(X, "__dask_graph__")


def is_file(X: Any) -> bool:
    return isinstance(X, str | os.PathLike) or hasattr(type(X), "read_frames")


def make_memory_source(batch: Batch, metadata: SourceMetadata | None = None) -> Source:
    """Return a source with `batch` as its only batch."""
    batch = replace(batch, is_full_dataset=True)
    metadata = metadata or SourceMetadata(batch.segment is not None, batch.offset is not None)
    return Source(lambda: [batch], metadata, single_batch=batch)
