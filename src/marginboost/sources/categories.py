"""The categories of the columns for which a model records none."""

import operator
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from marginboost.sources.batches import Batch, Source
from marginboost.sources.columns import Categorical, Category, read_categories, sort_categories
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table

MAX_CATEGORIES = 1000  # For each column. Less frequent ones are treated as unseen.


def list_text_features(schema: Schema, sample: Any) -> list[int]:
    """Return the features without recorded categories that are categorical in `sample`."""
    table = as_table(sample)
    positions = enumerate(schema.locate_features(table).tolist())
    return [
        index
        for index, position in positions
        if schema.features[index].levels is None
        and isinstance(table.get_column(position), Categorical)
    ]


def with_observed_categories(
    schema: Schema,
    indices: list[int],
    source: Source,
    n_threads: int,
    prepare: Callable[[Any], Any] | None = None,
) -> Schema:
    """Return `schema` with the categories that the features at `indices` have in `source`.

    `prepare` converts each batch's `X` to the table that `schema` describes.
    """
    if not indices:
        return schema
    task = partial(_count_categories, schema, indices, prepare)
    counts = source.reduce_batches(task, operator.iadd, n_threads)
    levels: dict[int, list[Category]] = {index: [] for index in indices}
    # Ties are broken by value, so that the result does not depend on the batches.
    for index, category in sorted(counts, key=lambda key: (-counts[key], str(key))):
        levels[index].append(category)
    features = {
        index: Feature(sort_categories(values[:MAX_CATEGORIES]), unseen=-1.0, is_guarded=False)
        for index, values in levels.items()
    }
    return schema.with_features(features)


def _count_categories(
    schema: Schema,
    indices: list[int],
    prepare: Callable[[Any], Any] | None,
    batch: Batch,
    _n_threads: int,
) -> Counter[tuple[int, Category]]:
    table = as_table(batch.X if prepare is None else prepare(batch.X).X)
    positions = schema.locate_features(table)
    counts: Counter[tuple[int, Category]] = Counter()
    for index in indices:
        position = int(positions[index])
        column = read_categories(table.get_column(position), table.describe_column(position))
        totals = np.bincount(column.codes + np.intp(1))[1:].tolist()
        for category, total in zip(column.categories, totals, strict=False):
            counts[index, category] += total
    return +counts
