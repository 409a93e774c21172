"""Corrects a model's scale and deviations when a batch contradicts them.

A new group or an outlier changes a column's overall deviation, but must not shrink the distances between the classes.
So the evidence is the deviation within classes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.lloyd import compute_group_means, find_nearest_centers
from duckclust.core.scaling import Scale
from duckclust.core.seeding import draw_priority_sample
from duckclust.fuzzy.classes import ClassStructure
from duckclust.fuzzy.extents import (
    MIN_DEVIATION_RATIO,
    NORMAL_DEVIATION_RATIO,
    RADIUS_QUANTILE,
    Extent,
    compute_norms,
    compute_quantiles,
    compute_weighted_mean,
)

SAMPLE_SIZE = 1000  # Measures a deviation to about 3%.
MIN_DEGREES_OF_FREEDOM = 5  # Fewer rows say almost nothing about a deviation.
ERROR_MARGIN = 3  # Over the square root of the degrees of freedom: four standard errors of a log deviation.
MAX_ERROR_RATIO = 1.5  # A unit that is wrong by less changes few labels, so it is kept and results stay comparable.
MAX_NEW_CLASS_RATIO = 4  # The same, when only new classes have rows: they may just be wider than the others.
MIN_OLD_CLASS_FRACTION = 0.25  # Of the batch, for the existing classes alone to be the evidence.
MIN_OVERALL_DEVIATION = 1 / 3  # Of a standardized column. Eliminating a class can lower it somewhat below 1.
OUTLIER_RADIUS_RATIO = 3  # Over the `RADIUS_QUANTILE` of residuals. Keeps 99% of an exponential tail.
MIN_SHRINK_FRACTION = 0.25  # Of the log error, per cycle, so that one untypical batch has a limited effect.
MIN_RELIABLE_ROWS = 30  # A scale from fewer rows yields to that of any larger batch that contradicts it.
MAX_RADIUS_RATIO = 2  # Over a unit normal's radius, after a correction: beyond it, a radius offset the wrong unit.


class Correction(NamedTuple):
    divisors: Array  # By which each coordinate on the model's scale is divided.
    deviations: Array  # On the corrected scale.
    is_measured: Array  # True for each deviation that comes from this batch alone.

    def apply_to_scale(self, scale: Scale) -> Scale:
        return scale._replace(divisor=scale.divisor * self.divisors)

    def apply_to_structure(self, structure: ClassStructure) -> ClassStructure:
        unit_extent, classes = np.array(Extent.from_unit_normal(len(self.divisors))), []
        for old in structure.classes:
            features = old.summary.features
            features = features._replace(
                mean=features.mean / self.divisors, scatter=features.scatter / self.divisors**2
            )
            extent = Extent(*np.clip(old.extent, unit_extent / MAX_RADIUS_RATIO, unit_extent * MAX_RADIUS_RATIO))
            center, position = old.center / self.divisors, old.position / self.divisors
            summary = old.summary._replace(features=features)
            classes.append(replace(old, center=center, position=position, extent=extent, summary=summary))
        return structure._replace(classes=classes, deviations=self.deviations)


def find_correction(
    previous: ClassStructure,
    positions: Array,
    points: Array,
    weights: Array,
    past_row_count: float,
    target_deviations: Array,
    last: Correction | None,
) -> Correction | None:
    """Returns None if the batch agrees with the units of `previous`. `positions` are those after the batch's cycle,
    with the new classes last. `last` is the correction that this batch has already caused. `target_deviations`
    has each column's weight, or NaN if it must not be rescaled."""
    batch_fraction = weights.sum() / (weights.sum() + past_row_count)
    points, weights = draw_priority_sample(points, weights, max(SAMPLE_SIZE, 4 * len(positions)), 0)
    labels = find_nearest_centers(points, positions)[0]
    distances = compute_norms((points - positions[labels]) / previous.deviations)
    is_inlier = distances <= OUTLIER_RADIUS_RATIO * compute_quantiles(distances, weights, [RADIUS_QUANTILE])[0]
    is_old = is_inlier & (labels < len(previous.classes))
    has_old_rows = weights[is_old].sum() >= MIN_OLD_CLASS_FRACTION * weights.sum()
    rows = is_old if has_old_rows else is_inlier
    if (within := _measure_within_classes(points[rows], weights[rows], labels[rows])) is None:
        return None
    measured, margin = within
    tolerance = margin * (MAX_ERROR_RATIO if has_old_rows else MAX_NEW_CLASS_RATIO)

    # In units of each column's target. Every comparison with NaN is false, which keeps that column's divisor.
    inlier_deviations = _compute_deviations(points[is_inlier], weights[is_inlier]) / target_deviations
    overall = np.maximum(_compute_deviations(points, weights), _compute_past_deviations(previous)) / target_deviations
    is_too_small = (overall * margin < MIN_OVERALL_DEVIATION) & (inlier_deviations > 0)
    # On a standardized scale, the deviation within classes is at most 1.
    is_replaced = measured / target_deviations > tolerance
    if past_row_count < MIN_RELIABLE_ROWS and batch_fraction > 0.5:
        is_replaced |= (inlier_deviations > tolerance) | (inlier_deviations * tolerance < 1)
    divisors = np.select([is_replaced & (inlier_deviations > 0), is_too_small], [inlier_deviations, overall], 1)

    measured, deviations = measured / divisors, previous.deviations / divisors
    if measured.mean() <= 1e-9 * deviations.mean():  # Classes of identical rows have no deviation to measure.
        return None
    measured = np.maximum(measured, MIN_DEVIATION_RATIO * measured.mean())
    is_measured = (measured > tolerance * deviations) | (divisors != 1)
    # A batch shrinks a stored deviation only once, but may revise what it has measured in wrong units.
    is_smaller = (measured * tolerance < deviations) & (last is None or last.is_measured)
    if not (is_measured | is_smaller).any():
        return None
    if last is not None:
        is_measured |= last.is_measured
    fractions = np.where(is_measured, 1, max(batch_fraction, MIN_SHRINK_FRACTION) if last is None else 0)
    return Correction(divisors, deviations ** (1 - fractions) * measured**fractions, is_measured)


def _measure_within_classes(points: Array, weights: Array, labels: Array) -> tuple[Array, float] | None:
    """Returns each column's deviation within classes, and the factor by which sampling error may have changed it."""
    clusters, first_rows, labels = np.unique(labels, return_index=True, return_inverse=True)
    if (degrees_of_freedom := len(points) - len(clusters)) < MIN_DEGREES_OF_FREEDOM:
        return None
    points = points - points[first_rows][labels]  # So that a constant column gives exactly 0.
    residuals = points - compute_group_means(points, weights, labels, len(clusters))[labels]
    deviations = NORMAL_DEVIATION_RATIO * compute_weighted_mean(np.abs(residuals), weights)
    return deviations * np.sqrt(len(points) / degrees_of_freedom), np.exp(ERROR_MARGIN / np.sqrt(degrees_of_freedom))


def _compute_deviations(points: Array, weights: Array) -> Array:
    points = points - points[0]
    return np.sqrt(compute_weighted_mean((points - compute_weighted_mean(points, weights)) ** 2, weights))


def _compute_past_deviations(structure: ClassStructure) -> Array:
    """Returns each column's standard deviation over the rows of recent cycles."""
    (n, means, scatter), recent_counts = structure.summary
    within = compute_weighted_mean(scatter / n[:, None], recent_counts)
    return np.sqrt(within + _compute_deviations(means, recent_counts) ** 2)
