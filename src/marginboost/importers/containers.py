"""MLflow directories and tar archives, which hold a model file among other files."""

import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from marginboost.utils.errors import InputError, format_values

MLFLOW_MANIFEST = "MLmodel"
MAX_UNPACKED_BYTES = 2 << 30
MAX_MEMBERS = 10_000

_BLOCK_BYTES = 1 << 20
_MAX_MANIFEST_BYTES = 1 << 24
_MLFLOW_FLAVORS = ("xgboost", "lightgbm", "catboost", "sklearn")


def locate_model_file(path: Path) -> Path:
    """Return the model file of an MLflow directory or of its manifest, and any other `path`."""
    manifest = path if path.name == MLFLOW_MANIFEST else path / MLFLOW_MANIFEST
    if not manifest.is_file():
        return path
    return manifest.parent / read_mlflow_filename(manifest, str(manifest.parent))


def read_mlflow_filename(manifest: Path, name: str) -> PurePosixPath:
    """Return the model's path relative to `manifest`. `name` is the directory's, for messages."""
    with manifest.open(encoding="utf-8", errors="replace") as stream:
        text = stream.read(_MAX_MANIFEST_BYTES)
    # MLflow writes block-style YAML with a fixed indent, so this needs no YAML parser.
    section = re.search(r"(?m)^flavors:\n((?: .*\n?)*)", text)
    flavors = dict(re.findall(r"(?m)^  (\w+):\n((?:   .*\n?)*)", section[1] if section else ""))
    for flavor in _MLFLOW_FLAVORS:
        if match := re.search(r"(?m)^    (?:data|pickled_model): (.+)", flavors.get(flavor, "")):
            filename = PurePosixPath(match[1].strip("'\" "))
            if filename.is_absolute() or ".." in filename.parts:
                raise InputError(f"The MLflow model {name!r} names a file outside it: {filename}.")
            return filename
    raise InputError(
        f"The MLflow model {name!r} has the flavors {format_values(flavors) or 'none'}, and no "
        f"model file of {format_values(_MLFLOW_FLAVORS)}. Save the classifier itself with one of "
        "those flavors, or pass the file that its library's save_model writes."
    )


def iter_limited_blocks(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """Yield the decompressed `stream` in blocks, up to `MAX_UNPACKED_BYTES`."""
    n_bytes = 0
    while block := stream.read(_BLOCK_BYTES):
        n_bytes += len(block)
        check_unpacked_size(n_bytes, name)
        yield block


def unpack_tar(stream: IO[bytes], directory: Path, name: str) -> dict[PurePosixPath, Path]:
    """Copy each regular member to a numbered file in `directory`, and return the files by name.

    No name in the archive becomes a path, and links and devices are skipped.
    """
    tar_path = directory / "archive"
    _copy_stream(stream, tar_path, name)
    files: dict[PurePosixPath, Path] = {}
    n_bytes = 0
    with tarfile.open(tar_path, "r:") as archive:
        for index, member in enumerate(archive):
            if index >= MAX_MEMBERS:
                raise InputError(f"{name!r} has over {MAX_MEMBERS:,} members. Pass the model file.")
            if member.isfile() and (source := archive.extractfile(member)):
                n_bytes += member.size  # A sparse member can be larger than the archive.
                check_unpacked_size(n_bytes, name)
                files[PurePosixPath(member.name)] = target = directory / str(index)
                _copy_stream(source, target, name)
    return files


def _copy_stream(stream: IO[bytes], target: Path, name: str) -> None:
    with target.open("xb") as output:
        output.writelines(iter_limited_blocks(stream, name))


def check_unpacked_size(n_bytes: int, name: str) -> None:
    if n_bytes > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name!r} unpacks to more than the limit of {MAX_UNPACKED_BYTES / 2**30:g} GiB. "
            "Unpack it, and pass the model file."
        )
