"""Conversion between instants and local times, both in microseconds since 1970, by DuckDB's own time zone rules.

zoneinfo lacks some of DuckDB's zones, and its rules can be of another release or absent, so a private in-memory
database does the conversion.
"""

from functools import lru_cache
from typing import Any

from duckclust.core import InputError
from duckclust.core.private_database import NotImplementedException, lock_private_database

SECONDS_PER_DAY = 86_400
DAY = SECONDS_PER_DAY * 1_000_000
UTC_ZONES = ("UTC", "Etc/UTC")  # Converted without a query.
BLOCK_DAYS = 256  # Days converted per query. At this size, the conversion costs less than the query's overhead.
CACHE_SIZE = 1024  # As blocks, 700 years of one zone in 10 MB.


def _evaluate_in_zone(zone: str, expression: str) -> Any:
    with lock_private_database() as connection:
        try:
            connection.execute(f"SET TimeZone = {_quote_text(zone)}")
        except NotImplementedException:
            raise InputError(f"DuckDB has no time zone '{zone}'; set TimeZone to one of pg_timezone_names()") from None
        return connection.execute(f"SELECT {expression}").fetchall()[0][0]


def _quote_text(text: str) -> str:
    """Returns a string literal. Binding a parameter would import pandas, which takes longer than a small fit."""
    return "'" + text.replace("'", "''") + "'"


@lru_cache(CACHE_SIZE)
def _convert_block(zone: str, first_local_time: int) -> list[int]:
    instant = f"epoch_us(make_timestamp({first_local_time} + day * {DAY})::TIMESTAMPTZ)"
    return _evaluate_in_zone(zone, f"list_transform(range({BLOCK_DAYS}), lambda day: {instant})")


def to_instant(local_time: int, zone: str) -> int:
    """Returns the instant of `local_time`. As in date_trunc, a repeated local time is its later instant."""
    if zone in UTC_ZONES:
        return local_time
    day = local_time // DAY % BLOCK_DAYS
    return _convert_block(zone, local_time - day * DAY)[day]


@lru_cache(CACHE_SIZE)
def to_local_time(instant: int, zone: str) -> int:
    if zone in UTC_ZONES:
        return instant
    return _evaluate_in_zone(zone, f"epoch_us(make_timestamptz({instant}::BIGINT)::TIMESTAMP)")


def parse_instant(text: str, zone: str) -> int | None:
    """Returns `text` as a TIMESTAMPTZ of the Gregorian calendar, or None if it is not a finite one."""
    return _evaluate_in_zone(zone, f"epoch_us(try_cast({_quote_text(text)} AS TIMESTAMPTZ))")


def get_utc_offsets(zone: str, starts: list[int], stride: int, count: int) -> list[list[int]]:
    """Returns the offsets at `count` instants, `stride` apart, from each of `starts`. All are in seconds."""
    offset = f"date_part('timezone', make_timestamptz((start + index * {stride}) * 1000000))"
    return _evaluate_in_zone(zone, f"[[{offset} FOR index IN range({count})] FOR start IN {starts}]")
