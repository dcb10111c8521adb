"""Compiled kernels on disk, in a form that can be shipped in a container image.

Numba's own cache is ignored in a directory that cannot be written, and two processes that fill it
at once can corrupt its index. Here a file is named after everything that its code depends on, and
is written atomically::

    MODULE.FUNCTION-SOURCE_DIGEST-TARGET_DIGEST.nbc    SHA-256 of name and payload | payload

A file is machine code, so it is loaded only if its checksum matches and no other user could have
written it.
"""

import hashlib
import os
import pickle
import re
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

from marginboost.jit.bounds_check import IS_BOUNDS_CHECKED
from marginboost.utils.errors import InputError
from marginboost.utils.files import write_atomically

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from marginboost\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_NAME_DIGITS = 24
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".nbc"
_DIRECTORY_MODE = 0o755
_FILE_MODE = 0o644


def list_cache_directories() -> list[Path]:
    """Return the kernel search path. New kernels are saved in the first writable directory."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR, "marginboost")]
    user_directory = Path(user_cache_dir("numba"), "marginboost")
    if not user_directory.is_absolute():  # An empty or relative XDG_CACHE_HOME counts as unset.
        user_directory = Path(os.path.expanduser("~/.cache/numba/marginboost"))  # noqa: PTH111
    directories = [_PACKAGE / "__pycache__" / "kernels", user_directory]
    return [directory for directory in directories if directory.is_absolute()]


def find_writable_directory() -> Path | None:
    """Return the first writable, trusted cache directory, creating it if needed, or None."""
    for directory in list_cache_directories():
        with suppress(OSError):
            directory.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
            if os.access(directory, os.W_OK) and _is_trusted(directory.stat()):
                return directory
    return None


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache files of one kernel. A failed read or write only causes a recompilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}"
        self._source_file = Path(function.__code__.co_filename)
        # This runs while the module is imported. Later, an upgrade may have replaced the files.
        self._source_digest = _imported_sources.compute_digest(self._source_file)
        self._stem = f"{self._name}-{self._source_digest}"

    @property
    def has_files(self) -> bool:
        """Whether the kernel was compiled from this source, for any signature."""
        return any(any(directory.glob(f"{self._stem}-*")) for directory in list_cache_directories())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compilation of `signature`, or None if no file can be loaded."""
        name = self._make_file_name(signature, context.codegen())
        for directory in reversed(list_cache_directories()):  # Later ones may hold a rebuild.
            # A file of another build of Numba or LLVM can raise any exception.
            with suppress(Exception):
                if (payload := _read_payload(directory / name)) is not None:
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Write `compiled` atomically with a checksum and evict stale files, best effort."""
        directory = find_writable_directory()
        if directory is None:
            return
        path = directory / self._make_file_name(signature, compiled.codegen)
        with suppress(OSError, InputError):
            # After an upgrade, this process must neither add old kernels nor evict new ones.
            if _SourceDigests().compute_digest(self._source_file) != self._source_digest:
                return
            payload = dumps(compiled._reduce())
            with write_atomically(path) as stream:
                if hasattr(os, "getuid"):
                    os.fchmod(stream.fileno(), _FILE_MODE)
                stream.write(_compute_checksum(path.name, payload) + payload)
            self._evict_other_versions(directory)
            _evict_stale_kernels(directory)

    def _make_file_name(self, signature: Any, codegen: Any) -> str:
        target = signature, codegen.magic_tuple(), sys.implementation.cache_tag, IS_BOUNDS_CHECKED
        return f"{self._stem}-{_hash_bytes(repr(target).encode())}{_SUFFIX}"

    def _evict_other_versions(self, directory: Path) -> None:
        for path in directory.glob(f"{self._name}-*{_SUFFIX}"):
            if not path.name.startswith(f"{self._stem}-"):
                path.unlink(missing_ok=True)


def _read_payload(path: Path) -> bytes | None:
    """Return a file's pickle, or None if the file is corrupt or not trusted."""
    with path.open("rb") as stream:
        if not (_is_trusted(path.parent.stat()) and _is_trusted(os.fstat(stream.fileno()))):
            return None
        checksum = stream.read(_CHECKSUM_BYTES)
        payload = stream.read()
    return payload if checksum == _compute_checksum(path.name, payload) else None


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user, root or the package's owner can write to the file."""
    if not hasattr(os, "getuid"):  # Windows keeps these directories in the user's profile.
        return True
    owners = os.getuid(), 0, Path(__file__).stat().st_uid
    return status.st_uid in owners and not status.st_mode & stat.S_IWOTH


@cache
def _evict_stale_kernels(directory: Path) -> None:
    """Delete, once in a process, the package's kernels whose module was changed or removed."""
    sources = _SourceDigests()
    for path in directory.glob(f"marginboost.*{_SUFFIX}"):
        name, _, digests = path.name.partition("-")
        source_file = _PACKAGE.joinpath(*name.split(".")[1:-1]).with_suffix(".py")
        if not digests.startswith(sources.compute_digest(source_file)):
            path.unlink(missing_ok=True)


def _compute_checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_NAME_DIGITS]


class _SourceDigests:
    """Digests of source files as they were when this object first read each one."""

    def __init__(self) -> None:
        self._digests: dict[Path, str] = {}

    def compute_digest(self, source_file: Path) -> str:
        """Hash a module with those that it imports from the package, which its kernels may call."""
        if source_file not in self._digests:
            source = source_file.read_bytes() if source_file.is_file() else b""
            import_digests = "".join(map(self.compute_digest, _list_imports(source)))
            content = source + import_digests.encode() + numba.__version__.encode()
            self._digests[source_file] = _hash_bytes(content)
        return self._digests[source_file]


_imported_sources = _SourceDigests()


def _list_imports(source: bytes) -> list[Path]:
    """Return the files of the package that `source` imports. They need not have been loaded."""
    paths: list[Path] = []
    for module, names in _IMPORT.findall(source):
        path = _PACKAGE.joinpath(*module.decode().split("."))
        submodules = (path / name for name in re.findall(r"\w+", names.decode()))
        paths += submodules if path.is_dir() else [path]
    return [path.with_suffix(".py") for path in paths]
