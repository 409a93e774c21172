"""Row sets as bitmaps of 64-bit words."""

import numpy as np

from duckclust.core import Array
from duckclust.core.bits import count_word_bits
from duckclust.core.jit import inline_kernel


def pack_bits(masks: Array) -> Array:
    """Packs the last axis of a boolean array into zero-padded int64 words."""
    bit_count = masks.shape[-1]
    packed = np.zeros((*masks.shape[:-1], (bit_count + 63) // 64 * 8), np.uint8)
    packed[..., : (bit_count + 7) // 8] = np.packbits(masks, axis=-1, bitorder="little")
    return packed.view(np.int64)


def unpack_bits(bitmaps: Array, bit_count: int) -> Array:
    """Returns the first `bit_count` bits of each bitmap as booleans."""
    return np.unpackbits(bitmaps.view(np.uint8), axis=-1, count=bit_count, bitorder="little").view(bool)


def count_set_bits(bitmaps: Array) -> Array:
    return np.bitwise_count(bitmaps.view(np.uint64)).sum(-1, dtype=np.int64)


@inline_kernel
def count_trailing_zeros(word: int) -> int:
    """Returns the index of the lowest set bit."""
    return count_word_bits(~word & (word - 1))


@inline_kernel
def count_common_bits(first: Array, second: Array) -> int:
    total = 0
    for word in range(len(first)):
        total += count_word_bits(first[word] & second[word])
    return total


@inline_kernel
def intersect_bitmaps(first: Array, second: Array, out: Array) -> None:
    for word in range(len(out)):
        out[word] = first[word] & second[word]
