"""The `challenger` check. It never fails."""

from dataclasses import replace
from typing import Final

from marginboost.inspection.challengers import score_challenger
from marginboost.inspection.checks.base import (
    CheckNotApplicable,
    Finding,
    Reason,
    ReviewContext,
    make_figure,
)
from marginboost.inspection.datasets import LabelledRowDataset
from marginboost.tracking.compare import Comparison, compare
from marginboost.tracking.margins import Margins
from marginboost.tracking.scales import Scale
from marginboost.tracking.statistics import Change, compute_design_effect
from marginboost.utils.formatting import format_number, format_percent, join_with_and

_FORMATTERS = {"AUC": "{:.4f}".format, "log loss": format_number, "error": format_percent}
_DESCRIPTIONS = {
    Reason.CHALLENGER_BETTER: "is better",
    Reason.CHALLENGER_MIXED: "is better in one way and worse in another",
    Reason.CHALLENGER_WORSE: "is worse",
    Reason.NOT_SIGNIFICANT: "is not clearly better",
}


class ChallengerCheck:
    name = "challenger"
    question = "Is another model better on the same rows?"

    def run(self, context: ReviewContext) -> list[Finding]:
        if context.challenger is None and context.settings.challenger_column is None:
            raise CheckNotApplicable(Reason.NO_CHALLENGER, "No challenger was given.")
        datasets = context.select_evaluation_sets(LabelledRowDataset)
        datasets = [dataset for dataset in datasets if dataset is not context.pool]
        if not datasets:
            raise context.make_missing_rows_error("a validation or test sample with labels")
        alpha = context.compute_alpha(len(datasets))
        return [_evaluate_dataset(context, dataset, alpha) for dataset in datasets]


def _evaluate_dataset(context: ReviewContext, dataset: LabelledRowDataset, alpha: float) -> Finding:
    """Compare both models on the same rows, and warn if the challenger improves any metric."""
    baseline, candidate, offset_clause = score_challenger(
        dataset, context.challenger, context.settings.challenger_column
    )
    comparison = compare(baseline, candidate, paired=True)

    changes = _select_comparable_metrics(comparison, baseline, candidate)
    if dataset.groups is not None and len(baseline) == len(dataset.groups):
        differences = candidate.values(Scale.RAW) - baseline.values(Scale.RAW)
        design_effect = compute_design_effect(
            baseline.weights * (differences - differences.mean()), dataset.groups
        )
        changes = {name: change.scale_variance(design_effect) for name, change in changes.items()}
    is_gain = [  # For each metric whose change is significant.
        (change.change > 0) == (name == "AUC")
        for name, change in changes.items()
        if (change.p_value or 0) * len(changes) < alpha and change.is_finding
    ]
    if any(is_gain):
        reason = Reason.CHALLENGER_BETTER if all(is_gain) else Reason.CHALLENGER_MIXED
    else:
        reason = Reason.CHALLENGER_WORSE if is_gain else Reason.NOT_SIGNIFICANT
    metrics = [
        f"{name} {_FORMATTERS[name](change.after)} against {_FORMATTERS[name](change.before)}"
        for name, change in changes.items()
    ]
    is_subsample = len(baseline) < dataset.subsample.n_rows
    subject = dataset.subsample_name if is_subsample else dataset.display_name
    outcome = f"{_DESCRIPTIONS[reason]}: {join_with_and(metrics)}"
    text = f"On {subject}, the challenger{offset_clause} {outcome}."
    figures = {
        name.replace(" ", "_").lower(): {"model": change.before, "challenger": change.after}
        | make_figure(change.change, change.interval, change.p_value)
        for name, change in changes.items()
    }
    assert comparison.swapped is not None
    figures["swapped"] = comparison.swapped._asdict()
    grids = [replace(grid, caption=dataset.name) for grid in comparison.build_table().grids]
    advice = "Review the challenger, and prefer it unless it has faults of its own."
    status: Final = "warn" if any(is_gain) else "pass"
    return Finding(dataset.name, status, reason, text, advice, figures, grids)


def _select_comparable_metrics(comparison: Comparison, *results: Margins) -> dict[str, Change]:
    """Return the changes by metric. Include log loss only for unweighted log-odds models."""
    infos = [result.predictions.model for result in results if result.predictions]
    changes = {}
    if ("auc", None) in comparison.changes:
        changes["AUC"] = comparison.auc
    if all(
        (info.is_real_log_odds or info.calibrator) and info.class_weights is None for info in infos
    ):
        changes["log loss"] = comparison.log_loss
    return changes or {"error": comparison.error}
