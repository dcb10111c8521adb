"""Confidence intervals and hypothesis tests.

A row's weight is a sampling weight, unless weights are counts. Functions that depend on the
difference take `variance_weights`: each row's weight in the variance of a weighted sum. That is
its squared weight, or for counts its weight.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from marginboost.utils.arrays import Bools, Floats, Ints, compute_effective_size
from marginboost.utils.errors import make_parameter_error

SIGNIFICANCE = 0.05
Z_95 = NormalDist().inv_cdf(1 - SIGNIFICANCE / 2)  # A 95% half-width, in standard errors.
_N_AUC_CANDIDATES = 20_001
_AUC_PRIOR_SIZE = 20  # With this many rows of a class, DeLong's variance gets half of the weight.


class Change(NamedTuple):
    """A quantity on two sides, with a test of their difference.

    Attributes
    ----------
    before : float
        The value on the first side.
    after : float
        The value on the second side.
    p_value : float or None
        The p-value of a two-sided test of no difference, or None if there is no test.
    interval : tuple of (float, float) or None
        The 95% interval of `change`, or None if there is no test.
    """

    before: float
    after: float
    p_value: float | None = None
    interval: tuple[float, float] | None = None

    @property
    def change(self) -> float:
        """`after` minus `before`."""
        return 0.0 if self.is_unchanged else self.after - self.before

    @property
    def is_unchanged(self) -> bool:
        """Whether the sides are equal up to rounding error."""
        return math.isclose(self.before, self.after, rel_tol=1e-12)

    @property
    def is_finding(self) -> bool:
        """Whether the change is statistically significant: `p_value` is below 0.05."""
        return self.p_value is not None and self.p_value < SIGNIFICANCE and not self.is_unchanged

    def scale_variance(self, design_effect: float) -> Change:
        """Return this test with its variance multiplied, by the normal approximation."""
        from scipy.special import ndtr, ndtri

        if self.p_value is None or self.interval is None:
            return self
        factor = math.sqrt(design_effect)
        low, high = (self.change + factor * (bound - self.change) for bound in self.interval)
        p_value = 2 * float(ndtr(ndtri(self.p_value / 2) / factor))
        return self._replace(p_value=p_value, interval=(low, high))


class Estimate(NamedTuple):
    """A statistic of one sample, its variance (NaN if unknown), and the effective sample size."""

    value: float
    variance: float
    size: float

    @classmethod
    def from_biased(cls, value: float, variance: float, size: float) -> Estimate:
        """Clip the biased `variance` at 0 and apply Bessel's correction."""
        return cls(float(value), float(correct_bias(max(variance, 0.0), size)), size)


class Outcomes(NamedTuple):
    """The predicted log-odds and observed frequency of an event, for rows or groups of rows.

    The event is the second of two classes. With more classes, it is a correct prediction.
    """

    log_odds: Floats
    observed: Floats
    weights: Floats
    variance_weights: Floats

    def select_rows(self, rows: Any) -> Outcomes:
        return Outcomes(*(column[rows] for column in self))

    def scale_variance(self, design_effect: float) -> Outcomes:
        return self._replace(variance_weights=self.variance_weights * design_effect)


def compute_variance_from_sums(
    mean: float, weight_sum: float, sum_v: float, sum_vx: float, sum_vxx: float
) -> float:
    """Return the biased variance of the weighted `mean` of x, given variance weights v."""
    return (sum_vxx - 2 * mean * sum_vx + mean**2 * sum_v) / weight_sum / weight_sum


def correct_bias(variance: Any, size: float) -> Any:
    """Apply Bessel's correction to `variance`. The result is NaN for a `size` of 1 or less."""
    return variance * (size / (size - 1) if size > 1 + 1e-9 else math.nan)


def compute_wilson_interval(fraction: Any, size: Any, level: float = 0.95) -> tuple[Floats, Floats]:
    """Return Wilson's score interval, which is valid even for a `fraction` of 0 or 1."""
    if not 0 < level < 1:
        raise make_parameter_error("level", "between 0 and 1", level)
    shrinkage = NormalDist().inv_cdf((1 + level) / 2) ** 2 / size
    center = (fraction + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(shrinkage * fraction * (1 - fraction) + shrinkage**2 / 4) / (1 + shrinkage)
    return np.clip(center - half_width, 0, fraction), np.clip(center + half_width, fraction, 1)


def estimate_mean(values: Floats, weights: Floats, variance_weights: Floats) -> Estimate:
    """Return the weighted mean of `values`, with its sandwich variance."""
    mask = weights > 0
    total = weights.sum()
    size = float(compute_effective_size(total, variance_weights.sum()))
    with np.errstate(over="ignore", invalid="ignore"):
        mean = float((values[mask] * weights[mask]).sum() / total)
        squares = np.square(values[mask] - mean) * variance_weights[mask]
        variance = float(squares.sum() / total / total)
    return Estimate.from_biased(mean, variance, size)


def compute_placements(scores: Floats, is_positive: Bools, weights: Floats) -> Floats:
    """Return, for each row, the fraction of the other class that it is ranked correctly against.

    Ties have weight 0.5. The mean of these placement values over either class is the AUC.
    """
    _, ranks = np.unique(scores, return_inverse=True)
    positives = np.bincount(ranks, weights * is_positive)
    negatives = np.bincount(ranks, weights * ~is_positive)
    negatives_below = (np.cumsum(negatives) - negatives / 2) / negatives.sum()
    positives_above = 1 - (np.cumsum(positives) - positives / 2) / positives.sum()
    return np.asarray(np.where(is_positive, negatives_below[ranks], positives_above[ranks]))


def estimate_auc(
    placements: Floats, is_positive: Bools, weights: Floats, variance_weights: Floats
) -> Estimate:
    """Return the mean of `placements`, which may be differences, with DeLong's variance."""
    positive, negative = (
        estimate_mean(placements[rows], weights[rows], variance_weights[rows])
        for rows in (is_positive, ~is_positive)
    )
    size = min(positive.size, negative.size)
    return Estimate(positive.value, positive.variance + negative.variance, size)


def compute_auc_interval(
    auc: float, variance: float, class_sizes: Floats, z: float = Z_95
) -> tuple[float, float]:
    """Return the score interval of an AUC, which is valid for few events and for an AUC of 1.

    The variance at each candidate AUC is Hanley and McNeil's, with Newcombe's symmetric sizes. It
    is rescaled to DeLong's `variance`, as far as the smaller of the `class_sizes` can estimate it.
    """
    candidates = np.linspace(0, 1, _N_AUC_CANDIDATES)
    values = np.append(candidates, auc)
    odds_terms = (1 - values) / (2 - values) + values / (1 + values)
    pair_terms = 1 + max(class_sizes.mean() - 1, 0) * odds_terms
    variances = values * (1 - values) * pair_terms / class_sizes.prod()
    factor = 1.0
    if variance >= 0 and variances[-1] > 0:
        reliability = class_sizes.min() / (class_sizes.min() + _AUC_PRIOR_SIZE)
        factor += reliability * (variance / variances[-1] - 1)
    accepted = values[np.square(values - auc) <= z**2 * factor * variances]
    return float(accepted.min()), float(accepted.max())


def compute_design_effect(terms: Floats, groups: Ints) -> float:
    """Return the cluster-robust variance of the sum of centred `terms`, over the plain variance."""
    plain_variance = float(np.square(terms).sum())
    cluster_sums = np.bincount(groups, terms)
    n_groups = np.count_nonzero(np.bincount(groups))
    if n_groups < 2:
        return float(len(terms))
    if not plain_variance:
        return 1.0
    cluster_variance = float(np.square(cluster_sums).sum()) * n_groups / (n_groups - 1)
    return max(cluster_variance / plain_variance, 1.0)


def run_jeffreys_test(n_events: Any, n_rows: Any, probability: Any) -> Any:
    """Return the one-sided p-value against a true rate that is at most `probability`."""
    from scipy.special import betainc

    return betainc(n_events + 0.5, n_rows - n_events + 0.5, probability)


def run_t_test(before: float, after: float, variance: float, size: float) -> Change:
    """Run Student's t-test on a difference whose `variance` was estimated from `size` rows."""
    from scipy.special import stdtr, stdtrit

    change = after - before
    if not (math.isfinite(change) and math.isfinite(variance)):
        return Change(before, after)
    if Change(before, after).is_unchanged and variance <= 0:
        return Change(before, after, 1.0, (0.0, 0.0))
    standard_error = math.sqrt(max(variance, 0.0))
    half_width = float(stdtrit(size - 1, 1 - SIGNIFICANCE / 2)) * standard_error
    p_value = 2 * float(stdtr(size - 1, -abs(change) / standard_error)) if standard_error else 0.0
    # The lower limit is the sign test's p-value when all rows change in the same direction.
    p_value = min(max(p_value, 2.0 ** (1 - size)), 1.0)
    return Change(before, after, p_value, (change - half_width, change + half_width))


def compare_paired_means(
    before: Floats, after: Floats, weights: Floats, variance_weights: Floats
) -> Change:
    """Run the paired t-test on `before` and `after`, which have one value per row."""
    with np.errstate(invalid="ignore"):
        difference = estimate_mean(after - before, weights, variance_weights)
    mean_a, mean_b = (estimate_mean(side, weights, variance_weights) for side in (before, after))
    return run_t_test(mean_a.value, mean_b.value, difference.variance, difference.size)


def compare_unpaired_means(before: Estimate, after: Estimate) -> Change:
    """Run the t-test on independent estimates, with the smaller side's degrees of freedom."""
    variance = before.variance + after.variance
    return run_t_test(before.value, after.value, variance, min(before.size, after.size))


def compare_paired_fractions(
    before: Bools, after: Bools, weights: Floats, variance_weights: Floats
) -> Change:
    """Run McNemar's exact test, with Bonett and Price's interval. It uses discordant rows."""
    from scipy.special import betainc

    is_discordant = (before != after) & (weights > 0)
    reference_rows = is_discordant if is_discordant.any() else weights > 0
    row_weight = variance_weights[reference_rows].sum() / weights[reference_rows].sum()
    n_up, n_down = (weights[is_discordant & side].sum() / row_weight for side in (after, before))
    p_value = 2 * float(betainc(max(n_up, n_down), min(n_up, n_down) + 1, 0.5))

    size = weights.sum() / row_weight + 2  # One pseudo-count in each direction.
    center = (n_up - n_down) / size
    half_width = Z_95 * math.sqrt(((n_up + n_down + 2) / size - center**2) / size)
    rate_before, rate_b = (float(weights[side].sum() / weights.sum()) for side in (before, after))
    interval = float(max(center - half_width, -1)), float(min(center + half_width, 1))
    return Change(rate_before, rate_b, min(p_value, 1.0) if is_discordant.any() else 1.0, interval)


def compare_unpaired_fractions(
    fractions: tuple[float, float], sizes: tuple[float, float]
) -> Change:
    """Test two independent `fractions` with Yates's correction, with Newcombe's interval."""
    before, after = fractions
    pooled = float(np.average(fractions, weights=sizes))
    inverse_sizes = 1 / sizes[0] + 1 / sizes[1]
    corrected_diff = abs(after - before) - inverse_sizes / 2
    p_value = 1.0
    if corrected_diff > 0:
        p_value = math.erfc(corrected_diff / math.sqrt(2 * pooled * (1 - pooled) * inverse_sizes))

    low, high = compute_wilson_interval(np.array(fractions), np.array(sizes))
    lower_width = math.hypot(after - low[1], high[0] - before)
    upper = math.hypot(high[1] - after, before - low[0])
    return Change(before, after, p_value, (after - before - lower_width, after - before + upper))
