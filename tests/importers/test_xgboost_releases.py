"""Files of several XGBoost releases, and detection of an unrecorded `missing` value."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

import marginboost as mb

FIXTURES = Path(__file__).parent / "fixtures"
ROW_INDEX = np.arange(120)
FRAME = pd.DataFrame(
    {
        "size": np.where(ROW_INDEX % 9 > 0, ROW_INDEX * 37 % 101 / 10, np.nan),
        "town": np.array([None, "zug", "Évry", "bath", "東京"])[ROW_INDEX * 7 % 5],
        "shop": np.array([30, 10, 20])[ROW_INDEX % 3],
    }
)


@pytest.mark.parametrize("release", ["3.4", "3.5"])
@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_fixture_reproduces_scores_of_its_release(release, suffix):
    model = mb.load(FIXTURES / f"xgboost-{release}-categories.{suffix}")
    assert model.schema.features[1].levels == ("zug", "Évry", "bath", "東京")
    expected = np.load(FIXTURES / f"xgboost-{release}-categories.npy")
    np.testing.assert_allclose(2 * model.scores(FRAME)[:, 0], expected, atol=1e-6)


def rename_category_field(learner):
    encoding = learner["gradient_booster"]["model"]["cats"]["enc"][1]
    encoding["text"] = encoding.pop("utf8_bytes")


def delete_trees(learner):
    del learner["gradient_booster"]["model"]["trees"]


def rename_objective(learner):
    learner["objective"]["name"] = "binary:focal"


@pytest.mark.parametrize("edit", [rename_category_field, delete_trees, rename_objective])
def test_unreadable_layout_of_newer_release_is_not_reported_as_corrupt(edit, tmp_path):
    document = json.loads((FIXTURES / "xgboost-3.5-categories.json").read_text("utf-8"))
    path = tmp_path / "model.json"
    path.write_text(json.dumps(document | {"version": [3, 6, 0]}))
    assert mb.load(path).n_rounds == 3

    edit(document["learner"])
    path.write_text(json.dumps(document | {"version": [3, 6, 0]}))
    with pytest.raises(mb.InputError, match=r"XGBoost 3\.6\.0.*newer release") as exc_info:
        mb.load(path)
    assert "damaged" not in str(exc_info.value)

    path.write_text(json.dumps(document))
    with pytest.raises(mb.InputError, match=r"malformed|does not support"):
        mb.load(path)


def make_rows(seed, sentinel, fraction=0.2, n_classes=2):
    """Return rows whose `debt` is `sentinel` in about `fraction` of them, mostly where y > 0."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["income", "debt", "age"])
    risk = X["debt"] - X["income"] + rng.normal(size=2000)
    y = np.digitize(risk, np.quantile(risk, np.arange(1, n_classes) / n_classes))
    X.loc[rng.random(2000) < fraction * np.where(y > 0, 1.5, 0.5), "debt"] = sentinel
    return X, y


def fit_booster(X, y, **params):
    return (
        xgb.XGBClassifier(n_estimators=20, max_depth=3, n_jobs=1, **params).fit(X, y).get_booster()
    )


@pytest.mark.parametrize("sentinel", [-999, 0, 9999])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_unrecorded_missing_value_requires_missing_option(sentinel, n_classes):
    booster = fit_booster(*make_rows(0, sentinel, n_classes=n_classes), missing=sentinel)
    X, y = make_rows(1, sentinel, n_classes=n_classes)
    with pytest.raises(mb.InputError, match=rf"'debt'.*missing={sentinel}\)"):
        mb.margins(booster, X, y)
    proba = booster.predict(xgb.DMatrix(X, missing=sentinel))
    expected = proba.argmax(axis=1) if n_classes > 2 else proba > 0.5
    margins = mb.margins(mb.import_model(booster, missing=sentinel), X, y)
    assert margins.error == pytest.approx(np.mean(expected != y))
    assert mb.margins(mb.import_model(booster, missing=np.nan), X, y).error != margins.error


@pytest.mark.parametrize("sentinel", [-999, 0, 9999])
@pytest.mark.parametrize(("training_fraction", "new_fraction"), [(0.2, 0.2), (0.2, 0.5), (0, 0.3)])
def test_frequent_valid_value_is_not_flagged_as_missing(sentinel, training_fraction, new_fraction):
    booster = fit_booster(*make_rows(0, sentinel, training_fraction))
    X, y = make_rows(1, sentinel, new_fraction)
    expected = booster.predict(xgb.DMatrix(X)) > 0.5
    assert mb.margins(booster, X, y).error == pytest.approx(np.mean(expected != y))
