"""Numerics that the families share. Functions take and return numpy arrays."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


class InputError(ValueError):
    """Invalid input. The message gives the cause and the remedy; the job runner adds the SQL function's name."""
