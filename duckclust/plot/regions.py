"""Plots of subspace boxes and cluster profiles."""

import math
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from duckclust.execution.quoting import quote_name
from duckclust.plot.common import (
    GRAY,
    MAX_SUBPLOTS,
    create_subplots,
    get_cluster_color,
    get_dimension_names,
)
from duckclust.plot.queries import TableInput, fetch_records, format_table_name, read_model_header

MAX_SCATTER_POINTS = 3000  # More points show sparser clusters, but overplot and draw more slowly.
MAX_PROFILE_BARS = 7  # Per cluster; the tick labels must fit the subplot height.
MAX_LABEL_LENGTH = 30  # Longer category values would take the width of the bars.


def boxes(connection: DuckDBPyConnection, source: TableInput, model: TableInput) -> Figure:
    """Plots each subspace cluster's boxes over a sample of `source`, in the cluster's two narrowest dimensions."""
    header = read_model_header(connection, model, "subspace", "mafia", "clique")
    clusters = fetch_records(
        connection, f"FROM query_table($model) ORDER BY cluster ASC LIMIT {MAX_SUBPLOTS}", model=model
    )
    features = ", ".join(f"{quote_name(name)}::DOUBLE{'[]' * header['is_list']}" for name in header["columns"])
    sample = fetch_records(
        connection,
        f"""SELECT {features if header["is_list"] else f"[{features}]"} AS _dc_point, clusters
            FROM cluster_regions($source, $model) WHERE len(_dc_point) = {int(header["width"])}
            ORDER BY hash(_dc_point) ASC, _dc_point ASC LIMIT {MAX_SCATTER_POINTS}""",
        source=source,
        model=model,
    )
    points, names = np.array([row["_dc_point"] for row in sample], float), get_dimension_names(header)
    points[~np.isfinite(points)] = np.nan
    minima, maxima = np.nanmin(points, 0), np.nanmax(points, 0)
    column_count = min(len(clusters), 4)
    row_count = math.ceil(len(clusters) / column_count)
    with create_subplots(row_count, column_count, width=3.4, height=3) as (figure, grid):
        for cluster, axes in zip(clusters, grid.flat, strict=False):
            dimensions = np.array(cluster["positions"]) - 1
            # A box spans the sample's range in the dimensions that it does not constrain.
            low, high = (np.tile(bound, (len(cluster["low"]), 1)) for bound in (minima, maxima))
            low[:, dimensions] = np.maximum(cluster["low"], minima[dimensions])
            high[:, dimensions] = np.minimum(cluster["high"], maxima[dimensions])
            relative_widths = (high.max(0) - low.min(0)) / np.maximum(maxima - minima, 1e-300)
            x, y = np.resize(np.argsort(relative_widths, kind="stable"), 2)
            is_member = np.array([cluster["cluster"] in (row["clusters"] or []) for row in sample])
            for mask, color in [(~is_member, GRAY), (is_member, get_cluster_color(cluster["cluster"]))]:
                axes.scatter(points[mask, x], points[mask, y], 3, color, linewidths=0)
            for corner, size in zip(low, high - low, strict=True):
                axes.add_patch(Rectangle((corner[x], corner[y]), size[x], size[y], fill=False, edgecolor="black"))
            title = f"Cluster {cluster['cluster']}: {cluster['n']:,} rows, {len(dimensions)} dimensions"
            axes.set(title=title, xlabel=names[x], ylabel=names[y])
        for axes in grid.flat[len(clusters) :]:
            axes.remove()
    return figure


def profile(connection: DuckDBPyConnection, labelled: TableInput, columns: list[str] | None = None) -> Figure:
    """Plots the rows of `cluster_profile` with the largest absolute scores, as one bar chart per cluster."""
    records = fetch_records(
        connection,
        f"""FROM cluster_profile($labelled, $columns) WHERE cluster IS NOT NULL
            QUALIFY row_number() OVER (
                PARTITION BY _dc_to_binary_key(cluster), cluster
                ORDER BY abs(score) DESC, encode(attr) ASC, encode(value) ASC
            ) <= {MAX_PROFILE_BARS}
            ORDER BY _dc_to_binary_key(cluster) ASC, cluster ASC, score DESC, encode(attr) ASC, encode(value) ASC""",
        labelled=labelled,
        columns=columns,
    )
    if not (clusters := [list(bars) for _, bars in groupby(records, itemgetter("cluster"))][:MAX_SUBPLOTS]):
        raise ValueError(f"no row of {format_table_name(labelled)} is in a cluster")
    column_count = min(len(clusters), 2)
    row_count = math.ceil(len(clusters) / column_count)
    with create_subplots(row_count, column_count, width=5.5, height=2.2, sharex=True) as (figure, grid):
        for index, (bars, axes) in enumerate(zip(clusters, grid.flat, strict=False)):
            axes.barh(range(len(bars)), [bar["score"] for bar in bars], color=get_cluster_color(index + 1))
            axes.set_yticks(range(len(bars)), list(map(_format_bar_label, bars)), parse_math=False)
            axes.set(title=f"Cluster {bars[0]['cluster']}: {bars[0]['n']:,} rows", ylim=(len(bars) - 0.4, -0.6))
            axes.axvline(0, color="black", linewidth=0.8)
        for axes in grid.flat[len(clusters) :]:
            axes.remove()
        figure.supxlabel("difference from the whole table, in standard deviations", fontsize="medium")
    return figure


def _format_bar_label(bar: dict[str, Any]) -> str:
    """Formats a row of `cluster_profile` as the cluster's mean or frequency, then the table's in parentheses."""
    if bar["value"] is None:
        return f"mean {bar['attr']}: {bar['in_cluster']:,.4g} ({bar['overall']:,.4g})"
    return f"{bar['attr']} is {bar['value'][:MAX_LABEL_LENGTH]}: {bar['in_cluster']:.0%} ({bar['overall']:.0%})"
