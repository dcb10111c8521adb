"""Build histograms of row weights by class and bin.

Histograms are int64. Each weight is rounded, after its class is scaled to a total near 2^57.
Integer sums are exact in any order, so an incremental update always equals a rebuild, and results
are bit-identical for any number of threads or workers.
"""

from marginboost.boosting.binning.edges import FULL_BIN_COUNT
from marginboost.boosting.binning.encoding import BinnedRows
from marginboost.boosting.data.node_record import NONE, ROOT
from marginboost.boosting.data.node_rows import list_rows
from marginboost.boosting.data.work_grid import BLOCK_ROWS, Chunk, LocalData
from marginboost.jit.decorators import subroutine, to_signed
from marginboost.jit.intrinsics import as_flat, load_word, prefetch_element
from marginboost.jit.thread_pool import parallel_for
from marginboost.utils.arrays import Array, Ints

_FEATURE_GROUP_SIZE = 32  # One class's bins for a group nearly fit in the L1 cache.
_PREFETCH_DISTANCE = 10  # In rows. Enough work to hide the memory latency.
_WORD_BYTES = 8


@subroutine(inline=True)
def quantize_weight(weight: float) -> int:
    """Return `weight` rounded to the integer that it adds to a histogram."""
    return int(weight + 0.5)


@subroutine(optimize="size")
def compute_histograms(local: LocalData, node_ids: Ints, slots: Ints, pool: Ints) -> None:
    """Set `pool[slots[i]]`, of shape (n_channels, n_bins), to the histogram of `node_ids[i]`.

    For example, rows with codes [1, 2, 1, 0], labels [0, 0, 1, 1] and weights [5, 3, 2, 4] give
    [0, 5, 3] for class 0 and [4, 2, 0] for class 1. The root also gets the totals 8 and 6.
    """
    batch_size = len(local.chunks[-1].private) or max(len(slots), 1)
    for start in range(0, len(slots), batch_size):
        batch_ids = node_ids[start : start + batch_size]
        batch_slots = slots[start : start + batch_size]
        arguments = local, batch_ids, batch_slots, pool
        parallel_for(local.task_slots, len(local.chunks), _build_chunk_histograms, arguments)
        complete_histograms(local, batch_slots, pool)
    if len(node_ids) and node_ids[0] == ROOT:
        add_to_totals(local.binned, pool[slots[0]], 1)


@subroutine
def _build_chunk_histograms(
    chunk_index: int, local: LocalData, node_ids: Ints, slots: Ints, pool: Ints
) -> None:
    """Build one chunk's histogram of each node, in its private buffer or else in `pool`."""
    chunk = local.chunks[chunk_index]
    for position in range(len(node_ids)):
        histogram = chunk.private[position] if len(chunk.private) else pool[slots[position]]
        clear_features(local.binned, chunk, histogram)
        rows = chunk.row_buffer[: list_rows(chunk.node_rows, node_ids[position], chunk.row_buffer)]
        for start in range(0, len(rows), BLOCK_ROWS):
            block = rows[start : start + BLOCK_ROWS]
            for index in range(len(block)):
                chunk.quantized[index] = quantize_weight(chunk.weight[block[index]])
            add_rows(local.binned, chunk, block, chunk.stop_feature, NONE, histogram)
            if local.count_channel != NONE:
                for index in range(len(block)):
                    chunk.quantized[index] = 1
                add_rows(
                    local.binned, chunk, block, chunk.stop_feature, local.count_channel, histogram
                )


@subroutine(inline=True)
def _get_bins(binned: BinnedRows, first: int, stop: int, width: int) -> tuple[int, int]:
    """Return the bin range of features `first` to `stop`. The last feature includes the total."""
    is_last = stop == len(binned.default_code)
    return to_signed(binned.offset[first]), width if is_last else to_signed(binned.offset[stop])


@subroutine
def clear_features(binned: BinnedRows, chunk: Chunk, histogram: Ints) -> None:
    first, stop = _get_bins(binned, chunk.first_feature, chunk.stop_feature, histogram.shape[1])
    for channel in range(len(histogram)):
        cells = histogram[channel][first:stop]
        for index in range(len(cells)):
            cells[index] = 0


@subroutine
def add_rows(
    binned: BinnedRows, chunk: Chunk, rows: Ints, stop_feature: int, channel: int, histogram: Ints
) -> None:
    """Add `chunk.quantized` to `channel`, or to each row's class channel if that is NONE.

    Dense rows are added for the chunk's features below `stop_feature`.
    """
    if len(binned.row_start):
        _add_entries(binned, chunk, rows, stop_feature == chunk.stop_feature, channel, histogram)
        return
    n_features = stop_feature - chunk.first_feature
    n_groups = (n_features + _FEATURE_GROUP_SIZE - 1) // _FEATURE_GROUP_SIZE
    for group in range(n_groups):
        first = chunk.first_feature + n_features * group // n_groups
        stop = chunk.first_feature + n_features * (group + 1) // n_groups
        n_bins = to_signed(binned.offset[stop]) - to_signed(binned.offset[first])
        # A constant last argument compiles each call to a specialized loop.
        if binned.by_row.itemsize == 1 and n_bins == (stop - first) * FULL_BIN_COUNT:
            _add_features(binned, chunk, rows, (first, stop), channel, histogram, True)
        else:
            _add_features(binned, chunk, rows, (first, stop), channel, histogram, False)


@subroutine(optimize="size")
def _add_entries(
    binned: BinnedRows, chunk: Chunk, rows: Ints, adds_bins: bool, channel: int, histogram: Ints
) -> None:
    """Add `rows` to the totals and, with `adds_bins`, to the bins of their entries."""
    row_start = binned.row_start
    last = len(rows) - 1
    for index in range(len(rows)):
        far_row = rows[min(index + 2 * _PREFETCH_DISTANCE, last)]
        prefetch_element(row_start, far_row)
        prefetch_element(binned.labels, far_row)
        next_row = rows[min(index + _PREFETCH_DISTANCE, last)]
        prefetch_element(binned.entry_bins, row_start[next_row])
        prefetch_element(binned.entry_bins, row_start[next_row + 1])
        row = rows[index]
        weight = chunk.quantized[index]
        cells = histogram[to_signed(binned.labels[row]) if channel == NONE else channel]
        cells[-1] += weight
        for entry in range(row_start[row], row_start[row + 1] if adds_bins else 0):
            cells[binned.entry_bins[entry]] += weight


@subroutine(inline=True)
def _add_features(
    binned: BinnedRows,
    chunk: Chunk,
    rows: Ints,
    features: tuple[int, int],
    channel: int,
    histogram: Ints,
    are_full: bool,
) -> None:
    """Add `rows` for a range of `features`. With `are_full`, their offsets are constants."""
    first, stop = features
    codes = as_flat(binned.by_row)
    cells = as_flat(histogram)
    offsets = binned.offset
    stride = len(binned.default_code)
    word_size = _WORD_BYTES // codes.itemsize
    tail = stop - (stop - first) % word_size
    # Each row's channel starts at `channel_start + label * label_step`.
    label_step = histogram.shape[1] * (channel == NONE)
    channel_start = histogram.shape[1] * max(channel, 0)
    if are_full:
        channel_start += to_signed(offsets[first]) - first * FULL_BIN_COUNT
    for index in range(min(_PREFETCH_DISTANCE, len(rows))):
        prefetch_element(codes, rows[index] * stride + first)
    for index in range(len(rows)):
        next_row = rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]
        prefetch_element(codes, next_row * stride + first)
        prefetch_element(codes, next_row * stride + stop - 1)
        prefetch_element(binned.labels, next_row)
        row_start = rows[index] * stride
        start = channel_start + binned.labels[rows[index]] * label_step
        target = cells, start, chunk.quantized[index]
        for feature in range(first, tail, word_size):
            _add_codes(codes, row_start, offsets, feature, word_size, target, are_full)
        _add_codes(codes, row_start, offsets, tail, stop - tail, target, are_full)


@subroutine(inline=True)
def _add_codes(
    codes: Array,
    row_start: int,
    offsets: Ints,
    first: int,
    count: int,
    target: tuple[Ints, int, int],
    are_full: bool,
) -> None:
    """Add one row's weight for `count` features, whose codes fit in one word.

    `target` holds the flat histogram, the start of the row's channel in it, and the weight.
    """
    cells, channel_start, weight = target
    word = load_word(codes, row_start + first)
    code_bits = 8 * codes.itemsize
    n_lanes = _WORD_BYTES // codes.itemsize
    lane_mask = (1 << count) - 1  # A loop with a constant bound is unrolled.
    for lane in range(n_lanes):
        if not lane_mask >> lane & 1:
            break
        # The updates saturate the load ports, so a code that takes one instruction is extracted.
        code = (word >> lane * code_bits) & ((1 << code_bits) - 1)
        if 2 <= lane < n_lanes - 1:
            code = to_signed(codes[row_start + first + lane])
        offset = (first + lane) * FULL_BIN_COUNT if are_full else to_signed(offsets[first + lane])
        cells[channel_start + offset + code] += weight


@subroutine(optimize="size")
def complete_histograms(local: LocalData, slots: Ints, pool: Ints) -> None:
    """Add the chunks' private histograms to `pool[slots]`, and then the cells without an entry."""
    for position in range(len(slots)):
        for chunk_index in range(local.n_columns, len(local.chunks), local.n_columns):
            private = local.chunks[chunk_index].private
            for channel in range(pool.shape[1]):
                pool[slots[position], channel, -1] += private[position, channel, -1]
    if len(local.chunks) > local.n_columns or len(local.binned.row_start):
        parallel_for(local.task_slots, len(local.chunks), _complete_features, (local, slots, pool))


@subroutine
def _complete_features(chunk_index: int, local: LocalData, slots: Ints, pool: Ints) -> None:
    """Run `complete_histograms` on the feature range of `chunk_index`."""
    binned = local.binned
    n_features = len(binned.default_code)
    first_feature = n_features * chunk_index // len(local.chunks)
    stop_feature = n_features * (chunk_index + 1) // len(local.chunks)
    first, stop = binned.offset[first_feature], binned.offset[stop_feature]
    for position in range(len(slots)):
        for channel in range(pool.shape[1]):
            cells = pool[slots[position], channel]
            range_cells = cells[first:stop]
            for other_index in range(local.n_columns, len(local.chunks), local.n_columns):
                private_cells = local.chunks[other_index].private[position, channel][first:]
                for index in range(len(range_cells)):
                    range_cells[index] += private_cells[index]
            for feature in range(first_feature, stop_feature if len(binned.row_start) else 0):
                _fill_default_bin(binned, feature, cells)


@subroutine(inline=True)
def _fill_default_bin(binned: BinnedRows, feature: int, cells: Ints) -> None:
    """Add the weight that the feature's bins lack to its default bin.

    For example, the bins [0, 0, 3] with the total 7 and `default_code` 1 become [0, 4, 3].
    """
    bins = cells[binned.offset[feature] : binned.offset[feature + 1]]
    missing_weight = cells[-1]
    for code in range(len(bins)):
        missing_weight -= bins[code]
    bins[binned.default_code[feature]] += missing_weight


@subroutine
def add_to_totals(binned: BinnedRows, histogram: Ints, sign: int) -> None:
    """Add `sign` times the first feature's sum to each total. Entries have their own totals."""
    for channel in range(0 if len(binned.row_start) else len(histogram)):
        total = 0
        for code in range(binned.offset[1]):
            total += histogram[channel, code]
        histogram[channel, -1] += sign * total
