"""The tables of `explain`. `Margins` does the arithmetic; this module only formats it."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from itertools import pairwise

import numpy as np

from marginboost.tracking.conventions import Ties
from marginboost.tracking.margins import Margins
from marginboost.tracking.scales import Scale
from marginboost.utils import formatting
from marginboost.utils.arrays import Bools
from marginboost.utils.errors import InputError
from marginboost.utils.text_table import Grid, TextTable

_ERROR, _LOSS = "error", "exponential loss"
_CHANGE_TOLERANCE = 1e-12  # A smaller difference is rounding error.


@dataclass(frozen=True)
class VoteTable:
    """Votes from the command line: a weight per round, and each row's votes and label."""

    weights: Sequence[float]
    votes: Sequence[Sequence[float]]
    labels: Sequence[float]

    def __post_init__(self) -> None:
        if not self.weights or not self.labels or not set(self.labels) <= {-1, 1}:
            raise InputError("Give at least one weight, and labels that are each +1 or -1.")
        if len(self.votes) != len(self.labels):
            raise InputError(
                f"There are {len(self.labels)} labels but {len(self.votes)} rows of votes. "
                "Give --votes once for each row."
            )
        for number, row in enumerate(self.votes, 1):
            if len(row) != len(self.weights):
                raise InputError(
                    f"Row {number} has {len(row)} votes, but there are {len(self.weights)} weights."
                )

    def compute_margins(self, ties: Ties) -> Margins:
        margins = Margins.from_raw(np.zeros(len(self.labels)), 0, ties=ties)
        for weight, column in zip(self.weights, np.transpose(self.votes), strict=True):
            margins = margins.step(column * self.labels, weight)
        return margins

    def format_terms(self) -> list[str]:
        """Return each row's score as a string of signed terms."""
        terms = np.multiply(self.votes, self.weights) + 0.0
        return [" ".join(f"{term:+.6g}" for term in row) for row in terms]


@dataclass(frozen=True)
class MarginCounts:
    """A sample given only by its counts of rows, errors and rows near the boundary."""

    n_rows: float
    n_errors: float
    n_near_boundary: float

    def __post_init__(self) -> None:
        if not all(count >= 0 and count.is_integer() for count in astuple(self)) or not self.n_rows:
            raise InputError("--rows must be an integer >= 1; --errors and --near-boundary, >= 0.")
        if self.n_errors + self.n_near_boundary > self.n_rows:
            raise InputError(
                f"--errors {self.n_errors:g} and --near-boundary {self.n_near_boundary:g} add up "
                f"to more than --rows {self.n_rows:g}."
            )


class Explanation:
    """Formats the step-by-step calculation for one set of margins."""

    def __init__(
        self, margins: Margins, thresholds: Sequence[float], scale: Scale | None, digits: int
    ) -> None:
        self.margins = margins
        self.digits = digits
        self.scale = scale or Scale.get_default(margins.can_normalize)
        self.thresholds = self.scale.check_thresholds(thresholds or self.scale.default_thresholds)

    def explain_rows(self, votes: VoteTable | None, title: str = "Margins") -> TextTable:
        """Return each row's margin and loss, then the error, the tails and the bound."""
        margins = self.margins
        grids = [_make_grid(self._make_columns(margins))]
        if votes is not None:
            columns = {
                "votes x weights": votes.format_terms(),
                "score": self._format_values(margins.raw * votes.labels),
                "label": [f"{label:+g}" for label in votes.labels],
            }
            grids.insert(0, _make_grid(columns))
        notes = [*self._format_summary(margins), "", *self._list_definitions(votes is not None)]
        return TextTable(self._format_title(title, margins), grids, notes)

    def explain_step(
        self, weight: float | None, fraction: float | None, signed_votes: Sequence[float] | None
    ) -> list[TextTable]:
        """Return the rows that a round could move across a threshold, or that its votes move."""
        tables = []
        if signed_votes is None or self.scale is Scale.NORMALIZED:
            tables.append(self.explain_max_change(weight, fraction))
        if signed_votes is not None:
            updated = self.margins.step(signed_votes, weight, share=fraction)
            columns = {"signed vote": [f"{vote:+g}" for vote in signed_votes]}
            notes = self._format_summary(updated)
            for threshold in self.thresholds:
                old, new = (item.in_tail(threshold, self.scale) for item in (self.margins, updated))
                entered, left = _format_rows(new & ~old), _format_rows(old & ~new)
                name = formatting.format_tail_name(threshold)
                notes.append(f"Entered {name}: {entered}. Left it: {left}.")
            grid = _make_grid(columns | self._make_columns(updated))
            tables.append(TextTable(self._format_title("After that round", updated), [grid], notes))
        return tables

    def explain_max_change(
        self, weight: float | None, fraction: float | None, lists_rows: bool = True
    ) -> TextTable:
        """Return a round's maximum change to a margin, and which margins could cross."""
        margins = self.margins
        max_change = margins.max_move(weight, share=fraction)
        quotient = ""
        if weight is not None:
            quotient = f"{weight:g} / ({margins.total_weight:g} + {weight:g}) = "
        lambda_text, max_change_text = self._format_values([max_change / 2, max_change])
        notes = [f"lambda = {quotient}{lambda_text}"]
        notes.append(f"No normalized margin can move by more than 2 lambda = {max_change_text}.")
        for threshold in self.thresholds if self.scale is Scale.NORMALIZED else ():
            for is_tight in (False, True):
                window = margins.crossing_window(threshold, weight, share=fraction, tight=is_tight)
                low, high = self._format_values(window)
                text = f"Only margins in [{low}, {high}] could cross {threshold:.12g}"
                if is_tight:
                    text = f"The exact window is ({low}, {high}]"
                mask = margins.can_cross(threshold, weight, share=fraction, tight=is_tight)
                notes.append(f"{text}: {_format_rows(mask)}." if lists_rows else f"{text}.")
        step_text = f"weight {weight:g}" if fraction is None else f"share {fraction:g}"
        return TextTable(f"One more round, of {step_text}", [], notes)

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics by which sets of margins are compared."""
        margins = self.margins
        metrics = {_ERROR: margins.error}
        for threshold in self.thresholds:
            metrics[formatting.format_tail_name(threshold)] = margins.tail(threshold, self.scale)
        if margins.has_raw:
            with np.errstate(over="ignore"):
                metrics[_LOSS] = float(np.exp(margins.log_exp_loss))
        return metrics

    def _make_columns(self, margins: Margins) -> dict[str, list[str]]:
        """Return the formatted per-row margins, losses and flags, keyed by column title."""
        columns = {}
        if margins.has_raw:
            columns["raw margin"] = self._format_values(margins.raw)
        if margins.can_normalize:
            columns["normalized"] = self._format_values(margins.normalized)
        if self.scale is Scale.LOG_ODDS:
            columns["log-odds"] = self._format_values(margins.values(self.scale))
        if margins.has_raw:
            columns["loss"] = [self._format_loss(-margin) for margin in margins.raw]
        columns["error"] = _format_flags(margins.is_error)
        for threshold in self.thresholds:
            in_tail = margins.in_tail(threshold, self.scale)
            columns[formatting.format_tail_name(threshold)] = _format_flags(in_tail)
        return columns

    def _format_summary(self, margins: Margins) -> list[str]:
        """Return the lines that show the arithmetic of the error, tails, loss and bound."""
        n_rows = len(margins)
        n_errors = int(margins.is_error.sum())
        lines = [f"Error = {n_errors}/{n_rows} = {self._format_value(margins.error)}"]
        for threshold in self.thresholds:
            n_in_tail = int(margins.in_tail(threshold, self.scale).sum())
            parts = _format_tail_parts(n_errors, n_in_tail - n_errors, n_rows)
            lines.append(
                f"Tail at {threshold:.12g} = {parts * (threshold >= 0)}{n_in_tail}/{n_rows} = "
                f"{self._format_value(margins.tail(threshold, self.scale))}"
            )
        if not margins.has_raw:
            return [*lines, "The loss needs raw margins: give --total-weight."]
        loss = self._format_loss(margins.log_exp_loss)
        total = self._format_loss(margins.log_exp_loss + np.log(n_rows))
        is_informative = margins.bound.is_informative
        remark = "" if is_informative else ", which says nothing: the loss is 1 or more"
        lines.append(f"Exponential loss = {total}/{n_rows} = {loss}")
        lines.append(f"Bound: error {self._format_value(margins.error)} <= loss {loss}{remark}")
        return lines

    def _list_definitions(self, has_votes: bool) -> list[str]:
        """Return the sentences that define the quantities available for these margins."""
        margins = self.margins
        definitions = {
            "Raw margin = label x score.": has_votes,
            "Normalized = raw margin / total weight.": margins.total_weight is not None,
            "Loss = exp(-raw margin); it is not a probability.": margins.has_raw,
            f"Thresholds are on the {self.scale} margin.": bool(self.thresholds),
            margins.conventions.describe_ties(): True,
        }
        return [sentence for sentence, applies in definitions.items() if applies]

    def _format_title(self, prefix: str, margins: Margins) -> str:
        total = margins.total_weight
        rows = formatting.format_count(len(margins), "row")
        return f"{prefix}: {rows}" + ("" if total is None else f", total weight {total:.12g}")

    def _format_value(self, value: float) -> str:
        return _format_number(value, self.digits)

    def _format_values(self, values: Iterable[float]) -> list[str]:
        return [self._format_value(value) for value in values]

    def _format_loss(self, log_loss: float) -> str:
        # Outside this range, fixed-point notation would print 0 or too many digits.
        if -(self.digits + 1) * 2 < log_loss < 20:
            return self._format_value(np.exp(log_loss))
        return formatting.format_loss(log_loss)


def explain_comparison(explanations: Sequence[Explanation]) -> list[TextTable]:
    """Return the calculation for each set of margins, and a table of their differences."""
    tables = [item.explain_rows(None, f"Set {i}") for i, item in enumerate(explanations, 1)]
    metrics = [explanation.compute_metrics() for explanation in explanations]
    grid, notes = _compare_metrics(metrics, explanations[0].digits)
    return [*tables, TextTable("Comparison", [grid], notes)]


def explain_counts(
    samples: Sequence[MarginCounts], thresholds: Sequence[float], digits: int
) -> TextTable:
    """Return the error and the tail of each set of counts, and the changes between them."""
    if len(thresholds) > 1 or min(thresholds, default=1) <= 0:
        raise InputError("Counts need one --threshold above 0: the limit of --near-boundary.")
    tail_name = formatting.format_tail_name(thresholds[0]) if thresholds else "tail"
    notes = []
    metrics = []
    for number, counts in enumerate(samples, 1):
        n_rows, n_errors, n_near = map(int, astuple(counts))
        error, tail = n_errors / n_rows, (n_errors + n_near) / n_rows
        metrics.append({_ERROR: error, tail_name: tail})
        prefix = f"Set {number}: " * (len(samples) > 1)
        notes += [
            f"{prefix}Error = {n_errors}/{n_rows} = {_format_number(error, digits)}",
            f"{prefix}{tail_name.capitalize()} = {_format_tail_parts(n_errors, n_near, n_rows)}"
            f"{n_errors + n_near}/{n_rows} = {_format_number(tail, digits)}",
        ]
    if len(samples) == 1:
        return TextTable("Counts", [], notes)
    grid, changes = _compare_metrics(metrics, digits)
    return TextTable("Counts", [grid], [*notes, "", *changes])


def _compare_metrics(metrics: Sequence[dict[str, float]], digits: int) -> tuple[Grid, list[str]]:
    """Return a table of each set's metrics and their changes, and the changes in sentences."""
    header = ["", "set 1"]
    rows = {name: [name, _format_number(value, digits)] for name, value in metrics[0].items()}
    notes = []
    for number, (previous, current) in enumerate(pairwise(metrics), 2):
        header += [f"set {number}", "change"]
        changes = {name: current[name] - previous[name] for name in rows}
        for name, change in changes.items():
            sign = "+" if round(change, digits) > 0 else ""
            value = _format_number(current[name], digits)
            rows[name] += [value, sign + _format_number(change, digits)]
        notes += _describe_changes(changes, number)
    return Grid(header, list(rows.values())), notes


def _describe_changes(changes: dict[str, float], set_number: int) -> list[str]:
    """Return sentences on how each metric changed from the previous set to `set_number`."""
    changed_names = {name for name, change in changes.items() if abs(change) > _CHANGE_TOLERANCE}
    clauses = []
    for name, change in changes.items():
        direction = "rises" if change > 0 else "falls"
        clauses.append(f"the {name} {direction if name in changed_names else 'is unchanged'}")
    notes = [f"From set {set_number - 1} to set {set_number}, {formatting.join_with_and(clauses)}."]
    if _ERROR not in changed_names and changed_names - {_LOSS}:
        notes.append("A tail also counts correct rows near the boundary, which the error does not.")
    if _LOSS in changed_names:
        notes += ["The loss depends on the size of every margin, and the error only on its sign."]
    return notes


def _format_tail_parts(n_errors: int, n_near_boundary: int, n_rows: int) -> str:
    return f"{n_errors}/{n_rows} errors + {n_near_boundary}/{n_rows} near the boundary = "


def _format_number(value: float, digits: int) -> str:
    return f"{value:z.{digits}{'f' if abs(value) < 1e9 else 'e'}}"


def _make_grid(columns: dict[str, list[str]]) -> Grid:
    rows = enumerate(zip(*columns.values(), strict=True), 1)
    return Grid(["row", *columns], [[str(number), *cells] for number, cells in rows])


def _format_flags(mask: Bools) -> list[str]:
    return ["yes" if flag else "no" for flag in mask]


def _format_rows(mask: Bools) -> str:
    numbers = ", ".join(str(row + 1) for row in np.flatnonzero(mask))
    return f"row{'s' * int(mask.sum() > 1)} {numbers}" if numbers else "no row"
