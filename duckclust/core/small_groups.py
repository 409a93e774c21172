"""Finds small groups far from the other rows. They hold too little of the SSQ for k-means to give them a center."""

import numpy as np

from duckclust.core import Array
from duckclust.core.evidence_sample import EvidenceSample
from duckclust.core.lloyd import compute_group_means, find_nearest_centers
from duckclust.core.seeding import draw_additional_centers
from duckclust.core.separation import Groups, compute_gap_evidence, get_min_group_count, project_pair

MAX_SIZE_RATIO = 0.2  # Of the largest group. k-means finds a larger group by itself.
MIN_DISTANCE = 5.5  # In deviations of the wider side. A sample of a group 8 deviations away stays above it.
MIN_GAP_EVIDENCE = 3.0  # Low, because the distance already rules out most tails.
SEED_COUNT = 6  # For each round. A further round follows each that finds a group.
FAR_FRACTION = 0.1  # Of the rows. Only these, the farthest from their centers, can be in a small group.
MEAN_SHIFT_STEPS = 3  # A distant group is complete after two.


def find_small_groups(sample: EvidenceSample, groups: Groups, seed: int) -> Array:
    """Returns a mask of the rows in small groups: those of `groups`, and distant ones that it lacks."""
    centers, sizes, row_sizes = groups
    labels, squares = find_nearest_centers(sample.points, centers[sizes >= MAX_SIZE_RATIO * sizes.max()])
    is_small, random = row_sizes < MAX_SIZE_RATIO * sizes.max(), np.random.default_rng(seed)
    min_count, max_weight = get_min_group_count(sample.counts.sum()), MAX_SIZE_RATIO * sizes.max()
    far_count = int((FAR_FRACTION + sizes[sizes < max_weight].sum() / sizes.sum()) * len(labels))
    if far_count < 2:
        return is_small
    far_rows = np.sort(np.argsort(-squares, kind="stable")[:far_count])
    while len(far_rows := far_rows[~is_small[far_rows]]):
        far, far_squares = sample.take(far_rows), squares[far_rows]
        # The weights grow with the distance, but are bounded, so that a few outliers do not take every seed.
        bounded = np.minimum(far_squares, np.sort(far_squares)[-min(int(min_count) + 1, far_count, len(far_rows))])
        seeds = draw_additional_centers(
            far.points, far.weights * (bounded - bounded.min()), bounded, SEED_COUNT, random, 3
        )
        for center in seeds:
            rows = far_rows[_collect_group(far, far_squares, center)]
            rows = rows[~is_small[rows]]
            if sample.counts[rows].sum() >= min_count and sample.weights[rows].sum() < max_weight:
                is_neighbor = (labels == np.bincount(labels[rows]).argmax()) & ~is_small
                is_neighbor[rows] = False
                is_small[rows] = is_neighbor.any() and _is_distant(sample.take(is_neighbor), sample.take(rows))
        if not is_small[far_rows].any():
            break
    return is_small


def _collect_group(far: EvidenceSample, squares: Array, center: Array) -> Array:
    """Moves a new center to the mean of the rows that it takes from the fixed centers, and returns those rows."""
    for _ in range(MEAN_SHIFT_STEPS):
        is_member = find_nearest_centers(far.points, center[None])[1] < squares
        center = compute_group_means(far.points, far.weights, is_member.astype(np.int64), 2)[1]
    return is_member


def _is_distant(neighbor: EvidenceSample, group: EvidenceSample) -> bool:
    low, high = project_pair(neighbor, group)
    if high.mean() - low.mean() < MIN_DISTANCE * max(low.std(), high.std()):
        return False
    # One row of either side may lie in the gap.
    low, high = np.sort(low)[: max(len(low) - 1, 1)], np.sort(high)[len(high) > 9 :]
    return compute_gap_evidence(high, group.counts.sum(), high[0] - low[-1]) > MIN_GAP_EVIDENCE
