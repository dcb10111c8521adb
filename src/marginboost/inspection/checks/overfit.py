"""The `overfit` check, which also finds underfitting. A train-test gap alone is not a failure.

It compares rounds on new rows, with the intercepts refitted at each round. So the level of the
scores, which a prior shift or rebalanced training makes wrong, does not count.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from marginboost.inspection.checks.attribution import attribute_change
from marginboost.inspection.checks.base import (
    CheckNotApplicable,
    Finding,
    Reason,
    ReviewContext,
    Status,
    make_figure,
)
from marginboost.inspection.checks.drift import DriftCheck, has_rate_changed
from marginboost.inspection.checks.inputs import InputsCheck, list_faulty_features
from marginboost.inspection.checks.segments import SegmentsCheck
from marginboost.inspection.datasets import LabelledRowDataset, TracedDataset
from marginboost.inspection.losses import compute_loss_curve
from marginboost.inspection.recalibration import fit_recalibration
from marginboost.inspection.round_curves import RoundCurve, select_rounds
from marginboost.tracking.metrics import find_best_round
from marginboost.tracking.statistics import Change
from marginboost.tracking.trace import Trace
from marginboost.utils.arrays import Array
from marginboost.utils.formatting import format_increase, format_interval
from marginboost.utils.text_table import Grid

_WARNING_FACTOR = 5  # A p-value under this many times the significance level warns.
_UNDERFIT_FAILURE_FACTOR = 3
_MIN_MISSING_SKILL = 0.25  # Of the attainable gain over a constant. It matters for weak features.
# A model is underconfident on its own training rows, and more so the more it has memorized them.
# Only rescaling its scores can make it overconfident there.
_MIN_TRAINING_SLOPE = 0.9
_MIN_MEMORIZED_SLOPE = 1.3
# The scale is at fault if a new slope gains this many times as much as stopping earlier does.
_MIN_RESCALING_ADVANTAGE = 1.5


class _Doubt(NamedTuple):
    """Another reason why later rounds have a higher loss, and the strata that control for it."""

    clause: str
    strata: Array | None = None


class OverfitCheck:
    name = "overfit"
    question = "Did training stop at the right round?"

    def run(self, context: ReviewContext) -> list[Finding]:
        datasets = context.select_evaluation_sets(TracedDataset)
        if not datasets:
            text = "This needs a validation or test sample with labels."
            raise CheckNotApplicable(Reason.MISSING_DATASET, text)
        trace = datasets[0].trace
        if trace.deployed_round == 1:
            text = "The model has one round, so there is none to compare it with."
            raise CheckNotApplicable(Reason.SINGLE_ROUND, text)
        if trace.model.link == "shares":
            text = "The model averages members that were fitted apart, so more cannot overfit."
            return [Finding(datasets[0].name, "pass", Reason.AVERAGING_MODEL, text)]
        row_sets = context.select_evaluation_sets(LabelledRowDataset)
        if not row_sets:
            return [_evaluate_trace(dataset, context.limits.overfit) for dataset in datasets]
        validation = context.find_dataset(LabelledRowDataset, "validation")
        rounds = select_rounds(
            trace.deployed_round, _find_best_round((validation or row_sets[0]).trace)
        )
        selected = None
        if validation is not None and validation not in row_sets:
            curve = RoundCurve.from_dataset(validation, rounds)
            increase = curve.compute_increase(curve.compare_with_last(curve.best_round))
            selected = curve.best_round if increase > context.limits.overfit else None
        alpha = context.compute_alpha(len(row_sets))
        curves = (RoundCurve.from_dataset(dataset, rounds) for dataset in row_sets)
        return [_evaluate_curve(context, curve, selected, alpha) for curve in curves]


def _evaluate_curve(
    context: ReviewContext, curve: RoundCurve, selected: int | None, alpha: float
) -> Finding:
    """Compare the deployed round with the one `selected` on the validation set, or on a fold."""
    change = curve.compare_with_last(selected)
    if curve.compute_increase(change) <= context.limits.overfit:
        if not (error_curve := _find_rising_error(context, curve)):
            return _test_underfitting(context, curve, change, alpha)
        curve, change, selected = error_curve, error_curve.compare_with_last(None), None
    # Unless the validation set shows the increase too, it may be peculiar to these rows.
    elif (
        selected is None
        and _is_clear(context, curve, change)
        and (doubt := _find_doubt(context, curve, change))
    ):
        ranking = curve.with_free_slope(doubt.strata)
        has_memorized = (_fit_training_slope(context) or np.inf) >= _MIN_MEMORIZED_SLOPE
        if not (has_memorized and _is_clear(context, ranking, ranking.compare_with_last(None))):
            clause = (
                f"an earlier round has a lower {curve.loss_name}, but only because {doubt.clause}"
            )
            return _make_finding(
                context, curve, "pass", Reason.LOSS_INCREASE_WITH_DRIFT, clause, {}
            )
        curve, change = ranking, ranking.compare_with_last(None)

    best_round = selected or curve.best_round
    interval = [bound / max(change.before, 1e-300) for bound in change.interval or ()]
    rise = make_figure(change.change / max(change.before, 1e-300), interval or None, change.p_value)
    loss = 0.0 if curve.counts_errors else change.change
    figures = {"best_round": best_round, "rise": rise, "loss": loss}
    figures["compared_losses"] = change.before, change.after
    bounds = f" ({format_interval(interval, '{:z.1%}'.format)})" if interval else ""
    clause = (
        f"the {curve.loss_name} at round {curve.rounds[-1]:,} is "
        f"{format_increase(change.before, change.after)} higher{bounds} than near round "
        f"{best_round:,}{', which the validation sample chose' if selected else ''}"
    )
    if not _is_clear(context, curve, change):
        clause += ", but that could be chance"
        return _make_finding(context, curve, "pass", Reason.NOT_SIGNIFICANT, clause, figures)
    attribution = attribute_change(context, curve.dataset)
    figures["features"] = attribution.figures
    clause += attribution.format_clause("; the gap between training and new rows is clearest in")
    status: Status = "fail" if (change.p_value or 0) < alpha else "warn"
    finding = _make_finding(context, curve, status, Reason.LOSS_INCREASE, clause, figures)
    return replace(finding, grids=[*finding.grids, *attribution.grids])


def _find_rising_error(context: ReviewContext, curve: RoundCurve) -> RoundCurve | None:
    """Return a voting model's curve of errors, if they rise clearly on rows like its training's.

    A few votes are too coarse to have a low log loss, even if they are right more often.
    """
    dataset = curve.dataset
    drift = context.get_finding(DriftCheck(), dataset)
    if not dataset.model.info.is_voting or dataset.scorer.conventions.cutoff is not None:
        return None
    if drift is None or has_rate_changed(drift.figures.get("class_rate"), context.limits):
        return None
    errors = replace(curve, counts_errors=True)
    if not _is_clear(context, errors, errors.compare_with_last(None)):
        return None
    return None if _find_shift(context, dataset) else errors


def _test_underfitting(
    context: ReviewContext, curve: RoundCurve, change: Change, alpha: float
) -> Finding:
    """Return the finding for a `change` since the best round that is within the limit."""
    rows, limit = curve.dataset.working_set, context.limits.underfit
    gain = curve.estimate_remaining_gain(alpha)
    relative_gain = gain / rows.compute_loss_scale(change.after)
    attainable_gain = max(rows.entropy - change.after + gain, 0)
    if relative_gain < limit and gain <= _MIN_MISSING_SKILL * attainable_gain:
        clause = f"no round before {curve.rounds[-1]:,} has a clearly lower {curve.loss_name}"
        return _make_finding(context, curve, "pass", Reason.OK, clause, {})
    status: Status = "fail" if relative_gain > _UNDERFIT_FAILURE_FACTOR * limit else "warn"
    clause = f"the {curve.loss_name} is still falling at the last round, {curve.rounds[-1]:,}"
    figures = {"loss": gain, "fall": relative_gain}
    return _make_finding(context, curve, status, Reason.LOSS_STILL_FALLING, clause, figures)


def _make_finding(
    context: ReviewContext,
    curve: RoundCurve,
    status: Status,
    reason: Reason,
    clause: str,
    figures: dict[str, Any],
) -> Finding:
    dataset, deployed_round = curve.dataset, curve.rounds[-1]
    figures = {
        "loss_name": compute_loss_curve(dataset.trace).name,
        "best_round": curve.best_round,
        "deployed_round": deployed_round,
        "curve": {
            "name": curve.loss_name,
            "rounds": curve.rounds,
            "losses": curve.mean_losses.tolist(),
        },
        **figures,
    }
    grids = [_build_grid(context, figures["best_round"], deployed_round)]
    text = f"On {dataset.working_set_name}, {clause}."
    return Finding(dataset.name, status, reason, text, "", figures, grids, figures.get("loss", 0.0))


def _is_clear(context: ReviewContext, curve: RoundCurve, change: Change) -> bool:
    max_p_value = _WARNING_FACTOR * context.limits.significance
    is_significant = change.p_value is not None and change.p_value < max_p_value
    return is_significant and curve.compute_increase(change) > context.limits.overfit


def _find_shift(context: ReviewContext, dataset: LabelledRowDataset) -> _Doubt | None:
    """Return how the rows differ from the training rows, if they do."""
    rows = dataset.working_set
    segments = context.get_finding(SegmentsCheck(), dataset)
    relations = segments.figures.get("relations", []) if segments else []
    if relations and (
        relations[0]["change"] is not None or relations[0]["gain"] > context.limits.concept_shift
    ):
        strata = rows.encode_feature(relations[0]["feature"])
        return _Doubt("the model does not fit these rows' outcomes", strata)
    inputs, drift = (context.get_finding(check, dataset) for check in (InputsCheck(), DriftCheck()))
    validation = context.find_dataset(LabelledRowDataset, "validation")
    if inputs and inputs.status == "fail":
        strata = rows.encode_feature(next(iter(list_faulty_features(context, dataset))))
        return _Doubt("some inputs are faulty", strata)
    if (drift and drift.is_alarm and drift.figures["features"]) or validation not in (
        None,
        dataset,
    ):
        return _Doubt("these rows differ from the earlier ones")
    return None


def _find_doubt(context: ReviewContext, curve: RoundCurve, change: Change) -> _Doubt | None:
    """Return what other than overfitting could explain `change`, the increase in loss."""
    if doubt := _find_shift(context, curve.dataset):
        return doubt
    rows = curve.dataset.working_set
    rescaled_loss = np.average(curve.compute_losses(curve.logits[-1], True), weights=rows.weights)
    is_rescaled = change.after - rescaled_loss > _MIN_RESCALING_ADVANTAGE * change.change
    if is_rescaled or (_fit_training_slope(context) or 1) < _MIN_TRAINING_SLOPE:
        return _Doubt("the scale of the scores is wrong")
    return None


def _fit_training_slope(context: ReviewContext) -> float | None:
    """Return the calibration slope on the training rows; infinity if the model has no errors."""
    train = context.find_dataset(LabelledRowDataset, "train")
    if train is None:
        return None
    rows, logits = train.working_set, train.working_scores.logits
    assert rows.labels is not None
    if (logits.argmax(axis=0) == rows.labels).all():
        return np.inf
    return fit_recalibration(np.zeros(logits.shape), rows.labels, rows.pseudo_counts, logits).slope


def _evaluate_trace(dataset: TracedDataset, limit: float) -> Finding:
    """Compare the deployed and best rounds. Without rows there is no paired test, so never fail."""
    if _has_round_dependent_cutoff(dataset.trace):
        raise CheckNotApplicable(
            Reason.ROUND_DEPENDENT_CUTOFF,
            "This model's probabilities shrink towards 0.5 with each round, so the cost at a fixed "
            "cutoff does not show overfitting. A review, which has the rows, can assess it.",
        )
    best_round, deployed_round = _find_best_round(dataset.trace), dataset.trace.deployed_round
    name, losses, _ = compute_loss_curve(dataset.trace)
    best_loss, deployed_loss = losses[[best_round - 1, deployed_round - 1]]
    figures = {"loss_name": name, "best_round": best_round, "deployed_round": deployed_round}
    text = f"On {dataset.display_name}, the {name} at round {deployed_round:,} is "
    if deployed_loss <= best_loss * (1 + limit):
        return Finding(
            dataset.name, "pass", Reason.OK, f"{text}at or near its minimum.", "", figures
        )
    # The minimum of a noisy error curve is below its last value by chance. A log loss is smooth.
    status: Status = "warn" if dataset.trace.model.is_real_log_odds else "not assessed"
    text += f"{format_increase(best_loss, deployed_loss)} higher than at round {best_round:,}."
    advice = "Traces keep no rows to test that on. A review says if it is beyond chance."
    return Finding(dataset.name, status, Reason.LOSS_INCREASE_UNTESTED, text, advice, figures)


def _find_best_round(trace: Trace) -> int:
    """Return the last round with the minimum loss, up to the deployed round."""
    losses = compute_loss_curve(trace).values[: trace.deployed_round]
    return find_best_round(losses, prefers_last=True)


def _has_round_dependent_cutoff(trace: Trace) -> bool:
    is_normalized = trace.model.link == "normalized softmax"
    return is_normalized and not np.allclose(trace.series.shifts, trace.series.shifts[-1])


def _build_grid(context: ReviewContext, best_round: int, deployed_round: int) -> Grid:
    """Tabulate each traced dataset's loss at the best and deployed rounds."""
    rounds = sorted({best_round, deployed_round})
    rows = []
    for dataset in context.select_datasets(TracedDataset):
        name, losses, format_loss = compute_loss_curve(dataset.trace)
        rows.append([dataset.name, *(format_loss(losses[number - 1]) for number in rounds)])
    return Grid([name, *(f"round {number:,}" for number in rounds)], rows)
