"""The `duplicates` check: rows that are training rows, exactly or nearly, or share their group."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

from marginboost.ensemble.protocol import get_input_schema
from marginboost.inspection.checks.base import Finding, Reason, ReviewContext, Status, make_figure
from marginboost.inspection.datasets import RowDataset, derive_dataset
from marginboost.inspection.features import WorkingSet
from marginboost.inspection.hashing import NO_GROUP, RowHasher, count_occurrences
from marginboost.inspection.neighbours import NeighbourIndex, Neighbours
from marginboost.inspection.readers import GROUP
from marginboost.sources.batches import Batch
from marginboost.sources.sampling import select_rows
from marginboost.tracking.margins import Margins
from marginboost.tracking.statistics import (
    compare_unpaired_fractions,
    compute_wilson_interval,
    estimate_mean,
)
from marginboost.utils.arrays import Array, Bools
from marginboost.utils.formatting import format_count, format_percent

# Chance matches are negligible if some feature's collision probability is below the first value,
# and a row's expected matches in the training set, for independent features, are below the second.
_MAX_COLLISION_PROBABILITY = 0.01
_MAX_EXPECTED_MATCHES = 1e-6
# Above this expectation, equal rows are a cell of coarse features, whose labels agree anyway.
_MAX_EXPECTED_FOR_LABEL_TEST = 0.1
# A training set counts as deduplicated if its fraction of repeated rows is under half the expected
# fraction, and that half exceeds this value.
_MIN_MATCH_FRACTION = 0.05
_MIN_AGREEMENT_EXCESS = 0.1  # Real data with no fault in its split reaches about this.
_MIN_RATE_CHANGE = 0.2
_MIN_NEAR_EXCESS = 0.02
_MIN_NEAR_ROWS = 8  # For fewer, the normal approximation is invalid.
_SCREENING_ROWS = 2000  # All rows are searched for near copies only if these have some.
_MAX_INDEX_CELLS = 4_000_000
_MIN_INDEX_ROWS = 10_000
_MAX_COLLISION_ROWS = 10_000


class _Evidence(NamedTuple):
    """One kind of copy. `excess` is its fraction of the weight, beyond what chance explains."""

    name: str
    clause: str
    excess: float
    p_value: float


class DuplicatesCheck:
    name = "duplicates"
    question = "Are test rows copies of training rows?"

    def run(self, context: ReviewContext) -> list[Finding]:
        train = context.find_dataset(RowDataset, "train")
        candidates = context.select_datasets(RowDataset, "validation", "held-out")
        datasets = [dataset for dataset in candidates if dataset.tables]
        if train is None or not train.tables or not datasets:
            requirement = "the features of the training sample and of another"
            raise context.make_missing_rows_error(requirement)
        training_rows = _TrainingRows(train, datasets)
        alpha = context.compute_alpha(len(datasets))
        return [_evaluate_dataset(context, training_rows, dataset, alpha) for dataset in datasets]


class _TrainingRows:
    """The training sample, with every dataset's exact matches in it, counted in one pass."""

    def __init__(self, train: RowDataset, datasets: list[RowDataset]) -> None:
        self.dataset = train
        self._hasher = RowHasher(get_input_schema(train.model))
        hash_batch = partial(_hash_batch, self._hasher)
        queries = [*datasets, train] if self.has_chance_matches else datasets
        keys = [
            np.hstack([*item.subsample.source.map_batches(hash_batch, item.n_threads)])
            for item in queries
        ]
        counts = count_occurrences(np.hstack(keys), train.source, hash_batch, train.n_threads)
        parts = np.split(counts, np.cumsum([key.shape[1] for key in keys])[:-1], axis=1)
        # By dataset: for each subsample row, the training rows with its features, with those and
        # its label, and with its group.
        self.counts = dict(zip(queries, parts, strict=True))

    @cached_property
    def collision_probabilities(self) -> list[float]:
        """For each feature, the probability that two random training rows have one value."""
        probabilities = []
        for chunks in zip(*map(self._hasher.hash_columns, self.dataset.tables), strict=True):
            hashes = np.concatenate(chunks)
            counts = np.unique(
                hashes[:: len(hashes) // _MAX_COLLISION_ROWS + 1], return_counts=True
            )[1]
            n_pairs = max(int(counts.sum()) * int(counts.sum() - 1), 1)
            probabilities.append(float((counts * (counts - 1)).sum() / n_pairs))
        return probabilities

    @property
    def expected_matches(self) -> float:
        """The expected number of training rows equal to a new row, for independent features."""
        return math.prod(self.collision_probabilities) * self.dataset.subsample.n_rows

    @property
    def has_chance_matches(self) -> bool:
        is_fine = min(self.collision_probabilities) < _MAX_COLLISION_PROBABILITY
        return not (is_fine and self.expected_matches < _MAX_EXPECTED_MATCHES)

    @cached_property
    def indexed_rows(self) -> WorkingSet:
        rows = np.flatnonzero(self.dataset.margins.weights)
        n_features = max(len(self.dataset.working_set.columns), 1)
        max_rows = max(_MAX_INDEX_CELLS // n_features, _MIN_INDEX_ROWS)
        if len(rows) == len(self.dataset.working_set.weights):
            return self.dataset.working_set
        return self.dataset.make_working_set(rows[:: math.ceil(len(rows) / max_rows)])

    @cached_property
    def index(self) -> NeighbourIndex:
        return NeighbourIndex(self.indexed_rows, self.dataset.n_threads)

    @cached_property
    def near_chance(self) -> tuple[float, int]:
        return self.index.estimate_chance_rate(_SCREENING_ROWS)


def _hash_batch(hasher: RowHasher, batch: Batch, n_threads: int) -> Array:
    hashes = hasher.hash_rows(batch, n_threads)
    return np.vstack([hashes, batch.extras[GROUP]]) if GROUP in batch.extras else hashes


def _evaluate_dataset(
    context: ReviewContext, train: _TrainingRows, dataset: RowDataset, alpha: float
) -> Finding:
    """Test each kind of copy against chance. If they exceed the limit, record the other rows."""
    limits, margins = context.limits, dataset.margins
    figures: dict[str, Any] = {}
    exact = _test_exact_matches(train, dataset, figures)
    text = f"On {dataset.subsample_name}, {exact.clause}"
    similar = _test_neighbours(train, dataset)
    grouped = _test_groups(train, dataset)
    significant = [item for item in (exact, *similar, *grouped) if item.p_value < alpha]
    excesses = {item.name: item.excess for item in significant}
    by_geometry = excesses.get("exact", 0.0) + excesses.get("near", 0.0)
    excess = min(max([by_geometry, *excesses.values()]), 1.0)
    figures |= {
        item.name: make_figure(item.excess, p_value=item.p_value)
        for item in (exact, *similar, *grouped)
    }
    figures["excess"] = make_figure(
        excess, p_value=min([1.0, *(item.p_value for item in significant)])
    )
    # The agreement of labels counts the same rows again, so it is stated only if it adds to them.
    stated = [
        item
        for item in similar
        if item in significant
        and (item.name == "near" or item.excess > by_geometry + _MIN_AGREEMENT_EXCESS)
    ]
    text = "; ".join([text, *(item.clause for item in (*stated, *grouped))]) + "."
    if excess <= limits.duplicates and excess < limits.duplicates_warning:
        if math.isnan(exact.p_value):
            reason = Reason.TRAINING_DATA_DEDUPLICATED
            return Finding(dataset.name, "not assessed", reason, text, "", figures)
        is_chance = figures["copies"]["value"] >= limits.duplicates_warning and not significant
        reason = Reason.NOT_SIGNIFICANT if is_chance else Reason.OK
        return Finding(dataset.name, "pass", reason, text, "", figures, severity=excess)

    is_copy = _find_copies(
        train, dataset, {item.name for item in (exact, *stated, *grouped) if item in significant}
    )
    context.copy_masks[dataset] = is_copy
    figures["removed"] = margins.compute_fraction(is_copy)
    if margins.has_log_loss and margins.weights[~is_copy].any():
        honest_loss = np.average(margins.log_losses, weights=margins.weights * ~is_copy)
        figures["optimism"] = margins.log_loss, float(honest_loss)
    figures["is_remainder_biased"] = _is_remainder_biased(train.dataset.margins, margins, is_copy)
    status: Status = "fail" if excess > limits.duplicates else "warn"
    reason = Reason.SHARED_GROUPS if excesses.get("group") == excess else Reason.DUPLICATE_ROWS
    return Finding(dataset.name, status, reason, text, "", figures, severity=excess)


def _is_remainder_biased(train: Margins, margins: Margins, is_copy: Bools) -> bool:
    """Return whether the class rates are those of training only until the copies are removed."""
    if not (train.has_labels and margins.has_labels and margins.weights[~is_copy].any()):
        return False
    remaining = np.bincount(margins.labels, margins.weights * ~is_copy, len(margins.classes))
    expected, whole, remainder = (
        item / item.sum() for item in (train.class_totals, margins.class_totals, remaining)
    )
    # A rare class's ratio is noisy, so compare the total variation with the minority's weight.
    before, after = (np.abs(item - expected).sum() / 2 for item in (whole, remainder))
    return bool(after > max(_MIN_RATE_CHANGE * (1 - expected.max()), 3 * before))


def _test_exact_matches(
    train: _TrainingRows, dataset: RowDataset, figures: dict[str, Any]
) -> _Evidence:
    """Compare the matches with those among training rows. The p-value is NaN if that is unknown."""
    margins, train_margins = dataset.margins, train.dataset.margins
    uses_labels = margins.has_labels and train_margins.has_labels
    is_match = (train.counts[dataset][int(uses_labels)] > 0) & (margins.weights > 0)
    fraction = margins.compute_fraction(is_match)
    figures["copies"] = make_figure(
        fraction, compute_wilson_interval(fraction, margins.effective_size)
    )
    figures["n_copies"] = int(is_match.sum())
    unit = "" if np.ptp(margins.weights) == 0 else " of the weight"
    clause = (
        f"{format_count(figures['n_copies'], 'row')} ({format_percent(fraction)}{unit}) can be "
        "found among the training rows, in every feature" + " and the label" * uses_labels
    )
    if not fraction or not train.has_chance_matches:
        return _Evidence("exact", clause, fraction, float(not fraction))
    # A training row is as likely to equal another training row as a new row is.
    chance_rate = train_margins.compute_fraction(train.counts[train.dataset][int(uses_labels)] > 1)
    half_expected = -math.expm1(-train.expected_matches) / 2  # The number of matches is Poisson.
    if half_expected > _MIN_MATCH_FRACTION and chance_rate < half_expected:
        clause += ", but equal training rows were merged, so chance is unknown"
        return _Evidence("exact", clause, 0.0, math.nan)
    figures["by_chance"] = chance_rate
    clause += f", as can {format_percent(chance_rate)} of the training rows among each other"
    # Matches come in pairs, so the training rows count half.
    sizes = train_margins.effective_size / 2, margins.effective_size
    return _Evidence("exact", clause, *_compute_excess(chance_rate, fraction, sizes))


def _compute_excess(
    chance: float, fraction: float, sizes: tuple[float, float]
) -> tuple[float, float]:
    """Return the fraction of copies that raises `chance` to `fraction`, and its p-value."""
    if fraction <= chance:
        return 0.0, 1.0
    p_value = compare_unpaired_fractions((chance, fraction), sizes).p_value
    return (fraction - chance) / (1 - chance), 1.0 if p_value is None else p_value


def _test_neighbours(train: _TrainingRows, dataset: RowDataset) -> list[_Evidence]:
    """Screen a few rows for near copies, and for copies that were made before the split."""
    if not train.indexed_rows.columns:
        return []
    rows = np.flatnonzero(dataset.margins.weights)
    rows = np.random.default_rng(0).permutation(rows)[:_SCREENING_ROWS]
    sample = dataset.make_working_set(np.sort(rows))
    neighbours = train.index.find_neighbours(sample)
    has_near_rows = neighbours.is_near.sum() >= _MIN_NEAR_ROWS
    chance_rate, n_tested = train.near_chance if has_near_rows else (1.0, 1)
    fraction = sample.compute_fraction(neighbours.is_near)
    excess, p_value = _compute_excess(chance_rate, fraction, (n_tested / 2, sample.effective_size))
    # A copy is found only if its original is among the indexed rows.
    indexed_fraction = len(train.indexed_rows.weights) / train.dataset.subsample.n_rows
    if train.dataset.subsample.n_sampled == train.dataset.subsample.n_rows:
        indexed_fraction = len(train.indexed_rows.weights) / np.count_nonzero(
            train.dataset.margins.weights
        )
    excess = min(excess / indexed_fraction, 1.0)
    clause = f"about {excess:.0%} of the rows are near copies of training rows"
    is_large = excess >= _MIN_NEAR_EXCESS
    evidence = [_Evidence("near", clause, excess, p_value if is_large else 1.0)]
    has_labels = sample.labels is not None and train.indexed_rows.labels is not None
    if has_labels and train.expected_matches < _MAX_EXPECTED_FOR_LABEL_TEST:
        evidence.append(_test_label_agreement(train.indexed_rows, sample, neighbours))
    return evidence


def _test_label_agreement(
    train: WorkingSet, sample: WorkingSet, neighbours: Neighbours
) -> _Evidence:
    """Test whether a matched row has its match's label more often than the next neighbour's.

    Rows that were duplicated before the split match as often among the training rows, so only
    their labels distinguish them from chance matches.
    """
    assert train.labels is not None
    is_matched = neighbours.is_exact | neighbours.is_near
    first, second = (train.labels[rows] == sample.labels for rows in neighbours[:2])
    differences = is_matched * (first.astype(np.float64) - second)
    estimate = estimate_mean(differences, sample.weights, sample.variance_weights)
    disagreement = sample.compute_fraction(is_matched & ~second)
    excess, p_value = 0.0, 1.0
    if estimate.value > 0 and estimate.variance > 0:
        excess = sample.compute_fraction(is_matched) * estimate.value / disagreement
        p_value = float(ndtr(-estimate.value / math.sqrt(estimate.variance)))
    clause = (
        f"matching rows share their labels so often that about {excess:.0%} of the rows are "
        "copies, as when rows are oversampled before the split"
    )
    return _Evidence(
        "agreement", clause, excess, p_value if excess >= _MIN_AGREEMENT_EXCESS else 1.0
    )


def _test_groups(train: _TrainingRows, dataset: RowDataset) -> list[_Evidence]:
    if dataset.group_keys is None:
        return []
    is_shared = _find_shared_groups(train, dataset) & (dataset.margins.weights > 0)
    fraction = dataset.margins.compute_fraction(is_shared)
    n_groups = len(np.unique(dataset.group_keys[is_shared]))
    clause = (
        f"{format_count(int(is_shared.sum()), 'row')} ({format_percent(fraction)}) have one of "
        f"{format_count(n_groups, 'value')} of {dataset.group} that the training sample also has"
    )
    if not n_groups:
        clause = f"no value of {dataset.group} is also in the training sample"
    return [_Evidence("group", clause, fraction, float(not fraction))]


def _find_shared_groups(train: _TrainingRows, dataset: RowDataset) -> Bools:
    return np.asarray((train.counts[dataset][2] > 0) & (dataset.group_keys != NO_GROUP))


def _find_copies(train: _TrainingRows, dataset: RowDataset, kinds: set[str]) -> Bools:
    """Return a mask of the subsample's copies. It ignores labels, which would bias the rest."""
    is_copy = np.zeros(len(dataset.margins), bool)
    if "group" in kinds:
        is_copy |= _find_shared_groups(train, dataset)
    if kinds - {"group"}:
        is_copy |= train.counts[dataset][0] > 0
    if kinds & {"near", "agreement"}:
        sample = dataset.make_working_set(np.arange(len(is_copy)))
        is_copy |= train.index.find_neighbours(sample).is_near
    return is_copy


def remove_copies(context: ReviewContext) -> ReviewContext:
    """Run the check, and return `context` without the copies and without emptied datasets."""
    context.run_check(DuplicatesCheck())
    datasets = []
    for dataset in context.datasets:
        is_copy = context.copy_masks.get(dataset)
        if is_copy is None or not isinstance(dataset, RowDataset) or not dataset.model.has_leaves:
            datasets.append(dataset)
        elif dataset.margins.weights[~is_copy].any():
            rows = np.flatnonzero(~is_copy)
            source = select_rows(dataset.subsample.source, rows)
            kept_rows = rows if dataset.kept_rows is None else dataset.kept_rows[rows]
            datasets.append(derive_dataset(dataset, source, kept_rows=kept_rows, had_copies=True))
    return replace(context, datasets=datasets)
