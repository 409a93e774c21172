"""An equal number of rows from each cluster, and the statistics that it gives."""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel, reduction_kernel
from duckclust.core.scaling import MAX_MAGNITUDE, compress_value
from duckclust.models.profiles import ClusterProfiles, FeatureRows

MAX_DRAWS = 256  # Per cluster. Estimates a spread to 5%, and a rule's best bound to about 1% of the cluster.
MIN_DRAWS = 64  # For models with many clusters and columns, where the time would grow with both.
MAX_DRAWN_VALUES = 262_144  # About 3 ms. Above it, clusters get fewer draws.
MIN_DRAWS_PER_DIMENSION = 8  # With fewer, the errors of a correlation matrix hide the deviations that it should show.
MAX_NOISE_SPREAD = 10  # Times the widest cluster's, so that extreme values do not hide the clusters' differences.
FLAG_TOLERANCE = 1e-9  # Above the error of scaling a value and scaling it back.
QUANTILES = np.array([0.05, 0.1, 0.5, 0.9, 0.95])


class LabeledRows(NamedTuple):
    rows: FeatureRows
    weights: Array
    labels: Array  # Each row's cluster, from 1 in the order of the profiles, or 0.

    def to_kernel_types(self) -> LabeledRows:
        weights, labels = (
            np.require(self.weights, np.float64, ["C", "W"]),
            np.require(self.labels, np.int32, ["C", "W"]),
        )
        return LabeledRows(self.rows.to_kernel_types(), weights, labels)


class ClusterSample(NamedTuple):
    """Group 0 has the rows without a cluster, so each array has one more group than there are clusters."""

    sizes: Array  # The total weight of each group.
    values: Array  # Shape (features, groups, draws): numbers in the source's units, or codes. NaN if missing.
    scaled: Array  # The same, for the numeric dimensions.
    quantiles: Array  # Shape (QUANTILES, groups, dimensions), in the source's units.
    centers: Array  # Scaled, like the next.
    spreads: Array  # The root mean square deviation from the center, without extreme values.
    correlations: Array  # Shape (groups, pairs): the lower triangle by rows. Empty for many dimensions.
    is_flag: Array  # For each dimension: whether it holds only 0 and 1, as a BOOLEAN column does.

    @classmethod
    def draw(cls, profiles: ClusterProfiles, labeled: LabeledRows) -> ClusterSample:
        (points, codes), scale, width = labeled.rows, profiles.scale, profiles.width
        group_count, feature_count = len(profiles.centers) + 1, width + len(codes)
        draw_count = min(max(MAX_DRAWN_VALUES // (group_count * feature_count), MIN_DRAWS), MAX_DRAWS)
        draw_count = min(draw_count, 16 + 4 * len(points) // group_count)  # Bounds the memory at a very large k.
        sizes, indices = np.zeros(group_count), np.zeros((group_count, draw_count), np.intp)
        _draw_rows(labeled.labels, labeled.weights, sizes, np.zeros((2, group_count)), indices)
        values, scaled = np.empty((feature_count, *indices.shape)), np.empty((width, *indices.shape))
        _gather_points(points, indices, scale.log_units, scale.log_origins, scale.offset, scale.divisor, values, scaled)
        if len(codes):
            drawn_codes = codes[:, indices]
            values[width:] = np.where(drawn_codes < 0, np.nan, drawn_codes - profiles.code_offsets[:-1, None, None])
        values[:, sizes == 0] = scaled[:, sizes == 0] = np.nan

        quantiles = np.empty((len(QUANTILES), group_count, width))
        _fill_quantiles(np.sort(values[:width]), quantiles)
        centers = np.vstack([quantiles[2, :1], profiles.centers])
        centers = np.nan_to_num(scale.transform(centers)) if width else centers
        centers[0] = np.clip(centers[0], centers[1:].min(0), centers[1:].max(0))  # Noise may be mostly extreme values.
        has_correlations = width * MIN_DRAWS_PER_DIMENSION <= draw_count
        spreads, correlations = np.empty(centers.shape), np.empty((group_count, has_correlations * math.comb(width, 2)))
        tails = scale.transform(quantiles[[0, -1]]) if width else quantiles
        _fill_moments(scaled, centers, tails, np.empty((2, width, draw_count)), spreads, correlations)
        spreads[0] = np.minimum(spreads[0], MAX_NOISE_SPREAD * spreads[1:].max(0))
        is_flag = np.zeros(width, bool)
        for j in np.flatnonzero(
            ((profiles.centers > -FLAG_TOLERANCE) & (profiles.centers < 1 + FLAG_TOLERANCE)).all(0)
        ):
            is_flag[j] = _is_flag(values[j].ravel())
        return cls(sizes, values, scaled, quantiles, centers, spreads, correlations, is_flag)


@nonallocating_kernel
def _is_flag(values: Array) -> bool:
    has_one = False
    for value in values:
        if abs(abs(value - 0.5) - 0.5) > FLAG_TOLERANCE:
            return False
        has_one |= value > 0.5
    return has_one


@nonallocating_kernel
def _draw_rows(labels: Array, weights: Array, sizes: Array, scratch: Array, indices: Array) -> None:
    """Writes a systematic sample of each group, in proportion to `weights`, and the groups' `sizes`."""
    draw_count, positions, counts = indices.shape[1], scratch[0], scratch[1]
    for row in range(len(labels)):
        sizes[np.uint32(labels[row])] += weights[row]
    for row in range(len(labels)):
        group = np.uint32(labels[row])
        positions[group] += weights[row] * draw_count
        while (counts[group] + 0.5) * sizes[group] < positions[group] and counts[group] < draw_count:
            indices[group, int(counts[group])] = row
            counts[group] += 1


@nonallocating_kernel
def _gather_points(
    points: Array,
    indices: Array,
    log_units: Array,
    log_origins: Array,
    offset: Array,
    divisor: Array,
    values: Array,
    scaled: Array,
) -> None:
    for group in range(len(indices)):
        for draw in range(indices.shape[1]):
            for j in range(len(offset)):
                value = points[indices[group, draw], j]
                position = (compress_value(value, log_units[j], log_origins[j]) - offset[j]) / divisor[j]
                values[j, group, draw] = value if np.isfinite(value) else np.nan
                scaled[j, group, draw] = (
                    min(max(position, -MAX_MAGNITUDE), MAX_MAGNITUDE) if np.isfinite(value) else np.nan
                )


@nonallocating_kernel
def _fill_quantiles(sorted_values: Array, quantiles: Array) -> None:
    for j in range(len(sorted_values)):
        for group in range(sorted_values.shape[1]):
            count = sorted_values.shape[2]
            while count > 1 and np.isnan(sorted_values[j, group, count - 1]):
                count -= 1
            for index in range(len(QUANTILES)):
                quantiles[index, group, j] = sorted_values[j, group, int(QUANTILES[index] * count)]


@reduction_kernel
def _fill_moments(
    scaled: Array, centers: Array, tails: Array, scratch: Array, spreads: Array, correlations: Array
) -> None:
    """Leaves out the values beyond the central 90% by over 0.7 of its width: 4 deviations of a normal column."""
    deviations, is_used = scratch[0], scratch[1]
    for group in range(len(centers)):
        pair = 0
        for j in range(len(scaled)):
            low, high = tails[0, group, j], tails[1, group, j]
            margin, square_sum, count = 0.7 * (high - low) if high > low else np.inf, 0.0, 0.0
            for draw in range(scaled.shape[2]):
                value = scaled[j, group, draw]
                is_inlier = (value >= low - margin) & (value <= high + margin)
                is_used[j, draw], deviations[j, draw] = is_inlier, value - centers[group, j] if is_inlier else 0.0
                square_sum, count = square_sum + deviations[j, draw] * deviations[j, draw], count + is_inlier
            spreads[group, j] = math.sqrt(square_sum / max(count, 1.0))
            for i in range(j if correlations.shape[1] else 0):
                product = first = second = 0.0
                for draw in range(scaled.shape[2]):
                    a, b = deviations[i, draw], deviations[j, draw]
                    product, first = product + a * b, first + a * a * is_used[j, draw]
                    second += b * b * is_used[i, draw]
                norm = math.sqrt(first) * math.sqrt(second)
                correlations[group, pair], pair = product / norm if norm > 0 else 0.0, pair + 1
