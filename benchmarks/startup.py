"""The wall time of each command, from process start."""

import os
import sys
import tempfile

import numpy as np
from sklearn.datasets import load_breast_cancer

import marginboost as mb
from benchmarks.harness import (
    COMMAND,
    format_ratio,
    format_seconds,
    print_header,
    print_row,
    run_process,
)

PEER_IMPORT = "from sklearn.ensemble import AdaBoostClassifier"


def time_cold_run(command, directory):
    """Return the seconds that `command` takes with an empty kernel cache."""
    environment = os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=directory)}
    return run_process([*COMMAND, command], cwd=directory, env=environment)[0]


def main(runner):
    print_header(
        "From process start",
        "command",
        "time",
        "as a multiple of importing scikit-learn's AdaBoost",
    )
    with tempfile.TemporaryDirectory() as directory:
        load_breast_cancer(as_frame=True).frame.to_csv(f"{directory}/small.csv", index=False)

        def time_command(arguments):
            return min(run_process(arguments, cwd=directory)[0] for _ in range(runner.repeats + 1))

        peer_seconds = time_command([sys.executable, "-c", PEER_IMPORT])
        times = {"`import marginboost`": time_command([sys.executable, "-c", "import marginboost"])}
        for command in (
            "--help",
            "explain --raw 0.8,0.2,-0.6",
            "fit small.csv --label target --save model.mboost",
            "trace model.mboost --label target --test small.csv",
            "predict model.mboost small.csv",
            "demo",
        ):
            times[f"`{command}`"] = time_command(COMMAND + command.split())
        for name, command in (
            ("the first `demo`, which compiles", "demo"),
            ("`compile`", "compile"),
        ):
            times[name] = min(time_cold_run(command, directory) for _ in range(runner.repeats))
        for name, elapsed in times.items():
            print_row(name, format_seconds(elapsed), format_ratio(elapsed / peer_seconds))

        rng = np.random.default_rng(0)
        votes, model = rng.choice([-1, 1], (5000, 5000), p=[0.48, 0.52]), mb.Votes(rng.random(5000))
        traces = [
            mb.trace(model, votes, np.ones(5000), role=role) for role in ("train", "held-out")
        ]
        path = f"{directory}/report.html"
        elapsed = runner.time_all({"report": lambda: mb.report(traces, path)})["report"]
        print_header("A report of 5,000 rounds and two samples", "time to write", "size")
        print_row(format_seconds(elapsed), f"{mb.report(traces, path).stat().st_size / 1e6:.1f} MB")
