"""`import_model`: dispatch on a model's class or file format."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from marginboost.ensemble.info import ModelInfo, resolve_round
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.staged import StagedScores
from marginboost.importers import (
    calibrators,
    catboost,
    lightgbm,
    meta_estimators,
    model_file,
    xgboost,
)
from marginboost.importers.import_options import CategoryOption, Options, validate_categories
from marginboost.importers.parsing import (
    list_base_names,
    make_not_classifier_error,
    wrap_parse_errors,
)
from marginboost.importers.sklearn import gradient_boosting, voting_ensembles
from marginboost.sources.columns import Category
from marginboost.utils.errors import InputError, format_values

_IMPORTERS: dict[str, Callable[[Any, Options], Model]] = {
    "sklearn.AdaBoostClassifier": voting_ensembles.from_adaboost,
    "sklearn.BaggingClassifier": voting_ensembles.from_averaged,
    "sklearn.ForestClassifier": voting_ensembles.from_averaged,
    "sklearn.GradientBoostingClassifier": gradient_boosting.from_gradient_boosting,
    "sklearn.HistGradientBoostingClassifier": gradient_boosting.from_histogram_boosting,
    "xgboost.XGBClassifier": xgboost.from_wrapper,
    "xgboost.DaskXGBClassifier": xgboost.from_wrapper,
    "xgboost.Booster": xgboost.from_booster,
    "lightgbm.LGBMClassifier": lightgbm.from_wrapper,
    "lightgbm.Booster": lightgbm.from_booster,
    "marginboost.StoredXGBoostBooster": xgboost.from_booster,
    "marginboost.StoredLightGBMBooster": lightgbm.from_booster,
    "catboost.CatBoost": catboost.from_model,
}


def import_model(
    model: Any,
    *,
    classes: Sequence[Category] | None = None,
    missing: float | None = None,
    categories: CategoryOption | None = None,
    allow_unseen: bool = False,
) -> Model:
    """Convert a fitted classifier to the model format that `trace` and `margins` evaluate.

    They call this implicitly. Call it directly to pass an option, or to import a model only once.

    Parameters
    ----------
    model : object
        A classifier from marginboost, scikit-learn, XGBoost, LightGBM or CatBoost, alone or in a
        pipeline, search, calibrator or threshold object; the path of a model file other than a
        pickle, of an MLflow directory or of a tar archive; or an iterator of staged scores.
    classes : list, optional
        The labels, in the order of the model's outputs. Boosters and files of XGBoost and
        LightGBM record their classes only as 0, 1, 2 and so on.
    missing : float, optional
        The value that an XGBoost booster or file was trained to treat as missing; NaN for none.
    categories : dict, optional
        For XGBoost and LightGBM, each categorical column's categories in training order, keyed
        by name or index, if the model does not record them. If the codes do not start at 0,
        pass a dict from category to code instead of the list.
    allow_unseen : bool, default False
        Whether to warn instead of raising an error when most rows of a column have a category
        that was not seen in training.

    Returns
    -------
    Ensemble or StagedScores
        The model on the textbook scale.

    Raises
    ------
    InputError
        If the model is not a fitted classifier of a supported type, or is malformed.

    Examples
    --------
    >>> import marginboost as mb
    >>> from sklearn.ensemble import GradientBoostingClassifier
    >>> fitted = GradientBoostingClassifier(n_estimators=5).fit([[0], [1]], [0, 1])
    >>> mb.import_model(fitted, classes=["paid", "defaulted"]).classes
    ('paid', 'defaulted')
    """
    options = Options(classes, missing, categories)
    if isinstance(model, str | os.PathLike):
        with model_file.open_model_file(model) as file:
            result = _from_file(file, options)
    elif isinstance(model, model_file.ModelFile):
        result = _from_file(model, options)
    else:
        result = _from_object(model, options)
    if allow_unseen:
        result = result.copy_with(live=replace(result.live, allow_unseen=True))
    return result if classes is None else _replace_classes(result, classes)


def deploy_at_round(model: Any, at_round: int) -> Model:
    """Return a copy of a model that predicts with another round. It keeps all its rounds.

    Parameters
    ----------
    model : object
        A fitted model that `import_model` accepts.
    at_round : int
        The 1-based round that becomes the default of every result.

    Returns
    -------
    Ensemble or StagedScores

    Raises
    ------
    InputError
        If there is no such round, or if the model has a calibrator.
    """
    imported_model = import_model(model)
    info, live, total_weight = imported_model.info, imported_model.live, imported_model.total_weight
    info.require_uncalibrated("Choosing another round")
    # Staged scores may not know their length. A later round is then rejected when they are read.
    n_rounds = sys.maxsize if total_weight is None else len(total_weight)
    number = resolve_round(at_round, n_rounds)
    if live.verify is not None:
        live = replace(live, verify=partial(_verify_with_info, live.verify, info))
    info = replace(info, deployed_round=None if number == n_rounds else number)
    return imported_model.copy_with(info=info, live=live)


def _verify_with_info(
    verify: Callable[[Model, Any], None], info: ModelInfo, model: Model, X: Any
) -> None:
    """Verify `model` at the round in `info`, with which its library still predicts."""
    verify(model.copy_with(info=info), X)


def _from_file(file: model_file.ModelFile, options: Options) -> Model:
    """Import `file` with the reader of its format."""
    if file.format == "marginboost":
        return _from_object(model_file.read_mboost(file), options)
    if file.format == "skops":
        with model_file.report_version_mismatch(file):
            model = _from_object(model_file.read_skops(file), options)
            model = model_file.remove_native_trees(model)
        return model_file.check_calibrator_version(file, model)
    return model_file.read_native(file, options)


def _from_object(model: Any, options: Options) -> Model:
    with wrap_parse_errors("a pipeline"):
        steps, estimator = meta_estimators.split_pipeline(model)
    imported_model = meta_estimators.add_sampler_weights(model, _from_estimator(estimator, options))
    return meta_estimators.prepend_steps(steps, imported_model)


def _from_estimator(model: Any, options: Options) -> Model:
    """Import `model` by its base class names, or else as an ensemble or staged scores."""
    base_names = list_base_names(model)
    if "sklearn.BaseThresholdClassifier" in base_names:  # With a fixed or a tuned threshold.
        base_model = _from_object(meta_estimators.get_wrapped_estimator(model), options)
        return meta_estimators.apply_threshold(model, base_model)
    if "sklearn.CalibratedClassifierCV" in base_names:
        return calibrators.from_calibrated(model, partial(_from_object, options=options))
    meta_estimators.reject_unsupported_class(model)
    for name in base_names:
        if name in _IMPORTERS:
            return _IMPORTERS[name](model, options)
    class_name = type(model).__name__
    if hasattr(type(model), "to_ensemble"):
        model = model.to_ensemble()
    elif isinstance(model, Iterator):
        model = StagedScores(model)
    if isinstance(model, Ensemble | StagedScores):
        options.reject_options(class_name, "missing", "categories")
        return model
    if any("Regressor" in name or "Ranker" in name for name in base_names):
        raise make_not_classifier_error(class_name)
    raise InputError(
        f"{class_name} is not a boosted classifier that can be traced. To trace any other model, "
        "pass its score after each round as StagedScores."
    )


def _replace_classes(model: Model, labels: Sequence[Category]) -> Model:
    """Return `model` relabelled with `labels`, rejecting a wrong count or a permutation."""
    classes = validate_categories(labels, "classes")
    stored = tuple(model.classes or ())
    if stored and len(classes) != len(stored):
        raise InputError(f"The model has {len(stored)} classes, but {len(classes)} were given.")
    # The labels 0, 1, ... may be placeholders. Any other recorded labels must not be permuted.
    if stored not in (classes, tuple(range(len(stored)))) and set(stored) == set(classes):
        raise InputError(f"The model has these classes in another order: {format_values(stored)}.")
    return model.copy_with(classes=classes)
