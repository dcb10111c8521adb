"""Convert one feature's Gini gains to entropy gains, and relate the two criteria."""

import math

import numpy as np

from marginboost.boosting.tree.gini import NO_GAIN, ScanBuffers, compute_node_weight
from marginboost.jit.decorators import subroutine
from marginboost.jit.intrinsics import bits_to_float, float_to_bits
from marginboost.jit.simd import LANE_COUNT

_NOISE_FLOOR = 1e-13  # A smaller decrease is rounding error, and must tie with none.
_MANTISSA_BITS = 52
_BITS_OF_SQRT_HALF = 0x3FE6A09E667F3BCD
_LOG_2 = math.log(2)
# log(x) = 2 atanh(s), for s = (x - 1) / (x + 1). These terms in s^2 reach float64 precision.
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))


@subroutine
def scan_entropy_gains(scan: ScanBuffers, n_classes: int, n_bins: int) -> float:
    """Convert the Gini `scan.gains` to the decrease in weighted entropy times the node's weight.

    Return the maximum, or NO_GAIN. A cut that has NO_GAIN keeps it.
    """
    node_weight = compute_node_weight(scan, n_classes)
    n_cuts = (n_bins + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT  # Whole vectors are faster.
    left_weights, right_weights, decreases = scan.sides[0], scan.sides[1], scan.sides[2]
    for cut in range(n_cuts):
        left_weights[cut] = right_weights[cut] = decreases[cut] = 0.0
    node_entropy = 0.0
    for position in range(n_classes):
        scale = scan.scales[position] / node_weight
        total, always_left = scan.totals[position], scan.always_left[position]
        prefix_sums = scan.prefix_sums[position]
        node_entropy -= _multiply_by_log(total * scale)
        for cut in range(n_cuts):
            left = (prefix_sums[cut] + always_left) * scale
            right = (total - prefix_sums[cut] - always_left) * scale
            left_weights[cut] += left
            right_weights[cut] += right
            decreases[cut] += _multiply_by_log(left) + _multiply_by_log(right)
    for cut in range(n_cuts):
        decreases[cut] -= _multiply_by_log(left_weights[cut]) + _multiply_by_log(right_weights[cut])
    gain_scale = node_weight * node_weight
    best_gain = NO_GAIN
    for cut in range(n_bins):
        if scan.gains[cut] != NO_GAIN:
            decrease = node_entropy + decreases[cut]
            scan.gains[cut] = decrease * gain_scale if decrease > _NOISE_FLOOR else 0.0
            best_gain = max(best_gain, scan.gains[cut])
    return best_gain


@subroutine(optimize="size")
def compute_gini_ratios(scan: ScanBuffers, n_classes: int) -> tuple[float, float]:
    """Return the maximum ratio of a cut's entropy gain to its Gini gain, and that of a weak cut.

    Mutual information is at most Pearson's chi-square, and about half of it for a weak effect.
    """
    node_weight = compute_node_weight(scan, n_classes)
    min_fraction = impurity = 1.0
    for position in range(n_classes):
        fraction = scan.totals[position] * scan.scales[position] / node_weight
        min_fraction = min(min_fraction, fraction)
        impurity -= fraction * fraction
    impurity = max(impurity, min_fraction)  # Rounding may have canceled it.
    max_ratio = 1 / (2 * min_fraction * (1 - min_fraction) if n_classes == 2 else min_fraction)
    return max_ratio, (n_classes - 1) / (2 * impurity)


@subroutine(inline=True, fastmath="contract")
def _multiply_by_log(value: float) -> float:
    """Return `value * log(value)`, or 0 for 0. Unlike libm's `log`, this vectorizes."""
    bits = float_to_bits(value)
    exponent = (bits - _BITS_OF_SQRT_HALF) >> _MANTISSA_BITS
    mantissa = bits_to_float(bits - (exponent << _MANTISSA_BITS))  # From sqrt(1/2) to sqrt(2).
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for index in range(len(_ATANH_SERIES)):
        series = series * (ratio * ratio) + _ATANH_SERIES[index]
    return float(value * (np.int32(exponent) * _LOG_2 + ratio * series))
