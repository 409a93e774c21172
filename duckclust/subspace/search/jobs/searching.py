"""The job behind `subspace_search`."""

from functools import partial

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, to_arrow, to_float64
from duckclust.core import InputError
from duckclust.execution.call import Call, find_name, format_names
from duckclust.execution.protocol import Job, RowMapper
from duckclust.features.vectors import VectorColumns
from duckclust.subspace.search.calibration import get_priority_limit
from duckclust.subspace.search.jobs.loading import SearchIndex, load_index
from duckclust.subspace.search.jobs.source_rows import read_usable_points
from duckclust.subspace.search.layouts import compact_layout
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.probing import EXACT, Approximation, find_nearest_rows

MAX_NEIGHBORS_PER_CHUNK = 50_000_000  # The heaps and the result each take 24 bytes per neighbor: 1.2 GB.
MAX_COMPACTED_FRACTION = 0.125  # Fewer allowed rows are copied, since a scan would mask most of each leaf.


def search_index(call: Call) -> Job[RowMapper]:
    k, probes = call.get_integer("k"), call.get_integer("probes") if call.is_set("probes") else None
    recall = call.get_number("recall", exclusive_minimum=0, maximum=1) if call.is_set("recall") else None
    if probes is not None and recall is not None:
        raise InputError("probes and recall both limit the search; pass only one of them")
    if call.is_set("among") and not isinstance(call.arguments["among"], str):
        raise InputError(
            "among must name a table of ids, as in WITH allowed AS (SELECT unnest([1, 2]) AS id) ... 'allowed'"
        )
    call.reject_column_conflicts(["rank", "neighbor_id", "neighbor_distance"])
    index = yield from load_index(call.arguments["fingerprint"])
    vectors = VectorColumns.from_model(index.header, call)
    call.used_columns, row_count = vectors.columns, len(index.ids)
    if call.is_set("among"):
        index, row_count = _restrict_index(call, index)
    k, allowed_fraction = min(k, row_count), row_count / len(index.ids)
    approximation = EXACT
    if allowed_fraction > MAX_COMPACTED_FRACTION:
        approximation = _get_approximation(index, k, probes, recall, allowed_fraction)
    elif k:
        index = index._replace(layout=compact_layout(index.layout))
    return partial(_find_neighbors, index, vectors, k, approximation)


def _restrict_index(call: Call, index: SearchIndex) -> tuple[SearchIndex, int]:
    """Masks the rows that `among` lacks, and returns the count of the others. The payload has their ranks."""
    if not find_name(id_column := index.header["settings"]["id"], names := call.arguments["among_columns"]):
        raise InputError(
            f'the table passed as among has no column "{id_column}", only {format_names(names)}; '
            "name its ids like the index's id column"
        )
    is_allowed = np.zeros(len(index.ids), bool)
    is_allowed[to_float64(call.payload).astype(np.int64)] = True
    layout = index.layout._replace(leaves=index.layout.leaves.restrict(is_allowed))
    return index._replace(layout=layout), int(np.count_nonzero(is_allowed))


def _get_approximation(
    index: SearchIndex, k: int, probes: int | None, recall: float | None, allowed_fraction: float
) -> Approximation:
    calibration = index.header["calibration"]
    limit = None if recall is None else get_priority_limit(calibration, recall, k, allowed_fraction)
    return Approximation(calibration["cells"], probes, limit, calibration.get("weights", ()))


def _find_neighbors(
    index: SearchIndex, vectors: VectorColumns, k: int, approximation: Approximation, rows: pa.StructArray
) -> pa.Array:
    """Returns a list of (rank, id, distance) per query row. A query without a distance gets one NULL element."""
    ids, layout = index.ids, index.layout
    if len(rows) * k > MAX_NEIGHBORS_PER_CHUNK:
        raise InputError(
            f"{len(rows)} queries with k = {k} exceed the limit of {MAX_NEIGHBORS_PER_CHUNK:,} neighbors; lower k"
        )
    queries, is_usable = read_usable_points(vectors, Metric(layout.metric), rows)
    lengths = np.where(is_usable, k, 1)
    is_valid = np.repeat(is_usable, lengths)
    ranks, id_ranks, distances = (np.zeros(len(is_valid), dtype) for dtype in (np.int64, np.int64, np.float64))
    if len(queries) and k:
        slots, nearest_distances = find_nearest_rows(layout, queries, k, approximation)
        ranks[is_valid] = np.tile(np.arange(1, k + 1), len(queries))
        id_ranks[is_valid], distances[is_valid] = layout.leaves.id_ranks[slots.ravel()], nearest_distances.ravel()
    neighbors = {"rank": ranks, "id": ids.take(to_arrow(id_ranks)).cast(pa.large_string()), "distance": distances}
    return build_list_array(to_arrow(neighbors, is_valid), lengths)
