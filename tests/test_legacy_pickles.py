"""Imported models and reviews that were pickled under former module names still load.

The fixtures were written by earlier releases. Never regenerate them.
"""

import html
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import marginboost as mb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Newer libraries warn on loading.

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED_BY_LIBRARY = json.loads((FIXTURES / "imported.json").read_text())
ROW_INDEX = np.arange(60)
X = pd.DataFrame({"a": ROW_INDEX * 37 % 101 / 10, "b": ROW_INDEX * 53 % 89 / 10})
X["town"] = pd.Categorical(np.array(["x", "y", "z"])[ROW_INDEX % 3])


def load_and_round_trip(name):
    """Return a fixture's object, and the result of pickling and loading it again."""
    unpickled_object = pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())
    return unpickled_object, pickle.loads(pickle.dumps(unpickled_object))


@pytest.mark.parametrize("name", EXPECTED_BY_LIBRARY)
def test_imported_model_has_its_recorded_scores(name):
    if name == "catboost":
        pytest.importorskip("catboost")
    expected = EXPECTED_BY_LIBRARY[name]
    for model in load_and_round_trip(f"imported-{name}"):
        scores = model.scores(X[expected["columns"]][::10])
        np.testing.assert_allclose(scores.ravel(), expected["scores"], rtol=1e-9)


def assert_contains(actual, expected):
    """Assert that two JSON values are equal, except that objects in `actual` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def test_review_has_its_recorded_findings_and_can_be_saved(tmp_path):
    expected = json.loads((FIXTURES / "review.json").read_text())["json"]
    for review in load_and_round_trip("review"):
        assert_contains(json.loads(review.to_json()), expected)
        assert review.checks["skill"].reason is None
        text = " ".join(str(review).split())
        page = html.unescape(review.save(tmp_path / "review.html").read_text("utf-8"))
        assert expected["verdict"] in text
        assert expected["verdict"] in page
        for check in expected["checks"].values():
            assert check["sentence"] in page
            assert check["status"] == "pass" or f"{check['sentence']} {check['advice']}" in text


def test_weak_segments_have_their_recorded_text_and_rows():
    expected = json.loads((FIXTURES / "weak-segments.json").read_text())
    for segments in load_and_round_trip("weak-segments"):
        assert str(segments) == expected["text"]
        assert segments[0].mask(X).tolist() == expected["mask"]


@pytest.mark.parametrize("name", ["imported-lightgbm", "review"])
def test_pickle_loads_before_package_is_imported(name):
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))).__name__)"
    command = [sys.executable, "-c", code, FIXTURES / f"{name}.pickle"]
    assert hasattr(mb, subprocess.check_output(command, text=True).strip())
