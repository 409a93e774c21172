"""Finds a cycle that repeats throughout most of a cluster's series, by autocorrelation."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.events import MIN_HEIGHT, MIN_SUPPORT
from duckclust.ushapelets.series_matrix import SeriesMatrix, center_rows, compute_row_medians, compute_row_quantiles

MIN_CYCLE_COUNT = 2.75  # Fewer repetitions are better described one by one. Below 3, to allow for a rounded period.
MIN_PROMINENCE = 0.35  # Of the autocorrelation's peak over its trough. A sine has 2, and white noise about 4 / sqrt(n).
FUNDAMENTAL_PROMINENCE = 0.75  # The period is the shortest lag with this fraction of the best; the rest are multiples.
MIN_CYCLE_CORRELATION = 0.4  # The median between consecutive cycles, which rejects a burst of a few periods.
PERIOD_TOLERANCE = 0.06  # A period this close to a multiple of the cluster's median differs only by estimation error.
MAX_PHASE_DRIFT = 0.2  # A period is rounded if that moves the last cycle by less than this fraction of one.
MIN_LINEAR_RANGE = 0.1  # In standard deviations. Keeps a nearly constant baseline's noise from being amplified.
MAX_DIP_SKEWNESS = -0.3  # A cycle with a lower skewness is high for most of its period, so its baseline is high.
MIN_SINUSOID_POWER = 0.93  # The first harmonic's share in a smooth cycle. A square wave has 0.81.


class Cycle(NamedTuple):
    """The arrays have one element for each series that has the cycle."""

    rows: Array
    periods: Array  # In points.
    profiles: Ragged  # The median cycle, resampled to a whole number of points.

    def is_sinusoid(self) -> bool:
        powers = [np.abs(np.fft.rfft(profile)[1:]) ** 2 for profile in self.profiles.to_rows()]
        return bool(np.median([power[0] / power.sum() for power in powers]) >= MIN_SINUSOID_POWER)

    def locate_crests(self) -> Array:
        """Returns the index at which each series' first harmonic is highest."""
        angles = np.angle([np.fft.rfft(profile)[1] for profile in self.profiles.to_rows()])
        return -angles / (2 * np.pi) % 1 * self.periods

    def rotate_profiles(self) -> tuple[Ragged, Array]:
        """Returns the profiles cut at their baseline, so that no event is split, and the index of each first point."""
        rotated, shifts = [], []
        for profile in self.profiles.to_rows():
            width = max(len(profile) // 4, 1)
            sums = np.cumsum(np.concatenate([[0], profile, profile[: width - 1]]))
            levels = sums[width:] - sums[:-width]
            is_dip = np.mean(profile**3) < MAX_DIP_SKEWNESS * profile.std() ** 3
            shifts.append((levels.argmax() if is_dip else levels.argmin()) + width // 2 - 1)
            rotated.append(profile.take(shifts[-1] + np.arange(len(profile) + 2), mode="wrap"))
        return Ragged.from_rows(rotated), np.array(shifts)

    def subtract_from(self, series: SeriesMatrix) -> SeriesMatrix:
        values, indices = series.values.copy(), np.arange(series.values.shape[1])
        for row, period, profile in zip(self.rows, self.periods, self.profiles.to_rows(), strict=True):
            phases = np.arange(len(profile) + 1) * period / len(profile)
            values[row] -= np.interp(indices % period, phases, np.append(profile, profile[0]))
        return series._replace(values=values)


def find_cycle(series: SeriesMatrix, min_period: float) -> Cycle | None:
    """Returns the most prominent cycle of at least `min_period` points, if MIN_SUPPORT of the series have it."""
    low, median, high = (compute_row_quantiles(series.values, quantile)[:, None] for quantile in (0.25, 0.5, 0.75))
    # Compressed, so that one large event does not hide the cycle. Clipping would remove a train of pulses.
    compressed = np.arcsinh((series.values - median) / np.maximum((high - low) / 2, MIN_LINEAR_RANGE))
    periods = _estimate_periods(_compute_autocorrelations(_detrend(compressed)), series.lengths, min_period)
    if periods is None:
        return None
    detrended, profiles = _detrend(series.values) + 0 * series.values, dict[int, Array]()
    for length, period in set(zip(series.lengths[periods > 0].tolist(), periods[periods > 0].tolist(), strict=True)):
        rows = np.flatnonzero((series.lengths == length) & (periods == period))
        row_profiles, is_cyclic = _fold_cycles(detrended[rows, :length], period)
        profiles.update(zip(rows[is_cyclic].tolist(), row_profiles[is_cyclic], strict=True))
    if len(profiles) < MIN_SUPPORT * len(periods):
        return None
    rows = np.array(sorted(profiles))
    return Cycle(rows, periods[rows], Ragged.from_rows([profiles[row] for row in rows.tolist()]))


def _fold_cycles(values: Array, period: float) -> tuple[Array, Array]:
    """Returns each row's median cycle, and whether that is visible and repeats."""
    indices = np.arange(values.shape[1])
    positions = np.arange(int(len(indices) / period) * round(period)) * period / round(period)
    cycles = np.array([np.interp(positions, indices, row) for row in values]).reshape(len(values), -1, round(period))
    centered = center_rows(cycles)
    norms, is_observed = np.sqrt(np.vecdot(centered, centered)), np.isfinite(cycles).mean(2) > 0.5
    correlations = np.vecdot(centered[:, 1:], centered[:, :-1]) / np.maximum(norms[:, 1:] * norms[:, :-1], 1e-9)
    correlations[~(is_observed[:, 1:] & is_observed[:, :-1])] = np.nan
    profiles = center_rows(compute_row_quantiles((centered + 0 * cycles).mT, 0.5))
    medians = compute_row_medians(correlations)
    return profiles, (medians >= MIN_CYCLE_CORRELATION) & (np.ptp(profiles, axis=1) >= MIN_HEIGHT)


def _detrend(values: Array) -> Array:
    centered, times = center_rows(values), center_rows(np.arange(values.shape[1]) + 0 * values)
    return centered - times * ((centered * times).sum(1) / np.maximum(np.square(times).sum(1), 1))[:, None]


def _compute_autocorrelations(centered: Array) -> Array:
    size = 1 << (3 * centered.shape[1] // 2).bit_length()
    covariances = np.fft.irfft(np.abs(np.fft.rfft(centered, size)) ** 2)[:, : centered.shape[1] // 2 + 2]
    return covariances / np.maximum(covariances[:, :1], 1e-9)


def _estimate_periods(correlations: Array, lengths: Array, min_period: float) -> Array | None:
    """Returns each series' period, or 0 if it has none; None if too few have one."""
    lags = np.arange(correlations.shape[1])
    correlations = correlations * lengths[:, None] / np.maximum(lengths[:, None] - lags, 1)
    prominences = correlations - np.minimum.accumulate(correlations, axis=1)
    prominences *= (correlations > 0) & (lags >= min_period) & (lags <= lengths[:, None] / MIN_CYCLE_COUNT)
    prominences[:, :-1] *= correlations[:, :-1] >= correlations[:, 1:]
    prominences[:, 1:] *= correlations[:, 1:] >= correlations[:, :-1]
    rows = np.flatnonzero(prominences.max(1) >= MIN_PROMINENCE)
    if len(rows) < MIN_SUPPORT * len(lengths):
        return None
    periods = np.zeros(len(lengths))
    for row in rows:
        first = int(np.argmax(prominences[row] >= FUNDAMENTAL_PROMINENCE * prominences[row].max()))
        lag = first + prominences[row, first : first + first // 4 + 1].argmax()  # Noise splits a peak.
        periods[row] = _refine_period(correlations[row, : lengths[row] // 2], lag)
    median = float(np.median(periods[rows]))
    is_common = np.abs(periods / np.maximum((periods / median).round(), 1) - median) <= PERIOD_TOLERANCE * median
    if is_common.any():
        periods[is_common] = _refine_period(correlations[is_common, : lengths[is_common].min() // 2].mean(0), median)
    is_whole = np.abs(periods - periods.round()) * lengths <= MAX_PHASE_DRIFT * periods**2
    return np.where(is_whole, periods.round(), periods)


def _refine_period(correlations: Array, period: float) -> float:
    """Locates the autocorrelation's peak at doubling multiples of `period`. Each halves the error."""
    multiple, radius = 1, max(period / 8, 1)
    while (end := round(multiple * period + radius) + 1) <= len(correlations):
        start = round(multiple * period - radius)
        period, multiple = max((start + int(correlations[start:end].argmax())) / multiple, 2), 2 * multiple
    return period
