"""Converts a stream's source rows to times, hashes and points."""

import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.core import Array, InputError
from duckclust.core.hashing import hash_points, hash_rows
from duckclust.core.parallel import parallel_map, split_range
from duckclust.features.profile import read_row_weights
from duckclust.features.vectors import VectorColumns
from duckclust.streams.jobs.time_conversion import read_times
from duckclust.streams.time_grid import TimeType

MAX_WEIGHT = 1e9  # Keeps a total weight within BIGINT, and exact for millions of rows.


class HashedRows(NamedTuple):
    times: Array
    hashes: Array
    points: Array  # With a `weight_column`, that is their last column.

    @classmethod
    def concatenate_chunks(cls, chunks: Sequence[HashedRows]) -> HashedRows:
        return cls(*(np.concatenate(arrays) for arrays in zip(*chunks, strict=True)))

    def select_rows(self, rows: Array | slice) -> HashedRows:
        return HashedRows(self.times[rows], self.hashes[rows], self.points[rows])

    def gather_rows(self, indices: Array, part_size: int = sys.maxsize) -> HashedRows:
        """Equivalent to `select_rows` for valid integer indices, but faster, and parallel over parts."""
        gathered = self.allocate_rows(len(indices))

        def gather_part(part: slice) -> None:
            for array, destination in zip(self, gathered, strict=True):
                array.take(indices[part], 0, destination[part], "clip")  # The default mode copies `out`.

        parallel_map(gather_part, split_range(len(indices), part_size))
        return gathered

    def allocate_rows(self, count: int) -> HashedRows:
        """Returns uninitialized, row-major arrays of the same types and width."""
        return HashedRows(*(np.empty((count, *array.shape[1:]), array.dtype) for array in self))


@dataclass
class RowReader:
    vectors: VectorColumns
    seed: int
    time_column: str | None = None
    time_type: TimeType = field(default_factory=partial(TimeType, "exact"))
    weight_column: str | None = None
    profile_sample_size: int = 0  # How many source rows the statistics pass keeps for the columns' roles.
    _last_read: threading.local = field(default_factory=threading.local, init=False)

    def hash_features(self, rows: pa.StructArray) -> tuple[Array, Array, Array | None]:
        (times, hashes, _), is_complete = self.read_all_rows(rows)
        return hashes, is_complete, times if self.time_column else None

    def read_all_rows(self, rows: pa.StructArray) -> tuple[HashedRows, Array]:
        """Returns all rows, and a mask of those without a missing value."""
        # The statistics and the row history read the same chunk in turn.
        if getattr(self._last_read, "rows", None) is not rows:
            self._last_read.rows, self._last_read.result = rows, self._convert_rows(rows)
        return self._last_read.result

    def _convert_rows(self, rows: pa.StructArray) -> tuple[HashedRows, Array]:
        points = self.vectors.view_points(rows)
        if self.weight_column:
            points = np.column_stack([points, self._read_weights(rows)])
        hashes, is_complete = hash_points(points, self.seed)
        if self.time_column is None:
            return HashedRows(np.zeros(len(rows), np.int64), hashes, points), is_complete
        times, has_time = read_times(rows.field(self.time_column), self.time_type)
        hashes = hash_rows(np.column_stack([hashes, times.view(np.uint64)]))
        return HashedRows(times, hashes, points), is_complete & has_time

    def _read_weights(self, rows: pa.StructArray) -> Array:
        """Returns NaN for a weight of 0, so that its row is skipped. Snapshots store `n` as an integer."""
        weights = read_row_weights(rows, self.weight_column)
        if (is_invalid := (weights > MAX_WEIGHT) | (bool(self.time_column) & (weights % 1 > 0))).any():
            raise InputError(
                f'weight_column "{self.weight_column}" has the value {weights[is_invalid].max():g}, but a weight must '
                f"be at most {MAX_WEIGHT:g}{' and a whole number' * bool(self.time_column)}; scale or round the column"
            )
        return np.where(weights > 0, weights, np.nan)

    def get_features(self, points: Array) -> Array:
        """Returns the `points` of some `HashedRows` without their weights."""
        return np.ascontiguousarray(points[:, :-1]) if self.weight_column else points

    def get_weights(self, points: Array) -> Array:
        return points[:, -1].copy() if self.weight_column else np.ones(len(points))

    def read_complete_rows(self, rows: pa.StructArray) -> HashedRows:
        all_rows, is_complete = self.read_all_rows(rows)
        return all_rows if is_complete.all() else all_rows.select_rows(is_complete)
