"""The charts of a series model's clusters and unusual series."""

from typing import Any

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from duckclust.execution.call import find_name
from duckclust.plot.page.curves import MAX_CURVE_POINTS, build_chart, compute_point_limit
from duckclust.plot.page.model_queries import fetch_optional
from duckclust.plot.queries import LoadedModel, fetch_table
from duckclust.plot.sampling import UNUSUAL_ROW_COUNT, LabeledRows, Sample
from duckclust.plot.shapelets import read_series, read_series_panels
from duckclust.ushapelets.time_axis import SECOND, TimeAxis

ANOMALY_COUNT = 6  # Of the unusual series; the others differ as a whole.
MIN_ANOMALY_SCORE = 0.98  # Scores of ordinary series are uniform, so a lower one marks nothing visible.
MAX_CHANNELS = 3  # More charts would not fit on a card.
SAMPLED_SERIES_COUNT = 6  # Per cluster; more hide each other at a card's size.


def build_cluster_charts(
    connection: DuckDBPyConnection, sample: Sample, model: LoadedModel, clusters: list[int]
) -> dict[int, list[dict[str, Any]]]:
    """Returns the charts of each of `clusters`, which must have rows."""
    channels = sample.columns.features[:MAX_CHANNELS]
    panels = read_series_panels(connection, sample, model, clusters, channels, SAMPLED_SERIES_COUNT)
    point_limit = compute_point_limit(len(panels) * (SAMPLED_SERIES_COUNT + 2))
    charts: dict[int, list[dict[str, Any]]] = {cluster: [] for cluster in clusters}
    for (cluster, channel), panel in panels.items():
        windows = [(condition.start, condition.length) for condition in panel.conditions if condition.is_near]
        chart = build_chart([*panel.sampled, panel.prototype], windows, point_limit)
        charts[cluster].append({"channel": channel, "chart": chart})
    return charts


def find_unusual_series(
    cursor: DuckDBPyConnection, sample: Sample, model: LoadedModel
) -> tuple[LabeledRows, list[dict[str, Any]]]:
    """Returns the sampled series with the least usual windows, then those farthest from their cluster, with charts."""
    candidates = LabeledRows.concatenate([sample.unusual, sample.random])
    candidates = candidates.take(np.sort(np.unique(candidates.row_indices, return_index=True)[1]))
    query = "SELECT COLUMNS('(?i)^anomaly_')::VARCHAR FROM ushapelet_anomalies($source, $model)"
    anomalies, _ = fetch_optional(cursor, query, source=candidates.to_table(), model=model.table)
    scores = np.array([anomaly["anomaly_score"] for anomaly in anomalies], float)
    anomalous = [
        index
        for index in np.argsort(-scores, kind="stable")[:ANOMALY_COUNT].tolist()
        if scores[index] >= MIN_ANOMALY_SCORE
    ]
    indices = list(dict.fromkeys([*anomalous, *range(len(sample.unusual.clusters))]))[:UNUSUAL_ROW_COUNT]
    rows, records = candidates.take(np.array(indices, np.int64)), []
    for row, index in enumerate(indices):
        channels, windows, note = sample.columns.features[:MAX_CHANNELS], [], "far from its cluster"
        if index in anomalous:
            anomaly = anomalies[index]
            start, length = int(anomaly["anomaly_start"]), int(anomaly["anomaly_length"])
            channels, windows = [anomaly["anomaly_channel"]], [(start, length)]
            note = f"{length:,} unusual points from {anomaly.get('anomaly_time') or f'point {start:,}'}"
        charts = [
            {"channel": name, "chart": build_chart([read_series(rows, name)[row]], windows, MAX_CURVE_POINTS)}
            for name in channels
        ]
        records.append({"cluster": int(rows.clusters[row]), "note": note, "charts": charts})
    return rows, records


def format_step(cursor: DuckDBPyConnection, sample: Sample) -> str:
    """Returns the time between two points, if the source has an interval `step`, or else ""."""
    name = find_name("step", sample.columns.times)
    if not name or not pa.types.is_interval(sample.random.rows.field(name).type):
        return ""
    query = "SELECT epoch(step) AS seconds FROM query_table($source) WHERE seconds > 0"
    seconds = fetch_table(cursor, query, source=sample.random.to_table())["seconds"].to_pylist()
    axis = TimeAxis("calendar", np.zeros(len(seconds)), np.array(seconds) * SECOND)
    return axis.format_duration(np.ones(len(seconds))) if seconds else ""
