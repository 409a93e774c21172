"""The candidate filter of SUSh (Ulanova et al. 2015), which ranks windows by collisions of masked SAX words."""

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import split_range
from duckclust.ushapelets.exact_distance import z_normalize_rows
from duckclust.ushapelets.series_set import CHANNEL, LENGTH, ROW, SeriesSet

# These six values are those of the authors' code.
SEGMENT_COUNT = 16
SAX_BREAKPOINTS = (-0.67, 0.0, 0.67)  # The quartiles of the standard normal distribution.
MASK_COUNT = 10
MASKED_SEGMENT_COUNT = 3
MIN_SERIES_FRACTION, MAX_SERIES_FRACTION = 0.1, 0.9  # A rarer or more common word cannot give a balanced split.
EVALUATED_FRACTION = 0.01

MIN_EVALUATED_COUNT = 50  # On a small input, 1% of the windows would leave almost no candidates.
POINTS_PER_BATCH = 2_000_000  # Limits each copy of a batch's values to 16 MB.


def compute_sax_words(normalized_windows: Array) -> Array:
    """Returns an integer with two bits per segment for each row. A point on a boundary counts partly in both."""
    length = normalized_windows.shape[1]
    boundaries = np.linspace(0, length, min(SEGMENT_COUNT, length) + 1)
    overlap = np.diff(np.clip(boundaries - np.arange(length)[:, None], 0, 1), axis=1)
    symbols = np.searchsorted(SAX_BREAKPOINTS, (normalized_windows @ (overlap / overlap.sum(0))).round(9), side="right")
    return (symbols << 2 * np.arange(symbols.shape[1])).sum(1)


def filter_windows_by_sax(series_set: SeriesSet, windows: Array, rng: np.random.Generator) -> Array:
    """Returns the windows to score, preferring those whose count of colliding series varies little between masks.

    All `windows` must have the same length.
    """
    length, series_count = int(windows[0, LENGTH]), series_set.size
    words = windows[:, CHANNEL] << 2 * SEGMENT_COUNT
    for batch in split_range(len(windows), POINTS_PER_BATCH // length):
        raise_if_cancelled()
        normalized = z_normalize_rows(series_set.extract_shapelets(windows[batch]).values)
        words[batch] |= compute_sax_words(normalized.values.reshape(-1, length))
    collision_counts = np.empty((MASK_COUNT, len(windows)), np.int32)
    segment_count = min(SEGMENT_COUNT, length)
    masked_count = MASKED_SEGMENT_COUNT * segment_count // SEGMENT_COUNT
    for mask_counts in collision_counts:
        raise_if_cancelled()
        mask = (3 << 2 * rng.choice(segment_count, masked_count, replace=False)).sum()
        word_row_pairs, pair_indices = np.unique((words & ~mask) * series_count + windows[:, ROW], return_inverse=True)
        _, word_indices, word_counts = np.unique(
            word_row_pairs // series_count, return_inverse=True, return_counts=True
        )
        mask_counts[:] = word_counts[word_indices][pair_indices]
    min_count, max_count = max(2, MIN_SERIES_FRACTION * series_count), MAX_SERIES_FRACTION * series_count
    is_demoted = ((collision_counts < min_count) | (collision_counts > max_count)).sum(0) > MASK_COUNT / 2
    preferred = np.flatnonzero(~is_demoted)
    preferred = preferred[np.argsort(collision_counts[:, preferred].std(0), kind="stable")]
    rng.shuffle(preferred[: len(preferred) // 2])
    order = np.concatenate([preferred, rng.permutation(np.flatnonzero(is_demoted))])
    return windows[order[: max(int(EVALUATED_FRACTION * len(windows)), MIN_EVALUATED_COUNT)]]
