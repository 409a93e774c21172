"""The features of `method := 'auto'`: statistics of how each shapelet in a multiscale bank matches a series.

A long shapelet is stored as a few points of a smoothed series, so every scale has about the same cost.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel, to_runtime_int
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.ragged import Ragged
from duckclust.core.simd import LANES, allocate_aligned_zeros, load, maximum, select_if_greater, splat, sqrt, store
from duckclust.ushapelets.dot_products import PAIR_WIDTH, TILE_SIZE, compute_direct_dot_products
from duckclust.ushapelets.series_block import SeriesBlock, fill_lane
from duckclust.ushapelets.series_set import SeriesSet

# Stored models depend on the next five values.
FEATURES_PER_SHAPELET = 4  # Listed in `_compute_shapelet_features`.
FREQUENCY_FEATURE = 2  # The index of the frequency of matches among them.
DEVIATION_EPSILON = np.float32(1e-3)  # Added to a deviation, so that a nearly flat window has a correlation near 0.
COMPRESSION_OFFSET = 0.03  # Bounds the fourth root's slope near 0, where it would amplify rounding error.
WINDOWS_PER_STRIDE = 3  # Smoothed windows that start closer together are nearly equal, and each adds to the cost.

INVALID_WINDOW_PENALTY = -1e6  # Far below any correlation, so that an invalid window is never the best match.
POINTS_PER_TASK = 10_000_000  # Shapelets x series x length. Trades task overhead against load balance.


class SeriesView(NamedTuple):
    """A transform of one channel: means of `stride` consecutive values, optionally differenced."""

    channel: int
    stride: int
    difference_order: int  # 0 or 1.
    point_count: int  # The length of a window after the transform.

    @property
    def span(self) -> int:
        """The length of a window before the transform."""
        return (self.point_count + self.difference_order) * self.stride

    def transform_windows(self, windows: Array) -> Array:
        """Converts rows of `span` values to rows of `point_count` values."""
        averages = windows.reshape(len(windows), -1, self.stride).mean(2)
        return np.diff(averages) if self.difference_order else averages


class ShapeletGroup(NamedTuple):
    """The shapelets of one view."""

    view: SeriesView
    shapelets: Array  # Z-normalized rows.
    heights: Array  # Each shapelet's standard deviation in its source series, relative to that series' RMS.

    def take(self, indices: Array) -> ShapeletGroup:
        return ShapeletGroup(self.view, self.shapelets[indices], self.heights[indices])


class ShapeletBank:
    """Shapelet groups, packed into arrays for the kernel. `groups` must be sorted by channel."""

    def __init__(self, groups: list[ShapeletGroup]) -> None:
        self.groups = groups
        self.offsets = np.cumsum([0, *(len(group.shapelets) for group in groups)])
        self.size = int(self.offsets[-1])
        # Each row has the fields of SeriesView, then the range of its shapelets' indices.
        self.views = np.column_stack([[group.view for group in groups], self.offsets[:-1], self.offsets[1:]])
        self.heights = np.concatenate([group.heights for group in groups]).astype(np.float32)
        # Row i interleaves shapelet i with the next of its group, for `compute_direct_dot_products`.
        self.pairs = np.zeros((self.size, 2 * max(group.view.point_count for group in groups)), np.float32)
        for offset, (view, shapelets, _) in zip(self.offsets[:-1], groups, strict=True):
            end = offset + len(shapelets)
            self.pairs[offset:end, : 2 * view.point_count : 2] = shapelets / view.point_count
            self.pairs[offset : end - 1, 1 : 2 * view.point_count : 2] = shapelets[1:] / view.point_count

    def compute_features(self, series_set: SeriesSet, transform_rows: Callable[[Array], Array] = np.asarray) -> Array:
        """Returns FEATURES_PER_SHAPELET columns for each shapelet, with NaN where a series has no valid window.

        `transform_rows` is applied to each task's rows, so that the full matrix need not be in memory.
        """

        def run_task(rows: slice) -> Array:
            max_length = int(series_set.lengths[:, rows].max(initial=1))
            out = np.empty((rows.stop - rows.start, self.size * FEATURES_PER_SHAPELET), np.float32)
            block = SeriesBlock.allocate(max_length, 0)
            smoothed = allocate_aligned_zeros(
                LANES * (max_length + TILE_SIZE * int(self.views[:, 1].max()) + TILE_SIZE)
            )
            for index, channel in enumerate(series_set.channels):
                series = Ragged(channel.values, channel.offsets[rows.start : rows.stop + 1])
                views = self.views[self.views[:, 0] == index]
                _compute_channel_features(series, views, self.pairs, self.heights, block, smoothed, out)
            return transform_rows(out)

        blocks_per_task = POINTS_PER_TASK // (self.size * int(series_set.lengths.max(initial=1)) * LANES) + 1
        return np.concatenate(parallel_map(run_task, split_range(series_set.size, blocks_per_task * LANES)))


@nonallocating_kernel
def _compute_channel_features(
    series: Ragged, views: Array, pairs: Array, heights: Array, block: SeriesBlock, smoothed: Array, out: Array
) -> None:
    """Writes the columns of `out` that belong to the shapelets of `views`."""
    for block_start in range(0, len(out), LANES):
        rows, max_length = out[block_start : block_start + LANES], to_runtime_int(0)
        for lane in range(len(rows)):
            values = series.values[series.offsets[block_start + lane] : series.offsets[block_start + lane + 1]]
            fill_lane(block, lane, values)
            max_length = max(max_length, len(values))
        for view in views:
            stride, difference_order, point_count, begin, end = view[1], view[2], view[3], view[4], view[5]
            hop_length, span = max(stride // WINDOWS_PER_STRIDE, 1), (point_count + difference_order) * stride
            window_count = max((max_length - span) // hop_length + 1, 0)
            window_stride, point_stride = hop_length * LANES, stride * LANES
            _smooth_series(block, stride, difference_order, max_length, smoothed)
            _compute_window_statistics(block, smoothed, window_count, window_stride, point_stride, point_count, span)
            for shapelet in range(begin, end):
                index_in_pair = (shapelet - begin) % 2
                if index_in_pair == 0:
                    compute_direct_dot_products(
                        smoothed,
                        pairs[shapelet],
                        point_count,
                        to_runtime_int(0),
                        window_count,
                        window_stride,
                        point_stride,
                        block.dot_products,
                    )
                _compute_shapelet_features(block, index_in_pair * LANES, window_count, heights[shapelet])
                for lane in range(len(rows)):
                    for feature in range(FEATURES_PER_SHAPELET):
                        column = np.uintp(shapelet * FEATURES_PER_SHAPELET + feature)
                        rows[lane, column] = block.lane_results[feature * LANES + lane]


@inline_kernel
def _smooth_series(block: SeriesBlock, stride: int, difference_order: int, max_length: int, smoothed: Array) -> None:
    """Writes each lane's moving average, differenced if `difference_order` is 1, to `smoothed` with an RMS of 1."""
    width = (1 + difference_order) * stride
    count = max(max_length - width + 1, 0) * LANES
    sums = block.prefix_sums
    middle_sums, end_sums = sums[stride * LANES :], sums[width * LANES :]
    finite_run_lengths, is_valid, inverse_stride = block.finite_run_lengths, block.scales, 1 / stride
    for i in range(count):
        mean = (end_sums[i] - sums[i] - 2 * difference_order * (middle_sums[i] - sums[i])) * inverse_stride
        is_valid[i] = finite_run_lengths[i] >= width
        smoothed[i] = np.float32(mean) * is_valid[i]
    square_sum = valid_count = splat(0)
    for i in range(0, count, LANES):
        square_sum, valid_count = square_sum + load(smoothed, i) * load(smoothed, i), valid_count + load(is_valid, i)
    scale = splat(1) / (sqrt(square_sum / maximum(valid_count, splat(1))) + splat(1e-7))
    for i in range(0, count, LANES):
        store(smoothed, i, load(smoothed, i) * scale)


@inline_kernel
def _compute_window_statistics(
    block: SeriesBlock,
    smoothed: Array,
    window_count: int,
    window_stride: int,
    point_stride: int,
    point_count: int,
    span: int,
) -> None:
    """Writes each window's standard deviation, its inverse and its penalty, reusing three arrays of `block`."""
    deviations, inverse_deviations, penalties = block.upper_offsets, block.scales, block.lower_offsets
    for window in range(window_count):
        offset, total, square_sum = window * LANES, splat(0), splat(0)
        origin = load(smoothed, window * window_stride)
        for point in range(point_count):
            shifted = load(smoothed, window * window_stride + point * point_stride) - origin
            total, square_sum = total + shifted, square_sum + shifted * shifted
        mean = total * splat(1 / point_count)
        deviation = sqrt(maximum(square_sum * splat(1 / point_count) - mean * mean, splat(0)))
        store(deviations, offset, deviation)
        store(inverse_deviations, offset, splat(1) / (deviation + splat(DEVIATION_EPSILON)))
        for lane in range(LANES):
            is_valid = block.finite_run_lengths[np.uintp(window * window_stride + lane)] >= span
            penalties[np.uintp(offset + lane)] = 0 if is_valid else INVALID_WINDOW_PENALTY


@inline_kernel
def _compute_shapelet_features(block: SeriesBlock, pair_offset: int, window_count: int, height: float) -> None:
    """Sets `block.lane_results` to the four features of one shapelet.

    They are the distance to the best match, the same with a penalty for a different height, the frequency of
    matches, and the height (standard deviation) of the best match.
    """
    deviations, inverse_deviations, penalties = block.upper_offsets, block.scales, block.lower_offsets
    max_correlation = max_similarity = splat(INVALID_WINDOW_PENALTY)
    occurrences = valid_count = match_height = zero = splat(0)
    twice_height, squared_height = splat(2 * height), splat(height * height + DEVIATION_EPSILON * DEVIATION_EPSILON)
    for window in range(window_count):
        offset, dot_product = window * LANES, load(block.dot_products, window * PAIR_WIDTH + pair_offset)
        deviation, penalty = load(deviations, offset), load(penalties, offset)
        correlation = dot_product * load(inverse_deviations, offset) + penalty
        match_height = select_if_greater(correlation, max_correlation, deviation, match_height)
        max_correlation = maximum(max_correlation, correlation)
        similarity = dot_product * twice_height / (deviation * deviation + squared_height) + penalty
        max_similarity = maximum(max_similarity, similarity)
        positive = maximum(zero, correlation)
        occurrences += (positive * positive) * (positive * positive)
        valid_count += select_if_greater(zero, penalty, zero, splat(1))
    one_or_nan, out = valid_count / valid_count, block.lane_results
    store(out, 0, one_or_nan * _compress_range(sqrt(maximum(zero, splat(2) - max_correlation - max_correlation))))
    store(out, LANES, one_or_nan * _compress_range(sqrt(maximum(zero, splat(2) - max_similarity - max_similarity))))
    store(out, 2 * LANES, sqrt(occurrences / valid_count))
    store(out, 3 * LANES, one_or_nan * _compress_range(match_height))


@inline_kernel
def _compress_range(value: Any) -> Any:
    """Returns a fourth root, which expands differences between small values like a logarithm, at a lower cost."""
    return sqrt(sqrt(value + splat(COMPRESSION_OFFSET)))


def get_match_heights(features: Array) -> Array:
    """Returns each shapelet's last feature, with `_compress_range` inverted."""
    return np.maximum(features[:, FEATURES_PER_SHAPELET - 1 :: FEATURES_PER_SHAPELET] ** 4 - COMPRESSION_OFFSET, 0)
