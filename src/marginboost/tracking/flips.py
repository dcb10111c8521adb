"""`compute_flip_distances`: the nearest value of each feature at which a decision changes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.link import predict_classes
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.sweep.grid import FeatureGrid, StateEncoder
from marginboost.jit.decorators import kernel, subroutine, to_signed
from marginboost.jit.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    select_if_greater,
    store_vector,
)
from marginboost.sources.batches import Batch
from marginboost.sources.digitize import MISSING_CODE
from marginboost.tracking.sweeps import FeatureKey, SweepSetup, prepare_sweep
from marginboost.utils.arrays import Bools, Floats, Ints, RowIndex, split_rows
from marginboost.utils.errors import InputError, Parameter
from marginboost.utils.parallel import resolve_n_threads, run_for_each

MAX_PAIRS = 200_000_000  # Rows times features. Their data frame takes about 7 GB.
_OWN_STATE, _PREDICTED, _FIRST_CONSTANT = range(3)  # The rows of the kernel's `lanes`.


def compute_flip_distances(
    model: Any,
    X: Any,
    *,
    features: Iterable[FeatureKey] | FeatureKey | None = None,
    cutoff: float | None = None,
    at_round: int | None = None,
    offset: Any = None,
    n_jobs: int | None = None,
) -> Any:
    """Find, for each row and numeric feature, the nearest value that changes the decision.

    Only that feature is changed. A flip value is an integer for a column of integers, and is
    representable in float32 for a column of that type.

    Parameters
    ----------
    model : object
        A fitted model of trees, or the path of a saved one.
    X : object
        The rows: a table in memory, a path, a `DataFile` or a Dask collection.
    features : list of str or int, optional
        The features' names or indices. By default, all numeric features.
    cutoff : float, optional
        The probability above which the second of two classes is predicted. By default, the model's.
    at_round : int, optional
        The round to evaluate. By default, the one with which the model predicts.
    offset : array-like or str, optional
        An initial score for each row, in the library's units, or its column.
    n_jobs : int, optional
        The number of threads; all cores by default. Results do not depend on it.

    Returns
    -------
    pandas.DataFrame
        For each `row`, by position from 0, and each `feature`: its `value`, the `flip_value`, and
        the absolute `distance` between them. The last two are NaN if no value changes the
        decision, or if `value` is missing.

    Examples
    --------
    >>> from marginboost import AdaBoostClassifier
    >>> X, y = [[0], [10], [20], [30]], ["no", "no", "yes", "yes"]
    >>> compute_flip_distances(AdaBoostClassifier().fit(X, y), [[12], [30]])
       row feature  value  flip_value  distance
    0    0      x0   12.0        16.0       4.0
    1    1      x0   30.0        15.0      15.0
    """
    import pandas as pd

    from marginboost.tracking.engine.inputs import ModelOnSample

    n_threads = resolve_n_threads(n_jobs)
    sample = ModelOnSample(model, X, None, None, offset, cutoff, n_threads)
    setup = prepare_sweep(sample, at_round, None, n_threads)
    grids = setup.select_numeric_grids(features)
    finder = FlipFinder(setup, grids)
    batches, n_rows = [], 0
    for flips in sample.source.map_prepared(setup.model.prepare_rows, finder, n_threads):
        batches.append(flips)
        n_rows += len(flips.values)
        _check_size(n_rows, len(grids))
    values, flip_values = (
        np.concatenate(parts, axis=None) if parts[1:] else parts[0].ravel()
        for parts in zip(*batches, strict=True)
    )
    distances = flip_values - values
    columns = {
        "row": np.repeat(np.arange(n_rows), len(grids)),
        "feature": setup.to_name_column(
            np.tile(np.array([g.index for g in grids], np.int32), n_rows)
        ),
        "value": values,
        "flip_value": flip_values,
        "distance": np.abs(distances, out=distances),
    }
    frame = pd.DataFrame(columns, copy=False)
    frame.attrs = {"notes": setup.notes}
    return frame


def has_exact_flips(model: Model) -> bool:
    """Return whether the deployed decision depends only on the margin of one booster."""
    is_threshold = model.info.n_calibrated_folds <= 1 and len(model.classes or ()) == 2
    return model.info.calibrator is None or is_threshold


def _check_size(n_rows: int, n_features: int) -> None:
    if n_rows * n_features > MAX_PAIRS:
        problem = f"{n_rows:,} rows of {n_features:,} features exceed {MAX_PAIRS:,} flip distances."
        raise InputError(f"{problem} Pass fewer rows, or fewer ", Parameter("features"), ".")


class Flips(NamedTuple):
    """The values of a batch and their flip values or NaN, both of shape (n_rows, n_features)."""

    values: Floats
    flip_values: Floats


class FlipFinder:
    """The task that finds the `Flips` of `grids` in a batch."""

    def __init__(self, setup: SweepSetup, grids: list[FeatureGrid]) -> None:
        info = setup.model.info
        if not has_exact_flips(setup.model):
            raise InputError(
                f"The decisions of this calibrated model ({info.calibrator}) are not a threshold "
                "on one booster's score, so they have no exact flip distances. For those of one "
                "booster, pass model.calibrated_classifiers_[0].estimator."
            )
        self.setup = setup
        self.grids = grids
        self._encoder = StateEncoder(grids)
        used = setup.sweep.used_features
        self._bounds = {i: setup.compute_bounds(g) for i, g in enumerate(grids) if g.index in used}

    def __call__(self, batch: Batch, n_threads: int) -> Flips:
        sweep = self.setup.sweep
        bound = sweep.model.bind_rows(batch.X, batch.offset)
        _check_size(bound.n_rows, len(self.grids))
        matrix = sweep.make_matrix(bound, self.grids)
        flips = Flips(*(np.empty((bound.n_rows, len(self.grids))) for _ in Flips._fields))
        n_outputs = sweep.model.leaves.n_outputs
        # A tie goes to the lower class, whatever the rounding error of the scores.
        tie_penalties = self.setup.tie_tolerance * np.arange(1, n_outputs + 1)[:, None]
        tolerance = self.setup.library_tolerance

        def search_chunk(rows: RowIndex) -> None:
            values = matrix.read_block(rows)
            chunk = sweep.bind_chunk(bound, rows, values if matrix is bound.matrix else None)
            codes = self._encoder.encode_rows(values)
            scores = sweep.model.score_chunk(bound, rows, sweep.n_trees).T
            scores = np.ascontiguousarray(scores + self.setup.shift - tie_penalties)
            predicted = predict_classes(scores.T)
            lanes = np.zeros((_FIRST_CONSTANT + n_outputs, LANE_COUNT))
            nearest = np.empty((2, len(predicted)), np.int64)
            flip_values = np.full(values.shape, np.nan)
            for index, bounds in self._bounds.items():
                for tile, curves in chunk.iter_row_curves(self.grids[index]):
                    inputs = scores, predicted, codes[index], tile.start, tile.stop
                    _find_flips(curves, bounds.is_valid, tolerance, *inputs, lanes, nearest)
                # The index -1, and the number of states, both mean that there is none.
                below = np.append(bounds.highest, np.nan)[nearest[0]]
                above = np.append(bounds.lowest, np.nan)[nearest[1]]
                is_above = np.isnan(below) | (above - values[index] < values[index] - below)
                flip_values[index] = np.where(is_above, above, below)
            flip_values[codes == MISSING_CODE] = np.nan
            flips.values[rows], flips.flip_values[rows] = values.T, flip_values.T

        run_for_each(search_chunk, split_rows(slice(0, bound.n_rows), sweep.chunk_size), n_threads)
        return flips


@kernel
def _find_flips(
    curves: Floats,
    is_valid: Bools,
    tolerance: float,
    scores: Floats,
    predicted: Ints,
    codes: Ints,
    start: int,
    stop: int,
    lanes: Floats,
    nearest: Ints,
) -> None:
    """Find each row's nearest valid states below and above its own that change its class.

    `curves` is from `iter_row_curves`, for the rows from `start` to `stop`. The predicted class
    must lose by more than `tolerance`. `nearest[0]` gets the state below or -1, and `nearest[1]`
    the state above or the number of states. `lanes` is scratch, as `_load_lanes` fills it.
    """
    n_states, n_outputs, width = curves.shape
    for first in range(0, stop - start, LANE_COUNT):
        n_lanes = min(LANE_COUNT, stop - start - first)
        _load_lanes(curves, scores, predicted, codes, start, first, n_lanes, lanes)
        own_states = load_vector(lanes[_OWN_STATE], 0)
        below, above = broadcast_scalar(-1.0), broadcast_scalar(float(n_states))
        for state in range(n_states):
            if is_valid[state]:
                losses = _compute_losses(curves, state * n_outputs * width + first, lanes)
                index = float(state)
                flipped = select_if_greater(losses, tolerance, index, below)
                below = select_if_greater(own_states, index, flipped, below)
                flipped = select_if_greater(losses, tolerance, index, np.inf)
                flipped = select_if_greater(flipped, own_states, flipped, np.inf)
                above = select_if_greater(above, flipped, flipped, above)
        store_vector(lanes[0], 0, below)
        store_vector(lanes[1], 0, above)
        for lane in range(n_lanes):
            nearest[0, start + first + lane] = lanes[0, lane]
            nearest[1, start + first + lane] = lanes[1, lane]


@subroutine(optimize="size")
def _load_lanes(
    curves: Floats,
    scores: Floats,
    predicted: Ints,
    codes: Ints,
    start: int,
    first: int,
    n_lanes: int,
    lanes: Floats,
) -> None:
    """Fill `lanes`, of shape (2 + n_outputs, 8), for the rows from `first` in `curves`.

    After a row's state and predicted class come the constants that make its curves equal its
    scores at that state.
    """
    for lane in range(n_lanes):
        row = start + first + lane
        state = max(to_signed(codes[row]) - 1, 0)
        lanes[_OWN_STATE, lane] = state
        lanes[_PREDICTED, lane] = predicted[row]
        for output in range(len(scores)):
            constant = scores[output, row] - curves[state, output, first + lane]
            lanes[_FIRST_CONSTANT + output, lane] = constant


@subroutine(inline=True)
def _compute_losses(curves: Floats, offset: int, lanes: Floats) -> Any:
    """Return by how much the best other class leads the predicted one, at a flat `offset`."""
    predicted = load_vector(lanes[_PREDICTED], 0)
    if curves.shape[1] == 1:
        scores = load_vector(curves, offset) + load_vector(lanes[_FIRST_CONSTANT], 0)
        return scores * (1.0 - 2.0 * predicted)
    predicted_scores = runner_up_scores = broadcast_scalar(-np.inf)
    for output in range(curves.shape[1]):
        scores = load_vector(curves, offset + output * curves.shape[2])
        scores = scores + load_vector(lanes[_FIRST_CONSTANT + output], 0)
        distance = (predicted - float(output)) * (predicted - float(output))
        predicted_scores = select_if_greater(distance, 0.0, predicted_scores, scores)
        scores = select_if_greater(distance, 0.0, scores, runner_up_scores)
        runner_up_scores = select_if_greater(scores, runner_up_scores, scores, runner_up_scores)
    return runner_up_scores - predicted_scores
