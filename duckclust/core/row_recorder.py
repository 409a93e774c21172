"""Builds the `RowHistory` of one batch, whatever the order and partitioning of its rows."""

import sys
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from duckclust.core import Array
from duckclust.core.parallel import split_range
from duckclust.core.row_history import (
    MAX_RECENT_ROWS,
    SEGMENT_ROWS,
    TIME_ORDINAL,
    Digest,
    EvictedRows,
    RowHistory,
    Segment,
    create_hash_pairs,
)
from duckclust.core.time_spans import keep_dominant_gap


def argsort_rows(times: Array, hashes: Array) -> Array:
    """Returns the indices that sort by time and then hash, with one sort if times are all equal or all distinct."""
    if not len(times) or times.min() == times.max():
        return np.argsort(hashes)
    order = np.argsort(times, kind="stable")
    sorted_times = times[order]
    if (sorted_times[1:] != sorted_times[:-1]).all():
        return order
    order = np.argsort(hashes)
    return order[np.argsort(times[order], kind="stable")]


class RowKeys(NamedTuple):
    """What identifies each of some rows."""

    times: Array  # Zeros in a stream without times.
    feature_hashes: Array  # Of the columns that the model uses.
    identities: Array  # Of all the columns, with COMPARABLE_BIT set.
    ordinals: dict[str, Array]  # float64, with NaN for a missing value.
    format1_hashes: Array | None = None  # The feature hashes with format 1's rounding of DECIMAL, if it applies.

    @classmethod
    def concatenate(cls, parts: Sequence[RowKeys]) -> RowKeys:
        if len(parts) == 1:
            return parts[0]
        times, feature_hashes, identities, ordinals, _ = zip(*parts, strict=True)
        return cls(
            np.concatenate(times),
            np.concatenate(feature_hashes),
            np.concatenate(identities),
            {name: np.concatenate([columns[name] for columns in ordinals]) for name in ordinals[0]},
        )

    def take(self, rows: Array | slice) -> RowKeys:
        ordinals = {name: values[rows] for name, values in self.ordinals.items()}
        format1_hashes = None if self.format1_hashes is None else self.format1_hashes[rows]
        return RowKeys(self.times[rows], self.feature_hashes[rows], self.identities[rows], ordinals, format1_hashes)

    def get_format1_hashes(self) -> Array:
        return self.feature_hashes if self.format1_hashes is None else self.format1_hashes

    def to_segment(self) -> Segment:
        # A column without values gets an empty range, which JSON can hold and merging ignores.
        largest = sys.float_info.max
        bounds = {
            name: (float(np.fmin.reduce(values, initial=largest)), float(np.fmax.reduce(values, initial=-largest)))
            for name, values in self.ordinals.items()
        }
        times = self.times if TIME_ORDINAL in bounds else None
        return Segment(create_hash_pairs(self.feature_hashes, self.identities), bounds, times)


class RowRecorder:
    """Keeps the rows after the latest time that leaves at most MAX_RECENT_ROWS, and evicts the others."""

    def __init__(self) -> None:
        self.parts: list[RowKeys] = []
        self.buffered_count = 0
        self.cutoff_time: int | float | None = None
        self.evicted: EvictedRows | None = None
        self.feature_digest = self.identity_digest = self.latest_digest = Digest()
        self.latest_time: int | float | None = None

    def add(self, keys: RowKeys) -> None:
        if not len(keys.times):
            return
        latest_time = keys.times.max().item()
        self._add_digests(
            Digest.from_hashes(keys.feature_hashes),
            Digest.from_hashes(keys.identities),
            latest_time,
            Digest.from_hashes(keys.identities[keys.times == latest_time]),
        )
        self.parts.append(keys)
        self.buffered_count += len(keys.times)
        if self.buffered_count > 8 * MAX_RECENT_ROWS:  # Each eviction sorts the sample, so it should remove many rows.
            self.evict_old_rows()

    def merge(self, other: Self) -> None:
        if other.latest_time is None:
            return
        self._add_digests(other.feature_digest, other.identity_digest, other.latest_time, other.latest_digest)
        self.parts += other.parts
        self.buffered_count += other.buffered_count
        if other.evicted and other.cutoff_time is not None:
            self._add_evicted(other.evicted, other.cutoff_time)

    def _add_digests(self, features: Digest, identities: Digest, latest_time: int | float, latest: Digest) -> None:
        self.feature_digest = self.feature_digest.add(features)
        self.identity_digest = self.identity_digest.add(identities)
        if self.latest_time is None or latest_time > self.latest_time:
            self.latest_time, self.latest_digest = latest_time, latest
        elif latest_time == self.latest_time:
            self.latest_digest = self.latest_digest.add(latest)

    def _add_evicted(self, evicted: EvictedRows, cutoff_time: int | float) -> None:
        self.evicted = EvictedRows.merge([evicted, self.evicted] if self.evicted else [evicted])
        self.cutoff_time = cutoff_time if self.cutoff_time is None else max(cutoff_time, self.cutoff_time)

    def evict_old_rows(self) -> None:
        if not self.parts:
            return
        keys, cutoffs = RowKeys.concatenate(self.parts), [] if self.cutoff_time is None else [self.cutoff_time]
        if (excess_count := len(keys.times) - MAX_RECENT_ROWS) > 0:
            cutoffs.append(np.partition(keys.times, excess_count - 1)[excess_count - 1].item())
        if cutoffs and (is_old := keys.times <= max(cutoffs)).any():
            # Sorted rows need no copy.
            old_count = np.count_nonzero(is_old)
            old_rows = slice(old_count) if is_old[:old_count].all() else np.flatnonzero(is_old)
            self._add_evicted(EvictedRows.from_segment(keys.take(old_rows).to_segment()), max(cutoffs))
            keys = keys.take(np.flatnonzero(~is_old))
        self.parts, self.buffered_count = [keys], len(keys.times)

    def get_batch_digests(self, source_row_count: int) -> tuple[int, int]:
        """Returns the digests by which a retry is recognized: of the features, and of all columns."""
        feature_digest, identity_digest = self.feature_digest.checksum, self.identity_digest.checksum
        return (feature_digest + source_row_count) % 2**64, (identity_digest + source_row_count) % 2**64

    def to_history(self, schema: str, batch_digests: tuple[int, int]) -> RowHistory:
        self.evict_old_rows()
        segments = []
        for keys in self.parts:
            order = argsort_rows(keys.times, keys.identities)
            segments += [keys.take(order[part]).to_segment() for part in split_range(len(order), SEGMENT_ROWS)]
        evicted = self.evicted and self.evicted._replace(spans=keep_dominant_gap(self.evicted.spans))
        return RowHistory(schema, segments, evicted, [batch_digests], self.latest_time, self.latest_digest)
