"""A set of multichannel series, and windows into them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.ragged import Ragged, compute_offsets, list_range_indices
from duckclust.ushapelets.distances import Matches, find_best_matches
from duckclust.ushapelets.exact_distance import FLAT_TOLERANCE
from duckclust.ushapelets.resampling import fill_gaps

MIN_WINDOW_LENGTH = 3  # Two distinct values always z-normalize to (-1, 1) or (1, -1).
MAX_INTERPOLATED_FRACTION = 0.1  # Of the series' length. Interpolating a longer gap could replace a whole pattern.
MAX_SAMPLING_ATTEMPTS = 50  # Ends rejection sampling when few or no windows are valid.
CHANNEL, ROW, START, LENGTH = range(4)
"""The column indices of an array of windows."""


class Shapelets(NamedTuple):
    channels: Array  # Each shapelet's channel index.
    values: Ragged

    def take(self, indices: Array) -> Shapelets:
        return Shapelets(self.channels[indices], self.values.take(indices))


class LengthRange(NamedTuple):
    """An inclusive range of window lengths."""

    min_length: int
    max_length: int

    def sample_lengths(self, count: int, rng: np.random.Generator) -> Array:
        """Returns `count` lengths, evenly spaced over the range from a random offset."""
        quantiles = (np.arange(count) + rng.random()) / count
        return self.min_length + (quantiles * (self.max_length - self.min_length + 1)).astype(np.int64)


class SeriesSet:
    """Rows that have one series in each channel. A gap is a run of non-finite values."""

    def __init__(self, channels: Sequence[Ragged]) -> None:
        self.channels = list(channels)
        self.size = channels[0].row_count

    def take(self, rows: Array) -> SeriesSet:
        return SeriesSet([channel.take(rows) for channel in self.channels])

    def interpolate_short_gaps(self) -> SeriesSet:
        return SeriesSet(
            [
                fill_gaps(channel, "linear", np.ceil(MAX_INTERPOLATED_FRACTION * channel.lengths))
                for channel in self.channels
            ]
        )

    def find_matches(self, shapelets: Shapelets, tolerance: float) -> Matches:
        """Returns each shapelet's nearest window in its channel of each row."""
        if len(self.channels) == 1:
            return find_best_matches(shapelets.values, self.channels[0], tolerance)
        shape = len(shapelets.channels), self.size
        distances, starts = np.empty(shape), np.empty(shape, np.int64)
        for channel_index, channel in enumerate(self.channels):
            indices = np.flatnonzero(shapelets.channels == channel_index)
            distances[indices], starts[indices] = find_best_matches(shapelets.values.take(indices), channel, tolerance)
        return Matches(distances, starts)

    def compute_distances(self, shapelets: Shapelets, tolerance: float) -> Array:
        """Returns sdist with shape (shapelets, rows)."""
        return self.find_matches(shapelets, tolerance).distances

    @cached_property
    def lengths(self) -> Array:
        """The series' lengths, with shape (channels, rows)."""
        return np.array([channel.lengths for channel in self.channels])

    @cached_property
    def _all_series(self) -> Ragged:
        """The channels concatenated: a series has index channel * size + row."""
        return Ragged(
            np.concatenate([channel.values for channel in self.channels]), compute_offsets(self.lengths.ravel())
        )

    @cached_property
    def _missing_prefix_counts(self) -> Array:
        return compute_offsets(~np.isfinite(self._all_series.values))

    @cached_property
    def _change_prefix_counts(self) -> Array:
        values = self._all_series.values
        with np.errstate(invalid="ignore", over="ignore"):
            return compute_offsets(np.abs(np.diff(values)) > FLAT_TOLERANCE * np.abs(values[1:]))

    @cached_property
    def gap_free_lengths(self) -> Array:
        """The length of each series' longest run of finite values, with shape (channels, rows)."""
        values, offsets = self._all_series
        missing = np.flatnonzero(~np.isfinite(values))
        boundaries = np.unique(np.concatenate([offsets, missing, missing + 1]))
        max_lengths = np.zeros(self._all_series.row_count, np.int64)
        series_indices = np.searchsorted(offsets, boundaries[:-1], side="right") - 1
        np.maximum.at(max_lengths, series_indices, np.diff(boundaries) * np.isfinite(values[boundaries[:-1]]))
        return max_lengths.reshape(self.lengths.shape)

    def extract_shapelets(self, windows: Array) -> Shapelets:
        channels, rows, starts, lengths = windows.T
        return Shapelets(channels, self._all_series.take_slices(channels * self.size + rows, starts, lengths))

    def is_valid_window(self, windows: Array) -> Array:
        """Returns whether each window is within its series, overlaps no gap and is not flat."""
        channels, rows, starts, lengths = windows.T
        is_valid = (starts >= 0) & (starts + lengths <= self.lengths[channels, rows])
        begin = (self._all_series.offsets[channels * self.size + rows] + starts)[is_valid]
        end = begin + lengths[is_valid]
        is_gap_free = self._missing_prefix_counts[end] == self._missing_prefix_counts[begin]
        is_valid[is_valid] = is_gap_free & (self._change_prefix_counts[end - 1] > self._change_prefix_counts[begin])
        return is_valid

    def sample_windows(self, lengths: Array, rng: np.random.Generator, channels: Array | None = None) -> Array:
        """Returns a uniformly sampled valid window for each length, omitting any for which every attempt fails."""
        windows, is_valid = np.zeros((len(lengths), 4), np.int64), np.zeros(len(lengths), bool)
        windows[:, CHANNEL] = rng.integers(len(self.channels), size=len(lengths)) if channels is None else channels
        windows[:, LENGTH] = lengths
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            if not len(pending := np.flatnonzero(~is_valid)):
                break
            candidates = windows[pending]
            candidates[:, ROW] = rng.integers(self.size, size=len(candidates))
            start_counts = self.lengths[candidates[:, CHANNEL], candidates[:, ROW]] - candidates[:, LENGTH] + 1
            candidates[:, START] = rng.random(len(candidates)) * start_counts
            windows[pending], is_valid[pending] = candidates, self.is_valid_window(candidates)
        return windows[is_valid]

    def list_windows(self, rows: Array, length: int) -> Array:
        """Returns every valid window of `length` points in `rows`."""
        channels, rows = (grid.ravel() for grid in np.meshgrid(np.arange(len(self.channels)), rows, indexing="ij"))
        counts = np.maximum(self.lengths[channels, rows] - length + 1, 0)
        starts = list_range_indices(np.zeros_like(counts), counts)
        windows = np.column_stack([channels.repeat(counts), rows.repeat(counts), starts, np.full(len(starts), length)])
        return windows[self.is_valid_window(windows)]


def drop_short_lengths(lengths: Array) -> Array:
    """Drops lengths under a quarter of the median, so that a few short series do not limit all shapelets."""
    lengths = lengths[lengths >= MIN_WINDOW_LENGTH]
    if not len(lengths):
        raise InputError(f"no series has {MIN_WINDOW_LENGTH} values without a gap; fill the gaps, or use longer series")
    return lengths[lengths >= np.median(lengths) / 4]


def resolve_length_range(
    series_set: SeriesSet, min_length: int | None, max_length: int | None, default: LengthRange
) -> LengthRange:
    """Replaces a bound that is None by its default, and limits both to the longest gap-free run."""
    limit = int(series_set.gap_free_lengths.max())
    if min_length is not None and min_length > limit:
        raise InputError(f"min_length is {min_length}, but no series has over {limit} consecutive values; lower it")
    low = min_length or max(min(default.min_length, default.max_length, max_length or limit), MIN_WINDOW_LENGTH)
    return LengthRange(low, min(max_length or max(default.max_length, low), limit))


def compute_paper_length_range(series_set: SeriesSet) -> LengthRange:
    """Returns the RLS paper's range, 1/11 to 1/2 of the shortest series, limited to the shortest gap-free length."""
    limit = int(drop_short_lengths(series_set.gap_free_lengths).min())
    min_series_length = int(drop_short_lengths(series_set.lengths).min())
    return LengthRange(min_series_length // 11, min(min_series_length // 2, limit))
