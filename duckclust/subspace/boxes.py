"""Subspace clusters as unions of axis-aligned boxes, and their membership test.

Throughout this package `columns` has the shape (dimensions, rows), so that inner loops run over rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, kernel, nonallocating_kernel
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.ragged import compute_offsets

ROWS_PER_BATCH = 8192  # Bounds the membership matrix at 8 KB per cluster while amortizing the call overhead.


class Cluster(NamedTuple):
    """A union of boxes. Box i contains a row if `low[i] <= value < high[i]` in all of `dimensions`."""

    dimensions: Array
    low: Array
    high: Array


class _Boxes(NamedTuple):
    """The boxes of several clusters, flattened for the kernels. A box overrides the earlier ones that it overlaps."""

    side_offsets: Array  # By box.
    dimensions: Array  # By side, like the next two.
    low: Array
    high: Array
    cluster_indices: Array  # By box, like the next.
    cluster_numbers: Array


@inline_kernel
def _mark_rows_in_box(boxes: _Boxes, box: int, columns: Array, in_box: Array) -> None:
    for row in range(len(in_box)):
        in_box[row] = True
    for side in range(boxes.side_offsets[box], boxes.side_offsets[box + 1]):
        values, low, high = columns[boxes.dimensions[side]], boxes.low[side], boxes.high[side]
        for row in range(len(in_box)):
            in_box[row] &= (values[row] >= low) & (values[row] < high)


@nonallocating_kernel
def _fill_membership(boxes: _Boxes, columns: Array, in_box: Array, membership: Array) -> None:
    for box in range(len(boxes.cluster_indices)):
        _mark_rows_in_box(boxes, box, columns, in_box)
        is_member = membership[boxes.cluster_indices[box]]
        for row in range(len(in_box)):
            is_member[row] |= in_box[row]


@kernel
def label_by_boxes(boxes: _Boxes, columns: Array, _: Array, row_count: int, labels: Array, distances: Array) -> None:
    """The function of a `LabelKernel`. A row that lacks a value in any dimension is in no cluster."""
    in_box = np.empty(row_count, np.bool_)
    for row in range(row_count):
        labels[row], distances[row] = 0, np.nan
    for box in range(len(boxes.cluster_numbers)):
        _mark_rows_in_box(boxes, box, columns, in_box)
        number = boxes.cluster_numbers[box]
        for row in range(row_count):
            labels[row] = number if in_box[row] else labels[row]
    for j in range(len(columns)):
        values = columns[j]
        for row in range(row_count):
            labels[row] *= np.isfinite(values[row])


class BoxSet:
    """Where clusters overlap, the one with the most dimensions wins, and then the first."""

    def __init__(self, clusters: Sequence[Cluster], cluster_numbers: Array | None = None) -> None:
        self.priority_order = sorted(range(len(clusters)), key=lambda index: -len(clusters[index].dimensions))
        indices = np.array([index for index in self.priority_order[::-1] for _ in clusters[index].low], np.int64)
        ordered = [clusters[index] for index in self.priority_order[::-1]]
        box_dimensions = [cluster.dimensions for cluster in ordered for _ in cluster.low]
        self.boxes = _Boxes(
            compute_offsets([*map(len, box_dimensions)]),
            np.concatenate([np.empty(0, np.int64), *box_dimensions]),
            np.concatenate([np.empty(0), *(cluster.low.ravel() for cluster in ordered)]),
            np.concatenate([np.empty(0), *(cluster.high.ravel() for cluster in ordered)]),
            indices,
            (indices + 1 if cluster_numbers is None else cluster_numbers[indices]).astype(np.int32),
        )

    def compute_membership(self, columns: Array) -> Array:
        """Returns a boolean matrix of shape (clusters, rows)."""
        membership = np.zeros((len(self.priority_order), columns.shape[1]), bool)
        _fill_membership(self.boxes, _to_kernel_type(columns), np.empty(columns.shape[1], bool), membership)
        return membership

    def label_rows(self, columns: Array) -> Array:
        """Returns each row's cluster number, or 0."""
        labels, no_hashes = np.empty(columns.shape[1], np.int32), np.empty((0, 0), np.uint64)

        def label_batch(batch: slice) -> None:
            part, count = _to_kernel_type(columns[:, batch]), batch.stop - batch.start
            label_by_boxes(self.boxes, part, no_hashes, count, labels[batch], np.empty(count))

        parallel_map(label_batch, split_range(len(labels), ROWS_PER_BATCH))
        return labels


def _to_kernel_type(columns: Array) -> Array:
    return np.require(columns, np.float64, ["C", "W"])


def is_integer_valued(values: Array) -> bool:
    """Returns whether all values are integers below 2**52 in magnitude, so that float64 adds 1 to them exactly."""
    # The short prefix rejects most non-integer columns without a full scan.
    return all(((part == np.floor(part)) & (np.abs(part) < 2**52)).all() for part in (values[:16], values))
