"""Terminal output: results on standard output, everything else on standard error."""

import shlex
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperCommand

from marginboost.utils.errors import InputError, Parameter, ParameterizedMessage

EXIT_BAD_INPUT = 2

# Flags of library parameters that no option's flag or Python name matches.
_FLAGS = {
    "at_round": "--round",
    "categorical_features": "--categories",
    "class_weight": "--balanced",
    "limits": "--limit",
    "n_jobs": "--jobs",
    "quantiles": "--quantile",
    "sample_weight": "--weight",
    "thresholds": "--threshold",
    "weights_are_counts": "--counts",
    "share": "--step-share",
}
# Parameters of `load` whose names mean something else as options. None means no option.
_LOAD_FLAGS = {"categories": None, "missing": "--model-missing"}


class Command(TyperCommand):
    """Prints warnings as notes, and invalid input as one message with exit status 2."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, and report an error if a single-valued option is repeated."""
        # By default, the parser silently keeps only the last value of a repeated option.
        counts = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in counts.items():
            is_switch = getattr(option, "is_flag", False) and not option.secondary_opts
            if count > 1 and not option.multiple and not is_switch:
                message = f"{option.opts[0]} takes one value, but was given {count} times."
                self._report_error(message)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> None:
        """Run the command, printing warnings as notes and expected errors without traceback."""
        with warnings.catch_warnings():
            warnings.showwarning = lambda warning, *_, **__: print_note(self._format_error(warning))
            try:
                super().invoke(ctx)
                sys.stdout.flush()  # Flush while Typer can still handle a closed pipe silently.
            except BrokenPipeError:
                raise
            except (InputError, OSError, MemoryError) as error:
                self._report_error(self._format_error(error) or "there is not enough memory.")

    def _report_error(self, message: str) -> None:
        _print_stderr(f"Error: {message}")
        raise typer.Exit(EXIT_BAD_INPUT) from None

    def _format_error(self, message: object) -> str:
        if isinstance(message, ParameterizedMessage):
            return message.format_message(self._format_parameter)
        return str(message)

    def _format_parameter(self, parameter: Parameter) -> str:
        """Format `parameter` as this command's option, if it has one."""
        flags = {item.name: item.opts[0] for item in self.params if item.opts[0].startswith("--")}
        flag = (_FLAGS | flags).get(parameter.name, f"--{parameter.name.replace('_', '-')}")
        if parameter.owner == "load":
            flag = _LOAD_FLAGS.get(parameter.name, flag) or ""
        option = next((param for param in self.params if flag in param.opts), None)
        value = parameter.value
        if option is None:
            return f"{parameter} in Python" if parameter.owner else str(parameter)
        if value is False:
            return str(option.secondary_opts[0])
        if value is None or getattr(option, "is_flag", False):
            return flag
        items = value if isinstance(value, list) else [value]
        return f"{flag} {shlex.quote(','.join(map(str, items)))}"


def print_note(message: str) -> None:
    _print_stderr(f"Note: {message}")


def print_result(text: str) -> None:
    """Print `text`, escaping any character that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def show_progress(
    description: str, total: int | None = None, is_shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """Show a transient progress bar. Yield a function that takes the completed count."""
    if not (is_shown and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn(description), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda n_completed: bar.update(task, completed=n_completed)


def _print_stderr(message: str) -> None:
    from marginboost.utils.text_table import escape_unprintable

    print(escape_unprintable(message), file=sys.stderr)
