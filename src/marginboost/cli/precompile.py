"""Small jobs that call every kernel, to fill the on-disk compilation cache.

Numba compiles on one core per process, so each job runs in a separate process:
`python -m marginboost.cli.precompile JOB`.
"""

import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

import marginboost as mb
from marginboost.boosting.data.shard import compile_row_kernels
from marginboost.ensemble.forest import NUMERIC, build_forest
from marginboost.ensemble.info import ModelInfo
from marginboost.ensemble.leaves import Leaves
from marginboost.ensemble.model import Ensemble
from marginboost.sources.schema import Feature, Schema
from marginboost.utils.arrays import Array

# Kernels are specialized for bin and leaf indices of one, two and four bytes.
_SIZES = {"narrow": 100, "wide": 300, "widest": 70_000}
_N_CATEGORIES = 40
_N_ROWS = 5000  # More than one block, so that accumulators are merged.


def build_command(job: str) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, job]


@contextmanager
def run_in_background(job: str) -> Iterator[None]:
    """Run `job` in a subprocess and wait on exit. If it fails, kernels compile on first use."""
    with subprocess.Popen(build_command(job), stderr=subprocess.DEVNULL) as process:
        try:
            yield
        except BaseException:
            process.kill()
            raise


def _make_random_data(n_rows: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    return rng.normal(size=(n_rows, 2)), rng.integers(2, size=n_rows)


def _make_model(n_leaves: int, has_sets: bool = False, n_rounds: int = 1) -> Ensemble:
    """Return a model that repeats one tree. It has few scores, so its AUC needs a search."""
    nodes = np.tile(np.arange(2 * n_leaves - 1), n_rounds)
    forest, _ = build_forest(
        [2 * n_leaves - 1] * n_rounds,
        is_leaf=nodes >= n_leaves - 1,
        left=2 * nodes + 1,
        right=2 * nodes + 2,
        feature=nodes % 2,
        threshold=np.sin(nodes),
        missing_left=nodes == 0,
        category_set=np.where(has_sets & (nodes == 1), 0, NUMERIC),
        sets=[[0]],
    )
    values = np.tile(np.cos(np.arange(n_leaves)), n_rounds)[:, None]
    outputs = np.zeros(len(values), int)
    leaves = Leaves(np.arange(n_rounds + 1), forest.leaf_start, values, outputs, np.zeros(1))
    forest = forest.with_leaf_covers(np.ones(len(values)))
    return Ensemble(forest, leaves, (0, 1), Schema((Feature(),) * 2), ModelInfo("precompile"))


def _precompile_demo() -> None:
    """Compile the demo's kernels other than the tree grower's, in the order of their use."""
    compile_row_kernels(_SIZES["narrow"], compiles_all=False)
    X, y = _make_random_data(_N_ROWS)
    model = _make_model(_SIZES["narrow"])
    model.scores(X[:1])
    mb.trace(model, X, y, quantiles=[], by=y, n_jobs=1)
    mb.weak_segments(model, X, y, n_jobs=1)
    mb.compute_flip_distances(model, X[:1], n_jobs=1)
    mb.compute_feature_effects(model, X[:1], n_jobs=1)


def _precompile_fit(n_values: int) -> None:
    """Compile the training kernels by fitting small dense and sparse datasets."""
    from scipy.sparse import csr_array

    compile_row_kernels(n_values, compiles_all=True)
    X, y = _make_random_data(n_values)
    factory = partial(mb.AdaBoostClassifier, n_estimators=3, max_depth=3, max_bins=None, n_jobs=2)
    factory(subsample=0.5, calibration="temperature").fit(X, y)
    factory(early_stopping=True).fit(X, y)
    factory(algorithm="arc-gv").fit(X.astype(np.float32), y)
    factory(subsample=0.5).fit(csr_array(X * (X > 1)), y)
    factory(max_bins=4).fit(X, X[:, 0] > 0.3)
    # Constant columns are stored as entries, and many categories need the weights' squares.
    X_wide = np.column_stack([X, np.arange(n_values) % _N_CATEGORIES, np.zeros((n_values, 12))])
    factory(categorical_features=[2]).fit(X_wide, y)


def _precompile_trace(n_leaves: int) -> None:
    """Compile the scoring and tracing kernels for trees with `n_leaves` leaves."""
    X, y = _make_random_data(_N_ROWS)
    model = _make_model(n_leaves, has_sets=True)
    model.scores(X[:1])
    mb.trace(model, X, y, by=y)
    if n_leaves == _SIZES["narrow"]:  # So many segments and rounds get no score histograms.
        mb.trace(_make_model(n_leaves, n_rounds=50), X, y, by=np.arange(_N_ROWS) % 100)
    mb.diagnose(model, X, y)
    mb.margin_paths(model, X, y, rows=[0])


def _precompile_contributions() -> None:
    X, y = _make_random_data(_N_ROWS)
    model = _make_model(_SIZES["narrow"])
    mb.contributions(model, X, y)
    mb.weak_segments(model, X, y)


def _precompile_sweeps() -> None:
    X, _ = _make_random_data(_N_ROWS)
    model = _make_model(_SIZES["narrow"])
    mb.compute_feature_effects(model, X)
    mb.compute_flip_distances(model, X)
    mb.find_monotonicity_violations(model, X, {0: 1})


DEMO_JOB = "demo"
JOBS: dict[str, Callable[[], None]] = {
    **{f"fit-{name}": partial(_precompile_fit, count) for name, count in _SIZES.items()},
    **{f"trace-{name}": partial(_precompile_trace, count) for name, count in _SIZES.items()},
    "explain": _precompile_contributions,
    "sweep": _precompile_sweeps,
}

if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        (JOBS | {DEMO_JOB: _precompile_demo})[sys.argv[1]]()
