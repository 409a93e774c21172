"""CluStream's state: the current micro-clusters and the summaries of past periods."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.scaling import Scale
from duckclust.streams.micro_clusters import MicroClusters, assign_points
from duckclust.streams.periods import (
    PeriodEntries,
    compact_entries,
    join_overlapping_periods,
    mark_run_starts,
    summarize_rows,
)
from duckclust.streams.summary_scaling import compress_features, scale_features, to_summary_units
from duckclust.streams.time_frames import TimeFrame
from duckclust.streams.time_grid import Time, TimeGrid

STALE_ROWS_PER_CLUSTER = 20  # The paper's delta grows with q, since each micro-cluster receives 1/q of the rows.
MIN_STALE_ROWS = 512  # Without a minimum, a small q would delete the only micro-cluster of an active cluster.
MIN_SEGMENT_STALE_AGES = 2  # A segment must be long enough to replace the outdated micro-clusters that it starts with.
MIN_COMPACTION_VALUES = 1_000_000  # Trades memory for uncompacted entries (8 MB of means) against compaction count.


@dataclass
class CluStream:
    """Entries stay in the source's units unless `scale` is an explicit 'log', so that they add up like the rows."""

    scale: Scale
    stored_log_units: Array  # The entries' summary units. `scale` may also compress other columns.
    time_grid: TimeGrid
    frame: TimeFrame
    micro_clusters: MicroClusters
    entry_chunks: list[PeriodEntries]  # The result of the last compaction, then newer entries.
    end_ticks: list[int] = field(default_factory=list)  # The argument of `TimeFrame.compute_period_keys`.
    row_count: int = 0  # The rows that have arrived, including those that were replaced later.
    next_id: int = 1
    pending_tasks: list[Callable[[], None]] = field(default_factory=list)  # Run in parallel with the next assignment.

    @classmethod
    def create_empty(
        cls, scale: Scale, stored_log_units: Array, time_grid: TimeGrid, frame: TimeFrame, q: int
    ) -> CluStream:
        width = len(scale.divisor)
        micro_clusters, entries = MicroClusters.create_empty(q, width), PeriodEntries.create_empty(width)
        return cls(scale, stored_log_units, time_grid, frame, micro_clusters, [entries])

    @property
    def q(self) -> int:
        return len(self.micro_clusters.n)

    @property
    def stale_age(self) -> float:
        return float(max(STALE_ROWS_PER_CLUSTER * self.q, MIN_STALE_ROWS))

    def set_times(self, times: Sequence[Time]) -> None:
        """Sets the times by which periods age, so that a batch's rows are summarized at their final granularity."""
        self.end_ticks = [self.time_grid.to_tick(time) + 1 for time in times]

    def set_scale(self, scale: Scale) -> None:
        self._run_pending_tasks()
        self.micro_clusters, self.scale = self.micro_clusters.rescale(self.scale, scale), scale

    def set_time_grid(self, time_grid: TimeGrid, latest_time: Time, only_time: Time | None) -> None:
        """Moves the periods to the ticks that cover them. `only_time` is set if all rows have that time."""
        entries = self.get_entries()
        first_times, end_times = (self.time_grid.get_tick_starts(ticks) for ticks in (entries.start, entries.end))
        last_times = np.nextafter(end_times, -np.inf) if time_grid.time_type.is_float else end_times - 1
        if only_time is not None:
            first_times = last_times = np.full(len(first_times), only_time)
        start, end = time_grid.to_ticks(first_times), time_grid.to_ticks(np.minimum(last_times, latest_time)) + 1
        self.time_grid, self.entry_chunks = time_grid, [entries._replace(start=start, end=end)]

    def remove_periods(self, start: int, end: int) -> None:
        """Removes the rows of `start <= tick < end`. Raises InputError if a period has ticks on both sides."""
        entries = self.get_entries()
        is_removed = (entries.end > start) & (entries.start < end)
        outer_ticks = entries.start[is_removed].min(initial=start), entries.end[is_removed].max(initial=end)
        if outer_ticks != (start, end):
            times = self.time_grid.get_tick_starts(np.array([start, end, *outer_ticks])).tolist()
            raise InputError(
                "late := 'replace' cannot replace {} to {}, because its periods have merged with other times; load all "
                "rows from {} to {}, or fit with a longer keep".format(
                    *map(self.time_grid.time_type.format_time, times)
                )
            )
        self.entry_chunks = [entries.select_rows(~is_removed)]

    def get_entries(self) -> PeriodEntries:
        """Returns all entries, without compacting them."""
        self._run_pending_tasks()
        return PeriodEntries.concatenate_chunks(self.entry_chunks)

    def get_features(self) -> ClusterFeatures:
        """Returns summaries of all rows, in the summary units of `scale` and without the time dimension."""
        n, mean, scatter = self._compress_features(self.get_entries().features)
        return ClusterFeatures(n, mean[:, :-1].copy(), scatter[:, :-1].copy())

    def _compress_features(self, features: ClusterFeatures) -> ClusterFeatures:
        return compress_features(self.scale.log_units - self.stored_log_units, features)

    def _scale_features(self, features: ClusterFeatures) -> ClusterFeatures:
        return scale_features(self.scale, self._compress_features(features))

    def _run_pending_tasks(self) -> None:
        while self.pending_tasks:
            self.pending_tasks.pop()()

    def add_rows(self, times: Array, points: Array, weights: Array, segment_size: int) -> None:
        """Adds rows that are sorted by time, and no later than the last time passed to `set_times`.

        If they fill two segments or more, those are assigned in parallel.
        """
        segment_count = int(len(points) // max(segment_size, MIN_SEGMENT_STALE_AGES * self.stale_age))
        if segment_count > 1:
            self._add_segments(times, points, weights, split_range(len(points), -(-len(points) // segment_count)))
        else:
            assigned_ids = np.empty(len(points), np.int64)

            def assign_rows() -> None:
                self.next_id = self._assign_rows(self.micro_clusters, points, weights, self.row_count, assigned_ids)

            tasks: list[Callable[[], None]] = [assign_rows, *self.pending_tasks]
            parallel_map(operator.call, tasks)
            self.pending_tasks = [
                lambda: self.entry_chunks.append(self._summarize_rows(times, points, weights, assigned_ids))
            ]
        self.row_count += len(points)
        compacted_size, *new_sizes = (chunk.features.mean.size for chunk in self.entry_chunks)
        if sum(new_sizes) > max(compacted_size, MIN_COMPACTION_VALUES):  # Doubling amortizes the compaction cost.
            self.compact_periods()

    def _add_segments(self, times: Array, points: Array, weights: Array, segments: list[slice]) -> None:
        """Each segment continues from a copy of the current micro-clusters. Those of the last become current."""
        self._run_pending_tasks()

        def summarize_segment(rows: slice) -> tuple[MicroClusters, PeriodEntries, int]:
            clusters, assigned_ids = self.micro_clusters.copy_arrays(), np.empty(rows.stop - rows.start, np.int64)
            next_id = self._assign_rows(
                clusters, points[rows], weights[rows], self.row_count + rows.start, assigned_ids
            )
            entries = self._summarize_rows(times[rows], points[rows], weights[rows], assigned_ids)
            return clusters, entries, next_id - self.next_id

        first_new_id = self.next_id
        for clusters, entries, created_count in parallel_map(summarize_segment, segments):
            for ids in (clusters.ids, entries.ids):  # Every segment has numbered its new micro-clusters alike.
                ids[ids >= first_new_id] += self.next_id - first_new_id
            self.entry_chunks.append(entries)
            self.micro_clusters, self.next_id = clusters, self.next_id + created_count

    def _assign_rows(
        self, clusters: MicroClusters, points: Array, weights: Array, first_arrival: int, assigned_ids: Array
    ) -> int:
        scaled = self.scale.transform(points)
        return assign_points(clusters, scaled, weights, first_arrival, self.next_id, self.stale_age, assigned_ids)

    def _summarize_rows(self, times: Array, points: Array, weights: Array, assigned_ids: Array) -> PeriodEntries:
        ticks = self.time_grid.to_ticks(times)
        time_values = self.time_grid.time_type.to_feature_values(times)
        rows = np.column_stack([to_summary_units(self.stored_log_units, points), time_values])
        first_rows = np.flatnonzero(mark_run_starts(ticks))
        tick_keys = self.frame.compute_period_keys(ticks[first_rows], self.end_ticks)
        period_keys = np.repeat(tick_keys, np.diff(first_rows, append=len(ticks)))
        return summarize_rows(rows, weights, ticks, period_keys, assigned_ids, self.q, self._scale_features)

    def compact_periods(self) -> PeriodEntries:
        """Merges the periods that the frame no longer separates. Returns all entries, sorted by period."""
        self._run_pending_tasks()
        if len(self.entry_chunks) > 1:
            entries = self.get_entries()
            period_keys = join_overlapping_periods(
                entries, self.frame.compute_period_keys(entries.start, self.end_ticks)
            )
            self.entry_chunks = [compact_entries(entries, period_keys, self.q, self._scale_features)]
        return self.entry_chunks[0]

    def merge(self, other: CluStream) -> None:
        """Adds `other`, which must summarize different rows with the same stored units, time grid, frame and q."""
        entries = other.get_entries()
        id_offset = self.next_id - 1
        self.entry_chunks.append(entries._replace(ids=entries.ids + id_offset))
        # Both streams' arrivals are shifted to end at the combined row count, so no micro-cluster becomes stale.
        left, right = self.micro_clusters, other.micro_clusters.rescale(other.scale, self.scale)
        left = left._replace(arrival_mean=left.arrival_mean + other.row_count)
        right = right._replace(ids=right.ids + id_offset, arrival_mean=right.arrival_mean + self.row_count)
        self.micro_clusters = left.merge_with(right)
        self.row_count += other.row_count
        self.next_id += other.next_id - 1
