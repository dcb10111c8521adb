"""Detection of input faults by comparison with the rows of a reference sample."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.special import kolmogorov

from marginboost.inspection.faults.fault import (
    ALL_ROWS,
    Doubt,
    Edit,
    Fault,
    Kind,
    draw_cells,
    draw_repairs,
    format_value,
    match_quantiles,
)
from marginboost.inspection.features import FeaturePair, find_missing
from marginboost.sources.columns import (
    Categorical,
    Category,
    Column,
    as_floats,
    concatenate_columns,
    read_categories,
    read_numbers,
    take_cells,
)
from marginboost.tracking.statistics import compare_unpaired_fractions
from marginboost.utils.arrays import Array, Bools, Floats, Ints
from marginboost.utils.errors import format_values
from marginboost.utils.formatting import format_percent, join_with_and

_MAX_SORTED_VALUES = 5000
_MIN_SORTED_VALUES = 10
_MIN_ROWS = 8  # For fewer affected rows, the normal approximation is invalid.
_MIN_EXCESS = 0.005  # The smallest fraction of rows that a fault is reported for.
_MIN_GROWTH = 2.5  # The factor by which a missing or repeated value must become more frequent.
_MIN_REPEAT_EXCESS = 0.05  # For a placeholder such as 0.
_MIN_ORDINARY_REPEAT_EXCESS = 0.5  # For any other value.
_MIN_DISTINCT_VALUES = 20  # With fewer, a repeated value is a category.
_MIN_OUTSIDE_FRACTION = 0.1
_MIN_FACTOR = 1.5
_MAX_NATURAL_FACTOR = 3.0  # A population can differ from another by this much.
_MIN_SPREAD_RATIO = 4.0
_MAX_KNOWN_FRACTION = 0.9
_MIN_RANK_DISTANCE = 0.1  # Kolmogorov and Smirnov's statistic.
_MAX_REMAINING_DISTANCE = 0.25  # The fraction of a difference that its explanation may leave.
_MIN_SWAP_DISTANCE = 0.02
_MAX_SWAP_CANDIDATES = 8
_MIN_RECODED_PSI = 0.1
_QUANTILES = np.linspace(0.05, 0.95, 19)
_MISSING_MARKERS = frozenset({"", "na", "nan", "none", "null", "missing", "unknown"})


def find_faults(pairs: Sequence[FeaturePair], alpha: float) -> list[Fault]:
    """Return at most one fault for each feature. `alpha` is the level for all features."""
    alpha /= max(len(pairs), 1)
    faults = _find_swaps(pairs, alpha)
    swapped = {name for fault in faults for name in fault.features}
    for pair in pairs:
        if pair.name not in swapped and (fault := _FeatureTests(pair, alpha).find_fault()):
            faults.append(fault)
    return faults


def _find_swaps(pairs: Sequence[FeaturePair], alpha: float) -> list[Fault]:
    """Find cycles of features, each of which looks as another did in the reference."""

    def has_changed(pair: FeaturePair) -> bool:
        p_value = min(pair.psi.p_value, pair.association_change.p_value if pair.has_labels else 1)
        return p_value < alpha and _measure_distance(pair) > _MIN_SWAP_DISTANCE

    candidates = sorted(filter(has_changed, pairs), key=_measure_distance, reverse=True)
    candidates = candidates[:_MAX_SWAP_CANDIDATES]
    origins = {}  # By feature: the pair of the column that now holds its values.
    for pair in candidates:
        others = (other for other in candidates if other is not pair)
        distances = {other: _measure_distance(replace(pair, new=other.new)) for other in others}
        if distances and min(distances.values()) < _MAX_REMAINING_DISTANCE * _measure_distance(
            pair
        ):
            origins[pair] = min(distances, key=distances.__getitem__)
    faults = []
    while origins:
        cycle = [next(iter(origins))]
        while cycle[-1] in origins:
            cycle.append(origins.pop(cycle[-1]))
        if cycle[0] is cycle[-1]:
            names = tuple(pair.name for pair in cycle[:-1])
            repair = {a.new.position: b.new.values for a, b in pairwise(cycle)}
            description = f"{join_with_and(names)} have each other's values"
            faults.append(Fault("swapped", names, description, 1.0, Doubt.LABELS, [repair]))
    return faults


def _measure_distance(pair: FeaturePair) -> float:
    """Return the change in the feature's distribution within each class, on the scale of a PSI."""
    return pair.within_class_psi.value + (
        2 * pair.association_change.value if pair.has_labels else 0
    )


class _FeatureTests:
    """The tests of one feature. Each returns a `Fault` or None."""

    def __init__(self, pair: FeaturePair, alpha: float) -> None:
        self._pair = pair
        self._alpha = alpha
        self._name = pair.name
        self._position = pair.new.position
        self._old = pair.old.values
        self._new = pair.new.values
        if isinstance(self._old, Categorical):
            self._new = read_categories(self._new, pair.name)
        elif not pair.is_retyped:
            self._new = read_numbers(self._new, pair.name)

    def find_fault(self) -> Fault | None:
        if self._pair.is_retyped:
            repairs = [{self._position: take_cells(self._old, self._draw_reference_rows())}]
            description = f"{self._name} holds text, where it held numbers"
            return Fault("retyped", (self._name,), description, 1.0, Doubt.NONE, repairs)
        tests: list[Callable[[], Fault | None]] = [self._test_missing]
        if isinstance(self._old, Categorical):
            tests += [self._test_repeated_value, self._test_categories, self._test_recoding]
        elif self._old.dtype.kind not in "Mm":  # Later dates are always out of range.
            tests += [self._test_repeated_value, self._test_scale, self._test_range]
            tests += [self._test_recoding]
        return next(filter(None, (test() for test in tests)), None)

    def _test_missing(self) -> Fault | None:
        old_mask, new_mask = map(_find_missing_or_marked, (self._old, self._new))
        before, after, excess = self._compare_masks(old_mask, new_mask)
        is_whole = after >= ALL_ROWS
        if excess < _MIN_EXCESS or not (is_whole or after >= _MIN_GROWTH * before):
            return None
        description = (
            f"{self._name} is missing in {format_percent(after)} of the rows, against "
            f"{format_percent(before)} before"
        )
        doubt = Doubt.NONE if is_whole else Doubt.POPULATION if before else Doubt.SOURCE
        return self._describe_loss("missing", description, new_mask, excess, doubt)

    def _test_repeated_value(self) -> Fault | None:
        """Test whether the most frequent new value replaces others, or replaces missing values."""
        value = self._find_mode()
        if value is None:
            return None
        old_mask, new_mask = (_find_value(column, value) for column in (self._old, self._new))
        before, after, excess = self._compare_masks(old_mask, new_mask)
        is_whole = excess >= ALL_ROWS and bool((new_mask | find_missing(self._new)).all())
        is_continuous = not isinstance(self._old, Categorical) and (
            len(np.unique(self._sorted_values[0])) >= _MIN_DISTINCT_VALUES
        )
        min_excess = _MIN_ORDINARY_REPEAT_EXCESS if before and value != 0 else _MIN_REPEAT_EXCESS
        is_repeated = is_continuous and excess >= min_excess and after >= _MIN_GROWTH * before
        if not (
            is_whole or is_repeated or (excess and after >= ALL_ROWS > before + _MIN_REPEAT_EXCESS)
        ):
            return None
        description = (
            f"{self._name} is {format_value(value)} in {format_percent(after)} of the rows, "
            f"against {format_percent(before)} before"
        )
        was_missing = self._pair.reference.compute_fraction(find_missing(self._old))
        if excess < 2 * was_missing and not find_missing(self._new).any() and not is_whole:
            repair = draw_cells(self._new, new_mask, np.array([np.nan]))
            description += ", and is no longer missing"
            return Fault(
                "constant",
                (self._name,),
                description,
                excess,
                Doubt.LABELS,
                [{self._position: repair}],
            )
        doubt = Doubt.SOURCE if is_continuous or not before else Doubt.POPULATION
        return self._describe_loss("constant", description, new_mask, excess, doubt)

    def _test_scale(self) -> Fault | None:
        """Test for a common factor, or else for a very different spread. Zeros have no scale."""
        old, new = (values[values != 0] for values in self._sorted_values)
        if min(len(old), len(new)) < _MIN_SORTED_VALUES or not self._are_different(old, new):
            return None
        old_quantiles, new_quantiles = np.quantile(old, _QUANTILES), np.quantile(new, _QUANTILES)
        magnitude = float(np.median(np.abs(new)) / np.median(np.abs(old)))
        old_spread = np.ptp(old_quantiles) or np.abs(old_quantiles).mean()
        distance = min(np.abs(new_quantiles - old_quantiles).mean(), old_spread / 3)
        for factor in (magnitude, -magnitude):
            remainder = np.abs(np.sort(new_quantiles / factor) - old_quantiles).mean()
            is_large = factor < 0 or not 1 / _MIN_FACTOR < factor < _MIN_FACTOR
            if is_large and remainder < _MAX_REMAINING_DISTANCE * distance:
                description = f"{self._name} is about {float(f'{factor:.2g}'):g} times what it was"
                is_natural = 1 / _MAX_NATURAL_FACTOR < factor < _MAX_NATURAL_FACTOR
                # Selecting rows can move a skewed feature's quantiles, but not its maximum.
                if is_natural and math.log(np.abs(new).max() / np.abs(old).max(), factor) < 0.5:
                    return None
                return self._describe_rescaling("rescaled", description, is_natural)
        # The interquartile range, since the extreme quantiles of a skewed feature are unstable.
        old_range, new_range = (np.ptp(np.quantile(values, [0.25, 0.75])) for values in (old, new))
        if not old_range or 1 / _MIN_SPREAD_RATIO < new_range / old_range < _MIN_SPREAD_RATIO:
            return None
        if np.isin(new, old).mean() > _MAX_KNOWN_FRACTION:  # Only the frequencies have changed.
            return None
        ranges = (
            " to ".join(map(format_value, q[[0, -1]].tolist()))
            for q in (new_quantiles, old_quantiles)
        )
        description = "{} mostly runs from {}, against {} before".format(self._name, *ranges)
        return self._describe_rescaling("rescaled", description, is_natural=True)

    def _test_range(self) -> Fault | None:
        """Test for many values outside the reference's range, or a few that are far outside it."""
        old, new = self._numbers
        old = old[np.isfinite(old)]
        if not len(old):
            return None
        low, high = float(old.min()), float(old.max())
        is_outside = (new < low) | (new > high)
        is_far = (new < 2 * low - high) | (new > 2 * high - low)
        is_far |= (new < 0) & (low >= 0) & (high > low)  # Such as the placeholder -1.
        is_far &= high > low
        outside, far = map(self._pair.sample.compute_fraction, (is_outside, is_far))
        if outside < _MIN_OUTSIDE_FRACTION and far < _MIN_EXCESS:
            return None
        if not self._compute_excess(2 / (len(old) + 1), outside, is_outside):
            return None
        description = (
            f"{self._name} is outside its former range, {format_value(low)} to "
            f"{format_value(high)}, in {format_percent(outside)} of the rows"
        )
        is_natural = far < outside / 2
        if outside > 0.5 and len(np.unique(new[is_outside])) > 1:
            return self._describe_rescaling("out of range", description, is_natural)
        repairs = draw_repairs(self._position, new, is_outside, old)
        doubt = Doubt.POPULATION if is_natural else Doubt.LABELS
        return Fault("out of range", (self._name,), description, outside, doubt, repairs)

    def _test_categories(self) -> Fault | None:
        """Test for more unseen categories than the reference's rare ones predict."""
        assert isinstance(self._old, Categorical)
        assert isinstance(self._new, Categorical)
        old_counts, new_counts = map(_count_categories, (self._old, self._new))
        unseen = [category for category in new_counts if category not in old_counts]
        mask = self._new.recode(
            [item not in old_counts for item in self._new.categories], False, bool
        )
        # Good and Turing's estimate.
        chance = sum(count == 1 for count in old_counts.values()) / len(self._old)
        fraction = self._pair.sample.compute_fraction(mask)
        if self._compute_excess(chance, fraction, mask) < _MIN_EXCESS:
            return None
        description = (
            f"{self._name} has an unseen category in {format_percent(fraction)} of the rows, such "
            f"as {unseen[0]!r}"
        )
        spellings = {_normalize_spelling(category): category for category in reversed(old_counts)}
        mapping = {
            item: spellings[key]
            for item in unseen
            if (key := _normalize_spelling(item)) in spellings
        }
        doubt = Doubt.NONE
        if 2 * sum(new_counts[item] for item in mapping) < mask.sum():
            absent = [category for category in old_counts if category not in new_counts]
            absent_fraction = sum(old_counts[item] for item in absent) / len(self._old)
            if 2 * absent_fraction < fraction:
                repairs = draw_repairs(self._position, self._new, mask, self._old)
                return Fault(
                    "new category", (self._name,), description, fraction, Doubt.POPULATION, repairs
                )
            mapping = dict(zip(unseen, absent, strict=False))  # Both are in order of frequency.
            doubt = Doubt.LABELS if fraction >= ALL_ROWS else Doubt.POPULATION
        example = next(iter(mapping))
        description = (
            f"{self._name} has other spellings in {format_percent(fraction)} of the rows, such as "
            f"{example!r}, {'' if doubt is Doubt.NONE else 'perhaps '}for {mapping[example]!r}"
        )
        repair = {self._position: _rename_categories(self._new, mapping)}
        return Fault("respelled", (self._name,), description, fraction, doubt, [repair])

    def _test_recoding(self) -> Fault | None:
        """Propose that a moved feature has its former values under another coding."""
        psi = self._pair.within_class_psi
        if (
            self._pair.sample.labels is None
            or psi.value < _MIN_RECODED_PSI
            or psi.p_value > self._alpha
        ):
            return None
        description = f"{self._name} fits the outcomes only if its former distribution is restored"
        if isinstance(self._old, Categorical) and isinstance(self._new, Categorical):
            mapping = dict(zip(*map(_count_categories, (self._new, self._old)), strict=False))
            repair = _rename_categories(self._new, mapping)
            changed = [item for item, former in mapping.items() if item != former]
            description += f": {format_values(changed, 3)} may have other meanings" * bool(changed)
        elif min(map(len, self._sorted_values)):
            repair = match_quantiles(self._numbers[1], self._sorted_values[0])
        else:
            return None
        repairs = [{self._position: repair}]
        return Fault("recoded", (self._name,), description, 1.0, Doubt.PRESUMED_CORRECT, repairs)

    def _describe_loss(
        self, kind: Kind, description: str, mask: Bools, excess: float, doubt: Doubt
    ) -> Fault:
        """Return a fault that has overwritten the fraction `excess` of the values, in `mask`."""
        is_injected = np.random.default_rng(0).random(len(self._old)) < excess
        overwritten = take_cells(self._new, np.flatnonzero(mask))
        injection = {self._pair.old.position: draw_cells(self._old, is_injected, overwritten)}
        repairs = draw_repairs(self._position, self._new, mask, self._old)
        return Fault(kind, (self._name,), description, excess, doubt, repairs, injection)

    def _describe_rescaling(self, kind: Kind, description: str, is_natural: bool) -> Fault:
        repair: Edit = {self._position: match_quantiles(self._numbers[1], self._sorted_values[0])}
        doubt = Doubt.POPULATION if is_natural else Doubt.LABELS
        return Fault(kind, (self._name,), description, 1.0, doubt, [repair])

    @cached_property
    def _numbers(self) -> tuple[Floats, Floats]:
        return as_floats(np.asarray(self._old)), as_floats(np.asarray(self._new))

    @cached_property
    def _sorted_values(self) -> list[Floats]:
        """Evenly spaced finite values of the reference and of the new sample."""
        subsets = (values[:: len(values) // _MAX_SORTED_VALUES + 1] for values in self._numbers)
        return [np.sort(values[np.isfinite(values)]) for values in subsets]

    def _find_mode(self) -> Category | None:
        if isinstance(self._new, Categorical):
            return next(iter(_count_categories(self._new)), None)
        values, counts = np.unique(self._sorted_values[1], return_counts=True)
        return float(values[counts.argmax()]) if len(values) else None

    def _are_different(self, old: Floats, new: Floats) -> bool:
        """Run Kolmogorov and Smirnov's test on sorted values."""
        points = np.append(old, new)
        old_ranks, new_ranks = (
            side.searchsorted(points, "right") / len(side) for side in (old, new)
        )
        distance = np.abs(old_ranks - new_ranks).max()
        sides = zip((old, new), self._estimate_sizes(self._pair.codes[1]), strict=True)
        inverse_size = sum(1 / min(len(values), size) for values, size in sides)
        p_value = kolmogorov(distance / math.sqrt(inverse_size))
        return bool(distance >= _MIN_RANK_DISTANCE and p_value < self._alpha)

    def _compare_masks(self, old_mask: Bools, new_mask: Bools) -> tuple[float, float, float]:
        """Return each side's fraction, and the significant excess of the new one."""
        before = self._pair.reference.compute_fraction(old_mask)
        after = self._pair.sample.compute_fraction(new_mask)
        return before, after, self._compute_excess(before, after, new_mask)

    def _compute_excess(self, before: float, after: float, new_mask: Bools) -> float:
        """Return the fraction of other rows that joined `new_mask`; 0 unless it is significant."""
        if after <= before or np.count_nonzero(new_mask) < _MIN_ROWS:
            return 0.0
        p_value = compare_unpaired_fractions(
            (before, after), self._estimate_sizes(new_mask)
        ).p_value
        return (after - before) / (1 - before) if (p_value or 0) < self._alpha else 0.0

    def _estimate_sizes(self, new_values: Array) -> tuple[float, float]:
        """Return both effective sizes, with the design effect of the new sample's `new_values`."""
        reference, sample = self._pair.reference, self._pair.sample
        design_effect = sample.compute_design_effect(new_values)
        return reference.effective_size / design_effect, sample.effective_size / design_effect

    def _draw_reference_rows(self) -> Ints:
        return np.random.default_rng(0).integers(len(self._old), size=len(self._new))


def _find_missing_or_marked(column: Column) -> Bools:
    """Return a mask of the missing cells, and of categories such as "?" and "unknown"."""
    if not isinstance(column, Categorical):
        return find_missing(column)
    is_marker = [_normalize_spelling(item) in _MISSING_MARKERS for item in column.categories]
    return column.recode(is_marker, True, bool)


def _find_value(column: Column, value: Category) -> Bools:
    if isinstance(column, Categorical):
        return column.recode([item == value for item in column.categories], False, bool)
    return np.asarray(column == value)


def _count_categories(column: Categorical) -> dict[Category, int]:
    """Return the row count of each category that occurs, the most frequent first."""
    counts = np.bincount(column.codes[column.codes >= 0], minlength=len(column.categories))
    return dict(
        (+Counter(dict(zip(column.categories, counts.tolist(), strict=True)))).most_common()
    )


def _normalize_spelling(category: Category) -> str:
    """Return `category` without case, accents, spaces or punctuation. 1.0 becomes "1"."""
    text = re.sub(r"^(\d+)\.0$", r"\1", str(category))
    return re.sub(r"[^\w<>+]|_", "", unicodedata.normalize("NFKD", text).casefold())


def _rename_categories(column: Categorical, mapping: dict[Category, Category]) -> Column:
    """Apply `mapping`, merging the categories that it makes equal."""
    renamed = Categorical(column.codes, [mapping.get(item, item) for item in column.categories])
    return concatenate_columns([renamed])
