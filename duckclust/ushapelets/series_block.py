"""LANES series interleaved for SIMD, with the window statistics that turn dot products into correlation bounds."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.simd import LANES, allocate_aligned_zeros
from duckclust.ushapelets.dot_products import PAIR_WIDTH, TILE_SIZE
from duckclust.ushapelets.exact_distance import is_value_change

UNIT_ROUNDOFF = 2.0**-24  # Of float32.
PREFIX_SUM_ERROR = 2.0**-50  # The relative error allowed for a float64 prefix sum: eight unit roundoffs.
MIN_VARIANCE_TO_ERROR_RATIO = 100  # The correlation's error bound is first-order, so it needs a relative error <= 1%.
f32 = np.float32


class SeriesBlock(NamedTuple):
    """Work arrays for LANES series. They are interleaved: position p of lane i is at p * LANES + i."""

    values: Array  # Centered and scaled to a maximum magnitude of 1; 0 in gaps and past the end.
    prefix_sums: Array  # float64.
    prefix_squares: Array
    finite_run_lengths: Array  # The number of points from this position to the next gap or the end.
    flat_run_lengths: Array  # The number of equal points from this position on.
    spectrum: Array
    dot_products: Array
    # For one window length: dot product * scale + lower offset <= correlation <= dot product * scale + upper offset.
    scales: Array
    lower_offsets: Array
    upper_offsets: Array
    lane_results: Array  # Up to four output vectors.
    scratch: Array

    @classmethod
    def allocate(cls, max_length: int, fft_size: int) -> SeriesBlock:
        size = (max(max_length, fft_size) + TILE_SIZE) * LANES
        return cls(
            values=allocate_aligned_zeros(3 * size),
            prefix_sums=np.zeros(size),
            prefix_squares=np.zeros(size),
            finite_run_lengths=np.zeros(size, np.int32),
            flat_run_lengths=np.zeros(size, np.int32),
            spectrum=allocate_aligned_zeros(fft_size * PAIR_WIDTH),
            dot_products=allocate_aligned_zeros(2 * size),
            scales=allocate_aligned_zeros(size),
            lower_offsets=allocate_aligned_zeros(size),
            upper_offsets=allocate_aligned_zeros(size),
            lane_results=allocate_aligned_zeros(4 * LANES),
            scratch=np.empty(max_length),
        )


@nonallocating_kernel
def fill_lane(block: SeriesBlock, lane: int, series: Array) -> None:
    """Writes the scaled values, prefix sums and run lengths of `series` to one lane of `block`."""
    low, high, total, count = np.inf, -np.inf, 0.0, 0
    for value in series:
        if np.isfinite(value):
            low, high, total, count = min(low, value), max(high, value), total + value / len(series), count + 1
    mean = min(max(total * len(series) / count, low), high)
    scale = 1 / max(high - mean, mean - low, 1e-300)
    total = square_sum = 0.0
    capacity = len(block.prefix_sums) // LANES
    for p in range(capacity - 1):
        value = (series[p] - mean) * scale if p < len(series) and np.isfinite(series[p]) else 0.0
        total, square_sum = total + value, square_sum + value * value
        i = p * LANES + lane
        block.values[i], block.prefix_sums[i + LANES], block.prefix_squares[i + LANES] = value, total, square_sum
    finite_run = flat_run = 0
    for p in range(capacity - 1, -1, -1):
        finite_run = finite_run + 1 if p < len(series) and np.isfinite(series[p]) else 0
        flat_run = flat_run + 1 if finite_run > 1 and not is_value_change(series[p], series[p + 1]) else 1
        block.finite_run_lengths[p * LANES + lane], block.flat_run_lengths[p * LANES + lane] = finite_run, flat_run


@nonallocating_kernel
def set_window_length(block: SeriesBlock, length: int, window_count: int) -> None:
    """Computes `scales`, `lower_offsets` and `upper_offsets` for the windows of `length` points."""
    sums, squares = block.prefix_sums, block.prefix_squares
    finite_run_lengths, flat_run_lengths = block.finite_run_lengths, block.flat_run_lengths
    end_sums, end_squares = sums[length * LANES :], squares[length * LANES :]
    scales, lower_offsets, upper_offsets = block.scales, block.lower_offsets, block.upper_offsets
    inverse_length, min_run_length = 1 / length, np.int32(length)
    dot_error = f32(UNIT_ROUNDOFF * (3 + np.sqrt(length) / 4))
    # The first loop stores each variance in `scales`, and its error bound in `lower_offsets`.
    for i in range(window_count * LANES):
        mean = (end_sums[i] - sums[i]) * inverse_length
        scales[i] = (end_squares[i] - squares[i]) * inverse_length - mean * mean
        lower_offsets[i] = end_squares[i] * (inverse_length * PREFIX_SUM_ERROR)
    for i in range(window_count * LANES):
        variance, variance_error = scales[i], lower_offsets[i] + f32(1e-30)
        scale = f32(1) / np.sqrt(variance)
        center, error = f32(0), (dot_error + variance_error * scale) * scale + f32(4 * UNIT_ROUNDOFF)
        if not variance > variance_error * f32(MIN_VARIANCE_TO_ERROR_RATIO):  # Forces the float64 computation.
            scale, error = f32(0), f32(2)
        if flat_run_lengths[i] >= min_run_length:  # A flat window is at distance 1, which is correlation 0.5.
            scale, center, error = f32(0), f32(0.5), f32(0)
        if finite_run_lengths[i] < min_run_length:
            center = f32(-np.inf)
        scales[i], lower_offsets[i], upper_offsets[i] = scale, center - error, center + error
