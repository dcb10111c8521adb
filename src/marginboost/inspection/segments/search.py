"""Weak segments: a search for rules on one or two features, and a test of the segments of `by`."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from marginboost.ensemble.protocol import Model, get_input_schema
from marginboost.inspection.segments.binning import MAX_BINS, Condition, FeatureBins, bin_features
from marginboost.inspection.segments.identifiers import is_identifier
from marginboost.inspection.segments.result import WeakSegment, WeakSegments, compute_rule_mask
from marginboost.inspection.segments.significance import (
    LikelihoodRatioResult,
    SegmentTester,
    compute_effective_weights,
    recalibrate_outcomes,
)
from marginboost.inspection.thresholds import Limits
from marginboost.jit.decorators import kernel, subroutine
from marginboost.sources.batches import Source, are_exact_integers
from marginboost.sources.columns import concatenate_columns
from marginboost.sources.sampling import RowSample, sample_rows
from marginboost.sources.schema import Schema
from marginboost.sources.table import Table, as_table, take_rows
from marginboost.tracking.engine.inputs import ModelOnSample
from marginboost.tracking.margins import Margins, margins
from marginboost.tracking.statistics import Outcomes, compute_design_effect
from marginboost.tracking.trace import Trace
from marginboost.utils.arrays import Array, Bools, Floats, Ints, as_readonly, compute_offsets
from marginboost.utils.errors import InputError
from marginboost.utils.formatting import describe_event
from marginboost.utils.parallel import resolve_n_threads

_BEAM_WIDTH = 8  # The number of best single conditions that are each paired with a second.
_N_REFITS = 2  # How often each condition of a pair is reoptimized, given the other.
_MAX_FRACTION = 0.5  # Of the rows. For a larger segment, its complement is the anomaly.
_MIN_VARIANCE = 4.0  # Roughly a number of events. Below it, one outlier can be significant.
# Complexity penalties on a rule's chi-squared, which every additional term increases by chance.
_FEATURE_PENALTY = 12.0
_EDGE_PENALTY = 4.0
_CATEGORY_PENALTY = 3.0
_MIN_EFFECT_SIZE = 0.2  # In log-odds. In a large sample, much smaller effects are significant.
_MAX_RULES = 5
_MAX_SEARCH_ROWS = 100_000
_MAX_SEARCH_CELLS = 50_000_000
_MAX_ROWS = 1_000_000

# Indices of a bin's sums: rows, and residuals and variances times powers of the log-odds X.
_COUNT, _RESIDUAL, _RESIDUAL_X, _VARIANCE, _VARIANCE_X, _VARIANCE_XX, _N_SUMS = range(7)
# Indices of the fields of a feature's best range of bins.
_SCORE, _PENALTY, _FIRST_BIN, _LAST_BIN, _N_FIELDS = range(5)


class _Candidate(NamedTuple):
    """A set of a feature's bins. `score` is their rows' chi-squared minus `penalty`."""

    feature: int
    bins: list[int]
    nonempty: list[int]
    score: float
    penalty: float


class RuleSearch:
    """Searches for rules on binned rows. `codes` has shape (n_features, n_rows)."""

    def __init__(self, features: Sequence[FeatureBins], codes: Array) -> None:
        self._features = features
        self._codes = as_readonly(codes, np.uint8)
        self._missing_bins = np.array([feature.missing_bin for feature in features])
        self._is_category = np.array([feature.categories is not None for feature in features])

    def find_best_rule(self, outcomes: Outcomes) -> tuple[tuple[Condition, ...], Bools] | None:
        """Return the conditions and row mask of the most miscalibrated rule, if there is any."""
        predicted_proba = expit(outcomes.log_odds)
        weights = compute_effective_weights(outcomes)
        residuals = weights * (outcomes.observed - predicted_proba)
        variances = weights * predicted_proba * (1 - predicted_proba)
        log_odds = outcomes.log_odds
        sums = [np.ones(len(log_odds)), residuals, residuals * log_odds]
        terms = np.column_stack([*sums, variances, variances * log_odds, variances * log_odds**2])

        all_features = np.arange(len(self._features))
        rules: list[tuple[float, list[_Candidate]]] = []
        for first in self._find_candidates(terms, all_features, None, _BEAM_WIDTH):
            rules.append((first.score, [first]))
            other_features = all_features[all_features != first.feature]
            pair = [first, *self._find_candidates(terms, other_features, first, 1)]
            for _ in range(2 * _N_REFITS if len(pair) == 2 else 0):
                features = np.array([pair[0].feature])
                pair = [pair[1], *self._find_candidates(terms, features, pair[1], 1)]
                if len(pair) < 2:
                    break
            if len(pair) == 2:
                rules.append((pair[1].score - pair[0].penalty - _FEATURE_PENALTY, pair))
        if not rules:
            return None
        best_rule = sorted(max(rules, key=lambda rule: rule[0])[1])
        conditions = (
            self._features[candidate.feature].to_condition(candidate.bins, candidate.nonempty)
            for candidate in best_rule
        )
        return tuple(conditions), np.logical_and.reduce(list(map(self._compute_mask, best_rule)))

    def _compute_mask(self, candidate: _Candidate) -> Bools:
        is_selected = np.zeros(MAX_BINS, bool)
        is_selected[candidate.bins] = True
        return np.asarray(is_selected[self._codes[candidate.feature]])

    def _find_candidates(
        self, terms: Floats, features: Ints, parent: _Candidate | None, count: int
    ) -> list[_Candidate]:
        """Return the best bins of each of the `count` best `features`, within `parent`'s rows."""
        rows = np.flatnonzero(self._compute_mask(parent)) if parent else np.arange(len(terms))
        sums = np.zeros((len(features), MAX_BINS, _N_SUMS))
        _sum_by_bin(self._codes, features, rows, terms, sums)
        # Categories are sorted by their mean residual, and then searched like numeric bins.
        is_category = self._is_category[features]
        orders = np.tile(np.arange(MAX_BINS), (len(features), 1))
        lengths = self._missing_bins[features] + 1
        for index in np.flatnonzero(is_category):
            bin_sums = sums[index, : lengths[index]]
            nonempty = np.flatnonzero(bin_sums[:, _COUNT])
            means = bin_sums[nonempty, _RESIDUAL] / (bin_sums[nonempty, _VARIANCE] + _MIN_VARIANCE)
            orders[index, : len(nonempty)] = nonempty[np.argsort(means)]
            lengths[index] = len(nonempty)
        ranges = np.zeros((len(features), _N_FIELDS))
        max_rows = _MAX_FRACTION * len(terms)
        _find_best_ranges(sums, orders, lengths, is_category, max_rows, np.empty(_N_SUMS), ranges)
        candidates = []
        for index in np.argsort(-ranges[:, _SCORE], kind="stable")[:count]:
            score, penalty, first_bin, last_bin = ranges[index].tolist()
            if score > 0:
                bins = orders[index, int(first_bin) : int(last_bin) + 1].tolist()
                used_bins = np.flatnonzero(sums[index, :, _COUNT]).tolist()
                candidates.append(_Candidate(int(features[index]), bins, used_bins, score, penalty))
        return candidates


@kernel
def _sum_by_bin(codes: Array, features: Ints, rows: Ints, terms: Floats, sums: Floats) -> None:
    """Add `terms[rows]` to the histograms `sums`, of shape (len(features), MAX_BINS, _N_SUMS)."""
    for index in range(len(features)):
        feature_codes = codes[features[index]]
        for row in rows:
            for term in range(_N_SUMS):
                sums[index, feature_codes[row], term] += terms[row, term]


@subroutine
def _compute_chi_squared(sums: Floats) -> float:
    """Return the score statistic of a separate intercept and slope for the rows in `sums`."""
    variance = sums[_VARIANCE]
    if variance < _MIN_VARIANCE:
        return 0.0
    centre = sums[_VARIANCE_X] / variance
    slope_score = sums[_RESIDUAL_X] - centre * sums[_RESIDUAL]
    slope_variance = sums[_VARIANCE_XX] - centre * sums[_VARIANCE_X] + _MIN_VARIANCE
    return float(sums[_RESIDUAL] ** 2 / variance + slope_score**2 / slope_variance)


@kernel
def _find_best_ranges(
    sums: Floats,
    orders: Ints,
    lengths: Ints,
    is_category: Bools,
    max_rows: float,
    total: Floats,
    ranges: Floats,
) -> None:
    """Write each feature's best range of `orders` to `ranges`. `total` is a scratch buffer."""
    for index in range(len(sums)):
        end = lengths[index] - 1
        for first in range(end + 1):
            for term in range(_N_SUMS):
                total[term] = 0.0
            for last in range(first, end + 1):
                for term in range(_N_SUMS):
                    total[term] += sums[index, orders[index, last], term]
                if total[_COUNT] > max_rows:
                    break
                if is_category[index]:
                    is_allowed = first == 0 or last in (first, end)
                    penalty = _CATEGORY_PENALTY * min(last - first, max(end - 1 - last + first, 0))
                else:  # The last bin holds missing values, and cannot be combined with others.
                    is_allowed = last < end or first == end
                    penalty = _EDGE_PENALTY * (first > 0 and last < end - 1)
                score = _compute_chi_squared(total) - penalty if is_allowed else 0.0
                if score > ranges[index, _SCORE]:
                    ranges[index, _SCORE] = score
                    ranges[index, _PENALTY] = penalty
                    ranges[index, _FIRST_BIN] = first
                    ranges[index, _LAST_BIN] = last


def weak_segments(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    at_round: int | None = None,
    sample_weight: Any = None,
    weights_are_counts: bool = False,
    offset: Any = None,
    n_jobs: int | None = None,
) -> WeakSegments:
    """Find rules on one or two features where outcomes differ from the model's probabilities.

    A high event rate is not reported if the model predicts it, nor is a miscalibration that
    all rows share. Use rows that the model was not fitted on. At most a million are drawn.

    Parameters
    ----------
    model, X, y
        As in `trace`. Every column of `X` is searched.
    at_round : int, optional
        By default, the round with which the model predicts.
    sample_weight, weights_are_counts, offset, n_jobs
        As in `trace`.

    Returns
    -------
    WeakSegments
        At most five, worst first. With true probabilities, one is found in about 2% of samples.
    """
    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(
        model, X, y, sample_weight=sample_weight, offset=offset, all_columns=True
    )
    if not sample.model.has_leaves and X is None:
        raise InputError("weak_segments requires the features to search; got X=None.")
    model = sample.model
    source, n_sampled, n_rows = draw_rows(model, sample.source, _MAX_ROWS, n_threads)
    row_margins = margins(
        model, source, at_round=at_round, weights_are_counts=weights_are_counts, n_jobs=n_threads
    )
    segments = search_segments(model, source, row_margins)
    return WeakSegments(segments, describe_event(row_margins.classes), n_sampled, n_rows)


def draw_rows(
    model: Model, source: Source, max_rows: int, n_threads: int, is_systematic: bool = True
) -> RowSample:
    """Sample `max_rows` rows, or all for staged scores, which may ignore `X` and are in memory."""
    return sample_rows(
        source, max_rows if model.has_leaves else sys.maxsize, n_threads, is_systematic
    )


def search_segments(
    model: Model,
    source: Source,
    row_margins: Margins,
    alpha: float = Limits.significance,
    groups: Ints | None = None,
) -> tuple[WeakSegment, ...]:
    """Search for rules on a split of an in-memory `source`, and test them on the other rows.

    `alpha` is the family-wise significance level of all rules tested. Rows with the same index in
    `groups` stay on one side of the split, and the test allows for their correlation.
    """
    outcomes = row_margins.outcomes
    batches = list(source.read_batches())
    tables = [as_table(batch.X) for batch in batches]
    bounds = compute_offsets([table.n_rows for table in tables])
    rng = np.random.default_rng(0)
    shuffled_rows = rng.permutation(np.flatnonzero(outcomes.weights))
    if groups is not None:
        group_order = rng.permutation(groups.max() + 1)[groups[shuffled_rows]]
        shuffled_rows = shuffled_rows[np.argsort(group_order, kind="stable")]
    max_rows = min(_MAX_SEARCH_ROWS, _MAX_SEARCH_CELLS // max(tables[0].n_columns, 1))
    search_rows, search_set, test_rows, test_set = _split_rows(row_margins, shuffled_rows, max_rows)
    if not len(search_rows) or not len(test_rows) or not tables[0].n_columns:
        return ()
    if groups is not None:
        log_odds = recalibrate_outcomes(outcomes).log_odds
        residuals = outcomes.weights * (outcomes.observed - expit(log_odds))
        test_set = test_set.scale_variance(compute_design_effect(residuals, groups))

    chunks = np.split(search_rows, np.searchsorted(search_rows, bounds[1:-1]))
    search_tables = [
        as_table(take_rows(batch.X, rows - start))
        for batch, rows, start in zip(batches, chunks, bounds, strict=False)
        if len(rows)
    ]
    schema = get_input_schema(model)
    features = bin_features(search_tables, schema)
    if not features:
        return ()
    codes = np.array([feature.encode_tables(search_tables) for feature in features])
    rules = list(_generate_rules(RuleSearch(features, codes), search_set))

    masks = [np.concatenate([compute_rule_mask(rule, table) for table in tables]) for rule in rules]
    test_masks = [mask[test_rows] for mask in masks]
    confirmed_tests = _confirm_segments(test_set, test_masks, len(rules), alpha)
    recalibrated = recalibrate_outcomes(outcomes) if confirmed_tests else outcomes
    segments = []
    for index, result in confirmed_tests:
        rule = " and ".join(_format_condition(item, tables, schema) for item in rules[index])
        segment = _build_segment(rule, outcomes, recalibrated, masks[index], result)
        segments.append(replace(segment, conditions=rules[index], schema=schema))
    return tuple(segments)


def _format_condition(condition: Condition, tables: Sequence[Table], schema: Schema | None) -> str:
    """Return `condition` as text, without its values if it is on an unused identifier."""
    features = schema.locate_features(tables[0]) if schema and schema.features else ()
    column = concatenate_columns([table.get_column(condition.position) for table in tables])
    if condition.position in features or not is_identifier(condition.name, column):
        return str(condition)
    return f"{condition.name} has certain values (withheld as identifiers)"


def evaluate_segments(
    trace: Trace, alpha: float = Limits.significance, design_effect: float = 1.0
) -> dict[Any, WeakSegment]:
    """Test the segments of `trace` as `search_segments` does. Return the weak ones, worst first."""
    if not has_testable_segments(trace):
        return {}
    keys, groups = zip(*trace.segment_outcomes.items(), strict=True)
    outcomes = Outcomes(*map(np.concatenate, zip(*groups, strict=True)))
    outcomes = outcomes.scale_variance(design_effect)
    offsets = compute_offsets([len(group.weights) for group in groups])
    ranges = [slice(*bounds) for bounds in pairwise(offsets)]
    tester = SegmentTester(outcomes)
    raw_tests = [tester.test_segment(rows) for rows in ranges]
    order = [index for index, test in enumerate(raw_tests) if test.p_value * len(keys) < alpha]
    order.sort(key=lambda index: -raw_tests[index].gain)
    segments = {}
    candidates = [ranges[index] for index in order]
    for index, result in _confirm_segments(outcomes, candidates, len(keys), alpha):
        key = keys[order[index]]
        rule = f"{trace.segment_column or 'segment'} is {'missing' if key is None else repr(key)}"
        segment = _build_segment(rule, outcomes, tester.outcomes, candidates[index], result)
        segments[key] = replace(segment, n_rows=trace.segments[key].n_rows)
    return segments


def has_testable_segments(trace: Trace) -> bool:
    """Return whether there are several segments, unless all are single-class, as for by=y."""
    return len(trace.segment_outcomes) > 1 and any(
        np.count_nonzero(part.class_totals) > 1 for part in trace.segments.values()
    )


def _split_rows(
    row_margins: Margins, rows: Ints, max_rows: int
) -> tuple[Ints, Outcomes, Ints, Outcomes]:
    """Split shuffled `rows` into indices and outcomes to search (up to `max_rows`) and to test."""
    outcomes = row_margins.outcomes
    if not (row_margins.conventions.weights_are_counts and are_exact_integers(outcomes.weights)):
        search_rows, test_rows = map(np.sort, np.split(rows, [min(len(rows) // 2, max_rows)]))
        search_set, test_set = outcomes.select_rows(search_rows), outcomes.select_rows(test_rows)
        return search_rows, search_set, test_rows, test_set
    # Split each count binomially: a split by row would separate a group's events from the rest.
    search_rows, test_rows = np.sort(rows[:max_rows]), np.sort(rows)
    search_counts = np.zeros(len(outcomes.weights))
    counts = outcomes.weights[search_rows].astype(int)
    search_counts[search_rows] = np.random.default_rng(0).binomial(counts, 0.5)
    test_counts = outcomes.weights - search_counts
    search_rows = search_rows[search_counts[search_rows] > 0]
    test_rows = test_rows[test_counts[test_rows] > 0]
    search = outcomes._replace(weights=search_counts, variance_weights=search_counts)
    test = outcomes._replace(weights=test_counts, variance_weights=test_counts)
    return search_rows, search.select_rows(search_rows), test_rows, test.select_rows(test_rows)


def _generate_rules(search: RuleSearch, outcomes: Outcomes) -> Iterator[tuple[Condition, ...]]:
    """Yield rules, correcting the log-odds for each so that the next one is different."""
    tester = SegmentTester(outcomes)
    for _ in range(_MAX_RULES):
        if (rule := search.find_best_rule(tester.outcomes)) is None:
            return
        conditions, mask = rule
        yield conditions
        tester = tester.correct_segment(mask, tester.test_segment(mask))


def _confirm_segments(
    outcomes: Outcomes, segments: Sequence[Any], n_tests: int, alpha: float
) -> list[tuple[int, LikelihoodRatioResult]]:
    """Return the index and test of each segment that is weak given earlier ones, worst first."""
    tester = SegmentTester(outcomes)
    confirmed_tests = []
    for index, rows in enumerate(segments):
        result = tester.test_segment(rows)
        p_value = result.p_value * n_tests
        if p_value < alpha and result.size >= _MIN_EFFECT_SIZE:
            confirmed_tests.append((index, result._replace(p_value=p_value)))
            tester = tester.correct_segment(rows, result)
    return sorted(confirmed_tests, key=lambda pair: -pair[1].gain)


def _build_segment(
    rule: str, outcomes: Outcomes, recalibrated: Outcomes, rows: Any, result: LikelihoodRatioResult
) -> WeakSegment:
    """Combine the weighted rates of the selected `rows` with their test `result`."""
    segment = outcomes.select_rows(rows)
    return WeakSegment(
        rule=rule,
        n_rows=int(np.count_nonzero(segment.weights)),
        share=float(segment.weights.sum() / outcomes.weights.sum()),
        observed=float(np.average(segment.observed, weights=segment.weights)),
        predicted=float(np.average(expit(segment.log_odds), weights=segment.weights)),
        expected=float(np.average(expit(recalibrated.log_odds[rows]), weights=segment.weights)),
        p_value=result.p_value,
        size=result.size,
        slope=result.slope,
    )
