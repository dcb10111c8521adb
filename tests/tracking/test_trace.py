import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marginboost as mb

import naive
from random_models import make_random_ensemble, make_random_rows

QUANTILES = [0, 0.05, 0.5, 0.95, 1]
seeds = st.integers(0, 2**32 - 1)


def assert_matches_oracle(trace, raw_by_round, weights, threshold=0.1):
    for index, raw in enumerate(raw_by_round):
        expected = naive.summarize_round(
            raw, trace.total_weight[index], weights, threshold, QUANTILES
        )
        assert trace.error[index] == expected["error"]
        assert trace.tail(threshold)[index] == expected["tail"]
        for name in ("exp_loss", "min_margin", "mean_margin"):
            assert getattr(trace, name)[index] == pytest.approx(expected[name], 1e-11, 1e-14)
        actual = [trace.quantile(quantile)[index] for quantile in QUANTILES]
        np.testing.assert_allclose(actual, expected["quantiles"], rtol=0, atol=1e-15)
        for bins in (None, 10):
            histogram = trace.histogram(index + 1, bins)
            assert {0, threshold} <= set(histogram.edges)
            cumcounts = [(expected["normalized"] <= edge + 1e-12).sum() for edge in histogram.edges]
            np.testing.assert_array_equal(np.cumsum(histogram.counts), cumcounts[1:])
            assert cumcounts[-1] == weights.sum()


def make_problem(seed, n_rows, n_classes=2, leaves="scalar", n_rounds=5):
    rng = np.random.default_rng(seed)
    model, X = (
        make_random_ensemble(rng, n_rounds, n_classes, leaves=leaves),
        make_random_rows(rng, n_rows),
    )
    return model, X, rng.integers(n_classes, size=n_rows), rng


@given(seeds, st.sampled_from([2, 4]), st.sampled_from(["scalar", "vote", "vector"]), st.booleans())
def test_trace_equals_the_oracle(seed, n_classes, leaves, weighted):
    model, X, y, rng = make_problem(seed, 70, n_classes, leaves)
    weights = rng.integers(4, size=70) if weighted else np.ones(70, int)
    trace = mb.trace(model, X, y, quantiles=QUANTILES, sample_weight=weights if weighted else None)
    raw = [naive.compute_raw_margins(scores, y) for scores in naive.compute_staged_scores(model, X)]
    assert_matches_oracle(trace, raw, weights)


@given(seeds, st.integers(1, 30))
def test_ties_and_margins_at_the_threshold_match_the_oracle(seed, n_rows):
    rng = np.random.default_rng(seed)
    int_alphas, votes = rng.integers(4, size=6), rng.choice([-1, 1], (n_rows, 6))
    y, weights = rng.choice([-1, 1], n_rows), rng.integers(1, 4, n_rows)
    options = {"thresholds": [0.2], "quantiles": QUANTILES, "sample_weight": weights}
    trace = mb.trace(mb.Votes(int_alphas / 10), votes, y, **options)
    int_raw = np.cumsum(votes * int_alphas, axis=1).T * y
    assert_matches_oracle(trace, int_raw / 10, weights, threshold=0.2)
    ties_correct = mb.trace(mb.Votes(int_alphas / 10), votes, y, ties="correct", **options)
    np.testing.assert_allclose(ties_correct.error, np.average(int_raw < 0, axis=1, weights=weights))
    histogram = ties_correct.histogram()
    assert histogram.shares[histogram.edges[1:] <= 0].sum() == pytest.approx(ties_correct.error[-1])
    assert histogram.counts.sum() == weights.sum()


@pytest.mark.parametrize("max_hits", [1 << 22, 40])
def test_segmented_trace_matches_oracle_with_stored_or_binned_hits(monkeypatch, max_hits):
    monkeypatch.setattr("marginboost.tracking.engine.quantiles._MAX_HITS", max_hits)
    monkeypatch.setattr("marginboost.tracking.engine.quantiles._MAX_CELLS", 100)
    model, X, y, rng = make_problem(0, 20_000, n_rounds=25)
    area, weights = rng.choice(["a", "b", None], len(y)), rng.integers(3, size=len(y))
    trace = mb.trace(model, X, y, quantiles=QUANTILES, by=area, sample_weight=weights)
    raw = np.array([naive.compute_raw_margins(scores, y) for scores in model.staged_scores(X)])
    assert_matches_oracle(trace, raw, weights)
    assert list(trace.segments) == ["a", "b", None]
    for segment, subtrace in trace.segments.items():
        assert_matches_oracle(subtrace, raw[:, area == segment], weights[area == segment])


def test_quantile_refinement_resumes_when_the_hit_buffer_is_full():
    rng = np.random.default_rng(0)
    weights, votes = np.append(1e4, rng.random(99)), rng.choice([-1, 1], (9000, 100))
    votes[:, 0] = 1
    trace = mb.trace(mb.Votes(weights), votes, np.ones(9000), quantiles=QUANTILES)
    assert_matches_oracle(trace, np.cumsum(votes * weights, axis=1).T[:3], np.ones(9000, int))
    expected = np.quantile(np.cumsum(votes * weights, axis=1), 0.5, 0, method="inverted_cdf")
    np.testing.assert_array_equal(trace.quantile(0.5, "raw"), expected)


def get_arrays(trace):
    return [*trace.to_columns().values(), trace.series.bins, trace.series.bin_width]


def test_fine_bins_do_not_change_results(monkeypatch):
    model, X, y, _ = make_problem(1, 9000, n_rounds=12)
    trace = mb.trace(model, X, y)
    monkeypatch.setattr("marginboost.tracking.engine.passes._MIN_ROWS_FOR_FINE_BINS", 1)
    for expected, actual in zip(get_arrays(trace), get_arrays(mb.trace(model, X, y)), strict=True):
        np.testing.assert_array_equal(expected, actual)


def test_results_do_not_depend_on_threads():
    model, X, y, rng = make_problem(1, 30_000, 3, n_rounds=12)
    weights = rng.random(len(y))
    serial, parallel = (mb.trace(model, X, y, sample_weight=weights, n_jobs=n) for n in (1, 3))
    for expected, actual in zip(serial.series, parallel.series, strict=True):
        np.testing.assert_array_equal(expected, actual)


def test_equal_fractional_weights_give_the_unweighted_quantiles():
    model, X, y, _ = make_problem(2, 100, n_rounds=20)
    unweighted, weighted = (
        mb.trace(model, X, y, sample_weight=weights) for weights in (None, np.full(100, 0.1))
    )
    np.testing.assert_array_equal(unweighted.series.quantiles, weighted.series.quantiles)


@pytest.mark.parametrize("weight", [1e308, 1e-320])
def test_extreme_uniform_weights_match_unweighted(weight):
    model, X, y, _ = make_problem(3, 40)
    weighted_trace = mb.trace(model, X, y, sample_weight=np.full(40, weight))
    pd.testing.assert_frame_equal(weighted_trace.to_frame(), mb.trace(model, X, y).to_frame())


def test_margins_within_rounding_tolerance_are_treated_as_equal():
    assert mb.trace(mb.Votes([0.1, 0.2, 0.3]), [[1, 1, -1]], [1]).error[-1] == 1
    trace = mb.trace(mb.Votes([0.5, 0.7, 0.4]), [[1, -1, 1]], [1], scale="raw", thresholds=[0.2])
    assert trace.tail(0.2)[-1] == 1
    assert mb.trace(mb.Votes([1 + 1e-9, 1]), [[1, -1]], [1]).error[-1] == 0


def test_log_exp_loss_is_finite_for_large_margins():
    votes = mb.Votes([3000.0, 2000.0])
    assert mb.trace(votes, [[1, 1], [1, -1]], [1, 1]).log_exp_loss == pytest.approx(
        [-3000, -1000 - np.log(2)]
    )
    error_trace = mb.trace(votes, [[-1, -1]], [1])
    assert error_trace.log_exp_loss == pytest.approx([3000, 5000])
    assert np.isinf(error_trace.exp_loss).all()


def test_bin_width_adapts_to_margins_near_zero():
    votes = np.random.default_rng(0).choice([-1, 1], (2000, 4000), p=[0.499, 0.501])
    weights = np.random.default_rng(1).random(4000)
    histogram = mb.trace(mb.Votes(weights), votes, np.ones(2000), quantiles=[]).histogram()
    assert np.count_nonzero(histogram.counts) > 80


def test_cutoff_shifts_the_score_and_is_included_in_the_intercept():
    model, X, y, _ = make_problem(4, 200)
    trace, shift = mb.trace(model, X, y, cutoff=0.1, quantiles=QUANTILES), np.log(9) / 2
    intercept = abs(model.leaves.intercept[0] + shift)
    np.testing.assert_allclose(trace.total_weight, intercept + np.cumsum(model.alphas))
    raw = [naive.compute_raw_margins(scores + shift, y) for scores in model.staged_scores(X)]
    assert_matches_oracle(trace, raw, np.ones(200, int))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_staged_scores_give_the_same_trace_as_the_model(n_classes):
    model, X, y, _ = make_problem(5, 300, n_classes)
    staged_model = mb.StagedScores(model.staged_scores(X), model.total_weight)
    actual, expected = mb.trace(staged_model, None, y, by="class"), mb.trace(model, X, y, by=y)
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(actual.segments[1].to_frame(), expected.segments[1].to_frame())


def test_offsets_allow_only_raw_margins():
    model, X, y, rng = make_problem(6, 50)
    offset = rng.normal(size=50)
    with pytest.raises(mb.InputError, match="scale='raw'"):
        mb.trace(model, X, y, offset=offset, scale="normalized")
    trace = mb.trace(model, X, y, offset=offset)
    expected = naive.compute_raw_margins(model.scores(X)[:, 0] + offset, y)
    assert trace.min_margin[-1] == pytest.approx(expected.min())
    with pytest.raises(mb.InputError, match="no total weight"):
        _ = trace.total_weight


def test_multiclass_and_real_valued_votes_give_expected_margins():
    trace = mb.trace(mb.Votes([1, 2, 4]), [["a", "b", "c"], ["a", "a", "b"]], ["c", "a"])
    assert trace.quantile(0.95, "raw").tolist() == [1, 3, 2]
    real_vote_margins = mb.margins(mb.Votes([1, 3]), [[0.5, -1 / 3], [0, 1]], [1, -1])
    assert real_vote_margins.raw == pytest.approx([-0.5, -3])


def test_best_round_raises_only_for_the_held_out_role():
    model, X, y, _ = make_problem(7, 50)
    validation_trace = mb.trace(model, X, y, role="validation")
    assert validation_trace.best_round() == np.argmin(validation_trace.error) + 1
    with pytest.raises(mb.InputError, match="validation"):
        mb.trace(model, X, y, role="held-out").best_round()


def test_a_trace_is_immutable_and_can_be_pickled():
    model, X, y, _ = make_problem(8, 50)
    trace = mb.trace(model, X, y, by="class")
    with pytest.raises(ValueError, match="read-only"):
        trace.log_exp_loss[0] = 0
    with pytest.raises(AttributeError):
        trace.scale = "raw"
    unpickled_trace = pickle.loads(pickle.dumps(trace))
    np.testing.assert_array_equal(unpickled_trace.segments[1].error, trace.segments[1].error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": [0, 1, 7]}, "never saw the label 7"),
        ({"y": [0, 1]}, "y has 2 values"),
        ({"y": [0, 1, None]}, "missing label"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight"),
        ({"sample_weight": [0, 0, 0]}, "sample_weight"),
        ({"thresholds": [2]}, "scale='raw'"),
        ({"quantiles": [5]}, "from 0 to 1"),
        ({"ties": "half"}, "ties must be"),
        ({"role": "test"}, "held-out"),
        ({"cutoff": 1}, "cutoff"),
        ({"by": [1, 2]}, "by has 2 values"),
        ({"X": np.zeros((3, 9))}, "9 features"),
        ({"X": np.zeros((0, 4)), "y": []}, "no rows"),
    ],
)
def test_invalid_input_raises_a_specific_error(options, message):
    model, X, _, _ = make_problem(9, 3)
    with pytest.raises(mb.InputError, match=message):
        mb.trace(model, **{"X": X, "y": [0, 1, 1]} | options)


def test_errors_for_untraced_values_and_invalid_votes_name_the_fix():
    trace = mb.trace(mb.Votes([1]), [[1]], [1])
    with pytest.raises(mb.InputError, match=r"thresholds=\[0.1, 0.3\]"):
        trace.tail(0.3)
    with pytest.raises(mb.InputError, match="quantiles="):
        trace.quantile(0.25)
    with pytest.raises(mb.InputError, match="1 to 1"):
        trace.histogram(at_round=0)
    with pytest.raises(mb.InputError, match="not negative"):
        mb.Votes([1, -1])
    with pytest.raises(mb.InputError, match="Rescale"):
        mb.trace(mb.Votes([1e300, 1e300]), [[1, 1]], [1])
    with pytest.raises(mb.InputError, match="coded differently"):
        mb.trace(mb.Votes([1]), [[1], [-1]], [0, 1])


@pytest.mark.parametrize("ties", ["error", "correct"])
def test_histogram_sums_to_the_error_when_tolerance_exceeds_bin_width(ties):
    sample = mb.Votes([7e5, 7e5]), [[1, -1]], [1]
    for histogram in (
        mb.trace(*sample, scale="raw", ties=ties).histogram(),
        mb.margins(*sample, ties=ties).histogram(scale="raw"),
    ):
        assert histogram.counts.sum() == 1
        assert histogram.counts[histogram.edges[1:] <= 0].sum() == (ties == "error")


def test_segment_with_underflowing_weight_is_named_in_the_error():
    with pytest.raises(mb.InputError, match=r"segment .*light"):
        mb.trace(
            mb.Votes([1]), [[1], [1]], [1, -1], sample_weight=[1, 1e-200], by=["heavy", "light"]
        )


def test_peak_memory_with_many_segments_is_proportional_to_the_result():
    votes = np.random.default_rng(0).choice([-1, 1], (2000, 200))
    arguments = mb.Votes(np.linspace(1, 2, 200)), votes, votes[:, 0]
    by = np.arange(2000) % 1000
    with pytest.raises(mb.InputError, match=r"exceeds the limit of .* quantiles"):
        mb.trace(*arguments, by=by, quantiles=np.linspace(0, 1, 101))
    tracemalloc.start()
    result = mb.trace(*arguments, by=by % 200)
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(result.segments) == 200
    assert peak_bytes < 2.5 * retained_bytes


@given(seeds, st.sampled_from([1.0, 2.0**-7, 0.1]), st.booleans())
def test_quantiles_are_exact_on_bin_edges_after_widening(seed, unit, is_weighted):
    rng = np.random.default_rng(seed)
    bounds = np.repeat(rng.permutation([4, 64, 128, 2048]), 2500)
    scores = rng.integers(-bounds, bounds + 1, (2, len(bounds))) * unit
    weights = rng.integers(1, 4, len(bounds)) if is_weighted else np.ones(len(bounds), int)
    quantiles = [0, 1, *rng.random(6).round(2).clip(0.01, 0.99) + np.arange(6) * 1e-7]
    options = {"scale": "raw", "quantiles": quantiles, "sample_weight": weights}
    trace = mb.trace(mb.StagedScores(scores), None, np.ones(len(bounds)), **options)
    expected = np.quantile(np.repeat(scores, weights, axis=1), quantiles, 1, method="inverted_cdf")
    np.testing.assert_array_equal([trace.quantile(quantile) for quantile in quantiles], expected)
