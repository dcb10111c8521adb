"""The states of a feature: the sets of its values that no split of a model tells apart."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from marginboost.sources.columns import Category
from marginboost.sources.digitize import MISSING_CODE, rank_columns
from marginboost.sources.schema import Feature
from marginboost.utils.arrays import Bools, Floats, Ints, compute_offsets

_INFINITE_THRESHOLD = 1e300  # LightGBM's threshold for a split of missing from other values.
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_N_DEFAULT_CODES = 256  # Codes that get a state if the model records no categories.
_OTHER_CODE = -1.0  # It is in no category set.
_OUTER_WIDTH = 0.1  # Of an unbounded interval, relative to the magnitude of its threshold.
_MAX_DIGITS = 15


class Bounds(NamedTuple):
    """The minimum and maximum value of each interval, among the values of a column's type.

    An interval is not valid if it has no such value, or if the model reads its values as missing.
    """

    lowest: Floats
    highest: Floats
    is_valid: Bools

    def choose_examples(self) -> Floats:
        """Return a value in each interval, with the fewest digits, so that printing keeps it."""
        edges = np.where(np.isfinite(self.lowest), self.lowest, self.highest)
        width = _OUTER_WIDTH * np.maximum(np.abs(edges), 1)
        with np.errstate(all="ignore"):
            low = np.where(np.isfinite(self.lowest), self.lowest, self.highest - width)
            high = np.where(np.isfinite(self.highest), self.highest, self.lowest + width)
            examples = low
            for decimals in range(_MAX_DIGITS, -_MAX_DIGITS, -1):
                rounded = np.round(low / 2 + high / 2, decimals) + 0.0
                examples = np.where((low <= rounded) & (rounded <= high), rounded, examples)
        return examples


@dataclass(frozen=True, eq=False)
class FeatureGrid:
    """The states of the feature at `index`, other than missing.

    Attributes
    ----------
    cuts : ndarray of shape (n_states - 1,)
        The upper bound of each interval but the last. Empty for a categorical feature.
    codes : ndarray of shape (n_states,)
        The encoded value of each category, then that of any other. Empty for a numeric feature.
    """

    index: int
    feature: Feature
    cuts: Floats
    codes: Floats

    @classmethod
    def from_splits(
        cls, index: int, feature: Feature, thresholds: Floats, split_codes: Ints | None = None
    ) -> FeatureGrid:
        """Build the grid. `split_codes` has the members of the feature's category sets, if any."""
        if feature.levels is not None:
            other_code = _OTHER_CODE if np.isnan(feature.unseen) else feature.unseen
            codes = np.append(np.arange(len(feature.levels)), other_code)
            return cls(index, feature, np.zeros(0), codes)
        if split_codes is not None:
            codes = np.append(np.union1d(split_codes, np.arange(_N_DEFAULT_CODES)), _OTHER_CODE)
            return cls(index, feature, np.zeros(0), codes)
        cuts = thresholds[np.abs(thresholds) < _INFINITE_THRESHOLD]
        for low, high in _list_missing_ranges(feature) if len(thresholds) else ():
            cuts = np.append(cuts, [np.nextafter(low, -np.inf), high])
        return cls(index, feature, np.unique(cuts[np.isfinite(cuts)]), np.zeros(0))

    @property
    def is_categorical(self) -> bool:
        return bool(len(self.codes))

    @property
    def is_numeric(self) -> bool:
        """Whether the values are numbers, and neither categories nor dates."""
        return not (self.is_categorical or self.feature.is_time)

    @property
    def n_states(self) -> int:
        return len(self.codes) or len(self.cuts) + 1

    @property
    def categories(self) -> tuple[Category, ...]:
        """The category of each state but the last; its code, if the model records none."""
        levels = self.feature.levels
        return tuple(map(int, self.codes[:-1])) if levels is None else levels

    @cached_property
    def is_read_as_missing(self) -> Bools:
        """The mask of the intervals that hold only a missing-value marker, such as -999."""
        mask = np.zeros(self.n_states, bool)
        for low, high in _list_missing_ranges(self.feature) if len(self.cuts) else ():
            mask[:-1] |= (self.cuts >= low) & (self.cuts <= high)
        return mask

    def count_left_states(self, thresholds: Floats) -> Ints:
        """Return the number of intervals that a split at each of `thresholds` sends left."""
        counts = np.searchsorted(self.cuts, thresholds, "right")
        return np.where(thresholds >= _INFINITE_THRESHOLD, self.n_states, counts)

    def compute_bounds(self, dtype: Any) -> Bounds:
        """Return the bounds for a column of `dtype`, as float32 if the library casts to that."""
        highest = self.cuts
        lowest = np.nextafter(highest, np.inf)
        with np.errstate(over="ignore"):
            below, above = highest.astype(np.float32), lowest.astype(np.float32)
            if dtype == np.float32 or (below != above).all():
                below = np.where(below > highest, np.nextafter(below, np.float32(-np.inf)), below)
                above = np.where(above < lowest, np.nextafter(above, np.float32(np.inf)), above)
                highest, lowest = below.astype(np.float64), above.astype(np.float64)
        if np.issubdtype(dtype, np.integer):
            highest, lowest = np.floor(highest), np.ceil(lowest) + 0.0
        lowest, highest = np.append(-np.inf, lowest), np.append(highest, np.inf)
        # CatBoost splits missing from other values at the float32 minimum, which is no real value.
        has_value = (lowest <= highest) & (lowest < _FLOAT32_MAX) & (highest > -_FLOAT32_MAX)
        return Bounds(lowest, highest, has_value & ~self.is_read_as_missing)


def _list_missing_ranges(feature: Feature) -> list[tuple[float, float]]:
    return [(low, high) for low, high, value in feature.rewrites if np.isnan(value)]


class StateEncoder:
    """Maps the values of several features to `MISSING_CODE`, or else to 1 plus their state."""

    def __init__(self, grids: list[FeatureGrid]) -> None:
        self._cuts = np.concatenate([np.zeros(0), *(grid.cuts for grid in grids)])
        self._offsets = compute_offsets([len(grid.cuts) for grid in grids])
        self._codes = {i: grid.codes[:-1] for i, grid in enumerate(grids) if grid.is_categorical}

    def encode_rows(self, values: Floats) -> Ints:
        """Return the uint32 codes of `values`, of shape (n_features, n_rows)."""
        states = np.empty(values.shape, np.uint32)
        rank_columns(values, np.arange(len(values)), self._cuts, self._offsets, states)
        for index, codes in self._codes.items():
            column = np.floor(values[index])
            positions = np.searchsorted(codes, column)
            is_listed = np.append(codes, np.nan)[positions] == column
            listed_states = np.where(is_listed, positions, len(codes)) + 1
            states[index] = np.where(np.isnan(column), MISSING_CODE, listed_states)
        return states
