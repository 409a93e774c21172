"""The jobs behind `clustream_micro`, `clustream_horizon` and `clustream_evolution`."""

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_arrow
from duckclust.core import InputError
from duckclust.core.cluster_features import ClusterFeatures
from duckclust.core.kmeans import argsort_descending
from duckclust.core.scaling import Scale
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, MapperRequest, Table
from duckclust.features.k_range import KRange
from duckclust.models.storage import build_model_table
from duckclust.models.summaries import summarize_features
from duckclust.streams.extreme_rows import count_extreme_rows
from duckclust.streams.jobs.cluster_count import select_cluster_count, select_component_count
from duckclust.streams.jobs.final_scale import fit_final_scale
from duckclust.streams.jobs.snapshots import SnapshotReader, to_feature_columns
from duckclust.streams.jobs.time_conversion import format_tick_starts, read_duration_argument, read_time_argument
from duckclust.streams.macro_clusters import (
    compare_windows,
    compute_macro_labels,
    compute_rms_radii,
    compute_shifts,
    estimate_outlier_scale,
    match_earlier_entries,
)
from duckclust.streams.periods import PeriodEntries
from duckclust.streams.summary_scaling import compress_features, from_summary_units, scale_features
from duckclust.streams.windows import Window

DEFAULT_TOLERANCE = 0.25  # Twice the default frame's maximum error, so that recent `as_of` values usually pass too.
MAX_K = 1000  # Bounds the time of k-means. At the maximum q, it leaves 5 micro-clusters per cluster.


class _HorizonRequest(MapperRequest):
    """The windows of a query. As a row mapper it returns their time range, so that SQL sends only those periods."""

    def __init__(self, call: Call) -> None:
        self.snapshots = SnapshotReader(call.arguments["metadata"])
        self.scale, timeline = self.snapshots.scale, self.snapshots.timeline
        time_type = self.snapshots.time_grid.time_type
        horizon = read_duration_argument(call, "horizon", time_type)
        tolerance = max(DEFAULT_TOLERANCE, self.snapshots.frame.max_relative_error)
        if call.is_set("tolerance"):
            tolerance = call.get_number("tolerance", minimum=0)
        is_comparison = "before" in call.arguments
        if (as_of := read_time_argument(call, "after" if is_comparison else "as_of", time_type)) is None:
            as_of = timeline.get_default_as_of(horizon)
        self.windows = [timeline.find_window(horizon, as_of, tolerance)]
        if is_comparison:
            if horizon is None:
                raise InputError(
                    "horizon is required; pass the length of both windows, as in horizon := INTERVAL 1 DAY"
                )
            if (before := read_time_argument(call, "before", time_type)) is None:
                before = timeline.time_grid.get_tick_start(self.windows[0].start)
            elif before >= as_of:
                raise InputError(f"before must be earlier than after, which is {time_type.format_time(as_of)}")
            self.windows.insert(0, timeline.find_window(horizon, before, tolerance))
        self.extent = Window(min(window.start for window in self.windows), max(window.end for window in self.windows))

    def __call__(self, rows: pa.Array) -> Table:
        return self.build_window_columns(self.extent, len(rows))

    def fetch_entries(self) -> Job[list[PeriodEntries]]:
        """Receives and verifies the rows in `extent`. Returns the entries of each of `windows`."""
        entries = self.snapshots.to_entries(self.snapshots.verify_rows((yield self), self.extent))
        return [entries.select_rows(slice(*np.searchsorted(entries.start, window))) for window in self.windows]

    def fetch_features(self) -> Job[list[ClusterFeatures]]:
        """Returns the features of each of `windows`, in the summary units of `scale`."""
        log_units = self.scale.log_units - self.snapshots.stored_log_units
        return [compress_features(log_units, entries.features) for entries in (yield from self.fetch_entries())]

    def build_window_columns(self, window: Window, row_count: int, prefix: str = "window") -> Table:
        texts = format_tick_starts(self.snapshots.time_grid, np.repeat(window, row_count))
        return {f"{prefix}_start": texts[:row_count], f"{prefix}_end": texts[row_count:]}


def _build_cluster_columns(scale: Scale, features: ClusterFeatures) -> Table:
    return {
        "n": features.n.astype(np.int64),
        "center": from_summary_units(scale.log_units, features.mean[:, :-1]),
        "radius": compute_rms_radii(scale_features(scale, features)),
    }


def query_micro_clusters(call: Call) -> Job[Table | None]:
    request = _HorizonRequest(call)
    [entries] = yield from request.fetch_entries()
    if not len(entries.ids):
        return None
    ids, groups = np.unique(entries.ids, return_inverse=True)
    features = entries.features.sum_by_group(groups, len(ids))
    feature_columns = to_feature_columns(request.snapshots.stored_log_units, features)
    return {"micro_id": ids, **feature_columns, **request.build_window_columns(request.windows[0], len(ids))}


def cluster_horizon(call: Call) -> Job[Table | None]:
    request, k_range, seed = _HorizonRequest(call), KRange.from_call(call, MAX_K), call.get_seed()
    columns = request.snapshots.columns
    if call.is_set("missing"):
        columns = columns._replace(missing=call.get_choice("missing", ["use", "skip"]))
    [features] = yield from request.fetch_features()
    if not len(features.n):
        return None
    scale, [trimmed], is_noise = fit_final_scale(request.scale, columns.options, [features], k_range.min_k, seed)
    scaled_entries = scale_features(scale, trimmed.inliers)
    k, k_scores = select_cluster_count(scale, scaled_entries, k_range, seed)
    labels = compute_macro_labels(scaled_entries, k, seed)
    cluster_count = int(labels.max()) + 1
    clusters = count_extreme_rows(scale, trimmed.inliers.sum_by_group(labels, cluster_count), trimmed.extremes)
    scaled_centers = scale_features(scale, clusters).mean
    header = {
        **{key: request.snapshots.header[key] for key in ("columns", "is_list", "width")},
        **columns.to_json(is_noise),
        **k_scores,
        "scale": scale.to_json(),
        "fitted_rows": int(clusters.n.sum()),
        "settings": {"k": cluster_count, "seed": seed, "horizon": call.arguments["horizon"]["text"]},
        "outliers": estimate_outlier_scale(scaled_entries, scaled_centers[labels]).to_json(),
    }
    window_columns = request.build_window_columns(request.windows[0], cluster_count)
    cluster_columns = _build_cluster_columns(scale, clusters.take(argsort_descending(clusters.n)))
    table = {"cluster": np.arange(1, cluster_count + 1), **cluster_columns, **window_columns}
    table |= summarize_features(header, table["center"], scaled_entries)
    return build_model_table("clustream_horizon", header, table, unchecked_columns=list(window_columns))


def compare_horizons(call: Call) -> Job[Table | None]:
    request, k_range, seed = _HorizonRequest(call), KRange.from_call(call, MAX_K), call.get_seed()
    windows = yield from request.fetch_features()
    scale, (before, after), _ = fit_final_scale(request.scale, request.snapshots.columns.options, windows, 1, seed)
    scaled_before, scaled_after = scale_features(scale, before.inliers), scale_features(scale, after.inliers)
    old, new = (
        compare_windows(entries, other, select_component_count(scale, entries, k_range, seed), k_range.max_k, seed)
        for entries, other in ((scaled_before, scaled_after), (scaled_after, scaled_before))
    )
    counts = {
        "added": new.unshared_count,
        "deleted": old.unshared_count,
        "retained": new.cluster_count - new.unshared_count,
    }
    if not (row_count := sum(counts.values())):
        return None
    changes = np.repeat(list(counts), list(counts.values()))
    is_deleted = changes == "deleted"

    # Both windows are summed by output row. A row has n = 0 in a window that lacks its cluster.
    new_rows, matches = np.flatnonzero(~is_deleted), match_earlier_entries(scaled_before, old, scaled_after, new)
    later = count_extreme_rows(scale, after.inliers.sum_by_group(new_rows[new.labels], row_count), after.extremes)
    in_deleted, in_retained = old.labels < old.unshared_count, matches >= new.unshared_count
    earlier_entries = ClusterFeatures.concatenate([before.inliers.take(in_deleted), before.inliers.take(in_retained)])
    earlier_rows = np.append(np.flatnonzero(is_deleted)[old.labels[in_deleted]], new_rows[matches[in_retained]])
    earlier = count_extreme_rows(scale, earlier_entries.sum_by_group(earlier_rows, row_count), before.extremes)
    has_earlier = earlier.n > 0
    reported = ClusterFeatures.concatenate([later, earlier]).take(np.arange(row_count) + is_deleted * row_count)
    return {
        "change": changes.tolist(),
        "cluster": np.concatenate([np.arange(1, count + 1) for count in counts.values()]),
        **_build_cluster_columns(scale, reported),
        **request.build_window_columns(request.windows[0], row_count, "before"),
        **request.build_window_columns(request.windows[1], row_count, "after"),
        "n_before": to_arrow(earlier.n.astype(np.int64), has_earlier),
        "share": to_arrow(later.n / max(after.row_count, 1), ~is_deleted),
        "share_before": to_arrow(earlier.n / max(before.row_count, 1), has_earlier),
        "center_before": to_arrow(from_summary_units(scale.log_units, earlier.mean[:, :-1]), has_earlier),
        "shift": compute_shifts(scale_features(scale, earlier), scale_features(scale, later)),
    }
