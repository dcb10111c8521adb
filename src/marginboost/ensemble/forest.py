"""Decision trees as flat arrays, validated so that no kernel can index out of bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from marginboost.utils.arrays import Array, Bools, Floats, Ints, as_readonly, compute_offsets
from marginboost.utils.errors import InputError

LEAF = -1
NUMERIC = -1

_DTYPES = {
    "tree_start": np.int64,
    "feature": np.int32,
    "threshold": np.float64,
    "left": np.int32,
    "missing_left": np.bool_,
    "category_set": np.int32,
    "set_start": np.int64,
    "set_members": np.int32,
}
STATISTICS = ("cover", "gain")  # The optional arrays of a forest.
_NODE_ARRAYS = ("feature", "threshold", "left", "missing_left", "category_set")
_MAX_CATEGORY = 2**24  # Codes pass through float32, which is exact for integers up to this.
_MAX_COVER = 1e290  # Keeps the sum over a tree finite.


class MalformedModelError(InputError):
    """A model's stored parts are absent, inconsistent or out of range."""


def make_model_error(reason: str) -> MalformedModelError:
    return MalformedModelError(f"The model is malformed: {reason}.")


def check_offsets(offsets: Array, total: int, name: str, min_size: int = 0) -> None:
    """Raise unless `offsets` partitions `total` items into slices of at least `min_size`."""
    if offsets.ndim != 1 or not len(offsets) or offsets[0] != 0 or offsets[-1] != total:
        raise make_model_error(f"the offsets of its {name} do not run from 0 to {total}")
    if offsets.min() < 0 or (np.diff(offsets) < min_size).any():
        raise make_model_error(f"its {name} overlap or are empty")


@dataclass(frozen=True, eq=False)
class Forest:
    """Concatenated trees, each with its nodes in breadth-first order, so siblings are adjacent.

    A numeric split sends `x <= threshold` left. A categorical split sends a row left if `x` is
    non-negative and its integer part is in the split's set. NaN goes left if `missing_left`.
    Leaves are numbered from 0 within each tree, in node order.

    Attributes
    ----------
    tree_start : ndarray of int
        The index of each tree's root, followed by the number of nodes.
    feature : ndarray of int
        The feature that a node tests, or `LEAF`.
    left : ndarray of int
        A split's left child, relative to its tree's root; the right child is the next node.
    category_set : ndarray of int
        The index of the split's category set, or `NUMERIC`.
    set_start : ndarray of int
        The offset of each set in `set_members`, followed by the length of `set_members`.
    set_members : ndarray of int
        The category codes of each set, ascending.
    cover : ndarray of float, optional
        The training weight that reached each node, as the model's library defines it.
    gain : ndarray of float, optional
        Each split's reduction of the training loss, in the library's units; 0 for a leaf.
    """

    tree_start: Ints
    feature: Ints
    threshold: Floats
    left: Ints
    missing_left: Bools
    category_set: Ints
    set_start: Ints
    set_members: Ints
    cover: Floats | None = None
    gain: Floats | None = None

    def __post_init__(self) -> None:
        for name, dtype in _DTYPES.items():
            object.__setattr__(self, name, as_readonly(getattr(self, name), dtype))
        for name, values in self._get_statistics().items():
            object.__setattr__(self, name, as_readonly(values, np.float64))
        self._check_shapes()
        self._check_splits()
        self._check_statistics()

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest, tuple(getattr(self, item.name) for item in fields(self))

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays by field name, omitting statistics that are None."""
        return {name: getattr(self, name) for name in _DTYPES} | self._get_statistics()

    @property
    def n_trees(self) -> int:
        return len(self.tree_start) - 1

    @cached_property
    def leaf_start(self) -> Ints:
        """The offset of each tree's first leaf, followed by the number of leaves."""
        return as_readonly(compute_offsets((np.diff(self.tree_start) + 1) // 2))

    @cached_property
    def used_features(self) -> Ints:
        return as_readonly(np.unique(self.feature[self.feature != LEAF]))

    def list_split_categories(self) -> dict[int, set[int]]:
        """Return, for each feature that has categorical splits, the codes in their sets."""
        codes: dict[int, set[int]] = {}
        for node in np.flatnonzero((self.category_set != NUMERIC) & (self.feature != LEAF)):
            start, stop = self.set_start[self.category_set[node] :][:2]
            set_codes = self.set_members[start:stop].tolist()
            codes.setdefault(int(self.feature[node]), set()).update(set_codes)
        return codes

    def with_leaf_covers(self, covers: Floats) -> Forest:
        """Return a copy with the leaves' `covers` summed up each tree; if invalid, with none."""
        if len(covers) != self.leaf_start[-1] or not _are_valid_covers(covers):
            return replace(self, cover=None)
        return replace(self, cover=self.sum_leaf_values(covers))

    def compute_left_children(self) -> Ints:
        """Return each split's left child as an index among all nodes of the forest."""
        return np.asarray(np.repeat(self.tree_start[:-1], np.diff(self.tree_start)) + self.left)

    def sum_leaf_values(self, leaf_values: Array) -> Floats:
        """Return, for each node, the sum of `leaf_values` over the leaves below it."""
        is_split = self.feature != LEAF
        left = self.compute_left_children()
        splits_by_depth = []
        nodes = self.tree_start[:-1]
        while len(splits := nodes[is_split[nodes]]):
            splits_by_depth.append(splits)
            nodes = np.append(left[splits], left[splits] + 1)
        sums = np.zeros(len(is_split))
        sums[~is_split] = leaf_values
        for splits in reversed(splits_by_depth):
            sums[splits] = sums[left[splits]] + sums[left[splits] + 1]
        return sums

    def slice_trees(self, first: int, stop: int) -> Forest:
        """Return the forest of the trees in `range(first, stop)`."""
        nodes = slice(self.tree_start[first], self.tree_start[stop])
        arrays = {name: getattr(self, name) for name in _NODE_ARRAYS} | self._get_statistics()
        node_arrays: dict[str, Any] = {name: values[nodes] for name, values in arrays.items()}
        tree_start = self.tree_start[first : stop + 1] - self.tree_start[first]
        return replace(self, tree_start=tree_start, **node_arrays)

    def append_trees(self, other: Forest) -> Forest:
        """Return the trees of both forests. A statistic is kept only if both have it."""
        head, tail = self.to_arrays(), other.to_arrays()
        n_sets = len(self.set_start) - 1
        tail["category_set"] = other.category_set + (other.category_set != NUMERIC) * n_sets
        tail["tree_start"] = other.tree_start[1:] + self.tree_start[-1]
        tail["set_start"] = other.set_start[1:] + self.set_start[-1]
        return Forest(**{name: np.append(head[name], tail[name]) for name in head if name in tail})

    def _get_statistics(self) -> dict[str, Floats]:
        arrays = {name: getattr(self, name) for name in STATISTICS}
        return {name: values for name, values in arrays.items() if values is not None}

    def _check_statistics(self) -> None:
        """Require one finite value per node in each statistic, and nonnegative covers."""
        for name, values in self._get_statistics().items():
            if values.shape != self.feature.shape:
                raise make_model_error("its node arrays differ in length")
            if not np.isfinite(values).all():
                raise make_model_error(f"a node's {name} is not finite")
        if self.cover is not None and (self.cover < 0).any():
            raise make_model_error("a node's cover is negative")

    def _check_shapes(self) -> None:
        """Validate the array lengths, the offsets, and the range and order of category codes."""
        if {getattr(self, name).shape for name in _NODE_ARRAYS} != {(len(self.feature),)}:
            raise make_model_error("its node arrays differ in length")
        check_offsets(self.tree_start, len(self.feature), "trees", min_size=1)
        check_offsets(self.set_start, self.set_members.size, "category sets")
        codes = self.set_members
        if codes.ndim != 1 or ((codes < 0) | (codes >= _MAX_CATEGORY)).any():
            raise make_model_error("a category code is out of range")
        if not np.isin(np.flatnonzero(np.diff(codes) <= 0) + 1, self.set_start).all():
            raise make_model_error("a category set is not in ascending order")

    def _check_splits(self) -> None:
        """Validate the breadth-first child indices, and each split's feature and condition."""
        splits = np.flatnonzero(self.feature != LEAF)
        first_split = np.searchsorted(splits, self.tree_start)
        n_splits = np.diff(first_split)
        # In breadth-first order a tree's k-th split has children 2k + 1 and 2k + 2.
        rank = np.arange(len(splits)) - np.repeat(first_split[:-1], n_splits)
        local_index = splits - np.repeat(self.tree_start[:-1], n_splits)
        left = self.left[splits]
        sets = self.category_set[splits]
        if (np.diff(self.tree_start) != 2 * n_splits + 1).any() or (left != 2 * rank + 1).any():
            raise make_model_error("a child index is out of range or out of order")
        if (left <= local_index).any():
            raise make_model_error("a tree has a cycle")
        if (self.feature < LEAF).any():
            raise make_model_error("a feature index is out of range")
        if ((sets < NUMERIC) | (sets >= len(self.set_start) - 1)).any():
            raise make_model_error("a category set index is out of range")
        if np.isnan(self.threshold[splits[sets == NUMERIC]]).any():
            raise make_model_error("a threshold is NaN")


def build_forest(
    tree_sizes: Any,
    *,
    is_leaf: Any,
    left: Any,
    right: Any,
    feature: Any,
    threshold: Any,
    missing_left: Any,
    category_set: Any = None,
    sets: Sequence[Any] = (),
    cover: Any = None,
    gain: Any = None,
) -> tuple[Forest, Ints]:
    """Build a validated `Forest` from trees whose nodes are numbered in any order.

    The arrays hold the concatenated nodes of all trees. Each tree's root comes first, and child
    indices are relative to it. Unreachable nodes are dropped. `category_set` is `NUMERIC` or an
    index into `sets`, which lists the category codes that go left. Scoring needs neither `cover`
    nor `gain`, so an invalid one is omitted.

    Returns
    -------
    tuple
        The forest, and for each of its leaves the index of that node in the input arrays.
    """
    sizes = np.asarray(tree_sizes, np.int64)
    is_leaf = np.asarray(is_leaf, bool)
    category_set = np.full(len(is_leaf), NUMERIC) if category_set is None else category_set
    arrays = [np.asarray(a) for a in (left, right, feature, threshold, missing_left, category_set)]
    if {array.shape for array in arrays} != {is_leaf.shape}:
        raise make_model_error("its node arrays differ in length")
    check_offsets(compute_offsets(sizes), len(is_leaf), "trees", min_size=1)
    nodes, tree = _sort_breadth_first(sizes, is_leaf, np.stack(arrays[:2], axis=1).astype(np.int64))
    is_split = ~is_leaf[nodes]
    feature, threshold, missing_left, category_set = (array[nodes] for array in arrays[2:])
    if ((feature < 0) | (feature >= 2**31))[is_split].any():
        raise make_model_error("a feature index is out of range")
    tree_start = compute_offsets(np.bincount(tree, minlength=len(sizes)))
    split_offsets = compute_offsets(is_split)
    rank = split_offsets[:-1] - split_offsets[tree_start[tree]]
    code_sets = [np.unique(np.asarray(codes, np.int64)) for codes in sets]
    cover = _gather_statistic(cover, len(is_leaf), nodes)
    gain = _gather_statistic(gain, len(is_leaf), nodes)
    forest = Forest(
        tree_start,
        np.where(is_split, feature.astype(np.int64), LEAF),
        np.where(is_split & (category_set == NUMERIC), threshold, 0.0),
        np.where(is_split, 2 * rank + 1, 0),
        is_split & missing_left.astype(bool),
        np.where(is_split, category_set, NUMERIC),
        compute_offsets([len(codes) for codes in code_sets]),
        np.concatenate([np.zeros(0, np.int64), *code_sets]).clip(-1, _MAX_CATEGORY),
        cover=cover if cover is not None and _are_valid_covers(cover) else None,
        gain=gain if gain is None else np.where(is_split, gain, 0.0),
    )
    return forest, nodes[~is_split]


def _are_valid_covers(values: Floats) -> bool:
    return bool(((values >= 0) & (values < _MAX_COVER)).all() and values.any())


def _gather_statistic(statistic: Any, n_nodes: int, nodes: Ints) -> Floats | None:
    """Return `statistic[nodes]`, or None if it has the wrong shape or non-finite values."""
    if np.shape(statistic) != (n_nodes,):
        return None
    values = np.asarray(statistic, np.float64)[nodes]
    return values if np.isfinite(values).all() else None


def _sort_breadth_first(sizes: Ints, is_leaf: Bools, children: Ints) -> tuple[Ints, Ints]:
    """Return the reachable nodes in breadth-first order, and the tree index of each."""
    # All trees are traversed together, one depth at a time.
    roots = compute_offsets(sizes)[:-1]
    frontiers = [(roots, np.arange(len(sizes)))]
    n_visited = len(roots)
    while len(frontiers[-1][0]) and n_visited <= len(is_leaf):
        nodes, tree = frontiers[-1]
        is_split = ~is_leaf[nodes]
        child_nodes = children[nodes[is_split]].ravel()
        tree = np.repeat(tree[is_split], 2)
        if ((child_nodes < 0) | (child_nodes >= sizes[tree])).any():
            raise make_model_error("a child index is out of range")
        frontiers.append((child_nodes + roots[tree], tree))
        n_visited += len(child_nodes)
    nodes, tree = (np.concatenate(part) for part in zip(*frontiers, strict=True))
    if np.bincount(nodes, minlength=1).max() > 1:
        raise make_model_error("a tree has a cycle, or a node with two parents")
    order = np.argsort(tree, kind="stable")
    return nodes[order], tree[order]
