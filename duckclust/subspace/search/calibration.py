"""Learns from held-out rows which cells a query needs, and the limit that reaches each recall.

A logistic regression predicts whether a cell's row is a query's neighbor. A cell's *priority* is the negated logit: the
cell's cost plus the weighted features of `CellRanking`. A search scans the cells whose priority is within a limit.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.parallel import parallel_map, split_range
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.neighbor_heap import SLOT_RADIX, decode_scores
from duckclust.subspace.search.probing import KTH_SCORE_FEATURE, BatchSearch, Layout, select_cells

HELD_OUT_ROWS = 768  # Estimates a recall of 0.95 at k = 10 to a standard error of about 0.004.
MIN_CALIBRATED_ROWS = 8192  # With fewer, skipping cells saves little, and calibrating takes most of the build.
MIN_QUERIES = 128  # With fewer rows that have distinct neighbors, searches stay exact.
QUERIES_PER_TASK = 384  # Two tasks, each of which reads the index once.
# The stored limits have one row for each neighbor count, and one column for each recall.
NEIGHBOR_COUNTS = (1, 3, 10, 30, 100)
RECALLS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99)
TRAINING_K = 10  # The default of a search.
SAMPLED_CELLS = 16  # The negative examples of each query. They give about as many examples as its neighbors.
NEWTON_STEPS = 12  # An unconverged fit only scans more cells; the limits are measured afterward.
RIDGE = 1.0  # Keeps the weights finite where the examples are separable.
STANDARD_ERRORS = 2  # The margin by which the held-out recall must exceed the target.
LIMIT_QUANTILES = np.append(1 - np.geomspace(0.6, 0.002, 80), 1)  # The candidate limits, denser near a recall of 1.
MAX_DUPLICATE_SCORE = 1e-12  # For cosine. It is above the rounding error between parallel vectors.

type Calibration = dict[str, Any]
"""`weights` and `limits`, as they are stored. A limit of None is an exact search."""


class _Examples(NamedTuple):
    """Held-out queries at one k. The last axis of the features starts with the cell's cost."""

    neighbor_features: Array  # With shape (queries, k, features).
    is_found: Array  # Whether the neighbor is in a cell that every search scans.
    sampled_features: Array  # With shape (examples, features), for random cells that not every search scans.
    sampled_sizes: Array


def _sort_neighbors(search: BatchSearch, query_slots: Array) -> tuple[Array, Array, Array]:
    """Returns the scores and slots found so far, nearest first, and the count of each query's usable ones.

    A query's own row and its duplicates come last, because a new query would not find them.
    """
    metric, keys = search.scanner.heaps.metric, np.sort(search.scanner.heaps.approximate_keys)
    is_duplicate = keys % SLOT_RADIX == query_slots[:, None]
    if metric != Metric.DOT:
        is_duplicate |= decode_scores(keys) <= (MAX_DUPLICATE_SCORE if metric == Metric.COSINE else 0)
    keys = np.take_along_axis(keys, np.argsort(is_duplicate, axis=1, kind="stable"), 1)
    return decode_scores(keys), keys % SLOT_RADIX, np.sum(~is_duplicate, axis=1)


def _collect_examples(layout: Layout, query_slots: Array) -> list[_Examples]:
    """Returns the examples for each of NEIGHBOR_COUNTS. The float32 scores rank the neighbors well enough."""
    leaves, queries = layout.leaves, np.arange(len(query_slots))[:, None]
    search = BatchSearch(layout, leaves.get_points(query_slots), NEIGHBOR_COUNTS[-1] + 1)
    initial_scores, *_ = _sort_neighbors(search, query_slots)
    search.scan_other_cells()
    _, slots, neighbor_counts = _sort_neighbors(search, query_slots)
    random = np.random.default_rng(query_slots)
    sampled_cells = random.integers(len(search.cell_sizes), size=(len(slots), SAMPLED_CELLS))
    cells = np.hstack([sampled_cells, leaves.find_cells(slots)])
    initial_mask = select_cells(search.costs, search.cell_sizes, search.scanner.initial_probes, 1)
    is_initial, examples = initial_mask[cells, queries], []
    for k in NEIGHBOR_COUNTS:
        features = search.describe_cells(initial_scores[:, k - 1]).get_features(cells[:, : SAMPLED_CELLS + k])
        is_usable = (neighbor_counts >= k) & np.isfinite(features).all((1, 2))
        is_sampled = ~is_initial[:, :SAMPLED_CELLS] & is_usable[:, None]
        neighbors = is_usable, slice(SAMPLED_CELLS, SAMPLED_CELLS + k)
        sampled = features[:, :SAMPLED_CELLS][is_sampled], search.cell_sizes[sampled_cells[is_sampled]]
        examples.append(_Examples(features[neighbors], is_initial[neighbors], *sampled))
    return examples


def _fit_weights(examples: _Examples) -> Array:
    """Returns the weights of the features after the cost, whose weight is 1."""
    positives, negatives = examples.neighbor_features[~examples.is_found], examples.sampled_features
    fallback = np.zeros(positives.shape[1] - 1)
    fallback[0] = -1  # The cost above the query's lowest.
    if min(len(positives), len(negatives)) < MIN_QUERIES:
        return fallback
    center = np.median(positives, axis=0)
    spreads = np.abs(positives - center).mean(0)
    spreads[spreads == 0] = np.inf
    inputs = np.clip((np.vstack([positives, negatives]) - center) / spreads, -100, 100)
    inputs, is_positive = np.column_stack([inputs, np.ones(len(inputs))]), np.arange(len(inputs)) < len(positives)
    row_weights = np.append(np.ones(len(positives)), examples.sampled_sizes / examples.sampled_sizes.mean())
    weights = np.zeros(inputs.shape[1])
    for _ in range(NEWTON_STEPS):  # einsum, because the sums of BLAS depend on its thread count.
        probabilities = (1 + np.tanh(np.einsum("ij,j->i", inputs, weights) / 2)) / 2
        gradient = np.einsum("ij,i->j", inputs, row_weights * (is_positive - probabilities)) - RIDGE * weights
        hessian = np.einsum("ij,ik->jk", inputs * (row_weights * probabilities * (1 - probabilities))[:, None], inputs)
        weights += np.linalg.solve(hessian + RIDGE * np.eye(len(weights)), gradient)
    weights = weights[:-1] / spreads
    weights[KTH_SCORE_FEATURE] = max(weights[KTH_SCORE_FEATURE], 0)  # A filter raises it, and must not lose cells.
    return weights[1:] / weights[0] if weights[0] < 0 else fallback


def _round_significant(value: float) -> float:
    return float(f"{value:.6g}")  # Every row of the table repeats the digits.


def _find_limits(examples: _Examples, weights: list[float]) -> list[float | None]:
    """Returns the lowest limit for each of RECALLS."""
    if len(examples.is_found) < MIN_QUERIES:
        return [None] * len(RECALLS)
    priorities = np.einsum("ijk,k->ij", examples.neighbor_features, np.array([1, *weights]))
    priorities[examples.is_found] = priorities.min()
    limits = np.quantile(priorities, LIMIT_QUANTILES, method="higher")
    limits = np.array([_round_significant(limit + 1e-5 * abs(limit)) for limit in limits])
    recalls = np.count_nonzero(priorities <= limits[:, None, None], axis=2) / priorities.shape[1]
    lower_bounds = recalls.mean(1) - STANDARD_ERRORS * recalls.std(1) / np.sqrt(len(priorities))
    return [float(limits[lower_bounds >= recall].min()) for recall in RECALLS]


def calibrate_recall(layout: Layout, held_out_ranks: Array) -> Calibration:
    """`held_out_ranks` are the id ranks of rows that did not shape the cells."""
    slots = layout.leaves.find_row_slots()
    slots = slots[np.isin(layout.leaves.id_ranks[slots], held_out_ranks)]
    parts = [slots[part] for part in split_range(len(slots), QUERIES_PER_TASK)]
    examples = [
        _Examples(*map(np.concatenate, zip(*k_examples, strict=True)))
        for k_examples in zip(*parallel_map(partial(_collect_examples, layout), parts), strict=True)
    ]
    weights = [*map(_round_significant, _fit_weights(examples[NEIGHBOR_COUNTS.index(TRAINING_K)]))]
    return {"weights": weights, "limits": [_find_limits(k_examples, weights) for k_examples in examples]}


def get_priority_limit(calibration: Calibration, recall: float, k: int, allowed_fraction: float) -> float | None:
    """Returns None, which is an exact search, outside the calibrated range.

    The k nearest of a fraction of the rows are about as far as the `k / allowed_fraction` nearest of all.
    """
    first = np.searchsorted(NEIGHBOR_COUNTS, k, "right") - 1
    last, column = np.searchsorted(NEIGHBOR_COUNTS, k / allowed_fraction), np.searchsorted(RECALLS, recall)
    if "limits" not in calibration or last == len(NEIGHBOR_COUNTS) or column == len(RECALLS):
        return None
    limits = [row[column] for row in calibration["limits"][first : last + 1]]
    return None if None in limits else max(limits)
