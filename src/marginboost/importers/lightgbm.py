"""Importer for LightGBM's scikit-learn wrappers, boosters and text files."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from marginboost.ensemble.class_weights import (
    ClassWeights,
    multiply_class_weights,
    parse_class_weights,
    to_class_weights,
)
from marginboost.ensemble.forest import LEAF, NUMERIC, Forest, build_forest, make_model_error
from marginboost.ensemble.info import LiveModel, ModelInfo
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.predictor import TreePredictor
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.staged import StagedScores
from marginboost.importers.import_options import Options, as_categories, make_option_reference
from marginboost.importers.native import Verifier, as_categorical_frame, as_float64, save_to_bytes
from marginboost.importers.parsing import (
    build_per_output_leaves,
    check_supported,
    concatenate_ranges,
    find_set_bits,
    make_not_classifier_error,
    make_not_fitted_error,
    read_constraints,
    wrap_parse_errors,
)
from marginboost.importers.split_thresholds import convert_zeroed_le
from marginboost.importers.stored_boosters import StoredLightGBMBooster
from marginboost.sources.columns import Categorical, Category
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import Table, as_table, get_column_names
from marginboost.sources.unseen import is_majority
from marginboost.utils.arrays import Array, Floats, Ints, compute_offsets
from marginboost.utils.errors import InputError, format_values

_HEADER_FIELDS = {
    *("", "tree", "version", "num_class", "num_tree_per_iteration", "label_index", "objective"),
    *("max_feature_idx", "average_output", "feature_names", "feature_infos", "tree_sizes"),
    *("monotone_constraints", "boost_from_average"),
}
_TREE_FIELDS = {
    *("Tree", "num_leaves", "num_cat", "split_feature", "split_gain", "threshold", "shrinkage"),
    *("decision_type", "left_child", "right_child", "leaf_value", "leaf_weight", "leaf_count"),
    *("internal_value", "internal_weight", "internal_count", "cat_boundaries", "cat_threshold"),
    *("is_linear", "leaf_const", "num_features", "leaf_features", "leaf_coeff", "leaf_parent"),
}

_LOG_ODDS_OBJECTIVES = {"binary", "cross_entropy", "multiclass"}
_OTHER_OBJECTIVES = {"multiclassova", "cross_entropy_lambda", "custom"}
_RANKERS = {"lambdarank", "rank_xendcg"}
_LAMBDA_KIND = "LightGBM (cross_entropy_lambda)"
# The output of that objective is log(1 + exp(raw)), which the wrapper compares with 0.5.
_LAMBDA_THRESHOLD = math.log(math.expm1(0.5))
_ALL_ROUNDS = -1
# A split's `decision_type` holds two flags, then the missing value type.
_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_MISSING_NONE, _MISSING_ZERO, _MISSING_NAN = _MISSING_TYPES = range(3)

_ZERO_THRESHOLD = float(np.float32(1e-35))  # LightGBM reads smaller magnitudes as zero.

_ZERO_AS_MISSING = Feature(rewrites=((-_ZERO_THRESHOLD, _ZERO_THRESHOLD, np.nan),))
_CATEGORY_CODE = Feature(rewrites=((float(np.nextafter(-1, 0)), 0.0, 0.0),))  # Codes are truncated.
_MAX_EXACT_FLOAT32 = 2**24

type _CategoryList = tuple[Category, ...]


class _ModelText:
    """A model in LightGBM's text format, split into fields.

    Attributes
    ----------
    trees : dict
        For each key, its line in every tree that has one.
    pandas_categories : list of list, optional
        The categories of each categorical column of the training frame, in order. None if the
        model was not trained directly on a frame.
    """

    def __init__(self, text: str) -> None:
        body, parameters, footer = _split_sections(text)
        header, _, trees = body.partition("\nTree=")
        self.header = dict(line.partition("=")[::2] for line in header.split("\n"))
        self.parameters = dict(re.findall(r"^\[(\w+): (.*)\]$", parameters, re.MULTILINE))
        self.trees: dict[str, list[str]] = defaultdict(list)
        for line in trees.split("\n"):
            key, _, value = line.partition("=")
            self.trees[key].append(value)
        self.n_trees = len(self.trees["num_leaves"])
        check_supported("a field", self.header, _HEADER_FIELDS)
        check_supported("a field of its trees", filter(str.isidentifier, self.trees), _TREE_FIELDS)
        check_supported("a format", [self.header.get("version", "v2")], ("v2", "v3", "v4"))
        sizes = self.header.get("tree_sizes")  # LightGBM needs it only to read trees in parallel.
        if sizes is not None and self.n_trees != len(sizes.split()):
            raise make_model_error("some of its trees are absent")
        if not self.n_trees:
            raise InputError("The LightGBM model has no rounds.")
        # Only the Python package writes this last line.
        footer = footer.rpartition("end of parser")[2].strip() or "pandas_categorical:null"
        categories = footer.partition("pandas_categorical:")[2]
        self.pandas_categories: list[list[Any]] | None = json.loads(categories)

    def parse_field(self, key: str, dtype: Any, counts: Ints) -> Array:
        """Return the field `key` of all trees, concatenated. Tree i needs `counts[i]` values."""
        lines = self.trees[key]
        if key in {"leaf_features", "leaf_coeff"}:  # Only these have runs of spaces.
            lines = [" ".join(line.split()) for line in lines]
        lengths = [line.count(" ") + 1 if line else 0 for line in lines]
        field_text = " ".join(lines).strip()
        values = np.fromstring(field_text, dtype, sep=" ") if field_text else np.zeros(0, dtype)
        if lengths != counts.tolist() or len(values) != sum(lengths):
            raise make_model_error(f"a tree's {key} has the wrong length")
        return values

    def parse_optional_field(self, key: str, counts: Ints) -> Array | None:
        """Return a field that prediction does not need, or None unless it is complete."""
        try:
            return self.parse_field(key, np.float64, counts)
        except ValueError:
            return None


def _split_sections(text: str) -> tuple[str, str, str]:
    """Return the header with the trees, the parameters, and the footer.

    The end markers show that a file is complete. Early files in format v2 lack one or both
    of them.
    """
    body, has_end, remainder = text.partition("\nend of trees\n")
    parameters, has_parameters, footer = remainder.partition("\nend of parameters\n")
    if has_end and has_parameters:
        return body, parameters, footer
    is_early_format = not re.search(r"^version=(?!v2$)", text.partition("\nTree=")[0], re.MULTILINE)
    importances = re.search(r"\nfeature[ _]importances:\n", text)
    if not has_end and importances:  # They follow the trees, so no tree is truncated.
        body, remainder = text[: importances.start()], text[importances.end() :]
    elif not is_early_format or not (has_end or _has_complete_last_tree(text)):
        raise make_model_error("the LightGBM text is cut off")
    if "\nparameters:\n" in remainder and "\nend of parameters\n" not in remainder:
        raise make_model_error("the LightGBM text is cut off")
    _, marker, categories = remainder.partition("pandas_categorical:")
    return body, remainder, marker + categories


def _has_complete_last_tree(text: str) -> bool:
    """Return whether the last tree is complete and `tree_sizes` can validate the tree count."""
    return "\ntree_sizes=" in text and bool(re.search(r"\nshrinkage=\S+\n\s*$", text))


def from_wrapper(model: Any, options: Options) -> Model:
    """Import the wrapper's booster, and add the wrapper's classes and class weights."""
    if not model.__sklearn_is_fitted__():
        raise make_not_fitted_error(model)
    if len(model.classes_) < 2:
        raise InputError("The LightGBM model was fitted on one class, so it has no margins.")
    imported_model = from_booster(model.booster_, options)
    classes = as_categories(model.classes_)
    # The wrapper turns `class_weight` into row weights, so the booster does not record it.
    wrapper_weights = parse_class_weights(model.class_weight, classes)
    weights = multiply_class_weights(wrapper_weights, imported_model.info.class_weights)
    info = replace(imported_model.info, class_weights=weights)
    if info.kind == _LAMBDA_KIND:
        info = info.with_score_threshold(_LAMBDA_THRESHOLD)
    return imported_model.copy_with(classes=classes, info=info)


def from_booster(booster: Any, options: Options) -> Model:
    if not isinstance(booster, StoredLightGBMBooster):
        return from_text(_serialize_booster(booster), options, booster.best_iteration, booster)
    with wrap_parse_errors("a LightGBM model"):
        return from_text(booster.state["_handle"], options, booster.state["best_iteration"])


def _serialize_booster(booster: Any) -> str:
    """Return the text of all rounds. `model_to_string` serializes a model over 1 MiB twice."""
    from lightgbm.basic import LightGBMError

    try:
        model_bytes = save_to_bytes(partial(booster.save_model, num_iteration=_ALL_ROUNDS))
    except OSError, LightGBMError:  # There is no temporary directory that LightGBM can write in.
        return str(booster.model_to_string(num_iteration=_ALL_ROUNDS))
    return model_bytes.decode()


@wrap_parse_errors("a LightGBM model")
def from_text(content: str, options: Options, best_round: int = 0, booster: Any = None) -> Model:
    """Parse a text model as an `Ensemble`, or as `StagedScores` if it has linear leaves."""
    options.reject_options("LightGBM", "missing")
    text = _ModelText(content)
    n_outputs = int(text.header["num_tree_per_iteration"])
    if not 0 < n_outputs <= text.n_trees or text.n_trees % n_outputs:
        raise make_model_error("its tree count is inconsistent with num_tree_per_iteration")
    n_rounds = text.n_trees // n_outputs
    is_forest = "average_output" in text.header
    info = replace(
        _read_objective(text.header.get("objective", "custom")),
        prefixes_only=is_forest or text.parameters.get("boosting") == "dart",
        early_stopping_round=best_round if 0 < best_round <= n_rounds else None,
        deployed_round=best_round if 0 < best_round < n_rounds else None,
        class_weights=_read_class_weights(text),
    )
    if is_forest:
        info = replace(info, link="averaged softmax", n_averaged_rounds=n_rounds)
    factor = info.offset_factor / info.n_averaged_rounds

    n_leaves = text.parse_field("num_leaves", np.int64, np.ones(text.n_trees, int))
    value = text.parse_field("leaf_value", np.float64, n_leaves)  # Also validates `n_leaves`.
    forest, leaf_order, zero_is_missing = _read_trees(text, n_leaves)
    schema, live = _read_schema(text, zero_is_missing, options)
    constraints = read_constraints(text.header.get("monotone_constraints"), schema)
    info = replace(info, monotone_constraints=constraints)
    intercept = np.zeros(n_outputs)  # The prior is part of round 1's leaves.
    leaves = build_per_output_leaves(forest, factor * value[leaf_order, None], intercept)
    if booster is not None:
        # LightGBM cannot match the categories in `options` by value, so it receives codes.
        converters = [as_float64] if options.categories else [as_categorical_frame, as_float64]
        native_score = partial(booster.predict, raw_score=True)
        live = replace(live, verify=Verifier(native_score, converters, factor))
    classes = tuple(range(max(n_outputs, 2)))
    model = Ensemble(forest, leaves, classes, schema, info, live)
    if "1" not in text.trees.get("is_linear", ()):
        return model
    linear_leaves = _read_linear_leaves(text, n_leaves, value, len(schema.features))
    arguments = forest, schema, live, linear_leaves, leaf_order, n_outputs, factor
    stages = partial(_iter_linear_scores, *arguments)
    return StagedScores(stages, None, classes, schema=schema, info=info, live=live)


def _read_class_weights(text: _ModelText) -> ClassWeights:
    """Return the product of the class weights and the per-class bagging fractions."""
    objective, parameters = text.header.get("objective", "").partition(" ")[0], text.parameters
    is_balanced = parameters.get("is_unbalance") == "1"
    if objective != "binary":  # Only this other one reads a setting that differs between classes.
        return "balanced" if is_balanced and objective == "multiclassova" else None
    weights = to_class_weights([1, float(parameters.get("scale_pos_weight", 1))])
    fractions = None
    is_goss = "goss" in (parameters.get("boosting"), parameters.get("data_sample_strategy"))
    if int(parameters.get("bagging_freq", 0)) > 0 and not is_goss:
        keys = "neg_bagging_fraction", "pos_bagging_fraction"
        fractions = to_class_weights(float(parameters.get(key, 1)) for key in keys)
    return multiply_class_weights("balanced" if is_balanced else weights, fractions)


def _read_objective(line: str) -> ModelInfo:
    """Derive the score scale from the `objective` line, rejecting regressors and rankers."""
    name, *settings = line.split()
    if name not in _LOG_ODDS_OBJECTIVES | _OTHER_OBJECTIVES:
        task = "ranker" if name in _RANKERS else "regressor"
        raise make_not_classifier_error(f"A LightGBM {task} ({name})")
    slope = float(dict(item.split(":") for item in settings).get("sigmoid", 1))
    if not slope > 0:
        raise make_model_error("its sigmoid is not positive")
    factor = slope / 2 if name in {*_LOG_ODDS_OBJECTIVES, "multiclassova"} else 1.0
    return ModelInfo(f"LightGBM ({name})", name in _LOG_ODDS_OBJECTIVES, offset_factor=factor)


def _read_trees(text: _ModelText, n_leaves: Ints) -> tuple[Forest, Ints, Ints]:
    """Return the forest, each leaf's index in `text`, and the features where zero is missing."""
    n_splits = n_leaves - 1
    keys = ("split_feature", "decision_type", "left_child", "right_child")
    feature, decision, left, right = (text.parse_field(key, np.int64, n_splits) for key in keys)
    threshold = text.parse_field("threshold", np.float64, n_splits)
    is_categorical = decision & _CATEGORICAL > 0
    na_type = decision >> 2
    check_supported("a split type", np.unique(na_type).tolist(), _MISSING_TYPES)
    zero_is_missing = np.unique(feature[~is_categorical & (na_type == _MISSING_ZERO)])
    if np.isin(feature[na_type == _MISSING_NAN], zero_is_missing).any():
        raise InputError("The LightGBM model was trained both with and without zero_as_missing.")
    missing_left = np.where(na_type == _MISSING_NONE, threshold >= 0, decision & _DEFAULT_LEFT > 0)

    # Each tree's nodes are laid out as its splits, then its leaves.
    tree_sizes = n_splits + n_leaves
    leaf_offset = np.repeat(n_splits, n_splits)
    is_leaf = concatenate_ranges(tree_sizes) >= np.repeat(n_splits, tree_sizes)
    if (np.maximum(left, right) >= leaf_offset).any():
        raise make_model_error("a child index is out of range")

    def to_nodes(split_values: Array) -> Array:
        values = np.full(len(is_leaf), LEAF, split_values.dtype)
        values[~is_leaf] = split_values
        return values

    n_sets = text.parse_field("num_cat", np.int64, np.ones(text.n_trees, int))
    sets = _read_category_sets(text, n_sets)
    tree = np.repeat(np.arange(text.n_trees), n_splits)
    set_index = np.where(is_categorical, threshold, 0)
    if not ((set_index >= 0) & (set_index < n_sets[tree]))[is_categorical].all():
        raise make_model_error("a category set index is out of range")
    first_set = compute_offsets(n_sets)[tree]
    category_set = np.where(is_categorical, first_set + set_index.astype(int), NUMERIC)
    gain = text.parse_optional_field("split_gain", n_splits)
    forest, leaf_nodes = build_forest(
        tree_sizes,
        is_leaf=is_leaf,
        left=to_nodes(np.where(left < 0, leaf_offset + ~left, left)),
        right=to_nodes(np.where(right < 0, leaf_offset + ~right, right)),
        feature=to_nodes(feature),
        threshold=to_nodes(convert_zeroed_le(threshold, _ZERO_THRESHOLD)),
        missing_left=to_nodes(missing_left & ~is_categorical),
        category_set=to_nodes(category_set),
        sets=sets,
        gain=None if gain is None else to_nodes(gain),
    )
    leaf_order = compute_offsets(is_leaf)[leaf_nodes]
    leaf_counts = text.parse_optional_field("leaf_count", n_leaves)
    if leaf_counts is not None:
        forest = forest.with_leaf_covers(leaf_counts[leaf_order])
    return forest, leaf_order, zero_is_missing


def _read_category_sets(text: _ModelText, n_sets: Ints) -> list[Ints]:
    """Decode the bitsets of all trees into one array of category codes per set."""
    n_sets = n_sets[n_sets != 0]
    bounds = text.parse_field("cat_boundaries", np.int64, n_sets + 1)
    word_counts = np.delete(np.diff(bounds), compute_offsets(n_sets + 1)[1:-1] - 1)
    words = text.parse_field("cat_threshold", np.int64, bounds[compute_offsets(n_sets + 1)[1:] - 1])
    if (word_counts < 0).any() or word_counts.sum() != len(words):
        raise make_model_error("its category set boundaries are inconsistent")
    spans = pairwise(compute_offsets(word_counts).tolist())
    return [find_set_bits(words[start:stop]) for start, stop in spans]


@dataclass(frozen=True)
class _LinearLeaves:
    """A linear function for each leaf, and the value that replaces it if an input is missing."""

    constant: Floats
    term_start: Ints
    feature: Ints
    coefficient: Floats
    fallback: Floats

    def predict_rows(self, leaf: Ints, values: Floats) -> Floats:
        """Return the output of each row in its `leaf`. `values` has shape (features, rows)."""
        output = self.constant[leaf]
        n_terms = self.term_start[leaf + 1] - self.term_start[leaf]
        for term_index in range(n_terms.max(initial=0)):
            rows = np.flatnonzero(n_terms > term_index)
            term = self.term_start[leaf[rows]] + term_index
            output[rows] += self.coefficient[term] * values[self.feature[term], rows]
        return np.where(np.isnan(output), self.fallback[leaf], output)


def _read_linear_leaves(
    text: _ModelText, n_leaves: Ints, value: Floats, n_features: int
) -> _LinearLeaves:
    """Parse the constant, feature indices and coefficients of each leaf's linear model."""
    n_terms = text.parse_field("num_features", np.int64, n_leaves)
    terms_per_tree = np.add.reduceat(n_terms, compute_offsets(n_leaves)[:-1])
    feature = text.parse_field("leaf_features", np.int64, terms_per_tree)
    if n_terms.min() < 0 or ((feature < 0) | (feature >= n_features)).any():
        raise make_model_error("a feature index is out of range")
    constant = text.parse_field("leaf_const", np.float64, n_leaves)
    coefficient = text.parse_field("leaf_coeff", np.float64, terms_per_tree)
    return _LinearLeaves(constant, compute_offsets(n_terms), feature, coefficient, value)


def _iter_linear_scores(
    forest: Forest,
    schema: Schema,
    live: LiveModel,
    linear: _LinearLeaves,
    leaf_order: Ints,
    n_outputs: int,
    factor: float,
    X: Any,
) -> Iterator[Floats]:
    """Yield the cumulative (rows, outputs) scores after each round, in one reused array."""
    table = as_table(X)
    rows = slice(0, table.n_rows)
    features = np.union1d(forest.used_features, linear.feature)
    values = Matrix(table, live.resolve_schema(table, schema), features).read_block(rows)
    linear = replace(linear, feature=np.searchsorted(features, linear.feature))
    scores = np.zeros((table.n_rows, n_outputs))
    for first_tree in range(0, forest.n_trees, n_outputs):
        trees = forest.slice_trees(first_tree, first_tree + n_outputs)
        tree_values = values[np.searchsorted(features, trees.used_features)]
        for output, leaf in enumerate(TreePredictor(trees).find_leaves(tree_values)):
            text_index = leaf_order[forest.leaf_start[first_tree + output] + leaf]
            scores[:, output] += factor * linear.predict_rows(text_index, values)
        yield scores


def _read_schema(
    text: _ModelText, zero_is_missing: Ints, options: Options
) -> tuple[Schema, LiveModel]:
    """Return the input schema, and the `LiveModel` that preprocesses each table."""
    feature_names = tuple(text.header["feature_names"].split(" "))
    ranges = text.header["feature_infos"].split()
    if not len(feature_names) == len(ranges) == int(text.header["max_feature_idx"]) + 1:
        raise make_model_error("its feature names and its features differ in number")
    is_numbered = feature_names == tuple(map(str, range(len(feature_names))))
    is_unnamed = feature_names == tuple(f"Column_{index}" for index in range(len(feature_names)))
    names = None if is_numbered or is_unnamed else feature_names
    # A numeric feature has a range in brackets. A categorical one has codes, with -1 for rare ones.
    model_codes = {
        index: set(map(int, entry.split(":"))) - {-1}
        for index, entry in enumerate(ranges)
        if entry != "none" and not entry.startswith("[")
    }
    declared_ids = text.parameters.get("categorical_feature", "").split(",")
    categorical = sorted({int(item) for item in declared_ids if item.isdecimal()} | {*model_codes})
    features = [Feature()] * len(feature_names)
    for index in zero_is_missing.tolist():
        features[index] = _ZERO_AS_MISSING
    for index in categorical:
        features[index] = _CATEGORY_CODE
    schema = Schema(
        tuple(features),
        names,
        spaces_as_underscores=True,
        arrays_hold_codes=True,
        is_foreign=True,
        is_numbered=is_numbered,
    )
    live = LiveModel(_cast_integers)
    if options.categories is not None:
        column_categories = {
            column.replace(" ", "_") if isinstance(column, str) else column: categories
            for column, categories in options.categories.items()
        }
        # A model trained on a data frame has the frame's codes, which start at 0 even if 0 is rare.
        feature_categories = Options(categories=column_categories).resolve_categories(
            names, len(feature_names), model_codes, lists_every_code=not text.pandas_categories
        )
        return _with_categories(schema, feature_categories), live
    if text.pandas_categories is None and model_codes:
        choose_schema = partial(_use_table_categories, schema, model_codes)
        return _mark_untyped(schema, model_codes), replace(live, choose_schema=choose_schema)
    if not text.pandas_categories:
        return schema, live
    categories = [as_categories(values) for values in text.pandas_categories]
    live = replace(live, choose_schema=partial(_assign_categories, schema, categorical, categories))
    if len(categorical) == len(categories):
        return _with_categories(schema, dict(zip(categorical, categories, strict=True))), live
    return _mark_untyped(schema, range(len(feature_names))), live


def _with_categories(schema: Schema, mapping: Mapping[int, _CategoryList]) -> Schema:
    features = {i: replace(schema.features[i], levels=values) for i, values in mapping.items()}
    return schema.with_features(features)


def _mark_untyped(schema: Schema, indices: Iterable[int]) -> Schema:
    return schema.with_features({i: replace(schema.features[i], is_untyped=True) for i in indices})


def _cast_integers(X: Any) -> Any:
    """Cast an integer array, but not an integer frame, to float32, as LightGBM does."""
    if get_column_names(X):
        return X
    data = as_table(X).data
    is_integer = isinstance(data, np.ndarray) and data.dtype.kind in "iu"
    if is_integer and max(int(data.max(initial=0)), -int(data.min(initial=0))) > _MAX_EXACT_FLOAT32:
        return data.astype(np.float32)
    return X


def _find_categorical_columns(schema: Schema, table: Table) -> dict[int, Categorical]:
    """Return the categorical and string columns of `table`, by feature index."""
    indices = [] if table.is_matrix else schema.locate_features(table).tolist()
    columns = enumerate(map(table.get_column, indices))
    return {feature: column for feature, column in columns if isinstance(column, Categorical)}


def _assign_categories(
    schema: Schema, declared: list[int], categories: list[_CategoryList], table: Table
) -> Schema:
    """Assign the stored `categories` to columns, an assignment that the model does not record.

    Usually these are the `declared` categorical features. But an ordered category is split as a
    number, and an integer column can be declared categorical; then only the dtypes determine it.
    """
    if table.is_bare_matrix:
        return schema
    typed_features = list(_find_categorical_columns(schema, table))
    for features in (typed_features, sorted({*typed_features, *declared})):
        if len(features) == len(categories):
            return _with_categories(schema, dict(zip(features, categories, strict=True)))
    names = [schema.names[feature] if schema.names else feature for feature in typed_features]
    raise InputError(
        f"The LightGBM model was trained on {len(categories)} categorical columns, the first with "
        f"the categories {format_values(categories[0], 3)}, and does not record which columns. "
        f"These rows have {len(typed_features)}: {format_values(names) or 'none'}. "
        "Convert them to a category dtype, or pass each column's categories with ",
        *(make_option_reference("categories"), "."),
    )


def _use_table_categories(schema: Schema, model_codes: dict[int, set[int]], table: Table) -> Schema:
    """Return `schema` with the categories of `table`, if its codes are consistent with training."""
    indices = schema.locate_features(table).tolist()
    columns = _find_categorical_columns(schema, table)
    for feature in sorted({*columns, *model_codes}):
        index = indices[feature]
        codes = model_codes.get(feature, set())
        max_code = max(codes, default=-1)
        if feature in columns:
            is_in_range = min(codes, default=0) == 0 and max_code < len(columns[feature].categories)
            is_coded = table.is_categorical(index) and is_in_range
        else:  # Rare codes are not recorded, so reject only if most values exceed `max_code`.
            n_above_max = np.count_nonzero(np.asarray(table.get_column(index)) > max_code)
            is_coded = not is_majority(int(n_above_max), table.n_rows)
        if not is_coded:
            raise InputError(
                f"{table.describe_column(index)} lacks the codes that the LightGBM model was "
                "trained on, and the model does not record their categories. Pass each column's "
                "categories, in training order, with ",
                *(make_option_reference("categories"), "."),
            )
    categories = {feature: tuple(column.categories) for feature, column in columns.items()}
    return _with_categories(schema, categories)
