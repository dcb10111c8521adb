"""Labels in a file of their own, matched to a sample's rows by a common column or by position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from marginboost.inspection.hashing import NO_GROUP, hash_groups
from marginboost.sources.batches import Batch, Source
from marginboost.sources.columns import Categorical, Category, read_categories, take_cells
from marginboost.sources.files.file_source import read_label_file
from marginboost.sources.files.stored_table import StoredTable
from marginboost.sources.sampling import count_rows_by_batch
from marginboost.utils.arrays import Array, compute_offsets
from marginboost.utils.errors import InputError, Parameter, format_values


@dataclass(frozen=True)
class LabelFile:
    """The column `label` of `table`. `key` is a column that the sample also has, if any."""

    table: StoredTable
    label: str
    key: str | None

    @classmethod
    def from_table(
        cls, table: StoredTable, label: str | None, sample_names: Sequence[str]
    ) -> LabelFile:
        """Find the columns. Without `label`, it is the only one that the sample lacks."""
        candidates = [name for name in table.default_columns if name not in sample_names]
        if len(table.names) == 1:
            return cls(table, table.names[0], None)
        if label is None and len(candidates) != 1:
            problem = f"{table.name} has the columns {format_values(table.names)}."
            raise InputError(f"{problem} Name the one with the labels as ", Parameter("label"), ".")
        label = candidates[0] if label is None else table.find_column(label)
        common = [name for name in table.names if name != label and name in sample_names]
        keys = [
            name for name in common if _is_unique(read_label_file(table, label, None, name)[name])
        ]
        if common and not keys:
            raise InputError(
                f"{table.name} would be matched to the sample by {format_values(common)}, but has "
                "repeated or missing values there. To match by position, keep only the labels."
            )
        # An identifier is safer than the index that pandas writes, which a user may have reset.
        return cls(
            table,
            label,
            min(keys, key=lambda name: name not in table.default_columns, default=None),
        )

    def attach_labels(self, source: Source, classes: Sequence[Category] | None) -> Source:
        """Return `source` with these labels. A row whose `key` is not in the file has none."""
        columns = read_label_file(self.table, self.label, classes, self.key)
        labels = read_categories(columns[self.label], self.label)
        if self.key is None:
            sizes = count_rows_by_batch(source, 1)
            bounds = compute_offsets(list(sizes.values())).tolist()
            if bounds[-1] != len(labels):
                raise InputError(
                    f"{self.table.name} has {len(labels):,} labels, but the sample has "
                    f"{bounds[-1]:,} rows. Blank lines do not count. To match them by an "
                    "identifier, give both files that column."
                )
            slices = dict(zip(sizes, starmap(slice, pairwise(bounds)), strict=True))
            return source.transform_batches(partial(_attach_by_position, labels, slices))
        keys, rows = np.unique(hash_groups(columns[self.key]), return_index=True)
        n_matched, n_rows = sum(
            source.map_batches(partial(_count_matches, keys, self.key), 1), np.zeros(2, int)
        )
        is_index = self.key not in self.table.default_columns
        if not n_matched or (is_index and n_matched < n_rows):
            raise InputError(
                f"{self.table.name} is matched to the sample by its column {self.key!r}, but only "
                f"{n_matched:,} of {n_rows:,} rows match. To match by position, keep only the "
                "labels."
            )
        sorted_labels = Categorical(labels.codes[rows], labels.categories)
        return source.transform_batches(partial(_attach_by_key, sorted_labels, keys, self.key))


def _is_unique(values: Any) -> bool:
    keys = hash_groups(values)
    return len(np.unique(keys)) == len(keys) and NO_GROUP not in keys


def _count_matches(keys: Array, name: str, batch: Batch, _n_threads: int) -> Array:
    is_matched = np.isin(hash_groups(batch.extras[name]), keys)
    return np.array([is_matched.sum(), len(is_matched)])


def _attach_by_position(labels: Categorical, slices: Mapping[int, slice], batch: Batch) -> Batch:
    return replace(batch, y=take_cells(labels, slices[batch.index]))


def _attach_by_key(labels: Categorical, sorted_keys: Array, name: str, batch: Batch) -> Batch:
    keys = hash_groups(batch.extras[name])
    indices = np.searchsorted(sorted_keys, keys).clip(max=len(sorted_keys) - 1)
    codes = np.where(sorted_keys[indices] == keys, labels.codes[indices], -1)
    return replace(batch, y=Categorical(codes, labels.categories))
