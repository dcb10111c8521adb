"""A file as a source of batches, with its columns matched to a schema and assigned their roles."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from marginboost.sources.batches import (
    BY_CLASS,
    Batch,
    ColumnRoles,
    ExtraType,
    Source,
    SourceMetadata,
)
from marginboost.sources.columns import Category
from marginboost.sources.files import inference
from marginboost.sources.files.columnar import ColumnarPart
from marginboost.sources.files.conversion import ColumnType, Converter, ValueType
from marginboost.sources.files.file_options import cite_option
from marginboost.sources.files.inference import DefaultInference, DtypeRequest, PandasInference
from marginboost.sources.files.paths import wrap_read_errors
from marginboost.sources.files.stored_table import StoredTable, concat_tables
from marginboost.sources.schema import (
    DEFAULT_NA_VALUES,
    PANDAS_NA_VALUES,
    Feature,
    Schema,
    Spelling,
)
from marginboost.utils.arrays import Bools
from marginboost.utils.errors import InputError, MissingLabelError, format_values

_ISO_TIME = r"^\d{4}-\d\d-\d\d[T ]"


def open_file(
    table: StoredTable,
    y: str | None = None,
    weight: str | None = None,
    by: str | None = None,
    offset: str | None = None,
    *,
    schema: Schema | None = None,
    classes: Sequence[Category] | None = None,
    row_mask: Bools | None = None,
    exclude: Collection[str] = (),
    all_columns: bool = False,
    extras: Mapping[str, ExtraType] | None = None,
    allows_missing_labels: bool = False,
) -> Source:
    """Return a source for `table`, in which `y`, `weight`, `by` and `offset` name columns.

    A model's `schema` and `classes` determine the column types, and only its columns are read.
    With `all_columns`, the others are appended with the types that pandas would infer.
    `row_mask` selects the rows to use, and `extras` names the columns of `Batch.extras`.
    """
    if not all(isinstance(name, str | None) for name in (y, weight, by, offset)):
        raise InputError("With a file, y, sample_weight, by and offset must be column names.")
    # If the label column is named "Class", both interpretations of by="class" coincide.
    by = y if by == BY_CLASS and y is not None and by not in table.names else by
    names = y, weight, by, offset
    roles = ColumnRoles(*(None if name is None else table.find_column(name) for name in names))
    extra_names = {name: table.find_column(name) for name in extras or ()}
    extra_types = {extra_names[name]: value for name, value in (extras or {}).items()}
    schema = schema or Schema(())
    with wrap_read_errors(table.name):
        builder = _make_builder(table, roles, schema, classes, exclude, all_columns, extra_types)
    builder = replace(builder, extras=extra_names, allows_missing_labels=allows_missing_labels)
    types = builder.converter.types

    def read_batches() -> Iterator[Batch]:
        """Yield the file's batches, skipping those in which `row_mask` selects no row."""
        index = 0
        for cells, first_row in table.iter_cells_with_offsets(list(types)):
            mask = None if row_mask is None else row_mask[first_row : first_row + len(cells)]
            if mask is None or mask.any():
                yield builder(cells, first_row, mask, index)
                index += 1

    options = table.options
    spelling = builder.converter.spelling
    features = builder.features.items()
    category_names = [feature for name, feature in features if name in table.categorical_columns]
    metadata = SourceMetadata(
        has_segments=by is not None,
        has_offsets=offset is not None,
        spelling=replace(spelling, decimal=options.explicit_decimal, thousands=options.thousands),
        date_formats={feature: types[name].date_format for name, feature in features},
        categorical_columns=category_names,
        file_name=table.name,
        segment_column=by,
    )
    loaders = _make_loaders(table, builder, row_mask) if not table.is_pipe else []
    if table.fits_one_batch():
        (batch,) = read_batches()
        return Source(lambda: [batch], metadata, single_batch=batch, loaders=loaders)
    get_sizes = partial(_compute_batch_sizes, table, row_mask)
    return Source(read_batches, metadata, loaders=loaders, get_batch_sizes=get_sizes)


def read_label_file(
    table: StoredTable, label: str, classes: Sequence[Category] | None, key: str | None
) -> pa.Table:
    """Read the column `label` with the type of `classes`, and the column `key` if there is one."""
    nominal_request = DefaultInference(is_nominal=True)
    requests: dict[str, DtypeRequest] = {} if key is None else {key: nominal_request}
    requests[label] = _get_category_type(classes) if classes else nominal_request
    with wrap_read_errors(table.name):
        converter = inference.infer_column_types(
            table, requests, table.resolve_spelling(Spelling())
        )
        converter = replace(converter, label_column=label if classes else None)
        blocks = table.iter_cells_with_offsets(list(requests))
        return concat_tables([converter(cells, first_row) for cells, first_row in blocks])


def _compute_batch_sizes(table: StoredTable, row_mask: Bools | None) -> list[int] | None:
    """Return the row count of each non-empty batch, or None if the file's length is unknown."""
    if table.n_rows is None:
        return None
    step = table.batch_rows
    starts = range(0, table.n_rows, step)
    if row_mask is None:
        return [min(step, table.n_rows - start) for start in starts]
    return [size for start in starts if (size := int(row_mask[start : start + step].sum()))]


@dataclass(frozen=True)
class _BatchBuilder:
    """A picklable function that converts stored cells to a `Batch`.

    Attributes
    ----------
    features : dict
        Maps the name of each column of `X` in the file to its name in the model.
    as_pandas : bool
        Whether `X` must be exactly the data frame that pandas would have read.
    extras : dict
        Maps each key of `Batch.extras` to its name in the file.
    """

    converter: Converter
    features: dict[str, str]
    roles: ColumnRoles
    as_pandas: bool
    extras: dict[str, str] = field(default_factory=dict)
    allows_missing_labels: bool = False

    def __call__(self, cells: pa.Table, first_row: int, mask: Bools | None, index: int) -> Batch:
        table = self.converter(cells, first_row)
        self._require_values(table, first_row)
        table = table if mask is None else table.filter(mask)
        y, weight, segment, offset = (table[name] if name else None for name in self.roles)
        if segment is not None and pa.types.is_floating(segment.type):
            with suppress(pa.ArrowInvalid):  # So that segment 3 is not shown as 3.0.
                segment = segment.cast(pa.int64())
        X = table.select(list(self.features)).rename_columns(list(self.features.values()))
        X = self._to_pandas(X) if self.as_pandas else X
        cells = cells if mask is None else cells.filter(mask)
        extras = {
            key: _restore_time_zone(table[name], cells[name]) for key, name in self.extras.items()
        }
        return Batch(X, y, weight, segment, offset, index, extras=extras)

    def _to_pandas(self, X: pa.Table) -> Any:
        """Convert `X` to a DataFrame with the features' names and the requested dtypes."""
        import pandas as pd

        columns = {}
        for (name, feature), values in zip(self.features.items(), X.columns, strict=True):
            is_encoded = pa.types.is_dictionary(values.type)
            series = (values.cast(values.type.value_type) if is_encoded else values).to_pandas()
            if (dtype := self.converter.types[name].dtype) is not None:
                series = series.astype(dtype)
            if series.dtype == object and name in self.converter.text_columns:
                series = series.where(series.notna(), np.nan)  # To an encoder, None is not NaN.
            columns[feature] = series
        return pd.DataFrame(columns, copy=False)

    def _require_values(self, table: pa.Table, first_row: int) -> None:
        """Raise `InputError` for a null or NaN in the label, weight or offset column."""
        for role in ("label", "weight", "offset")[self.allows_missing_labels :]:
            if (name := getattr(self.roles, role)) is None:
                continue
            row = pc.index(pc.is_null(table[name], nan_is_null=True), True).as_py()
            if row >= 0:
                problem = f"data row {first_row + row + 1} has no {role} in column {name!r}."
                with wrap_read_errors(self.converter.file_name):
                    error_type = MissingLabelError if role == "label" else InputError
                    raise error_type(f"{problem} Fill it in or remove the row.")


def _restore_time_zone(values: Any, cells: Any) -> Any:
    """Return `values`, or for times with a zone their stored `cells`, which have the local date."""
    if not pa.types.is_timestamp(values.type):
        return values
    if pa.types.is_timestamp(cells.type):
        return cells
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    if is_text and pc.all(pc.match_substring_regex(cells, _ISO_TIME)).as_py():
        return pc.utf8_slice_codeunits(cells, 0, len("2000-01-01"))
    return values


def _load_part(
    part: ColumnarPart, builder: _BatchBuilder, first_row: int, mask: Bools | None, index: int
) -> Batch:
    """Load the row groups of `part` as one batch, on any machine."""
    with wrap_read_errors(str(part.path)):
        cells = concat_tables(list(part.read_blocks(list(builder.converter.types), part.n_rows)))
    return builder(cells, first_row, mask, index)


def _make_loaders(
    table: StoredTable, builder: _BatchBuilder, row_mask: Bools | None
) -> list[Callable[[], Batch]]:
    """Return a batch loader for each chunk of row groups that has a selected row."""
    loaders: list[Callable[[], Batch]] = []
    first_row = 0
    for part in table.columnar_parts:
        for chunk in part.split_row_groups(table.batch_rows // 2):
            mask = None if row_mask is None else row_mask[first_row : first_row + chunk.n_rows]
            if mask is None or mask.any():
                loaders.append(partial(_load_part, chunk, builder, first_row, mask, len(loaders)))
            first_row += chunk.n_rows
    return loaders


def _make_builder(
    table: StoredTable,
    roles: ColumnRoles,
    schema: Schema,
    classes: Sequence[Category] | None,
    exclude: Collection[str],
    all_columns: bool,
    extras: Mapping[str, ExtraType],
) -> _BatchBuilder:
    """Match columns to features and roles, infer their types, and return a batch builder."""
    if roles.label is not None and roles.label in (roles.weight, roles.offset):
        raise InputError(f"column {roles.label!r} cannot be the label and a weight or offset.")
    excluded = {roles.label, roles.weight, roles.offset, *exclude}
    features = _match_features(table, schema, excluded, [roles.segment, *extras])
    excluded |= set(extras)
    default_request = PandasInference() if schema.is_foreign else DefaultInference()
    requests: dict[str, DtypeRequest] = dict.fromkeys(features, default_request)
    for name, feature in zip(features, schema.features, strict=False):
        requests[name] = _get_feature_type(table, name, feature, schema.is_foreign)
    if all_columns and schema.resolve_names(table.names):
        extra_columns = _exclude_columns(table.default_columns, excluded | set(features))
        features |= extra_columns
        requests |= dict.fromkeys(extra_columns, PandasInference())
    as_pandas = any(isinstance(request, PandasInference) for request in requests.values())
    as_pandas |= any(feature.is_untyped for feature in schema.features)
    for name in filter(None, (roles.weight, roles.offset)):
        requests.setdefault(name, ColumnType(ValueType.NUMBER))
    nominal_request = DefaultInference(is_nominal=True)
    if roles.segment is not None:
        requests.setdefault(roles.segment, nominal_request)
    for name, extra_type in extras.items():
        requests.setdefault(name, DefaultInference(is_nominal=extra_type == "nominal"))
    if roles.label is not None:
        requests[roles.label] = _get_category_type(classes) if classes else nominal_request
    spelling = table.resolve_spelling(schema.spelling)
    converter = inference.infer_column_types(table, requests, spelling)
    converter = replace(converter, label_column=roles.label if classes else None)
    return _BatchBuilder(converter, features, roles, as_pandas)


def _get_category_type(
    categories: Sequence[Category], na_values: tuple[str, ...] = DEFAULT_NA_VALUES
) -> ColumnType:
    """Return the column type that corresponds to a model's `categories` or classes."""
    strings = tuple(category for category in categories if isinstance(category, str))
    if strings or not categories:
        return ColumnType(ValueType.CATEGORY, na_values, strings)
    if all(isinstance(category, bool) for category in categories):
        return ColumnType(ValueType.BOOLEAN, na_values)
    is_integer = all(isinstance(category, int) for category in categories)
    return ColumnType(ValueType.INTEGER if is_integer else ValueType.NUMBER, na_values)


def _get_feature_type(
    table: StoredTable, name: str, feature: Feature, is_foreign: bool
) -> DtypeRequest:
    """Return the column type or inference rule with which to read a model's `feature`."""
    if feature.is_untyped:
        na_values = tuple(text for text in PANDAS_NA_VALUES if text not in feature.known_marks)
        if any(isinstance(category, str) for category in feature.levels or ()):
            return replace(_get_category_type(feature.levels or (), na_values), is_verbatim=True)
        return PandasInference(na_values)
    # Trees accept no unknown strings, so a marker that is not a category was missing in training.
    na_values = DEFAULT_NA_VALUES + PANDAS_NA_VALUES if is_foreign else DEFAULT_NA_VALUES
    if feature.levels is not None:
        return _get_category_type(feature.levels, na_values)
    if name in table.categorical_columns:
        message = f"column {name!r} is numeric or a date in the model. Remove it from "
        raise InputError(message, cite_option("categories"), ".")
    if feature.is_time:
        return DefaultInference(is_time=True, date_format=feature.date_format)
    if is_foreign and any(map(pa.types.is_timestamp, table.get_stored_types(name))):
        return PandasInference(na_values)  # CatBoost reads times in their pandas unit.
    return ColumnType(ValueType.NUMBER, na_values)


def _exclude_columns(columns: dict[str, str], excluded: Collection[str | None]) -> dict[str, str]:
    return {name: alias for name, alias in columns.items() if name not in excluded}


def _match_features(
    table: StoredTable,
    schema: Schema,
    excluded: Collection[str | None],
    optional: Collection[str | None],
) -> dict[str, str]:
    """Return a mapping from each feature's name in the file to its name in the model.

    A model without names reads the `optional` columns only if it needs that many.
    """
    if required_names := schema.resolve_names(table.names):
        features = {table.find_column(name): name for name in required_names}
        if len(features) < len(required_names):
            raise InputError("two of the model's features match the same column.")
        # A command's files have common options, so this one may lack some dropped columns.
        if dropped := [name for name in table.options.drop if table.match_column(name) in features]:
            names = format_values(dropped)
            raise InputError(f"the model needs {names}, in ", cite_option("drop"), ".")
        return features
    features = _exclude_columns(table.default_columns, excluded)
    n_required = len(schema.features)
    if n_required and len(features) > n_required:
        features = _exclude_columns(features, optional)
    if n_required and len(features) != n_required:
        problem = f"the model takes {n_required} columns by position, but the file has "
        actual = f"{len(features)}: {format_values(features)}. "
        raise InputError(problem, actual, "Exclude the others with ", cite_option("drop"), ".")
    if not features:
        raise InputError("it has no feature columns.")
    return {name: name for name in features} if schema.is_foreign else features
