"""A forest as a list of steps that visit each tree depth first, for one output at a time.

A *visit* evaluates one tree for one output. A subtree that is constant in that output is treated as
a leaf: its splits have no effect. That removes most of a tree that votes among many classes.

While a node is being visited, it owns a *slot* of a stack. The root has slot 0, and the two
children of a node at depth d have slots 2d + 1 and 2d + 2.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from marginboost.ensemble.forest import LEAF, Forest
from marginboost.ensemble.leaves import Leaves
from marginboost.jit.decorators import kernel, subroutine
from marginboost.utils.arrays import Array, Floats, Ints, as_readonly, compute_offsets
from marginboost.utils.errors import InputError

# Opcodes. A stump is a split with two leaves. A stump pair is a split with two stumps, whose steps
# follow its own. Any other split has one top-down step and one bottom-up step.
DOWN, UP, FILL, STUMP, STUMP_PAIR = range(5)

# Node indices are relative to the tree's root, and also identify the edge from the node's parent.
#   fraction       the fraction of a split's cover that goes left
#   previous       the last edge above a split that tests the same feature; the root if none does
#   path_fraction  the product of the fractions of all such edges
#   n_features     the number of distinct features on the path, including this split
#   feature        the index of the split's feature in `Forest.used_features`
#   test           the index of the split among all splits
NODE = np.dtype(
    [("fraction", "f8"), ("path_fraction", "f8"), ("previous", "i4"), ("parent", "i4"),
     ("left", "i4"), ("depth", "i4"), ("n_features", "i4"), ("feature", "i4"), ("test", "i8")],
    align=True,
)  # fmt: skip
# A stump's step holds its leaf values. A `FILL` step holds its value in `left`.
STEP = np.dtype([("opcode", "i4"), ("node", "i4"), ("left", "f8"), ("right", "f8")], align=True)
VISIT = np.dtype([(name, "i8") for name in ("root", "output", "n_steps", "n_points")])

MAX_DEPTH = 1000  # The stack grows with the square of the depth, and is then 512 MB at most.
_DEFAULT_FRACTION = 0.5  # For a split that no training row reached.


class Program(NamedTuple):
    """The input of `add_contributions`.

    Attributes
    ----------
    points, weights : ndarray
        The concatenated Gauss-Legendre rules on [0, 1]. The n-point rule starts at n (n - 1) / 2.
    """

    nodes: Array
    visits: Array
    steps: Array
    points: Floats
    weights: Floats


def make_program(forest: Forest, leaves: Leaves, cover: Floats) -> tuple[Program, Floats]:
    """Return the program, and the trees' expected value for each output."""
    is_leaf = forest.feature == LEAF
    nodes = np.zeros(len(is_leaf), NODE)
    nodes["left"] = np.where(is_leaf, 0, forest.left)
    nodes["feature"] = np.searchsorted(forest.used_features, forest.feature)
    nodes["test"] = compute_offsets(~is_leaf)[:-1]
    _annotate_paths(forest.tree_start, as_readonly(cover), nodes)
    if nodes["depth"].max() > MAX_DEPTH:
        raise InputError(f"A tree exceeds the maximum depth of {MAX_DEPTH:,} for contributions.")

    tree_sizes = np.diff(forest.tree_start)
    tree_offsets = leaves.leaf_start[:-1]
    min_output = np.minimum.reduceat(leaves.output, tree_offsets)
    max_output = np.maximum.reduceat(leaves.output, tree_offsets) + leaves.value.shape[1] - 1
    scratch = np.empty((2, tree_sizes.max()))
    all_visits = []
    all_steps = []
    means = np.zeros(leaves.n_outputs)
    for output in range(leaves.n_outputs):
        trees = np.flatnonzero((min_output <= output) & (output <= max_output))
        visits = np.zeros(len(trees), VISIT)
        visits["output"] = output
        steps = np.empty(2 * tree_sizes[trees].sum(), STEP)
        arrays = nodes, forest.tree_start, trees, leaves.leaf_start, leaves.value, leaves.output
        means[output] = _plan_visits(*arrays, scratch, visits, steps)
        all_visits.append(visits[visits["n_steps"] > 0])
        all_steps.append(steps[: visits["n_steps"].sum()].copy())
    visits = np.concatenate(all_visits)
    points, weights = _build_rules(np.unique(visits["n_points"]).tolist())
    program_arrays = nodes, visits, np.concatenate(all_steps), points, weights
    return Program(*map(as_readonly, program_arrays)), means


def _build_rules(point_counts: list[int]) -> Floats:
    """Return the points and weights of `Program`. Rules not in `point_counts` are left at 0."""
    max_count = max(point_counts, default=1)
    rules = np.zeros((2, max_count * (max_count + 1) // 2))
    for n_points in point_counts:
        offset = n_points * (n_points - 1) // 2
        rules[:, offset : offset + n_points] = _compute_gauss_legendre(n_points)
    return rules


@cache
def _compute_gauss_legendre(n_points: int) -> Floats:
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return as_readonly([(points + 1) / 2, weights / 2])


@kernel
def _annotate_paths(tree_start: Ints, cover: Floats, all_nodes: Array) -> None:
    """Fill in parents, depths, cover fractions and each previous split on the same feature."""
    for tree in range(len(tree_start) - 1):
        root = tree_start[tree]
        nodes = all_nodes[root : tree_start[tree + 1]]
        for index in range(len(nodes)):
            node = nodes[index]
            left = node["left"]
            if node["depth"] > MAX_DEPTH:
                return
            if not left:
                continue
            # Use the children's sum, since a library may have rounded the node's cover.
            total = cover[root + left] + cover[root + left + 1]
            node["fraction"] = cover[root + left] / total if total > 0 else _DEFAULT_FRACTION
            for child in range(left, left + 2):
                nodes[child]["parent"] = index
                nodes[child]["depth"] = node["depth"] + 1
            edge = index
            while edge and nodes[nodes[edge]["parent"]]["feature"] != node["feature"]:
                edge = nodes[edge]["parent"]
            node["previous"] = edge
            node["n_features"] = nodes[node["parent"]]["n_features"] + (edge == 0)
            node["path_fraction"] = 1.0
            if edge:
                split = nodes[nodes[edge]["parent"]]
                fraction = split["fraction"] if edge == split["left"] else 1 - split["fraction"]
                node["path_fraction"] = split["path_fraction"] * fraction


@kernel
def _plan_visits(
    all_nodes: Array,
    tree_start: Ints,
    trees: Ints,
    leaf_start: Ints,
    value: Floats,
    output: Ints,
    scratch: Floats,
    visits: Array,
    steps: Array,
) -> float:
    """Fill `visits` and `steps` for `trees`. Return the sum of the trees' expected values."""
    constant = scratch[0]  # A subtree's constant value, or NaN if its leaves differ.
    mean = scratch[1]
    mean_sum = 0.0
    for visit_index, tree in enumerate(trees):
        visit = visits[visit_index]
        visit["root"] = tree_start[tree]
        nodes = all_nodes[tree_start[tree] : tree_start[tree + 1]]
        leaf = leaf_start[tree + 1]
        for index in range(len(nodes) - 1, -1, -1):
            node = nodes[index]
            left = node["left"]
            if not left:
                leaf -= 1
                column = visit["output"] - output[leaf]
                constant[index] = value[leaf, column] if 0 <= column < value.shape[1] else 0.0
                mean[index] = constant[index]
                continue
            mean[index] = mean[left + 1] + node["fraction"] * (mean[left] - mean[left + 1])
            constant[index] = constant[left]
            if constant[left] != constant[left + 1]:
                constant[index] = np.nan
                # n points are exact up to degree 2n - 1, and the degree here is n_features - 1.
                visit["n_points"] = max(visit["n_points"], (node["n_features"] + 1) // 2)
        mean_sum += mean[0]
        if np.isnan(constant[0]):
            visit["n_steps"] = _write_steps(nodes, constant, steps)
            steps = steps[visit["n_steps"] :]
    return mean_sum


@subroutine(inline=True)
def _is_stump(nodes: Array, constant: Floats, index: int) -> bool:
    left = nodes[index]["left"]
    return bool(np.isnan(constant[index]) and not np.isnan(constant[left] + constant[left + 1]))


@subroutine(inline=True)
def _add_step(steps: Array, count: int, opcode: int, node: int, left: float, right: float) -> int:
    """Write a step at index `count`, and return the new step count."""
    step = steps[count]
    step["opcode"] = opcode
    step["node"] = node
    step["left"] = left
    step["right"] = right
    return count + 1


@subroutine
def _write_steps(nodes: Array, constant: Floats, steps: Array) -> int:
    """Write one visit's steps, and return their count."""
    count = _add_step(steps, 0, FILL, 0, 1.0, 0.0)  # Every row reaches the root.
    index = 0
    while True:
        left = nodes[index]["left"]
        if not np.isnan(constant[index]):
            count = _add_step(steps, count, FILL, index, constant[index], 0.0)
        elif _is_stump(nodes, constant, index):
            count = _add_step(steps, count, STUMP, index, constant[left], constant[left + 1])
        elif _is_stump(nodes, constant, left) and _is_stump(nodes, constant, left + 1):
            count = _add_step(steps, count, STUMP_PAIR, index, 0.0, 0.0)
            for stump in range(left, left + 2):
                leaf = nodes[stump]["left"]
                count = _add_step(steps, count, STUMP, stump, constant[leaf], constant[leaf + 1])
        else:
            count = _add_step(steps, count, DOWN, index, 0.0, 0.0)
            index = left
            continue
        while index and index % 2 == 0:  # A right child completes its parent.
            index = nodes[index]["parent"]
            count = _add_step(steps, count, UP, index, 0.0, 0.0)
        if not index:
            return count
        index += 1
