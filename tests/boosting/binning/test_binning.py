"""Bin edges, encoding and row keys, against NumPy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from marginboost.boosting.binning.bin_sample import draw_samples
from marginboost.boosting.binning.edges import choose_bins
from marginboost.boosting.binning.encoding import Encoder
from marginboost.boosting.binning.row_keys import compute_row_keys, compute_value_keys
from marginboost.boosting.binning.training_stats import collect_training_stats
from marginboost.sources.factory import open_source
from marginboost.sources.table import as_table

seeds = st.integers(0, 2**32 - 1)


def bin_rows(X, y, weights=None, max_bins=255):
    """Run the three binning passes, and return the `Encoder`."""
    source = open_source(X, y, weights)
    stats = collect_training_stats(source, None, 1)
    class_weights = np.ones(len(stats.classes))
    sample, _ = draw_samples(
        source, stats, class_weights, bins_use_all_rows=True, needs_calibration=False, n_threads=1
    )
    encoder = Encoder(stats, choose_bins(sample, stats, max_bins, 1), stats.n_rows, False, 1)
    encoder.encode_batches(source.read_batches())
    return encoder


def compute_edges(values, weights=None, max_bins=255):
    X = np.array(values, float)[:, None]
    return bin_rows(X, np.arange(len(X)) % 2, weights, max_bins).bins.edges.tolist()


def compute_codes(X, bins):
    edges = np.split(bins.edges, bins.edge_start[1:-1])
    ranks = [thresholds.searchsorted(column) for thresholds, column in zip(edges, X.T, strict=True)]
    return np.where(np.isnan(X), 0, 1 + np.column_stack(ranks))


def assert_bin_stats(encoder, X, codes):
    bin_indices = codes + encoder.bins.offset[:-1]
    stats = encoder.bin_stats
    low, high = np.full((2, len(stats.counts)), [[np.inf], [-np.inf]])
    np.fmin.at(low, bin_indices, X)
    np.fmax.at(high, bin_indices, X)
    np.testing.assert_array_equal(stats.counts, np.bincount(bin_indices.ravel(), None, len(low)))
    np.testing.assert_array_equal(stats.low, low)
    np.testing.assert_array_equal(stats.high, high)


def make_matrix(rng, density=1.0):
    X = rng.normal(size=(200, 3)).round(1)
    X[rng.random(X.shape) < 0.1] = np.nan
    return np.where(rng.random(X.shape) < density, X, 0.0)


def test_edges_docstring_example():
    assert compute_edges([1, 1, 1, 1, 2, 3, 4, 5], max_bins=3) == [1, 3]


def test_encoder_docstring_example():
    # The rows of class 2 are there only to set the bin edges to [1, 3].
    X = np.array([[3.5], [np.nan], [1], [2], [1], [1], [3], [3], [5], [4]])
    encoder = bin_rows(X, [1, 0, 1, 0] + [2] * 6, max_bins=3)
    assert encoder.bins.edges.tolist() == [1, 3]
    assert encoder.source_indices[:4].tolist() == [1, 3, 0, 2]
    assert encoder.binned.by_row[:4, 0].tolist() == [0, 2, 3, 1]


@given(seeds, st.sampled_from([255, None]))
def test_few_distinct_values_get_one_bin_each(seed, max_bins):
    values = make_matrix(np.random.default_rng(seed))[:, 0]
    expected = np.unique(values[~np.isnan(values)])[:-1]
    assert compute_edges(values, max_bins=max_bins) == expected.tolist()


@given(seeds, st.integers(2, 20), st.integers(20, 300))
def test_edges_of_distinct_values_are_quantiles(seed, max_bins, n_rows):
    values = np.random.default_rng(seed).normal(size=n_rows)
    counts = -(-np.arange(1, max_bins) * n_rows // max_bins)  # Rounded up.
    expected = np.sort(values)[counts - 1]
    assert compute_edges([*values, np.nan], max_bins=max_bins) == expected.tolist()


@given(seeds, st.integers(2, 20))
def test_integer_weights_give_same_edges_as_repeated_rows(seed, max_bins):
    rng = np.random.default_rng(seed)
    values, weights = rng.normal(size=60), rng.integers(5, size=60)
    weights[0] = 100  # Exceeds the target weight per bin.
    edges = compute_edges(values, weights, max_bins)
    assert edges == compute_edges(values.repeat(weights), None, max_bins)
    assert len(edges) < max_bins


@given(seeds, st.sampled_from([2, 7, 255]))
def test_dense_codes_and_bin_stats_match_numpy(seed, max_bins):
    rng = np.random.default_rng(seed)
    X, y, weights = make_matrix(rng), rng.integers(3, size=200), rng.integers(3, size=200)
    encoder = bin_rows(X, y, weights, max_bins)
    rows = np.flatnonzero(weights)
    rows = rows[y[rows].argsort(kind="stable")]
    codes = compute_codes(X[rows], encoder.bins)
    np.testing.assert_array_equal(encoder.source_indices, rows)
    np.testing.assert_array_equal(encoder.sample_weight, weights[rows])
    np.testing.assert_array_equal(encoder.binned.labels, y[rows])
    np.testing.assert_array_equal(encoder.binned.by_row[: len(rows)], codes)
    np.testing.assert_array_equal(encoder.binned.by_feature[:, : len(rows)], codes.T)
    assert_bin_stats(encoder, X[rows], codes)


@given(seeds, st.sampled_from([4, 255]))
def test_sparse_codes_and_bin_stats_match_numpy(seed, max_bins):
    X, y = make_matrix(np.random.default_rng(seed), density=0.15), np.arange(200) % 2
    encoder = bin_rows(sparse.csr_array(X), y, max_bins=max_bins)
    bins, binned = encoder.bins, encoder.binned
    codes = compute_codes(X, bins)
    np.testing.assert_array_equal(bins.edges, bin_rows(X, y, max_bins=max_bins).bins.edges)
    np.testing.assert_array_equal(bins.zero_code, compute_codes(np.zeros((1, 3)), bins)[0])
    np.testing.assert_array_equal(binned.entry_bins, (codes + bins.offset[:-1])[X != 0])
    np.testing.assert_array_equal(np.diff(binned.row_start), (X != 0).sum(axis=1))
    assert_bin_stats(encoder, X, codes)


@pytest.mark.parametrize(("density", "has_entries"), [(0.2, True), (0.9, False)])
def test_dense_rows_list_their_uncommon_codes_if_those_are_few(density, has_entries):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((300, 20)) < density, rng.integers(9, size=(300, 20)), np.nan)
    X[:, ::2] = np.nan_to_num(X[:, ::2], nan=4)
    encoder = bin_rows(X, np.arange(300) % 2)
    binned = encoder.binned
    assert (len(binned.row_start) > 0) == has_entries
    if has_entries:
        X = X[encoder.source_indices]
        is_listed = np.where(np.arange(20) % 2, ~np.isnan(X), X != 4)
        expected = (compute_codes(X, encoder.bins) + binned.offset[:-1])[is_listed]
        np.testing.assert_array_equal(binned.entry_bins[: binned.row_start[-1]], expected)
        np.testing.assert_array_equal(np.diff(binned.row_start), is_listed.sum(axis=1))


@pytest.mark.parametrize(("n_categories", "dtype"), [(3, "u1"), (255, "u1"), (256, "u2")])
def test_each_category_gets_one_code_regardless_of_max_bins(n_categories, dtype):
    expected = np.arange(1000) % (n_categories + 1)
    names = [f"c{index:03}" for index in range(n_categories)]
    X = pd.DataFrame({"category": pd.Categorical.from_codes(expected - 1, names)})
    encoder = bin_rows(X, np.arange(1000) % 2, max_bins=2)
    assert encoder.bins.is_categorical.tolist() == [True]
    assert encoder.binned.by_row.dtype == dtype
    np.testing.assert_array_equal(encoder.binned.by_row[:1000, 0], expected[encoder.source_indices])


@given(seeds)
def test_row_keys_depend_only_on_feature_values(seed):
    X = make_matrix(np.random.default_rng(seed), density=0.3)
    schema = collect_training_stats(open_source(X, np.arange(200) % 2), None, 1).schema
    keys = compute_row_keys(as_table(X), schema)
    for table in map(as_table, (X, sparse.csr_array(X), pd.DataFrame(X))):
        np.testing.assert_array_equal(compute_row_keys(table, schema), keys)
        np.testing.assert_array_equal(compute_value_keys(table, range(3)), keys)
    groups = np.unique(np.nan_to_num(X, nan=99), axis=0, return_inverse=True)[1]
    np.testing.assert_array_equal(keys[:, None] == keys, groups[:, None] == groups)
