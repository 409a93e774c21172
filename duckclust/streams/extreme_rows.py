"""Extreme rows: a few rows so far from all others that they would take clusters, move centers and inflate the scale.

They are excluded from clustering, and then counted in the nearest cluster. Features are in summary units.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.hashing import hash_rows, to_hash_words
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.scaling import Scale
from duckclust.streams.summary_scaling import scale_features

MAX_EXTREME_FRACTION = 0.0075  # At each end of a column. Below 1%, so that a distant group of that size is a cluster.
MAX_TOTAL_EXTREME_FRACTION = 0.03  # Over all columns, so that many sparse columns cannot exclude much of a window.
SMALL_WINDOW_EXTREME_ROWS = 8  # The limit where that fraction is fewer rows: too few to estimate a cluster from.
SMALL_WINDOW_EXTREME_FRACTION = 0.05  # Bounds that limit, so that a window of a few dozen rows keeps its small groups.
MIN_DISTANCE = 3.0  # Beyond a column's central range, in lengths of that range. About 15 deviations of a normal column.
MIN_GAP_RATIO = 4.0  # To the distance of the next row, so that the continuous tail of a skewed column is not extreme.
ENTRY_HALF_WIDTH = 2.0  # In standard deviations. Extends an entry's mean to the range of about 95% of its rows.
ROUNDING_ERROR = 1e-13  # Relative. The means of a constant column differ by less.
MIN_INFLATION = 1.5  # A stored divisor within this factor of the deviation without extreme rows is kept.


class TrimmedEntries(NamedTuple):
    inliers: ClusterFeatures
    extremes: ClusterFeatures
    extreme_columns: Array  # Whether each column has an extreme value.

    @property
    def row_count(self) -> float:
        return float(self.inliers.n.sum() + self.extremes.n.sum())


def trim_entries(
    scale: Scale, entries: ClusterFeatures, is_tested: Array, min_distinct_count: int = 1
) -> TrimmedEntries:
    """Separates the entries that are extreme in a column of `is_tested`, if `min_distinct_count` means remain."""
    is_extreme = _find_extreme_values(scale, entries, is_tested)
    if is_extreme.any() and min_distinct_count > 1:
        hashes = hash_rows(to_hash_words(scale_features(scale, entries).mean[~is_extreme.any(1)]))
        is_extreme &= len(np.unique(hashes)) >= min_distinct_count
    return TrimmedEntries(entries.take(~is_extreme.any(1)), entries.take(is_extreme.any(1)), is_extreme.any(0))


def _find_extreme_values(scale: Scale, entries: ClusterFeatures, is_tested: Array) -> Array:
    """Returns a mask with the shape of `entries.mean`, without any time dimension."""
    n, mean, scatter = entries.n, entries.mean[:, : len(scale.divisor)], entries.scatter[:, : len(scale.divisor)]
    limit = max(MAX_EXTREME_FRACTION * n.sum(), min(SMALL_WINDOW_EXTREME_ROWS, SMALL_WINDOW_EXTREME_FRACTION * n.sum()))
    if not is_tested.any() or not (n <= limit).any():
        return np.zeros(mean.shape, bool)
    half_widths = ENTRY_HALF_WIDTH * np.sqrt(scatter / n[:, None])
    low, high = _find_lower_bounds(mean - half_widths, n, limit), -_find_lower_bounds(-mean - half_widths, n, limit)
    ranges = np.where(high - low > ROUNDING_ERROR * np.abs(high), high - low, 0)
    if not (diagonal := np.linalg.norm(ranges / scale.divisor)):
        return np.zeros(mean.shape, bool)
    # Each column is its own unit, since its divisor may be inflated. Unscaled and constant columns have no own unit.
    units = np.where((ranges > 0) & (scale.method != "none"), ranges, diagonal * scale.divisor)
    distances = np.where(is_tested, np.maximum(low - mean, mean - high) / units, 0)
    entry_distances = np.maximum(distances.max(1), 0)
    order = np.argsort(-entry_distances)
    descending = entry_distances[order]
    is_cut = (descending[:-1] >= np.maximum(MIN_DISTANCE, MIN_GAP_RATIO * descending[1:])) & (
        np.cumsum(n[order])[:-1] <= max(limit, MAX_TOTAL_EXTREME_FRACTION * n.sum())
    )
    return distances >= descending[:-1][is_cut].min(initial=np.inf)


def _find_lower_bounds(values: Array, weights: Array, excluded_weight: float) -> Array:
    """Returns each column's minimum without its lowest values, up to a total of `excluded_weight`."""
    # No more values can be excluded than the lightest ones that fit, so only that many need sorting.
    count = int(np.searchsorted(np.cumsum(np.sort(weights)), excluded_weight, "right"))
    columns = np.ascontiguousarray(values.T)
    candidates = np.argpartition(columns, count)[:, : count + 1]
    lowest = np.take_along_axis(columns, candidates, 1)
    order = np.argsort(lowest)
    excluded_counts = (np.cumsum(weights[np.take_along_axis(candidates, order, 1)], 1) <= excluded_weight).sum(1)
    rows = np.arange(len(columns))
    return lowest[rows, order[rows, excluded_counts]]


def deflate_scale(scale: Scale, *windows: TrimmedEntries, min_inflation: float = MIN_INFLATION) -> Scale:
    """Returns `scale` with the inliers' deviation as the divisor of each column that extreme rows have inflated."""
    extreme_columns = np.any([window.extreme_columns for window in windows], axis=0)
    if scale.method == "none" or not extreme_columns.any():
        return scale
    inliers, width = ClusterFeatures.concatenate([window.inliers for window in windows]), len(scale.divisor)
    [n], [mean], [scatter] = inliers.sum_by_group(np.zeros(len(inliers.n), np.int64), 1)
    mean, deviations = mean[:width], np.sqrt(scatter[:width] / n)
    is_inflated = (
        extreme_columns & (deviations > ROUNDING_ERROR * np.abs(mean)) & (scale.divisor > min_inflation * deviations)
    )
    return scale._replace(
        offset=np.where(is_inflated, mean, scale.offset), divisor=np.where(is_inflated, deviations, scale.divisor)
    )


def count_extreme_rows(scale: Scale, clusters: ClusterFeatures, extremes: ClusterFeatures) -> ClusterFeatures:
    """Adds each extreme entry's count to the nearest nonempty cluster, whose center and radius stay the same."""
    if not len(extremes.n) or not clusters.n.any():
        return clusters
    nonempty = np.flatnonzero(clusters.n)
    nearest = find_nearest_centers(
        scale_features(scale, extremes).mean, scale_features(scale, clusters).mean[nonempty]
    )[0]
    n = clusters.n + np.bincount(nonempty[nearest], extremes.n, len(clusters.n))
    return ClusterFeatures(n, clusters.mean, clusters.scatter * (n / np.maximum(clusters.n, 1))[:, None])
