"""Selects the number of clusters from summaries."""

from typing import Any

import numpy as np

from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.hashing import hash_rows, to_hash_words
from duckclust.core.k_selection import DEFAULT_MAX_K
from duckclust.core.scaling import Scale
from duckclust.features.k_range import KRange
from duckclust.features.synthetic_rows import draw_synthetic_rows

MIN_SAMPLE_SIZE = 1500  # Gives a group of 1% 15 rows. Selecting k fits many models, so more would slow every query.
ROWS_PER_CLUSTER = 12  # Enlarges the sample for a high `max_k`.


def select_cluster_count(
    scale: Scale, entries: ClusterFeatures, k_range: KRange, seed: int
) -> tuple[int, dict[str, Any]]:
    """Returns k for scaled `entries`, and header keys. Too few distinct entries lower `min_k`, since more follow."""
    if k_range.k:
        return k_range.k, {}
    # The entries' means alone have gaps between them, which would count as evidence of groups.
    rows = draw_synthetic_rows(scale, entries, max(MIN_SAMPLE_SIZE, ROWS_PER_CLUSTER * k_range.max_k), seed)
    _, indices, counts = np.unique(hash_rows(to_hash_words(rows), seed), return_index=True, return_counts=True)
    points = rows[indices]
    max_k = min(k_range.max_k, len(points), len(entries.n))
    return KRange(None, min(k_range.min_k, max_k), max_k).select_k(points, counts.astype(float), seed)


def select_component_count(scale: Scale, entries: ClusterFeatures, k_range: KRange, seed: int) -> int:
    """Returns how many clusters of a window to look for in another window, before they merge to at most `max_k`."""
    if not len(entries.n):
        return 0
    # A low k does not limit the components, because one that spans several groups would hide an added group.
    component_range = KRange(None, 1, DEFAULT_MAX_K if k_range.k else max(k_range.max_k, DEFAULT_MAX_K))
    return max(k_range.min_k, select_cluster_count(scale, entries, component_range, seed)[0])
