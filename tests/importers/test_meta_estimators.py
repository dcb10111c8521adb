import pickle

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from imported import (
    as_named_frame,
    assert_same_scores,
    make_frame_variants,
    make_mixed_data,
    make_numeric_data,
)
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import marginboost as mb

from optional import imblearn, requires_imblearn

make_sampling_pipeline = imblearn.pipeline.make_pipeline
RandomUnderSampler = imblearn.under_sampling.RandomUnderSampler


def make_booster():
    return GradientBoostingClassifier(n_estimators=4, random_state=0)


def make_search(refit=True):
    pipeline = make_pipeline(SimpleImputer(), make_booster())
    return GridSearchCV(pipeline, {"simpleimputer__strategy": ["mean"]}, cv=2, refit=refit)


def assert_final_score(model, X):
    expected = np.log(np.divide(*model.predict_proba(X).T[::-1])) / 2
    *_, final_scores = pickle.loads(pickle.dumps(mb.import_model(model))).staged_scores(X)
    np.testing.assert_allclose(final_scores[:, 0], expected, atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(make_booster()),
        make_pipeline("passthrough", make_pipeline(StandardScaler(), None), make_booster()),
        make_pipeline(StandardScaler().set_output(transform="pandas"), make_search()),
        pytest.param(
            make_sampling_pipeline(StandardScaler(), RandomUnderSampler(), make_booster()),
            marks=requires_imblearn,
        ),
        pytest.param(
            make_sampling_pipeline(RandomUnderSampler(), StandardScaler(), make_booster()),
            marks=requires_imblearn,
        ),
        make_search(),
    ],
)
def test_pipeline_steps_are_applied_before_scoring(model):
    X, y = make_numeric_data()
    assert_final_score(model.fit(as_named_frame(X), y), as_named_frame(X))
    assert_same_scores(model, as_named_frame(X), X, *make_frame_variants(as_named_frame(X)))
    assert_same_scores(FrozenEstimator(model), X, as_named_frame(X))


@pytest.mark.parametrize(
    "estimator", [make_booster(), xgb.XGBClassifier(n_estimators=3), lgb.LGBMClassifier(verbose=-1)]
)
def test_column_transformer_requires_only_used_columns(estimator):
    X, y = make_mixed_data()
    X = X.assign(city=X["city"].astype(object).fillna("none"))
    encoder = make_column_transformer(
        (OneHotEncoder(), ["city", "shop"]), (StandardScaler(), ["net income"])
    )
    model = make_pipeline(encoder, estimator).fit(X, y)
    assert_final_score(model, X)
    assert_same_scores(model, X, *make_frame_variants(X.drop(columns="flag")))
    with pytest.raises(mb.InputError, match=r"ColumnTransformer cannot read X.*nowhere"):
        mb.import_model(model).scores(X.assign(city="nowhere"))


def test_search_without_best_estimator_is_rejected():
    with pytest.raises(mb.InputError, match="refit=False"):
        mb.import_model(make_search(refit=False).fit(*make_numeric_data()))
    with pytest.raises(mb.InputError, match="GridSearchCV is not fitted"):
        mb.import_model(make_search())


def test_verifier_rejects_score_mismatch():
    class Shifted(GradientBoostingClassifier):
        def decision_function(self, X):
            return super().decision_function(X) + 1e-6

    X, y = make_numeric_data()
    with pytest.raises(mb.InputError, match="does not reproduce"):
        mb.import_model(Shifted(n_estimators=3).fit(X, y)).scores(X)


@pytest.mark.parametrize("linear_tree", [False, True])
def test_verifier_rejects_booster_updated_after_import(linear_tree):
    X, y = make_numeric_data()
    params = {"objective": "binary", "verbose": -1, "linear_tree": linear_tree}
    booster = lgb.train(params, lgb.Dataset(X, y), 3, keep_training_booster=True)
    imported = mb.import_model(booster)
    booster.update()
    with pytest.raises(mb.InputError, match="does not reproduce"):
        imported.scores(X)


def test_import_options_are_validated():
    X, y = make_numeric_data()
    sklearn_model = make_booster().fit(X, np.array(["no", "yes"])[y])
    wrapper = xgb.XGBClassifier(n_estimators=1).fit(as_named_frame(X), y)
    assert mb.import_model(wrapper, classes=np.array(["yes", "no"])).classes == ("yes", "no")
    for model, options, message in [
        (sklearn_model, {"classes": [1, 2, 3]}, "2 classes, but 3"),
        (sklearn_model, {"classes": [1, 1]}, "different values"),
        (sklearn_model, {"classes": ["yes", "no"]}, "in another order"),
        (sklearn_model, {"missing": 0}, "missing does not apply"),
        (wrapper, {"categories": {"Age": [1]}}, "Did you mean 'age'"),
        (wrapper, {"missing": "NA"}, "must be a number"),
        (wrapper, {"categories": ["age"]}, "must map each column"),
        (wrapper, {"categories": {4: [1]}}, "from 0 to 3"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            mb.import_model(model, **options)
