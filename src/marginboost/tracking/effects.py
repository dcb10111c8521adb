"""`compute_feature_effects` and its result: each feature's exact partial dependence."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.protocol import Model
from marginboost.ensemble.sweep.forest_sweep import ForestSweep
from marginboost.ensemble.sweep.grid import FeatureGrid, StateEncoder
from marginboost.jit.decorators import kernel
from marginboost.sources.batches import Batch, Source, make_no_rows_error
from marginboost.sources.columns import Category
from marginboost.tracking.contributions import resolve_feature_names
from marginboost.tracking.scales import Scale
from marginboost.tracking.sweeps import FeatureKey, SweepSetup, prepare_sweep, require_sweepable
from marginboost.tracking.tables import RARE_CATEGORY, tabulate_effects
from marginboost.utils.arrays import (
    Floats,
    Ints,
    RowIndex,
    as_readonly,
    compute_offsets,
    count_rows,
    split_rows,
)
from marginboost.utils.errors import InputError, Parameter, make_unknown_column_error
from marginboost.utils.formatting import MAX_PLOTTED_VALUE
from marginboost.utils.parallel import map_in_order, resolve_n_threads
from marginboost.utils.text_table import Printable, TextTable

OTHER_CATEGORY = "(other)"
_N_REVERSAL_GROUPS = 20
_N_HISTOGRAM_BINS = 40
_HISTOGRAM_PADDING = 0.04  # Of the range. It shows a step just above the minimum, such as at 0.
_MIN_RELATIVE_RANGE = 1e-9
_MIN_HISTOGRAM_COVERAGE = 0.8
_END_STEP = 0.08  # The length of the first and last steps, relative to the range of the thresholds.


def compute_feature_effects(
    model: Any,
    X: Any,
    *,
    features: Iterable[FeatureKey] | FeatureKey | None = None,
    at_round: int | None = None,
    scale: str | None = None,
    sample_weight: Any = None,
    offset: Any = None,
    n_jobs: int | None = None,
) -> FeatureEffects:
    """Compute the mean score over the rows when one feature is set to each of its values.

    This is the partial dependence. It is exact at every threshold of the model, for each category
    and for a missing value. Memory does not grow with the rows.

    Parameters
    ----------
    model : object
        A fitted model of trees, or the path of a saved one.
    X : object
        The rows: a table in memory, a path, a `DataFile` or a Dask collection.
    features : list of str or int, optional
        The features' names or indices. By default, all.
    at_round : int, optional
        The round to evaluate. By default, the one with which the model predicts.
    scale : {"log-odds", "normalized", "raw"}, optional
        The scale of the scores. By default, the model's default scale, as in `margins`.
    sample_weight : array-like or str, optional
        The rows' weights in the means, or their column.
    offset : array-like or str, optional
        An initial score for each row, in the library's units, or its column.
    n_jobs : int, optional
        The number of threads; all cores by default. Results do not depend on it.

    Returns
    -------
    FeatureEffects

    Examples
    --------
    >>> from marginboost import AdaBoostClassifier
    >>> X, y = [[0], [1], [2], [3]], ["no", "no", "yes", "yes"]
    >>> compute_feature_effects(AdaBoostClassifier().fit(X, y), X).get_curve("x0")[:2]
       lower  upper  effect
    0   -inf    1.5    -1.0
    1    1.5    inf     1.0
    """
    from marginboost.tracking.engine.inputs import ModelOnSample

    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, None, sample_weight, offset, n_threads=n_threads)
    setup = prepare_sweep(sample, at_round, scale, n_threads)
    return sweep_effects(setup, setup.select_grids(features), sample.source, n_threads)


class Histogram(NamedTuple):
    """The fraction of the rows' weight in each of the equal bins between `edges`."""

    edges: Floats
    fractions: Floats


@dataclass(frozen=True, eq=False)
class EffectCurve:
    """One feature's effect, as a step function or by category.

    Attributes
    ----------
    thresholds : ndarray of shape (n_states - 1,)
        The upper bound of each interval but the last. Dates are in microseconds.
    categories : tuple, optional
        The category of each state, if the feature is categorical.
    effects : ndarray of shape (n_states, n_outputs)
        The mean score at each state.
    fractions : ndarray of shape (n_states,)
        The fraction of the rows' weight in each state.
    missing_effect : ndarray of shape (n_outputs,)
        The mean score if the feature is missing.
    histogram : Histogram, optional
        The distribution of a numeric feature. It omits about 0.5% of the rows at each end.
    """

    name: str
    is_time: bool
    thresholds: Floats
    categories: tuple[Category, ...] | None
    effects: Floats
    fractions: Floats
    missing_effect: Floats
    missing_fraction: float
    histogram: Histogram | None = None

    @cached_property
    def importance(self) -> float:
        """The mean absolute deviation of the effect at the rows' values, summed over outputs."""
        fractions = np.append(self.fractions, self.missing_fraction)
        effects = np.vstack([self.effects, self.missing_effect])[fractions > 0]
        fractions = fractions[fractions > 0]
        effects = effects - effects[0]  # A constant curve then gives exactly 0.
        return float((fractions @ np.abs(effects - fractions @ effects)).sum())

    def withhold_categories(self, min_fraction: float) -> EffectCurve:
        """Return a copy without the names of rarer categories, which could identify rows."""
        if self.categories is None:
            return self
        pairs = zip(self.categories, self.fractions, strict=True)
        names = (name if fraction >= min_fraction else RARE_CATEGORY for name, fraction in pairs)
        return replace(self, categories=tuple(names))

    def clip_steps(self) -> tuple[Floats, Floats]:
        """Return the edges and effects of the steps within the histogram, or else of all steps."""
        if self.histogram is None:
            low, high = self.thresholds[[0, -1]] if len(self.thresholds) else (0.0, 0.0)
            padding = _END_STEP * ((high - low) or abs(low) or 1.0)
            low, high = low - padding, high + padding
        else:
            low, high = self.histogram.edges[[0, -1]]
        first = np.searchsorted(self.thresholds, low, "right")
        last = np.searchsorted(self.thresholds, high)
        edges = np.concatenate([[low], self.thresholds[first:last], [high]])
        return edges, self.effects[first : last + 1]

    def select_categories(self, max_count: int) -> Ints:
        """Return the most frequent categories, or without rows the extremes, sorted by effect."""
        order = np.argsort(self.effects[:, -1], kind="stable")
        ranks = np.arange(len(order))
        priority = self.fractions[order] if self.fractions.any() else np.abs(ranks - ranks.mean())
        return order[np.sort(np.argsort(-priority, kind="stable")[:max_count])]

    def measure_reversal(self, direction: int) -> Floats:
        """Return each output's largest move against `direction`, 1 or -1, as the value rises.

        It compares the mean effects of equal groups of rows, so that steps among few rows count
        for little.
        """
        ends = np.append(0, np.cumsum(self.fractions))
        edges = np.linspace(0, ends[-1], _N_REVERSAL_GROUPS + 1)
        integrals = np.cumsum(self.fractions[:, None] * (self.effects - self.effects[0]), axis=0)
        sums = [np.diff(np.interp(edges, ends, np.append(0, column))) for column in integrals.T]
        means = direction * np.array(sums) * _N_REVERSAL_GROUPS / (ends[-1] or 1)
        return np.asarray((np.maximum.accumulate(means, axis=1) - means).max(axis=1))


@dataclass(frozen=True, eq=False, repr=False)
class FeatureEffects(Printable):
    """The result of `compute_feature_effects`. It prints the most important features.

    Attributes
    ----------
    scale : Scale
        The scale of every effect.
    round : int
        The evaluated round.
    classes : tuple of labels
        The labels. With two, the score is for the second.
    n_rows : int
        The number of rows with nonzero weight.
    mean_score : ndarray of shape (1,) or (classes,)
        The mean score of the rows as they are.
    curves : dict of str to EffectCurve
        Each feature's curve as arrays, the most important first.
    notes : tuple of str
        Caveats about the effects.
    """

    scale: Scale
    round: int
    classes: tuple[Category, ...]
    n_rows: int
    mean_score: Floats
    curves: Mapping[str, EffectCurve]
    notes: tuple[str, ...] = ()

    @property
    def importance(self) -> Any:
        """The mean absolute deviation of each feature's effect over the rows, in descending order.

        Returns
        -------
        pandas.Series
            By feature. With more than two classes, it is summed over them.
        """
        import pandas as pd

        values = [curve.importance for curve in self.curves.values()]
        return pd.Series(values, pd.Index(list(self.curves), name="feature"), name="importance")

    def get_curve(self, feature: str) -> Any:
        """Return one feature's effect in each of its intervals or categories.

        Parameters
        ----------
        feature : str
            Its name.

        Returns
        -------
        pandas.DataFrame
            The columns are `lower`, `upper` and `effect`. An interval is `lower < x <= upper`. A
            category is in both columns. Both are missing in the last row, which is for a missing
            value. With more than two classes, the rows repeat for each `class`.
        """
        import pandas as pd

        curve = self.find_curve(feature)
        lower: Any = np.concatenate([[-np.inf], curve.thresholds, [np.nan]])
        upper: Any = np.append(curve.thresholds, [np.inf, np.nan])
        if curve.categories is not None:
            lower = upper = pd.Series([*curve.categories, None], dtype=object)
        elif curve.is_time:  # The first and the last date are unbounded.
            limits = np.iinfo(np.int64).max // 2
            lower, upper = (
                np.floor(ends.clip(-limits, limits)).astype("M8[us]") for ends in (lower, upper)
            )
        effects = np.vstack([curve.effects, curve.missing_effect]).T
        frames = [pd.DataFrame({"lower": lower, "upper": upper, "effect": row}) for row in effects]
        if len(frames) == 1:
            return frames[0]
        pairs = zip(frames, self.classes, strict=True)
        return pd.concat([f.assign(**{"class": label}) for f, label in pairs], ignore_index=True)

    def list_varying_curves(self) -> list[EffectCurve]:
        """Return the curves with a nonzero importance, the most important first."""
        return [curve for curve in self.curves.values() if curve.importance]

    def find_curve(self, feature: str) -> EffectCurve:
        """Return `curves[feature]`, or raise `InputError` with the nearest name."""
        if feature not in self.curves:
            raise make_unknown_column_error(str(feature), list(self.curves))
        return self.curves[feature]

    def build_table(self) -> TextTable:
        return tabulate_effects(self)


def sweep_effects(
    setup: SweepSetup, grids: Sequence[FeatureGrid], source: Source, n_threads: int
) -> FeatureEffects:
    """Compute the effects of `grids` in one pass over `source`."""
    used_grids = [grid for grid in grids if grid.index in setup.sweep.used_features]
    task = _EffectTask(setup, used_grids)
    sums = source.reduce_prepared(setup.model.prepare_rows, task, _Sums.merge, n_threads)
    if not sums.weight:
        raise make_no_rows_error()
    means = sums.scores / (sums.weight * setup.unit)
    mean_score, means = means[0], means[1:]
    curves = {}
    for index, grid in enumerate(used_grids):
        states = slice(*task.offsets[index : index + 2])
        low, high = task.histogram_ranges[index]
        edges = np.linspace(low, high, _N_HISTOGRAM_BINS + 1)
        histogram = Histogram(edges, sums.bin_weights[index] / sums.weight)
        fractions = sums.state_weights[states] / sums.weight
        name = setup.names[grid.index]
        curves[grid.index] = _make_curve(name, grid, means[states], fractions, histogram)
    flat = EffectCurve("", False, np.zeros(0), None, mean_score[None], np.ones(1), mean_score, 0.0)
    all_curves = [curves.get(g.index) or replace(flat, name=setup.names[g.index]) for g in grids]
    all_curves.sort(key=lambda curve: -curve.importance)
    by_name = {curve.name: curve for curve in all_curves}
    header = setup.scale, setup.round, setup.model.classes, sums.n_rows
    return FeatureEffects(*header, as_readonly(mean_score), by_name, setup.notes)


class _Sums(NamedTuple):
    """Weighted sums over rows.

    Attributes
    ----------
    scores : ndarray
        The raw scores, laid out as by `ChunkSweep.sum_curves`.
    state_weights : ndarray of shape (len(scores) - 1,)
        The weight of the rows in each state.
    bin_weights : ndarray of shape (n_features, `_N_HISTOGRAM_BINS`)
    """

    n_rows: int
    weight: float
    scores: Floats
    state_weights: Floats
    bin_weights: Floats

    def merge(self, other: _Sums) -> _Sums:
        return _Sums(*map(operator.add, self, other, strict=True))


class _EffectTask:
    """The task that a source runs on each batch, locally or on a worker."""

    def __init__(self, setup: SweepSetup, grids: list[FeatureGrid]) -> None:
        self._sweep = setup.sweep
        self._grids = grids
        self._encoder = StateEncoder(grids)
        self.offsets = compute_offsets([grid.n_states + 1 for grid in grids])
        ranges = [_choose_histogram_range(grid, *setup.value_ranges[grid.index]) for grid in grids]
        self.histogram_ranges = np.reshape(ranges, (len(grids), 2))

    def __call__(self, batch: Batch, n_threads: int) -> _Sums:
        sweep = self._sweep
        bound = sweep.model.bind_rows(batch.X, batch.offset)
        weights = batch.read_weights(bound.n_rows)
        matrix = sweep.make_matrix(bound, self._grids)

        def sum_chunk(rows: RowIndex) -> _Sums:
            row_weights = np.ones(count_rows(rows)) if weights is None else weights[rows].copy()
            values = matrix.read_block(rows)
            chunk = sweep.bind_chunk(bound, rows, values if matrix is bound.matrix else None)
            scores = chunk.sum_curves(self._grids, None if weights is None else row_weights)
            weight = float(row_weights.sum())
            scores += weight * bound.intercept
            if bound.offset is not None:
                scores += row_weights @ bound.offset[rows]
            counts = self._allocate_counts()
            inputs = as_readonly(values), self._encoder.encode_rows(values), row_weights
            _count_rows(*inputs, self.offsets, self.histogram_ranges, *counts)
            return _Sums(int(np.count_nonzero(row_weights)), weight, scores, *counts)

        scores = np.zeros((self.offsets[-1] + 1, sweep.model.leaves.n_outputs))
        initial = _Sums(0, 0.0, scores, *self._allocate_counts())
        chunks = split_rows(slice(0, bound.n_rows), sweep.chunk_size)
        return reduce(_Sums.merge, map_in_order(sum_chunk, chunks, n_threads), initial)

    def _allocate_counts(self) -> tuple[Floats, Floats]:
        return np.zeros(self.offsets[-1]), np.zeros((len(self._grids), _N_HISTOGRAM_BINS))


def _choose_histogram_range(grid: FeatureGrid, low: float, high: float) -> tuple[float, float]:
    """Pad the range of a sample's values. If it has one value or none, add the thresholds."""
    if not low < high:
        ends = [end for end in (low, *grid.cuts[:1], *grid.cuts[-1:]) if not math.isnan(end)]
        low, high = min(ends, default=0.0), max(ends, default=0.0)
    low, high = (min(max(end, -MAX_PLOTTED_VALUE), MAX_PLOTTED_VALUE) for end in (low, high))
    padding = _HISTOGRAM_PADDING * max(high - low, _MIN_RELATIVE_RANGE * abs(low)) or 0.5
    return low - padding, high + padding


@kernel
def _count_rows(
    values: Floats,
    codes: Ints,
    weights: Floats,
    offsets: Ints,
    ranges: Floats,
    state_weights: Floats,
    bin_weights: Floats,
) -> None:
    """Add each row's weight to its state and its bin. `values` and `codes` are (features, rows)."""
    for feature in range(len(values)):
        states, bins = state_weights[offsets[feature] :], bin_weights[feature]
        low = ranges[feature, 0]
        bins_per_unit = len(bins) / (ranges[feature, 1] - low)
        for row in range(len(weights)):
            states[codes[feature, row]] += weights[row]
            position = (values[feature, row] - low) * bins_per_unit
            if 0 <= position < len(bins):
                bins[int(position)] += weights[row]


def _make_curve(
    name: str, grid: FeatureGrid, means: Floats, fractions: Floats, histogram: Histogram | None
) -> EffectCurve:
    """Build a curve from `means` and `fractions`, whose first entries are for a missing value."""
    effects = np.where(grid.is_read_as_missing[:, None], means[0], means[1:])
    missing_fraction, fractions = float(fractions[0]), fractions[1:]
    categories = None
    if grid.is_categorical:
        # Other categories, and codes that the model does not record, need rows to be listed.
        is_listed = fractions > 0
        is_listed[:-1] |= grid.feature.levels is not None or (effects[:-1] != effects[-1]).any(1)
        labels = np.array([*grid.categories, OTHER_CATEGORY], object)
        categories, effects = tuple(labels[is_listed]), effects[is_listed]
        fractions, histogram = fractions[is_listed], None
    elif histogram and histogram.fractions.sum() < _MIN_HISTOGRAM_COVERAGE * fractions.sum():
        histogram = None  # The first batch had only part of the range, as in a sorted file.
    return EffectCurve(
        name,
        bool(grid.feature.is_time),
        as_readonly(grid.cuts),
        categories,
        as_readonly(effects),
        as_readonly(fractions),
        missing_effect=as_readonly(means[0]),
        missing_fraction=missing_fraction,
        histogram=histogram,
    )


def compute_stump_curves(model: Model) -> list[EffectCurve]:
    """Return what each feature of a model of stumps adds to its raw score. It needs no rows."""
    model = require_sweepable(model)
    n_trees = int(model.leaves.round_start[model.deployed_round])
    assert model.schema is not None
    sweep = None if model.forest is None else ForestSweep(model, n_trees, model.schema.features)
    if sweep is None or sweep.max_depth > 1:
        raise InputError(
            "Only a model of stumps is a sum of one curve for each feature. Fit it with ",
            Parameter("max_depth", 1),
            ", or plot compute_feature_effects with plot.effects.",
        )
    names = resolve_feature_names(model.schema.names, len(sweep.grids))
    curves = []
    for index in sweep.subtrees:
        grid = sweep.grids[index]
        fractions = np.zeros(grid.n_states + 1)
        curves.append(_make_curve(names[index], grid, sweep.sum_subtrees(grid), fractions, None))
    return curves
