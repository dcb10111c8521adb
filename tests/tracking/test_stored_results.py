"""Results that were pickled when their classes were in `tracking.results` still load.

The fixtures were written by that code. Never regenerate them.
"""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import marginboost as mb

FIXTURES = Path(__file__).parent / "fixtures"
SUMMARIES = {
    "trace": lambda trace: [
        *trace.to_columns().values(),
        trace.segments["north"].error,
        trace.best_round(),
        trace.histogram().counts,
        trace.segment_outcomes["north"].weights,
    ],
    "margins": lambda margins: [
        margins.values(),
        margins.log_loss,
        margins.auc,
        margins.cost,
        margins.interval(),
        margins.calibration(3).to_numpy(),
    ],
    "contributions": lambda result: [result.margin, result.importance, result.row(1).by_round],
    "comparison": lambda result: [np.hstack(result.log_loss), result.swapped, result.exp_loss[:2]],
    "diagnostics": lambda result: [result.mean_margin, result.ranking, result.loss_share],
    "row_contributions": lambda row: [row.margin, row.by_feature],
    "contribution_comparison": lambda result: [np.hstack(result.change_of("x0"))],
    "margin_paths": lambda paths: [paths.values],
    "crossings": lambda crossings: [crossings.window, crossings.could_cross],
    "loss_bound": lambda bound: [bound],
}


def load_result(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", SUMMARIES)
def test_stored_result_has_its_recorded_values_and_text(name):
    expected = json.loads((FIXTURES / "expected.json").read_text())[name]
    stored_result = load_result(name)
    for result in (stored_result, pickle.loads(pickle.dumps(stored_result))):
        assert str(result) == expected["text"]
        for actual, values in zip(SUMMARIES[name](result), expected["values"], strict=True):
            np.testing.assert_allclose(np.asarray(actual, float), values, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("name", "class_name"),
    [
        ("trace", "Trace"),
        ("margins", "Margins"),
        ("contributions", "Contributions"),
        ("comparison", "Comparison"),
        ("diagnostics", "RowDiagnostics"),
    ],
)
def test_stored_result_is_an_instance_of_the_public_class(name, class_name):
    assert type(load_result(name)) is getattr(mb, class_name)
