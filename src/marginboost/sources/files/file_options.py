"""The options for reading a file. The CLI imports this module, so it must not import NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from marginboost.utils.errors import Parameter, make_parameter_error, require_choice

DECIMAL_SEPARATORS = (".", ",")
THOUSANDS_SEPARATORS = (",", ".", " ", "'")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _make_field(help: str, metavar: str | None = None, default: Any = None) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The keyword arguments of `DataFile`. Each field's metadata is its command-line help."""

    drop: Sequence[str] = _make_field("Columns that are not features.", "COL,...", ())
    categories: Sequence[str] = _make_field(
        "Columns of names or codes that look like numbers.", "COL,...", ()
    )
    missing: Sequence[str] = _make_field(
        "An additional missing-value token. Repeat for more.", "MARK", ()
    )
    separator: str | None = _make_field("The character between cells, 'tab' or 'space'.", "CHAR")
    decimal: str | None = _make_field("The decimal separator: '.' or ','.", "CHAR")
    thousands: str | None = _make_field("The thousands separator.", "CHAR")
    date_format: str | None = _make_field("How dates are written, such as '%d/%m/%Y'.", "FORMAT")
    encoding: str | None = _make_field("The text encoding, such as cp1252.", "NAME")
    quotes: bool | None = _make_field("Whether double quotes enclose cells.")
    header: bool | None = _make_field(
        "Whether the first row names the columns; detected by default."
    )
    skip: int | None = _make_field("The number of lines above the table.", "N")
    sheet: str | None = _make_field("The sheet of a workbook.", "NAME")

    def __post_init__(self) -> None:
        for name in LIST_OPTIONS:
            value = getattr(self, name)
            items = [value] if isinstance(value, str | int | float) else value
            object.__setattr__(self, name, tuple(str(item) for item in items))
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
                expected = "one character, 'tab' or 'space'"
                raise make_parameter_error("separator", expected, separator)
            object.__setattr__(self, "separator", separator)
        if self.decimal is not None:
            require_choice("decimal", self.decimal, DECIMAL_SEPARATORS)
        if self.thousands is not None:
            choices = [choice for choice in THOUSANDS_SEPARATORS if choice != self.decimal]
            require_choice("thousands", self.thousands, choices)
        if self.skip is not None and self.skip < 0:
            raise make_parameter_error("skip", "0 or more", self.skip)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            expected = "the name of a text encoding"
            raise make_parameter_error("encoding", expected, self.encoding) from None

    @property
    def explicit_decimal(self) -> str | None:
        """The decimal separator, if it was specified or is implied by `thousands`."""
        return self.decimal or {".": ",", ",": "."}.get(self.thousands or "")


OPTION_FIELDS = {option.name: option for option in fields(FileOptions)}
LIST_OPTIONS = [name for name, option in OPTION_FIELDS.items() if option.default == ()]


def cite_option(name: str, value: Any = None) -> Parameter:
    """Return a reference to the `DataFile` option `name`, for use in an error message."""
    return Parameter(name, value, owner="DataFile")
