"""The binary AUC of every round and segment within `TOLERANCE`, in memory independent of the rows.

The score histograms of the first pass resolve most rounds. They cannot where many rows of both
classes fall in one cell, as in early rounds, since they do not show whether those scores are tied.
Each such round gets a bracket, a closed interval around its scores. A refinement pass, which stops
at the last such round, bins each bracket's rows into cells that record their minimum and maximum
score. A cell whose error bound is still too large becomes a bracket of the next pass.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.intrinsics import prefetch_element, select_or_zero
from marginboost.tracking.engine.inputs import Segment
from marginboost.tracking.engine.tiled_scoring import TILE_ROWS, Chunk, add_round
from marginboost.tracking.statistics import correct_bias
from marginboost.utils.arrays import (
    Array,
    Floats,
    Ints,
    Record,
    as_readonly,
    compute_effective_size,
    compute_offsets,
)

if TYPE_CHECKING:
    from marginboost.tracking.engine.accumulator import MetricAccumulator

TOLERANCE = 0.001
N_CELLS = 1024
N_INTEGRALS = 5  # The rows of an `AucEstimate`.
SCORE_BYTES_PER_ROUND = 2 * 8 * N_CELLS

_RANGE = np.dtype([("low", "f8"), ("high", "f8"), ("width", "f8")])
_MIN_CELL_WIDTH = 2.0**-40
_MAX_CELL_NUMBER = 2.0**30  # It must fit an int32.

# Per-cell errors have independent signs and mostly cancel, so a multiple of their norm bounds them.
_ERROR_NORM_FACTOR = 4
_CELLS_PER_BRACKET = 16, 1024  # Within this range, a bracket gets at most one cell per row,
_CELLS_PER_TOLERANCE = 32  # and at most this many cells per `TOLERANCE` of its error bound.
_MAX_CELLS = 1 << 19  # Per pass and thread.
_CELLS_PER_TARGET = 12  # Raises `_MAX_CELLS` for a large trace; small relative to its result.
_BUDGET_FRACTION = 0.99  # Of `TOLERANCE`. The rest is reserved for rounding error.
_EXTRA_CELLS = 1 << 18  # Divided among a small number of brackets, to avoid a pass.
_DECIMALS = 10  # Further digits depend on the order in which threads add weights.

# A target is one round of one group. Group 0 is the whole sample, and the rest are its segments.
_BRACKET = np.dtype(
    [("target", "i8"), ("low", "f8"), ("high", "f8"), ("error_bound", "f8"), ("rows", "f8")]
)
_NEGATIVE, _POSITIVE, _LOW, _HIGH = range(4)  # The columns of a cell.
_EMPTY_CELL = 0.0, 0.0, np.inf, -np.inf


class AucEstimate(NamedTuple):
    """Each round's AUC as estimated from the score histograms.

    Attributes
    ----------
    auc : ndarray of shape (rounds,)
        Counts the positive-negative pairs within one cell as ties.
    error_bound : ndarray of shape (rounds,)
        The maximum error of `auc`: half the fraction of pairs that are within one cell.
    error_norm : ndarray of shape (rounds,)
        The Euclidean norm of the per-cell error bounds.
    placement_squares : ndarray of shape (2, rounds)
        Each class's mean squared placement value, for DeLong's variance.
    """

    auc: Floats
    error_bound: Floats
    error_norm: Floats
    placement_squares: Floats

    @classmethod
    def from_integrals(cls, integrals: Floats) -> AucEstimate:
        """Wrap the output of `integrate_cells`."""
        return cls(integrals[0], integrals[1], integrals[2], integrals[3:])

    def compute_variance(self, stats: MetricAccumulator) -> Floats:
        """Return DeLong's variance of `auc`, or NaN without exactly two classes."""
        if len(stats.class_totals) != 2 or not stats.class_totals.all():
            return np.full_like(self.auc, np.nan)
        placement_variances = (self.placement_squares - self.auc**2).clip(min=0)
        effective_sizes = compute_effective_size(stats.class_totals, stats.class_variance_weights)
        parts = zip(placement_variances, effective_sizes, strict=True)
        return np.asarray(sum(correct_bias(variance / size, size) for variance, size in parts))


@dataclass
class ScoreHistograms:
    """Each round's range of binary scores and, if memory allows, its histogram by class.

    Scores can lie in a narrow range far from 0, so the cells form a ring buffer: cell number
    floor(score / width) is stored at that number modulo `N_CELLS`. The width is the smallest power
    of two at which the cells cover all scores. Adjacent cells merge when the range grows, so
    the result does not depend on the row order.

    Attributes
    ----------
    cells : ndarray of shape (rounds, 2 * N_CELLS) or (rounds, 0)
        The weights of the two classes, interleaved.
    """

    ranges: Array
    cells: Floats

    @classmethod
    def from_shape(cls, n_rounds: int, with_cells: bool) -> ScoreHistograms:
        ranges = np.empty(n_rounds, _RANGE)
        ranges[:] = (np.inf, -np.inf, _MIN_CELL_WIDTH)
        return cls(ranges, np.zeros((n_rounds, 2 * N_CELLS * with_cells)))

    @property
    def is_empty(self) -> bool:
        return bool(self.ranges["low"][0] > self.ranges["high"][0])

    def without_cells(self) -> ScoreHistograms:
        return ScoreHistograms(self.ranges.copy(), np.zeros((len(self.ranges), 0)))

    def merge(self, other: ScoreHistograms) -> ScoreHistograms:
        """Add the histograms of `other` in place, and return `self`."""
        if other.is_empty:
            return self
        if self.is_empty:
            self.cells = np.zeros(other.cells.shape)
        if not other.cells.size:
            self.cells = np.zeros(other.cells.shape)
        ranges, cells = other.ranges.copy(), np.require(other.cells, requirements="W")
        _merge_histograms(self.ranges, self.cells, ranges, cells, np.empty(2 * N_CELLS))
        return self

    def estimate_auc(self, class_totals: Floats) -> AucEstimate:
        """Estimate each round's AUC. Without cells, all pairs count as ties."""
        out = np.full((N_INTEGRALS, len(self.ranges)), np.nan)
        out[:3] = 0.5
        if self.cells.size:
            _integrate_roc(self.ranges, self.cells, as_readonly(class_totals), out)
        return AucEstimate.from_integrals(out)


@subroutine(optimize="size")
def _rebin_cells(extent: Record, cells: Floats, width: float, out: Floats) -> None:
    """Add `cells`, described by `extent`, to the cells `out`, whose `width` is no smaller."""
    if extent["low"] > extent["high"]:
        return
    shift = min(round(math.log2(width / extent["width"])), 62)
    first_cell = math.floor(extent["low"] / extent["width"])
    last_cell = math.floor(extent["high"] / extent["width"])
    for cell_number in range(first_cell, last_cell + 1):
        source = 2 * (cell_number % N_CELLS)
        target = 2 * ((cell_number >> shift) % N_CELLS)
        out[target] += cells[source]
        out[target + 1] += cells[source + 1]


@subroutine
def extend_range(extent: Record, cells: Floats, low: float, high: float, buffer: Floats) -> None:
    """Widen `cells` until they also cover the scores from `low` to `high`."""
    if extent["low"] <= low and high <= extent["high"]:
        return
    low, high = min(low, extent["low"]), max(high, extent["high"])
    width = extent["width"]
    while max(-low, high) > _MAX_CELL_NUMBER * width or (
        np.floor(high / width) - np.floor(low / width) >= N_CELLS
    ):
        width *= 2
    if width > extent["width"] and len(cells) and extent["low"] <= extent["high"]:
        for index in range(len(cells)):
            buffer[index] = cells[index]
            cells[index] = 0.0
        _rebin_cells(extent, buffer, width, cells)
    extent["low"], extent["high"] = low, high
    extent["width"] = width


@subroutine
def bin_scores(scores: Floats, labels: Ints, extent: Record, out: Ints) -> None:
    """Write to `out` each row's index in a round's cells. Call `extend_range` first."""
    inverse_width = 1 / extent["width"]
    for row in range(len(labels)):
        cell_number = np.int32(np.floor(scores[row] * inverse_width))
        out[row] = np.int32(2) * (cell_number & np.int32(N_CELLS - 1)) + labels[row]


@kernel
def _merge_histograms(
    ranges: Array, cells: Floats, other_ranges: Array, other_cells: Floats, buffer: Floats
) -> None:
    """Merge each other histogram into `cells`, extending the range and rebinning as needed."""
    for index in range(len(ranges)):
        extent, other_extent = ranges[index], other_ranges[index]
        if other_extent["low"] <= other_extent["high"]:
            extend_range(extent, cells[index], other_extent["low"], other_extent["high"], buffer)
            if cells.shape[1]:
                _rebin_cells(other_extent, other_cells[index], extent["width"], cells[index])


@kernel
def _integrate_roc(ranges: Array, cells: Floats, class_totals: Floats, out: Floats) -> None:
    """Write `integrate_cells` of each round's histogram to `out`."""
    for index in range(len(ranges)):
        first_cell = math.floor(ranges[index]["low"] / ranges[index]["width"]) % N_CELLS
        integrate_cells(cells[index], first_cell, class_totals, out, index)


@subroutine(fastmath="contract")
def integrate_cells(
    cells: Floats, first_cell: int, class_totals: Floats, out: Floats, index: int
) -> None:
    """Write the AUC, its binning errors and two second moments to `out[:, index]`.

    `cells` is a ring buffer of the two classes' weights, whose lowest scores are in `first_cell`.
    """
    negative_scale, positive_scale = 1 / class_totals[0], 1 / class_totals[1]
    auc = error_bound = squared_bounds = negative_squares = positive_squares = 0.0
    negatives_below = positives_below = 0.0
    for step in range(2 * first_cell, 2 * first_cell + len(cells), 2):
        position = step - len(cells) * (step >= len(cells))
        negative = cells[position] * negative_scale
        positive = cells[position + 1] * positive_scale
        negative_placement = 1 - positives_below - positive / 2
        positive_placement = negatives_below + negative / 2
        cell_bound = positive * negative / 2
        auc += positive * positive_placement
        error_bound += cell_bound
        squared_bounds += cell_bound * cell_bound
        negative_squares += negative * (negative_placement * negative_placement)
        positive_squares += positive * (positive_placement * positive_placement)
        negatives_below += negative
        positives_below += positive
    out[0, index] = auc
    out[1, index] = error_bound
    out[2, index] = math.sqrt(squared_bounds)
    out[3, index] = negative_squares
    out[4, index] = positive_squares


@dataclass(frozen=True)
class _AucQuery:
    """The `RefinementQuery` of one pass. `brackets` is sorted by target, then by score.

    Attributes
    ----------
    bracket_start : ndarray of int, shape (targets + 1,)
        Each target's offset into `brackets`.
    cell_start : ndarray of int, shape (brackets + 1,)
        Each bracket's offset into the cells.
    rounds_per_group : int
        The number of rounds in the span.
    """

    groups: dict[Segment, int]
    rounds_per_group: int
    brackets: Array
    bracket_start: Ints
    cell_start: Ints

    @cached_property
    def n_rounds(self) -> int:
        return int((self.brackets["target"] % self.rounds_per_group).max()) + 1

    @property
    def result_bytes(self) -> int:
        return int(self.cell_start[-1]) * np.array(_EMPTY_CELL).nbytes

    def get_first_targets(self, segment: Segment) -> Ints:
        """Return the target of the first round of each group that contains `segment`."""
        groups = [0, self.groups[segment]] if segment in self.groups else [0]
        return np.array([group * self.rounds_per_group for group in groups], np.int64)

    def needs_segment(self, segment: Segment) -> bool:
        first = self.get_first_targets(segment)
        return bool((self.bracket_start[first] < self.bracket_start[first + self.n_rounds]).any())

    def create_result(self) -> _AucResult:
        return _AucResult(self, np.tile(_EMPTY_CELL, (self.cell_start[-1], 1)))


@dataclass
class _AucResult:
    query: _AucQuery
    cells: Floats

    def add(self, segment: Segment, chunk: Chunk) -> None:
        query = self.query
        brackets, first_targets = as_readonly(query.brackets), query.get_first_targets(segment)
        offsets = as_readonly(query.bracket_start), as_readonly(query.cell_start)
        hits = np.empty((3, TILE_ROWS), np.int64)
        _fill_cells(chunk, query.n_rounds, first_targets, brackets, *offsets, self.cells, hits)

    def merge(self, other: _AucResult) -> _AucResult:
        cells = self.cells = np.require(self.cells, requirements="W")
        cells[:, :_LOW] += other.cells[:, :_LOW]
        np.minimum(cells[:, _LOW], other.cells[:, _LOW], out=cells[:, _LOW])
        np.maximum(cells[:, _HIGH], other.cells[:, _HIGH], out=cells[:, _HIGH])
        return self


class AucRefiner:
    """The `Refiner` for the AUC of the whole sample (group 0) and of its segments.

    Until it finishes, `auc` counts the pairs within each unresolved bracket as ties.

    Attributes
    ----------
    variance : ndarray of shape (1 + segments, rounds)
        The variance of `auc`. Both are NaN if a class is absent or there are more than two.
    """

    def __init__(self, by_group: list[MetricAccumulator], groups: dict[Segment, int]) -> None:
        self._auc, self.variance = np.full((2, len(by_group), len(by_group[0].rounds)), np.nan)
        self._groups = groups
        self._class_totals = np.array([stats.class_totals for stats in by_group])
        self._rows_per_weight = np.array([_count_rows(stats) / stats.weight for stats in by_group])
        self._error_budget = np.full(self._auc.size, _BUDGET_FRACTION * TOLERANCE)
        brackets = np.zeros(self._auc.shape, _BRACKET)
        brackets["target"] = np.arange(brackets.size).reshape(brackets.shape)
        for group, stats in enumerate(by_group):
            if len(stats.class_totals) == 2 and stats.class_totals.all():
                self._init_group(group, stats, brackets[group])
        self._pending = brackets[brackets["error_bound"] > 0]

    @property
    def auc(self) -> Floats:
        return round_auc(self._auc)

    def build_query(self) -> _AucQuery | None:
        brackets = _select_unresolved(self._pending, self._error_budget)
        max_useful_cells = _CELLS_PER_TOLERANCE * brackets["error_bound"] / TOLERANCE
        cell_counts = np.minimum(brackets["rows"], max_useful_cells)
        capacity = max(_MAX_CELLS, _CELLS_PER_TARGET * self._auc.size)
        min_size, default_size = _CELLS_PER_BRACKET
        max_size = max(default_size, min(capacity, _EXTRA_CELLS) // max(len(brackets), 1))
        cell_start = compute_offsets(cell_counts.clip(min_size, max_size).astype(np.int64))
        n_brackets = int(np.searchsorted(cell_start, capacity, "right")) - 1
        batch, self._pending = brackets[:n_brackets], brackets[n_brackets:]
        if not n_brackets:
            return None
        bracket_start = np.searchsorted(batch["target"], np.arange(self._auc.size + 1))
        n_rounds = self._auc.shape[1]
        return _AucQuery(self._groups, n_rounds, batch, bracket_start, cell_start[: n_brackets + 1])

    def narrow_bounds(self, result: _AucResult, n_threads: int) -> None:
        query = result.query
        unresolved = np.empty(len(result.cells), _BRACKET)
        groups = query.brackets["target"] // query.rounds_per_group
        cells, brackets, start = map(as_readonly, (result.cells, query.brackets, query.cell_start))
        totals = self._class_totals[groups], self._rows_per_weight[groups]
        count = _resolve_cells(cells, brackets, start, *totals, self._auc.reshape(-1), unresolved)
        self._pending = np.concatenate([unresolved[:count], self._pending])

    def _init_group(self, group: int, stats: MetricAccumulator, brackets: Array) -> None:
        """Use the histogram AUC where it is accurate enough, and bracket every other round."""
        estimate = stats.scores.estimate_auc(stats.class_totals)
        low, high = stats.scores.ranges["low"], stats.scores.ranges["high"]
        error = _estimate_error(estimate.error_bound, estimate.error_norm)
        is_unresolved = (error > TOLERANCE) & (low < high)
        self._auc[group] = np.where(is_unresolved, 0.5, estimate.auc)
        self.variance[group] = estimate.compute_variance(stats)
        brackets["low"], brackets["high"] = low, high
        brackets["error_bound"] = 0.5 * is_unresolved
        brackets["rows"] = _count_rows(stats)


def _count_rows(stats: MetricAccumulator) -> float:
    """Count integer weights as repeated rows, so that both give the same cells and AUC."""
    return stats.weight if stats.has_integer_weights else stats.n_rows


def round_auc(auc: Floats) -> Floats:
    return np.asarray(auc.clip(0, 1).round(_DECIMALS))


def _select_unresolved(brackets: Array, budget: Floats) -> Array:
    """Return the brackets to refine, and subtract the error of the others from `budget`."""
    targets, bounds = brackets["target"], brackets["error_bound"]

    def sum_errors(selected: Array | slice) -> Floats:
        total = np.bincount(targets[selected], bounds[selected], len(budget))
        squares = np.bincount(targets[selected], bounds[selected] ** 2, len(budget))
        return _estimate_error(total, np.sqrt(squares))

    counts = np.bincount(targets)[targets]
    # A bracket is small if `counts` copies of it would use at most half of its target's budget.
    is_small = _estimate_error(bounds * counts, bounds * np.sqrt(counts)) <= budget[targets] / 2
    is_small |= (sum_errors(slice(None)) <= budget)[targets]
    budget -= sum_errors(is_small)
    return np.asarray(brackets[~is_small])


def _estimate_error(error_bound: Array, error_norm: Array) -> Floats:
    return np.asarray(np.minimum(error_bound, _ERROR_NORM_FACTOR * error_norm))


@subroutine(optimize="size")
def _fill_round(
    chunk: Chunk, start: int, brackets: Array, cell_start: Ints, cells: Floats, hits: Ints
) -> None:
    """Add the rows of the tile at `start` to the cells of one target's `brackets`.

    `hits` is a buffer of shape (3, TILE_ROWS).
    """
    scores = chunk.scores[0][start : min(start + TILE_ROWS, len(chunk.labels))]
    rows, row_brackets, cell_indices = hits[0], hits[1], hits[2]
    for row in range(len(scores)):
        row_brackets[row] = 0
    size = len(brackets)
    while size > 1:  # A binary search of all rows in lockstep.
        half = size >> 1
        size -= half
        for row in range(len(scores)):
            is_above = brackets[row_brackets[row] + half]["low"] <= scores[row]
            row_brackets[row] += select_or_zero(is_above, half)
    n_hits = 0
    for row in range(len(scores)):
        bracket = brackets[row_brackets[row]]
        rows[n_hits] = row
        n_hits += (bracket["low"] <= scores[row]) & (scores[row] <= bracket["high"])
    # A round's cells have left the cache since the last chunk, so they are fetched in one loop.
    for hit in range(n_hits):
        index = row_brackets[rows[hit]]
        low, high = brackets[index]["low"], brackets[index]["high"]
        n_cells = cell_start[index + 1] - cell_start[index]
        position = int((scores[rows[hit]] - low) / (high - low) * n_cells)
        cell_indices[hit] = cell_start[index] + min(position, n_cells - 1)
        prefetch_element(cells, cell_indices[hit] * cells.shape[1])
    for hit in range(n_hits):
        row = rows[hit]
        cell = cells[cell_indices[hit]]
        cell[chunk.labels[start + row]] += chunk.weights[start + row]
        if (scores[row] < cell[_LOW]) | (scores[row] > cell[_HIGH]):
            cell[_LOW] = min(cell[_LOW], scores[row])
            cell[_HIGH] = max(cell[_HIGH], scores[row])


@kernel
def _fill_cells(
    chunk: Chunk,
    n_rounds: int,
    first_targets: Ints,
    brackets: Array,
    bracket_start: Ints,
    cell_start: Ints,
    cells: Floats,
    hits: Ints,
) -> None:
    """Replay the rounds on `chunk`, and add its rows to the cells of each target's brackets."""
    for index in range(n_rounds):
        for start in range(0, len(chunk.labels), TILE_ROWS):
            add_round(chunk, start, index)
            for target in first_targets:
                first, stop = bracket_start[target + index], bracket_start[target + index + 1]
                if first < stop:
                    _fill_round(chunk, start, brackets[first:stop], cell_start[first:], cells, hits)


@kernel
def _resolve_cells(
    cells: Floats,
    brackets: Array,
    cell_start: Ints,
    class_totals: Floats,
    rows_per_weight: Floats,
    auc: Floats,
    unresolved: Array,
) -> int:
    """Correct `auc` from `cells`, write the mixed cells to `unresolved`, and return their count.

    Example: negatives score [0, 0.6] and positives [0.9, 1]. The bracket [0, 1] starts as all ties,
    with AUC 0.5. With two cells, the first holds half of the negatives and the second all other
    rows. Half of the pairs are now ordered, so the AUC gains 0.5 / 2 and is 0.75. The second cell
    becomes the bracket [0.6, 1] with error bound 0.25. The next pass splits it and gives AUC 1.
    """
    n_unresolved = 0
    for index in range(len(brackets)):
        target = brackets[index]["target"]
        negatives_below = positives_below = 0.0
        for cell in cells[cell_start[index] : cell_start[index + 1]]:
            negative = cell[_NEGATIVE] / class_totals[index, 0]
            positive = cell[_POSITIVE] / class_totals[index, 1]
            auc[target] += (positive * negatives_below - negative * positives_below) / 2
            negatives_below += negative
            positives_below += positive
            if positive * negative > 0 and cell[_LOW] < cell[_HIGH]:
                bracket = unresolved[n_unresolved]
                bracket["target"] = target
                bracket["low"], bracket["high"] = cell[_LOW], cell[_HIGH]
                bracket["error_bound"] = positive * negative / 2
                bracket["rows"] = (cell[_NEGATIVE] + cell[_POSITIVE]) * rows_per_weight[index]
                n_unresolved += 1
    return n_unresolved
