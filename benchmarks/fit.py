"""Fit time, binning included, against the gradient boosters and scikit-learn's AdaBoost."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl

import marginboost as mb
from benchmarks import datasets, peers
from benchmarks.datasets import make_diffuse, make_hastie
from benchmarks.harness import (
    N_THREADS,
    format_ratio,
    format_seconds,
    format_speedup,
    measure_peak_bytes,
    print_header,
    print_row,
)

_SKLEARN_CELL_BUDGET = 4_000_000  # Cells x depth x rounds: about two seconds of fit time.
_MAX_CATBOOST_CELLS = 25_000_000  # Cells x classes. Above this, CatBoost takes minutes.


def convert_features(convert, X, y):
    return convert(X), y


def iter_cases(runner):
    """Yield (name, data factory, depth, rounds, estimator options)."""
    for depth in (1, 3, 6):
        yield "200,000 x 20, diffuse", partial(make_diffuse, 200_000), depth, 200, {}
        yield "200,000 x 20, Hastie", partial(make_hastie, 200_000), depth, 200, {}
    for n_rows in (200, 500, 5000, 30_000):
        for depth in (1, 3, 6):
            yield f"{n_rows:,} x 20", partial(make_diffuse, n_rows), depth, 200, {}
    for n_rows in (200, 500):  # LightGBM's default, which keeps its trees small.
        yield (
            f"{n_rows} x 20, 20 rows a leaf",
            partial(make_diffuse, n_rows),
            6,
            200,
            {"min_samples_leaf": 20},
        )
    for depth in (1, 6):
        yield "5,000,000 x 20", partial(make_diffuse, 5_000_000), depth, 50, {}
        yield "100,000 x 5", partial(make_diffuse, 100_000, 5), depth, 200, {}
        yield "100,000 x 200", partial(make_diffuse, 100_000, 200), depth, 50, {}
        yield "10,000 x 2,000", partial(make_diffuse, 10_000, 2000), depth, 20, {}
        yield (
            "sparse 100,000 x 2,000, 1%",
            partial(datasets.make_sparse, 100_000, 2000, 0.01),
            depth,
            50,
            {},
        )
        yield (
            "100,000 x 20, every threshold",
            partial(make_diffuse, 100_000),
            depth,
            50,
            {"max_bins": None},
        )
    yield "100,000 x 20", partial(make_diffuse, 100_000), 12, 50, {}
    yield "100,000 x 20", partial(make_diffuse, 100_000), 20, 20, {}
    yield "100,000 x 20, 10 classes", partial(make_diffuse, 100_000, 20, 10), 6, 30, {}
    for name, options in (("calibrated", {"calibration": "auto"}), ("ovr", {"multiclass": "ovr"})):
        yield (
            f"100,000 x 20, 10 classes, {name}",
            partial(make_diffuse, 100_000, 20, 10),
            6,
            30,
            options,
        )
    yield "100,000 x 20, 100 classes", partial(make_diffuse, 100_000, 20, 100), 6, 10, {}
    make_default = partial(make_diffuse, 100_000)
    for name, make_data, options in (
        ("float32", lambda: convert_features(np.float32, *make_default()), {}),
        ("pandas", lambda: convert_features(pd.DataFrame, *make_default()), {}),
        ("Polars", lambda: convert_features(pl.DataFrame, *make_default()), {}),
        ("10% missing", lambda: datasets.with_missing(*make_default()), {}),
        ("categories", lambda: datasets.with_categories(*make_default()), {}),
        ("600-level categories", lambda: datasets.with_categories(*make_default(), 600), {}),
        ("weights", make_default, {"sample_weight": np.random.default_rng(0).random(100_000)}),
        *(
            (algorithm, make_default, {"algorithm": algorithm})
            for algorithm in ("real", "gentle", "arc-gv", "adaboost-star")
        ),
        ("subsample", make_default, {"subsample": 0.5}),
        ("calibrated", make_default, {"calibration": "temperature"}),
    ):
        yield f"100,000 x 20, {name}", make_data, 3, 100, options
    for name in datasets.REAL_FILES if runner.data else ():
        make_data, stem = partial(datasets.load_real, runner.data, name), name.split(".")[0]
        if stem == "letter":
            yield stem, make_data, 20, 50, {"min_samples_leaf": 2}
        for depth in (1, 6):
            yield stem, make_data, depth, 100, {}


def compare_fits(runner, name, X, y, depth, rounds, options):
    options = dict(options)
    weights, min_leaf_rows = options.pop("sample_weight", None), options.get("min_samples_leaf", 1)
    options.setdefault("calibration", None)  # The peers fit no temperature.
    model = mb.AdaBoostClassifier(n_estimators=rounds, max_depth=depth, n_jobs=N_THREADS, **options)
    # Compile the kernels. If a perfect tree stops the fit early, the peers use that round count.
    rounds = model.fit(X, y, weights).n_estimators_
    n_cells = getattr(X, "nnz", X.shape[0] * X.shape[1])
    sklearn_rounds = int(np.clip(_SKLEARN_CELL_BUDGET * 5 // (n_cells * depth), 1, rounds))
    sklearn_model, sklearn_X = (
        peers.make_sklearn(depth, sklearn_rounds, min_leaf_rows),
        datasets.to_sklearn_input(X),
    )
    candidates = {
        "ours": lambda: model.fit(X, y, weights),
        "XGBoost": lambda: peers.make_xgboost(depth, rounds).fit(X, y, sample_weight=weights),
        "LightGBM": lambda: peers.make_lightgbm(depth, rounds).fit(X, y, sample_weight=weights),
    }
    if depth <= 12 and X.shape[1] < 1000 and n_cells * (y.max() + 1) < _MAX_CATBOOST_CELLS:
        catboost_X, cat_columns = datasets.to_catboost_input(X), datasets.get_categorical_columns(X)
        candidates["CatBoost"] = lambda: peers.make_catboost(depth, rounds, cat_columns).fit(
            catboost_X, y, sample_weight=weights
        )
    if n_cells * depth <= 30 * _SKLEARN_CELL_BUDGET:
        candidates["scikit-learn"] = lambda: sklearn_model.fit(sklearn_X, y, sample_weight=weights)
    if options.get("max_bins", 255) is None:
        exact_model = peers.make_xgboost(depth, rounds).set_params(
            tree_method="exact", enable_categorical=False
        )
        candidates["XGBoost's exact method"] = lambda: exact_model.fit(X, y)
    times = runner.time_all(candidates)
    booster_ratio = format_speedup(times, "ours", peers.BOOSTERS)
    if "XGBoost's exact method" in times:
        booster_ratio += "; " + format_speedup(times, "ours", ["XGBoost's exact method"])
    sklearn_ratio = "-"
    if "scikit-learn" in times:
        sklearn_ratio = format_ratio(
            times["scikit-learn"] * rounds / len(sklearn_model.estimators_) / times["ours"]
        )
    print_row(name, depth, rounds, format_seconds(times["ours"]), booster_ratio, sklearn_ratio)


def main(runner):
    print_header(
        "Fitting", "data", "depth", "rounds", "our time", "fastest booster", "scikit-learn"
    )
    for name, make_data, depth, rounds, options in iter_cases(runner):
        if runner.is_selected(f"{name}, depth {depth}"):
            compare_fits(runner, name, *make_data(), depth, rounds, options)
    if runner.is_selected("memory"):
        print_header("Peak extra memory of a fit", "data", "depth", "share of X as float64")
        for shape, depth in (
            ((200_000, 20), 1),
            ((200_000, 20), 3),
            ((200_000, 20), 6),
            ((2_000_000, 20), 6),
        ):
            X, y = make_diffuse(*shape)
            model = mb.AdaBoostClassifier(n_estimators=200, max_depth=depth, n_jobs=N_THREADS)
            model.fit(X[:5000], y[:5000])
            print_row(
                f"{shape[0]:,} x {shape[1]}",
                depth,
                f"{measure_peak_bytes(partial(model.fit, X, y)) / X.nbytes:.0%}",
            )
