"""The summary table: fit, trace and start-up times relative to their peers."""

import tempfile
from functools import partial

import catboost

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

N_COLUMNS, FIT_ROUNDS, TRACE_ROUNDS = 27, 200, 500
TRACED_ROWS, TRAINING_ROWS = 400_000, 20_000
REAL_PARAMS = {"algorithm": "real", "learning_rate": 0.1}
FIT_CASES = (
    *((260_000, depth, {}) for depth in (1, 3, 6)),
    *((260_000, depth, REAL_PARAMS) for depth in (3, 6)),
    *((n_rows, 6, {}) for n_rows in (20_000, 2000)),
)


def time_fit(runner, n_rows, depth, options):
    X, y = make_diffuse(n_rows, N_COLUMNS)
    rate_params = {"learning_rate": options["learning_rate"]} if options else {}
    models = {
        "ours": mb.AdaBoostClassifier(
            n_estimators=FIT_ROUNDS, max_depth=depth, n_jobs=N_THREADS, **options
        ).fit(X, y),
        "XGBoost": peers.make_xgboost(depth, FIT_ROUNDS).set_params(**rate_params),
        "LightGBM": peers.make_lightgbm(depth, FIT_ROUNDS).set_params(**rate_params),
        "CatBoost": peers.make_catboost(depth, FIT_ROUNDS).set_params(**rate_params),
    }
    times = runner.time_all({name: partial(model.fit, X, y) for name, model in models.items()})
    return format_seconds(times["ours"]), format_speedup(times, "ours", peers.BOOSTERS)


def time_trace(runner, model, peer):
    X, y = make_diffuse(TRACED_ROWS, N_COLUMNS)
    model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
    trace = partial(mb.trace, model, X, y, n_jobs=N_THREADS)
    trace()
    times = runner.time_all({"ours": trace, "peer": partial(peer, model, X, y)})
    return times["ours"], times["peer"]


def trace_xgboost(runner, depth):
    model = peers.make_xgboost(depth, TRACE_ROUNDS)
    elapsed, peer_elapsed = time_trace(runner, model, lambda model, X, _: model.predict(X))
    return format_seconds(elapsed), f"{elapsed / peer_elapsed:.2f} of one `predict`"


def trace_catboost(runner):
    def eval_metrics(model, X, y):
        with tempfile.TemporaryDirectory() as directory:
            pool, metrics = catboost.Pool(X, y), ["Logloss", "Accuracy", "AUC"]
            model.eval_metrics(pool, metrics, thread_count=N_THREADS, tmp_dir=directory)

    elapsed, peer_elapsed = time_trace(runner, peers.make_catboost(6, TRACE_ROUNDS), eval_metrics)
    return format_seconds(elapsed), f"{format_ratio(peer_elapsed / elapsed)} (`eval_metrics`)"


def main(runner):
    cases = {
        f"fit, {n_rows:,} rows, depth {depth}{', real' if options else ''}": partial(
            time_fit, runner, n_rows, depth, options
        )
        for n_rows, depth, options in FIT_CASES
    }
    cases |= {
        f"trace, XGBoost, depth {depth}": partial(trace_xgboost, runner, depth) for depth in (3, 6)
    }
    cases["trace, CatBoost, depth 6"] = partial(trace_catboost, runner)
    print_header("Summary", "work", "our time", "against the peer")
    for name, measure in cases.items():
        if runner.is_selected(name):
            print_row(name, *measure())
