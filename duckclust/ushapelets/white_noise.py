"""Tests whether series differ from one curve only by noise."""

import numpy as np

from duckclust.core import Array
from duckclust.core.modality import MIN_VALLEY_EVIDENCE, compute_valley_evidence
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.registration import register_rows
from duckclust.ushapelets.series_matrix import SeriesMatrix, compute_row_means
from duckclust.ushapelets.series_set import SeriesSet

MAX_TESTED_POINTS = 2000  # Of each series. Bounds the memory of the padded matrix.
MAX_LAG = 10  # The usual choice for a Ljung-Box test; more lags dilute a short-range correlation.
SIGNIFICANT_DEVIATIONS = 4  # Of the statistic, whose upper tail is heavier than a normal one.
MODEL_TOLERANCE = 0.1  # The statistic's mean is only about 1 for short or non-normal series, however many they are.
MAX_REGISTERED_POINTS = 100_000  # Bounds the registration's time to a tenth of a fit's.
MIN_REGISTERED_SERIES = 30  # Fewer cannot show a valley between two positions.
MIN_MEMBERS = 3  # Of each cluster among the registered series, or a rare shape could be missed.
EVIDENCE_PER_SERIES = 0.09  # Two adjacent groups give about 0.15, so few series need a lower bound.
MAX_GAP_FRACTION = 1 / 3  # Of the range. Thirty uniform values have such a gap once in a thousand samples.
MIN_POSITION_KAPPA = 0.5  # Other clusters may follow a faint shape, which the template cannot show.
SELECTION_BIAS = 1  # In noise variances for each series: clustering groups the series whose noise is alike.


def has_only_noise(series_set: SeriesSet) -> bool:
    """Returns whether, in each channel, the residuals from the mean curve are white noise or one AR(1) process."""
    return all(map(_is_mean_curve_and_noise, series_set.channels))


def _is_mean_curve_and_noise(series: Ragged) -> bool:
    heads = series.take_slices(np.arange(series.row_count), 0, np.minimum(series.lengths, MAX_TESTED_POINTS))
    return _is_uncorrelated(_compute_innovations(_subtract_row_means(SeriesMatrix.from_ragged(heads).values.T).T))


def has_one_shifted_shape(series_set: SeriesSet, labels: Array) -> bool:
    """Returns whether the clusters only divide one continuous range of positions of one curve, in noise.

    The features of such series lie on a bent line, on which a test for separate groups finds false gaps.
    """
    rows = np.arange(min(series_set.size, MAX_REGISTERED_POINTS // series_set.lengths.max()))
    if len(rows) < MIN_REGISTERED_SERIES or np.bincount(labels[rows], minlength=labels.max() + 1).min() < MIN_MEMBERS:
        return False
    return all(_is_shifted_curve_and_noise(channel, labels[rows]) for channel in series_set.take(rows).channels)


def _is_shifted_curve_and_noise(series: Ragged, labels: Array) -> bool:
    if not np.isfinite(values := SeriesMatrix.from_ragged(series).values).any():
        return True
    residuals, indices, shifts = register_rows(values)
    innovations = _compute_innovations(residuals)
    if not (_follows_order(labels[np.argsort(shifts, kind="stable")]) and _is_uncorrelated(innovations)):
        return False
    dithered_shifts = shifts + np.random.default_rng(0).random(len(shifts))
    noise_levels = np.log(compute_row_means(residuals**2) + 1e-12)
    return not (_has_groups(dithered_shifts) or _has_groups(noise_levels)) and not any(
        _has_common_residual(innovations[labels == label], indices[labels == label, 1:]) for label in np.unique(labels)
    )


def _follows_order(labels: Array) -> bool:
    """Returns whether adjacent labels are equal far more often than by chance: Cohen's kappa."""
    chance = np.square(np.bincount(labels) / len(labels)).sum()
    return bool(np.mean(labels[1:] == labels[:-1]) - chance >= MIN_POSITION_KAPPA * (1 - chance))


def _has_groups(values: Array) -> bool:
    """Returns whether a valley or a wide gap divides `values`."""
    inner = np.sort(values)[MIN_MEMBERS - 1 : 1 - MIN_MEMBERS]
    min_evidence = min(MIN_VALLEY_EVIDENCE, EVIDENCE_PER_SERIES * len(values))
    return np.diff(inner).max() > MAX_GAP_FRACTION * np.ptp(inner) or compute_valley_evidence(values) >= min_evidence


def _has_common_residual(innovations: Array, template_indices: Array) -> bool:
    """Returns whether the rows' mean at each index of the template is too large for noise: a chi-squared test."""
    is_present = np.isfinite(innovations)
    values, indices = innovations[is_present], template_indices[is_present]
    counts = np.bincount(indices)
    statistic = (np.bincount(indices, values) ** 2 / counts.clip(1)).sum() * len(values) / (values @ values + 1e-300)
    expected = np.count_nonzero(counts)
    return bool(
        statistic > expected + SIGNIFICANT_DEVIATIONS * np.sqrt(2 * expected) + SELECTION_BIAS * len(innovations)
    )


def _subtract_row_means(matrix: Array) -> Array:
    return matrix - compute_row_means(matrix)[:, None]


def _compute_innovations(residuals: Array) -> Array:
    """Removes an autoregression that all rows share."""
    previous, current = residuals[:, :-1], residuals[:, 1:]
    coefficient = np.nansum(previous * current) / max(np.nansum(previous**2), 1e-300)
    return _subtract_row_means(current - coefficient * previous)


def _is_uncorrelated(innovations: Array) -> bool:
    """Pools the Ljung-Box terms of all series and lags. Each has a mean of 1 and a variance of 2 in white noise."""
    counts, values = (~np.isnan(innovations)).sum(1), np.nan_to_num(innovations)
    square_sums, terms = (values**2).sum(1), []
    for lag in range(1, MAX_LAG + 1):
        is_tested = (counts > 2 * lag) & (square_sums > 0)
        correlations = (values[:, lag:] * values[:, :-lag]).sum(1)[is_tested] / square_sums[is_tested]
        terms.append(correlations**2 * (counts * (counts + 2))[is_tested] / (counts[is_tested] - lag))
    pooled = np.concatenate(terms)
    return bool(len(pooled) and pooled.mean() < 1 + MODEL_TOLERANCE + SIGNIFICANT_DEVIATIONS * np.sqrt(2 / len(pooled)))
