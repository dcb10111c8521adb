"""The `fragile` check. It never fails."""

import math
from typing import Any

import numpy as np

from marginboost.inspection.checks.base import Finding, Reason, ReviewContext, Status, make_figure
from marginboost.inspection.datasets import RowDataset
from marginboost.inspection.score_summaries import compute_fragile_limit, get_fragile_scale
from marginboost.tracking.flips import FlipFinder
from marginboost.tracking.scales import Scale
from marginboost.tracking.statistics import compute_wilson_interval
from marginboost.utils.errors import InputError
from marginboost.utils.formatting import format_percent
from marginboost.utils.text_table import Grid

_CHANGES = 0.01, 0.05, 0.1  # Relative to a feature's value.
_MAX_FEATURES = 5
_MIN_STATED_FRACTION = 0.005
_MIN_STATED_ROWS = 5


class FragileCheck:
    name = "fragile"
    question = "How many decisions are near the cutoff, and is anything flagged?"

    def run(self, context: ReviewContext) -> list[Finding]:
        datasets = context.select_evaluation_sets(RowDataset) or context.select_datasets(RowDataset)
        if not datasets:
            raise context.make_missing_rows_error("a sample")
        return [_evaluate_dataset(context, dataset) for dataset in datasets]


def _evaluate_dataset(context: ReviewContext, dataset: RowDataset) -> Finding:
    """Warn if many decisions are near the boundary or the minority class is rarely predicted."""
    limits, summaries, classes = context.limits, context.score_summaries, dataset.margins.classes
    scale = get_fragile_scale(dataset)
    if scale is Scale.RAW:
        text = "The scores have no unit to say what is near."
        return Finding(dataset.name, "not assessed", Reason.UNSCALED_SCORES, text)
    sums = summaries.get_sums(dataset)
    fraction = min(sums.fragile_weight / sums.weight, 1.0)
    design_effect = dataset.compute_design_effect(
        dataset.margins.is_fragile(scale=scale).astype(float)
    )
    interval = compute_wilson_interval(fraction, sums.effective_size / design_effect)
    boundary = "the cutoff" if len(classes) == 2 else "another class"
    unit = "log-odds" if scale is Scale.LOG_ODDS else "normalized margin"
    distance = f"{scale.default_threshold:g} {unit}"
    margins = dataset.margins
    margin_limit = compute_fragile_limit(dataset) / margins.scale.get_unit(
        margins.total_weight or 0
    )
    if not math.isclose(margin_limit, scale.default_threshold):  # The page shows that scale.
        distance += f" (a {margins.scale} margin of {margin_limit:.3g})"
    text = (
        f"On {dataset.display_name}, {format_percent(fraction)} of decisions are within "
        f"{distance} of {boundary}"
    )
    figures: dict[str, Any] = {"fragile": make_figure(fraction, interval), "scale": str(scale)}
    figures |= {"margin_limit": float(margin_limit), "margin_scale": str(margins.scale)}
    advice = "A refit could flip these. Have them reviewed, or do not act on them alone."
    reason = Reason.FRAGILE_DECISIONS if fraction > limits.fragile else Reason.OK
    if len(classes) == 2 and (dataset.margins.has_labels or dataset.has_probabilities):
        index = summaries.minority_class
        flagged = float(sums.predicted_weights[index] / sums.weight)
        rate = float(summaries.get_class_totals(dataset)[index] / sums.weight)
        figures |= {"class": classes[index], "flagged": flagged, "rate": rate}
        text += f", and {format_percent(flagged)} are flagged as class {classes[index]!r}"
        if flagged < limits.flagged * rate:
            noun = "rate" if dataset.margins.has_labels else "expected rate"
            text += f", whose {noun} is {format_percent(rate)}"
            advice = "It flags nearly nothing. Set the cutoff from what the two mistakes cost."
            reason = Reason.MINORITY_CLASS_NOT_PREDICTED
    status: Status = "pass" if reason is Reason.OK else "warn"
    figures["flips"] = flips = _measure_flips(context, dataset)
    sentence = f"{text}.{_describe_flips(flips)}"
    grids = [_tabulate_flips(flips)] if flips else []
    return Finding(dataset.name, status, reason, sentence, advice, figures, grids, fraction)


def _measure_flips(context: ReviewContext, dataset: RowDataset) -> list[dict[str, Any]]:
    """Return the fractions of decisions that `_CHANGES` flip, for the most sensitive features."""
    try:
        setup, rows, source, name = context.draw_swept_rows(dataset)
        grids = setup.list_used_numeric_grids()
        finder = FlipFinder(setup, grids)
    except InputError:  # The model has no exact flip distances.
        return []
    if not setup.has_input_units:
        return []
    ((values, flip_values),) = source.map_prepared(
        setup.model.prepare_rows, finder, dataset.n_threads
    )
    distances, weights = np.abs(flip_values - values), rows.weights / rows.weights.sum()
    fractions = np.array([weights @ (distances <= change * np.abs(values)) for change in _CHANGES])
    order = np.lexsort(-fractions[::-1])[:_MAX_FEATURES]
    return [
        {
            "feature": setup.names[grids[index].index],
            "rows": name,
            "n_rows": len(weights),
            "changes": _CHANGES,
            "fractions": fractions[:, index].tolist(),
        }
        for index in order
        if fractions[:, index].any()
    ]


def _describe_flips(flips: list[dict[str, Any]]) -> str:
    """Return a sentence on the smallest change of one feature that flips enough decisions."""
    for index, change in enumerate(_CHANGES if flips else ()):
        fraction, feature = max((item["fractions"][index], item["feature"]) for item in flips)
        if fraction >= max(_MIN_STATED_FRACTION, _MIN_STATED_ROWS / flips[0]["n_rows"]):
            return f" {fraction:.1%} of decisions flip if {feature} changes by up to {change:.0%}."
    return ""


def _tabulate_flips(flips: list[dict[str, Any]]) -> Grid:
    header = ["feature", *(f"up to {change:.0%}" for change in _CHANGES)]
    rows = [[item["feature"], *(f"{value:.1%}" for value in item["fractions"])] for item in flips]
    return Grid(
        header, rows, f"Decisions that a change of one feature flips, on {flips[0]['rows']}"
    )
