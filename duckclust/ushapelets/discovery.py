"""Greedy u-shapelet discovery: find the best window, remove the series near it, and repeat on the remainder."""

from itertools import pairwise

import numpy as np

from duckclust.core import Array, InputError
from duckclust.core.agreement import Contingency, compute_rand_index
from duckclust.core.k_selection import KSelection, score_elbows
from duckclust.core.kmeans import fit_kmeans
from duckclust.core.progress import track_progress
from duckclust.ushapelets.distances import ZERO_TOLERANCE
from duckclust.ushapelets.embedding import DistanceEmbedding, EmbeddedClustering
from duckclust.ushapelets.gap_score import SPLIT_TOLERANCE, Splits, find_best_splits
from duckclust.ushapelets.searches import SEARCH_METHODS, SearchConfig, SearchRound
from duckclust.ushapelets.series_set import ROW, SeriesSet

MIN_SERIES_COUNT = 4  # A split needs two series on each side.


class GreedySelection:
    """The splits of the shapelets accepted so far, and the rows that none of them has removed."""

    def __init__(self, config: SearchConfig, series_count: int) -> None:
        self.config = config
        self.remaining_rows = np.arange(series_count)
        self.splits: list[Splits] = []

    def try_add_shapelet(self, distances: Array) -> bool:
        """Returns whether the gap of `distances` to `remaining_rows` is large enough. If so, removes the near rows."""
        split = Splits(*(values[0] for values in find_best_splits(distances[None], self.config.balance)))
        is_sush = self.config.method == "sush"
        if split.gap <= (self.splits[0].gap / 2 if is_sush and self.splits else 0):
            return False
        self.splits.append(split)
        # Without the tolerance, a near side of equal distances might never be removed.
        is_near = distances <= (split.threshold if is_sush else split.theta + SPLIT_TOLERANCE)
        self.remaining_rows = self.remaining_rows[~is_near]
        return True


def discover_shapelets(series_set: SeriesSet, config: SearchConfig, max_shapelets: int, seed: int) -> Array:
    """Returns the shapelets' windows, in order of discovery."""
    selection, rng = GreedySelection(config, series_set.size), np.random.default_rng(seed)
    windows, farthest_row = np.empty((0, 4), np.int64), 0
    for _ in track_progress(range(max_shapelets), "shapelets"):
        if len(rows := selection.remaining_rows) < MIN_SERIES_COUNT:
            break
        remaining = series_set.take(rows)
        best = SEARCH_METHODS[config.method](SearchRound(config, remaining, farthest_row, rng)).windows
        if not len(best):
            break
        distances = remaining.compute_distances(remaining.extract_shapelets(best), ZERO_TOLERANCE)[0]
        if not selection.try_add_shapelet(distances):
            break
        best[:, ROW] = rows[best[:, ROW]]
        windows = np.concatenate([windows, best])
        if len(selection.remaining_rows):
            farthest_row = int(np.argmax(np.nan_to_num(distances[np.searchsorted(rows, selection.remaining_rows)])))
    return windows


def replay_selection(distances: Array, config: SearchConfig) -> tuple[Array, Splits]:
    """Repeats the selection on the distances to all series, and returns the accepted indices and their splits.

    This drops a shapelet that splits only the sample.
    """
    selection = GreedySelection(config, distances.shape[1])
    accepted = [i for i, row in enumerate(distances) if selection.try_add_shapelet(row[selection.remaining_rows])]
    return np.array(accepted, np.int64), Splits(*np.array(selection.splits).reshape(-1, len(Splits._fields)).T.copy())


def split_all_series(distances: Array, balance: float) -> tuple[Array, Splits]:
    """Returns the indices of the rows of `distances` that have a split with a positive gap, and those splits."""
    splits = find_best_splits(distances, balance)
    accepted = np.flatnonzero(splits.gap > 0)
    return accepted, Splits(*(values[accepted] for values in splits))


def fit_distance_embedding(
    series_set: SeriesSet, config: SearchConfig, max_shapelets: int, k_values: range, seed: int
) -> EmbeddedClustering:
    """Runs k-means on the first j distances, for the j at which the labels change least (Zakaria et al. 2012)."""
    shapelets = series_set.extract_shapelets(discover_shapelets(series_set, config, max_shapelets, seed))
    if not len(shapelets.channels):
        raise InputError(
            "no shapelet splits these series in two; change min_length or max_length, or use method 'auto'"
        )
    points = DistanceEmbedding(shapelets).embed_series(series_set)
    valid_points = points[~np.isnan(points).any(1)]
    weights = np.ones(len(valid_points))
    min_k, max_k = min(max(k_values.start, 2), k_values[-1]), k_values[-1]
    if config.method == "sush" or min_k == max_k:  # In SUSh, each shapelet separates one cluster.
        selection = KSelection.from_scores({}, min(max(points.shape[1] + 1, min_k), max_k))
    else:
        selection = KSelection.from_scores(score_elbows(valid_points, weights, seed, min_k, max_k)[0], min_k)
    fits = [
        fit_kmeans(valid_points[:, :j], weights, selection.k, seed)
        for j in track_progress(range(1, points.shape[1] + 1), "clusterings")
    ]
    changes = [1.0] + [1 - compute_rand_index(Contingency.from_labels(a.labels, b.labels)) for a, b in pairwise(fits)]
    best = min(range(len(fits)), key=lambda index: (-len(fits[index].centers), changes[index]))
    embedding = DistanceEmbedding(shapelets.take(np.arange(best + 1)))
    return EmbeddedClustering(embedding, fits[best].centers, embedding.embed_series(series_set), selection)
