"""Decodes the bytes of DECIMAL, BIGNUM, UUID and INTERVAL values. The value at a NULL is undefined."""

from decimal import Decimal

import numpy as np
import pyarrow as pa

from duckclust.core import Array

MAX_EXACT_INTEGER = 2**53  # float64 holds every integer up to this magnitude.
MAX_EXACT_SCALE = 22  # float64 holds every power of ten up to this exponent.
MICROSECONDS_PER_DAY = 86_400_000_000
DAYS_PER_MONTH = 30  # As in DuckDB's comparison of intervals.

_INTERVAL_DTYPE = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])


def view_fixed_width_values(array: pa.Array, dtype: np.dtype) -> Array:
    """Returns a zero-copy matrix with the items of `dtype` that make up each value."""
    width = array.type.byte_width
    data = array.buffers()[1][array.offset * width : (array.offset + len(array)) * width] if len(array) else b""
    return np.frombuffer(data, dtype).reshape(len(array), width // dtype.itemsize)


def divide_small_decimals(decimals: pa.Decimal128Array) -> tuple[Array, Array]:
    """Returns float64 values, and a mask of the correctly rounded ones: those whose division has exact operands."""
    low_words, high_words = view_fixed_width_values(decimals, np.dtype(np.int64)).T
    unscaled = low_words.astype(np.float64)
    is_exact = (high_words == low_words >> 63) & (np.abs(unscaled) < MAX_EXACT_INTEGER)
    return unscaled / float(10**decimals.type.scale), is_exact & (decimals.type.scale <= MAX_EXACT_SCALE)


def format_bignum(data: bytes) -> str:
    """Returns the decimal digits. After a 3-byte header comes the big-endian magnitude, inverted if negative."""
    value = int.from_bytes(data[3:])
    return str(Decimal(value if data[0] & 0x80 else value + 1 - 256 ** len(data[3:])))  # str(int) limits the digits.


def format_uuids(uuids: pa.FixedSizeBinaryArray) -> Array:
    """Returns a matrix with the 36 ASCII characters of each UUID."""
    digits = view_fixed_width_values(uuids, np.dtype(np.uint8)).tobytes().hex().encode()
    return np.insert(np.frombuffer(digits, np.uint8).reshape(-1, 32), [8, 12, 16, 20], ord("-"), axis=1)


def normalize_intervals(intervals: pa.MonthDayNanoIntervalArray) -> Array:
    """Returns rows of days and microseconds of the day, which are equal for intervals that DuckDB finds equal."""
    parts = view_fixed_width_values(intervals, _INTERVAL_DTYPE)[:, 0]
    days, microseconds = np.divmod(parts["nanoseconds"] // 1000, MICROSECONDS_PER_DAY)
    return np.column_stack([days + parts["days"] + parts["months"].astype(np.int64) * DAYS_PER_MONTH, microseconds])
