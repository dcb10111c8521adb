"""Lazy reweighting: a row's weight is its stored weight times the *scale* of its class.

A round multiplies each row's weight by a factor that depends on its leaf and its class. Most rows
of a class get the same factor, so that factor is applied once, to the class's scale. Only the rows
with another factor are updated: a stump's smaller side, or a deeper tree's errors.
"""

import math

import numpy as np

from marginboost.boosting.data.node_record import NONE, ROOT, is_code_left, is_in_bitset
from marginboost.boosting.tree.frontier import TreeState
from marginboost.boosting.tree.grower import GrownTree, TreeGrower
from marginboost.jit.decorators import kernel, subroutine
from marginboost.utils.arrays import Array, Floats, Ints, Record

# In this range, a class's stored total has full float64 precision and fits in an int64.
_MIN_TOTAL = 2.0**54
_MAX_TOTAL = 2.0**62
_TARGET_TOTAL = 2.0**57  # A total that leaves the range is rescaled to this.
_TOTAL_TOLERANCE = 1.001  # A predicted total must exceed the minimum by its rounding error.
_MIN_CLASS_WEIGHT = 1e-280  # The factor that scales up a smaller total would overflow.
_MIN_SCALE = 1e-250  # With a smaller scale, weight fractions may have underflowed.
MIN_ERROR = 1e-40  # Keeps the vote weight finite for any nonzero error.
_ERROR_PRECISION = 1e-6  # Relative. An error with a larger rounding bound is recomputed.
_MAX_RESCALINGS = 3  # Each gains 40 to 60 bits, so together they reach about `MIN_ERROR`.


class RowWeights:
    """Initializes one task's row weights, and updates them and the root's histogram."""

    def __init__(
        self, grower: TreeGrower, class_weight: Floats, class_factors: Floats, max_logs: Floats
    ) -> None:
        self._grower = grower
        self._data = grower.data
        self._log_class_factors = np.log(class_factors)
        self._log_shift = 0.0  # The total subtracted from the log scales to keep their precision.
        self._present = slice(len(class_weight))  # With one class, the second is empty.

        # `_update_scales` compensates for this clipping.
        class_weight = np.maximum(class_weight, _MIN_CLASS_WEIGHT)
        factors = np.ones(len(max_logs))
        factors[self._present] = _floor_to_power_of_two(_TARGET_TOTAL / class_weight)
        log_scales = (max_logs - np.log(factors))[self._present] + self._log_class_factors
        self._log_scales = np.full(len(max_logs), -np.inf)
        self._log_scales[self._present] = log_scales
        self._data.initialize_weights(max_logs, factors)
        grower.compute_root_histogram()
        self._update_scales()

    def compute_error(self, grown: GrownTree) -> float:
        """Return the error of `grown`, recomputed at a larger scale if quantization limits it."""
        n_rows = self._grower.n_rows
        if grown.error * _ERROR_PRECISION > n_rows / _MIN_TOTAL:
            return grown.error
        tree = self._grower.tree
        is_misclassified = grown.votes[:, None] != np.arange(len(tree.scales))
        misclassified = grown.misclassified
        multiplier = np.ones(len(tree.scales))
        for _ in range(_MAX_RESCALINGS):
            multiplier *= _floor_to_power_of_two(_MAX_TOTAL / 2 / (misclassified + n_rows))
            table = is_misclassified * multiplier
            sums = self._data.sum_weights(tree.nodes, tree.bitsets, grown.unpartitioned, table)
            misclassified = sums[:-1]
            n_errors = sums[-1]
            if not n_errors:
                return 0.0
            error = float(misclassified @ (tree.scales / multiplier))
            if error * _ERROR_PRECISION**2 > n_errors * (tree.scales / multiplier).max():
                break
        return max(error, MIN_ERROR)

    def apply_step(self, grown: GrownTree, output: Ints, value: Floats) -> None:
        """Reweight the rows for a `Step`'s `output` and `value` on the latest tree, `grown`."""
        grower = self._grower
        tree = grower.tree
        table = np.empty(grown.weights.shape)
        row_counts = grower.context.offset, grower.bin_stats.counts, grower.n_rows
        _compute_factors(tree, *row_counts, grown.weights, output, value, self._log_scales, table)
        self._data.update_weights(tree.nodes, tree.bitsets, grown.unpartitioned, table, tree.pool)
        self._update_scales()

    def remove_rows(self, keys: Array) -> None:
        """Permanently zero the weight of the rows whose key is in `keys`."""
        self._data.remove_rows(keys)
        self._grower.compute_root_histogram()
        self._update_scales()

    def compute_min_log_factor(self) -> float:
        """Return the minimum over rows of twice the true class's score, from the weights."""
        max_logs = np.log(self._data.compute_max_ratios()[self._present]) - self._log_class_factors
        return -float((max_logs + self._log_scales[self._present]).max() + self._log_shift)

    def _update_scales(self) -> None:
        """Recompute the scales, after scaling up any class whose stored total is too small."""
        tree = self._grower.tree
        while math.isnan(shift := _compute_scales(tree.pool, self._log_scales, tree.scales)):
            totals = tree.pool[0, : len(tree.scales), -1] + self._grower.n_rows
            multiplier = _floor_to_power_of_two(np.maximum(_TARGET_TOTAL / totals, 1.0))
            self._log_scales -= np.log(multiplier)
            leaf = np.zeros(1, tree.nodes.dtype)
            leaf["left"] = NONE
            root = np.array([ROOT], np.int64)
            self._data.update_weights(leaf, tree.bitsets[:1], root, multiplier[None], tree.pool)
        self._log_shift += shift


def _floor_to_power_of_two(values: Floats) -> Floats:
    """Round `values` down to powers of two, by which scaling is exact."""
    return np.asarray(2.0 ** np.floor(np.log2(values)))


@kernel
def _compute_scales(pool: Ints, log_scales: Floats, scales: Floats) -> float:
    """Set `scales`, and return the shift applied to `log_scales`; NaN if a total is too small."""
    shift = -np.inf
    for label in range(len(scales)):
        if pool[0, label, -1] < _MIN_TOTAL and log_scales[label] > -np.inf:
            return np.nan
        shift = max(shift, log_scales[label])
    total = 0.0
    for label in range(len(scales)):
        log_scales[label] -= shift
        scales[label] = math.exp(log_scales[label])
        total += scales[label] * pool[0, label, -1]
    for label in range(len(scales)):
        scales[label] /= total
    return shift


@subroutine
def _find_larger_leaf(root: Record, bitset: Array, offset: Ints, counts: Ints, n_rows: int) -> int:
    """Return the index of the stump's leaf that has more rows."""
    bin_counts = counts[offset[root["feature"]] : offset[root["feature"] + 1]]
    n_left = 0
    if root["is_categorical"]:
        for code in range(len(bin_counts)):
            n_left += bin_counts[code] * is_in_bitset(code, bitset)
    else:
        for code in range(len(bin_counts)):
            is_left = is_code_left(code, root["bin_threshold"], root["missing_left"])
            n_left += bin_counts[code] * is_left
    return int(2 * n_left < n_rows)


@kernel
def _compute_factors(
    tree: TreeState,
    offset: Ints,
    counts: Ints,
    n_rows: int,
    weights: Floats,
    output: Ints,
    value: Floats,
    log_scales: Floats,
    table: Floats,
) -> None:
    """Fill `table` with the stored weights' factors, and add the common part to `log_scales`.

    For example, a stump whose leaves vote for classes 0 and 1 with `value` log(2) / 2 has the
    factors [[1/2, 1], [1, 1/2]], by leaf and class. If leaf 0 has more rows, the scales are
    multiplied by [1/2, 1], and `table` is [[1, 1], [2, 1/2]]: only leaf 1's rows are updated.
    """
    n_leaves, n_classes = table.shape
    major_leaf = NONE
    if n_leaves == 2:
        major_leaf = _find_larger_leaf(tree.nodes[ROOT], tree.bitsets[ROOT], offset, counts, n_rows)
    for leaf in range(n_leaves):  # `table` holds logs until the loop below converts them.
        for label in range(n_classes):
            table[leaf, label] = 0.0
        for column in range(value.shape[1]):
            table[leaf, output[leaf] + column] = -2 * value[leaf, column]

    for label in range(n_classes):
        # `base_leaf` is not reweighted: a stump's larger leaf, or the class's max-weight leaf.
        base_leaf = max(major_leaf, 0)
        if major_leaf == NONE:
            for leaf in range(n_leaves):
                base_leaf = leaf if weights[leaf, label] > weights[base_leaf, label] else base_leaf
        common_log = table[base_leaf, label]
        log_scales[label] += common_log

        last_log = np.nan
        factor = 1.0
        max_factor = new_fraction = 0.0
        for leaf in range(n_leaves):
            if table[leaf, label] != last_log:  # Votes have two values, so `exp` is rarely called.
                last_log = table[leaf, label]
                factor = math.exp(last_log - common_log)
            table[leaf, label] = factor
            max_factor = max(max_factor, factor)
            new_fraction += weights[leaf, label] * factor

        scale = tree.scales[label]
        max_total = tree.totals[ROOT, label] * max_factor
        total = new_fraction / scale if scale > _MIN_SCALE else max_total
        total += n_rows * max_factor  # An upper bound on the quantization error.
        if log_scales[label] > -np.inf and not _MIN_TOTAL * _TOTAL_TOLERANCE < total < _MAX_TOTAL:
            multiplier = 2.0 ** np.floor(np.log2(_TARGET_TOTAL / total))
            log_scales[label] -= math.log(multiplier)
            for leaf in range(n_leaves):
                table[leaf, label] *= multiplier
