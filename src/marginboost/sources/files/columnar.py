"""Parquet and Feather files, which record their columns' types."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from marginboost.sources.table import find_duplicates
from marginboost.utils.errors import InputError, format_values
from marginboost.utils.files import open_decompressed

_READ_OPTIONS = {
    "buffer_size": 1 << 18,  # Bytes per column. Without a buffer, an entire row group is loaded.
    "pre_buffer": False,
    "coerce_int96_timestamp_unit": "us",  # In nanoseconds, Spark's timestamps overflow after 2262.
}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class ColumnarPart:
    """Row groups of one file. It is picklable, so that a worker can read its rows directly.

    Attributes
    ----------
    row_groups : tuple of (int, int)
        The index and the row count of each row group.
    partition_values : dict
        The Hive partition columns encoded in the path, as in `year=2024/part-0.parquet`.
    """

    path: Path
    is_parquet: bool
    schema: pa.Schema
    row_groups: tuple[tuple[int, int], ...]
    partition_values: dict[str, str | None]

    @classmethod
    def from_path(cls, path: Path, is_parquet: bool, root: Path) -> ColumnarPart:
        """Select all row groups of `path`. Only directories below `root` define partitions."""
        with open_decompressed(path) as stream:
            if is_parquet:
                file = pq.ParquetFile(stream)
                schema = file.schema_arrow
                lengths = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            else:
                file = pa.ipc.open_file(stream)
                schema = file.schema
                lengths = [len(file.get_batch(index)) for index in range(file.num_record_batches)]
        if duplicates := find_duplicates(schema.names):
            raise InputError(f"column names must be unique; repeated: {format_values(duplicates)}.")
        directories = path.relative_to(root).parts[:-1] if path.is_relative_to(root) else ()
        partitions = {
            unquote(key): None if value == _NULL_PARTITION else unquote(value)
            for key, is_pair, value in (directory.partition("=") for directory in directories)
            if is_pair and unquote(key) not in schema.names
        }
        return cls(path.absolute(), is_parquet, schema, tuple(enumerate(lengths)), partitions)

    @property
    def n_rows(self) -> int:
        return sum(size for _, size in self.row_groups)

    def split_row_groups(self, n_rows: int) -> Iterator[ColumnarPart]:
        """Split the part at row group boundaries into parts of about `n_rows` rows."""
        start = n_pending = 0
        for stop, (_, group_size) in enumerate(self.row_groups, 1):
            n_pending += group_size
            if n_pending >= n_rows or (n_pending and stop == len(self.row_groups)):
                yield replace(self, row_groups=self.row_groups[start:stop])
                start = stop
                n_pending = 0

    def read_blocks(self, names: Sequence[str], n_rows: int) -> Iterator[pa.Table]:
        """Yield the columns `names`, about `n_rows` rows at a time."""
        if not self.n_rows:
            return
        stored_names = [name for name in names if name not in self.partition_values]
        groups = [index for index, _ in self.row_groups]
        with open_decompressed(self.path) as stream:
            if self.is_parquet:
                file = pq.ParquetFile(stream, **_READ_OPTIONS)
                # Each of Arrow's threads would retain its own freed memory.
                batches = file.iter_batches(n_rows, groups, stored_names, use_threads=False)
            else:
                batches = map(pa.ipc.open_file(stream).get_batch, groups)
            for batch in batches:
                columns = {name: batch[name] for name in stored_names}
                for name, value in self.partition_values.items():
                    columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(batch))
                yield pa.table({name: columns[name] for name in names})
