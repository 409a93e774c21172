"""Formats numbers and users' text for readers."""

import math
import re

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_PLAIN_RANGE = (1e-4, 1e12)  # Magnitudes outside it get an exponent.
_MAX_DECIMAL_COUNT = 8  # So does a column that needs more decimals.


def shorten_text(text: str, max_length: int) -> str:
    """Truncates `text`, and replaces the characters that XML forbids or that reorder the text around them."""
    text = _CONTROL_CHARACTERS.sub(" ", text)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_rounded(value: float, digit_count: int = 3) -> str:
    """Formats `value` with all its integer digits, and at least `digit_count` significant ones."""
    if not _PLAIN_RANGE[0] <= abs(value) < _PLAIN_RANGE[1]:
        return f"{value + 0:.{digit_count}g}"
    decimal_count = max(digit_count - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{decimal_count}f}"
    return text.rstrip("0").rstrip(".") if decimal_count else text


def format_numbers(values: list[float], spread: float) -> list[str | None]:
    """Formats a column with equal decimals: no more than it has, or than four digits of `spread` or cents need."""
    finite = [value for value in values if math.isfinite(value)]
    limit = max(3 - math.floor(math.log10(spread or max(map(abs, finite), default=0) or 1)), 2)
    decimal_count = max((len(f"{value:.{limit}f}".rstrip("0").partition(".")[2]) for value in finite), default=0)
    is_plain = decimal_count <= _MAX_DECIMAL_COUNT and all(abs(value) < _PLAIN_RANGE[1] for value in finite)
    specification = f"z,.{decimal_count}f" if is_plain else ".6g"
    return [format(value, specification) if math.isfinite(value) else None for value in values]


def format_share(share: float) -> str:
    """Formats a fraction as a percentage that is 0% or 100% only if it is exactly that."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1 - 1e-9:
        return ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.095 or 0.99 < share <= 0.999 else f"{share:.0%}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1 and noun != 'series')}"
