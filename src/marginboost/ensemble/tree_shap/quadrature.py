"""Shapley values as an integral over soft trees.

Let each feature be present with probability p. A feature's Shapley value is the integral, over p
from 0 to 1, of its marginal contribution to the expected score (Owen's multilinear extension). For
a tree that is a polynomial in p, so a few Gauss-Legendre points give it exactly.

At one point, a row passes through a split as through a soft tree. Let q be the split's `fraction`,
r its `path_fraction`, and g = p + r (1 - p). The row's residual is 1 - q if it goes left, -q if it
goes right, and 0 if it left the path at an earlier split on the same feature. Then::

    p_left      = q + residual p / g                   the probability of the left branch
    mass(left)  = mass p_left                          top-down, from 1 at the root
    mass(right) = mass - mass(left)
    delta       = mean(left) - mean(right)             bottom-up, from the leaf values
    mean        = mean(right) + p_left delta

and the split's feature receives residual mass delta r / g^2, summed with the quadrature weights.
Nothing divides by a cover, so empty nodes are no special case. Every row does the same arithmetic,
eight per vector. A node's slot holds its mass in the top-down pass, and then its mean.
"""

from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.predictor import is_right_branch
from marginboost.ensemble.tree_shap.program import DOWN, FILL, STUMP, STUMP_PAIR, UP, Program
from marginboost.jit.decorators import kernel, subroutine, to_signed
from marginboost.jit.intrinsics import pack_flags
from marginboost.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    multiply_add,
    select_by_mask,
    store_vector,
)
from marginboost.utils.arrays import (
    Array,
    Floats,
    Ints,
    Record,
    allocate_aligned,
    allocate_aligned_zeros,
)

TILE = 64  # Rows per tile: one bit each in a word, and the stack stays in the L1 cache.
_ALL_ROWS = -1


class Scratch(NamedTuple):
    """One thread's buffers for the current tree.

    Attributes
    ----------
    edge_masks : ndarray of shape (n_tiles, n_nodes)
        A bit for each row that took this edge, and every edge above it on the same feature.
    factors : ndarray
        For each split and point, p / g and then the weight times r / g^2; for a stump, times delta.
    stack : ndarray
        For each slot, each vector of a tile's rows, and each point, a mass or a mean.
    """

    flags: Array
    edge_masks: Ints
    factors: Floats
    stack: Floats


def make_scratch(program: Program, max_nodes: int, n_rows: int) -> Scratch:
    """Allocate the flags, edge masks, factors and stack for evaluating `n_rows` rows."""
    n_tiles = -(-n_rows // TILE)
    n_points = int(program.visits["n_points"].max(initial=1))
    n_slots = 2 * int(program.nodes["depth"].max()) + 1
    return Scratch(
        flags=allocate_aligned_zeros((n_tiles * TILE,), np.uint8),
        edge_masks=np.empty((n_tiles, max_nodes), np.int64),
        factors=np.empty(2 * max_nodes * n_points),
        stack=allocate_aligned((n_slots * n_points * TILE,)),
    )


@kernel
def add_contributions(
    program: Program, tests: Array, planes: Array, n_rows: int, scratch: Scratch, sums: Floats
) -> None:
    """Add Shapley values to `sums`: (n_outputs, n_used_features, n_rows padded to whole vectors).

    `tests` and `planes` are those of the `QuantizedForest`.
    """
    step_offset = 0
    for visit in program.visits:
        nodes = program.nodes[visit["root"] :]
        steps = program.steps[step_offset : step_offset + visit["n_steps"]]
        step_offset += visit["n_steps"]
        n_points = visit["n_points"]
        offset = n_points * (n_points - 1) // 2
        points = program.points[offset : offset + n_points]
        _compute_factors(nodes, steps, points, program.weights[offset:], scratch.factors)
        _compute_edge_masks(nodes, steps, tests, planes, n_rows, scratch)
        for tile in range(len(scratch.edge_masks)):
            start = tile * TILE
            n_tile_rows = min(TILE, n_rows - start)
            arrays = scratch.edge_masks[tile], scratch.factors, scratch.stack, sums[visit["output"]]
            _run_steps(nodes, steps, _Tile(*arrays, start, n_tile_rows, n_points))


class _Tile(NamedTuple):
    """Up to `TILE` rows in one visit."""

    edge_masks: Ints
    factors: Floats
    stack: Floats
    sums: Floats
    start: int
    n_rows: int
    n_points: int


@subroutine
def _compute_factors(
    nodes: Array, steps: Array, points: Floats, weights: Floats, factors: Floats
) -> None:
    """Precompute two row-independent factors for each split and quadrature point."""
    for step in steps:
        if step["opcode"] == UP or step["opcode"] == FILL:
            continue
        path_fraction = nodes[step["node"]]["path_fraction"]
        delta = step["left"] - step["right"] if step["opcode"] == STUMP else 1.0
        node_factors = factors[2 * step["node"] * len(points) :]
        for index, point in enumerate(points):
            inverse = 1 / (point + path_fraction * (1 - point))
            node_factors[2 * index] = delta * point * inverse
            node_factors[2 * index + 1] = delta * weights[index] * path_fraction * inverse * inverse


@subroutine
def _compute_edge_masks(
    nodes: Array, steps: Array, tests: Array, planes: Array, n_rows: int, scratch: Scratch
) -> None:
    """Set each edge's bitmask of the rows that pass all tests of its feature on the path."""
    flags = scratch.flags
    edge_masks = scratch.edge_masks
    for tile in range(len(edge_masks)):
        edge_masks[tile, 0] = _ALL_ROWS
    for step in steps:
        if step["opcode"] == UP or step["opcode"] == FILL:
            continue
        node = nodes[step["node"]]
        test = tests[node["test"]]
        plane = planes[test["plane"]]
        mask = test["mask"]
        low = test["low"]
        span = test["span"]
        for row in range(n_rows):
            flags[row] = is_right_branch(plane[row], mask, low, span)
        left = node["left"]
        right = node["left"] + 1
        previous_edge = node["previous"]
        for tile in range(len(edge_masks)):
            is_right = pack_flags(flags, tile * TILE)
            path_mask = edge_masks[tile, previous_edge]
            edge_masks[tile, left] = path_mask & ~is_right
            edge_masks[tile, right] = path_mask & is_right


@subroutine
def _run_steps(nodes: Array, steps: Array, tile: _Tile) -> None:
    """Specialize on `n_points`, so that its loops are unrolled for tree depths 3 to 8."""
    if tile.n_points == 2:
        _run_tile_steps(nodes, steps, _with_points(tile, 2))
    elif tile.n_points == 3:
        _run_tile_steps(nodes, steps, _with_points(tile, 3))
    elif tile.n_points == 4:
        _run_tile_steps(nodes, steps, _with_points(tile, 4))
    else:
        _run_tile_steps(nodes, steps, tile)


@subroutine(inline=True)
def _with_points(tile: _Tile, n_points: int) -> _Tile:
    arrays = tile.edge_masks, tile.factors, tile.stack, tile.sums
    return _Tile(*arrays, tile.start, tile.n_rows, to_signed(n_points))


@subroutine(inline=True)
def _run_tile_steps(nodes: Array, steps: Array, tile: _Tile) -> None:
    """Interpret `steps` for one tile of rows, dispatching on each opcode."""
    index = 0
    while index < len(steps):
        step = steps[index]
        split = _read_split(nodes, step, tile)
        if step["opcode"] == DOWN:
            _run_down_step(split, tile)
        elif step["opcode"] == UP:
            _run_up_step(split, tile)
        elif step["opcode"] == STUMP:
            _run_stump(split, tile)
        elif step["opcode"] == STUMP_PAIR:
            left = _read_split(nodes, steps[index + 1], tile)
            right = _read_split(nodes, steps[index + 2], tile)
            _run_stump_pair(split, left, right, tile)
            index += 2
        else:
            value = broadcast_scalar(step["left"])
            for row in range(0, tile.n_rows, LANE_COUNT):
                for point in range(tile.n_points):
                    store_vector(tile.stack, split.slot + _get_offset(tile, row, point), value)
        index += 1


class _Split(NamedTuple):
    """The node fields of a step, loaded once: a store to the stack might alias the records.

    `slot`, `left_slot`, `right_slot`, `factors` and `sums` are offsets into the tile's arrays.
    """

    fraction: float
    stump_mean: float
    left_mask: int
    right_mask: int
    slot: int
    left_slot: int
    right_slot: int
    factors: int
    sums: int


@subroutine(inline=True)
def _read_split(nodes: Array, step: Record, tile: _Tile) -> _Split:
    """Gather the fraction, edge masks and buffer offsets of the node of `step`."""
    index = to_signed(step["node"])
    node = nodes[index]
    slot_size = tile.n_points * TILE
    left_slot = 2 * node["depth"] + 1
    return _Split(
        node["fraction"],
        step["right"] + node["fraction"] * (step["left"] - step["right"]),
        tile.edge_masks[node["left"]],
        tile.edge_masks[node["left"] + 1],
        slot_size * (left_slot - 1 - (index & 1)),  # A left child's index is odd.
        slot_size * left_slot,
        slot_size * (left_slot + 1),
        2 * index * tile.n_points,
        node["feature"] * tile.sums.shape[1] + tile.start,
    )


@subroutine(inline=True)
def _get_offset(tile: _Tile, row: int, point: int) -> int:
    return row * tile.n_points + point * LANE_COUNT


@subroutine(inline=True)
def _compute_residual(split: _Split, row: int) -> Any:
    left_residual = broadcast_scalar(1 - split.fraction)
    right_residual = broadcast_scalar(-split.fraction)
    fallback = select_by_mask(split.right_mask >> row, right_residual, broadcast_scalar(0.0))
    return select_by_mask(split.left_mask >> row, left_residual, fallback)


@subroutine(inline=True)
def _compute_p_left(split: _Split, tile: _Tile, point: int, residual: Any) -> Any:
    factor = _load_slope(split, tile, point)
    return multiply_add(residual, factor, broadcast_scalar(split.fraction))


@subroutine(inline=True)
def _load_slope(split: _Split, tile: _Tile, point: int) -> Any:
    return broadcast_scalar(tile.factors[split.factors + 2 * point])


@subroutine(inline=True)
def _load_weight(split: _Split, tile: _Tile, point: int) -> Any:
    return broadcast_scalar(tile.factors[split.factors + 2 * point + 1])


@subroutine(inline=True)
def _add_to_sums(split: _Split, tile: _Tile, row: int, residual: Any, total: Any) -> None:
    offset = split.sums + row
    store_vector(tile.sums, offset, multiply_add(residual, total, load_vector(tile.sums, offset)))


@subroutine(inline=True)
def _run_down_step(split: _Split, tile: _Tile) -> None:
    """Divide a node's probability mass between its children, for each row and point."""
    for row in range(0, tile.n_rows, LANE_COUNT):
        residual = _compute_residual(split, row)
        for point in range(tile.n_points):
            offset = _get_offset(tile, row, point)
            p_left = _compute_p_left(split, tile, point, residual)
            mass = load_vector(tile.stack, split.slot + offset)
            left_mass = mass * p_left
            store_vector(tile.stack, split.left_slot + offset, left_mass)
            store_vector(tile.stack, split.right_slot + offset, mass - left_mass)


@subroutine(inline=True)
def _run_up_step(split: _Split, tile: _Tile) -> None:
    """Combine the children's means into the node's, and accumulate its feature's term."""
    for row in range(0, tile.n_rows, LANE_COUNT):
        residual = _compute_residual(split, row)
        total = broadcast_scalar(0.0)
        for point in range(tile.n_points):
            offset = _get_offset(tile, row, point)
            p_left = _compute_p_left(split, tile, point, residual)
            mass = load_vector(tile.stack, split.slot + offset)
            right_mean = load_vector(tile.stack, split.right_slot + offset)
            delta = load_vector(tile.stack, split.left_slot + offset) - right_mean
            total = multiply_add(mass * delta, _load_weight(split, tile, point), total)
            store_vector(tile.stack, split.slot + offset, multiply_add(p_left, delta, right_mean))
        _add_to_sums(split, tile, row, residual, total)


@subroutine(inline=True)
def _compute_stump_mean(stump: _Split, tile: _Tile, point: int, residual: Any) -> Any:
    factor = _load_slope(stump, tile, point)
    return multiply_add(residual, factor, broadcast_scalar(stump.stump_mean))


@subroutine(inline=True)
def _run_stump(stump: _Split, tile: _Tile) -> None:
    """Run both passes of a stump at once. Its delta is the same for all rows."""
    for row in range(0, tile.n_rows, LANE_COUNT):
        residual = _compute_residual(stump, row)
        total = broadcast_scalar(0.0)
        for point in range(tile.n_points):
            offset = stump.slot + _get_offset(tile, row, point)
            mass = load_vector(tile.stack, offset)
            total = multiply_add(mass, _load_weight(stump, tile, point), total)
            store_vector(tile.stack, offset, _compute_stump_mean(stump, tile, point, residual))
        _add_to_sums(stump, tile, row, residual, total)


@subroutine(inline=True)
def _run_stump_pair(parent: _Split, left: _Split, right: _Split, tile: _Tile) -> None:
    """Run both passes of a depth-2 subtree in registers: 3/4 of a full tree's splits."""
    for row in range(0, tile.n_rows, LANE_COUNT):
        residual = _compute_residual(parent, row)
        left_residual = _compute_residual(left, row)
        right_residual = _compute_residual(right, row)
        total = left_total = right_total = broadcast_scalar(0.0)
        for point in range(tile.n_points):
            offset = parent.slot + _get_offset(tile, row, point)
            p_left = _compute_p_left(parent, tile, point, residual)
            mass = load_vector(tile.stack, offset)
            left_mass = mass * p_left
            right_mass = mass - left_mass
            left_total = multiply_add(left_mass, _load_weight(left, tile, point), left_total)
            right_total = multiply_add(right_mass, _load_weight(right, tile, point), right_total)
            right_mean = _compute_stump_mean(right, tile, point, right_residual)
            delta = _compute_stump_mean(left, tile, point, left_residual) - right_mean
            total = multiply_add(mass * delta, _load_weight(parent, tile, point), total)
            store_vector(tile.stack, offset, multiply_add(p_left, delta, right_mean))
        _add_to_sums(parent, tile, row, residual, total)
        _add_to_sums(left, tile, row, left_residual, left_total)
        _add_to_sums(right, tile, row, right_residual, right_total)
