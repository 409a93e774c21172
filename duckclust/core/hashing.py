"""Content hashes that are the same in every process and DuckDB version. Stored checksums depend on them."""

import numpy as np

from duckclust.core import Array
from duckclust.core.blocks import BLOCK_SIZE
from duckclust.core.jit import nonallocating_kernel, to_runtime_int

_SALT_INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment, which gives each position its own salt.


def to_hash_words(values: Array) -> Array:
    """Returns the bits of float64 values as uint64, with -0.0 normalized to 0.0."""
    return (values + 0.0).view(np.uint64)


@nonallocating_kernel
def mix_bits(word: np.uint64) -> np.uint64:
    """Applies SplitMix64's finalizer."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@nonallocating_kernel
def _read_word(data: Array, position: int, size: int) -> np.uint64:
    word = np.uint64(0)
    for index in range(size):
        word |= np.uint64(data[position + index]) << np.uint64(8 * index)
    return word


@nonallocating_kernel
def hash_bytes(data: Array) -> np.uint64:
    """Returns an odd hash of a uint8 array, so that 0 can stand for a missing value."""
    state, tail_size = np.uint64(len(data) + 1) * _SALT_INCREMENT, len(data) % 8
    for position in range(0, len(data) - tail_size, 8):
        state = mix_bits(state ^ _read_word(data, position, to_runtime_int(8)))
    return mix_bits(state ^ _read_word(data, len(data) - tail_size, tail_size)) | np.uint64(1)


@nonallocating_kernel
def hash_short_bytes(word: np.uint64, size: int) -> np.uint64:
    """Returns `hash_bytes` of the first `size` bytes, fewer than 8, of a little-endian word."""
    tail = word & ((np.uint64(1) << np.uint64(8 * size)) - np.uint64(1))
    return mix_bits((np.uint64(size + 1) * _SALT_INCREMENT) ^ tail) | np.uint64(1)


@nonallocating_kernel
def _fill_segment_hashes(words: Array, offsets: Array, seed: int, hashes: Array) -> None:
    for segment in range(len(hashes)):
        total, salt = np.uint64(0), mix_bits(np.uint64(seed))
        for word in words[offsets[segment] : offsets[segment + 1]]:
            salt += _SALT_INCREMENT
            total += mix_bits(word ^ salt)
        hashes[segment] = mix_bits(total)


def hash_segments(words: Array, offsets: Array, seed: int = 0) -> Array:
    """Returns one hash for each segment `words[offsets[i] : offsets[i + 1]]` of uint64 words."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    _fill_segment_hashes(words, offsets, seed, hashes)
    return hashes


def hash_rows(words: Array, seed: int = 0) -> Array:
    """Returns one hash for each row of a uint64 matrix."""
    return hash_segments(words.ravel(), np.arange(len(words) + 1) * words.shape[1], seed)


@nonallocating_kernel
def _fill_point_hashes(points: Array, seed: int, hashes: Array, is_complete: Array) -> None:
    for start in range(0, len(points), BLOCK_SIZE):  # Column by column within a block of rows, which vectorizes.
        totals, is_finite, salt = hashes[start : start + BLOCK_SIZE], is_complete[start:], mix_bits(np.uint64(seed))
        for i in range(len(totals)):
            totals[i], is_finite[i] = 0, True
        for j in range(points.shape[1]):
            column, salt = points[start:, j], salt + _SALT_INCREMENT
            for i in range(len(totals)):
                totals[i] += mix_bits(np.float64(column[i] + 0.0).view(np.uint64) ^ salt)
                is_finite[i] &= column[i] - column[i] == 0
        for i in range(len(totals)):
            totals[i] = mix_bits(totals[i])


def hash_points(points: Array, seed: int) -> tuple[Array, Array]:
    """Returns `hash_rows` of a float64 matrix, and whether all of each row's values are finite."""
    hashes, is_complete = np.empty(len(points), np.uint64), np.empty(len(points), bool)
    _fill_point_hashes(points, seed, hashes, is_complete)
    return hashes, is_complete
