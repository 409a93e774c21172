"""The rows of an index, grouped into cells and leaves. Both layouts share this part."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import compute_offsets
from duckclust.subspace.bitmaps import count_set_bits, pack_bits

MAX_CELL_ROWS = 4096  # 64 leaves of 64 rows, so that a set of either fits one 64-bit word.


class Metric(IntEnum):
    EUCLIDEAN, MANHATTAN, COSINE, DOT = range(4)


class Leaves(NamedTuple):
    """A slot is a row's position in `points`, which has the shape (blocks, dimensions, slots per block)."""

    points: Array  # The original coordinates.
    id_ranks: Array  # By slot: the sort rank of the row's id, which identifies the row and breaks ties.
    leaf_offsets: Array  # Each cell's first leaf.
    first_slots: Array  # By leaf.
    masks: Array  # By leaf: one bit for each row that a search may return.
    leaf_size: int

    @classmethod
    def from_cells(cls, points: Array, id_ranks: Array, cell_sizes: Array, leaf_size: int) -> Leaves:
        """Returns leaves whose slots are the row indices of the matrix `points`, which is in cell order."""
        leaf_counts = -(-cell_sizes // leaf_size)
        row_offsets, leaf_offsets = compute_offsets(cell_sizes), compute_offsets(leaf_counts)
        shifts = np.repeat(row_offsets[:-1] - leaf_offsets[:-1] * leaf_size, leaf_counts)
        first_slots = np.arange(leaf_offsets[-1]) * leaf_size + shifts
        masks = pack_bits(np.arange(leaf_size) < np.diff(first_slots, append=len(points))[:, None]).ravel()
        return cls(points[:, :, None], id_ranks.astype(np.int32), leaf_offsets, first_slots, masks, leaf_size)

    def count_cell_rows(self) -> Array:
        return np.add.reduceat(count_set_bits(self.masks[:, None]), self.leaf_offsets[:-1])

    def get_slot_matrix(self) -> Array:
        """Returns the slots of each leaf. Those past a leaf's end are valid, but belong to other rows."""
        return np.minimum(self.first_slots[:, None] + np.arange(self.leaf_size), len(self.id_ranks) - 1)

    def find_row_slots(self) -> Array:
        """Returns the slots of the rows in `masks`, in cell order."""
        return self.get_slot_matrix()[(self.masks[:, None] >> np.arange(self.leaf_size)) & 1 == 1]

    def find_leaves(self, slots: Array) -> Array:
        return np.searchsorted(self.first_slots, slots, "right") - 1

    def find_cells(self, slots: Array) -> Array:
        return np.searchsorted(self.leaf_offsets, self.find_leaves(slots), "right") - 1

    def get_points(self, slots: Array) -> Array:
        blocks, lanes = np.divmod(slots, self.points.shape[2])
        return self.points[blocks, :, lanes]

    def restrict(self, is_allowed: Array) -> Leaves:
        """Masks out the rows for whose id rank `is_allowed` is false."""
        return self._replace(masks=self.masks & pack_bits(is_allowed[self.id_ranks][self.get_slot_matrix()]).ravel())
