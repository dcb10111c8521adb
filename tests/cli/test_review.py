"""The `review` command, and the reviews that `trace --report` and `fit --report` write."""

import json
from pathlib import Path

import numpy as np
import pytest

import marginboost as mb

REVIEW = "review model.mboost --label claim --train train.csv"


@pytest.fixture(autouse=True)
def model(claims, tmp_path):
    mb.AdaBoostClassifier(n_estimators=10).fit(claims[:400], "claim").save(
        tmp_path / "model.mboost"
    )


def test_output_matches_the_library_and_report_is_written(run):
    result = run(f"{REVIEW} --test test.csv --strict --title Claims --report page.html")
    expected = mb.review(
        "model.mboost", label="claim", train="train.csv", test="test.csv", title="Claims"
    )
    assert result.stdout == f"{expected}\n"
    assert expected.verdict in Path("page.html").read_text("utf-8")


def test_failed_check_exits_with_3_only_if_strict_and_writes_report(run):
    assert "contamination" in run(f"{REVIEW} --test train.csv").stdout
    result = run(f"{REVIEW} --test train.csv --strict --format json --report page.html", status=3)
    assert json.loads(result.stdout)["checks"]["duplicates"]["status"] == "fail"
    assert Path("page.html").exists()
    # Below the limit, the copies only warn, but no other row is left.
    run(f"{REVIEW} --test train.csv --strict --limit duplicates=1", status=4)


def test_samples_have_names_and_may_lack_labels(run, claims):
    Path("year=2026").mkdir()
    claims[400:].drop(columns="claim").to_parquet("year=2026/part.parquet")
    args = f"{REVIEW} --test old=test.csv --test year=2026 --challenger model.mboost --format json"
    document = json.loads(run(args).stdout)
    samples = [(entry["name"], entry["has_labels"]) for entry in document["samples"]]
    assert samples == [("train", True), ("old", True), ("year=2026", False)]
    assert document["challenger"]["sha256"] == document["model"]["sha256"]


def test_trace_report_fails_on_duplicates(run):
    args = "trace model.mboost --label claim --train train.csv --test train.csv --report page.html"
    assert "is contamination" in run(args).stderr
    assert "is contamination" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(
    "command",
    ["trace model.mboost --train train.csv", "fit train.csv --rounds 10 --save model.mboost"],
)
def test_trace_and_fit_reports_match_review(run, claims, command):
    # The weak segment is in a column that the model does not use.
    test = claims.sample(3000, replace=True, random_state=0)
    test["channel"] = np.resize(["broker", "branch", "web", "phone"], len(test))
    test.loc[test["channel"] == "broker", "claim"] = "yes"
    test.to_csv("test.csv", index=False)
    run(f"{command} --label claim --test test.csv --report actual.json")
    run(f"{REVIEW} --test held-out=test.csv --report expected.json")
    actual, expected = (
        json.loads(Path(name).read_text("utf-8")) for name in ("actual.json", "expected.json")
    )
    assert "channel is 'broker'" in actual["checks"]["segments"]["sentence"]
    assert actual | {"date": None} == expected | {"date": None}


def test_fit_report_with_test_fraction_reviews_only_the_held_out_rows(run):
    run("fit train.csv --label claim --rounds 10 --test-fraction 0.25 --report review.json")
    document = json.loads(Path("review.json").read_text("utf-8"))
    assert [entry["rows"] for entry in document["samples"]] == pytest.approx([300, 100], abs=1)
    assert document["checks"]["duplicates"]["reason"] == "ok"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("review model.mboost --label claim", "Give --test, --validation or --train"),
        ("review model.mboost --label clam --test test.csv", "Did you mean 'claim'"),
        (f"{REVIEW} --limit overfit", "overfit=0.05"),
        (f"{REVIEW} --limit over=1", "--limit must be one of"),
        (f"{REVIEW} --test a=test.csv --test a=train.csv", "'a' twice"),
        (f"{REVIEW} --report train.csv", "also an input"),
        (f"{REVIEW} --counts", "--weight"),
        (f"{REVIEW} --group aera", "Did you mean 'area'"),
        (f"{REVIEW} --trusted-features valeu", "--trusted-features must name"),
        (f"{REVIEW} --grades 0.4,0.1", "--grades must be"),
        (f"{REVIEW} --test test.csv --grades 0.1,high", "no column '0.1,high'"),
        (f"{REVIEW} --test test.csv --grades rating", "'rating'"),
    ],
)
def test_invalid_options_are_rejected(run_failing, options, message):
    assert message in run_failing(options)


def test_inconclusive_review_exits_with_4_only_if_strict(run, claims):
    claims[400:408].to_csv("few.csv", index=False)
    assert "inconclusive" in run(f"{REVIEW} --test few.csv").stdout
    result = run(f"{REVIEW} --test few.csv --strict --format json", status=4)
    assert json.loads(result.stdout)["outcome"] == "inconclusive"


def test_group_option_finds_shared_values(run, claims):
    rows = claims.assign(policy=[f"P{index % 500}" for index in range(600)])
    rows[:400].to_csv("train.csv", index=False)
    rows[400:].to_csv("test.csv", index=False)
    run(f"{REVIEW} --test test.csv --strict")
    result = run(f"{REVIEW} --test test.csv --group policy --strict --format json", status=3)
    document = json.loads(result.stdout)
    assert document["causes"][0]["code"] == "contamination"
    assert document["checks"]["duplicates"]["samples"][0]["figures"]["group"]["value"] == 0.5
    assert document["columns"]["group"] == "policy"


def test_trusted_features_option_clears_a_suspected_leak(run, claims):
    rows = claims.assign(payout=(claims["claim"] == "yes") != (claims.index % 40 == 0))
    rows[:400].to_csv("train.csv", index=False)
    rows[400:].to_csv("test.csv", index=False)
    mb.AdaBoostClassifier(n_estimators=10).fit(rows[:400], "claim").save("model.mboost")
    command = f"{REVIEW} --test test.csv --strict --format json"
    cause = json.loads(run(command, status=4).stdout)["causes"][0]
    assert (cause["code"], cause["features"]) == ("leakage", ["payout"])
    document = json.loads(run(f"{command} --trusted-features value,payout").stdout)
    assert (document["outcome"], document["trusted_features"]) == ("pass", ["value", "payout"])


@pytest.mark.parametrize(("text", "grades"), [("0.1,0.4", [0.1, 0.4]), ("area", "area")])
def test_grades_option_takes_bounds_or_a_column(run, text, grades):
    actual = json.loads(run(f"{REVIEW} --test test.csv --grades {text} --format json").stdout)
    expected = mb.review(
        "model.mboost", label="claim", train="train.csv", test="test.csv", grades=grades
    )
    assert actual["grades"] == grades
    assert actual["checks"] == json.loads(expected.to_json())["checks"]
    assert len(actual["checks"]["calibration"]["samples"][0]["figures"]["groups"]) == 3


def test_grades_option_takes_a_column_whose_name_starts_with_a_digit(run, claims):
    claims[400:].assign(**{"12m_grade": claims["area"]}).to_csv("test.csv", index=False)
    run("review model.mboost --label claim --test test.csv --grades 12m_grade")


def test_trace_note_agrees_with_the_duplicates_check_on_coarse_features(run, claims):
    rows = claims.assign(value=claims["value"].round())
    rows[:400].to_csv("train.csv", index=False)
    rows[400:].to_csv("test.csv", index=False)
    command = "trace model.mboost --label claim --train train.csv --test test.csv"
    for options in ("", "--report review.json"):
        assert "training rows" not in run(f"{command} {options}").stderr
    check = json.loads(Path("review.json").read_text("utf-8"))["checks"]["duplicates"]
    assert check["status"] == "pass"
    assert check["samples"][0]["figures"]["copies"]["value"] > 0.6


def test_notes_and_directions_reach_the_report(run, run_failing):
    Path("notes.txt").write_text("Prüfung <ok>\r\nSecond line", "utf-8-sig")
    command = f"{REVIEW} --test test.csv --notes notes.txt --monotone value=-1"
    assert "it fails on monotone" in run(f"{command} --report page.html --strict", 3).stdout
    assert "<p>Prüfung &lt;ok&gt;<br>Second line</p>" in Path("page.html").read_text("utf-8")
    assert "is also an input" in run_failing(f"{command} --report notes.txt")
    for encoding in ("cp1252", "utf-16-le"):
        Path("notes.txt").write_text("Prüfung" if encoding == "cp1252" else "Review", encoding)
        assert "is not UTF-8 text" in run_failing(command)
    assert "--monotone must be" in run_failing(f"{REVIEW} --test test.csv --monotone value=2")
