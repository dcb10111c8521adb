"""Indexing, slicing and `range` in kernels, and the mode that checks their bounds."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from marginboost.jit import simd
from marginboost.jit.decorators import kernel, subroutine


@kernel
def sum_slice(values, start, stop, step):
    window = values[1][start:stop]
    total = 100 * len(window) + values[-1, -1] + values[0][-2:][0]
    for index in range(0 if step > 0 else len(window) - 1, len(window) if step > 0 else -1, step):
        total += window[index] * (index + 1)
    return total


@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from([-3, -1, 1, 2, 9]))
def test_indices_slices_and_ranges_match_python(start, stop, step):
    arguments = np.arange(18).reshape(3, 6) ** 2, start, stop, step
    assert sum_slice(*arguments) == sum_slice.py_func(*arguments)


@subroutine
def read_values(values, access_kind, index):
    if access_kind == 0:
        return values[0, index]
    if access_kind == 1:
        values[index, 0] = 0
    if access_kind == 2:
        return values[0][index:][0]
    if access_kind == 3:
        return simd.reduce_max(simd.load_vector(values, index))
    return 0.0


@kernel
def access_values(values, access_kind, index):
    return read_values(values, access_kind, index)


ACCESS_CODES = {"load": 0, "store": 1, "slice": 2, "vector": 3}


@pytest.mark.parametrize(
    ("access_kind", "last_valid_index", "invalid_index"),
    [("load", 3, -1), ("load", 3, 4), ("store", 2, -1), ("slice", 3, -1), ("vector", 4, 5)],
)
def test_bounds_check_aborts_on_invalid_index(access_kind, last_valid_index, invalid_index):
    indices = map(str, (last_valid_index, invalid_index))
    command = [sys.executable, "-u", __file__, access_kind, *indices]
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode != 0
    expected = f"{last_valid_index} is valid\nIndex {invalid_index} is out of bounds"
    assert process.stdout.startswith(expected), process.stderr


if __name__ == "__main__":
    for argument in sys.argv[2:]:
        access_values(np.zeros((3, 4)), ACCESS_CODES[sys.argv[1]], int(argument))
        print(argument, "is valid")
