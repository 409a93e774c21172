"""Finds each series' least usual window, and scores it against those of some example series.

Every statistic of an example leaves that example out, so that its score is distributed like a new series'.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.blas import use_serial_blas
from duckclust.core.hashing import hash_rows, hash_segments, to_hash_words
from duckclust.core.outliers import OutlierScale
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.anomaly_profiles import PROFILE_EPSILON, ChannelProfiler, Detector, compute_ratios
from duckclust.ushapelets.series_matrix import MovingMeans, compute_row_means, compute_row_quantiles
from duckclust.ushapelets.series_set import SeriesSet

POINTS_PER_TASK = 16_000  # Keeps a task's temporary arrays in the L2 cache.
BASELINE_QUANTILE = 0.97  # Of the examples' profiles at one position. High, so that a small cluster counts as usual.
BASELINE_SMOOTHING_FRACTION = 1 / 32  # Of a profile's length; the quantile at one position is noisy.
BASELINE_SHRINKAGE = 0.5  # Times the median baseline, added everywhere, so that a quiet position is not oversensitive.
SPREAD_QUANTILES = ((0.84, 1), (0.977, 2))  # With their normal z-scores. The second widens a heavy-tailed detector.
MIN_SPREAD = 0.05  # In natural logarithms. Bounds the z-scores if all examples are alike.
MIN_FLATNESS_SPREAD = 0.6  # Larger, because quantized or saturated series give flatness a heavy tail.
MIN_SHORTER_Z_FRACTION = 0.85  # A shorter window with this much of the best one's z-score locates the fault better.
VOTE_WEIGHT = 0.2  # A window gains this fraction of the z-score of each detector whose best window overlaps it.


class Windows(NamedTuple):
    """One window for each series, or for each detector and series."""

    statistics: Array  # Higher is less usual; -inf if the series has no valid window.
    starts: Array
    lengths: Array


def _compute_baselines(profiles: Array, detector: Detector) -> Array:
    """Returns the usual high value at each position: a row without each example in turn, then a row of all."""
    ordered, counts = np.sort(profiles, axis=0), np.isfinite(profiles).sum(0)
    positions = np.arange(profiles.shape[1])
    # Both have the same number of values above them, with or without the example that is left out.
    indices = ((counts - 1) * BASELINE_QUANTILE).round().astype(np.intp)
    quantile, below = ordered[indices, positions], ordered[np.maximum(indices - 1, 0), positions]
    baselines = np.vstack([np.where(profiles >= quantile, below, quantile), quantile])
    baselines[:, counts < max(len(profiles) // 8, 2)] = np.nan
    radius = int(max(detector.window_length / detector.stride, BASELINE_SMOOTHING_FRACTION * len(positions))) // 2
    padded = np.pad(baselines, [(0, 0), (radius, radius)], constant_values=np.nan)
    baselines = MovingMeans(padded).compute(2 * radius + 1, min_count=1)
    # The last column applies past the examples' ends.
    baselines = np.column_stack([baselines, np.full(len(baselines), np.nan)])
    baselines = np.where(np.isnan(baselines), compute_row_means(baselines)[:, None], baselines)
    return baselines + BASELINE_SHRINKAGE * np.median(baselines, axis=1, keepdims=True) + PROFILE_EPSILON


def _find_peaks(profiles: Array, baselines: Array) -> tuple[Array, Array]:
    """Returns the logarithm of each row's highest ratio to its baseline, or NaN, and the index of that ratio."""
    ratios = np.zeros((len(profiles), profiles.shape[1] + 1))
    ratios[:, :-1] = compute_ratios(profiles, baselines)
    ratios = np.fmax(ratios, 0)
    peaks = ratios.max(1)
    return np.log(np.where(peaks > 0, peaks, np.nan)), ratios.argmax(1)


class _ChannelScorer:
    def __init__(self, examples: Ragged) -> None:
        self.profiler, indices = ChannelProfiler(examples), np.arange(examples.row_count)
        detectors, width = self.profiler.detectors, self.profiler.examples.shape[1]
        parts = parallel_map(
            lambda rows: self.profiler.compute_profiles(examples.take(indices[rows]), width, indices[rows]),
            split_range(len(indices), POINTS_PER_TASK // width),
        )
        profiles = [np.concatenate(detector_parts) for detector_parts in zip(*parts, strict=True)]
        baselines = parallel_map(lambda i: _compute_baselines(profiles[i], detectors[i]), range(len(detectors)))
        self.baselines = [rows[-1:].copy() for rows in baselines]
        peaks = [_find_peaks(profile, rows[:-1]) for profile, rows in zip(profiles, baselines, strict=True)]
        heights = np.array([height for height, _ in peaks])
        self.medians = compute_row_quantiles(heights, 0.5)
        self.spreads = np.max(
            [(compute_row_quantiles(heights, quantile) - self.medians) / z for quantile, z in SPREAD_QUANTILES], axis=0
        )
        self.spreads += [MIN_FLATNESS_SPREAD if detector.kind == "flatness" else MIN_SPREAD for detector in detectors]
        self.example_windows = self._select_windows(peaks)

    def find_windows(self, series: Ragged) -> Windows:
        # A series' padding depends only on its own length, so its result does not depend on the other rows.
        granularities = 2 ** np.maximum(np.log2(series.lengths + 1).astype(np.int64) - 3, 0)
        widths = np.maximum(-(-series.lengths // granularities) * granularities, 1)
        widths[series.lengths == self.profiler.examples.shape[1]] = self.profiler.examples.shape[1]  # The usual case.
        groups = [np.flatnonzero(widths == width) for width in np.unique(widths)]
        tasks = [rows[part] for rows in groups for part in split_range(len(rows), POINTS_PER_TASK // widths[rows[0]])]

        def run_task(rows: Array) -> Windows:
            profiles = self.profiler.compute_profiles(
                series.take(rows), widths[rows[0]], np.full(len(rows), -1), self.baselines
            )
            return self._select_windows(list(map(_find_peaks, profiles, self.baselines, strict=True)))

        order = np.argsort(np.concatenate(tasks))
        return Windows(*(np.concatenate(field)[order] for field in zip(*parallel_map(run_task, tasks), strict=True)))

    def _select_windows(self, peaks: list[tuple[Array, Array]]) -> Windows:
        """Returns, of the detectors' best windows in each series, the one with the most evidence."""
        heights, indices = map(np.array, zip(*peaks, strict=True))
        z_scores = np.nan_to_num((heights - self.medians[:, None]) / self.spreads[:, None], nan=-np.inf)
        lengths, strides = np.array([detector[1:] for detector in self.profiler.detectors]).T
        starts = indices * strides[:, None]
        ends, statistics = starts + lengths[:, None], z_scores.copy()
        for start, end, z_score in zip(starts, ends, z_scores, strict=True):
            statistics += VOTE_WEIGHT * z_score.clip(0) * ((starts < end) & (start < ends))
        best, rows = statistics.argmax(0), np.arange(heights.shape[1])
        is_alternative = (starts < ends[best, rows]) & (starts[best, rows] < ends)
        is_alternative &= z_scores >= np.minimum(MIN_SHORTER_Z_FRACTION * z_scores[best, rows], z_scores[best, rows])
        shortest = np.where(is_alternative, lengths[:, None], np.inf).argmin(0)
        return Windows(statistics[best, rows], starts[shortest, rows], lengths[shortest])


class Anomalies(NamedTuple):
    scores: Array  # NaN if the series has no valid window.
    starts: Array
    lengths: Array
    channels: Array


class AnomalyFinder:
    @use_serial_blas()
    def __init__(self, examples: SeriesSet) -> None:
        self.scorers = [_ChannelScorer(channel) for channel in examples.channels]
        self.example_indices = {key: index for index, key in enumerate(_hash_series(examples))}
        self.example_windows = np.array([scorer.example_windows for scorer in self.scorers])
        self.scale = OutlierScale.fit(self.example_windows[:, 0].max(0), np.ones(examples.size))

    @use_serial_blas()
    def find_anomalies(self, series_set: SeriesSet) -> Anomalies:
        # An example would match itself, so it gets the result that left it out.
        indices = np.array([self.example_indices.get(key, -1) for key in _hash_series(series_set)], np.intp)
        windows, new_rows = self.example_windows[:, :, indices], np.flatnonzero(indices < 0)
        if len(new_rows):
            for index, (scorer, channel) in enumerate(zip(self.scorers, series_set.channels, strict=True)):
                windows[index][:, new_rows] = scorer.find_windows(channel.take(new_rows))
        channels = windows[:, 0].argmax(0)
        statistics, starts, lengths = windows[channels, :, np.arange(series_set.size)].T
        return Anomalies(self._compute_scores(statistics), starts.astype(np.int64), lengths.astype(np.int64), channels)

    def _compute_scores(self, statistics: Array) -> Array:
        """Returns the fraction of examples that are more usual. Past them all, it approaches 1, so that it ranks."""
        scores = self.scale.compute_scores(np.ascontiguousarray(statistics))
        if len(self.scale.distances):
            excess = statistics - self.scale.distances[-1]
            scores[excess > 0] = 1 - (1 - self.scale.fractions[-1]) / (1 + excess[excess > 0])
        return np.where(np.isfinite(statistics), scores, np.nan)


def _hash_series(series_set: SeriesSet) -> list[int]:
    hashes = [
        hash_segments(to_hash_words(np.where(np.isfinite(values), values, np.inf)), offsets)
        for values, offsets in series_set.channels
    ]
    return hash_rows(np.column_stack(hashes)).tolist()
