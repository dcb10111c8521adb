"""`review` with `time` and `period`, and with partly missing labels."""

import json
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from period_data import MONTHS, add_dates, list_dated_causes, make_months
from review_data import (
    FEATURES,
    MODEL,
    TEST,
    TRAIN,
    fit_lightgbm,
    get_figures,
    get_statuses,
    list_codes,
    make_customer_rows,
    make_multiclass_data,
    run_review,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import marginboost as mb

pytestmark = pytest.mark.usefixtures("skip_segment_search")

STABLE = make_months()
SHORT = make_months(n_months=3, n_rows=200)
# The event rate rises from July, and December has no labels.
SHIFTED = make_months(start=6, intercept=0.0)
SHIFTED["y"] = SHIFTED.y.where(SHIFTED.date < "2024-12")
SHORT_SHIFTED = SHIFTED[1600:3200]  # From May to August.


def review_periods(test, model=MODEL, **options):
    return run_review(model, test=test, **{"time": "date"} | options)


def convert_sample(frame, form, directory):
    if form == "polars":
        return pl.from_pandas(frame)
    if form == "dask":
        return dd.from_pandas(frame, npartitions=3)
    path = directory / f"sample.{form}"
    getattr(frame, f"to_{form}")(path, index=False)
    return path


def assert_same_periods(actual, expected):
    pd.testing.assert_frame_equal(actual.periods, expected.periods, atol=1e-6)
    assert list_dated_causes(actual) == list_dated_causes(expected)
    assert get_statuses(actual) == get_statuses(expected)


@pytest.fixture(scope="module")
def shifted():
    return review_periods(SHIFTED)


@pytest.fixture(scope="module")
def short_review():
    return review_periods(SHORT_SHIFTED, train=None)


def test_shift_is_dated_without_training_sample(short_review):
    assert list_dated_causes(short_review) == [("prior_shift", "2024-07")]


def test_stable_months_pass():
    result = review_periods(STABLE)
    assert (result.outcome, result.causes, result.notes) == ("pass", (), ())
    assert result.periods.period.tolist() == MONTHS
    assert set(result.periods.status) == {"pass"}
    assert result.periods.cause.isna().all()


def test_prior_shift_is_dated(shifted):
    assert list_dated_causes(shifted) == [("prior_shift", "2024-07")]
    assert shifted.outcome == "fail"
    assert "from 2024-07" in shifted.verdict
    assert shifted.periods.status.tolist() == ["pass"] * 6 + ["fail"] * 5 + ["inconclusive"]
    assert set(shifted.periods.cause[6:11]) == {"prior_shift"}


@pytest.mark.parametrize(
    ("change", "code"),
    [({"income_factor": -0.5}, "concept_shift"), ({"shift": 1.0}, "covariate_shift")],
)
def test_shift_is_dated(change, code):
    result = review_periods(make_months(n_months=6, start=4, **change))
    assert list_dated_causes(result) == [(code, "2024-05")]


def test_fault_in_one_month_fails_only_that_month():
    test = STABLE.assign(income=STABLE.income.mask(STABLE.date.dt.month == 5, 0))
    result = review_periods(test)
    assert list_codes(result) == ["data_error"]
    assert result.causes[0].start == "2024-05"
    assert result.causes[0].samples == ("2024-05",)
    periods = result.periods
    assert periods.period[periods.status != "pass"].tolist() == ["2024-05"]
    assert periods.period[periods.estimated_auc.isna()].tolist() == ["2024-05"]


def test_two_faults_have_separate_dates():
    test = make_months(start=4, intercept=0.0)
    test.loc[test.date >= "2024-10", "income"] = np.nan
    dates = dict(list_dated_causes(review_periods(test)))
    assert dates == {"prior_shift": "2024-05", "data_error": "2024-10"}


def test_data_errors_in_two_features_have_separate_dates():
    test = STABLE.copy()
    test.loc[test.date.dt.month == 3, "income"] = 0
    test.loc[test.date >= "2024-10", "debt"] = 0
    result = review_periods(test)
    assert {name for cause in result.causes for name in cause.features} == {"income", "debt"}
    assert "debt from 2024-03" not in result.verdict
    assert "debt" in " ".join(cause.advice for cause in result.causes)


def test_recurring_fault_fails_only_its_months():
    months = [2, 5, 8, 11]
    result = review_periods(
        STABLE.assign(income=STABLE.income.mask(STABLE.date.dt.month.isin(months), 0))
    )
    assert list_dated_causes(result) == [("data_error", "2024-02")]
    assert (np.flatnonzero(result.periods.status == "fail") + 1).tolist() == months


def test_faulty_first_month_is_not_the_reference():
    test = STABLE.assign(income=STABLE.income.mask(STABLE.date < "2024-02", 0))[:2400]
    result = review_periods(test, train=None)
    assert result.periods.status.tolist() == ["fail"] + ["pass"] * 5
    assert list_dated_causes(result) == [("data_error", None)]


def test_tiny_periods_are_pooled():
    result = review_periods(add_dates(TEST[:600], 200), train=None, period="day")
    assert len(result.periods) == 84
    assert (result.outcome, set(result.periods.status)) == ("pass", {"pass"})


def test_shift_is_dated_in_tiny_periods():
    test = make_months(n_months=4, start=2, intercept=0.5)
    ((code, start),) = list_dated_causes(review_periods(test, train=None, period="day"))
    assert code == "prior_shift"
    assert "2024-02-25" <= start <= "2024-03-04"


def test_period_figures_match_scikit_learn():
    weights = np.random.default_rng(0).uniform(0.2, 3, len(STABLE))
    test = STABLE.assign(
        weight=weights,
        y=STABLE.y.where(STABLE.index % 5 > 0),
        proba=MODEL.predict_proba(STABLE[FEATURES])[:, 1],
    )[:1600]
    result = review_periods(
        test.sample(frac=1, random_state=0),
        train=None,
        cutoff=0.3,
        sample_weight="weight",
    )
    months = test.groupby(test.date.dt.month)
    for actual, (_, rows) in zip(result.periods.itertuples(), months, strict=True):
        labelled = rows.dropna()
        y, proba, weight = labelled.y, labelled.proba, labelled.weight
        assert (actual.n_rows, actual.n_labelled) == (len(rows), len(labelled))
        assert actual.auc == pytest.approx(roc_auc_score(y, proba, sample_weight=weight), abs=2e-3)
        assert actual.log_loss == pytest.approx(log_loss(y, proba, sample_weight=weight))
        assert actual.observed == pytest.approx(np.average(y, weights=weight))
        assert actual.expected == pytest.approx(np.average(proba, weights=weight), abs=1e-4)
        assert actual.flagged == pytest.approx(np.average(rows.proba > 0.3, weights=rows.weight))


def test_fragile_fraction_matches_review_of_one_period(shifted):
    expected = get_figures(run_review(train=None, test=SHIFTED[:400]), "fragile")
    assert shifted.periods.fragile[0] == pytest.approx(expected["fragile"]["value"])


def test_psi_matches_decile_oracle():
    test = make_months(n_months=2, n_rows=2000, start=1, shift=1.0)
    scores = [MODEL.predict_proba(rows[FEATURES])[:, 1] for rows in (TRAIN[:2000], test[2000:])]
    edges = np.quantile(scores[0], np.arange(1, 10) / 10)
    before, after = (np.bincount(np.searchsorted(edges, item)) / 2000 for item in scores)
    expected = (after - before) @ np.log(after / before)
    assert review_periods(test).periods.psi.tolist() == pytest.approx([0, expected], abs=0.04)


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ("day", {"2024-12-29": 100, "2024-12-30": 100, "2025-01-05": 100, "2025-04-01": 100}),
        ("week", {"2024-W52": 100, "2025-W01": 200, "2025-W14": 100}),
        ("quarter", {"2024Q4": 200, "2025Q1": 100, "2025Q2": 100}),
        ("year", {"2024": 200, "2025": 200}),
    ],
)
def test_period_names_and_row_counts(period, expected):
    dates = np.resize(["2025-04-01", "2024-12-29", "2025-01-05", "2024-12-30"], 400)
    periods = review_periods(TEST[:400].assign(date=dates), train=None, period=period).periods
    assert list(zip(periods.period, periods.n_rows, strict=True)) == list(expected.items())


ZONED_DATES = SHORT.date.dt.tz_localize("Asia/Tokyo")  # In UTC, the 1st is in the previous month.
DATE_FORMS = {
    "time zone": ZONED_DATES,
    "ISO text with offset": SHORT.date.dt.strftime("%Y-%m-%dT00:30:00+09:00"),
    "202403": SHORT.date.dt.strftime("%Y%m").astype(int),
    "pandas periods": SHORT.date.dt.to_period("M"),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, None) for name in DATE_FORMS if name != "202403"),
        *(("time zone", form) for form in ("polars", "parquet", "csv")),
        ("202403", "csv"),
    ],
)
def test_date_forms_give_the_same_months(name, form, tmp_path):
    test = SHORT.assign(date=DATE_FORMS[name])
    test = convert_sample(test, form, tmp_path) if form else test
    periods = review_periods(test, train=None).periods
    assert (periods.period.tolist(), periods.n_rows.tolist()) == (MONTHS[:3], [200] * 3)


@pytest.mark.parametrize("form", ["polars", "csv", "parquet", "dask"])
def test_sample_forms_match_memory(form, short_review, tmp_path):
    result = review_periods(convert_sample(SHORT_SHIFTED, form, tmp_path), train=None)
    assert_same_periods(result, short_review)


def test_by_grades_and_challenger_apply_to_each_span():
    test = SHIFTED.assign(
        region=np.resize(["north", "north", "south"], len(SHIFTED)),
        grade=np.where(SHIFTED.debt > 0, "B", "A"),
    )
    challenger = LogisticRegression().fit(TRAIN[FEATURES], TRAIN.y)
    result = review_periods(test, train=None, by="region", grades="grade", challenger=challenger)
    assert list_dated_causes(result) == [("prior_shift", "2024-07")]
    spans = [test[:2400], test[2400:4400]]
    findings = (result.checks[name].findings for name in ("segments", "calibration", "challenger"))
    for rows, segments, calibration, comparison in zip(spans, *findings, strict=True):
        row_counts = {item["segment"]: item["n_rows"] for item in segments.figures["rates"]}
        assert row_counts == rows.region.value_counts().to_dict()
        assert len(calibration.figures["groups"]) == 2
        expected = roc_auc_score(rows.y, challenger.predict_proba(rows[FEATURES])[:, 1])
        assert comparison.figures["auc"]["challenger"] == pytest.approx(expected)


def test_repeated_customers_cause_no_false_change():
    test = add_dates(make_customer_rows(1, 240, 12, effect=0.8), 240)
    result = review_periods(test, train=None, group="customer")
    assert result.periods["sample"].nunique() == 1
    assert result.outcome == "pass"


def test_many_classes():
    model = fit_lightgbm(make_multiclass_data(0), n_estimators=30)
    parts = make_multiclass_data(1, 1600), make_multiclass_data(2, 800, intercepts=(2, 0, 0, 0))
    test = add_dates(pd.concat(parts), 400)
    result = review_periods(test.assign(y=test.y.where(test.index < 2000)), model, train=None)
    first = test[:400]
    expected = log_loss(first.y, model.predict_proba(first[FEATURES]))
    assert result.periods.log_loss[0] == pytest.approx(expected)
    assert result.periods.auc.isna().all()
    assert [set(item.figures) for item in result.estimates.values()] == [{"error"}]
    assert list_dated_causes(result) == [("prior_shift", "2024-05")]


def test_data_error_is_dated_without_labels():
    test = STABLE.drop(columns="y").assign(debt=STABLE.debt.where(STABLE.date < "2024-10", 0))
    result = review_periods(test, train=None, label=None)
    assert list_dated_causes(result) == [("data_error", "2024-10")]
    assert result.periods.status.tolist() == ["inconclusive"] * 9 + ["fail"] * 3
    assert not result.periods.n_labelled.any()


def test_month_feature_causes_no_change_point():
    train = TRAIN.assign(month=np.arange(len(TRAIN)) % 12 + 1)
    model = fit_lightgbm(train, [*FEATURES, "month"], num_leaves=8)
    test = STABLE.assign(month=STABLE.date.dt.month)[:2000]
    result = review_periods(test, model, train=train)
    assert (result.outcome, result.causes) == ("pass", ())


def test_immature_labels_with_biased_rate_are_excluded():
    is_known = (STABLE.date < "2024-11") | (STABLE.y == 1) | (STABLE.index % 5 == 0)
    result = review_periods(STABLE.assign(y=STABLE.y.where(is_known)), train=None)
    (note,) = result.notes
    assert "2024-11 to 2024-12 look immature" in note
    assert note in result.verdict
    assert (result.outcome, result.causes) == ("pass", ())
    assert result.periods.status.tolist() == ["pass"] * 10 + ["inconclusive"] * 2


def test_immature_labels_with_unbiased_rate_are_used():
    is_known = (STABLE.date < "2024-11") | (STABLE.index % 2 == 0)
    result = review_periods(STABLE.assign(y=STABLE.y.where(is_known)), train=None)
    assert "immature" in result.notes[0]
    assert sum(trace.n_rows for trace in result.traces.values()) == 4400
    assert "No labels were used" not in result.verdict


def test_unknown_outcomes_recorded_as_negative_are_noted():
    known_fraction = STABLE.date.dt.month.map({10: 0.75, 11: 0.45, 12: 0.15}).fillna(1)
    is_known = np.random.default_rng(0).random(len(STABLE)) < known_fraction
    assert "immature" in review_periods(STABLE.assign(y=STABLE.y * is_known), train=None).notes[0]


def test_verdict_does_not_call_labelled_months_unlabelled():
    test = SHORT.assign(y=SHORT.y.where(SHORT.date.dt.month == 2))
    assert "2024-01 to 2024-03" not in review_periods(test, train=None).verdict


def test_one_missing_label_causes_no_warning():
    result = run_review(train=None, test=TEST.assign(y=TEST.y.where(TEST.index > 0)))
    assert result.get_check_names("warn") == []


def test_json_round_trip(shifted):
    document = json.loads(shifted.to_json())
    pd.testing.assert_frame_equal(pd.DataFrame(document["periods"]), shifted.periods)
    assert document["causes"][0]["start"] == "2024-07"
    assert document["columns"]["time"] == "date"
    assert list(document["estimates"]) == ["2024-12"]


def test_pickle_round_trip(shifted):
    restored = pickle.loads(pickle.dumps(shifted))
    assert restored.to_json() == shifted.to_json()
    assert str(restored) == str(shifted)


def test_text_and_html_show_every_period(shifted, tmp_path):
    for text in (str(shifted), shifted.save(tmp_path / "page.html").read_text("utf-8")):
        assert all(month in text for month in MONTHS)
        assert "Estimated, not observed" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": "fortnight"}, "period.*'month'"),
        ({"time": None, "period": "month"}, "period.*time"),
        ({"time": SHORT.date}, "time must name a column"),
        ({"time": "dates"}, "'dates'.*'date'"),
        ({"time": "income"}, "time needs dates.*'income'"),
        ({"test": None}, "exactly one sample"),
        ({"test": {"a": SHORT, "b": SHORT}}, "exactly one sample"),
        ({"test": SHORT.assign(date=SHORT.date.where(SHORT.index > 0))}, "date in every row"),
        ({"test": SHORT.assign(date="03/04/2024")}, "03/04/2024"),
        ({"test": SHORT.assign(date=202413)}, "202413"),
        ({"test": SHORT.assign(date=3)}, "time needs dates"),
    ],
)
def test_invalid_argument_is_rejected(options, message):
    with pytest.raises(mb.InputError, match=message):
        run_review(**{"test": SHORT, "time": "date"} | options)


@pytest.mark.parametrize("form", [None, "csv"])
def test_partly_labelled_sample_is_split(form, tmp_path):
    test = TEST[:1500].assign(y=TEST.y.astype("Int64").where(TEST.index < 900))
    result = run_review(test=convert_sample(test, form, tmp_path) if form else test, train=None)
    trace, expected = result.traces["test"], mb.trace(MODEL, TEST[:900], "y")
    assert trace.n_rows == 900
    np.testing.assert_allclose(trace.log_loss, expected.log_loss)
    assert (result.outcome, len(result.estimates)) == ("pass", 1)
    assert result.periods.empty


def test_partly_labelled_training_sample(tmp_path):
    train = TRAIN[:2000].assign(y=TRAIN.y.where(TRAIN.index >= 800))
    result = run_review(train=convert_sample(train, "csv", tmp_path))
    assert result.traces["train"].n_rows == 1200
    assert (result.outcome, result.causes, dict(result.estimates)) == ("pass", (), {})


def test_sample_with_only_missing_labels_is_inconclusive():
    result = run_review(test=SHORT.assign(y=np.nan), time="date")
    assert (result.outcome, list(result.traces)) == ("inconclusive", ["train"])
