"""Loads an index table for searching, and caches the result while the table is unchanged."""

import threading
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_arrow, view_values
from duckclust.execution.protocol import Job, scan_rows
from duckclust.subspace.search.jobs.ids import invert_permutation
from duckclust.subspace.search.jobs.source_rows import ChunkCollector
from duckclust.subspace.search.jobs.storage import drop_vectors, get_metric, read_cells, read_vectors, verify_vectors
from duckclust.subspace.search.layouts import build_layout
from duckclust.subspace.search.probing import Layout

MAX_CACHED_INDEXES = 64  # Bounds the entries of small indexes, which the byte limit would not evict.
MAX_CACHED_BYTES = 1_000_000_000  # Trades memory against reloading. The newest index stays, whatever its size.
MIN_UNCOMMITTED_ROW_ID = 2**54  # Each transaction numbers its own rows from just below 2^55.


class SearchIndex(NamedTuple):
    header: dict[str, Any]
    ids: pa.Array  # By rank. Their cast to text gives the stored ids.
    layout: Layout


_cache_lock = threading.Lock()
_index_cache: dict[tuple[int, str], tuple[Any, SearchIndex]] = {}
"""Maps (database, table name) to (table fingerprint, index), least recently used first."""


def load_index(fingerprint: dict[str, Any]) -> Job[SearchIndex]:
    """Returns the cached index, or reads it. Only base tables are cached: other fingerprints miss changes."""
    key = fingerprint["database"], fingerprint["name"]
    if not fingerprint["catalog_hash"] or not isinstance(fingerprint["last_row_id"], int):
        return read_index((yield from scan_rows(ChunkCollector)).chunks)
    if fingerprint["last_row_id"] < MIN_UNCOMMITTED_ROW_ID:
        fingerprint = fingerprint | {"transaction": None}
    with _cache_lock:
        cached_fingerprint, index = _index_cache.pop(key, (None, None))
        if index is not None and cached_fingerprint == fingerprint:
            _index_cache[key] = fingerprint, index
            return index
    del index  # An outdated index must not stay in memory beside its successor.
    index = read_index((yield from scan_rows(ChunkCollector)).chunks)
    with _cache_lock:
        _index_cache[key] = fingerprint, index
        while len(_index_cache) > 1 and _is_cache_over_limit():
            del _index_cache[next(iter(_index_cache))]
    return index


def count_bytes(value: Any) -> int:
    """Sums the sizes of the arrays in nested tuples."""
    return sum(map(count_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


def _is_cache_over_limit() -> bool:
    return count_bytes(tuple(_index_cache.values())) > MAX_CACHED_BYTES or len(_index_cache) > MAX_CACHED_INDEXES


def read_index(chunks: list[pa.StructArray]) -> SearchIndex:
    """Deserializes an index table, and validates every byte that a search will read. Empties `chunks`."""
    header, cells = read_cells(pa.concat_arrays([*map(drop_vectors, chunks)]) if chunks else None)
    points = read_vectors(header, cells.sizes, chunks)
    chunks.clear()
    verify_vectors(header, cells, points)
    layout = build_layout(header["layout"], points, cells.id_ranks, cells.sizes, get_metric(header))
    return SearchIndex(header, _compact_ids(cells.ids).take(to_arrow(invert_permutation(cells.id_ranks))), layout)


def _compact_ids(ids: pa.Array) -> pa.Array:
    """Returns integers if they print as `ids`. Text takes several times their memory."""
    try:
        integers = ids[:1].cast(pa.int64()) and ids.cast(pa.int64())  # A failing cast would still visit every row.
    except pa.ArrowInvalid:
        return ids
    if not integers.cast(ids.type).equals(ids):
        return ids
    return integers.cast(pa.int32()) if np.abs(view_values(integers).astype(float)).max() < 2**31 else integers
