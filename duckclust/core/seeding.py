"""Weighted sampling: initial centers by k-means++, priority samples and coresets."""

import numpy as np

from duckclust.core import Array
from duckclust.core.blocks import BLOCK_SIZE, fill_squared_distances, transpose_into_blocks
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import reduction_kernel, to_runtime_int
from duckclust.core.lloyd import WORK_PER_CANCELLATION_CHECK, find_nearest_centers
from duckclust.core.parallel import split_range

WORK_BUDGET = 2_000_000_000  # On the order of a second: a large problem gets fewer trials, restarts and cycles.
MAX_CORESET_CENTERS = 64  # The coreset's importance scores need only a coarse clustering.


def limit_repetitions(requested_count: int, work_per_repetition: int) -> int:
    """Returns how many of the repetitions fit in WORK_BUDGET; at least 1."""
    return max(1, min(requested_count, WORK_BUDGET // work_per_repetition))


@reduction_kernel
def _draw_center_rows(
    points: Array, blocks: Array, weights: Array, squares: Array, uniforms: Array, center_rows: Array
) -> int:
    """Runs greedy k-means++, with a row of `uniforms` for each center.

    Returns the number of centers drawn, which is lower if every point lies on a center.
    """
    cumulative_costs, scratch = np.empty(len(blocks)), np.empty(BLOCK_SIZE)
    trial_rows, trial_costs = np.empty(uniforms.shape[1], np.int64), np.empty(uniforms.shape[1])
    for step in range(len(uniforms)):
        total = 0.0
        for b in range(len(blocks)):
            for i in range(BLOCK_SIZE):
                total += weights[b, i] * squares[b, i]
            cumulative_costs[b] = total
        if not total > 0:
            return step
        for t in range(len(trial_rows)):
            b, target = 0, uniforms[step, t] * total
            while b < len(blocks) - 1 and cumulative_costs[b] <= target:
                b += 1
            target -= cumulative_costs[b - 1] if b else 0.0
            trial_rows[t], trial_costs[t] = 0, 0.0
            for i in range(BLOCK_SIZE):
                if target >= 0 and weights[b, i] * squares[b, i] > 0:
                    trial_rows[t], target = b * BLOCK_SIZE + i, target - weights[b, i] * squares[b, i]
        for b in range(len(blocks) if len(trial_rows) > 1 else 0):
            for t in range(len(trial_rows)):
                fill_squared_distances(blocks[b], to_runtime_int(BLOCK_SIZE), points, trial_rows[t], scratch)
                cost = 0.0
                for i in range(BLOCK_SIZE):
                    cost += weights[b, i] * (scratch[i] if scratch[i] < squares[b, i] else squares[b, i])
                trial_costs[t] += cost
        best = 0
        for t in range(len(trial_rows)):
            best = t if trial_costs[t] < trial_costs[best] else best
        center_rows[step] = trial_rows[best]
        for b in range(len(blocks)):
            fill_squared_distances(blocks[b], to_runtime_int(BLOCK_SIZE), points, trial_rows[best], scratch)
            for i in range(BLOCK_SIZE):
                squares[b, i] = scratch[i] if scratch[i] < squares[b, i] else squares[b, i]
    return len(uniforms)


def draw_additional_centers(
    points: Array, weights: Array, squares: Array, count: int, random: np.random.Generator, trial_count: int
) -> Array:
    """Draws up to `count` more centers. `squares` holds each point's squared distance to the existing ones."""
    blocked = transpose_into_blocks(points), transpose_into_blocks(weights), transpose_into_blocks(squares)
    uniforms, center_rows, drawn_count = random.random((count, trial_count)), np.empty(count, np.int64), 0
    for part in split_range(count, WORK_PER_CANCELLATION_CHECK // (points.size * trial_count)):
        raise_if_cancelled()
        drawn_count += _draw_center_rows(points, *blocked, uniforms[part], center_rows[part])
    return points[center_rows[:drawn_count]]


def draw_initial_centers(
    points: Array, weights: Array, k: int, random: np.random.Generator, greedy: bool = True
) -> Array:
    """Runs k-means++. Returns fewer than k centers if there are fewer distinct points."""
    points, cumulative_weights = np.ascontiguousarray(points, np.float64), np.cumsum(weights)
    first = points[[np.searchsorted(cumulative_weights, (1 - random.random()) * cumulative_weights[-1])]]
    trial_count = limit_repetitions(2 + int(np.log(k)), points.size * k) if greedy else 1
    squares = find_nearest_centers(points, first)[1]
    return np.vstack([first, draw_additional_centers(points, weights, squares, k - 1, random, trial_count)])


def draw_priority_sample(
    points: Array, weights: Array, size: int, seed: int, importance: Array | float = 1.0
) -> tuple[Array, Array]:
    """Returns at most `size` points and their unbiased weights. A high weight or importance keeps a point."""
    if len(points) <= size:
        return points, weights
    priority = weights * importance / (1 - np.random.default_rng(seed).random(len(points)))
    order = np.argpartition(-priority, size)
    selected = np.sort(order[:size])
    return points[selected], np.maximum(weights, priority[order[size]] / importance)[selected]


def draw_coreset(points: Array, weights: Array, size: int, k: int, seed: int) -> tuple[Array, Array]:
    """Returns a weighted sample on which any k centers have about the same SSQ as on all points.

    It favors distant rows and small groups.
    """
    if len(points) <= size:
        return points, weights
    # A group that these rows miss is far from every center, and is favored for that.
    random, step = np.random.default_rng(seed), len(points) // size
    centers = draw_initial_centers(points[::step], weights[::step], min(k, MAX_CORESET_CENTERS), random, greedy=False)
    labels, squares = find_nearest_centers(points, centers)
    ssq_fractions = squares / ((weights * squares).sum() or 1.0)
    group_fractions = 1 / (len(centers) * np.bincount(labels, weights)).take(labels)
    return draw_priority_sample(points, weights, size, seed, ssq_fractions + group_fractions + 1 / weights.sum())
