"""Kernels that restrict a tree to a random subsample, and then evaluate it on all rows."""

from marginboost.boosting.binning.row_keys import N_KEYS, hash_key
from marginboost.boosting.data.histograms import (
    quantize_weight,
)
from marginboost.boosting.data.leaf_rows import list_affected_rows
from marginboost.boosting.data.node_record import ROOT
from marginboost.boosting.data.node_rows import (
    ROOT_MASK,
    WORD_BITS,
)
from marginboost.boosting.data.partitioning import split_node
from marginboost.boosting.data.work_grid import BLOCK_ROWS, LocalData
from marginboost.jit.decorators import kernel, subroutine, to_unsigned
from marginboost.jit.intrinsics import count_set_bits, pack_flags
from marginboost.jit.thread_pool import parallel_for
from marginboost.utils.arrays import Array, Floats, Ints


@kernel
def subsample_rows(local: LocalData, row_keys: Array, seed: int, fraction: float) -> None:
    """Give the root a random `fraction` of the rows. Duplicates are sampled together."""
    limit = to_unsigned(fraction * N_KEYS)
    arguments = local, row_keys, seed, limit
    parallel_for(local.task_slots, len(local.chunks), _subsample_chunk, arguments)


@subroutine
def _subsample_chunk(
    chunk_index: int, local: LocalData, row_keys: Array, seed: int, limit: int
) -> None:
    """Set the root's mask in one chunk to the rows whose hashed key is below `limit`."""
    chunk = local.chunks[chunk_index]
    node_rows = chunk.node_rows
    mask = node_rows.masks[ROOT_MASK]
    chunk_keys = row_keys[node_rows.first_row : node_rows.first_row + node_rows.n_rows]
    flags = chunk.goes_left
    count = 0
    for start in range(0, len(chunk_keys), BLOCK_ROWS):
        keys = chunk_keys[start : start + BLOCK_ROWS]
        for index in range(len(keys)):
            flags[index] = hash_key(keys[index], seed) < limit
        for index in range(WORD_BITS):  # The last word extends beyond the rows.
            flags[len(keys) + index] = False
        for index in range(0, len(keys), WORD_BITS):
            word = pack_flags(flags, index)
            mask[(start + index) // WORD_BITS] = word
            count += count_set_bits(word)
    node_rows.entries[ROOT]["count"] = count


@kernel
def sum_leaves(
    local: LocalData, nodes: Array, bitsets: Array, unpartitioned: Ints, table: Floats, sums: Ints
) -> None:
    """Partition the root's rows again, and add their weights to `sums[chunk, leaf, class]`.

    `table` has one column, with a distinct value for each leaf. A leaf with 0 is skipped.
    """
    arguments = local, nodes, bitsets, unpartitioned, table, sums
    parallel_for(local.task_slots, len(local.chunks), _sum_chunk_leaves, arguments)


@subroutine
def _sum_chunk_leaves(
    chunk_index: int,
    local: LocalData,
    nodes: Array,
    bitsets: Array,
    unpartitioned: Ints,
    table: Floats,
    sums: Ints,
) -> None:
    binned = local.binned
    chunk = local.chunks[chunk_index]
    for node in nodes:  # A parent precedes its children.
        if node["is_partitioned"]:
            split_node(binned, chunk, node, bitsets[node["id"]])
    n_rows = list_affected_rows(binned, chunk, nodes, bitsets, unpartitioned, table, 0.0)
    for row in chunk.row_buffer[:n_rows]:
        weight = quantize_weight(chunk.weight[row])
        sums[chunk_index, chunk.row_leaves[row], binned.labels[row]] += weight
