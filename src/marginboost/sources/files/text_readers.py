"""Readers of delimited text and worksheets as tables of strings, with layout detection."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date
from itertools import islice, repeat, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, open_csv

from marginboost.sources.files.file_options import FileOptions, cite_option
from marginboost.sources.files.formats import read_head
from marginboost.sources.schema import DEFAULT_NA_VALUES
from marginboost.utils.errors import InputError, format_values
from marginboost.utils.files import open_decompressed

HEAD_ROWS = 300
# The names that pandas, Dask and readr give an index column, which leaks a sorted label.
INDEX_NAME = re.compile(
    r"Unnamed: \d+(\.\d+)*|\.\.\.\d+|__index_level_\d+__|__null_dask_index__|level_0"
)
_POSSIBLE_INDEX_NAME = re.compile(r"index|X(\.\d+)?")  # After reset_index, or R's read.csv.
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")

Row = Sequence[str]


@dataclass(frozen=True)
class Layout:
    """The position and the header of a table of text cells.

    Attributes
    ----------
    header : tuple of str
        The raw header cell of each column. Without a header, all are empty.
    first_row : int
        The number of rows before the data, including the header.
    hidden_columns : frozenset of int
        The columns that are read only on request: index columns and empty padding.
    """

    header: tuple[str, ...]
    first_row: int
    hidden_columns: frozenset[int]

    @property
    def pandas_names(self) -> list[str]:
        """The column names that `pd.read_csv` assigns."""
        if not any(self.header):
            return [f"column{index}" for index in range(1, len(self.header) + 1)]
        if all(self.header) and len(set(self.header)) == len(self.header):
            return list(self.header)
        import pandas as pd

        line = io.StringIO()
        csv.writer(line).writerow(self.header)
        return list(pd.read_csv(io.StringIO(line.getvalue())))

    @property
    def distinctive_header(self) -> dict[int, str]:
        """The header cells by index, or {} if a data row could be mistaken for the header."""
        names = {index: name for index, name in enumerate(map(normalize_text, self.header)) if name}
        is_distinctive = len(names) > 1 and not any(map(_NUMBER.fullmatch, names.values()))
        return names if is_distinctive else {}


def normalize_text(text: str) -> str:
    """Strip `text`, replace no-break spaces, and apply Unicode NFC normalization."""
    return unicodedata.normalize("NFC", text.replace("\xa0", " ")).strip()


def find_modal_width(rows: Sequence[Row]) -> int:
    """Return the most common number of cells in a non-empty row."""
    widths = Counter(len(row) for row in rows if _count_values(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def detect_layout(head: Sequence[Row], options: FileOptions, allow_index: bool = False) -> Layout:
    """Detect the layout from the rows `head`. `allow_index` permits R's unnamed index column."""
    width = find_modal_width(head[options.skip :])
    if not width:
        raise InputError("it is empty.")
    start = options.skip or 0
    while not _count_values(head[start]) or (
        options.skip is None and _is_title(head[start:], width, options)
    ):
        start += 1
    row = list(head[start])
    columns = _to_columns(head[start + 1 :], width)
    if len(row) > width and not _count_values(row[width:]):  # The header has trailing separators.
        del row[width:]
    if len(row) == width - 1 and options.header is not False:
        if not any(columns[-1]):  # Each data row has a trailing separator.
            row.append("")
        elif allow_index and len(set(columns[0])) == len(columns[0]):
            row.insert(0, "")
    if len(row) != width:
        problem = f"line {start + 1} has {len(row)} cells, but most lines have {width}. "
        advice = ", or skip the lines above the table with ", cite_option("skip"), "."
        raise InputError(problem, "Check ", cite_option("separator"), *advice)
    has_header = _is_header(row, columns, options) if options.header is None else options.header
    hidden_columns = _find_index_columns(row, columns) if has_header else set()
    if not normalize_text(row[-1]) and not any(columns[-1]):
        hidden_columns.add(width - 1)
    header = tuple(row) if has_header else ("",) * width
    return Layout(header, start + has_header, frozenset(hidden_columns))


def _count_values(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _to_columns(rows: Sequence[Row], width: int) -> list[list[str]]:
    padded_columns = zip_longest([""] * width, *filter(_count_values, rows), fillvalue="")
    return [list(map(normalize_text, column[1:])) for column in padded_columns][:width]


def _is_title(rows: Sequence[Row], width: int, options: FileOptions) -> bool:
    """Return whether the first row is a title above the table. If ambiguous, it is data."""
    row = rows[0]
    if _NUMBER.fullmatch(row[0].strip()):
        return False
    if len(row) == 1 < width:
        return True
    max_values = min(2, (width - 1) // 2)
    is_padded = len(row) == width and row[0].strip() and _count_values(row) <= max_values
    is_short = len(row) < width - 1 and len(row) <= max(2, width // 2)
    if options.header is False or not (is_padded or is_short or len(row) == 2 < width):
        return False
    # The row is a title only if a later row is a header.
    later_indices = (index for index in range(1, len(rows)) if _count_values(rows[index]) > 2)
    index = next(later_indices, None)
    if index is None or len(rows[index]) != width:
        return False
    return _is_header(rows[index], _to_columns(rows[index + 1 :], width), options)


def _is_header(row: Row, columns: Sequence[Row], options: FileOptions) -> bool:
    """Return whether `row` differs in type or values from the `columns` below it."""
    na_values = {*DEFAULT_NA_VALUES, *options.missing}
    numeric_headers = []
    repeats = []
    for cell, column in zip(map(normalize_text, row), columns, strict=True):
        values = [value for value in column if value not in na_values]
        if cell in na_values or not values:
            continue
        if 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values):
            numeric_headers.append(cell)
        else:
            repeats.append(cell in values)
    if not numeric_headers:
        return 2 * sum(repeats) < len(repeats) or not repeats
    numbers = [cell for cell in numeric_headers if _NUMBER.fullmatch(cell)]
    if not numbers:
        return True
    if 2 * sum(repeats) > len(repeats):
        return False
    # pandas names the columns of an array 0, 1, 2 and so on.
    is_range = len(numbers) > 1 and numbers == [str(index) for index in range(len(numbers))]
    return is_range or len(numbers) < len(numeric_headers)


def _find_index_columns(header: Row, columns: Sequence[Row]) -> set[int]:
    """Return the positions of the columns whose name and cells indicate a saved row index."""
    indices: set[int] = set()
    for index, (name, cells) in enumerate(zip(map(normalize_text, header), columns, strict=True)):
        is_leading = index == len(indices)
        is_index = False
        if INDEX_NAME.fullmatch(name) or (is_leading and not name):
            is_index = bool(name) or 2 * len(set(cells) - {""}) > len(cells)
        elif is_leading and _POSSIBLE_INDEX_NAME.fullmatch(name) and (indices or name == "index"):
            is_index = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
        if is_index:
            indices.add(index)
    return indices


_SEPARATORS = "\t;|,"  # In order of priority, because a comma may be a decimal separator.
_BLOCK_BYTES = 1 << 21  # Also the maximum row length.
_BLOCK_ROWS = 1 << 14
_LINE = "line"
_DECIMAL = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class DelimitedText:
    """A reader of a CSV or TSV file, optionally compressed.

    `decimal` is the decimal separator that the first rows use, or None if they are ambiguous.
    """

    def __init__(self, path: Path, options: FileOptions) -> None:
        self.path = path
        self.quotes = options.quotes
        self.encoding = options.encoding or json.detect_encoding(read_head(path))
        with self._open_lines() as stream:
            lines = list(islice(stream, HEAD_ROWS + (options.skip or 0)))
        # Spreadsheets take the separator from such a first line.
        separator_match = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
        if separator_match:
            lines[0] = "\n"
        body = [line for line in lines[options.skip :] if line.strip()]
        separator = options.separator or (separator_match and separator_match[1])
        self.separator = separator or self._detect_separator(body)
        self.is_aligned = self.separator == " " and self._is_aligned(body)
        with self._translate_errors():
            head = list(self._split_lines(lines, self.separator, self.is_aligned))
        allow_index = self.separator != "," or all(line[0] == '"' for line in body)
        self.layout = detect_layout(head, options, allow_index)
        cells = {cell.strip() for row in head[self.layout.first_row :] for cell in row}
        numbers = (_DECIMAL.fullmatch(cell) for cell in cells if not _GROUPED.fullmatch(cell))
        decimals = {number[1] for number in numbers if number}
        # Between commas, "1,5" is as likely a list as a number.
        self.decimal = max(decimals - {self.separator}, default=None)

    def read_blocks(self) -> Iterator[pa.Table]:
        """Yield blocks of data rows as string columns named "0", "1", ..."""
        for block in self._read_aligned_blocks() if self.is_aligned else self._read_arrow_blocks():
            if self.quotes is None:
                self._check_unclosed_quotes(block)
            yield _filter_data_rows(block, self.layout)

    def iter_line_numbers(self) -> Iterator[pa.ChunkedArray]:
        """Yield the 1-based line on which each data row starts, in blocks."""
        with self._open_lines() as lines:
            reader: Any = self._split_lines(lines, self.separator, self.is_aligned)
            deque(islice(reader, self.layout.first_row), maxlen=0)
            # `zip` takes the line number before the reader advances to the row.
            first_lines = (reader.line_num + 1 for _ in repeat(None))
            numbered_rows = zip(first_lines, reader, strict=False)
            while block := list(islice(numbered_rows, _BLOCK_ROWS)):
                yield _select_data_lines(block, self.layout)

    def _read_arrow_blocks(self) -> Iterator[pa.Table]:
        """Stream the data rows as string columns, raising `InputError` for a ragged row."""
        ragged_rows: list[Any] = []

        def handle_invalid_row(row: Any) -> str:
            if not row.text.replace(self.separator, "").strip():
                return "skip"
            ragged_rows.append(row)
            return "error"

        names = list(map(str, range(len(self.layout.header))))
        read_options = ReadOptions(
            use_threads=False,  # With threads, a ragged row has no number.
            block_size=_BLOCK_BYTES,
            column_names=names,
            skip_rows_after_names=self.layout.first_row,
            encoding=self.encoding.removesuffix("-sig"),  # Arrow skips the byte-order mark.
        )
        parse_options = ParseOptions(
            delimiter=self.separator,
            quote_char=False if self.quotes is False else '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=handle_invalid_row,
        )
        types = dict.fromkeys(names, pa.string())
        options = ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
        try:
            with self._translate_errors(), open_decompressed(self.path) as stream:
                for block in open_csv(stream, read_options, parse_options, options):
                    yield pa.Table.from_batches([block])
        except pa.ArrowInvalid:
            if not ragged_rows:
                raise
            row = ragged_rows[0]
            raise self._make_ragged_row_error(row.number, row.actual_columns, row.text) from None

    def _read_aligned_blocks(self) -> Iterator[pa.Table]:
        """Parse space-aligned columns in Python: Arrow cannot merge consecutive separators."""
        width = len(self.layout.header)
        with self._open_lines() as lines:
            numbered_rows = enumerate(self._split_lines(lines, " ", True), 1)
            rows = islice(numbered_rows, self.layout.first_row, None)
            while block := list(islice(rows, _BLOCK_ROWS)):
                for number, row in block:
                    if row and len(row) != width:
                        raise self._make_ragged_row_error(number, len(row), " ".join(row))
                yield _as_table([row for _, row in block if row], width)

    def _make_ragged_row_error(self, line: int, n_cells: int, text: str) -> InputError:
        problem = f"line {line} has {n_cells} cells, not {len(self.layout.header)}: {text[:80]!r}. "
        advice = "Remove it if it is a note, or else check its quotes and "
        return InputError(problem, advice, cite_option("separator"), ".")

    def _check_unclosed_quotes(self, block: pa.Table) -> None:
        """Reject a literal quote, such as an inch sign, that merges rows up to the next quote."""
        for index, column in enumerate(block.columns):
            texts = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in column.chunks)
            if not any(len(text) and text.min() <= ord("\r") for text in texts):
                continue
            for cell in column.filter(pc.match_substring_regex(column, r"[\r\n]")).to_pylist():
                first_count, *counts = (line.count(self.separator) for line in cell.splitlines())
                is_row_end = first_count == block.num_columns - 1 - index
                if is_row_end and counts and counts[0] in (block.num_columns - 1, index or None):
                    raise InputError(
                        f"the quote before {cell.splitlines()[0][:80]!r} is never closed in its "
                        "row. If quotes are ordinary characters, use ",
                        *(cite_option("quotes", False), "; if cells do span lines, "),
                        *(cite_option("quotes", True), "."),
                    )

    def _split_lines(self, lines: Iterable[str], separator: str, aligned: bool) -> Iterator[Row]:
        """Parse `lines` as CSV; with `aligned`, ignore the spaces that pad the fields."""
        return csv.reader(
            map(str.strip, lines) if aligned else lines,
            delimiter=separator,
            skipinitialspace=aligned,
            quoting=csv.QUOTE_NONE if self.quotes is False else csv.QUOTE_MINIMAL,
        )

    def _score_split(self, lines: Sequence[str], separator: str, aligned: bool = False) -> float:
        """Return the fraction of rows with the modal cell count, ignoring a shorter header."""
        try:
            rows = list(self._split_lines(lines, separator, aligned))
        except csv.Error:
            return 0
        width = find_modal_width(rows)
        rows = rows[1:] if len(rows) > 1 and len(rows[0]) == width - 1 > 1 else rows
        return sum(len(row) == width for row in rows) / len(rows) if width > 1 else 0

    def _detect_separator(self, lines: Sequence[str]) -> str:
        best_separator = max(_SEPARATORS, key=lambda separator: self._score_split(lines, separator))
        is_spaced = self._score_split(lines, " ") == 1 or self._is_aligned(lines)
        return " " if is_spaced and not self._score_split(lines, best_separator) else best_separator

    def _is_aligned(self, lines: Sequence[str]) -> bool:
        is_padded = any(re.search(r"^ |  | $", line) for line in lines)
        return is_padded and self._score_split(lines, " ", aligned=True) == 1

    @contextmanager
    def _open_lines(self) -> Iterator[Iterator[str]]:
        file = open_decompressed(self.path)
        with self._translate_errors(), io.TextIOWrapper(file, self.encoding) as stream:
            lines = iter(lambda: stream.readline(_BLOCK_BYTES), "")
            yield (line.removeprefix("\ufeff") for line in lines)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert CSV syntax and decoding errors to `InputError`."""
        try:
            yield
        except csv.Error as error:
            raise InputError(f"it is not a table, or a quote is not closed: {error}.") from None
        except (UnicodeError, pa.ArrowInvalid) as error:
            if isinstance(error, pa.ArrowInvalid) and "invalid UTF8" not in str(error):
                raise
            message = f"it is not {self.encoding} text. Specify its encoding, such as "
            option = cite_option("encoding", "cp1252")
            raise InputError(message, option, " for a file from Windows.") from None


class Sheet:
    """A reader of one worksheet, held in memory: it cannot be streamed, and has <= 2**20 rows."""

    def __init__(self, path: Path, options: FileOptions) -> None:
        self.decimal = options.explicit_decimal or "."
        rows = [list(map(self._format_cell, row)) for row in _read_sheet(path, options.sheet)]
        self.layout = detect_layout(rows[: HEAD_ROWS + (options.skip or 0)], options)
        cells = _as_table(rows[self.layout.first_row :], len(self.layout.header))
        numbers = pa.array(np.arange(self.layout.first_row, len(rows)) + 1)
        self._cells = _filter_data_rows(cells.append_column(_LINE, numbers), self.layout)

    def read_blocks(self) -> Iterator[pa.Table]:
        yield self._cells.drop_columns(_LINE)

    def iter_line_numbers(self) -> Iterator[pa.ChunkedArray]:
        """Yield each data row's number in the worksheet."""
        yield self._cells[_LINE]

    def _format_cell(self, value: Any) -> str:
        if isinstance(value, float):
            return repr(value).removesuffix(".0").replace(".", self.decimal)
        return value.isoformat() if isinstance(value, date) else str(value)


def _read_sheet(path: Path, sheet: str | None) -> list[list[Any]]:
    """Return the rows of `sheet`, or of the first nonempty worksheet if it is None."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
            if sheet is not None and sheet not in workbook.sheet_names:
                sheets = format_values(workbook.sheet_names)
                raise InputError(f"there is no sheet {sheet!r}. Its sheets are {sheets}.")
            for title in workbook.sheet_names if sheet is None else [sheet]:
                worksheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
                if worksheet.start is not None:  # The empty rows above count towards `skip`.
                    return [[""] * worksheet.width] * worksheet.start[0] + worksheet.to_python()
            return []
    except CalamineError as error:
        raise InputError(f"it cannot be read as a workbook: {error}.") from None


def _as_table(rows: Sequence[Row], width: int) -> pa.Table:
    columns = ([row[index] or None for row in rows] for index in range(width))
    return pa.table({str(i): pa.array(cells, pa.string()) for i, cells in enumerate(columns)})


def _select_data_lines(rows: Sequence[tuple[int, Row]], layout: Layout) -> pa.ChunkedArray:
    """Return the line numbers of the (line, row) pairs in `rows` that are data."""
    width = len(layout.header)
    rows = [(line, row) for line, row in rows if len(row) == width]
    cells = _as_table([row for _, row in rows], width)
    numbers = pa.array([line for line, _ in rows], pa.int64())
    return _filter_data_rows(cells.append_column(_LINE, numbers), layout)[_LINE]


def _filter_data_rows(cells: pa.Table, layout: Layout) -> pa.Table:
    """Drop empty rows, and repetitions of the header from concatenated files."""
    columns = cells.columns[: len(layout.header)]  # A last column may have the line numbers.
    is_blank = (pc.fill_null(pc.utf8_is_space(column), True) for column in columns)
    nonblank_rows = _drop_rows(cells, is_blank)
    is_header = (
        pc.fill_null(pc.equal(pc.utf8_trim(nonblank_rows[index], " \ufeff"), name), False)
        for index, name in layout.distinctive_header.items()
    )
    return _drop_rows(nonblank_rows, is_header)


def _drop_rows(cells: pa.Table, masks: Iterable[pa.ChunkedArray]) -> pa.Table:
    """Drop the rows for which all `masks` are true. Return early once no row can match."""
    combined_mask = None
    for mask in masks:
        combined_mask = mask if combined_mask is None else pc.and_(combined_mask, mask)
        if not pc.any(combined_mask).as_py():
            return cells
    return cells if combined_mask is None else cells.filter(pc.invert(combined_mask))
