"""Validation of the files of `fit`, so that invalid input is rejected before training."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from marginboost.boosting.binning.training_stats import MAX_CLASSES, is_identifier
from marginboost.cli.terminal import print_note
from marginboost.sources.batches import Batch, ColumnRoles, Source
from marginboost.sources.columns import Categorical, Category, read_categories, sort_categories
from marginboost.sources.files.file_source import open_file
from marginboost.sources.files.inference import DefaultInference, infer_column_types
from marginboost.sources.files.stored_table import StoredTable
from marginboost.sources.labels import find_similar_labels
from marginboost.sources.schema import Feature, Schema, Spelling
from marginboost.tracking.engine.inputs import check_segment_count
from marginboost.utils.errors import InputError, format_values, prefix_errors_with_file

_ID_NAME = re.compile(r"(?i:(^|[^a-z])id)$|[a-z]I[Dd]$")


def validate_training_file(file: StoredTable, label: str, weight: str | None) -> None:
    """Reject a regression target or an identifier column, based on the first batch."""
    label = file.find_column(label)
    cells = next(file.iter_cells(list({*file.default_columns, label})))
    batches = None if file.fits_one_batch() else [cells]
    columns = {}
    for name in cells.column_names:
        with suppress(InputError):  # The first batch alone does not determine its type.
            spelling = file.resolve_spelling(Spelling())
            converter = infer_column_types(file, {name: DefaultInference()}, spelling, batches)
            columns[name] = converter(cells, 0)[name]
    if label in columns:
        with prefix_errors_with_file(file.name):
            _check_label(label, columns[label])
        check_spellings(file, label, columns[label].unique().to_pylist())
    excluded = {label, weight and file.find_column(weight), *file.categorical_columns}
    features = [name for name in file.default_columns if name in columns and name not in excluded]
    ids = [name for name in features if _is_id_column(name, columns[name])]
    text_ids = [name for name in ids if pa.types.is_dictionary(columns[name].type)]
    if text_ids:
        raise InputError(
            f"{file.name}: the text in {format_values(text_ids)} is different in most rows, like "
            "an identifier, so a model could only memorize it. Leave it out with --drop."
        )
    if ids:
        print_note(f"{format_values(ids)} may be an identifier. If so, leave it out with --drop.")


def read_labels(file: StoredTable, label: str) -> Iterator[Categorical]:
    """Yield the label column, one batch at a time."""
    name = file.find_column(label)
    spelling = file.resolve_spelling(Spelling())
    converter = infer_column_types(file, {name: DefaultInference(is_nominal=True)}, spelling)
    for index, cells in enumerate(file.iter_cells([name])):
        yield read_categories(converter(cells, index * file.batch_rows)[name], name)


def read_classes(file: StoredTable, label: str) -> tuple[Category, ...]:
    """Return the classes that a fit on `file` will have."""
    classes = {value for labels in read_labels(file, label) for value in labels.list_observed()}
    return sort_categories(classes)


def check_spellings(file: StoredTable, label: str, classes: Sequence[Category | None]) -> None:
    """Reject labels such as `good` and `Good.`, which would silently be two classes."""
    pair = find_similar_labels(classes)
    if pair and file.find_column(label) not in file.categorical_columns:
        raise InputError(
            f"{file.name}: the labels {pair[0]!r} and {pair[1]!r} look like one class. Spell "
            f"them alike, or name {label!r} in --categories."
        )


def check_segments(batch: Batch) -> None:
    if batch.segment is not None:
        check_segment_count(len(read_categories(batch.segment, "by").list_observed()))


def validate_eval_set(
    file: StoredTable, columns: ColumnRoles, train: Source, classes: Sequence[Category]
) -> Source:
    """Read all of `file` with the training schema, to raise its errors before the fit."""
    features = next(iter(train.read_batches())).X.schema
    expected_features = []
    for feature in features:
        categories = () if pa.types.is_dictionary(feature.type) else None
        is_time = pa.types.is_timestamp(feature.type) or pa.types.is_date(feature.type)
        date_format = train.metadata.date_formats[feature.name]
        expected_features.append(Feature(categories, is_time=is_time, date_format=date_format))
    schema = Schema(tuple(expected_features), tuple(features.names))
    source = open_file(file, *columns, schema=schema, classes=classes)
    for batch in source.read_batches():
        with prefix_errors_with_file(file.name):
            batch.encode_labels(classes, len(batch.X))
            batch.read_weights(len(batch.X))
            check_segments(batch)
    return source


def _check_label(name: str, labels: pa.ChunkedArray) -> None:
    """Raise `InputError` if the label column is fractional or has too many distinct values."""
    uniques = labels.unique().drop_null()
    has_fractions = pa.types.is_floating(labels.type) and not pc.floor(uniques).equals(uniques)
    if len(uniques) > MAX_CLASSES or has_fractions:
        raise InputError(
            f"the label {name!r} has {len(uniques):,} different values, such as "
            f"{format_values(uniques[:3].to_pylist())}, so it is probably a regression target. "
            f"--label takes a column of text or integers, with at most {MAX_CLASSES:,} classes."
        )


def _is_id_column(name: str, values: pa.ChunkedArray) -> bool:
    """Return whether a text column, or one named like an ID, has mostly distinct values."""
    if not pa.types.is_dictionary(values.type) and not _ID_NAME.search(name):
        return False
    return is_identifier(len(values.unique().drop_null()), len(values) - values.null_count)
