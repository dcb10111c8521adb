"""The rows of each node within one chunk: a bit mask if they are many, and otherwise a list.

A boosted tree often separates a few rows at each depth, so one large node recurs on most levels.
Splitting its mask takes one vector comparison for 64 rows, where a list takes a load for each row.
"""

import numpy as np

from marginboost.boosting.data.node_record import NONE, ROOT
from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.intrinsics import count_set_bits, count_trailing_zeros
from marginboost.jit.simd import ALL_LANES, LANE_COUNT, SET_LANES, load_vector, store_vector
from marginboost.jit.struct import Struct
from marginboost.utils.arrays import Array, Ints, allocate_aligned, allocate_aligned_zeros

WORD_BITS = 64
INITIAL_NODE_CAPACITY = 128  # Enough for depth 6.
ROOT_MASK, SCRATCH_MASK = range(2)  # These two are never released.

_MIN_ROWS_PER_WORD = 2  # With no more than this, a list is faster to split.
# Unsplit nodes are disjoint, so few exceed that density. A split needs two more masks.
_MAX_MASKS = SCRATCH_MASK + 1 + WORD_BITS // _MIN_ROWS_PER_WORD + 2
_RESERVED_MASKS = 1 << ROOT_MASK | 1 << SCRATCH_MASK

_ENTRY = np.dtype(
    [
        ("count", "i8"),
        ("mask", "i8"),  # Its index in `masks`, or NONE if the rows are listed.
        ("start", "i8"),  # The start of its list in `indices`.
        ("left", "i8"),  # Once its rows were passed on to its children: the left child's ID.
    ]
)
_USAGE = np.dtype([("n_listed", "i8"), ("used_masks", "i8")])


class NodeRows(Struct):
    """The row sets of one tree's nodes. A list is in ascending order.

    Attributes
    ----------
    entries : ndarray of shape (n_nodes,)
        A record for each node ID.
    masks : ndarray of shape (n_masks, n_words)
        Bit i stands for row `first_row + i`.
    indices : ndarray of shape (n_rows + padding,)
        The lists. A child's is a part of its parent's, or is appended if the parent had a mask.
    usage : ndarray of shape (1,)
        One record: the used length of `indices`, and one bit for each mask in use.
    """

    first_row: int
    n_rows: int
    entries: Array
    masks: Ints
    indices: Ints
    usage: Array

    def reserve_nodes(self, n_nodes: int) -> None:
        if n_nodes > len(self.entries):
            self.entries = np.append(self.entries, np.zeros(n_nodes, _ENTRY))

    def select_all_rows(self) -> None:
        """Give the root every row of the chunk."""
        n_full_words, n_other_rows = divmod(self.n_rows, WORD_BITS)
        self.masks[ROOT_MASK, :n_full_words] = -1
        self.masks[ROOT_MASK, n_full_words:] = (1 << n_other_rows) - 1
        self.entries[ROOT] = self.n_rows, ROOT_MASK, 0, NONE

    def collect_rows(self, node_id: int) -> Ints:
        """Return a copy of a node's rows. For a split node they are in the order of its leaves."""
        parts = []
        pending = [node_id]
        while pending:
            entry = self.entries[part_id := pending.pop()]
            if entry["left"] == NONE:
                buffer = allocate_row_list(entry["count"])
                parts.append(buffer[: _list_rows(self, part_id, buffer)])
            else:
                pending += [int(entry["left"]) + 1, int(entry["left"])]
        return np.concatenate(parts)


def allocate_row_list(n_rows: int) -> Ints:
    """Allocate room for `n_rows` row indices, and for the overrun of `expand_mask`."""
    return allocate_aligned((n_rows + LANE_COUNT,), np.uint32)


def make_node_rows(first_row: int, stop_row: int, splits_masks: bool) -> NodeRows:
    """Return a root that has all rows. Without `splits_masks`, its children must be lists."""
    n_rows = stop_row - first_row
    n_masks = _MAX_MASKS if splits_masks else SCRATCH_MASK + 1
    node_rows = NodeRows(
        first_row=first_row,
        n_rows=n_rows,
        entries=allocate_aligned_zeros((INITIAL_NODE_CAPACITY,), _ENTRY),
        masks=allocate_aligned((n_masks, -(-n_rows // WORD_BITS)), np.int64),
        indices=allocate_row_list(n_rows),
        usage=allocate_aligned_zeros((1,), _USAGE),
    )
    node_rows.select_all_rows()
    return node_rows


@subroutine
def expand_mask(mask: Ints, first_row: int, output: Ints) -> int:
    """Write the rows in `mask` to `output`, and return their count. It overruns that count."""
    count = 0
    for index in range(len(mask)):
        if mask[index] != 0:
            count = _expand_word(mask[index], first_row + index * WORD_BITS, output, count)
    return count


@subroutine(inline=True)
def _expand_word(word: int, first_row: int, output: Ints, count: int) -> int:
    """Append the rows of one word to `count` others, without a branch. Return the new count."""
    for start in range(0, WORD_BITS, LANE_COUNT):
        lanes = (word >> start) & ALL_LANES
        rows = load_vector(SET_LANES, lanes * LANE_COUNT) + (first_row + start)
        store_vector(output, count, rows)
        count += count_set_bits(lanes)
    return count


@subroutine
def list_rows(node_rows: NodeRows, node_id: int, output: Ints) -> int:
    """Write the rows of the root or of an unsplit node to `output`, and return their count."""
    entry = node_rows.entries[node_id]
    if entry["mask"] != NONE:
        return expand_mask(node_rows.masks[entry["mask"]], node_rows.first_row, output)
    rows = node_rows.indices[entry["start"] : entry["start"] + entry["count"]]
    for index in range(len(rows)):
        output[index] = rows[index]
    return len(rows)


_list_rows = kernel(list_rows)


@subroutine(inline=True)
def release_all_nodes(node_rows: NodeRows) -> None:
    """Release the storage of every node but the root."""
    usage = node_rows.usage[0]
    usage["n_listed"] = 0
    usage["used_masks"] = _RESERVED_MASKS


@subroutine(inline=True)
def acquire_mask(node_rows: NodeRows) -> int:
    usage = node_rows.usage[0]
    mask_index = count_trailing_zeros(~usage["used_masks"])
    usage["used_masks"] |= 1 << mask_index
    return int(mask_index)


@subroutine(inline=True)
def release_mask(node_rows: NodeRows, mask_index: int) -> None:
    node_rows.usage[0]["used_masks"] &= ~(1 << mask_index) | _RESERVED_MASKS


@subroutine(optimize="size")
def convert_to_list(node_rows: NodeRows, mask_index: int) -> int:
    """Append a mask's rows to `indices`, release the mask, and return the start of the list."""
    usage = node_rows.usage[0]
    start = usage["n_listed"]
    output = node_rows.indices[start:]
    usage["n_listed"] += expand_mask(node_rows.masks[mask_index], node_rows.first_row, output)
    release_mask(node_rows, mask_index)
    return int(start)


@subroutine(optimize="size")
def store_node(node_rows: NodeRows, node_id: int, count: int, mask_index: int, start: int) -> None:
    """Record a new node's mask, or else its list at `start`. A sparse mask becomes a list."""
    if mask_index != NONE and count <= _MIN_ROWS_PER_WORD * node_rows.masks.shape[1]:
        start = convert_to_list(node_rows, mask_index)
        mask_index = NONE
    entry = node_rows.entries[node_id]
    entry["count"] = count
    entry["mask"] = mask_index
    entry["start"] = start
    entry["left"] = NONE
