"""The model's input columns in a sample of rows, before any pipeline step, and their bins."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, entr

from marginboost.ensemble.protocol import Model, get_input_schema
from marginboost.inspection.segments.binning import FeatureBins, get_column_name
from marginboost.sources.columns import Categorical, Column, as_floats, read_categories
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import Table, as_table, take_rows
from marginboost.tracking.statistics import compute_design_effect
from marginboost.utils.arrays import Array, Floats, Ints, compute_effective_size
from marginboost.utils.errors import InputError

_N_BINS = 10
_MIN_EDGES = 4
_N_CATEGORIES = 30
_MAX_FEATURES = 300  # Of more, those with the most splits are read, or else the densest.
_MIN_LOSS_FRACTION = 0.12  # Of the best constant's loss.
_PSEUDOCOUNT = 0.5
_MAX_FITTING_STEPS = 20  # Of iterative proportional fitting.
_FITTING_TOLERANCE = 0.01  # In rows.


class InputColumn(NamedTuple):
    """A feature's `values`, and its `position` in the sample's table."""

    name: str
    position: int
    values: Column


class Divergence(NamedTuple):
    """The size of a difference between two samples, less the size expected by chance."""

    value: float
    p_value: float


@dataclass(eq=False, repr=False)
class WorkingSet:
    """Rows in one table, for the analyses that edit columns or make many passes.

    `indices` are those of the rows in the subsample. `groups` numbers the values of `group`.
    """

    model: Model
    X: Any
    offset: Any
    indices: Ints
    labels: Ints | None
    n_classes: int
    weights: Floats
    variance_weights: Floats
    groups: Ints | None

    @cached_property
    def columns(self) -> dict[int | str, InputColumn]:
        """The readable features, by index in the model or, if it has no schema, by name."""
        with suppress(InputError):  # A pipeline's text input and staged scores may have no table.
            return dict(_read_features(self.model, as_table(self.X)))
        return {}

    @property
    def effective_size(self) -> float:
        return float(compute_effective_size(self.weights.sum(), self.variance_weights.sum()))

    @property
    def pseudo_counts(self) -> Floats:
        """The weights, rescaled to sum to the effective size."""
        return self.weights * (self.effective_size / self.weights.sum())

    @cached_property
    def entropy(self) -> float:
        """The log loss of the best constant."""
        assert self.labels is not None
        fractions = np.bincount(self.labels, self.weights) / self.weights.sum()
        return max(float(entr(fractions).sum()), 1e-9)

    def compute_loss_scale(self, loss: float) -> float:
        """Return the denominator of a relative change in `loss`. Near 0, any change is large."""
        return max(loss, _MIN_LOSS_FRACTION * self.entropy)

    def encode_feature(self, name: str) -> Array:
        """Return each row's bin of the feature `name`, or one bin if that is a derived feature."""
        for column in self.columns.values():
            if column.name == name:
                return make_bins(column).encode_column(column.values)
        return np.zeros(len(self.weights), np.uint8)

    def select_rows(self, rows: Ints) -> WorkingSet:
        names = "X", "offset", "indices", "labels", "weights", "variance_weights", "groups"
        arrays = {name: getattr(self, name) for name in names}
        selected = {
            name: take_rows(item, rows) for name, item in arrays.items() if item is not None
        }
        return replace(self, **selected)

    def compute_fraction(self, mask: Array) -> float:
        return float(self.weights[mask].sum() / self.weights.sum())

    def compute_design_effect(self, values: Array) -> float:
        """Return the factor by which `groups` inflate the variance of the mean of `values`."""
        if self.groups is None:
            return 1.0
        centred = values - np.average(values, weights=self.weights)
        return compute_design_effect(self.weights * centred, self.groups)

    def count_by_bin(self, codes: Array, n_bins: int) -> Floats:
        """Return the effective row count in each bin."""
        return np.bincount(codes, self.pseudo_counts, n_bins) / self.compute_design_effect(codes)

    def count_by_class(self, codes: Array, n_bins: int) -> Floats:
        """Return (n_bins, n_classes) counts, each class's scaled to its own effective size."""
        assert self.labels is not None
        cells = codes.astype(np.intp) * self.n_classes + self.labels
        table = np.bincount(cells, self.weights, n_bins * self.n_classes).reshape(n_bins, -1)
        variance_weights = np.bincount(self.labels, self.variance_weights, self.n_classes)
        factors = table.sum(axis=0) / np.where(variance_weights > 0, variance_weights, 1)
        if self.groups is not None:
            centred = (values - values.mean() for values in (codes, self.labels))
            factors /= self.compute_design_effect(np.multiply(*centred))
        return np.asarray(table * factors)


def _read_features(model: Model, table: Table) -> Iterator[tuple[int | str, InputColumn]]:
    """Yield the columns of `table` that `model` reads, skipping any of an unsupported type."""
    schema = get_input_schema(model)
    if schema is None or not schema.features:
        schema = None
    elif schema is model.schema:
        schema = model.live.resolve_schema(table, schema)
    positions = np.arange(table.n_columns) if schema is None else schema.locate_features(table)
    indices: Ints = np.arange(len(positions))
    if table.is_sparse:
        table = replace(table, data=table.data.tocsc())
    if (
        len(indices) > _MAX_FEATURES
        and model.forest is not None
        and model.live.input_schema is None
    ):
        indices = _select_most_frequent(np.bincount(model.forest.feature + 1)[1:])
    elif table.is_sparse:
        indices = _select_most_frequent(np.diff(table.data.indptr)[positions])
    for index in indices.tolist():
        position = int(positions[index])
        name = get_column_name(table, position)
        if schema is not None and schema.names and not table.names:
            name = schema.names[index]
        with suppress(InputError, TypeError):
            values = table.get_column(position)
            if schema is not None:
                values = _decode_values(values, schema.features[index], schema, table)
            yield name if schema is None else index, InputColumn(name, position, values)


def _select_most_frequent(counts: Ints) -> Ints:
    indices = np.argsort(-counts, kind="stable")[:_MAX_FEATURES]
    return np.sort(indices[counts[indices] > 0])


def _decode_values(values: Column, feature: Feature, schema: Schema, table: Table) -> Column:
    """Return categories for a categorical `feature`, and NaN for its missing-value markers."""
    if feature.levels is not None:
        if schema.arrays_hold_codes and table.is_matrix and not table.names:
            codes = np.nan_to_num(np.asarray(values), nan=-1).clip(-1, len(feature.levels))
            return Categorical(codes.astype(np.intp), [*feature.levels, "(unknown code)"])
        return read_categories(values, "A feature")
    if isinstance(values, Categorical):
        return values
    for low, high, value in feature.rewrites:
        if np.isnan(value):
            values = np.where((values >= low) & (values <= high), np.nan, values)
    return values


def find_missing(column: Column) -> Array:
    return column.codes < 0 if isinstance(column, Categorical) else np.isnan(as_floats(column))


@dataclass(eq=False, repr=False)
class FeaturePair:
    """A feature in a reference sample and in a new sample, with the reference's bins."""

    reference: WorkingSet
    sample: WorkingSet
    old: InputColumn
    new: InputColumn

    @property
    def name(self) -> str:
        return self.new.name

    @property
    def has_labels(self) -> bool:
        return self.reference.labels is not None and self.sample.labels is not None

    @cached_property
    def is_retyped(self) -> bool:
        """Whether the reference has numbers and the new sample has text."""
        new = self.new.values
        is_text = isinstance(new, Categorical) and any(
            isinstance(item, str) for item in new.list_observed()
        )
        return is_text and not isinstance(self.old.values, Categorical)

    @cached_property
    def bins(self) -> FeatureBins:
        return make_bins(self.old)

    @property
    def n_bins(self) -> int:
        return self.bins.missing_bin + 2

    @cached_property
    def codes(self) -> tuple[Array, Array]:
        """The bin of each row of the reference, and of the new sample."""
        old_codes = self.bins.encode_column(self.old.values)
        if self.is_retyped:
            return old_codes, np.full(len(self.new.values), self.n_bins - 1, np.uint8)
        return old_codes, self.bins.encode_column(self.new.values)

    @cached_property
    def class_tables(self) -> Floats:
        """The counts by sample, bin and class."""
        sides = zip((self.reference, self.sample), self.codes, strict=True)
        return np.array([rows.count_by_class(codes, self.n_bins) for rows, codes in sides])

    @cached_property
    def psi(self) -> Divergence:
        """The population stability index."""
        old_counts = self.reference.count_by_bin(self.codes[0], self.n_bins)
        return compute_psi(old_counts, self.sample.count_by_bin(self.codes[1], self.n_bins))

    @cached_property
    def within_class_psi(self) -> Divergence:
        """The index once the reference is reweighted to the new sample's class frequencies."""
        if self.sample.labels is None or self.reference.labels is None:
            return self.psi
        old_table = self.class_tables[0]
        totals = np.bincount(self.sample.labels, self.sample.weights, self.sample.n_classes)
        old_sizes = np.maximum(old_table.sum(axis=0), 1)
        class_fractions = totals / totals.sum()
        size = 1 / (np.square(class_fractions) / old_sizes).sum()
        new_counts = self.sample.count_by_bin(self.codes[1], self.n_bins)
        return compute_psi(old_table / old_sizes @ class_fractions * size, new_counts)

    @cached_property
    def association_change(self) -> Divergence:
        """The change in how the classes depend on the bin, in nats per row.

        It is Pearson's test of a three-way interaction. That ignores a change in the frequencies
        of the classes or of the bins, and uses no model, so overfitting cannot affect it.
        """
        counts = self.class_tables
        fitted = np.ones(counts.shape)
        targets = [counts.sum(axis, keepdims=True) for axis in range(counts.ndim)]
        for _ in range(_MAX_FITTING_STEPS):
            previous = fitted.copy()
            for axis, target in enumerate(targets):
                fitted *= target / np.maximum(fitted.sum(axis, keepdims=True), 1e-300)
            if np.abs(fitted - previous).max() < _FITTING_TOLERANCE:
                break
        is_free = (fitted > 1e-9).all(axis=0)
        statistic = float((np.square(counts - fitted)[:, is_free] / fitted[:, is_free]).sum())
        dof = is_free.sum() - is_free.any(axis=0).sum() - is_free.any(axis=1).sum() + 1
        if dof < 1:
            return Divergence(0.0, 1.0)
        inverse_size = float((1 / counts.sum(axis=(1, 2))).sum())
        return Divergence(max(statistic - dof, 0) * inverse_size / 2, float(chdtrc(dof, statistic)))


def make_bins(column: InputColumn, n_bins: int = _N_BINS) -> FeatureBins:
    """Return about `n_bins` quantile bins, or one for each frequent category."""
    n_categories = max(n_bins, _N_CATEGORIES)
    bins = FeatureBins.from_column(column.values, *column[:2], n_bins, n_categories)
    if isinstance(column.values, Categorical) or not 0 < len(bins.edges) < _MIN_EDGES:
        return bins
    # One value, such as 0, fills most of the bins. Divide the other values too.
    values = as_floats(column.values)
    others = FeatureBins.from_column(
        values[~np.isin(values, bins.edges)], *column[:2], _MIN_EDGES, 0
    )
    return replace(bins, edges=np.union1d(bins.edges, others.edges))


def pair_features(reference: WorkingSet, sample: WorkingSet) -> list[FeaturePair]:
    """Match the features that both samples have."""
    keys = (key for key in sample.columns if key in reference.columns)
    return [
        FeaturePair(reference, sample, reference.columns[key], sample.columns[key]) for key in keys
    ]


def compute_psi(old_counts: Floats, new_counts: Floats, is_unbiased: bool = True) -> Divergence:
    """Compare effective counts by bin. If `is_unbiased`, subtract the index expected by chance."""
    counts = np.array([old_counts, new_counts])
    inverse_size = (1 / np.maximum(counts.sum(axis=1), 1e-300)).sum()
    counts = counts[:, counts.any(axis=0)] + _PSEUDOCOUNT
    before, after = counts / counts.sum(axis=1, keepdims=True)
    psi = float((after - before) @ np.log(after / before))
    dof = max(len(before) - 1, 1)
    p_value = float(chdtrc(dof, psi / inverse_size))
    return Divergence(max(psi - is_unbiased * dof * float(inverse_size), 0.0), p_value)
