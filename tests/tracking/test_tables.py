import math
import pickle
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import marginboost as mb
from marginboost.ensemble.info import ModelInfo
from marginboost.tracking.tables import trace_table
from marginboost.utils import formatting
from marginboost.utils.formatting import select_display_rounds
from marginboost.utils.text_table import Grid, TextTable

from voters import (
    MARKUP_NAMES,
    compute_vote_margins,
    make_edge_case_traces,
    make_random_votes,
    make_trace,
)


def assert_fits_terminal(text):
    assert max(map(cell_len, text.split("\n"))) <= 80
    assert not [char for char in text if char != "\n" and (char < " " or "\x7f" <= char <= "\x9f")]
    text.encode()


def extract_text(fragment):
    return "".join(ElementTree.fromstring(fragment.replace("<br>", " ")).itertext())


def make_results(name):
    model, votes, labels = make_random_votes()
    frame = pd.DataFrame(votes, index=[name] * len(votes))
    trace = mb.trace(model, votes, labels, name=name, by=[name] * len(votes))
    margins = mb.margins(model, votes, labels, name=name)
    return [
        trace,
        margins,
        mb.compare(trace, make_trace(1)),
        mb.diagnose(model, frame, labels),
        mb.margin_paths(model, frame, labels, rows=range(20)),
    ]


def test_table_row_contains_the_metrics_of_its_round():
    raw, normalized = (values[19] for values in compute_vote_margins())
    line = next(line for line in str(make_trace()).splitlines() if line.startswith("20 "))
    quantiles = np.quantile(normalized, [0, 0.05, 0.5, 0.95], method="inverted_cdf")
    assert line.split() == [
        "20",
        f"{np.mean(raw <= 0):.2%}",
        f"{np.mean(normalized <= 0.1):.2%}",
        f"{np.exp(-raw).mean():.4f}",
        *(f"{value:.4f}" for value in quantiles),
    ]


def test_conventions_are_stated_once_and_each_sample_is_described():
    model_info = ModelInfo("trees", early_stopping_round=17)
    traces = [make_trace(role="train"), make_trace(n_rows=50, sample_weight=np.full(50, 2))]
    text = trace_table([replace(trace, model=model_info) for trace in traces]).text()
    for phrase in ("counts as an error", "are normalized", "below 0.1", "score of 0", "stopping"):
        assert text.count(phrase) == 1
    assert "train: 200 rows; used to fit the model." in text
    assert "sample: 50 rows of total weight 100 (effective size 50); role not stated." in text
    assert text.count("\n17 ") == 2


def test_wide_table_wraps_into_several_blocks():
    values = np.arange(1, 20) / 20
    text = str(make_trace(thresholds=values, quantiles=values, size=1000))
    assert_fits_terminal(text)
    assert all(f"tail {value:g}" in text for value in values)
    assert "q95%" in text
    assert "inf" not in text


@pytest.mark.parametrize("name", MARKUP_NAMES)
def test_names_are_printed_verbatim(name):
    for result in make_results(name):
        assert name in repr(result)
        assert name in extract_text(result._repr_html_())


@pytest.mark.parametrize("name", ["\x1b[2J\r\x9b\u202e\udc80", "語" * 100])
def test_control_characters_are_escaped_and_long_names_wrap(name):
    margins = mb.Margins.from_raw([1, -1], name=name)
    for result in (margins, mb.compare(margins, mb.Margins.from_raw([2])), make_trace(name=name)):
        assert_fits_terminal(repr(result))


@given(st.lists(st.lists(st.text(max_size=60), min_size=4, max_size=4), min_size=1, max_size=3))
def test_arbitrary_cells_fit_the_terminal_width(rows):
    assert_fits_terminal(TextTable(rows[0][0], [Grid(rows[0], rows[1:])], rows[-1]).text())


def test_edge_case_results_fit_the_terminal_width():
    for traces in make_edge_case_traces().values():
        assert_fits_terminal(trace_table(traces).text())
        assert_fits_terminal(repr(mb.compare(traces[0], traces[-1])))
    assert "exp loss" not in repr(mb.Margins.from_normalized([0.5, -0.5]))
    assert "Margins are raw" in repr(mb.Margins.from_raw([3, -2000]))
    assert "30 largest of 100" in repr(make_edge_case_traces()["many segments"][0])


def test_crossings_table_counts_rows_that_entered_the_tail():
    _, normalized = compute_vote_margins()
    n_entered = np.sum((normalized[-2] > 0.1) & (normalized[-1] <= 0.1))
    lines = repr(mb.crossings(*make_random_votes())).splitlines()
    assert f"entered the tail {n_entered} {n_entered / 200:.2%}".split() in map(str.split, lines)


@given(st.floats(-1e6, 1e6))
def test_formatted_loss_parses_to_its_value(log_loss):
    assert float(Decimal(formatting.format_loss(log_loss)).ln()) == pytest.approx(
        log_loss, abs=0.051
    )


def test_extreme_values_keep_significant_digits():
    assert formatting.format_loss(1000 * math.log(10) - 1e-6) == "1.00e+1000"
    assert formatting.format_loss(1e300) == "exp(1e+300)"
    fractions = [0, 1e-6, 0.5, 1 - 1e-6, 1]
    assert [*map(formatting.format_percent, fractions)] == [
        "0.00%",
        "0.0001%",
        "50.00%",
        "99.9999%",
        "100.00%",
    ]


@given(st.integers(1, 10**7), st.integers(2, 14))
def test_display_rounds_ascend_from_first_to_last(n_rounds, max_rounds):
    rounds = select_display_rounds(n_rounds, max_rounds)
    assert rounds == sorted(set(rounds))
    assert (rounds[0], rounds[-1]) == (1, n_rounds)
    assert len(rounds) <= max_rounds


def test_table_is_equal_after_pickling_and_rejects_an_invalid_round():
    trace = make_trace()
    assert repr(pickle.loads(pickle.dumps(trace))) == repr(trace)
    with pytest.raises(mb.InputError, match="no round 31"):
        trace_table(trace, rounds=[31])


def test_printing_margins_imports_no_slow_dependencies():
    code = (
        "import sys, marginboost as mb; m = mb.Margins.from_raw([1, -1], 2); repr(m);"
        "print({'numba', 'pandas', 'scipy', 'sklearn', 'matplotlib', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
