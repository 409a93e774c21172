"""The silhouette and the Davies-Bouldin index, without a distance matrix."""

from typing import Self

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.blocks import fill_squared_distances
from duckclust.core.jit import reduction_kernel
from duckclust.core.lloyd import WORK_PER_TASK, compute_group_sums
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.progress import track_progress
from duckclust.core.ragged import compute_offsets
from duckclust.core.seeding import draw_priority_sample

MAX_CLUSTERS = 10_000  # The limit on k in a fit. More labels suggest an id column, and Davies-Bouldin is quadratic.
MAX_EXACT_ROWS = 10_000  # The exact silhouette is quadratic in rows: 10^8 distances at this limit.
MAX_EXACT_WORK = 4_000_000_000  # In rows x rows x dimensions. Lowers the row limit past 40 dimensions.
SILHOUETTE_SAMPLE_SIZE = 2000  # Past either limit. Values are in [-1, 1], so the standard error is about 0.02 or less.


@reduction_kernel
def _fill_silhouettes(
    points: Array,
    transposed: Array,
    weights: Array,
    offsets: Array,
    sizes: Array,
    row_weight: float,
    row_indices: Array,
    scores: Array,
) -> None:
    """Fills `scores` with the silhouettes of `points[row_indices]`. Cluster c is `offsets[c]:offsets[c + 1]`."""
    squared_distances = np.empty(len(points))
    for index, row in enumerate(row_indices):
        fill_squared_distances(transposed, len(points), points, row, squared_distances)
        within, between = np.inf, np.inf
        for c in range(len(sizes)):
            start, end = offsets[c], offsets[c + 1]
            cluster_weights, cluster_squares = weights[start:end], squared_distances[start:end]
            total = 0.0
            for i in range(len(cluster_weights)):
                total += cluster_weights[i] * np.sqrt(cluster_squares[i])
            if not start <= row < end:
                between = min(between, total / sizes[c])
            elif sizes[c] > 1.5 * row_weight:  # A cluster of one row has the silhouette 0.
                within = total / (sizes[c] - row_weight)
        scores[index] = (between - within) / max(within, between, 1e-300) if within < np.inf else 0.0


def compute_silhouette(points: Array, weights: Array, labels: Array, row_weight: float, seed: int) -> float:
    """Returns the mean silhouette of weighted points, or NaN for one cluster. A single row weighs `row_weight`."""
    order = np.argsort(labels, kind="stable")
    points, weights, clusters = points[order], weights[order], np.unique(labels[order], return_inverse=True)[1]
    if not clusters[-1]:
        return np.nan
    is_exact = len(points) <= MAX_EXACT_ROWS and len(points) * points.size <= MAX_EXACT_WORK
    sample_size = MAX_EXACT_ROWS if is_exact else SILHOUETTE_SAMPLE_SIZE
    row_indices, sample_weights = draw_priority_sample(np.arange(len(points)), weights, sample_size, seed)
    transposed, offsets, sizes = points.T.copy(), compute_offsets(np.bincount(clusters)), np.bincount(clusters, weights)
    scores = np.empty(len(row_indices))

    def score_part(part: slice) -> None:
        _fill_silhouettes(points, transposed, weights, offsets, sizes, row_weight, row_indices[part], scores[part])

    parallel_map(score_part, split_range(len(row_indices), 4 * WORK_PER_TASK // points.size))
    return float(np.average(scores, weights=sample_weights))


def compute_davies_bouldin(centers: Array, radii: Array) -> float:
    """Returns the Davies-Bouldin index, or NaN for one cluster. `radii` are the mean distances to the centers."""
    max_ratios = np.empty(len(centers))
    for c in track_progress(range(len(centers)), "comparing clusters"):
        distances = np.linalg.norm(centers - centers[c], axis=1)
        max_ratios[c] = ((radii + radii[c]) / np.where(distances > 0, distances, np.inf)).max()
    return float(max_ratios.mean()) if len(centers) > 1 else np.nan


class ClusterSums:
    """Sums by label that do not depend on the order of the rows.

    Values are rounded to multiples of a power of two, so addition is exact while column j's sums are below `bounds[j]`.
    """

    def __init__(self, bounds: Array) -> None:
        self.resolutions = np.ldexp(1.0, np.frexp(np.maximum(bounds, 1e-290))[1] - 52)
        self.labels, self.sums = np.empty(0, np.uint64), np.empty((0, len(bounds)))

    def add_values(self, labels: Array, values: Array) -> None:
        self.labels, clusters = np.unique(np.concatenate([self.labels, labels]), return_inverse=True)
        if len(self.labels) > MAX_CLUSTERS:
            raise InputError(
                f"cluster_column exceeds the limit of {MAX_CLUSTERS} clusters; check that it names the label column"
            )
        values = np.vstack([self.sums, np.rint(values / self.resolutions) * self.resolutions])
        self.sums = compute_group_sums(values, np.ones(len(values)), clusters, len(self.labels))[0]

    def merge(self, other: Self) -> None:
        self.add_values(other.labels, other.sums)
