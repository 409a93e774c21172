"""Chooses an index's layout by counting the work of trial searches, and calibrates it."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.parallel import parallel_map, split_range
from duckclust.subspace.box_search import find_box_clusters, get_sample_size
from duckclust.subspace.boxes import BoxSet
from duckclust.subspace.search.box_layout import BLOCK_SIZE, VALUES_PER_TASK
from duckclust.subspace.search.calibration import HELD_OUT_ROWS, MIN_CALIBRATED_ROWS, Calibration, calibrate_recall
from duckclust.subspace.search.code_scan import estimate_code_cycles
from duckclust.subspace.search.kd_partition import split_at_median
from duckclust.subspace.search.layouts import BOXES, CODES, build_layout, partition_rows
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.probing import BatchSearch

MAX_AUTO_CLUSTERS = 200  # Without a model. More clusters give tighter cells but a slower build.
MIN_AUTO_CLUSTER_ROWS = 512  # Separate cells for a smaller cluster cost a search more than they prune.
MIN_MEASURED_VALUES = 100_000  # Either layout scans fewer in microseconds.
MIN_CODED_ROW_BYTES = 256  # With narrower rows, the code layout takes more than 1.3 times the vectors.
TRIAL_QUERIES, TRIAL_K = 64, 10  # The layouts differ by far more than this sample's error.
SCREENING_LEAVES = 16  # With as many queries, these give 256 pairs.
SCREENING_ROWS = 1 << 16  # Enough to show whether boxes prune at all, and quick to split.
SCREENING_VALUES = 1 << 20  # Of the rows among which the screening finds each query's neighbor.
MAX_UNPRUNED_FRACTION = 0.9  # If plain median splits prune less, clusters cannot make boxes competitive.
MIN_CODE_SCAN_FRACTION = 0.5  # Boxes that beat a scan of this fraction of the codes are kept without a second build.


class IndexPlan(NamedTuple):
    layout_name: str
    points: Array  # In cell order.
    id_ranks: Array  # Likewise.
    cell_sizes: Array
    cell_labels: Array
    calibration: Calibration
    cycles_per_query: float  # 0 unless it was measured.


def plan_index(points: Array, metric: Metric, labels: Array | None, seed: int) -> IndexPlan:
    """`points` are sorted by id. `labels` are their clusters, or 0; without them the box layout fits its own."""
    order = np.random.default_rng(seed).permutation(len(points))
    held_out_rows = order[-HELD_OUT_ROWS:] if len(points) >= MIN_CALIBRATED_ROWS else order[:0]

    def evaluate_layout(name: str, is_measured: bool = False) -> IndexPlan:
        row_labels = labels if labels is not None else np.zeros(len(points), np.int64)
        if labels is None and name == BOXES:
            row_labels = _fit_labels(points, order[: len(order) - len(held_out_rows)], seed)
        cells = partition_rows(name, points, row_labels, metric, order)
        id_ranks, cell_sizes = np.concatenate(cells), np.array([len(cell) for cell in cells])
        cell_points, cell_labels = take_rows(points, id_ranks), row_labels[[cell[0] for cell in cells]]
        calibration, cycles = {}, 0.0
        if len(held_out_rows) or is_measured:
            layout = build_layout(name, cell_points, id_ranks, cell_sizes, metric)
            if len(held_out_rows):
                calibration = calibrate_recall(layout, held_out_rows)
            if is_measured:
                k = min(TRIAL_K + 1, len(points))
                (trial := BatchSearch(layout, points[order[-TRIAL_QUERIES:]], k)).scan_other_cells()
                cycles = trial.scanner.cycle_count / TRIAL_QUERIES
        return IndexPlan(name, cell_points, id_ranks, cell_sizes, cell_labels, calibration, cycles)

    may_use_codes = points.size >= MIN_MEASURED_VALUES and points[0].nbytes >= MIN_CODED_ROW_BYTES
    if metric == Metric.MANHATTAN or (metric == Metric.EUCLIDEAN and not may_use_codes):
        return evaluate_layout(BOXES)
    if metric != Metric.EUCLIDEAN or _estimate_unpruned_fraction(points, order) > MAX_UNPRUNED_FRACTION:
        return evaluate_layout(CODES)
    box_plan = evaluate_layout(BOXES, is_measured=True)
    if box_plan.cycles_per_query <= MIN_CODE_SCAN_FRACTION * estimate_code_cycles(*points.shape):
        return box_plan
    return min(box_plan, evaluate_layout(CODES, is_measured=True), key=lambda plan: plan.cycles_per_query)


def take_rows(points: Array, row_indices: Array) -> Array:
    """Returns `points[row_indices]`, on several threads."""
    result = np.empty((len(row_indices), points.shape[1]), points.dtype)
    parts = split_range(len(row_indices), VALUES_PER_TASK // points.shape[1])
    parallel_map(lambda part: points.take(row_indices[part], 0, result[part], "clip"), parts)
    return result


def _fit_labels(points: Array, training_rows: Array, seed: int) -> Array:
    """Clusters a sample, and returns each row's cluster id, or 0 outside all clusters of `MIN_AUTO_CLUSTER_ROWS`."""
    if not (max_clusters := min(MAX_AUTO_CLUSTERS, len(points) // MIN_AUTO_CLUSTER_ROWS)):
        return np.zeros(len(points), np.int64)
    sample = points[training_rows[: get_sample_size(points.shape[1])]]
    clusters = find_box_clusters(sample.T.astype(float, "C"), max_clusters, seed)
    labels = BoxSet(clusters).label_rows(points.T).astype(np.int64)
    return np.where(np.bincount(labels)[labels] >= MIN_AUTO_CLUSTER_ROWS, labels, 0)


def _estimate_unpruned_fraction(points: Array, order: Array) -> float:
    """Returns the fraction of some leaves of a k-d tree that are nearer to a query than its neighbor in a sample."""
    random, queries = np.random.default_rng(0), points[order[-SCREENING_LEAVES:]].astype(np.float64)
    nodes = [np.sort(order[:SCREENING_ROWS])]
    while len(nodes[0]) > 2 * BLOCK_SIZE:
        nodes = [*split_at_median(points, node) for node in nodes]
        nodes = sorted((nodes[index] for index in random.permutation(len(nodes))[:SCREENING_LEAVES]), key=len)
    low, high = (np.array([bound(points[node], axis=0) for node in nodes]) for bound in (np.min, np.max))
    sample = points[order[: min(SCREENING_VALUES // points.shape[1], max(len(order) - len(queries), 1))]]
    thresholds = np.array([np.einsum("ij,ij->i", gaps := sample - query, gaps).min() for query in queries])
    gaps = np.maximum(np.maximum(low - queries[:, None], queries[:, None] - high), 0)
    return float(np.mean(np.square(gaps).sum(2) <= thresholds[:, None]))
