"""Weighted fuzzy c-means. `m` is the fuzzifier."""

import numpy as np

from duckclust.core import Array
from duckclust.core.blocks import BLOCK_SIZE, fill_squared_distances, transpose_into_blocks
from duckclust.core.jit import kernel, reduction_kernel
from duckclust.core.lloyd import WORK_PER_TASK, find_nearest_centers, run_lloyd
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.progress import track_progress
from duckclust.core.seeding import draw_coreset

MIN_ITERATIONS = 30  # The iteration limit of a large problem: refines a k-means start even past `MAX_WORK`.
MAX_ITERATIONS = 2000  # The iteration limit of a small problem: ends a fit that converges slowly.
MAX_WORK = 10_000_000_000  # Bounds a fit's time. In rows x centers x dimensions, over all iterations.
MAX_INTEGER_EXPONENT = 20  # Integer powers up to this use repeated multiplication, which vectorizes; pow does not.
# From 2 downward. Each gives an integer exponent 1 / (m - 1), and so takes the fast path.
CANDIDATE_FUZZIFIERS = tuple(1 + 1 / exponent for exponent in (1, 2, 3, 4, 5, 8, 10, 20))
TRIAL_CORESET_SIZE = 4096  # Trades the accuracy of each candidate's trial fit for its time.
TRIAL_ROWS_PER_CENTER = 40  # Enlarges the coreset for a large k, so that each center has rows to average.
TRIAL_TOLERANCE = 1e-3  # Loose, because a trial only has to show whether centers collapse.
MAX_SSQ_RATIO = 1.5  # Over the SSQ of k-means. Higher values accept centers that lie further from their groups.


@kernel
def _fill_affinities(block: Array, centers: Array, m: float, ratios: Array, affinities: Array, totals: Array) -> None:
    """Fills `ratios[c, i]` with row i's minimum squared distance over its squared distance to center c, `affinities`
    with `ratios ** (1 / (m - 1))`, and `totals` with each row's sum of affinities.

    A membership is an affinity over the row's total. Ratios are at most 1, so their powers cannot overflow.
    """
    exponent = 1 / (m - 1)
    integer_exponent = int(min(exponent + 0.5, MAX_INTEGER_EXPONENT))
    min_squares = np.empty(BLOCK_SIZE)
    for i in range(BLOCK_SIZE):
        min_squares[i], totals[i] = np.inf, 0.0
    for c in range(len(centers)):
        fill_squared_distances(block, len(min_squares), centers, c, ratios[c])
        for i in range(BLOCK_SIZE):
            min_squares[i] = ratios[c, i] if ratios[c, i] < min_squares[i] else min_squares[i]
    for c in range(len(centers)):
        ratio, affinity = ratios[c], affinities[c]
        for i in range(BLOCK_SIZE):
            ratio[i] = affinity[i] = 1.0 if ratio[i] == 0 else min_squares[i] / ratio[i]
        if integer_exponent and abs(exponent - integer_exponent) < 1e-12:
            for _ in range(integer_exponent - 1):
                for i in range(BLOCK_SIZE):
                    affinity[i] *= ratio[i]
        else:
            for i in range(BLOCK_SIZE):
                affinity[i] **= exponent
        for i in range(BLOCK_SIZE):
            totals[i] += affinity[i]


@kernel
def _fill_memberships(blocks: Array, centers: Array, m: float, memberships: Array) -> None:
    ratios, affinities = np.empty((len(centers), BLOCK_SIZE)), np.empty((len(centers), BLOCK_SIZE))
    totals = np.empty(BLOCK_SIZE)
    for b in range(len(blocks)):
        _fill_affinities(blocks[b], centers, m, ratios, affinities, totals)
        for i in range(min(BLOCK_SIZE, len(memberships) - b * BLOCK_SIZE)):
            for c in range(len(centers)):
                memberships[b * BLOCK_SIZE + i, c] = affinities[c, i] / totals[i]


def compute_memberships(points: Array, centers: Array, m: float) -> Array:
    """Returns a points x centers matrix whose rows sum to 1. A point with a missing feature gets NaN."""
    memberships = np.empty((len(points), len(centers)))
    _fill_memberships(transpose_into_blocks(points), np.ascontiguousarray(centers), m, memberships)
    return memberships


def compute_partial_memberships(points: Array, centers: Array, m: float) -> Array:
    """Like `compute_memberships`, but uses the features that each point has. A point without any gets NaN."""
    memberships = compute_memberships(points, centers, m)
    if len(incomplete_rows := np.flatnonzero(np.isnan(memberships[:, 0]))):
        masks, mask_indices = np.unique(np.isfinite(points[incomplete_rows]), axis=0, return_inverse=True)
        for index in np.flatnonzero(masks.any(1)):
            rows, mask = incomplete_rows[mask_indices == index], masks[index]
            memberships[rows] = compute_memberships(np.ascontiguousarray(points[rows][:, mask]), centers[:, mask], m)
    return memberships


def compute_membership_range(points: Array, centers: Array, m: float) -> tuple[Array, Array]:
    """Returns each point's minimum and maximum membership, without allocating the full matrix."""
    parts = split_range(len(points), max(BLOCK_SIZE, WORK_PER_TASK // (centers.size + 4 * len(centers))))

    def compute_part_range(part: slice) -> Array:
        memberships = compute_memberships(points[part], centers, m).T.copy()
        return np.stack([memberships.min(0), memberships.max(0)])

    minimums, maximums = np.hstack(parallel_map(compute_part_range, parts))
    return minimums, maximums


@reduction_kernel
def _accumulate_center_sums(blocks: Array, weights: Array, centers: Array, m: float, sums: Array) -> None:
    """Adds each row to `sums[c]` with the coefficient weight * membership ** m. The last column sums coefficients."""
    ratios, affinities = np.empty((len(centers), BLOCK_SIZE)), np.empty((len(centers), BLOCK_SIZE))
    totals = np.empty(BLOCK_SIZE)
    for b in range(len(blocks)):
        block = blocks[b]
        _fill_affinities(block, centers, m, ratios, affinities, totals)
        if m == 2:
            for i in range(BLOCK_SIZE):
                totals[i] = weights[b, i] / (totals[i] * totals[i])
        else:
            for i in range(BLOCK_SIZE):
                totals[i] = weights[b, i] * totals[i] ** -m
        for c in range(len(centers)):
            coefficients, total = ratios[c], 0.0
            for i in range(BLOCK_SIZE):
                coefficients[i] *= affinities[c, i] * totals[i]  # affinity ** m equals affinity * ratio.
                total += coefficients[i]
            sums[c, len(block)] += total
            for j in range(len(block)):
                total = 0.0
                for i in range(BLOCK_SIZE):
                    total += coefficients[i] * block[j, i]
                sums[c, j] += total


def compute_cmeans_step(points: Array, weights: Array, centers: Array, m: float) -> Array:
    """Returns the centers after one iteration."""
    return fit_cmeans(points, weights, centers, m, tolerance=np.inf)


def fit_cmeans(points: Array, weights: Array, centers: Array, m: float, tolerance: float) -> Array:
    """Iterates from `centers` until no coordinate moves by more than `tolerance` times the points' mean absolute
    deviation, and returns the final centers."""
    origin = points.mean(0)
    blocks, block_weights = transpose_into_blocks(points - origin), transpose_into_blocks(weights)
    centers = centers - origin
    absolute_tolerance = tolerance if np.isinf(tolerance) else tolerance * np.abs(points - origin).mean()
    parts = split_range(len(blocks), max(WORK_PER_TASK // (4 * BLOCK_SIZE * centers.size), len(blocks) // 16))

    def compute_part_sums(part: slice) -> Array:
        sums = np.zeros((len(centers), len(origin) + 1))
        _accumulate_center_sums(blocks[part], block_weights[part], centers, m, sums)
        return sums

    iteration_limit = int(np.clip(MAX_WORK // (len(points) * centers.size), MIN_ITERATIONS, MAX_ITERATIONS))
    for _ in track_progress(range(iteration_limit), "fuzzy c-means"):
        sums = np.sum(parallel_map(compute_part_sums, parts), axis=0) if len(parts) > 1 else compute_part_sums(parts[0])
        previous_centers = centers
        centers = np.divide(sums[:, :-1], sums[:, -1:], out=centers.copy(), where=sums[:, -1:] > 0)
        if np.abs(centers - previous_centers).max() <= absolute_tolerance:
            break
    return centers + origin


def compute_neighbor_distances(centers: Array) -> Array:
    """Returns each center's distance to the nearest other center."""
    return np.sqrt(find_nearest_centers(centers, centers, excluded=np.arange(len(centers)))[1])


def choose_fuzzifier(points: Array, weights: Array, initial_centers: Array, seed: int) -> float:
    """Returns the largest candidate m whose centers keep half the separation of k-means and a similar SSQ, or else
    the smallest candidate."""
    k = len(initial_centers)
    points, weights = draw_coreset(points, weights, max(TRIAL_CORESET_SIZE, TRIAL_ROWS_PER_CENTER * k), k, seed)
    baseline = run_lloyd(points, weights, initial_centers)
    for m in CANDIDATE_FUZZIFIERS:
        centers = fit_cmeans(points, weights, baseline.centers, m, TRIAL_TOLERANCE)
        is_separated = (compute_neighbor_distances(centers) >= compute_neighbor_distances(baseline.centers) / 2).all()
        if not baseline.ssq or (
            is_separated and (weights * find_nearest_centers(points, centers)[1]).sum() <= MAX_SSQ_RATIO * baseline.ssq
        ):
            break
    return m
