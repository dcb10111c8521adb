"""Step rules, which compute the leaf values of a round from its fitted weak learner.

All rules share one weight update: a row's weight is multiplied by exp(-2 s), where s is the value
that the round adds to the score of the row's true class.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from marginboost.ensemble.leaves import Leaves
from marginboost.utils.arrays import Floats, Ints, compute_offsets

STOP_NO_EDGE = "the last learner was no better than chance"
STOP_ZERO_ERROR = "a learner made no error"
STOP_AT_TARGET = "no learner has an edge above the margin already reached"

_MIN_EDGE = 1e-10  # A smaller edge is rounding error.
_SMOOTHING = 1e-3  # Fraction of a leaf's weight added to each class. Caps the odds near 1,000:1.
_MIN_PRIOR = 1e-100  # The row weights that compensate for a smaller prior could overflow.
_MAX_TARGET = 1 - 1e-15  # atanh(1) is infinite.


class Candidate(NamedTuple):
    """A fitted weak learner, summarized under the current row weights.

    Attributes
    ----------
    weights : ndarray of shape (n_leaves, n_classes)
        Each leaf's weight in each class, as the learner sees it. Only a leaf's ratios matter.
    votes : ndarray of shape (n_leaves,)
        The class index that each leaf predicts.
    error : float
        The fraction of the total weight on misclassified rows.
    """

    weights: Floats
    votes: Ints
    error: float

    @property
    def has_edge(self) -> bool:
        """Whether the learner is better than chance."""
        return bool(self.error <= 1 - 1 / self.weights.shape[1] - _MIN_EDGE)


class Step(NamedTuple):
    """Each leaf adds `value[leaf, j]` to the score of class `output[leaf] + j`."""

    output: Ints
    value: Floats
    alpha: float


@dataclass
class BoostingState:
    """The parameters and history of one task, as input to a step rule.

    Attributes
    ----------
    n_copies : float
        The number of training rows, where an integer weight k counts as k rows.
    compute_min_margin : callable
        Maps the total weight to the minimum raw margin of the training rows, for two classes.
    """

    n_classes: int
    n_copies: float
    learning_rate: float
    nu: float
    compute_min_margin: Callable[[float], float]
    total_weight: float = 0.0
    max_error: float = 0.0


# The step to apply, if any, and the reason to stop, if any.
type StepResult = tuple[Step | None, str | None]


def compute_discrete_step(candidate: Candidate, state: BoostingState) -> StepResult:
    """Apply discrete AdaBoost, or SAMME for more than two classes."""
    return _compute_voting_step(candidate, state, 0.0)


def compute_arc_gv_step(candidate: Candidate, state: BoostingState) -> StepResult:
    """Apply Breiman's rule, whose target is the current minimum normalized margin."""
    total_weight = state.total_weight
    target = max(state.compute_min_margin(total_weight) / total_weight, 0) if total_weight else 0
    return _compute_voting_step(candidate, state, target)


def compute_adaboost_star_step(candidate: Candidate, state: BoostingState) -> StepResult:
    """Apply Rätsch and Warmuth's rule, whose target is the minimum edge so far minus `nu`."""
    min_edge = 1 - 2 * max(state.max_error, candidate.error)
    return _compute_voting_step(candidate, state, min_edge - state.nu)


def compute_real_step(candidate: Candidate, state: BoostingState) -> StepResult:
    """Apply confidence-rated AdaBoost, or SAMME.R for more than two classes."""
    return _make_rated_step(compute_real_scores(candidate.weights, state.learning_rate), state)


def compute_gentle_step(candidate: Candidate, state: BoostingState) -> StepResult:
    """Apply gentle AdaBoost, a Newton step: the centered class fractions, which are bounded."""
    fractions = candidate.weights / candidate.weights.sum(axis=1, keepdims=True)
    return _make_rated_step((fractions - 1 / state.n_classes) * state.learning_rate, state)


RULES: dict[str, Callable[[Candidate, BoostingState], StepResult]] = {
    "discrete": compute_discrete_step,
    "real": compute_real_step,
    "gentle": compute_gentle_step,
    "arc-gv": compute_arc_gv_step,
    "adaboost-star": compute_adaboost_star_step,
}
REAL_VALUED_RULES = ("real", "gentle")  # A leaf scores every class, instead of voting for one.
TWO_CLASS_RULES = ("arc-gv", "adaboost-star")  # They maximize the minimum margin.


def compute_zero_error_step(
    candidate: Candidate, state: BoostingState, is_voting: bool, is_final: bool
) -> StepResult:
    """Return the step for a learner with zero error, weighted as if half a row were misclassified.

    A final step replaces all the rounds that would repeat it, so the learning rate does not apply.
    """
    error = 1 / (2 * max(state.n_copies, state.n_classes))
    alpha = _compute_alpha(error, state) * (1.0 if is_final else state.learning_rate)
    step = _make_voting_step(candidate, alpha)
    if not is_voting:
        value = alpha * (np.eye(state.n_classes)[step.output] - 1 / state.n_classes)
        step = Step(np.zeros_like(step.output), value, alpha)
    return step, STOP_ZERO_ERROR if is_final else None


def compute_real_scores(weights: Floats, learning_rate: float) -> Floats:
    """Return half the centered log of `weights` (n_leaves, n_classes), times `learning_rate`."""
    # Without smoothing, a class that is absent from a leaf would get an infinite score.
    log_weights = np.log(weights + _SMOOTHING * weights.sum(axis=1, keepdims=True))
    return np.asarray((log_weights - log_weights.mean(axis=1, keepdims=True)) * (learning_rate / 2))


def compute_prior_scores(class_weight: Floats) -> Floats:
    """Return the optimal constant class scores: half the centered log of `class_weight`."""
    logs = np.log(np.maximum(class_weight / class_weight.max(axis=-1, keepdims=True), _MIN_PRIOR))
    return np.asarray((logs - logs.mean(axis=-1, keepdims=True)) / 2)


def build_leaves(steps: Sequence[Step], n_classes: int, intercept: Floats | None = None) -> Leaves:
    """Return the `Leaves` of a model with one tree per round."""
    return Leaves.from_class_scores(
        np.arange(len(steps) + 1),
        compute_offsets([len(step.output) for step in steps]),
        np.concatenate([step.value for step in steps]),
        np.concatenate([step.output for step in steps]),
        np.zeros(n_classes) if intercept is None else intercept,
    )


def _make_rated_step(value: Floats, state: BoostingState) -> StepResult:
    """Return the step that adds `value`, of shape (n_leaves, n_classes), unless it has no edge."""
    alpha = float((value.max(axis=1) - value.min(axis=1)).max())
    if alpha < _MIN_EDGE * state.learning_rate:
        return None, STOP_NO_EDGE
    return Step(np.zeros(len(value), np.int32), value, alpha), None


def _compute_voting_step(candidate: Candidate, state: BoostingState, target: float) -> StepResult:
    """Return a voting step. For two classes its weight is `atanh(edge) - atanh(target)`."""
    if not candidate.has_edge:
        return None, STOP_NO_EDGE
    target = min(max(target, -_MAX_TARGET), _MAX_TARGET)
    alpha = _compute_alpha(candidate.error, state) - math.atanh(target)
    if alpha < _MIN_EDGE:
        return None, STOP_AT_TARGET
    return _make_voting_step(candidate, state.learning_rate * alpha), None


def _make_voting_step(candidate: Candidate, alpha: float) -> Step:
    value = np.empty((len(candidate.votes), 1))
    value.fill(alpha)
    return Step(candidate.votes.copy(), value, alpha)


def _compute_alpha(error: float, state: BoostingState) -> float:
    return math.log((1 - error) / error * (state.n_classes - 1)) / 2
