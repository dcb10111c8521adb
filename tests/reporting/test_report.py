from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from review_data import (
    FEATURES,
    MODEL,
    TEST,
    fit_lightgbm,
    get_figures,
    make_applications,
    run_review,
)
from sklearn.metrics import roc_auc_score, roc_curve

import marginboost as mb

from voters import make_random_votes, make_trace


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": "raw"}, "scales differ"),
        ({"ties": "correct"}, "tie rules differ"),
        ({"thresholds": [0.2]}, "thresholds differ"),
    ],
)
def test_incomparable_traces_raise_and_leave_the_file_unchanged(tmp_path, options, message):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(mb.InputError, match=message):
        mb.report([make_trace(), make_trace(**options)], path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_invalid_arguments_raise_input_error(tmp_path):
    with pytest.raises(mb.InputError, match=r"mb\.trace"):
        mb.report(mb.Margins.from_raw([1]), tmp_path / "report.html")
    with pytest.raises(mb.InputError, match=r"mb\.diagnose"):
        mb.report(make_trace(), tmp_path / "report.html", diagnostics=True)
    with pytest.raises(mb.InputError, match="directory does not exist"):
        mb.report(make_trace(), tmp_path / "absent" / "report.html")


def test_individual_rows_appear_only_with_diagnostics(tmp_path):
    model, votes, labels = make_random_votes()
    frame = pd.DataFrame(votes, index=[f"customer-{row}" for row in range(200)])
    trace, rows = mb.trace(model, frame, labels), mb.diagnose(model, frame, labels, role="train")
    assert b"customer-" not in mb.report(trace, tmp_path / "a.html").read_bytes()
    page = mb.report(trace, tmp_path / "b.html", diagnostics=rows, n_suspects=3).read_bytes()
    assert page.count(b"customer-") == 3
    assert b"They are from train: 200 rows" in page
    assert f">customer-{rows.ranking[0]}<".encode() in page


def test_report_of_5000_rounds_and_two_large_samples_is_below_8_mb(tmp_path):
    # Weights simulate millions of rows: they maximize the bin count and the digits per count.
    options = {"sample_weight": np.full(100, 10**6), "thresholds": [0.05, 0.1, 0.2]}
    traces = [make_trace(seed, 100, 5000, quantiles=[], **options) for seed in (0, 1)]
    traces = [replace(trace, effective_size=1e8) for trace in traces]
    assert mb.report(traces, tmp_path / "report.html").stat().st_size < 8e6


def test_key_figures_match_scikit_learn():
    figures = {item.name: item.value for item in run_review().summarize().figures}
    proba = MODEL.predict_proba(TEST[FEATURES])[:, 1]
    false_positives, true_positives, _ = roc_curve(TEST["y"], proba)
    assert figures["KS"] == f"{(true_positives - false_positives).max():.3f}"
    assert float(figures["Gini"]) == pytest.approx(
        2 * roc_auc_score(TEST["y"], proba) - 1, abs=2e-3
    )
    assert figures["Observed rate"] == f"{TEST['y'].mean():.2%}"


def test_distribution_figures_match_the_rows():
    test = TEST.assign(debt=(TEST["debt"] + 1).mask(TEST.index % 4 == 0))
    (figure,) = get_figures(run_review(test=test), "inputs")["distributions"]
    edges = np.array(figure["edges"])
    counts = np.histogram(test["debt"].dropna().clip(edges[0], edges[-1]), edges)[0]
    np.testing.assert_allclose(figure["after"], counts / len(test))
    assert figure["missing"] == [0, 0.25]


def test_notes_are_in_every_output(tmp_path):
    result = run_review(notes="Checked by sampling.")
    page = result.save(tmp_path / "page.html").read_text("utf-8")
    assert all("Checked by sampling." in text for text in (str(result), result.to_json(), page))
    with pytest.raises(mb.InputError, match="notes must be a string"):
        result.save(tmp_path / "page.html", notes=["a"])


def test_rare_categories_are_not_on_the_page(tmp_path):
    train, test = make_applications(0), make_applications(1)
    for rows in (train, test):
        rows["housing"] = rows["housing"].cat.add_categories("Lighthouse")
        rows.loc[:2, "housing"] = "Lighthouse"
    test.loc[1000:, "housing"] = "Rent"
    result = run_review(fit_lightgbm(train, list(train.columns[:-1])), train=train, test=test)
    page = result.save(tmp_path / "page.html").read_text("utf-8")
    assert "Family" in page
    assert "Lighthouse" not in page
