"""The class weights that an imbalanced-learn sampler is equivalent to."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from marginboost.ensemble.class_weights import (
    ClassWeights,
    compose_class_weights,
    make_class_weights,
    to_class_weights,
)
from marginboost.sources.columns import Category

# For each type of sampler: the strategy that equalizes any number of classes, and only two.
_BALANCING_STRATEGIES = {
    "under-sampling": ("not minority", "majority"),
    "over-sampling": ("not majority", "minority"),
}


def apply_samplers(
    steps: Sequence[Any], weights: ClassWeights, classes: Sequence[Category]
) -> ClassWeights:
    """Return the weights of an estimator with `weights` that was fitted after pipeline `steps`."""
    for step in reversed(steps):
        weights = compose_class_weights(_read_sampler_weights(step, classes), weights)
    return weights


def _read_sampler_weights(sampler: Any, classes: Sequence[Category]) -> ClassWeights:
    """Return None for any other step, and for a sampler that does not record its class totals."""
    sampler = getattr(sampler, "smote_", sampler)  # SMOTEENN and SMOTETomek then only clean rows.
    sampling_type = getattr(sampler, "_sampling_type", None)
    # For each resampled class: the number of rows to keep, or of rows to add.
    counts = getattr(sampler, "sampling_strategy_", None)
    if sampling_type not in _BALANCING_STRATEGIES or not counts or not set(counts) <= set(classes):
        return None
    strategy, is_undersampler = sampler.sampling_strategy, sampling_type == "under-sampling"
    if isinstance(strategy, str):
        names = _BALANCING_STRATEGIES[sampling_type][: 2 if len(classes) == 2 else 1]
        return "balanced" if strategy in ("auto", "all", *names) else None
    if isinstance(strategy, Real):  # The minority class's total over the majority class's.
        is_majority = [(label in counts) == is_undersampler for label in classes]
        return make_class_weights(np.where(is_majority, 1.0, float(strategy)), power=1)
    if is_undersampler:
        remainder = len(getattr(sampler, "sample_indices_", ())) - sum(counts.values())
        n_unlisted = len(classes) - len(counts)
        if n_unlisted > 1 or (n_unlisted and remainder <= 0):
            return None
        return make_class_weights([counts.get(label, remainder) for label in classes], power=1)
    if not isinstance(strategy, Mapping):
        return None
    factors = {label: strategy[label] / (strategy[label] - n) for label, n in counts.items() if n}
    return to_class_weights(factors.get(label, 1.0) for label in classes)
