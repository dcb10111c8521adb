"""One or more files as a single table of unconverted cells."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from marginboost.sources.files import formats, paths
from marginboost.sources.files.columnar import ColumnarPart
from marginboost.sources.files.file_options import FileOptions, cite_option
from marginboost.sources.files.paths import wrap_read_errors
from marginboost.sources.files.text_readers import INDEX_NAME, DelimitedText, Sheet, normalize_text
from marginboost.sources.schema import Spelling
from marginboost.sources.table import find_duplicates
from marginboost.utils.errors import InputError, format_values, make_unknown_column_error
from marginboost.utils.files import compute_file_digest, register_input
from marginboost.utils.parallel import prefetch_items

BATCH_CELLS = 4_000_000  # Large enough to amortize distributing a batch over threads.


class StoredTable:
    """The rows of the files of a path, directory or glob when opened. Each file is a *part*.

    Attributes
    ----------
    name : str
        The name of the table in messages.
    names : list of str
        All column names in file order, as pandas assigns them.
    batch_rows : int
        The row count of each batch but the last, regardless of which columns are read.
    n_rows : int, optional
        The total row count. For text files, it is None until the first complete pass.
    text_columns : frozenset of str
        The columns that are stored without a type.
    inferred_types : dict
        The cache of `infer_column_types`.
    """

    def __init__(self, pattern: str, options: FileOptions) -> None:
        self.name = "standard input" if pattern == paths.STANDARD_INPUT else pattern
        self.options = options
        self.columnar_parts: list[ColumnarPart] = []
        self.text_parts: dict[str, DelimitedText | Sheet] = {}
        self.inferred_types: dict[Any, Any] = {}
        self._pattern = pattern
        self._cached_batch: pa.Table | None = None
        self._has_full_batch = False
        with wrap_read_errors(self.name):
            self._paths, self.is_pipe = paths.resolve_files(pattern, self)
            self._fingerprints = paths.get_fingerprints(self._paths)
            for path in self._paths:
                register_input(path)
                self._add_part(path, self.name if len(self._paths) == 1 else str(path))
            self.names = self._read_common_names()
        self.batch_rows = max(1, BATCH_CELLS // len(self.names))
        row_counts = [part.n_rows for part in self.columnar_parts]
        self.n_rows = sum(row_counts) if row_counts else None
        text_names = self.columnar_parts[0].partition_values if self.columnar_parts else self.names
        self.text_columns = frozenset(text_names)

    def limit_batch_size(self, cells_per_row: int) -> None:
        """Shrink batches for a task that needs `cells_per_row` cells. Call it before reading."""
        self.batch_rows = max(1, min(self.batch_rows, BATCH_CELLS // cells_per_row))

    @property
    def is_current(self) -> bool:
        """Whether reopening the same pattern would give the same rows."""
        with wrap_read_errors(self.name):
            files = self._paths if self.is_pipe else paths.find_files(self._pattern)
            return paths.get_fingerprints(files) == self._fingerprints

    def compute_sha256(self) -> str:
        """Return the file's SHA-256, or for several files that of their concatenated digests."""
        with wrap_read_errors(self.name):
            digests = [compute_file_digest(path) for path in self._paths]
        return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]

    @cached_property
    def categorical_columns(self) -> frozenset[str]:
        """The columns that the options declare categorical."""
        return frozenset(map(self.find_column, self.options.categories))

    @cached_property
    def default_columns(self) -> dict[str, str]:
        """The columns that are read by default, mapped to their normalized names."""
        if self._first_text_part is None:
            aliases = {name: name for name in self.names}
            hidden_names = set(filter(INDEX_NAME.fullmatch, self.names))
        else:
            layout = self._first_text_part.layout
            cells = enumerate(zip(self.names, map(normalize_text, layout.header), strict=True), 1)
            aliases = {name: cell or f"column{number}" for number, (name, cell) in cells}
            hidden_names = {self.names[index] for index in layout.hidden_columns}
        excluded = set(map(self.find_column, self.options.drop)) | (
            hidden_names - self.categorical_columns
        )
        aliases = {name: alias for name, alias in aliases.items() if name not in excluded}
        if duplicates := find_duplicates(aliases.values()):
            problem = f"column names must be unique; repeated: {format_values(duplicates)}. "
            options = cite_option("header", False), " or ", cite_option("skip")
            with wrap_read_errors(self.name):
                raise InputError(problem, "If that line is not the header, use ", *options, ".")
        return aliases

    def match_column(self, name: str) -> str | None:
        """Return the column `name`, else the only one equal up to case and spaces, else None."""
        candidates = (groups.get(normalize(name), []) for normalize, groups in self._name_indexes)
        return next((names[0] for names in candidates if len(names) == 1), None)

    def find_column(self, name: str) -> str:
        """Return `match_column(name)`, or raise `InputError` if there is no match."""
        if (column := self.match_column(name)) is not None:
            return column
        part = self._first_text_part
        advice = list[Any]()
        if isinstance(part, Sheet):
            advice += [" To read another sheet, use ", cite_option("sheet"), "."]
        if isinstance(part, DelimitedText) and len(self.names) == 1:
            advice += [" It was parsed as one column, so check ", cite_option("separator"), "."]
        elif part is not None and not any(part.layout.header):
            advice += [" It was parsed without a header. If it has one, use "]
            advice += [cite_option("header", True), "."]
        with wrap_read_errors(self.name):
            raise InputError(*make_unknown_column_error(name, self.names).args, *advice)

    def get_stored_types(self, name: str) -> set[pa.DataType]:
        """Return the Arrow types that the parts store for column `name`; empty for text."""
        parts = () if name in self.text_columns else self.columnar_parts
        types = {part.schema.field(name).type for part in parts}
        return types - {pa.null()} or types

    def resolve_spelling(self, fallback: Spelling) -> Spelling:
        """Resolve the number format from the options, else the file, else `fallback`."""
        options = self.options
        part = self._first_text_part
        missing = tuple(dict.fromkeys([*map(normalize_text, options.missing), *fallback.missing]))
        decimal = options.explicit_decimal
        thousands = options.thousands
        detected = None if part is None else part.decimal
        if not (decimal or thousands) and detected in (None, fallback.decimal or detected):
            decimal = fallback.decimal
            thousands = fallback.thousands
        # Spreadsheets write semicolons in the locales where "." is the thousands separator.
        is_ambiguous = isinstance(part, DelimitedText) and part.separator == ";" and not thousands
        return Spelling(missing, decimal or detected or (None if is_ambiguous else "."), thousands)

    def fits_one_batch(self) -> bool:
        """Return whether all rows fit in one batch."""
        if self.n_rows is not None:
            return self.n_rows < self.batch_rows
        return not self._has_full_batch and len(next(self.iter_cells(self.names))) < self.batch_rows

    def is_blank(self, name: str) -> bool:
        """Return whether column `name` is empty in every row. Stop at the first value."""
        return all(_is_blank(cells[name]) for cells in self.iter_cells([name]))

    def locate_rows(self, positions: Sequence[int]) -> list[tuple[str, int]]:
        """Return the file and line of each 0-based row. A binary file's line is its row, from 1."""
        pending = sorted(set(positions), reverse=True)
        locations = {}
        start = 0
        for name, lines in self._iter_line_blocks():
            while pending and pending[-1] < start + len(lines):
                position = pending.pop()
                locations[position] = name, int(lines[position - start])
            if not pending:
                break
            start += len(lines)
        return [locations[position] for position in positions]

    def _iter_line_blocks(self) -> Iterator[tuple[str, Any]]:
        for name, reader in self.text_parts.items():
            with wrap_read_errors(name):
                yield from ((name, lines.to_numpy()) for lines in reader.iter_line_numbers())
        for path, part in zip(self._paths, self.columnar_parts, strict=False):
            yield self.name if len(self._paths) == 1 else str(path), range(1, part.n_rows + 1)

    def iter_cells_with_offsets(self, names: Sequence[str]) -> Iterator[tuple[pa.Table, int]]:
        """Yield each batch of `iter_cells` with the zero-based index of its first row."""
        return zip(self.iter_cells(names), count(0, self.batch_rows))

    def iter_cells(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the columns `names` in batches. A single-batch text file is parsed only once."""
        if self._cached_batch is not None:
            yield self._cached_batch.select(names)
            return
        n_rows = 0
        with wrap_read_errors(self.name):
            self._require_unchanged()
            for batch in prefetch_items(rebatch_tables(self._read_blocks(names), self.batch_rows)):
                n_rows += len(batch)
                self._has_full_batch |= len(batch) == self.batch_rows
                if self.text_parts and not self._has_full_batch:
                    self._cached_batch = batch
                yield batch.select(names)
            self._require_unchanged()
            if not n_rows:
                raise InputError("it has no rows of data.")
        self.n_rows = n_rows

    def _require_unchanged(self) -> None:
        if paths.get_fingerprints(self._paths) != self._fingerprints:
            raise InputError("it changed while it was being read. Try again once it is complete.")

    @property
    def _first_text_part(self) -> DelimitedText | Sheet | None:
        return next(iter(self.text_parts.values()), None)

    @cached_property
    def _name_indexes(self) -> list[tuple[Any, dict[str, list[str]]]]:
        """Name normalizers, strictest first, each with the columns grouped by normalized name."""
        indexes = []
        for normalize in (str, lambda name: name.replace(" ", "_"), _fold_name):
            groups: dict[str, list[str]] = {}
            for name in self.names:
                groups.setdefault(normalize(name), []).append(name)
            indexes.append((normalize, groups))
        header = () if self._first_text_part is None else self._first_text_part.layout.header
        indices = (index for index, cell in enumerate(header) if not normalize_text(cell))
        return [*indexes, (str, {f"column{index + 1}": [self.names[index]] for index in indices})]

    def _add_part(self, path: Path, name: str) -> None:
        """Detect the format of `path`, and register it as a columnar or a text part."""
        with wrap_read_errors(name):
            file_type = formats.detect_format(path)
            if file_type in (formats.PARQUET, formats.FEATHER):
                root = paths.get_glob_root(self._pattern)
                part = ColumnarPart.from_path(path, file_type == formats.PARQUET, root)
                self.columnar_parts.append(part)
            else:
                reader = Sheet if file_type == formats.WORKBOOK else DelimitedText
                self.text_parts[name] = reader(path, self.options)

    def _read_common_names(self) -> list[str]:
        """Return the first file's column names, requiring the same set in every file."""
        if self.columnar_parts and self.text_parts:
            raise InputError("it matches both Parquet or Feather files and others.")
        headers = [part.layout.pandas_names for part in self.text_parts.values()]
        headers += [[*part.schema.names, *part.partition_values] for part in self.columnar_parts]
        name_sets = [set(map(normalize_text, names)) for names in headers]
        for names in name_sets[1:]:
            if difference := sorted(names ^ name_sets[0]):
                raise InputError(f"only some of these files have {format_values(difference)}.")
        if not headers[0]:
            raise InputError("it is empty.")
        return headers[0]

    def _read_blocks(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the unconverted blocks of every file, with at least the columns `names`."""
        selection = names if self._has_full_batch else self.names  # A small file is cached in full.
        for file_name, reader in self.text_parts.items():
            columns = [self.find_column(name) for name in reader.layout.pandas_names]
            with wrap_read_errors(file_name):
                for block in reader.read_blocks():
                    yield block.rename_columns(columns).select(selection)
        for part in self.columnar_parts:
            yield from part.read_blocks(names, self.batch_rows)


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate `tables`, promoting types: parts may store a column as int and as float."""
    return pa.concat_tables(tables, promote_options="permissive")


def rebatch_tables(tables: Iterable[pa.Table], n_rows: int) -> Iterator[pa.Table]:
    """Regroup the rows of `tables` into tables of `n_rows` rows, except the last."""
    pending = []
    n_pending = 0
    for table in tables:
        pending.append(table)
        n_pending += len(table)
        while n_pending >= n_rows:
            rows = concat_tables(pending)
            n_pending -= n_rows
            pending = [rows[n_rows:]] if n_pending else []
            yield rows[:n_rows]
    if n_pending:
        yield concat_tables(pending)


def _is_blank(column: pa.ChunkedArray) -> bool:
    """Return whether all cells are empty. A marker such as "NA" is not: it may be a label."""
    if pc.all(pc.is_null(column, nan_is_null=True)).as_py():
        return True
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    return is_text and bool(pc.all(pc.equal(pc.utf8_trim_whitespace(column), "")).as_py())


def _fold_name(name: str) -> str:
    return normalize_text(name).casefold().replace(" ", "_").strip("_")
