"""Selection of the stored periods that best match a requested horizon."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array, InputError
from duckclust.streams.time_grid import Duration, Time, TimeGrid

FLOAT_TICK_TOLERANCE = 1e-6  # As a fraction of a tick. Ignores the rounding error of `as_of - horizon`.


class Window(NamedTuple):
    """The ticks `start <= tick < end`. Both ends are boundaries: ticks whose start is not inside a period."""

    start: int
    end: int


class Timeline(NamedTuple):
    """The stored periods, in ticks and in ascending order. The gaps between them contain no rows."""

    time_grid: TimeGrid
    starts: Array
    ends: Array
    latest_time: Time  # The time of the latest row.
    as_of_time: Time  # The same without rows from a wrong clock.

    def _count_past_periods(self) -> int:
        return int(np.searchsorted(self.starts, self.time_grid.to_tick(self.as_of_time), "right"))

    def get_default_as_of(self, horizon: Duration | None) -> Time:
        """Returns the end of the clock's latest period. Without a horizon, the window covers all rows."""
        period_count = len(self.ends) if horizon is None else self._count_past_periods()
        return self.time_grid.get_tick_start(int(self.ends[period_count - 1]))

    def _is_after_latest_row(self, time: Time) -> bool:
        """Ignores the periods of a wrong clock, unless `time` is after the start of the first one."""
        past_count = self._count_past_periods()
        is_past = past_count < len(self.starts) and time <= self.time_grid.get_tick_start(int(self.starts[past_count]))
        return time > (self.as_of_time if is_past else self.latest_time)

    def find_window(self, horizon: Duration | None, as_of: Time, tolerance: float) -> Window:
        """Returns the stored window nearest to the `horizon` that ends at `as_of`.

        As in the paper, it prefers the last start that covers the horizon. Raises InputError if either end differs
        from the requested one by more than `tolerance` times the horizon.
        """
        first_time = self.time_grid.get_tick_start(int(self.starts[0]))
        if as_of <= first_time:
            return Window(int(self.starts[0]), int(self.starts[0]))
        time_type = self.time_grid.time_type
        start_time = first_time if horizon is None else time_type.add_duration(as_of, horizon, -1)
        max_error = tolerance * (as_of - start_time)
        start_time = max(start_time, first_time)

        ends = self._find_enclosing_boundaries(as_of)
        # After the latest row, a later end includes no additional rows.
        is_after_rows = self._is_after_latest_row(as_of)
        end = ends[1] if is_after_rows else min(ends, key=lambda tick: self._compute_error(tick, as_of))
        starts = self._find_enclosing_boundaries(start_time)
        is_rounded_down = self._compute_error(starts[0], start_time) <= max_error or starts[1] >= end
        start = starts[0] if is_rounded_down else min(starts, key=lambda tick: self._compute_error(tick, start_time))
        is_empty = np.searchsorted(self.starts, start) == np.searchsorted(self.starts, end)
        if start >= end or (is_empty and self._compute_error(start, start_time) > max_error):
            start, end = starts[0], ends[1]
        end_error = 0 if is_after_rows else self._compute_error(end, as_of)
        if max(self._compute_error(start, start_time), end_error) > max_error:
            requested = " to ".join(map(time_type.format_time, (start_time, as_of)))
            stored = " to ".join(time_type.format_time(self.time_grid.get_tick_start(tick)) for tick in (start, end))
            raise InputError(
                f"no stored window is within tolerance of {requested}; the nearest is {stored}. Request that window, "
                f"raise tolerance (now {tolerance:g} of the horizon), or fit with a longer keep or a shorter tick"
            )
        return Window(start, end)

    def _compute_error(self, tick: int, time: Time) -> Time:
        """Returns the absolute difference between `time` and the start of `tick`."""
        error = abs(self.time_grid.get_tick_start(tick) - time)
        is_negligible = self.time_grid.time_type.is_float and error < FLOAT_TICK_TOLERANCE * self.time_grid.tick.units
        return 0 if is_negligible else error

    def _find_enclosing_boundaries(self, time: Time) -> tuple[int, int]:
        """Returns the last boundary at or before `time`, and the first at or after it."""
        lower = self.time_grid.to_tick(time)
        lower += self._compute_error(lower + 1, time) == 0
        upper = lower + (self._compute_error(lower, time) > 0)
        period = int(np.searchsorted(self.starts, lower, "right")) - 1
        if period >= 0 and upper > self.starts[period] and lower < self.ends[period]:
            return int(self.starts[period]), int(self.ends[period])
        return lower, upper
