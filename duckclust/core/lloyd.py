"""Nearest centers, and the local searches of Lloyd and Hartigan."""

from functools import partial
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.blocks import BLOCK_SIZE, fill_nearest_centers, fill_squared_distances
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import kernel, nonallocating_kernel, reduction_kernel, to_runtime_int
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.task_context import get_task_context

# Work is counted in rows x centers x dimensions.
WORK_PER_TASK = 4_000_000  # On the order of a millisecond, which outweighs the dispatch to a thread.
WORK_PER_CANCELLATION_CHECK = 20 * WORK_PER_TASK  # Tens of milliseconds between checks.
MAX_ITERATIONS = 300  # scikit-learn's default; TOLERANCE usually stops far earlier.
TOLERANCE = 1e-6  # The relative SSQ gain below which further iterations move almost no row.
_RUNNING, _CONVERGED, _HAS_EMPTY_CLUSTER = range(3)


class Clustering(NamedTuple):
    centers: Array
    labels: Array
    ssq: float


class _LloydState(NamedTuple):
    centers: Array
    labels: Array
    squares: Array  # Of each row's distance to its center.
    has_moved: Array  # For each center, in the latest iteration.
    order: Array  # This and the next are those of `_sort_by_label`.
    offsets: Array

    @classmethod
    def from_centers(cls, points: Array, centers: Array) -> _LloydState:
        buffers = np.empty(len(centers), bool), np.empty(len(points), np.int64), np.empty(len(centers) + 2, np.int64)
        return cls(centers, *find_nearest_centers(points, centers), *buffers)


@kernel
def _fill_nearest_for_rows(points: Array, centers: Array, labels: Array, squares: Array) -> None:
    """On entry, `labels` holds each row's excluded center, or -1."""
    block, scratch = np.empty((points.shape[1], BLOCK_SIZE)), np.empty(BLOCK_SIZE)
    excluded = np.empty(BLOCK_SIZE, np.int64)
    for start in range(0, len(points), BLOCK_SIZE):
        row_count = min(BLOCK_SIZE, len(points) - start)
        for i in range(row_count):
            excluded[i] = labels[start + i]
            for j in range(points.shape[1]):
                block[j, i] = points[start + i, j]
        fill_nearest_centers(block, row_count, centers, excluded, scratch, squares[start:], labels[start:], 0.0)


def find_nearest_centers(points: Array, centers: Array, excluded: Array | None = None) -> tuple[Array, Array]:
    """Returns each point's nearest center other than `excluded[point]`, and its squared distance.

    A point with a NaN gets -1 and infinity.
    """
    labels, squares = np.full(len(points), -1) if excluded is None else excluded.copy(), np.empty(len(points))
    if len(points) * centers.size <= WORK_PER_TASK:
        _fill_nearest_for_rows(points, centers, labels, squares)
    else:
        parts = split_range(len(points), max(BLOCK_SIZE, WORK_PER_TASK // centers.size))
        parallel_map(lambda part: _fill_nearest_for_rows(points[part], centers, labels[part], squares[part]), parts)
    return labels, squares


@nonallocating_kernel
def _add_weighted_rows(points: Array, weights: Array, labels: Array, sums: Array, total_weights: Array) -> None:
    for i in range(len(points)):
        label, weight = labels[i], weights[i]
        total_weights[label] += weight
        for j in range(points.shape[1]):
            sums[label, j] += weight * points[i, j]


def compute_group_sums(points: Array, weights: Array, labels: Array, k: int) -> tuple[Array, Array]:
    """Returns the weighted sum and the total weight of each of k groups."""
    sums, total_weights = np.zeros((k, points.shape[1])), np.zeros(k)
    _add_weighted_rows(points, weights, labels, sums, total_weights)
    return sums, total_weights


def compute_group_means(points: Array, weights: Array, labels: Array, k: int) -> Array:
    """Returns the weighted mean of each of k groups; zero for an empty one."""
    sums, total_weights = compute_group_sums(points, weights, labels, k)
    return sums / np.maximum(total_weights, 1e-300)[:, None]


@nonallocating_kernel
def _sort_by_label(labels: Array, order: Array, offsets: Array) -> bool:
    """A counting sort. Cluster c's rows become `order[offsets[c] : offsets[c + 1]]`. Returns whether one has none."""
    has_empty_cluster = False
    for cluster in range(len(offsets)):
        offsets[cluster] = 0
    for label in labels:
        offsets[label + 2] += 1
    for cluster in range(2, len(offsets)):
        has_empty_cluster |= offsets[cluster] == 0
        offsets[cluster] += offsets[cluster - 1]
    for row in range(len(labels)):
        order[offsets[labels[row] + 1]] = row
        offsets[labels[row] + 1] += 1
    return has_empty_cluster


@kernel
def _reassign_cluster_range(points: Array, state: _LloydState, start: int, stop: int) -> None:
    """Relabels the members of clusters `start` to `stop`.

    Another center is tested only if it or the cluster's center has moved, and if it lies within twice the distance
    of the cluster's farthest member (the triangle inequality).
    """
    centers, labels, squares, has_moved, order, offsets = state
    block, scratch = np.empty((points.shape[1], BLOCK_SIZE)), np.empty(BLOCK_SIZE)
    min_squares, block_labels = np.empty(BLOCK_SIZE), np.empty(BLOCK_SIZE, np.int64)
    center_squares, transposed = np.empty(len(centers)), np.empty((points.shape[1], len(centers)))
    for other in range(len(centers)):
        for j in range(points.shape[1]):
            transposed[j, other] = centers[other, j]
    for cluster in range(start, stop):
        fill_squared_distances(transposed, len(centers), centers, cluster, center_squares)
        if not has_moved[cluster]:
            squared_radius, nearest_moved_square = 0.0, np.inf
            for index in range(offsets[cluster], offsets[cluster + 1]):
                squared_radius = max(squared_radius, squares[order[index]])
            for other in range(len(centers)):
                nearest_moved_square = min(nearest_moved_square, center_squares[other] if has_moved[other] else np.inf)
            if nearest_moved_square > 4 * squared_radius:
                continue
        for block_start in range(offsets[cluster], offsets[cluster + 1], BLOCK_SIZE):
            row_count, squared_radius = min(BLOCK_SIZE, offsets[cluster + 1] - block_start), 0.0
            for i in range(row_count):
                row, block_labels[i] = order[block_start + i], cluster
                for j in range(points.shape[1]):
                    block[j, i] = points[row, j]
            fill_squared_distances(block, row_count, centers, cluster, min_squares)
            for i in range(row_count):
                squared_radius = max(squared_radius, min_squares[i])
            for other in range(len(centers)):
                is_within_reach = center_squares[other] <= 4 * squared_radius and other != cluster
                if is_within_reach and (has_moved[cluster] or has_moved[other]):
                    fill_squared_distances(block, row_count, centers, other, scratch)
                    for i in range(row_count):
                        is_closer = scratch[i] < min_squares[i]
                        min_squares[i] = scratch[i] if is_closer else min_squares[i]
                        block_labels[i] = other if is_closer else block_labels[i]
            for i in range(row_count):
                squares[order[block_start + i]], labels[order[block_start + i]] = min_squares[i], block_labels[i]


@kernel
def _run_iterations(
    points: Array, weights: Array, state: _LloydState, previous_ssq: float, tolerance: float, count: int
) -> tuple[int, float]:
    """Returns the status, and the latest SSQ. A `count` of 0 moves the centers once, and reassigns no row."""
    centers, labels, squares, has_moved, order, offsets = state
    sums, total_weights = np.empty(centers.shape), np.empty(len(centers))
    for _ in range(count + (count == 0)):
        if _sort_by_label(labels, order, offsets):
            return _HAS_EMPTY_CLUSTER, previous_ssq
        ssq, moved_count = 0.0, 0
        for row in range(len(points)):
            ssq += weights[row] * squares[row]
        if not ssq < previous_ssq * (1 - tolerance):
            return _CONVERGED, ssq
        for cluster in range(len(centers)):
            total_weights[cluster], has_moved[cluster] = 0.0, False
            for j in range(centers.shape[1]):
                sums[cluster, j] = 0.0
        _add_weighted_rows(points, weights, labels, sums, total_weights)
        for cluster in range(len(centers)):
            for j in range(centers.shape[1]):
                mean = sums[cluster, j] / total_weights[cluster] if total_weights[cluster] else 0.0
                has_moved[cluster], centers[cluster, j] = has_moved[cluster] | (mean != centers[cluster, j]), mean
            moved_count += has_moved[cluster]
        if not moved_count:
            return _CONVERGED, ssq
        if count:
            _reassign_cluster_range(points, state, to_runtime_int(0), len(centers))
        previous_ssq = ssq
    return _RUNNING, previous_ssq


def _move_empty_clusters(points: Array, weights: Array, state: _LloydState) -> _LloydState:
    """Moves them to the points of highest cost, or drops them if every point lies on a center."""
    is_used = np.bincount(state.labels, minlength=len(state.centers)) > 0
    costliest = np.argsort(-weights * state.squares, kind="stable")[: (~is_used).sum()]
    centers = np.vstack([state.centers[is_used], points[costliest[state.squares[costliest] > 0]]])
    return _LloydState.from_centers(points, centers)


def run_lloyd(points: Array, weights: Array, centers: Array, tolerance: float = TOLERANCE) -> Clustering:
    """Runs Lloyd's iterations. No cluster ends empty, and each label is the nearest center."""
    points, weights = np.ascontiguousarray(points, np.float64), np.ascontiguousarray(weights, np.float64)
    state, work = _LloydState.from_centers(points, np.array(centers, np.float64, order="C")), points.size * len(centers)
    is_serial = work <= WORK_PER_TASK or get_task_context().thread_count == 1
    batch_size = WORK_PER_CANCELLATION_CHECK // max(work, 1) if is_serial else 0
    ssq, remaining_count = np.inf, MAX_ITERATIONS
    while True:
        raise_if_cancelled()
        count = min(batch_size, remaining_count)
        # No iteration can gain the fraction 1, so that tolerance ends the search.
        status, ssq = _run_iterations(points, weights, state, ssq, float(tolerance if remaining_count else 1), count)
        if status == _CONVERGED:
            return Clustering(state.centers, state.labels, ssq)
        if status == _HAS_EMPTY_CLUSTER:
            state = _move_empty_clusters(points, weights, state)
            continue
        if not count:
            parts = split_range(len(state.centers), -(-len(state.centers) // 16))
            parallel_map(partial(_reassign_part, points, state), parts)
        remaining_count -= count or 1


def _reassign_part(points: Array, state: _LloydState, clusters: slice) -> None:
    _reassign_cluster_range(points, state, clusters.start, clusters.stop)


@reduction_kernel
def _run_hartigan_sweep(points: Array, weights: Array, centers: Array, total_weights: Array, labels: Array) -> int:
    """Moves each row to the cluster that lowers the SSQ most, counting the shift of both centers.

    Returns the number of rows moved.
    """
    move_count = 0
    for i in range(len(points)):
        assigned, weight = labels[i], weights[i]
        best, min_cost = assigned, np.inf
        if total_weights[assigned] <= weight * (1 + 1e-6):
            continue
        for c in range(len(centers)):
            square = 0.0
            for j in range(points.shape[1]):
                square += (points[i, j] - centers[c, j]) * (points[i, j] - centers[c, j])
            cost = square * total_weights[c] / (total_weights[c] + weight * (1 - 2 * (c == assigned)))
            if cost < min_cost:
                best, min_cost = c, cost
        if best != assigned:
            labels[i], move_count = best, move_count + 1
            for c, change in ((assigned, -weight), (best, weight)):
                total_weights[c] += change
                for j in range(points.shape[1]):
                    centers[c, j] += (points[i, j] - centers[c, j]) * change / total_weights[c]
    return move_count


def run_lloyd_and_hartigan(
    points: Array, weights: Array, centers: Array, tolerance: float, max_sweeps: int
) -> Clustering:
    """Runs Lloyd's iterations, then up to `max_sweeps` of Hartigan's method, which can leave their local optimum."""
    clustering = run_lloyd(points, weights, centers, tolerance)
    if not max_sweeps:
        return clustering
    sums, total_weights = compute_group_sums(points, weights, clustering.labels, len(clustering.centers))
    centers, sweep_count = sums / np.maximum(total_weights, 1e-300)[:, None], 0
    while sweep_count < max_sweeps and _run_hartigan_sweep(points, weights, centers, total_weights, clustering.labels):
        sweep_count += 1
    return run_lloyd(points, weights, centers, tolerance) if sweep_count else clustering


def compute_assigned_squared_distances(points: Array, clustering: Clustering) -> Array:
    """Returns each point's squared distance to its assigned center."""
    residuals = points - clustering.centers[clustering.labels]
    return np.einsum("ij,ij->i", residuals, residuals)
