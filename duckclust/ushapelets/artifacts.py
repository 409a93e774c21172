"""Finds the values of a series that come from its recording: sentinels, filled outages and oversampling.

One compiled pass measures every series. Few series have artifacts, so numpy masks those.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.ragged import Ragged, list_range_indices
from duckclust.core.sentinels import is_run_of_nines
from duckclust.ushapelets.series_set import MAX_INTERPOLATED_FRACTION

# Stored models depend on the values below.
INTEGER_LIMITS = (2**15 - 1, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32)  # Loggers write these as codes too.
FLOAT_TOLERANCE = 3e-7  # Relative: a few roundings to FLOAT, which is how series are often stored.
MIN_SPIKE_RATIO = 50  # Times the range of the other values. Real transients, such as inrush currents, are lower.
MAX_SPIKE_FRACTION = 0.1  # More frequent spikes are the series' shape.
MIN_OUTAGE_LENGTH = 8  # Rounded readings are often collinear for fewer points.
MIN_OUTAGE_FRACTION = 0.04  # Of the series' length. A shorter stretch hardly changes the features.
MIN_REMAINING_FRACTION = 0.25  # A series with fewer noisy points is piecewise linear, and has no outages.
MIN_READING_COUNT = 12  # A series with fewer steps or corners has that shape, and is not oversampled.


@nonallocating_kernel
def _measure_rows(series: Ragged, is_collinear: Array, ranges: Array) -> None:
    """Writes the fields of `MeasuredSeries`. `is_collinear` must be initialized to false."""
    values, offsets = series
    for row in range(len(ranges)):
        low = sustained_low = np.inf
        high = sustained_high = -np.inf
        a = b = np.nan
        for i in range(offsets[row], offsets[row + 1]):
            c = values[np.uintp(i)]
            if abs(c) < np.inf:
                low, high = min(low, c), max(high, c)
            if abs(a + b + c) < np.inf:
                sustained_low = min(sustained_low, max(max(a, b), c))
                sustained_high = max(sustained_high, min(min(a, b), c))
                # The tolerance is 0 if a equals b.
                tolerance = min(FLOAT_TOLERANCE * (abs(b) + abs(b - a)), abs(b - a) * 0.01)
                is_collinear[np.uintp(i - 1)] = abs((c - b) - (b - a)) <= tolerance
            a, b = b, c
        ranges[row, 0], ranges[row, 1], ranges[row, 2], ranges[row, 3] = low, high, sustained_low, sustained_high


def _is_sentinel_code(values: Array) -> Array:
    return is_run_of_nines(values) | np.isin(np.abs(values), INTEGER_LIMITS)


def count_by_row(is_counted: Array, offsets: Array) -> Array:
    """Returns the number of true values in each row of a ragged array."""
    if is_counted.all():
        return np.diff(offsets)
    return np.diff(np.flatnonzero(is_counted).searchsorted(offsets))


def _compute_ranges(series: Ragged, is_included: Array) -> tuple[Array, Array]:
    """Returns the least and the greatest included value of each row, or NaN. No row may be empty."""
    values = np.where(is_included, series.values, np.nan)
    return np.fmin.reduceat(values, series.offsets[:-1]), np.fmax.reduceat(values, series.offsets[:-1])


def _is_outside(series: Ragged, low: Array, high: Array, margins: Array) -> Array:
    values, lengths = series.values, series.lengths
    return (values < (low - margins).repeat(lengths)) | (values > (high + margins).repeat(lengths))


class MeasuredSeries(NamedTuple):
    series: Ragged
    is_collinear: Array  # Whether each value is the mean of its two neighbors.
    ranges: Array  # Each row's finite extremes, then the extremes that three consecutive values reach.

    @classmethod
    def from_series(cls, series: Ragged) -> MeasuredSeries:
        is_collinear, ranges = np.zeros(len(series.values), bool), np.empty((series.row_count, 4))
        _measure_rows(series, is_collinear, ranges)
        return cls(series, is_collinear, ranges)

    def _mask_values(self, indices: Array) -> MeasuredSeries:
        if not len(indices):
            return self
        values = self.series.values.copy()
        values[indices] = np.nan
        return self.from_series(Ragged(values, self.series.offsets))

    def _mask_in_rows(self, rows: Array, is_masked: Array) -> MeasuredSeries:
        """`is_masked` has an element for each value of `rows`."""
        indices = list_range_indices(self.series.offsets[rows], self.series.lengths[rows])
        return self._mask_values(indices[is_masked])

    @np.errstate(over="ignore", invalid="ignore")
    def mask_sentinels(self) -> MeasuredSeries:
        """Replaces missing-value codes and isolated extreme values by NaN."""
        return self._mask_codes()._mask_spikes()

    def _mask_codes(self) -> MeasuredSeries:
        """Masks each code that is farther from the other values than their range."""
        if not len(rows := np.flatnonzero(_is_sentinel_code(self.ranges[:, :2]).any(1))):
            return self
        series = self.series.take(rows)
        is_code = _is_sentinel_code(series.values)
        low, high = _compute_ranges(series, np.isfinite(series.values) & ~is_code)
        margins = np.where(low < high, high - low, np.inf)
        return self._mask_in_rows(rows, is_code & _is_outside(series, low, high, margins))

    def _mask_spikes(self) -> MeasuredSeries:
        """Masks each run of one or two values that is MIN_SPIKE_RATIO times the others' range away from them."""
        min_values, max_values, low, high = self.ranges.T
        margins = MIN_SPIKE_RATIO / 2 * np.abs(high - low)
        if not len(rows := np.flatnonzero((min_values < low - margins) | (max_values > high + margins))):
            return self
        series = self.series.take(rows)
        is_finite, is_outer = np.isfinite(series.values), _is_outside(series, low[rows], high[rows], margins[rows])
        low, high = _compute_ranges(series, is_finite & ~is_outer)
        is_rare = count_by_row(is_finite & is_outer, series.offsets) <= MAX_SPIKE_FRACTION * series.lengths
        margins = np.where(is_rare & (low < high), MIN_SPIKE_RATIO * (high - low), np.inf)
        return self._mask_in_rows(rows, _is_outside(series, low, high, margins))

    def mask_outages(self) -> MeasuredSeries:
        """Replaces each long, exactly straight stretch of an otherwise noisy series by NaN.

        A short sloped stretch stays, because a gap of its length would be interpolated anyway.
        """
        values, offsets = self.series
        starts, lasts = np.flatnonzero(np.diff(self.is_collinear)).reshape(-1, 2).T
        lengths = lasts - starts + 2  # With the corner at each end.
        starts, lengths = starts[lengths >= MIN_OUTAGE_LENGTH], lengths[lengths >= MIN_OUTAGE_LENGTH]
        if not len(starts):
            return self
        rows = offsets.searchsorted(starts, "right") - 1
        min_fractions = np.where(values[starts] == values[starts + 1], MIN_OUTAGE_FRACTION, MAX_INTERPOLATED_FRACTION)
        noisy_counts = count_by_row(np.isfinite(values) & ~self.is_collinear, offsets) - 2
        is_noisy = noisy_counts >= MIN_REMAINING_FRACTION * self.series.lengths
        lengths *= is_noisy[rows] & (lengths >= min_fractions * self.series.lengths[rows])
        return self._mask_values(list_range_indices(starts, lengths))

    def count_readings(self) -> Array:
        """Returns each series' number of finite values that were neither interpolated nor repeated at a fixed rate."""
        values, offsets = self.series
        is_finite, is_changed = np.isfinite(values), np.zeros(len(values), bool)
        is_changed[1:] = (values[1:] != values[:-1]) & is_finite[1:] & is_finite[:-1]
        is_changed[offsets[:-1][self.series.lengths > 0]] = False
        counts = count_by_row(is_finite, offsets)
        has_corners = counts - count_by_row(self.is_collinear, offsets) >= MIN_READING_COUNT
        counts -= has_corners * count_by_row(self.is_collinear & is_changed, offsets)
        # A row's runs of equal values lie between its changes, because the first and the last may be cut short.
        changes = np.flatnonzero(is_changed)
        first_changes, run_lengths = changes.searchsorted(offsets), np.diff(changes, append=len(values))
        has_runs = np.diff(first_changes) > MIN_READING_COUNT
        bounds = np.column_stack([first_changes[:-1], first_changes[1:] - 1])[has_runs]
        min_run_lengths = np.ones(len(counts))
        min_run_lengths[has_runs] = np.minimum.reduceat(run_lengths, bounds.ravel())[::2]
        return counts / min_run_lengths
