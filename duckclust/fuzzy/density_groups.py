"""Partitions a batch into groups that are separated by regions of low density. Distances are in deviations."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.lloyd import compute_group_means, compute_group_sums, find_nearest_centers, run_lloyd
from duckclust.core.seeding import draw_initial_centers
from duckclust.fuzzy.extents import NORMAL_DEVIATION_RATIO, compute_norms, compute_quantiles, group_indices_by_label

# The distance between two groups' means, over the sum of their deviations along that direction. The halves of a normal
# group give 1.3, those of a uniform one 1.6, and two normal groups that are 4 deviations apart give 2.1.
MIN_SEPARATION = 2.0
DEVIATION_PRIOR_WEIGHT = 2.0  # In rows. Shrinks a deviation toward 1, since a few rows estimate it poorly.
EXTRA_SUBCLUSTERS = 8  # Beyond one per class, which may have moved: for new groups and noise.
MAX_SUBCLUSTERS = 48  # Bounds the number of merges, each of which scans all points.
SUBCLUSTER_TOLERANCE = 1e-2  # Loose, because subclusters are merged afterward.
OUTLIER_DISTANCE_RATIO = 3  # Over a subcluster's median distance, or over 1 if that is more: a three-sigma rule.


class DensityGroups(NamedTuple):
    """The first groups are those of the existing classes. Groups may be empty."""

    row_indices: list[Array]
    centers: Array
    weights: Array


def split_and_merge_groups(
    points: Array, weights: Array, positions: Array, is_outside: Array, seed: int
) -> DensityGroups:
    """Splits `points[is_outside]` into subclusters by k-means, then merges subclusters with each other and with the
    classes at `positions` while their separation is below `MIN_SEPARATION`."""
    class_count = len(positions)
    subcluster_count = min(class_count + EXTRA_SUBCLUSTERS, MAX_SUBCLUSTERS, int(is_outside.sum()) // 4 + 1)
    outside_points, outside_weights = points[is_outside], weights[is_outside]
    initial_centers = draw_initial_centers(
        outside_points, outside_weights, subcluster_count, np.random.default_rng(seed)
    )
    subclusters = run_lloyd(outside_points, outside_weights, initial_centers, SUBCLUSTER_TOLERANCE)
    centers = np.vstack([positions, subclusters.centers])
    group_count = len(centers)
    labels, squared_distances = find_nearest_centers(points, centers)

    # Outliers would inflate the deviations, and so hide the separation between groups.
    is_inlier = ~is_outside | (labels >= class_count)
    for indices in group_indices_by_label(labels, group_count)[class_count:]:
        if len(indices):
            median = compute_quantiles(squared_distances[indices], weights[indices], [0.5])[0]
            is_inlier[indices] = squared_distances[indices] <= OUTLIER_DISTANCE_RATIO**2 * max(median, 1)
    inliers = np.flatnonzero(is_inlier)
    points, weights, labels = points[inliers], weights[inliers], labels[inliers]

    while pair := _find_least_separated_pair(points, weights, labels, class_count):
        raise_if_cancelled()
        labels[labels == max(pair)] = min(pair)
    return DensityGroups(
        [inliers[indices] for indices in group_indices_by_label(labels, group_count)],
        compute_group_means(points, weights, labels, group_count),
        np.bincount(labels, weights, group_count),
    )


def _find_least_separated_pair(
    points: Array, weights: Array, labels: Array, class_count: int
) -> tuple[int, int] | None:
    """Returns the labels of the two least separated groups, or None if they reach `MIN_SEPARATION`. Two existing
    classes, whose labels are below `class_count`, are never paired."""
    unique_labels, labels = np.unique(labels, return_inverse=True)
    group_count = len(unique_labels)
    centers, sizes = compute_group_means(points, weights, labels, group_count), np.bincount(labels, weights)[:, None]
    centers, residuals = centers - centers[0], points - centers[labels]
    distances = np.array([compute_norms(centers - center) for center in centers])
    projections = np.einsum("ij,cj->ic", residuals, centers)
    projections = np.abs(projections - projections[np.arange(len(labels)), labels, None])
    projection_sums = compute_group_sums(projections, weights, labels, group_count)[0]
    deviation_sums = NORMAL_DEVIATION_RATIO * projection_sums / np.maximum(distances, 1e-300)
    # deviations[a, b] is that of group a in the direction of group b.
    deviations = (deviation_sums + DEVIATION_PRIOR_WEIGHT) / (np.maximum(sizes - 1, 0) + DEVIATION_PRIOR_WEIGHT)
    # Caps the smaller group's deviation, so that sparse noise is not merged with a dense group inside it.
    deviations = np.where(sizes < sizes.T, np.minimum(deviations, 2 * deviations.T), deviations)
    # In many dimensions, sampling error alone separates the means of small groups, so it is subtracted.
    group_ssq = np.bincount(labels, weights * compute_norms(residuals) ** 2)[:, None]
    squared_errors = (group_ssq + points.shape[1]) / sizes**2
    separations = np.sqrt(np.maximum(distances**2 - squared_errors - squared_errors.T, 0)) / (deviations + deviations.T)

    is_class = unique_labels < class_count
    separations[np.outer(is_class, is_class) | np.eye(group_count, dtype=bool)] = np.inf
    a, b = np.unravel_index(separations.argmin(), separations.shape)
    return (unique_labels[a], unique_labels[b]) if separations[a, b] < MIN_SEPARATION else None
