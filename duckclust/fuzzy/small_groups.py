"""Finds groups far from every class, however small their fraction of the batch. Distances are in deviations."""

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.lloyd import find_nearest_centers
from duckclust.fuzzy.extents import Extent, compute_norms, compute_weighted_mean

MIN_NEW_CLASS_ROWS = 8  # Lower values detect smaller groups, but create more classes from noise.
FAR_MARGIN = 3  # In axis deviations beyond the outer radius, where a normal class has no rows.
WIDTH_RATIOS = (1, 3)  # Of a group over the typical class. The second finds groups that the first would split.
WINDOW_HALF_WIDTH = 2.5  # In axis deviations: contains 99% of a normal group.
MIN_DISTANCE = 7  # From the nearest class, in the group's axis deviations. Nearer groups leave no gap to test.
MIN_DENSITY_RATIO = 4  # Of a group over the gap toward its class. A tail or uniform noise has at most 1.
MIN_LOG_LIKELIHOOD_RATIO = 8  # Against a flat density, which reaches this with a probability below e^-8.
MAX_DISTANCE_PAIRS = 250_000  # Bounds the search among many outliers to a few milliseconds.
MAX_REJECTED_CANDIDATES = 8  # Candidates come densest first, so later ones are unlikely to pass.


def find_small_groups(
    points: Array, counts: Array, positions: Array, outer_radii: Array, axis_deviation: float
) -> list[tuple[Array, Array]]:
    """Returns the center and row indices of each group. `points` must be in random order, `counts` is how many rows
    were observed at each, and `axis_deviation` is that of a typical class."""
    labels, squared_distances = find_nearest_centers(points, positions)
    margins = np.sqrt(squared_distances) - outer_radii[labels]
    outside = np.flatnonzero(margins > 0)
    points, counts, is_far = points[outside], counts[outside], margins[outside] > FAR_MARGIN * axis_deviation
    groups = []
    for ratio in WIDTH_RATIOS:
        if counts[is_far].sum() < MIN_NEW_CLASS_ROWS:
            break
        deviation = ratio * axis_deviation
        radius, far = deviation * Extent.from_unit_normal(points.shape[1]).outer_radius, np.flatnonzero(is_far)
        neighbors, rejected_count = _find_seed_neighbors(points[far], np.sqrt(2) * radius), 0
        neighbor_counts = neighbors @ counts[far]
        while neighbor_counts.max() >= MIN_NEW_CLASS_ROWS and rejected_count < MAX_REJECTED_CANDIDATES:
            raise_if_cancelled()
            members = far[is_member := neighbors[neighbor_counts.argmax()]]
            neighbor_counts[neighbors[:, is_member].any(1)] = 0
            center = compute_weighted_mean(points[members], counts[members])
            origin = positions[compute_norms(positions - center).argmin()]
            if _is_isolated(points - center, counts, center - origin, radius, deviation):
                groups.append((center, outside[members]))
                positions, is_far[members] = np.vstack([positions, center]), False
            else:
                rejected_count += 1
    return groups


def _find_seed_neighbors(points: Array, radius: float) -> Array:
    """Returns a seeds x points mask of the pairs within `radius`. The seeds are the first points."""
    points = points - np.median(points, axis=0)
    seeds, squares = points[: max(MAX_DISTANCE_PAIRS // len(points), 1)], compute_norms(points) ** 2
    return squares[: len(seeds), None] + squares - 2 * seeds @ points.T <= radius**2


def project_rows(offsets: Array, counts: Array, direction: Array, radius: float) -> tuple[Array, Array]:
    """Returns the coordinates along a unit `direction` and the counts of the rows within `radius` of that line."""
    axial = offsets @ direction
    is_near = compute_norms(offsets) ** 2 - axial**2 <= radius**2
    return axial[is_near], counts[is_near]


def _is_isolated(offsets: Array, counts: Array, class_offset: Array, radius: float, deviation: float) -> bool:
    """True if rows are significantly concentrated at a group's center, along the line from its nearest class.

    `offsets` are from the center. The rows within `radius` of the line count, up to half the distance to the class.
    """
    if (distance := float(compute_norms(class_offset))) < MIN_DISTANCE * deviation:
        return False
    axial, counts = project_rows(offsets, counts, class_offset / distance, radius)
    is_counted = np.abs(axial) <= distance / 2
    axial, counts, half_width = axial[is_counted], counts[is_counted], min(WINDOW_HALF_WIDTH * deviation, distance / 4)
    window_count, gap_count = counts[np.abs(axial) <= half_width].sum(), counts[axial < -half_width].sum()
    gap_density = gap_count / (distance / 2 - half_width)
    if window_count < max(MIN_NEW_CLASS_ROWS, MIN_DENSITY_RATIO * gap_density * 2 * half_width):
        return False
    observed = np.array([window_count, counts.sum() - window_count])
    expected = counts.sum() * np.array([2 * half_width, distance - 2 * half_width]) / distance
    log_likelihood_ratio = observed @ np.log(np.maximum(observed, 1e-300) / expected)
    return window_count > expected[0] and log_likelihood_ratio >= MIN_LOG_LIKELIHOOD_RATIO
