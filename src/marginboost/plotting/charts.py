"""Descriptions of charts, which the report draws in SVG and `chart_plots` in Matplotlib."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from marginboost.plotting.style import NEUTRAL_COLOR, NEW_COLOR, REFERENCE_COLOR

# "joined" is points on a line, and "estimates" hollow points on a dotted one. The x of "steps",
# "area" and "rug" has one more value than y. A "rug" is scaled to a strip along the bottom.
type Style = Literal["line", "dashed", "points", "joined", "estimates", "steps", "area", "rug"]

_PADDING = 0.06  # Of an axis's range, at each end.
_MAX_PERIOD_TICKS = 4
_MAX_TICK_WIDTH = 12
_MIN_AUC_SPAN = 0.1  # So that noise does not look like a trend.
_MIN_RELATIVE_SPAN = 0.3
_MIN_LABELLED_ROWS, _MIN_LABELLED_FRACTION = 50, 0.25


def format_plain(value: float) -> str:
    """Format a tick briefly, with a suffix for thousands and millions."""
    for power, suffix in ((1e12, ""), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= max(power, 1e4):
            return f"{value / power:.6g}{suffix}" if suffix else f"{value:.3g}"
    return f"{value:z.6g}"


def format_fraction(value: float) -> str:
    return f"{100 * value:z.6g}%"


@dataclass(frozen=True)
class Axis:
    """An axis from `low` to `high`. Without `labels` by position, it has round ticks."""

    title: str
    low: float
    high: float
    format_tick: Callable[[float], str] = format_plain
    is_log: bool = False
    labels: Mapping[float, str] | None = None

    @classmethod
    def from_values(cls, title: str, *arrays: Any, min_span: float = 0.0, **options: Any) -> Axis:
        """Return a padded axis that includes the finite values of `arrays`."""
        values = np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
        padding = max(_PADDING * (high - low), (min_span - (high - low)) / 2) or abs(low) / 10 or 1
        return cls(
            title, float(low - padding * (low != 0 or high == 0)), float(high + padding), **options
        )

    @classmethod
    def from_rounds(cls, n_rounds: int, is_log: bool) -> Axis:
        if is_log:
            return cls("round (log scale)", 1, n_rounds, is_log=True)
        step = math.ceil(n_rounds / 6)
        labels = {float(number): str(number) for number in range(n_rounds, 0, -step)}
        return cls("round", 0.7, n_rounds + 0.3, labels=labels)

    def locate(self, values: Any) -> Any:
        """Return the positions of `values`, as fractions of the axis."""
        to_linear = np.log if self.is_log else np.asarray
        low, high = to_linear([self.low, self.high])
        return (to_linear(np.asarray(values, np.float64)) - low) / (high - low)

    def list_ticks(self, max_count: int = 6) -> Mapping[float, str]:
        """Return the label of each tick, by position."""
        if self.labels is not None:
            return self.labels
        if self.is_log:
            powers = 10.0 ** np.arange(math.floor(math.log10(self.high)) + 1)
            ticks = np.outer(powers, [1, 3] if len(powers) < 4 else [1]).ravel()
        else:
            min_step = self.high / max_count - self.low / max_count
            power = 10.0 ** math.floor(math.log10(min_step))
            step = next(size * power for size in (1, 2, 5, 10, 20) if size * power >= min_step)
            ticks = (math.ceil(self.low / step) + np.arange(max_count + 1)) * step
        return {tick: self.format_tick(tick) for tick in ticks.tolist() if tick <= self.high}


class Series(NamedTuple):
    """Values with optional 95% `intervals`, of shape (2, n). NaN is a gap."""

    label: str
    x: Any
    y: Any
    color: str
    style: Style = "line"
    intervals: Any = None


class Chart(NamedTuple):
    """`marks` labels vertical lines by their x, and `levels` horizontal ones by their y."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    marks: Mapping[float, str] = {}
    levels: Mapping[float, str] = {}


def build_calibration_chart(title: str, groups: Mapping[str, Any], event: str) -> Chart:
    """Compare the rates of `groups`, which has the columns of `Margins.calibration`."""
    expected, observed = groups["expected"], groups["observed"]
    intervals = np.array([groups["observed_low"], groups["observed_high"]])
    origin = (
        [0] if min(expected) < 0.5 else []
    )  # The probability of a predicted class is rarely lower.
    x = Axis.from_values(f"expected rate of {event}", expected, origin, format_tick=format_fraction)
    y = Axis.from_values("observed", expected, intervals, origin, format_tick=format_fraction)
    diagonal = [max(x.low, y.low, 0), min(x.high, y.high, 1)]
    series = [
        Series("as expected", diagonal, diagonal, NEUTRAL_COLOR, "dashed"),
        Series(
            "observed, with its 95% interval", expected, observed, NEW_COLOR, "points", intervals
        ),
    ]
    return Chart(title, x, y, series)


def build_period_charts(
    rows: Sequence[Mapping[str, Any]], event: str, starts: Mapping[str, str], psi_limit: float
) -> dict[str, Chart]:
    """Return a chart for each metric of `Review.trend_rows`. `starts` labels some periods."""
    names = [row["period"] for row in rows]
    indices = np.arange(len(rows))
    tick_indices = np.linspace(0, len(rows) - 1, min(len(rows), _MAX_PERIOD_TICKS)).round()
    labels = {float(i): shorten_label(names[int(i)], _MAX_TICK_WIDTH) for i in tick_indices}
    x = Axis("", -0.5, len(rows) - 0.5, labels=labels)
    marks = {names.index(name) - 0.5: text for name, text in starts.items() if name in names}
    is_observed = np.array(list(map(_has_enough_labels, rows)))

    def make_series(label: str, column: str, mask: Any = True, *look: Any) -> Series:
        values = np.where(mask, np.array([row[column] for row in rows], np.float64), np.nan)
        return Series(label, indices, values, *(look or (NEW_COLOR, "joined")))

    estimated = make_series("estimated", "estimated_auc", True, REFERENCE_COLOR, "estimates")
    expected = make_series("expected", "expected", True, REFERENCE_COLOR, "estimates")
    metrics = {
        "auc": ("AUC", [estimated, make_series("observed", "auc", is_observed)]),
        "rate": (f"Rate of {event}", [expected, make_series("observed", "observed", is_observed)]),
        "log_loss": ("Log loss", [make_series("", "log_loss", is_observed)]),
        "psi": ("Stability index (PSI) of the scores", [make_series("", "psi")]),
        "flagged": (f"Flagged as {event}", [make_series("", "flagged")]),
        "fragile": ("Fragile decisions", [make_series("", "fragile")]),
    }
    charts = {}
    for key, (title, candidates) in metrics.items():
        if not (series := [item for item in candidates if np.isfinite(item.y).any()]):
            continue
        values = np.concatenate([item.y for item in series])
        levels = {psi_limit: "fails above"} if key == "psi" else {}
        if key in ("auc", "log_loss"):
            min_span = _MIN_AUC_SPAN if key == "auc" else _MIN_RELATIVE_SPAN * np.nanmax(values)
            y = Axis.from_values("", values, min_span=min_span)
        else:
            format_tick = format_plain if key == "psi" else format_fraction
            y = Axis.from_values("", values, [0, *levels], format_tick=format_tick)
        charts[key] = Chart(title, x, y, series, marks, levels)
    return charts


def _has_enough_labels(row: Mapping[str, Any]) -> bool:
    """Return False if a period's labels are immature, or are too few to represent its rows."""
    min_labelled = min(_MIN_LABELLED_ROWS, _MIN_LABELLED_FRACTION * row["n_rows"])
    return bool(row["n_labelled"] >= min_labelled and not row["is_immature"])


def shorten_label(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"
