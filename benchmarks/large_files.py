"""Streaming Parquet from the command line. This writes about 5 GB to the temporary directory."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.datasets import make_diffuse
from benchmarks.harness import (
    COMMAND,
    N_THREADS,
    format_seconds,
    print_header,
    print_row,
    run_process,
)

ROWS_PER_FILE = 1_000_000


def write_part_files(directory, n_files):
    for shard in range(n_files):
        X, y = make_diffuse(ROWS_PER_FILE, seed=shard)
        columns = {f"x{index}": column.astype(np.float32) for index, column in enumerate(X.T)}
        pq.write_table(
            pa.table(columns | {"y": y}), directory / f"{shard:02}.parquet", use_dictionary=False
        )


def main(runner):
    print_header("Files larger than memory", "command", "rows", "time", "peak memory")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_part_files(directory, 50)
        os.sync()  # Otherwise, write-back competes with the timed runs.
        glob_patterns = {1: "00.parquet", 5: "0[0-4].parquet", 50: "*.parquet"}

        def measure_command(label, command, file_counts):
            for n_files in file_counts:
                arguments = [*command.format(glob_patterns[n_files]).split(), "--jobs", N_THREADS]
                elapsed, peak_bytes = run_process(COMMAND + arguments, cwd=directory)
                print_row(
                    label,
                    f"{n_files * ROWS_PER_FILE:,}",
                    format_seconds(elapsed),
                    f"{peak_bytes / 1e6:,.0f} MB",
                )

        fit_command = "fit 00.parquet --label y --rounds 500 --depth 3 --save model.mboost"
        run_process(COMMAND + fit_command.split(), cwd=directory)
        measure_command(
            "`trace`, 500 rounds of depth 3", "trace model.mboost --label y --test {}", (5, 50)
        )
        measure_command(
            "`predict` with that model", "predict model.mboost {} --output /dev/null", (5,)
        )
        measure_command("`fit`, 50 stumps", "fit {} --label y --rounds 50", (5, 50))
