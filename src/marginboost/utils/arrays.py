"""Array type aliases, aligned allocation and row index utilities."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]
type Record = Any  # One element of a structured array.
type RowIndex = slice | Ints

_ALIGNMENT = 128  # Bytes: two cache lines, which processors prefetch as a pair.


def as_readonly(values: Any, dtype: Any = None) -> Array:
    """Return a read-only, contiguous view of `values`.

    Results use it to stay immutable. Kernel inputs use it because Numba compiles a separate
    specialization for each combination of layout and writability.
    """
    view = np.ascontiguousarray(values, dtype).view()
    view.flags.writeable = False
    return view


def allocate_aligned(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    """Allocate an uninitialized array that shares no cache line with other data.

    This prevents false sharing between threads, and vector loads that span two cache lines.
    """
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 2 * _ALIGNMENT, np.uint8)
    return _view_aligned(buffer, shape, dtype)


def _view_aligned(buffer: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _ALIGNMENT)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
    array = allocate_aligned(shape, dtype)
    array.fill(0)
    return array


class BufferPool:
    """Reuses large buffers, because a new allocation costs a page fault for every page."""

    def __init__(self) -> None:
        self._buffers: list[Array] = []

    def acquire(self, shape: tuple[int, ...], dtype: Any = np.float64) -> Array:
        """Return an uninitialized, aligned array. This method is thread-safe."""
        with suppress(IndexError, TypeError):  # The pool is empty, or its buffer is too small.
            return _view_aligned(self._buffers.pop(), shape, dtype)
        return allocate_aligned(shape, dtype)

    def release(self, array: Array) -> None:
        """Return an array from `acquire` to the pool. It must not be used afterwards."""
        if array.base is not None:
            self._buffers.append(array.base)


def find_weighted_rows(weights: Floats | None, n_rows: int) -> RowIndex:
    """Return the index of the rows whose weight is nonzero."""
    return slice(0, n_rows) if weights is None or weights.all() else np.flatnonzero(weights)


def count_rows(rows: RowIndex) -> int:
    """Return the length of an index array, or of a slice with explicit bounds."""
    return int(rows.stop - rows.start) if isinstance(rows, slice) else len(rows)


def split_rows(rows: RowIndex, size: int) -> list[RowIndex]:
    """Split `rows` into consecutive chunks of at most `size` rows."""
    if isinstance(rows, slice):
        starts = range(rows.start, rows.stop, size)
        return [slice(start, min(start + size, rows.stop)) for start in starts]
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def compute_offsets(sizes: Any) -> Array:
    """Return the start offset of each consecutive run of `sizes`, followed by their total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def compute_effective_size(weight_sum: Any, variance_weight_sum: Any) -> Any:
    """Return Kish's effective sample size. Variance weights are squared weights, or counts."""
    return weight_sum * (weight_sum / variance_weight_sum)
