"""Figure setup and colors for all plots."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from duckclust.execution.call import find_name
from duckclust.models.formatting import format_time
from duckclust.plot.formatting import format_rounded

GRAY = "#bfbfbf"  # Light, so that background data does not compete with the cluster colors.
INK = "#1c2430"
# Okabe and Ito's palette without its yellow and black, then three colors of Tol's muted one. Both are color-blind safe.
CLUSTER_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#999933", "#882255")
MAX_SUBPLOTS = 24  # Bounds the figure size; divisible by the grid widths 2 and 4.
_MARGIN_INCHES = 0.4  # Extra height for a figure-level legend or axis label.
_MAX_NAMES_IN_ERROR = 12  # A list column can have thousands of dimensions.
_MAX_DATE_AXIS_DAYS = 300_000  # matplotlib fails near the years 1 and 9999, which tables use as placeholders.
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "legend.frameon": False,
    # Column names and values may contain dollar signs and backslashes.
    "text.parse_math": False,
    "text.usetex": False,
}


@contextmanager
def create_subplots(
    row_count: int, column_count: int, width: float, height: float, **options: Any
) -> Iterator[tuple[Figure, Any]]:
    """Yields a styled figure and its 2-D array of axes. `width` and `height` are inches per subplot."""
    with plt.rc_context(STYLE):
        size = (column_count * width, row_count * height + _MARGIN_INCHES)
        yield plt.subplots(row_count, column_count, squeeze=False, figsize=size, layout="constrained", **options)


def get_cluster_color(cluster: int | None) -> str:
    """Returns the color of a cluster number, which is the same in every plot; gray for None or 0."""
    return CLUSTER_COLORS[(cluster - 1) % len(CLUSTER_COLORS)] if cluster else GRAY


def draw_circled_number(axes: Axes, number: int, color: str, x: float, y: float, **options: Any) -> None:
    """Labels a point with a circled number, so that nothing is identified by its color alone."""
    box = {"boxstyle": "circle,pad=0.2", "facecolor": "white", "edgecolor": color, "alpha": 0.92}
    axes.text(x, y, str(number), ha="center", va="center", color=INK, bbox=box, in_layout=False, **options)


def format_axis(axis: Axis, is_temporal: bool) -> None:
    """Formats the ticks of a drawn axis as plain numbers, or as dates if its values are days since 1970."""
    if not is_temporal:
        axis.set_major_formatter(lambda value, _: format_rounded(value, 10))
    elif np.abs(axis.get_view_interval()).max() > _MAX_DATE_AXIS_DAYS:
        axis.set_major_locator(MaxNLocator(4))
        axis.set_major_formatter(lambda days, _: format_time(days, is_date=True))
    else:
        axis.axis_date()
        axis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=8))
        axis.set_major_formatter(ConciseDateFormatter(locator))


def get_dimension_names(header: dict[str, Any]) -> list[str]:
    """Returns the feature column names, or `name[1]`, `name[2]`, ... for a list column."""
    if header["is_list"]:
        return [f"{header['columns'][0]}[{index + 1}]" for index in range(header["width"])]
    return header["columns"]


def select_dimensions(header: dict[str, Any], requested: list[str] | None, default_count: int) -> dict[str, int]:
    """Maps each `requested` name, or else the first `default_count` names, to its index in a center."""
    names = get_dimension_names(header)
    indices = {}
    for name in requested or names[:default_count]:
        if (dimension := find_name(name, names)) is None:
            raise ValueError(f"the model has no column {name}; it has {', '.join(names[:_MAX_NAMES_IN_ERROR])}")
        indices[name] = names.index(dimension)
    return indices
