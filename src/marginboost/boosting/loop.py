"""The boosting loop, shared by all weak learners, step rules and data sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from marginboost.boosting import algorithms
from marginboost.boosting.algorithms import Candidate, Step, compute_zero_error_step
from marginboost.boosting.early_stopping import EarlyStopping
from marginboost.ensemble.forest import Forest
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.utils.arrays import Array, Floats

STOP_MAX_ROUNDS = "n_estimators was reached"


class Learner(Protocol):
    """Holds the row weights, and fits a weak learner to them in each round.

    Attributes
    ----------
    n_tasks : int
        The number of weak learners per round: 1, or one per class for one-vs-rest.
    n_classes : int
        The number of classes in one task.
    """

    n_tasks: int
    n_classes: int

    @property
    def conflict_fraction(self) -> float:
        """The fraction of the initial weight that was removed as conflicting rows."""

    def fit_candidate(self, round_number: int, task: int) -> Candidate:
        """Fit a weak learner to the current row weights of `task`."""

    def accept_step(self, step: Step, is_last: bool) -> None:
        """Keep the last candidate, and update the row weights for `step`."""

    def enlarge_leaves(self) -> bool:
        """Raise the minimum leaf size so that the last candidate cannot recur. Return success."""

    def compute_min_log_factor(self) -> float:
        """Return the minimum over rows of `-log(current weight / initial weight)`."""

    def build_model(self, first: int, stop: int, info: ModelInfo) -> Model:
        """Return the accepted rounds in `range(first, stop)`. The prior belongs to round 0."""

    def compute_importances(self, stop: int) -> tuple[Array, Array, Floats] | None:
        """Return round indices, feature indices and each pair's fraction of the round's gain."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Fit:
    """The result of boosting: the model and its training history.

    Attributes
    ----------
    errors : ndarray of shape (n_rounds,)
        Each round's weighted error; with several tasks, the mean over tasks.
    importances : ndarray of shape (n_features,) or None
        For each feature, its importance in each round times that round's weight.
    validation_errors : ndarray
        With early stopping, the error after every fitted round, including discarded ones.
    validation_losses : tuple of float
        The log loss after the same rounds.
    hold_out : tuple, optional
        The fields of the `SplitRule` that selected the held-out validation rows. Format 2 has
        only a seed and a fraction, which do not identify those rows.
    conflict_fraction : float
        The fraction of the initial weight on conflicting rows that later rounds excluded.
    """

    model: Model
    errors: Floats
    stop_reason: str
    importances: Floats | None
    validation_errors: Floats = field(default_factory=lambda: np.empty(0))
    validation_losses: tuple[float, ...] = ()
    hold_out: tuple[Any, ...] | None = None
    conflict_fraction: float = 0.0

    @property
    def alphas(self) -> Floats:
        return self.model.alphas


@dataclass(frozen=True)
class BoostingConfig:
    """The parameters and callbacks of the boosting loop.

    Attributes
    ----------
    monitor : callable
        Called with each round's number and weighted error.
    rescale_perfect_trees : callable
        Takes the model and its zero-error trees, and returns a model with zero training error.
    """

    algorithm: str
    n_rounds: int
    learning_rate: float
    nu: float
    n_copies: float
    info: ModelInfo
    monitor: Callable[[int, float], object]
    rescale_perfect_trees: Callable[[Ensemble, Mapping[int, int]], Ensemble]


def run_boosting(
    learner: Learner, config: BoostingConfig, previous: Fit | None, stopping: EarlyStopping | None
) -> Fit | None:
    """Add rounds to `previous`. Return None if that is None and the first round has no edge."""
    n_previous = 0 if previous is None else len(previous.errors)
    runner = _RoundRunner(learner, config, previous)
    errors = []
    n_validated = 0
    reason = None
    for round_number in range(n_previous + 1, config.n_rounds + 1):
        task_errors, reason = runner.run_round(round_number)
        is_last = reason is not None or round_number == config.n_rounds
        if task_errors:
            errors.append(sum(task_errors) / len(task_errors))
            config.monitor(round_number, errors[-1])
        n_pending = len(errors) - n_validated
        if stopping and n_pending and (is_last or stopping.should_evaluate(n_pending)):
            stopping.add_rounds(learner.build_model(n_validated, len(errors), config.info))
            n_validated = len(errors)
            if stopping.has_stopped:
                reason = stopping.reason
        if reason is not None:
            break

    n_kept = len(errors)
    info = config.info
    if stopping:
        n_kept = max(stopping.best_round - n_previous, 0)
        info = replace(info, early_stopping_round=n_previous + n_kept)
    if not n_kept:
        if previous is not None and stopping:
            previous = _with_validation_history(previous, stopping)
        return previous and replace(previous, stop_reason=reason or previous.stop_reason)
    model = learner.build_model(0, n_kept, info)
    fit = Fit(model, np.array(errors[:n_kept]), reason or STOP_MAX_ROUNDS, None)
    fit = replace(fit, conflict_fraction=learner.conflict_fraction)
    importances = learner.compute_importances(n_kept)
    if importances is not None and model.schema is not None:
        rounds, features, fractions = importances
        totals = np.bincount(features, fractions * fit.alphas[rounds], len(model.schema.features))
        fit = replace(fit, importances=totals.astype(np.float64))
    if stopping:
        fit = _with_validation_history(fit, stopping)
    fit = fit if previous is None else _concatenate_fits(previous, fit)
    # A validated model must not change, and no tree weight classifies all conflicting rows.
    can_rescale = not (stopping or fit.conflict_fraction)
    if runner.perfect_trees and can_rescale and isinstance(fit.model, Ensemble):
        fit = replace(fit, model=config.rescale_perfect_trees(fit.model, runner.perfect_trees))
    return fit


class _RoundRunner:
    """Runs one boosting step per round in each task that has not stopped."""

    def __init__(self, learner: Learner, config: BoostingConfig, previous: Fit | None) -> None:
        previous_weight = 0.0 if previous is None else float(previous.alphas.sum())

        def compute_min_margin(total_weight: float) -> float:
            # A vote adds alpha or 0 to the true class's score, but +alpha or -alpha to the margin.
            return learner.compute_min_log_factor() - (total_weight - previous_weight)

        state = algorithms.BoostingState(
            n_classes=learner.n_classes,
            n_copies=config.n_copies,
            learning_rate=config.learning_rate,
            nu=config.nu,
            compute_min_margin=compute_min_margin,
            total_weight=previous_weight,
            max_error=0.0 if previous is None else float(previous.errors.max()),
        )
        self._running = {task: replace(state) for task in range(learner.n_tasks)}
        self._learner = learner
        self._config = config
        self._rule = algorithms.RULES[config.algorithm]
        self._n_trees = 0
        if previous is not None and isinstance(previous.model, Ensemble):
            self._n_trees = previous.model.leaves.n_trees
        # Maps a task to the index, among all trees of the model, of its last zero-error learner.
        self.perfect_trees: dict[int, int] = {}

    def run_round(self, number: int) -> tuple[list[float], str | None]:
        """Return the errors of the accepted learners, and the stop reason if no task remains."""
        learner = self._learner
        errors = []
        for task, state in tuple(self._running.items()):
            candidate = learner.fit_candidate(number, task)
            if candidate.error == 0:
                is_final = not learner.enlarge_leaves()
                is_voting = self._config.info.is_voting
                step, reason = compute_zero_error_step(candidate, state, is_voting, is_final)
                self.perfect_trees[task] = self._n_trees
            else:
                step, reason = self._rule(candidate, state)
            if step is not None:
                learner.accept_step(step, reason is not None or number == self._config.n_rounds)
                self._n_trees += 1
                errors.append(candidate.error)
                state.total_weight += step.alpha
                state.max_error = max(state.max_error, candidate.error)
            if reason is not None:
                del self._running[task]
        return errors, None if self._running else reason


def _with_validation_history(fit: Fit, stopping: EarlyStopping) -> Fit:
    errors = np.array(stopping.errors)
    return replace(fit, validation_errors=errors, validation_losses=tuple(stopping.losses))


def _concatenate_fits(previous: Fit, new_fit: Fit) -> Fit:
    """Return the rounds of `previous` followed by those of `new_fit`, for a warm start."""
    head: Any = previous.model
    tail: Any = new_fit.model
    if isinstance(head, Ensemble):
        trees: Any = head.trees  # A `Forest`, or `Voters`.
        append = trees.append_trees if isinstance(trees, Forest) else trees.append_learners
        leaves = head.leaves.append_rounds(tail.leaves)
        model: Model = replace(tail, trees=append(tail.trees), leaves=leaves)
    else:
        total_weight = np.append(head.total_weight, head.total_weight[-1] + tail.total_weight)
        stages = head.stages.append_learners(tail.stages)
        model = replace(tail, stages=stages, total_weight=total_weight)
    importances = None
    if previous.importances is not None and new_fit.importances is not None:
        importances = previous.importances + new_fit.importances
    fit = replace(new_fit, model=model, errors=np.append(previous.errors, new_fit.errors))
    # A warm start finds the same conflicts again, if it reaches them.
    conflict_fraction = max(previous.conflict_fraction, new_fit.conflict_fraction)
    return replace(fit, importances=importances, conflict_fraction=conflict_fraction)
