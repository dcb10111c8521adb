"""List the rows whose leaves a finished tree affects, partitioning its last level on demand."""

from marginboost.boosting.binning.encoding import BinnedRows
from marginboost.boosting.data.node_record import NONE
from marginboost.boosting.data.node_rows import (
    SCRATCH_MASK,
    WORD_BITS,
    expand_mask,
    list_rows,
)
from marginboost.boosting.data.partitioning import split_node
from marginboost.boosting.data.work_grid import Chunk
from marginboost.jit.decorators import subroutine, to_signed
from marginboost.utils.arrays import Array, Floats, Ints


@subroutine(optimize="size")
def list_affected_rows(
    binned: BinnedRows,
    chunk: Chunk,
    nodes: Array,
    bitsets: Array,
    unpartitioned: Ints,
    table: Floats,
    neutral: float,
) -> int:
    """Count the rows of the leaves where `table` is not all `neutral`, and set their `row_leaves`.

    They are listed in `chunk.row_buffer` in ascending order, because visiting them leaf by leaf
    would cost each row several cache misses.
    """
    node_rows = chunk.node_rows
    union = node_rows.masks[SCRATCH_MASK]
    for index in range(len(union)):
        union[index] = 0
    n_leaves = n_rows = 0
    for position in unpartitioned:
        node = nodes[position]
        leaf = node["leaf"]
        is_split = node_rows.entries[node["id"]]["left"] != NONE
        # Two leaves with equal factors need not be separated.
        if node["left"] != NONE and not is_split and not _are_equal(table[leaf], table[leaf + 1]):
            split_node(binned, chunk, node, bitsets[position])
            is_split = True
        for side in range(1 + is_split):
            if not _are_all_equal(table[leaf + side], neutral):
                node_id = node["left"] + side if is_split else node["id"]
                n_rows = _mark_rows(chunk, node_id, leaf + side, union)
                n_leaves += 1
    # The rows of a single leaf, as in most stumps, are already listed in order.
    return n_rows if n_leaves <= 1 else expand_mask(union, node_rows.first_row, chunk.row_buffer)


@subroutine
def _mark_rows(chunk: Chunk, node_id: int, leaf: int, union: Ints) -> int:
    """List a node's rows in `chunk.row_buffer`, set their `leaf`, and add them to a mask."""
    node_rows = chunk.node_rows
    entry = node_rows.entries[node_id]
    rows = chunk.row_buffer[: list_rows(node_rows, node_id, chunk.row_buffer)]
    for row in rows:
        chunk.row_leaves[row] = leaf
    if entry["mask"] == NONE:
        for row in rows:
            bit = to_signed(row) - node_rows.first_row
            union[bit // WORD_BITS] |= 1 << bit % WORD_BITS
    else:
        mask = node_rows.masks[entry["mask"]]
        for index in range(len(union)):
            union[index] |= mask[index]
    return len(rows)


@subroutine(inline=True)
def _are_all_equal(factors: Floats, neutral: float) -> bool:
    n_others = 0
    for label in range(len(factors)):
        n_others += factors[label] != neutral
    return n_others == 0


@subroutine(inline=True)
def _are_equal(factors: Floats, other_factors: Floats) -> bool:
    n_different = 0
    for label in range(len(factors)):
        n_different += factors[label] != other_factors[label]
    return n_different == 0
