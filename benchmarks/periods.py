"""A review over time: its false alarms, its dating of faults, its estimates and its cost."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.special import expit

import marginboost as mb
from benchmarks import peers
from benchmarks.harness import (
    COMMAND,
    N_THREADS,
    format_ratio,
    format_seconds,
    print_header,
    print_row,
    run_process,
)

N_SERIES, N_MONTHS, FAULTY_MONTH, MONTHLY_ROWS = 100, 24, 15, 1000
COEFFICIENTS = np.array([0.9, -0.7, 0.6, 0.4])
FAULTS = ("prior_shift", "concept_shift", "covariate_shift", "data_error")


def make_series(n_months, monthly_rows, seed, faults=None, n_columns=6):
    """Return rows with a `date` and a label `y`. `faults` maps a 1-based month to a fault."""
    rng = np.random.default_rng(seed)
    months = np.repeat(np.arange(1, n_months + 1), monthly_rows)
    is_affected = dict.fromkeys(FAULTS, False) | {
        fault: months >= month for month, fault in (faults or {}).items()
    }
    X = rng.normal(size=(len(months), n_columns))
    X[:, 2] += 0.9 * is_affected["covariate_shift"]
    log_odds = X[:, :4] @ COEFFICIENTS - 1.6 + 0.7 * is_affected["prior_shift"]
    log_odds += 1.1 * X[:, 1] * is_affected["concept_shift"]
    X[:, 0] *= np.logical_not(is_affected["data_error"])
    dates = np.datetime64("2020-01") + (months - 1).astype("m8[M]")
    labels = (rng.random(len(X)) < expit(log_odds)).astype(int)
    return pd.DataFrame(X).add_prefix("x").assign(date=dates.astype("M8[s]"), y=labels)


def fit_model(train):
    model = peers.make_lightgbm(3, 150).set_params(learning_rate=0.06)
    return model.fit(train.drop(columns=["date", "y"]), train["y"])


def main(runner):
    for name, suite in (
        ("simulation", simulate_series),
        ("cost", time_periods),
        ("memory", measure_memory),
    ):
        if runner.is_selected(name):
            suite(runner)


def simulate_series(_runner):
    train = make_series(1, 10_000, seed=0)
    model = mb.import_model(fit_model(train))
    review = partial(mb.review, model, label="y", train=train, time="date")
    print_header(f"{N_SERIES} series of {N_MONTHS} months", "series", "result", "series with it")
    results = (
        review(test=make_series(N_MONTHS, MONTHLY_ROWS, seed)) for seed in range(1, N_SERIES + 1)
    )
    print_row("stable", "a failure", sum(result.outcome == "fail" for result in results))
    accepted = [str(np.datetime64("2020-01") + FAULTY_MONTH - 1 + error) for error in (-1, 0, 1)]
    for fault in FAULTS:
        n_right = 0
        for seed in range(1, N_SERIES + 1):
            causes = review(
                test=make_series(N_MONTHS, MONTHLY_ROWS, seed, {FAULTY_MONTH: fault})
            ).causes
            n_right += bool(causes) and causes[0].code == fault and causes[0].start in accepted
        print_row(f"{fault} from month {FAULTY_MONTH}", "that cause, within a month", n_right)

    errors = []
    for seed in range(1, 21):
        rows = make_series(2, 20_000, seed, {2: "covariate_shift"})
        validation, test = rows[:20_000], rows[20_000:]
        result = mb.review(model, label="y", validation=validation, test=test.drop(columns="y"))
        errors.append(
            abs(result.estimates["test"].figures["auc"]["value"] - mb.margins(model, test, "y").auc)
        )
    print(f"\nIn {len(errors)} covariate shifts of 20,000 rows, the estimated AUC is off by")
    print(f"{np.mean(errors):.4f} on average, and by {np.max(errors):.4f} at most.")
    print(f"It is within 0.01 in {np.sum(np.array(errors) <= 0.01)} of them.")


def time_periods(runner):
    import dask.dataframe as dd
    from distributed import Client

    train = make_series(1, 20_000, seed=0, n_columns=20)
    review = partial(mb.review, fit_model(train), label="y", train=train, n_jobs=N_THREADS)
    print_header("Sixty periods against one sample", "rows", "source", "faults", "time", "ratio")
    every_fault = dict(zip((12, 24, 36, 48), FAULTS, strict=True))
    with (
        TemporaryDirectory() as directory,
        Client(n_workers=N_THREADS, threads_per_worker=1, dashboard_address=None),
    ):
        review(test=dd.from_pandas(train, 2 * N_THREADS))  # Each worker loads the kernels once.
        for monthly_rows in (1000, 10_000):
            for faults in ({}, {40: "prior_shift"}, every_fault):
                rows = make_series(60, monthly_rows, 1, faults, n_columns=20)
                path = Path(directory, f"{monthly_rows}-{len(faults)}.parquet")
                rows.to_parquet(path, row_group_size=len(rows) // 6)
                for source, test in (
                    ("file", path),
                    ("Dask", dd.read_parquet(path, split_row_groups=True)),
                ):
                    candidates = {
                        "periods": partial(review, test=test, time="date"),
                        "one": partial(review, test=test),
                    }
                    times = runner.time_all(candidates)
                    ratio = format_ratio(times["periods"] / times["one"])
                    print_row(
                        f"{len(rows):,}",
                        source,
                        len(faults),
                        format_seconds(times["periods"]),
                        ratio,
                    )


def measure_memory(_runner):
    print_header("The peak memory of reviewing two Parquet files", "rows in each", "memory")
    with TemporaryDirectory() as directory:
        paths = {
            name: Path(directory, name) for name in ("model.txt", "train.parquet", "test.parquet")
        }
        fit_model(make_series(1, 20_000, seed=0, n_columns=20)).booster_.save_model(
            paths["model.txt"]
        )
        for n_rows in (1_000_000, 4_000_000):
            for seed, name in enumerate(["train.parquet", "test.parquet"]):
                make_series(1, n_rows, seed, n_columns=20).to_parquet(
                    paths[name], row_group_size=100_000
                )
            arguments = "review model.txt --label y --train train.parquet --test test.parquet"
            peak_bytes = run_process([*COMMAND, *arguments.split()], cwd=directory)[1]
            print_row(f"{n_rows:,}", f"{peak_bytes / 1e6:,.0f} MB")
