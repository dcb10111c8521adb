"""Scaling with the thread count, and an estimate for more cores than this machine has.

The estimate partitions the work for a given thread count, runs the chunks serially on one core and
times each. It sums the slowest chunk of each dispatch, plus all time outside the chunks. Python
and NumPy code in a chunk counts as holding the GIL. Caches and memory bandwidth are not modeled.
"""

import ctypes
import heapq
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future
from functools import partial

import numpy as np

from benchmarks.datasets import make_diffuse
from benchmarks.harness import format_ratio, format_seconds, print_header, print_row

CORE_COUNTS = 1, 2, 16
DISPATCH_NANOSECONDS = 150  # Assumed cost per additional thread of a `parallel_for`.
# Rows, depth, and whether the work is a trace.
CASES = {
    "fit, 260,000 rows, depth 1": (260_000, 1, False),
    "fit, 260,000 rows, depth 6": (260_000, 6, False),
    "fit, 2,000,000 rows, depth 6": (2_000_000, 6, False),
    "fit, 20,000 rows, depth 6": (20_000, 6, False),
    "fit, 2,000 rows, depth 1": (2000, 1, False),
    "fit, 200 rows, depth 6": (200, 6, False),
    "trace, 400,000 rows, depth 6": (400_000, 6, True),
    "trace, 2,000 rows, depth 6": (2000, 6, True),
}


def make_workload(n_rows, depth, is_trace):
    import marginboost as mb

    X, y = make_diffuse(n_rows, 27)
    if is_trace:
        model = mb.AdaBoostClassifier(n_estimators=500, max_depth=depth, algorithm="gentle")
        model.set_params(learning_rate=0.1, n_jobs=1).fit(*make_diffuse(20_000, 27))
        return lambda n_jobs: mb.trace(model, X, y, n_jobs=n_jobs)
    model = mb.AdaBoostClassifier(n_estimators=200, max_depth=depth)
    return lambda n_jobs: model.set_params(n_jobs=n_jobs).fit(X, y)


class Timings:
    """Seconds spent in kernels, spent in parallelizable chunks, and saved by parallel execution."""

    in_kernels = in_chunks = saved = 0.0


class SerialExecutor:
    """A `ThreadPoolExecutor` substitute that runs tasks serially and simulates the thread loads."""

    def __init__(self, n_threads):
        self.loads = [0.0] * n_threads
        self.with_gil = 0.0

    def submit(self, task, item):
        start_time, in_kernels = time.perf_counter(), Timings.in_kernels
        future = Future()
        future.set_result(task(item))
        elapsed = time.perf_counter() - start_time
        heapq.heapreplace(self.loads, self.loads[0] + elapsed)
        self.with_gil += elapsed - (Timings.in_kernels - in_kernels)
        return future

    def shutdown(self, **_):
        Timings.in_chunks += sum(self.loads) - self.with_gil
        Timings.saved += sum(self.loads) - max(*self.loads, self.with_gil)


def patch_thread_pools():
    """Patch the library, before its kernels are imported, to run serially and update `Timings`."""
    from marginboost.jit import decorators, thread_pool
    from marginboost.jit.intrinsics import call_address
    from marginboost.utils import parallel

    clock_address = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value
    clock_id = time.CLOCK_MONOTONIC
    busy_index, saved_index, time_index = 8, 9, 10  # Unused words of task slot 0.

    @decorators.subroutine(inline=True)
    def read_clock(slot):
        call_address(clock_address, clock_id, slot[time_index:].ctypes.data)
        return slot[time_index] * 10**9 + slot[time_index + 1]

    @decorators.subroutine
    def dispatch_serially(task_slots, count, function, arguments):
        total_ns = max_ns = 0
        for chunk_index in range(count):
            start_time = read_clock(task_slots[0])
            call_address(function, chunk_index, arguments)
            elapsed = read_clock(task_slots[0]) - start_time
            total_ns += elapsed
            max_ns = max(max_ns, elapsed)
        task_slots[0, busy_index] += total_ns * (count > 1)
        task_slots[0, saved_index] += total_ns - max_ns - DISPATCH_NANOSECONDS * (count - 1)

    def close(self):
        Timings.in_chunks += self.task_slots[0, busy_index] / 1e9
        Timings.saved += self.task_slots[0, saved_index] / 1e9

    def time_kernel(compiled, *arguments):
        start_time = time.perf_counter()
        result = compiled(*arguments)
        Timings.in_kernels += time.perf_counter() - start_time
        return result

    kernel = decorators.kernel
    decorators.kernel = lambda function: partial(time_kernel, kernel(function))
    thread_pool._dispatch_tasks = dispatch_serially
    thread_pool.ThreadPool.close = close
    thread_pool.ThreadPool.start = lambda *_: None
    parallel.ThreadPoolExecutor, parallel.get_max_threads = SerialExecutor, lambda: max(CORE_COUNTS)


def estimate_time(task, n_cores):
    """Return the estimated seconds on `n_cores` cores, and the serial fraction of the work."""
    results = []
    for _ in range(3):
        Timings.in_chunks = Timings.saved = 0.0
        start_time = time.perf_counter()
        task(n_cores)
        elapsed = time.perf_counter() - start_time
        results.append((elapsed - Timings.saved, 1 - Timings.in_chunks / elapsed))
    return min(results)


def main(runner):
    names = [name for name in CASES if runner.is_selected(name)]
    with tempfile.TemporaryDirectory() as directory:  # Keep patched kernels out of the cache.
        command = [sys.executable, "-W", "ignore", "-m", __name__, *names]
        output = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": directory})
    columns = "2 threads", "64 asked for", "estimate for 2", "serial or GIL", "estimate for 16"
    print_header("Speed against one thread", "work", "one thread", *columns)
    for name, ((time_1, _), (time_2, _), (time_16, serial_fraction)) in zip(
        names, json.loads(output), strict=True
    ):
        task = make_workload(*CASES[name])
        task(2)
        times = runner.time_all({n_jobs: partial(task, n_jobs) for n_jobs in (1, 2, 64)})
        speedups = (format_ratio(times[1] / times[n_jobs]) for n_jobs in (2, 64))
        print_row(
            name,
            format_seconds(times[1]),
            *speedups,
            format_ratio(time_1 / time_2),
            f"{serial_fraction:.0%}",
            format_ratio(time_1 / time_16),
        )


if __name__ == "__main__":
    patch_thread_pools()
    workloads = (make_workload(*CASES[name]) for name in sys.argv[1:])
    estimates = [[estimate_time(task, n_cores) for n_cores in CORE_COUNTS] for task in workloads]
    print(json.dumps(np.array(estimates).tolist()))
