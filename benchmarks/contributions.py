"""Shapley values of 100 rounds, model import included, against the libraries and woodelf."""

import contextlib
import io
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import catboost
import numpy as np
import pandas as pd
import xgboost

import marginboost as mb
from benchmarks import peers
from benchmarks.datasets import make_diffuse
from benchmarks.harness import (
    N_THREADS,
    format_ratio,
    format_seconds,
    measure_peak_bytes,
    print_header,
    print_row,
)

ROUNDS = 100


class Case(NamedTuple):
    """A peer's time is linear in the rows, so a slow peer is timed on only `library_rows`."""

    n_rows: int
    depth: int
    library_rows: int
    library: str = "XGBoost"
    n_columns: int = 20
    n_classes: int = 2
    n_training: int = 50_000
    has_woodelf: bool = True
    is_imported: bool = False

    @property
    def name(self):
        parts = [f"{self.n_rows:,} row{'s' * (self.n_rows > 1)}", self.library]
        parts.append(f"depth {self.depth}")
        parts += [f"{self.n_columns:,} columns"] * (self.n_columns != 20)
        parts += ["imported beforehand"] * self.is_imported
        return ", ".join(parts + [f"{self.n_classes} classes"] * (self.n_classes > 2))


# woodelf supports one output, and its tables double in size with each unit of depth.
CASES = (
    Case(100_000, 3, 100_000),
    Case(100_000, 6, 20_000),
    Case(100_000, 8, 5_000),
    Case(1, 6, 1),
    Case(1, 6, 1, has_woodelf=False, is_imported=True),
    Case(100, 6, 100),
    Case(1_000_000, 6, 20_000, has_woodelf=False),
    Case(10_000, 6, 5_000, n_columns=2000, n_training=1000),
    Case(20_000, 6, 2_000, n_classes=10, n_training=10_000, has_woodelf=False),
    Case(10_000, 20, 500, n_training=20_000, has_woodelf=False),
    Case(100_000, 6, 2_000, library="LightGBM", has_woodelf=False),
    Case(100_000, 6, 100_000, library="CatBoost", has_woodelf=False),
)


def make_frame(n_rows, n_columns, n_classes, seed):
    X, y = make_diffuse(n_rows, n_columns, n_classes, seed)
    return pd.DataFrame(X).add_prefix("x"), y


@cache
def fit_peer(library, depth, n_training, n_columns, n_classes):
    model = getattr(peers, f"make_{library.lower()}")(depth, ROUNDS)
    if n_columns > 100:  # Only to shorten the fit.
        model.set_params(max_bin=16)
    return model.fit(*make_frame(n_training, n_columns, n_classes, seed=0))


def compute_native_values(library, model, X):
    """Return the library's native values, with shape (rows, classes, features + 1)."""
    if library == "XGBoost":
        values = model.get_booster().predict(
            xgboost.DMatrix(X, nthread=N_THREADS), pred_contribs=True
        )
    elif library == "LightGBM":
        values = model.predict(X, pred_contrib=True)
    else:
        values = model.get_feature_importance(
            catboost.Pool(X), "ShapValues", thread_count=N_THREADS
        )
    return np.reshape(values, (len(X), -1, X.shape[1] + 1))


def compute_woodelf_values(model, X):
    from woodelf import WoodelfExplainer

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return WoodelfExplainer(model).shap_values(X, verbose=False)


def compute_values(model, X, n_threads=N_THREADS):
    return mb.contributions(model, X, n_jobs=n_threads).values


def main(runner):
    columns = "our time", "on one thread", "its library", "woodelf", "largest difference"
    print_header("Shapley values", "case", *columns)
    for case in (case for case in CASES if runner.is_selected(case.name)):
        shape = case.n_columns, case.n_classes
        model = fit_peer(case.library, case.depth, case.n_training, *shape)
        X, _ = make_frame(case.n_rows, *shape, seed=1)
        expected = compute_native_values(case.library, model, X[:100])[:, :, :-1]
        actual = np.atleast_3d(compute_values(model, X[:100])).swapaxes(1, 2)
        timed_model = mb.import_model(model) if case.is_imported else model
        candidates = {
            "ours": partial(compute_values, timed_model, X),
            "one thread": partial(compute_values, timed_model, X, 1),
            "library": partial(compute_native_values, case.library, model, X[: case.library_rows]),
        }
        if case.has_woodelf and find_spec("woodelf"):
            candidates["woodelf"] = partial(compute_woodelf_values, model, X)
        times = runner.time_all(candidates)
        ratio = format_ratio(times["library"] * case.n_rows / case.library_rows / times["ours"])
        if case.library_rows < case.n_rows:
            ratio += f" (from {case.library_rows:,} rows)"
        # woodelf is single-threaded, so it is compared with the one-thread time.
        speedup = (
            format_ratio(times["woodelf"] / times["one thread"]) if "woodelf" in times else "-"
        )
        durations = format_seconds(times["ours"]), format_seconds(times["one thread"])
        print_row(case.name, *durations, ratio, speedup, f"{np.abs(actual - expected).max():.0e}")

    if runner.is_selected("memory"):
        print_header("Memory for Shapley values: 1,000,000 rows, 20 columns", "kept", "peak")
        model = fit_peer("XGBoost", 3, Case(1, 3, 1).n_training, 20, 2)
        X, y = make_frame(1_000_000, 20, 2, seed=1)
        for name, keep_rows in (("every row", True), ("means only", False)):
            action = partial(mb.contributions, model, X, y, rows=keep_rows, n_jobs=N_THREADS)
            print_row(name, f"{measure_peak_bytes(action) / 1e6:,.0f} MB")
