"""Computation of each row's leaf index in every tree of a forest.

Two algorithms give the same result. `_traverse_trees` follows one path per row, and suits large
trees and few rows. `_apply_splits` first quantizes features to bytes, then applies every split to
all rows; one SIMD instruction compares 32 or 64 bytes, so for small trees that is several times
faster although it visits every node.
"""

from functools import cached_property

import numpy as np

from marginboost.ensemble.forest import LEAF, NUMERIC, Forest
from marginboost.jit.decorators import kernel, subroutine, to_signed
from marginboost.jit.intrinsics import select_or_zero
from marginboost.sources.digitize import rank_columns
from marginboost.sources.matrix import Matrix, choose_block_rows
from marginboost.utils.arrays import (
    Array,
    Bools,
    BufferPool,
    Floats,
    Ints,
    Record,
    RowIndex,
    allocate_aligned,
    compute_offsets,
    count_rows,
    split_rows,
)

_NODE = np.dtype(
    [("threshold", "f8"), ("feature", "u4"), ("left", "u4"), ("leaf", "u4"), ("set", "i4"),
     ("missing_right", "u1")],
    align=True,
)  # fmt: skip
# A test sends a row right if (byte & mask) - low <= span, modulo 256.
_TEST_FIELDS = [("plane", "u4"), ("mask", "u1"), ("low", "u1"), ("span", "u1")]
_TEST = np.dtype(_TEST_FIELDS, align=True)
# A move takes the rows that its test sends right from leaf `source` to leaf `target`. With
# `is_whole_level`, it changes the same bit of every leaf index.
_MOVE = np.dtype(
    [*_TEST_FIELDS, ("signed_low", "u1"), ("signed_span", "i1"), ("is_whole_level", "?"),
     ("source", "u2"), ("target", "u2")],
    align=True,
)  # fmt: skip
_ALL_BITS = 0xFF
_SIGN_BIT = 0x80
_THRESHOLDS_PER_BYTE = 254  # Ranks are 1 to 255; 0 encodes a missing value.
_SETS_PER_BYTE = 8
_TILE_ROWS = 2048
_MIN_QUANTIZED_ROWS = 64
_MAX_QUANTIZED_SPLITS = 1200
_N_CURSORS = 16  # Rows traversed together, so that their cache misses overlap.


class TreePredictor:
    """Computes the leaf indices of a `Forest`."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        sizes = np.diff(forest.tree_start)
        is_leaf = forest.feature == LEAF
        root = np.repeat(forest.tree_start[:-1], sizes)
        nodes = np.zeros(len(is_leaf), _NODE)
        # A leaf is a split that sends every row left, to itself, so traversal needs no leaf test.
        nodes["threshold"] = np.where(is_leaf, np.inf, forest.threshold)
        nodes["feature"] = np.searchsorted(forest.used_features, forest.feature)
        nodes["left"] = np.where(is_leaf, np.arange(len(nodes)), root + forest.left)
        nodes["leaf"] = compute_offsets(is_leaf)[:-1] - np.repeat(forest.leaf_start[:-1], sizes)
        nodes["set"] = np.where(is_leaf, NUMERIC, forest.category_set)
        nodes["missing_right"] = ~is_leaf & ~forest.missing_left
        self.nodes = nodes
        self.leaf_dtype = np.min_scalar_type(int(sizes.max()) // 2)
        self.is_small = self.leaf_dtype.itemsize <= 2 and sizes.mean() < 2 * _MAX_QUANTIZED_SPLITS

    def find_leaves(self, values: Floats) -> Ints:
        """Return leaf indices (n_trees, n_rows) for `values`: (n_used_features, n_rows)."""
        leaves = allocate_aligned((self.forest.n_trees, values.shape[1]), self.leaf_dtype)
        self._fill_leaves(values, leaves, 0)
        return leaves

    def find_matrix_leaves(
        self, matrix: Matrix, rows: RowIndex, buffer_pool: BufferPool | None = None
    ) -> Ints:
        """Return the leaf indices of `rows` of `matrix`, which is read one block at a time."""
        shape = self.forest.n_trees, count_rows(rows)
        leaves = (buffer_pool or BufferPool()).acquire(shape, self.leaf_dtype)
        block_size = choose_block_rows(max(len(matrix.features), 1))
        for index, block in enumerate(split_rows(rows, block_size)):
            self._fill_leaves(matrix.read_block(block), leaves, index * block_size)
        return leaves

    def _fill_leaves(self, values: Floats, leaves: Ints, first: int) -> None:
        """Write leaf indices to `leaves`, by quantized tests or by row-wise traversal."""
        forest = self.forest
        n_rows = values.shape[1]
        if not len(values):
            leaves.fill(0)
        elif self.is_small and n_rows >= _MIN_QUANTIZED_ROWS:
            quantized = self.quantized
            planes = quantized.quantize_rows(values)
            _apply_splits(planes, quantized.moves, quantized.move_start, leaves, first, n_rows)
        else:
            cursors = np.empty(_N_CURSORS, np.uint32)
            sets = forest.set_start, forest.set_members
            rows = np.ascontiguousarray(values.T)
            _traverse_trees(rows, self.nodes, forest.tree_start, *sets, cursors, leaves, first)

    @cached_property
    def quantized(self) -> QuantizedForest:
        return QuantizedForest(self.forest, self.nodes)


class QuantizedForest:
    """A forest's splits as tests on byte planes: `uint8` arrays with one entry per input row.

    A numeric plane holds a value's rank among up to 254 thresholds of one feature. A categorical
    plane holds one bit for each of up to 8 splits on one feature.
    """

    def __init__(self, forest: Forest, nodes: Array) -> None:
        split_nodes = np.flatnonzero(forest.feature != LEAF)
        splits = nodes[split_nodes]
        self.tests = np.zeros(len(splits), _TEST)
        is_numeric = splits["set"] == NUMERIC
        self._build_rank_tests(splits, np.flatnonzero(is_numeric))
        self._build_set_tests(forest, splits, np.flatnonzero(~is_numeric))
        self.moves, self.move_start = _list_moves(forest, nodes, self.tests, split_nodes)

    def quantize_rows(self, values: Floats) -> Array:
        """Return the planes, (n_planes, padded n_rows), of `values`: (n_used_features, n_rows)."""
        n_ranks = len(self.rank_features)
        width = (values.shape[1] + 63) // 128 * 128 + 64  # This stride avoids cache set conflicts.
        planes = allocate_aligned((n_ranks + len(self.table_features), width), np.uint8)
        rank_columns(values, self.rank_features, self.cuts, self.cut_start, planes[:n_ranks])
        if len(self.table_features):
            codes = np.empty(values.shape[1], np.uint32)
            sets = self.members, self.member_start, self.tables, self.table_start
            _encode_categories(values, self.table_features, *sets, codes, planes[n_ranks:])
        return planes

    def _build_rank_tests(self, splits: Array, selected: Ints) -> None:
        """Encode the `selected` numeric splits as range tests on one-byte threshold ranks."""
        feature = splits["feature"][selected]
        threshold = splits["threshold"][selected]
        order = np.lexsort((threshold, feature))
        selected = selected[order]
        feature = feature[order]
        threshold = threshold[order]
        is_new = np.ones(len(selected), bool)
        is_new[1:] = (feature[1:] != feature[:-1]) | (threshold[1:] != threshold[:-1])
        slot, self.cut_start = _group_items(feature[is_new], _THRESHOLDS_PER_BYTE)
        self.cuts = threshold[is_new]
        self.rank_features = feature[is_new][self.cut_start[:-1]].astype(np.int64)
        cut = np.cumsum(is_new) - 1
        low = slot[cut] + 2  # The minimum rank that goes right; the range wraps to include 0.
        self.tests["plane"][selected] = (np.cumsum(slot == 0) - 1)[cut]
        self.tests["mask"][selected] = _ALL_BITS
        self.tests["low"][selected] = low
        self.tests["span"][selected] = 255 - low + splits["missing_right"][selected]

    def _build_set_tests(self, forest: Forest, splits: Array, selected: Ints) -> None:
        """Build each plane's lookup table: entries for missing, any other code, then set codes."""
        selected = selected[np.argsort(splits["feature"][selected], kind="stable")]
        feature = splits["feature"][selected].astype(np.int64)
        sets = splits["set"][selected]
        slot, group_start = _group_items(feature, _SETS_PER_BYTE)
        group = np.cumsum(slot == 0) - 1
        bit = (1 << slot).astype(np.uint8)
        self.table_features = feature[group_start[:-1]]
        set_sizes = np.diff(forest.set_start)[sets]
        split_index = np.repeat(np.arange(len(sets)), set_sizes)
        shifts = forest.set_start[sets] - compute_offsets(set_sizes)[:-1]
        codes = forest.set_members[np.arange(len(split_index)) + shifts[split_index]]
        keys, entry = np.unique(feature[split_index] << 32 | codes, return_inverse=True)
        self.members = keys & 0xFFFFFFFF
        self.member_start = np.searchsorted(keys >> 32, np.arange(len(forest.used_features) + 1))
        self.table_start = compute_offsets(np.diff(self.member_start)[self.table_features] + 2)
        self.tables = np.zeros(self.table_start[-1], np.uint8)
        table_offset = self.table_start[group]
        np.bitwise_or.at(self.tables, table_offset, bit * (splits["missing_right"][selected] == 0))
        entry_index = (table_offset + 2 - self.member_start[feature])[split_index] + entry
        np.bitwise_or.at(self.tables, entry_index, bit[split_index])
        self.tests["plane"][selected] = len(self.rank_features) + group
        self.tests["mask"][selected] = bit  # With low and span 0, a clear bit goes right.


def _list_moves(forest: Forest, nodes: Array, tests: Array, splits: Ints) -> tuple[Array, Ints]:
    """Return the moves that `_apply_splits` makes for the `splits`, and each tree's first move.

    A row starts in its tree's leftmost leaf, and moves only when a split sends it right.
    """
    leftmost = nodes["left"]
    while (leftmost != (descendant := leftmost[leftmost])).any():
        leftmost = descendant
    moves = np.zeros(len(splits), _MOVE)
    for field in _TEST.names or ():
        moves[field] = tests[field]
    moves["signed_low"] = tests["low"] ^ _SIGN_BIT
    moves["signed_span"] = (tests["span"] ^ _SIGN_BIT).view(np.int8)
    moves["source"] = nodes["leaf"][leftmost[splits]]
    moves["target"] = nodes["leaf"][leftmost[nodes["left"][splits] + 1]]
    move_start = np.searchsorted(splits, forest.tree_start)
    is_symmetric, is_first_of_level = _find_symmetric_trees(forest, moves, splits, move_start)
    moves["is_whole_level"] = is_symmetric
    is_kept = is_first_of_level | ~is_symmetric
    return moves[is_kept], compute_offsets(is_kept)[move_start]


def _find_symmetric_trees(
    forest: Forest, moves: Array, splits: Ints, move_start: Ints
) -> tuple[Bools, Bools]:
    """Flag the splits of trees that repeat one test at each depth, and each depth's first split.

    Such a tree, as CatBoost grows, is complete and numbered breadth first.
    """
    n_splits = np.diff(move_start)
    tree = np.repeat(np.arange(len(n_splits)), n_splits)
    position = np.arange(len(splits)) - move_start[tree]
    is_first_of_level = position & (position + 1) == 0
    conditions = encode_conditions(moves)
    is_regular = (splits - forest.tree_start[tree] == position) & (
        forest.left[splits] == 2 * position + 1
    )
    is_regular &= is_first_of_level | (conditions == np.roll(conditions, 1))
    is_complete = n_splits & (n_splits + 1) == 0
    is_symmetric = is_complete & (np.bincount(tree, ~is_regular, len(n_splits)) == 0)
    return is_symmetric[tree], is_first_of_level


def encode_conditions(tests: Array) -> Ints:
    """Return an integer for each of `tests`, which is equal if their conditions are."""
    keys = tests["plane"].astype(np.int64)
    for field in ("mask", "low", "span"):
        keys = keys << 8 | tests[field]
    return np.asarray(keys)


def _group_items(keys: Ints, size: int) -> tuple[Ints, Ints]:
    """Group equal sorted `keys`, up to `size` each. Return in-group indices and group offsets."""
    slot = (np.arange(len(keys)) - np.searchsorted(keys, keys)) % size
    return slot, np.append(np.flatnonzero(slot == 0), len(keys))


@subroutine(inline=True)
def _find_member(members: Ints, value: float) -> int:
    """Return the index of `int(value)` in the sorted category codes `members`, or -1."""
    if not (len(members) and 0 <= value < members[-1] + 1):
        return -1
    code = int(value)
    if code < len(members) and members[code] == code:
        return code
    low = 0
    size = len(members)
    while size > 1:
        half = size >> 1
        low += select_or_zero(members[low + half] <= code, half)
        size -= half
    return low if members[low] == code else -1


@kernel
def _encode_categories(
    values: Floats,
    features: Ints,
    members: Ints,
    member_start: Ints,
    tables: Array,
    table_start: Ints,
    codes: Ints,
    planes: Array,
) -> None:
    """Fill each of the categorical `planes` from its lookup table. `codes` is a scratch buffer."""
    for index in range(len(features)):
        feature = features[index]
        if index == 0 or feature != features[index - 1]:
            categories = members[member_start[feature] : member_start[feature + 1]]
            for row in range(len(codes)):
                value = values[feature, row]
                codes[row] = 0 if np.isnan(value) else _find_member(categories, value) + 2
        table = tables[table_start[index] :]
        plane = planes[index]
        for row in range(len(codes)):
            plane[row] = table[codes[row]]


@subroutine(inline=True)
def is_right_branch(byte: int, mask: int, low: int, span: int) -> bool:
    """Evaluate a test of a `QuantizedForest` on one row's byte."""
    return bool(np.uint8((byte & mask) - low) <= span)


@subroutine
def _apply_move(move: Record, plane: Array, leaves: Ints, is_root: bool) -> None:
    """Move the rows that branch right from the move's `source` leaf to its `target` leaf."""
    mask = move["mask"]
    low = move["low"]
    span = move["span"]
    source = leaves.dtype.type(move["source"])
    target = leaves.dtype.type(move["target"])
    xor_mask = leaves.dtype.type(source ^ target)
    zero = leaves.dtype.type(0)
    if is_root:
        for row in range(len(leaves)):
            leaves[row] = target if is_right_branch(plane[row], mask, low, span) else source
    elif move["is_whole_level"]:
        for row in range(len(leaves)):
            leaves[row] ^= xor_mask if is_right_branch(plane[row], mask, low, span) else zero
    elif mask == _ALL_BITS:  # The usual case. AVX2 has only signed comparisons of bytes.
        signed_low = move["signed_low"]
        signed_span = move["signed_span"]
        for row in range(len(leaves)):
            is_moved = (np.int8(plane[row] - signed_low) <= signed_span) & (leaves[row] == source)
            leaves[row] ^= xor_mask if is_moved else zero
    else:
        for row in range(len(leaves)):
            is_moved = is_right_branch(plane[row], mask, low, span) & (leaves[row] == source)
            leaves[row] ^= xor_mask if is_moved else zero


@kernel
def _apply_splits(
    planes: Array, moves: Array, move_start: Ints, leaves: Ints, first: int, n_rows: int
) -> None:
    """Fill `leaves[:, first : first + n_rows]` by applying every split to every row."""
    for start in range(0, n_rows, _TILE_ROWS):
        for tree in range(len(leaves)):
            tile = leaves[tree][first + start : first + min(start + _TILE_ROWS, n_rows)]
            for row in range(len(tile) if move_start[tree] == move_start[tree + 1] else 0):
                tile[row] = 0
            for index in range(move_start[tree], move_start[tree + 1]):
                move = moves[index]
                plane = planes[move["plane"]][start : start + _TILE_ROWS]
                _apply_move(move, plane, tile, index == move_start[tree])


@subroutine(inline=True)
def is_right_child(node: Record, value: float, set_start: Ints, set_members: Ints) -> int:
    """Return 1 if `node`, an entry of `TreePredictor.nodes`, sends `value` right, else 0."""
    is_missing = np.isnan(value)
    if node["set"] != NUMERIC and not is_missing:
        members = set_members[set_start[node["set"]] : set_start[node["set"] + 1]]
        return to_signed(_find_member(members, value) < 0)
    return to_signed((value > node["threshold"]) + (is_missing & node["missing_right"]))


@kernel
def _traverse_trees(
    values: Floats,
    nodes: Array,
    tree_start: Ints,
    set_start: Ints,
    set_members: Ints,
    cursors: Ints,
    leaves: Ints,
    first: int,
) -> None:
    """Fill `leaves[:, first:]` for `values`, of shape (n_rows, n_used_features)."""
    n_rows = len(values)
    for tree in range(len(leaves)):
        for start in range(0, n_rows, _N_CURSORS):
            n_lanes = min(_N_CURSORS, n_rows - start)
            for lane in range(n_lanes):
                cursors[lane] = tree_start[tree]
            has_advanced = True
            while has_advanced:
                has_advanced = False
                for lane in range(n_lanes):
                    node = nodes[cursors[lane]]
                    value = values[start + lane, node["feature"]]
                    is_right = is_right_child(node, value, set_start, set_members)
                    has_advanced |= node["left"] != cursors[lane]
                    cursors[lane] = node["left"] + is_right
            for lane in range(n_lanes):
                leaves[tree, first + start + lane] = nodes[cursors[lane]]["leaf"]
