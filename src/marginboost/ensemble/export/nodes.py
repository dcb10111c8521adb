"""A model's nodes in terms of its data: feature names, categories, dates and labels."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from marginboost.ensemble.forest import LEAF, NUMERIC
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.sources.columns import Category
from marginboost.utils.arrays import Floats, Ints, compute_offsets
from marginboost.utils.errors import InputError, format_values

if TYPE_CHECKING:
    import pandas as pd

_MAX_CATEGORIES_SHOWN = 20
_THRESHOLD_DIGITS = 10  # Enough for a date that is held as a number, such as 20240103.5.


class NodeTable:
    """The nodes of a model, indexed across all its trees.

    Attributes
    ----------
    tree : ndarray of shape (n_nodes,)
        Each node's tree index.
    left : ndarray of shape (n_nodes,)
        A split's left child. The right child is the next node.
    leaf : ndarray of shape (n_nodes,)
        A leaf's row index in `Leaves.value`.
    """

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Ensemble) or model.forest is None:
            raise InputError(f"Export requires tree arrays, and {model.info.kind} has none.")
        assert model.schema is not None
        self.model = model
        self.forest = forest = model.forest
        self.features = model.schema.features
        self.names = model.schema.names or tuple(f"x{i}" for i in range(len(self.features)))
        self.is_leaf = forest.feature == LEAF
        self.tree = np.repeat(np.arange(forest.n_trees), np.diff(forest.tree_start))
        self.left = forest.tree_start[self.tree] + forest.left
        self.leaf = compute_offsets(self.is_leaf)[:-1]

    def iter_tree(self, tree: int) -> Iterator[tuple[int, int, int | None]]:
        """Yield `(node, depth, parent)` for each node of `tree`, depth first."""
        stack: list[tuple[int, int, int | None]] = [(int(self.forest.tree_start[tree]), 0, None)]
        while stack:
            node, depth, _ = entry = stack.pop()
            yield entry
            if not self.is_leaf[node]:
                stack += [(int(self.left[node]) + side, depth + 1, node) for side in (1, 0)]

    def get_left_codes(self, node: int) -> Ints | None:
        """Return the category codes that a categorical split sends left; None for other nodes."""
        forest = self.forest
        index = forest.category_set[node]
        if self.is_leaf[node] or index == NUMERIC:
            return None
        return forest.set_members[forest.set_start[index] : forest.set_start[index + 1]]

    def compute_nonmissing_codes(self, node: int) -> Ints | None:
        """Return the category codes on the side that missing and unseen values do not take."""
        codes = self.get_left_codes(node)
        if codes is None or not self.forest.missing_left[node]:
            return codes
        return np.setdiff1d(np.arange(len(self.get_categories(node))), codes)

    def get_categories(self, node: int) -> tuple[Category, ...]:
        return self.features[self.forest.feature[node]].levels or ()

    def get_leaf_scores(self, node: int) -> Floats:
        """Return a leaf's contribution to each output."""
        leaves = self.model.leaves
        scores = np.zeros(leaves.n_outputs)
        offset = leaves.output[self.leaf[node]]
        scores[offset : offset + leaves.value.shape[1]] = leaves.value[self.leaf[node]]
        return scores

    def format_condition(self, node: int, is_left: bool) -> str:
        """Return the condition that sends a row to one side of a split, as text."""
        forest = self.forest
        name = self.names[forest.feature[node]]
        has_missing = forest.missing_left[node] == is_left
        threshold = float(forest.threshold[node])
        if (codes := self.compute_nonmissing_codes(node)) is not None:
            categories = self.get_categories(node)
            value_list = format_values((categories[code] for code in codes), _MAX_CATEGORIES_SHOWN)
            predicate = f"{'not in' if has_missing else 'in'} {{{value_list}}}"
        elif threshold == math.inf and not forest.missing_left[node]:
            return f"{name} is {'missing' if has_missing else 'present'}"
        elif self.features[forest.feature[node]].is_time and math.isfinite(threshold):
            timestamp = np.datetime64(math.floor(threshold), "us")
            predicate = f"{'<=' if is_left else '>'} {np.datetime_as_string(timestamp, 'auto')}"
        else:
            predicate = f"{'<=' if is_left else '>'} {threshold:.{_THRESHOLD_DIGITS}g}"
        return f"{name} {predicate}{' or missing' if has_missing else ''}"


def to_frame(model: Model) -> pd.DataFrame:
    """Return one row per node. `AdaBoostClassifier.trees_to_frame` documents the columns."""
    import pandas as pd

    model.info.require_uncalibrated("Export")
    nodes = NodeTable(model)
    forest = nodes.forest
    leaves = nodes.model.leaves
    is_split = ~nodes.is_leaf
    depth = np.zeros(len(is_split), int)
    rules = np.full(len(depth), None)
    categories = np.full(len(depth), None)
    for node in np.flatnonzero(is_split).tolist():  # A parent comes before its children.
        depth[nodes.left[node] : nodes.left[node] + 2] = depth[node] + 1
        rules[node] = nodes.format_condition(node, is_left=True)
        if (codes := nodes.get_left_codes(node)) is not None:
            feature_categories = nodes.get_categories(node)
            categories[node] = [feature_categories[code] for code in codes]

    def mask_leaves(values: Any, dtype: Any) -> Any:
        return pd.Series(values, dtype=dtype).where(is_split)

    columns = {
        "round": leaves.round_start.searchsorted(nodes.tree, "right"),
        "tree": nodes.tree,
        "node": np.arange(len(depth)) - forest.tree_start[nodes.tree],
        "depth": depth,
        "rule": rules,
        "feature": mask_leaves(np.array(nodes.names, object)[forest.feature], object),
        "threshold": mask_leaves(forest.threshold, float).where(forest.category_set == NUMERIC),
        "categories": categories,
        "missing_left": mask_leaves(forest.missing_left, "boolean"),
        "left": mask_leaves(forest.left, "Int64"),
        "right": mask_leaves(forest.left + 1, "Int64"),
        "cover": np.nan if forest.cover is None else forest.cover,
        "gain": np.nan if forest.gain is None else mask_leaves(forest.gain, float),
    }
    values = np.where(is_split[:, None], np.nan, leaves.value[nodes.leaf])
    classes = nodes.model.classes
    if values.shape[1] > 1:
        columns |= {f"value_{label}": values[:, i] for i, label in enumerate(classes)}
    else:
        if leaves.n_outputs > 1:
            labels = np.array(classes, object)[leaves.output[nodes.leaf]]
            columns["class"] = np.where(is_split, np.array(None), labels)
        columns["value"] = values[:, 0]
    frame = pd.DataFrame(columns)
    frame.attrs["intercept"] = leaves.intercept.tolist()
    return frame
