"""Division of one sample into datasets: by spans of periods, and by whether rows have labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from marginboost.inspection.datasets import RowDataset, trace_dataset
from marginboost.inspection.periods.change_points import find_spans, group_spans
from marginboost.inspection.periods.maturity import find_mature_periods
from marginboost.inspection.periods.timeline import Timeline, build_period_tables
from marginboost.inspection.readers import PART
from marginboost.inspection.score_summaries import ScoreSummaries
from marginboost.inspection.score_sums import (
    ScoreSums,
)
from marginboost.sources.batches import Batch, Source
from marginboost.sources.columns import Categorical, read_categories
from marginboost.sources.sampling import RowSample, select_rows
from marginboost.tracking.trace import Trace
from marginboost.utils.errors import InputError, Parameter

MAX_PERIODS = 2000
_MIN_WORKING_FRACTION = 0.25
_MIN_UNLABELLED_ROWS = 30  # Fewer, among labelled rows, are not worth a review.
UNLABELLED_SUFFIX = ", unlabelled"


@dataclass(frozen=True)
class Partition:
    """The datasets of one sample, the parts in each, and any warnings about its labels."""

    timeline: Timeline
    parts: Mapping[RowDataset, Sequence[int]]
    notes: Sequence[str]


def split_dataset(
    whole: RowDataset, summaries: ScoreSummaries, period: str | None, alpha: float
) -> Partition:
    """Divide `whole`, whose batches have the column `PART`. Its missing labels are placeholders."""
    sums = summaries.sum_by_part(whole, _read_parts)
    timeline = Timeline(whole, {int(str(part)): item for part, item in sums.items()}, period)
    if len(timeline.numbers) > MAX_PERIODS:
        problem = f"There are {len(timeline.numbers):,} periods, and the limit is {MAX_PERIODS:,}."
        raise InputError(f"{problem} Choose a longer ", Parameter("period"), ".")
    n_mature, notes = find_mature_periods(timeline)
    groups = [[0]]
    if len(timeline.numbers) > 1:
        table_sets = build_period_tables(timeline, n_mature)
        bounds = find_spans(table_sets, len(timeline.numbers), alpha)
        groups = group_spans([table for tables in table_sets for table in tables], bounds, alpha)

    plans = dict(_plan_datasets(timeline, groups, n_mature))
    # A part that is too small to be in the subsample cannot be reviewed.
    plans = {
        name: plan for name, plan in plans.items() if np.isin(timeline.row_parts, plan[0]).any()
    }
    labelled_plans = {name: parts for name, (parts, has_labels) in plans.items() if has_labels}
    traces = _trace_parts(whole, labelled_plans)
    datasets = {}
    for name, (parts, _) in plans.items():
        part_sums = reduce(ScoreSums.merge, (timeline.sums[part] for part in parts))
        dataset = _build_dataset(timeline, name, parts, part_sums.n_rows, traces.get(name))
        summaries.record_sums(dataset, part_sums, whole)
        datasets[dataset] = parts
    return Partition(timeline, datasets, notes)


def _plan_datasets(
    timeline: Timeline, groups: Sequence[Sequence[int]], n_mature: int
) -> Iterator[tuple[str, tuple[list[int], bool]]]:
    """Yield each dataset's name, its parts, and whether its labels are used."""
    for indices in groups:
        labelled: dict[int, int] = {}  # The index of each part's period.
        unlabelled: dict[int, int] = {}
        for index in indices:
            for part in (2 * timeline.numbers[index], 2 * timeline.numbers[index] + 1):
                if part in timeline.sums:
                    (labelled if part % 2 == 0 and index < n_mature else unlabelled)[part] = index
        if labelled:
            yield timeline.describe_periods(labelled.values()), (list(labelled), True)
        n_unlabelled = sum(timeline.sums[part].n_rows for part in unlabelled)
        if n_unlabelled >= (_MIN_UNLABELLED_ROWS if labelled else 1):
            is_mixed = not set(labelled.values()).isdisjoint(unlabelled.values())
            name = timeline.describe_periods(unlabelled.values()) + UNLABELLED_SUFFIX * is_mixed
            yield name, (list(unlabelled), False)


def _build_dataset(
    timeline: Timeline, name: str, parts: Sequence[int], n_rows: int, trace: Trace | None
) -> RowDataset:
    """Return the dataset of `parts`, whose subsample is their rows of the whole's."""
    whole = timeline.whole
    rows = np.flatnonzero(np.isin(timeline.row_parts, parts))
    subsample = select_rows(whole.subsample.source, rows)
    source = mask_parts(whole.source, parts)
    if trace is None:
        subsample, source = (item.transform_batches(_drop_labels) for item in (subsample, source))
    dataset = replace(
        whole,
        name=name,
        source=source,
        kept_rows=rows,
        calendar_features=timeline.calendar_features if timeline.period else frozenset(),
        working_fraction=max(len(rows) / len(timeline.row_parts), _MIN_WORKING_FRACTION),
    )
    if trace is not None:
        dataset = dataset.add_trace(trace)
    is_whole = whole.subsample.n_sampled == whole.subsample.n_rows
    vars(dataset)["subsample"] = RowSample(
        subsample, len(rows), len(rows) if is_whole else max(n_rows, len(rows))
    )
    return dataset


def _trace_parts(whole: RowDataset, plans: Mapping[str, Sequence[int]]) -> dict[str, Trace]:
    """Trace each set of parts: in one pass, unless the rows have segments of their own."""
    if len(plans) < 2 or whole.source.metadata.has_segments:
        sources = {name: mask_parts(whole.source, parts) for name, parts in plans.items()}
        return {
            name: trace_dataset(replace(whole, name=name, source=item))
            for name, item in sources.items()
        }
    names = {part: name for name, parts in plans.items() for part in parts}
    source = mask_parts(whole.source, list(names)).transform_batches(partial(_set_segments, names))
    source.metadata = replace(source.metadata, has_segments=True)
    segments = trace_dataset(replace(whole, source=source)).segments
    return {
        name: replace(segments[name], conventions=replace(segments[name].conventions, name=name))
        for name in plans
    }


def mask_parts(source: Source, parts: Sequence[int] | None) -> Source:
    """Return `source` with zero weight outside `parts`; for None, outside the labelled rows."""
    return source.transform_batches(partial(_mask_batch, parts))


def _mask_batch(parts: Sequence[int] | None, batch: Batch) -> Batch:
    row_parts = batch.extras[PART]
    is_kept = row_parts % 2 == 0 if parts is None else np.isin(row_parts, parts)
    return (
        batch
        if is_kept.all()
        else replace(batch, weight=batch.read_weights_or_ones(len(is_kept)) * is_kept)
    )


def _drop_labels(batch: Batch) -> Batch:
    return replace(batch, y=None)


def _read_parts(batch: Batch) -> Categorical:
    return read_categories(batch.extras[PART], "time")


def _set_segments(names: Mapping[int, str], batch: Batch) -> Batch:
    parts, segments = _read_parts(batch), list(dict.fromkeys(names.values()))
    codes = [
        segments.index(names[part]) if part in names else -1 for part in map(int, parts.categories)
    ]
    return replace(batch, segment=Categorical(parts.recode(codes, -1, np.intp), segments))
