"""This checkout against another commit, and against the peer, with all three timed in turn.

Each side of marginboost runs in its own process, which imports its own source tree.
"""

import io
import multiprocessing
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import datasets
from benchmarks.harness import (
    N_THREADS,
    format_ratio,
    format_seconds,
    format_speedup,
    print_header,
    print_row,
)

_REPOSITORY = Path(__file__).parents[1]
_N_COLUMNS, _FIT_ROUNDS, _REAL_DATA_ROUNDS, _TRACE_ROUNDS = 27, 200, 100, 500
_TRAINING_ROWS = 20_000
_MIN_TOTAL_SECONDS = 0.2  # A faster call is repeated until its total time reaches this.
_MAX_COMPILE_SECONDS = 45
_MAX_OWN_SECONDS, _MAX_PEER_SECONDS = 9, 2  # A side is not timed again after this total.
_REAL_PARAMS = {"algorithm": "real", "learning_rate": 0.1}
_REAL_DATA = *datasets.REAL_FILES, *datasets.RAW_FILES
_TREE_PARAMS = {"criterion": "entropy", "min_samples_split": 20, "class_weight": "balanced"}


def make_fit(make_data, depth, rounds, options):
    """Return our uncalibrated fit, and the gradient boosters' fits of the same size."""
    import marginboost as mb
    from benchmarks import peers

    X, y = make_data()
    params = {"n_estimators": rounds, "max_depth": depth, "calibration": None} | options
    shared_params = {key: options[key] for key in ("learning_rate", "subsample") if key in options}
    xgboost = peers.make_xgboost(depth, rounds).set_params(**shared_params)
    lightgbm = peers.make_lightgbm(depth, rounds).set_params(**shared_params, subsample_freq=1)
    ours = mb.AdaBoostClassifier(**params, n_jobs=N_THREADS)
    return partial(ours.fit, X, y), {
        "XGBoost": partial(xgboost.fit, X, y),
        "LightGBM": partial(lightgbm.fit, X, y),
    }


def make_learner_fit(tree_params):
    """Return our fit with a scikit-learn tree as the learner, and the fit with a plain tree."""
    from sklearn.tree import DecisionTreeClassifier

    import marginboost as mb

    X, y = datasets.make_diffuse(20_000, _N_COLUMNS)
    make_model = partial(mb.AdaBoostClassifier, calibration=None, n_jobs=N_THREADS)
    ours = make_model(DecisionTreeClassifier(max_depth=3, **tree_params), n_estimators=20)
    plain = make_model(DecisionTreeClassifier(max_depth=3), n_estimators=20)
    return partial(ours.fit, X, y), {"a plain tree": partial(plain.fit, X, y)}


def make_recipe_fits(directory):
    """Return the fits of all real data sets with the recipe for accuracy, and with LightGBM."""
    import marginboost as mb
    from benchmarks import accuracy, peers

    data = [datasets.load_real(directory, name) for name in _REAL_DATA]

    def fit_all(model):
        for X, y in data:
            model.fit(X, y)

    ours = mb.AdaBoostClassifier(**accuracy.RECOMMENDED_PARAMS, n_jobs=N_THREADS)
    return partial(fit_all, ours), {"LightGBM": partial(fit_all, peers.make_lightgbm(None, 100))}


def make_trace(library, depth, make_data, n_segments=0):
    import marginboost as mb
    from benchmarks import peers

    X, y = make_data()
    model = getattr(peers, f"make_{library.lower()}")(depth, _TRACE_ROUNDS)
    model.fit(X[:_TRAINING_ROWS], y[:_TRAINING_ROWS])
    by = np.random.default_rng(0).integers(n_segments, size=len(y)) if n_segments else None
    trace = partial(mb.trace, model, X, y, by=by, n_jobs=N_THREADS)
    return trace, {"`predict`": partial(model.predict, X)}


def make_row_contributions():
    from benchmarks import contributions

    model = contributions.fit_peer("XGBoost", 6, 50_000, 20, 2)
    X, _ = contributions.make_frame(1, 20, 2, seed=1)
    native = partial(contributions.compute_native_values, "XGBoost", model, X)
    return partial(contributions.compute_values, model, X), {"XGBoost": native}


def list_cases(directory):
    """Map each case's name to a function that returns our call and the peers' calls."""
    make_dense = partial(datasets.make_diffuse, 260_000, _N_COLUMNS)
    make_tabular = partial(datasets.make_tabular, 100_000)
    cases = {}
    for depth in (1, 6):
        for name, make_data, options in (
            ("260,000 x 27", make_dense, {}),
            ("260,000 x 27, real", make_dense, _REAL_PARAMS),
            ("260,000 x 27, `subsample=0.5`", make_dense, {"subsample": 0.5}),
            ("100,000 x 27 flags, counts and zeros", make_tabular, {}),
        ):
            case = partial(make_fit, make_data, depth, _FIT_ROUNDS, options)
            cases[f"fit, {name}, depth {depth}"] = case
    for name in _REAL_DATA if directory else ():
        make_data = partial(datasets.load_real, directory, name)
        case = partial(make_fit, make_data, 6, _REAL_DATA_ROUNDS, {})
        cases[f"fit, real data: {datasets.get_stem(name)}, depth 6"] = case
    if directory:
        cases["the recipe, all real sets, calibrated"] = partial(make_recipe_fits, directory)
    for key, value in _TREE_PARAMS.items():
        cases[f"fit, learner with `{key}={value!r}`"] = partial(make_learner_fit, {key: value})
    make_traced = partial(datasets.make_diffuse, 400_000, _N_COLUMNS)
    for library, depth in (("XGBoost", 3), ("XGBoost", 6), ("CatBoost", 6)):
        cases[f"trace, {library}, depth {depth}"] = partial(make_trace, library, depth, make_traced)
    make_sparse = partial(datasets.make_sparse, 100_000, 2000, 0.01)
    cases["trace, 1,000 segments"] = partial(make_trace, "XGBoost", 3, make_traced, 1000)
    cases["trace, sparse 100,000 x 2,000"] = partial(make_trace, "XGBoost", 3, make_sparse)
    cases["Shapley values, one row of a live model"] = make_row_contributions
    return cases


@cache
def _load_case(directory, name):
    _load_case.cache_clear()  # Release the previous case's data.
    ours, peer_calls = list_cases(directory)[name]()
    return {None: ours} | peer_calls


def _list_peers(directory, name):
    return list(_load_case(directory, name))[1:]


def _time_call(directory, name, peer):
    """Return the minimum seconds of the `peer`'s call, or of ours if that is None."""
    call = _load_case(directory, name)[peer]
    times = []
    while sum(times) < _MIN_TOTAL_SECONDS:
        start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - start_time)
    time.sleep(0.05)  # OpenMP's threads spin-wait after a peer's call.
    return min(times)


def _use_source_tree(directory):
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(directory))


def _start_worker(source_directory):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _use_source_tree, (source_directory,))


def _extract_source(revision, directory):
    archive = subprocess.check_output(["git", "archive", revision, "src"], cwd=_REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return Path(directory, "src")


def compare_case(runner, name, current, baseline):
    """Print a row, and return our speed relative to the baseline and to the fastest peer.

    A shared host's speed drifts, so a ratio is the median over rounds that time each side in turn.
    """

    def time_side(worker, peer):
        return worker.submit(_time_call, runner.data, name, peer).result()

    peer_names = current.submit(_list_peers, runner.data, name).result()
    sides = {"ours": (current, None), "baseline": (baseline, None)}
    times = {side: [time_side(*sides[side])] for side in sides}
    if max(times.values())[0] < _MAX_COMPILE_SECONDS:  # Those calls may have compiled kernels.
        times = {side: [] for side in sides}
    times |= {peer: [] for peer in peer_names}
    sides |= {peer: (current, peer) for peer in peer_names}
    for index in range(runner.repeats):
        for side, arguments in sides.items():
            limit = _MAX_PEER_SECONDS if side in peer_names else _MAX_OWN_SECONDS
            if len(times[side]) == index and sum(times[side]) < limit:
                times[side].append(time_side(*arguments))
    ratios = {
        side: np.median([other / ours for ours, other in zip(times["ours"], seconds, strict=False)])
        for side, seconds in times.items()
    }
    own_time = format_seconds(np.median(times["ours"]))
    peer_speedup = format_speedup(ratios, "ours", peer_names)
    print_row(name, own_time, f"{ratios['baseline']:.2f}x", peer_speedup)
    return ratios["baseline"], min(ratios[peer] for peer in peer_names)


def main(runner):
    columns = "our time", f"against {runner.revision}", "against the peer"
    print_header("Against an earlier commit", "work", *columns)
    with (
        tempfile.TemporaryDirectory() as directory,
        _start_worker(_REPOSITORY / "src") as current,
        _start_worker(_extract_source(runner.revision, directory)) as baseline,
    ):
        names = filter(runner.is_selected, list_cases(runner.data))
        ratios = {name: compare_case(runner, name, current, baseline) for name in names}
    if real_ratios := [pair for name, pair in ratios.items() if "real data" in name]:
        means = np.exp(np.log(real_ratios).mean(axis=0))
        print_row("fit, real data: geometric mean", "", f"{means[0]:.2f}x", format_ratio(means[1]))
