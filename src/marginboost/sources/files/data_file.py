"""`DataFile`: a path and the options for reading it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from marginboost.sources.files.file_options import OPTION_FIELDS, FileOptions, cite_option
from marginboost.sources.files.inference import DefaultInference, infer_column_types
from marginboost.sources.files.stored_table import StoredTable
from marginboost.sources.files.text_readers import DelimitedText, Sheet
from marginboost.sources.schema import Spelling
from marginboost.utils.errors import InputError

# The options that apply only to some formats, by reader.
_OPTIONS_BY_READER = {
    DelimitedText: ("separator", "encoding", "quotes", "header", "skip", "decimal", "thousands"),
    Sheet: ("sheet", "header", "skip", "decimal", "thousands"),
}


@dataclass(frozen=True, eq=False)
class DataFile(FileOptions):
    """A table on disk: CSV, TSV, Parquet, Feather or a workbook. Pass it wherever `X` is taken.

    A path alone works too; this class adds options. Each has a command-line equivalent.

    Parameters
    ----------
    path : str or path-like
        A file, a directory of Parquet files, a glob, or "-" for standard input.
    separator : str, optional
        The character between cells, "tab" or "space". By default it is detected.
    decimal : {".", ","}, optional
        The decimal separator. By default a comma if the first rows use it unambiguously, else ".".
    thousands : str, optional
        The separator between groups of digits, if any.
    encoding : str, optional
        Any text encoding that Python supports. By default UTF-8, or that of a byte-order mark.
    quotes : bool, optional
        Whether double quotes enclose cells. By default they do, unless that would join rows.
    header : bool, optional
        Whether the first row names the columns. By default it is detected. Without a header they
        are "column1", "column2" and so on.
    skip : int, optional
        The number of lines before the table. By default, title lines are detected and skipped.
    sheet : str, optional
        A workbook's sheet, by name. By default the first that is not empty.
    date_format : str, optional
        A `strptime` format, for ambiguous dates.
    missing : list of str, optional
        Missing-value markers, in addition to an empty cell, "?", "NA", "NaN" and the like.
    drop : list of str, optional
        Columns that are not features.
    categories : list of str, optional
        Columns to read as categorical, even if their values are numeric.

    Examples
    --------
    >>> import pathlib, marginboost as mb
    >>> _ = pathlib.Path("claims.csv").write_text("id,age,claim\\n1,n.a.,yes\\n2,40,no\\n")
    >>> train = mb.DataFile("claims.csv", drop=["id"], missing=["n.a."])
    >>> mb.AdaBoostClassifier().fit(train, "claim").score(train, "claim")
    1.0
    """

    path: str | os.PathLike[str]
    _cached_table: list[StoredTable] = field(default_factory=list, init=False, repr=False)

    def read_frames(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Read the rows in file order, a batch at a time.

        Parameters
        ----------
        columns : list of str, optional
            The columns to read. By default, all that are not dropped.

        Returns
        -------
        iterator of pyarrow.Table
            The batches, which all have the same types.
        """
        table = self.open()
        if columns is None:
            names = table.default_columns
        else:
            names = {table.find_column(name): name for name in columns}
        requests = dict.fromkeys(names, DefaultInference())
        converter = infer_column_types(table, requests, table.resolve_spelling(Spelling()))
        return (
            converter(cells, first_row).rename_columns(list(names.values()))
            for cells, first_row in table.iter_cells_with_offsets(list(names))
        )

    def open(self) -> StoredTable:
        """Return the `StoredTable` of `path`, which is cached until the files change."""
        if not self._cached_table or not self._cached_table[0].is_current:
            # Passing `self` would create a reference cycle, and delay deleting a pipe's copy.
            options = FileOptions(**{name: getattr(self, name) for name in OPTION_FIELDS})
            self._cached_table[:] = open_tables([os.fspath(self.path)], options)
        return self._cached_table[0]


def open_tables(patterns: Sequence[str], options: FileOptions) -> list[StoredTable]:
    """Open files with common `options`. Reject an option that applies to none of them."""
    tables = [StoredTable(pattern, options) for pattern in patterns]
    parts = (part for table in tables for part in table.text_parts.values())
    supported = {name for part in parts for name in _OPTIONS_BY_READER[type(part)]}
    for names in _OPTIONS_BY_READER.values():
        for name in names:
            if name not in supported and getattr(options, name) is not None:
                files = " or ".join(table.name for table in tables)
                raise InputError(cite_option(name), f" does not apply to the format of {files}.")
    return tables
