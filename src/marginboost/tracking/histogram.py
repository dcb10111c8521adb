"""Margin histograms whose bins sum exactly to the error and the tails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from marginboost.utils.arrays import Floats, Ints, as_readonly
from marginboost.utils.errors import InputError

if TYPE_CHECKING:
    from marginboost.tracking.trace import Trace

BINS = 256


@dataclass(frozen=True, eq=False)
class Histogram:
    """Bins closed on the right, with an edge at 0 and at every threshold.

    A normalized margin of -1 is in the bin above it. So are ties at 0, with `ties="correct"`.

    Attributes
    ----------
    edges : ndarray of shape (n_bins + 1,)
        The bin edges.
    counts : ndarray of shape (n_bins,)
        The number of rows in each bin, or their weight.
    width : float
        The width of a bin that no threshold splits.
    """

    edges: Floats
    counts: Floats
    width: float

    @property
    def shares(self) -> Floats:
        """The fraction of the sample in each bin."""
        return np.asarray(self.counts / self.counts.sum())

    @property
    def density(self) -> Floats:
        """The fraction per unit of margin, which is comparable between bins of unequal width."""
        return np.asarray(self.shares / np.diff(self.edges))

    @property
    def cumulative(self) -> Floats:
        """The distribution function at each edge; 0 at the first."""
        return np.append(0.0, np.cumsum(self.shares))

    @property
    def heights(self) -> Floats:
        """The bar heights for a plot: `shares`, scaled up for bins that a threshold splits."""
        return _compute_bar_heights(self.shares, np.diff(self.edges) / self.width)

    def widened(self, width: float, cuts: Iterable[float]) -> Histogram:
        """Return a copy with bins of `width`, a multiple of `self.width`, and edges at `cuts`."""
        multiples = np.append(np.floor(self.edges / width), np.ceil(self.edges / width))
        edges = np.union1d(multiples * width, list(cuts))
        cumulative_weights = np.interp(edges, self.edges, np.append(0.0, np.cumsum(self.counts)))
        return Histogram(as_readonly(edges), as_readonly(np.diff(cumulative_weights)), width)


def _compute_bar_heights(fractions: Floats, relative_widths: Floats) -> Floats:
    """Return `fractions / relative_widths`, so that a split bin has a comparable height.

    Heights are capped at the maximum fraction, to limit the height of a very narrow bin.
    """
    heights = np.zeros_like(fractions)
    np.divide(fractions, relative_widths, out=heights, where=relative_widths > 0)
    heights[fractions < 1e-12] = 0  # Rounding error from subtracting two sums of the same weights.
    return np.asarray(np.minimum(heights, fractions.max(axis=-1, keepdims=True)))


def choose_bin_count(size: float) -> int:
    """Return a bin count at which sampling noise does not dominate for `size` rows."""
    return int(np.clip(6 * size ** (1 / 3), 32, 96))


def compute_bin_width(max_margin: float) -> float:
    """Return the smallest power-of-two width at which `BINS` bins cover +/- `max_margin`."""
    return float(2.0 ** np.ceil(np.log2(max(max_margin, 2.0**-23) / (BINS // 2))))


def build_histogram(
    grid: Floats, width: float, exact: Mapping[float, float], bins: int | None
) -> Histogram:
    """Trim and coarsen `BINS` equal bins centered on 0, then split them at the thresholds.

    Parameters
    ----------
    grid : ndarray of shape (BINS,)
        The weight in each equal bin.
    width : float
        The width of those bins.
    exact : dict
        The exact cumulative weight at 0 and at each threshold.
    bins : int, optional
        Merge adjacent bins until the margins span at most `bins` equal bins.
    """
    if bins is not None and bins < 2:
        raise InputError(f"bins must be at least 2; got {bins}.")
    occupied_bins = np.flatnonzero(grid)
    low = int(occupied_bins[0]) - BINS // 2
    high = int(occupied_bins[-1]) + 1 - BINS // 2
    step = 1
    while bins is not None and -(-high // step) - low // step > bins:
        step *= 2
    multiples = np.arange(low // step, -(-high // step) + 1) * step
    cumulative = np.append(0.0, np.cumsum(grid))
    cdf = cumulative[(multiples + BINS // 2).clip(0, BINS)]
    edges = multiples * width
    # Where bins are narrower than the rounding error, the grid has ties well below 0.
    cdf = np.where(edges < 0, np.minimum(cdf, exact[0.0]), cdf)
    thresholds = np.array(list(exact))
    is_distinct = (np.abs(edges[:, None] - thresholds) > 1e-9 * width).all(axis=1)
    edges = np.concatenate([edges[is_distinct], thresholds])
    order = np.argsort(edges)
    edges = edges[order]
    cdf = np.concatenate([cdf[is_distinct], list(exact.values())])[order]
    # Margins on the first edge go in the first bin, unless that edge has to be exact.
    if cdf[0] > 0:
        edges = np.append(edges[0] - step * width, edges)
        cdf = np.append(0.0, cdf)
    if cdf[-1] < cumulative[-1] * (1 - 1e-12):  # The maximum margin is a tie counted as correct.
        edges = np.append(edges, edges[-1] + step * width)
        cdf = np.append(cdf, cumulative[-1])
    counts = np.diff(np.maximum.accumulate(cdf))
    return Histogram(as_readonly(edges), as_readonly(counts), step * width)


class RoundHistograms(NamedTuple):
    """The histograms of several samples at every round, with common edges in each round.

    A round's edges are `start + k * width` for k from 0 to `bins`, and the `cuts`, sorted. All
    rounds have the same edge count, so a cut equal to another edge gives an empty zero-width bin.

    Attributes
    ----------
    fractions, heights : ndarray of shape (n_traces, n_rounds, n_bars)
        As `Histogram.shares` and `Histogram.heights`.
    """

    start: Floats
    width: Floats
    bins: int
    cuts: tuple[float, ...]
    fractions: Floats
    heights: Floats


def compute_round_histograms(traces: Sequence[Trace], bins: int) -> RoundHistograms:
    """Compute `Trace.histogram` for all rounds at once. A shorter trace repeats its last round."""
    n_rounds = max(trace.n_rounds for trace in traces)
    pairs = [(trace, np.minimum(np.arange(n_rounds), trace.n_rounds - 1)) for trace in traces]
    width = np.array([trace.series.bin_width[indices] for trace, indices in pairs]).max(axis=0)
    ranges = np.array([_find_occupied_range(trace)[:, indices] for trace, indices in pairs])
    # Ties are in the bin on one side of 0 or the other, so both bins are always included.
    low, high = np.minimum(ranges[:, 0].min(0), -width), np.maximum(ranges[:, 1].max(0), width)
    while (n_bars := np.ceil(high / width) - np.floor(low / width)).max() > bins:
        width = np.where(n_bars > bins, 2 * width, width)
    start = np.floor(low / width) * width
    grid = start[:, None] + np.arange(bins + 1) * width[:, None]
    cuts = tuple(threshold for threshold in traces[0].thresholds if threshold)
    edges = np.sort(np.hstack([grid, np.tile(cuts, (n_rounds, 1))]))
    fractions = np.array([np.diff(_compute_cdf(trace, indices, grid)) for trace, indices in pairs])
    heights = _compute_bar_heights(fractions, np.diff(edges) / width[:, None])
    return RoundHistograms(start, width, bins, cuts, fractions, heights)


def compute_bin_fractions(trace: Trace, rounds: Ints, edges: Floats) -> Floats:
    """Return the fraction of margins between fixed `edges`, of shape (n_rounds, n_bins).

    Where an edge splits one of a round's bins, that bin's rows count as uniformly distributed.
    """
    histograms = (trace.histogram(at_round) for at_round in rounds)
    return np.diff([np.interp(edges, bins.edges, bins.cumulative) for bins in histograms])


def _find_occupied_range(trace: Trace) -> Floats:
    is_occupied = trace.series.bins > 0
    bin_range = np.array([is_occupied.argmax(axis=1), BINS - is_occupied[:, ::-1].argmax(axis=1)])
    return np.asarray((bin_range - BINS // 2) * trace.series.bin_width)


def _compute_cdf(trace: Trace, indices: Ints, grid: Floats) -> Floats:
    """Return the distribution function at `grid` and the nonzero thresholds, by round index."""
    series = trace.series
    columns = (grid / series.bin_width[indices, None] + BINS // 2).clip(0, BINS).astype(np.intp)
    cdf = np.pad(np.cumsum(series.bins, axis=1), ((0, 0), (1, 0)))[indices[:, None], columns]
    cdf = np.where(grid == 0, trace.count()[indices, None], cdf)
    exact_counts = [trace.count(threshold)[indices] for threshold in trace.thresholds if threshold]
    # The function is monotone, so sorting its values puts them in the order of their edges.
    return np.asarray(np.sort(np.column_stack([cdf, *exact_counts])) / trace.weight)
