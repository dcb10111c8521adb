"""The `drift` check of scores, decisions and features."""

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from review_data import (
    FEATURES,
    MODEL,
    TEST,
    TRAIN,
    draw_labels,
    fit_lightgbm,
    get_figures,
    get_outcome,
    get_statuses,
    list_codes,
    make_data,
    run_review,
)
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb
from marginboost.inspection.checks.base import Reason


def test_drift_requires_no_labels_and_reports_the_most_severe_status():
    result = run_review(
        train=TRAIN, test={"then": TEST, "now": make_data(2, shift=1.2).drop(columns="y")}
    )
    check = result.checks["drift"]
    assert [finding.status for finding in check.findings] == ["pass", "fail"]
    assert [finding.reason for finding in check.findings] == [Reason.OK, Reason.SCORE_DRIFT]
    assert check.reason is Reason.SCORE_DRIFT
    assert "“now”" in check.sentence
    assert check.findings[1].figures["features"][0]["feature"] == "debt"
    assert result.get_check_names("fail") == ["drift"]
    train_proba, test_proba = (
        MODEL.predict_proba(X[FEATURES])[:, 1] for X in (TRAIN, make_data(2, shift=1.2))
    )
    edges = np.quantile(train_proba, np.arange(1, 10) / 10, method="inverted_cdf")
    a, b = (np.bincount(np.searchsorted(edges, p)) / len(p) for p in (train_proba, test_proba))
    assert check.findings[1].figures["psi"]["value"] == pytest.approx((b - a) @ np.log(b / a), 0.02)


def test_scores_can_drift_although_no_single_feature_does():
    assert (
        get_statuses(run_review(test=TEST[FEATURES].assign(debt=TEST["income"])))["drift"] == "fail"
    )


def test_drift_is_attributed_to_features_with_sklearn_base_estimator():
    tree = DecisionTreeClassifier(max_depth=2, ccp_alpha=1e-9)  # The built-in trees do not prune.
    model = mb.AdaBoostClassifier(tree, n_estimators=8)
    check = run_review(model.fit(TRAIN, "y"), test=make_data(2, shift=1.5)).checks["drift"]
    assert check.findings[0].figures["features"][0]["feature"] == "debt"


def test_drift_is_found_if_most_scores_are_tied_at_the_maximum():
    def make_accounts(seed, arrears_fraction):
        rng = np.random.default_rng(seed)
        arrears = rng.integers(1, 4, 2000) * (rng.random(2000) < arrears_fraction)
        return pd.DataFrame({"arrears": arrears, "y": draw_labels(2.4 - 1.2 * arrears, seed)})

    train = make_accounts(0, 0.06)
    result = run_review(fit_lightgbm(train, ["arrears"]), train=train, test=make_accounts(1, 0.5))
    assert get_outcome(result, "drift") == ("fail", Reason.SCORE_DRIFT)
    assert get_figures(result, "drift")["psi"]["value"] == pytest.approx(1.2, abs=0.25)


def test_memorized_high_cardinality_category_is_not_drift():
    def make_sales(seed):
        stores = np.random.default_rng([seed, 4]).integers(700, size=2000)
        categories = [f"store {index}" for index in range(700)]
        return make_data(seed, 2000, 0).assign(store=pd.Categorical.from_codes(stores, categories))

    train = make_sales(0)
    model = xgb.XGBClassifier(n_estimators=60, enable_categorical=True, n_jobs=1)
    model.fit(train.drop(columns="y"), train["y"])
    result = run_review(model, train=train, test=make_sales(1))
    assert (result.checks["drift"].status, result.checks["inputs"].status) == ("pass", "pass")
    assert list_codes(result) == ["overfitting"]


def test_drift_does_not_name_a_feature_that_only_interacts_with_the_moved_one():
    train = TRAIN.assign(y=draw_labels(TRAIN["debt"] * (1 + TRAIN["income"]) - 1.5, 0))
    test = make_data(1, shift=2)[FEATURES]
    result = run_review(fit_lightgbm(train), train=train, test=test)
    assert [item["feature"] for item in get_figures(result, "drift")["features"]] == ["debt"]
    assert "income" not in result.checks["drift"].sentence


def test_summary_quotes_the_sample_with_the_largest_drift():
    months = {"march": make_data(1, shift=1), "april": make_data(2, shift=1.5), "may": TEST}
    result = run_review(test={name: rows[FEATURES] for name, rows in months.items()})
    assert [item.status for item in result.checks["drift"].findings] == ["fail", "fail", "pass"]
    assert "april" in result.checks["drift"].sentence
    assert result.causes[0].samples == ("april", "march")


def test_tenfold_flagged_fraction_is_reported_although_the_psi_is_small():
    def make_tail(seed, fraction):
        rows = make_data(seed, 6000, intercept=-4, slope=0.5)
        is_severe = np.random.default_rng([seed, 5]).random(6000) < fraction
        return rows.assign(default_flag=is_severe * 1, y=rows["y"].mask(is_severe, 1))

    train, test = make_tail(0, 0.005), make_tail(1, 0.05)
    model = fit_lightgbm(train, [*FEATURES, "default_flag"], n_estimators=30)
    result = run_review(model, train=train, test=test.drop(columns="y"))
    figures = get_figures(result, "drift")
    assert figures["psi"]["value"] < 0.1
    assert figures["flagged"] / figures["flagged_before"] == pytest.approx(10, rel=0.4)
    assert result.checks["drift"].status == "warn"
    assert "flagged" in result.checks["drift"].sentence
