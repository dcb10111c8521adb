"""Feature effects, flip distances and monotonicity of 300 rounds, model import included."""

from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from sklearn.inspection import partial_dependence

import marginboost as mb
from benchmarks import peers
from benchmarks.contributions import make_frame
from benchmarks.harness import (
    N_THREADS,
    format_ratio,
    format_seconds,
    measure_peak_bytes,
    print_header,
    print_row,
)

ROUNDS = 300
SKLEARN_ROWS = 20_000  # Its time is linear in the rows and in the features, so it is scaled up.
N_MONOTONE_FEATURES = 3


class Case(NamedTuple):
    n_rows: int
    depth: int
    library: str = "XGBoost"
    n_columns: int = 27
    n_classes: int = 2
    n_training: int = 100_000
    has_woodelf: bool = True

    @property
    def name(self):
        parts = [f"{self.n_rows:,} rows", self.library, f"depth {self.depth}"]
        parts += [f"{self.n_columns:,} columns"] * (self.n_columns != 27)
        return ", ".join(parts + [f"{self.n_classes} classes"] * (self.n_classes > 2))


CASES = (
    Case(100_000, 3),
    Case(100_000, 6),
    Case(100, 6),
    Case(1_000_000, 6, has_woodelf=False),
    Case(10_000, 6, n_columns=2000, n_training=1000),
    Case(20_000, 6, n_classes=10, n_training=10_000, has_woodelf=False),
    Case(100_000, 6, library="LightGBM", has_woodelf=False),
    Case(100_000, 6, library="CatBoost", has_woodelf=False),
)


@cache
def fit_peer(library, depth, n_training, n_columns, n_classes):
    model = getattr(peers, f"make_{library.lower()}")(depth, ROUNDS)
    if n_columns > 100:  # Only to shorten the fit.
        model.set_params(max_bin=16)
    return model.fit(*make_frame(n_training, n_columns, n_classes, seed=0))


def prepare_case(case):
    shape = case.n_columns, case.n_classes
    model = fit_peer(case.library, case.depth, case.n_training, *shape)
    return model, make_frame(case.n_rows, *shape, seed=1)[0]


def compute_woodelf_effects(model, X):
    from woodelf.pdp import woodelf_pdp

    return woodelf_pdp(model, X, full_pdp=True, verbose=False)


def time_effects(runner, case):
    model, X = prepare_case(case)
    sklearn_rows = X[:SKLEARN_ROWS]
    candidates = {
        "ours": partial(mb.compute_feature_effects, model, X, n_jobs=N_THREADS),
        "one thread": partial(mb.compute_feature_effects, model, X, n_jobs=1),
        "predict": partial(model.predict, X),
        "sklearn": partial(partial_dependence, model, sklearn_rows, [0], method="brute"),
    }
    if case.has_woodelf and find_spec("woodelf"):
        candidates["woodelf"] = partial(compute_woodelf_effects, model, X)
    times = runner.time_all(candidates)
    sklearn_seconds = times["sklearn"] * case.n_columns * len(X) / len(sklearn_rows)
    print_row(
        case.name,
        format_seconds(times["ours"]),
        format_ratio(times["ours"] / times["predict"]),
        # woodelf is single-threaded, so it is compared with the one-thread time.
        format_ratio(times["woodelf"] / times["one thread"]) if "woodelf" in times else "-",
        format_ratio(sklearn_seconds / times["ours"]),
    )


def count_unconfirmed_flips(model, X, flips):
    """Return how many flip values leave the library's own prediction unchanged."""
    flips = flips.dropna()[: 200_000 * 27 // X.shape[1]]
    rows = flips["row"].to_numpy()
    changed = X.to_numpy()[rows]
    changed[np.arange(len(rows)), flips["feature"].cat.codes] = flips["flip_value"]
    after = model.predict(type(X)(changed, columns=X.columns))
    return f"{np.count_nonzero(after == model.predict(X)[rows])} of {len(rows):,}"


def time_row_curves(runner, case):
    model, X = prepare_case(case)
    directions = dict.fromkeys(range(N_MONOTONE_FEATURES), 1)
    find_flips = partial(mb.compute_flip_distances, model, X, n_jobs=N_THREADS)
    times = runner.time_all(
        {
            "flips": find_flips,
            "monotone": partial(
                mb.find_monotonicity_violations, model, X, directions, n_jobs=N_THREADS
            ),
            "predict": partial(model.predict, X),
        }
    )
    ratios = (format_ratio(times[name] / times["predict"]) for name in ("flips", "monotone"))
    unconfirmed = count_unconfirmed_flips(model, X, find_flips())
    print_row(case.name, format_seconds(times["flips"]), *ratios, unconfirmed)


def main(runner):
    cases = [case for case in CASES if runner.is_selected(case.name)]
    print_header("Every effect", "case", "our time", "in predicts", "woodelf", "scikit-learn")
    for case in cases:
        time_effects(runner, case)
    columns = "flip distances", "in predicts", "monotonicity, in predicts", "flips not confirmed"
    print_header("Each row's curves", "case", *columns)
    for case in cases:
        time_row_curves(runner, case)
    if runner.is_selected("memory"):
        print_header("Memory for every effect, at depth 6", "rows", "peak")
        for n_rows in (100_000, 1_000_000):
            model, X = prepare_case(Case(n_rows, 6))
            action = partial(mb.compute_feature_effects, model, X, n_jobs=N_THREADS)
            print_row(f"{n_rows:,}", f"{measure_peak_bytes(action) / 1e6:,.0f} MB")
