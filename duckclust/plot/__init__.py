"""Cluster plots and the HTML report. Each plot takes a connection and tables, and returns a matplotlib figure.

Requires the `plot` extra.
"""

from duckclust.plot.centers import stream, trajectories
from duckclust.plot.k_selection import k_scores
from duckclust.plot.page.document import report
from duckclust.plot.regions import boxes, profile
from duckclust.plot.row_map import scatter
from duckclust.plot.shapelets import series, shapelet

__all__ = ["boxes", "k_scores", "profile", "report", "scatter", "series", "shapelet", "stream", "trajectories"]
