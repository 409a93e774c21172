"""Labels any row by the nearest point of the fitted sample."""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import kernel
from duckclust.core.parallel import split_range
from duckclust.core.scaling import MAX_MAGNITUDE, Scale, compress_value
from duckclust.hdbscan.hierarchy import DensityClusters
from duckclust.hdbscan.kd_tree import LEAF_SIZE, MAX_DEPTH, KdTree, build_kd_tree, find_nearest_point

WORK_PER_CANCELLATION_CHECK = 200_000_000  # Values compared if the tree prunes nothing: under 0.1 s.


class LabelParameters(NamedTuple):
    log_units: Array
    log_origins: Array
    offset: Array
    divisor: Array
    tree: KdTree
    member_tree: KdTree  # Without the noise, which an incomplete row would match by chance.
    labels: Array  # This and the next have a value for each point, the clusters' members first.
    reachabilities: Array
    max_distances: Array  # By label.
    uses_incomplete_rows: bool

    @classmethod
    def from_clusters(cls, scale: Scale, clusters: DensityClusters, uses_incomplete_rows: bool) -> LabelParameters:
        # A canonical order, so that ties are broken alike however the clusters are numbered.
        order = np.lexsort([*clusters.points.T, clusters.labels == 0])
        points, labels = clusters.points[order], clusters.labels[order].astype(np.int32)
        tree = build_kd_tree(points)
        member_tree = build_kd_tree(points[labels > 0]) if uses_incomplete_rows and not labels.all() else tree
        arrays = labels, clusters.reachabilities[order], np.append(0.0, clusters.max_distances)
        return cls(
            scale.log_units,
            scale.log_origins,
            scale.offset,
            scale.divisor,
            tree,
            member_tree,
            *arrays,
            uses_incomplete_rows,
        )


@kernel
def label_by_nearest_point(
    parameters: LabelParameters, numbers: Array, _hashes: Array, row_count: int, labels: Array, distances: Array
) -> None:
    """The function of a `LabelKernel`."""
    log_units, log_origins, offset, divisor, tree, member_tree, point_labels, reachabilities, max_distances, _ = (
        parameters
    )
    width = len(offset)
    query, squares = np.empty(width), np.empty(LEAF_SIZE)
    stack, bounds = np.empty(MAX_DEPTH, np.int64), np.empty(MAX_DEPTH)
    for row in range(row_count):
        present_count, labels[row], distances[row] = 0, 0, np.nan
        for j in range(width):
            query[j] = np.nan
            if np.isfinite(numbers[j, row]):
                scaled = (compress_value(numbers[j, row], log_units[j], log_origins[j]) - offset[j]) / divisor[j]
                query[j], present_count = min(max(scaled, -MAX_MAGNITUDE), MAX_MAGNITUDE), present_count + 1
        if present_count == width:
            nearest, square = find_nearest_point(tree, query, stack, bounds, squares)
        elif present_count and parameters.uses_incomplete_rows:
            nearest, square = find_nearest_point(member_tree, query, stack, bounds, squares)
        else:
            continue
        label, distance = point_labels[nearest], math.sqrt(square * (width / present_count))
        if label and distance <= max_distances[label]:
            labels[row], distances[row] = label, max(distance, reachabilities[nearest])


def label_points(points: Array, parameters: LabelParameters) -> tuple[Array, Array]:
    """Returns each unscaled point's cluster number and distance; 0 and NaN for noise."""
    labels, distances = np.empty(len(points), np.int32), np.empty(len(points))
    no_hashes = np.empty((0, 0), np.uint64)
    for part in split_range(len(points), WORK_PER_CANCELLATION_CHECK // parameters.tree.leaf_values.size):
        raise_if_cancelled()
        columns = np.array(points[part].T, order="C")
        label_by_nearest_point(parameters, columns, no_hashes, columns.shape[1], labels[part], distances[part])
    return labels, distances
