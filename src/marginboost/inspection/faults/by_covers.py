"""Detection of input faults without a reference sample, from the model's node covers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from marginboost.ensemble.covers import compare_with_covers, compute_hessians
from marginboost.ensemble.forest import LEAF, NUMERIC, Forest
from marginboost.ensemble.info import LiveModel
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.predictor import TreePredictor
from marginboost.inspection.faults.fault import (
    ALL_ROWS,
    Doubt,
    Fault,
    draw_repairs,
    format_value,
    match_quantiles,
)
from marginboost.inspection.features import WorkingSet, find_missing
from marginboost.sources.columns import Categorical, as_floats
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table
from marginboost.sources.unseen import is_majority
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import format_values
from marginboost.utils.formatting import format_percent

_MIN_ROWS = 30  # Fewer rows can have one value by chance.
_MAX_ROWS = 4000
_MAX_TREES = 300
_MAX_CELLS = 8_000_000
_MIN_NODE_ROWS = 10
# Of the mean squared angle. Samples like the training rows stay under 0.02, a prior shift 0.09.
_MIN_DISCREPANCY = 0.02
_MIN_DISCREPANCIES = {"missing": 0.12, "out of range": 0.12, "recoded": 0.2}  # For those kinds.
_MIN_CHI_SQUARE = 30.0
_MIN_MISSING_FRACTION = 0.2
_MIN_OUTSIDE_FRACTION = 0.9
_MIN_UNSEEN_FRACTION = 0.005
_N_DONOR_VALUES = 1000


class CoverFaults(NamedTuple):
    """Faults in the features that the trees read. Their edits apply to `sample`, for its model."""

    faults: list[Fault]
    sample: WorkingSet


def find_evident_faults(sample: WorkingSet) -> Iterator[Fault]:
    """Yield the input columns that are wholly missing or constant, or have unseen categories."""
    unseen = sample.model.prepare_rows(sample.X).unseen
    table = as_table(sample.X)
    for name, position, values in sample.columns.values():
        is_missing = find_missing(values)
        counts = unseen.columns.get(table.describe_column(position))
        if counts and (fraction := counts.count / unseen.n_rows) >= _MIN_UNSEEN_FRACTION:
            description = (
                f"{name} has an unseen category in {format_percent(fraction)} of the rows, such as "
                + format_values(counts.examples[:1])
            )
            doubt = Doubt.NONE if is_majority(counts.count, unseen.n_rows) else Doubt.POPULATION
            yield Fault("new category", (name,), description, fraction, doubt)
        elif len(is_missing) < _MIN_ROWS:
            continue
        elif (fraction := sample.compute_fraction(is_missing)) >= ALL_ROWS:
            description = f"{name} is missing in {format_percent(fraction)} of the rows"
            yield Fault("missing", (name,), description, fraction, Doubt.NONE)
        elif not np.ptp(values.codes if isinstance(values, Categorical) else as_floats(values)):
            yield Fault("constant", (name,), f"{name} has one value in every row", 1, Doubt.SOURCE)


def find_cover_faults(sample: WorkingSet) -> CoverFaults | None:
    """Compare the rows' routes with the covers. Return None if the model has none."""
    model = sample.model
    if not isinstance(model, Ensemble) or model.forest is None or model.forest.cover is None:
        return None
    used_features = model.forest.used_features
    if not len(used_features):
        return None
    bound = model.bind_rows(model.prepare_rows(sample.X))
    assert bound.matrix is not None
    all_names = model.read_features(bound)[0]
    names = [all_names[index] if all_names else f"column {index}" for index in used_features]
    max_rows = min(_MAX_ROWS, max(_MAX_CELLS // len(names), _MIN_ROWS))
    rows = np.arange(0, bound.n_rows, bound.n_rows // max_rows + 1)
    values = bound.matrix.read_block(rows)

    plain_model = _strip_preprocessing(model)
    sample = replace(sample.select_rows(rows), model=plain_model, X=values.T)
    assert plain_model.forest is not None
    faults = []
    for index, discrepancy in enumerate(_compute_discrepancies(plain_model, sample)):
        if discrepancy >= _MIN_DISCREPANCY:
            fault = _classify_fault(plain_model.forest, index, names[index], values[index])
            if fault.doubt is Doubt.NONE or discrepancy >= _MIN_DISCREPANCIES.get(fault.kind, 0):
                faults.append(fault)
    return CoverFaults(faults, sample)


def _strip_preprocessing(model: Ensemble) -> Ensemble:
    """Return the model that reads a matrix of the used features, as numbers and category codes."""
    forest = model.forest
    assert forest is not None
    indices = np.searchsorted(forest.used_features, forest.feature)
    trees = replace(forest, feature=np.where(forest.feature == LEAF, LEAF, indices))
    schema = Schema((Feature(),) * len(forest.used_features))
    return replace(model, trees=trees, schema=schema, live=LiveModel())


def _compute_discrepancies(model: Ensemble, sample: WorkingSet) -> Floats:
    """Return each feature's mean squared angle beyond chance; 0 unless it is significant.

    Covers count rows, Hessians or AdaBoost's weights, and a model does not record which. For two
    classes, a row's expected weight in AdaBoost is the root of its Hessian. The best fit is used.
    """
    n_features = sample.X.shape[1]
    n_rounds = max(int(np.searchsorted(model.leaves.round_start, _MAX_TREES, "right")) - 1, 1)
    model = model.truncate_rounds(n_rounds)
    forest = model.forest
    assert forest is not None
    assert forest.cover is not None
    values = np.ascontiguousarray(sample.X.T[forest.used_features])
    leaf_indices = TreePredictor(forest).find_leaves(values)
    hessians = compute_hessians(model, leaf_indices)
    rows_per_effective_row = len(sample.weights) / sample.effective_size
    candidates = []
    for power in (0, 0.5, 1):
        splits = compare_with_covers(forest, leaf_indices, hessians**power * sample.weights)
        sizes = splits.n_rows / rows_per_effective_row
        importance = (forest.cover if forest.gain is None else forest.gain)[splits.nodes]
        importance = importance.clip(0) * (sizes >= _MIN_NODE_ROWS)
        features = forest.used_features[splits.features]
        terms = importance * (splits.squared_angles - 1 / sizes), importance, importance * sizes
        sums, totals, size_sums = (np.bincount(features, term, n_features) for term in terms)
        means, mean_sizes = np.array([sums, size_sums]) / np.maximum(totals, 1e-300)
        candidates.append((sums.sum(), means * (means * mean_sizes > _MIN_CHI_SQUARE)))
    return np.asarray(min(candidates, key=lambda pair: pair[0])[1])


def _classify_fault(forest: Forest, feature: int, name: str, values: Floats) -> Fault:
    """Describe a feature that does not fit the covers, with repairs drawn from them."""
    donor, is_categorical = _reconstruct_values(forest, feature)
    is_missing = np.isnan(values)
    if (fraction := float(is_missing.mean())) >= _MIN_MISSING_FRACTION:
        description = f"{name} is missing in {format_percent(fraction)} of the rows"
        doubt = Doubt.NONE if fraction >= ALL_ROWS else Doubt.SOURCE
        repairs = draw_repairs(feature, values, is_missing, donor)
        return Fault("missing", (name,), description, fraction, doubt, repairs)
    present = values[~is_missing]
    if not np.ptp(present):
        value = "one value" if is_categorical else f"the value {format_value(float(present[0]))}"
        repairs = draw_repairs(feature, values, ~is_missing, donor)
        return Fault(
            "constant", (name,), f"{name} has {value} in every row", 1, Doubt.SOURCE, repairs
        )
    description = f"{name} takes other branches of the trees than it did in training"
    if is_categorical:
        return Fault("recoded", (name,), description, 1.0, Doubt.PRESUMED_CORRECT)
    repairs = [{feature: match_quantiles(values, donor)}]
    thresholds = forest.threshold[forest.feature == feature]
    fraction = float(max(np.mean(present <= thresholds.min()), np.mean(present > thresholds.max())))
    if fraction < _MIN_OUTSIDE_FRACTION:
        return Fault("recoded", (name,), description, 1.0, Doubt.PRESUMED_CORRECT, repairs)
    description = (
        f"{name} is beyond all of the model's thresholds in {format_percent(fraction)} of the rows"
    )
    return Fault("out of range", (name,), description, fraction, Doubt.LABELS, repairs)


def _reconstruct_values(forest: Forest, feature: int) -> tuple[Floats, bool]:
    """Return sorted values that approximate a feature's in training, and if it is categorical."""
    assert forest.cover is not None
    is_split = forest.feature == feature
    if (forest.category_set[is_split] != NUMERIC).any():
        return np.arange(max(forest.list_split_categories()[feature], default=0) + 2.0), True
    # Below another split on the feature, a cover gives only a conditional probability.
    left = forest.compute_left_children()
    is_conditional = np.zeros(len(is_split), bool)
    nodes = np.flatnonzero(is_split)
    while len(nodes):
        nodes = np.append(left[nodes], left[nodes] + 1)
        nodes = nodes[~is_conditional[nodes]]
        is_conditional[nodes] = True
        nodes = nodes[forest.feature[nodes] != LEAF]
    nodes = np.flatnonzero(
        is_split & ~is_conditional & (forest.cover > 0) & np.isfinite(forest.threshold)
    )
    if not len(nodes):
        return np.zeros(1), False
    thresholds, inverse = np.unique(forest.threshold[nodes], return_inverse=True)
    left_covers, covers = (
        np.bincount(inverse, forest.cover[item]) for item in (left[nodes], nodes)
    )
    quantiles = (np.arange(_N_DONOR_VALUES) + 0.5) / _N_DONOR_VALUES
    indices = np.searchsorted(np.sort(left_covers / covers), quantiles)
    return np.append(thresholds, np.nextafter(thresholds[-1], np.inf))[indices], False
