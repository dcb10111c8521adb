"""Rewriting of a pipeline's trees, so that they split on the pipeline's input columns.

The steps are probed as a black box. That finds the one input column behind each feature of the
trees, the categories that each split sends left, and each threshold in the input's units. The
result is used only if it gives the pipeline's own score for every row.
"""

import operator
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np

from marginboost.ensemble.forest import LEAF, NUMERIC, Forest
from marginboost.ensemble.info import LiveModel
from marginboost.ensemble.model import Ensemble
from marginboost.sources.batches import Batch, Source
from marginboost.sources.categories import list_text_features, with_observed_categories
from marginboost.sources.columns import Categorical
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table, get_column_names
from marginboost.sources.unseen import UNSEEN_CATEGORY
from marginboost.utils.arrays import Array, Bools, Floats, Ints, compute_offsets
from marginboost.utils.errors import InputError

_N_PROBED_ROWS = 64
_SEARCH_RANGE = -1e30, 1e30  # Of thresholds. Scaled values must stay in the float32 range.
_MINIMA = _SEARCH_RANGE[0], 0.0, 1e-30
_DIGIT_BITS = 4  # Of each threshold, found by each pass through the steps.
_SIGN_BIT = np.uint64(1 << 63)


@runtime_checkable
class MarkerReader(Protocol):
    """A `LiveModel.prepare` that knows whether a step reads a number, such as -999, as missing."""

    @property
    def has_numeric_marker(self) -> bool: ...


def rewrite_for_input_columns(
    model: Ensemble, sample: Any, source: Source, n_threads: int
) -> Ensemble | None:
    """Return the pipeline `model` as trees on its input, or None if a step mixes columns.

    `sample` has some rows of `source`, in memory.
    """
    schema = model.live.input_schema
    if model.forest is None or schema is None or not schema.features:
        return None
    if isinstance(model.live.prepare, MarkerReader) and model.live.prepare.has_numeric_marker:
        return None  # No probe would find that one value, which is not in the order of the others.
    try:
        # Extreme values and unseen categories are probed on purpose.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            text_features = list_text_features(schema, sample)
            schema = with_observed_categories(schema, text_features, source, n_threads)
            rewritten = _rewrite_model(_Prober(model, schema, sample))
    except InputError:  # A step rejects a probe, or the input is not a table.
        return None
    if rewritten is None:
        return None
    task = partial(_has_same_scores, model, rewritten)
    is_same = source.reduce_prepared(model.prepare_rows, task, operator.and_, n_threads)
    return rewritten if is_same else None


def _has_same_scores(model: Ensemble, rewritten: Ensemble, batch: Batch, n_threads: int) -> bool:
    expected = model.scores(batch.X, model.n_rounds, n_threads)
    try:
        actual = rewritten.scores(batch.X.original, model.n_rounds, n_threads)
    except InputError:
        return False
    return np.array_equal(actual, expected)


class _Prober:
    """Passes encoded input values through the steps, and returns the features that trees split on.

    A category is encoded as its index, and an unseen one as the number of categories.
    """

    def __init__(self, model: Ensemble, schema: Schema, sample: Any) -> None:
        self.model = model
        self._is_frame = bool(get_column_names(sample))
        table = as_table(sample)
        positions = schema.locate_features(table).tolist()
        features = (
            Feature() if item.levels is None else _make_categorical_feature(item)
            for item in schema.features
        )
        self.schema = replace(schema, features=tuple(features))
        self.values = Matrix(table, self.schema).read_block(slice(0, table.n_rows))
        columns = map(table.get_column, positions)
        self._dtypes = [None if isinstance(item, Categorical) else item.dtype for item in columns]
        self._has_category_dtype = [table.is_categorical(position) for position in positions]
        is_known = ~np.isnan(self.values)
        first_values = self.values[np.arange(len(positions)), is_known.argmax(axis=1)]
        is_numeric = [item.levels is None for item in self.schema.features]
        self._defaults = np.where(is_numeric, np.nan_to_num(first_values), 0.0)
        self._minima = np.full((len(positions), 1), -np.inf)
        # A step such as a logarithm rejects negative values, so probes are clipped to its domain.
        rejecting = set(np.flatnonzero(is_numeric).tolist())
        for minimum in _MINIMA:
            accepting = (
                self.find_accepted(dict.fromkeys(rejecting, minimum)) if rejecting else set()
            )
            self._minima[list(accepting)] = minimum
            rejecting -= accepting

    def transform_columns(self, columns: Mapping[int, Floats]) -> Floats:
        """Return (n_used_features, n_rows). Other columns, and shorter ones, get a default."""
        import pandas as pd

        n_rows = max(map(len, columns.values()), default=1)
        encoded = np.repeat(self._defaults[:, None], n_rows, axis=1)
        for index, values in columns.items():
            encoded[index, : len(values)] = values
        encoded = np.maximum(encoded, self._minima)
        names = self.schema.names or range(len(encoded))
        cells = (self._decode_column(index, column) for index, column in enumerate(encoded))
        frame = pd.DataFrame(dict(zip(names, cells, strict=True)))
        matrix = self.model.prepare_rows(frame if self._is_frame else frame.to_numpy()).matrix
        assert matrix is not None
        if matrix.n_rows != n_rows:
            raise InputError("A step of the pipeline changes the number of rows.")
        return matrix.read_block(slice(0, n_rows))

    def find_accepted(self, values: Mapping[int, float]) -> set[int]:
        """Return the columns in which the pipeline accepts the given value."""
        try:
            self.transform_columns({index: np.array([value]) for index, value in values.items()})
        except InputError:
            items = values.items() if len(values) > 1 else ()
            return set().union(*(self.find_accepted(dict([item])) for item in items))
        return set(values)

    def _decode_column(self, index: int, values: Floats) -> Any:
        import pandas as pd

        levels = self.schema.features[index].levels
        if levels is None:  # A step computes in float32 if that is its input's type.
            return values.astype(np.float32 if self._dtypes[index] == np.float32 else np.float64)
        has_text = any(isinstance(category, str) for category in levels)
        unseen = UNSEEN_CATEGORY if has_text else max(map(float, levels), default=0) + 1
        cells = np.array([*levels, unseen, np.nan], object)
        column = pd.Series(cells[np.nan_to_num(values, nan=-1).astype(np.intp)]).infer_objects()
        return column.astype("category") if self._has_category_dtype[index] else column


def _make_categorical_feature(feature: Feature) -> Feature:
    return Feature(feature.levels, unseen=len(feature.levels or ()), is_guarded=False)


def _rewrite_model(prober: _Prober) -> Ensemble | None:
    forest, features = prober.model.forest, prober.schema.features
    assert forest is not None
    unseen_codes = {i: item.unseen for i, item in enumerate(features) if item.levels is not None}
    takes_missing = prober.find_accepted(dict.fromkeys(range(len(features)), np.nan))
    takes_unseen = prober.find_accepted(unseen_codes)
    # Each probe ends with the missing value, or with a placeholder if that is rejected.
    probes = {}
    for index, feature in enumerate(features):
        if feature.levels is None:
            present_values = prober.values[index][~np.isnan(prober.values[index])]
            values = np.concatenate(
                [[0.0], _SEARCH_RANGE, np.unique(present_values)[:_N_PROBED_ROWS]]
            )
        else:
            values = np.arange(len(feature.levels) + (index in takes_unseen), dtype=np.float64)
        probes[index] = np.append(values, np.nan if index in takes_missing else values[0])
    inputs = _find_input_columns(prober, probes)
    if inputs is None:
        return None

    outputs = prober.transform_columns(probes)
    splits = np.flatnonzero(forest.feature != LEAF)
    used_index = np.searchsorted(forest.used_features, forest.feature)
    columns = inputs[used_index[splits]]
    node_columns, threshold = forest.feature.copy(), forest.threshold.copy()
    missing_left, category_set = forest.missing_left.copy(), forest.category_set.copy()
    sets = np.split(forest.set_members, forest.set_start[1:])[:-1]
    node_columns[splits] = columns
    for node, column in zip(splits.tolist(), columns.tolist(), strict=True):
        goes_left = _route_left(forest, node, outputs[used_index[node], : len(probes[column])])
        missing_left[node] = goes_left[-1]
        if column in unseen_codes:
            category_set[node], threshold[node] = len(sets), 0.0
            sets.append(np.flatnonzero(goes_left[:-1]))
    nodes = splits[category_set[splits] == NUMERIC]
    threshold[nodes] = _search_thresholds(prober, inputs, used_index[nodes], threshold[nodes])

    zero_is_missing = Feature(rewrites=((0.0, 0.0, np.nan),))
    has_missing_zero = np.isnan(outputs[:, 0]) & ~np.isnan(outputs[:, 1])
    changes = dict.fromkeys({*inputs[has_missing_zero].tolist()} - {*unseen_codes}, zero_is_missing)
    trees = replace(
        forest,
        feature=node_columns,
        threshold=threshold,
        missing_left=missing_left,
        category_set=category_set,
        set_start=compute_offsets([len(codes) for codes in sets]),
        set_members=np.concatenate([np.zeros(0, np.int64), *sets]),
    )
    constraints = tuple(
        (int(inputs[np.searchsorted(forest.used_features, index)]), direction)
        for index, direction in prober.model.info.monotone_constraints
        if index in forest.used_features
    )
    info = replace(prober.model.info, monotone_constraints=constraints)
    schema = prober.schema.with_features(changes)
    return replace(prober.model, trees=trees, schema=schema, info=info, live=LiveModel())


def _find_input_columns(prober: _Prober, probes: Mapping[int, Floats]) -> Ints | None:
    """Return the input column of each used feature, or None unless each has exactly one.

    For each bit of a column's index, the columns with that bit clear are varied, then the others.
    """
    default_outputs = prober.transform_columns({})
    inputs = np.zeros(len(default_outputs), np.int64)
    for bit in range(max(len(probes) - 1, 1).bit_length()):
        has_changed = []
        for side in (0, 1):
            varied = {index: probe for index, probe in probes.items() if index >> bit & 1 == side}
            outputs = prober.transform_columns(varied)
            is_same = np.isclose(outputs, default_outputs, rtol=0, atol=0, equal_nan=True)
            has_changed.append(~is_same.all(axis=1))
        if (has_changed[0] == has_changed[1]).any():
            return None
        inputs += has_changed[1].astype(np.int64) << bit
    return inputs if (inputs < len(probes)).all() else None


def _route_left(forest: Forest, node: int, values: Floats) -> Bools:
    """Return the mask of `values` that the split `node` sends left."""
    if (set_index := forest.category_set[node]) == NUMERIC:
        goes_left = values <= forest.threshold[node]
    else:
        start, stop = forest.set_start[set_index : set_index + 2]
        goes_left = np.isin(np.floor(values), forest.set_members[start:stop])
    return np.asarray(np.where(np.isnan(values), forest.missing_left[node], goes_left))


def _search_thresholds(prober: _Prober, inputs: Ints, used: Ints, thresholds: Floats) -> Floats:
    """Return the largest input that keeps each of the `used` features at most its threshold.

    The steps must be increasing. All thresholds are found together, one digit of their rank among
    the float64 values at a time.
    """
    keys = np.stack([inputs[used], used, thresholds], axis=1)
    keys, inverse = np.unique(keys, axis=0, return_inverse=True)
    columns, used = keys[:, :2].T.astype(np.intp)
    probed_columns, starts = np.unique(columns, return_index=True)
    rows = np.arange(len(keys)) - np.searchsorted(columns, columns)

    def flag_right(values: Floats) -> Bools:
        """Return which `values`, of shape (n_thresholds, n_probes), exceed their threshold."""
        parts = map(np.ravel, np.split(values, starts[1:]))
        outputs = prober.transform_columns(dict(zip(probed_columns.tolist(), parts, strict=False)))
        n_probes = values.shape[1]
        cells = used[:, None], n_probes * rows[:, None] + np.arange(n_probes)
        return np.asarray(outputs[cells] > keys[:, 2:])

    ranks = np.zeros(len(keys), np.uint64)
    digits = np.arange(1, 1 << _DIGIT_BITS, dtype=np.uint64)
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        is_right = flag_right(_to_floats(ranks[:, None] | digits << shift))
        # Only the leading run counts, since a sparse matrix may turn 0 into a missing value.
        ranks |= np.cumprod(~is_right, axis=1).sum(axis=1).astype(np.uint64) << shift
    is_right = flag_right(np.tile(_SEARCH_RANGE, (len(keys), 1)))
    is_constant = [is_right[:, 0], ~is_right[:, 1]]
    return np.select(is_constant, [-np.inf, np.inf], _to_floats(ranks))[inverse]


def _to_floats(ranks: Array) -> Floats:
    """Return the floats with these `ranks` among all bit patterns, clipped to `_SEARCH_RANGE`."""
    is_positive = ranks >= _SIGN_BIT
    values = np.where(is_positive, ranks ^ _SIGN_BIT, ~ranks).view(np.float64)
    low, high = _SEARCH_RANGE
    return np.where(is_positive, np.fmin(values, high), np.fmax(values, low))
