"""The static charts of margins, in which a review's causes show."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from marginboost.plotting.charts import Axis, Chart, Series, format_fraction
from marginboost.plotting.style import needs_log_axis

if TYPE_CHECKING:
    from marginboost.inspection.summary import DatasetSummary

_N_BINS = 48


def show_low_margins(
    datasets: Sequence[DatasetSummary], colors: Sequence[str], overfit_round: int | None
) -> Chart:
    """Show, by round, the margin that all but a few of each dataset's rows exceed."""
    series = [
        Series(item.name, item.low_margins.rounds, item.low_margins.values, color)
        for item, color in zip(datasets, colors, strict=True)
    ]
    n_rounds = max(item.trace.deployed_round for item in datasets)
    if n_rounds == 1:
        series = [item._replace(style="points") for item in series]
    trace = datasets[0].trace
    y = Axis.from_values("", *(item.y for item in series), 0)
    marks = {} if overfit_round is None else {float(overfit_round): f"round {overfit_round:,}"}
    title = f"The {trace.scale} margin that {1 - datasets[0].low_margins.level:.0%} of rows exceed"
    x = Axis.from_rounds(n_rounds, needs_log_axis(n_rounds))
    return Chart(title, x, y, series, marks, {0.0: ""})


def show_distributions(
    datasets: Sequence[DatasetSummary], colors: Sequence[str], rounds: Sequence[int]
) -> Iterator[Chart]:
    """Overlay the datasets' cumulative distributions after each of `rounds`, on common axes."""
    by_round = [[item.trace.histogram(number, _N_BINS) for item in datasets] for number in rounds]
    edges = np.concatenate([item.edges for histograms in by_round for item in histograms])
    x = Axis(f"{datasets[0].trace.scale} margin", float(edges.min()), float(edges.max()))
    y = Axis("", 0, 1, format_fraction)
    for number, histograms in zip(rounds, by_round, strict=True):
        series = [
            Series(item.name, histogram.edges, histogram.cumulative, color)
            for item, histogram, color in zip(datasets, histograms, colors, strict=True)
        ]
        title = f"Rows at or below each margin after round {number:,}"
        yield Chart(title, x, y, series, {0.0: "errors"})
