"""Datasets and assertions for the importer tests."""

import pickle

import numpy as np
import pandas as pd

import marginboost as mb


def make_numeric_data(n_classes=2, missing=0.0, n_rows=300, seed=0):
    """Return four columns, one of them with many zeros, and imbalanced noisy labels."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    X[rng.random(n_rows) < 0.4, 2] = 0
    signal = X[:, 0] + X[:, 1] * X[:, 3] + (X[:, 2] == 0) + 0.5 * rng.normal(size=n_rows)
    y = np.digitize(signal, np.quantile(signal, np.linspace(0, 1, n_classes + 1)[1:-1] ** 0.7))
    is_missing = rng.random(X.shape) < missing
    is_missing[:, 3] = False
    y[is_missing[:, 1]] = 0  # Makes some splits separate missing from non-missing values.
    return np.where(is_missing, np.nan, X), y


def as_named_frame(X):
    return pd.DataFrame(X, columns=["age", "net income", "debt", "rate"])


def make_mixed_data(n_classes=2, n_rows=400, cities=("york", "bath", "leeds", "hull", "ely")):
    """Return numeric, string-category and integer-category columns. `cities` is not sorted."""
    rng = np.random.default_rng(1)
    city, shop = rng.integers(len(cities), size=n_rows), rng.integers(40, size=n_rows)
    X = pd.DataFrame({"net income": rng.normal(size=n_rows)})
    X["city"] = pd.Categorical.from_codes(np.where(rng.random(n_rows) < 0.1, -1, city), cities)
    X["flag"] = rng.integers(2, size=n_rows)
    X["shop"] = pd.Categorical.from_codes(shop, np.arange(40) * 3 + 5)
    return X, (city + (shop % 3 == 0) + (X["net income"] > 0.5) * X["flag"]).to_numpy() % n_classes


def reorder_columns(X):
    """Return `X` with its columns reversed, after an extra column that the model does not use."""
    return X.assign(segment="a").iloc[:, ::-1]


def add_threshold_rows(model, X, extremes=(0.0, -1e-36, 1e-36, 1e-34, np.inf, -np.inf, 1e300)):
    """Return `X` plus rows at each threshold and at its float64 and float32 neighbors."""
    forest, rng = model.trees, np.random.default_rng(0)
    is_split = (forest.feature >= 0) & (np.abs(forest.threshold) < 1e30)
    splits = set(zip(forest.feature[is_split], forest.threshold[is_split], strict=True))
    feature_value_pairs = [(feature, value) for feature in range(X.shape[1]) for value in extremes]
    for feature, threshold in sorted(splits):
        for value in (threshold, np.float32(threshold)):
            neighbors = (np.nextafter(value, type(value)(inf)) for inf in (-np.inf, np.inf))
            feature_value_pairs += [(feature, float(item)) for item in (value, *neighbors)]
    features, values = (np.tile(part, 3) for part in zip(*feature_value_pairs, strict=True))
    rows = X[rng.integers(len(X), size=len(values))]
    rows[np.arange(len(rows)), features] = values
    return np.vstack([X, rows])


def assert_staged_scores(model, X, native, factor=0.5, atol=1e-11):
    """Assert that the staged scores after a pickle round trip equal `factor` times `native`."""
    imported = pickle.loads(pickle.dumps(mb.import_model(model)))
    actual = np.array(list(imported.staged_scores(X)))
    expected = factor * np.array(
        [np.reshape(stage, (actual.shape[1], -1)) for stage in native], float
    )
    expected = np.diff(expected) if expected.shape[2] == 2 else expected
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)
    if imported.total_weight is not None and imported.live.row_offset is None:
        max_margin = np.abs(actual[..., 0]) if actual.shape[2] == 1 else np.ptp(actual, axis=2)
        assert (max_margin.max(axis=1) <= imported.total_weight * (1 + 1e-12)).all()


def assert_same_scores(model, X, *tables):
    imported = mb.import_model(model)
    for table in tables:
        np.testing.assert_allclose(imported.scores(table), imported.scores(X), rtol=0, atol=1e-12)


def make_frame_variants(X):
    """Return `X` as pandas, Arrow and Polars tables, reordered and with an extra column."""
    import polars as pl
    import pyarrow as pa

    X_decoded = reorder_columns(X).apply(
        lambda c: c.astype(object).infer_objects() if c.dtype == "category" else c
    )
    table = pa.Table.from_pandas(X_decoded, preserve_index=False)
    return reorder_columns(X), table, pl.from_arrow(table)
