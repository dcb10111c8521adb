"""Compilation of the package's kernels under each supported setting."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import marginboost as mb


@pytest.mark.skipif(sys.version_info < (3, 15), reason="Lazy imports came with Python 3.15.")
def test_kernels_compile_with_lazy_imports(tmp_path):
    code = (
        "import marginboost as mb; X, y = [[0], [1], [2], [3]], [0, 1, 0, 1];"
        "print(mb.trace(mb.AdaBoostClassifier(max_depth=3).fit(X, y), X, y).error[-1])"
    )
    command = [sys.executable, "-X", "lazy_imports=all", "-c", code]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.stdout == "0.0\n", process.stderr


@pytest.mark.slow
def test_only_first_demo_reports_compilation(tmp_path):
    command = [sys.executable, "-m", "marginboost", "demo"]
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "cwd": tmp_path}
    first_run, second_run = (
        subprocess.run(command, capture_output=True, text=True, check=True, **options)
        for _ in range(2)
    )
    assert "compiles" in first_run.stderr
    assert "compiles" not in second_run.stderr
    assert "The cause is a data error" in first_run.stdout
    assert first_run.stdout == second_run.stdout


@pytest.mark.slow
def test_compile_command_caches_every_kernel(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    def list_cache_after_run(*arguments):
        command = [sys.executable, *arguments]
        process = subprocess.run(command, env=environment, capture_output=True, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return {path.name for path in tmp_path.rglob("*.nbc")}

    cache_files = list_cache_after_run("-m", "marginboost", "compile")
    source = "".join(path.read_text("utf-8") for path in Path(mb.__file__).parent.rglob("*.py"))
    kernel_names = set(re.findall(r"@kernel\ndef (\w+)", source))
    assert len(kernel_names) > 30
    assert kernel_names <= {name.split("-")[0].rpartition(".")[2] for name in cache_files}
    assert (
        list_cache_after_run(__file__, "results.npz")
        == list_cache_after_run("-m", "marginboost", "demo")
        == cache_files
    )


def run_small_fits_and_traces():
    """Return the results of fits and traces that together call every kernel of both."""
    rng = np.random.default_rng(0)
    X_num = rng.normal(size=(300, 2))
    categories = rng.integers(40, size=300)
    signal = X_num.sum(axis=1) + categories % 3 + rng.normal(size=300)
    y_binary, y_multiclass = signal > 1, np.digitize(signal, [0, 2])
    frame = pd.DataFrame(np.where(rng.random((300, 2)) < 0.1, np.nan, X_num), columns=["a", "b"])
    frame["few"] = np.array(["x", "y", None])[categories % 3]
    frame["many"] = categories.astype(str)
    cases = {
        "stumps": (frame, y_binary, {"max_depth": 1}),
        "deep": (frame, y_multiclass, {"max_depth": 3, "min_samples_leaf": 2}),
        "real": (frame, y_multiclass, {"max_depth": 3, "algorithm": "real", "max_features": 2}),
        "best first": (
            frame,
            y_binary,
            {"max_leaf_nodes": 5, "algorithm": "arc-gv", "max_bins": None},
        ),
        "refined": (X_num, X_num[:, 0] > 0.3, {"max_bins": 4}),
        "sparse": (sparse.csr_array(X_num * (X_num > 1)), y_binary, {"max_depth": 2}),
    }
    results = {}
    for name, (X, y, options) in cases.items():
        model = mb.AdaBoostClassifier(n_estimators=3, random_state=0, **options).fit(X, y)
        trace = mb.trace(model, X, y)
        arrays = model.to_ensemble().trees.to_arrays() | {
            "alphas": model.alphas_,
            "scores": model.decision_function(X),
            "scores of few rows": model.decision_function(X[:9]),
            "error": trace.error,
            "exp_loss": trace.exp_loss,
            "log loss": trace.log_loss if trace.has_log_loss else 0,
            "auc": trace.auc if trace.has_auc else 0,
            "median": trace.quantile(0.5),
        }
        results |= {f"{name}: {key}": values for key, values in arrays.items()}
    return results


# Together these settings cover every other implementation of the SIMD operations.
@pytest.mark.parametrize("setting", [{"NUMBA_DISABLE_JIT": "1"}, {"NUMBA_CPU_NAME": "generic"}])
@pytest.mark.slow
def test_results_match_without_jit_and_on_generic_cpu(tmp_path, setting):
    command = [sys.executable, "-W", "error::RuntimeWarning", __file__, tmp_path / "expected.npz"]
    environment = os.environ | setting
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    with np.load(tmp_path / "expected.npz") as expected:
        for name, actual in run_small_fits_and_traces().items():
            # Compiled sums may be reordered, and `exp` may come from another library.
            np.testing.assert_allclose(expected[name], actual, rtol=1e-12, err_msg=name)


if __name__ == "__main__":
    np.savez(sys.argv[1], **run_small_fits_and_traces())
