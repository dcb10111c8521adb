import numpy as np
from scipy.stats import binomtest

import marginboost as mb
from marginboost.inspection.summary import describe_traces

from voters import compute_vote_margins, make_trace


def describe_as_text(*traces):
    return " ".join(describe_traces(traces))


def trace_votes(weights, signed_votes, **options):
    return mb.trace(mb.Votes(weights, [-1, 1]), signed_votes, [1] * len(signed_votes), **options)


def test_held_out_error_is_reported_first_with_its_interval():
    n_errors = int(np.sum(compute_vote_margins(1)[0][-1] <= 0))
    low, high = binomtest(n_errors, 200).proportion_ci(method="wilson")
    assert describe_traces([make_trace(role="train"), make_trace(1, role="held-out")])[0] == (
        f"On the held-out sample, the error after round 30 is {n_errors / 200:.2%} "
        f"(95% interval {low:.2%} to {high:.2%})."
    )


def test_best_round_is_reported_only_for_a_validation_sample():
    best_round = np.argmin(np.mean(compute_vote_margins()[0] <= 0, axis=1)) + 1
    assert f"least at round {best_round}:" in describe_as_text(make_trace(role="validation"))
    for role in ("held-out", "train", None):
        text = describe_as_text(make_trace(role=role))
        assert "least at round" not in text
        assert ("may flatter" in text) == (role != "held-out")


def test_error_gap_is_tested_for_significance():
    train = trace_votes([1], [[1]] * 100, role="train")
    for n_errors, verdict in ((1, "which could be chance"), (20, "more than chance explains")):
        test = trace_votes([1], [[-1]] * n_errors + [[1]] * (100 - n_errors), role="held-out")
        assert f"{n_errors}.00 points below the held-out sample, {verdict}" in describe_as_text(
            train, test
        )


def test_min_margin_is_reported_after_error_reaches_zero():
    text = describe_as_text(trace_votes([1, 2, 2], [[-1, 1, 1], [1, 1, 1]], role="train"))
    assert "no errors from round 2 on" in text
    assert "from 0.3333 to 0.6000" in text


def test_diverging_raw_and_normalized_margins_are_reported():
    assert "rises (1.0000 to 1.5000)" in describe_as_text(
        trace_votes([1, 1], [[1, 1]] * 3 + [[1, -1]])
    )
    assert "rises" not in describe_as_text(trace_votes([1, 1], [[1, 1]]))


def test_exp_loss_is_reported_as_a_bound_only_below_one():
    assert "says nothing as a bound" in describe_as_text(trace_votes([5], [[1], [-1]]))
    assert "an upper bound" in describe_as_text(trace_votes([5], [[1]]))


def test_constant_error_is_reported():
    assert "same at every round" in describe_as_text(trace_votes([1, 1], [[1, 1]] * 9 + [[-1, -1]]))


def test_extreme_exp_loss_is_reported_without_digits():
    assert "is vast" in describe_as_text(trace_votes([2000], [[1], [-1]]))
