"""Series as SVG paths for the page. A matplotlib figure for each of 40 clusters would take seconds."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.plot.shapelets import z_normalize

WIDTH, HEIGHT = 1000, 200  # Of the view box; coordinates are integers.
MAX_CURVE_POINTS = 500  # About the pixel width of a card.
MAX_PAGE_POINTS = 100_000  # At 8 bytes each, under half of the page's 2 MB.


class Chart(NamedTuple):
    paths: list[str]  # One for each curve.
    spans: list[tuple[float, float]]  # The start and width of each window, as fractions of the chart's width.
    length: int


def compute_point_limit(curve_count: int) -> int:
    return min(MAX_CURVE_POINTS, MAX_PAGE_POINTS // max(curve_count, 1))


def build_chart(curves: list[Array], windows: list[tuple[int, int]], point_limit: int) -> Chart:
    """Z-normalizes `curves`, and scales them to one view box. Each window is a start, counted from 1, and a length."""
    curves = list(map(z_normalize, curves))
    length, values = max(map(len, curves)), np.concatenate(curves)
    low, high = np.nanmin(values, initial=0), np.nanmax(values, initial=0)
    last_index, paths = max(length - 1, 1), []
    for curve in curves:
        indices = _select_extremes(curve, point_limit)
        heights = (high - curve[indices]) / ((high - low) or 1) * HEIGHT
        paths.append(_format_path(indices / last_index * WIDTH, heights))
    return Chart(paths, [((start - 1) / last_index, (size - 1) / last_index) for start, size in windows], length)


def _select_extremes(values: Array, point_limit: int) -> Array:
    """Returns the indices of the minimum and maximum of each bucket, so that downsampling keeps spikes."""
    if len(values) <= point_limit:
        return np.arange(len(values))
    bucket_size = -(-len(values) // (point_limit // 2))
    buckets = np.pad(values, (0, -len(values) % bucket_size), constant_values=np.nan).reshape(-1, bucket_size)
    offsets = [np.nan_to_num(sign * buckets, nan=np.inf).argmin(1) for sign in (1, -1)]
    return np.unique(np.arange(len(buckets)) * bucket_size + offsets)


def _format_path(x: Array, y: Array) -> str:
    """Returns path data with a gap at each NaN."""
    is_present = ~np.isnan(y)
    is_start = is_present & ~np.append(False, is_present[:-1])
    return "".join(
        f"{'M' if starts else ' '}{point_x:.0f},{point_y:.0f}"
        for starts, point_x, point_y in zip(*(each[is_present].tolist() for each in (is_start, x, y)), strict=True)
    )
