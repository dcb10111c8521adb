"""`marginboost review`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marginboost.cli.number_parsing import parse_number, parse_numbers
from marginboost.cli.options import (
    Counts,
    Cutoff,
    ExecutionOptions,
    InputOptions,
    ModelOptions,
    Offset,
    Report,
    SegmentColumn,
    Train,
    Validation,
    Weight,
    check_counts,
    make_option,
    make_panel,
    parse_cutoff,
    split_items,
)
from marginboost.cli.terminal import print_note, print_result, show_progress
from marginboost.utils.errors import InputError, format_values

if TYPE_CHECKING:
    from marginboost.ensemble.protocol import Model
    from marginboost.inspection.readers import DatasetSpec
    from marginboost.inspection.settings import Settings

EXIT_CODES = {"pass": 0, "fail": 3, "inconclusive": 4}  # By outcome, with --strict.


class ReviewFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class Period(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    QUARTER = "quarter"
    YEAR = "year"


_checks = make_panel("Checks")
_results = make_panel("Results")


@dataclass(frozen=True)
class SampleOptions:
    """The files of rows and of labels."""

    label: Annotated[
        str | None, make_option("The column of true labels. Any row may lack one.", "COL")
    ] = None
    train: Train = None
    validation: Validation = None
    test: Annotated[
        list[str] | None, make_option("Held-out rows. Repeat it for more samples.", "[NAME=]FILE")
    ] = None
    labels: Annotated[
        list[str] | None,
        make_option(
            "A sample's labels, if they are in another file; by default the test sample's.",
            "[NAME=]FILE",
        ),
    ] = None


@dataclass(frozen=True)
class CheckOptions:
    """The options that become a review's `Settings`."""

    challenger: Annotated[
        str | None, _checks("Another model, or a column of its probabilities.", "MODEL|COL")
    ] = None
    group: Annotated[
        str | None, _checks("A column whose equal values mark related rows.", "COL")
    ] = None
    trusted_features: Annotated[
        list[str] | None, _checks("Features that are known before the outcome.", "COL,...")
    ] = None
    grades: Annotated[
        str | None, _checks("Upper bounds of probability, or a column of grades.", "P,...|COL")
    ] = None
    time: Annotated[str | None, _checks("The test sample's column of dates.", "COL")] = None
    period: Annotated[Period | None, _checks("The length of a period; by default a month.")] = None
    class_weight: Annotated[
        list[str] | None,
        _checks("How training weighted the classes, or 'balanced'.", "LABEL=W,..."),
    ] = None
    monotone: Annotated[
        list[str] | None,
        _checks("Whether the score must rise (1) or fall (-1) with a feature.", "COL=1|-1,..."),
    ] = None

    def to_settings(self) -> Settings:
        from marginboost.inspection.challengers import is_column_name
        from marginboost.inspection.settings import Settings

        is_balanced = self.class_weight == ["balanced"]
        weights = (
            "balanced"
            if is_balanced
            else _parse_assignments(self.class_weight, "--class-weight", "1=10")
        )
        return Settings.from_arguments(
            group=self.group,
            trusted_features=split_items(self.trusted_features),
            grades=_parse_grades(self.grades),
            time=self.time,
            period=self.period and str(self.period),
            class_weight=weights or None,
            monotone=_parse_assignments(self.monotone, "--monotone", "income=-1") or None,
            challenger_column=self.challenger if is_column_name(self.challenger) else None,
        )


def review(
    *,
    model_options: ModelOptions,
    at_round: Annotated[
        int | None, make_option("Review the model as of this round.", "N", "--round")
    ] = None,
    samples: SampleOptions,
    checks: CheckOptions,
    cutoff: Cutoff = None,
    weight: Weight = None,
    counts: Counts = False,
    by: SegmentColumn = None,
    offset: Offset = None,
    limit: Annotated[
        list[str] | None, _checks("Move a check's limit, as in overfit=0.05.", "NAME=VALUE,...")
    ] = None,
    report: Report = None,
    title: Annotated[str, _results("The report's heading.", "TEXT")] = "Model review",
    notes: Annotated[
        Path | None, _results("A text file of your own findings, for the report.", "FILE")
    ] = None,
    format: Annotated[ReviewFormat, _results("json has every figure.")] = ReviewFormat.TEXT,
    strict: Annotated[
        bool, _results("Exit with 3 on failure, and 4 if inconclusive.", None, "--strict")
    ] = False,
    input_options: InputOptions,
    execution: ExecutionOptions,
) -> None:
    """Say whether a saved model holds up, and if not, why."""
    from marginboost.cli.execution import execution_context
    from marginboost.cli.output import check_outputs
    from marginboost.importers.registry import deploy_at_round
    from marginboost.inspection.assembly import build_review
    from marginboost.inspection.thresholds import Limits
    from marginboost.sources.batches import ColumnRoles

    check_counts(counts, weight)
    overrides = _parse_assignments(limit, "--limit", "overfit=0.05")
    limits = Limits.from_overrides(
        {name.replace("-", "_"): value for name, value in overrides.items()}
    )
    settings = checks.to_settings()
    conventions = {"cutoff": parse_cutoff(cutoff), "weights_are_counts": counts}
    specs, paths = _open_samples(samples, input_options)
    challenger_path = (
        None
        if checks.challenger in (None, settings.challenger_column)
        else Path(str(checks.challenger))
    )
    check_outputs({"--report": report}, [model_options.model, challenger_path, notes, *paths])
    notes_text = None if notes is None else _read_notes(notes)
    model = model_options.load_model()
    challenger = challenger_path and _load_challenger(model_options, challenger_path)
    with execution_context(execution) as distribute, show_progress("Reviewing"):
        result = build_review(
            model if at_round is None else deploy_at_round(model, at_round),
            specs,
            ColumnRoles(samples.label, weight, by, offset),
            conventions | {"n_jobs": execution.jobs},
            title=title,
            notes=notes_text,
            limits=limits,
            settings=settings,
            model_path=model_options.model,
            challenger=challenger,
            challenger_path=challenger_path,
            distribute=distribute,
        )
    if report is not None:
        print_note(f"The report is in {result.save(report)}")
    print_result(result.to_json() if format is ReviewFormat.JSON else repr(result))
    if strict:
        raise typer.Exit(EXIT_CODES[result.outcome])


def _read_notes(path: Path) -> str:
    try:
        text = path.expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8.
        raise InputError(
            f"--notes {str(path)!r} is not UTF-8 text. Save it as plain text in UTF-8."
        )
    return text


def _load_challenger(model_options: ModelOptions, path: Path) -> Model:
    try:
        return replace(model_options, model=path, model_missing=None).load_model()
    except InputError as error:
        advice = " For any other model, give --challenger a column of its probabilities."
        raise InputError(*error.args, advice) from None


def _open_samples(
    samples: SampleOptions, input_options: InputOptions
) -> tuple[list[DatasetSpec], list[str]]:
    """Return the specs with their files opened, and the paths of all those files."""
    from marginboost.inspection.readers import make_dataset_specs
    from marginboost.sources.files.data_file import DataFile

    tests = _parse_named_paths(samples.test or [], "--test", "test")
    specs = make_dataset_specs(samples.train, samples.validation, tests)
    label_paths = _parse_named_paths(samples.labels or [], "--labels", specs[-1].name)
    names = [spec.name for spec in specs]
    if unknown_names := [name for name in label_paths if name not in names]:
        raise InputError(
            f"--labels names the sample {unknown_names[0]!r}, but they are {format_values(names)}."
        )
    paths = [spec.data for spec in specs]
    opened = []
    for spec, file in zip(specs, input_options.open_files(*paths), strict=True):
        label_path = label_paths.get(spec.name)
        opened.append(spec._replace(data=(file, DataFile(label_path)) if label_path else file))
    return opened, [*paths, *label_paths.values()]


def _parse_grades(text: str | None) -> list[float] | str | None:
    """Return the numbers in `text`, or `text` itself if it is the name of a column."""
    if text is None or not re.fullmatch(r"[-+.,%\d\s]*\d[-+.,%eE\d\s]*", text):
        return text
    return list(parse_numbers([text], "--grades"))


def _parse_named_paths(texts: Sequence[str], option: str, default_name: str) -> dict[str, str]:
    """Map names to paths, from `NAME=FILE` or `FILE`. A directory's name may contain `=`."""
    from marginboost.sources.files.paths import get_glob_root

    paths: dict[str, str] = {}
    for text in texts:
        name, has_name, path = text.partition("=")
        is_named = has_name and name and "/" not in name
        if not is_named or (get_glob_root(text).exists() and "=" in str(get_glob_root(text))):
            name, path = default_name if len(texts) == 1 else text, text
        if name in paths:
            raise InputError(f"{option} has {name!r} twice.")
        paths[name] = path
    return paths


def _parse_assignments(items: list[str] | None, option: str, example: str) -> dict[str, float]:
    """Parse `name=number` items, rejecting repeated names."""
    values = {}
    for item in split_items(items):
        name, has_value, value = item.rpartition("=")
        if not has_value or name.strip() in values:
            raise InputError(f"{option} takes each name once, as in {example}; got {item!r}.")
        values[name.strip()] = parse_number(value, option)
    return values
