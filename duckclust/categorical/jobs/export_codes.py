"""A categorical column's code as SQL: the counterpart of `Codebook`.

A model does not store its source's types, and accepts several. So the SQL tests the column's type where that matters.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from duckclust.categorical.jobs.codebook import Attribute
from duckclust.categorical.jobs.compatible_types import ValueKind, list_spellings, parse_values
from duckclust.models.export.writer import SqlWriter, format_case, format_switch

# One-based positions in a table of constants. The column's values follow, in their order.
UNKNOWN_CODE, MISSING_CODE, FIRST_CODE = 1, 2, 3

MAX_DECIMAL_DIGITS = 38  # Of a DECIMAL in DuckDB.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d{1,6})?(\+00)?)?", re.ASCII)
_INTERVAL = re.compile(
    r"(?=.)(-?\d{1,8} months?( |$))?(-?\d\d? days?( |$))?(-?([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?)?", re.ASCII
)


def read_codes(writer: SqlWriter, header: dict[str, Any], attributes: Sequence[Attribute]) -> list[str]:
    """Returns the code of each column, which is never NULL."""
    kinds = header.get("kinds", {})
    return writer.collect(_read_code(writer, attribute, kinds.get(attribute.name)) for attribute in attributes)


def _read_code(writer: SqlWriter, attribute: Attribute, kind: ValueKind) -> str:
    column, values = writer.quote_column(attribute.name), attribute.values
    if attribute.cuts is not None:
        number = writer.read_days(column) if kind == "time" else writer.cast_number(column)
        return _find_bin(writer, number, attribute.cuts)
    if kind == "number":
        return _match_number(writer, column, values)
    times = _index_values(map(_parse_microseconds, values))
    if kind == "time" and len(times) == len(values) and not writer.has_type(column, "time"):
        return _match_finite(writer, writer.read_microseconds(column, True), times)

    branches: list[tuple[str, object]] = [(f"{column} IS NULL", MISSING_CODE)]
    if (is_number := writer.has_type(column, "number")) and not all(map(math.isnan, parse_values(values))):
        branches.append((is_number, _match_number(writer, column, values)))
    if (is_time := writer.has_type(column, "time")) and len(times) == len(values) > 0:
        branches.append((is_time, _match_finite(writer, writer.read_microseconds(column, False), times)))
    if (is_interval := writer.has_type(column, "interval")) and values and all(map(_INTERVAL.fullmatch, values)):
        intervals = {f"INTERVAL {writer.quote_text(value)}": code for code, value in enumerate(values, FIRST_CODE)}
        interval = f"CAST({writer.cast_text(column)} AS INTERVAL)"
        branches.append((is_interval, format_switch(interval, intervals, UNKNOWN_CODE)))
    codes: dict[str, int] = {}
    for texts in [*list_spellings(values, kind, "VARCHAR"), values]:
        codes |= _index_values(texts)
    return format_case(branches, writer.map_texts(writer.cast_text(column), codes, UNKNOWN_CODE))


def _index_values[T](values: Iterable[T | None]) -> dict[T, int]:
    return {value: code for code, value in enumerate(values, FIRST_CODE) if value is not None}


def _parse_microseconds(text: str) -> float | None:
    try:
        time = datetime.fromisoformat(text).replace(tzinfo=UTC) if _TIME.fullmatch(text) else None
    except ValueError:
        return None
    return None if time is None else float((time - _EPOCH) // timedelta(microseconds=1))


def _find_bin(writer: SqlWriter, number: str, cuts: Sequence[float]) -> str:
    def compare(names: list[str]) -> str:
        branches = [(f"{names[0]} < {writer.format_number(cut)}", code) for code, cut in enumerate(cuts, FIRST_CODE)]
        return format_case([(writer.is_finite(*names), format_case(branches, FIRST_CODE + len(cuts)))], MISSING_CODE)

    return writer.bind([number], compare)


def _match_finite(writer: SqlWriter, number: str, codes: Mapping[float, int]) -> str:
    def match(names: list[str]) -> str:
        return format_case(
            [(writer.is_finite(*names), writer.map_numbers(names[0], codes, UNKNOWN_CODE))], MISSING_CODE
        )

    return writer.bind([number], match)


def _match_number(writer: SqlWriter, column: str, values: list[str]) -> str:
    """Matches by value, but by text the numbers that a double does not identify, such as 64-bit keys."""
    numbers = [
        float(value) if number == math.inf and "e" in value else number
        for value, number in zip(values, parse_values(values), strict=True)
    ]
    by_number = _match_finite(
        writer,
        writer.cast_category_number(column),
        _index_values(number if math.isfinite(number) else None for number in numbers),
    )
    if not (long_values := _index_values(v if n == math.inf else None for v, n in zip(values, numbers, strict=True))):
        return by_number
    texts = {text: code for value, code in long_values.items() for text in _spell_long_number(value)}
    return f"COALESCE(NULLIF({writer.map_texts(writer.cast_text(column), texts, 0)}, 0), {by_number})"


def _spell_long_number(value: str) -> list[str]:
    """Returns its texts as a DECIMAL of any scale, and as a DOUBLE if that prints the same digits."""
    padded = value if "." in value else f"{value}."
    texts = [value, *(padded + "0" * count for count in range(1, MAX_DECIMAL_DIGITS + 3 - len(padded)))]
    return [*texts, repr(float(value))] if Decimal(repr(float(value))) == Decimal(value) else texts
