import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from marginboost.importers.split_thresholds import (
    convert_float32_eq,
    convert_float32_le,
    convert_float32_lt,
    convert_zeroed_le,
)

FLOAT32_MAX = float(np.finfo(np.float32).max)


def cast_float32(value):
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def get_next_float(value):
    return np.nextafter(value, np.inf)


@given(st.floats(allow_nan=False, max_value=1e300) | st.floats(-10, 10, width=32))
@example(FLOAT32_MAX)
@example(-FLOAT32_MAX)
@example(-np.inf)
@example(0.0)
def test_convert_float32_le(threshold):
    converted = convert_float32_le(np.float64(threshold))
    assert cast_float32(converted) <= threshold < cast_float32(get_next_float(converted))


@given(st.floats(min_value=-FLOAT32_MAX, width=32))
@example(np.inf)
@example(-FLOAT32_MAX)
@example(0.0)
def test_convert_float32_lt(threshold):
    converted = convert_float32_lt(threshold)
    assert cast_float32(converted) < threshold <= cast_float32(get_next_float(converted))


@given(st.floats(-1e30, 1e30))
def test_convert_float32_eq(value):
    low, high = convert_float32_eq(value)
    assert cast_float32(np.nextafter(low, -np.inf)) < cast_float32(low) == cast_float32(value)
    assert cast_float32(get_next_float(high)) > cast_float32(high) == cast_float32(value)


@given(st.sampled_from([-1.0, 0.0, 1.0]) | st.floats(-2, 2))
def test_convert_zeroed_le(threshold):
    converted = convert_zeroed_le(np.float64(threshold), 1.0)
    zeroed, next_zeroed = (0 if abs(x) <= 1 else x for x in (converted, get_next_float(converted)))
    assert zeroed <= threshold < next_zeroed


def test_infinite_threshold_is_preserved():
    assert convert_float32_le(np.inf) == np.inf
