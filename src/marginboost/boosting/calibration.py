"""Estimating the temperature of a model that was fitted on all rows.

A model with few splits per row scores new rows like its training rows, so those give the
temperature at almost no cost. Otherwise the model is refitted on cross-validation folds, and the
held-out scores are rescaled to the magnitude of the full model's scores. Rows are assigned to folds
by a hash key of their values, so that in-memory, file and Dask data get the same folds.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from marginboost.boosting.binning.bin_sample import CalibrationSample
from marginboost.boosting.binning.row_keys import (
    N_BUCKETS,
    N_KEYS,
    compute_buckets,
    compute_row_keys,
    compute_value_keys,
    find_frequent_rows,
)
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.boosting.temperature import ScoredRows, TemperatureFit, fit_temperature
from marginboost.ensemble.forest import LEAF, NUMERIC
from marginboost.ensemble.leaves import count_outputs
from marginboost.ensemble.link import predict_classes
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.sources.batches import Batch, BatchReader, Source, Task, make_memory_source
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table
from marginboost.utils.arrays import Array, Floats, Ints, compute_effective_size

# Splits per nat of total training loss. Up to this ratio, the training rows' temperature adds at
# most a few percent to the held-out log loss.
_MAX_SPLITS_PER_NAT = 0.1
# On a large sample, a model that is still this underconfident has not memorized its rows.
_UNDERCONFIDENT_TEMPERATURE = 0.75
_MAX_SPLITS_PER_NAT_IF_UNDERCONFIDENT = 5.0
_LARGE_SAMPLE_ROWS = 50_000
_MIN_LARGE_DISTINCT = 1_000
_MAX_STUMPS_PER_ROW = 0.2  # For a large sample that holds few distinct rows.
_MIN_REPEATS = 5  # Mean copies per row above which new rows are likely to be duplicates too.
_MIN_REPEATING_ROWS = 200

_MIN_DISTINCT_ROWS = 30  # With fewer, a temperature would be mostly noise.
_N_FOLDS = 5
_MAX_HELD_OUT_ROWS = 15_000
# A fold trains on this many distinct rows, within these fractions of all.
_FOLD_TRAINING_ROWS = 10_000
_FOLD_TRAINING_FRACTIONS = (0.2, 1 - 1 / _N_FOLDS)
# A large sample's single fold also has fewer rounds, since part of a round's cost is fixed.
_LARGE_FOLD_ROUND_FRACTION = 0.75
_MIN_FOLD_ROUNDS = 10
# Estimating one parameter adds 1 / (2 * nats) to the relative loss, so this much leaves about 1%.
_SUFFICIENT_HELD_OUT_NATS = 60.0
_MAX_PROBE_ROWS = 4000  # Enough to estimate the mean magnitude of the scores to about 1%.

type _BatchTransform = Callable[[Batch], Batch]
type _Refit = Callable[[Source, TrainingStats, int], Model]


class TrainingScores:
    """The scores of a built-in tree model on a sample of its training rows."""

    def __init__(self, model: Ensemble, sample: CalibrationSample, stats: TrainingStats) -> None:
        assert model.forest is not None
        self._model = model
        self._forest = forest = model.forest
        self._sample = sample
        self._stats = stats
        self._n_splits = int(np.count_nonzero(forest.feature != LEAF))
        # A split on a categorical feature chooses a side for each of its categories.
        features = [stats.schema.features[index] for index in forest.used_features]
        self._n_parameters = self._n_splits + sum(len(feature.levels or ()) for feature in features)

    @cached_property
    def scores(self) -> Floats:
        # The sample holds category codes already.
        numeric_schema = Schema((Feature(),) * len(self._stats.schema.features))
        return self._model.copy_with(schema=numeric_schema).scores(self._sample.X, n_jobs=1)

    @cached_property
    def optimum(self) -> TemperatureFit:
        """The temperature that minimizes the log loss of these rows, and that loss."""
        sample = self._sample
        scored_rows = ScoredRows(self.scores, sample.labels, sample.weights)
        return fit_temperature(scored_rows, n_rows=sample.n_draws)

    def has_all_classes_predicted(self) -> bool:
        """Return whether every class is predicted for some row; False if `scores` is not cached."""
        if "scores" not in vars(self):
            return False
        counts = np.bincount(predict_classes(self.scores), minlength=len(self._stats.classes))
        return bool(counts.all())

    def is_representative_by_sample(self) -> bool:
        """Return True if the sample alone proves `is_representative`, without a full pass."""
        table = as_table(self._sample.X)
        keys = np.sort(compute_value_keys(table, range(table.n_columns)))
        # Several times faster than `unique`.
        n_distinct = 1 + int(np.count_nonzero(np.diff(keys)))
        has_many_copies = 2 * n_distinct <= table.n_rows
        has_stumps = self._n_splits <= self._model.leaves.n_trees
        has_enough_rows = not has_many_copies or self._n_splits <= _MAX_STUMPS_PER_ROW * n_distinct
        # Large integer weights on a few rows, such as a survey's, do not make a large sample.
        is_large = self._stats.n_expanded_rows >= _LARGE_SAMPLE_ROWS
        if has_stumps and has_enough_rows and is_large and n_distinct >= _MIN_LARGE_DISTINCT:
            return True
        if has_many_copies:  # Then the sample holds most of the distinct rows.
            return self.is_representative(n_distinct)
        return self._has_few_splits(n_distinct)

    def is_representative(self, n_distinct: int) -> bool:
        """Return whether new rows will be scored like the `n_distinct` distinct training rows."""
        return self._has_repeating_rows(n_distinct) or self._has_few_splits(n_distinct)

    def _has_few_splits(self, n_distinct: int) -> bool:
        """Return whether the split count is small relative to the total training log loss."""
        if n_distinct < _MIN_DISTINCT_ROWS:
            return False
        # The loss of uniform probabilities bounds the loss at the optimal temperature.
        max_nats = n_distinct * math.log(len(self._stats.classes))
        if self._n_parameters > _MAX_SPLITS_PER_NAT * max_nats:
            return False
        max_ratio = _MAX_SPLITS_PER_NAT
        temperature, loss = self.optimum
        if n_distinct >= _LARGE_SAMPLE_ROWS and temperature < _UNDERCONFIDENT_TEMPERATURE:
            max_ratio = _MAX_SPLITS_PER_NAT_IF_UNDERCONFIDENT
        return self._n_parameters <= max_ratio * n_distinct * loss

    def _has_repeating_rows(self, n_distinct: int) -> bool:
        """Return whether new rows will duplicate training rows, which held-out rows would not."""
        if self._stats.n_expanded_rows < max(_MIN_REPEATS * n_distinct, _MIN_REPEATING_ROWS):
            return False
        n_category_cells, n_numeric_cells = self._count_cells()
        # Large integer weights, such as a survey's, resemble copies. Their rows occupy few of
        # the cells between the thresholds, whereas repeated rows occupy most.
        covers_cells = n_numeric_cells <= n_distinct
        return covers_cells and self._stats.n_expanded_rows >= n_category_cells * n_numeric_cells

    def _count_cells(self) -> tuple[float, float]:
        """Return upper bounds on the cells that the categorical and the numeric splits define."""
        forest = self._forest
        n_category_cells = n_numeric_cells = 1.0
        for index in forest.used_features.tolist():
            if categories := self._stats.schema.features[index].levels:
                n_category_cells *= len(categories)
            else:
                is_split = (forest.feature == index) & (forest.category_set == NUMERIC)
                n_numeric_cells *= len(np.unique(forest.threshold[is_split])) + 1
        return n_category_cells, n_numeric_cells


def cross_validate_temperature(
    model: Model, splitter: FoldSplitter, class_factors: Floats, refit: _Refit
) -> float:
    """Return the temperature for `model`. `refit(source, stats, n_rounds)` fits a fold's model."""
    n_distinct = splitter.n_distinct
    if n_distinct < _MIN_DISTINCT_ROWS:
        return 1.0

    held_out_fraction = min(1 / _N_FOLDS, _MAX_HELD_OUT_ROWS / n_distinct)
    training_fraction = float(np.clip(_FOLD_TRAINING_ROWS / n_distinct, *_FOLD_TRAINING_FRACTIONS))
    probe_fraction = min(training_fraction, _MAX_PROBE_ROWS / n_distinct)
    n_rounds = len(model.total_weight)
    parts: list[ScoredRows] = []
    temperature = 1.0
    is_large = n_distinct >= _LARGE_SAMPLE_ROWS
    if is_large:
        n_reduced = max(round(n_rounds * _LARGE_FOLD_ROUND_FRACTION), _MIN_FOLD_ROUNDS)
        n_rounds = min(n_rounds, n_reduced)
    for index in range(1 if is_large else _N_FOLDS):
        fold = Fold(index * held_out_fraction, held_out_fraction, training_fraction, probe_fraction)
        fold, fold_source, fold_stats = splitter.select_training_rows(fold)
        fold_model = refit(fold_source, fold_stats, n_rounds)
        held_out, fold_scale, full_scale = splitter.score_fold(fold, fold_model, model)
        if not len(held_out.labels):
            continue
        # A model of fewer rows overfits more, so its scores are larger but no more accurate.
        scale = full_scale / fold_scale if fold_scale and full_scale else 1.0
        weights = held_out.weights * class_factors[held_out.labels]
        parts.append(ScoredRows(held_out.scores * scale, held_out.labels, weights))
        oof_rows = ScoredRows(*map(np.concatenate, zip(*parts, strict=True)))
        temperature, loss = fit_temperature(oof_rows, temperature)
        size = compute_effective_size(oof_rows.weights.sum(), np.square(oof_rows.weights).sum())
        if size * loss >= _SUFFICIENT_HELD_OUT_NATS:
            break
    return temperature


@dataclass(frozen=True)
class Fold:
    """A split of the rows by key. Positions are fractions of the key range, and wrap around.

        |<- held out ->|<------ training ------>|<- unused ->|
      start

    Attributes
    ----------
    probe_fraction : float
        The leading part of the training range, on which `FoldScores` compares the two models.
    training_only_classes : tuple of int
        Classes whose rows are all used for training, because the training range holds none.
    """

    start: float
    held_out_fraction: float
    training_fraction: float
    probe_fraction: float
    training_only_classes: tuple[int, ...] = ()


class FoldScores(NamedTuple):
    """The held-out scores of a fold's model, and their scale relative to the full model.

    Attributes
    ----------
    fold_scale, full_scale : float
        The summed score magnitudes of the fold's model and of the full model on the probe rows,
        a small sample on which both were trained.
    """

    held_out: ScoredRows
    fold_scale: float
    full_scale: float


class FoldSplitter:
    """Splits a training set into folds by row key, and scores the held-out rows.

    `n_distinct` is the estimated number of distinct rows with nonzero weight.
    """

    def __init__(self, source: Source, stats: TrainingStats, n_threads: int) -> None:
        self._source = source
        self._stats = stats
        self._n_threads = n_threads
        tasks = _FoldTasks(stats)
        if source.single_batch is not None:
            tasks = replace(tasks, keys=tasks.read_batch(source.single_batch)[0])
        bucket_weights = source.reduce_batches(tasks.sum_buckets, operator.add, n_threads)
        used_buckets = np.flatnonzero(bucket_weights)
        frequent_buckets = used_buckets[find_frequent_rows(bucket_weights[used_buckets])]
        self._tasks = replace(tasks, frequent_buckets=frequent_buckets)
        self.n_distinct = stats.n_expanded_rows
        if len(used_buckets) < N_BUCKETS:  # Linear counting, which corrects for hash collisions.
            self.n_distinct = -N_BUCKETS * math.log1p(-len(used_buckets) / N_BUCKETS)

    def select_training_rows(self, fold: Fold) -> tuple[Fold, Source, TrainingStats]:
        """Return the fold, with its training-only classes set, and its training sample."""
        stats = self._compute_training_stats(fold)
        if not stats.class_weight.all():
            absent_classes = np.flatnonzero(stats.class_weight == 0)
            fold = replace(fold, training_only_classes=tuple(absent_classes.tolist()))
            stats = self._compute_training_stats(fold)
        transform = partial(self._tasks.reweight_for_training, fold)
        source = self._source
        if source.single_batch is None:
            return fold, _MappedSource(source, transform), stats
        return fold, make_memory_source(transform(source.single_batch), source.metadata), stats

    def score_fold(self, fold: Fold, fold_model: Model, full_model: Model) -> FoldScores:
        """Score the fold's held-out rows with `fold_model`. Copies become one row."""
        task = partial(self._tasks.score_batch, fold, fold_model, full_model)
        keys, parts = zip(*self._source.map_batches(task, self._n_threads), strict=True)
        held_out, fold_scales, full_scales = zip(*parts, strict=True)
        scores, labels, weights = map(np.concatenate, zip(*held_out, strict=True))
        first_indices, merged_weights = _merge_copies(np.concatenate(keys), labels, weights)
        merged_rows = ScoredRows(scores[first_indices], labels[first_indices], merged_weights)
        return FoldScores(merged_rows, sum(fold_scales), sum(full_scales))

    def _compute_training_stats(self, fold: Fold) -> TrainingStats:
        """Return the statistics with row counts and weights of the training rows of `fold`."""
        task = partial(self._tasks.count_training_rows, fold)
        parts = list(self._source.map_batches(task, self._n_threads))
        return replace(
            self._stats,
            class_weight=np.sum([weight for _, _, weight in parts], axis=0),
            batch_rows={batch_index: n_rows for batch_index, n_rows, _ in parts},
            batch_weight={batch_index: weight for batch_index, _, weight in parts},
        )


@dataclass(frozen=True)
class _FoldTasks:
    """The per-batch tasks of `FoldSplitter`. They may run on a Dask worker.

    Attributes
    ----------
    keys : ndarray, optional
        The cached row keys, for in-memory data.
    frequent_buckets : ndarray of int
        The buckets of the frequent rows. New data repeats those rows, so every fold has its
        fraction of their weight on both sides.
    """

    stats: TrainingStats
    keys: Array | None = None
    frequent_buckets: Ints = field(default_factory=lambda: np.zeros(0, np.intp))

    def read_batch(self, batch: Batch) -> tuple[Array, Array, Floats]:
        """Return the key, class index and weight of each row."""
        table, labels, weights = self.stats.read_batch(batch)
        keys = compute_row_keys(table, self.stats.schema) if self.keys is None else self.keys
        return keys, labels, np.ones(table.n_rows) if weights is None else weights

    def sum_buckets(self, batch: Batch, _n_threads: int) -> Floats:
        keys, _, weights = self.read_batch(batch)
        return np.bincount(compute_buckets(keys), weights, N_BUCKETS).astype(np.float64)

    def reweight_for_training(self, fold: Fold, batch: Batch) -> Batch:
        keys, labels, weights = self.read_batch(batch)
        return replace(batch, weight=weights * self._compute_training_factors(fold, keys, labels))

    def count_training_rows(
        self, fold: Fold, batch: Batch, _n_threads: int
    ) -> tuple[int, int, Floats]:
        """Return the batch index, its count of training rows and their weight by class."""
        keys, labels, weights = self.read_batch(batch)
        weights = weights * self._compute_training_factors(fold, keys, labels)
        class_weight = np.bincount(labels, weights, len(self.stats.classes)).astype(np.float64)
        return batch.index, int(np.count_nonzero(weights)), class_weight

    def score_batch(
        self, fold: Fold, fold_model: Model, full_model: Model, batch: Batch, n_threads: int
    ) -> tuple[Array, FoldScores]:
        """Return the keys of the batch's held-out rows, and its part of the fold's scores."""
        keys, labels, weights = self.read_batch(batch)
        factors = self._compute_factors(keys, fold.start, fold.held_out_fraction)
        factors[np.isin(labels, fold.training_only_classes)] = 0
        held_out, held_out_weights = _select_rows(keys, labels, weights * factors)
        training_start = fold.start + fold.held_out_fraction
        factors = self._compute_factors(keys, training_start, fold.probe_fraction)
        probe, probe_weights = _select_rows(keys, labels, weights * factors)
        scores = _score_rows(fold_model, batch.X, np.append(held_out, probe), n_threads)
        full_scores = _score_rows(full_model, batch.X, probe, n_threads)
        return keys[held_out], FoldScores(
            ScoredRows(scores[: len(held_out)], labels[held_out], held_out_weights),
            _sum_magnitudes(scores[len(held_out) :], probe_weights),
            _sum_magnitudes(full_scores, probe_weights),
        )

    def _compute_training_factors(self, fold: Fold, keys: Array, labels: Array) -> Floats:
        start = fold.start + fold.held_out_fraction
        factors = self._compute_factors(keys, start, fold.training_fraction)
        if fold.training_only_classes:
            factors[np.isin(labels, fold.training_only_classes)] = 1
        return factors

    def _compute_factors(self, keys: Array, start: float, fraction: float) -> Floats:
        """Return the fraction of each row's weight in the key range of length `fraction`."""
        # Unsigned subtraction wraps around the key range.
        distances = keys - np.uint64(start % 1 * N_KEYS)
        factors = (distances < np.uint64(fraction * N_KEYS)).astype(np.float64)
        if len(self.frequent_buckets):
            factors[np.isin(compute_buckets(keys), self.frequent_buckets)] = fraction
        return factors


def _select_rows(keys: Array, labels: Array, weights: Floats) -> tuple[Ints, Floats]:
    """Return the index of each distinct row of nonzero weight, and its copies' total weight."""
    rows = np.flatnonzero(weights)
    first_indices, merged_weights = _merge_copies(keys[rows], labels[rows], weights[rows])
    return rows[first_indices], merged_weights


def _sum_magnitudes(scores: Floats, weights: Floats) -> float:
    """Return the weighted sum of each row's maximum class score minus its mean class score."""
    is_binary = scores.shape[1] == 1
    gaps = np.abs(scores[:, 0]) if is_binary else scores.max(axis=1) - scores.mean(axis=1)
    return float((gaps * weights).sum())


def _score_rows(model: Model, X: Any, rows: Array, n_threads: int) -> Floats:
    if not len(rows):
        return np.zeros((0, count_outputs(len(model.classes or ()))))
    return model.make_row_scorer(X, n_threads)(rows)


def _merge_copies(keys: Array, labels: Array, weights: Floats) -> tuple[Array, Floats]:
    """Return the index of one row per key and class, and the total weight of its copies."""
    _, first_indices, group = np.unique(keys + labels, return_index=True, return_inverse=True)
    return first_indices, np.bincount(group, weights).astype(np.float64)


class _MappedSource(Source):
    """Applies `transform` to each batch of another source, in the process that reads it."""

    def __init__(self, source: Source, transform: _BatchTransform) -> None:
        super().__init__(partial(_read_mapped, transform, source.read_batches), source.metadata)
        self._source = source
        self._transform = transform

    def map_batches[Result](self, task: Task[Result], n_threads: int) -> Iterator[Result]:
        return self._source.map_batches(partial(_run_mapped, self._transform, task), n_threads)

    def start_actors(self, build: Callable[..., Any]) -> Any:
        return self._source.start_actors(partial(_build_mapped, self._transform, build))


def _read_mapped(transform: _BatchTransform, read: BatchReader) -> Iterable[Batch]:
    return map(transform, read())


def _run_mapped[Result](
    transform: _BatchTransform, task: Task[Result], batch: Batch, n_threads: int
) -> Result:
    return task(transform(batch), n_threads)


def _build_mapped(
    transform: _BatchTransform, build: Callable[..., Any], read: BatchReader, *arguments: Any
) -> Any:
    return build(partial(_read_mapped, transform, read), *arguments)
