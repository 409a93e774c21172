"""A dictionary-encoded copy of the source, made during sampling, which replaces later scans if it is small enough."""

import threading
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import wrap_non_null
from duckclust.categorical.encoding import EncodedRows
from duckclust.categorical.jobs.codebook import Codebook
from duckclust.core import Array
from duckclust.core.jit import kernel
from duckclust.core.parallel import split_range

MAX_BATCH_ROWS = 1 << 15  # So that an index fits in 16 bits, and a hash table in the CPU cache.


class RowBatch(NamedTuple):
    """Rows with weights. With `indices`, row i has the value `rows[indices[columns[name], i]]` in column `name`."""

    rows: pa.StructArray
    weights: Array | None = None
    indices: Array | None = None
    columns: dict[str, int] = {}  # noqa: RUF012

    def encode(self, codebook: Codebook) -> EncodedRows:
        codes = codebook.encode_rows(self.rows)
        if self.indices is not None:
            columns = np.array([self.columns[attribute.name] for attribute in codebook.attributes])
            codes = _gather_codes(codes, self.indices, columns)
        return EncodedRows(codes, np.ones(codes.shape[1]) if self.weights is None else self.weights)

    def take_values(self, name: str, row_indices: Array) -> pa.Array:
        if self.indices is not None:
            row_indices = self.indices[self.columns[name], row_indices].astype(np.intp)
        return self.rows.field(name).take(wrap_non_null(row_indices))


@kernel
def _gather_codes(codes: Array, indices: Array, columns: Array) -> Array:
    gathered = np.empty((len(columns), indices.shape[1]), np.int32)
    for column in range(len(columns)):
        source, column_indices, target = codes[column], indices[columns[column]], gathered[column]
        for row in range(len(target)):
            target[row] = source[column_indices[row]]
    return gathered


@kernel
def _find_representatives(hashes: Array) -> tuple[Array, Array]:
    """Returns rows that together have every value, and for each column and row the index of one with its value."""
    row_count, column_count = hashes.shape
    indices = np.empty((column_count, row_count), np.uint16)
    representatives, index_by_row, count = np.empty(row_count, np.int64), np.full(row_count, -1, np.int32), 0
    slot_keys, slot_indices = np.empty(2 * MAX_BATCH_ROWS, np.uint64), np.full(2 * MAX_BATCH_ROWS, -1, np.int32)
    used_slots = np.empty(row_count, np.uint16)
    for column in range(column_count):
        used_count = 0
        for row in range(row_count):
            key = hashes[row, column]
            slot = np.uint16((key * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(48))  # A float's key is not mixed.
            while slot_indices[slot] >= 0 and slot_keys[slot] != key:
                slot = np.uint16(slot + 1)
            if slot_indices[slot] < 0:
                if index_by_row[row] < 0:
                    representatives[count], index_by_row[row] = row, count
                    count += 1
                slot_keys[slot], slot_indices[slot], used_slots[used_count] = key, index_by_row[row], slot
                used_count += 1
            indices[column, row] = slot_indices[slot]
        for slot in used_slots[:used_count]:
            slot_indices[slot] = -1
    return representatives[:count], indices


class RowCache:
    """Collects the source's `row_count` rows from any thread, and discards all once they would exceed `max_bytes`."""

    def __init__(self, row_count: int, max_bytes: int) -> None:
        self.batches: list[RowBatch] = []
        self._row_count, self._max_bytes = row_count, max_bytes
        self._cached_rows = self._cached_bytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCache, (self._row_count, 0)  # A Dask worker keeps nothing between passes.

    @property
    def is_complete(self) -> bool:
        return self._max_bytes > 0 and self._cached_rows == self._row_count

    def add(self, rows: pa.StructArray, columns: list[str], hashes: Array) -> None:
        """`hashes` has shape (rows, columns). A later pass over the source adds nothing."""
        for span in split_range(len(rows), MAX_BATCH_ROWS):
            if self.is_complete or self._row_count * len(columns) > self._max_bytes:
                return
            representatives, indices = _find_representatives(hashes[span])
            indices = indices.astype(np.uint8) if len(representatives) <= 256 else indices
            values = rows.take(wrap_non_null(representatives + span.start))
            with self._lock:
                self.batches.append(RowBatch(values, None, indices, {name: i for i, name in enumerate(columns)}))
                self._cached_rows += indices.shape[1]
                self._cached_bytes += indices.nbytes + values.get_total_buffer_size()
                if self._cached_bytes / self._cached_rows * self._row_count > self._max_bytes:
                    self.batches, self._max_bytes = [], 0
