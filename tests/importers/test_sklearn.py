import copy

import numpy as np
import pytest
import scipy.sparse as sp
from imported import (
    add_threshold_rows,
    as_named_frame,
    assert_same_scores,
    assert_staged_scores,
    make_frame_variants,
    make_mixed_data,
    make_numeric_data,
)
from sklearn.base import clone
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import marginboost as mb
from marginboost.ensemble.forest import Forest

from optional import imblearn, requires_imblearn

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*never saw")

SMALL_PARAMS = {"n_estimators": 6, "random_state": 0}
TREE = DecisionTreeClassifier(max_depth=3)
LABELS = np.array(["a", "b", "c", "d"])


def make_probe_rows(model, X, extremes=(0.0,)):
    imported = mb.import_model(model)
    has_trees = isinstance(getattr(imported, "trees", None), Forest)
    return add_threshold_rows(imported, X, extremes) if has_trees else X


def accumulate_votes(model, X):
    pairs = zip(model.estimators_, model.estimator_weights_, strict=False)
    votes = [weight * (learner.predict(X)[:, None] == model.classes_) for learner, weight in pairs]
    return np.cumsum(votes, axis=0)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(**SMALL_PARAMS),
        AdaBoostClassifier(TREE, learning_rate=0.4, **SMALL_PARAMS),
        AdaBoostClassifier(GaussianNB(), **SMALL_PARAMS),
        pytest.param(
            imblearn.ensemble.RUSBoostClassifier(TREE, **SMALL_PARAMS), marks=requires_imblearn
        ),
    ],
)
def test_adaboost_staged_scores_equal_cumulative_votes(model, n_classes):
    X, y = make_numeric_data(n_classes)
    model = clone(model).fit(X, LABELS[y])
    rows, imported = make_probe_rows(model, X), mb.import_model(model)
    assert_staged_scores(model, rows, accumulate_votes(model, rows))
    assert imported.classes == tuple(LABELS[:n_classes])
    np.testing.assert_allclose(imported.alphas, model.estimator_weights_[: imported.n_rounds] / 2)


def test_adaboost_exponential_loss_equals_product_of_normalizers():
    X, y = make_numeric_data()
    model = AdaBoostClassifier(**SMALL_PARAMS).fit(X, y)
    loss = np.exp(-(2 * y - 1) * mb.import_model(model).scores(X)[:, 0]).mean()
    errors = model.estimator_errors_
    assert loss == pytest.approx(np.prod(2 * np.sqrt(errors * (1 - errors))))


def test_perfect_learner_ends_adaboost_with_weight_one():
    X, _ = make_numeric_data()
    model = AdaBoostClassifier(**SMALL_PARAMS).fit(X, X[:, 0] > 0)
    assert mb.import_model(model).alphas.tolist() == [0.5]


@pytest.mark.parametrize(
    ("n_classes", "params"),
    [
        (2, {}),
        (3, {}),
        (2, {"loss": "exponential"}),
        (3, {"init": "zero"}),
        (2, {"init": LogisticRegression()}),
        (3, {"init": GaussianNB()}),
        (2, {"n_iter_no_change": 2, "n_estimators": 100, "learning_rate": 1}),
    ],
)
def test_gradient_boosting_staged_scores_match(n_classes, params):
    X, y = make_numeric_data(n_classes)
    model = GradientBoostingClassifier(**SMALL_PARAMS | params).fit(X, y)
    rows, factor = make_probe_rows(model, X), 1 if "loss" in params else 0.5
    assert_staged_scores(
        model, rows, [s.copy() for s in model.staged_decision_function(rows)], factor
    )
    expected_round = model.n_estimators_ if "n_iter_no_change" in params else None
    assert mb.import_model(model).info.early_stopping_round == expected_round


def test_warm_start_rescales_earlier_rounds():
    X, y = make_numeric_data()
    model = GradientBoostingClassifier(warm_start=True, **SMALL_PARAMS).fit(X, y)
    model.set_params(n_estimators=9, learning_rate=0.5).fit(X, y)
    assert_staged_scores(model, X, model.staged_decision_function(X))


@pytest.mark.parametrize(("n_classes", "stops"), [(2, False), (3, False), (2, True)])
def test_histogram_boosting_staged_scores_match(n_classes, stops):
    X, y = make_numeric_data(n_classes, missing=0.1)
    params = {"early_stopping": True, "n_iter_no_change": 2, "learning_rate": 1, "max_iter": 99}
    model = HistGradientBoostingClassifier(random_state=0, **params if stops else {"max_iter": 5})
    rows = make_probe_rows(model.fit(X, y), X, (np.nan, np.inf, -np.inf))
    assert_staged_scores(model, rows, model.staged_decision_function(rows))
    assert mb.import_model(model).info.early_stopping_round == (model.n_iter_ if stops else None)
    assert_same_scores(model, X, sp.csr_array(X))


def test_histogram_boosting_with_categories():
    X, y = make_mixed_data(3)
    model = HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=5).fit(X, y)
    for rows in (X, X.assign(city=X["city"].cat.rename_categories({"ely": "nowhere"}))):
        assert_staged_scores(model, rows, model.staged_decision_function(rows))
    assert_same_scores(model, X, *make_frame_variants(X))

    # Fractional and negative values.
    X_fractional = X.assign(city=X["city"].cat.codes / 2).to_numpy(float)
    model = HistGradientBoostingClassifier(max_iter=5, categorical_features=[1, 3]).fit(
        X_fractional, y
    )
    X_fractional[:30, 1] = 0.25
    assert_staged_scores(model, X_fractional, model.staged_decision_function(X_fractional))


def test_histogram_boosting_where_none_was_a_category():
    X, y = make_mixed_data(3)
    y[X["city"].isna()] = 0
    X_with_none = X.assign(city=X["city"].astype(object).where(X["city"].notna(), None))
    model = HistGradientBoostingClassifier(max_iter=5, categorical_features=["city", "shop"])
    model.fit(X_with_none, y)
    assert_same_scores(model, X_with_none, X, *make_frame_variants(X))
    X_with_none.loc[:50, "city"] = "nowhere"
    assert_staged_scores(model, X_with_none, model.staged_decision_function(X_with_none))


def iter_prefix_probabilities(model, X):
    for stop in range(1, len(model.estimators_) + 1):
        prefix = copy.copy(model)
        prefix.n_estimators, prefix.estimators_ = stop, model.estimators_[:stop]
        yield stop * prefix.predict_proba(X)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize(
    ("model", "missing"),
    [
        (RandomForestClassifier(max_depth=3, **SMALL_PARAMS), 0.1),
        (ExtraTreesClassifier(n_estimators=2, class_weight="balanced"), 0.1),
        (BaggingClassifier(TREE, bootstrap_features=True, **SMALL_PARAMS), 0.1),
        (
            BaggingClassifier(
                KNeighborsClassifier(2), max_samples=12, max_features=3, **SMALL_PARAMS
            ),
            0,
        ),
        (BaggingClassifier(RidgeClassifier(), max_features=2, **SMALL_PARAMS), 0),
        pytest.param(
            imblearn.ensemble.BalancedBaggingClassifier(TREE, **SMALL_PARAMS),
            0,
            marks=requires_imblearn,
        ),
        pytest.param(
            imblearn.ensemble.BalancedRandomForestClassifier(max_depth=3, **SMALL_PARAMS),
            0,
            marks=requires_imblearn,
        ),
        pytest.param(
            imblearn.ensemble.EasyEnsembleClassifier(
                2, AdaBoostClassifier(n_estimators=3), random_state=0
            ),
            0,
            marks=requires_imblearn,
        ),
    ],
)
def test_forests_and_bagging_average_probabilities(model, missing, n_classes):
    X, y = make_numeric_data(n_classes, missing)
    model = clone(model).fit(X, LABELS[y])
    rows, imported = make_probe_rows(model, X), mb.import_model(model)
    assert_staged_scores(model, rows, iter_prefix_probabilities(model, rows), factor=1)
    np.testing.assert_array_equal(imported.total_weight, np.arange(model.n_estimators) + 1)
    assert imported.info.prefixes_only
    assert not imported.info.is_log_odds


@pytest.mark.parametrize(
    "model",
    [
        AdaBoostClassifier(**SMALL_PARAMS),
        AdaBoostClassifier(RidgeClassifier(), **SMALL_PARAMS),
        GradientBoostingClassifier(**SMALL_PARAMS),
        RandomForestClassifier(**SMALL_PARAMS),
        BaggingClassifier(LogisticRegression(), **SMALL_PARAMS),
    ],
)
def test_scores_are_equal_for_all_input_types(model):
    X, y = make_numeric_data()
    tables = (X.tolist(), sp.csc_array(X), *make_frame_variants(as_named_frame(X)))
    assert_same_scores(clone(model).fit(as_named_frame(X), y), X, *tables)
    assert_same_scores(
        clone(model).fit(X, y),
        X,
        as_named_frame(X),
        make_frame_variants(as_named_frame(X))[2][:, :0:-1],
    )


@pytest.mark.parametrize("estimator_class", [AdaBoostClassifier, GradientBoostingClassifier])
def test_infinity_is_accepted_and_nan_is_rejected(estimator_class):
    X, y = make_numeric_data()
    model = estimator_class(**SMALL_PARAMS).fit(as_named_frame(X), y)
    assert_same_scores(model, np.copysign(1e30, X), np.copysign(np.inf, X))
    X[1, 0] = np.nan
    for rows in (as_named_frame(X), *make_frame_variants(as_named_frame(X))):
        with pytest.raises(mb.InputError, match="'age' has a missing value"):
            mb.import_model(model).scores(rows)


def test_unsupported_estimator_raises_specific_error():
    X, y = make_numeric_data()
    samme_r_model = AdaBoostClassifier(**SMALL_PARAMS).fit(X, y)
    samme_r_model.algorithm = "SAMME.R"  # As in an old pickle.
    for model, message in [
        (samme_r_model, "SAMME.R"),
        (AdaBoostClassifier(), "AdaBoostClassifier is not fitted"),
        (HistGradientBoostingClassifier(), "not fitted"),
        (GradientBoostingRegressor(), "GradientBoostingRegressor is not a classifier"),
        (LogisticRegression().fit(X, y), "LogisticRegression is not a boosted classifier"),
        (RandomForestClassifier(2).fit(X, np.c_[y, y]), "multi-output"),
        (RandomForestClassifier(2).fit(X, 0 * y), "one class"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            mb.import_model(model)
