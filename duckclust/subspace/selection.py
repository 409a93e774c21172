"""Cluster selection for similarity search: the two optimization problems of Sudos 2012."""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.progress import track_progress
from duckclust.subspace.batching import map_in_batches
from duckclust.subspace.boxes import BoxSet, Cluster
from duckclust.subspace.relevance import MEMBER_SAMPLE_SIZE, ClusterMembers, compute_dimension_relevance

QUERY_SAMPLE_SIZE = 300  # A group with 1% of the rows is represented with probability 0.95.
MAX_KNAPSACK_UPDATES = 1_000_000_000  # One backtracking bit each: 125 MB.
MAX_KNAPSACK_STATES = 4_000_000  # One float64 each: 32 MB.
VALUE_DIGITS = 9  # Rounding keeps floating-point noise from breaking ties between clusters.


class ClusterValuation(NamedTuple):
    values: Array
    weights: Array
    true_relevance: Array  # Shape (clusters, sampled queries).
    approximate_relevance: Array


def evaluate_clusters(
    clusters: list[Cluster],
    columns: Array,
    scaled_columns: Array,
    relevance: str,
    dimension_relevance: str | Array,
    metric: str,
) -> ClusterValuation:
    """Values each cluster, with membership from `columns` and distances from `scaled_columns`.

    The rows must be in random order.
    """

    def evaluate_cluster(cluster: Cluster) -> tuple[float, float, Array, Array]:
        [is_member] = BoxSet([cluster]).compute_membership(columns)
        projected = scaled_columns[cluster.dimensions]
        queries = projected[:, :QUERY_SAMPLE_SIZE].T
        non_members = projected[:, np.flatnonzero(~is_member)[:MEMBER_SAMPLE_SIZE]].T
        if not is_member.any():
            return 0.0, 0.0, np.zeros(len(queries)), np.zeros(len(queries))
        members = ClusterMembers(projected[:, is_member].T, metric)
        if isinstance(dimension_relevance, str) and dimension_relevance == "separability":
            factor = members.compute_separability(non_members)
        else:
            factor = compute_dimension_relevance(dimension_relevance, cluster.dimensions)
        true = members.compute_true_relevance(queries, members.radius)
        approximate = members.compute_approximate_relevance(queries, relevance)
        correlation = members.compute_relevance_correlation(non_members, relevance)
        return correlation, factor, factor * true, factor * approximate

    correlations, factors, true, approximate = map(
        np.array, zip(*map_in_batches(evaluate_cluster, clusters, columns.size), strict=True)
    )
    dimension_counts = np.array([len(cluster.dimensions) for cluster in clusters])
    # The dimension relevance factor is constant within a cluster, so it cancels out of the correlation itself.
    values = (correlations * factors / (factors.max() or 1)).round(VALUE_DIGITS)
    weights = dimension_counts**2 if relevance == "mahalanobis" else dimension_counts
    return ClusterValuation(values, weights, true, approximate)


def solve_knapsack(values: Array, weights: Array, max_items: int, budget: int) -> Array:
    """Returns the sorted indices of at most `max_items` items of maximum total value and weight at most `budget`."""
    items = np.argsort(-values, kind="stable")
    items = items[(values[items] > 0) & (weights[items] <= budget)]
    if weights[items[:max_items]].sum() <= budget:
        return np.sort(items[:max_items])
    # Among items of equal weight, only the most valuable `budget // weight` can be in an optimal solution.
    items = np.concatenate(
        [items[weights[items] == weight][: min(max_items, budget // weight)] for weight in np.unique(weights[items])]
    )
    if len(selected := _run_dynamic_program(values[items], weights[items], None, budget)) > max_items:
        selected = _run_dynamic_program(values[items], weights[items], max_items, budget)
    return np.sort(items[selected])


def _run_dynamic_program(values: Array, weights: Array, max_items: int | None, budget: int) -> list[int]:
    """Returns the best items by a table over (item count, weight). Rounds weights up if the table is too large."""
    count_step, count_states = int(max_items is not None), (max_items or 0) + 1
    weight_unit = math.ceil(count_states * budget / min(MAX_KNAPSACK_UPDATES / len(values), MAX_KNAPSACK_STATES))
    weights, budget = -(-weights // weight_unit), budget // weight_unit
    best_values, decisions = np.zeros((count_states, budget + 1)), []
    for item in track_progress(range(len(values)), "selecting clusters"):
        sources = best_values[: count_states - count_step, : max(budget + 1 - weights[item], 0)]
        targets = best_values[count_step:, weights[item] :]
        is_improved = sources + values[item] > targets
        np.copyto(targets, sources + values[item], where=is_improved)
        decisions.append(np.packbits(is_improved, axis=1, bitorder="little"))
    selected, count, capacity = [], count_states - 1, budget
    for item in reversed(range(len(values))):
        remaining = int(capacity - weights[item])
        is_feasible = remaining >= 0 and count >= count_step
        if is_feasible and decisions[item][count - count_step, remaining // 8] >> remaining % 8 & 1:
            selected.append(item)
            count, capacity = count - count_step, remaining
    return selected


def select_by_min_relevance(valuation: ClusterValuation, min_relevance: float) -> Array:
    """Greedily selects clusters until each sampled query retains the fraction `min_relevance` of its relevance.

    A query's relevance is the true relevance of the selected cluster with the highest approximate relevance. The
    baseline selects all clusters. Ties go to the lower weight. Returns the cluster indices.
    """
    _, weights, true, approximate = valuation
    queries = np.arange(true.shape[1])
    is_sufficient = true >= min_relevance * true[approximate.argmax(0), queries]
    is_selected = np.zeros(len(weights), bool)
    best_approximate, is_satisfied = np.full(len(queries), -np.inf), np.zeros(len(queries), bool)
    while not is_satisfied.all():
        gains = (is_sufficient & (approximate >= best_approximate) & ~is_satisfied).sum(1) * ~is_selected
        is_selected[np.lexsort([weights, -gains])[0]] = True
        best_clusters = np.flatnonzero(is_selected)[approximate[is_selected].argmax(0)]
        best_approximate, is_satisfied = approximate[best_clusters, queries], is_sufficient[best_clusters, queries]
    return np.flatnonzero(is_selected)
