"""Per-row margins across rounds: snapshots at selected rounds, and a summary of all rounds."""

from collections.abc import Sequence

import numpy as np

from marginboost.ensemble.model import Ensemble
from marginboost.jit.decorators import kernel, subroutine
from marginboost.sources.batches import Batch
from marginboost.tracking.engine.inputs import InputBatch
from marginboost.tracking.engine.tiled_scoring import (
    TILE_ROWS,
    Chunk,
    add_round,
    advance_tile,
    compute_margins,
)
from marginboost.utils.arrays import Floats, Ints, RowIndex, as_readonly, split_rows
from marginboost.utils.parallel import run_for_each

# The fields of a history, an array of shape (N_FIELDS, n_rows). FIRST and LAST are raw margins.
MARGIN_SUM, FLIPS, LAST_ERROR, FIRST, LAST, WEIGHT, LABEL, N_FIELDS = range(8)


def compute_raw_margins(batch: InputBatch, rows: Ints, rounds: Sequence[int]) -> Floats:
    """Return the raw margins of `rows` after ascending `rounds`, of shape (n_rounds, n_rows)."""
    indices = np.arange(batch.n_rows)[rows]
    margins = np.empty((len(rounds), len(indices)))
    round_numbers = np.array(rounds, np.int64)
    for block in split_rows(slice(0, len(indices)), batch.chunk_rows):
        for _, chunk in batch.iter_chunks(indices[block]):
            margins[:, block] = record_margins(chunk, round_numbers)
    return margins


def record_margins(chunk: Chunk, rounds: Ints) -> Floats:
    """Return the raw margins of `chunk` after ascending `rounds`, of shape (n_rounds, n_rows)."""
    margins = np.empty((len(rounds), len(chunk.labels)))
    _record_margins(chunk, rounds, margins)
    return margins


@kernel
def _record_margins(chunk: Chunk, rounds: Ints, out: Floats) -> None:
    """Write the raw margins after each of the ascending `rounds` to the rows of `out`."""
    for start in range(0, len(chunk.labels), TILE_ROWS):
        n_added = 0
        for snapshot in range(len(rounds)):
            for index in range(n_added, rounds[snapshot]):
                add_round(chunk, start, index)
            n_added = rounds[snapshot]
            compute_margins(chunk, start, chunk.shifts[max(n_added - 1, 0)])
            out_tile = out[snapshot][start : start + TILE_ROWS]
            for row in range(len(out_tile)):
                out_tile[row] = chunk.margins[row]


def compute_history(
    model: Ensemble,
    shifts: Floats,
    round_offset: int,
    inverse_units: Floats,
    error_limits: Floats,
    batch: Batch,
    n_threads: int,
) -> Floats:
    """Return the history of `batch` over the `len(error_limits)` rounds after `round_offset`."""
    rows = InputBatch(model, batch, shifts, all_rows=True)
    history = np.empty((N_FIELDS, rows.n_rows))
    inverse_units, error_limits = as_readonly(inverse_units), as_readonly(error_limits)

    def process_block(block: RowIndex) -> None:
        for _, chunk in rows.iter_chunks(block):
            chunk_history = np.zeros((N_FIELDS, len(chunk.labels)))
            _record_history(chunk, round_offset, inverse_units, error_limits, chunk_history)
            chunk_history[WEIGHT], chunk_history[LABEL] = chunk.weights, chunk.labels
            history[:, block] = chunk_history

    run_for_each(process_block, split_rows(slice(0, rows.n_rows), rows.chunk_rows), n_threads)
    return history


def merge_history(history: Floats, previous: Floats, limit: float, previous_limit: float) -> None:
    """Add the `previous` rounds to `history`. The error limits are of the two adjacent rounds."""
    history[MARGIN_SUM] += previous[MARGIN_SUM]
    is_flipped = (previous[LAST] <= previous_limit) != (history[FIRST] <= limit)
    history[FLIPS] += previous[FLIPS] + is_flipped
    history[LAST_ERROR] = np.maximum(history[LAST_ERROR], previous[LAST_ERROR])


@subroutine
def _record_errors(
    raw: Floats, limit: float, round_number: int, is_first: bool, flips: Floats, last_error: Floats
) -> None:
    for row in range(len(raw)):
        is_error = raw[row] <= limit
        previous_error = last_error[row]
        flips[row] += 0.0 if is_first or is_error == (previous_error == round_number - 1) else 1.0
        last_error[row] = round_number if is_error else previous_error


@kernel
def _record_history(
    chunk: Chunk, round_offset: int, inverse_units: Floats, error_limits: Floats, history: Floats
) -> None:
    """Update each row's margin sum, flip count, last error, and first and last margins."""
    for start in range(0, len(chunk.labels), TILE_ROWS):
        sums = history[MARGIN_SUM][start : start + TILE_ROWS]
        flips = history[FLIPS][start:]
        last_error = history[LAST_ERROR][start:]
        for index in range(len(error_limits)):
            advance_tile(chunk, start, index)
            raw = chunk.margins[: len(sums)]
            inverse_unit = inverse_units[index]
            for row in range(len(raw)):
                sums[row] += raw[row] * inverse_unit
            round_number = round_offset + index + 1
            _record_errors(raw, error_limits[index], round_number, index == 0, flips, last_error)
            if index == 0 or index == len(error_limits) - 1:
                for row in range(len(raw)):
                    history[LAST, start + row] = raw[row]
                    if index == 0:
                        history[FIRST, start + row] = raw[row]
