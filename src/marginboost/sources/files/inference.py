"""Inference of a column's type from all of its cells, by the default rules or those of pandas."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from marginboost.sources.columns import MAX_EXACT_INTEGER
from marginboost.sources.files import conversion
from marginboost.sources.files.conversion import ColumnType, Converter, ValueType, match_regex
from marginboost.sources.files.file_options import cite_option
from marginboost.sources.files.paths import wrap_read_errors
from marginboost.sources.files.stored_table import StoredTable
from marginboost.sources.files.text_readers import Sheet
from marginboost.sources.schema import DEFAULT_NA_VALUES, PANDAS_NA_VALUES, Spelling
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import run_for_each

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = r"([T :]\d\d?:.*)?$"
# Dates in which the day and the month cannot be confused.
_UNAMBIGUOUS_DATE = (
    rf"^((19|20)\d\d[-/]\d\d|\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d/\d{{4}}"
    rf"|(\d\d?[- ]?)?{_MONTH}[- ]?(\d\d?,? )?\d{{4}}){_TIME}"
)
_AMBIGUOUS_DATE = rf"^(\d\d?([-/.]\d\d?[-/.]\d\d|/\d\d?/)|(\d\d?-?)?{_MONTH}-?)\d\d{_TIME}"
_MIXED_DATES = "mixed"
_DATE_FORMATS = [
    day + time
    for day in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y")
    for time in ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
]
_DIGITS = r"\p{Nd}([\p{Nd}.,'\x{202f} ]*\p{Nd})?"
_PATTERNS = {
    "date": f"{_UNAMBIGUOUS_DATE}|{_AMBIGUOUS_DATE}",
    "formatted": rf"^[-+(]?\p{{Sc}}? ?-?{_DIGITS} ?[%\p{{Sc}}]?[-)]?$",  # $1,200, (35), 12,5 %
    "code": r"^([A-Za-z]{1,3}[-_ ]?\d[\w.]*|\d+[A-Z]\w?)$",  # V57, E909, 12A
    "unit": rf"^-?{_DIGITS} ?[\pL°][\pL/²³]*$",  # 12 kg, but also 11th
    "other": "",
}
_MAX_CATEGORIES = 12  # More unique numbers than this are measurements, not categories.
_MIN_CODES = 5  # Fewer unique codes among numbers may be typos.
_NUMERIC_FRACTION = 0.75  # Of unique strings. Above it, the non-numeric ones are invalid.
_MAX_UNIQUES = 1000  # Stored per pattern.


@dataclass(frozen=True)
class DefaultInference:
    """A request to infer a column's type by the default rules.

    Attributes
    ----------
    is_nominal : bool
        Whether cells are kept as strings unless all are unformatted numbers, as for labels.
    is_time : bool
        Whether the column is a date in the model, which may also specify `date_format`.
    """

    is_nominal: bool = False
    is_time: bool = False
    date_format: str | None = None


@dataclass(frozen=True)
class PandasInference:
    """A request for the dtype that pandas infers for a column, given `na_values`."""

    na_values: tuple[str, ...] = PANDAS_NA_VALUES


DtypeRequest = ColumnType | DefaultInference | PandasInference


def infer_column_types(
    table: StoredTable,
    requests: Mapping[str, DtypeRequest],
    spelling: Spelling,
    batches: Iterable[pa.Table] | None = None,
) -> Converter:
    """Resolve all `requests` in one pass over `table`, or over `batches` if that is not None."""
    cache = table.inferred_types if batches is None else {}
    profiles: dict[str, _DefaultProfile | _PandasProfile] = {}
    with wrap_read_errors(table.name):
        for name, request in requests.items():
            key = name, request, spelling
            if key in cache:
                continue
            if declared_type := _get_declared_type(table, name, request):
                cache[key] = declared_type
            elif isinstance(request, DefaultInference):
                profiles[name] = _DefaultProfile(name, request, spelling, table.options.date_format)
            elif isinstance(request, PandasInference):
                profiles[name] = _PandasProfile(table, name, request.na_values, spelling)
        for cells in (batches or table.iter_cells(list(profiles))) if profiles else ():
            tasks = [(profile, cells[name]) for name, profile in profiles.items()]
            run_for_each(_add_cells, tasks, conversion.choose_n_threads(cells))
        for name, profile in profiles.items():
            cache[name, requests[name], spelling] = profile.infer_type()
    types = {name: cache[name, request, spelling] for name, request in requests.items()}
    return Converter(table.name, types, spelling, table.text_columns)


def _add_cells(task: tuple[Any, pa.ChunkedArray]) -> None:
    profile, cells = task
    profile.add_cells(conversion.to_contiguous(cells))


def _get_declared_type(table: StoredTable, name: str, request: DtypeRequest) -> ColumnType | None:
    """Return the column type if the model, the options or the file's schema determine it."""
    if isinstance(request, ColumnType):
        return request
    types = table.get_stored_types(name)
    if isinstance(request, PandasInference):
        if name in table.categorical_columns:
            return ColumnType(ValueType.CATEGORY, na_values=(), is_verbatim=True)
        is_final = all(pa.types.is_floating(dtype) or conversion.is_text(dtype) for dtype in types)
        return ColumnType(ValueType.AS_STORED) if types and is_final else None
    if name in table.categorical_columns and not request.is_time:
        # In a column that is declared categorical, "NA" means North America or Namibia.
        na_values = tuple(text for text in DEFAULT_NA_VALUES if text != "NA")
        return ColumnType(ValueType.CATEGORY, na_values)
    if not types or (request.is_time and all(map(conversion.is_text, types))):
        return None
    value_types = set(map(_get_value_type, types))
    if None in value_types or len(value_types) > 1:
        type_names = " and ".join(sorted(map(str, types)))
        problem = f"column {name!r} has the type {type_names}, which no model can use. "
        raise InputError(problem, "Exclude it with ", cite_option("drop", [name]), ".")
    return ColumnType(value_types.pop() or ValueType.NUMBER)


def _get_value_type(arrow_type: pa.DataType) -> ValueType | None:
    """Classify an Arrow type as category, date or number, or return None if unsupported."""
    types = pa.types
    if types.is_dictionary(arrow_type) or conversion.is_text(arrow_type):
        return ValueType.CATEGORY
    if types.is_date(arrow_type) or types.is_timestamp(arrow_type):
        return ValueType.DATE
    predicates = (types.is_boolean, types.is_integer, types.is_floating, types.is_decimal)
    is_number = any(check(arrow_type) for check in (*predicates, types.is_duration, types.is_null))
    return ValueType.NUMBER if is_number else None


class _DefaultProfile:
    """Statistics of a text column. Cells that do not fit the inferred type fail in conversion."""

    def __init__(
        self, name: str, request: DefaultInference, spelling: Spelling, date_format: str | None
    ) -> None:
        self.name = name
        self.request = request
        self.spelling = spelling
        self.preferred_formats = list(filter(None, [date_format or request.date_format]))
        formats = [*self.preferred_formats, conversion.ISO_DATES, _MIXED_DATES, *_DATE_FORMATS]
        self.date_failures = dict.fromkeys(formats if date_format is None else formats[:2], 0)
        self.cell_counts: Counter[str] = Counter()
        self.uniques: dict[str, set[str]] = defaultdict(set)
        self.is_integer = True
        self.exceeds_float64 = False
        self.has_leading_zero = False

    def add_cells(self, text: pa.Array) -> None:
        """Count each cell under the first type or pattern that it matches."""
        text = text.cast(pa.string())
        numbers = conversion.try_cast_floats(text, self.spelling)
        if numbers is not None:
            self.cell_counts["number"] += len(text) - text.null_count
            self._add_numbers(numbers, text)
            return
        values, counts = text.drop_null().value_counts().flatten()
        strings = conversion.normalize_strings(values)
        strings = conversion.mask_na_values(strings, DEFAULT_NA_VALUES + self.spelling.missing)
        numbers = conversion.normalize_numbers(strings, self.spelling).cast(pa.float64())
        self._add_numbers(numbers, strings)
        booleans = conversion.parse_booleans(strings)
        masks = {"number": numbers.is_valid(), "boolean": booleans.is_valid()}
        masks |= {name: match_regex(strings, pattern) for name, pattern in _PATTERNS.items()}
        for date_format in self.preferred_formats:
            is_date = conversion.parse_dates(strings, date_format).is_valid()
            masks["date"] = pc.or_(masks["date"], is_date)
        is_unmatched = strings.is_valid()
        for name, mask in masks.items():
            is_match = pc.and_(is_unmatched, mask)
            is_unmatched = pc.and_not(is_unmatched, mask)
            self.cell_counts[name] += pc.sum(counts.filter(is_match)).as_py() or 0
            if len(self.uniques[name]) < _MAX_UNIQUES:
                self.uniques[name].update(strings.filter(is_match)[:_MAX_UNIQUES].to_pylist())
            if name == "date" and pc.any(is_match).as_py():
                self._add_dates(strings.filter(is_match))

    def infer_type(self) -> ColumnType:
        if self.request.is_time:
            return ColumnType(ValueType.DATE, date_format=self._select_date_format())
        value_type = self._infer_value_type()
        date_format = self._select_date_format() if value_type is ValueType.DATE else None
        return ColumnType(value_type, date_format=date_format, is_inferred=True)

    def _infer_value_type(self) -> ValueType:
        """Choose the column's type from the counts of cells and of distinct values."""
        n_cells = self.cell_counts.total()
        is_nominal = self.request.is_nominal
        if self.cell_counts["number"] == n_cells:
            if is_nominal and self.has_leading_zero:
                return ValueType.CATEGORY
            is_integer = self.is_integer and (is_nominal or self.exceeds_float64)
            return ValueType.INTEGER if is_integer else ValueType.NUMBER
        if not is_nominal and self.cell_counts["boolean"] == n_cells:
            return ValueType.BOOLEAN
        if not is_nominal and 2 * self.cell_counts["date"] > n_cells:
            return ValueType.DATE
        n_unique = Counter({name: len(strings) for name, strings in self.uniques.items()})
        # Numbers can belong to an alphanumeric code system, like 428 and V57 in ICD-9.
        n_other_uniques = n_unique["formatted"] + n_unique["unit"] + n_unique["other"]
        if n_unique["code"] >= _MIN_CODES and n_unique["code"] > n_other_uniques:
            return ValueType.CATEGORY
        keys = ["number", "formatted", *(["unit"] if n_unique["unit"] > _MAX_CATEGORIES else [])]
        n_numbers = sum(n_unique[name] for name in keys)
        # `by_uniques` detects numeric columns in which most rows have a textual missing marker.
        by_rows = 2 * sum(self.cell_counts[name] for name in keys) > n_cells
        by_uniques = n_numbers > max(_MAX_CATEGORIES, _NUMERIC_FRACTION * n_unique.total())
        return ValueType.NUMBER if by_rows or by_uniques else ValueType.CATEGORY

    def _add_numbers(self, numbers: pa.Array, strings: pa.Array) -> None:
        """Update the flags for all-integer values, integers >= 2**53, and leading zeros."""
        if self.is_integer:
            values = numbers.drop_null().to_numpy()
            max_abs = np.abs(values).max(initial=0)
            is_in_range = max_abs < conversion.INT64_LIMIT
            self.is_integer = bool(is_in_range and (values == np.floor(values)).all())
            self.exceeds_float64 |= bool(max_abs >= MAX_EXACT_INTEGER)
            zero_prefixed = strings.filter(pc.starts_with(strings, "0"))
            self.has_leading_zero |= bool(pc.any(match_regex(zero_prefixed, r"^0\d")).as_py())

    def _add_dates(self, strings: pa.Array) -> None:
        """Keep the formats that parse the first date, and count the failures of each."""
        is_unambiguous = pc.all(match_regex(strings, _UNAMBIGUOUS_DATE)).as_py()
        for date_format in list(self.date_failures):
            is_unsafe = date_format == _MIXED_DATES and not is_unambiguous
            if is_unsafe or conversion.parse_dates(strings[:1], date_format).null_count:
                del self.date_failures[date_format]
                continue
            dates = conversion.parse_dates(strings, date_format)
            self.date_failures[date_format] += dates.null_count
            if date_format == conversion.ISO_DATES and not self.date_failures[date_format]:
                return  # No other format parses these dates differently.

    def _select_date_format(self) -> str:
        """Return the format with the fewest failures, rejecting an ambiguous day-month order."""
        min_count = min(self.date_failures.values(), default=0)
        best = [name for name, count in self.date_failures.items() if count == min_count]
        if self.uniques["date"] and not min_count and len(best) > 1 and best[0] in _DATE_FORMATS:
            if best[0] in self.preferred_formats:
                return best[0]
            first, second = (cite_option("date_format", name) for name in best[:2])
            raise InputError(
                f"column {self.name!r} has dates such as {min(self.uniques['date'])!r} that could "
                "be day first or month first. Specify ",
                *(first, " or ", second, "."),
            )
        return next(iter(best + self.preferred_formats), conversion.ISO_DATES)


class _PandasProfile:
    """Statistics to infer the dtype that `pd.read_csv` or `pd.read_parquet` gives a column."""

    def __init__(
        self, table: StoredTable, name: str, na_values: tuple[str, ...], spelling: Spelling
    ) -> None:
        self.table = table
        self.name = name
        self.na_values = na_values
        # A number with an ambiguous "." is still numeric; the conversion reports the ambiguity.
        self.spelling = replace(spelling, decimal=spelling.decimal or ".")
        self.has_missing = False
        self.candidates = [ValueType.INTEGER, ValueType.NUMBER, ValueType.BOOLEAN]
        if any(isinstance(part, Sheet) for part in table.text_parts.values()):
            self.candidates.append(ValueType.DATE)
        self.integer_types = [np.dtype(np.int64), np.dtype(np.uint64)]
        self.categories: dict[Any, None] = {}

    def add_cells(self, cells: pa.Array) -> None:
        """Record missing values and categories, and drop the types that `cells` exclude."""
        self.has_missing |= bool(cells.null_count or self.spelling.missing_numbers)
        if pa.types.is_dictionary(cells.type):
            self.categories |= dict.fromkeys(cells.dictionary.to_pylist())
        if self.name not in self.table.text_columns or not self.candidates:
            return
        is_number = self.candidates[0] is ValueType.NUMBER
        if is_number and conversion.try_cast_floats(cells, self.spelling):
            self.candidates = [ValueType.NUMBER]
            return
        strings = conversion.mask_na_values(cells.unique(), self.na_values + self.spelling.missing)
        self.has_missing |= bool(strings.null_count)
        strings = strings.drop_null()
        numerals = conversion.normalize_numbers(pc.ascii_trim_whitespace(strings), self.spelling)
        masks = {
            ValueType.INTEGER: self._flag_integers(numerals),
            ValueType.NUMBER: numerals.is_valid(),
            ValueType.BOOLEAN: conversion.parse_booleans(strings).is_valid(),
            ValueType.DATE: match_regex(strings, r"^\d{4}-\d\d-\d\d(T|$)"),
        }
        self.candidates = [key for key in self.candidates if not masks[key].false_count]

    def _flag_integers(self, numerals: pa.Array) -> pa.Array:
        """Return a mask of the integers, and remove from `integer_types` any that overflow."""
        is_integer = match_regex(numerals, r"^-?\d+$")
        if ValueType.INTEGER not in self.candidates or is_integer.false_count:
            return is_integer
        for dtype in tuple(self.integer_types):
            try:
                numerals.cast(pa.from_numpy_dtype(dtype))
            except pa.ArrowInvalid:
                self.integer_types.remove(dtype)
        return is_integer if self.integer_types else pc.invert(is_integer)

    def infer_type(self) -> ColumnType:
        """Return the type that pandas would infer, widened if there are missing values."""
        import pandas as pd

        if self.name in self.table.text_columns:
            value_type = next(iter(self.candidates), ValueType.CATEGORY)
            dtype: Any = np.dtype(bool) if value_type is ValueType.BOOLEAN else None
            if value_type is ValueType.INTEGER:
                dtype = self.integer_types[0]
        else:
            value_type = ValueType.AS_STORED
            schemas = [part.schema for part in self.table.columnar_parts]
            schema = pa.unify_schemas(schemas, promote_options="permissive")
            dtypes = schema.empty_table().to_pandas().reset_index().dtypes
            dtype = {str(name): dtype for name, dtype in dtypes.items()}.get(self.name)
        if isinstance(dtype, pd.CategoricalDtype):
            dtype = pd.CategoricalDtype(list(self.categories), dtype.ordered)
        elif self.has_missing and isinstance(dtype, np.dtype) and dtype.kind in "iub":
            dtype = np.dtype(object if dtype.kind == "b" else np.float64)
        return ColumnType(value_type, self.na_values, is_verbatim=True, dtype=dtype)
