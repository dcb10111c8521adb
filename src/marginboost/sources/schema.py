"""The input schema of a model."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from marginboost.sources.columns import Category
from marginboost.sources.table import Table
from marginboost.utils.arrays import Ints
from marginboost.utils.errors import InputError, format_values, make_unknown_column_error

_COMMON_NA_VALUES = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
# Strings that denote a missing value in a text file: the defaults here and in `pd.read_csv`.
DEFAULT_NA_VALUES = (*_COMMON_NA_VALUES, "?", "\\N", "NaT")
PANDAS_NA_VALUES = (
    *_COMMON_NA_VALUES,
    *("None", "#NA", "#N/A N/A", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)


@dataclass(frozen=True)
class Spelling:
    """The number format and missing-value markers of a file.

    Attributes
    ----------
    missing : tuple of str
        The missing-value markers that the user added to `DEFAULT_NA_VALUES`.
    decimal, thousands : str, optional
        The decimal and thousands separators, if known.
    """

    missing: tuple[str, ...] = ()
    decimal: str | None = None
    thousands: str | None = None

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The values of `missing` that parse as numbers."""
        numbers = []
        for na_value in self.missing:
            with suppress(ValueError):
                numbers.append(float(na_value.replace(self.decimal or ".", ".")))
        return [number for number in numbers if not math.isnan(number)]


@dataclass(frozen=True, eq=False)
class Feature:
    """One input column of a model.

    Attributes
    ----------
    levels : tuple, optional
        The categories of a categorical feature. Each is encoded as its index in this tuple.
    unseen : float
        The encoding of any other category: NaN (missing), or an unused code.
    rewrites : tuple of (low, high, value)
        Numbers from `low` to `high` are replaced with `value`.
    is_time : bool, optional
        Whether the column contains dates; None if the model does not record that.
    is_untyped : bool
        Whether another library reads the column, so that it must have the dtype that pandas infers.
    date_format : str, optional
        The date format of the training file.
    known_marks : tuple of str
        Strings that pandas parses as missing, but that are categories of the model.
    is_guarded : bool
        Whether `levels` has all training categories, so that any other value is reported as unseen.
    """

    levels: tuple[Category, ...] | None = None
    unseen: float = math.nan
    rewrites: tuple[tuple[float, float, float], ...] = ()
    is_time: bool | None = None
    is_untyped: bool = False
    date_format: str | None = None
    known_marks: tuple[str, ...] = ()
    is_guarded: bool = True

    def __eq__(self, other: object) -> bool:
        # Compare by `repr`, so that NaN equals NaN.
        return isinstance(other, Feature) and repr(astuple(self)) == repr(astuple(other))

    def __hash__(self) -> int:
        return hash(self.levels)

    @cached_property
    def codes(self) -> dict[Category, int]:
        return {category: code for code, category in enumerate(self.levels or ())}


@dataclass(frozen=True)
class Schema:
    """The input columns of a model. Empty `features` means that they are unknown.

    Attributes
    ----------
    names : tuple of str, optional
        If set, the columns of a data frame are matched by name, and others are ignored.
    absent : {"zero", "missing"}
        The meaning of an implicit entry of a sparse matrix.
    spaces_as_underscores : bool
        Whether `names` were stored with that substitution.
    arrays_hold_codes : bool
        Whether a numeric matrix without names contains category codes instead of categories.
    is_foreign : bool
        Whether another library fitted the model, so that files are parsed as pandas parses them.
    is_numbered : bool
        Whether the training columns were named 0, 1, 2, ... A table with those is matched by name.
    counts_nanoseconds : bool
        Whether a `datetime64[ns]` value is read as its integer count. CatBoost takes no other unit.
    spelling : Spelling
        The number format and missing-value markers of the training file.
    """

    features: tuple[Feature, ...]
    names: tuple[str, ...] | None = None
    absent: Literal["zero", "missing"] = "zero"
    spaces_as_underscores: bool = False
    arrays_hold_codes: bool = False
    is_foreign: bool = False
    is_numbered: bool = False
    counts_nanoseconds: bool = False
    spelling: Spelling = Spelling()

    @cached_property
    def converted_indices(self) -> frozenset[int]:
        """The indices of the features that need conversion: categories, dates and rewrites."""
        return frozenset(
            index
            for index, feature in enumerate(self.features)
            if feature.levels is not None or feature.rewrites or feature.is_time
        )

    def with_features(self, changed: Mapping[int, Feature]) -> Schema:
        """Return a copy with the features at the indices in `changed` replaced."""
        features = (changed.get(index, feature) for index, feature in enumerate(self.features))
        return replace(self, features=tuple(features))

    def without_rewrites(self) -> Schema:
        replacements = {
            index: replace(self.features[index], rewrites=()) for index in self.converted_indices
        }
        return self.with_features(replacements)

    def with_spelling(self, spelling: Spelling) -> Schema:
        """Return a copy with `spelling`, whose numeric markers are missing in any kind of input."""
        rewrites = tuple((na_value, na_value, math.nan) for na_value in spelling.missing_numbers)
        numeric_features = {
            index: replace(feature, rewrites=rewrites)
            for index, feature in enumerate(self.features if rewrites else ())
            if feature.levels is None and not feature.is_time
        }
        return replace(self.with_features(numeric_features), spelling=spelling)

    def resolve_names(self, available: Sequence[str]) -> tuple[str, ...] | None:
        """Return the feature names to look up in `available`, or None to match by position."""
        if not self.is_numbered:
            return self.names
        numbers = tuple(map(str, range(len(self.features))))
        return numbers if set(numbers) <= set(available) else None

    def locate_features(self, table: Table, owner: str = "the model") -> Ints:
        """Return the index of each feature among the columns of `table`."""
        names = table.names
        if names is None and self.is_foreign and table.labels is not None:
            # Other libraries store column labels as strings, so they may match `self.names`.
            is_match = self.is_numbered or {*table.labels} & {*(self.names or ())}
            names = table.labels if is_match else None
        return self.locate_names(names, table.n_columns, owner)

    def locate_names(
        self, names: Sequence[str] | None, n_columns: int, owner: str = "the model"
    ) -> Ints:
        """Return the index of each feature among `n_columns` columns with optional `names`."""
        required_names = self.resolve_names(names or ())
        if required_names is None or names is None or names == required_names:
            if n_columns != len(self.features):
                raise InputError(
                    f"X has {n_columns} features, but {owner} is expecting "
                    f"{len(self.features)} features as input."
                )
            return np.arange(n_columns)
        if self.spaces_as_underscores:
            names = [name.replace(" ", "_") for name in names]
        indices = {name: index for index, name in enumerate(names)}
        if len(indices) < len(names):
            raise InputError("Two column names are equal after normalization.")
        missing_names = [name for name in required_names if name not in indices]
        if missing_names:
            unused_names = [name for name in names if name not in required_names]
            hint = make_unknown_column_error(missing_names[0], unused_names or names)
            missing_text = format_values(missing_names)
            raise InputError(f"The model needs columns that are absent: {missing_text}. {hint}")
        return np.array([indices[name] for name in required_names], np.intp)
