"""The class weights of training, and how several sources of them combine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from marginboost.sources.columns import Category
from marginboost.utils.arrays import Floats

type ClassWeights = tuple[float, ...] | Literal["balanced"] | BalancedWeights | None

_MAX_DESCRIBED_CLASSES = 5


@dataclass(frozen=True)
class BalancedWeights:
    """The class weights `multipliers / class_totals ** power`, for totals that are not recorded.

    With `power=1`, the weighted totals are proportional to `multipliers`. It is 2 if two settings
    each balanced the same rows.
    """

    multipliers: tuple[float, ...]
    power: int = 1

    def __str__(self) -> str:
        repeats = "" if self.power == 1 else f" {self.power} times"
        ratio = to_class_weights(self.multipliers)
        return f"balanced{repeats}" + (f", then {describe_weights(ratio)}" if ratio else "")


def to_class_weights(factors: Iterable[float]) -> tuple[float, ...] | None:
    """Return `factors` as a tuple, or None unless they are positive, finite and not all equal."""
    weights = tuple(map(float, factors))
    return weights if len(set(weights)) > 1 and all(0 < w < np.inf for w in weights) else None


def make_class_weights(multipliers: Any, power: int) -> ClassWeights:
    """Return the simplest form of `multipliers / class_totals ** power`."""
    weights = to_class_weights(np.atleast_1d(multipliers))
    if not power:
        return weights
    if weights is None:
        return "balanced" if power == 1 else BalancedWeights((1.0,), power)
    return BalancedWeights(tuple(weight / min(weights) for weight in weights), power)


def parse_class_weights(class_weight: Any, classes: Sequence[Category]) -> ClassWeights:
    """Parse a scikit-learn `class_weight`, keyed by `classes` or else by class index."""
    if isinstance(class_weight, str):
        return "balanced"
    if not isinstance(class_weight, Mapping):
        return None
    keys = classes if any(label in class_weight for label in classes) else range(len(classes))
    return to_class_weights(class_weight.get(key, 1.0) for key in keys)


def multiply_class_weights(first: ClassWeights, second: ClassWeights) -> ClassWeights:
    """Combine two weights that were both computed from the same rows."""
    (first_factors, first_power), (second_factors, second_power) = map(_split, (first, second))
    return make_class_weights(first_factors * second_factors, first_power + second_power)


def compose_class_weights(resampling: ClassWeights, weights: ClassWeights) -> ClassWeights:
    """Combine `resampling` with `weights` that were computed from the resampled rows."""
    (sampler_factors, sampler_power), (factors, power) = map(_split, (resampling, weights))
    remaining = 1 - power  # Balancing the resampled rows cancels the resampling.
    factors = sampler_factors**remaining * factors
    return make_class_weights(factors, sampler_power * remaining + power)


def compute_class_factors(weights: ClassWeights, class_totals: Floats) -> Floats:
    """Return each class's multiplier. An absent class has 0 if the weights depend on the totals."""
    multipliers, power = _split(weights)
    return np.asarray(multipliers / np.where(class_totals > 0, class_totals, np.inf) ** power)


def describe_weights(weights: tuple[float, ...] | str | BalancedWeights) -> str:
    """Return the phrase that follows "weighted the classes"."""
    if isinstance(weights, str):
        return "to balance them"
    if isinstance(weights, BalancedWeights):
        return f"by their frequencies ({weights})"
    if len(weights) > _MAX_DESCRIBED_CLASSES:
        return "unequally"
    return " to ".join(f"{weight:.4g}" for weight in weights)


def _split(weights: ClassWeights) -> tuple[Floats, int]:
    """Return the multipliers, which broadcast over the classes, and the power of the totals."""
    if isinstance(weights, BalancedWeights):
        return np.array(weights.multipliers), weights.power
    if isinstance(weights, tuple):
        return np.array(weights, np.float64), 0
    return np.ones(1), int(weights == "balanced")
