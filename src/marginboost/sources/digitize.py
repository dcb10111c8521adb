"""Mapping of values to their rank among sorted cuts: the bin codes for fitting and prediction."""

import numpy as np

from marginboost.jit.decorators import kernel, subroutine, to_signed
from marginboost.jit.intrinsics import count_below, select_or_zero
from marginboost.utils.arrays import Floats, Ints, allocate_aligned

MISSING_CODE = 0
_FANOUT = 16
_MAX_LINEAR_CUTS = 12


@subroutine(inline=True)
def rank_value(value: float, cuts: Floats) -> int:
    """Return 1 plus the number of `cuts` below `value`, or `MISSING_CODE` for NaN."""
    low = 0
    size = len(cuts)
    while size > 0:
        half = (size + 1) >> 1
        low += select_or_zero(cuts[low + half - 1] < value, half)
        size -= half
    return MISSING_CODE if np.isnan(value) else low + 1


def rank_columns(values: Floats, indices: Ints, cuts: Floats, offsets: Ints, codes: Ints) -> None:
    """Set `codes[i]` to the ranks of `values[indices[i]]` in `cuts[offsets[i]:offsets[i + 1]]`."""
    tree = allocate_aligned((_FANOUT * (_FANOUT + 1),))
    _rank_columns(values, indices, cuts, offsets, codes, tree)


@subroutine
def _rank_in_lockstep(values: Floats, cuts: Floats, ranks: Ints) -> None:
    """Run `rank_value` on all rows in lockstep, so that their cache misses overlap."""
    for row in range(len(values)):
        ranks[row] = 0
    size = len(cuts)
    while size > 0:
        half = (size + 1) >> 1
        probes = cuts[half - 1 :]
        size = size - half
        for row in range(len(values)):
            ranks[row] += select_or_zero(probes[ranks[row]] < values[row], half)
    for row in range(len(values)):
        ranks[row] += not np.isnan(values[row])


@kernel
def _rank_columns(
    values: Floats, indices: Ints, cuts: Floats, offsets: Ints, codes: Ints, tree: Floats
) -> None:
    """Write to `codes` 0 for NaN, and otherwise 1 plus the number of cuts below the value."""
    for index in range(len(indices)):
        feature_cuts = cuts[offsets[index] : offsets[index + 1]]
        column = values[indices[index]]
        ranks = codes[index]
        if len(feature_cuts) >= _FANOUT * _FANOUT:
            _rank_in_lockstep(column, feature_cuts, ranks)
            continue
        if len(feature_cuts) <= _MAX_LINEAR_CUTS:  # One cut at a time over all rows vectorizes.
            for row in range(len(column)):
                ranks[row] = not np.isnan(column[row])
            for cut in feature_cuts:
                for row in range(len(column)):
                    ranks[row] += cut < column[row]
            continue
        # A search tree of depth 2, with one SIMD comparison per node.
        for leaf in range(_FANOUT * _FANOUT):
            tree[_FANOUT + leaf] = feature_cuts[leaf] if leaf < len(feature_cuts) else np.inf
        for group in range(_FANOUT):
            tree[group] = tree[_FANOUT * (group + 2) - 1]
        # Two loops, because in a fused loop a row's second comparison would stall on its first.
        for row in range(len(column)):
            ranks[row] = _FANOUT * count_below(tree, 0, column[row])
        for row in range(len(column)):
            group_rank = count_below(tree, _FANOUT + to_signed(ranks[row]), column[row])
            ranks[row] += group_rank + (not np.isnan(column[row]))
