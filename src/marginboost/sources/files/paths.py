"""Resolution of a path, directory or glob to local files that can be read repeatedly."""

import glob
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from marginboost.utils.errors import InputError, prefix_errors_with_file
from marginboost.utils.files import DECOMPRESSION_ERRORS

STANDARD_INPUT = "-"

_ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError)
_PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
# These table formats keep obsolete data files, which only their transaction log identifies.
_TABLE_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json"}


def find_files(pattern: str) -> list[Path]:
    """Return the file `pattern`, the Parquet files in that directory, or the glob's matches."""
    path = Path(pattern).expanduser()
    root = get_glob_root(pattern)
    if path.exists() and not path.is_dir():
        return [path]
    if path.is_dir():
        matches = list(path.rglob("*"))
        problem = "the directory has no Parquet files. For others, use a glob such as '*.csv'."
    else:
        matches = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        problem = "only local files are read." if "://" in pattern else "there is no such file."
    files = [match for match in matches if not _is_hidden(match, root, path) and match.is_file()]
    if path.is_dir():
        files = list(filter(_is_parquet, files))
    if not files:
        raise InputError(problem)
    for directory in {parent for match in files for parent in match.absolute().parents}:
        for table_format, log in _TABLE_LOGS.items():
            if any(directory.glob(log)):
                raise InputError(
                    f"it is part of a {table_format} table, which also stores deleted rows. "
                    f"Read it with a {table_format} library, and pass the data frame."
                )
    return sorted(files, key=_make_sort_key)


def matches_pattern(pattern: str, file: Path, is_parquet: bool) -> bool:
    """Return whether `find_files(pattern)` would list `file` once it is written."""
    path = Path(pattern).expanduser()
    root = get_glob_root(pattern)
    if path.is_file() or not file.resolve().is_relative_to(root.resolve()):
        return False
    match = root / file.resolve().relative_to(root.resolve())
    is_part = is_parquet or file.suffix.lower() in _PARQUET_SUFFIXES
    is_listed = is_part if path.is_dir() else match.full_match(path)
    return is_listed and not _is_hidden(match, root, path)


def get_glob_root(pattern: str) -> Path:
    """Return the longest prefix of `pattern` that has no glob wildcards."""
    path = Path(pattern).expanduser()
    literal_parts = takewhile(lambda name: glob.escape(name) == name, path.parts)
    return path if path.exists() else Path(*literal_parts)


def resolve_files(pattern: str, owner: object) -> tuple[list[Path], bool]:
    """Return the files of `pattern` and whether it is a pipe, copied for `owner`'s lifetime."""
    if pattern == STANDARD_INPUT:
        return [_copy_to_tempfile(sys.stdin.buffer, owner)], True
    paths = find_files(pattern)
    if paths[0].is_file():
        return paths, False
    with paths[0].open("rb") as pipe:
        return [_copy_to_tempfile(pipe, owner)], True


def get_fingerprints(paths: list[Path]) -> list[tuple[object, ...]]:
    """Return a tuple per file that changes when the file is modified or replaced."""
    stats = (path.stat() for path in paths)
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


@contextmanager
def wrap_read_errors(file_name: str) -> Iterator[None]:
    """Prefix errors with `file_name`, and convert I/O and Arrow errors to `InputError`."""
    with prefix_errors_with_file(file_name):
        try:
            yield
        except (*DECOMPRESSION_ERRORS, *_ARROW_ERRORS) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"it cannot be read: {reason}") from None


def _is_hidden(match: Path, root: Path, pattern: Path) -> bool:
    """Return whether `match` is hidden, like the logs, checksums and temporary files of Spark."""
    prefixes = (".",) if pattern.name.startswith("_") and not pattern.is_dir() else (".", "_")
    return any(name.startswith(prefixes) for name in match.relative_to(root).parts)


def _is_parquet(path: Path) -> bool:
    """Return whether `path` is Parquet. Raise if it is named like a part but is not Parquet."""
    with path.open("rb") as stream:
        signature = stream.read(4)
    is_unsuffixed_part = not path.suffix and path.name.startswith("part")
    if signature != b"PAR1" and (is_unsuffixed_part or path.suffix.lower() in _PARQUET_SUFFIXES):
        problem = "is not a Parquet file" if signature else "is empty"
        raise InputError(f"{str(path)!r} {problem}, so rows may be missing. Restore or remove it.")
    return signature == b"PAR1"


def _make_sort_key(path: Path) -> list[str | int]:
    """Return a sort key that puts part.2 before part.10."""
    tokens = re.split(r"([0-9]+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def _copy_to_tempfile(stream: BinaryIO, owner: object) -> Path:
    """Copy `stream` to a temporary file that is deleted when `owner` is finalized."""
    descriptor, name = tempfile.mkstemp(prefix="marginboost-")
    path = Path(name)
    weakref.finalize(owner, path.unlink, missing_ok=True)
    with os.fdopen(descriptor, "wb") as output_file:
        shutil.copyfileobj(stream, output_file)
    return path
