"""How each feature's time grows with ten times the rows, columns, rounds or quantiles."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

import marginboost as mb
from benchmarks import peers
from benchmarks.datasets import make_diffuse
from benchmarks.harness import (
    COMMAND,
    N_THREADS,
    format_ratio,
    format_seconds,
    print_header,
    print_row,
    run_process,
)

DEPTH, TRAINING_ROWS, N_DAYS = 4, 10_000, 1460
# Rows, columns and rounds.
SIZES = {
    "usual": (50_000, 20, 300),
    "rows": (500_000, 20, 300),
    "columns": (50_000, 200, 300),
    "rounds": (50_000, 20, 3000),
}


def make_workloads(n_rows, n_columns, n_rounds, directory):
    X, y = make_diffuse(n_rows, n_columns)
    X = pd.DataFrame(X).add_prefix("x")
    train, test = slice(n_rows // 2), slice(n_rows // 2, None)
    model = peers.make_xgboost(DEPTH, n_rounds).set_params(learning_rate=0.05)
    model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS]).save_model(directory / "model.ubj")
    rows = pl.from_pandas(X.assign(y=y))
    for name, subset in (("all", rows), ("train", rows[train]), ("test", rows[test])):
        subset.write_csv(directory / f"{name}.csv", float_precision=5)
    days = pd.to_timedelta(np.arange(n_rows) * N_DAYS // n_rows, "D")
    dated = X.assign(y=y, date=pd.Timestamp("2020-01-01") + days)
    make_model = partial(
        mb.AdaBoostClassifier, n_estimators=n_rounds, max_depth=DEPTH, n_jobs=N_THREADS
    )
    adaboost = make_model().fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
    adaboost.save(directory / "model.mboost")

    def bind_function(function, *arguments, **options):
        return partial(function, model, *arguments, n_jobs=N_THREADS, **options)

    def bind_command(command_line):
        return partial(run_process, COMMAND + command_line.split(), cwd=directory)

    return {
        "`fit`": partial(make_model().fit, X, y),
        "`fit`, gentle, on a subsample": partial(
            make_model(algorithm="gentle", subsample=0.5).fit, X, y
        ),
        "`fit`, calibrated": partial(make_model(calibration="temperature").fit, X, y),
        "`fit`, stopping early": partial(make_model(early_stopping=True, random_state=0).fit, X, y),
        "`trace`": bind_function(mb.trace, X, y),
        "`trace`, 30 quantiles": bind_function(
            mb.trace, X, y, quantiles=np.linspace(0.02, 0.98, 30)
        ),
        "`margins`": bind_function(mb.margins, X, y),
        "`diagnose`": bind_function(mb.diagnose, X, y),
        "`contributions`": bind_function(mb.contributions, X, y),
        "`compute_feature_effects`": bind_function(mb.compute_feature_effects, X),
        "`find_monotonicity_violations`": bind_function(
            mb.find_monotonicity_violations, X, {"x0": 1}
        ),
        "`compute_flip_distances`": bind_function(mb.compute_flip_distances, X),
        "`weak_segments`": bind_function(mb.weak_segments, X, y),
        "`review`": bind_function(mb.review, train=(X[train], y[train]), test=(X[test], y[test])),
        "`review`, by month": bind_function(
            mb.review, label="y", train=dated[train], test=dated[test], time="date"
        ),
        "`trees_to_frame`": adaboost.trees_to_frame,
        "`marginboost fit`": bind_command(
            f"fit all.csv --label y --depth {DEPTH} --rounds {n_rounds}"
        ),
        "`marginboost trace`": bind_command("trace model.ubj --label y --test all.csv"),
        "`marginboost review`": bind_command(
            "review model.ubj --label y --train train.csv --test test.csv --report page.html"
        ),
        "`marginboost suspects`": bind_command("suspects model.ubj all.csv --label y"),
        "`marginboost predict`": bind_command("predict model.ubj all.csv"),
        "`marginboost predict --reasons 3`": bind_command("predict model.ubj all.csv --reasons 3"),
        "`marginboost export`": bind_command("export model.mboost --output model.onnx"),
    }


def main(runner):
    times = {}
    for name, dimensions in SIZES.items():
        with tempfile.TemporaryDirectory() as directory:
            selected = {
                key: workload
                for key, workload in make_workloads(*dimensions, Path(directory)).items()
                if runner.is_selected(key)
            }
            for workload in selected.values() if name == "usual" else ():
                workload()  # Compile the kernels.
            times[name] = runner.time_all(selected)
    baseline = times.pop("usual")
    print_header("Ten times the usual size", "work", "usual", *(f"10x {name}" for name in times))
    for workload, elapsed in baseline.items():
        print_row(
            workload,
            format_seconds(elapsed),
            *(format_ratio(scaled_times[workload] / elapsed) for scaled_times in times.values()),
        )
