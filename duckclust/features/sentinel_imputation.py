"""Codes for "unknown", such as -9999, in the batches of an updatable model.

A summary cannot give up a value later, so a code is replaced by the value of a similar row before it is summarized.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.imputation import MAX_DONORS, impute_missing_values
from duckclust.core.robust_scaling import MIN_VALUES_BESIDE_SENTINEL, remove_sentinels
from duckclust.core.sentinels import is_run_of_nines
from duckclust.features.profile import draw_unweighted_rows
from duckclust.features.roles import ColumnDecision

SAMPLE_SIZE = 1024  # Finds a code in 0.5% of the rows, below which the rules for extreme rows apply.
CODE_TOLERANCE = 1e-9  # Relative. Above the rounding error of a mean of equal values.

type CountedPoints = Callable[[], tuple[Array, Array]]
"""Returns the means of the model's summaries in the source's units, and their weights."""


class Sentinel(NamedTuple):
    column_index: int
    code: float


def _draw_rows(points: Array, max_count: int) -> Array:
    return points[np.random.default_rng(0).choice(len(points), min(len(points), max_count), replace=False)]


def _draw_counted_rows(get_counted: CountedPoints | None, width: int) -> Array:
    means, weights = get_counted() if get_counted else (np.empty((0, width)), np.empty(0))
    return means[draw_unweighted_rows(weights, SAMPLE_SIZE)] if len(weights) else means


def find_sentinels(
    points: Array, is_tested: Array, known: list[Sentinel], get_counted: CountedPoints | None = None
) -> list[Sentinel]:
    """Returns `known`, and the codes of `points` that lie far from their other values and from the counted rows."""
    if not is_tested.any():
        return known
    sample = points if len(points) <= SAMPLE_SIZE else _draw_rows(points, SAMPLE_SIZE)
    sample = np.where(np.isfinite(sample) & ~mark_sentinels(sample, known), sample, np.nan)
    ends, found, counted = np.array([np.fmin.reduce(sample), np.fmax.reduce(sample)]), list(known), None
    for end, index in np.argwhere(is_run_of_nines(ends) & is_tested).tolist():
        code, values = float(ends[end, index]), sample[:, index]
        if (index, code) in found:
            continue
        others = values[(values != code) & ~np.isnan(values)]
        counted = _draw_counted_rows(get_counted, points.shape[1]) if counted is None else counted
        is_counted_code = np.isclose(counted[:, index], code, CODE_TOLERANCE)
        # Means are distinct even in a column of a few levels, so they show nothing if the batch or the model has those.
        distinct_count = len(np.unique(others))
        if distinct_count < MIN_VALUES_BESIDE_SENTINEL and (is_counted_code.any() or 2 * distinct_count < len(others)):
            continue
        if code not in remove_sentinels(np.sort(np.concatenate([[code], others, counted[~is_counted_code, index]]))):
            found.append(Sentinel(index, code))
    return found


def mark_sentinels(points: Array, sentinels: list[Sentinel], tolerance: float = 0) -> Array:
    is_sentinel = np.zeros(points.shape, bool)
    for index, code in sentinels:
        is_sentinel[:, index] |= np.abs(points[:, index] - code) <= tolerance * abs(code)
    return is_sentinel


def impute_sentinels(points: Array, sentinels: list[Sentinel], get_counted: CountedPoints | None = None) -> Array:
    """Returns `points` with each code replaced by the value of the most similar row or summary."""
    if not sentinels or not (is_sentinel := mark_sentinels(points, sentinels)).any():
        return points
    masked, rows = np.where(is_sentinel, np.nan, points), np.flatnonzero(is_sentinel.any(1))
    donors = _draw_rows(masked, MAX_DONORS)
    if np.isfinite(donors).sum(0).min() < MAX_DONORS // 2:
        donors = np.vstack([donors[: MAX_DONORS // 2], _draw_counted_rows(get_counted, points.shape[1])])
        donors = _draw_rows(donors, MAX_DONORS)
    # Dividing by a power of two keeps the imputed values exact.
    units = np.ldexp(1.0, np.frexp(np.ma.masked_invalid(donors).std(0).filled(1))[1])
    masked[rows] = impute_missing_values(np.vstack([donors, masked[rows]]) / units)[len(donors) :] * units
    return np.where(is_sentinel, masked, points)


def describe_sentinels(decisions: list[ColumnDecision], sentinels: list[Sentinel]) -> list[ColumnDecision]:
    """Adds each code to its column's reason. `decisions` starts with the used columns, in their order."""
    described = decisions.copy()
    for index, code in sentinels:
        if (suffix := f"; {np.format_float_positional(code, 4, trim='-')} is imputed") not in described[index].reason:
            described[index] = described[index]._replace(reason=described[index].reason + suffix)
    return described
