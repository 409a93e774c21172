"""Points transposed in blocks, so that the inner loop of a distance runs over rows and vectorizes."""

from typing import Any

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel
from duckclust.core.simd import DOUBLE_LANES, load, select_if_equal, select_if_greater, splat_double, store

BLOCK_SIZE = 128  # Rows: 1 KB per dimension, so a block of up to 30 dimensions stays in the L1 cache.


def transpose_into_blocks(values: Array) -> Array:
    """Moves row i to `[i // BLOCK_SIZE, ..., i % BLOCK_SIZE]`. The last block is padded with zeros."""
    (full_count, remainder), shape = divmod(len(values), BLOCK_SIZE), values.shape[1:]
    blocks = np.empty((full_count + (remainder > 0), *shape, BLOCK_SIZE))
    rows = blocks.swapaxes(1, -1)
    rows[:full_count] = values[: len(values) - remainder].reshape(full_count, BLOCK_SIZE, *shape)
    if remainder:
        rows[-1, :remainder], rows[-1, remainder:] = values[-remainder:], 0
    return blocks


@nonallocating_kernel
def fill_squared_distances(block: Array, row_count: int, centers: Array, center: int, output: Array) -> None:
    """Writes the squared distances from the first `row_count` rows of a transposed block to `centers[center]`."""
    width = len(block)
    for i in range(row_count):
        output[i] = 0.0
    for j in range(0, width - 3, 4):  # Four dimensions for each load and store of a sum.
        w, x, y, z = centers[center, j], centers[center, j + 1], centers[center, j + 2], centers[center, j + 3]
        for i in range(row_count):
            p, q, r, s = block[j, i] - w, block[j + 1, i] - x, block[j + 2, i] - y, block[j + 3, i] - z
            output[i] = output[i] + p * p + q * q + r * r + s * s
    for j in range(width - width % 4, width):
        w = centers[center, j]
        for i in range(row_count):
            output[i] += (block[j, i] - w) * (block[j, i] - w)


@inline_kernel
def _keep_nearest(nearest: Any, squares: Any, center: int, excluded: Any, tie_margin: float) -> Any:
    """Returns (costs, labels), with `center` in the lanes where it is cheaper and not excluded."""
    (min_costs, labels), label = nearest, splat_double(center)
    costs = squares * (splat_double(1) + label * splat_double(tie_margin))
    costs = select_if_equal(excluded, label, splat_double(np.inf), costs)
    return select_if_greater(min_costs, costs, costs, min_costs), select_if_greater(min_costs, costs, label, labels)


@inline_kernel
def _add_squares(sums: Any, low_rows: Any, high_rows: Any, center_value: float) -> Any:
    low, high = low_rows - splat_double(center_value), high_rows - splat_double(center_value)
    return sums[0] + low * low, sums[1] + high * high


@nonallocating_kernel
def fill_nearest_centers(
    block: Array,
    row_count: int,
    centers: Array,
    excluded: Array,
    scratch: Array,
    min_squares: Array,
    labels: Array,
    tie_margin: float,
) -> None:
    """Writes each row's nearest center other than `excluded[row]`, and its squared distance.

    A row with a NaN gets -1 and infinity. Two vectors of rows meet four centers at a time, all in registers.
    `block` must have BLOCK_SIZE columns, and is overwritten.
    Center i competes with its squared distance times 1 + i * `tie_margin`.
    """
    last, zeros = len(centers) - 1, (splat_double(0), splat_double(0))
    for i in range(row_count):
        scratch[i] = excluded[i]
    for start in range(0, row_count, 2 * DOUBLE_LANES):
        middle = start + DOUBLE_LANES
        low_excluded, high_excluded = load(scratch, start), load(scratch, middle)
        low = high = splat_double(np.inf), splat_double(-1)
        for a in range(0, len(centers), 4):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            a_sums = b_sums = c_sums = d_sums = zeros
            for j in range(len(block)):
                low_rows, high_rows = load(block, j * BLOCK_SIZE + start), load(block, j * BLOCK_SIZE + middle)
                a_sums = _add_squares(a_sums, low_rows, high_rows, centers[np.uint64(a), j])
                b_sums = _add_squares(b_sums, low_rows, high_rows, centers[np.uint64(b), j])
                c_sums = _add_squares(c_sums, low_rows, high_rows, centers[np.uint64(c), j])
                d_sums = _add_squares(d_sums, low_rows, high_rows, centers[np.uint64(d), j])
            low = _keep_nearest(low, a_sums[0], a, low_excluded, tie_margin)
            high = _keep_nearest(high, a_sums[1], a, high_excluded, tie_margin)
            low = _keep_nearest(low, b_sums[0], b, low_excluded, tie_margin)
            high = _keep_nearest(high, b_sums[1], b, high_excluded, tie_margin)
            low = _keep_nearest(low, c_sums[0], c, low_excluded, tie_margin)
            high = _keep_nearest(high, c_sums[1], c, high_excluded, tie_margin)
            low = _keep_nearest(low, d_sums[0], d, low_excluded, tie_margin)
            high = _keep_nearest(high, d_sums[1], d, high_excluded, tie_margin)
        # These rows of the block are no longer needed, and the outputs may be too short for a whole vector.
        store(block, start, low[0])
        store(block, middle, high[0])
        store(scratch, start, low[1])
        store(scratch, middle, high[1])
    for i in range(row_count):
        min_squares[i], labels[i] = block[0, i], np.int32(scratch[i])
    for i in range(row_count if tie_margin else 0):  # Dividing by a factor just above 1 also undoes the rounding.
        min_squares[i] /= 1 + scratch[i] * tie_margin
