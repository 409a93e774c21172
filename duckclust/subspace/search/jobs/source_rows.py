"""Reads the vectors and ids of a source, within the memory that a build may use."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import get_list_lengths, to_arrow, view_values
from duckclust.core import Array, InputError
from duckclust.core.parallel import parallel_map
from duckclust.core.ragged import compute_offsets
from duckclust.core.scaling import MAX_MAGNITUDE
from duckclust.execution.call import Call, format_value
from duckclust.execution.protocol import Job, scan_rows
from duckclust.features.vectors import VectorColumns
from duckclust.subspace.box_search import MAX_SAMPLE_VALUES
from duckclust.subspace.jobs.columns import reject_numeric_text
from duckclust.subspace.search.jobs.ids import invert_permutation, rank_sort_keys
from duckclust.subspace.search.leaves import Metric

MAX_VECTOR_BYTES = 2_000_000_000  # The table reaches DuckDB as one value.
MIN_ROW_MAJOR_WIDTH = 32  # numpy reduces shorter rows several times faster after transposing them.
# A build's peak: the vectors in id order, in cell order and in trial layouts; ids and ranks; and the fits' samples.
BUILD_COPIES, BUILD_BYTES_PER_ROW, BUILD_BYTES_PER_SAMPLED_VALUE = 3.5, 150, 32


class ChunkCollector:
    """A reducer that retains every chunk."""

    def __init__(self) -> None:
        self.chunks: list[pa.StructArray] = []

    def add(self, rows: pa.StructArray) -> None:
        self.chunks.append(rows)

    def merge(self, other: Self) -> None:
        self.chunks += other.chunks


def check_build_size(call: Call, row_count: int, width: int, item_size: int) -> None:
    """Raises if partitioning that many rows would exceed `memory_limit` or the size of one table."""
    if (vector_bytes := row_count * width * item_size) > MAX_VECTOR_BYTES:
        raise InputError(
            f"the vectors take {vector_bytes:,} bytes, and the limit is {MAX_VECTOR_BYTES:,}; index the table in parts"
        )
    sample_bytes = BUILD_BYTES_PER_SAMPLED_VALUE * min(row_count * width, MAX_SAMPLE_VALUES)
    required_bytes = BUILD_COPIES * vector_bytes + BUILD_BYTES_PER_ROW * row_count + sample_bytes
    if call.is_set("memory_limit") and required_bytes > (limit := call.get_number("memory_limit")):
        raise InputError(
            f"indexing {row_count:,} rows of {width:,} numbers needs {math.ceil(required_bytes / 2**20)} MiB, and "
            f"memory_limit is {limit / 2**20:.0f} MiB; raise memory_limit, or index fewer rows"
        )


def read_usable_points(vectors: VectorColumns, metric: Metric, rows: pa.StructArray) -> tuple[Array, Array]:
    """Returns the vectors that have a distance, and a mask of their rows. They are float32 if that is lossless."""
    points = _view_float32_lists(vectors, rows)
    points = vectors.read_points(rows) if points is None else points
    if points.shape[1] < MIN_ROW_MAJOR_WIDTH:
        magnitudes = np.abs(points.T, order="C").max(0).astype(np.float64)
    else:
        magnitudes = np.maximum(points.max(1), -points.min(1)).astype(np.float64)
    is_usable = np.isfinite(magnitudes) & ((magnitudes > 0) | (metric != Metric.COSINE))
    if not is_usable.all():
        points, magnitudes = points[is_usable], magnitudes[is_usable]
    if (magnitude := magnitudes.max(initial=0)) > MAX_MAGNITUDE:
        raise InputError(f"the value {magnitude:g} is too large to square; rescale its column")
    if metric == Metric.COSINE and (magnitude := magnitudes.min(initial=1)) < 1 / MAX_MAGNITUDE:
        raise InputError(f"a vector's largest value, {magnitude:g}, is too small to square; rescale its column")
    with np.errstate(over="ignore"):
        narrowed = points.astype("<f4", copy=False)
    return narrowed if narrowed is points or (narrowed == points).all() else points, is_usable


def _view_float32_lists(vectors: VectorColumns, rows: pa.StructArray) -> Array | None:
    """Returns None unless the column has complete FLOAT lists of a known length, which need no conversion."""
    if not vectors.is_list or not (get_list_lengths(lists := rows.field(vectors.columns[0])) == vectors.width).all():
        return None
    values = lists.flatten()
    is_plain = pa.types.is_float32(values.type) and not values.null_count
    return view_values(values).reshape(len(rows), vectors.width or 0) if is_plain else None


class _SourceCollector:
    """A reducer that checks the size of the whole source on each chunk, so that it fails on the first."""

    def __init__(self, call: Call, vectors: VectorColumns, metric: Metric, other_columns: Sequence[str]) -> None:
        self.call, self.vectors, self.metric, self.other_columns = call, vectors, metric, other_columns
        self.chunks: list[_Chunk] = []

    def add(self, rows: pa.StructArray) -> None:
        points, is_usable = read_usable_points(self.vectors, self.metric, rows)
        if len(points):
            self.vectors = self.vectors._replace(width=points.shape[1])
            check_build_size(self.call, self.call.row_count, points.shape[1], points.itemsize)
        self.chunks.append(_Chunk(points, is_usable, to_arrow({name: rows.field(name) for name in self.other_columns})))

    def merge(self, other: Self) -> None:
        self.chunks += other.chunks


class _Chunk(NamedTuple):
    points: Array  # Of the rows that have a distance.
    is_usable: Array
    other_columns: pa.StructArray


class SourceRows(NamedTuple):
    points: Array  # Of the rows that have a distance, sorted by id.
    ids: pa.Array  # Of those rows, as text.
    positions: Array  # Of those rows, among all rows sorted by id.


def read_source_rows(
    call: Call,
    vectors: VectorColumns,
    metric: Metric,
    id_column: str,
    text_columns: Sequence[str] = (),
    null_cause: str = "a NULL",
) -> Job[SourceRows]:
    """Raises if one of `text_columns` holds numbers. Sorting the vectors in DuckDB would take longer than the build."""
    other_columns = ["_dc_id", "_dc_sort_key", *text_columns]
    call.used_columns = [*vectors.columns, *other_columns]
    chunks = (yield from scan_rows(partial(_SourceCollector, call, vectors, metric, other_columns))).chunks
    if not chunks:
        return SourceRows(np.empty((0, vectors.width or 0), "<f4"), to_arrow([]), np.empty(0, np.int64))
    rows = pa.concat_arrays([chunk.other_columns for chunk in chunks])
    ids, ranks = rows.field("_dc_id").cast(pa.large_string()), rank_sort_keys(rows.field("_dc_sort_key"))
    if ids.null_count:
        raise InputError(f'column "{id_column}" has {null_cause}; every row needs an id')
    if ranks.max() + 1 < len(ranks):
        duplicate_id = format_value(ids[int(np.argmax(ranks == np.argmax(np.bincount(ranks) > 1)))].as_py())
        raise InputError(f'column "{id_column}" has the duplicate id {duplicate_id}; ids must be unique')
    order = invert_permutation(ranks)
    reject_numeric_text(call, rows, text_columns, order)
    points, positions = _sort_points(vectors, chunks, ranks)
    return SourceRows(points, ids.take(to_arrow(order[positions])), positions)


def _sort_points(vectors: VectorColumns, chunks: list[_Chunk], ranks: Array) -> tuple[Array, Array]:
    """Returns the points in the order of their rows' `ranks`, and those ranks. Empties `chunks`."""
    ranks = ranks[np.concatenate([chunk.is_usable for chunk in chunks])]
    parts = [chunk.points for chunk in chunks if len(chunk.points)]
    chunks.clear()
    if len(widths := {part.shape[1] for part in parts} or {vectors.width or 0}) > 1:
        raise InputError(
            f'column "{vectors.columns[0]}" has lists of {sorted(widths)} numbers; all must be of one length'
        )
    points = np.empty((len(ranks), widths.pop()), np.result_type("<f4", *{part.dtype for part in parts}))
    is_present, offsets = np.bincount(ranks), compute_offsets([*map(len, parts)])
    destinations = (np.cumsum(is_present) - 1)[ranks]

    def copy_part(index: int) -> None:
        points[destinations[offsets[index] : offsets[index + 1]]] = parts[index]

    parallel_map(copy_part, range(len(parts)))
    return points, np.flatnonzero(is_present)
