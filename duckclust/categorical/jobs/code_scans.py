"""Passes over the source's encoded rows, for CACTUS and STIRR."""

from collections.abc import Callable
from functools import reduce
from typing import Protocol, Self

import numpy as np
import pyarrow as pa

from duckclust.categorical.encoding import EncodedRows
from duckclust.categorical.jobs.codebook import Codebook
from duckclust.categorical.jobs.column_inference import ColumnSelection
from duckclust.categorical.jobs.row_cache import RowBatch
from duckclust.categorical.region_matching import MatchCounts, RegionMatcher, compute_match_bits
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.task_context import get_task_context
from duckclust.execution.batching import scan_batches
from duckclust.execution.protocol import Job, Mergeable, merge_reducers

MATCH_BATCH_ROWS = 16_384  # One bit per row and region: 4 MB at 2,000 regions.


class CodeCounter(Mergeable, Protocol):
    def add(self, rows: EncodedRows) -> None: ...


class BatchReducer(Mergeable, Protocol):
    def add(self, batch: RowBatch) -> None: ...


class _ScanReducer[R: BatchReducer]:
    def __init__(self, reducer: R) -> None:
        self.reducer = reducer

    def add(self, rows: pa.StructArray) -> None:
        self.reducer.add(RowBatch(rows))

    def merge(self, other: Self) -> None:
        self.reducer.merge(other.reducer)


def reduce_source[R: BatchReducer](selection: ColumnSelection, create_reducer: Callable[[], R]) -> Job[R]:
    """Returns a reducer that has received every row: from the sample or the cache if complete, or else by a scan."""
    sample, cache = selection.sample, selection.cache
    if not sample.is_complete and not cache.is_complete:
        return (yield from scan_batches(lambda: _ScanReducer(create_reducer()))).reducer
    batches = [RowBatch(sample.rows, sample.weights)] if sample.is_complete else cache.batches
    part_count = min(get_task_context().thread_count, len(batches))  # Counts are integers, so any split is exact.

    def reduce_part(part: int) -> R:
        reducer = create_reducer()
        for batch in batches[part::part_count]:
            raise_if_cancelled()
            reducer.add(batch)
        return reducer

    return reduce(merge_reducers, parallel_map(reduce_part, range(part_count)))


class _EncodingReducer[C: CodeCounter]:
    def __init__(self, codebook: Codebook, counter: C) -> None:
        self.codebook, self.counter = codebook, counter

    def add(self, batch: RowBatch) -> None:
        self.counter.add(batch.encode(self.codebook))

    def merge(self, other: Self) -> None:
        self.counter.merge(other.counter)


def scan_codes[C: CodeCounter](selection: ColumnSelection, create_counter: Callable[[], C]) -> Job[C]:
    """Returns a counter that has received the codes of every row."""
    codebook = selection.codebook
    return (yield from reduce_source(selection, lambda: _EncodingReducer(codebook, create_counter()))).counter


class MatchCounter:
    """Counts the rows that match each combination of regions."""

    def __init__(self, matcher: RegionMatcher) -> None:
        self.matcher = matcher
        self.parts: list[MatchCounts] = []
        self.buffered_count = 0

    def add(self, rows: EncodedRows) -> None:
        for batch in split_range(len(rows.weights), MATCH_BATCH_ROWS):
            bitsets = compute_match_bits(self.matcher, np.ascontiguousarray(rows.codes[:, batch]))
            self.parts.append(MatchCounts(bitsets, rows.weights[batch]).merge_duplicates())
            self.buffered_count += len(self.parts[-1].counts)
            if self.buffered_count > 2 * len(self.parts[0].counts):
                self.compact()

    def merge(self, other: Self) -> None:
        self.parts += other.parts

    def compact(self) -> MatchCounts:
        """Merges the parts into one, and returns it."""
        matches = MatchCounts(*map(np.hstack, zip(*self.parts, strict=True))).merge_duplicates()
        self.parts, self.buffered_count = [matches], len(matches.counts)
        return matches
