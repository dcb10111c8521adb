"""The `export` command, compared with the estimator's export methods."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier

import marginboost as mb

from optional import onnxruntime, requires_onnxruntime


@pytest.fixture
def model(run, claims):
    run("fit train.csv --label claim --rounds 6 --depth 2 --algorithm real --save m.mboost")
    return mb.load("m.mboost")


@requires_onnxruntime
def test_onnx_export_is_truncated_at_round(run, claims, model):
    run("export m.mboost --output m.onnx --round 4")
    inputs = {
        "value": claims["value"].to_numpy(),
        "area": claims["area"].to_numpy(object),
        "exposure": claims["exposure"].to_numpy(float),
    }
    (actual,) = onnxruntime.InferenceSession("m.onnx").run(["probabilities"], inputs)
    np.testing.assert_allclose(actual, model.predict_proba(claims, at_round=4), rtol=1e-12)


def test_rules_are_printed_or_written(run, model):
    run("export m.mboost -o m.txt")
    assert run("export m.mboost").stdout == Path("m.txt").read_text() == f"{model.export_text()}\n"


def test_csv_export_equals_trees_to_frame(run, model):
    output = run("export m.mboost -o m.csv").stderr
    actual, expected = pd.read_csv("m.csv"), model.trees_to_frame()
    np.testing.assert_allclose(actual[["threshold", "value"]], expected[["threshold", "value"]])
    assert [*map(json.loads, actual["categories"].dropna())] == [*expected["categories"].dropna()]
    assert str(expected.attrs["intercept"][0]) in output


def test_invalid_export_writes_no_file(run_failing, claims, model):
    lightgbm_model = LGBMClassifier(n_estimators=1, verbose=-1, n_jobs=1)
    lightgbm_model.fit(claims[["value"]], claims["claim"]).booster_.save_model("other.model")
    assert "own models" in run_failing("export other.model -o m.onnx")
    assert "must end in" in run_failing("export m.mboost -o m.pmml")
    assert "no round 7" in run_failing("export m.mboost -o m.onnx --round 7")
    assert "absent.mboost" in run_failing("export absent.mboost -o m.onnx")
    assert not Path("m.onnx").exists()
