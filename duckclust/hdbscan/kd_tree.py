"""A balanced k-d tree for the nearest neighbor of a query that may lack some values."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel

LEAF_SIZE = 32  # A few SIMD vectors for each dimension, which cost about as much as testing two boxes.
MAX_DEPTH = 64  # Of the search stack; a balanced tree is far shallower.


class KdTree(NamedTuple):
    """Node i has the children 2i and 2i + 1. The root is 1, and the second half of the nodes are the leaves."""

    low: Array  # The corners of each node's bounding box.
    high: Array
    leaf_values: Array  # (leaves, dimensions, LEAF_SIZE). A leaf repeats its points to fill its slots.
    point_indices: Array  # Of the point in each slot.


def build_kd_tree(points: Array) -> KdTree:
    nodes = [np.arange(len(points))] * 2
    while len(nodes[-1]) > LEAF_SIZE:  # The last node is the largest of its level.
        for indices in nodes[len(nodes) // 2 :]:
            values = points[indices]
            ordered = indices[np.argsort(values[:, np.ptp(values, axis=0).argmax()], kind="stable")]
            nodes += [ordered[: len(ordered) // 2], ordered[len(ordered) // 2 :]]
    slots = np.array([np.resize(indices, LEAF_SIZE) for indices in nodes[len(nodes) // 2 :]])
    low, high = (np.array([reduce(points[indices], axis=0) for indices in nodes]) for reduce in (np.min, np.max))
    return KdTree(low, high, np.ascontiguousarray(points[slots].swapaxes(1, 2)), slots.ravel())


@inline_kernel
def _compute_box_square(low: Array, high: Array, node: int, query: Array) -> float:
    total = 0.0
    for j in range(len(query)):
        below, above = low[np.uint64(node), j] - query[j], query[j] - high[np.uint64(node), j]
        gap = below if below > above else above
        gap = gap if gap > 0 else 0.0  # Also for NaN.
        total += gap * gap
    return total


@nonallocating_kernel
def find_nearest_point(tree: KdTree, query: Array, stack: Array, bounds: Array, squares: Array) -> tuple[int, float]:
    """Returns the index of the nearest point, and its squared distance in the dimensions where `query` is not NaN.

    `stack` and `bounds` are scratch space of MAX_DEPTH, and `squares` of LEAF_SIZE.
    """
    low, high, leaf_values, point_indices = tree
    leaf_count, best_slot, best_square = len(leaf_values), 0, np.inf
    stack[0], bounds[0], depth = 1, 0.0, 1
    while depth:
        depth -= 1
        node, bound = stack[np.uint64(depth)], bounds[np.uint64(depth)]
        while node < leaf_count and bound < best_square:
            left, right = (
                _compute_box_square(low, high, 2 * node, query),
                _compute_box_square(low, high, 2 * node + 1, query),
            )
            is_right = right < left
            stack[np.uint64(depth)], bounds[np.uint64(depth)] = 2 * node + 1 - is_right, left if is_right else right
            node, bound, depth = 2 * node + is_right, right if is_right else left, depth + 1
        if bound >= best_square:
            continue
        leaf = np.uint64(node - leaf_count)
        for i in range(LEAF_SIZE):
            squares[i] = 0.0
        for j in range(len(query)):
            value = query[j]
            if not np.isnan(value):
                for i in range(len(squares)):
                    squares[i] += (leaf_values[leaf, j, i] - value) * (leaf_values[leaf, j, i] - value)
        nearer_count = 0
        for i in range(len(squares)):
            nearer_count += squares[i] < best_square
        if nearer_count:
            for i in range(LEAF_SIZE):
                if squares[i] < best_square:
                    best_slot, best_square = (node - leaf_count) * LEAF_SIZE + i, squares[i]
    return point_indices[best_slot], best_square
