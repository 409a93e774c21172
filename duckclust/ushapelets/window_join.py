"""The distance from each window of some series to its nearest windows in other series: an AB-join at one scale.

A window is reduced to CELL_COUNT means, so every scale costs the same for each pair of windows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.parallel import split_range
from duckclust.core.ragged import compute_offsets
from duckclust.core.simd import (
    LANES,
    allocate_aligned_zeros,
    load,
    maximum,
    select_if_equal,
    select_if_greater,
    splat,
    store,
)
from duckclust.ushapelets.codegen import disable_unrolling
from duckclust.ushapelets.series_matrix import MovingMeans

CELL_COUNT = 8  # The kernel is unrolled for this many, so that a block of queries stays in registers.
# A query has its cells, its squared norm, the example to exclude, and minus the squared distances to the two nearest.
NORM, EXCLUDED, NEAREST, SECOND, QUERY_WIDTH = range(CELL_COUNT, CELL_COUNT + 5)
STAGE_FRACTIONS = (1 / 6, 1 / 3, 3 / 5)  # Of the examples. Each stage completes one window in each row.
MAX_REFERENCE_WINDOWS = 5000  # The time for a query is proportional to it.
MIN_REFERENCE_SERIES = 12  # Long series each contribute a segment, so that at least this many take part.
MIN_SERIES_FOR_SECOND_NEIGHBOR = 6  # From here the second nearest series counts, so that one faulty example does not.
SPARSE_QUERY_LENGTH_RATIO = 20  # Windows this much shorter than their series are many, so half are queried.
MIN_TYPICAL_ENERGY = 1e-3  # Applies if most windows are flat.


def _extract_windows(values: Array, cell_length: int, cell_count: int, stride: int) -> Array:
    """Returns centered cell means, with shape (rows, windows, CELL_COUNT). A window that overlaps a gap is NaN."""
    cells = MovingMeans(values).compute(cell_length) if cell_length > 1 else values
    window_count = max((values.shape[1] - cell_length * cell_count) // stride + 1, 0)
    windows = np.zeros((len(values), window_count, CELL_COUNT), np.float32)
    means = cells.take(stride * np.arange(window_count)[:, None] + cell_length * np.arange(cell_count), axis=1)
    windows[:, :, :cell_count] = means - np.einsum("ijk->ij", means)[:, :, None] / cell_count
    return windows


class WindowJoin(NamedTuple):
    cell_length: int
    cell_count: int
    query_stride: int
    coefficients: Array  # For each reference window, minus its weighted squared distance as a function of a query.
    offsets: Array  # Example i has the windows `offsets[i] : offsets[i + 1]`.

    @classmethod
    def from_examples(cls, examples: Array, cell_length: int, cell_count: int) -> WindowJoin:
        """Takes the reference windows from the first rows of `examples`."""
        limit, parts, count = MAX_REFERENCE_WINDOWS // MIN_REFERENCE_SERIES, [], 0
        for rows in split_range(len(examples), MIN_REFERENCE_SERIES):
            for windows in _extract_windows(examples[rows], cell_length, cell_count, max(cell_length // 2, 1)):
                if count < MAX_REFERENCE_WINDOWS:
                    windows = windows[~np.isnan(windows[:, 0])]
                    parts.append(windows.take(np.arange(min(len(windows), limit)) + count, axis=0, mode="wrap"))
                    count += len(parts[-1])
            if count >= MAX_REFERENCE_WINDOWS:
                break
        windows = np.concatenate(parts).astype(float)
        energies = np.square(windows).sum(1)
        # Windows with more activity also differ more from each other, so their distances are scaled down.
        weights = 1 / (1 + energies / ((np.median(energies) if count else 0) + MIN_TYPICAL_ENERGY))
        coefficients = np.column_stack([2 * windows, -np.ones(count), -energies]) * weights[:, None]
        # A fault is in several windows, so queries can be sparser than references.
        window_length, offsets = cell_length * cell_count, compute_offsets(list(map(len, parts)))
        query_stride = window_length // (2 if examples.shape[1] >= SPARSE_QUERY_LENGTH_RATIO * window_length else 4)
        return cls(cell_length, cell_count, query_stride, coefficients.astype(np.float32), offsets)

    @property
    def window_length(self) -> int:
        return self.cell_length * self.cell_count

    def compute_distances(
        self, values: Array, excluded_examples: Array, to_ratios: Callable[[Array], Array] | None = None
    ) -> Array:
        """Returns a distance for each window of each row, or NaN. Row i ignores the example `excluded_examples[i]`.

        `to_ratios` is an increasing function of the result. If it is given, a window whose ratio is not the highest
        in its row may get an upper bound, whose ratio is not the highest either.
        """
        windows = _extract_windows(values, self.cell_length, self.cell_count, self.query_stride)
        is_valid, example_count = ~np.isnan(windows[:, :, 0]), len(self.offsets) - 1
        queries = np.full((*is_valid.shape, QUERY_WIDTH), -np.inf, np.float32)
        queries[:, :, :CELL_COUNT], queries[:, :, NORM] = windows, np.einsum("ijk,ijk->ij", windows, windows)
        queries[:, :, EXCLUDED] = excluded_examples[:, None]
        has_many = np.count_nonzero(np.diff(self.offsets)) >= MIN_SERIES_FOR_SECOND_NEIGHBOR
        block = allocate_aligned_zeros(QUERY_WIDTH * LANES)

        def search_examples(indices: Array, start: int, stop: int) -> None:
            _update_two_nearest(
                queries.reshape(-1, QUERY_WIDTH), indices, self.coefficients, self.offsets, start, stop, block
            )

        def get_distances() -> Array:
            return np.sqrt(np.maximum(-queries[:, :, SECOND if has_many else NEAREST], 0), dtype=float)

        # More examples only lower a distance, so a window is abandoned once a completed one in its row is higher.
        is_active, start, peaks = is_valid.copy(), 0, np.zeros(len(values))
        for fraction in STAGE_FRACTIONS:
            if (stop := int(fraction * example_count)) < start + 2 or not (to_ratios and is_active.any()):
                continue
            search_examples(np.flatnonzero(is_active), start, stop)
            ratios, start = np.where(is_active, to_ratios(get_distances()), -1), stop
            rows = np.flatnonzero(ratios.max(1) >= peaks)
            highest = rows * is_valid.shape[1] + ratios[rows].argmax(1)
            search_examples(highest, start, example_count)
            peaks[rows] = np.fmax(peaks[rows], to_ratios(get_distances()).take(highest))
            is_active = ratios >= peaks[:, None]
            is_active.put(highest, False)
        search_examples(np.flatnonzero(is_active), start, example_count)
        return np.where(np.isfinite(distances := get_distances()), distances, np.nan)


@nonallocating_kernel
def _update_two_nearest(
    queries: Array, indices: Array, coefficients: Array, offsets: Array, start: int, stop: int, block: Array
) -> None:
    """Updates NEAREST and SECOND of the queries at `indices` with the examples from `start` to `stop`."""
    disable_unrolling()
    for first in range(0, len(indices), LANES):
        lane_count = min(LANES, len(indices) - first)
        for lane in range(lane_count):
            for column in range(QUERY_WIDTH):
                block[column * LANES + lane] = queries[indices[first + lane], column]
        q0, q1, q2, q3 = load(block, 0), load(block, LANES), load(block, 2 * LANES), load(block, 3 * LANES)
        q4, q5, q6, q7 = load(block, 4 * LANES), load(block, 5 * LANES), load(block, 6 * LANES), load(block, 7 * LANES)
        norms, lowest = load(block, NORM * LANES), splat(-np.inf)
        for series in range(start, stop):
            series_best = lowest
            for row in range(np.uintp(offsets[series]), np.uintp(offsets[series + 1])):
                c = coefficients[row]
                even = splat(c[9]) + norms * splat(c[8]) + q0 * splat(c[0]) + q2 * splat(c[2]) + q4 * splat(c[4])
                odd = q1 * splat(c[1]) + q3 * splat(c[3]) + q5 * splat(c[5]) + q7 * splat(c[7]) + q6 * splat(c[6])
                series_best = maximum(series_best, even + odd)
            series_best = select_if_equal(load(block, EXCLUDED * LANES), splat(series), lowest, series_best)
            nearest = load(block, NEAREST * LANES)
            runner_up = select_if_greater(series_best, nearest, nearest, series_best)
            store(block, SECOND * LANES, maximum(load(block, SECOND * LANES), runner_up))
            store(block, NEAREST * LANES, maximum(nearest, series_best))
        for lane in range(lane_count):
            for column in range(NEAREST, QUERY_WIDTH):
                queries[indices[first + lane], column] = block[column * LANES + lane]
