"""Explains cluster labels by a small decision tree, in which each split thresholds the distance to one shapelet."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.progress import track_progress
from duckclust.core.ragged import Ragged
from duckclust.ushapelets.distances import SEARCH_TOLERANCE, ZERO_TOLERANCE
from duckclust.ushapelets.exact_distance import z_normalize_rows
from duckclust.ushapelets.local_search import ScoredWindows, WindowScorer, climb_windows, make_neighbor_offsets
from duckclust.ushapelets.series_set import LengthRange, SeriesSet, Shapelets

MAX_SPLITS = 100  # Bounds the fit's time and the predicates' length when k is large.
CANDIDATE_COUNT = 600  # Random windows per node. More can find a purer split, at a proportional cost.
FIRST_CANDIDATE_COUNT = 200  # If one of these already splits no cluster, the others are not scored.
CLIMB_COUNT = 12  # The best candidates that hill climbing refines; each step scores 12 neighbors of each.
MAX_CLIMB_STEPS = 8  # Per pass. Bounds a node's time; the coarse pass covers the longer moves.
LENGTH_PER_COARSE_STRIDE = 60  # The coarse pass's stride grows with max_length, so that its range scales too.
EVALUATION_POINTS = 100_000  # Candidates are ranked on a subsample of this many points, to bound a node's time.
MIN_EVALUATION_SERIES = 100  # With long series, a smaller subsample would make the impurity estimate too noisy.
SHAPELET_DECIMALS = 3  # Predicates contain the shapelet's values as literals, so fewer digits keep them short.
MIN_CORRECTED_FRACTION = 0.002  # A split must correct this fraction of all series, so that outliers get no rules.
THRESHOLD_MARGIN = 1e-4  # Between a threshold and any training distance; above the error of ushapelet_distances.
MISSING_DISTANCE_FACTOR = 0.1  # Penalizes a shapelet with a NaN distance, because that series matches no rule.
MARGIN_BONUS = 0.1  # Small, so that the margin only decides between thresholds of similar purity.
CLASS_WEIGHT_EXPONENT = -0.25  # Between unweighted (0) and balanced (-1), so that a small cluster still gets a rule.
DISTANCES_PER_TASK = 30_000  # Enough to amortize a task's overhead; the sort order is 240 kB.


class TreeSplit(NamedTuple):
    shapelet: Shapelets  # Exactly one.
    threshold: float
    gain: float
    near_rows: Array
    far_rows: Array


@dataclass
class Node:
    rows: Array
    split: TreeSplit | None = None  # In a leaf, the split to apply if the leaf is expanded.
    children: list[Node] = field(default_factory=list)  # Near, then far.


class Condition(NamedTuple):
    split_number: int  # One-based, in breadth-first order.
    split: TreeSplit
    is_near: bool


class Leaf(NamedTuple):
    label: int
    conditions: tuple[Condition, ...]  # From the root down.
    rows: Array


@kernel
def _scan_thresholds(distances: Array, order: Array, labels: Array, class_weights: Array, out: Array) -> None:
    """Writes the result of `find_best_thresholds` to `out`. `order` sorts each row of `distances`."""
    totals, near_weights = np.zeros(len(class_weights)), np.zeros(len(class_weights))
    for label in labels:
        totals[label] += class_weights[label]
    total = squares = 0.0
    for weight in totals:
        total, squares = total + weight, squares + weight * weight
    for row in range(len(distances)):
        near_weights[:] = 0
        near_total, near_squares, far_squares = 0.0, 0.0, squares
        factor = MISSING_DISTANCE_FACTOR if np.isnan(distances[row, order[row, -1]]) else 1.0
        for i in range(len(labels) - 1):
            label = labels[order[row, i]]
            weight = class_weights[label]
            near_squares += weight * (2 * near_weights[label] + weight)
            far_squares -= weight * (2 * (totals[label] - near_weights[label]) - weight)
            near_weights[label] += weight
            near_total += weight
            low, high = distances[row, order[row, i]], distances[row, order[row, i + 1]]
            if high - low > 4 * THRESHOLD_MARGIN:  # The threshold is in the middle half of this interval.
                gain = near_squares / near_total + far_squares / (total - near_total) - squares / total
                gain *= factor * (1 + MARGIN_BONUS * (high - low))
                if gain > out[row, 0]:
                    out[row, 0], out[row, 1], out[row, 2] = gain, low, high


def find_best_thresholds(distances: Array, labels: Array, class_weights: Array) -> Array:
    """Returns, for each row, the best decrease in Gini impurity and the distances on both sides of its threshold."""
    out = np.full((len(distances), 3), -np.inf)

    def run_task(rows: slice) -> None:
        _scan_thresholds(distances[rows], np.argsort(distances[rows], axis=1), labels, class_weights, out[rows])

    parallel_map(run_task, split_range(len(distances), DISTANCES_PER_TASK // len(labels)))
    return out


class _TreeBuilder:
    def __init__(self, series_set: SeriesSet, labels: Array, length_range: LengthRange, seed: int) -> None:
        self.series_set, self.labels, self.length_range = series_set, labels, length_range
        self.rng = np.random.default_rng(seed)
        self.class_weights = np.bincount(labels[labels >= 0]).clip(1) ** CLASS_WEIGHT_EXPONENT
        self.min_corrected_count = max(MIN_CORRECTED_FRACTION * len(labels), 1)

    def count_errors(self, rows: Array) -> int:
        """Returns the number of `rows` that do not have their majority label."""
        return len(rows) - int(np.bincount(self.labels[rows]).max())

    def create_node(self, rows: Array) -> Node:
        return Node(rows, self.find_best_split(rows) if self.count_errors(rows) >= self.min_corrected_count else None)

    def keeps_clusters_whole(self, scorer: WindowScorer, windows: Array, labels: Array) -> bool:
        """Returns whether the best threshold of one of `windows` has no label on both of its sides."""
        shapelets = scorer.source_series.extract_shapelets(windows)
        distances = scorer.evaluation_series.compute_distances(shapelets, SEARCH_TOLERANCE)
        lows = find_best_thresholds(distances, labels, self.class_weights)[:, 1]
        return any(
            np.isfinite(row).all() and not np.isin(labels[row <= low], labels[row > low]).any()
            for row, low in zip(distances, lows, strict=True)
        )

    def find_best_split(self, rows: Array) -> TreeSplit | None:
        """Returns the best split of `rows` that random local search finds, or None if none reduces the impurity."""
        source, labels = self.series_set.take(rows), self.labels[rows]
        subsample_size = max(int(EVALUATION_POINTS / source.lengths.mean()), MIN_EVALUATION_SERIES)
        subsample = self.rng.permutation(len(rows))[:subsample_size]
        scorer = WindowScorer(
            source,
            source.take(subsample),
            lambda distances: find_best_thresholds(distances, labels[subsample], self.class_weights)[:, 0],
        )
        min_length, max_length = self.length_range
        lengths = np.exp(self.rng.uniform(*np.log([min_length, max_length + 1]), size=CANDIDATE_COUNT))
        windows = source.sample_windows(lengths.astype(np.int64), self.rng)
        coarse_stride, parts = 1 + max_length // LENGTH_PER_COARSE_STRIDE, []
        passes = [(CLIMB_COUNT, coarse_stride), (CLIMB_COUNT // 3, 1)]
        for part in np.split(windows, [FIRST_CANDIDATE_COUNT]):
            parts.append(scorer.score_windows(part))
            best = ScoredWindows.concatenate(parts)
            if self.keeps_clusters_whole(scorer, best.select_best(1).windows, labels[subsample]):
                passes = [(CLIMB_COUNT // 3, coarse_stride)]  # Only the margin can still improve.
                break
        for climb_count, stride in passes:
            offsets = make_neighbor_offsets(2, stride)
            best = climb_windows(scorer, best.select_best(climb_count), self.length_range, offsets, MAX_CLIMB_STEPS)
        if not len(best.windows):
            return None
        channels, values = source.extract_shapelets(best.windows)
        shapelets = Shapelets(
            channels, Ragged(z_normalize_rows(values).values.round(SHAPELET_DECIMALS), values.offsets)
        )
        distances = source.compute_distances(shapelets, ZERO_TOLERANCE)
        thresholds = find_best_thresholds(distances, labels, self.class_weights)
        gain, low, high = thresholds[index := thresholds[:, 0].argmax()]
        if gain <= 0:
            return None
        threshold = _round_midpoint(low, high)
        near_rows, far_rows = rows[distances[index] < threshold], rows[distances[index] >= threshold]
        return TreeSplit(shapelets.take(np.array([index])), threshold, gain, near_rows, far_rows)

    def prune_subtree(self, node: Node) -> int:
        """Removes the splits that correct fewer than `min_corrected_count` rows. Returns the remaining error count."""
        leaf_errors = self.count_errors(node.rows)
        if node.children:
            split_errors = len(node.rows) + sum(self.prune_subtree(child) - len(child.rows) for child in node.children)
            if leaf_errors - split_errors >= self.min_corrected_count:
                return split_errors
            node.children = []
        return leaf_errors


def _round_midpoint(low: float, high: float) -> float:
    """Rounds the midpoint to the fewest decimals that keep it in the middle half of the interval."""
    midpoint = (low + high) / 2
    roundings = (round(midpoint, decimals) for decimals in range(1, 9))
    return next(rounded for rounded in roundings if abs(rounded - midpoint) <= (high - low) / 4)


def fit_decision_tree(series_set: SeriesSet, labels: Array, length_range: LengthRange, seed: int) -> list[Leaf]:
    """Returns the leaves of a tree, grown best-first, with at most two splits per cluster. Ignores label -1."""
    builder = _TreeBuilder(series_set, labels, length_range, seed)
    root = builder.create_node(np.flatnonzero(labels >= 0))
    frontier = [root]
    for _ in track_progress(range(min(2 * (labels.max() + 1), MAX_SPLITS)), "rules"):
        best = frontier.pop(int(np.argmax([node.split.gain if node.split else 0 for node in frontier])))
        if best.split is None:
            break
        best.children = [builder.create_node(best.split.near_rows), builder.create_node(best.split.far_rows)]
        frontier += best.children
    builder.prune_subtree(root)
    return _collect_leaves(root, labels)


def _collect_leaves(root: Node, labels: Array) -> list[Leaf]:
    leaves = []
    queue: deque[tuple[Node, tuple[Condition, ...]]] = deque([(root, ())])
    split_numbers = count(1)
    while queue:
        node, conditions = queue.popleft()
        if node.children and node.split:
            split_number = next(split_numbers)
            for child, is_near in zip(node.children, (True, False), strict=True):
                queue.append((child, (*conditions, Condition(split_number, node.split, is_near))))
        else:
            leaves.append(Leaf(int(np.bincount(labels[node.rows]).argmax()), conditions, node.rows))
    return leaves
