"""scikit-learn's decision trees: their nodes, categorical splits and input validation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from marginboost.ensemble.forest import NUMERIC, Forest, build_forest, make_model_error
from marginboost.ensemble.info import LiveModel
from marginboost.importers.import_options import Options, as_categories
from marginboost.importers.native import Verifier, as_frame, as_matrix, read_fitted_schema
from marginboost.importers.parsing import (
    check_supported,
    find_set_bits,
    make_not_classifier_error,
    make_not_fitted_error,
)
from marginboost.importers.split_thresholds import convert_float32_le
from marginboost.sources.columns import Category, is_pandas
from marginboost.sources.matrix import Matrix
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table, is_sparse
from marginboost.utils.arrays import Array, Bools, Ints, split_rows
from marginboost.utils.errors import InputError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_CHUNK_CELLS = 1 << 20
_TREE_FIELDS = {"max_depth", "node_count", "nodes", "values"}
_NODE_FIELDS = {
    *("left_child", "right_child", "feature", "threshold", "impurity", "n_node_samples"),
    *("weighted_n_node_samples", "missing_go_to_left", "left_cat_bitset", "split_kind"),
}
_NO_CHILD = -1
_NUMERIC, _BITSET, _HASHED = _SPLIT_TYPES = range(3)  # The values of `split_kind`.


def read_classes(model: Any, fitted_attribute: str, options: Options) -> tuple[Category, ...]:
    """Return the labels of `model`, after validating that it is a fitted classifier."""
    class_name = type(model).__name__
    options.reject_options(class_name, "missing", "categories")
    if not hasattr(model, fitted_attribute):
        raise make_not_fitted_error(model)
    if isinstance(model.classes_, list):
        raise make_not_classifier_error(f"A multi-output {class_name}")
    if len(model.classes_) < 2:
        raise InputError(f"This {class_name} was fitted on one class, so it has no margins.")
    return as_categories(model.classes_)


def read_trees(
    model: Any, estimators: Sequence[Any], columns: Sequence[Ints] | None = None
) -> tuple[Forest, list[Array], CategorySplits]:
    """Return the forest, the leaf values of each tree, and the categorical splits.

    `columns` holds the feature indices of each tree, if it was fitted on a subset.
    """
    states = [estimator.tree_.__getstate__() for estimator in estimators]
    if not states:
        raise InputError("The model has no rounds.")
    check_supported("a field of its trees", states[0], _TREE_FIELDS)
    check_supported("a field of its nodes", states[0]["nodes"].dtype.names, _NODE_FIELDS)

    def concatenate_field(field: str) -> Array:
        return np.concatenate([state["nodes"][field] for state in states])

    left = concatenate_field("left_child")
    feature = concatenate_field("feature")
    missing_left = concatenate_field("missing_go_to_left")
    tree_sizes = np.array([len(state["nodes"]) for state in states])
    roots = np.cumsum(tree_sizes) - tree_sizes
    if columns is not None:
        for root, size, subset in zip(roots, tree_sizes, columns, strict=True):
            tree_feature = feature[root : root + size]
            is_split = left[root : root + size] != _NO_CHILD
            if (tree_feature[is_split] < 0).any():
                raise make_model_error("a feature index is out of range")
            tree_feature[is_split] = subset[tree_feature[is_split]]
    splits = CategorySplits()
    category_set = np.full(len(left), NUMERIC)
    if "split_kind" in states[0]["nodes"].dtype.names:
        split_types = np.where(left == _NO_CHILD, _NUMERIC, concatenate_field("split_kind"))
        check_supported("a split type", np.unique(split_types).tolist(), _SPLIT_TYPES)
        encodings = _add_encoders(splits, model, estimators, columns)
        numeric_features = feature[(left != _NO_CHILD) & (split_types == _NUMERIC)]
        if np.isin(numeric_features, list(set().union(*encodings))).any():
            raise InputError("The model splits one column both as categorical and as numeric.")
        for node in np.flatnonzero(split_types != _NUMERIC).tolist():
            tree = int(roots.searchsorted(node, "right")) - 1
            words = states[tree]["nodes"]["left_cat_bitset"][node - roots[tree]]
            encoding = encodings[tree][feature[node]]
            if split_types[node] == _BITSET:
                goes_left = decode_bitset(words)
            else:
                goes_left = decode_hash_split(words[0], len(encoding[0]) + 1)
            category_set[node], missing_left[node] = splits.add_split(
                feature[node], encoding, goes_left, bool(missing_left[node])
            )
    forest, leaf_nodes = build_forest(
        tree_sizes,
        is_leaf=left == _NO_CHILD,
        left=left,
        right=concatenate_field("right_child"),
        feature=feature,
        threshold=convert_float32_le(concatenate_field("threshold")),
        missing_left=missing_left,
        category_set=category_set,
        sets=splits.sets,
        cover=concatenate_field("weighted_n_node_samples"),
        gain=np.concatenate([_compute_gains(state["nodes"]) for state in states]),
    )
    tree_items = zip(states, roots, np.split(leaf_nodes, forest.leaf_start[1:-1]), strict=True)
    return forest, [state["values"][nodes - root, 0] for state, root, nodes in tree_items], splits


def _compute_gains(nodes: Array) -> Array:
    """Return each split's weighted impurity decrease. `build_forest` validates child indices."""
    impurity = nodes["impurity"] * nodes["weighted_n_node_samples"]
    left = impurity.take(nodes["left_child"], mode="clip")
    right = impurity.take(nodes["right_child"], mode="clip")
    return np.asarray(impurity - left - right)


def _add_encoders(
    splits: CategorySplits, model: Any, estimators: Sequence[Any], columns: Sequence[Ints] | None
) -> list[dict[int, tuple[Ints, int | None]]]:
    """Return the category encodings of each tree. The trees of a forest share one encoder."""
    if getattr(model, "is_categorical_", None) is not None:
        cat_indices = np.flatnonzero(model.is_categorical_)
        return [splits.add_encoder(cat_indices, model._categorical_encoder)] * len(estimators)
    encodings: list[dict[int, tuple[Ints, int | None]]] = []
    for index, tree in enumerate(estimators):
        if getattr(tree, "is_categorical_", None) is None:
            encodings.append({})
            continue
        cat_indices = np.flatnonzero(tree.is_categorical_)
        features = cat_indices if columns is None else columns[index][cat_indices]
        encodings.append(splits.add_encoder(features, tree._categorical_encoder))
    return encodings


def build_tree_input(
    model: Any, forest: Forest, splits: CategorySplits, score: Any, *, allow_nan: bool
) -> tuple[Schema, LiveModel]:
    """Return the schema and `LiveModel` of `model`. `score` computes its textbook-scale score."""
    schema = splits.update_schema(read_fitted_schema(model))
    prepare = partial(_reject_missing, type(model).__name__, schema, forest.used_features)
    converters = [partial(as_dense_frame, splits.columns_with_none)]
    if not schema.converted_indices:
        converters.append(partial(_as_finite_frame, allow_nan))
    return schema, LiveModel(None if allow_nan else prepare, verify=Verifier(score, converters))


def as_dense_frame(columns_with_none: Sequence[int], X: Any, schema: Schema) -> Any:
    """Return `X` dense, with None for the missing values of `columns_with_none`, as in training."""
    frame = as_frame(X.toarray() if is_sparse(X) else X, schema)
    for index in columns_with_none if is_pandas(frame, "DataFrame") else ():
        values = frame.iloc[:, index].astype(object)
        frame.isetitem(index, values.where(values.notna(), None))
    return frame


def as_finite_matrix(X: Any, schema: Schema, *, allow_nan: bool) -> Any:
    """Return a matrix that scikit-learn's trees accept and route as the imported trees route `X`.

    Infinities are clipped to the float32 range. Without `allow_nan`, NaN can remain only in
    columns that no tree uses, so it is replaced by 0.
    """
    matrix = as_matrix(X, schema).astype(np.float64)
    values = matrix.data if is_sparse(matrix) else matrix
    values.clip(-_FLOAT32_MAX, _FLOAT32_MAX, out=values)
    if not allow_nan:
        np.nan_to_num(values, copy=False)
    return matrix.toarray() if is_sparse(matrix) and np.isnan(values).any() else matrix


def with_fitted_names(matrix: Any, schema: Schema) -> Any:
    """Return a small `matrix` with the fitted feature names, to avoid a scikit-learn warning."""
    return as_frame(matrix.toarray() if schema.names and is_sparse(matrix) else matrix, schema)


def _as_finite_frame(allow_nan: bool, X: Any, schema: Schema) -> Any:
    return with_fitted_names(as_finite_matrix(X, schema, allow_nan=allow_nan), schema)


def _reject_missing(name: str, schema: Schema, used_features: Ints, X: Any) -> Any:
    """Return `X`, or raise `InputError` if a used feature has NaN, which the model cannot route."""
    table = as_table(X)
    if table.is_matrix:
        stored_values = table.data.data if table.is_sparse else table.data
        if not np.isnan(stored_values.min(initial=0)):
            return X
    matrix = Matrix(table, schema, used_features)
    for rows in split_rows(slice(0, table.n_rows), _CHUNK_CELLS // (len(used_features) + 1) + 1):
        has_missing = np.isnan(matrix.read_block(rows)).any(axis=1)
        if has_missing.any():
            column = table.describe_column(matrix.column_indices[has_missing.argmax()])
            raise InputError(f"{column} has a missing value (NaN), which {name} does not accept.")
    return X


class CategorySplits:
    """Collects the category sets of a model whose trees may each have a separate encoder.

    scikit-learn routes an unseen category like NaN, and treats None as a category. marginboost
    treats both NaN and None as missing, so unseen categories get a separate code.
    """

    def __init__(self) -> None:
        self.sets: list[Ints] = []
        self._codes: dict[int, dict[Category, int]] = {}
        self._has_none: set[int] = set()

    def add_encoder(self, columns: Ints, encoder: Any) -> dict[int, tuple[Ints, int | None]]:
        """Return, by column, the map from `encoder` codes to merged codes, and the code of None."""
        encodings: dict[int, tuple[Ints, int | None]] = {}
        for column, values in zip(columns.tolist(), encoder.categories_, strict=True):
            categories = values[values == values].tolist()
            none_code = None
            if categories and categories[-1] is None:  # The encoder sorts None last.
                if len(categories) < len(values):
                    raise InputError(
                        "The model was trained with both NaN and None in one category column, "
                        "which most data formats cannot distinguish. Refit it with one of them."
                    )
                categories.pop()
                none_code = len(categories)
                self._has_none.add(column)
            codes = self._codes.setdefault(column, {})
            code_map = [codes.setdefault(value, len(codes)) for value in as_categories(categories)]
            encodings[column] = np.array(code_map, np.int64), none_code
        return encodings

    def add_split(
        self, column: int, encoding: tuple[Ints, int | None], goes_left: Bools, nan_left: bool
    ) -> tuple[int, bool]:
        """Add a split and return its set index and `missing_left`. Add all encoders first."""
        code_map, none_code = encoding
        is_in_set = np.full(len(self._codes[column]) + 1, nan_left)
        is_in_set[code_map] = goes_left[: len(code_map)]
        self.sets.append(np.flatnonzero(is_in_set))
        return len(self.sets) - 1, nan_left if none_code is None else bool(goes_left[none_code])

    @property
    def columns_with_none(self) -> list[int]:
        return sorted(self._has_none)

    def update_schema(self, schema: Schema) -> Schema:
        """Return a copy of `schema` with the categories of the categorical features."""
        features = {i: Feature(tuple(codes), len(codes)) for i, codes in self._codes.items()}
        return schema.with_features(features)


def decode_bitset(words: Any) -> Bools:
    """Return the mask of the codes that go left, from a bitset in 32-bit `words`."""
    goes_left = np.zeros(32 * len(words), bool)
    goes_left[find_set_bits(words)] = True
    return goes_left


def decode_hash_split(seed: int, n_codes: int) -> Bools:
    """Return the mask of codes that an extra tree sends left: bit 0 of Wellons's lowbias32 hash."""
    hashes = np.arange(n_codes, dtype=np.uint32) ^ np.uint32(seed)
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        hashes = (hashes ^ (hashes >> shift)) * np.uint32(factor)
    return np.asarray((hashes ^ (hashes >> 16)) & 1, bool)
