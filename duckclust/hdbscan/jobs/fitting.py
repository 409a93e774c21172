"""The job behind `hdbscan_fit`."""

import math
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.core import Array, InputError
from duckclust.core.imputation import impute_missing_values
from duckclust.core.kmeans import is_size_order_certain
from duckclust.core.outliers import OutlierScale
from duckclust.core.scaling import MAX_MAGNITUDE
from duckclust.execution.batching import scan_batches
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.features.encoder import NOISE_REASON, PointSample, sample_points
from duckclust.features.profile import draw_unweighted_rows, get_weight_column, read_row_weights
from duckclust.features.vectors import VectorColumns
from duckclust.hdbscan.hierarchy import DensityClusters, find_density_clusters
from duckclust.hdbscan.jobs.model import build_density_model
from duckclust.hdbscan.labeling import LabelParameters, label_points
from duckclust.hdbscan.rounding import MIN_LEVELS, dither_coarse_columns
from duckclust.models.cluster_sample import LabeledRows
from duckclust.models.profiles import FeatureRows

# The library takes quadratic time, and holds the GIL. These bound that to about a second.
MAX_SAMPLE_ROWS = 10_000
MAX_PAIR_VALUES = 1_000_000_000  # Sampled rows squared, times their width.
MAX_WIDTH = 4096  # Leaves a sample of about 500 rows.
MAX_SAMPLE_NEIGHBORS = 500  # The library stores this many neighbors of each row: 80 MB at most.
MIN_SAMPLED_CLUSTER_ROWS = 10  # In a sample of a larger table, fewer rows say nothing about density.
MIN_DEFAULT_SIZE = 5  # The library's default.
DEFAULT_SIZE_FACTOR = 0.7  # Times the root of the row count: more rows, but a smaller fraction of them.
DEFAULT_NEIGHBOR_FACTOR = 0.42  # Likewise. More neighbors reach across the gap between thin shapes.
MAX_DEFAULT_FRACTION = 0.1  # So that a table of a few distinct rows can still have several clusters.
NOISE_FLAG_WEIGHT = 0.001  # The gap between a flag's values is then below the distance between neighbors.


class _SizeReducer:
    """Sums the row weights of each label."""

    def __init__(self, vectors: VectorColumns, parameters: LabelParameters, weight_column: str | None) -> None:
        self.vectors, self.parameters, self.weight_column = vectors, parameters, weight_column
        self.sizes = np.zeros(len(parameters.max_distances))

    def add(self, rows: pa.StructArray) -> None:
        labels, _ = label_points(self.vectors.view_points(rows), self.parameters)
        self.sizes += np.bincount(labels, read_row_weights(rows, self.weight_column), len(self.sizes))

    def merge(self, other: Self) -> None:
        self.sizes += other.sizes


def fit_model(call: Call) -> Job[Table]:
    """Clusters a sample, counts each cluster's rows in the whole source, and returns the model table."""
    min_size = call.get_integer("min_cluster_size", minimum=2) if call.is_set("min_cluster_size") else None
    min_samples = call.get_integer("min_samples") if call.is_set("min_samples") else None
    sample = _shrink_noise_flags((yield from sample_points(call, MAX_SAMPLE_ROWS)))
    clusters, settings = _cluster_sample(sample, min_size, min_samples, call.get_seed())
    sizes, labels, distances = yield from _measure_clusters(call, sample, clusters)
    # A cluster that is large enough in the sample may be too small in the source.
    if (is_small := (sizes == 0) | (sizes < min(min_size or 0, sizes.max()))).any():
        clusters = clusters.select(np.flatnonzero(~is_small) + 1)
        sizes, labels, distances = yield from _measure_clusters(call, sample, clusters)
    order = np.argsort(-sizes, kind="stable")
    header = {**sample.header, "settings": settings, "outliers": OutlierScale.fit(distances, sample.weights).to_json()}
    labeled = LabeledRows(
        FeatureRows.from_points(sample.points), sample.weights, np.append(0, np.argsort(order) + 1)[labels]
    )
    clusters, sizes = clusters.select(order + 1), sizes[order].round().astype(np.int64)
    return build_density_model(
        header, sample.scale, clusters, sizes, labeled if call.arguments["is_summarized"] else None
    )


def _shrink_noise_flags(sample: PointSample) -> PointSample:
    """At the encoder's weight for noise, a column with few values would still split each cluster by value."""
    decisions, divisor = list(sample.encoder.decisions), sample.scale.divisor.copy()
    for index, decision in enumerate(decisions):
        if decision.reason.endswith(NOISE_REASON):
            column = sample.vectors.columns.index(decision.name)
            if len(np.unique(sample.scaled[:, column])) < MIN_LEVELS:
                divisor[column] *= decision.weight / NOISE_FLAG_WEIGHT
                decisions[index] = decision._replace(weight=NOISE_FLAG_WEIGHT)
    encoder = sample.encoder._replace(scale=sample.scale._replace(divisor=divisor), decisions=decisions)
    return sample._replace(encoder=encoder, scaled=sample.scaled * (sample.scale.divisor / divisor))


def _draw_points(sample: PointSample) -> Array:
    """Returns scaled points of equal weight. Unlike `sample.scaled` they keep extreme values, which become noise."""
    if (width := sample.points.shape[1]) > MAX_WIDTH:
        raise InputError(f"the rows have {width} numbers, and the limit is {MAX_WIDTH}; use fewer")
    rows = draw_unweighted_rows(sample.weights, min(MAX_SAMPLE_ROWS, math.isqrt(MAX_PAIR_VALUES // width)))
    return impute_missing_values(np.clip(sample.scale.transform(sample.points[rows]), -MAX_MAGNITUDE, MAX_MAGNITUDE))


def _compute_default_sizes(point_count: int, distinct_count: int) -> tuple[int, int]:
    """Returns min_cluster_size and min_samples. Repeating every row leaves them the same fractions of the rows."""

    def compute_size(factor: float) -> int:
        fraction = min(max(MIN_DEFAULT_SIZE, factor * math.sqrt(distinct_count)) / distinct_count, MAX_DEFAULT_FRACTION)
        return max(round(fraction * point_count), min(MIN_DEFAULT_SIZE, point_count // 3), 2)

    return compute_size(DEFAULT_SIZE_FACTOR), min(compute_size(DEFAULT_NEIGHBOR_FACTOR), MAX_SAMPLE_NEIGHBORS)


def _cluster_sample(
    sample: PointSample, min_size: int | None, min_samples: int | None, seed: int
) -> tuple[DensityClusters, dict[str, int]]:
    """Returns the clusters, and the settings in effect. Both sizes count source rows, here and in the settings."""
    points, total_weight = _draw_points(sample), sample.weights.sum()
    rows_per_point = total_weight / len(points)
    for name, value in [("min_cluster_size", min_size), ("min_samples", min_samples)]:
        if value and value > round(total_weight):
            raise InputError(f"{name} is {value}, but the source has only {total_weight:.0f} usable rows; lower it")
    if min_samples and min_samples > (limit := round(MAX_SAMPLE_NEIGHBORS * rows_per_point)):
        raise InputError(f"min_samples is {min_samples}, and the limit for this source is {limit}; lower it")

    def to_point_count(row_count: int) -> int:
        lower_bound = min(row_count, MIN_SAMPLED_CLUSTER_ROWS)
        return min(max(round(row_count / rows_per_point), lower_bound), len(points))

    def get_sizes(distinct_count: int) -> tuple[int, int]:
        if min_size:
            size = max(to_point_count(min_size), 2)
            neighbor_count = min(size, MAX_SAMPLE_NEIGHBORS)  # As in the library.
        else:
            size, neighbor_count = _compute_default_sizes(len(points), distinct_count)
        return size, to_point_count(min_samples) if min_samples else neighbor_count

    if not sample.vectors.is_list:
        points = dither_coarse_columns(points, sample.scale, get_sizes(len(points))[1], seed)
    size, neighbor_count = get_sizes(len(np.unique(points, axis=0)))
    settings = {"min_cluster_size": round(size * rows_per_point), "min_samples": round(neighbor_count * rows_per_point)}
    return find_density_clusters(points, size, neighbor_count), {**settings, "seed": seed}


def _measure_clusters(call: Call, sample: PointSample, clusters: DensityClusters) -> Job[tuple[Array, Array, Array]]:
    """Returns each cluster's size in the source, and the label and distance of each sampled point."""
    parameters = LabelParameters.from_clusters(sample.scale, clusters, sample.encoder.uses_incomplete_rows)
    labels, distances = label_points(sample.points, parameters)
    weight_column, k = get_weight_column(call), len(clusters.max_distances)
    # Without a minimum size, hdbscan_cluster needs the sizes only to number the clusters.
    may_estimate_sizes = not (weight_column or call.is_set("min_cluster_size") or call.arguments["is_summarized"])
    sizes = np.bincount(labels, sample.weights, k + 1)
    is_estimate_enough = may_estimate_sizes and sizes[1:].all() and is_size_order_certain(labels, sample.weights, k)
    if not (sample.sample.is_complete or is_estimate_enough):
        sizes = (yield from scan_batches(partial(_SizeReducer, sample.vectors, parameters, weight_column))).sizes
    return sizes[1:], labels, distances
