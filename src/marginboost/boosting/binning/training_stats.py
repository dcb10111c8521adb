"""The first pass over the training data: collect its schema, classes and weight totals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from marginboost.sources.batches import Batch, Source, are_exact_integers, make_no_rows_error
from marginboost.sources.columns import (
    MAX_EXACT_INTEGER,
    Categorical,
    Category,
    read_categories,
    sort_categories,
)
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import Table, as_table
from marginboost.utils.arrays import Array, Floats, Ints
from marginboost.utils.errors import InputError, Parameter, format_values, make_unknown_column_error

MAX_CLASSES = 1000  # More labels almost always indicate a regression target.
MAX_CATEGORIES = 65_535  # With the missing-value code, the codes fit in uint16.
_MIN_IDENTIFIER_VALUES = 50  # In a small sample, a real category can be mostly unique too.
_MAX_SPARSE_DENSITY = 0.25  # A sparse entry takes four bytes, and a dense code one.
_MIN_WEIGHT_RATIO = 1e-200  # Leaves enough float64 range to scale up each class total.


@dataclass(frozen=True)
class _BatchStats:
    """Statistics of one batch. Zero-weight rows are validated, but not counted."""

    index: int
    names: tuple[str, ...] | None
    n_columns: int
    n_rows: int
    class_weight: dict[Category, float]
    class_rows: dict[Category, int]
    has_integer_weights: bool
    categories: dict[int, set[Category]]
    text_counts: dict[int, int]
    time_columns: set[int]
    n_stored: int | None  # None for a dense batch.


@dataclass(frozen=True)
class TrainingStats:
    """Statistics of all the training data.

    Attributes
    ----------
    class_weight, class_rows : ndarray of shape (n_classes,)
        The total `sample_weight` of each class, and its count of rows with nonzero weight.
    batch_rows, batch_weight : dict
        For each batch index, its count of rows with nonzero weight, and its weight per class.
    is_sparse : bool
        Whether the density is low enough to keep the sparse format.
    """

    schema: Schema
    classes: tuple[Category, ...]
    class_weight: Floats
    class_rows: Ints
    batch_rows: dict[int, int]
    batch_weight: dict[int, Floats]
    has_integer_weights: bool
    is_sparse: bool

    @property
    def n_rows(self) -> int:
        return sum(self.batch_rows.values())

    @property
    def n_expanded_rows(self) -> float:
        """The row count, where an integer weight k counts as k rows."""
        return float(self.class_weight.sum() if self.has_integer_weights else self.n_rows)

    def read_batch(self, batch: Batch) -> tuple[Table, Array, Floats | None]:
        """Return the table, the uint16 class indices and the sample weights of `batch`."""
        table = as_table(batch.X)
        labels = batch.read_labels(table.n_rows)
        indices = {label: index for index, label in enumerate(self.classes)}
        # Labels outside `classes` occur only on zero-weight rows, which are dropped later.
        codes = labels.recode([indices.get(label, 0) for label in labels.categories], 0, np.uint16)
        return table, codes, batch.read_weights(table.n_rows)

    def compute_class_factors(self, class_weight: Any) -> Floats:
        """Return the multiplier that `class_weight` applies to each class's initial weights."""
        if class_weight is None:
            return np.ones(len(self.classes))
        if isinstance(class_weight, str) and class_weight == "balanced":
            _check_ratio(self.class_weight, "The classes' totals of sample_weight")
            return np.asarray(self.class_weight.mean() / self.class_weight)
        if not isinstance(class_weight, Mapping):
            raise InputError(f'class_weight must be "balanced" or a dict; got {class_weight!r}.')
        unknown_keys = [label for label in class_weight if label not in self.classes]
        if unknown_keys and any(label not in class_weight for label in self.classes):
            raise InputError(
                f"class_weight has the keys {format_values(unknown_keys)}, which are not among the "
                f"classes of y: {format_values(self.classes)}."
            )
        values = [class_weight.get(label, 1.0) for label in self.classes]
        if not all(isinstance(factor, Real) and 0 < float(factor) < np.inf for factor in values):
            raise InputError(f"class_weight values must be finite and above 0; got {values}.")
        factors = np.array(values, np.float64)
        _check_ratio(factors, "The values of class_weight")
        return np.asarray(factors / factors.max())


def collect_training_stats(
    source: Source, categorical: Any, n_threads: int, for_trees: bool = True
) -> TrainingStats:
    """Read `source` once. Feature columns are inspected only if `for_trees` is true."""
    parts: list[_BatchStats] = []
    categories: dict[int, set[Category]] = {}
    class_weight: Counter[Category] = Counter()
    declared_names = source.metadata.categorical_columns
    collect_batch = partial(_collect_batch_stats, categorical, declared_names, for_trees)
    for part in source.map_batches(collect_batch, n_threads):
        if parts and (part.names, part.n_columns) != (parts[0].names, parts[0].n_columns):
            raise InputError(f"Batch {part.index + 1} has different columns from batch 1.")
        parts.append(part)
        class_weight.update(part.class_weight)
        _check_class_count(len(class_weight))
        for index in list(part.categories):
            categories.setdefault(index, set()).update(part.categories.pop(index))
            _check_category_count(part.names, index, len(categories[index]), None)
    if not class_weight:
        raise make_no_rows_error()
    first_part = parts[0]
    classes = sort_categories(class_weight)
    if len({isinstance(label, str) for label in classes}) > 1:
        raise InputError(f"y mixes text and numbers: {format_values(classes)}.")
    for index, values in categories.items():
        n_texts = sum(part.text_counts.get(index, 0) for part in parts)
        _check_category_count(first_part.names, index, len(values), n_texts)
    times = set().union(*(part.time_columns for part in parts))
    default = Feature(is_time=False if for_trees else None)
    formats = dict(enumerate(map(source.metadata.date_formats.get, first_part.names or ())))
    converted = {index: Feature(is_time=True, date_format=formats.get(index)) for index in times}
    converted |= {index: Feature(sort_categories(values)) for index, values in categories.items()}
    n_cells = first_part.n_columns * sum(part.n_rows for part in parts)
    n_stored = sum(n_cells if part.n_stored is None else part.n_stored for part in parts)
    schema = Schema((default,) * first_part.n_columns, first_part.names).with_features(converted)
    weights = [np.array([part.class_weight.get(label, 0.0) for label in classes]) for part in parts]
    return TrainingStats(
        schema=schema.with_spelling(source.metadata.spelling),
        classes=classes,
        class_weight=np.array([class_weight[label] for label in classes], np.float64),
        class_rows=np.array(
            [sum(part.class_rows.get(label, 0) for part in parts) for label in classes]
        ),
        batch_rows={part.index: part.n_rows for part in parts},
        batch_weight={part.index: weight for part, weight in zip(parts, weights, strict=True)},
        has_integer_weights=all(part.has_integer_weights for part in parts),
        is_sparse=not converted and n_stored < n_cells * _MAX_SPARSE_DENSITY,
    )


def _collect_batch_stats(
    categorical: Any, declared_names: Sequence[str], for_trees: bool, batch: Batch, n_threads: int
) -> _BatchStats:
    """Validate one batch, and return its class weights, categories and column types."""
    table = as_table(batch.X)
    if not table.n_columns:
        raise InputError(
            f"X has 0 feature(s) (shape=({table.n_rows}, 0)) while a minimum of 1 is required."
        )
    labels = batch.read_labels(table.n_rows)
    weights = batch.read_weights(table.n_rows)
    _check_labels(labels.list_observed())
    totals = np.bincount(labels.codes, weights, len(labels.categories)).tolist()
    is_kept = None if weights is None else weights > 0
    counts = totals if is_kept is None else np.bincount(labels.codes[is_kept], None, len(totals))
    requested = _resolve_columns(categorical, table) | _resolve_columns(declared_names, table)
    categories = {}
    text_counts = {}
    time_columns = set()
    is_float_matrix = table.is_matrix and table.data.dtype.kind == "f"
    if for_trees and table.is_matrix and not is_float_matrix:
        _check_integer_matrix(table)
    # A matrix is numeric, so only the columns declared as categorical are inspected.
    inspected_columns = requested if table.is_matrix else range(table.n_columns)
    for index in inspected_columns if for_trees else ():
        column = table.get_column(index)
        if isinstance(column, Categorical) or index in requested:
            if not isinstance(column, Categorical) and column.dtype.kind == "f":
                _check_integers(table, index)  # Integers with nulls were read as floats.
            encoded_column = read_categories(column, table.describe_column(index))
            if is_kept is not None:
                encoded_column = replace(encoded_column, codes=encoded_column.codes[is_kept])
            categories[index] = set(encoded_column.list_observed())
            if index not in requested:
                text_counts[index] = int(np.count_nonzero(encoded_column.codes >= 0))
        elif column.dtype.kind == "M":
            time_columns.add(index)
        else:
            _check_integers(table, index)
    label_totals = zip(labels.categories, totals, strict=True)
    return _BatchStats(
        index=batch.index,
        names=table.names,
        n_columns=table.n_columns,
        n_rows=table.n_rows if weights is None else int(np.count_nonzero(weights)),
        class_weight={label: total for label, total in label_totals if total > 0},
        class_rows=dict(zip(labels.categories, map(int, counts), strict=True)),
        has_integer_weights=weights is None or are_exact_integers(weights),
        categories=categories,
        text_counts=text_counts,
        time_columns=time_columns,
        n_stored=table.data.nnz if table.is_sparse else None,
    )


def _resolve_columns(categorical: Any, table: Table) -> set[int]:
    """Return the column indices in `categorical`, which holds names, indices or a boolean mask."""
    if categorical is None or (isinstance(categorical, str) and categorical == "from_dtype"):
        return set()
    is_scalar = isinstance(categorical, str) or not np.iterable(categorical)
    items = [categorical] if is_scalar else np.array(list(categorical), object).tolist()
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != table.n_columns:
            raise InputError(
                f"A categorical_features mask needs {table.n_columns} values; got {len(items)}."
            )
        return set(np.flatnonzero(items).tolist())
    indices = set()
    for item in items:
        if isinstance(item, str):
            if item not in (table.names or ()):
                raise make_unknown_column_error(item, table.names or ())
            indices.add((table.names or ()).index(item))
        elif isinstance(item, Integral) and 0 <= int(item) < table.n_columns:
            indices.add(int(item))
        else:
            raise InputError(f"categorical_features has {item!r}, which is not a column of X.")
    return indices


def _check_integer_matrix(table: Table) -> None:
    """Check each column for exactness in float64, if the matrix has a large enough integer."""
    values = table.data
    if values.dtype.itemsize < 8 or not table.n_rows:
        return
    if max(int(values.max()), -int(values.min())) > MAX_EXACT_INTEGER:
        for index in range(table.n_columns):
            _check_integers(table, index)


def _check_integers(table: Table, index: int) -> None:
    """Reject a column whose integers float64 cannot represent exactly."""
    if table.find_max_abs_integer(index) > MAX_EXACT_INTEGER:
        raise InputError(
            f"{table.describe_column(index)} has integers above 2^53, which float64 would round. "
            "Subtract a constant, or drop the column if it is an identifier."
        )


def _check_ratio(weights: Floats, name: str) -> None:
    if weights.min() < weights.max() * _MIN_WEIGHT_RATIO:
        raise InputError(f"{name} differ by a factor of over 1e200, the limit in float64.")


def _check_labels(labels: Sequence[Category]) -> None:
    """Raise `InputError` for too many classes or for a fractional label."""
    _check_class_count(len(labels))
    for label in labels:
        if isinstance(label, Real) and not float(label).is_integer():
            raise InputError(
                f"Unknown label type: continuous. y holds {label}, so it is probably a regression "
                "target. Classes must be strings or integers."
            )


def _check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(
            f"y has {count:,} different values, so it is probably a continuous regression target. "
            f"The limit is {MAX_CLASSES:,} classes."
        )


def is_identifier(n_categories: int, n_cells: int) -> bool:
    """Return whether a column has many distinct values, more than one per two non-null cells."""
    return n_categories > max(_MIN_IDENTIFIER_VALUES, n_cells / 2)


def _check_category_count(
    names: tuple[str, ...] | None, index: int, n_categories: int, n_cells: int | None
) -> None:
    """Raise `InputError` if a column has too many categories or resembles an identifier."""
    column = f"Column {names[index]!r}" if names else f"Column {index}"
    if n_categories > MAX_CATEGORIES:
        raise InputError(f"{column} has over {MAX_CATEGORIES:,} categories. Drop it or group them.")
    if n_cells and is_identifier(n_categories, n_cells):
        raise InputError(
            f"{column} has {n_categories:,} different values in {n_cells:,} rows, so it is "
            "probably an identifier or numbers stored as text. Drop it, convert it, or list it in ",
            Parameter("categorical_features"),
            ".",
        )
