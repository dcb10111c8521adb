"""Reuse of a live XGBoost model's import between calls on a few rows."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import xgboost

import marginboost as mb
from marginboost.importers.import_cache import import_for_rows


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 3)).round(1)).add_prefix("x")
    return X, (X.sum(axis=1) + rng.normal(size=300) > 0).astype(int)


def assert_scores_match(model, X):
    expected = model.predict(X, output_margin=True) / 2
    np.testing.assert_allclose(import_for_rows(model, X).scores(X)[:, 0], expected, atol=1e-5)


def test_only_a_verified_import_is_reused_and_only_for_like_rows(data):
    X, y = data
    model = xgboost.XGBClassifier(n_estimators=5).fit(X, y)
    assert import_for_rows(model, X[:1]).live.verify is not None
    assert import_for_rows(model, X[:1]).live.verify is not None
    first_values = mb.contributions(model, X[:1]).values
    assert import_for_rows(model, X[1:2]).live.verify is None
    np.testing.assert_array_equal(mb.contributions(model, X[:1]).values, first_values)
    assert import_for_rows(model, X).live.verify is not None
    assert import_for_rows(model, X[:1].astype(np.float32)).live.verify is not None


@pytest.mark.parametrize(
    "change_model",
    [
        lambda model, X, y: model.fit(X, 1 - y),
        lambda model, X, y: model.get_booster().update(xgboost.DMatrix(X, y), 5),
        lambda model, X, y: model.get_booster().set_attr(best_iteration="1"),
        lambda model, X, y: model.set_params(missing=X.iloc[0, 0]),
    ],
)
def test_changed_model_is_imported_again(data, change_model):
    X, y = data
    model = xgboost.XGBClassifier(n_estimators=5).fit(X, y)
    assert_scores_match(model, X[:5])
    change_model(model, X, y)
    assert_scores_match(model, X[:5])


def test_cache_does_not_keep_a_booster_alive(data):
    X, y = data
    booster = xgboost.XGBClassifier(n_estimators=5).fit(X, y).get_booster()
    mb.contributions(booster, X[:1])
    reference = weakref.ref(booster)
    del booster
    gc.collect()
    assert reference() is None
