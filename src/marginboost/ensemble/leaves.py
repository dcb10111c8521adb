"""Leaf values grouped into trees and rounds, and the round weights derived from them."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from marginboost.ensemble.forest import check_offsets, make_model_error
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly, compute_offsets

_DTYPES = {
    "round_start": np.int64,
    "leaf_start": np.int64,
    "value": np.float64,
    "output": np.int32,
    "intercept": np.float64,
}


@dataclass(frozen=True, eq=False)
class Leaves:
    """The leaf values of a model, on the textbook scale, where a log-odds is twice the score.

    Two classes share one output, F, which is positive for the second class. More classes have one
    output each. A leaf adds `value[leaf, j]` to output `output[leaf] + j`. So a width of one holds
    a vote for a class or a tree of one class, and a full width holds a vector leaf.

    Attributes
    ----------
    round_start : ndarray of int
        The index of each round's first tree, followed by the number of trees.
    leaf_start : ndarray of int
        The index of each tree's first leaf, followed by the number of leaves.
    intercept : ndarray
        The score before round 1, one value for each output.
    """

    round_start: Ints
    leaf_start: Ints
    value: Floats
    output: Ints
    intercept: Floats

    def __post_init__(self) -> None:
        for name, dtype in _DTYPES.items():
            object.__setattr__(self, name, as_readonly(getattr(self, name), dtype))
        if self.value.ndim != 2 or self.output.shape != self.value.shape[:1]:
            raise make_model_error("its leaf arrays differ in length")
        check_offsets(self.leaf_start, len(self.value), "trees' leaves", min_size=1)
        check_offsets(self.round_start, self.n_trees, "rounds", min_size=1)
        if self.intercept.ndim != 1 or self.value.shape[1] not in {1, self.n_outputs}:
            raise make_model_error("its leaves and its intercept differ in width")
        if ((self.output < 0) | (self.output > self.n_outputs - self.value.shape[1])).any():
            raise make_model_error("a class index is out of range")
        if not (np.isfinite(self.value).all() and np.isfinite(self.intercept).all()):
            raise make_model_error("a leaf value or the intercept is not finite")

    def __reduce__(self) -> tuple[Any, ...]:
        return Leaves, tuple(self.to_arrays().values())

    @classmethod
    def from_class_scores(
        cls, round_start: Any, leaf_start: Any, value: Any, output: Any, intercept: Any
    ) -> Leaves:
        """Construct `Leaves`, reducing the two outputs of a binary model to their difference."""
        value = np.asarray(value, np.float64)
        output = np.asarray(output)
        if len(intercept) != 2:
            return cls(round_start, leaf_start, value, output, intercept)
        if ((output < 0) | (output > 2 - value.shape[1])).any():
            raise make_model_error("a class index is out of range")
        value = np.diff(value) if value.shape[1] == 2 else np.where(output[:, None], value, -value)
        return cls(round_start, leaf_start, value, np.zeros_like(output), np.diff(intercept))

    def to_arrays(self) -> dict[str, Array]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def n_rounds(self) -> int:
        return len(self.round_start) - 1

    @property
    def n_trees(self) -> int:
        return len(self.leaf_start) - 1

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @cached_property
    def alphas(self) -> Floats:
        """Each round's maximum absolute change to any raw margin."""
        if not self.n_rounds:
            return as_readonly([])
        trees = self.leaf_start[:-1]
        rounds = self.round_start[:-1]
        if self.n_outputs == 1:
            max_sum = np.add.reduceat(np.maximum.reduceat(self.value[:, 0], trees), rounds)
            min_sum = np.add.reduceat(np.minimum.reduceat(self.value[:, 0], trees), rounds)
            return as_readonly(np.maximum(max_sum, -min_sum) + 0.0)
        min_class, max_class = (f.reduceat(self.output, trees) for f in (np.minimum, np.maximum))
        if self.value.shape[1] == 1 and (min_class == max_class).all():
            return as_readonly(self._compute_per_class_alphas(min_class))
        ranges = np.ptp(self.value, axis=1) if self.value.shape[1] > 1 else np.abs(self.value[:, 0])
        return as_readonly(np.add.reduceat(np.maximum.reduceat(ranges, trees), rounds))

    def slice_rounds(self, first: int, stop: int) -> Leaves:
        """Return the 0-based rounds in `range(first, stop)`, with the same intercept."""
        trees = self.round_start[first : stop + 1]
        leaves = self.leaf_start[trees[0] : trees[-1] + 1]
        leaf_slice = slice(leaves[0], leaves[-1])
        value, output = self.value[leaf_slice], self.output[leaf_slice]
        return Leaves(trees - trees[0], leaves - leaves[0], value, output, self.intercept)

    def append_rounds(self, other: Leaves) -> Leaves:
        """Return these rounds followed by those of `other`, ignoring its intercept."""
        return Leaves(
            compute_offsets(np.append(np.diff(self.round_start), np.diff(other.round_start))),
            compute_offsets(np.append(np.diff(self.leaf_start), np.diff(other.leaf_start))),
            np.concatenate([self.value, other.value]),
            np.append(self.output, other.output),
            self.intercept,
        )

    def _compute_per_class_alphas(self, tree_class: Ints) -> Floats:
        """Return each round's largest difference between the leaves of two different classes."""
        indices = (np.repeat(np.arange(self.n_rounds), np.diff(self.round_start)), tree_class)
        maxima, minima = np.zeros((2, self.n_rounds, self.n_outputs))
        np.add.at(maxima, indices, np.maximum.reduceat(self.value[:, 0], self.leaf_start[:-1]))
        np.add.at(minima, indices, np.minimum.reduceat(self.value[:, 0], self.leaf_start[:-1]))
        minimum, next_min = np.partition(minima, 1, axis=1)[:, :2].T[:, :, None]
        return np.asarray((maxima - np.where(minima == minimum, next_min, minimum)).max(axis=1))


def count_outputs(n_classes: int) -> int:
    """Return the number of score columns. Two classes share one."""
    return n_classes if n_classes > 2 else 1


def as_outputs(scores: Floats) -> Floats:
    """Reshape (n_rows,), (n_rows, n_outputs) or (n_rows, n_classes) to (n_rows, n_outputs)."""
    scores = scores[:, None] if scores.ndim == 1 else scores
    return np.diff(scores) if scores.shape[1:] == (2,) else scores


def compute_intercept_weight(intercept: Floats) -> float:
    """Return the weight of `intercept`, which counts as round 0."""
    return float(abs(intercept[0]) if len(intercept) == 1 else np.ptp(intercept))
