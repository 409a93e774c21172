"""Crespo and Weber's criteria for change and for the number of classes."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.kmeans import fit_kmeans
from duckclust.core.lloyd import find_nearest_centers
from duckclust.fuzzy.cmeans import compute_membership_range, compute_memberships, compute_neighbor_distances, fit_cmeans

REFIT_TOLERANCE = 1e-6  # Tight, so that strengths differ by class count and not by degree of convergence.


def meets_change_conditions(points: Array, centers: Array, m: float, alpha: float) -> Array:
    """Returns a mask of the points that meet conditions 1 and 2: every membership is within `alpha` of 1/c, and every
    center is further away than half the minimum distance between centers."""
    minimums, maximums = compute_membership_range(points, centers, m)
    is_ambiguous = np.maximum(maximums - 1 / len(centers), 1 / len(centers) - minimums) <= alpha
    return is_ambiguous & (
        np.sqrt(find_nearest_centers(points, centers)[1]) > compute_neighbor_distances(centers).min() / 2
    )


def compute_structure_strength(features: ClusterFeatures, centers: Array, m: float, weight: float) -> float:
    """S(c) = weight log(N / c) + (1 - weight) log(L(1) / L(c)), where L sums memberships times squared distances."""

    def compute_loss(centers: Array) -> float:
        memberships = compute_memberships(features.mean, centers, m)
        losses = (memberships * cdist(features.mean, centers, "sqeuclidean")).sum(1)
        return max((features.n * losses).sum() + features.scatter.sum(), 1e-300)

    accuracy = np.log(compute_loss(np.average(features.mean, 0, features.n)[None])) - np.log(compute_loss(centers))
    return weight * np.log(features.n.sum() / len(centers)) + (1 - weight) * accuracy


def add_centers_by_strength(
    features: ClusterFeatures, centers: Array, m: float, strength_weight: float, max_count: int, seed: int
) -> Array | None:
    """Refits with one more center while the structure strength increases. Returns None if no center is added.

    The result starts with the successors of `centers`, in their order, followed by the new centers.
    """

    def fit_and_score(initial_centers: Array) -> tuple[float, Array]:
        fitted_centers = fit_cmeans(features.mean, features.n, initial_centers, m, REFIT_TOLERANCE)
        return compute_structure_strength(features, fitted_centers, m, strength_weight), fitted_centers

    best_strength, best_centers = fit_and_score(centers)
    while len(best_centers) < max_count:
        strength, candidate = fit_and_score(fit_kmeans(features.mean, features.n, len(best_centers) + 1, seed).centers)
        if strength <= best_strength or len(candidate) == len(best_centers):
            break
        best_strength, best_centers = strength, candidate
    if len(best_centers) == len(centers):
        return None
    successors = linear_sum_assignment(cdist(centers, best_centers, "sqeuclidean"))[1]
    return np.vstack([best_centers[successors], np.delete(best_centers, successors, axis=0)])
