"""Brute-force effects, violations and flip values, from a model's own prediction function."""

import numpy as np
import pandas as pd


def set_feature(X, column, values):
    """Return the rows of `X` once for each of `values`, with `column` set to that value."""
    rows = np.tile(np.arange(len(X)), len(values))
    return assign_feature(X, rows, column, np.repeat(values, len(X)))


def assign_feature(X, rows, column, values):
    """Return `rows` of `X` with `values` in `column`, cast to that column's dtype."""
    if not isinstance(X, pd.DataFrame):
        copies = X[rows]
        copies[:, column] = values
        return copies
    copies = X.iloc[rows].reset_index(drop=True)
    copies[X.columns[column]] = pd.Series(values, dtype=object).astype(X.dtypes.iloc[column])
    return copies


def compute_row_curves(score, X, column, values):
    """Return the scores, of shape (values, rows, outputs)."""
    return np.reshape(score(set_feature(X, column, values)), (len(values), len(X), -1))


def compute_effects(score, X, column, values, weights=None):
    return np.average(compute_row_curves(score, X, column, values), axis=1, weights=weights)


def compute_largest_reversals(score, X, column, values, direction):
    """Return each row's and output's largest move against `direction`, over all pairs of values."""
    curves = direction * compute_row_curves(score, X, column, np.sort(values))
    is_later = np.triu(np.ones((len(values), len(values)), bool))[:, :, None, None]
    return np.where(is_later, curves[:, None] - curves[None, :], 0).max(axis=(0, 1))


def compute_flip_distances(predict, X, column, values):
    """Return the distance to the nearest of `values` that changes each row's class, or NaN."""
    classes = np.reshape(predict(set_feature(X, column, values)), (len(values), len(X)))
    own_values = np.asarray(X.iloc[:, column] if isinstance(X, pd.DataFrame) else X[:, column])
    distances = np.abs(np.asarray(values, np.float64)[:, None] - own_values)
    distances = np.where(classes != np.ravel(predict(X)), distances, np.inf).min(axis=0)
    return np.where(np.isinf(distances) | np.isnan(own_values), np.nan, distances)


def look_up_effects(curve, values):
    """Return the effects in a frame from `get_curve` at `values`, of shape (values, outputs)."""
    parts = [part for _, part in curve.groupby("class")] if "class" in curve else [curve]

    def look_up(part, value):
        if pd.isna(value):
            return part["effect"].iloc[-1]
        if part["lower"].dtype == object:
            return part["effect"][part["lower"] == value].item()
        return part["effect"][(part["lower"] < value) & (value <= part["upper"])].item()

    return np.array([[look_up(part, value) for part in parts] for value in values])
