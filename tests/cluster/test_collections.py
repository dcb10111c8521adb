"""The rows of related Dask collections stay aligned, with or without a cluster."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import marginboost as mb

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.slow]
N_ROWS = 6000


@pytest.fixture(scope="module", params=["local", "cluster"])
def client(request):
    if request.param == "local":
        yield None
        return
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=2, **options) as client:
        yield client


@pytest.fixture(scope="module")
def frame():
    values = np.random.default_rng(0).random((N_ROWS, 6))
    frame = pd.DataFrame(values, columns=list("abcdef"))
    return frame.assign(key=frame.index, y=(frame["a"] > 0.3) * 1)


def make_merged_frame(frame):
    features = dd.from_pandas(frame.drop(columns="y").sample(frac=1, random_state=0), 4, sort=False)
    return features.merge(dd.from_pandas(frame[["key", "y"]], 4), on="key")


def assert_zero_training_error(X, y):
    model = mb.AdaBoostClassifier(n_estimators=5).fit(X, y)
    result = mb.trace(model, X, y)
    assert (result.n_rows, result.error[-1]) == (N_ROWS, 0)


def test_columns_of_merged_frame_stay_aligned(client, frame):
    rows = make_merged_frame(frame)
    assert_zero_training_error(rows[["a", "b"]], rows["y"])
    assert_zero_training_error(rows.drop(columns="key"), "y")


def test_arrays_with_independent_shuffles_are_rejected(client, frame):
    rows = make_merged_frame(frame)
    with pytest.raises(mb.InputError, match="each repeat a Dask shuffle"):
        mb.AdaBoostClassifier().fit(rows[["a", "b"]].values, rows["y"].values)


def test_columns_of_parquet_datasets_stay_aligned(client, frame, tmp_path):
    dd.from_pandas(frame, 8).to_parquet(tmp_path / "all")
    dd.from_pandas(frame[["y"]], 8).to_parquet(tmp_path / "labels")
    rows = dd.read_parquet(tmp_path / "all")
    assert_zero_training_error(rows[["a", "b", "c"]], rows["y"])
    assert_zero_training_error(rows[["a", "b", "c"]], dd.read_parquet(tmp_path / "labels")["y"])


def test_nondeterministic_collection_is_rejected(client, frame):
    model = mb.AdaBoostClassifier(n_estimators=5, max_depth=2).fit(frame[["b", "c"]], frame["y"])
    rows = dd.from_pandas(frame, 3).map_partitions(
        lambda partition: partition.assign(b=np.random.default_rng().random(len(partition)))
    )
    with pytest.raises(mb.InputError, match="changed between two passes"):
        mb.AdaBoostClassifier().fit(rows, "y")
    with pytest.raises(mb.InputError, match="changed between two passes"):
        mb.trace(model, rows, "y", quantiles=np.linspace(0, 1, 21))


def test_dask_xgb_classifier_trace_equals_local_trace(client, frame):
    from xgboost import XGBClassifier
    from xgboost.dask import DaskXGBClassifier

    X, y = frame[["a", "b"]], frame["y"]
    model, dask_model = XGBClassifier(n_estimators=3).fit(X, y), DaskXGBClassifier()
    dask_model.load_model(model.get_booster().save_raw())
    np.testing.assert_array_equal(mb.trace(dask_model, X, y).error, mb.trace(model, X, y).error)
