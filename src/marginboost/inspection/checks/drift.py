"""The `drift` check of the scores, decisions and features. PSI is their stability index."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from marginboost.inspection.checks.base import Finding, Reason, ReviewContext, Status, make_figure
from marginboost.inspection.datasets import LabelledRowDataset, RowDataset
from marginboost.inspection.distributions import compare_features, compare_values
from marginboost.inspection.features import Divergence, FeaturePair, compute_psi
from marginboost.inspection.thresholds import Limits
from marginboost.sources.columns import Category
from marginboost.tracking.statistics import compare_unpaired_fractions
from marginboost.utils.arrays import Floats
from marginboost.utils.formatting import format_percent, join_with_and
from marginboost.utils.text_table import Grid

_MAX_MEMORIZED_ERROR = 0.03
_MIN_FEATURE_PSI = 0.02  # A smaller significant change is not listed.
_MAX_FEATURES = 10
_MAX_FEATURES_IN_SENTENCE = 3
_MIN_FLAGGED_FACTOR = 2.0
_MIN_CORRELATION_CHANGE = 0.2
_MAX_CORRELATED_FEATURES = 100


class _ScoreDrift(NamedTuple):
    output: str
    psi: Divergence
    grid: Grid


class DriftCheck:
    name = "drift"
    question = "Have the scores or the features moved?"

    def run(self, context: ReviewContext) -> list[Finding]:
        datasets = context.select_evaluation_sets(RowDataset)
        datasets = list(filter(context.find_feature_reference, datasets))
        if not datasets:
            raise context.make_missing_rows_error("the training sample and another")
        alpha = context.compute_alpha(len(datasets))
        return [_evaluate_dataset(context, dataset, alpha) for dataset in datasets]


def _evaluate_dataset(context: ReviewContext, dataset: RowDataset, alpha: float) -> Finding:
    """Compare `dataset` with the reference. Only the scores can fail the check."""
    limits, pairs = context.limits, context.pair_features(dataset)
    reference = context.find_feature_reference(dataset)
    assert reference is not None
    output, (psi, p_value), grid = _compare_scores(context, reference, dataset)
    text = (
        f"From {reference.display_name} to {dataset.display_name}, the stability index (PSI) of "
        f"the {output} is {psi:.3f}"
    )
    changed = [
        pair
        for pair in pairs
        if pair.psi.p_value * len(pairs) < alpha and pair.psi.value > _MIN_FEATURE_PSI
    ]
    changed = sorted(changed, key=lambda pair: -pair.psi.value)[:_MAX_FEATURES]
    moved = [pair for pair in changed if pair.psi.value > limits.drift_warning]
    figures: dict[str, Any] = {
        "psi": make_figure(psi, p_value=p_value),
        "of": f"the {output}",
        "features": list(map(_to_figure, changed)),
        "feature_psi": {pair.name: pair.psi.value for pair in changed},
        "reference": reference.name,
        "scores": _compare_score_distributions(reference, dataset),
        "distributions": compare_features(pairs, (pair.name for pair in changed)),
        **_compare_class_rates(context, reference, dataset),
    }
    rows = [[pair.name, f"{pair.psi.value:.3f}"] for pair in changed]
    grids = [Grid(["feature", "PSI"], rows, "The features that moved most")] * bool(rows) + [grid]

    exceeds_limit = psi > min(limits.drift, limits.drift_warning)
    has_score_drift = exceeds_limit and p_value < alpha
    decision_clause = _compare_decisions(context, reference, dataset, alpha, figures)
    correlation_clause = (
        "" if changed or not has_score_drift else _compare_correlations(pairs, alpha)
    )
    # A model scores the rows that it was fitted on more confidently than any others.
    is_overfitted = reference.role == "train" and (
        not (moved or correlation_clause or (changed and not _is_memorized(reference)))
        if pairs
        else _is_memorized(reference)
    )
    is_overfitted &= not has_rate_changed(figures.get("class_rate"), limits)
    if is_overfitted and has_score_drift:
        text += ", but no feature has moved much" * bool(pairs)
        text += ": the model scores its own training rows unlike any others."
        status: Status = "warn" if psi > limits.drift and not pairs else "pass"
        advice = "To monitor drift, compare with the scores of rows that the model never saw."
        return Finding(
            dataset.name, status, Reason.TRAINING_DATA_MEMORIZED, text, advice, figures, grids
        )
    if is_overfitted and figures.get("flagged", 0) < figures.get("flagged_before", 0):
        decision_clause = ""
    if not (has_score_drift or moved or decision_clause):
        reason = Reason.NOT_SIGNIFICANT if exceeds_limit else Reason.OK
        text += (
            ", which could be chance" * exceeds_limit
            + ", and no feature has moved much" * bool(pairs)
        )
        return Finding(dataset.name, "pass", reason, f"{text}.", "", figures, grids, psi)

    named = (moved or changed)[:_MAX_FEATURES_IN_SENTENCE]
    feature_clause = join_with_and([f"{pair.name} (PSI {pair.psi.value:.2f})" for pair in named])
    feature_clause += f" {'have' if named[1:] else 'has'} moved" * bool(named)
    clauses = filter(None, [text, decision_clause, feature_clause, correlation_clause])
    status = "fail" if has_score_drift and psi > limits.drift else "warn"
    reason = Reason.FEATURE_DRIFT if moved else Reason.DECISION_DRIFT
    reason = Reason.SCORE_DRIFT if has_score_drift else reason
    advice = "Find out why these rows differ. If the change will last, refit on such rows."
    severity = max([psi, *(pair.psi.value for pair in moved)])
    return Finding(
        dataset.name, status, reason, "; ".join(clauses) + ".", advice, figures, grids, severity
    )


def has_rate_changed(figure: Mapping[str, Any] | None, limits: Limits) -> bool:
    """Return whether the figure `class_rate`, if there is one, shows a large, clear change."""
    if figure is None or figure["p_value"] >= limits.significance:
        return False
    low, high = sorted((figure["before"], figure["value"]))
    return bool(low < limits.calibration_ratio * high)


def _describe_probability(classes: Sequence[Category]) -> str:
    return f"probability of {classes[1] if len(classes) == 2 else 'the predicted class'}"


def _to_figure(pair: FeaturePair) -> dict[str, Any]:
    """Return the feature's index, and the part that the class frequencies do not explain."""
    within_class = min(pair.within_class_psi.value, pair.psi.value)
    figure = make_figure(pair.psi.value, p_value=pair.psi.p_value)
    return {"feature": pair.name, **figure, "within_class": within_class}


def _is_memorized(train: RowDataset) -> bool:
    """Return whether the model fits `train` so closely that new scores differ without drift."""
    if not isinstance(train, LabelledRowDataset):
        return train.model.info.is_voting
    return bool(train.trace.error[train.trace.round_index()] <= _MAX_MEMORIZED_ERROR)


def _estimate_size(context: ReviewContext, dataset: RowDataset) -> float:
    """Return the effective size for statistics of the scores."""
    assert dataset.margins.predictions is not None
    design_effect = dataset.compute_design_effect(dataset.margins.predictions.log_odds)
    return context.score_summaries.get_sums(dataset).effective_size / design_effect


def _compare_scores(context: ReviewContext, *datasets: RowDataset) -> _ScoreDrift:
    """Return the index of the scores or, if larger, that of many classes' predictions."""
    sums = list(map(context.score_summaries.get_sums, datasets))
    sizes = np.array([[_estimate_size(context, dataset)] for dataset in datasets])

    def compare(output: str, weights: Sequence[Floats], bin_names: Sequence[str]) -> _ScoreDrift:
        fractions = np.array(weights) / np.sum(weights, axis=1, keepdims=True)
        old_counts, new_counts = fractions * sizes
        columns = zip(bin_names, fractions.T, strict=True)
        rows = [[name, *map(format_percent, pair)] for name, pair in columns if pair.any()]
        heading = output if output != "scores" else _describe_probability(classes)
        names = [dataset.name for dataset in datasets]
        grid = Grid([heading, *names], rows, "The fractions of the rows in the bins of the PSI")
        return _ScoreDrift(output, compute_psi(old_counts, new_counts, is_unbiased=False), grid)

    edges, classes = context.score_summaries.drift_edges, datasets[0].margins.classes
    bounds = list(map(format_percent, expit(edges)))
    names = [*(f"up to {bound}" for bound in bounds), f"above {bounds[-1]}"]
    results = [compare("scores", [item.drift_weights for item in sums], names)]
    if len(classes) > 2:
        weights = [item.predicted_weights for item in sums]
        results.append(compare("predicted classes", weights, list(map(str, classes))))
    return max(results, key=lambda result: result.psi.value)


def _compare_score_distributions(*datasets: RowDataset) -> dict[str, Any]:
    """Return the distributions of the probability of the second class, or of the predicted one."""
    samples = [(expit(item.working_scores.log_odds), item.working_set.weights) for item in datasets]
    return {"name": _describe_probability(datasets[0].margins.classes)} | compare_values(*samples)


def _compare_decisions(
    context: ReviewContext,
    reference: RowDataset,
    dataset: RowDataset,
    alpha: float,
    figures: dict[str, Any],
) -> str:
    """Add both flagged fractions to `figures`. Return a clause if they differ by a large factor."""
    summaries, classes = context.score_summaries, dataset.margins.classes
    if len(classes) != 2:
        return ""
    index = summaries.minority_class
    sums = map(summaries.get_sums, (reference, dataset))
    before, after = (min(float(item.predicted_weights[index] / item.weight), 1) for item in sums)
    figures |= {"flagged_before": before, "flagged": after}
    sizes = _estimate_size(context, reference), _estimate_size(context, dataset)
    p_value = compare_unpaired_fractions((before, after), sizes).p_value or 0.0
    if p_value >= alpha or max(before, after) < _MIN_FLAGGED_FACTOR * min(before, after):
        return ""
    return (
        f"the fraction flagged as class {classes[index]!r} went from {format_percent(before)} to "
        f"{format_percent(after)}"
    )


def _compare_class_rates(
    context: ReviewContext, reference: RowDataset, dataset: RowDataset
) -> dict[str, Any]:
    """Return the figure of the class whose rate changed most clearly, if both have labels."""
    if not (isinstance(reference, LabelledRowDataset) and isinstance(dataset, LabelledRowDataset)):
        return {}
    classes, datasets = dataset.margins.classes, (reference, dataset)
    figures = []
    indices = [context.score_summaries.minority_class] if len(classes) == 2 else range(len(classes))
    for index in indices:
        before, after = (
            min(item.trace.class_totals[index] / item.trace.weight, 1) for item in datasets
        )
        old_size, new_size = (item.estimate_class_size(index) for item in datasets)
        change = compare_unpaired_fractions((before, after), (old_size, new_size))
        p_value = min((change.p_value or 0.0) * len(indices), 1.0)
        figures.append(
            {
                "class": classes[index],
                "before": float(before),
                **make_figure(after, p_value=p_value),
            }
        )
    return {
        "class_rate": min(figures, key=lambda figure: figure["p_value"])
        | {"reference": reference.name}
    }


def _compare_correlations(pairs: Sequence[FeaturePair], alpha: float) -> str:
    """Return a clause on the two features whose rank correlation changed most, if it is clear."""
    pairs = pairs[:_MAX_CORRELATED_FEATURES]
    if len(pairs) < 2:
        return ""
    correlations, variances = [], []
    for side, rows in enumerate((pairs[0].reference, pairs[0].sample)):
        codes = np.array([pair.codes[side] for pair in pairs], np.float64)
        codes -= codes.mean(axis=1, keepdims=True)
        codes /= np.maximum(codes.std(axis=1, keepdims=True), 1e-9)
        correlations.append(codes @ codes.T / codes.shape[1])
        # The fourth moments, because two rare values that coincide give a large correlation.
        variances.append(codes**2 @ (codes**2).T / codes.shape[1] / rows.effective_size)
    before, after = correlations
    changes = np.triu(np.abs(after - before), 1)
    p_values = ndtr(-changes / np.sqrt(variances[0] + variances[1] + 1e-300)) * changes.size
    changes[p_values >= alpha] = 0
    if changes.max() < _MIN_CORRELATION_CHANGE:
        return ""
    first, second = np.unravel_index(changes.argmax(), changes.shape)
    return (
        f"the correlation of {pairs[first].name} and {pairs[second].name} went from "
        f"{before[first, second]:z.2f} to {after[first, second]:z.2f}"
    )
