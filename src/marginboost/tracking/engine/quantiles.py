"""Exact quantiles of every round, in memory independent of the rows.

A target is one quantile of one round of one segment. Its first bracket, a closed interval, is its
bin in the accumulator's histogram. Each refinement pass collects the hits: the margins inside the
brackets. Up to `_MAX_HITS` are stored, and the selection finishes in memory. Otherwise they are
binned into finer cells, and the cell that contains the target becomes the next bracket. A cell
records its minimum and maximum margin, so any number of equal margins resolves in one step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np

from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.intrinsics import as_flat, count_trailing_zeros, flag_in_range
from marginboost.jit.struct import Struct
from marginboost.tracking.conventions import compute_quantile_weight
from marginboost.tracking.engine.accumulator import (
    BIN_DTYPE,
    AccumulatorConfig,
    MetricAccumulator,
    bin_margins,
)
from marginboost.tracking.engine.inputs import Segment
from marginboost.tracking.engine.tiled_scoring import TILE_ROWS, Chunk, advance_tile
from marginboost.utils.arrays import Array, Floats, Ints, allocate_aligned, as_readonly
from marginboost.utils.parallel import map_in_order

_HIT = np.dtype([("margin", "f8"), ("weight", "f8"), ("target", "i8")])
_CELL = np.dtype([("weight", "f8"), ("low", "f8"), ("high", "f8")])
_MAX_HITS = 1 << 22
_MAX_CELLS = 1 << 20
_BUFFERED_HITS = 1 << 17
_CELLS_PER_BRACKET = 8, 1024
_HITS_PER_CELL = 16  # For stored hits. With more cells, initialization dominates the run time.
_HITS_PER_THREAD = 100_000
_SUM_TOLERANCE = 1e-11  # Relative.
_EDGE_TOLERANCE = 1e-9  # Relative to the bin width.


class _Brackets(Struct):
    """A bracket for each group, round and quantile. Group 0 is the whole sample.

    Attributes
    ----------
    low, high : ndarray of shape (groups, rounds, quantiles)
        A closed interval of raw margins, empty once the target is resolved.
    first_bin, last_bin : ndarray of shape (groups, rounds, quantiles)
        The accumulator's bins that contain it. Comparing bins is faster than comparing margins.
    width : ndarray of shape (groups, rounds)
        The width of the accumulator's bins.
    """

    low: Floats
    high: Floats
    first_bin: Ints
    last_bin: Ints
    width: Floats
    config: AccumulatorConfig


@dataclass(frozen=True)
class _QuantileQuery:
    """The `RefinementQuery` of one pass. `groups` maps each segment, if any, to its group index."""

    brackets: _Brackets
    groups: dict[Segment, int]
    keep_hits: bool

    @cached_property
    def n_rounds(self) -> int:
        is_unresolved = self.brackets.low <= self.brackets.high
        return int(np.flatnonzero(is_unresolved.any(axis=(0, 2)))[-1]) + 1

    @property
    def n_cells(self) -> int:
        """The number of cells per target, used when the hits are too many to store."""
        return int(np.clip(_MAX_CELLS // self.brackets.low.size, *_CELLS_PER_BRACKET))

    @property
    def result_bytes(self) -> int:
        n_cells = 0 if self.keep_hits else self.n_cells * self.brackets.low.size
        return _BUFFERED_HITS * _HIT.itemsize + n_cells * _CELL.itemsize

    def needs_segment(self, segment: Segment) -> bool:
        return True

    def create_result(self) -> _QuantileResult:
        return _QuantileResult(self, np.zeros(self.brackets.low.shape))


@dataclass
class _QuantileResult:
    """A `PartialResult`: the hits, and the weight in each bracket's bins that is `below` it."""

    query: _QuantileQuery
    below: Floats
    hits: list[Array] = field(default_factory=list)
    cells: Array | None = None

    def add(self, segment: Segment, chunk: Chunk) -> None:
        query = self.query
        groups = np.array([0, query.groups[segment]] if segment in query.groups else [0], np.int64)
        bins = allocate_aligned((TILE_ROWS,), BIN_DTYPE)
        step = 0
        while step >= 0:
            hits = np.empty(_BUFFERED_HITS + TILE_ROWS * len(groups) * self.below.shape[2], _HIT)
            step, count = _collect_hits(
                chunk, query.brackets, groups, step, query.n_rounds, bins, self.below, hits
            )
            hits.resize(count, refcheck=False)
            self._add_hits([hits])

    def merge(self, other: _QuantileResult) -> _QuantileResult:
        self.below = self.below + other.below
        if (cells := other.cells) is not None:
            self.cells = cells if self.cells is None else _merge_cells(self.cells, cells)
        self._add_hits(other.hits)
        return self

    def _add_hits(self, hits: list[Array]) -> None:
        """Buffer `hits`, or bin them into cells once exact values are no longer kept."""
        brackets = self.query.brackets
        self.hits += hits
        is_full = sum(map(len, self.hits)) > _MAX_HITS
        if is_full or self.cells is not None or not self.query.keep_hits:
            if self.cells is None:
                self.cells = _allocate_cells(self.below.size, self.query.n_cells)
            self.cells = _bin_hits(self.hits, brackets.low, brackets.high, self.cells)
            self.hits = []


class QuantileRefiner:
    """The `Refiner` for the quantiles of the whole sample (group 0) and of its segments.

    Attributes
    ----------
    values : ndarray of shape (1 + segments, rounds, quantiles)
        Raw margins. Until it finishes, they are the lower bounds of the brackets.
    """

    def __init__(
        self,
        config: AccumulatorConfig,
        by_group: list[MetricAccumulator],
        groups: dict[Segment, int],
        quantiles: Sequence[float],
    ) -> None:
        shape = len(by_group), len(by_group[0].rounds), len(quantiles)
        self.values, self._high, self._rank, bracket_rows = np.zeros((4, *shape))
        self._first_bin, self._last_bin = np.zeros((2, *shape), np.int64)
        self._width = np.array([stats.rounds["width"] for stats in by_group])
        self._config = config
        for group, stats in enumerate(by_group if quantiles else ()):
            bracket_rows[group] = self._init_group(group, stats, np.array(quantiles))
        self._groups = groups
        self._keep_hits = bool(bracket_rows[self.values < self._high].sum() <= _MAX_HITS)

    def build_query(self) -> _QuantileQuery | None:
        is_unresolved = self.values < self._high
        if not is_unresolved.any():
            return None
        low = np.where(is_unresolved, self.values, np.inf)
        high = np.where(is_unresolved, self._high, -np.inf)
        brackets = _Brackets(low, high, self._first_bin, self._last_bin, self._width, self._config)
        return _QuantileQuery(brackets, self._groups, self._keep_hits)

    def narrow_bounds(self, result: _QuantileResult, n_threads: int) -> None:
        """Narrow the brackets using `result`. If it stored its hits, this resolves every target."""
        self._keep_hits = True
        rank = (self._rank - result.below).reshape(-1)
        low = self.values.reshape(-1)
        high = self._high.reshape(-1)
        if result.cells is not None:
            _narrow_brackets(np.require(result.cells, requirements="W"), rank, low, high)
            return

        def bin_part(hits: list[Array]) -> Array:
            return _bin_hits(hits, low, high, _allocate_cells(len(low), n_cells))

        def filter_part(hits: Array) -> Array:
            return hits[: _filter_hits(hits, low, high)]

        hits = [np.require(part, requirements="W") for part in result.hits]
        while n_hits := sum(map(len, hits)):
            n_workers = min(n_threads, n_hits // _HITS_PER_THREAD + 1)
            max_cells = min(n_hits // _HITS_PER_CELL // n_workers, _MAX_CELLS // n_workers)
            n_cells = int(np.clip(max_cells // len(low), *_CELLS_PER_BRACKET))
            parts = [hits[thread::n_workers] for thread in range(n_workers)]
            cells = reduce(_merge_cells, map_in_order(bin_part, parts, n_workers))
            _narrow_brackets(cells, rank, low, high)
            hits = list(map_in_order(filter_part, hits, n_workers))

    def _init_group(self, group: int, stats: MetricAccumulator, quantiles: Floats) -> Floats:
        """Bracket each quantile by its bin, and return the estimated row count of each bracket."""
        config = self._config
        rank = compute_quantile_weight(quantiles, stats.weight, stats.has_integer_weights)
        cumulative = np.cumsum(stats.bins, axis=1)
        # Include both adjacent bins where the result could depend on the summation order.
        low_bin, high_bin = (
            np.array([row.searchsorted(rank * factor) for row in cumulative])
            for factor in (1 - _SUM_TOLERANCE, 1 + _SUM_TOLERANCE)
        )
        low_bin = np.minimum(low_bin, (cumulative < cumulative[:, -1:]).sum(axis=1, keepdims=True))
        weight_below = np.take_along_axis(cumulative, low_bin - 1, axis=1) * (low_bin > 0)
        self._rank[group] = rank - weight_below
        self._first_bin[group], self._last_bin[group] = low_bin, high_bin

        width = (stats.rounds["width"] * config.unit)[:, None]
        padding = _EDGE_TOLERANCE * width + 2 * config.tolerance[:, None]
        low = (low_bin - config.n_bins // 2) * width - padding
        high = (high_bin - config.n_bins // 2 + 1) * width + padding
        self._high[group] = np.minimum(high, stats.rounds["max_margin"][:, None])
        self.values[group] = low.clip(stats.rounds["min_margin"][:, None], self._high[group])
        bin_weights = np.take_along_axis(stats.bins, low_bin, axis=1)
        return np.asarray(bin_weights * (stats.n_rows / stats.weight))


def _allocate_cells(n_targets: int, n_cells: int) -> Array:
    return np.tile([0.0, np.inf, -np.inf], (n_targets, n_cells)).view(_CELL)


def _bin_hits(hits: Sequence[Array], low: Floats, high: Floats, cells: Array) -> Array:
    cells = np.require(cells, requirements="W")  # An array from a worker can be read-only.
    low, high = as_readonly(low.reshape(-1)), as_readonly(high.reshape(-1))
    for part in hits:
        _add_to_cells(as_readonly(part), low, high, cells)
    return cells


def _merge_cells(cells: Array, other: Array) -> Array:
    cells = np.require(cells, requirements="W")
    cells["weight"] += other["weight"]
    np.minimum(cells["low"], other["low"], out=cells["low"])
    np.maximum(cells["high"], other["high"], out=cells["high"])
    return cells


@subroutine
def _append_hits(
    chunk: Chunk,
    start: int,
    bins: Ints,
    brackets: _Brackets,
    target: int,
    below: Floats,
    hits: Array,
    count: int,
) -> int:
    """Append a tile's hits for `target` after the first `count` of `hits`; return the new count."""
    weights = chunk.weights[start : start + TILE_ROWS]
    low, high = as_flat(brackets.low)[target], as_flat(brackets.high)[target]
    first_bin, last_bin = as_flat(brackets.first_bin)[target], as_flat(brackets.last_bin)[target]
    initial_count = count
    for first_row in range(0, len(weights) if low <= high else 0, 64):
        word = flag_in_range(bins, first_row, first_bin, last_bin)
        while word:
            row = first_row + count_trailing_zeros(word)
            word &= word - 1
            if row >= len(weights):  # Stale entries of an earlier, longer tile.
                break
            margin = chunk.margins[row]
            if margin < low:
                below[target] += weights[row]
            elif count > initial_count and hits[count - 1]["margin"] == margin:
                hits[count - 1]["weight"] += weights[row]
            elif margin <= high:
                hit = hits[count]
                hit["margin"], hit["weight"], hit["target"] = margin, weights[row], target
                count += 1
    return count


@kernel
def _collect_hits(
    chunk: Chunk,
    brackets: _Brackets,
    groups: Ints,
    first_step: int,
    n_rounds: int,
    bins: Ints,
    below: Floats,
    hits: Array,
) -> tuple[int, int]:
    """Collect hits until `hits` may overflow. Return the next step (-1 if done) and their count."""
    _, rounds_per_group, n_quantiles = below.shape
    n_tiles = (len(chunk.labels) + TILE_ROWS - 1) // TILE_ROWS
    count = 0
    for step in range(first_step, n_rounds * n_tiles):
        if count > _BUFFERED_HITS:
            return step, count
        index = step // n_tiles
        start = step % n_tiles * TILE_ROWS
        advance_tile(chunk, start, index)
        margins = chunk.margins[: len(chunk.labels) - start]
        for group in groups:
            bin_margins(margins, brackets.config, index, brackets.width[group, index], bins)
            first_target = (group * rounds_per_group + index) * n_quantiles
            for target in range(first_target, first_target + n_quantiles):
                count = _append_hits(
                    chunk, start, bins, brackets, target, as_flat(below), hits, count
                )
    return -1, count


@kernel
def _add_to_cells(hits: Array, low: Floats, high: Floats, cells: Array) -> None:
    """Add each hit's weight and margin to an equal-width cell of its target's bracket."""
    n_cells = cells.shape[1]
    for index in range(len(hits)):
        hit = hits[index]
        target = hit["target"]
        margin = hit["margin"]
        cell_index = int((margin - low[target]) / (high[target] - low[target]) * n_cells)
        cell = cells[target, min(cell_index, n_cells - 1)]
        cell["weight"] += hit["weight"]
        cell["low"] = min(cell["low"], margin)
        cell["high"] = max(cell["high"], margin)


@kernel
def _narrow_brackets(cells: Array, rank: Floats, low: Floats, high: Floats) -> None:
    """Shrink each bracket to the cell that contains its target, and make `rank` relative to it.

    Example: the median of [0.1, 0.2, 0.55, 0.6, 0.7, 0.9] with unit weights has `rank` 3. Four
    cells over the bracket [0, 1] have weights [2, 0, 3, 1], so the bracket becomes the third cell's
    [0.55, 0.7] with `rank` 1. The next step's first cell holds only 0.55, which is the median.
    """
    for target in range(len(cells)):
        cell_weight = 0.0
        high[target] = low[target]
        for cell in cells[target]:
            if cell["weight"] > 0:
                rank[target] -= cell_weight
                cell_weight = cell["weight"]
                low[target], high[target] = cell["low"], cell["high"]
                if cell_weight >= rank[target]:
                    break


@kernel
def _filter_hits(hits: Array, low: Floats, high: Floats) -> int:
    """Move the hits inside an unresolved bracket to the front of `hits`, and return their count."""
    count = 0
    for hit in hits:
        lower, upper = low[hit["target"]], high[hit["target"]]
        if lower <= hit["margin"] <= upper and lower < upper:
            hits[count] = hit
            count += 1
    return count
