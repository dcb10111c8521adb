"""Weak segment search: false positive rate, and detection of an injected segment."""

import dask.dataframe as dd
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit, softmax

import marginboost as mb
from marginboost.inspection.segments.search import evaluate_segments
from marginboost.sources.files import stored_table


def make_problem(seed, n_rows=20_000, shift=0.0, intercept=-3.0):
    """Return X, y, predicted log-odds, and a 5% mask whose true log-odds are `shift` higher."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 6))).add_prefix("x")
    X["area"] = pd.Categorical(rng.choice(list("ABCDE"), n_rows))
    X.loc[rng.random(n_rows) < 0.1, "x5"] = np.nan
    log_odds = (intercept + np.log(10) * X["area"].cat.codes / 4 + X["x0"]).to_numpy()
    injected_mask = ((X["x1"] > 0.76) & (X["x2"] <= -0.76)).to_numpy()
    y = (rng.random(n_rows) < expit(log_odds + shift * injected_mask)) * 1
    return X, y, log_odds, injected_mask


def make_model(log_odds):
    return mb.StagedScores([log_odds / 2])


def compute_jaccard(mask_a, mask_b):
    return (mask_a & mask_b).sum() / (mask_a | mask_b).sum()


@pytest.mark.parametrize("scenario", ["true", "miscalibrated", "weighted"])
def test_false_positive_rate_is_low_without_a_weak_segment(scenario):
    n_false_positives = 0
    for seed in range(10):
        X, y, log_odds, _ = make_problem(seed, 4000)
        predicted_log_odds = 1.7 * log_odds + 2 if scenario == "miscalibrated" else log_odds
        weights = np.exp(X["x3"].to_numpy()) if scenario == "weighted" else None
        n_false_positives += (
            len(mb.weak_segments(make_model(predicted_log_odds), X, y, sample_weight=weights)) > 0
        )
    assert n_false_positives <= 1


def test_injected_segment_is_ranked_first():
    n_detected = 0
    for seed in range(10):
        X, y, log_odds, injected_mask = make_problem(seed, shift=1.2)
        result = mb.weak_segments(make_model(log_odds), X, y)
        n_detected += len(result) == 1 and compute_jaccard(result[0].mask(X), injected_mask) > 0.6
    assert n_detected >= 9
    segment, row_mask = result[0], result[0].mask(X)
    assert (segment.n_rows, segment.observed) == (row_mask.sum(), pytest.approx(y[row_mask].mean()))
    assert segment.expected == pytest.approx(expit(log_odds[row_mask]).mean(), abs=0.02)
    assert segment.p_value < 1e-6
    assert segment.rule.startswith("x1 > 0.")
    assert result.to_frame()["rule"].tolist() == [segment.rule]
    assert max(map(len, str(result).splitlines())) <= 80


@pytest.mark.parametrize(
    ("rule", "make_mask"),
    [
        ("area is 'C'", lambda X: X["area"] == "C"),
        ("area is one of 'A', 'E'", lambda X: X["area"].isin(["A", "E"])),
        ("x5 is missing", lambda X: X["x5"].isna()),
        ("day > 2020-", lambda X: X["day"] > "2020-10-01"),
        ("1 < count <= 2", lambda X: X["count"] == 2),
    ],
)
def test_rules_are_found_for_each_column_type(rule, make_mask):
    X, _, log_odds, _ = make_problem(0)
    rng = np.random.default_rng(1)
    X["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(365, size=len(X)), "D")
    X["count"] = rng.integers(6, size=len(X))
    y = rng.random(len(X)) < expit(log_odds + 1.5 * make_mask(X))
    (segment,) = mb.weak_segments(make_model(log_odds), X, y)
    assert segment.rule.startswith(rule)
    assert compute_jaccard(segment.mask(X), make_mask(X).to_numpy()) > 0.85


def test_segment_with_correct_rate_and_uninformative_scores_is_found():
    X, y, log_odds, _ = make_problem(0, intercept=-1)
    row_mask = (X["x3"] > 1).to_numpy()
    y[row_mask] = np.random.default_rng(0).permutation(y[row_mask])
    segment = mb.weak_segments(make_model(log_odds), X, y)[0]
    assert compute_jaccard(segment.mask(X), row_mask) > 0.8
    assert segment.observed == pytest.approx(segment.expected, abs=0.03)
    assert "apart worse" in segment.describe()


def test_search_supports_multiclass_sparse_input():
    rng = np.random.default_rng(0)
    X = sparse.random(8000, 20, 0.2, "csr", random_state=0)
    scores = rng.normal(size=(8000, 3))
    y = (softmax(2 * scores, axis=1).cumsum(axis=1) < rng.random((8000, 1))).sum(axis=1)
    assert not mb.weak_segments(mb.StagedScores([scores]), X, y)
    row_mask = X[:, 7].toarray()[:, 0] > 0
    y[row_mask] = rng.integers(3, size=row_mask.sum())
    segment = mb.weak_segments(mb.StagedScores([scores]), X, y)[0]
    assert "column 7" in segment.rule
    assert compute_jaccard(segment.mask(X), row_mask) > 0.8


def test_files_and_dask_match_in_memory_search(tmp_path, monkeypatch):
    model = lgb.LGBMClassifier(n_estimators=30, num_leaves=6, verbose=-1, n_jobs=1).fit(
        *make_problem(0)[:2]
    )
    X, y, _, _ = make_problem(1, shift=1.5)
    frame = X.assign(y=y)
    frame.to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 30_000)
    monkeypatch.setattr("marginboost.inspection.segments.search._MAX_ROWS", 15_000)
    expected = mb.weak_segments(model, frame, "y")
    assert "15,000 rows drawn at random from 20,000" in str(expected)
    for data in (tmp_path / "rows.parquet", dd.from_pandas(frame, 3)):
        result = mb.weak_segments(model, data, "y")
        pd.testing.assert_frame_equal(result.to_frame(), expected.to_frame())
        np.testing.assert_array_equal(result[0].mask(data), expected[0].mask(X))


@pytest.mark.parametrize("n_rows", [1, 2, 7])
def test_small_dataset_has_no_weak_segment(n_rows):
    X, y, log_odds, _ = make_problem(0, n_rows)
    assert "No weak segment" in str(mb.weak_segments(make_model(log_odds), X, y))


def test_user_defined_segments_use_the_same_significance_test():
    n_false_positives = 0
    for seed in range(10):
        X, y, log_odds, _ = make_problem(seed, 4000)
        groups = np.random.default_rng(seed).integers(26, size=4000)
        for by in (groups, X["area"]):
            n_false_positives += bool(
                evaluate_segments(mb.trace(make_model(log_odds), None, y, by=by))
            )
    assert n_false_positives <= 1
    X, y, log_odds, injected_mask = make_problem(0, shift=1.2)
    by = pd.Series(np.where(injected_mask, "new", X["area"]), name="branch")
    (segment,) = evaluate_segments(mb.trace(make_model(log_odds), None, y, by=by)).values()
    assert (segment.rule, segment.n_rows) == ("branch is 'new'", injected_mask.sum())
    assert not evaluate_segments(mb.trace(make_model(log_odds), None, y, by="class"))


def test_p_value_is_corrected_for_segment_count_and_small_effects_are_ignored():
    X, y, log_odds, injected_mask = make_problem(0, shift=0.7)
    traces = [
        mb.trace(make_model(log_odds), None, y, by=np.where(injected_mask, -1, by))
        for by in (0, np.arange(len(y)) % 99)
    ]
    p_values = [evaluate_segments(trace)[-1].p_value for trace in traces]
    assert p_values[1] == pytest.approx(50 * p_values[0], rel=0.05, abs=0)
    options = {"sample_weight": np.full(len(y), 1000), "weights_are_counts": True}
    assert not evaluate_segments(mb.trace(make_model(log_odds), None, y, by=X["x4"] > 0, **options))
