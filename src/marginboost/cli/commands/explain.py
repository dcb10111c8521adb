"""`marginboost explain`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from marginboost.cli.number_parsing import parse_lists, parse_number, parse_numbers, parse_rows
from marginboost.cli.options import ScaleChoice, Thresholds, TieRule, Ties, make_option, make_panel
from marginboost.cli.terminal import print_result
from marginboost.utils.errors import InputError

if TYPE_CHECKING:
    from marginboost.cli.explanation import MarginCounts, VoteTable

_margins = make_panel("From margins")
_votes = make_panel("From votes")
_counts = make_panel("From counts")
_step = make_panel("One more round")


@dataclass(frozen=True)
class VoteOptions:
    weights: Annotated[str | None, _votes("Each round's weight, alpha.", "ALPHA,...")] = None
    votes: Annotated[
        list[str] | None,
        _votes("One row's votes, +1 or -1. Repeat it, or put ';' between rows.", "H,..."),
    ] = None
    labels: Annotated[str | None, _votes("Each row's true label, +1 or -1.", "Y,...")] = None

    def parse_values(self) -> VoteTable:
        from marginboost.cli.explanation import VoteTable

        _require_all(self)
        weights = parse_numbers([self.weights or ""], "--weights")
        rows = parse_rows(self.votes or [], "--votes")
        return VoteTable(weights, rows, parse_numbers([self.labels or ""], "--labels"))


@dataclass(frozen=True)
class CountOptions:
    rows: Annotated[str | None, _counts("The row count. A list compares samples.", "N,...")] = None
    errors: Annotated[str | None, _counts("How many of them are errors.", "N,...")] = None
    near_boundary: Annotated[
        str | None, _counts("How many more have a margin up to --threshold.", "N,...")
    ] = None

    def parse_values(self) -> list[MarginCounts]:
        from marginboost.cli.explanation import MarginCounts

        _require_all(self)
        columns = [parse_numbers([text], _format_flag(name)) for name, text in vars(self).items()]
        n_samples = max(map(len, columns))
        if any(len(column) not in (1, n_samples) for column in columns) or not n_samples:
            raise InputError(
                "--rows, --errors and --near-boundary each need one count, or one for each sample; "
                f"got {', '.join(str(len(column)) for column in columns)} counts."
            )
        columns = [column * (n_samples // len(column)) for column in columns]
        return [MarginCounts(*counts) for counts in zip(*columns, strict=True)]


@dataclass(frozen=True)
class StepOptions:
    step_weight: Annotated[str | None, _step("The next round's weight.", "ALPHA")] = None
    step_share: Annotated[str | None, _step("Or its fraction of the new total.", "LAMBDA")] = None
    step: Annotated[
        str | None, _step("For each row, +1 if the next vote is right and -1 if wrong.", "Z,...")
    ] = None

    def parse_size(self) -> tuple[float | None, float | None]:
        """Return the round's weight and its fraction of the total weight. One of them is None."""
        if self.step_weight is None and self.step_share is None:
            raise InputError("--step requires --step-weight or --step-share.")
        weight = _parse_optional(self.step_weight, "--step-weight")
        return weight, _parse_optional(self.step_share, "--step-share")

    def parse_votes(self, n_rows: int) -> list[float] | None:
        """Return each row's signed vote. A single value is broadcast to `n_rows`."""
        if self.step is None:
            return None
        votes = parse_numbers([self.step], "--step")
        return votes * n_rows if len(votes) == 1 else votes


def explain(
    *,
    raw: Annotated[
        list[str] | None, _margins("Raw margins: -0.3,0.4,1.2. Repeat it to compare.", "M,...")
    ] = None,
    normalized: Annotated[
        list[str] | None, _margins("Normalized margins: -1,-1/3,1. Repeat it to compare.", "M,...")
    ] = None,
    total_weight: Annotated[
        str | None, _margins("The sum of the vote weights, or one for each set.", "A")
    ] = None,
    votes: VoteOptions,
    counts: CountOptions,
    step: StepOptions,
    threshold: Thresholds = None,
    ties: TieRule = Ties.ERROR,
    scale: ScaleChoice = None,
    digits: Annotated[int, make_option("Decimals to print.", "N", min=0, max=15)] = 4,
) -> None:
    """Show the calculation, row by row, for margins, votes or counts that you type or paste.

    Numbers may be fractions, such as -1/3. Nothing is rounded until it is printed.
    """
    from marginboost.cli.explanation import Explanation, explain_comparison, explain_counts
    from marginboost.tracking.margins import Margins

    has_votes, has_counts, has_step = map(_has_values, (votes, counts, step))
    n_inputs = bool(raw) + bool(normalized) + has_votes + has_counts
    if n_inputs > 1 or not (n_inputs or has_step):
        raise InputError(
            "Give one of --raw, --normalized, --weights with --votes and --labels, or --rows with "
            "--errors and --near-boundary. For example: marginboost explain --raw -0.3,0.4,1.2"
        )
    thresholds = parse_numbers(threshold or [], "--threshold")
    if total_weight is not None and (has_votes or has_counts):
        reason = "the sum of --weights is the total" if has_votes else "counts need none"
        raise InputError(f"Leave out --total-weight: {reason}.")
    if has_counts:
        if has_step:
            raise InputError("One more round needs --raw or --normalized margins, not counts.")
        print_result(explain_counts(counts.parse_values(), thresholds, digits).text())
        return

    tie_rule: Any = str(ties)
    totals = parse_numbers([total_weight or ""], "--total-weight")
    if not n_inputs:
        if step.step is not None:
            raise InputError("--step needs the margins before it: give --raw or --normalized.")
        # A round's maximum change is independent of the margins, so the value is arbitrary.
        placeholder = Margins.from_normalized([0.0], _repeat_total(totals, 1)[0], ties=tie_rule)
        explanation = Explanation(placeholder, thresholds, scale, digits)
        print_result(explanation.explain_max_change(*step.parse_size(), lists_rows=False).text())
        return

    vote_table = votes.parse_values() if has_votes else None
    if vote_table is not None:
        margin_sets = [vote_table.compute_margins(tie_rule)]
    else:
        name = "--raw" if raw else "--normalized"
        lists = parse_lists(raw or normalized or [], name)
        if not lists:
            raise InputError(f"{name} needs at least one margin.")
        make_margins = Margins.from_raw if raw else Margins.from_normalized
        pairs = zip(lists, _repeat_total(totals, len(lists)), strict=True)
        margin_sets = [make_margins(values, total, ties=tie_rule) for values, total in pairs]
    explanations = [Explanation(margins, thresholds, scale, digits) for margins in margin_sets]
    if len(explanations) > 1:
        if has_step:
            raise InputError(f"One more round needs one set of margins; got {len(explanations)}.")
        tables = explain_comparison(explanations)
    else:
        tables = [explanations[0].explain_rows(vote_table)]
        if has_step:
            signed_votes = step.parse_votes(len(margin_sets[0]))
            tables += explanations[0].explain_step(*step.parse_size(), signed_votes)
    print_result("\n\n".join(table.text() for table in tables))


def _has_values(options: object) -> bool:
    return any(value not in (None, []) for value in vars(options).values())


def _require_all(options: object) -> None:
    """Raise `InputError`, naming the options of a group that are missing."""
    missing = [_format_flag(name) for name, value in vars(options).items() if value in (None, [])]
    present_flags = [flag for flag in map(_format_flag, vars(options)) if flag not in missing]
    if missing:
        raise InputError(f"With {' and '.join(present_flags)}, give {' and '.join(missing)} too.")


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parse_optional(text: str | None, name: str) -> float | None:
    return None if text is None else parse_number(text, name)


def _repeat_total(totals: list[float], n_sets: int) -> list[float | None]:
    """Return a total weight, or None, for each set of margins."""
    if len(totals) not in (0, 1, n_sets):
        raise InputError(
            f"--total-weight needs one number, or one for each set of margins; got {len(totals)} "
            f"for {n_sets}."
        )
    return [*totals] if len(totals) == n_sets else [next(iter(totals), None)] * n_sets
