"""Prepares weighted points for tests of significance, which rounding, rare flags and aggregated weights would fool."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.seeding import draw_priority_sample

MAX_SAMPLE_ROWS = 3000  # 60 rows per cluster at k = 50, and 30 in a group of 1%.
MIN_SAMPLE_ROWS = 600  # 12 rows per cluster at k = 50, however wide the rows are.
SAMPLE_VALUES = 300_000  # Rows of over 100 dimensions get a smaller sample, which bounds the time.
MAX_INSPECTED_COLUMNS = 100  # A projection of more columns smooths their rounding and their flags.
RARE_FLAG_FRACTION = 0.1  # A flag that is rarer marks exceptions, not a group.
MAX_STEP_RATIO = 1.6  # Of consecutive gaps in a rounded column. A logarithm makes them unequal.
MAX_CELL_RATIO = 2.5  # A gap this much wider than the one on a value's other side is real, and not rounding.
MAX_POINT_COUNT = 3  # One heavy point, such as a micro-cluster's center, is not many independent observations.


class EvidenceSample(NamedTuple):
    points: Array
    weights: Array
    counts: Array  # The weights as numbers of independent observations.
    indices: Array  # Of the input points.

    def take(self, rows: Array) -> EvidenceSample:
        return EvidenceSample(*(field[rows] for field in self))


def draw_evidence_sample(points: Array, weights: Array, seed: int, min_size: int = 0) -> EvidenceSample:
    """Samples the points, removes rare flags, and spreads each rounded value over the interval that rounds to it."""
    size = max(int(np.clip(SAMPLE_VALUES // points.shape[1], MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS)), min_size)
    indices, weights = draw_priority_sample(np.arange(len(points)), weights, size, seed)
    sample = points[indices]
    if points.shape[1] <= MAX_INSPECTED_COLUMNS:
        distinct = [np.unique(column) for column in sample.T]
        is_rounded = np.array([_is_rounded(*pair, weights) for pair in zip(distinct, sample.T, strict=True)])
        is_flag = np.array([len(values) <= 2 for values in distinct])
        if is_rounded.any() and (is_rounded | is_flag).all():  # On a grid, a weight counts separate observations.
            count, cumulative = int(np.clip(weights.sum(), len(weights), size)), np.cumsum(weights)
            indices = indices[np.searchsorted(cumulative, (np.arange(count) + 0.5) * (cumulative[-1] / count))]
            sample, weights = points[indices], np.full(count, cumulative[-1] / count)
        random = np.random.default_rng(seed)
        for j in np.flatnonzero(is_rounded):
            sample[:, j] = _dither_column(distinct[j], sample[:, j], random)
        for j in np.flatnonzero(is_flag & ~is_flag.all()):
            if abs(np.average(sample[:, j] == sample[0, j], weights=weights) - 0.5) > 0.5 - RARE_FLAG_FRACTION:
                sample[:, j] = np.median(sample[:, j])
    capped = np.minimum(weights, np.sort(weights)[len(weights) * 9 // 10] if len(weights) > 1 else np.inf)
    counts = np.minimum(weights / np.average(capped, weights=capped), MAX_POINT_COUNT)  # Kish's effective size.
    return EvidenceSample(sample, weights, counts, indices)


def _find_regular_gaps(gaps: Array) -> Array:
    return np.maximum(gaps[1:], gaps[:-1]) <= MAX_STEP_RATIO * np.minimum(gaps[1:], gaps[:-1])


def _is_rounded(distinct: Array, column: Array, weights: Array) -> bool:
    """Three evenly spaced values are more likely to be codes, unless most rows have the middle one."""
    if len(distinct) < 3 or (len(distinct) == 3 and weights[column == distinct[1]].sum() <= weights.sum() / 2):
        return False
    has_ties = len(distinct) < len(column) or weights.max() > weights.min()
    return has_ties and bool(_find_regular_gaps(np.diff(distinct)).mean() >= 0.5)


def _dither_column(distinct: Array, column: Array, random: np.random.Generator) -> Array:
    gaps = np.diff(distinct)
    gaps = np.minimum(gaps, MAX_CELL_RATIO * gaps[:-1][_find_regular_gaps(gaps)].max())
    below, above = np.append(gaps[0], gaps), np.append(gaps, gaps[-1])
    step = np.minimum(below, above)
    below, above = (np.where(side > MAX_CELL_RATIO * step, step, side) for side in (below, above))
    ranks = np.searchsorted(distinct, column)
    return column + (random.random(len(column)) * (below + above)[ranks] - below[ranks]) / 2
