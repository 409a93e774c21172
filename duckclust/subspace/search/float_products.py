"""Dot products in float32, for a tile of four vectors and two registers of column-major rows."""

from typing import Any

from duckclust.core import Array
from duckclust.core.jit import inline_kernel
from duckclust.core.simd import LANES, load, splat

TILE_LANES = 2 * LANES  # Eight accumulators hide the multiply-add latency.


@inline_kernel
def multiply_tile(block: Array, first_lane: int, vectors: Any, initial_low: Any, initial_high: Any) -> Any:
    """`block` has the shape (dimensions, rows). Returns the four vectors' sums for each of the two registers."""
    first, second, third, fourth = vectors
    a = b = c = d = initial_low
    e = f = g = h = initial_high
    for j in range(len(block)):
        x, y = load(block, j * block.shape[1] + first_lane), load(block, j * block.shape[1] + first_lane + LANES)
        p, q, r, s = splat(first[j]), splat(second[j]), splat(third[j]), splat(fourth[j])
        a, b, c, d = a + p * x, b + q * x, c + r * x, d + s * x
        e, f, g, h = e + p * y, f + q * y, g + r * y, h + s * y
    return (a, b, c, d), (e, f, g, h)
