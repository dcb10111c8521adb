"""Application of the rules: each sample's causes, their symptoms, their cost and their order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from marginboost.inspection.checks.base import STATUS_ORDER, Check, Finding, Reason
from marginboost.inspection.diagnosis.cause import Cause
from marginboost.inspection.diagnosis.evidence import Evidence
from marginboost.inspection.diagnosis.rules import MIN_RUNNER_UP, POSSIBLE_CAUSES, RULES, Rule
from marginboost.inspection.thresholds import Limits
from marginboost.utils.formatting import format_number

_MIN_STATED_COST = 0.005  # As a fraction of the loss.
# These make the other figures doubtful, so they are reported first among causes of one status.
_FIRST_CAUSES = "contamination", "leakage", "data_error"


class Losses(NamedTuple):
    """A sample's log loss and, with a reference, that one's and its own at that one's rates."""

    loss: float
    reference: float | None = None
    at_reference_rates: float | None = None


def diagnose_samples(
    checks: Mapping[str, Check],
    losses: Mapping[str, Losses],
    limits: Limits,
    group: str | None,
) -> dict[str, tuple[Cause, ...]]:
    """Return the causes on each sample, most important first."""
    by_sample: dict[str, dict[str, Finding]] = {}
    for check in checks.values():
        for finding in check.findings:
            by_sample.setdefault(finding.sample, {})[check.name] = finding
    causes = {}
    for sample, findings in by_sample.items():
        matched = _apply_rules(Evidence(sample, findings, limits, group))
        causes[sample] = _rank_causes([_add_cost(cause, losses.get(sample)) for cause in matched])
    return causes


def merge_causes(
    by_sample: Mapping[str, Sequence[Cause]], checks: Mapping[str, Check]
) -> tuple[Cause, ...]:
    """Return each cause once, as its worst sample shows it, with every feature and symptom."""

    def get_rank(cause: Cause) -> tuple[int, float]:
        findings = (item for name in cause.symptoms[:1] for item in checks[name].findings)
        severities = [item.severity for item in findings if item.sample == cause.samples[0]]
        return STATUS_ORDER.index(cause.status), -(cause.loss or max(severities, default=0.0))

    # Errors in different columns are different faults, each with its own advice and date.
    by_code: dict[tuple[str, frozenset[str]], list[Cause]] = {}
    for cause in sorted((cause for causes in by_sample.values() for cause in causes), key=get_rank):
        features = frozenset(cause.features if cause.code == "data_error" else ())
        by_code.setdefault((cause.code, features), []).append(cause)
    merged_causes = []
    for causes in by_code.values():
        merged: dict[str, Any] = {
            name: tuple(dict.fromkeys(item for cause in causes for item in getattr(cause, name)))
            for name in ("samples", "features", "symptoms")
        }
        suffix = f" It shows in {len(causes):,} samples." if causes[1:] else ""
        merged_causes.append(replace(causes[0], sentence=causes[0].sentence + suffix, **merged))
    return _rank_causes(merged_causes)


def _rank_causes(causes: Sequence[Cause]) -> tuple[Cause, ...]:
    """Sort by status, and then by cost. A covariate shift precedes a prior shift that it brings."""
    costs = {cause.code: cause.loss or 0.0 for cause in causes}
    costs["covariate_shift"] = (
        max(costs.get("prior_shift", 0.0), costs.get("underfitting", 0.0)) + 1e-9
    )
    costs |= dict(zip(_FIRST_CAUSES, (3e9, 2e9, 1e9), strict=True))

    def get_rank(cause: Cause) -> tuple[bool, float]:
        # A suspected leak only warns, but no failure can be judged until it is cleared.
        return cause.status != "fail" and cause.code != "leakage", -costs[cause.code]

    return tuple(sorted(causes, key=get_rank))


def _apply_rules(evidence: Evidence) -> Iterator[Cause]:
    for rule in RULES:
        is_precluded = rule.code in evidence.matches or evidence.has_major(
            *rule.precluded_by.split()
        )
        if is_precluded or (match := rule.find(evidence)) is None:
            continue
        evidence.matches[rule.code] = match
        symptoms = tuple(
            name for name in rule.symptoms.split() if _can_explain(evidence, rule, name)
        )
        evidence.explained.update(symptoms)
        statuses = (match.status, *(evidence.findings[name].status for name in symptoms))
        yield Cause(
            code=rule.code,
            status=min(statuses, key=STATUS_ORDER.index),
            features=tuple(match.features),
            samples=(evidence.sample,),
            sentence=f"{match.sentence} {match.doubt}".rstrip(),
            advice=match.advice,
            symptoms=symptoms,
            alternatives=match.alternatives,
            loss=match.loss,
            figures=dict(match.figures),
        )


def _can_explain(evidence: Evidence, rule: Rule, check: str) -> bool:
    """Return whether `check` has an unexplained alarm, of a kind that the rule's cause can give."""
    if check in evidence.explained or not evidence.has_alarm(check):
        return False
    finding, match = evidence.findings[check], evidence.matches[rule.code]
    if rule.code not in POSSIBLE_CAUSES.get(finding.reason, rule.code).split():
        return False
    if check == "drift" and rule.code != "covariate_shift" and evidence.moved_features:
        return False
    if finding.figures.get("is_in_unused_column"):  # The model lacks a feature.
        return False
    if match.is_minor:
        if (rule.code, check, finding.status) == ("data_error", "drift", "warn"):
            moved_most = {item["feature"] for item in finding.figures["features"][:1]}
            if moved_most & set(match.features):
                return True
        return check == rule.symptoms.split()[0] or finding.reason is Reason.FEATURE_DRIFT
    if check == "calibration" and rule.code in ("overfitting", "underfitting"):
        # The wrong number of rounds explains neither a new rate nor a much larger miscalibration.
        slope_gain = finding.figures["recalibration_gain"] - finding.figures["level_gain"]
        is_larger = MIN_RUNNER_UP * slope_gain > (match.loss or 0)
        return not (is_larger or (evidence.has_rate_changed and evidence.has_rate_mismatch))
    return True


def _add_cost(cause: Cause, losses: Losses | None) -> Cause:
    """State `cause.loss`, and the fraction of the rise since the reference that it explains."""
    if not (cause.loss and losses) or cause.loss < _MIN_STATED_COST * losses.loss:
        return cause
    loss, reference_loss, reweighted_loss = losses
    added = min(cause.loss, loss)
    amount = "at least" if cause.code == "underfitting" else "about"
    text = f"{cause.sentence} This cause adds {amount} {format_number(added)} to the log loss of "
    text += format_number(loss)
    is_change = cause.code in ("data_error", "concept_shift", "prior_shift")
    if not is_change or reference_loss is None or loss <= reference_loss:
        return replace(cause, sentence=f"{text} ({added / loss:.0%} of it).", loss=added)
    rise = added
    if cause.code == "prior_shift" and reweighted_loss is not None:
        rise = max(added, loss - reweighted_loss)  # The new rate may also be harder to predict.
    explained = min(rise / (loss - reference_loss), 1.0)
    text += (
        f", and in all explains {explained:.0%} of its rise from {format_number(reference_loss)}."
    )
    return replace(cause, sentence=text, loss=added, explained=explained)
