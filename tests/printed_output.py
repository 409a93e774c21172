"""Formats query results as the manual shows them, and compares printed output."""

import math
import re
from decimal import Decimal

_DECIMAL = r"-?\d+\.\d+(?:e[-+]?\d+)?"
_BOX_DRAWING = r"[\u2500-\u257f]"
_NUMERIC_TYPE = r"u?(tiny|small|big|huge)int|u?integer|float|double|decimal"
RELATIVE_TOLERANCE = 1e-5  # About 100 float32 rounding errors, for numbers that are printed unrounded.
MAX_ABSOLUTE_TOLERANCE = Decimal("0.01")  # DuckDB drops trailing zeros, so 1.0 may stand for 1.00.


def format_relation(relation):
    """Returns the column names and rows as aligned text."""
    records = relation.project("coalesce(COLUMNS(*)::VARCHAR, 'NULL')").fetchall()
    columns = []
    for name, sql_type, *cells in zip(relation.columns, relation.types, *records, strict=True):
        justify = str.rjust if re.fullmatch(_NUMERIC_TYPE, sql_type.id) else str.ljust
        width = max(map(len, [name, *cells]))
        columns.append([justify(cell, width) for cell in [name, *cells]])
    return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def is_same_output(actual, expected):
    """Compares line by line, ignoring alignment and table borders. Only decimals have a tolerance."""
    actual_tokens, expected_tokens = _split_tokens(actual), _split_tokens(expected)
    return len(actual_tokens) == len(expected_tokens) and all(
        map(_is_same_token, actual_tokens, expected_tokens, strict=True)
    )


def _split_tokens(text):
    lines = (re.findall(rf"{_DECIMAL}|\w+|\S", line) for line in re.sub(_BOX_DRAWING, " ", text).splitlines())
    return [*(*tokens, "\n") for tokens in lines if tokens]


def _is_same_token(actual, expected):
    """Decimals may differ by one in the last printed digit, because another CPU may round the other way."""
    if not (re.fullmatch(_DECIMAL, actual) and re.fullmatch(_DECIMAL, expected)):
        return actual == expected
    difference = abs(Decimal(actual) - Decimal(expected))
    last_digit = Decimal(1).scaleb(difference.as_tuple().exponent)
    return difference <= min(last_digit, MAX_ABSOLUTE_TOLERANCE) or math.isclose(
        float(actual), float(expected), rel_tol=RELATIVE_TOLERANCE
    )
