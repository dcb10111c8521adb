"""Importer for scikit-learn's `CalibratedClassifierCV`.

marginboost scores each fold's booster, and scikit-learn's own calibrators map those outputs to
probabilities. So every `method` has scikit-learn's definition, and the library traverses no tree.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from marginboost.ensemble.link import Link, compute_softmax
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.importers import xgboost
from marginboost.importers.import_options import as_categories
from marginboost.importers.native import FLOAT64_PRECISION, wrap_library_errors
from marginboost.importers.parsing import make_not_fitted_error, wrap_parse_errors
from marginboost.sources.unseen import apply_transform
from marginboost.utils.arrays import Array, Floats, Ints
from marginboost.utils.errors import InputError, format_values

# The search for the booster's threshold. Each step narrows its interval 1024 times.
_MAX_LOGIT = 64.0
_N_GRID_POINTS = 1025
_N_SEARCH_STEPS = 5


@dataclass(frozen=True, eq=False)
class _Passthrough:
    """Replaces a fold's estimator in scikit-learn. Its `X` is the estimator's `predict_proba`."""

    classes_: Array

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, Tags, TargetTags

        return Tags("classifier", TargetTags(required=True), classifier_tags=ClassifierTags())

    def predict_proba(self, X: Array) -> Array:
        return X


@dataclass(frozen=True, eq=False)
class Fold:
    """One booster and its calibrators.

    Attributes
    ----------
    calibration : object
        scikit-learn's `_CalibratedClassifier`, with a `_Passthrough` as its estimator.
    link : Link
        The booster's link at its deployed round.
    """

    model: Model
    calibration: Any
    link: Link

    def predict_proba(self, X: Any, n_threads: int) -> Array:
        model = self.model
        rows = model.prepare_rows(X)  # The caller reports unseen categories.
        if isinstance(model, Ensemble) and model.info.kind.startswith("XGBoost"):
            return self._calibrate(xgboost.predict_float32_proba(model, rows, n_threads))
        return self.calibrate_scores(model.scores(rows, n_jobs=n_threads))

    def calibrate_scores(self, scores: Floats) -> Array:
        """Return the calibrated probabilities for the booster's `scores`."""
        info = self.model.info
        if info.has_probabilities:
            return self._calibrate(self.link.compute_probabilities(scores))
        return self._calibrate(compute_softmax(scores / (2 * info.offset_factor)))

    def _calibrate(self, proba: Array) -> Array:
        """Map the booster's `proba`, which this may modify, to calibrated probabilities."""
        if not len(proba):  # scikit-learn rejects an empty array, which a Dask partition can be.
            return np.zeros((0, len(self.calibration.classes)))
        with wrap_library_errors("The model's calibrator"):
            if self.calibration.method == "isotonic":
                # With two classes there is one calibrator, for the last column.
                columns = zip(proba.T[::-1], self.calibration.calibrators[::-1], strict=False)
                for column, calibrator in columns:
                    _round_to_knots(column, calibrator.X_thresholds_)
            return np.asarray(self.calibration.predict_proba(proba))


@dataclass(frozen=True, eq=False)
class FoldCalibrator:
    """A `LiveModel.calibrator`: the mean of `folds`, after the outer pipelines' `transforms`."""

    folds: tuple[Fold, ...]
    transforms: tuple[Callable[[Any], Any], ...] = ()

    def __call__(self, X: Any, n_threads: int) -> Floats:
        for transform in self.transforms:
            X = apply_transform(transform, X).X
        total = sum(fold.predict_proba(X, n_threads) for fold in self.folds)
        return np.asarray(total / len(self.folds), np.float64)

    def prepend_transform(self, transform: Callable[[Any], Any]) -> FoldCalibrator:
        return replace(self, transforms=(transform, *self.transforms))

    @property
    def is_decreasing(self) -> bool:
        """Whether the first fold reverses the scores, as a sigmoid can for a useless booster."""
        low, high = self._calibrate_logits(np.array([-_MAX_LOGIT, _MAX_LOGIT]))[:, 1]
        return bool(low > high)

    def find_threshold(self, predict_classes: Callable[[Floats], Ints]) -> float:
        if self.is_decreasing:
            return 0.0
        fold = self.folds[0]
        limit = _MAX_LOGIT
        if fold.model.total_weight is not None and fold.model.live.row_offset is None:
            # An unreachable cutoff then gives a threshold just outside the range of the scores.
            limit = min(limit, fold.model.total_weight[-1] * fold.link.factor + 1)
        low, high = -limit, limit
        for _ in range(_N_SEARCH_STEPS):
            grid = np.linspace(low, high, _N_GRID_POINTS)
            n_below = int(np.count_nonzero(predict_classes(self._calibrate_logits(grid)) == 0))
            low, high = grid[max(n_below - 1, 0)], grid[min(n_below, _N_GRID_POINTS - 1)]
        return float(low + high) / 2

    def _calibrate_logits(self, logits: Floats) -> Array:
        fold = self.folds[0]
        return fold.calibrate_scores(logits[:, None] / fold.link.factor)


@wrap_parse_errors("a scikit-learn model")
def from_calibrated(wrapper: Any, import_estimator: Callable[[Any], Model]) -> Model:
    """Return the first fold's booster, with a calibrator that averages all the folds."""
    if not hasattr(wrapper, "calibrated_classifiers_"):
        raise make_not_fitted_error(wrapper)
    folds = tuple(map(partial(_read_fold, import_estimator), wrapper.calibrated_classifiers_))
    model, calibrator = folds[0].model, FoldCalibrator(folds)
    classes = as_categories(wrapper.classes_)
    if tuple(model.classes or ()) != classes:
        raise InputError(
            f"The {type(wrapper).__name__} has the classes {format_values(classes)}, but its first "
            f"estimator has {format_values(model.classes or ())}. Fit both on the same classes."
        )
    notes = model.info.notes
    if len(classes) == 2 and calibrator.is_decreasing:
        notes += (
            "The calibrator reverses the booster's ranking, so no cutoff can be mapped to the "
            "booster's scores. Its rounds are measured from a score of 0.",
        )
    method = folds[0].calibration.method
    info = replace(
        model.info,
        calibrator=f"{method}, {len(folds)} folds" if folds[1:] else method,
        n_calibrated_folds=len(folds),
        notes=notes,
        # The calibrator is fitted without the booster's weights, and ignores its threshold.
        class_weights=None,
        booster_class_weights=model.info.class_weights,
        cutoff=None,
        score_threshold=0.0,
        tie_class=None,
    )
    return model.copy_with(info=info, live=replace(model.live, calibrator=calibrator))


def _read_fold(import_estimator: Callable[[Any], Model], calibration: Any) -> Fold:
    estimator = calibration.estimator
    model = import_estimator(estimator)
    info, n_classes = model.info, len(model.classes or ())
    info.require_uncalibrated("Importing a second calibrator")
    # These apply the logistic link to the raw score of any loss.
    is_logistic = info.kind == xgboost.CUSTOM_KIND or (n_classes == 2 and "CatBoost" in info.kind)
    if not (info.has_probabilities or is_logistic):
        raise InputError(
            f"A calibrator of {info.kind} is unsupported, since its scores are not log-odds. "
            "Pass model.calibrated_classifiers_[0].estimator to trace it without the calibrator."
        )
    calibration = copy(calibration)
    calibration.estimator = _Passthrough(np.asarray(estimator.classes_))
    # Without a total weight, only an averaged link depends on the round.
    round_number, total_weight = info.deployed_round or info.n_averaged_rounds, None
    if model.total_weight is not None:
        round_number = info.deployed_round or len(model.total_weight)
        total_weight = model.total_weight[round_number - 1]
    return Fold(model, calibration, Link.from_info(info, round_number, total_weight, n_classes))


def _round_to_knots(values: Array, knots: Array) -> None:
    """Set each of `values` that is within rounding error of one of the sorted `knots` to it.

    Trees give many rows the exact output of a calibration row. Between two plateaus the slope is
    steep, so a difference in the last bit would move those rows off their plateau.
    """
    nearest = knots[np.searchsorted(knots[:-1] / 2 + knots[1:] / 2, values)]
    np.copyto(
        values, nearest, where=np.abs(values - nearest) <= FLOAT64_PRECISION * np.abs(nearest)
    )
