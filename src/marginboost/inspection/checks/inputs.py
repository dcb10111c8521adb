"""The `inputs` check. It needs no labels, and reads the columns before any pipeline step."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from marginboost.inspection.checks.base import Finding, Reason, ReviewContext, Status
from marginboost.inspection.datasets import RowDataset
from marginboost.inspection.distributions import compare_features
from marginboost.inspection.faults.by_covers import (
    CoverFaults,
    find_cover_faults,
    find_evident_faults,
)
from marginboost.inspection.faults.by_reference import find_faults
from marginboost.inspection.faults.fault import Doubt, Fault
from marginboost.inspection.faults.probe import Effect, Probe, Support
from marginboost.inspection.features import WorkingSet
from marginboost.sources.columns import Categorical
from marginboost.utils.errors import InputError
from marginboost.utils.formatting import format_count, format_percent
from marginboost.utils.text_table import Grid

_MAX_MEASURED_FAULTS = 30  # Each takes several predictions.
_MAX_FAULTS_IN_SENTENCE = 3
_EXTREME_VALUES = -1e30, 1e30  # On opposite sides of any threshold.
_MIN_UNMEASURED_FRACTION = 0.1  # A fault whose effect is unknown fails from this fraction of rows.
_MIN_POPULATION_PSI = 0.25  # The sum over the other features that shows a different population.

# "error" is certain or shown by the labels; "real" values are shown to be correct.
type Verdict = Literal["error", "probable error", "unknown", "real"]
ERROR_VERDICTS = "error", "probable error"


class _Assessment(NamedTuple):
    fault: Fault
    verdict: Verdict
    effect: Effect | None
    basis: str = ""  # Why the values are real.

    @property
    def is_error(self) -> bool:
        return self.verdict in ERROR_VERDICTS


class InputsCheck:
    name = "inputs"
    question = "Are the input columns as they were in training?"

    def run(self, context: ReviewContext) -> list[Finding]:
        candidates = context.select_datasets(RowDataset)
        if context.pool is not None:
            candidates.append(context.pool)
        new_sets = [dataset for dataset in candidates if dataset.role != "train"]
        datasets = [dataset for dataset in new_sets or candidates if dataset.working_set.columns]
        if not datasets:
            raise context.make_missing_rows_error("a sample with a table of features")
        alpha = context.compute_alpha(len(datasets))
        return [_evaluate_dataset(context, dataset, alpha) for dataset in datasets]


def list_faulty_features(
    context: ReviewContext, dataset: RowDataset, verdicts: Sequence[str] = ERROR_VERDICTS
) -> list[str]:
    """Return the features with one of `verdicts`, most harmful first."""
    finding = context.get_finding(InputsCheck(), dataset)
    faults = finding.figures["faults"] if finding else []
    return [name for fault in faults if fault["verdict"] in verdicts for name in fault["features"]]


def _evaluate_dataset(context: ReviewContext, dataset: RowDataset, alpha: float) -> Finding:
    """Find the faults, and fail if they change more decisions than the limit allows."""
    reference = context.find_feature_reference(dataset)
    if reference is not None and context.pair_features(dataset):
        assessments = _assess_by_reference(context, dataset, reference, alpha)
        scope = f"differs from {reference.display_name} in a way that suggests an error"
    else:
        assessments, has_covers = _assess_by_covers(context, dataset)
        scope = "is empty or constant, or has unseen categories"
        scope = "conflicts with the model's record of its training rows" if has_covers else scope
    assessments = [
        item for item in assessments if item.fault.features[0] not in dataset.calendar_features
    ]
    assessments.sort(
        key=lambda item: (not item.is_error, -(item.effect or (item.fault.fraction,))[0])
    )
    errors = [item for item in assessments if item.is_error]
    changed = min(sum(item.effect.decisions for item in errors if item.effect), 1.0)
    suspects = (name for item in assessments for name in item.fault.features)
    figures = {
        "faults": list(map(_to_figure, assessments)),
        "changed_decisions": changed,
        "reference": reference and reference.name,
        "distributions": compare_features(context.pair_features(dataset), suspects),
    }
    if not assessments:
        text = f"On {dataset.display_name}, no feature {scope}."
        return Finding(dataset.name, "pass", Reason.OK, text, "", figures)

    clauses = list(map(_describe_assessment, assessments[:_MAX_FAULTS_IN_SENTENCE]))
    if n_others := len(assessments) - len(clauses):
        clauses.append(f"the table has {format_count(n_others, 'other feature')}")
    text = f"On {dataset.display_name}, {'; '.join(clauses)}."
    is_large = any(
        item.effect is None and item.fault.fraction >= _MIN_UNMEASURED_FRACTION for item in errors
    )
    status: Status = "fail" if changed > context.limits.inputs or is_large else "warn"
    if all(item.effect is not None and not item.effect.loss for item in assessments):
        status = "pass"
    reason = Reason.FAULTY_INPUTS if errors else Reason.UNUSUAL_INPUTS
    advice = "Confirm that these values are correct."
    grids = [_build_grid(assessments, dataset)]
    return Finding(dataset.name, status, reason, text, advice, figures, grids, changed)


def _assess_by_reference(
    context: ReviewContext, dataset: RowDataset, reference: RowDataset, alpha: float
) -> list[_Assessment]:
    pairs = context.pair_features(dataset)
    faults = sorted(find_faults(pairs, alpha), key=lambda fault: fault.kind == "recoded")
    suspects = {name for fault in faults if fault.kind != "recoded" for name in fault.features}
    other_psi = {
        pair.name: pair.within_class_psi.value for pair in pairs if pair.name not in suspects
    }
    get_probe = cache(partial(_make_probe, context, dataset))
    assessments = []
    for index, fault in enumerate(faults):
        effect, support = None, None
        if index < _MAX_MEASURED_FAULTS:
            with suppress(InputError, ValueError):  # A pipeline may reject the edited values.
                effect, support = _measure_fault(fault, get_probe(dataset.working_set))
                if fault.injection is not None:
                    probe = get_probe(reference.working_set)
                    effect = probe.measure_effect(probe.actual, probe.score_edit(fault.injection))
        moved_psi = sum(other_psi.values()) - other_psi.get(fault.features[0], 0.0)
        assessment = _judge_fault(fault, effect, support, moved_psi >= _MIN_POPULATION_PSI)
        if assessment.is_error or fault.doubt is not Doubt.PRESUMED_CORRECT:  # Else it is drift.
            assessments.append(assessment)
    return assessments


def _assess_by_covers(
    context: ReviewContext, dataset: RowDataset
) -> tuple[list[_Assessment], bool]:
    """Assess the faults that need no reference. Also return whether the model has covers."""
    evident = {fault.features[0]: fault for fault in find_evident_faults(dataset.working_set)}
    result = find_cover_faults(dataset.working_set)
    assessments = [] if result is None else _assess_cover_faults(context, dataset, result, evident)
    for item in assessments:
        evident.pop(item.fault.features[0], None)
    for fault in evident.values():
        # A column may have been constant in training too. Covers would have shown otherwise.
        if (result is None or fault.kind != "constant") and _is_used(context, dataset, fault):
            verdict: Verdict = "error" if fault.doubt is Doubt.NONE else "probable error"
            assessments.append(_Assessment(fault, verdict, None))
    return assessments, result is not None


def _assess_cover_faults(
    context: ReviewContext, dataset: RowDataset, result: CoverFaults, evident: Mapping[str, Fault]
) -> list[_Assessment]:
    """Return one assessment for each input column, described as in `evident` if it is there."""
    probe = _make_probe(context, dataset, result.sample) if result.faults else None
    input_names = [column.name for column in dataset.working_set.columns.values()]
    measurements = []
    for index, fault in enumerate(result.faults):
        effect, support = None, None
        if probe and fault.repairs and index < _MAX_MEASURED_FAULTS:
            effect, support = _measure_fault(fault, probe)
        name = _find_input_name(fault.features[0], input_names)
        description = fault.description.replace(fault.features[0], name, 1)
        # After an imputer, a missing column is constant.
        fault = evident.get(name) or replace(fault, features=(name,), description=description)
        measurements.append((fault, effect, support))
    # One repair cannot be tested while another feature is still wrong.
    has_error = any(_judge_fault(*item, False).is_error for item in measurements)
    by_name = {}
    for fault, effect, support in sorted(measurements, key=lambda item: item[1] or (0.0,)):
        support = None if has_error and support == "values" else support
        by_name[fault.features[0]] = _judge_fault(fault, effect, support, False)
    return list(by_name.values())


def _find_input_name(name: str, input_names: Sequence[str]) -> str:
    """Return the input column of a pipeline's output `name`, such as "step__column_value"."""
    stem = name.rpartition("__")[2]
    matches = (item for item in input_names if item == name or f"{stem}_".startswith(f"{item}_"))
    return max(matches, key=len, default=name)


def _is_used(context: ReviewContext, dataset: RowDataset, fault: Fault) -> bool:
    """Return False if the model ignores the feature, or may have seen only one category."""
    sample, model = dataset.working_set, dataset.model
    key, (_, position, values) = next(
        item for item in sample.columns.items() if item[1].name in fault.features
    )
    if model.forest is not None and model.live.input_schema is None:
        return key in model.forest.used_features
    if isinstance(values, Categorical):
        return fault.kind != "constant"
    probe = _make_probe(context, dataset, sample)
    with suppress(InputError, ValueError):
        low, high = (
            probe.score_edit({position: np.full(len(values), value)}) for value in _EXTREME_VALUES
        )
        return not np.array_equal(low.logits, high.logits)
    return True


def _make_probe(context: ReviewContext, dataset: RowDataset, sample: WorkingSet) -> Probe:
    return Probe(dataset.scorer, sample, context.score_summaries.prior_correction)


def _measure_fault(fault: Fault, probe: Probe) -> tuple[Effect, Support]:
    """Score the repairs. With labels, also test them against the actual values."""
    repairs = list(map(probe.score_edit, fault.repairs))
    effects = [probe.measure_effect(repaired, probe.actual) for repaired in repairs]
    effect = Effect(*np.mean(effects, axis=0).tolist())
    if not probe.has_labels:
        return effect, None
    support, gain = probe.compare_with_outcomes(repairs)
    is_measured = support == "repair" and len(repairs) == 1
    return effect._replace(loss=gain) if is_measured else effect, support


def _judge_fault(
    fault: Fault, effect: Effect | None, support: Support, has_population_moved: bool
) -> _Assessment:
    """Decide whether the values are wrong: by the labels, or else by the other features."""
    if fault.doubt is Doubt.NONE:
        return _Assessment(fault, "error", effect)
    if support == "values" and fault.doubt is not Doubt.SOURCE:
        return _Assessment(fault, "real", effect, "the outcomes confirm these values")
    if has_population_moved and fault.doubt in (Doubt.POPULATION, Doubt.PRESUMED_CORRECT):
        return _Assessment(fault, "real", effect, "other features have moved too")
    if support == "repair":
        return _Assessment(fault, "error", effect)
    is_presumed_correct = fault.doubt is Doubt.PRESUMED_CORRECT
    return _Assessment(fault, "unknown" if is_presumed_correct else "probable error", effect)


def _describe_assessment(item: _Assessment) -> str:
    if item.verdict == "real":
        return f"{item.fault.description}, but {item.basis}"
    if item.effect is None or not item.is_error:
        return item.fault.description
    if not item.effect.loss:
        return f"{item.fault.description}, which changes no score"
    return f"{item.fault.description}, which changes about {item.effect.decisions:.1%} of decisions"


def _to_figure(item: _Assessment) -> dict[str, Any]:
    return {
        "features": item.fault.features,
        "kind": item.fault.kind,
        "description": _describe_assessment(item),
        "verdict": item.verdict,
        "rows": item.fault.fraction,
        "changed_decisions": item.effect and item.effect.decisions,
        "loss": item.effect and item.effect.loss,
    }


def _build_grid(assessments: Sequence[_Assessment], dataset: RowDataset) -> Grid:
    rows = []
    for fault, verdict, effect, _ in assessments:
        decisions = "-" if effect is None else format_percent(effect.decisions)
        rows.append(
            [
                ", ".join(fault.features),
                fault.kind,
                format_percent(fault.fraction),
                decisions,
                verdict,
            ]
        )
    header = ["feature", "fault", "rows", "decisions changed", "verdict"]
    return Grid(header, rows, f"{dataset.name}: features by their effect on decisions")
