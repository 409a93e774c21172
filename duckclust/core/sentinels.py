"""Conventional codes for a missing value."""

import numpy as np

from duckclust.core import Array

# Stored series models depend on these.
MAX_DOUBLE_DIGITS = 14  # A longer run of nines is within TOLERANCE of a power of ten, which is no code.
MAX_FLOAT_DIGITS = 7  # A FLOAT rounds a longer one to a power of ten.
TOLERANCE = 1e-15  # Relative. A DECIMAL may convert to the DOUBLE next to the nearest one.


def _list_nines(max_digits: int) -> list[float]:
    return [float(f"{'9' * (n - d)}.{'9' * d}") for n in range(2, max_digits + 1) for d in range(n - 1)]


_NINES = np.union1d(_list_nines(MAX_DOUBLE_DIGITS), np.array(_list_nines(MAX_FLOAT_DIGITS), np.float32))


def is_run_of_nines(values: Array | float) -> Array:
    """Returns whether each value is a code such as 99, -9999 or 999.9, exactly or as a FLOAT stores it."""
    magnitudes = np.abs(values)
    codes = _NINES.take(np.searchsorted(_NINES * (1 + TOLERANCE), magnitudes), mode="clip")
    return np.abs(magnitudes - codes) <= TOLERANCE * codes
