"""Early stopping: tracking the validation metrics, and splitting off a validation set.

Whether a row is held out depends only on its values, a seed and a limit for its class. So
duplicates stay together, and a warm start assigns every row to the same set as before, in any row
order and among any new rows.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from marginboost.boosting.binning.row_keys import (
    N_KEYS,
    compute_value_keys,
    find_frequent_rows,
    offset_keys,
)
from marginboost.boosting.binning.training_stats import TrainingStats
from marginboost.boosting.temperature import ScoredRows, compute_log_loss, fit_temperature
from marginboost.ensemble.link import predict_classes
from marginboost.ensemble.protocol import Model
from marginboost.sources.batches import Batch, Source, make_memory_source
from marginboost.sources.columns import as_numbers_or_digests, sort_categories
from marginboost.sources.matrix import count_table_unseen
from marginboost.sources.schema import Schema
from marginboost.sources.table import Table, as_table, take_rows
from marginboost.sources.unseen import PreparedRows
from marginboost.utils.arrays import Array, Bools, Floats, Ints, compute_effective_size
from marginboost.utils.errors import InputError

SCORINGS = ("log_loss", "error")
_MAX_STANDARD_ERRORS = 3.0  # A larger drop in a warm start's validation error indicates leakage.
_MAX_ROUNDS_BETWEEN_CHECKS = 25  # Bounds the rounds that are fitted after the stopping point.
# Duplicate rows are independent observations if this fraction of their groups has mixed labels,
_MIN_CONFLICT_FRACTION = 0.1
# or if the columns allow at most this many value combinations per distinct row.
_MAX_COMBINATIONS_PER_ROW = 10


class EarlyStopping:
    """Tracks the validation error and log loss. Rounds are evaluated in batches, for speed.

    With `fits_temperature`, each round's log loss is computed at that round's optimal temperature.
    """

    def __init__(
        self,
        source: Source,
        stats: TrainingStats,
        class_factors: Floats,
        n_iter_no_change: int,
        scoring: str,
        fits_temperature: bool,
    ) -> None:
        self.reason = f"the validation {scoring.replace('_', ' ')} stopped falling"
        self._n_iter_no_change = n_iter_no_change
        self._fits_temperature = fits_temperature
        self._source = source
        self._schema = stats.schema
        self._batches = list(source.read_batches())
        labels = []
        weights = []
        for batch in self._batches:
            n_rows = as_table(batch.X).n_rows
            labels.append(batch.encode_labels(stats.classes, n_rows))
            weights.append(class_factors[labels[-1]] * batch.read_weights_or_ones(n_rows))
        self._labels = np.concatenate(labels)
        self._weights = np.concatenate(weights)
        if not self._weights.any():
            raise InputError("The validation set has no rows with nonzero weight.")
        self._scores = np.zeros((1, 1))
        self._temperature = 1.0
        self.errors: list[float] = []
        self.losses: list[float] = []
        self._monitored = self.errors if scoring == "error" else self.losses
        self.best_round = 0

    def check_categories(self, allow_unseen: bool) -> None:
        """Report, once and before boosting, validation categories that are absent from training."""
        if self._schema.converted_indices:
            prepare = partial(_count_unseen, self._schema, allow_unseen)
            list(self._source.map_prepared(prepare, lambda *_: None, 1))

    def check_leakage(self, earlier_errors: Floats) -> None:
        """Reject a warm start whose earlier rounds now have an error far below `earlier_errors`.

        The split depends on row values, so a rounded or retyped training row can become held out.
        """
        index = min(len(self.errors), len(earlier_errors)) - 1
        old_error, error = earlier_errors[index], self.errors[index]
        mean_error = (old_error + error) / 2
        effective_size = compute_effective_size(self._weights.sum(), np.square(self._weights).sum())
        standard_error = np.sqrt(2 * mean_error * (1 - mean_error) / effective_size)
        if old_error - error > _MAX_STANDARD_ERRORS * standard_error:
            raise InputError(
                f"warm_start: the earlier rounds' validation error was {old_error:.1%} and is now "
                f"{error:.1%}, so they have probably seen these rows. Pass X with the same dtypes "
                "and precision as before, or pass X_val and y_val."
            )

    @property
    def has_stopped(self) -> bool:
        return len(self.errors) - self.best_round >= self._n_iter_no_change

    def should_evaluate(self, n_pending_rounds: int) -> bool:
        return n_pending_rounds >= min(self._n_iter_no_change, _MAX_ROUNDS_BETWEEN_CHECKS)

    def add_rounds(self, model: Model, can_stop: bool = True) -> None:
        """Evaluate the rounds in `model`. Without `can_stop` all are kept, as in a warm start."""
        base_scores = self._scores
        # `check_categories` has already reported unseen categories.
        stages = (model.staged_scores(model.prepare_rows(batch.X)) for batch in self._batches)
        for batch_scores in zip(*stages, strict=True):
            self._scores = base_scores + np.vstack(batch_scores)
            self._record_round(can_stop)
            if self.has_stopped:
                return

    def _record_round(self, can_stop: bool) -> None:
        """Append the metrics of the current scores. Of equally good rounds the first is best."""
        is_misclassified = predict_classes(self._scores) != self._labels
        self.errors.append(float(np.average(is_misclassified, weights=self._weights)))
        sample = ScoredRows(self._scores, self._labels, self._weights)
        self.losses.append(self._compute_loss(sample))
        metric = self._monitored
        if not (can_stop and self.best_round) or metric[-1] < metric[self.best_round - 1]:
            self.best_round = len(metric)
            self.best_sample = sample

    def _compute_loss(self, sample: ScoredRows) -> float:
        if not self._fits_temperature:
            return compute_log_loss(sample)
        self._temperature, loss = fit_temperature(sample, self._temperature)
        return loss


def _count_unseen(schema: Schema, allow_unseen: bool, X: Any) -> PreparedRows:
    return PreparedRows(X, count_table_unseen(as_table(X), schema).with_allowed(allow_unseen))


class SplitRule(NamedTuple):
    """The parameters that assign each row to the training or the validation set.

    Attributes
    ----------
    separates_copies : bool
        Whether duplicate rows are independent observations of coarse features, split separately.
    limits : tuple of float
        For each class in sorted order, the fraction of all keys below which a row is held out.
    """

    seed: int
    fraction: float
    separates_copies: bool
    limits: tuple[float, ...]


def split_source(
    source: Source, fraction: float, seed: int, rule: SplitRule | None, schema: Schema | None
) -> tuple[Source, Source, SplitRule]:
    """Return the training rows, the validation rows and the rule that separated them.

    A warm start passes the `rule` and `schema` of the earlier fit. The training rows are not
    copied: the validation rows get weight 0 among them.
    """
    batch = source.single_batch
    if batch is None:
        raise InputError("Early stopping on a file or a Dask collection requires X_val and y_val.")
    table = as_table(batch.X)
    labels = batch.read_labels(table.n_rows)
    weights = batch.read_weights_or_ones(table.n_rows).copy()
    rows = np.flatnonzero(weights)
    classes = sort_categories(replace(labels, codes=labels.codes[rows]).list_observed())
    class_indices = {label: index for index, label in enumerate(classes)}
    mapping = [class_indices.get(label, 0) for label in labels.categories]
    codes = labels.recode(mapping, 0, np.intp)[rows]
    columns = np.arange(table.n_columns) if schema is None else schema.locate_features(table)
    keys = compute_value_keys(table, columns.tolist())[rows]

    _, group, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
    # A group of duplicate rows is stratified by its lowest class index.
    group_class = np.full(len(group_sizes), len(classes))
    np.minimum.at(group_class, group, codes)
    if rule is None:
        is_coarse = _has_coarse_features(table, rows, group, codes != group_class[group])
        rule = SplitRule(seed, fraction, is_coarse, ())
    elif len(rule.limits) != len(classes):
        raise InputError(f"warm_start needs the same {len(rule.limits)} classes as before.")
    frequent_groups = find_frequent_rows(group_sizes.astype(np.float64))
    is_separate = rule.separates_copies | np.isin(group, frequent_groups)
    offsets = np.where(is_separate, _enumerate_copies(group * len(classes) + codes), 0)
    strata = np.where(is_separate, codes, group_class[group])
    draws = offset_keys(keys, offsets * len(classes) + strata, rule.seed) / N_KEYS
    if not rule.limits:
        rule = rule._replace(limits=_choose_limits(draws, strata, len(classes), fraction))
    is_held_out = draws < np.array(rule.limits)[strata]
    # A class keeps its training rows, even if each one equals a held-out row of another class.
    has_training_rows = np.bincount(codes[~is_held_out], minlength=len(classes)) > 0
    held_out = rows[is_held_out & has_training_rows[codes]]
    if not len(held_out):
        raise InputError(
            f"validation_fraction={fraction} with n_samples={table.n_rows} gives an empty "
            "validation set. Increase it or pass X_val."
        )
    held_out_labels = replace(labels, codes=labels.codes[held_out])
    validation = Batch(take_rows(batch.X, held_out), held_out_labels, weights[held_out])
    weights[held_out] = 0
    training = make_memory_source(replace(batch, weight=weights), source.metadata)
    return training, make_memory_source(validation), rule


def _has_coarse_features(table: Table, rows: Ints, group: Ints, is_mismatch: Bools) -> bool:
    """Return whether duplicates arise by chance. `is_mismatch` flags label conflicts."""
    group_sizes = np.bincount(group)
    is_repeated = group_sizes > 1
    if not is_repeated.any():
        return False
    has_conflict = np.bincount(group, is_mismatch) > 0
    # A few conflicts among a few repeats are no evidence of coarse features.
    n_groups = max(int(is_repeated.sum()), len(group_sizes) // 2)
    if has_conflict.sum() > _MIN_CONFLICT_FRACTION * n_groups:
        return True
    max_combinations = max(_MAX_COMBINATIONS_PER_ROW * len(group_sizes), len(rows))
    n_combinations = 1
    for index in range(table.n_columns):
        n_combinations *= len(np.unique(as_numbers_or_digests(table.get_column(index))[rows]))
        if n_combinations > max_combinations:
            return False
    return True


def _enumerate_copies(group: Ints) -> Ints:
    """Return each row's index within its `group`. Copies are interchangeable, in any order."""
    order = np.argsort(group, kind="stable")
    sorted_group = group[order]
    indices = np.empty(len(group), np.intp)
    indices[order] = np.arange(len(group)) - np.searchsorted(sorted_group, sorted_group)
    return indices


def _choose_limits(
    draws: Array, strata: Ints, n_classes: int, fraction: float
) -> tuple[float, ...]:
    """Return the limits that hold out `fraction` of each class's distinct draws, but never all."""
    order = np.argsort(strata, kind="stable")
    class_draws = np.split(draws[order], np.cumsum(np.bincount(strata, minlength=n_classes))[:-1])
    limits = []
    n_seen = n_held_out = 0
    for unique_draws in map(np.unique, class_draws):
        n_seen += len(unique_draws)
        # Rounding the running total keeps the overall fraction accurate over many small classes.
        count = min(round(fraction * n_seen) - n_held_out, len(unique_draws) - 1)
        n_held_out += max(count, 0)
        limits.append(float(unique_draws[count]) if count > 0 else 0.0)
    return tuple(limits)
