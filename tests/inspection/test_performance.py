"""The checks of performance, each on an injected fault and on a valid model."""

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from review_data import (
    FEATURES,
    MODEL,
    OVERFITTED_MODEL,
    TEST,
    TRAIN,
    draw_labels,
    fit_lightgbm,
    get_figures,
    get_outcome,
    get_statuses,
    list_codes,
    make_data,
    make_lightgbm,
    run_review,
)
from scipy.optimize import minimize_scalar
from scipy.stats import beta
from sklearn.ensemble import RandomForestClassifier

import marginboost as mb
from marginboost.inspection.checks.base import Reason


@pytest.mark.usefixtures("skip_segment_search")
def test_skill_compares_the_model_with_the_constant_baseline():
    assert get_outcome(run_review(train=None, test=make_data(1, slope=0)), "skill") == (
        "fail",
        Reason.NO_SKILL,
    )
    assert get_statuses(run_review(train=None, test=make_data(1, slope=-1)))["skill"] == "fail"
    result = run_review(train=None, test=make_data(1, slope=0.3))
    assert get_outcome(result, "skill") == ("warn", Reason.LOSS_ABOVE_BASELINE)
    multiclass = TRAIN.assign(y=np.digitize(TRAIN["debt"] + TRAIN["noise"], [-1, 1]))
    model = fit_lightgbm(multiclass[:3000], n_estimators=10)
    assert get_statuses(run_review(model, train=None, test=multiclass[3000:]))["skill"] == "pass"
    shuffled_data = multiclass[3000:].assign(y=multiclass["y"][:3000].to_numpy())
    assert get_statuses(run_review(model, train=None, test=shuffled_data))["skill"] == "fail"


@pytest.mark.parametrize("validation", [None, make_data(2)], ids=["two-fold", "validation set"])
def test_overfit_reports_best_round_and_feature(validation):
    model = OVERFITTED_MODEL
    check = run_review(model, validation=validation).checks["overfit"]
    figures = check.findings[0].figures
    selection_set = TEST if validation is None else validation
    assert (check.status, check.reason) == ("fail", Reason.LOSS_INCREASE)
    assert figures["best_round"] == mb.trace(model, selection_set, "y").best_round()
    losses = mb.trace(model, TEST, "y").log_loss
    assert figures["rise"]["value"] == pytest.approx(losses[-1] / losses.min() - 1, abs=0.01)
    assert figures["features"][0]["feature"] == "noise"
    high_limit_result = run_review(model, train=None, validation=validation, limits={"overfit": 1})
    assert get_statuses(high_limit_result)["overfit"] == "pass"


@pytest.mark.slow
def test_early_stopped_and_memorizing_models_pass_overfit():
    eval_set = make_data(2)
    model = xgb.XGBClassifier(n_estimators=100, early_stopping_rounds=60, n_jobs=1)
    model.fit(
        TRAIN[FEATURES], TRAIN["y"], eval_set=[(eval_set[FEATURES], eval_set["y"])], verbose=False
    )
    assert get_statuses(run_review(model))["overfit"] == "pass"
    forest = RandomForestClassifier(20, random_state=0).fit(TRAIN[FEATURES], TRAIN["y"])
    result = run_review(forest)
    assert get_outcome(result, "overfit") == ("pass", Reason.AVERAGING_MODEL)
    assert list_codes(result) == ["miscalibration"]  # Fully grown trees are overconfident.
    assert result.checks["drift"].reason is Reason.TRAINING_DATA_MEMORIZED


@pytest.mark.parametrize(
    ("data_options", "reason", "expected_text"),
    [
        ({"intercept": -0.3}, Reason.RATE_MISMATCH, "ratio 1.4"),
        ({"slope": 0.5}, Reason.OVERCONFIDENT, "slope is 0."),
        ({"slope": 2}, Reason.UNDERCONFIDENT, "slope is 2."),
    ],
)
@pytest.mark.usefixtures("skip_segment_search")
def test_calibration_fails_on_wrong_intercept_or_slope(data_options, reason, expected_text):
    check = run_review(train=None, test=make_data(1, **data_options)).checks["calibration"]
    assert (check.status, check.reason) == ("fail", reason)
    assert expected_text in check.sentence


def test_calibration_only_warns_for_a_class_weighted_model():
    result = run_review(fit_lightgbm(TRAIN, scale_pos_weight=5))
    assert (result.checks["calibration"].status, result.checks["skill"].status) == ("warn", "pass")
    assert result.checks["calibration"].reason is Reason.CLASS_WEIGHTED_MODEL
    assert result.passed


@pytest.mark.usefixtures("skip_segment_search")
def test_fragile_warns_on_small_margins_and_unpredicted_minority_class():
    low_signal_data = make_data(0, intercept=0, slope=0.3)
    assert get_outcome(run_review(fit_lightgbm(low_signal_data), train=None), "fragile") == (
        "warn",
        Reason.FRAGILE_DECISIONS,
    )
    rare_events = make_data(0, 6000, intercept=-4, slope=0.3)
    model = fit_lightgbm(rare_events, n_estimators=10)
    reason = Reason.MINORITY_CLASS_NOT_PREDICTED
    assert get_outcome(run_review(model, train=None, test=rare_events), "fragile") == (
        "warn",
        reason,
    )
    assert (
        run_review(model, train=None, test=rare_events, cutoff=0.03).checks["fragile"].reason
        is not reason
    )


def test_segments_reports_searched_and_user_defined_segments():
    test = TEST.assign(y=TEST["y"].mask(TEST["noise"] > 1.5, 1), side=np.sign(TEST["income"]))
    check = run_review(train=None, test=test).checks["segments"]
    assert (check.status, check.reason) == ("warn", Reason.WEAK_SEGMENT)
    assert "noise > 1." in check.sentence
    segmented_test = test.assign(side=np.where(test["noise"] > 1.5, "new", "old"))
    assert (
        "side is 'new'"
        in run_review(train=None, test=segmented_test, by="side").checks["segments"].sentence
    )


@pytest.mark.usefixtures("skip_segment_search")
def test_challenger_warns_only_if_it_is_better():
    weak_model = make_lightgbm(n_estimators=20)
    check = run_review(
        weak_model.fit(TRAIN[["debt"]], TRAIN["y"]), train=None, challenger=MODEL
    ).checks["challenger"]
    assert (check.status, check.reason) == ("warn", Reason.CHALLENGER_BETTER)
    assert get_outcome(run_review(train=None, challenger=MODEL), "challenger") == (
        "pass",
        Reason.NOT_SIGNIFICANT,
    )


def test_overfit_passes_if_drift_explains_the_loss_increase():
    result = run_review(test=make_data(1, slope=0.2, shift=2))
    assert get_outcome(result, "overfit") == ("pass", Reason.LOSS_INCREASE_WITH_DRIFT)
    assert get_outcome(result, "drift") == ("fail", Reason.SCORE_DRIFT)


def test_overfit_of_a_class_weighted_model_refits_the_intercept_at_each_round():
    model = fit_lightgbm(TRAIN, num_leaves=31, learning_rate=0.3, scale_pos_weight=6)
    signs = 1 - 2 * TEST["y"].to_numpy()

    def compute_loss(n_rounds):
        scores = model.predict(TEST[FEATURES], raw_score=True, num_iteration=n_rounds)
        return minimize_scalar(lambda shift: np.logaddexp(0, signs * (scores + shift)).mean()).fun

    losses = np.array([compute_loss(n_rounds) for n_rounds in (*range(1, 20), 60)])
    loss_increase = run_review(model).checks["overfit"].findings[0].figures["rise"]["value"]
    assert loss_increase == pytest.approx(losses[-1] / losses.min() - 1, abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_segment_search")
def test_best_round_is_selected_and_tested_on_disjoint_rows():
    """Scores are random, so the best round has a lower loss only on the selection rows."""
    rng = np.random.default_rng(0)
    results = [
        mb.review(mb.StagedScores(rng.normal(size=(20, 200))), test=(None, np.arange(200) % 2))
        for _ in range(10)
    ]
    assert sum(result.checks["overfit"].status != "pass" for result in results) <= 1


@pytest.mark.usefixtures("skip_segment_search")
def test_tied_votes_at_an_even_round_are_not_overfitting():
    forest = RandomForestClassifier(10, random_state=0).fit(TRAIN[FEATURES], TRAIN["y"])
    assert get_statuses(run_review(forest, train=None))["overfit"] == "pass"
    is_correct = np.random.default_rng(0).random((9000, 10)) < 0.65
    scores = np.cumsum(2.0 * is_correct - 1, axis=1) * np.resize([-1, 1], 9000)[:, None]
    model = mb.StagedScores(scores.T, total_weight=np.arange(1, 11))
    result = mb.review(model, test=(None, np.arange(9000) % 2))
    assert (
        result.checks["overfit"].reason is Reason.LOSS_STILL_FALLING
    )  # Each voter is independent.


@pytest.mark.usefixtures("skip_segment_search")
def test_skill_on_imbalanced_multiclass_data_does_not_fail():
    def make_dataset(seed):
        X = make_data(seed, 6000)[FEATURES]
        logits = np.column_stack([0 * X["debt"], X["debt"] - 3, X["income"] - 3.5])
        return X.assign(y=(logits + np.random.default_rng(seed).gumbel(size=(6000, 3))).argmax(1))

    for class_weight, status in (("balanced", "pass"), (None, "warn")):
        model = fit_lightgbm(make_dataset(0), class_weight=class_weight, n_estimators=30)
        assert get_statuses(run_review(model, train=None, test=make_dataset(1)))["skill"] == status


@pytest.mark.usefixtures("skip_segment_search")
def test_challenger_receives_the_offset_only_if_trained_with_it():
    offset_model = make_lightgbm(n_estimators=30)
    offset_model.fit(TRAIN[["debt"]], TRAIN["y"], init_score=-TRAIN["income"] - 1)
    test = TEST.assign(start=-TEST["income"] - 1)
    for challenger, phrase in ((MODEL, "without the offset"), (offset_model, "with the offset")):
        result = run_review(
            offset_model, train=None, test=test, offset="start", challenger=challenger
        )
        assert phrase in result.checks["challenger"].sentence


def test_untestable_segments_are_reported(tmp_path):
    assert (
        run_review(train=None, by="class").checks["segments"].reason is Reason.SINGLE_CLASS_SEGMENTS
    )
    single_segment_result = run_review(train=None, test=TEST.assign(area="A"), by="area")
    assert single_segment_result.checks["segments"].reason is Reason.SINGLE_SEGMENT
    page = mb.report(mb.trace(MODEL, TEST, "y", by="class"), tmp_path / "page.html")
    assert "each is all of one class" in page.read_text("utf-8")


@pytest.mark.parametrize(("significance", "is_weak"), [(0.01, True), (1e-200, False)])
def test_page_flags_the_weak_segments_that_the_check_reports(tmp_path, significance, is_weak):
    test = TEST.assign(y=TEST["y"].mask(TEST["noise"] > 2, 1), side=TEST["noise"] > 2)
    result = run_review(train=None, test=test, by="side", limits={"significance": significance})
    page = result.save(tmp_path / "page.html").read_text("utf-8")
    assert (result.checks["segments"].status == "warn") == is_weak
    assert (">weak</span>" in page) == is_weak


@pytest.mark.parametrize(
    ("library", "file_name"), [("marginboost", "rows.parquet"), ("LightGBM", "rows.csv")]
)
def test_segment_search_includes_unused_file_columns(tmp_path, file_name, library):
    rng = np.random.default_rng(0)
    test = TEST.assign(
        channel=rng.choice(["broker", "branch", "web"], len(TEST)),
        note=rng.choice(["1,5", "x", "03/04/2020", "7"], len(TEST)),
        seen=rng.choice(["03/04/2020", "05/06/2020"], len(TEST)),
    )
    test["y"] = test["y"].mask((test["channel"] == "broker") & (rng.random(len(test)) < 0.3), 1)
    path = tmp_path / file_name
    test.to_csv(path, index=False) if file_name.endswith("csv") else test.to_parquet(path)
    model = mb.AdaBoostClassifier() if library == "marginboost" else make_lightgbm()
    model.fit(TRAIN[FEATURES], TRAIN["y"])
    frame_sentence, file_sentence = (
        mb.review(model, label="y", test=data).checks["segments"].sentence for data in (test, path)
    )
    assert "channel is 'broker'" in frame_sentence
    assert file_sentence == frame_sentence
    worst_segment = mb.weak_segments(model, path, "y")[0]
    assert worst_segment.mask(path).tolist() == (test["channel"] == "broker").tolist()


def test_skill_reports_a_drop_in_auc_since_validation():
    test = TEST[FEATURES] / 2  # The same relation, in a population that is harder to rank.
    test["y"] = draw_labels(test["debt"] - test["income"] - 1, 1)
    result = run_review(train=None, validation=make_data(2), test=test)
    assert get_outcome(result, "skill") == ("fail", Reason.BELOW_REFERENCE)
    expected = result.traces["test"].auc[-1] - result.traces["validation"].auc[-1]
    assert get_figures(result, "skill")["change"]["value"] == pytest.approx(expected)
    assert "concept_shift" not in list_codes(result)


def test_small_samples_of_a_weak_model_are_pooled_and_do_not_fail_skill():
    params = {"intercept": -2, "slope": 0.38}
    model = mb.import_model(fit_lightgbm(make_data(0, 20_000, **params), num_leaves=3))
    months = {f"m{index}": make_data(100 + index, 300, **params) for index in range(12)}
    result = run_review(model, train=None, test=months)
    assert any(item.figures["auc"]["interval"][0] < 0.5 for item in result.checks["skill"].findings)
    assert (result.outcome, result.checks["skill"].status) == ("pass", "pass"), result


@pytest.mark.usefixtures("skip_segment_search")
def test_pooling_finds_a_rate_mismatch_that_no_small_sample_shows():
    months = {f"m{index}": make_data(index + 1, 100, intercept=-0.5) for index in range(8)}
    findings = run_review(train=None, test=months).checks["calibration"].findings
    assert findings[-1].sample not in months
    assert findings[-1].status == "fail"
    assert sum(finding.status == "fail" for finding in findings[:-1]) <= 2


@pytest.mark.usefixtures("skip_segment_search")
def test_skill_with_case_control_weights_uses_each_class_size():
    rows = make_data(1, 150_000, intercept=-5, slope=0.17)
    rows = rows[(rows["y"] == 1) | (rows.index % 50 == 0)]
    weighted = run_review(train=None, test=rows.assign(w=50 - 49 * rows["y"]), sample_weight="w")
    low, high = get_figures(weighted, "skill")["auc"]["interval"]
    assert 0.5 < low < high < 0.62
    assert weighted.checks["skill"].reason is not Reason.NO_SKILL
    expected = get_figures(run_review(train=None, test=rows), "skill")["auc"]["interval"]
    assert [low, high] == pytest.approx(expected, abs=0.002)


@pytest.mark.usefixtures("skip_segment_search")
def test_auc_interval_is_wide_for_two_events():
    score = TEST["debt"] - TEST["income"]
    test = TEST.assign(y=score.rank(ascending=False).isin([100, 160]) * 1)
    result = run_review(train=None, test=test)
    low, high = get_figures(result, "skill")["auc"]["interval"]
    assert high - low > 0.25
    assert get_outcome(result, "skill") == ("not assessed", Reason.TOO_FEW_ROWS)


@pytest.mark.usefixtures("skip_segment_search")
def test_auc_interval_does_not_depend_on_by():
    test = TEST.assign(branch=TEST.index % 40)
    actual, expected = (
        get_figures(run_review(train=None, test=test, by=by), "skill")["auc"]["interval"]
        for by in ("branch", None)
    )
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("skip_segment_search")
def test_reversed_labels_are_called_reversed():
    result = run_review(train=None, test=TEST.assign(y=1 - TEST["y"]))
    assert get_outcome(result, "skill") == ("fail", Reason.REVERSED_RANKING)
    assert "reversed" in result.checks["skill"].sentence


def test_overfit_obeys_the_significance_limit():
    model = fit_lightgbm(TRAIN, n_estimators=40, num_leaves=31, learning_rate=0.3)
    options = {"train": None, "test": TEST[:500]}
    p_value = get_figures(run_review(model, **options), "overfit")["rise"]["p_value"]
    for significance, is_failure in ((p_value * 1.1, True), (p_value * 0.9, False)):
        result = run_review(model, **options, limits={"significance": significance})
        assert (result.checks["overfit"].status == "fail") == is_failure


@pytest.mark.usefixtures("skip_segment_search")
def test_overfit_is_not_assessed_for_a_single_round():
    result = run_review(fit_lightgbm(TRAIN, n_estimators=1, learning_rate=1), train=None)
    assert get_outcome(result, "overfit") == ("not assessed", Reason.SINGLE_ROUND)


def test_small_class_weight_does_not_excuse_a_rate_mismatch():
    model = fit_lightgbm(TRAIN, scale_pos_weight=1.05)
    result = run_review(model, test=make_data(1, intercept=0))
    assert get_outcome(result, "calibration") == ("fail", Reason.RATE_MISMATCH)
    assert result.outcome == "fail"


@pytest.mark.usefixtures("skip_segment_search")
def test_calibration_finds_an_underestimated_grade():
    test = make_data(1, 15_000)
    proba = MODEL.predict_proba(test[FEATURES])[:, 1]
    is_affected = (proba < np.quantile(proba, 0.2)) & (test.index % 15 == 0)
    result = run_review(train=None, test=test.assign(y=test["y"].mask(is_affected, 1)))
    assert get_outcome(result, "calibration") == ("fail", Reason.GRADE_MISMATCH)
    assert get_figures(result, "calibration")["groups"][0]["p_value"] < 1e-6


@pytest.mark.usefixtures("skip_segment_search")
def test_calibration_fails_on_moderate_scores_that_separate_the_classes():
    train, test = (rows.assign(y=(rows["income"] < 0) * 1) for rows in (TRAIN, TEST))
    model = fit_lightgbm(train, n_estimators=3)
    result = run_review(model, train=None, test=test[test["income"].abs() > 0.05])
    assert get_outcome(result, "calibration") == ("fail", Reason.UNDERCONFIDENT)


def make_rare_events(n_rows, n_expected, n_events):
    """Return a model of one feature that expects `n_expected` events, and rows with `n_events`."""
    x = np.resize([0.0, 1.0], n_rows)
    train = pd.DataFrame({"x": [0.0, 0.0, 1.0, 1.0], "y": [0, 1, 0, 1]})
    rates = np.array([0.5, 1.5]) * n_expected / n_rows
    weights = np.column_stack([1 - rates, rates]).ravel() * 1e6
    model = xgb.XGBClassifier(n_estimators=8, learning_rate=1, reg_lambda=0, n_jobs=1)
    model.fit(train[["x"]], train["y"], sample_weight=weights)
    rng, labels = np.random.default_rng(0), np.zeros(n_rows, int)
    labels[rng.choice(n_rows, n_events, replace=False, p=(0.5 + x) / n_rows)] = 1
    return model, pd.DataFrame({"x": x, "y": labels})


@pytest.mark.usefixtures("skip_segment_search")
def test_calibration_uses_every_row():
    model, test = make_rare_events(600_000, 180, 290)
    result = run_review(model, train=None, test=test)
    assert get_outcome(result, "calibration") == ("fail", Reason.RATE_MISMATCH)
    ratio = get_figures(result, "calibration")["observed_over_expected"]["value"]
    assert ratio == pytest.approx(290 / 180, rel=1e-3)


@pytest.mark.usefixtures("skip_segment_search")
def test_calibration_with_case_control_weights_has_the_precision_of_its_events():
    model, test = make_rare_events(21_000, 160, 240)
    test = test[(test["y"] == 1) | (test.index % 21 == 0)]
    result = run_review(
        model, train=None, test=test.assign(w=21 - 20 * test["y"]), sample_weight="w"
    )
    assert get_outcome(result, "calibration") == ("fail", Reason.RATE_MISMATCH)
    low, high = get_figures(result, "calibration")["observed_over_expected"]["interval"]
    assert high - low == pytest.approx(2 * 1.96 * 1.5 / 240**0.5, rel=0.25)


@pytest.mark.usefixtures("skip_segment_search")
def test_calibration_reports_one_class_for_rates_on_both_sides_of_a_half():
    months = {"may": make_data(1, intercept=-0.3), "june": make_data(2, intercept=0.3)}
    findings = run_review(train=None, test=months).checks["calibration"].findings
    assert len({finding.figures["class"] for finding in findings}) == 1


def test_voting_model_passes_only_if_its_probabilities_are_calibrated():
    calibrated = mb.AdaBoostClassifier().fit(TRAIN, "y")
    assert run_review(calibrated, train=None).checks["calibration"].status == "pass"
    # A few fully grown trees vote unanimously, and wrongly, on many rows.
    forest = RandomForestClassifier(2, random_state=0).fit(TRAIN[FEATURES], TRAIN["y"])
    result = run_review(forest)
    assert result.traces["test"].log_loss[-1] > 2
    assert (result.outcome, result.checks["calibration"].status) == ("fail", "fail")


@pytest.mark.parametrize("grades", [None, [0.05, 0.2, 0.5], [0.05, 0.2, 0.5, 1], "rating"])
@pytest.mark.usefixtures("skip_segment_search")
def test_grades_match_jeffreys_test(grades):
    test = TEST.assign(rating=np.array(["A", "B", "C"])[np.digitize(TEST["debt"], [-1, 0.5])])
    proba = MODEL.predict_proba(TEST[FEATURES])[:, 1]
    result = run_review(train=None, test=test, grades=grades)
    actual = pd.DataFrame(get_figures(result, "calibration")["groups"])
    if grades is None:
        assert actual["n_rows"].tolist() == pytest.approx([300] * 10, abs=15)
        keys = np.searchsorted(np.sort(proba)[actual["n_rows"].cumsum() - 1], proba)
    elif grades == "rating":
        assert actual["grade"].tolist() == ["A", "B", "C"]
        keys = test["rating"]
    else:
        keys = np.searchsorted(grades, proba)
    by_grade = test.assign(proba=proba).groupby(keys)
    n_rows, n_events, mean_proba = by_grade.size(), by_grade["y"].sum(), by_grade["proba"].mean()
    assert actual["n_rows"].tolist() == n_rows.tolist()
    assert actual["observed"].tolist() == pytest.approx((n_events / n_rows).tolist())
    assert actual["expected"].tolist() == pytest.approx(mean_proba.tolist())
    expected = beta.cdf(mean_proba, n_events + 0.5, n_rows - n_events + 0.5)
    assert actual["p_value"].tolist() == pytest.approx(expected.tolist(), rel=1e-5)


@pytest.mark.usefixtures("skip_segment_search")
def test_grades_of_a_class_weighted_model_bound_its_deployed_probability():
    model = fit_lightgbm(TRAIN, scale_pos_weight=5)
    grades = get_figures(run_review(model, train=None, grades=[0.2, 0.5]), "calibration")["groups"]
    expected = np.histogram(model.predict_proba(TEST[FEATURES])[:, 1], [0, 0.2, 0.5, 1])[0]
    assert [grade["n_rows"] for grade in grades] == expected.tolist()


@pytest.mark.parametrize("sign", [1, -1])
def test_weak_segment_is_found_next_to_a_value_that_most_rows_have(sign):
    coverage = np.minimum(np.random.default_rng(0).uniform(0, 1500, len(TEST)), 100)
    is_affected = (coverage < 100) & (TEST.index % 2 == 0)
    test = TEST.assign(coverage=sign * coverage, y=TEST["y"].mask(is_affected, 1))
    segment = get_figures(run_review(train=None, test=test), "segments")["segments"][0]
    assert "coverage" in segment["rule"]
    assert segment["n_rows"] == pytest.approx(np.sum(coverage < 100), rel=0.3)


def test_weak_segment_states_the_models_own_probability():
    test = make_data(1, intercept=0).assign(channel=np.resize(["web", "post", "shop"], 3000))
    test["y"] = test["y"].mask((test["channel"] == "web") & (test.index % 2 == 0), 1)
    result = run_review(train=None, test=test)
    segment = get_figures(result, "segments")["segments"][0]
    rows = test[test["channel"] == "web"]
    assert segment["rule"] == "channel is 'web'"
    predicted = MODEL.predict_proba(rows[FEATURES])[:, 1].mean()
    assert segment["predicted"] == pytest.approx(predicted)
    assert f"{100 * predicted:.1f}"[:3] in result.checks["segments"].sentence
