"""Runs the plots' queries, whose tables may be names or data frames."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike, fspath
from typing import Any, NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection, DuckDBPyRelation, TransactionException

from duckclust.execution.call import find_name, normalize_name
from duckclust.models.storage import read_header

type TableInput = Any  # The name of a table, view or file; a path; a data frame; or a DuckDB relation.

_TABLE_PARAMETERS = ("source", "model", "snapshots", "shapelets", "labelled")


def is_named(table: TableInput) -> bool:
    return isinstance(table, str | PathLike)


def format_table_name(table: TableInput) -> str:
    return str(table) if is_named(table) else "the data frame"


@contextmanager
def open_query(connection: DuckDBPyConnection, query: str, **parameters: Any) -> Iterator[DuckDBPyRelation]:
    """Yields the relation of `query`. A data frame in a table parameter is a temporary view until the block ends."""
    with ExitStack() as stack:
        for name in filter(parameters.__contains__, _TABLE_PARAMETERS):
            table = parameters[name]
            parameters[name] = fspath(table) if is_named(table) else stack.enter_context(_register(connection, table))
        yield connection.sql(query, params=parameters)


@contextmanager
def _register(connection: DuckDBPyConnection, frame: Any) -> Iterator[str]:
    connection.register(name := f"_dc_plot_{uuid.uuid4().hex}", frame)
    try:
        yield name
    finally:
        with suppress(TransactionException):  # The rollback of an aborted transaction drops the view.
            connection.unregister(name)


def fetch_table(connection: DuckDBPyConnection, query: str, **parameters: Any) -> pa.Table:
    """Returns the result of `query`, with column names in lowercase whatever preserve_identifier_case is."""
    with open_query(connection, query, **parameters) as relation:
        table = relation.to_arrow_table()
    return table.rename_columns(list(map(normalize_name, table.column_names)))


def fetch_records(connection: DuckDBPyConnection, query: str, **parameters: Any) -> list[dict[str, Any]]:
    return fetch_table(connection, query, **parameters).to_pylist()


def read_column_types(connection: DuckDBPyConnection, source: TableInput) -> dict[str, str]:
    records = fetch_records(connection, "FROM (DESCRIBE FROM query_table($source))", source=source)
    return {record["column_name"]: record["column_type"] for record in records}


def read_model_header(connection: DuckDBPyConnection, model: TableInput, *algorithms: str) -> dict[str, Any]:
    """Returns the JSON header of the table `model`, whose algorithm must be in `algorithms` if any is given."""
    name = format_table_name(model)
    if not find_name("model", read_column_types(connection, model)):
        raise ValueError(f'{name} has no "model" column; pass the result of a _fit function, after the source')
    query = "SELECT _dc_table.model FROM query_table($model) _dc_table WHERE _dc_table.model IS NOT NULL LIMIT 1"
    if not (records := fetch_records(connection, query, model=model)):
        raise ValueError(f"{name} has no clusters to plot")
    header = read_header([records[0]["model"]])
    if algorithms and header["algorithm"] not in algorithms:
        raise ValueError(
            f"this plot requires a {' or '.join(algorithms)} model, but {name} is a {header['algorithm']} model"
        )
    return header


class LoadedModel(NamedTuple):
    """A model that labels rows, in memory, so that a view or file is not evaluated for each query."""

    table: pa.Table
    header: dict[str, Any]
    columns: list[dict[str, Any]]  # The rows of cluster_columns.
    snapshots: pa.Table | None  # The snapshot table whose horizon `table` is.

    @property
    def is_series(self) -> bool:
        return self.header["algorithm"] == "ushapelet"

    @property
    def cluster_numbers(self) -> list[int]:
        return sorted(self.table["cluster"].to_pylist())


def load_model(connection: DuckDBPyConnection, model: TableInput, *algorithms: str) -> LoadedModel:
    """Reads `model`. A snapshot table gives the clusters of all its rows."""
    algorithm = read_model_header(connection, model, *algorithms)["algorithm"]
    if algorithm == "subspace_index":
        raise ValueError(f"{format_table_name(model)} is a search index; pass the result of a _fit function")
    table, snapshots = fetch_table(connection, "FROM query_table($model)", model=model), None
    columns = fetch_records(connection, "FROM cluster_columns($model)", model=table)
    if algorithm == "clustream":
        table, snapshots = fetch_table(connection, "FROM clustream_horizon($snapshots)", snapshots=table), table
    return LoadedModel(table, read_model_header(connection, table), columns, snapshots)
