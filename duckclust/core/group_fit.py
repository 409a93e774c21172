"""Gives each small, distant group a center, even where splitting a large group would lower the SSQ more."""

import numpy as np

from duckclust.core import Array
from duckclust.core.evidence_sample import draw_evidence_sample
from duckclust.core.k_selection import DEFAULT_MAX_K, count_small_groups
from duckclust.core.kmeans import fit_kmeans
from duckclust.core.lloyd import Clustering, compute_assigned_squared_distances, run_lloyd
from duckclust.core.separation import find_separate_groups, get_min_group_count
from duckclust.core.small_groups import MAX_SIZE_RATIO, find_small_groups

MIN_PURITY = 0.8  # A cluster with this fraction of its rows in small groups is theirs already.
MAX_SHARED_SIZE_RATIO = 0.5  # Of the largest cluster. Above MAX_SIZE_RATIO, since that may be a part of its group.
MIN_SQUARED_EXCESS = 12  # In variances of one column. A small group has about 30, and 20 if it pulls its center.


def _may_hide_small_group(points: Array, weights: Array, clustering: Clustering) -> bool:
    """A quick test: small groups without a center of their own share a small cluster, or are far from their center."""
    sizes = np.bincount(clustering.labels, weights)
    if sizes.min() < MAX_SHARED_SIZE_RATIO * sizes.max():
        return True
    squares = compute_assigned_squared_distances(points, clustering)
    threshold = np.partition(squares, len(squares) // 2)[len(squares) // 2] * (1 + MIN_SQUARED_EXCESS / points.shape[1])
    return bool(weights[squares > threshold].sum() / sizes.sum() >= get_min_group_count(len(points)) / len(points) / 2)


def reserve_small_group_centers(points: Array, weights: Array, clustering: Clustering, seed: int) -> Array:
    """Returns the centers of `clustering`, or as many others if it splits one group and misses a small one."""
    if not 1 < (k := len(clustering.centers)) <= DEFAULT_MAX_K:  # More centers reach small groups anyway.
        return clustering.centers
    if not _may_hide_small_group(points, weights, clustering):
        return clustering.centers
    sample = draw_evidence_sample(points, weights, seed)
    labels = clustering.labels[sample.indices]
    groups = find_separate_groups(sample, labels)
    if len(groups.centers) == k or not (is_small := find_small_groups(sample, groups, seed)).any():
        return clustering.centers
    purities = np.bincount(labels, sample.weights * is_small) / np.maximum(np.bincount(labels, sample.weights), 1e-300)
    small_count = count_small_groups(sample.take(is_small), seed)
    large_count = (groups.sizes >= MAX_SIZE_RATIO * groups.sizes.max()).sum()
    if not (purities >= MIN_PURITY).sum() < small_count <= k - large_count:
        return clustering.centers
    centers = [
        fit_kmeans(points[sample.indices[rows]], sample.weights[rows], count, seed).centers
        for rows, count in ((~is_small, k - small_count), (is_small, small_count))
    ]
    refined = run_lloyd(points, weights, np.vstack(centers)).centers
    return refined if len(refined) == k else clustering.centers
