"""Conversion between the values of a time column and tick indices.

A time is a number: microseconds since 1970 for dates and timestamps, the microseconds of a TIME or INTERVAL, the
unscaled value of an integer or decimal, or a float.
"""

import calendar
import math
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.time_zones import DAY, to_instant, to_local_time

SECOND = 1_000_000
MONTH = DAY * 146_097 // 4_800  # The Gregorian mean: 400 years have 146,097 days and 4,800 months.
MAX_TICKS = 2**62  # The sum or difference of two smaller values fits in int64.
MAX_FLOAT_TIMES = {"double": 1e140, "float": 1e38}  # Neither a time's square nor the end of its tick overflows.
# The default tick's precision bounds a horizon's error to about 0.1% of the first batch's time range.
MIN_DEFAULT_TICK_COUNT = 1000
MAX_DEFAULT_KEEP_TICKS = 5000  # Each tick within `keep` is a stored period, so this bounds the table's size.

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_DEFAULT_TICK_LENGTHS = (1, 1000, SECOND, 60 * SECOND, 3600 * SECOND, DAY)

type Time = Any  # int or float. An argument for an exact type can be a Fraction.


class Duration(NamedTuple):
    """A length of time. Months and days follow the calendar, as in DuckDB's intervals."""

    units: Time  # Microseconds, or the units of a numeric time column.
    days: int = 0
    months: int = 0

    @property
    def length(self) -> Time:
        """The nominal length in units, with days of 24 hours and months of mean length."""
        return self.units + self.days * DAY + self.months * MONTH


class TimeType(NamedTuple):
    """The type of a time column, and the arithmetic on its values."""

    category: str  # 'timestamp', 'zoned', 'time', 'interval', 'exact' (integers and decimals), 'double' or 'float'
    resolution: int = 1  # The smallest difference that the column's type can represent.
    decimal_scale: int = 0  # The number of fractional digits of a DECIMAL.
    zone: str = "UTC"
    uses_zoneinfo: bool = False  # A grid from format 1, whose stored periods follow zoneinfo's rules for `zone`.

    @property
    def is_temporal(self) -> bool:
        return self.has_dates or self.category in ("time", "interval")

    @property
    def has_dates(self) -> bool:
        return self.category in ("timestamp", "zoned")

    @property
    def is_float(self) -> bool:
        return self.category in ("double", "float")

    def format_time(self, time: Time) -> str:
        """Returns `time` as a string that DuckDB can cast to the column's type."""
        if self.has_dates:
            timestamp = np.datetime64(time, "us")
            text = str(np.datetime_as_string(timestamp, "s" if time % SECOND == 0 else "us")).replace("T", " ")
            return text + "+00" if self.category == "zoned" else text.removesuffix(" 00:00:00")
        if self.is_temporal:
            seconds, microseconds = divmod(abs(time), SECOND)
            text = f"{'-' * (time < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
            return f"{text}.{microseconds:06}" if microseconds else text
        if self.is_float:
            return repr(time)
        return f"{(Decimal(int(time.numerator)) / int(time.denominator)).scaleb(-self.decimal_scale):f}"

    def format_duration(self, duration: Duration) -> str:
        if not self.is_temporal:
            return self.format_time(duration.units)
        parts = {"months": duration.months, "days": duration.days, "seconds": Decimal(duration.units) / SECOND}
        return " ".join(f"{count} {unit}" for unit, count in parts.items() if count)

    def to_feature_values(self, times: Array) -> Array:
        """Returns `times` in the units of cluster features: seconds since 1970, or a numeric column's values."""
        return times / (SECOND if self.is_temporal else 10.0**self.decimal_scale)

    def add_duration(self, time: Time, duration: Duration, count: int, *, from_midnight: bool = False) -> Time:
        """Returns `time + count * duration`. With `from_midnight`, days and months start at 00:00 of `time`'s date."""
        if duration.months or (duration.days and self.category == "zoned"):
            local = self._to_local_midnight(time) if from_midnight else self._to_local_datetime(time)
            year, month = divmod(local.year * 12 + local.month - 1 + count * duration.months, 12)
            if not 1 < year + count * duration.days / 365 < 9998:  # Outside the range of `datetime`.
                return time + count * duration.length
            day = min(local.day, calendar.monthrange(year, month + 1)[1])
            shifted = local.replace(year, month + 1, day) + timedelta(count * duration.days)
            return self._from_local_datetime(shifted) + count * duration.units
        return time + count * duration.length

    def floor_to_tick(self, time: Time, tick: Duration) -> Time:
        """Returns `time` rounded down to a multiple of `tick`, aligned to local midnight, Monday or January."""
        if not self.has_dates:
            return time // tick.length * tick.length
        midnight = self._to_local_midnight(time)
        if tick.months:
            month = midnight.month - (midnight.month - 1) % tick.months
            return self._from_local_datetime(midnight.replace(month=month, day=1))
        if tick.days:
            return self._from_local_datetime(midnight - timedelta(0 if tick.days % 7 else midnight.weekday()))
        return time - (time - self._from_local_datetime(midnight)) % tick.units

    def compute_min_float_tick(self, *times: Time) -> float:
        """Returns the shortest tick whose boundaries are distinct floats at the magnitude of `times`."""
        largest, limit = max(times, key=abs), MAX_FLOAT_TIMES[self.category]
        if abs(largest) > limit:
            raise InputError(f"the time {largest:g} is too large, as the limit is {limit:g}; filter it out")
        # Two float32 ulps or eight float64 ulps, so that rounded boundaries stay distinct.
        return math.ulp(largest) * (2**30 if self.category == "float" else 8)

    def choose_default_tick(self, min_time: Time, present_time: Time, max_time: Time, keep_length: Time) -> Duration:
        """Returns the longest round tick that fits MIN_DEFAULT_TICK_COUNT times between `min_time` and the present.

        It is longer where `keep_length` would otherwise exceed MAX_DEFAULT_KEEP_TICKS.
        """
        lengths: list[Time]
        if self.is_temporal:
            lengths = [length for length in _DEFAULT_TICK_LENGTHS if length >= self.resolution]
        elif self.is_float:
            min_length = 2 * self.compute_min_float_tick(min_time, max_time)  # Later times may be twice as large.
            lengths = [10.0**power for power in range(-12, 140) if 10.0**power >= min_length]
        else:
            lengths = [10**power for power in range(19)]
        fallback_length = SECOND if self.is_temporal else 10**self.decimal_scale
        target_length = (present_time - min_time or max_time - min_time) / MIN_DEFAULT_TICK_COUNT or fallback_length
        lengths = [length for length in lengths if length * MAX_DEFAULT_KEEP_TICKS >= keep_length] or lengths[-1:]
        length = max((length for length in lengths if length <= target_length), default=lengths[0])
        return Duration(0, days=1) if self.is_temporal and length == DAY else Duration(length)

    def _to_local_datetime(self, time: int) -> datetime:
        try:
            utc_datetime = (_EPOCH + time * _MICROSECOND).replace(tzinfo=UTC)
            if self.uses_zoneinfo:
                return utc_datetime.astimezone(ZoneInfo(self.zone)).replace(tzinfo=None)
            return _EPOCH + to_local_time(time, self.zone) * _MICROSECOND
        except OverflowError:
            raise InputError(
                f"the time {self.format_time(time)} is outside the years 1 to 9999; filter it out"
            ) from None

    def _to_local_midnight(self, time: int) -> datetime:
        return self._to_local_datetime(time).replace(hour=0, minute=0, second=0, microsecond=0, fold=0)

    def _from_local_datetime(self, local: datetime) -> int:
        if self.uses_zoneinfo:
            return (local.replace(tzinfo=ZoneInfo(self.zone)) - _EPOCH.replace(tzinfo=UTC)) // _MICROSECOND
        return to_instant((local - _EPOCH) // _MICROSECOND, self.zone)


class TimeGrid(NamedTuple):
    """Tick i covers the half-open interval from `get_tick_start(i)` to `get_tick_start(i + 1)`."""

    time_type: TimeType
    origin: Time
    tick: Duration

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> TimeGrid:
        axis, tick = stored["axis"], stored["tick"]
        uses_zoneinfo = axis.get("zoneinfo", axis["zone"] != "UTC")  # Format 1 has no such key.
        time_type = TimeType(axis["kind"], axis["step"], axis["digits"], axis["zone"], uses_zoneinfo)
        return cls(time_type, stored["origin"], Duration(tick["units"], tick["days"], tick["months"]))

    def to_json(self) -> dict[str, Any]:
        category, resolution, decimal_scale, zone, uses_zoneinfo = self.time_type
        return {
            "axis": {
                "kind": category,
                "step": resolution,
                "digits": decimal_scale,
                "zone": zone,
                "zoneinfo": uses_zoneinfo,
            },
            "origin": self.origin,
            "tick": {"units": self.tick.units, "days": self.tick.days, "months": self.tick.months},
        }

    @property
    def _has_calendar_ticks(self) -> bool:
        return bool(self.tick.months or (self.tick.days and self.time_type.category == "zoned"))

    def get_tick_starts(self, ticks: Array) -> Array:
        """Returns the time at which each of the tick indices `ticks` starts."""
        if self._has_calendar_ticks:
            distinct, inverse = np.unique(ticks, return_inverse=True)
            # The origin is later than 00:00 if daylight saving skipped that midnight.
            from_midnight = not self.time_type.uses_zoneinfo
            times = [
                self.time_type.add_duration(self.origin, self.tick, i, from_midnight=from_midnight)
                for i in distinct.tolist()
            ]
            return np.array(times, np.int64)[inverse]
        starts = self.origin + ticks * self.tick.length
        if not self.time_type.is_float:
            return starts
        # Without rounding, 3 * 0.1 would differ from the literal 0.3.
        starts = starts.round(max(-int(Decimal(repr(self.tick.units)).as_tuple().exponent), 0))
        return starts.astype(np.float32).astype(np.float64) if self.time_type.category == "float" else starts

    def get_tick_start(self, tick: int) -> Time:
        return self.get_tick_starts(np.array([tick])).item()

    def to_ticks(self, times: Array) -> Array:
        """Returns the index of the tick that contains each of `times`."""
        ticks = ((times - self.origin) // self.tick.length).astype(np.int64)
        # The quotient can be off by one, or by two in a zone that has moved across the date line.
        if self._has_calendar_ticks:
            candidates = np.unique(np.unique(ticks)[:, None] + np.arange(-2, 3))
            return candidates[np.searchsorted(self.get_tick_starts(candidates), times, "right") - 1]
        if self.time_type.is_float:
            ticks -= times < self.get_tick_starts(ticks)
            ticks += times >= self.get_tick_starts(ticks + 1)
        return ticks

    def to_tick(self, time: Time) -> int:
        self.require_in_range(time)
        return self.to_ticks(np.array([time if self.time_type.is_float else math.floor(time)])).item()

    def require_in_range(self, time: Time) -> None:
        """Raises InputError if tick arithmetic at `time` would overflow or lose precision."""
        if self.time_type.is_float:
            is_in_range = self.tick.units >= self.time_type.compute_min_float_tick(time, self.origin)
        else:
            is_in_range = max(abs(time - self.origin), abs(time)) + self.tick.length < MAX_TICKS
        if not is_in_range:
            raise InputError(
                f"the time {self.time_type.format_time(time)} is too large for a tick of "
                f"{self.time_type.format_duration(self.tick)}; filter it out, or fit with a longer tick"
            )
