"""`to_series`: stores the readings, and then resamples the ids that SQL asks for, a block at a time."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import (
    build_list_array,
    decode_array,
    get_validity_mask,
    to_arrow,
    to_float64,
    view_values,
)
from duckclust.core import Array, InputError
from duckclust.core.parallel import parallel_map
from duckclust.core.ragged import Ragged, compute_offsets, list_range_indices
from duckclust.execution.call import Call, find_name, format_value, normalize_name
from duckclust.execution.protocol import Job, RowMapper, scan_rows
from duckclust.execution.sql_types import is_numeric_type, is_text_type
from duckclust.features.reading import is_temporal_type, is_text_array, read_numbers
from duckclust.features.roles import MISSING_TEXT, match_texts
from duckclust.ushapelets import TIME_COLUMNS
from duckclust.ushapelets.grid_step import MAX_TICKS, GridStep, Unit, infer_step, measure_intervals
from duckclust.ushapelets.jobs.grid_arguments import align_step, parse_interval, parse_max_gap, parse_split, parse_step
from duckclust.ushapelets.jobs.reading_times import TimeColumn, TimeProfile
from duckclust.ushapelets.jobs.time_text import DATE_ORDERS
from duckclust.ushapelets.reading_store import RUN_ROWS, Columns, ReadingStore, concatenate_columns
from duckclust.ushapelets.resampling import AGGREGATES, aggregate_readings, compute_default_max_gaps, fill_gaps
from duckclust.ushapelets.series_grid import SeriesGrid, SeriesLayout

MEMORY_LIMIT_FRACTION = 0.2  # DuckDB's default limit is 80% of the memory, so the readings fit beside it.


def _read_values(name: str, values: pa.Array) -> Array:
    if not is_text_array(values):
        return to_float64(values)
    numbers = read_numbers(texts := decode_array(values))
    unparsed = texts.filter(to_arrow(np.isnan(numbers) & get_validity_mask(texts)))
    if not (is_missing := match_texts(unparsed, MISSING_TEXT)).all():
        text = unparsed[int(is_missing.argmin())].as_py()
        option = "decimal_separator or thousands" if "," in text else "nullstr"
        raise InputError(
            f'column "{name}" is VARCHAR, and has {format_value(text[:40])}, which is not a number; '
            f"convert the column, or use read_csv with {option}"
        )
    return numbers


class _ReadingCollector:
    """A reducer that adds runs of readings to a store, which all threads share."""

    def __init__(self, store: ReadingStore, column: TimeColumn, value_columns: list[str], aggregate: str) -> None:
        self.store, self.column, self.value_columns, self.aggregate = store, column, value_columns, aggregate
        self.pending: list[Columns] = []

    def _read_channel(self, name: str, values: pa.Array) -> Array:
        if self.aggregate != "count" or pa.types.is_floating(values.type):
            return _read_values(name, values)
        is_missing = is_text_array(values) and match_texts(decode_array(values), MISSING_TEXT)
        return np.where(is_missing | ~get_validity_mask(values), np.nan, 1.0)

    def add(self, rows: pa.StructArray) -> None:
        ticks, is_valid = self.column.read_ticks(rows.field("_dc_time"))
        channels = [self._read_channel(name, rows.field(name)) for name in self.value_columns] or [np.ones(len(rows))]
        columns = [view_values(rows.field("_dc_id_number")) - 1, ticks, *channels]
        self.pending.append(columns if is_valid.all() else [column[is_valid] for column in columns])
        if sum(len(ids) for ids, *_ in self.pending) >= RUN_ROWS:
            self.flush()

    def flush(self) -> None:
        if self.pending:
            self.store.add_run(concatenate_columns(self.pending))
        self.pending = []

    def merge(self, other: Self) -> None:
        other.flush()


@dataclass
class _Resampler:
    """The row mapper from an id's number to the list of its series. It returns NULL for NULL."""

    store: ReadingStore
    column: TimeColumn
    grid: SeriesGrid
    reported_step: GridStep | None
    aggregate: str
    fill: float | str | None
    max_gap: float | None

    def __call__(self, id_numbers: pa.Array) -> pa.Array:
        is_requested = get_validity_mask(id_numbers)
        ids = view_values(id_numbers)[is_requested] - 1
        distinct_ids = np.unique(ids)
        blocks = np.split(distinct_ids, np.searchsorted(distinct_ids, self.store.block_starts))
        ranges = [(int(block[0]), int(block[-1]) + 1) for block in blocks if len(block) and not self.store.is_empty]
        if not (parts := [*filter(None, parallel_map(self._resample_ids, ranges))]):
            no_series = self._build_series([to_arrow(np.empty((0, 0)))], ids[:0])
            return pa.nulls(len(id_numbers), pa.large_list(no_series.type))
        series_ids, series = np.concatenate([part[0] for part in parts]), pa.concat_arrays([part[1] for part in parts])
        starts, lengths = np.searchsorted(series_ids, ids), np.zeros(len(id_numbers), np.int64)
        lengths[is_requested] = np.searchsorted(series_ids, ids, "right") - starts
        order = list_range_indices(starts, lengths[is_requested])
        is_in_order = np.array_equal(order, np.arange(len(series)))
        return build_list_array(series if is_in_order else series.take(to_arrow(order)), lengths, is_requested)

    def _resample_ids(self, id_range: tuple[int, int]) -> tuple[Array, pa.Array] | None:
        """Returns each series' id, and the series. Returns None if the ids have no readings."""
        ids, times, *channels = self.store.read_ids(*id_range)
        if not len(ids):
            return None
        is_present = np.zeros(id_range[1] - id_range[0], bool)
        is_present[ids] = True
        layout = self.grid.compute_layout(ids if is_present.all() else (np.cumsum(is_present) - 1)[ids], times)
        lists = [
            to_arrow(self._build_channel(layout, times[layout.selection], values[layout.selection]))
            for values in channels
        ]
        return np.flatnonzero(is_present)[layout.ids] + id_range[0], self._build_series(lists, layout.start_times)

    def _build_series(self, lists: list[pa.Array], start_times: Array) -> pa.Array:
        """`lists` has one array for each channel."""
        count = len(start_times)
        order = np.arange(len(lists) * count).reshape(len(lists), count).T.ravel()
        interleaved = lists[0] if len(lists) == 1 else pa.concat_arrays(lists).take(to_arrow(order))
        fields = {
            "channels": build_list_array(interleaved, np.full(count, len(lists))),
            **self.column.build_start_fields(start_times),
            **self.column.build_step_fields(self.reported_step, count),
        }
        return to_arrow(fields)

    def _build_channel(self, layout: SeriesLayout, times: Array, values: Array) -> Ragged:
        offsets = compute_offsets(layout.lengths)
        values = aggregate_readings(self.aggregate, layout.reading_indices, times, values, offsets[-1])
        is_cut_by_stop = self.grid.split is not None and self.grid.stop is not None
        needs_fill = self.fill is not None and not np.isfinite(values).all()
        if not (needs_fill or is_cut_by_stop):
            return Ragged(values, offsets)
        steps = np.arange(len(values)) + (layout.first_steps - offsets[:-1]).repeat(layout.lengths)
        if needs_fill and self.fill is not None:
            # All of an id's series are filled as one, so that a gap at midnight has both its neighbors.
            first_series = np.flatnonzero(np.diff(layout.ids, prepend=-1))
            by_id = Ragged(values, np.append(offsets[first_series], len(values)))
            if self.max_gap is None:
                max_gaps = compute_default_max_gaps(by_id, steps, layout.lengths[first_series])
            else:
                max_gaps = np.full(by_id.row_count, float(self.max_gap))
            values = fill_gaps(by_id, self.fill, max_gaps, steps).values
        if is_cut_by_stop:
            values[steps > layout.last_steps.repeat(layout.lengths)] = np.nan
        return Ragged(values, offsets)


def _parse_value_columns(call: Call, aggregate: str) -> list[str]:
    """Also checks that the result's column names are distinct."""
    value_columns = (
        call.get_named_columns("value_column") if call.is_set("value_column") or aggregate != "count" else []
    )
    if aggregate != "count":
        call.require_type(
            value_columns, lambda sql_type: is_numeric_type(sql_type) or is_text_type(sql_type), "a number"
        )
    names = [*TIME_COLUMNS]
    series_names = value_columns if isinstance(call.arguments["value_column"], list) else ["series"]
    for name in [*series_names, *(call.get_named_columns("id") if call.is_set("id") else [])]:
        if find_name(name, names):
            raise InputError(f'the result would have two columns named "{normalize_name(name)}"; rename the source\'s')
        names.append(name)
    return value_columns


def _parse_fill(call: Call) -> float | str | None:
    if isinstance(fill := call.arguments["fill"], str):
        if fill.lower() not in ("previous", "linear"):
            raise InputError(f"fill must be a number, 'previous' or 'linear', not {format_value(fill)}")
        return fill.lower()
    if fill is None and call.is_set("max_gap"):
        raise InputError("max_gap limits fill, which is NULL; pass fill, as in fill := 'linear'")
    return None if fill is None else call.get_number("fill")


def _profile_arguments(call: Call, bounds: dict[str, pa.Array], time_type: str) -> TimeProfile:
    """Returns the profile of start, stop and the durations, which ticks must also represent."""
    profile = TimeProfile()
    for parameter, times in bounds.items():
        try:
            is_valid = profile.add_times(times) > 0
        except InputError:
            is_valid = False
        if not is_valid:
            value = format_value(call.arguments[parameter])
            raise InputError(f"{parameter} must be a {time_type} like time_column, not {value}")
    for parameter in ("step", "split"):
        if call.is_set(parameter) and not is_numeric_type(time_type):
            profile.has_nanoseconds |= bool(parse_interval(call, parameter, time_type)[2] % 1000)
    profile.has_time_of_day = False
    return profile


def _infer_step(store: ReadingStore, column: TimeColumn, split: GridStep | None) -> GridStep | None:
    def measure_block(id_range: tuple[int, int]) -> dict[Unit, Array]:
        ids, times = store.read_ids(*id_range, column_count=2)
        return measure_intervals(ids, times, column.clock, column.is_temporal)

    parts = (
        [] if store.is_empty else parallel_map(measure_block, [*pairwise([*store.block_starts.tolist(), MAX_TICKS])])
    )
    is_wall_clock = split is not None and split.follows_calendar
    return infer_step(parts, column.clock, column.precision, column.max_magnitude, is_wall_clock, column.format_step)


def create_resampling_mapper(call: Call) -> Job[RowMapper]:
    """Scans the times, and then the readings."""
    aggregate, fill = call.get_choice("aggregate", AGGREGATES), _parse_fill(call)
    time_name = call.get_named_column("time_column")
    call.require_type(
        [time_name],
        lambda sql_type: is_temporal_type(sql_type) or is_numeric_type(sql_type) or is_text_type(sql_type),
        "a timestamp, date or number",
    )
    time_type = "TIMESTAMP" if is_text_type(call.column_types[time_name]) else call.column_types[time_name]
    # The payload has the type of the times as they are read, which in a CSV file is decided by all rows.
    if is_numeric_type(time_type) and (
        is_text_array(call.payload) or (time_type == "BIGINT" and pa.types.is_floating(call.payload.type))
    ):
        raise InputError(f'column "{time_name}" is {time_type} only in its first rows; use read_csv with types')
    value_columns = _parse_value_columns(call, aggregate)
    date_order = call.get_choice("date_order", DATE_ORDERS) if call.is_set("date_order") else None
    bounds = {
        name: call.payload[index : index + 1] for index, name in enumerate(("start", "stop")) if call.is_set(name)
    }
    profile = _profile_arguments(call, bounds, time_type)
    profile.merge((yield from scan_rows(TimeProfile)))
    column = TimeColumn.from_profile(profile, time_type, call.arguments["zone"], date_order)

    step, split = parse_step(call, "step", column), parse_split(call, column)
    start, stop = (column.read_ticks(bounds[name])[0] if name in bounds else None for name in ("start", "stop"))
    if start is not None and stop is not None and stop < start:
        raise InputError(f"stop is {call.arguments['stop']}, before start of {call.arguments['start']}; swap them")
    store = _create_store(call)
    (yield from scan_rows(partial(_ReadingCollector, store, column, value_columns, aggregate))).flush()

    reported_step = step = step or _infer_step(store, column, split)
    if step is None:
        if not store.is_empty and (split or bounds):
            raise InputError("no id has readings at two times, so the step is unknown; set step")
        step, split = GridStep("number", 1 if not column.precision else 1.0, column.clock, is_inferred=True), None
    step = align_step(step, split, column) if split else step
    max_gap = parse_max_gap(call, step, column)
    if max_gap is None and not isinstance(fill, str):
        max_gap = math.inf  # A constant states what a missing step means, such as no sales.
    return _Resampler(store, column, SeriesGrid(step, split, start, stop), reported_step, aggregate, fill, max_gap)


def _create_store(call: Call) -> ReadingStore:
    """The store's file is not encrypted, so under temp_file_encryption all readings stay in memory."""
    memory_limit, spill_directory = call.arguments["memory_limit"], call.arguments["temp_directory"]
    may_spill = memory_limit and spill_directory and not call.arguments["temp_file_encryption"]
    max_spill_bytes = call.arguments["max_temp_directory_size"]  # None if it is relative to the free disk space.
    return ReadingStore(
        MEMORY_LIMIT_FRACTION * memory_limit if may_spill else math.inf,
        spill_directory,
        math.inf if max_spill_bytes is None else max_spill_bytes,
    )
