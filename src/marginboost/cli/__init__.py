"""The command line. Commands import the library only when they run, so that `--help` is fast."""

from marginboost.cli.app import main

__all__ = ["main"]
