import gzip
import io
import pickle
import tarfile

import lightgbm as lgb
import numpy as np
import pytest
import skops.io
import xgboost as xgb
from imported import make_numeric_data
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import marginboost as mb
from marginboost.importers import containers

X, y = make_numeric_data()
XGBOOST = xgb.XGBClassifier(n_estimators=40, early_stopping_rounds=3, learning_rate=1, n_jobs=1)
XGBOOST.fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])], verbose=False)
LIGHTGBM = lgb.LGBMClassifier(n_estimators=3, class_weight={1: 3}, verbose=-1, n_jobs=1).fit(X, y)
PIPELINE = make_pipeline(StandardScaler(), xgb.XGBClassifier(n_estimators=3, n_jobs=1)).fit(X, y)
LIGHTGBM_TEXT = LIGHTGBM.booster_.model_to_string().encode()


def make_manifest(flavor, filename):
    key = "pickled_model" if flavor == "sklearn" else "data"
    return (
        "flavors:\n  python_function:\n    env:\n      conda: conda.yaml\n"
        f"  {flavor}:\n    code: null\n    {key}: {filename}\nmlflow_version: 3.19.0\n"
    ).encode()


def write_archive(directory, members):
    with tarfile.open(path := directory / "model.tar.gz", "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def assert_same_probabilities(loaded, model):
    expected = model.predict_proba(X)[:, 1]
    np.testing.assert_allclose(mb.margins(loaded, X).probability, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("flavor", "model", "content"),
    [
        ("lightgbm", LIGHTGBM, LIGHTGBM_TEXT),
        ("lightgbm", LIGHTGBM, skops.io.dumps(LIGHTGBM)),
        ("sklearn", PIPELINE, skops.io.dumps(PIPELINE)),
        ("xgboost", XGBOOST, skops.io.dumps(XGBOOST)),
    ],
    ids=["text", "skops", "pipeline", "early-stopped"],
)
def test_mlflow_model_loads_without_native_parser(flavor, model, content, tmp_path, monkeypatch):
    monkeypatch.delattr(lgb.Booster, "__setstate__")
    monkeypatch.delattr(xgb.Booster, "__setstate__")
    files = {"MLmodel": make_manifest(flavor, "model.bin"), "model.bin": content}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    members = {f"./run/{name}": data for name, data in files.items()} | {"old": LIGHTGBM_TEXT}
    for path in (tmp_path, tmp_path / "MLmodel", write_archive(tmp_path, members)):
        assert_same_probabilities(mb.load(path), model)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (make_manifest("keras", "model"), "flavors 'python_function', 'keras'"),
        (make_manifest("xgboost", "../model.ubj"), "outside"),
        (make_manifest("xgboost", "model.ubj"), r"model\.ubj.*No such file"),
        (b"", "flavors none"),
    ],
)
def test_invalid_mlflow_directory_is_rejected(manifest, message, tmp_path):
    (tmp_path / "MLmodel").write_bytes(manifest)
    with pytest.raises(mb.InputError, match=message):
        mb.load(tmp_path)


def test_advice_for_untrusted_skops_file_works(tmp_path):
    model = make_pipeline(FunctionTransformer(np.nan_to_num), *PIPELINE[1:]).fit(X, y)
    skops.io.dump(model, path := tmp_path / "model.skops")
    with pytest.raises(mb.InputError, match=r"nan_to_num.*get_untrusted_types\(file=path\)"):
        mb.load(path)
    loaded = skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
    assert_same_probabilities(loaded, model)


def test_archive_member_is_found_by_content_and_not_extracted(tmp_path):
    (directory := tmp_path / "inner").mkdir()
    others = {"code/requirements.txt": b"catboost\n", "settings.json": b'{"depth": 3}', "log": b""}
    path = write_archive(directory, others | {str(tmp_path / "model"): LIGHTGBM_TEXT})
    assert_same_probabilities(path, LIGHTGBM)
    assert set(tmp_path.rglob("*")) == {directory, path}


def test_pickle_in_archive_requires_allow_pickle(tmp_path):
    path = write_archive(tmp_path, {"xgboost-model": pickle.dumps(XGBOOST)})
    with pytest.raises(mb.InputError, match=r"tar.gz/xgboost-model.*allow_pickle=True"):
        mb.load(path)
    assert_same_probabilities(mb.load(path, allow_pickle=True), XGBOOST)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a": LIGHTGBM_TEXT, "b": LIGHTGBM_TEXT}, "several model files: 'a', 'b'"),
        ({"notes.txt": b"text"}, r"no model file.*notes\.txt"),
        ({"xgboost-model": b"binf" + bytes(200)}, "old binary format"),
        ({"zeros": bytes(200_000)}, "more than the limit"),
    ],
)
def test_invalid_archive_is_rejected(members, message, tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_UNPACKED_BYTES", 100_000)
    with pytest.raises(mb.InputError, match=message):
        mb.load(write_archive(tmp_path, members))


def test_truncated_archive_is_rejected(tmp_path):
    content = write_archive(tmp_path, {"model": LIGHTGBM_TEXT}).read_bytes()
    for truncated in (content[:-100], gzip.decompress(content)[:1000]):
        (tmp_path / "model").write_bytes(truncated)
        with pytest.raises(mb.InputError, match="Cannot read the model"):
            mb.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (gzip.compress(b"X\n\0\0\0\3\0\4\5\0"), r"\.rds.*xgb\.save"),
    ],
)
def test_error_names_pointer_and_r_file(content, message, tmp_path):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(mb.InputError, match=message):
        mb.load(tmp_path / "model")


def test_early_stopped_booster_file_names_both_rounds(tmp_path):
    XGBOOST.get_booster().save_model(path := tmp_path / "model.json")
    model, best_round = mb.load(path), XGBOOST.best_iteration + 1
    expected = f"round {best_round} in R, but the last round, {model.n_rounds},"
    assert any(expected in caveat for caveat in model.info.list_caveats())
    assert_same_probabilities(mb.deploy_at_round(model, best_round), XGBOOST)


def test_live_model_is_deployed_at_any_round():
    n_rounds = mb.import_model(XGBOOST).n_rounds
    for number in (1, n_rounds):
        model = pickle.loads(pickle.dumps(mb.deploy_at_round(XGBOOST, number)))
        result = mb.margins(model, X, y)
        assert (result.round, model.n_rounds) == (number, n_rounds)
        np.testing.assert_array_equal(result.raw, mb.margins(XGBOOST, X, y, at_round=number).raw)
    with pytest.raises(mb.InputError, match="no round 99"):
        mb.deploy_at_round(XGBOOST, 99)
