"""The detectors of `ushapelet_anomalies`. Each gives a profile: a positive value for each window of one length."""

from functools import partial
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.resampling import fill_gaps
from duckclust.ushapelets.series_matrix import MovingMeans, SeriesMatrix, compute_row_means
from duckclust.ushapelets.window_join import CELL_COUNT, WindowJoin

MIN_WINDOW_LENGTH = 4  # Two second differences: a shorter window cannot distinguish a spike from a corner.
MAX_WINDOW_FRACTION = 0.25  # Of the series' length. A longer window would not locate anything.
MAX_SCALE_COUNT = 9  # Windows of up to 2,048 points. A longer fault still has edges.
MIN_CELL_COUNT = 6  # With fewer, a window is hardly longer than that of the scale before.
MAX_INTERPOLATED_GAP = 2  # Scattered gaps would leave few windows; a longer straight line would itself be unusual.
SCALE_LAG_FRACTION = 1 / 16  # A series' scale is its mean change over this lag, which a level shift hardly affects.
SCALE_CLIP_FACTOR = 6  # Changes are clipped to this multiple of their mean, so that a sentinel does not set the scale.
MAX_MAGNITUDE = 1e4  # In units of the scale. Keeps squares well within float32.
MIN_CHANGE = 1e-6  # In units of the scale. Small, so that equal values stand out from a smooth stretch.
PROFILE_EPSILON = 3e-3  # In units of a series' scale. Above the rounding error of a float32 distance.
NEIGHBOR_COUNT = 4  # The nearest whole series, to which a window is compared at its own position.


class Detector(NamedTuple):
    kind: str
    window_length: int
    stride: int = 1


def _list_lengths(min_length: int, max_length: int, count: int) -> list[int]:
    lengths = np.geomspace(min_length, max(max_length, min_length), count)
    return np.unique(lengths.round().astype(int)).tolist()


def _list_join_scales(series_length: int) -> list[tuple[int, int]]:
    """Returns cell lengths, which double, and cell counts. Only the last scale may have fewer than CELL_COUNT."""
    max_length, scales = max(int(MAX_WINDOW_FRACTION * series_length), MIN_WINDOW_LENGTH), []
    for cell_length in (2**exponent for exponent in range(MAX_SCALE_COUNT)):
        cell_count = min(max_length // cell_length, CELL_COUNT)
        if cell_length == 1 or cell_count >= MIN_CELL_COUNT:
            scales.append((cell_length, cell_count))
    return scales


def compute_ratios(profiles: Array, baselines: Array) -> Array:
    """Divides by the usual high value at each position. The last column of `baselines` applies past its end."""
    return (profiles + PROFILE_EPSILON) / baselines.take(np.arange(profiles.shape[1]), axis=1, mode="clip")


class ChannelProfiler:
    """Compares windows of one channel with those of some examples."""

    def __init__(self, examples: Ragged) -> None:
        length = int(np.median(examples.lengths[examples.lengths > 0])) if len(examples.values) else 0
        self.lag = max(int(length * SCALE_LAG_FRACTION), 1)
        self.examples = self._scale_series(examples, 0)[1]
        self.joins = [WindowJoin.from_examples(self.examples, *scale) for scale in _list_join_scales(length)]
        # In a long series, a few equal values in a row are common.
        min_flat_length = min(max(length // 12, MIN_WINDOW_LENGTH), 8)
        self.detectors = [
            *(Detector("roughness", count) for count in _list_lengths(MIN_WINDOW_LENGTH, length // 12, 3)),
            *(Detector("flatness", count) for count in _list_lengths(min_flat_length, length // 12, 2)),
            *(Detector("residual", count) for count in _list_lengths(max(min(length // 16, 32), 4), length // 6, 2)),
            *(Detector("novelty", join.window_length, join.query_stride) for join in self.joins),
        ]

    def _scale_series(self, series: Ragged, width: int) -> tuple[Array, Array]:
        """Returns the series as padded rows in units of their scale: as observed, and with short gaps interpolated."""
        values = SeriesMatrix.from_ragged(series, max(width, MIN_WINDOW_LENGTH)).values
        changes = np.abs(values[:, self.lag :] - values[:, : -self.lag])
        scales = compute_row_means(changes)
        for _ in range(2):
            scales = compute_row_means(np.minimum(changes, SCALE_CLIP_FACTOR * scales[:, None]))
        # A series whose period divides the lag has no change over it.
        values /= np.where(scales > 1 / MAX_MAGNITUDE, scales, 1)[:, None]
        values = values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        rows = Ragged(values.ravel(), np.arange(len(values) + 1) * values.shape[1])
        filled = fill_gaps(rows, "linear", np.full(len(values), MAX_INTERPOLATED_GAP))
        return values, filled.values.reshape(values.shape)

    def compute_profiles(
        self, series: Ragged, width: int, excluded_examples: Array, baselines: list[Array] | None = None
    ) -> list[Array]:
        """Returns a matrix for each detector, with NaN for a window that overlaps a gap or passes its series' end.

        Rows are padded to `width`. Row i is not compared with the example `excluded_examples[i]`. With each
        detector's `baselines`, a row may be exact only where `compute_ratios` is highest.
        """
        observed, values = self._scale_series(series, width)
        curvatures, changes = MovingMeans(np.diff(values, 2) ** 2), MovingMeans(np.abs(np.diff(observed)))
        residuals = values[:, None, : self.examples.shape[1]] - self._find_neighbors(values, excluded_examples)
        means, squares = MovingMeans(residuals), MovingMeans(residuals**2)
        is_complete, profiles = MovingMeans(values), []
        for kind, length, _ in self.detectors[: -len(self.joins)]:
            if kind == "roughness":
                profiles.append(np.sqrt(curvatures.compute(length - 2).clip(0)))
            elif kind == "flatness":
                mean_changes = changes.compute(length - 1, min_count=length // 2 + 1) + 0 * is_complete.compute(length)
                profiles.append(1 / (mean_changes.clip(0) + MIN_CHANGE))
            else:
                variances = squares.compute(length) - means.compute(length) ** 2
                profiles.append(np.sqrt(np.fmin.reduce(variances, axis=1).clip(0)))
        for index, join in enumerate(self.joins, len(profiles)):
            to_ratios = partial(compute_ratios, baselines=baselines[index]) if baselines else None
            profiles.append(join.compute_distances(values, excluded_examples, to_ratios))
        return profiles

    def _find_neighbors(self, values: Array, excluded_examples: Array) -> Array:
        """Returns the nearest examples to each row, with shape (rows, neighbors, positions)."""
        width = min(values.shape[1], self.examples.shape[1])
        values, examples = values[:, :width], self.examples[:, :width]
        filled = np.nan_to_num(examples)
        distances = np.isfinite(values) @ np.square(filled).T - 2 * np.nan_to_num(values) @ filled.T
        distances[np.arange(len(examples)) == excluded_examples[:, None]] = np.inf
        nearest = np.empty((len(values), min(NEIGHBOR_COUNT, len(examples) - 1)), np.intp)
        for column in nearest.T:  # Several times as fast as a stable sort.
            column[:] = distances.argmin(1)
            distances[np.arange(len(values)), column] = np.inf
        return examples[nearest]
