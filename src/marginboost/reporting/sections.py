"""The arrangement of a review's evidence: each check's section, and the grid of statuses."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from marginboost.reporting.evidence import Exhibit, list_exhibits
from marginboost.reporting.gauges import GaugeTable
from marginboost.utils.text_table import Grid

if TYPE_CHECKING:
    from marginboost.inspection.checks.base import Check, Finding
    from marginboost.inspection.review import Review

_SECTION_ORDER = "fail", "warn", "pass", "not assessed"
_MAX_STATUS_COLUMNS = 36  # Of more periods, those that were reviewed together share a column.
# The check whose exhibits show each cause best.
CAUSE_CHECKS = {
    "data_error": "inputs",
    "leakage": "leakage",
    "contamination": "duplicates",
    "overfitting": "overfit",
    "underfitting": "overfit",
    "prior_shift": "calibration",
    "covariate_shift": "drift",
    "concept_shift": "segments",
    "miscalibration": "calibration",
}


class Section(NamedTuple):
    """A check's evidence.

    Attributes
    ----------
    shown : list of (Finding, list of Exhibit)
        The worst finding, and that on the sample of the key figures.
    details : list of (Finding, list of Exhibit)
        The tables for the appendix.
    """

    check: Check
    shown: list[tuple[Finding, list[Exhibit]]]
    details: list[tuple[Finding, list[Exhibit]]]


def build_sections(review: Review, main_sample: str | None) -> dict[str, Section]:
    """Return the section of each check that has findings, by name, the most important first."""
    leading = [CAUSE_CHECKS[cause.code] for cause in review.causes]
    checks = sorted(
        review.checks.values(),
        key=lambda check: (_SECTION_ORDER.index(check.status), check.name not in leading),
    )
    return {c.name: _build_section(review, c, main_sample) for c in checks if c.findings}


def _build_section(review: Review, check: Check, main_sample: str | None) -> Section:
    main = [finding for finding in check.findings if finding.sample == main_sample]
    worst = next(item for item in check.findings if check.sentence.startswith(item.sentence))
    findings = main if main and main[0].status == worst.status else [worst, *main]
    shown: list[tuple[Finding, list[Exhibit]]] = []
    details: list[tuple[Finding, list[Exhibit]]] = []
    for finding in (*findings, *(item for item in check.findings if item not in findings)):
        if finding not in findings and not finding.is_alarm:
            details.append((finding, []))  # Its sentence has its figures.
            continue
        exhibits = list_exhibits(review, check.name, finding)
        if finding in findings:
            shown.append((finding, exhibits))
            if grids := [grid for grid in finding.grids if grid not in exhibits]:
                details.append((finding, list[Exhibit](grids)))
        else:
            tables = [item for item in exhibits if isinstance(item, GaugeTable)][:1]
            details.append((finding, [*tables, *finding.grids]))
    return Section(check, shown, details)


def find_evidence(review: Review, sections: dict[str, Section]) -> list[str]:
    """Return the check whose section has the evidence for each cause."""
    checks = []
    for cause in review.causes:
        preferred = CAUSE_CHECKS[cause.code]
        is_shown = preferred in sections and any(items for _, items in sections[preferred].shown)
        is_telling = is_shown and (preferred in cause.symptoms or cause.code != "data_error")
        checks.append(preferred if is_telling or not cause.symptoms else cause.symptoms[0])
    return checks


def select_lead_exhibit(sections: dict[str, Section], checks: Sequence[str]) -> Exhibit | None:
    """Return the first chart or gauge table of the first of `checks` that has one."""
    shown = (pair for name in checks if name in sections for pair in sections[name].shown)
    exhibits = (item for _, items in shown for item in items)
    return next((item for item in exhibits if not isinstance(item, Grid)), None)


class StatusGrid(NamedTuple):
    """The status of each check, and then the outcome, for each of `periods`."""

    periods: list[str]
    rows: dict[str, list[str]]


def build_status_grid(review: Review) -> StatusGrid:
    periods = review.trend_rows
    groups = [[row] for row in periods]
    if len(periods) > _MAX_STATUS_COLUMNS and review.period_rows:
        groups = [list(rows) for _, rows in groupby(periods, lambda row: row["sample"])]
    rows = {"outcome": [group[0]["status"] for group in groups]}
    for name, check in review.checks.items():
        by_sample = {finding.sample: finding.status for finding in check.findings}
        if any(group[0]["sample"] in by_sample for group in groups):
            rows[name] = [by_sample.get(group[0]["sample"], "not assessed") for group in groups]
    names = (dict.fromkeys([group[0]["period"], group[-1]["period"]]) for group in groups)
    return StatusGrid([" to ".join(ends) for ends in names], rows)
