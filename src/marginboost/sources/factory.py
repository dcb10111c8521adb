"""Selection of the `Source` for a user's `X`."""

from collections.abc import Sequence
from typing import Any

from marginboost.sources.batches import Source, is_dask, is_file, make_batch, make_memory_source
from marginboost.sources.columns import Category
from marginboost.sources.schema import Schema


def open_source(
    X: Any,
    y: Any = None,
    weight: Any = None,
    by: Any = None,
    offset: Any = None,
    *,
    schema: Schema | None = None,
    classes: Sequence[Category] | None = None,
    all_columns: bool = False,
) -> Source:
    """Return a source for in-memory data, a path, a `DataFile` or a Dask collection.

    A model's `schema` and `classes` determine the column types of a text file. Only the model's
    columns are read from a file, unless `all_columns` is true.
    """
    if isinstance(X, Source):
        return X
    # Arrow and Dask are slow to import, and Dask is optional.
    if is_dask(X):
        from marginboost.sources.dask.cluster_source import open_collections

        return open_collections(X, y, weight, by, offset)
    if is_file(X):
        from marginboost.sources.files.data_file import DataFile
        from marginboost.sources.files.file_source import open_file

        table = (X if isinstance(X, DataFile) else DataFile(X)).open()
        roles = y, weight, by, offset
        return open_file(table, *roles, schema=schema, classes=classes, all_columns=all_columns)
    return make_memory_source(make_batch(X, y, weight, by, offset))
