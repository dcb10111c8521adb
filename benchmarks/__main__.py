import argparse
import importlib
import os
import warnings
from pathlib import Path

from benchmarks.harness import Runner, describe_machine

SUITES = (
    "headline",
    "revision",
    "fit",
    "predict",
    "trace",
    "contributions",
    "effects",
    "review",
    "causes",
    "periods",
    "accuracy",
    "defaults",
    "tenfold",
    "cores",
    "startup",
    "compiler",
    "large_files",
    "cluster",
)


def main():
    parser = argparse.ArgumentParser(description="Print Markdown tables of ratios to peers.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument(
        "--data", type=Path, help="a directory of real data sets; see docs/benchmarks.md"
    )
    parser.add_argument("--only", default="", help="run only cases whose name matches this pattern")
    parser.add_argument(
        "--repeats", type=int, default=3, help="timings per candidate; the minimum is reported"
    )
    parser.add_argument(
        "--avx2", action="store_true", help="compile our kernels without AVX-512, as most users do"
    )
    parser.add_argument(
        "--revision", default="42a5220", help="the commit that the suite `revision` compares with"
    )
    options = parser.parse_args()
    if unknown_suites := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown_suites)}")
    if options.avx2:
        os.environ.update(NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="+avx2")
    warnings.simplefilter("ignore")
    print(describe_machine())
    for suite in options.suites or SUITES:
        module = importlib.import_module(f"benchmarks.{suite}")
        module.main(Runner(options.data, options.only, options.repeats, options.revision))


if __name__ == "__main__":
    main()
