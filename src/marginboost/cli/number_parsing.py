"""Parsing of numbers and lists, typed or pasted from a web page or a spreadsheet."""

import re
import unicodedata
from collections.abc import Callable, Iterable

from marginboost.utils.errors import InputError

_MINUS_SIGNS = (
    "\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}\N{FIGURE DASH}"
)
# Applied in order. They leave numbers, commas, semicolons, spaces, line breaks and parentheses.
_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"(?<![\d.])[¼-¾⅐-⅞]", lambda match: unicodedata.normalize("NFKC", match[0])),
    (f"[{_MINUS_SIGNS}]", "-"),
    ("\N{FRACTION SLASH}", "/"),
    (r"\\[dt]?frac\s*\{([^{}]*)\}\s*\{([^{}]*)\}", r"\1/\2"),
    (r"\\[dt]?frac\s*(\d)(\d)", r"\1/\2"),
    (r"\\\\", "\n"),  # LaTeX's row break.
    (r"\\(?:[()\[\]!]|left|right)|\$", ""),  # Its math delimiters.
    (r"\\(?:[,;: ]|q?quad)|[&~]", " "),  # Its spaces and column breaks.
    # A name before a value, such as `A=`, `\alpha_1=` or `m_{i,3}=`.
    (r"\\?[^\W\d_]\w*(?:\{[^{}]*\})?\s*=\s*", ""),
    (r"\\?[\[{]", "("),
    (r"\\?[\]}]", ")"),
    (r"(?:,\s*)?\band\b", ","),
    (r"(?<![\d.])([-+])[^\S\r\n]+(?=[\d.])", r"\1"),
    (r"(?<=[-+]1)(?=[-+]1(?![\d./]))", " "),  # Votes pasted without tab separators: +1+1-1.
    (r"[^\S\r\n]*/[^\S\r\n]*", "/"),
    (r"[.,]\s*$", ""),  # The end of a sentence.
)


def parse_number(text: str, name: str) -> float:
    """Parse `text`, the value of option `name`, as one decimal or fraction, such as -1/3."""
    numbers = parse_numbers([text], name)
    if len(numbers) != 1:
        raise InputError(f"{name} takes one number, such as 0.25 or -1/3; got {text!r}.")
    return numbers[0]


def parse_numbers(texts: Iterable[str], name: str) -> list[float]:
    """Parse the values of a repeated option as one list."""
    return [number for row in parse_lists(texts, name) for number in row]


def parse_rows(texts: Iterable[str], name: str) -> list[list[float]]:
    """Parse lists of numbers. A new value, a bracket, a semicolon or a line break starts one."""
    rows = []
    for text in texts:
        for pattern, replacement in _REWRITES:
            text = re.sub(pattern, replacement, text)
        row_texts = (part.strip().strip(",").strip() for part in re.split(r"[();\r\n]", text))
        rows += [_parse_row(part, name) for part in row_texts if part]
    return rows


def parse_lists(texts: Iterable[str], name: str) -> list[list[float]]:
    """Parse like `parse_rows`, except that a line break or a semicolon continues a list."""
    lists = []
    for text in texts:
        # Among such separators, a comma between digits could be a decimal comma.
        if re.search(r"(?<![)\]\s])\s*[;\r\n]", text.strip()) and (
            match := re.search(r"(?<![\d.,])\d+,\d+(?![\d.,])", text)
        ):
            raise InputError(
                f"{name} has {match[0]!r}, which could be one number or two. Write decimals with "
                "a point, and put a space after each comma of a list."
            )
        separator = ", " if "," in text else " "
        single_line = re.sub(r"\s*,?\s*(?<!\\)[;\r\n][;\s]*", separator, text.strip())
        lists += parse_rows([single_line], name)
    return lists


def _parse_row(text: str, name: str) -> list[float]:
    # With commas, a space inside an item is an error: "0,5 0,7" may hold decimal commas.
    return [_parse_item(item.strip(), name) for item in text.split("," if "," in text else None)]


def _parse_item(item: str, name: str) -> float:
    numerator, is_fraction, denominator = item.partition("/")
    try:
        return float(numerator) / (float(denominator) if is_fraction else 1)
    except ValueError, ZeroDivisionError:
        raise InputError(f"{name} takes numbers such as 0.25 or -1/3; got {item!r}.") from None
