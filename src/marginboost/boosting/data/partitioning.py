"""Apply a node's split to its rows, and partition them between its children."""

from marginboost.boosting.binning.encoding import BinnedRows, find_sparse_code
from marginboost.boosting.data.node_record import NONE, ROOT, is_code_left, is_in_bitset
from marginboost.boosting.data.node_rows import (
    WORD_BITS,
    acquire_mask,
    convert_to_list,
    release_all_nodes,
    release_mask,
    store_node,
)
from marginboost.boosting.data.work_grid import BLOCK_ROWS, Chunk, LocalData
from marginboost.jit.decorators import subroutine, to_signed, to_unsigned
from marginboost.jit.intrinsics import as_flat, count_set_bits, flag_in_range, pack_flags
from marginboost.jit.simd import (
    ALL_LANES,
    LANE_COUNT,
    SET_LANES,
    load_vector,
    permute_lanes,
    store_vector,
)
from marginboost.jit.thread_pool import parallel_for
from marginboost.utils.arrays import Array, Ints, Record


@subroutine(optimize="size")
def split_indices(
    local: LocalData, nodes: Array, bitsets: Array, node_ids: Ints, n_left: Ints
) -> None:
    """Partition the rows of each of `node_ids` in order, and write the left counts to `n_left`."""
    arguments = local, nodes, bitsets, node_ids
    parallel_for(local.task_slots, len(local.chunks), _split_chunk_nodes, arguments)
    for position in range(len(node_ids)):
        left_id = nodes[node_ids[position]]["left"]
        n_left[position] = 0
        for chunk_index in range(0, len(local.chunks), local.n_columns):
            n_left[position] += local.chunks[chunk_index].node_rows.entries[left_id]["count"]


@subroutine(optimize="size")
def _split_chunk_nodes(
    chunk_index: int, local: LocalData, nodes: Array, bitsets: Array, node_ids: Ints
) -> None:
    for node_id in node_ids:
        split_node(local.binned, local.chunks[chunk_index], nodes[node_id], bitsets[node_id])


@subroutine(optimize="size")
def split_node(binned: BinnedRows, chunk: Chunk, node: Record, bitset: Array) -> None:
    """Pass one chunk's rows of `node` on to its children. Splitting the root starts a new tree.

    For example, with `bin_threshold` 1 and missing values (code 0) going left::

        codes   [3, 1, 0, 2, 1, 3]
        mask     1  1  1  1  1  0     ->   0 1 1 0 1 0  and  1 0 0 1 0 0
        list    [0, 1, 2, 3, 4]       ->   [1, 2, 4 | 0, 3]
    """
    node_rows = chunk.node_rows
    entry = node_rows.entries[node["id"]]
    count = entry["count"]
    if node["id"] == ROOT:
        release_all_nodes(node_rows)
    else:
        entry["left"] = node["left"]
    left_mask = right_mask = NONE
    start = entry["start"]
    n_ranges = NONE
    if entry["mask"] != NONE and binned.by_feature.size and count:
        # Testing one range on one word costs about as much as one row of a list.
        max_ranges = count // node_rows.masks.shape[1]
        n_ranges = _list_left_ranges(binned, node, bitset, chunk.code_ranges, max_ranges)
    if n_ranges == NONE:
        if entry["mask"] != NONE:
            start = convert_to_list(node_rows, entry["mask"])
        n_left = _split_list(binned, chunk, node, bitset, node_rows.indices[start : start + count])
    else:
        left_mask = acquire_mask(node_rows)
        right_mask = acquire_mask(node_rows)
        masks = node_rows.masks
        column = binned.by_feature[node["feature"]][node_rows.first_row :]
        _flag_ranges(column, chunk.code_ranges, n_ranges, masks[left_mask])
        n_left = _split_mask(masks[entry["mask"]], masks[left_mask], masks[right_mask])
        release_mask(node_rows, entry["mask"])
    store_node(node_rows, node["left"], n_left, left_mask, start)
    store_node(node_rows, node["left"] + 1, count - n_left, right_mask, start + n_left)


@subroutine(optimize="size")
def _list_left_ranges(
    binned: BinnedRows, node: Record, bitset: Array, ranges: Ints, max_ranges: int
) -> int:
    """Write the inclusive `ranges` of left codes. Return their count, or NONE over the limit."""
    if not node["is_categorical"]:
        ranges[0, 0] = not node["missing_left"]
        ranges[0, 1] = node["bin_threshold"]
        return 1
    feature = node["feature"]
    n_bins = to_signed(binned.offset[feature + 1]) - to_signed(binned.offset[feature])
    n_ranges = 0
    was_left = False
    for code in range(min(n_bins, 1 << 8 * binned.by_feature.itemsize)):  # Bins include padding.
        is_left = is_in_bitset(code, bitset)
        if is_left and not was_left:
            if n_ranges == max_ranges:
                return NONE
            ranges[n_ranges, 0] = code
            n_ranges += 1
        if is_left:
            ranges[n_ranges - 1, 1] = code
        was_left = is_left
    return n_ranges


@subroutine(optimize="size")
def _flag_ranges(column: Array, ranges: Ints, n_ranges: int, mask: Ints) -> None:
    """Set `mask` to the rows whose code in `column` is in one of the first `n_ranges`."""
    for index in range(len(mask)):
        mask[index] = 0
    for position in range(n_ranges):
        low, high = ranges[position, 0], ranges[position, 1]
        for index in range(len(mask)):
            mask[index] |= flag_in_range(column, index * WORD_BITS, low, high)


@subroutine
def _split_mask(parent: Ints, left: Ints, right: Ints) -> int:
    """Restrict `left` to the rows of `parent`, set `right` to the others, and count `left`."""
    n_left = 0
    for index in range(len(parent)):
        word = left[index] & parent[index]
        left[index] = word
        right[index] = word ^ parent[index]
        n_left += count_set_bits(word)
    return n_left


@subroutine
def _split_list(binned: BinnedRows, chunk: Chunk, node: Record, bitset: Array, rows: Ints) -> int:
    """Stably partition `rows` in place, and return the count of those that go left."""
    right_rows = chunk.row_buffer
    n_left = 0
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        _flag_left_rows(binned, node, bitset, block, chunk.goes_left)
        # The left side is written last, because it overwrites `block`.
        _compress_rows(block, chunk.goes_left, False, right_rows[start - n_left :])
        n_left += _compress_rows(block, chunk.goes_left, True, rows[n_left:])
    right_part = rows[n_left:]
    for index in range(len(right_part)):
        right_part[index] = right_rows[index]
    return n_left


@subroutine
def _flag_left_rows(
    binned: BinnedRows, node: Record, bitset: Array, rows: Ints, flags: Array
) -> None:
    """Set `flags[i]` to whether the split of `node` sends `rows[i]` left."""
    feature = node["feature"]
    bin_threshold = node["bin_threshold"]
    missing_left = node["missing_left"]
    if not len(binned.by_row):
        first_bin, stop_bin = binned.offset[feature], binned.offset[feature + 1]
        default_code = binned.default_code[feature]
        row_start = binned.row_start
        for index in range(len(rows)):
            entry_bins = binned.entry_bins[row_start[rows[index]] : row_start[rows[index] + 1]]
            stored_code = find_sparse_code(entry_bins, first_bin, stop_bin, default_code)
            flags[index] = is_code_left(stored_code, bin_threshold, missing_left)
        return
    column = binned.by_feature[feature]
    stride = to_unsigned(1)
    if not len(column):
        column = as_flat(binned.by_row)[feature:]
        stride = to_unsigned(len(binned.default_code))
    if node["is_categorical"]:
        for index in range(len(rows)):
            flags[index] = is_in_bitset(column[rows[index] * stride], bitset)
    else:
        min_code = to_unsigned(not missing_left)  # A smaller code wraps around and goes right.
        width = to_unsigned(bin_threshold) - min_code
        for index in range(len(rows)):
            flags[index] = column[rows[index] * stride] - min_code <= width


@subroutine
def _compress_rows(rows: Ints, flags: Array, is_left: bool, output: Ints) -> int:
    """Copy the `rows` whose flag equals `is_left` to `output`, and return their count.

    `output` may overlap `rows`. To avoid branches, every row is written but only matches counted.
    """
    count = 0
    xor_mask = 0 if is_left else ALL_LANES
    vector_stop = len(rows) // LANE_COUNT * LANE_COUNT
    for start in range(0, vector_stop, LANE_COUNT):
        mask = (pack_flags(flags, start) & ALL_LANES) ^ xor_mask
        vector = permute_lanes(load_vector(rows, start), SET_LANES, mask * LANE_COUNT)
        store_vector(output, count, vector)
        count += count_set_bits(mask)
    for index in range(vector_stop, len(rows)):
        output[count] = rows[index]
        count += flags[index] == is_left
    return count
