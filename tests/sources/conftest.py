import pyarrow as pa
import pytest

import marginboost as mb
from marginboost.sources.files import stored_table


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes to a file, and return its path."""

    def write_file(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_file():
    """Read an entire file as a dict of lists."""

    def read_file(path, **options):
        return pa.concat_tables(mb.DataFile(path, **options).read_frames()).to_pydict()

    return read_file


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 60)
