"""Row diagnostics, margin paths, crossings and the training bound."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import AdaBoostClassifier as SklearnAdaBoost
from sklearn.metrics import roc_auc_score

import marginboost as mb

import naive
from random_models import make_random_ensemble, make_random_rows


@pytest.fixture(params=["trees", "staged"])
def problem(request):
    rng = np.random.default_rng(0)
    model, X, y = (
        make_random_ensemble(rng, 9, 3),
        make_random_rows(rng, 9000),
        rng.integers(3, size=9000),
    )
    raw = np.array([naive.compute_raw_margins(scores, y) for scores in model.staged_scores(X)])
    normalized = raw / model.total_weight[:, None]
    if request.param == "staged":
        model = mb.StagedScores(model.staged_scores, model.total_weight)
    return model, pd.DataFrame(X, index=np.arange(9000) + 100), y, raw, normalized


def test_diagnostics_match_the_full_margin_matrix(problem):
    model, X, y, raw, normalized = problem
    result, is_error = mb.diagnose(model, X, y), raw <= 0
    np.testing.assert_allclose(result.mean_margin, normalized.mean(axis=0), atol=1e-14)
    np.testing.assert_array_equal(result.sign_flips, (is_error[1:] != is_error[:-1]).sum(axis=0))
    np.testing.assert_array_equal(
        result.last_error_round, (is_error * np.arange(1, 10)[:, None]).max(axis=0)
    )
    np.testing.assert_allclose(result.loss_share, np.exp(-raw[-1]) / np.exp(-raw[-1]).sum())
    assert result.suspects(1).index.tolist() == [100 + normalized.mean(axis=0).argmin()]


def test_margin_paths_match_the_selected_rows(problem):
    model, X, y, _, normalized = problem
    paths = mb.margin_paths(model, X, y, rows=[8999, 3])
    np.testing.assert_allclose(paths.values, normalized[:, [8999, 3]])
    assert paths.to_frame().columns.tolist() == [9099, 103]
    with pytest.raises(mb.InputError, match="positions"):
        mb.margin_paths(model, X, y, rows=[9000])


@pytest.mark.parametrize("tight", [False, True])
def test_crossing_rows_are_within_the_crossing_window(problem, tight):
    model, X, y, _, normalized = problem
    result = mb.crossings(model, X, y, at_round=6, threshold=0.05, tight=tight)
    in_tail = normalized <= 0.05
    np.testing.assert_array_equal(result.entered, in_tail[5] & ~in_tail[4])
    np.testing.assert_array_equal(result.left, in_tail[4] & ~in_tail[5])
    assert ((result.entered | result.left) <= result.could_cross).all()
    assert 0 < result.could_cross.mean() < 1
    first_round = mb.crossings(model, X, y, at_round=1)
    assert ((first_round.entered | first_round.left) <= first_round.could_cross).all()


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_digits])
def test_mean_margin_detects_flipped_labels(load_dataset):
    X, y = load_dataset(return_X_y=True)
    rng, n_classes = np.random.default_rng(0), y.max() + 1
    is_flipped = rng.random(len(y)) < 0.1
    y_noisy = (y + is_flipped * rng.integers(1, n_classes, len(y))) % n_classes
    result = mb.diagnose(mb.AdaBoostClassifier().fit(X, y_noisy), X, y_noisy)
    assert roc_auc_score(is_flipped, -result.mean_margin) >= 0.95


@pytest.mark.parametrize("estimator_class", [mb.AdaBoostClassifier, SklearnAdaBoost])
@pytest.mark.parametrize("learning_rate", [1, 0.3])
def test_tail_bound_holds_on_training_rows(estimator_class, learning_rate):
    X, y = load_breast_cancer(return_X_y=True)
    model = estimator_class(learning_rate=learning_rate).fit(X, y)
    trace, bound, errors = mb.trace(model, X, y), mb.tail_bound(model, 0.1), model.estimator_errors_
    assert (trace.tail(0.1) <= bound).all()
    np.testing.assert_allclose(mb.tail_bound(model, 0), trace.exp_loss)
    np.testing.assert_allclose(mb.tail_bound(errors, 0.1, learning_rate=learning_rate), bound)
    if learning_rate == 1:
        np.testing.assert_allclose(
            bound, np.cumprod(2 * np.sqrt(errors**0.9 * (1 - errors) ** 1.1))
        )


def test_tail_bound_rejects_real_adaboost():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.raises(mb.InputError, match="discrete"):
        mb.tail_bound(mb.AdaBoostClassifier(algorithm="real").fit(X, y))


def make_weighted_problem():
    rng = np.random.default_rng(0)
    votes, y = rng.choice([-1, 1], (60, 6)), rng.choice([-1, 1], 60)
    alphas = rng.random(6)
    return mb.Votes(alphas), votes, y, np.cumsum(votes * alphas, axis=1), rng.random(60)


def test_diagnostics_use_the_weights_the_offset_and_the_cutoff():
    model, votes, y, scores, weights = make_weighted_problem()
    offset = np.linspace(-1, 1, 60)
    result = mb.diagnose(model, votes, y, sample_weight=weights, offset=offset, cutoff=0.2)
    margins = (scores + offset[:, None] + np.log(4) / 2) * y[:, None]
    np.testing.assert_allclose(result.mean_margin, margins.mean(axis=1))
    np.testing.assert_array_equal(result.sign_flips, np.diff(margins <= 0).sum(axis=1))
    losses = weights * np.exp(-margins[:, -1])
    np.testing.assert_allclose(result.loss_share, losses / losses.sum())


@pytest.mark.parametrize("scale", ["normalized", "log-odds"])
def test_crossings_use_the_weights_and_the_cutoff(scale):
    model, votes, y, scores, weights = make_weighted_problem()
    result = mb.crossings(model, votes, y, sample_weight=weights, cutoff=0.2, scale=scale)
    divisor = np.cumsum(model.weights) + np.log(4) / 2 if scale == "normalized" else 0.5
    margins = (scores + np.log(4) / 2) * y[:, None] / divisor
    was_in_tail, is_in_tail = (margins[:, -2:] <= result.threshold).T
    np.testing.assert_array_equal(result.entered, is_in_tail & ~was_in_tail)
    np.testing.assert_array_equal(result.left, was_in_tail & ~is_in_tail)
    assert (was_in_tail != is_in_tail).any()
    assert result.could_cross[was_in_tail != is_in_tail].all()
    assert result.after.tail() == pytest.approx(np.average(is_in_tail, weights=weights))


def test_suspects_are_ranked_within_each_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    y = rng.random(4000) < 0.05 * np.exp(X[:, 0] / 2)
    result = mb.diagnose(mb.AdaBoostClassifier().fit(X, y), X, y)
    suspects = result.suspects(100)
    assert 3 <= suspects["label"].sum() <= 10
    for label in (False, True):
        class_margins = suspects.loc[suspects["label"] == label, "mean_margin"]
        np.testing.assert_array_equal(
            class_margins, np.sort(result.mean_margin[y == label])[: len(class_margins)]
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cutoff": 0.2}, "cutoff"), ({"ties": "correct"}, "tie rule"), ({"scale": "raw"}, "scale")],
)
def test_report_rejects_diagnostics_with_different_conventions(options, message, tmp_path):
    model, votes, y, _, _ = make_weighted_problem()
    diagnostics = mb.diagnose(model, votes, y, **options)
    with pytest.raises(mb.InputError, match=message):
        mb.report(mb.trace(model, votes, y), tmp_path / "page.html", diagnostics=diagnostics)
    mb.report(mb.trace(model, votes, y, **options), tmp_path / "page.html", diagnostics=diagnostics)


def test_paths_use_the_offset_and_the_cutoff():
    model, votes, y, scores, offset = make_weighted_problem()
    paths = mb.margin_paths(model, votes, y, rows=[3], offset=offset, cutoff=0.2)
    np.testing.assert_allclose(paths.values[:, 0], (scores[3] + offset[3] + np.log(4) / 2) * y[3])
