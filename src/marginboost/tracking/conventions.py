"""The conventions that all results follow: equality, ties, cutoffs, quantiles and roles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from marginboost.sources.columns import Category
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import InputError, format_values, require_choice

type Ties = Literal["error", "correct"]
type Role = Literal["train", "validation", "held-out"]

DEFAULT_QUANTILES = (0.05, 0.5, 0.95)

_EPSILON = float(np.finfo(np.float64).eps)
_ROLE_DESCRIPTIONS = {
    "train": "used to fit the model",
    "validation": "helped choose rounds or settings",
    "held-out": "not used in fitting or in any choice",
    None: "role not stated",
}


def compute_tolerance(magnitudes: Any) -> Any:
    """Return a bound on the rounding error of a raw margin after each round.

    `magnitudes` bounds the running sum after each round. Each addition rounds by at most half a
    unit in the last place of that sum, and a margin can be the difference of two sums. The last
    term is for the weights and the threshold themselves, which were rounded on input.
    """
    magnitudes = np.asarray(magnitudes, np.float64)
    return _EPSILON * (np.cumsum(magnitudes) + 4 * magnitudes)


def compute_upper_limit(threshold: Any, unit: Any, tolerance: Any) -> Any:
    """Return the largest raw margin that counts as at most `threshold`: the equality rule.

    `unit` is the raw value of a margin of 1 on the scale of `threshold`.
    """
    return threshold * unit + tolerance


def compute_error_limit(tolerance: Any, ties: Ties) -> Any:
    """Return the largest raw margin that counts as an error."""
    tie_limit = compute_upper_limit(0.0, 1.0, tolerance)
    return tie_limit if ties == "error" else np.nextafter(-tie_limit, -np.inf)


def zero_ties(raw: Any, tolerance: Any) -> Floats:
    """Return the margins `raw`, with those within `tolerance` of 0 set to exactly 0."""
    return np.where(np.abs(raw) <= compute_upper_limit(0.0, 1.0, tolerance), 0.0, raw)


def compute_quantile_weight(quantile: Any, total: Any, has_integer_weights: Any) -> Floats:
    """Return the cumulative weight, out of `total`, at which `quantile` is reached.

    Sums of integers are exact, which gives NumPy's `inverted_cdf`. Other sums carry rounding
    error that must not shift the quantile to the next row.
    """
    weight = quantile * total * np.where(has_integer_weights, 1.0, 1 - 1e-12)
    return np.asarray(np.maximum(weight, np.finfo(np.float64).tiny))


def compute_cutoff_costs(cutoff: float | None, n_classes: int) -> Floats:
    """Return the per-class error costs for which `cutoff` is optimal."""
    if cutoff is None:
        return np.ones(n_classes)
    rate = getattr(cutoff, "weighted_rate", cutoff)
    return np.array([2 * rate, 2 * (1 - rate)])


class BaseRateCutoff(float):
    """The probability that a model gives a row of average risk.

    That is the base rate itself, unless training weighted the classes or the model's link scales
    its log-odds. The two rates are stored because they determine the error costs.
    """

    base_rate: float
    weighted_rate: float

    @classmethod
    def from_class_totals(
        cls, class_totals: Floats, class_factors: Floats, slope: float = 1
    ) -> BaseRateCutoff:
        """Compute the cutoff. `slope` converts the scores' log-odds to the probabilities'."""
        weighted = class_totals * class_factors
        scaled_totals = weighted if slope == 1 else (weighted / weighted.max()) ** slope
        cutoff = cls(scaled_totals[1] / scaled_totals.sum())
        cutoff.weighted_rate = float(weighted[1] / weighted.sum())
        cutoff.base_rate = float(class_totals[1] / class_totals.sum())
        return cutoff


class CorrectedCutoff(BaseRateCutoff):
    """A cutoff that the user chose for a rebalanced model. `base_rate` is its true probability."""

    @classmethod
    def from_class_factors(cls, cutoff: float, class_factors: Floats) -> CorrectedCutoff:
        result = cls(cutoff)
        odds = cutoff / (1 - cutoff) * class_factors[0] / class_factors[1]
        result.weighted_rate, result.base_rate = cutoff, float(odds / (1 + odds))
        return result


class Baseline(NamedTuple):
    """The metrics of the best constant prediction on the same rows, optimized for each metric.

    Attributes
    ----------
    error : float
        The error of always predicting the most frequent class.
    cost : float
        The cost of always predicting the class with the lowest cost.
    log_loss : float
        The log loss of always predicting the class frequencies.
    """

    error: float
    cost: float
    log_loss: float

    @classmethod
    def from_class_totals(cls, class_totals: Floats, error_costs: Floats) -> Baseline:
        fractions = class_totals / class_totals.sum()
        costs = fractions * error_costs
        nonzero_fractions = fractions[fractions > 0]
        entropy = float(nonzero_fractions @ np.log(1 / nonzero_fractions))
        return cls(float(1 - fractions.max()), float(costs.sum() - costs.max()), entropy)


@dataclass(frozen=True)
class Conventions:
    """The settings needed to interpret a result.

    Attributes
    ----------
    ties : Ties
        Whether a margin of 0 is an `"error"` or `"correct"`.
    role : Role, optional
        How the sample was used, or None if that was not stated.
    name : str, optional
        The sample's name in tables and figures.
    cutoff : float, optional
        The probability from which margins are measured, or None for 0.5.
    weights_are_counts : bool
        Whether intervals and tests treat a row of weight k as k rows.
    """

    ties: Ties = "error"
    role: Role | None = None
    name: str | None = None
    cutoff: float | None = None
    weights_are_counts: bool = False

    def __post_init__(self) -> None:
        require_choice("ties", self.ties, ("error", "correct"))
        require_choice("role", self.role, tuple(_ROLE_DESCRIPTIONS))

    @property
    def label(self) -> str:
        """The name, or else the role."""
        return str(self.name) if self.name is not None else self.role or "sample"

    def get_error_costs(self, n_classes: int) -> Floats:
        """Return the per-class error costs for which the cutoff, or its base rate, is optimal."""
        return compute_cutoff_costs(getattr(self.cutoff, "base_rate", self.cutoff), n_classes)

    def get_variance_weights(self, weights: Floats) -> Floats:
        """Return each row's weight in the variance of a weighted sum."""
        return weights if self.weights_are_counts else np.square(weights)

    def describe_role(self) -> str:
        description = _ROLE_DESCRIPTIONS[self.role]
        return description if self.role in (None, self.label) else f"{self.role}: {description}"

    def describe_ties(self) -> str:
        return f"A tie (margin 0) counts as {'an error' if self.ties == 'error' else 'correct'}."

    def describe_cutoff(self) -> str:
        """State where margins are measured from and, with a cutoff, the error costs."""
        if self.cutoff is None:
            return "Margins are measured from a score of 0."
        text = f"Margins are measured from the probability cutoff {self.cutoff:.6g}"
        rate = getattr(self.cutoff, "base_rate", self.cutoff)
        if isinstance(self.cutoff, CorrectedCutoff):
            text += f", which is {rate:.6g} after the prior correction"
        elif not math.isclose(rate, self.cutoff):
            is_weighted = not math.isclose(rate, getattr(self.cutoff, "weighted_rate", self.cutoff))
            cause = "class weights" if is_weighted else "link function"
            text += f", which is the base rate {rate:.6g} under the model's {cause}"
        elif isinstance(self.cutoff, BaseRateCutoff):
            text += ", the base rate"
        false_positive, false_negative = self.get_error_costs(2)
        costs = f"a miss counts {false_negative:.3g} and a false alarm {false_positive:.3g}"
        return f"{text}. In the cost, {costs}."


class ConventionsMixin:
    """Exposes the fields of a result's `conventions` as attributes."""

    conventions: Conventions

    @property
    def ties(self) -> Ties:
        """Whether a margin of 0 is an `"error"` or `"correct"`."""
        return self.conventions.ties

    @property
    def role(self) -> Role | None:
        """How the sample was used, or None if that was not stated."""
        return self.conventions.role

    @property
    def name(self) -> str | None:
        """The sample's name, or None."""
        return self.conventions.name

    @property
    def label(self) -> str:
        """The name, or else the role."""
        return self.conventions.label

    @property
    def cutoff(self) -> float | None:
        """The probability from which margins are measured, or None for 0.5."""
        return self.conventions.cutoff


def require_same(name: str, *values: object) -> None:
    """Raise `InputError` unless all `values` of the setting `name` are equal."""
    for value in values[1:]:
        if value != values[0]:
            pair = format_values([values[0], value])
            raise InputError(f"The {name} differ ({pair}), so they cannot be compared.")


def describe_cutoffs(labels: Sequence[str], samples: Sequence[Conventions]) -> str:
    if len({sample.cutoff for sample in samples}) == 1:
        return samples[0].describe_cutoff()
    pairs = zip(labels, samples, strict=True)
    return " ".join(f"{label}: {sample.describe_cutoff()}" for label, sample in pairs)


def find_class_index(label: Category, classes: Sequence[Category]) -> int:
    if label not in classes:
        raise InputError(f"{label!r} is not one of the model's labels: {format_values(classes)}.")
    return list(classes).index(label)
