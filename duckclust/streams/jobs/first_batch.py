"""Chooses a stream's columns by the encoder's roles, and runs the statistics pass of its first batch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from duckclust.core import InputError
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, ScanRequest
from duckclust.execution.sql_types import is_numeric_type
from duckclust.features.encoder import get_column_weights, get_scale_methods
from duckclust.features.profile import (
    MAX_INSPECTED_ROWS,
    MAX_SAMPLE_VALUES,
    UPDATABLE_ROLES,
    get_weight_column,
    profile_source,
)
from duckclust.features.roles import ColumnDecision, has_identifier_name
from duckclust.features.row_identity import NewRows
from duckclust.features.vectors import VectorColumns
from duckclust.streams.jobs.batches import BatchStatistics, add_missing_value_counts
from duckclust.streams.jobs.columns import StreamColumns
from duckclust.streams.jobs.row_reader import RowReader
from duckclust.streams.scale_options import ScaleOptions

MIN_PREDICTED_ROWS = 50_000  # For fewer rows, a separate scan for the roles takes only milliseconds.

type BatchScanner = Callable[[RowReader], Job[NewRows[BatchStatistics] | None]]


def scan_first_batch(
    call: Call, create_reader: Callable[..., RowReader], scan: BatchScanner, time_column: str | None = None
) -> Job[tuple[StreamColumns, NewRows[BatchStatistics]]]:
    """Reads `columns`, `scale`, `column_weights`, `weight_column` and `missing`."""
    weight_column = get_weight_column(call)
    reserved = {name: use for name, use in [(time_column, "time_column"), (weight_column, "weight_column")] if name}
    create_reader = partial(create_reader, weight_column=weight_column)
    missing, new_rows = call.get_choice("missing", ["use", "skip"]), None
    named = call.get_named_columns("columns") if call.is_set("columns") else []
    if vectors := VectorColumns.find_list_column(call, tuple(reserved)):
        decisions = _list_decisions(call, vectors.columns, "list of numbers", "a list column is used alone", reserved)
    elif named and all(is_numeric_type(call.column_types[name]) for name in named):
        decisions = _list_decisions(call, named, "number", "not named in columns", reserved)
    else:
        profiling = profile_source(call, UPDATABLE_ROLES, MAX_INSPECTED_ROWS, reserved=reserved, is_updatable=True)
        # A scan for the roles would add 15% to a large fit. So the statistics pass runs on the predicted columns and
        # samples the rows, and is repeated only if the roles differ.
        if not named and call.row_count >= MIN_PREDICTED_ROWS and (predicted := _predict_columns(call, reserved)):
            reader = create_reader(VectorColumns.from_scalar_columns(predicted))
            reader.profile_sample_size = min(MAX_INSPECTED_ROWS, MAX_SAMPLE_VALUES // len(call.column_types))
            new_rows = yield from scan(reader)
        chunks = new_rows.reducer.profile_sample.release_chunks() if new_rows else None
        profile = _run_on_chunks(profiling, chunks) if chunks else (yield from profiling)
        decisions = profile.decisions
    used = [decision for decision in decisions if decision.role != "excluded"]
    if not named:
        source_indices = {name: index for index, name in enumerate(call.column_types)}
        used.sort(key=lambda decision: source_indices[decision.name])
    vectors = vectors or VectorColumns.from_scalar_columns([decision.name for decision in used])
    methods, options = _read_scale_options(call, vectors)
    used = [
        decision._replace(transform="standard" if method == "auto" else method, missing_count=0)
        for decision, method in zip(used, methods, strict=True)
    ]
    call.require_rows()
    if new_rows is None or new_rows.reducer.reader.vectors != vectors:
        del new_rows  # It may hold the whole batch.
        new_rows = yield from scan(create_reader(vectors))
    assert new_rows is not None  # There is no history that the rows could repeat.
    excluded = [decision for decision in decisions if decision.role == "excluded"]
    return add_missing_value_counts(
        StreamColumns(used + excluded, options, missing, [], weight_column), new_rows
    ), new_rows


def _predict_columns(call: Call, reserved: dict[str, str]) -> list[str]:
    return [
        name
        for name, sql_type in call.column_types.items()
        if is_numeric_type(sql_type) and name not in reserved and not has_identifier_name(name)
    ]


def _run_on_chunks[T](job: Job[T], chunks: list[pa.StructArray]) -> T:
    """Runs a job that requests only scans, with `chunks` as its source."""
    reducer = None
    while True:
        try:
            request = job.send(reducer)
        except StopIteration as stop:
            return stop.value
        assert isinstance(request, ScanRequest)
        reducer = request.create_reducer()
        for rows in chunks:
            reducer.add(rows)


def _list_decisions(
    call: Call, used: list[str], reason: str, exclusion_reason: str, reserved: dict[str, str]
) -> list[ColumnDecision]:
    others = [name for name in call.column_types if name not in used]
    return [ColumnDecision(name, "numeric", reason) for name in used] + [
        ColumnDecision(name, "excluded", reserved.get(name, exclusion_reason)) for name in others
    ]


def _read_scale_options(call: Call, vectors: VectorColumns) -> tuple[list[str], ScaleOptions]:
    methods, weights = get_scale_methods(call, vectors), get_column_weights(call, vectors.columns)
    if weights and vectors.is_list:
        raise InputError(f'column_weights cannot apply to the list column "{vectors.columns[0]}"; remove it')
    requested_methods = get_scale_methods(call, vectors._replace(is_list=False))  # 'auto' is 'none' for a list.
    given_weights = np.array([weights.get(name, 0.0) for name in vectors.columns])
    return methods, ScaleOptions(np.array(requested_methods) == "auto", np.array(methods) != "none", given_weights)
