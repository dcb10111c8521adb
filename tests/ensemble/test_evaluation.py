import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marginboost as mb
from marginboost.ensemble.forest import build_forest
from marginboost.ensemble.link import add_trees
from marginboost.ensemble.predictor import TreePredictor
from marginboost.utils.arrays import as_readonly

import naive
from random_models import make_random_ensemble, make_random_rows

seeds = st.integers(0, 2**32 - 1)
leaf_layouts = st.sampled_from(["scalar", "vote", "vector"])


@given(seeds, st.sampled_from([2, 4]), leaf_layouts, st.sampled_from([1, 17, 90]))
def test_scores_equal_a_naive_traversal(seed, n_classes, leaves, n_rows):
    rng = np.random.default_rng(seed)
    model, X = make_random_ensemble(rng, 4, n_classes, leaves=leaves), make_random_rows(rng, n_rows)
    expected = naive.compute_staged_scores(model, X)
    np.testing.assert_array_equal(list(model.staged_scores(X)), expected)
    np.testing.assert_array_equal(model.scores(X), expected[-1])
    np.testing.assert_array_equal(model.scores(X, at_round=2), expected[1])


@pytest.mark.parametrize(("max_splits", "n_rounds"), [(255, 30), (900, 5), (4000, 4)])
def test_scores_are_exact_for_large_trees_with_over_254_thresholds(max_splits, n_rounds):
    rng = np.random.default_rng(0)
    model = make_random_ensemble(rng, n_rounds, max_splits=max_splits, grid=900)
    X = make_random_rows(rng, 150, grid=900)
    np.testing.assert_array_equal(model.scores(X), naive.compute_staged_scores(model, X)[-1])


@given(seeds, st.integers(1, 9), st.booleans())
def test_symmetric_trees_take_one_move_per_level(seed, depth, has_odd_split):
    rng = np.random.default_rng(seed)
    node = np.arange(2 ** (depth + 1) - 1)
    level = np.log2(node + 1).astype(int)
    threshold = rng.integers(-8, 8, depth + 1)[level] / 2
    threshold[2**depth - 2] += has_odd_split  # The last split differs from the rest of its level.
    forest, _ = build_forest(
        [len(node)],
        is_leaf=level == depth,
        left=2 * node + 1,
        right=2 * node + 2,
        feature=rng.integers(4, size=depth + 1)[level],
        threshold=threshold,
        missing_left=(rng.random(depth + 1) < 0.5)[level],
    )
    predictor, X = TreePredictor(forest), make_random_rows(rng, 200)
    values = X.T[forest.used_features]
    traversed = [predictor.find_leaves(values[:, [row]]) for row in range(len(X))]
    np.testing.assert_array_equal(predictor.find_leaves(values), np.hstack(traversed))
    assert len(predictor.quantized.moves) == (2**depth - 1 if has_odd_split else depth)


def test_staged_scores_with_multiple_round_chunks(monkeypatch):
    rng = np.random.default_rng(1)
    model, X = make_random_ensemble(rng, 7, 3), make_random_rows(rng, 70)
    monkeypatch.setattr("marginboost.ensemble.model._STAGED_CELLS", 500)
    np.testing.assert_array_equal(
        list(model.staged_scores(X)), naive.compute_staged_scores(model, X)
    )


@given(seeds, st.sampled_from([2, 3, 5]), leaf_layouts)
def test_margin_change_per_round_is_bounded_by_alpha(seed, n_classes, leaves):
    rng = np.random.default_rng(seed)
    model, X = make_random_ensemble(rng, 5, n_classes, leaves=leaves), make_random_rows(rng, 80)
    y = rng.integers(n_classes, size=80)
    margins = np.array([naive.compute_raw_margins(scores, y) for scores in model.staged_scores(X)])
    assert (np.abs(np.diff(margins, axis=0)).max(axis=1) <= model.alphas[1:] + 1e-12).all()
    assert (np.abs(margins).max(axis=1) <= model.total_weight + 1e-12).all()


def test_models_report_leaves_forest_and_scored_round():
    rng = np.random.default_rng(4)
    model, X = make_random_ensemble(rng, 4), make_random_rows(rng, 10)
    staged = mb.StagedScores(model.staged_scores)
    fn_model = replace(model, trees=lambda X: np.zeros((4, len(X)), int))
    assert [item.has_leaves for item in (model, fn_model, staged)] == [True, True, False]
    assert [item.forest for item in (model, fn_model, staged)] == [model.trees, None, None]
    for item in (model, staged):
        for at_round, expected_round in ((None, 4), (2, 2)):
            round_number, scores = item.compute_round_scores(X, at_round)
            assert round_number == expected_round
            np.testing.assert_array_equal(scores, model.scores(X, at_round))


def test_pickle_round_trip_preserves_scores():
    rng = np.random.default_rng(2)
    model, X = make_random_ensemble(rng), make_random_rows(rng, 100)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).scores(X), model.scores(X))


STUMP = {
    "is_leaf": [False, True, True],
    "left": [1, -1, -1],
    "right": [2, -1, -1],
    "feature": [0, 0, 0],
    "threshold": [0.5, 0, 0],
    "missing_left": [False] * 3,
}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"left": [3, -1, -1]}, "child index"),
        ({"left": [0, -1, -1]}, "cycle"),
        ({"left": [2, -1, -1]}, "two parents"),
        ({"feature": [-5, 0, 0]}, "feature index"),
        ({"threshold": [np.nan, 0, 0]}, "threshold"),
        ({"threshold": [0.5]}, "length"),
        ({"category_set": [3, -1, -1]}, "category set"),
    ],
)
def test_malformed_trees_are_rejected(overrides, message):
    with pytest.raises(mb.InputError, match=message):
        build_forest([3], **STUMP | overrides)


def test_out_of_range_feature_index_is_rejected():
    model = make_random_ensemble(np.random.default_rng(3))
    with pytest.raises(mb.InputError, match="feature index"):
        replace(model, schema=replace(model.schema, features=model.schema.features[:1]))


@pytest.mark.parametrize("n_leaves", [1, 2, 3, 15, 16, 17, 33, 63, 64, 65, 256])
def test_add_trees_is_correct_for_every_table_size(n_leaves):
    rng = np.random.default_rng(n_leaves)
    leaf_indices = np.resize(rng.permutation(n_leaves), (1, 301)).astype(np.uint8)
    values, scores = rng.normal(size=(n_leaves, 1)), np.ones((1, 301))
    arrays = map(as_readonly, (np.array([0, n_leaves]), values, np.zeros(n_leaves, np.int32)))
    add_trees(leaf_indices, 0, 1, *arrays, scores)
    np.testing.assert_array_equal(scores, 1 + values[leaf_indices, 0])
