"""Properties of `Margins` and `compare`, checked in exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marginboost as mb
from marginboost import Margins

# Multiples of 0.1 often tie or equal a threshold, and are inexact as floats.
tenths = st.integers(0, 10).map(lambda count: Fraction(count, 10))
ties = st.sampled_from(["error", "correct"])


@st.composite
def draw_sample(draw):
    total_weight = draw(st.integers(1, 12))
    raw = draw(st.lists(st.integers(-total_weight, total_weight), min_size=1, max_size=12))
    return [Fraction(value, 10) for value in raw], Fraction(total_weight, 10)


def make_margins(raw, total_weight, **options):
    return Margins.from_raw([float(value) for value in raw], float(total_weight), **options)


@given(draw_sample(), tenths, ties)
def test_tail_equals_error_plus_near_boundary_and_loss_bounds_error(sample, eta, ties):
    raw, total = sample
    margins = make_margins(raw, total, ties=ties)
    assert margins.is_error.tolist() == [v < 0 or (v == 0 and ties == "error") for v in raw]
    assert margins.in_tail(float(eta)).tolist() == [value / total <= eta for value in raw]
    assert margins.tail(float(eta)) == pytest.approx(
        margins.error + margins.near_boundary(float(eta))
    )
    assert margins.bound.holds


@given(draw_sample(), tenths, tenths, st.randoms(use_true_random=False))
def test_step_respects_max_move_and_both_crossing_windows(sample, eta, weight, random):
    raw, total = sample
    margins, weight_fraction = make_margins(raw, total), weight / (total + weight)
    after = margins.step([random.choice([-1, 1]) for _ in raw], float(weight))
    assert (
        np.abs(after.normalized - margins.normalized).max()
        <= margins.max_move(float(weight)) + 1e-15
    )
    loose, tight = (margins.can_cross(float(eta), float(weight), tight) for tight in (False, True))
    low, high = (
        (eta - weight_fraction) / (1 - weight_fraction),
        (eta + weight_fraction) / (1 - weight_fraction),
    )
    assert loose.tolist() == [abs(value / total - eta) <= 2 * weight_fraction for value in raw]
    assert tight.tolist() == [low < value / total <= high for value in raw]
    assert margins.crossing_window(float(eta), float(weight), True) == pytest.approx((low, high))
    crossed_mask = margins.in_tail(float(eta)) != after.in_tail(float(eta))
    assert (crossed_mask <= tight).all()
    assert (tight <= loose).all()


@given(draw_sample(), tenths, ties, st.randoms(use_true_random=False))
def test_integer_weights_equal_repeated_rows(sample, quantile, ties, random):
    raw, total = sample
    weights, quantile = [1] + [random.randrange(4) for _ in raw[1:]], float(quantile)
    weighted = make_margins(raw, total, sample_weight=weights, ties=ties)
    repeated = make_margins(np.repeat(raw, weights), total, ties=ties)
    assert (weighted.error, weighted.tail(quantile)) == (repeated.error, repeated.tail(quantile))
    assert weighted.exp_loss == pytest.approx(repeated.exp_loss)
    assert weighted.quantile(quantile) == np.quantile(
        repeated.normalized, quantile, method="inverted_cdf"
    )
    histogram = weighted.histogram([0.2])
    np.testing.assert_array_equal(histogram.counts, repeated.histogram([0.2]).counts)
    cdf = dict(zip(histogram.edges, histogram.cumulative, strict=True))
    assert (cdf[0], cdf[0.2]) == pytest.approx((repeated.error, repeated.tail(0.2)))
    assert histogram.counts.sum() == sum(weights)


def test_interval_is_wilson_interval_with_effective_size():
    margins = Margins.from_raw([-1] * 7 + [1] * 43)
    expected = stats.binomtest(7, 50).proportion_ci(0.9, "wilson")
    assert margins.interval(level=0.9) == pytest.approx(tuple(expected))
    assert Margins.from_raw([1, 1, 1], sample_weight=[1, 1, 4]).effective_size == 2
    trace = mb.trace(mb.Votes([1]), [[-1]] * 7 + [[1]] * 43, [1] * 50)
    assert np.ravel(trace.interval(level=0.9)) == pytest.approx(tuple(expected))


def test_error_p_values_match_mcnemar_and_yates_tests():
    before, after = (
        Margins.from_raw([-1] * 12 + [1] * 88),
        Margins.from_raw([1] * 11 + [-1] * 3 + [1] * 86),
    )
    paired, unpaired = (mb.compare(before, after, paired=p).error.p_value for p in (True, False))
    assert paired == pytest.approx(stats.binomtest(2, 13).pvalue)
    assert unpaired == pytest.approx(stats.chi2_contingency([[12, 88], [3, 97]]).pvalue)


def test_compare_pairs_only_margins_of_the_same_sample():
    rng = np.random.default_rng(0)
    (votes, other_votes), y, model = (
        rng.choice([-1, 1], (2, 50, 4)),
        np.ones(50),
        mb.Votes([1, 2, 3, 5]),
    )
    round_2, round_4 = (mb.margins(model, votes, y, at_round=number) for number in (2, 4))
    assert mb.compare(round_2, round_4).paired
    assert not mb.compare(round_2, mb.margins(model, other_votes, y)).paired
    trace = mb.trace(model, votes, y)
    trace_comparison, row_comparison = (
        mb.compare(trace, trace, at_round=(2, 4)),
        mb.compare(round_2, round_4, paired=False),
    )
    assert trace_comparison.sentences == row_comparison.sentences
    assert trace_comparison.loss_in_errors[:2] == pytest.approx(row_comparison.loss_in_errors[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ties": "correct"}, "tie rules"),
        ({"scale": "raw"}, "scales"),
        ({"thresholds": [0.2]}, "thresholds"),
    ],
)
def test_compare_rejects_different_conventions(options, message):
    first, second = (mb.trace(mb.Votes([1]), [[1]], [1], **kwargs) for kwargs in ({}, options))
    with pytest.raises(mb.InputError, match=message):
        mb.compare(first, second)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mb.compare(Margins.from_raw([1]), Margins.from_normalized([1])), "scales"),
        (lambda: Margins.from_raw([1]).tail(0.1), "total_weight"),
        (lambda: Margins.from_raw([1]).max_move(1), "total_weight"),
        (lambda: Margins.from_raw([2], total_weight=1), "cannot exceed"),
        (lambda: Margins.from_raw([]), "at least one"),
        (lambda: Margins.from_raw([np.nan]), "finite"),
        (lambda: Margins.from_normalized([1.5]), "-1 to 1"),
        (lambda: Margins.from_normalized([1], 1).step([1, 1], 1), "2 signed votes"),
        (lambda: Margins.from_normalized([1], 1).step([1], -1), "not negative"),
    ],
)
def test_invalid_margins_input_raises_input_error(call, message):
    with pytest.raises(mb.InputError, match=message):
        call()
