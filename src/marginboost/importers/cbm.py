"""A reader for CatBoost's `cbm` format: a short header, the core FlatBuffers table, then others.

The input is always freshly saved by CatBoost, never a user's file, so offsets are not validated.
"""

from dataclasses import dataclass
from struct import unpack_from

import numpy as np

from marginboost.utils.arrays import Array

_HEADER_BYTES = 8  # The signature, and the size of the core table.
_OFFSET_BYTES = 4
_FORMAT = b"FlabuffersModel_v1"  # The misspelling is CatBoost's.
_CTR_PART = b"static_provider_v1"
_FORMAT_VERSION, _MODEL_TREES, _MODEL_PARTS = 0, 1, 3  # Field numbers of TModelCore.


def read_model_trees(data: bytes) -> FlatTable | None:
    """Return the TModelTrees table, or None if the format version is unsupported."""
    core = FlatTable.from_pointer(data, _HEADER_BYTES)
    is_supported = core.read_vector(_FORMAT_VERSION, "u1").tobytes() == _FORMAT
    return core.read_table(_MODEL_TREES) if is_supported else None


def read_ctr_tables(data: bytes) -> list[FlatTable]:
    """Return the TCtrValueTable tables. Their count and each one's size precede them."""
    if FlatTable.from_pointer(data, _HEADER_BYTES).read_strings(_MODEL_PARTS)[:1] != [_CTR_PART]:
        return []
    offset = _HEADER_BYTES + _read_size(data, _HEADER_BYTES - _OFFSET_BYTES)
    n_tables = _read_size(data, offset)
    offset += _OFFSET_BYTES
    tables = []
    for _ in range(n_tables):
        tables.append(FlatTable.from_pointer(data, offset + _OFFSET_BYTES))
        offset += _OFFSET_BYTES + _read_size(data, offset)
    return tables


@dataclass(frozen=True)
class FlatTable:
    """A FlatBuffers table. Fields are addressed by number; an absent field is empty or 0."""

    data: bytes
    start: int

    @classmethod
    def from_pointer(cls, data: bytes, pointer: int) -> FlatTable:
        return cls(data, _follow_pointer(data, pointer))

    def read_integer(self, field: int, struct_format: str) -> int:
        offset = self._locate_field(field)
        return 0 if offset is None else int(unpack_from(struct_format, self.data, offset)[0])

    def read_table(self, field: int) -> FlatTable:
        offset = self._locate_field(field)
        assert offset is not None
        return self.from_pointer(self.data, offset)

    def read_length(self, field: int) -> int:
        return self._locate_vector(field)[1]

    def read_vector(self, field: int, dtype: str) -> Array:
        start, length = self._locate_vector(field)
        return np.frombuffer(self.data, dtype, length, start)

    def read_tables(self, field: int) -> list[FlatTable]:
        start, length = self._locate_vector(field)
        return [self.from_pointer(self.data, start + _OFFSET_BYTES * i) for i in range(length)]

    def read_strings(self, field: int) -> list[bytes]:
        data = self.data
        starts = (item.start for item in self.read_tables(field))
        return [data[start + _OFFSET_BYTES :][: _read_size(data, start)] for start in starts]

    def _locate_vector(self, field: int) -> tuple[int, int]:
        """Return the offset of a vector's first item, and its length."""
        offset = self._locate_field(field)
        if offset is None:
            return 0, 0
        vector = _follow_pointer(self.data, offset)
        return vector + _OFFSET_BYTES, _read_size(self.data, vector)

    def _locate_field(self, field: int) -> int | None:
        """Return the offset of `field`. A vtable holds its size, the table's, then the offsets."""
        vtable = self.start - unpack_from("<i", self.data, self.start)[0]
        (size,) = unpack_from("<H", self.data, vtable)
        offsets = unpack_from(f"<{size // 2}H", self.data, vtable)[2:]
        return self.start + offsets[field] if field < len(offsets) and offsets[field] else None


def _follow_pointer(data: bytes, pointer: int) -> int:
    return pointer + _read_size(data, pointer)


def _read_size(data: bytes, offset: int) -> int:
    return int(unpack_from("<I", data, offset)[0])
