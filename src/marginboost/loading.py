"""Loading of a saved model in any supported format."""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from marginboost.ensemble.protocol import Model
from marginboost.importers.import_options import CategoryOption
from marginboost.importers.model_file import (
    ModelFile,
    check_calibrator_version,
    open_model_file,
    report_version_mismatch,
)
from marginboost.importers.registry import import_model
from marginboost.sources.columns import Category
from marginboost.utils.errors import InputError

if TYPE_CHECKING:
    from marginboost.boosting.estimator import AdaBoostClassifier


def load(
    path: str | os.PathLike[str],
    *,
    allow_pickle: bool = False,
    classes: Sequence[Category] | None = None,
    missing: float | None = None,
    categories: CategoryOption | None = None,
    allow_unseen: bool = False,
) -> AdaBoostClassifier | Model:
    """Load a model file, detecting its format from its content. Only a pickle can run code.

    Parameters
    ----------
    path : str or path-like
        A file saved by marginboost, XGBoost (JSON or UBJ), LightGBM (text), CatBoost (cbm or
        JSON) or skops; an MLflow model directory; or a tar archive that holds one of those.
    allow_pickle : bool, default False
        Whether to open a pickle or joblib file too. That runs any code that the file's author put
        in it, so allow it only for files that you trust.
    classes : list, optional
        As in `import_model`.
    missing : float, optional
        As in `import_model`.
    categories : dict, optional
        As in `import_model`.
    allow_unseen : bool, default False
        As in `import_model`.

    Returns
    -------
    AdaBoostClassifier, Ensemble or StagedScores
        An `AdaBoostClassifier` for one of marginboost's own files, if no option changes it.
        Otherwise the imported model, ready for `trace` and `margins`.

    Raises
    ------
    InputError
        If the file cannot be read, is damaged, or holds no boosted classifier.
    """
    has_overrides = any(option is not None for option in (classes, missing, categories))
    convert_model = partial(
        import_model,
        classes=classes,
        missing=missing,
        categories=categories,
        allow_unseen=allow_unseen,
    )
    with open_model_file(path) as file:
        if file.format == "marginboost" and not has_overrides:
            from marginboost.boosting.estimator import AdaBoostClassifier

            estimator = AdaBoostClassifier.load(file.path)
            return estimator.set_params(allow_unseen=True) if allow_unseen else estimator
        if file.format != "pickle" or not allow_pickle:
            return convert_model(file)
        with report_version_mismatch(file):
            model = convert_model(_load_pickle(file))
        return check_calibrator_version(file, model)


def _load_pickle(file: ModelFile) -> Any:
    """Unpickle `file` with joblib, converting any exception to `InputError`."""
    import joblib  # It reads plain pickles too.

    try:
        return joblib.load(file.path)
    except Exception as error:  # Unpickling runs arbitrary code, which can raise anything.
        raise InputError(
            f"Cannot unpickle {file.name!r}: {type(error).__name__}: {error}"
        ) from error
