"""A trace of all 500 rounds, import included, against one native `predict` of the same model."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl

import marginboost as mb
from benchmarks import datasets, peers
from benchmarks.datasets import make_diffuse
from benchmarks.harness import (
    N_THREADS,
    format_ratio,
    format_seconds,
    measure_peak_bytes,
    print_header,
    print_row,
)

N_ROWS, N_ROUNDS, TRAINING_ROWS = 500_000, 500, 20_000
trace = partial(mb.trace, n_jobs=N_THREADS)


def iter_cases():
    """Yield (name, model, data factory, trace options)."""
    make_default = partial(make_diffuse, N_ROWS)
    for make_model, name in (
        (peers.make_xgboost, "XGBoost"),
        (peers.make_lightgbm, "LightGBM"),
        (peers.make_catboost, "CatBoost"),
    ):
        for depth in (1, 3, 6):
            yield f"{name}, depth {depth}", make_model(depth, N_ROUNDS), make_default, {}
    yield "LightGBM, 31 leaves", peers.make_lightgbm(None, N_ROUNDS), make_default, {}
    yield "XGBoost, depth 12", peers.make_xgboost(12, N_ROUNDS), make_default, {}
    rng = np.random.default_rng(0)
    for name, make_data, options in (
        ("10 classes, 100,000 rows", partial(make_diffuse, 100_000, 20, 10), {}),
        ("10% missing", lambda: datasets.with_missing(*make_default()), {}),
        ("categories", lambda: datasets.with_categories(*make_default()), {}),
        ("float32", lambda: (np.float32(make_default()[0]), make_default()[1]), {}),
        ("pandas", lambda: (pd.DataFrame(make_default()[0]), make_default()[1]), {}),
        ("Polars", lambda: (pl.DataFrame(make_default()[0]), make_default()[1]), {}),
        ("sparse 100,000 x 2,000", partial(datasets.make_sparse, 100_000, 2000, 0.01), {}),
        ("50,000 x 2,000", partial(make_diffuse, 50_000, 2000), {}),
        ("weights", make_default, {"sample_weight": rng.random(N_ROWS)}),
        ("10 segments", make_default, {"by": rng.integers(10, size=N_ROWS)}),
        ("1,000 segments", make_default, {"by": rng.integers(1000, size=N_ROWS)}),
        ("5,000,000 rows", partial(make_diffuse, 5_000_000), {}),
        ("20,000 rows", partial(make_diffuse, 20_000), {}),
        ("1,000 rows", partial(make_diffuse, 1000), {}),
    ):
        yield f"XGBoost, depth 3, {name}", peers.make_xgboost(3, N_ROUNDS), make_data, options


def compute_staged_statistics(model, X, y):
    """Compute the default trace's statistics from scikit-learn's staged scores with NumPy."""
    signs, total_weights, results = 2 * y - 1, np.cumsum(model.estimator_weights_) / 2, []
    for weight, scores in zip(total_weights, model.staged_decision_function(X), strict=False):
        margins = signs * scores / 2
        quantiles = np.quantile(margins, [0.05, 0.5, 0.95], method="inverted_cdf")
        fractions = np.mean(margins <= 0), np.mean(margins <= 0.1)
        loss, histogram = np.mean(np.exp(-weight * margins)), np.histogram(margins, 256, (-1, 1))
        results.append((fractions, loss, margins.min(), margins.mean(), quantiles, histogram))
    return results


def main(runner):
    print_header("Tracing", "model and data", "one predict", "trace, no quantiles", "default trace")
    for name, model, make_data, options in iter_cases():
        if not runner.is_selected(name):
            continue
        X, y = make_data()
        n_train = TRAINING_ROWS if X.shape[1] < 1000 or hasattr(X, "nnz") else 1000
        model.fit(X[:n_train], y[:n_train])
        times = runner.time_all(
            {
                "predict": partial(model.predict, X),
                "plain": partial(trace, model, X, y, quantiles=[], **options),
                "default": partial(trace, model, X, y, **options),
            }
        )
        print_row(
            name,
            format_seconds(times["predict"]),
            *(format_ratio(times["predict"] / times[key]) for key in ("plain", "default")),
        )
    if runner.is_selected("scikit-learn"):
        X, y = make_diffuse(N_ROWS)
        model = peers.make_sklearn(1, N_ROUNDS).fit(X[:5000], y[:5000])
        print_header(
            "Tracing scikit-learn's AdaBoost",
            "work",
            "our time",
            "staged scores and NumPy",
            "peak memory",
        )
        workloads = {
            "default trace": partial(trace, model, X, y),
            "row diagnostics": partial(mb.diagnose, model, X, y, n_jobs=N_THREADS),
            "margins of one round": partial(mb.margins, model, X, y, n_jobs=N_THREADS),
        }
        times = runner.time_all(
            workloads | {"staged": partial(compute_staged_statistics, model, X, y)}
        )
        for name, workload in workloads.items():
            speedup = (
                format_ratio(times["staged"] / times[name]) if name == "default trace" else "-"
            )
            print_row(
                name,
                format_seconds(times[name]),
                speedup,
                f"{measure_peak_bytes(workload) / 1e6:.0f} MB",
            )
