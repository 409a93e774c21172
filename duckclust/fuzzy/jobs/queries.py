"""The jobs behind `fuzzy_memberships` and `fuzzy_history`."""

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import build_list_array, to_arrow
from duckclust.execution.call import Call
from duckclust.execution.protocol import RowMapper, Table
from duckclust.features.encoder import FeatureEncoder
from duckclust.fuzzy.cmeans import compute_memberships, compute_partial_memberships
from duckclust.fuzzy.jobs.history import History
from duckclust.fuzzy.update_cycle import EVENT_NAMES
from duckclust.models.storage import read_model


def create_membership_mapper(call: Call) -> RowMapper:
    """Returns a function that maps each row to its (cluster, membership) pairs, or to NULL if it has no label."""
    call.reject_column_conflicts(["memberships"])
    if (model := read_model(call.payload, "fuzzy")) is None:
        return lambda rows: pa.nulls(len(rows))
    model = model.sort_by("cluster")
    vectors, scale, _, uses_incomplete_rows = FeatureEncoder.from_model(model.header, call)
    compute = compute_partial_memberships if uses_incomplete_rows else compute_memberships
    centers, m = scale.transform(model.get_matrix("center")), model.header["settings"]["m"]
    clusters = model.get_integers("cluster").astype(np.int32)
    call.used_columns = vectors.columns

    def map_rows(rows: pa.StructArray) -> pa.Array:
        memberships = compute(scale.transform(vectors.read_points(rows)), centers, m)
        is_valid = ~np.isnan(memberships[:, 0])
        pairs = {"key": np.tile(clusters, is_valid.sum()), "value": memberships[is_valid].ravel()}
        return build_list_array(to_arrow(pairs), is_valid * len(clusters), is_valid)

    return map_rows


def read_history(call: Call) -> Table | None:
    if (model := read_model(call.payload, "fuzzy")) is None:
        return None
    columns = History.from_model(model).to_columns()
    del columns["batch"]
    return {**columns, "event": to_arrow(EVENT_NAMES).take(to_arrow(columns["event"]))}
