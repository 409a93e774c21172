"""Sort and sampling keys for series, invariant to row order and to shifting or rescaling a series."""

from functools import cache

import numpy as np

from duckclust.core import Array
from duckclust.core.hashing import hash_rows, hash_segments, to_hash_words
from duckclust.core.jit import reduction_kernel
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.series_set import SeriesSet

DIRECTION_LENGTH = 1024  # The direction repeats along longer series, so that it stays in the L1 cache (8 kB).
QUANTIZATION_SCALE = 2.0**26  # Coarse enough to absorb a rescaling's rounding error, fine enough for few collisions.


@cache
def _get_random_direction() -> Array:
    return np.random.default_rng(0).random(DIRECTION_LENGTH) - 0.5


@reduction_kernel
def _project_rows(series: Ragged, direction: Array, projections: Array, finite_counts: Array) -> None:
    """Writes each normalized series' projection on `direction` (0 if it is flat), and its number of finite values."""
    for row in range(len(projections)):
        values = series.values[series.offsets[row] : series.offsets[row + 1]]
        count, total, absolute_sum, dot_product = 0, 0.0, 0.0, 0.0
        for i in range(len(values)):
            is_finite = abs(values[i]) < np.inf
            count, total = count + is_finite, total + (values[i] if is_finite else 0.0)
        mean = total / count
        for start in range(0, len(values), DIRECTION_LENGTH):
            segment = values[start : start + DIRECTION_LENGTH]
            for i in range(len(segment)):
                deviation = segment[i] - mean if abs(segment[i]) < np.inf else 0.0
                absolute_sum, dot_product = absolute_sum + abs(deviation), dot_product + deviation * direction[i]
        is_scalable = 1e-14 * abs(total) < absolute_sum < np.inf
        projections[row] = dot_product * np.sqrt(count) / absolute_sum if is_scalable else 0.0
        finite_counts[row] = count


def compute_sort_keys(series_set: SeriesSet) -> tuple[Array, Array]:
    """Returns each row's projection on a fixed random direction, and its largest per-channel finite count."""
    projections, finite_counts = np.empty(series_set.lengths.shape), np.empty(series_set.lengths.shape, np.int64)
    for index, channel in enumerate(series_set.channels):
        _project_rows(channel, _get_random_direction(), projections[index], finite_counts[index])
        projections[index] /= index + 1
    return projections.sum(0), finite_counts.max(0)


def compute_sampling_keys(series_set: SeriesSet, seed: int) -> tuple[Array, Array]:
    """Returns 64-bit keys, and the finite counts of `compute_sort_keys`.

    The high 32 bits, which decide the sample, hash the sort key; the low 32 hash the values.
    """
    sort_keys, finite_counts = compute_sort_keys(series_set)
    shape_hashes = hash_rows(to_hash_words(np.floor(sort_keys * QUANTIZATION_SCALE))[:, None], seed)
    value_hashes = [hash_segments(channel.values.view(np.uint64), channel.offsets) for channel in series_set.channels]
    shift = np.uint64(32)
    return shape_hashes >> shift << shift | hash_rows(np.column_stack(value_hashes)) >> shift, finite_counts
