"""`selection := 'auto'`: random local search for the windows whose distances separate provisional clusters."""

from functools import partial

import numpy as np

from duckclust.core import Array
from duckclust.core.agreement import Contingency, compute_adjusted_rand_index
from duckclust.core.blas import use_serial_blas
from duckclust.core.lloyd import run_lloyd
from duckclust.core.parallel import parallel_map
from duckclust.core.progress import track_progress
from duckclust.core.seeding import draw_initial_centers
from duckclust.ushapelets.alignment import center_distances, select_aligned_rows
from duckclust.ushapelets.cluster_count import MAX_AUTO_K
from duckclust.ushapelets.discovery import discover_shapelets
from duckclust.ushapelets.distances import SEARCH_TOLERANCE
from duckclust.ushapelets.gap_score import find_best_splits
from duckclust.ushapelets.local_search import MAX_BATCH_VALUES, WindowScorer, climb_windows, make_neighbor_offsets
from duckclust.ushapelets.searches import SearchConfig
from duckclust.ushapelets.series_set import LENGTH, ROW, SeriesSet
from duckclust.ushapelets.shape_clustering import AutoConfig, cluster_by_shape

MAX_EVALUATION_SERIES = 500  # 25 for each of the most clusters. Time is proportional to it.
MAX_EVALUATION_POINTS = 200_000  # Lowers the number of long series.
MIN_EVALUATION_SERIES = 200  # Fewer would miss small clusters.
PROVISIONAL_SHAPELET_COUNT = 500  # Half of a fit's default gives nearly the same clusters.
MAX_POOL_SIZE = 2000  # Bounds the distance matrix when r is large.
MAX_CLIMB_STEPS = 5  # Later steps gain little, and each costs as much as the first.
LENGTH_PER_STRIDE = 40  # A step grows with max_length, so that a climb's range does too.
# Each gives one list, in which the clustering into k counts (k - 1) ** exponent: from the finest to the coarsest.
WEIGHT_EXPONENTS = (1, -0.5, -1.5, -3)
CLIMB_WEIGHT_EXPONENT = -1  # Between the extremes, so that the climbs serve every list.
CHECKED_COARSE_K_VALUES = (2, 3)  # The finest clustering often divides these few groups into variants.
RESTART_COUNT = 4  # Of the k-means that checks a list.


@use_serial_blas()
def discover_by_clusters(series_set: SeriesSet, config: SearchConfig, max_shapelets: int, seed: int) -> Array:
    """Returns the shapelets' windows, the most useful first. Series that form no clusters get the paper's rounds."""
    rng = np.random.default_rng(seed)
    sample_size = MAX_EVALUATION_POINTS // series_set.lengths.sum(0).mean()
    rows = rng.permutation(series_set.size)[: int(np.clip(sample_size, MIN_EVALUATION_SERIES, MAX_EVALUATION_SERIES))]
    sample = series_set.take(rows)
    windows = sample.sample_windows(config.length_range.sample_lengths(config.candidate_count, rng), rng)
    labeled_rows, labels_by_k = _cluster_provisionally(sample, seed) if len(windows) else (rows, {})
    if not labels_by_k:
        return discover_shapelets(series_set, config, max_shapelets, seed)
    target = _build_target(labels_by_k, CLIMB_WEIGHT_EXPONENT)
    scorer = WindowScorer(sample, sample.take(labeled_rows), lambda d: _compute_separations(target, d).max(1))
    if len(windows) > MAX_POOL_SIZE:
        windows = scorer.score_windows(windows).select_best(MAX_POOL_SIZE).windows
    windows, distances = _measure_splitting_windows(scorer, windows, config.balance)
    if not len(windows):
        return discover_shapelets(series_set, config, max_shapelets, seed)

    aligned = select_aligned_rows(target, distances, max_shapelets)
    initial = scorer.score_windows(windows[np.union1d(aligned, _compute_separations(target, distances).argmax(0))])
    offsets = make_neighbor_offsets(config.radius, 1 + config.length_range.max_length // LENGTH_PER_STRIDE)
    climbed = climb_windows(scorer, initial, config.length_range, offsets, MAX_CLIMB_STEPS).windows
    climbed, climbed_distances = _measure_splitting_windows(scorer, climbed, config.balance)
    windows, distinct = np.unique(np.vstack([windows, climbed]), axis=0, return_index=True)
    distances = np.vstack([distances, climbed_distances])[distinct]

    windows = windows[_select_best_list(distances, labels_by_k, max_shapelets, seed)]
    windows[:, ROW] = rows[windows[:, ROW]]
    return windows


def _cluster_provisionally(series_set: SeriesSet, seed: int) -> tuple[Array, dict[int, Array]]:
    """Returns the labeled rows, and their labels for each k from 2 to the best."""
    clustering = cluster_by_shape(series_set, AutoConfig(PROVISIONAL_SHAPELET_COUNT, range(2, MAX_AUTO_K + 1), seed))
    results = clustering.results_by_k
    best_k = max(results, key=lambda k: results[k].score, default=0)
    labels_by_k = {k: result.clustering.labels for k, result in results.items() if k <= best_k}
    return np.flatnonzero(clustering.features.is_valid)[clustering.scored_rows], labels_by_k


def _build_target(labels_by_k: dict[int, Array], weight_exponent: float) -> Array:
    """Returns a centered indicator column for each cluster. A small cluster's has about the norm of a large one's."""
    columns = []
    for k, labels in labels_by_k.items():
        indicators = np.eye(labels.max() + 1)[labels] / np.sqrt(np.bincount(labels))
        columns.append((indicators - indicators.mean(0)) * (k - 1) ** (weight_exponent / 2))
    return np.hstack(columns, dtype=np.float32)


def _compute_separations(target: Array, distances: Array) -> Array:
    """Returns the fraction of each row's variance that lies between each cluster and the other series."""
    centered = center_distances(distances)
    return np.square(centered @ target) / (np.outer(np.square(centered).sum(1), np.square(target).sum(0)) + 1e-30)


def _measure_splitting_windows(scorer: WindowScorer, windows: Array, balance: float) -> tuple[Array, Array]:
    """Returns the windows that have a split with a positive gap, and their centered distances."""
    batches = np.array_split(windows, 1 + windows[:, LENGTH].sum() // MAX_BATCH_VALUES)
    distances = np.vstack(
        [
            scorer.evaluation_series.compute_distances(scorer.source_series.extract_shapelets(batch), SEARCH_TOLERANCE)
            for batch in track_progress(batches, "shapelets")
        ]
    )
    has_split = find_best_splits(distances, balance).gap > 0
    return windows[has_split], center_distances(distances[has_split])


def _select_best_list(distances: Array, labels_by_k: dict[int, Array], max_count: int, seed: int) -> Array:
    """Returns the aligned rows of `distances` on which k-means best reproduces the coarsest and the finest labels."""
    checked = [labels for k, labels in labels_by_k.items() if k in (*CHECKED_COARSE_K_VALUES, max(labels_by_k))]

    def select_list(weight_exponent: float) -> tuple[float, Array]:
        indices = select_aligned_rows(_build_target(labels_by_k, weight_exponent), distances, max_count)
        points = np.ascontiguousarray(distances[indices].T, float)
        return sum(map(partial(_measure_kmeans_agreement, points, seed), checked)), indices

    exponents = WEIGHT_EXPONENTS if len(labels_by_k) > 1 else WEIGHT_EXPONENTS[:1]
    return max(parallel_map(select_list, exponents), key=lambda result: result[0])[1]


def _measure_kmeans_agreement(points: Array, seed: int, labels: Array) -> float:
    weights, rng = np.ones(len(points)), np.random.default_rng(seed)
    results = [
        run_lloyd(points, weights, draw_initial_centers(points, weights, labels.max() + 1, rng))
        for _ in range(RESTART_COUNT)
    ]
    best = min(results, key=lambda clustering: clustering.ssq)
    return compute_adjusted_rand_index(Contingency.from_labels(labels, best.labels))
