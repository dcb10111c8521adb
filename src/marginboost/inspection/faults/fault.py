"""`Fault`: a suspect input column, with the edits that would repair or reproduce it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

import numpy as np

from marginboost.sources.columns import Column, concatenate_columns, take_cells
from marginboost.utils.arrays import Bools, Floats

type Kind = Literal[
    "missing", "constant", "out of range", "rescaled", "swapped", "respelled", "new category",
    "retyped", "recoded",
]  # fmt: skip
type Edit = dict[int, Column]  # New values for whole columns, by their position in the table.

ALL_ROWS = 0.99  # A fault in this fraction of the rows is in the whole column.
_N_DRAWS = 8


class Doubt(Enum):
    """What could show that a suspect column is correct."""

    NONE = auto()
    SOURCE = auto()  # Only an inspection of the data's source.
    LABELS = auto()  # Outcomes that follow its values.
    POPULATION = auto()  # The same, or other features that moved with it.
    PRESUMED_CORRECT = auto()  # It counts as a fault only if its repair fits the outcomes better.


@dataclass(frozen=True)
class Fault:
    """A difference between a feature's values and those that the model was trained on.

    Attributes
    ----------
    description : str
        A clause that names the features and states the difference.
    fraction : float
        The fraction of the rows that it affects.
    repairs : sequence of Edit
        The correct values or, if they are lost, several random draws of plausible ones.
    injection : Edit, optional
        The same fault in the reference's rows, whose correct values are known.
    """

    kind: Kind
    features: tuple[str, ...]
    description: str
    fraction: float
    doubt: Doubt
    repairs: Sequence[Edit] = ()
    injection: Edit | None = None


def draw_cells(values: Column, mask: Bools, donor: Column, seed: int = 0) -> Column:
    """Return `values` with the cells in `mask` replaced by random cells of `donor`."""
    draws = len(values) + np.random.default_rng(seed).integers(len(donor), size=len(values))
    joined = concatenate_columns([values, donor])
    return take_cells(joined, np.where(mask, draws, np.arange(len(values))))


def draw_repairs(position: int, values: Column, mask: Bools, donor: Column) -> list[Edit]:
    return [{position: draw_cells(values, mask, donor, seed)} for seed in range(_N_DRAWS)]


def match_quantiles(values: Floats, sorted_donor: Floats) -> Floats:
    """Replace each value with the one of the same rank in `sorted_donor`. NaN is kept."""
    ordered = np.sort(values[~np.isnan(values)])
    ranks = (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / 2
    indices = (ranks * len(sorted_donor) / len(ordered)).astype(np.intp)
    return np.where(np.isnan(values), np.nan, sorted_donor.take(indices, mode="clip"))


def format_value(value: object) -> str:
    return f"{value:,.6g}" if isinstance(value, float) else repr(value)
