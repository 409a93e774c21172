"""sdist from many shapelets to many series.

Correlations are computed in float32, each with an error bound. Where the bounds on a distance are wider than the
caller's tolerance, the windows that could be the best match are recomputed in float64.
"""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel, to_runtime_int
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.ragged import Ragged
from duckclust.core.simd import LANES, load, maximum, splat, store
from duckclust.core.task_context import get_thread_count
from duckclust.ushapelets.dot_products import (
    PAIR_WIDTH,
    FftPlan,
    compute_direct_dot_products,
    compute_fft_dot_products,
    compute_pair_spectra,
    compute_series_spectrum,
    correct_wraparound,
    get_fft_plan,
)
from duckclust.ushapelets.exact_distance import TIE_TOLERANCE, compute_window_distance, z_normalize_rows
from duckclust.ushapelets.series_block import SeriesBlock, fill_lane, set_window_length

ZERO_TOLERANCE = 0.0  # Recomputes every best match in float64.
OUTPUT_TOLERANCE = 8e-5  # Keeps the error of the distances that users see below 1e-4.
SEARCH_TOLERANCE = 1e-2  # Only ranks candidates; the selected shapelet is recomputed with ZERO_TOLERANCE.

FFT_COST = 14  # The FFT's cost per point, in multiply-add steps of the direct kernel. Selects between the two.
FFT_DOUBLING_COST = 1.3 * FFT_COST  # The extra cost, per point, of an FFT of twice the size.
SERIES_SETUP_COST = 8  # Preparing a series costs about as much as matching this many shapelets.
MAX_SHAPELETS_PER_TASK = 256  # More amortize the series' setup better, but their spectra use more cache.
POINTS_PER_TASK = 20_000_000  # Shapelets x series x length: about ten milliseconds.
CORRELATION_MARGIN = np.float32(2e-7)  # Covers float32 rounding between the vector and scalar evaluations of a bound.


class Matches(NamedTuple):
    """Arrays of shape (shapelets, series)."""

    distances: Array  # NaN where the series has no valid window.
    starts: Array  # Zero-based. Defined only for ZERO_TOLERANCE.


class _Task(NamedTuple):
    shapelet_indices: Array  # In ascending order of length.
    rows: Array  # In ascending order of length.
    fft_size: int


class _ShapeletBatch(NamedTuple):
    shapelets: Ragged
    indices: Array  # In ascending order of length. Elements 2i and 2i + 1 form pair i.
    pairs: Array
    spectra: Array
    fft_plan: FftPlan
    tolerance: float


def find_best_matches(shapelets: Ragged, series: Ragged, tolerance: float) -> Matches:
    """Returns each shapelet's nearest window in each series, with an absolute distance error of at most `tolerance`.

    A series' result depends neither on the other series nor on the division into tasks.
    """
    shape = shapelets.row_count, series.row_count
    matches = Matches(np.full(shape, np.nan), np.empty(shape, np.int64))
    shapelet_lengths, series_lengths = shapelets.lengths, series.lengths
    length_order = np.argsort(shapelet_lengths, kind="stable")[np.count_nonzero(shapelet_lengths == 0) :]
    if not len(length_order):
        return matches
    shapelets = z_normalize_rows(shapelets)

    def run_task(task: _Task) -> None:
        indices, rows, fft_size = task
        max_length, plan = series_lengths[rows[-1]], get_fft_plan(fft_size)
        indices = indices[shapelet_lengths[indices] < 2 * fft_size]  # The others are longer than all of these series.
        pairs = np.zeros(((len(indices) + 1) // 2, shapelet_lengths[indices].max(initial=1)), np.complex64)
        _fill_pairs(shapelets, indices, pairs.view(np.float32))
        spectra = compute_pair_spectra(pairs, plan)
        batch = _ShapeletBatch(shapelets, indices, pairs.view(np.float32), spectra, plan, tolerance)
        _match_rows(batch, series, rows, SeriesBlock.allocate(max_length, fft_size), matches)

    parallel_map(run_task, _plan_tasks(length_order, series_lengths, shapelet_lengths[length_order].mean()))
    return matches


def _plan_tasks(shapelet_indices: Array, series_lengths: Array, mean_shapelet_length: float) -> list[_Task]:
    """Divides the distance matrix into tiles whose series have the same FFT size."""
    # A series slightly longer than a power of two uses the smaller FFT, and the direct kernel for its last windows.
    floor_sizes = 2 ** np.log2(np.maximum(series_lengths, 4)).astype(np.int64)
    uses_floor = (series_lengths - floor_sizes) * mean_shapelet_length < FFT_DOUBLING_COST * floor_sizes
    fft_sizes = np.where(uses_floor, floor_sizes, 2 * floor_sizes)
    tasks, threads, shapelet_count = [], get_thread_count(), len(shapelet_indices)
    for fft_size in np.unique(fft_sizes).tolist():
        rows = np.flatnonzero(fft_sizes == fft_size)
        rows = rows[np.argsort(series_lengths[rows], kind="stable")]
        shapelets_per_task = min(MAX_SHAPELETS_PER_TASK, 2 * max(POINTS_PER_TASK // (fft_size * 32), 1))
        rows_per_task = POINTS_PER_TASK // (fft_size * (min(shapelets_per_task, shapelet_count) + SERIES_SETUP_COST))
        if shapelet_count > shapelets_per_task // 2:  # Each thread gets the same number of equal batches of pairs.
            batch_count = threads * math.ceil(shapelet_count / shapelets_per_task / threads)
            shapelets_per_task = 2 * math.ceil(shapelet_count / batch_count / 2)
        else:  # Too few shapelets to divide among the threads, so divide the series.
            rows_per_task = min(rows_per_task, max((len(rows) - 1) // threads, rows_per_task // 20))
        for row_slice in split_range(len(rows), (rows_per_task // LANES + 1) * LANES):
            tasks += [
                _Task(shapelet_indices[shapelet_slice], rows[row_slice], fft_size)
                for shapelet_slice in split_range(shapelet_count, shapelets_per_task)
            ]
    return tasks


@nonallocating_kernel
def _fill_pairs(shapelets: Ragged, indices: Array, pairs: Array) -> None:
    """Interleaves the shapelets at `indices` two by two in `pairs`, each divided by its length."""
    for j in range(len(indices)):
        shapelet = shapelets.values[shapelets.offsets[indices[j]] : shapelets.offsets[indices[j] + 1]]
        if not np.isnan(shapelet[0]):  # The FFT would propagate a NaN to the other shapelet of the pair.
            for i in range(len(shapelet)):
                pairs[j // 2, 2 * i + j % 2] = shapelet[i] * (1 / len(shapelet))


@nonallocating_kernel
def _match_rows(batch: _ShapeletBatch, series: Ragged, rows: Array, block: SeriesBlock, matches: Matches) -> None:
    """Writes the matches of `batch` in `rows`, which must be in ascending order of length."""
    fft_size, offsets, indices = len(batch.fft_plan.bit_reversal), batch.shapelets.offsets, batch.indices
    stride = to_runtime_int(LANES)
    for block_start in range(0, len(rows), LANES):
        lane_rows, max_length, window_length, has_spectrum = rows[block_start : block_start + LANES], 0, 0, False
        for lane in range(len(lane_rows)):
            values = series.values[series.offsets[lane_rows[lane]] : series.offsets[lane_rows[lane] + 1]]
            fill_lane(block, lane, values)
            max_length = len(values)
        for j in range(len(indices)):
            shapelet = batch.shapelets.values[offsets[indices[j]] : offsets[indices[j] + 1]]
            window_count = max_length - len(shapelet) + 1
            if window_count < 1:
                break
            if j % 2 == 0:
                pair, longer = batch.pairs[j // 2], indices[min(j + 1, len(indices) - 1)]
                pair_length, fft_window_count = offsets[longer + 1] - offsets[longer], 0
                if (fft_size - pair_length) * pair_length > FFT_COST * fft_size:
                    if not has_spectrum:
                        compute_series_spectrum(block.values, batch.fft_plan, block.dot_products, block.spectrum)
                    compute_fft_dot_products(block.spectrum, batch.spectra[j // 2], batch.fft_plan, block.dot_products)
                    has_spectrum, fft_window_count = True, min(fft_size - pair_length // 2, window_count)
                    correct_wraparound(block.values, pair, pair_length, fft_size, fft_window_count, block.dot_products)
                compute_direct_dot_products(
                    block.values, pair, pair_length, fft_window_count, window_count, stride, stride, block.dot_products
                )
            if len(shapelet) != window_length:
                window_length = len(shapelet)
                set_window_length(block, window_length, window_count)
            dot_products = block.dot_products[j % 2 * LANES :]
            _bound_correlations(dot_products, block, window_count)
            distances, starts = matches.distances[indices[j]], matches.starts[indices[j]]
            _resolve_distances(shapelet, dot_products, block, series, lane_rows, batch.tolerance, distances, starts)


@inline_kernel
def _bound_correlations(dot_products: Array, block: SeriesBlock, window_count: int) -> None:
    """Sets `block.lane_results` to a lower bound, then an upper bound, on each lane's maximum correlation."""
    low = high = splat(-np.inf)
    for window in range(window_count):
        correlation = load(dot_products, window * PAIR_WIDTH) * load(block.scales, window * LANES)
        low = maximum(low, correlation + load(block.lower_offsets, window * LANES))
        high = maximum(high, correlation + load(block.upper_offsets, window * LANES))
    store(block.lane_results, 0, low)
    store(block.lane_results, LANES, high)


@inline_kernel
def _resolve_distances(
    shapelet: Array,
    dot_products: Array,
    block: SeriesBlock,
    series: Ragged,
    lane_rows: Array,
    tolerance: float,
    distances: Array,
    starts: Array,
) -> None:
    """Writes the midpoint of each lane's bounds if they are within `tolerance`, and otherwise the float64 distance."""
    if np.isnan(shapelet[0]):
        return
    is_flat = True
    for value in shapelet:
        if value:
            is_flat = False
            break
    for lane in range(len(lane_rows)):
        row, low, high = lane_rows[lane], block.lane_results[lane], block.lane_results[LANES + lane]
        if high == -np.inf:
            continue
        lower_bound, upper_bound = np.sqrt(max(2.0 - 2.0 * high, 0.0)), np.sqrt(max(2.0 - 2.0 * low, 0.0))
        if upper_bound - lower_bound < 2 * tolerance and not is_flat:
            distances[row] = (lower_bound + upper_bound) / 2
            continue
        values, min_distance = series.values[series.offsets[row] : series.offsets[row + 1]], np.inf
        for start in range(len(values) - len(shapelet) + 1):
            i, dot_product = np.uintp(start * LANES + lane), dot_products[np.uintp(start * PAIR_WIDTH + lane)]
            if dot_product * block.scales[i] + block.upper_offsets[i] >= low - CORRELATION_MARGIN:
                distance = compute_window_distance(shapelet, values[start : start + len(shapelet)], block.scratch)
                if distance < min_distance - TIE_TOLERANCE:
                    min_distance, distances[row], starts[row] = distance, distance, start
