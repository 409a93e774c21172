"""Ward's method in linear time, for reducing a period's many entries to a few."""

import numpy as np

from duckclust.core import Array
from duckclust.core.blocks import fill_squared_distances
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.cluster_features import ClusterFeatures, merge_by_ward_cost
from duckclust.core.jit import inline_kernel, kernel
from duckclust.streams.micro_clusters import WORK_PER_CANCELLATION_CHECK, find_min_index

MIN_CHUNK_SIZE = 64  # With few groups, smaller chunks would be dominated by call overhead.
# Of the cheapest merge of two groups. Below 1, so that a few similar points can still form a group together.
DIRECT_MERGE_COST_RATIO = 0.5


@inline_kernel
def _fill_merge_costs(n: Array, centers: Array, points: Array, row: int, weight: float, costs: Array) -> None:
    fill_squared_distances(centers, len(n), points, row, costs)
    for group in range(len(n)):
        costs[group] *= weight * n[group] / (weight + n[group])


@kernel
def _merge_cheap_points(
    n: Array, mean: Array, centers: Array, weights: Array, points: Array, max_unmerged_count: int, groups: Array
) -> int:
    """Adds each point to its cheapest group, in place, if Ward's method would do that long before it merges groups.

    `centers` is `mean` transposed. Fills `groups`, with -1 for an unmerged point. Returns the number of points read.
    """
    costs, max_cost = np.empty(len(n)), np.inf
    for group in range(len(n)):
        _fill_merge_costs(n, centers, mean, group, n[group], costs)
        costs[group] = np.inf
        max_cost = min(max_cost, DIRECT_MERGE_COST_RATIO * costs[find_min_index(costs, len(n))])
    for row in range(len(points)):
        _fill_merge_costs(n, centers, points, row, weights[row], costs)
        group = groups[row] = find_min_index(costs, len(n))
        if costs[group] <= max_cost:
            n[group] += weights[row]
            for j in range(len(centers)):
                mean[group, j] += (points[row, j] - mean[group, j]) * weights[row] / n[group]
                centers[j, group] = mean[group, j]
        else:
            groups[row], max_unmerged_count = -1, max_unmerged_count - 1
            if not max_unmerged_count:
                return row + 1
    return len(points)


def find_ward_roots(weights: Array, points: Array, group_count: int) -> Array:
    """Returns, for each point, the index of the point that represents its group among `group_count` groups.

    Points are added in chunks, because Ward's method takes quadratic time.
    """
    parents, active_indices = np.arange(len(weights)), np.arange(group_count)
    active = ClusterFeatures.from_points(points[:group_count], weights[:group_count])
    chunk_size, start = max(group_count, MIN_CHUNK_SIZE), group_count
    read_limit = max(WORK_PER_CANCELLATION_CHECK // active.mean.size, chunk_size)
    while start < len(weights):
        raise_if_cancelled()
        if start == group_count:  # The first points are not yet the result of any merge, so their costs say nothing.
            unmerged = np.arange(start, min(start + chunk_size, len(weights)))
            start += len(unmerged)
        else:
            rows, groups = slice(start, start + read_limit), np.empty(min(read_limit, len(weights) - start), np.int64)
            centers = active.mean.T.copy()
            count = _merge_cheap_points(active.n, active.mean, centers, weights[rows], points[rows], chunk_size, groups)
            indices, is_merged = np.arange(start, start + count), groups[:count] >= 0
            parents[indices[is_merged]] = active_indices[groups[:count][is_merged]]
            unmerged, start = indices[~is_merged], start + count
        active_indices = np.append(active_indices, unmerged)
        active = ClusterFeatures.concatenate([active, ClusterFeatures.from_points(points[unmerged], weights[unmerged])])
        roots, groups = merge_by_ward_cost(active.n, active.mean, group_count)
        parents[active_indices] = active_indices[roots][groups]
        active_indices, active = active_indices[roots], active.sum_by_group(groups, len(roots))
    while (parents != (grandparents := parents[parents])).any():
        parents = grandparents
    return parents
