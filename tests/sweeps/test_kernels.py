"""Sweeps of random forests, against brute force."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marginboost as mb
from marginboost.ensemble.forest import LEAF, NUMERIC
from marginboost.ensemble.link import predict_classes
from marginboost.ensemble.sweep import forest_sweep
from marginboost.sources.schema import Feature

import naive_sweeps
from random_models import N_FEATURES, make_random_ensemble, make_random_rows

CATEGORICAL = 0
CODES = np.arange(5.0)
THRESHOLDS = np.arange(-9, 9) / 2
VALUES = np.sort(np.append(THRESHOLDS, np.nextafter(THRESHOLDS, np.inf)))
NUMERIC_FEATURES = range(1, N_FEATURES)


@st.composite
def draw_model_and_rows(draw):
    """Feature 0 is categorical. Paths repeat features, and rows equal thresholds or are missing."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    n_classes = draw(st.sampled_from([2, 2, 3, 4]))
    leaves = draw(st.sampled_from(["scalar", "vote", "vector"]))
    model = make_random_ensemble(rng, draw(st.integers(1, 6)), n_classes, 12, leaves)
    forest = model.forest
    has_set = (forest.category_set != NUMERIC) & (forest.feature != LEAF)
    model = replace(
        model,
        trees=replace(forest, feature=np.where(has_set, CATEGORICAL, forest.feature)),
        schema=model.schema.with_features({CATEGORICAL: Feature(tuple(range(len(CODES))))}),
    )
    X = make_random_rows(rng, draw(st.sampled_from([1, 7, 64, 150])))
    X[np.isinf(X)] = 100
    X[:, CATEGORICAL] = rng.choice([*CODES, np.nan], len(X))
    return model, X, rng


@given(draw_model_and_rows(), st.booleans())
def test_effects_equal_brute_force(case, is_weighted):
    model, X, rng = case
    weights = rng.integers(1, 4, len(X)) * rng.random(len(X)) if is_weighted else None
    at_round = int(rng.integers(model.n_rounds)) + 1
    options = {"scale": "raw", "sample_weight": weights, "at_round": at_round}
    effects = mb.compute_feature_effects(model, X, **options)
    for column in range(N_FEATURES):
        values = np.append(CODES if column == CATEGORICAL else VALUES, np.nan)
        expected = naive_sweeps.compute_effects(
            lambda rows: model.scores(rows, at_round), X, column, values, weights
        )
        actual = naive_sweeps.look_up_effects(effects.get_curve(f"x{column}"), values)
        np.testing.assert_allclose(actual, expected, atol=1e-12)
        at_rows = naive_sweeps.look_up_effects(effects.get_curve(f"x{column}"), X[:20, column])
        if len(X) <= 20:
            deviations = np.abs(at_rows - np.average(at_rows, 0, weights))
            importance = np.average(deviations, 0, weights).sum()
            assert effects.importance[f"x{column}"] == pytest.approx(importance, abs=1e-12)


@given(draw_model_and_rows(), st.sampled_from([1, -1]))
def test_violations_equal_brute_force(case, direction):
    model, X, _ = case
    directions = dict.fromkeys(NUMERIC_FEATURES, direction)
    violations = mb.find_monotonicity_violations(model, X, directions, scale="raw")
    for column in NUMERIC_FEATURES:
        found = violations[violations["feature"] == f"x{column}"]
        rows = found["row"].to_numpy()
        outputs = found["class"].to_numpy() if "class" in found else 0 * rows
        expected = naive_sweeps.compute_largest_reversals(
            model.scores, X, column, VALUES, direction
        )
        actual = np.zeros(expected.shape)
        actual[rows, outputs] = -direction * found["change"]
        np.testing.assert_allclose(actual, expected, atol=1e-11)
        before, after = (
            model.scores(naive_sweeps.assign_feature(X, rows, column, found[name]))
            for name in ("from_value", "to_value")
        )
        changes = (after - before)[np.arange(len(rows)), outputs]
        np.testing.assert_allclose(changes, found["change"], atol=1e-11)
        assert (found["from_value"] < found["to_value"]).all()


@given(draw_model_and_rows())
def test_flip_distances_equal_brute_force(case):
    model, X, _ = case
    flips = mb.compute_flip_distances(model, X)
    assert flips["row"].tolist() == np.repeat(range(len(X)), len(NUMERIC_FEATURES)).tolist()
    for column in NUMERIC_FEATURES:
        expected = naive_sweeps.compute_flip_distances(
            lambda rows: predict_classes(model.scores(rows)), X, column, VALUES
        )
        found = flips[flips["feature"] == f"x{column}"]
        np.testing.assert_array_equal(found["value"], X[:, column])
        np.testing.assert_array_equal(found["distance"], expected)


def test_results_do_not_depend_on_threads_or_tiles(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 3))
    model = mb.AdaBoostClassifier(n_estimators=150, max_depth=6, max_bins=None, calibration=None)
    model.fit(X, X.sum(axis=1) + rng.normal(size=len(X)) > 0)

    def compute_results(n_jobs):
        effects = mb.compute_feature_effects(model, X, n_jobs=n_jobs)
        flips = mb.compute_flip_distances(model, X, n_jobs=n_jobs)
        violations = mb.find_monotonicity_violations(model, X, {0: 1}, n_jobs=n_jobs)
        return effects.get_curve("x0"), flips, violations

    expected = compute_results(1)
    assert len(expected[0]) > 256  # More thresholds than one plane of the predictor holds.
    monkeypatch.setattr(forest_sweep, "_TILE_CELLS", 1)
    for actual_frame, expected_frame in zip(compute_results(5), expected, strict=True):
        assert actual_frame.equals(expected_frame)
    flips = expected[1].query("feature == 'x0'").dropna()
    changed = naive_sweeps.assign_feature(X, flips["row"].to_numpy(), 0, flips["flip_value"])
    assert (model.predict(changed) != model.predict(X)[flips["row"]]).all()
