"""Tests whether mixed rows have any groups.

The null hypothesis is a Gaussian copula: numeric columns of any one-mode shape with any correlations, and independent
categories. A mixture fits skewed or uniform columns better than one Gaussian does, so a likelihood alone cannot tell.
"""

import math

import numpy as np

from duckclust.categorical.mixed_em import MixedRows
from duckclust.categorical.mixed_search import MIN_BINNED_WEIGHT, MixtureSearch
from duckclust.categorical.special_functions import compute_normal_quantiles
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.evidence_sample import draw_evidence_sample
from duckclust.core.k_selection import find_best_k
from duckclust.core.modality import MIN_VALLEY_EVIDENCE, compute_valley_evidence

MAX_VALLEY_WIDTH = 4  # Groups in so few numeric columns have a visible valley, which is the stricter test.
FALSE_VALLEY_DIVISOR = 20  # Divides the rate of false valleys in a table, from one in a hundred.
MAX_TEST_ROWS = 2000  # Shows a gain of a few hundredths per row.
MAX_DISCRETE_VALUES = 20  # A column of so few values is not continuous, however few distinct rows there are.
MAX_BASIS_ROWS = 256  # Random sums of this many rows have nearly the covariance of all.
MIN_GAIN_RATIO = 1.5  # Over the gain on data without groups, which varies by less from one draw to the next.
MIN_TOTAL_GAIN = 8.0  # Log-likelihood over all rows: the same allowance for a few columns, whose null gain is near 0.
MIN_NUMERIC_GAIN = 0.06  # Per row. One mode that is no Gaussian copula, such as a uniform disk, gains less.


def find_multimodal_column(rows: MixedRows, seed: int) -> int | None:
    """Returns the numeric column with the most evidence of several modes, if that is significant."""
    evidences = np.zeros(len(rows.numbers))
    for column, values in enumerate(rows.numbers):
        raise_if_cancelled()
        is_present = ~np.isnan(values)
        if is_present.sum() > 2:
            sample = draw_evidence_sample(values[is_present, None], rows.weights[is_present], seed)
            evidences[column] = compute_valley_evidence(sample.points[:, 0], sample.counts)
    min_evidence = MIN_VALLEY_EVIDENCE + math.log(FALSE_VALLEY_DIVISOR * max(len(evidences), 1))
    return int(evidences.argmax()) if evidences.max(initial=0) > min_evidence else None


def _to_normal_scores(values: Array, rng: np.random.Generator) -> Array:
    """Returns the normal quantile of each value's rank. Ties are broken at random, and NaN stays."""
    order = np.lexsort((rng.random(len(values)), values))
    scores, present_count = np.full(len(values), np.nan), np.count_nonzero(~np.isnan(values))
    scores[order[:present_count]] = compute_normal_quantiles(present_count)
    return scores


def _draw_null_rows(rows: MixedRows, rng: np.random.Generator) -> MixedRows:
    """Returns rows with the same covariances, frequencies and missing numbers, and no groups."""
    basis = rows.points[rng.permutation(len(rows.points))[:MAX_BASIS_ROWS]]
    points = np.einsum("ik,kj->ij", rng.normal(size=(len(rows.points), len(basis))), basis) / math.sqrt(len(basis))
    points[np.isnan(rows.numbers.T)] = np.nan
    return MixedRows.from_scaled(points, rng.permuted(rows.codes, axis=1), rows.weights)


def count_observations(rows: MixedRows) -> float:
    """Equal rows of few values arise separately. Continuous ones are copies, and count by Kish's effective size."""
    is_continuous = any(len(np.unique(values)) > max(len(values) / 2, MAX_DISCRETE_VALUES) for values in rows.numbers)
    return float(rows.weights.sum() ** 2 / (rows.weights**2).sum() if is_continuous else rows.weights.sum())


def has_groups(search: MixtureSearch, k: int, seed: int) -> bool:
    """Returns whether a column has several modes, or 2 or `k` clusters gain more than they do without groups."""
    rows, rng = search.rows, np.random.default_rng(seed)
    if find_multimodal_column(rows, seed) is not None:
        return True
    width, is_heavy = len(rows.numbers), search.column_weights >= MIN_BINNED_WEIGHT
    if not is_heavy[width:].any() and is_heavy.sum() <= MAX_VALLEY_WIDTH:
        variants = [np.ascontiguousarray(points[:, :width][:, is_heavy[:width]]) for points in search.embeddings]
        return any(find_best_k(points, rows.weights, seed).k > 1 for points in variants)
    count, cumulative = int(np.clip(round(count_observations(rows)), 2, MAX_TEST_ROWS)), np.cumsum(rows.weights)
    indices = rng.permutation(np.searchsorted(cumulative, (np.arange(count) + 0.5) * (cumulative[-1] / count)))
    scores = np.array([_to_normal_scores(values[indices], rng) for values in rows.numbers]).reshape(-1, count)
    observed = MixedRows.from_scaled(scores.T.copy(), rows.codes[:, indices], np.ones(count))
    searches = [
        MixtureSearch(part, search.domains, search.column_weights)
        for part in (observed, _draw_null_rows(observed, rng))
    ]
    allowance = MIN_TOTAL_GAIN / count + MIN_NUMERIC_GAIN * (len(rows.numbers) > 1)
    for tested_k in sorted({2, min(k, count)}):
        gain, null_gain = (part.compute_gain(part.find_best_fit(tested_k, seed)) for part in searches)
        if gain > MIN_GAIN_RATIO * max(null_gain, 0) + allowance:
            return True
    return False
