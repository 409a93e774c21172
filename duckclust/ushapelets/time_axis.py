"""Words for the lengths and positions of windows: in calendar time, in a numeric time's units, or in points."""

import calendar
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.time_zones import SECONDS_PER_DAY
from duckclust.ushapelets.events import MAX_RANGE_FRACTION

SECOND = 1e6  # Calendar times are in microseconds.
MINUTE, HOUR, DAY, WEEK = 60 * SECOND, 3600 * SECOND, SECONDS_PER_DAY * SECOND, 604_800 * SECOND
YEAR = 365.2425 * DAY
MONTH = YEAR / 12
UNITS = {
    "year": YEAR, "month": MONTH, "week": WEEK, "day": DAY, "hour": HOUR, "minute": MINUTE, "second": SECOND,
    "millisecond": 1e3, "microsecond": 1.0,
}  # fmt: skip
WEEKDAYS = ("Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday")  # From 1970-01-01.
MONTHS = tuple(month.name.title() for month in calendar.Month)  # calendar.month_name follows the locale.
RANGE_QUANTILES = (0.1, 0.5, 0.9)  # A stated range covers four fifths of the series.
MAX_DURATION_RATIO = 1.8  # Durations that differ by more are stated as a range.
CALENDAR_TOLERANCE = 0.03  # A period this close to a day, a week or a year is that period.


def format_number(value: float, digit_count: int = 2) -> str:
    rounded = float(f"{value:.{digit_count}g}")
    return f"{rounded:,.0f}" if 100 <= abs(rounded) < 1e12 else f"{rounded:.12g}"


class _Clock(NamedTuple):
    """One way to state a time."""

    times: Array
    period: float  # Infinite for a clock that does not wrap.
    format_time: Callable[[float], str]


class Timing(NamedTuple):
    earliest: str
    median: str
    latest: str
    range_width: float  # In points.


class TimeAxis(NamedTuple):
    """Point i of a series is at `start + i * step`. A month is a twelfth of a mean year."""

    kind: Literal["calendar", "number", "point"]
    starts: Array
    steps: Array

    @classmethod
    def from_point_indices(cls, series_count: int) -> TimeAxis:
        return cls("point", np.ones(series_count), np.ones(series_count))

    def take(self, rows: Array) -> TimeAxis:
        return TimeAxis(self.kind, self.starts[rows], self.steps[rows])

    def format_duration(self, point_counts: Array) -> str:
        """Returns the median duration, or a range if the series differ."""
        low, median, high = np.quantile(point_counts * self.steps, RANGE_QUANTILES, method="nearest")
        is_range = high > MAX_DURATION_RATIO * low and high - low > 2 * np.median(self.steps)
        name, unit = ("point" if self.kind == "point" else "time unit"), 1.0
        if self.kind == "calendar":
            tolerance = 0 if is_range else 0.02  # Prefers "1 day" to "24 hours".
            units = (item for item in UNITS.items() if median >= 2 * item[1] or abs(median / item[1] - 1) < tolerance)
            name, unit = next(units, ("microsecond", 1.0))

        def format_count(duration: float) -> str:
            return format_number(duration / unit, 3 if duration >= 100 * unit else 2)

        if is_range:
            return f"{format_count(low)} to {format_count(high)} {name}s"
        return f"{format_count(median)} {name}{'s' * (format_count(median) != '1')}"

    def find_timing(self, indices: Array, lengths: Array, is_cyclic: bool = False) -> Timing | None:
        """Returns when the points at `indices` occur, by the first clock on which the series agree, if any.

        `lengths` are those of the series, or with `is_cyclic` the periods of a cycle.
        """
        duration, step = float(np.median(lengths * self.steps)), float(np.median(self.steps))
        for times, period, format_time in self._list_clocks(indices * self.steps, duration, step, is_cyclic):
            if period < np.inf:  # Unwraps the times around their circular mean.
                mean = np.angle(np.exp(2j * np.pi * (times % period) / period).sum()) / (2 * np.pi) * period
                times = (times - mean + period / 2) % period + mean - period / 2
            low, median, high = np.quantile(times, RANGE_QUANTILES, method="nearest")
            if high - low <= MAX_RANGE_FRACTION * min(period, duration):
                earliest, middle, latest = (
                    format_time(time % period if period < np.inf else time) for time in (low, median, high)
                )
                return Timing(earliest, middle, latest, (high - low) / step)
        return None

    def _list_clocks(self, offsets: Array, duration: float, step: float, is_cyclic: bool) -> list[_Clock]:
        """Returns the clocks that can state a time within `duration`, in order of preference."""
        times, period = self.starts + offsets, duration if is_cyclic else np.inf
        relative = _Clock(offsets, period, partial(self._format_offset, step, is_cyclic))
        if self.kind == "point" or (is_cyclic and self.kind == "number"):
            return [relative]
        if self.kind == "number":
            return [_Clock(times, np.inf, lambda time: f"time {round(time, 1 - int(np.log10(step))):.15g}"), relative]
        if step >= MONTH:  # Mean months drift by up to three days from the calendar's.
            times = times + 4 * DAY
        cyclic = [
            _Clock(times, DAY, lambda time: _format_instant(step, duration, time).partition(" ")[2]),
            _Clock(times, WEEK, partial(_format_time_of_week, step)),
            _Clock(times, YEAR, partial(_format_time_of_year, step)),
        ]
        cyclic = [clock for clock in cyclic if step <= clock.period / 4]
        matching = [clock for clock in cyclic if abs(duration / clock.period - 1) <= CALENDAR_TOLERANCE]
        if is_cyclic:
            divides_day = duration < DAY and abs(DAY / duration - round(DAY / duration)) < 1e-6
            return [cyclic[0]._replace(period=duration)] if divides_day else [*matching, relative]
        if duration <= DAY + HOUR:  # A daylight-saving day can have 25 hours.
            return [*cyclic[:1], relative]
        absolute = _Clock(times, np.inf, partial(_format_instant, step, duration))
        return [*matching, absolute, *(clock for clock in cyclic[::-1] if clock.period <= 2 * duration), relative]

    def _format_offset(self, step: float, is_cyclic: bool, offset: float) -> str:
        if self.kind == "point":
            return f"point {int(offset + 0.5) + 1:,}"
        duration = TimeAxis(self.kind, np.zeros(1), np.array([step])).format_duration(np.round([offset / step]))
        return f"{duration} into the {'cycle' if is_cyclic else 'series'}" if offset >= step / 2 else "the start"


def _format_instant(step: float, duration: float, time: float) -> str:
    """Returns an ISO date and time, to a precision that suits the series' step and duration."""
    resolution = max(step, duration / 200)
    limits = {"Y": YEAR / 2, "M": 20 * DAY, "D": DAY, "m": MINUTE / 2, "s": SECOND / 2, "ms": 500, "us": 0}
    unit = next(unit for unit, limit in limits.items() if resolution >= limit)
    return str(np.datetime64(round(time), "us").astype(f"datetime64[{unit}]")).replace("T", " ")


def _format_time_of_week(step: float, time: float) -> str:
    weekday = WEEKDAYS[int(time // DAY) % 7]
    return weekday if step >= DAY else f"{weekday} {_format_instant(step, 0, time).partition(' ')[2]}"


def _format_time_of_year(step: float, time: float) -> str:
    date = np.datetime64(round(time), "us").item()
    return MONTHS[date.month - 1] if step >= WEEK else f"{date.day} {MONTHS[date.month - 1]}"
