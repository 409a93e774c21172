"""The state of a fuzzy model's classes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.lloyd import find_nearest_centers
from duckclust.fuzzy.class_summaries import ClassSummary, compute_feature_limit
from duckclust.fuzzy.cmeans import compute_membership_range, compute_neighbor_distances
from duckclust.fuzzy.extents import (
    Extent,
    compute_norms,
    compute_weighted_mean,
    estimate_column_deviations,
    group_indices_by_label,
)

MAX_CLASSES = 1000  # Bounds the cost of group detection, which compares all pairs of classes.
NEW_EXTENT_PRIOR_WEIGHT = 3  # In rows. Small, so that the unit normal prior matters only for a tiny new class.


@dataclass
class FuzzyClass:
    """Points are on the model's scale."""

    center: Array
    position: Array  # The mean of its latest rows. The center of a moving class lags behind it.
    extent: Extent  # Around the position.
    summary: ClassSummary
    weight: float = 0.0  # The sum of its rows' memberships.
    batch_fraction: float = 0.0  # A moving average over the cycles in which it received rows.
    idle_cycles: int = 0  # The cycles since it last received rows.
    missed_rows: float = 0.0  # The rows that `batch_fraction` predicted for the idle cycles.
    is_fitted: bool = False  # False if an update created it.

    @classmethod
    def from_center(cls, center: Array) -> FuzzyClass:
        return cls(center, center, Extent.from_unit_normal(len(center)), ClassSummary.create_empty(len(center)))


class ClassStructure(NamedTuple):
    """All classes of a model."""

    classes: list[FuzzyClass]
    m: float  # The fuzzifier.
    deviations: Array  # The unit of each column for extents.

    @property
    def centers(self) -> Array:
        return np.array([fuzzy_class.center for fuzzy_class in self.classes])

    @property
    def positions(self) -> Array:
        return np.array([fuzzy_class.position for fuzzy_class in self.classes])

    @property
    def radii(self) -> Array:
        return np.array([fuzzy_class.extent.radius for fuzzy_class in self.classes])

    @property
    def outer_radii(self) -> Array:
        return np.array([fuzzy_class.extent.outer_radius for fuzzy_class in self.classes])

    @property
    def batch_fractions(self) -> Array:
        return np.array([fuzzy_class.batch_fraction for fuzzy_class in self.classes])

    @property
    def summary(self) -> ClassSummary:
        return ClassSummary.from_parts([fuzzy_class.summary for fuzzy_class in self.classes])


def build_initial_structure(points: Array, weights: Array, centers: Array, m: float, seed: int) -> ClassStructure:
    """Returns a class for each fitted center, measured on the points that are nearest to it."""
    labels, memberships = find_nearest_centers(points, centers)[0], compute_membership_range(points, centers, m)[1]
    min_center_distance = compute_neighbor_distances(centers).min()
    deviations = estimate_column_deviations(points - centers[labels], weights, min_center_distance)
    classes, feature_limit = [FuzzyClass.from_center(center) for center in centers], compute_feature_limit(centers)
    for fuzzy_class, indices in zip(classes, group_indices_by_label(labels, len(centers)), strict=True):
        if not len(indices):
            continue
        class_points, class_weights = points[indices], weights[indices]
        fuzzy_class.position = compute_weighted_mean(class_points, class_weights * memberships[indices] ** m)
        distances = compute_norms((class_points - fuzzy_class.position) / deviations)
        fuzzy_class.extent = fuzzy_class.extent.blend_with_distances(distances, class_weights, NEW_EXTENT_PRIOR_WEIGHT)
        fuzzy_class.summary = fuzzy_class.summary.absorb_rows(class_points, class_weights, 1.0, feature_limit, seed)
        fuzzy_class.weight = (class_weights * memberships[indices]).sum()
        fuzzy_class.batch_fraction = class_weights.sum() / weights.sum()
    return ClassStructure(classes, m, deviations)
