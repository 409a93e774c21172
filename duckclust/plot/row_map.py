"""A map of the rows, colored by cluster."""

from typing import NamedTuple

import numpy as np
from duckdb import DuckDBPyConnection
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from duckclust.core import Array
from duckclust.execution.call import find_name, format_names
from duckclust.plot.common import create_subplots, draw_circled_number, format_axis, get_cluster_color
from duckclust.plot.features import Feature, NumericFeature, read_features
from duckclust.plot.formatting import shorten_text
from duckclust.plot.projection import project_rows
from duckclust.plot.queries import TableInput, load_model
from duckclust.plot.sampling import Sample, sample_source

MAX_POINTS = 3000  # More points show sparser clusters, but overplot and draw more slowly.
MIN_CLUSTER_POINTS = 20  # A small cluster gets more than its share, so that it is visible.
MAX_LARGE_NUMBERS = 12  # More clusters get smaller numbers, which hide fewer points.
NUMBER_SPACING = 1.3  # In font sizes; circles this far apart overlap, but not their digits.
COMPACT_OFFSET = 1.8  # In font sizes: the radius of the circle plus that of the cluster.
MIN_LOG_RATIO = 30  # A range this wide almost always has two ticks.
POINTS_PER_INCH = 72
MARKERS = "os^Dv"  # Their count is coprime with that of the colors, so 45 clusters have distinct pairs.
MAX_TAIL_RATIO = 1.5  # An axis omits the points that are this many central ranges outside that range.


class RowMap(NamedTuple):
    x: NumericFeature
    y: NumericFeature  # Without a name if it is only jitter.
    clusters: Array
    is_projected: bool


def scatter(
    connection: DuckDBPyConnection, source: TableInput, model: TableInput, columns: list[str] | None = None
) -> Figure:
    """Plots a sample of `source` by cluster: in one or two numeric columns, or else in a projection of all."""
    loaded = load_model(connection, model)
    sample = sample_source(connection, source, loaded)
    features = read_features(connection, sample, loaded)
    row_map = build_row_map(sample, _select_features(features, columns) if columns else features)
    with create_subplots(1, 1, width=6.4, height=4.6) as (figure, grid):
        draw_row_map(grid[0, 0], row_map)
    return figure


def _select_features(features: list[Feature], columns: list[str]) -> list[Feature]:
    by_name = {feature.name: feature for feature in features}
    if unknown := [name for name in columns if not find_name(name, by_name)]:
        raise ValueError(f"the model has no column {format_names(unknown)}; it has {format_names(by_name)}")
    return [by_name[str(find_name(name, by_name))] for name in columns]


def build_row_map(sample: Sample, features: list[Feature]) -> RowMap:
    clusters = sample.random.clusters
    ranks = np.arange(len(clusters)) - np.searchsorted(clusters, clusters)
    cluster_sizes = np.array(list(sample.sizes.values()))[np.searchsorted(list(sample.sizes), clusters)]
    indices = np.flatnonzero(ranks < np.maximum(MAX_POINTS * cluster_sizes / sample.row_count, MIN_CLUSTER_POINTS))
    numeric = [each.take(indices) for each in features if isinstance(each, NumericFeature)]
    if is_projected := len(features) > 2 or len(numeric) < len(features):
        numeric = project_rows(features, sample.weights, clusters, indices)
    x, y, *_ = *numeric, NumericFeature("", np.random.default_rng(0).random(len(indices)))
    return RowMap(x, y, clusters[indices], is_projected)


def draw_row_map(axes: Axes, row_map: RowMap) -> None:
    x, y, clusters = row_map.x.values, row_map.y.values, row_map.clusters
    is_present, numbers = np.isfinite(x) & np.isfinite(y), np.unique(clusters).tolist()
    size = np.clip(12_000 / len(x), 7, 30)
    for cluster in numbers:
        is_member = is_present & (clusters == cluster)
        color, marker = get_cluster_color(cluster), MARKERS[max(cluster - 1, 0) % len(MARKERS)]
        points = axes.scatter(x[is_member], y[is_member], size, color, marker=marker, alpha=0.65, linewidths=0)
        points.set(label=f"cluster {cluster}" if cluster else "no cluster", rasterized=True)
    for name, feature in [("x", row_map.x), ("y", row_map.y)]:
        axis = getattr(axes, f"{name}axis")
        axis.set_label_text(shorten_text(feature.name, 48))
        if row_map.is_projected or not feature.name or not is_present.any():
            axis.set_ticks([])
            continue
        if _is_logarithmic(feature):
            threshold = 10 ** np.floor(np.log10(feature.log_unit))
            getattr(axes, f"set_{name}scale")("symlog", linthresh=threshold)
            axes.autoscale(axis=name)  # type: ignore[arg-type]
        elif limits := _find_limits(feature.values[is_present], clusters[is_present]):
            axes.set(**{f"{name}lim": limits})
        format_axis(axis, feature.is_temporal)
    _number_clusters(axes, x[is_present], y[is_present], clusters[is_present])


def _is_logarithmic(feature: NumericFeature) -> bool:
    """A logarithmic axis has a tick for each power of ten, so it needs a wider range than a logarithmic column."""
    return bool(feature.log_unit) and np.nanmax(np.abs(feature.values)) >= MIN_LOG_RATIO * feature.log_unit


def _number_clusters(axes: Axes, x: Array, y: Array, clusters: Array) -> None:
    """Numbers the clusters from the largest down, except where a number would hide an earlier one."""
    numbers, sizes = np.unique(clusters[clusters > 0], return_counts=True)
    font_size, positions = (10 if len(numbers) <= MAX_LARGE_NUMBERS else 7), np.empty((0, 2))
    axes.autoscale_view()  # The transform is stale until then.
    points = axes.transData.transform(np.column_stack([x, y])) * POINTS_PER_INCH / axes.figure.dpi
    for cluster in numbers[np.argsort(-sizes, kind="stable")].tolist():
        members = np.flatnonzero(clusters == cluster)
        index = members[_find_central_index(points[members])]
        # A number would hide a compact cluster, so it goes beside it, toward the middle of the axes.
        is_compact = np.quantile(np.linalg.norm(points[members] - points[index], axis=1), 0.8) < font_size
        offset = is_compact * np.copysign(COMPACT_OFFSET * font_size, points[:, 0].mean() - points[index, 0])
        position = np.add(points[index], [offset, 0])
        if (np.linalg.norm(positions - position, axis=1) >= NUMBER_SPACING * font_size).all():
            transform = axes.transData + ScaledTranslation(offset / POINTS_PER_INCH, 0, axes.figure.dpi_scale_trans)
            options = {"fontsize": font_size, "clip_on": True, "transform": transform}
            draw_circled_number(axes, cluster, get_cluster_color(cluster), x[index], y[index], **options)
            positions = np.vstack([positions, position])


def _find_central_index(points: Array) -> int:
    """Returns the point of the most central ranks. Unlike the mean, it lies within a cluster of any shape."""
    return int(np.abs(points.argsort(0).argsort(0) - len(points) / 2).sum(1).argmin())


def _find_limits(values: Array, clusters: Array) -> tuple[float, float] | None:
    """Returns axis limits that omit extreme values but no cluster's median, or None if there are no extreme values."""
    medians = [np.median(values[clusters == cluster]) for cluster in np.unique(clusters)]
    bounds = [*np.quantile(values, [0.01, 0.99]), *medians]
    margin = MAX_TAIL_RATIO * np.ptp(bounds)
    shown = values[(values >= min(bounds) - margin) & (values <= max(bounds) + margin)]
    if not margin or len(shown) == len(values):
        return None
    return shown.min() - np.ptp(shown) / 20, shown.max() + np.ptp(shown) / 20
