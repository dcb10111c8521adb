"""What a review says first, in a terminal, in a notebook and on its page."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from marginboost.inspection.checks.base import STATUS_ORDER, Check, Finding, find_worst
from marginboost.inspection.datasets import format_dataset_name
from marginboost.utils.formatting import (
    describe_event,
    format_auc,
    format_interval,
    format_percent,
    join_with_and,
)
from marginboost.utils.text_table import TextTable

if TYPE_CHECKING:
    from marginboost.inspection.review import Review

_MAX_NAMED_FEATURES = 3


class KeyFigure(NamedTuple):
    """A figure for a manager. `check` is the one whose evidence confirms it."""

    name: str
    value: str
    detail: str
    check: str


class Overview(NamedTuple):
    """The parts of a review's summary that follow its causes.

    Attributes
    ----------
    sample : str or None
        The name of the sample of `figures`: the one that shows the first cause, if it has labels,
        or else the one with the worst skill. `subject` is its noun phrase.
    alarms : list of Check
        The checks that warn or fail for a reason that no cause explains, worst first.
    omissions : dict
        The names of the checks that were not assessed, by the sentence that says why.
    event : str
        The event whose rates the figures by period are of.
    """

    sample: str | None
    subject: str
    figures: list[KeyFigure]
    alarms: list[Check]
    omissions: dict[str, list[str]]
    features_sentence: str
    event: str


def summarize_review(review: Review) -> Overview:
    sample, subject = _choose_sample(review)
    findings = {
        name: finding
        for name, check in review.checks.items()
        for finding in check.findings
        if finding.sample == sample
    }
    alarms = [check for check in review.list_other_checks() if check.status in ("warn", "fail")]
    omissions: dict[str, list[str]] = {}
    for name in review.get_check_names("not assessed"):
        check = review.checks[name]
        omissions.setdefault(f"{check.sentence} {check.advice}".rstrip(), []).append(name)
    features = review.list_features()[:_MAX_NAMED_FEATURES]
    classes = review.record["model"]["classes"]
    shapes = join_with_and(
        [item["feature"] + f" ({item['shape']})" * (len(classes) == 2) for item in features]
    )
    rare_class = next((f.figures.get("class") for f in review.checks["fragile"].findings), None)
    score = f"score of class {classes[1]!r}" if len(classes) == 2 else "score"
    return Overview(
        sample,
        subject,
        list(_iter_figures(findings, review.estimates.get(sample or ""))),
        sorted(alarms, key=lambda check: STATUS_ORDER.index(check.status)),
        omissions,
        f"The {score} depends most on {shapes}." if shapes else "",
        describe_event(classes) if rare_class is None else f"class {rare_class!r}",
    )


def _choose_sample(review: Review) -> tuple[str | None, str]:
    """Return the name of the sample of the key figures, and a phrase that says why it is."""
    findings = review.checks["skill"].findings or review.checks["fragile"].findings
    if not findings:
        return None, ""
    names = [finding.sample for finding in findings if finding.figures]
    affected = [name for cause in review.causes for name in cause.samples if name in names]
    sample = affected[0] if affected else find_worst(findings).sample
    reason = "where the cause shows" if affected else f"the weakest of {len(findings):,} samples"
    return sample, format_dataset_name(sample) + f", {reason}" * (len(findings) > 1)


def _iter_figures(findings: Mapping[str, Finding], estimate: Any) -> Iterator[KeyFigure]:
    """Yield the key figures of one sample's `findings`, by check, or of its `MetricEstimate`."""
    skill, calibration, fragile = (
        findings[name].figures if name in findings else {}
        for name in ("skill", "calibration", "fragile")
    )
    if auc := skill.get("auc"):
        interval = format_interval(auc["interval"], format_auc)
        yield KeyFigure("AUC", format_auc(auc["value"]), interval, "skill")
        yield KeyFigure("Gini", format_auc(2 * auc["value"] - 1), "twice the AUC, less 1", "skill")
    if "ks" in skill:
        yield KeyFigure(
            "KS", format_auc(skill["ks"]), "the largest gap between the classes", "skill"
        )
    if error := skill.get("error"):
        baseline = f"against {format_percent(skill['constant_error'])} for a constant"
        yield KeyFigure("Error", format_percent(error["value"]), baseline, "skill")
    if recalls := skill.get("classes"):
        worst = min(recalls, key=lambda figure: figure["value"])
        detail = f"of class {worst['class']!r}"
        yield KeyFigure("Lowest recall", format_percent(worst["value"]), detail, "skill")
    if estimate and (auc := estimate.figures.get("auc")):
        yield KeyFigure("Estimated AUC", format_auc(auc["value"]), "not observed", "estimates")
    if "observed" in calibration:
        observed, expected = (format_percent(calibration[key]) for key in ("observed", "expected"))
        detail = f"of class {calibration['class']!r}, against {expected} expected"
        yield KeyFigure("Observed rate", observed, detail, "calibration")
    if "flagged" in fragile:
        detail = f"as class {fragile['class']!r}"
        yield KeyFigure("Flagged", format_percent(fragile["flagged"]), detail, "fragile")


def tabulate_overview(review: Review) -> TextTable:
    """Return the outcome, the causes with their advice, the figures and what was not examined."""
    overview = summarize_review(review)
    paragraphs = [
        [
            f"Cause ({cause.status}): {cause.title}. {cause.sentence}",
            f"Advice: {cause.advice}",
            *(
                f"- {name} ({finding.status}): {finding.sentence}"
                for name, finding in review.list_symptoms(cause).items()
            ),
        ]
        for cause in review.causes
    ]
    for check in overview.alarms:
        paragraphs.append(
            [f"{check.name} ({check.status}): {check.sentence} {check.advice}".rstrip()]
        )
    figures = "; ".join(
        f"{item.name} {item.value}" + f" ({item.detail})" * (item.name not in ("Gini", "KS"))
        for item in overview.figures
    )
    paragraphs += [[f"On {overview.subject}: {figures}."]] * bool(figures)
    paragraphs += [[item.sentence] for item in review.estimates.values()]
    paragraphs.append(
        [f"Not examined: {', '.join(names)}. {why}" for why, names in overview.omissions.items()]
    )
    passed = ", ".join(review.get_check_names("pass"))
    paragraphs.append([f"Passed: {passed}." * bool(passed), overview.features_sentence])
    paragraphs += [[caution] for caution in review.record["model"]["cautions"]]
    if review.validator_notes:
        paragraphs.append(["The validator's notes:", *review.validator_notes.splitlines()])
    blocks = filter(None, ([line for line in lines if line] for lines in paragraphs))
    lines = [line for block in blocks for line in ("", *block)][1:]
    return TextTable(f"{review.title}. {review.verdict}", [], lines)
