"""The `duplicates` check, and the cluster-robust statistics that `group` enables."""

import numpy as np
import pandas as pd
import pytest
from review_data import (
    FEATURES,
    MODEL,
    OVERFITTED_MODEL,
    TEST,
    TRAIN,
    fit_lightgbm,
    get_figures,
    get_outcome,
    get_statuses,
    list_codes,
    make_data,
    run_review,
)
from scipy.sparse import csr_array

import marginboost as mb
from marginboost.inspection.checks.base import Reason


@pytest.mark.parametrize(("n_duplicates", "status"), [(0, "pass"), (150, "warn"), (900, "fail")])
@pytest.mark.usefixtures("skip_segment_search")
def test_duplicates_status_depends_on_the_duplicate_fraction(n_duplicates, status):
    test = pd.concat([TRAIN[:n_duplicates], TEST[n_duplicates:]]).assign(id=np.arange(3000))
    assert get_statuses(run_review(test=test[test.columns[::-1]]))["duplicates"] == status
    oversampled_train = pd.concat([TRAIN[:2000]] * 2)
    assert get_statuses(run_review(train=oversampled_train, test=test))["duplicates"] == status


@pytest.mark.usefixtures("skip_segment_search")
def test_duplicates_corrects_for_random_matches_of_low_cardinality_features():
    train, test = (TRAIN * [4, 4, 4, 1]).round(), (TEST * [4, 4, 4, 1]).round()
    check = run_review(fit_lightgbm(train), train=train, test=test).checks["duplicates"]
    assert check.status == "pass"
    assert check.findings[0].figures["copies"]["value"] > 0.5
    assert get_outcome(run_review(fit_lightgbm(train), train=train, test=train), "duplicates") == (
        "fail",
        Reason.DUPLICATE_ROWS,
    )


def test_aggregated_rows_are_neither_duplicates_nor_weak_segments():
    train, test = (make_data(seed, 20_000).round().clip(-1, 1) for seed in (0, 1))
    frames = [frame.value_counts().rename("n").reset_index() for frame in (train, test)]
    options = {"sample_weight": "n", "weights_are_counts": True}
    result = run_review(
        fit_lightgbm(train, n_estimators=200), train=frames[0], test=frames[1], **options
    )
    assert get_outcome(result, "duplicates") == ("not assessed", Reason.TRAINING_DATA_DEDUPLICATED)
    assert get_outcome(result, "segments") == ("pass", Reason.OK)


def test_validation_set_copied_from_training_does_not_mask_overfit():
    assert {"overfit", "duplicates"} <= set(
        run_review(OVERFITTED_MODEL, validation=TRAIN[:800]).get_check_names("fail")
    )


@pytest.mark.usefixtures("skip_segment_search")
def test_duplicates_are_detected_after_float32_cast_and_list_columns_are_ignored():
    test = TRAIN[:1000].astype(dict.fromkeys(FEATURES, "float32")).assign(tags=[["a"]] * 1000)
    assert run_review(test=test).get_check_names("fail") == ["duplicates"]


@pytest.mark.parametrize("cast_train", [np.asarray, csr_array])
@pytest.mark.parametrize(
    "cast_test", [np.asarray, csr_array, lambda X: pd.DataFrame(X, columns=FEATURES)]
)
@pytest.mark.usefixtures("skip_segment_search")
def test_duplicates_match_across_dense_sparse_and_frame_inputs(cast_train, cast_test):
    train, test = (
        frame[FEATURES].to_numpy().clip([0, 0, -np.inf]) for frame in (TRAIN[:1000], TEST[:1000])
    )
    train_labels = TRAIN["y"][:1000]
    labels = np.append(TRAIN["y"][:300], TEST["y"][300:1000])
    test[:300] = train[:300]
    test[:50] = test[:50, ::-1]  # Rows with permuted columns are not duplicates.
    model = mb.AdaBoostClassifier(n_estimators=5).fit(train, train_labels)
    result = mb.review(
        model, train=(cast_train(train), train_labels), test=(cast_test(test), labels)
    )
    assert result.checks["duplicates"].findings[0].figures["copies"]["value"] == 0.25


def test_near_copies_are_found_and_removed():
    near_copies = TRAIN[:1500].assign(noise=TRAIN["noise"] + 0.005)
    result = run_review(test=pd.concat([near_copies, TEST[:1500]]))
    assert get_outcome(result, "duplicates") == ("fail", Reason.DUPLICATE_ROWS)
    assert get_figures(result, "duplicates")["excess"]["value"] == pytest.approx(0.5, abs=0.04)
    assert result.traces["test"].n_rows == pytest.approx(1500, abs=70)
    assert list_codes(result) == ["contamination"]


@pytest.mark.usefixtures("skip_segment_search")
def test_only_the_reported_exact_copies_are_removed():
    result = run_review(test=pd.concat([TEST, TRAIN[:700]]))
    assert result.traces["test"].n_rows == len(TEST)


def test_oversampling_before_the_split_is_found_on_coarse_features():
    rows = make_data(0, intercept=-3.5)
    rows[FEATURES] = (rows[FEATURES] * 16).round()
    events = rows[rows["y"] == 1].sample(2400, replace=True, random_state=0)
    rows = pd.concat([rows, events]).sample(frac=1, random_state=1)
    train, test = rows[:3800], rows[3800:]
    result = run_review(fit_lightgbm(train, num_leaves=31), train=train, test=test)
    assert result.checks["duplicates"].status == "fail"
    assert list_codes(result)[0] == "contamination"


@pytest.mark.parametrize(("n_copies", "weight", "status"), [(200, 100, "fail"), (1500, 0, "pass")])
@pytest.mark.usefixtures("skip_segment_search")
def test_copies_count_by_their_weight(n_copies, weight, status):
    test = pd.concat([TRAIN[:n_copies].assign(w=weight), TEST.assign(w=1)])
    result = run_review(train=TRAIN[:2000].assign(w=1), test=test, sample_weight="w")
    assert result.checks["duplicates"].status == status
    expected = n_copies * weight / test["w"].sum()
    assert get_figures(result, "duplicates")["copies"]["value"] == pytest.approx(expected)


@pytest.mark.usefixtures("skip_segment_search")
def test_copies_written_with_seven_digits_are_found(tmp_path):
    path = tmp_path / "test.csv"
    pd.concat([TRAIN[:1000], TEST[:1000]]).to_csv(path, index=False, float_format="%.7g")
    result = run_review(test=path)
    assert result.checks["duplicates"].status == "fail"
    assert get_figures(result, "duplicates")["excess"]["value"] == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(("n_shared", "status"), [(0, "pass"), (300, "warn"), (1200, "fail")])
def test_rows_that_share_a_group_with_training_rows_are_copies(n_shared, status):
    train = TRAIN[:2000].assign(customer=np.arange(2000) + 1000)
    test = TEST.assign(customer=(TEST.index + 3000 - n_shared).astype(str))
    result = run_review(train=train, test=test, group="customer")
    assert result.checks["duplicates"].status == status
    assert get_figures(result, "duplicates")["group"]["value"] == pytest.approx(n_shared / 3000)
    assert result.traces["test"].n_rows == len(TEST) - n_shared
    if n_shared:
        assert result.checks["duplicates"].reason is Reason.SHARED_GROUPS
        assert list_codes(result) == ["contamination"]


def test_missing_groups_are_neither_shared_nor_one_cluster():
    samples = {"train": TRAIN[:2000].assign(customer=np.nan), "test": TEST.assign(customer=np.nan)}
    result = run_review(**samples, group="customer")
    assert result.outcome == "pass"
    expected = get_figures(run_review(train=None), "skill")["auc"]["interval"]
    assert get_figures(result, "skill")["auc"]["interval"] == pytest.approx(expected, abs=1e-3)


def test_repeating_each_customer_adds_no_evidence():
    customers = TEST[:300].assign(customer=range(300))
    once = run_review(train=None, test=customers)
    repeated = run_review(train=None, test=pd.concat([customers] * 12), group="customer")
    assert get_statuses(repeated) == get_statuses(once)
    assert repeated.checks["segments"].status == "pass"
    for check, name in (("skill", "auc"), ("calibration", "observed_over_expected")):
        actual, expected = (get_figures(item, check)[name]["interval"] for item in (repeated, once))
        assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_segment_search")
def test_cluster_robust_intervals_have_nominal_coverage():
    def make_sample(seed, n_customers):
        rows = make_data(seed, n_customers).assign(customer=range(n_customers))
        counts = np.random.default_rng([seed, 6]).integers(1, 12, n_customers)
        return rows.loc[rows.index.repeat(counts)]

    population = make_data(0, 50_000)
    proba = MODEL.predict_proba(population[FEATURES])[:, 1]
    expected = {
        ("skill", "auc"): mb.margins(MODEL, population, "y").auc,
        ("calibration", "observed_over_expected"): population["y"].mean() / proba.mean(),
    }
    samples = {str(seed): make_sample(seed, 150) for seed in range(1, 25)}
    result = run_review(train=None, test=samples, group="customer")
    for (check, name), value in expected.items():
        findings = [item for item in result.checks[check].findings if item.sample in samples]
        low, high = np.array([item.figures[name]["interval"] for item in findings]).T
        # Intervals for independent rows would cover about half of the samples.
        assert np.mean((low <= value) & (value <= high)) >= 0.83
        deviation = np.std([item.figures[name]["value"] for item in findings])
        assert 0.7 < np.mean(high - low) / (2 * 1.96 * deviation) < 1.7
    assert result.outcome != "fail"
