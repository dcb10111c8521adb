"""Each test's false positive rate and each interval's coverage, by simulation."""

from collections import defaultdict

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import marginboost as mb

N_RUNS = 400
# With 400 runs and a true miss rate of 5%, P(observed rate > 8.5%) is about 0.001.
MAX_MISS_RATE = 0.085


def draw_sample(rng, n_rows, sigmas, weighting):
    """Return labels, weights, and each model's score: the true log-odds plus noise."""
    log_odds = 1.5 * rng.normal(size=n_rows) - 1.5
    y = (rng.random(n_rows) < expit(log_odds)) * 1
    weights = {
        "none": np.ones(n_rows),
        "random": rng.exponential(size=n_rows),
        "by class": np.where(y == 1, 3.0, 1.0),
    }[weighting]
    return y, weights, [(log_odds + sigma * rng.normal(size=n_rows)) / 2 for sigma in sigmas]


def evaluate_scores(analyze, scores, y, weights, **options):
    model = mb.StagedScores([scores])
    return analyze(model, None, y, sample_weight=weights, cutoff=0.3, **options)


def collect_changes(comparison):
    changes = {name: getattr(comparison, name) for name in ("log_loss", "auc", "cost", "error")}
    return changes | {"tail": comparison.tail(), "fragile": comparison.fragile()}


def simulate_comparison(rng, n_rows, sigmas, weighting, design):
    y, weights, scores = draw_sample(rng, n_rows, sigmas, weighting)
    sample_b = (scores[1], y, weights)
    if design != "paired":
        other_y, other_weights, other_scores = draw_sample(rng, n_rows, sigmas, weighting)
        sample_b = (other_scores[1], other_y, other_weights)
    analyze, options = (mb.trace, {"quantiles": []}) if design == "traces" else (mb.margins, {})
    first, second = (
        evaluate_scores(analyze, *args, **options) for args in ((scores[0], y, weights), sample_b)
    )
    comparison = mb.compare(first, second)
    assert comparison.paired == (design == "paired")
    return collect_changes(comparison)


@pytest.mark.parametrize("sigmas", [(1, 1), (1.2, 0.6)], ids=["no change", "a change"])
@pytest.mark.parametrize(
    ("design", "weighting"),
    [("paired", "none"), ("paired", "random"), ("paired", "by class"), ("unpaired", "random"),
     ("traces", "random")],
)  # fmt: skip
def test_false_positive_rate_and_interval_coverage(design, weighting, sigmas):
    rng = np.random.default_rng(0)
    is_null = sigmas[0] == sigmas[1]
    expected = simulate_comparison(rng, 1000 if is_null else 400_000, sigmas, weighting, "paired")
    misses = defaultdict(list)
    for _ in range(N_RUNS):
        for name, change in simulate_comparison(rng, 800, sigmas, weighting, design).items():
            low, high = change.interval
            misses[name].append(not low <= (0 if is_null else expected[name].change) <= high)
            if is_null:
                misses[f"{name} test"].append(change.is_finding)
    rates = {name: np.mean(flags) for name, flags in misses.items()}
    assert all(0.015 <= rate <= MAX_MISS_RATE for rate in rates.values()), rates


def test_paired_p_values_match_student_and_delong_tests():
    y, weights, scores = draw_sample(np.random.default_rng(0), 200, (1, 0.5), "none")
    scores = [score.round(1) for score in scores]
    result = mb.compare(*(evaluate_scores(mb.margins, score, y, weights) for score in scores))
    losses = [np.logaddexp(0, 2 * score * (1 - 2 * y)) for score in scores]
    t_test = stats.ttest_rel(losses[1], losses[0])
    assert result.log_loss.p_value == pytest.approx(t_test.pvalue)
    assert result.log_loss.interval == pytest.approx(tuple(t_test.confidence_interval()))

    pairs_a, pairs_b = ((1 + np.sign(score[y == 1, None] - score[y == 0])) / 2 for score in scores)
    delta = pairs_b - pairs_a
    variance = sum(means.var(ddof=1) / len(means) for means in (delta.mean(0), delta.mean(1)))
    expected = 2 * stats.t.sf(abs(delta.mean()) / np.sqrt(variance), y.sum() - 1)
    assert (result.auc.change, result.auc.p_value) == pytest.approx((delta.mean(), expected))

    was_correct, is_correct = ((expit(2 * score) > 0.3) == y for score in scores)
    assert result.swapped[:3] == (
        (was_correct != is_correct).sum(),
        (is_correct & ~was_correct).sum(),
        (was_correct & ~is_correct).sum(),
    )


@pytest.mark.parametrize("design", ["paired", "unpaired", "traces"])
def test_count_weights_match_repeated_rows(design):
    rng = np.random.default_rng(0)
    y, _, scores = draw_sample(rng, 300, (1, 0.5), "none")
    counts = rng.integers(0, 9, 300)
    analyze = mb.trace if design == "traces" else mb.margins
    count_results = [
        evaluate_scores(analyze, score, y, counts, weights_are_counts=True) for score in scores
    ]
    repeat_results = [
        evaluate_scores(analyze, score.repeat(counts), y.repeat(counts), None) for score in scores
    ]
    sample_weight_results = [evaluate_scores(analyze, score, y, counts) for score in scores]
    actual, expected, sample_weight_changes = (
        collect_changes(mb.compare(*results, paired=design == "paired"))
        for results in (count_results, repeat_results, sample_weight_results)
    )
    for name, change in expected.items():
        assert actual[name].p_value == pytest.approx(change.p_value)
        assert actual[name].interval == pytest.approx(change.interval)
        assert np.ptp(sample_weight_changes[name].interval) > 1.5 * np.ptp(change.interval)
    np.testing.assert_allclose(count_results[0].interval(), repeat_results[0].interval())


def test_fraction_tests_use_weights_and_effective_size():
    weights = np.repeat([5.0, 1.0, 1.0], [6, 6, 88])
    before, after = (
        mb.Margins.from_raw(np.repeat(signs, [6, 6, 88]), sample_weight=weights)
        for signs in ([1, -1, 1], [-1, 1, 1])
    )
    effective_size = 36**2 / 156  # Of the 12 rows whose margin changed sign.
    expected = 2 * stats.beta.cdf(0.5, effective_size * 5 / 6, effective_size / 6 + 1)
    assert mb.compare(before, after, paired=True).error.p_value == pytest.approx(expected)
    effective_size = 124**2 / 244
    table = effective_size * np.array([[6, 118], [30, 94]]) / 124
    unpaired_change = mb.compare(before, after, paired=False).error
    assert unpaired_change.p_value == pytest.approx(stats.chi2_contingency(table).pvalue)


def test_insignificant_difference_is_not_described_as_a_change():
    y, weights, scores = draw_sample(np.random.default_rng(3), 300, (1, 1), "none")
    comparison = mb.compare(*(evaluate_scores(mb.margins, score, y, weights) for score in scores))
    assert not any(change.is_finding for change in collect_changes(comparison).values())
    words = set(" ".join([*comparison.sentences, str(comparison)]).replace(".", " ").split())
    assert not words & {"rose", "fell", "grew", "shrank", "went"}


def test_models_on_different_columns_of_the_same_rows_are_paired():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    y = rng.random(2000) < expit(X.sum(axis=1))
    baseline_model = mb.AdaBoostClassifier().fit(X[:, :1], y)
    challenger = mb.AdaBoostClassifier(algorithm="real").fit(X, y)
    comparison = mb.compare(mb.margins(baseline_model, X[:, :1], y), mb.margins(challenger, X, y))
    assert comparison.paired
    assert "log loss fell and its AUC rose" in comparison.sentences[0]
    assert not comparison.tails  # One is normalized, and the other in log-odds.
