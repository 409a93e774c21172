"""A few series of one channel as a padded matrix, and row statistics that ignore NaN."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.exact_distance import FLAT_TOLERANCE

MAD_TO_DEVIATION = 1.4826  # For a normal distribution.


def compute_row_quantiles(values: Array, quantile: float) -> Array:
    """Returns a quantile along the last axis, ignoring NaN. np.nanquantile loops over the rows in Python."""
    indices = (np.maximum(np.isfinite(values).sum(-1) - 1, 0) * quantile).round().astype(np.intp)
    return np.sort(values).ravel()[indices + np.arange(0, values.size, values.shape[-1]).reshape(indices.shape)]


def compute_row_medians(values: Array) -> Array:
    """Returns the median of each row of a matrix, ignoring NaN. An even count gives the mean of the middle two."""
    ordered, counts, rows = np.sort(values), np.isfinite(values).sum(1), np.arange(len(values))
    return (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2]) / 2


def compute_row_means(values: Array) -> Array:
    """Returns the mean along the last axis, ignoring NaN; 0 for a row of NaN."""
    is_finite = np.isfinite(values)
    return values.sum(-1, where=is_finite) / np.maximum(is_finite.sum(-1), 1)


def center_rows(values: Array) -> Array:
    """Subtracts the mean along the last axis, and replaces NaN by 0."""
    return np.where(np.isfinite(values), values - compute_row_means(values)[..., None], 0)


class MovingMeans:
    """Means of windows along the last axis, from prefix sums."""

    def __init__(self, values: Array) -> None:
        is_finite = np.isfinite(values)
        self.is_complete, self.sums = is_finite.all(), np.zeros((*values.shape[:-1], values.shape[-1] + 1))
        np.cumsum(values if self.is_complete else np.where(is_finite, values, 0), axis=-1, out=self.sums[..., 1:])
        if self.is_complete:
            self.counts = np.broadcast_to(np.arange(self.sums.shape[-1]), self.sums.shape)
        else:
            self.counts = np.zeros(self.sums.shape, np.int32)
            np.cumsum(is_finite, axis=-1, out=self.counts[..., 1:])

    def compute(self, length: int, min_count: int | None = None) -> Array:
        """Returns the mean of each window, or NaN if it has fewer than `min_count` values; by default, all."""
        sums = self.sums[..., length:] - self.sums[..., :-length]
        if self.is_complete and (min_count or length) <= length:
            return np.divide(sums, length, out=sums)
        counts = self.counts[..., length:] - self.counts[..., :-length]
        return sums / np.where(counts >= (min_count or length), counts, np.nan)

    def compute_between(self, starts: Array, ends: Array) -> Array:
        """Returns the mean of each row of a matrix in its windows, which are clipped; NaN for one without values."""
        rows, limit = np.arange(len(self.sums))[:, None], self.sums.shape[1] - 1
        starts, ends = starts.clip(0, limit), ends.clip(0, limit)
        counts = self.counts[rows, ends] - self.counts[rows, starts]
        return (self.sums[rows, ends] - self.sums[rows, starts]) / np.where(counts > 0, counts, np.nan)


class SeriesMatrix(NamedTuple):
    values: Array  # Z-normalized rows, with NaN in a gap and past a series' end.
    lengths: Array
    means: Array  # In the source's units.
    deviations: Array  # In the source's units; 0 for a flat series.

    @classmethod
    def from_ragged(cls, series: Ragged, min_width: int = 3) -> SeriesMatrix:
        values = np.full((series.row_count, series.lengths.max(initial=min_width)), np.nan)
        values[np.arange(values.shape[1]) < series.lengths[:, None]] = series.values
        values[np.isinf(values)] = np.nan
        # Scaled first: squares of the raw values could overflow or underflow.
        magnitudes = np.fmax.reduce(np.abs(values), axis=1, initial=np.finfo(float).tiny)
        values /= magnitudes[:, None]
        means = compute_row_means(values)
        values -= means[:, None]
        deviations = np.sqrt(compute_row_means(values**2))
        deviations[deviations < 4 * FLAT_TOLERANCE] = 0
        values /= np.where(deviations > 0, deviations, np.inf)[:, None]
        return cls(values, series.lengths, means * magnitudes, deviations * magnitudes)

    def take(self, rows: Array) -> SeriesMatrix:
        return SeriesMatrix(*(field[rows] for field in self))

    def estimate_noise(self) -> Array:
        """Returns the standard deviation of each row's white noise, from its second differences."""
        median = compute_row_quantiles(np.abs(np.diff(self.values, 2)), 0.5)
        return np.nan_to_num(median * MAD_TO_DEVIATION / np.sqrt(6))
