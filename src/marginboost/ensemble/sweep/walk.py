"""The kernel that sweeps one feature through a forest, for many rows at once.

A node's *mask* has one bit for each row that can reach the node by a change of the swept feature
alone. A split on that feature passes the mask to both children, and divides the feature's states
between them. Any other split divides the mask. So a leaf adds its value to a set of rows over a
range of states, which is two updates of a difference array.

Only the subtrees below the topmost splits on the feature depend on it, so only those are visited.
"""

import numpy as np

from marginboost.ensemble.forest import LEAF
from marginboost.ensemble.predictor import is_right_branch, is_right_child
from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.intrinsics import count_set_bits, pack_flags
from marginboost.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    reduce_sum,
    select_by_mask,
    store_vector,
)
from marginboost.jit.struct import Struct
from marginboost.utils.arrays import Array, Floats, Ints

WORD_BITS = 64
NO_FEATURE = -2  # It matches no node, so the walk only routes the rows.
NO_NODE = -1
MISSING_ROW, FIRST_STATE_ROW, N_EXTRA_ROWS = 0, 1, 2  # The layout of `curves`.
# A node's fields share a cache line, since the walk has no locality. `test` indexes
# `Workspace.right_masks`. `item` is a split's left child, or a leaf's index in `ForestPlan.value`.
NODE = np.dtype(
    [("feature", "i4"), ("parent", "i4"), ("item", "i4"), ("n_left_states", "i4"),
     ("missing_right", "i4"), ("test", "i4")]
)  # fmt: skip
# A node to visit, with the states in `range(start, stop)`, and missing if `has_missing`.
FRAME = np.dtype([("node", "i8"), ("start", "i8"), ("stop", "i8"), ("has_missing", "i8")])


class ForestPlan(Struct):
    """The arrays of a model that the walk reads."""

    nodes: Array  # Of `NODE`.
    splits: Array  # `TreePredictor.nodes`, which route categories.
    set_start: Ints
    set_members: Ints
    value: Floats
    output: Ints


class Workspace(Struct):
    """A chunk of rows, and the scratch arrays of one thread.

    Attributes
    ----------
    right_masks : ndarray of shape (n_tests, n_words)
        The rows that each distinct test sends right.
    row_masks : ndarray of shape (n_words,)
        A set bit for each row.
    weights : ndarray of shape (64 * n_words,) or (0,)
        The rows' weights; empty if all are 1.
    leaf_weights : ndarray of shape (n_leaves,)
        The weight of the rows in each leaf, which a walk with `NO_FEATURE` fills.
    masks : ndarray of shape (max_depth + 1, n_words)
        The mask of each entry of `frames`, the stack.
    order : ndarray of shape (max_states,)
        A permutation of a categorical feature's states, in which each frame's are consecutive.
    """

    right_masks: Ints
    row_masks: Ints
    weights: Floats
    leaf_weights: Floats
    masks: Ints
    frames: Array
    order: Ints


@kernel
def apply_tests(planes: Array, tests: Array, flags: Array, right_masks: Ints) -> None:
    """Fill `right_masks` from a `QuantizedForest`'s `planes` and `tests`. `flags` is scratch."""
    for index in range(len(tests)):
        test = tests[index]
        plane = planes[test["plane"]]
        mask, low, span = test["mask"], test["low"], test["span"]
        for row in range(len(flags)):
            flags[row] = is_right_branch(plane[row], mask, low, span)
        for word in range(right_masks.shape[1]):
            right_masks[index, word] = pack_flags(flags, WORD_BITS * word)


@kernel
def sweep_feature(
    plan: ForestPlan,
    work: Workspace,
    feature: int,
    subtrees: Ints,
    codes: Floats,
    first_word: int,
    n_words: int,
    curves: Floats,
) -> None:
    """Fill `curves`, of shape (n_states + `N_EXTRA_ROWS`, n_outputs, width), from `subtrees`.

    With a width of 1, each state gets the weighted sum, over the rows, of the change in score if
    `feature` is set to it. With `NO_FEATURE`, that is the sum of the scores.

    With a width of `64 * n_words`, each row gets its own curve, up to a constant, without the
    missing state. `codes` is a categorical feature's, and must then be empty.
    """
    n_states = len(curves) - N_EXTRA_ROWS
    is_sum = curves.shape[2] == 1
    for state in range(len(curves)):
        for output in range(curves.shape[1]):
            cells = curves[state, output]
            for row in range(len(cells)):
                cells[row] = 0.0
    for state in range(len(codes)):
        work.order[state] = state
    for root in subtrees:
        if _find_reaching_rows(plan, work, root, first_word, n_words):
            _walk_subtree(plan, work, feature, root, codes, first_word, n_words, curves)
    for state in range(FIRST_STATE_ROW + 1, 0 if len(codes) else FIRST_STATE_ROW + n_states):
        for output in range(curves.shape[1]):
            cells, previous = curves[state, output], curves[state - 1, output]
            for row in range(len(cells)):
                cells[row] += previous[row]
    for state in range(FIRST_STATE_ROW + n_states if is_sum else 0):
        for output in range(curves.shape[1]):
            curves[state, output, 0] -= curves[len(curves) - 1, output, 0]


@subroutine
def _find_reaching_rows(
    plan: ForestPlan, work: Workspace, node: int, first_word: int, n_words: int
) -> bool:
    """Set `work.masks[0]` to the rows that reach `node`, and return whether there are any."""
    mask = work.masks[0]
    for word in range(n_words):
        mask[word] = work.row_masks[first_word + word]
    any_row = 1
    while plan.nodes[node]["parent"] != NO_NODE and any_row != 0:
        parent = plan.nodes[node]["parent"]
        inversion = -1 if plan.nodes[parent]["item"] == node else 0
        node = parent
        right_mask = work.right_masks[plan.nodes[node]["test"]][first_word:]
        any_row = 0
        for word in range(n_words):
            mask[word] &= right_mask[word] ^ inversion
            any_row |= mask[word]
    return any_row != 0


@subroutine
def _walk_subtree(
    plan: ForestPlan,
    work: Workspace,
    feature: int,
    root: int,
    codes: Floats,
    first_word: int,
    n_words: int,
    curves: Floats,
) -> None:
    """Visit the nodes below `root` depth first. A split's frame is reused for its right child."""
    frames = work.frames
    _set_frame(frames, 0, root, 0, len(curves) - N_EXTRA_ROWS, 1)
    top = 0
    while top >= 0:
        node, has_missing = frames[top]["node"], frames[top]["has_missing"]
        start, stop = frames[top]["start"], frames[top]["stop"]
        mask = work.masks[top][:n_words]
        if node == NO_NODE or (start == stop and not has_missing):
            top -= 1
        elif plan.nodes[node]["feature"] == LEAF:
            if curves.shape[2] == 1:
                _add_to_sums(plan, work, feature, top, len(codes) > 0, mask, curves)
            elif start < stop:
                _add_to_rows(plan, plan.nodes[node]["item"], start, stop, mask, curves)
            top -= 1
        else:
            left = plan.nodes[node]["item"]
            left_mask = work.masks[top + 1][:n_words]
            if plan.nodes[node]["feature"] == feature:
                middle = min(max(plan.nodes[node]["n_left_states"], start), stop)
                if len(codes):
                    middle = _partition_states(plan, node, codes, work.order, start, stop)
                missing_right = has_missing & plan.nodes[node]["missing_right"]
                _set_frame(frames, top, left + 1, middle, stop, missing_right)
                _set_frame(frames, top + 1, left, start, middle, has_missing ^ missing_right)
                for word in range(n_words):
                    left_mask[word] = mask[word]
            else:
                any_left, any_right = _split_mask(plan, work, node, first_word, mask, left_mask)
                _set_frame(
                    frames, top, left + 1 if any_right else NO_NODE, start, stop, has_missing
                )
                _set_frame(frames, top + 1, left if any_left else NO_NODE, start, stop, has_missing)
            top += 1


@subroutine(inline=True)
def _set_frame(
    frames: Array, index: int, node: int, start: int, stop: int, has_missing: int
) -> None:
    frame = frames[index]
    frame["node"] = node
    frame["start"] = start
    frame["stop"] = stop
    frame["has_missing"] = has_missing


@subroutine(inline=True)
def _split_mask(
    plan: ForestPlan, work: Workspace, node: int, first_word: int, mask: Ints, left_mask: Ints
) -> tuple[int, int]:
    """Move the rows that go left from `mask` to `left_mask`. Return the OR of each side's words."""
    right_mask = work.right_masks[plan.nodes[node]["test"]][first_word:]
    any_left = any_right = 0
    for word in range(len(mask)):
        right_rows = mask[word] & right_mask[word]
        left_rows = mask[word] ^ right_rows
        left_mask[word] = left_rows
        mask[word] = right_rows
        any_left |= left_rows
        any_right |= right_rows
    return any_left, any_right


@subroutine(optimize="size")
def _partition_states(
    plan: ForestPlan, node: int, codes: Floats, order: Ints, start: int, stop: int
) -> int:
    """Move the states in `order[start:stop]` that go left to its front, and return their end.

    A pending frame's range includes this range or is disjoint from it, so it keeps its states.
    """
    middle = start
    for index in range(start, stop):
        state = order[index]
        if not is_right_child(plan.splits[node], codes[state], plan.set_start, plan.set_members):
            order[index] = order[middle]
            order[middle] = state
            middle += 1
    return middle


@subroutine
def _add_to_sums(
    plan: ForestPlan,
    work: Workspace,
    feature: int,
    top: int,
    is_categorical: bool,
    mask: Ints,
    curves: Floats,
) -> None:
    """Add a leaf's value, times the weight of `mask`, to the states of the frame `top`.

    The last row of `curves` collects what the leaves add to the rows as they are.
    """
    frame = work.frames[top]
    start, stop = frame["start"], frame["stop"]
    leaf = plan.nodes[frame["node"]]["item"]
    weight = _sum_weights(mask, work.weights)
    last_row = len(curves) - 1
    if feature == NO_FEATURE:
        work.leaf_weights[leaf] = weight
    for column in range(plan.value.shape[1]):
        output = plan.output[leaf] + column
        amount = plan.value[leaf, column] * weight
        if feature != NO_FEATURE:
            curves[last_row, output, 0] += plan.value[leaf, column] * work.leaf_weights[leaf]
        if frame["has_missing"]:
            curves[MISSING_ROW, output, 0] += amount
        if is_categorical:
            for index in range(start, stop):
                curves[FIRST_STATE_ROW + work.order[index], output, 0] += amount
        elif start < stop:
            curves[FIRST_STATE_ROW + start, output, 0] += amount
            if FIRST_STATE_ROW + stop < last_row:
                curves[FIRST_STATE_ROW + stop, output, 0] -= amount


@subroutine(inline=True)
def _sum_weights(mask: Ints, weights: Floats) -> float:
    if not len(weights):
        count = 0
        for word in range(len(mask)):
            count += count_set_bits(mask[word])
        return float(count)
    zeros = broadcast_scalar(0.0)
    totals = zeros
    for word in range(len(mask)):
        word_totals = zeros  # A separate sum shortens the chain of dependent additions.
        for bit in range(0, WORD_BITS, LANE_COUNT):
            row_weights = load_vector(weights, WORD_BITS * word + bit)
            word_totals = word_totals + select_by_mask(mask[word] >> bit, row_weights, zeros)
        totals = totals + word_totals
    return float(reduce_sum(totals))


@subroutine
def _add_to_rows(
    plan: ForestPlan, leaf: int, start: int, stop: int, mask: Ints, curves: Floats
) -> None:
    """Add a leaf's value to the curves of the rows in `mask`, over `range(start, stop)`."""
    for column in range(plan.value.shape[1]):
        output = plan.output[leaf] + column
        value = plan.value[leaf, column]
        if start > 0:  # A step before the first state would only add a constant.
            _add_masked(mask, value, curves[FIRST_STATE_ROW + start, output])
        if stop < len(curves) - N_EXTRA_ROWS:
            _add_masked(mask, -value, curves[FIRST_STATE_ROW + stop, output])


@subroutine(inline=True)
def _add_masked(mask: Ints, value: float, cells: Floats) -> None:
    for word in range(len(mask)):
        bits = mask[word]
        for bit in range(0, WORD_BITS, LANE_COUNT):  # Skipping empty words would mispredict.
            old_values = load_vector(cells, WORD_BITS * word + bit)
            new_values = select_by_mask(bits >> bit, old_values + value, old_values)
            store_vector(cells, WORD_BITS * word + bit, new_values)
