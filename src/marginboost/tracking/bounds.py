"""The upper bound on the training tail that follows from the rounds' weighted errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marginboost.ensemble.model import Ensemble
from marginboost.importers.registry import import_model
from marginboost.tracking.scales import Scale
from marginboost.utils.arrays import Floats, as_readonly
from marginboost.utils.errors import InputError


def tail_bound(model: Any, threshold: float = 0.1, *, learning_rate: float = 1.0) -> Floats:
    """Return per-round upper bounds on the fraction of training margins up to `threshold`.

    With weights alpha and weighted errors e, it is the product over rounds of
    `exp(eta alpha) ((1 - e) exp(-alpha) + e exp(alpha))`. At rate 1 each factor is
    `2 sqrt(e^(1 - eta) (1 - e)^(1 + eta))` (Schapire, Freund, Bartlett and Lee, 1998). Fractions
    are of the initial weights, and a model's `conflict_fraction_` is added. The bound does not
    apply to other samples, and is vacuous from 1 up.

    Parameters
    ----------
    model : classifier or list of float
        A two-class discrete AdaBoost model of marginboost or scikit-learn, or a list of errors.
    threshold : float, default 0.1
        eta, on the normalized scale. At 0 the bound is the training loss.
    learning_rate : float, default 1.0
        For a list of errors, the rate used to compute the round weights.

    Returns
    -------
    ndarray of shape (n_rounds,)

    Examples
    --------
    >>> tail_bound([0.2, 0.2], threshold=0).round(2)
    array([0.8 , 0.64])
    """
    Scale.NORMALIZED.check_thresholds(threshold)
    if isinstance(model, Sequence | np.ndarray):
        errors = np.asarray(model, np.float64)
        if errors.ndim != 1 or not ((errors > 0) & (errors <= 0.5)).all():
            raise InputError("Each weighted error must be above 0 and at most 0.5.")
        if not learning_rate > 0:
            raise InputError(f"learning_rate must be above 0; got {learning_rate}.")
        alphas = learning_rate * np.log((1 - errors) / errors) / 2
    else:
        alphas = _get_discrete_alphas(model)
        errors = np.asarray(model.estimator_errors_[: len(alphas)])
    with np.errstate(divide="ignore", over="ignore"):
        log_factors = np.logaddexp(np.log1p(-errors) - alphas, np.log(errors) + alphas)
        bound = np.exp(np.cumsum(log_factors + threshold * alphas))
    # The weighted errors of later rounds exclude the conflicting rows that the fit removed.
    return as_readonly(bound + getattr(model, "conflict_fraction_", 0.0))


def _get_discrete_alphas(model: Any) -> Floats:
    """Return the round weights, or raise `InputError` unless it is binary discrete AdaBoost."""
    ensemble = import_model(model) if hasattr(model, "estimator_errors_") else None
    if isinstance(ensemble, Ensemble) and len(ensemble.classes) == 2:
        leaves = ensemble.leaves
        votes = np.repeat(leaves.alphas, np.diff(leaves.leaf_start[leaves.round_start]))
        if np.array_equal(np.abs(leaves.value[:, 0]), votes) and not leaves.intercept.any():
            return leaves.alphas
    raise InputError("The tail bound holds for two-class discrete AdaBoost models only.")
