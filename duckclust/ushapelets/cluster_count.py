"""Selects k for `method := 'auto'`."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.evidence_sample import EvidenceSample
from duckclust.core.k_selection import fit_each_k
from duckclust.core.parallel import parallel_map
from duckclust.core.progress import track_progress
from duckclust.core.separation import find_separate_groups
from duckclust.ushapelets.lda_clustering import (
    AGREEMENT_WEIGHT,
    SHORT_PROJECTION,
    Clustering,
    ScoreSpace,
    select_candidate,
)
from duckclust.ushapelets.pca import remove_nuisances

MAX_AUTO_K = 20  # Each candidate k costs one clustering of each projection.
MAX_K_WITHOUT_IMPROVEMENT = 5  # Stops early, but continues past a local maximum of the score.
MAX_SCORE_DROP = 0.05  # The search also continues within this of the best score: many clusters give a long plateau.
MAX_RESTARTED_K = 3  # A larger k starts from the merge of a finer clustering, which is faster, but poor for a small k.
MIN_SERIES_PER_CLUSTER = 4  # On average. With fewer, LDA separates any labels.
# Of the graphs on all features and on the short shapelets'. A split by a pattern's position cuts the second.
GRAPH_WEIGHTS = np.array([0.75, 0.25])
MODULARITY_RESOLUTION = 0.3  # The standard value of 1 would split an elongated cluster.
WEAKEST_CLUSTER_WEIGHT = 0.15  # One needless split hardly lowers the modularity of many clusters.
SILHOUETTE_WEIGHT = 0.5  # Under 1, because the silhouette favors spherical clusters.
ENTROPY_WEIGHT = 0.06  # Offsets the other terms' preference for a few large clusters.
AGREEING_CANDIDATE_COUNT = 2  # The others of three projections. Those with nuisances removed may disagree.
NUISANCE_WEIGHT = 0.35  # More than a split by length gains, and less than merging distinct shapes loses.


class ScoredClustering(NamedTuple):
    clustering: Clustering
    score: float


def score_each_k(space: ScoreSpace, k_values: range, seed: int) -> dict[int, ScoredClustering]:
    """Returns the best clustering for each k from 2, until the scores have clearly passed their maximum."""
    best_k = min_k = max(k_values.start, 2)
    if (max_k := min(k_values[-1], len(space.scores) // MIN_SERIES_PER_CLUSTER)) < min_k:
        return {}
    weights = np.ones(len(space.scores))
    half_whitened = (space.scores - space.scores.mean(0)) / np.sqrt(space.scores.std(0).clip(1e-9))
    neighbors = np.array(
        [_find_nearest_neighbors(half_whitened), _find_nearest_neighbors(space.projections[SHORT_PROJECTION])]
    )
    paths = parallel_map(lambda points: fit_each_k(points, weights, max_k, seed), space.projections)
    results: dict[int, ScoredClustering] = {}
    for k in track_progress(range(min_k, min(max_k, *map(len, paths)) + 1), "choosing k"):
        if k <= MAX_RESTARTED_K:
            candidates = space.fit_candidates(k, seed)
        else:
            candidates = [space.refine_labels(path[k - 1].labels) for path in paths]
        results[k] = _score_best_candidate(candidates, neighbors)
        best_k = max(results, key=lambda k: results[k].score)
        if k >= best_k + MAX_K_WITHOUT_IMPROVEMENT and results[k].score < results[best_k].score - MAX_SCORE_DROP:
            break
    return results


def _score_best_candidate(candidates: list[Clustering], neighbors: Array) -> ScoredClustering:
    """The main term is modularity on the nearest-neighbor graphs, which does not assume spherical clusters.

    A pattern whose position varies gives an elongated cluster.
    """
    best, agreements = select_candidate(candidates)
    labels, fractions = best.labels, np.bincount(best.labels) / len(best.labels)
    row_fractions = GRAPH_WEIGHTS @ (labels[neighbors] == labels[:, None]).mean(2)
    internal_edge_fractions = np.bincount(labels, row_fractions) / np.bincount(labels)
    score = (
        fractions @ (internal_edge_fractions - MODULARITY_RESOLUTION * fractions)
        + WEAKEST_CLUSTER_WEIGHT * internal_edge_fractions.min()
        + SILHOUETTE_WEIGHT * best.silhouette
        - ENTROPY_WEIGHT * fractions @ np.log(fractions)
        + AGREEMENT_WEIGHT * np.mean(np.sort(agreements)[-AGREEING_CANDIDATE_COUNT:])
        - NUISANCE_WEIGHT * best.nuisance_dependence
    )
    return ScoredClustering(best, float(score))


def has_separate_groups(space: ScoreSpace, labels: Array) -> bool:
    """Returns whether a sparse region separates some of the clusters, for another reason than a nuisance."""
    ones, scores = np.ones(len(labels)), remove_nuisances(space.scores, space.nuisances)
    return len(find_separate_groups(EvidenceSample(scores, ones, ones, np.arange(len(labels))), labels).centers) > 1


def _find_nearest_neighbors(points: Array) -> Array:
    """Returns the indices of each row's sqrt(n) / 2 nearest rows by cosine."""
    points = (points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)).astype(np.float32)
    similarities, neighbor_count = points @ points.T, max(int(np.sqrt(len(points)) / 2), 1)
    np.fill_diagonal(similarities, -np.inf)
    return np.argpartition(similarities, -neighbor_count, axis=1)[:, -neighbor_count:]
