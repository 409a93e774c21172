"""Converts the time column of `to_series` to exact ticks, and ticks back to the column's type."""

from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import decode_array, get_validity_mask, to_arrow, to_float64, view_values
from duckclust.core import Array, InputError
from duckclust.core.time_zones import SECONDS_PER_DAY
from duckclust.core.zone_offsets import Clock
from duckclust.execution.call import format_value
from duckclust.execution.protocol import Table
from duckclust.execution.sql_types import get_fixed_point_domain, is_numeric_type
from duckclust.features.reading import is_text_array
from duckclust.ushapelets.grid_step import MAX_TICKS, GridStep
from duckclust.ushapelets.jobs.time_columns import read_native_ticks
from duckclust.ushapelets.jobs.time_text import DATE_ORDERS, parse_date, parse_times, select_date_order

MAX_TIME_MAGNITUDE = 1e300  # Keeps the difference of two times finite in float64.
MAX_SECONDS = 10**12  # From 1970: about 30,000 years, which leaves room in int64 microseconds for calendar arithmetic.
FLOAT32_EPSILON, FLOAT64_EPSILON = 2.0**-23, 2.0**-52

_ZONED_TYPES = ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS")
# The fields of _dc_resample_readings that hold a start time.
_START_TYPES = {
    "naive": pa.timestamp("us"),
    "naive_ns": pa.timestamp("ns"),
    "zoned": pa.timestamp("us", "UTC"),
    "zoned_ns": pa.timestamp("ns", "UTC"),
    "number": pa.string(),
}


def _select_rows(values: Array, is_valid: Array) -> Array:
    return values if is_valid.all() else values[is_valid]


class TimeProfile:
    """A reducer that finds what must be known before any time is converted."""

    def __init__(self) -> None:
        self.max_magnitude = 0.0  # In seconds from 1970, or in the column's numbers.
        self.has_nanoseconds = self.has_offsets = self.has_time_of_day = False
        self.dates: set[str] = set()  # The distinct date parts of text, other than those that Arrow parsed.

    def add(self, rows: pa.StructArray) -> None:
        self.add_times(rows.field(0))

    def add_times(self, times: pa.Array) -> int:
        """Returns how many of the times are not missing."""
        ticks_per_unit = 1.0
        if is_text_array(times):
            is_valid, microseconds, nanoseconds, has_offset = parse_times(decode_array(times), self._record_date)
            values, ticks_per_unit = _select_rows(microseconds, is_valid), 1e6
            self.has_nanoseconds |= bool(_select_rows(nanoseconds, is_valid).any())
            self.has_offsets |= bool(has_offset.any())
            self.has_time_of_day = self.has_time_of_day or bool((values % (SECONDS_PER_DAY * 10**6)).any())
        elif pa.types.is_temporal(times.type):
            ticks, is_valid, ticks_per_unit = read_native_ticks(times)
            values = _select_rows(ticks, is_valid)
            self.has_nanoseconds |= ticks_per_unit == 10**9 and bool((values // 1000 * 1000 != values).any())
        else:
            values = to_float64(times)
            values = _select_rows(values, np.isfinite(values))
        magnitude = max(float(values.max(initial=0)), -float(values.min(initial=0))) / ticks_per_unit
        self.max_magnitude = max(self.max_magnitude, magnitude)
        return len(values)

    def _record_date(self, text: str) -> int | None:
        day = next((day for order in DATE_ORDERS if (day := parse_date(text, order)) is not None), None)
        if day is not None:
            self.dates.add(text)
        return day

    def merge(self, other: Self) -> None:
        self.max_magnitude = max(self.max_magnitude, other.max_magnitude)
        self.has_nanoseconds |= other.has_nanoseconds
        self.has_offsets |= other.has_offsets
        self.has_time_of_day |= other.has_time_of_day
        self.dates |= other.dates


class TimeColumn(NamedTuple):
    sql_type: str  # Of start_time.
    clock: Clock
    max_magnitude: float
    decimal_scale: int | None = None  # A number is ticks / 10^decimal_scale. None for floating-point times.
    date_order: str = "ymd"

    @classmethod
    def from_profile(cls, profile: TimeProfile, sql_type: str, zone: str, date_order: str | None) -> Self:
        magnitude = profile.max_magnitude
        if is_numeric_type(sql_type):
            if magnitude > MAX_TIME_MAGNITUDE:
                raise InputError(
                    f"a time has magnitude {magnitude:g}, and the limit is {MAX_TIME_MAGNITUDE:g}; filter it out"
                )
            scale = domain.scale if (domain := get_fixed_point_domain(sql_type)) else 0
            is_exact = sql_type not in ("FLOAT", "DOUBLE") and max(magnitude, 1) * 10**scale < MAX_TICKS
            if domain and not is_exact and magnitude >= domain.maximum / 10**scale:  # It would round out of range.
                raise InputError(f"a time has magnitude {magnitude:g}, the limit of {sql_type}; filter it out")
            return cls(sql_type, Clock(1), magnitude, scale if is_exact else None)
        ticks_per_second = 10**9 if profile.has_nanoseconds else 10**6
        if magnitude > (limit := min(MAX_SECONDS, MAX_TICKS // ticks_per_second)):
            year = 365.25 * SECONDS_PER_DAY
            raise InputError(
                f"a time is {magnitude / year:,.0f} years from 1970, and the limit"
                f"{' with nanoseconds' * profile.has_nanoseconds} is {limit // year:,.0f}; filter it out"
            )
        if sql_type == "DATE" and profile.has_time_of_day:
            raise InputError("time_column mixes dates with timestamps; use read_csv with types, to make it a TIMESTAMP")
        reader_option = "timestampformat" if profile.has_time_of_day else "dateformat"
        clock = Clock(ticks_per_second, zone if sql_type in _ZONED_TYPES or profile.has_offsets else "UTC")
        return cls(sql_type, clock, magnitude, date_order=select_date_order(profile.dates, date_order, reader_option))

    @property
    def is_temporal(self) -> bool:
        return not is_numeric_type(self.sql_type)

    @property
    def precision(self) -> float:
        """The relative rounding error of a time."""
        if self.is_temporal or self.decimal_scale is not None:
            return 0.0
        return FLOAT32_EPSILON if self.sql_type == "FLOAT" else FLOAT64_EPSILON

    def read_ticks(self, times: pa.Array) -> tuple[Array, Array]:
        """Returns the ticks or numbers, and which of them are not missing."""
        ticks_per_second = self.clock.ticks_per_second
        if is_text_array(times):
            parsed = parse_times(decode_array(times), partial(parse_date, order=self.date_order))
            ticks = parsed.microseconds * (ticks_per_second // 10**6) + parsed.nanoseconds
            is_local = parsed.is_valid & ~parsed.has_offset
            ticks[is_local] = self.clock.to_instants(ticks[is_local])
            return ticks, parsed.is_valid
        if self.is_temporal:
            ticks, is_valid, native_rate = read_native_ticks(times)
            if native_rate > ticks_per_second:
                return ticks // round(native_rate / ticks_per_second), is_valid
            return ticks * round(ticks_per_second / native_rate), is_valid
        if self.decimal_scale is None:
            return (numbers := to_float64(times)), np.isfinite(numbers)
        times = decode_array(times)
        if pa.types.is_decimal128(times.type):
            times = times.view(pa.decimal128(38, 0))
        return view_values(times.cast(pa.int64())).copy(), get_validity_mask(times)

    def to_ticks(self, number: float | Decimal) -> float:
        """Converts a difference of numbers, to an int if it is a whole number of ticks."""
        if self.decimal_scale is None:
            return float(number)
        ticks = Decimal(str(number)).scaleb(self.decimal_scale)
        return int(ticks) if ticks < MAX_TICKS and ticks == int(ticks) else float(ticks)

    def format_step(self, step: GridStep) -> str:
        if step.unit == "number":
            return format_value(step.length / 10 ** (self.decimal_scale or 0)).removesuffix(".0")
        if step.unit == "months":
            return f"{step.length} months"
        microseconds, remainder = divmod(step.length, self.clock.ticks_per_second // 10**6)
        return f"{step.length} nanoseconds" if remainder else str(timedelta(microseconds=microseconds))

    def build_start_fields(self, ticks: Array) -> Table:
        """Returns the start times in the field that SQL selects for this type, and NULLs in the others."""
        fields = {name: pa.nulls(len(ticks), arrow_type) for name, arrow_type in _START_TYPES.items()}
        if not self.is_temporal:
            numbers = to_arrow(ticks)
            if self.decimal_scale:
                numbers = numbers.cast(pa.decimal128(38, 0)).view(pa.decimal128(38, self.decimal_scale))
            return fields | {"number": numbers.cast(pa.string())}
        is_zoned, is_nanoseconds = self.sql_type in _ZONED_TYPES, self.sql_type.endswith("_NS")
        ticks = ticks if is_zoned else self.clock.to_local_times(ticks)
        microseconds, nanoseconds = np.divmod(ticks, self.clock.ticks_per_second // 10**6)
        if is_nanoseconds and np.abs(microseconds).max(initial=0) >= 2**63 // 1000:
            raise InputError(f"a series would start outside the range of {self.sql_type}; cast time_column")
        name = ("zoned" if is_zoned else "naive") + "_ns" * is_nanoseconds
        starts = microseconds * 1000 + nanoseconds if is_nanoseconds else microseconds
        return fields | {name: to_arrow(starts).view(_START_TYPES[name])}

    def build_step_fields(self, step: GridStep | None, count: int) -> Table:
        """Returns `count` copies of the step. An INTERVAL cannot hold a fraction of a microsecond, which gives NULL."""
        months = days = microseconds = number = 0.0
        is_known = step is not None
        if step and step.unit == "number":
            number = step.length / 10 ** (self.decimal_scale or 0)
        elif step and step.unit == "months":
            months = step.length
        elif step and step.unit == "wall_clock" and not step.length % self.clock.ticks_per_day:
            days = step.length // self.clock.ticks_per_day
        elif step:
            microseconds, nanoseconds = divmod(step.length, self.clock.ticks_per_second // 10**6)
            is_known = not nanoseconds
        parts = {"months": int(months), "days": int(days), "microseconds": int(microseconds), "number": number}
        is_valid = np.full(count, is_known)
        return {f"step_{name}": to_arrow(np.full(count, value), is_valid) for name, value in parts.items()}
