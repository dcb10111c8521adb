"""From the samples that the user passed to the `ReviewContext` in which the checks run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from marginboost.ensemble.protocol import Model, get_input_schema
from marginboost.inspection.checks.base import ReviewContext
from marginboost.inspection.datasets import (
    LabelledRowDataset,
    RowDataset,
    format_dataset_name,
    pool_datasets,
    trace_dataset,
)
from marginboost.inspection.faults.by_covers import find_evident_faults
from marginboost.inspection.periods.partition import Partition, mask_parts, split_dataset
from marginboost.inspection.readers import PART, DatasetReader, DatasetSpec
from marginboost.inspection.rebalancing import (
    compute_prior_correction,
    declare_class_weights,
    reconcile_class_weights,
    undo_resampling,
)
from marginboost.inspection.score_summaries import ScoreSummaries
from marginboost.inspection.settings import Settings
from marginboost.inspection.thresholds import Limits
from marginboost.sources.batches import ColumnRoles, Source
from marginboost.tracking.engine.inputs import ModelOnSample
from marginboost.tracking.scales import BASE_RATE
from marginboost.utils.arrays import Floats
from marginboost.utils.errors import (
    InputError,
    MissingLabelError,
    Parameter,
    make_unknown_column_error,
    prefix_errors_with_file,
)

_SMALL_SAMPLE_EVENTS = 100  # Test sets with fewer events are also judged together.


def prepare_context(
    model: Model,
    specs: Sequence[DatasetSpec],
    columns: ColumnRoles,
    options: dict[str, Any],
    settings: Settings,
    limits: Limits,
    distribute: Callable[[Source], Source] | None,
) -> tuple[ReviewContext, list[Partition]]:
    """Open and trace each sample, and divide those that have periods or missing labels."""
    evaluated_role = "held-out" if any(spec.role == "held-out" for spec in specs) else "validation"
    readers = [
        DatasetReader(spec, columns, settings, spec.role == evaluated_role, distribute)
        for spec in specs
    ]
    if all(reader.y is None for reader in readers):
        _validate_unlabelled(readers, columns.label, options["cutoff"])
    if settings.time is not None and sum(spec.role == "held-out" for spec in specs) != 1:
        raise InputError(Parameter("time"), " needs exactly one sample as ", Parameter("test"), ".")
    _validate_column_order(model, specs, readers, [*columns, *readers[-1].extras])
    if settings.class_weight is not None:
        model = declare_class_weights(model, settings.class_weight)
    loader = _Loader(model, options, settings, limits)
    # Open every source first, so that an invalid file is rejected before any trace is computed.
    datasets = list(map(loader.open_dataset, specs, readers, strict=True))
    return loader.build_context(specs, datasets)


class _Loader:
    """Holds what the first labelled dataset determines: the class weights and the cutoff."""

    def __init__(
        self, model: Model, options: dict[str, Any], settings: Settings, limits: Limits
    ) -> None:
        self._model = model
        self._options = options
        self._settings = settings
        self._limits = limits

    def open_dataset(self, spec: DatasetSpec, reader: DatasetReader) -> RowDataset:
        """Open a dataset and draw its subsample. If labels are missing, reopen it with parts."""
        with prefix_errors_with_file(reader.name):
            try:
                source = spec.source or reader.open_source(self._model)
                options = self._options | {"cutoff": None}
                dataset = RowDataset(
                    spec.name, spec.role, self._model, source, reader, options, self._settings.group
                )
                if (batch := dataset.subsample.source.single_batch) and batch.y is not None:
                    batch.read_labels(dataset.subsample.n_sampled)
            except MissingLabelError:
                if reader.has_parts or spec.source:
                    raise
                reader.has_parts = True
                return self.open_dataset(spec, reader)
        return dataset

    def build_context(
        self, specs: Sequence[DatasetSpec], opened: Sequence[RowDataset]
    ) -> tuple[ReviewContext, list[Partition]]:
        if self._settings.class_weight is not None and opened[0].role == "train":
            opened = [undo_resampling(opened[0], self._limits.significance), *opened[1:]]
        first_labelled = next(filter(None, map(_select_labelled_rows, opened)), None)
        correction = None if first_labelled is None else self._resolve_conventions(first_labelled)
        wholes = list(map(self._apply_conventions, opened))
        summaries = ScoreSummaries(wholes[0], first_labelled, correction, self._settings)
        datasets: list[RowDataset] = []
        partitions = []
        for spec, whole in zip(specs, wholes, strict=True):
            assert whole.reader is not None
            with prefix_errors_with_file(whole.reader.name):
                _ = whole.margins  # Score it now, so that an error in its rows names it.
                if whole.reader.has_parts:
                    partitions.append(self._split_dataset(whole, summaries))
                    parts = list(partitions[-1].parts)
                    # Of any other sample, only the labelled rows are used. They come first.
                    parts = parts if whole.role == "held-out" else parts[:1]
                    datasets += parts if datasets else _move_reference_first(parts)
                elif whole.reader.y is None:
                    datasets.append(whole)
                else:
                    datasets.append(whole.add_trace(spec.trace or trace_dataset(whole)))
        return ReviewContext(datasets, self._limits, self._settings, summaries), partitions

    def _split_dataset(self, whole: RowDataset, summaries: ScoreSummaries) -> Partition:
        has_periods = self._settings.time is not None and whole.role == "held-out"
        period = self._settings.period if has_periods else None
        return split_dataset(whole, summaries, period, self._limits.significance)

    def _resolve_conventions(self, dataset: RowDataset) -> Floats:
        """Set the class weights and the cutoff from `dataset`, and return the prior correction."""
        assert dataset.reader is not None
        with prefix_errors_with_file(dataset.reader.name):
            # A calibrator's errors are its own, whatever the class weights were.
            is_estimated = self._settings.class_weight is None and not self._model.info.calibrator
            if dataset.role == "train" and is_estimated:
                self._model = reconcile_class_weights(dataset, self._limits.significance)
            sample = ModelOnSample(
                self._model,
                dataset.source,
                None,
                cutoff=self._options["cutoff"],
                n_threads=dataset.n_threads,
            )
            self._options = self._options | {"cutoff": sample.cutoff}
            return compute_prior_correction(self._model.info, dataset.margins.class_totals)

    def _apply_conventions(self, dataset: RowDataset) -> RowDataset:
        if dataset.model is self._model and self._options["cutoff"] is None:
            return dataset  # Its cached scores are still valid.
        result = replace(dataset, model=self._model, options=self._options)
        vars(result)["subsample"] = dataset.subsample
        return result


def _move_reference_first(spans: list[RowDataset]) -> list[RowDataset]:
    """Put first the earliest labelled span in which no feature is missing or constant by mistake.

    Without a training or validation set, the others are compared with that span.
    """
    if len(spans) < 2:
        return spans
    faulty = [
        {fault.features[0] for fault in find_evident_faults(span.working_set)}
        - span.calendar_features
        for span in spans
    ]
    always_faulty = set.intersection(*faulty)
    is_unsuitable = [
        names > always_faulty or not span.margins.has_labels
        for names, span in zip(faulty, spans, strict=True)
    ]
    index = int(np.argmin(is_unsuitable))
    return [spans[index], *spans[:index], *spans[index + 1 :]]


def _select_labelled_rows(dataset: RowDataset) -> RowDataset | None:
    """Return `dataset` with zero weight on any rows without a label, or None if none has one."""
    assert dataset.reader is not None
    if dataset.reader.y is None or not dataset.reader.has_parts:
        return None if dataset.reader.y is None else dataset
    subsample = dataset.subsample
    if all((batch.extras[PART] % 2).all() for batch in subsample.source.read_batches()):
        return None
    result = replace(dataset, source=mask_parts(dataset.source, None))
    vars(result)["subsample"] = subsample._replace(source=mask_parts(subsample.source, None))
    return result


def add_pool(context: ReviewContext) -> ReviewContext:
    """Return `context` with a pool of its small test sets, if it has several of one layout."""
    small_sets = [
        dataset
        for dataset in context.select_datasets(LabelledRowDataset, "held-out")
        if dataset.n_events < _SMALL_SAMPLE_EVENTS
        and dataset.subsample.n_sampled == dataset.subsample.n_rows
        and dataset.model.has_leaves
    ]
    layouts = {
        (table.is_sparse, table.is_bare_matrix) for item in small_sets for table in item.tables
    }
    if len(small_sets) < 2 or len(layouts) > 1 or context.settings.time is not None:
        return context
    return replace(context, pool=pool_datasets(small_sets))


def _validate_column_order(
    model: Model,
    specs: Sequence[DatasetSpec],
    readers: Sequence[DatasetReader],
    role_columns: Sequence[str | None],
) -> None:
    """Reject samples whose common columns differ in order, if `model` reads them by position."""
    schema = get_input_schema(model)
    if schema is None or not schema.features or schema.resolve_names(readers[0].names):
        return
    for (first_spec, first), (spec, reader) in pairwise(zip(specs, readers, strict=True)):
        common = (set(first.names) & set(reader.names)) - set(role_columns)
        orders = ([name for name in item.names if name in common] for item in (first, reader))
        for expected, actual in zip(*orders, strict=True):
            if expected != actual:
                raise InputError(
                    "The model reads its columns by position, but "
                    f"{format_dataset_name(spec.name)} has {actual!r} where "
                    f"{format_dataset_name(first_spec.name)} has {expected!r}. "
                    "Give every sample the column order of training."
                )


def _validate_unlabelled(readers: Sequence[DatasetReader], label: str | None, cutoff: Any) -> None:
    """Reject the arguments that require labels, given that no dataset has any."""
    if label is not None:
        if not any(reader.blank_labels for reader in readers):
            raise make_unknown_column_error(label, readers[0].names)
        problem = f"Column {label!r} is blank, so no sample has labels."
        raise InputError(f"{problem} To review without them, omit ", Parameter("label"), ".")
    if cutoff == BASE_RATE:
        problem = "A base rate needs labels."
        raise InputError(f"{problem} Give a probability as ", Parameter("cutoff"), ".")
