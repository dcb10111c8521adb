import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost as xgb
from imported import as_named_frame, make_numeric_data
from sklearn import ensemble, metrics
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from typer.testing import CliRunner

import marginboost as mb
from marginboost.cli.app import app
from marginboost.ensemble.export.writers import to_text
from marginboost.ensemble.storage import write_model

from optional import catboost, requires_catboost

X, y = make_numeric_data(n_rows=600)
METHODS = ["sigmoid", "isotonic", "temperature"]


def compute_logistic_gradients(labels, raw):
    proba = 1 / (1 + np.exp(-raw))
    return proba - labels, proba * (1 - proba)


def make_xgboost(**parameters):
    return xgb.XGBClassifier(**{"n_estimators": 8, "max_depth": 3, "n_jobs": 1} | parameters)


def make_lightgbm(**parameters):
    return lgb.LGBMClassifier(n_estimators=8, num_leaves=6, verbose=-1, n_jobs=1, **parameters)


def fit_frozen(booster, method, X=X, y=y):
    booster = clone(booster).fit(X[:300], y[:300])
    return CalibratedClassifierCV(FrozenEstimator(booster), method=method).fit(X[300:], y[300:])


def assert_deployed_predictions(wrapper, X, y, model=None):
    model = pickle.loads(pickle.dumps(mb.import_model(model or wrapper)))
    expected = wrapper.predict_proba(X)
    # XGBoost's float32 softmax is reproduced only to its last bit.
    atol = 1e-5 if "multi:" in model.info.kind else 1e-9
    np.testing.assert_allclose(model.live.calibrator(X, 2), expected, rtol=0, atol=atol)
    result, predictions = mb.margins(model, X, y), wrapper.predict(X)
    np.testing.assert_array_equal(result.to_frame()["prediction"], predictions)
    np.testing.assert_array_equal(result.is_error, predictions != y)


BOOSTERS = {
    "xgboost": make_xgboost(),
    "lightgbm": make_lightgbm(),
    "gradient": ensemble.GradientBoostingClassifier(n_estimators=5),
    "histogram": ensemble.HistGradientBoostingClassifier(max_iter=4, max_depth=3),
    "adaboost": ensemble.AdaBoostClassifier(n_estimators=6, random_state=0),
    "forest": ensemble.RandomForestClassifier(5, max_depth=3, random_state=0),
    "marginboost": mb.AdaBoostClassifier(n_estimators=6),
}


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", BOOSTERS)
def test_predictions_equal_those_of_frozen_wrapper(name, method, n_classes):
    X, y = make_numeric_data(n_classes, n_rows=600)
    assert_deployed_predictions(fit_frozen(BOOSTERS[name], method, X, y), X, y)


@pytest.mark.parametrize(
    "booster",
    [
        make_xgboost(booster="dart", rate_drop=0.3),
        make_xgboost(objective="binary:logitraw"),
        make_xgboost(objective=compute_logistic_gradients),
        make_lightgbm(sigmoid=0.7),
        make_lightgbm(linear_tree=True),
        make_lightgbm(boosting_type="rf", subsample=0.5, subsample_freq=1),
        ensemble.GradientBoostingClassifier(n_estimators=5, loss="exponential"),
        FixedThresholdClassifier(make_lightgbm(), threshold=0.2),
        pytest.param(
            catboost.CatBoostClassifier(8, verbose=0, thread_count=1, allow_writing_files=False),
            marks=requires_catboost,
        ),
    ],
)
def test_other_objectives_are_calibrated(booster):
    wrapper = fit_frozen(booster, "sigmoid")
    result = mb.margins(wrapper, X, y)
    np.testing.assert_allclose(result.probability, wrapper.predict_proba(X)[:, 1], atol=1e-6)
    np.testing.assert_array_equal(result.is_error, wrapper.predict(X) != y)


@pytest.mark.parametrize("is_ensemble", [True, False])
@pytest.mark.parametrize("method", METHODS)
def test_folds_and_pipelines_are_applied(method, is_ensemble, tmp_path):
    inner = make_pipeline(StandardScaler(), make_xgboost())
    calibrated = CalibratedClassifierCV(inner, method=method, cv=3, ensemble=is_ensemble)
    frame = as_named_frame(X).assign(city=np.where(X[:, 0] > 0.3, "york", "bath"))
    encoder = make_column_transformer((OneHotEncoder(), ["city"]), remainder="passthrough")
    wrapper = make_pipeline(encoder, calibrated).fit(frame, y)
    assert_deployed_predictions(wrapper, frame, y)
    skops.io.dump(wrapper, path := tmp_path / "model.skops")
    assert_deployed_predictions(wrapper, frame, y, path)
    assert mb.load(path).info.calibrator == (f"{method}, 3 folds" if is_ensemble else method)


@pytest.mark.parametrize("pos_label", [0, 1])
def test_threshold_on_isotonic_plateau_gives_wrapper_decisions(pos_label):
    calibrated = FrozenEstimator(fit_frozen(make_lightgbm(), "isotonic"))
    plateau = np.sort(calibrated.predict_proba(X)[:, pos_label])[len(X) // 2]
    wrapper = FixedThresholdClassifier(calibrated, threshold=plateau, pos_label=pos_label)
    assert_deployed_predictions(wrapper.fit(X, y), X, y)


def test_tuned_threshold_gives_wrapper_decisions():
    calibrated = CalibratedClassifierCV(make_xgboost(), method="isotonic", cv=2)
    assert_deployed_predictions(TunedThresholdClassifierCV(calibrated, cv=2).fit(X, y), X, y)


def test_margins_have_deployed_metrics_unless_round_is_given():
    booster = make_lightgbm(class_weight={1: 9})
    wrapper = fit_frozen(booster, "isotonic")
    proba = wrapper.predict_proba(X)
    result = mb.margins(wrapper, X, y, cutoff="base-rate")
    assert result.cutoff == pytest.approx(y.mean())
    assert result.round == 8
    assert result.log_loss == pytest.approx(metrics.log_loss(y, proba))
    assert result.auc == pytest.approx(metrics.roc_auc_score(y, proba[:, 1]))
    np.testing.assert_allclose(result.predictions.expected_weights, proba.sum(axis=0))
    np.testing.assert_array_equal(result.is_error, (proba[:, 1] > y.mean()) != y)
    uncalibrated = mb.margins(wrapper, X, y, at_round=8)
    np.testing.assert_array_equal(uncalibrated.raw, mb.margins(wrapper.estimator, X, y).raw)
    assert mb.import_model(wrapper).info.class_weights is None
    assert mb.trace(wrapper, X, y).model.class_weights == (1, 9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["lightgbm", "adaboost", "forest"])
def test_trace_maps_cutoff_through_calibrator(name, method):
    wrapper = fit_frozen(BOOSTERS[name], method)
    for cutoff in (0.31, 0.999):
        expected = np.mean((wrapper.predict_proba(X)[:, 1] > cutoff) != y)
        assert mb.trace(wrapper, X, y, cutoff=cutoff).error[-1] == pytest.approx(expected)


def test_results_name_the_calibrator():
    wrapper = CalibratedClassifierCV(make_lightgbm(), cv=2).fit(X, y)
    for function in (mb.margins, mb.trace, mb.contributions, mb.crossings, mb.diagnose):
        assert "first fold's booster" in " ".join(str(function(wrapper, X, y)).split())


def test_decreasing_calibrator_is_reported():
    booster = FrozenEstimator(make_lightgbm().fit(X, y))
    result = mb.trace(CalibratedClassifierCV(booster).fit(X, 1 - y), X, y, cutoff=0.2)
    assert not result.series.shifts.any()
    assert any("reverses" in caveat for caveat in result.model.list_caveats())


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("dump", [skops.io.dumps, pickle.dumps])
def test_calibrator_of_earlier_sklearn_is_rejected(dump, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.9.1")
        (tmp_path / "model").write_bytes(dump(fit_frozen(make_lightgbm(), "isotonic")))
    with pytest.raises(mb.InputError, match=r"1\.9\.1.*Fit the calibrator again"):
        mb.load(tmp_path / "model", allow_pickle=True)


def test_predict_command_writes_deployed_predictions(tmp_path):
    frame = as_named_frame(X)
    wrapper = CalibratedClassifierCV(make_xgboost(), method="isotonic", cv=2).fit(frame, y)
    model, data, output = (tmp_path / name for name in ("model.skops", "in.parquet", "out.csv"))
    skops.io.dump(wrapper, model)
    frame.to_parquet(data)
    arguments = ["predict", model, data, "--output", output, "--cutoff", 0.3, "--reasons", 1]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert "calibrator" in result.stderr
    expected, actual = wrapper.predict_proba(frame)[:, 1], pd.read_csv(output)
    np.testing.assert_allclose(actual["probability_1"], expected, atol=1e-9)
    np.testing.assert_array_equal(actual["prediction"], expected > 0.3)


def test_operations_that_would_drop_calibrator_are_rejected(tmp_path):
    wrapper = fit_frozen(make_lightgbm(), "sigmoid")
    model = mb.import_model(wrapper)
    hinge = fit_frozen(make_xgboost(objective="binary:hinge"), "sigmoid")
    for call, message in [
        (lambda: write_model(model, {}, tmp_path / "model.mboost"), "calibrator"),
        (lambda: to_text(model), "calibrator"),
        (lambda: mb.deploy_at_round(model, 3), "calibrator"),
        (lambda: mb.margins(model, X, y, offset=np.zeros(len(y))), "offset does not apply"),
        (lambda: mb.margins(model, X, y, scale="normalized"), "at_round"),
        (lambda: mb.import_model(CalibratedClassifierCV(make_lightgbm())), "not fitted"),
        (lambda: mb.import_model(hinge), "not log-odds"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            call()
