"""Traces with many segments, against NumPy and scikit-learn on each segment's rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import marginboost as mb
from marginboost.tracking.engine import passes
from marginboost.tracking.engine.auc import SCORE_BYTES_PER_ROUND, TOLERANCE
from marginboost.tracking.engine.small_segments import _argsort_rounds

N_ROUNDS = 12
QUANTILES = [0.9, 0.05, 0.5]


def fit_model(n_classes, n_rows=9000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 4)).round(1)
    y = (X[:, :n_classes] + rng.normal(size=(n_rows, n_classes))).argmax(axis=1)
    return mb.AdaBoostClassifier(n_estimators=N_ROUNDS, max_depth=3).fit(X, y), X, y


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_segments_without_score_histograms_match_their_rows(monkeypatch, n_classes, is_weighted):
    monkeypatch.setattr(passes, "_MAX_SCORE_BYTES", 2 * N_ROUNDS * SCORE_BYTES_PER_ROUND)
    model, X, y = fit_model(n_classes)
    rng = np.random.default_rng(1)
    # Segment 0 is too large for one chunk, segment 7 has one class, and segment 8 has one row.
    by = np.where(np.arange(len(y)) < 5000, 0, rng.integers(1, 7, len(y)))
    by[np.flatnonzero(y == 1)[-30:]] = 7
    by[0] = 8
    weights = rng.integers(1, 4, len(y)) if is_weighted else np.ones(len(y), int)
    trace = mb.trace(model, X, y, sample_weight=weights, by=by, quantiles=QUANTILES)
    for index in (0, 4, N_ROUNDS - 1):
        margins = mb.margins(model, X, y, at_round=index + 1).values()
        scores = model.decision_function(X, at_round=index + 1)
        for segment, part in {None: trace, **trace.segments}.items():
            rows = slice(None) if segment is None else by == segment
            expected = np.quantile(
                margins[rows], QUANTILES, weights=weights[rows], method="inverted_cdf"
            )
            np.testing.assert_allclose([part.quantile(q)[index] for q in QUANTILES], expected)
            if n_classes == 2 and segment not in (7, 8):
                auc = roc_auc_score(y[rows], scores[rows], sample_weight=weights[rows])
                assert part.auc[index] == pytest.approx(auc, abs=1e-9 if segment else TOLERANCE)


@given(st.integers(0, 2**32 - 1), st.integers(1, 300))
def test_argsort_rounds_orders_values_that_differ_in_their_last_bits(seed, n_rows):
    rng = np.random.default_rng(seed)
    values = rng.choice([-2.0, -0.0, 0.0, 0.3, 1e-310], size=(3, n_rows))
    values *= 1 + rng.integers(9, size=values.shape) * 2.0**-52
    order = _argsort_rounds(values)
    np.testing.assert_array_equal(np.sort(order), np.indices(values.shape)[1])
    np.testing.assert_array_equal(np.take_along_axis(values, order, axis=1), np.sort(values))


@pytest.mark.parametrize("max_bytes", [60_000, 1 << 27])
def test_stored_leaves_do_not_change_a_trace(monkeypatch, max_bytes):
    model, X, y = fit_model(2)
    options = {"by": np.arange(len(y)) % 2, "quantiles": QUANTILES}
    monkeypatch.setattr(passes, "_is_routing_slow", lambda _: False)
    expected = mb.trace(model, X, y, **options).to_frame()
    monkeypatch.setattr(passes, "_is_routing_slow", lambda _: True)
    monkeypatch.setattr(passes, "_MAX_LEAF_BYTES", max_bytes)
    assert mb.trace(model, X, y, **options).to_frame().equals(expected)
