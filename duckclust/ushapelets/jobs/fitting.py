"""`ushapelet_fit`."""

from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from duckclust.core import Array, InputError
from duckclust.core.k_selection import DEFAULT_MAX_K, KSelection
from duckclust.core.kmeans import argsort_descending, is_size_order_certain
from duckclust.core.lloyd import find_nearest_centers, run_lloyd
from duckclust.core.outliers import OutlierScale
from duckclust.execution.call import Call, find_names
from duckclust.execution.protocol import Job, Table, scan_rows
from duckclust.features.k_range import KRange
from duckclust.models.storage import build_model_table
from duckclust.ushapelets import TIME_COLUMNS
from duckclust.ushapelets.auto import fit_linear_embedding
from duckclust.ushapelets.bank_sampling import compute_auto_length_range
from duckclust.ushapelets.cluster_count import MAX_AUTO_K
from duckclust.ushapelets.decision_tree import fit_decision_tree
from duckclust.ushapelets.discovery import fit_distance_embedding
from duckclust.ushapelets.embedding import EmbeddedClustering, LinearEmbedding
from duckclust.ushapelets.jobs.inputs import SearchArguments, read_series_set, sample_series, select_series_columns
from duckclust.ushapelets.jobs.model import build_features_column, build_rule_columns
from duckclust.ushapelets.jobs.summaries import build_empty_summary_columns, build_summary_columns
from duckclust.ushapelets.searches import SEARCH_METHODS
from duckclust.ushapelets.series_set import SeriesSet
from duckclust.ushapelets.shape_clustering import AutoConfig

MAX_K = 200  # The sample and the number of principal components both grow with k.
MAX_AUTO_R = 10_000  # At this r, the features of 2,500 series take 400 MB.
MIN_SAMPLE_PER_CLUSTER = 10  # Keeps the centers estimable when long series reduce the sample size.


class _ClusterSizeReducer:
    def __init__(self, columns: list[str], clustering: EmbeddedClustering) -> None:
        self.columns, self.embedding, self.centers = columns, clustering.embedding, clustering.centers
        self.sizes = np.zeros(len(clustering.centers))

    def add(self, rows: pa.StructArray) -> None:
        labels, _ = find_nearest_centers(self.embedding.embed_series(read_series_set(self.columns, rows)), self.centers)
        self.sizes += np.bincount(labels + 1, minlength=len(self.sizes) + 1)[1:]

    def merge(self, other: Self) -> None:
        self.sizes += other.sizes


def fit_model(call: Call) -> Job[Table]:
    """Clusters a sample of the source, and returns the model table."""
    method = call.get_choice("method", ["auto", *SEARCH_METHODS])
    k_range = KRange.from_call(call, MAX_K, {"auto": MAX_AUTO_K, "sush": MAX_K}.get(method, DEFAULT_MAX_K))
    k, columns = k_range.k, select_series_columns(call)
    arguments = SearchArguments.from_call(call, ["auto", *SEARCH_METHODS], k)
    if arguments.method == "auto":
        call.get_integer("r", maximum=MAX_AUTO_R)
    call.used_columns = [*columns, *find_names(TIME_COLUMNS, call.column_types)]
    sampled = yield from sample_series(call, columns, MIN_SAMPLE_PER_CLUSTER * k_range.min_k)
    series_set, _, weights, sample = sampled
    k_range.require_distinct_rows(len(sample.rows))
    clustering = _cluster_series(series_set, arguments, range(k_range.min_k, k_range.max_k + 1))
    k_range.require_distinct_rows(len(clustering.centers))

    labels, squared_distances = find_nearest_centers(clustering.points, clustering.centers)
    sizes: Array = np.bincount(labels + 1, weights, len(clustering.centers) + 1)[1:]
    # ushapelet_cluster needs the sizes only to number the clusters, and counting them doubles its time.
    if not sample.is_complete and (
        call.get_boolean("fits_rules") or not is_size_order_certain(labels + 1, weights, len(sizes))
    ):
        sizes = (yield from scan_rows(partial(_ClusterSizeReducer, columns, clustering))).sizes
    order, labeled_count = argsort_descending(sizes.round()), round(sizes.sum())
    labels = np.append(np.argsort(order), -1)[labels]
    leaves, summaries = [], build_empty_summary_columns(len(order))
    if call.get_boolean("fits_rules"):  # Rules take longer than clustering, and ushapelet_cluster does not return them.
        length_range = arguments.resolve_lengths(series_set, compute_auto_length_range(series_set))
        leaves = fit_decision_tree(series_set, labels, length_range, arguments.seed)
        if isinstance(clustering.embedding, LinearEmbedding):
            series_set = clustering.embedding.preprocessing.mask_artifacts(series_set)
        summaries = yield from build_summary_columns(
            call, columns, sampled, series_set, labels, squared_distances, leaves
        )
    header = {
        "columns": columns,
        "settings": {"k": len(order), **arguments.to_json()},
        "fitted_rows": labeled_count,
        "missing_rows": sample.used_count + sample.missing_count - labeled_count,
        "outliers": OutlierScale.fit(np.sqrt(squared_distances), weights).to_json(),
    }
    if isinstance(clustering.embedding, LinearEmbedding):
        header["preprocessing"] = clustering.embedding.preprocessing.to_json()
    if not k:
        header["k_scores"] = (clustering.k_selection or KSelection.from_scores({}, 1)).to_json()
    table = {
        "cluster": np.arange(1, len(order) + 1),
        "n": sizes[order].round().astype(np.int64),
        **summaries,
        **build_rule_columns(leaves, labels, weights, columns, len(order)),
        "center": clustering.centers[order],
        "features": build_features_column(clustering.embedding, len(order)),
    }
    return build_model_table("ushapelet", header, table)


def _cluster_series(series_set: SeriesSet, arguments: SearchArguments, k_values: range) -> EmbeddedClustering:
    """Runs `arguments.method`, then refines the centers if any cluster is empty."""
    if arguments.method == "auto":
        auto_config = AutoConfig(
            arguments.candidate_count, k_values, arguments.seed, arguments.min_length, arguments.max_length
        )
        clustering = fit_linear_embedding(series_set, auto_config)
    else:
        config = arguments.to_search_config(series_set)
        clustering = fit_distance_embedding(series_set, config, arguments.max_shapelets, k_values, arguments.seed)
    points = clustering.points[~np.isnan(clustering.points).any(1)]
    if not len(points):
        raise InputError("no series is long enough for the shapelets; lower max_length")
    if len(np.unique(find_nearest_centers(points, clustering.centers)[0])) < len(clustering.centers):
        return clustering._replace(centers=run_lloyd(points, np.ones(len(points)), clustering.centers).centers)
    return clustering
