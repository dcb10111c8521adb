"""scikit-learn meta-estimators around a classifier: pipelines, searches and threshold wrappers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from numbers import Real
from typing import Any

from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.protocol import Model
from marginboost.importers.import_options import as_categories
from marginboost.importers.native import as_frame, read_fitted_schema, wrap_library_errors
from marginboost.importers.parsing import is_instance_of, make_not_fitted_error, wrap_parse_errors
from marginboost.importers.resampling import apply_samplers
from marginboost.sources.columns import read_categories
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table, get_column_names
from marginboost.sources.unseen import (
    NO_UNSEEN,
    PreparedRows,
    UnseenCounts,
    apply_transform,
    count_unseen,
)
from marginboost.utils.errors import InputError

_ROUNDING_TOLERANCE = 1e-12
# For each unsupported class: the reason, and the object to pass instead.
_UNSUPPORTED_CLASSES = {
    "sklearn.OneVsRestClassifier": (
        "it holds a model for each class. Pass one of model.estimators_, with binary labels "
        "for that class."
    ),
    "sklearn.OneVsOneClassifier": "it holds many models. Pass one of model.estimators_.",
    "sklearn.MultiOutputClassifier": "it holds several models. Pass one of model.estimators_.",
    "sklearn.StackingClassifier": "it holds several models. Pass one of model.estimators_.",
    "sklearn.VotingClassifier": "it holds several models. Pass one of model.estimators_.",
    "lightgbm.CVBooster": "it holds a model for each fold. Pass one of model.boosters.",
    "xgboost.DMatrix": "it is data, not a model. Pass the booster that was trained on it.",
    "lightgbm.Dataset": "it is data, not a model. Pass the booster that was trained on it.",
    "catboost.Pool": "it is data, not a model. Pass the model that was trained on it.",
}


def split_pipeline(model: Any) -> tuple[list[Any], Any]:
    """Return the steps that transform `X` at prediction time, and the final estimator."""
    *steps, estimator = list_steps(model)
    return [step for step in steps if _is_transformer(step)], estimator


def list_steps(model: Any) -> list[Any]:
    """Return the steps of nested pipelines in order, samplers too. The last is the estimator."""
    if is_instance_of(model, "sklearn.BaseSearchCV"):
        if not model.refit:
            raise InputError(f"This {type(model).__name__} has refit=False, so it holds no model.")
        if not hasattr(model, "best_estimator_"):
            raise make_not_fitted_error(model)
        return list_steps(model.best_estimator_)
    if is_instance_of(model, "sklearn.FrozenEstimator"):
        return list_steps(model.estimator)
    if not is_instance_of(model, "sklearn.Pipeline"):
        return [model]
    return [substep for _, step in model.steps for substep in list_steps(step)]


@wrap_parse_errors("a pipeline")
def add_sampler_weights(pipeline: Any, model: Model) -> Model:
    """Return `model` with the class weights that the samplers of `pipeline` are equivalent to."""
    samplers = list(filter(_is_sampler, list_steps(pipeline)[:-1]))
    if not samplers:
        return model
    info, apply = model.info, partial(apply_samplers, samplers, classes=model.classes or ())
    booster_weights = apply(info.booster_class_weights) if info.calibrator else None
    weights = apply(info.class_weights)
    info = replace(info, class_weights=weights, booster_class_weights=booster_weights)
    return model.copy_with(info=info)


def prepend_steps(steps: list[Any], model: Model) -> Model:
    """Return a copy of `model` that applies the pipeline `steps` to its input."""
    if not steps:
        return model
    with wrap_parse_errors("a pipeline"):
        schema = _infer_input_schema(steps)
    prepare = _PipelineTransform(steps, schema, model.live.prepare)
    calibrator = model.live.calibrator
    if calibrator is not None:
        calibrator = calibrator.prepend_transform(_PipelineTransform(steps, schema, None))
    live = replace(model.live, prepare=prepare, input_schema=schema, calibrator=calibrator)
    return model.copy_with(live=live)


def _is_transformer(step: Any) -> bool:
    return not (step is None or isinstance(step, str) or _is_sampler(step))


def _is_sampler(step: Any) -> bool:
    return hasattr(step, "fit_resample")


def _infer_input_schema(steps: list[Any]) -> Schema:
    """Return the input schema of the first step. Only encoders record column types."""
    first = steps[0]
    if not hasattr(first, "n_features_in_"):
        return Schema((), is_foreign=True)
    schema = read_fitted_schema(first)
    features = _infer_features(steps, range(len(schema.features)))
    if not is_instance_of(first, "sklearn.ColumnTransformer"):
        return replace(schema, features=tuple(features.values()))
    used: dict[int, Feature] = {}
    for name, transformer, _ in first.transformers_:
        if transformer != "drop":
            substeps, final = split_pipeline(transformer)
            inputs = _infer_features([*substeps, final], first._transformer_to_input_indices[name])
            used |= {i: feature for i, feature in inputs.items() if feature.levels or i not in used}
    if schema.names is None:
        return replace(schema, features=tuple((features | used).values()))
    # A ColumnTransformer selects columns by name, and does not require the dropped ones.
    names = tuple(schema.names[index] for index in used)
    return replace(schema, features=tuple(used.values()), names=names)


def _infer_features(steps: list[Any], indices: Sequence[int]) -> dict[int, Feature]:
    """Return a feature for each of `indices`, with categories if an encoder takes them.

    The encoder must be the first of `steps` after any imputers.
    """
    imputers = list(takewhile(lambda step: is_instance_of(step, "sklearn.SimpleImputer"), steps))
    encoder = steps[len(imputers)] if len(imputers) < len(steps) else None
    fitted_categories = getattr(encoder, "categories_", ())
    features = dict.fromkeys(indices, Feature(is_untyped=True))
    if len(fitted_categories) != len(indices):
        return features
    # With explicit `categories`, the training data may have had other values too.
    is_complete = isinstance(getattr(encoder, "categories", None), str)
    na_values = [imputer.missing_values for imputer in imputers]
    for index, values in zip(indices, fitted_categories, strict=True):
        scalars = [item for item in (*values.tolist(), *na_values) if isinstance(item, str | Real)]
        categories = as_categories(item for item in scalars if item == item)
        if categories and values.dtype.kind != "M":
            features[index] = Feature(categories, is_untyped=True, is_guarded=is_complete)
    return features


@dataclass(frozen=True, eq=False)
class _PipelineTransform:
    """A `LiveModel.prepare` that applies `steps`, then the classifier's `prepare`, `next_step`."""

    steps: list[Any]
    columns: Schema
    next_step: Callable[[Any], Any] | None

    def __call__(self, X: Any) -> PreparedRows:
        if self.columns.features:
            is_named = any(isinstance(name, str) for name in get_column_names(X))
            X = as_frame(X, self.columns if is_named else read_fitted_schema(self.steps[0]))
        else:
            X = as_frame(X, None)
        unseen = _count_unseen(X, self.columns)
        for step in self.steps:
            with wrap_library_errors(f"The pipeline's {type(step).__name__}"):
                X = step.transform(X)
        rows = apply_transform(self.next_step, X)
        return PreparedRows(rows.X, unseen.union(rows.unseen))

    @property
    def has_numeric_marker(self) -> bool:
        """Whether an imputer among the steps reads a number, such as -999, as missing."""
        parameters = (step.get_params() for step in self.steps if hasattr(step, "get_params"))
        return any(
            name.endswith("missing_values") and isinstance(value, Real) and not math.isnan(value)
            for by_name in parameters
            for name, value in by_name.items()
        )

    def get_output_names(self) -> tuple[str, ...] | None:
        """Return the output column names, or None unless every step propagates names."""
        names = None
        try:
            for step in self.steps:
                names = step.get_feature_names_out(names)
        except AttributeError, TypeError, ValueError:
            return None
        return None if names is None else tuple(map(str, names))


def _count_unseen(X: Any, schema: Schema) -> UnseenCounts:
    """Count the values outside the known categories in each categorical column of `X`."""
    if not schema.converted_indices:
        return NO_UNSEEN
    table = as_table(X)
    unseen_by_column = {}
    for feature, index in zip(schema.features, schema.locate_features(table).tolist(), strict=True):
        if feature.levels is not None:
            name = table.describe_column(index)
            column = read_categories(table.get_column(index), name)
            if unseen_counts := count_unseen(column, feature, schema):
                unseen_by_column[name] = unseen_counts
    return UnseenCounts(table.n_rows, unseen_by_column)


def reject_unsupported_class(model: Any) -> None:
    for name, reason in _UNSUPPORTED_CLASSES.items():
        if is_instance_of(model, name):
            raise InputError(f"A {type(model).__name__} cannot be traced: {reason}")


def get_wrapped_estimator(wrapper: Any) -> Any:
    is_tuned = is_instance_of(wrapper, "sklearn.TunedThresholdClassifierCV")
    if is_tuned and not hasattr(wrapper, "best_threshold_"):
        raise make_not_fitted_error(wrapper)
    return getattr(wrapper, "estimator_", wrapper.estimator)


def apply_threshold(wrapper: Any, model: Model) -> Model:
    """Return a copy of `model` with the decision threshold of `wrapper`."""
    name = type(wrapper).__name__
    classes = list(model.classes or ())
    if len(classes) != 2:
        raise InputError(f"A {name} needs two classes, but its estimator has {len(classes)}.")
    if hasattr(wrapper, "best_threshold_"):
        threshold = wrapper.best_threshold_
        pos_label = wrapper._curve_scorer._get_pos_label()
    else:
        threshold = wrapper.threshold
        pos_label = wrapper.pos_label
    uses_scores = wrapper.response_method == "decision_function"
    if isinstance(threshold, str):  # The only valid string is "auto".
        threshold = 0.0 if uses_scores else 0.5
    threshold = float(threshold)
    # The wrapper predicts the positive class for values >= threshold.
    positive_index = int(pos_label is None or pos_label != classes[0])
    tie_class = positive_index
    is_calibrated = model.info.calibrator is not None
    if model.info.link == "shares" and not is_calibrated:
        # A tuned threshold can exceed a fraction of the votes by only a rounding error.
        n_votes = len(model.total_weight)
        if 0 < threshold - round(threshold * n_votes) / n_votes < _ROUNDING_TOLERANCE:
            tie_class = 1 - positive_index
    info = replace(model.info, tie_class=tie_class)

    if uses_scores and info.link != "shares" and not is_calibrated:
        info = _apply_score_threshold(info, threshold if positive_index else -threshold)
    elif not uses_scores and (info.has_probabilities or is_calibrated):
        if not 0 < threshold < 1:
            raise InputError(f"The threshold of a {name} must be between 0 and 1; got {threshold}.")
        cutoff = threshold if positive_index else 1 - threshold
        info = replace(info, cutoff=cutoff, score_threshold=0.0)
    else:
        raise InputError(
            f"The threshold of this {name} is on a scale that the scores of {info.kind} do not "
            "determine. Pass model.estimator_ to trace it without the threshold."
        )
    return model.copy_with(info=info)


def _apply_score_threshold(info: ModelInfo, threshold: float) -> ModelInfo:
    """Return `info` for a threshold on the output of the classifier's `decision_function`."""
    if info.link == "normalized softmax":  # That output is the log-odds of its probability.
        return replace(info, cutoff=(1 + math.tanh(threshold / 2)) / 2)
    return info.with_score_threshold(threshold * info.offset_factor / info.n_averaged_rounds)
