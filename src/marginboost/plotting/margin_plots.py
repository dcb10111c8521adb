"""Figures with the margin on the x-axis."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch

from marginboost.plotting import drawing
from marginboost.plotting.style import ZONE_OPACITIES, get_line_widths, get_sample_colors
from marginboost.tracking.conventions import require_same
from marginboost.tracking.histogram import Histogram, choose_bin_count
from marginboost.tracking.margins import Margins
from marginboost.tracking.scales import Scale
from marginboost.tracking.trace import Trace
from marginboost.utils import formatting
from marginboost.utils.errors import InputError
from marginboost.utils.formatting import format_percent
from marginboost.utils.text_table import escape_unprintable

type Result = Trace | Margins


class _RoundView(NamedTuple):
    """One round of a trace, or a `Margins`. `tails` has one value for each of `thresholds`."""

    round: int | None
    scale: Scale
    thresholds: tuple[float, ...]
    error: float
    tails: list[float]
    histogram: Histogram


def histogram(
    results: Result | Iterable[Result],
    at_round: int | None = None,
    ax: Axes | None = None,
    *,
    bins: int | None = None,
    thresholds: Sequence[float] | None = None,
    scale: str | None = None,
) -> Axes:
    """Plot the histogram of margins at one round, with 0 and the thresholds marked.

    One sample is shaded as errors, correct rows in the widest tail, and the rest. Several are
    overlaid on common bins.

    Parameters
    ----------
    results : Result or list of Result
        A trace or a `Margins`, or a list of them.
    at_round : int, optional
        For traces, the round. By default, the deployed one.
    ax : Axes, optional
        The target axes. By default, a new figure.
    bins : int, optional
        The approximate maximum number of bars. By default, it depends on the sample size.
    thresholds : list of float, optional
        By default, the traced thresholds, or the scale's default for `Margins`.
    scale : str, optional
        For `Margins`, a scale that overrides their default.

    Returns
    -------
    matplotlib.axes.Axes
    """
    samples = _as_result_list(results)
    if bins is None:
        bins = choose_bin_count(min(result.effective_size for result in samples))
    views = [_build_view(result, at_round, bins, thresholds, scale) for result in samples]
    _check_comparable(views)
    width = max(view.histogram.width for view in views)
    limits = views[0].thresholds
    bars = [view.histogram.widened(width, (0.0, *limits)) for view in views]
    ax = drawing.prepare_axes(ax)
    colors = get_sample_colors(samples)
    labels = _format_labels(samples, views)
    rounds = {view.round for view in views}
    title = [f"round {views[0].round:,}"] if len(rounds) == 1 and views[0].round else []
    if len(samples) == 1:
        title = [*labels, *title]
        entries = _draw_zones(ax, views[0], bars[0], colors[0])
    else:
        entries = [
            (_draw_outline(ax, hist, color), f"{label}: error {format_percent(view.error)}")
            for hist, view, color, label in zip(bars, views, colors, labels, strict=True)
        ]
    drawing.format_percent_axis(ax, drawing.format_bin_label(width))
    ax.set_ylim(0, 1.3 * max(hist.heights.max() for hist in bars))  # Space for the legend.
    drawing.set_title(ax, ", ".join(title))
    x_min, x_max = _format_margin_axis(ax, views[0], bars)
    # Put the legend on the wider side of the lines at 0 and at the thresholds.
    last_line = max(value for value in (0.0, *limits) if value <= x_max)
    location = "upper left" if -x_min > x_max - last_line else "upper right"
    drawing.add_legend(ax, entries, loc=location)
    return ax


def distributions(
    results: Result | Iterable[Result],
    rounds: Iterable[int] | None = None,
    ax: Axes | None = None,
    *,
    thresholds: Sequence[float] | None = None,
    scale: str | None = None,
) -> Axes:
    """Plot the cumulative distribution of margins at several rounds: the classic margin plot.

    Each curve is exact at 0, at the thresholds and at the edges of the finest bins.

    Parameters
    ----------
    results : Result or list of Result
        A trace or a `Margins`, or a list of them.
    rounds : list of int, optional
        For traces, the rounds. By default, up to three that end with the deployed one.
    ax : Axes, optional
        The target axes. By default, a new figure.
    thresholds : list of float, optional
        As in `histogram`.
    scale : str, optional
        As in `histogram`.

    Returns
    -------
    matplotlib.axes.Axes
    """
    samples = _as_result_list(results)
    requested_rounds = None if rounds is None else sorted(set(rounds))
    groups = []
    for result in samples:
        numbers = requested_rounds or _get_default_rounds(result)
        groups.append([_build_view(result, number, None, thresholds, scale) for number in numbers])
    views = [view for group in groups for view in group]
    _check_comparable(views)
    labels = formatting.deduplicate_labels(result.label for result in samples)
    ax = drawing.prepare_axes(ax)
    entries = []
    x_min, x_max = _format_margin_axis(ax, views[0], [view.histogram for view in views])
    colors, widths = get_sample_colors(samples), get_line_widths(len(samples))
    for group, color, label, width in zip(groups, colors, labels, widths, strict=True):
        for view, linestyle in zip(group[::-1], cycle(drawing.DASHES)):
            name = label if view.round is None else f"{label}, round {view.round:,}"
            edges = view.histogram.edges
            x = [min(x_min, edges[0]), *edges, max(x_max, edges[-1])]
            y = [0, *view.histogram.cumulative, 1]
            style: dict[str, Any] = {"color": color, "linestyle": linestyle, "linewidth": width}
            (line,) = ax.plot(x, y, label=escape_unprintable(name), **style)
            entries.append((line, name))
    drawing.format_percent_axis(ax, "share of rows at or below")
    drawing.add_legend(ax, entries)
    return ax


def _as_result_list(results: Result | Iterable[Result]) -> list[Result]:
    samples = list(results) if isinstance(results, Iterable) else [results]
    if not samples or not all(isinstance(result, Trace | Margins) for result in samples):
        raise InputError("results must be a result of mb.trace or mb.margins, or a list of them.")
    require_same("tie rules", *(result.ties for result in samples))
    return samples


def _check_comparable(views: list[_RoundView]) -> None:
    require_same("scales", *(view.scale for view in views))
    require_same("thresholds", *(list(view.thresholds) for view in views))


def _get_default_rounds(result: Result) -> Sequence[int | None]:
    if isinstance(result, Margins):
        return [None]
    last_round = result.deployed_round
    return sorted({max(1, round(last_round / 25)), max(1, round(last_round / 5)), last_round})


def _build_view(
    result: Result,
    at_round: int | None,
    bins: int | None,
    thresholds: Sequence[float] | None,
    scale: str | None,
) -> _RoundView:
    """Extract one round's error, tails and histogram from a `Trace` or a `Margins`."""
    if isinstance(result, Trace):
        require_same("scales", result.scale, scale or result.scale)
        scale = result.scale
        number = result.round_index(at_round) + 1
        values = scale.check_thresholds(result.thresholds if thresholds is None else thresholds)
        tails = [result.tail(value)[number - 1] for value in values]
        error = result.error[number - 1]
        return _RoundView(number, scale, values, error, tails, result.histogram(number, bins))
    if at_round not in (None, result.round):
        raise InputError(f"at_round={at_round} requires a trace: a Margins holds only one round.")
    scale = Scale.from_name(scale or result.scale)
    if thresholds is None:
        thresholds = scale.default_thresholds
    values = scale.check_thresholds(thresholds)
    tails = [result.tail(value, scale) for value in values]
    bars = result.histogram(values, bins, scale)
    return _RoundView(result.round, scale, values, result.error, tails, bars)


def _format_labels(results: Sequence[Result], views: Sequence[_RoundView]) -> list[str]:
    is_mixed = len({view.round for view in views}) > 1
    return formatting.deduplicate_labels(
        f"{result.label}, round {view.round:,}" if is_mixed and view.round else result.label
        for result, view in zip(results, views, strict=True)
    )


def _draw_zones(ax: Axes, view: _RoundView, bars: Histogram, color: str) -> drawing.LegendEntries:
    """Draw the histogram shaded by error, near-boundary and other rows; return its legend."""
    error_color, near_rgba, rest = (to_rgba(color, opacity) for opacity in ZONE_OPACITIES)
    zones = [(0.0, error_color, f"errors: {format_percent(view.error)}")]
    label = "correct"
    if view.thresholds and view.thresholds[-1] >= 0:  # The widest tail.
        value = view.thresholds[-1]
        fraction = view.tails[-1] - view.error
        zones.append((value, near_rgba, f"correct, up to {value:.12g}: {format_percent(fraction)}"))
        label = f"above {value:.12g}"
    zones.append((np.inf, rest, f"{label}: {format_percent(1 - max([view.error, *view.tails]))}"))
    indices = np.searchsorted([end for end, _, _ in zones], bars.edges[1:])
    fill_colors = [zones[index][1] for index in indices]
    ax.bar(bars.edges[:-1], bars.heights, np.diff(bars.edges), align="edge", color=fill_colors)
    _draw_outline(ax, bars, color, opacity=0, linewidth=0.8)
    return [(Patch(facecolor=fill), name) for _, fill, name in zones]


def _draw_outline(
    ax: Axes, bars: Histogram, color: str, opacity: float = 0.2, linewidth: float = 1.3
) -> Artist:
    style: dict[str, Any] = {"facecolor": to_rgba(color, opacity), "edgecolor": color}
    return ax.stairs(bars.heights, bars.edges, fill=True, linewidth=linewidth, **style)


def _format_margin_axis(
    ax: Axes, view: _RoundView, histograms: Sequence[Histogram]
) -> tuple[float, float]:
    """Fit the x-axis to the nonempty bins, mark the thresholds, and return the limits."""
    low = min(hist.edges[:-1][hist.heights > 0][0] for hist in histograms)
    high = max(hist.edges[1:][hist.heights > 0][-1] for hist in histograms)
    limits = drawing.compute_view_limits(low, high, view.thresholds)
    ax.set(xlim=limits, xlabel=f"{view.scale} margin")
    drawing.mark_margins(ax, view.thresholds, vertical=True)
    return ax.get_xlim()
