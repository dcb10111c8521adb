"""`marginboost export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marginboost.cli.options import make_option
from marginboost.cli.terminal import print_note, print_result
from marginboost.utils.errors import InputError

if TYPE_CHECKING:
    from marginboost.ensemble.model import Ensemble

_SUFFIXES = (".onnx", ".csv", ".txt")


def export(
    *,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model that fit saved.")],
    output: Annotated[
        Path | None,
        make_option("A .onnx, .csv or .txt file. Default: print rules.", "FILE", "--output", "-o"),
    ] = None,
    at_round: Annotated[
        int | None, make_option("Keep only the rounds up to this one.", "N", "--round")
    ] = None,
) -> None:
    """Write a model as ONNX, as a table of its nodes, or as rules."""
    from marginboost.cli.output import check_outputs, open_output
    from marginboost.ensemble.export.writers import to_text, write_onnx
    from marginboost.ensemble.info import resolve_round
    from marginboost.ensemble.storage import read_model
    from marginboost.importers.model_file import ModelFile

    suffix = output and output.suffix.lower()
    if output is not None and suffix not in _SUFFIXES:
        raise InputError(f"--output must end in .onnx, .csv or .txt; got {str(output)!r}.")
    check_outputs({"--output": output}, [model])
    file = ModelFile.from_path(model)
    if file.format != "marginboost":
        raise InputError(f"export takes marginboost's own models, and {str(model)!r} is not one.")
    ensemble = read_model(file.path)[0]
    ensemble = ensemble.slice_rounds(0, resolve_round(at_round, ensemble.n_rounds))
    if output is None:
        print_result(to_text(ensemble))
        return
    if suffix == ".onnx":
        write_onnx(ensemble, output)
    elif suffix == ".csv":
        _write_nodes(ensemble, output)
    else:
        with open_output(output) as stream:
            stream.write(f"{to_text(ensemble)}\n".encode())
    print_note(f"The export is in {output.expanduser().absolute()}")


def _write_nodes(model: Ensemble, path: Path) -> None:
    """Write one CSV row per node to `path`, and print a note if the intercept is nonzero."""
    import json

    import pyarrow as pa

    from marginboost.cli.output import open_output, write_csv
    from marginboost.ensemble.export.nodes import to_frame

    frame = to_frame(model)
    frame["categories"] = [
        None if categories is None else json.dumps(categories, ensure_ascii=False)
        for categories in frame["categories"]
    ]
    with open_output(path) as stream:
        write_csv([pa.Table.from_pandas(frame, preserve_index=False)], stream)
    if any(intercept := frame.attrs["intercept"]):
        values = ", ".join(map(str, intercept))
        print_note(f"The score before round 1, which is in no row, is {values}.")
