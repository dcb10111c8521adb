"""The review's numerical routines, against independent implementations and simulation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, ndtr
from scipy.stats import norm

from marginboost.inspection.features import InputColumn, WorkingSet
from marginboost.inspection.hashing import NO_GROUP, hash_groups
from marginboost.inspection.neighbours import NeighbourIndex
from marginboost.inspection.recalibration import fit_recalibration
from marginboost.inspection.segments.identifiers import is_identifier
from marginboost.sources.columns import read_column
from marginboost.tracking.statistics import compute_auc_interval, compute_design_effect

SEEDS = st.integers(0, 2**32 - 1)


@settings(max_examples=20)
@given(SEEDS, st.integers(2, 5), st.booleans())
def test_recalibration_matches_a_general_optimizer(seed, n_classes, has_slope):
    rng = np.random.default_rng(seed)
    logits, weights = rng.normal(size=(n_classes, 1000)), rng.uniform(0.5, 2, 1000)
    true_logits = rng.uniform(0.3, 2) * logits + rng.uniform(-1, 1, (n_classes, 1))
    labels = (true_logits + rng.gumbel(size=logits.shape)).argmax(axis=0)

    def compute_losses(params):
        shifted = logits * (1 + has_slope * params[-1]) + params[:-1, None]
        return -log_softmax(shifted, axis=0)[labels, np.arange(1000)]

    expected = minimize(lambda x: weights @ compute_losses(x) / 1000, np.zeros(n_classes + 1)).x
    fit = fit_recalibration(logits, labels, weights, logits if has_slope else None)
    assert fit.intercepts == pytest.approx(expected[:-1] - expected[:-1].mean(), abs=0.02)
    assert fit.slope == pytest.approx(expected[-1], abs=0.02)
    assert fit.losses == pytest.approx(compute_losses(np.append(fit.intercepts, fit.slope)))
    assert fit.n_parameters == pytest.approx(n_classes - 1 + has_slope, abs=0.05)


@pytest.mark.parametrize("offset", [-30, -8, 0, 8, 30])
def test_recalibrated_intercept_of_constant_logits_gives_the_class_rate(offset):
    labels = (np.arange(4000) % 4 == 0) * 1
    fit = fit_recalibration(np.outer([0.0, offset], np.ones(4000)), labels, np.ones(4000))
    assert offset + np.diff(fit.intercepts)[0] == pytest.approx(-np.log(3), abs=0.01)


@pytest.mark.parametrize("n_classes", [2, 3], ids=["separated classes", "absent class"])
def test_recalibration_stays_finite_without_a_maximum(n_classes):
    scores = np.linspace(-1, 1, 200)
    logits = np.array([-scores, scores, 0 * scores][:n_classes])
    fit = fit_recalibration(logits, (scores > 0) * 1, np.ones(200), logits)
    assert np.isfinite([*fit.intercepts, fit.slope]).all()
    assert fit.losses.mean() < 0.1


def estimate_auc(negatives, positives):
    """Return the AUC and DeLong's variance, from all pairs."""
    wins = positives[:, None] > negatives
    variance = sum(wins.mean(axis).var(ddof=1) / wins.shape[1 - axis] for axis in (0, 1))
    return wins.mean(), variance


@pytest.mark.parametrize(
    ("n_negatives", "n_positives", "auc", "spread"),
    [
        (200, 2, 0.8, 1),
        (200, 10, 0.95, 1),
        (20, 20, 0.5, 1),
        (150, 150, 0.75, 1),
        (400, 80, 0.8, 2),
    ],
)
def test_auc_interval_has_nominal_coverage(n_negatives, n_positives, auc, spread):
    rng = np.random.default_rng(0)
    mean, sizes = norm.ppf(auc) * np.hypot(1, spread), np.array([n_negatives, n_positives], float)
    assert ndtr(mean / np.hypot(1, spread)) == pytest.approx(auc)
    n_covered = 0
    for _ in range(400):
        scores = rng.normal(size=n_negatives), rng.normal(mean, spread, n_positives)
        low, high = compute_auc_interval(*estimate_auc(*scores), sizes)
        n_covered += low <= auc <= high
    assert 0.91 <= n_covered / 400 <= (0.98 if n_positives > 10 else 1)


def test_auc_interval_approaches_the_normal_interval():
    interval = compute_auc_interval(0.7, 0.004**2, np.array([8000.0, 8000.0]))
    assert interval == pytest.approx(norm.interval(0.95, 0.7, 0.004), abs=5e-4)


def test_auc_interval_of_a_perfect_ranking_has_positive_width():
    low, high = compute_auc_interval(1.0, 0.0, np.array([100.0, 3.0]))
    assert 0.3 < low < 0.95
    assert high == 1


@given(SEEDS, st.lists(st.integers(0, 12), min_size=2, max_size=40))
def test_design_effect_matches_the_sum_over_pairs(seed, groups):
    terms = np.random.default_rng(seed).normal(size=len(groups))
    terms -= terms.mean()
    n_groups = len(set(groups))
    pair_sum = terms @ np.equal.outer(groups, groups) @ terms
    expected = len(groups)
    if n_groups > 1:
        expected = max(pair_sum / (terms @ terms) * n_groups / (n_groups - 1), 1)
    assert compute_design_effect(terms, np.array(groups)) == pytest.approx(expected)


@pytest.mark.parametrize("correlation", [0, 0.3, 1])
def test_design_effect_matches_the_kish_formula(correlation):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(3000), 8)
    terms = correlation**0.5 * rng.normal(size=3000)[groups]
    terms += (1 - correlation) ** 0.5 * rng.normal(size=len(groups))
    design_effect = compute_design_effect(terms - terms.mean(), groups)
    assert design_effect == pytest.approx(1 + 7 * correlation, rel=0.08)


@given(st.lists(st.integers(-(2**63) + 2, 2**63 - 1), min_size=1, max_size=20))
def test_group_hashes_of_integers_equal_those_of_their_text(values):
    hashes = hash_groups(np.array(values))
    assert (np.equal.outer(hashes, hashes) == np.equal.outer(values, values)).all()
    for column in (pd.Series(values).astype(str), pd.Series(values, dtype="category")):
        assert hash_groups(column).tolist() == hashes.tolist()


@given(st.lists(st.text("07a. -é", min_size=1, max_size=4).filter(str.strip), min_size=1))
def test_group_hashes_depend_only_on_the_value(values):
    expected = [hash_groups(pd.Series([value]))[0] for value in values]
    assert hash_groups(pd.Series(values)).tolist() == expected
    assert len(set(expected)) == len(set(values))


@pytest.mark.parametrize("dtype", ["float64", "float32", "Int64", "object", "category"])
def test_group_hashes_of_a_column_with_missing_values(dtype):
    expected = [*hash_groups(np.array([7, 0])), NO_GROUP]
    assert hash_groups(pd.Series([7, 0, None], dtype=dtype)).tolist() == expected


def test_group_hashes_of_nullable_integers_keep_every_digit():
    values = [2**60, 2**60 + 1]
    hashes = hash_groups(pd.Series([*values, None], dtype="Int64"))
    assert hashes[:2].tolist() == hash_groups(np.array(values)).tolist()


def make_working_set(data):
    frame = pd.DataFrame(data)
    weights = np.ones(len(frame))
    rows = WorkingSet(None, frame, None, np.arange(len(frame)), None, 2, weights, weights, None)
    rows.columns = {
        index: InputColumn(str(name), index, read_column(frame[name], "X"))
        for index, name in enumerate(frame)
    }
    return rows


@settings(max_examples=20)
@given(SEEDS, st.integers(1, 12))
def test_near_copies_match_a_brute_force_search(seed, n_features):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-3, 4, n_features)
    train = rng.random((300, n_features))
    noise = rng.normal(size=(60, n_features)) * np.geomspace(1e-4, 0.2, 60)[:, None]
    queries = np.vstack([train[:20], train[20:80] + noise, rng.random((40, n_features))])
    index = NeighbourIndex(make_working_set(np.vstack([train, train[:50]]) * units), 1)
    actual = index.find_neighbours(make_working_set(queries * units))
    distances = cdist(queries, train, "seuclidean", V=np.vstack([train, train[:50]]).var(axis=0))
    first, second = np.sort(distances)[:, :2].T
    assert actual.is_exact.tolist() == (first == 0).tolist()
    is_clear = np.abs(first / second - 0.25) > 0.01
    assert (actual.is_near == ((first > 0) & (first < second / 4)))[is_clear].all()
    is_copy = actual.is_exact | actual.is_near
    assert (actual.first % 300 == distances.argmin(axis=1))[is_copy].all()
    assert (actual.first % 300 != actual.second % 300).all()


def test_near_copies_with_many_features_categories_and_missing_values():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(700, 60))).mask(rng.random((700, 60)) < 0.1)
    area = pd.Series(rng.choice(list("ABC"), 700))
    queries = (rows[300:] + 0.01).assign(area=pd.Categorical(area[300:], list("CBA")))
    index = NeighbourIndex(make_working_set(rows[:500].assign(area=area)), 1)
    actual = index.find_neighbours(make_working_set(queries))
    assert actual.is_near.tolist() == [True] * 200 + [False] * 200
    assert actual.first[:200].tolist() == list(range(300, 500))
    assert index.estimate_chance_rate(1000) == (0, 500)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("contact", ["ann@example.com", "bo@example.com"], True),
        ("contact", ["555-0100", "555-0101"], True),
        ("holder", [f"{first}{last}" for first in "ABCDEFGH" for last in "abcdefgh"], True),
        ("customerId", range(40), True),
        ("PATIENT_NBR", np.arange(40.0), True),
        ("policy number", range(40), True),
        ("surname", list("ABCDEFGHIJKL"), True),
        ("loan", range(700_000, 700_040), True),
        ("row", range(400), True),
        ("channel", ["broker", "branch", "web"], False),
        ("customer_type", ["retail", "business"], False),
        ("age", range(18, 80), False),
        ("paid", range(40), False),
        ("balance", np.linspace(10_000.5, 90_000, 400), False),
        ("is_customer", [True, False], False),
        ("empty", [np.nan], False),
        ("income_band", ["0-20000", "20000-50000", "50000+"], False),
        ("vintage", ["2024-01", "2024-02", "2024-03"], False),
    ],
)
def test_identifiers_are_recognized_by_name_or_values(name, values, expected):
    column = read_column(pd.Series(np.resize(list(values), 400)), name)
    assert is_identifier(name, column) == expected
