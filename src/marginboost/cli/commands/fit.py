"""`marginboost fit`."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from marginboost.cli.options import (
    DATA_HELP,
    AllowUnseen,
    ExecutionOptions,
    InputOptions,
    Label,
    Test,
    TraceOptions,
    Validation,
    make_option,
    make_panel,
)
from marginboost.cli.terminal import print_note, show_progress
from marginboost.utils.errors import InputError, make_parameter_error

if TYPE_CHECKING:
    from marginboost.boosting.estimator import AdaBoostClassifier
    from marginboost.sources.batches import Source
    from marginboost.tracking.conventions import Role


class Algorithm(StrEnum):
    DISCRETE = "discrete"
    REAL = "real"
    GENTLE = "gentle"
    ARC_GV = "arc-gv"
    ADABOOST_STAR = "adaboost-star"


class Multiclass(StrEnum):
    SAMME = "samme"
    OVR = "ovr"


class Criterion(StrEnum):
    AUTO = "auto"
    GINI = "gini"
    ENTROPY = "entropy"
    ERROR = "error"


class Calibration(StrEnum):
    AUTO = "auto"
    TEMPERATURE = "temperature"
    NONE = "none"


class Scoring(StrEnum):
    LOG_LOSS = "log-loss"
    ERROR = "error"


_boosting = make_panel("Boosting")


@dataclass(frozen=True)
class EstimatorOptions:
    """Estimator parameters, under the estimator's names. None keeps a parameter's default."""

    n_estimators: Annotated[int, _boosting("Boosting rounds.", "N", "--rounds", min=1)] = 200
    max_depth: Annotated[
        int | None, _boosting("Tree depth; by default, set by class count.", "D", "--depth", min=1)
    ] = None
    min_samples_leaf: Annotated[
        int | None, _boosting("The minimum rows in a leaf.", "N", "--min-leaf", min=1)
    ] = None
    max_leaf_nodes: Annotated[
        int | None, _boosting("Grow trees best split first, up to N leaves.", "N", min=2)
    ] = None
    max_features: Annotated[
        float | None, _boosting("The fraction of features that each node draws.", "SHARE")
    ] = None
    subsample: Annotated[
        float, _boosting("The fraction of rows that chooses each tree's splits.", "SHARE")
    ] = 1.0
    criterion: Annotated[
        Criterion, _boosting("The split criterion: gini, entropy, error or auto.", "NAME")
    ] = Criterion.AUTO
    algorithm: Annotated[
        Algorithm, _boosting("discrete, real, gentle, arc-gv or adaboost-star.", "NAME")
    ] = Algorithm.DISCRETE
    multiclass: Annotated[
        Multiclass, _boosting("samme, or ovr for a tree for each class.", "NAME")
    ] = Multiclass.SAMME
    learning_rate: Annotated[float, _boosting("The factor on each round's weight.", "RATE")] = 1.0
    nu: Annotated[float | None, _boosting("The precision of adaboost-star.", "NU", "--nu")] = None
    max_bins: Annotated[
        int | None, _boosting("Bins per column; 0 tries every threshold.", "N", "--bins", min=0)
    ] = None
    balanced: Annotated[
        bool, _boosting("Start with equal weight on each class.", None, "--balanced")
    ] = False
    calibration: Annotated[
        Calibration, _boosting("temperature, none, or auto: if scores are log-odds.", "NAME")
    ] = Calibration.AUTO
    n_iter_no_change: Annotated[
        int | None,
        _boosting("Stop after N rounds with no gain on --validation.", "N", "--patience", min=1),
    ] = None
    scoring: Annotated[
        Scoring | None, _boosting("The metric of --patience: log-loss (default) or error.", "NAME")
    ] = None
    random_state: Annotated[
        int, _boosting("The seed of --test-fraction and the fit.", "N", "--seed", min=0)
    ] = 0

    def __post_init__(self) -> None:
        if self.nu is not None and self.algorithm is not Algorithm.ADABOOST_STAR:
            raise InputError("--nu applies only to --algorithm adaboost-star.")
        if self.scoring is not None and self.n_iter_no_change is None:
            raise InputError("--scoring applies only with --patience.")
        if self.max_features is not None and not 0 < self.max_features <= 1:
            raise make_parameter_error("max_features", "above 0 and at most 1", self.max_features)

    def fit_estimator(
        self, source: Source, n_jobs: int | None, validation: Source | None, allow_unseen: bool
    ) -> AdaBoostClassifier:
        from marginboost.boosting.estimator import AdaBoostClassifier

        params: dict[str, Any] = {
            name: value.value if isinstance(value, StrEnum) else value
            for name, value in vars(self).items()
            if value is not None
        }
        params["class_weight"] = "balanced" if params.pop("balanced") else None
        params["categorical_features"] = list(source.metadata.categorical_columns) or None
        if self.max_bins == 0:
            params["max_bins"] = None
        if self.calibration is Calibration.NONE:
            params["calibration"] = None
        if self.scoring is not None:
            params["scoring"] = self.scoring.name.lower()
        estimator = AdaBoostClassifier(**params, n_jobs=n_jobs, allow_unseen=allow_unseen)
        X_val = validation if self.n_iter_no_change else None
        with show_progress("Fitting", self.n_estimators) as update_progress:
            estimator.fit(source, X_val=X_val, monitor=update_progress)
        estimator.allow_unseen = False  # The option applies to this command, not the saved model.
        return estimator


def fit(
    *,
    train: Annotated[str, typer.Argument(metavar="TRAIN", help=DATA_HELP)],
    label: Label,
    test: Test = None,
    test_fraction: Annotated[
        float | None, make_option("Hold out this fraction of each class, at random.", "F")
    ] = None,
    validation: Validation = None,
    save: Annotated[Path | None, make_option("Write the model to this file.", "MODEL")] = None,
    allow_unseen: AllowUnseen = False,
    params: EstimatorOptions,
    trace_options: TraceOptions,
    input_options: InputOptions,
    execution: ExecutionOptions,
) -> None:
    """Fit AdaBoost on a table, and follow its margins through every round."""
    from marginboost.cli.analysis import Analysis, SampleFile
    from marginboost.cli.execution import execution_context
    from marginboost.cli.output import check_outputs
    from marginboost.cli.validation import (
        check_segments,
        check_spellings,
        read_classes,
        read_labels,
        validate_eval_set,
        validate_training_file,
    )
    from marginboost.importers.registry import import_model
    from marginboost.sources.batches import ColumnRoles
    from marginboost.sources.files.file_source import open_file
    from marginboost.sources.labels import encode_classes, make_holdout_mask
    from marginboost.tracking.engine.inputs import ModelOnSample

    if test is not None and test_fraction is not None:
        raise InputError("Give --test or --test-fraction, not both.")
    if test_fraction is not None and not 0 < test_fraction < 1:
        raise InputError(f"--test-fraction must be between 0 and 1; got {test_fraction:g}.")
    if params.n_iter_no_change is not None and validation is None:
        raise InputError("--patience needs --validation: the rows on which to stop.")
    analysis = Analysis(trace_options, execution.jobs)
    analysis.check_rounds(params.n_estimators)
    maximizes_margins = params.algorithm in (Algorithm.ARC_GV, Algorithm.ADABOOST_STAR)
    analysis.check_scale(not maximizes_margins, params.algorithm is Algorithm.DISCRETE)
    paths: dict[Role, str | None] = {"train": train, "validation": validation, "held-out": test}
    check_outputs({"--save": save, "--report": trace_options.report}, list(paths.values()))
    eval_files = input_options.open_samples(paths)
    file = eval_files.pop("train")
    columns = ColumnRoles(label, trace_options.weight, trace_options.by)

    with execution_context(execution) as distribute:
        with show_progress("Reading"):
            validate_training_file(file, label, trace_options.weight)
            test_mask = None
            if test_fraction is not None:
                labels = encode_classes(read_labels(file, label))
                test_mask = make_holdout_mask(labels, test_fraction, params.random_state)
                if not test_mask.any():
                    fraction_text = f"{test_fraction:g} of {len(test_mask):,} rows"
                    raise InputError(f"--test-fraction {fraction_text} leaves none to test.")
            source = open_file(file, *columns, row_mask=None if test_mask is None else ~test_mask)
            if trace_options.by is not None:
                check_segments(next(iter(source.read_batches())))
            classes = read_classes(file, label) if eval_files or trace_options.cutoff else ()
            analysis.check_classes(classes)
            eval_sets = {
                role: validate_eval_set(eval_file, columns, source, classes)
                for role, eval_file in eval_files.items()
            }
        if test_mask is not None:
            eval_files["held-out"] = file
        train_source = distribute(source)
        samples: dict[Role, SampleFile] = {"train": SampleFile(file, source, train_source)}

        eval_set = eval_sets.get("validation")
        estimator = params.fit_estimator(train_source, execution.jobs, eval_set, allow_unseen)
        model = import_model(estimator, allow_unseen=allow_unseen)
        check_spellings(file, label, model.classes or ())  # The first check read only one batch.
        if (n_rounds := estimator.n_estimators_) < params.n_estimators:
            print_note(f"The fit stopped after round {n_rounds}: {estimator.stop_reason_}.")
        if (temperature := estimator.temperature_) != 1:
            print_note(f"Probabilities are calibrated with temperature {temperature:.3g}.")
        if estimator.conflict_fraction_:
            print_note(
                "Rows with equal features and different labels came to dominate the weights, so "
                f"later rounds left them out: {estimator.conflict_fraction_:.2%} of the data."
            )
        if save is not None:
            if analysis.cutoff is not None:
                cutoff = ModelOnSample(model, train_source, None, cutoff=analysis.cutoff).cutoff
                estimator.set_params(cutoff=cutoff and float(cutoff))
            estimator.save(save)
            print_note(f"The model is in {save.expanduser().absolute()}")

        for role, eval_file in eval_files.items():
            row_mask = test_mask if eval_file is file else None
            source = open_file(
                eval_file, *columns, schema=model.schema, classes=model.classes, row_mask=row_mask
            )
            samples[role] = SampleFile(eval_file, source, distribute(source))
        analysis.run(model, samples, columns, save, distribute)
