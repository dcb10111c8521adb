"""Each cause is injected and diagnosed, and its advice is then verified on fresh rows."""

import json

import numpy as np
import pandas as pd
import pytest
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
    list_codes,
    make_data,
    make_multiclass_data,
    run_review,
)
from scipy.special import logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import marginboost as mb
from marginboost.sources.labels import make_holdout_mask

FRESH = make_data(99, 6000)


def compute_loss(model, rows, features=FEATURES, **predict_options):
    return log_loss(rows["y"], model.predict_proba(rows[features], **predict_options))


def compute_shifted_loss(model, rows, intercepts):
    logits = np.log(model.predict_proba(rows[FEATURES]))
    shifts = [intercepts[str(label)] for label in model.classes_]
    return log_loss(rows["y"], softmax(logits + shifts, axis=1))


def get_first_cause(result, code, features=()):
    assert list_codes(result)[:1] == [code], result
    assert result.causes[0].features == features, result
    return result.causes[0]


def add_leak(rows):
    """Add `reminders`, which are sent almost only after an event."""
    rng = np.random.default_rng(len(rows))
    return rows.assign(reminders=rng.poisson(np.where(rows["y"], 4, 0.02)))


@pytest.fixture(scope="module")
def leaky_model():
    return fit_lightgbm(add_leak(TRAIN), [*FEATURES, "reminders"])


@pytest.fixture(scope="module")
def multiclass_train():
    return make_multiclass_data(0)


@pytest.fixture(scope="module")
def multiclass_model(multiclass_train):
    return fit_lightgbm(multiclass_train, n_estimators=25, learning_rate=0.2)


def test_repairing_a_data_error_removes_the_stated_loss():
    result = run_review(test=TEST.assign(debt=TEST["debt"] * 100))
    cause = get_first_cause(result, "data_error", ("debt",))
    assert result.outcome == "fail"
    assert "debt" in result.verdict
    gain = compute_loss(MODEL, FRESH.assign(debt=FRESH["debt"] * 100)) - compute_loss(MODEL, FRESH)
    assert gain > 0.05
    assert cause.loss == pytest.approx(gain, rel=0.3)
    assert list_codes(result) == ["data_error"]  # MODEL is not overfitted.


def test_explained_fraction_is_relative_to_the_validation_loss():
    result = run_review(validation=make_data(2), test=TEST.assign(debt=np.nan))
    assert get_first_cause(result, "data_error", ("debt",)).explained > 0.7


def test_refitting_without_a_leak_makes_the_estimate_unbiased(leaky_model):
    result = run_review(leaky_model, train=add_leak(TRAIN[:2000]), test=add_leak(TEST))
    cause = get_first_cause(result, "leakage", ("reminders",))
    assert (result.outcome, result.passed) == ("inconclusive", False)
    assert "reminders" in result.verdict
    columns = [*FEATURES, "reminders"]
    deployed_loss = compute_loss(leaky_model, FRESH.assign(reminders=0), columns)
    assert deployed_loss > 5 * result.traces["test"].log_loss[-1]
    assert [name for name in columns if name not in cause.features] == FEATURES  # Those of MODEL.
    assert compute_loss(MODEL, FRESH) < deployed_loss
    assert compute_loss(MODEL, FRESH) == pytest.approx(compute_loss(MODEL, TEST), abs=0.03)


def test_leak_in_training_only_fails(leaky_model):
    reminders = np.random.default_rng(0).permutation(add_leak(TEST)["reminders"])
    result = run_review(
        leaky_model, train=add_leak(TRAIN[:2000]), test=TEST.assign(reminders=reminders)
    )
    get_first_cause(result, "leakage", ("reminders",))
    assert (result.outcome, list_codes(result)) == ("fail", ["leakage"])
    assert get_outcome(result, "leakage") == ("fail", "training_leak")


def test_leak_that_is_constant_in_new_rows_may_be_a_data_error(leaky_model):
    result = run_review(leaky_model, train=add_leak(TRAIN[:2000]), test=TEST.assign(reminders=0))
    assert get_first_cause(result, "leakage", ("reminders",)).alternatives == ("data_error",)


def test_trusted_features_clear_a_suspected_leak(leaky_model):
    samples = {"train": add_leak(TRAIN[:2000]), "test": add_leak(TEST)}
    result = run_review(leaky_model, **samples, trusted_features=["reminders"])
    assert get_outcome(result, "leakage") == ("pass", "trusted_features")
    assert (result.outcome, result.causes) == ("pass", ())
    assert json.loads(result.to_json())["trusted_features"] == ["reminders"]
    assert run_review(leaky_model, **samples, trusted_features=["debt"]).outcome == "inconclusive"


def test_leak_is_suspected_without_a_training_sample(leaky_model):
    result = run_review(leaky_model, train=None, test=add_leak(TEST))
    get_first_cause(result, "leakage", ("reminders",))


def test_demo_data_is_not_a_leak():
    from sklearn.datasets import load_breast_cancer

    rows = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    train, test = rows[rows.index % 4 > 0], rows[::4]
    result = run_review(mb.AdaBoostClassifier().fit(train, "y"), train=train, test=test)
    assert get_outcome(result, "leakage") == ("pass", "ok")
    assert result.outcome == "pass", result


def test_splitting_by_group_makes_the_estimate_unbiased():
    rng = np.random.default_rng(0)
    rows = make_data(3, 800).assign(customer=range(800)).loc[np.repeat(range(800), 5)]
    rows[FEATURES] += rng.normal(scale=0.02, size=(4000, 3))

    def review_split(is_test):
        model = fit_lightgbm(rows[~is_test], num_leaves=31, n_estimators=30)
        result = run_review(model, train=rows[~is_test], test=rows[is_test], group="customer")
        return result, compute_loss(model, FRESH) - compute_loss(model, rows[is_test])

    result, optimism = review_split(rng.random(4000) < 0.4)
    assert "customer" in get_first_cause(result, "contamination").advice
    assert result.outcome == "fail"
    assert optimism > 0.15
    result, optimism = review_split(rows["customer"].to_numpy() < 320)
    assert "contamination" not in list_codes(result)
    assert abs(optimism) < 0.08


def test_stopping_at_the_named_round_removes_the_stated_loss():
    result = run_review(OVERFITTED_MODEL)
    cause = get_first_cause(result, "overfitting")
    assert (result.outcome, list_codes(result)) == ("fail", ["overfitting"])
    stopped_loss = compute_loss(OVERFITTED_MODEL, FRESH, num_iteration=cause.figures["round"])
    gain = compute_loss(OVERFITTED_MODEL, FRESH) - stopped_loss
    assert gain > 0.02
    assert cause.loss == pytest.approx(gain, rel=0.5)
    assert "validation" not in str(result)
    assert cause.explained is None


def test_training_longer_removes_at_least_the_stated_loss():
    model = fit_lightgbm(TRAIN, n_estimators=12, learning_rate=0.02)
    result = run_review(model)
    cause = get_first_cause(result, "underfitting")
    assert list_codes(result) == ["underfitting"]
    assert "more rounds" in cause.advice
    longer_model = fit_lightgbm(TRAIN, n_estimators=300, learning_rate=0.02)
    assert compute_loss(model, FRESH) - compute_loss(longer_model, FRESH) > 0.8 * cause.loss > 0


@pytest.mark.parametrize("kept_class", [0, 1])
def test_shifting_the_intercept_corrects_a_prior_shift(kept_class):
    def drop_rows(rows):
        return rows[(rows["y"] == kept_class) | (rows.index % 3 == 0)]

    result = run_review(test=drop_rows(make_data(1, 6000)))
    cause = get_first_cause(result, "prior_shift")
    assert (result.outcome, list_codes(result), cause.alternatives) == ("fail", ["prior_shift"], ())
    intercepts, fresh = cause.figures["intercepts"], drop_rows(FRESH)
    expected_shift = np.log(3) * (2 * kept_class - 1)
    assert intercepts["1"] - intercepts["0"] == pytest.approx(expected_shift, abs=0.15)
    gain = compute_loss(MODEL, fresh) - compute_shifted_loss(MODEL, fresh, intercepts)
    assert cause.loss == pytest.approx(gain, rel=0.3)


def test_covariate_shift_within_the_training_range_needs_no_refit():
    def select_indebted(rows):
        return rows[draw_labels(3 * rows["debt"] - 1, 7) == 1]

    result = run_review(test=select_indebted(make_data(1, 6000)))
    cause = get_first_cause(result, "covariate_shift", ("debt",))
    assert (list_codes(result), cause.alternatives) == (["covariate_shift"], ())
    assert result.checks["calibration"].status == "pass"
    assert "Monitor" in cause.advice
    refitted, fresh = fit_lightgbm(select_indebted(make_data(2, 8000))), select_indebted(FRESH)
    assert compute_loss(MODEL, fresh) < compute_loss(refitted, fresh) + 0.01


def test_refitting_corrects_a_covariate_shift_beyond_the_training_range():
    train = TRAIN[TRAIN["debt"] < 0.5]
    model, test = fit_lightgbm(train), make_data(1, shift=0.7)
    result = run_review(model, train=train, test=test)
    fresh = make_data(99, shift=0.7)
    assert compute_loss(fit_lightgbm(test), fresh) < compute_loss(model, fresh) - 0.02
    assert "Refit" in get_first_cause(result, "covariate_shift", ("debt",)).advice


@pytest.mark.parametrize("income_factor", [-0.6, 0])
def test_refitting_corrects_a_concept_shift_that_recalibration_does_not(income_factor):
    test, fresh = (make_data(seed, income_factor=income_factor) for seed in (1, 99))
    result = run_review(test=test)
    get_first_cause(result, "concept_shift", ("income",))
    assert (result.outcome, list_codes(result)) == ("fail", ["concept_shift"])
    assert result.checks["overfit"].status == "pass"
    recalibrated_loss = compute_recalibrated_loss(MODEL, test, fresh)
    assert compute_loss(fit_lightgbm(test), fresh) < recalibrated_loss - 0.02


def compute_recalibrated_loss(model, calibration_rows, rows):
    old, new = (
        logit(model.predict_proba(frame[FEATURES])[:, 1:]) for frame in (calibration_rows, rows)
    )
    calibrator = LogisticRegression().fit(old, calibration_rows["y"])
    return log_loss(rows["y"], calibrator.predict_proba(new))


def test_recalibrating_corrects_miscalibration():
    model = fit_lightgbm(TRAIN)
    booster = model.booster_
    for tree, leaf in np.ndindex(booster.num_trees(), model.num_leaves):
        booster.set_leaf_output(tree, leaf, 2.5 * booster.get_leaf_output(tree, leaf))
    result = run_review(model)
    cause = get_first_cause(result, "miscalibration")
    assert (result.outcome, list_codes(result)) == ("fail", ["miscalibration"])
    gain = compute_loss(model, FRESH) - compute_recalibrated_loss(model, TEST, FRESH)
    assert gain > 0.02
    assert cause.loss == pytest.approx(gain, rel=0.4)


@pytest.mark.parametrize(
    "params", [{"scale_pos_weight": 6}, {"neg_bagging_fraction": 0.15, "bagging_freq": 1}]
)
def test_rebalanced_training_is_miscalibration_and_not_overfitting(params):
    model = fit_lightgbm(TRAIN, **params)
    result = run_review(model)
    cause = get_first_cause(result, "miscalibration")
    assert (list_codes(result), result.checks["overfit"].status) == (["miscalibration"], "pass")
    shifted_loss = compute_shifted_loss(model, FRESH, cause.figures["intercepts"])
    assert shifted_loss == pytest.approx(compute_loss(MODEL, FRESH), abs=0.02)


@pytest.mark.parametrize(
    ("model", "test", "expected"),
    [
        (OVERFITTED_MODEL, TEST.assign(income=np.nan), {"data_error", "overfitting"}),
        (OVERFITTED_MODEL, make_data(1, shift=1), {"covariate_shift", "overfitting"}),
        (
            OVERFITTED_MODEL,
            TEST[(TEST["y"] == 1) | (TEST.index % 3 == 0)],
            {"prior_shift", "overfitting"},
        ),
        (
            MODEL,
            pd.concat([TRAIN[:1200], TEST.assign(income=np.nan)]),
            {"contamination", "data_error"},
        ),
        (
            MODEL,
            make_data(1, income_factor=-0.6).assign(debt=np.nan),
            {"concept_shift", "data_error"},
        ),
    ],
)
def test_two_faults_give_two_causes(model, test, expected):
    result = run_review(model, test=test)
    assert set(list_codes(result)) == expected, result
    symptoms = [name for cause in result.causes for name in cause.symptoms]
    assert len(symptoms) == len(set(symptoms))


def test_each_cause_names_only_its_own_samples():
    tests = {"may": TEST, "june": make_data(2).assign(debt=0), "july": make_data(3, intercept=0.3)}
    samples = {cause.code: cause.samples for cause in run_review(test=tests).causes}
    assert samples["data_error"] == ("june",)
    assert {sample for names in samples.values() for sample in names} == {"june", "july"}


def test_advice_is_given_once_for_all_symptoms(tmp_path):
    result = run_review(test=TEST.assign(debt=np.nan))
    (cause,) = result.causes
    assert {"inputs", "calibration", "drift"} <= set(cause.symptoms)
    assert {result.checks[name].advice for name in cause.symptoms} <= {"", cause.advice}
    text = " ".join(str(result).split())
    assert text.count(cause.advice) == 1
    page = result.save(tmp_path / "page.html").read_text("utf-8")
    assert cause.advice in page
    for output in (text, page, result.to_json()):
        assert "Recalibrate" not in output


@pytest.mark.parametrize(
    ("samples", "code", "alternative"),
    [
        ({"train": None, "test": make_data(1, intercept=0)}, "prior_shift", "miscalibration"),
        ({"test": make_data(1, shift=1)[FEATURES]}, "covariate_shift", "concept_shift"),
        ({"test": TEST.assign(y=1 - TEST["y"])}, "data_error", "concept_shift"),
        ({"train": None, "test": TEST.assign(y=1 - TEST["y"])}, "data_error", "concept_shift"),
        (
            {"test": TEST[FEATURES].assign(debt=TEST["debt"] * 2.5)},
            "data_error",
            "covariate_shift",
        ),
        ({"train": None, "test": make_data(1, income_factor=0)}, "concept_shift", "underfitting"),
    ],
)
def test_ambiguous_evidence_gives_alternatives(samples, code, alternative):
    result = run_review(**samples)
    assert (result.causes[0].code, result.causes[0].alternatives) == (code, (alternative,)), result


def test_json_has_outcome_and_causes():
    result = run_review(OVERFITTED_MODEL)
    document = json.loads(result.to_json())
    (cause,) = document["causes"]
    assert (document["outcome"], document["passed"]) == ("fail", False)
    assert (cause["code"], cause["status"], cause["samples"]) == ("overfitting", "fail", ["test"])
    assert (cause["advice"], cause["figures"]) == (
        result.causes[0].advice,
        result.causes[0].figures,
    )
    document = json.loads(run_review().to_json())
    assert (document["outcome"], document["causes"]) == ("pass", [])


def test_later_campaign_is_a_shift_although_its_scores_have_not_moved():
    def make_campaign(seed, intercept, channel_fractions, months):
        rng = np.random.default_rng([seed, 3])
        channel = rng.choice(["post", "phone"], 4000, p=channel_fractions)
        return make_data(seed, 4000, intercept, slope=0.6).assign(
            channel=pd.Categorical(channel), month=rng.choice(range(1, 5), 4000, p=months)
        )

    train = make_campaign(0, -2.9, [0.7, 0.3], [0.45, 0.45, 0.05, 0.05])
    test = make_campaign(1, -1.8, [0.03, 0.97], [0.05, 0.05, 0.45, 0.45])
    model = fit_lightgbm(train, [*FEATURES, "channel", "month"], n_estimators=40)
    result = run_review(model, train=train, test=test)
    assert get_figures(result, "drift")["psi"]["value"] < 0.1
    assert get_outcome(result, "drift") == ("warn", "feature_drift")
    assert all(code.endswith("_shift") for code in list_codes(result)), result
    assert {name for cause in result.causes for name in cause.features} == {"channel", "month"}
    assert result.outcome == "fail"


def test_overfitting_is_judged_without_copies():
    result = run_review(OVERFITTED_MODEL, test=pd.concat([TEST, TRAIN[:700]]))
    assert (result.outcome, list_codes(result)) == ("fail", ["overfitting", "contamination"])
    expected = compute_loss(OVERFITTED_MODEL, TEST)
    assert result.traces["test"].log_loss[-1] == pytest.approx(expected, abs=0.01)


def test_concept_shift_verdict_does_not_depend_on_the_exact_stopping_round():
    validation, test = make_data(2), make_data(1, income_factor=-0.6)
    best_round = mb.trace(fit_lightgbm(TRAIN, n_estimators=100), validation, "y").best_round()
    for n_rounds in (best_round, best_round + 2):
        model = fit_lightgbm(TRAIN, n_estimators=n_rounds)
        result = run_review(model, validation=validation, test=test)
        assert (list_codes(result), result.checks["overfit"].status) == (["concept_shift"], "pass")


def test_valid_multiclass_model_has_no_cause(multiclass_model, multiclass_train):
    result = run_review(multiclass_model, train=multiclass_train, test=make_multiclass_data(1))
    assert (result.outcome, result.causes) == ("pass", ()), result


def test_multiclass_data_error_names_its_feature(multiclass_model, multiclass_train):
    test = make_multiclass_data(1).assign(income=np.nan)
    for train in (multiclass_train, None):
        result = run_review(multiclass_model, train=train, test=test)
        assert get_first_cause(result, "data_error", ("income",)).status == "fail"


def test_multiclass_intercepts_correct_a_prior_shift(multiclass_model, multiclass_train):
    test, fresh = (
        rows[(rows["y"] == "c") | (rows.index % 4 == 0)]
        for rows in (make_multiclass_data(1, 6000), make_multiclass_data(2, 6000))
    )
    result = run_review(multiclass_model, train=multiclass_train, test=test)
    intercepts = get_first_cause(result, "prior_shift").figures["intercepts"]
    assert intercepts["c"] - intercepts["a"] == pytest.approx(np.log(4), abs=0.25)
    shifted_loss = compute_shifted_loss(multiclass_model, fresh, intercepts)
    assert shifted_loss < compute_loss(multiclass_model, fresh) - 0.05


def test_multiclass_stopping_round_corrects_overfitting(multiclass_train):
    model = fit_lightgbm(multiclass_train, n_estimators=15, num_leaves=31, learning_rate=0.6)
    result = run_review(model, train=multiclass_train, test=make_multiclass_data(1))
    best_round = get_first_cause(result, "overfitting").figures["round"]
    fresh = make_multiclass_data(2)
    assert compute_loss(model, fresh, num_iteration=best_round) < compute_loss(model, fresh) - 0.05


def test_minor_data_error_is_not_also_a_covariate_shift():
    from sklearn.datasets import load_breast_cancer

    rows = load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    is_test = make_holdout_mask(rows["y"].to_numpy(), 0.4, seed=0)
    train, test = rows[~is_test], rows[is_test].assign(**{"worst area": rows["worst area"] * 100})
    model = mb.AdaBoostClassifier(n_estimators=200).fit(train, "y")
    result = run_review(model, train=train, test=test)
    assert [(cause.code, cause.status) for cause in result.causes] == [("data_error", "warn")]
