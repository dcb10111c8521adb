"""`plot.calibration` and `plot.periods`."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from period_data import make_months
from review_data import MODEL, TEST, run_review

import marginboost as mb


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_calibration_shows_each_bin_with_its_interval():
    margins = mb.margins(MODEL, TEST, "y")
    ax, groups = mb.plot.calibration(margins, bins=5), margins.calibration(5)
    ax.figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), groups[["expected", "observed"]])
    intervals = np.array(ax.collections[0].get_segments())[:, :, 1]
    np.testing.assert_array_equal(intervals, groups[["observed_low", "observed_high"]])


def test_periods_show_each_metric_and_the_start_of_a_cause():
    rows = make_months(start=6, intercept=0.5)
    result = run_review(test=rows.assign(y=rows["y"].mask(rows.index >= 4400)), time="date")
    axes = mb.plot.periods(result)
    axes[0].figure.canvas.draw()
    estimated, observed, start = axes[0].lines
    np.testing.assert_array_equal(observed.get_ydata(), result.periods["auc"])
    np.testing.assert_array_equal(estimated.get_ydata(), result.periods["estimated_auc"])
    assert (start.get_xdata()[0], axes[0].texts[0].get_text()) == (5.5, "prior shift")
    assert len(axes) == 6


def test_wrong_result_raises():
    with pytest.raises(mb.InputError, match="no periods"):
        mb.plot.periods(run_review())
    with pytest.raises(mb.InputError, match=r"mb\.review"):
        mb.plot.periods(TEST)
    with pytest.raises(mb.InputError, match=r"mb\.margins"):
        mb.plot.calibration(TEST)
