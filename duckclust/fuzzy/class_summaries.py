"""A bounded summary of a class's past rows, as cluster features."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures, merge_by_ward_cost
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.seeding import draw_initial_centers, draw_priority_sample

MAX_FEATURES_PER_CLASS = 32  # More features describe a class's shape better, but enlarge the model table.
MAX_SUMMARY_VALUES = 1_000_000  # Limits the feature means of a model with many classes and columns to about 8 MB.
SEEDING_ROWS_PER_FEATURE = 32  # Seeding on more rows takes longer, and gives about the same features.
MIN_FEATURE_WEIGHT = 1e-9  # A feature that has decayed to this weight no longer affects any mean.


class ClassSummary(NamedTuple):
    features: ClusterFeatures
    recent_counts: Array  # Each feature's row count, halved in every cycle in which the class receives rows.

    @classmethod
    def create_empty(cls, dimension_count: int) -> ClassSummary:
        return cls(ClusterFeatures.create_empty(0, dimension_count), np.empty(0))

    @classmethod
    def from_parts(cls, parts: list[ClassSummary]) -> ClassSummary:
        features = ClusterFeatures.concatenate([part.features for part in parts])
        return cls(features, np.concatenate([part.recent_counts for part in parts]))

    def select_features(self, indices: Array | slice) -> ClassSummary:
        return ClassSummary(self.features.take(indices), self.recent_counts[indices])

    def absorb_rows(self, points: Array, weights: Array, retention: float, max_count: int, seed: int) -> ClassSummary:
        """Returns at most `max_count` features for `points` and the old rows, whose weight is scaled by `retention`."""
        n, mean, scatter = self.features
        old = ClassSummary(ClusterFeatures(n * retention, mean, scatter * retention), self.recent_counts / 2)
        old = old.select_features(old.features.n > MIN_FEATURE_WEIGHT)
        new_features = summarize_points(points, weights, max_count, seed)
        return ClassSummary.from_parts([old, ClassSummary(new_features, new_features.n)]).reduce_features(max_count)

    def reduce_features(self, max_count: int) -> ClassSummary:
        features, recent_counts = self
        representatives, groups = merge_by_ward_cost(features.n, features.mean, max_count)
        group_count = len(representatives)
        return ClassSummary(features.sum_by_group(groups, group_count), np.bincount(groups, recent_counts, group_count))


def compute_feature_limit(centers: Array) -> int:
    """Returns the maximum feature count of each class in a model with these centers."""
    return int(np.clip(MAX_SUMMARY_VALUES // centers.size, 2, MAX_FEATURES_PER_CLASS))


def summarize_points(points: Array, weights: Array, max_count: int, seed: int) -> ClusterFeatures:
    """Returns at most `max_count` cluster features. k-means++ seeding gives outlying groups separate features."""
    features = ClusterFeatures.from_points(points, weights)
    if len(points) <= max_count:
        return features
    sample = draw_priority_sample(
        points, weights, SEEDING_ROWS_PER_FEATURE * max(max_count, MAX_FEATURES_PER_CLASS), seed
    )
    centers = draw_initial_centers(*sample, max_count, np.random.default_rng(seed), greedy=False)
    return features.sum_by_group(find_nearest_centers(points, centers)[0], len(centers))
