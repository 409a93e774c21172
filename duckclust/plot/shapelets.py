"""Plots of time series and shapelets."""

from typing import Any, NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from duckclust.arrow.conversion import to_float64_lists
from duckclust.core import Array
from duckclust.execution.call import find_name
from duckclust.plot.common import GRAY, MAX_SUBPLOTS, create_subplots, draw_circled_number, get_cluster_color
from duckclust.plot.queries import LoadedModel, TableInput, fetch_records, format_table_name, load_model
from duckclust.plot.sampling import LabeledRows, Sample, sample_source

BINS_PER_UNIT_DISTANCE = 40  # sdist is at most 2, so the histogram has at most about 80 bins.


class Condition(NamedTuple):
    """A condition of a cluster's rule that its prototype satisfies."""

    number: int
    is_near: bool
    start: int  # Of the shapelet's best match, from 1.
    length: int


class SeriesPanel(NamedTuple):
    """One channel of one cluster, in the source's units."""

    sampled: list[Array]
    prototype: Array
    conditions: list[Condition]


def series(connection: DuckDBPyConnection, source: TableInput, model: TableInput, per_cluster: int = 12) -> Figure:
    """Plots `per_cluster` series of each cluster and its prototype, on which it marks the rule's shapelets."""
    loaded = load_model(connection, model, "ushapelet")
    sample = sample_source(connection, source, loaded, max(per_cluster, 1))
    if not (clusters := [cluster for cluster in loaded.cluster_numbers if sample.sizes[cluster]][:MAX_SUBPLOTS]):
        raise ValueError(f"no series of {format_table_name(source)} is in a cluster")
    channels = sample.columns.features
    panels = read_series_panels(connection, sample, loaded, clusters, channels, per_cluster)
    width = 8 / len(channels) ** 0.5
    with create_subplots(len(clusters), len(channels), width=width, height=1.5, sharex="col") as (figure, grid):
        for ((cluster, channel), panel), axes in zip(panels.items(), grid.flat, strict=True):
            _draw_panel(axes, panel, cluster)
            name = f"Cluster {cluster}" + f", {channel}" * (len(channels) > 1)
            rule = ", ".join(
                f"{'has' if each.is_near else 'lacks'} shapelet {each.number}" for each in panel.conditions
            )
            axes.set(title=f"{name} ({sample.sizes[cluster]:,} series)  {rule}", yticks=[])
        figure.supxlabel("position", fontsize="medium")
    return figure


def read_series_panels(
    connection: DuckDBPyConnection,
    sample: Sample,
    model: LoadedModel,
    clusters: list[int],
    channels: list[str],
    per_cluster: int,
) -> dict[tuple[int, str], SeriesPanel]:
    """Returns a panel for each channel of each of `clusters`, which must have rows."""
    has_prototypes, panels = "prototype" in model.table.column_names, {}
    records = model.table.select(["cluster", "shapelets", *["prototype"] * has_prototypes]).to_pylist()
    by_cluster = {record["cluster"]: record for record in records}
    for cluster in clusters:
        for channel in channels:
            if has_prototypes:
                prototype = np.array(by_cluster[cluster]["prototype"][sample.columns.features.index(channel)], float)
            else:  # Format 1 stores no series, so the one nearest to the center represents the cluster.
                [prototype] = read_series(sample.typical.take_cluster(cluster, 1), channel)
            conditions = [each for each in by_cluster[cluster]["shapelets"] if find_name(each["channel"], [channel])]
            sampled = read_series(sample.random.take_cluster(cluster, per_cluster), channel)
            panels[cluster, channel] = SeriesPanel(
                sampled, prototype, _match_conditions(connection, conditions, prototype)
            )
    return panels


def read_series(rows: LabeledRows, channel: str) -> list[Array]:
    return to_float64_lists(rows.rows.field(channel)).to_rows()


def _match_conditions(
    connection: DuckDBPyConnection, conditions: list[dict[str, Any]], values: Array
) -> list[Condition]:
    matches = fetch_records(
        connection,
        "SELECT unnest(sdist_match(shapelet, $series::DOUBLE[])) FROM unnest($windows::DOUBLE[][]) _(shapelet)",
        windows=[condition["shapelet"] for condition in conditions],
        series=values.tolist(),
    )
    return [
        Condition(condition["number"], condition["is_near"], match["start"], len(condition["shapelet"]))
        for condition, match in zip(conditions, matches, strict=True)
        if match["start"] and (match["distance"] < condition["threshold"]) == condition["is_near"]
    ]


def _draw_panel(axes: Axes, panel: SeriesPanel, cluster: int) -> None:
    color = get_cluster_color(cluster)
    for values in panel.sampled:
        _plot_values(axes, z_normalize(values), color=GRAY, linewidth=0.5)
    _plot_values(axes, prototype := z_normalize(panel.prototype), color=color, linewidth=1.2)
    for number, is_near, start, length in panel.conditions:
        if is_near:
            axes.axvspan(start, start + length - 1, color=color, alpha=0.1, linewidth=0)
            window = prototype[start - 1 :][:length]
            _plot_values(axes, window, start, color=color, linewidth=3, solid_capstyle="round")
            draw_circled_number(axes, number, color, start, 0.85, transform=axes.get_xaxis_transform())


def shapelet(connection: DuckDBPyConnection, source: TableInput, shapelets: TableInput, rank: int = 1) -> Figure:
    """Plots one row of `rls_ushapelets`, and a histogram of its distances to `source`, split at its threshold."""
    selected_cte = "WITH _dc_selected AS (FROM query_table($shapelets) WHERE rank = $rank)"
    if not (records := fetch_records(connection, f"{selected_cte} FROM _dc_selected", shapelets=shapelets, rank=rank)):
        raise ValueError(f"{format_table_name(shapelets)} has no shapelet of rank {rank}")
    threshold, bin_width = records[0]["threshold"], 1 / BINS_PER_UNIT_DISTANCE
    histogram = fetch_records(
        connection,
        f"""{selected_cte} SELECT floor((distances[1] - $threshold) * {BINS_PER_UNIT_DISTANCE}) AS bin, count(*) AS n
            FROM ushapelet_distances($source, '_dc_selected') WHERE distances[1] IS NOT NULL GROUP BY bin""",
        source=source,
        shapelets=shapelets,
        rank=rank,
        threshold=threshold,
    )
    with create_subplots(1, 2, width=4.5, height=2.6, width_ratios=[2, 3]) as (figure, grid):
        [[shapelet_axes, histogram_axes]] = grid
        _plot_values(shapelet_axes, np.array(records[0]["shapelet"]), color=get_cluster_color(1), linewidth=2)
        shapelet_axes.set(title=f"Shapelet {rank}", xlabel="position")
        for side, color, is_near in [("near", get_cluster_color(1), True), ("far", GRAY, False)]:
            bins, counts = (
                np.array([bar[name] for bar in histogram if (bar["bin"] < 0) == is_near]) for name in ("bin", "n")
            )
            label = f"{counts.sum():,.0f} {side}"
            histogram_axes.bar(threshold + bins * bin_width, counts, bin_width, align="edge", color=color, label=label)
        histogram_axes.axvline(
            threshold, color="black", linestyle="--", linewidth=1, label=f"threshold {threshold:.3g}"
        )
        histogram_axes.set(title="Distances to the shapelet", xlabel="sdist", ylabel="series")
        histogram_axes.legend()
    return figure


def z_normalize(values: Array) -> Array:
    """Returns `values` with mean 0 and standard deviation 1, as sdist compares them. Missing values become NaN."""
    masked = np.ma.masked_invalid(values)
    return ((masked - masked.mean()) / (masked.std() or 1)).filled(np.nan) if masked.count() else masked.filled(np.nan)


def _plot_values(axes: Axes, values: Array, start: int = 1, **style: Any) -> None:
    """Plots `values` at consecutive positions from `start`. Positions are 1-based, as in SQL."""
    axes.plot(np.arange(start, start + len(values)), values, **style)
