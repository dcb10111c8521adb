"""The exact quantiles and AUC of small segments, by sorting their rows in every round.

Refining brackets needs about a cell per row for each round and segment. For hundreds of segments
those cells take dozens of passes. A segment that fits in one chunk needs no state between chunks.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from marginboost.jit.decorators import kernel
from marginboost.tracking.conventions import compute_quantile_weight
from marginboost.tracking.engine.accumulator import MetricAccumulator
from marginboost.tracking.engine.auc import N_INTEGRALS, AucEstimate, integrate_cells, round_auc
from marginboost.tracking.engine.inputs import Segment
from marginboost.tracking.engine.row_history import record_margins
from marginboost.tracking.engine.tiled_scoring import Chunk
from marginboost.utils.arrays import Floats, Ints, as_readonly

_MAX_MARGINS = 1 << 21  # Rows times rounds of one segment. Each takes 24 bytes while it is sorted.


class RankStatistics(NamedTuple):
    """One group's raw quantiles, of shape (rounds, quantiles), and its AUC by round."""

    quantiles: Floats
    auc: Floats
    auc_variance: Floats


@dataclass(frozen=True)
class _SortQuery:
    """The `RefinementQuery`: the quantiles' ranks of each small segment."""

    n_rounds: int
    segments: dict[Segment, Floats]
    result_bytes: int = 24 * _MAX_MARGINS

    def needs_segment(self, segment: Segment) -> bool:
        return segment in self.segments

    def create_result(self) -> _SortResult:
        return _SortResult(self)


@dataclass
class _SortResult:
    """A `PartialResult`: by segment, its quantiles and the output of `integrate_cells`."""

    query: _SortQuery
    by_segment: dict[Segment, tuple[Floats, Floats]] = field(default_factory=dict)

    def add(self, segment: Segment, chunk: Chunk) -> None:
        ranks = self.query.segments[segment]
        margins = record_margins(chunk, np.arange(1, self.query.n_rounds + 1))
        quantiles = np.empty((len(margins), len(ranks)))
        if len(ranks):
            order = _argsort_rounds(margins)
            _select_quantiles(margins, order, chunk.weights, as_readonly(ranks), quantiles)
        integrals = np.full((N_INTEGRALS, len(margins)), np.nan)
        class_totals = np.bincount(chunk.labels, chunk.weights, 2)
        if len(chunk.scores) == 1 and class_totals.all():
            scores = np.multiply(margins, 2.0 * chunk.labels - 1, out=margins)
            cells = np.empty(2 * len(chunk.labels))
            rows = _argsort_rounds(scores), chunk.labels, chunk.weights
            _integrate_sorted(scores, *rows, class_totals, cells, integrals)
        self.by_segment[segment] = quantiles, integrals

    def merge(self, other: _SortResult) -> _SortResult:
        self.by_segment |= other.by_segment
        return self


class SmallSegmentRefiner:
    """The `Refiner` for segments without score histograms, which takes one pass.

    Attributes
    ----------
    segments : dict
        The accumulators of the segments that it resolves: those whose rows are in one chunk.
    resolved : dict
        After the pass, the `RankStatistics` of each.
    """

    def __init__(self, segments: dict[Segment, MetricAccumulator], quantiles: Floats) -> None:
        self.resolved: dict[Segment, RankStatistics] = {}
        self._quantiles = quantiles
        self.segments = {
            segment: stats
            for segment, stats in segments.items()
            if not stats.scores.cells.size
            and stats.n_chunks == 1
            and stats.n_rows * len(stats.rounds) <= _MAX_MARGINS
            and (len(quantiles) or len(stats.class_totals) == 2)
        }

    def build_query(self) -> _SortQuery | None:
        if self.resolved or not self.segments:
            return None
        n_rounds = len(next(iter(self.segments.values())).rounds)
        return _SortQuery(
            n_rounds, {key: self._compute_ranks(stats) for key, stats in self.segments.items()}
        )

    def narrow_bounds(self, result: _SortResult, n_threads: int) -> None:
        for segment, (quantiles, integrals) in result.by_segment.items():
            estimate = AucEstimate.from_integrals(integrals)
            variance = estimate.compute_variance(self.segments[segment])
            self.resolved[segment] = RankStatistics(quantiles, round_auc(estimate.auc), variance)

    def _compute_ranks(self, stats: MetricAccumulator) -> Floats:
        return compute_quantile_weight(self._quantiles, stats.weight, stats.has_integer_weights)


def _argsort_rounds(values: Floats) -> Ints:
    """Return `values.argsort(axis=1)`, several times faster, by sorting keys that hold the row."""
    index_mask = (1 << values.shape[1].bit_length()) - 1
    keys = np.empty(values.shape, np.int64)
    _pack_keys(values.view(np.int64), index_mask, keys)
    keys.view(np.float64).sort(axis=1)
    _unpack_keys(values, index_mask, keys)
    return keys


@kernel
def _pack_keys(bits: Ints, index_mask: int, keys: Ints) -> None:
    """Replace the lowest bits of each float with its row."""
    for index in range(len(bits)):
        for row in range(bits.shape[1]):
            keys[index, row] = bits[index, row] & ~index_mask | row


@kernel
def _unpack_keys(values: Floats, index_mask: int, keys: Ints) -> None:
    """Reduce sorted `keys` to rows. An insertion sort orders values that differ in lost bits."""
    for index in range(len(keys)):
        rows = keys[index]
        round_values = values[index]
        for stop in range(len(rows)):
            row = rows[stop] & index_mask
            position = stop
            while position and round_values[rows[position - 1]] > round_values[row]:
                rows[position] = rows[position - 1]
                position -= 1
            rows[position] = row


@kernel
def _select_quantiles(
    margins: Floats, order: Ints, weights: Floats, ranks: Floats, quantiles: Floats
) -> None:
    """Write each round's first margin, in `order`, whose cumulative weight reaches each rank."""
    for index in range(len(margins)):
        rows = order[index]
        position = 0
        cumulative = weights[rows[0]]
        for column in range(len(ranks)):
            if column and ranks[column] < ranks[column - 1]:
                position = 0
                cumulative = weights[rows[0]]
            while cumulative < ranks[column] and position < len(rows) - 1:
                position += 1
                cumulative += weights[rows[position]]
            quantiles[index, column] = margins[index, rows[position]]


@kernel
def _integrate_sorted(
    scores: Floats,
    order: Ints,
    labels: Ints,
    weights: Floats,
    class_totals: Floats,
    cells: Floats,
    out: Floats,
) -> None:
    """Make a cell of each round's distinct `scores`, and write `integrate_cells` to `out`."""
    for index in range(len(scores)):
        for cell in range(len(cells)):
            cells[cell] = 0.0
        cell = -1
        previous_score = np.nan
        for row in order[index]:
            cell += scores[index, row] != previous_score
            previous_score = scores[index, row]
            cells[2 * cell + labels[row]] += weights[row]
        integrate_cells(cells[: 2 * cell + 2], 0, class_totals, out, index)
