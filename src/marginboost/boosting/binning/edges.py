"""Choose the bin edges of each feature.

A *code* is a row's bin within one feature. Code 0 is for missing values, and a categorical feature
has one code per category. A histogram channel concatenates the bins of all features, so a *bin
index* is a feature's offset plus a code. The last cell holds the total over all rows::

    offset[0]         offset[1]           offset[-1]
    | NaN | 1 | 2 | 3 | NaN | 1 | 2 | ... | padding | total |
"""

from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from marginboost.boosting.binning.bin_sample import BinningSample
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.jit.decorators import kernel
from marginboost.jit.simd import LANE_COUNT
from marginboost.utils.arrays import Array, Bools, Floats, Ints, compute_offsets
from marginboost.utils.errors import InputError, Parameter
from marginboost.utils.parallel import map_in_order

# One cache line of empty bins keeps the features' histograms in different cache sets.
_PADDING = 8
FULL_BIN_COUNT = 256 + _PADDING  # The bin count of a feature that uses all 256 uint8 codes.

_MAX_HISTOGRAM_CELLS = 1 << 28  # 2 GiB for one histogram.
_MIN_VALUES_PER_TASK = 110_000  # Sorting fewer values does not amortize a task's overhead.
_MAX_ITERATIONS = 20  # The target bin weight converges in a few iterations.
_CONVERGENCE_RATIO = 0.999  # Of the previous iteration's target.
_FILL_TOLERANCE = 1e-9  # Relative. Allows for rounding error in the test for a full bin.


class Bins(NamedTuple):
    """The bins of all features.

    Attributes
    ----------
    edges : ndarray of float64
        The inclusive upper edge of each bin except a feature's last, concatenated.
    edge_start, offset : ndarray of shape (n_features + 1,)
        Each feature's first index in `edges` and its first bin index, followed by the end.
    zero_code : ndarray of shape (n_features,)
        Each feature's code for the value 0.
    """

    edges: Floats
    edge_start: Ints
    offset: Ints
    zero_code: Ints
    is_categorical: Bools

    @property
    def n_features(self) -> int:
        return len(self.is_categorical)

    @property
    def histogram_width(self) -> int:
        # The padding lets a vector be loaded from any feature's last bin.
        return int(self.offset[-1]) + LANE_COUNT

    @property
    def code_dtype(self) -> Any:
        return np.min_scalar_type(int(np.diff(self.edge_start).max()) + 1)


def choose_bins(
    sample: BinningSample, stats: TrainingStats, max_bins: int | None, n_threads: int
) -> Bins:
    """Return bins of approximately equal weight. Sorts `sample` in place."""
    features = stats.schema.features

    def compute_edges(index: int) -> Floats:
        if (categories := features[index].levels) is not None:
            return np.arange(len(categories) - 1.0)
        return _choose_edges(*sample.sort_values(index), max_bins, sample.is_subsampled)

    step = max(_MIN_VALUES_PER_TASK // len(sample.weights), 1)
    groups = [range(len(features))[start : start + step] for start in range(0, len(features), step)]
    results = map_in_order(lambda group: list(map(compute_edges, group)), groups, n_threads)
    edges = list(chain.from_iterable(results))
    n_edges = np.array(list(map(len, edges)))
    n_bins = n_edges + 2  # One bin above the last edge, and one for missing values.
    if int(n_bins.sum()) * len(stats.classes) > _MAX_HISTOGRAM_CELLS:
        raise InputError(
            f"{int(n_bins.sum()):,} bins times {len(stats.classes)} classes exceeds the limit of "
            f"{_MAX_HISTOGRAM_CELLS:,} histogram cells. Lower ",
            Parameter("max_bins"),
            ".",
        )
    padding = _PADDING * (n_bins % 64 == 0)
    return Bins(
        edges=np.concatenate(edges),
        edge_start=compute_offsets(n_edges),
        offset=compute_offsets(n_bins + padding).astype(np.uint32),
        zero_code=np.array([1 + cuts.searchsorted(0.0) for cuts in edges], np.uint32),
        is_categorical=np.array([feature.levels is not None for feature in features]),
    )


def _choose_edges(
    values: Floats, weights: Floats, max_bins: int | None, is_subsampled: bool
) -> Floats:
    """Return one feature's bin edges, as the upper bound of every bin but the last."""
    bin_limit = len(values) + 2 if max_bins is None else max_bins
    n_bins = _merge_into_bins(values, weights, bin_limit)
    if is_subsampled and 0 < n_bins <= bin_limit - 2:
        # Reserve a bin at each end for rare values outside the sample's range.
        return np.unique(np.append(np.nextafter(values[0], -np.inf), values[:n_bins]))
    return values[: max(n_bins - 1, 0)].copy()


@kernel
def _merge_into_bins(values: Array, weights: Floats, max_bins: int) -> int:
    """Move each bin's maximum to the front of the sorted `values`, and return the bin count.

    For example, take `values` [1, 1, 1, 1, 2, 3, 4, 5], unit `weights` (which are overwritten) and
    `max_bins` 3. The value 1 outweighs the initial target of 8 / 3 and fills a bin. The target for
    the other two bins becomes 4 / 2, so the maxima are [1, 3, 5] and the edges [1, 3].
    """
    n_distinct = 0
    total = value_weight = 0.0
    previous_value = np.nan
    for index in range(len(values)):  # Branchless, since ties are unpredictable.
        value = values[index]
        if np.isnan(value):
            break
        is_new = value != previous_value
        total += weights[index]
        value_weight = weights[index] + (0.0 if is_new else value_weight)
        n_distinct += is_new
        values[n_distinct - 1] = previous_value = value
        weights[n_distinct - 1] = value_weight
    if n_distinct <= max_bins:
        return n_distinct
    # A value with weight above `target` fills one bin, so the other bins divide the remainder.
    target = total / max_bins
    for _ in range(_MAX_ITERATIONS):
        light_weight = 0.0
        n_heavy = 0
        for index in range(n_distinct):
            is_heavy = weights[index] > target
            light_weight += 0.0 if is_heavy else weights[index]
            n_heavy += is_heavy
        n_free = max_bins - n_heavy
        if n_heavy == 0 or n_free <= 0 or light_weight / n_free > target * _CONVERGENCE_RATIO:
            break
        target = light_weight / n_free
    n_bins = 0
    cumulative = 0.0
    for index in range(n_distinct - 1):
        cumulative += min(weights[index], target)
        if cumulative >= (n_bins + 1) * target * (1 - _FILL_TOLERANCE) and n_bins < max_bins - 1:
            values[n_bins] = values[index]
            n_bins += 1
    values[n_bins] = values[n_distinct - 1]
    return n_bins + 1
