"""Order a feature's categories for the split scan, and penalize high-cardinality features."""

import numpy as np

from marginboost.boosting.tree.gini import ScanBuffers, compute_node_weight
from marginboost.jit.decorators import subroutine
from marginboost.jit.struct import Struct
from marginboost.utils.arrays import Array, Floats, Ints, allocate_aligned

HIGH_CARDINALITY_BINS = 34  # From this many bins, a categorical feature can overfit.
_POWER_ITERATIONS = 4  # Only the order matters, so an approximate axis is sufficient.
_NULL_GAIN_FACTOR = 1.5  # Multiplies the expected gain of randomly assigned categories.
_PRIOR_ROWS = 10.0  # Pseudo-count that shrinks each category towards its node's class fractions.
_KEY_TOLERANCE = 1e-13  # Keys are at most about 1, so a smaller difference is rounding error.
_MIN_NORM = 1e-300  # Avoids a division by zero for an all-zero axis.


class CategoryBuffers(Struct):
    """One thread's sort buffers. The last two are indexed by class, the rest by category."""

    weights: Floats
    keys: Floats
    unsorted_keys: Floats
    unsorted_codes: Ints
    bucket_ends: Ints
    class_fractions: Floats
    axis: Floats


def make_category_buffers(n_classes: int, n_categories: int) -> CategoryBuffers:
    float_buffers = allocate_aligned((3, n_categories))
    integer_buffers = allocate_aligned((2, n_categories + 1), np.int64)
    class_buffers = allocate_aligned((2, n_classes))
    return CategoryBuffers(*float_buffers, *integer_buffers, *class_buffers)


@subroutine(optimize="size")
def sort_categories(
    scan: ScanBuffers,
    buffers: CategoryBuffers,
    histogram: Ints,
    offset: int,
    n_classes: int,
    n_bins: int,
    row_weight: float,
) -> None:
    """Sort `scan.codes` along the direction in which their class fractions vary most.

    With two classes, a prefix of that order is the optimal subset. With more, the direction is the
    first principal component (Coppersmith, Hong and Hosking, 1999). `row_weight` sets the
    shrinkage, and is 0 for low-cardinality features.

    For example, codes 1, 2 and 3 with class weights (1, 3), (4, 0) and (2, 2) have the class 1
    fractions 0.75, 0 and 0.5, so their order is [2, 3, 1].
    """
    codes = scan.codes
    weights = buffers.weights
    keys = buffers.keys
    fractions = buffers.class_fractions
    axis = buffers.axis
    total = compute_node_weight(scan, n_classes)
    for index in range(n_bins):
        weights[index] = _PRIOR_ROWS * row_weight
        for position in range(n_classes):
            cell = histogram[scan.channels[position], offset + codes[index]]
            weights[index] += cell * scan.scales[position]
    for position in range(n_classes):
        fractions[position] = scan.totals[position] * scan.scales[position] / total
        # Start the power iteration from a direction that is distinct for every class.
        axis[position] = 1.0 / (1.5 + position) if n_classes > 2 else float(position)
    for iteration in range(1 + (_POWER_ITERATIONS if n_classes > 2 else 0)):
        if iteration:
            _update_axis(scan, buffers, histogram, offset, n_classes, n_bins)
        center = 0.0
        for position in range(n_classes):
            center += axis[position] * fractions[position]
        for index in range(n_bins):
            projection = center * _PRIOR_ROWS * row_weight
            for position in range(n_classes):
                cell = histogram[scan.channels[position], offset + codes[index]]
                projection += axis[position] * cell * scan.scales[position]
            keys[index] = projection / weights[index] - center if weights[index] > 0 else 0.0
    max_distance = n_bins
    if n_bins >= HIGH_CARDINALITY_BINS:
        max_distance = _sort_into_buckets(scan, buffers, n_bins)
    _sort_by_key(keys, codes, n_bins, max_distance)


@subroutine(inline=True)
def _sort_into_buckets(scan: ScanBuffers, buffers: CategoryBuffers, count: int) -> int:
    """Sort into buckets, which leaves the exact sort little work. Return their maximum size."""
    keys = buffers.keys
    unsorted_keys = buffers.unsorted_keys
    unsorted_codes = buffers.unsorted_codes
    ends = buffers.bucket_ends
    low = high = keys[0]
    ends[0] = 0
    for index in range(count):
        unsorted_keys[index] = keys[index]
        unsorted_codes[index] = scan.codes[index]
        ends[index + 1] = 0
        low = min(low, keys[index])
        high = max(high, keys[index])
    buckets_per_unit = (count - 1) / (high - low + _KEY_TOLERANCE)
    for index in range(count):
        ends[int((unsorted_keys[index] - low) * buckets_per_unit + 1)] += 1
    max_size = 0
    for index in range(count):  # Convert the counts to bucket start offsets.
        max_size = max(max_size, ends[index + 1])
        ends[index + 1] += ends[index]
    for index in range(count):
        bucket = int((unsorted_keys[index] - low) * buckets_per_unit + 1) - 1
        keys[ends[bucket]] = unsorted_keys[index]
        scan.codes[ends[bucket]] = unsorted_codes[index]
        ends[bucket] += 1
    return max_size


@subroutine(inline=True)
def _update_axis(
    scan: ScanBuffers,
    buffers: CategoryBuffers,
    histogram: Ints,
    offset: int,
    n_classes: int,
    n_bins: int,
) -> None:
    """Run one power iteration step, from the categories' projections on the current axis."""
    keys = buffers.keys
    axis = buffers.axis
    norm = _MIN_NORM
    for position in range(n_classes):
        cells = histogram[scan.channels[position]][offset:]
        projection = 0.0
        for index in range(n_bins):
            projection += keys[index] * cells[scan.codes[index]]
        axis[position] = projection * scan.scales[position]
        norm = max(norm, abs(axis[position]))
    for position in range(n_classes):
        axis[position] /= norm


@subroutine(inline=True)
def _sort_by_key(keys: Floats, items: Array, count: int, max_distance: int) -> None:
    """Shellsort `keys` and `items` in place. Keys equal up to rounding are ordered by item.

    `max_distance` is about how far a key may be from its sorted position.
    """
    gap = 1
    while gap < max_distance // 9:
        gap = 3 * gap + 1
    while gap:
        for start in range(gap, count):
            key = keys[start]
            item = items[start]
            index = start
            while index >= gap:
                difference = keys[index - gap] - key
                if difference < -_KEY_TOLERANCE or (
                    difference <= _KEY_TOLERANCE and items[index - gap] < item
                ):
                    break
                keys[index] = keys[index - gap]
                items[index] = items[index - gap]
                index -= gap
            keys[index] = key
            items[index] = item
        gap //= 3


@subroutine(inline=True)
def estimate_null_gain(scan: ScanBuffers, n_classes: int, n_bins: int, row_weight: float) -> float:
    """Return a gain that `n_bins` randomly assigned categories rarely exceed."""
    total = square_sum = 0.0
    for position in range(n_classes):
        weight = scan.totals[position] * scan.scales[position]
        total += weight
        square_sum += weight * weight
    expected_gain = (n_bins - 1) * row_weight * (total - square_sum / total) / (n_classes - 1)
    return _NULL_GAIN_FACTOR * expected_gain
