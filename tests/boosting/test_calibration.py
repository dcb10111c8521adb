"""Temperature calibration for unseen rows."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.datasets import load_digits, make_classification, make_hastie_10_2
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.naive_bayes import GaussianNB

import marginboost as mb
from marginboost import AdaBoostClassifier
from marginboost.boosting import fitting
from marginboost.boosting.binning.row_keys import find_frequent_rows
from marginboost.boosting.temperature import ScoredRows, fit_temperature

X, y = make_classification(300, 6, n_informative=4, n_classes=3, flip_y=0.05, random_state=0)


def search_temperature(scores, labels, weights=None, smoothing=0.0):
    """Return the optimal temperature, found by bounded scalar search, and its log loss."""
    one_hot = np.eye(scores.shape[1])[labels]
    targets = one_hot * (1 - smoothing) + (1 - one_hot) * smoothing / (scores.shape[1] - 1)

    def compute_loss(log_temperature):
        log_proba = log_softmax(2 * scores / np.exp(log_temperature), axis=1)
        return -np.average((targets * log_proba).sum(axis=1), weights=weights)

    result = minimize_scalar(
        compute_loss, bounds=(-12, 12), method="bounded", options={"xatol": 1e-8}
    )
    return np.exp(result.x), result.fun


@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 5]), st.sampled_from([1e-3, 1, 300]))
def test_fit_temperature_minimizes_smoothed_log_loss(seed, n_classes, scale):
    rng = np.random.default_rng(seed)
    labels, weights = rng.integers(n_classes, size=80), rng.random(80)
    scores = scale * (
        rng.normal(size=(80, n_classes)) + rng.uniform(1, 9) * np.eye(n_classes)[labels]
    )
    expected = search_temperature(scores / (2 if n_classes == 2 else 1), labels, weights, 1 / 82)[0]
    outputs = np.diff(scores) / 2 if n_classes == 2 else scores
    result = fit_temperature(ScoredRows(outputs, labels, weights))
    assert result.temperature == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("algorithm", ["discrete", "real"])
def test_multiclass_log_loss_is_near_optimal(algorithm):
    X, y = load_digits(return_X_y=True)
    model = AdaBoostClassifier(algorithm=algorithm).fit(X[::2], y[::2])
    best_loss = search_temperature(model.decision_function(X[1::2]), y[1::2])[1]
    assert log_loss(y[1::2], model.predict_proba(X[1::2])) < 1.15 * best_loss


@pytest.mark.parametrize(
    "options",
    [{}, {"n_iter_no_change": 5}, {"estimator": GaussianNB(), "algorithm": "real"}],
)
@pytest.mark.parametrize("labels", [y, y > 0])
def test_calibration_changes_only_probabilities(options, labels):
    model, baseline = (
        AdaBoostClassifier(n_estimators=20, calibration=calibration, random_state=0, **options).fit(
            X, labels
        )
        for calibration in ("temperature", None)
    )
    np.testing.assert_array_equal(model.decision_function(X), baseline.decision_function(X))
    assert model.temperature_ != baseline.temperature_ == 1
    expected = softmax(baseline.predict_log_proba(X) / model.temperature_, axis=1)
    np.testing.assert_allclose(model.predict_proba(X), expected)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), expected)
    np.testing.assert_allclose(list(model.staged_predict_proba(X))[-1], expected)


@pytest.mark.parametrize(("labels", "options"), [(y, {"multiclass": "ovr"}), (y > 0, {})])
def test_trace_log_loss_uses_temperature(labels, options):
    model = AdaBoostClassifier(
        n_estimators=10, algorithm="real", calibration="temperature", **options
    )
    staged_proba = model.fit(X, labels).staged_predict_proba(X)
    expected = [log_loss(labels, proba) for proba in staged_proba]
    np.testing.assert_allclose(mb.trace(model, X, labels).log_loss, expected)


def assert_near_best_temperature(model, X, y):
    scores = model.decision_function(X)
    best_loss = search_temperature(np.column_stack([0 * scores, scores]), y)[1]
    proba = model.predict_proba(X)[:, 1]
    assert log_loss(y, proba) < 1.15 * best_loss
    assert roc_auc_score(y, proba) == pytest.approx(roc_auc_score(y, scores), abs=1e-4)


@pytest.mark.parametrize("depth", [1, 3, 6, None])
@pytest.mark.parametrize("n_estimators", [20, 200])
@pytest.mark.parametrize("majority_fraction", [0.5, 0.9])
def test_binary_log_loss_is_near_optimal(depth, n_estimators, majority_fraction):
    X, y = make_classification(
        5000, n_informative=15, n_redundant=5, weights=[majority_fraction], random_state=6
    )
    model = AdaBoostClassifier(max_depth=depth, n_estimators=n_estimators).fit(X[:700], y[:700])
    assert_near_best_temperature(model, X[700:], y[700:])


@pytest.fixture
def fitted_row_counts(monkeypatch):
    """The number of rows of each boosting run, for the main fit and each fold."""
    counts = []
    fit_rows = fitting._Booster.fit_rows

    def record_fit(self, source, stats, *arguments):
        counts.append(stats.n_rows)
        return fit_rows(self, source, stats, *arguments)

    monkeypatch.setattr(fitting._Booster, "fit_rows", record_fit)
    return counts


@pytest.mark.parametrize(("depth", "max_refitted_fraction"), [(1, 0), (3, 0), (10, 0.26)])
def test_large_sample_refits_few_rows_or_none(depth, max_refitted_fraction, fitted_row_counts):
    X, y = make_hastie_10_2(120_000, random_state=0)
    y = (y > 0).astype(int)
    model = AdaBoostClassifier(max_depth=depth, n_estimators=25).fit(X[:100_000], y[:100_000])
    assert sum(fitted_row_counts[1:]) <= max_refitted_fraction * 100_000
    assert_near_best_temperature(model, X[100_000:], y[100_000:])


def test_large_sample_has_same_temperature_for_weights_repeated_rows_and_batches():
    X, y = make_hastie_10_2(30_000, random_state=0)
    weights = np.random.default_rng(0).integers(4, size=30_000)
    expected = AdaBoostClassifier().fit(X, y, weights).temperature_
    repeated_data = X.repeat(weights, axis=0), y.repeat(weights)
    assert AdaBoostClassifier().fit(*repeated_data).temperature_ == pytest.approx(expected)
    batches = (da.from_array(part, 7000) for part in repeated_data)
    assert AdaBoostClassifier().fit(*batches).temperature_ == pytest.approx(expected)


@pytest.mark.parametrize("frequent_value", [-3, -3.1, -3.2, -3.3, -3.4])  # Varies the fold.
def test_frequent_row_does_not_distort_temperature(frequent_value):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(20_000, 6))
    y = (rng.random(20_000) < expit(3 * X[:, 0] + 2 * X[:, 1] - 7)).astype(int)
    is_repeated = rng.random(20_000) < 0.3
    X[is_repeated], y[is_repeated] = frequent_value, rng.random(is_repeated.sum()) < 0.003
    params = {"algorithm": "gentle", "n_estimators": 80, "learning_rate": 0.2, "max_leaf_nodes": 24}
    model = AdaBoostClassifier(**params, min_samples_leaf=10, max_features=0.3, random_state=0)
    model.fit(X[:8000], y[:8000])
    assert 0.7 < y[8000:].mean() / model.predict_proba(X[8000:])[:, 1].mean() < 1.43
    assert_near_best_temperature(model, X[8000:], y[8000:])


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ([1] * 50, []),
        ([1] * 50 + [30], [50]),
        ([20, 1, 1, 20] + [1] * 90, [0, 3]),
        ([50] * 40 + [1] * 400, []),  # Case-control weights.
        ([7], []),
    ],
)
def test_find_frequent_rows_selects_only_dominant_rows(weights, expected):
    assert find_frequent_rows(np.array(weights, float)).tolist() == expected


def test_shuffled_repeated_rows_and_weights_give_same_temperature():
    rng = np.random.default_rng(0)
    weights = rng.integers(6, size=len(y))
    indices = rng.permutation(np.arange(len(y)).repeat(weights))
    expected = AdaBoostClassifier(n_estimators=20).fit(X, y, weights).temperature_
    assert AdaBoostClassifier(n_estimators=20).fit(
        X[indices], y[indices]
    ).temperature_ == pytest.approx(expected)
    assert expected > 2  # Duplicates leaking across folds would lower the temperature.


def test_large_integer_weights_are_not_treated_as_duplicates():
    weighted_model, baseline = (
        AdaBoostClassifier().fit(X, y, np.full(len(y), weight)) for weight in (100, 1)
    )
    assert weighted_model.temperature_ == pytest.approx(baseline.temperature_)


def test_survey_weights_do_not_cause_overconfidence_on_noise():
    rng = np.random.default_rng(0)
    X_train, X_test = rng.normal(size=(2, 600, 2))
    model = AdaBoostClassifier().fit(
        X_train, rng.integers(3, size=600), rng.integers(5000, 9000, size=600)
    )
    assert model.predict_proba(X_test).max(axis=1).mean() < 0.42


def test_repeated_categories_keep_high_confidence():
    categories = np.random.default_rng(0).integers(60, size=3000)
    frame = pd.DataFrame({"kind": categories.astype(str)})
    assert (
        AdaBoostClassifier().fit(frame, categories % 3).predict_proba(frame).max(axis=1).min() > 0.9
    )


def test_dense_sparse_and_file_inputs_give_same_temperature(tmp_path):
    X_thresholded = np.where(np.abs(X) > 2, X, 0)
    frame = pd.DataFrame(X_thresholded).add_prefix("x").assign(y=y)
    frame.to_parquet(tmp_path / "rows.parquet")
    datasets = (
        (X_thresholded, y),
        (sparse.csr_array(X_thresholded), y),
        (tmp_path / "rows.parquet", "y"),
    )
    actual = [AdaBoostClassifier(n_estimators=10).fit(*data).temperature_ for data in datasets]
    assert actual == pytest.approx([actual[0]] * 3)
    assert actual[0] != 1


@pytest.mark.filterwarnings("ignore:The model never predicts")
def test_single_row_class_is_never_held_out():
    assert AdaBoostClassifier(n_estimators=10).fit(X, np.append(3, y[1:])).temperature_ > 1


def test_fold_fit_failure_warns_and_skips_calibration():
    class MinRowsClassifier(GaussianNB):
        def fit(self, X, y, sample_weight=None):
            if len(y) < 300:
                raise ValueError("too few")
            return super().fit(X, y, sample_weight)

    with pytest.warns(UserWarning, match="not calibrated.*too few"):
        assert AdaBoostClassifier(MinRowsClassifier(), n_estimators=2).fit(X, y).temperature_ == 1


def test_save_and_pickle_preserve_temperature(tmp_path):
    model = AdaBoostClassifier(n_estimators=10).fit(X, y)
    model.save(tmp_path / "model.mboost")
    for loaded_model in (mb.load(tmp_path / "model.mboost"), pickle.loads(pickle.dumps(model))):
        assert loaded_model.to_ensemble().info.temperature == model.temperature_ != 1
        assert loaded_model.predict_proba(X).tobytes() == model.predict_proba(X).tobytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "isotonic"}, "calibration must be one of"),
        ({"calibration": "temperature", "algorithm": "arc-gv"}, "needs log-odds"),
    ],
)
def test_invalid_calibration_raises(options, message):
    with pytest.raises(mb.InputError, match=message):
        AdaBoostClassifier(**options).fit(X, y > 0)


def compute_loss_ratio(model, rows, labels):
    scores = np.outer(model.decision_function(rows), [-0.5, 0.5])
    return log_loss(labels, model.predict_proba(rows)) / search_temperature(scores, labels)[1]


@pytest.mark.parametrize("algorithm", ["real", "gentle"])
def test_survey_weights_are_not_a_large_sample(algorithm):
    rows, labels = make_classification(5300, 10, flip_y=0.3, random_state=0)
    weights = np.random.default_rng(0).integers(50_000, 300_000, 300)
    model = AdaBoostClassifier(algorithm=algorithm).fit(rows[:300], labels[:300], weights)
    assert compute_loss_ratio(model, rows[300:], labels[300:]) < 1.15


@pytest.mark.filterwarnings("ignore:.*never saw")
def test_categories_count_as_parameters():
    rng = np.random.default_rng(0)
    categories = pd.Categorical(rng.integers(8000, size=30_000))
    frame = pd.DataFrame({"x": rng.normal(size=30_000), "noise": categories})
    labels = (frame.x + rng.normal(size=30_000) > 0).to_numpy(int)
    model = AdaBoostClassifier(algorithm="real").fit(frame[:20_000], labels[:20_000])
    assert compute_loss_ratio(model, frame[20_000:], labels[20_000:]) < 1.15
