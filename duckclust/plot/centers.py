"""Plots of cluster sizes and centers over time."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from duckclust.arrow.conversion import normalize_array, to_float64, to_float64_lists
from duckclust.core import Array
from duckclust.execution.quoting import quote_name
from duckclust.features.reading import read_numbers
from duckclust.plot.common import create_subplots, format_axis, get_cluster_color, select_dimensions
from duckclust.plot.formatting import shorten_text
from duckclust.plot.queries import TableInput, fetch_records, fetch_table, read_column_types, read_model_header

# Each dimension adds a subplot row, so the defaults bound the figure height.
DEFAULT_STREAM_DIMENSIONS = 3
DEFAULT_TRAJECTORY_DIMENSIONS = 4
MAX_AXIS_LABEL_LENGTH = 28  # Fits the height of a subplot.


class Timeline(NamedTuple):
    """Weighted points, each in one cluster and one period."""

    period_edges: Array
    is_temporal: bool  # Whether the edges are days since 1970.
    period_indices: Array
    clusters: Array
    weights: Array
    points: Array

    def merge_periods(self, max_count: int) -> Timeline:
        """Merges the periods that start in the same one of `max_count` equal intervals."""
        edges = self.period_edges
        intervals = ((edges[:-1] - edges[0]) / np.ptp(edges) * max_count).astype(int)
        _, first_periods, merged_indices = np.unique(intervals, return_index=True, return_inverse=True)
        return self._replace(
            period_edges=edges[[*first_periods, -1]], period_indices=merged_indices[self.period_indices]
        )

    def sum_by_period(self, cluster: int, values: Array | float = 1.0) -> Array:
        """Returns the weighted sum of a cluster's `values` in each period, without NaNs."""
        terms = np.nan_to_num(self.weights * values) * (self.clusters == cluster)
        return np.bincount(self.period_indices, terms, len(self.period_edges) - 1)

    def compute_shares(self) -> dict[int, Array]:
        totals = np.bincount(self.period_indices, self.weights, len(self.period_edges) - 1).clip(1e-9)
        return {cluster: self.sum_by_period(cluster) / totals for cluster in np.unique(self.clusters).tolist()}

    def compute_means(self, cluster: int, dimension: int) -> Array:
        counts = self.sum_by_period(cluster, np.isfinite(self.points[:, dimension]))
        return self.sum_by_period(cluster, self.points[:, dimension]) / np.where(counts, counts, np.nan)


def stream(
    connection: DuckDBPyConnection, snapshots: TableInput, k: int | None = None, columns: list[str] | None = None
) -> Figure:
    """Plots each cluster's fraction of the rows, and its center, in every period of a CluStream snapshot table."""
    header = read_model_header(connection, snapshots, "clustream")
    dimensions = select_dimensions(header, columns, DEFAULT_STREAM_DIMENSIONS)
    horizon = fetch_table(connection, "FROM clustream_horizon($snapshots, k := $k)", snapshots=snapshots, k=k)
    timeline = read_timeline(connection, snapshots, horizon, header)
    with create_subplots(1 + len(dimensions), 1, width=8, height=1.7, sharex=True) as (figure, grid):
        draw_timeline(grid[:, 0], timeline, dimensions)
        figure.legend(loc="outside upper center", ncols=6)
    return figure


def read_timeline(
    connection: DuckDBPyConnection, snapshots: TableInput, horizon: pa.Table, header: dict[str, Any]
) -> Timeline:
    """Returns the micro-clusters of all periods, labeled by the model `horizon`."""
    # Micro-cluster centers take the source's column names, so that cluster_predict can label them.
    features = ", ".join(
        f"center{'' if header['is_list'] else f'[{index + 1}]'} AS {quote_name(name)}"
        for index, name in enumerate(header["columns"])
    )
    is_duration = read_column_types(connection, snapshots).get("period_start") in ("TIME", "TIME_NS", "INTERVAL")
    to_number = "epoch" if is_duration else ""
    table = fetch_table(
        connection,
        f"""WITH _dc_micros AS (SELECT _dc_micro, {features} FROM query_table($snapshots) _dc_micro WHERE n > 0)
            SELECT {to_number}(_dc_micro.period_start), {to_number}(_dc_micro.period_end), _dc_micro.n,
                   _dc_micro.center, coalesce(cluster, 0)
            FROM cluster_predict('_dc_micros', $model)""",
        snapshots=snapshots,
        model=horizon,
    )
    starts, ends, counts, centers, clusters = map(normalize_array, table.columns)
    edges = np.union1d(read_numbers(starts), read_numbers(ends))
    return Timeline(
        edges,
        pa.types.is_temporal(starts.type),
        np.searchsorted(edges, read_numbers(starts)).clip(max=len(edges) - 2),
        to_float64(clusters).astype(np.int64),
        to_float64(counts),
        to_float64_lists(centers).values.reshape(len(table), -1),
    )


def draw_timeline(subplots: Sequence[Axes], timeline: Timeline, dimensions: dict[str, int]) -> None:
    """Draws the clusters' stacked shares on the first subplot, and their means in one dimension on each other."""
    edges, baseline = timeline.period_edges, np.zeros(len(timeline.period_edges) - 1)
    for cluster, shares in timeline.compute_shares().items():
        color, label = get_cluster_color(cluster), f"cluster {cluster}" if cluster else "no cluster"
        subplots[0].stairs(baseline + shares, edges, baseline=baseline, fill=True, color=color, label=label)
        baseline = baseline + shares
        for dimension, axes in zip(dimensions.values(), subplots[1:], strict=True):
            axes.stairs(timeline.compute_means(cluster, dimension), edges, baseline=None, linewidth=2, color=color)
    for name, axes in zip(["fraction of rows", *dimensions], subplots, strict=True):
        axes.set(ylabel=shorten_text(name, MAX_AXIS_LABEL_LENGTH), xlim=(edges[0], edges[-1]))
        format_axis(axes.xaxis, timeline.is_temporal)
    subplots[0].set_ylim(0, 1)
    subplots[0].yaxis.set_major_formatter(PercentFormatter(1))


def trajectories(connection: DuckDBPyConnection, model: TableInput, columns: list[str] | None = None) -> Figure:
    """Plots each fuzzy class's center and new row count by cycle. A circle marks creation, a cross elimination."""
    header = read_model_header(connection, model, "fuzzy")
    dimensions = select_dimensions(header, columns, DEFAULT_TRAJECTORY_DIMENSIONS)
    history = read_history(connection, model)
    with create_subplots(len(dimensions) + 1, 1, width=8, height=1.7, sharex=True) as (figure, grid):
        draw_trajectories(grid[:, 0], history, dimensions)
        grid[-1, 0].set_xlabel("cycle")
        figure.legend(loc="outside upper center", ncols=6)
    return figure


def read_history(connection: DuckDBPyConnection, model: TableInput) -> list[dict[str, Any]]:
    return fetch_records(connection, "FROM fuzzy_history($model) ORDER BY cluster ASC, cycle ASC", model=model)


def draw_trajectories(subplots: Sequence[Axes], history: list[dict[str, Any]], dimensions: dict[str, int]) -> None:
    """Draws one dimension of the centers on each subplot, and the new row counts on the last."""
    for cluster, group in groupby(history, itemgetter("cluster")):
        records, color = list(group), get_cluster_color(cluster)
        cycles = [record["cycle"] for record in records]
        lines = [[record["center"][index] for record in records] for index in dimensions.values()]
        lines.append([record["n_new"] for record in records])
        for line, axes in zip(lines, subplots, strict=True):
            axes.plot(cycles, line, color=color, marker=".", label=f"class {cluster}" if axes is subplots[0] else None)
            axes.plot(cycles[0], line[0], "o", color=color, markerfacecolor="white")
            if records[-1]["event"] == "eliminated":
                axes.plot(cycles[-1], line[-1], "X", color=color, markersize=9)
    for name, axes in zip([*dimensions, "new rows"], subplots, strict=True):
        axes.set_ylabel(shorten_text(name, MAX_AXIS_LABEL_LENGTH))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
