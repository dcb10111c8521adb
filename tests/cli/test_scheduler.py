"""Commands give the same results on a cluster, which this test starts on loopback."""

import io

import pandas as pd
import pytest
from distributed import LocalCluster

from marginboost.sources.files import stored_table


@pytest.fixture(scope="module")
def scheduler_address():
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(host="127.0.0.1", **settings) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize("name", ["all.parquet", "all.csv"])
def test_cluster_output_equals_local_output(run, claims, scheduler_address, monkeypatch, name):
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 800)
    # Limit the distinct values, so that bin edges do not depend on the row sample.
    claims["value"] = claims["value"].round(1)
    claims.to_parquet("all.parquet", row_group_size=130)
    claims.to_csv("all.csv", index=False)
    for command in (
        f"fit {name} --label claim --rounds 8 --test-fraction 0.3 --save model --format csv",
        f"trace model --test {name} --label claim --by area --cutoff base-rate --format csv",
        f"predict model {name} --id value",
    ):
        local_output, remote_output = (
            pd.read_csv(io.StringIO(run(f"{command} {options}").stdout))
            for options in ("", f"--scheduler {scheduler_address}")
        )
        pd.testing.assert_frame_equal(remote_output, local_output, rtol=1e-9)
