"""Reads dates and timestamps, and the `start_time` and `step` columns that `to_series` adds."""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import get_validity_mask, to_float64, view_values
from duckclust.arrow.encodings import view_fixed_width_values
from duckclust.core import Array
from duckclust.core.time_zones import SECONDS_PER_DAY
from duckclust.core.zone_offsets import Clock
from duckclust.execution.call import Call, find_names
from duckclust.execution.protocol import Job, scan_rows
from duckclust.execution.sql_types import is_numeric_type
from duckclust.ushapelets import TIME_COLUMNS
from duckclust.ushapelets.time_axis import DAY, MONTH, SECOND, TimeAxis

MAX_MICROSECONDS = 2.0**62  # Beyond this, a time is too near the end of int64 to convert.
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def read_native_ticks(times: pa.Array) -> tuple[Array, Array, float]:
    """Returns a date or timestamp array's stored integers, which of them are finite, and their ticks per second."""
    is_date = pa.types.is_date(times.type)
    ticks = view_values(times.view(pa.int32() if is_date else pa.int64()))
    is_finite = get_validity_mask(times) & (np.abs(ticks) != np.iinfo(ticks.dtype).max)  # As DuckDB stores infinity.
    ticks_per_second = 1 / SECONDS_PER_DAY if is_date else _TICKS_PER_SECOND[times.type.unit]
    return ticks.astype(np.int64, copy=False), is_finite, ticks_per_second


class _EarliestTimeReducer:
    """Keeps the least start and step of each key, because equal series can have different times."""

    def __init__(self, columns: list[str], keys: Array, compute_keys: Callable[[pa.StructArray], Array]) -> None:
        self.columns, self.keys, self.compute_keys = columns, keys, compute_keys
        self.times: dict[int, tuple[float, float]] = {}
        self.zone: str | None = None

    def add(self, rows: pa.StructArray) -> None:
        self.zone = getattr(rows.field(self.columns[0]).type, "tz", None)
        keys, (starts, steps) = self.compute_keys(rows), (_to_numbers(rows.field(name)) for name in self.columns)
        for row in np.flatnonzero(
            np.isin(keys, self.keys) & (np.abs(starts) < np.inf) & (steps > 0) & (steps < np.inf)
        ):
            self._add_time(int(keys[row]), (starts[row], steps[row]))

    def _add_time(self, key: int, time: tuple[float, float]) -> None:
        self.times[key] = min(self.times.get(key, time), time)

    def merge(self, other: Self) -> None:
        self.zone = self.zone or other.zone
        for key, time in other.times.items():
            self._add_time(key, time)


def _to_numbers(array: pa.Array) -> Array:
    """Converts times and intervals to microseconds, with NaN for NULL and for an infinite time."""
    if pa.types.is_interval(array.type):
        months, days = view_fixed_width_values(array, np.dtype(np.int32))[:, :2].T
        values = months * MONTH + days * DAY + view_fixed_width_values(array, np.dtype(np.int64))[:, 1] / 1e3
    elif pa.types.is_date32(array.type) or pa.types.is_timestamp(array.type):
        ticks, is_finite, ticks_per_second = read_native_ticks(array)
        values = np.where(is_finite, ticks * (SECOND / ticks_per_second), np.nan)
    else:
        return to_float64(array)
    return np.where(get_validity_mask(array) & (np.abs(values) < MAX_MICROSECONDS), values, np.nan)


def scan_time_axis(call: Call, keys: Array, compute_keys: Callable[[pa.StructArray], Array]) -> Job[TimeAxis]:
    """Returns the times of the series with `keys`, or point indices unless all have a start and a positive step."""
    columns = find_names(TIME_COLUMNS, call.column_types)
    match [call.column_types[name] for name in columns]:
        case [start_type, "INTERVAL"] if start_type.startswith(("DATE", "TIMESTAMP")) and not start_type.endswith("]"):
            is_calendar = True
        case [start_type, step_type] if is_numeric_type(start_type) and is_numeric_type(step_type):
            is_calendar = False
        case _:
            return TimeAxis.from_point_indices(len(keys))
    reducer = yield from scan_rows(partial(_EarliestTimeReducer, columns, keys, compute_keys))
    if len(reducer.times) < len(np.unique(keys)):
        return TimeAxis.from_point_indices(len(keys))
    starts, steps = np.array([reducer.times[key] for key in keys.tolist()]).T
    if not is_calendar:
        return TimeAxis("number", starts, steps)
    if reducer.zone:
        starts = Clock(int(SECOND), reducer.zone).to_local_times(starts.astype(np.int64)).astype(float)
    return TimeAxis("calendar", starts, steps)
