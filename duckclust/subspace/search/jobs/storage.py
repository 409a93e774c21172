"""The index table: its columns, its checksums and its validation."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, get_list_lengths, to_arrow, to_float64
from duckclust.arrow.hashing import hash_arrow_rows
from duckclust.core import Array, InputError
from duckclust.core.hashing import hash_rows, hash_segments
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.ragged import Ragged, compute_offsets
from duckclust.execution.call import find_name
from duckclust.execution.protocol import Table
from duckclust.models.storage import Model, build_model_table, read_model
from duckclust.subspace.search.layouts import BOXES
from duckclust.subspace.search.leaves import MAX_CELL_ROWS, Metric

ALGORITHM = "subspace_index"
METRIC_NAMES = [metric.name.lower() for metric in Metric]
WORDS_PER_HASH = 1 << 20  # 4 MB per task. The stored checksum depends on this value.
ALL_CELLS = slice(None)
CELLS_PER_TASK = 16  # Amortizes the cost of scheduling a task.


class Cells(NamedTuple):
    """An index's cells, without their vectors."""

    sizes: Array
    labels: Array  # Each cell's cluster, or 0.
    ids: pa.Array  # As text, in cell order.
    id_ranks: Array  # Likewise.


def get_metric(header: dict[str, Any]) -> Metric:
    return Metric[header["settings"]["metric"].upper()]


def build_index_table(header: dict[str, Any], cells: Cells, points: Array, source_cells: Array) -> Table:
    """`header` must have `vector_checksum`. A cell keeps the vectors of the previous index's cell whose number is in
    `source_cells`, which the macro joins. Where that is 0, its vectors are the next rows of `points`."""
    is_new = source_cells == 0
    byte_offsets = pa.py_buffer(compute_offsets(cells.sizes[is_new]) * points.shape[1] * points.itemsize)
    blobs = pa.Array.from_buffers(pa.large_binary(), is_new.sum(), [None, byte_offsets, pa.py_buffer(points)])
    header = header | {"fitted_rows": len(cells.ids), "contents": _compute_checksum(cells, points[:0])}
    table = {
        "cell": np.arange(1, len(cells.sizes) + 1),
        "cluster": to_arrow(cells.labels, cells.labels > 0),
        "n": cells.sizes,
        "ids": build_list_array(cells.ids, cells.sizes),
        "ranks": Ragged(cells.id_ranks, compute_offsets(cells.sizes)),
        "vectors": build_list_array(blobs, is_new),
    }
    return build_model_table(ALGORITHM, header, table, ["ids", "ranks", "vectors"]) | {"source_cell": source_cells}


def hash_cell_vectors(points: Array, cells: Cells, is_included: Array | slice = ALL_CELLS) -> Array:
    """Returns a hash of each included cell's vectors and first id. `points` has only those cells' rows."""
    sizes, first_rows = cells.sizes[is_included], compute_offsets(cells.sizes)[:-1][is_included]
    if not len(sizes):
        return np.zeros(0, np.uint64)
    words, offsets = points.ravel().view("<u4"), compute_offsets(sizes) * (points[0].nbytes // 4)
    parts = [offsets[part.start : part.stop + 1] for part in split_range(len(sizes), CELLS_PER_TASK)]
    hashes = np.concatenate(parallel_map(lambda part: hash_segments(words, part), parts))
    return hash_rows(np.column_stack([hashes, hash_arrow_rows([cells.ids.take(to_arrow(first_rows))])]))


def format_vector_checksum(hash_sum: int | np.uint64) -> str:
    """The checksum is the sum of the cells' hashes, so that an update can replace the terms of those it changes."""
    return f"{int(hash_sum) % 2**64:016x}"


def _compute_checksum(cells: Cells, points: Array) -> str:
    """Hashes the list columns in parallel, because the general model checksum is too slow for their size."""

    def hash_block(words: Array) -> Array:
        return hash_segments(words, np.array([0, len(words)]))

    _, offset_buffer, text_buffer = pa.concat_arrays([cells.ids]).buffers()
    id_offsets = np.frombuffer(offset_buffer, np.int64, len(cells.ids) + 1)
    id_bytes = np.frombuffer(text_buffer or b"", np.uint8, id_offsets[-1])
    padded_id_bytes = np.append(id_bytes, np.zeros(-len(id_bytes) % 4, np.uint8))
    arrays = [points.ravel(), cells.id_ranks.astype("<u4"), id_offsets, padded_id_bytes]
    word_arrays = [array.view("<u4") for array in arrays]
    blocks = [words[block] for words in word_arrays for block in split_range(len(words), WORDS_PER_HASH)]
    block_hashes = np.concatenate(parallel_map(hash_block, blocks)).astype("<u8")
    return hashlib.blake2b(block_hashes.tobytes(), digest_size=8).hexdigest()


def read_cells(rows: pa.StructArray | None) -> tuple[dict[str, Any], Cells]:
    """Validates an index table but for its vectors, and returns its header and cells."""
    if rows is None or (model := read_model(rows, ALGORITHM)) is None:
        raise InputError("the table passed as index has no cells; pass a subspace_index table as the second argument")
    model = model.sort_by("cell")
    if not find_name("first_id", rows.type.names):
        raise _make_corruption_error('column "first_id" is missing')
    header, sizes = model.header, model.get_integers("n")
    if header["format"] == 1:
        header = header | {"layout": BOXES, "calibration": {"cells": len(sizes)}}
    id_lists, rank_lists = (_get_list_column(model, name) for name in ("ids", "ranks"))
    try:
        ids, id_ranks = id_lists.flatten().cast(pa.large_string()), to_float64(rank_lists.flatten()).astype(np.int64)
    except ValueError, TypeError, pa.ArrowException:
        raise _make_corruption_error('column "ids" or "ranks" has the wrong type') from None
    if sizes.min() < 1 or sizes.max() > MAX_CELL_ROWS or not sizes.sum() == len(ids) == len(id_ranks):
        raise _make_corruption_error('the lengths of "ids" and "ranks" do not match "n"')
    cells = Cells(sizes, np.nan_to_num(model.get_floats("cluster")).astype(np.int64), ids, id_ranks)
    if header["format"] > 1 and _compute_checksum(cells, np.empty(0)) != header["contents"]:
        raise _make_corruption_error('the checksum of "ids" and "ranks" does not match')
    return header, cells


def read_vectors(header: dict[str, Any], cell_sizes: Array, chunks: list[pa.StructArray]) -> Array:
    """Returns a copy of the vectors, in cell order. `chunks` has the index's rows for cells of `cell_sizes`."""
    points = np.empty((cell_sizes.sum(), header["width"]), header["dtype"])
    blobs_by_cell: dict[int, Array] = {}
    for model in (Model(header, chunk) for chunk in chunks):
        blobs = (lists := _get_list_column(model, "vectors")).flatten()
        if (get_list_lengths(lists) != 1).any() or blobs.type not in (pa.binary(), pa.large_binary()):
            raise _make_corruption_error('column "vectors" must have lists of one BLOB')
        blobs = blobs.cast(pa.large_binary())
        offsets = np.frombuffer(blobs.buffers()[1], np.int64)[blobs.offset : blobs.offset + len(blobs) + 1]
        data = Ragged(np.frombuffer(blobs.buffers()[2] or b"", np.uint8), offsets)
        blobs_by_cell |= zip(model.get_integers("cell").tolist(), data.to_rows(), strict=True)
    blobs = [blobs_by_cell[cell] for cell in sorted(blobs_by_cell)]
    targets = Ragged(points.ravel().view(np.uint8), compute_offsets(cell_sizes) * points.shape[1] * points.itemsize)
    if [len(blob) for blob in blobs] != targets.lengths.tolist():
        raise _make_corruption_error('the lengths of "vectors" do not match "n"')
    parallel_map(
        lambda part: np.concatenate(blobs[part], out=targets.values[slice(*targets.offsets[[part.start, part.stop]])]),
        split_range(len(blobs), CELLS_PER_TASK),
    )
    return points


def verify_vectors(header: dict[str, Any], cells: Cells, points: Array) -> None:
    if header["format"] == 1:
        is_intact = _compute_checksum(cells, points) == header["contents"]
    else:
        is_intact = format_vector_checksum(hash_cell_vectors(points, cells).sum()) == header["vector_checksum"]
    if not is_intact:
        raise _make_corruption_error('the checksum of "ids", "ranks" and "vectors" does not match')


def drop_vectors(rows: pa.StructArray) -> pa.StructArray:
    """Returns the other columns, which are cheap to concatenate and sort."""
    names = [name for name in rows.type.names if not find_name(name, ["vectors"])]
    return pa.StructArray.from_arrays([rows.field(name) for name in names], names)


def _get_list_column(model: Model, name: str) -> pa.Array:
    if not find_name(name, model.rows.type.names) or not hasattr(lists := model.get_column(name), "value_lengths"):
        raise _make_corruption_error(f'column "{name}" is missing or is not a list')
    if lists.flatten().null_count:
        raise _make_corruption_error(f'column "{name}" contains a NULL')
    return lists


def _make_corruption_error(cause: str) -> InputError:
    return InputError(f"the index is damaged: {cause}; restore the table, or rebuild it with subspace_index")
