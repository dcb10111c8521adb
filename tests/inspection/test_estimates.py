"""Estimated metrics for rows without labels, and the decision rates of the segments of `by`."""

import numpy as np
import pandas as pd
import pytest
from period_data import make_months
from review_data import (
    FEATURES,
    MODEL,
    TEST,
    TRAIN,
    fit_lightgbm,
    get_figures,
    make_data,
    run_review,
)
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

pytestmark = pytest.mark.usefixtures("skip_segment_search")

VALIDATION = make_data(2, 10_000)


def compute_metrics(rows, cutoff=0.5):
    proba = MODEL.predict_proba(rows[FEATURES])[:, 1]
    is_wrong = (proba > cutoff) != rows.y
    cost = 2 * (is_wrong * np.where(rows.y, 1 - cutoff, cutoff)).mean()
    return {"auc": roc_auc_score(rows.y, proba), "error": is_wrong.mean(), "cost": cost}


def test_estimates_match_truth_under_covariate_shift():
    test = make_data(3, 20_000, shift=0.8)
    result = run_review(train=None, validation=VALIDATION, test=test[FEATURES], cutoff=0.3)
    for name, expected in compute_metrics(test, cutoff=0.3).items():
        actual = result.estimates["test"].figures[name]["value"]
        assert actual == pytest.approx(expected, abs=0.01 if name == "auc" else 0.02)


@pytest.mark.slow
def test_intervals_cover_realized_metrics():
    is_covered = []
    for seed in (10, 20, 30):
        tests = {str(index): make_data(seed + index, 400) for index in range(1, 6)}
        unlabelled = {name: rows[FEATURES] for name, rows in tests.items()}
        result = run_review(train=None, validation=make_data(seed, 1000), test=unlabelled)
        for name, rows in tests.items():
            for metric in ("auc", "error"):
                low, high = result.estimates[name].figures[metric]["interval"]
                is_covered.append(low <= compute_metrics(rows)[metric] <= high)
                assert high - low < 0.16
    assert np.mean(is_covered) >= 0.85


def test_estimates_are_withheld_for_zero_filled_column():
    result = run_review(validation=TEST, test=make_data(3, 500)[FEATURES].assign(debt=0.0))
    assert result.estimates["test"].figures == {}
    assert "withheld" in result.estimates["test"].sentence
    assert result.outcome == "fail"


def test_estimates_never_give_a_pass():
    result = run_review(train=None, validation=TEST, test=make_data(3, 500)[FEATURES])
    assert result.estimates["test"].figures["auc"]["value"] > 0.75
    assert "Estimated, not observed" in str(result)
    assert (result.outcome, result.passed) == ("inconclusive", False)


def test_sentence_compares_past_estimates_with_outcomes():
    test = make_months(n_months=5)
    result = run_review(test=test.assign(y=test.y.where(test.date < "2024-05")), time="date")
    errors = (result.periods.estimated_auc - result.periods.auc).abs()
    sentence = result.estimates["2024-05"].sentence
    assert "4 labelled periods" in sentence
    assert f"{errors.mean():.3f}" in sentence
    assert f"{errors.max():.3f}" in sentence


SEGMENTED = TEST.assign(
    region=np.select([TEST.debt > 0.8, TEST.noise > 0.5], ["east", "south"], "north"),
    weight=np.random.default_rng(0).uniform(0.2, 3, len(TEST)),
    is_flagged=MODEL.predict_proba(TEST[FEATURES])[:, 1] > 0.3,
)


def get_rates(test=SEGMENTED, **options):
    result = run_review(**{"train": None, "test": test, "by": "region", "cutoff": 0.3} | options)
    return get_figures(result, "segments")["rates"]


def select_indicators(rows):
    """Return the indicator whose mean is each rate, on the rows of its denominator."""
    return {
        "flagged": rows.is_flagged,
        "false_positive_rate": rows.is_flagged[rows.y == 0],
        "false_negative_rate": ~rows.is_flagged[rows.y == 1],
    }


@pytest.mark.parametrize("weight", [None, "weight"])
def test_rates_match_pandas(weight):
    rates = get_rates(sample_weight=weight)
    assert [item["segment"] for item in rates] == ["north", "south", "east"]
    for item in rates:
        rows = SEGMENTED[SEGMENTED.region == item["segment"]]
        assert item["n_rows"] == len(rows)
        for name, values in select_indicators(rows).items():
            expected = np.average(values, weights=weight and rows.weight[values.index])
            assert item[name]["value"] == pytest.approx(expected)
            assert item[name]["ratio"] == pytest.approx(expected / rates[0][name]["value"])
            low, high = item[name]["ratio_interval"]
            assert low <= item[name]["ratio"] <= high
            if weight is None:
                interval = binomtest(values.sum(), len(values)).proportion_ci(method="wilson")
                assert item[name]["interval"] == pytest.approx(list(interval), abs=1e-4)


def test_rates_refer_to_the_rarer_class():
    model = fit_lightgbm(TRAIN.assign(y=1 - TRAIN.y))
    north = get_rates(SEGMENTED.assign(y=1 - SEGMENTED.y), model=model, cutoff=0.7)[0]
    for name, values in select_indicators(SEGMENTED[SEGMENTED.region == "north"]).items():
        assert north[name]["value"] == pytest.approx(values.mean())


def test_segments_without_events_or_without_name():
    region = SEGMENTED.region.mask((TEST.index < 30) & (TEST.y == 0), "west")
    test = SEGMENTED.assign(region=region.where(TEST.index < 2800))
    rates = get_rates(test)
    assert sum(item["n_rows"] for item in rates) == len(test)
    assert rates[-1]["segment"] == "west"
    assert pd.isna(rates[-1]["false_negative_rate"]["value"])
