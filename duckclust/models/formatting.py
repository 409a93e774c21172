"""Numbers, times and regions as text for people."""

import math
import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from itertools import groupby

import numpy as np

from duckclust.core.regions import Condition, Region, ValueSet
from duckclust.core.time_zones import SECONDS_PER_DAY

MAX_DESCRIBED_VALUES = 10  # A description abbreviates a longer list to stay readable; the predicate is complete.
YEAR_RANGE = 1800, 2200  # Values that are more often years than amounts, and so get no thousands separator.
MAX_DAYS = 1e11  # Past DuckDB's last date, and within numpy's range of seconds.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def round_to_unit(value: float, unit: float) -> float:
    """Rounds to the decimal place of the first digit of `unit`."""
    return round(value, -math.floor(math.log10(unit))) + 0.0 if 1e-300 < unit < 1e300 else value


def format_number(value: float, is_year: bool = False) -> str:
    return f"{value:.15g}" if is_year else f"{value:,.15g}"


def format_time(days: float, is_date: bool = False) -> str:
    """Formats days since 1970, without a time of day if that is midnight or `is_date`."""
    days = min(max(days, -MAX_DAYS), MAX_DAYS)
    time = np.datetime64(round(days) * SECONDS_PER_DAY if is_date else round(days * SECONDS_PER_DAY), "s")
    return str(time).replace("T", " ").removesuffix(" 00:00:00")


def format_range(low: float, high: float, is_temporal: bool) -> str:
    """Describes low <= value < high. One bound may be infinite."""
    low, high = float(low), float(high)
    if is_temporal:
        bounds = [("from", low), ("before", high)]
        return " ".join(f"{word} {format_time(days)}" for word, days in bounds if math.isfinite(days))
    is_year = all(YEAR_RANGE[0] <= bound <= YEAR_RANGE[1] for bound in (low, high) if math.isfinite(bound))
    if math.isinf(low) and math.isinf(high):
        return "of any value"
    if math.isinf(low):
        return f"below {format_number(high, is_year)}"
    if math.isinf(high):
        return f"at least {format_number(low, is_year)}"
    digits = 3 - Decimal(high - low).adjusted()  # Four digits of the width, which may be far smaller than the bounds.
    return f"from {format_number(round(low, digits), is_year)} to {format_number(round(high, digits), is_year)}"


def _format_integer_range(low: float, high: float) -> str:
    """Names the first and the last integer of low <= value < high, as a reader takes "from ... to ..." to do."""
    first, last = math.ceil(low), math.ceil(high) - 1
    is_year = YEAR_RANGE[0] <= first and last <= YEAR_RANGE[1]
    if first == last:
        return f"is {format_number(first, is_year)}"
    return f"from {format_number(first, is_year)} to {format_number(last, is_year)}"


def format_alternatives(values: Sequence[str]) -> str:
    """Joins values with "or". Three or more consecutive integers become a range."""
    parts = [(value, 1) for value in values]
    if all(map(_INTEGER.fullmatch, values)):
        runs = groupby(enumerate(sorted(map(int, values))), lambda pair: pair[1] - pair[0])
        parts = []
        for run in ([number for _, number in pairs] for _, pairs in runs):
            parts += [(f"{run[0]} to {run[-1]}", len(run))] if len(run) > 2 else [(str(number), 1) for number in run]
    if len(parts) > MAX_DESCRIBED_VALUES:
        parts[3:] = [(f"{sum(count for _, count in parts[3:])} more", 0)]
    return " or ".join(text for text, _ in parts)


def describe_regions(
    regions: Sequence[Region], temporal_columns: Collection[str] = (), integer_names: Collection[str] = ()
) -> str:
    def describe_condition(condition: Condition) -> str:
        if isinstance(condition, ValueSet):
            return f"{condition.column} is {format_alternatives(condition.values)}"
        if condition.name in integer_names and math.isfinite(condition.high - condition.low):
            return f"{condition.name} {_format_integer_range(condition.low, condition.high)}"
        return f"{condition.name} {format_range(condition.low, condition.high, condition.column in temporal_columns)}"

    return "; or ".join(", ".join(map(describe_condition, region)) or "any row" for region in regions)
