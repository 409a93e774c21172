"""The gap score: how well a shapelet's distances separate the series into a near side and a far side."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range

SPLIT_TOLERANCE = 1e-6  # Distances this close count as equal, so that no split depends on rounding error.
DISTANCES_PER_TASK = 50_000  # Enough to amortize a task's overhead; the sorted copy is 400 kB.


class Splits(NamedTuple):
    """The best split of each row of a distance matrix."""

    gap: Array  # The far side's mean - standard deviation, minus theta. -inf if no split is valid.
    threshold: Array
    theta: Array  # The near side's mean + standard deviation.
    near_count: Array
    far_count: Array


@nonallocating_kernel
def _scan_splits(sorted_distances: Array, balance: float, splits: Array) -> None:
    """Writes the fields of `Splits` to each row of `splits`, which must be initialized to -inf."""
    for row in range(len(sorted_distances)):
        distances, count, total, squares = sorted_distances[row], 0, 0.0, 0.0
        while count < len(distances) and not np.isnan(distances[count]):
            shifted = distances[count] - distances[0]  # So that equal distances have a deviation of exactly 0.
            count, total, squares = count + 1, total + shifted, squares + shifted * shifted
        if 2 * count < len(distances):  # Otherwise a long shapelet could score well on the few series that it fits.
            continue
        near_total = near_squares = 0.0
        for near_count in range(1, count - 1):
            shifted, far_count = distances[near_count - 1] - distances[0], count - near_count
            near_total, near_squares = near_total + shifted, near_squares + shifted * shifted
            if near_count < 2 or near_count <= balance * far_count or far_count <= balance * near_count:
                continue
            near_mean, far_mean = near_total / near_count, (total - near_total) / far_count
            theta = near_mean + np.sqrt(max(near_squares / near_count - near_mean * near_mean, 0.0))
            gap = far_mean - np.sqrt(max((squares - near_squares) / far_count - far_mean * far_mean, 0.0)) - theta
            if gap > splits[row, 0] and distances[near_count] - distances[near_count - 1] > SPLIT_TOLERANCE:
                splits[row, 0], splits[row, 1] = gap, (distances[near_count - 1] + distances[near_count]) / 2
                splits[row, 2], splits[row, 3], splits[row, 4] = theta + distances[0], near_count, far_count


def find_best_splits(distances: Array, balance: float) -> Splits:
    """Returns the split with the largest gap for each row of `distances`, ignoring NaN.

    Each side needs at least two series, and more than `balance` times as many as the other.
    """
    splits = np.full((len(distances), len(Splits._fields)), -np.inf)
    tasks = split_range(len(distances), DISTANCES_PER_TASK // max(distances.shape[1], 1))
    distances = np.ascontiguousarray(distances)  # np.sort keeps the layout, and each layout would be compiled.
    parallel_map(lambda rows: _scan_splits(np.sort(distances[rows], axis=1), balance, splits[rows]), tasks)
    return Splits(*splits.T)
