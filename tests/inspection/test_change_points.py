"""`find_spans` and `PeriodTable.compare`, against a plain formula and in simulation."""

import numpy as np
import pytest
from scipy import stats

from marginboost.inspection.periods.change_points import MAX_SPANS, PeriodTable, find_spans


def draw_table(means, seed, variance=100.0, min_size=0.0):
    """Return normal sums in 3 bins, whose ratio to `variance` has each period's mean."""
    variances = np.full((len(means), 3), variance)
    noise = np.random.default_rng(seed).normal(size=variances.shape) * np.sqrt(variances)
    return PeriodTable(np.asarray(means)[:, None] * variances + noise, variances, min_size)


def test_z_score_matches_chi_squared_test():
    table = draw_table([0, 0, 0.2, 0.2, 0, 0, 5], seed=0)
    difference = table.sums[2:4].sum(axis=0) / 200 - table.sums[[1, 4, 5]].sum(axis=0) / 300
    p_value = stats.chi2.sf((difference**2 / (1 / 200 + 1 / 300)).sum(), 3)
    actual = table.compare(np.array([2]), np.array([4]), (1, 6))
    assert actual == pytest.approx([stats.norm.isf(p_value)], rel=0.05)


@pytest.mark.parametrize(
    "expected",
    [[0, 1], [0, 24], [0, 1, 2], [0, 1, 24], [0, 23, 24], [0, 9, 10, 24], [0, 5, 11, 19, 24]],
    ids=str,
)
def test_large_changes_are_found_exactly(expected):
    means = np.repeat(np.arange(len(expected) - 1) % 2, np.diff(expected))
    assert find_spans([[draw_table(means, 1)]], len(means), 0.01) == expected


def test_false_alarm_rate_is_below_alpha():
    spans = [find_spans([[draw_table(np.zeros(24), seed)]], 24, 0.05) for seed in range(100)]
    assert sum(bounds != [0, 24] for bounds in spans) <= 5


def test_moderate_change_is_dated_to_one_period():
    means = 0.2 * (np.arange(24) >= 14)
    spans = [find_spans([[draw_table(means, seed)]], 24, 0.01) for seed in range(100)]
    assert sum(len(bounds) == 3 and abs(bounds[1] - 14) <= 1 for bounds in spans) >= 90


def test_change_below_min_size_is_ignored():
    table = draw_table([0, 0, 0.1, 0.1], 0, variance=1e6, min_size=0.02)
    assert find_spans([[table]], 4, 0.01) == [0, 4]


def test_first_table_set_has_priority_at_max_spans():
    first, second = draw_table(np.arange(24) >= 13, 0), draw_table(np.arange(24) // 2 * 5, 1)
    bounds = find_spans([[first], [second]], 24, 0.01)
    assert 13 in bounds
    assert len(bounds) <= MAX_SPANS + 1
