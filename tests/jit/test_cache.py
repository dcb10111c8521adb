"""The disk cache of compiled kernels."""

import errno
import os
import runpy
import sys
import types
from pathlib import Path

import numba
import pytest

from marginboost.boosting.tree.grower import run_growth_steps
from marginboost.jit import cache
from marginboost.jit.decorators import kernel


@pytest.fixture
def make_kernel(tmp_path, monkeypatch):
    """Return a factory that redefines one kernel, as each new process would."""
    path = tmp_path / "doubling.py"
    path.write_text("def double(value):\n    return 2 * value\n")
    module = types.ModuleType("doubling")
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, "doubling", module)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: kernel(runpy.run_path(str(path), run_name="doubling")["double"])


def truncate_cache_file(directory, fraction):
    (path,) = directory.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])


def make_failing_call(error_number):
    def raise_error(*args, **options):
        raise OSError(error_number, "cannot write")

    return raise_error


@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.99])
def test_truncated_cache_file_is_recompiled_and_replaced(make_kernel, tmp_path, fraction):
    make_kernel()(1)
    truncate_cache_file(tmp_path, fraction)
    assert make_kernel()(2) == 4
    reloaded_kernel = make_kernel()
    assert reloaded_kernel(3) == 6
    assert reloaded_kernel.stats.cache_hits


@pytest.mark.parametrize("is_truncated", [False, True])
def test_read_only_cache_is_loaded_and_raises_no_error(
    make_kernel, tmp_path, monkeypatch, is_truncated
):
    make_kernel()(1)
    if is_truncated:
        truncate_cache_file(tmp_path, 0)
    monkeypatch.setattr(Path, "mkdir", make_failing_call(errno.EROFS))
    double = make_kernel()
    assert (double(2), double(0.25)) == (4, 0.5)
    assert len(double.stats.cache_hits) == (not is_truncated)
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def test_full_disk_leaves_no_partial_cache_file(make_kernel, tmp_path, monkeypatch):
    make_kernel()(1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", make_failing_call(errno.ENOSPC))
        assert make_kernel()(0.25) == 0.5
    assert len(list((tmp_path / "marginboost").iterdir())) == 1
    assert make_kernel()(0.25) == 0.5


def test_source_digest_covers_imported_modules(monkeypatch):
    def compute_digest():
        source_file = Path(run_growth_steps.py_func.__code__.co_filename)
        return cache._SourceDigests().compute_digest(source_file)

    original_digest = compute_digest()
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.stem == "simd"))
    assert compute_digest() != original_digest
    monkeypatch.undo()
    assert compute_digest() == original_digest


def test_cache_file_with_changed_bytes_is_not_loaded(make_kernel, tmp_path):
    make_kernel()(1)
    (path,) = tmp_path.rglob("*.nbc")
    content = bytearray(path.read_bytes())
    content[1024:2048] = bytes(1024)
    path.write_bytes(content)
    double = make_kernel()
    assert double(2) == 4
    assert not double.stats.cache_hits


def upgrade_source(directory, monkeypatch):
    """Modify the kernel's source file and reset the digests, to simulate a new process."""
    (directory / "doubling.py").write_text("def double(value):\n    return 2 * value + 1\n")
    monkeypatch.setattr(cache, "_imported_sources", cache._SourceDigests())


def test_kernel_imported_before_upgrade_is_not_cached_for_new_source(
    make_kernel, tmp_path, monkeypatch
):
    old_kernel = make_kernel()
    upgrade_source(tmp_path, monkeypatch)
    assert old_kernel(1) == 2
    assert make_kernel()(1) == 3


def test_kernels_of_other_source_are_evicted(make_kernel, tmp_path, monkeypatch):
    make_kernel()(1)
    (old_file,) = tmp_path.rglob("*.nbc")
    old_file.with_name("marginboost.removed.module.function-0-0.nbc").touch()
    upgrade_source(tmp_path, monkeypatch)
    cache._evict_stale_kernels.cache_clear()
    make_kernel()(1)
    (new_file,) = tmp_path.rglob("*.nbc")
    assert new_file != old_file


@pytest.mark.parametrize("value", ["", "relative"])
def test_cache_is_never_in_working_directory(value, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    directories = cache.list_cache_directories()
    assert len(directories) == 2
    assert not any(directory.absolute().is_relative_to(tmp_path) for directory in directories)


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="There are no POSIX owners on this system.")
@pytest.mark.parametrize("pattern", ["marginboost", "*.nbc"])
@pytest.mark.parametrize("field", ["owner", "mode"])
def test_cache_that_another_user_can_write_is_not_loaded(pattern, field, make_kernel, tmp_path):
    make_kernel()(1)
    (path,) = tmp_path.rglob(pattern)
    if field == "mode":
        path.chmod(0o777)
    elif os.getuid() == 0:
        os.chown(path, 54321, -1)
    else:
        pytest.skip("Only root can change a file's owner.")
    double = make_kernel()
    assert double(2) == 4
    assert not double.stats.cache_hits
