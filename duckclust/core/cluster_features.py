"""Cluster features: count, mean and sum of squared deviations, which add without the cancellation of raw sums."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.blocks import fill_squared_distances
from duckclust.core.jit import kernel, nonallocating_kernel


class ClusterFeatures(NamedTuple):
    """One cluster feature per row. Kernels accept this tuple as an argument."""

    n: Array  # float64, exact for counts below 2^53
    mean: Array
    scatter: Array  # The sum of squared deviations from the mean, per dimension.

    @classmethod
    def from_points(cls, points: Array, weights: Array) -> ClusterFeatures:
        return cls(weights.astype(np.float64), points.astype(np.float64), np.zeros(points.shape))

    @classmethod
    def create_empty(cls, count: int, width: int) -> ClusterFeatures:
        return cls(np.zeros(count), np.zeros((count, width)), np.zeros((count, width)))

    @classmethod
    def from_groups(
        cls, points: Array, groups: Array, group_count: int, weights: Array | None = None
    ) -> ClusterFeatures:
        """Returns one feature for each group of points, whose weights must be positive."""
        sums = cls.create_empty(group_count, points.shape[1])
        _add_points(points, np.ones(len(points)) if weights is None else weights, groups, sums)
        return sums

    @classmethod
    def concatenate(cls, parts: Sequence[ClusterFeatures]) -> ClusterFeatures:
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def take(self, rows: Array | slice) -> ClusterFeatures:
        return ClusterFeatures(self.n[rows], self.mean[rows], self.scatter[rows])

    def sum_by_group(self, groups: Array, group_count: int) -> ClusterFeatures:
        sums = ClusterFeatures.create_empty(group_count, self.mean.shape[1])
        _add_by_group(self, groups, sums)
        return sums

    def add(self, other: ClusterFeatures) -> ClusterFeatures:
        """Returns the row-wise sum."""
        n, delta = self.n + other.n, other.mean - self.mean
        shift = delta * (other.n / np.where(n > 0, n, 1))[:, None]
        mean = np.where(self.n[:, None] > 0, self.mean + shift, other.mean * (other.n > 0)[:, None])
        return ClusterFeatures(n, mean, self.scatter + other.scatter + shift * self.n[:, None] * delta)

    def subtract(self, subset: ClusterFeatures) -> ClusterFeatures:
        """Returns the row-wise difference. It loses precision where `subset` holds nearly all the rows."""
        n = self.n - subset.n
        remaining, ratio = n[:, None], (subset.n / np.where(n > 0, n, 1))[:, None]
        delta = self.mean - subset.mean
        scatter = self.scatter - subset.scatter - delta**2 * ratio * self.n[:, None]
        has_scatter = (remaining != 0) & (remaining != 1)
        mean = np.where(remaining > 0, self.mean + delta * ratio, 0)
        return ClusterFeatures(n, mean, np.maximum(scatter, 0) * has_scatter)


@nonallocating_kernel
def _add_points(points: Array, weights: Array, groups: Array, sums: ClusterFeatures) -> None:
    n, mean, scatter = sums
    for row in range(len(groups)):
        group = groups[row]
        previous_n = n[group]
        n[group] += weights[row]
        fraction = weights[row] / n[group]
        for j in range(points.shape[1]):
            delta = points[row, j] - mean[group, j]
            mean[group, j] += delta * fraction
            scatter[group, j] += delta * delta * previous_n * fraction


@nonallocating_kernel
def add_feature(target: ClusterFeatures, target_row: int, source: ClusterFeatures, source_row: int) -> None:
    """Adds one row of `source` to one row of `target`."""
    previous_n = target.n[target_row]
    target.n[target_row] += source.n[source_row]
    fraction = source.n[source_row] / target.n[target_row] if target.n[target_row] else 0.0
    for j in range(target.mean.shape[1]):
        delta = source.mean[source_row, j] - target.mean[target_row, j]
        target.mean[target_row, j] += delta * fraction
        target.scatter[target_row, j] += source.scatter[source_row, j] + delta * delta * previous_n * fraction


@nonallocating_kernel
def _add_by_group(features: ClusterFeatures, groups: Array, sums: ClusterFeatures) -> None:
    for row in range(len(groups)):
        add_feature(sums, groups[row], features, row)


@nonallocating_kernel
def _find_cheapest_merge(n: Array, mean: Array, transposed: Array, row: int, costs: Array) -> tuple[int, float]:
    """Returns the row that merges with `row` at the lowest Ward cost, and that cost. `costs` is scratch space."""
    fill_squared_distances(transposed, len(n), mean, row, costs)
    row_n = n[row]
    for other in range(len(n)):
        costs[other] = costs[other] * row_n * n[other] / (row_n + n[other]) if n[other] > 0 else np.inf
    costs[row] = np.inf
    partner, min_cost = 0, np.inf
    for other in range(len(n)):
        if costs[other] < min_cost:
            partner, min_cost = other, costs[other]
    return partner, min_cost


@kernel
def _merge_cheapest_pairs(n: Array, mean: Array, transposed: Array, merge_count: int, roots: Array) -> None:
    partners, costs, scratch = np.empty(len(n), np.int64), np.empty(len(n)), np.empty(len(n))
    is_stale = np.zeros(len(n), np.bool_)
    for row in range(len(n)):
        partners[row], costs[row] = _find_cheapest_merge(n, mean, transposed, row, scratch)
    while merge_count:
        row = int(np.argmin(costs))
        # Merging never lowers a third row's cheapest cost, so a stale cost is a lower bound.
        if not is_stale[row]:
            row, absorbed = (row, partners[row]) if n[row] >= n[partners[row]] else (partners[row], row)
            for j in range(mean.shape[1]):
                mean[row, j] += (mean[absorbed, j] - mean[row, j]) * n[absorbed] / (n[row] + n[absorbed])
                transposed[j, row] = mean[row, j]
            n[row], n[absorbed], costs[absorbed] = n[row] + n[absorbed], 0, np.inf
            for other in range(len(n)):
                is_stale[other] |= (partners[other] == row) | (partners[other] == absorbed)
                roots[other] = row if roots[other] == absorbed else roots[other]
            merge_count -= 1
        is_stale[row] = False
        partners[row], costs[row] = _find_cheapest_merge(n, mean, transposed, row, scratch)


def merge_by_ward_cost(n: Array, mean: Array, group_count: int) -> tuple[Array, Array]:
    """Merges rows, lowest Ward cost first, until `group_count` groups remain. Every n must be positive.

    Returns each group's root row (the heavier one of each merge), and each row's group.
    """
    roots = np.arange(len(n))
    if len(n) > group_count:
        mean = np.array(mean, np.float64, order="C")
        _merge_cheapest_pairs(n.astype(np.float64), mean, mean.T.copy(), len(n) - group_count, roots)
    return np.unique(roots, return_inverse=True)
