"""Interleaved timing, memory measurement and Markdown tables."""

import os
import platform
import re
import subprocess
import sys
import time
import tracemalloc
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

N_THREADS = 2
COMMAND = [sys.executable, "-m", "marginboost"]
_MAX_REPEAT_SECONDS = 4  # A slower candidate is timed once.
_MIN_TOTAL_SECONDS = 0.05  # A faster candidate is repeated until its total time reaches this.


@dataclass
class Runner:
    data: Path | None
    only: str
    repeats: int
    revision: str

    def is_selected(self, name):
        return re.search(self.only, name) is not None

    def time_all(self, candidates):
        """Return each candidate's minimum seconds. Runs are interleaved to equalize noise."""
        times = {}
        for _ in range(self.repeats):
            for name, function in candidates.items():
                elapsed = 0.0
                while elapsed < _MIN_TOTAL_SECONDS and times.get(name, 0) < _MAX_REPEAT_SECONDS:
                    start_time = time.perf_counter()
                    function()
                    seconds = time.perf_counter() - start_time
                    times[name], elapsed = min(times.get(name, seconds), seconds), elapsed + seconds
                time.sleep(0.02)  # OpenMP's threads spin-wait after a peer's call.
        return times


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_seconds(value):
    if value < 1e-3:
        return f"{value * 1e6:.0f} µs"
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


def format_ratio(value):
    return f"{value:,.0f}x" if value >= 20 else f"{value:.1f}x" if value >= 1 else f"{value:.2f}x"


def format_speedup(times, subject, peers):
    """Format the fastest of `peers`' time over `subject`'s, with that peer's name."""
    timed_peers = [peer for peer in peers if peer in times]
    if not timed_peers:
        return "-"
    fastest_peer = min(timed_peers, key=times.get)
    return f"{format_ratio(times[fastest_peer] / times[subject])} ({fastest_peer})"


def measure_peak_bytes(action):
    """Return the peak traced allocation of `action`. Kernels make no untraced allocations."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_process(arguments, **options):
    """Run a command to completion, and return its seconds and peak resident bytes."""
    # A child inherits its parent's peak RSS, so a small intermediate process starts the command.
    wrapper_script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=-3, stderr=-3);"
        "print(time.perf_counter() - start, resource.getrusage(-1).ru_maxrss)"
    )
    command = [sys.executable, "-c", wrapper_script, *map(str, arguments)]
    elapsed, peak_rss = subprocess.check_output(command, **options).split()
    return float(elapsed), int(peak_rss) * (1 if sys.platform == "darwin" else 1024)


def describe_machine():
    import lightgbm
    import xgboost

    names = ("numpy", "numba", "scikit-learn", "catboost")
    libraries = [f"{name} {version(name)}" for name in names]
    libraries += [f"xgboost {xgboost.__version__}", f"lightgbm {lightgbm.__version__}"]
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, {N_THREADS} threads a side; "
        f"Python {platform.python_version()}, {', '.join(libraries)}."
    )
