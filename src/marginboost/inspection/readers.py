"""A review's samples as the user passed them, and how each is opened as a source."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from marginboost.ensemble.protocol import Model, get_input_schema
from marginboost.inspection.dates import read_periods
from marginboost.inspection.hashing import hash_groups
from marginboost.inspection.settings import Settings
from marginboost.sources.batches import (
    Batch,
    ColumnRoles,
    ExtraType,
    Source,
    extract_extras,
    is_file,
    require_length,
)
from marginboost.sources.columns import Categorical, Category, concatenate_columns, read_categories
from marginboost.sources.factory import open_source
from marginboost.sources.sampling import count_batch_rows
from marginboost.sources.table import get_column_names
from marginboost.tracking.conventions import Role
from marginboost.tracking.trace import Trace
from marginboost.utils.errors import InputError, Parameter, make_unknown_column_error
from marginboost.utils.formatting import deduplicate_labels

if TYPE_CHECKING:  # Arrow is slow to import.
    from marginboost.inspection.label_files import LabelFile
    from marginboost.sources.files.stored_table import StoredTable

# Keys of `Batch.extras` for each row's part (see `periods.timeline`) and group hash.
PART, GROUP = "\0part", "\0group"


class DatasetSpec(NamedTuple):
    """A dataset as the user passed it: `data` is `X` or a pair `(X, y)`.

    A caller that has already opened and traced `data` passes its `source` and `trace` for reuse.
    """

    name: str
    role: Role
    data: Any
    source: Source | None = None
    trace: Trace | None = None


class DatasetReader:
    """Finds the labels of `spec.data`, if it has any, and opens it as a source.

    `distribute` moves a file's source to a cluster; by default it is read in this process.

    Attributes
    ----------
    has_parts : bool
        Whether batches get the column `PART`, and a placeholder for each missing label.
    """

    def __init__(
        self,
        spec: DatasetSpec,
        columns: ColumnRoles,
        settings: Settings,
        is_evaluated: bool,
        distribute: Callable[[Source], Source] | None,
    ) -> None:
        self.columns = columns
        self._settings = settings
        self._distribute = distribute
        self._time = settings.time if spec.role == "held-out" else None
        self.has_parts = self._time is not None
        is_pair = isinstance(spec.data, tuple | list) and len(spec.data) == 2
        self._X = spec.data[0] if is_pair else spec.data
        self.y: Any = spec.data[1] if is_pair else None
        self.file = _open_if_file(self._X)
        self.name = self.file.name if self.file else spec.name
        self.names = list(map(str, self.file.names if self.file else get_column_names(self._X)))
        self.blank_labels: list[str] = []  # The label column, if it is entirely blank.
        self.subsamples: dict[tuple[int, bool], Source] = {}  # A cache for `RowDataset`.
        self.label_file: LabelFile | None = None
        if not self._is_column(self.y) and (label_table := _open_if_file(self.y)) is not None:
            from marginboost.inspection import label_files

            self.label_file = label_files.LabelFile.from_table(
                label_table, columns.label, self.names
            )
        elif self.y is None and columns.label is not None:
            self._find_labels(columns.label)
        self.extras = settings.list_extras(spec.role, is_evaluated and self.y is not None)

    def has_unused_columns(self, n_features: int) -> bool:
        """Return whether there may be columns besides the features and those with a role."""
        roles = {self.columns.label, self.columns.weight, self.columns.offset, *self.extras}
        return len(set(self.names) - roles) > n_features

    def _is_column(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.names

    def _find_labels(self, label: str) -> None:
        stored_name = self.file.match_column(label) if self.file else None
        if self.file and stored_name and self.file.is_blank(stored_name):
            self.blank_labels = [stored_name]
        elif stored_name if self.file else label in self.names:
            self.y = label
        elif label.strip().casefold() in {name.strip().casefold() for name in self.names}:
            raise make_unknown_column_error(label, self.names)

    def open_source(self, model: Model, all_columns: bool = False) -> Source:
        """Open the columns that `model` reads or, with `all_columns`, all of a file's."""
        extras = dict(self.extras)
        if self.label_file is not None and self.label_file.key is not None:
            extras.setdefault(self.label_file.key, "nominal")
        source = self._open_columns(model, None if self.label_file else self.y, extras, all_columns)
        if self.label_file is not None:
            source = self.label_file.attach_labels(source, model.classes)
        if self._settings.group is not None:
            source = source.transform_batches(partial(_add_group_keys, self._settings.group))
        if self.has_parts:
            source = source.transform_batches(
                partial(_add_parts, self._time, self._settings.period, model.classes)
            )
        source.has_reported_unseen = True  # The `inputs` check reports them.
        return source

    def _open_columns(
        self, model: Model, y: Any, extras: Mapping[str, ExtraType], all_columns: bool
    ) -> Source:
        columns, schema = self.columns, get_input_schema(model)
        roles = y, columns.weight, None if self.y is None else columns.segment, columns.offset
        if self.file is None:
            source = open_source(self._X, *roles)
            return (
                source.transform_batches(partial(extract_extras, extras, schema))
                if extras
                else source
            )
        from marginboost.sources.files.file_source import open_file

        source = open_file(
            self.file,
            *roles,
            schema=schema,
            classes=model.classes,
            exclude=self.blank_labels,
            all_columns=all_columns,
            extras=extras,
            allows_missing_labels=self.has_parts,
        )
        return self._distribute(source) if self._distribute else source


def _add_group_keys(name: str, batch: Batch) -> Batch:
    return replace(batch, extras={**batch.extras, GROUP: hash_groups(batch.extras[name])})


def _add_parts(
    time: str | None, period: str, classes: Sequence[Category] | None, batch: Batch
) -> Batch:
    """Replace the column `time` with `PART`, and missing labels with the first class."""
    n_rows, extras = count_batch_rows(batch), dict(batch.extras)
    parts = (
        np.zeros(n_rows, np.int64)
        if time is None
        else 2 * read_periods(extras.pop(time), time, period)
    )
    if batch.y is None:
        return replace(batch, extras=extras | {PART: parts + 1})
    labels = read_categories(batch.y, "y")
    require_length(len(labels), n_rows, "y")
    is_missing = labels.codes < 0
    placeholder = (classes or labels.categories or [0])[0]
    codes = np.where(is_missing, len(labels.categories), labels.codes)
    labels_or_placeholders = concatenate_columns(
        [Categorical(codes, [*labels.categories, placeholder])]
    )
    return replace(batch, y=labels_or_placeholders, extras=extras | {PART: parts + is_missing})


def _open_if_file(X: Any) -> StoredTable | None:
    """Return `X` as an open table if it is a path, `DataFile` or `StoredTable`, else None."""
    if not (is_file(X) or type(X).__name__ == "StoredTable"):  # Arrow is slow to import.
        return None
    from marginboost.sources.files.data_file import DataFile

    if isinstance(X, str | os.PathLike):
        return DataFile(X).open()
    return X.open() if isinstance(X, DataFile) else cast("StoredTable", X)


def make_dataset_specs(train: Any, validation: Any, test: Any) -> list[DatasetSpec]:
    """Return a uniquely named spec for each dataset. `test` may map names to datasets."""
    tests = test if isinstance(test, Mapping) else {"test": test}
    specs = [
        DatasetSpec("train", "train", train),
        DatasetSpec("validation", "validation", validation),
        *(DatasetSpec(str(name), "held-out", data) for name, data in tests.items()),
    ]
    specs = [spec for spec in specs if spec.data is not None]
    if not specs:
        choices = Parameter("test"), ", ", Parameter("validation"), " or ", Parameter("train")
        raise InputError("A review needs rows. Give ", *choices, ".")
    names = deduplicate_labels(spec.name for spec in specs)
    return [spec._replace(name=name) for spec, name in zip(specs, names, strict=True)]
