"""Conversion of a model fitted by marginboost to an ONNX graph, in float64 throughout.

    columns -> category codes and missing values -> TreeEnsemble -> scores -> label, probabilities

`onnx` is an optional dependency, so `write_onnx` imports this module only when it is called.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from marginboost.ensemble.export.nodes import NodeTable
from marginboost.ensemble.forest import NUMERIC
from marginboost.ensemble.link import compute_constant_shift
from marginboost.ensemble.protocol import Model
from marginboost.sources.schema import Feature
from marginboost.utils.arrays import Array
from marginboost.utils.errors import InputError

_ML = "ai.onnx.ml"
_OPSETS = {"": 21, _ML: 5}  # Version 5 is the first whose trees are float64 and have sets.
_IR_VERSION = 10
_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6  # TreeEnsemble's node modes.
_UNKNOWN_CODE = -1.0  # The code of a missing or unseen category. No set contains it.
_MAX_NODES = 50_000_000  # At about 40 bytes each, they reach protobuf's limit of 2 GiB.
_ROWS = "rows"


def build_graph(model: Model) -> bytes:
    """Return the serialized ONNX model."""
    model.info.require_uncalibrated("Export")
    nodes = NodeTable(model)
    graph = _GraphBuilder(nodes.names)
    matrix, columns = _copy_nested_sets(graph, nodes, _add_inputs(graph, nodes))
    attributes = _build_tree_attributes(nodes, columns)
    sums = graph.add_node("TreeEnsemble", matrix, domain=_ML, **attributes)
    roots = nodes.forest.tree_start[:-1]
    # The operator has no tree without a split, so its leaf value is added to the intercept.
    constants = map(nodes.get_leaf_scores, roots[nodes.is_leaf[roots]])
    intercept = sum(constants, nodes.model.leaves.intercept)
    _add_outputs(graph, nodes, graph.add_node("Add", sums, intercept))
    name = model.info.kind
    body = helper.make_graph(graph.operators, name, graph.inputs, graph.outputs, graph.constants)
    opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
    onnx_model = helper.make_model(
        body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="marginboost"
    )
    return bytes(onnx_model.SerializeToString())


class _GraphBuilder:
    """An ONNX graph under construction. Generated names never collide with `feature_names`."""

    def __init__(self, feature_names: Sequence[str]) -> None:
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.operators: list[Any] = []
        self.constants: list[Any] = []
        self._used_names = set(feature_names)

    def add_input(self, name: str, dtype: int, *shape: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, dtype, [_ROWS, *shape]))
        return name

    def add_output(self, name: str, value: str, dtype: int, *shape: int) -> None:
        name = self._reserve_name(name)
        self.operators.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, dtype, [_ROWS, *shape]))

    def add_node(self, operator: str, *args: Any, n_outputs: int = 1, **attributes: Any) -> str:
        """Apply `operator` to named results and constants, and return its first output's name."""
        names = [arg if isinstance(arg, str) else self._add_constant(arg) for arg in args]
        prefix = f"{operator}_{len(self.operators)}"
        results = [self._reserve_name(prefix) for _ in range(n_outputs)]
        self.operators.append(helper.make_node(operator, names, results, **attributes))
        return results[0]

    def _add_constant(self, values: Any) -> str:
        name = self._reserve_name(f"constant_{len(self.constants)}")
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def _reserve_name(self, name: str) -> str:
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name


def _is_text(feature: Feature) -> bool:
    """Return whether `feature` takes strings, as one with no training categories does."""
    return feature.levels == () or any(isinstance(value, str) for value in feature.levels or ())


def _add_inputs(graph: _GraphBuilder, nodes: NodeTable) -> str:
    """Add one numeric input matrix or, if any feature is text, one input per feature."""
    features = nodes.features
    if any(map(_is_text, features)):
        columns = []
        for name, feature in zip(nodes.names, features, strict=True):
            dtype = TensorProto.STRING if _is_text(feature) else TensorProto.DOUBLE
            columns.append(graph.add_node("Unsqueeze", graph.add_input(name or "_", dtype), [1]))
    else:
        matrix = graph.add_input("X", TensorProto.DOUBLE, len(features))
        if not any(feature.levels or feature.rewrites for feature in features):
            return matrix
        columns = [graph.add_node("Gather", matrix, [i], axis=1) for i in range(len(features))]
    inputs = zip(columns, features, nodes.names, strict=True)
    encoded_columns = [_encode_column(graph, *item) for item in inputs]
    return graph.add_node("Concat", *encoded_columns, axis=1)


def _encode_column(graph: _GraphBuilder, column: str, feature: Feature, name: str) -> str:
    """Apply `feature`'s rewrites and category encoding to `column`."""
    for low, high, value in feature.rewrites:
        ge_low = graph.add_node("GreaterOrEqual", column, low)
        le_high = graph.add_node("LessOrEqual", column, high)
        column = graph.add_node("Where", graph.add_node("And", ge_low, le_high), value, column)
    if feature.levels is None:
        return column
    if not _is_text(feature):
        keys = np.array(feature.levels, np.float64)
        return _add_encoder(graph, column, keys, np.arange(len(keys)))
    categories = [str(category) for category in feature.levels or [""]]
    if len(set(categories)) < len(categories):
        raise InputError(f"Column {name!r} has a category both as a number and as a string.")
    codes = _add_encoder(graph, column, np.array(categories, object), np.arange(len(categories)))
    # As in a file, text may match a category after stripping spaces and normalizing Unicode.
    aliases: dict[str, int] = {}
    for code, category in enumerate(categories):
        for normal_form in ("NFC", "NFD"):
            aliases.setdefault(unicodedata.normalize(normal_form, category).strip(), code)
    aliases.pop("", None)  # Empty text is a missing value.
    if not aliases:
        return codes
    keys = np.array(list(aliases), object)
    alias_codes = _add_encoder(graph, _strip_spaces(graph, column), keys, list(aliases.values()))
    is_unknown = graph.add_node("Equal", codes, _UNKNOWN_CODE)
    return graph.add_node("Where", is_unknown, alias_codes, codes)


def _add_encoder(graph: _GraphBuilder, column: str, keys: Array, codes: Any) -> str:
    """Add a `LabelEncoder` node that maps `keys` to `codes`, and others to `_UNKNOWN_CODE`."""
    return graph.add_node(
        "LabelEncoder",
        column,
        domain=_ML,
        keys_tensor=_to_tensor(keys, keys.dtype),
        values_tensor=_to_tensor(codes),
        default_tensor=_to_tensor([_UNKNOWN_CODE]),
    )


def _strip_spaces(graph: _GraphBuilder, column: str) -> str:
    """Strip a column of shape (n_rows, 1) with `StringSplit`: ONNX has no strip operator."""
    # If every cell were blank, the result would have no column, so a padding row is appended.
    cells = graph.add_node("Squeeze", column, [1])
    padded_cells = graph.add_node("Concat", cells, np.array(["x"], object), axis=0)
    substrings = graph.add_node("StringSplit", padded_cells, n_outputs=2, maxsplit=0)
    return graph.add_node("Slice", substrings, [0], [-1], [0])


def _copy_nested_sets(graph: _GraphBuilder, nodes: NodeTable, matrix: str) -> tuple[str, Array]:
    """Return `matrix` with some categorical columns duplicated, and each node's column index.

    onnxruntime merges a split on a set with its child on the same column if their leaves hold the
    same values, even where those are for different classes. So such a child reads the other copy.
    """
    forest = nodes.forest
    reads_copy = np.zeros(len(nodes.is_leaf), bool)
    for node in np.flatnonzero(~nodes.is_leaf & (forest.category_set != NUMERIC)).tolist():
        children = slice(nodes.left[node], nodes.left[node] + 2)  # They come after their parent.
        if not reads_copy[node]:
            reads_copy[children] = forest.feature[children] == forest.feature[node]
    copied_features, copy_index = np.unique(forest.feature[reads_copy], return_inverse=True)
    if not len(copied_features):
        return matrix, forest.feature
    columns = forest.feature.astype(np.int64)
    columns[reads_copy] = len(nodes.features) + copy_index
    copied_columns = graph.add_node("Gather", matrix, copied_features.astype(np.int64), axis=1)
    return graph.add_node("Concat", matrix, copied_columns, axis=1), columns


def _build_tree_attributes(nodes: NodeTable, columns: Array) -> dict[str, Any]:
    """Return TreeEnsemble's attributes. Its leaves are scalar, so trees repeat for each output."""
    forest = nodes.forest
    leaves = nodes.model.leaves
    width = leaves.value.shape[1]
    if width * len(nodes.is_leaf) > _MAX_NODES:
        raise InputError(f"The model exceeds ONNX's limit of 2 GiB, about {_MAX_NODES:,} nodes.")
    splits = np.flatnonzero(~nodes.is_leaf)
    if not len(splits):
        return _build_zero_tree(leaves.n_outputs)
    sets = [nodes.compute_nonmissing_codes(node) for node in splits.tolist()]
    is_set = np.array([codes is not None for codes in sets])
    # A set lists the side that missing values do not take, so unseen categories follow NaN.
    is_swapped = is_set & forest.missing_left[splits]
    # A set cannot be empty, so an empty one gets a code that no row has.
    code_sets = [codes if len(codes) else _UNKNOWN_CODE - 1 for codes in sets if codes is not None]
    members = [np.append(codes, np.nan) for codes in code_sets]
    node_ids = np.where(nodes.is_leaf, nodes.leaf, np.arange(len(nodes.leaf)) - nodes.leaf)
    copy_size = np.where(nodes.is_leaf, len(leaves.value), len(splits))

    def compute_ids(indices: Array) -> list[int]:
        offsets = np.arange(width)[:, None] * copy_size[indices]
        return list((node_ids[indices] + offsets).ravel().tolist())

    def repeat_values(values: Array) -> list[int]:
        return list(np.tile(values.astype(int), width).tolist())

    roots = forest.tree_start[:-1]
    modes = np.where(is_set, _BRANCH_MEMBER, _BRANCH_LEQ)
    true_child = nodes.left[splits] + is_swapped
    false_child = nodes.left[splits] + ~is_swapped
    return {
        "n_targets": leaves.n_outputs,
        "tree_roots": compute_ids(roots[~nodes.is_leaf[roots]]),
        "nodes_featureids": repeat_values(columns[splits]),
        "nodes_modes": _to_tensor(repeat_values(modes), np.uint8),
        "nodes_splits": _to_tensor(np.tile(forest.threshold[splits], width)),
        "nodes_missing_value_tracks_true": repeat_values(forest.missing_left[splits] & ~is_set),
        "nodes_truenodeids": compute_ids(true_child),
        "nodes_trueleafs": repeat_values(nodes.is_leaf[true_child]),
        "nodes_falsenodeids": compute_ids(false_child),
        "nodes_falseleafs": repeat_values(nodes.is_leaf[false_child]),
        "leaf_targetids": (leaves.output + np.arange(width)[:, None]).ravel().tolist(),
        "leaf_weights": _to_tensor(leaves.value.T.ravel()),
        "membership_values": _to_tensor(np.concatenate(members * width)) if members else None,
    }


def _build_zero_tree(n_outputs: int) -> dict[str, Any]:
    """Return the attributes of a single split whose leaves both add 0."""
    zero_attributes = ("tree_roots", "nodes_featureids", "nodes_truenodeids")
    return {name: [0] for name in zero_attributes} | {
        "n_targets": n_outputs,
        "nodes_modes": _to_tensor([_BRANCH_LEQ], np.uint8),
        "nodes_splits": _to_tensor([0.0]),
        "nodes_trueleafs": [1],
        "nodes_falsenodeids": [1],
        "nodes_falseleafs": [1],
        "leaf_targetids": [0, 0],
        "leaf_weights": _to_tensor([0.0, 0.0]),
    }


def _add_outputs(graph: _GraphBuilder, nodes: NodeTable, scores: str) -> None:
    """Add the `label`, `probabilities` and `scores` outputs, all derived from `scores`."""
    model = nodes.model
    classes = np.array(model.classes)
    classes = classes.astype(object) if classes.dtype.kind == "U" else classes
    class_scores = scores
    if len(classes) == 2:  # The first class's score is 0.
        class_scores = graph.add_node("Mul", scores, [0.0, 1.0])
    shifted = class_scores
    if model.info.cutoff is not None:
        shifted = graph.add_node("Add", class_scores, [0.0, compute_constant_shift(model.info)])
    class_index = graph.add_node("ArgMax", shifted, axis=1, keepdims=0)
    label = graph.add_node("Gather", classes, class_index)
    logits = graph.add_node("Mul", class_scores, 2 / model.info.temperature)
    graph.add_output("label", label, helper.np_dtype_to_tensor_dtype(classes.dtype))
    proba = graph.add_node("Softmax", logits)
    graph.add_output("probabilities", proba, TensorProto.DOUBLE, len(classes))
    graph.add_output("scores", scores, TensorProto.DOUBLE, model.leaves.n_outputs)


def _to_tensor(values: Any, dtype: Any = np.float64) -> Any:
    return numpy_helper.from_array(np.asarray(values, dtype))
