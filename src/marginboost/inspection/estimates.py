"""Metrics for rows without labels, as expected if the calibrated probabilities are right.

They cannot show a concept shift, so no check uses them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from marginboost.inspection.checks.base import ReviewContext, make_figure
from marginboost.inspection.checks.inputs import InputsCheck
from marginboost.inspection.datasets import LabelledRowDataset, RowDataset
from marginboost.inspection.diagnosis.cause import Cause
from marginboost.inspection.score_sums import ScoreSums
from marginboost.inspection.segments.significance import LogisticFit, fit_logistic_calibration
from marginboost.tracking.statistics import SIGNIFICANCE
from marginboost.utils.arrays import Floats
from marginboost.utils.formatting import (
    format_auc,
    format_count,
    format_interval,
    format_percent,
    join_with_and,
)

_N_DRAWS = 1000
_FORMATTERS = {"auc": format_auc, "error": format_percent, "cost": format_percent}


@dataclass(frozen=True)
class MetricEstimate:
    """The estimated performance on a sample without labels.

    Attributes
    ----------
    figures : dict
        The `"auc"`, `"error"` and `"cost"`, each with a `value` and a 95% `interval`; with many
        classes, only the error. It is empty if the estimates are withheld.
    sentence : str
        The estimates and their basis, or why they are withheld.
    """

    figures: Mapping[str, Any]
    sentence: str


@dataclass(frozen=True)
class MetricEstimator:
    """Estimates metrics with the calibration `fit` on `reference`, or else with none."""

    reference: LabelledRowDataset | None
    fit: LogisticFit | None
    error_costs: Floats

    @classmethod
    def from_context(cls, context: ReviewContext) -> MetricEstimator | None:
        """Calibrate on the reference. Return None if the model has no probabilities."""
        dataset = context.select_datasets(RowDataset)[0]
        if not dataset.has_probabilities:
            return None
        costs = dataset.scorer.conventions.get_error_costs(len(dataset.scorer.classes))
        for reference in context.select_datasets(LabelledRowDataset, "validation", "held-out"):
            outcomes = context.score_summaries.get_sums(reference).outcomes
            if reference.n_events >= context.limits.min_events and np.ptp(outcomes.observed):
                outcomes = outcomes.scale_variance(reference.residual_design_effect)
                fit = fit_logistic_calibration(outcomes, np.zeros(len(outcomes.weights)))
                return cls(reference, fit, costs)
        return cls(None, None, costs)

    def compute_metrics(self, sums: ScoreSums, n_draws: int = 0) -> dict[str, Floats]:
        """Return each metric's expectation or, with `n_draws`, draws of its realized value."""
        cells = sums.cells.sum(axis=2)
        weights, variance_weights, log_odds, flagged = cells[:, cells[0] > 0]
        log_odds = log_odds[None] / weights
        rng = np.random.default_rng(0)
        if self.fit is not None:
            coefficients = np.array([[self.fit.intercept, self.fit.slope]])
            if n_draws:
                coefficients = rng.multivariate_normal(
                    coefficients[0], self.fit.covariance, n_draws
                )
            log_odds = coefficients[:, :1] + coefficients[:, 1:] * (log_odds - self.fit.centre)
        rates = expit(log_odds)
        if n_draws:
            sizes = np.maximum(np.rint(np.square(weights) / variance_weights), 1).astype(np.int64)
            rates = rng.binomial(sizes, rates, (n_draws, len(sizes))) / sizes
        positives, negatives = weights * rates, weights * (1 - rates)
        if len(self.error_costs) > 2:  # The event is that the prediction is right.
            return {"error": negatives.sum(axis=1) / sums.weight}
        errors = (
            np.stack([(1 - rates) @ flagged, rates @ (weights - flagged)], axis=1) / sums.weight
        )
        concordant = (positives * (np.cumsum(negatives, axis=1) - negatives / 2)).sum(axis=1)
        n_pairs = positives.sum(axis=1) * negatives.sum(axis=1)
        auc = np.divide(concordant, n_pairs, out=np.full(len(rates), 0.5), where=n_pairs > 0)
        return {"auc": auc, "error": errors.sum(axis=1), "cost": errors @ self.error_costs}


def estimate_metrics(
    context: ReviewContext,
    estimator: MetricEstimator,
    periods: Sequence[Mapping[str, Any]],
    causes: Sequence[Cause],
) -> dict[str, MetricEstimate]:
    """Estimate each unlabelled test set. `periods` are the rows of `Review.periods`."""
    basis = "the model's own probabilities, which no labelled sample has confirmed"
    if estimator.reference is not None:
        basis = f"probabilities calibrated on {estimator.reference.display_name}"
    record = ""
    past_errors = _list_past_errors(context, estimator, periods)
    if past_errors:
        noun = "labelled period" if periods else "other sample"
        record = (
            f" In {format_count(len(past_errors), noun)}"
            f", the estimated AUC was off by {np.abs(past_errors).mean():.3f} on average, and by "
            f"{np.abs(past_errors).max():.3f} at most."
        )
    if any(cause.code in ("concept_shift", "prior_shift") for cause in causes):
        record += " The review found such a shift, so do not rely on them."
    estimates = {}
    for dataset in context.select_datasets(RowDataset, "held-out"):
        if isinstance(dataset, LabelledRowDataset):
            continue
        if _has_faulty_inputs(context, dataset):
            text = f"Estimates for {dataset.display_name} are withheld, since its inputs fail."
            estimates[dataset.name] = MetricEstimate({}, text)
            continue
        figures = _simulate_figures(estimator, context.score_summaries.get_sums(dataset))
        clauses = [
            f"{name.replace('auc', 'AUC')} {_FORMATTERS[name](figure['value'])} "
            f"({format_interval(figure['interval'], _FORMATTERS[name])})"
            for name, figure in figures.items()
            if name != "cost" or dataset.scorer.conventions.cutoff is not None
        ]
        text = (
            f"Estimated, not observed, for {dataset.display_name}: {join_with_and(clauses)}. This "
            f"assumes {basis}, and cannot show a concept or prior shift.{record}"
        )
        estimates[dataset.name] = MetricEstimate(figures, text)
    return estimates


def _list_past_errors(
    context: ReviewContext, estimator: MetricEstimator, periods: Sequence[Mapping[str, Any]]
) -> list[float]:
    """Return the estimated minus the observed AUC of each labelled period, or else test set."""
    errors = [
        row["estimated_auc"] - row["auc"] for row in periods if row["status"] != "inconclusive"
    ]
    for dataset in () if periods else context.select_datasets(LabelledRowDataset, "held-out"):
        if (
            dataset.trace.has_auc
            and dataset is not estimator.reference
            and not _has_faulty_inputs(context, dataset)
        ):
            sums = context.score_summaries.get_sums(dataset)
            errors.append(estimator.compute_metrics(sums)["auc"][0] - sums.estimate_auc().value)
    return [error for error in errors if np.isfinite(error)]


def _has_faulty_inputs(context: ReviewContext, dataset: RowDataset) -> bool:
    finding = context.get_finding(InputsCheck(), dataset)
    return finding is not None and finding.status == "fail"


def _simulate_figures(estimator: MetricEstimator, sums: ScoreSums) -> dict[str, Any]:
    draws = estimator.compute_metrics(sums, _N_DRAWS)
    levels = SIGNIFICANCE / 2, 1 - SIGNIFICANCE / 2
    return {
        name: make_figure(values[0], np.quantile(draws[name], levels).tolist())
        for name, values in estimator.compute_metrics(sums).items()
    }
