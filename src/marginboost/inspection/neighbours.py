"""The search for near copies: rows that are much nearer to one training row than to the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from marginboost.inspection.features import InputColumn, WorkingSet, find_missing
from marginboost.sources.columns import (
    Categorical,
    Category,
    as_floats,
    as_numbers_or_digests,
    read_categories,
)
from marginboost.utils.arrays import Bools, Floats, Ints

_MAX_DISTANCE_RATIO = 0.25  # Of the nearest to the second nearest distinct training row.
# The k-d tree may return a neighbour this many times too far. A near copy is still found.
_APPROXIMATION = 1 / _MAX_DISTANCE_RATIO - 1
_N_DIMENSIONS = 24  # Of the random projection, which keeps distances to within about 15%.
_CLIP_QUANTILES = 0.001, 0.999  # An outlier must not shrink the other values' distances.
_MAX_SCALE_ROWS = 10_000
_MAX_MAGNITUDE = 1e150  # The sum of that many squares is finite.
_CATEGORY_SCALE = 0.7  # Two categories are then one standard deviation apart.


class Neighbours(NamedTuple):
    """For each query row: its two nearest distinct training rows, as indices of a `WorkingSet`."""

    first: Ints
    second: Ints
    is_exact: Bools
    is_near: Bools  # It is false for exact matches.


class NeighbourIndex:
    """A k-d tree of the distinct rows of `train`, standardized and randomly projected."""

    def __init__(self, train: WorkingSet, n_threads: int) -> None:
        from scipy.spatial import KDTree

        self._n_threads = n_threads
        self._scales = {key: _fit_scale(column) for key, column in train.columns.items()}
        points = self._embed_rows(train)
        self.rows = np.unique(points.sum(axis=1), return_index=True)[1]
        self._points = points[self.rows]
        self._tree = KDTree(self._points, leafsize=32, balanced_tree=False, compact_nodes=False)

    def find_neighbours(self, sample: WorkingSet) -> Neighbours:
        return self._query(self._embed_rows(sample), [1, 2])

    def estimate_chance_rate(self, max_rows: int) -> tuple[float, int]:
        """Return the fraction of distinct training rows near another, and the number tested."""
        points = self._points[:: len(self._points) // max_rows + 1]
        return float(self._query(points, [2, 3]).is_near.mean()), len(points)

    def _query(self, points: Floats, ranks: Sequence[int]) -> Neighbours:
        distances, indices = self._tree.query(
            points, ranks, eps=_APPROXIMATION, workers=self._n_threads
        )
        is_exact = distances[:, 0] == 0
        is_near = ~is_exact & (distances[:, 0] < _MAX_DISTANCE_RATIO * distances[:, 1])
        # The approximate search can overstate the second distance, so confirm each candidate.
        candidates = np.flatnonzero(is_near)
        if len(candidates):
            radii = distances[candidates, 0] / _MAX_DISTANCE_RATIO
            counts = self._tree.query_ball_point(
                points[candidates], radii, return_length=True, workers=self._n_threads
            )
            is_near[candidates] = counts <= ranks[0]
        first, second = self.rows[np.minimum(indices, len(self.rows) - 1)].T
        return Neighbours(first, second, is_exact, is_near)

    def _embed_rows(self, sample: WorkingSet) -> Floats:
        """Return (n_rows, _N_DIMENSIONS) points. Equal rows get bitwise equal points."""
        rng = np.random.default_rng(0)
        points = np.zeros((_N_DIMENSIONS, len(sample.weights)))
        n_numeric = 0
        for key, scale in self._scales.items():
            direction, missing_direction = rng.normal(size=(2, _N_DIMENSIONS)) / _N_DIMENSIONS**0.5
            seed = rng.integers(2**63, dtype=np.uint64)
            if key not in sample.columns:
                continue
            values = sample.columns[key].values
            if scale is None or isinstance(values, Categorical):
                encoded = read_categories(values, "A feature")
                points += _embed_categories(encoded.categories, seed).take(encoded.codes, axis=1)
                continue
            low, high, mean, deviation = scale
            standardized = (as_floats(values).clip(low, high) - mean) / deviation
            if (is_missing := find_missing(values)).any():
                standardized[is_missing] = 0
                points[:, is_missing] += missing_direction[:, None]
            if n_numeric < _N_DIMENSIONS:  # The first features get an axis each, which is exact.
                points[n_numeric] += standardized
            else:
                points += direction[:, None] * standardized
            n_numeric += 1
        return np.ascontiguousarray(points.T)


def _fit_scale(column: InputColumn) -> tuple[float, float, float, float] | None:
    """Return the clipping bounds, mean and standard deviation of a numeric column, else None."""
    if isinstance(column.values, Categorical):
        return None
    values = as_floats(column.values)[:: len(column.values) // _MAX_SCALE_ROWS + 1]
    values = values[np.isfinite(values)].clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    if not len(values):
        return 0.0, 0.0, 0.0, 1.0
    low, high = np.quantile(values, _CLIP_QUANTILES)
    values = values.clip(low, high)
    deviation = float(values.std()) or 1.0
    # The bounds leave room, so that most outliers stay distinct.
    return low - 3 * deviation, high + 3 * deviation, float(values.mean()), deviation


def _embed_categories(categories: Sequence[Category], seed: np.uint64) -> Floats:
    """Return a column of random signs for each category, and then a zero column for missing."""
    # The float 1.0 and the integer 1 are one category.
    names = [str(item) if isinstance(item, str) else str(float(item)) for item in categories]
    digests = as_numbers_or_digests(Categorical(np.arange(len(names)), names))
    mixed = digests * (seed | np.uint64(1))
    bits = (mixed >> np.arange(64 - _N_DIMENSIONS, 64, dtype=np.uint64)[:, None]) & np.uint64(1)
    signs = (2.0 * bits - 1) * (_CATEGORY_SCALE / _N_DIMENSIONS**0.5)
    return np.asarray(np.pad(signs, ((0, 0), (0, 1))))
