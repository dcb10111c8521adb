"""The exhibits of one feature: its distribution in two samples, and its effect on the score."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from marginboost.plotting.charts import Axis, Chart, Series, format_fraction, format_plain
from marginboost.plotting.style import NEUTRAL_COLOR, NEW_COLOR, PALETTE, REFERENCE_COLOR
from marginboost.reporting.gauges import GaugeTable, make_gauge
from marginboost.tracking.effects import EffectCurve, FeatureEffects
from marginboost.utils.arrays import Floats, Ints
from marginboost.utils.formatting import format_number, format_percent

_MAX_CATEGORIES = 6
_MAX_OUTPUTS = 3
_RUG_PADDING = 0.22  # Of the effects' range, below them.
_MISSING_BAR = 3, 5  # Its start and end, in bins after the last.
_N_DATE_TICKS = 3


def compare_distributions(
    name: str,
    figure: Mapping[str, Any],
    reference: str,
    sample: str,
    format_tick: Callable[[float], str] = format_plain,
) -> Chart | GaugeTable:
    """Overlay the fractions `before` and `after` in a figure from `inspection.distributions`."""
    before, after = np.array([figure["before"], figure["after"]])
    missing = figure.get("missing", (0, 0))
    title = f"{name}: the fraction of rows"
    if "categories" in figure:
        names = [*figure["categories"], "(missing)"]
        rows = zip(names, [*before, missing[0]], [*after, missing[1]], strict=True)
        gauges = [
            make_gauge(
                label, new, format_percent, format_percent(old), band=(old, old), axis=(0, 1)
            )
            for label, old, new in rows
            if max(old, new) > 1e-9
        ]
        return GaugeTable(f"{title}, with a line at {reference}", gauges, (name, sample, reference))
    edges = np.array(figure["edges"])
    x = _make_value_axis(name, edges, figure.get("is_time", False), format_tick)
    if any(missing):
        bar = edges[-1] + np.array(_MISSING_BAR) * (edges[1] - edges[0]) * max(len(edges) / 30, 0.2)
        x = replace(x, high=bar[1], labels={**x.list_ticks(3), bar.mean(): "missing"})
        edges = np.append(edges, bar)
        before, after = np.append(before, [0, missing[0]]), np.append(after, [0, missing[1]])
    series = [
        Series(reference, edges, before, REFERENCE_COLOR, "area"),
        Series(sample, edges, after, NEW_COLOR, "area"),
    ]
    y = Axis.from_values("", before, after, 0, format_tick=format_fraction)
    return Chart(title, replace(x, title=""), y, series)


def _make_value_axis(
    title: str, edges: Floats, is_time: bool, format_tick: Callable[[float], str] = format_plain
) -> Axis:
    labels = None
    if is_time:
        ticks = np.linspace(edges[0], edges[-1], _N_DATE_TICKS).tolist()
        labels = {tick: str(np.datetime64(int(tick), "us").astype("M8[D]")) for tick in ticks}
    return Axis(title, float(edges[0]), float(edges[-1]), format_tick, labels=labels)


def show_effects(effects: FeatureEffects, max_count: int) -> list[Chart | GaugeTable]:
    """Return the exhibits of the most important features, on one scale."""
    curves = effects.list_varying_curves()[:max_count]
    scale = _make_effect_axis(curves) if curves else None
    return [show_effect(effects, curve.name, scale) for curve in curves]


def show_effect(effects: FeatureEffects, name: str, y: Axis | None = None) -> Chart | GaugeTable:
    """Show a feature's effect above its rows; of many classes, on those that it moves most."""
    curve = effects.curves[name]
    y = y or _make_effect_axis([curve])
    outputs = _select_outputs(curve)
    has_many = len(effects.classes) > 2
    if curve.categories is not None:
        return _tabulate_categories(effects, curve, int(outputs[0]))
    edges, heights = curve.clip_steps()
    series = [Series("", *curve.histogram, NEUTRAL_COLOR, "rug")] if curve.histogram else []
    for output, color in zip(outputs, PALETTE, strict=False):
        label = f"class {effects.classes[output]}" * has_many
        series.append(Series(label, edges, heights[:, output], color, "steps"))
    is_shown = curve.missing_fraction > 0 and not has_many
    levels = {float(curve.missing_effect[0]): "if missing"} if is_shown else {}
    return Chart(name, _make_value_axis("", edges, curve.is_time), y, series, levels=levels)


def _select_outputs(curve: EffectCurve) -> Ints:
    ranges = np.ptp(curve.effects[curve.fractions >= min(curve.fractions.max(), 1e-12)], axis=0)
    return np.argsort(-ranges, kind="stable")[:_MAX_OUTPUTS]


def _make_effect_axis(curves: list[EffectCurve]) -> Axis:
    """Return an axis for the numeric `curves`, with space for the rows beneath them."""
    values = [np.zeros(0)]
    for curve in (item for item in curves if item.categories is None):
        missing = [curve.missing_effect] * (curve.missing_fraction > 0)
        values.append(np.vstack([curve.clip_steps()[1], *missing])[:, _select_outputs(curve)])
    axis = Axis.from_values("", *values)
    return replace(axis, low=axis.low - _RUG_PADDING * (axis.high - axis.low))


def _tabulate_categories(effects: FeatureEffects, curve: EffectCurve, output: int) -> GaugeTable:
    categories = curve.categories or ()
    rows = [
        (str(categories[index]), curve.effects[index, output], curve.fractions[index])
        for index in curve.select_categories(_MAX_CATEGORIES)[::-1]
    ]
    rows.append(("(missing)", curve.missing_effect[output], curve.missing_fraction))
    rows = [row for row in rows if row[2] > 0]
    axis = Axis.from_values("", [effect for _, effect, _ in rows])
    gauges = [
        make_gauge(name, effect, format_number, f"{fraction:.0%}", axis=(axis.low, axis.high))
        for name, effect, fraction in rows
    ]
    suffix = f", on class {effects.classes[output]}" * (len(effects.classes) > 2)
    return GaugeTable(curve.name + suffix, gauges, ("category", "effect", "rows"))
