import csv
import io
import shlex

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from marginboost.cli.app import app


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command line in an empty directory, and check its exit status."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, status=0, stdin=None):
        result = CliRunner().invoke(app, shlex.split(command), input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run_command


@pytest.fixture
def run_failing(run):
    """Run a command line that must exit with status 2, and return its one error message."""

    def get_error_message(command):
        result = run(command, status=2)
        assert result.stdout == ""
        (message,) = [text for text in result.stderr.splitlines() if not text.startswith("Note: ")]
        return message

    return get_error_message


@pytest.fixture
def run_csv(run):
    """Run a command line, and return its CSV output as rows of strings."""
    return lambda command: list(csv.DictReader(io.StringIO(run(command).stdout)))


@pytest.fixture
def claims(tmp_path):
    """600 rows, of which the first 400 are in train.csv and the others in test.csv."""
    rng = np.random.default_rng(1)
    value, area = rng.normal(size=600).round(6), rng.choice(list("ABC"), 600)
    risk = value + (area == "B") + rng.normal(size=600)
    frame = pd.DataFrame(
        {
            "value": value,
            "area": area,
            "exposure": rng.integers(1, 4, 600),
            "claim": np.where(risk > 1, "yes", "no"),
        }
    )
    frame[:400].to_csv(tmp_path / "train.csv", index=False)
    frame[400:].to_csv(tmp_path / "test.csv", index=False)
    return frame
