"""CSV, JSON and Parquet output, and checks that no output overwrites an input."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from marginboost.sources.files.conversion import is_text, match_regex
from marginboost.sources.files.paths import (
    STANDARD_INPUT,
    find_files,
    matches_pattern,
    wrap_read_errors,
)
from marginboost.utils.errors import InputError
from marginboost.utils.files import write_atomically
from marginboost.utils.formatting import to_strict_json
from marginboost.utils.text_table import escape_unprintable

_FORMULA = r"^\s*[-+=@\x{ff0b}\x{ff0d}\x{ff1d}\x{ff20}]|^[\t\r\n]"
_SIGNED_NUMBER = r"^[-+]\d+(\.\d+)?$"
_NEEDS_QUOTES = r'[",;\t\r\n]'  # Some spreadsheets split at semicolons and tabs too.


def check_outputs(
    outputs: Mapping[str, Path | None],
    inputs: Sequence[str | Path | None],
    is_parquet: bool = False,
) -> None:
    """Raise `InputError` if an output path is not writable or would change one of `inputs`."""
    paths = {name: path.expanduser() for name, path in outputs.items() if path is not None}
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise InputError(f"{' and '.join(paths)} name the same file.")
    for name, path in paths.items():
        directory = path.resolve().parent
        if path.is_dir() or not directory.is_dir():
            problem = "it is a directory" if path.is_dir() else "its directory does not exist"
            raise InputError(f"Cannot write {name} {str(path)!r}: {problem}.")
        if not os.access(path if path.exists() else directory, os.W_OK):
            raise InputError(f"Cannot write {name} {str(path)!r}: permission is denied.")
        input_stats = _iter_input_stats(inputs) if path.is_file() else ()
        if any(os.path.samestat(path.stat(), stat) for stat in input_stats):
            raise InputError(f"{name} {str(path)!r} is also an input. Choose another name.")
        for pattern in filter(None, inputs):
            if pattern != STANDARD_INPUT and matches_pattern(str(pattern), path, is_parquet):
                raise InputError(
                    f"{name} {str(path)!r} would become part of the input {str(pattern)!r}. "
                    "Choose a path outside it."
                )


@contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, or standard output if it is None."""
    if path is None:
        yield sys.stdout.buffer
    else:
        with write_atomically(path) as stream:
            yield stream


def write_csv(tables: Iterable[pa.Table], stream: BinaryIO) -> list[str]:
    """Write UTF-8 CSV in which no text can become a spreadsheet formula.

    Return the names of the columns in which a cell was escaped with a leading apostrophe.
    """
    escaped_columns: dict[str, None] = {}
    for table_index, table in enumerate(tables):
        if not table_index:
            _write_rows([pa.array([name]) for name in table.column_names], stream)
        indices = _write_rows(table.columns, stream)
        escaped_columns |= dict.fromkeys(table.column_names[index] for index in indices)
    return list(escaped_columns)


def write_records(tables: Iterable[pa.Table], stream: BinaryIO) -> None:
    """Write a JSON array with an object for each row."""
    separator = "[\n"
    for table in tables:
        for batch in table.to_batches(max_chunksize=10_000):
            for record in batch.to_pylist():
                stream.write(f"{separator}{to_strict_json(record)}".encode())
                separator = ",\n"
    stream.write(b"\n]\n")


def write_parquet(tables: Iterable[pa.Table], stream: BinaryIO) -> None:
    table_iterator = iter(tables)
    first_table = next(table_iterator)
    with pyarrow.parquet.ParquetWriter(stream, first_table.schema) as writer:
        for table in chain([first_table], table_iterator):
            writer.write_table(table.cast(first_table.schema))


WRITERS: dict[str, Callable[[Iterable[pa.Table], BinaryIO], list[str] | None]] = {
    "csv": write_csv,
    "json": write_records,
    "parquet": write_parquet,
}


def _iter_input_stats(inputs: Iterable[str | Path | None]) -> Iterator[os.stat_result]:
    """Yield the `stat` result of every input file, expanding globs and directories."""
    for pattern in inputs:
        if pattern == STANDARD_INPUT:  # The shell may have opened it from a file.
            yield os.fstat(0)
        elif pattern is not None:
            with wrap_read_errors(str(pattern)):
                yield from [path.stat() for path in find_files(str(pattern))]


def _write_rows(columns: list[pa.Array], stream: BinaryIO) -> list[int]:
    """Write the rows, and return the indices of the columns in which a formula was escaped."""
    is_unquoted = True
    escaped_indices = []
    for index, column in enumerate(columns):
        if is_text(column.type) or pa.types.is_dictionary(column.type):
            text, is_escaped = _escape_formulas(column.cast(pa.string()), stream.isatty())
            columns[index] = text
            if is_escaped:
                escaped_indices.append(index)
            is_unquoted = is_unquoted and not pc.any(match_regex(text, _NEEDS_QUOTES)).as_py()
    quoting = "none" if is_unquoted else "needed"  # With "needed", Arrow quotes all strings.
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    rows = pa.table(columns, [str(index) for index in range(len(columns))])
    buffer = pa.BufferOutputStream()
    pyarrow.csv.write_csv(rows, buffer, options)
    stream.write(buffer.getvalue())
    return escaped_indices


def _escape_formulas(text: pa.Array, is_terminal: bool) -> tuple[pa.Array, bool]:
    """Prefix spreadsheet formulas with `'`; return the cells and whether any was prefixed."""
    if is_terminal:
        cells = [cell and escape_unprintable(cell) for cell in text.to_pylist()]
        text = pa.array(cells, pa.string())
    is_formula = match_regex(text, _FORMULA)
    if not pc.any(is_formula).as_py():
        return text, False
    is_formula = pc.and_not(is_formula, match_regex(text, _SIGNED_NUMBER))
    escaped = pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
    return escaped, bool(pc.any(is_formula).as_py())
