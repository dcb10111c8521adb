"""The setup that feature effects, monotonicity and flip distances share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from marginboost.ensemble.info import resolve_round
from marginboost.ensemble.model import BoundRows, Ensemble
from marginboost.ensemble.protocol import Model
from marginboost.ensemble.sweep.base import Sweep
from marginboost.ensemble.sweep.forest_sweep import ForestSweep
from marginboost.ensemble.sweep.grid import Bounds, FeatureGrid
from marginboost.ensemble.sweep.library_sweep import LibrarySweep, ThresholdFinder
from marginboost.ensemble.sweep.pipeline import rewrite_for_input_columns
from marginboost.ensemble.tree_shap.explainers import convert_to_forest
from marginboost.sources.batches import Source, make_no_rows_error
from marginboost.sources.categories import with_observed_categories
from marginboost.sources.columns import Categorical, is_pandas
from marginboost.sources.sampling import count_batch_rows
from marginboost.sources.table import Table, as_table, get_column_names, take_rows
from marginboost.tracking.attribution import LAST_STEP_NOTE, RELATIVE_TIE_TOLERANCE
from marginboost.tracking.contributions import resolve_feature_names
from marginboost.tracking.scales import Scale
from marginboost.utils.arrays import Floats, Ints
from marginboost.utils.errors import (
    InputError,
    Parameter,
    make_parameter_error,
    make_unknown_column_error,
)

if TYPE_CHECKING:
    from marginboost.tracking.engine.inputs import ModelOnSample

type FeatureKey = str | int

_N_SAMPLE_ROWS = 2048  # From which the columns' types are read.
_OMITTED_TAIL = 0.005  # Of those rows at each end of `value_ranges`.
_DEFAULT_CUTOFF = 0.5
_TRANSFORMED_SUFFIX = " (transformed)"  # For a pipeline's output that has an input's name.


@dataclass(frozen=True)
class SweepSetup:
    """A sweep of a model at one round, with the conventions of its results. It is picklable.

    Attributes
    ----------
    names : tuple of str
        The name of each of `sweep.grids`.
    dtypes : tuple of numpy.dtype
        The type of each feature's column, in which a reported value must be representable.
    value_ranges : ndarray of shape (n_features, 2)
        The range of nearly all of a sample's values of each used feature; NaN if it has none.
    unit : float
        The raw value of 1 on `scale`.
    shift : float
        The shift that the cutoff adds to the raw score.
    """

    sweep: Sweep
    names: tuple[str, ...]
    dtypes: tuple[Any, ...]
    value_ranges: Floats
    round: int
    scale: Scale
    unit: float
    shift: float
    notes: tuple[str, ...]

    @property
    def model(self) -> Ensemble:
        return self.sweep.model

    @property
    def has_input_units(self) -> bool:
        """Whether the features are the user's columns, and not a pipeline's outputs."""
        return self.model.live.input_schema is None

    @cached_property
    def tie_tolerance(self) -> float:
        """The largest raw difference between two scores that is attributed to rounding here."""
        return RELATIVE_TIE_TOLERANCE * float(self.model.total_weight[self.round - 1])

    @cached_property
    def library_tolerance(self) -> float:
        """The largest raw difference that the library's own rounding could hide or reverse."""
        return self.model.info.score_precision * float(self.model.total_weight[self.round - 1])

    def compute_bounds(self, grid: FeatureGrid) -> Bounds:
        return grid.compute_bounds(self.dtypes[grid.index])

    def to_name_column(self, indices: Ints) -> Any:
        """Return the names of the features at `indices`, as a categorical, which is compact."""
        import pandas as pd

        return pd.Categorical.from_codes(indices, self.names, validate=False)

    def select_grids(self, features: Any, parameter: str = "features") -> list[FeatureGrid]:
        """Return the grids of `features`, which are names or indices; for None, all grids."""
        if features is None:
            return self.sweep.grids
        keys = [features] if isinstance(features, str | Integral) else features
        if not isinstance(keys, Iterable) or not (keys := list(keys)):
            raise make_parameter_error(parameter, "one or more names or indices", features)
        indices = dict.fromkeys(self._find_feature(key, parameter) for key in keys)
        return [self.sweep.grids[index] for index in indices]

    def select_numeric_grids(self, features: Any, parameter: str = "features") -> list[FeatureGrid]:
        """Return `select_grids`, which must be numeric; for None, all numeric grids."""
        grids = self.select_grids(features, parameter)
        for grid in () if features is None else grids:
            if not grid.is_numeric:
                kind = "categories" if grid.is_categorical else "dates"
                problem = f" must name numeric features, but {self.names[grid.index]!r} has {kind}."
                raise InputError(Parameter(parameter), problem)
        return [grid for grid in grids if grid.is_numeric]

    def list_used_numeric_grids(self) -> list[FeatureGrid]:
        used = self.sweep.used_features
        return [grid for grid in self.sweep.grids if grid.is_numeric and grid.index in used]

    @cached_property
    def _indices(self) -> Mapping[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def _find_feature(self, key: Any, parameter: str) -> int:
        is_index = isinstance(key, Integral) and not isinstance(key, bool)
        if is_index and 0 <= int(key) < len(self.names):
            return int(key)
        if isinstance(key, str) and key in self._indices:
            return self._indices[key]
        hint = make_unknown_column_error(str(key), self.names)
        note = f" {LAST_STEP_NOTE}" * (not self.has_input_units)
        raise InputError(Parameter(parameter), f" must name features of the model. {hint}{note}")


def prepare_sweep(
    sample: ModelOnSample,
    at_round: int | None,
    scale: str | None,
    n_threads: int,
    *,
    infers_integers: bool = False,
) -> SweepSetup:
    """Validate the options, and build the sweep for the column types of `sample`.

    With `infers_integers`, and for files, a column that has only integers counts as integer.
    """
    model = require_sweepable(sample.model)
    number = resolve_round(model.deployed_round if at_round is None else at_round, model.n_rounds)
    resolved_scale = sample.resolve_scale(scale)
    unit, shift = sample.compute_unit_and_shift(resolved_scale, number)
    if (
        model.info.calibrator
        and at_round is None
        and sample.cutoff is None
        and len(model.classes) == 2
    ):
        # By default a trace measures from the booster's own cutoff, not from the calibrated one.
        _, shift = sample.with_cutoff(_DEFAULT_CUTOFF).compute_unit_and_shift(
            resolved_scale, number
        )
    notes = [] if model.info.calibrator is None else [model.info.describe_calibrator()]
    rows = _read_sample_rows(sample.source)
    if model.live.input_schema is not None:
        rewritten = rewrite_for_input_columns(model, rows, sample.source, n_threads)
        notes += [LAST_STEP_NOTE] if rewritten is None else []
        model = rewritten or model

    bound = model.without_verification().bind_rows(model.prepare_rows(rows))
    names, features = model.read_features(bound)
    if names and (inputs := model.live.input_schema) is not None:
        input_names = {*(inputs.names or ()), *get_column_names(rows)}
        names = tuple(name + _TRANSFORMED_SUFFIX * (name in input_names) for name in names)
    assert model.schema is not None
    schema = model.schema if bound.matrix is None else bound.matrix.schema
    n_trees = int(model.leaves.round_start[number])
    sweep: Sweep
    if model.forest is not None:
        sweep = ForestSweep(model, n_trees, features)
    else:
        indices = [index for index, feature in enumerate(features) if feature.is_untyped]
        options = sample.source, n_threads, model.prepare_rows
        sweep = LibrarySweep(model, n_trees, with_observed_categories(schema, indices, *options))
    table = as_table(bound.X)
    positions = schema.locate_features(table).tolist()
    infers_integers |= sample.source.metadata.file_name is not None
    return SweepSetup(
        sweep,
        resolve_feature_names(names, len(features)),
        tuple(_read_dtypes(bound.X, table, positions, infers_integers)),
        _find_value_ranges(sweep, bound),
        number,
        resolved_scale,
        unit=unit,
        shift=shift,
        notes=tuple(notes),
    )


def require_sweepable(model: Model) -> Ensemble:
    """Return `model` as trees whose thresholds are known, or raise `InputError`."""
    model = convert_to_forest(model)
    has_thresholds = isinstance(getattr(model, "trees", None), ThresholdFinder)
    if not isinstance(model, Ensemble) or not (has_thresholds or model.forest is not None):
        raise InputError(
            "Exact effects need trees with a constant in each leaf, and this "
            f"{model.info.kind} model has other learners, linear leaves, or only votes or scores. "
            "Use a method that takes any model, such as scikit-learn's partial_dependence."
        )
    if model.live.row_offset is not None:
        raise InputError(
            f"This {model.info.kind} model starts from another estimator's score, so its trees do "
            "not determine a feature's effect. Use scikit-learn's partial_dependence."
        )
    if len(model.classes) < 2:
        raise InputError("The model was fitted on one class, so no feature moves its score.")
    return model


def can_sweep(model: Model) -> bool:
    try:
        require_sweepable(model)
    except InputError:
        return False
    return True


def _read_sample_rows(source: Source) -> Any:
    """Return evenly spaced rows of the first batch that has any."""
    for batch in source.read_batches():
        if n_rows := count_batch_rows(batch):
            indices = np.linspace(0, n_rows - 1, min(n_rows, _N_SAMPLE_ROWS)).astype(np.intp)
            return take_rows(batch.X, indices)
    raise make_no_rows_error()


def _find_value_ranges(sweep: Sweep, bound: BoundRows) -> Floats:
    """Return `SweepSetup.value_ranges`. It omits the extremes, which may be outliers."""
    grids = [grid for grid in sweep.grids if grid.index in sweep.used_features]
    values = np.sort(sweep.make_matrix(bound, grids).read_block(slice(0, bound.n_rows)))
    n_known = np.count_nonzero(~np.isnan(values), axis=1)
    n_omitted = np.minimum(np.ceil(_OMITTED_TAIL * n_known), n_known // 10).astype(np.intp)
    ends = np.column_stack([n_omitted, n_known - 1 - n_omitted])
    ranges = np.full((len(sweep.grids), 2), np.nan)
    ranges[[grid.index for grid in grids]] = np.take_along_axis(values, ends, axis=1)
    return ranges


def _read_dtypes(
    X: Any, table: Table, positions: Sequence[int], infers_integers: bool
) -> Iterable[Any]:
    """Yield int64, float32 or float64 for the column at each of `positions`."""
    if is_pandas(X, "DataFrame"):  # A table may hold the frame as one matrix of floats.
        declared = [getattr(dtype, "numpy_dtype", dtype) for dtype in X.dtypes]
    elif hasattr(X, "to_arrow"):
        declared = list(X.head(0).to_pandas().dtypes)
    else:
        declared = [table.data.dtype if table.is_matrix else None] * table.n_columns
    if table.is_sparse:
        table = replace(table, data=table.data.tocsc())
    for position in positions:
        dtype = declared[position]
        is_integer = getattr(dtype, "kind", "f") in "biu"
        if not is_integer and (infers_integers or dtype is None):
            column = table.get_column(position)
            if not isinstance(column, Categorical) and column.dtype.kind in "biuf":
                dtype, known = column.dtype, column[column == column]
                is_whole = len(known) > 0 and bool((known == np.floor(known)).all())
                is_integer = dtype.kind != "f" or (infers_integers and is_whole)
        yield np.int64 if is_integer else np.float32 if dtype == np.float32 else np.float64
