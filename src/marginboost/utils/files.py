"""File access: transparent decompression, atomic writes and digests."""

import hashlib
import lzma
import os
import re
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from marginboost.utils.errors import InputError, format_values

DECOMPRESSION_ERRORS = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "zip": rb"PK\x03\x04",
}
_SIGNATURE_BYTES = 16


def detect_compression(path: Path) -> str | None:
    """Return the compression format that the leading bytes of the file identify, or None."""
    with path.open("rb") as stream:
        head = stream.read(_SIGNATURE_BYTES)
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head)), None)


def list_archive_members(path: Path) -> list[str]:
    """Return the file names in a zip archive, or an empty list if `path` is not one."""
    if detect_compression(path) != "zip":
        return []
    with zipfile.ZipFile(path) as archive:
        # macOS adds a metadata directory to each archive that it creates.
        return [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]


def open_decompressed(path: Path) -> Any:
    """Open a binary stream of the decompressed contents of `path`."""
    compression = detect_compression(path)
    if compression == "xz":
        return lzma.open(path)
    if compression == "zip":
        members = list_archive_members(path)
        if len(members) != 1:
            names = format_values(members)
            raise InputError(f"it is an archive of several files: {names}. Unpack it.")
        with zipfile.ZipFile(path) as archive:
            try:
                return archive.open(members[0])
            except RuntimeError as error:  # It is encrypted, or the method is unsupported.
                raise InputError(f"it cannot be unpacked: {error}.") from None
    import pyarrow as pa

    # Arrow would interpret a path string such as `s3://...` as a URI.
    return pa.input_stream(pa.OSFile(os.fsencode(path)), compression=compression)


# The files that this process has read as data or as a model, and whether each is a `.mboost` file.
# An entry identifies one version of one file, independently of its path or links.
_inputs: dict[tuple[int, ...], bool] = {}


def register_input(path: str | os.PathLike[str], is_mboost_file: bool = False) -> None:
    """Record that a file was read, so that `write_atomically` refuses to replace it."""
    _inputs[_identify_file(Path(path).expanduser())] = is_mboost_file


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], allow_model_overwrite: bool = False
) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only if the block raises no exception.

    A file that was read as input is never replaced, except that `allow_model_overwrite` lets a
    `.mboost` model be saved to the path that it was loaded from.
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: it is a directory.")
    if target.exists() and not target.is_file():  # A device or a pipe must not be replaced.
        with _add_path_to_error(path, target), target.open("wb") as stream:
            yield stream
        return
    target = target.resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: its directory does not exist.")
    is_mboost_input = _inputs.get(_identify_file(target)) if target.exists() else None
    if is_mboost_input is not None and not (is_mboost_input and allow_model_overwrite):
        raise InputError(f"Cannot write {str(path)!r}: it is also an input. Choose another name.")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with _add_path_to_error(path, temporary_path):
            with temporary_path.open("xb") as stream:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            temporary_path.replace(target)
        if is_mboost_input:
            register_input(target, is_mboost_file=True)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _add_path_to_error(path: str | os.PathLike[str], opened_path: Path) -> Iterator[None]:
    """Name `path` in a system error that names no file, or only the temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(opened_path)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _identify_file(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def compute_file_digest(path: str | os.PathLike[str]) -> str:
    """Return the file's SHA-256 in hexadecimal, as `sha256sum` prints it."""
    with Path(path).expanduser().open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
