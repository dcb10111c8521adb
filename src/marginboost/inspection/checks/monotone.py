"""The `monotone` check: whether features move the score in their stated directions."""

from typing import Any, NamedTuple

import numpy as np

from marginboost.inspection.checks.base import (
    CheckNotApplicable,
    Finding,
    Reason,
    ReviewContext,
    Status,
)
from marginboost.inspection.datasets import RowDataset
from marginboost.tracking.effects import sweep_effects
from marginboost.tracking.monotonicity import read_directions, sweep_violations
from marginboost.tracking.sweeps import can_sweep
from marginboost.utils.formatting import (
    format_count,
    format_number,
    format_percent,
    join_with_and,
)
from marginboost.utils.text_table import Grid

# A smaller reversal of the mean effect, as a fraction of the scores' standard deviation, is noise.
# The first is for an effect that moves only the wrong way, the second for one that moves both ways.
_MIN_REVERSALS = 0.05, 0.15
_DECIMALS = 12  # The rest is rounding error.
_VERBS = {1: "rise", -1: "fall"}


class _Result(NamedTuple):
    """One feature's figures. Reversals are on the scale of the margins.

    Attributes
    ----------
    fraction : float
        The fraction of the rows with a violation.
    largest_reversal : float
        The largest move of any row's score against `direction`, from `from_value` to `to_value`.
    mean_reversal, mean_move : float
        The largest move of the mean effect against `direction`, and with it.
    """

    feature: str
    direction: int
    fraction: float
    largest_reversal: float
    from_value: float | None
    to_value: float | None
    mean_reversal: float
    mean_move: float
    is_reversed: bool


class MonotoneCheck:
    name = "monotone"
    question = "Does each feature move the score in its stated direction?"

    def run(self, context: ReviewContext) -> list[Finding]:
        # A direction belongs to the model, so it is judged once, on the reference's rows.
        dataset = next(iter(context.select_datasets(RowDataset)), None)
        if dataset is None:
            raise context.make_missing_rows_error("a sample")
        sentence = "No direction was stated, and the model records none."
        if context.settings.monotone or dataset.model.info.monotone_constraints:
            if not (context.settings.monotone or can_sweep(dataset.model)):
                sentence = (
                    "The model's constraints cannot be checked, since it has no exact effects."
                )
            elif finding := _evaluate_dataset(context, dataset):
                return [finding]
            else:
                sentence = "No numeric feature has a direction."
        raise CheckNotApplicable(Reason.NO_CONSTRAINTS, sentence)


def _evaluate_dataset(context: ReviewContext, dataset: RowDataset) -> Finding | None:
    """Fail if a mean effect is reversed, and warn if any row's is."""
    results = _measure_features(context, dataset)
    if not results:
        return None
    swept = context.draw_swept_rows(dataset)
    worst, scale = results[0], swept.setup.scale
    rule = f"the score should {_VERBS[worst.direction]} with {worst.feature}"
    status: Status = "pass"
    reason = Reason.OK
    subject = format_count(len(results), "constrained feature") if results[1:] else worst.feature
    sentence = f"On {swept.name}, no value of {subject} moves a score the wrong way."
    if worst.fraction:
        status, reason = "warn", Reason.ROW_VIOLATIONS
        lead = f"{rule}, and its mean effect has no large reversal. But"
        if worst.is_reversed:
            status, reason = "fail", Reason.REVERSED_EFFECT
            lead = (
                f"{rule}, but its mean effect {_VERBS[-worst.direction]}s by "
                f"{format_number(worst.mean_reversal)} ({scale}). In all,"
            )
        sentence = (
            f"On {swept.name}, {lead} {format_percent(worst.fraction)} of rows can move the wrong "
            f"way, by up to {format_number(worst.largest_reversal)}, from {worst.from_value:.12g} "
            f"to {worst.to_value:.12g}."
        )
    if others := [item.feature for item in results[1:] if item.is_reversed]:
        sentence += f" The mean effect is also reversed for {join_with_and(others)}."
    names = [item.feature for item in results if item.fraction]
    advice = f"Refit with a monotone constraint on {join_with_and(names)}."
    if worst.is_reversed:
        advice = f"Check that {worst.feature} is coded as you assume. {advice}"
    figures: dict[str, Any] = {"scale": str(scale), "features": [r._asdict() for r in results]}
    grids = [_tabulate_results(results, f"Moves against the stated direction ({scale})")]
    return Finding(dataset.name, status, reason, sentence, advice, figures, grids, worst.fraction)


def _measure_features(context: ReviewContext, dataset: RowDataset) -> list[_Result]:
    """Return the result of each feature with a direction, the worst first."""
    setup, rows, source, _ = context.draw_swept_rows(dataset)
    stated = context.settings.monotone
    directions = read_directions(setup, None) | read_directions(setup, stated or {})
    directions = {grid: direction for grid, direction in directions.items() if direction}
    if not directions:
        return []
    violations = sweep_violations(setup, directions, source, dataset.n_threads)
    effects = sweep_effects(setup, list(directions), source, dataset.n_threads)
    scores = rows.model.scores(rows.model.prepare_rows(rows.X), None, dataset.n_threads)
    min_reversals = np.outer(_MIN_REVERSALS, scores.std(axis=0) / setup.unit)
    results = []
    for grid, direction in directions.items():
        curve = effects.curves[setup.names[grid.index]]
        matches = violations[violations["feature"] == grid.index]
        largest = matches[np.abs(matches["change"]).argmax()] if len(matches) else None
        reversal, move = curve.measure_reversal(direction), curve.measure_reversal(-direction)
        reversal, move = (np.round(item, _DECIMALS) for item in (reversal, move))
        is_one_way = move < context.limits.monotone * reversal
        limit = np.maximum(context.limits.monotone * move, np.where(is_one_way, *min_reversals))
        output = (reversal - limit).argmax()
        results.append(
            _Result(
                curve.name,
                direction,
                fraction=rows.compute_fraction(np.unique(matches["row"])),
                largest_reversal=0.0 if largest is None else abs(float(largest["change"])),
                from_value=None if largest is None else float(largest["from_value"]),
                to_value=None if largest is None else float(largest["to_value"]),
                mean_reversal=float(reversal[output]) if len(matches) else 0.0,
                mean_move=float(move[output]),
                is_reversed=bool(len(matches) and reversal[output] > limit[output]),
            )
        )
    return sorted(results, key=lambda item: (not item.is_reversed, -item.largest_reversal))


def _tabulate_results(results: list[_Result], caption: str) -> Grid:
    header = ["feature", "rows affected", "should", "largest", "mean effect against", "with"]
    rows = [
        [
            item.feature,
            format_percent(item.fraction),
            _VERBS[item.direction],
            *map(format_number, (item.largest_reversal, item.mean_reversal, item.mean_move)),
        ]
        for item in results
    ]
    return Grid(header, rows, caption)
