"""Option groups that several commands share."""

import csv
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, fields, is_dataclass, make_dataclass
from enum import StrEnum
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from marginboost.cli.number_parsing import parse_numbers
from marginboost.sources.files.file_options import LIST_OPTIONS, FileOptions
from marginboost.tracking.scales import BASE_RATE, Scale
from marginboost.utils.errors import InputError

if TYPE_CHECKING:
    from marginboost.ensemble.protocol import Model
    from marginboost.sources.files.stored_table import StoredTable
    from marginboost.tracking.conventions import Role

DATA_HELP = "CSV, TSV, Parquet, Feather or xlsx; a directory, a glob, or - for standard input."


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


class Ties(StrEnum):
    ERROR = "error"
    CORRECT = "correct"


def make_option(help: str, metavar: str | None = None, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, **settings)


def make_panel(title: str) -> Callable[..., Any]:
    """Return a variant of `make_option` whose options `--help` lists under `title`."""
    return partial(make_option, rich_help_panel=title)


_input = make_panel("Reading files")
_margins = make_panel("Margins")
_results = make_panel("Results")
_execution = make_panel("Running")

Label = Annotated[str, make_option("The column of true labels.", "COL")]
Train = Annotated[str | None, make_option(f"The training rows. {DATA_HELP}", "FILE")]
Validation = Annotated[str | None, make_option("Rows that help choose rounds or settings.", "FILE")]
Test = Annotated[str | None, make_option("Held-out rows: used in no fit and no choice.", "FILE")]
AllowUnseen = Annotated[
    bool, make_option("Accept a column whose categories are mostly unseen.", None, "--allow-unseen")
]
Offset = Annotated[
    str | None, make_option("A column of initial scores, in the model's library's units.", "COL")
]
Thresholds = Annotated[
    list[str] | None,
    _margins("The margins at which to count tails; 0.1, or 0.5 in log-odds.", "ETA,..."),
]
Cutoff = Annotated[
    str | None, _margins(f"Measure margins from this probability, or '{BASE_RATE}'.", "P")
]
Report = Annotated[Path | None, _results("Write an HTML report.", "FILE.html")]
Weight = Annotated[str | None, _margins("A column of row weights.", "COL")]
Counts = Annotated[bool, _margins("In intervals and tests, weight k is k rows.", None, "--counts")]
SegmentColumn = Annotated[
    str | None, _margins("Also trace each value of a column, or each 'class'.", "COL")
]
TieRule = Annotated[Ties, _margins("How a margin of 0 counts.")]
ScaleChoice = Annotated[
    Scale | None, _margins("The scale of margins. By default, the one that suits the model.")
]


def _declare_file_option(option: Field[Any]) -> tuple[str, Any, None]:
    """Return the `make_dataclass` field that exposes a field of `FileOptions` as an option."""
    value_type = list[str] | None if option.name in LIST_OPTIONS else option.type
    return option.name, Annotated[value_type, _input(**option.metadata)], None


_FileOptionFields: Any = make_dataclass(
    "_FileOptionFields", map(_declare_file_option, fields(FileOptions)), frozen=True
)


class InputOptions(_FileOptionFields):  # type: ignore[misc]
    """The fields of `FileOptions`, applied to every data file of a command."""

    def open_files(self, *paths: str) -> list[StoredTable]:
        """Open `paths` with these options; at most one may be `-`, for standard input."""
        from marginboost.sources.files.data_file import open_tables

        if paths.count("-") > 1:
            raise InputError("Only one sample can come from standard input.")
        list_options: dict[str, Any] = {
            "drop": split_items(self.drop),
            "categories": split_items(self.categories),
            "missing": self.missing or (),
        }
        return open_tables(paths, FileOptions(**vars(self) | list_options))

    def open_samples(self, paths: Mapping[Role, str | None]) -> dict[Role, StoredTable]:
        """Open the file of each role whose path is not None."""
        path_by_role = {role: path for role, path in paths.items() if path is not None}
        return dict(zip(path_by_role, self.open_files(*path_by_role.values()), strict=True))


@dataclass(frozen=True)
class TraceOptions:
    """The metrics of a trace, and its output format."""

    threshold: Thresholds = None
    quantile: Annotated[
        list[str] | None, _margins("Quantiles, or 'none'; 0.05,0.5,0.95 by default.", "LEVEL,...")
    ] = None
    ties: TieRule = Ties.ERROR
    scale: ScaleChoice = None
    cutoff: Cutoff = None
    weight: Weight = None
    counts: Counts = False
    by: SegmentColumn = None
    format: Annotated[Format, _results("csv and json have every round.")] = Format.TABLE
    show: Annotated[list[str] | None, _results("The rounds in the table.", "ROUND,...")] = None
    report: Report = None
    title: Annotated[str | None, _results("The report's heading.", "TEXT")] = None


@dataclass(frozen=True)
class ExecutionOptions:
    """The thread count and the Dask cluster."""

    jobs: Annotated[int | None, _execution("Threads; all cores by default.", "N")] = None
    scheduler: Annotated[str | None, _execution("Work on this Dask cluster.", "ADDRESS")] = None


@dataclass(frozen=True)
class ModelOptions:
    """A model file, and the settings that it may not record."""

    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="A file saved by marginboost, XGBoost, LightGBM, CatBoost or skops.",
        ),
    ]
    classes: Annotated[
        list[str] | None,
        make_option("The labels in the model's order, if it knows only 0, 1, ...", "LABEL,..."),
    ] = None
    model_missing: Annotated[
        float | None,
        make_option("The missing= of an XGBoost model's training; nan for none.", "VALUE"),
    ] = None
    allow_pickle: Annotated[
        bool, make_option("Load a pickle, which can run arbitrary code.", None, "--allow-pickle")
    ] = False
    allow_unseen: AllowUnseen = False

    def load_model(self) -> Model:
        """Load the model file, unpickling only with `allow_pickle`, and apply `classes`."""
        from marginboost.importers.registry import import_model
        from marginboost.loading import load

        # `load` would return an estimator for a `.mboost` file, and so import scikit-learn.
        open_model = partial(load, allow_pickle=True) if self.allow_pickle else import_model
        model = open_model(self.model, missing=self.model_missing)
        classes = split_items(self.classes) or None
        return import_model(model, classes=classes, allow_unseen=self.allow_unseen)


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees each dataclass parameter as that dataclass's fields."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        param.name: param.annotation for param in parameters if is_dataclass(param.annotation)
    }

    @wraps(command)
    def run_command(**values: Any) -> None:
        instances = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**values, **instances)

    flat_params = []
    for param in parameters:
        group = groups.get(param.name)
        members = inspect.signature(group).parameters.values() if group else [param]
        flat_params += [member.replace(kind=inspect.Parameter.KEYWORD_ONLY) for member in members]
    run_command.__annotations__ = {member.name: member.annotation for member in flat_params}
    vars(run_command)["__signature__"] = inspect.Signature(flat_params)
    return run_command


def check_counts(counts: bool, weight: str | None) -> None:
    if counts and weight is None:
        raise InputError("--counts describes the column of --weight, which was not given.")


def split_items(texts: Iterable[str] | None) -> list[str]:
    """Return the comma-separated items of a repeated option. Quotes escape a comma."""
    rows = csv.reader((text.replace("\n", " ") for text in texts or ()), skipinitialspace=True)
    return [item.strip() for row in rows for item in row if item.strip()]


def parse_probability_cutoff(text: str) -> float:
    numbers = parse_numbers([text], "--cutoff")
    if len(numbers) != 1 or not 0 < numbers[0] < 1:
        raise InputError(f"--cutoff must be a probability between 0 and 1; got {text!r}.")
    return numbers[0]


def parse_cutoff(text: str | None) -> float | str | None:
    """Parse a probability; return None and `BASE_RATE` unchanged."""
    return text if text is None or text == BASE_RATE else parse_probability_cutoff(text)
