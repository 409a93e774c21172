"""The scale of a final clustering, in which extreme rows, rare flags and noise columns decide nothing.

It is derived from the summaries each time, because a column that is noise in one window can have groups in the next.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.relevance import MAX_COLUMNS, find_noise_columns
from duckclust.core.scaling import Scale
from duckclust.features.encoder import NOISE_WEIGHT
from duckclust.features.synthetic_rows import draw_synthetic_rows
from duckclust.streams.extreme_rows import TrimmedEntries, deflate_scale, trim_entries
from duckclust.streams.scale_options import ScaleOptions
from duckclust.streams.summary_scaling import scale_features

NOISE_SAMPLE_SIZE = 1000  # More synthetic rows would show the summaries' own granularity as a dependence.
FLAG_TOLERANCE = 1e-6  # Relative. Above the rounding error of a variance.


class FinalScale(NamedTuple):
    scale: Scale
    windows: list[TrimmedEntries]
    is_noise: Array  # For each dimension.


def fit_final_scale(
    scale: Scale, options: ScaleOptions, windows: Sequence[ClusterFeatures], min_distinct_count: int, seed: int
) -> FinalScale:
    """`scale` is the one in which `windows` were summarized. Columns with an explicit `scale` keep it."""
    scale, is_adjustable = options.remove_weights(scale), options.is_adjustable
    trimmed = [trim_entries(scale, window, options.is_auto, min_distinct_count) for window in windows]
    scale, is_noise = deflate_scale(scale, *trimmed), np.zeros(len(scale.divisor), bool)
    inliers = scale_features(scale, ClusterFeatures.concatenate([window.inliers for window in trimmed]))
    if is_adjustable.any() and len(inliers.n):
        if len(is_noise) <= MAX_COLUMNS:
            rows = draw_synthetic_rows(scale, inliers, NOISE_SAMPLE_SIZE, seed)
            is_noise = find_noise_columns(list(rows.T)) & is_adjustable & (options.given_weights == 0)
        # A flag is scaled as if it were balanced. Its deviation would make a rare value far from everything.
        flag_factors = np.maximum(_find_flag_ranges(inliers) / 2 * is_adjustable, 1)
        scale = scale._replace(divisor=scale.divisor * flag_factors / np.where(is_noise, NOISE_WEIGHT, 1))
    return FinalScale(options.apply_weights(scale), trimmed, is_noise)


def _find_flag_ranges(entries: ClusterFeatures) -> Array:
    """Returns the range of each column with two values, and 0 for the others.

    Only such a column reaches the Bhatia-Davis bound of the variance, (max - mean)(mean - min).
    """
    [n], [mean], [scatter] = entries.sum_by_group(np.zeros(len(entries.n), np.int64), 1)
    low, high = entries.mean.min(0), entries.mean.max(0)
    bound = (high - mean) * (mean - low)
    return np.where(np.abs(scatter / n - bound) < FLAG_TOLERANCE * bound, high - low, 0)
