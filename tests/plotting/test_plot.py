import io
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import marginboost as mb

from voters import (
    MARKUP_NAMES,
    compute_vote_margins,
    make_edge_case_traces,
    make_random_votes,
    make_trace,
)

pytestmark = pytest.mark.filterwarnings("error")
RAW, NORMALIZED = compute_vote_margins()
TRACE_PLOTS = ("curves", "tail", "histogram", "distributions", "quantiles", "heatmap")


@pytest.fixture(autouse=True)
def use_agg_backend():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def make_axes():
    return Figure().subplots()


def get_line(ax, label):
    return next(artist for artist in ax.lines if artist.get_label() == label)


def get_rendered_text(ax):
    with mpl.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(stream := io.StringIO(), format="svg")
    texts = ElementTree.fromstring(stream.getvalue()).findall(".//{*}text")
    return "\n".join(text.text or "" for text in texts)


def test_curves_show_error_tail_and_loss():
    ax = mb.plot.curves([make_trace(role="train"), make_trace(1, role="held-out")])
    expected = (RAW <= 0, NORMALIZED <= 0.1, np.exp(-RAW))
    for panel, row_values in zip(ax.figure.axes, expected, strict=True):
        np.testing.assert_allclose(get_line(panel, "train").get_ydata(), row_values.mean(axis=1))


def test_single_axes_shows_the_error_and_the_tail():
    ax = mb.plot.curves(make_trace(), ax=make_axes())
    assert [artist.get_label() for artist in ax.lines] == ["sample, error", "sample, tail 0.1"]


def test_role_colors_are_fixed_and_sample_colors_are_distinct():
    train, test = make_trace(role="train"), make_trace(role="held-out")
    ax_single = mb.plot.curves(test, make_axes(), show="error")
    ax_multi = mb.plot.curves([train, make_trace(), train, test], make_axes(), show="error")
    assert get_line(ax_single, "held-out").get_color() == get_line(ax_multi, "held-out").get_color()
    assert len({artist.get_color() for artist in ax_multi.lines}) == 4


@pytest.mark.parametrize("result_type", ["trace", "margins"])
def test_bars_up_to_zero_sum_to_the_error(result_type):
    result = (
        make_trace() if result_type == "trace" else mb.margins(*make_random_votes(), at_round=20)
    )
    ax = mb.plot.histogram(result, at_round=20)
    error_rate = sum(bar.get_height() for bar in ax.containers[0] if bar.get_x() < 0)
    assert error_rate == pytest.approx(np.mean(RAW[19] <= 0))
    assert [artist.get_xdata()[0] for artist in ax.lines] == [0, 0.1]


def test_axes_and_bins_adapt_to_margins_near_zero():
    ax = mb.plot.histogram(mb.Margins.from_normalized(np.linspace(-0.001, 0.003, 5000)))
    assert 0.003 < ax.get_xlim()[1] < 0.004
    assert sum(bar.get_height() > 0 for bar in ax.containers[0]) >= 40
    assert "0.1 →" in get_rendered_text(ax)


def test_cdf_equals_the_error_at_zero_and_the_tail_at_the_threshold():
    ax = mb.plot.distributions(make_trace(), rounds=[5, 30])
    for number in (5, 30):
        actual = np.interp([0, 0.1], *get_line(ax, f"sample, round {number}").get_data())
        np.testing.assert_allclose(actual, [np.mean(NORMALIZED[number - 1] <= x) for x in (0, 0.1)])


def test_quantiles_tail_and_paths_plot_the_expected_values():
    median = np.quantile(NORMALIZED, 0.5, axis=1, method="inverted_cdf")
    np.testing.assert_allclose(
        get_line(mb.plot.quantiles(make_trace()), "median").get_ydata(), median
    )
    tail_line = get_line(mb.plot.tail(make_trace()), "tail 0.1")
    np.testing.assert_allclose(tail_line.get_ydata(), np.mean(NORMALIZED <= 0.1, axis=1))
    ax = mb.plot.paths(mb.margin_paths(*make_random_votes(), rows=[7, 3]))
    np.testing.assert_allclose(get_line(ax, "3").get_ydata(), NORMALIZED[:, 3])


def test_heatmap_cells_below_zero_sum_to_the_error():
    mesh = mb.plot.heatmap(make_trace(), log_rounds=True).collections[0]
    negative_cells = mesh.get_array()[mesh.get_coordinates()[1:, 0, 1] <= 0]
    np.testing.assert_allclose(negative_cells.sum(axis=0), np.mean(RAW <= 0, axis=1))


@pytest.mark.parametrize("plot_name", TRACE_PLOTS)
def test_plotting_on_ax_changes_no_global_state(plot_name):
    rc_params, ax = mpl.rcParams.copy(), make_axes()
    assert getattr(mb.plot, plot_name)(make_trace(), ax=ax) is ax
    assert ax.has_data()
    assert not pyplot.get_fignums()
    assert mpl.rcParams == rc_params


@pytest.mark.parametrize("name", MARKUP_NAMES)
def test_names_are_rendered_literally(name):
    for plot_name in TRACE_PLOTS:
        assert name in get_rendered_text(
            getattr(mb.plot, plot_name)(make_trace(name=name), ax=make_axes())
        )
    model, votes, labels = make_random_votes()
    paths = mb.margin_paths(model, pd.DataFrame(votes, [name] * 200), labels, rows=[0])
    assert name in get_rendered_text(mb.plot.paths(paths, make_axes()))


def test_edge_case_traces_have_finite_axis_limits():
    for traces in make_edge_case_traces().values():
        axes = Figure().subplots(1, 7)
        mb.plot.curves(traces, axes[:2], show=["error", "loss"])
        mb.plot.histogram(traces, ax=axes[2])
        mb.plot.distributions(traces, ax=axes[3])
        mb.plot.quantiles(traces[0], axes[4])
        mb.plot.heatmap(traces[0], axes[5])
        if traces[0].thresholds:
            mb.plot.tail(traces[0], axes[6])
        axes[0].figure.draw_without_rendering()
        assert all(np.isfinite(ax.axis()).all() and ax.has_data() for ax in axes[:6])


@pytest.mark.parametrize(
    ("draw_plot", "message"),
    [
        (lambda: mb.plot.curves([]), "mb.trace"),
        (lambda: mb.plot.curves([make_trace(), make_trace(scale="raw")]), "scales differ"),
        (lambda: mb.plot.curves(make_trace(), threshold=0.3), "not among the traced"),
        (lambda: mb.plot.curves(make_trace(), show="margin"), "show must be"),
        (lambda: mb.plot.curves(make_trace(), [make_axes(), make_axes()]), "3 metrics"),
        (lambda: mb.plot.curves(make_trace(), make_axes(), show=["error", "loss"]), "its own"),
        (lambda: mb.plot.histogram(make_trace(), at_round=31), "no round 31"),
        (lambda: mb.plot.histogram(mb.Margins.from_raw([1]), at_round=2), "holds only one round"),
        (lambda: mb.plot.histogram([make_trace(), make_trace(ties="correct")]), "tie rules"),
        (lambda: mb.plot.heatmap([make_trace()]), "one result"),
        (lambda: mb.plot.paths(make_trace()), "margin_paths"),
    ],
)
def test_invalid_input_raises_before_opening_a_figure(draw_plot, message):
    with pytest.raises(mb.InputError, match=message):
        draw_plot()
    assert not pyplot.get_fignums()
