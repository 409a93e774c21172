"""Formats values as text that DuckDB parses back to the same value. Fitting and labeling must use the same text."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from duckclust.arrow.conversion import (
    BIGNUM_TYPE,
    decode_array,
    get_bignum_digits,
    to_arrow,
    to_float64,
    view_values,
)
from duckclust.arrow.encodings import DAYS_PER_MONTH, MICROSECONDS_PER_DAY, normalize_intervals

_TRAILING_ZEROS = r"(?:\.0+|(\.\d*[1-9])0+)$"
_ESCAPED_BYTE = re.compile(rb"""[^ -~]|['"\\]""")


def format_values(values: pa.Array) -> pa.Array:
    """Returns `values` as text, with NULL for non-finite ones. Every numeric type gives the same text: 2, not 2.0."""
    if values.type == pa.string():
        return values
    values = get_bignum_digits(values) if values.type == BIGNUM_TYPE else decode_array(values)
    arrow_type = values.type
    if pa.types.is_interval(arrow_type):
        return _format_distinct_values(values, _format_intervals)
    if arrow_type in (pa.binary(), pa.large_binary()):
        return _format_distinct_values(values, _format_blobs)
    if pa.types.is_floating(arrow_type):
        floats = to_float64(values).astype(f"f{arrow_type.byte_width}") + 0  # Adding zero turns -0 into 0.
        values = to_arrow(floats, np.isfinite(floats))
    elif pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
        ticks = values.view(pa.int32() if arrow_type.bit_width == 32 else pa.int64())
        infinity = 2 ** (arrow_type.bit_width - 1) - 1  # As DuckDB encodes it.
        unzoned_type = arrow_type if pa.types.is_date(arrow_type) else pa.timestamp(arrow_type.unit)
        values = to_arrow(view_values(ticks), np.abs(to_float64(ticks)) < infinity).view(unzoned_type)
    texts = values.cast(pa.string())
    if pa.types.is_temporal(arrow_type) and (is_out_of_range := pc.starts_with(texts, "<")).true_count:
        replacements = to_arrow(_format_extreme_times(values.filter(is_out_of_range))).cast(pa.string())
        texts = pc.replace_with_mask(texts, is_out_of_range, replacements)
    if pa.types.is_decimal(arrow_type) or pa.types.is_timestamp(arrow_type) or pa.types.is_time(arrow_type):
        texts = pc.replace_substring_regex(texts, _TRAILING_ZEROS, r"\1")
    return pc.replace_substring_regex(texts, r"^(.+)$", r"\1+00") if getattr(arrow_type, "tz", None) else texts


def _format_distinct_values(values: pa.Array, format_array: Callable[[pa.Array], list[str]]) -> pa.Array:
    encoded = values.dictionary_encode()
    return to_arrow(format_array(encoded.dictionary)).cast(pa.string()).take(encoded.indices)


def _format_blobs(blobs: pa.Array) -> list[str]:
    return [_ESCAPED_BYTE.sub(lambda match: b"\\x%02X" % match[0][0], blob).decode() for blob in blobs.to_pylist()]


def _format_intervals(intervals: pa.Array) -> list[str]:
    """Gives equal intervals one text: 30 days is '1 month'."""
    texts = []
    for days, microseconds in normalize_intervals(intervals).tolist():
        total = days * MICROSECONDS_PER_DAY + microseconds
        days, microseconds = divmod(abs(total), MICROSECONDS_PER_DAY)
        counts = zip(divmod(days, DAYS_PER_MONTH), ("month", "day"), strict=True)
        parts = [f"{count} {unit}{'s' * (count > 1)}" for count, unit in counts if count]
        if microseconds or not parts:
            parts.append((datetime.min + timedelta(microseconds=microseconds)).time().isoformat())
        texts.append(" ".join("-" * (total < 0) + part for part in parts))
    return texts


def _format_extreme_times(values: pa.Array) -> list[str]:
    """Formats what Arrow does not: the end of the day, and years past 32,767."""
    if pa.types.is_time(values.type):
        return ["24:00:00"] * len(values)
    is_date = pa.types.is_date(values.type)
    ticks = view_values(values.view(pa.int32() if is_date else pa.int64()))
    return [str(time).replace("T", " ") for time in ticks.astype(f"M8[{'D' if is_date else values.type.unit}]")]
