import json

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb
from marginboost.utils.formatting import to_strict_json

from optional import import_optional, requires_imblearn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3))
y = (RNG.random(3000) < 1 / (1 + np.exp(3 - X[:, 0] - X[:, 1] / 2))).astype(int)
BALANCED_TREE = DecisionTreeClassifier(max_depth=2, class_weight="balanced")


def make_lightgbm(**parameters):
    return lgb.LGBMClassifier(n_estimators=40, num_leaves=3, verbose=-1, n_jobs=1, **parameters)


def assert_base_rate_flags_minority(model):
    result = mb.margins(model.fit(X, y), X, y, cutoff="base-rate")
    assert 0.15 < result.predictions.predicted.mean() < 0.5


@pytest.mark.parametrize(
    "model",
    [
        make_lightgbm(class_weight="balanced", scale_pos_weight=4),
        make_lightgbm(class_weight="balanced", is_unbalance=True),
        make_lightgbm(class_weight={1: 4}, is_unbalance=True),
        make_lightgbm(neg_bagging_fraction=0.1, bagging_freq=1),
        make_lightgbm(neg_bagging_fraction=0.1),  # It has no effect without `bagging_freq`.
        AdaBoostClassifier(BALANCED_TREE, n_estimators=5, learning_rate=0.1, random_state=0),
        BaggingClassifier(BALANCED_TREE, 5, random_state=0),
        mb.AdaBoostClassifier(BALANCED_TREE, n_estimators=5, algorithm="real"),
    ],
)
def test_base_rate_cutoff_accounts_for_weights(model):
    assert_base_rate_flags_minority(model)


@requires_imblearn
@pytest.mark.parametrize(
    ("module", "name", "strategy"),
    [
        ("under_sampling", "RandomUnderSampler", "auto"),
        ("under_sampling", "RandomUnderSampler", 0.4),
        ("under_sampling", "RandomUnderSampler", {0: 500}),
        ("over_sampling", "RandomOverSampler", 0.5),
        ("over_sampling", "SMOTE", {1: 1500}),
        ("combine", "SMOTETomek", "auto"),
    ],
)
def test_class_weights_reproduce_resampled_totals(module, name, strategy):
    sampler_class = getattr(import_optional(f"imblearn.{module}")[0], name)
    sampler = sampler_class(sampling_strategy=strategy, random_state=0)
    model = import_optional("imblearn.pipeline")[0].make_pipeline(sampler, make_lightgbm())
    assert_base_rate_flags_minority(model)
    totals = np.bincount(y) * mb.import_model(model).info.compute_class_factors(np.bincount(y))
    expected = np.bincount(sampler.fit_resample(X, y)[1])
    np.testing.assert_allclose(totals / totals.sum(), expected / expected.sum(), atol=0.005)


@requires_imblearn
def test_sampler_affects_deployed_probabilities_only_outside_calibrator():
    make_pipeline = import_optional("imblearn.pipeline")[0].make_pipeline
    sampler = import_optional("imblearn.under_sampling")[0].RandomUnderSampler(random_state=0)
    inside = CalibratedClassifierCV(make_pipeline(sampler, make_lightgbm()), cv=2)
    outside = make_pipeline(sampler, CalibratedClassifierCV(make_lightgbm(), cv=2))
    for model, expected in [(inside, None), (outside, "balanced")]:
        assert_base_rate_flags_minority(model)
        info = mb.import_model(model).info
        assert (info.class_weights, info.booster_class_weights) == (expected, "balanced")


def test_one_vs_all_objective_records_is_unbalance():
    model = make_lightgbm(objective="multiclassova", is_unbalance=True).fit(X, y + (X[:, 2] > 1))
    assert mb.import_model(model).info.class_weights == "balanced"


def test_custom_xgboost_objective_ignores_scale_pos_weight():
    def compute_gradients(labels, raw):
        return raw - labels, np.ones(len(raw))

    model = xgb.XGBClassifier(n_estimators=2, objective=compute_gradients, scale_pos_weight=9)
    assert mb.import_model(model.fit(X, y)).info.class_weights is None


def test_combined_weights_are_described():
    info = mb.import_model(make_lightgbm(class_weight={1: 4}, is_unbalance=True).fit(X, y)).info
    assert json.loads(to_strict_json(info.class_weights)) == "balanced, then 1 to 4"
    assert "balanced, then 1 to 4" in info.list_caveats()[0]
