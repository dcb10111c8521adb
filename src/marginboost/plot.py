"""Matplotlib figures.

Each function draws on `ax`, or on a new figure, and returns the `Axes`. None changes a global
setting or shows the figure.
"""

from marginboost.plotting.chart_plots import calibration, periods
from marginboost.plotting.contribution_plots import contributions
from marginboost.plotting.effect_plots import effects, feature_curves
from marginboost.plotting.margin_plots import distributions, histogram
from marginboost.plotting.round_plots import curves, heatmap, paths, quantiles, tail

__all__ = [
    "calibration",
    "contributions",
    "curves",
    "distributions",
    "effects",
    "feature_curves",
    "heatmap",
    "histogram",
    "paths",
    "periods",
    "quantiles",
    "tail",
]
