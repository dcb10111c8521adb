"""Formatting of numbers, names and JSON, shared by tables, figures and reports."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

MAX_PLOTTED_VALUE = 1e30  # Larger magnitudes are clipped, so that axes do not overflow.


def to_strict_json(value: Any, indent: int | None = None) -> str:
    """Serialize `value` as standard JSON, with NaN and infinities as null."""
    return json.dumps(_replace_non_finite(value), allow_nan=False, default=str, indent=indent)


def _replace_non_finite(value: Any) -> Any:
    """Recursively replace NaN and infinite floats with None, for strict JSON."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_percent(fraction: float) -> str:
    """Format `fraction` with two decimals, or more if it would round to 0% or 100%."""
    if math.isnan(fraction):
        return "-"
    distance = 100 * min(fraction, 1 - fraction)
    if not 1e-8 < distance < 0.005:
        return f"{fraction:.2%}"
    return f"{fraction:.{math.ceil(-math.log10(distance))}%}"


def format_significant(value: float) -> str:
    """Format `value` with four significant digits."""
    return f"{value:.4g}"


def format_number(value: float) -> str:
    """Format `value` with four decimals, or in scientific notation if it is very large or small."""
    return f"{value + 0.0:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e4 else f"{value:.2e}"


def format_loss(log_of_loss: float) -> str:
    """Format a loss from its logarithm, so that values beyond the float range can be shown."""
    if abs(log_of_loss) < 700:
        return format_number(math.exp(log_of_loss))
    if abs(log_of_loss) >= 1e9:  # The logarithm is too imprecise to give the mantissa.
        return f"exp({log_of_loss:.3g})"
    power, fraction = divmod(log_of_loss / math.log(10), 1)
    digits, carry = f"{10**fraction:.2e}".split("e")
    return f"{digits}e{int(power) + int(carry):+d}"


def format_auc(value: float) -> str:
    """Format an AUC with three decimals, a trace's precision. NaN (one class) is a dash."""
    return "-" if math.isnan(value) else f"{value:.3f}"


def format_weight(weight: float) -> str:
    """Format a row count or a sum of weights."""
    is_integer = weight % 1 == 0 or weight >= 1e5
    return f"{weight:,.0f}" if is_integer and weight < 1e15 else f"{weight:,.6g}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_increase(before: float, after: float) -> str:
    """Format the increase from `before` to `after` as a percentage of `before`."""
    return f"{after / before - 1:,.1%}" if before > 0 else "infinitely"


def format_interval(bounds: Iterable[Any], format_value: Callable[[float], str]) -> str:
    low, high = (format_value(float(bound)) for bound in bounds)
    return f"95% interval {low} to {high}"


def join_with_and(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_p_clause(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.2g}"


def format_p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def format_quantile_name(quantile: float) -> str:
    return "median" if quantile == 0.5 else f"q{100 * quantile:.10g}%"


def format_tail_name(threshold: float) -> str:
    return f"tail {threshold:.12g}"


def format_segment_name(segment: object) -> str:
    return "(missing)" if segment is None else str(segment)


def describe_event(classes: Sequence[object]) -> str:
    """Name the event whose rate is compared with the model's probability."""
    return f"class {classes[1]!r}" if len(classes) == 2 else "right predictions"


def describe_size(n_rows: int, weight: float, effective_size: float) -> str:
    rows = format_count(n_rows, "row")
    if weight == n_rows and math.isclose(effective_size, n_rows):
        return rows
    return f"{rows} of total weight {format_weight(weight)} (effective size {effective_size:,.0f})"


def describe_thresholds(thresholds: Sequence[float]) -> str:
    if not thresholds:
        return "No tail threshold was set."
    threshold_list = ", ".join(f"{threshold:.12g}" for threshold in thresholds)
    limit = threshold_list if len(thresholds) == 1 else f"its threshold ({threshold_list})"
    return f"A tail is the share of margins at or below {limit}, errors included."


def deduplicate_labels(labels: Iterable[str]) -> list[str]:
    """Return `labels` with an occurrence number appended to each repeated one."""
    names = list(labels)
    return [
        name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
        for index, name in enumerate(names)
    ]


def select_display_rounds(n_rounds: int, max_count: int) -> list[int]:
    """Return at most `max_count` roughly log-spaced round numbers, ending with `n_rounds`."""
    if n_rounds <= max_count:
        return list(range(1, n_rounds + 1))
    powers = [10**power for power in range(len(str(n_rounds)))]
    for mantissas in ((1, 2, 5), (1, 3), (1,)):
        candidates = (mantissa * power for power in powers for mantissa in mantissas)
        rounds = [number for number in candidates if number < n_rounds]
        if len(rounds) < max_count:
            return [*rounds, n_rounds]
    indices = np.linspace(0, len(rounds) - 1, max_count - 1)
    return [*(rounds[int(index)] for index in indices), n_rounds]
