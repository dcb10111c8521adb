"""Contributions against each library's native Shapley values."""

import json
import pickle

import numpy as np
import pytest
import xgboost
from imported import as_named_frame, make_mixed_data, make_numeric_data
from lightgbm import LGBMClassifier
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb

parametrize_classes = pytest.mark.parametrize("n_classes", [2, 3])
SKLEARN_MODELS = [
    ensemble.AdaBoostClassifier(DecisionTreeClassifier(max_depth=3), n_estimators=5),
    ensemble.RandomForestClassifier(4),
    ensemble.BaggingClassifier(n_estimators=4, max_features=3),
    ensemble.GradientBoostingClassifier(n_estimators=4),
    ensemble.HistGradientBoostingClassifier(max_iter=4),
]


def assert_matches_native(result, expected, atol=1e-11):
    """Compare with `expected`: the feature values, then the base, per row and class."""
    expected = (
        np.reshape(expected, (result.n_rows, -1, len(result.features) + 1)).swapaxes(1, 2).squeeze()
    )
    np.testing.assert_allclose(result.values, expected[:, :-1], rtol=0, atol=atol)
    np.testing.assert_allclose(result.base, expected[:, -1], rtol=0, atol=atol)


def fit_catboost(X, y, **options):
    catboost = pytest.importorskip("catboost")
    base_options = {"verbose": False, "allow_writing_files": False, "thread_count": 1}
    model = catboost.CatBoostClassifier(iterations=5, **base_options, **options).fit(X, y)
    return model, catboost.Pool(X, cat_features=options.get("cat_features"))


@parametrize_classes
@pytest.mark.parametrize("options", [{}, {"rate_drop": 0.5}, {"num_parallel_tree": 2}])
@pytest.mark.parametrize(
    "make_data", [make_mixed_data, lambda n_classes: make_numeric_data(n_classes, missing=0.2)]
)
def test_values_match_xgboost(n_classes, options, make_data):
    X, y = make_data(n_classes)
    model = xgboost.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1, **options)
    booster = model.fit(X, y).get_booster()
    dmatrix = xgboost.DMatrix(X, enable_categorical=True)
    for at_round in (2, 5):
        expected = booster.predict(dmatrix, pred_contribs=True, iteration_range=(0, at_round))
        assert_matches_native(mb.contributions(model, X, at_round=at_round), expected, atol=1e-5)


def test_values_match_xgboost_with_offsets():
    X, y = make_numeric_data()
    offset = np.linspace(-1, 1, len(y))
    model = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(X, y, base_margin=offset)
    expected = model.get_booster().predict(
        xgboost.DMatrix(X, base_margin=offset), pred_contribs=True
    )
    assert_matches_native(mb.contributions(model, X, offset=offset), expected, atol=1e-5)


@parametrize_classes
@pytest.mark.parametrize(
    "make_data", [make_mixed_data, lambda n_classes: make_numeric_data(n_classes, missing=0.2)]
)
def test_values_match_lightgbm(n_classes, make_data):
    X, y = make_data(n_classes)
    model = LGBMClassifier(n_estimators=5, min_child_samples=5, n_jobs=1, verbose=-1)
    model.fit(X, y, sample_weight=1 + np.arange(len(y)) % 3)
    result = mb.contributions(model, X, at_round=4)
    assert_matches_native(result, model.predict(X, pred_contrib=True, num_iteration=4))
    assert result.features == tuple(getattr(X, "columns", ["x0", "x1", "x2", "x3"]))


@parametrize_classes
@pytest.mark.parametrize("options", [{}, {"grow_policy": "Depthwise", "depth": 2}])
def test_values_match_catboost_with_empty_leaves(n_classes, options):
    X, y = make_numeric_data(n_classes, missing=0.1)
    model, pool = fit_catboost(X, y, **options)
    X_test = make_numeric_data(n_classes, missing=0.3, seed=1)[0]
    expected = model.get_feature_importance(type(pool)(X_test), "ShapValues")
    assert_matches_native(mb.contributions(model, X_test), expected)


def test_depthwise_catboost_values_sum_to_the_score_or_raise():
    X, y = make_numeric_data()
    model, pool = fit_catboost(X, y, grow_policy="Depthwise")
    scores = model.predict(X, "RawFormulaVal")
    result = mb.contributions(model, X)
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base, scores, atol=1e-12)

    frame = as_named_frame(X).assign(sign=(X[:, 1] > 0).astype(int))
    model, pool = fit_catboost(frame, y, grow_policy="Depthwise", cat_features=["sign"])
    with pytest.raises(mb.InputError, match="Leave out at_round"):
        mb.contributions(model, frame, at_round=2)
    sums = model.get_feature_importance(pool, "ShapValues").sum(axis=1)
    if np.allclose(sums, model.predict(frame, "RawFormulaVal")):
        pytest.skip("This release of CatBoost gets them right.")
    with pytest.raises(mb.InputError, match="do not add up"):
        mb.contributions(model, frame)


@parametrize_classes
def test_values_match_catboost_with_categorical_features(n_classes):
    X, y = make_mixed_data(n_classes)
    X["city"] = X["city"].astype(object).fillna("none")
    model, pool = fit_catboost(X, y, cat_features=["city", "shop"])
    assert_matches_native(
        mb.contributions(model, X), model.get_feature_importance(pool, "ShapValues")
    )
    model.set_scale_and_bias(1.5, [0.25] if n_classes == 2 else [0.25, 0, -1])
    imported_model = pickle.loads(pickle.dumps(mb.import_model(model)))
    for at_round in (2, 5):
        result = mb.contributions(imported_model, X.iloc[:, ::-1], y, at_round=at_round)
        scores = model.predict(X, "RawFormulaVal", ntree_end=at_round)
        np.testing.assert_allclose(result.values.sum(axis=1) + result.base, scores, atol=1e-11)
    assert result.row(3).data == (X["net income"][3], None, X["flag"][3], None)
    assert len(result.row(3).by_round) == model.tree_count_ == 5
    with pytest.raises(mb.InputError, match="takes no background"):
        mb.contributions(model, X, background=X)


@parametrize_classes
@pytest.mark.parametrize("model", SKLEARN_MODELS, ids=lambda model: type(model).__name__)
def test_sklearn_values_sum_to_the_score_and_use_training_covers(model, n_classes):
    X, y = make_numeric_data(n_classes)
    imported_model = mb.import_model(model.set_params(random_state=0).fit(X, y))
    result = mb.contributions(model, X, scale="raw")
    assert result.covers == "model"
    actual = result.values.sum(axis=1) + result.base
    np.testing.assert_allclose(actual, imported_model.scores(X).squeeze(), atol=1e-12)
    assert (imported_model.trees.gain[imported_model.trees.feature >= 0] > -1e-12).all()
    if "Gradient" in type(model).__name__:  # Each tree was fitted on all rows.
        background_result = mb.contributions(model, X, scale="raw", background=X)
        np.testing.assert_allclose(result.values, background_result.values, atol=1e-12)


def test_sklearn_adaboost_matches_weighted_sum_of_shap_tree_values():
    import shap

    X, y = make_numeric_data()
    model = SKLEARN_MODELS[0].fit(X, y)
    expected = 0
    for tree, weight in zip(model.estimators_, model.estimator_weights_, strict=True):
        vote_tree = pickle.loads(pickle.dumps(tree))
        vote_tree.tree_.value[:] = np.eye(2)[tree.tree_.value.argmax(axis=2)]
        expected += weight * shap.TreeExplainer(vote_tree).shap_values(X)[:, :, 1]
    np.testing.assert_allclose(mb.contributions(model, X, scale="raw").values, expected, atol=1e-11)


def test_pipeline_contributions_use_the_transformed_features():
    X, y = make_mixed_data()
    encoder = make_column_transformer((OneHotEncoder(), ["flag"]), ("passthrough", ["net income"]))
    model = make_pipeline(encoder, ensemble.GradientBoostingClassifier(n_estimators=3)).fit(X, y)
    result = mb.contributions(model, X, y)
    assert result.features == tuple(encoder.get_feature_names_out())
    assert "pipeline's steps" in result.notes[0]


def test_invalid_model_covers_fall_back_to_sample_covers(tmp_path):
    X, y = make_numeric_data()
    model = xgboost.XGBClassifier(n_estimators=2, n_jobs=1).fit(X, y)
    document = json.loads(model.get_booster().save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["trees"][0]["sum_hessian"][1] = -1.0
    (tmp_path / "model.json").write_text(json.dumps(document))
    assert mb.contributions(tmp_path / "model.json", X).covers == "sample"


@pytest.mark.parametrize(
    "model",
    [
        LGBMClassifier(n_estimators=2, linear_tree=True, n_jobs=1, verbose=-1),
        ensemble.AdaBoostClassifier(GaussianNB(), n_estimators=2),
        mb.AdaBoostClassifier(GaussianNB(), n_estimators=2),
    ],
)
def test_models_without_constant_leaves_are_rejected(model):
    X, y = make_numeric_data()
    with pytest.raises(mb.InputError, match="need trees with a constant in each leaf"):
        mb.contributions(model.fit(as_named_frame(X), y), as_named_frame(X), y)


@parametrize_classes
def test_values_sum_to_the_score_with_sklearn_tree_estimators(n_classes):
    X, y = make_numeric_data(n_classes, missing=0.1)
    X = as_named_frame(X)
    tree = DecisionTreeClassifier(max_depth=3, ccp_alpha=1e-9)
    options = {"learning_rate": 0.5, "class_weight": {0: 2}}
    model = mb.AdaBoostClassifier(tree, n_estimators=5, random_state=0, **options).fit(X, y)
    for at_round in (2, 5):
        result = mb.contributions(model, X, y, at_round=at_round, scale="raw")
        expected = model.decision_function(X, at_round)
        np.testing.assert_allclose(result.values.sum(axis=1) + result.base, expected, atol=1e-12)
    result = mb.contributions(model, X, y)
    margins = mb.margins(model, X, y).to_frame()["margin"]
    np.testing.assert_allclose(result.margin.sum(axis=1) + result.margin_base, margins, atol=1e-12)
    assert result.covers == "model"
