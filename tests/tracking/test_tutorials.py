"""Every worked example and exercise of the two texts that the margin analysis implements."""

import numpy as np
import pytest

import marginboost as mb
from marginboost import Margins

ROUND_3_MARGINS = [-1, -1 / 3, 1 / 3, 1 / 3, 1, 1]


def approx_rounded(value, decimals=4):
    return pytest.approx(value, abs=0.5 * 10**-decimals)


class TestExponentialLoss:
    def test_three_weighted_votes(self):
        votes, y = [[1, 1, -1], [-1, 1, -1], [1, -1, -1], [1, 1, -1]], [1, -1, 1, -1]
        margins = mb.margins(mb.Votes([0.5, 0.7, 0.4]), votes, y)
        assert margins.raw * y == pytest.approx([0.8, -0.2, -0.6, 0.8])
        assert margins.raw == pytest.approx([0.8, 0.2, -0.6, -0.8])
        assert margins.losses == approx_rounded([0.4493, 0.8187, 1.8221, 2.2255])
        assert (margins.error, margins.exp_loss) == (0.5, approx_rounded(1.3289))
        assert margins.bound.holds
        assert "says nothing" in str(margins.bound)

    def test_the_bound_for_three_margins(self):
        margins = Margins.from_raw([-0.3, 0.4, 1.2], ties="correct")
        assert margins.losses == approx_rounded([1.349858808, 0.670320046, 0.301194212], 9)
        assert margins.exp_loss == approx_rounded(0.773791022, 9)
        assert str(margins.bound) == "error 0.3333 <= exponential loss 0.7738"

    def test_a_margin_reversal(self):
        a, b = Margins.from_raw([1, 0.2, 0.5, 1, 2]), Margins.from_raw([-1, 0.2, 0.5, 1, 2])
        assert a.losses == approx_rounded(
            [0.367879441, 0.818730753, 0.606530660, 0.367879441, 0.135335283], 9
        )
        comparison = mb.compare(a, b, paired=True)
        assert comparison.error[:2] == (0, 0.2)
        assert comparison.exp_loss[:2] == pytest.approx([0.459271116, 0.929351593], abs=1e-9)
        assert comparison.loss_in_errors.after * 5 == approx_rounded(2.718281828, 9)
        assert comparison.loss_in_correct.after * 5 == pytest.approx(1.928476137, abs=1e-9)
        assert np.flatnonzero(comparison.row_loss_change).tolist() == [0]

    def test_the_loss_never_uses_the_normalized_margin(self):
        assert Margins.from_normalized([0.5], total_weight=4).exp_loss == pytest.approx(np.exp(-2))
        with pytest.raises(mb.InputError, match="total_weight"):
            _ = Margins.from_normalized([0.5]).exp_loss

    def test_a_tie_has_a_loss_of_one(self):
        assert Margins.from_raw([0]).losses.tolist() == [1]

    @pytest.mark.parametrize(
        ("raw", "error", "loss"),
        [([-0.5, 0.3, 1.4], 0.3333, 0.8787), ([0.2, 0.7, -0.4, 1.1], 0.25, 0.7850)],
    )
    def test_exercises_1_and_3(self, raw, error, loss):
        bound = Margins.from_raw(raw).bound
        assert tuple(bound) == approx_rounded((error, loss))
        assert bound.holds
        assert bound.is_informative

    def test_exercise_2(self):
        margins = mb.margins(mb.Votes([0.3, 0.8, 0.4]), [[1, -1, 1], [-1, 1, -1]], [1, -1])
        assert margins.raw == pytest.approx([-0.1, -0.1])
        assert (margins.error, margins.exp_loss) == (1, approx_rounded(1.1052))

    def test_exercise_4(self):
        margins = Margins.from_raw([0.45, -0.30, 1.05], total_weight=1.5)
        assert margins.normalized == pytest.approx([0.30, -0.20, 0.70])
        assert (margins.error, margins.exp_loss) == approx_rounded((0.3333, 0.7791))

    def test_exercise_5(self):
        before, after = (Margins.from_raw([raw, 0.2, 0.3, 0.4, 0.5]) for raw in (0.1, -0.1))
        comparison = mb.compare(before, after)
        assert (comparison.exp_loss.change, comparison.error.after) == (approx_rounded(0.0401), 0.2)


class TestTrackingMargins:
    def test_step_increases_the_error_with_constant_tail(self):
        before = Margins.from_normalized(ROUND_3_MARGINS, total_weight=3)
        after = before.step([1, 1, -1, -1, -1, -1], weight=1)
        assert after.normalized.tolist() == [-0.5, 0, 0, 0, 0.5, 0.5]
        assert (before.tail(0.4), after.tail(0.4)) == (4 / 6, 4 / 6)
        assert (before.error, after.error) == (2 / 6, 4 / 6)

    def test_step_decreases_the_tail_with_constant_error(self):
        before = Margins.from_normalized(ROUND_3_MARGINS, total_weight=3)
        after = before.step([1] * 6, weight=1)
        assert after.normalized.tolist() == [-0.5, 0, 0.5, 0.5, 1, 1]
        assert (after.tail(0.4), after.error) == (2 / 6, 2 / 6)
        comparison = mb.compare(before, after, thresholds=[0.4])
        assert (comparison.error.change, comparison.tail().change) == (0, pytest.approx(-2 / 6))
        assert "its tail shows no clear change" in comparison.sentences[0]  # n_rows is only 6.
        assert comparison.paired
        assert not comparison.tail().is_finding

    def test_equal_errors_and_different_tails(self):
        """This also answers exercise 2."""
        first = Margins.from_normalized([-0.4, 0.02, 0.08, 0.30, 0.70])
        second = Margins.from_normalized([-0.8, 0.20, 0.25, 0.50, 0.80])
        assert (first.error, first.tail(0.1), first.near_boundary(0.1)) == (1 / 5, 3 / 5, 2 / 5)
        assert (second.error, second.tail(0.1), second.near_boundary(0.1)) == (1 / 5, 1 / 5, 0)
        assert mb.compare(first, second).near_boundary().change == pytest.approx(-0.4)

    def test_crossing_window_identifies_rows_that_can_cross(self):
        margins = Margins.from_normalized([0.05, 0.60, 0.35, 0.10, 0.50], total_weight=9)
        assert margins.max_move(weight=1) == pytest.approx(0.2)
        assert margins.crossing_window(0.3, weight=1) == pytest.approx((0.10, 0.50))
        assert margins.can_cross(0.3, weight=1).tolist() == [False, False, True, True, True]
        assert margins.crossing_window(0.3, weight=1, tight=True) == pytest.approx((2 / 9, 4 / 9))
        in_tail_by_vote = [margins.step([vote] * 5, 1).in_tail(0.3)[2] for vote in (1, -1)]
        assert in_tail_by_vote == [False, True]

    def test_training_improvement_does_not_imply_held_out_improvement(self):
        def make_margins(role, n_errors, n_near):
            return Margins.from_normalized(
                [-0.1] * n_errors + [0.2] * n_near + [0.6] * (10 - n_errors - n_near), role=role
            )

        train = mb.compare(
            make_margins("train", 2, 2), make_margins("train", 1, 1), thresholds=[0.2]
        )
        assert (train.error[:2], train.tail()[:2]) == ((0.2, 0.1), (0.4, 0.2))
        assert "nothing about new data" in train.sentences[-1]
        held_out = mb.compare(
            make_margins("held-out", 1, 2), make_margins("held-out", 1, 4), thresholds=[0.2]
        )
        assert (held_out.error[:2], held_out.tail()[:2]) == ((0.1, 0.1), (0.3, 0.5))
        assert "held-out error is unchanged" in held_out.sentences[0]
        assert any("could be chance" in sentence for sentence in held_out.sentences)

    def test_exercise_1(self):
        margins = Margins.from_normalized([-0.2, 0, 0.05, 0.4])
        assert (margins.error, margins.tail(0.1)) == (0.5, 0.75)
        ties_correct_margins = Margins.from_normalized([-0.2, 0, 0.05, 0.4], ties="correct")
        assert (ties_correct_margins.error, ties_correct_margins.near_boundary(0.1)) == (0.25, 0.5)

    def test_exercise_3(self):
        margins = Margins.from_normalized([0.1, 0.2, 0.3, 0.4])
        assert margins.max_move(share=0.05) == pytest.approx(0.1)
        assert margins.crossing_window(0.25, share=0.05) == pytest.approx((0.15, 0.35))
        assert margins.can_cross(0.25, share=0.05).tolist() == [False, True, True, False]
        margins_with_total = Margins.from_normalized(margins.normalized, total_weight=19)
        expected = margins_with_total.step([1, -1, 1, -1], weight=1).normalized
        for initial in (margins, margins_with_total):
            assert initial.step([1, -1, 1, -1], share=0.05).normalized == pytest.approx(expected)

    def test_exercise_4_no_bin_spans_zero_or_the_threshold(self):
        histogram = Margins.from_normalized([-0.2, 0, 0.05, 0.4]).histogram([0.1], bins=2)
        cdf = dict(zip(histogram.edges, histogram.cumulative, strict=True))
        assert (cdf[0], cdf[0.1]) == (0.5, 0.75)

    def test_exercise_5_a_result_states_its_conventions(self):
        text = " ".join(str(mb.trace(mb.Votes([1]), [[1]], [1], role="held-out")).split())
        for phrase in ("held-out", "round", "normalized", "tie", "0.1"):
            assert phrase in text
        assert "not stated" in " ".join(str(Margins.from_raw([1])).split())
