"""The box layout: leaves of 64 rows in column-major blocks, with the bounding box of each leaf and cell.

It suits narrow vectors and subspace clusters, where most boxes are farther than a query's k-th neighbor.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.simd import allocate_aligned_zeros
from duckclust.subspace.search.leaves import Leaves, Metric
from duckclust.subspace.search.neighbor_heap import MAX_COORDINATE

BLOCK_SIZE = 64  # Rows per leaf and leaves per cell, so that a set of either fits one 64-bit word.
VARIANCE_RIDGE = 0.3  # Of the median cell variance. With less, a tight cell ranks low for queries just outside it.
CENTER_SAMPLE_ROWS = 1000  # The center only reduces rounding errors, so an approximate median suffices.
VALUES_PER_TASK = 1 << 21  # Amortizes the cost of scheduling a task.


class BoxLayout(NamedTuple):
    """The bounds are float32 and relative to `center`, in blocks of shape (dimensions, 64 leaves or cells)."""

    metric: int
    leaves: Leaves
    center: Array
    leaf_low: Array  # The leaves' bounding boxes, one block per cell.
    leaf_high: Array
    cell_low: Array  # The cells' bounding boxes, one block per 64 cells.
    cell_high: Array
    means: Array  # Of each cell's Gaussian, with shape (cells, dimensions).
    precisions: Array
    log_volumes: Array  # Twice the log of each cell's volume per row.


def estimate_median(points: Array) -> Array:
    subsample = points[:: len(points) // CENTER_SAMPLE_ROWS + 1]
    return np.sort(subsample, axis=0)[len(subsample) // 2].copy()


def round_coordinates(points: Array, center: Array) -> Array:
    """Returns the float32 coordinates that a scan compares. The rounding is monotonic."""
    with np.errstate(over="ignore"):
        return np.clip(points - center, -MAX_COORDINATE, MAX_COORDINATE).astype(np.float32)


@nonallocating_kernel
def _fill_blocks(points: Array, row_indices: Array, blocks: Array, low: Array, high: Array) -> None:
    """Transposes the rows of each leaf into its block, and extends its bounds."""
    for leaf in range(len(blocks)):
        for lane in range(BLOCK_SIZE):
            point = points[row_indices[leaf, lane]]
            for j in range(len(point)):
                blocks[leaf, j, lane] = point[j]
                low[leaf, j], high[leaf, j] = min(low[leaf, j], point[j]), max(high[leaf, j], point[j])


def _to_blocks(bounds: Array) -> Array:
    """Transposes the bounds of a multiple of 64 boxes into aligned blocks of shape (dimensions, 64)."""
    blocks = allocate_aligned_zeros(bounds.size).reshape(-1, bounds.shape[-1], BLOCK_SIZE)
    blocks[:] = bounds.reshape(-1, BLOCK_SIZE, bounds.shape[-1]).transpose(0, 2, 1)
    return blocks


def build_box_layout(points: Array, id_ranks: Array, cell_sizes: Array, metric: Metric) -> BoxLayout:
    """Lays out `points`, which are in cell order. Each of `cell_sizes` must be from 1 to `MAX_CELL_ROWS`."""
    leaves, width = Leaves.from_cells(points, id_ranks, cell_sizes, BLOCK_SIZE), points.shape[1]
    last_rows = np.append(leaves.first_slots[1:], len(points)) - 1
    row_indices = np.minimum(leaves.get_slot_matrix(), last_rows[:, None])  # A short leaf repeats its last row.
    blocks = allocate_aligned_zeros(row_indices.size * points[0].nbytes // 4).view(points.dtype)
    blocks = blocks.reshape(-1, width, BLOCK_SIZE)
    low, high = points[last_rows], points[last_rows]
    parallel_map(
        lambda part: _fill_blocks(points, row_indices[part], blocks[part], low[part], high[part]),
        split_range(len(blocks), VALUES_PER_TASK // blocks[0].size),
    )
    leaves = leaves._replace(
        points=blocks, id_ranks=leaves.id_ranks[row_indices.ravel()], first_slots=np.arange(len(blocks)) * BLOCK_SIZE
    )
    center = estimate_median(points)
    low, high = round_coordinates(low, center), round_coordinates(high, center)
    cell_leaves = np.minimum(leaves.leaf_offsets[:-1, None] + np.arange(BLOCK_SIZE), leaves.leaf_offsets[1:, None] - 1)
    leaf_low, leaf_high, padding = low[cell_leaves], high[cell_leaves], [(0, -len(cell_sizes) % BLOCK_SIZE), (0, 0)]
    bounds = [leaf_low, leaf_high, np.pad(leaf_low.min(1), padding), np.pad(leaf_high.max(1), padding)]
    gaussians = _fit_cell_gaussians(low.astype(np.float64), high.astype(np.float64), leaves.leaf_offsets, cell_sizes)
    return BoxLayout(int(metric), leaves, center, *map(_to_blocks, bounds), *gaussians)


def _fit_cell_gaussians(low: Array, high: Array, leaf_offsets: Array, cell_sizes: Array) -> tuple[Array, ...]:
    """Returns the means, precisions and log volumes of the cells, taking each leaf as uniform in its bounding box."""
    leaf_counts = np.diff(leaf_offsets)

    def average_by_cell(leaf_values: Array) -> Array:
        return np.add.reduceat(leaf_values, leaf_offsets[:-1]) / leaf_counts[:, None]

    midpoints = (low + high) / 2
    means = average_by_cell(midpoints)
    variances = average_by_cell((midpoints - np.repeat(means, leaf_counts, axis=0)) ** 2 + (high - low) ** 2 / 12)
    variances += VARIANCE_RIDGE * np.median(variances.mean(1)) + 1e-100
    return means, 1 / variances, np.log(variances).sum(1) - 2 * np.log(cell_sizes)
