"""Table rendering: 80-column plain text for a terminal, and HTML for a notebook."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, chop_cells

LINE_WIDTH = 80
MAX_TABLE_ROWS = 12  # With a title and notes, this fits one terminal screen.
_MAX_CELL_WIDTH = 30
_COLUMN_GAP = 2
# Control codes, line separators, bidirectional overrides, and code points invalid in UTF-8 or XML.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def escape_unprintable(text: object) -> str:
    """Return `text` with terminal control characters replaced by escape sequences."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def wrap_text(text: str, width: int = LINE_WIDTH) -> list[str]:
    """Escape `text` and wrap it to `width` terminal cells. Wide characters take two cells."""
    lines: list[str] = []
    for word in escape_unprintable(text).split(" "):
        if lines and cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width) or [""]
    return lines


@dataclass(frozen=True)
class Grid:
    """Cells under a header. The first column names the rows, and the others hold numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""

    def text(self) -> str:
        """Render as plain text. Columns that overflow form a new block, which repeats the first."""
        rows = self.header, *self.rows
        cells = [[wrap_text(cell, _MAX_CELL_WIDTH) for cell in row] for row in rows]
        columns = zip(*cells, strict=True)
        widths = [max(cell_len(line) for cell in column for line in cell) for column in columns]
        cells.insert(1, [["-" * width] for width in widths])
        blocks = [
            _render_rows([[row[column] for column in block] for row in cells])
            for block in _group_columns(widths)
        ]
        return "\n".join([*(wrap_text(self.caption) if self.caption else []), "\n\n".join(blocks)])

    def html(self) -> str:
        caption = _make_html_element("caption", self.caption, "left") if self.caption else ""
        rows = "".join(_make_html_row("td", row) for row in self.rows)
        head = _make_html_row("th", self.header)
        return f"<table>{caption}<thead>{head}</thead><tbody>{rows}</tbody></table>"


@dataclass(frozen=True)
class TextTable:
    """A title, grids of cells, explanatory notes, and any grids that follow the notes."""

    title: str
    grids: Sequence[Grid]
    notes: Sequence[str] = ()
    closing_grids: Sequence[Grid] = ()

    def text(self) -> str:
        """Render as plain text, at most 80 columns wide."""
        notes = "\n".join(line for note in self.notes for line in wrap_text(note))
        parts = ["\n".join(wrap_text(self.title)), *(grid.text() for grid in self.grids), notes]
        parts += [grid.text() for grid in self.closing_grids]
        return "\n\n".join(filter(None, parts))

    def html(self) -> str:
        """Render as an HTML fragment that inherits the notebook's styles."""
        grids = "".join(grid.html() for grid in self.grids)
        notes = "<br>".join(map(_escape_html, self.notes))
        # These classes keep MathJax 2 and 3 from typesetting a name such as $x_1$.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{_escape_html(self.title)}</strong></p>{grids}<p><small>{notes}</small></p>"
            f"{''.join(grid.html() for grid in self.closing_grids)}</div>"
        )


class Printable:
    """A mixin that displays a result as its table, in a terminal and in a notebook."""

    def build_table(self) -> TextTable:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.build_table().text()

    def _repr_html_(self) -> str:
        return self.build_table().html()


def _group_columns(widths: Sequence[int]) -> list[list[int]]:
    """Group column indices into blocks for `LINE_WIDTH`, repeating column 0 in each."""
    blocks = [[0]]
    for column in range(1, len(widths)):
        block_width = sum(widths[index] + _COLUMN_GAP for index in blocks[-1])
        if block_width + widths[column] > LINE_WIDTH:
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


def _render_rows(rows: Sequence[Sequence[list[str]]]) -> str:
    """Render rows whose cells are lists of lines. `Text` prevents parsing as Rich markup."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    numeric_columns = (Column(justify="right") for _ in rows[0][1:])
    table = Table.grid(Column(), *numeric_columns, padding=(0, _COLUMN_GAP))
    for row in rows:
        table.add_row(*(Text("\n".join(cell)) for cell in row))
    lines = Console(width=LINE_WIDTH, height=len(rows), legacy_windows=False).render_lines(table)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def _escape_html(text: str) -> str:
    return html.escape(escape_unprintable(text))


def _make_html_element(name: str, text: str, align: str) -> str:
    return f'<{name} style="text-align:{align}">{_escape_html(text)}</{name}>'


def _make_html_row(tag: str, row: Sequence[str]) -> str:
    cells = (_make_html_element(tag, cell, "right" if i else "left") for i, cell in enumerate(row))
    return f"<tr>{''.join(cells)}</tr>"
