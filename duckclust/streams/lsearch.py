"""LSEARCH: local search for facility location, with bisection on the facility cost to reach a number of centers.

A point's cost is its weight times its distance to its center, which is squared if `is_squared`. Candidates are the
paper's feasible points, and `costs[c, i]` is the cost of assigning point i to candidate c.
"""

import math
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.blocks import fill_squared_distances
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import reduction_kernel

MAX_BISECTION_STEPS = 24  # Narrowing a factor of 2 to BISECTION_STOP_RATIO takes 10; the rest find the bracket.
BISECTION_STOP_RATIO = 0.999  # As in PARSEC's streamcluster.


class Solution(NamedTuple):
    center_indices: Array  # Indices into the points.
    labels: Array
    cost: float


@reduction_kernel
def _sample_candidates(
    points: Array,
    transposed: Array,
    weights: Array,
    is_squared: bool,
    uniforms: Array,
    costs: Array,
    candidate_indices: Array,
    total_costs: Array,
) -> int:
    """Samples one candidate per value of `uniforms`, with probability proportional to a point's current cost.

    Fills `costs`, `candidate_indices` and `total_costs` (the total after each sample). Returns the number of
    candidates, which is less than `len(uniforms)` if the total cost reaches 0.
    """
    min_costs = weights.copy()
    total = 0.0
    for i in range(len(min_costs)):
        total += min_costs[i]
    for c in range(len(uniforms)):
        target = uniforms[c] * total
        for i in range(len(min_costs)):
            if min_costs[i] > 0:
                candidate_indices[c], target = i, target - min_costs[i]
                if target < 0:
                    break
        row, total = costs[c], 0.0
        fill_squared_distances(transposed, len(min_costs), points, candidate_indices[c], row)
        for i in range(len(min_costs)):
            row[i] = weights[i] * (row[i] if is_squared else math.sqrt(row[i]))
            min_costs[i] = row[i] if c == 0 or row[i] < min_costs[i] else min_costs[i]
            total += min_costs[i]
        total_costs[c] = total
        if not total > 0:
            return c + 1
    return len(uniforms)


@reduction_kernel
def _run_gain_pass(
    costs: Array, facility_cost: float, order: Array, is_open: Array, assignments: Array, point_costs: Array
) -> float:
    """Applies the paper's gain step to each candidate in `order`, in place. Returns the total gain."""
    closing_costs, total_gain = np.empty(len(costs)), 0.0
    for candidate in order:
        row = costs[candidate]
        gain = 0.0 if is_open[candidate] else -facility_cost
        for c in range(len(closing_costs)):
            closing_costs[c] = 0.0
        for i in range(len(point_costs)):
            gain += point_costs[i] - row[i] if row[i] < point_costs[i] else 0.0
        for i in range(len(point_costs)):
            closing_costs[np.uint64(assignments[i])] += max(row[i] - point_costs[i], 0.0)
        for c in range(len(closing_costs)):
            saving = facility_cost - closing_costs[c]
            gain += saving if is_open[c] and c != candidate and closing_costs[c] < facility_cost else 0.0
        if gain > 1e-9 * facility_cost:  # Smaller gains may be rounding errors.
            total_gain += gain
            for c in range(len(closing_costs)):
                is_open[c] = c == candidate or (is_open[c] and closing_costs[c] >= facility_cost)
            for i in range(len(point_costs)):
                if row[i] < point_costs[i] or not is_open[np.uint64(assignments[i])]:
                    assignments[i], point_costs[i] = candidate, row[i]
    return total_gain


@reduction_kernel
def _assign_to_open_centers(costs: Array, is_open: Array, assignments: Array, point_costs: Array) -> None:
    """Fills `assignments` and `point_costs` with each point's cheapest open candidate and its cost."""
    for i in range(len(point_costs)):
        point_costs[i] = np.inf
    for c in range(len(costs)):
        if is_open[c]:
            for i in range(len(point_costs)):
                is_closer = costs[c, i] < point_costs[i]
                assignments[i], point_costs[i] = (
                    (c if is_closer else assignments[i]),
                    (costs[c, i] if is_closer else point_costs[i]),
                )


def run_lsearch(
    points: Array,
    weights: Array,
    center_counts: range,
    max_candidates: int,
    is_squared: bool,
    tolerance: float,
    rng: np.random.Generator,
) -> Solution:
    """Returns a solution whose number of centers is in `center_counts`, or all distinct points if they are fewer.

    For each facility cost, gain passes repeat until one gains less than `tolerance` times the total cost.
    """
    costs, total_costs = np.empty((max_candidates, len(points))), np.empty(max_candidates)
    candidate_indices, transposed = np.zeros(max_candidates, np.int64), np.ascontiguousarray(points.T)
    candidate_count = _sample_candidates(
        points, transposed, weights, is_squared, rng.random(max_candidates), costs, candidate_indices, total_costs
    )
    costs, assignments, point_costs = costs[:candidate_count], np.zeros(len(points), np.int64), np.empty(len(points))
    initial_count = center_counts[-1] if candidate_count in center_counts else center_counts[len(center_counts) // 2]
    is_open = np.arange(candidate_count) < initial_count
    _assign_to_open_centers(costs, is_open, assignments, point_costs)

    if candidate_count > center_counts[-1]:
        # The mean saving of the next candidates approximates the facility cost that keeps this many centers open.
        open_count = int(is_open.sum())
        last_index = min(open_count + max(open_count // 2, 2), candidate_count) - 1
        facility_cost = 2 * (total_costs[open_count - 1] - total_costs[last_index]) / (last_index - open_count + 1)
        low, high = 0.0, np.inf
        for _ in range(MAX_BISECTION_STEPS):
            raise_if_cancelled()
            while _run_gain_pass(
                costs, facility_cost, rng.permutation(candidate_count), is_open, assignments, point_costs
            ) > tolerance * (point_costs.sum() + facility_cost * is_open.sum()):
                raise_if_cancelled()
            if (open_count := int(is_open.sum())) in center_counts or low >= BISECTION_STOP_RATIO * high:
                break
            low, high = (facility_cost, high) if open_count > center_counts[-1] else (low, facility_cost)
            facility_cost = 2 * low if high == np.inf else math.sqrt(low) * math.sqrt(high) or high / 2
        _assign_to_open_centers(costs, is_open, assignments, point_costs)
        _enforce_center_count(costs, center_counts, is_open, assignments, point_costs)
    used_candidates, labels = np.unique(assignments, return_inverse=True)
    return Solution(candidate_indices[used_candidates], labels, float(point_costs.sum()))


def _enforce_center_count(
    costs: Array, center_counts: range, is_open: Array, assignments: Array, point_costs: Array
) -> None:
    """Closes or opens centers greedily, because there may be no facility cost that gives one of `center_counts`."""
    while (open_count := int(is_open.sum())) not in center_counts:
        raise_if_cancelled()
        if open_count > center_counts[-1]:
            losses = np.bincount(assignments, np.partition(costs[is_open], 1, axis=0)[1] - point_costs, len(costs))
            is_open[np.argmin(np.where(is_open, losses, np.inf))] = False
        else:
            is_open[np.argmin(np.where(is_open, np.inf, np.minimum(costs, point_costs).sum(1)))] = True
        _assign_to_open_centers(costs, is_open, assignments, point_costs)
