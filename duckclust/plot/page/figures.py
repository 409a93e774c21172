"""The page's matplotlib figures, as SVG images whose text cannot become markup."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from duckdb import DuckDBPyConnection
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from duckclust.features.reading import read_numbers
from duckclust.plot.centers import Timeline, draw_timeline, draw_trajectories, read_history, read_timeline
from duckclust.plot.common import STYLE, draw_circled_number, get_cluster_color, get_dimension_names
from duckclust.plot.features import Feature, NumericFeature
from duckclust.plot.formatting import format_count, format_share
from duckclust.plot.k_selection import draw_k_scores, read_k_scores
from duckclust.plot.queries import LoadedModel
from duckclust.plot.row_map import build_row_map, draw_row_map
from duckclust.plot.sampling import Sample

WIDTH_INCHES = 4.6  # Text is then 10 pixels high on a phone, and 15 in a desktop's column.
MAP_HEIGHT_INCHES, TIMELINE_HEIGHT_INCHES = 3.6, 2.4
RASTER_DPI = 220  # Of the map's points, which as vectors would triple the page's size.
PERIOD_COUNT, MIN_PERIOD_ROWS = 30, 100  # Of a timeline; with fewer rows its shares are noise.
MIN_NUMBERED_SHARE = 0.1  # A thinner band has no room for its number.
MAX_NAMED_CLUSTERS = 8  # In an image's alternative text, and on its lines.
_PAGE_STYLE = {
    "axes.edgecolor": "#aab2bf",
    "axes.labelcolor": "#47505e",
    "font.family": ["sans-serif"],
    "svg.fonttype": "none",  # The browser has fonts for scripts that matplotlib's lacks.
    "svg.hashsalt": "duckclust",  # Makes element ids repeatable.
    "xtick.color": "#5b6574",
    "ytick.color": "#5b6574",
}


class Image(NamedTuple):
    url: str
    alternative_text: str
    caption: str


@contextmanager
def use_page_style() -> Iterator[None]:
    """Replaces the user's matplotlib style, which may be dark or need LaTeX. Draw the page's figures within this."""
    with matplotlib.style.context(["default", STYLE, _PAGE_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


def _create_axes(height: float) -> Axes:
    return Figure(figsize=(WIDTH_INCHES, height), layout="constrained").add_subplot()


def _encode_image(axes: Axes, alternative_text: str, caption: str) -> Image:
    figure: Any = axes.figure
    figure.savefig(svg := io.BytesIO(), format="svg", dpi=RASTER_DPI, metadata={"Date": None, "Creator": None})
    return Image(f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}", alternative_text, caption)


def render_map(sample: Sample, features: list[Feature], noun: str) -> Image:
    draw_row_map(axes := _create_axes(MAP_HEIGHT_INCHES), row_map := build_row_map(sample, features))
    shown = format_count(len(row_map.clusters), noun)
    caption = f"A sample of {shown}." if len(row_map.clusters) < sample.row_count else f"All {shown}."
    if row_map.is_projected:
        caption += " Similar ones lie close together. The axes have no units, and clusters that overlap here may differ"
        caption += " in other directions."
    if 0 in row_map.clusters:
        caption += " Gray points are in no cluster."
    axis_names = " against ".join(filter(None, [row_map.y.name, row_map.x.name]))
    return _encode_image(axes, f"Scatter plot of {shown} by cluster: {axis_names}.", caption)


def render_k_scores(connection: DuckDBPyConnection, model: LoadedModel) -> Image | None:
    if "k_scores" not in model.header:
        return None
    draw_k_scores(axes := _create_axes(MAP_HEIGHT_INCHES), scores := read_k_scores(connection, model))
    selected = model.header["k_scores"]["selected"]
    caption = f"The fit scored k = {scores[0]['k']} to {scores[-1]['k']}, and selected {selected}."
    if selected == 1:
        caption += " It found no evidence of separate groups."
    return _encode_image(axes, f"Line chart of the score of each k. {caption}", caption)


def render_timelines(
    connection: DuckDBPyConnection, sample: Sample, model: LoadedModel, features: list[Feature]
) -> list[Image]:
    """Returns a stream model's shares, and its centers in `features`, over time. Other models have no images."""
    if model.header["algorithm"] not in ("clustream_horizon", "stream", "fuzzy"):
        return []
    numeric = [feature for feature in features if isinstance(feature, NumericFeature) and not feature.is_temporal]
    names = get_dimension_names(model.header)
    dimensions = {feature.name: names.index(feature.name) for feature in numeric}
    subplots = [_create_axes(TIMELINE_HEIGHT_INCHES) for _ in range(len(numeric) + 1)]
    if model.header["algorithm"] == "fuzzy":
        history = read_history(connection, model.table)
        return _render_trajectories(subplots, history, dimensions) if any(each["cycle"] for each in history) else []
    if model.snapshots:
        timeline, axis_name = read_timeline(connection, model.snapshots, model.table, model.header), "time"
        timeline = timeline.merge_periods(PERIOD_COUNT)
    else:
        timeline, axis_name = _bin_sample(sample, numeric)
        dimensions = {name: index for index, name in enumerate(dimensions)}
    draw_timeline(subplots, timeline, dimensions)
    for axes in subplots:
        axes.set_xlabel(axis_name)
    summary = _number_bands(subplots[0], timeline)
    for axes, dimension in zip(subplots[1:], dimensions.values(), strict=True):
        _number_lines(axes, timeline, dimension)
    return [
        _encode_image(
            subplots[0], f"Stacked chart of shares by {axis_name}. {summary}", "Each cluster's share of the rows."
        ),
        *(
            _encode_image(axes, f"Step chart of each cluster's mean {name}.", f"Each cluster's mean {name}.")
            for name, axes in zip(dimensions, subplots[1:], strict=True)
        ),
    ]


def _render_trajectories(
    subplots: list[Axes], history: list[dict[str, Any]], dimensions: dict[str, int]
) -> list[Image]:
    draw_trajectories(subplots, history, dimensions)
    captions = [f"Each cluster's center in {name}, by update." for name in dimensions]
    captions.append("New rows in each update. A circle marks a new cluster, and a cross an eliminated one.")
    for axes in subplots:
        axes.set_xlabel("update")
    return [_encode_image(axes, f"Line chart. {text}", text) for axes, text in zip(subplots, captions, strict=True)]


def _bin_sample(sample: Sample, features: list[NumericFeature]) -> tuple[Timeline, str]:
    """Divides the sample into periods of the source's time column, or else of its row order. Also names that axis."""
    name, rows = next(iter(sample.columns.times), None), sample.random
    times = read_numbers(rows.rows.field(name)) if name else np.empty(0)
    if not (is_temporal := bool(np.isfinite(times).any())):
        name, times = "row number", rows.row_indices + 1.0
    is_present = np.isfinite(times)
    edges = np.histogram_bin_edges(
        times[is_present], int(np.clip(is_present.sum() // MIN_PERIOD_ROWS, 1, PERIOD_COUNT))
    )
    points = np.array([feature.values for feature in features]).reshape(-1, len(times)).T
    columns = np.searchsorted(edges[1:-1], times, "right"), rows.clusters, sample.weights, points
    return Timeline(edges, is_temporal, *(column[is_present] for column in columns)), str(name)


def _number_bands(axes: Axes, timeline: Timeline) -> str:
    """Numbers each band in the middle of its thick part, and returns the first and last shares as text."""
    edges, baseline, changes = timeline.period_edges, np.zeros(1), []
    for cluster, shares in timeline.compute_shares().items():
        if cluster and shares.max() >= MIN_NUMBERED_SHARE:
            widths = (np.diff(edges) * (shares >= 0.8 * shares.max())).cumsum()
            index = np.searchsorted(widths, widths[-1] / 2)
            x, y = edges[index : index + 2].mean(), (baseline + shares / 2)[index]
            draw_circled_number(axes, cluster, get_cluster_color(cluster), x, y, fontsize=9)
            changes.append(f"Cluster {cluster} goes from {format_share(shares[0])} to {format_share(shares[-1])}.")
        baseline = baseline + shares
    return " ".join(changes[:MAX_NAMED_CLUSTERS])


def _number_lines(axes: Axes, timeline: Timeline, dimension: int) -> None:
    """Numbers each cluster's line at a different time, so that the numbers of near lines do not overlap."""
    if len(clusters := np.setdiff1d(timeline.clusters, 0).tolist()) > MAX_NAMED_CLUSTERS:
        return
    for rank, cluster in enumerate(clusters, 1):
        if len(periods := np.flatnonzero(np.isfinite(means := timeline.compute_means(cluster, dimension)))):
            index = periods[len(periods) * rank // (len(clusters) + 1)]
            x = timeline.period_edges[index : index + 2].mean()
            draw_circled_number(axes, cluster, get_cluster_color(cluster), x, means[index], fontsize=8)
