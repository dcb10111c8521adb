"""The deployed predictions of a model with a calibrator, and its cutoff on the booster's scale."""

from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import as_outputs
from marginboost.ensemble.link import MIN_PROBABILITY, TIE_OFFSET, Link
from marginboost.ensemble.protocol import Model
from marginboost.utils.arrays import Floats, Ints
from marginboost.utils.errors import InputError, Parameter


class CalibratedPredictions(NamedTuple):
    """The output of a calibrator for a table.

    Attributes
    ----------
    proba : ndarray of shape (n_rows, n_classes)
        The deployed probabilities.
    scores : ndarray of shape (n_rows, n_outputs)
        The scores of which `proba` is the softmax: for two classes, half the log-odds.
    shifted_scores : ndarray of shape (n_rows, n_outputs)
        The scores measured from the cutoff. They predict the deployed class, and have no ties.
    """

    proba: Floats
    scores: Floats
    shifted_scores: Floats


def predict_calibrated(
    model: Model, X: Any, offset: Any, cutoff: float | None, n_threads: int
) -> CalibratedPredictions:
    """Apply the calibrator of `model` to the user's table `X`. None means the model's `cutoff`."""
    assert model.live.calibrator is not None
    if offset is not None:
        message = " does not apply to a calibrated model, whose predict_proba takes none."
        raise InputError(Parameter("offset"), message)
    proba = model.live.calibrator(X, n_threads)
    # An isotonic calibrator returns exactly 0 and 1, whose log-odds are infinite.
    scores = as_outputs(np.log(np.maximum(proba, MIN_PROBABILITY)) / 2)
    cutoff = model.info.cutoff if cutoff is None else cutoff
    shifted_scores = scores.copy()
    if cutoff is not None:
        model.info.check_cutoff_applies(proba.shape[1])
        shifted_scores += np.log((1 - cutoff) / cutoff) / 2
    # An isotonic calibrator also puts many rows exactly at a tie. Each gets its deployed class.
    predicted = _predict_deployed_classes(model.info, proba, cutoff)
    if scores.shape[1] == 1:
        signs = 2.0 * predicted[:, None] - 1
        shifted_scores = signs * np.maximum(signs * shifted_scores, TIE_OFFSET)
    else:
        shifted_scores[np.arange(len(proba)), predicted] += TIE_OFFSET
    return CalibratedPredictions(proba, scores, shifted_scores)


def compute_booster_shift(model: Model, link: Link, cutoff: float | None) -> Any:
    """Return `Link.compute_shift` for the booster, where `cutoff` is a calibrated probability."""
    calibrator, info = model.live.calibrator, model.info
    assert calibrator is not None
    cutoff = info.cutoff if cutoff is None else cutoff
    if cutoff is None:
        return np.zeros_like(link.factor)
    info.check_cutoff_applies(len(model.classes or ()))
    threshold = calibrator.find_threshold(
        lambda proba: _predict_deployed_classes(info, proba, cutoff)
    )
    return -threshold / link.factor


def _predict_deployed_classes(info: ModelInfo, proba: Floats, cutoff: float | None) -> Ints:
    """Return class indices, with the exact comparison that the model's `predict` makes."""
    if cutoff is None:
        return proba.argmax(axis=1)
    if info.tie_class is None or cutoff != info.cutoff:
        is_second = proba[:, 1] > cutoff
    else:  # A threshold wrapper compares the probability of its positive class, `tie_class`.
        is_second = proba[:, 1] >= cutoff if info.tie_class else 1 - proba[:, 0] > cutoff
    return is_second.astype(np.intp)
