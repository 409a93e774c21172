"""Recognizes whole numbers that name things, such as postal codes, and whose order and differences mean nothing.

Values alone cannot tell: a price or a distance that is repeated in each row of its product or route looks the same.
So the column's name must suggest a code, and where the name could also be a quantity's, the values must agree.
"""

import re
from functools import lru_cache
from typing import Literal

import numpy as np

from duckclust.core import Array

MIN_ROWS_PER_CODE = 2  # An amount in a column such as "store" seldom repeats.
MIN_PHONE_NUMBER = 100_000  # Smaller values in a column such as "calls_phone" are counts.
MIN_VALUES_FOR_SMOOTHNESS = 9  # The autocorrelation of fewer counts is mostly noise.
MAX_COUNT_AUTOCORRELATION = 0.4  # Adjacent values of a quantity are about equally frequent, and those of a code not.

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_THING = (
    "account|acct|agent|article|branch|carrier|category|client|company|country|county|customer|department|dept|device|"
    "district|employee|flight|item|machine|merchant|model|outlet|patient|product|region|route|sensor|shop|site|state|"
    "station|store|supplier|terminal|user|vendor|warehouse|zone"
)
_NUMBERED_THING = (
    f"{_THING}|batch|bus|card|case|contract|house|invoice|license|line|lot|member|order|part|policy|receipt|ref|"
    "reference|room|seat|serial|ticket|tracking|train|transaction"
)
_PHONE = "phone|telephone|tel|mobile|fax"
# These match a name's lowercase words, joined by spaces.
_CODE_NAME = re.compile(
    rf"(.* )?(code|zip|(zip|post|postal|area|bar|pin|{_THING})code|postal|plz|fips|sku|isbn|ean|upc|gtin|ssn|"
    rf"({_NUMBERED_THING}|{_PHONE}) ?(no|nr|nbr|num|number))"
)
_PHONE_NAME = re.compile(rf"(.* )?({_PHONE})")
_QUANTITY_NAME = re.compile(r"(.* )?(of|per|by|in|n|num|count|lines|total|sum|avg|mean|median|min|max) .*")


@lru_cache(maxsize=4096)  # A fit for each group has the same names.
def _classify_name(name: str) -> Literal["code", "phone", "thing"] | None:
    words = " ".join(_WORD.findall(name)).lower()
    if _QUANTITY_NAME.fullmatch(words):
        return None
    if _CODE_NAME.fullmatch(words):
        return "code"
    return "phone" if _PHONE_NAME.fullmatch(words) else "thing" if re.fullmatch(_THING, name.lower()) else None


def is_numeric_code(name: str, numbers: Array, counts: Array, is_key: bool) -> bool:
    """`numbers` has NaN for a missing value, and `counts` holds how often each occurs. A key's name is a code's."""
    if (kind := "code" if is_key else _classify_name(name)) is None:
        return False
    is_present = ~np.isnan(numbers)
    distinct, inverse = np.unique(numbers[is_present], return_inverse=True)
    if len(distinct) < 3 or (distinct != np.round(distinct)).any():  # Two values are a flag, which needs no order.
        return False
    if kind != "thing":
        return kind == "code" or bool(distinct[len(distinct) // 2] >= MIN_PHONE_NUMBER)
    totals = np.bincount(inverse, counts[is_present])
    return bool(distinct[0] >= 1 and totals.mean() >= MIN_ROWS_PER_CODE) and not _is_smooth(totals)


def _is_smooth(totals: Array) -> bool:
    deviations = totals - totals.mean()
    if len(totals) < MIN_VALUES_FOR_SMOOTHNESS or deviations.var() < totals.mean():  # As flat as equal chances give.
        return False
    return bool((deviations[1:] * deviations[:-1]).sum() > MAX_COUNT_AUTOCORRELATION * (deviations**2).sum())
