"""Export of a model as indented rules or as an ONNX file."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from marginboost.ensemble.export.nodes import NodeTable
from marginboost.ensemble.info import resolve_round
from marginboost.ensemble.protocol import Model
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import InputError
from marginboost.utils.files import write_atomically
from marginboost.utils.text_table import escape_unprintable

_INDENT = "|   "


def to_text(model: Model, only_round: int | None = None) -> str:
    """Return the rules of every round, or of the 1-based round `only_round`."""
    model.info.require_uncalibrated("Export")
    nodes = NodeTable(model)
    leaves = nodes.model.leaves
    classes = nodes.model.classes
    lines = []
    if leaves.n_outputs == 1:
        lines.append(f"Each leaf adds to the score. Above 0 it predicts {classes[-1]!r}.")
    if only_round is None:
        rounds = list(range(1, leaves.n_rounds + 1))
        if leaves.intercept.any():
            lines.append(f"Start: {_format_scores(nodes, leaves.intercept)}")
    else:
        rounds = [resolve_round(only_round, leaves.n_rounds)]
    for round_number in rounds:
        trees = range(leaves.round_start[round_number - 1], leaves.round_start[round_number])
        for tree_number, tree in enumerate(trees, 1):
            suffix = f", tree {tree_number} of {len(trees)}" if len(trees) > 1 else ""
            lines += ["", f"Round {round_number}{suffix}", *_format_tree(nodes, tree)]
    return "\n".join(map(escape_unprintable, lines)).lstrip("\n")


def _format_tree(nodes: NodeTable, tree: int) -> Iterator[str]:
    """Yield one indented line per branch, with the scores appended at each leaf."""
    for node, depth, parent in nodes.iter_tree(tree):
        if parent is not None:
            rule = nodes.format_condition(parent, is_left=node == nodes.left[parent])
        elif nodes.is_leaf[node]:
            rule = "every row"
        else:
            continue
        if nodes.is_leaf[node]:
            rule += f": {_format_scores(nodes, nodes.get_leaf_scores(node))}"
        yield f"{_INDENT * max(depth - 1, 0)}|-- {rule}"


def _format_scores(nodes: NodeTable, scores: Floats) -> str:
    if len(scores) == 1:
        return f"{scores[0]:+.4g}"
    pairs = zip(nodes.model.classes, scores, strict=True)
    return ", ".join(f"{score:+.4g} for {label!r}" for label, score in pairs if score) or "0"


def write_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model fitted by marginboost to `path`, atomically."""
    if find_spec("onnx") is None:
        raise InputError("Writing ONNX needs the onnx package: install marginboost[onnx].")
    from marginboost.ensemble.export.onnx_graph import build_graph

    content = build_graph(model)
    with write_atomically(path) as stream:
        stream.write(content)
