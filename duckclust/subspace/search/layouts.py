"""The two layouts by their stored names, and a layout's restriction to some of its rows."""

import numpy as np

from duckclust.core import Array
from duckclust.core.ragged import compute_offsets
from duckclust.subspace.search.box_layout import BoxLayout, build_box_layout
from duckclust.subspace.search.code_layout import build_code_layout
from duckclust.subspace.search.kd_partition import group_by_label, partition_by_median
from duckclust.subspace.search.kmeans_partition import partition_by_kmeans
from duckclust.subspace.search.leaves import MAX_CELL_ROWS, Metric
from duckclust.subspace.search.probing import Layout

BOXES, CODES = "boxes", "codes"
MIN_COMPACT_CELL_LEAVES = 4  # Smaller cells would be mostly padding.


def build_layout(name: str, points: Array, id_ranks: Array, cell_sizes: Array, metric: Metric) -> Layout:
    return (build_box_layout if name == BOXES else build_code_layout)(points, id_ranks, cell_sizes, metric)


def partition_rows(name: str, points: Array, labels: Array, metric: Metric, training_order: Array) -> list[Array]:
    """Returns each cell's row indices. A cell has one label. A fit samples a prefix of `training_order`."""
    if name == BOXES:
        return partition_by_median(points, labels)
    if len(groups := group_by_label(labels)) == 1:
        return partition_by_kmeans(points, metric, training_order)
    positions = np.argsort(training_order)
    return [
        group[cell]
        for group in groups
        for cell in partition_by_kmeans(points[group], metric, np.argsort(positions[group]))
    ]


def compact_layout(layout: Layout) -> Layout:
    """Returns a layout of only the rows in the leaves' masks, which must be some. It merges small adjacent cells."""
    leaves, slots = layout.leaves, layout.leaves.find_row_slots()
    offsets = compute_offsets(leaves.count_cell_rows())
    offsets = offsets[np.unique(offsets // (MIN_COMPACT_CELL_LEAVES * leaves.leaf_size), return_index=True)[1]]
    offsets = np.unique(np.concatenate([offsets, np.arange(0, len(slots), MAX_CELL_ROWS), [len(slots)]]))
    name, points = BOXES if isinstance(layout, BoxLayout) else CODES, np.ascontiguousarray(leaves.get_points(slots))
    return build_layout(name, points, leaves.id_ranks[slots], np.diff(offsets), Metric(layout.metric))
