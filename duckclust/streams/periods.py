"""Periods: the differences between consecutive snapshots, stored directly so that row counts stay exact.

`period_keys` has equal values for ticks in the same period. Distances are measured after `scale_features`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.jit import kernel
from duckclust.core.parallel import parallel_map
from duckclust.streams.ward_reduction import find_ward_roots

# A period with fewer micro-clusters splits them into up to this many entries, so that rows absorbed by a single
# micro-cluster can still be clustered. A larger value makes the snapshot table larger.
SPLIT_ENTRY_LIMIT = 16
MIN_SPLIT_ROWS = 4  # Splitting fewer rows would store little more than single rows.
_GROUP_CACHE_SIZE = 8192  # Above the maximum q, so that few current micro-clusters share an element.
_GROUP_SEPARATION = 1e100  # Makes Ward's method merge across micro-clusters last. Its square is finite.

type FeatureScaler = Callable[[ClusterFeatures], ClusterFeatures]


class PeriodEntries(NamedTuple):
    """Each entry summarizes rows that were assigned to one micro-cluster in the ticks `start <= tick < end`."""

    start: Array
    end: Array
    ids: Array
    features: ClusterFeatures  # In summary units, with time as the last dimension.

    @classmethod
    def create_empty(cls, width: int) -> PeriodEntries:
        empty = np.empty(0, np.int64)
        return cls(empty, empty, empty, ClusterFeatures.create_empty(0, width + 1))

    @classmethod
    def concatenate_chunks(cls, chunks: Sequence[PeriodEntries]) -> PeriodEntries:
        start, end, ids, features = zip(*chunks, strict=True)
        return cls(
            np.concatenate(start), np.concatenate(end), np.concatenate(ids), ClusterFeatures.concatenate(features)
        )

    def select_rows(self, rows: Array | slice) -> PeriodEntries:
        return PeriodEntries(self.start[rows], self.end[rows], self.ids[rows], self.features.take(rows))


def mark_run_starts(*keys: Array) -> Array:
    """Returns a mask that is true at the first element of each run of equal `keys`."""
    is_start = np.ones(len(keys[0]), bool)
    is_start[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return is_start


def join_overlapping_periods(entries: PeriodEntries, period_keys: Array) -> Array:
    """Returns keys that also join the periods that share a tick. `period_keys` must not decrease with the start."""
    order = np.argsort(entries.start, kind="stable")
    is_new_period = mark_run_starts(period_keys[order])
    is_new_period[1:] &= entries.start[order][1:] >= np.maximum.accumulate(entries.end[order])[:-1]
    joined_keys = np.empty(len(order), np.int64)
    joined_keys[order] = np.cumsum(is_new_period)
    return joined_keys


def _group_by_period_and_id(
    period_keys: Array, start: Array, end: Array, ids: Array
) -> tuple[Array, Array, Array, Array]:
    """Returns each group's period start, period end and id, sorted by period and id, and each input's group index.

    A period extends from the minimum `start` to the maximum `end` of its inputs.
    """
    order = np.lexsort([ids, period_keys])
    is_new_period, is_new_group = mark_run_starts(period_keys[order]), mark_run_starts(period_keys[order], ids[order])
    first_indices, period_indices = np.flatnonzero(is_new_period), (np.cumsum(is_new_period) - 1)[is_new_group]
    groups = np.empty(len(order), np.int64)
    groups[order] = np.cumsum(is_new_group) - 1
    start, end = np.minimum.reduceat(start[order], first_indices), np.maximum.reduceat(end[order], first_indices)
    return start[period_indices], end[period_indices], ids[order[is_new_group]], groups


def _count_period_entries(start: Array) -> Array:
    """Returns, for each entry, the number of entries with the same period `start`, which must be sorted."""
    counts = np.diff(np.flatnonzero(mark_run_starts(start)), append=len(start))
    return np.repeat(counts, counts)


@kernel
def _precombine_rows(period_keys: Array, ticks: Array, ids: Array, groups: Array, combined: Array) -> int:
    """Groups most rows of equal period and id, to shorten the sort. Returns the number of groups.

    Fills `groups` for each row, and `combined` with each group's period key, start, end and id. Ticks must ascend.
    """
    cached_groups, count = np.full(_GROUP_CACHE_SIZE, -1), 0
    for row in range(len(ids)):
        group = cached_groups[ids[row] % _GROUP_CACHE_SIZE]
        if group < 0 or combined[group, 0] != period_keys[row] or combined[group, 3] != ids[row]:
            group = cached_groups[ids[row] % _GROUP_CACHE_SIZE] = count
            combined[group, 0], combined[group, 1], combined[group, 3] = period_keys[row], ticks[row], ids[row]
            count += 1
        combined[group, 2], groups[row] = ticks[row] + 1, group
    return count


def summarize_rows(
    rows: Array,
    weights: Array,
    ticks: Array,
    period_keys: Array,
    assigned_ids: Array,
    q: int,
    scale_features: FeatureScaler,
) -> PeriodEntries:
    """Returns one entry per period and micro-cluster, split further in periods with few micro-clusters."""
    row_groups, combined = np.empty(len(ticks), np.int64), np.empty((len(ticks), 4), np.int64)
    count = _precombine_rows(period_keys, ticks, assigned_ids, row_groups, combined)
    start, end, ids, groups = _group_by_period_and_id(*combined[:count].T)
    groups = groups[row_groups]
    while True:
        features = ClusterFeatures.from_groups(rows, groups, len(ids), weights)
        if not (has_capacity := 2 * _count_period_entries(start) <= min(SPLIT_ENTRY_LIMIT, q)).any():
            return PeriodEntries(start, end, ids, features)
        scaled_scatter = scale_features(features).scatter
        is_split = has_capacity & (features.n >= MIN_SPLIT_ROWS) & scaled_scatter.any(1)
        if not is_split.any():
            return PeriodEntries(start, end, ids, features)
        # A group is split at the mean of its dimension with the largest scatter.
        split_rows = np.flatnonzero(is_split[groups])
        dimensions = scaled_scatter.argmax(1)[groups[split_rows]]
        children = 2 * groups
        children[split_rows] += rows[split_rows, dimensions] > features.mean[groups[split_rows], dimensions]
        is_nonempty = np.bincount(children) > 0
        if len(parents := np.flatnonzero(is_nonempty) // 2) == len(ids):
            return PeriodEntries(start, end, ids, features)
        start, end, ids, groups = start[parents], end[parents], ids[parents], (np.cumsum(is_nonempty) - 1)[children]


def compact_entries(entries: PeriodEntries, period_keys: Array, q: int, scale_features: FeatureScaler) -> PeriodEntries:
    """Merges the entries with equal `period_keys` into one period of at most q entries."""
    start, end, ids, id_groups = _group_by_period_and_id(period_keys, entries.start, entries.end, entries.ids)
    split_limit = min(SPLIT_ENTRY_LIMIT, q)
    # In a period with few micro-clusters, the entries of one micro-cluster stay separate.
    is_split = (_count_period_entries(start) < split_limit)[id_groups]
    keys = id_groups * len(id_groups) + np.where(is_split, np.arange(len(id_groups)), 0)
    _, first_indices, groups = np.unique(keys, return_index=True, return_inverse=True)
    features = entries.features.sum_by_group(groups, len(first_indices))
    id_groups, is_split = id_groups[first_indices], is_split[first_indices]
    merged = PeriodEntries(start[id_groups], end[id_groups], ids[id_groups], features)

    limits, entry_counts = np.where(is_split, split_limit, q), _count_period_entries(merged.start)
    if not len(oversized_periods := np.flatnonzero(mark_run_starts(merged.start) & (entry_counts > limits))):
        return merged
    merge_targets = np.arange(len(id_groups))

    def reduce_period(first_index: int) -> None:
        period = slice(first_index, first_index + entry_counts[first_index])
        separation = id_groups[period] * is_split[period] * _GROUP_SEPARATION
        points = np.column_stack([scale_features(features.take(period)).mean, separation])
        merge_targets[period] = first_index + find_ward_roots(features.n[period], points, int(limits[first_index]))

    parallel_map(reduce_period, oversized_periods.tolist())
    roots, groups = np.unique(merge_targets, return_inverse=True)
    return merged.select_rows(roots)._replace(features=features.sum_by_group(groups, len(roots)))
