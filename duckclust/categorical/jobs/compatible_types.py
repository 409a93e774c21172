"""Finds a model's values in a column of another type, such as a DATE in a TIMESTAMP or a BOOLEAN in 0 and 1."""

import re
from decimal import Decimal
from typing import Literal

import numpy as np

from duckclust.arrow.conversion import to_arrow
from duckclust.arrow.encodings import MAX_EXACT_INTEGER
from duckclust.arrow.formatting import format_values
from duckclust.execution.sql_types import get_fixed_point_domain, is_numeric_type, is_text_type
from duckclust.features.reading import NUMBER_PATTERN, is_temporal_type

type ValueKind = Literal["boolean", "number", "time"] | None

_INTEGER_TYPE = re.compile(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT)")
_NUMBER = re.compile(NUMBER_PATTERN, re.ASCII)
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_ZERO_PADDED = re.compile(r"0[0-9]+")
_MAX_NUMBER_LENGTH = 60  # Beyond any DECIMAL.
_TIME = re.compile(r"(\d{4,}-\d\d-\d\d)(?:[ T](\d\d:\d\d:\d\d(?:\.\d*[1-9])?)(?:\.?0+)?(?:\+00(?::00)?|Z)?)?")
_BOOLEAN_SPELLINGS = {"true": ["1", "True", "TRUE", "t", "1.0"], "false": ["0", "False", "FALSE", "f", "0.0"]}


def get_value_kind(sql_type: str) -> ValueKind:
    """Returns None for a type whose values have only one text."""
    if sql_type == "BOOLEAN":
        return "boolean"
    return "number" if is_numeric_type(sql_type) else "time" if is_temporal_type(sql_type) else None


def _parse_number(text: str) -> float:
    """Returns NaN for a text that is no number, and infinity for a number that float64 does not identify."""
    text = {"true": "1", "false": "0"}.get(text.lower(), text)
    if not _NUMBER.fullmatch(text):
        return np.nan
    number = float(text) + 0
    is_exact = len(text) < _MAX_NUMBER_LENGTH and 0 < abs(number) < MAX_EXACT_INTEGER
    is_zero = not text.lower().partition("e")[0].strip("+-0.")
    return number if (Decimal(repr(number)) == Decimal(text) if is_exact else is_zero) else np.inf


def parse_values(values: list[str]) -> list[float]:
    """Leading zeros mark a column of codes, in which only the canonical text of an integer equals it."""
    has_codes = any(map(_ZERO_PADDED.fullmatch, values))
    return [np.nan if has_codes and not _INTEGER.fullmatch(value) else _parse_number(value) for value in values]


def parse_numbers(values: list[str], fitted_kind: ValueKind, sql_type: str) -> list[float] | None:
    """Returns each value's number, or NaN, if a column of `sql_type` can be matched exactly by its numbers."""
    is_numeric_text = fitted_kind == "number" and is_text_type(sql_type)
    if sql_type != "BOOLEAN" and not _INTEGER_TYPE.fullmatch(sql_type) and not is_numeric_text:
        return None
    numbers = parse_values(values)
    return None if np.inf in numbers and sql_type != "BOOLEAN" else numbers


def list_spellings(values: list[str], fitted_kind: ValueKind, sql_type: str) -> list[list[str]]:
    """Returns lists parallel to `values`, with the other texts that they can have in a column of `sql_type`."""
    kind = get_value_kind(sql_type)
    if kind == "time" or (fitted_kind == "time" and kind is None):
        return [list(texts) for texts in zip(*map(_spell_time, values), strict=True)]
    if fitted_kind == "boolean" and kind is None:
        return [list(texts) for texts in zip(*(_BOOLEAN_SPELLINGS[value] for value in values), strict=True)]
    if sql_type.startswith("DECIMAL") and (domain := get_fixed_point_domain(sql_type)):
        pairs = zip(values, parse_values(values), strict=True)
        return [[value if np.isnan(number) else _spell_decimal(value, number, domain.scale) for value, number in pairs]]
    if kind == "number" and (fitted_kind != "number" or any("E" in value for value in values)) and values:
        texts = format_values(to_arrow(np.array(parse_values(values)))).to_pylist()
        return [[text or value for text, value in zip(texts, values, strict=True)]]
    return []


def _spell_decimal(text: str, number: float, scale: int) -> str:
    """Arrow writes a small DECIMAL with an exponent and all its digits, so that 0 can be 0E-20."""
    if number == np.inf:
        return text
    exact = Decimal(repr(number))
    padded = Decimal(f"{exact:.{scale}f}")
    return str(padded) if padded == exact and "E" in str(padded) else f"{exact.normalize():f}"


def _spell_time(text: str) -> list[str]:
    """A time without a zone counts as UTC."""
    if not (match := _TIME.fullmatch(text)):
        return [text] * 4
    date, time = match[1], match[2] or "00:00:00"
    return [date if time == "00:00:00" else text, f"{date} {time}", f"{date} {time}+00", f"{date}T{time}"]
