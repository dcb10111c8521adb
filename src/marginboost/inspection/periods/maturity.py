"""Detection of labels that are incomplete because the latest outcomes are not known yet."""

import numpy as np
from scipy.special import ndtr

from marginboost.inspection.periods.timeline import Timeline, tabulate_score_residuals
from marginboost.inspection.score_sums import EXPECTED, OBSERVED, ScoreSums

# Labels look immature if the latest periods have under this fraction of the usual coverage.
_MAX_IMMATURE_COVERAGE = 0.85
_N_MATURE_PERIODS = 6  # The periods before those, whose rate is the comparison.
_IMMATURITY_SIGNIFICANCE = 0.05
_N_FALLING_PERIODS = 3
_MAX_FALLING_RATIO = 0.7


def find_mature_periods(timeline: Timeline) -> tuple[int, list[str]]:
    """Return the number of leading periods whose labels can be used, and any warning."""
    n_periods = len(timeline.numbers)
    labelled = list(map(timeline.get_labelled_sums, range(n_periods)))
    coverage = np.array(
        [
            sums.weight / timeline.get_all_sums(index).weight if sums else 0.0
            for index, sums in enumerate(labelled)
        ]
    )
    stop = len(np.trim_zeros(coverage, "b"))
    if stop < 2:
        return n_periods, []
    usual_coverage = np.median(coverage[: (stop + 1) // 2])
    start = len(np.trim_zeros(coverage[:stop] >= _MAX_IMMATURE_COVERAGE * usual_coverage, "b"))
    sums, variances, _ = (
        np.ravel(item) for item in tabulate_score_residuals(timeline, n_periods, 1)
    )

    def test_change(first: int) -> bool:
        """Test the periods from `first` against those before them."""
        sides = slice(max(first - _N_MATURE_PERIODS, 0), first), slice(first, stop)
        totals, precisions = (
            np.array([item[side].sum() + 1e-300 for side in sides]) for item in (sums, variances)
        )
        z_score = np.ptp(totals / precisions) / np.sqrt((1 / precisions).sum())
        return bool(2 * ndtr(-z_score) < _IMMATURITY_SIGNIFICANCE)

    if start < stop:
        note = (
            f"The labels of {timeline.describe_periods(range(start, stop))} look immature: only "
            f"{coverage[start:stop].mean():.0%} of those rows have one. If early outcomes are "
            "known first, their rate is biased"
        )
        if test_change(start):
            return start, [f"{note}. It differs from the earlier rate, so they were not used."]
        return n_periods, [f"{note}, though so far it is like the earlier rate."]
    # An outcome that is not known yet may instead be recorded as the common class.
    ratios = np.array([_compute_minority_ratio(item) for item in labelled[:stop] if item])
    latest, earlier = ratios[-_N_FALLING_PERIODS:], ratios[:-_N_FALLING_PERIODS]
    is_falling = (
        len(earlier) and (np.diff(latest) < 0).all() and latest[-1] < _MAX_FALLING_RATIO * latest[0]
    )
    if (
        is_falling
        and latest[-1] < _MAX_FALLING_RATIO * np.median(earlier)
        and test_change(stop - 1)
    ):
        return n_periods, [
            f"The labels may be immature: the rarer class grows ever rarer up to "
            f"{timeline.get_name(stop - 1)}. If its latest outcomes are not known yet, blank them."
        ]
    return n_periods, []


def _compute_minority_ratio(sums: ScoreSums) -> float:
    """Return observed over expected, for the classes other than the most probable."""
    is_minor = np.arange(sums.by_class.shape[1]) != sums.by_class[EXPECTED].argmax()
    return float(sums.by_class[OBSERVED, is_minor].sum() / sums.by_class[EXPECTED, is_minor].sum())
