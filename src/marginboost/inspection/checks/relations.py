"""The features whose relation to the outcome has changed, or is not what the model assumes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import chdtrc

from marginboost.inspection.checks.base import ReviewContext
from marginboost.inspection.checks.inputs import ERROR_VERDICTS, list_faulty_features
from marginboost.inspection.datasets import LabelledRowDataset
from marginboost.inspection.recalibration import compute_ranking_losses
from marginboost.inspection.segments.result import WeakSegment
from marginboost.utils.arrays import Array

_FEATURE_COUNTS = 6, 20  # (min, max) to measure.
_MAX_CELLS = 200_000  # Rows times classes times features, between those counts.


def measure_relations(
    context: ReviewContext,
    dataset: LabelledRowDataset,
    segments: Sequence[WeakSegment],
    alpha: float,
) -> list[dict[str, Any]]:
    """Return a figure for each suspect feature that is not faulty, in descending order of `loss`.

    `change` is the significant change in the feature's association with the label, as a fraction
    of the label's entropy; None without a labelled reference. With one, there are no suspects
    unless some association has changed. `loss` is what recalibrating each of the feature's bins
    removes, beyond one recalibration of all rows. `gain` is that as a fraction of the loss.
    """
    rows = dataset.working_set
    # Values outside the training range change an association too, even if they are correct.
    faulty = list_faulty_features(context, dataset, [*ERROR_VERDICTS, "real"])
    features = {column.name for column in rows.columns.values()} - set(faulty)
    pairs = [
        pair for pair in context.pair_features(dataset) if pair.has_labels and pair.name in features
    ]
    pairs.sort(key=lambda pair: (pair.association_change.p_value, -pair.association_change.value))
    changes = {
        pair.name: pair.association_change.value
        / rows.entropy
        * (pair.association_change.p_value * len(pairs) < alpha)
        for pair in pairs
    }
    names = [item.name for segment in segments[:2] for item in segment.conditions]
    names = [name for name in dict.fromkeys([*names, *changes]) if name in features]
    if not names or (changes and not any(changes.values())):
        return []

    overall_loss, overall_parameters = _fit_strata(dataset, None)
    size = rows.effective_size / dataset.residual_design_effect
    figures = []
    for name in names[
        : np.clip(_MAX_CELLS // len(rows.weights) // rows.n_classes, *_FEATURE_COUNTS)
    ]:
        stratified_loss, n_parameters = _fit_strata(dataset, rows.encode_feature(name))
        deviance, dof = (
            2 * size * (overall_loss - stratified_loss),
            max(n_parameters - overall_parameters, 1),
        )
        loss = (deviance - dof) / (2 * size) if chdtrc(dof, max(deviance, 0)) < alpha else 0.0
        gain = loss / rows.compute_loss_scale(overall_loss)
        figures.append({"feature": name, "change": changes.get(name), "gain": gain, "loss": loss})
    return sorted(figures, key=lambda figure: -figure["loss"])


def _fit_strata(dataset: LabelledRowDataset, strata: Array | None) -> tuple[float, float]:
    """Return the mean loss after recalibrating each stratum, and the number of parameters."""
    rows = dataset.working_set
    assert rows.labels is not None
    logits = dataset.working_scores.logits
    losses, n_parameters = compute_ranking_losses(logits, rows.labels, rows.pseudo_counts, strata)
    return float(np.average(losses, weights=rows.weights)), n_parameters
