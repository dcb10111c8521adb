"""Conversion of a column from any library to numbers, times or categories.

Numbers are a NumPy array with NaN for missing values. Times and durations are a `datetime64` or
`timedelta64` array in their original unit.
"""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from marginboost.utils.arrays import Array, Floats, Ints, RowIndex
from marginboost.utils.errors import InputError

type Category = str | int | float | bool

MAX_EXACT_INTEGER = 2**53  # float64 represents every integer up to this value.


@dataclass(frozen=True)
class Categorical:
    """A dictionary-encoded column: `codes` index into `categories`, and -1 means missing."""

    codes: Ints
    categories: Sequence[Category]

    def __len__(self) -> int:
        return len(self.codes)

    def recode(self, values: Sequence[Any], missing: Any, dtype: Any) -> Array:
        """Return `values[code]` for each row, and `missing` where the code is -1."""
        return np.array([*values, missing], dtype).take(self.codes)

    def list_observed(self) -> list[Category]:
        """Return the categories that occur in at least one row."""
        return [self.categories[code] for code in self._observed_codes]

    @cached_property
    def _observed_codes(self) -> list[int]:
        is_observed = np.zeros(len(self.categories) + 1, bool)
        is_observed[self.codes.astype(np.intp, copy=False)] = True  # Other dtypes index slowly.
        return np.flatnonzero(is_observed[:-1]).tolist()


type Column = Array | Categorical


def is_pandas(value: object, *types: str) -> bool:
    """Return whether `value` has one of the named pandas types, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, name) for name in types))


def sort_categories(categories: Iterable[Category]) -> tuple[Category, ...]:
    """Return the unique `categories` in an order independent of the rows: numbers, then strings."""
    return tuple(sorted(set(categories), key=lambda value: (isinstance(value, str), value)))


def read_column(values: Any, name: str) -> Column:
    """Convert a list, array or series to a `Column`. `name` is used in error messages."""
    if isinstance(values, Categorical):
        return values
    if is_pandas(values, "Series", "Index", "Categorical"):
        return _from_pandas(values, name)
    library = type(values).__module__.partition(".")[0]
    if library in {"polars", "pyarrow"} and not hasattr(values, "schema"):
        return _from_polars_or_arrow(values, name)
    array = as_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(f"{name} must be one column; got an array of shape {array.shape}.")
    return _from_array(array, name)


def read_categories(values: Any, name: str) -> Categorical:
    """Read a column as categorical, even if its values are numbers or dates."""
    column = read_column(values, name)
    if isinstance(column, Categorical):
        return column
    if column.dtype.kind == "m":
        column = as_floats(column)
    if column.dtype.kind in "iub" and len(column):
        low, high = int(column.min()), int(column.max())
        if high - low < 1024 and abs(high) < 2**62:  # Typical of labels; avoids a sort.
            codes = column.astype(np.intp) - low
            is_observed = np.bincount(codes) > 0
            categories = (np.flatnonzero(is_observed) + low).astype(column.dtype).tolist()
            codes = codes if is_observed.all() else (np.cumsum(is_observed) - 1)[codes]
            return Categorical(codes, categories)
    uniques = np.unique(column)
    uniques = uniques[uniques == uniques]
    codes = np.where(column == column, np.searchsorted(uniques, column), -1)
    if column.dtype.kind == "M":
        return Categorical(codes, np.datetime_as_string(uniques, "auto").tolist())
    return Categorical(codes, uniques.tolist())


def read_numbers(values: Any, name: str) -> Array:
    """Read a column as numbers or times. Raise `InputError` if it contains a string."""
    column = read_column(values, name)
    if not isinstance(column, Categorical):
        return column
    for category in column.list_observed():
        if isinstance(category, str):
            raise InputError(f"{name} must hold numbers, but holds the text {category!r}.")
    numbers = [np.nan if isinstance(category, str) else category for category in column.categories]
    return column.recode(numbers, np.nan, np.float64)


def take_cells(column: Column, rows: RowIndex) -> Column:
    if isinstance(column, Categorical):
        return Categorical(column.codes[rows], column.categories)
    return column[rows]


def concatenate_columns(columns: Sequence[Column]) -> Column:
    """Join `columns` end to end. The result is categorical if any of them is."""
    if not any(isinstance(column, Categorical) for column in columns):
        return np.concatenate([np.asarray(column) for column in columns])
    indices: dict[Category, int] = {}
    chunks = []
    for column in (read_categories(column, "A column") for column in columns):
        codes = [indices.setdefault(category, len(indices)) for category in column.categories]
        chunks.append(column.recode(codes, -1, np.intp))
    return Categorical(np.concatenate(chunks), list(indices))


def as_floats(values: Array) -> Floats:
    """Convert numbers to float64, and times to microseconds since 1970, which is exact."""
    if values.dtype.kind == "m":
        return np.asarray(values / np.timedelta64(1, "us"))
    if values.dtype.kind == "M":
        return as_time_counts(values.astype("M8[us]"))
    return values.astype(np.float64, copy=False)


def as_time_counts(times: Array) -> Floats:
    """Convert times or durations to float64 counts of their unit, with NaN for NaT."""
    return np.where(np.isnat(times), np.nan, times.astype(np.int64))


def as_numbers_or_digests(column: Column) -> Array:
    """Return numbers unchanged, and categories as uint64 hashes independent of their codes."""
    if not isinstance(column, Categorical):
        return column
    encoded = (str(category).encode() for category in column.categories)
    digests = [int.from_bytes(hashlib.blake2b(text, digest_size=8).digest()) for text in encoded]
    return column.recode(digests, 0, np.uint64)


def has_inexact_floats(values: Array) -> bool:
    """Return whether `values` has floats of magnitude >= 2**53, which may be rounded integers."""
    limit = np.float64(MAX_EXACT_INTEGER)
    return values.dtype.kind == "f" and bool((np.abs(values) >= limit).any())


def as_array(values: Any) -> Array:
    """Call `np.asarray`, but preserve the numbers of a list and make masked cells missing."""
    if isinstance(values, np.ndarray):
        if type(values) is not np.ndarray and np.ma.is_masked(values):
            dtype = float if values.dtype.kind in "biuf" else object
            return np.asarray(np.ma.filled(values.astype(dtype), np.nan))
        return np.asarray(values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"Every row must have the same number of values: {error}") from None
    is_lossy = array.dtype.kind in "US" or (isinstance(values, list) and has_inexact_floats(array))
    return np.array(values, object) if is_lossy else array


def _from_array(array: Array, name: str) -> Column:
    """Return a numeric or time array unchanged, and factorize any other for conversion."""
    dtype_kind = array.dtype.kind
    if dtype_kind in "biufMm":
        return array
    if dtype_kind == "c":
        raise InputError(f"Complex data not supported: {name} holds complex numbers.")
    items = array.astype(str).tolist() if dtype_kind == "S" else array.tolist()
    item_codes: dict[Any, int] = {}
    try:
        codes = np.array([item_codes.setdefault(item, len(item_codes)) for item in items], np.intp)
    except TypeError as error:
        raise TypeError(
            f"Each cell of {name} as an argument must be a string, a date or a number: {error}."
        ) from None
    return _from_objects(codes, list(item_codes), name)


def _from_objects(codes: Ints, objects: list[Any], name: str) -> Column:
    """Infer the type of an object column from its unique values, `objects`."""
    is_valid = [not _is_missing(item) for item in objects]
    categories = [_to_builtin(item) for item, keep in zip(objects, is_valid, strict=True) if keep]
    if not all(is_valid):
        codes = np.append(np.where(is_valid, np.cumsum(is_valid) - 1, -1), -1)[codes]
    column = Categorical(codes, categories)
    if categories and all(isinstance(category, date) for category in categories):
        return column.recode(categories, None, "M8[us]")
    for category in categories:
        if not isinstance(category, str | Real):
            raise InputError(f"{name} holds {category!r}, which is not text, a number or a date.")
    if any(isinstance(category, str) for category in categories):
        return column
    if (codes < 0).any() or not categories:
        return column.recode(categories, np.nan, np.float64)
    return np.array(categories).take(codes)


def _is_missing(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType" or bool(item != item)


def _to_builtin(item: Any) -> Any:
    if isinstance(item, np.generic):
        return item.item()
    return float(item) if isinstance(item, Decimal) else item


def _from_pandas(values: Any, name: str) -> Column:
    """Convert pandas values by dtype, with NaN for the nulls of a nullable numeric type."""
    series = values if is_pandas(values, "Series") else sys.modules["pandas"].Series(values)
    dtype = series.dtype
    if dtype.name == "category":
        categories = [_to_builtin(category) for category in dtype.categories.tolist()]
        categories = [item if isinstance(item, str | Real) else str(item) for item in categories]
        return Categorical(series.array.codes, categories)
    if dtype.kind == "M":
        unit = "us" if isinstance(dtype, sys.modules["pandas"].ArrowDtype) else series.dt.unit
        return np.asarray(series.to_numpy(f"M8[{unit}]"))
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return _from_array(series.to_numpy(), name)
    if dtype.kind in "biuf":
        if series.hasnans:
            return np.asarray(series.to_numpy(np.float64, na_value=np.nan))
        return np.asarray(series.to_numpy(getattr(dtype, "numpy_dtype", None)))
    try:
        codes, uniques = series.factorize()
    except TypeError:  # Unhashable cells: `_from_array` raises the error.
        return _from_array(series.to_numpy(), name)
    return _from_objects(codes, uniques.tolist(), name)


def _from_polars_or_arrow(values: Any, name: str) -> Column:
    """Convert a Polars or Arrow column, dictionary-encoding text with -1 for nulls."""
    import narwhals as nw

    if type(values).__name__.endswith("Array") and not hasattr(values, "chunks"):
        values = sys.modules["pyarrow"].chunked_array([values])
    series = nw.from_native(values, series_only=True)
    dtype = series.dtype
    if dtype in (nw.String, nw.Categorical, nw.Enum):
        encoded = series.to_arrow()
        if not hasattr(encoded, "dictionary"):
            encoded = encoded.dictionary_encode()
        codes = encoded.indices.cast("int32").fill_null(-1).to_numpy()
        return Categorical(codes, encoded.dictionary.to_pylist())
    if dtype == nw.Decimal or (dtype == nw.Boolean and series.null_count()):
        series = series.cast(nw.Float64)
    return _from_array(series.to_numpy(), name)
