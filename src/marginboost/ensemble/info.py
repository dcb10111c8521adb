"""Model metadata, and the callbacks of a model that need its library."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal, Protocol, Self

import numpy as np

from marginboost.ensemble.class_weights import ClassWeights, compute_class_factors, describe_weights
from marginboost.ensemble.leaves import as_outputs
from marginboost.sources.columns import as_array
from marginboost.sources.schema import Schema
from marginboost.sources.table import Table, take_rows
from marginboost.utils.arrays import Floats, Ints
from marginboost.utils.errors import InputError, Parameter, make_parameter_error

type LinkName = Literal["softmax", "normalized softmax", "averaged softmax", "shares"]

_N_VERIFIED_ROWS = 256
_MAX_CUTOFF_LOG_ODDS = 15.0  # Above this, a float64 probability loses the precision of the odds.


@dataclass(frozen=True)
class ModelInfo:
    """Metadata that a model's arrays do not hold.

    Attributes
    ----------
    kind : str
        The display name of the model type, such as "XGBoost (binary:logistic)".
    is_log_odds : bool
        Whether twice the score is a log-odds, so that `cutoff` is defined.
    prefixes_only : bool
        Whether round t is only a prefix of the final model, not the training state after t
        rounds: dart, forests, reweighted models.
    early_stopping_round : int, optional
        The 1-based round that early stopping selected.
    offset_factor : float
        The factor that converts a per-row offset from the library's units to a score.
    offset_replaces_intercept : bool
        Whether such an offset replaces the intercept.
    notes : tuple of str
        Additional caveats to include in every result.
    deployed_round : int, optional
        The round that the library's own `predict` uses, if that is not the last.
    cutoff : float, optional
        The probability above which the model predicts its second class, if that is not 0.5.
    is_voting : bool
        Whether each round casts a vote, as in discrete AdaBoost and forests.
    link : {"softmax", "normalized softmax", "averaged softmax", "shares"}
        How scores become the model's own probabilities: the softmax of twice the scores, which
        needs `is_log_odds`; scikit-learn's AdaBoost's version, which divides by the total weight
        first; the softmax of the mean of the rounds so far, where each is stored divided by
        `n_averaged_rounds`; or each class's fraction of the total weight.
    temperature : float
        The divisor of the scores before the softmax.
    class_weights : tuple of float, "balanced" or BalancedWeights, optional
        Each class's sample weight multiplier in training. "balanced" equalized the class totals.
    score_threshold : float
        The score above which the model predicts its second class, if no `cutoff` can express it.
    tie_class : int, optional
        The index of the class that a row exactly at the model's threshold gets, if a wrapper
        specifies it.
    calibrator : str, optional
        A description of `LiveModel.calibrator`, such as "isotonic, 5 folds". With one, `cutoff`,
        `tie_class` and `class_weights` apply to the calibrated probabilities.
    n_calibrated_folds : int
        The number of boosters whose calibrated probabilities are averaged.
    booster_class_weights : tuple of float, "balanced" or BalancedWeights, optional
        With a calibrator, the `class_weights` of the booster inside it.
    monotone_constraints : tuple of (int, int)
        The index and the direction, 1 or -1, of each feature that training constrained.
    score_precision : float
        The relative error of the library's sums, if it is larger than float64's.
    """

    kind: str
    is_log_odds: bool = True
    prefixes_only: bool = False
    early_stopping_round: int | None = None
    offset_factor: float = 1.0
    offset_replaces_intercept: bool = False
    notes: tuple[str, ...] = ()
    deployed_round: int | None = None
    cutoff: float | None = None
    is_voting: bool = False
    link: LinkName = "softmax"
    temperature: float = 1.0
    class_weights: ClassWeights = None
    n_averaged_rounds: int = 1
    score_threshold: float = 0.0
    tie_class: int | None = None
    calibrator: str | None = None
    n_calibrated_folds: int = 0
    booster_class_weights: ClassWeights = None
    monotone_constraints: tuple[tuple[int, int], ...] = ()
    score_precision: float = 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"is_voting": is_discrete_adaboost(state["kind"])} | state)

    @property
    def is_real_log_odds(self) -> bool:
        """Whether rounds add real-valued log-odds, as a gradient booster's do."""
        return self.is_log_odds and not self.is_voting

    @property
    def has_probabilities(self) -> bool:
        return self.is_log_odds or self.link == "shares"

    def list_caveats(self) -> tuple[str, ...]:
        """Return the caveats to print with this model's margins."""
        caveats = []
        if self.calibrator is not None:
            caveats.append(self.describe_calibrator())
        if self.prefixes_only:
            caveats.append(
                "Each round is a prefix of the final model, not the model as it stood in training."
            )
        if self.early_stopping_round is not None:
            caveats.append(
                f"Early stopping chose round {self.early_stopping_round}. "
                "The sample that chose it is not held-out."
            )
        if (round_number := self.deployed_round) is not None:
            caveats.append(f"The model predicts with round {round_number}, not with its last.")
        if self.score_threshold:
            caveats.append(
                f"The model decides at a score of {self.score_threshold:.6g}, which is subtracted "
                "from each score before it becomes a margin."
            )
        if not self.is_log_odds:
            caveats.append(
                "Scores are not on a log-odds scale, so the exponential loss is on the model's own."
            )
        if self.class_weights is not None:
            is_booster = self.calibrator and self.class_weights == self.booster_class_weights
            caveats.append(
                f"Training weighted the classes {describe_weights(self.class_weights)}, so the "
                f"{'uncalibrated ' if is_booster else ''}probabilities are not the rates at which "
                "the classes occur."
            )
        return (*caveats, *self.notes)

    def describe_calibrator(self) -> str:
        """Return the caveat that says which results include the calibrator."""
        owner = "first fold's booster" if self.n_calibrated_folds > 1 else "booster"
        return (
            f"The model has a calibrator ({self.calibrator}). Its deployed probabilities and "
            f"decisions include it. Rounds and contributions are those of the {owner}, before "
            "calibration; for them, a cutoff is mapped to the score at which that booster's "
            "calibrator reaches it."
        )

    def to_booster_info(self) -> Self:
        """Return the metadata for results by round, which precede any calibrator."""
        if self.calibrator is None:
            return self
        return replace(self, class_weights=self.booster_class_weights)

    def require_uncalibrated(self, action: str) -> None:
        """Raise `InputError` if the model has a calibrator, which `action` cannot keep."""
        if self.calibrator is not None:
            raise InputError(
                f"{action} is unsupported for a model with a calibrator ({self.calibrator}), which "
                "was fitted to the output of the deployed round. To use the booster without it, "
                "pass model.calibrated_classifiers_[0].estimator."
            )

    def compute_class_factors(self, class_totals: Floats) -> Floats:
        """Return each class's training multiplier. `class_totals` estimates training's totals."""
        return compute_class_factors(self.class_weights, class_totals)

    def read_offset(self, offset: Any, shape: tuple[int, ...]) -> Floats:
        """Convert `offset` from the library's units to scores of `shape`: (n_rows, n_outputs)."""
        values = as_outputs(np.asarray(as_array(offset), np.float64))
        if values.shape != shape or not np.isfinite(values).all():
            raise make_parameter_error("offset", f"finite numbers of shape {shape}", values.shape)
        return values * self.offset_factor

    def check_cutoff_applies(self, n_classes: int) -> None:
        """Raise `InputError` unless the model has two classes and probabilities."""
        cutoff = Parameter("cutoff")
        if n_classes != 2:
            raise InputError(cutoff, f" needs two classes, but the model has {n_classes}.")
        if not self.has_probabilities and self.calibrator is None:
            raise InputError(cutoff, f" needs log-odds scores, and {self.kind} has none.")

    def with_score_threshold(self, score: float) -> Self:
        """Return a copy that predicts the second class above `score`.

        The threshold becomes a `cutoff` wherever one probability expresses it in every round.
        """
        log_odds = 2 * score / self.temperature
        if self.is_log_odds and self.link == "softmax" and abs(log_odds) < _MAX_CUTOFF_LOG_ODDS:
            return replace(self, cutoff=1 / (1 + math.exp(-log_odds)), score_threshold=0.0)
        return replace(self, cutoff=None, score_threshold=score)


class Calibrator(Protocol):
    """The step from a booster's output to the deployed probabilities."""

    def __call__(self, X: Any, n_threads: int) -> Floats:
        """Return the probabilities, (n_rows, n_classes), for the user's own table `X`."""

    def prepend_transform(self, transform: Callable[[Any], Any]) -> Calibrator:
        """Return a copy that first applies `transform`, a `LiveModel.prepare`, to `X`."""

    def find_threshold(self, predict_classes: Callable[[Floats], Ints]) -> float:
        """Return the booster's score, times its link's factor, at which the decision changes.

        `predict_classes` maps the calibrated probabilities of two classes to class indices.
        """


@dataclass(frozen=True)
class LiveModel:
    """The callbacks of a model that need its library to be installed. Each takes rows of `X`.

    Attributes
    ----------
    prepare : callable, optional
        Transforms the user's `X` into the model's input, as a pipeline's transformers do. The
        other callbacks receive its result. It returns `PreparedRows` to add unseen categories.
    row_offset : callable, optional
        Returns an initial score for each row, of shape (n_rows, n_outputs).
    verify : callable, optional
        Called as `verify(model, X)` on a few rows before any result is computed; raises
        `InputError` if the library's score differs from marginboost's.
    input_schema : Schema, optional
        The columns that `prepare` takes, if they are not the model's own.
    choose_schema : callable, optional
        Returns the schema for a table, where only its dtypes show which columns are categorical.
    allow_unseen : bool
        Whether to accept a column that consists mostly of unseen categories.
    calibrator : Calibrator, optional
        Returns the deployed probabilities. Unlike the other callbacks, it takes the user's `X`.
    """

    prepare: Callable[[Any], Any] | None = None
    row_offset: Callable[[Any], Floats] | None = None
    verify: Callable[[Any, Any], None] | None = None
    input_schema: Schema | None = None
    choose_schema: Callable[[Table], Schema] | None = None
    allow_unseen: bool = False
    calibrator: Calibrator | None = None

    def without_verification(self) -> LiveModel:
        """Return a copy that skips the comparison with the library's score."""
        return replace(self, verify=None)

    def without_preparation(self) -> LiveModel:
        """Return a copy for rows that are already prepared and verified."""
        return replace(self, prepare=None, verify=None)

    def resolve_schema(self, table: Table, default: Schema) -> Schema:
        return default if self.choose_schema is None else self.choose_schema(table)

    def verify_sample(self, model: Any, X: Any, n_rows: int) -> None:
        """Call `verify` on evenly spaced rows of `X`."""
        if self.verify is not None and n_rows:
            indices = np.unique(np.linspace(0, n_rows - 1, _N_VERIFIED_ROWS).astype(np.intp))
            self.verify(model, take_rows(X, indices))


def is_discrete_adaboost(kind: str) -> bool:
    """Infer `is_voting` from `kind`, since format 1 and its pickles do not record it."""
    return kind.startswith(("discrete AdaBoost", "arc-gv", "adaboost-star"))


def resolve_round(at_round: int | None, n_rounds: int) -> int:
    """Validate the 1-based `at_round` and return it; None means `n_rounds`."""
    if at_round is None:
        return n_rounds
    if isinstance(at_round, bool) or not isinstance(at_round, Integral):
        raise InputError(f"A round must be an integer; got {at_round!r}.")
    if not 1 <= at_round <= n_rounds:
        raise InputError(f"There is no round {at_round}: rounds run from 1 to {n_rounds}.")
    return int(at_round)
