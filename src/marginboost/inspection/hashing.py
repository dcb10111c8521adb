"""Hashes of rows and of groups, and their lookup among all rows of a source."""

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from marginboost.sources import columns
from marginboost.sources.batches import Batch, Source, Task
from marginboost.sources.schema import Schema
from marginboost.sources.table import Table, as_table
from marginboost.utils.arrays import Array, Ints, find_weighted_rows
from marginboost.utils.parallel import map_in_order

NO_GROUP = np.uint64(0x8000000000000001)  # The hash of a missing group.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK_ROWS = 16_384
_LABEL_INDEX = 1 << 62  # The label is hashed as a feature with this index.
_INTEGER = re.compile("0|-?[1-9][0-9]{0,18}")


@dataclass(frozen=True)
class RowHasher:
    """Hashes rows by their features.

    It reads the columns of `schema`: by name if they have names, and else by position.
    Without a schema it reads all columns, in any order if they have names.
    """

    schema: Schema | None

    def hash_columns(self, table: Table) -> Iterator[Array]:
        """Yield each column's cell hashes, which depend on neither dtype nor column order.

        A row's hash is their sum. A sparse table yields that sum as its only column.
        """
        if table.is_sparse:
            matrix = table.data
            hashes = _hash_cells(matrix.data, np.asarray(matrix.indices))
            cumulative = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
            yield np.diff(cumulative[matrix.indptr])
            return
        for feature, position in enumerate(self._find_positions(table)):
            yield _hash_cells(table.get_column(position), np.array([feature]))

    def hash_rows(self, batch: Batch, n_threads: int) -> Array:
        """Return the hashes of the features, and of the features with any label: (2, n_rows)."""
        table = as_table(batch.X)
        chunks = [table]
        if isinstance(
            table.data, np.ndarray
        ):  # A column of a large row-major array is slow to read.
            arrays = np.array_split(table.data, table.n_rows // _CHUNK_ROWS + 1)
            chunks = [
                Table(item, len(item), table.n_columns, table.names, table.labels)
                for item in arrays
            ]
        hashes = np.concatenate([*map_in_order(self._hash_features, chunks, n_threads)])
        if batch.y is None:
            return np.array([hashes, hashes])
        label_hashes = _hash_cells(columns.read_column(batch.y, "y"), np.array([_LABEL_INDEX]))
        return np.array([hashes, hashes + label_hashes])

    def _hash_features(self, table: Table) -> Array:
        return sum(self.hash_columns(table), np.zeros(table.n_rows, np.uint64))

    def _find_positions(self, table: Table) -> Sequence[int]:
        positions = {name: position for position, name in enumerate(table.names or ())}
        names = sorted(positions) if self.schema is None else self.schema.names
        if names and positions.keys() >= set(names):
            return [positions[name] for name in names]
        return range(table.n_columns)


def hash_groups(values: Any) -> Array:
    """Return a uint64 for each group. The integer 7, the float 7.0 and the text "7" have one."""
    import narwhals as nw

    series = nw.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, nw.Series) and series.dtype.is_integer():  # Floats would round them.
        keys = series.fill_null(0).to_numpy().astype(np.int64).view(np.uint64)
        return np.where(series.is_null().to_numpy(), NO_GROUP, keys)
    column = columns.read_column(values, "group")
    if isinstance(column, np.ndarray) and column.dtype.kind in "iu":
        return column.astype(np.int64).view(np.uint64)
    encoded = columns.read_categories(column, "group")
    each_once = columns.Categorical(np.arange(len(encoded.categories)), encoded.categories)
    digests = columns.as_numbers_or_digests(each_once).tolist()
    for code, category in enumerate(encoded.categories):
        is_text = isinstance(category, str)
        if _INTEGER.fullmatch(str(category)) if is_text else float(category).is_integer():
            digests[code] = int(category) % 2**64
    return encoded.recode(digests, NO_GROUP, np.uint64)


def count_occurrences(keys: Array, source: Source, hash_batch: Task[Array], n_threads: int) -> Ints:
    """Count the rows of nonzero weight in `source` that have each of `keys`, in one pass.

    `keys` and the result of `hash_batch` have a row for each kind of hash.
    """
    order = np.argsort(keys, axis=1)  # A binary search is several times faster for sorted keys.
    task = partial(_count_in_batch, np.take_along_axis(keys, order, axis=1), hash_batch)
    counts = np.empty(keys.shape, np.intp)
    np.put_along_axis(counts, order, source.reduce_batches(task, operator.add, n_threads), axis=1)
    return counts


def _count_in_batch(keys: Array, hash_batch: Task[Array], batch: Batch, n_threads: int) -> Ints:
    hashes = hash_batch(batch, n_threads)
    rows = find_weighted_rows(batch.read_weights(hashes.shape[1]), hashes.shape[1])
    pairs = zip(np.sort(hashes[:, rows], axis=1), keys, strict=True)
    return np.array([row.searchsorted(key, "right") - row.searchsorted(key) for row, key in pairs])


def _hash_cells(cells: columns.Column, features: Ints) -> Array:
    """Hash each cell with its feature index. 0 hashes to 0, so sparse rows can omit it."""
    seeds = (features.astype(np.uint64) + np.uint64(1)) * _HASH_MULTIPLIER
    salts = _mix_bits(seeds, _HASH_MULTIPLIER) | np.uint64(1)
    return _mix_bits(_mix_bits(_to_bits(cells), salts), _HASH_MULTIPLIER)


def _mix_bits(words: Array, odd_factors: Array | np.uint64) -> Array:
    """Apply an xorshift-multiply step, so that both high and low bits affect the result."""
    return np.asarray((words ^ (words >> np.uint64(32))) * odd_factors)


def _to_bits(column: columns.Column) -> Array:
    """Return a uint64 for each cell, which is equal for equal values."""
    if not isinstance(column, columns.Categorical):
        values = columns.as_floats(column) + 0.0
    elif any(isinstance(category, str) for category in column.categories):
        return columns.as_numbers_or_digests(column)
    else:  # Numbers, whether or not they are stored as categories.
        values = column.recode(column.categories, np.nan, np.float64) + 0.0
    with np.errstate(over="ignore"):  # A duplicate may have been converted to float32 or text.
        values = np.where(values == np.rint(values), values, values.astype(np.float32))
    values[np.isnan(values)] = np.nan
    return np.asarray(values.view(np.uint64))
