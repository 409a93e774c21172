"""Weighted statistics that measure the extent of a class.

Distances are in deviations: each column is divided by its typical deviation within the fitted classes.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array

RADIUS_QUANTILE = 0.85  # High enough to describe the tail, low enough to ignore outliers.
OUTER_RADIUS_FACTOR = 2.5  # In a normal class, about (99% quantile - median) / (85% quantile - median) of distances.
MIN_RADIUS = 0.01  # Keeps the extent of a class of identical rows positive.
MIN_DEVIATION_RATIO = 0.1  # Over the mean of all columns, so that a nearly constant one does not dominate distances.
NORMAL_DEVIATION_RATIO = 1.25  # sqrt(pi / 2): a normal standard deviation over the mean absolute deviation.


class Extent(NamedTuple):
    """Two radii around a class's position."""

    radius: float  # The `RADIUS_QUANTILE` quantile of its rows' distances.
    outer_radius: float  # Contains 99% of a normal class. It is extrapolated, so outliers do not inflate it.

    @classmethod
    def from_unit_normal(cls, dimension_count: int) -> Extent:
        """Approximates the 85% and 99% quantiles of the chi distribution."""
        return cls(np.sqrt(dimension_count) + 0.55, np.sqrt(dimension_count) + 1.7)

    def blend_with_distances(self, distances: Array, weights: Array, prior_weight: float) -> Extent:
        """Returns the weighted mean of the extent of `distances` and this one, which counts as `prior_weight` rows."""
        if not len(distances):
            return self
        median, radius = compute_quantiles(distances, weights, [0.5, RADIUS_QUANTILE])
        fraction = weights.sum() / (weights.sum() + prior_weight)
        measured = np.array([radius, median + OUTER_RADIUS_FACTOR * (radius - median)])
        return Extent(*np.maximum(fraction * measured + (1 - fraction) * np.array(self), MIN_RADIUS))


def estimate_axis_deviation(radius: Array | float, dimension_count: int) -> Array:
    """Returns the standard deviation along one axis of a spherical normal class with this radius."""
    return np.divide(radius, Extent.from_unit_normal(dimension_count).radius)


def compute_quantiles(values: Array, weights: Array, probabilities: list[float]) -> Array:
    order = np.argsort(values)
    cumulative_weights = np.cumsum(weights[order])
    return values[order[np.searchsorted(cumulative_weights, np.array(probabilities) * cumulative_weights[-1])]]


def compute_norms(vectors: Array) -> Array:
    return np.sqrt(np.einsum("...j,...j->...", vectors, vectors))


def compute_weighted_mean(points: Array, weights: Array) -> Array:
    return np.einsum("i,ij->j", weights / weights.sum(), points)


def estimate_column_deviations(residuals: Array, weights: Array, min_center_distance: float) -> Array:
    """Returns each column's within-class standard deviation. If all rows lie on their centers, the result is derived
    from `min_center_distance`."""
    deviations = NORMAL_DEVIATION_RATIO * compute_weighted_mean(np.abs(residuals), weights)
    has_distinct_centers = 0 < min_center_distance < np.inf
    mean_deviation = float(deviations.mean())
    if mean_deviation <= 1e-9 * (min_center_distance if has_distinct_centers else 0):
        mean_deviation = min_center_distance / 2 if has_distinct_centers else 1.0
    return np.maximum(deviations, MIN_DEVIATION_RATIO * mean_deviation)


def group_indices_by_label(labels: Array, label_count: int) -> list[Array]:
    order = np.argsort(labels.astype(np.int16), kind="stable")  # numpy uses radix sort for 16-bit integers.
    return np.split(order, np.cumsum(np.bincount(labels, minlength=label_count))[:-1])
