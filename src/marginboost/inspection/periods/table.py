"""The rows of `Review.periods`: each period's own figures, and the status of its span."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from scipy.special import expit

from marginboost.inspection.checks.base import Check, ReviewContext
from marginboost.inspection.datasets import RowDataset
from marginboost.inspection.diagnosis.cause import Cause
from marginboost.inspection.estimates import MetricEstimator
from marginboost.inspection.features import compute_psi
from marginboost.inspection.periods.partition import Partition
from marginboost.inspection.score_sums import ScoreSums
from marginboost.utils.arrays import Floats
from marginboost.utils.formatting import format_auc, format_percent
from marginboost.utils.text_table import Grid

COLUMNS = (
    "period", "n_rows", "n_labelled", "auc", "log_loss", "observed", "expected", "psi", "flagged",
    "fragile", "estimated_auc", "status", "cause", "sample", "is_immature",
)  # fmt: skip


_FAULTS_OF_TRAINING = "overfitting", "underfitting"  # They have no date.


def tabulate_periods(
    context: ReviewContext,
    partition: Partition,
    checks: Mapping[str, Check],
    causes: Mapping[str, Sequence[Cause]],
    estimator: MetricEstimator | None,
) -> list[dict[str, Any]]:
    """Return a row for each period. `causes` has each sample's, by name."""
    timeline, builder = partition.timeline, _RowBuilder(context, checks, causes, estimator)
    samples = {part: dataset.name for dataset, parts in partition.parts.items() for part in parts}
    used_parts = {
        part
        for dataset, parts in partition.parts.items()
        if dataset.margins.has_labels
        for part in parts
    }
    rows = []
    for index, number in enumerate(timeline.numbers):
        sums, labelled = timeline.get_all_sums(index), timeline.get_labelled_sums(index)
        labelled = labelled if timeline.whole.margins.has_labels else None
        names = list(
            dict.fromkeys(samples[part] for part in (2 * number, 2 * number + 1) if part in samples)
        )
        row = builder.build_row(timeline.get_name(index), sums, labelled, names)
        rows.append(row | {"is_immature": labelled is not None and 2 * number not in used_parts})
    return rows


def tabulate_test_sets(
    context: ReviewContext,
    checks: Mapping[str, Check],
    causes: Mapping[str, Sequence[Cause]],
    estimator: MetricEstimator | None,
) -> list[dict[str, Any]]:
    """Return a row like a period's for each test set, if there are several."""
    datasets = context.select_datasets(RowDataset, "held-out")
    builder = _RowBuilder(context, checks, causes, estimator)
    rows = []
    for dataset in datasets if datasets[1:] else ():
        sums = context.score_summaries.get_sums(dataset)
        labelled = sums if dataset.margins.has_labels else None
        rows.append(builder.build_row(dataset.name, sums, labelled, [dataset.name]))
    return rows


class _RowBuilder(NamedTuple):
    context: ReviewContext
    checks: Mapping[str, Check]
    causes: Mapping[str, Sequence[Cause]]
    estimator: MetricEstimator | None

    def build_row(
        self, period: str, sums: ScoreSums, labelled: ScoreSums | None, samples: Sequence[str]
    ) -> dict[str, Any]:
        """Return the figures of `sums`, with the status of the `samples` that have its rows."""
        reference = self.context.select_datasets(RowDataset)[0]
        reference_counts = _count_drift_bins(self.context.score_summaries.get_sums(reference))
        row = dict.fromkeys(COLUMNS, math.nan) | _measure_period(sums, labelled, self.context)
        if not reference.has_probabilities:
            row |= dict.fromkeys(["log_loss", "expected"], math.nan)
        row["psi"] = compute_psi(reference_counts, _count_drift_bins(sums)).value
        statuses: set[tuple[str, str]] = {
            (check.name, finding.status)
            for check in self.checks.values()
            for finding in check.findings
            if finding.sample in samples
        }
        if self.estimator is not None and ("inputs", "fail") not in statuses:
            estimates = self.estimator.compute_metrics(sums)
            row["estimated_auc"] = float(estimates.get("auc", [math.nan])[0])
        causes = [cause for name in samples for cause in self.causes.get(name, ())]
        causes.sort(key=lambda cause: cause.status != "fail")
        return row | {
            "period": period,
            "status": _decide_status(statuses, causes),
            "cause": causes[0].code if causes else None,
            "sample": samples[0] if samples else None,
            "is_immature": False,
        }


def _count_drift_bins(sums: ScoreSums) -> Floats:
    return sums.drift_weights * (sums.effective_size / sums.weight)


def _measure_period(
    sums: ScoreSums, labelled: ScoreSums | None, context: ReviewContext
) -> dict[str, Any]:
    """Return a period's figures. Rates are of the rarer class, or of right predictions."""
    is_binary = len(sums.predicted_weights) == 2
    minority_class = context.score_summaries.minority_class if is_binary else 1
    log_odds, observed, weights, _ = (labelled or sums).outcomes
    rates = [values @ weights / weights.sum() for values in (observed, expit(log_odds))]
    observed_rate, expected_rate = (float(rate if minority_class else 1 - rate) for rate in rates)
    figures = {
        "n_rows": sums.n_rows,
        "n_labelled": labelled.n_rows if labelled else 0,
        "expected": expected_rate,
        "fragile": sums.fragile_weight / sums.weight,
    }
    if is_binary:
        figures["flagged"] = float(sums.predicted_weights[minority_class] / sums.weight)
    if labelled is not None:
        figures |= {"observed": observed_rate, "log_loss": labelled.log_loss}
        figures["auc"] = labelled.estimate_auc().value if is_binary else math.nan
    return figures


def _decide_status(statuses: set[tuple[str, str]], causes: Sequence[Cause]) -> str:
    """Return the outcome of a span, from its (check, status) pairs and its causes."""
    if any(status == "fail" for _, status in statuses) or (causes and causes[0].status == "fail"):
        return "fail"
    is_tested = bool(statuses & {("skill", "pass"), ("skill", "warn")})
    if not is_tested or any(cause.code == "leakage" for cause in causes):
        return "inconclusive"
    return "warn" if causes else "pass"


def build_period_grid(periods: Sequence[Mapping[str, Any]]) -> Grid:
    """Tabulate the main columns. A period without labels shows its estimated AUC, marked."""
    rows = []
    for row in periods:
        has_labels = row["n_labelled"] and not row["is_immature"]
        is_estimated = not has_labels and not math.isnan(row["estimated_auc"])
        auc = f"est. {format_auc(row['estimated_auc'])}" if is_estimated else format_auc(row["auc"])
        rates = [format_percent(row["observed"]), format_percent(row["expected"])]
        rates[0] = "immature" if row["is_immature"] else rates[0]
        status = row["status"] + (f": {row['cause']}" if row["cause"] else "")
        rows.append([row["period"], auc, *rates, f"{row['n_rows']:,}", status])
    return Grid(["period", "AUC", "observed", "expected", "rows", "status"], rows)


def date_cause(cause: Cause, partition: Partition, causes: Mapping[str, Sequence[Cause]]) -> Cause:
    """Return `cause` with the period in which it began, unless that is the first."""

    def is_same_fault(other: Cause) -> bool:
        # An earlier warning with no feature in common may be a minor fault of its own.
        has_same_feature = bool(cause.features) and other.features[:1] == cause.features[:1]
        return other.code == cause.code and (other.status == cause.status or has_same_feature)

    timeline = partition.timeline
    starts = [
        timeline.numbers.index(parts[0] // 2)
        for dataset, parts in partition.parts.items()
        if dataset.name in cause.samples and any(map(is_same_fault, causes[dataset.name]))
    ]
    is_dated = starts and min(starts) > 0 and cause.code not in _FAULTS_OF_TRAINING
    return replace(cause, start=timeline.get_name(min(starts))) if is_dated else cause
