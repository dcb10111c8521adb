"""The state of a growing tree: its nodes, the next nodes to split, and their histogram slots."""

import numpy as np

from marginboost.boosting.binning.row_keys import hash_key
from marginboost.boosting.data.node_record import NONE, ROOT
from marginboost.jit.decorators import kernel, subroutine, to_signed
from marginboost.jit.struct import Struct
from marginboost.utils.arrays import Array, Floats, Ints, Record

_COUNTER_NAMES = "nodes", "leaves", "ready", "free", "pending", "split", "computed", "read"
COUNTS = np.dtype([(name, "i8") for name in _COUNTER_NAMES])
SUMMARY = np.dtype(
    [("n_nodes", "i8"), ("n_unpartitioned", "i8"), ("error", "f8"), ("within_bin_error", "f8")]
)
FINAL_NODE = np.dtype(
    [("feature", "i4"), ("left", "i4"), ("threshold", "f8"), ("gain", "f8"), ("cover", "f8"),
     ("id", "i4"), ("missing_left", "?"), ("is_categorical", "?")],
    align=True,
)  # fmt: skip
_ROOT_SLOT = 0  # It is never released or overwritten.
# Values within these factors are equal up to rounding, so a fixed order breaks the tie.
_GAIN_TIE_FACTOR = 1 + 1e-11
_WEIGHT_TIE_FACTOR = 1 + 1e-12


class TreeState(Struct):
    """The arrays of a growing tree.

    Attributes
    ----------
    totals, left_totals : ndarray of shape (n_nodes, n_classes)
        Each node's quantized weight per class, and the part that its best split sends left.
    bitsets : ndarray of shape (n_nodes, n_bytes)
        For a categorical split, one bit per code, set if the code goes left.
    pool : ndarray of shape (n_slots, n_channels, n_bins)
        The histograms. Slot 0 is the root's.
    pending : ndarray of shape (n_pairs,)
        The left node of each sibling pair that awaits split finding, or the root.
    gains : ndarray of shape (2 * n_pairs, n_features)
        The best gain of each feature in each pending node.
    scales : ndarray of shape (n_classes,)
        The factor that converts each class's quantized weights to fractions of the total.
    class_factors : ndarray of shape (n_classes,)
        The weak learner's own class weights. They affect its splits and votes, but not its error.
    split_scales : ndarray of shape (n_classes,)
        Like `scales`, for the weights times `class_factors`.
    """

    nodes: Array
    totals: Ints
    left_totals: Ints
    bitsets: Array
    pool: Ints
    pending: Ints
    gains: Floats
    scales: Floats
    class_factors: Floats
    split_scales: Floats


class Frontier(Struct):
    """The work lists and the limits of tree growth.

    Attributes
    ----------
    counts : ndarray of shape (1,)
        One record of list lengths: "split" for `to_partition` and "computed" for `to_compute`.
        "read" counts the rows of the pending nodes that have no histogram.
    ready, free : ndarray
        The nodes whose split is found but not applied, and the unused slots of the pool.
    to_partition, n_left : ndarray
        The nodes whose rows are to be partitioned, and the resulting left counts.
    to_compute, slots : ndarray
        The nodes whose histograms are to be built from their rows, and their slots.
    max_leaves : int
        0 for no limit. With a limit, growth is best-first.
    min_split_rows : int
        The minimum row count of a node that is split.
    min_histogram_rows : int
        The minimum row count for a node's children to get histograms; 0 if they always must.
    """

    counts: Array
    ready: Ints
    free: Ints
    to_partition: Ints
    n_left: Ints
    to_compute: Ints
    slots: Ints
    max_depth: int
    max_leaves: int
    min_split_rows: int
    min_histogram_rows: int


class FinalTree(Struct):
    """A finalized tree, numbered breadth first regardless of the growth order.

    Attributes
    ----------
    nodes : ndarray of FINAL_NODE
        A node's cover is its fraction of the round's weight.
    unpartitioned : ndarray
        The IDs of the nodes that still hold rows.
    weights : ndarray of shape (n_leaves, n_classes)
        The fraction of the total weight in each leaf and class.
    votes : ndarray of shape (n_leaves,)
        The class with the most weight in each leaf.
    misclassified : ndarray of shape (n_classes,)
        Each class's quantized weight in the leaves that vote for another class.
    summary : ndarray of shape (1,)
        One record: the used lengths of `nodes` and `unpartitioned`, the weighted error, and the
        maximum `within_bin_error` of a split.
    """

    nodes: Array
    unpartitioned: Ints
    weights: Floats
    votes: Ints
    misclassified: Ints
    summary: Array


@subroutine(optimize="size")
def _reset_node(tree: TreeState, node_id: int, depth: int, key: int, frontier: Frontier) -> None:
    """Initialize the record of `node_id`, whose `tree.totals` must be set."""
    n_classes = 0
    for total in tree.totals[node_id]:
        n_classes += total > 0
    can_add_leaf = frontier.max_leaves == 0 or frontier.counts[0]["leaves"] < frontier.max_leaves
    node = tree.nodes[node_id]
    node["id"] = node_id
    node["depth"] = depth
    node["key"] = key
    node["is_partitioned"] = False
    node["slot"] = node["parent_slot"] = node["feature"] = node["left"] = NONE
    node["needs_split"] = n_classes > 1 and depth < frontier.max_depth and can_add_leaf


@subroutine(inline=True)
def _release_slot(node: Record, frontier: Frontier) -> None:
    if node["slot"] > _ROOT_SLOT:
        frontier.free[frontier.counts[0]["free"]] = node["slot"]
        frontier.counts[0]["free"] += 1
    node["slot"] = NONE


@subroutine(inline=True)
def _acquire_slot(frontier: Frontier) -> int:
    frontier.counts[0]["free"] -= 1
    return int(frontier.free[frontier.counts[0]["free"]])


@subroutine(optimize="size")
def initialize_root(tree: TreeState, frontier: Frontier, n_rows: int, key: int) -> None:
    """Reset `tree` and `frontier` to a single root, whose histogram must be in slot 0."""
    counts = frontier.counts[0]
    counts["nodes"] = counts["leaves"] = counts["pending"] = counts["computed"] = 1
    counts["ready"] = counts["read"] = 0
    counts["free"] = len(tree.pool) - 1
    tree.pending[0] = ROOT
    for index in range(counts["free"]):  # Acquire low slots first, to keep them in the cache.
        frontier.free[index] = counts["free"] - index
    weight = factored_weight = 0.0
    for label in range(len(tree.scales)):
        tree.totals[ROOT, label] = tree.pool[_ROOT_SLOT, label, -1]
        weight += tree.totals[ROOT, label] * tree.scales[label]
        factored_weight += tree.totals[ROOT, label] * tree.scales[label] * tree.class_factors[label]
    # A subsample may be empty.
    normalizer = weight / factored_weight if factored_weight > 0 else 1.0
    for label in range(len(tree.scales)):
        tree.split_scales[label] = tree.scales[label] * (tree.class_factors[label] * normalizer)
    _reset_node(tree, ROOT, 0, hash_key(key, 0), frontier)
    tree.nodes[ROOT]["slot"] = _ROOT_SLOT
    tree.nodes[ROOT]["count"] = n_rows
    tree.nodes[ROOT]["needs_split"] &= n_rows >= frontier.min_split_rows


@subroutine(optimize="size")
def apply_splits(tree: TreeState, frontier: Frontier) -> bool:
    """Apply the next splits and fill `to_partition`. Return False if nodes or slots run out."""
    counts = frontier.counts[0]
    nodes = tree.nodes
    ready = frontier.ready
    for first in tree.pending[: counts["pending"]]:
        for node_id in range(first, first + (1 if first == ROOT else 2)):
            if nodes[node_id]["feature"] == NONE:
                _release_slot(nodes[node_id], frontier)
            else:
                ready[counts["ready"]] = node_id
                counts["ready"] += 1
    counts["pending"] = 0

    if counts["nodes"] + 2 * counts["ready"] > len(nodes):
        return False
    max_splits = len(frontier.to_partition)
    if frontier.min_histogram_rows == 0 and counts["ready"] and frontier.max_depth > 1:
        if counts["free"] < 2:
            return False
        max_splits = min(max_splits, counts["free"] // 2)  # With few slots, grow depth first.
    if frontier.max_leaves:
        max_splits = 1

    n_split = 0
    while counts["ready"] and n_split < max_splits and counts["leaves"] != frontier.max_leaves:
        counts["ready"] -= 1
        last = counts["ready"]
        if frontier.max_leaves:  # Move the node with the highest gain to the end of the list.
            for index in range(last - 1, -1, -1):
                if nodes[ready[index]]["gain"] >= nodes[ready[last]]["gain"] * _GAIN_TIE_FACTOR:
                    ready[index], ready[last] = ready[last], ready[index]
        node = nodes[ready[last]]
        left = counts["nodes"]
        node["left"] = left
        counts["nodes"] += 2
        counts["leaves"] += 1
        for label in range(len(tree.scales)):
            tree.totals[left, label] = tree.left_totals[node["id"], label]
            tree.totals[left + 1, label] = tree.totals[node["id"], label] - tree.totals[left, label]
        for side in range(2):
            key = hash_key(node["key"], -2 - side)  # Salts >= 0 are for feature sampling.
            _reset_node(tree, left + side, node["depth"] + 1, key, frontier)
        node["is_partitioned"] = nodes[left]["needs_split"] or nodes[left + 1]["needs_split"]
        if node["is_partitioned"]:
            frontier.to_partition[n_split] = node["id"]
            n_split += 1
        else:
            _release_slot(node, frontier)
    counts["split"] = n_split
    return True


@subroutine(optimize="size")
def assign_slots(tree: TreeState, frontier: Frontier) -> None:
    """Mark the new children as pending, and list those whose histograms must be built."""
    counts = frontier.counts[0]
    nodes = tree.nodes
    n_left = frontier.n_left
    n_computed = n_read = 0
    for position in range(counts["split"]):
        parent = nodes[frontier.to_partition[position]]
        left = nodes[parent["left"]]
        right = nodes[parent["left"] + 1]
        left["count"] = n_left[position]
        right["count"] = parent["count"] - n_left[position]
        left["needs_split"] &= left["count"] >= frontier.min_split_rows
        right["needs_split"] &= right["count"] >= frontier.min_split_rows
        n_rows = left["needs_split"] * left["count"] + right["needs_split"] * right["count"]
        if n_rows:
            tree.pending[counts["pending"]] = left["id"]
            counts["pending"] += 1
        # The larger child reuses its parent's slot, unless that is the root's.
        is_root = parent["slot"] == _ROOT_SLOT
        can_subtract = parent["slot"] != NONE and counts["free"] >= 1 + is_root
        if can_subtract and n_rows >= max(frontier.min_histogram_rows, 1):
            is_left_smaller = left["count"] <= right["count"]
            smaller = nodes[parent["left"] + (not is_left_smaller)]
            larger = nodes[parent["left"] + is_left_smaller]
            smaller["slot"] = _acquire_slot(frontier)
            frontier.to_compute[n_computed] = smaller["id"]
            frontier.slots[n_computed] = smaller["slot"]
            n_computed += 1
            larger["parent_slot"] = parent["slot"]
            larger["slot"] = _acquire_slot(frontier) if is_root else parent["slot"]
            parent["slot"] = NONE
        else:
            n_read += n_rows
            _release_slot(parent, frontier)
    counts["computed"] = n_computed
    counts["read"] = n_read


@subroutine(optimize="size")
def finalize_tree(tree: TreeState, result: FinalTree) -> None:
    """Number the nodes breadth first into `result`, and compute the leaf votes and the error."""
    final_nodes = result.nodes
    unpartitioned = result.unpartitioned
    misclassified = result.misclassified
    nodes = tree.nodes
    scales = tree.scales
    for label in range(len(scales)):
        misclassified[label] = tree.totals[ROOT, label]
    final_nodes[0]["id"] = ROOT
    n_nodes = 1
    n_leaves = 0
    within_bin_error = 0.0
    for index in range(len(final_nodes)):
        if index == n_nodes:
            break
        final_node = final_nodes[index]
        node = nodes[final_node["id"]]
        cover = 0.0
        for label in range(len(scales)):
            cover += tree.totals[node["id"], label] * scales[label]
        final_node["cover"] = cover
        if node["left"] != NONE:
            final_node["feature"] = node["feature"]
            final_node["left"] = n_nodes
            final_node["gain"] = node["gain"]
            final_node["missing_left"] = node["missing_left"]
            final_node["is_categorical"] = node["is_categorical"]
            final_node["threshold"] = 0.0 if node["is_categorical"] else node["threshold"]
            final_nodes[n_nodes]["id"] = node["left"]
            final_nodes[n_nodes + 1]["id"] = node["left"] + 1
            n_nodes += 2
            within_bin_error = max(within_bin_error, node["within_bin_error"])
            continue
        final_node["feature"] = NONE
        final_node["left"] = 0
        final_node["threshold"] = final_node["gain"] = 0.0
        final_node["missing_left"] = final_node["is_categorical"] = False
        totals = tree.totals[node["id"]]
        fractions = result.weights[n_leaves]
        vote = 0
        for label in range(len(scales)):
            fractions[label] = totals[label] * scales[label]
            vote_weight = fractions[vote] * tree.class_factors[vote] * _WEIGHT_TIE_FACTOR
            vote = label if fractions[label] * tree.class_factors[label] > vote_weight else vote
        misclassified[vote] -= totals[vote]
        result.votes[n_leaves] = vote
        node["leaf"] = n_leaves
        n_leaves += 1

    unpartitioned[0] = ROOT
    n_unpartitioned = to_signed(not nodes[ROOT]["is_partitioned"])
    for final_node in final_nodes[:n_nodes]:
        node = nodes[final_node["id"]]
        if node["is_partitioned"]:
            for child in range(node["left"], node["left"] + 2):
                unpartitioned[n_unpartitioned] = child
                n_unpartitioned += not nodes[child]["is_partitioned"]
        elif node["left"] != NONE:
            node["leaf"] = nodes[node["left"]]["leaf"]

    error = 0.0
    for label in range(len(scales)):
        error += misclassified[label] * scales[label]
    summary = result.summary[0]
    summary["n_nodes"] = n_nodes
    summary["n_unpartitioned"] = n_unpartitioned
    summary["error"] = error
    summary["within_bin_error"] = within_bin_error


@kernel
def set_totals(tree: TreeState, finished: Array, leaf_totals: Ints) -> None:
    """Replace a finalized tree's leaf totals with `leaf_totals`, and sum them up to the root."""
    for index in range(len(finished) - 1, -1, -1):
        node = tree.nodes[finished[index]["id"]]
        left = node["left"]
        for label in range(len(tree.scales)):
            if left == NONE:
                total = leaf_totals[node["leaf"], label]
            else:
                total = tree.totals[left, label] + tree.totals[left + 1, label]
            tree.totals[node["id"], label] = total
