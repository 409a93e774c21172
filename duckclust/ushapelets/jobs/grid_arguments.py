"""Parses the durations of `to_series`: step, split and max_gap."""

import math
import re

from duckclust.core import InputError
from duckclust.core.time_zones import SECONDS_PER_DAY
from duckclust.execution.call import Call, format_value
from duckclust.ushapelets.grid_step import MAX_TICKS, STEP_TOLERANCE, GridStep
from duckclust.ushapelets.jobs.reading_times import TimeColumn
from duckclust.ushapelets.series_grid import MAX_STEPS

MAX_MONTH_DAYS = 31  # So that max_gap := INTERVAL 1 MONTH fills any one month.
MAX_STEP_YEARS = 1000  # Keeps calendar arithmetic within int64 microseconds.

_NANOSECONDS = re.compile(r"\s*(\d{1,18})\s*(ns|nanoseconds?)\s*", re.IGNORECASE)


def parse_interval(call: Call, parameter: str, time_type: str) -> tuple[int, int, int]:
    """Returns an argument's months, days and nanoseconds."""
    argument, interval = call.arguments[parameter], call.arguments[f"{parameter}_interval"]
    if isinstance(argument, str) and (match := _NANOSECONDS.fullmatch(argument)):
        return 0, 0, int(match[1])
    if interval is None or not isinstance(argument, str | tuple) or str(argument).isdigit():
        raise InputError(
            f"{parameter} must be an interval, such as INTERVAL 1 HOUR, for a {time_type} time_column, "
            f"not {format_value(argument)}"
        )
    return interval


def parse_step(call: Call, parameter: str, column: TimeColumn) -> GridStep | None:
    if not call.is_set(parameter):
        return None
    clock = column.clock
    if not column.is_temporal:
        call.get_number(parameter, exclusive_minimum=0)
        return GridStep("number", column.to_ticks(call.arguments[parameter]), clock, column.precision)
    months, days, nanoseconds = parse_interval(call, parameter, column.sql_type)
    components = [
        GridStep("months", months, clock),
        GridStep("wall_clock", days * clock.ticks_per_day, clock),
        GridStep("elapsed", nanoseconds * clock.ticks_per_second // 10**9, clock),
    ]
    if len(steps := [component for component in components if component.length]) != 1 or steps[0].length < 0:
        raise InputError(
            f"{parameter} must be above 0, and in one of months, days or shorter units, such as INTERVAL 36 HOURS"
        )
    max_days = min(MAX_STEP_YEARS * 366, (2**62 - MAX_TICKS) // clock.ticks_per_day)
    if months * 30 + days + nanoseconds // (SECONDS_PER_DAY * 10**9) > max_days:
        raise InputError(f"{parameter} must be at most {max_days:,} days")
    if column.sql_type == "DATE" and nanoseconds % (SECONDS_PER_DAY * 10**9):
        raise InputError(f"time_column is a DATE, so {parameter} must be whole days or months")
    return steps[0]


def parse_split(call: Call, column: TimeColumn) -> GridStep | None:
    split = parse_step(call, "split", column)
    if split and column.decimal_scale is not None and not isinstance(split.length, int):
        raise InputError(f"split of {call.arguments['split']} is not a {column.sql_type}, like time_column; round it")
    # A period of up to an hour is never cut by a change of clocks, so a repeated hour keeps its own series.
    if split and split.unit == "elapsed" and split.length > 3600 * column.clock.ticks_per_second:
        return split._replace(unit="wall_clock")
    return split


def align_step(step: GridStep, split: GridStep, column: TimeColumn) -> GridStep:
    """Returns the step on the clock of `split`, so that an index is the same time of day in every series."""
    is_monthly = split.unit == "months" != step.unit
    length = column.clock.ticks_per_day if is_monthly else split.length
    step_count = length / step.length
    has_comparable_units = step.unit != "months" or split.unit == "months"
    if has_comparable_units and step_count > MAX_STEPS:
        raise InputError(f"a series would have {step_count:,.12g} steps, above the limit of {MAX_STEPS:,}; raise step")
    is_exact = isinstance(step.length, int)
    is_multiple = not length % step.length if is_exact else abs(step_count - round(step_count)) <= STEP_TOLERANCE
    if not (has_comparable_units and is_multiple and round(step_count)):
        raise InputError(
            f"split of {column.format_step(split)} is not a whole number of steps of {column.format_step(step)}; "
            "set a step that divides it"
        )
    is_wall_clock = split.follows_calendar and step.unit == "elapsed"
    return step._replace(unit="wall_clock" if is_wall_clock else step.unit, is_inferred=False)


def parse_max_gap(call: Call, step: GridStep, column: TimeColumn) -> float | None:
    """Returns max_gap in steps. For dates and timestamps, a plain number is a number of steps."""
    if not call.is_set("max_gap"):
        return None
    if (argument := call.arguments["max_gap"]) == math.inf:
        return math.inf
    if not column.is_temporal:
        call.get_number("max_gap", minimum=0)
        return column.to_ticks(argument) / step.length + STEP_TOLERANCE
    if not isinstance(argument, str | tuple):
        return call.get_integer("max_gap", minimum=0)
    months, days, nanoseconds = parse_interval(call, "max_gap", column.sql_type)
    if min(months, days, nanoseconds) < 0:
        raise InputError("max_gap must not be negative")
    day = column.clock.ticks_per_day
    ticks = (months * MAX_MONTH_DAYS + days) * day + nanoseconds * column.clock.ticks_per_second // 10**9
    return ticks // (step.length * (MAX_MONTH_DAYS * day if step.unit == "months" else 1))
