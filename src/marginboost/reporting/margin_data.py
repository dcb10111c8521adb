"""The data of the page's interactive margins: each sample's table and curves, by round."""

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marginboost.plotting import style
from marginboost.tracking import tables
from marginboost.tracking.conventions import describe_cutoffs
from marginboost.tracking.metrics import select_columns
from marginboost.tracking.scales import Scale
from marginboost.tracking.trace import Trace
from marginboost.utils import formatting
from marginboost.utils.arrays import Floats
from marginboost.utils.text_table import escape_unprintable

if TYPE_CHECKING:
    from marginboost.inspection.summary import DatasetSummary, MarginSummary

_MAX_CLASSES = 30
_MAX_HEIGHT = 65535  # Bar heights are quantized to uint16.


class TableRow(NamedTuple):
    """A row of the table under a histogram."""

    name: str
    columns: list[list[str]]  # For each cell, its text at every round.
    zone: int | None = None  # The index in `style.ZONE_OPACITIES` of the bars that it counts.


class Panel(NamedTuple):
    """A dataset as the templates display it."""

    summary: DatasetSummary
    trace: Trace
    label: str
    colour: str
    description: str
    rows: list[TableRow]


def build_panels(summary: MarginSummary) -> list[Panel]:
    colours = style.get_sample_colors([dataset.trace for dataset in summary.datasets])
    pairs = zip(summary.datasets, colours, strict=True)
    return [_build_panel(dataset, colour, summary.states_fragile) for dataset, colour in pairs]


def _build_panel(summary: DatasetSummary, colour: str, states_fragile: bool) -> Panel:
    trace, label = summary.trace, escape_unprintable(summary.name)
    size_text = formatting.describe_size(trace.n_rows, trace.weight, trace.effective_size)
    description = f"{size_text}; {trace.conventions.describe_role()}."
    return Panel(summary, trace, label, colour, description, _build_rows(trace, states_fragile))


def _build_rows(trace: Trace, states_fragile: bool) -> list[TableRow]:
    """Return the metric rows of the report's table, each with formatted cells for all rounds."""
    rows = [TableRow("Errors", _format_counts(trace.count(), trace.error), zone=0)]
    for threshold in trace.thresholds:
        if threshold == trace.thresholds[-1] and threshold >= 0:
            near = trace.near_boundary_count(threshold), trace.near_boundary(threshold)
            rows.append(TableRow(f"Correct, up to {threshold:.12g}", _format_counts(*near), zone=1))
        tail = _format_counts(trace.count(threshold), trace.tail(threshold))
        rows.append(TableRow(f"Tail at {threshold:.12g}", tail))
    names = ["exp_loss", "min_margin", "mean_margin"]
    if trace.scale is Scale.LOG_ODDS:
        names = ["fragile"] * states_fragile + ["log_loss", "auc"]
    for column in select_columns(trace, ["cost"] * (trace.cutoff is not None) + names):
        title = column.title[0].upper() + column.title[1:]
        cells = [column.format_cell(index) for index in range(trace.n_rounds)]
        rows.append(TableRow(title, [cells]))
    return rows


def _format_counts(weights: Floats, fractions: Floats) -> list[list[str]]:
    return [
        list(map(formatting.format_weight, weights.tolist())),
        list(map(formatting.format_percent, fractions.tolist())),
    ]


def build_script_data(panels: Sequence[Panel], summary: MarginSummary) -> dict[str, Any]:
    """Return the input of `report.js`: exact values as text, and curves as encoded arrays."""
    first_trace, histograms = panels[0].trace, summary.histograms
    max_height = histograms.heights.max(axis=(0, 2))
    heights = np.ceil(histograms.heights / max_height[:, None] * _MAX_HEIGHT)  # No bar rounds to 0.
    rounds = {number for panel in panels for number in tables.select_table_rounds(panel.trace)}
    line_widths = style.get_line_widths(len(panels))
    return {
        "rounds": len(max_height),
        "marked": sorted(rounds),
        "deployed": first_trace.deployed_round,
        "logRounds": style.needs_log_axis(len(max_height)),
        "scale": first_trace.scale,
        "thresholds": first_trace.thresholds,
        "opacities": style.ZONE_OPACITIES,
        "bins": histograms.bins,
        "cuts": histograms.cuts,
        "start": _encode_array(histograms.start),
        "width": _encode_array(histograms.width),
        "heightUnit": _encode_array(max_height / _MAX_HEIGHT),
        "samples": [
            {
                "label": panel.label,
                "colour": panel.colour,
                "lineWidth": width,
                "heights": _encode_array(bars, "<u2"),
                "tableColumns": ["|".join(column) for row in panel.rows for column in row.columns],
                "series": {name: _encode_array(y) for name, y in panel.summary.series.items()},
            }
            for panel, bars, width in zip(panels, heights, line_widths, strict=True)
        ],
    }


def _encode_array(values: Floats, dtype: str = "<f4") -> str:
    limit = np.finfo(np.float32).max
    return base64.b64encode(values.clip(-limit, limit).astype(dtype).tobytes()).decode()


def describe_conventions(panels: Sequence[Panel]) -> dict[str, str]:
    """Return the report's definitions of classes, margin, scale, ties, thresholds and cutoff."""
    traces = {panel.summary.name: panel.trace for panel in panels}
    first_trace = next(iter(traces.values()))
    labels = (str(label) for trace in traces.values() for label in trace.classes)
    classes = list(dict.fromkeys(labels))
    n_omitted = len(classes[_MAX_CLASSES:])
    return {
        "Classes": ", ".join(classes[:_MAX_CLASSES]) + f" and {n_omitted} more" * bool(n_omitted),
        "Margin": "How far the true class's score is ahead of any other's. Below 0, it is wrong.",
        "Scale": first_trace.scale.describe(),
        "Ties": first_trace.conventions.describe_ties(),
        "Thresholds": formatting.describe_thresholds(first_trace.thresholds),
        "Cutoff": describe_cutoffs(list(traces), [trace.conventions for trace in traces.values()]),
    }
