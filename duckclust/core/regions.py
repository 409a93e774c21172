"""Regions: clusters that a WHERE clause can describe."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import Ragged, compute_offsets

MIN_NEW_FRACTION = 1 / 3  # Regions may overlap, but one with fewer new rows mostly repeats the better ones.


class ValueSet(NamedTuple):
    """The column holds one of these values, formatted as DuckDB casts them to text."""

    column: str
    values: tuple[str, ...]


class Range(NamedTuple):
    """low <= value < high. An infinite bound is no bound, but missing values never match."""

    column: str
    low: float
    high: float
    element: int | None = None  # The one-based index in a list column.

    @property
    def name(self) -> str:
        return self.column if self.element is None else f"{self.column}[{self.element}]"


Condition = ValueSet | Range
Region = tuple[Condition, ...]
"""The rows that meet all the conditions."""


def find_true_indices(matrix: Array) -> Ragged:
    """Returns the zero-based column indices of the true values in each row of a boolean matrix."""
    rows, indices = np.divmod(np.flatnonzero(matrix), max(matrix.shape[1], 1))
    return Ragged(indices, compute_offsets(np.bincount(rows, minlength=len(matrix))))


def compute_poisson_score(n: Array | float, expected: Array | float) -> Array:
    """Returns n ln(n / e) - (n - e), about -ln P(n or more rows) where e are expected; 0 unless n exceeds e."""
    expected = np.maximum(expected, 1e-300)
    n = np.maximum(n, expected)
    return n * (np.log(n) - np.log(expected)) - (n - expected)


def select_nonredundant_regions(
    scores: Array, get_members: Callable[[int], Array], weights: Array, max_count: int
) -> list[int]:
    """Returns up to `max_count` region indices, best score first, each with MIN_NEW_FRACTION of uncovered rows.

    `get_members(i)` is region i's boolean mask over the rows of `weights`.
    """
    selected: list[int] = []
    is_covered = np.zeros(len(weights), bool)
    for index in np.argsort(-scores, kind="stable").tolist():
        if len(selected) == max_count:
            break
        is_member = get_members(index)
        new_weight = weights.compress(is_member & ~is_covered).sum()  # Several times faster than a mask index.
        if new_weight > 0 and new_weight >= MIN_NEW_FRACTION * weights.compress(is_member).sum():
            selected.append(index)
            is_covered |= is_member
    return selected
