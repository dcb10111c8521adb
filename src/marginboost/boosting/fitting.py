"""The fit pipeline: collect statistics, bin, boost, calibrate, and warn about a poor model."""

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from marginboost.boosting.algorithms import REAL_VALUED_RULES, STOP_NO_EDGE, Step, build_leaves
from marginboost.boosting.binning.bin_sample import CalibrationSample, draw_samples
from marginboost.boosting.binning.edges import Bins, choose_bins
from marginboost.boosting.binning.training_stats import TrainingStats, collect_training_stats
from marginboost.boosting.calibration import (
    FoldSplitter,
    TrainingScores,
    cross_validate_temperature,
)
from marginboost.boosting.early_stopping import EarlyStopping, SplitRule, split_source
from marginboost.boosting.loop import BoostingConfig, Fit, Learner, run_boosting
from marginboost.boosting.params import ValidatedParams
from marginboost.boosting.temperature import fit_temperature
from marginboost.boosting.tree.learner import TreeLearner
from marginboost.ensemble.class_weights import (
    multiply_class_weights,
    parse_class_weights,
    to_class_weights,
)
from marginboost.ensemble.forest import LEAF, NUMERIC, Forest
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.link import compute_raw_margins, predict_classes
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.sources.batches import Batch, Source, make_memory_source
from marginboost.sources.labels import find_similar_labels
from marginboost.sources.table import as_table
from marginboost.utils.arrays import Bools, Floats, find_weighted_rows
from marginboost.utils.errors import InputError, InputWarning, Parameter, format_values

_PROBE_SIZES = (48, 1024)  # Rows to predict before a full pass. They usually cover every class.
_MIN_VALIDATION_ROWS = 200  # For a temperature. With fewer, cross-validation is more accurate.
_INTERCEPT_DIGITS = 12  # So that class priors which differ only by rounding tie.
_MIN_PERFECT_MARGIN = 1e-6  # Of the total weight: far above rounding error, otherwise negligible.


def fit_model(
    params: ValidatedParams,
    source: Source,
    open_validation: Callable[..., Source] | None,
    previous: Fit | None,
    seed: int,
    n_threads: int,
    monitor: Callable[[int, float], object],
) -> Fit:
    """Fit a new model, or add rounds to `previous` for a warm start.

    `open_validation` takes the `schema` and `classes` of the training rows, which decide how a
    validation file is read.
    """
    uses_builtin_trees = params.estimator is None
    if previous is not None and not previous.alphas.any():  # A prior-only model has no rounds.
        previous = None
    validation = split_rule = None
    if params.stopping_rounds and open_validation is None:
        fraction = params.validation_fraction
        source, validation, split_rule = _split_validation(source, fraction, seed, previous)
    if uses_builtin_trees and (batch := source.single_batch) is not None:
        table = as_table(batch.X)  # Read the columns and the labels only once.
        batch = replace(batch, X=table, y=batch.read_labels(table.n_rows))
        source = make_memory_source(batch, source.metadata)
    categorical = params.categorical_features
    stats = collect_training_stats(source, categorical, n_threads, uses_builtin_trees)
    if pair := find_similar_labels(stats.classes):
        _warn(f"The labels {pair[0]!r} and {pair[1]!r} look like one class, but are fitted as two.")
    factors = stats.compute_class_factors(params.class_weight)
    info = _build_model_info(params, factors)

    if previous is not None:
        stats = _prepare_warm_start(stats, previous, info, params.n_estimators)
    stopping = None
    if open_validation is not None:
        validation = open_validation(schema=stats.schema, classes=stats.classes)
    if validation is not None:
        # These scores become overconfident long before more rounds stop improving accuracy.
        fits_temperature = len(stats.classes) > 2 or not info.is_log_odds
        stopping = EarlyStopping(
            validation, stats, factors, params.stopping_rounds, params.scoring, fits_temperature
        )
        if open_validation is not None:
            stopping.check_categories(params.allow_unseen)
        if previous is not None:
            stopping.add_rounds(previous.model, can_stop=False)
            if split_rule is not None:
                stopping.check_leakage(previous.validation_errors)
    bins = sample = None
    if uses_builtin_trees:
        bins, sample = _choose_bins(params, source, stats, factors, n_threads)
    booster = _Booster(params, factors, info, bins, seed, n_threads)
    fit = booster.fit_rows(source, stats, previous, stopping, monitor)
    if fit is None:
        _warn(
            "No learner is better than chance, so the model predicts only the class priors. "
            "Try other features, or a larger ",
            Parameter("max_depth"),
            ".",
        )
        return _build_prior_fit(stats, factors, info)
    if previous is None or fit.model is not previous.model:
        fit = replace(fit, hold_out=split_rule and tuple(split_rule))
    training_scores = None
    if sample is not None and isinstance(fit.model, Ensemble):
        training_scores = TrainingScores(fit.model, sample, stats)

    temperature = 1.0
    if params.is_calibrated(len(stats.classes)):
        if stopping is not None and len(stopping.best_sample.labels) >= _MIN_VALIDATION_ROWS:
            temperature = fit_temperature(stopping.best_sample).temperature
        else:
            temperature = booster.estimate_temperature(fit.model, training_scores, source, stats)
    if training_scores is None or not training_scores.has_all_classes_predicted():
        _warn_of_unpredicted_classes(fit.model, source, stats, n_threads)
    if temperature == fit.model.info.temperature:
        return fit
    info = replace(fit.model.info, temperature=temperature)
    return replace(fit, model=fit.model.copy_with(info=info))


def _split_validation(
    source: Source, fraction: float, seed: int, previous: Fit | None
) -> tuple[Source, Source, SplitRule]:
    """Return the training rows, validation rows that no round has seen, and the rule used."""
    if previous is None:
        return split_source(source, fraction, seed, None, None)
    rule_fields = previous.hold_out or ()
    rule = SplitRule(*rule_fields) if len(rule_fields) == len(SplitRule._fields) else None
    if rule is None or rule.fraction != fraction:
        raise InputError(
            "warm_start with early stopping needs validation rows that no round has seen, but the "
            f"previous fit has no record of holding out validation_fraction={fraction}. "
            "Pass X_val and y_val, or fit again without warm_start."
        )
    return split_source(source, fraction, seed, rule, previous.model.schema)


def _choose_bins(
    params: ValidatedParams, source: Source, stats: TrainingStats, factors: Floats, n_threads: int
) -> tuple[Bins, CalibrationSample | None]:
    """Return the bins and the calibration sample. The far larger binning sample is released."""
    is_exact = params.max_bins is None
    is_calibrated = params.is_calibrated(len(stats.classes))
    binning, calibration = draw_samples(source, stats, factors, is_exact, is_calibrated, n_threads)
    return choose_bins(binning, stats, params.max_bins, n_threads), calibration


def _build_model_info(params: ValidatedParams, class_factors: Floats) -> ModelInfo:
    """Describe the model that `params` fit, and reject options that need two classes."""
    n_classes = len(class_factors)
    if n_classes > 2 and params.maximizes_margin:
        raise InputError(f"{params.algorithm} needs two classes, but y has {n_classes}.")
    suffix = "" if params.estimator is None else f" of {type(params.estimator).__name__}"
    suffix += ".MH" if params.is_one_vs_rest(n_classes) else ""
    # A weak learner is fitted on class indices.
    learner_setting = getattr(params.estimator, "class_weight", params.learner["class_weight"])
    learner_weights = parse_class_weights(learner_setting, range(n_classes))
    weights = to_class_weights(class_factors / class_factors.min())
    info = ModelInfo(
        f"{params.algorithm} AdaBoost{suffix}",
        is_log_odds=not params.maximizes_margin,
        is_voting=params.algorithm not in REAL_VALUED_RULES,
        class_weights=multiply_class_weights(weights, learner_weights),
    )
    if params.cutoff is not None:
        info.check_cutoff_applies(n_classes)
    return info


@dataclass(frozen=True)
class _Booster:
    """The configuration that the main fit and the calibration folds share."""

    params: ValidatedParams
    class_factors: Floats
    info: ModelInfo
    bins: Bins | None  # None for a scikit-learn learner.
    seed: int
    n_threads: int

    def fit_rows(
        self,
        source: Source,
        stats: TrainingStats,
        previous: Fit | None = None,
        stopping: EarlyStopping | None = None,
        monitor: Callable[[int, float], object] = lambda *_: None,
    ) -> Fit | None:
        """Boost on `source`. Return None if no learner is better than chance."""
        params = self.params
        config = BoostingConfig(
            algorithm=params.algorithm,
            n_rounds=params.n_estimators,
            learning_rate=float(params.learning_rate),
            nu=float(params.nu),
            n_copies=stats.n_expanded_rows,
            info=self.info,
            monitor=monitor,
            rescale_perfect_trees=partial(self._rescale_perfect_trees, source, stats),
        )
        model = None if previous is None else previous.model
        with closing(self._make_learner(source, stats, model)) as learner:
            return run_boosting(learner, config, previous, stopping)

    def estimate_temperature(
        self, model: Model, training: TrainingScores | None, source: Source, stats: TrainingStats
    ) -> float:
        """Use the `training` scores if they are representative, and otherwise cross-validate."""

        def fit_fold(fold: Source, fold_stats: TrainingStats, n_rounds: int) -> Model:
            booster = replace(self, params=copy.replace(self.params, n_estimators=n_rounds))
            fold_fit = booster.fit_rows(fold, fold_stats)
            return (fold_fit or _build_prior_fit(fold_stats, self.class_factors, self.info)).model

        if training is not None and training.is_representative_by_sample():
            return training.optimum.temperature
        try:
            splitter = FoldSplitter(source, stats, self.n_threads)
            if training is not None and training.is_representative(round(splitter.n_distinct)):
                return training.optimum.temperature
            return cross_validate_temperature(model, splitter, self.class_factors, fit_fold)
        except ValueError as error:  # A scikit-learn learner may need more rows of a class.
            if self.params.estimator is None:
                raise
            _warn(f"The probabilities are not calibrated: the fit on a fold failed ({error}).")
            return 1.0

    def _make_learner(self, source: Source, stats: TrainingStats, start: Model | None) -> Learner:
        """Return a `TreeLearner`, or a `SklearnLearner` for `estimator` if there are no bins."""
        params = self.params
        factors = self.class_factors
        if self.bins is None:
            from marginboost.boosting.foreign import SklearnLearner

            rate = None if self.info.is_voting else float(params.learning_rate)
            return SklearnLearner(params.estimator, source, stats, factors, rate, self.seed, start)
        assert start is None or isinstance(start, Ensemble)
        tree_params = params.make_tree_params(stats, self.seed)
        return TreeLearner(
            source,
            stats,
            self.bins,
            factors,
            tree_params,
            start,
            self.n_threads,
            is_confidence_rated=not self.info.is_voting,
            is_one_vs_rest=params.is_one_vs_rest(len(stats.classes)),
            # Stumps rarely fit all other rows, and the minimum margin depends on every row.
            removes_conflicts=not (tree_params.is_stump or params.maximizes_margin),
        )

    def _rescale_perfect_trees(
        self, source: Source, stats: TrainingStats, model: Ensemble, trees: Mapping[int, int]
    ) -> Ensemble:
        """Increase the weight of each task's zero-error tree just enough to classify all its rows.

        Such a tree adds the same amount to every training margin, so its weight affects neither the
        normalized row weights nor later rounds, and can be changed after the fit.
        """
        is_one_vs_rest = self.params.is_one_vs_rest(len(stats.classes))
        compute_margins = partial(_compute_min_margins, model, stats, is_one_vs_rest)
        min_margins = np.min(list(source.map_batches(compute_margins, self.n_threads)), axis=0)
        margin_deficits = _MIN_PERFECT_MARGIN * model.total_weight[-1] - min_margins
        leaves = model.leaves
        value = leaves.value.copy()
        for task, tree in trees.items():
            tree_values = value[leaves.leaf_start[tree] : leaves.leaf_start[tree + 1]]
            weight = np.abs(tree_values).max() if value.shape[1] == 1 else np.ptp(tree_values)
            tree_values *= 1 + max(margin_deficits[task], 0) / weight
        return replace(model, leaves=replace(leaves, value=value))


def _compute_min_margins(
    model: Ensemble, stats: TrainingStats, is_one_vs_rest: bool, batch: Batch, n_threads: int
) -> Floats:
    """Return, for each task, the minimum raw margin of the rows with nonzero weight."""
    table, labels, weights = stats.read_batch(batch)
    kept_rows = find_weighted_rows(weights, table.n_rows)
    # Only zero-weight rows can have an unseen category, so none is reported.
    scores = model.scores(model.prepare_rows(batch.X), n_jobs=n_threads)[kept_rows]
    if is_one_vs_rest:
        margins = np.where(labels[kept_rows, None] == np.arange(scores.shape[1]), scores, -scores)
    else:
        margins = compute_raw_margins(scores, labels[kept_rows])[:, None]
    return np.asarray(margins.min(axis=0, initial=np.inf))


def _prepare_warm_start(
    stats: TrainingStats, previous: Fit, info: ModelInfo, n_rounds: int
) -> TrainingStats:
    """Check that `previous` can be continued, and return `stats` with its schema."""
    model = previous.model
    n_fitted = len(previous.errors)
    if n_rounds < n_fitted:
        raise InputError(f"warm_start needs n_estimators of at least {n_fitted}; got {n_rounds}.")
    if model.info.kind != info.kind:
        raise InputError(f"warm_start cannot continue {model.info.kind} with {info.kind}.")
    if model.classes != stats.classes:
        classes = format_values(model.classes or ())
        raise InputError(f"warm_start needs the same classes as before: {classes}.")
    assert model.schema is not None
    model.schema.locate_names(stats.schema.names, len(stats.schema.features))
    is_sparse = stats.is_sparse and not model.schema.converted_indices
    return replace(stats, schema=model.schema, is_sparse=is_sparse)


def _build_prior_fit(stats: TrainingStats, factors: Floats, info: ModelInfo) -> Fit:
    """Return a fit with one zero-valued round, and an intercept that gives the class priors."""
    priors = stats.class_weight * factors / (stats.class_weight @ factors)
    forest = Forest(
        tree_start=np.array([0, 1]),
        feature=np.array([LEAF]),
        threshold=np.array([0.0]),
        left=np.array([0]),
        missing_left=np.array([False]),
        category_set=np.array([NUMERIC]),
        set_start=np.array([0]),
        set_members=np.array([]),
        cover=np.array([1.0]),
        gain=np.array([0.0]),
    )
    zero_step = Step(np.zeros(1, np.int32), np.zeros((1, 1)), 0.0)
    intercept = np.log(priors / priors.max()).round(_INTERCEPT_DIGITS) / 2
    leaves = build_leaves([zero_step], len(priors), intercept)
    model = Ensemble(forest, leaves, stats.classes, stats.schema, info)
    importances = np.zeros(len(stats.schema.features))
    return Fit(model, np.array([1 - priors.max()]), STOP_NO_EDGE, importances)


def _warn_of_unpredicted_classes(
    model: Model, source: Source, stats: TrainingStats, n_threads: int
) -> None:
    """Warn if the model predicts some class for none of the training rows."""
    is_predicted = np.zeros(len(stats.classes), bool)
    task = partial(_find_predicted_classes, model, len(stats.classes))
    for mask in source.map_batches(task, n_threads):
        is_predicted |= mask
        if is_predicted.all():
            return
    labels = format_values(stats.classes[index] for index in np.flatnonzero(~is_predicted))
    _warn(
        f"The model never predicts {labels} on its training rows. Try more rounds, a larger ",
        Parameter("max_depth"),
        " or ",
        Parameter("class_weight", "balanced"),
        ".",
    )


def _find_predicted_classes(model: Model, n_classes: int, batch: Batch, n_threads: int) -> Bools:
    """Return a mask of the classes that `model` predicts for at least one row of `batch`."""
    is_predicted = np.zeros(n_classes, bool)
    n_rows = as_table(batch.X).n_rows
    score_rows = model.make_row_scorer(batch.X, 1)
    for size in _PROBE_SIZES if n_rows else ():
        rows = np.arange(0, n_rows, n_rows // size + 1)
        is_predicted[predict_classes(score_rows(rows))] = True
        if is_predicted.all():
            return is_predicted
    X_prepared = model.prepare_rows(batch.X)  # Only zero-weight rows can have an unseen category.
    is_predicted[model.map_scores(predict_classes, X_prepared, n_jobs=n_threads)] = True
    return is_predicted


def _warn(*message: str | Parameter) -> None:
    warnings.warn(InputWarning(*message), stacklevel=5)
