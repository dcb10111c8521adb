"""Temperature scaling: the log loss of scores, and the temperature that minimizes it."""

import math
from typing import NamedTuple

import numpy as np

from marginboost.jit.decorators import kernel
from marginboost.utils.arrays import Floats, Ints, as_readonly

_INVERSE_TEMPERATURE_RANGE = (1e-6, 1e6)  # Uninformative scores would drive it to 0.
_MAX_STEP_FACTOR = 4.0  # Far from the minimum, a Newton step overshoots.
_STEP_TOLERANCE = 1e-3  # Relative. The error after a step is about the square of the step.
_MAX_ITERATIONS = 100
_NEGLIGIBLE_LOGIT = -40.0  # Its exponential is below float64 epsilon.


class ScoredRows(NamedTuple):
    """Scores of shape (n_rows, n_outputs), with each row's class index and weight."""

    scores: Floats
    labels: Ints
    weights: Floats


class TemperatureFit(NamedTuple):
    """A fitted temperature, and the log loss at it."""

    temperature: float
    log_loss: float


def compute_log_loss(sample: ScoredRows) -> float:
    """Return the weighted log loss of `softmax(2 * scores)`."""
    return _evaluate_loss(sample, 1.0)[0]


def fit_temperature(
    sample: ScoredRows, initial: float = 1.0, n_rows: float | None = None
) -> TemperatureFit:
    """Minimize the log loss by Newton's method on 1 / temperature, in which it is convex.

    As in Platt scaling, the labels are smoothed by `1 / (n_rows + 2)`; otherwise a sample with zero
    error would drive the temperature to 0. `n_rows` defaults to the rows with nonzero weight.
    """
    smoothing = 1 / ((n_rows or np.count_nonzero(sample.weights)) + 2)
    low, high = _INVERSE_TEMPERATURE_RANGE
    inverse_temperature = 1 / initial
    for _ in range(_MAX_ITERATIONS):
        loss, slope, hessian, logit_gap = _evaluate_loss(sample, inverse_temperature)
        gradient = slope + smoothing * logit_gap
        if gradient == 0:
            break
        low, high = (low, inverse_temperature) if gradient > 0 else (inverse_temperature, high)
        newton_step = gradient / hessian if hessian > 0 else math.copysign(math.inf, gradient)
        target = max(inverse_temperature - newton_step, inverse_temperature / _MAX_STEP_FACTOR)
        target = min(target, inverse_temperature * _MAX_STEP_FACTOR)
        if not low < target < high:
            target = math.sqrt(low * high)
        step = target - inverse_temperature
        inverse_temperature = target
        if abs(step) < _STEP_TOLERANCE * inverse_temperature:
            loss += step * (slope + step * hessian / 2)
            break
    return TemperatureFit(1 / inverse_temperature, loss)


def _evaluate_loss(sample: ScoredRows, inverse_temperature: float) -> tuple[float, ...]:
    scores, labels, weights = sample
    arrays = as_readonly(scores), as_readonly(labels, "i4"), as_readonly(weights)
    return _compute_loss_terms(*arrays, inverse_temperature)


@kernel
def _compute_loss_terms(
    scores: Floats, labels: Ints, weights: Floats, inverse_temperature: float
) -> tuple[float, float, float, float]:
    """Return the weighted means of the log loss, its two derivatives and the logit gap.

    The logit gap is the logit of the true class minus the mean logit of the other classes.
    """
    n_outputs = scores.shape[1]
    loss = slope = hessian = logit_gap = total = 0.0
    for row in range(len(labels)):
        # Logits are relative to their maximum. For two classes they are 0 and twice the score.
        row_scores = scores[row]
        is_binary = n_outputs == 1
        max_score = 0.0 if is_binary else row_scores[0]
        for score in row_scores:
            max_score = max(max_score, score)
        odds_sum = first_moment = second_moment = logit_sum = true_logit = 0.0
        for label in range(n_outputs + is_binary):
            logit = 2 * ((row_scores[0] * label if is_binary else row_scores[label]) - max_score)
            logit_sum += logit
            true_logit = logit if label == labels[row] else true_logit
            if inverse_temperature * logit > _NEGLIGIBLE_LOGIT:
                odds = math.exp(inverse_temperature * logit) if logit else 1.0
                odds_sum += odds
                first_moment += odds * logit
                second_moment += odds * logit * logit
        weight = weights[row]
        mean = first_moment / odds_sum
        total += weight
        loss += weight * (math.log(odds_sum) - inverse_temperature * true_logit)
        slope += weight * (mean - true_logit)
        hessian += weight * (second_moment / odds_sum - mean * mean)
        logit_gap += weight * (true_logit - (logit_sum - true_logit) / (n_outputs + is_binary - 1))
    return loss / total, slope / total, hessian / total, logit_gap / total
