"""Margin scales and threshold validation. `--help` imports this, so it must not import NumPy."""

import math
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any

from marginboost.utils.errors import InputError, Parameter, format_values, require_choice

BASE_RATE = "base-rate"

_NORMALIZED_THRESHOLD = 0.1  # As in the tutorials.
_LOG_ODDS_THRESHOLD = 0.5  # Most decisions that a refit flips are this close to the cutoff.
_RAW_PER_LOG_ODDS = 0.5


class Scale(StrEnum):
    """The unit of margins, thresholds and quantiles. Each member equals its string value."""

    NORMALIZED = "normalized"
    RAW = "raw"
    LOG_ODDS = "log-odds"

    __repr__ = str.__repr__

    @classmethod
    def from_name(cls, name: str) -> Scale:
        require_choice("scale", name, list(cls))
        return cls(name)

    @classmethod
    def get_default(cls, can_normalize: bool, is_real_log_odds: bool = False) -> Scale:
        """Return the default scale.

        A real-valued model is not normalized, since its total weight grows with every round.
        """
        if is_real_log_odds:
            return cls.LOG_ODDS
        return cls.NORMALIZED if can_normalize else cls.RAW

    @property
    def needs_total_weight(self) -> bool:
        return self is Scale.NORMALIZED

    @property
    def max_margin(self) -> float:
        """The maximum absolute margin."""
        return 1.0 if self is Scale.NORMALIZED else math.inf

    @property
    def default_threshold(self) -> float:
        return _LOG_ODDS_THRESHOLD if self is Scale.LOG_ODDS else _NORMALIZED_THRESHOLD

    @property
    def default_thresholds(self) -> tuple[float, ...]:
        """The thresholds in a table of one round. The raw scale has no default."""
        return () if self is Scale.RAW else (self.default_threshold,)

    def get_unit(self, total_weight: Any) -> Any:
        """Return the raw value of a margin of 1. If `total_weight` is 0, so is every margin."""
        if self is Scale.NORMALIZED:
            return total_weight + (total_weight == 0)
        return _RAW_PER_LOG_ODDS if self is Scale.LOG_ODDS else 1.0

    def convert_raw(self, raw: Any, total_weight: Any) -> Any:
        """Convert the array of raw margins `raw` to this scale."""
        return (raw / self.get_unit(total_weight)).clip(-self.max_margin, self.max_margin)

    def require_defined(self, can_normalize: bool, is_log_odds: bool) -> Scale:
        """Return this scale, or raise `InputError` if the margins are undefined on it."""
        if self is Scale.NORMALIZED and not can_normalize:
            reason = "cannot be normalized: they have per-row offsets or no total_weight"
        elif self is Scale.LOG_ODDS and not is_log_odds:
            reason = "are not log-odds, since the model's scores are not"
        else:
            return self
        raise InputError(f"These margins {reason}. Use ", Parameter("scale", "raw"), ".")

    def check_thresholds(self, thresholds: Iterable[float] | float) -> tuple[float, ...]:
        """Return the sorted distinct `thresholds`, rejecting any outside this scale's range."""
        values = _parse_numbers(thresholds, "thresholds")
        for value in values:
            if not math.isfinite(value):
                raise InputError(f"A threshold must be finite; got {value}.")
            if abs(value) > self.max_margin:
                message = f"Normalized margins are from -1 to 1, so the threshold {value} needs "
                raise InputError(message, Parameter("scale", "raw"), ".")
        return values

    def resolve_thresholds(self, thresholds: Iterable[float] | float | None) -> tuple[float, ...]:
        """Return `check_thresholds(thresholds)`, or the default threshold for None."""
        return self.check_thresholds(self.default_threshold if thresholds is None else thresholds)

    def describe(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Scale.NORMALIZED: (
        "Margins are normalized: divided by the total weight so far, so within [-1, 1]."
    ),
    Scale.RAW: "Margins are raw: not divided by the total weight.",
    Scale.LOG_ODDS: "Margins are log-odds of the true class: twice the raw margin.",
}


def get_main_threshold(thresholds: Sequence[float]) -> float | None:
    """Return the smallest non-negative threshold, else the first, else None."""
    return next((value for value in thresholds if value >= 0), next(iter(thresholds), None))


def check_fragile_threshold(threshold: float) -> float:
    if threshold < 0:
        raise InputError(f"The threshold for fragile rows cannot be negative; got {threshold}.")
    return threshold


def _parse_numbers(values: Any, name: str) -> tuple[float, ...]:
    """Return a number or an iterable of numbers as a sorted tuple of distinct floats."""
    try:
        is_iterable = isinstance(values, Iterable) and not isinstance(values, str)
        items = list(values) if is_iterable else [values]
        return tuple(sorted({float(item) + 0.0 for item in items}))
    except TypeError, ValueError:
        raise InputError(f"{name} must be numbers; got {values!r}.") from None


def check_quantiles(quantiles: Iterable[float] | float) -> tuple[float, ...]:
    """Return `quantiles` sorted and deduplicated, requiring each to be from 0 to 1."""
    values = _parse_numbers(quantiles, "quantiles")
    for value in values:
        if not 0 <= value <= 1:
            raise InputError(f"A quantile's level must be from 0 to 1; got {value}.")
    return values


def mirror_thresholds(thresholds: Sequence[float]) -> list[float]:
    """Return each threshold and its negation, sorted. Fragile rows lie between the two."""
    return sorted({*thresholds, *(0.0 - threshold for threshold in thresholds)})


def find_traced_index(
    value: float, candidates: Sequence[float], option: str, traced: Sequence[float]
) -> int:
    """Return the index of `value` in `candidates`, which come from `trace(option=traced)`."""
    for index, candidate in enumerate(candidates):
        if abs(value - candidate) <= 1e-12 * abs(candidate):
            return index
    raise InputError(
        f"{value} is not among the traced {option} ({format_values(traced) or 'none'}). "
        f"Pass {option}=[{format_values([*traced, value], 99)}] to trace."
    )
