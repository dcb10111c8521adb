"""Conversion of each library's split comparison to `x <= threshold` on float64 input.

A converted threshold is the largest float64 that the library sends left, so rows need no cast.
"""

from typing import Any

import numpy as np

from marginboost.utils.arrays import Floats

_FLOAT32_OVERFLOW = 2.0**128  # The float32 maximum plus one unit in the last place.
_DOWN = np.float32(-np.inf)
_UP = np.float32(np.inf)


def convert_float32_le(threshold: Any) -> Floats:
    """Convert the comparison `float32(x) <= threshold`."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = np.asarray(threshold).astype(np.float32)
        floor = np.where(nearest > threshold, np.nextafter(nearest, _DOWN), nearest)
        neighbours = np.array([floor, np.nextafter(floor, _UP)], np.float64)
        midpoint = neighbours.clip(-_FLOAT32_OVERFLOW, _FLOAT32_OVERFLOW).mean(axis=0)
        # The midpoint itself rounds to whichever neighbour is even.
        rounds_up = midpoint.astype(np.float32) > floor
        upper_bound = np.where(rounds_up, np.nextafter(midpoint, -np.inf), midpoint)
    return np.where(floor == np.inf, np.inf, upper_bound)


def convert_float32_lt(threshold: Any) -> Floats:
    """Convert the comparison `float32(x) < float32(threshold)`. A threshold of -inf is kept."""
    with np.errstate(over="ignore", invalid="ignore"):
        limit = np.asarray(threshold).astype(np.float32)
        return np.where(limit == -np.inf, -np.inf, convert_float32_le(np.nextafter(limit, _DOWN)))


def convert_float32_eq(value: float) -> tuple[float, float]:
    """Return the minimum and maximum float64 that equal `value` after a cast to float32."""
    low = -np.inf if value == -np.inf else np.nextafter(convert_float32_lt(value), np.inf)
    return float(low), float(convert_float32_le(np.float32(value)))


def convert_zeroed_le(threshold: Floats, radius: float) -> Floats:
    """Convert `x <= threshold`, where any `x` within `radius` of zero is first set to zero."""
    boundary = np.where(threshold < 0, np.nextafter(-radius, -np.inf), radius)
    return np.where(np.abs(threshold) <= radius, boundary, threshold)
