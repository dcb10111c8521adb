"""The thresholds at which a review's checks warn or fail."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from marginboost.utils.errors import InputError, require_choice

_UNBOUNDED_LIMITS = ("min_events", "overfit", "drift", "drift_warning")


@dataclass(frozen=True)
class Limits:
    """The thresholds of the checks. `LIMIT_DESCRIPTIONS` describes each."""

    significance: float = 0.01
    min_events: float = 30
    skill_drop: float = 0.2
    overfit: float = 0.02
    underfit: float = 0.04
    calibration_ratio: float = 0.8
    calibration_slope: float = 0.7
    calibration_grade: float = 0.65
    concept_shift: float = 0.02
    fragile: float = 0.25
    flagged: float = 0.1
    drift: float = 0.25
    drift_warning: float = 0.1
    duplicates: float = 0.2
    duplicates_warning: float = 0.01
    inputs: float = 0.01
    leakage: float = 0.6
    monotone: float = 0.25

    @classmethod
    def from_overrides(cls, overrides: Mapping[str, Any] | None) -> Limits:
        """Validate `overrides` and apply them to the defaults."""
        overrides = dict(overrides or {})
        for name, value in overrides.items():
            require_choice("limits", name, list(LIMIT_DESCRIPTIONS))
            max_value = math.inf if name in _UNBOUNDED_LIMITS else 1
            if not isinstance(value, Real) or not 0 < float(value) <= max_value:
                bound = "" if max_value > 1 else " and at most 1"
                raise InputError(f"The limit {name!r} must be above 0{bound}; got {value!r}.")
        return cls(**{name: float(value) for name, value in overrides.items()})


LIMIT_DESCRIPTIONS = {
    "significance": "A p-value counts if it is below this, divided by the number of samples.",
    "min_events": "A pass needs this many labelled rows outside the most frequent class.",
    "skill_drop": "Fails if the Gini is this fraction below the reference's; warns at half of it.",
    "overfit": "Fails if the deployed round's loss is this fraction above an earlier round's.",
    "underfit": "Warns if more rounds would lower the loss by this fraction; fails at thrice it.",
    "calibration_ratio": "Fails if observed over expected is below this, or above its inverse.",
    "calibration_slope": "Fails if the calibration slope is below this, or above its inverse.",
    "calibration_grade": "Warns if a grade's odds ratio is below this, or above its inverse.",
    "concept_shift": "A concept shift counts if it adds this fraction to the loss.",
    "fragile": "Warns if more than this fraction of decisions is fragile.",
    "flagged": "Warns if the rarer class is predicted at less than this fraction of its rate.",
    "drift": "Fails if the scores' stability index (PSI) is above this.",
    "drift_warning": "Warns if it, or a feature's, is above this.",
    "duplicates": "Fails if more than this fraction of test rows are copies of training rows.",
    "duplicates_warning": "Warns from this fraction.",
    "inputs": "Fails if faulty inputs change more than this fraction of decisions.",
    "leakage": "Suspects a feature that alone determines this fraction of the label.",
    "monotone": "Fails if a mean effect's reversal is this fraction of its move the stated way.",
}
