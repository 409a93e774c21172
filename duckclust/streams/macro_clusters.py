"""CluStream's offline step: the macro-clusters of a window's entries, and their comparison with another window."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures, merge_by_ward_cost
from duckclust.core.kmeans import argsort_descending, fit_kmeans
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.outliers import OutlierScale

REGION_RADIUS_FACTOR = 2.0  # In RMS radii; the same as a micro-cluster's boundary.
# A cluster is in both windows if its region's row fraction in the other is at least this times its own. A lower value
# would match a cluster to noise; a higher one would report a shrinking cluster as deleted.
MIN_RETAINED_RATIO = 0.1
SQUARED_ROUNDING_ERROR = 1e-24  # Relative to a center's square. Lets a cluster of radius 0 match an equal one.
MATCHING_ITERATIONS = 3  # Enough for centers to follow a moved cluster; more would drift where there are no groups.

# A five-point approximation of the standard normal distribution: the means and probabilities of five intervals.
_NORMAL_POINTS = np.array([-2.06, -0.98, 0.0, 0.98, 2.06])
_NORMAL_PROBABILITIES = np.array([0.05, 0.25, 0.4, 0.25, 0.05])


def compute_macro_labels(entries: ClusterFeatures, k: int, seed: int) -> Array:
    """Returns the cluster index of each scaled entry, with 0 for the largest of at most k clusters."""
    return fit_kmeans(entries.mean, entries.n, min(k, len(entries.n)), seed).labels


def compute_rms_radii(features: ClusterFeatures) -> Array:
    """Returns the root mean square distance of each feature's rows from their mean."""
    return np.sqrt(features.scatter.sum(1) / features.n)


def estimate_outlier_scale(entries: ClusterFeatures, centers: Array) -> OutlierScale:
    """Estimates the distribution of the rows' distances to `centers` (one per entry), assuming normal entries."""
    squared_offsets, variances = (entries.mean - centers) ** 2, entries.scatter / entries.n[:, None]
    mean_squares = (squared_offsets + variances).sum(1)
    divisors = np.maximum(mean_squares, 1e-300)
    fractions = variances / divisors[:, None]
    relative_variance = np.einsum("ij,ij->i", fractions, 4 * squared_offsets + 2 * variances) / divisors
    # The cube root of a squared distance is nearly normal (Wilson and Hilferty).
    cube_roots = 1 - relative_variance[:, None] / 9 + np.sqrt(relative_variance / 9)[:, None] * _NORMAL_POINTS
    distances = np.sqrt(mean_squares[:, None] * np.maximum(cube_roots, 0) ** 3)
    return OutlierScale.fit(distances.ravel(), np.outer(entries.n, _NORMAL_PROBABILITIES).ravel())


class WindowComparison(NamedTuple):
    """A window's clusters: first those that the other window lacks, then those that it shares, each by size."""

    labels: Array  # One per entry.
    unshared_count: int
    cluster_count: int
    component_labels: Array  # One per entry: its cluster before the merge to at most k.
    is_other_inside: Array  # One per entry of the other window: whether it is in the region of a cluster.


def compare_windows(
    entries: ClusterFeatures, other_entries: ClusterFeatures, component_count: int, max_k: int, seed: int
) -> WindowComparison:
    """Clusters `entries` and finds which clusters exist in `other_entries`, as at most `max_k` shared and unshared."""
    if not len(entries.n):
        return WindowComparison(
            np.empty(0, np.int64), 0, 0, np.empty(0, np.int64), np.zeros(len(other_entries.n), bool)
        )
    entry_labels = compute_macro_labels(entries, component_count, seed)
    clusters = entries.sum_by_group(entry_labels, entry_labels.max() + 1)

    other_labels, squared_distances = find_nearest_centers(other_entries.mean, clusters.mean)
    rounding_error = SQUARED_ROUNDING_ERROR * (clusters.mean**2).sum(1)
    squared_radii = (REGION_RADIUS_FACTOR * compute_rms_radii(clusters)) ** 2 + rounding_error
    is_inside = squared_distances <= squared_radii[other_labels] + compute_rms_radii(other_entries) ** 2
    other_counts = np.bincount(other_labels[is_inside], other_entries.n[is_inside], len(clusters.n))
    is_shared = other_counts / max(other_entries.n.sum(), 1) >= MIN_RETAINED_RATIO * clusters.n / entries.n.sum()

    merged_labels = np.empty(len(clusters.n), np.int64)
    for mask in (is_shared, ~is_shared):
        _, groups = merge_by_ward_cost(clusters.n[mask], clusters.mean[mask], max_k)
        merged_labels[mask] = np.argsort(argsort_descending(np.bincount(groups, clusters.n[mask])))[groups]
    unshared_count = int(merged_labels[~is_shared].max(initial=-1)) + 1
    labels = (merged_labels + is_shared * unshared_count)[entry_labels]
    return WindowComparison(labels, unshared_count, int(labels.max()) + 1, entry_labels, is_inside)


def match_earlier_entries(
    before: ClusterFeatures, old: WindowComparison, after: ClusterFeatures, new: WindowComparison
) -> Array:
    """Returns, for each entry of `before`, the cluster of `after` that continues it, or -1."""
    labels = np.full(len(before.n), -1)
    if not len(before.n) or not len(after.n):
        return labels
    count = new.component_labels.max() + 1
    centers, component_clusters = after.sum_by_group(new.component_labels, count).mean, np.empty(count, np.int64)
    component_clusters[new.component_labels] = new.labels
    components = find_nearest_centers(before.mean, centers)[0]
    is_matched = old.labels >= old.unshared_count
    # A cluster that has shrunk below MIN_RETAINED_RATIO is shared in the later window only.
    is_matched |= new.is_other_inside & ~np.isin(components, components[is_matched])
    matched, components = before.take(is_matched), components[is_matched]
    for _ in range(MATCHING_ITERATIONS):
        sums = matched.sum_by_group(components, count)
        components = find_nearest_centers(matched.mean, np.where(sums.n[:, None] > 0, sums.mean, centers))[0]
    labels[is_matched] = component_clusters[components]
    return labels


def compute_shifts(before: ClusterFeatures, after: ClusterFeatures) -> Array:
    """Returns the distance between each pair of centers in RMS radii of `before`, or NaN where either is empty."""
    with np.errstate(divide="ignore", invalid="ignore"):
        squared_distances = ((after.mean - before.mean) ** 2).sum(1)
        shifts = np.sqrt(squared_distances) / compute_rms_radii(before)
    shifts[squared_distances <= SQUARED_ROUNDING_ERROR * (after.mean**2).sum(1)] = 0
    return np.where((before.n > 0) & (after.n > 0), shifts, np.nan)
