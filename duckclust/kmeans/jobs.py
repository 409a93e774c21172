"""The job behind `kmeans_fit`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from duckclust.core import Array, InputError
from duckclust.core.assignment import assign_to_centers
from duckclust.core.group_fit import reserve_small_group_centers
from duckclust.core.kmeans import argsort_descending, fit_kmeans, is_size_order_certain
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.outliers import OutlierScale
from duckclust.core.scaling import Scale
from duckclust.execution.batching import scan_batches
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, Table
from duckclust.features.encoder import FeatureEncoder, PointSample, get_scale_methods, sample_points
from duckclust.features.k_range import KRange
from duckclust.features.profile import get_weight_column
from duckclust.features.vectors import VectorColumns, get_complete_mask
from duckclust.kmeans.farthest_rows import FarthestRows
from duckclust.kmeans.spherical import refine_on_sphere
from duckclust.models.centers import create_size_reducer, to_cosine_distances
from duckclust.models.storage import build_model_table
from duckclust.models.summaries import summarize_points

SAMPLE_SIZE = 50_000  # Distinct rows. Bounds time and memory; a center's error falls only with its square root.
MIN_ROWS_PER_CENTER = 20  # Enlarges the sample for a large k, so that each center has rows to average.
FAR_ROW_FRACTION = 0.1  # Of the sample size, so that a refit with the farthest rows is at most 10% larger.
MIN_SUPPORT_RATIO = 0.05  # Over the mean sampled rows per center. A center with fewer may be a sampling artifact.
MAX_SSQ_ERROR = 0.005  # The sample's relative error on far rows. Lower values refit more often, with one more pass.

type CenterFitter = Callable[[Array, Array], Array]  # Maps scaled points and their weights to scaled centers.


class _FitResult(NamedTuple):
    encoder: FeatureEncoder
    centers: Array  # In the source's units.
    points: Array  # This and the fields below have one entry for each fitted point.
    weights: Array
    cluster_numbers: Array  # As prediction gives them, without imputation: from 1, or 0 for none.
    distances: Array

    @classmethod
    def from_centers(cls, encoder: FeatureEncoder, scaled_centers: Array, points: Array, weights: Array) -> _FitResult:
        centers = encoder.scale.inverse_transform(scaled_centers)
        parameters = create_size_reducer(encoder, centers).parameters
        return cls(encoder, centers, points, weights, *assign_to_centers(points, parameters))


def fit_model(call: Call) -> Job[Table]:
    """Fits k-means on a sample, counts each cluster's rows in the whole source, and returns the model table."""
    k_range, seed, is_cosine = KRange.from_call(call), call.get_seed(), _is_cosine_metric(call)
    weight_column = get_weight_column(call)
    points = yield from sample_points(call, SAMPLE_SIZE, MIN_ROWS_PER_CENTER * k_range.max_k, is_cosine=is_cosine)
    k, k_scores = k_range.select_k(points.scaled, points.weights, seed)
    # With k and an explicit scale, the caller asks for the lowest SSQ. A selected k has counted the small groups.
    finds_small_groups = (
        not k_range.k or not isinstance(scale := call.arguments["scale"], str) or scale.lower() == "auto"
    )
    fit_centers = partial(_fit_centers, k, seed, finds_small_groups, is_cosine)
    centers = fit_centers(points.scaled, points.weights)
    result = _FitResult.from_centers(points.encoder, centers, points.points, points.weights)
    is_robust = points.scale.method == "auto"  # The automatic scale keeps extreme rows out of the fit.
    # kmeans_cluster needs the sizes only to number the clusters.
    may_estimate_sizes = is_robust and not weight_column and not call.arguments["is_summarized"]
    if points.sample.is_complete or (
        may_estimate_sizes and is_size_order_certain(result.cluster_numbers, result.weights, len(centers))
    ):
        sizes = np.bincount(result.cluster_numbers, result.weights, len(centers) + 1)[1:]
    elif weight_column or is_robust:
        sizes = yield from _count_rows(result, weight_column)
    else:
        result, sizes = yield from _refit_with_farthest_rows(points, result, fit_centers)

    order, sample = argsort_descending(sizes := sizes.round().astype(np.int64)), points.sample
    fitted_count = sample.used_count if weight_column else int(sizes.sum())
    distances = to_cosine_distances(result.distances) if is_cosine else result.distances
    header = {
        **result.encoder.to_json(),
        **k_scores,
        "fitted_rows": fitted_count,
        "missing_rows": sample.used_count + sample.missing_count - fitted_count,
        "settings": {"k": k, "seed": seed},
        "outliers": OutlierScale.fit(distances, result.weights).to_json(),
    }
    table = {"cluster": np.arange(1, len(order) + 1), "n": sizes[order], "center": result.centers[order]}
    if call.arguments["is_summarized"]:
        labels = np.append(0, np.argsort(order) + 1).astype(np.int32).take(result.cluster_numbers)
        table |= summarize_points(header, table["center"], result.points, result.weights, labels)
    return build_model_table("kmeans", header, table)


def _is_cosine_metric(call: Call) -> bool:
    if call.get_choice("metric", ["euclidean", "cosine"]) != "cosine":
        return False
    if (vectors := VectorColumns.find_list_column(call)) is None:
        raise InputError("metric 'cosine' needs one list column; combine the columns, as in SELECT [a, b] AS vector")
    if get_scale_methods(call, vectors) != ["none"] or call.is_set("column_weights"):
        raise InputError("metric 'cosine' compares the lists as they are; remove scale and column_weights")
    return True


def _fit_centers(k: int, seed: int, finds_small_groups: bool, is_cosine: bool, points: Array, weights: Array) -> Array:
    clustering = fit_kmeans(points, weights, k, seed)
    centers = (
        reserve_small_group_centers(points, weights, clustering, seed) if finds_small_groups else clustering.centers
    )
    return refine_on_sphere(points, weights, centers) if is_cosine else centers


def _count_rows(result: _FitResult, weight_column: str | None = None) -> Job[Array]:
    """Returns each cluster's row count or total weight in the whole source."""
    return (yield from scan_batches(partial(create_size_reducer, result.encoder, result.centers, weight_column))).sizes


def _refit_with_farthest_rows(
    points: PointSample, result: _FitResult, fit_centers: CenterFitter
) -> Job[tuple[_FitResult, Array]]:
    """Returns the final fit and its exact cluster sizes. Refits with the source's farthest rows if the sample's
    estimate of their cost is off by more than `MAX_SSQ_ERROR` of the total."""
    centers, labels = points.scale.transform(result.centers), result.cluster_numbers - 1
    support = np.bincount(labels, minlength=len(centers))
    # The rows of a poorly supported center also count as far: by its squared distance to a well supported one.
    penalties = find_nearest_centers(centers, centers[support >= MIN_SUPPORT_RATIO * support.mean()])[1]
    costs = result.distances**2 + penalties[labels]
    # A sampled row represents about `weights.min()` distinct rows.
    threshold = np.quantile(costs, 1 - FAR_ROW_FRACTION / max(points.weights.min(), 1), method="lower")
    create_collector = partial(FarthestRows, int(FAR_ROW_FRACTION * len(costs)), threshold)
    reducer = yield from scan_batches(
        partial(_FarthestRowReducer, result.encoder, result.centers, penalties, create_collector)
    )
    far_points, far_costs, multiplicities = reducer.farthest_rows.compact_buffer()
    is_complete, is_near = get_complete_mask(far_points), costs <= reducer.farthest_rows.threshold
    weighted_costs = result.weights * costs
    error = abs((multiplicities * far_costs)[is_complete].sum() - weighted_costs[~is_near].sum())
    if error <= MAX_SSQ_ERROR * weighted_costs.sum():
        return result, reducer.counter.sizes

    refit_points = np.vstack([points.points[is_near], far_points[is_complete]])
    weights = np.concatenate([points.weights[is_near], multiplicities[is_complete]])
    scale = Scale.fit(points.scale.method, refit_points, weights)
    centers = fit_centers(scale.transform(refit_points), weights)
    result = _FitResult.from_centers(result.encoder._replace(scale=scale), centers, refit_points, weights)
    return result, (yield from _count_rows(result))


class _FarthestRowReducer:
    """Counts each cluster's rows, and collects the rows with the highest squared distance plus center penalty."""

    def __init__(
        self, encoder: FeatureEncoder, centers: Array, penalties: Array, create_collector: Callable[[], FarthestRows]
    ) -> None:
        self.counter = create_size_reducer(encoder, centers)
        self.penalties, self.farthest_rows = penalties, create_collector()

    def add(self, rows: pa.StructArray) -> None:
        points = self.counter.vectors.view_points(rows)
        self.farthest_rows.add_points(points, *self.counter.assign_and_count(points), self.penalties)

    def merge(self, other: Self) -> None:
        self.counter.merge(other.counter)
        self.farthest_rows.merge(other.farthest_rows)
