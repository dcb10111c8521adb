"""Early stopping: the validation split, the validation metrics and the stopping round."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits, make_classification
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.naive_bayes import GaussianNB

import marginboost as mb

X, y = make_classification(600, 6, n_informative=4, weights=[0.7], flip_y=0.15, random_state=0)
WEIGHTS = np.random.default_rng(0).random(600) ** 3
TRAIN, HELD_OUT = slice(0, 400), slice(400, 600)


def fit_early_stopped(sample_weight_val=None, **options):
    model = mb.AdaBoostClassifier(**{"n_estimators": 12, "early_stopping": True} | options)
    return model.fit(
        X[TRAIN],
        y[TRAIN],
        X_val=X[HELD_OUT],
        y_val=y[HELD_OUT],
        sample_weight_val=sample_weight_val,
    )


def compute_held_out_errors(weights, **options):
    model = mb.AdaBoostClassifier(**{"n_estimators": 12} | options).fit(X[TRAIN], y[TRAIN])
    return 1 - np.array(list(model.staged_score(X[HELD_OUT], y[HELD_OUT], weights)))


@pytest.mark.parametrize("learner", [None, GaussianNB()])
def test_validation_error_uses_sample_weight_val(learner):
    errors = fit_early_stopped(WEIGHTS[HELD_OUT], estimator=learner).validation_errors_
    np.testing.assert_allclose(
        errors, compute_held_out_errors(WEIGHTS[HELD_OUT], estimator=learner)
    )


@pytest.mark.parametrize("weights", [None, WEIGHTS[HELD_OUT]])
def test_validation_error_uses_class_weight(weights):
    errors = fit_early_stopped(weights, class_weight={1: 4}).validation_errors_
    row_weights = np.where(y[HELD_OUT] == 1, 4, 1) * (1 if weights is None else weights)
    np.testing.assert_allclose(errors, compute_held_out_errors(row_weights, class_weight={1: 4}))


class RowRecorder(GaussianNB):
    """Records the indices of its training rows, which the last column holds."""

    def fit(self, X, y, sample_weight=None):
        self.rows_ = X[:, -1].astype(int)
        return super().fit(X, y, sample_weight)


def test_validation_split_is_stratified_and_excluded_from_training():
    X_indexed = np.column_stack([X, np.arange(600)])
    options = {"early_stopping": True, "validation_fraction": 0.25, "random_state": 0}
    model = mb.AdaBoostClassifier(RowRecorder(), n_estimators=1, **options).fit(
        X_indexed, y, WEIGHTS
    )
    val_rows = np.setdiff1d(np.arange(600), model.estimators_[0].rows_)
    np.testing.assert_allclose(np.bincount(y[val_rows], minlength=2), np.bincount(y) / 4, atol=0.5)
    error = 1 - model.score(X_indexed[val_rows], y[val_rows], WEIGHTS[val_rows])
    assert model.validation_errors_ == pytest.approx([error])


def test_builtin_trees_do_not_train_on_validation_rows():
    y_random = np.random.default_rng(0).integers(2, size=600)
    options = {"early_stopping": True, "validation_fraction": 0.3, "random_state": 0}
    model = mb.AdaBoostClassifier(max_depth=None, max_bins=None, **options).fit(X, y_random)
    assert model.validation_errors_.min() > 0.35


def test_tie_keeps_earliest_round_and_default_n_iter_no_change_is_50():
    model = fit_early_stopped(n_estimators=500, learning_rate=1e-4, scoring="error")
    assert len(set(model.validation_errors_)) == 1
    assert (model.n_estimators_, len(model.validation_errors_)) == (1, 51)


def test_warm_start_validates_and_keeps_earlier_rounds():
    model = mb.AdaBoostClassifier(n_estimators=18, warm_start=True).fit(X[TRAIN], y[TRAIN])
    model.set_params(n_estimators=40, n_iter_no_change=3, scoring="error")
    model.fit(X[TRAIN], y[TRAIN], X_val=X[HELD_OUT], y_val=y[HELD_OUT])
    errors = compute_held_out_errors(None, n_estimators=40)
    cold_start_model = fit_early_stopped(n_estimators=40, n_iter_no_change=3, scoring="error")
    assert cold_start_model.n_estimators_ < 18 < model.n_estimators_
    np.testing.assert_allclose(model.validation_errors_, errors[: model.n_estimators_ + 3])


def test_validation_errors_are_saved(tmp_path):
    model = fit_early_stopped()
    model.save(tmp_path / "model.mboost")
    loaded_model = mb.load(tmp_path / "model.mboost")
    assert loaded_model.validation_errors_.tolist() == model.validation_errors_.tolist() != []
    assert loaded_model.validation_losses_.tolist() == model.validation_losses_.tolist() != []


@pytest.mark.parametrize("learner", [None, GaussianNB()])
@pytest.mark.parametrize("algorithm", ["discrete", "real"])
def test_default_scoring_keeps_round_of_minimum_log_loss(algorithm, learner):
    options = {
        "algorithm": algorithm,
        "estimator": learner,
        "n_estimators": 30,
        "calibration": None,
    }
    model = fit_early_stopped(WEIGHTS[HELD_OUT], **options)
    staged_proba = (
        mb.AdaBoostClassifier(**options).fit(X[TRAIN], y[TRAIN]).staged_predict_proba(X[HELD_OUT])
    )
    losses = [
        log_loss(y[HELD_OUT], proba, sample_weight=WEIGHTS[HELD_OUT]) for proba in staged_proba
    ]
    np.testing.assert_allclose(model.validation_losses_, losses)
    assert model.n_estimators_ == np.argmin(losses) + 1


def test_multiclass_log_loss_uses_optimal_temperature():
    X, y = load_digits(return_X_y=True)
    model = mb.AdaBoostClassifier(n_estimators=60, n_iter_no_change=15)
    model.fit(X[::2], y[::2], X_val=X[1::2], y_val=y[1::2])
    scores = model.decision_function(X[1::2])
    losses = [log_loss(y[1::2], softmax(2 * scores / t, axis=1)) for t in np.geomspace(1, 30, 40)]
    assert model.n_estimators_ > 40
    assert model.validation_losses_.min() == pytest.approx(min(losses), rel=0.02)


@pytest.mark.filterwarnings("ignore:The model never predicts")
@pytest.mark.parametrize(("algorithm", "rate"), [("discrete", 1), ("real", 1), ("real", 0.1)])
def test_rare_class_with_weak_signal_is_ranked_and_calibrated(algorithm, rate):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 4))
    y = rng.random(len(X)) < 1 / (1 + np.exp(2.8 - 0.4 * X[:, 0] - 0.4 * X[:, 1]))
    options = {"algorithm": algorithm, "learning_rate": rate, "random_state": 0}
    model = mb.AdaBoostClassifier(early_stopping=True, **options).fit(X[::2], y[::2])
    proba = model.predict_proba(X[1::2])[:, 1]
    assert roc_auc_score(y[1::2], proba) > 0.63
    assert proba.mean() == pytest.approx(y.mean(), abs=0.005)


@pytest.mark.filterwarnings("ignore:The model never predicts")
@pytest.mark.parametrize("learner", [None, GaussianNB()])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_real_adaboost_starts_from_weighted_class_priors(learner, n_classes):
    labels = np.minimum(np.arange(600) % 7, n_classes - 1)
    options = {"learning_rate": 1e-7, "n_estimators": 1, "class_weight": {0: 2}}
    model = mb.AdaBoostClassifier(learner, algorithm="real", **options).fit(X, labels, WEIGHTS)
    class_totals = np.bincount(labels, WEIGHTS * np.where(labels, 1, 2))
    odds = np.exp(2 * model.to_ensemble().scores(X[:1])[0])
    odds = np.append(1, odds) if n_classes == 2 else odds
    np.testing.assert_allclose(odds / odds.sum(), class_totals / class_totals.sum(), rtol=1e-5)


@pytest.mark.parametrize("is_saved", [False, True])
def test_warm_start_reuses_validation_split(is_saved, tmp_path):
    options = {"early_stopping": True, "validation_fraction": 0.3, "warm_start": True}
    rng = np.random.default_rng(0)  # Like random_state=None, gives each fit a new seed.
    model = mb.AdaBoostClassifier(n_estimators=3, max_depth=6, random_state=rng, **options)
    losses = model.fit(X, y).validation_losses_[: model.n_estimators_]
    for n_estimators in (6, 9):
        if is_saved:
            model.save(tmp_path / "model.mboost")
            model = mb.load(tmp_path / "model.mboost")
        model.set_params(n_estimators=n_estimators, random_state=rng).fit(X, y)
        np.testing.assert_allclose(model.validation_losses_[: len(losses)], losses)


@pytest.mark.parametrize("params", [{}, {"early_stopping": True, "validation_fraction": 0.05}])
def test_warm_start_rejects_validation_rows_that_were_trained_on(params):
    model = mb.AdaBoostClassifier(n_estimators=5, max_depth=8, random_state=0, **params)
    model.fit(X, y).set_params(warm_start=True, early_stopping=True, validation_fraction=0.3)
    with pytest.raises(mb.InputError, match=r"no round has seen.*Pass X_val"):
        model.set_params(n_estimators=8).fit(X, y)


@pytest.mark.parametrize("n_first_rows", [600, 400])
def test_warm_start_validates_on_unseen_rows_in_any_order(n_first_rows):
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=np.array(list("abc"))[np.arange(600) % 3])
    y_random = np.random.default_rng(0).integers(2, size=600)
    options = {"early_stopping": True, "validation_fraction": 0.3, "warm_start": True}
    model = mb.AdaBoostClassifier(n_estimators=3, max_depth=None, **options)
    model.fit(frame[:n_first_rows], y_random[:n_first_rows])
    order = np.random.default_rng(1).permutation(600)
    model.set_params(n_estimators=6).fit(frame.iloc[order, ::-1], y_random[order])
    assert model.validation_errors_.min() > 0.35


@pytest.mark.parametrize(
    "repeat_counts", [np.full(600, 5), np.where(y == 1, 25, 1)], ids=["all", "oversampled"]
)
def test_duplicate_rows_stay_in_one_split(repeat_counts):
    rows = np.random.default_rng(0).permutation(np.arange(600).repeat(repeat_counts))
    X_indexed = np.column_stack([X, np.arange(600)])[rows]
    options = {"early_stopping": True, "validation_fraction": 0.25, "random_state": 0}
    model = mb.AdaBoostClassifier(RowRecorder(), n_estimators=1, **options).fit(X_indexed, y[rows])
    train_indices, counts = np.unique(model.estimators_[0].rows_, return_counts=True)
    np.testing.assert_array_equal(counts, repeat_counts[train_indices])
    assert len(train_indices) == 450


def test_duplicate_rows_do_not_hide_overfitting():
    options = {"max_depth": 6, "n_estimators": 200, "early_stopping": True, "random_state": 0}
    assert len(mb.AdaBoostClassifier(**options).fit(np.tile(X, (5, 1)), np.tile(y, 5))) < 20


def test_low_cardinality_features_keep_every_category_in_training():
    codes = np.random.default_rng(0).integers(30, size=3000)
    frame = pd.DataFrame({"kind": codes.astype(str)})
    model = mb.AdaBoostClassifier(early_stopping=True, random_state=0).fit(frame, codes % 2)
    assert model.score(frame, codes % 2) == 1


def test_frequent_row_is_in_both_splits():
    X_indexed = np.column_stack([X, np.arange(600)])[np.append(np.arange(600), np.zeros(399, int))]
    labels = y[X_indexed[:, -1].astype(int)]
    options = {"early_stopping": True, "validation_fraction": 0.25, "random_state": 0}
    model = mb.AdaBoostClassifier(RowRecorder(), n_estimators=1, **options).fit(X_indexed, labels)
    assert np.sum(model.estimators_[0].rows_ == 0) == pytest.approx(300, abs=30)


def test_warm_start_rejects_rows_whose_precision_changed():
    y_random = np.random.default_rng(0).integers(2, size=600)
    options = {"early_stopping": True, "validation_fraction": 0.3, "warm_start": True}
    model = mb.AdaBoostClassifier(n_estimators=3, max_depth=None, **options).fit(X, y_random)
    with pytest.raises(mb.InputError, match="same dtypes and precision"):
        model.set_params(n_estimators=6).fit(X.astype(np.float32), y_random)
