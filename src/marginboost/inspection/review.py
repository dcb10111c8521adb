"""`Review`: the outcome and verdict that follow from the checks, and their output formats."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Literal

from marginboost.inspection.checks.base import (
    Check,
    Finding,
    Reason,
    Status,
    find_worst,
)
from marginboost.inspection.datasets import (
    format_dataset_name,
)
from marginboost.inspection.diagnosis.cause import Cause
from marginboost.inspection.estimates import MetricEstimate
from marginboost.inspection.overview import Overview, summarize_review, tabulate_overview
from marginboost.inspection.periods.partition import UNLABELLED_SUFFIX
from marginboost.inspection.periods.table import (
    COLUMNS,
    build_period_grid,
)
from marginboost.inspection.summary import MarginSummary, summarize_margins
from marginboost.inspection.thresholds import LIMIT_DESCRIPTIONS
from marginboost.plotting.charts import Chart, build_period_charts
from marginboost.tracking.effects import FeatureEffects
from marginboost.tracking.tables import describe_shape
from marginboost.tracking.trace import Trace
from marginboost.utils.errors import (
    make_parameter_error,
)
from marginboost.utils.files import write_atomically
from marginboost.utils.formatting import join_with_and, to_strict_json
from marginboost.utils.text_table import MAX_TABLE_ROWS, Grid, Printable, TextTable

_MAX_PRINTED_PERIODS = 24
_MAX_SHOWN_TRACES = 4
type Outcome = Literal["pass", "fail", "inconclusive"]

_CHECK_KEYS = ("question", "status", "reason", "sentence", "advice")
_FINDING_KEYS = ("sample", "status", "reason", "sentence", "figures")


@dataclass(frozen=True, eq=False, repr=False)
class Review(Printable):
    """The result of `review`. It prints the verdict, the causes and the checks. It stores no rows.

    Attributes
    ----------
    causes : tuple of Cause
        Why checks warn or fail, most important first. It is empty for a sound model.
    checks : dict of str to Check
        `skill`, `overfit`, `calibration`, `fragile`, `segments`, `drift`, `duplicates`,
        `challenger`, `inputs`, `leakage` and `monotone`.
    effects : FeatureEffects or None
        Each feature's effect, on up to 5,000 random rows of the first sample. It is None if the
        model is not made of trees.
    traces : dict of str to Trace
        Each sample that has labels, by name, without any copies that `duplicates` removed.
        They have no quantiles.
    estimates : dict of str to MetricEstimate
        For each test sample without labels, its estimated AUC, error and cost.
    notes : tuple of str
        Warnings about the labels, such as that the latest look immature.
    validator_notes : str
        The text of the argument `notes`.
    limits : dict of str to float
        The thresholds that the checks used.
    record : dict
        The model, the samples, their files' SHA-256 digests, the columns, versions and date.
    """

    title: str
    checks: Mapping[str, Check]
    traces: Mapping[str, Trace]
    limits: Mapping[str, float]
    record: Mapping[str, Any]
    causes: tuple[Cause, ...] = ()
    estimates: Mapping[str, MetricEstimate] = MappingProxyType({})
    notes: tuple[str, ...] = ()
    period_rows: tuple[Mapping[str, Any], ...] = ()
    effects: FeatureEffects | None = None
    test_set_rows: tuple[Mapping[str, Any], ...] = ()
    validator_notes: str = ""
    limit_descriptions: ClassVar[Mapping[str, str]] = LIMIT_DESCRIPTIONS

    @property
    def outcome(self) -> Outcome:
        """`"fail"`, `"pass"`, or `"inconclusive"` if the evidence could not have shown a fault."""
        if self.get_check_names("fail") or any(cause.status == "fail" for cause in self.causes):
            return "fail"
        return "inconclusive" if self._find_evidence_gap() else "pass"

    @property
    def passed(self) -> bool:
        """Whether the outcome is `"pass"`."""
        return self.outcome == "pass"

    @property
    def periods(self) -> Any:
        """A data frame with each period's figures, status and cause. It is empty without `time`."""
        import pandas as pd

        return pd.DataFrame(list(self.period_rows), columns=list(COLUMNS))

    @property
    def is_tested(self) -> bool:
        """Whether the model was evaluated on enough labelled rows that it was not fitted on."""
        return self.checks["skill"].status != "not assessed"

    @property
    def verdict(self) -> str:
        """The outcome and its causes, and the names of any new samples without labels."""
        entries = [entry for entry in self.record["samples"] if entry["role"] != "train"]
        names = [_describe_rows(entry) for entry in entries if not entry["has_labels"]]
        is_withheld = any(row["is_immature"] for row in self.period_rows)
        caveat = f" {'No labels were used' if is_withheld else 'There were no labels'} for "
        caveat = f"{caveat}{join_with_and(names)}." if names else ""
        return " ".join([self._describe_outcome() + caveat, *self.notes])

    def _describe_outcome(self) -> str:
        """Return the verdict's first sentence. It names causes, and checks that none explains."""
        if self.outcome == "fail":
            if titles := [cause.title for cause in self.causes if cause.status == "fail"]:
                verb = "causes are" if titles[1:] else "cause is"
                return f"The model does not hold up. The {verb} {'; '.join(titles)}."
            failed_checks = join_with_and(self.get_check_names("fail"))
            return f"The model does not hold up: it fails on {failed_checks}."
        subjects = [cause.title for cause in self.causes if cause.code != "leakage"]
        subjects += [check.name for check in self.list_other_checks() if check.status == "warn"]
        clause = f", with a warning on {join_with_and(subjects)}" if subjects else ""
        if gap := self._find_evidence_gap():
            return f"The review is inconclusive{clause}: {gap}."
        if self.checks["fragile"].reason is Reason.NO_ROWS:  # That check requires only rows.
            return f"No check failed{clause}, but traces alone allow only some checks."
        return f"The model holds up{clause}."

    def _find_evidence_gap(self) -> str | None:
        """Return why the evidence could not have shown a fault, or None if it could."""
        for cause in self.causes:
            if cause.code == "leakage":
                return f"it suspects {cause.title}"
        if any(
            item.figures.get("is_correction_circular")
            for item in self.checks["calibration"].findings
        ):
            return "a model with balanced classes needs its training sample, or its class_weight"
        tests = [entry for entry in self.record["samples"] if entry["role"] == "held-out"]
        is_unlabelled = self.checks["skill"].reason in (
            Reason.MISSING_DATASET,
            Reason.TRAINING_DATA_ONLY,
        )
        if is_unlabelled or (tests and not any(entry["has_labels"] for entry in tests)):
            return "the model was not tested on new rows with labels"
        return None if self.is_tested else "the model was not tested on enough new rows"

    def list_other_checks(self) -> list[Check]:
        """Return the checks whose worst finding is not a symptom of a cause."""
        explained = {
            (name, sample)
            for cause in self.causes
            for name in cause.symptoms
            for sample in cause.samples
        }
        return [
            check
            for name, check in self.checks.items()
            if not (check.findings and (name, find_worst(check.findings).sample) in explained)
        ]

    def list_symptoms(self, cause: Cause) -> dict[str, Finding]:
        """Return, by check, the worst finding that `cause` explains and does not itself quote."""
        symptoms = {}
        for name in cause.symptoms:
            findings = [item for item in self.checks[name].findings if item.sample in cause.samples]
            if not any(item.sentence.rstrip(".") in cause.sentence for item in findings):
                symptoms[name] = find_worst(findings)
        return symptoms

    def list_features(self) -> list[dict[str, Any]]:
        """Return the `importance` and `shape` of each `feature` with an effect, largest first."""
        if self.effects is None:
            return []
        classes = self.effects.classes
        return [
            {
                "feature": curve.name,
                "importance": curve.importance,
                "shape": describe_shape(curve, classes),
            }
            for curve in self.effects.list_varying_curves()
        ]

    def get_check_names(self, status: Status) -> list[str]:
        """Return the names of the checks that have `status`."""
        return [name for name, check in self.checks.items() if check.status == status]

    def summarize_margins(self) -> MarginSummary | None:
        """Compute the statistics of `traces` that the HTML page shows, if there are traces."""
        # Use the `segments` check's alpha, so that the tables mark the segments that it reports.
        alpha = self.limits["significance"] / max(len(self.checks["segments"].findings), 1)
        traces = self._select_traces()
        states_fragile = not self.checks["fragile"].findings  # Otherwise that check defines it.
        return summarize_margins(traces, alpha, states_fragile) if traces else None

    def _select_traces(self) -> Mapping[str, Trace]:
        """Return the traces that the page shows: of many, the first of each role and the main one.

        The main one, of the key figures, leads the test samples, and so has their colour.
        """
        if not self.checks["fragile"].findings:  # The user chose these traces.
            return self.traces
        main = self.summarize().sample
        first_by_role = {trace.role: name for name, trace in reversed(list(self.traces.items()))}
        is_few = len(self.traces) <= _MAX_SHOWN_TRACES
        names = [name for name in self.traces if is_few or name in (main, *first_by_role.values())]
        names.sort(key=lambda name: (self.traces[name].role == "held-out") * (1 + (name != main)))
        return {name: self.traces[name] for name in names}

    def save(self, path: str | os.PathLike[str], *, notes: str | None = None) -> Path:
        """Write the verdict, the evidence and the record as one HTML page that works offline.

        Parameters
        ----------
        path : str or path-like
            The file to write, atomically. A name that ends in `.json` gets `to_json` instead.
        notes : str, optional
            Your own findings, as plain text. They replace any that `review` was given.

        Returns
        -------
        pathlib.Path
            The file's absolute path.
        """
        from marginboost.reporting.html import render_page

        result = self if notes is None else replace(self, validator_notes=read_notes(notes))
        is_json = Path(path).suffix.lower() == ".json"
        return write_text(path, f"{result.to_json()}\n" if is_json else render_page(result))

    def to_json(self) -> str:
        """Serialize the verdict, the causes, each check's figures, the limits and the record.

        Returns
        -------
        str
            Strict JSON, in which NaN and infinite numbers are null.
        """
        checks = {name: _serialize_check(check) for name, check in self.checks.items()}
        header = {name: getattr(self, name) for name in ("title", "outcome", "passed", "verdict")}
        results = {
            "causes": list(map(asdict, self.causes)),
            "checks": checks,
            "periods": self.period_rows,
            "estimates": {name: asdict(item) for name, item in self.estimates.items()},
            "effects": self.list_features(),
            "notes": self.notes,
            "validator_notes": self.validator_notes,
        }
        document = {**header, **results, "limits": self.limits, **self.record}
        return to_strict_json(document, indent=1)

    def build_table(self) -> TextTable:
        grids = [self.tabulate_periods(_MAX_PRINTED_PERIODS)] if self.period_rows else []
        # The first grid of a finding with rates is theirs.
        grids += [
            finding.grids[0]
            for finding in self.checks["segments"].findings
            if 0 < len(finding.figures.get("rates", ())) <= MAX_TABLE_ROWS
        ]
        return replace(tabulate_overview(self), closing_grids=grids)

    def _repr_html_(self) -> str:
        from marginboost.reporting.html import render_first_screen

        return render_first_screen(self)

    def summarize(self) -> Overview:
        """Return the key figures, and the checks that were omitted or that no cause explains."""
        return summarize_review(self)

    @property
    def trend_rows(self) -> tuple[Mapping[str, Any], ...]:
        """The rows of `periods` or, without `time`, like rows for two or more test samples."""
        return self.period_rows or self.test_set_rows

    def build_period_charts(self) -> dict[str, Chart]:
        """Return the description of a chart for each metric of `trend_rows`."""
        if not self.trend_rows:
            return {}
        dated_causes = (cause for cause in reversed(self.causes) if cause.start)
        starts = {str(cause.start): cause.code.replace("_", " ") for cause in dated_causes}
        event = self.summarize().event
        return build_period_charts(self.trend_rows, event, starts, self.limits["drift"])

    def tabulate_periods(self, max_rows: int | None = None) -> Grid:
        """Return the main columns of `periods` as text, for the last `max_rows` or for all."""
        rows = self.trend_rows[-(max_rows or 0) :]
        caption = f"The last {len(rows)} of {len(self.trend_rows):,} periods"
        return replace(
            build_period_grid(rows), caption=caption * (len(rows) < len(self.trend_rows))
        )


def _describe_rows(entry: Mapping[str, Any]) -> str:
    """Return the noun phrase for a sample of the record, which may be a part of another."""
    name = entry["name"].removesuffix(UNLABELLED_SUFFIX)
    prefix = "" if name == entry["name"] else f"{entry['rows']:,} rows of "
    return prefix + format_dataset_name(name)


def _serialize_check(check: Check) -> dict[str, Any]:
    samples = [{key: getattr(finding, key) for key in _FINDING_KEYS} for finding in check.findings]
    return {key: getattr(check, key) for key in _CHECK_KEYS} | {"samples": samples}


def read_notes(notes: Any) -> str:
    if not isinstance(notes, str | None):
        raise make_parameter_error("notes", "a string", notes)
    return (notes or "").expandtabs(4).strip()


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    with write_atomically(path) as stream:
        stream.write(text.encode())
    return Path(path).expanduser().absolute()
