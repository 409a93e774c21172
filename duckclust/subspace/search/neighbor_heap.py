"""Max-heaps of each query's k nearest rows.

Rows are ranked by a non-negative float32 score: the Manhattan distance, or a squared distance for the other metrics.
Only rows that end among the k smallest, or within rounding error of them, get a float64 distance. That is summed in
the order of the dimensions, so results equal a full scan's on any layout.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel
from duckclust.subspace.search.leaves import Leaves, Metric

SLOT_RADIX = 2**31  # A key is `sort_value * SLOT_RADIX + slot`, so that one int64 comparison orders both.
EMPTY_EXACT_KEY = SLOT_RADIX * SLOT_RADIX
EMPTY_APPROXIMATE_KEY = 0x7F80_0000 * SLOT_RADIX + SLOT_RADIX - 1  # 0x7F80_0000 is float32 infinity.
FLOAT32_EPSILON = 2.0**-23
UNDERFLOW_SLACK = 1e-30  # Exceeds any sum of float32 terms that underflow.
MAX_COORDINATE = 1e37  # The difference of two clipped coordinates stays finite in float32, which ends at 3.4e38.
MAX_UNCLIPPED_DISTANCE = MAX_COORDINATE / 4  # A larger distance may involve a clipped coordinate.

# A fused multiply-add would break ties that a full scan has.
unfused_kernel = replace(nonallocating_kernel, options={**nonallocating_kernel.options, "fastmath": False})


class NeighborHeaps(NamedTuple):
    """An approximate and an exact max-heap for each query of a batch."""

    metric: int
    queries: Array
    error_bounds: Array  # The most that rounding can change the distance of which a score is the square, or the value.
    relative_error: float  # The same, as a fraction of that distance.
    thresholds: Array  # A row whose score exceeds this is not among the k nearest.
    approximate_keys: Array  # The sort value is the bit pattern of the score.
    distances: Array
    exact_keys: Array  # Parallel to `distances`. The sort value is the id's rank, so ties go to the lower id.

    @classmethod
    def from_queries(
        cls, metric: int, queries: Array, k: int, error_bounds: Array, relative_error: float
    ) -> NeighborHeaps:
        """Returns empty heaps of capacity `k`."""
        query_count = len(queries)
        heaps = (np.full((query_count, k), sentinel) for sentinel in (EMPTY_APPROXIMATE_KEY, np.inf, EMPTY_EXACT_KEY))
        thresholds = np.full(query_count, np.inf, np.float32)
        return cls(metric, queries, error_bounds, relative_error, thresholds, *heaps)

    @property
    def slots(self) -> Array:
        return self.exact_keys % SLOT_RADIX


def decode_scores(approximate_keys: Array) -> Array:
    return (approximate_keys // SLOT_RADIX).astype(np.int32).view(np.float32).astype(np.float64)


@inline_kernel
def _is_farther(distance: float, key: int, other_distance: float, other_key: int) -> bool:
    return (distance > other_distance) | ((distance == other_distance) & (key > other_key))


@nonallocating_kernel
def _replace_exact_root(distances: Array, keys: Array, heap_size: int, distance: float, key: int) -> None:
    node = 0
    while 2 * node + 1 < heap_size:
        left, right = 2 * node + 1, min(2 * node + 2, heap_size - 1)
        child = left + _is_farther(distances[right], keys[right], distances[left], keys[left])
        if not _is_farther(distances[child], keys[child], distance, key):
            break
        distances[node], keys[node], node = distances[child], keys[child], child
    distances[node], keys[node] = distance, key


@unfused_kernel
def _compute_exact_distance(point: Array, query: Array, metric: int) -> float:
    total = point_square = query_square = 0.0
    if metric == Metric.EUCLIDEAN:
        for j in range(len(query)):
            total += (point[j] - query[j]) * (point[j] - query[j])
        return np.sqrt(total)
    if metric == Metric.MANHATTAN:
        for j in range(len(query)):
            total += abs(point[j] - query[j])
        return total
    for j in range(len(query)):
        total += point[j] * query[j]
        point_square += np.float64(point[j]) * point[j]
        query_square += query[j] * query[j]
    if metric == Metric.DOT:
        return -total
    product = point_square * query_square
    norms = np.sqrt(product) if 1e-300 < product < np.inf else np.sqrt(point_square) * np.sqrt(query_square)
    return 1 - min(max(total / norms, -1.0), 1.0)


@nonallocating_kernel
def _push_exact_distance(leaves: Leaves, heaps: NeighborHeaps, query: int, slot: int) -> None:
    """Computes the row's float64 distance, and inserts it into the exact heap if it is nearer than the root."""
    distances, keys, lane_count = heaps.distances[query], heaps.exact_keys[query], leaves.points.shape[2]
    point = leaves.points[slot // lane_count, :, slot % lane_count]
    distance = _compute_exact_distance(point, heaps.queries[query], heaps.metric)
    key = leaves.id_ranks[slot] * SLOT_RADIX + slot
    if _is_farther(distances[0], keys[0], distance, key):
        _replace_exact_root(distances, keys, len(keys), distance, key)


@inline_kernel
def _decode_score(approximate_key: int) -> Any:
    return np.float64(np.int32(approximate_key // SLOT_RADIX).view(np.float32))


@inline_kernel
def _replace_approximate_root(heap: Array, key: int) -> int:
    """Returns the new root. Always descends to a leaf, which avoids an unpredictable branch."""
    node, last = 0, len(heap) - 1
    while 2 * node < last:
        left, right = np.uintp(2 * node + 1), np.uintp(min(2 * node + 2, last))
        child, child_key = np.intp(left) + (heap[right] > heap[left]), max(heap[left], heap[right])
        heap[np.uintp(node)], key, node = max(child_key, key), min(child_key, key), child
    heap[np.uintp(node)] = key
    return heap[0]


@inline_kernel
def push_candidate(leaves: Leaves, heaps: NeighborHeaps, query: int, slot: int, score: float) -> None:
    """Pushes a row onto the approximate heap. The evicted row goes to the exact heap if it is within the threshold."""
    heap, key = heaps.approximate_keys[query], int(np.float32(score).view(np.int32)) * SLOT_RADIX + slot
    if key < heap[0]:
        key, kth_score = heap[0], _decode_score(_replace_approximate_root(heap, key))
        is_squared = heaps.metric != Metric.MANHATTAN
        # Each rounding error counts twice: for the k-th row, and for a row that may be nearer.
        radius = (np.sqrt(kth_score) if is_squared else kth_score) + 2 * heaps.error_bounds[query]
        radius = radius * (1 + 2 * heaps.relative_error) if radius < MAX_UNCLIPPED_DISTANCE else np.inf
        heaps.thresholds[query] = radius * radius if is_squared else radius
    if _decode_score(key) <= heaps.thresholds[query] and key != EMPTY_APPROXIMATE_KEY:
        _push_exact_distance(leaves, heaps, query, key % SLOT_RADIX)


@nonallocating_kernel
def finalize_heaps(leaves: Leaves, heaps: NeighborHeaps) -> None:
    """Pushes the approximate heaps' rows onto the exact heaps, then sorts those by ascending distance."""
    for query in range(len(heaps.exact_keys)):
        for key in heaps.approximate_keys[query]:
            if key != EMPTY_APPROXIMATE_KEY:
                _push_exact_distance(leaves, heaps, query, key % SLOT_RADIX)
        distances, keys = heaps.distances[query], heaps.exact_keys[query]
        for last in range(len(keys) - 1, 0, -1):
            root = distances[0], keys[0]
            _replace_exact_root(distances, keys, last, distances[last], keys[last])
            distances[last], keys[last] = root
