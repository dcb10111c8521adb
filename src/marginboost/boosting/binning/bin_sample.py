"""The second pass: sample the rows that determine the bin edges and the calibration.

Sampling is systematic, at regular steps of cumulative weight. The sample therefore does not depend
on batch boundaries, and a row of weight k is equivalent to k adjacent copies.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.sources.batches import Batch, Source
from marginboost.sources.matrix import Matrix, choose_block_rows
from marginboost.sources.table import Table
from marginboost.utils.arrays import Floats, Ints, RowIndex, split_rows
from marginboost.utils.parallel import run_for_each

_MAX_DRAWN_CELLS = 1 << 22  # Bounds the cost of sorting for any number of features.
_DRAW_COUNT_RANGE = (4096, 32_768)  # From 16 to 128 rows for each of 255 bins.
_CALIBRATION_ROWS_PER_CLASS = 2048  # Enough to estimate a temperature within a few percent.
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples modulo 1 have the lowest discrepancy.


class CalibrationSample(NamedTuple):
    """A representative sample of the training rows, as numbers and category codes.

    Attributes
    ----------
    X : ndarray or sparse matrix of shape (n_rows, n_features)
    weights : ndarray of shape (n_rows,)
        They include `class_weight`, and compensate for the subsampling of large classes.
    n_draws : float
        The effective row count before subsampling.
    """

    X: Any
    labels: Ints
    weights: Floats
    n_draws: float


class BinningSample:
    """The rows that determine the bin edges, stored by feature."""

    def __init__(self, parts: Sequence[_SampledRows], is_sparse: bool, is_subsampled: bool) -> None:
        self.weights = np.concatenate([part.weights for part in parts])
        self.is_uniform = bool((self.weights == self.weights[0]).all())
        self.total = float(self.weights.sum())
        self.is_sparse = is_sparse
        self.is_subsampled = is_subsampled
        values = _join_values(parts, is_sparse)
        self.values = values.tocsc() if is_sparse else values

    def sort_values(self, feature: int) -> tuple[Floats, Floats]:
        """Return the values of `feature`, ascending with NaN last, and their weights."""
        if not self.is_sparse:
            values = self.values[feature]
            weights = self.weights
            if self.is_uniform:
                values.sort()  # This row of `self.values` is not read again.
                return values, weights.copy()
        else:
            entries = slice(*self.values.indptr[feature : feature + 2])
            values = self.values.data[entries].astype(np.float64)
            weights = self.weights[self.values.indices[entries]]
            if len(values) < len(self.weights):
                zero_weight = max(self.total - weights.sum(), 0.0)
                values = np.append(values, 0.0)
                weights = np.append(weights, zero_weight)
        order = values.argsort()
        return values[order], weights[order]


def draw_samples(
    source: Source,
    stats: TrainingStats,
    class_factors: Floats,
    bins_use_all_rows: bool,
    needs_calibration: bool,
    n_threads: int,
) -> tuple[BinningSample, CalibrationSample | None]:
    """Draw both samples in one pass over `source`."""
    n_draws = int(np.clip(_MAX_DRAWN_CELLS // len(stats.schema.features), *_DRAW_COUNT_RANGE))
    batch_weights = [float(weight @ class_factors) for weight in stats.batch_weight.values()]
    batch_starts = np.cumsum([0, *batch_weights]).tolist()
    class_weight = stats.class_weight * class_factors
    class_draws = n_draws * class_weight / class_weight.sum()
    strides = np.ceil(class_draws / _CALIBRATION_ROWS_PER_CLASS).astype(np.intp)
    sampler = _BatchSampler(
        stats=stats,
        class_factors=class_factors,
        weight_before=dict(zip(stats.batch_weight, batch_starts, strict=False)),
        spacing=sum(batch_weights) / n_draws if stats.n_expanded_rows > n_draws else None,
        bins_use_all_rows=bins_use_all_rows,
        strides=strides if needs_calibration else None,
    )
    binning_parts, calibration_parts = zip(*source.map_batches(sampler, n_threads), strict=True)
    is_subsampled = sampler.spacing is not None and not bins_use_all_rows
    binning = BinningSample(binning_parts, stats.is_sparse, is_subsampled)
    if not needs_calibration:
        return binning, None
    values = _join_values(calibration_parts, stats.is_sparse)
    return binning, CalibrationSample(
        X=values if stats.is_sparse else values.T,
        labels=np.concatenate([part.labels for part in calibration_parts]),
        weights=np.concatenate([part.weights for part in calibration_parts]),
        n_draws=min(stats.n_expanded_rows, n_draws),
    )


class _SampledRows(NamedTuple):
    """Rows of one batch. `values` is CSR, or dense with shape (n_features, n_rows)."""

    values: Any
    labels: Ints
    weights: Floats


@dataclass(frozen=True)
class _BatchSampler:
    """Draws one batch's part of the binning sample and of the calibration sample.

    Attributes
    ----------
    weight_before : dict
        For each batch index, the total weight of all earlier batches.
    spacing : float or None
        The cumulative weight between two draws. None selects every row.
    strides : ndarray of shape (n_classes,) or None
        The calibration sample keeps every `strides[label]`-th draw. None disables that sample.
    """

    stats: TrainingStats
    class_factors: Floats
    weight_before: dict[int, float]
    spacing: float | None
    bins_use_all_rows: bool
    strides: Ints | None

    def __call__(self, batch: Batch, n_threads: int) -> tuple[_SampledRows, _SampledRows | None]:
        table, labels, sample_weight = self.stats.read_batch(batch)
        is_uniform = sample_weight is None and bool((self.class_factors == 1).all())
        weights = np.ones(len(labels)) if is_uniform else self.class_factors[labels]
        if sample_weight is not None:
            weights *= sample_weight
        matrix = None if self.stats.is_sparse else Matrix(table, self.stats.schema)

        def take_rows(rows: Ints, row_weights: Floats) -> _SampledRows:
            values = _read_values(table, matrix, rows, n_threads)
            return _SampledRows(values, labels[rows], row_weights)

        binning = calibration = None
        if self.spacing is not None:
            weight_offset = self.weight_before[batch.index]
            steps, drawn_rows = _draw_rows(weights, is_uniform, weight_offset, self.spacing)
            if not self.bins_use_all_rows:
                binning = take_rows(drawn_rows, np.ones(len(drawn_rows)))
            if self.strides is not None:
                strides = self.strides[labels[drawn_rows]]
                is_kept = steps % strides == 0
                calibration = take_rows(drawn_rows[is_kept], strides[is_kept].astype(np.float64))
        if binning is None:
            rows = np.flatnonzero(weights)
            binning = take_rows(rows, weights[rows])
        if calibration is None and self.strides is not None:
            calibration = binning._replace(values=binning.values.copy())  # Binning sorts in place.
        return binning, calibration


def _draw_rows(
    weights: Floats, is_uniform: bool, weight_offset: float, spacing: float
) -> tuple[Ints, Ints]:
    """Return the global index and the row index of each draw that falls in a batch."""
    cumsum = None if is_uniform or not len(weights) else np.cumsum(weights)
    weight_sum = len(weights) if cumsum is None else cumsum[-1]
    steps = np.arange(int(weight_offset / spacing), int((weight_offset + weight_sum) / spacing) + 1)
    # Jitter each draw within its step, so that periodic data is not sampled in phase.
    offsets = (steps + 1) ** 2 * _GOLDEN_RATIO
    targets = (steps + (offsets - np.floor(offsets))) * spacing - weight_offset
    is_inside = (targets >= 0) & (targets < weight_sum)
    targets = targets[is_inside]
    rows = targets.astype(np.intp) if cumsum is None else cumsum.searchsorted(targets, "right")
    return steps[is_inside], rows


def _read_values(table: Table, matrix: Matrix | None, rows: Ints, n_threads: int) -> Any:
    """Return the values of `rows`: sparse rows if `matrix` is None, else (features, rows)."""
    if matrix is None:
        return table.data[rows]
    values = np.empty((table.n_columns, len(rows)))

    def copy_block(block: RowIndex) -> None:
        values[:, block] = matrix.read_block(rows[block])

    blocks = split_rows(slice(0, len(rows)), choose_block_rows(table.n_columns))
    run_for_each(copy_block, blocks, n_threads)
    return values


def _join_values(parts: Sequence[_SampledRows], is_sparse: bool) -> Any:
    """Concatenate the sampled rows: vertically if sparse, else along the second axis."""
    blocks = [part.values for part in parts]
    if is_sparse:
        from scipy.sparse import vstack

        return vstack(blocks)
    return blocks[0] if len(blocks) == 1 else np.hstack(blocks)
