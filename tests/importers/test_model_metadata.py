"""Importers use the metadata that a model records, and reject unsupported fields."""

import gzip
import json
import pickle
import re
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest
import sklearn
import skops.io
import xgboost as xgb
from imported import assert_same_scores, make_frame_variants, make_mixed_data, make_numeric_data
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb

from optional import catboost, requires_catboost

FIXTURES = Path(__file__).parent / "fixtures"
X, y = make_numeric_data()


def test_xgboost_1_file_preserves_missing_value_and_reports_no_early_stopping(tmp_path):
    rows = np.load(FIXTURES / "xgboost-1.7-missing.npz")
    path = FIXTURES / "xgboost-1.7-missing.json"
    model = mb.load(path)
    np.testing.assert_allclose(model.scores(rows["X"])[:, 0], rows["raw"] / 2, atol=1e-6)
    assert model.info.list_caveats() == ()
    content = path.read_text().replace('classes_\\": [0, 1]', 'classes_\\": [\\"no\\", \\"yes\\"]')
    (tmp_path / "labelled.json").write_text(content)
    assert mb.load(tmp_path / "labelled.json").classes == ("no", "yes")


def test_early_stopped_model_uses_native_prediction_round(tmp_path):
    wrapper = xgb.XGBClassifier(early_stopping_rounds=9, learning_rate=1, n_jobs=1)
    wrapper.fit(X, y, eval_set=[make_numeric_data(seed=1)], verbose=False).save_model(
        tmp_path / "m.json"
    )
    data = lgb.Dataset(X, y)
    lightgbm_booster = lgb.train(
        {"objective": "binary", "learning_rate": 0.9, "verbose": -1},
        data,
        valid_sets=[data.create_valid(*make_numeric_data(seed=1))],
        callbacks=[lgb.early_stopping(5, verbose=False)],
        keep_training_booster=True,
    )
    booster = wrapper.get_booster()
    for model, logits in [
        (wrapper, wrapper.predict(X, output_margin=True)),
        (tmp_path / "m.json", wrapper.predict(X, output_margin=True)),
        (booster, booster.inplace_predict(X, predict_type="margin")),
        (lightgbm_booster, lightgbm_booster.predict(X, raw_score=True)),
    ]:
        np.testing.assert_allclose(mb.import_model(model).scores(X)[:, 0], logits / 2, atol=1e-5)
        np.testing.assert_allclose(mb.margins(model, X, y).raw, (2 * y - 1) * logits / 2, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*never saw")
@pytest.mark.parametrize("estimator_class", [RandomForestClassifier, ExtraTreesClassifier])
def test_forests_with_categories(estimator_class, tmp_path):
    X, y = make_mixed_data()
    model = estimator_class(4, categorical_features=["city", "shop"], random_state=0).fit(X, y)
    skops.io.dump(model, tmp_path / "model")
    X_unseen = X.assign(city=X["city"].cat.rename_categories({"ely": "nowhere"}))
    for source in (model, tmp_path / "model"):
        for rows in (X, X_unseen):
            expected = 4 * np.diff(model.predict_proba(rows))
            np.testing.assert_allclose(mb.import_model(source).scores(rows), expected, atol=1e-12)
    assert_same_scores(model, X, *make_frame_variants(X))


@pytest.mark.parametrize("estimator_class", [AdaBoostClassifier, BaggingClassifier])
def test_trees_with_separate_category_encoders(estimator_class, tmp_path):
    X, y = make_mixed_data()
    X = X[["net income", "shop"]].to_numpy(float)
    tree = DecisionTreeClassifier(max_depth=2, categorical_features=[1])
    model = estimator_class(tree, n_estimators=5, random_state=0).fit(X, y)
    skops.io.dump(model, tmp_path / "model")
    for source in (model, tmp_path / "model"):
        assert ((mb.import_model(source).scores(X)[:, 0] > 0) == model.predict(X)).all()


def dump_edited_xgboost(edit):
    model = xgb.XGBClassifier(n_estimators=2).fit(X, y)
    document = json.loads(model.get_booster().save_raw("json"))
    edit(document["learner"]["gradient_booster"]["model"])
    return json.dumps(document)


def dump_lightgbm():
    return lgb.LGBMClassifier(n_estimators=2, verbose=-1).fit(X, y).booster_.model_to_string()


@pytest.mark.parametrize(
    ("dump_model", "name"),
    [
        (lambda: dump_edited_xgboost(lambda model: model.update(leaf_scale=2)), "'leaf_scale'"),
        (
            lambda: dump_edited_xgboost(lambda model: model["trees"][1].update(oblique=[])),
            "'oblique'",
        ),
        (
            lambda: dump_edited_xgboost(
                lambda model: model["trees"][0]["split_type"].__setitem__(0, 2)
            ),
            "2",
        ),
        (lambda: dump_lightgbm().replace("\nshrinkage=", "\noblique=1\nshrinkage="), "'oblique'"),
        (lambda: dump_lightgbm().replace("version=v4", "version=v5"), "'v5'"),
        (lambda: dump_lightgbm().replace("decision_type=2", "decision_type=18"), "4"),
    ],
)
def test_unsupported_field_or_node_type_is_rejected(dump_model, name, tmp_path):
    (tmp_path / "model").write_text(dump_model())
    with pytest.raises(mb.InputError, match=f"does not support: {name}"):
        mb.load(tmp_path / "model")


@requires_catboost
def test_unsupported_catboost_split_type_is_rejected(tmp_path):
    model = catboost.CatBoostClassifier(2, verbose=0, allow_writing_files=False).fit(X, y)
    model.save_model(str(path := tmp_path / "model"), format="json")
    path.write_text(path.read_text().replace('"FloatFeature"', '"Oblique"', 1))
    with pytest.raises(mb.InputError, match="does not support: 'Oblique'"):
        mb.load(path)


def test_unsupported_sklearn_node_field_is_rejected(monkeypatch):
    monkeypatch.setattr("marginboost.importers.sklearn.decision_trees._NODE_FIELDS", {"left_child"})
    with pytest.raises(mb.InputError, match=r"does not support: .*'impurity'"):
        mb.import_model(AdaBoostClassifier(n_estimators=2).fit(X, y))


def test_gzip_files_and_files_without_tree_sizes_load(tmp_path):
    text, document = dump_lightgbm(), dump_edited_xgboost(lambda _: None)
    for original, variant in [
        (text, re.sub(r"tree_sizes=.*\n", "", text).encode()),
        (text, gzip.compress(text.encode())),
        (document, gzip.compress(document.encode())),
    ]:
        (tmp_path / "plain").write_text(original)
        (tmp_path / "other").write_bytes(variant)
        scores = [mb.load(tmp_path / name).scores(X) for name in ("plain", "other")]
        np.testing.assert_array_equal(*scores)


def test_error_names_unsupported_file_format(tmp_path):
    (tmp_path / "old").write_bytes(bytes(136) + b"\x0f" + bytes(7) + b"binary:logistic\x06\0gbtree")
    with pytest.raises(mb.InputError, match=r"old binary format.*save it as JSON"):
        mb.load(tmp_path / "old")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("dump", [skops.io.dumps, pickle.dumps])
def test_error_reports_sklearn_version_mismatch(dump, tmp_path, monkeypatch):
    model = GradientBoostingClassifier(n_estimators=2).fit(X, y)
    del model._loss  # It had another name in version 1.0.
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.0.2")
        (tmp_path / "model").write_bytes(dump(model))
    with pytest.raises(mb.InputError, match=r"saved with scikit-learn 1\.0\.2.*Install that"):
        mb.load(tmp_path / "model", allow_pickle=True)


@pytest.mark.parametrize(
    "options", [{}, {"estimator": GaussianNB()}, {"estimator": GaussianNB(), "algorithm": "real"}]
)
def test_marginboost_estimator_loads_from_skops(options, tmp_path):
    model = mb.AdaBoostClassifier(n_estimators=3, **options).fit(X, y)
    skops.io.dump(model, tmp_path / "model")
    scores = mb.load(tmp_path / "model").scores(X)[:, 0]
    np.testing.assert_array_equal(scores, model.decision_function(X))


BOOSTER = GradientBoostingClassifier(n_estimators=9)


@pytest.mark.parametrize(
    "model",
    [
        FixedThresholdClassifier(BOOSTER),
        FixedThresholdClassifier(BOOSTER, threshold=0.3),
        FixedThresholdClassifier(BOOSTER, threshold=0.4, pos_label=0),
        FixedThresholdClassifier(BOOSTER, threshold=-0.7, response_method="decision_function"),
        FixedThresholdClassifier(AdaBoostClassifier(n_estimators=9), threshold=0.4),
        make_pipeline(StandardScaler(), FixedThresholdClassifier(BOOSTER, threshold=0.3)),
        TunedThresholdClassifierCV(make_pipeline(StandardScaler(), BOOSTER), cv=2, scoring="f1"),
    ],
)
def test_wrapper_threshold_becomes_cutoff(model):
    is_error = model.fit(X, y).predict(X) != y
    np.testing.assert_array_equal(mb.margins(model, X, y).is_error, is_error)
    assert mb.trace(model, X, y).error[-1] == pytest.approx(is_error.mean())
    assert mb.margins(model, X, y, cutoff=0.9).cutoff == 0.9


def test_unsupported_container_error_suggests_alternative():
    cv_result = lgb.cv(
        {"objective": "binary", "verbose": -1}, lgb.Dataset(X, y), 2, return_cvbooster=True
    )
    for model, suggestion in [
        (OneVsRestClassifier(BOOSTER).fit(X, y), "estimators_"),
        (cv_result["cvbooster"], "boosters"),
        (xgb.DMatrix(X, y), "the booster"),
    ]:
        with pytest.raises(mb.InputError, match=f"Pass .*{suggestion}"):
            mb.import_model(model)


@pytest.mark.parametrize(
    "container",
    [
        xgb.DMatrix,
        xgb.QuantileDMatrix,
        lgb.Dataset,
        pytest.param(catboost.Pool, marks=requires_catboost),
    ],
)
def test_native_dataset_as_input_is_rejected(container):
    model = xgb.XGBClassifier(n_estimators=2).fit(X, y)
    with pytest.raises(mb.InputError, match=f"X is a {container.__name__}.*Pass the data"):
        mb.trace(model, container(X, y), y)
