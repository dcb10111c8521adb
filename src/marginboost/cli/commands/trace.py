"""`marginboost trace`."""

from typing import TYPE_CHECKING

from marginboost.cli.options import (
    ExecutionOptions,
    InputOptions,
    Label,
    ModelOptions,
    Offset,
    Test,
    TraceOptions,
    Train,
    Validation,
)
from marginboost.utils.errors import InputError

if TYPE_CHECKING:
    from marginboost.tracking.conventions import Role


def trace(
    *,
    model_options: ModelOptions,
    label: Label,
    train: Train = None,
    validation: Validation = None,
    test: Test = None,
    offset: Offset = None,
    trace_options: TraceOptions,
    input_options: InputOptions,
    execution: ExecutionOptions,
) -> None:
    """Follow a saved model's margins through every round, on one sample or several."""
    from marginboost.cli.analysis import Analysis, SampleFile
    from marginboost.cli.execution import execution_context
    from marginboost.cli.output import check_outputs
    from marginboost.ensemble.protocol import get_input_schema
    from marginboost.sources.batches import ColumnRoles
    from marginboost.sources.files.file_source import open_file

    paths: dict[Role, str | None] = {"train": train, "validation": validation, "held-out": test}
    if not any(paths.values()):
        raise InputError("trace requires at least one of --train, --validation or --test.")
    files = input_options.open_samples(paths)
    check_outputs({"--report": trace_options.report}, [model_options.model, *paths.values()])
    model = model_options.load_model()
    schema = get_input_schema(model)
    analysis = Analysis(trace_options, execution.jobs)
    columns = ColumnRoles(label, trace_options.weight, trace_options.by, offset)
    with execution_context(execution) as distribute:
        samples = {}
        for role, file in files.items():
            source = open_file(file, *columns, schema=schema, classes=model.classes)
            samples[role] = SampleFile(file, source, distribute(source))
        analysis.run(model, samples, columns, model_options.model, distribute)
