"""Bit operations for compiled code."""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic
def count_word_bits(_: Any, word: Any) -> Any:
    """Returns the population count of an int64."""
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.ctpop(*arguments)
