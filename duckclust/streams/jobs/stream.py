"""The jobs behind `stream_fit` and `stream_update`."""

import math
from functools import partial
from typing import Any, cast

import numpy as np
lazy from scipy.optimize import linear_sum_assignment  # Slow to import, and only an update needs it.

from duckclust.arrow.conversion import build_list_array, to_arrow, to_float64_lists
from duckclust.core import Array, InputError
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.k_selection import DEFAULT_MAX_K
from duckclust.core.kmeans import argsort_descending
from duckclust.core.lloyd import find_nearest_centers
from duckclust.core.row_matching import Policy
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call, find_name
from duckclust.execution.protocol import Job, Table
from duckclust.features.k_range import KRange
from duckclust.features.profile import MAX_SAMPLE_VALUES
from duckclust.features.sentinel_imputation import impute_sentinels
from duckclust.models.storage import Model, build_model_table, read_model
from duckclust.models.summaries import copy_summaries, summarize_features, summarize_points
from duckclust.streams.hierarchy import StreamHierarchy
from duckclust.streams.jobs.adaptive_scale import ScaleTracker
from duckclust.streams.jobs.batches import SortedBatch, add_missing_count, add_missing_value_counts, scan_batch
from duckclust.streams.jobs.cluster_count import select_cluster_count
from duckclust.streams.jobs.columns import StreamColumns
from duckclust.streams.jobs.final_scale import fit_final_scale
from duckclust.streams.jobs.first_batch import scan_first_batch
from duckclust.streams.jobs.format1 import migrate_stream_state, reject_witnessed_rows
from duckclust.streams.jobs.initial_scale import fit_initial_scale
from duckclust.streams.jobs.row_reader import HashedRows, RowReader
from duckclust.streams.jobs.state_column import (
    build_first_row_column,
    compute_digest,
    pack_state,
    unpack_state,
    verify_state,
)
from duckclust.streams.macro_clusters import estimate_outlier_scale
from duckclust.streams.summary_scaling import from_summary_units, require_finite_square, scale_features

MAX_K = 500  # A bucket's cost matrix has 6k by 16k values: 192 MB per thread at this limit.
SAMPLE_SIZE = 20_000  # Rows of a first batch that describe its clusters. They measure a rule to about 0.01.


def fit_model(call: Call) -> Job[Table]:
    k_range, seed = KRange.from_call(call, MAX_K), call.get_seed()
    objective = call.get_choice("objective", ["ssq", "median"])
    columns, new_rows = yield from scan_first_batch(call, partial(RowReader, seed=seed), partial(scan_batch, call))
    batch, statistics = SortedBatch(new_rows), new_rows.reducer
    # A median must equal a row, which the inverse of a logarithm would round.
    scale, columns = yield from fit_initial_scale(batch, columns, compresses_skew=objective == "ssq")
    header = {
        **statistics.resolve_vectors().to_json(),
        "scale": scale.to_json(),
        "settings": {**k_range._asdict(), "objective": objective, "seed": seed},
        "fitted_rows": statistics.complete_count,
        "missing_rows": statistics.missing_count,
        "buckets": 0,
        "next_cluster": 1,
    }
    hierarchy = _create_hierarchy(header)
    require_finite_square(scale, statistics.max_magnitude)
    sample_size = min(SAMPLE_SIZE, MAX_SAMPLE_VALUES // len(scale.offset))
    sampled_blocks, stride = [], math.ceil(statistics.complete_count / sample_size)

    def consume_block(rows: HashedRows) -> None:
        points = impute_sentinels(batch.reader.get_features(rows.points), columns.sentinels)
        weights = batch.reader.get_weights(rows.points)
        # The rows are in the order of their hashes, so this is a random sample.
        sampled_blocks.append(ClusterFeatures.from_points(points[::stride], weights[::stride]))
        hierarchy.add_points(points, weights)

    yield from batch.process_blocks(consume_block)
    state_blob = pack_state(new_rows.history, {})
    sample, is_summarized = ClusterFeatures.concatenate(sampled_blocks), call.arguments["is_summarized"]
    table = _build_model_table(header, columns, hierarchy, state_blob, None, sample, is_summarized)
    if statistics.complete_count >= k_range.min_k:  # A first batch with fewer rows is valid: more rows follow.
        k_range.require_distinct_rows(len(table["cluster"]))
    return table


def update_model(call: Call) -> Job[Table]:
    policy = cast(Policy, call.get_choice("repeats", ["auto", "skip", "absorb"]) if call.is_set("repeats") else "auto")
    if (model := read_model(call.payload, "stream")) is None:
        raise InputError("the model has no rows; pass the result of stream_fit")
    model = model.sort_by_precedence()
    obsolete_keys = ("format", "table", "batches", "witnesses", "precedence")
    header = {key: value for key, value in model.header.items() if key not in obsolete_keys}
    hierarchy = _restore_hierarchy(model)
    if "state" in header:
        blobs = model.get_column("state").drop_null().to_pylist() if find_name("state", model.rows.type.names) else []
        state_blob = verify_state(blobs[0] if len(blobs) == 1 else None, header["state"])
        history, arrays = unpack_state(state_blob)
    else:
        state_blob, (history, arrays) = None, migrate_stream_state(model.header, hierarchy)
    columns = StreamColumns.from_json(header, header["columns"], hierarchy.scale)
    reader = columns.create_reader(header, call)
    witnesses = arrays.get("witnesses", np.empty((0, 2), np.uint64))
    scan = scan_batch(call, reader, history, policy, "repeats", witness_hashes=witnesses[:, 0])
    if not call.row_count or not (new_rows := (yield from scan)):
        table = {name: model.get_column(name) for name in ("cluster", "n", "center", "retained", "model")}
        return table | copy_summaries(model) | {"state": build_first_row_column(state_blob, len(model.rows))}

    if policy != "absorb":
        reject_witnessed_rows(witnesses, new_rows.witnessed_hashes)
    statistics = new_rows.reducer
    tracker = ScaleTracker(hierarchy, columns, compresses_skew=hierarchy.is_squared)

    def consume_block(rows: HashedRows) -> None:
        points, weights = tracker.impute_points(reader.get_features(rows.points)), reader.get_weights(rows.points)
        tracker.adapt_scale(points, weights, statistics.max_magnitude)
        hierarchy.add_points(points, weights)

    if statistics.complete_count:
        yield from SortedBatch(new_rows).process_blocks(consume_block)
    header |= {
        "fitted_rows": header["fitted_rows"] + statistics.complete_count,
        "missing_rows": add_missing_count(header["missing_rows"], new_rows),
    }
    columns = add_missing_value_counts(tracker.columns, new_rows)
    return _build_model_table(header, columns, hierarchy, pack_state(new_rows.history, arrays), model)


def _read_k_range(settings: dict[str, Any]) -> KRange:
    """Format 1 stored no bounds."""
    k = settings["k"]
    return KRange(k, settings.get("min_k", k or 1), settings.get("max_k", k or DEFAULT_MAX_K))


def _create_hierarchy(header: dict[str, Any]) -> StreamHierarchy:
    settings, scale = header["settings"], Scale.from_json(header.get("summary_scale", header["scale"]))
    k, _, max_k = _read_k_range(settings)
    is_squared = settings["objective"] == "ssq"
    return StreamHierarchy(scale, is_squared, k, max_k, settings["seed"], bucket_count=header["buckets"])


def _restore_hierarchy(model: Model) -> StreamHierarchy:
    hierarchy, width = _create_hierarchy(model.header), model.header["width"]
    retained = to_float64_lists(model.get_column("retained").flatten()).values.reshape(-1, 2 + 2 * width)
    for level in range(int(retained[:, 0].max()) + 1):
        n, mean, scatter = np.split(retained[retained[:, 0] == level, 1:], [1, 1 + width], axis=1)
        hierarchy.levels.append(ClusterFeatures(n[:, 0].copy(), mean.copy(), scatter.copy()))
    return hierarchy


def _build_model_table(
    header: dict[str, Any],
    columns: StreamColumns,
    hierarchy: StreamHierarchy,
    state_blob: bytes,
    previous_model: Model | None,
    sample: ClusterFeatures | None = None,
    is_summarized: bool = True,
) -> Table:
    """Clusters the retained points. A cluster that matches one in `previous_model` keeps that cluster's id.

    The clusters are described by the rows of `sample`, or without it by the retained points.
    """
    k_range, seed = _read_k_range(header["settings"]), hierarchy.seed
    scale, [trimmed], is_noise = fit_final_scale(
        hierarchy.scale, columns.options, [hierarchy.get_features()], k_range.min_k, seed
    )
    retained, extremes = scale_features(scale, trimmed.inliers), scale_features(scale, trimmed.extremes)
    k, k_scores = select_cluster_count(scale, retained, k_range, seed)
    centers = from_summary_units(scale.log_units, hierarchy.compute_centers(trimmed.inliers, scale, k))
    scaled_centers = scale.transform(centers)  # The same rounding as in cluster_predict.
    counted = ClusterFeatures.concatenate([retained, extremes])
    labels = find_nearest_centers(counted.mean, scaled_centers)[0]
    sizes = np.bincount(labels, counted.n, len(centers)).round().astype(np.int64)

    cluster_ids = np.zeros(len(centers), np.int64)
    if previous_model is not None:
        new_indices, old_indices = _match_centers(scaled_centers, scale.transform(previous_model.get_matrix("center")))
        cluster_ids[new_indices] = previous_model.get_integers("cluster")[old_indices]
    unmatched = [index for index in argsort_descending(sizes) if not cluster_ids[index]]
    cluster_ids[unmatched] = header["next_cluster"] + np.arange(len(unmatched))
    order = np.argsort(cluster_ids)

    retained_rows = np.vstack(
        [np.column_stack([np.full(len(bucket.n), level), *bucket]) for level, bucket in enumerate(hierarchy.levels)]
    )
    header = header | {
        **columns.to_json(is_noise),
        **k_scores,
        "scale": scale.to_json(),
        "summary_scale": hierarchy.scale.to_json(),
        "buckets": hierarchy.bucket_count,
        "state": compute_digest(state_blob),
        "next_cluster": header["next_cluster"] + len(unmatched),
        "outliers": estimate_outlier_scale(retained, scaled_centers[labels[: len(retained.n)]]).to_json(),
    }
    is_first = np.arange(len(centers)) == 0
    table = {
        "cluster": cluster_ids[order],
        "n": sizes[order],
        "center": centers[order],
        "retained": build_list_array(to_arrow(retained_rows), is_first * len(retained_rows), is_first),
        "state": build_first_row_column(state_blob, len(centers)),
    }
    if sample is None:
        table |= summarize_features(header, centers[order], counted)
    elif is_summarized:
        table |= summarize_points(header, centers[order], sample.mean, sample.n)
    # Only an update needs the state, and verifies it.
    return build_model_table("stream", header, table, unchecked_columns=["state"])


def _match_centers(new_centers: Array, old_centers: Array) -> tuple[Array, Array]:
    """Returns the indices of the new and old centers in the matching with the least total squared distance."""
    return linear_sum_assignment(np.array([((old_centers - center) ** 2).sum(1) for center in new_centers]))
