"""Selects the number of clusters of a mixed mixture, from each k's gain in log-likelihood over one cluster.

Real groups are no Gaussians, so the gain keeps growing, and an information criterion alone selects too many clusters.
"""

import math
from collections.abc import Iterator

import numpy as np

from duckclust.categorical.mixed_em import MixtureFit
from duckclust.categorical.mixed_search import MixtureSearch, merge_nearest_clusters
from duckclust.categorical.mixed_significance import count_observations, find_multimodal_column, has_groups
from duckclust.categorical.mixture import MERGING_ITERATIONS, count_initial_clusters
from duckclust.core import Array
from duckclust.core.k_selection import LOOKAHEAD, KSelection, fit_each_k
from duckclust.core.progress import track_progress

PATH_ITERATIONS = 6  # Of EM for each k. The selected k is then fitted in full.
MIN_SEARCHED_K = 10  # Beyond this, the search goes on only while the scores rise.
LOG_K_EXPONENT = 0.7  # The gain is divided by ln(k) to this power. At 1, groups that overlap a little stay merged.
MIN_ELBOW_RATIO = 4.0  # A step this many times the next ones is the last real group; gradual curves stay below 3.
MIN_STEP = 0.012  # Gain per row. Added to the next steps, so that two negligible steps form no elbow.


def _iterate_fits(search: MixtureSearch, max_k: int, seed: int) -> Iterator[MixtureFit]:
    """Yields a quick fit for each k from 1 that the rows can fill."""
    weights = search.rows.weights
    searches = [search.partition_search]
    if search.domains.column_count:
        searches.append(search.partition_search.with_full_size_weight())
    nested = [partitions.list_nested_partitions(max_k, seed) for partitions in searches]
    paths = [fit_each_k(points, weights, max_k, seed) for points in search.embeddings]
    # Correlated columns can outweigh such a column in k-means at every k, and then no k would stand out.
    if search.estimator.width > 1 and (column := find_multimodal_column(search.rows, seed)) is not None:
        paths.append(fit_each_k(search.rows.points[:, [column]].copy(), weights, min(max_k, MIN_SEARCHED_K), seed))
    for k in track_progress(range(1, min(max_k, max([*map(len, nested), *map(len, paths)])) + 1), "selecting k"):
        starts = [
            partitions.refine_labels(path[k - 1], MERGING_ITERATIONS, k)
            for partitions, path in zip(searches, nested, strict=True)
            if k <= len(path)
        ]
        starts += [path[k - 1].labels for path in paths if k <= len(path)]
        starts += [
            merge_nearest_clusters(path[: count_initial_clusters(k)][-1], k) for path in paths[:1] if k < len(path)
        ]
        yield search.refine_and_select(starts, PATH_ITERATIONS)


def _score_gains(gains: list[float]) -> Array:
    """Returns a score for each k from 1. An elbow scores above every other k, and a later one above an earlier."""
    scores = np.append(0.0, np.array(gains[1:]) / np.log(np.arange(2, len(gains) + 1)) ** LOG_K_EXPONENT)
    steps, best_score = np.diff(np.maximum.accumulate(gains)), scores.max()
    for index in range(1, len(gains) - LOOKAHEAD):
        if steps[index - 1] > MIN_ELBOW_RATIO * (steps[index : index + LOOKAHEAD].max() + MIN_STEP):
            scores[index] = best_score + gains[index]
    return scores


def select_mixture_k(search: MixtureSearch, min_k: int, max_k: int, seed: int) -> tuple[KSelection, list[Array]]:
    """Returns the selection, and the labels that the selected k had, if it was fitted."""
    width, domains, weights = search.estimator.width, search.domains, search.column_weights
    # Akaike's penalty for a cluster's size, means, variances and frequencies.
    parameter_count = 1 + 2 * weights[:width].sum() + (weights[width:] * (np.diff(domains.offsets) - 1)).sum()
    penalty = parameter_count / count_observations(search.rows)
    last_k = min(max(max_k + LOOKAHEAD, MIN_SEARCHED_K), len(search.rows.weights))
    gains: list[float] = []
    partitions = []
    for fit in _iterate_fits(search, last_k, seed):
        gains.append(search.compute_gain(fit) - penalty * len(gains))
        partitions.append(fit.responsibilities.argmax(1))
        best_k = max(int(_score_gains(gains).argmax()) + 1, min_k)
        if len(gains) >= max(MIN_SEARCHED_K, best_k * 3 // 2 + LOOKAHEAD + 1):
            break
    if len(gains) == len(search.rows.weights):  # Each row is a cluster, so nothing is left to gain.
        gains += [gains[-1]] * LOOKAHEAD
    all_scores = _score_gains(gains)[: len(partitions)].tolist()
    scores = {k: score for k, score in enumerate(all_scores, 1) if max(min_k, 2) <= k <= max_k}
    if not scores:
        return KSelection(min_k, {min_k: 0.0}), []
    k = max(scores, key=scores.__getitem__)
    if min_k == 1:
        if has_groups(search, k, seed):
            scores[1] = min(0.0, math.floor(scores[k]) - (scores[k] <= 0))
        else:
            k, scores[1] = 1, float(max(math.floor(scores[k]) + 1, 0))
    return KSelection(k, scores), [partitions[k - 1]]
