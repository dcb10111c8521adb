"""The decision rates of the segments of `by`, for a fairness review. They get no verdict."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from marginboost.inspection.score_sums import CELL_FLAGGED, Key, ScoreSums
from marginboost.tracking.statistics import compute_wilson_interval
from marginboost.utils.formatting import format_percent, format_segment_name
from marginboost.utils.text_table import Grid

_HEADINGS = {
    "flagged": "flagged",
    "false_positive_rate": "false positives",
    "false_negative_rate": "false negatives",
}


class _Rate(NamedTuple):
    value: float
    low: float
    high: float


def compute_segment_rates(
    by_segment: Mapping[Key, ScoreSums], positive_class: int, design_effect: float
) -> list[dict[str, Any]]:
    """Return each segment's rates and their ratios to the largest segment's, which is first."""
    segments = sorted(by_segment, key=lambda key: (-by_segment[key].weight, str(key)))
    rates = [_estimate_rates(by_segment[key], positive_class, design_effect) for key in segments]
    return [
        {"segment": key, "n_rows": by_segment[key].n_rows}
        | {
            name: _to_figure(rate, base)
            for name, rate, base in zip(_HEADINGS, segment_rates, rates[0], strict=True)
        }
        for key, segment_rates in zip(segments, rates, strict=True)
    ]


def _estimate_rates(sums: ScoreSums, positive_class: int, design_effect: float) -> list[_Rate]:
    """Return the flagged fraction, and the false positive and false negative rates."""
    by_class = sums.cells.sum(axis=1)
    weights, variance_weights = by_class[:2]
    flagged = by_class[CELL_FLAGGED] if positive_class else weights - by_class[CELL_FLAGGED]
    negative_class = 1 - positive_class
    rates = []
    for count, weight, variance_weight in (
        (flagged.sum(), weights.sum(), variance_weights.sum()),
        (flagged[negative_class], weights[negative_class], variance_weights[negative_class]),
        (
            (weights - flagged)[positive_class],
            weights[positive_class],
            variance_weights[positive_class],
        ),
    ):
        if not weight:
            rates.append(_Rate(math.nan, math.nan, math.nan))
            continue
        value = min(max(float(count / weight), 0.0), 1.0)
        size = weight * weight / variance_weight / design_effect
        rates.append(_Rate(value, *map(float, compute_wilson_interval(value, size))))
    return rates


def _to_figure(rate: _Rate, base: _Rate) -> dict[str, Any]:
    """Add the ratio, whose interval combines both rates' intervals on the log scale."""
    ratio = rate.value / base.value if base.value else math.nan
    interval = [ratio, ratio] if rate is base else [math.nan, math.nan]
    if rate is not base and ratio > 0:
        below = math.hypot(math.log(rate.low / rate.value), math.log(base.high / base.value))
        above = math.hypot(math.log(rate.high / rate.value), math.log(base.low / base.value))
        interval = [ratio * math.exp(-below), ratio * math.exp(above)]
    return {
        "value": rate.value,
        "interval": [rate.low, rate.high],
        "ratio": ratio,
        "ratio_interval": interval,
    }


def build_rate_grid(figures: Sequence[Mapping[str, Any]], caption: str) -> Grid:
    """Tabulate `figures`: each rate with its 95% interval, and its ratio."""
    header = ["segment", "rows"] + [cell for name in _HEADINGS.values() for cell in (name, "ratio")]
    rows = []
    for figure in figures:
        row = [format_segment_name(figure["segment"]), f"{figure['n_rows']:,}"]
        for name in _HEADINGS:
            value, (low, high), ratio = (
                figure[name][key] for key in ("value", "interval", "ratio")
            )
            row.append(
                format_percent(value) + ("" if math.isnan(value) else f" ({low:.1%} to {high:.1%})")
            )
            row.append("-" if math.isnan(ratio) else f"{ratio:.2f}")
        rows.append(row)
    return Grid(header, rows, caption)
