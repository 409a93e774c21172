"""Holds readings as runs that are sorted by id, and spills runs to a temporary file above a memory budget."""

import tempfile
import threading
import weakref
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from duckclust.core import Array, InputError

RUN_ROWS = 1 << 17  # A run is sorted within the L2 cache.
BLOCK_ROWS = 1 << 17  # A block's temporary arrays fit in the L2 cache, and numpy's time per call is small beside them.
INDEX_STRIDE = 256  # A run's index takes 0.1% of its size, and a read returns at most twice this many extra rows.
MIN_ROWS_PER_READ = 1024  # With very many runs, blocks grow, so that the number of reads stays linear in the rows.

type Columns = list[Array]
"""Readings: the id's index from 0, the time, and the values of each channel."""


class _Run(NamedTuple):
    sampled_ids: Array  # Every INDEX_STRIDE-th id.
    row_count: int
    dtypes: list[np.dtype]
    columns: Columns | None  # None if spilled.
    file_offset: int = 0


def concatenate_columns(parts: list[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def _sort_by_id(columns: Columns) -> Columns:
    """Also narrows the ids if they allow it, because new memory costs as much time as the sort."""
    ids, index_bits = columns[0], len(columns[0]).bit_length()
    keys: Array = ids.astype(np.uint32 if int(ids.max()).bit_length() + index_bits <= 32 else np.int64)
    if (keys[1:] >= keys[:-1]).all():
        return [keys, *columns[1:]]
    # Sorting packed keys uses SIMD, and is several times as fast as argsort.
    keys <<= index_bits
    keys |= np.arange(len(ids), dtype=keys.dtype)
    keys.sort()
    order = np.bitwise_and(keys, (1 << index_bits) - 1, dtype=np.intp)
    keys >>= index_bits
    return [keys, *(column.take(order) for column in columns[1:])]


def _search_ids(ids: Array, first_id: int, stop_id: int) -> Array:
    """Searches with the type of `ids`, or numpy would convert them all."""
    limit = np.iinfo(ids.dtype).max
    return ids.searchsorted(np.array([min(first_id, limit), min(stop_id, limit)], ids.dtype))


class ReadingStore:
    """Several threads may add runs, and afterwards several may read."""

    def __init__(self, max_memory_bytes: float, spill_directory: str, max_spill_bytes: float) -> None:
        self._free_bytes, self._spill_directory = max_memory_bytes, Path(spill_directory)
        self._max_spill_bytes = max_spill_bytes
        self._runs: list[_Run] = []
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._runs

    @cached_property
    def _file(self) -> IO[bytes]:
        # DuckDB creates its directory when it first spills, and deletes it only if it did.
        directory = self._spill_directory if self._spill_directory.exists() else self._spill_directory.parent
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def add_run(self, columns: Columns) -> None:
        if not len(columns[0]):
            return
        columns = _sort_by_id(columns)
        run = _Run(columns[0][::INDEX_STRIDE].copy(), len(columns[0]), [column.dtype for column in columns], columns)
        with self._lock:
            self._free_bytes -= sum(column.nbytes for column in columns)
            self._runs.append(
                run if self._free_bytes >= 0 else run._replace(columns=None, file_offset=self._spill(columns))
            )

    def _spill(self, columns: Columns) -> int:
        try:
            file_offset = self._file.tell()
            if file_offset + sum(column.nbytes for column in columns) > self._max_spill_bytes:
                raise InputError("the readings exceed max_temp_directory_size; raise that, or memory_limit")
            self._file.writelines(column.data for column in columns)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot spill readings to '{self._spill_directory}' ({error.strerror}); "
                "set temp_directory, or raise memory_limit"
            ) from None
        return file_offset

    @cached_property
    def block_starts(self) -> Array:
        """The first id of each block of about BLOCK_ROWS readings. An id is never divided."""
        block_rows = max(BLOCK_ROWS, MIN_ROWS_PER_READ * len(self._runs))
        sampled_ids = np.sort(np.concatenate([[0], *(run.sampled_ids for run in self._runs)]))
        return np.unique(sampled_ids[:: block_rows // INDEX_STRIDE])

    def read_ids(self, first_id: int, stop_id: int, column_count: int | None = None) -> Columns:
        """Returns the readings of a range of ids, in no particular order, with the ids counted from `first_id`."""
        parts = []
        for run in self._runs:
            columns = run.columns or self._read_spilled(
                run._replace(dtypes=run.dtypes[:column_count]), first_id, stop_id
            )
            start, stop = _search_ids(columns[0], first_id, stop_id)
            parts.append([column[start:stop] for column in columns[:column_count]])
        ids, *others = concatenate_columns(parts)
        return [np.subtract(ids, first_id, dtype=np.int64), *others]

    def _read_spilled(self, run: _Run, first_id: int, stop_id: int) -> Columns:
        start, stop = (_search_ids(run.sampled_ids, first_id, stop_id) * INDEX_STRIDE).tolist()
        start, stop = max(start - INDEX_STRIDE, 0), min(stop, run.row_count)
        columns, file_offset = [np.empty(stop - start, dtype) for dtype in run.dtypes], run.file_offset
        with self._lock:
            for column in columns:
                self._file.seek(file_offset + start * column.itemsize)
                self._file.readinto(column.data)  # type: ignore[attr-defined]
                file_offset += run.row_count * column.itemsize
        return columns
