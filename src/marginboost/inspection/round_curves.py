"""A dataset's loss at selected rounds, with the level of the scores refitted at each."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from marginboost.inspection.datasets import LabelledRowDataset
from marginboost.inspection.recalibration import compute_ranking_losses, fit_recalibration
from marginboost.tracking.metrics import find_best_round
from marginboost.tracking.statistics import Change, compare_paired_means
from marginboost.utils.arrays import Array, Floats

_N_SPACED_ROUNDS = 16
_MAX_ROUND_RATIO = 300  # Of the last compared round to the first.
_LAST_FRACTION = 0.25  # The fraction of the rounds in which an underfitted model still improves.
_MIN_LAST_VOTES = 4  # One vote may change no decision.
# Below this fraction of a new slope's gain, more rounds would only be rescaling the scores.
_MIN_EXTRAPOLATION_GAIN = 0.8
# If the last rounds add this fraction of the scores, more rounds would go on enlarging them.
_MIN_GROWTH = 0.18
_MIN_RANKING_GAIN = 0.015  # Otherwise, the last rounds must lower the recalibrated loss this much.


def select_rounds(last: int, best: int) -> list[int]:
    """Return geometrically spaced rounds up to `last`, with `best` and those that tests need."""
    spaced = np.geomspace(max(last / _MAX_ROUND_RATIO, 1), last, _N_SPACED_ROUNDS).round()
    starts = (_find_last_span(last, is_voting) for is_voting in (False, True))
    return sorted({*spaced.astype(int).tolist(), best, *starts})


def _find_last_span(last: int, is_voting: bool) -> int:
    """Return the round after which the last rounds begin."""
    return max(last - max(math.ceil(_LAST_FRACTION * last), _MIN_LAST_VOTES * is_voting), 1)


@dataclass(frozen=True, eq=False)
class RoundCurve:
    """The working set's logits at `rounds`, and each row's log loss after refitting.

    The intercepts are always refitted. If `has_free_slope`, the slope is too, which leaves only
    the ranking, and both are fitted within each of the `strata`, if there are any. If
    `counts_errors`, the loss is instead 1 for a wrong decision, and nothing is refitted.
    """

    dataset: LabelledRowDataset
    rounds: list[int]
    logits: list[Floats]
    has_free_slope: bool
    strata: Array | None = None
    counts_errors: bool = False

    @classmethod
    def from_dataset(cls, dataset: LabelledRowDataset, rounds: list[int]) -> RoundCurve:
        rows, info = dataset.working_set, dataset.model.info
        logits = dataset.scorer.compute_staged_logits(rows.X, rows.offset, rounds)
        # Votes have no scale, and a temperature or a calibrator suits only the last round.
        has_fixed_scale = info.is_real_log_odds and info.temperature == 1 and not info.calibrator
        return cls(dataset, rounds, logits, not has_fixed_scale)

    def with_free_slope(self, strata: Array | None = None) -> RoundCurve:
        return replace(self, has_free_slope=True, strata=strata)

    @cached_property
    def losses(self) -> Floats:
        """The losses, of shape (n_rounds, n_rows)."""
        return np.array(
            [self.compute_losses(logits, self.has_free_slope) for logits in self.logits]
        )

    def compute_losses(self, logits: Floats, has_free_slope: bool) -> Floats:
        rows = self.dataset.working_set
        assert rows.labels is not None
        if self.counts_errors:
            return np.asarray(logits.argmax(axis=0) != rows.labels, np.float64)
        if has_free_slope:
            return compute_ranking_losses(logits, rows.labels, rows.pseudo_counts, self.strata)[0]
        return fit_recalibration(logits, rows.labels, rows.pseudo_counts).losses

    @property
    def loss_name(self) -> str:
        if self.counts_errors:
            return "error"
        return "recalibrated log loss" if self.has_free_slope else "log loss"

    @property
    def mean_losses(self) -> Floats:
        weights = self.dataset.working_set.weights
        return self.losses @ weights / weights.sum()

    @property
    def best_round(self) -> int:
        return self.rounds[find_best_round(self.mean_losses, prefers_last=True) - 1]

    def compare_with_last(self, at_round: int | None) -> Change:
        """Test the change since `at_round` or, for None, since the other fold's best round."""
        rows = self.dataset.working_set
        if at_round is not None:
            earlier = self.losses[self.rounds.index(at_round)]
        else:
            units = np.arange(len(rows.weights)) if rows.groups is None else rows.groups
            folds = np.random.default_rng(0).permutation(units.max() + 1)[units] % 2
            totals = (self.losses @ (rows.weights * (folds == fold)) for fold in (1, 0))
            first, second = (find_best_round(values, prefers_last=True) - 1 for values in totals)
            earlier = np.where(folds == 0, self.losses[first], self.losses[second])
        design_effect = rows.compute_design_effect(self.losses[-1] - earlier)
        variance_weights = rows.variance_weights * design_effect
        return compare_paired_means(earlier, self.losses[-1], rows.weights, variance_weights)

    def compute_increase(self, change: Change) -> float:
        """Return `change` relative to the loss before it."""
        return change.change / self.dataset.working_set.compute_loss_scale(change.before)

    def estimate_remaining_gain(self, alpha: float) -> float:
        """Return the loss that more rounds would remove at least, or 0 if none is significant.

        That is the decrease over the last rounds or, if larger, the gain from extrapolating them.
        """
        info, rows = self.dataset.model.info, self.dataset.working_set
        start = _find_last_span(self.rounds[-1], info.is_voting)
        change = self.compare_with_last(start)
        is_clear = change.p_value is not None and change.p_value < alpha
        gain = max(-change.change, 0.0) * is_clear
        if not info.is_real_log_odds or info.calibrator:
            return gain
        assert rows.labels is not None
        logits, weights = self.logits[-1], rows.pseudo_counts / self.dataset.residual_design_effect
        increments = logits - self.logits[self.rounds.index(start)]
        level_loss = fit_recalibration(logits, rows.labels, weights).losses @ weights
        fits = (
            fit_recalibration(logits, rows.labels, weights, item) for item in (increments, logits)
        )
        # The gains in log-likelihood from going further in each direction.
        extrapolation, rescaling = (
            (level_loss - fit.losses @ weights) * (fit.slope > 0) for fit in fits
        )
        if _compute_growth(increments, logits) >= _MIN_GROWTH:
            extrapolation = max(extrapolation, rescaling)
        elif extrapolation < _MIN_EXTRAPOLATION_GAIN * rescaling or not self._is_ranking_improving(
            start
        ):
            return 0.0
        is_significant = chdtrc(1, max(2 * extrapolation, 0)) < alpha
        return float(max(gain, is_significant * extrapolation / weights.sum()))

    def _is_ranking_improving(self, start: int) -> bool:
        rows = self.dataset.working_set
        stages = self.logits[self.rounds.index(start)], self.logits[-1]
        before, after = (
            np.average(self.compute_losses(item, True), weights=rows.weights) for item in stages
        )
        return bool(before - after > _MIN_RANKING_GAIN * rows.compute_loss_scale(after))


def _compute_growth(increments: Floats, logits: Floats) -> float:
    """Return the fraction of `logits`, or of their variation, that is due to `increments`."""
    increments, logits = (item - item.mean(axis=0) for item in (increments, logits))
    centred = logits - logits.mean(axis=1, keepdims=True)
    return max(
        float((increments * item).sum() / max(np.square(item).sum(), 1e-300))
        for item in (logits, centred)
    )
