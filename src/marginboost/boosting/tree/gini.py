"""Scan one feature of one node for the best cut, by Gini impurity or by weighted error.

A *cut* is a split point in an ordering of the feature's codes. A numeric feature is scanned in code
order, with missing values on each side in turn. Categories are sorted first.
"""

from typing import Any

import numpy as np

from marginboost.jit.decorators import subroutine
from marginboost.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    compute_prefix_sums,
    load_vector,
    reduce_max,
    reduce_sum,
    select_by_mask,
    select_if_greater,
    store_vector,
    to_floats,
    with_lane,
)
from marginboost.jit.struct import Struct
from marginboost.utils.arrays import Floats, Ints, allocate_aligned, allocate_aligned_zeros

CRITERIA = "gini", "error", "entropy"
GINI, ERROR, ENTROPY = range(len(CRITERIA))

NO_GAIN = -1.0
TIE_TOLERANCE = 1e-11  # Relative. Closer gains or weights are equal up to rounding.
_GAIN_NOISE_FLOOR = 1e-26  # The rounding error of a zero gain, which is a squared quantity.
_GINI_TIEBREAK = 1e-6  # Far above `TIE_TOLERANCE`, and negligible relative to a useful edge.
# A bound is raised by far more than the rounding errors of it and of a gain.
_BOUND_FACTOR = 1 + 1e-6
_BOUND_NOISE = 1e-20
_PERFECT_GAIN_FACTOR = 1 - 1e-13  # Within `TIE_TOLERANCE`, so no later feature is chosen.


class ScanBuffers(Struct):
    """One thread's buffers for the split scan.

    The first four describe the current node. They and `prefix_sums` are indexed by position in
    `channels`, because a deep node contains only a few of the classes.

    Attributes
    ----------
    channels : ndarray of shape (n_channels,)
        The classes that have weight in the node, followed by the count channel, if any.
    totals, scales : ndarray of shape (n_channels,)
        The node's quantized total in each of `channels`, and the scale of that class.
    always_left : ndarray of shape (n_channels,)
        The weight that is left of every cut, such as that of missing values.
    codes : ndarray of shape (n_bins,)
        The codes of the current feature, in scan order.
    prefix_sums : ndarray of shape (n_channels, n_bins)
        The cumulative weights along `codes`.
    gains : ndarray of shape (n_bins,)
        The gain of the cut after each of `codes`.
    sides : ndarray of shape (3, n_bins)
        The intermediate sums of `scan_entropy_gains`.
    """

    channels: Ints
    totals: Ints
    scales: Floats
    always_left: Ints
    codes: Ints
    prefix_sums: Ints
    gains: Floats
    sides: Floats


def make_scan_buffers(n_channels: int, n_bins: int) -> ScanBuffers:
    """Allocate the aligned buffers for scanning one feature, padded for vector loads."""
    channels, totals, always_left = allocate_aligned_zeros((3, n_channels), np.int64)
    # Vector loads overrun the last bin. An odd vector count avoids cache set conflicts.
    width = ((n_bins // LANE_COUNT + 2) | 1) * LANE_COUNT
    return ScanBuffers(
        channels=channels,
        totals=totals,
        scales=allocate_aligned_zeros((n_channels,)),
        always_left=always_left,
        codes=allocate_aligned_zeros((width,), np.uint32),
        prefix_sums=allocate_aligned((n_channels, width), np.int64),
        gains=allocate_aligned((width,)),
        sides=allocate_aligned((3, width)),
    )


@subroutine(inline=True)
def compute_tie_bound(best: float) -> float:
    """Return the minimum gain that ties with `best`. A fixed order breaks such ties.

    Rounding therefore cannot give different trees for a weight of k and for k copies of a row.
    """
    return max(best * (1 - TIE_TOLERANCE) - _GAIN_NOISE_FLOOR, 0.0)


@subroutine(inline=True)
def accumulate_bins(
    scan: ScanBuffers, histogram: Ints, offset: int, n_channels: int, n_bins: int, is_listed: bool
) -> None:
    """Set `scan.prefix_sums` from the bins at `offset`: `scan.codes` if `is_listed`, else all."""
    codes = scan.codes
    width = scan.prefix_sums.shape[1]
    if is_listed:  # The last vector reads beyond `n_bins`.
        for index in range(LANE_COUNT):
            codes[n_bins + index] = 0
    for position in range(n_channels):
        bins = histogram[scan.channels[position]][offset:]
        total = broadcast_scalar(0)
        for start in range(0, n_bins, LANE_COUNT):
            cells = broadcast_scalar(0) if is_listed else load_vector(bins, start)
            if is_listed:
                for lane in range(LANE_COUNT):
                    cells = with_lane(cells, lane, bins[codes[start + lane]])
            total = compute_prefix_sums(total, cells, n_bins - start)
            store_vector(scan.prefix_sums, position * width + start, total)


@subroutine(inline=True)
def _load_sides(scan: ScanBuffers, position: int, start: int, scale: float) -> tuple[Any, Any]:
    """Return a channel's weight to the left and to the right of `LANE_COUNT` cuts."""
    prefix_sums = load_vector(scan.prefix_sums, position * scan.prefix_sums.shape[1] + start)
    left = prefix_sums + scan.always_left[position]
    return to_floats(left) * scale, to_floats(scan.totals[position] - left) * scale


@subroutine(inline=True)
def scan_gini_gains(
    scan: ScanBuffers, n_classes: int, n_bins: int, min_rows: int, min_fraction: float
) -> float:
    """Write the gain of every cut to `scan.gains`, and return the maximum, or NO_GAIN.

    A gain is the decrease in weighted impurity times the node's weight: the sum over classes of
    (l R - r L)^2 / (L R), for class weights l and r on sides with total weights L and R. That form
    avoids cancellation when a side or a class has very little weight.

    For example, the histogram [[3, 1, 0], [0, 2, 2]] has prefix sums [[3, 4, 4], [0, 2, 4]]. With
    scales 1 / 8, the first cut gains 2 * 12^2 / (3 * 5) / 64 = 0.3 and the second 1 / 6. The third
    leaves the right side empty, and gets NO_GAIN.
    """
    scales = scan.scales
    min_weight = min_fraction * (1 - TIE_TOLERANCE)
    best_gains = broadcast_scalar(NO_GAIN)
    for start in range(0, n_bins, LANE_COUNT):
        first_left, first_right = _load_sides(scan, 0, start, scales[0])
        left = first_left
        right = first_right
        for position in range(1, n_classes):
            class_left, class_right = _load_sides(scan, position, start, scales[position])
            left = left + class_left
            right = right + class_right
        if n_classes == 2:  # The two terms are equal, and this is their simplest form.
            imbalance = first_left * class_right - first_right * class_left
            squares = 2.0 * imbalance * imbalance
        else:
            squares = broadcast_scalar(0.0)
            for position in range(n_classes):
                class_left, class_right = _load_sides(scan, position, start, scales[position])
                imbalance = class_left * right - class_right * left
                squares = squares + imbalance * imbalance
        gains = _mask_small_sides(left, right, min_weight, squares / (left * right))
        if min_rows > 1:
            rows_left, rows_right = _load_sides(scan, n_classes, start, 1.0)
            gains = _mask_small_sides(rows_left, rows_right, min_rows - 0.5, gains)
        store_vector(scan.gains, start, gains)
        best_gains = select_if_greater(gains, best_gains, gains, best_gains)
    return float(reduce_max(best_gains))


@subroutine(inline=True)
def compute_gain_bound(
    scan: ScanBuffers, histogram: Ints, offset: int, n_classes: int, n_bins: int
) -> float:
    """Return an upper bound on the Gini gain of any split of the `n_bins` bins at `offset`.

    It is the gain of giving each bin its own leaf, which needs no order and no prefix sums.
    """
    node_weight = compute_node_weight(scan, n_classes)
    terms = broadcast_scalar(0.0)
    for start in range(0, n_bins, LANE_COUNT):
        weights = broadcast_scalar(0.0)
        for position in range(n_classes):
            weights = weights + _load_bins(scan, histogram, position, offset + start)
        squares = broadcast_scalar(0.0)
        for position in range(n_classes):
            class_total = scan.totals[position] * scan.scales[position]
            class_weights = _load_bins(scan, histogram, position, offset + start)
            imbalance = class_weights * node_weight - weights * class_total
            squares = squares + imbalance * imbalance
        bin_terms = select_if_greater(weights, 0.0, squares / weights, broadcast_scalar(0.0))
        lane_mask = (1 << min(n_bins - start, LANE_COUNT)) - 1
        terms = terms + select_by_mask(lane_mask, bin_terms, broadcast_scalar(0.0))
    bound = reduce_sum(terms) / node_weight
    return float(bound * _BOUND_FACTOR + _BOUND_NOISE * node_weight * node_weight)


@subroutine(inline=True)
def _load_bins(scan: ScanBuffers, histogram: Ints, position: int, start: int) -> Any:
    cells = load_vector(histogram[scan.channels[position]], start)
    return to_floats(cells) * scan.scales[position]


@subroutine(inline=True)
def compute_node_weight(scan: ScanBuffers, n_classes: int) -> float:
    weight = 0.0
    for position in range(n_classes):
        weight += scan.totals[position] * scan.scales[position]
    return weight


@subroutine(optimize="size")
def scan_error_gains(scan: ScanBuffers, n_classes: int, n_bins: int) -> float:
    """Convert the Gini `scan.gains` to the decrease in weighted error times the node's weight.

    Many cuts leave the error unchanged, so a small multiple of the Gini gain breaks their ties.
    """
    scales = scan.scales
    weight = compute_node_weight(scan, n_classes)
    max_weight = 0.0
    for position in range(n_classes):
        max_weight = max(max_weight, scan.totals[position] * scales[position])
    best_gains = broadcast_scalar(NO_GAIN)
    for start in range(0, n_bins, LANE_COUNT):
        left, right = _load_sides(scan, 0, start, scales[0])
        for position in range(1, n_classes):
            class_left, class_right = _load_sides(scan, position, start, scales[position])
            left = select_if_greater(class_left, left, class_left, left)
            right = select_if_greater(class_right, right, class_right, right)
        decrease = left + right - max_weight
        decrease = select_if_greater(decrease, weight * TIE_TOLERANCE, decrease, 0.0)
        gini_gains = load_vector(scan.gains, start)
        gains = decrease * (weight * (1 - _GINI_TIEBREAK)) + gini_gains * _GINI_TIEBREAK
        gains = select_if_greater(gini_gains, NO_GAIN, gains, NO_GAIN)
        store_vector(scan.gains, start, gains)
        best_gains = select_if_greater(gains, best_gains, gains, best_gains)
    return float(reduce_max(best_gains))


@subroutine(inline=True)
def _mask_small_sides(left: Any, right: Any, limit: float, gains: Any) -> Any:
    """Return `gains`, with NO_GAIN in the lanes where `left` or `right` is at most `limit`."""
    minimum = select_if_greater(left, right, right, left)
    return select_if_greater(minimum, limit, gains, NO_GAIN)


@subroutine(inline=True)
def compute_perfect_gain(scan: ScanBuffers, n_classes: int) -> float:
    """Return the gain of a pure split for two classes, which no cut can exceed; else infinity."""
    weights = scan.totals[0] * scan.scales[0] * scan.totals[1] * scan.scales[1]
    return float(2 * weights * _PERFECT_GAIN_FACTOR if n_classes == 2 else np.inf)


@subroutine(inline=True)
def find_best_cut(scan: ScanBuffers, best: float) -> int:
    """Return the index of the first cut whose gain ties with `best`."""
    cut = 0
    while scan.gains[cut] < compute_tie_bound(best):
        cut += 1
    return cut
