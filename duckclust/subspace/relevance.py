"""The true and approximate relevance of a cluster to a query (Sudos 2012), within the cluster's subspace."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from duckclust.core import Array

MEMBER_SAMPLE_SIZE = 200  # Cost is quadratic in this; a correlation over 200 points has a standard error up to 0.07.
RELATIVE_TOLERANCE = 1e-9  # Well above float64 rounding error, and too small to affect a ranking.


class ClusterMembers(NamedTuple):
    """A cluster's rows, in random order, so that any slice is a sample."""

    points: Array
    metric: str

    def compute_distances(self, queries: Array) -> Array:
        """Returns the distance from each query to each sampled member."""
        metric = "cityblock" if self.metric == "manhattan" else "euclidean"
        return cdist(queries, self.points[:MEMBER_SAMPLE_SIZE], metric)

    @property
    def radius(self) -> float:
        """The root-mean-square distance from the centroid, or 1 if that is 0."""
        return float(np.sqrt(self.points.var(0).sum())) or 1.0

    def compute_true_relevance(self, queries: Array, smoothing: float) -> Array:
        """Returns the mean of 1 / (distance + smoothing), without the dimension relevance factor."""
        return (1 / (self.compute_distances(queries) + smoothing)).mean(1)

    def compute_mahalanobis_distance(self, queries: Array) -> Array:
        mean = self.points.mean(0)
        centered = self.points - mean
        covariance = centered.T @ centered / max(len(centered) - 1, 1)
        variances = covariance.diagonal()
        covariance += np.diag(RELATIVE_TOLERANCE * np.where(variances > 0, variances, self.radius**2))
        differences = queries - mean
        return np.sqrt(np.abs((differences * np.linalg.solve(covariance, differences.T).T).sum(1)))

    def compute_rectangle_distance(self, queries: Array) -> Array:
        """Returns each query's distance to the members' minimum bounding rectangle."""
        gaps = np.maximum(np.maximum(self.points.min(0) - queries, queries - self.points.max(0)), 0)
        return np.linalg.norm(gaps, 1 if self.metric == "manhattan" else 2, axis=1)

    def compute_approximate_relevance(self, queries: Array, method: str) -> Array:
        """Returns the paper's Q, smoothed to be finite at the centroid and positive outside the rectangle."""
        if method == "mahalanobis":
            return 1 / (1 + self.compute_mahalanobis_distance(queries))
        return 1 / (1 + self.compute_rectangle_distance(queries) / self.radius)

    def compute_relevance_correlation(self, non_members: Array, method: str) -> float:
        """Returns the correlation of true and approximate relevance over members, or 0 if either is constant.

        The rectangle's relevance is constant over members, so that method is also evaluated on `non_members`.
        """
        queries = self.points[-MEMBER_SAMPLE_SIZE:]
        if method == "rectangle":
            queries = np.vstack([queries, non_members[: len(queries)]])
        true = self.compute_true_relevance(queries, self.radius)
        approximate = self.compute_approximate_relevance(queries, method)
        if min(np.ptp(true) / true.max(), np.ptp(approximate)) < RELATIVE_TOLERANCE:
            return 0.0
        return float(np.corrcoef(true, approximate)[0, 1])

    def compute_separability(self, non_members: Array) -> float:
        """Returns b / (a + b), for the mean distances a among members and b from non-members to members."""
        if not len(non_members):
            return 0.0
        within = self.compute_distances(self.points[-MEMBER_SAMPLE_SIZE:]).mean()
        between = self.compute_distances(non_members).mean()
        return float(between / (within + between))


def compute_dimension_relevance(method: str | Array, dimensions: Array) -> float:
    """Returns the paper's R_dim. `method` is 'size', 'spread', 'contiguity' or one weight per dimension."""
    if not isinstance(method, str):
        return float(method[dimensions].sum())
    if method == "spread":
        return float(dimensions.var() * len(dimensions))
    return len(dimensions) / (float(np.ptp(dimensions) + 1) if method == "contiguity" else 1.0)
