"""Coarse binning of features, and human-readable conditions on the bins."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from marginboost.sources.columns import (
    Categorical,
    Category,
    Column,
    as_floats,
    concatenate_columns,
    read_categories,
    read_numbers,
    sort_categories,
)
from marginboost.sources.schema import Schema
from marginboost.sources.table import Table
from marginboost.utils.arrays import Array, Bools, Floats
from marginboost.utils.errors import InputError, make_unknown_column_error

MAX_BINS = 256  # Bin indices are uint8.
_N_BINS = 32


@dataclass(frozen=True)
class Condition:
    """A feature is in (low, high], or in `categories`, where None is a missing value."""

    name: str
    position: int
    low: float = -math.inf
    high: float = math.inf
    categories: tuple[Category | None, ...] | None = None
    is_negated: bool = False
    is_time: bool = False

    def __str__(self) -> str:
        if self.categories is not None:
            labels = ("missing" if value is None else repr(value) for value in self.categories)
            verbs = ("is", "is not") if len(self.categories) == 1 else ("is one of", "is none of")
            return f"{self.name} {verbs[self.is_negated]} {', '.join(labels)}"
        low, high = self._format_edge(self.low), self._format_edge(self.high)
        if self.high == math.inf:
            return f"{self.name} > {low}"
        upper_bound = f"{self.name} <= {high}"
        return upper_bound if self.low == -math.inf else f"{low} < {upper_bound}"

    def compute_mask(self, table: Table) -> Bools:
        """Evaluate the condition. The column is found by name if `table` has names."""
        names = table.names or table.labels
        if names is not None and self.name not in names and not self.name.startswith("column "):
            raise make_unknown_column_error(self.name, names)
        if self.position >= table.n_columns and self.name not in (names or ()):
            raise InputError(f"X has {table.n_columns} columns, but the rule needs {self.name}.")
        position = names.index(self.name) if names and self.name in names else self.position
        column = table.get_column(position)
        if self.categories is None:
            values = as_floats(read_numbers(column, self.name))
            return np.asarray((values > self.low) & (values <= self.high))
        if not isinstance(column, Categorical) and self.categories == (None,):
            return np.asarray(np.isnan(as_floats(column)) != self.is_negated)
        encoded = read_categories(column, self.name)
        is_listed = [category in self.categories for category in encoded.categories]
        mask = encoded.recode(is_listed, None in self.categories, bool)
        return np.asarray(mask != self.is_negated)

    def _format_edge(self, edge: float) -> str:
        if self.is_time and math.isfinite(edge):
            return str(np.datetime_as_string(np.datetime64(int(edge), "us"), "auto"))
        return f"{edge:.15g}"


@dataclass(frozen=True)
class FeatureBins:
    """A feature's bins: between `edges`, or one per category, and then one for missing values.

    Other categories share a last bin, which no condition names.
    """

    name: str
    position: int
    edges: Floats
    categories: tuple[Category, ...] | None = None
    is_time: bool = False

    @classmethod
    def from_column(
        cls, column: Column, name: str, position: int, n_bins: int, n_categories: int
    ) -> FeatureBins:
        """Make `n_bins` quantile bins, or one for each of the `n_categories` most frequent."""
        if not isinstance(column, Categorical):
            is_time = column.dtype.kind == "M"
            return cls(name, position, _compute_edges(as_floats(column), n_bins), is_time=is_time)
        counts = np.bincount(column.codes[column.codes >= 0], minlength=len(column.categories))
        codes = np.argsort(-counts, kind="stable")[:n_categories]
        most_frequent = (column.categories[code] for code in codes if counts[code])
        return cls(name, position, np.empty(0), sort_categories(most_frequent))

    @property
    def missing_bin(self) -> int:
        return len(self.edges) + 1 if self.categories is None else len(self.categories)

    def encode_tables(self, tables: Sequence[Table]) -> Array:
        """Return the uint8 bin index of each row of `tables`."""
        columns = (table.get_column(self.position) for table in tables)
        return np.concatenate([self.encode_column(column) for column in columns])

    def encode_column(self, column: Column) -> Array:
        """Return each row's uint8 bin; unlisted categories get `missing_bin + 1`."""
        if self.categories is None:
            values = np.ascontiguousarray(as_floats(read_numbers(column, self.name)))
            codes = np.zeros(len(values), np.uint8)
            for edge in self.edges:  # With few edges, several times as fast as a binary search.
                codes += (values > edge).view(np.uint8)
            codes[np.isnan(values)] = self.missing_bin
            return codes
        encoded = read_categories(column, self.name)
        indices = {category: index for index, category in enumerate(self.categories)}
        mapping = [indices.get(category, self.missing_bin + 1) for category in encoded.categories]
        return encoded.recode(mapping, self.missing_bin, np.uint8)

    def to_condition(self, selected: Sequence[int], nonempty: Sequence[int]) -> Condition:
        """Return the condition for the `selected` bins, which are contiguous unless categorical.

        It is negated if the other `nonempty` bins make a shorter list.
        """
        if self.categories is None and selected[0] != self.missing_bin:
            edges = [-math.inf, *self.edges.tolist(), math.inf]
            low, high = edges[min(selected)], edges[max(selected) + 1]
            if low > -math.inf or high < math.inf:
                return Condition(self.name, self.position, low, high, is_time=self.is_time)
            return Condition(self.name, self.position, categories=(None,), is_negated=True)
        other_bins = sorted({*nonempty} - {*selected})
        is_negated = 0 < len(other_bins) < len(selected) and max(other_bins) <= self.missing_bin
        categories: dict[int, Category | None] = dict(enumerate(self.categories or ()))
        values = tuple(map(categories.get, other_bins if is_negated else sorted(selected)))
        return Condition(self.name, self.position, categories=values, is_negated=is_negated)


def get_column_name(table: Table, position: int) -> str:
    names = table.names or table.labels
    return names[position] if names else f"column {position}"


def bin_features(tables: Sequence[Table], schema: Schema | None) -> list[FeatureBins]:
    """Bin each column that can be binned. `schema` states which numeric ones are categorical."""
    cat_indices = set()
    if schema is not None:
        schema_keys = schema.names or range(len(schema.features))
        features = zip(schema_keys, schema.features, strict=True)
        category_keys = {key for key, feature in features if feature.levels}
        keys = (schema.names and tables[0].names) or range(tables[0].n_columns)
        cat_indices = {index for index, key in enumerate(keys) if key in category_keys}
    bins = []
    for position in range(tables[0].n_columns):
        with suppress(InputError, TypeError):  # Skip unsupported types, such as lists.
            name = get_column_name(tables[0], position)
            column = concatenate_columns([table.get_column(position) for table in tables])
            column = read_categories(column, name) if position in cat_indices else column
            bins.append(FeatureBins.from_column(column, name, position, _N_BINS, MAX_BINS - 2))
    return bins


def _compute_edges(values: Floats, n_bins: int) -> Floats:
    """Return quantiles rounded for readability, excluding the maximum, which splits nothing."""
    values = np.sort(values[np.isfinite(values)])
    if not len(values):
        return values
    unique_values = values[np.append(values[1:] > values[:-1], False)]
    if len(unique_values) < n_bins:
        edges = unique_values
    else:
        edges = values[np.arange(1, n_bins) * len(values) // n_bins]
    is_capped = len(unique_values) >= n_bins and edges[-1] == values[-1]
    edge_range = np.ptp(edges) if len(edges) > 1 else 0.0
    if len(unique_values) >= n_bins and edge_range > 0:
        median_spacing = np.median(np.diff(np.unique(edges)))
        edges = edges.round(1 - math.floor(math.log10(median_spacing)))
    if is_capped:  # Rows tied at the maximum get their own bin, as those at the minimum do.
        edges = np.append(edges, unique_values[-1])
    return np.unique(edges[edges < values[-1]])
