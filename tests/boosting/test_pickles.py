"""Estimators stored by earlier releases load unchanged. Never regenerate these fixtures."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import marginboost as mb

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FIXTURES = Path(__file__).parent / "fixtures"
ROW = np.arange(120)
X_NUMERIC = pd.DataFrame({"a": ROW * 37 % 101 / 10, "b": ROW * 53 % 89 / 10})
X_MIXED = X_NUMERIC.assign(
    a=X_NUMERIC["a"].where(ROW % 9 > 0),
    town=np.array(["x", "y", None, "é", "z"])[ROW * 7 % 5],
    day=pd.date_range("2024-01-01", periods=120),
)
SCORE = X_NUMERIC["a"] + X_NUMERIC["b"] + 4 * (ROW % 5 == 1) + 3 * (ROW > 70) + ROW * 13 % 4
LABELS = np.array(["low", "mid", "top"])[np.digitize(SCORE, [10, 15])]
CASES = {
    "trees": (X_MIXED, LABELS),
    "learner-discrete": (X_NUMERIC, LABELS),
    "learner-real": (X_NUMERIC, LABELS == "top"),
}


def compute_outputs(model, X, y):
    return {
        "scores": model.decision_function(X[::15]),
        "probabilities": model.predict_proba(X[::15]),
        "alphas": model.alphas_,
        "errors": model.estimator_errors_,
        "validation_errors": model.validation_errors_,
        "importances": getattr(model, "feature_importances_", np.empty(0)),
        "exp_loss": mb.trace(model, X, y).exp_loss,
    }


def collect_attributes(model, X):
    return {
        "labels": model.predict(X[::15]).tolist(),
        "classes": model.classes_.tolist(),
        "features": model.feature_names_in_.tolist(),
        "rounds": [model.n_estimators_, len(model.estimators_)],
        "stop_reason": model.stop_reason_,
    }


def continue_fit(model, X, y):
    params = {"n_estimators": model.n_estimators_ + 3, "n_iter_no_change": None}
    return model.set_params(warm_start=True, **params).fit(X, y)


def load_format_1(name):
    expected = json.loads((FIXTURES / "pickles-1.json").read_text())[name]
    return pickle.loads((FIXTURES / f"{name}-1.pickle").read_bytes()), expected


@pytest.mark.parametrize("name", CASES)
def test_format_1_reproduces_stored_outputs(name):
    model, expected = load_format_1(name)
    X, y = CASES[name]
    assert collect_attributes(model, X) == expected["facts"]
    for key, values in compute_outputs(model, X, y).items():
        np.testing.assert_allclose(values, expected[key], rtol=1e-9, atol=1e-12, err_msg=key)
    assert repr(model).startswith("AdaBoostClassifier(")


@pytest.mark.parametrize("name", CASES)
def test_format_1_supports_warm_start(name):
    model, expected = load_format_1(name)
    model = continue_fit(model, *CASES[name])
    np.testing.assert_allclose(model.alphas_, expected["warm_alphas"], rtol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_format_1_can_be_pickled_again(name):
    model, expected = load_format_1(name)
    assert (
        collect_attributes(pickle.loads(pickle.dumps(model)), CASES[name][0]) == expected["facts"]
    )


def test_format_1_tree_model_can_be_saved(tmp_path):
    model, expected = load_format_1("trees")
    model.save(tmp_path / "model.mboost")
    loaded_model = mb.load(tmp_path / "model.mboost")
    assert collect_attributes(loaded_model, X_MIXED) == expected["facts"]
    assert loaded_model.predict_proba(X_MIXED).tobytes() == model.predict_proba(X_MIXED).tobytes()
    assert loaded_model.get_params() == model.get_params()


# The training data of the estimators in the fixtures of formats 2 and 3.
ALL_CASES = CASES | {
    "binary": (X_MIXED, LABELS == "top"),
    "stopped": (X_MIXED, LABELS),
    "file": (X_MIXED.assign(b=X_MIXED["b"].where(ROW % 11 > 0, -999)), LABELS),
}


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*-[23].[pm]*")), ids=lambda path: path.name)
def test_formats_2_and_3_reproduce_stored_outputs(path, tmp_path):
    name, version = path.stem.rsplit("-", 1)
    expected = json.loads((FIXTURES / f"pickles-{version}.json").read_text())[name]
    X, y = ALL_CASES[name]
    models = [pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else mb.load(path)]
    if not name.startswith("learner"):
        models[0].save(tmp_path / "again.mboost")
        models.append(mb.load(tmp_path / "again.mboost"))
    for model in models:
        assert collect_attributes(model, X) == expected["facts"]
        assert model.temperature_ == expected["temperature"]
        for key, values in compute_outputs(model, X, y).items():
            np.testing.assert_allclose(values, expected[key], rtol=1e-9, atol=1e-12, err_msg=key)
