"""The jobs behind `clustream_fit`, `clustream_update`, `clustream_part` and `clustream_merge`."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from duckclust.core import InputError
from duckclust.core.row_history import RowHistory
from duckclust.core.row_matching import Policy, count_shared_rows
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.features.row_identity import NewRows
from duckclust.streams.clock import Clock
from duckclust.streams.clustream import CluStream
from duckclust.streams.jobs.batches import (
    BatchStatistics,
    SortedBatch,
    add_missing_count,
    add_missing_value_counts,
    scan_batch,
)
from duckclust.streams.jobs.first_batch import scan_first_batch
from duckclust.streams.jobs.initial_scale import fit_initial_scale
from duckclust.streams.jobs.row_reader import RowReader
from duckclust.streams.jobs.snapshots import SnapshotReader, build_snapshot_table
from duckclust.streams.jobs.stream_state import MAX_INITIAL_ROWS, StreamState, TickSettings, merge_streams
from duckclust.streams.jobs.time_conversion import (
    apply_time_zone,
    get_time_type,
    read_duration_argument,
    read_tick_argument,
    require_time_type,
)
from duckclust.streams.time_frames import TimeFrame
from duckclust.streams.time_grid import SECOND, Time, TimeGrid

MAX_Q = 5000  # Each row costs O(q) time, and compacting a period O(q^2).
MAX_SNAPSHOTS_PER_ORDER = 4096  # Limits alpha^l, and with it the number of stored periods.
MAX_EXPONENT = 12  # The l at which the smallest alpha, 2, reaches MAX_SNAPSHOTS_PER_ORDER.
_LATE_CHOICES = ["auto", "skip", "deduplicate", "absorb", "replace"]


def fit_snapshots(call: Call) -> Job[Table]:
    time_column = call.get_named_column("time_column")
    time_type = apply_time_zone(get_time_type(call, time_column), call.arguments["zone"])
    seed, q = call.get_seed(), call.get_integer("q", minimum=2, maximum=MAX_Q)
    tick, keep = read_tick_argument(call, time_type), read_duration_argument(call, "keep", time_type)
    frame = _read_frame_arguments(call)

    create_reader = partial(RowReader, seed=seed, time_column=time_column, time_type=time_type)
    columns, new_rows = yield from scan_first_batch(call, create_reader, partial(_scan_all_rows, call), time_column)
    batch, clock = SortedBatch(new_rows), Clock.from_first_batch(new_rows.reducer.extremes, time_type)
    keep_length = 0
    if keep:
        # A month can have 31 days, and a day 25 hours.
        extra_hour = 3600 * SECOND if keep.days and time_type.zone != "UTC" else 0
        keep_length = keep.length * (31 / 30 if keep.months else 1) + extra_hour
    tick_settings = TickSettings(tick is None, keep_length)
    tick = tick or time_type.choose_default_tick(
        clock.start_time, clock.present_time, clock.as_of_time, keep.length if keep else 0
    )
    time_grid = TimeGrid(time_type, time_type.floor_to_tick(clock.start_time, tick), tick)
    frame = frame._replace(keep_ticks=tick_settings.count_keep_ticks(tick))
    scale, columns = yield from fit_initial_scale(batch, columns)

    settings = {"q": q, "alpha": frame.alpha, "l": frame.exponent, "frame": frame.method, "seed": seed}
    settings |= {"tick": time_type.format_duration(tick), "keep": call.arguments["keep"]["text"]}
    header = {**batch.reader.vectors.to_json(), "time_column": time_column, "settings": settings}
    clustream = CluStream.create_empty(scale, columns.get_explicit_log_units(len(scale.divisor)), time_grid, frame, q)
    stream = StreamState(header, clustream, clock, tick_settings, columns, new_rows.history)
    stream.missing_count = new_rows.reducer.missing_count
    yield from stream.add_batch(batch, adapts_scale=False)
    return build_snapshot_table(stream)


def _scan_all_rows(call: Call, reader: RowReader) -> Job[NewRows[BatchStatistics]]:
    def find_present(statistics: BatchStatistics) -> Time | None:
        if not statistics.complete_count:
            return None
        return Clock.from_first_batch(statistics.extremes, reader.time_type).present_time

    new_rows = yield from scan_batch(call, reader, find_present=find_present)
    assert new_rows is not None  # There is no history that the rows could repeat.
    return new_rows


def _read_frame_arguments(call: Call) -> TimeFrame:
    alpha = call.get_integer("alpha", minimum=2, maximum=MAX_SNAPSHOTS_PER_ORDER)
    exponent = call.get_integer("l", maximum=MAX_EXPONENT)
    if alpha**exponent > MAX_SNAPSHOTS_PER_ORDER:
        raise InputError(
            f"alpha^l is {alpha**exponent}, and the limit is {MAX_SNAPSHOTS_PER_ORDER}; use a smaller alpha or l"
        )
    return TimeFrame(call.get_choice("frame", ["pyramidal", "progressive"]), alpha, exponent, 0)


def update_snapshots(call: Call) -> Job[Table]:
    late = call.get_choice("late", _LATE_CHOICES) if call.is_set("late") else "auto"
    snapshots, state_blob = SnapshotReader(call.arguments["metadata"]), call.arguments["state"]
    rows = snapshots.verify_rows(call.payload, snapshots.full_window)
    stream, reader = snapshots.restore_state(rows, state_blob), _create_row_reader(call, snapshots)
    read_batch = _replace_rows if late == "replace" else partial(_append_rows, policy=cast(Policy, late))
    if call.row_count and (yield from read_batch(call, reader, stream)):
        return build_snapshot_table(stream)
    return snapshots.copy_table(rows, state_blob)


def _append_rows(call: Call, reader: RowReader, stream: StreamState, policy: Policy) -> Job[bool]:
    """Adds the source's new rows. Returns False if `stream` is unchanged."""

    def find_present(statistics: BatchStatistics) -> Time:
        return stream.compute_next_clock(statistics.extremes).present_time

    def validate_overlap(statistics: BatchStatistics) -> None:
        if policy == "skip" and stream.is_outlier_of(statistics.extremes):
            raise InputError(
                f"the few counted rows, from {reader.time_type.format_time(stream.clock.start_time)} on, are far after "
                "the source's, so late := 'skip' would drop all of those; pass late := 'deduplicate' once to count them"
            )

    new_rows = yield from scan_batch(call, reader, stream.history, policy, "late", find_present, validate_overlap)
    if new_rows is None:
        return False
    stream.history, stream.replacement_digest = new_rows.history, None
    stream.missing_count = add_missing_count(stream.missing_count, new_rows)
    stream.columns = add_missing_value_counts(stream.columns, new_rows)
    if new_rows.reducer.complete_count:
        stream.advance_clock(new_rows.reducer.extremes)
        yield from stream.add_batch(SortedBatch(new_rows))
    return True


def _replace_rows(call: Call, reader: RowReader, stream: StreamState) -> Job[bool]:
    """Replaces the periods that the source spans. Returns False if `stream` is unchanged."""
    new_rows = yield from _scan_all_rows(call, reader)
    [(_, digest)], extremes = new_rows.history.batches, new_rows.reducer.extremes
    if digest == stream.replacement_digest:
        return False
    batch = SortedBatch(new_rows)
    stream.remove_spanned_rows(extremes)
    stream.advance_clock(extremes)
    stream.history = stream.history.extend(new_rows.history, stream.clock.present_time)
    stream.replacement_digest = digest
    stream.missing_count = max(stream.missing_count, new_rows.reducer.missing_count)  # They have no period.
    missing_counts = np.maximum(stream.columns.missing_counts, new_rows.reducer.missing_value_counts)
    stream.columns = stream.columns.replace_missing_counts(missing_counts)
    yield from stream.add_batch(batch)
    return True


def fit_part(call: Call) -> Job[Table | None]:
    template = SnapshotReader(call.arguments["metadata"])
    stream, reader = template.create_empty_state(), _create_row_reader(call, template)
    new_rows = yield from _scan_all_rows(call, reader)
    if not new_rows.reducer.complete_count:
        return None
    stream.clock = Clock.from_first_batch(new_rows.reducer.extremes, reader.time_type)
    stream.history, stream.missing_count = new_rows.history, new_rows.reducer.missing_count
    stream.columns = stream.columns.replace_missing_counts(new_rows.reducer.missing_value_counts)
    # A part may be untypical, so its own rows set the scale only if the template has too few.
    yield from stream.add_batch(SortedBatch(new_rows), adapts_scale=template.clock.row_count <= MAX_INITIAL_ROWS)
    return build_snapshot_table(stream)


def merge_parts(call: Call) -> Table:
    allows_repeats = call.is_set("repeats") and call.get_choice("repeats", ["auto", "absorb"]) == "absorb"
    parts = [(SnapshotReader(part["metadata"].as_py()), part) for part in call.payload]
    if not parts:
        raise InputError("the parts have no rows; pass the results of clustream_part, combined with UNION ALL")
    # The history keeps the last rows exactly, which should be the latest. The text breaks ties.
    parts.sort(key=lambda item: (item[0].clock.present_time, item[0].metadata["models"]))
    streams = [
        snapshots.restore_state(
            snapshots.verify_rows(part["rows"].values, snapshots.full_window), part["state"].as_py()
        )
        for snapshots, part in parts
    ]
    if any(stream.configuration != streams[0].configuration for stream in streams):
        raise InputError(
            "the parts differ in settings, scale or ticks; create each with clustream_part from the same snapshots"
        )
    if not allows_repeats:
        _require_disjoint_rows([stream.history for stream in streams])
    return build_snapshot_table(merge_streams(streams))


def _require_disjoint_rows(histories: list[RowHistory]) -> None:
    digests = [*{digest for _, digest in history.batches} - {None} for history in histories]
    if len(set(digests)) < len(digests):
        cause = "two of the parts have counted the same batch of rows"
    elif shared_count := count_shared_rows(*histories):
        cause = f"the parts share rows: at least {shared_count} were counted by more than one"
    else:
        return
    raise InputError(f"{cause}; make the parts from disjoint rows, or pass repeats := 'absorb' to count all")


def _create_row_reader(call: Call, snapshots: SnapshotReader) -> RowReader:
    header, time_type = snapshots.header, snapshots.time_grid.time_type
    time_column = call.resolve_column(header["time_column"])
    require_time_type(call, time_column, time_type)
    return replace(snapshots.columns.create_reader(header, call), time_column=time_column, time_type=time_type)
