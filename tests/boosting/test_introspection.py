"""Model introspection: `trees_to_frame`, `export_text`, `estimators_` and feature curves."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.naive_bayes import GaussianNB

import marginboost as mb

from mixed import FRAME, MODEL_CASES, THREE_CLASS_LABELS, fit_mixed_model


@pytest.fixture(autouse=True)
def _use_headless_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def find_leaf(nodes, row):
    node = nodes[0]
    while not pd.isna(node["feature"]):
        value = row[node["feature"]]
        if pd.isna(value):
            is_left = node["missing_left"]
        elif node["categories"] is not None:
            is_left = value in node["categories"]
        else:
            number = value.value / 1000 if isinstance(value, pd.Timestamp) else value
            is_left = number <= node["threshold"]
        parent, node = node, nodes[node["left" if is_left else "right"]]
        assert node["depth"] == parent["depth"] + 1
    return node


@pytest.mark.parametrize("case", MODEL_CASES)
def test_trees_to_frame_reproduces_scores(case):
    model = fit_mixed_model(case)
    frame = model.trees_to_frame()
    scores = np.tile(frame.attrs["intercept"], (12, 1))
    for _, tree in frame[frame["round"] <= 5].groupby("tree"):
        nodes = tree.to_dict("records")
        for index, row in enumerate(FRAME[:12].to_dict("records")):
            leaf = find_leaf(nodes, row)
            if "class" in leaf:
                scores[index] += leaf["value"] * (model.classes_ == leaf["class"])
            else:
                scores[index] += [value for key, value in leaf.items() if key.startswith("value")]
    expected = model.decision_function(FRAME[:12], at_round=5)
    np.testing.assert_allclose(scores.reshape(expected.shape), expected, atol=1e-12)


def test_export_text_of_small_model():
    X = pd.DataFrame({"age": [20, 20, 20, 40, 40, 40], "area": ["a", "b", "b", "a", "a", None]})
    model = mb.AdaBoostClassifier(max_depth=2, n_estimators=1).fit(X, list("nyynnn"))
    assert model.export_text() == model.export_text(round=1)
    assert model.export_text().splitlines() == [
        "Each leaf adds to the score. Above 0 it predicts 'y'.",
        "",
        "Round 1",
        "|-- area not in {'b'} or missing: -1.199",
        "|-- area in {'b'}: +1.199",
    ]
    with pytest.raises(mb.InputError, match="no round 2"):
        model.export_text(round=2)


def test_export_text_shows_dates_missing_values_prior_and_all_branches():
    model = fit_mixed_model("one-vs-rest")
    text = model.export_text()
    for fragment in ("day <= 2024-02-10T12:00", "label is missing", "Start: ", "|   |   |-- "):
        assert fragment in text
    assert text.count("|-- ") == (model.trees_to_frame()["depth"] > 0).sum()
    assert model.export_text(round=3).count("Round") == model.export_text(3).count("Round 3") == 3


@pytest.mark.parametrize("case", MODEL_CASES)
def test_round_scores_sum_to_model_scores(case):
    model = fit_mixed_model(case)
    learners = pickle.loads(pickle.dumps(model.estimators_))
    total_scores = sum(learner.decision_function(FRAME) for learner in learners)
    total_scores += model.to_ensemble().leaves.intercept
    np.testing.assert_allclose(total_scores, model.decision_function(FRAME), atol=1e-12)


def test_first_round_error_matches_estimator_errors():
    model = fit_mixed_model("votes")
    error = np.mean(model.estimators_[0].predict(FRAME) != THREE_CLASS_LABELS)
    assert error == pytest.approx(model.estimator_errors_[0])


def get_curve_value(ax, row, output):
    """Return the y value of the curve for `output` in `ax`, at the feature value of `row`."""
    lines, n_outputs = ax.get_lines(), len(ax.get_lines()) // 2
    value = row[ax.get_xlabel()]
    if pd.isna(value):
        return lines[n_outputs + output].get_ydata()[0]
    edges, y_values = lines[output].get_data()
    if isinstance(value, str):
        return y_values[[tick.get_text() for tick in ax.get_xticklabels()].index(value)]
    value = value.to_numpy() if isinstance(value, pd.Timestamp) else value
    return y_values[np.searchsorted(edges[1:-1], value)]


@pytest.mark.parametrize("case", ["two classes, real", "one-vs-rest"])
def test_feature_curves_sum_to_log_odds(case):
    y, options = MODEL_CASES[case]
    X = FRAME.drop(columns="code")
    model = mb.AdaBoostClassifier(max_depth=1, **options).fit(X, y)
    axes = mb.plot.feature_curves(model)
    axes[0].figure.canvas.draw()
    ensemble = model.to_ensemble()
    expected = 2 * (ensemble.scores(X[:50]) - ensemble.leaves.intercept) / model.temperature_
    plotted_log_odds = [
        [
            sum(get_curve_value(ax, row, output) for ax in axes)
            for output in range(expected.shape[1])
        ]
        for row in X[:50].to_dict("records")
    ]
    np.testing.assert_allclose(plotted_log_odds, expected, atol=1e-9)


def test_feature_curves_support_lightgbm_stumps():
    X = FRAME[["size", "code"]]
    model = LGBMClassifier(max_depth=1, n_estimators=20, verbose=-1, n_jobs=1).fit(
        X, THREE_CLASS_LABELS == "top"
    )
    (ax,) = mb.plot.feature_curves(model, "code", plt.gca())
    assert "of 80 levels" in ax.get_title()


def test_unsupported_model_raises_on_plot_and_export():
    with pytest.raises(mb.InputError, match="max_depth=1"):
        mb.plot.feature_curves(fit_mixed_model("two classes"))
    with pytest.raises(mb.InputError, match="No stump splits on 'weight'"):
        mb.plot.feature_curves(fit_mixed_model("two classes", max_depth=1), "weight")
    naive_bayes_model = mb.AdaBoostClassifier(GaussianNB()).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    for method in (naive_bayes_model.trees_to_frame, naive_bayes_model.export_text):
        with pytest.raises(mb.InputError, match="AdaBoost of GaussianNB"):
            method()
