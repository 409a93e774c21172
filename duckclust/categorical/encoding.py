"""Rows as integer codes. The values of all columns are numbered consecutively, column after column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.hashing import hash_rows
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.ragged import compute_offsets

# Negative, so that they index two padding entries at the end of an array indexed by code, without a branch.
MISSING = -1  # A NULL or non-finite value.
UNKNOWN = -2  # A value that has no code.


class Domains(NamedTuple):
    """The range of codes that belongs to each column."""

    offsets: Array  # Column c has the codes in [offsets[c], offsets[c + 1]).
    column_by_code: Array

    @classmethod
    def from_sizes(cls, sizes: Sequence[int]) -> Domains:
        return cls(compute_offsets(sizes), np.repeat(np.arange(len(sizes)), sizes))

    @property
    def column_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def code_count(self) -> int:
        return len(self.column_by_code)

    def get_code_slice(self, column: int) -> slice:
        return slice(int(self.offsets[column]), int(self.offsets[column + 1]))

    def sum_by_column(self, values_by_code: Array) -> Array:
        return np.bincount(self.column_by_code, values_by_code, self.column_count)


def draw_weighted_permutation(weights: Array, seed: int) -> Array:
    """Returns a random order of the rows. Each prefix is a sample that favors rows with large `weights`."""
    return np.argsort(np.random.default_rng(seed).random(len(weights)) / weights)


class EncodedRows(NamedTuple):
    codes: Array  # int32, shape (columns, rows).
    weights: Array

    def take_rows(self, indices: Array) -> EncodedRows:
        return EncodedRows(self.codes.take(indices, axis=1), self.weights[indices])

    def draw_subsample(self, max_rows: int, seed: int) -> EncodedRows:
        if len(self.weights) <= max_rows:
            return self
        return self.take_rows(draw_weighted_permutation(self.weights, seed)[:max_rows])

    def merge_duplicates(self) -> EncodedRows:
        """Returns the distinct rows, each with the total weight of its duplicates."""
        hashes = hash_rows(self.codes.T.astype(np.uint64, order="C"))
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        return EncodedRows(self.codes.take(first_indices, axis=1), np.bincount(inverse, self.weights))

    def count_codes(self, code_count: int) -> Array:
        """Returns the total weight of the rows that contain each code."""
        counts = np.zeros(code_count + 2)
        _add_weights(self.codes, self.weights, counts)
        return counts[:-2]


@nonallocating_kernel
def _add_weights(codes: Array, weights: Array, counts: Array) -> None:
    for row in range(len(weights)):
        for column in range(len(codes)):
            counts[codes[column, row]] += weights[row]
