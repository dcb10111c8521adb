"""Axes, legend and line helpers for all figures. None changes a global Matplotlib setting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from marginboost.plotting.style import needs_log_axis
from marginboost.utils.errors import InputError
from marginboost.utils.text_table import escape_unprintable, wrap_text

type LegendEntries = list[tuple[Artist, str]]

LINE_COLOR = "#333333"
GRID_COLOR = "#E6E6E6"
DASHES = ("-", "--", ":", "-.")
# Text options that stop Matplotlib from typesetting a name such as $x_1$.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
PANELS_PER_ROW = 3
_PANEL_INCHES = (3.8, 3.0)
_MAX_LABEL_WIDTH = 40
_MAX_TITLE_WIDTH = 64
_MAX_MARKED_ROUNDS = 12


def create_panels(count: int) -> list[Axes]:
    """Create a figure with `count` axes in one row."""
    from matplotlib import pyplot

    size = (6.8, 4.2) if count == 1 else (4.0 * count, 3.7)
    figure = pyplot.figure(figsize=size, layout="constrained")
    return list(figure.subplots(1, count, squeeze=False)[0])


def create_grid(count: int, shares_y: bool = False) -> list[Axes]:
    """Create a figure with `count` panels, in rows of `PANELS_PER_ROW`."""
    from matplotlib import pyplot

    n_columns = min(count, PANELS_PER_ROW)
    n_rows = math.ceil(count / n_columns)
    width, height = _PANEL_INCHES
    figure = pyplot.figure(figsize=(width * n_columns, height * n_rows), layout="constrained")
    first = figure.add_subplot(n_rows, n_columns, 1)
    shared = first if shares_y else None
    axes = (figure.add_subplot(n_rows, n_columns, i + 1, sharey=shared) for i in range(1, count))
    return [first, *axes]


def prepare_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or new axes if it is None, with a light grid and no top or right spine."""
    ax = create_panels(1)[0] if ax is None else ax
    if not isinstance(ax, Axes):
        raise InputError(f"ax must be a Matplotlib Axes; got {type(ax).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(True, axis="y", color=GRID_COLOR, linewidth=0.7)
    ax.set_axisbelow(True)
    return ax


def set_title(ax: Axes, title: str) -> None:
    text = "\n".join(wrap_text(title, _MAX_TITLE_WIDTH))
    ax.set_title(text, fontsize="medium", pad=16, **LITERAL_TEXT)


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]], **options: Any) -> None:
    options = {"loc": "best", "fontsize": "small", "edgecolor": "none", **options}
    # Labels are set afterwards, because Matplotlib drops those that start with an underscore.
    legend = ax.legend([handle for handle, _ in entries], ["label"] * len(entries), **options)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text="\n".join(wrap_text(label, _MAX_LABEL_WIDTH)), **LITERAL_TEXT)


def draw_by_round(ax: Axes, values: Any, color: Any, label: str, **options: Any) -> Artist:
    """Plot one value per round. Short series get markers, so that a single round is visible."""
    marker = "o" if len(values) <= _MAX_MARKED_ROUNDS else None
    options = {"linewidth": 1.5, "marker": marker, "markersize": 4, **options}
    rounds = np.arange(1, len(values) + 1)
    return ax.plot(rounds, values, color=color, label=escape_unprintable(label), **options)[0]


def fill_by_round(ax: Axes, low: Any, high: Any, color: str, opacity: float) -> Artist:
    """Fill between `low` and `high` for each round. A single round is drawn as a bar."""
    rounds = np.arange(1, len(high) + 1) if len(high) > 1 else np.array([0.9, 1.1])
    return ax.fill_between(rounds, low, high, color=color, alpha=opacity, linewidth=0)


def format_round_axis(ax: Axes, n_rounds: int, is_log: bool | None) -> None:
    """Set the x-axis to rounds; if `is_log` is None, `n_rounds` determines the scale."""
    ax.set_xlabel("round")
    if n_rounds > 1 and (needs_log_axis(n_rounds) if is_log is None else is_log):
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 3) if n_rounds < 1000 else (1,)))
        ax.xaxis.set_minor_formatter(NullFormatter())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    ax.set_xlim((1, n_rounds) if n_rounds > _MAX_MARKED_ROUNDS else (0.7, n_rounds + 0.3))


def format_percent_axis(ax: Axes, label: str) -> None:
    """Format the y-axis as percentages from 0, padded so that a line at 0 is visible."""
    ax.set_ylabel(label)
    y_max = min(1.08 * ax.dataLim.y1, 1.02) or 1.0
    ax.set_ylim(-0.01 * y_max, y_max)
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
    ax.yaxis.set_major_formatter(make_percent_formatter())


def make_percent_formatter() -> FuncFormatter:
    return FuncFormatter(lambda value, _: f"{100 * value:.6g}%")


def format_bin_label(width: float) -> str:
    return f"share of rows per bin of {width:.3g}"


def compute_view_limits(
    low: float, high: float, thresholds: Sequence[float]
) -> tuple[float, float]:
    """Return limits that include the data, 0, and each threshold that at most doubles the range."""
    low, high = min(low, 0.0), max(high, 0.0)
    visible = [value for value in thresholds if max(value - low, high - value) <= 2 * (high - low)]
    low, high = min([low, *visible]), max([high, *visible])
    padding = 0.03 * (high - low) or 1.0
    return low - padding, high + padding


def mark_margins(ax: Axes, thresholds: Sequence[float], *, vertical: bool) -> None:
    """Draw lines at 0 and at `thresholds`. Those beyond the upper limit get only a label."""
    draw = ax.axvline if vertical else ax.axhline
    start, end = ax.get_xlim() if vertical else ax.get_ylim()
    off_axis = ", ".join(f"{value:.12g}" for value in thresholds if value > end)
    names = {value: f"{value:.12g}" for value in thresholds if value and start <= value <= end}
    draw(0, color=LINE_COLOR, linewidth=0.9)
    for value in names:  # A white gap color keeps the line visible on a dark heat map.
        draw(value, color=LINE_COLOR, gapcolor="white", linewidth=0.9, linestyle=(0, (4, 3)))
    if off_axis:
        names[end] = f"{off_axis} {'→' if vertical else '↑'}"
    for position, name in names.items():
        ax.annotate(
            name,
            (position, 1) if vertical else (1, position),
            xycoords=ax.get_xaxis_transform() if vertical else ax.get_yaxis_transform(),
            xytext=(0, 2) if vertical else (3, 0),
            textcoords="offset points",
            ha=("right" if position == end else "center") if vertical else "left",
            va="bottom" if vertical else "center",
            fontsize="small",
            color=LINE_COLOR,
            annotation_clip=False,
        )
