"""STREAM: each full bucket of points is clustered into weighted centers, which fill the buckets of the next level."""

import math
from dataclasses import dataclass, field

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.lloyd import compute_group_means, find_nearest_centers, run_lloyd
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.scaling import Scale
from duckclust.streams.lsearch import run_lsearch
from duckclust.streams.summary_scaling import compress_features, scale_features, to_summary_units

MIN_BUCKET_SIZE = 2048  # Larger buckets give fewer levels, each of which adds error, but a larger stored model.
MIN_BUCKET_CENTERS = 16  # With a small k, 2k centers per bucket would lose small clusters.
DEFAULT_BUCKET_CENTERS = 64  # Without k, the summary must be detailed enough for any k that is selected later.
MIN_CANDIDATES = 96  # The paper's 3 k ln k is 0 for k = 1, and a small sample misses small clusters.
MAX_RESTARTS = 4  # Trades the final clustering's time against the risk of a poor local optimum.
MIN_PARALLEL_POINTS = 1000  # With fewer, restarts spend their time in Python, and threads only contend for the GIL.
MAX_FINAL_COST_VALUES = 20_000_000  # Limits restarts so that their cost matrices total at most 160 MB.
BUCKET_TOLERANCE, FINAL_TOLERANCE = 0.1, 0.001  # LSEARCH's coarse and fine tolerances, as in PARSEC's streamcluster.
WEISZFELD_ITERATIONS = 10  # The geometric median only selects a nearby point, so it need not converge.


@dataclass
class StreamHierarchy:
    scale: Scale
    is_squared: bool  # Whether the objective is the sum of squared distances (SSQ), or of distances.
    k: int | None
    max_k: int
    seed: int
    # The incomplete bucket of each level; level 0 has raw rows.
    levels: list[ClusterFeatures] = field(default_factory=list)
    bucket_count: int = 0  # The number of buckets clustered so far.

    @property
    def min_center_count(self) -> int:
        """A bucket is reduced to between this many centers and twice as many."""
        return max(2 * self.k, MIN_BUCKET_CENTERS) if self.k else max(self.max_k, DEFAULT_BUCKET_CENTERS)

    @property
    def bucket_size(self) -> int:
        return max(MIN_BUCKET_SIZE, 8 * self.min_center_count)  # Each level reduces its points at least fourfold.

    def add_points(self, points: Array, weights: Array) -> None:
        self._add_to_level(0, ClusterFeatures.from_points(to_summary_units(self.scale.log_units, points), weights))

    def set_scale(self, scale: Scale) -> None:
        """`scale` may compress more columns than the current one, but no fewer."""
        self.levels = [compress_features(scale.log_units - self.scale.log_units, level) for level in self.levels]
        self.scale = scale

    def get_features(self) -> ClusterFeatures:
        return ClusterFeatures.concatenate(self.levels)

    def _add_to_level(self, level: int, features: ClusterFeatures) -> None:
        """Appends `features` to `level`, and moves the centers of its full buckets to the next level."""
        if level == len(self.levels):
            self.levels.append(features.take(slice(0)))
        if len(self.levels[level].n):
            features = ClusterFeatures.concatenate([self.levels[level], features])
        full_size = len(features.n) - len(features.n) % self.bucket_size
        self.levels[level] = features.take(np.arange(full_size, len(features.n)))
        if buckets := list(enumerate(split_range(full_size, self.bucket_size), self.bucket_count)):
            self.bucket_count += len(buckets)
            centers = parallel_map(lambda bucket: self._cluster_bucket(features.take(bucket[1]), bucket[0]), buckets)
            self._add_to_level(level + 1, ClusterFeatures.concatenate(centers))

    def _cluster_bucket(self, bucket: ClusterFeatures, bucket_index: int) -> ClusterFeatures:
        points = (bucket.mean - self.scale.offset) / self.scale.divisor
        center_counts = range(self.min_center_count, 2 * self.min_center_count + 1)
        candidate_count = 3 * self.min_center_count  # More than the largest count, so the search has a choice.
        rng = self._create_rng(bucket_index)
        solution = run_lsearch(points, bucket.n, center_counts, candidate_count, self.is_squared, BUCKET_TOLERANCE, rng)
        sums = bucket.sum_by_group(solution.labels, len(solution.center_indices))
        if self.is_squared:
            return sums
        medians = bucket.mean[solution.center_indices]
        return ClusterFeatures(sums.n, medians, sums.scatter + sums.n[:, None] * (sums.mean - medians) ** 2)

    def _create_rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *keys])

    def compute_centers(self, retained: ClusterFeatures, scale: Scale, k: int) -> Array:
        """Returns k centers of `retained` in summary units, or fewer if there are fewer distinct points."""
        points, weights = scale_features(scale, retained).mean, retained.n
        candidate_count = min(max(int(3 * k * math.log(k)), MIN_CANDIDATES), 3 * k + MIN_CANDIDATES)

        def run_restart(restart: int) -> tuple[float, Array]:
            rng = self._create_rng(0, restart, 1)
            solution = run_lsearch(
                points, weights, range(k, k + 1), candidate_count, self.is_squared, FINAL_TOLERANCE, rng
            )
            if not self.is_squared:
                cost, median_indices = _refine_medians(points, weights, solution.center_indices)
                return cost, retained.mean[median_indices]
            centers, labels, ssq = run_lloyd(points, weights, points[solution.center_indices])
            return ssq, retained.sum_by_group(labels, len(centers)).mean

        restart_count = max(1, min(MAX_RESTARTS, MAX_FINAL_COST_VALUES // (candidate_count * len(points))))
        map_restarts = parallel_map if len(points) >= MIN_PARALLEL_POINTS else map
        return min(map_restarts(run_restart, range(restart_count)), key=lambda result: result[0])[1]


def _refine_medians(points: Array, weights: Array, median_indices: Array) -> tuple[float, Array]:
    """Moves each median to the member nearest to its cluster's geometric median, while that lowers the cost.

    Returns the total cost and the medians' indices in `points`.
    """
    k = len(median_indices)
    while True:
        labels, squared_distances = find_nearest_centers(points, points[median_indices])
        costs = np.bincount(labels, weights * np.sqrt(squared_distances), k)
        centers = compute_group_means(points, weights, labels, k)
        for _ in range(WEISZFELD_ITERATIONS):
            distances = np.linalg.norm(points - centers[labels], axis=1)
            # The small terms prevent division by zero for a point at its center.
            centers = compute_group_means(points, weights / (distances + 1e-9 * distances.max() + 1e-150), labels, k)
        order = np.lexsort([distances, labels])
        candidates = order[np.searchsorted(labels[order], np.arange(k)).clip(max=len(order) - 1)]
        distances = np.linalg.norm(points - points[candidates[labels]], axis=1)
        # The margin keeps rounding errors from causing an infinite loop.
        is_better = np.bincount(labels, weights * distances, k) < costs * (1 - 1e-6)
        if not is_better.any():
            return float(costs.sum()), median_indices
        median_indices = np.where(is_better, candidates, median_indices)
