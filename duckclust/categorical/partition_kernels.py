"""The kernels of the latent-class search. `codes` has shape (rows, columns); a negative code is missing."""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel

PRIOR_ROWS = 1.0  # Dirichlet prior of one row at the table's frequencies: weak, but no probability is 0.


class ClusterCounts(NamedTuple):
    """Weighted counts. The last axis of each array is the cluster."""

    by_code: Array  # Followed by two rows for the negative codes.
    by_column: Array  # Of the rows that have a value.
    sizes: Array


@nonallocating_kernel
def add_cluster_counts(
    codes: Array, weights: Array, labels: Array, column_by_code: Array, counts: ClusterCounts
) -> None:
    by_code, by_column, sizes = counts
    for row in range(len(codes)):
        sizes[labels[row]] += weights[row]
        for column in range(codes.shape[1]):
            by_code[codes[row, column], labels[row]] += weights[row]
    for code in range(len(column_by_code)):
        for cluster in range(len(sizes)):
            by_column[column_by_code[code], cluster] += by_code[code, cluster]


@nonallocating_kernel
def fill_log_tables(counts: ClusterCounts, prior: Array, column_by_code: Array, logs: Array) -> None:
    """Writes the log probabilities to `logs[0]`, and to `logs[1]` those without one row that has the code."""
    for excluded in range(len(logs)):
        for code in range(len(column_by_code)):
            for cluster in range(len(counts.sizes)):
                count = max(counts.by_code[code, cluster] - excluded, 0.0)
                total = max(counts.by_column[column_by_code[code], cluster] - excluded, 0.0)
                logs[excluded, code, cluster] = math.log((count + prior[code]) / (total + PRIOR_ROWS))


@nonallocating_kernel
def assign_rows(codes: Array, logs: Array, log_priors: Array, labels: Array, scores: Array) -> int:
    """Updates `labels` to the most likely clusters, scoring a row's current one without it. Returns how many moved."""
    moved_count = 0
    for row in range(len(codes)):
        for cluster in range(len(scores)):
            scores[cluster] = log_priors[cluster]
        label, correction = labels[row], 0.0
        for column in range(codes.shape[1]):
            code = codes[row, column]
            for cluster in range(len(scores)):
                scores[cluster] += logs[0, code, cluster]
            correction += logs[1, code, label] - logs[0, code, label]
        scores[label] += correction
        for cluster in range(len(scores)):
            label = cluster if scores[cluster] > scores[label] else label
        labels[row], moved_count = label, moved_count + (label != labels[row])
    return moved_count


@nonallocating_kernel
def _add_merge_terms(counts: Array, prior: float, factor: float, cluster: int, stop: int, gains: Array) -> None:
    """Adds `factor` times the change in the sum of ln Γ(prior + count) / Γ(prior) over two clusters that merge."""
    count = counts[cluster]
    if count:
        separate = math.lgamma(prior + count) - math.lgamma(prior)
        for other in range(stop):
            if counts[other]:
                start = prior + counts[other]
                gains[other] += factor * (math.lgamma(start + count) - math.lgamma(start) - separate)


@nonallocating_kernel
def fill_merge_gains(
    counts: ClusterCounts, prior: Array, size_weight: float, cluster: int, stop: int, gains: Array
) -> None:
    """Writes the change in log evidence from merging `cluster` with each cluster before `stop`, in both directions."""
    row = gains[cluster]
    for other in range(stop):
        row[other] = 0.0 if counts.sizes[other] and other != cluster else -np.inf
    for code in range(len(prior)):
        _add_merge_terms(counts.by_code[code], prior[code], 1.0, cluster, stop, row)
    for column in range(len(counts.by_column)):
        _add_merge_terms(counts.by_column[column], PRIOR_ROWS, -1.0, cluster, stop, row)
    _add_merge_terms(counts.sizes, 1.0, size_weight, cluster, stop, row)
    for other in range(stop):
        gains[other, cluster] = row[other]
