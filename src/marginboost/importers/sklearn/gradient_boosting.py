"""scikit-learn's GradientBoostingClassifier and HistGradientBoostingClassifier."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from marginboost.ensemble.class_weights import parse_class_weights
from marginboost.ensemble.forest import NUMERIC, build_forest, make_model_error
from marginboost.ensemble.info import LiveModel, ModelInfo
from marginboost.ensemble.model import Ensemble
from marginboost.importers.import_options import Options
from marginboost.importers.native import Verifier, read_fitted_schema, wrap_library_errors
from marginboost.importers.parsing import (
    build_per_output_leaves,
    check_supported,
    read_constraints,
    wrap_parse_errors,
)
from marginboost.importers.sklearn.decision_trees import (
    CategorySplits,
    as_dense_frame,
    as_finite_matrix,
    build_tree_input,
    decode_bitset,
    read_classes,
    read_trees,
)
from marginboost.sources.schema import Schema
from marginboost.utils.arrays import Array, Floats

_NODE_FIELDS = {
    *("value", "count", "feature_idx", "num_threshold", "missing_go_to_left", "left", "right"),
    *("gain", "depth", "is_leaf", "bin_threshold", "is_categorical", "bitset_idx"),
}


@wrap_parse_errors("a scikit-learn model")
def from_gradient_boosting(model: Any, options: Options) -> Ensemble:
    """Import a `GradientBoostingClassifier`, with `init_` as intercept or per-row offset."""
    classes = read_classes(model, "estimators_", options)
    check_supported("a loss", [model.loss], ("log_loss", "exponential"))
    n_rounds, n_outputs = model.estimators_.shape
    forest, values, splits = read_trees(model, model.estimators_.ravel())
    factor = 1.0 if model.loss == "exponential" else 0.5  # That loss has the textbook scale.
    score = partial(_compute_native_score, model, factor)
    schema, live = build_tree_input(model, forest, splits, score, allow_nan=False)
    intercept = np.zeros(n_outputs)
    if not isinstance(model.init_, str):  # The only valid string is "zero".
        init_score = partial(_compute_init_score, model.init_, model._loss, schema, factor)
        if type(model.init_).__name__ == "DummyClassifier" and model.init_.strategy != "stratified":
            intercept = init_score(np.zeros((1, len(schema.features))))[0]
        else:
            live = replace(live, row_offset=init_score)
    stopped_early = model.n_iter_no_change is not None and n_rounds < model.n_estimators
    info = ModelInfo(
        f"GradientBoostingClassifier ({model.loss})",
        early_stopping_round=n_rounds if stopped_early else None,
        offset_factor=factor,
    )
    value = factor * model.learning_rate * np.concatenate(values)  # Leaves are stored unshrunk.
    leaves = build_per_output_leaves(forest, value, intercept)
    return Ensemble(forest, leaves, classes, schema, info, live)


@wrap_parse_errors("a scikit-learn model")
def from_histogram_boosting(model: Any, options: Options) -> Ensemble:
    """Import a `HistGradientBoostingClassifier`, undoing its reordering of the features."""
    classes = read_classes(model, "_predictors", options)
    trees = [tree for round_trees in model._predictors for tree in round_trees]
    tree_sizes = [len(tree.nodes) for tree in trees]

    def concatenate_field(field: str) -> Array:
        return np.concatenate([tree.nodes[field] for tree in trees])

    check_supported("a field of its nodes", trees[0].nodes.dtype.names, _NODE_FIELDS)
    is_leaf = concatenate_field("is_leaf") != 0
    feature = concatenate_field("feature_idx")
    missing_left = concatenate_field("missing_go_to_left")
    split_types = concatenate_field("is_categorical")[~is_leaf]
    check_supported("a split type", np.unique(split_types).tolist(), (False, True))
    splits = CategorySplits()
    category_set = np.full(len(feature), NUMERIC)
    encodings = {}
    if model.is_categorical_ is not None:
        is_categorical = np.asarray(model.is_categorical_, bool)
        encoder = model._preprocessor.named_transformers_["encoder"]
        encodings = splits.add_encoder(np.flatnonzero(is_categorical), encoder)
        if feature.min() < 0:
            raise make_model_error("a feature index is out of range")
        feature = np.argsort(~is_categorical, kind="stable")[feature]  # Categories come first.
    tree_indices = np.repeat(np.arange(len(trees)), tree_sizes)
    bitset = concatenate_field("bitset_idx")
    for node in np.flatnonzero(~is_leaf)[split_types != 0].tolist():
        goes_left = decode_bitset(trees[tree_indices[node]].raw_left_cat_bitsets[bitset[node]])
        category_set[node], missing_left[node] = splits.add_split(
            feature[node], encodings[feature[node]], goes_left, bool(missing_left[node])
        )
    forest, leaf_nodes = build_forest(
        tree_sizes,
        is_leaf=is_leaf,
        left=concatenate_field("left"),
        right=concatenate_field("right"),
        feature=feature,
        threshold=concatenate_field("num_threshold"),
        missing_left=missing_left,
        category_set=category_set,
        sets=splits.sets,
        cover=concatenate_field("count"),
        gain=concatenate_field("gain"),
    )
    value = concatenate_field("value")[leaf_nodes, None] / 2
    intercept = model._baseline_prediction.ravel() / 2
    n_rounds = len(model._predictors)
    stopped_early = model.do_early_stopping_ and n_rounds < model.max_iter
    info = ModelInfo(
        "HistGradientBoostingClassifier",
        early_stopping_round=n_rounds if stopped_early else None,
        offset_factor=0.5,
        # scikit-learn applies `class_weight` to the encoded labels, not the original ones.
        class_weights=parse_class_weights(model.class_weight, range(len(classes))),
    )
    schema = splits.update_schema(read_fitted_schema(model))
    info = replace(info, monotone_constraints=read_constraints(model.monotonic_cst, schema))
    converters = [partial(as_dense_frame, splits.columns_with_none)]
    live = LiveModel(verify=Verifier(model.decision_function, converters, 0.5))
    leaves = build_per_output_leaves(forest, value, intercept)
    return Ensemble(forest, leaves, classes, schema, info, live)


def _compute_native_score(model: Any, factor: float, X: Any) -> Any:
    return factor * model.decision_function(X)


def _compute_init_score(init: Any, loss: Any, schema: Schema, factor: float, X: Any) -> Floats:
    from sklearn.ensemble._gb import _init_raw_predictions

    matrix = as_finite_matrix(X, schema, allow_nan=False).astype(np.float32)
    with wrap_library_errors("The model's init estimator"):
        return np.asarray(factor * _init_raw_predictions(matrix, init, loss, True))
