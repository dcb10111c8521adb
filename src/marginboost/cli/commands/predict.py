"""`marginboost predict`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from marginboost.cli.options import (
    DATA_HELP,
    ExecutionOptions,
    InputOptions,
    ModelOptions,
    Offset,
    make_option,
    parse_probability_cutoff,
    split_items,
)
from marginboost.cli.terminal import print_note, show_progress
from marginboost.utils.errors import InputError, format_values


class RowFormat(StrEnum):
    CSV = "csv"
    JSON = "json"
    PARQUET = "parquet"


def predict(
    *,
    model_options: ModelOptions,
    data: Annotated[str, typer.Argument(metavar="FILE", help=DATA_HELP)],
    ids: Annotated[
        list[str] | None, make_option("Columns to copy to the output.", "COL,...", "--id")
    ] = None,
    output: Annotated[
        Path | None, make_option("Write to this file, not stdout.", "FILE", "--output", "-o")
    ] = None,
    format: Annotated[
        RowFormat | None, make_option("By default, as --output's name ends, or else csv.")
    ] = None,
    at_round: Annotated[
        int | None, make_option("Use this round, not the deployed one.", "N", "--round")
    ] = None,
    cutoff: Annotated[
        str | None, make_option("Predict the second class above this probability.", "P")
    ] = None,
    reasons: Annotated[
        int | None,
        make_option("Add the N features that contribute most, and their flip values.", "N"),
    ] = None,
    offset: Offset = None,
    input_options: InputOptions,
    execution: ExecutionOptions,
) -> None:
    """Predict the class, and the probability of each class, for every row of a file."""
    from marginboost.cli.batch_prediction import BatchPredictor, prepare_reasons, prepend_ids
    from marginboost.cli.execution import execution_context
    from marginboost.cli.output import WRITERS, check_outputs, open_output
    from marginboost.ensemble.leaves import count_outputs
    from marginboost.ensemble.protocol import get_input_schema
    from marginboost.sources.files.file_source import open_file
    from marginboost.utils.parallel import resolve_n_threads

    row_format = format or _infer_format(output)
    is_parquet = row_format is RowFormat.PARQUET
    check_outputs({"--output": output}, [model_options.model, data], is_parquet)
    model = model_options.load_model()
    probability = None if cutoff is None else parse_probability_cutoff(cutoff)
    n_threads = resolve_n_threads(execution.jobs)
    (file,) = input_options.open_files(data)
    # The output has a column for each class. Reasons need a value for each class and feature.
    n_values = len(file.names) if reasons is not None else 1
    file.limit_batch_size(count_outputs(len(model.classes or ())) * n_values)
    id_names = {file.find_column(name): name for name in split_items(ids)}
    schema = get_input_schema(model)
    with execution_context(execution) as distribute:
        source = distribute(open_file(file, offset=offset, schema=schema, exclude=id_names))
        explainer = None
        if reasons is not None:
            explainer = prepare_reasons(model, source, reasons, at_round, probability, n_threads)
        predictor = BatchPredictor(model, at_round, probability, explainer)
        predictions = source.map_prepared(model.prepare_rows, predictor, n_threads)
        tables = prepend_ids(predictions, file, id_names)
        # A bar would overwrite rows that are printed to the same terminal.
        is_shown = output is not None or not sys.stdout.isatty()
        with open_output(output) as stream, show_progress("Predicting", is_shown=is_shown):
            escaped_columns = WRITERS[row_format](tables, stream)
    if escaped_columns:
        print_note(
            f"Some values of {format_values(escaped_columns)} got a leading apostrophe, since a "
            "spreadsheet would run them as formulas. They will not join back to the input. To keep "
            "them unchanged, use --format parquet or --format json."
        )
    if explainer is not None:
        print_note(" ".join(explainer.notes))
    elif model.info.calibrator is not None:  # The explainer's notes include this one.
        print_note(model.info.describe_calibrator())
    if not model.info.has_probabilities and not predictor.applies_calibrator:
        print_note("This model's scores are not log-odds, so there are no probabilities.")


def _infer_format(output: Path | None) -> RowFormat:
    suffix = "" if output is None else output.suffix.lower().removeprefix(".")
    if suffix in ("xlsx", "xls", "gz", "zst", "zip", "tsv"):
        raise InputError(f"--output writes .csv, .json or .parquet, not .{suffix}.")
    return RowFormat(suffix) if suffix in tuple(RowFormat) else RowFormat.CSV
