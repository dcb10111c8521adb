"""Edge cases and invalid inputs."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.svm import SVC
from sklearn.utils.class_weight import compute_sample_weight

import marginboost as mb


def fit_model(X, y, sample_weight=None, **options):
    return mb.AdaBoostClassifier(**options).fit(X, y, sample_weight)


def make_column(*values):
    return [[value] for value in values]


@pytest.mark.filterwarnings("ignore:The model never predicts")
def test_probabilities_match_class_priors():
    assert fit_model(np.zeros((5, 1)), [0, 0, 0, 1, 1]).predict_proba([[0]])[0] == pytest.approx(
        [0.6, 0.4]
    )
    y = [0] * 91 + list(range(1, 10))
    model = fit_model(np.zeros((100, 1)), y, n_estimators=500)
    assert model.predict_proba([[0]])[0, 0] == pytest.approx(0.91, abs=1e-3)


def test_scores_use_standard_adaboost_scale():
    X, y = make_column(0, 0, 0, 1, 1), [0, 0, 1, 1, 1]
    margins = mb.margins(fit_model(X, y, n_estimators=1), X, y)
    assert margins.normalized.tolist() == [1, 1, -1, 1, 1]
    assert margins.exp_loss == pytest.approx(0.8)


def test_default_depth_grows_with_class_count():
    X, y = make_blobs(1000, centers=10, cluster_std=0.2, random_state=1)
    assert fit_model(X, y).score(X, y) > 0.99
    with pytest.warns(UserWarning, match="never predicts"):
        fit_model(X, y, max_depth=1, n_estimators=3)


@pytest.mark.parametrize(
    "values",
    [
        [20240103, 20240104, 20240105],
        [1.0, np.nextafter(1, 2), np.nextafter(np.nextafter(1, 2), 2)],
        [0, 5e-324, 1e-323],
        [-1.7e308, 1.7e308, 1.75e308],
        [-np.inf, 0, np.inf],
        [1e308, np.inf, np.inf],
        [2**53 - 2, 2**53 - 1, 2**53],
    ],
)
def test_thresholds_keep_full_precision_after_save(values, tmp_path):
    X, y = make_column(*values), [0, 1, 1]
    fit_model(X, y).save(tmp_path / "model.mboost")
    model = mb.load(tmp_path / "model.mboost")
    assert (len(model.alphas_), model.score(X, y)) == (1, 1)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_integers_above_2_pow_53_raise_with_column_name(make_frame):
    account_ids = 2**60 + np.arange(3)
    with pytest.raises(mb.InputError, match="'account'"):
        fit_model(make_frame({"x": [0.5, 0.5, 0.5], "account": account_ids}), [0, 1, 1])
    with pytest.raises(mb.InputError, match="Column 1"):
        fit_model(np.column_stack([account_ids * 0, account_ids]), [0, 1, 1])


@pytest.mark.parametrize("algorithm", ["discrete", "real", "arc-gv", "adaboost-star"])
def test_zero_error_first_learner_stops_fit(algorithm):
    model = fit_model(make_column(0, 1), [0, 1], algorithm=algorithm)
    assert (len(model.alphas_), model.estimator_errors_.tolist()) == (1, [0])
    assert "no error" in model.stop_reason_


@pytest.mark.parametrize("repeat_count", [1, 3, 7, 11, 49])
@pytest.mark.parametrize(
    ("X", "y"),
    [([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]), (make_column(1, 1, 1), [0, 1, 2])],
)
def test_no_edge_gives_prior_only_model(X, y, repeat_count):
    with pytest.warns(UserWarning, match="max_depth"):
        model = fit_model(X * repeat_count, y * repeat_count, max_depth=1)
    np.testing.assert_allclose(model.predict_proba(X), 1 / len(set(y)))
    assert mb.trace(model, X, y).error.tolist() == [1]


def test_single_class_model_saves_predicts_and_traces(tmp_path):
    X, y = make_column(1, 2, 3), [7, 7, 7]
    fit_model(X, y).save(tmp_path / "one.mboost")
    model = mb.load(tmp_path / "one.mboost")
    assert model.predict(X).tolist() == y
    assert model.predict_proba(X).tolist() == [[1]] * 3
    assert mb.trace(model, X, y).error.tolist() == [0]
    assert model.feature_importances_.tolist() == [0]


@pytest.mark.parametrize("weights", [[1e308] * 4, [1e-320] * 4, [3] * 4])
def test_extreme_uniform_weights_match_unweighted(weights):
    X, y = make_column(0, 1, 2, 3), [0, 1, 0, 1]
    np.testing.assert_allclose(
        fit_model(X, y, weights).alphas_, fit_model(X, y).alphas_, rtol=1e-12
    )


def test_zero_weight_equals_dropping_row():
    with warnings.catch_warnings(action="error"):
        model = fit_model(make_column(0, 1, 9, 10), ["a", "a", "c", "b"], [1, 1, 0, 1])
    assert model.classes_.tolist() == ["a", "b"]
    assert model.predict(make_column(5.4, 5.6)).tolist() == ["a", "b"]


def test_first_round_of_regularized_learner_matches_unboosted_fit():
    X, y = load_breast_cancer(return_X_y=True)
    boosted_model = fit_model(X, y, estimator=SVC(), n_estimators=2)
    np.testing.assert_array_equal(boosted_model.predict(X, at_round=1), SVC().fit(X, y).predict(X))


def test_class_weight_sets_initial_weights():
    rng = np.random.default_rng(0)
    y = rng.random(3000) < 0.01
    X = rng.normal(size=(3000, 3)) + y[:, None]
    model = fit_model(X, y, class_weight="balanced", n_estimators=10)
    reference = fit_model(X, y, compute_sample_weight("balanced", y), n_estimators=10)
    np.testing.assert_allclose(model.decision_function(X), reference.decision_function(X))
    assert model.predict(X)[y].mean() > 0.7


@pytest.mark.parametrize(
    ("X", "y"),
    [
        (make_column(0, 1, np.nan, np.nan), [0, 0, 1, 1]),
        (make_column(0, 1, None, None), [0, 0, 1, 1]),
        (make_column(*"abcabc"), [0, 1, 0, 0, 1, 0]),
        (make_column("a", None, "b", np.nan), [0, 1, 0, 1]),
        (np.ma.masked_equal(make_column(0, 9, 5, 5), 5), [0, 0, 1, 1]),
    ],
)
def test_missing_values_and_text_need_one_stump(X, y):
    model = fit_model(X, y)
    assert (len(model.alphas_), model.score(X, y)) == (1, 1)


def make_mixed_frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=2000).astype(np.float32),
            "count": pd.array(rng.choice([1, 2, None], 2000), "Int64"),
            "town": rng.choice(["Åre", "Bath", "Cork", None], 2000),
            "kind": pd.Categorical(rng.choice(["z", "y"], 2000), categories=["z", "unused", "y"]),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(99, size=2000), "D"),
            "flag": rng.random(2000) < 0.5,
        }
    )
    signals = [
        frame["size"] > 0,
        frame["count"].isna(),
        frame["town"] == "Bath",
        frame["kind"] == "y",
    ]
    return frame, sum([*signals, frame["day"] > "2024-02-10", frame["flag"]]) > 2


@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, lambda f: f.astype(object)]
)
def test_all_frame_libraries_give_same_model(convert):
    frame, y = make_mixed_frame()
    model, other = (
        fit_model(frame, y, n_estimators=150),
        fit_model(convert(frame), y, n_estimators=150),
    )
    assert model.score(frame, y) == 1
    X_test = convert(frame[frame.columns[::-1]].assign(extra=1))
    np.testing.assert_array_equal(other.decision_function(X_test), model.decision_function(frame))


def test_unseen_category_is_routed_as_missing():
    frame, y = make_mixed_frame()
    model = fit_model(frame, y, allow_unseen=True)
    with pytest.warns(UserWarning, match="never saw"):
        unseen_scores = model.decision_function(frame.assign(town="Derry"))
    np.testing.assert_array_equal(unseen_scores, model.decision_function(frame.assign(town=None)))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f: f.rename(columns={"town": "Town"}), "Did you mean 'Town'"),
        (lambda f: f.assign(size="big"), "'size' must hold numbers"),
        (lambda f: f.assign(town=3), "another type"),
        (lambda f: f.assign(day=3), "in training it held dates"),
    ],
)
def test_changed_column_raises_descriptive_error(transform, message):
    frame, y = make_mixed_frame()
    with pytest.raises(mb.InputError, match=message):
        fit_model(frame, y).predict(transform(frame))


def test_score_counts_unknown_label_as_error_but_rejects_other_encoding():
    model = fit_model(make_column(0, 1), ["no", "yes"])
    assert model.score(make_column(0, 1), ["no", "maybe"]) == 0.5
    assert model.score(make_column(0, 1), ["maybe", "maybe"]) == 0
    for labels in (["N", "Y"], [1, 1]):
        with pytest.raises(mb.InputError, match="never saw the label"):
            model.score(make_column(0, 1), labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 3}, "below 2"),
        ({"learning_rate": 2}, "no step lowers the loss"),
        ({"scoring": "auc"}, "scoring must be one of"),
        ({"sample_weight": [1, -1, 1]}, "sample_weight"),
        ({"sample_weight": [1, np.nan, 1]}, "sample_weight"),
        ({"sample_weight": [0, 0, 0]}, "sample_weight"),
        ({"y": [0.5, 1, 2]}, "regression"),
        ({"y": [0, "a", 1]}, "mixes"),
        ({"y": [0, 1, 2], "algorithm": "arc-gv"}, "two classes"),
        ({"X": np.zeros((2000, 1)), "y": np.arange(2000)}, "regression"),
        (
            {"X": pd.DataFrame({"id": np.arange(99).astype(str)}), "y": np.arange(99) % 2},
            "identifier",
        ),
        ({"algorithm": "samme"}, "algorithm must be one of"),
        ({"max_depth": 0}, "max_depth"),
        ({"max_bins": 1}, "max_bins"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"class_weight": {5: 1}}, "class_weight"),
        ({"categorical_features": [4]}, "categorical_features"),
        ({"estimator": SVC(), "max_depth": 2}, "on that estimator"),
    ],
)
def test_invalid_input_raises_descriptive_error(options, message):
    with pytest.raises(mb.InputError, match=message):
        fit_model(**{"X": make_column(0, 1, 2), "y": [0, 1, 0]} | options)


LARGE_INTS = [2**60, 2**60 + 1, 2**60 + 2]


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"a": pd.array([*LARGE_INTS, None], dtype="Int64")}),
        pd.DataFrame({"a": pd.array([*LARGE_INTS, None], dtype=object)}),
        pl.DataFrame({"a": [*LARGE_INTS, None]}),
        pa.table({"a": [*LARGE_INTS, None]}),
        make_column(*LARGE_INTS, 0.5),
    ],
)
@pytest.mark.parametrize("categorical", [None, 0])
def test_integers_above_2_pow_53_raise_with_nulls_or_floats(X, categorical):
    with pytest.raises(mb.InputError, match=r"above 2\^53"):
        fit_model(X, [0, 1, 1, 1], categorical_features=categorical)


def test_integers_above_64_bits_raise():
    with pytest.raises(mb.InputError, match=r"above 2\^53"):
        fit_model(make_column(2**70, 2**70 + 1), [0, 1])


@pytest.mark.parametrize("make_table", [list, lambda rows: pl.DataFrame(rows, orient="row")])
def test_floats_above_2_pow_53_with_integer_column_are_accepted(make_table):
    X = make_table([[1e300, 1], [2e300, None], [np.inf, 1]])
    assert fit_model(X, [0, 1, 1]).predict(X).tolist() == [0, 1, 1]


def test_label_only_on_zero_weight_rows_is_ignored():
    X, y, weights = make_column(0, 1, 2, 3), [7, 0, 1, 1], [0, 1, 1, 1]
    model = fit_model(X, y, weights)
    assert model.score(X, y, weights) == 1
    assert mb.trace(model, X, y, sample_weight=weights).error.tolist() == [0]
    for analyze in (mb.margins, mb.diagnose):  # That row's margin is undefined.
        with pytest.raises(mb.InputError, match="never saw the label 7"):
            analyze(model, X, y, sample_weight=weights)
    assert model.score(X, y, [1, 1, 1, 0]) == pytest.approx(2 / 3)


@pytest.mark.filterwarnings("ignore:The model never predicts", "error::RuntimeWarning")
@pytest.mark.parametrize("min_weight", [1e-300, 1e-320])
def test_class_with_near_zero_weight(min_weight):
    X, y, weights = make_column(0, 0, 0, 1, 1, 2), [0, 0, 1, 1, 1, 2], [1, 1, 1, 1, 1, min_weight]
    assert fit_model(X, y, weights, n_estimators=1).estimator_errors_ == pytest.approx([0.2])
    with pytest.raises(mb.InputError, match="totals of sample_weight differ"):
        fit_model(X, y, weights, class_weight="balanced")


@pytest.mark.parametrize("weights", [{0: "heavy"}, {0: 1e-300, 1: 1e300}])
def test_invalid_class_weights_raise(weights):
    with pytest.raises(mb.InputError, match="class_weight"):
        fit_model(make_column(0, 1), [0, 1], class_weight=weights)


def test_warm_start_rejects_sparse_matrix_with_more_features():
    model = fit_model(np.eye(6)[:, :2], [0, 1] * 3, warm_start=True, n_estimators=2)
    with pytest.raises(mb.InputError, match="X has 6 features"):
        model.set_params(n_estimators=4).fit(sparse.csr_matrix(np.eye(6)), [0, 1] * 3)


def test_incomplete_validation_set_raises():
    X, y, model = make_column(*range(40)), [0, 1] * 20, mb.AdaBoostClassifier(early_stopping=True)
    with pytest.raises(mb.InputError, match="X_val, which was not passed"):
        model.fit(X, y, y_val=y)
    with pytest.raises(mb.InputError, match="X_val needs y_val"):
        model.fit(X, y, X_val=X)


def test_ragged_rows_raise():
    with pytest.raises(mb.InputError, match="same number of values"):
        fit_model([[0, 1], [2]], [0, 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.LazyFrame])
def test_labels_can_name_column_in_every_method(make_frame):
    X = make_frame({"x": [0, 0, 0, 1, 1], "label": [0, 0, 1, 1, 1]})
    model = fit_model(X, "label", n_estimators=1)
    assert [model.score(X, "label")] == list(model.staged_score(X, "label")) == [0.8]
    assert model.predict(X).tolist() == [0, 0, 0, 1, 1]
    with pytest.raises(mb.InputError, match="need data in memory"):
        model.staged_predict("rows.csv")
