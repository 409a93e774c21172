"""Scans a box layout: a query reads only the leaves whose bounding boxes are within its threshold.

Queries run in batches, so that each leaf is loaded once for all of them. `squared` selects the metric: squared
Euclidean if true, else Manhattan.
"""

from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel, to_runtime_int
from duckclust.core.simd import LANES, allocate_aligned_zeros, compare_less_equal, load, maximum, splat, store
from duckclust.subspace.bitmaps import count_trailing_zeros
from duckclust.subspace.search.box_layout import BLOCK_SIZE, BoxLayout, round_coordinates
from duckclust.subspace.search.float_products import TILE_LANES, multiply_tile
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.neighbor_heap import (
    FLOAT32_EPSILON,
    MAX_COORDINATE,
    MAX_UNCLIPPED_DISTANCE,
    UNDERFLOW_SLACK,
    NeighborHeaps,
    push_candidate,
)

MIN_SCREENED_QUERIES = 3  # Fewer do not repay the leaf's norms.
MAX_SCREENED_COORDINATE = 1e15  # No sum of products overflows float32.
CYCLES_PER_TERM = 0.13  # Measured with AVX2, for one dimension of one row and query.


class _ScanBuffers(NamedTuple):
    queries: Array  # In float32, relative to the layout's center.
    leaf_queues: Array  # For each leaf of the current cell, the queries that must scan it.
    queue_lengths: Array
    block: Array  # The current leaf, like `queries`.
    sums: Array  # The float32 sums of two queries against it.
    norm_factor: float  # Lowers squared norms by the screening's rounding error. 0 turns the screening off.
    squared_norms: Array  # Of the queries, so lowered.


@inline_kernel
def _compute_term(difference: Any, squared: bool) -> Any:
    return difference * difference if squared else maximum(difference, splat(0) - difference)


@inline_kernel
def _find_boxes_in_range(
    low: Array, high: Array, block: int, box_count: int, query: Array, threshold: float, squared: bool
) -> int:
    """Returns a bit mask of those of the block's first `box_count` boxes that are within `threshold` of `query`."""
    box_bits = 0
    for lane in range(0, box_count, LANES):
        total = splat(0)
        for j in range(len(query)):
            offset, coordinate = (block * len(query) + j) * BLOCK_SIZE + lane, splat(query[j])
            gap = maximum(maximum(load(low, offset) - coordinate, coordinate - load(high, offset)), splat(0))
            total += gap * gap if squared else gap
        box_bits |= compare_less_equal(total, splat(threshold)) << lane
    return box_bits & _make_low_bit_mask(box_count)


@inline_kernel
def _make_low_bit_mask(bit_count: int) -> int:
    return -1 if bit_count >= BLOCK_SIZE else (1 << bit_count) - 1


@inline_kernel
def _compute_leaf_sums(block: Array, first: Array, second: Array, sums: Array, squared: bool) -> None:
    """Writes the sums of the queries `first` and `second`. Eight accumulators hide the multiply-add latency."""
    for lane in range(0, BLOCK_SIZE, 4 * LANES):
        a = b = c = d = e = f = g = h = splat(0)
        for j in range(len(first)):
            offset, p, q = j * BLOCK_SIZE + lane, splat(first[j]), splat(second[j])
            w, x = load(block, offset), load(block, offset + LANES)
            y, z = load(block, offset + 2 * LANES), load(block, offset + 3 * LANES)
            a, e = a + _compute_term(w - p, squared), e + _compute_term(w - q, squared)
            b, f = b + _compute_term(x - p, squared), f + _compute_term(x - q, squared)
            c, g = c + _compute_term(y - p, squared), g + _compute_term(y - q, squared)
            d, h = d + _compute_term(z - p, squared), h + _compute_term(z - q, squared)
        _store_four_vectors(sums, lane, a, b, c, d)
        _store_four_vectors(sums, BLOCK_SIZE + lane, e, f, g, h)


@inline_kernel
def _store_four_vectors(sums: Array, offset: int, a: Any, b: Any, c: Any, d: Any) -> None:
    store(sums, offset, a)
    store(sums, offset + LANES, b)
    store(sums, offset + 2 * LANES, c)
    store(sums, offset + 3 * LANES, d)


@inline_kernel
def _round_block(points: Array, center: Array, block: Array) -> None:
    """Does `round_coordinates` for one leaf. A stored float32 copy would double the layout's size."""
    limit = np.float32(MAX_COORDINATE)
    for j in range(len(center)):
        offset = center[j]
        for lane in range(BLOCK_SIZE):
            block[j, lane] = min(max(np.float32(points[j, lane] - offset), -limit), limit)


@inline_kernel
def _screen_queue(thresholds: Array, buffers: _ScanBuffers, queue: Array) -> int:
    """Drops the queries that have no row of the block within their squared Euclidean threshold. Returns the new length.

    The expansion |x|^2 - 2 q.x + |q|^2 takes half the operations of the differences, but has a larger rounding error.
    """
    block, queries, sums, last, length = buffers.block, buffers.queries, buffers.sums, len(queue) - 1, 0
    for lane in range(0, BLOCK_SIZE, LANES):
        square = splat(0)
        for j in range(len(block)):
            square += load(block, j * BLOCK_SIZE + lane) * load(block, j * BLOCK_SIZE + lane)
        store(sums, lane, square * splat(-0.5 * buffers.norm_factor))
    for start in range(0, len(queue), 4):
        tile = queue[start], queue[min(start + 1, last)], queue[min(start + 2, last)], queue[min(start + 3, last)]
        vectors = queries[tile[0]], queries[tile[1]], queries[tile[2]], queries[tile[3]]
        a = b = c = d = splat(-np.inf)
        for lane in range(0, BLOCK_SIZE, TILE_LANES):
            low, high = multiply_tile(block, lane, vectors, load(sums, lane), load(sums, lane + LANES))
            a, b = maximum(a, maximum(low[0], high[0])), maximum(b, maximum(low[1], high[1]))
            c, d = maximum(c, maximum(low[2], high[2])), maximum(d, maximum(low[3], high[3]))
        length = _keep_if_in_range(thresholds, buffers, queue, length, tile[0], a, True)
        length = _keep_if_in_range(thresholds, buffers, queue, length, tile[1], b, start + 1 <= last)
        length = _keep_if_in_range(thresholds, buffers, queue, length, tile[2], c, start + 2 <= last)
        length = _keep_if_in_range(thresholds, buffers, queue, length, tile[3], d, start + 3 <= last)
    return length


@inline_kernel
def _keep_if_in_range(
    thresholds: Array, buffers: _ScanBuffers, queue: Array, length: int, query: int, maxima: Any, is_queued: bool
) -> int:
    floor = (buffers.squared_norms[query] - thresholds[query]) * np.float32(0.5)
    if compare_less_equal(splat(floor), maxima) and is_queued:
        queue[length] = query
        return length + 1
    return length


@inline_kernel
def _scan_leaf(layout: BoxLayout, heaps: NeighborHeaps, buffers: _ScanBuffers, leaf: int, queue: Array) -> None:
    """Pushes the leaf's rows that are within a query's threshold onto its heap, for two queries at a time."""
    leaves, block, sums = layout.leaves, buffers.block, buffers.sums
    _round_block(leaves.points[leaf], layout.center, block)
    if buffers.norm_factor and len(queue) >= MIN_SCREENED_QUERIES:
        queue = queue[: _screen_queue(heaps.thresholds, buffers, queue)]
    for i in range(len(queue)):
        query, offset, row_bits = to_runtime_int(queue[i]), i % 2 * BLOCK_SIZE, 0
        if offset == 0:
            first, second = buffers.queries[query], buffers.queries[queue[min(i + 1, len(queue) - 1)]]
            if layout.metric == Metric.EUCLIDEAN:  # A constant compiles one loop per metric, 1.5 times as fast.
                _compute_leaf_sums(block, first, second, sums, True)
            else:
                _compute_leaf_sums(block, first, second, sums, False)
        for lane in range(0, BLOCK_SIZE, LANES):
            row_bits |= compare_less_equal(load(sums, offset + lane), splat(heaps.thresholds[query])) << lane
        row_bits &= leaves.masks[leaf]
        while row_bits:
            lane = count_trailing_zeros(row_bits)
            push_candidate(leaves, heaps, query, leaf * BLOCK_SIZE + lane, np.float64(sums[offset + lane]))
            row_bits &= row_bits - 1


@nonallocating_kernel
def _scan_cell_range(
    layout: BoxLayout, heaps: NeighborHeaps, buffers: _ScanBuffers, probe_mask: Array, first_cell: int
) -> int:
    """Scans the leaves within a query's threshold. Returns the count of (leaf, query) pairs."""
    leaf_queues, queue_lengths, squared = buffers.leaf_queues, buffers.queue_lengths, layout.metric == Metric.EUCLIDEAN
    pair_count = 0
    for cell in range(first_cell, first_cell + len(probe_mask)):
        first_leaf = layout.leaves.leaf_offsets[cell]
        leaf_count = layout.leaves.leaf_offsets[cell + 1] - first_leaf
        for query in range(len(buffers.queries)):
            if probe_mask[cell - first_cell, query]:
                threshold = np.float64(heaps.thresholds[query])
                leaf_bits = _find_boxes_in_range(
                    layout.leaf_low, layout.leaf_high, cell, leaf_count, buffers.queries[query], threshold, squared
                )
                while leaf_bits:
                    leaf = count_trailing_zeros(leaf_bits)
                    leaf_queues[leaf, queue_lengths[leaf]] = query
                    queue_lengths[leaf] += 1
                    leaf_bits &= leaf_bits - 1
        for leaf in range(leaf_count):
            if queue_lengths[leaf] and layout.leaves.masks[first_leaf + leaf]:
                _scan_leaf(layout, heaps, buffers, first_leaf + leaf, leaf_queues[leaf, : queue_lengths[leaf]])
                pair_count += queue_lengths[leaf]
            queue_lengths[leaf] = 0
    return pair_count


@nonallocating_kernel
def _mark_cells_in_range(
    low: Array, high: Array, queries: Array, thresholds: Array, squared: bool, probe_mask: Array
) -> None:
    """Sets `probe_mask[cell, query]` if the cell's bounding box is within the query's threshold."""
    for block in range(len(low)):
        cell_count = min(len(probe_mask) - block * BLOCK_SIZE, BLOCK_SIZE)
        for query in range(len(thresholds)):
            threshold = np.float64(thresholds[query])
            cell_bits = _find_boxes_in_range(low, high, block, cell_count, queries[query], threshold, squared)
            while cell_bits:
                probe_mask[block * BLOCK_SIZE + count_trailing_zeros(cell_bits), query] = True
                cell_bits &= cell_bits - 1


@nonallocating_kernel
def _add_squared_mahalanobis(means: Array, precisions: Array, query_columns: Array, costs: Array) -> None:
    for cell in range(len(means)):
        cell_costs = costs[cell]
        for j in range(len(query_columns)):
            coordinates, mean, precision = query_columns[j], means[cell, j], precisions[cell, j]
            for query in range(len(cell_costs)):
                cell_costs[query] += (coordinates[query] - mean) * (coordinates[query] - mean) * precision


class BoxScanner:
    """The `Scanner` of a box layout."""

    initial_probes, cost_unit, score_offset = 2, 1.0, 0.0

    def __init__(self, layout: BoxLayout, queries: Array, k: int) -> None:
        self.layout, self.cycle_count, width = layout, 0.0, queries.shape[1]
        l1_norms = np.abs(queries - layout.center).sum(1)
        # The absolute term covers differences whose squares underflow in float32.
        error_bounds = np.where(l1_norms < MAX_UNCLIPPED_DISTANCE, 2 * FLOAT32_EPSILON * l1_norms + 1e-17, np.inf)
        self.heaps = NeighborHeaps.from_queries(layout.metric, queries, k, error_bounds, (width + 8) * FLOAT32_EPSILON)
        rounded = round_coordinates(queries, layout.center)
        magnitude = max(np.abs(rounded).max(), -layout.cell_low.min(), layout.cell_high.max())
        is_screened = layout.metric == Metric.EUCLIDEAN and magnitude < MAX_SCREENED_COORDINATE
        norm_factor = 1 - 4 * (width + 8) * FLOAT32_EPSILON if is_screened else 0.0
        self.buffers = _ScanBuffers(
            rounded,
            np.empty((BLOCK_SIZE, len(queries)), np.uint32),
            np.zeros(BLOCK_SIZE, np.int64),
            allocate_aligned_zeros(width * BLOCK_SIZE).reshape(width, BLOCK_SIZE),
            allocate_aligned_zeros(2 * BLOCK_SIZE),
            norm_factor,
            (np.square(rounded, dtype=np.float64).sum(1) * norm_factor - UNDERFLOW_SLACK).astype(np.float32),
        )
        self.cell_spreads = layout.log_volumes
        # -2 ln of each cell's row density at each query, plus a constant.
        self.cell_costs = np.repeat(layout.log_volumes[:, None], len(queries), axis=1)
        _add_squared_mahalanobis(layout.means, layout.precisions, self.buffers.queries.T.copy(), self.cell_costs)

    def find_cells_in_range(self) -> Array:
        layout, probe_mask = self.layout, np.zeros(self.cell_costs.shape, bool)
        squared = layout.metric == Metric.EUCLIDEAN
        _mark_cells_in_range(
            layout.cell_low, layout.cell_high, self.buffers.queries, self.heaps.thresholds, squared, probe_mask
        )
        return probe_mask

    def scan_cells(self, probe_mask: Array, first_cell: int) -> None:
        pair_count = _scan_cell_range(self.layout, self.heaps, self.buffers, probe_mask, first_cell)
        self.cycle_count += pair_count * self.buffers.block.size * CYCLES_PER_TERM
