"""`review` of calibrated, rebalanced and packaged models."""

import json
import tarfile

import numpy as np
import pytest
import skops.io
import xgboost as xgb
from review_data import (
    FEATURES,
    MODEL,
    TEST,
    TRAIN,
    fit_lightgbm,
    get_figures,
    get_statuses,
    list_codes,
    make_data,
    make_lightgbm,
    make_multiclass_data,
    run_review,
)
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.class_weight import compute_sample_weight

import marginboost as mb

from optional import import_optional, requires_imblearn

pytestmark = pytest.mark.usefixtures("skip_segment_search")

RARE_TRAIN, RARE_TEST, RARE_VALIDATION = (make_data(seed, intercept=-2.5) for seed in (2, 3, 4))
X, Y = RARE_TRAIN[FEATURES], RARE_TRAIN.y
BALANCED = fit_lightgbm(RARE_TRAIN, class_weight="balanced")
ROW_WEIGHTED = make_lightgbm().fit(X, Y, sample_weight=compute_sample_weight("balanced", Y))
BALANCED_CORRECTION = np.log(Y.mean() / (1 - Y.mean()))


def review_rare(model, **options):
    return run_review(model, **{"train": RARE_TRAIN, "test": RARE_TEST} | options)


def get_correction(result):
    return get_figures(result, "calibration").get("prior_correction", {"1": 0})["1"]


def get_cautions(result):
    return " ".join(result.record["model"]["cautions"])


def calibrate_frozen(model, method="sigmoid", rows=RARE_VALIDATION):
    return CalibratedClassifierCV(FrozenEstimator(model), method=method).fit(rows[FEATURES], rows.y)


def calibrate_folds(model, **params):
    return CalibratedClassifierCV(model, cv=2, **params)


WRAPPERS = {
    "sigmoid": lambda: calibrate_frozen(BALANCED),
    "isotonic": lambda: calibrate_frozen(BALANCED, "isotonic"),
    "temperature": lambda: calibrate_frozen(fit_lightgbm(RARE_TRAIN), "temperature"),
    "folds": lambda: calibrate_folds(make_lightgbm(class_weight="balanced")).fit(X, Y),
    "in a pipeline": lambda: make_pipeline(
        StandardScaler(), calibrate_folds(make_lightgbm(), method="isotonic")
    ).fit(X, Y),
    "under a threshold": lambda: FixedThresholdClassifier(
        FrozenEstimator(calibrate_frozen(BALANCED)), threshold=0.2
    ).fit(X, Y),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_calibrated_wrapper_has_deployed_figures(name):
    model = WRAPPERS[name]()
    result = review_rare(model, train=None, test=RARE_TEST.assign(date="2024-01-01"), time="date")
    proba, y = model.predict_proba(RARE_TEST[FEATURES])[:, 1], RARE_TEST.y
    assert (result.outcome, result.checks["calibration"].status) == ("pass", "pass")
    assert get_correction(result) == 0
    period = result.periods.iloc[0]
    assert period.flagged == pytest.approx(model.predict(RARE_TEST[FEATURES]).mean())
    assert period.expected == pytest.approx(proba.mean(), abs=1e-4)
    assert period.auc == pytest.approx(roc_auc_score(y, proba), abs=1e-3)
    expected_loss = log_loss(y, proba.clip(1e-6, 1 - 1e-6))
    tolerance = 0.1 if name in ("isotonic", "in a pipeline") else 1e-6  # Zeros are clipped.
    assert period.log_loss == pytest.approx(expected_loss, rel=tolerance)
    assert get_figures(result, "calibration")["log_loss"] == pytest.approx(period.log_loss)
    assert "calibrat" in get_cautions(result)


def test_calibrated_wrapper_with_many_classes():
    train, validation, test = (make_multiclass_data(seed, 1500) for seed in range(3))
    model = calibrate_frozen(fit_lightgbm(train, n_estimators=15), "sigmoid", validation)
    result = run_review(model, train=None, test=test)
    expected = log_loss(test.y, model.predict_proba(test[FEATURES]))
    assert get_figures(result, "calibration")["log_loss"] == pytest.approx(expected)
    assert result.checks["calibration"].status == "pass"


def test_calibrator_fitted_on_another_event_rate_fails():
    model = calibrate_frozen(MODEL, rows=make_data(5, intercept=0.5))
    assert run_review(model).checks["calibration"].status == "fail"


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (BALANCED, {}),
        (ROW_WEIGHTED, {}),
        (ROW_WEIGHTED, {"class_weight": "balanced"}),
        (ROW_WEIGHTED, {"class_weight": {1: np.exp(-BALANCED_CORRECTION)}, "train": None}),
    ],
    ids=["recorded", "estimated", "declared balanced", "declared"],
)
def test_rebalanced_model_gets_prior_correction(model, options):
    result = review_rare(model, cutoff="base-rate", **options)
    assert get_correction(result) == pytest.approx(BALANCED_CORRECTION, abs=0.2)
    assert result.record["cutoff"] == pytest.approx(0.5, abs=0.06)
    assert result.outcome == "pass"
    assert "not rates" in result.checks["calibration"].sentence


def make_undersampled_pipeline():
    sampler = import_optional("imblearn.under_sampling")[0].RandomUnderSampler(random_state=0)
    booster = make_lightgbm(n_estimators=30)
    return import_optional("imblearn.pipeline")[0].make_pipeline(sampler, booster)


@pytest.mark.parametrize(
    "make_model",
    [
        pytest.param(make_undersampled_pipeline, marks=requires_imblearn),
        lambda: make_lightgbm(neg_bagging_fraction=0.1, bagging_freq=1),
        lambda: make_lightgbm(class_weight="balanced", scale_pos_weight=4),
        lambda: AdaBoostClassifier(
            DecisionTreeClassifier(max_depth=2, class_weight="balanced"),
            n_estimators=10,
            learning_rate=0.1,
            random_state=0,
        ),
    ],
    ids=["sampler", "negative bagging", "two weights", "weak learner"],
)
def test_base_rate_cutoff_flags_a_minority(make_model):
    test = RARE_TEST.assign(date="2024-01-01")
    result = review_rare(
        make_model().fit(X, Y), train=None, test=test, time="date", cutoff="base-rate"
    )
    assert 0.15 < result.periods.flagged[0] < 0.5
    assert "overfitting" not in list_codes(result)


def test_one_vs_all_model_has_class_weights_but_no_probabilities():
    train, test = (make_multiclass_data(seed, 1000, (2.5, 0, 0, 0)) for seed in (0, 1))
    model = fit_lightgbm(train, objective="multiclassova", is_unbalance=True, n_estimators=10)
    result = run_review(model, train=None, test=test.assign(date="2024-01-01"), time="date")
    assert "weighted the classes" in get_cautions(result)
    assert result.checks["calibration"].status == "not assessed"
    assert result.periods[["log_loss", "expected"]].isna().all(axis=None)


def test_custom_objective_gets_no_prior_correction():
    def compute_gradients(labels, raw):
        return expit(raw) - labels, expit(raw) * expit(-raw)

    model = xgb.XGBClassifier(
        objective=compute_gradients, scale_pos_weight=8, n_estimators=25, max_depth=2, n_jobs=1
    )
    assert "weighted" not in get_cautions(review_rare(model.fit(X, Y), train=None))


def test_saved_file_has_the_verdict_of_the_live_model(tmp_path):
    BALANCED.booster_.save_model(path := tmp_path / "model.txt")
    live, saved = review_rare(BALANCED), review_rare(path)
    assert (saved.verdict, get_statuses(saved)) == (live.verdict, get_statuses(live))
    assert "estimated from the training sample" in get_cautions(saved)


def test_printed_review_says_that_rounds_precede_the_calibrator():
    assert "calibrator" in str(review_rare(calibrate_frozen(BALANCED), train=None))


def test_declared_undersampling_is_not_a_prior_shift():
    train = RARE_TRAIN[(Y == 1) | (Y.index % 7 == 0)]
    result = review_rare(fit_lightgbm(train, n_estimators=30), train=train, class_weight={0: 1 / 7})
    assert get_correction(result) == pytest.approx(-np.log(7))
    assert "prior_shift" not in list_codes(result)


def test_balanced_model_without_training_sample_does_not_pass_a_prior_shift():
    """The event rate is 14% in training and 33% in the test sample."""
    assert not review_rare(BALANCED, train=None, test=make_data(6, intercept=-1)).passed


def test_corrected_calibration_can_fail():
    result = review_rare(BALANCED, test=make_data(6, intercept=-1.5))
    assert (result.checks["calibration"].status, list_codes(result)) == ("fail", ["prior_shift"])


@pytest.mark.parametrize("value", ["auto", 10, {2: 10}, {1: 0}, {1: np.nan}, {1: "10"}, [1, 10]])
def test_invalid_class_weight_is_rejected(value):
    with pytest.raises(mb.InputError, match="class_weight"):
        run_review(class_weight=value)


def test_cost_of_class_weighted_model_uses_corrected_cutoff():
    trace = review_rare(BALANCED, cutoff=0.55).traces["test"]
    is_flagged, y = BALANCED.predict_proba(RARE_TEST[FEATURES])[:, 1] > 0.55, RARE_TEST.y
    cutoff = expit(np.log(0.55 / 0.45) + BALANCED_CORRECTION)
    costs = (1 - cutoff) * (~is_flagged & (y == 1)) + cutoff * (is_flagged & (y == 0))
    assert trace.cost[-1] == pytest.approx(2 * costs.mean(), rel=0.02)
    assert trace.cost[-1] < 2 * (1 - cutoff) * y.mean()  # The cost of flagging no row.


def test_mlflow_directory_is_reviewed(tmp_path):
    booster = xgb.XGBClassifier(n_estimators=20, max_depth=2, n_jobs=1)
    model = make_pipeline(StandardScaler(), booster).fit(TRAIN[FEATURES], TRAIN.y)
    skops.io.dump(model, tmp_path / "model.skops")
    (tmp_path / "MLmodel").write_text("flavors:\n  sklearn:\n    pickled_model: model.skops\n")
    result = run_review(tmp_path, train=None)
    expected = log_loss(TEST.y, model.predict_proba(TEST[FEATURES]))
    assert result.traces["test"].log_loss[-1] == pytest.approx(expected, rel=1e-5)
    assert json.loads(result.to_json())["model"]["sha256"]


def test_sagemaker_archive_is_reviewed(tmp_path):
    MODEL.booster_.save_model(tmp_path / "model.txt")
    with tarfile.open(path := tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "model.txt", "model")
    assert run_review(path, train=None).outcome == "pass"


def test_git_lfs_pointer_is_named(tmp_path):
    (path := tmp_path / "model.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(mb.InputError, match="LFS"):
        run_review(path)
