"""The sums over all rows of each dataset, with the bins and prior correction that they share."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import logit

from marginboost.inspection.datasets import RowDataset
from marginboost.inspection.score_sums import (
    EXPECTED,
    OBSERVED,
    ScoreSums,
    SumRequest,
    SumsByPart,
    compute_quantile_edges,
    sum_scores,
)
from marginboost.inspection.settings import Settings
from marginboost.sources.batches import Batch
from marginboost.sources.columns import Categorical
from marginboost.tracking.scales import Scale
from marginboost.utils.arrays import Floats

_N_DECILES = 10
_N_CELLS = 512
# In log-odds. Deciles beyond these form one grade, since their probabilities are all but equal.
_MAX_BINARY_EDGE, _MAX_CONFIDENCE_EDGE = 16.0, 9.2


class ScoreSummaries:
    """Computes each dataset's `ScoreSums` once.

    `first` is the review's first dataset, and `first_labelled` its first with labels, if any.
    `prior_correction` has the offsets of the logits that undo rebalanced training.
    """

    def __init__(
        self,
        first: RowDataset,
        first_labelled: RowDataset | None,
        prior_correction: Floats | None,
        settings: Settings,
    ) -> None:
        self._first = first
        self._first_labelled = first_labelled
        self._correction = prior_correction
        self._settings = settings
        self._sums: dict[RowDataset, ScoreSums] = {}
        self._origins: dict[RowDataset, RowDataset] = {}

    def get_sums(self, dataset: RowDataset) -> ScoreSums:
        if dataset not in self._sums:
            self._sums[dataset] = self.sum_by_part(dataset, None)[None]
        return self._sums[dataset]

    def sum_by_part(
        self, dataset: RowDataset, read_parts: Callable[[Batch], Categorical] | None
    ) -> SumsByPart:
        request = SumRequest(
            dataset.scorer,
            self.prior_correction,
            self.drift_edges,
            _compute_edges(dataset, _N_CELLS),
            self.get_grades(dataset),
            compute_fragile_limit(dataset),
            read_parts,
        )
        return sum_scores(dataset.source, request, dataset.n_threads)

    def record_sums(self, dataset: RowDataset, sums: ScoreSums, origin: RowDataset) -> None:
        """Store the `sums` of `dataset`, which is a part of `origin` and has its bins."""
        self._sums[dataset] = sums
        self._origins[dataset] = origin

    def get_grades(self, dataset: RowDataset) -> Floats | str:
        """Return the column of the grades, or the log-odds of their bounds; by default, deciles."""
        grades = self._settings.grades
        if isinstance(grades, tuple):
            return np.asarray(logit(np.array(grades)))
        if grades is not None and (dataset.reader is None or grades in dataset.reader.extras):
            return grades
        edges = _compute_edges(self._origins.get(dataset, dataset), _N_DECILES)
        limit = _MAX_BINARY_EDGE if len(dataset.margins.classes) == 2 else _MAX_CONFIDENCE_EDGE
        return edges[np.abs(edges) < limit]

    def get_class_totals(self, dataset: RowDataset) -> Floats:
        """Return each class's observed weight or, without labels, its expected weight."""
        by_class = self.get_sums(dataset).by_class
        return np.asarray(by_class[OBSERVED if dataset.margins.has_labels else EXPECTED])

    @cached_property
    def prior_correction(self) -> Floats:
        n_classes = len(self._first.margins.classes)
        return np.zeros(n_classes) if self._correction is None else self._correction

    @cached_property
    def drift_edges(self) -> Floats:
        """The deciles of the first dataset's scores."""
        return _compute_edges(self._first, _N_DECILES)

    @cached_property
    def minority_class(self) -> int:
        """The index of the rarer of two classes, which is the same for every dataset."""
        if self._first_labelled is not None:
            totals = self._first_labelled.margins.class_totals
        else:
            totals = np.exp(self._first.working_scores.logits) @ self._first.working_set.weights
        return int(totals[1] <= totals[0])


def get_fragile_scale(dataset: RowDataset) -> Scale:
    """Return log-odds even for a voting model: a normalized margin can mean any probability."""
    return Scale.LOG_ODDS if dataset.model.info.is_log_odds else dataset.margins.scale


def compute_fragile_limit(dataset: RowDataset) -> float:
    """Return the largest raw margin of a fragile decision."""
    scale, info = get_fragile_scale(dataset), dataset.model.info
    unit = scale.get_unit(dataset.margins.total_weight or 0.0)
    return float(scale.default_threshold * unit * (1.0 if info.calibrator else info.temperature))


def _compute_edges(dataset: RowDataset, n_bins: int) -> Floats:
    log_odds = dataset.working_scores.log_odds
    return compute_quantile_edges(log_odds, dataset.working_set.weights, n_bins)
