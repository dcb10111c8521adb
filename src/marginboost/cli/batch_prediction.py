"""Conversion of a batch of rows to a table of predictions."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from marginboost.ensemble.calibrated import compute_booster_shift, predict_calibrated
from marginboost.ensemble.link import Link, predict_classes
from marginboost.ensemble.protocol import Model
from marginboost.sources.batches import Batch, Source
from marginboost.sources.files.stored_table import StoredTable, rebatch_tables
from marginboost.tracking.attribution import Attribution, prepare_attribution, to_margin_terms
from marginboost.tracking.contributions import resolve_feature_names
from marginboost.tracking.engine.inputs import ModelOnSample
from marginboost.tracking.flips import FlipFinder, has_exact_flips
from marginboost.tracking.sweeps import SweepSetup, can_sweep, prepare_sweep
from marginboost.utils.arrays import Floats, Ints
from marginboost.utils.errors import InputError, format_values, make_parameter_error


@dataclass(frozen=True)
class ReasonFinder:
    """Finds the `count` features that contribute most to each row's predicted class."""

    attribution: Attribution
    count: int
    flips: SweepSetup | None  # None if the model has no flip distances that are exact and fast.

    @property
    def notes(self) -> list[str]:
        scale = self.attribution.scale
        note = f"A contribution is what a feature adds to the prediction's {scale} margin."
        divisor = self.attribution.model.info.temperature
        if divisor != 1 and scale == "log-odds":
            note += f" Divide it by the temperature, {divisor:.4g}, to match the probabilities."
        if self.flips is not None:
            note += (
                " A flip value is the nearest value of that feature that changes the prediction."
            )
        return [note, *self.attribution.notes]

    def compute_columns(self, batch: Batch, predicted: Ints, n_threads: int) -> dict[str, pa.Array]:
        """Return each reason's feature name and margin contribution; null unless it is positive."""
        part = self.attribution(batch, n_threads, predicted)
        assert part.rows is not None
        names = pa.array(resolve_feature_names(part.names, len(part.columns)), pa.string())
        margin_terms = to_margin_terms(part.rows.values, part.rows.target, part.rows.runner_up)
        rows = np.arange(len(predicted))
        columns, flip_columns = {}, {}
        flip_values = self._compute_flip_values(batch, len(rows), n_threads)
        for rank in range(1, self.count + 1):
            top_features = margin_terms.argmax(axis=0)
            contribution = margin_terms[top_features, rows]
            is_null = contribution <= self.attribution.tie_tolerance
            columns[f"reason_{rank}"] = names.take(pa.array(top_features, mask=is_null))
            columns[f"contribution_{rank}"] = pa.array(contribution, mask=is_null)
            margin_terms[top_features, rows] = 0.0
            if flip_values is not None:
                values = flip_values[rows, top_features]
                flip_columns[f"flip_value_{rank}"] = pa.array(
                    values, mask=is_null | np.isnan(values)
                )
        return columns | flip_columns

    def _compute_flip_values(self, batch: Batch, n_rows: int, n_threads: int) -> Floats | None:
        """Return each row's flip value for each feature, or NaN if it has none."""
        if self.flips is None:
            return None
        grids = self.flips.list_used_numeric_grids()
        finder = FlipFinder(self.flips, grids)
        flip_values = np.full((n_rows, len(self.flips.names)), np.nan)
        flip_values[:, [grid.index for grid in grids]] = finder(batch, n_threads).flip_values
        return flip_values


def prepare_reasons(
    model: Model,
    source: Source,
    count: int,
    at_round: int | None,
    cutoff: float | None,
    n_threads: int,
) -> ReasonFinder:
    """Validate `count`, and return a finder of that many top contributions per row."""
    n_features = len(model.schema.features) if model.schema else count
    if not 1 <= count <= n_features:
        requirement = f"from 1 to the number of features, {n_features:,}"
        raise make_parameter_error("reasons", requirement, count)
    sample = ModelOnSample(model, source, None, cutoff=cutoff)
    attribution = prepare_attribution(sample, at_round, keeps_rows=True, n_threads=n_threads)
    flips = None
    # A pipeline's reasons are its last step's features, whose values are not in the user's units.
    has_plain_trees = attribution.model.forest is not None and model.live.input_schema is None
    if has_plain_trees and can_sweep(model) and has_exact_flips(model):
        flips = prepare_sweep(sample, at_round, None, n_threads)
    return ReasonFinder(attribution, count, flips)


@dataclass(frozen=True)
class BatchPredictor:
    """The task that `Source.map_prepared` runs on each batch, locally or on a worker."""

    model: Model
    at_round: int | None
    cutoff: float | None
    reasons: ReasonFinder | None = None

    def __call__(self, batch: Batch, n_threads: int) -> pa.Table:
        classes = list(self.model.classes or ())
        proba, scores, shifted_scores = self._score_batch(batch, n_threads)
        predicted = predict_classes(shifted_scores)
        has_single_type = len(set(map(type, classes))) == 1
        labels = pa.array(classes if has_single_type else map(str, classes))
        columns = {"prediction": labels.take(predicted)}
        if proba is not None:
            names = [f"probability_{label}" for label in classes]
            columns |= zip(names, proba.T, strict=False)
        names = ["score"] if scores.shape[1] == 1 else [f"score_{label}" for label in classes]
        if scores.shape[1] == 1 or not self.model.info.is_log_odds:
            columns |= zip(names, scores.T, strict=True)
        if self.reasons is not None:
            columns |= self.reasons.compute_columns(batch, predicted, n_threads)
        return pa.table(columns)

    @property
    def applies_calibrator(self) -> bool:
        return self.at_round is None and self.model.live.calibrator is not None

    def _score_batch(self, batch: Batch, n_threads: int) -> tuple[Floats | None, Floats, Floats]:
        """Return any probabilities, the scores, and the scores measured from the cutoff."""
        model, info = self.model, self.model.info
        if self.applies_calibrator:
            return predict_calibrated(model, batch.X.original, batch.offset, self.cutoff, n_threads)
        n_classes = len(model.classes or ())
        round_number, scores = model.compute_round_scores(
            batch.X, self.at_round, n_threads, batch.offset
        )
        total_weights = model.total_weight
        total_weight = None if total_weights is None else total_weights[round_number - 1]
        link = Link.from_info(info, round_number, total_weight, n_classes)
        if model.live.calibrator is None:
            shift = link.compute_shift(info, self.cutoff, n_classes)
        else:
            shift = compute_booster_shift(model, link, self.cutoff)
        proba = link.predict_proba(info, scores) if info.has_probabilities else None
        return proba, scores, scores + shift


def prepend_ids(
    predictions: Iterable[pa.Table], file: StoredTable, names: Mapping[str, str]
) -> Iterator[pa.Table]:
    """Prepend identifier columns of `file`, as unparsed cells, to the predictions.

    `names` maps each column's name in the file to its name in the output.
    """
    if not names:
        yield from predictions
        return
    rebatched = rebatch_tables(predictions, file.batch_rows)  # Workers use other batch boundaries.
    for ids, table in zip(file.iter_cells(list(names)), rebatched, strict=True):
        if conflicts := [name for name in names.values() if name in table.column_names]:
            raise InputError(f"--id {format_values(conflicts)} conflicts with an output column.")
        yield pa.table([*ids.columns, *table.columns], [*names.values(), *table.column_names])
