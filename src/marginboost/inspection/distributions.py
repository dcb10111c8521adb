"""Coarse distributions of a feature, or of the scores, in a reference and in a new sample.

They are the evidence for `drift` and `inputs`, and reveal no value that only a few rows have.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from marginboost.inspection.features import FeaturePair, find_missing
from marginboost.sources.columns import Categorical, as_floats
from marginboost.tracking.effects import OTHER_CATEGORY
from marginboost.utils.arrays import Floats
from marginboost.utils.formatting import MAX_PLOTTED_VALUE

_N_BINS = 30
_TAIL = 0.01  # Of each sample's weight at each end, which joins the outermost bin.
_MAX_FEATURES = 3
_MAX_CATEGORIES = 6
MIN_CATEGORY_ROWS = 10  # The name of a rarer category could identify a row.


def compare_features(pairs: Sequence[FeaturePair], names: Iterable[str]) -> list[dict[str, Any]]:
    """Return the figure of each of the first `names` that is in `pairs`."""
    by_name = {pair.name: pair for pair in pairs}
    selected = [by_name[name] for name in dict.fromkeys(names) if name in by_name]
    return list(map(_compare_feature, selected[:_MAX_FEATURES]))


def _compare_feature(pair: FeaturePair) -> dict[str, Any]:
    """Return the fractions `before` and `after`, between `edges` or by `categories`."""
    columns, samples = (pair.old.values, pair.new.values), (pair.reference, pair.sample)
    sides = list(zip(columns, samples, strict=True))
    missing = [rows.compute_fraction(find_missing(column)) for column, rows in sides]
    figure = {"feature": pair.name, "missing": missing}
    values = [(as_floats(c), rows.weights) for c, rows in sides if not isinstance(c, Categorical)]
    if len(values) == len(sides):
        return figure | {"is_time": pair.bins.is_time} | compare_values(*values)
    n_bins, categories = pair.n_bins, pair.bins.categories or ()
    counts = np.array([np.bincount(codes, minlength=n_bins) for codes in pair.codes])
    weighted = zip(pair.codes, samples, strict=True)
    fractions = np.array([np.bincount(c, r.weights, n_bins) / r.weights.sum() for c, r in weighted])
    order = np.argsort(-fractions[:, : len(categories)].max(axis=0), kind="stable")
    listed = [index for index in order if counts[:, index].sum() >= MIN_CATEGORY_ROWS]
    listed = listed[:_MAX_CATEGORIES]
    others = np.maximum(1 - fractions[:, listed].sum(axis=1) - missing, 0)
    before, after = np.column_stack([fractions[:, listed], others]).tolist()
    names = [*(str(categories[index]) for index in listed), OTHER_CATEGORY]
    return figure | {"categories": names, "before": before, "after": after}


def compare_values(*samples: tuple[Floats, Floats]) -> dict[str, Any]:
    """Bin the (values, weights) of two samples on common, round `edges`. NaN is in no bin."""
    ends = []
    for values, weights in samples:
        if (is_known := np.isfinite(values) & (weights > 0)).any():
            tails, known_weights = [_TAIL, 1 - _TAIL], weights[is_known]
            ends += [
                *np.quantile(values[is_known], tails, weights=known_weights, method="inverted_cdf")
            ]
    ends = np.clip(ends or [0.0], -MAX_PLOTTED_VALUE, MAX_PLOTTED_VALUE).tolist()
    edges = _choose_edges(min(ends), max(ends))
    before, after = (
        np.histogram(values.clip(edges[0], edges[-1]), edges, weights=weights)[0] / weights.sum()
        for values, weights in samples
    )
    return {"edges": edges.tolist(), "before": before.tolist(), "after": after.tolist()}


def _choose_edges(low: float, high: float) -> Floats:
    """Return at most about `_N_BINS` bins of a round width, centred on its multiples."""
    min_width = max((high / _N_BINS - low / _N_BINS) or abs(low) / 10 or 1.0, abs(low) * 1e-12)
    power = 10.0 ** math.floor(math.log10(min_width))
    width = next(step * power for step in (1, 2, 5, 10) if step * power >= min_width * (1 - 1e-9))
    return (np.arange(round(low / width), round(high / width) + 2) - 0.5) * width
