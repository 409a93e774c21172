"""A latent-class model: in each cluster, each column has its own frequencies, independent of the other columns.

The fit starts with more than k clusters and merges the pairs that give the highest evidence (marginal likelihood).
That avoids most of the local optima of EM and k-modes.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from duckclust.categorical.encoding import Domains, EncodedRows
from duckclust.categorical.mixture_scoring import (
    SCORES_PER_CALL,
    SIZE_WEIGHT,
    Mixture,
    MixtureClassifier,
)
from duckclust.categorical.partition_kernels import (
    PRIOR_ROWS,
    ClusterCounts,
    add_cluster_counts,
    assign_rows,
    fill_log_tables,
    fill_merge_gains,
)
from duckclust.categorical.special_functions import compute_log_gamma
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.k_selection import KSelection, compute_matrix_silhouette
from duckclust.core.parallel import parallel_map, split_range

MIN_PRIOR_COUNT = 1e-3  # For a value that a subsample lacks.
MIN_SEARCH_ROWS = 1500  # The search runs on a subsample. A larger one finds smaller clusters, in more time.
SEARCH_ROWS_PER_CLUSTER = 50  # Enlarges the subsample for a large k, so that frequencies can still be estimated.
SEARCH_ROWS_PER_CODE = 12  # Enlarges the subsample for large domains, so that a typical value occurs several times.
MAX_EXTRA_CLUSTERS = 30  # Initial clusters beyond k. Each merge pass is quadratic in the cluster count.
MIN_RESTARTS, MAX_RESTARTS = 2, 5  # More restarts avoid more local optima, in proportionally more time.
MIN_AGREEING_RESTARTS = 3  # If this many reach nearly the best evidence, another is unlikely to improve on it.
AGREEMENT_TOLERANCE = 0.005  # Relative difference in log evidence. A larger one stops the restarts sooner.
WORK_BUDGET = 3_000_000  # Rows x columns x clusters over all restarts, so that large problems restart less.
WORK_PER_CODE = 10  # Approximate cost of a code's logarithms, in cells of the input.
MIN_PARALLEL_WORK = 500_000  # Rows x columns x clusters. Below this, threads only contend for the GIL.
CONVERGENCE_DIVISOR = 300  # Refinement stops once at most 1 row in 300 moves, since a few rows can oscillate.
# Iteration limits, which trade convergence for time. Labels between merges are provisional, so they get fewest.
SEEDING_ITERATIONS, MERGING_ITERATIONS, FINAL_ITERATIONS, FULL_SAMPLE_ITERATIONS = 10, 4, 15, 5
MIN_UNBALANCED_GAIN_RATIO = 1.25  # Of evidence over one cluster. Below this, small clusters are mostly outliers.
MAX_RESEEDING_ITERATIONS = 20  # Guarantees termination when the rows cannot fill k clusters.
DEFAULT_MAX_K = 40  # Bounds the time to choose k, which starts from twice as many clusters.
SILHOUETTE_ROWS = 1000  # The distance matrix is quadratic in this: 8 MB.


class PartitionSearch:
    """Creates, scores and improves cluster labels for a fixed set of rows."""

    def __init__(self, rows: EncodedRows, domains: Domains, prior: Array, size_weight: float = SIZE_WEIGHT) -> None:
        self.size_weight = size_weight
        self.rows, self.domains, self.prior = rows, domains, prior
        self.row_count = len(rows.weights)
        self.row_major_codes = np.ascontiguousarray(rows.codes.T)

    @classmethod
    def from_rows(cls, rows: EncodedRows, domains: Domains) -> PartitionSearch:
        """Takes the prior from the frequencies in `rows`."""
        counts = np.maximum(rows.count_codes(domains.code_count), MIN_PRIOR_COUNT)
        return cls(rows, domains, PRIOR_ROWS * counts / domains.sum_by_column(counts)[domains.column_by_code])

    def count_by_cluster(self, labels: Array) -> ClusterCounts:
        raise_if_cancelled()
        k, domains = labels.max() + 1, self.domains
        counts = ClusterCounts(np.zeros((domains.code_count + 2, k)), np.zeros((domains.column_count, k)), np.zeros(k))
        add_cluster_counts(self.row_major_codes, self.rows.weights, labels, domains.column_by_code, counts)
        return counts

    def estimate_mixture(self, labels: Array) -> Mixture:
        by_code, by_column, sizes = self.count_by_cluster(labels)
        probabilities = (by_code[:-2] + self.prior[:, None]) / (by_column + PRIOR_ROWS)[self.domains.column_by_code]
        return Mixture(probabilities, sizes / sizes.sum())

    def initialize_labels(self, cluster_count: int, rng: np.random.Generator) -> Array:
        """Returns the labels of k-means++ seeding under the Hamming distance."""
        labels = np.zeros(self.row_count, np.int64)
        min_distances = np.full(self.row_count, self.domains.column_count + 1)
        for cluster in range(cluster_count):
            cumulative = (self.rows.weights * min_distances**2).cumsum()
            if cumulative[-1]:
                seed_row = cumulative.searchsorted((1 - rng.random()) * cumulative[-1])
                distances = self.compute_hamming_distances(seed_row)
                labels[distances < min_distances], min_distances = cluster, np.minimum(distances, min_distances)
        return labels

    def compute_hamming_distances(self, row: int | np.integer) -> Array:
        raise_if_cancelled()
        return (self.rows.codes != self.rows.codes[:, row, None]).sum(0, np.int16)

    def refine_labels(self, labels: Array, max_iterations: int, min_clusters: int = 1) -> Array:
        """Reassigns rows to their most likely clusters. Without leave-one-out counts, no row leaves a small cluster."""
        for _ in range(max_iterations):
            counts, new_labels, moved_count = self.count_by_cluster(labels), labels.copy(), 0
            logs, scores = np.zeros((2, *counts.by_code.shape)), np.empty(k := len(counts.sizes))
            fill_log_tables(counts, self.prior, self.domains.column_by_code, logs)
            log_priors = self.size_weight * np.log(counts.sizes)
            for span in split_range(len(labels), SCORES_PER_CALL // (self.domains.column_count * k)):
                raise_if_cancelled()
                moved_count += assign_rows(self.row_major_codes[span], logs, log_priors, new_labels[span], scores)
            if (used_count := np.count_nonzero(np.bincount(new_labels))) < min_clusters:
                break
            labels = new_labels if used_count == k else compact_labels(new_labels)
            if moved_count <= len(labels) // CONVERGENCE_DIVISOR:
                break
        return labels

    def compute_evidence(self, labels: Array) -> float:
        """Returns the log probability of the rows and `labels`, with the frequencies integrated out."""
        by_code, by_column, sizes = self.count_by_cluster(labels)
        return float(
            _compute_log_rising_factorial(self.prior[:, None], by_code[:-2]).sum()
            - _compute_log_rising_factorial(PRIOR_ROWS, by_column).sum()
            + self.size_weight * compute_log_gamma(sizes + 1).sum()
        )

    def iterate_merges(self, labels: Array) -> Iterator[Array]:
        """Repeatedly merges the two clusters that give the highest evidence, and yields a map of `labels`."""
        counts = self.count_by_cluster(labels)
        merged_into = np.arange(k := len(counts.sizes))
        gains = np.empty((k, k))
        for cluster in range(k):
            raise_if_cancelled()
            fill_merge_gains(counts, self.prior, self.size_weight, cluster, cluster + 1, gains)
        for _ in range(k - 1):
            raise_if_cancelled()
            target, absorbed = divmod(int(gains.argmax()), k)
            for statistic in counts:
                statistic[..., target] += statistic[..., absorbed]
                statistic[..., absorbed] = 0
            merged_into = np.where(merged_into == absorbed, target, merged_into)
            gains[absorbed] = gains[:, absorbed] = -np.inf
            yield merged_into
            fill_merge_gains(counts, self.prior, self.size_weight, target, k, gains)

    def merge_to_k(self, labels: Array, k: int) -> Array:
        """Alternates between merging two thirds of the excess clusters and refining, until `k` clusters remain."""
        while (excess := labels.max() + 1 - k) > 0:
            *_, merged_into = islice(self.iterate_merges(labels), max(excess * 2 // 3, 1))
            labels = self.refine_labels(compact_labels(merged_into)[labels], MERGING_ITERATIONS, k)
        return self.refine_labels(labels, FINAL_ITERATIONS, k)

    def with_full_size_weight(self) -> PartitionSearch:
        """Returns a search that keeps small clusters, where this one would divide a large one."""
        return PartitionSearch(self.rows, self.domains, self.prior, size_weight=1.0)

    def search_once(self, k: int, rng: np.random.Generator) -> Array:
        labels = self.initialize_labels(count_initial_clusters(k), rng)
        return self.merge_to_k(self.refine_labels(labels, SEEDING_ITERATIONS, k), k)

    def find_best_labels(self, k: int, seed: int) -> Array:
        """Returns labels of similar cluster sizes, unless others have clearly more evidence."""
        balanced = self.find_balanced_labels(k, seed)
        unbalanced = self.with_full_size_weight().search_once(k, np.random.default_rng(seed))
        base = self.compute_full_evidence(np.zeros(self.row_count, np.int64))
        gain, balanced_gain = self.compute_full_evidence(unbalanced) - base, self.compute_full_evidence(balanced) - base
        is_better = unbalanced.max() >= balanced.max() and gain > MIN_UNBALANCED_GAIN_RATIO * max(balanced_gain, 0)
        return unbalanced if is_better else balanced

    def find_balanced_labels(self, k: int, seed: int) -> Array:
        """Returns the labels with the highest evidence over several restarts."""
        initial_count = count_initial_clusters(k)

        def run_restart(restart: int) -> Array:
            return self.search_once(k, np.random.default_rng([seed, restart]))

        work_per_restart = (self.row_major_codes.size + WORK_PER_CODE * self.domains.code_count) * initial_count
        restarts = range(int(np.clip(WORK_BUDGET // work_per_restart, MIN_RESTARTS, MAX_RESTARTS)))
        if self.row_major_codes.size * initial_count > MIN_PARALLEL_WORK:
            return max(parallel_map(run_restart, restarts), key=self.compute_evidence)
        results: list[tuple[float, Array]] = []
        for labels in map(run_restart, restarts):
            results = sorted([*results, (self.compute_evidence(labels), labels)], key=lambda result: -result[0])
            threshold = (1 + AGREEMENT_TOLERANCE) * results[0][0]  # Log evidence is negative.
            if len(results) >= MIN_AGREEING_RESTARTS and results[MIN_AGREEING_RESTARTS - 1][0] >= threshold:
                break
        return results[0][1]

    def list_nested_partitions(self, max_k: int, seed: int) -> list[Array]:
        """Returns labels for 1, 2, ... clusters, up to `max_k` if the rows can fill that many."""
        labels = self.initialize_labels(2 * max_k, np.random.default_rng(seed))
        labels = self.merge_to_k(self.refine_labels(labels, SEEDING_ITERATIONS, 2), max_k)
        return [labels, *(compact_labels(merged_into)[labels] for merged_into in self.iterate_merges(labels))][::-1]

    def score_each_k(self, min_k: int, max_k: int, seed: int) -> dict[int, float]:
        """Returns the silhouette of each k up to the one with the highest evidence. That of one cluster is 0."""
        partitions = self.list_nested_partitions(min(max(max_k, DEFAULT_MAX_K), self.row_count), seed)
        evidences = [self.compute_full_evidence(labels) for labels in partitions]
        if np.argmax(evidences) == 0:  # Merging alone can miss a weak division, or a small cluster.
            evidences[1:2] = [self.compute_full_evidence(self.find_best_labels(2, seed))]
        best_k = min(int(np.argmax(evidences)) + 1, len(partitions), max_k)
        if best_k <= min_k:
            return {min_k: 0.0}
        row_count = min(self.row_count, SILHOUETTE_ROWS)
        subsample = PartitionSearch(self.rows.take_rows(np.arange(row_count)), self.domains, self.prior)
        distances = np.array([subsample.compute_hamming_distances(row) for row in range(row_count)], float)
        scores = {}
        for k in range(min_k, best_k + 1):
            labels = compact_labels(partitions[k - 1][:row_count])
            scores[k] = float(np.nan_to_num(compute_matrix_silhouette(distances, subsample.rows.weights, labels)))
        return scores

    def compute_full_evidence(self, labels: Array) -> float:
        """Returns the evidence with the label prior at full weight. At SIZE_WEIGHT, any split would increase it."""
        sizes = np.bincount(labels, self.rows.weights)
        normalizer = _compute_log_rising_factorial(len(sizes), sizes.sum())
        return self.compute_evidence(labels) + (
            (1 - self.size_weight) * compute_log_gamma(sizes + 1).sum() - normalizer
        )


def count_initial_clusters(k: int) -> int:
    return k + min(k + 4, MAX_EXTRA_CLUSTERS)  # The 4 gives a small k spare clusters too.


def _compute_log_rising_factorial(start: Array | float, count: Array | float) -> Array:
    return compute_log_gamma(start + count) - compute_log_gamma(start)


def compact_labels(labels: Array) -> Array:
    """Renumbers `labels` consecutively from 0, preserving their order."""
    return ((np.bincount(labels) > 0).cumsum() - 1)[labels]


def fit_mixture(rows: EncodedRows, domains: Domains, min_k: int, max_k: int, seed: int) -> tuple[Mixture, KSelection]:
    """Fits distinct `rows` that each have a valid code. Every returned cluster is the most likely one for some row."""
    counts = rows.count_codes(domains.code_count)
    prior = PRIOR_ROWS * counts / domains.sum_by_column(counts)[domains.column_by_code]
    max_rows = max(MIN_SEARCH_ROWS, SEARCH_ROWS_PER_CLUSTER * min_k, SEARCH_ROWS_PER_CODE * domains.code_count)
    subsample = PartitionSearch(rows.draw_subsample(max_rows, seed), domains, prior)
    scores = subsample.score_each_k(min_k, max_k, seed) if min_k < max_k else {min_k: 0.0}
    k = max(scores, key=scores.__getitem__)
    mixture = subsample.estimate_mixture(subsample.find_best_labels(k, seed))
    labels, _ = MixtureClassifier.from_mixture(mixture).classify_rows(rows.codes)
    search = PartitionSearch(rows, domains, prior)
    labels = search.refine_labels(compact_labels(labels), FULL_SAMPLE_ITERATIONS, k)
    return _reseed_empty_clusters(search, labels, k), KSelection(k, scores)


def _reseed_empty_clusters(search: PartitionSearch, labels: Array, k: int) -> Mixture:
    """Refits until `k` clusters are non-empty, starting a new cluster from each of the most distant rows."""
    for _ in range(MAX_RESEEDING_ITERATIONS):
        raise_if_cancelled()
        mixture = search.estimate_mixture(labels)
        labels, distances = MixtureClassifier.from_mixture(mixture).classify_rows(search.rows.codes)
        is_used = np.bincount(labels, minlength=len(mixture.weights)) > 0
        if (empty_count := k - is_used.sum()) == 0:
            break
        labels[np.argsort(-distances, kind="stable")[:empty_count]] = len(is_used) + np.arange(empty_count)
        labels = compact_labels(labels)
    return Mixture(np.ascontiguousarray(mixture.probabilities[:, is_used]), mixture.weights[is_used])
