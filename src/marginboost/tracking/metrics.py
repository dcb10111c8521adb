"""The per-round metrics of a trace: their sums, their registry and the class-weighted losses.

`Trace` computes each metric from a `Series`. `METRICS` lists them for data frames, CSV,
JSON, tables and figures.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marginboost.tracking.conventions import compute_cutoff_costs, require_same
from marginboost.tracking.scales import Scale
from marginboost.utils import formatting
from marginboost.utils.arrays import Array, Floats
from marginboost.utils.errors import InputError
from marginboost.utils.formatting import format_number, format_percent

if TYPE_CHECKING:
    from marginboost.tracking.trace import Trace

# On the log-odds scale, tables show these metrics, and data frames and files start with them.
LOG_ODDS_METRICS = ("log_loss", "auc", "error", "cost", "fragile", "tail", "quantile")


class Series(NamedTuple):
    """The output of the passes over the rows, with rounds along axis 0. Margins are raw."""

    total_weight: Floats  # NaN if margins cannot be normalized.
    tolerance: Floats  # A bound on the rounding error of a margin.
    sums: Array  # The records of `engine.accumulator`.
    by_class: Array  # The same, for each true class.
    tail_weights: Floats  # The weight in error, then in the tail at each of `mirror_thresholds`.
    quantiles: Floats
    auc: Floats
    auc_variance: Floats
    bins: Floats
    bin_width: Floats
    shifts: Floats = np.empty(0)  # The shift that the cutoff added to each score.


class Column(NamedTuple):
    """A metric of one trace. `format_cell` formats the value at a round index for a table."""

    metric: Metric
    argument: Any
    name: str
    title: str
    values: Floats
    format_cell: Callable[[int], str]


@dataclass(frozen=True)
class Metric:
    """The specification of a per-round metric.

    Attributes
    ----------
    name : str
        The attribute of `Trace`, and the column name in data frames, CSV and JSON.
    title : str or callable
        The heading in tables and figures, or a function of the argument if there is one.
    formatter : callable
        Formats a value.
    argument_source : str, optional
        The attribute of `Trace` that lists the metric's arguments, if it takes one.
    requires : str, optional
        The attribute of `Trace` that is false if the metric is undefined.
    format_source : str, optional
        The attribute of `Trace` whose values are formatted instead of the metric's.
    """

    name: str
    title: str | Callable[[Any], str]
    formatter: Callable[[float], str] = format_number
    argument_source: str | None = None
    requires: str | None = None
    format_source: str | None = None

    def make_columns(self, trace: Trace) -> list[Column]:
        """Return one column per argument, or none if the metric is undefined for `trace`."""
        if self.requires and not getattr(trace, self.requires):
            return []
        arguments = getattr(trace, self.argument_source) if self.argument_source else [None]
        return [self.make_column(trace, argument) for argument in arguments]

    def make_column(self, trace: Trace, argument: Any = None) -> Column:
        """Evaluate this metric on `trace` for all rounds, with its title and cell formatter."""
        name = self.name
        values = getattr(trace, name)
        if self.argument_source is not None:
            name += f"_{argument:.12g}" if isinstance(argument, float) else f"_{argument}"
            values = values(argument)
        title = self.title if isinstance(self.title, str) else self.title(argument)
        source = values if self.format_source is None else getattr(trace, self.format_source)
        return Column(
            self, argument, name, title, values, lambda index: self.formatter(float(source[index]))
        )


METRICS = (
    Metric("error", "error", format_percent),
    Metric("tail", formatting.format_tail_name, format_percent, "thresholds"),
    Metric(
        "near_boundary", "near boundary {:.12g}".format, format_percent, "_nonnegative_thresholds"
    ),
    Metric("exp_loss", "exp loss", formatting.format_loss, format_source="log_exp_loss"),
    Metric("log_exp_loss", "log of exp loss"),
    Metric("min_margin", "least margin"),
    Metric("mean_margin", "mean margin"),
    Metric("mean_raw_margin", "mean raw margin"),
    Metric("quantile", formatting.format_quantile_name, format_number, "quantiles"),
    Metric("total_weight", "total weight", requires="can_normalize"),
    Metric("log_loss", "log loss", requires="has_log_loss"),
    Metric("auc", "AUC", formatting.format_auc, requires="has_auc"),
    Metric("cost", "cost", format_percent),
    Metric("fragile", "fragile {:.12g}".format, format_percent, "_nonnegative_thresholds"),
    Metric("class_error", "error in {}".format, format_percent, "classes"),
)


def list_columns(trace: Trace) -> list[Column]:
    """Return every column of `trace`, keeping the columns of one threshold adjacent."""
    leading_metrics = _get_metrics(LOG_ODDS_METRICS) if trace.scale is Scale.LOG_ODDS else []
    ordered_metrics = dict.fromkeys([*leading_metrics, *METRICS])
    columns = []
    groups = groupby(ordered_metrics, lambda metric: "thresholds" in (metric.argument_source or ""))
    for has_threshold, group in groups:
        run = [column for metric in group for column in metric.make_columns(trace)]
        columns += sorted(run, key=lambda column: column.argument) if has_threshold else run
    return columns


def select_columns(trace: Trace, names: Sequence[str]) -> list[Column]:
    """Return the columns of the metrics in `names` that are defined for `trace`."""
    return [column for metric in _get_metrics(names) for column in metric.make_columns(trace)]


def _get_metrics(names: Sequence[str]) -> list[Metric]:
    return [metric for name in names for metric in METRICS if metric.name == name]


def as_comparable_traces(traces: Trace | Iterable[Trace]) -> list[Trace]:
    """Return `traces` as a list, requiring equal scales, tie rules and thresholds."""
    traces = list(traces) if isinstance(traces, Iterable) else [traces]
    if not traces or not all(isinstance(getattr(item, "series", None), Series) for item in traces):
        raise InputError("Pass a result of mb.trace, or a list of them.")
    require_same("scales", *(trace.scale for trace in traces))
    require_same("tie rules", *(trace.ties for trace in traces))
    require_same("thresholds", *(list(trace.thresholds) for trace in traces))
    return traces


class Loss(NamedTuple):
    """A loss for each round, with its display name and the formatter of its values."""

    name: str
    values: Floats
    formatter: Callable[[float], str]


def compute_class_weighted_loss(trace: Trace, is_log_loss: bool) -> Loss:
    """Return the log loss or else the cost, with the class weights used in training."""
    if is_log_loss:
        loss = Loss("log loss", trace.log_loss, format_number)
    else:
        loss = Loss("error" if trace.cutoff is None else "cost", trace.cost, format_percent)
    if trace.model.class_weights is None:
        return loss
    sums = trace.series.by_class
    factors = _compute_class_factors(trace)
    if is_log_loss:
        values = sums["log_loss"] @ factors
    else:
        values = sums["errors"] @ (factors * compute_cutoff_costs(trace.cutoff, len(trace.classes)))
    return Loss(f"class-weighted {loss.name}", values, loss.formatter)


def compute_class_weighted_log_exp_loss(trace: Trace) -> Floats:
    """Return the log of the exponential loss, with the training class weights and no cutoff."""
    sums = trace.series.by_class["exp_loss"]
    if trace.series.shifts.any():  # The cutoff shifted the two classes in opposite directions.
        sums = sums * np.exp(np.outer(trace.series.shifts, [-1, 1]))
    scaled_loss = sums @ _compute_class_factors(trace)
    return np.asarray(np.log(scaled_loss) - trace.series.sums["min_margin"])


def _compute_class_factors(trace: Trace) -> Floats:
    """Return the factors that convert per-class sums to a mean with the training class weights."""
    factors = trace.model.compute_class_factors(trace.class_totals)
    return np.asarray(factors / (factors @ trace.class_totals))


def find_best_round(losses: Floats, prefers_last: bool = False) -> int:
    """Return the first (with `prefers_last`, last) round of minimum `losses`, counted from 1."""
    return int(len(losses) - np.argmin(losses[::-1]) if prefers_last else np.argmin(losses) + 1)


def find_turning_round(trace: Trace) -> int | None:
    """Return the round of minimum out-of-sample log loss, if it precedes the deployed round."""
    if trace.scale is not Scale.LOG_ODDS or trace.role == "train":
        return None
    losses = trace.compute_criterion()[: trace.deployed_round]
    return find_best_round(losses) if losses.min() < losses[-1] else None
