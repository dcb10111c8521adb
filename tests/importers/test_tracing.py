"""Imported models in `trace` and `margins`, with data files and offsets."""

import lightgbm as lgb
import numpy as np
import pytest
import xgboost as xgb
from imported import make_mixed_data, make_numeric_data, reorder_columns
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import marginboost as mb

from optional import catboost, requires_catboost

CATBOOST_PARAMS = {"iterations": 4, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
LIGHTGBM_PARAMS = {"n_estimators": 4, "verbose": -1, "n_jobs": 1}


def compute_margins(scores, y):
    other_scores = np.where(np.arange(scores.shape[1]) == y[:, None], -np.inf, scores)
    return scores[np.arange(len(y)), y] - other_scores.max(axis=1)


def make_encoding_pipeline(final_estimator):
    encoder = make_pipeline(
        SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore")
    )
    steps = (encoder, ["city"]), (OneHotEncoder(), ["shop"]), ("passthrough", ["net income"])
    return make_pipeline(make_column_transformer(*steps), final_estimator)


def select_numeric(frame):
    return frame[["net income", "flag"]]


def keep_dtypes(X):
    return X


def order_categories(X):
    return X.assign(city=X["city"].cat.as_ordered())


def as_text(X):
    return X.assign(city=X["city"].astype(object).fillna("9"), shop=X["shop"].astype(int))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("model", "convert"),
    [
        (xgb.XGBClassifier(n_estimators=4, enable_categorical=True), keep_dtypes),
        (lgb.LGBMClassifier(**LIGHTGBM_PARAMS), keep_dtypes),
        (lgb.LGBMClassifier(**LIGHTGBM_PARAMS, linear_tree=True), keep_dtypes),
        pytest.param(
            catboost.CatBoostClassifier(**CATBOOST_PARAMS, cat_features=["city", "shop"]),
            as_text,
            marks=requires_catboost,
        ),
        (HistGradientBoostingClassifier(max_iter=4), keep_dtypes),
        (make_encoding_pipeline(GradientBoostingClassifier(n_estimators=4)), as_text),
        (make_encoding_pipeline(xgb.XGBClassifier(n_estimators=4)), as_text),
        (make_pipeline(FunctionTransformer(select_numeric), AdaBoostClassifier()), as_text),
        (make_pipeline(StandardScaler(), BaggingClassifier(GaussianNB())), select_numeric),
        (AdaBoostClassifier(GaussianNB(), n_estimators=4), select_numeric),
    ],
)
def test_error_on_data_file_equals_native_error(model, convert, suffix, tmp_path):
    X, y = make_mixed_data(3, cities=("1", "2", "3", "10", "11"))  # Numeric strings.
    X, path = convert(X), tmp_path / f"rows.{suffix}"
    getattr(reorder_columns(X).assign(label=y), f"to_{suffix}")(path, index=False)
    expected = np.mean(model.fit(X, y).predict(X).ravel() != y)
    assert mb.trace(model, path, "label", scale="raw").error[-1] == pytest.approx(expected)
    assert mb.margins(model, X, y).error == pytest.approx(expected)


def test_lightgbm_ordered_categories_from_a_file(tmp_path):
    X, y = make_mixed_data(3)
    model = lgb.LGBMClassifier(**LIGHTGBM_PARAMS).fit(order_categories(X), y)
    reorder_columns(X).assign(label=y).to_csv(tmp_path / "rows.csv", index=False)
    expected = compute_margins(model.predict(order_categories(X), raw_score=True), y) / 2
    np.testing.assert_allclose(mb.margins(model, tmp_path / "rows.csv", "label").raw, expected)


def test_model_file_with_classes_option(tmp_path):
    X, y = make_numeric_data()
    model = xgb.XGBClassifier(n_estimators=4).fit(X, y)
    model.save_model(tmp_path / "model.json")
    assert mb.trace(str(tmp_path / "model.json"), X, y).error[-1] == pytest.approx(
        1 - model.score(X, y)
    )
    labeled_model = mb.load(tmp_path / "model.json", classes=["paid", "late"])
    margins = mb.margins(labeled_model, X, np.array(["paid", "late"])[y])
    np.testing.assert_array_equal(margins.raw, mb.margins(model, X, y).raw)


def fit_xgboost_with_offset(X, y, offset):
    model = xgb.XGBClassifier(n_estimators=4, base_score=0.2).fit(X, y, base_margin=offset)
    return model, model.predict(X, output_margin=True, base_margin=offset)


def fit_lightgbm_with_offset(X, y, offset):
    model = lgb.LGBMClassifier(**LIGHTGBM_PARAMS).fit(X, y, init_score=offset)
    return model, model.predict(X, raw_score=True) + offset


def fit_catboost_with_offset(X, y, offset):
    model = catboost.CatBoostClassifier(**CATBOOST_PARAMS).fit(X, y, baseline=offset)
    return model, model.predict(catboost.Pool(X, baseline=offset), "RawFormulaVal")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "fit",
    [
        fit_xgboost_with_offset,
        fit_lightgbm_with_offset,
        pytest.param(fit_catboost_with_offset, marks=requires_catboost),
    ],
)
def test_offsets_are_in_native_units(fit, n_classes):
    X, y = make_numeric_data(n_classes)
    offset = np.random.default_rng(0).normal(size=(len(y), 3) if n_classes > 2 else len(y))
    model, scores = fit(X, y, offset)
    expected = compute_margins(scores, y) if n_classes > 2 else (2 * y - 1) * scores
    np.testing.assert_allclose(mb.margins(model, X, y, offset=offset).raw, expected / 2, 0, 1e-5)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_forest_normalized_margin_is_probability_margin(n_classes):
    X, y = make_numeric_data(n_classes)
    model = RandomForestClassifier(6, max_depth=2, random_state=0).fit(X, y)
    expected = compute_margins(model.predict_proba(X), y)
    np.testing.assert_allclose(mb.margins(model, X, y).normalized, expected, atol=1e-12)
    assert mb.trace(model, X, y).mean_margin[-1] == pytest.approx(expected.mean())


def test_normalizer_includes_intercept():
    X, _ = make_numeric_data()
    y = (X[:, 0] > 1.6).astype(int)
    model = xgb.XGBClassifier(n_estimators=3, learning_rate=0.01).fit(X, y)
    normalized = mb.margins(model, X, y, at_round=1).normalized
    assert 0.9 < np.abs(normalized).max() <= 1
