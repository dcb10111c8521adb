"""The search for the periods at which a series of samples changes."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from marginboost.utils.arrays import Floats, Ints

MAX_SPANS = 25
MAX_GROUPS = 5  # Each gets a whole review.
_MIN_VARIANCE = 10.0  # Roughly a number of rows or events. Below it, a bin is not compared.
_ALL_LENGTHS = 4  # Intervals up to this length are all tried; longer ones, geometrically spaced.
_LENGTH_RATIO = 1.4


class PeriodTable(NamedTuple):
    """Sums for each period and bin, whose ratio is constant over time if nothing changes.

    Attributes
    ----------
    sums, variances : ndarray of shape (n_periods, n_bins)
        Such as counts or residuals, and the variance of each.
    min_size : float
        The smallest mean squared change of the ratio that counts.
    """

    sums: Floats
    variances: Floats
    min_size: float

    def compare(self, starts: Ints, stops: Ints, span: tuple[int, int]) -> Floats:
        """Return the z-score of each interval against the rest of `span`; 0 if it is small."""
        totals = np.pad(np.cumsum([self.sums, self.variances], axis=1), ((0, 0), (1, 0), (0, 0)))
        inside = totals[:, stops] - totals[:, starts]
        outside = (totals[:, span[1]] - totals[:, span[0]])[:, None] - inside
        return self.compare_totals(inside, outside)

    def compare_totals(self, inside: Floats, outside: Floats) -> Floats:
        """Like `compare`, for two arrays of sums and variances of shape (2, n_pairs, n_bins)."""
        is_compared = np.minimum(inside[1], outside[1]) >= _MIN_VARIANCE
        with np.errstate(invalid="ignore", divide="ignore"):
            precisions = np.where(is_compared, 1 / (1 / inside[1] + 1 / outside[1]), 0)
            changes = np.where(is_compared, inside[0] / inside[1] - outside[0] / outside[1], 0)
        statistics = (precisions * np.square(changes)).sum(axis=1)
        dof = np.maximum(is_compared.sum(axis=1), 1)
        is_large = statistics - dof > self.min_size * precisions.sum(axis=1)
        # Wilson and Hilferty's transform of a chi-squared statistic.
        z_scores = (np.cbrt(statistics / dof) - 1 + 2 / (9 * dof)) / np.sqrt(2 / (9 * dof))
        return np.where(is_large, z_scores, 0.0)


def find_spans(
    table_sets: Sequence[Sequence[PeriodTable]], n_periods: int, alpha: float
) -> list[int]:
    """Return the first period of each span without a change, and then `n_periods`.

    Each of `table_sets` is exhausted before the next, in case there are more changes than
    `MAX_SPANS` allows. `alpha` is the probability of any false change in the whole series.
    """
    bounds = [0, n_periods]
    for tables in filter(None, table_sets):
        n_tests = len(table_sets) * len(tables) * max(len(_list_intervals(0, n_periods)[0]), 1)
        threshold = -ndtri(alpha / n_tests)
        find_interval = cache(partial(_find_best_interval, tables))
        for _ in range(2 * MAX_SPANS):
            z_score, interval = max(map(find_interval, pairwise(bounds)))
            new_bounds = sorted({*bounds, *interval})
            new_bounds = _drop_weak_bounds(tables, new_bounds, set(interval) - set(bounds), alpha)
            if z_score < threshold or new_bounds == bounds or len(new_bounds) > MAX_SPANS + 1:
                break
            bounds = new_bounds
    # A bound that was misplaced by a period can be made redundant by a later one.
    return _drop_weak_bounds(
        [table for tables in table_sets for table in tables], bounds, set(bounds[1:-1]), alpha
    )


def group_spans(
    tables: Sequence[PeriodTable], bounds: Sequence[int], alpha: float
) -> list[list[int]]:
    """Return the periods of each group of spans that do not differ, in order of first period.

    If there are over `MAX_GROUPS`, the most similar groups are merged although they differ.
    """
    groups = [list(range(start, stop)) for start, stop in pairwise(bounds)]
    while len(groups) > 1:
        first, second = np.triu_indices(len(groups), 1)
        z_scores = np.zeros(len(first))
        for table in tables:
            totals = np.stack(
                [np.array(table[:2])[:, group].sum(axis=1) for group in groups], axis=1
            )
            z_scores = np.maximum(
                z_scores, table.compare_totals(totals[:, first], totals[:, second])
            )
        best = z_scores.argmin()
        if len(groups) <= MAX_GROUPS and z_scores[best] >= -ndtri(alpha / len(tables)):
            break
        groups[first[best]] = sorted(groups[first[best]] + groups.pop(second[best]))
    return groups


def _list_intervals(start: int, stop: int) -> tuple[Ints, Ints]:
    """Return the starts and stops of every suffix, and of intervals of selected lengths."""
    n_periods = stop - start
    powers = np.arange(np.log(max(n_periods, 1)) // np.log(_LENGTH_RATIO) + 1)
    lengths = {*range(1, _ALL_LENGTHS + 1), *(_LENGTH_RATIO**powers).astype(int).tolist()}
    intervals = [(first, stop) for first in range(start + 1, stop)]
    intervals += [
        (first, first + length)
        for length in sorted(lengths)
        for first in range(start + 1, stop - length)
    ]
    starts, stops = np.array(intervals, np.intp).reshape(-1, 2).T
    return starts, stops


def _find_best_interval(
    tables: Sequence[PeriodTable], span: tuple[int, int]
) -> tuple[float, tuple[int, int]]:
    starts, stops = _list_intervals(*span)
    if not len(starts):
        return 0.0, span
    z_scores = np.max([table.compare(starts, stops, span) for table in tables], axis=0)
    best = z_scores.argmax()
    return float(z_scores[best]), (int(starts[best]), int(stops[best]))


def _drop_weak_bounds(
    tables: Sequence[PeriodTable], bounds: list[int], candidates: set[int], alpha: float
) -> list[int]:
    """Remove those of `candidates` whose two neighbouring spans do not differ, weakest first."""
    bounds = list(bounds)
    while candidates := candidates & set(bounds[1:-1]):
        z_scores = {
            bound: max(
                table.compare(np.array([bound]), np.array([stop]), (start, stop))[0]
                for table in tables
            )
            for start, bound, stop in zip(bounds, bounds[1:], bounds[2:], strict=False)
            if bound in candidates
        }
        weakest = min(z_scores, key=z_scores.__getitem__)
        if z_scores[weakest] >= -ndtri(alpha / len(tables)):
            break
        bounds.remove(weakest)
    return bounds
