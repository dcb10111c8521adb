"""Drawing of a `Chart` as static SVG, which needs no script in a page, a notebook or a printout.

Positions are percentages of the element, so a chart fits any width and its text keeps its size.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from markupsafe import Markup

from marginboost.plotting.charts import Chart, Series
from marginboost.utils.text_table import escape_unprintable

_RUG_HEIGHT = 0.16  # Of the chart.
_MAX_POINTS = 120  # A joined series with more is drawn as a line.
_PATH_SIZE = 1000  # The coordinates of a path are integers up to this.
_EDGE = 0.08  # A label this close to an end of the axis is aligned to that end.


def render_chart(chart: Chart) -> Markup:
    """Return the children of the chart's `svg` element."""
    paths = Markup().join(_draw_path(chart, series) for series in chart.series)
    view_box = f"0 0 {_PATH_SIZE} {_PATH_SIZE}"
    plot = _make_element("svg", paths, viewBox=view_box, preserveAspectRatio="none")
    points = (element for series in chart.series for element in _draw_points(chart, series))
    return Markup().join([*_draw_axes(chart), plot, *points, *_draw_guides(chart)])


def _make_element(tag: str, content: object = "", kind: str = "", **attributes: Any) -> Markup:
    """Return an element of the class `kind`. `content` is escaped unless it is `Markup`."""
    pairs = ({"class": kind} if kind else {}) | attributes
    text = Markup().join(Markup(' {}="{}"').format(*pair) for pair in pairs.items())
    content = content if isinstance(content, Markup) else escape_unprintable(content)
    return Markup("<{0}{1}>{2}</{0}>").format(tag, text, content)


def _locate_x(chart: Chart, value: float) -> str:
    return f"{chart.x.locate(value):.1%}"


def _locate_y(chart: Chart, value: float) -> str:
    return f"{np.clip(1 - chart.y.locate(value), 0, 1):.1%}"


def _draw_axes(chart: Chart) -> Iterator[Markup]:
    for tick, label in chart.y.list_ticks().items():
        y = _locate_y(chart, tick)
        yield _make_element("line", kind="grid", x2="100%", y1=y, y2=y)
        yield _make_element("text", label, "end", x=-6, y=y, dy=".35em")
    yield _make_element("line", kind="pointer", x2="100%", y1="100%", y2="100%")
    for tick, label in chart.x.list_ticks().items():
        kind = "end" if chart.x.locate(tick) > 1 - _EDGE and len(label) > 4 else "middle"
        yield _make_element("text", label, kind, x=_locate_x(chart, tick), y="100%", dy="1.3em")
    if chart.x.title:
        yield _make_element("text", chart.x.title, "middle", x="50%", y="100%", dy="2.6em")


def _draw_guides(chart: Chart) -> Iterator[Markup]:
    for value, label in chart.marks.items():
        x, position = _locate_x(chart, value), chart.x.locate(value)
        kind = "end" if position > 1 - 2 * _EDGE else "" if position < 2 * _EDGE else "middle"
        yield _make_element("line", kind="mark threshold", x1=x, x2=x, y2="100%")
        yield _make_element("text", label, kind, x=x, y=-3)
    for value, label in chart.levels.items():
        y = _locate_y(chart, value)
        yield _make_element("line", kind="mark threshold", x2="100%", y1=y, y2=y)
        yield _make_element("text", label, x=3, y=y, dy=-3)


def _draw_path(chart: Chart, series: Series) -> Markup:
    """Return the series' line or area, without the points that rounding makes redundant."""
    if series.style == "points":
        return Markup()
    x, y = chart.x.locate(series.x), chart.y.locate(series.y)
    if series.style == "rug":
        y = _RUG_HEIGHT * np.asarray(series.y) / (np.max(series.y) or 1)
    if len(x) > len(y):
        x, y = np.repeat(x, 2), np.repeat(y, 2)
        x, y = (x[1:-1], y) if series.style == "steps" else (x, np.pad(y, 1))
    points = np.round(np.column_stack([x, 1 - y.clip(-1, 2)]) * _PATH_SIZE)
    points = points[np.append(True, (np.diff(points, axis=0) != 0).any(axis=1))]
    is_finite = np.isfinite(points).all(axis=1)
    commands = np.where(np.append(False, is_finite[:-1]), "L", "M")[is_finite]
    pairs = zip(commands, points[is_finite].astype(int).tolist(), strict=True)
    data = "".join(f"{command}{left} {top}" for command, (left, top) in pairs)
    return _make_element("path", kind=f"series {series.style}", color=series.color, d=data)


def _draw_points(chart: Chart, series: Series) -> Iterator[Markup]:
    if series.style not in ("points", "joined", "estimates") or len(series.y) > _MAX_POINTS:
        return
    for index in np.flatnonzero(np.isfinite(series.y)):
        x, y = np.asarray(series.x)[index], np.asarray(series.y)[index]
        left = _locate_x(chart, x)
        if series.intervals is not None:
            y1, y2 = (_locate_y(chart, end) for end in series.intervals[:, index])
            ends = {"x1": left, "x2": left, "y1": y1, "y2": y2}
            yield _make_element("line", "", "series", color=series.color, **ends)
        radius = 3.5 if series.style == "points" else 2.5
        center = {"cx": left, "cy": _locate_y(chart, y), "r": radius}
        yield _make_element("circle", "", f"series {series.style}", color=series.color, **center)
