"""The class weights that a model was trained with: declared, recorded or estimated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy.special import chdtrc

from marginboost.ensemble.class_weights import ClassWeights, parse_class_weights, to_class_weights
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.protocol import Model
from marginboost.inspection.datasets import RowDataset
from marginboost.inspection.recalibration import compute_log_losses, fit_recalibration
from marginboost.sources.batches import Batch
from marginboost.sources.columns import Category
from marginboost.sources.sampling import count_batch_rows
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import format_values, make_parameter_error

_MIN_CORRECTION = 0.35  # In log-odds. A model with few rounds can be this far off by itself.


def declare_class_weights(model: Model, class_weight: Any) -> Model:
    """Return `model` with the user's `class_weight`, which replaces any that it records."""
    classes = model.classes or ()
    names = {str(label): label for label in classes}  # The command line gives labels as text.
    if class_weight != "balanced":
        items = class_weight.items() if isinstance(class_weight, Mapping) else [(None, None)]
        if not all(
            (key in classes or key in names)
            and isinstance(value, Real)
            and 0 < float(value) < np.inf
            for key, value in items
        ):
            requirement = f"'balanced', or positive weights for some of {format_values(classes)}"
            raise make_parameter_error("class_weight", requirement, class_weight)
        class_weight = {names.get(str(key), key): value for key, value in items}
    return _with_class_weights(model, parse_class_weights(class_weight, classes))


def reconcile_class_weights(train: RowDataset, alpha: float) -> Model:
    """Return the model of `train`, with the class weights that its labelled rows show.

    So a model and its file, which may not record the weights, get one verdict. Recorded weights
    are kept if they agree with the estimate.
    """
    if not train.has_probabilities:
        return train.model
    estimate = _estimate_correction(train, alpha)
    if (
        np.ptp(estimate - compute_prior_correction(train.model.info, train.margins.class_totals))
        <= _MIN_CORRECTION
    ):
        return train.model
    model = _with_class_weights(train.model, to_class_weights(np.exp(estimate.max() - estimate)))
    note = "The class weights were estimated from the training sample."
    notes = model.info.notes + (note,) * bool(estimate.any())
    return model.copy_with(info=replace(model.info, notes=notes))


def undo_resampling(train: RowDataset, alpha: float) -> RowDataset:
    """Return `train` reweighted to the natural class rates, if it holds the resampled rows.

    It does if the model has declared class weights, and yet is calibrated on it.
    """
    if not (train.margins.has_labels and train.has_probabilities):
        return train
    correction = compute_prior_correction(train.model.info, train.margins.class_totals)
    if np.ptp(correction) <= _MIN_CORRECTION or _estimate_correction(train, alpha).any():
        return train
    reweight = partial(
        _reweight_classes, train.margins.classes, np.exp(correction - correction.min())
    )
    return replace(train, source=train.source.transform_batches(reweight))


def _reweight_classes(classes: Sequence[Category], factors: Floats, batch: Batch) -> Batch:
    n_rows = count_batch_rows(batch)
    weights = batch.read_weights_or_ones(n_rows) * factors[batch.encode_labels(classes, n_rows)]
    return replace(batch, weight=weights)


def compute_prior_correction(info: ModelInfo, class_totals: Floats) -> Floats:
    """Return the offsets of the logits that undo the class weights."""
    factors = info.compute_class_factors(class_totals)
    offsets = -np.log(np.where(factors > 0, factors, factors.max()))
    return np.asarray(offsets - offsets[0])


def _with_class_weights(model: Model, class_weights: ClassWeights) -> Model:
    return model.copy_with(info=replace(model.info, class_weights=class_weights))


def _estimate_correction(train: RowDataset, alpha: float) -> Floats:
    """Return the intercepts that fit the training rows, or zeros unless they are clearly needed."""
    rows, logits = train.working_set, train.working_scores.logits
    assert rows.labels is not None
    weights = rows.pseudo_counts
    fit = fit_recalibration(logits, rows.labels, weights)
    gain = float(weights @ (compute_log_losses(logits, rows.labels) - fit.losses))
    if (
        np.ptp(fit.intercepts) <= _MIN_CORRECTION
        or chdtrc(rows.n_classes - 1, 2 * max(gain, 0)) >= alpha
    ):
        return np.zeros(rows.n_classes)
    # Scores that are only too near 0 also have a wrong level, but a slope corrects that.
    with_slope = fit_recalibration(np.zeros(logits.shape), rows.labels, weights, logits)
    is_aligned = fit.intercepts @ with_slope.intercepts > 0
    is_needed = np.ptp(with_slope.intercepts) / max(with_slope.slope, 1.0) > _MIN_CORRECTION
    return np.asarray((fit.intercepts - fit.intercepts[0]) * (is_aligned and is_needed))
