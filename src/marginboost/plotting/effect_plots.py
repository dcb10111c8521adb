"""Figures of each feature's effect on the score, with one panel for each feature."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from marginboost.importers.registry import import_model
from marginboost.plotting import drawing
from marginboost.plotting.charts import shorten_label
from marginboost.plotting.style import PALETTE
from marginboost.sources.columns import Category
from marginboost.tracking.effects import EffectCurve, FeatureEffects, compute_stump_curves
from marginboost.utils.errors import InputError, Parameter, format_values
from marginboost.utils.text_table import escape_unprintable

_MAX_PANELS = 9
_MAX_CATEGORIES = 16
_MAX_TICK_WIDTH = 18
_MAX_UNROTATED_WIDTH = 24  # Total characters of the tick labels, above which they are rotated.
_ROWS_HEIGHT = 0.16  # Of a panel, for the distribution of the rows.
_ROWS_COLOR = "#BBBBBB"


def effects(
    result: FeatureEffects, features: str | Sequence[str] | None = None, ax: Axes | None = None
) -> list[Axes]:
    """Plot each feature's effect, with the distribution of the rows beneath it.

    A numeric feature is shown over the central 99% of its rows. If any row lacks a value, a dashed
    line marks the effect of a missing one.

    Parameters
    ----------
    result : FeatureEffects
        The result of `compute_feature_effects`, or a review's `effects`.
    features : str or list of str, optional
        The features' names. By default, the nine most important.
    ax : Axes, optional
        The target axes for a single feature. By default, a new figure.

    Returns
    -------
    axes : list of Axes
        One for each feature, on one vertical scale.
    """
    if not isinstance(result, FeatureEffects):
        raise InputError(f"result must be a FeatureEffects; got {type(result).__name__}.")
    if features is None:
        curves = result.list_varying_curves()[:_MAX_PANELS]
        curves = curves or list(result.curves.values())[:1]
    else:
        curves = list(map(result.find_curve, [features] if isinstance(features, str) else features))
    axes = _draw_panels(curves, result.classes, f"mean {result.scale} score", ax)
    low, high = axes[0].get_ylim()
    axes[0].set_ylim(high - (high - low) / (1 - _ROWS_HEIGHT), high)
    return axes


def feature_curves(
    model: Any, features: str | Sequence[str] | None = None, ax: Axes | None = None
) -> list[Axes]:
    """Plot each feature's contribution to the score of a model of stumps.

    Such a model is exactly a constant plus these curves. Only differences along a curve are
    meaningful, since a constant can move between curves. A dashed line marks the contribution of
    a missing value.

    Parameters
    ----------
    model : object
        A fitted model of stumps, from any supported library, or the path of its file.
    features : str or list of str, optional
        The features' names; without names they are `"x0"`, `"x1"` and so on. By default, the nine
        with the largest effect on the score.
    ax : Axes, optional
        The target axes for a single feature. By default, a new figure.

    Returns
    -------
    axes : list of Axes
        One for each feature, on one vertical scale.
    """
    imported_model = import_model(model)
    info = imported_model.info
    factor = 2 / info.temperature if info.is_log_odds else 1.0
    by_name = {
        curve.name: replace(
            curve, effects=factor * curve.effects, missing_effect=factor * curve.missing_effect
        )
        for curve in compute_stump_curves(imported_model)
    }
    if features is None:
        features = sorted(by_name, key=lambda name: -_compute_range(by_name[name]))[:_MAX_PANELS]
    names = [features] if isinstance(features, str) else list(features)
    if unknown := [name for name in names if name not in by_name]:
        raise InputError(
            f"No stump splits on {format_values(unknown)}. They split on {format_values(by_name)}."
        )
    label = f"adds to the {'log-odds' if info.is_log_odds else 'score'}"
    return _draw_panels([by_name[name] for name in names], imported_model.classes or (), label, ax)


def _compute_range(curve: EffectCurve) -> float:
    return float(np.ptp(np.vstack([curve.effects, curve.missing_effect]), axis=0).max())


def _draw_panels(
    curves: Sequence[EffectCurve], classes: Sequence[Category], label: str, ax: Axes | None
) -> list[Axes]:
    """Draw each curve in a panel of its own. `label` names the vertical axis."""
    if not curves:
        raise InputError("There is no curve to draw: no feature was named, or no tree has a split.")
    if ax is not None and len(curves) > 1:
        raise InputError("With ax, select exactly one feature in ", Parameter("features"), ".")
    panels = drawing.create_grid(len(curves), shares_y=True) if ax is None else [ax]
    axes = list(map(drawing.prepare_axes, panels))
    n_outputs = len(curves[0].missing_effect)
    colors: Sequence[Any] = PALETTE[:n_outputs]
    if n_outputs > len(PALETTE):
        colors = list(colormaps["turbo"](np.linspace(0, 1, n_outputs)))
    has_rows = any(curve.fractions.any() or curve.missing_fraction for curve in curves)
    shows_missing = [not has_rows or curve.missing_fraction > 0 for curve in curves]
    for panel, curve, has_line in zip(axes, curves, shows_missing, strict=True):
        (_draw_steps if curve.categories is None else _draw_categories)(panel, curve, colors)
        for height, color in zip(curve.missing_effect if has_line else (), colors, strict=False):
            panel.axhline(height, color=color, linewidth=0.8, linestyle="--", alpha=0.6)
        panel.set_xlabel(escape_unprintable(curve.name), **drawing.LITERAL_TEXT)

    class_suffix = f"\nof {escape_unprintable(classes[-1])}" if n_outputs == 1 else ""
    for panel in axes[:: drawing.PANELS_PER_ROW]:
        panel.set_ylabel(label + class_suffix, **drawing.LITERAL_TEXT)
    dashed_line = Line2D([], [], color=drawing.LINE_COLOR, linewidth=0.8, linestyle="--")
    entries: drawing.LegendEntries = [(dashed_line, "if missing")] * any(shows_missing)
    entries += [(Patch(color=_ROWS_COLOR), "rows")] * has_rows
    if n_outputs > 1:
        pairs = zip(colors, classes, strict=True)
        entries += [(Line2D([], [], color=color), str(name)) for color, name in pairs]
    drawing.add_legend(axes[0], entries, ncols=math.ceil(len(entries) / len(PALETTE)))
    return axes


def _draw_steps(ax: Axes, curve: EffectCurve, colors: Sequence[Any]) -> None:
    """Draw a numeric or time feature's curve as one step line per output."""
    thresholds, histogram = curve.thresholds, curve.histogram
    edges, scores = curve.clip_steps()

    def to_axis(values: Any) -> Any:
        return values.astype(np.int64).astype("M8[us]") if curve.is_time else values

    for heights, color in zip(scores.T, colors, strict=True):
        heights = np.append(heights, heights[-1])
        ax.step(to_axis(edges), heights, where="post", color=color, linewidth=1.6)
    if histogram is not None:
        bins = to_axis(histogram.edges)
        _draw_rows(ax, bins[:-1], np.diff(bins), histogram.fractions)
    ax.margins(x=0)
    if not len(thresholds) and histogram is None:
        ax.set_xticks([0], ["any value"])
    elif curve.is_time:
        dates = ConciseDateFormatter(ax.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_formatter(dates)
    else:
        ax.locator_params(axis="x", nbins=5)


def _draw_categories(ax: Axes, curve: EffectCurve, colors: Sequence[Any]) -> None:
    """Draw the categories as points sorted by score, only some if there are many."""
    categories = curve.categories or ()
    order = curve.select_categories(_MAX_CATEGORIES)
    if len(order) < len(categories):
        selection = "most frequent" if curve.fractions.any() else "lowest and highest"
        ax.set_title(f"the {selection} of {len(categories):,} levels", fontsize="small")
    for scores, color in zip(curve.effects[order].T, colors, strict=True):
        ax.plot(scores, "o", color=color, markersize=5)
    _draw_rows(ax, np.arange(len(order)) - 0.35, 0.7, curve.fractions[order])
    names = [shorten_label(escape_unprintable(categories[i]), _MAX_TICK_WIDTH) for i in order]
    style: dict[str, Any] = {"fontsize": "small", **drawing.LITERAL_TEXT}
    if sum(map(len, names)) > _MAX_UNROTATED_WIDTH:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(names)), names, **style)
    ax.set_xlim(-0.5, len(names) - 0.5)


def _draw_rows(ax: Axes, starts: Any, widths: Any, fractions: Any) -> None:
    """Draw bars along the bottom of `ax`, whose heights do not affect its vertical scale."""
    if fractions.any():
        heights = _ROWS_HEIGHT * fractions / fractions.max()
        style: dict[str, Any] = {"color": _ROWS_COLOR, "transform": ax.get_xaxis_transform()}
        ax.bar(starts, heights, widths, align="edge", linewidth=0, **style)
