"""Conversion of a table, through a schema, to the float64 blocks that kernels take."""

from collections.abc import Sequence

import numpy as np

from marginboost.jit.decorators import kernel
from marginboost.jit.intrinsics import as_flat, prefetch_element
from marginboost.sources.columns import (
    Category,
    as_floats,
    as_time_counts,
    read_categories,
    read_numbers,
)
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import Table
from marginboost.sources.unseen import UnseenCategories, UnseenCounts, count_unseen
from marginboost.utils.arrays import Array, Floats, Ints, RowIndex, as_readonly, count_rows
from marginboost.utils.errors import InputError, format_values

_TILE_ROWS = 64  # A tile stays in cache while each of its features is copied.
_CACHE_LINE_VALUES = 8
_BLOCK_CELLS = 1 << 17  # A block's values fit in the L2 cache.
_MIN_BLOCK_ROWS = 512  # Amortizes the call overhead.
_MAX_BLOCK_ROWS = 8192  # Leaves enough blocks to distribute among threads.


def choose_block_rows(n_features: int) -> int:
    """Return the number of rows to request per call of `Matrix.read_block`."""
    multiple = max(_BLOCK_CELLS // n_features // _MIN_BLOCK_ROWS, 1)
    return min(multiple * _MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS)


class Matrix:
    """Selected features of a table, converted to float64 one block of rows at a time.

    `unseen` maps a column's description to its categories that the schema does not contain.
    """

    def __init__(self, table: Table, schema: Schema, features: Ints | None = None) -> None:
        column_indices = schema.locate_features(table)
        self.table = table
        self.schema = schema
        self.n_rows = table.n_rows
        self.unseen: dict[str, UnseenCategories] = {}
        self.features = np.arange(len(column_indices)) if features is None else features
        self.column_indices = column_indices[self.features]
        # A numeric matrix is copied in bulk; only `converted_indices` are handled separately.
        self._columns: dict[int, Array] = {}
        self._code_values: dict[int, Floats] = {}  # Lookup tables for the categorical `_columns`.
        if schema.converted_indices or not table.is_matrix:
            for index, feature in enumerate(self.features.tolist()):
                if not table.is_matrix or feature in schema.converted_indices:
                    self._convert_column(index, schema.features[feature])

    def read_block(self, rows: RowIndex) -> Floats:
        """Return `rows` transposed, as float64 of shape (n_features, n_rows)."""
        if self.table.is_sparse:
            values = self._read_sparse_block(rows)
        elif self.table.is_matrix:
            values = _read_dense_block(self.table.data, rows, self.column_indices)
        else:
            values = np.empty((len(self.features), count_rows(rows)))
        for index, column in self._columns.items():
            code_values = self._code_values.get(index)
            values[index] = column[rows] if code_values is None else code_values.take(column[rows])
        if self.schema.converted_indices:
            for index, feature in enumerate(self.features.tolist()):
                for low, high, value in self.schema.features[feature].rewrites:
                    values[index, (values[index] >= low) & (values[index] <= high)] = value
        return values

    def _read_sparse_block(self, rows: RowIndex) -> Floats:
        entries = self.table.data[rows][:, self.column_indices].tocoo()
        values = np.full(entries.shape[::-1], 0.0 if self.schema.absent == "zero" else np.nan)
        values[entries.col, entries.row] = entries.data
        return values

    def _convert_column(self, index: int, feature: Feature) -> None:
        """Cache a column as numbers or category codes, unless it can be read directly."""
        has_codes = self.schema.arrays_hold_codes and not self.table.names
        is_encoded = feature.levels is None or has_codes
        if self.table.is_matrix and is_encoded and not feature.is_time:
            return
        column_index = int(self.column_indices[index])
        column = self.table.get_column(column_index)
        name = self.table.describe_column(column_index)
        if feature.levels is None:
            self._columns[index] = self._as_numbers(read_numbers(column, name), feature, name)
            return
        categorical = read_categories(column, name)
        _check_types(categorical.list_observed(), feature.levels, name)
        if unseen := count_unseen(categorical, feature, self.schema):
            self.unseen[name] = unseen
        codes = [feature.codes.get(category, feature.unseen) for category in categorical.categories]
        self._columns[index] = categorical.codes
        self._code_values[index] = np.array([*codes, np.nan])  # A missing value has the code -1.

    def _as_numbers(self, values: Array, feature: Feature, name: str) -> Array:
        """Convert times to numbers, rejecting a column whose type differs from the model's."""
        dtype_kind = values.dtype.kind
        if dtype_kind in "Mm" and self.schema.is_foreign:
            if not self.schema.counts_nanoseconds or np.datetime_data(values.dtype)[0] != "ns":
                raise InputError(
                    f"{name} holds dates or durations, but in training it held numbers. "
                    "Convert it as it was converted for training."
                )
            return as_time_counts(values)
        if feature.is_time not in (None, dtype_kind == "M") and (values == values).any():
            types = ("dates", "numbers") if dtype_kind == "M" else ("numbers", "dates")
            raise InputError(f"{name} holds {types[0]}, but in training it held {types[1]}.")
        return as_floats(values) if dtype_kind in "Mm" else values


def _check_types(observed: Sequence[Category], expected: Sequence[Category], name: str) -> None:
    """Reject strings for numeric categories, or the reverse: all would silently be unseen."""
    types = [{isinstance(value, str) for value in values} for values in (observed, expected)]
    if observed and expected and not types[0] & types[1]:
        raise InputError(
            f"{name} holds {format_values(observed, 3)}, but the model's categories are of "
            f"another type: {format_values(expected, 3)}. Cast it to the training dtype."
        )


def _read_dense_block(data: Array, rows: RowIndex, column_indices: Ints) -> Floats:
    """Return the selected cells as a C-contiguous float64 array of shape (columns, rows)."""
    values = np.empty((len(column_indices), count_rows(rows)))
    if data.strides[0] < data.strides[1]:  # Column-major layout.
        for index, column_index in enumerate(column_indices.tolist()):
            values[index] = data[:, column_index][rows]
        return values
    block = data[rows] if isinstance(rows, slice) else data.take(rows, axis=0)
    dtype = np.float32 if block.dtype == np.float32 else np.float64
    _transpose_rows(as_readonly(block, dtype), column_indices, values)
    return values


@kernel
def _transpose_rows(rows: Array, column_indices: Ints, values: Floats) -> None:
    """Copy the selected columns of `rows` to the rows of `values`, one tile at a time."""
    for start in range(0, len(rows), _TILE_ROWS):
        tile = rows[start : start + _TILE_ROWS]
        next_tile = as_flat(rows[start + _TILE_ROWS : start + 2 * _TILE_ROWS])
        for index in range(len(column_indices)):
            column_index = column_indices[index]
            # The hardware prefetcher misses strided reads, so prefetch the next tile.
            for offset in range(index * _TILE_ROWS, (index + 1) * _TILE_ROWS, _CACHE_LINE_VALUES):
                prefetch_element(next_tile, offset)
            target = values[index][start:]
            for row in range(len(tile)):
                target[row] = tile[row, column_index]


def count_table_unseen(table: Table, schema: Schema) -> UnseenCounts:
    """Count the unseen categories in all columns of `table`."""
    feature_indices = np.array(sorted(schema.converted_indices), np.intp)
    return UnseenCounts(table.n_rows, Matrix(table, schema, feature_indices).unseen)
