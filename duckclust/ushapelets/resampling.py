"""Aggregates the readings in each step of a series, and fills the gaps. Row order affects no result."""

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import Ragged

AGGREGATES = ("mean", "sum", "count", "min", "max", "first", "last")
# The default max_gap, in usual intervals between readings. A few lost readings are filled in the shortest series, and
# an outage in none.
MIN_DEFAULT_GAP, MAX_DEFAULT_GAP = 3, 12
DEFAULT_GAP_FRACTION = 0.1  # Between those bounds: a longer straight line would be a shape of its own.


@np.errstate(over="ignore")
def _sum_by_index(indices: Array, values: Array, divisors: Array) -> Array:
    """Returns each index's sum over its divisor. Sums are fixed-point, so they are the same in any order."""
    size = len(divisors)
    max_magnitudes = np.zeros(size)
    np.maximum.at(max_magnitudes, indices, np.abs(values))
    # Each value becomes two 30-bit integers, which float64 adds exactly. The bound keeps the scale finite.
    exponents = np.maximum(np.frexp(max_magnitudes)[1] - 30, -1023)
    scaled = values * np.ldexp(1.0, -exponents)[indices]
    high = np.rint(scaled)
    totals = np.bincount(indices, high, size) + np.bincount(indices, np.rint((scaled - high) * 2**30), size) / 2**30
    return np.ldexp(totals / divisors, exponents)


def aggregate_readings(aggregate: str, indices: Array, times: Array, values: Array, size: int) -> Array:
    """Returns the aggregate of the finite values at each index, or NaN if there is none and it is not 'count'."""
    if not (is_finite := np.isfinite(values)).all():
        indices, times, values = indices[is_finite], times[is_finite], values[is_finite]
    if aggregate == "count":
        return np.bincount(indices, minlength=size).astype(float)
    results = np.full(size, np.nan)
    results[indices] = values
    is_empty = np.isnan(results)
    if size - np.count_nonzero(is_empty) == len(values):  # No index has two values.
        return results
    if aggregate in ("mean", "sum"):
        counts = np.bincount(indices, minlength=size) if aggregate == "mean" else 1
        return _sum_by_index(indices, values, np.where(is_empty, np.nan, counts))
    extremum = np.minimum if aggregate in ("min", "first") else np.maximum
    if aggregate in ("first", "last"):
        extreme_times = np.empty(size, times.dtype)
        extreme_times[indices] = times
        extremum.at(extreme_times, indices, times)
        is_extreme = times == extreme_times[indices]
        indices, values = indices[is_extreme], values[is_extreme]
        results[indices] = values
    extremum.at(results, indices, values)
    return results + 0.0  # Row order would decide between 0 and -0.


def compute_default_max_gaps(series: Ragged, steps: Array, lengths: Array) -> Array:
    """Returns the most steps to fill in one gap of each row. `lengths` are those of the series cut from each row."""
    present = np.flatnonzero(np.isfinite(series.values))
    rows = np.searchsorted(series.offsets, present, "right") - 1
    is_interval = rows[1:] == rows[:-1]
    rows, intervals = rows[1:][is_interval], np.diff(steps[present])[is_interval]
    # Sorting each row's intervals gives their median. Readings that are coarser than the step are not gaps.
    counts = np.bincount(rows, minlength=series.row_count)
    keys = np.sort(rows << 32 | np.minimum(intervals, 2**32 - 1))
    medians = np.ones(series.row_count)
    medians[counts > 0] = keys[(np.cumsum(counts) - 1 - counts // 2)[counts > 0]] & (2**32 - 1)
    return np.clip(DEFAULT_GAP_FRACTION * lengths, MIN_DEFAULT_GAP * medians, MAX_DEFAULT_GAP * medians)


def fill_gaps(series: Ragged, fill: float | str, max_gap_lengths: Array, steps: Array | None = None) -> Ragged:
    """Replaces non-finite values according to `fill`: a constant, 'previous' or 'linear'.

    Skips each gap that is longer than its row's entry in `max_gap_lengths`. 'previous' also skips a leading gap, and
    'linear' a leading and a trailing one. `steps` is each value's time in steps, if rows omit some steps.
    """
    values, offsets = series
    if (is_finite := np.isfinite(values)).all():
        return series
    missing, present = np.flatnonzero(~is_finite), np.concatenate([[-1], np.flatnonzero(is_finite), [len(values)]])
    next_present, rows = np.searchsorted(present, missing), np.searchsorted(offsets, missing, "right") - 1
    left, right = present[next_present - 1], present[next_present]
    has_left, has_right = left >= offsets[rows], right < offsets[rows + 1]
    left, right = np.maximum(left, offsets[rows]), np.minimum(right, offsets[rows + 1] - 1)
    left_steps, own_steps, right_steps = (left, missing, right) if steps is None else steps[[left, missing, right],]
    is_fillable = right_steps - left_steps + 1 - has_left - has_right <= max_gap_lengths[rows]
    if isinstance(fill, str):
        is_fillable &= has_left & (has_right | (fill == "previous"))
    filled = values.copy()
    if fill == "linear":
        # Halves, so that their difference cannot overflow.
        half_left, half_right = values[left[is_fillable]] / 2, values[right[is_fillable]] / 2
        slopes = (half_right - half_left) / (right_steps - left_steps)[is_fillable]
        filled[missing[is_fillable]] = 2 * (half_left + slopes * (own_steps - left_steps)[is_fillable])
    else:
        filled[missing[is_fillable]] = values[left[is_fillable]] if fill == "previous" else fill
    return Ragged(filled, offsets)
