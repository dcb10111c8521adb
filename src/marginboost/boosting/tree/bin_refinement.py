"""Refine bins: move a bin edge to the best threshold among the raw values.

Quantile bins cannot represent a rule such as `x > 0.3` exactly: one bin contains both classes, and
boosting never fits it. When the two bins adjacent to a threshold contain much of a tree's error,
their raw values are read again, the edge between them is moved, and the tree is regrown. Earlier
trees store raw thresholds, so they are unaffected.

For example, bins {1, 2, 4} and {5} with labels [0, 0, 1] and [1] allow only the threshold 4.5, with
an error of 1 / 4. The edge moves to 3, which gives bins {1, 2} and {4, 5} and no error.
"""

import numpy as np

from marginboost.boosting.data.training_data import EdgeMove, Window
from marginboost.boosting.tree import gini
from marginboost.boosting.tree.grower import GrownTree, TreeGrower
from marginboost.boosting.tree.splitting import compute_midpoint, convert_gains
from marginboost.jit.decorators import kernel
from marginboost.utils.arrays import Array, Floats, Ints, Record

_MIN_UNRESOLVED_RATIO = 0.25  # Of the tree's error. Less does not justify a pass over the source.
_MAX_ERROR_RATIO = 0.9  # Of the previous error. A smaller improvement counts as a failure.
_MAX_MOVES = 4  # Per attempt, since each holds a raw column in memory.
_MAX_ATTEMPTS = 4  # Per round, since each reads the source and regrows the tree.


class BinRefiner:
    """Grows trees and refines their bins, with exponential backoff after each failure."""

    def __init__(self, grower: TreeGrower) -> None:
        self._grower = grower
        self.n_moves = 0  # A move invalidates all earlier histograms.
        self._backoff_rounds = 1
        self._next_round = 0

    def grow_tree(self, round_number: int) -> GrownTree:
        """Grow a tree, and regrow it after moving edges if the bins limit its accuracy."""
        grown = self._grower.grow_tree(round_number)
        for _ in range(_MAX_ATTEMPTS):
            error = grown.error
            is_significant = 0 < _MIN_UNRESOLVED_RATIO * error <= grown.within_bin_error
            if not is_significant or round_number < self._next_round:
                break
            if self._move_edges(grown):
                grown = self._grower.grow_tree(round_number)
            if grown.error > _MAX_ERROR_RATIO * error:
                self._next_round = round_number + self._backoff_rounds
                self._backoff_rounds *= 2
        return grown

    def _move_edges(self, grown: GrownTree) -> bool:
        """Move the edges at the splits of `grown`, and return whether any moved."""
        grower = self._grower
        context = grower.context
        splits = self._select_splits(grown)
        lower_bins = context.offset[splits["feature"]].astype(np.int64) + splits["bin_threshold"]
        ranges = zip(context.low[lower_bins], context.high[lower_bins + 1], strict=True)
        windows = [
            Window(int(node["id"]), int(node["feature"]), low, high)
            for node, (low, high) in zip(splits, ranges, strict=True)
        ]
        histograms = grower.data.build_raw_histograms(windows)
        moves = []
        moved_bins = []
        for node, index, window, raw in zip(splits, lower_bins, windows, histograms, strict=True):
            if not np.isnan(edge := self._find_better_edge(node, *raw)):
                moves.append(EdgeMove(window, int(node["bin_threshold"]), edge))
                moved_bins += [index, index + 1]
        new_stats = grower.data.move_edges(moves)  # Always call it: it releases the raw values.
        if not moves:
            return False
        self.n_moves += 1
        grower.bin_stats.low[moved_bins] = new_stats.low
        grower.bin_stats.high[moved_bins] = new_stats.high
        grower.bin_stats.counts[moved_bins] = new_stats.counts
        grower.update_value_ranges()
        grower.compute_root_histogram()
        return True

    def _select_splits(self, grown: GrownTree) -> Array:
        """Return the nodes with the highest `within_bin_error`, at most one per feature."""
        splits = self._grower.tree.nodes[grown.nodes["id"][grown.nodes["left"] > 0]]
        splits = splits[splits["within_bin_error"] >= _MIN_UNRESOLVED_RATIO * grown.error]
        # In float32, errors that differ only by rounding compare equal.
        splits = splits[np.argsort(-splits["within_bin_error"].astype(np.float32), kind="stable")]
        first_per_feature = np.sort(np.unique(splits["feature"], return_index=True)[1])
        return np.asarray(splits[first_per_feature[:_MAX_MOVES]])

    def _find_better_edge(self, node: Record, values: Floats, histogram: Ints) -> float:
        """Return the best threshold among a window's `values`, or NaN if `node` already has it."""
        if len(values) < 2:
            return np.nan
        tree = self._grower.tree
        n_classes = len(histogram)
        n_left = int(values.searchsorted(node["threshold"], "right"))
        scan = gini.make_scan_buffers(n_classes, len(values))
        scan.totals[:] = tree.totals[node["id"]]
        scan.scales[:] = tree.split_scales
        scan.always_left[:] = tree.left_totals[node["id"]] - histogram[:, :n_left].sum(axis=1)
        # There is no cut after the last value, and the scan overruns to the end of a vector.
        scan.prefix_sums[:] = histogram[:, :-1].sum(axis=1, keepdims=True)
        scan.prefix_sums[:, : len(values) - 1] = histogram[:, :-1].cumsum(axis=1)
        criterion = self._grower.context.criterion
        cut, threshold = _find_best_threshold(scan, values, n_classes, 1, criterion)
        return threshold if cut + 1 != n_left else np.nan


@kernel
def _find_best_threshold(
    scan: gini.ScanBuffers, values: Floats, n_classes: int, min_rows: int, criterion: int
) -> tuple[int, float]:
    """Return the index and threshold of the best cut of `values`, or (-1, NaN) if none."""
    best_gain = gini.scan_gini_gains(scan, n_classes, len(values) - 1, min_rows, 0.0)
    if criterion != gini.GINI:
        best_gain = convert_gains(scan, n_classes, len(values) - 1, criterion)
    if best_gain < 0:
        return -1, np.nan
    cut = gini.find_best_cut(scan, best_gain)
    return cut, compute_midpoint(values[cut], values[cut + 1])
