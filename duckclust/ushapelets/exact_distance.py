"""The z-normalized distance between a shapelet and a window, computed from its definition in float64."""

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel, reduction_kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.ragged import Ragged

FLAT_TOLERANCE = 2.0**-50  # Four float64 epsilons: a smaller relative change between adjacent values is rounding error.
TIE_TOLERANCE = 1e-12  # Distances this close tie and the first window matches, so that rounding cannot pick the start.
POINTS_PER_TASK = 20_000_000  # Shapelet length x series length x rows. Trades task overhead against cancellation delay.


@inline_kernel
def is_value_change(previous: float, current: float) -> bool:
    """Returns whether two adjacent values differ by more than rounding error."""
    return abs(current - previous) > FLAT_TOLERANCE * abs(current)


@reduction_kernel
def _standardize_shifted(window: Array, out: Array) -> None:
    """Z-normalizes `out` in place. It must hold `window - window[0]`."""
    length, change_count, total, absolute_sum = len(window), 0, 0.0, 0.0
    for i in range(length):
        total += out[i]
        absolute_sum += abs(out[i])
    next_values = window[1:]
    for i in range(length - 1):
        change_count += is_value_change(window[i], next_values[i])
    # Scale first: squares of the raw values could overflow or underflow.
    mean, scale, square_sum = total / length, length / absolute_sum, 0.0
    for i in range(length):
        out[i] = (out[i] - mean) * scale
        square_sum += out[i] * out[i]
    factor = np.sqrt(length / square_sum)
    for i in range(length):
        out[i] = out[i] * factor if change_count else absolute_sum * 0.0


@nonallocating_kernel
def z_normalize_window(window: Array, out: Array) -> None:
    """Writes the z-normalized `window` to `out`: zeros if it is flat, and NaN if it has a non-finite value."""
    origin = window[0]
    for i in range(len(window)):
        out[i] = window[i] - origin  # Outside the summing kernel, whose reassociation could lose precision here.
    _standardize_shifted(window, out)


@reduction_kernel
def compute_window_distance(normalized_shapelet: Array, window: Array, scratch: Array) -> float:
    """Returns the root-mean-square difference between `normalized_shapelet` and the z-normalized `window`."""
    z_normalize_window(window, scratch)
    square_sum = 0.0
    for i in range(len(normalized_shapelet)):
        square_sum += (normalized_shapelet[i] - scratch[i]) ** 2
    return np.sqrt(square_sum / len(normalized_shapelet))


@nonallocating_kernel
def _z_normalize_rows_into(windows: Ragged, out: Array) -> None:
    for row in range(len(windows.offsets) - 1):
        start, end = windows.offsets[row], windows.offsets[row + 1]
        if start < end:
            z_normalize_window(windows.values[start:end], out[start:end])


def z_normalize_rows(windows: Ragged) -> Ragged:
    values = np.empty(len(windows.values))
    _z_normalize_rows_into(windows, values)
    return Ragged(values, windows.offsets)


@nonallocating_kernel
def _scan_windows(
    shapelets: Ragged, series: Ragged, first_row: int, scratch: Array, distances: Array, starts: Array
) -> None:
    """Writes the best match of each row, from `first_row` on, to `distances` and `starts`."""
    for row in range(first_row, first_row + len(distances)):
        shapelet = shapelets.values[shapelets.offsets[row] : shapelets.offsets[row + 1]]
        values, min_distance = series.values[series.offsets[row] : series.offsets[row + 1]], np.inf
        for start in range(len(values) - len(shapelet) + 1 if len(shapelet) else 0):
            distance = compute_window_distance(shapelet, values[start : start + len(shapelet)], scratch)
            if distance < min_distance - TIE_TOLERANCE:
                min_distance = distances[row - first_row] = distance
                starts[row - first_row] = start


def find_rowwise_matches(shapelets: Ragged, series: Ragged) -> tuple[Array, Array]:
    """Returns the distance from shapelet i to series i (NaN if no window is valid), and the match's start index."""
    shapelets = z_normalize_rows(shapelets)
    distances, starts = np.full(series.row_count, np.nan), np.zeros(series.row_count, np.int64)
    max_length = shapelets.lengths.max(initial=1)
    parallel_map(
        lambda rows: _scan_windows(shapelets, series, rows.start, np.empty(max_length), distances[rows], starts[rows]),
        split_range(series.row_count, POINTS_PER_TASK // (max_length * series.lengths.max(initial=1))),
    )
    return distances, starts
