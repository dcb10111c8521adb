"""The estimator's scikit-learn compatibility, parameters and step rules."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_hastie_10_2
from sklearn.ensemble import AdaBoostClassifier as SklearnAdaBoost
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import marginboost as mb
from marginboost import AdaBoostClassifier

X, y = load_breast_cancer(return_X_y=True)


@pytest.mark.filterwarnings("ignore:The model never predicts", "ignore:No learner")
@parametrize_with_checks(
    [
        AdaBoostClassifier(),
        AdaBoostClassifier(algorithm="real", max_bins=None, n_estimators=10),
        AdaBoostClassifier(algorithm="gentle", multiclass="ovr", subsample=0.8, n_estimators=10),
    ]
)
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_over_pipeline_with_multiple_processes():
    pipeline = make_pipeline(StandardScaler(), AdaBoostClassifier(n_estimators=20))
    grid = {"adaboostclassifier__max_depth": [1, 2]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2).fit(X, y)
    assert search.best_score_ > 0.9
    assert mb.trace(search, X, y).error[-1] == pytest.approx(1 - search.score(X, y))


def test_sklearn_calibration_permutation_importance_and_pickle():
    model = AdaBoostClassifier(n_estimators=20).fit(X, y)
    assert CalibratedClassifierCV(model, cv=2).fit(X, y).score(X, y) > 0.95
    importances = permutation_importance(model, X, y, n_repeats=1, random_state=0).importances_mean
    assert not importances[model.feature_importances_ == 0].any()
    assert importances.any()
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X)
    )


def test_metadata_routing_passes_sample_weight():
    weights = np.random.default_rng(0).random(len(y))
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            AdaBoostClassifier(n_estimators=5).set_fit_request(sample_weight=True)
        )
        routed_model = pipeline.fit(X, y, sample_weight=weights)[-1]
    np.testing.assert_array_equal(
        routed_model.alphas_, AdaBoostClassifier(n_estimators=5).fit(X, y, weights).alphas_
    )


def test_staged_methods_match_at_round():
    X, y = load_wine(return_X_y=True)
    model = AdaBoostClassifier(n_estimators=6, max_depth=1).fit(X, y)
    for name in ("decision_function", "predict", "predict_proba"):
        for n_rounds, actual in enumerate(getattr(model, f"staged_{name}")(X), 1):
            np.testing.assert_array_equal(actual, getattr(model, name)(X, at_round=n_rounds))
    assert list(model.staged_score(X, y))[-1] == model.score(X, y)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), model.predict_proba(X))
    with pytest.raises(mb.InputError, match="1 to 6"):
        model.predict(X, at_round=7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "real"},
        {"algorithm": "arc-gv"},
        {"algorithm": "adaboost-star"},
        {"max_depth": 2, "max_features": 3, "random_state": 0},
        {"estimator": GaussianNB(), "learning_rate": 0.1},
        {"estimator": GaussianNB(), "learning_rate": 0.1, "algorithm": "real"},
    ],
)
def test_warm_start_matches_single_fit(options):
    reference = AdaBoostClassifier(n_estimators=60, max_bins=None, **options).fit(X, y)
    model = AdaBoostClassifier(n_estimators=35, max_bins=None, warm_start=True, **options).fit(X, y)
    model.set_params(n_estimators=60).fit(X, y)
    np.testing.assert_allclose(
        model.decision_function(X), reference.decision_function(X), atol=1e-8
    )
    with pytest.raises(mb.InputError, match="at least"):
        model.set_params(n_estimators=1).fit(X, y)


def test_early_stopping_keeps_best_validation_round():
    options = {
        "n_estimators": 500,
        "early_stopping": True,
        "n_iter_no_change": 30,
        "scoring": "error",
    }
    model = AdaBoostClassifier(**options).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    full_model = AdaBoostClassifier(n_estimators=model.n_estimators_ + 30).fit(X[:300], y[:300])
    errors = 1 - np.array(list(full_model.staged_score(X[300:], y[300:])))
    np.testing.assert_allclose(model.validation_errors_, errors)
    assert model.n_estimators_ == np.argmin(errors) + 1 == len(model.alphas_)
    assert mb.trace(model, X, y).model.early_stopping_round == model.n_estimators_
    auto_split_model = AdaBoostClassifier(**options, random_state=0).fit(X, y)
    assert "validation" in auto_split_model.stop_reason_


def test_max_features_is_determined_by_random_state():
    alphas, same_seed_alphas, other_seed_alphas = (
        AdaBoostClassifier(max_features="sqrt", random_state=s).fit(X, y).alphas_ for s in (0, 0, 1)
    )
    np.testing.assert_array_equal(alphas, same_seed_alphas)
    assert not np.array_equal(alphas, other_seed_alphas)


def test_sklearn_learner_matches_sklearn_adaboost():
    frame = pd.DataFrame(X).add_prefix("x")
    tree = DecisionTreeClassifier(max_depth=1, criterion="entropy", ccp_alpha=1e-9)
    model, reference = (
        cls(tree, n_estimators=15).fit(frame, y) for cls in (AdaBoostClassifier, SklearnAdaBoost)
    )
    np.testing.assert_allclose(model.alphas_, reference.estimator_weights_ / 2)
    np.testing.assert_allclose(model.feature_importances_, reference.feature_importances_)
    X_reordered = frame[frame.columns[::-1]]
    np.testing.assert_allclose(
        mb.trace(model, X_reordered, y).exp_loss, mb.trace(reference, frame, y).exp_loss
    )


@pytest.mark.parametrize("learner", [None, GaussianNB()])
@pytest.mark.parametrize(("alias", "name"), [("SAMME", "discrete"), ("SAMME.R", "real")])
def test_sklearn_algorithm_aliases_are_accepted(alias, name, learner):
    model, reference = (
        AdaBoostClassifier(learner, n_estimators=4, algorithm=a).fit(X, y) for a in (alias, name)
    )
    np.testing.assert_array_equal(model.decision_function(X), reference.decision_function(X))
    assert model.get_params()["algorithm"] == alias
    assert model.to_ensemble().info == reference.to_ensemble().info


@pytest.mark.parametrize("algorithm", ["discrete", "real"])
def test_grid_search_learner_receives_sample_weight(algorithm):
    search = GridSearchCV(GaussianNB(), {"var_smoothing": [1e-9]}, cv=2)
    model, reference = (
        AdaBoostClassifier(learner, n_estimators=4, algorithm=algorithm).fit(X, y)
        for learner in (search, GaussianNB())
    )
    np.testing.assert_array_equal(model.decision_function(X), reference.decision_function(X))
    assert len(set(model.estimator_errors_)) == 4


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        (KNeighborsClassifier(), "KNeighborsClassifier .* no sample_weight"),
        (GridSearchCV(KNeighborsClassifier(), {}), "KNeighborsClassifier .* no sample_weight"),
        (make_pipeline(GaussianNB()), "Pipeline .* no sample_weight"),
        (GridSearchCV(GaussianNB(), {}, refit=False), "refit=False"),
    ],
)
def test_unsupported_learner_raises(learner, message):
    with pytest.raises(mb.InputError, match=message):
        AdaBoostClassifier(learner).fit(X, y)


def test_sequence_protocol_matches_sklearn():
    assert AdaBoostClassifier()
    assert not hasattr(AdaBoostClassifier(), "estimator_")
    model, reference = (
        AdaBoostClassifier(n_estimators=4, max_bins=None).fit(X, y),
        SklearnAdaBoost(n_estimators=4),
    )
    assert len(model) == len(list(model)) == len(reference.fit(X, y))
    assert model.estimator_.get_params() == reference.estimator_.get_params()
    np.testing.assert_array_equal(model[-1].predict(X), reference[-1].predict(X))
    np.testing.assert_allclose(model[2].feature_importances_, reference[2].feature_importances_)


def test_monitor_and_verbose_report_each_round(capsys):
    round_numbers = []
    AdaBoostClassifier(n_estimators=3, verbose=1).fit(X, y, monitor=round_numbers.append)
    assert round_numbers == [1, 2, 3]
    assert "round 3 of 3" in capsys.readouterr().err


def test_real_adaboost_reaches_published_error_on_hastie_data():
    errors = []
    for seed in range(5):
        X, y = make_hastie_10_2(12_000, random_state=seed)
        model = AdaBoostClassifier(n_estimators=400, algorithm="real").fit(X[:2000], y[:2000])
        errors.append(1 - model.score(X[2000:], y[2000:]))
    assert np.mean(errors) <= 0.062


def test_real_adaboost_multiclass_accuracy():
    X, y = load_digits(return_X_y=True)
    assert AdaBoostClassifier(algorithm="real").fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.93


def make_separable_data():
    X = np.random.default_rng(0).integers(5, size=(80, 4))
    return X, X[:, :3].sum(axis=1) > 6


@pytest.mark.parametrize("algorithm", ["arc-gv", "adaboost-star"])
def test_margin_rules_match_alpha_formula(algorithm):
    X, y = make_separable_data()
    weights = np.random.default_rng(1).random(80)
    model = AdaBoostClassifier(n_estimators=400, algorithm=algorithm, nu=0.03).fit(X, y, weights)
    edges = 1 - 2 * model.estimator_errors_
    targets = np.minimum.accumulate(edges) - 0.03
    if algorithm == "arc-gv":
        targets = np.append(0, mb.trace(model, X, y).min_margin[:-1]).clip(0)
        assert targets.max() > 0
    np.testing.assert_allclose(model.alphas_, np.arctanh(edges) - np.arctanh(targets), atol=1e-9)


@pytest.mark.parametrize("nu", [0.05, 0.02])
def test_adaboost_star_converges_within_nu_of_optimum(nu):
    X, y = make_separable_data()
    n_rounds = int(2 * np.log(len(y)) / nu**2) + 1
    optimum = mb.optimal_margin(
        AdaBoostClassifier(n_estimators=n_rounds, algorithm="adaboost-star", nu=nu).fit(X, y), X, y
    )
    assert optimum.margin > nu
    assert -1e-9 <= optimum.gap <= nu


def test_categorical_features_set_is_saved_as_list(tmp_path):
    model = AdaBoostClassifier(categorical_features={1, 0}).fit([[0, 1], [1, 0]], [0, 1])
    model.save(tmp_path / "model.mboost")
    assert AdaBoostClassifier.load(tmp_path / "model.mboost").categorical_features == [0, 1]
