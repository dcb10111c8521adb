"""Mergeable per-round sums over rows, shared by threads, batches and Dask workers.

Each round has a histogram of equal-width bins centered on 0. The bin width is the smallest power of
two that covers the margins processed. A larger margin merges adjacent bins, which is exact, so
the bins adapt to the data and the result does not depend on the row order.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from marginboost.ensemble.link import (
    MAX_LOG_LOSS,
    MIN_PROBABILITY,
    Link,
    add_trees,
    predict_classes,
)
from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.intrinsics import bits_to_float, float_to_bits, prefetch_element
from marginboost.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    reduce_max,
    select_if_greater,
)
from marginboost.jit.struct import Struct
from marginboost.sources.batches import are_exact_integers
from marginboost.tracking.conventions import Conventions
from marginboost.tracking.engine.auc import N_CELLS, ScoreHistograms, bin_scores, extend_range
from marginboost.tracking.engine.tiled_scoring import TILE_ROWS, Chunk, advance_tile
from marginboost.tracking.histogram import BINS
from marginboost.tracking.statistics import Outcomes
from marginboost.utils.arrays import (
    Array,
    BufferPool,
    Floats,
    Ints,
    Record,
    allocate_aligned,
    as_readonly,
)

BIN_DTYPE = np.int16
# Exponential losses are summed as exp(minimum margin - margin). The last two sums use the variance
# weights defined in `statistics`, and give the variance of the log loss.
_ROUND = np.dtype(
    [("min_margin", "f8"), ("max_margin", "f8"), ("width", "f8"), ("margin_sum", "f8"),
     ("error_exp_loss", "f8"), ("var_log_loss", "f8"), ("var_log_loss_squared", "f8")]
)  # fmt: skip
_CLASS = np.dtype([("errors", "f8"), ("exp_loss", "f8"), ("log_loss", "f8")])
_ROUND_SUMS = "margin_sum", "error_exp_loss", "var_log_loss", "var_log_loss_squared"
_MIN_BIN_WIDTH = 2.0**-30
_EDGE_FACTOR = 1 + 1e-15  # Bins are left-open, so the first must start below the minimum margin.
_OUTCOME_RESOLUTION = 12  # The log-odds within an outcome bin differ by about a twelfth.
_MAX_OUTCOME_BIN = 120  # On each side of 0, which covers log-odds up to 900.

_LOG_2 = math.log(2)
_LOG2_E = math.log2(math.e)
_EXP2_SERIES = tuple(_LOG_2**k / math.factorial(k) for k in range(11, -1, -1))
_EXPONENT_SHIFT = 2.0**52 + 1023  # Adding it leaves a biased exponent in a float's low bits.
_MAX_SAFE_MARGIN = 100.0  # The square of its exponential cannot overflow.
_MIN_ROOT = 1e-100  # Squares that underflow are slow.
_BITS_OF_ONE = 1023 << 52
_BITS_OF_2_TO_THE_52 = (1023 + 52) << 52
_MANTISSA_MASK = (1 << 52) - 1
# Interpolates log(1 + x) / x at the Chebyshev nodes of [0, 1], with an error below 1e-9.
_NODES = (1 + np.cos((np.arange(12) + 0.5) * np.pi / 12)) / 2
_LOG1P_SERIES = tuple(np.linalg.solve(np.vander(_NODES), np.log1p(_NODES) / _NODES).tolist())


class AccumulatorConfig(Struct):
    """The per-round constants of a `MetricAccumulator`.

    Attributes
    ----------
    limits : ndarray of shape (rounds, limits)
        The maximum raw margin that counts as an error, then the maximum for each tail.
    unit : ndarray of shape (rounds,)
        The raw margin that equals 1 on the trace's scale.
    tolerance : ndarray of shape (rounds,)
        The rounding error of a raw margin.
    link_factor : ndarray of shape (rounds,)
        Together with `is_vote_fraction`, each round's `Link`.
    max_abs_margin : float
        The upper bound of an absolute margin on the trace's scale.
    n_bins : int
        `BINS` times a power of two.
    """

    limits: Floats
    unit: Floats
    tolerance: Floats
    link_factor: Floats
    is_vote_fraction: bool
    max_abs_margin: float
    n_bins: int
    n_classes: int
    weights_are_counts: bool

    def to_variance_weights(self, weights: Floats) -> Floats:
        conventions = Conventions(weights_are_counts=self.weights_are_counts)
        return conventions.get_variance_weights(np.array(weights))


class Scratch(Struct):
    """Per-row buffers for one tile. `buffer` is also large enough for one round's score cells."""

    exp_losses: Floats
    log_losses: Floats
    buffer: Floats
    margin_bins: Ints
    score_cells: Ints


def _allocate_scratch() -> Scratch:
    return Scratch(
        exp_losses=allocate_aligned((TILE_ROWS,)),
        log_losses=allocate_aligned((TILE_ROWS,)),
        buffer=allocate_aligned((max(TILE_ROWS, 2 * N_CELLS),)),
        margin_bins=allocate_aligned((TILE_ROWS,), BIN_DTYPE),
        score_cells=allocate_aligned((TILE_ROWS,), BIN_DTYPE),
    )


@dataclass
class MetricAccumulator:
    """The sums over a set of rows. All counts are weighted.

    Attributes
    ----------
    rounds : ndarray of shape (rounds,)
        A `_ROUND` record for each round.
    by_class : ndarray of shape (rounds, classes)
        A `_CLASS` record for each round and true class.
    tail_weights : ndarray of shape (rounds, limits)
        The weight at or below each of `AccumulatorConfig.limits`.
    bins : ndarray of shape (rounds, bins)
        The weight in each margin bin.
    scores : ScoreHistograms
        These are large, so each thread reuses one set across blocks and merges it at the end.
    class_totals, class_variance_weights : ndarray of shape (classes,)
        The total weight and the total variance weight of each class.
    """

    rounds: Array
    by_class: Array
    tail_weights: Floats
    bins: Floats
    scores: ScoreHistograms
    class_totals: Floats
    class_variance_weights: Floats
    n_rows: int = 0
    n_chunks: int = 0
    weight: float = 0.0
    variance_weight: float = 0.0
    has_integer_weights: bool = True
    outcome_sums: Any = 0.0  # An array once `add_outcomes` has been called.

    @classmethod
    def from_config(
        cls, config: AccumulatorConfig, buffer_pool: BufferPool | None = None
    ) -> MetricAccumulator:
        """Create an empty accumulator, with its margin bins from `buffer_pool` if given."""
        n_rounds = len(config.unit)
        rounds = np.zeros(n_rounds, _ROUND)
        rounds["min_margin"], rounds["max_margin"] = np.inf, -np.inf
        rounds["width"] = _MIN_BIN_WIDTH * BINS / config.n_bins
        bins = (buffer_pool or BufferPool()).acquire((n_rounds, config.n_bins))
        bins.fill(0)
        by_class = np.zeros((n_rounds, config.n_classes), _CLASS)
        scores = ScoreHistograms.from_shape(n_rounds, with_cells=False)
        class_sums = np.zeros(config.n_classes), np.zeros(config.n_classes)
        return cls(rounds, by_class, np.zeros(config.limits.shape), bins, scores, *class_sums)

    def add(self, chunk: Chunk, config: AccumulatorConfig, scores: ScoreHistograms) -> None:
        """Add the rows of `chunk`, which are sorted by label, and add their scores to `scores`."""
        variance_weights = config.to_variance_weights(chunk.weights)
        sums = self.rounds, self.by_class, self.tail_weights, self.bins, scores.ranges, scores.cells
        _accumulate_chunk(chunk, config, variance_weights, _allocate_scratch(), *sums)
        self.n_rows += len(chunk.weights)
        self.n_chunks += 1
        self.weight += float(chunk.weights.sum())
        self.variance_weight += float(variance_weights.sum())
        self.class_totals += np.bincount(chunk.labels, chunk.weights, config.n_classes)
        self.class_variance_weights += np.bincount(chunk.labels, variance_weights, config.n_classes)
        self.has_integer_weights &= are_exact_integers(chunk.weights)

    def add_outcomes(self, chunk: Chunk, config: AccumulatorConfig, n_rounds: int) -> None:
        """Sum the outcomes after `n_rounds` in coarse log-odds bins, to test a segment's fit."""
        scores = chunk.scores[:, : len(chunk.labels)].copy()
        leaves = chunk.leaf_start, chunk.value, chunk.output
        add_trees(chunk.leaf_indices, 0, int(chunk.round_start[n_rounds]), *leaves, scores)
        link = Link(config.link_factor[n_rounds - 1], config.is_vote_fraction)
        log_odds = link.compute_log_odds(scores.T)
        observed = chunk.labels == (1 if len(scores) == 1 else predict_classes(scores.T))
        steps = np.rint(np.arcsinh(log_odds * _OUTCOME_RESOLUTION) * _OUTCOME_RESOLUTION)
        bins = steps.clip(-_MAX_OUTCOME_BIN, _MAX_OUTCOME_BIN).astype(np.intp) + _MAX_OUTCOME_BIN
        bins = 2 * bins + observed  # A sandwich variance needs each outcome's variance weights.
        weights, n_bins = chunk.weights, 2 * (2 * _MAX_OUTCOME_BIN + 1)
        terms = weights * log_odds, weights * observed, weights, config.to_variance_weights(weights)
        self.outcome_sums += np.array([np.bincount(bins, values, n_bins) for values in terms])

    def merge(self, other: MetricAccumulator) -> MetricAccumulator:
        """Add the sums of `other` in place, and return `self`."""
        rounds, by_class, bins = other.rounds.copy(), other.by_class.copy(), as_readonly(other.bins)
        _merge_rounds(self.rounds, self.by_class, self.bins, rounds, by_class, bins)
        for name in _ROUND_SUMS:
            self.rounds[name] += rounds[name]
        for name in _CLASS.names or ():
            self.by_class[name] += by_class[name]
        self.tail_weights += other.tail_weights
        self.scores.merge(other.scores)
        self.class_totals += other.class_totals
        self.class_variance_weights += other.class_variance_weights
        self.outcome_sums = self.outcome_sums + other.outcome_sums
        self.n_rows += other.n_rows
        self.n_chunks += other.n_chunks
        self.weight += other.weight
        self.variance_weight += other.variance_weight
        self.has_integer_weights &= other.has_integer_weights
        return self


def read_outcomes(sums: Floats) -> Outcomes:
    log_odds, observed, weights, variance_weights = sums[:, sums[2] > 0]
    return Outcomes(log_odds / weights, observed / weights, weights, variance_weights)


@subroutine(inline=True)
def _update_minimum(sums: Record, by_class: Array, margin: float) -> None:
    """Lower the minimum margin to `margin`, and rescale the exponential losses to match."""
    if margin < sums["min_margin"]:
        factor = math.exp(margin - sums["min_margin"])
        for class_sums in by_class:
            class_sums["exp_loss"] *= factor
        sums["error_exp_loss"] *= factor
        sums["min_margin"] = margin


@subroutine(optimize="size")
def _widen_bins(sums: Record, bins: Floats, width: float) -> None:
    """Double the bin width, merging adjacent bins, until it is at least `width`."""
    is_empty = sums["min_margin"] > sums["max_margin"]
    half_size = len(bins) // 2
    while sums["width"] < width:
        sums["width"] *= 2
        for step in range(0 if is_empty else half_size):
            right_weight = left_weight = 0.0
            if 2 * step < half_size:
                right_weight = bins[half_size + 2 * step] + bins[half_size + 2 * step + 1]
                left_weight = bins[half_size - 1 - 2 * step] + bins[half_size - 2 - 2 * step]
            bins[half_size + step], bins[half_size - 1 - step] = right_weight, left_weight


@kernel
def _accumulate_chunk(
    chunk: Chunk,
    config: AccumulatorConfig,
    variance_weights: Floats,
    scratch: Scratch,
    rounds: Array,
    by_class: Array,
    tail_weights: Floats,
    bins: Floats,
    score_ranges: Array,
    score_cells: Floats,
) -> None:
    """Accumulate every round of `chunk`. Tiles are the inner loop, so a round's sums stay in L1.

    Example: one tile has raw margins [0.5, -0.25, -1], unit weights, `unit` 1, limits [0, 0.5] and
    256 bins. The bins must extend below -1, so their width doubles up to 1/64. The minimum margin
    becomes -1, and the exponential losses are exp(-1 - margin) = [0.22, 0.47, 1]. `tail_weights`
    gains [2, 3], and the rows go to bins 127 + ceil(64 * margin) = [159, 111, 63].
    """
    for index in range(len(rounds)):
        sums = rounds[index]
        limits = config.limits[index]
        tolerance = config.tolerance[index]
        inverse_unit = 1 / config.unit[index]
        for start in range(0, len(chunk.labels), TILE_ROWS):
            advance_tile(chunk, start, index)
            next_index = min(index + 1, len(rounds) - 1)
            _prefetch_part(bins[next_index], start, len(chunk.labels))
            _prefetch_part(score_cells[next_index], start, len(chunk.labels))
            labels = chunk.labels[start : start + TILE_ROWS]
            weights = chunk.weights[start : start + TILE_ROWS]
            margins = chunk.margins[: len(weights)]

            low, high = _compute_min_max(margins)
            extent = max(high - tolerance, (tolerance - low) * _EDGE_FACTOR) * inverse_unit
            _widen_bins(sums, bins[index], 2 * min(extent, config.max_abs_margin) / config.n_bins)
            _update_minimum(sums, by_class[index], low)
            sums["max_margin"] = max(sums["max_margin"], high)

            _compute_losses(chunk, start, config, index, sums["min_margin"], scratch)
            first = 0
            while first < len(labels):
                stop = _find_run_stop(labels, first)
                class_sums = by_class[index, labels[first]]
                tail_weights[index, 0] += _add_run(
                    margins[:stop],
                    weights,
                    variance_weights[start:],
                    scratch,
                    first,
                    limits[0],
                    sums,
                    class_sums,
                )
                first = stop
            for tail in range(1, len(limits)):
                tail_weights[index, tail] += _sum_weights_up_to(margins, weights, limits[tail])

            bin_margins(margins, config, index, sums["width"], scratch.margin_bins)
            cells = score_cells[index]
            if config.n_classes == 2:
                scores = chunk.scores[0][start : start + len(weights)]
                low, high = _compute_min_max(scores)
                extend_range(score_ranges[index], cells, low, high, scratch.buffer)
                bin_scores(scores, labels, score_ranges[index], scratch.score_cells)
            _add_to_histograms(weights, scratch, bins[index], cells)


@kernel
def _merge_rounds(
    rounds: Array,
    by_class: Array,
    bins: Floats,
    other_rounds: Array,
    other_by_class: Array,
    other_bins: Floats,
) -> None:
    """Merge the extremes and the bins, and rescale all exponential losses to one minimum."""
    half_size = bins.shape[1] // 2
    for index in range(len(rounds)):
        sums, other_sums = rounds[index], other_rounds[index]
        _widen_bins(sums, bins[index], other_sums["width"])
        _update_minimum(sums, by_class[index], other_sums["min_margin"])
        _update_minimum(other_sums, other_by_class[index], sums["min_margin"])
        sums["max_margin"] = max(sums["max_margin"], other_sums["max_margin"])
        shift = min(round(math.log2(sums["width"] / other_sums["width"])), 62)
        for source in range(2 * half_size):
            bins[index, half_size + ((source - half_size) >> shift)] += other_bins[index, source]


@subroutine
def _compute_min_max(values: Floats) -> tuple[float, float]:
    """Return (min, max) with explicit SIMD: LLVM would vectorize it only by assuming no NaN."""
    minima = maxima = broadcast_scalar(values[0])
    n_vectorized = len(values) // (2 * LANE_COUNT) * 2 * LANE_COUNT
    for start in range(0, n_vectorized, 2 * LANE_COUNT):  # Unrolled for a shorter dependency chain.
        vector_a, vector_b = load_vector(values, start), load_vector(values, start + LANE_COUNT)
        pair_min = select_if_greater(vector_a, vector_b, vector_b, vector_a)
        pair_max = select_if_greater(vector_a, vector_b, vector_a, vector_b)
        minima = select_if_greater(minima, pair_min, pair_min, minima)
        maxima = select_if_greater(pair_max, maxima, pair_max, maxima)
    low = -reduce_max(0.0 - minima) + 0.0
    high = reduce_max(maxima)
    for row in range(n_vectorized, len(values)):
        low = min(low, values[row])
        high = max(high, values[row])
    return low, high


@subroutine(fastmath="reassociate")
def _sum_weights_up_to(margins: Floats, weights: Floats, limit: float) -> float:
    total = 0.0
    for row in range(len(margins)):
        weight = weights[row]
        total += weight if margins[row] <= limit else 0.0
    return total


@subroutine(inline=True)
def _find_run_stop(labels: Ints, first: int) -> int:
    """Return the end of the run of equal values that starts at `first` in the sorted `labels`."""
    stop = len(labels) if labels[first] == labels[len(labels) - 1] else first
    while stop < len(labels) and labels[stop] == labels[first]:
        stop += 1
    return stop


@subroutine(fastmath="reassociate")
def _add_run(
    margins: Floats,
    weights: Floats,
    variance_weights: Floats,
    scratch: Scratch,
    first: int,
    limit: float,
    sums: Record,
    class_sums: Record,
) -> float:
    """Add the rows of one class, from row `first` of a tile. Return the weight of their errors."""
    errors = margin_sum = exp_loss = error_exp_loss = log_loss = var_loss = var_squared = 0.0
    for row in range(first, len(margins)):
        weight = weights[row]
        error_weight = weight if margins[row] <= limit else 0.0
        errors += error_weight
        margin_sum += weight * margins[row]
        exp_loss += weight * scratch.exp_losses[row]
        error_exp_loss += error_weight * scratch.exp_losses[row]
        log_loss += weight * scratch.log_losses[row]
        weighted_loss = variance_weights[row] * scratch.log_losses[row]
        var_loss += weighted_loss
        var_squared += weighted_loss * scratch.log_losses[row]
    class_sums["errors"] += errors
    class_sums["exp_loss"] += exp_loss
    class_sums["log_loss"] += log_loss
    sums["margin_sum"] += margin_sum
    sums["error_exp_loss"] += error_exp_loss
    sums["var_log_loss"] += var_loss
    sums["var_log_loss_squared"] += var_squared
    return errors


@subroutine
def bin_margins(
    margins: Floats, config: AccumulatorConfig, index: int, width: float, out: Ints
) -> None:
    """Write to `out` each margin's bin at round `index`, for bins of `width`."""
    tolerance = config.tolerance[index]
    inverse_width = 1 / config.unit[index] / width
    center = np.int32(config.n_bins // 2 - 1)
    last_bin = np.int32(config.n_bins - 1)
    for row in range(len(margins)):
        bin_index = np.int32(np.int32(np.ceil((margins[row] - tolerance) * inverse_width)) + center)
        out[row] = min(max(bin_index, np.int32(0)), last_bin)


@subroutine(inline=True)
def _prefetch_part(histogram: Floats, start: int, n_rows: int) -> None:
    """Prefetch the part of `histogram` proportional to the tile at `start` of `n_rows`."""
    size = len(histogram)
    stop = size * min(start + TILE_ROWS, n_rows) // n_rows
    for index in range(size * start // n_rows, stop, LANE_COUNT):
        prefetch_element(histogram, index)


@subroutine
def _add_to_histograms(weights: Floats, scratch: Scratch, bins: Floats, cells: Floats) -> None:
    """Add each row's weight to its margin bin and, unless `cells` is empty, to its score cell."""
    margin_bins = scratch.margin_bins
    score_cells = scratch.score_cells
    has_cells = len(cells) > 0
    for row in range(len(weights)):
        weight = weights[row]
        bins[margin_bins[row]] += weight
        if has_cells:
            cells[score_cells[row]] += weight


@subroutine(inline=True, fastmath="contract")
def _evaluate_polynomial(coefficients: tuple[float, ...], value: float) -> float:
    """Evaluate by Horner's rule, splitting odd and even powers to halve the dependency chain."""
    square = value * value
    odd_sum, even_sum = coefficients[0], coefficients[1]
    for index in range(2, len(coefficients), 2):
        odd_sum = odd_sum * square + coefficients[index]
        even_sum = even_sum * square + coefficients[index + 1]
    return odd_sum * value + even_sum


@subroutine(inline=True, fastmath="contract")
def _compute_exp(value: float) -> float:
    """Return exp(value) for `value` <= 0, to 1e-14. Unlike libm's `exp`, this vectorizes."""
    power = value * _LOG2_E
    power = power if power > -1000.0 else -1000.0
    exponent = np.rint(power)
    fraction = power - exponent
    series = _evaluate_polynomial(_EXP2_SERIES, fraction)
    return float(series * bits_to_float(float_to_bits(exponent + _EXPONENT_SHIFT) << 52))


@subroutine(inline=True, fastmath="contract")
def _compute_log1p(value: float) -> float:
    """Return log(1 + value) for `value` in [0, 1]. Unlike libm's `log1p`, this vectorizes."""
    return _evaluate_polynomial(_LOG1P_SERIES, value) * value


@subroutine(inline=True, fastmath="contract")
def _compute_log(value: float) -> float:
    bits = float_to_bits(value)
    exponent = bits_to_float((bits >> 52) | _BITS_OF_2_TO_THE_52) - _EXPONENT_SHIFT
    mantissa = bits_to_float((bits & _MANTISSA_MASK) | _BITS_OF_ONE)
    return float(exponent * _LOG_2 + _compute_log1p(mantissa - 1.0))


@subroutine
def _compute_losses(
    chunk: Chunk, start: int, config: AccumulatorConfig, index: int, min_margin: float, out: Scratch
) -> None:
    """Write the exponential and log losses of the tile at `start`, at round `index`, to `out`.

    The first is scaled to exp(min_margin - margin), so that its sum cannot overflow or underflow.
    """
    shift, factor = chunk.shifts[index], config.link_factor[index]
    margins = chunk.margins[: len(chunk.labels[start : start + TILE_ROWS])]
    _compute_exp_losses(margins, min_margin, out.exp_losses)
    if config.is_vote_fraction:
        _compute_vote_losses(chunk, start, factor, out.log_losses)
    elif len(chunk.scores) > 1:
        _compute_softmax_losses(chunk, start, factor, out.buffer, out.log_losses)
    elif factor == 2 and abs(min_margin) + abs(shift) < _MAX_SAFE_MARGIN:
        _derive_log_losses(chunk, start, min_margin, shift, out.exp_losses, out.log_losses)
    else:
        _compute_logistic_losses(chunk, start, factor, out.log_losses)


@subroutine(fastmath="reassociate")
def _compute_exp_losses(margins: Floats, min_margin: float, losses: Floats) -> None:
    for row in range(len(margins)):
        losses[row] = _compute_exp(min_margin - margins[row])


@subroutine(fastmath="reassociate")
def _derive_log_losses(
    chunk: Chunk, start: int, min_margin: float, shift: float, exp_losses: Floats, losses: Floats
) -> None:
    """Use the identity log_loss = log(1 + exp_loss ** 2), with the cutoff's `shift` removed."""
    labels = chunk.labels[start : start + TILE_ROWS]
    negative_scale, positive_scale = math.exp(-min_margin - shift), math.exp(-min_margin + shift)
    for row in range(len(labels)):
        root = exp_losses[row] * (positive_scale if labels[row] else negative_scale)
        root = root if root > _MIN_ROOT else _MIN_ROOT
        loss = _compute_log(1.0 + root * root)
        losses[row] = loss if loss < MAX_LOG_LOSS else MAX_LOG_LOSS


@subroutine(fastmath="reassociate")
def _compute_logistic_losses(chunk: Chunk, start: int, factor: float, losses: Floats) -> None:
    """Write one tile's binary log losses to `losses`, capped at `MAX_LOG_LOSS`."""
    labels = chunk.labels[start : start + TILE_ROWS]
    scores = chunk.scores[0][start:]
    for row in range(len(labels)):
        log_odds = scores[row] * factor
        logit = -log_odds if labels[row] else log_odds  # Of the wrong class.
        loss = (logit if logit > 0.0 else 0.0) + _compute_log1p(_compute_exp(-abs(logit)))
        losses[row] = loss if loss < MAX_LOG_LOSS else MAX_LOG_LOSS


@subroutine(fastmath="reassociate")
def _compute_softmax_losses(
    chunk: Chunk, start: int, factor: float, maxima: Floats, losses: Floats
) -> None:
    """Write one tile's multiclass log losses to `losses`, using `maxima` as scratch space."""
    labels = chunk.labels[start : start + TILE_ROWS]
    margins = chunk.margins
    for row in range(len(labels)):
        true_score = chunk.scores[labels[row], start + row]
        maxima[row] = true_score - min(margins[row], 0.0)
        losses[row] = 0.0  # Until the last loop, this holds the softmax's denominator.
    for output in range(len(chunk.scores)):
        scores = chunk.scores[output][start:]
        for row in range(len(labels)):
            losses[row] += _compute_exp((scores[row] - maxima[row]) * factor)
    for row in range(len(labels)):
        deficit = -margins[row] * factor
        loss = (deficit if deficit > 0.0 else 0.0) + _compute_log(losses[row])
        losses[row] = loss if loss < MAX_LOG_LOSS else MAX_LOG_LOSS


@subroutine(fastmath="reassociate")
def _compute_vote_losses(chunk: Chunk, start: int, factor: float, losses: Floats) -> None:
    """Write one tile's log losses to `losses`, taking vote fractions as probabilities."""
    labels = chunk.labels[start : start + TILE_ROWS]
    for row in range(len(labels)):
        if len(chunk.scores) == 1:
            difference = chunk.scores[0, start + row] * factor
            probability = (1.0 + (difference if labels[row] else -difference)) / 2
        else:
            probability = chunk.scores[labels[row], start + row] * factor
        losses[row] = -_compute_log(min(max(probability, MIN_PROBABILITY), 1.0))
