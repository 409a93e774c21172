"""Clusters principal component scores: k-means on each projection, refined by linear discriminant analysis (LDA)."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.agreement import Contingency, compute_adjusted_rand_index
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.k_selection import compute_pairwise_distances
from duckclust.core.kmeans import fit_kmeans
from duckclust.core.lloyd import compute_group_means
from duckclust.core.parallel import parallel_map
from duckclust.ushapelets.preprocessing import MIN_NUISANCE_DEVIATION

SHORT_PROJECTION = 1  # The index in `ScoreSpace.projections` of the one of the shorter shapelets.
RIDGE_FRACTION = 0.2  # Of the mean variance, added to each, so that whitening does not amplify low-variance noise.
MIN_RIDGE_FRACTION = 1e-6  # Of the total variance. Keeps the matrix invertible if each cluster is one point.
MAX_LDA_ITERATIONS = 20  # Bounds the time if the labels oscillate instead of converging.
IMBALANCE_WEIGHT = 2  # Of similar silhouettes, the more even split wins: an uneven one often only isolates a variant.
MAX_IMBALANCE_PENALTY = 0.1  # Small, so that well separated clusters win at any sizes.
AGREEMENT_WEIGHT = 0.1  # A split that several projections find is seldom an artifact, but a finer one may be.
NUISANCE_DISCOUNT = 0.6  # A split by length then loses to one by shape, but not to a split of noise.
NUISANCE_VARIANCE_RANGE = (0.65, 0.9)  # Real shapes differ in length too, and explain up to two thirds of it.
MIN_DISCOUNTED_SILHOUETTE = 0.33  # An alternative below this has too little structure to replace a clear split.
MIN_SINGULAR_VALUE_RATIO = 0.05  # A smaller difference between nuisances is the chance variation of a reading count.


class Clustering(NamedTuple):
    labels: Array
    silhouette: float
    nuisance_dependence: float  # From 0, to 1 if the labels determine a nuisance variable.

    @property
    def penalized_silhouette(self) -> float:
        sizes = np.bincount(self.labels)
        imbalance = float(sizes.var() / sizes.mean() ** 2)
        imbalance_penalty = min(IMBALANCE_WEIGHT * imbalance, MAX_IMBALANCE_PENALTY)
        discounted = self.silhouette * (1 - NUISANCE_DISCOUNT * self.nuisance_dependence)
        return max(discounted, min(self.silhouette, MIN_DISCOUNTED_SILHOUETTE)) - imbalance_penalty


def select_candidate(candidates: list[Clustering]) -> tuple[Clustering, Array]:
    """Returns the best of the clusterings for one k, and its adjusted Rand index with each of the others."""
    agreements = np.zeros((len(candidates), len(candidates)))
    for a, b in combinations(range(len(candidates)), 2):
        table = Contingency.from_labels(candidates[a].labels, candidates[b].labels)
        agreements[a, b] = agreements[b, a] = compute_adjusted_rand_index(table)
    bonuses = AGREEMENT_WEIGHT * agreements.sum(1) / (len(candidates) - 1)
    # One that has fewer clusters than k loses.
    keys = [(c.labels.max(), c.penalized_silhouette + bonus) for c, bonus in zip(candidates, bonuses, strict=True)]
    best = keys.index(max(keys))
    return candidates[best], np.delete(agreements[best], best)


class Discriminant(NamedTuple):
    """The part of LDA that does not depend on the labels."""

    centered: Array
    covariance: Array

    @classmethod
    def from_scores(cls, scores: Array) -> Discriminant:
        centered = scores - scores.mean(0)
        return cls(centered, centered.T @ centered / len(scores))

    def whiten_clusters(self, labels: Array) -> tuple[Array, Array]:
        """Returns a matrix that whitens the regularized within-cluster covariance, and the whitened cluster means."""
        sizes = np.bincount(labels)
        means = compute_group_means(self.centered, np.ones(len(labels)), labels, len(sizes))
        within = self.covariance - means.T * (sizes / len(labels)) @ means
        ridge = (RIDGE_FRACTION * within.trace() + MIN_RIDGE_FRACTION * self.covariance.trace()) / len(within)
        within.flat[:: len(within) + 1] += ridge
        whitening = np.linalg.inv(np.linalg.cholesky(within)).T
        return whitening, means @ whitening


class ScoreSpace(NamedTuple):
    """The training series as points to cluster. Each array has a row for each series."""

    scores: Array
    projections: list[Array]  # Each gives k-means another view of the scores.
    nuisances: Array  # Variables that the clusters should not follow.

    def take(self, rows: Array) -> ScoreSpace:
        return ScoreSpace(self.scores[rows], [points[rows] for points in self.projections], self.nuisances[rows])

    def fit_candidates(self, k: int, seed: int) -> list[Clustering]:
        """Returns the refinement of k-means on each projection."""
        weights = np.ones(len(self.scores))
        return parallel_map(
            lambda points: self.refine_labels(fit_kmeans(points, weights, k, seed).labels), self.projections
        )

    def fit_clustering(self, k: int, seed: int) -> Clustering:
        return select_candidate(self.fit_candidates(k, seed))[0]

    def refine_labels(self, labels: Array) -> Clustering:
        """Alternates LDA and reassignment to the nearest center, which fits elongated clusters."""
        k, rows, new_labels = labels.max() + 1, np.arange(len(labels)), labels
        discriminant = Discriminant.from_scores(self.scores)
        for _ in range(MAX_LDA_ITERATIONS):
            raise_if_cancelled()
            labels, sizes = new_labels, np.bincount(new_labels)
            whitening, centers = discriminant.whiten_clusters(labels)
            points = discriminant.centered @ whitening
            squared_distances = np.vecdot(points, points)[:, None] - points @ (2 * centers.T)
            squared_distances += np.vecdot(centers, centers)
            squared_distances[rows, labels] *= ((sizes / np.maximum(sizes - 1, 1)) ** 2)[labels]  # Leave-one-out.
            new_labels = squared_distances.argmin(1)
            if (new_labels == labels).all() or not np.bincount(new_labels, minlength=k).all():
                break
        to_assigned, squared_distances[rows, labels] = squared_distances[rows, labels].clip(0), np.inf
        to_nearest_other = squared_distances.min(1).clip(1e-9)
        silhouette = np.mean((1 - np.sqrt(to_assigned / to_nearest_other)) * (sizes[labels] > 1))
        return Clustering(labels, silhouette, self._measure_nuisance_dependence(labels, centers))

    def _measure_nuisance_dependence(self, labels: Array, centers: Array) -> float:
        """Returns how far the nuisances determine all clusters, or on average each against a nearby one."""
        if not self.nuisances.size or len(centers) < 2:
            return 0.0
        # The first is the cluster itself. Halves of one shape that differ in length can be far apart, so two count.
        nearest = np.argsort(compute_pairwise_distances(centers), axis=1)[:, 1:3].T
        centered = self.nuisances - self.nuisances.mean(0)
        means = compute_group_means(centered, np.ones(len(labels)), labels, len(centers))
        variances = compute_group_means((centered - means[labels]) ** 2, np.ones(len(labels)), labels, len(centers))
        between = (means - means[nearest]) ** 2 / 4
        pair_fractions = between / (between + (variances + variances[nearest]) / 2 + MIN_NUISANCE_DEVIATION**2)
        pair_dependence = np.mean(np.interp(pair_fractions.max((0, 2)), NUISANCE_VARIANCE_RANGE, [0, 1])[labels])
        # With the squares, a cluster of the shortest and the longest series counts too.
        total_fraction = _compute_explained_fraction(np.hstack([centered, centered**2]), labels)
        return float(max(pair_dependence, np.interp(total_fraction, NUISANCE_VARIANCE_RANGE, [0, 1])))


def _compute_explained_fraction(variables: Array, labels: Array) -> float:
    """Returns the largest between-cluster fraction of the variance of a linear combination of `variables`."""
    basis, singular_values, _ = np.linalg.svd(variables - variables.mean(0), full_matrices=False)
    basis = np.ascontiguousarray(basis[:, singular_values >= MIN_SINGULAR_VALUE_RATIO * singular_values[0]])
    means = compute_group_means(basis, np.ones(len(labels)), labels, labels.max() + 1)
    return float(np.linalg.norm(means * np.sqrt(np.bincount(labels))[:, None], 2) ** 2)
