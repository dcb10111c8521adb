"""Tables in which each row shows its figure as text and as a position on an axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from marginboost.plotting.charts import Axis

type Span = Sequence[float]


class Gauge(NamedTuple):
    """A row: a name, a formatted value, and what it is compared with.

    Attributes
    ----------
    axis : pair of float, optional
        The range of the row's axis. Without it, the row is only text.
    band : pair of float, optional
        The range that passes, or a single value to compare with, given twice.
    """

    name: str
    text: str
    comparison: str = ""
    value: float = math.nan
    interval: Span | None = None
    axis: Span | None = None
    band: Span | None = None
    interval_text: str = ""

    @property
    def positions(self) -> dict[str, str]:
        """The CSS variables that position the marks, as percentages of the axis."""
        if self.axis is None or not math.isfinite(self.value):
            return {}
        low, high = self.interval or (self.value, self.value)
        values = {"value": self.value, "low": low, "high": high}
        values |= dict(zip(("start", "end"), self.band or (), strict=False))
        axis = Axis("", self.axis[0], self.axis[1])
        return {name: f"{axis.locate(value).clip(0, 1):.1%}" for name, value in values.items()}


class GaugeTable(NamedTuple):
    title: str
    gauges: Sequence[Gauge]
    header: tuple[str, str, str] = ("figure", "value", "passes if")


def make_gauge(
    name: str,
    figure: Mapping[str, Any] | float,
    format_value: Callable[[float], str],
    comparison: str = "",
    *,
    band: Span | None = None,
    axis: Span | None = None,
) -> Gauge:
    """Return the row of a number or of a figure. By default, its axis fits it and `band`."""
    value, interval = figure, None
    if isinstance(figure, Mapping):
        value, interval = figure["value"], figure.get("interval")
    assert not isinstance(value, Mapping)
    if axis is None and band is not None:
        fitted = Axis.from_values("", [value, *(interval or ()), *band, 0], min_span=0)
        axis = fitted.low, fitted.high
    interval_text = " to ".join(map(format_value, interval or ()))
    return Gauge(name, format_value(value), comparison, value, interval, axis, band, interval_text)
