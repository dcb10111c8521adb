"""The `segments` check. It never fails."""

from dataclasses import replace
from typing import Any

from marginboost.inspection.checks.base import CheckNotApplicable, Finding, Reason, ReviewContext
from marginboost.inspection.checks.relations import measure_relations
from marginboost.inspection.datasets import LabelledRowDataset, TracedDataset
from marginboost.inspection.segments import search
from marginboost.inspection.segments.rates import build_rate_grid, compute_segment_rates
from marginboost.inspection.segments.result import FIELDS, WeakSegment, build_segment_grid
from marginboost.sources.batches import Batch
from marginboost.sources.columns import Categorical, read_categories
from marginboost.tracking.statistics import compute_wilson_interval
from marginboost.tracking.trace import Trace
from marginboost.utils.formatting import describe_event, format_count

# Appended to the sentence if the segments of `by` cannot be tested, so that they do not seem valid.
_CAVEATS = {
    Reason.SINGLE_SEGMENT: " The given segment was not judged, since it is the whole sample.",
    Reason.SINGLE_CLASS_SEGMENTS: (
        " The given segments were not judged, since each is all of one class."
    ),
}


class SegmentsCheck:
    name = "segments"
    question = "Where is it weak?"

    def run(self, context: ReviewContext) -> list[Finding]:
        candidates = context.select_evaluation_sets(TracedDataset)
        datasets = [
            dataset
            for dataset in candidates
            if (isinstance(dataset, LabelledRowDataset) and dataset.tables)
            or search.has_testable_segments(dataset.trace)
        ]
        if not datasets:
            requirement = "a validation or test sample with features and labels"
            error = context.make_missing_rows_error(requirement)
            if candidates and (reason := _find_untested_reason(candidates[0].trace)):
                raise CheckNotApplicable(reason, error.sentence + _CAVEATS[reason])
            raise error
        alpha = context.compute_alpha(len(datasets))
        return [_evaluate_dataset(context, dataset, alpha) for dataset in datasets]


def _evaluate_dataset(context: ReviewContext, dataset: TracedDataset, alpha: float) -> Finding:
    """Test the given segments, search for others, and warn if any is weak."""
    trace, design_effect = dataset.trace, 1.0
    figures: dict[str, Any] = {}
    grids = []
    if isinstance(dataset, LabelledRowDataset):
        design_effect = dataset.residual_design_effect
    if isinstance(dataset, LabelledRowDataset) and trace.segments:
        by_segment = context.score_summaries.sum_by_part(dataset, _read_segments)
        # Unlike the trace's, these outcomes include a calibrator and the prior correction.
        trace = replace(
            trace, segment_outcomes={key: by_segment[key].outcomes for key in trace.segments}
        )
        if trace.has_auc:
            positive_class = context.score_summaries.minority_class
            figures["rates"] = compute_segment_rates(by_segment, positive_class, design_effect)
            caption = (
                f"{dataset.name}: decisions for class {trace.classes[positive_class]!r} by "
                f"{trace.segment_column}, with 95% intervals and ratios to the largest segment"
            )
            grids.append(build_rate_grid(figures["rates"], caption))
    segments = list(search.evaluate_segments(trace, alpha, design_effect).values())
    subject = dataset.display_name
    scopes = []
    if search.has_testable_segments(trace):
        scopes.append(f"among its {len(trace.segments):,} given segments")
    if isinstance(dataset, LabelledRowDataset):
        subject = subject if segments else dataset.subsample_name
        if dataset.tables:
            rows = dataset.read_all_columns(), dataset.margins
            segments += search.search_segments(dataset.model, *rows, alpha, dataset.groups)
            scopes.append("among rules on one or two features")
            figures["relations"] = measure_relations(context, dataset, segments, alpha)
    figures["segments"] = [_to_figure(segment, trace, design_effect) for segment in segments]
    untested_reason = _find_untested_reason(trace)
    caveat = _CAVEATS[untested_reason] if untested_reason else ""
    if not segments:
        text = f"On {subject}, no weak segment was found {' or '.join(scopes)}.{caveat}"
        return Finding(dataset.name, "pass", untested_reason or Reason.OK, text, "", figures, grids)
    worst_segment = segments[0]
    if isinstance(dataset, LabelledRowDataset):
        features = {column.name for column in dataset.working_set.columns.values()}
        figures["is_in_unused_column"] = any(
            item.name not in features for item in worst_segment.conditions
        )
    count_clause = f"; {len(segments):,} segments are weak in all" if segments[1:] else ""
    event = describe_event(trace.classes)
    caption = f"{dataset.name}: rates of {event}: observed, predicted, and once recalibrated"
    rule = f"{worst_segment.rule} ({format_count(worst_segment.n_rows, 'row')})"
    text = f"On {subject}, where {rule}, {worst_segment.describe()}{count_clause}.{caveat}"
    advice = "Look for a missing feature or a change in those rows, or treat them separately."
    severity = worst_segment.share * worst_segment.size**2
    grids.append(build_segment_grid(segments, caption))
    return Finding(
        dataset.name, "warn", Reason.WEAK_SEGMENT, text, advice, figures, grids, severity
    )


def _to_figure(segment: WeakSegment, trace: Trace, design_effect: float) -> dict[str, Any]:
    """Return the segment's fields, and the 95% interval of its observed rate."""
    size = segment.n_rows * trace.effective_size / trace.n_rows / design_effect
    interval = compute_wilson_interval(segment.observed, size)
    fields = {name: getattr(segment, name) for name in FIELDS}
    return fields | {"observed_interval": list(map(float, interval))}


def _read_segments(batch: Batch) -> Categorical:
    return read_categories(batch.segment, "by")


def _find_untested_reason(trace: Trace) -> Reason | None:
    if not trace.segments or search.has_testable_segments(trace):
        return None
    return Reason.SINGLE_SEGMENT if len(trace.segments) == 1 else Reason.SINGLE_CLASS_SEGMENTS
