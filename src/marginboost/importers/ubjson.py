"""A parser for the Universal Binary JSON that XGBoost writes. Typed arrays are zero-copy views."""

from struct import Struct
from typing import Any, NamedTuple

import numpy as np

_STRUCT_FORMATS = dict(zip(b"iUIlLdD", "bBhiqfd", strict=True))
_STRUCTS = {marker: Struct(f">{code}") for marker, code in _STRUCT_FORMATS.items()}
_DTYPES = {marker: np.dtype(f">{code}") for marker, code in _STRUCT_FORMATS.items()}
_CONSTANTS = dict(zip(b"TFZ", (True, False, None), strict=True))
_OBJECT, _OBJECT_END, _ARRAY, _ARRAY_END, _STRING, _TYPE, _COUNT = b"{}[]S$#"
_TYPED_ARRAY_MARKERS = len("[$d#")
_LENGTH_ERROR = "a length is out of range"


def parse_ubjson(data: bytes) -> Any:
    """Parse `data`. Corrupt input raises `ValueError`, `LookupError` or `struct.error`."""
    value, end = _Reader(data).read_value(0, "")
    if end != len(data):
        raise ValueError("there are trailing bytes")
    return value


class _MemberHeader(NamedTuple):
    """The leading bytes of an object member.

    Attributes
    ----------
    encoded : bytes
        The key and, for a typed array or string, the markers before its length.
    length : Struct, optional
        The format of that length. None for any other value.
    dtype : dtype, optional
        The type of a typed array.
    """

    encoded: bytes
    key: str
    length: Struct | None = None
    dtype: Any = None


class _Reader:
    """A parser whose methods return the value at `offset` and the offset that follows it.

    Every tree has the same members in the same order. So the header that last followed a key is
    cached and tried first, which takes one byte comparison.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._next_header: dict[str, _MemberHeader] = {}

    def read_value(self, offset: int, key: str) -> tuple[Any, int]:
        """Parse any value. `key` is the key of the enclosing member."""
        marker = self._data[offset]
        if marker in _STRUCTS:
            scalar = _STRUCTS[marker]
            return scalar.unpack_from(self._data, offset + 1)[0], offset + 1 + scalar.size
        if marker == _OBJECT:
            return self._read_object(offset + 1, key)
        if marker == _ARRAY:
            return self._read_array(offset + 1, key)
        if marker == _STRING:
            return self._read_string(offset + 1)
        return _CONSTANTS[marker], offset + 1

    def _read_object(self, offset: int, key: str) -> tuple[dict[str, Any], int]:
        """Return an object's members and end offset, reusing cached member headers."""
        data = self._data
        next_header = self._next_header
        entries: dict[str, Any] = {}
        while data[offset] != _OBJECT_END:
            header = next_header.get(key)
            if header is None or not data.startswith(header.encoded, offset):
                header = next_header[key] = self._read_header(offset)
            header_bytes, key, scalar, dtype = header
            offset += len(header_bytes)
            if scalar is None:
                entries[key], offset = self.read_value(offset, key)
                continue
            # This is the hot path, so the method calls are inlined.
            (length,) = scalar.unpack_from(data, offset)
            offset += scalar.size
            if length < 0:
                raise ValueError(_LENGTH_ERROR)
            if dtype is None:
                entries[key] = data[offset : offset + length].decode()
                offset += length
            else:
                entries[key] = np.frombuffer(data, dtype, length, offset)
                offset += length * dtype.itemsize
        return entries, offset + 1

    def _read_header(self, start: int) -> _MemberHeader:
        """Parse a member's key and, for a string or typed array, its type markers."""
        data = self._data
        key, offset = self._read_string(start)
        if data[offset] == _STRING:
            dtype = None
            offset += 1
        elif data[offset] == _ARRAY and (dtype := self._read_dtype(offset + 1)) is not None:
            offset += _TYPED_ARRAY_MARKERS
        else:
            return _MemberHeader(data[start:offset], key)
        return _MemberHeader(data[start : offset + 1], key, _STRUCTS[data[offset]], dtype)

    def _read_array(self, offset: int, key: str) -> tuple[Any, int]:
        """Return an array, as a NumPy view if typed or else a list, and its end offset."""
        data = self._data
        if (dtype := self._read_dtype(offset)) is not None:
            length, offset = self._read_length(offset + _TYPED_ARRAY_MARKERS - 1)
            return np.frombuffer(data, dtype, length, offset), offset + length * dtype.itemsize
        items = []
        if data[offset] == _COUNT:
            length, offset = self._read_length(offset + 1)
            for _ in range(length):
                item, offset = self.read_value(offset, key)
                items.append(item)
            return items, offset
        while data[offset] != _ARRAY_END:
            item, offset = self.read_value(offset, key)
            items.append(item)
        return items, offset + 1

    def _read_dtype(self, offset: int) -> Any:
        """Return the dtype of the array that opens just before `offset`; None if untyped."""
        is_typed = self._data[offset] == _TYPE and self._data[offset + 2] == _COUNT
        return _DTYPES[self._data[offset + 1]] if is_typed else None

    def _read_string(self, offset: int) -> tuple[str, int]:
        length, offset = self._read_length(offset)
        return self._data[offset : offset + length].decode(), offset + length

    def _read_length(self, offset: int) -> tuple[int, int]:
        scalar = _STRUCTS[self._data[offset]]
        (length,) = scalar.unpack_from(self._data, offset + 1)
        if not 0 <= length <= len(self._data) - offset:
            raise ValueError(_LENGTH_ERROR)
        return length, offset + 1 + scalar.size
