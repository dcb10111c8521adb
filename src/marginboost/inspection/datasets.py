"""The datasets of a review (its "samples" in the manual).

A dataset's type states what it holds, and a check selects datasets by type:

    Dataset                 a name and a role
    TracedDataset           a trace, so the rows had labels; `report` has only these
    RowDataset              the rows and the model, with or without labels
    LabelledRowDataset      both
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit

from marginboost.ensemble.protocol import Model
from marginboost.inspection.features import WorkingSet
from marginboost.inspection.hashing import NO_GROUP
from marginboost.inspection.readers import GROUP, DatasetReader
from marginboost.inspection.scoring import ScoredRows, Scorer
from marginboost.inspection.segments.search import draw_rows
from marginboost.sources.batches import Batch, Source
from marginboost.sources.sampling import (
    RowSample,
    concatenate_batches,
    make_source_from_batches,
    select_rows,
)
from marginboost.sources.table import Table, as_table
from marginboost.tracking.conventions import Role
from marginboost.tracking.margins import Margins, margins
from marginboost.tracking.statistics import compute_design_effect
from marginboost.tracking.trace import Trace, trace
from marginboost.utils.arrays import Array, Floats, Ints
from marginboost.utils.errors import (
    InputError,
)
from marginboost.utils.parallel import resolve_n_threads

MAX_ROWS = 100_000  # Per dataset, for the checks that need rows in memory.
_WORKING_ROWS = 4000, 40_000  # (min, max)
_WORKING_CELLS = 1_500_000
_MAX_SPARSE_WIDTH = 200

_DISPLAY_NAMES = {
    "train": "the training sample",
    "validation": "the validation sample",
    "held-out": "the held-out sample",
    "test": "the test sample",
    "sample": "the sample",
}


def format_dataset_name(name: str) -> str:
    """Return the noun phrase by which a sentence refers to the dataset `name`."""
    is_phrase = re.fullmatch(r"the [\d,]+ small samples together", name)
    return name if is_phrase else _DISPLAY_NAMES.get(name, f"“{name}”")


@dataclass(eq=False, repr=False)
class Dataset:
    name: str
    role: Role | None

    @property
    def display_name(self) -> str:
        return format_dataset_name(self.name)


@dataclass(eq=False, repr=False, kw_only=True)
class TracedDataset(Dataset):
    """A labelled dataset, with the trace of all its rows."""

    trace: Trace


@dataclass(eq=False, repr=False)
class RowDataset(Dataset):
    """A dataset whose rows can be read. It caches the results that several checks use."""

    model: Model
    source: Source  # All rows, with the columns that `model` reads.
    reader: DatasetReader | None  # Reopens the rows with other columns. A pool has none.
    options: dict[str, Any]  # The conventions and `n_jobs`, as keyword arguments of `margins`.
    group: str | None = None  # The name of the column whose hashes are `GROUP`.
    kept_rows: Ints | None = (
        None  # If it is only some rows of the reader's subsample, their indices.
    )
    had_copies: bool = False  # Whether copies were removed from it.
    calendar_features: frozenset[str] = frozenset()  # Those that are constant within each period.
    working_fraction: float = 1.0  # Of the rows that a working set may have.

    def add_trace(self, result: Trace) -> LabelledRowDataset:
        """Return this dataset with the trace `result`, and with its cached values."""
        assert self.reader is not None
        result = replace(result, segment_column=self.reader.columns.segment)
        dataset = LabelledRowDataset(
            **{item.name: getattr(self, item.name) for item in fields(self)}, trace=result
        )
        vars(dataset).update(vars(self))
        return dataset

    @property
    def has_probabilities(self) -> bool:
        return self.model.info.has_probabilities or self.model.live.calibrator is not None

    @property
    def n_threads(self) -> int:
        return resolve_n_threads(self.options.get("n_jobs"))

    @cached_property
    def subsample(self) -> RowSample:
        """At most `MAX_ROWS` random rows, in memory."""
        return self._draw_rows(self.source)

    @property
    def display_name(self) -> str:
        return super().display_name + " without its copies" * self.had_copies

    @property
    def subsample_name(self) -> str:
        """Like `display_name`, for a statistic of the subsample."""
        return self.describe_rows(self.subsample.n_sampled)

    @property
    def working_set_name(self) -> str:
        n_drawn = len(self.working_set.weights)
        is_whole = n_drawn >= np.count_nonzero(self.margins.weights)
        return self.subsample_name if is_whole else self.describe_rows(n_drawn)

    def describe_rows(self, n_drawn: int) -> str:
        prefix = "" if n_drawn == self.subsample.n_rows else f"{n_drawn:,} random rows of "
        return prefix + self.display_name

    @cached_property
    def tables(self) -> list[Table]:
        """The subsample's features. A pipeline's text input and staged scores may have none."""
        with suppress(InputError):
            tables = [as_table(batch.X) for batch in self.subsample.source.read_batches()]
            return tables if tables[0].n_columns else []
        return []

    @cached_property
    def margins(self) -> Margins:
        """The subsample's margins at the deployed round."""
        return margins(self.model, self.subsample.source, name=self.name, **self.options)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.from_margins(self.model, self.margins)

    @cached_property
    def group_keys(self) -> Array | None:
        """The hash of each subsample row's group."""
        if self.group is None:
            return None
        batches = self.subsample.source.read_batches()
        return np.concatenate([batch.extras[GROUP] for batch in batches])

    @cached_property
    def groups(self) -> Ints | None:
        """The index of each subsample row's group. A row without one is its own group."""
        if (keys := self.group_keys) is None:
            return None
        indices = np.unique(keys, return_inverse=True)[1]
        return np.where(keys == NO_GROUP, len(keys) + np.arange(len(keys)), indices)

    def compute_design_effect(self, values: Floats) -> float:
        """Return the factor by which groups inflate the variance of a mean over all rows.

        `values` has the summand of each row of the subsample.
        """
        if self.groups is None:
            return 1.0
        weights = self.margins.weights
        terms = weights * (values - np.average(values, weights=weights))
        # The pairs within a group, per row, are proportional to the fraction of rows drawn.
        drawn_fraction = self.subsample.n_sampled / self.subsample.n_rows
        return 1 + (compute_design_effect(terms, self.groups) - 1) / drawn_fraction

    @cached_property
    def working_set(self) -> WorkingSet:
        """Random rows of the subsample, fewer if they have many columns or classes."""
        width = max(self.tables[0].n_columns if self.tables else 0, 4 * len(self.margins.classes))
        if self.tables and self.tables[0].is_sparse:
            width = min(width, _MAX_SPARSE_WIDTH)
        max_rows = int(np.clip(_WORKING_CELLS // width, *_WORKING_ROWS) * self.working_fraction)
        rows = np.flatnonzero(self.margins.weights)
        if len(rows) > max_rows:
            rows = np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))
        return self.make_working_set(rows)

    @cached_property
    def working_scores(self) -> ScoredRows:
        return self.scorer.score_rows(self.working_set.X, self.working_set.offset, self.n_threads)

    def make_working_set(self, rows: Ints) -> WorkingSet:
        """Gather the subsample's `rows`, or all rows for staged scores, which may ignore `X`."""
        source, result = self.subsample.source, self.margins
        if self.model.has_leaves:
            batch = concatenate_batches(list(select_rows(source, rows).read_batches()))
        else:
            (batch,), rows = source.read_batches(), np.arange(len(result))
        return WorkingSet(
            self.scorer.model,
            batch.X,
            batch.offset,
            indices=rows,
            labels=result.labels[rows] if result.has_labels else None,
            n_classes=len(result.classes),
            weights=result.weights[rows],
            variance_weights=result.variance_weights[rows],
            groups=None if self.groups is None else self.groups[rows],
        )

    def reopen_subsample(self, model: Model, all_columns: bool = False) -> Source:
        """Return the subsample's rows with the columns of another `model`, or with all columns."""
        assert self.reader is not None
        key = id(model), all_columns  # The spans of a sample share its reader, and one more pass.
        if key not in self.reader.subsamples:
            self.reader.subsamples[key] = self._draw_rows(
                self.reader.open_source(model, all_columns)
            ).source
        source = self.reader.subsamples[key]
        return source if self.kept_rows is None else select_rows(source, self.kept_rows)

    def read_all_columns(self) -> Source:
        """Return the subsample's rows, including a file's columns that the model does not use."""
        if self.reader is None or self.reader.file is None:
            return self.subsample.source
        if not self.reader.has_unused_columns(self.tables[0].n_columns):
            return self.subsample.source  # No column is unused, so do not read the file again.
        return self.reopen_subsample(self.model, all_columns=True)

    def _draw_rows(self, source: Source) -> RowSample:
        return draw_rows(self.model, source, MAX_ROWS, self.n_threads, self.group is None)


@dataclass(eq=False, repr=False)
class LabelledRowDataset(RowDataset, TracedDataset):
    """A dataset with both rows and a trace."""

    @cached_property
    def residual_design_effect(self) -> float:
        """The design effect of outcomes minus probabilities."""
        outcomes = self.margins.outcomes
        return self.compute_design_effect(outcomes.observed - expit(outcomes.log_odds))

    def estimate_class_size(self, index: int) -> float:
        """Return the binomial sample size that gives the sandwich variance of a class's rate."""
        result = self.margins
        is_member = (result.labels == index).astype(np.float64)
        squares = np.square(is_member - np.average(is_member, weights=result.weights)) + 1e-12
        row_weight = (result.variance_weights @ squares) / (result.weights @ squares)
        return float(self.trace.weight / row_weight / self.compute_design_effect(is_member))

    @cached_property
    def n_events(self) -> float:
        """The effective number of rows outside the most frequent class."""
        result, totals = self.margins, self.trace.class_totals
        is_event = result.labels != totals.argmax()
        weight, variance_weight = result.weights @ is_event, result.variance_weights @ is_event
        row_weight = variance_weight / weight if weight else result.weights.mean()
        return float((totals.sum() - totals.max()) / row_weight / self.residual_design_effect)


def derive_dataset(parent: RowDataset, source: Source, **changes: Any) -> RowDataset:
    """Return a dataset like `parent` with the rows of `source`, traced if `parent` is."""
    dataset = replace(parent, source=source, **changes)
    if isinstance(dataset, LabelledRowDataset):
        dataset.trace = replace(trace_dataset(dataset), segment_column=dataset.trace.segment_column)
    return dataset


def pool_datasets(datasets: Sequence[RowDataset]) -> RowDataset:
    """Return one dataset with the subsamples of all `datasets`."""
    batches: list[Batch] = []
    for dataset in datasets:
        rows = np.arange(dataset.subsample.n_sampled)
        batches += select_rows(dataset.subsample.source, rows).read_batches()
    source = make_source_from_batches([concatenate_batches(batches)], datasets[0].source)
    name = f"the {len(datasets):,} small samples together"
    return derive_dataset(datasets[0], source, name=name, reader=None, had_copies=False)


def trace_dataset(dataset: RowDataset) -> Trace:
    options: dict[str, Any] = dataset.options | {"role": dataset.role, "name": dataset.name}
    return trace(dataset.model, dataset.source, quantiles=(), **options)
