"""The review as a whole: its outcome, arguments, sources and record."""

import hashlib
import json
import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from review_data import (
    FEATURES,
    MODEL,
    TEST,
    TRAIN,
    fit_lightgbm,
    get_figures,
    get_outcome,
    get_statuses,
    make_customer_rows,
    make_data,
    make_lightgbm,
    run_review,
)
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline

import marginboost as mb
from marginboost.inspection.checks.base import Reason
from marginboost.sources.files import stored_table


def test_valid_model_passes_every_check():
    model = fit_lightgbm(TRAIN, monotone_constraints=[-1, 1, 0])
    result = run_review(model, challenger=fit_lightgbm(TRAIN, n_estimators=3))
    assert set(get_statuses(result).values()) == {"pass"}
    assert result.verdict == "The model holds up."
    assert max(map(len, str(result).splitlines())) <= 80
    assert len(str(run_review()).splitlines()) <= 20  # One screen.


@pytest.mark.slow
def test_false_failure_rate_is_low():
    model = mb.import_model(MODEL)
    failures = [
        run_review(model, train=TRAIN[:1000], test=make_data(seed, n_rows)).outcome == "fail"
        for seed, n_rows in enumerate([150, 1500] * 8, 10)
    ]
    assert sum(failures) <= 1


def test_single_dataset_is_accepted_and_verdict_reports_if_untested(tmp_path):
    for samples in ({"train": TRAIN}, {"test": TEST[FEATURES]}):
        result = mb.review(MODEL, label="y" if "train" in samples else None, **samples)
        assert (result.outcome, result.passed) == ("inconclusive", False)
        assert "not tested" in result.verdict
        assert result.verdict in result.save(tmp_path / "page.html").read_text()
    assert mb.review(MODEL, validation=(TEST[FEATURES], TEST["y"])).verdict == "The model holds up."


@pytest.mark.parametrize("n_rows", [1, 2, 5])
def test_small_test_set_is_inconclusive_without_nan(n_rows, tmp_path):
    result = run_review(test=TEST[:n_rows], challenger=MODEL)
    result.save(tmp_path / "page.html")
    assert "nan" not in str(result).split()
    assert result.outcome == "inconclusive"


@pytest.mark.usefixtures("skip_segment_search")
def test_single_row_sample_does_not_affect_the_skill_of_a_large_one():
    result = run_review(train=None, test={"year": TEST, "day": TEST[:1]})
    assert result.checks["skill"].status == "pass"


def test_text_input_and_staged_scores_skip_checks_that_need_features():
    documents = np.where(TEST["y"] == (TEST["noise"] < 1), "late again", "paid")
    model = make_pipeline(CountVectorizer(), xgb.XGBClassifier(n_estimators=3, n_jobs=1))
    model.fit(documents.tolist(), TEST["y"])
    staged_model = mb.StagedScores([(TEST["debt"] - TEST["income"] - 1) / 2])
    for classifier, X in ((model, documents.tolist()), (staged_model, None)):
        result = mb.review(classifier, train=(X, TEST["y"]), test=(X, TEST["y"]))
        assert result.checks["skill"].status == result.checks["drift"].status == "pass"
        assert get_outcome(result, "segments") == ("not assessed", Reason.MISSING_DATASET)


def test_subsampled_files_and_dask_match_in_memory_review(tmp_path, monkeypatch):
    monkeypatch.setattr("marginboost.inspection.datasets.MAX_ROWS", 2000)
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 3000)
    test = pd.concat([TEST, TRAIN[:300]], ignore_index=True)
    TRAIN.to_parquet(tmp_path / "train.parquet")
    test.to_parquet(tmp_path / "test.parquet")
    challenger = fit_lightgbm(TRAIN, n_estimators=30)
    expected = run_review(train=TRAIN, test=test, challenger=challenger)
    assert "2,000 random rows" in expected.checks["duplicates"].sentence
    for samples in (
        {"train": tmp_path / "train.parquet", "test": mb.DataFile(tmp_path / "test.parquet")},
        {"train": dd.from_pandas(TRAIN, 3), "test": dd.from_pandas(test, 4)},
    ):
        assert str(run_review(**samples, challenger=challenger)) == str(expected)


def test_record_has_digests_columns_and_versions(tmp_path):
    model, source = tmp_path / "model.txt", tmp_path / "test.csv"
    MODEL.booster_.save_model(model)
    TEST.assign(w=2, area="A").to_csv(source, index=False)
    result = mb.review(model, label="y", test=source, by="area", sample_weight="w", title="<Loans>")
    document = json.loads(result.save(tmp_path / "review.json").read_text())
    page = result.save(tmp_path / "review.html").read_text()
    for entry, path in ((document["model"], model), (document["samples"][0], source)):
        assert entry["file"] == str(path)
        assert entry["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
        assert entry["sha256"] in page
    assert document["columns"] == {"label": "y", "weight": "w", "segment": "area", "offset": None}
    assert document["versions"]["marginboost"] == mb.__version__
    assert list(document["checks"]) == list(result.checks)
    assert document["checks"]["challenger"]["reason"] == "no_challenger"
    assert document["checks"]["skill"]["samples"][0]["reason"] == "ok"
    low, high = document["checks"]["skill"]["samples"][0]["figures"]["auc"]["interval"]
    assert low < mb.margins(MODEL, TEST, "y").auc < high
    assert "<h1>&lt;Loans&gt;</h1>" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs rows"),
        ({"test": TEST, "label": "Y"}, "Did you mean 'y'"),
        ({"test": TEST, "label": "default"}, "no column 'default'"),
        ({"test": TEST, "limits": {"overfits": 1}}, "limits must be one of"),
        ({"test": TEST, "limits": {"duplicates": 20}}, "at most 1"),
        ({"test": TEST, "sample_weight": np.ones(3000)}, "must name a column"),
        ({"test": {"new": TEST[["debt"]]}}, "new: "),
        ({"test": TEST, "cutoff": "base-rate"}, "needs labels"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(mb.InputError, match=message):
        mb.review(MODEL, **options)


@pytest.mark.usefixtures("skip_segment_search")
def test_large_effects_in_a_small_dataset_are_not_significant():
    result = run_review(test=make_data(1, 3000, intercept=-0.3, shift=0.3)[:25])
    for name in ("calibration", "drift"):
        assert get_outcome(result, name) == ("pass", Reason.NOT_SIGNIFICANT)


@pytest.mark.usefixtures("skip_segment_search")
def test_base_rate_cutoff_comes_from_the_first_dataset():
    result = run_review(train=TRAIN, test=make_data(1, intercept=0), cutoff="base-rate")
    assert result.traces["test"].cutoff == pytest.approx(TRAIN["y"].mean())


@pytest.mark.usefixtures("skip_segment_search")
def test_subsample_keeps_weights_and_offsets(monkeypatch):
    monkeypatch.setattr("marginboost.inspection.datasets.MAX_ROWS", 2999)
    test = TEST.assign(w=1 + 3 * TEST["y"], start=np.log(4))
    result = run_review(train=None, test=test, sample_weight="w", offset="start")
    ratio = result.checks["calibration"].findings[0].figures["observed_over_expected"]
    assert ratio["value"] == pytest.approx(1, abs=0.1)


@pytest.mark.usefixtures("skip_segment_search")
def test_the_verdict_names_a_sample_without_labels():
    verdict = run_review(validation=TEST, test=make_data(2).rename(columns={"y": "target"})).verdict
    assert verdict.endswith("no labels for the test sample.")


@pytest.mark.usefixtures("skip_segment_search")
def test_a_file_whose_labels_are_all_blank_is_unlabelled(tmp_path):
    train = make_data(0)
    model = make_lightgbm(n_estimators=5).fit(train[FEATURES].values, train.y)
    make_data(1).assign(y=None).to_csv(blank := tmp_path / "blank.csv", index=False)
    make_data(1).drop(columns="y").to_csv(no_column := tmp_path / "absent.csv", index=False)
    actual, expected = (
        mb.review(model, label="y", train=train, test={"new": path}) for path in (blank, no_column)
    )
    for name, check in expected.checks.items():
        assert actual.checks[name].sentence == check.sentence
    with pytest.raises(mb.InputError, match="'y' is blank"):
        mb.review(model, label="y", test=blank)


def test_checks_that_cannot_run_have_a_reason_and_no_findings():
    checks = run_review(test=None).checks
    assert checks["skill"].reason is Reason.TRAINING_DATA_ONLY
    assert checks["challenger"].reason is Reason.NO_CHALLENGER
    for name in ("overfit", "calibration", "segments", "drift", "duplicates"):
        assert (checks[name].status, checks[name].findings) == ("not assessed", ())
        assert checks[name].reason is Reason.MISSING_DATASET


def test_report_of_traces_has_a_verdict_for_checks_without_rows(tmp_path):
    page = mb.report(mb.trace(MODEL, TEST, "y", role="held-out"), tmp_path / "page.html")
    assert "traces alone allow only some checks" in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "customer"}, "'customer'"),
        ({"group": ["debt"]}, "group must name a column"),
        ({"group": "customer", "test": TEST.assign(customer=1)}, "train.*'customer'"),
        ({"trusted_features": ["dept"]}, "trusted_features.*Did you mean 'debt'"),
        ({"trusted_features": ["y"]}, "trusted_features"),
        ({"trusted_features": 0.5}, "trusted_features"),
        ({"grades": "rating"}, "'rating'"),
        ({"grades": "noise"}, "grades"),
        ({"grades": []}, "grades must be"),
        ({"grades": 10}, "grades must be"),
        ({"grades": [0.3, 0.1]}, "grades must be.*increasing"),
        ({"grades": [1, 5, 10]}, "grades must be"),
        ({"grades": [0.1, np.nan]}, "grades must be"),
        ({"grades": ["A", "B"]}, "grades must be"),
    ],
)
def test_invalid_group_trusted_features_and_grades_raise_input_error(options, message):
    with pytest.raises(mb.InputError, match=message):
        run_review(**options)


@pytest.mark.parametrize(
    "test",
    [TEST[:8], TEST[TEST["y"] == 0], TEST.rename(columns={"y": "target"})],
    ids=["8 rows", "one class", "no label"],
)
def test_insufficient_evidence_does_not_pass(test):
    result = run_review(test=test)
    assert not result.passed
    assert result.outcome == "inconclusive" or len(test) > 8


def test_large_unlabelled_sample_lacks_labels_and_not_rows():
    result = run_review(train=None, label=None, test=make_data(1, 50_000)[FEATURES])
    assert (result.outcome, result.causes) == ("inconclusive", ())
    assert "no labels" in result.verdict
    assert "enough" not in result.verdict


@pytest.mark.usefixtures("skip_segment_search")
def test_samples_that_were_not_assessed_are_counted():
    months = {f"month {index}": make_data(index + 1, 12) for index in range(11)}
    check = run_review(train=None, test={"year": make_data(20), **months}).checks["skill"]
    assert check.status == "pass"
    assert re.search("11 .*not assessed", check.sentence)


def test_columns_in_another_order_are_rejected_if_the_model_has_no_names():
    model = make_lightgbm().fit(TRAIN[FEATURES].to_numpy(), TRAIN["y"]).booster_
    with pytest.raises(mb.InputError, match="by position"):
        run_review(model, test=TEST[["income", "noise", "debt", "y"]])


def test_files_and_dask_match_memory_with_group_and_grades(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 3000)
    train, test = (make_customer_rows(seed, 400, 3) for seed in (0, 1))
    test["customer"] -= 60  # 60 customers are in both samples.
    train, test = (
        rows.assign(rating=np.where(rows["debt"] > 0, "B", "A")) for rows in (train, test)
    )
    train.to_parquet(tmp_path / "train.parquet")
    test.to_csv(tmp_path / "test.csv", index=False)
    options = {"group": "customer", "grades": "rating"}
    expected = run_review(train=train, test=test, **options)
    assert get_outcome(expected, "duplicates") == ("warn", Reason.SHARED_GROUPS)
    expected_grades = pd.DataFrame(get_figures(expected, "calibration")["groups"])
    assert expected_grades["n_rows"].sum() == 1020
    for samples in (
        {"train": tmp_path / "train.parquet", "test": tmp_path / "test.csv"},
        {"train": dd.from_pandas(train, 2), "test": dd.from_pandas(test, 3)},
    ):
        actual = run_review(**samples, **options)
        assert str(actual) == str(expected)
        actual_grades = pd.DataFrame(get_figures(actual, "calibration")["groups"])
        pd.testing.assert_frame_equal(actual_grades, expected_grades)


@pytest.mark.parametrize("group", [None, "email"])
def test_values_of_an_unused_identifier_are_in_no_output(tmp_path, group):
    person = np.random.default_rng(0).integers(100, size=len(TEST))
    emails = [f"client{index}@example.org" for index in person]
    test = TEST.assign(email=emails, y=TEST["y"].mask(person < 4, 1))
    result = run_review(train=None, test=test, group=group)
    page = result.save(tmp_path / "page.html").read_text("utf-8")
    for output in (str(result), result.to_json(), page):
        assert "example.org" not in output
