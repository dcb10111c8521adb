"""Refitting the intercepts and the slope of a model's logits, to separate level from ranking.

Logits have shape (n_classes, n_rows), so that sums over the classes vectorize.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from marginboost.utils.arrays import Floats, Ints

_MAX_ITERATIONS = 50
_TOLERANCE = 1e-8  # The minimum gain in log-likelihood of a step.
_COARSE_TOLERANCE = 1e-3  # Far below the sampling noise of a log-likelihood.
# Weak prior precisions, which keep the fit finite for absent or separated classes.
_INTERCEPT_PRECISION = 0.05
_SLOPE_PRECISION = 0.05


class NewtonFit(NamedTuple):
    coefficients: Floats
    logits: Floats
    covariance: Floats
    gain: float  # The increase in the penalized log-likelihood over zero coefficients.


class Recalibration(NamedTuple):
    """The fit of `logits + intercepts + slope * covariate`."""

    losses: Floats  # Each row's log loss.
    intercepts: Floats  # One for each class, centred.
    slope: float
    n_parameters: float  # Their effective number, which is smaller for separated classes.


def maximize_likelihood(
    compute_likelihood: Callable[[Floats], tuple[float, Floats]],
    compute_derivatives: Callable[[Floats], tuple[Floats, Floats]],
    prior: Floats,
    tolerance: float = _TOLERANCE,
) -> NewtonFit:
    """Run Newton's method with step halving from zero, under the Gaussian precision `prior`.

    `compute_likelihood` maps coefficients to the log-likelihood and the logits, which
    `compute_derivatives` maps to the gradient and the Fisher information.
    """
    coefficients = np.zeros(len(prior))
    baseline, logits = compute_likelihood(coefficients)
    best = baseline
    for _ in range(_MAX_ITERATIONS):
        gradient, information = compute_derivatives(logits)
        covariance = np.linalg.pinv(information + prior, hermitian=True)
        gradient -= prior @ coefficients
        step = covariance @ gradient
        while step @ gradient > tolerance:
            candidate = coefficients + step
            likelihood, candidate_logits = compute_likelihood(candidate)
            objective = likelihood - float(candidate @ prior @ candidate) / 2
            if objective > best:
                break
            step /= 2
        else:  # Converged: no step can gain more than the tolerance.
            break
        coefficients, best, logits = candidate, objective, candidate_logits
    return NewtonFit(coefficients, logits, covariance, best - baseline)


def normalize_logits(logits: Floats) -> Floats:
    """Return the log-probabilities of `logits`."""
    centred = logits - logits.max(axis=0)
    return np.asarray(centred - np.log(np.exp(centred).sum(axis=0)))


def compute_log_losses(logits: Floats, labels: Ints) -> Floats:
    return np.asarray(-normalize_logits(logits)[labels, np.arange(len(labels))])


def fit_recalibration(
    logits: Floats, labels: Ints, weights: Floats, covariate: Floats | None = None
) -> Recalibration:
    """Fit an intercept for each class and, if there is a `covariate`, one slope on it."""
    n_classes, n_rows = logits.shape
    label_cells = np.ravel_multi_index((labels, np.arange(n_rows)), logits.shape)
    class_totals = np.bincount(labels, weights, n_classes)
    scale = 1.0
    if covariate is not None:  # Standardize it, so that the prior does not depend on its unit.
        covariate = covariate - covariate.mean(axis=0)
        scale = float(covariate.std()) or 1.0
        covariate = covariate / scale

    def compute_likelihood(coefficients: Floats) -> tuple[float, Floats]:
        shifted = logits + coefficients[:n_classes, None]
        if covariate is not None:
            shifted += coefficients[-1] * covariate
        log_proba = normalize_logits(shifted)
        return float(np.einsum("i,i->", weights, log_proba.take(label_cells))), log_proba

    def compute_derivatives(log_proba: Floats) -> tuple[Floats, Floats]:
        proba = np.exp(log_proba)
        weighted = proba * weights
        expected = weighted.sum(axis=1)
        gradient = class_totals - expected
        information = np.diag(expected) - weighted @ proba.T
        if covariate is None:
            return gradient, information
        deviations = covariate - (proba * covariate).sum(axis=0)
        cross = np.einsum("ki,ki->k", weighted, deviations)
        curvature = np.einsum("ki,ki,ki->", weighted, deviations, deviations)
        slope_gradient = np.einsum("i,i->", weights, deviations.take(label_cells))
        information = np.block([[information, cross[:, None]], [cross, curvature]])
        return np.append(gradient, slope_gradient), information

    precisions = [_INTERCEPT_PRECISION] * n_classes + [_SLOPE_PRECISION] * (covariate is not None)
    prior = np.diag(precisions)
    fit = maximize_likelihood(compute_likelihood, compute_derivatives, prior, _COARSE_TOLERANCE)
    intercepts = fit.coefficients[:n_classes]
    return Recalibration(
        losses=-fit.logits.take(label_cells),
        intercepts=intercepts - intercepts.mean(),
        slope=0.0 if covariate is None else float(fit.coefficients[-1]) / scale,
        n_parameters=len(prior) - float(np.trace(fit.covariance @ prior)),
    )


def compute_ranking_losses(
    logits: Floats, labels: Ints, weights: Floats, strata: Ints | None = None
) -> tuple[Floats, float]:
    """Refit the intercepts and the slope in each stratum, which leaves only the ranking.

    Return each row's log loss, and the effective number of fitted parameters.
    """
    strata = np.zeros(len(labels), np.intp) if strata is None else strata
    losses = np.empty(len(labels))
    n_parameters = 0.0
    for stratum in np.unique(strata):
        rows = np.flatnonzero(strata == stratum)
        covariate = logits.take(rows, axis=1)
        # Start from equal probabilities: at extreme ones, the Hessian vanishes.
        fit = fit_recalibration(np.zeros(covariate.shape), labels[rows], weights[rows], covariate)
        losses[rows] = fit.losses
        n_parameters += fit.n_parameters
    return losses, n_parameters
