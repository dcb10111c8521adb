"""The passes of a trace: one to accumulate, then refinement of the quantiles and the AUC."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial, reduce
from threading import get_ident
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from marginboost.ensemble.model import Ensemble
from marginboost.sources.batches import Batch, make_no_rows_error
from marginboost.sources.columns import sort_categories
from marginboost.tracking.conventions import Conventions, compute_error_limit, compute_upper_limit
from marginboost.tracking.engine.accumulator import AccumulatorConfig, MetricAccumulator
from marginboost.tracking.engine.auc import SCORE_BYTES_PER_ROUND, AucRefiner, ScoreHistograms
from marginboost.tracking.engine.inputs import (
    InputBatch,
    LeafCache,
    RoundSpan,
    Segment,
    check_segment_count,
)
from marginboost.tracking.engine.quantiles import QuantileRefiner
from marginboost.tracking.engine.small_segments import RankStatistics, SmallSegmentRefiner
from marginboost.tracking.engine.tiled_scoring import Chunk
from marginboost.tracking.histogram import BINS
from marginboost.tracking.metrics import Series
from marginboost.tracking.scales import Scale, mirror_thresholds
from marginboost.utils import formatting
from marginboost.utils.arrays import BufferPool, RowIndex
from marginboost.utils.errors import InputError, Parameter
from marginboost.utils.parallel import map_in_order

_MAX_HISTOGRAM_BYTES = 1 << 30
# Above these limits, score histograms are omitted and refinement passes compute the AUC.
_MAX_SCORE_BYTES = 1 << 29
_SCORE_BYTES_PER_ROW = 4096
_MIN_BUDGET_ROWS = 1 << 14  # A smaller batch gets the memory budget of this row count.
_BYTES_PER_CLASS = 24
_MIN_ROWS_FOR_FINE_BINS = 100_000
_FINE_BINS, _FINEST_BINS = 4 * BINS, 16 * BINS
_MAX_FINE_QUANTILES = 6  # More quantiles than this use `_FINEST_BINS`.
_MAX_FINE_BINS = 3 << 20  # Total over all rounds.
_MAX_QUANTILES = 1 << 21  # Refinement uses a few hundred bytes per quantile.
_MAX_RESULT_BYTES = 1 << 29  # Total over all threads.
# Costs per row, in units of applying one split: ranking a feature, and touching new memory.
_SPLITS_PER_FEATURE = 30
_SPLITS_PER_STORED_LEAF = 24
_MAX_LEAF_BYTES = 1 << 27  # Rows beyond this are routed through the trees again in each pass.

type Accumulators = dict[Segment, MetricAccumulator]
type BatchBinder = Callable[[Batch], InputBatch]
type Queries = Sequence[RefinementQuery]
type Results = list[PartialResult]


@dataclass(frozen=True)
class TraceRequest:
    """The validated options of a trace."""

    conventions: Conventions
    scale: Scale
    thresholds: tuple[float, ...]
    quantiles: tuple[float, ...]
    n_threads: int
    deployed_round: int | None


class GroupResult(NamedTuple):
    """The metrics of one span, for the whole sample or for one segment."""

    accumulator: MetricAccumulator
    series: Series


class _FirstPass(NamedTuple):
    """The sums by segment and, if the sample has segments, the scores of all of them."""

    accumulators: Accumulators
    all_scores: ScoreHistograms


class PartialResult(Protocol):
    """The counts that one thread collects in a refinement pass."""

    def add(self, segment: Segment, chunk: Chunk) -> None: ...

    def merge(self, other: Self) -> Self: ...


class RefinementQuery(Protocol):
    """The brackets of a `Refiner` that one pass fills. It may be pickled for Dask workers."""

    @property
    def n_rounds(self) -> int:
        """The number of leading rounds that the pass must score."""

    @property
    def result_bytes(self) -> int:
        """The approximate size of an empty `PartialResult`."""

    def needs_segment(self, segment: Segment) -> bool: ...

    def create_result(self) -> Any: ...


class Refiner(Protocol):
    def build_query(self) -> RefinementQuery | None:
        """Return the query for the next pass, or None if every target is resolved."""

    def narrow_bounds(self, result: Any, n_threads: int) -> None:
        """Narrow each bracket using `result`, the merged counts of the last pass."""


def measure_span(
    span: RoundSpan, request: TraceRequest
) -> tuple[GroupResult, dict[Segment, GroupResult]]:
    """Return the metrics of `span` for the whole sample and for each segment."""
    config = _build_config(span, request)
    deployed_round = request.deployed_round or span.round_offset + span.n_rounds
    outcome_round = deployed_round - span.round_offset
    has_segments = span.source.metadata.has_segments
    has_outcomes = has_segments and 0 < outcome_round <= span.n_rounds
    options = config, len(request.quantiles), outcome_round * has_outcomes
    # Quantiles and segments need further passes over all rounds.
    is_reread = span.source.single_batch is not None and (request.quantiles or has_segments)
    keeps_leaves = is_reread and _is_routing_slow(span.model)
    leaf_cache = LeafCache(_MAX_LEAF_BYTES if keeps_leaves else 0)
    bind_batch = partial(InputBatch, span.model, shifts=span.shifts, leaf_cache=leaf_cache)
    task = partial(_accumulate_batch, bind_batch, *options)
    source, prepare = span.source, span.model.prepare_rows
    first_pass = source.reduce_prepared(prepare, task, _merge_first_passes, request.n_threads)
    accumulators = first_pass.accumulators
    leaf_cache.close_to_new_chunks()
    if not accumulators:
        raise make_no_rows_error()
    _check_size(len(accumulators), config, len(request.quantiles))
    segments = _sort_segments(accumulators) if has_segments else {}
    overall = MetricAccumulator.from_config(config) if segments else accumulators[None]
    overall = reduce(MetricAccumulator.merge, segments.values(), overall)
    if segments:
        overall.scores = first_pass.all_scores
    run_refiners = partial(_run_refiners, span, leaf_cache, request.n_threads)
    overall_ranks, segment_ranks = _rank_groups(config, overall, segments, request, run_refiners)
    return _build_result(span, overall, overall_ranks), {
        segment: _build_result(span, stats, segment_ranks[segment])
        for segment, stats in segments.items()
    }


def _rank_groups(
    config: AccumulatorConfig,
    overall: MetricAccumulator,
    segments: Accumulators,
    request: TraceRequest,
    run_refiners: Callable[[Sequence[Refiner]], None],
) -> tuple[RankStatistics, dict[Segment, RankStatistics]]:
    """Return the quantiles and the AUC of the whole sample, and of each segment."""
    small_segments = SmallSegmentRefiner(segments, np.array(request.quantiles))
    others = [segment for segment in segments if segment not in small_segments.segments]
    groups = {segment: group for group, segment in enumerate(others, 1)}
    by_group = [overall, *(segments[segment] for segment in others)]
    quantile_refiner = QuantileRefiner(config, by_group, groups, request.quantiles)
    auc_refiner = AucRefiner(by_group, groups)
    run_refiners([small_segments, quantile_refiner, auc_refiner])
    columns = quantile_refiner.values, auc_refiner.auc, auc_refiner.variance
    overall_ranks, *other_ranks = map(RankStatistics, *columns, strict=True)
    return overall_ranks, small_segments.resolved | dict(zip(others, other_ranks, strict=True))


def _is_routing_slow(model: Ensemble) -> bool:
    """Return whether finding a row's leaves costs more than the memory to store them."""
    if model.forest is None:
        return True
    n_trees = model.forest.n_trees
    n_splits = (len(model.forest.feature) - n_trees) // 2
    cost = n_splits + _SPLITS_PER_FEATURE * len(model.forest.used_features)
    return cost > _SPLITS_PER_STORED_LEAF * n_trees


def _build_config(span: RoundSpan, request: TraceRequest) -> AccumulatorConfig:
    """Convert `request` to per-round limits on the raw margin and other kernel settings."""
    unit = np.ones(span.n_rounds) * request.scale.get_unit(span.total_weight)
    thresholds = mirror_thresholds(request.thresholds)
    tails = [compute_upper_limit(threshold, unit, span.tolerance) for threshold in thresholds]
    error_limit = compute_error_limit(span.tolerance, request.conventions.ties)
    return AccumulatorConfig(
        limits=np.stack([error_limit, *tails], axis=1),
        unit=unit,
        tolerance=span.tolerance,
        link_factor=span.link.factor,
        is_vote_fraction=span.link.is_vote_fraction,
        max_abs_margin=request.scale.max_margin,
        n_bins=_choose_bin_count(span, request.quantiles),
        n_classes=len(span.model.classes),
        weights_are_counts=bool(request.conventions.weights_are_counts),
    )


def _choose_bin_count(span: RoundSpan, quantiles: tuple[float, ...]) -> int:
    """Return the bin count. Finer bins give narrower quantile brackets, which can save a pass."""
    batch = span.source.single_batch
    n_rows = getattr(batch and batch.X, "shape", [_MIN_ROWS_FOR_FINE_BINS])[0]
    if not quantiles or n_rows < _MIN_ROWS_FOR_FINE_BINS or span.source.metadata.has_segments:
        return BINS
    n_bins = _FINEST_BINS if len(quantiles) > _MAX_FINE_QUANTILES else _FINE_BINS
    while n_bins > BINS and n_bins * span.n_rounds > _MAX_FINE_BINS:
        n_bins //= 2
    return n_bins


def _accumulate_batch(
    bind_batch: BatchBinder,
    config: AccumulatorConfig,
    n_quantiles: int,
    outcome_round: int,
    batch: Batch,
    n_threads: int,
) -> _FirstPass:
    """Accumulate `batch` by segment. Outcomes are summed at `outcome_round`, unless it is 0."""
    rows = bind_batch(batch)
    n_rounds = len(config.unit)
    _check_size(len(rows.segments), config, n_quantiles)
    budget = min(_MAX_SCORE_BYTES, _SCORE_BYTES_PER_ROW * max(rows.n_rows, _MIN_BUDGET_ROWS))
    max_histograms = budget // (n_rounds * SCORE_BYTES_PER_ROUND) * (config.n_classes == 2)
    # If there is no room for every segment's scores, they are pooled for the whole sample's AUC.
    is_pooled = 0 < max_histograms < len(rows.segments)
    scores: dict[Segment, dict[int, ScoreHistograms]] = defaultdict(dict)
    buffer_pool = BufferPool()

    def accumulate_block(task: tuple[Segment, RowIndex]) -> tuple[Segment, MetricAccumulator]:
        """Accumulate one block's metrics, adding its scores to this thread's histograms."""
        segment, block = task
        by_thread = scores[None if is_pooled else segment]
        if get_ident() not in by_thread:
            by_thread[get_ident()] = ScoreHistograms.from_shape(n_rounds, max_histograms > 0)
        stats = MetricAccumulator.from_config(config, buffer_pool)
        for _, chunk in rows.iter_chunks(rows.sort_by_label(block)):
            if outcome_round:
                stats.add_outcomes(chunk, config, outcome_round)
            stats.add(chunk, config, by_thread[get_ident()])
        return segment, stats

    accumulators: Accumulators = {}
    for segment, stats in map_in_order(accumulate_block, rows.split_blocks(), n_threads):
        if accumulators.setdefault(segment, stats) is not stats:
            accumulators[segment].merge(stats)
            buffer_pool.release(stats.bins)
    merged = {key: reduce(ScoreHistograms.merge, parts.values()) for key, parts in scores.items()}
    for segment, stats in accumulators.items():
        stats.scores = merged[None].without_cells() if is_pooled else merged[segment]
    all_scores = ScoreHistograms.from_shape(n_rounds, with_cells=False)
    if batch.segment is not None:
        all_scores = reduce(ScoreHistograms.merge, merged.values(), all_scores)
    return _FirstPass(accumulators, all_scores)


def _merge_first_passes(first: _FirstPass, second: _FirstPass) -> _FirstPass:
    accumulators = _merge_accumulators(first.accumulators, second.accumulators)
    return _FirstPass(accumulators, first.all_scores.merge(second.all_scores))


def _merge_accumulators(accumulators: Accumulators, others: Accumulators) -> Accumulators:
    """Merge `others` into `accumulators` by segment, within the limits on memory."""
    for segment, stats in others.items():
        if segment in accumulators:
            accumulators[segment].merge(stats)
            continue
        accumulators[segment] = deepcopy(stats)
        _check_histograms(len(accumulators), *stats.by_class.shape)
        if len(accumulators) * len(stats.rounds) * SCORE_BYTES_PER_ROUND > _MAX_SCORE_BYTES:
            accumulators[segment].scores = stats.scores.without_cells()
    return accumulators


def _sort_segments(accumulators: Accumulators) -> Accumulators:
    """Order the segments with None last, rejecting any whose variance weight underflows."""
    for segment, stats in accumulators.items():
        if stats.variance_weight < np.finfo(np.float64).tiny:
            name = formatting.format_segment_name(segment)
            raise InputError(
                "The ",
                Parameter("sample_weight"),
                f" of segment {name} is too small relative to the other segments: its variance "
                "underflows. Trace those rows separately.",
            )
    order: list[Segment] = [*sort_categories(key for key in accumulators if key is not None), None]
    return {segment: accumulators[segment] for segment in order if segment in accumulators}


def _check_size(n_segments: int, config: AccumulatorConfig, n_quantiles: int) -> None:
    """Raise `InputError` if the trace needs too many histograms or quantiles."""
    n_rounds = len(config.unit)
    _check_histograms(n_segments, n_rounds, config.n_classes)
    if n_segments * n_rounds * n_quantiles > _MAX_QUANTILES:
        raise InputError(
            f"{n_segments:,} segments times {n_rounds:,} rounds times {n_quantiles:,} quantiles "
            f"exceeds the limit of {_MAX_QUANTILES:,} quantiles. Request fewer with ",
            Parameter("quantiles"),
            ", or group the segments.",
        )


def _check_histograms(n_segments: int, n_rounds: int, n_classes: int) -> None:
    """Raise `InputError` if there are too many segments, or their histograms are too large."""
    check_segment_count(n_segments)
    limit = _MAX_HISTOGRAM_BYTES // max(BINS * 8, n_classes * _BYTES_PER_CLASS)
    if n_segments > 1 and n_segments * n_rounds > limit:
        raise InputError(
            f"{n_segments} segments times {n_rounds:,} rounds exceeds the limit of {limit:,} "
            "histograms. Group the segments."
        )


def _build_result(span: RoundSpan, stats: MetricAccumulator, ranks: RankStatistics) -> GroupResult:
    """Assemble one group's per-round series, reducing the histograms to `BINS` bins."""
    n_rounds, n_bins = stats.bins.shape
    series = Series(
        total_weight=np.full(n_rounds, np.nan) if span.total_weight is None else span.total_weight,
        tolerance=span.tolerance,
        shifts=span.shifts,
        sums=stats.rounds,
        by_class=stats.by_class,
        tail_weights=stats.tail_weights,
        quantiles=ranks.quantiles,
        auc=ranks.auc,
        auc_variance=ranks.auc_variance,
        bins=stats.bins if n_bins == BINS else stats.bins.reshape(n_rounds, BINS, -1).sum(axis=2),
        bin_width=stats.rounds["width"] * n_bins / BINS,
    )
    return GroupResult(stats, series)


def _run_refiners(
    span: RoundSpan, leaf_cache: LeafCache, n_threads: int, refiners: Sequence[Refiner]
) -> None:
    """Run passes until all `refiners` finish. They share each pass, so rows are routed once."""
    while queries := {refiner: query for refiner in refiners if (query := refiner.build_query())}:
        # The first pass has already verified these rows against the model's library.
        n_rounds = max(query.n_rounds for query in queries.values())
        model = span.model.truncate_rounds(n_rounds).without_verification()
        bind_batch = partial(InputBatch, model, shifts=span.shifts, leaf_cache=leaf_cache)
        task = partial(_query_batch, bind_batch, tuple(queries.values()))
        results = span.source.reduce_prepared(model.prepare_rows, task, _merge_results, n_threads)
        for refiner, result in zip(queries, results, strict=True):
            refiner.narrow_bounds(result, n_threads)


def _query_batch(
    bind_batch: BatchBinder, queries: Queries, batch: Batch, n_threads: int
) -> Results:
    """Run `queries` on one batch, with the thread count limited by their result sizes."""
    rows = bind_batch(batch)
    segments = {key for key in rows.segments if any(query.needs_segment(key) for query in queries)}
    blocks = [block for block in rows.split_blocks() if block[0] in segments]
    max_threads = _MAX_RESULT_BYTES // sum(query.result_bytes for query in queries)
    count = max(min(n_threads, len(blocks), max_threads), 1)
    parts = [blocks[thread::count] for thread in range(count)]
    return reduce(_merge_results, map_in_order(partial(_query_blocks, rows, queries), parts, count))


def _query_blocks(
    input_batch: InputBatch, queries: Queries, blocks: Sequence[tuple[Segment, RowIndex]]
) -> Results:
    """Return one result per query over `blocks`, resetting the scores between queries."""
    results: Results = [query.create_result() for query in queries]
    for segment, block in blocks:
        for _, chunk in input_batch.iter_chunks(input_batch.sort_by_label(block)):
            initial_scores = chunk.scores.copy()
            for query, result in zip(queries, results, strict=True):
                if query.needs_segment(segment):
                    result.add(segment, chunk)
                    chunk.scores[:] = initial_scores
    return results


def _merge_results(results: Results, others: Results) -> Results:
    return [result.merge(other) for result, other in zip(results, others, strict=True)]
