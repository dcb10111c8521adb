"""Remove a few conflicting rows once they dominate the boosting weights.

Rows *conflict* if they have equal features and different labels. Every tree misclassifies one of
them, so once the trees fit all other rows, the weight concentrates on these. With two classes,
later rounds then get zero vote weight and the model stops improving. With more classes, trees that
fit little else get a full vote. Until a removal, the fit is standard AdaBoost.
"""

import numpy as np

from marginboost.boosting.data.training_data import TrainingData
from marginboost.boosting.tree.weights import RowWeights
from marginboost.utils.arrays import Array, Floats

_MIN_WEIGHT_GROWTH = 20.0  # Of a row's fraction of the weight, since the first round.
_MIN_CONFLICT_WEIGHT = 1 / 3  # Of the round's weight. Conflicts below it are kept.
# Of a class's sample weight. More frequent conflicts are kept: they encode class probabilities.
_MAX_REMOVED_FRACTION = 0.1
_CHECK_INTERVAL_GROWTH = 1.4  # Each check scans all rows, so the intervals grow geometrically.


class ConflictRemover:
    """Checks one task's weights at growing intervals. `class_weight` totals `sample_weight`."""

    def __init__(self, data: TrainingData, weights: RowWeights, class_weight: Floats) -> None:
        self._data = data
        self._weights = weights
        self._class_weight = class_weight
        self._removed_weight = np.zeros(len(class_weight))
        self._n_rounds = 0
        self._next_check = 1

    def compute_removed_fraction(self, class_factors: Floats) -> float:
        """Return the removed rows' fraction of the initial weight."""
        return float(self._removed_weight @ class_factors / (self._class_weight @ class_factors))

    def start_round(self, scales: Floats) -> None:
        """Remove conflicting rows if a check is due and they dominate under the class `scales`."""
        self._n_rounds += 1
        if self._n_rounds < self._next_check:
            return
        self._next_check = max(int(self._n_rounds * _CHECK_INTERVAL_GROWTH), self._n_rounds + 1)
        if len(keys := self._find_dominant_conflicts(scales)):
            self._weights.remove_rows(keys)

    def _find_dominant_conflicts(self, scales: Floats) -> Array:
        """Return the keys of the rows to remove, and record their sample weight."""
        no_keys = np.zeros(0, np.uint64)
        min_weight = _MIN_WEIGHT_GROWTH / self._class_weight.sum()
        if self._data.sum_high_weight_rows(scales, min_weight) < _MIN_CONFLICT_WEIGHT:
            return no_keys
        candidates = self._data.list_high_weight_keys(scales, min_weight)
        copies = self._data.list_copies(candidates, scales)
        keys, first, group = np.unique(copies.keys, return_index=True, return_inverse=True)
        has_conflict = np.bincount(group, copies.labels != copies.labels[first][group]) > 0
        in_conflict = has_conflict[group]
        labels, weights = copies.labels[in_conflict], copies.sample_weights[in_conflict]
        removed_weight = self._removed_weight + np.bincount(
            labels, weights, len(self._class_weight)
        )
        is_dominant = copies.weights[in_conflict].sum() >= _MIN_CONFLICT_WEIGHT
        if not is_dominant or (removed_weight > _MAX_REMOVED_FRACTION * self._class_weight).any():
            return no_keys
        self._removed_weight = removed_weight
        return np.asarray(keys[has_conflict])
