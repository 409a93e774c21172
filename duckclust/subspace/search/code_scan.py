"""Scans a code layout. The codes bound each row's score from below, and only rows within the threshold are read.

With q and r quantized to Q and R, |q.r - Q.R| <= |q - Q| |r| + |Q| |r - R| by the Cauchy-Schwarz inequality.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel
from duckclust.core.simd import LANES, allocate_aligned_zeros, compare_less_equal, load, splat, store
from duckclust.subspace.bitmaps import count_trailing_zeros
from duckclust.subspace.search.code_layout import (
    MAX_QUERY_NORM,
    MIN_UNIT,
    CodeLayout,
    QueryCodes,
    compute_leaf_products,
)
from duckclust.subspace.search.code_products import (
    LEAF_SIZE,
    TILE_QUERIES,
    get_tile_words,
    row_reduction_kernel,
)
from duckclust.subspace.search.float_products import TILE_LANES, multiply_tile
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.neighbor_heap import FLOAT32_EPSILON, UNDERFLOW_SLACK, NeighborHeaps, push_candidate

DOT_OFFSET = 2.0  # Makes the score of a dot product non-negative.
# With AVX2, for one row and query: a constant, and a part per dimension.
CODE_CYCLES, CODE_CYCLES_PER_TERM = 0.8, 0.025
REFINEMENT_CYCLES, REFINEMENT_CYCLES_PER_TERM = 200, 1.5


class _ScanBuffers(NamedTuple):
    codes: QueryCodes
    cell_costs: Array
    factors: Array  # For each query, what converts a dot product or a squared distance to score space.
    error_bounds: Array  # For each query: 0, or infinity if it is too far away to be encoded.
    queue: Array  # The queries that must scan the current cell.
    floors: Array  # For each of those, the cell's cost minus all float32 rounding errors.
    coefficients: Array  # For each query of the current tile, the factors of the three leaf bounds, and a constant.
    sums: Array


@row_reduction_kernel
def _compute_score(point: Array, query: Array, metric: int, factor: float) -> float:
    total = square = 0.0
    if metric == Metric.EUCLIDEAN:
        for j in range(len(query)):
            total += (point[j] - query[j]) * (point[j] - query[j])
        return total * factor
    if metric == Metric.DOT:
        for j in range(len(query)):
            total += point[j] * query[j]
    else:
        for j in range(len(query)):
            total, square = total + point[j] * query[j], square + np.float64(point[j]) * point[j]
        total /= np.sqrt(square)
    score = 2 - 2 * factor * total
    return score if score > 0 else 0.0


@inline_kernel
def _fill_queue(layout: CodeLayout, thresholds: Array, buffers: _ScanBuffers, cell: int, is_probed: Array) -> int:
    """Queues the probed queries whose threshold reaches the cell's bounding sphere, and returns their count."""
    max_norm, extent = layout.cell_norms[cell, 1], layout.cell_norms[cell, 0] + layout.cell_norms[cell, 1]
    relative_error, length = 2 * (layout.means.shape[1] + 8) * FLOAT32_EPSILON, 0
    for query in range(len(is_probed)):
        if is_probed[query]:
            floor = np.float64(buffers.cell_costs[cell, query]) - UNDERFLOW_SLACK - buffers.error_bounds[query]
            if layout.metric == Metric.DOT:
                floor += DOT_OFFSET - 2 * extent * relative_error - 4 * FLOAT32_EPSILON
                lowest_score = floor - 2 * max_norm
            else:
                floor -= (buffers.codes.bounds[query, 1] + extent) ** 2 * relative_error
                lowest_score = max(np.sqrt(max(floor, 0.0)) - max_norm * (1 + relative_error), 0.0) ** 2
            if lowest_score <= thresholds[query]:
                buffers.queue[length], buffers.floors[length], length = query, floor, length + 1
    return length


@inline_kernel
def _load_tile(thresholds: Array, buffers: _ScanBuffers, start: int, stop: int) -> None:
    """Fills `coefficients` for the queued queries from `start` to `stop`. No row passes the test of an unused entry."""
    for index in range(TILE_QUERIES):
        query, coefficients = buffers.queue[start + index], buffers.coefficients[index]
        step, norm, error = (
            buffers.codes.bounds[query, 0],
            buffers.codes.bounds[query, 1],
            buffers.codes.bounds[query, 2],
        )
        coefficients[0], coefficients[1], coefficients[2] = 2 * step, 2 * error, 2 * (norm + error)
        coefficients[3] = thresholds[query] - buffers.floors[start + index] if start + index < stop else -np.inf


@inline_kernel
def _test_rows(layout: CodeLayout, buffers: _ScanBuffers, leaf: int, index: int) -> int:
    """Returns a bit mask of the leaf's rows whose lower bound is within the threshold of the tile's query `index`."""
    coefficients, bounds, row_bits = buffers.coefficients[np.uintp(index)], layout.leaf_bounds[np.uintp(leaf)], 0
    weight = splat(coefficients[0] * bounds[0])
    limit = splat(coefficients[3] + coefficients[1] * bounds[1] + coefficients[2] * bounds[2])
    for lane in range(0, LEAF_SIZE, LANES):
        bias = load(layout.biases, layout.leaves.first_slots[np.uintp(leaf)] + lane)
        row_bits |= compare_less_equal(bias - weight * load(buffers.sums, index * LEAF_SIZE + lane), limit) << lane
    return row_bits


@inline_kernel
def _refine_tile(
    layout: CodeLayout, points: Array, heaps: NeighborHeaps, buffers: _ScanBuffers, leaf: int, start: int, stop: int
) -> int:
    """Scores the rows that pass `_test_rows`, and returns their count."""
    leaves, read_count = layout.leaves, 0
    for index in range(stop - start):
        query, row_bits = buffers.queue[start + index], _test_rows(layout, buffers, leaf, index) & leaves.masks[leaf]
        while row_bits:
            slot, read_count = leaves.first_slots[leaf] + count_trailing_zeros(row_bits), read_count + 1
            score = _compute_score(points[slot], heaps.queries[query], layout.metric, buffers.factors[query])
            push_candidate(leaves, heaps, query, slot, score)
            buffers.coefficients[index, 3] = heaps.thresholds[query] - buffers.floors[start + index]
            row_bits &= (row_bits - 1) & _test_rows(layout, buffers, leaf, index)
    return read_count


@nonallocating_kernel
def _scan_cell_range(
    layout: CodeLayout,
    points: Array,
    heaps: NeighborHeaps,
    buffers: _ScanBuffers,
    probe_mask: Array,
    first_cell: int,
) -> tuple[int, int]:
    """Returns the count of (leaf, query) pairs that it scanned, and of rows that it read."""
    leaves, pair_count, read_count = layout.leaves, 0, 0
    for cell in range(first_cell, first_cell + len(probe_mask)):
        length = _fill_queue(layout, heaps.thresholds, buffers, cell, probe_mask[cell - first_cell])
        for start in range(0, length, TILE_QUERIES):
            stop = min(start + TILE_QUERIES, length)
            _load_tile(heaps.thresholds, buffers, start, stop)
            words = get_tile_words(buffers.codes.words, buffers.queue[start:])
            for leaf in range(leaves.leaf_offsets[cell], leaves.leaf_offsets[cell + 1]):
                mask = leaves.masks[np.uintp(leaf)]
                if mask:
                    compute_leaf_products(layout, leaf, words, buffers.sums)
                    row_bits, pair_count = 0, pair_count + stop - start
                    for index in range(TILE_QUERIES):
                        row_bits |= _test_rows(layout, buffers, leaf, index)
                    if row_bits & mask:
                        read_count += _refine_tile(layout, points, heaps, buffers, leaf, start, stop)
    return pair_count, read_count


@nonallocating_kernel
def _fill_mean_products(means: Array, query_blocks: Array, products: Array) -> None:
    """`products` has the shape (cells, padded queries)."""
    last, stride = len(means) - 1, products.shape[1]
    for block in range(len(query_blocks)):
        for cell in range(0, len(means), 4):
            cells = cell, min(cell + 1, last), min(cell + 2, last), min(cell + 3, last)
            vectors = means[cells[0]], means[cells[1]], means[cells[2]], means[cells[3]]
            low, high = multiply_tile(query_blocks[block], 0, vectors, splat(0), splat(0))
            for index in range(4):
                store(products, cells[index] * stride + block * TILE_LANES, low[index])
                store(products, cells[index] * stride + block * TILE_LANES + LANES, high[index])


def _compute_cell_costs(layout: CodeLayout, vectors: Array, norms: Array) -> Array:
    """Returns the score of each cell's mean, less DOT_OFFSET for dot, with shape (cells, queries)."""
    padded = np.pad(vectors, [(0, -len(vectors) % TILE_LANES), (0, 0)])
    blocks = allocate_aligned_zeros(padded.size).reshape(-1, padded.shape[1], TILE_LANES)
    blocks[:] = -2 * padded.reshape(-1, TILE_LANES, padded.shape[1]).transpose(0, 2, 1)
    products = np.empty((len(layout.means), len(padded)), np.float32)
    _fill_mean_products(layout.means, blocks, products)
    if layout.metric == Metric.DOT:
        return products[:, : len(vectors)].copy()
    costs = products[:, : len(vectors)] + np.square(norms).astype(np.float32)
    costs += np.square(layout.cell_norms[:, :1]).astype(np.float32)
    return costs


class CodeScanner:
    """The `Scanner` of a code layout."""

    initial_probes = 4  # Sets a tight threshold; 1 and 12 were no faster.

    def __init__(self, layout: CodeLayout, queries: Array, k: int) -> None:
        self.layout, self.cycle_count, space, width = layout, 0.0, layout.space, queries.shape[1]
        if layout.metric == Metric.EUCLIDEAN:
            vectors, factors = space.transform(queries), np.full(len(queries), space.unit**-2)
        else:
            norms = np.sqrt(np.einsum("ij,ij->i", queries, queries))
            if layout.metric == Metric.COSINE:
                vectors, factors = space.transform(queries), 1 / norms
            else:
                norms = np.maximum(norms, MIN_UNIT)
                vectors, factors = (queries / norms[:, None]).astype(np.float32), 1 / norms / space.unit
        is_dot, rms_norms = layout.metric == Metric.DOT, layout.cell_norms[:, 2]
        self.cell_spreads, self.cost_unit = (rms_norms, space.unit) if is_dot else (rms_norms**2, space.unit**2)
        self.score_offset = DOT_OFFSET if is_dot else 0.0
        is_too_far = np.abs(vectors).max(1) > MAX_QUERY_NORM / width
        vectors[is_too_far] = 0
        codes = QueryCodes.from_vectors(vectors)
        self.cell_costs = _compute_cell_costs(layout, vectors, codes.bounds[:, 1])
        self.buffers = _ScanBuffers(
            codes,
            self.cell_costs,
            factors,
            np.where(is_too_far, np.inf, 0),
            np.zeros(len(queries) + TILE_QUERIES, np.int64),  # A short tile also multiplies stale entries.
            np.empty(len(queries)),
            np.empty((TILE_QUERIES, 4), np.float32),
            allocate_aligned_zeros(TILE_QUERIES * LEAF_SIZE),
        )
        # A float64 dot product errs in proportion to the norms, not to the distance.
        error = UNDERFLOW_SLACK if layout.metric == Metric.EUCLIDEAN else 8 * (width + 8) * np.finfo(float).eps
        error_bounds = self.buffers.error_bounds + np.sqrt(error)
        self.heaps = NeighborHeaps.from_queries(layout.metric, queries, k, error_bounds, 2 * FLOAT32_EPSILON)

    def find_cells_in_range(self) -> Array:
        return np.ones(self.cell_costs.shape, bool)  # The scan tests each cell against the latest threshold.

    def scan_cells(self, probe_mask: Array, first_cell: int) -> None:
        points = self.layout.leaves.points[:, :, 0]
        pair_count, read_count = _scan_cell_range(self.layout, points, self.heaps, self.buffers, probe_mask, first_cell)
        self.cycle_count += estimate_code_cycles(pair_count * LEAF_SIZE, points.shape[1])
        self.cycle_count += read_count * (REFINEMENT_CYCLES + REFINEMENT_CYCLES_PER_TERM * points.shape[1])


def estimate_code_cycles(row_count: float, width: int) -> float:
    """Returns the cost of bounding the scores of `row_count` rows for one query."""
    return row_count * (CODE_CYCLES + CODE_CYCLES_PER_TERM * width)
