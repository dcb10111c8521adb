"""The `calibration` check: the class rates, the slope and each grade, on every row."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, expit, rel_entr

from marginboost.ensemble.link import MIN_PROBABILITY
from marginboost.inspection import score_sums
from marginboost.inspection.checks.base import (
    STATUS_ORDER,
    CheckNotApplicable,
    Finding,
    Reason,
    ReviewContext,
    Status,
    make_figure,
)
from marginboost.inspection.datasets import LabelledRowDataset
from marginboost.inspection.recalibration import (
    compute_log_losses,
    compute_ranking_losses,
    fit_recalibration,
)
from marginboost.inspection.segments.significance import (
    compute_effective_weights,
    fit_logistic_calibration,
)
from marginboost.sources.columns import Category, sort_categories
from marginboost.tracking.statistics import (
    Z_95,
    Outcomes,
    compute_wilson_interval,
    run_jeffreys_test,
)
from marginboost.utils.arrays import Floats
from marginboost.utils.formatting import (
    describe_event,
    format_p_value,
    format_percent,
    format_segment_name,
)
from marginboost.utils.text_table import Grid

_FAILING_ODDS_RATIO = 2.0  # For the rarer class in one grade.
_MIN_GRADE_SURPLUS = 10  # Events beyond the expected number. Fewer can be a few wrong labels.
# A high slope counts only if correcting it gains this fraction of the best constant's loss.
_MIN_UNDERCONFIDENCE_GAIN = 0.01
# A voting model's probabilities rest on one temperature at most. They fail only if recalibrating
# gains this fraction of the loss.
_MIN_VOTING_GAIN = 0.12
_MAX_STATED_SLOPE = 100.0
_SLOPE_PRIOR = np.diag([1e-8, 1e-4])  # It keeps the slope finite for separated classes.
_INTERCEPT_ONLY_PRIOR = np.diag([1e-8, 1e12])


class _Rate(NamedTuple):
    """The observed and expected rate of an event, and the effective number of rows."""

    observed: float
    expected: float
    size: float

    @classmethod
    def from_sums(cls, sums: Floats, design_effect: float) -> _Rate:
        """Read the sums of a class or grade. The size gives the sandwich variance."""
        weight = sums[score_sums.WEIGHT]
        squares, variance = sums[score_sums.RESIDUAL_SQUARES], sums[score_sums.RESIDUAL_VARIANCE]
        size = weight * squares / variance if variance > 0 else sums[score_sums.N_ROWS]
        expected = np.clip(sums[score_sums.EXPECTED] / weight, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return cls(
            min(float(sums[score_sums.OBSERVED] / weight), 1),
            float(expected),
            float(size / design_effect),
        )

    @property
    def ratio(self) -> float:
        return self.observed / self.expected

    @property
    def odds_ratio(self) -> float:
        return self.ratio * (1 - self.expected) / max(1 - self.observed, MIN_PROBABILITY)

    @property
    def interval(self) -> Floats:
        return np.array(compute_wilson_interval(self.observed, self.size))

    @property
    def p_value(self) -> float:
        """Of the binomial likelihood ratio. It is conservative, since the probabilities differ."""
        divergence = rel_entr(self.observed, self.expected) + rel_entr(
            1 - self.observed, 1 - self.expected
        )
        return float(chdtrc(1, max(2 * self.size * divergence, 0)))

    @property
    def jeffreys_p_value(self) -> float:
        return float(run_jeffreys_test(self.observed * self.size, self.size, self.expected))

    def describe(self) -> str:
        observed, expected = map(format_percent, (self.observed, self.expected))
        return f"{observed} where the model expects {expected}"


class _Grade(NamedTuple):
    name: str
    n_rows: int
    rate: _Rate


class CalibrationCheck:
    name = "calibration"
    question = "Do probabilities match outcomes?"

    def run(self, context: ReviewContext) -> list[Finding]:
        datasets = context.select_evaluation_sets(LabelledRowDataset)
        if not datasets:
            raise context.make_missing_rows_error("a validation or test sample with labels")
        if not datasets[0].margins.has_log_loss:
            raise CheckNotApplicable(Reason.NO_PROBABILITIES, "The model gives no probabilities.")
        alpha = context.compute_alpha(len(datasets))
        return [_evaluate_dataset(context, dataset, alpha) for dataset in datasets]


class _Test(NamedTuple):
    """One aspect of calibration. A pass beyond the limit has the reason `NOT_SIGNIFICANT`."""

    clause: str
    status: Status = "pass"
    reason: Reason = Reason.OK


def _evaluate_dataset(context: ReviewContext, dataset: LabelledRowDataset, alpha: float) -> Finding:
    """Test the probabilities, after any prior correction."""
    correction = context.score_summaries.prior_correction
    figures = _measure_corrections(dataset, correction)
    grades = _list_grades(context, dataset)
    figures["groups"] = list(map(_to_figure, grades))
    tests = [
        _test_rates(context, dataset, alpha, figures),
        _test_slope(context, dataset, alpha, figures),
    ]
    if all(test.status == "pass" for test in tests):
        tests.append(_test_grades(context, dataset, grades, alpha))
    # A wrong slope also makes the rates wrong, so the later test gives the reason.
    _, status, reason = min(
        reversed(tests),
        key=lambda test: (STATUS_ORDER.index(test.status), test.reason is Reason.OK),
    )
    text = f"On {dataset.display_name}, {''.join(test.clause for test in tests)}"
    text += ", which could be chance." if reason is Reason.NOT_SIGNIFICANT else "."
    info = dataset.model.info
    has_one_parameter = (info.is_voting or info.temperature != 1) and not info.calibrator
    if (
        status == "fail"
        and has_one_parameter
        and figures["recalibration_gain"] < _MIN_VOTING_GAIN * figures["log_loss"]
    ):
        status = "warn"
    if correction.any():
        figures["prior_correction"] = _to_class_dict(dataset, correction)
        text += " That is after a prior correction"
        text += f" of {correction[1]:+.2f} log-odds" * (len(correction) == 2)
        is_large = np.ptp(correction) > -math.log(context.limits.calibration_ratio)
        text += (
            ": training was rebalanced, so the raw probabilities are not rates."
            if is_large
            else "."
        )
        if status == "pass" and is_large:
            status, reason = "warn", Reason.CLASS_WEIGHTED_MODEL
        if (
            not isinstance(info.class_weights, tuple)
            and context.select_datasets(LabelledRowDataset)[0].role == "held-out"
        ):
            figures["is_correction_circular"] = True
            text += " It comes from the test labels' own rate, so it cannot test that rate."
    advice = "Recalibrate on recent rows before the probabilities are used as such."
    grids = [_build_grid(grades, dataset)]
    return Finding(
        dataset.name, status, reason, text, advice, figures, grids, figures["recalibration_gain"]
    )


def _test_rates(
    context: ReviewContext, dataset: LabelledRowDataset, alpha: float, figures: dict[str, Any]
) -> _Test:
    """Test the rate of the rarer of two classes, or of each of many. Add the worst to `figures`."""
    summaries, classes = context.score_summaries, dataset.margins.classes
    by_class = summaries.get_sums(dataset).by_class
    indices = [summaries.minority_class] if len(classes) == 2 else range(len(classes))
    rates = {
        index: _Rate.from_sums(by_class[:, index], dataset.residual_design_effect)
        for index in indices
    }
    outliers = [
        index
        for index in indices
        if _is_outside(rates[index].ratio, context.limits.calibration_ratio)
    ]
    mismatches = [index for index in outliers if rates[index].p_value * len(rates) < alpha]
    index = min(mismatches or rates, key=lambda index: rates[index].p_value)
    rate = rates[index]
    figures |= {"class": classes[index], "observed": rate.observed, "expected": rate.expected}
    p_value = min(rate.p_value * len(rates), 1.0)
    figures["observed_over_expected"] = make_figure(
        rate.ratio, rate.interval / rate.expected, p_value
    )
    clause = f"class {classes[index]!r} occurs at {rate.describe()} (ratio {rate.ratio:.2f})"
    if mismatches:
        return _Test(clause, "fail", Reason.RATE_MISMATCH)
    return _Test(clause, "pass", Reason.NOT_SIGNIFICANT if index in outliers else Reason.OK)


def _test_slope(
    context: ReviewContext, dataset: LabelledRowDataset, alpha: float, figures: dict[str, Any]
) -> _Test:
    outcomes = context.score_summaries.get_sums(dataset).outcomes
    if (
        estimate := _estimate_slope(outcomes.scale_variance(dataset.residual_design_effect))
    ) is None:
        return _Test("")
    figures["slope"], relative_gain = estimate
    slope = figures["slope"]["value"]
    stated = f"{slope:.2f}" if abs(slope) < _MAX_STATED_SLOPE else f"beyond {_MAX_STATED_SLOPE:g}"
    clause = f", and the calibration slope is {stated}"
    is_material = slope < 1 or relative_gain > _MIN_UNDERCONFIDENCE_GAIN
    if not (is_material and _is_outside(slope, context.limits.calibration_slope)):
        return _Test(clause)
    if figures["slope"]["p_value"] >= alpha:
        return _Test(clause, "pass", Reason.NOT_SIGNIFICANT)
    reason, description = _classify_slope(slope)
    return _Test(f"{clause}, so probabilities are {description}", "fail", reason)


def _test_grades(
    context: ReviewContext, dataset: LabelledRowDataset, grades: Sequence[_Grade], alpha: float
) -> _Test:
    """Warn for a grade that is far off. Fail at twice the expected odds of the rarer class."""
    grade, classes = (
        _find_worst_grade(grades, context.limits.calibration_grade, alpha),
        dataset.margins.classes,
    )
    if grade is None:
        return _Test("")
    odds_ratio = max(grade.rate.odds_ratio, MIN_PROBABILITY)
    minority_ratio = odds_ratio if context.score_summaries.minority_class else 1 / odds_ratio
    is_failure = len(classes) == 2 and minority_ratio >= _FAILING_ODDS_RATIO
    clause = f", but in the grade {grade.name}, the rate of {describe_event(classes)} is "
    clause += grade.rate.describe()
    return _Test(clause, "fail" if is_failure else "warn", Reason.GRADE_MISMATCH)


def _to_class_dict(dataset: LabelledRowDataset, values: Floats) -> dict[str, float]:
    return dict(zip(map(str, dataset.margins.classes), values.tolist(), strict=True))


def _classify_slope(slope: float) -> tuple[Reason, str]:
    if slope < 0:
        return Reason.REVERSED_PROBABILITIES, "reversed"
    if slope < 1:
        return Reason.OVERCONFIDENT, "too extreme"
    return Reason.UNDERCONFIDENT, "too moderate"


def _is_outside(value: float, min_ratio: float) -> bool:
    return not min_ratio <= value <= 1 / min_ratio


def _measure_corrections(dataset: LabelledRowDataset, prior_correction: Floats) -> dict[str, Any]:
    """Return the intercepts that fit the deployed logits, and what refitting gains in log loss."""
    rows, logits = dataset.working_set, dataset.working_scores.logits
    assert rows.labels is not None
    weights = rows.pseudo_counts
    loss = np.average(compute_log_losses(logits, rows.labels), weights=weights)
    corrected_loss = np.average(
        compute_log_losses(logits + prior_correction[:, None], rows.labels), weights=weights
    )
    level = fit_recalibration(logits, rows.labels, weights)
    level_loss = np.average(level.losses, weights=weights)
    ranking_loss = np.average(
        compute_ranking_losses(logits, rows.labels, weights)[0], weights=weights
    )
    intercepts = level.intercepts - (level.intercepts[0] if len(logits) == 2 else 0)
    return {
        "log_loss": float(loss),
        "intercepts": _to_class_dict(dataset, intercepts),
        "intercept_gain": float(max(corrected_loss - level_loss, 0)),
        "level_gain": float(max(loss - level_loss, 0)),
        "recalibration_gain": float(max(loss - min(ranking_loss, level_loss), 0)),
    }


def _estimate_slope(outcomes: Outcomes) -> tuple[dict[str, Any], float] | None:
    """Return the calibration slope, and its gain as a fraction of the best constant's loss.

    The test is the likelihood ratio, which is valid even if the scores separate the classes.
    """
    if not (np.ptp(outcomes.observed) and np.ptp(outcomes.log_odds) > 1e-9):
        return None
    zeros = np.zeros(len(outcomes.weights))
    fit = fit_logistic_calibration(outcomes, zeros, _SLOPE_PRIOR)
    weights = compute_effective_weights(outcomes)
    # Start from the scores' own level, since the Hessian vanishes at extreme probabilities.
    level = fit_logistic_calibration(outcomes, outcomes.log_odds, _INTERCEPT_ONLY_PRIOR)
    losses = [
        np.logaddexp(0, log_odds) - outcomes.observed * log_odds
        for log_odds in (level.log_odds, fit.log_odds)
    ]
    gain = max(float(weights @ (losses[0] - losses[1])), 0.0)
    half_width = Z_95 * math.sqrt(fit.covariance[1, 1])
    interval = fit.slope - half_width, fit.slope + half_width
    rate = np.average(outcomes.observed, weights=weights)
    constant_loss = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate)) * weights.sum()
    return make_figure(fit.slope, interval, chdtrc(1, 2 * gain)), gain / constant_loss


def _list_grades(context: ReviewContext, dataset: LabelledRowDataset) -> list[_Grade]:
    """Return the nonempty grades, named by their value or by their range of probability."""
    by_grade = context.score_summaries.get_sums(dataset).by_grade
    edges = context.score_summaries.get_grades(dataset)
    keys: list[Category | None] = [
        *sort_categories(key for key in by_grade if key is not None),
        None,
    ]
    grades = []
    for key in filter(by_grade.__contains__, keys):
        name = format_segment_name(key)
        if not isinstance(edges, str):
            assert isinstance(key, int)
            low, high = np.array([0, *expit(edges), 1])[key : key + 2]
            name = " to ".join(dict.fromkeys(map(format_percent, (low, high))))
        rate = _Rate.from_sums(by_grade[key], dataset.residual_design_effect)
        grades.append(_Grade(name, int(by_grade[key][score_sums.N_ROWS]), rate))
    return grades


def _find_worst_grade(grades: Sequence[_Grade], min_ratio: float, alpha: float) -> _Grade | None:
    """Return the grade that Jeffreys' test rejects most clearly, if its odds are far off."""
    p_values = {}
    for grade in grades:
        rate = grade.rate
        p_value = 2 * min(rate.jeffreys_p_value, 1 - rate.jeffreys_p_value)
        is_large = abs(rate.observed - rate.expected) * rate.size >= _MIN_GRADE_SURPLUS
        if is_large and _is_outside(rate.odds_ratio, min_ratio) and p_value * len(grades) < alpha:
            p_values[grade] = p_value
    return min(p_values, key=p_values.__getitem__, default=None)


def _to_figure(grade: _Grade) -> dict[str, Any]:
    low, high = grade.rate.interval.tolist()
    return {
        "grade": grade.name,
        "n_rows": grade.n_rows,
        "expected": grade.rate.expected,
        "observed": grade.rate.observed,
        "observed_low": low,
        "observed_high": high,
        "p_value": grade.rate.jeffreys_p_value,
    }


def _build_grid(grades: Sequence[_Grade], dataset: LabelledRowDataset) -> Grid:
    rows = []
    for name, n_rows, rate in grades:
        rates = format_percent(rate.expected), format_percent(rate.observed)
        interval = " to ".join(map(format_percent, rate.interval))
        rows.append([name, f"{n_rows:,}", *rates, interval, format_p_value(rate.jeffreys_p_value)])
    caption = (
        f"{dataset.name}: the rate of {describe_event(dataset.margins.classes)} by grade. A small "
        "p-value in Jeffreys' test means that the model underestimates it."
    )
    return Grid(["grade", "rows", "expected", "observed", "95% interval", "p-value"], rows, caption)
