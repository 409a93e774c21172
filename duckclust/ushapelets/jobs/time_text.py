"""Parses dates and timestamps from text. The whole column decides the order of day, month and year."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from duckclust.arrow.conversion import get_validity_mask, to_float64, view_values
from duckclust.core import Array, InputError
from duckclust.core.time_zones import SECONDS_PER_DAY
from duckclust.execution.call import format_value
from duckclust.features.roles import MISSING_TEXT, match_texts

DATE_ORDERS = ("dmy", "mdy", "ymd")
DATE_CACHE_SIZE = 1 << 16  # Each order of 60 years of days.

_EPOCH = date(1970, 1, 1)
_TIMESTAMP_PATTERN = (
    r"(?is)^\s*(?P<date>.*?)(?:[\sT,_]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"[\s\x{a0}\x{202f}]*(?P<meridiem>[AP]M)?\s*"
    r"(?P<zone>Z|UTC|GMT|(?:UTC|GMT)?(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?)?\s*$"
)


class ParsedTimes(NamedTuple):
    is_valid: Array
    microseconds: Array  # Since 1970: in UTC where `has_offset`, and otherwise in local time.
    nanoseconds: Array  # From 0 to 999.
    has_offset: Array


@lru_cache(DATE_CACHE_SIZE)
def parse_date(text: str, order: str) -> int | None:
    """Returns days since 1970, or None. A leading four-digit year or a month's name overrides `order`."""
    fields = re.split(r"[-/.,\s]+", text.rstrip("."))
    if len(fields) == 2 and 4 in map(len, fields):  # A month, such as 2026-03 or Mar 2026.
        fields, order = [*sorted(fields, key=lambda field: len(field) != 4 or field.isalpha()), "1"], "ymd"
    if len(fields) != 3:
        return None
    if fields[0].isalpha():
        order = "mdy"
    elif len(fields[0]) == 4:
        order = "ymd"
    elif fields[1].isalpha():  # 25-Mar-26 is a spreadsheet's format, in which the day is first.
        order = "dmy"
    year, month, day = (fields[order.index(letter)] for letter in "ymd")
    month_code = "%m" if month.isdigit() else "%b" if len(month) == 3 else "%B"
    try:
        parsed = datetime.strptime(f"{year} {month} {day}", f"{'%y' if len(year) == 2 else '%Y'} {month_code} %d")
    except ValueError:
        return None
    return (parsed.date() - _EPOCH).days


def _create_parse_error(text: str) -> InputError:
    return InputError(
        f"time_column has {format_value(text[:60])}, which is not a date or timestamp; "
        "convert the column with strptime, or pass read_csv's timestampformat or nullstr"
    )


def select_date_order(dates: Collection[str], date_order: str | None, reader_option: str) -> str:
    """Returns the order in which all `dates` can be read. Raises if there is none, or two that disagree."""
    dates = sorted(dates)
    if date_order:
        if failed := [text for text in dates if parse_date(text, date_order) is None]:
            raise InputError(f"time_column has {failed[0]!r}, which is not a date in date_order '{date_order}'")
        return date_order
    failures = {order: [text for text in dates if parse_date(text, order) is None] for order in DATE_ORDERS}
    if not (orders := [order for order in DATE_ORDERS if not failures[order]]):
        raise InputError(
            f"time_column has {failures['dmy'][0]!r}, which is not day first, and {failures['mdy'][0]!r}, which is "
            "not month first; write all dates in one order"
        )
    for text in dates:
        days = {order: parse_date(text, order) or 0 for order in orders}
        if len(set(days.values())) > 1:
            readings = " or ".join(f"{_EPOCH + timedelta(day)} ('{order}')" for order, day in days.items())
            raise InputError(
                f"time_column has the ambiguous date {text!r}, which may be {readings}; "
                f"pass date_order, as in date_order := '{orders[0]}', or use read_csv with {reader_option}"
            )
    return orders[0]


def _parse_iso_times(texts: pa.Array) -> ParsedTimes | None:
    """Arrow's parser is 20 times as fast as the pattern, but takes only ISO 8601, with or without offsets."""
    for time_zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            texts[:1].cast(arrow_type := pa.timestamp("ns", time_zone))  # A failing cast still visits every row.
            ticks, is_valid = view_values(texts.cast(arrow_type).view(pa.int64())), get_validity_mask(texts)
            microseconds = ticks // 1000
            return ParsedTimes(is_valid, microseconds, ticks - microseconds * 1000, is_valid & bool(time_zone))
    return None


def parse_times(texts: pa.Array, get_day: Callable[[str], int | None]) -> ParsedTimes:
    """`get_day` converts the date part of a text to days since 1970, or to None if it is not a date."""
    if parsed := _parse_iso_times(texts):
        return parsed
    encoded = texts.dictionary_encode(null_encoding="encode")
    texts = encoded.dictionary
    is_valid = get_validity_mask(texts) & ~match_texts(texts, MISSING_TEXT)
    parts = pc.extract_regex(texts, _TIMESTAMP_PATTERN)

    def read_integers(digits: pa.Array) -> Array:
        return np.nan_to_num(to_float64(pc.utf8_lpad(digits, 1, "0"))).astype(np.int64)

    hour, minute, second, zone_hour, zone_minute = (
        read_integers(parts.field(name)) for name in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    nanoseconds = read_integers(pc.utf8_slice_codeunits(pc.utf8_rpad(parts.field("fraction"), 9, "0"), 0, 9))
    dates = parts.field("date").dictionary_encode(null_encoding="encode")
    days = np.array([get_day(text or "") for text in dates.dictionary.to_pylist()], float)[view_values(dates.indices)]
    has_meridiem = match_texts(parts.field("meridiem"), ".")
    # Meters write the end of a day as 24:00.
    is_in_range = (
        (hour * 3600 + minute * 60 + second <= SECONDS_PER_DAY) & (minute < 60) & (second < 60) & (zone_minute < 60)
    )
    if (is_failed := is_valid & (np.isnan(days) | ~is_in_range | (has_meridiem & (hour > 12)))).any():
        raise _create_parse_error(texts[int(is_failed.argmax())].as_py())
    hour = np.where(has_meridiem, hour % 12 + 12 * match_texts(parts.field("meridiem"), "P"), hour)
    minute -= np.where(match_texts(parts.field("sign"), "-"), -1, 1) * (zone_hour * 60 + zone_minute)
    seconds = np.nan_to_num(days).astype(np.int64) * SECONDS_PER_DAY + hour * 3600 + minute * 60 + second
    has_offset = is_valid & match_texts(parts.field("zone"), ".")
    fields = is_valid, seconds * 10**6 + nanoseconds // 1000, nanoseconds % 1000, has_offset
    return ParsedTimes(*(field[view_values(encoded.indices)] for field in fields))
