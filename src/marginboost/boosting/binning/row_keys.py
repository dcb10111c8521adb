"""Row keys: a 64-bit hash of each row's feature values.

Selecting rows by key keeps duplicates together in any batch or order, so a weight of k remains
equivalent to k copies. A zero cell contributes nothing, so sparse and dense keys are equal.
"""

from collections.abc import Sequence

import numpy as np

from marginboost.jit.decorators import kernel, subroutine, to_unsigned
from marginboost.sources.columns import as_floats, as_numbers_or_digests
from marginboost.sources.matrix import Matrix, choose_block_rows
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import Table
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly, split_rows

_BUCKET_BITS = 16
N_BUCKETS = 2**_BUCKET_BITS
N_KEYS = 2.0**64
_MIN_FREQUENT_FRACTION = 0.01
_MIN_FREQUENT_RATIO = 4.0
_MAX_FREQUENT_ROWS = 20
_MISSING_BITS = 1  # NaN has many bit patterns.


def compute_row_keys(table: Table, schema: Schema) -> Array:
    """Return the uint64 key of each row of `table`, as encoded by `schema`."""
    is_untyped = schema.features[0].is_time is None  # As in the schema of a scikit-learn learner.
    if not schema.converted_indices and (table.is_sparse or (is_untyped and not table.is_matrix)):
        return compute_value_keys(table, range(table.n_columns))
    return _compute_dense_keys(table, schema)


def compute_value_keys(table: Table, column_indices: Sequence[int]) -> Array:
    """Return row keys of the raw values in `column_indices`, independent of category codes."""
    keys = np.zeros(table.n_rows, np.uint64)
    has_all_columns = list(column_indices) == list(range(table.n_columns))
    if table.is_sparse and has_all_columns:
        matrix = table.data
        values = as_readonly(matrix.data, np.float64)
        structure = as_readonly(matrix.indptr, np.int64), as_readonly(matrix.indices, np.int64)
        _add_entry_keys(values, values.view(np.uint64), *structure, keys)
    elif table.is_matrix and has_all_columns:
        return _compute_dense_keys(table, Schema((Feature(),) * table.n_columns))
    else:
        for feature, index in enumerate(column_indices):
            column = as_floats(as_numbers_or_digests(table.get_column(index)))
            _add_block_keys(column[None], feature, keys)
    return keys


def offset_keys(keys: Array, offsets: Ints, seed: int = 0) -> Array:
    """Rehash `keys`, so that results are independent for different `keys`, `offsets` or `seed`."""
    hashed_keys = np.empty(len(keys), np.uint64)
    _hash_keys(as_readonly(keys), as_readonly(offsets, np.int64), seed, hashed_keys)
    return hashed_keys


def find_frequent_rows(weights: Floats) -> Ints:
    """Return the indices of the few distinct rows, if any, whose `weights` far exceed the rest.

    Such a row recurs in new data, and would bias any fold that contained all its copies.
    """
    candidates = np.flatnonzero(weights >= _MIN_FREQUENT_FRACTION * weights.sum())
    candidates = candidates[np.argsort(-weights[candidates], kind="stable")]
    other_weights = np.delete(weights, candidates)
    total, square_sum = other_weights.sum(), np.square(other_weights).sum()
    for count in range(len(candidates), 0, -1):
        weight = weights[candidates[count - 1]]
        # `square_sum / total` is the size-biased mean weight of the lower-weight rows.
        is_outlier = total > 0 and weight * total >= _MIN_FREQUENT_RATIO * square_sum
        if count <= _MAX_FREQUENT_ROWS and is_outlier:
            return candidates[:count]
        total += weight
        square_sum += weight**2
    return candidates[:0]


def find_keys(keys: Array, requested: Array) -> Ints:
    """Return the indices of the `keys` that are among the `requested` ones."""
    # A bucket table rejects most keys with one lookup each.
    is_requested = np.zeros(N_BUCKETS, bool)
    is_requested[compute_buckets(requested)] = True
    indices = np.flatnonzero(is_requested[compute_buckets(keys)])
    return indices[np.isin(keys[indices], requested)]


def compute_buckets(keys: Array) -> Ints:
    """Return each key's bucket, from 0 to `N_BUCKETS`, in the order of the keys' values."""
    return (keys >> np.uint64(64 - _BUCKET_BITS)).astype(np.intp)


def _compute_dense_keys(table: Table, schema: Schema) -> Array:
    keys = np.zeros(table.n_rows, np.uint64)
    matrix = Matrix(table, schema)
    for rows in split_rows(slice(0, table.n_rows), choose_block_rows(table.n_columns)):
        _add_block_keys(matrix.read_block(rows), 0, keys[rows])
    return keys


def _add_block_keys(block: Floats, first_feature: int, keys: Array) -> None:
    block = as_readonly(block)
    _add_column_keys(block, block.view(np.uint64), first_feature, keys)


@subroutine(inline=True)
def hash_key(key: int, salt: int) -> int:
    """Hash `key` and `salt` with SplitMix64."""
    word = to_unsigned(key) + to_unsigned(salt + 1) * to_unsigned(0x9E3779B97F4A7C15)
    word = (word ^ (word >> to_unsigned(30))) * to_unsigned(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> to_unsigned(27))) * to_unsigned(0x94D049BB133111EB)
    return word ^ (word >> to_unsigned(31))


@subroutine(inline=True)
def _hash_cell(value: float, bits: int, feature: int) -> int:
    if value == 0:
        return to_unsigned(0)
    return hash_key(hash_key(to_unsigned(_MISSING_BITS) if np.isnan(value) else bits, 0), feature)


@kernel
def _hash_keys(keys: Array, offsets: Ints, seed: int, hashed_keys: Array) -> None:
    for row in range(len(keys)):
        hashed_keys[row] = hash_key(hash_key(keys[row], offsets[row]), seed)


@kernel
def _add_column_keys(values: Floats, bits: Array, first_feature: int, keys: Array) -> None:
    for index in range(len(values)):
        for row in range(len(keys)):
            keys[row] += _hash_cell(values[index, row], bits[index, row], first_feature + index)


@kernel
def _add_entry_keys(values: Floats, bits: Array, indptr: Ints, indices: Ints, keys: Array) -> None:
    for row in range(len(keys)):
        for entry in range(indptr[row], indptr[row + 1]):
            keys[row] += _hash_cell(values[entry], bits[entry], indices[entry])
