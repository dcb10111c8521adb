"""The rows of a dataset on which a review computes effects, monotonicity and flip distances."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from marginboost.inspection.datasets import RowDataset
from marginboost.inspection.features import WorkingSet
from marginboost.sources.batches import Batch, Source
from marginboost.sources.sampling import make_source_from_batches
from marginboost.tracking.contributions import resolve_feature_names
from marginboost.tracking.engine.inputs import ModelOnSample
from marginboost.tracking.sweeps import SweepSetup, prepare_sweep, require_sweepable

_ROW_COUNTS = 200, 5000  # (min, max)
_MAX_COST = 3e8  # In the units of `Sweep.estimate_row_cost`. It limits the rows of a slow model.


class SweptRows(NamedTuple):
    """Random `rows` of a dataset, also as a `source`. `name` is their noun phrase."""

    setup: SweepSetup
    rows: WorkingSet
    source: Source
    name: str


def draw_swept_rows(dataset: RowDataset) -> SweptRows:
    """Prepare a sweep of some rows of `dataset`. Raise `InputError` if its model has none."""
    require_sweepable(dataset.model)
    rows = _draw_rows(dataset.working_set, _ROW_COUNTS[1])
    sample = ModelOnSample(
        rows.model, _make_source(dataset, rows), None, cutoff=dataset.margins.cutoff
    )
    setup = prepare_sweep(sample, None, None, dataset.n_threads, infers_integers=True)
    if setup.names == resolve_feature_names(None, len(setup.names)):  # As the other checks have it.
        noun = "column" if setup.has_input_units else "transformed column"
        setup = replace(setup, names=tuple(f"{noun} {index}" for index in range(len(setup.names))))
    affordable_rows = int(_MAX_COST / max(setup.sweep.estimate_row_cost(), 1))
    rows = _draw_rows(rows, max(affordable_rows, _ROW_COUNTS[0]))
    name = dataset.describe_rows(len(rows.weights))
    return SweptRows(setup, rows, _make_source(dataset, rows), name)


def _draw_rows(rows: WorkingSet, max_rows: int) -> WorkingSet:
    n_rows = len(rows.weights)
    if n_rows <= max_rows:
        return rows
    return rows.select_rows(
        np.sort(np.random.default_rng(0).choice(n_rows, max_rows, replace=False))
    )


def _make_source(dataset: RowDataset, rows: WorkingSet) -> Source:
    batch = Batch(rows.X, weight=rows.weights, offset=rows.offset)
    source = make_source_from_batches([batch], dataset.source)
    source.has_reported_unseen = True
    return source
