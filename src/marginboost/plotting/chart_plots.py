"""The report's charts of calibration and of periods, in Matplotlib."""

from typing import TYPE_CHECKING, Any

from matplotlib.axes import Axes

from marginboost.plotting import drawing
from marginboost.plotting.charts import Chart, build_calibration_chart
from marginboost.tracking.margins import Margins
from marginboost.utils.errors import InputError, Parameter
from marginboost.utils.formatting import describe_event
from marginboost.utils.text_table import escape_unprintable

if TYPE_CHECKING:
    from marginboost.inspection.review import Review

_STYLES: dict[str, dict[str, Any]] = {
    "dashed": {"linestyle": "--", "linewidth": 1},
    "points": {"linestyle": "none", "marker": "o", "markersize": 5},
    "joined": {"marker": "o", "markersize": 3.5},
    "estimates": {"linestyle": ":", "marker": "o", "markersize": 4, "markerfacecolor": "white"},
}


def calibration(margins: Margins, ax: Axes | None = None, *, bins: int = 10) -> Axes:
    """Plot the observed rate against the mean probability, in bins of about equal weight.

    Parameters
    ----------
    margins : Margins
        With labels, of a model that has probabilities.
    ax : Axes, optional
        The target axes. By default, a new figure.
    bins : int, default 10
        The maximum number of bins, as in `Margins.calibration`.

    Returns
    -------
    Axes
    """
    if not isinstance(margins, Margins):
        raise InputError(f"margins must be a result of mb.margins; got {type(margins).__name__}.")
    groups, event = margins.calibration(bins), describe_event(margins.classes)
    return _draw_chart(build_calibration_chart(f"Calibration: {margins.label}", groups, event), ax)


def periods(review: Review) -> list[Axes]:
    """Plot each metric of a review by period. Hollow points are estimated or expected.

    Parameters
    ----------
    review : Review
        Made with `time`, or with two or more test samples.

    Returns
    -------
    axes : list of Axes
        One for each metric. A vertical line marks where a cause begins.
    """
    if not hasattr(review, "build_period_charts"):
        raise InputError(f"review must be a result of mb.review; got {type(review).__name__}.")
    if not (charts := review.build_period_charts().values()):
        raise InputError(
            "This review has no periods. Pass ", Parameter("time", owner="review"), "."
        )
    return list(map(_draw_chart, charts, drawing.create_grid(len(charts)), strict=True))


def _draw_chart(chart: Chart, ax: Axes | None) -> Axes:
    ax = drawing.prepare_axes(ax)
    entries: drawing.LegendEntries = []
    for series in chart.series:
        if series.intervals is not None:
            ax.vlines(series.x, *series.intervals, color=series.color, linewidth=1.2)
        (line,) = ax.plot(series.x, series.y, color=series.color, **_STYLES[series.style])
        entries += [(line, series.label)] * bool(series.label)
    guide: dict[str, Any] = {"color": drawing.LINE_COLOR, "linewidth": 0.9, "linestyle": "--"}
    label: dict[str, Any] = {"fontsize": "small", "va": "bottom", **drawing.LITERAL_TEXT}
    for x, text in chart.marks.items():
        ax.axvline(x, **guide)
        ax.text(x, 1, text, transform=ax.get_xaxis_transform(), ha="center", **label)
    for y, text in chart.levels.items():
        ax.axhline(y, **guide)
        ax.text(0.01, y, text, transform=ax.get_yaxis_transform(), **label)
    for target, axis in ((ax.xaxis, chart.x), (ax.yaxis, chart.y)):
        ticks = axis.list_ticks()
        names = list(map(escape_unprintable, ticks.values()))
        target.set_ticks(list(ticks), names, **drawing.LITERAL_TEXT)
        target.set_label_text(escape_unprintable(axis.title), **drawing.LITERAL_TEXT)
    ax.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    drawing.set_title(ax, chart.title)
    if entries:
        drawing.add_legend(ax, entries)
    return ax
