"""Prediction through 500 rounds, against scikit-learn's AdaBoost and the fastest tree engines."""

from collections import deque
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import polars as pl

import marginboost as mb
from benchmarks import peers
from benchmarks.datasets import make_diffuse
from benchmarks.harness import (
    N_THREADS,
    format_ratio,
    format_seconds,
    format_speedup,
    print_header,
    print_row,
)

N_ROUNDS = 500
FEATURE_NAMES = [f"x{column}" for column in range(20)]
CONVERTERS = {
    "float64": np.asarray,
    "float32": np.float32,
    "pandas": partial(pd.DataFrame, columns=FEATURE_NAMES),
    "Polars": partial(pl.DataFrame, schema=FEATURE_NAMES, orient="row"),
}


def make_ydf_engine(X, y, depth):
    """Train YDF, and return a function from rows to a predict call. Conversion is not timed."""
    import ydf

    ydf.verbose(0)
    options = {"num_trees": N_ROUNDS, "validation_ratio": 0.0, "early_stopping": "NONE"}
    # YDF counts the root as depth 1.
    learner = ydf.GradientBoostedTreesLearner(
        "y", max_depth=depth + 1, num_threads=N_THREADS, **options
    )
    model = learner.train(dict(zip(FEATURE_NAMES, X.T, strict=True)) | {"y": y})
    return lambda rows: partial(
        model.predict,
        dict(zip(FEATURE_NAMES, np.ascontiguousarray(rows.T, np.float32), strict=True)),
        num_threads=N_THREADS,
    )


def main(runner):
    print_header(
        "Predicting", "rows", "input", "trees", "our time", "fastest engine", "scikit-learn"
    )
    cases = [
        (1, 2, list(CONVERTERS)),
        (3, 2, ["float64"]),
        (6, 2, ["float64"]),
        (6, 10, ["float64"]),
    ]
    for depth, n_classes, formats in cases:
        label = f"depth {depth}" + (f", {n_classes} classes" if n_classes > 2 else "")
        if not runner.is_selected(label):
            continue
        X, y = make_diffuse(5000, n_classes=n_classes)
        models = {
            "ours": mb.AdaBoostClassifier(n_estimators=N_ROUNDS, max_depth=depth, n_jobs=N_THREADS),
            "scikit-learn": peers.make_sklearn(depth, N_ROUNDS),
            "XGBoost": peers.make_xgboost(depth, N_ROUNDS),
            "CatBoost": peers.make_catboost(depth, N_ROUNDS),
        }
        for model in models.values():
            model.fit(pd.DataFrame(X, columns=FEATURE_NAMES), y)
        ydf = make_ydf_engine(X, y, depth) if find_spec("ydf") else None
        for input_format in formats:
            for n_rows in (1, 1000, 200_000) if input_format == "float64" else (1, 200_000):
                array = make_diffuse(n_rows, seed=1)[0]
                rows = CONVERTERS[input_format](array)
                candidates = {name: partial(model.predict, rows) for name, model in models.items()}
                times = runner.time_all(candidates | ({"YDF": ydf(array)} if ydf else {}))
                engine_ratio = format_speedup(times, "ours", ("XGBoost", "CatBoost", "YDF"))
                sklearn_ratio = format_ratio(times["scikit-learn"] / times["ours"])
                print_row(
                    f"{n_rows:,}",
                    input_format,
                    label,
                    format_seconds(times["ours"]),
                    engine_ratio,
                    sklearn_ratio,
                )
        rows = make_diffuse(100_000, seed=1)[0]
        staged = {name: models[name].staged_predict for name in ("ours", "scikit-learn")}
        times = runner.time_all(
            {name: lambda fn=fn, X=rows: deque(fn(X), 0) for name, fn in staged.items()}
        )
        sklearn_ratio = format_ratio(times["scikit-learn"] / times["ours"])
        print_row(
            "100,000", "float64, staged", label, format_seconds(times["ours"]), "-", sklearn_ratio
        )
