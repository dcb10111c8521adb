import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marginboost as mb
from marginboost.tracking.histogram import compute_bin_fractions, compute_round_histograms

from voters import compute_vote_margins, make_trace


@given(
    seed=st.integers(0, 99),
    bins=st.integers(2, 96),
    ties=st.sampled_from(["error", "correct"]),
    scale=st.sampled_from(["normalized", "raw"]),
    thresholds=st.lists(st.sampled_from([0, 0.1, 0.25, 0.7]), unique=True),
)
def test_round_histograms_match_cumulative_weights_in_every_round(
    seed, bins, ties, scale, thresholds
):
    cases = [(seed, 40, 12), (seed + 1, 3, 7)]
    weights = [np.random.default_rng(seed).random(n_rows) + 0.1 for _, n_rows, _ in cases]
    options = {"ties": ties, "scale": scale, "thresholds": thresholds, "quantiles": []}
    traces = [
        make_trace(*case, sample_weight=weight, **options)
        for case, weight in zip(cases, weights, strict=True)
    ]
    histograms = compute_round_histograms(traces, bins)
    for case, weight, fractions in zip(cases, weights, histograms.fractions, strict=True):
        margins = compute_vote_margins(*case)[scale == "normalized"]
        for index in range(12):
            values = margins[min(index, len(margins) - 1)]
            grid = histograms.start[index] + histograms.width[index] * np.arange(bins + 1)
            edges = np.sort([*grid, *histograms.cuts])[1:, None]
            is_below = np.where((edges == 0) & (ties == "correct"), values < 0, values <= edges)
            expected = is_below @ weight / weight.sum()
            np.testing.assert_allclose(np.cumsum(fractions[index]), expected, atol=1e-12)
            assert expected[-1] == pytest.approx(1)


@given(st.lists(st.integers(-999, 999), min_size=1), st.integers(0, 5))
def test_widen_bins_matches_cumulative_counts(thousandths, n_doublings):
    values = np.array(thousandths) / 1000 + 1e-4
    histogram = mb.Margins.from_normalized(values).histogram([0.1])
    widened_histogram = histogram.widened(histogram.width * 2**n_doublings, [0, 0.1])
    expected = (values <= widened_histogram.edges[1:, None]).sum(axis=1)
    np.testing.assert_allclose(np.cumsum(widened_histogram.counts), expected)


def test_distant_threshold_adds_few_bins():
    histogram = mb.Margins.from_normalized([-1e-9, 1e-9]).histogram([0.1])
    assert len(histogram.widened(histogram.width, [0, 0.1]).edges) < 10


def test_split_bin_has_the_height_of_its_neighbors():
    histogram = mb.Margins.from_normalized(np.linspace(-1, 1, 20001)).histogram([0.1], bins=16)
    np.testing.assert_allclose(histogram.heights, 1 / 16, rtol=0.01)


def test_bin_fractions_match_margins_between_fixed_edges():
    edges, rounds = np.linspace(-1.25, 1.25, 11), np.array([10, 30])
    cdf = (compute_vote_margins()[1][rounds - 1, :, None] <= edges).mean(axis=1)
    fractions = compute_bin_fractions(make_trace(), rounds, edges)
    np.testing.assert_allclose(fractions, np.diff(cdf), atol=1e-12)
