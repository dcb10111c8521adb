"""The `leakage` check: a feature that alone nearly determines the label, unlike the others."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import entr

from marginboost.inspection.checks.base import Finding, Reason, ReviewContext
from marginboost.inspection.checks.inputs import list_faulty_features
from marginboost.inspection.datasets import LabelledRowDataset
from marginboost.inspection.features import WorkingSet, make_bins
from marginboost.sources.columns import take_cells
from marginboost.utils.arrays import Floats
from marginboost.utils.formatting import join_with_and
from marginboost.utils.text_table import Grid

_MIN_EVENTS = 10
_BIN_COUNTS = 4, 32  # (min, max)
_ROWS_PER_BIN = 20
_MAX_ROWS_PER_CLASS = 2000  # For the bin edges, which must resolve a rare class.
_MIN_PURITY = 0.98
_MIN_PURE_ROWS = 10
_MAX_LEAKS = 2
_MIN_JOINT_STRENGTH = 0.8  # For several features, since easy data also has several strong ones.
# A suspect is this many times as strong as the next feature, or leaves that much less unexplained.
_MIN_STRENGTH_RATIO = 2.0
_MIN_REMAINDER_RATIO = 4.0
# A leak in training only keeps under this fraction of its strength in new rows.
_MAX_RETAINED_STRENGTH = 0.3
_MAX_WEAK_RETAINED_STRENGTH = 0.05
_MAX_LISTED_FEATURES = 5


class LeakageCheck:
    name = "leakage"
    question = "Does one feature nearly determine the label?"

    def run(self, context: ReviewContext) -> list[Finding]:
        def can_test(dataset: LabelledRowDataset) -> bool:
            return bool(dataset.working_set.columns) and dataset.n_events >= _MIN_EVENTS

        training_sets = list(filter(can_test, context.select_datasets(LabelledRowDataset, "train")))
        datasets = list(filter(can_test, context.select_evaluation_sets(LabelledRowDataset)))
        if not (datasets or training_sets):
            raise context.make_missing_rows_error("a sample with features and labels of each class")
        strengths = {item: _measure_features(item.working_set) for item in training_sets + datasets}
        # Without a training set, a leak that has since ended may show in the validation set.
        validation = context.find_dataset(LabelledRowDataset, "validation")
        if not training_sets and validation and validation not in datasets and can_test(validation):
            training_sets, strengths[validation] = (
                [validation],
                _measure_features(validation.working_set),
            )
        return [
            _evaluate_dataset(context, (training_sets or [dataset])[0], dataset, strengths)
            for dataset in datasets or training_sets
        ]


def _evaluate_dataset(
    context: ReviewContext,
    origin: LabelledRowDataset,
    dataset: LabelledRowDataset,
    strengths: Mapping[LabelledRowDataset, dict[str, float]],
) -> Finding:
    """Look for suspects in `origin`, the training set if there is one. Compare with `dataset`."""
    limit, trusted = context.limits.leakage, context.settings.trusted_features
    old, new = (
        {name: value for name, value in strengths[item].items() if name not in trusted}
        for item in (origin, dataset)
    )
    suspects = _find_suspects(old, limit)
    ended = [name for name in suspects if new.get(name, 1.0) < _MAX_RETAINED_STRENGTH * old[name]]
    # A weaker feature must lose nearly all its strength, and not by a fault that `inputs` reports.
    faulty = list_faulty_features(context, dataset)
    ended = ended or [
        name
        for name in _find_suspects(old, limit / 2)
        if new.get(name, 1.0) < _MAX_WEAK_RETAINED_STRENGTH * old[name] and name not in faulty
    ]

    ranked = list(strengths[origin].items())[:_MAX_LISTED_FEATURES]
    figures: dict[str, Any] = {"features": ended or suspects, "strengths": dict(ranked)}
    samples = list(dict.fromkeys([origin, dataset]))
    rows = [
        [name, *(f"{strengths[item].get(name, 0):.0%}" for item in samples)] for name, _ in ranked
    ]
    caption = "The fraction of the label that each feature determines alone"
    grids = [Grid(["feature", *(item.name for item in samples)], rows, caption)]
    if ended:
        text = (
            f"{ended[0]} alone determines {old[ended[0]]:.0%} of the label on "
            f"{origin.display_name}, but only {new[ended[0]]:.0%} on {dataset.display_name}."
        )
        return Finding(dataset.name, "fail", Reason.TRAINING_LEAK, text, "", figures, grids)
    if suspects:
        others = [
            value for name, value in strengths[origin].items() if name not in (*suspects, *trusted)
        ]
        text = (
            f"On {origin.display_name}, {join_with_and(suspects)} "
            f"{'each determine' if suspects[1:] else 'alone determines'} "
            f"{strengths[origin][suspects[-1]]:.0%} of the label"
            + (f", and the next feature {others[0]:.0%}." if others else ".")
        )
        return Finding(dataset.name, "warn", Reason.SUSPECTED_LEAK, text, "", figures, grids)
    name, strength = ranked[0]
    text = f"On {origin.display_name}, the strongest feature, {name}, "
    text += f"alone determines {strength:.0%} of the label"
    if name in trusted:
        return Finding(
            dataset.name,
            "pass",
            Reason.TRUSTED_FEATURES,
            f"{text}, and is trusted.",
            "",
            figures,
            grids,
        )
    text += ", but others are nearly as strong." if strength >= limit else "."
    return Finding(dataset.name, "pass", Reason.OK, text, "", figures, grids, strength)


def _find_suspects(strengths: Mapping[str, float], limit: float) -> list[str]:
    """Return the leading features, if they reach `limit` and are far ahead of the next."""
    names, values = list(strengths), [*strengths.values(), 0.0]
    for count in range(1, min(_MAX_LEAKS, len(names)) + 1):
        weakest, following = values[count - 1], values[count]
        if weakest < limit or (
            count > 1 and (weakest < _MIN_JOINT_STRENGTH or 2 * count >= len(names))
        ):
            break
        is_stronger = weakest >= _MIN_STRENGTH_RATIO * following
        if is_stronger or 1 - following > _MIN_REMAINDER_RATIO * (1 - weakest):
            return names[:count]
    return []


def _measure_features(sample: WorkingSet) -> dict[str, float]:
    """Return each feature's strength, in descending order."""
    assert sample.labels is not None
    class_rows = (np.flatnonzero(sample.labels == index) for index in range(sample.n_classes))
    max_rows = min(_MAX_ROWS_PER_CLASS, len(sample.labels) // sample.n_classes + 1)
    edge_rows = np.concatenate([rows[:: len(rows) // max_rows + 1] for rows in class_rows])
    n_bins = int(np.clip(len(sample.labels) // _ROWS_PER_BIN, *_BIN_COUNTS))
    strengths = {}
    for column in sample.columns.values():
        bins = make_bins(column._replace(values=take_cells(column.values, edge_rows)), n_bins)
        table = sample.count_by_class(bins.encode_column(column.values), bins.missing_bin + 2)
        strengths[column.name] = _compute_strength(table[:, table.any(axis=0)])
    return dict(sorted(strengths.items(), key=lambda pair: -pair[1]))


def _compute_strength(table: Floats) -> float:
    """Return the fraction of the label that the bin determines, given (n_bins, n_classes) counts.

    That is the leave-one-out reduction of its entropy or, if larger, the fraction of the rarer of
    two classes that is in bins with almost no other rows.
    """
    totals, bin_sizes = table.sum(axis=0), table.sum(axis=1, keepdims=True)
    prior = totals / totals.sum()
    if len(prior) < 2:
        return 0.0
    proba = (np.maximum(table - 1, 0) + prior) / (np.maximum(bin_sizes - 1, 0) + 1)
    strength = 1 + (table * np.log(proba)).sum() / totals.sum() / entr(prior).sum()
    if len(prior) == 2:
        counts = table[:, prior.argmin()]
        is_pure = (counts >= _MIN_PURITY * bin_sizes[:, 0]) & (counts >= _MIN_PURE_ROWS)
        strength = max(strength, counts[is_pure].sum() / counts.sum())
    return max(float(strength), 0.0)
