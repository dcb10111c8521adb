"""Figures with the round on the x-axis."""

from collections.abc import Iterable, Sequence
from itertools import chain, cycle, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm

from marginboost.plotting import drawing
from marginboost.plotting.style import PALETTE, ZONE_OPACITIES, get_line_widths, get_sample_colors
from marginboost.tracking.diagnostics import MarginPaths
from marginboost.tracking.histogram import choose_bin_count, compute_bin_fractions
from marginboost.tracking.metrics import METRICS, Metric, as_comparable_traces, find_turning_round
from marginboost.tracking.scales import Scale, get_main_threshold
from marginboost.tracking.statistics import compute_wilson_interval
from marginboost.tracking.trace import Trace
from marginboost.utils import formatting
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import InputError, require_choice

_LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15), "ncols": 3}
_UNPLOTTED_ARGUMENTS = ("quantiles", "classes")
_CURVES = {item.name: item for item in METRICS if item.argument_source not in _UNPLOTTED_ARGUMENTS}
_CURVES["loss"] = _CURVES["exp_loss"]
_MAX_COLUMNS = 500
_MAX_NAMED_PATHS = 14


def curves(
    traces: Trace | Iterable[Trace],
    ax: Axes | Sequence[Axes] | None = None,
    *,
    show: str | Sequence[str] | None = None,
    threshold: float | None = None,
    intervals: bool = True,
    log_rounds: bool | None = None,
) -> Axes:
    """Plot metrics by round, with one color for each sample.

    Parameters
    ----------
    traces : Trace or list of Trace
        One or several, with the same scale, tie rule and thresholds.
    ax : Axes or list of Axes, optional
        One `Axes` for each metric, or a single one, on which percentages are overlaid. By
        default, a new figure with a panel for each metric.
    show : str or list of str, optional
        Any of a trace's metrics, such as `"log_loss"`, `"auc"`, `"error"`, `"cost"`, `"tail"` and
        `"fragile"`, or `"loss"` for the exponential loss. By default the log loss, the AUC and
        the error or cost on the log-odds scale, and else the error, the tail and `"loss"`.
    threshold : float, optional
        The threshold of `"tail"` and `"fragile"`. By default, the trace's main threshold.
    intervals : bool, default True
        Whether to shade the 95% intervals of the error and the tail.
    log_rounds : bool, optional
        Whether rounds are on a log axis. By default, they are from 50 rounds up.

    Returns
    -------
    Axes
        The first `Axes`. Its `figure` holds the others.
    """
    samples = as_comparable_traces(traces)
    threshold = _resolve_threshold(samples[0], threshold)
    groups = _group_metrics(samples[0], show, threshold is not None, isinstance(ax, Axes))
    for metric in chain(*groups):  # Raise for an untraced metric before a figure is opened.
        for trace in samples:
            metric.make_column(trace, threshold)
    if ax is None:
        ax = drawing.create_panels(len(groups))
    panels: list[Axes] = list(np.ravel(np.array(ax, object)))
    if len(panels) != len(groups):
        raise InputError(f"ax must be one Axes, or one for each of the {len(groups)} metrics.")
    for panel, group in zip(map(drawing.prepare_axes, panels), groups, strict=True):
        if group[0].name == "exp_loss":
            entries = _draw_losses(panel, samples)
        else:
            entries = _draw_metrics(panel, samples, group, threshold, intervals)
        _mark_deployed_round(panel, samples[0])
        drawing.format_round_axis(panel, max(trace.n_rounds for trace in samples), log_rounds)
        if panel is panels[0]:
            drawing.add_legend(panel, entries)
    return panels[0]


def tail(
    trace: Trace,
    ax: Axes | None = None,
    *,
    threshold: float | None = None,
    log_rounds: bool | None = None,
) -> Axes:
    """Plot the tail by round, as errors with the correct rows near the boundary stacked on them.

    Parameters
    ----------
    trace : Trace
        A result of `trace`.
    ax : Axes, optional
        The target axes. By default, a new figure.
    threshold : float, optional
        One of the traced thresholds. By default, the smallest non-negative one.
    log_rounds : bool, optional
        Whether rounds are on a log axis.

    Returns
    -------
    matplotlib.axes.Axes
    """
    color = _get_trace_color(trace)
    fraction = trace.tail(threshold)
    threshold = _resolve_threshold(trace, threshold) or 0.0
    ax = drawing.prepare_axes(ax)
    error_band = drawing.fill_by_round(ax, 0, trace.error, color, 0.9)
    upper_edge = np.maximum(fraction, trace.error)
    boundary_band = drawing.fill_by_round(ax, trace.error, upper_edge, color, ZONE_OPACITIES[2])
    name = formatting.format_tail_name(threshold)
    line = drawing.draw_by_round(ax, fraction, color, name)
    drawing.format_percent_axis(ax, "share of rows")
    drawing.format_round_axis(ax, trace.n_rounds, log_rounds)
    drawing.set_title(ax, trace.label)
    entries = [(line, name), (boundary_band, "correct, near the boundary"), (error_band, "errors")]
    drawing.add_legend(ax, entries, **_LEGEND_BELOW)
    return ax


def quantiles(trace: Trace, ax: Axes | None = None, *, log_rounds: bool = False) -> Axes:
    """Plot a fan chart of the traced quantiles by round, between the minimum and maximum margin.

    Parameters
    ----------
    trace : Trace
        For more bands, trace more `quantiles`.
    ax : Axes, optional
        The target axes. By default, a new figure.
    log_rounds : bool, default False
        Whether rounds are on a log axis. On a linear one, the margin axis fits all but the first
        twentieth of the rounds, whose margins are often far wider than the rest.

    Returns
    -------
    matplotlib.axes.Axes
    """
    color = _get_trace_color(trace)
    quantile_levels = trace.quantiles
    ax = drawing.prepare_axes(ax)
    envelope = drawing.fill_by_round(ax, trace.min_margin, trace.max_margin, color, 0.12)
    entries = [(envelope, "least to greatest")]
    n_pairs = len(quantile_levels) // 2
    for depth in range(n_pairs):
        band_levels = quantile_levels[depth], quantile_levels[-1 - depth]
        low, high = map(trace.quantile, band_levels)
        band = drawing.fill_by_round(ax, low, high, color, 0.2 + 0.15 * depth / n_pairs)
        entries.append((band, " to ".join(map(formatting.format_quantile_name, band_levels))))
    if len(quantile_levels) % 2:
        name = formatting.format_quantile_name(quantile_levels[n_pairs])
        line = drawing.draw_by_round(ax, trace.quantile(quantile_levels[n_pairs]), color, name)
        entries.append((line, name))
    _format_margin_axes(ax, trace, log_rounds)
    drawing.add_legend(ax, entries, **_LEGEND_BELOW)
    return ax


def heatmap(trace: Trace, ax: Axes | None = None, *, log_rounds: bool = False) -> Axes:
    """Plot the distribution of margins at each round as a heat map, darker where it is denser.

    Above 500 rounds, it shows 500 that are evenly spaced along the axis.

    Parameters
    ----------
    trace : Trace
        A result of `trace`.
    ax : Axes, optional
        The target axes. By default, a new figure.
    log_rounds : bool, optional
        Whether rounds are on a log axis.

    Returns
    -------
    matplotlib.axes.Axes
    """
    color = _get_trace_color(trace)
    ax = drawing.prepare_axes(ax)
    low, high = _format_margin_axes(ax, trace, log_rounds)
    width = 2.0 ** np.floor(np.log2((high - low) / choose_bin_count(trace.effective_size)))
    edges = np.arange(np.floor(low / width), np.ceil(high / width) + 1) * width
    grid = (np.geomspace if log_rounds else np.linspace)(1, trace.n_rounds, _MAX_COLUMNS)
    shows_all_rounds = trace.n_rounds <= _MAX_COLUMNS
    rounds = trace.rounds if shows_all_rounds else np.unique(grid.round().astype(np.intp))
    fractions = compute_bin_fractions(trace, rounds, edges)
    columns = np.concatenate([[0.5], (rounds[1:] + rounds[:-1]) / 2, [trace.n_rounds + 0.5]])
    # Scale the colors to the later rounds: early rounds concentrate all rows on a few values.
    vmax = fractions[len(rounds) // 2 :].max()
    cmap = LinearSegmentedColormap.from_list("", [(0, "white"), (0.65, color), (1, "#1A1A1A")])
    norm = PowerNorm(0.5, 0, vmax)
    mesh = ax.pcolormesh(columns, edges, fractions.T, cmap=cmap, norm=norm, rasterized=True)
    ax.grid(False)
    label, formatter = drawing.format_bin_label(width), drawing.make_percent_formatter()
    extend = "max" if fractions.max() > vmax else "neither"
    ax.figure.colorbar(mesh, ax=ax, label=label, format=formatter, extend=extend)
    return ax


def paths(paths: MarginPaths, ax: Axes | None = None, *, log_rounds: bool = False) -> Axes:
    """Plot the margin of each row of a `margin_paths` result, by round.

    Up to 14 rows are named in a legend.

    Parameters
    ----------
    paths : MarginPaths
        A result of `margin_paths`.
    ax : Axes, optional
        The target axes. By default, a new figure.
    log_rounds : bool, optional
        Whether rounds are on a log axis.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(paths, MarginPaths) or not paths.index:
        raise InputError("paths must be a result of mb.margin_paths with at least one row.")
    ax = drawing.prepare_axes(ax)
    entries = []
    has_legend = len(paths.index) <= _MAX_NAMED_PATHS
    styles = product(drawing.DASHES, PALETTE) if has_legend else cycle([("-", PALETTE[0] + "55")])
    for name, values, (dash, color) in zip(paths.index, paths.values.T, styles, strict=False):
        line = drawing.draw_by_round(ax, values, color, str(name), linestyle=dash, linewidth=1.1)
        entries.append((line, str(name)))
    ax.set(ylim=_compute_y_limits(paths.values, paths.values, (), log_rounds))
    ax.set_ylabel(f"{paths.scale} margin")
    drawing.format_round_axis(ax, len(paths.values), log_rounds)
    drawing.mark_margins(ax, (), vertical=False)
    if has_legend:
        drawing.add_legend(ax, entries, title="row", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _resolve_threshold(trace: Trace, threshold: float | None) -> float | None:
    return get_main_threshold(trace.thresholds) if threshold is None else float(threshold)


def _group_metrics(
    trace: Trace, show: str | Sequence[str] | None, has_tail: bool, is_single: bool
) -> list[list[Metric]]:
    """Return the metrics of each panel, from `show` or the defaults for the trace's scale."""
    error_metric = "error" if trace.cutoff is None else "cost"
    if show is not None:
        names = [show] if isinstance(show, str) else list(dict.fromkeys(show))
    elif trace.scale is Scale.LOG_ODDS:
        names = ["log_loss", *["auc"] * trace.has_auc, error_metric][: 1 if is_single else None]
    else:
        names = ["error", *["tail"] * has_tail, *["loss"] * (not is_single)]
    for name in names or [""]:
        require_choice("show", name, list(_CURVES))
    metrics = [_CURVES[name] for name in names]
    if is_single and len(metrics) > 1 and not all(map(_is_percentage, metrics)):
        raise InputError("Only percentages can share one Axes; a loss or the AUC needs its own.")
    return [metrics] if is_single else [[metric] for metric in metrics]


def _is_percentage(metric: Metric) -> bool:
    return metric.formatter is formatting.format_percent


def _mark_deployed_round(ax: Axes, trace: Trace) -> None:
    if trace.deployed_round < trace.n_rounds:
        ax.axvline(trace.deployed_round, color=drawing.LINE_COLOR, linewidth=0.8, linestyle=":")


def _iter_styles(traces: Sequence[Trace]) -> Iterable[tuple[Trace, str, str, float]]:
    labels = formatting.deduplicate_labels(trace.label for trace in traces)
    return zip(traces, get_sample_colors(traces), labels, get_line_widths(len(traces)), strict=True)


def _draw_metrics(
    ax: Axes, traces: list[Trace], metrics: list[Metric], threshold: float | None, intervals: bool
) -> drawing.LegendEntries:
    """Draw one line per trace and metric on `ax`, and return the legend entries."""
    entries = []
    for trace, color, label, width in _iter_styles(traces):
        for metric, linestyle in zip(metrics, cycle(drawing.DASHES)):
            column = metric.make_column(trace, threshold)
            if intervals and metric.name in ("error", "tail", "fragile"):
                limits = compute_wilson_interval(column.values, trace.effective_size)
                drawing.fill_by_round(ax, *limits, color, 0.18)
            entry = label if len(metrics) == 1 else f"{label}, {column.title}"
            style = {"linestyle": linestyle, "linewidth": width}
            entries.append((drawing.draw_by_round(ax, column.values, color, entry, **style), entry))
    if metrics[0].name == "log_loss":
        entries += _mark_log_losses(ax, traces)
    title = column.title
    if metric.name == "tail":
        title = f"tail: {trace.scale} margin ≤ {threshold:.12g}"
    if _is_percentage(metric):
        drawing.format_percent_axis(ax, title if len(metrics) == 1 else "share of rows")
    else:
        ax.set_ylabel(title)
    return entries


def _mark_log_losses(ax: Axes, traces: Sequence[Trace]) -> drawing.LegendEntries:
    """Mark the best constant's loss on the last sample, and each sample's turning round."""
    baseline_loss = traces[-1].baseline.log_loss
    line = ax.axhline(baseline_loss, color=drawing.LINE_COLOR, linewidth=0.8, linestyle="--")
    entries: drawing.LegendEntries = [(line, "best constant")]
    for trace, color, _, _ in _iter_styles(traces):
        if (best_round := find_turning_round(trace)) is not None:
            marker = ax.scatter([best_round], [trace.log_loss[best_round - 1]], 28, color, zorder=3)
            entries.append((marker, f"{trace.criterion_name} least at round {best_round:,}"))
    return entries


def _draw_losses(ax: Axes, traces: Sequence[Trace]) -> drawing.LegendEntries:
    """Draw each trace's exponential loss, or its logarithm if the values are extreme."""
    log_exp_losses = np.concatenate([trace.log_exp_loss for trace in traces])
    is_extreme = np.abs(log_exp_losses).max() > 200  # The limits of a log axis could overflow.
    entries = []
    for trace, color, label, width in _iter_styles(traces):
        losses = trace.log_exp_loss if is_extreme else trace.exp_loss
        entries.append((drawing.draw_by_round(ax, losses, color, label, linewidth=width), label))
    ax.set_ylabel("natural log of exponential loss" if is_extreme else "exponential loss")
    if not is_extreme and np.ptp(log_exp_losses) > np.log(100):
        ax.set_yscale("log")
    return entries


def _get_trace_color(trace: Trace) -> str:
    if not isinstance(trace, Trace):
        raise InputError(f"trace must be one result of mb.trace; got {type(trace).__name__}.")
    return get_sample_colors([trace])[0]


def _compute_y_limits(
    lows: Floats, highs: Floats, thresholds: Sequence[float], log_rounds: bool
) -> tuple[float, float]:
    """Return the y-limits. On a linear round axis, ignore the first 5% of the rounds."""
    first = 0 if log_rounds else len(lows) // 20
    return drawing.compute_view_limits(lows[first:].min(), highs[first:].max(), thresholds)


def _format_margin_axes(ax: Axes, trace: Trace, log_rounds: bool) -> tuple[float, float]:
    """Set up axes of margin against round, and return the y-limits."""
    y_limits = _compute_y_limits(trace.min_margin, trace.max_margin, trace.thresholds, log_rounds)
    ax.set(ylim=y_limits, ylabel=f"{trace.scale} margin")
    drawing.format_round_axis(ax, trace.n_rounds, log_rounds)
    drawing.mark_margins(ax, trace.thresholds, vertical=False)
    drawing.set_title(ax, trace.label)
    return y_limits
