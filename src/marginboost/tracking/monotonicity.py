"""`find_monotonicity_violations`: the rows whose score can move against a stated direction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.sweep.grid import Bounds, FeatureGrid
from marginboost.jit.decorators import kernel
from marginboost.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    select_if_greater,
    store_vector,
)
from marginboost.sources.batches import Batch, Source
from marginboost.tracking.sweeps import FeatureKey, SweepSetup, prepare_sweep
from marginboost.utils.arrays import Bools, Floats, RowIndex, split_rows
from marginboost.utils.errors import InputError, Parameter, make_parameter_error
from marginboost.utils.parallel import map_in_order, resolve_n_threads

# `feature` is an index into the model's features, and `output` one into its outputs.
_VIOLATION = np.dtype(
    [("row", "i8"), ("feature", "i4"), ("output", "i4"), ("from_value", "f8"), ("to_value", "f8"),
     ("change", "f8")]
)  # fmt: skip


def find_monotonicity_violations(
    model: Any,
    X: Any,
    monotone: Mapping[FeatureKey, int] | None = None,
    *,
    at_round: int | None = None,
    scale: str | None = None,
    n_jobs: int | None = None,
) -> Any:
    """Find the rows in which increasing one feature can move the score the wrong way.

    Every pair of the feature's values is compared, with the rest of the row unchanged.

    Parameters
    ----------
    model : object
        A fitted model of trees, or the path of a saved one.
    X : object
        The rows: a table in memory, a path, a `DataFile` or a Dask collection.
    monotone : dict, optional
        By feature name or index: 1 if the score must not fall as the feature rises, -1 if it must
        not rise, or 0 for no constraint. The score is that of the second of two classes, or else
        of each class. By default, the constraints that the model records.
    at_round : int, optional
        The round to evaluate. By default, the one with which the model predicts.
    scale : {"log-odds", "normalized", "raw"}, optional
        The scale of `change`. By default, the model's default scale, as in `margins`.
    n_jobs : int, optional
        The number of threads; all cores by default. Results do not depend on it.

    Returns
    -------
    pandas.DataFrame
        The largest violation of each `row`, by position from 0, and `feature`: raising it from
        `from_value` to `to_value` adds `change` to the score. With more than two classes, it also
        has the `class`. It is empty if there is no violation.

    Examples
    --------
    >>> from marginboost import AdaBoostClassifier
    >>> X, y = [[0], [10], [20], [30]], ["no", "no", "yes", "yes"]
    >>> find_monotonicity_violations(AdaBoostClassifier().fit(X, y), X[:1], {"x0": -1})
       row feature  from_value  to_value  change
    0    0      x0        14.0      17.0     2.0
    """
    import pandas as pd

    from marginboost.tracking.engine.inputs import ModelOnSample

    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, None, n_threads=n_threads)
    setup = prepare_sweep(sample, at_round, scale, n_threads)
    directions = read_directions(setup, monotone)
    if monotone is None and not directions:
        problem = f"This {setup.model.info.kind} model records no monotone constraints. Pass "
        raise InputError(problem, Parameter("monotone", {setup.names[0]: 1}), ".")
    violations = sweep_violations(setup, directions, sample.source, n_threads)
    frame = pd.DataFrame(violations)
    frame["feature"] = setup.to_name_column(violations["feature"])
    if setup.model.leaves.n_outputs > 1:
        frame["class"] = pd.Series(setup.model.classes).array.take(violations["output"])
    frame.attrs = {"scale": str(setup.scale), "notes": setup.notes}
    return frame.drop(columns="output")


def validate_directions(monotone: Any) -> dict[Any, int]:
    """Return `monotone` as a dict, requiring each direction to be 1, -1 or 0."""
    is_mapping = isinstance(monotone, Mapping)
    if not is_mapping or not all(np.isscalar(v) and v in (1, -1, 0) for v in monotone.values()):
        requirement = "a dict from feature to 1 (rising), -1 (falling) or 0 (either)"
        raise make_parameter_error("monotone", requirement, monotone)
    return {key: int(direction) for key, direction in monotone.items()}


def read_directions(setup: SweepSetup, monotone: Any) -> dict[FeatureGrid, int]:
    """Return the directions in `monotone` or, if that is None, those that the model records."""
    grids = setup.sweep.grids
    if monotone is None:
        constraints = setup.model.info.monotone_constraints
        return {grids[index]: sign for index, sign in constraints if grids[index].is_numeric}
    directions = {}
    for key, direction in validate_directions(monotone).items():
        select = setup.select_numeric_grids if direction else setup.select_grids
        directions[select([key], "monotone")[0]] = direction
    return directions


def sweep_violations(
    setup: SweepSetup, directions: Mapping[FeatureGrid, int], source: Source, n_threads: int
) -> Any:
    """Return the violations in `source` as a structured array, in the order of the rows."""
    constraints = []
    for grid, direction in directions.items():
        if direction and grid.index in setup.sweep.used_features:
            bounds = setup.compute_bounds(grid)
            constraints.append(_Constraint(grid, direction, bounds, bounds.choose_examples()))
    task = _ViolationTask(setup, constraints)
    parts = [np.zeros(0, _VIOLATION)]
    first_row = 0
    for violations, n_rows in source.map_prepared(setup.model.prepare_rows, task, n_threads):
        violations["row"] += first_row
        parts.append(violations)
        first_row += n_rows
    return np.concatenate(parts)


class _Constraint(NamedTuple):
    grid: FeatureGrid
    direction: int
    bounds: Bounds
    examples: Floats  # A value in each state.


@dataclass(frozen=True)
class _ViolationTask:
    """The task that a source runs on each batch. It returns the violations and the row count."""

    setup: SweepSetup
    constraints: list[_Constraint]

    def __call__(self, batch: Batch, n_threads: int) -> tuple[Any, int]:
        sweep = self.setup.sweep
        bound = sweep.model.bind_rows(batch.X)

        def search_chunk(rows: RowIndex) -> Any:
            assert isinstance(rows, slice)
            chunk = sweep.bind_chunk(bound, rows)
            parts = [np.zeros(0, _VIOLATION)]
            for constraint in self.constraints:
                for tile, curves in chunk.iter_row_curves(constraint.grid):
                    parts.append(self._search_tile(constraint, curves, tile.stop - tile.start))
                    parts[-1]["row"] += rows.start + tile.start
            violations = np.concatenate(parts)
            return violations[np.argsort(violations["row"], kind="stable")]

        chunks = split_rows(slice(0, bound.n_rows), sweep.chunk_size)
        parts = [np.zeros(0, _VIOLATION), *map_in_order(search_chunk, chunks, n_threads)]
        return np.concatenate(parts), bound.n_rows

    def _search_tile(self, constraint: _Constraint, curves: Floats, n_rows: int) -> Any:
        setup = self.setup
        grid, direction, bounds, examples = constraint
        results = np.empty((3, *curves.shape[1:]))
        _find_largest_drops(curves, bounds.is_valid, float(direction), results)
        drops, starts, ends = results[:, :, :n_rows]
        outputs, rows = cells = np.nonzero(drops > setup.tie_tolerance + setup.library_tolerance)
        violations = np.empty(len(rows), _VIOLATION)
        violations["row"] = rows
        violations["feature"] = grid.index
        violations["output"] = outputs
        violations["from_value"] = examples[starts[cells].astype(np.intp)]
        violations["to_value"] = examples[ends[cells].astype(np.intp)]
        violations["change"] = drops[cells] * (-direction / setup.unit)
        return violations


@kernel
def _find_largest_drops(curves: Floats, is_valid: Bools, sign: float, results: Floats) -> None:
    """Find the largest decrease of `sign * curves` from any valid state to a later one.

    `results`, of shape (3, n_outputs, width), gets its size, its first state and its last state.
    """
    n_states, n_outputs, width = curves.shape
    for cell in range(0, n_outputs * width, LANE_COUNT):
        peaks = broadcast_scalar(-np.inf)
        drops = peak_states = starts = ends = broadcast_scalar(0.0)
        for state in range(n_states):
            if is_valid[state]:
                scores = sign * load_vector(curves[state], cell)
                peak_states = select_if_greater(peaks, scores, peak_states, float(state))
                peaks = select_if_greater(peaks, scores, peaks, scores)
                decreases = peaks - scores
                starts = select_if_greater(decreases, drops, peak_states, starts)
                ends = select_if_greater(decreases, drops, float(state), ends)
                drops = select_if_greater(decreases, drops, decreases, drops)
        store_vector(results[0], cell, drops)
        store_vector(results[1], cell, starts)
        store_vector(results[2], cell, ends)
