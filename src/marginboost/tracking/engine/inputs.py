"""Validation of a model and a labelled sample, and their division into chunks for the kernels."""

import copy
import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from marginboost.ensemble.calibrated import compute_booster_shift
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import Leaves, compute_intercept_weight, count_outputs
from marginboost.ensemble.link import Link
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model, get_input_schema
from marginboost.importers.import_cache import import_for_rows
from marginboost.importers.votes import Votes
from marginboost.sources.batches import Batch, Source, make_memory_source, require_length
from marginboost.sources.columns import Category, is_pandas, read_categories, sort_categories
from marginboost.sources.factory import open_source
from marginboost.sources.schema import Schema
from marginboost.sources.table import as_table
from marginboost.tracking.conventions import BaseRateCutoff, CorrectedCutoff, compute_tolerance
from marginboost.tracking.engine.tiled_scoring import TILE_ROWS, Chunk
from marginboost.tracking.scales import BASE_RATE, Scale
from marginboost.utils.arrays import (
    BufferPool,
    Floats,
    Ints,
    RowIndex,
    allocate_aligned,
    count_rows,
    find_weighted_rows,
    split_rows,
)
from marginboost.utils.errors import InputError, Parameter, format_values, make_parameter_error

MAX_SEGMENTS = 1000
_MIN_BLOCKS = 16  # For load balancing across threads.
_BLOCK_ROWS = 4096, 32_768  # (min, max). Each block fills separate histograms, merged later.
# Each chunk loads every round's histograms into the cache, which favors long chunks. The upper
# limits keep its leaf indices and scores in the cache too.
_CHUNK_ROWS = 8192
_CHUNK_LEAVES = 1 << 24  # Rows times trees.
_CHUNK_SCORES = 1 << 16  # Rows times outputs.
Segment = Category | None


@dataclass(frozen=True)
class RoundSpan:
    """Consecutive rounds that one pass over the rows covers.

    An `Ensemble` is one span. Staged scores have one span per round, with the scores as offsets.

    Attributes
    ----------
    round_offset : int
        The number of rounds before the span.
    total_weight : ndarray of shape (rounds,), optional
        The normalizer after each round, if margins can be normalized.
    tolerance : ndarray of shape (rounds,)
        The rounding error of a raw margin after each round.
    start_weight : float
        The normalizer before the first round of the span.
    shifts : ndarray of shape (rounds,)
        The offset that the cutoff adds to every score after each round.
    link : Link
        The link function, with one factor per round.
    """

    model: Ensemble
    source: Source = field(repr=False)
    round_offset: int
    total_weight: Floats | None
    tolerance: Floats
    start_weight: float
    shifts: Floats
    link: Link

    @property
    def n_rounds(self) -> int:
        return self.model.n_rounds


class ModelOnSample:
    """An imported model and an opened sample: the common input of this package's functions."""

    def __init__(
        self,
        model: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        offset: Any = None,
        cutoff: float | str | None = None,
        n_threads: int = 1,
        *,
        by: Any = None,
        all_columns: bool = False,
    ) -> None:
        if isinstance(model, Votes):
            model = model.build_model(X, y)
        self.model = import_for_rows(model, X)
        self.info = self.model.info.to_booster_info()
        schema = get_input_schema(self.model)
        classes = self.model.classes
        if schema is None and not self.model.has_leaves:
            schema = Schema((), is_foreign=True)
        self.source = open_source(
            X, y, sample_weight, by, offset, schema=schema, classes=classes, all_columns=all_columns
        )
        self.index = X.index if is_pandas(X, "DataFrame") else None
        self.cutoff = self._resolve_cutoff(cutoff, n_threads)

    @property
    def can_normalize(self) -> bool:
        has_offset = self.source.metadata.has_offsets or self.model.live.row_offset is not None
        return not has_offset and self.model.total_weight is not None

    def with_cutoff(self, cutoff: float) -> ModelOnSample:
        sample = copy.copy(self)
        sample.cutoff = cutoff
        return sample

    def resolve_scale(self, name: str | None = None) -> Scale:
        """Return the scale `name`, checking that it applies, or the model's default if None."""
        if name is not None:
            return Scale.from_name(name).require_defined(self.can_normalize, self.info.is_log_odds)
        return Scale.get_default(self.can_normalize, self.info.is_real_log_odds)

    def _resolve_shifts(self, link: Link, n_classes: int) -> Floats:
        """Return each round's shift. A calibrated model's cutoff is not on its booster's scale."""
        if self.model.live.calibrator is None:
            return self._compute_shifts(link, n_classes)
        return np.asarray(compute_booster_shift(self.model, link, self.cutoff))

    def iter_spans(self) -> Iterator[RoundSpan]:
        """Iterate over one span of all rounds for an `Ensemble`, or else one span per stage."""
        if not isinstance(self.model, Ensemble):
            return self._iter_staged_spans(self.model)
        model = self.model
        n_classes = len(model.classes)
        rounds = np.arange(1, model.n_rounds + 1)
        link = Link.from_info(self.info, rounds, model.total_weight, n_classes)
        shifts = self._resolve_shifts(link, n_classes)
        intercept = model.get_intercept(self.source.metadata.has_offsets)
        start_weight = compute_intercept_weight(intercept + shifts[0])
        # A shift that changes between rounds changes the margins, so it adds to the round weight.
        round_weights = model.alphas + np.abs(np.diff(shifts, prepend=shifts[0]))
        total = np.cumsum(np.append(start_weight, round_weights))[1:]
        if not total[-1] < 1e300:
            raise InputError("The sum of the round weights exceeds 1e300. Rescale them.")
        tolerance = compute_tolerance(total if self.can_normalize else total + 1)
        normalizer = total if self.can_normalize else None
        span = RoundSpan(model, self.source, 0, normalizer, tolerance, start_weight, shifts, link)
        return iter([span])

    def compute_unit_and_shift(self, scale: Scale, round_number: int) -> tuple[float, float]:
        """Return the raw value of 1 on `scale`, and the cutoff's shift, after a 1-based round."""
        spans = self.iter_spans()
        span = next(item for item in spans if round_number <= item.round_offset + item.n_rounds)
        index = round_number - 1 - span.round_offset
        total_weight = None if span.total_weight is None else float(span.total_weight[index])
        return float(scale.get_unit(total_weight)), float(span.shifts[index])

    def _compute_shifts(self, link: Link, n_classes: int) -> Floats:
        return compute_cutoff_shifts(link, self.info, self.cutoff, n_classes)

    def _resolve_cutoff(self, cutoff: Any, n_threads: int) -> float | None:
        """Return `cutoff` as a validated probability, the base rate or the model's default."""
        if cutoff is None:
            return (
                None
                if self.info.cutoff is None
                else self._correct_cutoff(self.info.cutoff, n_threads)
            )
        if isinstance(cutoff, str) and cutoff == BASE_RATE:
            return self._compute_base_rate(n_threads)
        if not isinstance(cutoff, Real) or not 0 < float(cutoff) < 1:
            requirement = f"a probability between 0 and 1, or {BASE_RATE!r}"
            raise make_parameter_error("cutoff", requirement, cutoff)
        if isinstance(cutoff, BaseRateCutoff):
            return cutoff
        return self._correct_cutoff(float(cutoff), n_threads)

    def _correct_cutoff(self, cutoff: float, n_threads: int) -> float:
        """Attach the probability that sets the error costs, if training rebalanced two classes."""
        info, classes = self.model.info, self.model.classes or ()
        if info.class_weights is None or info.link == "normalized softmax" or len(classes) != 2:
            return cutoff
        totals = np.ones(2)
        if not isinstance(info.class_weights, tuple):  # The weights depend on the class totals.
            try:
                label_weights = self.source.reduce_batches(
                    _sum_label_weights, operator.add, n_threads
                )
            except InputError:  # Without labels, there is no cost.
                return cutoff
            totals = np.array([label_weights[label] for label in classes], np.float64)
        if not totals.all():
            return cutoff
        return CorrectedCutoff.from_class_factors(cutoff, info.compute_class_factors(totals))

    def _compute_base_rate(self, n_threads: int) -> BaseRateCutoff:
        """Sum the weights by label in one pass, and return the cutoff at the base rate."""
        label_weights = self.source.reduce_batches(_sum_label_weights, operator.add, n_threads)
        classes = self.model.classes or sort_categories(label_weights)
        self.info.check_cutoff_applies(max(len(classes), 2))
        totals = np.array([label_weights[label] for label in classes], np.float64)
        if np.count_nonzero(totals) < 2:
            expected, actual = format_values(classes), format_values(label_weights)
            message = f"A base rate needs rows of both {expected}, but the labels are {actual}."
            raise InputError(f"{message} Pass a probability as ", Parameter("cutoff"), ".")
        slope, total_weight = 1.0, self.model.total_weight
        info = self.model.info  # The cutoff is on the deployed scale, after any calibrator.
        if info.link == "normalized softmax" and total_weight is not None and not info.calibrator:
            slope = Link.from_info(self.info, len(total_weight), total_weight[-1], 2).factor / 2
        class_factors = info.compute_class_factors(totals)
        return BaseRateCutoff.from_class_totals(totals, class_factors, slope)

    def _iter_staged_spans(self, model: Model) -> Iterator[RoundSpan]:
        """Yield one span per stage, passing its scores as the offsets of a zero model."""
        batch = self.source.single_batch
        if batch is None:
            raise InputError(f"{self.info.kind} can be traced only on data in memory.")
        magnitudes: list[float] = []
        classes: Sequence[Category] = ()
        for index, scores in enumerate(model.staged_scores(batch.X)):
            if not index:
                classes = model.classes or _infer_classes(batch, scores)
                offset = np.zeros(scores.shape)
                if batch.offset is not None:
                    offset = self.info.read_offset(batch.offset, scores.shape)
                stage = _make_zero_model(classes)
                if batch.y is not None:
                    batch = replace(batch, y=batch.read_labels(len(scores)))
            if scores.shape != (len(offset), stage.leaves.n_outputs):
                raise InputError(
                    f"Stage {index + 1} has shape {scores.shape}, but there are {len(offset)} "
                    f"rows and {len(classes)} classes."
                )
            ranges = np.abs(scores) if scores.shape[1] == 1 else np.ptp(scores, axis=1)
            magnitude = float(ranges.max(initial=0.0))
            if model.total_weight is not None:
                if magnitude > model.total_weight[index] * (1 + 1e-6):
                    raise InputError(f"Stage {index + 1} has a score beyond its total_weight.")
                magnitude = model.total_weight[index]
            rounds = np.array([index + 1])
            link = Link.from_info(self.info, rounds, np.array([magnitude]), len(classes))
            shifts = self._resolve_shifts(link, len(classes))
            magnitudes.append(magnitude + abs(shifts[0]))
            total = np.array(magnitudes[-1:]) if self.can_normalize else None
            rows = replace(batch, X=np.empty((len(scores), 0)), offset=scores + offset)
            tolerance = compute_tolerance(magnitudes)[-1:]
            start_weight = magnitudes[-2] if index else abs(shifts[0])
            source = make_memory_source(rows)
            yield RoundSpan(stage, source, index, total, tolerance, start_weight, shifts, link)


class LeafCache:
    """Leaf indices that the first pass over an in-memory batch keeps for the later passes."""

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._chunks: dict[tuple[int, int], Ints] = {}

    def get_leaves(self, rows: RowIndex) -> Ints | None:
        return self._chunks.get(self._make_key(rows))

    def try_store(self, rows: RowIndex, leaf_indices: Ints) -> bool:
        """Keep `leaf_indices` if there is room. A race between threads exceeds it by one chunk."""
        if leaf_indices.nbytes > self._free_bytes:
            return False
        self._free_bytes -= leaf_indices.nbytes
        self._chunks[self._make_key(rows)] = leaf_indices
        return True

    def close_to_new_chunks(self) -> None:
        self._free_bytes = 0

    @staticmethod
    def _make_key(rows: RowIndex) -> tuple[int, int]:
        """Identify a chunk by its first row and length, since all passes order the rows alike."""
        return int(rows.start if isinstance(rows, slice) else rows[0]), count_rows(rows)


class InputBatch:
    """One batch, validated and bound to a model."""

    def __init__(
        self,
        model: Ensemble,
        batch: Batch,
        shifts: Floats,
        all_rows: bool = False,
        leaf_cache: LeafCache | None = None,
    ) -> None:
        self._leaf_cache = leaf_cache or LeafCache(0)
        self.leaves = model.leaves
        self.batch = batch
        self.shifts = shifts
        self.bound = model.bind_rows(batch.X, batch.offset)
        self.n_rows = n_rows = self.bound.n_rows
        self.labels = batch.encode_labels(model.classes, n_rows, all_rows)
        self.weights = batch.read_weights(n_rows)
        self._buffer_pool = BufferPool()
        limit = min(_CHUNK_LEAVES // self.leaves.n_trees, _CHUNK_SCORES // self.leaves.n_outputs)
        self.chunk_rows = int(np.clip(limit // TILE_ROWS * TILE_ROWS, TILE_ROWS, _CHUNK_ROWS))

    @cached_property
    def segments(self) -> dict[Segment, RowIndex]:
        """The rows of nonzero weight by segment. The key None is a missing segment, or all rows."""
        weighted_rows = find_weighted_rows(self.weights, self.n_rows)
        if self.batch.segment is None:
            return {None: weighted_rows} if count_rows(weighted_rows) else {}
        column = read_categories(self.batch.segment, "by")
        require_length(len(column), self.n_rows, "by")
        check_segment_count(len(column.list_observed()))
        codes = column.codes[weighted_rows] + np.int32(1)
        counts = np.bincount(codes)
        keys = codes.astype(np.min_scalar_type(len(counts)))  # Short integers sort in linear time.
        order = np.arange(self.n_rows)[weighted_rows][np.argsort(keys, kind="stable")]
        groups = zip([None, *column.categories], np.split(order, np.cumsum(counts)), strict=False)
        return {segment: rows for segment, rows in groups if len(rows)}

    def split_blocks(self) -> list[tuple[Segment, RowIndex]]:
        """Split each segment into tasks for threads, independently of the thread count."""
        n_tiles = math.ceil(self.n_rows / _MIN_BLOCKS / TILE_ROWS)
        size = int(np.clip(n_tiles * TILE_ROWS, *_BLOCK_ROWS))
        segments = self.segments.items()
        return [(segment, block) for segment, rows in segments for block in split_rows(rows, size)]

    def sort_by_label(self, block: RowIndex) -> Ints:
        """Return the rows of `block` in the order of their labels, so that sums need no masks."""
        order = np.argsort(self.labels[block].astype(np.uint16), kind="stable")  # A radix sort.
        return order + block.start if isinstance(block, slice) else block[order]

    def iter_chunks(self, block: RowIndex) -> Iterator[tuple[RowIndex, Chunk]]:
        """Yield the row indices and the `Chunk` of each part of `block`, with the initial scores.

        A chunk's `leaf_indices` is valid only until the next chunk is requested.
        """
        leaves = self.leaves
        trees = leaves.round_start, leaves.leaf_start, leaves.value, leaves.output
        for rows in split_rows(block, self.chunk_rows):
            n_rows = count_rows(rows)
            # The padding maps the score rows of different classes to different cache sets.
            scores = allocate_aligned((leaves.n_outputs, n_rows + 8))
            scores[:] = self.bound.intercept[:, None]
            if self.bound.offset is not None:
                scores[:, :n_rows] += self.bound.offset[rows].T
            weights = allocate_aligned((n_rows,))
            weights[:] = 1.0 if self.weights is None else self.weights[rows]
            leaf_indices = self._leaf_cache.get_leaves(rows)
            is_cached = leaf_indices is not None
            if leaf_indices is None:
                leaf_indices = self.bound.find_leaves(rows, self._buffer_pool)
                is_cached = self._leaf_cache.try_store(rows, leaf_indices)
            labels, margins = self.labels[rows], allocate_aligned((TILE_ROWS,))
            yield rows, Chunk(leaf_indices, *trees, labels, weights, scores, self.shifts, margins)
            if not is_cached:
                self._buffer_pool.release(leaf_indices)


def compute_cutoff_shifts(
    link: Link, info: ModelInfo, cutoff: float | None, n_classes: int
) -> Floats:
    """Return what `cutoff` adds to a score, for each of the factors of `link`."""
    if isinstance(cutoff, BaseRateCutoff) and info.link == "normalized softmax":
        # A row of average risk has the same score in every round, unlike its probability.
        link, cutoff = link._replace(factor=np.full_like(link.factor, 2)), cutoff.weighted_rate
    return np.asarray(link.compute_shift(info, cutoff, n_classes))


def check_segment_count(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise InputError(
            f"by has {count:,} different values; the limit is {MAX_SEGMENTS:,}. Group them first."
        )


def _sum_label_weights(batch: Batch, _n_threads: int) -> Counter[Category]:
    labels = batch.read_labels(0 if batch.y is None else len(read_categories(batch.y, "y")))
    totals = np.bincount(labels.codes, batch.read_weights(len(labels)), len(labels.categories))
    return +Counter(dict(zip(labels.categories, totals.tolist(), strict=True)))


def _infer_classes(batch: Batch, scores: Floats) -> Sequence[Category]:
    """Return the observed labels, or (-1, 1) or 0, 1, ... if some classes are absent."""
    n_classes = max(scores.shape[1], 2)
    if batch.y is None:
        return range(n_classes)
    labels = sort_categories(batch.read_labels(len(scores)).list_observed())
    if len(labels) == n_classes:
        return labels
    for default_classes in ((-1, 1), tuple(range(n_classes))):
        if len(default_classes) == n_classes and set(labels) <= set(default_classes):
            return default_classes
    raise InputError(f"The scores are for {n_classes} classes, y has {len(labels)}: pass classes.")


def _route_to_single_leaf(X: Any) -> Ints:
    return np.zeros((1, as_table(X).n_rows), np.uint8)


def _make_zero_model(classes: Sequence[Category]) -> Ensemble:
    """Return an ensemble of one round that adds 0 to every score."""
    outputs = np.zeros(count_outputs(len(classes)))
    offsets = np.array([0, 1])
    leaves = Leaves(offsets, offsets, np.zeros((1, 1)), np.zeros(1, np.int32), outputs)
    return Ensemble(_route_to_single_leaf, leaves, tuple(classes), None, ModelInfo("staged scores"))
