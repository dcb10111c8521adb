"""Scoring of edited rows, to measure what an input fault does to a model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import logsumexp

from marginboost.inspection.faults.fault import Edit
from marginboost.inspection.features import WorkingSet
from marginboost.inspection.recalibration import compute_log_losses, fit_recalibration
from marginboost.inspection.scoring import ScoredRows, Scorer
from marginboost.sources.columns import take_cells
from marginboost.sources.table import replace_column
from marginboost.tracking.statistics import estimate_mean
from marginboost.utils.arrays import Floats

_MAX_ROWS = 4000
_MIN_FLAGGED_RATIO = 0.1  # Of decisions for a class to its probability. Below it, see `_decide`.
_MIN_Z_SCORE = 3.0
# The fraction of its expected gain that a hypothesis must achieve on the outcomes.
_MIN_REALIZED_GAIN = 0.4

type Support = Literal["values", "repair"] | None


class Effect(NamedTuple):
    """The fraction of decisions that a fault changes, and the log loss that it adds."""

    decisions: float
    loss: float


class Probe:
    """Scores edits of some rows of a `WorkingSet`. `correction` is the prior correction."""

    def __init__(self, scorer: Scorer, sample: WorkingSet, correction: Floats) -> None:
        self._scorer = replace(scorer, model=sample.model)
        self._correction = correction
        self._rows = np.arange(0, len(sample.weights), math.ceil(len(sample.weights) / _MAX_ROWS))
        self._sample = sample.select_rows(self._rows)
        self._weights = self._sample.weights
        self.actual = self.score_edit({})

    @property
    def has_labels(self) -> bool:
        return self._sample.labels is not None

    def score_edit(self, edit: Edit) -> ScoredRows:
        X = self._sample.X
        schema = self._scorer.model.schema
        has_codes = schema is not None and schema.arrays_hold_codes
        for position, column in edit.items():
            X = replace_column(X, position, take_cells(column, self._rows), has_codes)
        return self._scorer.score_rows(X, self._sample.offset).shift_logits(self._correction)

    def measure_effect(self, correct: ScoredRows, faulty: ScoredRows) -> Effect:
        """Compare two scorings of the rows. The loss is expected if `correct` is calibrated."""
        is_changed = np.not_equal(*self._decide(correct, faulty))
        divergence = self._compute_divergence(correct.logits, faulty.logits)
        return Effect(float(np.average(is_changed, weights=self._weights)), divergence)

    def compare_with_outcomes(self, repairs: Sequence[ScoredRows]) -> tuple[Support, float]:
        """Return which the labels support, and the log loss that the repairs remove on average."""
        assert self._sample.labels is not None
        labels, actual = self._sample.labels, self.actual.logits
        repaired = logsumexp([rows.logits for rows in repairs], axis=0) - math.log(len(repairs))
        gains = compute_log_losses(actual, labels) - compute_log_losses(repaired, labels)
        mean_gain = float(np.average(gains, weights=self._weights))
        # Independent draws ignore the other features, which favours the actual values.
        expected_gain = self._compute_divergence(actual, repaired) * (2 if repairs[1:] else 1)
        if self._is_realized(-gains, expected_gain):
            return "values", mean_gain
        if self._is_realized(gains, self._compute_divergence(repaired, actual)):
            # A repair that only moves the level of the scores may be offsetting a prior shift.
            weights = self._sample.pseudo_counts
            before, after = (
                fit_recalibration(z, labels, weights).losses for z in (actual, repaired)
            )
            if np.average(before - after, weights=weights) > 0:
                return "repair", mean_gain
        return None, mean_gain

    def _is_realized(self, gains: Floats, expected_gain: float) -> bool:
        variance_weights = self._sample.variance_weights
        mean, variance, _ = estimate_mean(gains, self._weights, variance_weights)
        return mean > _MIN_REALIZED_GAIN * expected_gain and mean > _MIN_Z_SCORE * math.sqrt(
            variance
        )

    def _compute_divergence(self, logits: Floats, other_logits: Floats) -> float:
        terms = (np.exp(logits) * (logits - other_logits)).sum(axis=0)
        return float(np.average(terms, weights=self._weights))

    def _decide(self, correct: ScoredRows, faulty: ScoredRows) -> list[Any]:
        """Return both sets of decisions.

        If the cutoff flags almost no row, no fault could change a decision. Then a row's class
        is the one whose probability is highest relative to its mean.
        """
        rates = np.average(np.exp(correct.logits), axis=1, weights=self._weights)
        flagged = np.bincount(correct.predicted, self._weights, len(rates)) / self._weights.sum()
        if 1 - flagged[rates.argmax()] >= _MIN_FLAGGED_RATIO * (1 - rates.max()):
            return [correct.predicted, faulty.predicted]
        return [(rows.logits - np.log(rates)[:, None]).argmax(axis=0) for rows in (correct, faulty)]
