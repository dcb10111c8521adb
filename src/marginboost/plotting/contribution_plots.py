"""Bar charts of contributions."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Patch

from marginboost.plotting import drawing
from marginboost.plotting.style import PALETTE
from marginboost.tracking.compare import ContributionComparison
from marginboost.tracking.contributions import Contributions, RowContributions
from marginboost.utils.errors import (
    InputError,
    Parameter,
    make_parameter_error,
    require_choice,
)
from marginboost.utils.formatting import format_count
from marginboost.utils.text_table import wrap_text

_MAX_LABEL_WIDTH = 34
_POSITIVE, _NEGATIVE = PALETTE[:2]
_NEUTRAL = "#999999"
_FADED_OPACITY = 0.3  # For a change that is not significant.


def contributions(
    result: Contributions | RowContributions | ContributionComparison,
    ax: Axes | None = None,
    *,
    top: int = 10,
    by: Literal["feature", "round"] = "feature",
) -> Axes:
    """Plot the largest feature contributions to a sample, to one row, or to a change.

    Parameters
    ----------
    result : Contributions, RowContributions or ContributionComparison
        A sample shows each feature's `importance`. A row shows its margin contributions. A
        comparison shows each feature's change, with its 95% interval.
    ax : Axes, optional
        The target axes. By default, a new figure.
    top : int
        The maximum number of features to show. The others are summed in one bar.
    by : {"feature", "round"}
        For a row, `"round"` shows each round's increment instead.

    Returns
    -------
    Axes
    """
    if not isinstance(result, Contributions | RowContributions | ContributionComparison):
        raise InputError(
            "result must be a Contributions, RowContributions or ContributionComparison; "
            f"got {type(result).__name__}."
        )
    if not isinstance(top, Integral) or top < 1:
        raise make_parameter_error("top", "an integer >= 1", top)
    require_choice("by", by, ("feature", "round"))
    if by == "round" and not isinstance(result, RowContributions):
        raise InputError(Parameter("by", "round"), " is for one row, such as result.row(0).")
    ax = drawing.prepare_axes(ax)
    if isinstance(result, Contributions):
        _draw_importance(ax, result, top)
    elif isinstance(result, ContributionComparison):
        _draw_changes(ax, result, top)
    elif by == "round":
        _draw_rounds(ax, result)
    else:
        _draw_row(ax, result, top)
    return ax


def _draw_importance(ax: Axes, sample: Contributions, top: int) -> None:
    """Draw bars for the `top` features by mean absolute contribution."""
    importance = sample.importance
    order = np.argsort(-importance, kind="stable")
    names = [sample.features[index] for index in order[:top]]
    colors = [_POSITIVE] * len(names)
    _draw_bars(ax, names, importance[order[:top]], colors, importance[order[top:]])
    ax.set_xlabel(f"mean size of the contribution to the {sample.scale} score")
    drawing.set_title(ax, f"{sample.label}, round {sample.round:,}")


def _draw_row(ax: Axes, row: RowContributions, top: int) -> None:
    """Draw bars for the `top` largest contributions to one row's margin."""
    top_indices = row.find_largest(top)
    names = [row.describe_feature(index) for index in top_indices.tolist()]
    lengths = row.by_feature[top_indices]
    other_values = np.delete(row.by_feature, top_indices)
    _draw_bars(ax, names, lengths, _get_sign_colors(lengths), other_values, row.base)
    ax.set_xlabel(f"contribution to the {row.scale} margin")
    drawing.set_title(ax, row.title)


def _draw_rounds(ax: Axes, row: RowContributions) -> None:
    """Draw each round's increment to one row's margin, colored by sign."""
    n_rounds = len(row.by_round)
    edges = np.arange(n_rounds + 1) + 0.5
    ax.stairs(row.by_round.clip(min=0), edges, color=_POSITIVE, fill=True)
    ax.stairs(row.by_round.clip(max=0), edges, color=_NEGATIVE, fill=True)
    ax.axhline(0, color=drawing.LINE_COLOR, linewidth=0.9)
    drawing.format_round_axis(ax, n_rounds, is_log=False)
    ax.set_xlim(edges[0], edges[-1])
    ax.set_ylabel(f"added to the {row.scale} margin")
    drawing.set_title(ax, row.title)


def _draw_changes(ax: Axes, comparison: ContributionComparison, top: int) -> None:
    """Draw the `top` changes in contribution with intervals, fading insignificant ones."""
    top_changes = comparison.changes[:top]
    lengths = np.array([item.change.change for item in top_changes])
    colors = [
        to_rgba(color, 1.0 if item.is_clear else _FADED_OPACITY)
        for item, color in zip(top_changes, _get_sign_colors(lengths), strict=True)
    ]
    other_changes = [item.change.change for item in comparison.changes[top:]]
    base = comparison.base
    names = [item.name for item in top_changes]
    if base is None:  # Changes in the scores of different classes have no meaningful sum.
        _draw_bars(ax, names, lengths, colors, [])
    else:
        _draw_bars(ax, names, lengths, colors, other_changes, base.change)
    for index, item in enumerate(top_changes):
        if item.change.interval is not None:
            ax.plot(item.change.interval, [index, index], color=drawing.LINE_COLOR, linewidth=1.2)
    patch = Patch(color=to_rgba(_NEGATIVE, _FADED_OPACITY))
    if not all(item.is_clear for item in top_changes):
        drawing.add_legend(ax, [(patch, "pale: could be chance")])
    ax.set_xlabel("change in mean contribution, with its 95% interval")
    drawing.set_title(ax, comparison.title)


def _get_sign_colors(lengths: Any) -> list[str]:
    return [_NEGATIVE if length < 0 else _POSITIVE for length in lengths]


def _draw_bars(
    ax: Axes,
    names: Sequence[str],
    lengths: Any,
    colors: Sequence[Any],
    others: Any,
    base: float | None = None,
) -> None:
    """Draw horizontal bars from the top, then grey bars for the sum of `others` and for `base`."""
    bars = list(zip(names, lengths, colors, strict=True))
    if np.any(others):
        bars.append((format_count(len(others), "other feature"), np.sum(others), _NEUTRAL))
    if base is not None:
        bars.append(("(base)", base, _NEUTRAL))
    labels, widths, fill_colors = zip(*bars, strict=True)
    ax.use_sticky_edges = False
    ax.barh(range(len(bars)), widths, height=0.7, color=fill_colors)
    ax.axvline(0, color=drawing.LINE_COLOR, linewidth=0.9)
    tick_labels = ["\n".join(wrap_text(label, _MAX_LABEL_WIDTH)) for label in labels]
    ax.set_yticks(range(len(bars)), tick_labels, fontsize="small", **drawing.LITERAL_TEXT)
    ax.set_ylim(len(bars) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.grid(False, axis="y")
    ax.grid(True, axis="x", color=drawing.GRID_COLOR, linewidth=0.7)
