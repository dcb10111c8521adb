"""Margin contributions, rows, comparisons, and input sources."""

import pickle
import tracemalloc
from dataclasses import replace
from pathlib import Path

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from imported import make_mixed_data, make_numeric_data
from scipy import sparse

import marginboost as mb
from marginboost.sources.files import stored_table
from marginboost.tracking.statistics import compare_unpaired_means, estimate_mean

plt.switch_backend("agg")
parametrize_classes = pytest.mark.parametrize("n_classes", [2, 3])
VERSION_1_FILE = Path(__file__).parents[1] / "boosting" / "fixtures" / "version-1.mboost"


def fit_model(X, y, **options):
    options = {"n_estimators": 10, "max_depth": 3, "algorithm": "real"} | options
    return mb.AdaBoostClassifier(**options).fit(X, y)


def make_loans(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=["income", "debt", "noise", "leak"])
    X[["income", "debt"]] = X[["income", "debt"]].round()
    return X, (X["debt"] - X["income"] + rng.normal(size=n_rows) > 0).to_numpy(int)


@parametrize_classes
@pytest.mark.parametrize("algorithm", ["discrete", "real"])
@pytest.mark.parametrize("scale", [None, "raw", "normalized", "log-odds"])
def test_margin_contributions_sum_to_the_margin(n_classes, algorithm, scale):
    X, y = make_mixed_data(n_classes)
    model = fit_model(X, y, algorithm=algorithm)
    options = {"at_round": 3, "cutoff": 0.3 if n_classes == 2 else None}
    for labels in (y, None):
        result = mb.contributions(model, X, labels, scale=scale, **options)
        expected = mb.margins(model, X, labels, **options).values(scale)
        np.testing.assert_allclose(
            result.margin.sum(axis=1) + result.margin_base, expected, atol=1e-12
        )


@parametrize_classes
def test_row_is_decomposed_by_feature_and_by_round(n_classes):
    X, y = make_mixed_data(n_classes)
    X.index = X.index + 100
    model = fit_model(X, y)
    row = mb.contributions(model, X, y, scale="raw").row(7)
    assert (row.name, row.label, row.data[:2]) == (107, y[7], (X.iloc[7, 0], None))
    assert mb.contributions(model, X).row(0).data[1] == X.iloc[0, 1]
    history = np.array([scores[7] for scores in model.to_ensemble().staged_scores(X)])
    history -= model.to_ensemble().leaves.intercept
    history = np.hstack([0 * history, history]) if n_classes == 2 else history
    np.testing.assert_allclose(row.by_round.cumsum(), history[:, row.label] - history[:, row.rival])
    assert row.margin == pytest.approx(mb.margins(model, X, y).raw[7])
    assert row.to_frame()["contribution"].tolist() == sorted(row.by_feature)


@parametrize_classes
def test_frames_and_means_match_per_row_values(n_classes):
    X, y = make_mixed_data(n_classes)
    X.index = X.index[::-1]
    weights = np.arange(len(y)) % 3
    result = mb.contributions(fit_model(X, y), X, y, sample_weight=weights)
    np.testing.assert_allclose(result.mean, np.average(result.values, 0, weights), atol=1e-12)
    np.testing.assert_allclose(result.mean_margin, np.average(result.margin, 0, weights))
    magnitudes = np.abs(np.atleast_3d(result.values)).sum(axis=2)
    np.testing.assert_allclose(result.importance, np.average(magnitudes, 0, weights))
    frame = result.to_frame() if n_classes == 2 else result.to_frame()[1]
    assert frame.index.equals(X.index)
    np.testing.assert_array_equal(frame["city"], np.atleast_3d(result.values)[:, 1, n_classes - 2])
    np.testing.assert_array_equal(result.to_frame("margin"), result.margin)


def test_results_are_equal_across_threads_files_dask_and_sparse_input(tmp_path, monkeypatch):
    X, y = make_loans(5000, 0)
    model = fit_model(X, y)
    frame = X.assign(y=y)
    frame.to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr(stored_table, "BATCH_CELLS", 7000)
    expected = mb.contributions(model, X, y, n_jobs=1)
    parallel_result = mb.contributions(model, X, y, n_jobs=3)
    assert parallel_result.mean_margin.tobytes() == expected.mean_margin.tobytes()
    sources = [frame, tmp_path / "rows.parquet", dd.from_pandas(frame, 3)]
    for data, labels in [(sparse.csr_array(X.to_numpy()), y), *((data, "y") for data in sources)]:
        np.testing.assert_array_equal(mb.contributions(model, data, labels).margin, expected.margin)
        mean_result = mb.contributions(model, data, labels, rows=False)
        np.testing.assert_allclose(mean_result.mean_margin, expected.mean_margin)


def test_means_only_mode_allocates_no_per_row_array():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_000, 30))
    y = X.sum(axis=1) > 0
    model = fit_model(X[:2000], y[:2000], n_estimators=30)
    mb.contributions(model, X[:9], y[:9])
    tracemalloc.start()
    result = mb.contributions(model, X, y, rows=False, n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    with pytest.raises(mb.InputError, match="rows=True"):
        result.to_frame()


@parametrize_classes
@pytest.mark.parametrize("are_counts", [False, True])
def test_comparison_matches_per_row_test_and_sums_to_total_change(n_classes, are_counts):
    samples = [make_numeric_data(n_classes, seed=seed) for seed in (0, 1)]
    model = fit_model(*samples[0])
    weights = 1.0 + np.arange(300) % 4
    options = {"sample_weight": weights, "weights_are_counts": are_counts}
    results = [mb.contributions(model, *sample, **options) for sample in samples]
    comparison = mb.compare(*results)
    variance_weights = weights if are_counts else weights**2
    expected = compare_unpaired_means(
        *(estimate_mean(result.margin[:, 1], weights, variance_weights) for result in results)
    )
    np.testing.assert_allclose(np.hstack(comparison.change_of("x1")), np.hstack(expected))
    means = [np.average(mb.margins(model, *sample).values(), weights=weights) for sample in samples]
    np.testing.assert_allclose(comparison.total[:2], means)
    assert comparison.to_frame()["change"].sum() + comparison.base.change == pytest.approx(
        comparison.total.change
    )


def test_leaked_and_overfitted_features_rank_first():
    (X, y), held_out = make_loans(3000, 0), make_loans(3000, 1)
    X["leak"] += y
    model = fit_model(X, y, n_estimators=100)
    comparison = mb.compare(mb.contributions(model, X, y), mb.contributions(model, *held_out))
    assert [item.feature for item in comparison.leading(2)] == ["leak", "noise"]
    assert (comparison.to_frame()["high"][:2] < 0).all()


def test_identically_distributed_samples_rarely_have_a_leading_feature():
    model = fit_model(*make_loans(1000, 0)).to_ensemble()
    groups = [mb.contributions(model, *make_loans(300, seed), rows=False) for seed in range(1, 201)]
    comparisons = [mb.compare(*pair) for pair in zip(groups[::2], groups[1::2], strict=True)]
    assert sum(bool(result.leading()) for result in comparisons) <= 10
    assert (
        0.92
        < np.mean([not item.change.is_finding for result in comparisons for item in result.changes])
        < 0.98
    )


@parametrize_classes
def test_shifted_feature_ranks_first_without_labels(n_classes):
    X, y = make_numeric_data(n_classes, n_rows=2000)
    model = fit_model(X, y)
    X_shifted = X + np.array([0.5, 0, 0, 0])
    comparison = mb.compare(mb.contributions(model, X, y), mb.contributions(model, X_shifted))
    assert (comparison.quantity, comparison.leading()[0].feature) == ("score", "x0")
    assert len(comparison.to_frame()) == (4 if n_classes == 2 else 12)
    assert comparison.change_of("x0", None if n_classes == 2 else 2).change > 0


def test_missing_covers_are_computed_from_the_input_and_reported():
    X, y = make_loans(500, 0)
    model = fit_model(X, y).to_ensemble()
    model_without_cover = replace(model, trees=replace(model.trees, cover=None))
    weights = np.arange(500) % 3
    result = mb.contributions(model_without_cover, X, y, sample_weight=weights)
    assert "counted on the 333 rows given" in result.notes[0]
    X_repeated = X.iloc[np.repeat(np.arange(500), weights)]
    background_result = mb.contributions(model_without_cover, X, y, background=X_repeated)
    np.testing.assert_allclose(result.values, background_result.values, atol=1e-12)
    assert mb.compare(background_result, background_result).leading() == ()
    with pytest.raises(mb.InputError, match="background"):
        mb.compare(result, result)


def test_a_version_1_file_is_explained_with_a_warning_for_few_rows():
    days = pd.date_range("2024-01-01", periods=4)
    X = pd.DataFrame({"größe": [1, 4, np.nan, 9], "town": list("abca"), "day": days})
    with pytest.warns(UserWarning, match="counted on the 4 rows"):
        result = mb.contributions(VERSION_1_FILE, X, scale="raw")
    scores = mb.import_model(VERSION_1_FILE).scores(X)
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base, scores, atol=1e-12)
    assert result.row(2).data == (None, "c", days[2])


@parametrize_classes
def test_results_are_immutable_and_render_names_verbatim(n_classes):
    X, y = make_mixed_data(n_classes)
    X.columns = ["$x_1$ \\frac", "[bold]<b>", "\x1b[2J", "名前 " * 20]
    model = fit_model(X, y)
    labelled = pickle.loads(pickle.dumps(mb.contributions(model, X, y)))
    assert not any(
        array.flags.writeable
        for array in (labelled.values, labelled.base, labelled.margin, labelled.mean)
    )
    unlabelled = mb.contributions(model, X[:1])
    for result in (
        labelled,
        unlabelled,
        labelled.row(0),
        mb.compare(labelled, labelled),
        mb.compare(labelled, unlabelled),
    ):
        assert max(map(len, repr(result).splitlines())) <= 80
        assert "\x1b" not in repr(result)
        assert "<b>" not in result._repr_html_()
        ax = mb.plot.contributions(result, top=3)
        assert not any(label.get_parse_math() for label in ax.get_yticklabels())
        plt.close(ax.figure)
    ax = mb.plot.contributions(labelled.row(0))
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(labelled.row(0).margin)
    ax = mb.plot.contributions(labelled.row(0), by="round")
    np.testing.assert_allclose(
        sum(patch.get_data().values for patch in ax.patches), labelled.row(0).by_round
    )
    plt.close("all")


@parametrize_classes
def test_shap_plots_accept_the_explanation(n_classes):
    import shap

    X, y = make_mixed_data(n_classes)
    result = mb.contributions(fit_model(X, y), X, y)
    explanation = result.to_shap() if n_classes == 2 else result.to_shap()[:, :, 1]
    assert result.to_shap("margin").display_data[0, 1] == X["city"][0]
    shap.plots.beeswarm(explanation, show=False)
    shap.plots.waterfall(explanation[0], show=False)
    shap.plots.scatter(explanation[:, "net income"], show=False)
    plt.close("all")


def test_invalid_input_raises_a_specific_error():
    X, y = make_numeric_data()
    model = fit_model(X, y)
    contributions = mb.contributions(model, X)
    two_feature_result = mb.contributions(fit_model(X[:, :2], y), X[:, :2])
    cases = {
        "no round 11": lambda: mb.contributions(model, X, at_round=11),
        "scale must be": lambda: mb.contributions(model, X, scale="odds"),
        "rows must be": lambda: mb.contributions(model, X, rows=[1, 2]),
        "fitted on one class": lambda: mb.contributions(fit_model(X, 0 * y), X),
        "no rows": lambda: mb.contributions(model, X, sample_weight=0 * y),
        "never saw the label": lambda: mb.contributions(model, X, y + 5),
        "position must be from 0 to 299": lambda: contributions.row(300),
        "of must be": lambda: contributions.to_frame("values"),
        "needs labels": lambda: contributions.mean_margin,
        "scales differ": lambda: mb.compare(contributions, mb.contributions(model, X, scale="raw")),
        "numbers of features differ": lambda: mb.compare(contributions, two_feature_result),
        "compare takes two": lambda: mb.compare(contributions, mb.margins(model, X, y)),
        "paired": lambda: mb.compare(contributions, contributions, paired=True),
        "no column 'z'": lambda: mb.compare(contributions, contributions).change_of("z"),
        "is for one row": lambda: mb.plot.contributions(contributions, by="round"),
    }
    for message, call in cases.items():
        with pytest.raises(mb.InputError, match=message):
            call()
