"""Collects the rows that are farthest from their centers. In a heavy-tailed table they account for most of the SSQ,
and a sample misses them."""

from typing import Self

import numpy as np

from duckclust.core import Array
from duckclust.core.hashing import hash_rows, to_hash_words
from duckclust.core.jit import kernel

BUFFER_FACTOR = 4  # Times `max_count`. A larger buffer is sorted less often and uses more memory.


@kernel
def _find_costly_rows(
    cluster_numbers: Array, distances: Array, penalties: Array, threshold: float
) -> tuple[Array, Array]:
    indices, costs, count = np.empty(len(distances), np.int64), np.empty(len(distances)), 0
    for row in range(len(distances)):
        square = np.float64(distances[row] * distances[row])
        if threshold < square + penalties[cluster_numbers[row] - 1] < np.inf:
            indices[count], costs[count] = row, square + penalties[cluster_numbers[row] - 1]
            count += 1
    return indices[:count], costs[:count].copy()


class FarthestRows:
    """The distinct rows whose cost (a squared distance) exceeds `threshold`, with their multiplicities. The threshold
    rises as needed to retain at most `max_count` rows."""

    def __init__(self, max_count: int, threshold: float) -> None:
        self.max_count, self.threshold = max_count, threshold
        self.chunks: list[tuple[Array, Array, Array]] = []
        self.buffered_count = 0

    def add_points(self, points: Array, cluster_numbers: Array, distances: Array, penalties: Array) -> None:
        """A point's cost is its squared distance plus the penalty of its cluster."""
        indices, costs = _find_costly_rows(cluster_numbers, distances, penalties, self.threshold)
        if len(indices) or not self.chunks:
            self.chunks.append((points[indices], costs, np.ones(len(indices))))
            self.buffered_count += len(indices)
        if self.buffered_count > BUFFER_FACTOR * self.max_count:
            self.compact_buffer()

    def merge(self, other: Self) -> None:
        self.chunks += other.chunks
        self.threshold = max(self.threshold, other.threshold)

    def compact_buffer(self) -> tuple[Array, Array, Array]:
        """Deduplicates and trims the buffer. Returns its points, costs and multiplicities, sorted by row hash."""
        points, costs, multiplicities = map(np.concatenate, zip(*self.chunks, strict=True))
        _, first_indices, inverse = np.unique(hash_rows(to_hash_words(points)), return_index=True, return_inverse=True)
        points, costs, multiplicities = (
            points[first_indices],
            costs[first_indices],
            np.bincount(inverse, multiplicities),
        )
        if len(points) > self.max_count:
            self.threshold = max(self.threshold, np.sort(costs)[-self.max_count - 1])
        is_far = costs > self.threshold
        self.chunks, self.buffered_count = [(points[is_far], costs[is_far], multiplicities[is_far])], int(is_far.sum())
        return self.chunks[0]
