"""`marginboost suspects`."""

import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from marginboost.cli.options import (
    DATA_HELP,
    Cutoff,
    ExecutionOptions,
    Format,
    InputOptions,
    Label,
    ModelOptions,
    Offset,
    make_option,
    parse_cutoff,
)
from marginboost.cli.terminal import print_result, show_progress
from marginboost.utils.errors import make_parameter_error, prefix_errors_with_file

if TYPE_CHECKING:
    from marginboost.tracking.diagnostics import RowDiagnostics


def suspects(
    *,
    model_options: ModelOptions,
    data: Annotated[str, typer.Argument(metavar="FILE", help=DATA_HELP)],
    label: Label,
    top: Annotated[int, make_option("The number of rows to list.", "N")] = 20,
    format: Annotated[Format, make_option("csv and json have every digit.")] = Format.TABLE,
    cutoff: Cutoff = None,
    offset: Offset = None,
    input_options: InputOptions,
    execution: ExecutionOptions,
) -> None:
    """List the rows most likely to be mislabelled, with their file and line."""
    from marginboost.cli.execution import execution_context
    from marginboost.ensemble.protocol import get_input_schema
    from marginboost.sources.files.file_source import open_file
    from marginboost.tracking.diagnostics import diagnose

    if top < 1:
        raise make_parameter_error("top", "at least 1", top)
    model = model_options.load_model()
    (file,) = input_options.open_files(data)
    schema = get_input_schema(model)
    with execution_context(execution) as distribute, show_progress("Tracing the rows"):
        source = distribute(
            open_file(file, label, offset=offset, schema=schema, classes=model.classes)
        )
        with prefix_errors_with_file(file.name):
            diagnostics = diagnose(
                model, source, cutoff=parse_cutoff(cutoff), n_jobs=execution.jobs
            )
        locations = file.locate_rows(diagnostics.ranking[:top].tolist())
    _print_suspects(diagnostics, locations, format)


def _print_suspects(
    diagnostics: RowDiagnostics, locations: list[tuple[str, int]], output_format: Format
) -> None:
    import pyarrow as pa

    from marginboost.cli.output import WRITERS
    from marginboost.tracking.tables import tabulate_diagnostics

    if output_format is Format.TABLE:
        print_result(tabulate_diagnostics(diagnostics, len(locations), locations).text())
        return
    frame = diagnostics.suspects(len(locations))
    columns: dict[str, Any] = dict(zip(("file", "line"), zip(*locations, strict=True), strict=True))
    columns |= {name: values.tolist() for name, values in frame.items()}
    WRITERS[output_format]([pa.table(columns)], sys.stdout.buffer)
