"""The part common to `fit` and `trace`: tracing a model on its samples, and printing results."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from marginboost.cli.number_parsing import parse_numbers
from marginboost.cli.options import Format, TraceOptions, check_counts, parse_cutoff, split_items
from marginboost.cli.output import write_csv
from marginboost.cli.terminal import print_note, print_result, show_progress
from marginboost.ensemble.info import resolve_round
from marginboost.ensemble.protocol import Model
from marginboost.inspection.assembly import build_review
from marginboost.inspection.checks.base import Check
from marginboost.inspection.checks.duplicates import DuplicatesCheck
from marginboost.inspection.preparation import prepare_context
from marginboost.inspection.readers import DatasetSpec
from marginboost.inspection.settings import Settings
from marginboost.inspection.thresholds import Limits
from marginboost.sources.batches import ColumnRoles, Source
from marginboost.sources.columns import Category
from marginboost.sources.files.stored_table import StoredTable
from marginboost.tracking.conventions import DEFAULT_QUANTILES, Role, Ties
from marginboost.tracking.scales import BASE_RATE, Scale, check_quantiles
from marginboost.tracking.tables import trace_table
from marginboost.tracking.trace import Trace, trace
from marginboost.utils.errors import InputError, prefix_errors_with_file
from marginboost.utils.formatting import format_segment_name, to_strict_json


@dataclass(frozen=True)
class SampleFile:
    """A sample's file, its source in this process, and that source on the cluster, if any."""

    file: StoredTable
    local: Source
    distributed: Source


class Analysis:
    """Runs a trace. The constructor validates `options`, to raise errors before a fit."""

    def __init__(self, options: TraceOptions, jobs: int | None) -> None:
        self.options = options
        self.jobs = jobs
        self.thresholds = parse_numbers(options.threshold or [], "--threshold") or None
        check_counts(options.counts, options.weight)
        if options.title is not None and options.report is None:
            raise InputError("--title is the heading of --report, which was not given.")
        self.quantiles: tuple[float, ...] = ()
        if options.quantile != ["none"]:
            quantiles = parse_numbers(options.quantile or [], "--quantile") or DEFAULT_QUANTILES
            self.quantiles = check_quantiles(quantiles)
        self.cutoff = parse_cutoff(options.cutoff)
        rounds = split_items(options.show)
        if not all(item.isdecimal() for item in rounds):
            raise InputError(f"--show takes round numbers; got {','.join(rounds)!r}.")
        self.rounds = sorted(set(map(int, rounds))) or None

    def check_scale(self, is_log_odds: bool, is_voting: bool) -> None:
        """Reject a scale or a threshold that the model about to be fitted will not support."""
        scale = self.options.scale or Scale.get_default(True, is_log_odds and not is_voting)
        scale.require_defined(True, is_log_odds).check_thresholds(self.thresholds or ())

    def check_rounds(self, n_rounds: int) -> None:
        for at_round in self.rounds or ():
            resolve_round(at_round, n_rounds)

    def check_classes(self, classes: Sequence[Category]) -> None:
        if self.options.cutoff is not None and len(classes) != 2:
            raise InputError(f"--cutoff needs two classes, but there are {len(classes)}.")

    def run(
        self,
        model: Model,
        samples: Mapping[Role, SampleFile],
        columns: ColumnRoles,
        model_path: Path | None,
        distribute: Callable[[Source], Source] | None = None,
    ) -> None:
        """Trace the samples, print the result and write the report."""
        self.check_classes(model.classes or ())
        cutoff = self.cutoff
        traces = []
        for role, sample in samples.items():
            with show_progress(f"Tracing the {role} rows"):
                traces.append(self._trace_sample(model, role, sample, cutoff))
            if cutoff == BASE_RATE:  # The first sample's base rate applies to all.
                cutoff = traces[0].cutoff
                _print_base_rate(traces[0])
        self._print_traces(traces)
        for result in traces:
            if result.role == "validation":
                best_round = result.best_round()
                print_note(f"Validation {result.criterion_name} is least at round {best_round}.")
        # A file is reopened only for columns that the model does not use. A file split by
        # `--test-fraction` has none, so only the source passed here needs its row mask.
        specs = [
            DatasetSpec(role, role, sample.file, sample.distributed, result)
            for (role, sample), result in zip(samples.items(), traces, strict=True)
        ]
        conventions = {"cutoff": traces[0].cutoff, "ties": traces[0].ties}
        options = conventions | {"weights_are_counts": self.options.counts, "n_jobs": self.jobs}
        if self.options.report is None:
            if "train" in samples and len(samples) > 1:
                with show_progress("Looking for duplicated rows"):
                    context, _ = prepare_context(
                        model, specs, columns, options, Settings(), Limits(), distribute
                    )
                    _report_duplicates(context.run_check(DuplicatesCheck()))
            return
        with show_progress("Reviewing"):
            review = build_review(
                model,
                specs,
                columns,
                options,
                title=self.options.title or "Model review",
                limits=Limits(),
                settings=Settings(),
                model_path=model_path,
                distribute=distribute,
            )
        _report_duplicates(review.checks[DuplicatesCheck.name])
        print_note(f"{review.verdict} The report is in {review.save(self.options.report)}")

    def _trace_sample(
        self, model: Model, role: Role, sample: SampleFile, cutoff: float | str | None
    ) -> Trace:
        """Trace `model` with the command's options, naming the file in any input error."""
        with prefix_errors_with_file(sample.file.name):
            return trace(
                model,
                sample.distributed,
                role=role,
                thresholds=self.thresholds,
                quantiles=self.quantiles,
                ties=cast(Ties, str(self.options.ties)),
                scale=self.options.scale,
                weights_are_counts=self.options.counts,
                cutoff=cutoff,
                n_jobs=self.jobs,
            )

    def _print_traces(self, traces: Sequence[Trace]) -> None:
        """Print `traces` to standard output as a table, CSV or JSON, with the model's caveats."""
        if self.options.format is Format.TABLE:
            self.check_rounds(traces[0].n_rounds)
            print_result(trace_table(traces, self.rounds).text())
            return
        if self.options.format is Format.CSV:
            write_csv(_to_csv_tables(traces), sys.stdout.buffer)
        else:
            print_result(to_strict_json(_to_json_document(traces)))
        for caveat in traces[0].model.list_caveats():
            print_note(caveat)


def _print_base_rate(result: Trace) -> None:
    prefix = f"The cutoff is {result.cutoff:.6g}: the share of {result.classes[1]!r} among the "
    weighting_clause = "" if result.model.class_weights is None else ", weighted as in training"
    scale_clause = ", on the model's scale" if result.model.link == "normalized softmax" else ""
    print_note(f"{prefix}{result.role} rows{weighting_clause}{scale_clause}.")


def _report_duplicates(check: Check) -> None:
    """Print a note for each sample in which the `duplicates` check found copies."""
    for finding in check.findings:
        if finding.is_alarm:
            print_note(f"{finding.sentence} The margins of such rows are too optimistic.")


def _to_csv_tables(traces: Sequence[Trace]) -> Iterator[pa.Table]:
    """Yield a table for each sample and each of its segments, with a row for each round."""
    for result in traces:
        parts = [(format_segment_name(key), part) for key, part in result.segments.items()]
        for segment, part in [("", result), *parts]:
            keys = {"sample": result.role} | ({"segment": segment} if parts else {})
            constants = {**keys, "rows": part.n_rows, **_get_conventions(part)}
            columns = {name: pa.repeat(value, part.n_rounds) for name, value in constants.items()}
            key_columns = {name: columns.pop(name) for name in keys}
            yield pa.table(key_columns | part.to_columns() | columns)


def _to_json_document(traces: Sequence[Trace]) -> dict[str, Any]:
    """Return the model and the conventions once, and then each sample's metrics by round."""
    first_trace = traces[0]
    samples = []
    for result in traces:
        segments = [{"segment": key, **_get_metrics(part)} for key, part in result.segments.items()]
        samples.append({"sample": result.role, **_get_metrics(result), "segments": segments})
    return {
        "model": {
            "kind": first_trace.model.kind,
            "rounds": first_trace.n_rounds,
            "deployed_round": first_trace.deployed_round,
            "classes": first_trace.classes,
            "class_weights": first_trace.model.class_weights,
        },
        **_get_conventions(first_trace),
        "thresholds": first_trace.thresholds,
        "quantiles": first_trace.quantiles,
        "cautions": first_trace.model.list_caveats(),
        "samples": samples,
    }


def _get_conventions(result: Trace) -> dict[str, Any]:
    return {"scale": str(result.scale), "ties": result.ties, "cutoff": result.cutoff}


def _get_metrics(result: Trace) -> dict[str, Any]:
    """Return the row count, weight, baseline and per-round metrics for JSON output."""
    by_round = {name: values.tolist() for name, values in result.to_columns().items()}
    return {
        "rows": result.n_rows,
        "weight": result.weight,
        "baseline": result.baseline._asdict(),
        "by_round": by_round,
    }
