"""The deployed model's probabilities and decisions for rows in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.calibrated import predict_calibrated
from marginboost.ensemble.link import MIN_PROBABILITY, Link, compute_raw_margins, predict_classes
from marginboost.ensemble.protocol import Model
from marginboost.inspection.recalibration import normalize_logits
from marginboost.sources.columns import Category
from marginboost.tracking.conventions import Conventions
from marginboost.tracking.engine.inputs import compute_cutoff_shifts
from marginboost.tracking.margins import Margins
from marginboost.utils.arrays import Floats, Ints


class ScoredRows(NamedTuple):
    """A model's output. Without probabilities, `logits` are only a monotone transform of scores.

    Attributes
    ----------
    logits : ndarray of shape (n_classes, n_rows)
        The log-probabilities.
    margins : ndarray of shape (n_rows,)
        The raw margin of the predicted class.
    """

    logits: Floats
    predicted: Ints
    margins: Floats

    @property
    def log_odds(self) -> Floats:
        """The log-odds of the second of two classes, or else of the most probable class."""
        if len(self.logits) == 2:
            return np.asarray(self.logits[1] - self.logits[0])
        top = np.minimum(self.logits.max(axis=0), -MIN_PROBABILITY)
        return np.asarray(top - np.log(-np.expm1(top)))

    def shift_logits(self, offsets: Floats) -> ScoredRows:
        """Return these rows with one of `offsets` added to each class's logit."""
        if not offsets.any():
            return self
        return self._replace(logits=normalize_logits(self.logits + offsets[:, None]))

    def find_events(self, labels: Ints) -> Ints:
        """Return 1 for each row in which the event of `log_odds` occurred, else 0."""
        event_class = 1 if len(self.logits) == 2 else self.logits.argmax(axis=0)
        return np.asarray(labels == event_class, np.intp)


@dataclass(frozen=True)
class Scorer:
    """Scores rows with `model` at its deployed `round` and cutoff. It is picklable."""

    model: Model
    classes: tuple[Category, ...]
    round: int
    conventions: Conventions

    @classmethod
    def from_margins(cls, model: Model, margins: Margins) -> Scorer:
        """Return the scorer with the classes, round and conventions that `margins` resolved."""
        assert margins.round is not None
        # `margins` has verified the model against its library.
        model = model.copy_with(live=model.live.without_verification())
        return cls(model, margins.classes, margins.round, margins.conventions)

    def score_rows(self, X: Any, offset: Any = None, n_threads: int = 1) -> ScoredRows:
        cutoff = self.conventions.cutoff
        if self.model.live.calibrator is not None:
            _, scores, shifted_scores = predict_calibrated(self.model, X, offset, cutoff, n_threads)
            link = Link(2.0, is_vote_fraction=False)
        else:
            scores = self.model.scores(self.model.prepare_rows(X), None, n_threads, offset)
            link = self._make_link(self.round)
            shifted_scores = scores + compute_cutoff_shifts(
                link, self.model.info, cutoff, len(self.classes)
            )
        predicted = predict_classes(shifted_scores)
        margins = compute_raw_margins(shifted_scores, predicted)
        return ScoredRows(self._to_logits(scores, link), predicted, margins)

    def compute_staged_logits(self, X: Any, offset: Any, rounds: Sequence[int]) -> list[Floats]:
        """Return the booster's log-probabilities after each of the ascending `rounds`."""
        rows = self.model.prepare_rows(X)
        initial_scores: Any = 0.0
        if offset is not None:
            initial_scores = self.model.scores(rows, 1, 1, offset) - self.model.scores(rows, 1, 1)
        stages = zip(range(1, rounds[-1] + 1), self.model.staged_scores(rows), strict=False)
        return [
            self._to_logits(scores + initial_scores, self._make_link(number))
            for number, scores in stages
            if number in rounds
        ]

    def _make_link(self, round_number: int) -> Link:
        total_weight = self.model.total_weight
        total = 1.0 if total_weight is None else total_weight[round_number - 1]
        return Link.from_info(self.model.info, round_number, total, len(self.classes))

    def _to_logits(self, scores: Floats, link: Link) -> Floats:
        if scores.shape[1] == 1:
            log_odds = link.compute_log_odds(scores)
            return normalize_logits(np.stack([np.zeros(len(log_odds)), log_odds]))
        proba = np.ascontiguousarray(link.compute_probabilities(scores).T)
        return np.log(np.maximum(proba, MIN_PROBABILITY))
