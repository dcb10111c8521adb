"""Conversion of a file's cells to the type of their column.

Slow operations run on a column's unique values, so their cost does not grow with the row count.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from marginboost.sources.files.file_options import cite_option
from marginboost.sources.files.paths import wrap_read_errors
from marginboost.sources.files.text_readers import normalize_text
from marginboost.sources.schema import DEFAULT_NA_VALUES, Spelling
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import map_in_order

ISO_DATES = "ISO8601"
INT64_LIMIT = 2.0**63
TIMESTAMP = pa.timestamp("us")

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_AMBIGUOUS_NUMBER = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_PROBE_SIZE = 64  # Cast a prefix first: Arrow continues after a failure, and failures are slow.
_MIN_PARALLEL_CELLS = 100_000  # Below this, thread startup exceeds the time saved.


class ValueType(Enum):
    """The logical type of a column. Each value is its description in error messages."""

    NUMBER = "numbers"
    INTEGER = "integers"
    BOOLEAN = "true or false"
    DATE = "dates"
    CATEGORY = "categories"
    AS_STORED = "the stored type"


@dataclass(frozen=True)
class ColumnType:
    """The parsing rules of one column.

    Attributes
    ----------
    na_values : tuple of str
        The strings that denote a missing value, in addition to the user's.
    categories : tuple of str
        The model's categories. A cell that matches one after normalization is replaced with it.
    is_verbatim : bool
        Whether other strings keep their surrounding whitespace, as in pandas.
    is_inferred : bool
        Whether the type was inferred from the cells instead of taken from a model.
    dtype : optional
        The pandas dtype of every batch, if the cells of a single batch do not determine it.
    """

    value_type: ValueType
    na_values: tuple[str, ...] = DEFAULT_NA_VALUES
    categories: tuple[str, ...] = ()
    date_format: str | None = None
    is_verbatim: bool = False
    is_inferred: bool = False
    dtype: Any = None


@dataclass(frozen=True)
class Converter:
    """A picklable function that converts a file's cells to typed columns.

    Attributes
    ----------
    text_columns : frozenset of str
        The columns that the file stores without a type.
    label_column : str, optional
        The label column, if a model defines the classes. The user's missing-value markers do not
        apply to it. If it fails to parse, it stays text, so that an error can list both label sets.
    """

    file_name: str
    types: Mapping[str, ColumnType]
    spelling: Spelling
    text_columns: frozenset[str]
    label_column: str | None = None

    def __call__(self, cells: pa.Table, first_row: int) -> pa.Table:
        def convert_column(name: str) -> pa.Array:
            """Convert one column, falling back to categories for an unparsable label column."""
            values = to_contiguous(cells[name])
            spec = self.types[name]
            convert = _convert_text if name in self.text_columns else _convert_stored
            is_label = name == self.label_column
            spelling = replace(self.spelling, missing=()) if is_label else self.spelling
            try:
                return convert(values, spec, spelling)
            except _CellParseError as error:
                if is_label:
                    return convert(values, ColumnType(ValueType.CATEGORY), spelling)
                row = first_row + error.row
                raise _make_parse_error(name, spec, error.text, row) from None

        names = list(self.types)
        n_threads = choose_n_threads(cells)
        with wrap_read_errors(self.file_name):
            return pa.table(list(map_in_order(convert_column, names, n_threads)), names)


def to_contiguous(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def choose_n_threads(cells: pa.Table) -> int:
    return 1 if cells.num_rows * cells.num_columns < _MIN_PARALLEL_CELLS else int(pa.cpu_count())


def is_text(arrow_type: pa.DataType) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def match_regex(strings: pa.Array, pattern: str) -> pa.Array:
    return pc.fill_null(pc.match_substring_regex(strings, pattern), False)


def mask_na_values(strings: pa.Array, na_values: tuple[str, ...]) -> pa.Array:
    """Return `strings` with null for each value in `na_values`."""
    return _keep_where(strings, pc.invert(pc.is_in(strings, pa.array(na_values, pa.string()))))


def normalize_strings(strings: pa.Array) -> pa.Array:
    """Apply `normalize_text`, and remove the quotes that the parser keeps after a space."""
    strings = pc.replace_substring_regex(strings, r'^ +"(.*)" *$', r"\1")
    if not pc.all(pc.string_is_ascii(strings)).as_py():
        strings = pa.array(map(normalize_text, strings.to_pylist()), pa.string())
    return pc.utf8_trim_whitespace(strings)


def try_cast_floats(cells: pa.Array, spelling: Spelling) -> pa.Array | None:
    """Fast path: cast `cells` to float64, or return None if any needs preprocessing."""
    if spelling.decimal == ".":
        with suppress(pa.ArrowInvalid):
            cells[:_PROBE_SIZE].cast(pa.float64())
            return cells.cast(pa.float64())
    return None


def normalize_numbers(strings: pa.Array, spelling: Spelling) -> pa.Array:
    """Rewrite each numeric string in the format that Arrow parses; others become null."""
    strings = pc.replace_substring(strings, "\N{MINUS SIGN}", "-")
    if spelling.thousands is not None:
        group = r"[ \x{202f}]" if spelling.thousands == " " else f"[{spelling.thousands}]"
        pattern = rf"^[-+]?\d{{1,3}}({group}\d{{3}})+([{spelling.decimal}]\d*)?$"
        is_grouped = match_regex(strings, pattern)
        strings = pc.if_else(is_grouped, pc.replace_substring_regex(strings, group, ""), strings)
    if spelling.decimal is None:
        strings = _keep_where(strings, pc.invert(match_regex(strings, _AMBIGUOUS_NUMBER)))
    if spelling.decimal == ",":
        strings = _keep_where(strings, pc.invert(pc.match_substring(strings, ".")))
        strings = pc.replace_substring(strings, ",", ".")
    return pc.utf8_ltrim(_keep_where(strings, match_regex(strings, _NUMBER)), "+")


def parse_booleans(strings: pa.Array) -> pa.Array:
    """Parse "true" and "false" case-insensitively; other strings become null."""
    return _keep_where(strings, match_regex(strings, "(?i)^(true|false)$")).cast(pa.bool_())


def parse_dates(strings: pa.Array, date_format: str) -> pa.Array:
    """Parse `strings` as timestamps, converting time zones to UTC; invalid ones become null."""
    if date_format == ISO_DATES:
        with suppress(pa.ArrowInvalid):  # Fast path.
            return strings.cast(TIMESTAMP)
    import pandas as pd

    strings = _keep_where(strings, match_regex(strings, r"\d"))  # pandas parses "now" and "today".
    parsed = pd.to_datetime(strings.to_pandas(), format=date_format, errors="coerce", utc=True)
    return pa.array(parsed).cast(TIMESTAMP, safe=False)


class _CellParseError(Exception):
    """A cell cannot be parsed as the type of its column."""

    def __init__(self, text: str, row: int) -> None:
        self.text = text
        self.row = row


def _keep_where(values: pa.Array, mask: pa.Array) -> pa.Array:
    """Return `values` with null wherever `mask` is not true."""
    return pc.if_else(mask, values, pa.scalar(None, values.type))


def _mask_na_numbers(numbers: pa.Array, spelling: Spelling) -> pa.Array:
    """Replace `spelling.missing_numbers` with null. Comparing numbers lets -999 match -999.0."""
    if not spelling.missing_numbers:
        return numbers
    floats = numbers.cast(pa.float64(), safe=False)
    is_missing = pc.is_in(floats, pa.array(spelling.missing_numbers))
    return _keep_where(numbers, pc.invert(is_missing))


def _convert_stored(values: pa.Array, spec: ColumnType, spelling: Spelling) -> pa.Array:
    """Convert a column of a typed file. Strings are not normalized."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if is_text(values.type):
        values = mask_na_values(values.cast(pa.string()), spelling.missing)
    elif pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        values = _mask_na_numbers(values, spelling)
    if spec.value_type is ValueType.AS_STORED:
        return values
    if spec.value_type is ValueType.CATEGORY:
        if pa.types.is_floating(values.type):
            values = _keep_where(values, pc.invert(pc.is_nan(values)))
        return values.cast(pa.string()).dictionary_encode()
    # Arrow's direct cast of a decimal may not round to the nearest float.
    if is_text(values.type) or pa.types.is_decimal(values.type):
        return _convert_text(values.cast(pa.string()), spec, replace(spelling, decimal="."))
    if spec.value_type is ValueType.DATE and pa.types.is_timestamp(values.type):
        return values.cast(TIMESTAMP, safe=False)
    return values.cast(pa.float64()) if pa.types.is_null(values.type) else values


def _convert_text(text: pa.Array, spec: ColumnType, spelling: Spelling) -> pa.Array:
    """Parse text as the type in `spec`, raising `_CellParseError` for the first invalid cell."""
    is_number = spec.value_type is ValueType.NUMBER
    if is_number and (numbers := try_cast_floats(text, spelling)) is not None:
        return _mask_na_numbers(numbers, spelling)
    cells = text.dictionary_encode()
    indices = cells.indices
    if spec.value_type is ValueType.CATEGORY:
        encoded = _match_categories(cells.dictionary, spec, spelling).dictionary_encode()
        return pa.DictionaryArray.from_arrays(encoded.indices.take(indices), encoded.dictionary)
    strings = mask_na_values(normalize_strings(cells.dictionary), spec.na_values + spelling.missing)
    values = _parse_values(strings, spec, spelling)
    is_invalid = pc.and_(strings.is_valid(), values.is_null())
    if pc.any(is_invalid).as_py():
        row = pc.index(is_invalid.take(indices), True).as_py()
        raise _CellParseError(strings[indices[row].as_py()].as_py(), row)
    if spec.value_type in (ValueType.NUMBER, ValueType.INTEGER):
        values = _mask_na_numbers(values, spelling)
    return values.take(indices)


def _match_categories(cells: pa.Array, spec: ColumnType, spelling: Spelling) -> pa.Array:
    """Map each cell to the category that it matches, else to null if missing, else to itself."""
    strings = normalize_strings(cells)
    categories = pa.array(spec.categories, pa.string())
    # pandas writes the code 75 as 75.0 once its column has a missing value.
    integers = pc.replace_substring_regex(strings, r"^(-?\d+)\.0$", r"\1")
    matches = (pc.index_in(text, normalize_strings(categories)) for text in (strings, integers))
    # An exact missing-value marker was missing in training, even if " NA" is a category.
    is_valid = mask_na_values(cells, spec.na_values).is_valid()
    normalized_matches = _keep_where(pc.coalesce(*matches), is_valid)
    indices = pc.coalesce(pc.index_in(cells, categories), normalized_matches)
    fallback_values = mask_na_values(cells if spec.is_verbatim else strings, spec.na_values)
    values = pc.coalesce(categories.take(indices), fallback_values)
    return _keep_where(values, mask_na_values(strings, spelling.missing).is_valid())


def _parse_values(strings: pa.Array, spec: ColumnType, spelling: Spelling) -> pa.Array:
    """Parse `strings` as dates, numbers, integers or booleans, with null where invalid."""
    if spec.value_type is ValueType.DATE:
        return parse_dates(strings, spec.date_format or ISO_DATES)
    numerals = normalize_numbers(strings, spelling)
    values = numerals.cast(pa.float64())
    if spec.value_type is ValueType.BOOLEAN:
        values = _keep_where(values, pc.is_in(values, pa.array([0.0, 1.0]))).cast(pa.bool_())
    if spec.value_type is ValueType.INTEGER:
        is_integer = pc.equal(values, pc.floor(values))
        is_in_range = pc.less(pc.abs(values), INT64_LIMIT)
        values = _keep_where(values, pc.and_(is_integer, is_in_range)).cast(pa.int64())
        is_unsigned = spec.dtype is not None and spec.dtype == np.uint64
        with suppress(pa.ArrowInvalid):  # Above 2**53, only a direct cast is exact.
            values = numerals.cast(pa.uint64() if is_unsigned else pa.int64())
    # Models treat a boolean column as numeric.
    return pc.coalesce(values, parse_booleans(strings).cast(values.type))


def _make_parse_error(name: str, spec: ColumnType, text: str, row: int) -> InputError:
    """Return the error for an unparsable cell, with advice chosen by the form of `text`."""
    advice: list[Any] = ["If it is a missing value, use ", cite_option("missing", text[:40]), "."]
    if spec.value_type is ValueType.DATE and re.search(r"\d", text):
        advice = ["Specify the date format, such as ", cite_option("date_format", "%d/%m/%y"), "."]
    elif re.fullmatch(r"[-+]?\d+([.,'\s]\d+)+", text):
        advice = ["Specify the separator of decimals or thousands with ", cite_option("decimal")]
        advice += [" or ", cite_option("thousands"), "."]
    elif re.search(r"\d", text) and not text.startswith("#"):  # Not a spreadsheet's #DIV/0!
        advice = ["Write it as a plain number, with no unit or currency."]
    if spec.is_inferred:
        advice += [" If the column is categorical, use ", cite_option("categories", [name])]
        advice += ["; to exclude it, ", cite_option("drop", [name]), "."]
    problem = f"should hold {spec.value_type.value}, but has {text[:80]!r} in data row {row + 1}"
    return InputError(f"column {name!r} {problem}. ", *advice)
