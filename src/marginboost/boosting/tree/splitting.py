"""Find each node's best split, from its histogram or, for a small node, directly from its rows.

Both methods pass the same integers to `gini`, so they find the same split.
"""

import numpy as np

from marginboost.boosting.binning.encoding import BinnedRows
from marginboost.boosting.binning.row_keys import hash_key
from marginboost.boosting.data.histograms import quantize_weight
from marginboost.boosting.data.node_record import NONE, ROOT
from marginboost.boosting.data.node_rows import allocate_row_list, list_rows
from marginboost.boosting.data.work_grid import LocalData
from marginboost.boosting.tree import gini
from marginboost.boosting.tree.category_order import (
    HIGH_CARDINALITY_BINS,
    CategoryBuffers,
    estimate_null_gain,
    make_category_buffers,
    sort_categories,
)
from marginboost.boosting.tree.entropy import compute_gini_ratios, scan_entropy_gains
from marginboost.boosting.tree.frontier import TreeState
from marginboost.boosting.tree.gini import ENTROPY, ERROR, GINI, NO_GAIN, TIE_TOLERANCE, ScanBuffers
from marginboost.jit.decorators import subroutine, to_signed, to_unsigned
from marginboost.jit.intrinsics import as_flat, count_trailing_zeros, pack_flags
from marginboost.jit.simd import LANE_COUNT, broadcast_scalar, store_vector
from marginboost.jit.struct import Struct
from marginboost.utils.arrays import (
    Array,
    Bools,
    Floats,
    Ints,
    Record,
    allocate_aligned,
    allocate_aligned_zeros,
)

_CACHE_LINE = 64  # In bytes, which is also in uint8 codes.
_CACHED_ROWS = 32_768  # Up to this many rows, one feature's codes fit in the cache.
_MIN_LISTED_BINS = 4 * LANE_COUNT  # Scanning fewer bins is faster than listing the used ones.
_MIN_BINS_PER_ROW = 4  # Likewise if there are fewer bins per row of the node.
_MAX_BOUNDED_BINS = 2 * LANE_COUNT  # For more numeric bins, a gain bound is rarely tight enough.
_CLEAR_OVERHEAD = 4  # The fixed cost of clearing listed bins individually, in vector stores.
_RUNS_PER_THREAD = 8  # Enough runs of adjacent pairs to balance the threads' loads.
_MAX_GAIN_DISCOUNT = 1000  # Divides a gain below the null gain, but keeps it positive.
_NO_RANK = 2**62  # Above every rank of `_compute_tie_rank`.
# The phases of a node: scan the sampled features; scan all, if none splits; write the best.
_SAMPLED, _ALL, _WRITE = range(3)

_MAX_CODE = 2**32 - 1  # All ones, so it is also the maximum after truncation to a narrower type.
# Whether a low-weight row quantizes to 0 depends on how its weight is divided among copies. With a
# minimum leaf weight, rows below this fraction of it (capped as follows) count as absent.
_NEGLIGIBLE_LEAF_FRACTION = 1e-4
_MAX_NEGLIGIBLE_WEIGHT = 1e-13


class SplitContext(Struct):
    """The bin layout and the constraints that split finding uses.

    Attributes
    ----------
    low, high : ndarray of shape (n_bins,)
        The minimum and maximum value in each bin. An empty bin has the `low` of the next non-empty
        bin and the `high` of the previous one.
    min_rows, min_fraction : int, float
        The minimum row count and weight fraction of a leaf.
    n_sampled : int
        The number of candidate features that each node samples.
    criterion : int
        An index into `gini.CRITERIA`.
    shuffles_ties : bool
        Whether each node ranks tied features by a hash instead of by index.
    row_weight : float
        The weight of a typical row; see `estimate_null_gain`.
    """

    offset: Ints
    is_categorical: Bools
    low: Floats
    high: Floats
    min_rows: int
    min_fraction: float
    n_sampled: int
    criterion: int
    shuffles_ties: bool
    row_weight: float = 0.0


class Splitter(Struct):
    """One thread's state and buffers for split finding.

    Attributes
    ----------
    column : int
        The grid column whose copy of the per-row arrays this thread reads.
    row_buffer, code_indices, classes, quantized : ndarray of shape (n_rows,)
        The rows of the current node, if it has no histogram. See `_should_read_by_row`.
    histogram, seen : ndarray of shape (n_channels, n_bins) and (n_bins,)
        For such a node, one feature's histogram and flags of its used codes. Zero between uses.
    """

    tree: TreeState
    context: SplitContext
    local: LocalData
    scan: ScanBuffers
    category_buffers: CategoryBuffers
    column: int
    row_buffer: Ints
    code_indices: Ints
    classes: Ints
    quantized: Ints
    histogram: Ints
    seen: Array


def make_splitter(
    tree: TreeState, context: SplitContext, local: LocalData, reads_rows: bool, thread_index: int
) -> Splitter:
    """Allocate one thread's split-finding buffers, with per-row ones only if `reads_rows`."""
    n_channels = tree.pool.shape[1]
    n_bins = int(np.diff(context.offset).max())
    n_rows = len(local.binned.labels) if reads_rows else 0
    # `seen` is read 64 flags at a time. One extra vector avoids cache set conflicts.
    width = (n_bins // 64 + 2) * 64 + LANE_COUNT if reads_rows else 0
    return Splitter(
        tree=tree,
        context=context,
        local=local,
        scan=gini.make_scan_buffers(n_channels, n_bins),
        category_buffers=make_category_buffers(n_channels, n_bins),
        column=thread_index % local.n_columns,
        row_buffer=allocate_row_list(n_rows),
        code_indices=allocate_aligned((n_rows,), np.int64),
        classes=allocate_aligned((n_rows,), np.uint16),
        quantized=allocate_aligned((n_rows,), np.int64),
        histogram=allocate_aligned_zeros((n_channels, width), np.int64),
        seen=allocate_aligned_zeros((width,), np.uint8),
    )


@subroutine(inline=True)
def _should_read_by_row(node: Record, binned: BinnedRows) -> bool:
    """Return whether the node's codes span fewer cache lines in `by_row` than in `by_feature`."""
    return not 0 < binned.by_feature.shape[1] <= max(_CACHE_LINE * node["count"], _CACHED_ROWS)


@subroutine(optimize="size")
def _load_node(splitter: Splitter, node: Record) -> int:
    """Load `node` into the buffers of `splitter`, and return its number of classes."""
    tree = splitter.tree
    scan = splitter.scan
    totals = tree.totals[node["id"]]
    n_classes = 0
    for label in range(len(totals)):
        if totals[label] > 0:
            scan.channels[n_classes] = label
            scan.totals[n_classes] = totals[label]
            scan.scales[n_classes] = tree.split_scales[label]
            n_classes += 1
    if len(scan.channels) > len(totals):  # There is a count channel.
        scan.channels[n_classes] = len(totals)
        scan.totals[n_classes] = node["count"]
    if node["slot"] == NONE:
        local = splitter.local
        binned = local.binned
        stride = len(binned.default_code) if _should_read_by_row(node, binned) else 1
        count = 0
        for chunk_index in range(splitter.column, len(local.chunks), local.n_columns):
            chunk = local.chunks[chunk_index]
            n_rows = list_rows(chunk.node_rows, to_signed(node["id"]), splitter.row_buffer)
            for row in splitter.row_buffer[:n_rows]:
                splitter.code_indices[count] = to_signed(row) * stride
                splitter.classes[count] = binned.labels[row]
                splitter.quantized[count] = quantize_weight(chunk.weight[row])
                count += 1
    return n_classes


@subroutine
def _subtract_sibling(splitter: Splitter, node: Record, n_channels: int, feature: int) -> None:
    """Set one feature's histogram of `node` to its parent's minus its sibling's."""
    tree = splitter.tree
    first, stop = splitter.context.offset[feature], splitter.context.offset[feature + 1]
    sibling_id = node["id"] + (1 if node["id"] % 2 else -1)  # Left children are odd.
    for channel in splitter.scan.channels[:n_channels]:
        cells = tree.pool[node["slot"], channel][first:stop]
        parent = tree.pool[node["parent_slot"], channel][first:]
        sibling = tree.pool[tree.nodes[sibling_id]["slot"], channel][first:]
        # A separate in-place loop, because aliasing would prevent vectorization.
        if node["parent_slot"] == node["slot"]:
            for code in range(len(cells)):
                cells[code] -= sibling[code]
        else:
            for code in range(len(cells)):
                cells[code] = parent[code] - sibling[code]


@subroutine
def _build_from_rows(splitter: Splitter, node: Record, feature: int, records_codes: bool) -> None:
    """Fill `splitter.histogram` for `feature`. With `records_codes`, also set `splitter.seen`."""
    binned = splitter.local.binned
    count_channel = splitter.local.count_channel
    histogram = splitter.histogram
    seen = splitter.seen
    codes = binned.by_feature[feature]
    if _should_read_by_row(node, binned):
        codes = as_flat(binned.by_row)[feature:]
    for index in range(node["count"]):
        code = codes[splitter.code_indices[index]]
        histogram[splitter.classes[index], code] += splitter.quantized[index]
        if records_codes:
            seen[code] = 1
        if count_channel != NONE:
            histogram[count_channel, code] += 1


@subroutine(inline=True)
def _list_seen_codes(seen: Array, size: int, codes: Ints) -> int:
    """Write the non-missing codes in `seen` to `codes`, clear `seen`, and return their count."""
    seen[0] = 0
    count = 0
    for start in range(0, size, 64):
        word = pack_flags(seen, start)
        while word:
            code = start + count_trailing_zeros(word)
            word &= word - 1
            codes[count] = code
            seen[code] = 0
            count += 1
    return count


@subroutine(inline=True)
def _has_weight(histogram: Ints, bin_index: int, scan: ScanBuffers, n_channels: int) -> bool:
    bits = 0
    for position in range(n_channels):
        bits |= histogram[scan.channels[position], bin_index]
    return bits != 0


@subroutine(inline=True)
def _clear_histogram(
    histogram: Ints, scan: ScanBuffers, n_channels: int, size: int, n_bins: int
) -> None:
    """Zero what `_build_from_rows` filled: the listed bins, or all bins if that is faster."""
    for position in range(n_channels):
        cells = histogram[scan.channels[position]]
        if size <= LANE_COUNT * (n_bins + _CLEAR_OVERHEAD):
            for start in range(0, size, LANE_COUNT):
                store_vector(cells, start, broadcast_scalar(0))
        else:
            cells[0] = 0
            for index in range(n_bins):
                cells[scan.codes[index]] = 0


@subroutine
def _scan_feature(
    splitter: Splitter, node: Record, n_classes: int, feature: int, min_gain: float, write: bool
) -> float:
    """Return the best gain of `feature` in the loaded node. With `write`, store that split.

    The result may be NO_GAIN in place of a gain below `min_gain`.
    """
    tree = splitter.tree
    context = splitter.context
    scan = splitter.scan
    n_channels = n_classes + (context.min_rows > 1)
    is_categorical = context.is_categorical[feature]
    offset = to_signed(context.offset[feature])
    size = to_signed(context.offset[feature + 1]) - offset
    row_weight = context.row_weight if is_categorical and size >= HIGH_CARDINALITY_BINS else 0.0

    histogram = tree.pool[max(node["slot"], 0)]
    is_from_rows = node["slot"] == NONE
    is_listed = False  # Whether only the codes in `scan.codes` are scanned.
    if is_from_rows:
        histogram = splitter.histogram
        offset = 0
        is_listed = size > max(_MIN_BINS_PER_ROW * node["count"], _MIN_LISTED_BINS)
        _build_from_rows(splitter, node, feature, is_listed)

    max_ratio = weak_ratio = 1.0  # Of a gain to the Gini gain.
    if context.criterion == ENTROPY:
        max_ratio, weak_ratio = compute_gini_ratios(scan, n_classes)
    # Most features lose to an earlier one, and a bound shows that without a sort or a scan.
    gain_bound = np.inf
    if min_gain > 0 and not is_listed and (is_categorical or size <= _MAX_BOUNDED_BINS):
        gain_bound = max_ratio * gini.compute_gain_bound(scan, histogram, offset, n_classes, size)

    n_bins = size - 1
    if is_listed:
        n_bins = _list_seen_codes(splitter.seen, size, scan.codes)
    elif write or is_categorical:
        for index in range(n_bins):
            scan.codes[index] = index + 1
    null_gain = 0.0
    if is_categorical and not gain_bound < min_gain:
        n_bins = _list_weighted_categories(scan, histogram, offset, n_channels, n_bins)
        is_listed = True
        if row_weight > 0:
            null_gain = weak_ratio * estimate_null_gain(scan, n_classes, n_bins, row_weight)

    best_gain = NO_GAIN
    if not _discount_gain(gain_bound, null_gain) < min_gain:
        if is_categorical:
            buffers = splitter.category_buffers
            sort_categories(scan, buffers, histogram, offset, n_classes, n_bins, row_weight)
        gini.accumulate_bins(
            scan, histogram, offset + (not is_listed), n_channels, n_bins, is_listed
        )
        has_missing = _has_weight(histogram, offset, scan, n_channels)
        # Scan with missing values right, then left, then, for `write`, on the better side again.
        missing_left = False
        for scan_index in range(2 + write if has_missing and not is_categorical else 1):
            is_left = scan_index == 1 or missing_left
            for position in range(n_channels):
                channel = scan.channels[position]
                scan.always_left[position] = histogram[channel, offset] if is_left else 0
            gain = _scan_cuts(scan, context, n_classes, n_bins, min_gain / max_ratio)
            if scan_index == 0 or (gain >= 0 and best_gain < gini.compute_tie_bound(gain)):
                best_gain = gain
                missing_left = is_left
        if write:
            node["feature"] = feature
            node["is_categorical"] = is_categorical
            node["missing_left"] = missing_left
            cut = gini.find_best_cut(scan, best_gain)
            write_split(tree, node, context, scan, n_classes, n_bins, cut, has_missing)
    if is_from_rows:
        _clear_histogram(histogram, scan, n_channels, size, n_bins)
    return _discount_gain(best_gain, null_gain) if best_gain > 0 else best_gain


@subroutine(inline=True)
def _list_weighted_categories(
    scan: ScanBuffers, histogram: Ints, offset: int, n_channels: int, n_bins: int
) -> int:
    """Add missing to the `n_bins` of `scan.codes`, keep those with weight, and count them."""
    codes = scan.codes
    codes[n_bins] = 0
    count = 0
    for index in range(n_bins + 1):
        codes[count] = codes[index]
        count += _has_weight(histogram, offset + codes[index], scan, n_channels)
    return count


@subroutine(inline=True)
def _scan_cuts(
    scan: ScanBuffers, context: SplitContext, n_classes: int, n_bins: int, min_gini_gain: float
) -> float:
    """Set `scan.gains`, and return their maximum; possibly NO_GAIN below `min_gini_gain`."""
    if n_classes == 2:  # A constant argument compiles to a specialized loop.
        gain = gini.scan_gini_gains(scan, 2, n_bins, context.min_rows, context.min_fraction)
    else:
        gain = gini.scan_gini_gains(scan, n_classes, n_bins, context.min_rows, context.min_fraction)
    if context.criterion == GINI:
        return gain
    if gain < min_gini_gain:
        return NO_GAIN
    return convert_gains(scan, n_classes, n_bins, context.criterion)


@subroutine(inline=True)
def convert_gains(scan: ScanBuffers, n_classes: int, n_bins: int, criterion: int) -> float:
    """Convert the Gini `scan.gains` to those of another `criterion`, and return the maximum."""
    if criterion == ENTROPY:
        return scan_entropy_gains(scan, n_classes, n_bins)
    return gini.scan_error_gains(scan, n_classes, n_bins)


@subroutine(inline=True)
def _discount_gain(gain: float, null_gain: float) -> float:
    return max(gain - null_gain, gain / _MAX_GAIN_DISCOUNT)


@subroutine(optimize="size")
def _compute_gains(
    splitter: Splitter,
    node: Record,
    n_classes: int,
    gains: Floats,
    first: int,
    stop: int,
    phase: int,
) -> None:
    """Set `gains[first:stop]` for the loaded node, sampling features in the first `phase`."""
    context = splitter.context
    n_channels = n_classes + (context.min_rows > 1)
    n_draws = context.n_sampled
    is_sampled = phase == _SAMPLED and n_draws < len(gains)
    is_incomplete = phase == _SAMPLED and node["parent_slot"] != NONE
    write = phase == _WRITE
    perfect_gain = gini.compute_perfect_gain(splitter.scan, n_classes)
    if context.criterion == ENTROPY:
        perfect_gain = np.inf
    perfect_rank = _NO_RANK  # No feature that ranks after a perfect one can be chosen.
    min_gain = 0.0
    # Each draw depends on the previous ones, so every thread samples from feature 0.
    for feature in range(0 if is_sampled else first, stop):
        is_drawn = True
        if is_sampled:
            is_drawn = hash_key(node["key"], feature) % to_unsigned(len(gains) - feature) < n_draws
            n_draws -= is_drawn
        if feature < first:
            continue
        if is_incomplete:
            _subtract_sibling(splitter, node, n_channels, feature)
        gains[feature] = NO_GAIN
        rank = _compute_tie_rank(context, node, feature)
        if is_drawn and rank < perfect_rank:
            gains[feature] = _scan_feature(splitter, node, n_classes, feature, min_gain, write)
            if context.criterion != ERROR:  # No multiple of the Gini gain bounds that one.
                min_gain = max(min_gain, gini.compute_tie_bound(gains[feature]))
            if gains[feature] >= perfect_gain:
                perfect_rank = rank


@subroutine(optimize="size")
def find_splits(
    splitter: Splitter, pairs: tuple[int, int, int], feature_range: tuple[int, int], choose: bool
) -> None:
    """Run `find_node_split` on one chunk of the pending nodes.

    `pairs` holds the number of pending pairs, the chunk index and the number of chunks.
    """
    tree = splitter.tree
    n_pairs, chunk_index, n_chunks = pairs
    # Adjacent pairs share cache lines, so they are assigned in runs.
    run_length = n_pairs // (_RUNS_PER_THREAD * n_chunks) + 1
    for pair in range(n_pairs):
        if pair // run_length % n_chunks != chunk_index:
            continue
        left = tree.pending[pair]
        for side in range(1 if left == ROOT else 2):
            node = tree.nodes[left + side]
            if node["needs_split"]:
                find_node_split(splitter, node, tree.gains[2 * pair + side], feature_range, choose)


@subroutine(inline=True, optimize="size")
def find_node_split(
    splitter: Splitter, node: Record, gains: Floats, feature_range: tuple[int, int], choose: bool
) -> None:
    """Set `gains` for `feature_range`. With `choose`, also write the best split to `node`.

    `choose` requires that the gains of all other features are already set.
    """
    n_classes = _load_node(splitter, node)
    first, stop = feature_range
    for phase in range((_WRITE if choose else _SAMPLED) + 1):
        if phase == _ALL:
            first = stop = 0
            is_sampled = splitter.context.n_sampled < len(gains)
            if is_sampled and _choose_feature(splitter.context, node, gains) == NONE:
                stop = len(gains)
        elif phase == _WRITE:
            first = _choose_feature(splitter.context, node, gains)
            stop = first + (first != NONE)
        _compute_gains(splitter, node, n_classes, gains, first, stop, phase)


@subroutine(inline=True)
def _compute_tie_rank(context: SplitContext, node: Record, feature: int) -> int:
    """Return the rank of `feature` in `node`. Among tied features, the lowest is chosen."""
    if not context.shuffles_ties:
        return feature
    # Offset the key, because feature sampling already uses the hashes of the key itself.
    return to_signed(hash_key(to_unsigned(node["key"]) + to_unsigned(1), feature) >> to_unsigned(2))


@subroutine(inline=True)
def _choose_feature(context: SplitContext, node: Record, gains: Floats) -> int:
    """Return the feature with the best gain, or NONE if none can split the node."""
    best_gain = NO_GAIN
    for gain in gains:
        best_gain = max(best_gain, gain)
    min_tied_gain = gini.compute_tie_bound(best_gain)
    best_feature = NONE
    best_rank = _NO_RANK
    for feature in range(len(gains)):
        if gains[feature] >= min_tied_gain:
            rank = _compute_tie_rank(context, node, feature)
            if rank < best_rank:
                best_feature = feature
                best_rank = rank
    return best_feature


@subroutine(inline=True)
def compute_midpoint(low: float, high: float) -> float:
    """Return a threshold in [`low`, `high`), near their mean, without overflow."""
    middle = low / 2 + high / 2
    return middle if low <= middle < high else low


@subroutine(optimize="size")
def write_split(
    tree: TreeState,
    node: Record,
    context: SplitContext,
    scan: ScanBuffers,
    n_classes: int,
    n_bins: int,
    cut: int,
    has_missing: bool,
) -> None:
    """Write the split after `scan.codes[cut]` to `node`, `tree.left_totals` and `tree.bitsets`."""
    gain = scan.gains[cut]
    node["within_bin_error"] = 0.0
    if not node["is_categorical"]:
        cut = _set_threshold(node, context, scan, n_classes, n_bins, cut)
    left_totals = tree.left_totals[node["id"]]
    for label in range(len(left_totals)):
        left_totals[label] = 0
    node_weight = gini.compute_node_weight(scan, n_classes)
    left_weight = 0.0
    for position in range(n_classes):
        label = scan.channels[position]
        left_totals[label] = scan.always_left[position] + scan.prefix_sums[position, cut]
        left_weight += left_totals[label] * scan.scales[position]
    node["gain"] = gain / node_weight
    if not has_missing:  # Unseen missing values go to the child with more weight.
        node["missing_left"] = left_weight > node_weight * (0.5 - TIE_TOLERANCE)
    if not node["is_categorical"]:
        return
    for index in range(n_bins):
        if scan.codes[index] == 0 and has_missing:
            node["missing_left"] = index <= cut
    # A category goes with the missing values, unless it was sorted to the other side.
    bitset = tree.bitsets[node["id"]]
    for index in range(len(bitset)):
        bitset[index] = 255 if node["missing_left"] else 0
    for index in range(n_bins):
        if (index <= cut) != node["missing_left"]:
            bitset[scan.codes[index] >> 3] ^= 1 << (scan.codes[index] & 7)


@subroutine(inline=True)
def _set_threshold(
    node: Record, context: SplitContext, scan: ScanBuffers, n_classes: int, n_bins: int, cut: int
) -> int:
    """Set the threshold midway between the node's values around `cut`, as far as the bins allow.

    Return the cut that this threshold makes, which may skip rows of negligible weight.
    """
    first, stop = context.offset[node["feature"]], context.offset[node["feature"] + 1]
    low = context.low[first:stop]
    high = context.high[first:stop]
    prefix_sums = scan.prefix_sums
    next_cut = cut  # Becomes the first bin right of the cut that has any of the node's rows.
    min_weight = min(context.min_fraction * _NEGLIGIBLE_LEAF_FRACTION, _MAX_NEGLIGIBLE_WEIGHT)
    is_empty = True
    while is_empty and next_cut < n_bins - 1:
        next_cut += 1
        for position in range(n_classes):
            increment = prefix_sums[position, next_cut] - prefix_sums[position, cut]
            is_empty &= increment == 0 or increment * scan.scales[position] < min_weight
        if context.min_rows > 1:
            is_empty &= prefix_sums[n_classes, next_cut] == prefix_sums[n_classes, cut]
    if is_empty:  # Only missing values go right.
        node["bin_threshold"] = _MAX_CODE
        node["threshold"] = np.inf
        return n_bins - 1

    code = to_signed(scan.codes[cut])
    threshold = compute_midpoint(high[code], low[scan.codes[next_cut]])
    while low[code + 1] <= threshold:
        code += 1
    if high[code] > threshold:  # Codes cannot represent a threshold inside a bin.
        threshold = compute_midpoint(high[code], low[code + 1])
    node["bin_threshold"] = code
    node["threshold"] = threshold

    # An adjacent bin with several values may contain classes that a moved edge could separate.
    for index in (cut, next_cut):
        adjacent_code = scan.codes[index]
        if code <= adjacent_code <= code + 1 and low[adjacent_code] < high[adjacent_code]:
            total = max_weight = 0.0
            for position in range(n_classes):
                preceding_sum = prefix_sums[position, index - 1] if index else 0
                weight = (prefix_sums[position, index] - preceding_sum) * scan.scales[position]
                total += weight
                max_weight = max(max_weight, weight)
            node["within_bin_error"] += total - max_weight
    while scan.codes[cut + 1] <= code:
        cut += 1
    return cut
