"""The `monotone` check, and the effects and flip distances in a review."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from review_data import (
    FEATURES,
    TRAIN,
    draw_labels,
    fit_lightgbm,
    get_figures,
    get_outcome,
    make_applications,
    make_data,
    make_lightgbm,
    run_review,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import marginboost as mb


def test_review_lists_features_that_matter():
    result = run_review()
    assert get_outcome(result, "monotone") == ("not assessed", "no_constraints")
    shapes = {item["feature"]: item["shape"] for item in json.loads(result.to_json())["effects"]}
    assert (shapes["income"], shapes["debt"]) == ("falls", "rises")
    assert result.effects.importance.index[-1] == "noise"
    assert "income (falls)" in " ".join(repr(result).split())


def test_reversed_direction_fails():
    result = run_review(monotone={"income": 1, "debt": 1})
    assert get_outcome(result, "monotone") == ("fail", "reversed_effect")
    assert result.verdict == "The model does not hold up: it fails on monotone."
    assert "rise with income, but its mean effect falls" in result.checks["monotone"].sentence


def test_u_shaped_effect_fails():
    X = make_data(0, 6000)
    X["y"] = draw_labels(np.abs(X["debt"] + 0.5) * 2 - 2, 0)
    result = run_review(fit_lightgbm(X[:3000]), train=None, test=X[3000:], monotone={"debt": 1})
    assert get_outcome(result, "monotone") == ("fail", "reversed_effect")


@pytest.mark.parametrize("seed", range(3))
def test_small_reversals_warn_until_advice_is_followed(seed):
    train = make_data(seed, 6000)
    directions = {"income": -1, "debt": 1}
    result = run_review(fit_lightgbm(train, num_leaves=8), train=None, monotone=directions)
    assert get_outcome(result, "monotone") == ("warn", "row_violations")
    worst = get_figures(result, "monotone")["features"][0]
    assert 0 < worst["fraction"] <= 1
    assert worst["largest_reversal"] > 0
    assert "Refit with a monotone constraint" in result.checks["monotone"].advice
    constrained = fit_lightgbm(train, num_leaves=8, monotone_constraints=[-1, 1, 0])
    assert get_outcome(run_review(constrained, train=None), "monotone") == ("pass", "ok")


def test_stated_direction_overrides_recorded_one():
    model = fit_lightgbm(TRAIN, monotone_constraints=[-1, 0, 0])
    assert get_outcome(run_review(model, monotone={"income": 1}), "monotone")[0] == "fail"
    assert get_outcome(run_review(model, monotone={"income": 0}), "monotone")[0] == "not assessed"


def test_direction_that_cannot_be_checked_raises():
    with pytest.raises(mb.InputError, match="Did you mean 'income'"):
        run_review(monotone={"incme": 1})
    model = mb.AdaBoostClassifier(GaussianNB(), n_estimators=2).fit(TRAIN[FEATURES], TRAIN["y"])
    assert run_review(model).effects is None
    with pytest.raises(mb.InputError, match="need trees"):
        run_review(model, monotone={"income": 1})


def test_fragile_states_flips_in_feature_units():
    train, test = make_applications(0), make_applications(1)
    features = list(train.columns[:-1])
    model = fit_lightgbm(train, features)
    result = run_review(model, train=train, test=test)
    top = get_figures(result, "fragile")["flips"][0]
    name, X = top["feature"], test[features]
    is_flipped = np.zeros(len(X), bool)
    for factor in np.linspace(0.95, 1.05, 21):
        is_flipped |= model.predict(X.assign(**{name: X[name] * factor})) != model.predict(X)
    assert top["fractions"][1] == pytest.approx(is_flipped.mean(), abs=0.002)
    assert "of decisions flip if" in result.checks["fragile"].sentence


def test_direction_of_a_transformed_column_is_refused():
    model = make_pipeline(FunctionTransformer(np.negative), make_lightgbm())
    model.fit(TRAIN[FEATURES], TRAIN["y"])
    with pytest.raises(mb.InputError, match="hand to its classifier"):
        run_review(model, monotone={"debt": 1})
    result = run_review(model)
    assert "debt (transformed) (falls)" in " ".join(repr(result).split())
    assert get_figures(result, "fragile")["flips"] == []


def test_identifiers_that_the_model_uses_are_in_no_output(tmp_path):
    rows = TRAIN[:300].assign(name=pd.Categorical([f"PERSON{index}" for index in range(300)]))
    model = LGBMClassifier(
        n_estimators=5, min_data_per_group=1, cat_smooth=0, min_data_in_bin=1, verbose=-1
    )
    model.fit(rows.drop(columns="y"), rows["y"])
    result = run_review(model, train=rows, test=None)
    assert result.effects.importance["name"] > 0
    page = result.save(tmp_path / "page.html").read_text("utf-8")
    for output in (page, str(result), result.to_json(), str(pickle.dumps(result.effects))):
        assert "PERSON" not in output


@pytest.mark.parametrize("train", [TRAIN[:500], None])
def test_page_accepts_the_largest_float(tmp_path, train):
    test = make_data(1, 500)
    test["debt"] = test["debt"].mask(test["income"] > 1, np.finfo(np.float64).max)
    assert "debt" in run_review(train=train, test=test).save(tmp_path / "page.html").read_text()


def test_page_accepts_the_largest_float_in_training_rows(tmp_path):
    train = TRAIN[:500].copy()
    largest = np.sign(train["income"]) * np.finfo(np.float64).max
    train["debt"] = train["debt"].mask(train["income"].abs() > 1, largest)
    result = run_review(train=train, test=make_data(1, 500))
    assert result.checks["duplicates"].status == "pass"
    assert "debt" in result.save(tmp_path / "page.html").read_text()
