"""The whole fit of a mixed mixture: a search on a subsample, then EM on all the rows."""

from typing import NamedTuple

import numpy as np

from duckclust.categorical.encoding import Domains
from duckclust.categorical.mixed_em import MixedRows, MixtureEstimator, MixtureFit, to_responsibilities
from duckclust.categorical.mixed_k_selection import select_mixture_k
from duckclust.categorical.mixed_scoring import MixedMixture
from duckclust.categorical.mixed_search import MixtureSearch
from duckclust.categorical.mixed_significance import has_groups
from duckclust.categorical.mixture import MAX_RESEEDING_ITERATIONS, SEARCH_ROWS_PER_CLUSTER, compact_labels
from duckclust.core import Array
from duckclust.core.k_selection import KSelection
from duckclust.core.relevance import NOISE_WEIGHT
from duckclust.core.seeding import draw_priority_sample

MIN_SEARCH_ROWS = 2000  # A cluster of 1% then has 20 rows.
FINAL_ITERATIONS = 5  # The search has converged, so these only add the precision of more rows.
MAX_COLUMN_SHARE = 0.7  # Of what joint groups tell about all columns. Two columns that agree have about half each.
MIN_INFORMATION_RATIO = 2.0  # The other columns must gain this much without the dominant one, or it hides nothing.


class MixedFit(NamedTuple):
    mixture: MixedMixture  # Every cluster is the most likely one for some row.
    selection: KSelection
    dominant_column: int | None  # A numeric column that was fitted at NOISE_WEIGHT times its weight.


class _SearchResult(NamedTuple):
    search: MixtureSearch
    fit: MixtureFit
    selection: KSelection

    def compute_information(self) -> Array:
        """Returns what the labels tell about each column, less what they would by chance."""
        search, rows = self.search, self.search.rows
        degrees = (np.diff(search.partition_search.domains.offsets) - 1) * (self.fit.count_clusters() - 1)
        information = np.zeros(len(search.column_weights))
        information[search.binned_columns] = search.compute_information(self.fit) - degrees / 2 / rows.weights.sum()
        return np.maximum(information, 0)


def fit_mixed_mixture(
    rows: MixedRows, domains: Domains, column_weights: Array, is_automatic: Array, min_k: int, max_k: int, seed: int
) -> MixedFit:
    """`is_automatic` marks the numeric columns whose weight the fit may lower."""
    size = max(MIN_SEARCH_ROWS, SEARCH_ROWS_PER_CLUSTER * min_k)
    indices, weights = draw_priority_sample(np.arange(len(rows.weights)), rows.weights, size, seed)
    subsample = rows.take_rows(indices, weights * (rows.weights.min() / weights.min()))
    result = _search_mixture(subsample, domains, column_weights, min_k, max_k, seed)
    (_, fit, selection), dominant_column = result, None
    if replacement := _search_without_dominant_column(result, is_automatic, min_k, max_k, seed):
        dominant_column, (_, fit, selection) = replacement
        column_weights = column_weights.copy()
        column_weights[dominant_column] *= NOISE_WEIGHT
        fit = MixtureEstimator(subsample, domains, column_weights).run_em(fit.responsibilities, 1)
    estimator = result.search.estimator
    if len(indices) < len(rows.weights) or replacement:
        estimator = MixtureEstimator(rows, domains, column_weights)
        fit = estimator.run_em(estimator.evaluate_mixture(fit.mixture).responsibilities, FINAL_ITERATIONS)
    fit = _reseed_empty_clusters(estimator, fit, selection.k)
    mixture = fit.mixture.take_clusters(np.unique(fit.responsibilities.argmax(1)))
    return MixedFit(mixture._replace(weights=mixture.weights / mixture.weights.sum()), selection, dominant_column)


def _search_mixture(
    rows: MixedRows, domains: Domains, column_weights: Array, min_k: int, max_k: int, seed: int
) -> _SearchResult:
    search, selection = MixtureSearch(rows, domains, column_weights), KSelection(min_k, {})
    partitions: list[Array] = []
    if min_k < max_k:
        weight = column_weights.max()  # A weight above 1 would count as more evidence.
        k_search = search if weight == 1 else MixtureSearch(rows, domains, column_weights / weight)
        selection, partitions = select_mixture_k(k_search, min_k, max_k, seed)
    return _SearchResult(search, search.find_best_fit(selection.k, seed, partitions), selection)


def _search_without_dominant_column(
    result: _SearchResult, is_automatic: Array, min_k: int, max_k: int, seed: int
) -> tuple[int, _SearchResult] | None:
    """If one number alone decides the clusters while other columns have groups together, returns it and those groups.

    A category cannot do that, because a mixture explains one column's frequencies no better than one cluster does.
    """
    search, information = result.search, result.compute_information()
    column = int(information.argmax())
    is_dominant = information[column] > information.sum() / 2
    if not (is_dominant and len(search.binned_columns) > 2 and column < len(is_automatic) and is_automatic[column]):
        return None
    numbers, codes, weights, points = search.rows
    rows = MixedRows(np.delete(numbers, column, 0), codes, weights, np.delete(points, column, 1))
    other = _search_mixture(rows, search.domains, np.delete(search.column_weights, column), min_k, max_k, seed)
    joint = other.compute_information()
    is_joint = joint.max() < MAX_COLUMN_SHARE * joint.sum()
    is_hidden = joint.sum() > MIN_INFORMATION_RATIO * (information.sum() - information[column])
    is_complete = other.fit.count_clusters() >= min_k
    # A k that was selected from 1 has passed the test for groups.
    if is_joint and is_hidden and is_complete and (min_k == 1 or has_groups(other.search, other.selection.k, seed)):
        return column, other
    return None


def _reseed_empty_clusters(estimator: MixtureEstimator, fit: MixtureFit, k: int) -> MixtureFit:
    """Halves the largest clusters until `k` have rows, or until that has failed too often."""
    rows, best = estimator.rows, fit
    for attempt in range(MAX_RESEEDING_ITERATIONS):
        if best.count_clusters() >= k:
            break
        labels = compact_labels(fit.responsibilities.argmax(1))
        for new_label in range(labels.max() + 1, k):
            members = np.flatnonzero(labels == np.bincount(labels).argmax())
            origin = members[attempt % len(members)]
            squares = ((rows.points[members] - rows.points[origin]) ** 2).sum(1)
            squares += (rows.codes[:, members] != rows.codes[:, [origin]]).sum(0)
            labels[members[np.argsort(squares, kind="stable")[: len(members) // 2]]] = new_label
        fit = estimator.run_em(to_responsibilities(labels), 1)
        best = max(best, fit, key=MixtureFit.count_clusters)
    return best
