"""A challenger's margins: from a model that is imported, any other classifier, or a column."""

import os
import sys
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from marginboost.ensemble.link import MIN_PROBABILITY
from marginboost.ensemble.model import Ensemble
from marginboost.ensemble.protocol import Model, get_input_schema
from marginboost.ensemble.staged import StagedScores
from marginboost.importers.native import as_frame, wrap_library_errors
from marginboost.importers.registry import import_model
from marginboost.inspection.datasets import LabelledRowDataset
from marginboost.sources.batches import Batch
from marginboost.sources.columns import as_floats, is_pandas, read_numbers
from marginboost.sources.sampling import make_source_from_batches, sample_rows
from marginboost.sources.schema import Feature, Schema
from marginboost.sources.table import as_table
from marginboost.tracking.conventions import BaseRateCutoff
from marginboost.tracking.margins import Margins, margins
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import InputError, Parameter, format_values

_MODEL_SUFFIXES = ".json", ".ubj", ".txt", ".cbm", ".mboost", ".skops", ".pkl", ".joblib", ".gz"


class PairedMargins(NamedTuple):
    """Both models' margins on the same rows. `clause` says whether the challenger got offsets."""

    model: Margins
    challenger: Margins
    clause: str = ""


def is_column_name(challenger: Any) -> bool:
    """Return whether `challenger` is text that names no file, and does not look like a path."""
    if not isinstance(challenger, str) or os.path.lexists(challenger):
        return False
    return os.sep not in challenger and not challenger.endswith(_MODEL_SUFFIXES)


def import_challenger(challenger: Any) -> Any:
    """Return `challenger` as a `Model`, or unchanged if it only has `predict_proba`."""
    try:
        return import_model(challenger, allow_unseen=True)
    except InputError as error:
        if not hasattr(challenger, "predict_proba"):
            advice = (
                " Any classifier with predict_proba, or a column of its probabilities, can be the "
            )
            raise InputError(*error.args, advice, Parameter("challenger"), ".") from None
    return challenger


def validate_challenger(challenger: Any, model: Model) -> None:
    """Raise `InputError` if both models have classes and these differ in value or order."""
    classes = (
        challenger.classes if _is_imported(challenger) else getattr(challenger, "classes_", None)
    )
    classes = () if classes is None else tuple(np.asarray(classes, object).tolist())
    if model.classes and classes and tuple(model.classes) != classes:
        raise InputError(
            f"The challenger's labels are {format_values(classes)}, but the model's are "
            f"{format_values(model.classes)}. Give both the same labels with ",
            *(Parameter("classes", owner="load"), "."),
        )


def describe_challenger(challenger: Any) -> str:
    return challenger.info.kind if _is_imported(challenger) else type(challenger).__name__


def score_challenger(
    dataset: LabelledRowDataset, challenger: Any, column: str | None
) -> PairedMargins:
    """Score the subsample with `challenger`, or read its probabilities from `column`."""
    if _is_imported(challenger):
        paired = _score_imported(dataset, challenger)
    elif column is not None:
        batches = dataset.subsample.source.read_batches()
        paired = _wrap_probabilities(
            dataset, [_read_column(batch, column) for batch in batches], column
        )
    else:
        batches = dataset.read_all_columns().read_batches()
        proba = [_predict_proba(challenger, batch.X, dataset.model) for batch in batches]
        paired = _wrap_probabilities(dataset, proba, "predict_proba")
    conventions = replace(paired.model.conventions, name="model")
    return paired._replace(model=replace(paired.model, conventions=conventions))


def _is_imported(challenger: Any) -> bool:
    return isinstance(challenger, Ensemble | StagedScores)


def _score_imported(dataset: LabelledRowDataset, challenger: Model) -> PairedMargins:
    baseline = dataset.margins
    if challenger.has_leaves == dataset.model.has_leaves:
        source = dataset.reopen_subsample(challenger)
    elif dataset.kept_rows is not None:
        problem = " is staged scores, which cannot be restricted to a part of a sample."
        raise InputError(Parameter("challenger"), f"{problem} Pass a column of probabilities.")
    else:  # Both models must be scored on the same rows, and staged scores cannot be subsampled.
        assert dataset.reader is not None
        sources = (dataset.reader.open_source(model) for model in (dataset.model, challenger))
        own_source, source = (
            sample_rows(item, sys.maxsize, dataset.n_threads).source for item in sources
        )
        baseline = margins(dataset.model, own_source, **dataset.options)
    options = _make_options(dataset, challenger)
    candidate = margins(challenger, source, **options)
    if not (source.metadata.has_offsets and candidate.has_log_loss):
        return PairedMargins(baseline, candidate)
    # No model records whether it was trained with the offset, so take the lower log loss.
    batches = [replace(batch, offset=None) for batch in source.read_batches()]
    without_offset = margins(challenger, make_source_from_batches(batches, source), **options)
    if candidate.log_loss <= without_offset.log_loss:
        return PairedMargins(baseline, candidate, ", with the offset,")
    return PairedMargins(baseline, without_offset, ", without the offset,")


def _read_column(batch: Batch, name: str) -> Floats:
    values = as_floats(read_numbers(batch.extras[name], f"The challenger's column {name!r}"))
    return np.column_stack([1 - values, values])


def _predict_proba(challenger: Any, X: Any, model: Model) -> Floats:
    """Pass the columns that `challenger` was fitted on, or else those that `model` reads."""
    names = getattr(challenger, "feature_names_in_", None)
    schema = get_input_schema(model)
    if names is not None:
        schema = Schema((Feature(),) * len(names), tuple(map(str, names)))
    elif (
        not schema
        or not schema.features
        or as_table(X).n_columns == getattr(challenger, "n_features_in_", None)
    ):
        schema = None
    X = as_frame(X, schema)
    if names is None and hasattr(challenger, "n_features_in_") and is_pandas(X, "DataFrame"):
        X = X.to_numpy()  # scikit-learn warns of names that it was not fitted with.
    with wrap_library_errors("The challenger"):
        return np.asarray(challenger.predict_proba(X), np.float64)


def _wrap_probabilities(
    dataset: LabelledRowDataset, chunks: list[Floats], origin: str
) -> PairedMargins:
    """Return the margins of probabilities for the subsample's rows, as those of one stage."""
    baseline, proba = dataset.margins, np.concatenate(chunks)
    if (
        proba.shape != (len(baseline), len(baseline.classes))
        or not ((proba >= 0) & (proba <= 1)).all()
    ):
        raise InputError(
            f"The challenger's {origin} must give each row a probability from 0 to 1 for each of "
            f"the {len(baseline.classes)} classes. A column holds that of the second of two."
        )
    model = StagedScores([np.log(np.maximum(proba, MIN_PROBABILITY)) / 2], classes=baseline.classes)
    labels = np.asarray(baseline.classes, object)[baseline.labels]
    candidate = margins(
        model, None, labels, sample_weight=baseline.weights, **_make_options(dataset, model)
    )
    return PairedMargins(baseline, replace(candidate, sample_key=baseline.sample_key))


def _make_options(dataset: LabelledRowDataset, challenger: Model) -> dict[str, Any]:
    """Return the dataset's options for `margins`, with a cutoff that `challenger` supports."""
    cutoff = dataset.options.get("cutoff")
    is_own_cutoff = cutoff == dataset.model.info.cutoff and challenger.info.kind != "staged scores"
    if not challenger.info.has_probabilities or is_own_cutoff:
        cutoff = None
    elif isinstance(cutoff, BaseRateCutoff):
        class_totals = np.array([1 - cutoff.base_rate, cutoff.base_rate])
        class_factors = challenger.info.compute_class_factors(class_totals)
        cutoff = BaseRateCutoff.from_class_totals(class_totals, class_factors)
    return dataset.options | {"name": "challenger", "cutoff": cutoff, "scale": None}
