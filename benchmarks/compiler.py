"""The gain of each change to Numba's compiler, measured by disabling it in a new process."""

import os
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import marginboost as mb
from benchmarks.datasets import make_diffuse
from benchmarks.harness import format_seconds, print_header, print_row
from marginboost.jit import linking, lowering

ROW_COUNT, FEATURE_COUNT = 100_000, 27
FIT_REPEATS = 6
BASELINE, CONTROL = "nothing", "nothing, again"  # Their difference shows the noise.
# For each change, the attributes to delete so that Numba's own implementation is inherited.
OVERRIDES = {
    "subroutines optimized once": (
        linking._SubroutineLibrary, "_optimize_final_module", "_finalize_final_module"
    ),
    "cached overload resolution": (linking._CachingTypingContext, "resolve_function_type"),
    "simplified indexing": (lowering._KernelLower, "lower_getitem", "lower_setitem"),
    "simplified `range`": (lowering._KernelLower, "lower_expr"),
}  # fmt: skip
SKIPPED_PASSES = "skipped passes"


def disable_change(change):
    if change in OVERRIDES:
        owner, *attributes = OVERRIDES[change]
        for attribute in attributes:
            delattr(owner, attribute)
    elif change == SKIPPED_PASSES:
        linking._SKIPPED_PASSES.clear()


def time_first_run():
    """Return the CPU seconds of the first fit and trace, which mostly compile."""
    X, y = make_diffuse(ROW_COUNT, FEATURE_COUNT)
    model, trace = make_model(), mb.trace  # The imports are not timed.
    start_time = time.process_time()
    trace(model.fit(X, y), X, y, n_jobs=1)
    return time.process_time() - start_time


def time_cached_fit():
    X, y = make_diffuse(ROW_COUNT, FEATURE_COUNT)
    model = make_model()
    return min(timeit.repeat(lambda: model.fit(X, y), number=1, repeat=FIT_REPEATS))


def make_model():
    return mb.AdaBoostClassifier(n_estimators=50, max_depth=6, calibration=None, n_jobs=1)


def time_in_subprocess(function, directory, change):
    environment = os.environ | {"NUMBA_CACHE_DIR": f"{directory}/{change}"}
    command = [sys.executable, "-m", __name__, function.__name__, change]
    return float(subprocess.check_output(command, env=environment))


def time_changes(changes):
    """Return the seconds of the first run and of a later fit, for each of `changes` disabled."""
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(changes)) as pool:
        # The compilations run concurrently, so that the host's load affects them equally.
        cold_times = list(pool.map(partial(time_in_subprocess, time_first_run, directory), changes))
        fit_times = [time_in_subprocess(time_cached_fit, directory, change) for change in changes]
    return np.transpose([cold_times, fit_times])


def main(runner):
    changes = [BASELINE, CONTROL, *filter(runner.is_selected, [*OVERRIDES, SKIPPED_PASSES])]
    baseline, *variants = np.mean([time_changes(changes) for _ in range(runner.repeats)], axis=0)
    print_header("Changes to Numba's compiler", "disabled", "first run", "later fit")
    print_row(BASELINE, *map(format_seconds, baseline))
    for change, seconds in zip(changes[1:], variants, strict=True):
        print_row(change, *(f"{ratio - 1:+.0%}" for ratio in seconds / baseline))


if __name__ == "__main__":
    function_name, change = sys.argv[1:]
    disable_change(change)
    print(globals()[function_name]())
