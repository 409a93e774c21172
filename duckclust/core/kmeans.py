"""Weighted k-means that gives the same answer at any thread count.

Greedy k-means++ and Lloyd's iterations, then Fritzke's breathing k-means: each cycle adds centers where they lower
the SSQ most, and removes those whose loss raises it least. That relocates centers, which more restarts seldom do.
"""

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import merge_by_ward_cost
from duckclust.core.lloyd import (
    TOLERANCE,
    WORK_PER_TASK,
    Clustering,
    compute_assigned_squared_distances,
    compute_group_means,
    compute_group_sums,
    find_nearest_centers,
    run_lloyd,
    run_lloyd_and_hartigan,
)
from duckclust.core.parallel import parallel_map
from duckclust.core.progress import track_progress
from duckclust.core.seeding import draw_additional_centers, draw_coreset, draw_initial_centers, limit_repetitions

MIN_CORESET_ROWS = 8192  # Restarts run on a coreset; only the final iterations see every point.
CORESET_ROWS_PER_CENTER = 200  # Estimates each center to about 7% of its cluster's standard deviation.
SEARCH_TOLERANCE = 3e-4  # Looser than TOLERANCE, because the search only has to rank its candidates.
MAX_BREATHING_CYCLES = 40  # A time bound; the search usually ends earlier, when its depth reaches 0.
MIN_AGREEING_RESTARTS = 6  # If this many restarts reach the same SSQ, the problem is easy and breathing is skipped.
MIN_MERGED_K = 100  # From here, merging twice as many centers equals greedy k-means++ in SSQ, in half the time.
MAX_MERGE_WORK = 20_000_000  # k squared times the width: tens of milliseconds, which cannot be cancelled.
MIN_SIZE_DIFFERENCE = 6  # In standard errors. A sample then orders two clusters wrongly once in a billion fits.
MAX_SEPARATED_RADIUS = 0.35  # Of the distance to the nearest center. Parts of one group reach 0.5.


def fit_kmeans(points: Array, weights: Array, k: int, seed: int, restart_count: int = 8) -> Clustering:
    """Returns the best of several restarts, improved by breathing, with the largest cluster first."""
    points, weights = np.ascontiguousarray(points, np.float64), np.ascontiguousarray(weights, np.float64)
    sample, sample_weights, coreset_size = points, weights, max(MIN_CORESET_ROWS, CORESET_ROWS_PER_CENTER * k)
    if len(points) > 3 * coreset_size:
        sample, sample_weights = draw_coreset(points, weights, coreset_size, k, seed)
    work, is_merged = 10 * sample.size * k, k >= MIN_MERGED_K and k * k * points.shape[1] <= MAX_MERGE_WORK

    def run_restart(restart: int) -> Clustering:
        draw_centers = _draw_merged_centers if is_merged else draw_initial_centers
        centers = draw_centers(sample, sample_weights, k, np.random.default_rng([seed, restart]))
        return _run_local_search(sample, sample_weights, centers)

    # Dispatching a small task to another thread takes longer than running it.
    is_parallel = work > WORK_PER_TASK
    restarts, results = range(limit_repetitions(restart_count, 10 * work)), list[Clustering]()
    for stop in (1 + is_parallel, MIN_AGREEING_RESTARTS, restart_count):
        batch = restarts[len(results) : stop]
        results += parallel_map(run_restart, batch) if is_parallel else map(run_restart, batch)
        best = min(results, key=lambda clustering: clustering.ssq)
        agreeing_count = sum(clustering.ssq <= best.ssq * (1 + TOLERANCE) for clustering in results)
        if agreeing_count >= MIN_AGREEING_RESTARTS or (batch and _is_well_separated(sample, sample_weights, best)):
            break
    else:
        cycle_count = limit_repetitions(MAX_BREATHING_CYCLES, work // 4 + 1)
        best = _run_breathing(sample, sample_weights, best, cycle_count, np.random.default_rng([seed, restart_count]))
    is_small = sample is points and points.size * k <= WORK_PER_TASK // 8
    best = run_lloyd_and_hartigan(points, weights, best.centers, TOLERANCE, max_sweeps=10 if is_small else 0)
    order = argsort_descending(np.bincount(best.labels, weights))
    return Clustering(best.centers[order], np.argsort(order)[best.labels], best.ssq)


def argsort_descending(sizes: Array) -> Array:
    """Returns the indices from the largest to the smallest size; ties keep their order."""
    return np.argsort(-sizes, kind="stable")


def is_size_order_certain(cluster_numbers: Array, weights: Array, k: int) -> bool:
    """Returns whether the sizes of clusters 1 to k in a weighted sample all differ by more than their error."""
    sizes, variances = (np.bincount(cluster_numbers, weights**power, k + 1)[1:] for power in (1, 2))
    order = np.argsort(sizes)
    errors = np.sqrt(variances[order[1:]] + variances[order[:-1]])
    return bool((np.diff(sizes[order]) > MIN_SIZE_DIFFERENCE * errors).all())


def _draw_merged_centers(points: Array, weights: Array, k: int, random: np.random.Generator) -> Array:
    """Draws twice as many centers by plain k-means++, and merges their clusters by Ward's cost."""
    centers = draw_initial_centers(points, weights, 2 * k, random, greedy=False)
    sums, sizes = compute_group_sums(points, weights, find_nearest_centers(points, centers)[0], len(centers))
    means, sizes = sums[sizes > 0] / sizes[sizes > 0, None], sizes[sizes > 0]
    return compute_group_means(means, sizes, merge_by_ward_cost(sizes, means, k)[1], min(k, len(means)))


def _is_well_separated(points: Array, weights: Array, clustering: Clustering) -> bool:
    """Returns whether no search can do better: each cluster is far from the others for its radius, and merging any two
    would cost more than splitting any could gain."""
    centers, labels, _ = clustering
    if len(centers) < 2:
        return True
    squares = compute_assigned_squared_distances(points, clustering)
    neighbor_squares = find_nearest_centers(centers, centers, np.arange(len(centers)))[1]
    if not (squares <= MAX_SEPARATED_RADIUS**2 * neighbor_squares[labels]).all():
        return False
    # A merge costs at least half the smaller weight times the squared distance.
    min_merge_cost = (np.bincount(labels, weights) * neighbor_squares).min() / 2
    return bool(min_merge_cost > np.bincount(labels, weights * squares).max())


def _run_local_search(points: Array, weights: Array, centers: Array) -> Clustering:
    # Lloyd's iterations converge early where clusters have few rows per dimension.
    is_sparse = len(points) <= 10 * centers.size and points.size * len(centers) <= WORK_PER_TASK
    return run_lloyd_and_hartigan(points, weights, centers, SEARCH_TOLERANCE, max_sweeps=5 if is_sparse else 0)


def _run_breathing(
    points: Array, weights: Array, best: Clustering, cycle_count: int, random: np.random.Generator
) -> Clustering:
    """Adds and removes `depth` centers per cycle. A cycle without a gain lowers `depth`, and 0 ends the search."""
    k = len(best.centers)
    depth = max(min(k, 4), k // 8)
    for _ in track_progress(range(cycle_count), "relocating centers"):
        if not depth or not best.ssq:
            break
        squares = compute_assigned_squared_distances(points, best)
        added = draw_additional_centers(points, weights, squares, depth, random, trial_count=3)
        enlarged = run_lloyd(points, weights, np.vstack([best.centers, added]), 10 * SEARCH_TOLERANCE)
        candidate = _run_local_search(points, weights, _remove_lowest_loss_centers(points, weights, enlarged, k))
        if candidate.ssq > best.ssq * (1 - SEARCH_TOLERANCE):
            depth = depth * 3 // 4
        best = candidate if candidate.ssq < best.ssq else best
    return best


def _remove_lowest_loss_centers(points: Array, weights: Array, clustering: Clustering, k: int) -> Array:
    """Returns the k centers whose removal would raise the SSQ most."""
    centers, labels, _ = clustering
    second_squares = find_nearest_centers(points, centers, labels)[1]
    losses = np.bincount(labels, weights * (second_squares - compute_assigned_squared_distances(points, clustering)))
    # Two adjacent centers each have a low loss, so removing one protects the other.
    neighbors = find_nearest_centers(centers, centers, np.arange(len(centers)))[0]
    is_retained, protected, excess_count = np.ones(len(centers), bool), set(), len(centers) - k
    for center in np.argsort(losses, kind="stable"):
        if excess_count > 0 and center not in protected:
            is_retained[center], excess_count = False, excess_count - 1
            protected.add(neighbors[center])
    return centers[is_retained]
