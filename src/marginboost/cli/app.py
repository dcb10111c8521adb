"""The Typer application and its entry point."""

import signal
import sys
from typing import Annotated

import typer

from marginboost import __version__
from marginboost.cli.commands.compile import compile
from marginboost.cli.commands.demo import demo
from marginboost.cli.commands.explain import explain
from marginboost.cli.commands.export import export
from marginboost.cli.commands.fit import fit
from marginboost.cli.commands.predict import predict
from marginboost.cli.commands.review import review
from marginboost.cli.commands.suspects import suspects
from marginboost.cli.commands.trace import trace
from marginboost.cli.options import with_option_groups
from marginboost.cli.terminal import Command

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (demo, review, fit, trace, predict, suspects, export, explain, compile):
    app.command(cls=Command)(with_option_groups(_command))


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"marginboost {__version__}")
        raise typer.Exit


@app.callback()
def _run_root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Fit AdaBoost, and follow the margins of any boosted classifier round by round."""


def main() -> None:
    """Run the command line."""
    # Exiting through an exception removes partially written and temporary files.
    for name in ("SIGTERM", "SIGHUP", "SIGQUIT"):
        signum = getattr(signal, name, None)  # Windows has only the first.
        if signum and signal.getsignal(signum) is not signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(signum, lambda number, _: sys.exit(128 + number))
    app(prog_name="marginboost")
