"""The two embeddings that map a series to a point in the space of a model's centers."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import reduction_kernel
from duckclust.core.k_selection import KSelection
from duckclust.core.parallel import parallel_map, split_range
from duckclust.ushapelets.distances import OUTPUT_TOLERANCE
from duckclust.ushapelets.features import ShapeletBank
from duckclust.ushapelets.preprocessing import Preprocessing
from duckclust.ushapelets.series_set import SeriesSet, Shapelets

MAX_Z_SCORE = np.float32(3)  # Features are clipped, so that one outlier cannot dominate a principal component.
FEATURES_PER_TASK = 200_000  # Successive numpy operations on this many stay in the cache.


class DistanceEmbedding(NamedTuple):
    """The embedding of the papers' methods: one coordinate for the distance to each shapelet."""

    shapelets: Shapelets

    def embed_series(self, series_set: SeriesSet) -> Array:
        return np.ascontiguousarray(series_set.compute_distances(self.shapelets, OUTPUT_TOLERANCE).T)


class LinearEmbedding(NamedTuple):
    """The embedding of `method := 'auto'`: a linear map of the standardized features."""

    bank: ShapeletBank
    mean: Array  # float32, one for each feature.
    standard_deviation: Array
    weights: Array  # Shape (dimensions, features).
    preprocessing: Preprocessing

    def embed_series(self, series_set: SeriesSet) -> Array:
        """Returns one point for each series, or NaN if the series is too short for over 3/4 of the shapelets."""
        return self.bank.compute_features(self.preprocessing.transform_series(series_set), self._embed_features)

    def _embed_features(self, features: Array) -> Array:
        points = np.empty((len(features), len(self.weights)))
        is_valid = standardize_features(features, self.mean, self.standard_deviation)
        project_features(features, self.weights, points)
        points[~is_valid] = np.nan
        return points


type Embedding = DistanceEmbedding | LinearEmbedding


def compute_feature_moments(features: Array) -> tuple[Array, Array]:
    """Returns each column's mean and standard deviation in float32, ignoring NaN."""

    def sum_powers(rows: slice) -> Array:
        values, counts = features[rows].astype(float), np.full(features.shape[1], rows.stop - rows.start)
        if (is_missing := np.isnan(features[rows])).any():
            values[is_missing], counts = 0, counts - is_missing.sum(0)
        return np.array([counts, values.sum(0), np.einsum("ij,ij->j", values, values)])

    counts, sums, square_sums = sum(parallel_map(sum_powers, _split_rows(features)), np.zeros((3, features.shape[1])))
    mean, mean_square = sums / np.maximum(counts, 1), square_sums / np.maximum(counts, 1)
    return mean.astype(np.float32), np.sqrt(np.maximum(mean_square - mean**2, 0)).astype(np.float32)


def standardize_features(features: Array, mean: Array, standard_deviation: Array) -> Array:
    """Converts `features` to clipped z-scores in place, with 0 for NaN. Returns which rows were at most 3/4 NaN."""
    is_valid = np.ones(len(features), bool)

    def standardize_rows(rows: slice) -> None:
        values = features[rows]
        values -= mean
        values /= standard_deviation
        values.clip(-MAX_Z_SCORE, MAX_Z_SCORE, out=values)
        if (is_missing := np.isnan(values)).any():
            values[is_missing], is_valid[rows] = 0, 4 * is_missing.sum(1) <= 3 * len(mean)

    parallel_map(standardize_rows, _split_rows(features))
    return is_valid


def _split_rows(features: Array) -> list[slice]:
    return split_range(len(features), FEATURES_PER_TASK // features.shape[1])


@reduction_kernel
def project_features(features: Array, weights: Array, points: Array) -> None:
    """Writes `features @ weights.T` to `points`. BLAS would round differently by a row's index in the chunk."""
    for dimension in range(len(weights)):
        for row in range(len(features)):
            total = np.float32(0)
            for j in range(weights.shape[1]):
                total += features[row, j] * weights[dimension, j]
            points[row, dimension] = total


class EmbeddedClustering(NamedTuple):
    embedding: Embedding
    centers: Array
    points: Array  # The embedded training series.
    k_selection: KSelection | None = None  # None if all series are alike.
