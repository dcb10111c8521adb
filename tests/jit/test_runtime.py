"""Start-up imports, thread counts, and use from several threads and processes."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import marginboost as mb
from marginboost.utils.parallel import resolve_n_threads


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_import_loads_no_heavy_dependency():
    code = """
        import sys, marginboost as mb
        print("numpy" in sys.modules)
        print(mb.Margins.from_raw([1]).error, {"numba", "sklearn", "pandas"} & set(sys.modules))
    """
    assert run_python(code) == "False\n0.0 set()"


def test_kernels_run_without_writable_cache_directory():
    code = """
        import marginboost as mb
        print(mb.margins(mb.Votes([2]), [[1]], [1]).raw)
    """
    assert run_python(code, NUMBA_CACHE_DIR=f"{__file__}/no directory") == "[2.]"


def test_several_threads_can_fit_and_trace_at_once():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 12))
    y = X.sum(axis=1) > 0

    def fit_and_trace(_):
        model = mb.AdaBoostClassifier(n_estimators=8, max_depth=3, n_jobs=2).fit(X, y)
        return mb.trace(model, X, y, n_jobs=2).quantile(0.5).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fit_and_trace, range(4))) == [fit_and_trace(0)] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork on this system.")
def test_fit_and_trace_run_in_forked_child():
    code = """
        import os, numpy as np, marginboost as mb
        X = np.random.default_rng(0).normal(size=(60_000, 12))
        y = X.sum(axis=1) > 0

        def fit_and_trace():
            return mb.trace(mb.AdaBoostClassifier(n_jobs=2).fit(X, y), X, y, n_jobs=2).error[-1]

        before = fit_and_trace()
        if not os.fork():
            os._exit(int(fit_and_trace() != before))
        print(os.wait()[1])
    """
    assert run_python(code) == "0"


def test_default_thread_count_respects_omp_num_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [resolve_n_threads(n_jobs) for n_jobs in (None, -1, -9, 5)] == [1, 1, 1, 5]


def test_default_thread_count_respects_cgroup_quota():
    code = """
        import os, joblib
        os.cpu_count, os.sched_getaffinity = lambda: 64, lambda _: set(range(64))
        joblib.externals.loky.backend.context._cpu_count_cgroup = lambda *_: 2
        from marginboost.utils.parallel import resolve_n_threads
        print(resolve_n_threads(None), resolve_n_threads(16))
    """
    assert run_python(code, OMP_NUM_THREADS="") == "2 2"
