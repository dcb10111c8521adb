"""What a rule reads about one sample, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marginboost.inspection.checks.base import Finding, Reason, Status
from marginboost.inspection.checks.drift import has_rate_changed
from marginboost.inspection.datasets import format_dataset_name
from marginboost.inspection.thresholds import Limits

MAX_RATE_ERROR = 0.1  # Between two class rates that count as equal.


class Match(NamedTuple):
    """What a rule found on one sample. `doubt` says what would exclude the `alternatives`."""

    sentence: str
    advice: str
    features: Sequence[str] = ()
    loss: float | None = None
    status: Status = "warn"  # The minimum; the symptoms can raise it.
    alternatives: tuple[str, ...] = ()
    doubt: str = ""
    figures: Mapping[str, Any] = {}
    is_minor: bool = False  # If so, it explains only the rule's first symptom.

    def with_alternative(self, code: str, doubt: str) -> Match:
        return self._replace(alternatives=(code,), doubt=doubt)


@dataclass
class Evidence:
    """The findings on one sample, by check, and what the earlier rules made of them."""

    sample: str
    findings: Mapping[str, Finding]
    limits: Limits
    group: str | None
    matches: dict[str, Match] = field(default_factory=dict)
    explained: set[str] = field(default_factory=set)

    def has_alarm(self, check: str, *reasons: Reason) -> bool:
        finding = self.findings.get(check)
        return bool(finding and finding.is_alarm and (not reasons or finding.reason in reasons))

    def get_figure(self, check: str, name: str, default: Any = None) -> Any:
        return (
            self.findings[check].figures.get(name, default) if check in self.findings else default
        )

    def has_major(self, *codes: str) -> bool:
        return any(code in self.matches and not self.matches[code].is_minor for code in codes)

    @property
    def subject(self) -> str:
        return format_dataset_name(self.sample)

    @property
    def moved_features(self) -> list[str]:
        """The features that moved for no reason that an earlier rule or the class rates give."""
        codes = [code for code in ("data_error", "leakage") if code in self.matches]
        explained = {name for code in codes for name in self.matches[code].features}
        figures = self.get_figure("drift", "features", [])
        names = [
            item["feature"] for item in figures if item["within_class"] > self.limits.drift_warning
        ]
        faults = self.get_figure("inputs", "faults", []) if self.has_alarm("inputs") else []
        verdicts = ["real"] if self.has_major("data_error") else ["real", "unknown"]
        names += [
            name for fault in faults if fault["verdict"] in verdicts for name in fault["features"]
        ]
        return [name for name in dict.fromkeys(names) if name not in explained]

    @property
    def has_reversed_labels(self) -> bool:
        """Whether the ranking is reversed, and the two classes' rates may have been exchanged."""
        rate = self.get_figure("drift", "class_rate")
        is_exchanged = rate is None or abs(rate["value"] + rate["before"] - 1) < MAX_RATE_ERROR
        return is_exchanged and self.has_alarm("skill", Reason.REVERSED_RANKING)

    @property
    def has_rate_mismatch(self) -> bool:
        """Whether some class occurs clearly more or less often than the model expects."""
        ratio = self.get_figure("calibration", "observed_over_expected")
        if not self.has_alarm("calibration") or ratio["p_value"] >= self.limits.significance:
            return False
        return (
            not self.limits.calibration_ratio <= ratio["value"] <= 1 / self.limits.calibration_ratio
        )

    @property
    def has_rate_changed(self) -> bool:
        return has_rate_changed(self.get_figure("drift", "class_rate"), self.limits)
