"""Lists a data set's Parquet files, and gives every subset of them the columns that DuckDB gives the whole."""

import glob
import os
from typing import NamedTuple

import duckdb
from duckdb import DuckDBPyConnection

from duckclust.execution.call import format_names, normalize_name
from duckclust.execution.quoting import quote_name


def _escape_paths(paths: list[str]) -> list[str]:
    """DuckDB expands every path, so that a file named a[1].parquet would read a1.parquet."""
    return [*map(glob.escape, paths)]


def _describe_files(connection: DuckDBPyConnection, paths: list[str], options: str = "") -> dict[str, str]:
    rows = connection.execute(f"DESCRIBE FROM read_parquet(?{options})", [_escape_paths(paths)]).fetchall()
    return {name: sql_type for name, sql_type, *_ in rows}


class Schema(NamedTuple):
    column_types: dict[str, str]
    is_hive_partitioned: bool

    def read_files(self, connection: DuckDBPyConnection, paths: list[str]) -> duckdb.DuckDBPyRelation:
        """The casts are for Hive columns, whose types DuckDB would infer from these paths alone."""
        columns = (
            f"{quote_name(name)}::{sql_type} AS {quote_name(name)}" for name, sql_type in self.column_types.items()
        )
        options = ", hive_types_autocast := false" if self.is_hive_partitioned else ", hive_partitioning := false"
        return connection.sql(
            f"SELECT {', '.join(columns)} FROM read_parquet(?{options})", params=[_escape_paths(paths)]
        )


def count_file_rows(connection: DuckDBPyConnection, patterns: list[str]) -> dict[str, int]:
    """Returns the row count of each file that matches and has rows, in DuckDB's order."""
    query = "SELECT file_name, num_rows FROM parquet_file_metadata(?) WHERE num_rows > 0"
    # A file that several patterns match is read once.
    row_counts = {os.path.normpath(path): count for path, count in connection.execute(query, [patterns]).fetchall()}
    if not row_counts:
        raise ValueError(f"the files {patterns} have no rows")
    return row_counts


def read_schema(connection: DuckDBPyConnection, paths: list[str]) -> Schema:
    """Raises ValueError unless all files have the same columns and types, in any order."""
    # Files with equal Parquet schemas need one DESCRIBE between them.
    distinct_files = connection.execute(
        """SELECT min(file_name) FROM (
               SELECT file_name, list(
                   (name, duckdb_type, repetition_type, num_children, converted_type) ORDER BY column_id
               ) AS columns
               FROM parquet_schema(?) GROUP BY file_name
           ) GROUP BY columns ORDER BY 1""",
        [_escape_paths(paths)],
    ).fetchall()
    columns = {
        path: {
            (normalize_name(name), sql_type)
            for name, sql_type in _describe_files(connection, [path], ", hive_partitioning := false").items()
        }
        for (path,) in distinct_files
    }
    first_path, *other_paths = columns
    for path in other_paths:
        if names := sorted({name for name, _ in columns[path] ^ columns[first_path]}):
            raise ValueError(
                f"{first_path} and {path} differ in their columns or types: {format_names(names)}; "
                "write all files with the same schema"
            )
    # As in DuckDB, the directories are columns only if every path has the same keys.
    hive_keys = {
        frozenset(part.split("=")[0] for part in os.path.dirname(path).split(os.sep) if "=" in part) for path in paths
    }
    return Schema(_describe_files(connection, paths), is_hive_partitioned=len(hive_keys) == 1)
