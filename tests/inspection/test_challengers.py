"""Challengers that are not boosted models: any `predict_proba`, or a column of probabilities."""

from types import SimpleNamespace

import dask.dataframe as dd
import numpy as np
import pytest
from review_data import (
    FEATURES,
    TEST,
    TRAIN,
    draw_labels,
    fit_lightgbm,
    get_figures,
    make_multiclass_data,
    run_review,
)
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import marginboost as mb

pytestmark = pytest.mark.usefixtures("skip_segment_search")

LOGISTIC = LogisticRegression().fit(TRAIN[FEATURES], TRAIN.y)
SCORED = TEST[:1000].assign(score=LOGISTIC.predict_proba(TEST[FEATURES][:1000])[:, 1])


def review_challenger(challenger, test=SCORED, **options):
    return run_review(**{"train": None, "test": test, "challenger": challenger} | options)


def assert_challenger_figures(result, y, proba, weights=None):
    figures = get_figures(result, "challenger")
    for name, metric in (("auc", roc_auc_score), ("log_loss", log_loss)):
        expected = metric(y, proba, sample_weight=weights)
        assert figures[name]["challenger"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "challenger",
    [
        LOGISTIC,
        LogisticRegression().fit(TRAIN[FEATURES].to_numpy(), TRAIN.y),
        LogisticRegression().fit(TRAIN[FEATURES[::-1]], TRAIN.y),
        SimpleNamespace(predict_proba=LOGISTIC.predict_proba),
    ],
    ids=["named", "unnamed", "reordered", "duck-typed"],
)
@pytest.mark.filterwarnings("error")
def test_predict_proba_challenger(challenger):
    assert_challenger_figures(review_challenger(challenger), SCORED.y, SCORED.score)


@pytest.mark.parametrize("form", ["memory", "csv"])
def test_pipeline_reads_columns_that_the_model_does_not(form, tmp_path):
    rows = TEST.assign(region=np.resize(["north", "south"], len(TEST)))
    rows["y"] = draw_labels(rows.debt - rows.income - 2 + 2 * (rows.region == "south"), 7)
    encoder = make_column_transformer((OneHotEncoder(), ["region"]), remainder="passthrough")
    columns, test = ["region", "debt", "income"], rows[:1000]
    challenger = make_pipeline(encoder, LogisticRegression()).fit(rows[columns], rows.y)
    test.to_csv(path := tmp_path / "test.csv", index=False)
    sample = path if form == "csv" else test
    result = review_challenger(challenger, sample)
    assert_challenger_figures(result, test.y, challenger.predict_proba(test[columns])[:, 1])
    assert result.checks["challenger"].status == "warn"


@pytest.mark.parametrize("form", ["csv", "dask"])
def test_column_challenger(form, tmp_path):
    SCORED.to_csv(path := tmp_path / "test.csv", index=False)
    test = dd.from_pandas(SCORED, npartitions=3) if form == "dask" else path
    result = review_challenger("score", test, train=TRAIN[:500])  # `train` lacks the column.
    assert_challenger_figures(result, SCORED.y, SCORED.score)


@pytest.mark.parametrize("challenger", ["score", LOGISTIC], ids=["column", "object"])
def test_challenger_with_weights_and_missing_labels(challenger):
    test = SCORED.assign(weight=SCORED.index % 3, y=SCORED.y.where(SCORED.index % 4 > 0))
    result = review_challenger(challenger, test, sample_weight="weight", cutoff="base-rate")
    rows = test.dropna()
    assert_challenger_figures(result, rows.y, rows.score, rows.weight)


def test_challenger_with_many_classes():
    train, test = make_multiclass_data(0, 1000), make_multiclass_data(1, 1000)
    challenger = LogisticRegression().fit(train[FEATURES], train.y)
    model = fit_lightgbm(train, n_estimators=10)
    figures = get_figures(review_challenger(challenger, test, model=model), "challenger")
    expected = log_loss(test.y, challenger.predict_proba(test[FEATURES]))
    assert figures["log_loss"]["challenger"] == pytest.approx(expected)
    with pytest.raises(mb.InputError, match="4 classes"):
        review_challenger("score", test.assign(score=0.5), model=model)


@pytest.mark.parametrize(
    "values",
    [SCORED.score * 100, SCORED.score.where(SCORED.index > 0), "high"],
    ids=["percent", "missing", "text"],
)
def test_invalid_column_is_rejected(values):
    with pytest.raises(mb.InputError, match=r"challenger.*score"):
        review_challenger("score", SCORED.assign(score=values))


@pytest.mark.parametrize(
    ("challenger", "message"),
    [
        ("scores", "'scores'.*'score'"),
        ("absent.json", "absent.json"),
        (LogisticRegression(), "not fitted"),
        (LogisticRegression().fit(TRAIN[FEATURES], TRAIN.y + 1), "labels"),
        (LogisticRegression().fit(TRAIN[["debt"]].add_prefix("old_"), TRAIN.y), "old_debt"),
        (SimpleNamespace(predict_proba=lambda X: np.full((3, 2), 0.5)), "each row"),
        (SimpleNamespace(predict_proba=lambda X: np.full(len(X), 0.5)), "each of the 2 classes"),
        (LinearSVC().fit(TRAIN[FEATURES], TRAIN.y), "predict_proba"),
        (SCORED.score.to_numpy(), "challenger"),
    ],
    ids=["column", "file", "unfitted", "classes", "feature", "rows", "1-D", "SVM", "array"],
)
def test_invalid_challenger_is_rejected(challenger, message):
    with pytest.raises(mb.InputError, match=message):
        review_challenger(challenger)
