"""Sums of the deployed model's outputs over every row of a source, for each part of the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from marginboost.inspection.scoring import ScoredRows, Scorer
from marginboost.inspection.settings import MAX_GRADES
from marginboost.sources.batches import Batch, Source
from marginboost.sources.columns import Categorical, Category, read_categories
from marginboost.sources.sampling import count_batch_rows, take_batch_rows
from marginboost.tracking.statistics import Estimate, Outcomes, compute_placements, estimate_auc
from marginboost.utils.arrays import Floats, Ints, compute_effective_size, compute_offsets
from marginboost.utils.errors import InputError, Parameter
from marginboost.utils.parallel import map_in_order

_CHUNK_CELLS = 1 << 18  # Rows times classes, per thread.
_MAX_LOG_LOSS = -np.log(np.finfo(np.float64).eps)
# The indices of the sums that are kept for each class and for each grade. The last two are the
# squared residuals times the weights and times the variance weights.
N_ROWS, WEIGHT, OBSERVED, EXPECTED, RESIDUAL_SQUARES, RESIDUAL_VARIANCE = range(6)
# The indices of the sums that are kept for each cell. The last is the weight of the rows that are
# predicted to be of the second class.
CELL_WEIGHT, CELL_VARIANCE_WEIGHT, CELL_LOG_ODDS, CELL_FLAGGED = range(4)

type Key = Category | None


@dataclass(frozen=True)
class SumRequest:
    """The bins of a pass over the rows. Edges are on `ScoredRows.log_odds`, before `correction`.

    Attributes
    ----------
    correction : ndarray of shape (n_classes,)
        The prior correction, which is added to the logits.
    drift_edges, cell_edges : ndarray
        The coarse bins of the reference's scores, and fine bins of these rows' scores.
    grades : ndarray or str
        The edges between the grades, or the key of their column in `Batch.extras`.
    fragile_limit : float
        The largest raw margin of a fragile decision.
    read_parts : callable, optional
        Returns the part of each row of a batch. Without it, all rows are in the part None.
    """

    scorer: Scorer
    correction: Floats
    drift_edges: Floats
    cell_edges: Floats
    grades: Floats | str
    fragile_limit: float
    read_parts: Callable[[Batch], Categorical] | None = None


@dataclass(frozen=True)
class ScoreSums:
    """Weighted sums over rows. Without labels, no event is observed and there are no grades.

    Attributes
    ----------
    loss_sums : ndarray of shape (n_classes,)
        The deployed log loss by true class. Other probabilities include the prior correction.
    error_weights : ndarray of shape (n_classes,)
        The weight of the wrong decisions, by true class.
    by_class : ndarray of shape (6, n_classes)
        The sums from `N_ROWS` to `RESIDUAL_VARIANCE`, where the event is that class.
    cells : ndarray of shape (4, n_cells, 2)
        The sums from `CELL_WEIGHT` to `CELL_FLAGGED`, by score and by whether the event occurred.
    by_grade : dict
        The same sums as `by_class`, for each grade's index or value.
    """

    weight: float
    variance_weight: float
    fragile_weight: float
    loss_sums: Floats
    predicted_weights: Floats
    error_weights: Floats
    drift_weights: Floats
    by_class: Floats
    cells: Floats
    by_grade: dict[Key, Floats]

    def merge(self, other: ScoreSums) -> ScoreSums:
        names = [item.name for item in fields(self) if item.name != "by_grade"]
        totals = {name: getattr(self, name) + getattr(other, name) for name in names}
        by_grade = self.by_grade | {
            grade: sums + self.by_grade.get(grade, 0.0) for grade, sums in other.by_grade.items()
        }
        _check_grade_count(len(by_grade))
        return ScoreSums(**totals, by_grade=by_grade)

    @property
    def n_rows(self) -> int:
        return int(self.by_class[N_ROWS, 0])

    @property
    def effective_size(self) -> float:
        return float(compute_effective_size(self.weight, self.variance_weight))

    @property
    def log_loss(self) -> float:
        return float(self.loss_sums.sum() / self.weight)

    def reweight_loss(self, other: ScoreSums) -> float:
        """Return the log loss if the classes were as frequent as in `other`."""
        class_losses = self.loss_sums / np.maximum(self.by_class[OBSERVED], 1e-300)
        return float(class_losses @ other.by_class[OBSERVED] / other.weight)

    @property
    def outcomes(self) -> Outcomes:
        """The nonempty cells, in ascending order of the uncorrected score."""
        indices, events = np.nonzero(self.cells[CELL_WEIGHT])
        weights, variance_weights, log_odds_sums, _ = self.cells[:, indices, events]
        return Outcomes(
            log_odds_sums / weights, events.astype(np.float64), weights, variance_weights
        )

    def estimate_auc(self) -> Estimate:
        """Return the AUC of the cells, which is within about 0.001, and its sandwich variance."""
        _, observed, weights, variance_weights = self.outcomes
        if not np.ptp(observed):
            return Estimate(np.nan, np.nan, 0.0)
        ranks = np.nonzero(self.cells[CELL_WEIGHT])[0].astype(np.float64)
        placements = compute_placements(ranks, observed == 1, weights)
        return estimate_auc(placements, observed == 1, weights, variance_weights)


type SumsByPart = dict[Key, ScoreSums]


class _Rows(NamedTuple):
    """The per-row inputs of the sums. The last axis of each array is the rows."""

    logits: Floats  # After the prior correction.
    predicted: Ints
    labels: Ints  # -1 without labels.
    weights: Floats
    variance_weights: Floats
    losses: Floats
    is_fragile: Any
    events: Ints
    log_odds: Floats  # After the prior correction.
    cells: Ints
    drift_bins: Ints
    grades: Ints


def sum_scores(source: Source, request: SumRequest, n_threads: int) -> SumsByPart:
    """Score every row of `source` in one pass, whose memory does not depend on the row count."""
    return source.reduce_batches(partial(_sum_batch, request), _merge_parts, n_threads)


def _merge_parts(first: SumsByPart, second: SumsByPart) -> SumsByPart:
    return first | {
        key: first[key].merge(sums) if key in first else sums for key, sums in second.items()
    }


def _sum_batch(request: SumRequest, batch: Batch, n_threads: int) -> SumsByPart:
    n_rows = count_batch_rows(batch)
    chunk_rows = max(_CHUNK_CELLS // len(request.scorer.classes), 1)
    if n_rows <= chunk_rows or not request.scorer.model.has_leaves:
        return _sum_chunk(request, batch, n_threads) if n_rows else {}
    batch = take_batch_rows(batch, slice(0, n_rows))  # Convert its columns once.

    def sum_chunk(start: int) -> SumsByPart:
        return _sum_chunk(request, take_batch_rows(batch, slice(start, start + chunk_rows)), 1)

    return reduce(_merge_parts, map_in_order(sum_chunk, range(0, n_rows, chunk_rows), n_threads))


def _sum_chunk(request: SumRequest, batch: Batch, n_threads: int) -> SumsByPart:
    scored_rows = request.scorer.score_rows(batch.X, batch.offset, n_threads)
    grades, grade_codes = _assign_grades(request.grades, batch, scored_rows.log_odds)
    rows = _describe_rows(request, batch, scored_rows, grade_codes)
    parts = (
        [(None, rows)]
        if request.read_parts is None
        else _split_rows(rows, request.read_parts(batch))
    )
    grades = () if batch.y is None else grades
    return {key: _sum_rows(request, part, grades) for key, part in parts if part.weights.any()}


def _describe_rows(request: SumRequest, batch: Batch, rows: ScoredRows, grades: Ints) -> _Rows:
    scorer, log_odds = request.scorer, rows.log_odds
    n_rows = len(log_odds)
    weights = batch.read_weights_or_ones(n_rows)
    labels = np.full(n_rows, -1) if batch.y is None else batch.encode_labels(scorer.classes, n_rows)
    corrected = rows.shift_logits(request.correction)
    return _Rows(
        logits=corrected.logits,
        predicted=rows.predicted,
        labels=labels,
        weights=weights,
        variance_weights=scorer.conventions.get_variance_weights(weights),
        losses=np.minimum(-rows.logits[labels, np.arange(n_rows)], _MAX_LOG_LOSS),
        is_fragile=rows.margins <= request.fragile_limit,
        events=corrected.find_events(labels),
        log_odds=corrected.log_odds,
        cells=np.searchsorted(request.cell_edges, log_odds),
        drift_bins=np.searchsorted(request.drift_edges, log_odds),
        grades=grades,
    )


def _split_rows(rows: _Rows, parts: Categorical) -> Iterator[tuple[Key, _Rows]]:
    order = np.argsort(parts.codes, kind="stable")
    arrays: list[Any] = [array.take(order, axis=-1) for array in rows]
    bounds = compute_offsets(np.bincount(parts.codes + np.intp(1)))
    for key, (start, stop) in zip([None, *parts.categories], pairwise(bounds), strict=False):
        yield key, _Rows(*(array[..., start:stop] for array in arrays))


def _sum_rows(request: SumRequest, rows: _Rows, grades: Sequence[Key]) -> ScoreSums:
    n_classes, weights = len(rows.logits), rows.weights

    def list_terms(observed: Any, proba: Floats) -> list[Any]:
        squares = np.square(observed - proba)
        weighted = (weights * values for values in (observed, proba, squares))
        return [weights > 0, weights, *weighted, rows.variance_weights * squares]

    proba = np.exp(rows.logits)
    class_terms = list_terms(rows.labels == np.arange(n_classes)[:, None], proba)
    n_cells = 2 * (len(request.cell_edges) + 1)
    cell_terms = (
        weights,
        rows.variance_weights,
        weights * rows.log_odds,
        weights * (rows.predicted == 1),
    )
    cells = [np.bincount(2 * rows.cells + rows.events, terms, n_cells) for terms in cell_terms]
    by_grade = {}
    if grades:
        grade_terms = list_terms(rows.events, proba[1] if n_classes == 2 else proba.max(axis=0))
        sums = np.array([np.bincount(rows.grades, terms) for terms in grade_terms])
        by_grade = {grades[code]: sums[:, code] for code in np.flatnonzero(sums[WEIGHT]).tolist()}
        _check_grade_count(len(by_grade))
    error_terms = weights * (rows.predicted != rows.labels)
    return ScoreSums(
        weight=float(weights.sum()),
        variance_weight=float(rows.variance_weights.sum()),
        fragile_weight=float(weights[rows.is_fragile].sum()),
        loss_sums=np.bincount(rows.labels.clip(0), weights * rows.losses, n_classes) + 0.0,
        predicted_weights=np.bincount(rows.predicted, weights, n_classes).astype(np.float64),
        error_weights=np.bincount(rows.labels.clip(0), error_terms, n_classes).astype(np.float64),
        drift_weights=np.bincount(rows.drift_bins, weights, len(request.drift_edges) + 1) + 0.0,
        by_class=np.array([np.zeros(n_classes) + terms.sum(axis=-1) for terms in class_terms]),
        cells=np.reshape(cells, (len(cells), -1, 2)),
        by_grade=by_grade,
    )


def _assign_grades(
    grades: Floats | str, batch: Batch, log_odds: Floats
) -> tuple[Sequence[Key], Ints]:
    """Return the grades, and each row's index into them. None is a missing grade."""
    if not isinstance(grades, str):
        return range(len(grades) + 1), np.searchsorted(grades, log_odds)
    column = read_categories(batch.extras[grades], grades)
    return [None, *column.categories], column.codes + np.intp(1)


def _check_grade_count(count: int) -> None:
    if count > MAX_GRADES:
        raise InputError(Parameter("grades"), f" has over {MAX_GRADES} values. Group them first.")


def compute_quantile_edges(values: Floats, weights: Floats, n_bins: int) -> Floats:
    """Return the upper edges of about `n_bins` equal bins. A frequent value has its own."""
    unique_values, inverse = np.unique(values[weights > 0], return_inverse=True)
    masses = np.bincount(inverse, weights[weights > 0]) / weights.sum()
    quantiles = np.arange(1, n_bins) / n_bins
    indices = np.searchsorted(np.cumsum(masses), quantiles - 1e-12).clip(max=len(masses) - 1)
    below_frequent = np.nextafter(unique_values[masses > 1 / n_bins], -np.inf)
    return np.unique(np.append(unique_values[indices], below_frequent))
