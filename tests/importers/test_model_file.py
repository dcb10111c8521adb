import json
import os
import pickle
import re
import subprocess
import sys
from contextlib import suppress

import joblib
import lightgbm as lgb
import numpy as np
import pytest
import skops.io
import xgboost as xgb
from imported import make_mixed_data
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomTreesEmbedding,
)
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

import marginboost as mb

from optional import catboost, imblearn, requires_catboost, requires_imblearn

X, y = make_mixed_data(3)
X_NUMERIC = X[["net income", "flag"]]
STANDALONE_FORMATS = [
    "xgboost.json",
    "xgboost.ubj",
    "lightgbm.txt",
    pytest.param("catboost.json", marks=requires_catboost),
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    model = xgb.XGBClassifier(n_estimators=2, max_depth=2, enable_categorical=True).fit(X, y)
    model.save_model(directory / "xgboost.json")
    model.save_model(directory / "xgboost.ubj")
    model = lgb.LGBMClassifier(n_estimators=2, num_leaves=4, verbose=-1).fit(X, y)
    model.booster_.save_model(directory / "lightgbm.txt")
    model = catboost.CatBoostClassifier(iterations=2, depth=2, verbose=0, allow_writing_files=False)
    model.fit(X_NUMERIC, y).save_model(str(directory / "catboost.json"), format="json")
    model.save_model(str(directory / "catboost.cbm"))
    skops.io.dump(AdaBoostClassifier(n_estimators=2).fit(X_NUMERIC, y), directory / "sklearn.skops")
    return directory


def write_model(content, directory):
    (directory / "model").write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / "model"


@pytest.mark.parametrize("name", STANDALONE_FORMATS)
def test_files_load_without_importing_native_library(name, model_directory):
    script = (
        "import sys, marginboost as mb\n"
        "print(mb.load(sys.argv[1]).n_rounds)\n"
        "print({'xgboost', 'lightgbm', 'catboost', 'sklearn', 'pandas'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, str(model_directory / name)]
    assert subprocess.check_output(command, text=True).splitlines() == ["2", "set()"]


@pytest.mark.parametrize(
    "name",
    [*STANDALONE_FORMATS, "sklearn.skops", pytest.param("catboost.cbm", marks=requires_catboost)],
)
def test_truncated_file_is_rejected(name, model_directory, tmp_path):
    content = (model_directory / name).read_bytes()
    lengths = np.linspace(0, len(content) - 3, 2 if name.endswith("cbm") else 60).astype(int)
    for length in lengths:
        if content[:length].rstrip().endswith(b"end of parameters"):
            continue  # A complete file, as LightGBM's command line writes it.
        with pytest.raises(mb.InputError):
            mb.load(write_model(content[:length], tmp_path))


def test_lightgbm_file_truncated_in_last_line_is_rejected(model_directory, tmp_path):
    head, key, _ = (model_directory / "lightgbm.txt").read_text().rpartition("pandas_categorical:")
    for key_prefix in (key[:5], key):
        with pytest.raises(mb.InputError, match="cut off"):
            mb.load(write_model(head + key_prefix, tmp_path))


@pytest.mark.parametrize("name", [*STANDALONE_FORMATS, "sklearn.skops"])
def test_corrupt_file_is_rejected_or_gives_finite_scores(name, model_directory, tmp_path):
    content, rng = (model_directory / name).read_bytes(), np.random.default_rng(0)
    number_spans = [match.span() for match in re.finditer(rb"\d+", content)]
    n_loaded = 0
    for trial in range(300):
        offset = rng.integers(len(content))
        (start, stop), replacement = (offset, offset + 1), rng.bytes(1)
        if trial % 2:
            start, stop = number_spans[rng.integers(len(number_spans))]
            replacement = rng.choice(
                [b"-1", b"0", b"1", b"7", b"9" * 10, b"9" * 30, b"1e999", b"null", b"[]"]
            )
        with suppress(mb.InputError):
            model = mb.load(write_model(content[:start] + replacement + content[stop:], tmp_path))
            assert np.isfinite(model.scores(X)).all()
            n_loaded += 1
    assert 0 < n_loaded < 300


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("left_children", 99, "child index"),
        ("right_children", 0, "cycle"),
        ("split_indices", 4, "feature index"),
        ("split_indices", -2, "feature index"),
    ],
)
def test_malformed_xgboost_tree_is_rejected(key, value, message, model_directory, tmp_path):
    content = json.loads((model_directory / "xgboost.json").read_text())
    content["learner"]["gradient_booster"]["model"]["trees"][1][key][0] = value
    with pytest.raises(mb.InputError, match=message):
        mb.load(write_model(json.dumps(content), tmp_path))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("left_child", 3, "child index"),
        ("left_child", -9, "child index"),
        ("left_child", 0, "cycle"),
        ("split_feature", 4, "feature index"),
        ("num_leaves", 10**12, "wrong length"),
    ],
)
def test_malformed_lightgbm_tree_is_rejected(key, value, message, model_directory, tmp_path):
    text = (model_directory / "lightgbm.txt").read_text()
    with pytest.raises(mb.InputError, match=message):
        mb.load(write_model(re.sub(rf"\n{key}=\S+", f"\n{key}={value}", text, count=1), tmp_path))


def test_non_model_file_is_rejected(tmp_path):
    for content, message in [
        ("", "not a model file"),
        ("a,b\n", "not a model"),
        ('{"a": 1}', "JSON"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            mb.load(write_model(content, tmp_path))
    with pytest.raises(mb.InputError, match="cut off, damaged"):
        mb.load(write_model('{"a":' + "[" * 100_000, tmp_path))
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(mb.InputError, match="Cannot read"):
            mb.load(path)


def make_encoding_pipeline(final_estimator):
    steps = (OneHotEncoder(), ["shop"]), (SimpleImputer(), ["flag"])
    return make_pipeline(make_column_transformer(*steps), final_estimator)


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (AdaBoostClassifier(n_estimators=2), X_NUMERIC),
        (AdaBoostClassifier(GaussianNB(), n_estimators=2), X_NUMERIC),
        pytest.param(
            imblearn.ensemble.RUSBoostClassifier(n_estimators=2, random_state=1),
            X_NUMERIC,
            marks=requires_imblearn,
        ),
        (GradientBoostingClassifier(n_estimators=2), X_NUMERIC),
        (HistGradientBoostingClassifier(max_iter=2), X),
        (make_encoding_pipeline(RandomForestClassifier(2)), X),
        (
            GridSearchCV(RandomForestClassifier(2), {"max_depth": [2]}, scoring="accuracy"),
            X_NUMERIC,
        ),
    ],
)
def test_skops_file_scores_equal_live_model_scores(model, rows, tmp_path):
    path = write_model(skops.io.dumps(model.fit(rows, y)), tmp_path)
    np.testing.assert_array_equal(mb.load(path).scores(rows), mb.import_model(model).scores(rows))


@pytest.mark.parametrize(("field", "message"), [("left_child", "child"), ("feature", "feature")])
def test_malformed_skops_tree_is_rejected(field, message, tmp_path):
    model = AdaBoostClassifier(n_estimators=2).fit(X_NUMERIC, y)
    model.estimators_[1].tree_.__getstate__()["nodes"][field][0] = 10**6
    with pytest.raises(mb.InputError, match=f"{message} index"):
        mb.load(write_model(skops.io.dumps(model), tmp_path))


@pytest.mark.parametrize(
    ("step", "message"),
    [(RandomTreesEmbedding(2), "cannot be checked"), (FunctionTransformer(os.getcwd), "getcwd")],
)
def test_skops_file_with_unverifiable_step_is_rejected(step, message, tmp_path):
    model = make_pipeline(step.fit(X_NUMERIC), AdaBoostClassifier(n_estimators=2).fit(X_NUMERIC, y))
    with pytest.raises(mb.InputError, match=message):
        mb.load(write_model(skops.io.dumps(model), tmp_path))


@pytest.mark.parametrize("compress", [0, 3, "gzip", "bz2", "xz", "lzma"])
def test_pickle_requires_allow_pickle(compress, tmp_path):
    model, path = AdaBoostClassifier(n_estimators=2).fit(X_NUMERIC, y), tmp_path / "model.json"
    joblib.dump(model, path, compress)
    for load_model in (mb.load, mb.import_model):
        with pytest.raises(mb.InputError, match=r"runs any code.*allow_pickle=True"):
            load_model(path)
    loaded_model = mb.load(path, allow_pickle=True)
    np.testing.assert_array_equal(loaded_model.scores(X), mb.import_model(model).scores(X))
    with pytest.raises(mb.InputError, match=r"Cannot unpickle|cut off"):
        mb.load(write_model(path.read_bytes()[:200], tmp_path), allow_pickle=True)


@pytest.mark.parametrize("protocol", range(6))
def test_rejected_pickle_executes_no_code(protocol, tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(mb.InputError, match="pickle"):
        mb.load(write_model(pickle.dumps(MakesDirectory(), protocol), tmp_path))
    assert not (tmp_path / "made").exists()
