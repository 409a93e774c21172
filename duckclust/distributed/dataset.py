"""The Dask driver. It runs a SQL function on an empty table, and the workers execute the passes of its job."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any

import cloudpickle
import duckdb
import pyarrow as pa
from dask.distributed import Client, wait

import duckclust
from duckclust.distributed import worker
from duckclust.distributed.parquet_files import count_file_rows, read_schema
from duckclust.distributed.worker import Partition
from duckclust.execution.call import Call
from duckclust.execution.protocol import Job, ScanRequest, merge_reducers
from duckclust.udf.callbacks import remote_executors

ALGORITHMS = (
    "ushapelet",
    "cactus",
    "categorical",
    "rock",
    "kmeans",
    "mixture",
    "hdbscan",
    "fuzzy",
    "clustream",
    "subspace",
    "mafia",
    "clique",
)
# The sample that sets CluStream's scale and tick. More rows estimate them better, but all are sent to the driver.
TEMPLATE_SAMPLE_ROWS = 20_000
STAGING_DIRECTORY_NAME = ".duckclust-staging"

type FilePattern = str | os.PathLike[str]


class Dataset:
    """Parquet files, split into one partition per worker thread. The driver and all workers must see the same paths."""

    def __init__(self, client: Client, files: FilePattern | Iterable[FilePattern]) -> None:
        self.client = client
        self.bytes_sent: list[int] = []  # Per partition, during the last `fit` or `label`.
        patterns = [os.fspath(path) for path in ([files] if isinstance(files, str | os.PathLike) else files)]
        with duckdb.connect() as connection:
            row_counts = count_file_rows(connection, patterns)
            self._schema = read_schema(connection, list(row_counts))
            [(self._time_zone,)] = connection.execute("SELECT current_setting('TimeZone')").fetchall()
        # Workers may have another working directory.
        self._row_counts = {os.path.abspath(path): row_count for path, row_count in row_counts.items()}
        self._partitions: list[Partition] = []

    def _partition_files(self) -> None:
        """Runs at the start of each call, because the cluster may have been scaled since the last."""
        partition_count = min(max(sum(self.client.nthreads().values()), 1), len(self._row_counts))
        groups = _balance_files(self._row_counts, partition_count)
        self._partitions = [Partition(group, self._schema, self._time_zone) for group in groups]
        self.bytes_sent = [0] * partition_count

    def fit(self, algorithm: str, **arguments: Any) -> pa.Table:
        """Returns the model table of `<algorithm>_fit` over all files, with `arguments` as its named arguments."""
        if algorithm not in ALGORITHMS:
            raise ValueError(f"algorithm must be one of {', '.join(ALGORITHMS)}, not {algorithm!r}")
        if not all(map(str.isidentifier, arguments)):
            raise ValueError(f"the argument names of {algorithm}_fit must be identifiers, not {list(arguments)}")
        sql = f"FROM {algorithm}_fit('source'" + "".join(f', "{name}" := ?' for name in arguments) + ")"
        self._partition_files()
        with duckclust.connect() as connection:
            # A table keeps DuckDB's types, some of which Arrow would change.
            connection.register("first_file", self._schema.read_files(connection, [next(iter(self._row_counts))]))
            connection.execute("CREATE TABLE source AS FROM first_file LIMIT 0")
            if algorithm != "clustream":
                with self._install_executor(connection):
                    return connection.sql(sql, params=list(arguments.values())).to_arrow_table()
            connection.register("sample", self._sample_rows()).execute("INSERT INTO source FROM sample")
            template = connection.sql(sql, params=list(arguments.values())).to_arrow_table()
            parts = self._map_partitions(
                partial(worker.run_query, "FROM clustream_part('source', 'template')", [], template=template)
            )
            connection.register("parts", pa.concat_tables(parts))
            # The files are disjoint, so equal rows in two of them are separate rows.
            return connection.sql("FROM clustream_merge('parts', repeats := 'absorb')").to_arrow_table()

    def label(self, model: pa.Table, output_directory: str | os.PathLike[str]) -> int:
        """Writes `cluster_predict`'s result for each file into a new or empty directory, and returns the row count."""
        directory = Path(output_directory).absolute()
        if directory.exists() and any(directory.iterdir()):
            raise FileExistsError(f"output_directory {directory} is not empty; pass a new or empty directory")
        self._partition_files()
        # Workers write only here. Once it is removed, a task that outlives the call can add nothing to the output.
        (staging_directory := directory / STAGING_DIRECTORY_NAME).mkdir(parents=True)
        staged_paths = {file: staging_directory / f"part-{index:06}" for index, file in enumerate(self._row_counts)}
        try:
            row_count = sum(self._map_partitions(partial(worker.label_files, pa.table(model), staged_paths)))
            for path in staged_paths.values():
                path.rename(directory / f"{path.name}.parquet")
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        return row_count

    def _map_partitions[T](self, task: Callable[[Partition], T]) -> list[T]:
        """Runs `task` on every partition, and adds the sizes of the results to `bytes_sent`."""
        run_task = partial(worker.run_pickled_task, cloudpickle.dumps(task))
        futures = self.client.map(run_task, self._partitions, pure=False)
        try:
            wait(futures)  # Before raising any failure, so that no task is still writing during cleanup.
            payloads = self.client.gather(futures)
        finally:
            # Dask would otherwise start the queued tasks after Ctrl-C, and repeat a finished one if its worker died.
            for future in futures:
                future.release()
        self.bytes_sent = [total + len(payload) for total, payload in zip(self.bytes_sent, payloads, strict=True)]
        return list(map(cloudpickle.loads, payloads))

    def _sample_rows(self) -> pa.Table:
        """Returns about TEMPLATE_SAMPLE_ROWS rows, drawn from each partition in proportion to its size."""
        row_counts = self._row_counts  # A local, so that the closure does not pickle `self`.
        fraction = TEMPLATE_SAMPLE_ROWS / sum(row_counts.values())

        def sample_partition(partition: Partition) -> pa.Table:
            size = 1 + int(fraction * sum(row_counts[file] for file in partition.files))
            return worker.run_query("FROM source AS _dc_row ORDER BY hash(_dc_row) LIMIT ?", [size], partition)

        return pa.concat_tables(self._map_partitions(sample_partition))

    @contextmanager
    def _install_executor(self, connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
        """Routes the jobs of `connection`'s database to `_drive_job` for the duration of the block."""
        [(database_id,)] = connection.execute("SELECT _dc_database()").fetchall()
        remote_executors[database_id] = self._drive_job
        try:
            yield
        finally:
            del remote_executors[database_id]

    def _drive_job[T](self, start_job: Callable[[Call], Job[T]], call: Call) -> T:
        """Runs a job to completion, serving each request on the workers, and returns its result."""
        call.row_count = sum(self._row_counts.values())
        job, response = start_job(call), None
        while True:
            try:
                request = job.send(response)
            except StopIteration as stop:
                return stop.value
            if not isinstance(request, ScanRequest):
                raise NotImplementedError(f"Dask workers cannot serve a {type(request).__name__}")
            used_columns = None if call.used_columns is None else list(call.used_columns)
            reducers = self._map_partitions(partial(worker.reduce_rows, request.create_reducer, used_columns))
            response = reduce(merge_reducers, reducers)


def _balance_files(row_counts: dict[str, int], group_count: int) -> list[list[str]]:
    """Assigns each file, largest first, to the group with the fewest rows."""
    groups: list[list[str]] = [[] for _ in range(group_count)]
    loads = [0] * group_count
    for file in sorted(row_counts, key=lambda file: -row_counts[file]):
        index = loads.index(min(loads))
        groups[index].append(file)
        loads[index] += row_counts[file]
    return groups
