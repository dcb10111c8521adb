"""The only code that assembles a `Review`: for `review`, `report` and the command line."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from marginboost.ensemble.protocol import Model
from marginboost.importers.registry import import_model
from marginboost.inspection.challengers import (
    describe_challenger,
    import_challenger,
    is_column_name,
    validate_challenger,
)
from marginboost.inspection.checks.base import (
    ReviewCheck,
    ReviewContext,
)
from marginboost.inspection.checks.calibration import CalibrationCheck
from marginboost.inspection.checks.challenger import ChallengerCheck
from marginboost.inspection.checks.drift import DriftCheck
from marginboost.inspection.checks.duplicates import DuplicatesCheck, remove_copies
from marginboost.inspection.checks.fragile import FragileCheck
from marginboost.inspection.checks.inputs import InputsCheck
from marginboost.inspection.checks.leakage import LeakageCheck
from marginboost.inspection.checks.monotone import MonotoneCheck
from marginboost.inspection.checks.overfit import OverfitCheck
from marginboost.inspection.checks.segments import SegmentsCheck
from marginboost.inspection.checks.skill import SkillCheck
from marginboost.inspection.datasets import (
    LabelledRowDataset,
    RowDataset,
    TracedDataset,
)
from marginboost.inspection.diagnosis.engine import Losses, diagnose_samples, merge_causes
from marginboost.inspection.distributions import MIN_CATEGORY_ROWS
from marginboost.inspection.estimates import MetricEstimator, estimate_metrics
from marginboost.inspection.periods.partition import Partition
from marginboost.inspection.periods.table import (
    date_cause,
    tabulate_periods,
    tabulate_test_sets,
)
from marginboost.inspection.preparation import add_pool, prepare_context
from marginboost.inspection.readers import DatasetSpec, make_dataset_specs
from marginboost.inspection.record import build_record, describe_file
from marginboost.inspection.review import Review, read_notes, write_text
from marginboost.inspection.settings import Settings, require_column_name
from marginboost.inspection.thresholds import Limits
from marginboost.sources.batches import ROLE_PARAMETERS, ColumnRoles, Source
from marginboost.tracking.diagnostics import RowDiagnostics
from marginboost.tracking.effects import FeatureEffects, sweep_effects
from marginboost.tracking.metrics import as_comparable_traces
from marginboost.tracking.tables import tabulate_diagnostics
from marginboost.tracking.trace import Trace
from marginboost.utils.errors import (
    InputError,
    Parameter,
    make_unknown_column_error,
)
from marginboost.utils.formatting import deduplicate_labels

# The registry of checks, in the order of `Review.checks`.
CHECKS: tuple[ReviewCheck, ...] = (
    SkillCheck(),
    OverfitCheck(),
    CalibrationCheck(),
    FragileCheck(),
    SegmentsCheck(),
    DriftCheck(),
    DuplicatesCheck(),
    ChallengerCheck(),
    InputsCheck(),
    LeakageCheck(),
    MonotoneCheck(),
)


def review(
    model: Any,
    *,
    label: str | None = None,
    train: Any = None,
    validation: Any = None,
    test: Any = None,
    cutoff: float | str | None = None,
    challenger: Any = None,
    group: str | None = None,
    trusted_features: Iterable[str] | None = None,
    grades: Iterable[float] | str | None = None,
    time: str | None = None,
    period: str | None = None,
    class_weight: Mapping[Any, float] | str | None = None,
    monotone: Mapping[str | int, int] | None = None,
    by: str | None = None,
    sample_weight: str | None = None,
    weights_are_counts: bool = False,
    offset: str | None = None,
    limits: Mapping[str, float] | None = None,
    title: str = "Model review",
    notes: str | None = None,
    n_jobs: int | None = None,
) -> Review:
    """Check whether a model is valid on new data and, if it is not, report why.

    A sample is a data frame, a path, a `DataFile`, a Dask collection, or a pair `(X, y)`. Any one
    is enough. `y` may be a file of its own. Rows without labels get the checks that need none.

    Parameters
    ----------
    model : classifier or path
        A fitted model that `import_model` takes.
    label : str, optional
        The column of true labels, in the samples that are not pairs.
    train : sample, optional
        The rows that the model was fitted on.
    validation : sample, optional
        Rows that were used to choose its rounds or hyperparameters.
    test : sample or dict of str to sample, optional
        Held-out rows: one sample, or several by name.
    cutoff : float or "base-rate", optional
        As in `trace`. The base rate is that of the first sample with labels.
    challenger : classifier, path or str, optional
        Another model to compare on the same rows: a saved model, anything with `predict_proba`,
        or a column with the probability of the second of two classes.
    group : str, optional
        A column, such as a customer's number, whose equal values mark related rows. A test row
        that shares one with a training row is a copy. Intervals and tests become cluster-robust.
    trusted_features : list of str, optional
        Features that are known before the outcome, which `leakage` must not suspect.
    grades : list of float or str, optional
        The grades that `calibration` tests: their upper bounds of probability, or their column.
        By default, deciles.
    time : str, optional
        The test sample's column of dates, for a review over time.
    period : {"day", "week", "month", "quarter", "year"}, optional
        The length of a period; by default a month.
    class_weight : dict or "balanced", optional
        How training weighted or resampled the classes. By default this is estimated from `train`,
        or else read from the model.
    monotone : dict, optional
        By feature, 1 if the score of the second class must not fall as it rises, or -1 if it must
        not rise. The model's own constraints are checked too, unless a feature has 0 here.
    by, sample_weight, offset : str, optional
        The columns of segments, weights and initial scores, as in `trace`.
    weights_are_counts : bool, default False
        As in `trace`.
    limits : dict of str to float, optional
        Overrides of the checks' limits, such as `{"overfit": 0.05}`.
    title : str, default "Model review"
        The heading of the page.
    notes : str, optional
        Your own findings, which the page shows as plain text.
    n_jobs : int, optional
        The number of threads; all cores by default.

    Returns
    -------
    Review
        With `outcome`, `causes`, `checks`, `save` and `to_json`.

    Examples
    --------
    >>> import marginboost as mb
    >>> from sklearn.datasets import make_hastie_10_2
    >>> X, y = make_hastie_10_2(4000, random_state=0)
    >>> model = mb.AdaBoostClassifier(n_estimators=200).fit(X[:2000], y[:2000])
    >>> X[2000:, 3] = 0
    >>> result = mb.review(model, train=(X[:2000], y[:2000]), test=(X[2000:], y[2000:]))
    >>> result.outcome, result.causes[0].code, result.causes[0].features
    ('fail', 'data_error', ('column 3',))
    """
    columns = ColumnRoles(label, sample_weight, by, offset)
    for parameter, column in zip(("label", *ROLE_PARAMETERS[1:]), columns, strict=True):
        require_column_name(parameter, column)
    has_column = is_column_name(challenger)
    settings = Settings.from_arguments(
        group=group,
        trusted_features=trusted_features,
        grades=grades,
        time=time,
        period=period,
        class_weight=class_weight,
        monotone=monotone,
        challenger_column=challenger if has_column else None,
    )
    challenger = None if has_column else challenger
    return build_review(
        specs=make_dataset_specs(train, validation, test),
        columns=columns,
        limits=Limits.from_overrides(limits),
        settings=settings,
        model=import_model(model),
        challenger=None if challenger is None else import_challenger(challenger),
        options={"cutoff": cutoff, "weights_are_counts": weights_are_counts, "n_jobs": n_jobs},
        title=title,
        notes=notes,
        model_path=model,
        challenger_path=challenger,
    )


def report(
    traces: Trace | Iterable[Trace],
    path: str | os.PathLike[str],
    *,
    title: str = "Margin report",
    diagnostics: RowDiagnostics | None = None,
    n_suspects: int = 20,
) -> Path:
    """Write the findings, histograms, curves and segments of `traces` as one HTML file.

    It is the page of `review`, with the checks that need only traces. It works offline, and
    contains no individual row unless `diagnostics` is given.

    Parameters
    ----------
    traces : Trace or list of Trace
        One or several, with the same scale, tie rule and thresholds.
    path : str or path-like
        The file to write, atomically.
    title : str, default "Margin report"
        The page's heading.
    diagnostics : RowDiagnostics, optional
        A result of `diagnose`, with the traces' conventions, to list its suspect rows.
    n_suspects : int, default 20
        The number of those rows to list.

    Returns
    -------
    Path
        The file's absolute path.
    """
    from marginboost.reporting.html import render_page

    traces = as_comparable_traces(traces)
    if diagnostics is not None:
        _validate_diagnostics(diagnostics, traces)
    if not isinstance(n_suspects, int) or n_suspects < 1:
        raise InputError(f"n_suspects must be an integer, at least 1; got {n_suspects!r}.")
    pairs = zip(deduplicate_labels(trace.label for trace in traces), traces, strict=True)
    datasets = [TracedDataset(name, trace.role, trace=trace) for name, trace in pairs]
    result = _run_checks(ReviewContext(datasets, Limits()), title, {})
    suspects = None if diagnostics is None else tabulate_diagnostics(diagnostics, n_suspects)
    return write_text(path, render_page(result, suspects))


def build_review(
    model: Model,
    specs: Sequence[DatasetSpec],
    columns: ColumnRoles,
    options: dict[str, Any],
    *,
    title: str,
    limits: Limits,
    settings: Settings,
    model_path: Any,
    notes: str | None = None,
    challenger: Any = None,
    challenger_path: Any = None,
    distribute: Callable[[Source], Source] | None = None,
) -> Review:
    """Load the datasets of `specs` and run every check on an imported `model`.

    `options` are keyword arguments of `trace` and `margins`. `model_path` and `challenger_path`
    are recorded if they are paths. `distribute` moves a file's source to a cluster.
    """
    validator_notes = read_notes(notes)
    model = import_model(model, allow_unseen=True)  # The `inputs` check reports such categories.
    if challenger is not None:
        validate_challenger(challenger, model)
    context, partitions = prepare_context(
        model, specs, columns, options, settings, limits, distribute
    )
    _validate_trusted_features(settings, context.select_datasets(RowDataset)[0])
    description = settings.challenger_column and f"the column {settings.challenger_column}"
    description = description if challenger is None else describe_challenger(challenger)
    provenance = {
        "model": describe_file(model_path),
        "challenger": {"kind": description, **describe_file(challenger_path)}
        if description
        else None,
        "columns": columns._asdict()
        | {name: value for name in ("group", "time") if (value := getattr(settings, name))},
    }
    result = _run_checks(replace(context, challenger=challenger), title, provenance, partitions)
    return replace(result, validator_notes=validator_notes)


def _run_checks(
    given: ReviewContext,
    title: str,
    provenance: Mapping[str, Any],
    partitions: Sequence[Partition] = (),
) -> Review:
    """Run `CHECKS` and find the causes. `provenance` has the record's files and columns, if any."""
    context = add_pool(remove_copies(given))
    checks = {check.name: context.run_check(check) for check in CHECKS}
    by_sample = diagnose_samples(
        checks, _list_log_losses(context), context.limits, context.settings.group
    )
    causes = merge_causes(by_sample, checks)
    for cause in reversed(causes):  # A cause gives its advice once, through its first symptom.
        for index, name in enumerate(cause.symptoms):
            checks[name] = replace(checks[name], advice="" if index else cause.advice)

    estimator = (
        MetricEstimator.from_context(context) if context.select_datasets(RowDataset) else None
    )
    periods = []
    for partition in partitions:
        if partition.timeline.period is not None:
            periods = tabulate_periods(context, partition, checks, by_sample, estimator)
            causes = tuple(date_cause(cause, partition, by_sample) for cause in causes)
    # A dataset that has only copies keeps its trace, for the page.
    traced = given.select_datasets(TracedDataset) + context.select_datasets(TracedDataset)
    return Review(
        title,
        checks,
        traces={dataset.name: dataset.trace for dataset in traced},
        limits=asdict(context.limits),
        record=build_record(given, provenance),
        causes=causes,
        estimates=estimate_metrics(context, estimator, periods, causes) if estimator else {},
        notes=tuple(note for partition in partitions for note in partition.notes),
        period_rows=tuple(periods),
        effects=_compute_effects(context),
        test_set_rows=()
        if periods
        else tuple(tabulate_test_sets(context, checks, by_sample, estimator)),
    )


def _compute_effects(context: ReviewContext) -> FeatureEffects | None:
    """Return the effects on the first dataset, which is the reference for features."""
    dataset = next(iter(context.select_datasets(RowDataset)), None)
    if dataset is None:
        return None
    try:
        setup, _, source, name = context.draw_swept_rows(dataset)
    except InputError:  # The model is not made of trees, or reads a column of vectors.
        return None
    effects = sweep_effects(setup, setup.sweep.grids, source, dataset.n_threads)
    min_fraction = (MIN_CATEGORY_ROWS - 0.5) / effects.n_rows
    curves = {key: curve.withhold_categories(min_fraction) for key, curve in effects.curves.items()}
    notes = f"The effects are means over {name}.", *effects.notes
    return replace(effects, curves=curves, notes=notes)


def _list_log_losses(context: ReviewContext) -> dict[str, Losses]:
    """Return the losses of each evaluated dataset with probabilities, by name."""
    losses = {}
    for dataset in context.select_evaluation_sets(LabelledRowDataset):
        if not dataset.has_probabilities:
            continue
        sums = context.score_summaries.get_sums(dataset)
        losses[dataset.name] = Losses(sums.log_loss)
        if isinstance(reference := context.find_performance_reference(dataset), LabelledRowDataset):
            before = context.score_summaries.get_sums(reference)
            losses[dataset.name] = Losses(
                sums.log_loss, before.log_loss, sums.reweight_loss(before)
            )
    return losses


def _validate_trusted_features(settings: Settings, dataset: RowDataset) -> None:
    names = [column.name for column in dataset.working_set.columns.values()]
    for name in settings.trusted_features:
        if name not in names:
            hint = make_unknown_column_error(name, names)
            raise InputError(
                Parameter("trusted_features"), f" must name features of the model. {hint}"
            )


def _validate_diagnostics(diagnostics: RowDiagnostics, traces: Sequence[Trace]) -> None:
    """Require `diagnostics` to have the conventions of `traces`, which the page states once."""
    if not isinstance(diagnostics, RowDiagnostics):
        raise InputError(f"diagnostics must be a result of mb.diagnose; got {type(diagnostics)}.")
    final_margins = diagnostics.final
    for convention, actual, expected in (
        ("scale", final_margins.scale, [trace.scale for trace in traces]),
        ("tie rule", final_margins.ties, [trace.ties for trace in traces]),
        ("cutoff", final_margins.cutoff or 0.5, [trace.cutoff or 0.5 for trace in traces]),
        ("model", diagnostics.model.kind, [trace.model.kind for trace in traces]),
        ("last round", final_margins.round, [trace.deployed_round for trace in traces]),
    ):
        if actual not in expected:
            raise InputError(
                f"The diagnostics have the {convention} {actual!r}, but the traces have "
                f"{expected[0]!r}. Call diagnose with the same model and options as trace."
            )
