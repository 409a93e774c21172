"""Discretization of a numeric column into bins."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from duckclust.core import Array
from duckclust.core.lloyd import run_lloyd

MAX_BINS = 8  # More bins give finer rules, but fewer rows per pair of values.
MIN_ROWS_PER_BIN = 20  # Small samples get fewer bins, so that a bin's frequency is not mostly noise.
MAX_RANK_SHIFT = 0.01  # Fraction of rows that may change bins so that a cut point gets fewer digits.
MIN_RETAINED_ASSOCIATION = 0.35  # Well below 1, because binning loses some association even if order matters.
NOISE_DEVIATIONS = 4  # Of chi-square, subtracted so that sampling noise never prevents binning.


def choose_cut_points(values: Array, counts: Array) -> list[float]:
    """Returns round bounds for bins of similar weight, preferring gaps. `values` must be sorted and distinct."""
    bin_count = int(np.clip(counts.sum() // MIN_ROWS_PER_BIN, 2, MAX_BINS))
    ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
    quantiles = (np.arange(bin_count) + 0.5) / bin_count
    seeds = np.unique(np.minimum(np.searchsorted(ranks, quantiles), len(values) - 1))
    # Ranks alone would split dense groups, and values alone would use most bins on a long tail.
    clipped = np.clip(values, values[seeds[0]], values[seeds[-1]]) / 2
    positions = (ranks + (clipped - clipped[0]) / ((clipped[-1] - clipped[0]) or 1))[:, None]
    bin_starts = np.flatnonzero(np.diff(run_lloyd(positions, counts, positions[seeds]).labels)) + 1
    lows = np.minimum(np.searchsorted(ranks, ranks[bin_starts - 1] - MAX_RANK_SHIFT), bin_starts - 1)
    highs = np.maximum(np.searchsorted(ranks, ranks[bin_starts] + MAX_RANK_SHIFT) - 1, bin_starts)
    return sorted({_find_round_number(low, high) for low, high in zip(values[lows], values[highs], strict=True)})


def _find_round_number(low: float, high: float) -> float:
    """Returns a number in (low, high] with few significant digits."""
    if low < 0 <= high:
        return 0.0
    roundings = (float(f"{low / 2 + high / 2:.{digits}e}") for digits in range(17))
    return next((bound for bound in roundings if low < bound <= high), float(high))


def is_association_retained(value_codes: Array, bin_codes: Array, other_columns: Array, weights: Array) -> bool:
    """Returns False if `value_codes` are much more strongly associated with `other_columns` than `bin_codes` are."""
    original, degrees_of_freedom = np.sum(
        [_compute_excess_chi_square(value_codes, other, weights) for other in other_columns], axis=0
    )
    retained = sum(_compute_excess_chi_square(bin_codes, other, weights)[0] for other in other_columns)
    noise = NOISE_DEVIATIONS * math.sqrt(2 * degrees_of_freedom)
    return MIN_RETAINED_ASSOCIATION * (original - noise) <= max(retained, 0)


def is_associated(codes: Array, other_columns: Array, weights: Array) -> bool:
    """Returns True if `codes` depend on any of `other_columns` by more than sampling noise explains."""
    tests = (_compute_excess_chi_square(codes, other, weights) for other in other_columns)
    return any(excess > NOISE_DEVIATIONS * math.sqrt(2 * freedom) for excess, freedom in tests if freedom)


def _compute_excess_chi_square(first: Array, second: Array, weights: Array) -> tuple[float, float]:
    """Returns Pearson's chi-square of two columns of codes minus its degrees of freedom, and the degrees of freedom."""
    is_valid = (first >= 0) & (second >= 0)
    if not is_valid.any():
        return 0.0, 0.0
    a, b = first[is_valid] - first[is_valid].min(), second[is_valid] - second[is_valid].min()
    weights = weights[is_valid]
    a_counts, b_counts = np.bincount(a, weights), np.bincount(b, weights)
    cells, inverse = np.unique(a.astype(np.int64) * len(b_counts) + b, return_inverse=True)
    ratios = np.bincount(inverse, weights) ** 2 / (a_counts[cells // len(b_counts)] * b_counts[cells % len(b_counts)])
    degrees_of_freedom = float((np.count_nonzero(a_counts) - 1) * (np.count_nonzero(b_counts) - 1))
    return weights.sum() * (ratios.sum() - 1) - degrees_of_freedom, degrees_of_freedom


def get_bin_bounds(cuts: Sequence[float]) -> list[tuple[float, float]]:
    return list(pairwise([-math.inf, *cuts, math.inf]))


def format_bin_names(cuts: Sequence[float]) -> list[str]:
    texts = [repr(cut).removesuffix(".0") for cut in cuts]
    return [f"< {texts[0]}", *(f"[{low}, {high})" for low, high in pairwise(texts)), f">= {texts[-1]}"]
