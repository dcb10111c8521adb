"""Detection of identifier columns, whose values must not appear in a result."""

import re

import numpy as np

from marginboost.sources.columns import Categorical, Column

_NAME_WORDS = frozenset({
    "account", "acct", "address", "customer", "email", "guid", "iban", "id", "key", "login", "mail",
    "mobile", "mrn", "name", "nbr", "no", "passport", "patient", "phone", "ref", "ssn", "surname",
    "user", "username", "uuid",
})  # fmt: skip
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Email addresses, serial numbers and telephone numbers, but not dates or ranges of amounts.
_IDENTIFIER_TEXT = re.compile(r"@|^\D*\d{5,}\D*$|\d{3}[-. ]\d{4}$")
_MAX_CATEGORIES = 50  # A text column with more values may name individuals.
_MIN_NAMED_VALUES = 10  # With fewer values, `customer_type` is not an identifier.
_MIN_SERIAL_NUMBER = 10_000
_MIN_UNIQUE_FRACTION = 0.9


def is_identifier(name: str, column: Column) -> bool:
    """Return whether the column's name or values suggest that it identifies people or accounts."""
    words = [word.lower() for word in _WORD.findall(name)]
    has_identifier_name = bool(words) and (words[-1] in _NAME_WORDS or words[-1] == "number")
    if isinstance(column, Categorical):
        values = list(map(str, column.list_observed()))
        n_matches = sum(map(bool, map(_IDENTIFIER_TEXT.search, values)))
        if len(values) > _MAX_CATEGORIES or 2 * n_matches > len(values) or "@" in "".join(values):
            return True
        return has_identifier_name and len(values) >= _MIN_NAMED_VALUES
    if column.dtype.kind not in "iuf":
        return False
    numbers = np.unique(column[np.isfinite(column)])
    if len(numbers) < _MIN_NAMED_VALUES or (numbers != np.rint(numbers)).any():
        return False
    is_unique = len(numbers) >= _MIN_UNIQUE_FRACTION * len(column)
    return has_identifier_name or is_unique or bool(numbers[0] >= _MIN_SERIAL_NUMBER)
