"""Options that supply information that a model does not record."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from marginboost.sources.columns import MAX_EXACT_INTEGER, Category
from marginboost.utils.errors import (
    InputError,
    Parameter,
    format_values,
    make_parameter_error,
    make_unknown_column_error,
)

_MAX_CODE = 2**20  # Bounds the placeholders for unused codes.

# For each column, its categories in the order of their codes, or a code for each category.
type CategoryOption = Mapping[Any, Sequence[Category] | Mapping[Category, int]]


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `import_model`."""

    classes: Sequence[Category] | None = None
    missing: float | None = None
    categories: CategoryOption | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.missing, Real | None):
            raise make_parameter_error("missing", "a number", self.missing)
        if not isinstance(self.categories, Mapping | None):
            raise InputError(
                f"categories must map each column to its categories; got {self.categories!r}."
            )

    def reject_options(self, model_name: str, *names: str) -> None:
        """Raise `InputError` if an option in `names` is set, since it would have no effect."""
        for name in names:
            if getattr(self, name) is not None:
                option = Parameter(name)
                raise InputError("The option ", option, f" does not apply to {model_name}.")

    def resolve_categories(
        self,
        names: Sequence[str] | None,
        n_features: int,
        model_codes: Mapping[int, Collection[int]],
        lists_every_code: bool = False,
    ) -> dict[int, tuple[Category, ...]]:
        """Return the `categories` option by feature index, each category at the index of its code.

        `model_codes` holds the codes that the model records for each feature. With
        `lists_every_code`, these are all the frequent training codes, so they must include 0.
        """
        categories_by_feature = {}
        for column, values in (self.categories or {}).items():
            if isinstance(column, str) and names:
                if column not in names:
                    raise make_unknown_column_error(column, names)
                index = names.index(column)
            elif column in range(n_features):
                index = int(column)
            else:
                raise InputError(
                    f"categories has the key {column!r}, but this model identifies columns by "
                    f"index, from 0 to {n_features - 1}."
                )
            if isinstance(values, Mapping):
                categories_by_feature[index] = _order_by_code(column, values)
                continue
            categories = validate_categories(values, f"The categories of {column!r}")
            categories_by_feature[index] = categories
            codes = model_codes.get(index, ())
            if codes and (max(codes) >= len(categories) or (lists_every_code and 0 not in codes)):
                raise _make_code_range_error(column, categories, codes)
        return categories_by_feature


def _order_by_code(column: Any, codes: Mapping[Category, Any]) -> tuple[Category, ...]:
    """Return each category at the index of its code, and a placeholder at each unused code."""
    categories = dict(zip(codes.values(), as_categories(codes), strict=True))
    is_valid = all(isinstance(code, Integral) and 0 <= int(code) < _MAX_CODE for code in categories)
    if not codes or not is_valid or len(categories) < len(codes):
        raise InputError(
            f"The category codes of {column!r} must be different integers from 0 to "
            f"{_MAX_CODE - 1:,}; got {format_values(codes.values())}."
        )
    # A placeholder has the type of the categories, which determines how a file is parsed.
    is_text = any(isinstance(category, str) for category in categories.values())
    return tuple(
        categories.get(code, f"(unused code {code})" if is_text else code - MAX_EXACT_INTEGER)
        for code in range(max(categories) + 1)
    )


def _make_code_range_error(
    column: Any, categories: Sequence[Category], codes: Collection[int]
) -> InputError:
    example = {category: code for code, category in enumerate(categories[:2], 1)}
    return InputError(
        f"The model records the category codes {format_values(sorted(codes))} for {column!r}, but "
        f"the {len(categories)} categories passed imply the codes 0 to {len(categories) - 1}. "
        "R, for example, numbers categories from 1. Specify each category's code, as in ",
        make_option_reference("categories", {column: example}),
        ".",
    )


def make_option_reference(name: str, value: Any = None) -> Parameter:
    """Return a reference to the option `name` of `load`, for use in an error message."""
    return Parameter(name, value, owner="load")


def as_categories(values: Iterable[Any]) -> tuple[Category, ...]:
    """Convert labels or categories to the Python scalars that columns are parsed into."""
    scalars: list[Any] = [item.item() if isinstance(item, np.generic) else item for item in values]
    return tuple(item if isinstance(item, str | Real) else str(item) for item in scalars)  # type: ignore[misc]


def validate_categories(values: Iterable[Any], description: str) -> tuple[Category, ...]:
    """Convert user-supplied `values` with `as_categories`, requiring an order and no duplicates."""
    categories = as_categories(values)
    if isinstance(values, str | set) or len(set(categories)) < len(categories):
        raise InputError(
            f"{description} must be a list of different values, in order; got {values!r}."
        )
    return categories
