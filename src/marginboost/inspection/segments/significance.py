"""Logistic calibration of outcomes on predicted log-odds, overall and within a segment."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit

from marginboost.inspection.recalibration import maximize_likelihood
from marginboost.tracking.statistics import Outcomes
from marginboost.utils.arrays import Bools, Floats

# Weak prior precisions of a segment's change in intercept and slope. They dominate a few rows.
_SEGMENT_PRIOR = np.diag([1 / 9, 1.0])
_FLAT_PRIOR = np.diag([1e-8, 1e-8])


class LogisticFit(NamedTuple):
    """A logistic regression of outcomes on centred log-odds, added to an offset."""

    log_odds: Floats
    slope: float
    covariance: Floats  # Of the intercept and the slope.
    gain: float  # The increase in log-likelihood over the offset alone.
    intercept: float
    centre: float


class LikelihoodRatioResult(NamedTuple):
    """The deviation of a segment's outcomes from the model's probabilities."""

    p_value: float
    gain: float
    size: float  # The root mean square of the correction in log-odds.
    slope: float
    log_odds: Floats  # The segment's, after the correction.


def compute_effective_weights(outcomes: Outcomes) -> Floats:
    """Rescale the weights so that the likelihood has the same variance as for unweighted rows."""
    predicted_proba = expit(outcomes.log_odds)
    squared_residuals = outcomes.observed * (1 - 2 * predicted_proba) + predicted_proba**2 + 1e-12
    variance = _compute_dot(outcomes.variance_weights, squared_residuals)
    factor = _compute_dot(outcomes.weights, squared_residuals) / variance
    return np.asarray(outcomes.weights * factor)


def _compute_dot(first: Floats, second: Floats) -> float:
    """Compute the dot product with `einsum`, to avoid starting the BLAS thread pool."""
    return float(np.einsum("i,i->", first, second))


def fit_logistic_calibration(
    outcomes: Outcomes, offset: Floats, prior: Floats = _FLAT_PRIOR
) -> LogisticFit:
    """Fit an intercept and a slope, added to `offset`."""
    weights = compute_effective_weights(outcomes)
    centre = _compute_dot(weights, outcomes.log_odds) / weights.sum()
    centred = outcomes.log_odds - centre

    def compute_likelihood(coefficients: Floats) -> tuple[float, Floats]:
        log_odds = offset + coefficients[0] + coefficients[1] * centred
        likelihood = _compute_dot(weights, outcomes.observed * log_odds + log_expit(-log_odds))
        return likelihood, log_odds

    def compute_derivatives(log_odds: Floats) -> tuple[Floats, Floats]:
        return _compute_derivatives(outcomes.observed, weights, log_odds, centred)

    fit = maximize_likelihood(compute_likelihood, compute_derivatives, prior)
    intercept, slope = fit.coefficients.tolist()
    return LogisticFit(fit.logits, slope, fit.covariance, fit.gain, intercept, centre)


def recalibrate_outcomes(outcomes: Outcomes) -> Outcomes:
    """Return `outcomes` with the overall miscalibration removed by one slope and intercept."""
    fit = fit_logistic_calibration(outcomes, np.zeros(len(outcomes.weights)))
    return outcomes._replace(log_odds=fit.log_odds)


class SegmentTester:
    """Tests whether a segment needs a separate calibration slope and intercept.

    The rows outside the mask `is_corrected` are first recalibrated together.
    """

    def __init__(self, outcomes: Outcomes, is_corrected: Bools | None = None) -> None:
        if is_corrected is None:
            is_corrected = np.zeros(len(outcomes.weights), bool)
        self._is_corrected = is_corrected
        log_odds = outcomes.log_odds.copy()
        uncorrected_outcomes = outcomes.select_rows(~is_corrected)
        if uncorrected_outcomes.weights.any():
            log_odds[~is_corrected] = recalibrate_outcomes(uncorrected_outcomes).log_odds
        self.outcomes = outcomes._replace(log_odds=log_odds)
        self._weights = compute_effective_weights(self.outcomes)
        self._information = self._compute_derivatives(slice(None))[1]

    def test_segment(self, rows: Any) -> LikelihoodRatioResult:
        """Run the likelihood-ratio test on `rows`, with two degrees of freedom."""
        segment = self.outcomes.select_rows(rows)
        if not segment.weights.any():
            return LikelihoodRatioResult(1.0, 0.0, 0.0, 1.0, segment.log_odds)
        fit = fit_logistic_calibration(segment, segment.log_odds, _SEGMENT_PRIOR)
        # The segment biases the overall fit, so the other rows also gain from a separate fit.
        gradient, information = self._compute_derivatives(rows)
        complement = self._information - information + _SEGMENT_PRIOR
        complement_gain = float(gradient @ np.linalg.pinv(complement) @ gradient) / 2
        variances = segment.weights * expit(segment.log_odds) * expit(-segment.log_odds) + 1e-300
        squared_corrections = np.square(fit.log_odds - segment.log_odds)
        effect_size = math.sqrt(_compute_dot(variances, squared_corrections) / variances.sum())
        p_value = math.exp(-fit.gain - complement_gain)
        return LikelihoodRatioResult(p_value, fit.gain, effect_size, 1 + fit.slope, fit.log_odds)

    def correct_segment(self, rows: Any, result: LikelihoodRatioResult) -> SegmentTester:
        """Return a tester whose baseline log-odds include the fitted correction for `rows`."""
        log_odds = self.outcomes.log_odds.copy()
        log_odds[rows] = result.log_odds
        is_corrected = self._is_corrected.copy()
        is_corrected[rows] = True
        return SegmentTester(self.outcomes._replace(log_odds=log_odds), is_corrected)

    def _compute_derivatives(self, rows: Any) -> tuple[Floats, Floats]:
        log_odds = self.outcomes.log_odds[rows]
        observed = self.outcomes.observed[rows]
        return _compute_derivatives(observed, self._weights[rows], log_odds, log_odds)


def _compute_derivatives(
    observed: Floats, weights: Floats, log_odds: Floats, covariate: Floats
) -> tuple[Floats, Floats]:
    """Return the gradient and Fisher information of an intercept and a slope on `covariate`."""
    predicted_proba = expit(log_odds)
    residuals = weights * (observed - predicted_proba)
    variances = weights * predicted_proba * (1 - predicted_proba)
    cross = _compute_dot(variances, covariate)
    information = [[variances.sum(), cross], [cross, _compute_dot(variances, covariate**2)]]
    return np.array([residuals.sum(), _compute_dot(residuals, covariate)]), np.array(information)
