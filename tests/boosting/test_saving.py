import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb

FIXTURES = Path(__file__).parent / "fixtures"
FRAME = pd.DataFrame(
    {
        "größe": [1.5, np.nan, -np.inf, 4, 5, 6, 7, 8, 9] * 2,
        "town": ["a", "b", None, "c", "a", "b", "c", "a", "é"] * 2,
        "day": pd.date_range("2024-01-01", periods=18),
    }
)
LABELS = list("xyzxxyzzyyxzxzyxyz")


@pytest.fixture
def saved_path(tmp_path):
    model = mb.AdaBoostClassifier(n_estimators=8, max_depth=2).fit(FRAME, LABELS)
    model.save(tmp_path / "model.mboost")
    return tmp_path / "model.mboost"


def rewrite_member(path, member, mutate):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = mutate(members[member])
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def as_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {"algorithm": "real", "class_weight": {"x": 2}},
        {"max_features": np.int64(2), "random_state": 3},
    ],
)
def test_loaded_model_is_bit_identical(options, tmp_path):
    model = mb.AdaBoostClassifier(n_estimators=8, max_depth=2, **options).fit(FRAME, LABELS)
    model.save(tmp_path / "model.mboost")
    loaded_model = mb.load(tmp_path / "model.mboost")
    assert loaded_model.get_params() == model.get_params()
    assert loaded_model.predict_proba(FRAME).tobytes() == model.predict_proba(FRAME).tobytes()
    for name in (
        "classes_",
        "alphas_",
        "estimator_errors_",
        "feature_names_in_",
        "feature_importances_",
    ):
        np.testing.assert_array_equal(getattr(loaded_model, name), getattr(model, name))
    trace_from_path = mb.trace(tmp_path / "model.mboost", FRAME, LABELS)
    np.testing.assert_array_equal(trace_from_path.exp_loss, mb.trace(model, FRAME, LABELS).exp_loss)


def test_decision_tree_estimator_is_saved_as_tree_limits(tmp_path):
    mb.AdaBoostClassifier(DecisionTreeClassifier(max_depth=2)).fit(FRAME, LABELS).save(
        tmp_path / "m"
    )
    assert mb.load(tmp_path / "m").max_depth == 2


def test_is_log_odds_flag_is_saved(tmp_path):
    y = np.array(LABELS) == "x"
    mb.AdaBoostClassifier(algorithm="arc-gv").fit(FRAME, y).save(tmp_path / "m")
    with pytest.raises(mb.InputError, match="log-odds"):
        mb.trace(mb.load(tmp_path / "m"), FRAME, y, cutoff=0.2)


def test_version_1_file_loads():
    expected = json.loads((FIXTURES / "version-1.json").read_text())
    model = mb.load(FIXTURES / "version-1.mboost")
    assert model.decision_function(FRAME).tolist() == expected["scores"]
    assert model.estimator_errors_.tolist() == expected["errors"]
    assert model.feature_names_in_.tolist() == list(FRAME)
    assert (model.classes_.tolist(), model.max_depth) == (["x", "y", "z"], 2)


def test_later_version_raises_upgrade_error(saved_path):
    rewrite_member(
        saved_path, "marginboost.json", lambda text: text.replace(b'"version": ', b'"version": 9')
    )
    with pytest.raises(mb.InputError, match="Upgrade"):
        mb.load(saved_path)


@pytest.mark.parametrize(
    ("member", "mutate"),
    [
        ("forest/left.npy", lambda array: array + 1),
        ("forest/feature.npy", lambda array: np.where(array < 0, array, 99)),
        ("forest/category_set.npy", lambda array: array + 99),
        ("forest/tree_start.npy", lambda array: array[:-1]),
        ("leaves/output.npy", lambda array: array + 3),
        ("forest/feature.npy", lambda array: array.astype(np.int64) + 2**32),
        ("forest/left.npy", lambda array: array + 0.5),
        ("forest/set_members.npy", lambda array: array + 50),
        ("forest/category_set.npy", lambda array: array * 0 - 1),
        ("forest/cover.npy", lambda array: np.where(array < 1, array / 2, array)),
        ("forest/cover.npy", lambda array: array * 0),
        ("leaves/value.npy", lambda array: array * 1e307),
        ("leaves/value.npy", lambda array: array[1:]),
        ("leaves/value.npy", lambda array: array.astype(object)),
    ],
)
def test_corrupt_array_raises(saved_path, member, mutate):
    rewrite_member(saved_path, member, lambda content: as_npy(mutate(np.load(io.BytesIO(content)))))
    with pytest.raises(mb.InputError, match="malformed"):
        mb.load(saved_path)


@pytest.mark.parametrize(
    "overrides",
    [
        {"classes": [False]},
        {"classes": [0, "a"]},
        {"classes": "ab"},
        {"names": [1, 2, 3]},
        {"names": ["a", "a", "b"]},
        {"names": []},
        {"temperature": 1e-320},
        {"cutoff": 1.5},
        {"early_stopping_round": 99},
    ],
    ids=str,
)
def test_invalid_header_raises(overrides, tmp_path):
    path = tmp_path / "model.mboost"
    mb.AdaBoostClassifier(n_estimators=4).fit(FRAME, np.array(LABELS) == "x").save(path)
    rewrite_member(path, "marginboost.json", lambda text: json.dumps(json.loads(text) | overrides))
    with pytest.raises(mb.InputError, match="malformed"):
        mb.load(path)


def test_single_class_model_loads(tmp_path):
    mb.AdaBoostClassifier().fit(FRAME, ["x"] * 18).save(tmp_path / "model.mboost")
    assert set(mb.load(tmp_path / "model.mboost").predict(FRAME)) == {"x"}


def test_cutoff_is_saved_and_can_be_changed(tmp_path):
    y = np.array(LABELS) == "x"
    mb.AdaBoostClassifier(n_estimators=4, cutoff=0.2).fit(FRAME, y).save(tmp_path / "model.mboost")
    model = mb.load(tmp_path / "model.mboost")
    proba = model.predict_proba(FRAME)[:, 1]
    assert model.predict(FRAME).tolist() == (proba > 0.2).tolist() != (proba > 0.5).tolist()
    assert model.score(FRAME, y) == np.mean((proba > 0.2) == y)
    assert model.set_params(cutoff=None).predict(FRAME).tolist() == (proba > 0.5).tolist()


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.99])
def test_truncated_file_raises(saved_path, fraction):
    content = saved_path.read_bytes()
    saved_path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(mb.InputError, match="cut off"):
        mb.load(saved_path)


def test_failed_save_keeps_old_file_and_leaves_no_temporary_file(saved_path, monkeypatch):
    original_bytes, model = saved_path.read_bytes(), mb.load(saved_path)

    def raise_interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(saved_path)
    assert saved_path.read_bytes() == original_bytes
    assert list(saved_path.parent.iterdir()) == [saved_path]


def test_save_rejects_sklearn_learner(tmp_path):
    model = mb.AdaBoostClassifier(GaussianNB()).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    with pytest.raises(mb.InputError, match="skops"):
        model.save(tmp_path / "model.mboost")
