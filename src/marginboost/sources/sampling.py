"""Random sampling of rows from a source, for computations that need them in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from marginboost.sources.batches import Batch, Source, make_memory_source, make_no_rows_error
from marginboost.sources.columns import as_array, concatenate_columns, read_column, take_cells
from marginboost.sources.table import concatenate_rows, reject_library_container, take_rows
from marginboost.utils.arrays import Ints, RowIndex, compute_offsets


class RowSample(NamedTuple):
    """An in-memory `source` with `n_sampled` of a dataset's `n_rows` rows."""

    source: Source
    n_sampled: int
    n_rows: int


def sample_rows(
    source: Source, max_rows: int, n_threads: int, is_systematic: bool = True
) -> RowSample:
    """Sample at most `max_rows` rows. The selection depends on the row count, not on batching.

    A systematic sample has one row from each of `max_rows` equal intervals. It rarely has adjacent
    rows, so the correlation within groups of rows needs a simple random sample.
    """
    sizes = count_rows_by_batch(source, n_threads)
    n_rows = sum(sizes.values())
    if n_rows <= max_rows and source.single_batch is not None:
        return RowSample(source, n_rows, n_rows)
    rng = np.random.default_rng(0)
    if n_rows <= max_rows:
        indices = np.arange(n_rows)
    elif is_systematic:
        edges = np.arange(max_rows + 1) * n_rows // max_rows
        indices = rng.integers(edges[:-1], edges[1:])
    else:
        indices = np.sort(rng.choice(n_rows, max_rows, replace=False))
    return RowSample(_gather_rows(source, sizes, indices, n_threads), len(indices), n_rows)


def count_rows_by_batch(source: Source, n_threads: int) -> dict[int, int]:
    """Return the row count of each batch index, in one pass unless the source knows them."""
    cached_sizes = None if source.get_batch_sizes is None else source.get_batch_sizes()
    return dict(
        enumerate(cached_sizes) if cached_sizes else source.map_batches(_get_size, n_threads)
    )


def select_rows(source: Source, indices: Ints) -> Source:
    """Return the rows of an in-memory `source` at the ascending `indices`."""
    return _gather_rows(source, count_rows_by_batch(source, 1), indices, 1)


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Join batches from `select_rows` into one, without their segments."""
    first = batches[0]
    weights = [batch.read_weights_or_ones(count_batch_rows(batch)) for batch in batches]
    return Batch(
        concatenate_rows([batch.X for batch in batches]),
        None if first.y is None else concatenate_columns([batch.y for batch in batches]),
        None if first.weight is None else np.concatenate(weights),
        offset=None if first.offset is None else np.concatenate([item.offset for item in batches]),
        extras={
            name: concatenate_columns([batch.extras[name] for batch in batches])
            for name in first.extras
        },
    )


def _gather_rows(source: Source, sizes: Mapping[int, int], indices: Ints, n_threads: int) -> Source:
    """Read the rows at `indices` into memory. `sizes` has the row count of each batch index."""
    bounds = compute_offsets(list(sizes.values()))
    chunks = np.split(indices, np.searchsorted(indices, bounds[1:-1]))
    selection = {key: rows - start for key, rows, start in zip(sizes, chunks, bounds, strict=False)}
    batches = list(filter(None, source.map_batches(partial(_select_rows, selection), n_threads)))
    if not batches:
        raise make_no_rows_error()
    return make_source_from_batches(batches, source)


def make_source_from_batches(batches: Sequence[Batch], origin: Source) -> Source:
    """Return a source of in-memory `batches` that contain rows of `origin`."""
    has_segments = batches[0].segment is not None
    has_offsets = batches[0].offset is not None
    metadata = replace(origin.metadata, has_segments=has_segments, has_offsets=has_offsets)
    batches = [replace(batch, index=index) for index, batch in enumerate(batches)]
    if len(batches) > 1:
        source = Source(lambda: batches, metadata)
    else:
        source = make_memory_source(batches[0], metadata)
    source.has_reported_unseen = origin.has_reported_unseen
    return source


def count_batch_rows(batch: Batch) -> int:
    """Return the row count of `X`, or of `y` if `X` is None, as it may be for staged scores."""
    rows = batch.y if batch.X is None else batch.X
    reject_library_container(rows)
    return int(rows.shape[0]) if hasattr(rows, "shape") else len(rows)


def _get_size(batch: Batch, _n_threads: int) -> tuple[int, int]:
    return batch.index, count_batch_rows(batch)


def _select_rows(selection: Mapping[int, Ints], batch: Batch, _n_threads: int) -> Batch | None:
    """Return the rows that `selection` lists for `batch`, or None if it lists none."""
    rows = selection[batch.index]
    return take_batch_rows(batch, rows) if len(rows) else None


def take_batch_rows(batch: Batch, rows: RowIndex) -> Batch:
    """Return `rows` of `batch`, with every column other than `X` converted and validated."""
    n_rows = count_batch_rows(batch)
    weights = batch.read_weights(n_rows)
    extras = batch.extras.items()
    return Batch(
        take_rows(batch.X, rows),
        None if batch.y is None else take_cells(batch.read_labels(n_rows), rows),
        None if weights is None else weights[rows],
        None if batch.segment is None else take_cells(read_column(batch.segment, "by"), rows),
        None if batch.offset is None else as_array(batch.offset)[rows],
        batch.index,
        extras={name: take_cells(read_column(values, name), rows) for name, values in extras},
    )
