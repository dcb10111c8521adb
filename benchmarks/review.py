"""The time of `review` and `weak_segments`, relative to the model's native `predict`."""

from functools import partial

import numpy as np

import marginboost as mb
from benchmarks import peers
from benchmarks.datasets import make_diffuse
from benchmarks.harness import N_THREADS, format_ratio, format_seconds, print_header, print_row

N_ROUNDS, TRAINING_ROWS = 500, 20_000


def main(runner):
    print_header("Reviewing trees of depth 6", "work", "time", "in predicts of the same rows")
    for name, make_model in (("XGBoost", peers.make_xgboost), ("LightGBM", peers.make_lightgbm)):
        for n_rounds, n_rows in ((N_ROUNDS, 500_000), (100, 500_000), (N_ROUNDS, 20_000)):
            case = f"review, {name}, {n_rounds} rounds, two samples of {n_rows:,} rows"
            if not runner.is_selected(case):
                continue
            X, y = make_diffuse(2 * n_rows)
            model = make_model(6, n_rounds).fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
            train, test = (X[:n_rows], y[:n_rows]), (X[n_rows:], y[n_rows:])
            workload = partial(mb.review, model, train=train, test=test, n_jobs=N_THREADS)
            print_timing(runner, case, workload, partial(model.predict, X))
    case = "weak segments, XGBoost, 500 rounds, 1,000,000 x 50"
    if runner.is_selected(case):
        X, y = make_diffuse(1_000_000, 50)
        model = peers.make_xgboost(6, N_ROUNDS).fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
        y = np.where((X[:, 0] > 0.76) & (X[:, 1] > 0.76), 1 - y, y)
        workload = partial(mb.weak_segments, model, X, y, n_jobs=N_THREADS)
        print_timing(runner, case, workload, partial(model.predict, X))


def print_timing(runner, case, workload, predict):
    times = runner.time_all({"work": workload, "predict": predict})
    print_row(case, format_seconds(times["work"]), format_ratio(times["work"] / times["predict"]))
