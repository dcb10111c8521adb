"""The text of every result: its table, and the notes that state its conventions.

Each result's `build_table` calls this module, so result types are imported only for annotations.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from marginboost.sources.columns import Category
from marginboost.tracking import metrics
from marginboost.tracking.conventions import DEFAULT_QUANTILES, Conventions, describe_cutoffs
from marginboost.tracking.scales import Scale
from marginboost.tracking.statistics import Change
from marginboost.utils import formatting
from marginboost.utils.formatting import format_count, format_loss, format_number, format_percent
from marginboost.utils.text_table import MAX_TABLE_ROWS, Grid, TextTable

if TYPE_CHECKING:
    from marginboost.tracking.compare import ChangeKey, Comparison, ContributionComparison
    from marginboost.tracking.contributions import Contributions, RowContributions
    from marginboost.tracking.diagnostics import MarginPaths, RowDiagnostics
    from marginboost.tracking.effects import EffectCurve, FeatureEffects
    from marginboost.tracking.margins import Crossings, Margins
    from marginboost.tracking.trace import Trace

# The columns on the normalized and raw scales.
_DEFAULT_METRICS = ("error", "cost", "tail", "exp_loss", "min_margin", "quantile")
_MAX_ROUNDS_WITH_MANY_TRACES = 8  # From three traces up.
_MAX_SEGMENTS = 30
_MAX_PATH_ROUNDS = 7
_MAX_ROW_FEATURES = 10
_MAX_ROW_ROUNDS = 5
_SMALL_CHANGE = 0.01  # If all changes are smaller, as when normalized, four decimals are too few.
RARE_CATEGORY = "(rare)"  # A review shows it in place of a name that could identify a row.
_MIN_NAMED_FRACTION = 0.01  # Of the rows, for a category to be named as the highest.
_MAX_MONOTONE_REVERSAL = 0.25  # Of the move in the other direction, for "rises" or "falls".
_MIN_SLOPE_FRACTION = 0.5  # Of the importance. Below it, missing values must be the cause.
_FRAGILE_NOTE = "Fragile margins are within that distance of 0: a refit could flip those decisions."
METRIC_TITLES = {
    "log_loss": "log loss",
    "exp_loss": "exp loss",
    "auc": "AUC",
    "error": "error",
    "cost": "cost",
    "tail": "tail",
    "near_boundary": "near share",
    "fragile": "fragile share",
}


def _describe_sample(
    label: str, conventions: Conventions, n_rows: int, weight: float, effective_size: float
) -> str:
    size = formatting.describe_size(n_rows, weight, effective_size)
    return f"{label}: {size}; {conventions.describe_role()}."


def _describe_conventions(
    scale: Scale | None,
    thresholds: Sequence[float] | None,
    labels: Sequence[str],
    conventions: Sequence[Conventions],
) -> Iterator[str]:
    """Yield the notes on the scale, ties, thresholds and cutoffs that follow a table."""
    yield scale.describe() if scale else "Each side has a scale of its own, so no tail is compared."
    yield conventions[0].describe_ties()
    if thresholds is not None and scale is not None:
        yield formatting.describe_thresholds(thresholds)
    if thresholds and scale is Scale.LOG_ODDS:
        yield _FRAGILE_NOTE
    yield describe_cutoffs(labels, conventions)


# Traces


def trace_table(traces: Trace | Iterable[Trace], rounds: Sequence[int] | None = None) -> TextTable:
    """Tabulate selected rounds and the segments of each trace, and state the conventions once.

    Parameters
    ----------
    traces : Trace or list of Trace
        With the same scale, tie rule and thresholds.
    rounds : list of int, optional
        The rounds to show. By default, as many as fit on a screen, including the last.
    """
    traces = metrics.as_comparable_traces(traces)
    labels = formatting.deduplicate_labels(trace.label for trace in traces)
    pairs = list(zip(labels, traces, strict=True))
    max_rounds = MAX_TABLE_ROWS if len(traces) < 3 else _MAX_ROUNDS_WITH_MANY_TRACES
    grids = [make_rounds_grid(trace, label, rounds, max_rounds) for label, trace in pairs]
    grids += [_make_segments_grid(trace, label) for label, trace in pairs if trace.segments]
    notes = [
        _describe_sample(label, trace.conventions, trace.n_rows, trace.weight, trace.effective_size)
        + f" {describe_performance(trace)}"
        for label, trace in pairs
    ]
    conventions = [trace.conventions for trace in traces]
    notes += _describe_conventions(traces[0].scale, traces[0].thresholds, labels, conventions)
    notes += collect_caveats(traces)
    return TextTable(f"Margins of {describe_models(traces)}", grids, notes)


def collect_caveats(traces: Sequence[Trace]) -> list[str]:
    """Return the distinct caveats about the models of `traces`."""
    return list(dict.fromkeys(note for trace in traces for note in trace.model.list_caveats()))


def describe_models(traces: Sequence[Trace]) -> str:
    models = (
        f"{trace.model.kind}, {format_count(trace.n_rounds, 'round')}, {len(trace.classes)} classes"
        for trace in traces
    )
    return "; ".join(dict.fromkeys(models))


def describe_performance(trace: Trace) -> str:
    """Compare the deployed round with the baseline, and with the round of minimum loss."""
    index = trace.round_index()
    baseline = trace.baseline
    is_log_odds = trace.scale is Scale.LOG_ODDS
    baselines = [f"log loss {format_number(baseline.log_loss)}"] if is_log_odds else []
    baselines.append(f"error {format_percent(baseline.error)}")
    if trace.cutoff is not None:
        baselines.append(f"cost {format_percent(baseline.cost)}")
    text = f"The best constant has {formatting.join_with_and(baselines)}."
    if (best_round := metrics.find_turning_round(trace)) is not None:
        losses = trace.compute_criterion()
        increase = formatting.format_increase(losses[best_round - 1], losses[index])
        minimum_clause = f"The {trace.criterion_name} is least at round {best_round:,}"
        text += f" {minimum_clause}, and {increase} higher at round {index + 1:,}."
    if is_log_odds and trace.log_loss[index] > baseline.log_loss > 0:
        text += f" At round {index + 1:,} the log loss is worse than the constant's."
    return text


def select_table_rounds(trace: Trace, max_rounds: int = MAX_TABLE_ROWS) -> list[int]:
    """Return up to `max_rounds` rounds, plus the early-stopping, deployed and turning rounds."""
    stopping_round = min(trace.model.early_stopping_round or 1, trace.n_rounds)
    required_rounds = {stopping_round, trace.deployed_round, metrics.find_turning_round(trace) or 1}
    return sorted({*formatting.select_display_rounds(trace.n_rounds, max_rounds), *required_rounds})


def make_rounds_grid(
    trace: Trace,
    caption: str,
    rounds: Sequence[int] | None = None,
    max_rounds: int = MAX_TABLE_ROWS,
) -> Grid:
    """Tabulate the metrics of `trace` at `rounds`, or at a default selection of rounds."""
    rounds = select_table_rounds(trace, max_rounds) if rounds is None else rounds
    indices = [trace.round_index(number) for number in rounds]
    columns = _select_table_columns(trace)
    rows = [
        [str(index + 1), *(column.format_cell(index) for column in columns)] for index in indices
    ]
    return Grid(["round", *(column.title for column in columns)], rows, caption)


def _make_segments_grid(trace: Trace, label: str) -> Grid:
    """Tabulate the metrics of the `_MAX_SEGMENTS` segments with the largest weights."""
    sorted_keys = sorted(trace.segments, key=lambda key: -trace.segments[key].weight)
    rows = [
        [formatting.format_segment_name(key), f"{part.n_rows:,}", *format_cells(part).values()]
        for key, part in trace.segments.items()
        if key in sorted_keys[:_MAX_SEGMENTS]
    ]
    caption = f"{label}, by segment, after round {trace.deployed_round}"
    if len(rows) < len(sorted_keys):
        caption += f": the {len(rows)} largest of {len(sorted_keys):,}"
    return Grid([trace.segment_column or "segment", "rows", *format_cells(trace)], rows, caption)


def format_cells(trace: Trace) -> dict[str, str]:
    """Return the deployed round's metrics by heading, for a row of the segment table."""
    columns = _select_table_columns(trace, with_quantiles=False)
    return {column.title: column.format_cell(trace.round_index()) for column in columns}


def _select_table_columns(trace: Trace, with_quantiles: bool = True) -> list[metrics.Column]:
    """Return the columns that are relevant to the scale of `trace` and fit in a terminal."""
    is_omitted = {"cost": trace.cutoff is None, "quantile": not with_quantiles}
    names = metrics.LOG_ODDS_METRICS if trace.scale is Scale.LOG_ODDS else _DEFAULT_METRICS
    columns = metrics.select_columns(trace, [name for name in names if not is_omitted.get(name)])
    is_wide = trace.scale is Scale.LOG_ODDS or trace.cutoff is not None
    if is_wide and trace.quantiles == DEFAULT_QUANTILES:
        return [item for item in columns if item.metric.name != "quantile" or item.argument == 0.5]
    return columns


# Margins and individual rows


def tabulate_margins(margins: Margins) -> TextTable:
    """Build the summary table, preceded by a per-row grid for a small labelled sample."""
    title = "Margins" if margins.round is None else f"Margins after round {margins.round}"
    if margins.total_weight is not None and margins.scale is not Scale.LOG_ODDS:
        title += f", with total weight {margins.total_weight:.6g}"
    cells = _format_summary(margins)
    shows_rows = len(margins) <= MAX_TABLE_ROWS and margins.has_labels
    grids = [_make_rows_grid(margins)] if shows_rows else []
    grids.append(Grid(list(cells), [list(cells.values())]))
    return TextTable(title, grids, _describe_margins(margins, margins.scale.default_thresholds))


def _format_summary(margins: Margins) -> dict[str, str]:
    """Return the metrics that are relevant to the scale of `margins`, by heading."""
    scale = margins.scale
    is_log_odds = scale is Scale.LOG_ODDS
    cells = {}
    if is_log_odds and margins.has_log_loss:
        cells["log loss"] = format_number(margins.log_loss)
    if is_log_odds and margins.has_auc:
        cells["AUC"] = formatting.format_auc(margins.auc)
    if margins.has_labels:
        cells["error"] = format_percent(margins.error)
    if margins.cutoff is not None and margins.has_labels and margins.predictions is not None:
        cells["cost"] = format_percent(margins.cost)
    for threshold in scale.default_thresholds:
        if is_log_odds or not margins.has_labels:
            cells[f"fragile {threshold:g}"] = format_percent(margins.fragile())
        else:
            cells["near boundary"] = format_percent(margins.near_boundary())
        if margins.has_labels:
            cells[formatting.format_tail_name(threshold)] = format_percent(margins.tail())
    if margins.has_raw and margins.has_labels and not is_log_odds:
        cells["exp loss"] = format_loss(margins.log_exp_loss)
    for quantile in (0.05, 0.5) if is_log_odds else (0, *DEFAULT_QUANTILES):
        name = formatting.format_quantile_name(quantile) if quantile else "least"
        cells[name] = format_number(margins.quantile(quantile, scale))
    return cells


def _make_rows_grid(margins: Margins) -> Grid:
    """Tabulate each row's margins, loss and error flag, and its weight unless all are 1."""
    columns = {"row": [str(row) for row in range(len(margins))]}
    if (margins.weights != 1).any():
        columns["weight"] = [formatting.format_weight(weight) for weight in margins.weights]
    if margins.has_raw:
        columns["raw"] = [format_number(value) for value in margins.raw]
    if margins.scale is Scale.LOG_ODDS:
        columns["log-odds"] = [format_number(value) for value in margins.values()]
    elif margins.can_normalize:
        columns["normalized"] = [format_number(value) for value in margins.normalized]
    if margins.has_raw:
        columns["exp loss"] = [format_loss(-value) for value in margins.raw]
    columns["error"] = ["yes" if is_error else "no" for is_error in margins.is_error]
    return Grid(list(columns), list(zip(*columns.values(), strict=True)))


def _describe_margins(margins: Margins, thresholds: Sequence[float] | None) -> list[str]:
    """Return the notes on the sample, its conventions and the model's caveats."""
    size = int(np.count_nonzero(margins.weights)), margins.weights.sum(), margins.effective_size
    return [
        _describe_sample(margins.label, margins.conventions, *size),
        *_describe_conventions(margins.scale, thresholds, [margins.label], [margins.conventions]),
        *([] if margins.has_labels else ["With no labels, margins are the predicted class's."]),
        *margins.notes,
    ]


def tabulate_crossings(crossings: Crossings) -> TextTable:
    """Build the table of rows that were in, could cross, entered or left the tail."""
    after, threshold = crossings.after, crossings.threshold
    masks = {
        "in the tail before": crossings.before.in_tail(threshold),
        "could cross": crossings.could_cross,
        "entered the tail": crossings.entered,
        "left the tail": crossings.left,
        "in the tail after": after.in_tail(threshold),
    }
    rows = [
        [name, f"{mask.sum():,}", format_percent(float(np.average(mask, weights=after.weights)))]
        for name, mask in masks.items()
    ]
    weight, low, high = map(formatting.format_significant, (crossings.weight, *crossings.window))
    window = f"The round has weight {weight}, so only margins from {low} to {high} could cross."
    title = f"Crossings of {threshold:.12g} in round {after.round}"
    notes = [window, *_describe_margins(after, [threshold])]
    return TextTable(title, [Grid(["", "rows", "share"], rows)], notes)


def tabulate_diagnostics(
    diagnostics: RowDiagnostics,
    max_rows: int = MAX_TABLE_ROWS,
    locations: Sequence[tuple[str, int]] = (),
) -> TextTable:
    """Tabulate the first `max_rows` rows of the ranking. `locations` has their files and lines."""
    final = diagnostics.final
    loss_fractions = diagnostics.loss_share
    final_margins = final.values(final.scale)
    indices = diagnostics.ranking[:max_rows]
    names = [f"{file}:{line}" for file, line in locations] or diagnostics.index[indices].tolist()
    naming = (
        "its file and line"
        if locations
        else "the data frame's index, or else by its position from 0"
    )
    rows = [
        [
            str(name),
            str(diagnostics.labels[row]),
            format_number(diagnostics.mean_margin[row]),
            format_number(final_margins[row]),
            str(diagnostics.sign_flips[row]),
            str(diagnostics.last_error_round[row] or "never"),
            format_percent(loss_fractions[row]),
        ]
        for name, row in zip(names, indices, strict=True)
    ]
    header = ["row", "label", "mean margin", "final margin", "flips", "last error", "loss share"]
    title = (
        f"The {len(rows):,} of {format_count(len(final), 'row')} with the least mean margin "
        f"for their class, over {format_count(final.round or 0, 'round')}"
    )
    legend = (
        "A low mean margin marks a row that is hard, or whose label deserves a check. A row is "
        f"named by {naming}. Flips are the times that "
        "it went from right to wrong or back. Its last error is the last round at which it was "
        "wrong. Its loss share is of the exponential loss."
    )
    return TextTable(title, [Grid(header, rows)], [legend, *_describe_margins(final, None)])


def tabulate_paths(paths: MarginPaths) -> TextTable:
    """Build the table of the first rows' margins at a selection of rounds."""
    rounds = formatting.select_display_rounds(len(paths.values), _MAX_PATH_ROUNDS)
    rows = [
        [str(name), *(format_number(paths.values[number - 1, column]) for number in rounds)]
        for column, name in enumerate(paths.index[:MAX_TABLE_ROWS])
    ]
    notes = [paths.scale.describe()]
    if len(rows) < len(paths.index):
        notes.insert(0, f"These are the first {len(rows)} rows; to_frame() has them all.")
    grid = Grid(["row", *(f"round {number}" for number in rounds)], rows)
    return TextTable(f"Margins of {format_count(len(paths.index), 'row')}, by round", [grid], notes)


# Comparisons of margins or traces


def tabulate_comparison(comparison: Comparison) -> TextTable:
    """Build the table of each metric's two values, change, interval and p-value."""
    rows = [change.format_cells() for change in _select_changes(comparison)]
    if comparison.has_loss and not _is_log_loss_first(comparison):
        cells = _MetricChange("exp_loss", None, comparison.exp_loss).format_cells()[3:]
        is_in_range = all(0 < value < np.inf for value in comparison.exp_loss[:2])
        losses = [format_loss(side.log_exp_loss or 0.0) for side in comparison.sides]
        rows.append(["exp loss", *losses, *(cells if is_in_range else ["", "", ""])])
    names = comparison.names
    notes = [" ".join(describe_comparison(comparison, with_changes=False)), ""]
    notes += [
        f"{name}: {format_count(side.n_rows, 'row')}; {side.conventions.describe_role()}."
        for name, side in zip(names, comparison.sides, strict=True)
    ]
    conventions = [side.conventions for side in comparison.sides]
    notes += _describe_conventions(comparison.scale, comparison.thresholds, names, conventions)
    pairing = "the same rows" if comparison.paired else "independent samples"
    grid = Grid(["", *names, "change", "95% interval", "p-value"], rows)
    return TextTable(f"Comparison, tested as {pairing}", [grid], notes)


def describe_comparison(comparison: Comparison, with_changes: bool = True) -> Iterator[str]:
    """Yield the sentences of `comparison`. `with_changes` adds one for each row of its table."""
    yield _summarize_comparison(comparison)
    if with_changes:
        yield from (change.format_sentence() for change in _select_changes(comparison))
    if not _is_log_loss_first(comparison):
        yield from _describe_components(comparison)
    if (swaps := comparison.swapped) is not None:
        total, fixed, broken = map(formatting.format_weight, swaps[:3])
        outcome = f"of which {fixed} became right and {broken} wrong"
        sentence = f"Decisions that swapped: {total} ({format_percent(swaps.share)}), {outcome}."
        yield sentence if swaps.total else "No decision swapped."
    side_a, side_b = comparison.sides
    if side_a.class_weights != side_b.class_weights and ("log_loss", None) in comparison.changes:
        yield (
            "The models weighted the classes differently in training, which by itself moves "
            "the log loss and the error. The AUC compares them fairly."
        )
    if side_a.conventions.cutoff != side_b.conventions.cutoff:
        yield "The two sides measure margins from different cutoffs."
    if side_a.conventions.role == side_b.conventions.role == "train":
        yield "These are training rows: a change here shows nothing about new data."


def _is_log_loss_first(comparison: Comparison) -> bool:
    return comparison.scale in (Scale.LOG_ODDS, None)


def _select_changes(comparison: Comparison) -> list[_MetricChange]:
    """Return the changes that are relevant to the scale, the most informative first."""
    keys: list[ChangeKey] = [("error", None)]
    if any(side.conventions.cutoff is not None for side in comparison.sides):
        keys.append(("cost", None))
    is_log_loss_first = _is_log_loss_first(comparison)
    names = "fragile" if is_log_loss_first else "near_boundary", "tail"
    keys += [(metric, threshold) for threshold in comparison.thresholds for metric in names]
    auc: ChangeKey = ("auc", None)
    keys = [("log_loss", None), auc, *keys] if is_log_loss_first else [*keys, auc]
    changes = comparison.changes
    return [_MetricChange(*key, changes[key]) for key in keys if key in changes]


def _summarize_comparison(comparison: Comparison) -> str:
    """Return one sentence on the direction of change in the two leading metrics."""
    changes = [item for item in _select_changes(comparison) if item.metric != "near_boundary"][:2]
    clauses = [f"{METRIC_TITLES[item.metric]} {item.verb}" for item in changes]
    is_mixed = len({item.change.is_finding for item in changes}) > 1
    conjunction = " while its " if is_mixed else " and its "
    labels = [side.conventions.label for side in comparison.sides]
    subject = labels[0] if labels[0] == labels[1] != "sample" else "the"
    names = comparison.names
    start, end = (f"the {name}" if name in ("first", "second") else name for name in names)
    return f"From {start} to {end}, {subject} {conjunction.join(clauses)}."


def _describe_components(comparison: Comparison) -> Iterator[str]:
    """Decompose each significant change in a tail, and the exponential loss, into components."""
    for threshold, tail in comparison.tails.items():
        if tail.is_finding and threshold >= 0:
            yield (
                f"Errors account for {100 * comparison.error.change:+.2f} points of the change in "
                f"the tail at {threshold:g}, and correct rows near the boundary for "
                f"{100 * comparison.near_boundary(threshold).change:+.2f}."
            )
    if comparison.has_loss:
        before, after = (format_loss(side.log_exp_loss or 0.0) for side in comparison.sides)
        fractions = (format_percent(side.error_loss_share or 0.0) for side in comparison.sides)
        components = f"of which errors make up {' and '.join(fractions)}"
        yield f"The exponential loss is {before} against {after}, {components}."


class _MetricChange(NamedTuple):
    """Formats the change in one metric as a sentence or as a table row."""

    metric: str
    threshold: float | None
    change: Change

    @property
    def verb(self) -> str:
        if self.change.is_unchanged:
            return "is unchanged"
        if not self.change.is_finding:
            return "shows no clear change"
        increase_verb, verb_down = ("grew", "shrank") if self.metric == "tail" else ("rose", "fell")
        return increase_verb if self.change.change > 0 else verb_down

    def format_sentence(self) -> str:
        """State both values and whether their difference is significant."""
        before, after, p_value, _ = self.change
        subject = f"The {METRIC_TITLES[self.metric]}"
        if self.threshold is not None:
            subject += f" at {self.threshold:g}"
        text_a, text_b = self._format_value(before), self._format_value(after)
        if self.change.is_unchanged:
            return f"{subject} stays at {text_b}."
        if p_value is None:
            return f"{subject} is {text_a} against {text_b}, which was not tested."
        p_clause = formatting.format_p_clause(p_value)
        if not self.change.is_finding:
            return f"{subject} is {text_a} against {text_b}, which could be chance ({p_clause})."
        clause = f"{subject} {self.verb} from {text_a} to {text_b}"
        return f"{clause}, more than chance explains ({p_clause})."

    def format_cells(self) -> list[str]:
        """Return the cells for the title, both values, change, interval and p-value."""
        before, after, p_value, interval = self.change
        title = METRIC_TITLES[self.metric].removesuffix(" share")
        return [
            title if self.threshold is None else f"{title} {self.threshold:.12g}",
            self._format_value(before),
            self._format_value(after),
            self._format_difference(self.change.change) + " points" * self._is_fraction,
            " to ".join(map(self._format_difference, interval or ())),
            "" if p_value is None else formatting.format_p_value(p_value),
        ]

    @property
    def _is_fraction(self) -> bool:
        return self.metric not in ("log_loss", "exp_loss", "auc")

    def _format_value(self, value: float) -> str:
        return format_percent(value) if self._is_fraction else format_number(value)

    def _format_difference(self, difference: float) -> str:
        if self._is_fraction:
            return f"{100 * difference:+.2f}"
        return f"{difference:+.4f}" if abs(difference) < 100 else f"{difference:+.1e}"


# Contributions


def tabulate_contributions(result: Contributions) -> TextTable:
    """Build the table of mean contributions by importance, with the rest summed in one row."""
    importance = result.importance
    indices = np.argsort(-importance, kind="stable")[:MAX_TABLE_ROWS]
    columns = {"mean size": importance}
    totals = []
    if len(result.classes) <= 2:
        columns["mean for the score"] = result.mean
        totals.append(result.moments.compute_totals(result.moments.score))
    if result.moments.margin is not None:
        columns["mean for the margin"] = result.mean_margin
        totals.append(result.moments.compute_totals(result.moments.margin))
    rows = [
        [result.features[index], *(format_number(means[index]) for means in columns.values())]
        for index in indices.tolist()
    ]
    if n_omitted := len(importance) - len(indices):
        sums = (format_number(np.delete(means, indices).sum()) for means in columns.values())
        rows.append([format_count(n_omitted, "other feature"), *sums])
    if totals:
        for name, *means in zip(("(base)", "(total)"), *totals, strict=True):
            rows.append([name, "", *map(format_number, means)])
    title = f"Contributions to the {result.scale} score after round {result.round:,}"
    notes = [_describe_explained_sample(result, result.label), _describe_score(result)]
    if result.has_labels:
        notes.append("A margin contribution is for the true class over the best other one.")
        notes += [result.conventions.describe_cutoff()] if result.cutoff else []
    return TextTable(title, [Grid(["feature", *columns], rows)], [*notes, *result.notes])


def tabulate_effects(result: FeatureEffects) -> TextTable:
    """Build the table of the most important features, with the shape of each one's effect."""
    notes = [
        f"An effect is the mean score of {format_count(result.n_rows, 'row')} with one feature set "
        "to each value. Its importance is its mean absolute deviation over the rows' own values.",
        _describe_score(result),
    ]
    title = f"Feature effects on the {result.scale} score after round {result.round:,}"
    return TextTable(title, [build_effect_grid(result, MAX_TABLE_ROWS)], [*notes, *result.notes])


def build_effect_grid(result: FeatureEffects, max_rows: int) -> Grid:
    curves = list(result.curves.values())
    rows = [
        [curve.name, format_number(curve.importance), describe_shape(curve, result.classes)]
        for curve in curves[:max_rows]
    ]
    if others := curves[max_rows:]:
        total = format_number(sum(curve.importance for curve in others))
        rows.append([format_count(len(others), "other feature"), total, ""])
    return Grid(["feature", "importance", "the score"], rows)


def describe_shape(curve: EffectCurve, classes: Sequence[Category]) -> str:
    """Summarize the output that varies most, such as "rises" or "is highest for rent"."""
    is_populated = curve.fractions > 0
    if not curve.importance or not is_populated.any():
        return "does not change"
    output = int(np.ptp(curve.effects[is_populated], axis=0).argmax())
    prefix = f"for {classes[output]}, " if curve.effects.shape[1] > 1 else ""
    if curve.categories is not None:
        is_common = curve.fractions >= min(_MIN_NAMED_FRACTION, curve.fractions.max())
        highest = np.where(is_common, curve.effects[:, output], -np.inf).argmax()
        name = curve.categories[highest]
        return prefix + (
            "varies by category" if name == RARE_CATEGORY else f"is highest for {name}"
        )
    rise, fall = (curve.measure_reversal(direction)[output] for direction in (-1, 1))
    if curve.missing_fraction and max(rise, fall) < _MIN_SLOPE_FRACTION * curve.importance:
        return f"{prefix}changes if it is missing"
    if min(rise, fall) >= _MAX_MONOTONE_REVERSAL * max(rise, fall):
        return f"{prefix}rises and falls"
    return prefix + ("rises" if rise > fall else "falls")


def _describe_explained_sample(result: Contributions, label: str) -> str:
    size = result.n_rows, result.moments.weight, result.effective_size
    return _describe_sample(label, result.conventions, *size)


def _describe_score(result: Contributions | FeatureEffects) -> str:
    if len(result.classes) > 2:
        return f"Each of the {len(result.classes):,} classes has a score of its own."
    return f"The score is for the class {result.classes[-1]}."


def tabulate_row_contributions(row: RowContributions) -> TextTable:
    """Build the tables of a row's largest contributions and its most negative rounds."""
    indices = row.find_largest(_MAX_ROW_FEATURES)
    rows = [
        [row.features[index], row.describe_value(index), format_number(row.by_feature[index])]
        for index in indices.tolist()
    ]
    omitted = np.delete(row.by_feature, indices)
    if omitted.any():
        rows.append([format_count(len(omitted), "other feature"), "", format_number(omitted.sum())])
    rows.append(["(base)", "", format_number(row.base)])
    grids = [Grid(["feature", "value", "contribution"], rows)]

    if n_negative := np.count_nonzero(row.by_round < 0):
        order = np.argsort(row.by_round, kind="stable")[: min(n_negative, _MAX_ROW_ROUNDS)]
        n_rounds = format_count(len(row.by_round), "round")
        caption = f"{n_negative:,} of {n_rounds} lowered it. These did most:"
        rows = [[str(index + 1), format_number(row.by_round[index])] for index in order.tolist()]
        grids.append(Grid(["round", "added"], rows, caption))
    legend = "A negative contribution holds the margin down. With the base, they add up to it."
    return TextTable(row.title, grids, [legend, *row.notes])


def tabulate_feature_changes(comparison: ContributionComparison) -> TextTable:
    """Build the table of changes in mean contribution, marking the significant ones."""
    top_changes, omitted = comparison.changes[:MAX_TABLE_ROWS], comparison.changes[MAX_TABLE_ROWS:]
    is_small = max(abs(item.change.change) for item in top_changes) < _SMALL_CHANGE
    format_row = partial(_format_feature_change, 6 if is_small else 4)
    rows = [format_row(item.name, item.change, item.is_clear) for item in top_changes]
    if comparison.base is not None and comparison.total is not None:
        if omitted:
            change = Change(*np.sum([item.change[:2] for item in omitted], axis=0))
            rows.append(format_row(format_count(len(omitted), "other feature"), change))
        rows += [format_row("(base)", comparison.base), format_row("(total)", comparison.total)]
    grid = Grid(["feature", *comparison.names, "change", "95% interval", ""], rows)
    legend = "* Clear, even allowing for the number of features tested."
    if not comparison.leading():
        legend = "Chance could explain the change in every feature."
    return TextTable(f"{comparison.title}, by feature", [grid], [legend, *comparison.notes])


def _format_feature_change(
    decimals: int, name: str, change: Change, is_significant: bool = False
) -> list[str]:
    interval = " to ".join(f"{end:z.{decimals}f}" for end in change.interval or ())
    means = (f"{value:z.{decimals}f}" for value in (change.before, change.after, change.change))
    return [name, *means, interval, "*" if is_significant else ""]


def describe_sides(a: Contributions, b: Contributions, names: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct notes for a comparison of `a` and `b`, displayed as `names`."""
    notes = [_describe_explained_sample(a, names[0]), _describe_explained_sample(b, names[1])]
    if not (a.has_labels and b.has_labels):
        notes.append(f"A side has no labels, so scores are compared. {_describe_score(a)}")
    elif a.cutoff or b.cutoff:
        notes.append(describe_cutoffs(names, [a.conventions, b.conventions]))
    return tuple(dict.fromkeys([*notes, *a.notes, *b.notes]))
