"""Curve registration: fits one template to all series, each with its own shift, scale and level."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.ushapelets.series_matrix import center_rows

ITERATION_COUNT = 3  # The first template is one noisy series, and the third hardly differs from the second.
MIN_TEMPLATE_COUNT = 3  # Where fewer series overlap, the template would be their own noise.
MIN_VARIANCE_FRACTION = 0.01  # Of the template's highest. Keeps a flat part of it from correlating by rounding error.
EQUIVALENT_CORRELATION = 0.95  # Of the best. A cycle matches about this well at each multiple of its period.


class Registration(NamedTuple):
    residuals: Array
    template_indices: Array  # For each value.
    shifts: Array  # Of equivalent shifts, the one nearest to 0.


def register_rows(values: Array) -> Registration:
    """`values` has z-normalized rows, with NaN for a missing value."""
    width, is_present, filled = values.shape[1], np.isfinite(values), np.nan_to_num(values)
    size = 1 << (3 * width).bit_length()
    spectra = np.fft.rfft(filled.astype(np.float32), size).conj()
    masks, mask_indices = np.unique(np.packbits(is_present, 1), axis=0, return_inverse=True)
    masks = np.unpackbits(masks, 1, width).astype(np.float32)
    mask_spectra, counts = np.fft.rfft(masks, size).conj(), masks.sum(1, keepdims=True).clip(1)

    def correlate(row_spectra: Array, curve: Array) -> Array:
        return np.fft.irfft(row_spectra * np.fft.rfft(curve.astype(np.float32), size))[:, : 2 * width + 1]

    template = np.pad(filled[np.square(filled).sum(1).round().argmax()], width)
    for _ in range(ITERATION_COUNT):
        raise_if_cancelled()
        variances = correlate(mask_spectra, template**2) - correlate(mask_spectra, template) ** 2 / counts
        deviations = np.sqrt(np.maximum(variances, MIN_VARIANCE_FRACTION * variances.max() + 1e-9))
        scores = correlate(spectra, template) / deviations[mask_indices]
        indices = scores.argmax(1)[:, None] + np.arange(width)
        template = _average_rows(values, np.where(is_present, template[indices], np.nan), indices)
    # The slope's coefficient is the fraction of a step in each shift.
    predictors = center_rows(np.stack([template[indices], np.gradient(template)[indices]], 1) + 0 * values[:, None])
    coefficients = np.linalg.pinv(predictors @ predictors.mT, hermitian=True) @ (predictors @ filled[:, :, None])
    return Registration(values - (coefficients.mT @ predictors)[:, 0], indices, _find_least_shifts(scores))


def _find_least_shifts(scores: Array) -> Array:
    is_peak = scores >= EQUIVALENT_CORRELATION * scores.max(1, keepdims=True)
    is_peak[:, 1:] &= scores[:, 1:] >= scores[:, :-1]
    is_peak[:, :-1] &= scores[:, :-1] >= scores[:, 1:]
    shifts = np.arange(scores.shape[1]) - scores.shape[1] // 2
    return shifts[np.where(is_peak, np.abs(shifts), np.inf).argmin(1)]


def _average_rows(values: Array, curves: Array, indices: Array) -> Array:
    """Returns the next template: the mean of `values` at `indices`, each row at the level and scale of its curve."""
    is_present, centered = np.isfinite(values), center_rows(curves)
    scales = np.sqrt(np.square(centered).sum(1) / is_present.sum(1).clip(1))[:, None]
    positions, matched = indices[is_present], (values * scales + curves - centered)[is_present]
    counts = np.bincount(positions)
    known = np.flatnonzero(counts >= min(MIN_TEMPLATE_COUNT, int(counts.max())))
    return np.interp(np.arange(3 * values.shape[1]), known, np.bincount(positions, matched)[known] / counts[known])
