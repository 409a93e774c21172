"""Lists of unequal length, stored contiguously."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckclust.core import Array


def compute_offsets(lengths: Array | Sequence[int]) -> Array:
    """Returns 0 followed by the cumulative sums of `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def list_range_indices(starts: Array, lengths: Array) -> Array:
    """Returns `lengths[i]` consecutive indices from `starts[i]`, for each i."""
    indices = np.repeat(starts - compute_offsets(lengths)[:-1], lengths).astype(np.intp, copy=False)
    indices += np.arange(len(indices))
    return indices


class Ragged(NamedTuple):
    """Row i is `values[offsets[i] : offsets[i + 1]]`. Kernels accept this tuple as an argument."""

    values: Array
    offsets: Array

    @classmethod
    def from_rows(cls, rows: Sequence[Array] | Array) -> Ragged:
        return cls(np.concatenate(rows) if len(rows) else np.empty(0), compute_offsets([len(row) for row in rows]))

    @property
    def row_count(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    def get_row(self, index: int) -> Array:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def to_rows(self) -> list[Array]:
        return [self.get_row(index) for index in range(self.row_count)]

    def take_slices(self, rows: Array, starts: Array | int, lengths: Array) -> Ragged:
        """Returns `lengths[i]` values from index `starts[i]` of row `rows[i]`, for each i."""
        indices = list_range_indices(self.offsets[rows] + starts, lengths)
        return Ragged(self.values.take(indices), compute_offsets(lengths))

    def take(self, rows: Array) -> Ragged:
        return self.take_slices(rows, 0, self.lengths[rows])
