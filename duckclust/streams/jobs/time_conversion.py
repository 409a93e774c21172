"""Conversion of time columns and time arguments to the numbers of `streams.time_grid`, and back."""

import re
from decimal import Decimal, InvalidOperation
from fractions import Fraction

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import decode_array, get_validity_mask, to_arrow, to_float64, view_values
from duckclust.core import Array, InputError
from duckclust.core.time_zones import parse_instant, to_local_time
from duckclust.execution.call import Call
from duckclust.execution.sql_types import is_numeric_type
from duckclust.streams.time_grid import DAY, MAX_FLOAT_TIMES, MAX_TICKS, SECOND, Duration, Time, TimeGrid, TimeType

_TIME_TYPES = {
    "DATE": TimeType("timestamp", DAY),
    "TIMESTAMP_S": TimeType("timestamp", SECOND),
    "TIMESTAMP_MS": TimeType("timestamp", 1000),
    "TIMESTAMP": TimeType("timestamp"),
    "TIMESTAMP_NS": TimeType("timestamp"),
    "TIMESTAMP WITH TIME ZONE": TimeType("zoned"),
    "TIMESTAMPTZ_NS": TimeType("zoned"),
    "TIME": TimeType("time"),
    "TIME_NS": TimeType("time"),
    "INTERVAL": TimeType("interval"),
    "DOUBLE": TimeType("double"),
    "FLOAT": TimeType("float"),
}
_MICROSECONDS_PER_UNIT = {"s": SECOND, "ms": 1000, "us": 1}
_INTERVAL_DTYPE = np.dtype([("months", np.int32), ("days", np.int32), ("nanoseconds", np.int64)])
_INTERVAL_MONTH_DAYS = 30  # As in DuckDB's comparison of intervals.


def get_time_type(call: Call, column: str) -> TimeType:
    """Returns the TimeType of the source's `column`. Raises InputError for an unsupported SQL type."""
    call.require_type(
        [column],
        lambda sql_type: sql_type in _TIME_TYPES or (is_numeric_type(sql_type) and sql_type != "BOOLEAN"),
        "a timestamp, date, TIME, INTERVAL or number",
    )
    if (sql_type := call.column_types[column]) not in _TIME_TYPES:
        decimal_match = re.fullmatch(r"DECIMAL\(\d+, ?(\d+)\)", sql_type)
        return TimeType("exact", decimal_scale=int(decimal_match[1]) if decimal_match else 0)
    return _TIME_TYPES[sql_type]


def apply_time_zone(time_type: TimeType, zone: str) -> TimeType:
    """Returns `time_type` with `zone` if it is a TIMESTAMPTZ, or else unchanged."""
    return time_type._replace(zone=zone) if time_type.category == "zoned" else time_type


def require_time_type(call: Call, column: str, expected: TimeType) -> None:
    """Raises InputError unless `column` has the `expected` type. Any numeric type is valid for a float type."""
    actual = get_time_type(call, column)
    is_same = (actual.category, actual.decimal_scale) == (expected.category, expected.decimal_scale)
    if not is_same and (actual.is_temporal or not expected.is_float):
        raise InputError(
            f'column "{column}" is {call.column_types[column]}; cast it to the type of the snapshots\' periods'
        )


def read_times(array: pa.Array, time_type: TimeType) -> tuple[Array, Array]:
    """Returns the times as numbers, and a mask of those that are neither NULL nor infinite."""
    array = decode_array(array)
    if time_type.is_float:
        times = to_float64(array) + 0.0  # Converts -0.0 to 0.0, so that both have the same hash.
        return times, np.isfinite(times)
    arrow_type, is_valid = array.type, get_validity_mask(array)
    if pa.types.is_date32(arrow_type) or pa.types.is_timestamp(arrow_type) or pa.types.is_time64(arrow_type):
        counts = view_values(array.view(pa.int32() if pa.types.is_date32(arrow_type) else pa.int64()))
        is_valid = is_valid & (np.abs(counts) < np.iinfo(counts.dtype).max)  # DuckDB's encoding of infinity.
        unit = getattr(arrow_type, "unit", "")
        return (counts // 1000 if unit == "ns" else counts * np.int64(_MICROSECONDS_PER_UNIT.get(unit, DAY))), is_valid
    if pa.types.is_interval(arrow_type):
        parts = np.frombuffer(array.buffers()[1], _INTERVAL_DTYPE, len(array), 16 * array.offset)
        days = parts["months"].astype(np.int64) * _INTERVAL_MONTH_DAYS + parts["days"]
        if (is_valid & (np.abs(days) > MAX_TICKS // DAY)).any():
            raise InputError(f"a time is an interval of more than {MAX_TICKS // DAY:,} days; filter it out")
        return days * DAY + parts["nanoseconds"] // 1000, is_valid
    if pa.types.is_signed_integer(arrow_type):
        return view_values(array).astype(np.int64), is_valid
    decimals = array.cast(pa.decimal128(38, time_type.decimal_scale))
    words = np.frombuffer(decimals.buffers()[1], np.int64, 2 * len(decimals), 16 * decimals.offset)
    low_words, high_words = words.reshape(-1, 2).T
    if (is_valid & (high_words != low_words >> 63)).any():
        raise InputError("a time has more than 18 digits; cast the time column to DOUBLE, or to a narrower DECIMAL")
    return low_words.copy(), is_valid


def format_tick_starts(time_grid: TimeGrid, ticks: Array) -> pa.Array:
    """Returns the start time of each tick as a string, which the macro casts to the time column's type."""
    distinct, inverse = np.unique(ticks, return_inverse=True)
    texts = [time_grid.time_type.format_time(time) for time in time_grid.get_tick_starts(distinct).tolist()]
    return to_arrow(texts).take(to_arrow(inverse))


def read_duration_argument(call: Call, name: str, time_type: TimeType) -> Duration | None:
    """Returns the argument `name`, as encoded by `_dc_encode_duration`, or None if it is NULL."""
    if (text := call.arguments[name]["text"]) is None:
        return None
    number, interval = _parse_number(text, time_type), call.arguments[name]["interval"]
    if time_type.is_temporal:
        if number is not None or interval is None:
            raise InputError(
                f"{name} must be an interval, such as INTERVAL 1 HOUR, to match the time column, not {text}"
            )
        duration = Duration(interval.nanoseconds // 1000, interval.days, interval.months)
        if not time_type.has_dates:
            duration = Duration(_to_microseconds(interval))
    elif number is None:
        raise InputError(f"{name} must be a number to match the time column, not {text}")
    else:
        duration = Duration(number)
    if duration.length < 0 or (duration.length == 0 and name != "keep"):
        raise InputError(f"{name} must be above 0, not {text}")
    return duration


def read_tick_argument(call: Call, time_type: TimeType) -> Duration | None:
    if (tick := read_duration_argument(call, "tick", time_type)) is None:
        return None
    text, max_length = call.arguments["tick"]["text"], MAX_FLOAT_TIMES.get(time_type.category, MAX_TICKS)
    if tick.length >= max_length or (not time_type.is_float and tick.units % time_type.resolution):
        raise InputError(f"the time column's type cannot hold steps of {text}; use another tick, or cast the column")
    if min(tick) < 0:
        raise InputError(f"tick must have no negative component, not {text}")
    return tick


def read_time_argument(call: Call, name: str, time_type: TimeType) -> Time | None:
    """Returns the argument `name`, as encoded by `_dc_describe_time`, or None if it is NULL."""
    argument = call.arguments[name]
    if (text := argument["text"]) is None:
        return None
    time, expected = _parse_number(text, time_type), "number"
    if time_type.has_dates:
        instant, zone = argument["instant"], argument["zone"]
        if time_type.category == "zoned":
            time = parse_instant(text, zone) if instant is None else instant
        else:
            time = argument["timestamp"] if instant is None else to_local_time(instant, zone)
        expected = "timestamp"
    elif time_type.is_temporal:
        time = _to_microseconds(argument["interval"]) if time is None and argument["interval"] is not None else None
        expected = "time or interval"
    if time is None:
        raise InputError(f"{name} must be a {expected} to match the time column, not {text}")
    return time


def _to_microseconds(interval: pa.MonthDayNano) -> int:
    return (interval.months * _INTERVAL_MONTH_DAYS + interval.days) * DAY + interval.nanoseconds // 1000


def _parse_number(text: str, time_type: TimeType) -> Time | None:
    """Returns `text` in the units of `time_type`, or None if it is not a finite number."""
    try:
        number = Decimal(text).scaleb(time_type.decimal_scale)
    except InvalidOperation:
        return None
    if not number.is_finite():
        return None
    if time_type.is_float:
        return float(number)
    return int(number) if number == int(number) else Fraction(number)  # A float would round times above 2^53.
