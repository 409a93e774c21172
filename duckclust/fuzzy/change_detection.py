"""Distinguishes classes that have moved from new groups. Distances are in deviations."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.seeding import draw_priority_sample
from duckclust.fuzzy.classes import NEW_EXTENT_PRIOR_WEIGHT, ClassStructure, FuzzyClass
from duckclust.fuzzy.cmeans import compute_neighbor_distances
from duckclust.fuzzy.density_groups import split_and_merge_groups
from duckclust.fuzzy.extents import Extent, compute_norms, estimate_axis_deviation
from duckclust.fuzzy.small_groups import MIN_NEW_CLASS_ROWS, find_small_groups, project_rows

SAMPLE_SIZE = 4000  # Leaves about 80 rows for a new group with 2% of the batch.
SAMPLE_ROWS_PER_CLASS = 20  # Enlarges the sample for many classes, so that each can still be located.
MIN_GROUP_ROWS = 3  # One or two rows cannot be distinguished from outliers.
MIN_ACTIVE_FRACTION = 1 / 3  # Of a class's expected rows: allows for varying sizes, but not for a few outliers.
MIN_AXIS_DEVIATION = 0.5  # Keeps classes of identical rows from making every other value a far group.
MAX_SHORT_MOVE = 4.0  # Always a move: within this distance, two normal groups would barely count as separate.
MAX_LONG_MOVE = 8.0  # Also limited to half the distance to the next class, so that classes do not swap.
MAX_SIZE_RATIO = 1.75  # Between actual and expected rows after a long move. Higher values take new groups for moves.
MAX_RADIUS_RATIO = 2.5  # Of a new group over the widest class. Higher values accept scattered noise as a class.
GAP_WINDOWS = 16  # Between a group and its class. At 6 deviations, consecutive windows overlap by 80%.
MAX_GAP_DENSITY_RATIO = 0.75  # Below 1, so that sampling error in a slowly decreasing tail is not a gap.
MIN_GROWTH_RATIO = 2.5  # Of a new group over its region's recent rows. Lower values create classes from heavy tails.
MIN_GROWTH_Z_SCORE = 4  # For the same count as a Poisson variable: small counts reach the ratio by chance.


class DetectedChanges(NamedTuple):
    """Points are on the model's scale."""

    positions: Array  # The approximate current position of each existing class.
    new_centers: Array  # Of the new groups, largest first.


def is_outside_classes(points: Array, structure: ClassStructure) -> Array:
    """Returns a mask of the points that lie beyond the outer radius of their nearest class."""
    labels, squared_distances = find_nearest_centers(
        points / structure.deviations, structure.positions / structure.deviations
    )
    return np.sqrt(squared_distances) > structure.outer_radii[labels]


def detect_changes(
    points: Array, weights: Array, structure: ClassStructure, min_new_fraction: float, seed: int
) -> DetectedChanges:
    """Locates the existing classes in a batch, and the new groups that have at least `min_new_fraction` of it."""
    class_count = len(structure.classes)
    points, weights = draw_priority_sample(points, weights, max(SAMPLE_SIZE, SAMPLE_ROWS_PER_CLASS * class_count), seed)
    is_outside, batch_weight = is_outside_classes(points, structure), weights.sum()
    min_new_weight = max(MIN_NEW_CLASS_ROWS, min_new_fraction * batch_weight)
    expected_weights = batch_weight * structure.batch_fractions
    min_active_weights = MIN_ACTIVE_FRACTION * expected_weights
    if weights[is_outside].sum() < max(MIN_GROUP_ROWS, min(min_new_weight / 2, min_active_weights.min())):
        return DetectedChanges(structure.positions, points[:0])

    points, old_positions = points / structure.deviations, structure.positions / structure.deviations
    groups = split_and_merge_groups(points, weights, old_positions, is_outside, seed)
    short_limits = MAX_SHORT_MOVE * np.maximum(estimate_axis_deviation(structure.radii, points.shape[1]), 1)
    long_limits = np.clip(
        compute_neighbor_distances(old_positions) / 2, short_limits, short_limits * MAX_LONG_MOVE / MAX_SHORT_MOVE
    )
    is_nearby = compute_norms(groups.centers[:class_count] - old_positions) <= short_limits
    is_located = is_nearby & (groups.weights[:class_count] >= np.maximum(min_active_weights, MIN_GROUP_ROWS))
    positions = np.where(is_located[:, None], groups.centers[:class_count], old_positions)

    nearest_classes, squared_distances = find_nearest_centers(groups.centers, old_positions)
    is_unmatched = np.append(~is_nearby, np.ones(len(groups.centers) - class_count, bool))
    candidates = np.flatnonzero(is_unmatched & (groups.weights >= MIN_GROUP_ROWS))
    new_groups = []
    for group in candidates[np.argsort(squared_distances[candidates], kind="stable")]:
        indices, center, weight = groups.row_indices[group], groups.centers[group], groups.weights[group]
        c, distance = nearest_classes[group], squared_distances[group] ** 0.5
        has_similar_size = expected_weights[c] / MAX_SIZE_RATIO <= weight <= expected_weights[c] * MAX_SIZE_RATIO
        is_short_move = distance <= short_limits[c] and weight >= min_active_weights[c]
        is_long_move = distance <= long_limits[c] and has_similar_size
        # A third of the rows outside suffices, and distance alone can: a wide class may overlap most of a new group.
        is_separate = weights[indices][is_outside[indices]].sum() >= weight / 3 or (
            is_located[c] and distance > short_limits[c]
        )
        if not is_located[c] and not structure.classes[c].idle_cycles and (is_short_move or is_long_move):
            positions[c], is_located[c] = center, True
        elif weight >= min_new_weight and is_separate:
            extent = Extent.from_unit_normal(len(center)).blend_with_distances(
                compute_norms(points[indices] - center), weights[indices], NEW_EXTENT_PRIOR_WEIGHT
            )
            if (
                _is_compact(extent, distance, structure)
                and _has_grown(center, extent, weight, batch_weight, structure)
                and _has_gap(points - center, weights, center - old_positions[c], extent)
            ):
                new_groups.append(group)
    new_groups.sort(key=lambda group: -groups.weights[group])
    return DetectedChanges(positions * structure.deviations, groups.centers[new_groups] * structure.deviations)


def detect_small_groups(
    points: Array, weights: Array, structure: ClassStructure, changes: DetectedChanges
) -> list[FuzzyClass]:
    """Returns a class for each new group that `detect_changes` omits because of its size."""
    points, dimension_count = points / structure.deviations, points.shape[1]
    unit_extent = Extent.from_unit_normal(dimension_count)
    positions = np.vstack(changes) / structure.deviations
    outer_radii = np.append(structure.outer_radii, np.full(len(changes.new_centers), unit_extent.outer_radius))
    axis_deviation = max(
        float(np.median(estimate_axis_deviation(structure.radii, dimension_count))), MIN_AXIS_DEVIATION
    )
    counts = weights / max(weights.min(), 1)  # A sampled outlier represents many rows, but is one observation.
    classes = []
    for center, indices in find_small_groups(points, counts, positions, outer_radii, axis_deviation):
        if _has_grown(center, unit_extent, weights[indices].sum(), weights.sum(), structure):
            classes.append(fuzzy_class := FuzzyClass.from_center(center * structure.deviations))
            distances = compute_norms(points[indices] - center)
            fuzzy_class.extent = unit_extent.blend_with_distances(distances, counts[indices], NEW_EXTENT_PRIOR_WEIGHT)
    return classes


def _is_compact(extent: Extent, class_distance: float, structure: ClassStructure) -> bool:
    """True if a group's radius is comparable to the classes' radii, or small relative to its distance from the
    nearest class. Scattered noise meets neither condition."""
    return extent.radius <= max(MAX_RADIUS_RATIO * structure.radii.max(), class_distance / 2)


def _has_gap(offsets: Array, weights: Array, class_offset: Array, extent: Extent) -> bool:
    """True if the density has a minimum between a group and its nearest class, which a heavy tail does not have.
    `offsets` are the batch's rows relative to the group's center."""
    distance, half_width = compute_norms(class_offset), estimate_axis_deviation(extent.radius, len(class_offset))
    axial, weights = project_rows(offsets, weights, class_offset / max(distance, 1e-300), extent.outer_radius)
    window_weights = (np.abs(axial + np.linspace(0, distance, GAP_WINDOWS)[:, None]) <= half_width) @ weights
    return window_weights[1:].min() <= MAX_GAP_DENSITY_RATIO * window_weights[0]


def _has_grown(center: Array, extent: Extent, weight: float, batch_weight: float, structure: ClassStructure) -> bool:
    """True if a group's `weight` significantly exceeds what recent cycles predict for its region. This excludes the
    tails and subgroups that the classes already had."""
    summary = structure.summary
    feature_means = summary.features.mean / structure.deviations
    class_distances = np.sqrt(find_nearest_centers(feature_means, structure.positions / structure.deviations)[1])
    is_in_region = compute_norms(feature_means - center) <= np.minimum(class_distances, extent.outer_radius)
    expected = batch_weight * summary.recent_counts[is_in_region].sum() / summary.recent_counts.sum()
    return weight > max(MIN_GROWTH_RATIO * expected, expected + MIN_GROWTH_Z_SCORE * np.sqrt(expected))
