"""Saving and loading a `Fit` and the estimator's parameters as a `.mboost` file."""

import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np

from marginboost.boosting.loop import Fit
from marginboost.boosting.params import LEARNER_DEFAULTS, TREE_DEFAULTS, ValidatedParams
from marginboost.ensemble.forest import make_model_error
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.storage import read_model, write_model
from marginboost.utils.errors import InputError


def save_fit(
    fit: Fit, parameters: dict[str, Any], resolved: ValidatedParams, path: str | os.PathLike[str]
) -> None:
    """Write the model, the fit record and `parameters`, with the tree limits from `resolved`."""
    if not isinstance(fit.model, Ensemble) or fit.model.forest is None:
        raise InputError(
            f"save() requires the built-in tree learner; got {fit.model.info.kind}. "
            "Use skops.io.dump, or pickle if only trusted files will be loaded."
        )
    parameters = parameters | {name: getattr(resolved, name) for name in TREE_DEFAULTS}
    del parameters["estimator"], parameters["cutoff"]  # The model holds the cutoff.
    parameters = _with_weight_pairs(parameters)
    if resolved.learner != LEARNER_DEFAULTS:
        parameters["learner"] = _with_weight_pairs(resolved.learner)
    if isinstance(parameters["categorical_features"], Set):  # JSON has no sets.
        parameters["categorical_features"] = sorted(parameters["categorical_features"], key=str)
    if not isinstance(parameters["random_state"], int | np.integer):
        parameters["random_state"] = None
    record = {
        "parameters": parameters,
        "stop_reason": fit.stop_reason,
        "errors": fit.errors,
        "importances": fit.importances,
        "validation_errors": fit.validation_errors,
        "validation_losses": fit.validation_losses,
        "hold_out": fit.hold_out,
        "conflict_fraction": fit.conflict_fraction,
    }
    write_model(fit.model, record, path)


def load_fit(path: str | os.PathLike[str], names: Sequence[str]) -> tuple[Fit, dict[str, Any]]:
    """Return the stored fit, and those of the stored parameters that are in `names`."""
    model, record = read_model(path)
    try:
        parameters = {name: value for name, value in record["parameters"].items() if name in names}
        parameters = _with_weight_dict(parameters)
        parameters.pop("estimator", None)
        if learner := record["parameters"].get("learner"):
            from sklearn.tree import DecisionTreeClassifier

            tree_params = {name: learner[name] for name in LEARNER_DEFAULTS}
            tree_params |= {name: parameters.pop(name) for name in TREE_DEFAULTS}
            parameters["estimator"] = DecisionTreeClassifier(**_with_weight_dict(tree_params))
        errors = np.array(record["errors"], np.float64)
        importances = np.array(record["importances"], np.float64)
        validation_errors = np.array(record["validation_errors"], np.float64)
        losses = tuple(map(float, record.get("validation_losses", ())))
        hold_out = _read_hold_out(record.get("hold_out"))
        conflict_fraction = float(record.get("conflict_fraction", 0.0))
        reason = str(record["stop_reason"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise make_model_error(f"its fit record is incomplete ({error})") from None
    assert model.schema is not None
    if errors.shape != (model.n_rounds,) or importances.shape != (len(model.schema.features),):
        raise make_model_error("its fit record does not match its number of rounds or features")
    if not isinstance(parameters.get("n_jobs"), int | None) or parameters.get("n_jobs") == 0:
        raise make_model_error("its n_jobs is not a nonzero integer or null")
    # The estimator applies its `cutoff` parameter to a model that has none.
    parameters["cutoff"] = model.info.cutoff
    model = model.copy_with(info=replace(model.info, cutoff=None))
    history = errors, reason, importances, validation_errors, losses, hold_out, conflict_fraction
    return Fit(model, *history), parameters


def _read_hold_out(rule_fields: Any) -> tuple[Any, ...] | None:
    """Convert the stored `SplitRule` fields to the tuple in `Fit.hold_out`."""
    if rule_fields is None:
        return None
    seed, fraction, *extra_fields = rule_fields
    if not 0 <= int(seed) < 2**63:
        raise make_model_error("its validation seed is out of range")
    if not extra_fields:  # Format 2.
        return int(seed), float(fraction)
    separates_copies, limits = extra_fields
    return int(seed), float(fraction), bool(separates_copies), tuple(map(float, limits))


def _with_weight_pairs(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return `parameters` with a `class_weight` mapping as pairs, since JSON keys are strings."""
    if not isinstance(weights := parameters["class_weight"], Mapping):
        return parameters
    return parameters | {"class_weight": [list(pair) for pair in weights.items()]}


def _with_weight_dict(parameters: dict[str, Any]) -> dict[str, Any]:
    """Undo `_with_weight_pairs`."""
    if not isinstance(pairs := parameters.get("class_weight"), list):
        return parameters
    return parameters | {"class_weight": dict(pairs)}
