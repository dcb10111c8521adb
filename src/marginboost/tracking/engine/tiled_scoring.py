"""Staged scoring of a chunk of rows, one tile of `TILE_ROWS` rows at a time.

A chunk's scores stay in the L2 cache between rounds. A tile's buffers and the current round's sums
stay in the L1 cache.
"""

import numpy as np

from marginboost.ensemble.link import add_tree
from marginboost.jit.decorators import subroutine
from marginboost.jit.struct import Struct
from marginboost.utils.arrays import Floats, Ints

TILE_ROWS = 1024


class Chunk(Struct):
    """A chunk of rows routed to their leaves, with the model's `Leaves` arrays.

    Attributes
    ----------
    leaf_indices : ndarray of int, shape (trees, rows)
        The leaf of each row in each tree.
    scores : ndarray of shape (outputs, rows + padding)
        The cumulative scores, updated in place by `add_round`.
    shifts : ndarray of shape (rounds,)
        The offset that the cutoff adds to a binary score before it becomes a margin.
    margins : ndarray of shape (TILE_ROWS,)
        Output buffer for the raw margins of one tile.
    """

    leaf_indices: Ints
    round_start: Ints
    leaf_start: Ints
    value: Floats
    output: Ints
    labels: Ints
    weights: Floats
    scores: Floats
    shifts: Floats
    margins: Floats


@subroutine
def advance_tile(chunk: Chunk, start: int, round_index: int) -> None:
    """Add a round to the tile that begins at row `start`, and update `chunk.margins`."""
    add_round(chunk, start, round_index)
    compute_margins(chunk, start, chunk.shifts[round_index])


@subroutine
def add_round(chunk: Chunk, start: int, round_index: int) -> None:
    for tree in range(chunk.round_start[round_index], chunk.round_start[round_index + 1]):
        low, high = chunk.leaf_start[tree], chunk.leaf_start[tree + 1]
        leaves = chunk.leaf_indices[tree][start : start + TILE_ROWS]
        add_tree(leaves, chunk.value[low:high], chunk.output[low:high], chunk.scores, start)


@subroutine
def compute_margins(chunk: Chunk, start: int, shift: float) -> None:
    """Write the raw margins of the tile at row `start` to `chunk.margins`."""
    labels = chunk.labels[start : start + TILE_ROWS]
    margins = chunk.margins
    if len(chunk.scores) == 1:
        scores = chunk.scores[0][start:]
        for row in range(len(labels)):
            score = scores[row] + shift
            margins[row] = score if labels[row] else -score
        return
    for row in range(len(labels)):
        margins[row] = -np.inf  # Until the last loop: the runner-up class's score.
    for output in range(len(chunk.scores)):
        scores = chunk.scores[output][start:]
        for row in range(len(labels)):
            score = scores[row]
            runner_up = margins[row]
            other_score = -np.inf if labels[row] == np.int32(output) else score
            margins[row] = other_score if other_score > runner_up else runner_up
    for row in range(len(labels)):
        true_score = chunk.scores[labels[row], start + row]
        margins[row] = true_score - margins[row]
