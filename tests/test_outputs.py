"""Outputs never overwrite an input, and results can be pickled."""

import errno
import os
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

import marginboost as mb


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    return X.assign(y=(X["a"] + rng.normal(size=300) > 0).astype(int))


@pytest.mark.parametrize("name", ["rows.csv", "model.json", "link"])
@pytest.mark.parametrize("writer", ["review", "report", "save", "to_onnx"])
def test_output_path_does_not_overwrite_input_file(name, writer, frame, tmp_path):
    data_file, model_file = tmp_path / "rows.csv", tmp_path / "model.json"
    frame.to_csv(data_file, index=False)
    xgb.XGBClassifier(n_estimators=3).fit(frame[["a", "b"]], frame["y"]).save_model(model_file)
    (tmp_path / "link").symlink_to(data_file)
    estimator = mb.AdaBoostClassifier(n_estimators=3).fit(data_file, "y")
    trace = mb.trace(model_file, data_file, "y")
    write_output = {
        "review": lambda path: mb.review(model_file, label="y", test=data_file).save(path),
        "report": lambda path: mb.report(trace, path),
        "save": estimator.save,
        "to_onnx": estimator.to_onnx,
    }[writer]
    content = (tmp_path / name).read_bytes()
    with pytest.raises(mb.InputError, match="is also an input"):
        write_output(tmp_path / name)
    assert (tmp_path / name).read_bytes() == content


def test_only_save_may_overwrite_loaded_model_file(frame, tmp_path):
    path = tmp_path / "model.mboost"
    mb.AdaBoostClassifier(n_estimators=3).fit(frame, "y").save(path)
    model = mb.load(path)
    with pytest.raises(mb.InputError, match="is also an input"):
        model.to_onnx(path)
    model.set_params(warm_start=True, n_estimators=5).fit(frame, "y").save(path)
    assert len(mb.load(path)) == 5


def test_full_disk_error_names_the_file(frame, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = mb.AdaBoostClassifier(n_estimators=3).fit(frame, "y")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*model\.mboost"):
        model.save(tmp_path / "model.mboost")
    assert not list(tmp_path.iterdir())


def test_every_result_pickles(frame):
    model = mb.AdaBoostClassifier(n_estimators=5).fit(frame, "y")
    margins, trace = mb.margins(model, frame, "y"), mb.trace(model, frame, "y")
    contributions = mb.contributions(model, frame, "y")
    for result in (
        margins,
        trace,
        contributions,
        mb.compare(mb.Margins.from_raw([-0.3, 0.4]), mb.Margins.from_raw([0.3, 0.4])),
        mb.compare(trace, trace),
        mb.compare(contributions, contributions),
        mb.diagnose(model, frame, "y"),
        mb.crossings(model, frame, "y"),
        mb.weak_segments(model, frame, "y"),
        mb.review(model, label="y", test=frame),
    ):
        assert str(pickle.loads(pickle.dumps(result))) == str(result)


@pytest.mark.filterwarnings("ignore:The model never predicts")
def test_predict_does_not_allocate_the_full_score_matrix():
    X, y = np.arange(1000.0)[:, None], np.arange(1000) // 2
    model = mb.AdaBoostClassifier(n_estimators=1, calibration=None, n_jobs=1).fit(X, y)
    X_tiled = np.tile(X, (100, 1))
    tracemalloc.start()
    try:
        labels = model.predict(X_tiled)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(labels, np.tile(model.predict(X), 100))
    assert peak_bytes < 100_000 * 500 * 8 / 4


def test_resaved_model_file_is_protected_from_overwrite(frame, tmp_path):
    path = tmp_path / "model.mboost"
    mb.AdaBoostClassifier(n_estimators=3).fit(frame, "y").save(path)
    model = mb.load(path)
    model.save(path)
    with pytest.raises(mb.InputError, match="is also an input"):
        mb.report(mb.trace(model, frame, "y"), path)
