"""A uniform view of an in-memory table from any library, without a full copy."""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from marginboost.sources.columns import (
    Categorical,
    Column,
    as_array,
    has_inexact_floats,
    is_pandas,
    read_column,
)
from marginboost.utils.arrays import RowIndex
from marginboost.utils.errors import InputError, format_values

_LIBRARY_CONTAINERS = {"DMatrix", "DaskDMatrix", "Dataset", "Pool"}
_MAX_BULK_ROWS = 1024  # Up to this row count, one conversion is faster than one per column.


@dataclass(frozen=True)
class Table:
    """Rows and columns of user data.

    Attributes
    ----------
    data : object
        A numeric matrix, a CSR matrix, an array of objects, or a data frame.
    names : tuple of str, optional
        The column names, if the data has names and all are strings.
    labels : tuple of str, optional
        Otherwise, a data frame's column labels converted to strings as XGBoost does.
    """

    data: Any
    n_rows: int
    n_columns: int
    names: tuple[str, ...] | None = None
    labels: tuple[str, ...] | None = None
    _columns: dict[int, Column] = field(default_factory=dict, repr=False)

    @property
    def is_sparse(self) -> bool:
        return is_sparse(self.data)

    @property
    def is_matrix(self) -> bool:
        """Whether all columns are numbers in one array, dense or sparse."""
        if isinstance(self.data, np.ndarray):
            return self.data.dtype.kind in "biuf"
        return self.is_sparse

    @property
    def is_bare_matrix(self) -> bool:
        """Whether `data` is a matrix not from a data frame, so that columns have only indices."""
        return self.is_matrix and self.names is None and self.labels is None

    def describe_column(self, index: int) -> str:
        """Return the name of a column for use in messages."""
        return f"Column {self.names[index]!r}" if self.names else f"Column {index}"

    def get_column(self, index: int) -> Column:
        """Return one converted column: densified if the table is sparse, otherwise cached."""
        if self.is_sparse:
            return np.asarray(self.data[:, [index]].toarray()[:, 0])
        if index not in self._columns:
            values = self._get_native_column(index)
            self._columns[index] = read_column(values, self.describe_column(index))
        return self._columns[index]

    def is_categorical(self, index: int) -> bool:
        """Return whether a column has the pandas category dtype, which fixes the category order."""
        return is_pandas(self.data, "DataFrame") and self.data.dtypes.iloc[index] == "category"

    def find_max_abs_integer(self, index: int) -> int:
        """Return a column's maximum absolute integer. If read as floats, return 0 below 2**53."""
        column = self.get_column(index)
        if not isinstance(column, np.ndarray) or not len(column):
            return 0
        if column.dtype.kind in "iu":
            return max(int(column.max()), -int(column.min()))
        if self.is_matrix:
            return 0
        values = self._get_native_column(index)
        if isinstance(values, np.ndarray) or is_pandas(values, "Series"):
            may_hold_integers = values.dtype.kind in "iuO"
        else:
            values = self.data.get_column((self.names or ())[index])
            may_hold_integers = values.dtype.is_integer()
        if not may_hold_integers or not has_inexact_floats(column.astype(np.float64)):
            return 0
        return max((abs(int(cell)) for cell in values if isinstance(cell, Integral)), default=0)

    def _get_native_column(self, index: int) -> Any:
        if isinstance(self.data, np.ndarray):
            return self.data[:, index]
        if is_pandas(self.data, "DataFrame"):
            return self.data.iloc[:, index]
        return self.data.get_column((self.names or ())[index]).to_native()


def is_sparse(X: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(X))


def as_table(X: Any) -> Table:
    """Wrap an array, a nested list, a sparse matrix or a data frame."""
    if isinstance(X, Table):
        return X
    if not isinstance(X, np.ndarray):
        if is_pandas(X, "DataFrame"):
            return _from_pandas(X)
        if is_sparse(X) and X.ndim == 2:
            return Table(_to_canonical_csr(X), *X.shape)
        if hasattr(type(X), "schema"):
            return _from_frame(X)
        reject_library_container(X)
    array = as_array(X)
    if array.ndim != 2:
        raise InputError(
            f"X must have rows and columns; got an array of shape {array.shape}. Reshape your data "
            "with X.reshape(-1, 1) if it is one column, or X.reshape(1, -1) if it is one row."
        )
    return Table(array, *array.shape)


def reject_library_container(X: Any) -> None:
    if {base.__name__ for base in type(X).__mro__} & _LIBRARY_CONTAINERS:
        raise InputError(
            f"X is a {type(X).__name__}, which only its own library can read. Pass the data "
            "frame or array that it was made from, and its labels as y."
        )


def take_rows(X: Any, rows: RowIndex) -> Any:
    """Return `rows` of `X` in its original type, for a library that reads `X` itself."""
    if is_pandas(X, "DataFrame", "Series"):
        return X.iloc[rows]
    if is_sparse(X):
        return X.tocsr()[rows]
    if hasattr(type(X), "schema"):
        return _to_narwhals(X)[rows].to_native()
    return as_array(X)[rows]


def replace_column(X: Any, position: int, column: Column, has_codes: bool = False) -> Any:
    """Return a copy of a DataFrame, array or CSR matrix with `column` at `position`."""
    cells = (
        column.recode(column.categories, np.nan, object)
        if isinstance(column, Categorical)
        else column
    )
    if is_pandas(X, "DataFrame"):
        import pandas as pd

        series = pd.Series(cells, X.index).infer_objects()
        X = X.copy(deep=False)
        is_category = isinstance(column, Categorical) and X.dtypes.iloc[position] == "category"
        X.isetitem(position, series.astype("category") if is_category else series)
        return X
    if isinstance(column, Categorical) and has_codes and X.dtype != object:
        cells = np.where(column.codes < 0, np.nan, column.codes)
    if is_sparse(X):
        from scipy import sparse

        middle = sparse.csr_array(cells.astype(np.float64)[:, None])
        return sparse.hstack([X[:, :position], middle, X[:, position + 1 :]], format="csr")
    X = X.astype(object if X.dtype == object else np.float64)
    X[:, position] = cells
    return X


def concatenate_rows(parts: Sequence[Any]) -> Any:
    """Stack tables of one type, as a pandas DataFrame, a CSR matrix or an array."""
    if is_sparse(parts[0]):
        return sys.modules["scipy.sparse"].vstack(parts, format="csr")
    if not get_column_names(parts[0]):
        return np.concatenate([as_array(part) for part in parts])
    import pandas as pd

    return pd.concat([_to_narwhals(part).to_pandas() for part in parts], ignore_index=True)


def get_column_names(X: Any) -> list[Any]:
    """Return the column names of a local or Dask data frame, or [] for any other type."""
    return list(getattr(X, "column_names" if hasattr(X, "num_columns") else "columns", ()))


def drop_columns(X: Any, names: Sequence[str]) -> Any:
    return _to_narwhals(X).drop(names).to_native() if names else X


def find_duplicates(names: Collection[str]) -> list[str]:
    if len(set(names)) == len(names):  # Fast path.
        return []
    return [name for name, count in Counter(names).items() if count > 1]


def _to_narwhals(X: Any) -> Any:
    import narwhals as nw

    frame = nw.from_native(X)
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def _to_canonical_csr(X: Any) -> Any:
    """Return `X` as CSR with sorted, unique indices, without modifying it."""
    if X.dtype.kind == "c":
        raise InputError("Complex data not supported.")
    matrix = X.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _validate_names(names: list[Any]) -> tuple[str, ...] | None:
    """Return `names` as a tuple, or None unless all are strings. Reject duplicates."""
    if not all(isinstance(name, str) for name in names):
        return None
    if duplicates := find_duplicates(names):
        raise InputError(f"Column names must be unique; repeated: {format_values(duplicates)}.")
    return tuple(names)


def _from_pandas(frame: Any) -> Table:
    """Wrap a DataFrame, as one matrix if it is numeric and either small or of one dtype."""
    dtypes = set(frame.dtypes.tolist())
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes)
    is_bulk = is_numeric and (len(dtypes) == 1 or len(frame) <= _MAX_BULK_ROWS)
    data = frame.to_numpy() if is_bulk else frame
    if is_bulk and len(dtypes) > 1 and has_inexact_floats(data):  # Integers may have been rounded.
        data = frame
    raw_labels = frame.columns.tolist()
    names = _validate_names(raw_labels)
    labels = None if names else tuple(map(_format_label, raw_labels))
    return Table(data, frame.shape[0], frame.shape[1], names, labels)


def _format_label(label: Any) -> str:
    return " ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _from_frame(X: Any) -> Table:
    """Wrap a frame through Narwhals, or as one matrix if it is a small numeric Polars frame."""
    frame = data = _to_narwhals(X)
    n_rows, n_columns = frame.shape
    if n_columns and n_rows <= _MAX_BULK_ROWS and frame.implementation.is_polars():
        dtypes = set(frame.to_native().dtypes)
        if all(dtype.is_float() or dtype.is_integer() for dtype in dtypes):
            matrix = frame.to_numpy()
            has_integers = any(dtype.is_integer() for dtype in dtypes)
            data = frame if has_integers and has_inexact_floats(matrix) else matrix
    return Table(data, n_rows, n_columns, _validate_names(frame.columns))
