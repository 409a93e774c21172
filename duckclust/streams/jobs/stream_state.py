"""The contents of a snapshot table, and how batches, replacements and merges change them."""

import math
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import InputError
from duckclust.core.row_history import RowHistory
from duckclust.core.row_recorder import argsort_rows
from duckclust.execution.protocol import Job
from duckclust.streams.clock import Clock, TimeExtremes
from duckclust.streams.clustream import CluStream
from duckclust.streams.jobs.adaptive_scale import ScaleTracker
from duckclust.streams.jobs.batches import SortedBatch
from duckclust.streams.jobs.columns import StreamColumns
from duckclust.streams.jobs.row_reader import HashedRows
from duckclust.streams.summary_scaling import create_unit_scale, require_finite_square
from duckclust.streams.time_grid import Duration, Time, TimeGrid, TimeType

MAX_KEEP_TICKS = 100_000  # Each is a period in the ledger, which every query parses.
# A stream this small may be untypical, so it keeps its rows and is fitted again with the next batch.
MAX_INITIAL_ROWS = 64


class TickSettings(NamedTuple):
    is_default: bool  # True if the tick was chosen from the rows, and may be chosen again.
    keep_length: Time  # The maximum length of `keep`.

    def count_keep_ticks(self, tick: Duration) -> int:
        if (keep_ticks := self.keep_length / tick.length) > MAX_KEEP_TICKS:
            raise InputError(f"keep is {keep_ticks:,.0f} ticks, and the limit is {MAX_KEEP_TICKS:,}; use a longer tick")
        return math.ceil(keep_ticks)


@dataclass
class StreamState:
    header: dict[str, Any]
    clustream: CluStream
    clock: Clock
    tick_settings: TickSettings
    columns: StreamColumns
    history: RowHistory = field(default_factory=RowHistory)
    initial_rows: HashedRows | None = None  # All rows, while there are at most MAX_INITIAL_ROWS.
    missing_count: int = 0  # The number of rows skipped for a missing value.
    replacement_digest: int | None = None  # Of the last batch, if it was a replacement.

    @property
    def time_type(self) -> TimeType:
        return self.clustream.time_grid.time_type

    @property
    def configuration(self) -> tuple[Any, ...]:
        """What streams must have in common to be merged."""
        options = self.columns.options
        arrays = np.broadcast_arrays(self.clustream.stored_log_units, options.is_standardized, options.weights)
        scale_settings = [array.tolist() for array in arrays]
        return self.header, self.columns.weight_column, scale_settings, self.clustream.time_grid, self.clustream.frame

    def compute_next_clock(self, batch: TimeExtremes) -> Clock:
        if not self.initial_rows or not batch.row_count:
            return self.clock.advance(batch, self.time_type)
        clock = Clock.from_first_batch(batch.merge(TimeExtremes.from_times(self.initial_rows.times)), self.time_type)
        # The batch may be the first after a silence, however small it is.
        batch_time = self.clock.advance(batch, self.time_type).as_of_time
        return clock._replace(as_of_time=max(clock.as_of_time, min(batch_time, batch.times[-1].item())))

    def is_outlier_of(self, batch: TimeExtremes) -> bool:
        """True if `batch` shows that all the rows so far are from a clock that runs ahead."""
        if not self.initial_rows:
            return False
        extremes = batch.merge(TimeExtremes.from_times(self.initial_rows.times))
        return Clock.from_first_batch(extremes, self.time_type).as_of_time < self.clock.start_time

    def advance_clock(self, batch: TimeExtremes) -> None:
        """Prepares for `add_batch`. It chooses a default tick again if the earlier rows could not determine it."""
        previous, clustream = self.clock, self.clustream
        self.clock = self.compute_next_clock(batch)
        if self.initial_rows:
            self.clustream = CluStream.create_empty(
                clustream.scale, clustream.stored_log_units, clustream.time_grid, clustream.frame, clustream.q
            )
        if not self.tick_settings.is_default:
            return
        time_type, (start_time, present_time, end_time, *_) = self.time_type, self.clock
        old_tick = clustream.time_grid.tick
        has_one_time = (
            previous.start_time == previous.latest_time and len(np.unique(clustream.get_entries().start)) == 1
        )
        is_too_short = time_type.is_float and old_tick.units < time_type.compute_min_float_tick(start_time, end_time)
        if self.initial_rows or has_one_time or is_too_short:
            tick = time_type.choose_default_tick(start_time, present_time, end_time, self.tick_settings.keep_length)
            if tick != old_tick:
                time_grid = TimeGrid(time_type, time_type.floor_to_tick(start_time, tick), tick)
                self.clustream.set_time_grid(
                    time_grid, previous.latest_time, previous.start_time if has_one_time else None
                )
                self.clustream.frame = clustream.frame._replace(keep_ticks=self.tick_settings.count_keep_ticks(tick))
                self.header["settings"]["tick"] = time_type.format_duration(tick)

    def add_batch(self, batch: SortedBatch, adapts_scale: bool = True) -> Job[None]:
        """Adds the rows of `batch`, which `clock` must already include."""
        clustream, reader, statistics = self.clustream, batch.reader, batch.new_rows.reducer
        tracker = ScaleTracker(clustream, self.columns)
        clustream.time_grid.require_in_range(statistics.extremes.times[0].item())
        clustream.set_times(self.clock.aging_times)
        for scale in (clustream.scale, create_unit_scale(clustream.stored_log_units)):
            require_finite_square(scale, statistics.max_magnitude)

        def consume_block(rows: HashedRows) -> None:
            if self.initial_rows:
                rows = HashedRows.concatenate_chunks([self.initial_rows, rows])
                rows = rows.gather_rows(argsort_rows(rows.times, rows.hashes))
            self.initial_rows = rows if clustream.row_count == 0 and len(rows.times) <= MAX_INITIAL_ROWS else None
            points, weights = tracker.impute_points(reader.get_features(rows.points)), reader.get_weights(rows.points)
            if adapts_scale:
                tracker.adapt_scale(points, weights, statistics.max_magnitude)
            clustream.add_rows(rows.times, points, weights, batch.segment_size)

        yield from batch.process_blocks(consume_block)
        self.columns = tracker.columns

    def remove_spanned_rows(self, batch: TimeExtremes) -> None:
        """Removes the rows in the ticks from the first to the last of `batch`."""
        time_grid, clock = self.clustream.time_grid, Clock.from_first_batch(batch, self.time_type)
        first_time, last_time = batch.times[[0, -1]].tolist()
        start, end = time_grid.to_tick(first_time), time_grid.to_tick(last_time) + 1
        inner_start, inner_end = time_grid.to_tick(clock.start_time), time_grid.to_tick(clock.present_time) + 1
        entries = self.clustream.get_entries()
        for time, is_between in [
            (first_time, (entries.end > start + 1) & (entries.end <= inner_start)),
            (last_time, (entries.start >= inner_end) & (entries.start < end - 1)),
        ]:
            if is_between.any():
                raise InputError(
                    f"the time {self.time_type.format_time(time)} is far from the source's other times, and "
                    "late := 'replace' would delete all periods in between; filter it out, or replace each "
                    "range separately"
                )
        self.clustream.remove_periods(start, end)
        start_time, end_time = time_grid.get_tick_start(start), time_grid.get_tick_start(end)
        self.history = self.history.remove_times(start_time, end_time)
        self.clock = self.clock._replace(row_count=int(self.clustream.get_entries().features.n.sum()))
        if rows := self.initial_rows:
            self.initial_rows = rows.select_rows((rows.times < start_time) | (rows.times >= end_time))


def merge_streams(streams: list[StreamState]) -> StreamState:
    """Merges streams of equal `configuration` into the first, whose scale becomes that of the largest."""
    merged, clock = streams[0], _merge_clocks(streams)
    clustream = merged.clustream
    largest, missing_counts = max(streams, key=lambda stream: stream.clock.row_count), merged.columns.missing_counts
    clustream.set_scale(largest.clustream.scale)
    for stream in streams[1:]:
        clustream.merge(stream.clustream)
        merged.history = merged.history.extend(stream.history, clock.present_time)
        merged.missing_count += stream.missing_count
        missing_counts += stream.columns.missing_counts
    initial_rows = [stream.initial_rows for stream in streams if stream.initial_rows]
    is_small = len(initial_rows) == len(streams) and clock.row_count <= MAX_INITIAL_ROWS
    merged.initial_rows = HashedRows.concatenate_chunks(initial_rows) if is_small else None
    merged.clock, merged.replacement_digest = clock, None
    sentinels = [sentinel for stream in streams for sentinel in stream.columns.sentinels]
    merged.columns = largest.columns.replace_missing_counts(missing_counts).add_sentinels(sentinels)
    ScaleTracker(clustream, merged.columns).adapt_scale(np.empty((0, len(clustream.scale.divisor))), np.empty(0), 0)
    return merged


def _merge_clocks(streams: list[StreamState]) -> Clock:
    """The rows of small streams count as one batch, since a small stream may consist of rows from a wrong clock."""
    time_type, clocks = streams[0].time_type, [stream.clock for stream in streams if not stream.initial_rows]
    times = [stream.initial_rows.times for stream in streams if stream.initial_rows]
    if not times:
        return reduce(Clock.merge, clocks)
    batch = TimeExtremes.from_times(np.concatenate(times))
    if not clocks:
        return Clock.from_first_batch(batch, time_type)
    clock = reduce(Clock.merge, clocks)
    # Parts have no order of arrival, so the batch's share is taken of all rows.
    padding = np.full(min(clock.row_count, 4 * batch.few_count), clock.present_time)
    padded = batch.merge(TimeExtremes.from_times(padding))
    return clock._replace(row_count=clock.row_count - len(padding)).advance(padded, time_type)
