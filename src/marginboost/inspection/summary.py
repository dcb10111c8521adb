"""The statistics and sentences that summarize a review's traces on the HTML page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from marginboost.inspection.datasets import format_dataset_name
from marginboost.inspection.segments.search import evaluate_segments
from marginboost.tracking import histogram
from marginboost.tracking.compare import compare
from marginboost.tracking.metrics import select_columns
from marginboost.tracking.scales import Scale
from marginboost.tracking.tables import describe_performance
from marginboost.tracking.trace import Trace
from marginboost.utils import formatting
from marginboost.utils.arrays import Floats, Ints
from marginboost.utils.formatting import format_number, format_percent

_ROLE_ORDER = ("held-out", "validation", None, "train")  # Most informative about new data first.
_LOW_QUANTILE = 0.05
_MAX_LOW_ROUNDS = 40
_SATURATED_TAIL = 0.9
_MAX_LOG_MAGNITUDE = math.log(1e4)  # The digits of a loss further from 1 are not informative.


class RoundSeries(NamedTuple):
    """The margin at the quantile `level` after each of `rounds`."""

    level: float
    rounds: Ints
    values: Floats


class SegmentSummary(NamedTuple):
    """A segment's error at the deployed round, and its 95% interval from `low` to `high`."""

    name: str
    trace: Trace
    error: float
    low: float
    high: float
    is_weak: bool


class DatasetSummary(NamedTuple):
    name: str
    trace: Trace
    rank: int  # Of its role, in `_ROLE_ORDER`.
    error: float  # At the deployed round.
    segments: list[SegmentSummary]  # Weak segments first, then by descending error.
    series: dict[str, Floats]  # The curves by round, under the names that `report.js` uses.
    low_margins: RoundSeries


class MarginSummary(NamedTuple):
    sentences: list[str]
    datasets: list[DatasetSummary]
    histograms: histogram.RoundHistograms
    states_fragile: bool


def summarize_margins(
    traces: Mapping[str, Trace], alpha: float, states_fragile: bool
) -> MarginSummary:
    """Summarize comparable `traces`, by dataset name. Their segments are tested at `alpha`.

    Without `states_fragile`, no sentence counts the rows that are near the boundary.
    """
    datasets = []
    for name, trace in traces.items():
        rank = _ROLE_ORDER.index(trace.role)
        error = trace.error[trace.round_index()]
        segments = _summarize_segments(trace, alpha)
        curves = _compute_series(trace), _compute_low_margins(trace)
        datasets.append(DatasetSummary(name, trace, rank, error, segments, *curves))
    trace_list = list(traces.values())
    n_bins = histogram.choose_bin_count(min(trace.effective_size for trace in trace_list))
    histograms = histogram.compute_round_histograms(trace_list, n_bins)
    return MarginSummary(
        describe_traces(trace_list, states_fragile), datasets, histograms, states_fragile
    )


def _summarize_segments(trace: Trace, alpha: float) -> list[SegmentSummary]:
    """Return each segment's error and interval, weak ones first, then by descending error."""
    weak_segments = {} if trace.role == "train" else evaluate_segments(trace, alpha)
    index = trace.round_index()
    segments = []
    for key, part in trace.segments.items():
        error, low, high = (float(curve[index]) for curve in (part.error, *part.interval()))
        name = formatting.format_segment_name(key)
        segments.append(SegmentSummary(name, part, error, low, high, key in weak_segments))
    return sorted(segments, key=lambda segment: (not segment.is_weak, -segment.error))


def _compute_low_margins(trace: Trace) -> RoundSeries:
    """Interpolate the `_LOW_QUANTILE` in the histograms of geometrically spaced rounds."""
    rounds = np.unique(np.geomspace(1, trace.deployed_round, _MAX_LOW_ROUNDS).round()).astype(int)
    histograms = (trace.histogram(number) for number in rounds.tolist())
    values = [np.interp(_LOW_QUANTILE, item.cumulative, item.edges) for item in histograms]
    return RoundSeries(_LOW_QUANTILE, rounds, np.array(values))


def _compute_series(trace: Trace) -> dict[str, Floats]:
    """Return the per-round curves of `trace`, keyed by the names that `report.js` uses."""
    series = {"logExpLoss": trace.log_exp_loss, "raw": trace.mean_raw_margin}
    for column in select_columns(trace, ["log_loss", "auc", "cost"]):
        if np.isfinite(column.values).all():
            series[column.name] = column.values
    if trace.can_normalize:
        series["normalized"] = trace.mean_normalized_margin
    for index, threshold in enumerate([None, *trace.thresholds]):
        series[f"fraction{index}"] = trace.error if threshold is None else trace.tail(threshold)
        series[f"low{index}"], series[f"high{index}"] = trace.interval(threshold)
    return series


def describe_traces(traces: Sequence[Trace], states_fragile: bool = True) -> list[str]:
    """Return sentences on comparable `traces`, the most important first."""
    labels = formatting.deduplicate_labels(trace.label for trace in traces)
    pairs = zip(map(format_dataset_name, labels), traces, strict=True)
    named_traces = sorted(pairs, key=lambda pair: _ROLE_ORDER.index(pair[1].role))
    name, primary = named_traces[0]
    sentences = [_describe_error(name, primary)]
    if primary.role != "held-out":
        sentences += ["No sample is stated to be held-out, so these figures may flatter the model."]
    for other_name, other in named_traces[1:]:
        sentences.append(_describe_error(other_name, other) + _describe_gap(other, name, primary))
    if primary.scale is Scale.LOG_ODDS:
        sentences += [_describe_log_loss(*pair) for pair in named_traces]
        return [*sentences, *(_describe_fragile(name, primary) if states_fragile else ())]
    sentences += _describe_tails(name, primary) if states_fragile else ()
    for other_name, other in named_traces:
        sentences += _describe_error_curve(other_name, other, is_primary=other is primary)
    return [*sentences, _describe_exp_loss(name, primary), *_describe_scales(name, primary)]


def _describe_error(name: str, trace: Trace) -> str:
    index = trace.round_index()
    error = format_percent(trace.error[index])
    interval = formatting.format_interval((end[index] for end in trace.interval()), format_percent)
    return f"On {name}, the error after round {trace.deployed_round:,} is {error} ({interval})."


def _describe_gap(trace: Trace, primary_name: str, primary: Trace) -> str:
    """Return a sentence on the error gap to `primary`, or "" if zero or not comparable."""
    # Two traces with one role may have the same rows, which invalidates the unpaired test.
    roles = trace.role, primary.role
    if trace.role == primary.role or None in roles or trace.cutoff != primary.cutoff:
        return ""
    gap = compare(primary, trace).error
    if gap.is_unchanged:
        return ""
    direction = "above" if gap.change > 0 else "below"
    verdict = "more than chance explains" if gap.is_finding else "which could be chance"
    return f" That is {abs(100 * gap.change):.2f} points {direction} {primary_name}, {verdict}."


def _describe_log_loss(name: str, trace: Trace) -> str:
    index = trace.round_index()
    has_auc = trace.has_auc and not np.isnan(trace.auc[index])
    auc = f" and the AUC {formatting.format_auc(trace.auc[index])}" if has_auc else ""
    loss = format_number(trace.log_loss[index])
    return f"On {name}, the log loss is {loss}{auc}. {describe_performance(trace)}"


def _describe_fragile(name: str, trace: Trace) -> Iterator[str]:
    """Yield a sentence per threshold on fragile decisions, or large errors if it is negative."""
    for threshold in trace.thresholds:
        if threshold < 0:
            curve, text = trace.tail(threshold), f"errors by {-threshold:.12g} log-odds or more"
        else:
            curve, text = trace.fragile(threshold), f"within {threshold:.12g} log-odds of flipping"
        yield f"On {name}, {format_percent(curve[trace.round_index()])} of decisions are {text}."


def _describe_tails(name: str, trace: Trace) -> Iterator[str]:
    """Yield a sentence per threshold on the tail at the deployed round."""
    index = trace.round_index()
    error = trace.error[index]
    for threshold in trace.thresholds:
        tail = trace.tail(threshold)[index]
        text = f"On {name}, {format_percent(tail)} of margins end at or below {threshold:.12g}"
        if threshold >= 0:
            near_boundary = format_percent(trace.near_boundary(threshold)[index])
            text += f": {format_percent(error)} are errors and {near_boundary} are correct"
            text += " but near the boundary"
        if tail >= _SATURATED_TAIL > error and threshold == trace.thresholds[0]:
            text += ". A lower threshold would tell the rows apart better"
        yield f"{text}."


def _describe_error_curve(name: str, trace: Trace, is_primary: bool) -> Iterator[str]:
    """Describe how the error changes by round. Report a best round only for validation."""
    last = trace.deployed_round
    error = trace.error[:last]
    if last == 1:
        return
    if is_primary and error[0] > 0 and (error == error[0]).all():
        yield (
            f"On {name}, the error is the same at every round. If one class is rare, the model may "
            "never predict it: look at the error by class, or at another cutoff."
        )
    elif trace.role == "validation":
        best_round = trace.best_round()
        minimum = format_percent(trace.compute_criterion()[best_round - 1])
        yield f"On {name}, the {trace.criterion_name} is least at round {best_round:,}: {minimum}."
    elif error[-1] == 0:
        first = int(np.flatnonzero(np.append(1, error))[-1]) + 1
        if first < last:
            before, after = map(format_number, trace.min_margin[[first - 1, last - 1]])
            yield (
                f"On {name}, there are no errors from round {first:,} on. Over those rounds the "
                f"least margin goes from {before} to {after}."
            )
    elif trace.role != "train":
        before, after = format_percent(error[last // 2 - 1]), format_percent(error[-1])
        yield f"On {name}, the error is {before} at round {last // 2:,} and {after} at {last:,}."


def _describe_exp_loss(name: str, trace: Trace) -> str:
    """State the exponential loss, and whether it is an informative bound on the error."""
    index = trace.round_index()
    log_exp_loss = trace.log_exp_loss[index]
    text = f"The exponential loss on {name} "
    if abs(log_exp_loss) < _MAX_LOG_MAGNITUDE:
        text += f"ends at {formatting.format_loss(log_exp_loss)}"
    else:
        text += "is all but 0" if log_exp_loss < 0 else "is vast"
    if log_exp_loss < 0:
        return f"{text}, which is an upper bound on the error."
    return (
        f"{text}. From 1 up it says nothing as a bound on the error. Errors make up "
        f"{format_percent(trace.error_loss_share[index])} of it."
    )


def _describe_scales(name: str, trace: Trace) -> Iterator[str]:
    """Yield a sentence if the mean raw margin rises while the normalized one falls."""
    if not trace.can_normalize or trace.n_rounds == 1:
        return
    indices = [trace.n_rounds // 2 - 1, -1]
    raw = trace.mean_raw_margin[indices]
    normalized = trace.mean_normalized_margin[indices]
    if raw[1] > raw[0] and normalized[1] < normalized[0] - 1e-9:
        rise, fall = (" to ".join(map(format_number, pair)) for pair in (raw, normalized))
        yield (
            f"From round {indices[0] + 1:,} to the last, the mean raw margin on {name} rises "
            f"({rise}) while the normalized one falls ({fall}), because the total weight grows "
            "faster than the raw margin."
        )
