"""The step of a regular time grid: its calendar arithmetic, and its inference from readings.

Times are int64 ticks below MAX_TICKS in magnitude, or float64 numbers.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.zone_offsets import Clock

MAX_TICKS = 2**62 - 2**55  # The difference of two times, each shifted by up to a year of nanoseconds, fits in int64.
BUCKET_ORIGIN_DAY = 10_959  # Monday 2000-01-03, the origin of DuckDB's time_bucket.
BUCKET_ORIGIN_MONTH = 360  # 2000-01, its origin for steps in months.
MAX_DISTINCT_INTERVALS = 1000  # Bounds the memory of inference; the smallest intervals determine the step.
STEP_TOLERANCE = 1e-6  # In steps: how far a floating-point interval may be from a multiple of the inferred step.
MIN_MONTH_DAYS = 28

type Unit = Literal["months", "wall_clock", "elapsed", "number"]


def _to_months(local_times: Array, clock: Clock) -> Array:
    return (local_times // clock.ticks_per_day).view("datetime64[D]").astype("datetime64[M]").view(np.int64)


def _get_month_starts(months: Array, clock: Clock) -> Array:
    return months.view("datetime64[M]").astype("datetime64[D]").view(np.int64) * clock.ticks_per_day


class GridStep(NamedTuple):
    """A step's *coordinates* are local times if it follows the calendar, and otherwise the times themselves."""

    unit: Unit
    length: float  # In months or ticks. An int wherever it is a whole number of int64 ticks.
    clock: Clock
    precision: float = 0.0  # The relative precision of floating-point times.
    is_inferred: bool = False  # If so, every reading is on a grid point.

    @property
    def follows_calendar(self) -> bool:
        return self.unit in ("months", "wall_clock")

    def to_coordinates(self, times: Array) -> Array:
        return self.clock.to_local_times(times) if self.follows_calendar else times

    def to_times(self, coordinates: Array) -> Array:
        return self.clock.to_instants(coordinates) if self.follows_calendar else coordinates

    def floor_times(self, times: Array) -> Array:
        """Returns the coordinate at which the step that contains each time begins. Numbers count from 0."""
        if self.unit == "number":
            return self.compute_step_indices(times, np.zeros_like(times)) * self.length
        local_times = self.clock.to_local_times(times)
        if self.unit == "months":
            months = _to_months(local_times, self.clock)
            return _get_month_starts(months - (months - BUCKET_ORIGIN_MONTH) % self.length, self.clock)
        remainders = (local_times - BUCKET_ORIGIN_DAY * self.clock.ticks_per_day) % self.length
        return (local_times if self.follows_calendar else times) - remainders

    def add_steps(self, origins: Array, step_counts: Array) -> Array:
        if self.unit != "months":
            return origins + step_counts * self.length
        return self._move_to_months(origins, _to_months(origins, self.clock) + step_counts * self.length)

    def _move_to_months(self, origins: Array, months: Array) -> Array:
        """Keeps each origin's day and time, except that a day past the end of its month becomes the last day."""
        day = self.clock.ticks_per_day
        days, time_of_day = np.divmod(origins - _get_month_starts(_to_months(origins, self.clock), self.clock), day)
        last_days = _get_month_starts(months + 1, self.clock) - day
        return np.minimum(_get_month_starts(months, self.clock) + days * day, last_days) + time_of_day

    @np.errstate(over="ignore")
    def compute_step_indices(self, coordinates: Array, origins: Array) -> Array:
        """Returns the number of whole steps from each origin to its coordinate."""
        if self.unit == "months":
            months = _to_months(coordinates, self.clock)
            if not self.is_inferred:
                months = months - (coordinates < self._move_to_months(origins, months))
            return (months - _to_months(origins, self.clock)) // self.length
        if isinstance(self.length, int):
            return (coordinates - origins) // self.length
        # Without a tolerance, 0.3 // 0.1 is 2.
        tolerance = self.precision * np.maximum(abs(coordinates), abs(origins)) + 1e-9 * self.length
        indices = np.floor((coordinates - origins + np.minimum(tolerance, self.length / 2)) / self.length)
        return indices.clip(-MAX_TICKS, MAX_TICKS).astype(np.int64)


def _sort_readings(ids: Array, times: Array) -> tuple[Array, Array]:
    if times.dtype.kind == "i":
        earliest = int(times.min())
        time_bits = (int(times.max()) - earliest).bit_length()
        if time_bits + int(ids.max()).bit_length() < 64:  # Sorting packed keys is ten times as fast as lexsort.
            keys = ids << time_bits
            keys |= times - earliest
            keys.sort()
            return keys >> time_bits, (keys & ((1 << time_bits) - 1)) + earliest
    order = np.lexsort([times, ids])
    return ids[order], times[order]


def _find_smallest_distinct(intervals: Array) -> Array:
    # Most intervals repeat the one before, and so need no sorting.
    return np.union1d(intervals[:1], intervals[1:][intervals[1:] != intervals[:-1]])[:MAX_DISTINCT_INTERVALS]


def measure_intervals(ids: Array, times: Array, clock: Clock, is_temporal: bool) -> dict[Unit, Array]:
    """Returns the smallest distinct intervals between consecutive readings of an id, in each unit."""
    if not len(ids):
        return {}
    ids, times = _sort_readings(ids, times)
    is_interval = (ids[1:] == ids[:-1]) & (times[1:] > times[:-1])

    def measure_unit(coordinates: Array) -> Array:
        return _find_smallest_distinct(np.diff(coordinates)[is_interval])

    if not len(elapsed := measure_unit(times)):
        return {}
    if not is_temporal:
        return {"number": elapsed}
    local_times = clock.to_local_times(times)
    wall_clock = elapsed if local_times is times else measure_unit(local_times)
    may_be_monthly = wall_clock[0] >= MIN_MONTH_DAYS * clock.ticks_per_day
    months = measure_unit(_to_months(local_times, clock)) if may_be_monthly else np.zeros(1, np.int64)
    return {"elapsed": elapsed, "wall_clock": wall_clock, "months": months}


@np.errstate(over="ignore", invalid="ignore")
def _fit_step_length(intervals: Array, max_error: float) -> tuple[float, Array]:
    """Returns the smallest interval, and the intervals that are not multiples of it."""
    if intervals.dtype.kind == "i":
        return int(intervals[0]), intervals[intervals % intervals[0] != 0]
    # The decimal with the fewest digits that is within the rounding error: 0.1, not 0.09999999999999432.
    roundings = (float(f"{intervals[0]:.{digits}e}") for digits in range(17))
    length = next(rounded for rounded in roundings if abs(rounded - intervals[0]) <= max_error)
    multiples = intervals / length
    return length, intervals[abs(multiples - multiples.round()) > STEP_TOLERANCE + max_error / length * multiples]


def infer_step(
    parts: Sequence[dict[Unit, Array]],
    clock: Clock,
    precision: float,
    max_magnitude: float,
    allows_wall_clock_hours: bool,
    format_step: Callable[[GridStep], str],
) -> GridStep | None:
    """Returns the smallest interval in `parts`, or None if there is none. All others must be multiples of it."""
    if not (parts := [part for part in parts if part]):
        return None
    intervals = {unit: _find_smallest_distinct(np.concatenate([part[unit] for part in parts])) for unit in parts[0]}
    units: list[Unit] = ["number"]
    if "number" not in intervals:
        wall_clock, day = intervals["wall_clock"], clock.ticks_per_day
        if wall_clock[0] <= 0 or (wall_clock % day).any():
            intervals["wall_clock"] = wall_clock[wall_clock > 0]
            units = ["elapsed", "wall_clock"] if allows_wall_clock_hours and wall_clock[-1] > 0 else ["elapsed"]
        else:
            units = ["months" if intervals["months"][0] and (wall_clock % (7 * day)).any() else "wall_clock"]
    for unit in units:
        length, uneven_intervals = _fit_step_length(intervals[unit], 2 * precision * max_magnitude)
        step = GridStep(unit, length, clock, 4 * max(precision, 1e-15), is_inferred=True)
        if not len(uneven_intervals):
            return step
    raise InputError(
        f"the readings are not evenly spaced: some are {format_step(step)} apart, and others "
        f"{format_step(step._replace(length=uneven_intervals[0].item()))}; "
        f"set step, as in step := {'10' if unit == 'number' else 'INTERVAL 1 HOUR'}"
    )
