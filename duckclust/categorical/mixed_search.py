"""Fits a mixed mixture with a given k: runs EM from several initial partitions, and selects one result.

The highest likelihood alone often belongs to a split of one or two columns, so the result that tells most about all the
columns is preferred, unless another's likelihood is clearly higher.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from duckclust.categorical.binning import choose_cut_points
from duckclust.categorical.encoding import MISSING, Domains, EncodedRows
from duckclust.categorical.mixed_em import MixedRows, MixtureEstimator, MixtureFit, to_responsibilities
from duckclust.categorical.mixed_statistics import compute_regressions
from duckclust.categorical.mixture import PartitionSearch, compact_labels, count_initial_clusters
from duckclust.categorical.special_functions import multiply_by_log
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.cluster_features import merge_by_ward_cost
from duckclust.core.kmeans import fit_kmeans
from duckclust.core.lloyd import Clustering, run_lloyd
from duckclust.core.relevance import to_frequent_codes
from duckclust.core.seeding import draw_initial_centers

MAX_BINNED_COLUMNS = 300  # Bounds the time of the latent-class search.
MAX_ONE_HOT_COLUMNS = 32  # Each adds up to 12 dimensions to k-means.
MAX_WHITENED_WIDTH = 16  # With more columns, whitening mostly amplifies noise.
WHITENING_RIDGE = 0.001  # Of each variance, so that duplicate columns do not amplify rounding errors.
MIN_BINNED_WEIGHT = 0.5  # Of the highest. The latent-class search has no column weights, so it omits light columns.
KMEANS_RESTARTS = 4  # EM goes on from the result, so it need not be the best.
COARSE_TOLERANCE = 1e-2  # Of k-means with spare clusters, which only has to isolate distant groups.
SEARCH_ITERATIONS = 30  # Labels rarely change after this many.
SELECTION_TIE_RIDGE = 1.5  # Higher than in a fit, so that isolating a frequent value does not count as a gain.
TIE_TOLERANCE = 0.03  # Relative. Boundaries that follow the bins gain this much information, so likelihood decides.
# A result replaces the most informative one if its gain per row is higher by MIN_GAIN_EXCESS, and it meets one ratio.
MIN_GAIN_EXCESS = 0.05  # Sampling noise gives less.
MIN_GAIN_RATIO = 1.3  # Isolating the rows that share a few rare values gives less.
MAX_OVERLAP_RATIO = 0.05  # Of the posterior entropies. Then the most informative result has divided one group.


class MixtureSearch:
    def __init__(self, rows: MixedRows, domains: Domains, column_weights: Array) -> None:
        self.rows, self.domains, self.column_weights = rows, domains, column_weights
        self.estimator = MixtureEstimator(rows, domains, column_weights)
        # For each categorical column, codes from 0.
        self.category_codes = [
            np.where(codes >= 0, codes - offset, MISSING)
            for codes, offset in zip(rows.codes, domains.offsets, strict=False)
        ]
        columns = np.flatnonzero(column_weights >= MIN_BINNED_WEIGHT * column_weights.max())
        columns, width = columns[:: -(-len(columns) // MAX_BINNED_COLUMNS)], self.estimator.width
        binned = [
            _bin_values(rows.numbers[j], rows.weights) if j < width else self.category_codes[j - width] for j in columns
        ]
        binned_domains = Domains.from_sizes([max(codes.max(), 0) + 1 for codes in binned])
        codes = np.where(np.array(binned) >= 0, binned + binned_domains.offsets[:-1, None], MISSING).astype(np.int32)
        self.partition_search = PartitionSearch.from_rows(EncodedRows(codes, rows.weights), binned_domains)
        self.binned_columns = columns

    @cached_property
    def selection_estimator(self) -> MixtureEstimator:
        return self.estimator.with_tie_ridge(SELECTION_TIE_RIDGE)

    @cached_property
    def base_likelihood(self) -> float:
        return self.compute_likelihood(np.ones((len(self.rows.weights), 1)))

    @cached_property
    def embeddings(self) -> list[Array]:
        """Points for k-means: standardized, and also whitened, which separates parallel elongated groups."""
        estimator, width = self.estimator, self.estimator.width
        if not width:
            return []
        standardized, weights = estimator.centered / np.sqrt(estimator.variances), self.column_weights
        variants = [standardized]
        if 1 < width <= MAX_WHITENED_WIDTH:
            covariances = np.einsum("i,ij,ik->jk", estimator.fractions, standardized, standardized)
            variances, coefficients = compute_regressions(
                np.full((1, width), 1 + WHITENING_RIDGE), covariances[None].copy()
            )
            variants.append((standardized - np.einsum("ik,jk->ij", standardized, coefficients[0])) / np.sqrt(variances))
        indicators = [
            _encode_one_hot(self.category_codes[column]) * weights[width + column]
            for column in np.argsort(-weights[width:], kind="stable")[:MAX_ONE_HOT_COLUMNS]
        ]
        return [np.hstack([points * weights[:width], *indicators]) for points in variants]

    def compute_likelihood(self, responsibilities: Array) -> float:
        """Returns the log-likelihood per row of the mixture that `responsibilities` give."""
        estimator = self.selection_estimator
        mixture = estimator.estimate_mixture(responsibilities.compress(responsibilities.any(0), 1))
        return estimator.evaluate_mixture(mixture, size_weight=1.0).log_likelihood

    def compute_gain(self, fit: MixtureFit) -> float:
        """Returns the log-likelihood per row above that of one cluster."""
        return self.compute_likelihood(fit.responsibilities) - self.base_likelihood

    def compute_information(self, fit: MixtureFit) -> Array:
        """Returns the weighted mutual information of the labels and each of `binned_columns`."""
        counts, column_counts, _ = self.partition_search.count_by_cluster(fit.responsibilities.argmax(1))
        code_counts, totals = counts[:-2].sum(1), column_counts.sum(1)
        by_code = multiply_by_log(counts[:-2]).sum(1) - multiply_by_log(code_counts)
        by_column = multiply_by_log(totals) - multiply_by_log(column_counts).sum(1)
        information = self.partition_search.domains.sum_by_column(by_code) + by_column
        return information * self.column_weights[self.binned_columns] / self.rows.weights.sum()

    def refine_and_select(self, partitions: Sequence[Array], max_iterations: int) -> MixtureFit:
        """Runs EM from each partition, and returns the best result among those with the most clusters."""
        fits = [
            self.estimator.run_em(to_responsibilities(labels), max_iterations)
            for labels in _remove_duplicate_partitions(partitions)
        ]
        k = max(fit.count_clusters() for fit in fits)
        fits = [fit for fit in fits if fit.count_clusters() == k]
        if len(fits) == 1:
            return fits[0]
        gains = np.array([self.compute_gain(fit) for fit in fits])
        overlaps = np.array([-multiply_by_log(fit.responsibilities).sum() for fit in fits])
        information = np.array([self.compute_information(fit).sum() for fit in fits])
        best = int(information.argmax())
        is_tied = information >= (1 - TIE_TOLERANCE) * information[best]
        if (is_likelier := is_tied & (gains > gains[best] + TIE_TOLERANCE * abs(gains[best]))).any():
            best = int(np.where(is_likelier, gains, -np.inf).argmax())
        is_better = (gains > MIN_GAIN_RATIO * gains[best]) | (overlaps < MAX_OVERLAP_RATIO * overlaps[best])
        is_better &= gains > gains[best] + MIN_GAIN_EXCESS
        return fits[int(np.where(is_better, gains, -np.inf).argmax()) if is_better.any() else best]

    def find_best_fit(self, k: int, seed: int, partitions: Sequence[Array] = ()) -> MixtureFit:
        """`partitions` are further labels to start from. The result has fewer clusters if the rows cannot fill `k`."""
        if k == 1:
            return self.estimator.run_em(np.ones((len(self.rows.weights), 1)), 1)
        partitions = [self.partition_search.find_best_labels(k, seed), *partitions]
        partitions += [
            fit_kmeans(points, self.rows.weights, k, seed, KMEANS_RESTARTS).labels for points in self.embeddings
        ]
        for points in self.embeddings[:1]:
            centers = draw_initial_centers(
                points, self.rows.weights, count_initial_clusters(k), np.random.default_rng(seed)
            )
            partitions.append(
                merge_nearest_clusters(run_lloyd(points, self.rows.weights, centers, COARSE_TOLERANCE), k)
            )
        return self.refine_and_select(partitions, SEARCH_ITERATIONS)


def _remove_duplicate_partitions(partitions: Sequence[Array]) -> list[Array]:
    """Keeps the first of those that differ only in the numbers of their clusters."""
    distinct: list[Array] = []
    for labels in map(compact_labels, partitions):
        k = labels.max() + 1
        if not any(other.max() + 1 == k == np.count_nonzero(np.bincount(other * k + labels)) for other in distinct):
            distinct.append(labels)
    return distinct


def merge_nearest_clusters(clustering: Clustering, k: int) -> Array:
    """Returns labels for `k` clusters. Ignoring the sizes keeps a small distant cluster, which k-means gives up."""
    return merge_by_ward_cost(np.ones(len(clustering.centers)), clustering.centers, k)[1][clustering.labels]


def _bin_values(values: Array, weights: Array) -> Array:
    raise_if_cancelled()
    is_present = ~np.isnan(values)
    distinct, inverse = np.unique(values[is_present], return_inverse=True)
    cuts = choose_cut_points(distinct, np.bincount(inverse, weights[is_present])) if len(distinct) > 1 else []
    return np.where(is_present, np.searchsorted(cuts, values, "right"), MISSING)


def _encode_one_hot(codes: Array) -> Array:
    """A missing value gets the mean of each indicator."""
    codes = to_frequent_codes(codes)
    indicators = (codes[:, None] == np.arange(codes.max() + 1)).astype(float)
    indicators[codes < 0] = indicators.sum(0) / max(indicators.sum(), 1)
    return indicators
