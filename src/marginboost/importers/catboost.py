"""Importer for CatBoost models and JSON documents.

If a model has non-numeric features, CatBoost itself computes the leaf indices.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress, pairwise
from typing import Any

import numpy as np

from marginboost.ensemble.class_weights import to_class_weights
from marginboost.ensemble.forest import Forest, build_forest, make_model_error
from marginboost.ensemble.info import LiveModel, ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble, LeafFinder
from marginboost.importers.cbm import read_ctr_tables, read_model_trees
from marginboost.importers.import_options import Options, as_categories, make_option_reference
from marginboost.importers.native import (
    Verifier,
    as_frame,
    as_matrix,
    as_pandas_frame,
    save_to_bytes,
    wrap_library_errors,
)
from marginboost.importers.parsing import (
    check_supported,
    concatenate_ranges,
    is_instance_of,
    make_not_classifier_error,
    make_not_fitted_error,
    read_constraints,
    wrap_parse_errors,
)
from marginboost.importers.split_thresholds import convert_float32_le
from marginboost.sources.columns import Category, is_pandas, read_categories
from marginboost.sources.schema import PANDAS_NA_VALUES, Feature, Schema
from marginboost.sources.table import as_table
from marginboost.sources.unseen import (
    UNSEEN_CATEGORY,
    PreparedRows,
    UnseenCounts,
    count_flagged_rows,
)
from marginboost.utils.arrays import Array, Bools, Floats, Ints, compute_offsets
from marginboost.utils.errors import InputError, Parameter, format_values

_LOG_ODDS_LOSSES = {"Logloss", "CrossEntropy", "MultiClass"}
_OTHER_LOSSES = {"MultiClassOneVsAll", "Focal"}
_CUSTOM_LOSS = "PythonUserDefinedPerObject"
_JSON_METADATA = ("params", "class_params", "training")
_DOCUMENT_FIELDS = {"features_info", "model_info", "oblivious_trees", "scale_and_bias", "trees"}
_TREE_FIELDS = {"leaf_values", "leaf_weights", "splits"}
_NODE_FIELDS = {"left", "right", "split", "value", "weight"}
_SPLIT_FIELDS = {"border", "float_feature_index", "split_index", "split_type"}
_NAN_TREATMENTS = ("AsIs", "AsFalse", "AsTrue")

# Field numbers of TModelTrees and TFloatFeature in CatBoost's FlatBuffers schema.
_TREE_SPLITS, _TREE_SIZES, _FLOAT_FEATURES = 1, 2, 5
_LEAF_VALUES, _LEAF_WEIGHTS, _NON_SYMMETRIC_NODES = 8, 9, 10
_FLAT_INDEX, _BORDERS, _NAN_TREATMENT = 2, 3, 5
# Field numbers for categorical features.
_ONE_HOT_FEATURES = 6  # Of TModelTrees.
_ONE_HOT_INDEX, _ONE_HOT_VALUES = 0, 1  # Of TOneHotFeature.
_CTR_BASE, _CTR_BUCKETS = 0, 1  # Of TCtrValueTable.
_COMBINATION = 0  # Of TModelCtrBase.
_CAT_FEATURES, _FLOAT_SPLITS, _ONE_HOT_SPLITS = range(3)  # Of TFeatureCombination.

_BUCKET = np.dtype([("key", "<u8"), ("index", "<u4")])
_KEY_FACTOR = np.uint64(0x4906BA494954CB65**2 % 2**64)  # From a category's hash to its bucket key.
_NO_CTR_LIMIT = 2**64 - 1
_MIN_MISMATCHED_CATEGORIES = 3


def from_model(model: Any, options: Options) -> Ensemble:
    """Import a fitted model, leaving leaf lookup to CatBoost if a feature is not numeric."""
    if not model.is_fitted():
        raise make_not_fitted_error(model)
    options.reject_options("CatBoost", "missing", "categories")
    metadata = _decode_metadata(dict(model.get_metadata()))
    if is_instance_of(model, "catboost.CatBoostClassifier") and options.classes is None:
        options = replace(options, classes=list(model.classes_) or [0, 1])
    info = _read_objective(metadata, options)
    class_indices = metadata.get("class_params", {}).get("class_to_label")
    text_columns = {*model.get_cat_feature_indices(), *model.get_text_feature_indices()}
    if text_columns or model.get_embedding_feature_indices():
        # Only CatBoost can compute target statistics and category hashes, so it finds the leaves.
        na_values = _find_na_categories(model, text_columns)
        features = {
            i: Feature(is_untyped=True, known_marks=na_values.get(i, ())) for i in text_columns
        }
        schema = _make_schema(model.feature_names_).with_features(features)
        converters = [_as_native_input]
        prepare = _UnseenCategoryCounter.from_model(model, schema, metadata)
        finder = _NativeLeafFinder(model, schema, info.offset_factor)
        n_leaves = model.get_tree_leaf_counts()
        value = model.get_leaf_values().reshape(n_leaves.sum(), -1)
        leaves = _build_leaves(compute_offsets(n_leaves), value, model.get_scale_and_bias(), info)
        ensemble = _build_ensemble(finder, leaves, schema, metadata, info)
    else:
        document = _build_oblivious_document(model, metadata)
        if document is None:
            document = json.loads(save_to_bytes(partial(model.save_model, format="json")))
        ensemble = from_document(document, options)
        converters = [as_frame, as_matrix]
        prepare = None
    native_score = partial(_compute_native_score, model, class_indices)
    verify = Verifier(native_score, converters, ensemble.info.offset_factor)
    return replace(ensemble, live=LiveModel(prepare, verify=verify))


def _find_na_categories(model: Any, text_columns: set[int]) -> dict[int, tuple[str, ...]]:
    """Return, by feature, the NA strings that reach other leaves than an unseen category does."""
    if model.get_embedding_feature_indices():  # The embedding dimension is unknown.
        return {}
    row = [UNSEEN_CATEGORY if i in text_columns else 0.0 for i in range(len(model.feature_names_))]
    na_values = [value for value in PANDAS_NA_VALUES if value]
    na_categories = {}
    for i in model.get_cat_feature_indices():
        rows = [[*row[:i], value, *row[i + 1 :]] for value in (UNSEEN_CATEGORY, *na_values)]
        leaves = model.calc_leaf_indexes(rows, thread_count=1)
        na_categories[i] = tuple(compress(na_values, (leaves[1:] != leaves[0]).any(axis=1)))
    return na_categories


def _as_native_input(X: Any, schema: Schema) -> Any:
    """Convert `X` to CatBoost's input, rejecting missing values in categorical columns."""
    frame = as_pandas_frame(X, schema)
    if is_pandas(frame, "DataFrame"):
        text_columns = (i for i, feature in enumerate(schema.features) if feature.is_untyped)
        na_columns = [frame.columns[i] for i in text_columns if frame.iloc[:, i].hasnans]
        if na_columns:
            raise InputError(
                "CatBoost takes no missing categories, but there are some in "
                f"{format_values(na_columns)}. Fill them with the string used in training. "
                "To parse strings such as NA in a file as categories, use ",
                *(Parameter("categories", na_columns, owner="DataFile"), "."),
            )
    return frame


@dataclass(frozen=True, eq=False)
class _NativeLeafFinder:
    """A `LeafFinder` that calls CatBoost. `factor` converts its scores to the textbook scale."""

    model: Any
    schema: Schema
    factor: float

    def __call__(self, X: Any, /) -> Array:
        with wrap_library_errors("CatBoost"):
            leaves = self.model.calc_leaf_indexes(_as_native_input(X, self.schema), thread_count=1)
        return np.asarray(leaves).T

    def list_thresholds(self) -> dict[int, Floats]:
        borders = self.model.get_borders().items()
        return {index: convert_float32_le(np.float32(values)) for index, values in borders}

    def make_shap_function(self, n_trees: int, n_threads: int) -> Callable[[Any], Floats]:
        from catboost import CatBoostError

        model = self.model.copy()
        if n_trees < model.tree_count_:
            try:
                model.shrink(n_trees)
            except CatBoostError as error:
                raise InputError(
                    "Only CatBoost can explain this model, and it can truncate only symmetric "
                    "trees. Leave out ",
                    *(Parameter("at_round"), "."),
                ) from error
        scale, bias = model.get_scale_and_bias()
        # CatBoost's Shapley values either reject a scale or ignore it.
        model.set_scale_and_bias(1.0, np.zeros(np.size(bias)).tolist())
        truncated_finder = _NativeLeafFinder(model, self.schema, self.factor * scale)
        return partial(truncated_finder._compute_shap_values, n_threads)

    def _compute_shap_values(self, n_threads: int, X: Any) -> Floats:
        """Return CatBoost's SHAP values, scaled, with shape (outputs, features + 1, rows)."""
        from catboost import Pool

        model = self.model
        with wrap_library_errors("CatBoost"):
            pool = Pool(
                _as_native_input(X, self.schema),
                cat_features=model.get_cat_feature_indices(),
                text_features=model.get_text_feature_indices() or None,
                embedding_features=model.get_embedding_feature_indices() or None,
            )
            shap = model.get_feature_importance(pool, type="ShapValues", thread_count=n_threads)
        values = np.moveaxis(shap.reshape(len(shap), -1, shap.shape[-1]), 0, -1)
        return np.asarray(self.factor * (np.diff(values, axis=0) if len(values) == 2 else values))


def _compute_native_score(model: Any, class_indices: list[float] | None, X: Any) -> Any:
    scores = model.predict(X, prediction_type="RawFormulaVal", thread_count=1)
    return scores[:, np.array(class_indices, int)] if scores.ndim == 2 and class_indices else scores


@wrap_parse_errors("a CatBoost model")
def needs_library(document: Any) -> bool:
    """Return whether `document` has non-numeric features, which only CatBoost can evaluate."""
    feature_types = ("categorical_features", "text_features", "embedding_features")
    return any(document["features_info"].get(key) for key in feature_types)


@wrap_parse_errors("a CatBoost model")
def from_document(document: Any, options: Options) -> Ensemble:
    """Import the parsed JSON `document` of a model with only numeric features."""
    options.reject_options("CatBoost", "missing", "categories")
    metadata = _decode_metadata(document["model_info"])
    columns = document["features_info"]["float_features"]
    info = _read_objective(metadata, options)
    if [column["flat_feature_index"] for column in columns] != list(range(len(columns))):
        raise make_model_error("its features are out of order")
    check_supported("a field", document, _DOCUMENT_FIELDS)
    check_supported("a feature type", document["features_info"], ["float_features"])
    treatments = (column["nan_value_treatment"] for column in columns)
    check_supported("a rule for missing values", treatments, _NAN_TREATMENTS)
    if "oblivious_trees" in document:
        trees = document["oblivious_trees"]
        check_supported("a field of its trees", set().union(*trees), _TREE_FIELDS)
        sizes, left, split, splits, value = _expand_oblivious(trees)
        cover = np.concatenate([tree.get("leaf_weights", ()) for tree in trees])
    else:
        sizes, left, split, splits, value, cover = _flatten_nested(document["trees"])
    check_supported("a split type", (item["split_type"] for item in splits), ["FloatFeature"])
    check_supported("a field of its splits", set().union(*splits), _SPLIT_FIELDS)
    # A leaf has the split index `len(splits)`, which refers to a placeholder.
    feature = np.array([*(item["float_feature_index"] for item in splits), 0], np.int64)
    border = np.array([*(item["border"] for item in splits), 0], np.float32)
    nan_goes_left = np.array([column["nan_value_treatment"] != "AsTrue" for column in columns])
    if feature.min() < 0 or feature.max() >= len(columns):
        raise make_model_error("a feature index is out of range")
    # Both layouts are breadth-first already, so the leaves keep their order.
    forest, _ = build_forest(
        sizes,
        is_leaf=split == len(splits),
        left=left,
        right=left + 1,
        feature=feature[split],
        threshold=convert_float32_le(border)[split],
        missing_left=nan_goes_left[feature][split],
    )
    forest = forest.with_leaf_covers(cover.astype(np.float64))
    schema = _make_schema([column.get("feature_id", "") for column in columns])
    leaves = _build_leaves(forest.leaf_start, value, document["scale_and_bias"], info)
    return _build_ensemble(forest, leaves, schema, metadata, info)


def _decode_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Parse the entries of `metadata` that are JSON strings. They vary with its source."""
    json_keys = [key for key in _JSON_METADATA if isinstance(metadata.get(key), str)]
    return metadata | {key: json.loads(metadata[key]) for key in json_keys}


def _expand_oblivious(trees: list[Any]) -> tuple[Ints, Ints, Ints, list[Any], Floats]:
    """Expand oblivious `trees` to complete binary trees.

    The root takes the last split, which is the highest bit of the leaf index.
    """
    tree_splits = [tree["splits"] or [] for tree in trees]
    n_leaves = [2 ** len(splits) for splits in tree_splits]
    width = len(trees[0]["leaf_values"]) // n_leaves[0]
    if not width or [len(tree["leaf_values"]) for tree in trees] != [n * width for n in n_leaves]:
        raise make_model_error("its trees and its leaf values do not match")
    depth = np.array([len(splits) for splits in tree_splits])
    sizes = 2 * np.array(n_leaves) - 1
    node = concatenate_ranges(sizes)
    node_depth = np.frexp(node + 1)[1] - 1
    last_split = np.repeat(np.cumsum(depth) - 1, sizes)
    split = np.where(node_depth < np.repeat(depth, sizes), last_split - node_depth, depth.sum())
    value = np.concatenate([tree["leaf_values"] for tree in trees], dtype=np.float64)
    splits = [item for splits in tree_splits for item in splits]
    return sizes, 2 * node + 1, split, splits, value.reshape(-1, width)


def _flatten_nested(trees: list[Any]) -> tuple[Ints, Ints, Ints, list[Any], Floats, Floats]:
    """Return tree sizes, left children, split indices, splits, leaf values and leaf covers."""
    tree_sizes = []
    left = []
    splits = []
    values = []
    covers = []
    for root in trees:
        queue = [root]
        for node in queue:
            if not node.keys() <= _NODE_FIELDS:
                check_supported("a field of its nodes", node, _NODE_FIELDS)
            if "split" in node:
                left.append(len(queue))
                splits.append(node["split"])
                queue += node["left"], node["right"]
            else:
                left.append(0)
                values.append(node["value"])
                covers.append(node.get("weight", np.nan))
        tree_sizes.append(len(queue))
    is_split = np.array(left) > 0
    split = np.where(is_split, np.cumsum(is_split) - 1, len(splits))
    value = np.array(values, np.float64).reshape(len(values), -1)
    return np.array(tree_sizes), np.array(left), split, splits, value, np.array(covers)


def _make_schema(names: list[str]) -> Schema:
    """Return an all-numeric schema, without names if they are only column numbers."""
    is_numbered = all(name in ("", str(index)) for index, name in enumerate(names))
    return Schema(
        (Feature(),) * len(names),
        None if is_numbered else tuple(map(str, names)),
        is_foreign=True,
        is_numbered=is_numbered,
        counts_nanoseconds=True,
    )


def _build_leaves(leaf_start: Ints, value: Floats, scale_and_bias: Any, info: ModelInfo) -> Leaves:
    scale, bias = scale_and_bias
    bias = np.broadcast_to(np.asarray(bias if np.size(bias) else 0, float), value.shape[1])
    value = info.offset_factor * scale * value
    rounds, output = np.arange(len(leaf_start)), np.zeros(len(value), int)
    return Leaves.from_class_scores(rounds, leaf_start, value, output, info.offset_factor * bias)


def _build_ensemble(
    trees: Forest | LeafFinder, leaves: Leaves, schema: Schema, metadata: Any, info: ModelInfo
) -> Ensemble:
    """Assemble the model, with the early stopping round and threshold from `metadata`."""
    boosting_options = metadata.get("params", {}).get("boosting_options", {})
    best_round = metadata.get("training", {}).get("metrics", {}).get("best_iteration", -1) + 1
    # An evaluation set selects a round only if it truncates the model or stops the training.
    detector_type = boosting_options.get("od_config", {}).get("type", "None")
    has_stopped = 0 < best_round < leaves.n_rounds and detector_type != "None"
    cutoff = float(metadata.get("binclass_probability_threshold", 0.5))
    tree_options = metadata.get("params", {}).get("tree_learner_options", {})
    info = replace(
        info,
        monotone_constraints=read_constraints(tree_options.get("monotone_constraints"), schema),
        prefixes_only=boosting_options.get("model_shrink_rate", 0) > 0,
        early_stopping_round=best_round if has_stopped or best_round == leaves.n_rounds else None,
    )
    if cutoff != 0.5 and leaves.n_outputs == 1:
        # For any loss, CatBoost compares the sigmoid of the raw score with the threshold.
        if not 0 < cutoff < 1:
            raise InputError(
                f"The CatBoost model has the threshold {cutoff}, so it predicts one class."
            )
        if info.is_log_odds:
            info = replace(info, cutoff=cutoff)
        else:
            info = info.with_score_threshold(info.offset_factor * math.log(cutoff / (1 - cutoff)))
    return Ensemble(trees, leaves, _read_classes(metadata, max(leaves.n_outputs, 2)), schema, info)


def _read_objective(metadata: Any, options: Options) -> ModelInfo:
    """Derive the score scale and class weights from the loss, rejecting non-classifiers."""
    loss = metadata.get("params", {}).get("loss_function", {}).get("type")
    if loss in (_CUSTOM_LOSS, None):  # A sum of models has no loss.
        if options.classes is None:
            raise InputError(
                "This CatBoost model has a custom loss or none, so it may be a regressor. "
                "If it is a classifier, pass its classes with ",
                *(make_option_reference("classes"), "."),
            )
        return ModelInfo("CatBoost (custom objective)", is_log_odds=False)
    if loss not in _LOG_ODDS_LOSSES | _OTHER_LOSSES:
        model_name = f"A CatBoost regressor, ranker or multilabel model ({loss})"
        raise make_not_classifier_error(model_name)
    weights = metadata["params"].get("data_processing_options", {}).get("class_weights", ())
    class_indices = metadata.get("class_params", {}).get("class_to_label") or range(len(weights))
    return ModelInfo(
        f"CatBoost ({loss})",
        loss in _LOG_ODDS_LOSSES,
        offset_factor=0.5,
        class_weights=to_class_weights(weights[int(label)] for label in class_indices if weights),
    )


def _read_classes(metadata: Any, n_classes: int) -> tuple[Category, ...]:
    """Return the labels in output order. The outputs omit classes that were absent in training."""
    class_params = metadata.get("class_params", {})
    indices = [int(label) for label in class_params.get("class_to_label") or range(n_classes)]
    names = class_params.get("class_names")
    if not names:
        return tuple(indices)
    if class_params.get("class_label_type") == "Boolean":
        names = [str(name).lower() == "true" for name in names]
    return as_categories(names[label] for label in indices)


def _build_oblivious_document(model: Any, metadata: dict[str, Any]) -> dict[str, Any] | None:
    """Return the JSON document of a numeric `model`, or None if its trees are not oblivious.

    Formatting and parsing the leaf values would dominate the import time, and CatBoost has no
    public accessor for the splits. So the trees are read from the model's `cbm` serialization.
    """
    trees = read_model_trees(save_to_bytes(model.save_model))
    if trees is None or trees.read_length(_NON_SYMMETRIC_NODES):
        return None
    features = trees.read_tables(_FLOAT_FEATURES)
    columns = [
        {
            "flat_feature_index": feature.read_integer(_FLAT_INDEX, "<i"),
            "feature_id": name,
            "nan_value_treatment": _NAN_TREATMENTS[feature.read_integer(_NAN_TREATMENT, "B")],
        }
        for name, feature in zip(model.feature_names_, features, strict=True)
    ]
    # A tree refers to a split by its index in the concatenated borders of all features.
    candidates = [
        {"split_type": "FloatFeature", "float_feature_index": index, "border": border}
        for index, feature in enumerate(features)
        for border in feature.read_vector(_BORDERS, "<f4").tolist()
    ]
    splits = [candidates[index] for index in trees.read_vector(_TREE_SPLITS, "<i4").tolist()]
    depths = trees.read_vector(_TREE_SIZES, "<i4")
    leaf_start = compute_offsets(2**depths).tolist()
    values = trees.read_vector(_LEAF_VALUES, "<f8").reshape(leaf_start[-1], -1)
    weights = trees.read_vector(_LEAF_WEIGHTS, "<f8")
    spans = zip(pairwise(compute_offsets(depths).tolist()), pairwise(leaf_start), strict=True)
    return {
        "model_info": metadata,
        "features_info": {"float_features": columns},
        "scale_and_bias": model.get_scale_and_bias(),
        "oblivious_trees": [
            {
                "splits": splits[first_split:stop_split],
                "leaf_values": values[first_leaf:stop_leaf].ravel(),
                "leaf_weights": weights[first_leaf:stop_leaf],
            }
            for (first_split, stop_split), (first_leaf, stop_leaf) in spans
        ],
    }


@dataclass(frozen=True)
class _TrainingCategories:
    """The keys of one feature's training categories.

    Attributes
    ----------
    max_unlisted : int
        The maximum number of training categories that are absent from `keys`. A one-hot feature
        lists only the categories that have a split.
    """

    keys: Array
    max_unlisted: int = 0

    def flag_unseen(self, categories: list[Category]) -> Bools:
        """Return the mask of unlisted `categories`, if they cannot all be from training."""
        is_listed = np.isin(_compute_keys(_hash_categories(categories)), self.keys)
        if all(isinstance(category, bool) for category in categories):
            # CatBoost formats booleans as words or as digits, depending on the column's dtype.
            digit_keys = _compute_keys(_hash_categories([*map(int, categories)]))
            is_listed |= np.isin(digit_keys, self.keys)
        # A sample with several categories is unlikely to lack every one of several listed ones.
        is_small_sample = min(len(categories), len(self.keys)) < _MIN_MISMATCHED_CATEGORIES
        could_be_unlisted = is_small_sample and len(categories) <= self.max_unlisted
        if self.max_unlisted and (is_listed.any() or could_be_unlisted):
            # Unlisted training categories cannot be distinguished from unseen ones.
            return np.zeros(len(categories), bool)
        return ~is_listed


@dataclass(frozen=True, eq=False)
class _UnseenCategoryCounter:
    """A `LiveModel.prepare` that counts unseen categories, using the hashes in the model."""

    schema: Schema
    categories: dict[int, _TrainingCategories]

    @classmethod
    def from_model(cls, model: Any, schema: Schema, metadata: Any) -> _UnseenCategoryCounter:
        """Read the training categories' hashes from the model's one-hot and CTR tables."""
        data = save_to_bytes(model.save_model)
        trees = read_model_trees(data)
        if trees is None:
            return cls(schema, {})
        feature_indices = model.get_cat_feature_indices()
        params = metadata.get("params", {}).get("cat_feature_params", {})
        categories = {}
        for feature in trees.read_tables(_ONE_HOT_FEATURES) if "one_hot_max_size" in params else ():
            keys = _compute_keys(feature.read_vector(_ONE_HOT_VALUES, "<i4"))
            index = feature_indices[feature.read_integer(_ONE_HOT_INDEX, "<i")]
            max_unlisted = max(params["one_hot_max_size"] - len(keys), 0)
            categories[index] = _TrainingCategories(keys, max_unlisted)
        # With a limit, the tables omit rare categories.
        is_complete = params.get("ctr_leaf_count_limit", _NO_CTR_LIMIT) == _NO_CTR_LIMIT
        for table in read_ctr_tables(data) if is_complete else ():
            combination = table.read_table(_CTR_BASE).read_table(_COMBINATION)
            cat_indices = combination.read_vector(_CAT_FEATURES, "<i4")
            n_splits = sum(map(combination.read_length, (_FLOAT_SPLITS, _ONE_HOT_SPLITS)))
            if len(cat_indices) == 1 and not n_splits:
                keys = table.read_vector(_CTR_BUCKETS, "u1").view(_BUCKET)["key"]
                categories[feature_indices[cat_indices[0]]] = _TrainingCategories(np.unique(keys))
        return cls(schema, categories)

    def __call__(self, X: Any) -> PreparedRows:
        table = as_table(X)
        column_indices = self.schema.locate_features(table).tolist()
        unseen_by_column = {}
        for feature, vocabulary in self.categories.items():
            name = table.describe_column(column_indices[feature])
            column = read_categories(table.get_column(column_indices[feature]), name)
            categories = column.list_observed()
            # CatBoost rejects floats itself. Integral floats may have been parsed as integers here.
            if categories and not any(isinstance(category, float) for category in categories):
                unseen_values = {*np.array(categories, object)[vocabulary.flag_unseen(categories)]}
                is_unseen = [category in unseen_values for category in column.categories]
                if counts := count_flagged_rows(column, is_unseen, known_categories=()):
                    unseen_by_column[name] = counts
        return PreparedRows(X, UnseenCounts(table.n_rows, unseen_by_column))


def _hash_categories(categories: list[Category]) -> Array:
    """Return CatBoost's 32-bit hashes, which it exposes only in a model exported with a pool."""
    from catboost import Pool

    strings = list(map(str, categories))
    with wrap_library_errors("CatBoost"):
        pool = Pool([[string] for string in strings], cat_features=[0], thread_count=1)
        save = partial(_fit_stub().save_model, format="json", pool=pool)
        entries = json.loads(save_to_bytes(save))["features_info"]["cat_features_hash"]
    hashes = {entry["value"]: entry["hash"] for entry in entries}
    # Of two strings with the same hash, only one is listed.
    return np.array([hashes.get(string, 0) for string in strings], np.int64).astype(np.int32)


@cache
def _fit_stub() -> Any:
    """Fit a minimal model with one categorical feature."""
    from catboost import CatBoost

    params = {"iterations": 1, "depth": 1, "thread_count": 1, "allow_writing_files": False}
    return CatBoost(params).fit([["a"], ["b"]], [0, 1], cat_features=[0], verbose=False)


def _compute_keys(hashes: Array) -> Array:
    return hashes.astype(np.int64).view(np.uint64) * _KEY_FACTOR
