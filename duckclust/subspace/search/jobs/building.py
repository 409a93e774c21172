"""The job behind `subspace_index`."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckclust.arrow.conversion import to_arrow
from duckclust.core import Array, InputError
from duckclust.execution.call import Call, format_names
from duckclust.execution.protocol import Job, Table
from duckclust.execution.sql_types import is_text_type
from duckclust.features.vectors import VectorColumns
from duckclust.models.storage import Model, read_model
from duckclust.subspace.jobs.fitting import require_complete_rows
from duckclust.subspace.jobs.model import ALGORITHMS, BoxModel
from duckclust.subspace.search.jobs.source_rows import read_source_rows
from duckclust.subspace.search.jobs.storage import (
    METRIC_NAMES,
    Cells,
    build_index_table,
    format_vector_checksum,
    get_metric,
    hash_cell_vectors,
)
from duckclust.subspace.search.leaves import Metric
from duckclust.subspace.search.planning import plan_index


def build_index(call: Call) -> Job[Table]:
    id_column, metric_name, seed = call.get_named_column("id"), call.get_choice("metric", METRIC_NAMES), call.get_seed()
    metric, has_model = Metric[metric_name.upper()], call.is_set("model")
    model = read_model(call.payload, *ALGORITHMS) if has_model else None
    vectors = _resolve_vector_columns(call, id_column, model)
    call.require_rows()
    has_default_columns = model is None and not call.is_set("columns") and not vectors.is_list
    text_columns = [name for name in call.filter_columns(is_text_type) if name != id_column and has_default_columns]
    points, ids, _ = yield from read_source_rows(call, vectors, metric, id_column, text_columns)
    if metric == Metric.COSINE and not len(points):
        raise InputError("every vector is zero or lacks a value, and so has no cosine distance; check the columns")
    require_complete_rows(vectors, len(points))
    header = {
        **vectors._replace(width=points.shape[1]).to_json(),
        "settings": {"id": id_column, "metric": metric_name, "seed": seed, "has_model": has_model},
        "missing_rows": call.row_count - len(points),
    }
    return build_calibrated_table(header, points, ids, _predict_labels(points, model) if has_model else None)


def build_calibrated_table(header: dict[str, Any], points: Array, ids: pa.Array, labels: Array | None) -> Table:
    """Partitions and calibrates all rows, which are sorted by id."""
    plan = plan_index(points, get_metric(header), labels, header["settings"]["seed"])
    cells = Cells(plan.cell_sizes, plan.cell_labels, ids.take(to_arrow(plan.id_ranks)), plan.id_ranks)
    header = header | {
        "dtype": points.dtype.str,
        "layout": plan.layout_name,
        "calibration": {"cells": len(cells.sizes), "rows": len(ids), "changed_rows": 0, **plan.calibration},
        "vector_checksum": format_vector_checksum(hash_cell_vectors(plan.points, cells).sum()),
    }
    return build_index_table(header, cells, plan.points, np.zeros(len(cells.sizes), np.int64))


def _predict_labels(points: Array, model: Model | None) -> Array:
    """Returns each row's cluster id in `model`, or 0. An empty model table is None."""
    if model is None:
        return np.zeros(len(points), np.int64)
    return BoxModel(model).box_set.label_rows(points.T).astype(np.int64)


def _resolve_vector_columns(call: Call, id_column: str, model: Model | None) -> VectorColumns:
    if model is None:
        return VectorColumns.from_arguments(call, excluded=(id_column,))
    vectors = VectorColumns.from_model(model.header, call)
    if call.is_set("columns") and set(call.get_named_columns("columns")) != set(vectors.columns):
        raise InputError(
            f"the model was fitted on {format_names(vectors.columns)}; set columns to those names, or omit it"
        )
    return vectors
