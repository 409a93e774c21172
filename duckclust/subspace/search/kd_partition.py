"""Cells for the box layout: rows grouped by cluster, then split at the median into cells and leaves, as in a k-d tree.

Exact results do not depend on the partition. Smaller bounding boxes let a search prune more rows.
"""

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import inline_kernel, nonallocating_kernel, to_runtime_int
from duckclust.core.parallel import parallel_map, split_range
from duckclust.subspace.search.box_layout import BLOCK_SIZE
from duckclust.subspace.search.leaves import MAX_CELL_ROWS

CELLS_PER_TASK = 16  # Amortizes the cost of scheduling a task.


def group_by_label(labels: Array) -> list[Array]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def partition_by_median(points: Array, labels: Array) -> list[Array]:
    """Returns each cell's row indices, in leaf order. All rows of a cell have the same label."""
    cells = [*parts for parts in parallel_map(lambda group: split_into_cells(points, group), group_by_label(labels))]

    def order_leaves(part: slice) -> None:
        for cell in cells[part]:
            _bisect_rows(points, cell, BLOCK_SIZE)

    parallel_map(order_leaves, split_range(len(cells), CELLS_PER_TASK))
    return cells


def split_into_cells(points: Array, row_indices: Array) -> list[Array]:
    """Reorders `row_indices` in place, and returns its parts of at most MAX_CELL_ROWS."""
    if len(row_indices) <= MAX_CELL_ROWS:
        return [row_indices]
    raise_if_cancelled()
    halves = split_at_median(points, row_indices)
    return [*cells for cells in parallel_map(lambda half: split_into_cells(points, half), halves)]


def split_at_median(points: Array, row_indices: Array) -> list[Array]:
    """Reorders more than BLOCK_SIZE rows in place, and returns their halves."""
    return np.split(row_indices, [_bisect_rows(points, row_indices, len(row_indices) - 1)])


def _bisect_rows(points: Array, row_indices: Array, max_rows: int) -> int:
    """Splits recursively until no part has more than `max_rows` rows, and returns the position of the first split."""
    keys, moments, stops = np.empty(len(row_indices)), np.empty((2, points.shape[1])), np.empty(64, np.int64)
    return _order_rows(points, row_indices, max_rows, keys, moments, stops)


@inline_kernel
def _find_widest_dimension(points: Array, row_indices: Array, moments: Array) -> int:
    """Estimates the variances from about BLOCK_SIZE rows, relative to the first so that an offset does not cancel."""
    origin, sums, squares, count = points[row_indices[0]], moments[0], moments[1], 0
    for j in range(len(origin)):
        sums[j] = squares[j] = 0.0
    for index in range(0, len(row_indices), len(row_indices) // BLOCK_SIZE):
        point, count = points[row_indices[index]], count + 1
        for j in range(len(origin)):
            difference = np.float64(point[j]) - origin[j]
            sums[j] += difference
            squares[j] += difference * difference
    widest = 0
    for j in range(len(origin)):
        squares[j] -= sums[j] * sums[j] / count
        widest = j if squares[j] > squares[widest] else widest
    return widest


@inline_kernel
def _select_lowest(keys: Array, row_indices: Array, count: int) -> None:
    """Moves the `count` lowest keys, and their rows, to the front, by a quickselect without unpredictable branches."""
    start, stop, state, skips_equal = 0, len(keys), 1, False
    pivot = keys[0]
    while start < count < stop:
        if not skips_equal:
            state = (state * 48271) % 2147483647  # A random pivot, so that no order of the rows takes quadratic time.
            pivot = keys[start + state % (stop - start)]
        boundary = np.uintp(start)
        for index in range(np.uintp(start), np.uintp(stop)):
            key, row = keys[index], row_indices[index]
            keys[index], row_indices[index] = keys[boundary], row_indices[boundary]
            keys[boundary], row_indices[boundary] = key, row
            boundary += np.uintp((key < pivot) | (skips_equal & (key == pivot)))
        position = to_runtime_int(boundary)
        if position > count and skips_equal:
            return
        skips_equal = position == start
        start, stop = (start, position) if position > count else (position, stop)


@nonallocating_kernel
def _order_rows(points: Array, row_indices: Array, max_rows: int, keys: Array, moments: Array, stops: Array) -> int:
    """`stops` is a stack of the ends of the parts that begin at the current row."""
    start, depth, first_split, stops[0] = 0, 0, 0, len(row_indices)
    while depth >= 0:
        rows = row_indices[start : stops[depth]]
        if len(rows) <= max_rows:
            start, depth = stops[depth], depth - 1
            continue
        dimension = _find_widest_dimension(points, rows, moments)
        for index in range(len(rows)):
            keys[index] = points[np.uintp(rows[index]), dimension]
        split = (len(rows) + BLOCK_SIZE - 1) // BLOCK_SIZE // 2 * BLOCK_SIZE  # Keeps the left leaves full.
        _select_lowest(keys[: len(rows)], rows, split)
        depth, first_split = depth + 1, first_split or split
        stops[depth] = start + split
    return first_split
