"""Importer for XGBoost's scikit-learn wrappers, boosters, and JSON or UBJ documents."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from marginboost.ensemble.class_weights import to_class_weights
from marginboost.ensemble.covers import compare_with_covers, compute_hessians
from marginboost.ensemble.forest import (
    NUMERIC,
    Forest,
    MalformedModelError,
    build_forest,
    make_model_error,
)
from marginboost.ensemble.info import LiveModel, ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.predictor import TreePredictor
from marginboost.importers.import_options import Options, as_categories, make_option_reference
from marginboost.importers.native import (
    FLOAT32_PRECISION,
    Verifier,
    as_categorical_frame,
    as_float64,
)
from marginboost.importers.parsing import (
    UnsupportedLayoutError,
    check_supported,
    list_base_names,
    make_not_classifier_error,
    make_not_fitted_error,
    read_constraints,
    validate_n_features,
    wrap_parse_errors,
)
from marginboost.importers.split_thresholds import convert_float32_eq, convert_float32_lt
from marginboost.importers.stored_boosters import StoredXGBoostBooster
from marginboost.importers.ubjson import parse_ubjson
from marginboost.sources.columns import Categorical, Category, is_pandas
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table
from marginboost.utils.arrays import Array, Bools, Floats, Ints, RowIndex, compute_offsets
from marginboost.utils.errors import InputError, format_values
from marginboost.utils.parallel import map_in_order

MAX_SUPPORTED_VERSION = (3, 5)
CUSTOM_KIND = "XGBoost (custom objective)"

_WRAPPER_THRESHOLD = 0.5  # `XGBClassifier.predict` compares any output with this.
_BASE_IS_PROBABILITY = {"binary:logistic", "reg:logistic"}
_LOG_ODDS_OBJECTIVES = {*_BASE_IS_PROBABILITY, "binary:logitraw", "multi:softmax", "multi:softprob"}
_CUSTOM_OBJECTIVE = "reg:squarederror"  # `xgboost.train` saves a custom objective under this name.
_RAW_OUTPUT = {"binary:logitraw", _CUSTOM_OBJECTIVE}  # Objectives whose output is the raw score.
_SUPPORTED_FIELDS = {
    "learner": "attributes feature_names feature_types gradient_booster learner_model_param "
    "objective",
    "shape": "base_score boost_from_average num_class num_feature num_target",
    "booster": "gbtree model name weight_drop",
    "model": "cats gbtree_model_param iteration_indptr tree_info trees weight_drop",
    "tree": "base_weights categories categories_nodes categories_segments categories_sizes "
    "default_left id leaf_child_counts leaf_weights left_children loss_changes parents "
    "right_children split_conditions split_indices split_type sum_hessian tree_param",
}
_NO_CHILD = -1
_NUMERIC_SPLIT, _CATEGORICAL_SPLIT = _SPLIT_TYPES = range(2)

_FLOAT64_MIN = float(np.finfo(np.float64).min)
_CATEGORY_FIELDS = ("offsets", "type", "utf8_bytes", "values")

# Parameters of `_MissingValueCheck`.
_MIN_ROWS = 200  # Fewer rows do not determine the fractions that go left.
_MAX_ROWS = 2048
_MAX_TREES = 60  # The first trees split on the most important features.
_MIN_REPEATS = 10
_MAX_FRACTION = 0.95  # A nearly constant column is a data error, whatever its value.
_MAX_CANDIDATES = 4
_MIN_POSITIVE_SENTINEL = 99  # Smaller positive maxima are valid data, such as a boolean 1.
_MIN_CHI_SQUARE_GAIN = 100.0
# The mean squared difference of arcsine fractions. In-distribution rows stay below it.
_MAX_DISCREPANCY = 0.02
# The minimum ratio of the two chi-square statistics. A feature whose splits send missing values in
# both directions had some in training, so its minimum is lower.
_MIN_RATIO = 25.0
_MIN_RATIO_WITH_LEARNED_DIRECTIONS = 4.0


def from_wrapper(model: Any, options: Options) -> Ensemble:
    if not model.__sklearn_is_fitted__():
        raise make_not_fitted_error(model)
    if options.missing is None:
        options = replace(options, missing=model.missing)
    return from_booster(model.get_booster(), options, model)


def from_booster(booster: Any, options: Options, wrapper: Any = None) -> Ensemble:
    """Import a booster through its UBJ form, with a verifier that calls `inplace_predict`."""
    if isinstance(booster, StoredXGBoostBooster):
        with wrap_parse_errors("an XGBoost model"):
            document = parse_ubjson(bytes(booster.state["handle"]))["Model"]
        return from_document(document, options, wrapper=wrapper, is_file=False)
    try:
        model_bytes = bytes(booster.save_raw("ubj"))
    except ValueError as error:
        raise make_not_fitted_error(booster) from error
    model = from_document(parse_ubjson(model_bytes), options, wrapper=wrapper, is_file=False)
    n_rounds = model.info.deployed_round or 0
    native_score = partial(_compute_native_score, booster, n_rounds, options.missing)
    # XGBoost cannot match the categories in `options` by value, so it receives codes.
    converters = [as_float64] if options.categories else [_as_validated_frame, as_float64]
    verify = Verifier(native_score, converters, model.info.offset_factor, FLOAT32_PRECISION)
    info = replace(model.info, monotone_constraints=_read_constraints(booster, model))
    return replace(model, info=info, live=replace(model.live, verify=verify))


def read_live_state(model: Any) -> object:
    """Return what determines the scores of a fitted `XGBClassifier` or `Booster`, or else None."""
    class_name = list_base_names(model)[0]  # A subclass may predict in another way.
    if class_name == "xgboost.XGBClassifier" and model.__sklearn_is_fitted__():
        booster_state = read_live_state(model.get_booster())
        return booster_state and (booster_state, repr(model.missing), callable(model.objective))
    if class_name == "xgboost.Booster":
        with suppress(ValueError):  # It is not fitted.
            return model.save_raw("ubj")
    return None


def _read_constraints(booster: Any, model: Ensemble) -> tuple[tuple[int, int], ...]:
    """Return the monotone constraints, which a live booster has but a saved model does not."""
    assert model.schema is not None
    match = re.search(r'"monotone_constraints":"([^"]*)"', booster.save_config())
    return read_constraints(match and match[1], model.schema)


def from_document(
    document: Any, options: Options, *, wrapper: Any = None, is_file: bool = True
) -> Ensemble:
    """Import a parsed JSON or UBJ `document`. If a newer version is unreadable, report that."""
    try:
        return _read_document(document, options, wrapper, is_file)
    except (MalformedModelError, UnsupportedLayoutError) as error:
        with wrap_parse_errors("an XGBoost model"):
            version = tuple(map(int, document["version"]))
        if version[:2] <= MAX_SUPPORTED_VERSION:
            raise
        raise InputError(
            f"The model was saved by XGBoost {_format_version(version)}, in a layout that cannot "
            f"be read. That is a newer release than {_format_version(MAX_SUPPORTED_VERSION)}, the "
            "newest that marginboost supports. Upgrade marginboost, or trace the model's scores as "
            "StagedScores."
        ) from error


def _format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@wrap_parse_errors("an XGBoost model")
def _read_document(document: Any, options: Options, wrapper: Any, is_file: bool) -> Ensemble:
    """Build an `Ensemble` from a parsed gbtree or dart document, rejecting unknown fields."""
    learner = document["learner"]
    booster = learner["gradient_booster"]
    params = learner["learner_model_param"]
    objective = learner["objective"]["name"]
    _require_tree_classifier(learner, options)
    model = booster.get("gbtree", booster)["model"]
    trees = model["trees"]
    if not trees:
        raise InputError("The XGBoost model has no rounds.")
    sections = {"learner": learner, "shape": params, "booster": booster, "model": model}
    for section, fields in (sections | {"tree": set().union(*trees)}).items():
        check_supported(f"a field of its {section}", fields, _SUPPORTED_FIELDS[section].split())
    check_supported("a booster", [booster["name"]], ("gbtree", "dart"))
    # A wrapper saves its metadata as an attribute. In version 1, that has parameters and labels.
    wrapper_metadata = json.loads(learner["attributes"].get("scikit_learn", "{}"))
    if options.missing is None and wrapper_metadata.get("missing") is not None:
        options = replace(options, missing=wrapper_metadata["missing"])
    is_custom = callable(getattr(wrapper, "objective", None))
    forest, value = _read_trees(trees)
    n_outputs = max(int(params["num_class"]), 1)
    if n_outputs > value.size:
        raise make_model_error("it has more classes than leaf values")

    is_log_odds = objective in _LOG_ODDS_OBJECTIVES and not is_custom
    factor = 0.5 if is_log_odds else 1.0
    # Detect dart by its weights. The booster's name and the weights' location vary by version.
    weight = np.asarray(booster.get("weight_drop", model.get("weight_drop", ())), np.float32)
    n_leaves = np.diff(forest.leaf_start)
    if len(weight):
        value *= np.repeat(weight, n_leaves)[:, None]
    trees_per_round = n_outputs * int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    leaves = Leaves.from_class_scores(
        model.get("iteration_indptr") or np.arange(0, len(trees) + 1, trees_per_round),
        forest.leaf_start,
        factor * value,
        np.repeat(model["tree_info"], n_leaves),
        factor * np.broadcast_to(_parse_intercept(params["base_score"], objective), n_outputs),
    )
    attributes = learner["attributes"]
    best_round = int(attributes.get("best_iteration", -1)) + 1
    # Without early stopping, version 1 records its last round as the best, and no best score.
    is_last_best = best_round == leaves.n_rounds and "best_score" in attributes
    stopped_early = 0 < best_round < leaves.n_rounds or is_last_best
    # Only a wrapper predicts with the best round. A booster uses every round.
    is_wrapped = wrapper is not None or (is_file and bool(wrapper_metadata))
    positive_weight = learner["objective"].get("reg_loss_param", {}).get("scale_pos_weight", 1)
    notes: tuple[str, ...] = ()
    if is_file and not is_wrapped and 0 < best_round < leaves.n_rounds:
        notes = (
            f"For this file, XGBoost's predict uses round {best_round} in R, but the last round, "
            f"{leaves.n_rounds}, in Python, which marginboost follows unless a round is chosen.",
        )
    is_custom |= objective == _CUSTOM_OBJECTIVE
    info = ModelInfo(
        CUSTOM_KIND if is_custom else f"XGBoost ({objective})",
        is_log_odds,
        prefixes_only=bool(len(weight)),
        early_stopping_round=best_round if stopped_early else None,
        offset_factor=factor,
        offset_replaces_intercept=True,
        deployed_round=best_round if is_wrapped and 0 < best_round < leaves.n_rounds else None,
        notes=notes,
        score_precision=FLOAT32_PRECISION,
        # Only a built-in objective applies `scale_pos_weight`.
        class_weights=None if is_custom else to_class_weights([1, positive_weight]),
    )
    if is_wrapped and objective in _RAW_OUTPUT:
        info = info.with_score_threshold(factor * _WRAPPER_THRESHOLD)
    schema, live = _read_schema(document, model, forest, options)
    classes = as_categories(wrapper_metadata.get("classes_") or range(max(n_outputs, 2)))
    ensemble = Ensemble(forest, leaves, classes, schema, info, live)
    return ensemble if options.missing is not None else _add_missing_value_check(ensemble)


def _require_tree_classifier(learner: Any, options: Options) -> None:
    """Raise `InputError` for a linear, multi-target, regression or ranking model."""
    objective = learner["objective"]["name"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise InputError("An XGBoost gblinear model keeps only its final weights, not its rounds.")
    if int(learner["learner_model_param"].get("num_target", 1)) > 1:
        raise make_not_classifier_error("A multilabel or multi-target XGBoost model")
    if "regressor" in learner["attributes"].get("scikit_learn", ""):
        raise make_not_classifier_error("XGBRegressor")
    if objective == _CUSTOM_OBJECTIVE and options.classes is None:
        raise InputError(
            f"This XGBoost model is a regressor ({objective}), so it has no margins. A classifier "
            "with a custom objective is saved under the same name; if it is one, pass its classes "
            "with ",
            *(make_option_reference("classes"), "."),
        )
    supported_objectives = {*_LOG_ODDS_OBJECTIVES, "binary:hinge", _CUSTOM_OBJECTIVE}
    if objective.startswith(("binary:", "multi:")):
        check_supported("an objective", [objective], supported_objectives)
    if objective not in supported_objectives:
        task = "ranker" if objective.startswith("rank:") else "regressor"
        raise make_not_classifier_error(f"An XGBoost {task} ({objective})")


def _parse_intercept(base_score: str, objective: str) -> Floats:
    intercept = np.array(json.loads(base_score), np.float32)
    if objective in _BASE_IS_PROBABILITY:
        # NumPy's float32 log is less exact than the C library's, which a rounded float64 matches.
        inverse_odds = 1 / intercept.clip(1e-6, 1 - 1e-6) - 1
        intercept = -np.log(inverse_odds, dtype=np.float64).astype(np.float32)
    return intercept.astype(np.float64)


def _read_trees(trees: list[Any]) -> tuple[Forest, Floats]:
    """Return the forest and its leaf values, of shape (leaves, width)."""
    tree_sizes = [len(tree["left_children"]) for tree in trees]

    def concatenate_field(key: str, dtype: Any) -> Array:
        tree_arrays = [tree[key] for tree in trees]
        if list(map(len, tree_arrays)) != tree_sizes:
            raise make_model_error("its node arrays differ in length")
        with np.errstate(over="ignore", invalid="ignore"):
            return np.concatenate(tree_arrays, dtype=dtype, casting="unsafe")

    def read_statistic(key: str) -> Array | None:
        is_complete = [len(tree.get(key, ())) for tree in trees] == tree_sizes
        return concatenate_field(key, np.float32) if is_complete else None

    left = concatenate_field("left_children", np.int64)
    right = concatenate_field("right_children", np.int64)
    condition = concatenate_field("split_conditions", np.float32)
    category_set, sets = _read_category_sets(trees, compute_offsets(tree_sizes))
    is_leaf = left == _NO_CHILD
    is_swapped = category_set != NUMERIC  # XGBoost's sets list the codes that go right.
    if "split_type" in trees[0]:
        split_types = concatenate_field("split_type", np.int64)[~is_leaf]
        check_supported("a split type", np.unique(split_types).tolist(), _SPLIT_TYPES)
        if ((split_types == _CATEGORICAL_SPLIT) != is_swapped[~is_leaf]).any():
            raise make_model_error("its categorical splits and their sets do not match")
    forest, leaf_nodes = build_forest(
        tree_sizes,
        is_leaf=is_leaf,
        left=np.where(is_swapped, right, left),
        right=np.where(is_swapped, left, right),
        feature=concatenate_field("split_indices", np.int64),
        threshold=convert_float32_lt(condition),
        missing_left=concatenate_field("default_left", bool) != is_swapped,
        category_set=category_set,
        sets=sets,
        cover=read_statistic("sum_hessian"),
        gain=read_statistic("loss_changes"),
    )
    width = int(trees[0]["tree_param"]["size_leaf_vector"])
    if width > 1:
        value = np.concatenate([_read_vector_leaves(tree, width) for tree in trees])
    else:
        value = condition[:, None]
    return forest, value[leaf_nodes].astype(np.float64)


def _read_vector_leaves(tree: Any, width: int) -> Array:
    """Return the vector leaf values of `tree`, of shape (nodes, width)."""
    is_leaf = np.asarray(tree["left_children"]) == _NO_CHILD
    if "leaf_weights" not in tree:
        return np.asarray(tree["base_weights"], np.float32).reshape(len(is_leaf), width)
    rows = np.where(is_leaf, tree["right_children"], 0)
    if rows.min() < 0:
        raise make_model_error("a leaf index is out of range")
    return np.asarray(tree["leaf_weights"], np.float32).reshape(-1, width)[rows]


def _read_category_sets(trees: list[Any], tree_start: Ints) -> tuple[Ints, list[Any]]:
    """Return each node's set index, or `NUMERIC`, and the category codes of each set."""
    category_set = np.full(tree_start[-1], NUMERIC)
    sets = list[Any]()
    for index, tree in enumerate(trees):
        nodes = tree.get("categories_nodes", ())
        if not len(nodes):
            continue
        tree_sets = category_set[tree_start[index] : tree_start[index + 1]]
        tree_sets[np.asarray(nodes)] = len(sets) + np.arange(len(nodes))
        codes = tree["categories"]
        bounds = compute_offsets(tree["categories_sizes"])
        if bounds[-1] != len(codes) or not np.array_equal(bounds[:-1], tree["categories_segments"]):
            raise make_model_error("its category set boundaries are inconsistent")
        sets += [codes[start:stop] for start, stop in pairwise(bounds.tolist())]
    return category_set, sets


def _compute_native_score(booster: Any, n_rounds: int, missing: float | None, X: Any) -> Any:
    """Return XGBoost's raw margins after `n_rounds` rounds, or after all if it is 0."""
    return booster.inplace_predict(
        X,
        iteration_range=(0, n_rounds),  # With 0, every round.
        predict_type="margin",
        missing=np.nan if missing is None else missing,
        validate_features=False,
    )


def predict_float32_proba(model: Ensemble, X: Any, n_threads: int) -> Array:
    """Return `XGBClassifier.predict_proba`, with the float32 rounding of each of its operations.

    An isotonic calibrator is steep enough to turn a rounding error into another decision.
    """
    leaves, bound = model.leaves, model.bind_rows(X)
    values = (leaves.value / model.info.offset_factor).astype(np.float32)
    intercept = (bound.intercept / model.info.offset_factor).astype(np.float32)
    tree_starts = leaves.leaf_start[: leaves.round_start[model.deployed_round]].tolist()
    raw = np.repeat(intercept[:, None], bound.n_rows, axis=1)

    def add_chunk(rows: RowIndex) -> None:
        chunk = raw[:, rows]  # A view, since `rows` is a slice.
        for start, leaf_indices in zip(tree_starts, bound.find_leaves(rows), strict=False):
            first_output = leaves.output[start] if values.shape[1] == 1 else 0
            outputs = slice(first_output, first_output + values.shape[1])
            chunk[outputs] += values[start:].take(leaf_indices, axis=0).T

    list(map_in_order(add_chunk, bound.split_chunks(), n_threads))
    if len(raw) == 1:
        from scipy.special import expit  # It calls the C library's expf, as XGBoost does.

        positive = expit(raw[0])
        return np.column_stack([1 - positive, positive])
    # A rounded float64 is closer to expf than NumPy's float32 exp is.
    odds = np.exp(raw - raw.max(axis=0), dtype=np.float64).astype(np.float32)
    return np.asarray(odds / odds.sum(axis=0, dtype=np.float64).astype(np.float32)).T


def _read_schema(
    document: Any, model: Any, forest: Forest, options: Options
) -> tuple[Schema, LiveModel]:
    """Return the input schema, and the `LiveModel` that validates each table."""
    learner = document["learner"]
    n_features = validate_n_features(learner["learner_model_param"]["num_feature"])
    names = tuple(map(str, learner.get("feature_names", ()))) or None
    default = Feature()
    if options.missing is not None and not np.isnan(options.missing):
        default = Feature(rewrites=((*convert_float32_eq(options.missing), np.nan),))
    features = [default] * n_features
    # No value is below minus infinity, but that value itself would satisfy `x <= threshold`.
    for index in np.unique(forest.feature[forest.threshold == -np.inf]):
        features[index] = Feature(rewrites=(*default.rewrites, (-np.inf, -np.inf, _FLOAT64_MIN)))
    split_codes = forest.list_split_categories() if options.categories else {}
    overrides = options.resolve_categories(names, n_features, split_codes)
    categories = _read_categories(model, document["version"]) | overrides
    for index, values in categories.items():
        features[index] = replace(default, levels=values, unseen=-1.0)
    feature_types = enumerate(learner.get("feature_types", ()))
    unresolved = [index for index, code in feature_types if code == "c" and index not in categories]
    for index in unresolved:
        features[index] = replace(default, is_untyped=True)
    is_numbered = names == tuple(map(str, range(n_features)))
    schema = Schema(
        tuple(features),
        None if is_numbered else names,
        absent="missing",
        arrays_hold_codes=True,
        is_foreign=True,
        is_numbered=is_numbered,
    )
    prepare = partial(_require_codes, schema, unresolved) if unresolved else None
    return schema, LiveModel(prepare)


def _read_categories(model: Any, version: Any) -> dict[int, tuple[Category, ...]]:
    """Return the stored categories by feature index, omitting any that may be truncated."""
    categories = {}
    for index, encoding in enumerate(model.get("cats", {}).get("enc", ())):
        check_supported("a field of its categories", encoding, _CATEGORY_FIELDS)
        # Before version 3.5, text is under "values" too, as signed bytes.
        values = encoding["utf8_bytes"] if "utf8_bytes" in encoding else encoding["values"]
        if "offsets" not in encoding:
            if len(values):
                categories[index] = as_categories(values)
            continue
        if len(encoding["offsets"]) < 2:  # A numeric feature.
            continue
        text = np.asarray(values).astype(np.uint8).tobytes()
        if text.isascii() or tuple(version) >= (3, 4):  # Earlier ones truncate non-ASCII text.
            spans = pairwise(encoding["offsets"])
            categories[index] = tuple(text[start:stop].decode() for start, stop in spans)
    return categories


def _require_codes(schema: Schema, features: list[int], X: Any) -> Any:
    """Return `X`, or raise `InputError` if encoding `features` needs unrecorded categories."""
    table = as_table(X)
    indices = schema.locate_features(table)[features].tolist()
    are_categorical = (isinstance(table.get_column(i), Categorical) for i in indices)
    if (schema.names and table.names) or (not table.is_matrix and any(are_categorical)):
        columns = [schema.names[i] if schema.names else i for i in features]
        raise InputError(
            f"This XGBoost model does not store all categories of {format_values(columns)}. "
            "Pass each column's categories, in training order, with ",
            *(make_option_reference("categories"), ", or pass X as an array of category codes."),
        )
    return X


def _as_validated_frame(X: Any, schema: Schema) -> Any:
    """Return `X` with category dtypes. Reject unseen categories, which XGBoost may miscode."""
    frame = as_categorical_frame(X, schema)
    for index in schema.converted_indices if is_pandas(frame, "DataFrame") else ():
        seen = schema.features[index].levels
        if seen is not None and not set(frame.iloc[:, index].cat.categories) <= set(seen):
            raise InputError("The frame has a category that the model never saw.")
    return frame


class _NotANumber(float):
    """A NaN whose `repr` is valid Python and whose `str` is a valid command-line value."""

    def __repr__(self) -> str:
        return "float('nan')"

    def __str__(self) -> str:
        return "nan"


def _add_missing_value_check(model: Ensemble) -> Ensemble:
    """Return a copy of `model` that rejects a table with an unrecorded `missing=` value.

    XGBoost boosters and files do not record that value, but node covers record the routing of the
    training rows. If new rows match the covers only when a frequent value is read as missing, then
    training treated that value as missing.
    """
    if model.forest is None or model.forest.cover is None:
        return model
    n_rounds = max(int(np.searchsorted(model.leaves.round_start, _MAX_TREES, "right")) - 1, 1)
    check = _MissingValueCheck(model.truncate_rounds(n_rounds), model.live.prepare)
    return model.copy_with(live=replace(model.live, prepare=check))


@dataclass(frozen=True, eq=False)
class _MissingValueCheck:
    """A `LiveModel.prepare` that returns its input or raises `InputError`.

    Attributes
    ----------
    model : Ensemble
        The first rounds of the imported model.
    previous_step : callable, optional
        The `prepare` that this one wraps.
    ordinary_values : set of float
        The values that an earlier table has shown not to be missing.
    """

    model: Ensemble
    previous_step: Callable[[Any], Any] | None
    ordinary_values: set[float] = field(default_factory=set)

    def __call__(self, X: Any) -> Any:
        if self.previous_step is not None:
            X = self.previous_step(X)
        forest, schema = self.model.forest, self.model.schema
        assert forest is not None
        assert schema is not None
        table = as_table(X)
        features = forest.used_features
        if table.n_rows < _MIN_ROWS or not len(features):
            return X
        rows = np.linspace(0, table.n_rows - 1, min(table.n_rows, _MAX_ROWS)).astype(np.intp)
        values = Matrix(table, schema, features).read_block(rows)
        is_numeric = ~np.isin(features, forest.feature[forest.category_set != NUMERIC])
        is_numeric &= [schema.features[feature].levels is None for feature in features]
        for candidate in _find_candidates(values[is_numeric]):
            if candidate in self.ordinary_values:
                continue
            is_candidate = (values == candidate) & is_numeric[:, None]
            feature = _find_affected_feature(self.model, values, is_candidate)
            if feature is not None:
                column = table.describe_column(int(schema.locate_features(table)[feature]))
                raise _make_missing_value_error(column, candidate)
            self.ordinary_values.add(candidate)
        return X


def _find_candidates(values: Floats) -> list[float]:
    """Return the values that could encode missing cells in `values` of shape (features, rows)."""
    minima = np.fmin.reduce(values, axis=1)
    maxima = np.fmax.reduce(values, axis=1)
    counts: dict[float, int] = {}
    for sentinels, is_plausible in (
        (np.zeros(len(values)), True),
        (minima, minima < 0),
        (maxima, maxima >= _MIN_POSITIVE_SENTINEL),
    ):
        repeat_counts = (values == sentinels[:, None]).sum(axis=1)
        for index in np.flatnonzero(is_plausible & (repeat_counts >= _MIN_REPEATS)):
            value = float(sentinels[index])
            counts[value] = counts.get(value, 0) + int(repeat_counts[index])
    return sorted(counts, key=counts.__getitem__, reverse=True)[:_MAX_CANDIDATES]


def _find_affected_feature(model: Ensemble, values: Floats, is_candidate: Bools) -> int | None:
    """Return a feature whose covers fit only if the cells in `is_candidate` are missing."""
    forest = model.forest
    assert forest is not None
    chi2_numeric, _ = _compute_discrepancies(model, values)
    if chi2_numeric.max() < _MIN_CHI_SQUARE_GAIN:
        return None
    chi2_missing, n_visits = _compute_discrepancies(model, np.where(is_candidate, np.nan, values))
    fractions = is_candidate.mean(axis=1)
    for index in np.argsort(chi2_missing - chi2_numeric):
        feature = int(forest.used_features[index])
        has_both_directions = len(set(forest.missing_left[forest.feature == feature])) > 1
        min_ratio = _MIN_RATIO_WITH_LEARNED_DIRECTIONS if has_both_directions else _MIN_RATIO
        if (
            0 < fractions[index] < _MAX_FRACTION
            and chi2_numeric[index] - chi2_missing[index] > _MIN_CHI_SQUARE_GAIN
            and chi2_numeric[index] > min_ratio * chi2_missing[index]
            and chi2_missing[index] < _MAX_DISCREPANCY * n_visits[index]
        ):
            return feature
    return None


def _compute_discrepancies(model: Ensemble, values: Floats) -> tuple[Floats, Floats]:
    """Compare the fraction of rows that goes left at each split with the covers' fraction.

    Returns
    -------
    chi_square : ndarray of shape (used features,)
        The sum over a feature's splits of rows times the squared difference of arcsine fractions.
    n_visits : ndarray of shape (used features,)
        The sum of those rows.
    """
    forest = model.forest
    assert forest is not None
    leaf_indices = TreePredictor(forest).find_leaves(values)
    splits = compare_with_covers(forest, leaf_indices, compute_hessians(model, leaf_indices))
    chi_square = np.bincount(splits.features, splits.n_rows * splits.squared_angles, len(values))
    n_visits = np.bincount(splits.features, splits.n_rows, len(values))
    return chi_square.astype(np.float64), n_visits.astype(np.float64)


def _make_missing_value_error(column: str, value: float) -> InputError:
    return InputError(
        f"{column} has the value {value:.9g}, and the model's node covers fit these rows only if "
        "that value is missing. An XGBoost booster or file does not record the missing value of "
        "its training. Pass it with ",
        make_option_reference("missing", int(value) if value.is_integer() else value),
        ". If training had no such value, use ",
        make_option_reference("missing", _NotANumber("nan")),
        ".",
    )
