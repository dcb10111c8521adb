"""A rule for each cause. `RULES`, at the end, is their order and what each one explains."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from marginboost.inspection.checks.base import Reason, Status
from marginboost.inspection.checks.inputs import ERROR_VERDICTS
from marginboost.inspection.datasets import format_dataset_name
from marginboost.inspection.diagnosis.cause import MAX_NAMED_FEATURES
from marginboost.inspection.diagnosis.evidence import MAX_RATE_ERROR, Evidence, Match
from marginboost.utils.formatting import format_number, format_percent, join_with_and

MIN_RUNNER_UP = 0.5  # An effect is comparable to the largest if it has this fraction of it.
_CONCEPT_FAILURE_FACTOR = 2.5  # Times the limit.
_REFIT_ADVICE = "Refit on recent rows."


def _find_contamination(evidence: Evidence) -> Match | None:
    if not evidence.has_alarm("duplicates"):
        return None
    finding = evidence.findings["duplicates"]
    removed = finding.figures["removed"]
    sentence = finding.sentence + (
        " No other row is left to test the model on."
        if removed >= 1
        else " The other checks leave these rows out."
    )
    is_biased = finding.figures.get("is_remainder_biased", False)
    optimism = finding.figures.get("optimism")
    if is_biased:
        sentence += " The remaining rows have other class rates, so their figures are biased too."
    elif optimism and optimism[0] < optimism[1]:
        sentence += " They make the log loss {} instead of {}.".format(
            *map(format_number, optimism)
        )
    key = evidence.group or "case (such as a customer)"
    advice = (
        f"Split the rows again, with each {key} on one side and before any oversampling. Refit, "
        "and review again."
    )
    return Match(sentence, advice, is_minor=not is_biased)


def _find_leakage(evidence: Evidence) -> Match | None:
    if not evidence.has_alarm("leakage"):
        return None
    finding = evidence.findings["leakage"]
    features = finding.figures["features"]
    advice = (
        f"Check when {join_with_and(features)} {'are' if features[1:] else 'is'} known. If that "
        f"is after the outcome, refit without {'them' if features[1:] else 'it'}"
    )
    if finding.reason is Reason.SUSPECTED_LEAK:
        advice += "; if before, clear the suspicion with trusted_features (--trusted-features)."
        return Match(finding.sentence, advice, features, is_minor=True)
    match = Match(finding.sentence, f"{advice}.", features)
    faults = evidence.get_figure("inputs", "faults", [])
    if not any(features[0] in fault["features"] for fault in faults):
        doubt = "If it is known in time, its relation to the outcome has changed."
        return match.with_alternative("concept_shift", doubt)
    doubt = "The column is also faulty in the new rows. If it is known in time, repair it instead."
    return match.with_alternative("data_error", doubt)


def _find_reversed_labels(evidence: Evidence) -> Match | None:
    if not evidence.has_reversed_labels:
        return None
    doubt = "If the labels are coded correctly, the outcomes themselves have reversed."
    match = Match(
        evidence.findings["skill"].sentence, "Code the labels as in training, and review again."
    )
    return match.with_alternative("concept_shift", doubt)


def _find_input_error(evidence: Evidence) -> Match | None:
    leaks = evidence.matches["leakage"].features if evidence.has_major("leakage") else ()
    faults = [
        fault
        for fault in evidence.get_figure("inputs", "faults", [])
        if fault["verdict"] in ERROR_VERDICTS and fault["features"][0] not in leaks
    ]
    if not (faults and evidence.has_alarm("inputs")):
        return None
    features = [name for fault in faults for name in fault["features"]]
    clauses = "; ".join(fault["description"] for fault in faults[:MAX_NAMED_FEATURES])
    subject = join_with_and(features) if len(features) <= MAX_NAMED_FEATURES else "these columns"
    match = Match(
        f"On {evidence.subject}, {clauses}.",
        f"Repair {subject} at the source. Do not recalibrate or refit.",
        features,
        sum(fault["loss"] or 0.0 for fault in faults) or None,
        is_minor=evidence.findings["inputs"].status != "fail",
    )
    if faults[0]["verdict"] == "error":
        return match
    remedy = "the source" if "calibration" in evidence.findings else "labels or the source"
    doubt = f"A real change in the population could look the same; {remedy} would tell which."
    advice = f"Check {subject} at the source. Repair any wrong values, rather than refit."
    return match._replace(advice=advice).with_alternative("covariate_shift", doubt)


def _find_concept_shift(evidence: Evidence) -> Match | None:
    """Match a change in the features' association with the label, if it harms the model."""
    relations = evidence.get_figure("segments", "relations", [])
    limit, has_moved = evidence.limits.concept_shift, bool(evidence.moved_features)
    if not relations or relations[0]["change"] is None or evidence.has_reversed_labels:
        return None
    change, gain = max(item["change"] for item in relations), relations[0]["gain"]
    if not change:
        return None
    is_harmed = evidence.has_alarm("skill") or evidence.has_alarm(
        "calibration", Reason.OVERCONFIDENT, Reason.REVERSED_PROBABILITIES
    )
    is_large = gain >= _CONCEPT_FAILURE_FACTOR * limit
    is_global = is_harmed and change >= limit / 2  # A change in all rows alike has no local gain.
    # Rows that move also change the associations, so then the evidence must be stronger.
    is_shifted = (is_large and is_harmed) if has_moved else (gain >= limit or is_global)
    if not is_shifted:
        return None
    # One feature's change also distorts the scores within the others' bins.
    changed = [item for item in relations if item["change"]]
    is_clear = changed[0]["gain"] >= MIN_RUNNER_UP * gain
    features = _list_leaders(
        changed if is_clear else relations, "gain" if gain >= limit else "change"
    )
    sentence = (
        f"On {evidence.subject}, like rows have other outcomes than before, most clearly by their "
        f"{join_with_and(features[:MAX_NAMED_FEATURES])}."
    )
    loss = relations[0]["loss"] + evidence.get_figure("calibration", "recalibration_gain", 0.0)
    return Match(sentence, _REFIT_ADVICE, features, loss, "fail" if is_large else "warn")


def _infer_concept_shift(evidence: Evidence) -> Match | None:
    """Match features that the model misreads, or else a drop in skill that nothing explains."""
    relations = evidence.get_figure("segments", "relations", [])
    is_misread = (
        relations
        and relations[0]["change"] is None
        and relations[0]["gain"] >= evidence.limits.concept_shift
    )
    if is_misread and not evidence.has_alarm("overfit"):
        features = _list_leaders(relations, "gain")
        sentence = (
            f"On {evidence.subject}, the outcomes do not follow {join_with_and(features)} as the "
            "model assumes."
        )
        doubt = "It may never have fitted them; a labelled training sample would tell which."
        match = Match(sentence, _REFIT_ADVICE, features, relations[0]["loss"])
        return match.with_alternative("underfitting", doubt)
    if evidence.has_alarm("skill", Reason.BELOW_REFERENCE) and not evidence.moved_features:
        return Match(evidence.findings["skill"].sentence, _REFIT_ADVICE)
    return None


def _list_leaders(relations: Sequence[Mapping[str, Any]], figure: str) -> list[str]:
    ranked = sorted(relations, key=lambda item: -item[figure])
    return [item["feature"] for item in ranked if item[figure] >= MIN_RUNNER_UP * ranked[0][figure]]


def _find_overfitting(evidence: Evidence) -> Match | None:
    if not evidence.has_alarm("overfit", Reason.LOSS_INCREASE):
        return None
    finding = evidence.findings["overfit"]
    best_round = finding.figures["best_round"]
    advice = f"Stop at round {best_round:,}, or regularize more."
    return Match(
        finding.sentence, advice, loss=finding.figures["loss"], figures={"round": best_round}
    )


def _find_underfitting(evidence: Evidence) -> Match | None:
    if "overfit" in evidence.explained or not evidence.has_alarm(
        "overfit", Reason.LOSS_STILL_FALLING
    ):
        return None
    finding = evidence.findings["overfit"]
    advice = "Train for more rounds, or at a higher learning rate, until the loss stops falling."
    match = Match(finding.sentence, advice, loss=finding.figures["loss"])
    if not evidence.has_alarm("calibration", Reason.UNDERCONFIDENT):
        return match
    doubt = "Scores that were scaled down after training would look alike; a longer fit would tell."
    return match.with_alternative("miscalibration", doubt)


def _find_prior_shift(evidence: Evidence) -> Match | None:
    rate = evidence.get_figure("drift", "class_rate")
    intercepts = evidence.get_figure("calibration", "intercepts")
    if intercepts is None:
        return None
    loss, figures = evidence.get_figure("calibration", "intercept_gain"), {"intercepts": intercepts}
    advice = _describe_intercepts(intercepts)
    if evidence.get_figure("calibration", "prior_correction"):
        advice += " It includes the prior correction."
    if rate is None:
        is_level = evidence.has_alarm("calibration", Reason.RATE_MISMATCH)
        if not is_level or "calibration" in evidence.explained:
            return None
        doubt = (
            "The level may always have been wrong, as after rebalanced training. A labelled "
            "training sample, or class_weight, would tell which."
        )
        sentence = evidence.findings["calibration"].sentence
        return Match(sentence, advice, loss=loss, figures=figures).with_alternative(
            "miscalibration", doubt
        )
    # An accurate model follows the new rate by itself. Then the shift shows only as drift.
    is_only_drift = evidence.has_alarm("drift") and not evidence.moved_features
    if not evidence.has_rate_changed or not (evidence.has_rate_mismatch or is_only_drift):
        return None
    if not rate["value"]:
        advice, figures = "Check that the labels are complete: this class never occurs.", {}
    if evidence.has_major("data_error"):
        if evidence.moved_features or evidence.has_reversed_labels:
            return None
        advice = "Once the inputs are repaired, review again for the shift of the intercept."
        loss, figures = None, {}
    sentence = (
        f"The rate of class {rate['class']!r} went from {format_percent(rate['before'])} on "
        f"{format_dataset_name(rate['reference'])} to {format_percent(rate['value'])} "
        f"on {evidence.subject}"
    )
    sentence += ", which is more than the features explain." if evidence.moved_features else "."
    status: Status = "fail" if evidence.has_rate_mismatch else "warn"
    match = Match(sentence, advice, loss=loss, status=status, figures=figures)
    is_balanced = abs(rate["before"] * len(intercepts) - 1) <= MAX_RATE_ERROR
    if not (is_balanced and rate["reference"] == "train"):
        return match
    doubt = "If the training sample was resampled to balance it, declare that with class_weight."
    return match.with_alternative("miscalibration", doubt)


def _describe_intercepts(intercepts: Mapping[str, float]) -> str:
    if len(intercepts) == 2:
        label, shift = list(intercepts.items())[1]
        return f"Shift the log-odds of class {label} by {shift:+.2f}. That needs no refit."
    largest = sorted(intercepts.items(), key=lambda pair: -abs(pair[1]))[:MAX_NAMED_FEATURES]
    shifts = join_with_and([f"{shift:+.2f} for {label}" for label, shift in largest])
    return f"Shift each class's logit by its value in the figure “intercepts”, such as {shifts}."


def _find_covariate_shift(evidence: Evidence) -> Match | None:
    features = evidence.moved_features
    check = "drift" if evidence.has_alarm("drift") else "inputs"
    if not features and ("drift" in evidence.explained or check != "drift"):
        return None
    if not evidence.has_alarm(check):
        return None
    features = features or [
        item["feature"] for item in evidence.get_figure("drift", "features", [])
    ]
    sentence = evidence.findings[check].sentence
    advice = "Monitor these features, and refit if rows leave the training range."
    faults = evidence.get_figure("inputs", "faults", [])
    if any(fault["kind"] in ("out of range", "new category", "rescaled") for fault in faults):
        advice = "Refit on rows like these: some have values that training did not cover."
    if "concept_shift" in evidence.matches:
        advice = _REFIT_ADVICE
    if "calibration" not in evidence.findings:
        doubt = "Without labels it is not known whether the model is still right for such rows."
        return Match(sentence, advice, features).with_alternative("concept_shift", doubt)
    if not evidence.has_alarm("calibration"):
        return Match(f"{sentence} The probabilities still match the outcomes.", advice, features)
    if "calibration" not in evidence.explained:
        advice = "Refit on rows like these: the model is miscalibrated on them."
    return Match(sentence, advice, features)


def _find_miscalibration(evidence: Evidence) -> Match | None:
    if not evidence.has_alarm("calibration") or "calibration" in evidence.explained:
        return None
    finding = evidence.findings["calibration"]
    loss = finding.figures["recalibration_gain"]
    if finding.reason is not Reason.CLASS_WEIGHTED_MODEL:
        return Match(finding.sentence, finding.advice, loss=loss)
    intercepts = finding.figures["prior_correction"]
    return Match(
        finding.sentence,
        _describe_intercepts(intercepts),
        loss=loss,
        figures={"intercepts": intercepts},
    )


class Rule(NamedTuple):
    """How to recognize a cause, the checks that it can explain, and the causes that preclude it."""

    code: str
    find: Callable[[Evidence], Match | None]
    symptoms: str  # Names of checks, separated by spaces.
    precluded_by: str = ""  # Codes, likewise.


_INVALID_SAMPLE = "contamination leakage"
_PERFORMANCE = "skill overfit calibration fragile segments drift"
# Each sample's rules run in this order. A check is a symptom of the first cause that can give it.
RULES = (
    Rule("contamination", _find_contamination, f"duplicates {_PERFORMANCE}"),
    Rule("leakage", _find_leakage, f"leakage inputs {_PERFORMANCE}"),
    Rule("data_error", _find_reversed_labels, f"inputs {_PERFORMANCE}"),
    Rule("data_error", _find_input_error, f"inputs {_PERFORMANCE}"),
    Rule("concept_shift", _find_concept_shift, _PERFORMANCE, _INVALID_SAMPLE),
    Rule("concept_shift", _infer_concept_shift, _PERFORMANCE, f"{_INVALID_SAMPLE} data_error"),
    Rule("overfitting", _find_overfitting, "overfit calibration skill", "leakage"),
    Rule("underfitting", _find_underfitting, "overfit calibration skill fragile segments"),
    Rule(
        "prior_shift",
        _find_prior_shift,
        "calibration skill drift",
        f"{_INVALID_SAMPLE} concept_shift",
    ),
    Rule("covariate_shift", _find_covariate_shift, f"inputs {_PERFORMANCE}", "contamination"),
    Rule("miscalibration", _find_miscalibration, "calibration skill fragile"),
)
# The only causes that can give these reasons.
POSSIBLE_CAUSES = {
    Reason.LOSS_INCREASE: "overfitting leakage",
    Reason.LOSS_STILL_FALLING: "underfitting data_error leakage",
    Reason.CLASS_WEIGHTED_MODEL: "miscalibration underfitting",
    Reason.MINORITY_CLASS_NOT_PREDICTED: "underfitting leakage",
}
