"""What a model remembers of the rows that it has counted, in bounded space.

The latest rows are remembered exactly, in segments. Older rows are evicted, and leave a bottom-k sample, a digest,
and the range of each ordinal column (times, ids and other numbers). A row outside such a range is certainly new.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.time_spans import TimeSpan, find_spans, merge_spans

MAX_RECENT_ROWS = 32_768  # With the sample, at most 1.25 MiB, which an update reads and writes in milliseconds.
MAX_SAMPLED_ROWS = 32_768
SEGMENT_ROWS = 4096  # Eviction removes an eighth of the recent rows at a time.
MAX_BATCH_DIGESTS = 256  # A scheduler retries recent batches; an older one is still found by its rows.
TIME_ORDINAL = ""  # The ordinal of a stream's time column. No source column has an empty name.
# A stored identity has this bit if it was computed over the columns of `RowHistory.schema`.
COMPARABLE_BIT = np.uint64(1)

Bounds = dict[str, tuple[float, float]]
"""The minimum and maximum of each ordinal column."""


def create_hash_pairs(feature_hashes: Array | Sequence[int] = (), identities: Array | None = None) -> Array:
    """Returns rows of (feature hash, identity). Without `identities`, the rows can be matched by features only."""
    feature_hashes = np.asarray(feature_hashes, np.uint64)
    return np.column_stack([feature_hashes, feature_hashes & ~COMPARABLE_BIT if identities is None else identities])


class Digest(NamedTuple):
    """Identifies a multiset of rows, in any order."""

    row_count: int = 0
    checksum: int = 0

    @classmethod
    def from_hashes(cls, hashes: Array) -> Digest:
        return cls(len(hashes), int(hashes.sum()))

    def add(self, other: Digest) -> Digest:
        return Digest(self.row_count + other.row_count, (self.checksum + other.checksum) % 2**64)


def merge_bounds(all_bounds: Sequence[Bounds]) -> Bounds:
    """Returns the enclosing ranges, for the columns that all the bounds have."""
    return {
        name: (min(bounds[name][0] for bounds in all_bounds), max(bounds[name][1] for bounds in all_bounds))
        for name in sorted(set.intersection(*map(set, all_bounds)))
    }


def get_inside_mask(bounds: Bounds, ordinals: dict[str, Array], row_count: int) -> Array:
    """Returns false for each row that some ordinal places outside the bounds."""
    is_outside = np.zeros(row_count, bool)
    for name in bounds.keys() & ordinals.keys():
        is_outside |= (ordinals[name] < bounds[name][0]) | (ordinals[name] > bounds[name][1])
    return ~is_outside


class Segment(NamedTuple):
    pairs: Array  # From `create_hash_pairs`; equal rows are repeated.
    bounds: Bounds
    times: Array | None = None  # Of each row, in a stream with times.

    def concatenate(self, other: Segment) -> Segment:
        times = None if self.times is None or other.times is None else np.concatenate([self.times, other.times])
        return Segment(np.concatenate([self.pairs, other.pairs]), merge_bounds([self.bounds, other.bounds]), times)

    def can_concatenate(self, other: Segment) -> bool:
        """False if the result would be too large, or would lose a range or the times."""
        is_same_layout = self.bounds.keys() == other.bounds.keys() and (self.times is None) == (other.times is None)
        return is_same_layout and len(self.pairs) + len(other.pairs) <= SEGMENT_ROWS

    def select_times(self, is_selected: Callable[[Array], Array]) -> list[Segment]:
        """Returns the selected rows as at most one segment. Without times, all rows stay if either bound does."""
        if self.times is None:
            return [self] if is_selected(np.array(self.bounds[TIME_ORDINAL])).any() else []
        if (mask := is_selected(self.times)).all() or not mask.any():
            return [self] if mask.any() else []
        times = self.times[mask]
        return [
            Segment(self.pairs[mask], self.bounds | {TIME_ORDINAL: (float(times.min()), float(times.max()))}, times)
        ]

    @property
    def has_only_feature_hashes(self) -> bool:
        return not self.bounds and bool((self.pairs[:, 1] == self.pairs[:, 0] & ~COMPARABLE_BIT).all())


def _count_rows(segments: list[Segment]) -> int:
    return sum(len(segment.pairs) for segment in segments)


def _coalesce_segments(segments: Iterable[Segment]) -> list[Segment]:
    coalesced: list[Segment] = []
    for segment in segments:
        can_concatenate = coalesced and coalesced[-1].can_concatenate(segment)
        coalesced.append(coalesced.pop().concatenate(segment) if can_concatenate else segment)
    return coalesced


def _sort_lowest_pairs(pairs: Array, max_identity: np.uint64) -> Array:
    """Sorts the pairs up to `max_identity` by identity. It may omit some after MAX_SAMPLED_ROWS + 1 distinct ones."""
    identities = pairs[:, 1].copy()
    if (identities[1:] >= identities[:-1]).all():
        return pairs[: np.searchsorted(identities, max_identity, "right")]
    # Identities are uniform unless rows repeat, so this bound keeps a few more than the sample needs.
    estimated_bound = np.uint64((2**64 - 1) * min(MAX_SAMPLED_ROWS * 9 // 8, len(pairs)) // len(pairs))
    for bound in (min(estimated_bound, max_identity), max_identity):
        indices = np.flatnonzero(identities <= bound)
        indices = indices[np.argsort(identities[indices])]
        if bound == max_identity or np.count_nonzero(np.diff(identities[indices])) >= MAX_SAMPLED_ROWS:
            break
    return pairs.take(indices, axis=0)


class EvictedRows(NamedTuple):
    """A summary of rows that are not remembered exactly."""

    sample: Array  # The distinct pairs of lowest identity, sorted by it.
    bounds: Bounds
    digest: Digest
    is_complete: bool  # True if `sample` has every distinct row.
    spans: list[TimeSpan]  # Of the time ordinal. Empty if some rows have no recorded time.

    @classmethod
    def from_segment(cls, segment: Segment) -> EvictedRows:
        spans = [] if segment.times is None else find_spans(segment.times.astype(np.float64))
        return cls(segment.pairs, segment.bounds, Digest.from_hashes(segment.pairs[:, 1]), True, spans)

    @classmethod
    def merge(cls, parts: Sequence[EvictedRows]) -> EvictedRows:
        limit = min(part.max_identity for part in parts)
        pairs = np.concatenate([_sort_lowest_pairs(part.sample, limit) for part in parts])
        order = np.argsort(pairs[:, 1], kind="stable")  # Merges the sorted runs in linear time.
        identities = pairs[:, 1].take(order)
        indices = np.append(order[:1], order[1:][identities[1:] != identities[:-1]])
        is_complete = len(indices) <= MAX_SAMPLED_ROWS and all(part.is_complete for part in parts)
        digest = reduce(Digest.add, (part.digest for part in parts))
        return cls(
            pairs.take(indices[:MAX_SAMPLED_ROWS], axis=0),
            merge_bounds([part.bounds for part in parts]),
            digest,
            is_complete,
            merge_spans(span for part in parts for span in part.spans) if all(part.spans for part in parts) else [],
        )

    def get_candidate_mask(self, ordinals: dict[str, Array], row_count: int) -> Array:
        """Returns true for each row that may be one of these rows."""
        is_candidate = get_inside_mask(self.bounds, ordinals, row_count)
        for earlier, later in itertools.pairwise(self.spans):
            is_candidate &= (ordinals[TIME_ORDINAL] <= earlier.last) | (ordinals[TIME_ORDINAL] >= later.first)
        return is_candidate

    @property
    def max_identity(self) -> np.uint64:
        """Every evicted row with an identity up to this is in the sample."""
        return np.uint64(2**64 - 1) if self.is_complete else self.sample[-1, 1]


@dataclass
class RowHistory:
    schema: str = ""  # A hash of the columns over which the comparable identities were computed.
    segments: list[Segment] = field(default_factory=list)  # Oldest first.
    evicted: EvictedRows | None = None
    batches: list[tuple[int, int | None]] = field(default_factory=list)  # Digests of features, and of identities.
    latest_time: int | float | None = None  # 0 in a stream without times.
    latest_digest: Digest = field(default_factory=Digest)  # Of the rows at `latest_time`.
    # Rows before this time may have been counted without any record, by a format 1 table.
    unrecorded_until: int | float | None = None

    @property
    def recent_pairs(self) -> Array:
        return np.concatenate([create_hash_pairs(), *(segment.pairs for segment in self.segments)])

    @property
    def sampled_pairs(self) -> Array:
        return self.evicted.sample if self.evicted else create_hash_pairs()

    @property
    def bounds(self) -> Bounds | None:
        """None if no row is recorded."""
        all_bounds = [segment.bounds for segment in self.segments] + ([self.evicted.bounds] if self.evicted else [])
        return merge_bounds(all_bounds) if all_bounds else None

    def with_schema(self, schema: str) -> RowHistory:
        """Returns this history for a source of other columns, whose rows can then be matched by features only."""
        if schema == self.schema:
            return self
        mask = np.array([2**64 - 1, 2**64 - 2], np.uint64)
        return RowHistory(
            schema,
            [segment._replace(pairs=segment.pairs & mask) for segment in self.segments],
            self.evicted and self.evicted._replace(sample=self.evicted.sample & mask),
            [(feature_digest, None) for feature_digest, _ in self.batches],
            self.latest_time,
            self.latest_digest,
            self.unrecorded_until,
        )

    def remove_times(self, start: int | float, end: int | float) -> RowHistory:
        """Returns this history without the rows of `start <= time < end`, as far as their times are recorded."""

        def is_outside(times: Array) -> Array:
            return (times < start) | (times >= end)

        if evicted := self.evicted:
            first, last = evicted.bounds[TIME_ORDINAL]
            if start <= first and last < end:
                evicted = None
            elif any(start <= span.last and span.first < end for span in evicted.spans or [TimeSpan(first, last, 0)]):
                # The sample may now hold removed rows. With a wrong digest, a match raises instead of dropping the row.
                evicted = evicted._replace(digest=evicted.digest.add(Digest(1)))
        is_latest_removed = self.latest_time is not None and start <= self.latest_time < end
        return replace(
            self,
            segments=[part for segment in self.segments for part in segment.select_times(is_outside)],
            evicted=evicted,
            latest_digest=Digest() if is_latest_removed else self.latest_digest,
        )

    def extend(self, later: RowHistory, present: int | float | None = None) -> RowHistory:
        """Returns the history of both sets of rows, and evicts the oldest segments to stay within the bound.

        Rows after `present` may have a wrong time. They do not set `latest_time`, and are evicted last while they
        take at most half of the space.
        """
        earlier = self.with_schema(later.schema)
        past, future = [], []
        for segment in [*earlier.segments, *later.segments]:
            if present is None or segment.times is None or segment.bounds[TIME_ORDINAL][1] < present:
                past.append(segment)
            else:
                past += segment.select_times(lambda times: times <= present)
                future += segment.select_times(lambda times: times > present)
        past, future = _coalesce_segments(past), _coalesce_segments(future)
        evicted = [history.evicted for history in (earlier, later) if history.evicted]
        is_sample_current = len(evicted) <= 1
        while _count_rows(past + future) > MAX_RECENT_ROWS:
            segment = (future if 2 * _count_rows(future) > MAX_RECENT_ROWS else past).pop(0)
            # The hashes from a format 1 table expire, or the evicted rows would never have a range.
            if not segment.has_only_feature_hashes:
                evicted.append(EvictedRows.from_segment(segment))
                is_sample_current = False
        times = [history.latest_time for history in (earlier, later) if history.latest_time is not None]
        latest_time, latest_digest = max(times, default=None) if present is None else present, Digest()
        for history in (earlier, later):
            if history.latest_time == latest_time:
                latest_digest = latest_digest.add(history.latest_digest)
        unrecorded_times = [history.unrecorded_until for history in (earlier, later)]
        return RowHistory(
            later.schema,
            past + future,
            next(iter(evicted), None) if is_sample_current else EvictedRows.merge(evicted),
            (earlier.batches + later.batches)[-MAX_BATCH_DIGESTS:],
            latest_time,
            latest_digest,
            max((time for time in unrecorded_times if time is not None), default=None),
        )

    def serialize(self) -> tuple[dict[str, Any], bytes]:
        """Returns a JSON value and little-endian arrays: the recent pairs, the sampled pairs, then the times."""
        evicted = self.evicted and {
            "sampled": len(self.evicted.sample),
            "bounds": self.evicted.bounds,
            "digest": list(self.evicted.digest),
            "complete": self.evicted.is_complete,
            "spans": self.evicted.spans,
        }
        stored = {
            "schema": self.schema,
            "segments": [
                {"rows": len(pairs), "bounds": bounds, "times": None if times is None else f"<{times.dtype.kind}8"}
                for pairs, bounds, times in self.segments
            ],
            "evicted": evicted,
            "batches": self.batches,
            "latest_time": self.latest_time,
            "latest_digest": list(self.latest_digest),
            "unrecorded_until": self.unrecorded_until,
        }
        arrays = [*(segment.pairs for segment in self.segments), self.sampled_pairs]
        arrays += [segment.times for segment in self.segments if segment.times is not None]
        return stored, b"".join(array.astype(f"<{array.dtype.kind}8", copy=False).tobytes() for array in arrays)

    @classmethod
    def deserialize(cls, stored: dict[str, Any], hashes: bytes | memoryview) -> RowHistory:
        evicted, layouts = stored["evicted"], stored["segments"]
        sizes = [*(2 * layout["rows"] for layout in layouts), 2 * evicted["sampled"] if evicted else 0]
        sizes += [layout["rows"] for layout in layouts if layout["times"]]
        arrays = iter(np.split(np.frombuffer(hashes, "<u8"), np.cumsum(sizes)))
        *recent, sample = (next(arrays).reshape(-1, 2) for _ in range(len(layouts) + 1))
        if evicted:
            spans = [TimeSpan(*span) for span in evicted["spans"]]
            evicted = EvictedRows(sample, evicted["bounds"], Digest(*evicted["digest"]), evicted["complete"], spans)
        return cls(
            stored["schema"],
            [
                Segment(pairs, layout["bounds"], next(arrays).view(layout["times"]) if layout["times"] else None)
                for pairs, layout in zip(recent, layouts, strict=True)
            ],
            evicted,
            [(feature_digest, digest) for feature_digest, digest in stored["batches"]],
            stored["latest_time"],
            Digest(*stored["latest_digest"]),
            stored["unrecorded_until"],
        )
