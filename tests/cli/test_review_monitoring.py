"""The options of `review` for rounds, class weights, challengers, label files and periods."""

import json

import pytest
import xgboost as xgb
from period_data import MONTHS, make_months
from review_data import FEATURES, MODEL, TEST, TRAIN, fit_lightgbm
from sklearn.metrics import roc_auc_score

REVIEW = "review model.txt --jobs 1"
ROWS = TEST[:600].assign(id=range(600), score=(TEST.debt[:600] / 10 + 0.5))


@pytest.fixture(autouse=True)
def write_files(tmp_path):
    MODEL.booster_.save_model(tmp_path / "model.txt")
    ROWS.to_csv(tmp_path / "test.csv", index=False)
    ROWS.drop(columns="y").to_csv(tmp_path / "X.csv", index=False)
    ROWS[["id", "y"]][::-1].to_csv(tmp_path / "y.csv", index=False)


@pytest.fixture
def run_json(run):
    return lambda command: json.loads(run(f"{command} --format json").stdout)


def get_figures(document, name):
    return document["checks"][name]["samples"][0]["figures"]


def test_round_selects_the_best_round_of_an_early_stopped_file(run, run_json):
    train, validation = TRAIN[:1000], TRAIN[1000:2000]
    booster = xgb.train(
        {"objective": "binary:logistic", "max_depth": 3, "nthread": 1},
        xgb.DMatrix(train[FEATURES], train.y),
        200,
        evals=[(xgb.DMatrix(validation[FEATURES], validation.y), "validation")],
        early_stopping_rounds=20,
        verbose_eval=False,
    )
    booster.save_model("model.json")
    best_round, command = booster.best_iteration + 1, "review model.json --label y --test test.csv"
    document = run_json(f"{command} --round {best_round}")
    assert document["model"]["deployed_round"] == best_round
    assert document["checks"]["overfit"]["status"] == "pass"
    assert f"Early stopping chose round {best_round}" in " ".join(run(command).stdout.split())


def test_class_weight_sets_the_prior_correction(run_json):
    fit_lightgbm(TRAIN, class_weight={1: 5}).booster_.save_model("model.txt")
    document = run_json(f"{REVIEW} --label y --test test.csv --class-weight 0=1,1=5")
    correction = get_figures(document, "calibration")["prior_correction"]["1"]
    assert correction == pytest.approx(-1.609, abs=1e-3)
    assert document["outcome"] == "pass"


def test_labels_and_challenger_column(run_json):
    document = run_json(f"{REVIEW} --test X.csv --labels y.csv --challenger score")
    figures = get_figures(document, "challenger")["auc"]
    assert figures["challenger"] == pytest.approx(roc_auc_score(ROWS.y, ROWS.score))


def test_labels_for_a_named_sample(run_json):
    document = run_json(f"{REVIEW} --test old=X.csv --test new=X.csv --labels old=y.csv")
    assert [entry["has_labels"] for entry in document["samples"]] == [True, False]


def test_time_dates_a_fault(run):
    test = make_months(n_months=6, start=4, intercept=0.5)
    test.to_csv("test.csv", index=False)
    command = f"{REVIEW} --label y --test test.csv --time date --period month --strict"
    text = " ".join(run(command, status=3).stdout.split())
    assert "prior shift from 2024-05" in text
    assert all(month in text for month in MONTHS[:6])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--round 61", "1 to 60"),
        ("--class-weight 10", "--class-weight"),
        ("--class-weight 2=10", "--class-weight"),
        ("--period week", "--time"),
        ("--time id", "--time"),
        ("--labels other=y.csv", "'other'"),
        ("--labels absent.csv", "absent.csv"),
        ("--challenger scores", "'scores'"),
    ],
)
def test_invalid_option_is_rejected(run_failing, options, message):
    assert message in run_failing(f"{REVIEW} --label y --test test.csv {options}")
