"""`Timeline`: a sample's sums by period, and the tables in which changes are sought.

A *part* is twice a period's number, plus 1 for the rows without a label.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce

import numpy as np
from scipy.special import expit

from marginboost.inspection.datasets import RowDataset
from marginboost.inspection.dates import format_period
from marginboost.inspection.features import make_bins
from marginboost.inspection.periods.change_points import PeriodTable
from marginboost.inspection.readers import PART
from marginboost.inspection.score_sums import (
    CELL_LOG_ODDS,
    CELL_WEIGHT,
    EXPECTED,
    OBSERVED,
    RESIDUAL_SQUARES,
    RESIDUAL_VARIANCE,
    WEIGHT,
    ScoreSums,
)
from marginboost.sources.columns import Categorical
from marginboost.utils.arrays import Array, Floats, Ints
from marginboost.utils.formatting import join_with_and

_MIN_FREQUENCY_CHANGE = 0.05  # On the scale of a PSI.
_MIN_RESIDUAL_CHANGE = 0.03  # In squared log-odds.
_N_SCORE_BINS = 1, 3, 10  # Few bins detect a change of level best, and many a local change.
_MAX_FEATURES = 300
_MAX_NAMED_RUNS = 3


@dataclass(eq=False)
class Timeline:
    """A sample's sums by part. `period` is the unit of time, or None if there is one period."""

    whole: RowDataset
    sums: Mapping[int, ScoreSums]
    period: str | None

    @cached_property
    def numbers(self) -> list[int]:
        """The periods that have rows, in ascending order."""
        return sorted({part // 2 for part in self.sums})

    def get_name(self, index: int) -> str:
        assert self.period is not None
        return format_period(self.numbers[index], self.period)

    def describe_periods(self, indices: Iterable[int]) -> str:
        """Name the runs of consecutive periods at `indices`; without periods, name the sample."""
        if self.period is None:
            return self.whole.name
        ordered = np.unique(list(indices))
        runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
        names = [" to ".join(dict.fromkeys(map(self.get_name, run[[0, -1]]))) for run in runs]
        if len(runs) > _MAX_NAMED_RUNS:
            n_others = sum(map(len, runs[_MAX_NAMED_RUNS - 1 :]))
            names = [*names[: _MAX_NAMED_RUNS - 1], f"{n_others:,} later periods"]
        return join_with_and(names)

    def get_labelled_sums(self, index: int) -> ScoreSums | None:
        return self.sums.get(2 * self.numbers[index])

    def get_all_sums(self, index: int) -> ScoreSums:
        """Return a period's sums, of which only those that need no labels are meaningful."""
        parts = 2 * self.numbers[index], 2 * self.numbers[index] + 1
        return reduce(ScoreSums.merge, (self.sums[part] for part in parts if part in self.sums))

    @cached_property
    def row_parts(self) -> Ints:
        """The part of each row of the subsample."""
        return np.concatenate(
            [batch.extras[PART] for batch in self.whole.subsample.source.read_batches()]
        )

    @cached_property
    def working_periods(self) -> Ints:
        """The index of the period of each row of the working set."""
        return np.searchsorted(self.numbers, self.row_parts[self.whole.working_set.indices] // 2)

    @cached_property
    def calendar_features(self) -> frozenset[str]:
        """The features that vary only between periods, such as the month."""
        rows, periods = self.whole.working_set, self.working_periods
        first_rows = np.zeros(len(self.numbers), np.intp)
        first_rows[periods] = np.arange(len(periods))
        names = set()
        for name, _, values in rows.columns.values():
            cells = values.codes if isinstance(values, Categorical) else values
            if (cells == cells[first_rows[periods]]).all() and (cells != cells[0]).any():
                names.add(name)
        return frozenset(names)


def build_period_tables(timeline: Timeline, n_mature: int) -> list[list[PeriodTable]]:
    """Return the tables of the outcomes, and those of the scores and the features."""
    rows, n_periods = timeline.whole.working_set, len(timeline.numbers)
    periods = timeline.working_periods
    all_sums = list(map(timeline.get_all_sums, range(n_periods)))
    log_odds = timeline.whole.working_scores.log_odds
    scale = sum(item.weight for item in all_sums) / sum(item.variance_weight for item in all_sums)
    drift_weights = np.array([item.drift_weights for item in all_sums]) * scale
    drift_weights /= rows.compute_design_effect(log_odds)
    frequency_tables, outcome_tables = [_tabulate_frequencies(drift_weights)], []

    has_labels = (timeline.row_parts[rows.indices] % 2 == 0) & (periods < n_mature)
    residuals = np.zeros(len(periods))
    if rows.labels is not None and has_labels.any():
        events = timeline.whole.working_scores.find_events(rows.labels)
        residuals = has_labels * (events - expit(log_odds))
        design_effect = rows.compute_design_effect(residuals)
        outcome_tables += [
            tabulate_score_residuals(timeline, n_mature, n_bins, design_effect)
            for n_bins in _N_SCORE_BINS
        ]
        if rows.n_classes > 2:  # Those residuals say only whether the predictions are right.
            outcome_tables.append(_tabulate_class_residuals(timeline, n_mature, design_effect))
    for column in list(rows.columns.values())[:_MAX_FEATURES]:
        if column.name in timeline.calendar_features:
            continue
        bins = make_bins(column)
        codes = bins.encode_column(column.values)
        sum_by_bin = partial(
            _sum_by_period,
            periods * (bins.missing_bin + 2) + codes,
            (n_periods, bins.missing_bin + 2),
        )
        frequency_tables.append(
            _tabulate_frequencies(
                sum_by_bin(rows.pseudo_counts) / rows.compute_design_effect(codes)
            )
        )
        if outcome_tables:
            weights = rows.pseudo_counts * has_labels / design_effect
            outcome_tables.append(
                _tabulate_residuals(*(sum_by_bin(weights * residuals**power) for power in range(3)))
            )
    return [outcome_tables, frequency_tables]


def _sum_by_period(cells: Array, shape: tuple[int, int], values: Floats) -> Floats:
    return np.bincount(cells, values, shape[0] * shape[1]).reshape(shape).astype(np.float64)


def _tabulate_frequencies(counts: Floats) -> PeriodTable:
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum())
    return PeriodTable(counts, expected, _MIN_FREQUENCY_CHANGE)


def _tabulate_residuals(weights: Floats, sums: Floats, squares: Floats) -> PeriodTable:
    """Take each bin's variance from all periods, since one period has too few events for it."""
    mean_squares = squares.sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-300)
    return PeriodTable(sums, weights * mean_squares, _MIN_RESIDUAL_CHANGE)


def _tabulate_class_residuals(
    timeline: Timeline, n_mature: int, design_effect: float
) -> PeriodTable:
    totals = np.zeros((len(timeline.numbers), *next(iter(timeline.sums.values())).by_class.shape))
    for index in range(n_mature):
        if sums := timeline.get_labelled_sums(index):
            totals[index] = sums.by_class
    squares = totals[:, RESIDUAL_SQUARES]
    scale = squares.sum() / max(totals[:, RESIDUAL_VARIANCE].sum() * design_effect, 1e-300)
    residuals = totals[:, OBSERVED] - totals[:, EXPECTED]
    return _tabulate_residuals(totals[:, WEIGHT] * scale, residuals * scale, squares * scale)


def tabulate_score_residuals(
    timeline: Timeline, n_mature: int, n_bins: int, design_effect: float = 1.0
) -> PeriodTable:
    """Tabulate every labelled row's residual, in bins of the score with about equal weight."""
    sums = [
        timeline.get_labelled_sums(index) if index < n_mature else None
        for index in range(len(timeline.numbers))
    ]
    empty_cells = np.zeros_like(next(iter(timeline.sums.values())).cells)
    cells = np.stack([empty_cells if item is None else item.cells for item in sums], axis=1)
    weights, variance_weights = cells[:2]
    residuals = [0, 1] - expit(cells[CELL_LOG_ODDS] / np.maximum(cells[CELL_WEIGHT], 1e-300))
    # As in `compute_effective_weights`.
    squares = np.square(residuals)
    weights = (
        weights
        * (weights * squares).sum()
        / max((variance_weights * squares).sum() * design_effect, 1e-300)
    )
    starts = np.unique(np.arange(n_bins) * weights.shape[1] // n_bins)
    terms = ((weights * residuals**power).sum(axis=2) for power in range(3))
    return _tabulate_residuals(*(np.add.reduceat(term, starts, axis=1) for term in terms))
