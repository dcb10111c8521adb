"""`AdaBoostClassifier`, the scikit-learn estimator."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from marginboost.boosting import prediction
from marginboost.boosting.fitting import fit_model
from marginboost.boosting.loop import Fit
from marginboost.boosting.params import ValidatedParams, check_cutoff
from marginboost.boosting.serialization import load_fit, save_fit
from marginboost.boosting.weak_learner import Round
from marginboost.ensemble.class_weights import parse_class_weights
from marginboost.ensemble.export.nodes import to_frame
from marginboost.ensemble.export.writers import to_text, write_onnx
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.sources.batches import Source, is_dask, is_file, make_batch
from marginboost.sources.factory import open_source
from marginboost.utils.arrays import Array, Floats
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import resolve_n_threads

if TYPE_CHECKING:
    import pandas as pd

_N_PROGRESS_LINES = 10  # Printed per fit with `verbose`: shows progress with little log output.


class AdaBoostClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """AdaBoost on decision trees, with missing values and categories handled natively.

    Parameters
    ----------
    estimator : classifier, default=None
        The weak learner. By default, and for a `DecisionTreeClassifier` that sets only the five
        tree limits below, `criterion`, `min_samples_split` and `class_weight`, the built-in trees.
        Any other classifier must take `sample_weight` in `fit`, or be a search, such as
        `GridSearchCV`, over one that does.
    n_estimators : int, default=50
        The maximum number of boosting rounds.
    learning_rate : float, default=1.0
        The multiplier of each round's weight, in the open interval (0, 2).
    algorithm : {"discrete", "real", "gentle", "arc-gv", "adaboost-star"}, default="discrete"
        The step rule. `"SAMME"` is an alias for `"discrete"`, and `"SAMME.R"` for `"real"`.
        The last two maximize the minimum margin, and require two classes.
    multiclass : {"samme", "ovr"}, default="samme"
        For more than two classes: one multiclass tree per round, or one one-vs-rest tree per
        class and round (AdaBoost.MH).
    nu : float, default=0.05
        For `"adaboost-star"`, the tolerance on the optimal minimum margin.
    criterion : {"auto", "gini", "entropy", "error"}, default="auto"
        The split criterion. `"auto"` is the weighted error for stumps under `"arc-gv"` and
        `"adaboost-star"`, and otherwise Gini impurity.
    subsample : float, default=1.0
        The fraction of rows, resampled for each tree, that is used to choose its splits.
    max_depth : int, "auto" or None, default="auto"
        None for no limit. `"auto"` is 1 for two classes and `ceil(2 log2 K) - 1` for K, or no
        limit if `max_leaf_nodes` is set.
    min_samples_leaf : int or float, default=1
        The minimum number of rows in a leaf; if a float, a fraction of all rows.
    min_weight_fraction_leaf : float, default=0.0
        The minimum fraction of a round's weight in a leaf. Values below 1e-7 act as 1e-7.
    max_leaf_nodes : int, default=None
        If set, trees grow best-first, up to this number of leaves.
    max_features : int, float or {"sqrt", "log2"}, default=None
        The features sampled at each node: a count, a fraction, or a function of `n_features`.
        By default, all.
    max_bins : int or None, default=255
        The maximum number of bins for a numeric feature. None searches every threshold.
    categorical_features : array-like of str, int or bool, default=None
        Names, indices or a mask of the categorical columns, besides those that hold text
        or have a categorical type.
    class_weight : dict or "balanced", default=None
        A factor for each label. It multiplies the initial weights.
    early_stopping : bool, default=False
        Whether to keep only the rounds up to the best on a validation set.
    scoring : {"log_loss", "error"}, default="log_loss"
        The early stopping metric. For more than two classes, and for scores that are not
        log-odds, the log loss is that at each round's optimal temperature.
    validation_fraction : float, default=0.1
        The fraction of each class to hold out for validation, if `fit` gets no `X_val`.
    n_iter_no_change : int, default=None
        The number of rounds without improvement that ends the fit; None means 50. As in
        `GradientBoostingClassifier`, setting it turns early stopping on.
    calibration : {"auto", "temperature"} or None, default="auto"
        Whether to fit a temperature for unseen rows. It changes only the probabilities.
        `"auto"` does so for every algorithm whose scores are log-odds.
    warm_start : bool, default=False
        Whether `fit` adds rounds to the existing ones, up to `n_estimators`.
    random_state : int, RandomState or Generator, default=None
        Seeds `max_features`, `subsample`, the validation split and other learners.
    n_jobs : int, default=None
        The number of threads; all cores by default. The model does not depend on it.
    verbose : int, default=0
        Whether to print progress to standard error.
    allow_unseen : bool, default=False
        Whether to warn instead of raising when most rows of a column have a category that was
        not seen in `fit`.
    cutoff : float, default=None
        For two classes, the probability above which the second is predicted; None means 0.5. It
        does not affect fitting, so it can be set afterwards.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    n_classes_ : int
        The number of classes.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The features' names. It exists only if `X` had names.
    n_estimators_ : int
        The number of rounds that were kept.
    alphas_ : ndarray of shape (n_estimators_,)
        Each round's weight, on the textbook scale.
    estimator_errors_ : ndarray of shape (n_estimators_,)
        Each round's weighted error.
    stop_reason_ : str
        The reason why boosting stopped.
    validation_errors_ : ndarray of shape (n_fitted_rounds,)
        With early stopping, the error after each fitted round; otherwise empty.

    Examples
    --------
    >>> X, y = [[0], [0], [0], [1], [1]], [0, 0, 1, 1, 1]
    >>> model = AdaBoostClassifier(n_estimators=1).fit(X, y)
    >>> model.estimator_errors_.round(3), model.alphas_.round(3)
    (array([0.2]), array([0.693]))
    """

    _fit: Fit

    def __init__(
        self,
        estimator: Any = None,
        *,
        n_estimators: int = 50,
        learning_rate: float = 1.0,
        algorithm: str = "discrete",
        multiclass: str = "samme",
        nu: float = 0.05,
        criterion: str = "auto",
        subsample: float = 1.0,
        max_depth: int | str | None = "auto",
        min_samples_leaf: float = 1,
        min_weight_fraction_leaf: float = 0.0,
        max_leaf_nodes: int | None = None,
        max_features: float | str | None = None,
        max_bins: int | None = 255,
        categorical_features: Any = None,
        class_weight: Any = None,
        early_stopping: bool = False,
        scoring: str = "log_loss",
        validation_fraction: float = 0.1,
        n_iter_no_change: int | None = None,
        calibration: str | None = "auto",
        warm_start: bool = False,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        allow_unseen: bool = False,
        cutoff: float | None = None,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.algorithm = algorithm
        self.multiclass = multiclass
        self.nu = nu
        self.criterion = criterion
        self.subsample = subsample
        self.max_depth = max_depth
        self.min_samples_leaf = min_samples_leaf
        self.min_weight_fraction_leaf = min_weight_fraction_leaf
        self.max_leaf_nodes = max_leaf_nodes
        self.max_features = max_features
        self.max_bins = max_bins
        self.categorical_features = categorical_features
        self.class_weight = class_weight
        self.early_stopping = early_stopping
        self.scoring = scoring
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.calibration = calibration
        self.warm_start = warm_start
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.allow_unseen = allow_unseen
        self.cutoff = cutoff

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        monitor: Callable[[int], object] | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples.
        y : array-like of shape (n_samples,) or str, default=None
            The labels, or the name of their column in `X`.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            Weights, or the name of their column in `X`. Weight k counts as k copies.
        X_val : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            With `early_stopping`, the validation set. By default, part of `X` is held out.
        y_val : array-like of shape (n_val_samples,) or str, default=None
            Its labels, or the name of their column.
        sample_weight_val : array-like of shape (n_val_samples,) or str, default=None
            Its weights, or the name of their column.
        monitor : callable, default=None
            Called with each round's number once the round is done.

        Returns
        -------
        self : AdaBoostClassifier
            The fitted model.
        """
        is_warm = self.warm_start and hasattr(self, "_fit")
        # An earlier release may have boosted a scikit-learn tree that is now replaced.
        params = self._resolve_params(keeps_estimator=is_warm and self._fit.model.forest is None)
        params.check_values()
        n_threads = resolve_n_threads(self.n_jobs)
        if X_val is not None and not params.stopping_rounds:
            raise InputError("X_val requires early stopping: set early_stopping=True.")
        if X_val is None and not (y_val is None and sample_weight_val is None):
            raise InputError("y_val and sample_weight_val describe X_val, which was not passed.")
        if X_val is not None and y_val is None and not isinstance(X_val, Source):
            raise InputError("X_val needs y_val: its labels, or the name of their column.")
        previous = schema = classes = None
        if is_warm:
            previous = replace(self._fit, model=self._get_model_without_cutoff())
            schema, classes = previous.model.schema, previous.model.classes
        source = open_source(X, _ravel_labels(y), sample_weight, schema=schema, classes=classes)
        open_validation = None
        if X_val is not None:
            open_validation = partial(open_source, X_val, y_val, sample_weight_val)
        on_round = partial(self._report_round, monitor)
        seed = params.draw_seed()
        fit = fit_model(params, source, open_validation, previous, seed, n_threads, on_round)
        return self._set_fit(fit)

    def decision_function(self, X: Any, at_round: int | None = None) -> Any:
        """Compute the score F after a round. The log-odds are 2F.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples. A Dask collection gives a lazy result.
        at_round : int, default=None
            The round to stop after, counted from 1. By default, the last.

        Returns
        -------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, one value per row, positive for `classes_[1]`; otherwise one per class.
        """
        return self._predict_with(prediction.to_decisions, X, at_round)

    def predict(self, X: Any, at_round: int | None = None) -> Any:
        """Predict class labels, applying `cutoff` if it is set. Ties go to the first class.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples. A Dask collection gives a lazy result.
        at_round : int, default=None
            The round to stop after, counted from 1. By default, the last.

        Returns
        -------
        labels : ndarray of shape (n_samples,)
            One of `classes_` for each row.
        """
        return self._predict_with(prediction.to_labels, X, at_round)

    def predict_proba(self, X: Any, at_round: int | None = None) -> Any:
        """Predict class probabilities: `softmax(2 * scores / temperature_)`.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples. A Dask collection gives a lazy result.
        at_round : int, default=None
            The round to stop after, counted from 1. By default, the last.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            A column for each of `classes_`.
        """
        return self._predict_with(prediction.to_probabilities, X, at_round)

    def predict_log_proba(self, X: Any, at_round: int | None = None) -> Any:
        """Predict log-probabilities, which stay finite where `predict_proba` underflows to 0.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples. A Dask collection gives a lazy result.
        at_round : int, default=None
            The round to stop after, counted from 1. By default, the last.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            A column for each of `classes_`.
        """
        return self._predict_with(prediction.to_log_probabilities, X, at_round)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. A row whose label is not in `classes_` counts as misclassified.

        Parameters
        ----------
        X : array-like, data frame, sparse matrix, path, DataFile or Dask collection
            The input samples.
        y : array-like of shape (n_samples,) or str
            The labels, or the name of their column in `X`.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            Weights, or the name of their column in `X`.

        Returns
        -------
        accuracy : float
            The weighted fraction of rows that are predicted correctly.
        """
        model = self.to_ensemble()
        source = open_source(X, y, sample_weight, schema=model.schema, classes=model.classes)
        n_threads = resolve_n_threads(self.n_jobs)
        return prediction.compute_accuracy(model, source, n_threads, type(self).__name__)

    def staged_decision_function(self, X: Any) -> Iterator[Array]:
        """Yield `decision_function` after each round.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix
            The input samples, in memory.

        Yields
        ------
        scores : ndarray of shape (n_samples,) or (n_samples, n_classes)
            The scores of the rounds so far.
        """
        return self._iter_stages(prediction.to_decisions, X)

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """Yield `predict` after each round.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix
            The input samples, in memory.

        Yields
        ------
        labels : ndarray of shape (n_samples,)
            The predictions of the rounds so far.
        """
        return self._iter_stages(prediction.to_labels, X)

    def staged_predict_proba(self, X: Any) -> Iterator[Array]:
        """Yield `predict_proba` after each round.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix
            The input samples, in memory.

        Yields
        ------
        probabilities : ndarray of shape (n_samples, n_classes)
            The probabilities of the rounds so far.
        """
        return self._iter_stages(prediction.to_probabilities, X)

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[float]:
        """Yield `score` after each round.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix
            The input samples, in memory.
        y : array-like of shape (n_samples,) or str
            The labels, or the name of their column in `X`.
        sample_weight : array-like of shape (n_samples,) or str, default=None
            Weights, or the name of their column in `X`.

        Yields
        ------
        accuracy : float
            The accuracy of the rounds so far.
        """
        batch = make_batch(_require_in_memory(X), y, sample_weight, None, None)
        return prediction.iter_accuracies(self.to_ensemble(), replace(batch, is_full_dataset=True))

    def to_ensemble(self) -> Model:
        """Return the fitted model in the format that `trace` evaluates.

        Returns
        -------
        model : Ensemble or StagedScores
            `StagedScores` only for real AdaBoost of a scikit-learn `estimator`.
        """
        model = self._get_model_without_cutoff()
        if self.cutoff is None:
            return model
        check_cutoff(self.cutoff)
        model.info.check_cutoff_applies(len(model.classes or ()))
        return model.copy_with(info=replace(model.info, cutoff=float(self.cutoff)))

    @property
    def estimator_(self) -> Any:
        """The weak learner, unfitted.

        Returns
        -------
        estimator : classifier
            `estimator`; by default, a `DecisionTreeClassifier` with the built-in trees' limits.
        """
        n_classes = len(self._get_fit().model.classes or ())
        if self.estimator is not None:
            return self.estimator
        return self._resolve_params().make_sklearn_tree(n_classes)

    @property
    def feature_importances_(self) -> Floats:
        """Each feature's fraction of the impurity decrease, averaged with the rounds' weights.

        Returns
        -------
        importances : ndarray of shape (n_features_in_,)
            They sum to 1, unless no tree has a split.
        """
        importances = self._get_fit().importances
        if importances is None:
            raise AttributeError("The weak learner does not provide feature_importances_.")
        return np.asarray(importances / (importances.sum() or 1.0))

    @property
    def estimator_weights_(self) -> Floats:
        """The rounds' weights on scikit-learn's scale: twice `alphas_`.

        Returns
        -------
        weights : ndarray of shape (n_estimators_,)
            One for each round.
        """
        return 2 * self._get_fit().alphas

    @property
    def temperature_(self) -> float:
        """The divisor that is applied to the scores before the softmax.

        Returns
        -------
        temperature : float
            1 without calibration. Above 1, the scores were overconfident.
        """
        return self._get_fit().model.info.temperature

    @property
    def conflict_fraction_(self) -> float:
        """The fraction of the initial weight on conflicting rows that later rounds excluded.

        Returns
        -------
        fraction : float
            0 unless a few rows with equal features and different labels came to dominate the fit.
        """
        return self._get_fit().conflict_fraction

    @property
    def validation_losses_(self) -> Floats:
        """With early stopping, the log loss after each fitted round; otherwise empty.

        Returns
        -------
        losses : ndarray of shape (n_fitted_rounds,)
            As `scoring="log_loss"` defines them.
        """
        return np.array(self._get_fit().validation_losses)

    @property
    def estimators_(self) -> list[Any]:
        """Each round's fitted `estimator`; for the built-in trees, a `Round`.

        Returns
        -------
        estimators : list of classifier or list of Round
            One for each round. Each has `predict`.
        """
        model = self.to_ensemble()
        if isinstance(model, Ensemble) and model.forest is not None:
            return [Round.from_ensemble(model, index) for index in range(model.n_rounds)]
        container: Any = model.trees if isinstance(model, Ensemble) else vars(model)["stages"]
        return list(container.learners)

    def __len__(self) -> int:
        return len(self._get_fit().errors)

    def __bool__(self) -> bool:
        return True  # The default calls `__len__`, which raises before `fit`.

    def __getitem__(self, index: int | slice) -> Any:
        return self.estimators_[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.estimators_)

    def trees_to_frame(self) -> pd.DataFrame:
        """Return the nodes of all trees as a data frame.

        Returns
        -------
        nodes : DataFrame
            A row for each node, with its `round` (from 1), `tree`, `node` and `depth` (from 0), and
            its `cover`, the fraction of the tree's weight that reached it. A split has the `rule`
            for going left as text, its `feature`, its `threshold` or the `categories` that go left,
            `missing_left`, its children `left` and `right`, and its `gain`. A leaf has the `value`
            that it adds to the score. For more than two classes it has that value's `class`, or a
            `value_LABEL` for each class. `attrs["intercept"]` is the score before round 1.
        """
        return to_frame(self.to_ensemble())

    def export_text(self, round: int | None = None) -> str:
        """Return the trees as indented rules.

        Parameters
        ----------
        round : int, default=None
            The one round to show, counted from 1. By default, all.

        Returns
        -------
        text : str
            Each leaf with its contribution to the score. Numbers are rounded.
        """
        return to_text(self.to_ensemble(), round)

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model as ONNX, in float64. This needs the `onnx` extra.

        The input is one matrix, `X`; or, if any feature is text, one vector for each feature, by
        its name. The outputs are `label`, `probabilities` and `scores`.

        Parameters
        ----------
        path : str or path-like
            The file to write. It is written atomically.
        """
        write_onnx(self.to_ensemble(), path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which holds no code. `marginboost.load` reads it.

        Parameters
        ----------
        path : str or path-like
            The file to write. It is written atomically.
        """
        fit = replace(self._get_fit(), model=self.to_ensemble())
        save_fit(fit, self.get_params(deep=False), self._resolve_params(), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a file that `save` wrote.

        Parameters
        ----------
        path : str or path-like
            The file to read.

        Returns
        -------
        model : AdaBoostClassifier
            The fitted model, with its parameters.
        """
        fit, parameters = load_fit(path, cls._get_param_names())
        return cls(**parameters)._set_fit(fit)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An earlier release's pickle lacks the parameters that have been added since.
        super().__setstate__(vars(AdaBoostClassifier()) | state)
        # The first release's pickles have class weights only as a parameter.
        if "_fit" in state and "allow_unseen" not in state:
            model = self._fit.model
            weights = parse_class_weights(self.class_weight, model.classes or ())
            info = replace(model.info, class_weights=weights)
            self._fit = replace(self._fit, model=model.copy_with(info=info))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        if hasattr(self.estimator, "__sklearn_tags__"):
            learner_tags = self.estimator.__sklearn_tags__().input_tags
            tags.input_tags.allow_nan = learner_tags.allow_nan
            tags.input_tags.sparse = learner_tags.sparse
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_fit")

    def _resolve_params(self, keeps_estimator: bool = False) -> ValidatedParams:
        values = {name: getattr(self, name) for name in _PARAM_NAMES}
        return ValidatedParams.from_mapping(values, keeps_estimator)

    def _get_fit(self) -> Fit:
        if not hasattr(self, "_fit"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._fit

    def _set_fit(self, fit: Fit) -> Self:
        """Store `fit`, set the fitted attributes from it, and return the estimator."""
        schema = fit.model.schema
        assert schema is not None
        self._fit = fit
        self.classes_ = np.array(fit.model.classes)
        self.n_classes_ = len(self.classes_)
        self.n_features_in_ = len(schema.features)
        if schema.names is not None:
            self.feature_names_in_ = np.array(schema.names, object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self.alphas_ = np.array(fit.alphas)
        self.estimator_errors_ = np.array(fit.errors)
        self.n_estimators_ = len(fit.errors)
        self.stop_reason_ = fit.stop_reason
        self.validation_errors_ = np.array(fit.validation_errors)
        return self

    def _get_model_without_cutoff(self) -> Model:
        model = self._get_fit().model
        if self.allow_unseen:
            return model.copy_with(live=replace(model.live, allow_unseen=True))
        return model

    def _predict_with(self, transform: prediction.Transform, X: Any, at_round: int | None) -> Any:
        """Return `transform` of the scores of `X` after `at_round`."""
        model = self.to_ensemble()
        bound = partial(transform, self.classes_, model.info)
        return prediction.predict_rows(model, bound, X, at_round, self.n_jobs, type(self).__name__)

    def _iter_stages(self, transform: prediction.Transform, X: Any) -> Iterator[Array]:
        """Return an iterator over `transform` of the scores of `X` after each round."""
        model = self.to_ensemble()
        stages = model.staged_scores(_require_in_memory(X))
        return (transform(self.classes_, model.info, scores) for scores in stages)

    def _report_round(
        self, monitor: Callable[[int], object] | None, round_number: int, error: float
    ) -> None:
        """Call `monitor` with `round_number`, and print progress if `verbose` is set."""
        if monitor is not None:
            monitor(round_number)
        interval = max(self.n_estimators // _N_PROGRESS_LINES, 1)
        if self.verbose and (round_number == 1 or round_number % interval == 0):
            line = f"round {round_number} of {self.n_estimators}: weighted error {error:.4f}"
            print(line, file=sys.stderr)


# The constructor's signature is the only list of parameters. It is read once, since that is slow.
_PARAM_NAMES = AdaBoostClassifier._get_param_names()


def _ravel_labels(y: Any) -> Any:
    """Flatten a column vector `y` with a warning, as scikit-learn's convention requires."""
    if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        from sklearn.utils import column_or_1d

        return column_or_1d(y, warn=True)
    return y


def _require_in_memory(X: Any) -> Any:
    if is_file(X) or is_dask(X):
        raise InputError(
            "The staged methods need data in memory. For a file or a Dask collection, use "
            "marginboost.trace, or pass at_round to predict."
        )
    return X
