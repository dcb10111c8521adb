"""Detection and reporting of categories that were not seen in training.

A model's `prepare_rows` returns the counts in `PreparedRows`, without reporting them. The model
reports them if it is called with an unprepared table. A source reports the total of its batches.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marginboost.sources.columns import Categorical, Category
from marginboost.sources.schema import Feature, Schema
from marginboost.utils.errors import InputError, InputWarning, Parameter, format_values

if TYPE_CHECKING:
    from marginboost.sources.matrix import Matrix

_MAX_EXAMPLES = 3
_MIN_ROWS_TO_REJECT = 10  # Fewer rows, such as a single one, can be unseen by chance.


@dataclass(frozen=True)
class UnseenCategories:
    """The number of rows with an unseen category in one column, and examples for the message."""

    count: int
    examples: tuple[Category, ...]
    expected: Sequence[Category]


class UnseenCounts(NamedTuple):
    """The unseen categories in `n_rows` rows, keyed by `Table.describe_column`."""

    n_rows: int
    columns: dict[str, UnseenCategories]
    is_allowed: bool = False

    def union(self, other: UnseenCounts) -> UnseenCounts:
        """Add the counts of other columns of the same rows. A column's first count is kept."""
        return UnseenCounts(other.n_rows or self.n_rows, other.columns | self.columns)

    def with_allowed(self, is_allowed: bool) -> UnseenCounts:
        return UnseenCounts(self.n_rows, self.columns, is_allowed)

    def merge(self, other: UnseenCounts) -> UnseenCounts:
        """Add the counts of other rows."""
        columns = other.columns | self.columns
        for name in self.columns.keys() & other.columns.keys():
            first, second = self.columns[name], other.columns[name]
            examples = tuple(dict.fromkeys(first.examples + second.examples))[:_MAX_EXAMPLES]
            columns[name] = replace(first, count=first.count + second.count, examples=examples)
        return UnseenCounts(self.n_rows + other.n_rows, columns, other.is_allowed)

    def report(self, file_name: str | None = None) -> None:
        """Warn for each column. Raise if most rows are unseen, which implies another encoding."""
        for name, unseen in self.columns.items():
            location = name if file_name is None else f"{name} of {file_name}"
            message = (
                f"{location} has a category that the model never saw in {unseen.count:,} of "
                f"{self.n_rows:,} rows, such as {format_values(unseen.examples)}."
            )
            if unseen.expected:  # CatBoost stores only hashes.
                message += f" Its categories are {format_values(unseen.expected, _MAX_EXAMPLES)}."
            if is_majority(unseen.count, self.n_rows) and not self.is_allowed:
                message += " Encode them as in training. To accept new categories, use "
                raise InputError(message, Parameter("allow_unseen", True), ".")
            warnings.warn(InputWarning(message), stacklevel=2)


# A value for probing what a model does with a category that it never saw.
UNSEEN_CATEGORY = "\N{REPLACEMENT CHARACTER} no such category"
NO_UNSEEN = UnseenCounts(0, {})


class PreparedRows(NamedTuple):
    """A table converted to a model's input. Models accept it as `X`, and do not report `unseen`.

    Attributes
    ----------
    X : object
        The table after any pipeline transformers.
    matrix : Matrix, optional
        The features that the model's forest reads.
    original : object
        The table that the user passed.
    """

    X: Any
    unseen: UnseenCounts = NO_UNSEEN
    matrix: Matrix | None = None
    original: Any = None


def apply_transform(transform: Callable[[Any], Any] | None, X: Any) -> PreparedRows:
    """Call `transform`, which returns a table or, if it counts categories, `PreparedRows`."""
    output = X if transform is None else transform(X)
    return output if isinstance(output, PreparedRows) else PreparedRows(output)


def is_majority(count: int, n_rows: int) -> bool:
    """Return whether `count` of `n_rows` implies that a column is not encoded as in training."""
    return 2 * count > n_rows >= _MIN_ROWS_TO_REJECT


def count_unseen(column: Categorical, feature: Feature, schema: Schema) -> UnseenCategories | None:
    """Count the rows whose value is neither a category of `feature` nor a missing-value marker."""
    na_values = {*schema.spelling.missing, *schema.spelling.missing_numbers}
    is_new = [value not in feature.codes and value not in na_values for value in column.categories]
    return count_flagged_rows(column, is_new, feature.levels or ()) if feature.is_guarded else None


def count_flagged_rows(
    column: Categorical, is_new: Sequence[bool], known_categories: Sequence[Category]
) -> UnseenCategories | None:
    """Count the rows whose category is flagged in `is_new`. Return None if there are none."""
    if not any(is_new):
        return None
    counts = np.bincount(column.codes + np.intp(1), minlength=len(is_new) + 1)[1:] * is_new
    most_frequent = np.argsort(-counts, kind="stable")[:_MAX_EXAMPLES]
    examples = tuple(column.categories[code] for code in most_frequent if counts[code])
    return UnseenCategories(int(counts.sum()), examples, known_categories) if examples else None
