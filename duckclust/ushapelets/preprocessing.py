"""What `method := 'auto'` does to a series before it computes features, and the variables that clusters must ignore."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.ragged import Ragged, compute_offsets
from duckclust.ushapelets.artifacts import MeasuredSeries, count_by_row
from duckclust.ushapelets.series_set import MIN_WINDOW_LENGTH, SeriesSet

MIN_RESAMPLED_LENGTH = 12  # Fewer points hold too little of a shape.
RESAMPLED_LENGTH_QUANTILE = 0.1  # Low, because upsampling cannot restore the detail that the other series have.
MIN_RATE_RATIO = 1.3  # Between the high and low quantiles of the reading counts. Shapelets tolerate less stretching.
MAX_RARE_OUTAGE_FRACTION = 0.1  # Of the series. Rarer ones are masked without a second fit to compare with.
MIN_NUISANCE_DEVIATION = 0.05  # Lengths that differ by less than about 5% hardly change the features.


class Preprocessing(NamedTuple):
    """The defaults are those of format 1."""

    masks_sentinels: bool = False
    masks_outages: bool = False
    resampled_lengths: tuple[int, ...] = ()  # One for each channel, or none to keep each series' length.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Preprocessing:
        return cls(stored["sentinels"], stored["outages"], tuple(stored["lengths"])) if stored else cls()

    def to_json(self) -> dict[str, Any]:
        return {"sentinels": self.masks_sentinels, "outages": self.masks_outages, "lengths": [*self.resampled_lengths]}

    def mask_artifacts(self, series_set: SeriesSet) -> SeriesSet:
        if not (self.masks_sentinels or self.masks_outages):
            return series_set
        channels = map(MeasuredSeries.from_series, series_set.channels)
        if self.masks_sentinels:
            channels = map(MeasuredSeries.mask_sentinels, channels)
        return _to_series_set(map(MeasuredSeries.mask_outages, channels) if self.masks_outages else channels)

    def transform_series(self, series_set: SeriesSet) -> SeriesSet:
        series_set = self.mask_artifacts(series_set).interpolate_short_gaps()  # Scattered gaps leave no long window.
        if not self.resampled_lengths:
            return series_set
        return SeriesSet(list(map(resample_to_length, series_set.channels, self.resampled_lengths, strict=True)))


@nonallocating_kernel
def _interpolate_rows(series: Ragged, out: Ragged) -> None:
    for row in range(len(series.offsets) - 1):
        values = series.values[series.offsets[row] : series.offsets[row + 1]]
        resampled = out.values[out.offsets[row] : out.offsets[row + 1]]
        for i in range(len(resampled)):
            index, remainder = divmod(i * len(values), len(resampled))
            fraction, next_index = remainder / len(resampled), min(index + (remainder > 0), len(values) - 1)
            resampled[i] = (1 - fraction) * values[index] + fraction * values[next_index]


def resample_to_length(series: Ragged, length: int) -> Ragged:
    """Interpolates each series at `length` points. Averaging would leave less noise in the longer series."""
    offsets = compute_offsets(np.where(series.lengths >= max(length // 4, MIN_WINDOW_LENGTH), length, 0))
    resampled = Ragged(np.empty(offsets[-1]), offsets)
    _interpolate_rows(series, resampled)
    return resampled


class RecordingProfile(NamedTuple):
    """How the training series were recorded."""

    nuisances: Array  # A row for each series: those of its length, reading count and missing fraction that vary.
    has_common_outages: bool  # If so, the straight stretches may be part of a shape.
    max_masked_length: int  # The longest run of values that is left once outages are masked.
    common_lengths: tuple[int, ...]  # The lengths at which the series have about equal rates; none if they do already.


def profile_recording(series_set: SeriesSet) -> RecordingProfile:
    without_sentinels = [MeasuredSeries.from_series(channel).mask_sentinels() for channel in series_set.channels]
    without_outages = [channel.mask_outages() for channel in without_sentinels]
    unmasked, masked = _to_series_set(without_sentinels), _to_series_set(without_outages)
    lengths, unmasked_counts, finite_counts = np.maximum(series_set.lengths, 1), *map(_count_finite, (unmasked, masked))
    reading_counts = np.maximum([channel.count_readings() for channel in without_outages], 1)
    # The square root separates a short outage from none.
    nuisances = np.vstack([np.log(lengths), np.log(reading_counts), np.sqrt(1 - finite_counts / lengths)])
    nuisances = nuisances.reshape(3, -1, series_set.size).mean(1)

    # An outage lowers the reading count, but not the rate.
    interpolated = masked.interpolate_short_gaps()
    covered_counts = np.maximum(_count_finite(interpolated), 1)
    quantiles = [RESAMPLED_LENGTH_QUANTILE, 1 - RESAMPLED_LENGTH_QUANTILE]
    low, high = np.quantile(reading_counts * lengths / covered_counts, quantiles, axis=1, method="nearest")
    has_unequal_rates = (high > MIN_RATE_RATIO * low).any() and low.min() >= MIN_RESAMPLED_LENGTH
    return RecordingProfile(
        nuisances[nuisances.std(1) > MIN_NUISANCE_DEVIATION].T,
        bool((finite_counts < unmasked_counts).any(0).mean() > MAX_RARE_OUTAGE_FRACTION),
        int(interpolated.gap_free_lengths.max()),
        tuple(low.round().astype(int).tolist()) if has_unequal_rates else (),
    )


def _to_series_set(channels: Iterable[MeasuredSeries]) -> SeriesSet:
    return SeriesSet([channel.series for channel in channels])


def _count_finite(series_set: SeriesSet) -> Array:
    return np.array([count_by_row(np.isfinite(values), offsets) for values, offsets in series_set.channels])
