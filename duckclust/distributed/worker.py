"""The tasks that a Dask worker runs on a partition. All are idempotent, so Dask can retry those of a lost worker."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa
from dask.distributed import get_worker
from duckdb import DuckDBPyConnection

import duckclust
from duckclust.arrow.conversion import normalize_array
from duckclust.core.task_context import TaskContext, current_task
from duckclust.distributed.parquet_files import Schema
from duckclust.execution.protocol import Reducer

CHUNK_ROWS = 2048  # DuckDB's vector size, so reducers get chunks of the same size as from a UDF.
# DuckDB's share. Python holds samples and counts beside it, and Dask pauses a worker at 0.8.
MEMORY_LIMIT_FRACTION = 0.4

_database_lock = threading.Lock()


@cache
def _open_database(memory_limit: int | None, spill_directory: str) -> DuckDBPyConnection:
    # A task runs on the thread that Dask gives it, and DuckDB starts no others.
    config: dict[str, Any] = {"threads": 1, "async_threads": 0, "temp_directory": spill_directory}
    if memory_limit:
        config["memory_limit"] = f"{int(MEMORY_LIMIT_FRACTION * memory_limit)}B"
    return duckclust.connect(config=config | {"autoinstall_known_extensions": False})


def _get_connection() -> DuckDBPyConnection:
    """Returns the current worker's in-memory database. Its tasks share it, and so share one memory limit."""
    worker = get_worker()
    with _database_lock:
        return _open_database(worker.memory_manager.memory_limit, os.path.join(worker.local_directory, "duckdb"))


class Partition(NamedTuple):
    """The Parquet files that one task reads, the data set's schema, and the driver's time zone."""

    files: list[str]
    schema: Schema
    time_zone: str

    def open_cursor(self) -> DuckDBPyConnection:
        """Returns a cursor on which the view `source` reads `files`."""
        cursor = _get_connection().cursor()
        cursor.execute("SET enable_progress_bar = false")
        cursor.execute("SET TimeZone = ?", [self.time_zone])
        return cursor.register("source", self.schema.read_files(cursor, self.files))

    def read_chunks(self, columns: list[str] | None) -> Iterator[pa.StructArray]:
        """Yields non-empty chunks of `columns`, or of all columns for None."""
        with self.open_cursor() as cursor:
            relation = cursor.sql("FROM _dc_select_columns('source', ?)", params=[columns])
            for batch in relation.to_arrow_reader(CHUNK_ROWS):
                if len(batch):
                    yield normalize_array(pa.chunked_array(batch.columns))


def run_pickled_task(pickled_task: bytes, partition: Partition) -> bytes:
    """Runs a task on one thread. The result is pickled here, so that the driver can measure its size."""
    with current_task.set(TaskContext("duckclust", thread_count=1, may_show_progress=False)):
        return cloudpickle.dumps(cloudpickle.loads(pickled_task)(partition))


def run_query(sql: str, parameters: list[Any], partition: Partition, **tables: pa.Table) -> pa.Table:
    """Returns the result of `sql`, which can read the partition as `source` and each of `tables` by its name."""
    with partition.open_cursor() as cursor:
        for name, table in tables.items():
            cursor.register(name, table)
        return cursor.sql(sql, params=parameters).to_arrow_table()


def reduce_rows(make_reducer: Callable[[], Reducer], columns: list[str] | None, partition: Partition) -> Reducer:
    reducer = make_reducer()
    for chunk in partition.read_chunks(columns):
        reducer.add(chunk)
    return reducer


def label_files(model: pa.Table, output_paths: dict[str, Path], partition: Partition) -> int:
    """Writes each file's labeled rows atomically to its entry in `output_paths`, and returns the row count."""
    row_count = 0
    for file in partition.files:
        temporary_path = output_paths[file].with_suffix(f".{uuid.uuid4().hex}")
        with partition._replace(files=[file]).open_cursor() as cursor:
            copy_sql = "COPY (FROM cluster_predict('source', 'model')) TO ? (FORMAT parquet)"
            row_count += cursor.register("model", model).execute(copy_sql, [str(temporary_path)]).fetchall()[0][0]
        temporary_path.replace(output_paths[file])
    return row_count
