"""The pass over the rows that computes contributions: mergeable sums, and optionally each row.

An array of contributions has the shape (n_outputs, n_terms, n_rows). Its terms are the features
that the model uses. Sums have two more terms, `BASE` and `TOTAL`.
"""

import warnings
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np

from marginboost.ensemble.info import resolve_round
from marginboost.ensemble.model import BoundRows, Ensemble
from marginboost.ensemble.protocol import get_input_schema
from marginboost.ensemble.tree_shap.explainers import (
    Explainer,
    make_explainer,
    needs_covers,
    require_explainable,
    with_counted_covers,
)
from marginboost.jit.decorators import kernel, subroutine
from marginboost.sources.batches import Batch
from marginboost.sources.factory import open_source
from marginboost.sources.schema import Feature
from marginboost.tracking.scales import Scale
from marginboost.tracking.statistics import Estimate, compute_variance_from_sums
from marginboost.utils.arrays import (
    Floats,
    Ints,
    RowIndex,
    as_readonly,
    compute_effective_size,
    count_rows,
    split_rows,
)
from marginboost.utils.errors import InputError, InputWarning, Parameter
from marginboost.utils.formatting import format_count
from marginboost.utils.parallel import map_in_order

if TYPE_CHECKING:
    from marginboost.tracking.engine.inputs import ModelOnSample

type CoverSource = Literal["model", "background", "sample"]

LAST_STEP_NOTE = "The features are those that the pipeline's steps hand to its classifier."
BASE, TOTAL = -2, -1
# Sums over the rows of a value x with the weight w: w x, w x^2, w^2 x, w^2 x^2 and w |x|.
SUM_WX, SUM_WXX, SUM_WWX, SUM_WWXX, SUM_ABS, N_SUMS = range(6)

# Scores are sums of contributions here. Two that differ by at most this fraction of the model's
# total weight count as tied, so that rounding error does not determine the class.
RELATIVE_TIE_TOLERANCE = 1e-13
_MIN_ROWS_FOR_COVERS = 100  # A lower row count emits a warning.


@dataclass(frozen=True)
class Moments:
    """Weighted sums over a sample's rows.

    Attributes
    ----------
    score : ndarray of shape (n_outputs, n_terms + 2, N_SUMS)
        The sums of the contributions to each output.
    margin : ndarray of shape (1, n_terms + 2, N_SUMS), optional
        The sums of the margin contributions, if the rows have labels.
    """

    n_rows: int
    weight: float
    squared_weight: float
    score: Floats
    margin: Floats | None

    def __post_init__(self) -> None:
        object.__setattr__(self, "score", as_readonly(self.score))
        if self.margin is not None:
            object.__setattr__(self, "margin", as_readonly(self.margin))

    def merge(self, other: Moments) -> Moments:
        return Moments(
            self.n_rows + other.n_rows,
            self.weight + other.weight,
            self.squared_weight + other.squared_weight,
            self.score + other.score,
            None if self.margin is None or other.margin is None else self.margin + other.margin,
        )

    def get_effective_size(self, are_counts: bool) -> float:
        variance_weight = self.weight if are_counts else self.squared_weight
        return float(compute_effective_size(self.weight, variance_weight))

    def compute_totals(self, sums: Floats) -> Floats:
        """Return the mean base and mean total of the first output of `score` or `margin`."""
        return sums[0, BASE:, SUM_WX] / self.weight

    def estimate_mean(self, sums: Floats, are_counts: bool) -> Estimate:
        """Estimate a term's mean from its `sums`, as `statistics.estimate_mean` does from rows."""
        mean = sums[SUM_WX] / self.weight
        if are_counts:  # The variance weights are the weights, which simplifies the formula.
            variance = (sums[SUM_WXX] - mean * sums[SUM_WX]) / self.weight / self.weight
        else:
            moments = self.squared_weight, sums[SUM_WWX], sums[SUM_WWXX]
            variance = compute_variance_from_sums(mean, self.weight, *moments)
        return Estimate.from_biased(mean, variance, self.get_effective_size(are_counts))


@dataclass(frozen=True)
class RowArrays:
    """The per-row output of the pass. Rows are on the last axis of every array.

    Attributes
    ----------
    values : ndarray of shape (n_outputs, n_features, n_rows)
        The contributions of all the model's features, used or not.
    base : ndarray of shape (n_outputs, n_rows)
        The score minus the contributions.
    target, runner_up : ndarray of shape (n_rows,)
        The target class (true, or without labels predicted), and the best of the other classes.
    data : ndarray of shape (n_terms, n_rows)
        The used features, as encoded for the model.
    leaves : ndarray of shape (n_trees or 0, n_rows)
        The leaf indices, stored only if recomputing them would need the model's library.
    """

    values: Floats
    base: Floats
    target: Ints
    runner_up: Ints
    data: Floats
    leaves: Ints

    def __reduce__(self) -> tuple[Any, ...]:
        return RowArrays.from_batches, ([self.to_tuple()],)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(getattr(self, item.name) for item in fields(self))

    @classmethod
    def from_batches(cls, batches: list[tuple[Any, ...]]) -> Self:
        """Concatenate the `to_tuple` of each batch into read-only arrays."""
        columns = zip(*batches, strict=True)
        arrays = (np.concatenate(parts, -1) if parts[1:] else parts[0] for parts in columns)
        return cls(*map(as_readonly, arrays))


def to_margin_terms(values: Floats, target: Ints, runner_up: Ints) -> Floats:
    """Return each row's `values` for class `target` minus `runner_up`, as (n_terms, n_rows)."""
    if len(values) == 1:
        return np.asarray(values[0] * (2.0 * target - 1))
    pair = [np.take_along_axis(values, index[None, None], 0)[0] for index in (target, runner_up)]
    return np.asarray(pair[0] - pair[1])


class BatchResult(NamedTuple):
    """The contributions of one batch, with the names and types of its features."""

    moments: Moments
    rows: RowArrays | None
    names: tuple[str, ...] | None
    columns: tuple[Feature, ...]

    def merge_moments(self, other: BatchResult) -> BatchResult:
        return self._replace(moments=self.moments.merge(other.moments))


@dataclass(frozen=True)
class Attribution:
    """The task that a source runs on each batch, locally or on a worker."""

    model: Ensemble
    explainer: Explainer
    round: int
    scale: Scale
    unit: float  # The raw value of 1 on `scale`.
    shift: float  # The shift that the cutoff adds to the raw score.
    keeps_rows: bool
    covers: CoverSource
    notes: tuple[str, ...]

    @cached_property
    def tie_tolerance(self) -> float:
        """The largest difference, on `scale`, that is attributed to rounding error."""
        return RELATIVE_TIE_TOLERANCE * float(self.model.total_weight[self.round - 1]) / self.unit

    def __call__(self, batch: Batch, n_threads: int, labels: Ints | None = None) -> BatchResult:
        """Explain `batch`. The class indices `labels` override the batch's labels."""
        bound_rows = self.model.bind_rows(batch.X, batch.offset)
        if labels is None and batch.y is not None:
            labels = batch.encode_labels(self.model.classes, bound_rows.n_rows, self.keeps_rows)
        weights = batch.read_weights(bound_rows.n_rows)
        names, columns = self.model.read_features(bound_rows)
        out = self._allocate_rows(len(columns), bound_rows) if self.keeps_rows else None

        def explain_chunk(rows: RowIndex) -> Moments:
            chunk_weights = np.ones(count_rows(rows)) if weights is None else weights[rows]
            return self._explain_chunk(bound_rows, rows, labels, as_readonly(chunk_weights), out)

        shape = self.model.leaves.n_outputs, len(self.explainer.features) + 2, N_SUMS
        margin = None if labels is None else np.zeros((1, *shape[1:]))
        initial = Moments(0, 0.0, 0.0, np.zeros(shape), margin)
        chunks = split_rows(slice(0, bound_rows.n_rows), self.explainer.chunk_size)
        moments = reduce(Moments.merge, map_in_order(explain_chunk, chunks, n_threads), initial)
        return BatchResult(moments, out, names, columns)

    def _allocate_rows(self, n_features: int, bound_rows: BoundRows) -> RowArrays:
        """Allocate the per-row outputs, with `values` of shape (outputs, features, rows)."""
        leaves = self.model.leaves
        n_rows = bound_rows.n_rows
        n_trees = 0 if bound_rows.matrix is not None else int(leaves.round_start[self.round])
        try:
            values = np.zeros((leaves.n_outputs, n_features, n_rows))
        except MemoryError:
            size = f"{n_rows:,} rows and {n_features:,} features"
            hint = "Pass fewer rows, or keep only the means with "
            message = f"The values of {size} do not fit in memory. {hint}"
            raise InputError(message, Parameter("rows", False), ".") from None
        base = np.empty((leaves.n_outputs, n_rows))
        target, runner_up = np.empty(n_rows, np.int32), np.empty(n_rows, np.int32)
        data = np.empty((len(self.explainer.features), n_rows))
        leaf_dtype = np.min_scalar_type(np.diff(leaves.leaf_start).max())
        leaf_indices = np.empty((n_trees, n_rows), leaf_dtype)
        return RowArrays(values, base, target, runner_up, data, leaf_indices)

    def _explain_chunk(
        self,
        bound_rows: BoundRows,
        rows: RowIndex,
        labels: Ints | None,
        weights: Floats,
        out: RowArrays | None,
    ) -> Moments:
        """Sum the contributions of `rows`, and write them to `out` unless it is None."""
        n_rows = len(weights)
        padded_values, mean, data = self.explainer(bound_rows, rows)
        padded_values *= 1 / self.unit
        values = padded_values[:, :, :n_rows]
        base = np.empty((len(values), n_rows))
        base[:] = (bound_rows.intercept + mean)[:, None]
        if bound_rows.offset is not None:
            base += bound_rows.offset[rows].T
        base /= self.unit
        totals = np.stack([base, base + values.sum(axis=1)], axis=1)  # BASE and TOTAL.
        shifted = totals + self.shift / self.unit
        chunk_labels = None if labels is None else labels[rows]
        target, runner_up = self._select_classes(shifted[:, TOTAL], chunk_labels)

        margin = None
        if labels is not None:
            terms = (to_margin_terms(part, target, runner_up)[None] for part in (values, shifted))
            margin = _compute_sums(*terms, weights=weights)
        if out is not None:
            out.values[:, self.explainer.features, rows] = values
            out.base[:, rows] = base
            out.target[rows] = target
            out.runner_up[rows] = runner_up
            out.data[:, rows] = data
            if len(out.leaves):
                out.leaves[:, rows] = bound_rows.find_leaves(rows)[: len(out.leaves)]
        score = _compute_sums(padded_values, totals, weights=weights)
        n_weighted = int(np.count_nonzero(weights))
        squared_weight = float(np.square(weights).sum())
        return Moments(n_weighted, float(weights.sum()), squared_weight, score, margin)

    def _select_classes(self, scores: Floats, labels: Ints | None) -> tuple[Ints, Ints]:
        """Return each row's target class and its best other class. Ties select the lower index."""
        tolerance = self.tie_tolerance
        if len(scores) == 1:
            target = (scores[0] > tolerance).astype(np.int32) if labels is None else labels
            return target, 1 - target
        target = _find_first_max(scores, tolerance) if labels is None else labels
        other_scores = np.where(np.arange(len(scores))[:, None] == target, -np.inf, scores)
        return target, _find_first_max(other_scores, tolerance)


def prepare_attribution(
    sample: ModelOnSample,
    at_round: int | None,
    *,
    scale: str | None = None,
    background: Any = None,
    keeps_rows: bool,
    n_threads: int,
) -> Attribution:
    """Validate the options, resolve the node covers and build the explainer."""
    model = require_explainable(sample.model)
    number = resolve_round(model.deployed_round if at_round is None else at_round, model.n_rounds)
    scale = sample.resolve_scale(scale)
    unit, shift = sample.compute_unit_and_shift(scale, number)
    model, covers, notes = _resolve_covers(model, sample, background, n_threads)
    if model.live.input_schema is not None:
        notes += (LAST_STEP_NOTE,)
    if model.info.calibrator is not None:
        notes += (model.info.describe_calibrator(),)
    explainer = make_explainer(model, number, n_threads)
    return Attribution(model, explainer, number, scale, unit, shift, keeps_rows, covers, notes)


def _resolve_covers(
    model: Ensemble, sample: ModelOnSample, background: Any, n_threads: int
) -> tuple[Ensemble, CoverSource, tuple[str, ...]]:
    """Return `model` with node covers, their source, and a note if they had to be counted."""
    if background is not None:
        if model.forest is None:
            message = f"Only its library can explain this {model.info.kind} model, and it takes no "
            raise InputError(message, Parameter("background"), ".")
        source = open_source(background, schema=get_input_schema(model))
        model, n_rows = with_counted_covers(model, source, n_threads)
        note = f"Covers were counted on {format_count(n_rows, 'background row')}."
        return model, "background", (note,)
    if not needs_covers(model):
        return model, "model", ()
    model, n_rows = with_counted_covers(model, sample.source, n_threads)
    row_count = format_count(n_rows, "row")
    note = f"The model holds no covers, so they were counted on the {row_count} given."
    if n_rows < _MIN_ROWS_FOR_COVERS:
        hint = " That is too few to be representative. Pass more rows, or refit the model."
        warnings.warn(InputWarning(note + hint), stacklevel=4)
    return model, "sample", (note,)


def _find_first_max(scores: Floats, tolerance: float) -> Ints:
    return np.asarray((scores >= scores.max(axis=0) - tolerance).argmax(axis=0))


def _compute_sums(values: Floats, totals: Floats, *, weights: Floats) -> Floats:
    """Return the sums of `Moments` for the terms of `values`, followed by the two of `totals`."""
    sums = np.empty((len(values), values.shape[1] + 2, N_SUMS))
    for output, output_sums in enumerate(sums):
        _sum_terms(as_readonly(values[output]), weights, output_sums[:BASE])
        _sum_terms(as_readonly(totals[output]), weights, output_sums[BASE:])
    return sums


@kernel
def _sum_terms(values: Floats, weights: Floats, sums: Floats) -> None:
    for term in range(len(values)):
        _sum_term(values[term], weights, sums[term])


@subroutine(fastmath="reassociate")
def _sum_term(values: Floats, weights: Floats, sums: Floats) -> None:
    """Overwrite `sums` with the sums of w*x, w*x*x, w*w*x, (w*x)**2 and abs(w*x)."""
    sum_wx = sum_wxx = sum_wwx = sum_wwxx = sum_abs = 0.0
    for row in range(len(weights)):
        weighted_value = weights[row] * values[row]
        sum_wx += weighted_value
        sum_wxx += weighted_value * values[row]
        sum_wwx += weighted_value * weights[row]
        sum_wwxx += weighted_value * weighted_value
        sum_abs += abs(weighted_value)
    sums[SUM_WX] = sum_wx
    sums[SUM_WXX] = sum_wxx
    sums[SUM_WWX] = sum_wwx
    sums[SUM_WWXX] = sum_wwxx
    sums[SUM_ABS] = sum_abs
