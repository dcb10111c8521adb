"""Fitting, tracing and prediction on real Dask worker processes, over loopback."""

import os
import signal
import time
from contextlib import contextmanager
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask import delayed
from distributed import Client, LocalCluster
from period_data import list_dated_causes, make_months
from review_data import run_review
from typer.testing import CliRunner

import marginboost as mb
from marginboost.boosting.data.node_rows import INITIAL_NODE_CAPACITY
from marginboost.cli.app import app

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.slow]
PARTITION_BOUNDS = [0, 700, 700, 9000, 9003, 40_000]  # Uneven, with an empty partition.


@contextmanager
def start_cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    short_timeout = dask.config.set({"distributed.comm.timeouts.connect": "5s"})
    with short_timeout, LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def client():
    with start_cluster() as client:
        yield client


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(PARTITION_BOUNDS[-1], 3)), columns=list("abc"))
    frame["town"] = pd.array(rng.choice(["x", "y", "z", None], len(frame)), "string")
    interaction = frame["b"] * frame["town"].isin(["x"]).to_numpy(bool)
    signal = frame["a"] + interaction + rng.normal(size=len(frame))
    frame["label"] = np.digitize(signal.astype(float), [-1, 1])
    # The first partition lacks one class.
    frame.loc[:700, "label"] = frame.loc[:700, "label"].clip(upper=1)
    frame["weight"] = rng.integers(4, size=len(frame))
    return frame


def to_dask_frame(frame):
    partitions = [delayed(frame.iloc[start:stop]) for start, stop in pairwise(PARTITION_BOUNDS)]
    return dd.from_delayed(partitions, meta=frame.iloc[:0])


def assert_same_trace(actual, expected):
    for name in ("tail_weights", "quantiles", "bins"):
        np.testing.assert_array_equal(getattr(actual.series, name), getattr(expected.series, name))
    np.testing.assert_array_equal(actual.min_margin, expected.min_margin)
    np.testing.assert_array_equal(actual.max_margin, expected.max_margin)
    np.testing.assert_allclose(actual.exp_loss, expected.exp_loss, rtol=1e-12)


def test_review_over_time_matches_memory(client):
    test = make_months(n_months=5, start=2, intercept=0.5)
    test["y"] = test.y.where(test.date < "2024-05")
    actual, expected = (
        run_review(train=None, test=sample, time="date")
        for sample in (dd.from_pandas(test, npartitions=2), test)
    )
    pd.testing.assert_frame_equal(actual.periods, expected.periods)
    assert list_dated_causes(actual) == [("prior_shift", "2024-03")]


@pytest.mark.parametrize(
    "options",
    [
        {"max_depth": 1},
        {"max_depth": 7, "min_samples_leaf": 5},
        {
            "multiclass": "ovr",
            "algorithm": "gentle",
            "subsample": 0.5,
            "criterion": "error",
            "max_depth": 2,
            "random_state": 0,
        },
    ],
)
def test_distributed_fit_trace_and_predict_equal_local_results(client, frame, options):
    local_model, remote_model = (
        mb.AdaBoostClassifier(n_estimators=8, **options).fit(data, "label", "weight")
        for data in (frame, to_dask_frame(frame))
    )
    np.testing.assert_array_equal(remote_model.alphas_, local_model.alphas_)
    np.testing.assert_array_equal(
        remote_model.predict_proba(to_dask_frame(frame)).compute(), local_model.predict_proba(frame)
    )
    local_result, remote_result = (
        mb.trace(local_model, data, "label", sample_weight="weight", by="town")
        for data in (frame, to_dask_frame(frame))
    )
    assert_same_trace(remote_result, local_result)
    assert_same_trace(remote_result.segments["y"], local_result.segments["y"])


@pytest.mark.parametrize("algorithm", ["discrete", "arc-gv"])
def test_dask_array_fit_with_bin_refinement_equals_local_fit(client, algorithm):
    X = np.random.default_rng(1).random((PARTITION_BOUNDS[-1], 2))
    y = (X[:, 0] > 0.3) & (X[:, 1] < 0.77)
    dask_X = da.from_array(X, chunks=(tuple(np.diff(PARTITION_BOUNDS)), 1))
    model = mb.AdaBoostClassifier(n_estimators=60, algorithm=algorithm)
    expected = model.fit(X, y).decision_function(X)
    np.testing.assert_array_equal(
        model.fit(dask_X, da.from_array(y, 999)).decision_function(X), expected
    )
    assert model.score(dask_X, y) == 1


def test_workers_have_room_for_the_last_level_of_a_full_tree(client):
    X = np.random.default_rng(0).normal(size=(4000, 8))
    y = X.sum(axis=1) > 0
    model = mb.AdaBoostClassifier(n_estimators=2, max_depth=7, algorithm="real", calibration=None)
    expected = model.fit(X, y).decision_function(X)
    assert len(model.trees_to_frame().query("round == 1")) > INITIAL_NODE_CAPACITY
    model.fit(da.from_array(X, (2000, 8)), da.from_array(y, 2000))
    np.testing.assert_array_equal(model.decision_function(X), expected)


def test_input_error_on_worker_propagates_to_client(client, frame):
    model = mb.AdaBoostClassifier(n_estimators=2).fit(frame, "label", "weight")
    with pytest.raises(mb.InputError, match="never saw the label 3"):
        mb.trace(model, to_dask_frame(frame.assign(label=frame["label"] + 1)), "label")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_cli_output_with_scheduler_equals_local_output(client, frame, tmp_path, suffix):
    path = tmp_path / f"rows.{suffix}"
    getattr(frame, f"to_{suffix}")(path, index=False)
    command = ["fit", str(path), "--label", "label", "--rounds", "5", "--test-fraction", "0.2"]
    local_result, remote_result = (
        CliRunner().invoke(app, command + extra_args)
        for extra_args in ([], ["--scheduler", client.scheduler.address])
    )
    assert remote_result.exit_code == 0, remote_result.output
    assert remote_result.stdout == local_result.stdout


def test_worker_loss_is_recovered_in_trace_and_raises_in_fit(frame, tmp_path):
    X, y = frame[["a", "b", "c"]].to_numpy(), frame["label"].to_numpy()
    model, marker_file = mb.AdaBoostClassifier(n_estimators=8).fit(X, y), tmp_path / "killed"

    # Nested, so that it is pickled by value: workers cannot import this module.
    def kill_worker_once(block):
        if not marker_file.exists():
            marker_file.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    with start_cluster() as client:
        blocks = [da.from_array(block) for block in np.array_split(X, 8)]
        dask_X = da.concatenate(blocks)
        blocks[5] = blocks[5].map_blocks(kill_worker_once, meta=X[:0])
        assert_same_trace(mb.trace(model, da.concatenate(blocks), y), mb.trace(model, X, y))
        assert marker_file.exists()

        def kill_workers(round_number):
            for pid in client.run(os.getpid).values() if round_number == 3 else ():
                os.kill(pid, signal.SIGKILL)
                time.sleep(0.2)

        client.wait_for_workers(2)
        with pytest.raises(ConnectionError, match="worker was lost"):
            mb.AdaBoostClassifier(n_estimators=8).fit(dask_X, y, monitor=kill_workers)
