"""Reading one batch of a stream: a statistics pass, then the rows in an order that depends only on their values.

Rows are sorted by time, if there is one, and then by hash. A batch that fits in the row buffer is kept during the
statistics pass and sorted here. A larger one is sorted by DuckDB, which can spill to disk.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_arrow
from duckclust.core import Array, InputError
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import split_range
from duckclust.core.progress import track_progress
from duckclust.core.row_history import RowHistory
from duckclust.core.row_matching import Policy
from duckclust.core.row_recorder import argsort_rows
from duckclust.execution.call import Call, format_names
from duckclust.execution.protocol import Job, MapperRequest, scan_rows
from duckclust.features.row_identity import NewRows, RowIdentity, scan_new_rows
from duckclust.features.vectors import MAX_SAMPLE_VALUES, VectorColumns
from duckclust.streams.clock import TimeExtremes
from duckclust.streams.jobs.columns import StreamColumns
from duckclust.streams.jobs.row_reader import HashedRows, RowReader
from duckclust.streams.time_grid import Time

# The row buffer saves a sort in DuckDB, whose result only one thread can read. It takes this share of memory_limit,
BUFFER_MEMORY_FRACTION = 0.2
MIN_BUFFER_VALUES, MAX_BUFFER_VALUES = 24_000_000, 125_000_000  # but from 192 MB to 1 GB.
TARGET_BLOCK_VALUES = 500_000  # 4 MB per block: amortizes call overhead, and keeps temporary arrays small.
BLOCK_ROW_MULTIPLE = 2048  # DuckDB's chunk size, and STREAM's minimum bucket size.
MIN_SEGMENTED_ROWS = 500_000  # A smaller batch takes a fraction of a second as one sequence.
MAX_BLOCK_SEGMENTS = 8  # Bounds the threads that CluStream can use, and how outdated a segment's first state is.
MAX_BLOCK_VALUES = 4_000_000  # Limits a block of several segments to 32 MB.
SCALE_SAMPLE_SIZE = 65_536  # Estimates a mean to about 0.004 standard deviations, for a batch over MIN_BUFFER_VALUES.
MAX_SAMPLE_SIZE_ERROR = 0.2  # Over 5 deviations of the smallest sample's size, so only repeated rows exceed it.


class _RowBuffer:
    """A preallocated buffer that threads fill concurrently. It stays empty for a batch over `max_values`."""

    def __init__(self, capacity: int, memory_limit: int | None) -> None:
        share = MAX_BUFFER_VALUES if memory_limit is None else BUFFER_MEMORY_FRACTION * memory_limit / 8
        self.max_values = min(max(share, MIN_BUFFER_VALUES), MAX_BUFFER_VALUES)
        self.capacity, self.size, self.lock = capacity, 0, threading.Lock()
        self.rows: HashedRows | None = None

    def append_rows(self, rows: HashedRows) -> None:
        if self.capacity * (rows.points.shape[1] + 2) > self.max_values:
            return
        with self.lock:
            if self.rows is None:
                self.rows = rows.allocate_rows(self.capacity)
            reserved = slice(self.size, self.size + len(rows.times))
            self.size = reserved.stop
        if rows.points.shape[1] == self.rows.points.shape[1]:  # BatchStatistics reports unequal widths.
            for destination, array in zip(self.rows, rows, strict=True):
                destination[reserved] = array

    def clear_rows(self) -> None:
        self.size = 0

    def release_rows(self) -> HashedRows | None:
        rows, self.rows = self.rows, None
        return rows and rows.select_rows(slice(self.size))


class _ScaleSample:
    """The rows of a large batch whose hash is below a threshold. It saves a pass unless rows are equal or missing."""

    def __init__(self, row_count: int) -> None:
        self.row_count, self.size, self.expected_size = row_count, 0, 0
        self.chunks: list[HashedRows] = []

    def add(self, rows: HashedRows) -> None:
        width = rows.points.shape[1]
        if self.row_count * (width + 2) > MIN_BUFFER_VALUES:
            self.expected_size = min(SCALE_SAMPLE_SIZE, MAX_SAMPLE_VALUES // width, self.row_count // 2)
            indices = np.flatnonzero(rows.hashes < 2**64 * self.expected_size // self.row_count)
            self.size += len(indices)
            if self.size <= 2 * self.expected_size:
                self.chunks.append(rows.select_rows(indices))

    def merge(self, other: Self) -> None:
        self.size, self.expected_size = self.size + other.size, max(self.expected_size, other.expected_size)
        self.chunks += other.chunks

    def release_points(self) -> Array | None:
        """Returns the points in the order of their hashes, or None if they may not represent the batch."""
        chunks, self.chunks = self.chunks, []
        if abs(self.size - self.expected_size) > MAX_SAMPLE_SIZE_ERROR * self.expected_size:
            return None
        rows = HashedRows.concatenate_chunks(chunks)
        indices = np.unique(rows.hashes, return_index=True)[1]
        return rows.points[indices] if len(indices) == self.size else None


class _ProfileSample:
    """The source rows whose hash is below a threshold, with all their columns."""

    def __init__(self, row_count: int, expected_size: int) -> None:
        self.row_count, self.size, self.expected_size = row_count, 0, expected_size
        self.chunks: list[pa.StructArray] = []

    def add(self, rows: pa.StructArray, hashes: Array) -> None:
        indices = np.flatnonzero(hashes < 2**64 * self.expected_size // self.row_count)
        self.size += len(indices)
        if len(indices) and self.size <= 2 * self.expected_size:
            self.chunks.append(rows.take(to_arrow(indices)))

    def merge(self, other: Self) -> None:
        self.size, self.chunks = self.size + other.size, self.chunks + other.chunks

    def release_chunks(self) -> list[pa.StructArray] | None:
        """Returns None if equal hashes have kept the sample from representing the batch."""
        chunks, self.chunks = self.chunks, []
        return chunks if abs(self.size - self.expected_size) <= MAX_SAMPLE_SIZE_ERROR * self.expected_size else None


def scan_batch(
    call: Call,
    reader: RowReader,
    history: RowHistory | None = None,
    policy: Policy = "absorb",
    parameter: str = "",
    find_present: Callable[[BatchStatistics], Time | None] = lambda _: None,
    validate_overlap: Callable[[BatchStatistics], None] = lambda _: None,
    witness_hashes: Array | None = None,
) -> Job[NewRows[BatchStatistics] | None]:
    """Collects the statistics of the rows that `history` has not counted. See `scan_new_rows`."""
    # Times are read with microsecond precision, and an INTERVAL or a number for a float time may be rounded too.
    time_sql_type = call.column_types.get(reader.time_column or "", "")
    is_time_exact = reader.time_type.category in ("exact", "timestamp", "zoned") and "_NS" not in time_sql_type
    exact_time_column = reader.time_column if is_time_exact else None
    identity = RowIdentity.from_call(call, reader.vectors.columns, reader.hash_features, exact_time_column)
    buffer = _RowBuffer(call.row_count, call.arguments.get("memory_limit", 0))
    create_reducer = partial(BatchStatistics, reader, buffer)

    def prepare_rescan(statistics: BatchStatistics) -> None:
        validate_overlap(statistics)
        buffer.clear_rows()

    return scan_new_rows(
        call,
        identity,
        create_reducer,
        history,
        policy,
        parameter,
        prepare_rescan=prepare_rescan,
        find_present=find_present,
        witness_hashes=witness_hashes,
    )


def add_missing_count(previous_count: int, new_rows: NewRows[BatchStatistics]) -> int:
    """Returns the number of rows skipped for a missing value."""
    return int(_add_counts(previous_count, new_rows.reducer.missing_count, new_rows))


def add_missing_value_counts(columns: StreamColumns, new_rows: NewRows[BatchStatistics]) -> StreamColumns:
    counts = _add_counts(columns.missing_counts, new_rows.reducer.missing_value_counts, new_rows)
    return columns.replace_missing_counts(counts)


def _add_counts(previous: Array | int, added: Array | int, new_rows: NewRows[BatchStatistics]) -> Array:
    """An overlapping batch repeats the earlier rows with missing values."""
    return np.maximum(previous, added) if new_rows.skipped_count else np.add(previous, added)


class BatchStatistics:
    """A reducer for the counts and ranges that are validated before a batch's rows are added."""

    def __init__(self, reader: RowReader, buffer: _RowBuffer) -> None:
        self.reader, self.buffer = reader, buffer
        self.complete_count = self.missing_count = 0
        self.missing_value_counts = np.zeros(len(reader.vectors.columns), np.int64)
        self.max_magnitude = 0.0
        self.extremes, self.scale_sample = TimeExtremes(), _ScaleSample(buffer.capacity)
        self.profile_sample = _ProfileSample(buffer.capacity, reader.profile_sample_size)
        self.widths: set[int] = set()

    def resolve_vectors(self) -> VectorColumns:
        """Returns the reader's vectors with their width. Raises InputError unless there is exactly one width."""
        vectors = self.reader.vectors
        if not self.complete_count:
            columns = [*vectors.columns, *filter(None, [self.reader.time_column, self.reader.weight_column])]
            raise InputError(
                f"every row lacks a value in {format_names(columns)}; fill in the missing values, or omit a column"
            )
        if len(self.widths) > 1:
            raise InputError(
                f'column "{vectors.columns[0]}" has lists of {min(self.widths)} and of {max(self.widths)} numbers; '
                "all lists must have the same length"
            )
        return vectors._replace(width=min(self.widths))

    def add(self, rows: pa.StructArray) -> None:
        complete_rows = self.reader.read_complete_rows(rows)
        times, points = complete_rows.times, self.reader.get_features(complete_rows.points)
        self.complete_count += len(times)
        self.missing_count += len(rows) - len(times)
        if self.reader.profile_sample_size:
            self.profile_sample.add(rows, self.reader.read_all_rows(rows)[0].hashes)
        if len(times) < len(rows):
            is_missing = ~np.isfinite(self.reader.get_features(self.reader.read_all_rows(rows)[0].points))
            self.missing_value_counts += is_missing.any(1).sum() if self.reader.vectors.is_list else is_missing.sum(0)
        if len(times):
            self.max_magnitude = max(self.max_magnitude, points.max(), -points.min())
            self.widths.add(points.shape[1])
            self.buffer.append_rows(complete_rows)
            self.scale_sample.add(complete_rows)
            if self.reader.time_column:
                self.extremes = self.extremes.merge(TimeExtremes.from_times(times))

    def merge(self, other: Self) -> None:
        self.complete_count += other.complete_count
        self.missing_count += other.missing_count
        self.missing_value_counts += other.missing_value_counts
        self.max_magnitude = max(self.max_magnitude, other.max_magnitude)
        self.extremes = self.extremes.merge(other.extremes)
        self.widths |= other.widths
        self.scale_sample.merge(other.scale_sample)
        self.profile_sample.merge(other.profile_sample)


class SortedBatch:
    """The new, complete rows of a batch, in sorted order. The batch must have at least one."""

    def __init__(self, new_rows: NewRows[BatchStatistics]) -> None:
        self.new_rows, statistics = new_rows, new_rows.reducer
        self.reader = replace(statistics.reader, vectors=statistics.resolve_vectors())
        # At least 2 chunks give wide rows parallel work; at most 16 keep cancellation responsive for narrow rows.
        chunk_count = min(max(TARGET_BLOCK_VALUES // min(statistics.widths) // BLOCK_ROW_MULTIPLE, 2), 16)
        self.block_size = self.segment_size = chunk_count * BLOCK_ROW_MULTIPLE
        if statistics.complete_count >= MIN_SEGMENTED_ROWS:
            segment_count = MAX_BLOCK_VALUES // (self.segment_size * min(statistics.widths))
            self.block_size *= min(max(segment_count, 1), MAX_BLOCK_SEGMENTS)
        self.buffered_rows = rows = statistics.buffer.release_rows()
        order = argsort_rows(rows.times, rows.hashes) if rows else np.empty(0, np.int64)
        self.block_indices = [order[block] for block in split_range(len(order), self.block_size)]

    def process_blocks(self, consume_block: Callable[[HashedRows], None]) -> Job[None]:
        """Calls `consume_block` on each `block_size` rows, in sorted order."""
        if self.buffered_rows:
            for indices in track_progress(self.block_indices, "clustering"):
                consume_block(self.buffered_rows.gather_rows(indices, self.segment_size))
        else:
            yield _SortKeyMapper(self.reader)  # Also skips the macro's remaining unordered passes.
            reducer = _OrderedReducer(self.reader, self.block_size, consume_block)
            yield from self.new_rows.restrict_scans(scan_rows(lambda: reducer))
            reducer.flush_blocks(min_row_count=1)


class _SortKeyMapper(MapperRequest):
    """Computes the keys by which DuckDB sorts a batch that is not buffered."""

    def __init__(self, reader: RowReader) -> None:
        self.reader = reader

    def __call__(self, rows: pa.StructArray) -> dict[str, Array]:
        times, hashes, _ = self.reader.read_all_rows(rows)[0]
        if times.dtype.kind == "f":  # Floats sort as integers once the magnitude bits of negative ones are flipped.
            times = times.view(np.int64) ^ ((times.view(np.int64) >> 63) & np.iinfo(np.int64).max)
        return {"time": times, "hash": hashes}


class _OrderedReducer:
    """The single reducer of an ordered pass. Verifies the order, and regroups chunks into blocks."""

    def __init__(self, reader: RowReader, block_size: int, consume_block: Callable[[HashedRows], None]) -> None:
        self.reader, self.block_size, self.consume_block = reader, block_size, consume_block
        self.pending_chunks: list[HashedRows] = []
        self.pending_count = 0
        self.last_key: tuple[Time, int] | None = None

    def add(self, rows: pa.StructArray) -> None:
        times, hashes, _ = complete_rows = self.reader.read_complete_rows(rows)
        if not len(times):
            return
        # DuckDB delivers the rows in order, but does not guarantee it.
        is_ordered = (times[1:] > times[:-1]) | ((times[1:] == times[:-1]) & (hashes[1:] >= hashes[:-1]))
        if not is_ordered.all() or (self.last_key is not None and (times[0], hashes[0]) < self.last_key):
            raise InputError("DuckDB did not keep this large source in order; call the function outside LATERAL")
        self.last_key = times[-1], hashes[-1]
        self.pending_chunks.append(complete_rows._replace(points=np.ascontiguousarray(complete_rows.points)))
        self.pending_count += len(times)
        self.flush_blocks(min_row_count=self.block_size)

    def merge(self, other: Self) -> None:
        raise AssertionError("an ordered pass has one reducer")

    def flush_blocks(self, min_row_count: int) -> None:
        """Passes blocks to `consume_block` while at least `min_row_count` rows are pending."""
        while self.pending_count >= min_row_count:
            raise_if_cancelled()
            rows = HashedRows.concatenate_chunks(self.pending_chunks)
            self.consume_block(rows.select_rows(slice(self.block_size)))
            self.pending_chunks = [rows.select_rows(slice(self.block_size, None))]
            self.pending_count = len(self.pending_chunks[0].times)
