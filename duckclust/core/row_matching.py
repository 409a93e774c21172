"""Decides which rows of a batch a model has already counted. Every update function uses this one rule.

A row is new if an ordinal places it outside all counted rows, or if it is missing from a complete record. A row that
equals a counted one is ambiguous, since a source can hold equal rows: the caller's policy settles it.
"""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.row_history import COMPARABLE_BIT, TIME_ORDINAL, Digest, RowHistory, get_inside_mask
from duckclust.core.row_recorder import RowKeys

# If these rows were all repeats, the sample would miss every one with probability e^-20.
MIN_EXPECTED_SAMPLE_MATCHES = 20
MIN_ROWS_FOR_FEATURE_RETRY = 8  # Fewer new rows can have the features of an earlier batch by chance.

type Policy = Literal["auto", "skip", "deduplicate", "absorb"]
"""For a row equal to a counted one: raise; drop it and every row before the latest time; drop it; or count it."""


class _HashMultiset(NamedTuple):
    hashes: Array  # Distinct and sorted.
    counts: Array
    uses_identities: bool

    @classmethod
    def from_pairs(cls, pairs: Array) -> list[_HashMultiset]:
        """Returns the multisets of the comparable identities, and of the other rows' feature hashes."""
        is_comparable = pairs[:, 1] & COMPARABLE_BIT != 0
        groups = [(pairs[is_comparable, 1], True), (pairs[~is_comparable, 0], False)]
        return [cls(*np.unique(hashes, return_counts=True), flag) for hashes, flag in groups if len(hashes)]

    def find_rows(self, keys: RowKeys) -> tuple[Array, Array]:
        """Returns the indices of the matching rows, and their indices in `hashes`."""
        hashes = keys.identities if self.uses_identities else keys.feature_hashes
        if not self.uses_identities and keys.format1_hashes is not None:
            hashes = np.where(np.isin(hashes, self.hashes), hashes, keys.format1_hashes)
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        rows = np.flatnonzero(self.hashes[indices] == hashes)
        return rows, indices[rows]


class HistoryIndex:
    """A history, prepared for look-ups by several threads. The sets are built when a row first needs them."""

    def __init__(self, history: RowHistory) -> None:
        self.history, self.bounds, evicted = history, history.bounds, history.evicted
        # A sample that holds every evicted row once is as good as the recent rows.
        self.evicted = evicted if evicted and evicted.digest.row_count > len(evicted.sample) else None
        self._multisets: tuple[list[_HashMultiset], list[_HashMultiset]] | None = None

    @property
    def has_evicted_future_rows(self) -> bool:
        spans, latest_time = self.evicted.spans if self.evicted else [], self.history.latest_time
        return bool(spans) and latest_time is not None and spans[-1].last > latest_time

    def get_multisets(self) -> tuple[list[_HashMultiset], list[_HashMultiset]]:
        """Returns the exactly recorded rows, and the sampled ones."""
        if self._multisets is None:
            recent, sampled = self.history.recent_pairs, self.history.sampled_pairs
            if not self.evicted:
                recent, sampled = np.concatenate([recent, sampled]), sampled[:0]
            self._multisets = _HashMultiset.from_pairs(recent), _HashMultiset.from_pairs(sampled)
        return self._multisets

    def get_evicted_mask(self, keys: RowKeys) -> Array:
        """Returns true for each row that may be one of the sampled, evicted rows."""
        if not self.evicted:
            return np.zeros(len(keys.times), bool)
        return self.evicted.get_candidate_mask(keys.ordinals, len(keys.times))


class _HistoryMatchCounter:
    """Counts how some rows relate to a history."""

    def __init__(self, index: HistoryIndex) -> None:
        self.index = index
        self.exact_count = self.sample_count = self.unverified_count = self.too_old_count = 0
        self.evicted_digest = Digest()  # Of the rows within the evicted rows' bounds.
        self.recent_within_evicted: list[Array] = []  # The identities of those that match recent rows.

    def add(self, keys: RowKeys) -> None:
        history, evicted = self.index.history, self.index.evicted
        exact_sets, sampled_sets = self.index.get_multisets()
        is_matched, may_be_evicted = np.zeros(len(keys.times), bool), self.index.get_evicted_mask(keys)
        for multiset in exact_sets:
            is_matched[multiset.find_rows(keys)[0]] = True
        self.exact_count += int(is_matched.sum())
        if history.unrecorded_until is not None:
            self.too_old_count += int(((keys.times < history.unrecorded_until) & ~is_matched).sum())
        if evicted and may_be_evicted.any():
            candidates = keys.take(may_be_evicted)
            self.sample_count += sum(len(multiset.find_rows(candidates)[0]) for multiset in sampled_sets)
            self.evicted_digest = self.evicted_digest.add(Digest.from_hashes(candidates.identities))
            self.recent_within_evicted.append(keys.identities[may_be_evicted & is_matched])
            if not evicted.is_complete:
                is_unverified = may_be_evicted & ~is_matched
                self.unverified_count += int(is_unverified.sum())
                if TIME_ORDINAL in evicted.bounds:
                    is_older = keys.ordinals[TIME_ORDINAL] < evicted.bounds[TIME_ORDINAL][1]
                    self.too_old_count += int((is_unverified & is_older).sum())

    def merge(self, other: Self) -> None:
        self.exact_count += other.exact_count
        self.sample_count += other.sample_count
        self.unverified_count += other.unverified_count
        self.too_old_count += other.too_old_count
        self.evicted_digest = self.evicted_digest.add(other.evicted_digest)
        self.recent_within_evicted += other.recent_within_evicted

    def repeats_all_evicted_rows(self) -> bool:
        """True if the rows within the evicted bounds are exactly the evicted rows and some recent ones."""
        if not (evicted := self.index.evicted) or not self.recent_within_evicted:
            return False
        identities, counts = np.unique(np.concatenate(self.recent_within_evicted), return_counts=True)
        recent = np.sort(self.index.history.recent_pairs[:, 1])
        recent_counts = np.searchsorted(recent, identities, "right") - np.searchsorted(recent, identities)
        repeated = Digest.from_hashes(np.repeat(identities, np.minimum(counts, recent_counts)))
        return self.evicted_digest == evicted.digest.add(repeated)

    def count_undecidable_rows(self) -> int:
        """Returns how many rows neither the exact record nor the sample can show to be new."""
        if not (evicted := self.index.evicted):
            return self.too_old_count
        expected_matches = self.unverified_count * float(evicted.max_identity) / 2**64
        return self.too_old_count or self.unverified_count * (expected_matches < MIN_EXPECTED_SAMPLE_MATCHES)


class RowFilter(NamedTuple):
    """The rows of a batch that were counted before."""

    history_index: HistoryIndex
    drops_older_rows: bool  # All rows before the history's latest time.
    drops_latest_rows: bool  # All rows at that time.
    drops_evicted_rows: bool  # All rows within the evicted rows' bounds.

    def create_selector(self) -> Callable[[RowKeys], Array]:
        """Returns a thread-safe function for one scan, which marks the new rows.

        Of several equal rows, it drops as many as were counted.
        """
        index, lock = self.history_index, threading.Lock()
        multisets = [multiset._replace(counts=multiset.counts.copy()) for multiset in index.get_multisets()[0]]

        def select_new_rows(keys: RowKeys) -> Array:
            is_counted = self.drops_evicted_rows & index.get_evicted_mask(keys)
            is_counted |= self.drops_older_rows & (keys.times < index.history.latest_time)
            is_counted |= self.drops_latest_rows & (keys.times == index.history.latest_time)
            for multiset in multisets:
                rows, indices = multiset.find_rows(keys)
                order = np.argsort(indices, kind="stable")
                rows, indices = rows[order], indices[order]
                rows, indices = rows[~is_counted[rows]], indices[~is_counted[rows]]
                copy_numbers = np.arange(len(indices)) - np.searchsorted(indices, indices)
                with lock:
                    is_repeat = copy_numbers < multiset.counts[indices]
                    np.subtract.at(multiset.counts, indices[is_repeat], 1)
                is_counted[rows[is_repeat]] = True
            return ~is_counted

        return select_new_rows


class OverlapCounter:
    """Compares a batch with a history. Each thread fills its own."""

    def __init__(self, index: HistoryIndex, policy: Policy) -> None:
        self.index, self.policy = index, policy
        self.all_rows = _HistoryMatchCounter(index)  # For 'skip', those from the latest time on.
        self.other_rows = _HistoryMatchCounter(index)  # The same without the latest time.
        self.skipped_rows = _HistoryMatchCounter(index)  # The older ones, if rows after the latest time were evicted.
        self.latest_digest = self.latest_format1_digest = Digest()  # A format 1 table has only the latter.
        self.older_count = 0

    def add(self, keys: RowKeys) -> None:
        history, bounds = self.index.history, self.index.bounds
        if self.policy == "absorb" or bounds is None:
            return
        is_older, is_latest = keys.times < history.latest_time, keys.times == history.latest_time
        self.older_count += int(is_older.sum())
        self.latest_digest = self.latest_digest.add(Digest.from_hashes(keys.identities[is_latest]))
        self.latest_format1_digest = self.latest_format1_digest.add(
            Digest.from_hashes(keys.get_format1_hashes()[is_latest])
        )
        is_candidate = get_inside_mask(bounds, keys.ordinals, len(keys.times))
        if self.policy == "skip":
            if self.index.has_evicted_future_rows:
                self.skipped_rows.add(keys.take(is_candidate & is_older))
            is_candidate &= ~is_older
        if is_candidate.any():
            self.all_rows.add(keys.take(is_candidate))
            if self.policy != "auto":
                self.other_rows.add(keys.take(is_candidate & ~is_latest))

    def merge(self, other: Self) -> None:
        self.all_rows.merge(other.all_rows)
        self.other_rows.merge(other.other_rows)
        self.skipped_rows.merge(other.skipped_rows)
        self.latest_digest = self.latest_digest.add(other.latest_digest)
        self.latest_format1_digest = self.latest_format1_digest.add(other.latest_format1_digest)
        self.older_count += other.older_count

    def is_retry(self, batch_digests: tuple[int, int], format1_digest: int, row_count: int, parameter: str) -> bool:
        """True if the batch equals one of the latest batches."""
        feature_digest, identity_digest = batch_digests
        batches = self.index.history.batches
        if self.policy == "absorb":
            return False
        if any(identity_digest == digest for _, digest in batches):
            return True
        has_equal_features = (feature_digest, None) in batches or (format1_digest, None) in batches
        if has_equal_features and row_count < MIN_ROWS_FOR_FEATURE_RETRY and self.policy == "auto":
            raise _create_repeat_error(row_count, parameter, self.index.history)
        return has_equal_features

    def resolve_row_filter(self, parameter: str) -> RowFilter | None:
        """Returns the rows to drop, or None if all are new. Raises if that is ambiguous.

        `parameter` is the name of the SQL argument that holds the policy.
        """
        matches, history = self.all_rows, self.index.history
        if self.policy == "auto" and (match_count := max(matches.exact_count, matches.sample_count)):
            raise _create_repeat_error(match_count, parameter, history)
        drops_latest_rows = drops_evicted_rows = False
        if self.policy != "auto":
            self.skipped_rows.merge(matches)
            drops_evicted_rows = self.skipped_rows.repeats_all_evicted_rows()
            latest_digests = self.latest_digest, self.latest_format1_digest
            if drops_latest_rows := history.latest_digest != Digest() and history.latest_digest in latest_digests:
                matches = self.other_rows
        if not drops_evicted_rows and (undecidable_count := matches.count_undecidable_rows() or matches.sample_count):
            raise InputError(
                f"the model no longer remembers enough rows to tell whether {undecidable_count} or more rows of the "
                f"source were already counted; filter the source to its new rows and pass {parameter} := 'absorb', or "
                "give the source an increasing id or time column"
            )
        drops_older_rows = self.policy == "skip" and self.older_count > 0
        if drops_older_rows or drops_latest_rows or drops_evicted_rows or matches.exact_count:
            return RowFilter(self.index, drops_older_rows, drops_latest_rows, drops_evicted_rows)
        return None


def _create_repeat_error(row_count: int, parameter: str, history: RowHistory) -> InputError:
    options = f"{parameter} := 'skip' to count only the other rows"
    if TIME_ORDINAL in (history.bounds or {}):
        options = (
            f"{parameter} := 'deduplicate' to count only the other rows, {parameter} := 'skip' to also leave out "
            "rows older than the newest counted"
        )
    return InputError(
        f"the source repeats rows: at least {row_count} of them equal rows that were already counted; if they were "
        f"delivered again, pass {options}; if they are new, pass {parameter} := 'absorb'"
    )


def count_shared_rows(*histories: RowHistory) -> int:
    """Returns how many distinct remembered rows are in more than one of the histories."""
    pairs = [np.concatenate([history.recent_pairs, history.sampled_pairs]) for history in histories]
    is_same_schema = len({history.schema for history in histories}) == 1
    is_comparable = is_same_schema and all((part[:, 1] & COMPARABLE_BIT).all() for part in pairs)
    hashes = np.concatenate([np.unique(part[:, int(is_comparable)]) for part in pairs])
    return int((np.unique(hashes, return_counts=True)[1] > 1).sum())
