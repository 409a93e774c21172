"""Reads a column of any compatible type as numbers, so that a model accepts a DATE where it saw a TIMESTAMP."""

import re

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from duckclust.arrow.conversion import decode_array, to_arrow, to_float64, view_values
from duckclust.core import Array

NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_TEMPORAL_TYPE = re.compile(r"DATE|TIMESTAMP[A-Z_ ]*")
_TEXT_TYPE_IDS = {pa.string().id, pa.large_string().id, pa.dictionary(pa.int8(), pa.string()).id}
_TICKS_PER_DAY = {"s": 86_400, "ms": 86_400e3, "us": 86_400e6, "ns": 86_400e9}


def is_temporal_type(sql_type: str) -> bool:
    return bool(_TEMPORAL_TYPE.fullmatch(sql_type))


def is_text_array(array: pa.Array) -> bool:
    return array.type.id in _TEXT_TYPE_IDS


def to_numeric_array(array: pa.Array) -> pa.Array:
    """Returns a date or timestamp as days since 1970, and text as the number that it spells, or else NULL."""
    if pa.types.is_floating(array.type):
        return array
    if is_text_array(array):
        texts = pc.ascii_trim_whitespace(decode_array(array))
        return pc.if_else(
            pc.match_substring_regex(texts, NUMBER_PATTERN), texts, pa.nulls(len(texts), texts.type)
        ).cast(pa.float64())
    if not (pa.types.is_date(array.type) or pa.types.is_timestamp(array.type)):
        return array
    ticks = array.view(pa.int32() if pa.types.is_date(array.type) else pa.int64())
    is_infinite = np.abs(view_values(ticks)) == np.iinfo(view_values(ticks).dtype).max  # As DuckDB stores infinity.
    days = to_float64(ticks) / (1 if pa.types.is_date(array.type) else _TICKS_PER_DAY[array.type.unit])
    return to_arrow(np.where(is_infinite, np.nan, days))


def read_numbers(array: pa.Array) -> Array:
    """Returns `to_numeric_array` as float64, with NaN for every missing or infinite value."""
    values = to_float64(to_numeric_array(array))
    values[np.isinf(values)] = np.nan
    return values
