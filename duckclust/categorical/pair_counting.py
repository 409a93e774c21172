"""Exact counts of the pairs of values in different columns."""

from typing import Self

import numpy as np

from duckclust.categorical.cactus_summaries import PairCounts
from duckclust.categorical.encoding import Domains, EncodedRows
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import nonallocating_kernel
from duckclust.core.parallel import split_range
from duckclust.core.ragged import compute_offsets

MAX_CODES = 1 << 16  # Over all columns, so that a pair of codes fits in 32 bits.
MAX_UPDATES_PER_CALL = 10_000_000  # Rows x pairs of columns. Cancellation is checked between kernel calls.


@nonallocating_kernel
def _add_to_tables(rows: EncodedRows, offsets: Array, column_pairs: Array, cell_offsets: Array, cells: Array) -> None:
    for pair in range(len(column_pairs)):
        first, second = column_pairs[pair, 0], column_pairs[pair, 1]
        a_codes, b_codes, b_size = rows.codes[first], rows.codes[second], offsets[second + 1] - offsets[second]
        origin = cell_offsets[pair] - offsets[first] * b_size - offsets[second]
        for row in range(len(a_codes)):
            if (a_codes[row] | b_codes[row]) >= 0:
                cells[np.uintp(origin + a_codes[row] * b_size + b_codes[row])] += rows.weights[row]


@nonallocating_kernel
def _list_cells(offsets: Array, column_pairs: Array, cells: Array, pairs: PairCounts) -> None:
    cell = end = 0
    for pair in range(len(column_pairs)):
        first, second = column_pairs[pair, 0], column_pairs[pair, 1]
        for a in range(offsets[first], offsets[first + 1]):
            for b in range(offsets[second], offsets[second + 1]):
                if cells[cell]:
                    pairs.a[end], pairs.b[end], pairs.counts[end], end = a, b, cells[cell], end + 1
                cell += 1


@nonallocating_kernel
def _write_entries(rows: EncodedRows, column_pairs: Array, entries: Array) -> int:
    end = 0
    for pair in range(len(column_pairs)):
        a_codes, b_codes = rows.codes[column_pairs[pair, 0]], rows.codes[column_pairs[pair, 1]]
        for row in range(len(a_codes)):
            if (a_codes[row] | b_codes[row]) >= 0:
                entries[end] = np.int64(a_codes[row]) << 48 | np.int64(b_codes[row]) << 32 | np.int64(rows.weights[row])
                end += 1
    return end


class PairCounter:
    """Keeps, for two columns, a contingency table or one entry per row, whichever is smaller.

    `row_count` bounds the total weight of the rows. An entry has two 16-bit codes and a 32-bit weight.
    """

    def __init__(self, domains: Domains, row_count: int) -> None:
        self.offsets = domains.offsets
        column_pairs = np.column_stack(np.triu_indices(domains.column_count, 1))
        cell_counts = np.diff(domains.offsets)[column_pairs].prod(1)
        is_dense = cell_counts <= row_count
        self.dense_pairs, self.sparse_pairs = column_pairs[is_dense], column_pairs[~is_dense]
        self.cell_offsets = compute_offsets(cell_counts[is_dense])
        self.cells = np.zeros(self.cell_offsets[-1], np.uint32 if row_count < 2**32 else np.uint64)
        self.entries = [np.empty(0, np.int64)]

    def add(self, rows: EncodedRows) -> None:
        rows, row_count = rows._replace(weights=rows.weights.astype(self.cells.dtype)), len(rows.weights)
        pairs_per_call = MAX_UPDATES_PER_CALL // max(row_count, 1)
        for pairs in split_range(len(self.dense_pairs), pairs_per_call):
            raise_if_cancelled()
            _add_to_tables(rows, self.offsets, self.dense_pairs[pairs], self.cell_offsets[pairs], self.cells)
        for pairs in split_range(len(self.sparse_pairs), pairs_per_call):
            raise_if_cancelled()
            entries = np.empty((pairs.stop - pairs.start) * row_count, np.int64)
            self.entries.append(entries[: _write_entries(rows, self.sparse_pairs[pairs], entries)])

    def merge(self, other: Self) -> None:
        self.cells += other.cells
        self.entries += other.entries

    def to_pair_counts(self) -> PairCounts:
        """Returns the pairs that occur, in an order that does not depend on the order of the rows."""
        entries = np.concatenate(self.entries)
        entries.sort()
        raise_if_cancelled()
        keys = (entries >> 32).astype(np.uint32)
        starts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
        dense_count = np.count_nonzero(self.cells)
        pairs = PairCounts(*(np.empty(dense_count + len(starts), dtype) for dtype in (np.int64, np.int64, np.float64)))
        _list_cells(self.offsets, self.dense_pairs, self.cells, pairs)
        raise_if_cancelled()
        pairs.a[dense_count:], pairs.b[dense_count:] = np.divmod(keys[starts], MAX_CODES)
        pairs.counts[dense_count:] = np.add.reduceat(entries.astype(np.uint32), starts)
        return pairs
