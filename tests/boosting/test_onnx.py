"""Exported models, run in onnxruntime."""

import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.naive_bayes import GaussianNB

import marginboost as mb

from mixed import FRAME, MODEL_CASES, fit_mixed_model
from optional import onnxruntime, requires_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_onnx_matches(model, X, inputs, path):
    model.to_onnx(path)
    onnx.checker.check_model(str(path), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    labels, probabilities, scores = onnxruntime.InferenceSession(path, options).run(None, inputs)
    expected = model.to_ensemble().scores(X)
    np.testing.assert_allclose(scores, expected, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(probabilities, model.predict_proba(X), rtol=1e-10)
    assert labels.tolist() == model.predict(X).tolist()


@pytest.mark.parametrize("case", MODEL_CASES)
@requires_onnxruntime
def test_onnx_handles_text_codes_dates_missing_and_unseen_categories(case, tmp_path):
    X = FRAME.astype({"code": float})
    X.loc[::7, ["town", "code"]] = ["Derry", 1000]
    X.loc[::11, ["code", "day"]] = [np.nan, pd.NaT]
    X.loc[::13, "size"] = np.inf
    inputs = {name: X[name].to_numpy() for name in ("size", "code", "label")}
    inputs["town"] = X["town"].fillna("").to_numpy(object)
    inputs["day"] = ((X["day"] - pd.Timestamp(0)) / pd.Timedelta(1, "us")).to_numpy()
    assert_onnx_matches(fit_mixed_model(case, n_estimators=20), X, inputs, tmp_path / "model.onnx")


@requires_onnxruntime
@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 3, 40, 90]))
def test_onnx_matches_for_a_matrix_with_a_categorical_column(tmp_path_factory, seed, n_categories):
    rng = np.random.default_rng(seed)
    X = np.column_stack([rng.normal(size=300), rng.integers(n_categories, size=300) / 2])
    X[rng.random(X.shape) < 0.1] = np.nan
    options = {"max_depth": int(rng.integers(1, 6)), "algorithm": "real", "calibration": None}
    model = mb.AdaBoostClassifier(n_estimators=4, categorical_features=[1], **options)
    model.fit(X[:200], rng.integers(2 + seed % 2, size=200))
    assert_onnx_matches(model, X, {"X": X}, tmp_path_factory.getbasetemp() / "model.onnx")


@pytest.mark.parametrize(
    ("values", "y"),
    [
        ([1.0, np.nextafter(1, 2), 2], [0, 1, 1]),  # float32 would merge the first two.
        ([0, 0, 0], [0, 0, 1]),
        ([0, 0, 0], ["a", "b", "c"]),
        ([0, 1, 2], [7, 7, 7]),
    ],
)
@requires_onnxruntime
def test_onnx_matches_for_degenerate_data(values, y, tmp_path):
    X = np.array(values, float)[:, None]
    assert_onnx_matches(mb.AdaBoostClassifier().fit(X, y), X, {"X": X}, tmp_path / "model.onnx")


@requires_onnxruntime
def test_all_missing_text_column_has_string_input(tmp_path):
    X = pd.DataFrame({"x": [0.0, 1, 2], "payer": pd.Categorical([None] * 3, ["a"])})
    inputs = {"x": X["x"].to_numpy(), "payer": np.array(["", "a", "b"], object)}
    model = mb.AdaBoostClassifier().fit(X, [0, 1, 1])
    assert_onnx_matches(model, X, inputs, tmp_path / "model.onnx")


@requires_onnxruntime
def test_na_values_of_the_training_file_are_missing(tmp_path):
    X = np.array([[-999.0], [-2000], [0], [np.nan], [5]])
    (tmp_path / "rows.csv").write_text("x,y\n-999,1\n-2000,0\n0,0\n-999,1\n5,0\n")
    model = mb.AdaBoostClassifier().fit(mb.DataFile(tmp_path / "rows.csv", missing=["-999"]), "y")
    assert model.predict(X).tolist() == [1, 0, 0, 1, 0]
    assert_onnx_matches(model, X, {"X": X}, tmp_path / "model.onnx")


def test_unsupported_export_raises_and_writes_no_file(tmp_path, monkeypatch):
    X, y = [[0], [1], [2], [3]], [0, 0, 1, 1]
    with pytest.raises(mb.InputError, match="AdaBoost of GaussianNB"):
        mb.AdaBoostClassifier(GaussianNB()).fit(X, y).to_onnx(tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(mb.InputError, match=r"marginboost\[onnx\]"):
        mb.AdaBoostClassifier().fit(X, y).to_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@requires_onnxruntime
def test_nested_categorical_splits_keep_their_classes(tmp_path):
    """onnxruntime merges such splits if their leaves hold the same value, as all votes do."""
    for seed in range(8):
        rng = np.random.default_rng(seed)
        codes = rng.integers(6, size=300)
        y = np.where(rng.random(300) < 0.9, codes, rng.integers(6, size=300))
        X = np.column_stack([np.zeros(300), codes])
        model = mb.AdaBoostClassifier(n_estimators=10, categorical_features=[1], calibration=None)
        assert_onnx_matches(model.fit(X, y), X, {"X": X}, tmp_path / "model.onnx")


@requires_onnxruntime
def test_padded_categories_match_as_in_a_file(tmp_path):
    regions = np.array([" north", " new  york ", "e\u0301st  ", "", "  ", "west"] * 5, object)
    y = np.tile([0, 1, 2, 3, 3, 4], 5)
    pd.DataFrame({"region": regions, "y": y}).to_csv(path := tmp_path / "rows.csv", index=False)
    model = mb.AdaBoostClassifier().fit(path, "y")
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert (
        session.run(None, {"region": regions})[0].tolist()
        == model.predict(path).tolist()
        == y.tolist()
    )
    assert session.run(None, {"region": regions[3:5]})[0].tolist() == [3, 3]


@requires_onnxruntime
def test_predicted_label_uses_cutoff(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    model = mb.AdaBoostClassifier(cutoff=0.2).fit(X, (X[:, 0] + rng.normal(size=300) > 0) * 1)
    assert_onnx_matches(model, X, {"X": X}, tmp_path / "model.onnx")
