"""Two one-thread Dask workers against two local threads, on 5 million rows."""

from functools import partial

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait
from xgboost import dask as xgboost_dask

import marginboost as mb
from benchmarks.datasets import make_diffuse
from benchmarks.harness import format_ratio, format_seconds, print_header, print_row

N_PARTITIONS, PARTITION_ROWS = 10, 500_000


def main(runner):
    print_header(
        "Dask",
        "work",
        "two threads",
        "two workers",
        "workers over threads",
        "`xgboost.dask` over workers",
    )
    partitions = [make_diffuse(PARTITION_ROWS, seed=seed) for seed in range(N_PARTITIONS)]
    X, y = (np.concatenate(column) for column in zip(*partitions, strict=True))
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        workers = list(client.nthreads())

        def scatter_column(column):
            blocks = [
                da.from_delayed(
                    client.scatter(partition[column], workers=[workers[index % 2]]),
                    partition[column].shape,
                    partition[column].dtype,
                )
                for index, partition in enumerate(partitions)
            ]
            return da.concatenate(blocks).persist()

        dask_X, dask_y = scatter_column(0), scatter_column(1)
        wait([dask_X, dask_y])

        def compare_times(name, task, peer=None):
            task(dask_X, dask_y)
            task(X, y)
            candidates = {"threads": partial(task, X, y), "workers": partial(task, dask_X, dask_y)}
            times = runner.time_all(
                candidates | ({"peer": partial(peer, dask_X, dask_y)} if peer else {})
            )
            peer_ratio = format_ratio(times["peer"] / times["workers"]) if peer else "-"
            print_row(
                name,
                *map(format_seconds, (times["threads"], times["workers"])),
                format_ratio(times["workers"] / times["threads"]),
                peer_ratio,
            )

        for depth in (1, 3, 6):
            if runner.is_selected(name := f"fit, 100 rounds of depth {depth}"):
                model = mb.AdaBoostClassifier(n_estimators=100, max_depth=depth, n_jobs=2)
                compare_times(
                    name,
                    model.fit,
                    xgboost_dask.DaskXGBClassifier(n_estimators=100, max_depth=depth).fit,
                )
        if runner.is_selected(name := "default trace, 500 rounds of depth 3"):
            model = mb.AdaBoostClassifier(n_estimators=500, max_depth=3).fit(*partitions[0])
            compare_times(name, partial(mb.trace, model, n_jobs=2))
