"""Spherical k-means: centers of unit length that maximize the rows' total cosine similarity."""

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.lloyd import MAX_ITERATIONS, TOLERANCE, compute_group_sums, find_nearest_centers
from duckclust.core.scaling import to_unit_length


def refine_on_sphere(unit_points: Array, weights: Array, centers: Array) -> Array:
    """Runs Lloyd's iterations from `centers`, and normalizes them after each. Drops a center that gets no row."""
    centers, previous_ssq = to_unit_length(centers), np.inf
    centers[np.isnan(centers[:, 0])] = unit_points[0]  # Opposite rows have no mean direction.
    for _ in range(MAX_ITERATIONS):
        raise_if_cancelled()
        labels, squares = find_nearest_centers(unit_points, centers)
        if (ssq := (weights * squares).sum()) >= previous_ssq * (1 - TOLERANCE):
            break
        directions = to_unit_length(compute_group_sums(unit_points, weights, labels, len(centers))[0])
        centers, previous_ssq = np.where(np.isnan(directions), centers, directions), ssq
    return centers[np.unique(labels)]
