"""The job behind `subspace_index_update`.

Only the cells that hold a changed id pass through Python. New vectors go to *pending cells*, after the calibrated
ones. No search approximates those, so the calibration stays valid wherever the new vectors lie.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import get_validity_mask, to_arrow, to_float64, view_values
from duckclust.core import Array, InputError
from duckclust.core.parallel import parallel_map, split_range
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, MapperRequest, ScanRequest, Table, scan_rows
from duckclust.features.vectors import VectorColumns
from duckclust.subspace.search.box_layout import VALUES_PER_TASK
from duckclust.subspace.search.jobs.building import build_calibrated_table
from duckclust.subspace.search.jobs.ids import invert_permutation, rank_sort_keys
from duckclust.subspace.search.jobs.source_rows import ChunkCollector, check_build_size, read_source_rows
from duckclust.subspace.search.jobs.storage import (
    Cells,
    build_index_table,
    format_vector_checksum,
    get_metric,
    hash_cell_vectors,
    read_cells,
    read_vectors,
    verify_vectors,
)
from duckclust.subspace.search.layouts import partition_rows
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.planning import take_rows

# Of the rows at the last build. Approximate search scans about this fraction anyway, so it slows by at most half.
MAX_CHANGED_FRACTION = 0.1
DERIVED_KEYS = ("format", "algorithm", "table")  # `build_model_table` adds these.


@dataclass(frozen=True)
class _CellRequest(ScanRequest, MapperRequest):
    """A scan of some cells. The macro filters the index by this mapper."""

    cell_numbers: Array

    def __call__(self, rows: pa.StructArray) -> Array:
        return np.isin(to_float64(rows.field("cell")), self.cell_numbers)


class _RankedRows(NamedTuple):
    """A rank orders the ids of the source and of the index together. Equal ids have equal ranks."""

    points: Array  # Of the rows that have a distance, sorted by id.
    ids: pa.Array  # Of those rows, as text.
    ranks: Array  # Likewise.
    all_ranks: Array  # Including the rows without a distance.
    indexed_ranks: Array  # Of the index's rows, by their rank in the index.


class _Change(NamedTuple):
    """What an update does. The arrays are in the previous index's cell order, unless they are the source's."""

    header: dict[str, Any]
    cells: Cells
    ranks: Array  # In the order that the index shares with the source.
    is_loaded: Array  # By cell.
    loaded_points: Array
    is_kept: Array
    source: _RankedRows
    is_added: Array  # By row of the source.


def update_index(call: Call) -> Job[Table]:
    deletes_missing = call.get_boolean("delete_missing")
    header, cells = read_cells(call.payload)
    id_column, vectors = call.resolve_column(header["settings"]["id"]), VectorColumns.from_model(header, call)
    source = yield from _read_ranked_rows(call, vectors, get_metric(header), id_column)
    ranks = source.indexed_ranks[cells.id_ranks]
    is_affected = np.isin(ranks, source.all_ranks) | deletes_missing
    cell_indices = np.repeat(np.arange(len(cells.sizes)), cells.sizes)
    is_loaded = np.bincount(cell_indices, is_affected) > 0
    if header["calibration"]["cells"] < len(cells.sizes):
        is_loaded[-1] = True  # New rows join the last pending cell, or single inserts would each make a cell.
    # The one scan must cover a rebuild, although some of the affected rows may prove unchanged.
    max_change_count = len(source.ranks) + int(np.count_nonzero(is_affected & ~np.isin(ranks, source.ranks)))
    is_loaded |= _needs_rebuild(header, source.points, max_change_count)
    item_size = max(np.dtype(header["dtype"]).itemsize, source.points.itemsize)
    row_count = cells.sizes[is_loaded].sum() + np.count_nonzero(~np.isin(source.ranks, ranks))
    check_build_size(call, row_count, header["width"], item_size)
    chunks = (yield _CellRequest(ChunkCollector, np.flatnonzero(is_loaded) + 1)).chunks
    loaded_points = read_vectors(header, cells.sizes[is_loaded], chunks)
    chunks.clear()
    if is_loaded.all():
        verify_vectors(header, cells, loaded_points)

    loaded_rows = np.flatnonzero(is_loaded[cell_indices])
    _, positions, source_rows = np.intersect1d(ranks[loaded_rows], source.ranks, True, return_indices=True)
    is_unchanged = _compare_rows(loaded_points, positions, source.points, source_rows)
    is_kept, is_added = ~is_affected, np.ones(len(source.ranks), bool)
    is_kept[loaded_rows[positions[is_unchanged]]], is_added[source_rows[is_unchanged]] = True, False
    if not is_kept.any() and not is_added.any():
        raise InputError("this update would remove every row of the index; check the source's name and its filters")
    change = _Change(header, cells, ranks, is_loaded, loaded_points, is_kept, source, is_added)
    change_count = int(np.count_nonzero(np.bincount(np.append(ranks[~is_kept], source.ranks[is_added]))))
    if _needs_rebuild(header, source.points, change_count):
        return _rebuild_index(change)
    return _patch_index(change, change_count)


def _read_ranked_rows(call: Call, vectors: VectorColumns, metric: Metric, id_column: str) -> Job[_RankedRows]:
    """Scans the source, and then the sort keys of its ids and the index's. Only one query can rank collated ids."""
    null_cause = "a NULL, or a value that the index's id type cannot hold"
    points, ids, positions = yield from read_source_rows(call, vectors, metric, id_column, null_cause=null_cause)
    call.used_columns = None
    rows = pa.concat_arrays((yield from scan_rows(ChunkCollector)).chunks)
    ranks, is_indexed = rank_sort_keys(rows.field("sort_key")), get_validity_mask(rows.field("previous_rank"))
    indexed_ranks = ranks[is_indexed][invert_permutation(view_values(rows.field("previous_rank"))[is_indexed])]
    source_ranks = np.sort(ranks[~is_indexed])
    return _RankedRows(points, ids, source_ranks[positions], source_ranks, indexed_ranks)


def _needs_rebuild(header: dict[str, Any], new_points: Array, change_count: int) -> bool:
    if header["format"] == 1 or new_points.itemsize > np.dtype(header["dtype"]).itemsize:
        return True
    return header["calibration"]["changed_rows"] + change_count > MAX_CHANGED_FRACTION * header["calibration"]["rows"]


def _compare_rows(first: Array, first_rows: Array, second: Array, second_rows: Array) -> Array:
    """Returns whether each pair of rows is equal."""
    is_equal = np.empty(len(first_rows), bool)

    def compare_part(part: slice) -> None:
        is_equal[part] = (first[first_rows[part]] == second[second_rows[part]]).all(1)

    parallel_map(compare_part, split_range(len(is_equal), VALUES_PER_TASK // first.shape[1]))
    return is_equal


def _gather_rows(change: _Change, rows: Array) -> tuple[pa.Array, Array]:
    """Returns ids and ranks. The indices in `rows` count the index's rows, and then the source's."""
    ids = pa.concat_arrays([change.cells.ids, change.source.ids]).take(to_arrow(rows))
    return ids, np.append(change.ranks, change.source.ranks)[rows]


def _gather_points(change: _Change, rows: Array) -> Array:
    """Like `_gather_rows`, for rows of the source or of a loaded cell."""
    loaded_points, source_points, is_new = change.loaded_points, change.source.points, rows >= len(change.ranks)
    if len(loaded_points):
        positions = np.cumsum(np.repeat(change.is_loaded, change.cells.sizes)) - 1
        points = take_rows(loaded_points, positions.take(rows, mode="clip"))
    else:
        points = np.empty((len(rows), loaded_points.shape[1]), loaded_points.dtype)
    points = points.astype(np.result_type(points, source_points), copy=False)
    points[is_new] = source_points[rows[is_new] - len(change.ranks)]
    return points


def _drop_derived_keys(header: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in header.items() if key not in DERIVED_KEYS}


def _rebuild_index(change: _Change) -> Table:
    rows = np.flatnonzero(np.append(change.is_kept, change.is_added))
    rows = rows[np.argsort(_gather_rows(change, rows)[1])]
    labels = None
    if change.header["settings"].get("has_model"):
        labels = np.pad(np.repeat(change.cells.labels, change.cells.sizes), (0, len(change.is_added)))[rows]
    ids, points = _gather_rows(change, rows)[0], _gather_points(change, rows)
    return build_calibrated_table(_drop_derived_keys(change.header), points, ids, labels)


def _patch_index(change: _Change, change_count: int) -> Table:
    header, cells, calibration = change.header, change.cells, change.header["calibration"]
    cell_indices, is_kept = np.repeat(np.arange(len(cells.sizes)), cells.sizes), change.is_kept.copy()
    pending_rows = np.flatnonzero(change.is_added) + len(is_kept)
    new_cells = []
    if len(pending_rows):
        is_moved = is_kept & (cell_indices == max(len(cells.sizes) - 1, calibration["cells"]))
        pending_rows, is_kept = np.append(np.flatnonzero(is_moved), pending_rows), is_kept & ~is_moved
        new_cells = _partition_pending_rows(change, pending_rows)
    kept_sizes, new_count = np.bincount(cell_indices[is_kept], minlength=len(cells.sizes)), len(new_cells)
    kept_cells = np.flatnonzero(kept_sizes)
    rows = np.concatenate([np.flatnonzero(is_kept), *new_cells])
    ids, ranks = _gather_rows(change, rows)
    sizes = np.concatenate([kept_sizes[kept_cells], np.fromiter(map(len, new_cells), np.int64)])
    labels = np.pad(cells.labels[kept_cells], (0, new_count))
    next_cells = Cells(sizes, labels, ids, (np.cumsum(np.bincount(ranks)) - 1)[ranks])

    is_changed = kept_sizes < cells.sizes
    source_cells = np.pad(np.where(is_changed[kept_cells], 0, kept_cells + 1), (0, new_count))
    is_written = source_cells == 0
    points = _gather_points(change, rows[np.repeat(is_written, sizes)])
    old_hashes = hash_cell_vectors(change.loaded_points, cells, change.is_loaded)[is_changed[change.is_loaded]]
    new_hashes = hash_cell_vectors(points, next_cells, is_written)
    checksum = format_vector_checksum(
        int(header["vector_checksum"], 16) - int(old_hashes.sum()) + int(new_hashes.sum())
    )
    calibration = calibration | {
        "cells": np.count_nonzero(kept_cells < calibration["cells"]),
        "changed_rows": calibration["changed_rows"] + change_count,
    }
    header = _drop_derived_keys(header) | {"calibration": calibration, "vector_checksum": checksum}
    return build_index_table(header, next_cells, points, source_cells)


def _partition_pending_rows(change: _Change, rows: Array) -> list[Array]:
    header, labels = change.header, np.zeros(len(rows), np.int64)
    order = np.random.default_rng(header["settings"]["seed"]).permutation(len(rows))
    cells = partition_rows(header["layout"], _gather_points(change, rows), labels, get_metric(header), order)
    return [rows[cell] for cell in cells]
