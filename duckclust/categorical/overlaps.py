"""Exact weighted intersection sizes of all pairs of sets. Unlike BLAS, this obeys `SET threads` and cancellation."""

import numpy as np

from duckclust.core import Array
from duckclust.core.bits import count_word_bits
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range

WORDS_PER_TASK = 20_000_000  # Tens of milliseconds, between two checks for cancellation.


@nonallocating_kernel
def _fill_overlaps(bitsets: Array, shifts: Array, start: int, stop: int, overlaps: Array) -> None:
    for other in range(stop):
        for row in range(max(start, other), stop):
            total = 0
            for word in range(len(shifts)):
                total += count_word_bits(bitsets[row, word] & bitsets[other, word]) << shifts[word]
            overlaps[row, other] = overlaps[other, row] = total


def count_overlaps(masks: Array, weights: Array) -> Array:
    """Returns `(masks * weights) @ masks.T` as float64, for a 0/1 matrix and non-negative integer `weights`."""
    weights = weights.astype(np.int64) * masks.any(0)
    planes = []
    for shift in range(max(int(weights.max(initial=0)).bit_length(), 1)):  # One bitset for each bit of the weights.
        raise_if_cancelled()
        packed = np.packbits(masks.compress(weights >> shift & 1, axis=1), 1)
        planes.append(np.ascontiguousarray(np.pad(packed, ((0, 0), (0, 8 - packed.shape[1] % 8)))).view(np.int64))
    bitsets, shifts = np.hstack(planes), np.repeat(np.arange(len(planes)), [plane.shape[1] for plane in planes])
    overlaps = np.empty((len(masks), len(masks)))
    blocks = split_range(len(masks), WORDS_PER_TASK // max(bitsets.size, 1))
    parallel_map(lambda block: _fill_overlaps(bitsets, shifts, block.start, block.stop, overlaps), blocks)
    return overlaps
