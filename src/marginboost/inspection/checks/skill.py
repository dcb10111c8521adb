"""The `skill` check: performance against chance, the best constant and the reference sample."""

import math
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from marginboost.inspection.checks.base import (
    CheckNotApplicable,
    Finding,
    Reason,
    ReviewContext,
    Status,
    make_figure,
)
from marginboost.inspection.datasets import LabelledRowDataset, TracedDataset
from marginboost.inspection.losses import compute_baseline_loss, compute_loss_curve
from marginboost.inspection.score_sums import CELL_WEIGHT, ScoreSums
from marginboost.tracking.statistics import (
    SIGNIFICANCE,
    Z_95,
    Estimate,
    compare_unpaired_means,
    compute_auc_interval,
    compute_wilson_interval,
)
from marginboost.tracking.trace import Trace
from marginboost.utils.arrays import Floats, compute_effective_size
from marginboost.utils.formatting import format_auc, format_interval, format_number, format_percent

# A dataset that can reject neither chance performance nor these values is too small to assess.
_USEFUL_AUC = 0.62
_USEFUL_ERROR = 0.6  # As a fraction of the baseline's error.
_N_ROC_POINTS = 41


class _Performance(NamedTuple):
    """The test against chance, and a metric that a change in the class frequencies leaves alone."""

    reason: Reason
    clause: str
    figures: dict[str, Any]
    name: str
    estimate: Estimate
    chance: float


class SkillCheck:
    name = "skill"
    question = "Does it beat the best constant, and do as well as before?"

    def run(self, context: ReviewContext) -> list[Finding]:
        if datasets := context.select_evaluation_sets(TracedDataset):
            return [_evaluate_dataset(context, dataset, len(datasets)) for dataset in datasets]
        train = context.find_dataset(TracedDataset, "train")
        if train is None:
            raise CheckNotApplicable(Reason.MISSING_DATASET, "This needs a sample with labels.")
        finding = _evaluate_dataset(context, train, 1)
        if finding.status == "fail":
            return [finding]
        reason = Reason.TRAINING_DATA_ONLY
        advice = "Training rows overstate performance. Review it on labelled rows that are new."
        return [replace(finding, status="not assessed", reason=reason, advice=advice)]


def _evaluate_dataset(context: ReviewContext, dataset: TracedDataset, n_datasets: int) -> Finding:
    """Test against chance and the reference, and test the loss against the best constant's."""
    trace = dataset.trace
    if np.count_nonzero(trace.class_totals) < 2:
        text = f"All of {dataset.display_name} is of one class."
        advice = "Review it on rows of every class."
        return Finding(dataset.name, "not assessed", Reason.SINGLE_CLASS, text, advice)
    performance = _measure_performance(context, dataset, n_datasets)
    reason, figures = performance.reason, performance.figures
    if isinstance(dataset, LabelledRowDataset) and trace.has_auc:
        figures |= _measure_separation(context, dataset)
    name, losses, format_loss = compute_loss_curve(trace)
    loss, baseline = float(losses[trace.round_index()]), compute_baseline_loss(trace)
    if calibrated_sums := _get_calibrated_sums(context, dataset):
        name, format_loss = "log loss", format_number
        loss, baseline = calibrated_sums.log_loss, trace.baseline.log_loss
    n_events = _count_events(dataset)
    figures |= {"loss_name": name, "loss": loss, "constant_loss": baseline, "events": n_events}
    text = f"On {dataset.display_name}, {performance.clause}"

    def conclude(status: Status, reason: Reason, ending: str, advice: str = "") -> Finding:
        severity = -performance.estimate.value
        return Finding(dataset.name, status, reason, text + ending, advice, figures, (), severity)

    if reason is Reason.REVERSED_RANKING:
        advice = "Check that the labels are coded as in training."
        return conclude("fail", reason, ": the ranking is reversed.", advice)
    if reason is Reason.NO_SKILL and not trace.has_auc and _is_loss_lower(trace, loss, baseline):
        ending = ", though its probabilities beat the best constant's."
        advice = "It nearly always names one class. Use its probabilities, not its labels."
        return conclude("warn", Reason.MAJORITY_CLASS_PREDICTED, ending, advice)
    if reason is Reason.NO_SKILL:
        advice = "Do not use it. Check that the labels and columns mean what they did in training."
        return conclude("fail", reason, ": no better than chance.", advice)
    if drop := _compare_with_reference(context, dataset, performance, n_datasets):
        advice = "Find out what has changed, and refit on recent rows if it will last."
        return conclude(drop[0], Reason.BELOW_REFERENCE, drop[1], advice)
    if reason is Reason.TOO_FEW_ROWS or n_events < context.limits.min_events:
        ending = ", but there are too few rows to tell skill from chance."
        if n_events < context.limits.min_events:
            ending = (
                f", but only {n_events:,.0f} independent rows are outside the most frequent class, "
                f"and a pass needs {context.limits.min_events:,.0f}."
            )
        return conclude("not assessed", Reason.TOO_FEW_ROWS, ending, "Review it on more rows.")
    if name.endswith("error") and not trace.has_auc:  # `text` already states this loss.
        return conclude("pass", reason, ".")
    ending = (
        f", {'and' if loss < baseline else 'but'} the {name} is {format_loss(loss)} against "
        f"{format_loss(baseline)} for the best constant."
    )
    if loss < baseline:
        return conclude("pass", reason, ending)
    advice = "It ranks rows, but its probabilities or its cutoff are wrong."
    return conclude("warn", Reason.LOSS_ABOVE_BASELINE, ending, advice)


def _compare_with_reference(
    context: ReviewContext, dataset: TracedDataset, performance: _Performance, n_datasets: int
) -> tuple[Status, str] | None:
    """Add the change since the reference to the figures. Describe it if it is a clear drop."""
    reference = context.find_performance_reference(dataset)
    if (
        reference is None
        or dataset.role == "train"
        or np.count_nonzero(reference.trace.class_totals) < 2
    ):
        return None
    before = _measure_performance(context, reference, 1).estimate
    change = compare_unpaired_means(before, performance.estimate)
    figure = make_figure(change.change, change.interval, change.p_value)
    performance.figures["change"] = figure | {"of": performance.name, "reference": reference.name}
    drop = -change.change / max(before.value - performance.chance, 1e-9)
    is_significant = change.p_value is not None and change.p_value < context.compute_alpha(
        n_datasets
    )
    if not is_significant or drop < context.limits.skill_drop / 2:
        return None
    subject = "" if dataset.trace.has_auc else f", and the {performance.name} is {change.after:.3f}"
    ending = f"{subject}, down from {format_auc(before.value)} on {reference.display_name}."
    return "fail" if drop > context.limits.skill_drop else "warn", ending


def _measure_separation(context: ReviewContext, dataset: LabelledRowDataset) -> dict[str, Any]:
    """Return the Kolmogorov-Smirnov statistic and points of the ROC curve.

    They are exact if the subsample has every row, and are otherwise from the cells of all rows.
    """
    if dataset.subsample.n_sampled == dataset.subsample.n_rows and dataset.has_probabilities:
        scores, observed, weights, _ = dataset.margins.outcomes
        ranks = np.unique(scores, return_inverse=True)[1]
        table = np.array([np.bincount(ranks, weights * (observed == label)) for label in (0, 1)])
    else:
        table = context.score_summaries.get_sums(dataset).cells[CELL_WEIGHT].T
    if not context.score_summaries.minority_class:
        table = table[::-1, ::-1]
    totals = np.cumsum(np.pad(table[:, ::-1], [(0, 0), (1, 0)]), axis=1)
    rates = totals / totals[:, -1:]
    gaps = np.abs(rates[1] - rates[0])
    points = np.searchsorted(rates.mean(axis=0), np.linspace(0, 1, _N_ROC_POINTS))
    points = np.union1d(points.clip(max=len(gaps) - 1), gaps.argmax())
    names = "false_positive_rates", "true_positive_rates"
    return {
        "ks": float(gaps.max()),
        "roc": dict(zip(names, rates[:, points].tolist(), strict=True)),
    }


def _get_calibrated_sums(context: ReviewContext, dataset: TracedDataset) -> ScoreSums | None:
    """Return the deployed model's sums if it has a calibrator, which its trace leaves out."""
    if isinstance(dataset, LabelledRowDataset) and dataset.model.live.calibrator is not None:
        return context.score_summaries.get_sums(dataset)
    return None


def _count_events(dataset: TracedDataset) -> float:
    if isinstance(dataset, LabelledRowDataset):
        return dataset.n_events
    trace = dataset.trace
    return float(trace.effective_size * (1 - trace.class_totals.max() / trace.weight))


def _measure_performance(
    context: ReviewContext, dataset: TracedDataset, n_datasets: int
) -> _Performance:
    # Among many small samples, some look like chance by chance.
    z = float(-ndtri(SIGNIFICANCE / 2 / n_datasets))
    return (
        _test_auc(context, dataset, z)
        if dataset.trace.has_auc
        else _test_error(context, dataset, z)
    )


def _test_auc(context: ReviewContext, dataset: TracedDataset, z: float) -> _Performance:
    """Test the AUC against 0.5. A failure must also be clear at `z` standard errors."""
    auc, variance, sizes = _estimate_auc(context, dataset)
    interval = compute_auc_interval(auc, variance, sizes)
    upper_bound = compute_auc_interval(auc, variance, sizes, z)[1]
    reason = _classify_skill(interval[0] > 0.5, upper_bound > _USEFUL_AUC)
    if upper_bound < 0.5:
        reason = Reason.REVERSED_RANKING
    clause = f"the AUC is {format_auc(auc)} ({format_interval(interval, format_auc)})"
    estimate = Estimate(auc, float(np.ptp(interval) / 2 / Z_95) ** 2, float(sizes.sum()))
    return _Performance(reason, clause, {"auc": make_figure(auc, interval)}, "AUC", estimate, 0.5)


def _estimate_auc(context: ReviewContext, dataset: TracedDataset) -> tuple[float, float, Floats]:
    """Return the AUC, its sandwich variance, and each class's effective size."""
    trace = dataset.trace
    auc, variance, _ = trace.estimate_metric("auc")
    if not isinstance(dataset, LabelledRowDataset):
        return auc, variance, trace.effective_size * trace.class_totals / trace.weight
    sums = context.score_summaries.get_sums(dataset)
    cell_auc, variance, _ = sums.estimate_auc()
    auc = cell_auc if trace.model.calibrator else auc
    class_sums = sums.cells[:2].sum(axis=1)
    design_effect, rows = 1.0, dataset.margins
    if dataset.groups is not None and rows.has_auc:
        influence = (rows.placements - rows.auc) / rows.class_totals[rows.labels]
        design_effect = dataset.compute_design_effect(influence)
    return auc, variance * design_effect, compute_effective_size(*class_sums) / design_effect


def _test_error(context: ReviewContext, dataset: TracedDataset, z: float) -> _Performance:
    """Like `_test_auc`, for the error against the baseline's, with the training class weights."""
    trace = dataset.trace
    info = dataset.model.info if isinstance(dataset, LabelledRowDataset) else trace.model
    factors = info.compute_class_factors(trace.class_totals)
    total_weight = trace.class_totals @ factors
    fractions = trace.class_totals * factors / total_weight
    errors = trace.series.by_class["errors"][trace.round_index()]
    if calibrated_sums := _get_calibrated_sums(context, dataset):
        errors = calibrated_sums.error_weights
    error = min(float(errors @ factors / total_weight), 1.0)
    baseline = float(1 - fractions.max())
    size = trace.effective_size
    if isinstance(dataset, LabelledRowDataset):
        size /= dataset.compute_design_effect(dataset.margins.is_error.astype(np.float64))
    weighted_size = size * (total_weight / trace.weight) / (fractions @ factors)
    low, high = map(float, compute_wilson_interval(error, weighted_size))
    lower_bound = compute_wilson_interval(error, weighted_size * (Z_95 / z) ** 2)[0]
    name = "error" if info.class_weights is None else "class-weighted error"
    clause = (
        f"the {name} is {format_percent(error)} ({format_interval((low, high), format_percent)}) "
        f"against {format_percent(baseline)} for always naming one class"
    )
    figures: dict[str, Any] = {"error": make_figure(error, (low, high)), "constant_error": baseline}
    reason = _classify_skill(high < baseline, bool(lower_bound < _USEFUL_ERROR * baseline))

    totals = trace.class_totals[trace.class_totals > 0]
    recalls = 1 - errors[trace.class_totals > 0] / totals
    counts = size * totals / trace.weight
    smoothed = (recalls * counts + 1) / (counts + 2)  # A recall of 0 or 1 is still uncertain.
    variance = float((smoothed * (1 - smoothed) / counts).sum() / len(totals) ** 2)
    estimate = Estimate(float(recalls.mean()), variance, size)
    labels = compress(trace.classes, trace.class_totals > 0)
    intervals = np.transpose(compute_wilson_interval(recalls, counts))
    figures["classes"] = [
        {"class": label, "weight": float(total), **make_figure(recall, interval)}
        for label, total, recall, interval in zip(labels, totals, recalls, intervals, strict=True)
    ]
    return _Performance(reason, clause, figures, "balanced accuracy", estimate, 1 / len(totals))


def _classify_skill(is_significant: bool, may_be_useful: bool) -> Reason:
    if is_significant:
        return Reason.OK
    return Reason.TOO_FEW_ROWS if may_be_useful else Reason.NO_SKILL


def _is_loss_lower(trace: Trace, loss: float, baseline: float) -> bool:
    """Return whether `loss` is a log loss that is significantly below `baseline`."""
    if not trace.model.is_real_log_odds:
        return False
    return loss + Z_95 * math.sqrt(trace.estimate_metric("log_loss").variance) < baseline
