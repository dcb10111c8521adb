"""Every round's log loss, AUC, cost and class errors, against scikit-learn."""

import dask.array as da
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import ensemble, metrics
from sklearn.base import clone
from sklearn.datasets import make_classification

import marginboost as mb
from marginboost.sources.files import stored_table

import naive
from optional import catboost, requires_catboost
from random_models import make_random_ensemble, make_random_rows

seeds = st.integers(0, 2**32 - 1)


def make_rare_events(n_rows, rate=0.01, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 5))
    return X, (rng.random(n_rows) < expit(np.log(rate) - 0.5 + X[:, 0] + X[:, 1] / 2)) * 1


def assert_auc(trace, staged_scores, y, weights=None):
    expected = [metrics.roc_auc_score(y, scores, sample_weight=weights) for scores in staged_scores]
    np.testing.assert_allclose(trace.auc, expected, rtol=0, atol=0.001)


@given(seeds, st.sampled_from([2, 4]), st.sampled_from(["scalar", "vote"]), st.booleans())
def test_every_metric_equals_the_oracle(seed, n_classes, leaves, has_cutoff):
    rng = np.random.default_rng(seed)
    model, X = make_random_ensemble(rng, 5, n_classes, leaves=leaves), make_random_rows(rng, 70)
    y, weights = np.arange(70) % n_classes, rng.integers(1, 5, 70) / 3
    cutoff = 0.2 if has_cutoff and n_classes == 2 else None
    options = {"sample_weight": weights, "cutoff": cutoff, "scale": "log-odds"}
    trace = mb.trace(model, X, y, thresholds=[-1, 0.5], **options)
    for index, scores in enumerate(naive.compute_staged_scores(model, X)):
        proba = softmax(np.hstack([-scores, scores]) if n_classes == 2 else 2 * scores, axis=1)
        margins = 2 * naive.compute_raw_margins(scores + (np.log(4) / 2 if cutoff else 0), y)
        is_error = margins <= 1e-12
        costs = np.where(y == 1, 1.6, 0.4) if cutoff else 1
        round_result = mb.margins(model, X, y, at_round=index + 1, **options)
        for name, arguments, row_values in [
            ("log_loss", (), -np.log(proba[np.arange(70), y])),
            ("cost", (), costs * is_error),
            ("fragile", (0.5,), (margins > -0.5 + 1e-12) & (margins <= 0.5 + 1e-12)),
            ("tail", (-1,), margins <= -1 + 1e-12),
            ("class_error", (1,), is_error * (y == 1) * weights.sum() / weights[y == 1].sum()),
        ]:
            actual = [getattr(result, name) for result in (trace, round_result)]
            series, round_value = (item(*arguments) if arguments else item for item in actual)
            expected = np.average(row_values, weights=weights)
            assert (series[index], round_value) == pytest.approx((expected, expected), abs=1e-9)
        if n_classes == 2:
            auc = metrics.roc_auc_score(y, scores[:, 0], sample_weight=weights)
            assert round_result.auc == pytest.approx(auc)
            assert trace.auc[index] == pytest.approx(auc, abs=0.001)
    assert trace.baseline == pytest.approx(round_result.baseline)


@pytest.mark.parametrize("source", ["memory", "file", "Dask", "segments", "low memory"])
def test_early_round_auc_and_log_loss_match_sklearn_for_rare_events(source, tmp_path, monkeypatch):
    X, y = make_rare_events(20_000)
    weights = np.random.default_rng(1).random(len(y))
    model = lgb.LGBMClassifier(n_estimators=25, learning_rate=0.002, verbose=-1).fit(X, y)
    probas = [model.predict_proba(X, num_iteration=n)[:, 1] for n in range(1, 26)]
    order = np.argsort(probas[-1])  # With sorted rows, every batch extends the score range.
    X, y, weights, probas = X[order], y[order], weights[order], [item[order] for item in probas]
    segment_ids = np.arange(len(y)) % 3
    if source == "file":
        monkeypatch.setattr(stored_table, "BATCH_CELLS", 20_000)
        frame = pd.DataFrame(X).add_prefix("Column_").assign(y=y, w=weights)
        frame.to_parquet(tmp_path / "rows.parquet")
        trace = mb.trace(model, tmp_path / "rows.parquet", "y", sample_weight="w")
    elif source == "Dask":
        X_, y_, w_ = (da.from_array(item, (3000, *item.shape[1:])) for item in (X, y, weights))
        trace = mb.trace(model, X_, y_, sample_weight=w_)
    else:
        if source == "low memory":
            monkeypatch.setattr("marginboost.tracking.engine.passes._MAX_SCORE_BYTES", 0)
            monkeypatch.setattr("marginboost.tracking.engine.auc._MAX_CELLS", 30_000)
        trace = mb.trace(
            model, X, y, sample_weight=weights, by=None if source == "memory" else segment_ids
        )
    assert_auc(trace, probas, y, weights)
    losses = [metrics.log_loss(y, proba, sample_weight=weights) for proba in probas]
    np.testing.assert_allclose(trace.log_loss, losses, rtol=0, atol=1e-9)
    for key, subtrace in trace.segments.items():
        mask = segment_ids == key
        assert_auc(subtrace, [item[mask] for item in probas], y[mask], weights[mask])


@given(seeds, st.integers(2, 3000))
def test_auc_is_within_tolerance_for_clustered_scores(seed, n_rows):
    rng = np.random.default_rng(seed)
    y = np.append([0, 1], rng.integers(2, size=n_rows - 2))
    staged_scores = []
    for _ in range(3):
        cluster = rng.integers(4, size=n_rows)
        centres, widths = rng.normal(size=4) * 10, 10.0 ** rng.integers(-13, 1, 4)
        steps = rng.integers(rng.integers(1, 50), size=n_rows) + y * rng.integers(-2, 9)
        staged_scores.append(centres[cluster] + widths[cluster] * steps)
    assert_auc(mb.trace(mb.StagedScores(staged_scores), None, y, quantiles=[]), staged_scores, y)


def test_auc_is_nan_for_one_class_and_raises_for_multiclass():
    X, y = make_classification(90, n_classes=3, n_informative=4, random_state=0)
    binary_trace = mb.trace(mb.AdaBoostClassifier().fit(X, y > 0), X, y > 0, by="class")
    assert np.isnan(binary_trace.segments[True].auc).all()
    assert np.isfinite(binary_trace.auc).all()
    multiclass_trace = mb.trace(mb.AdaBoostClassifier().fit(X, y), X, y)
    assert "auc" not in multiclass_trace.to_columns()
    with pytest.raises(mb.InputError, match="two classes"):
        _ = multiclass_trace.auc


MODELS = {
    "discrete": (mb.AdaBoostClassifier(n_estimators=8), "normalized"),
    "real": (mb.AdaBoostClassifier(n_estimators=8, algorithm="real"), "log-odds"),
    "AdaBoost": (ensemble.AdaBoostClassifier(n_estimators=8), "normalized"),
    "forest": (ensemble.RandomForestClassifier(8, random_state=0), "normalized"),
    "gradient": (ensemble.GradientBoostingClassifier(n_estimators=8), "log-odds"),
    "histograms": (ensemble.HistGradientBoostingClassifier(max_iter=8), "log-odds"),
    "LightGBM": (lgb.LGBMClassifier(n_estimators=8, verbose=-1), "log-odds"),
    "linear": (lgb.LGBMClassifier(n_estimators=8, verbose=-1, linear_tree=True), "log-odds"),
    "XGBoost": (xgb.XGBClassifier(n_estimators=8), "log-odds"),
}


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_losses_match_predict_proba_and_default_scale_depends_on_model(name, n_classes):
    X, y = make_classification(
        600, n_classes=n_classes, n_informative=5, flip_y=0.2, random_state=0
    )
    model, scale = MODELS[name]
    model = clone(model)
    proba = model.fit(X[:300], y[:300]).predict_proba(X).astype(float)
    trace, margins = mb.trace(model, X, y), mb.margins(model, X, y)
    assert (trace.scale, margins.scale) == (scale, scale)
    assert trace.thresholds == ((0.5,) if scale == "log-odds" else (0.1,))
    assert margins.tail() == pytest.approx(trace.tail()[-1])
    loss = -np.log(proba[np.arange(600), y].clip(np.finfo(float).eps)).mean()
    assert (trace.log_loss[-1], margins.log_loss) == pytest.approx((loss, loss), abs=1e-7)
    squared_error = np.square(proba - np.eye(n_classes)[y]).sum(axis=1).mean()
    assert margins.brier == pytest.approx(squared_error / (2 if n_classes == 2 else 1), abs=1e-7)
    assert (margins.confusion().to_numpy() == metrics.confusion_matrix(y, model.predict(X))).all()


def test_a_model_without_log_odds_has_neither_that_scale_nor_a_log_loss():
    X, y = make_classification(100, random_state=0)
    model = xgb.XGBClassifier(n_estimators=3, objective="binary:hinge").fit(X, y)
    trace = mb.trace(model, X, y)
    assert trace.scale == "normalized"
    assert "log_loss" not in trace.to_columns()
    with pytest.raises(mb.InputError, match="needs probabilities"):
        _ = trace.log_loss
    with pytest.raises(mb.InputError, match="not log-odds"):
        mb.margins(model, X, y, scale="log-odds")
    assert mb.trace(model, X, y, offset=np.zeros(100)).scale == "raw"


def test_baseline_equals_the_best_constant_predictor():
    y = np.repeat([0, 1], [90, 10])
    baseline = mb.trace(mb.StagedScores([np.zeros(100)]), None, y, cutoff=0.05).baseline
    assert baseline == pytest.approx((0.1, 2 * 0.05 * 0.9, metrics.log_loss(y, np.full(100, 0.1))))


def test_unlabelled_margins_provide_only_label_free_metrics():
    X, y = make_classification(200, flip_y=0.3, random_state=0)
    frame = pd.DataFrame(X, index=np.arange(200)[::-1] * 2).add_prefix("x")
    model = xgb.XGBClassifier(n_estimators=4).fit(frame, y)
    proba = model.predict_proba(frame)[:, 1]
    unlabelled, labelled = (
        mb.margins(model, frame, cutoff=0.3),
        mb.margins(model, frame, y, cutoff=0.3),
    )
    distance = np.abs(np.log(proba / (1 - proba) * 7 / 3))
    assert unlabelled.fragile(0.5) == labelled.fragile(0.5) == np.mean(distance <= 0.5)
    assert "no labels" in str(unlabelled)
    for name in ("error", "log_loss", "auc", "exp_loss"):
        with pytest.raises(mb.InputError, match="Pass y"):
            getattr(unlabelled, name)
    margin_frame = labelled.to_frame()
    assert margin_frame.index.equals(frame.index)
    assert (margin_frame["label"] == y).all()
    assert (margin_frame["prediction"] == (proba > 0.3)).all()
    np.testing.assert_allclose(margin_frame["probability"], proba, atol=1e-6)
    np.testing.assert_allclose(expit(2 * margin_frame["score"]), proba, atol=1e-6)
    assert "label" not in unlabelled.to_frame()


def test_calibration_bins_by_probability_without_splitting_ties():
    proba = np.repeat([0.1, 0.2, 0.8], [60, 10, 30])
    y = np.concatenate([np.arange(60) < 12, np.arange(10) < 5, np.arange(30) < 24]) * 1
    model = mb.StagedScores([np.log(proba / (1 - proba)) / 2])
    table = mb.margins(model, None, y).calibration()
    assert table["n_rows"].tolist() == [60, 10, 30]
    np.testing.assert_allclose(
        table[["expected", "observed"]].T, [[0.1, 0.2, 0.8], [0.2, 0.5, 0.8]]
    )
    two_bin_table = mb.margins(model, None, y, sample_weight=1 + y).calibration(2)
    assert two_bin_table["observed"][0] == pytest.approx(24 / 72)
    assert two_bin_table[["low", "high"]].to_numpy().ravel() == pytest.approx([0.1, 0.1, 0.2, 0.8])


class TestRoundSelection:
    X, y = make_rare_events(8000, rate=0.1)

    def fit_model(self, **params):
        model = lgb.LGBMClassifier(n_estimators=60, verbose=-1, **params)
        model.fit(self.X[:4000], self.y[:4000])
        staged_proba = [model.predict_proba(self.X[4000:], num_iteration=n) for n in range(1, 61)]
        return model, self.X[4000:], self.y[4000:], np.array(staged_proba)

    @pytest.mark.parametrize("pos_weight", [1, 4])
    def test_loss_ignores_the_cutoff_and_uses_training_class_weights(self, pos_weight):
        model, X, y, staged_proba = self.fit_model(scale_pos_weight=pos_weight)
        true_proba = staged_proba[:, np.arange(len(y)), y]
        weights = np.where(y == 1, pos_weight, 1)
        best_log_round = np.argmin(-np.log(true_proba) @ weights) + 1
        best_exp_round = np.argmin(np.sqrt((1 - true_proba) / true_proba) @ weights) + 1
        assert 1 < best_log_round < 60
        for cutoff in (None, 0.02, "base-rate"):
            trace = mb.trace(model, X, y, role="validation", cutoff=cutoff)
            assert trace.best_round() == trace.best_round("log_loss") == best_log_round
            assert trace.best_round("exp_loss") == best_exp_round
            assert trace.best_round("auc") == np.argmax(trace.auc) + 1
            assert trace.best_round("cost") == np.argmin(trace.cost) + 1
            assert f"least at round {best_log_round}," in " ".join(str(trace).split())

    def test_best_round_of_a_voting_model_minimizes_cost(self):
        model = mb.AdaBoostClassifier().fit(self.X[:4000], self.y[:4000])
        trace = mb.trace(model, self.X[4000:], self.y[4000:], cutoff=0.1)
        assert trace.best_round() == np.argmin(trace.cost) + 1 != np.argmin(trace.error) + 1

    @pytest.mark.parametrize(
        ("model", "pos_weight"),
        [
            (lgb.LGBMClassifier(n_estimators=5, verbose=-1, scale_pos_weight=5), 5),
            (lgb.LGBMClassifier(n_estimators=30, verbose=-1, is_unbalance=True), None),
            (lgb.LGBMClassifier(n_estimators=5, verbose=-1, class_weight={0: 2, 1: 6}), 3),
            (xgb.XGBClassifier(n_estimators=5, scale_pos_weight=5), 5),
            pytest.param(
                catboost.CatBoostClassifier(
                    5, verbose=0, allow_writing_files=False, scale_pos_weight=5
                ),
                5,
                marks=requires_catboost,
            ),
            (ensemble.HistGradientBoostingClassifier(max_iter=5, class_weight="balanced"), None),
            (mb.AdaBoostClassifier(class_weight={1: 5}), 5),
            (mb.AdaBoostClassifier(class_weight="balanced"), None),
        ],
    )
    def test_base_rate_cutoff_accounts_for_class_weights(self, model, pos_weight):
        trace = mb.trace(model.fit(self.X, self.y), self.X, self.y, cutoff="base-rate")
        rate = self.y.mean()
        expected = 0.5 if pos_weight is None else pos_weight * rate / (pos_weight * rate + 1 - rate)
        assert trace.cutoff == pytest.approx(expected)
        assert trace.baseline.cost == pytest.approx(2 * rate * (1 - rate))
        assert trace.cost[-1] < 0.8 * trace.baseline.cost
        assert "weighted the classes" in " ".join(str(trace).split())

    def test_at_round_defaults_to_the_deployed_round(self):
        X, y = self.X[4000:], self.y[4000:]
        model = xgb.XGBClassifier(n_estimators=60, early_stopping_rounds=15)
        model.fit(self.X[:4000], self.y[:4000], eval_set=[(X, y)], verbose=False)
        best_round, trace = model.best_iteration + 1, mb.trace(model, X, y, by="class")
        assert trace.deployed_round == best_round < trace.n_rounds
        assert mb.margins(model, X, y).round == mb.diagnose(model, X, y).final.round == best_round
        assert mb.crossings(model, X, y).after.round == best_round
        assert mb.compare(trace, trace).log_loss.after == trace.log_loss[best_round - 1]
        assert np.array_equal(trace.histogram().counts, trace.histogram(best_round).counts)
        assert f"after round {best_round}" in str(trace)


def test_integer_weights_equal_repeated_rows_in_single_round_metrics():
    X, y = make_classification(300, n_classes=3, n_informative=4, flip_y=0.4, random_state=0)
    model = mb.AdaBoostClassifier(algorithm="real").fit(X[:100], y[:100])
    counts = np.arange(300) % 4
    weighted, repeated = (
        [mb.margins(model, *rows, at_round=at_round, **options) for at_round in (1, 50)]
        for rows, options in (
            ((X, y), {"sample_weight": counts}),
            ((X.repeat(counts, axis=0), y.repeat(counts)), {}),
        )
    )
    assert weighted[1].brier == pytest.approx(repeated[1].brier)
    assert weighted[1].confusion().equals(repeated[1].confusion())
    comparison = mb.compare(*weighted)
    assert comparison.row_loss_change.sum() == pytest.approx(mb.compare(*repeated).exp_loss.change)
    assert comparison.swapped.total == counts[model.predict(X, 1) != model.predict(X)].sum()


def test_best_round_minimizes_class_weighted_error():
    X, y = make_rare_events(4000, rate=0.1)
    model = mb.AdaBoostClassifier(class_weight={1: 8}).fit(X[:2000], y[:2000])
    errors = [(item != y[2000:]) @ (1 + 7 * y[2000:]) for item in model.staged_predict(X[2000:])]
    assert mb.trace(model, X[2000:], y[2000:]).best_round() == np.argmin(errors) + 1
