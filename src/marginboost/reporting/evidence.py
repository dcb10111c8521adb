"""The charts and tables from which a reader can confirm each check's finding.

They only arrange the figures of a `Finding`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from marginboost.plotting import charts
from marginboost.plotting.charts import Axis, Chart, Series, format_fraction
from marginboost.plotting.style import NEUTRAL_COLOR, NEW_COLOR, needs_log_axis
from marginboost.reporting.feature_exhibits import compare_distributions, show_effect
from marginboost.reporting.gauges import Gauge, GaugeTable, make_gauge
from marginboost.utils.formatting import (
    describe_event,
    format_auc,
    format_number,
    format_p_clause,
    format_p_value,
    format_percent,
    format_weight,
)
from marginboost.utils.text_table import Grid

if TYPE_CHECKING:
    from marginboost.inspection.checks.base import Finding
    from marginboost.inspection.review import Review

type Exhibit = Chart | GaugeTable | Grid
type Figures = Mapping[str, Any]

_MAX_CLASSES = 30
_MAX_EFFECTS = 2
_UNIT_RANGE = 0.0, 1.0
_format_ratio = "{:.2f}".format
_format_index = "{:.3f}".format


def list_exhibits(review: Review, check: str, finding: Finding) -> list[Exhibit]:
    """Return the exhibits of `finding`, the most telling first. Its other grids are details."""
    # A review pickled before the check `monotone` lacks figures and limits that the builders read.
    if not finding.figures or check not in _BUILDERS or "monotone" not in review.checks:
        return list(finding.grids)
    return list(_BUILDERS[check](review, finding, finding.figures))


def _make_ceiling(
    name: str, figure: Any, limit: float, format_value: Callable[[float], str] = format_percent
) -> Gauge:
    """Return the row of a figure that must not exceed `limit`."""
    format_limit = format_fraction if format_value is format_percent else "{:g}".format
    comparison = f"at most {format_limit(limit)}"
    return make_gauge(name, figure, format_value, comparison, band=(-math.inf, limit))


def _make_ratio(name: str, figure: Any, limit: float) -> Gauge:
    comparison = f"{limit:.2f} to {1 / limit:.2f}"
    return make_gauge(name, figure, _format_ratio, comparison, band=(limit, 1 / limit))


def _list_p_value(figure: Figures) -> list[Gauge]:
    p_value = figure.get("p_value")
    return [] if p_value is None else [Gauge("its p-value", format_p_value(p_value))]


def _show_skill(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    gauges = []
    if roc := figures.get("roc"):
        x, y = (
            Axis(title, 0, 1, format_fraction) for title in ("false positives", "true positives")
        )
        rates = np.array([roc["false_positive_rates"], roc["true_positive_rates"]])
        series = [
            Series("the model", rates[0], rates[1], NEW_COLOR),
            Series("chance", _UNIT_RANGE, _UNIT_RANGE, NEUTRAL_COLOR, "dashed"),
        ]
        widest = float(rates[0, np.abs(rates[1] - rates[0]).argmax()])
        yield Chart("ROC curve: true against false positives", x, y, series, {widest: "KS"})
    if auc := figures.get("auc"):
        gauges.append(make_gauge("AUC", auc, format_auc, "above 0.5", band=(0.5, 1), axis=(0.3, 1)))
        gini = {"value": 2 * auc["value"] - 1, "interval": [2 * end - 1 for end in auc["interval"]]}
        gauges.append(make_gauge("Gini", gini, format_auc))
    if "ks" in figures:
        gauges.append(make_gauge("KS", figures["ks"], format_auc))
    if error := figures.get("error"):
        limit = figures["constant_error"]
        comparison = f"below {format_percent(limit)}"
        gauges.append(make_gauge("error", error, format_percent, comparison, band=(0, limit)))
    if "auc" in figures or not figures["loss_name"].endswith("error"):
        format_loss = format_number if "log" in figures["loss_name"] else format_percent
        limit = figures["constant_loss"]
        row = figures["loss_name"], figures["loss"], format_loss, f"below {format_loss(limit)}"
        gauges.append(make_gauge(*row, band=(0, limit)))
    if change := figures.get("change"):
        name = f"change in {change['of']} since {change['reference']}"
        limit = review.limits["skill_drop"] / 2
        comparison = f"it loses under {format_fraction(limit)} of its gain over chance"
        gauges += [make_gauge(name, change, "{:+.3f}".format, comparison), *_list_p_value(change)]
    if "events" in figures:
        comparison = f"at least {review.limits['min_events']:g}"
        gauges.append(Gauge("independent events", f"{figures['events']:,.0f}", comparison))
    yield GaugeTable("Performance", gauges)
    if classes := sorted(figures.get("classes", ()), key=lambda figure: figure["value"]):
        title = "Recall by class, lowest first"
        if len(classes) > _MAX_CLASSES:
            title = f"The {_MAX_CLASSES} lowest recalls of {len(classes):,} classes"
        rows = [
            make_gauge(str(c["class"]), c, format_percent, format_weight(c["weight"]), axis=(0, 1))
            for c in classes[:_MAX_CLASSES]
        ]
        yield GaugeTable(title, rows, ("class", "recall", "rows"))


def _show_overfit(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    best, last = figures["best_round"], figures["deployed_round"]
    gauges = []
    if curve := figures.get("curve"):
        is_error = curve["name"] == "error"
        format_loss = format_percent if is_error else format_number
        x = Axis.from_rounds(last, needs_log_axis(last))
        format_tick = format_fraction if is_error else charts.format_plain
        y = Axis.from_values("", curve["losses"], format_tick=format_tick)
        series = [Series(finding.sample, curve["rounds"], curve["losses"], NEW_COLOR, "joined")]
        title = f"The {curve['name']} by round" + ", with its intercept refitted" * (not is_error)
        yield Chart(title, x, y, series, {best: f"round {best:,}"} if best < last else {})
        losses = dict(zip(curve["rounds"], curve["losses"], strict=True))
        before, after = figures.get("compared_losses", (losses[best], losses[last]))
        if best < last:
            gauges.append(make_gauge(f"{curve['name']} near round {best:,}", before, format_loss))
        gauges.append(make_gauge(f"{curve['name']} at round {last:,}", after, format_loss))
    if rise := figures.get("rise"):
        gauges += [_make_ceiling("rise", rise, review.limits["overfit"]), *_list_p_value(rise)]
    if "fall" in figures:
        name = "fall that more rounds would give"
        gauges.append(_make_ceiling(name, figures["fall"], review.limits["underfit"]))
    if gauges:
        yield GaugeTable("The deployed round against the best, as in the chart", gauges)
    yield from finding.grids[1:] if curve else finding.grids


def _show_calibration(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    if groups := figures.get("groups"):
        columns = {key: [group[key] for group in groups] for key in groups[0]}
        event = describe_event(review.record["model"]["classes"])
        yield charts.build_calibration_chart("Observed rate by grade", columns, event)
    gauges = []
    for key in ("observed", "expected"):
        name = f"{key} rate of class {figures['class']!r}"
        gauges.append(make_gauge(name, figures[key], format_percent))
    for key, name, limit in (
        ("observed_over_expected", "observed over expected", "calibration_ratio"),
        ("slope", "calibration slope", "calibration_slope"),
    ):
        if figure := figures.get(key):
            gauges += [_make_ratio(name, figure, review.limits[limit]), *_list_p_value(figure)]
    yield GaugeTable("Level and slope", gauges)
    yield from finding.grids


def _show_fragile(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    scale, limit = figures["margin_scale"], figures["margin_limit"]
    name = f"fragile decisions: within a {scale} margin of {limit:.3g}"
    gauges = [_make_ceiling(name, figures["fragile"], review.limits["fragile"])]
    if "flagged" in figures:
        least = review.limits["flagged"] * figures["rate"]
        row = f"flagged as class {figures['class']!r}", figures["flagged"], format_percent
        gauges.append(make_gauge(*row, f"at least {format_percent(least)}", band=(least, 1)))
        gauges.append(make_gauge("the rate of that class", figures["rate"], format_percent))
    yield GaugeTable("Decisions", gauges)
    yield from finding.grids


def _show_segments(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    segments = [item for item in figures.get("segments", ()) if "observed_interval" in item]
    if segments:
        top = max(max(*item["observed_interval"], item["predicted"]) for item in segments)
        gauges = [
            make_gauge(
                f"{item['rule']} ({item['n_rows']:,} rows; off by {item['size']:.2f} log-odds, "
                f"slope {item['slope']:.2f}, {format_p_clause(item['p_value'])})",
                {"value": item["observed"], "interval": item["observed_interval"]},
                format_percent,
                format_percent(item["predicted"]),
                band=(item["predicted"],) * 2,
                axis=(0, 1.05 * top),
            )
            for item in segments
        ]
        event = describe_event(review.record["model"]["classes"])
        title = f"Weak segments: the rate of {event}, with a line at the predicted rate"
        yield GaugeTable(title, gauges, ("rule", "observed", "predicted"))
    if relations := [item for item in figures.get("relations", ()) if item["gain"]]:
        limit = review.limits["concept_shift"]
        gauges = [_make_ceiling(item["feature"], item["gain"], limit) for item in relations[:5]]
        title = "The loss that recalibrating within one feature's bins removes"
        yield GaugeTable(title, gauges, ("feature", "of the loss", "no shift if"))
    yield from finding.grids[:-1] if segments else finding.grids


def _show_distributions(finding: Finding) -> Iterator[Exhibit]:
    for figure in finding.figures.get("distributions", ()):
        names = finding.figures["reference"], finding.sample
        yield compare_distributions(figure["feature"], figure, *names)


def _show_drift(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    limit = review.limits["drift_warning"]
    distributions = list(_show_distributions(finding))
    has_moved = any(item["value"] > limit for item in figures["features"])
    yield from distributions[:1] if has_moved else ()
    if scores := figures.get("scores"):
        names = figures["reference"], finding.sample
        yield compare_distributions(scores["name"], scores, *names, format_fraction)
    gauges = [_make_ceiling(f"PSI of {figures['of']}", figures["psi"], limit, _format_index)]
    if finding.reason == "training_data_memorized":
        gauges = [gauges[0]._replace(comparison="not judged against training rows", axis=None)]
    gauges += _list_p_value(figures["psi"])
    gauges += [
        _make_ceiling(f"PSI of {item['feature']}", item, limit, _format_index)
        for item in figures["features"]
    ]
    if "flagged" in figures:
        before = format_percent(figures["flagged_before"])
        gauges.append(make_gauge("flagged", figures["flagged"], format_percent, f"near {before}"))
    if rate := figures.get("class_rate"):
        name, before = f"rate of class {rate['class']!r}", format_percent(rate["before"])
        gauges.append(make_gauge(name, rate, format_percent, f"near {before}"))
    yield GaugeTable("Stability", gauges)
    yield from distributions[1:] if has_moved else ()


def _show_duplicates(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    limit = review.limits["duplicates_warning"]
    gauges = [_make_ceiling("copies beyond chance", figures["excess"], limit)]
    if "n_copies" in figures:
        gauges.append(Gauge("rows equal to a training row", f"{figures['n_copies']:,}"))
    names = {
        "copies": "their fraction",
        "by_chance": "the fraction expected by chance",
        "near": "near copies",
        "agreement": "copies implied by the neighbours' labels",
        "group": "rows that share a group",
        "removed": "left out of the other checks",
    }
    axis = gauges[0].axis
    gauges += [
        make_gauge(name, figures[key], format_percent, axis=axis)
        for key, name in names.items()
        if key in figures
    ]
    yield GaugeTable("Copies of training rows", gauges)


def _show_inputs(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    yield from _show_distributions(finding)
    name = "decisions that faulty inputs change"
    gauges = [_make_ceiling(name, figures["changed_decisions"], review.limits["inputs"])]
    gauges.append(Gauge("suspect columns", f"{len(figures['faults']):,}"))
    yield GaugeTable("Effect on decisions", gauges)
    yield from finding.grids


def _show_leakage(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    limit = review.limits["leakage"]
    comparison = f"under {format_fraction(limit)}"
    gauges = [
        make_gauge(name, strength, "{:.0%}".format, comparison, band=(0, limit), axis=_UNIT_RANGE)
        for name, strength in figures.get("strengths", {}).items()
    ]
    title = "The fraction of the label that each feature determines alone"
    yield GaugeTable(title, gauges, ("feature", "fraction", "no suspect if"))
    yield from finding.grids if finding.is_alarm else ()


def _show_monotone(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    for item in figures["features"][:_MAX_EFFECTS] if review.effects else ():
        assert review.effects is not None
        yield show_effect(review.effects, item["feature"])
    yield from finding.grids


def _show_challenger(review: Review, finding: Finding, figures: Figures) -> Iterator[Exhibit]:
    gauges = []
    for key, name in (("auc", "AUC"), ("log_loss", "log loss"), ("error", "error")):
        if figure := figures.get(key):
            pair = " to ".join(format_number(figure[side]) for side in ("model", "challenger"))
            gauges.append(make_gauge(name, figure, "{:+.4f}".format, pair, band=(0, 0)))
            gauges += _list_p_value(figure)
    title = "From the model to the challenger, with a line at no change"
    yield GaugeTable(title, gauges, ("metric", "change", "values"))


_BUILDERS: dict[str, Callable[[Review, Finding, Figures], Iterator[Exhibit]]] = {
    "skill": _show_skill,
    "overfit": _show_overfit,
    "calibration": _show_calibration,
    "fragile": _show_fragile,
    "segments": _show_segments,
    "drift": _show_drift,
    "duplicates": _show_duplicates,
    "challenger": _show_challenger,
    "inputs": _show_inputs,
    "leakage": _show_leakage,
    "monotone": _show_monotone,
}
