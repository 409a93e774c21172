"""Merges classes that have converged. Distances are in deviations."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.lloyd import find_nearest_centers
from duckclust.fuzzy.class_summaries import ClassSummary, compute_feature_limit
from duckclust.fuzzy.classes import NEW_EXTENT_PRIOR_WEIGHT, ClassStructure
from duckclust.fuzzy.extents import NORMAL_DEVIATION_RATIO, compute_norms, compute_weighted_mean

MAX_DISTANCE_RATIO = 0.8  # Of two classes' distance over its earlier maximum. Stationary classes stay near 1.
# The statistic of `density_groups`: 1.3 for a normal group, 1.6 for a uniform one, 1.7 for two 3 deviations apart.
MAX_SEPARATION = 1.65
SEPARATION_MARGIN = 2.0  # Over the square root of the row count: about two standard errors of the separation.
DISTANCE_MARGIN = 1.5  # Likewise, for the relative error of the distance between two overlapping classes.
MAX_POSITION_DISTANCE = 3  # In deviations of both classes' rows together. The halves of a normal group are 1.6 apart.
MAX_IDLE_DISTANCE = 6  # The same for an idle class, which stops where its rows become nearer to the other center.
STRONG_DISTANCE_RATIO = 0.5  # A class that becomes idle after this much convergence has joined its neighbor.
SPLIT_ITERATIONS = 10  # Enough for 2-means on a line to leave the tail of a single group.


class Trajectory(NamedTuple):
    """A class in each cycle since its creation."""

    centers: Array  # On the model's scale.
    row_counts: Array


def find_converged_pairs(
    structure: ClassStructure, trajectories: list[Trajectory], points: Array, weights: Array, groups: list[Array]
) -> list[tuple[int, int]]:
    """Returns disjoint pairs of classes that were further apart, and whose rows now form one group. The heavier class
    is first. `groups` has the row indices of each class, and new classes have no trajectory."""
    if (class_count := len(trajectories)) < 2:
        return []
    positions, outer_radii = structure.positions[:class_count] / structure.deviations, structure.outer_radii
    neighbors, squared_distances = find_nearest_centers(positions, positions, excluded=np.arange(class_count))
    is_overlapping = np.sqrt(squared_distances) <= outer_radii[:class_count] + outer_radii[neighbors]
    pairs, visited = [], set[tuple[int, int]]()
    is_paired = np.zeros(class_count, bool)
    for a in sorted(np.flatnonzero(is_overlapping).tolist(), key=squared_distances.__getitem__):
        b, distance = neighbors[a], np.sqrt(squared_distances[a])
        indices = np.concatenate([groups[a], groups[b]])
        if is_paired[a] or is_paired[b] or (b, a) in visited or not len(indices):
            continue
        visited.add((a, b))
        max_distance = _estimate_max_distance(trajectories[a], trajectories[b], structure.deviations)
        if distance * (1 + DISTANCE_MARGIN / np.sqrt(weights[indices].sum())) >= MAX_DISTANCE_RATIO * max_distance:
            continue
        direction = (positions[b] - positions[a]) / max(distance, 1e-300)
        projections = (points[indices] / structure.deviations - positions[a]) @ direction
        has_joined = any(
            structure.classes[idle].idle_cycles
            and (
                distance < STRONG_DISTANCE_RATIO * max_distance
                or _has_gained_rows(trajectories[other], trajectories[idle], weights[groups[other]].sum())
            )
            for idle, other in ((a, b), (b, a))
        )
        distance_limit = MAX_IDLE_DISTANCE if has_joined else MAX_POSITION_DISTANCE
        if _is_one_group(projections, weights[indices], distance, distance_limit):
            pairs.append((a, b) if structure.classes[a].weight >= structure.classes[b].weight else (b, a))
            is_paired[[a, b]] = True
    return pairs


def _estimate_max_distance(first: Trajectory, second: Trajectory, deviations: Array) -> float:
    """Returns a lower confidence bound on the largest distance that two classes' centers have had."""
    cycles = slice(-min(len(first.centers), len(second.centers)), None)
    distances = compute_norms((first.centers[cycles] - second.centers[cycles]) / deviations)
    row_counts = np.minimum(first.row_counts[cycles], second.row_counts[cycles])
    return (distances * (1 - DISTANCE_MARGIN / np.sqrt(np.maximum(row_counts, 1)))).max()


def _has_gained_rows(active: Trajectory, idle: Trajectory, row_count: float) -> bool:
    """True if `row_count`, the rows of the active class now, is about what both classes have usually had."""
    active_count, idle_count = np.median(active.row_counts), np.median(idle.row_counts)
    return abs(row_count - active_count - idle_count) <= idle_count / 2


def _is_one_group(values: Array, weights: Array, distance: float, distance_limit: float) -> bool:
    """True if `values`, the rows of a class at 0 and one at `distance`, have no split into two separate groups."""
    mean = np.average(values, weights=weights)
    deviation = NORMAL_DEVIATION_RATIO * np.average(np.abs(values - mean), weights=weights)
    if distance > distance_limit * deviation:
        return False
    threshold = np.clip(distance / 2, mean - deviation, mean + deviation)
    for _ in range(SPLIT_ITERATIONS):
        sides = values > threshold
        if not (side_weights := np.bincount(sides, weights, 2)).all():
            return not deviation
        means = np.bincount(sides, weights * values) / side_weights
        threshold = means.mean()
    residuals = np.abs(values - means[sides.astype(int)])
    deviation_sum = NORMAL_DEVIATION_RATIO * (np.bincount(sides, weights * residuals) / side_weights).sum()
    return means[1] - means[0] <= (MAX_SEPARATION - SEPARATION_MARGIN / np.sqrt(weights.sum())) * deviation_sum


def merge_classes(structure: ClassStructure, survivor: int, absorbed: int, points: Array, weights: Array) -> None:
    """Adds class `absorbed` to class `survivor` in place. `points` are the batch's rows of both."""
    target, source = structure.classes[survivor], structure.classes[absorbed]
    target.weight += source.weight
    target.center = target.center + (source.center - target.center) * source.weight / target.weight
    target.position = compute_weighted_mean(points, weights)
    distances = compute_norms((points - target.position) / structure.deviations)
    target.extent = target.extent.blend_with_distances(distances, weights, NEW_EXTENT_PRIOR_WEIGHT)
    summary = ClassSummary.from_parts([target.summary, source.summary])
    target.summary = summary.reduce_features(compute_feature_limit(structure.centers))
    target.batch_fraction = min(target.batch_fraction + source.batch_fraction, 1)
    target.idle_cycles, target.missed_rows = 0, 0.0
