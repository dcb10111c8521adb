"""Kernels that update and sum the row weights.

A weight that approaches float64 underflow is multiplied by `RESCALE_FACTOR`, and `n_rescales`
counts those multiplications. Weights therefore have no lower limit, for any number of rounds.
"""

import numpy as np

from marginboost.boosting.binning.encoding import BinnedRows
from marginboost.boosting.data.histograms import (
    add_rows,
    add_to_totals,
    clear_features,
    complete_histograms,
    quantize_weight,
)
from marginboost.boosting.data.leaf_rows import list_affected_rows
from marginboost.boosting.data.node_record import NONE
from marginboost.boosting.data.training_data import SQUARES_SCALE
from marginboost.boosting.data.work_grid import BLOCK_ROWS, Chunk, LocalData
from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.thread_pool import parallel_for
from marginboost.utils.arrays import Array, Floats, Ints

RESCALE_FACTOR = 2.0**300  # A power of two, so that rescaling is exact.
_RESCALE_THRESHOLD = 2.0**-500  # No single round's factor can underflow from here.
_RESTORE_THRESHOLD = 2.0**-150  # A rescaled weight must still round to 0 in a histogram.


@subroutine
def _rescale_weight(chunk: Chunk, row: int, weight: float) -> float:
    """Return `weight` rescaled to between the two thresholds, or unscaled once that is safe."""
    while chunk.n_rescales[row] > 0 and weight > _RESTORE_THRESHOLD:
        weight /= RESCALE_FACTOR
        chunk.n_rescales[row] -= 1
    while 0 < weight < _RESCALE_THRESHOLD:
        weight *= RESCALE_FACTOR
        chunk.n_rescales[row] += 1
    return weight


@kernel
def update_weights(
    local: LocalData,
    nodes: Array,
    bitsets: Array,
    unpartitioned: Ints,
    table: Floats,
    slots: Ints,
    pool: Ints,
) -> None:
    """Multiply each weight by `table[leaf, class]`, and add the change to `pool[slots[0]]`."""
    root = pool[slots[0]]
    add_to_totals(local.binned, root, -1)  # After subsampling, only the totals cover all rows.
    arguments = local, nodes, bitsets, unpartitioned, table, root
    parallel_for(local.task_slots, len(local.chunks), _update_chunk_weights, arguments)
    complete_histograms(local, slots, pool)
    add_to_totals(local.binned, root, 1)


@subroutine
def _update_chunk_weights(
    chunk_index: int,
    local: LocalData,
    nodes: Array,
    bitsets: Array,
    unpartitioned: Ints,
    table: Floats,
    root: Ints,
) -> None:
    """Multiply one chunk's weights by their factors, and add the changes to a root histogram."""
    binned = local.binned
    chunk = local.chunks[chunk_index]
    if len(chunk.private):
        root = chunk.private[0]
        clear_features(binned, chunk, root)
    n_rows = list_affected_rows(binned, chunk, nodes, bitsets, unpartitioned, table, 1.0)
    rows = chunk.row_buffer[:n_rows]
    # The next subsample's bins are built from its rows, and the totals need only one feature.
    stop_feature = 1 if local.is_subsampled else chunk.stop_feature
    for start in range(0, n_rows, BLOCK_ROWS):
        count = _multiply_weights(binned.labels, chunk, rows[start : start + BLOCK_ROWS], table)
        add_rows(binned, chunk, chunk.selected[:count], stop_feature, NONE, root)


@subroutine
def _multiply_weights(labels: Ints, chunk: Chunk, rows: Ints, table: Floats) -> int:
    """Apply `table` to `rows`. List the quantized changes in `chunk`, and return their count."""
    count = 0
    for row in rows:
        old_weight = chunk.weight[row]
        new_weight = old_weight * table[chunk.row_leaves[row], labels[row]]
        if min(old_weight, new_weight) <= _RESTORE_THRESHOLD:
            new_weight = _rescale_weight(chunk, row, new_weight)
        chunk.weight[row] = new_weight
        change = quantize_weight(new_weight) - quantize_weight(old_weight)
        chunk.selected[count] = row  # Branchless: every row is written, and only changes counted.
        chunk.quantized[count] = change
        count += change != 0
    return count


@kernel
def sum_weights(
    binned: BinnedRows,
    chunk: Chunk,
    nodes: Array,
    bitsets: Array,
    unpartitioned: Ints,
    table: Floats,
    sums: Ints,
) -> None:
    """Add to `sums` the per-class totals that `TrainingData.sum_weights` returns."""
    n_rows = list_affected_rows(binned, chunk, nodes, bitsets, unpartitioned, table, 0.0)
    for row in chunk.row_buffer[:n_rows]:
        factor = table[chunk.row_leaves[row], binned.labels[row]]
        sums[-1] += factor != 0 and chunk.weight[row] > 0  # A removed row is not an error.
        if not chunk.n_rescales[row]:
            sums[binned.labels[row]] += quantize_weight(chunk.weight[row] * factor)


@kernel
def sum_squared_weights(labels: Ints, weight: Floats, copies: Floats, scales: Floats) -> int:
    """Return what `TrainingData.sum_squared_weights` does. `copies` is empty if all are 1."""
    total = 0
    for row in range(len(labels)):
        fraction = weight[row] * scales[labels[row]]
        square = fraction * fraction
        total += int(np.rint((square / copies[row] if len(copies) else square) * SQUARES_SCALE))
    return total


@kernel
def compute_max_ratios(
    labels: Ints, weight: Floats, n_rescales: Ints, initial: Floats, maxima: Floats
) -> None:
    """Set `maxima` to each class's maximum of `weight / initial`, or of `weight` if unweighted."""
    for row in range(len(labels)):
        ratio = weight[row] / initial[row] if len(initial) else weight[row]
        if ratio > maxima[labels[row]] and not n_rescales[row]:
            maxima[labels[row]] = ratio
