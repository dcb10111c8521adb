"""Accumulation of leaf values into scores, and link functions from scores to probabilities."""

import math
from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.info import ModelInfo
from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.intrinsics import as_flat
from marginboost.jit.simd import (
    HAS_AVX512,
    LANE_COUNT,
    broadcast_scalar,
    join_halves,
    load_halves,
    load_table,
    load_vector,
    lookup_table_entries,
    permute_lanes,
    store_vector,
    with_lane,
)
from marginboost.utils.arrays import Floats, Ints

MIN_PROBABILITY = float(np.finfo(np.float64).eps)  # scikit-learn's log loss clips here too.
MAX_LOG_LOSS = -math.log(MIN_PROBABILITY)

_MIN_VOTE_FRACTION = 0.005  # Clips a unanimous vote, whose log-odds would be infinite.
# Breaks ties at a threshold. It exceeds the rounding error of a sum of scores, and is far
# below the printed precision.
TIE_OFFSET = 1e-10
_TILE_ROWS = 2048  # Rows whose scores stay in the L1 cache from tree to tree.
_SMALL_TABLE_SIZE, _LARGE_TABLE_SIZE = 16, 64  # Leaf values in two registers, and in eight.


@subroutine
def _add_leaf_values(leaves: Ints, values: Floats, scores: Floats) -> None:
    """Compute `scores += values[leaves]`."""
    if len(values) == 2:  # A select vectorizes; a table lookup does not.
        left_value, right_value = values[0], values[1]
        for row in range(len(scores)):
            scores[row] += right_value if leaves[row] else left_value
        return
    n_vectorized = len(scores) // LANE_COUNT * LANE_COUNT
    if HAS_AVX512 and len(values) <= _SMALL_TABLE_SIZE:
        _add_from_registers(leaves, load_table(values, _SMALL_TABLE_SIZE), scores, n_vectorized)
    elif HAS_AVX512 and len(values) <= _LARGE_TABLE_SIZE:
        _add_from_registers(leaves, load_table(values, _LARGE_TABLE_SIZE), scores, n_vectorized)
    elif len(values) == LANE_COUNT:  # A tree of depth 3. AVX2 can permute eight 32-bit lanes.
        low, high = load_halves(values, 0)
        for start in range(0, n_vectorized, LANE_COUNT):
            halves = permute_lanes(low, leaves, start), permute_lanes(high, leaves, start)
            store_vector(scores, start, load_vector(scores, start) + join_halves(*halves))
    else:
        for start in range(0, n_vectorized, LANE_COUNT):
            increment = broadcast_scalar(0.0)
            for lane in range(LANE_COUNT):
                increment = with_lane(increment, lane, values[leaves[start + lane]])
            store_vector(scores, start, load_vector(scores, start) + increment)
    for row in range(n_vectorized, len(scores)):
        scores[row] += values[leaves[row]]


@subroutine(inline=True)
def _add_from_registers(leaves: Ints, table: Any, scores: Floats, stop: int) -> None:
    for start in range(0, stop, LANE_COUNT):
        score_vector = load_vector(scores, start)
        store_vector(scores, start, score_vector + lookup_table_entries(table, leaves, start))


@subroutine(inline=True)
def add_tree(leaves: Ints, value: Floats, output: Ints, scores: Floats, start: int) -> None:
    """Add one tree's leaf values to `scores[:, start:]`, of shape (n_outputs, n_rows)."""
    stop = start + len(leaves)
    width = value.shape[1]
    if len(scores) == 1:
        _add_leaf_values(leaves, as_flat(value), scores[0][start:stop])
    elif width == 1:
        for row in range(len(leaves)):
            leaf = leaves[row]
            scores[output[leaf], start + row] += value[leaf, 0]
    else:
        for column in range(width):
            class_scores = scores[column][start:stop]
            for row in range(len(class_scores)):
                class_scores[row] += value[leaves[row], column]


@kernel
def add_trees(
    leaves: Ints,
    first: int,
    stop: int,
    leaf_start: Ints,
    value: Floats,
    output: Ints,
    scores: Floats,
) -> None:
    """Add the trees in `range(first, stop)`, in order, to `scores`: (n_outputs, n_rows)."""
    for start in range(0, leaves.shape[1], _TILE_ROWS):
        for tree in range(first, stop):
            begin, end = leaf_start[tree], leaf_start[tree + 1]
            tile = leaves[tree][start : start + _TILE_ROWS]
            add_tree(tile, value[begin:end], output[begin:end], scores, start)


def predict_classes(scores: Floats) -> Ints:
    """Return each row's predicted class index. A tie goes to the lower index."""
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)


def compute_log_softmax(scores: Floats) -> Floats:
    """Return the log-softmax of `2 * scores`, of shape (n_rows, n_classes)."""
    logits = np.hstack([-scores, scores]) if scores.shape[1] == 1 else 2 * scores
    log_ratios = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(log_ratios - np.log(np.exp(log_ratios).sum(axis=1, keepdims=True)))


def compute_softmax(scores: Floats) -> Floats:
    """Return the softmax of `2 * scores`, of shape (n_rows, n_classes)."""
    if scores.shape[1] > 1:
        odds = np.exp(2 * (scores - scores.max(axis=1, keepdims=True)))
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(scores * [2.0, -2.0])))


def compute_tempered_softmax(scores: Floats, temperature: float) -> Floats:
    """Return the probabilities of `scores` under the softmax link with `temperature`."""
    return compute_softmax(scores / temperature)


def compute_raw_margins(scores: Floats, labels: Ints) -> Floats:
    """Return each row's score for the class in `labels`, minus its maximum other score."""
    if scores.shape[1] == 1:
        return np.where(labels == 1, scores[:, 0], -scores[:, 0])
    is_label = labels[:, None] == np.arange(scores.shape[1])
    return np.asarray(scores[is_label] - np.where(is_label, -np.inf, scores).max(axis=1))


class Link(NamedTuple):
    """The link function from scores to a model's own probabilities.

    Scores times `factor` are logits or, if `is_vote_fraction`, the probabilities themselves; for
    two classes, the second's probability minus the first's.
    """

    factor: Any
    is_vote_fraction: bool

    @classmethod
    def from_info(
        cls, info: ModelInfo, round_number: Any, total_weight: Any, n_classes: int
    ) -> Link:
        """Return the link after `round_number`, a scalar or an array, as `total_weight` is."""
        if info.link == "softmax":
            return cls(2 / info.temperature * np.ones_like(round_number), is_vote_fraction=False)
        if info.link == "averaged softmax":
            return cls(2 * info.n_averaged_rounds / round_number, is_vote_fraction=False)
        inverse_weight = 1 / (total_weight + (total_weight == 0))
        if info.link == "shares":
            return cls(inverse_weight, is_vote_fraction=True)
        return cls(inverse_weight * n_classes / max(n_classes - 1, 1) ** 2, is_vote_fraction=False)

    def compute_shift(self, info: ModelInfo, cutoff: float | None, n_classes: int) -> Any:
        """Return what to add to a score so that the decision changes at 0, shaped like `factor`.

        `cutoff` is a probability under this link. None means the model's own threshold.
        """
        cutoff = info.cutoff if cutoff is None else cutoff
        if cutoff is None:
            shift = np.full_like(self.factor, 0.0 - info.score_threshold)
        else:
            info.check_cutoff_applies(n_classes)
            distance = 1 - 2 * cutoff if self.is_vote_fraction else np.log((1 - cutoff) / cutoff)
            shift = distance / self.factor
        if info.tie_class is not None and cutoff == info.cutoff:
            shift = shift + (TIE_OFFSET if info.tie_class else -TIE_OFFSET) / self.factor
        return shift

    def compute_probabilities(self, scores: Floats) -> Floats:
        """Return the probabilities, of shape (n_rows, n_classes)."""
        if not self.is_vote_fraction:
            return compute_softmax(scores * (self.factor / 2))
        fractions = scores * self.factor
        if scores.shape[1] == 1:
            fractions = (1 + np.hstack([-fractions, fractions])) / 2
        return np.asarray(fractions.clip(0, 1))

    def predict_proba(self, info: ModelInfo, scores: Floats) -> Floats:
        """Return the probabilities, rounded exactly as the estimator's `predict_proba` does."""
        if info.link == "softmax":  # Division can differ from multiplication in the last bit.
            return compute_tempered_softmax(scores, info.temperature)
        return self.compute_probabilities(scores)

    def compute_log_odds(self, scores: Floats) -> Floats:
        """Return the log-odds of the second of two classes, or else of the most probable one."""
        if scores.shape[1] == 1 and not self.is_vote_fraction:
            return np.asarray(scores[:, 0] * self.factor)
        proba = self.compute_probabilities(scores)
        epsilon = _MIN_VOTE_FRACTION if self.is_vote_fraction else MIN_PROBABILITY
        proba = proba[:, 1] if scores.shape[1] == 1 else proba.max(axis=1)
        proba = proba.clip(epsilon, 1 - epsilon)
        return np.asarray(np.log(proba / (1 - proba)))


def compute_constant_shift(info: ModelInfo) -> float:
    """Return the shift of a model's own cutoff, for a link that is the same in every round."""
    assert info.link == "softmax"
    return float(Link.from_info(info, 1, None, 2).compute_shift(info, None, 2))
