"""The node record, which is the only part of a tree that the training data kernels read."""

import numpy as np

from marginboost.jit.decorators import subroutine
from marginboost.utils.arrays import Array

ROOT = 0
NONE = -1

NODE = np.dtype(
    [
        ("id", "i4"),
        ("depth", "i4"),
        ("count", "i8"),  # The row count, over all shards.
        ("key", "u8"),  # A hash of the path, so that random choices ignore the growth order.
        ("needs_split", "?"),  # Whether to search for a split.
        ("slot", "i4"),  # Its histogram's index in the pool, or NONE if its rows are read directly.
        ("parent_slot", "i4"),  # If not NONE, its histogram is this one minus its sibling's.
        ("feature", "i4"),  # Of its best split, or NONE.
        ("is_categorical", "?"),  # Whether that split sends a set of categories left.
        ("missing_left", "?"),
        ("bin_threshold", "u4"),  # The maximum code that a numeric split sends left.
        ("threshold", "f8"),
        ("gain", "f8"),
        ("within_bin_error", "f8"),  # The error that a threshold inside an adjacent bin might fix.
        ("left", "i4"),  # The left child's ID, or NONE. The right child's is one more.
        ("is_partitioned", "?"),  # Whether its rows were partitioned between its children.
        ("leaf", "i4"),  # In the finalized tree: its leaf index, or its left child's.
    ],
    align=True,
)


@subroutine(inline=True)
def is_code_left(code: int, bin_threshold: int, missing_left: bool) -> bool:
    """Return whether a numeric split sends `code` left. Code 0 is a missing value."""
    return bool((code <= bin_threshold) & ((code != 0) | missing_left))


@subroutine(inline=True)
def is_in_bitset(code: int, bitset: Array) -> bool:
    """Return whether a categorical split sends `code` left. `bitset` has one bit per code."""
    return bool((bitset[code >> 3] >> (code & 7)) & 1)
