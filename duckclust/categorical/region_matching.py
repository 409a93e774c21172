"""Tests encoded rows against regions. A row's matches are a bitset of 64-bit words, with one bit per region."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from duckclust.categorical.code_lookup import CodeLookup, find_codes
from duckclust.categorical.encoding import Domains
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.hashing import mix_bits
from duckclust.core.jit import inline_kernel, kernel, nonallocating_kernel


class RegionMatcher(NamedTuple):
    region_count: int
    constrained_columns: Array
    unconstrained_bits: Array  # Shape (words, columns).
    allowed_bits: Array  # Shape (words, 2 + codes). It starts with the two negative codes.

    @classmethod
    def from_masks(cls, code_masks: Array, domains: Domains) -> RegionMatcher:
        """Each region is a boolean mask over the codes. A column with no code set is unconstrained."""
        is_unconstrained = np.array(
            [~code_masks[:, domains.get_code_slice(column)].any(1) for column in range(domains.column_count)]
        )
        return cls(
            len(code_masks),
            np.flatnonzero(~is_unconstrained.all(1)),
            _pack_region_bits(is_unconstrained),
            _pack_region_bits(np.pad(code_masks, ((0, 0), (2, 0))).T),
        )

    def match_rows(self, codes: Array) -> Array:
        """Returns a boolean matrix of shape (rows, regions)."""
        bitsets = np.ascontiguousarray(compute_match_bits(self, codes).T)
        return np.unpackbits(bitsets.view(np.uint8), 1, self.region_count, "little").view(bool)


def _pack_region_bits(flags: Array) -> Array:
    """Packs booleans of shape (n, regions) into 64-bit words of shape (ceil(regions / 64), n)."""
    padded = np.ascontiguousarray(np.pad(flags, ((0, 0), (0, -flags.shape[1] % 64))))
    return np.packbits(padded, 1, bitorder="little").view("<i8").T.copy()


@kernel
def compute_match_bits(matcher: RegionMatcher, codes: Array) -> Array:
    """Returns bitsets of shape (words, rows). If no column is constrained, the unused bits are set too."""
    bitsets = np.full((len(matcher.allowed_bits), codes.shape[1]), -1, np.int64)
    for word in range(len(bitsets)):
        bits, allowed_bits = bitsets[word], matcher.allowed_bits[word]
        for column in matcher.constrained_columns:
            column_codes, unconstrained_bits = codes[column], matcher.unconstrained_bits[word, column]
            for row in range(len(bits)):
                bits[row] &= allowed_bits[np.uintp(column_codes[row] + 2)] | unconstrained_bits
    return bitsets


@kernel
def label_by_first_region(
    parameters: tuple[CodeLookup, RegionMatcher, Array],
    numbers: Array,
    hashes: Array,
    row_count: int,
    clusters: Array,
    distances: Array,
) -> None:
    """A `LabelKernel` function. The last parameter has each region's cluster number."""
    lookup, matcher, cluster_numbers = parameters
    bitsets = compute_match_bits(matcher, find_codes(lookup, numbers, hashes, row_count))
    for row in range(row_count):
        clusters[row], distances[row] = 0, np.nan
        for word in range(len(bitsets)):
            if bitsets[word, row]:
                clusters[row] = cluster_numbers[64 * word + trailing_zeros(bitsets[word, row])]
                break


class MatchCounts(NamedTuple):
    """Rows grouped by the regions that they match: counts[i] rows match exactly those in bitsets[:, i]."""

    bitsets: Array
    counts: Array

    def merge_duplicates(self) -> MatchCounts:
        indices, counts = _group_equal_bitsets(self.bitsets, self.counts)
        return MatchCounts(self.bitsets.take(indices, axis=1), counts.copy())

    def get_group_mask(self, region: int) -> Array:
        """Returns a mask of the groups that match `region`."""
        return (self.bitsets[region // 64] >> region % 64) & 1 == 1

    def compute_supports(self, region_count: int) -> Array:
        supports = np.zeros(64 * len(self.bitsets))
        _add_supports(self.bitsets, self.counts, supports)
        return supports[:region_count]

    def count_first_matches(self, order: Array) -> Array:
        """Returns, for each region in `order`, the number of rows that match it and no earlier one."""
        remaining, sizes = self.counts.copy(), np.zeros(len(order))
        for index, region in enumerate(order):
            raise_if_cancelled()
            is_match = self.get_group_mask(region)
            sizes[index], remaining[is_match] = remaining[is_match].sum(), 0
        return sizes


@inline_kernel
def _are_equal(bitsets: Array, first: int, second: int) -> bool:
    difference = 0
    for word in range(len(bitsets)):
        difference |= bitsets[word, first] ^ bitsets[word, second]
    return difference == 0


@kernel
def _group_equal_bitsets(bitsets: Array, weights: Array) -> tuple[Array, Array]:
    """Returns the index of the first of each group of equal bitsets, and the group's total weight."""
    capacity = 2
    while capacity < 2 * len(weights):
        capacity *= 2
    slot_groups, group_count = np.full(capacity, -1, np.int32), 0
    indices, totals = np.empty(len(weights), np.int64), np.zeros(len(weights))
    for row in range(len(weights)):
        state = np.uint64(0)
        for word in range(len(bitsets)):
            state = mix_bits(state ^ np.uint64(bitsets[word, row]))
        slot = np.int64(state) & (capacity - 1)
        while slot_groups[slot] >= 0 and not _are_equal(bitsets, row, indices[slot_groups[slot]]):
            slot = (slot + 1) & (capacity - 1)
        if slot_groups[slot] < 0:
            slot_groups[slot], indices[group_count] = group_count, row
            group_count += 1
        totals[slot_groups[slot]] += weights[row]
    return indices[:group_count], totals[:group_count]


@nonallocating_kernel
def _add_supports(bitsets: Array, counts: Array, supports: Array) -> None:
    for word in range(len(bitsets)):
        for group in range(len(counts)):
            bits = bitsets[word, group]
            while bits:
                supports[64 * word + trailing_zeros(bits)] += counts[group]
                bits &= bits - 1
