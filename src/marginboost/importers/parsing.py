"""Validation and array utilities shared by the importers."""

import re
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from marginboost.ensemble.forest import Forest, make_model_error
from marginboost.ensemble.leaves import Leaves
from marginboost.sources.schema import Schema
from marginboost.utils.arrays import Floats, Ints, compute_offsets
from marginboost.utils.errors import InputError, format_values

_MAX_FEATURES = 2**25
_PARSE_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)


class UnsupportedLayoutError(InputError):
    """A model has a field or a node type that this release does not support."""


@contextmanager
def wrap_parse_errors(expected: str) -> Iterator[None]:
    """Convert errors from an absent or mistyped field to `MalformedModelError`."""
    try:
        yield
    except InputError:
        raise
    except _PARSE_ERRORS as error:
        reason = f"{type(error).__name__}: {error!s:.200}"
        raise make_model_error(f"it is cut off, damaged or not {expected} ({reason})") from error


def check_supported(description: str, values: Iterable[Any], supported: Collection[Any]) -> None:
    """Reject any of `values` that is not in `supported`, since it could affect the predictions."""
    if unsupported_values := sorted(set(values) - set(supported), key=str):
        raise UnsupportedLayoutError(
            f"The model has {description} that this release of marginboost does not support: "
            f"{format_values(unsupported_values)}. Upgrade marginboost, or trace its scores as "
            "StagedScores."
        )


def make_not_classifier_error(name: str) -> InputError:
    return InputError(f"{name} is not a classifier with one label per row, so it has no margins.")


def make_not_fitted_error(model: Any) -> InputError:
    return InputError(f"This {type(model).__name__} is not fitted. Call its fit method first.")


def validate_n_features(count: Any) -> int:
    """Return the feature `count` that a model declares, validated before it sizes an allocation."""
    if not 0 < int(count) <= _MAX_FEATURES:
        raise make_model_error(f"it declares {count} features, and the limit is {_MAX_FEATURES:,}")
    return int(count)


def concatenate_ranges(sizes: Any) -> Ints:
    """Return the concatenation of `arange(size)` for each of `sizes`."""
    offsets = compute_offsets(sizes)
    return np.asarray(np.arange(offsets[-1]) - np.repeat(offsets[:-1], sizes))


def build_per_output_leaves(forest: Forest, value: Floats, intercept: Floats) -> Leaves:
    """Return the leaves of a model that has one tree per output in every round, in order."""
    n_outputs = len(intercept)
    output = np.repeat(np.arange(forest.n_trees) % n_outputs, np.diff(forest.leaf_start))
    round_start = np.arange(0, forest.n_trees + 1, n_outputs)
    return Leaves.from_class_scores(round_start, forest.leaf_start, value, output, intercept)


def find_set_bits(words: Any) -> Ints:
    """Return the indices of the set bits in the 32-bit `words`."""
    word_bytes = np.ascontiguousarray(words, "<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(word_bytes, bitorder="little"))


def list_base_names(model: object) -> list[str]:
    """Return the MRO of `model` as "package.Name" strings, without importing any library."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in type(model).__mro__]


def is_instance_of(model: object, name: str) -> bool:
    return name in list_base_names(model)


def read_constraints(constraints: Any, schema: Schema) -> tuple[tuple[int, int], ...]:
    """Return `ModelInfo.monotone_constraints`, from any library's form of that parameter.

    That is a direction for each feature, as a list or as text, or a dict by name or index.
    """
    if isinstance(constraints, str):
        constraints = re.findall(r"-?\d+", constraints)
    if not isinstance(constraints, Mapping):
        constraints = dict(enumerate(() if constraints is None else constraints))
    indices = {name: index for index, name in enumerate(schema.names or ())}
    pairs = (
        (int(key) if str(key).isdecimal() else indices[key], int(np.sign(int(direction))))
        for key, direction in constraints.items()
    )
    return tuple(sorted(pair for pair in pairs if pair[1] and pair[0] < len(schema.features)))
