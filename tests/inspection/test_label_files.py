"""Labels in a file of their own, matched by position or by a common column."""

from contextlib import suppress

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from review_data import FEATURES, MODEL, TEST, TRAIN, fit_lightgbm, run_review
from sklearn.metrics import log_loss

import marginboost as mb

pytestmark = pytest.mark.usefixtures("skip_segment_search")

# The index is shuffled, as after `train_test_split`.
ROWS = TEST[:600].assign(id=np.arange(600) + 1000).sample(frac=1, random_state=0)
X, KEYED_X = ROWS[FEATURES], ROWS.drop(columns="y")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def review_pair(features, labels="y.csv", model=MODEL, **options):
    return run_review(model, **{"label": None, "train": None, "test": (features, labels)} | options)


def assert_labels_match(result, rows=ROWS):
    trace = result.traces["test"]
    assert trace.n_rows == len(rows)
    assert trace.log_loss[-1] == pytest.approx(
        log_loss(rows.y, MODEL.predict_proba(rows[FEATURES]))
    )


def convert_features(frame, form):
    if form == "dask":
        return dd.from_pandas(frame.reset_index(drop=True), npartitions=2)
    if form == "several files":
        for index, start in enumerate(range(0, len(frame), 250)):
            frame[start : start + 250].to_parquet(f"X-{index}.parquet", index=False)
        return "X-*.parquet"
    return frame.to_numpy() if form == "array" else frame


@pytest.mark.parametrize("form", ["array", "several files", "dask"])
def test_labels_match_by_position(form):
    ROWS.y.to_csv("y.csv", index=False)
    assert_labels_match(review_pair(convert_features(X, form)))


@pytest.mark.parametrize("form", ["frame", "several files"])
def test_labels_match_by_common_column(form):
    ROWS[["y", "id"]].sort_values("id").to_csv("y.csv", index=False)
    assert_labels_match(review_pair(convert_features(KEYED_X, form)))


def test_identifier_type_may_differ():
    ROWS[["id", "y"]].sort_values("id").to_parquet("y.parquet", index=False)
    assert_labels_match(review_pair(KEYED_X.astype({"id": "str"}), "y.parquet"))


def test_zero_padded_identifiers_match():
    rows = ROWS.assign(id=ROWS.id.map("{:08}".format))
    rows[["id", "y"]].sort_values("id").to_csv("y.csv", index=False)
    assert_labels_match(review_pair(rows.drop(columns="y")))


@pytest.mark.parametrize("is_file", [False, True])
def test_pandas_index_column_is_not_the_label(is_file):
    ROWS.y.to_csv("y.csv")
    X.to_csv("X.csv")
    assert_labels_match(review_pair("X.csv" if is_file else X))


def test_unrelated_pandas_index_columns_do_not_mismatch_labels():
    """Only `y` had `reset_index`. Matching by position and `InputError` are both acceptable."""
    ROWS.y.reset_index(drop=True).to_csv("y.csv")
    X.set_axis(X.index * 2).to_csv("X.csv")
    with suppress(mb.InputError):
        assert_labels_match(review_pair("X.csv"))


def test_rows_absent_from_the_file_are_unlabelled():
    ROWS[["id", "y"]][:400].to_csv("y.csv", index=False)
    assert_labels_match(review_pair(KEYED_X), ROWS[:400])


def test_blank_lines_are_not_taken_for_labels():
    ROWS.y.where(ROWS.id % 3 > 0).to_csv("y.csv", index=False)
    with pytest.raises(mb.InputError, match="Blank lines do not count"):
        review_pair(X)


def test_text_labels():
    names = {0: "bad", 1: "good"}
    ROWS.y.map(names).to_csv("y.csv", index=False)
    assert_labels_match(review_pair(X, model=fit_lightgbm(TRAIN.assign(y=TRAIN.y.map(names)))))


def test_label_selects_one_of_several_columns():
    ROWS[["y"]].assign(amount=5).to_csv("y.csv", index=False)
    with pytest.raises(mb.InputError, match=r"'amount'.*label"):
        review_pair(X)
    assert_labels_match(review_pair(X, label="y"))


@pytest.mark.parametrize("columns", [["y", "id"], ["date", "id", "y"]], ids=str)
def test_label_file_with_time(columns):
    rows = ROWS.assign(date=np.where(ROWS.id < 1300, "2024-01-15", "2024-02-15"))
    rows[columns].sort_values("id")[:500].to_csv("y.csv", index=False)
    result = review_pair(rows.drop(columns="y"), time="date")
    assert result.periods.n_labelled.tolist() == [300, 200]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (ROWS[["y"]][:599], "599 labels.*600 rows"),
        (pd.concat([ROWS, ROWS[:1]])[["id", "y"]], "'id'.*repeated"),
        (ROWS[["id", "y"]].assign(id=ROWS.id.where(ROWS.id > 1000)), "'id'.*missing"),
        (ROWS[["id", "y"]].assign(id=ROWS.id + 5000), "'id'"),
        (ROWS[["y"]] + 5, "label"),
        (ROWS[["id", "y"]][:0], "y.csv"),
    ],
    ids=["length", "repeated id", "missing id", "no common id", "unknown class", "empty"],
)
def test_invalid_label_file_is_rejected(labels, message):
    labels.to_csv("y.csv", index=False)
    with pytest.raises(mb.InputError, match=message):
        review_pair(KEYED_X)


def test_record_has_the_label_file():
    ROWS.y.to_csv("y_test.csv", index=False)
    assert "y_test.csv" in review_pair(X, "y_test.csv").to_json()
