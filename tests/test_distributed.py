import os
import signal
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dask.distributed import Client, LocalCluster, get_worker

from duckclust import demo
from duckclust.distributed import Dataset, worker
from tests.support import connect, fetch_rows, fetch_value

pytestmark = pytest.mark.xdist_group("dask_cluster")
WORKER_MEMORY_BYTES = 4 << 30


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    options["memory_limit"] = WORKER_MEMORY_BYTES
    with (
        LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def con():
    with connect() as con:
        demo.create_tables(con)
        yield con


def write_parquet_files(con, query, directory):
    """Stores `query` as the table all_rows and as five Parquet files, and returns their glob pattern."""
    directory.mkdir()
    con.execute(f"CREATE OR REPLACE TABLE all_rows AS {query}")
    for part in range(5):
        con.execute(f"COPY (FROM all_rows WHERE rowid % 5 = {part}) TO ?", [f"{directory}/{part}.parquet"])
    return f"{directory}/*.parquet"


def build_blobs_query(row_count):
    return f"SELECT i AS id, i % 3 * 9 + sin(i) AS x, cos(i * i) AS y FROM range({row_count}) _(i)"


def build_categories_query(row_count):
    return f"""SELECT 'a' || hash(i) % 40 AS a, 'b' || if(i % 3 = 0, hash(i) % 40, hash(-i) % 40) AS b,
               (hash(i * 7) % 900)::INTEGER AS c FROM range({row_count}) _(i)"""


def build_mixed_query(row_count):
    """Has a column for each of the encoder's decisions: identifiers, skew, dates, numbers as text, and NULLs."""
    return f"""SELECT i AS id, md5(i::VARCHAR)::UUID AS token, exp(i % 3 * 2 + sin(i)) AS spend,
               DATE '2026-01-01' + (i % 3 * 90 + hash(i) % 30)::INTEGER AS joined, i % 3 = 0 AS is_member,
               if(i % 17 = 0, 'NA', round(i % 3 * 5 + cos(i), 2)::VARCHAR) AS score, 1 + i % 4 AS visits,
               if(i % 13 = 0, NULL, 'plan ' || i % 3) AS plan, (i % 3 + i % 7 / 10)::DECIMAL(5, 2) AS fee
               FROM range({row_count}) _(i)"""


@pytest.mark.parametrize(
    ("algorithm", "query", "arguments"),
    [
        ("ushapelet", "FROM trace", {"k": 4, "r": 200}),
        ("cactus", "FROM orders", {}),
        ("cactus", build_categories_query(150_000), {"columns": ["a", "b", "c"], "min_support": 0.001}),
        ("categorical", build_categories_query(60_000), {"k": 4}),
        ("rock", "FROM orders", {"k": 2, "theta": 0.5}),
        ("kmeans", build_blobs_query(120_000), {"columns": ["x", "y"]}),
        ("mixture", build_mixed_query(60_000), {"k": 3}),
        ("mixture", build_mixed_query(900), {"columns": ["plan", "spend"], "weight_column": "visits"}),
        ("kmeans", build_mixed_query(900), {"k": 3, "scale": {"spend": "log"}, "column_weights": {"fee": 2}}),
        ("hdbscan", build_blobs_query(12_000), {"columns": ["x", "y"]}),
        ("fuzzy", build_blobs_query(120_000), {"columns": ["x", "y"], "k": 3}),
        *((algorithm, "FROM items", {}) for algorithm in ("subspace", "mafia", "clique")),
    ],
    ids=lambda parameter: parameter if len(str(parameter)) < 12 else "",
)
def test_model_equals_single_node_model(client, con, tmp_path, algorithm, query, arguments):
    model = Dataset(client, write_parquet_files(con, query, tmp_path / "data")).fit(algorithm, **arguments)
    named_arguments = "".join(f", {name} := {argument!r}" for name, argument in arguments.items())
    assert len(model) > 1
    assert fetch_rows(con.register("model", model), "FROM model") == fetch_rows(
        con, f"FROM {algorithm}_fit('all_rows'{named_arguments})"
    )


def test_merged_snapshots_count_every_row_and_accept_updates(client, con, tmp_path):
    dataset = Dataset(client, write_parquet_files(con, "FROM events", tmp_path / "data"))
    con.register("merged", dataset.fit("clustream", time_column="ts", tick=timedelta(hours=1), q=20))
    con.execute("CREATE TABLE single_node AS FROM clustream_fit('events', 'ts', tick := INTERVAL 1 HOUR, q := 20)")
    week_query = "SELECT n, center, window_start FROM clustream_horizon('{}', INTERVAL 7 DAY, k := 3) ORDER BY center"
    for (n, center, start), expected in zip(
        fetch_rows(con, week_query.format("merged")), fetch_rows(con, week_query.format("single_node")), strict=True
    ):
        assert (n, start) == expected[::2]
        np.testing.assert_allclose(center, expected[1])
    assert fetch_value(con, "SELECT sum(n) FROM clustream_update('new_events', 'merged')") == 15 * 1440


@pytest.mark.parametrize(
    ("algorithm", "build_query", "arguments"),
    [("kmeans", build_blobs_query, {"k": 3}), ("cactus", build_categories_query, {})],
)
def test_bytes_sent_do_not_grow_with_row_count(client, con, tmp_path, algorithm, build_query, arguments):
    max_bytes = []
    for row_count in (300_000, 900_000):
        dataset = Dataset(client, write_parquet_files(con, build_query(row_count), tmp_path / str(row_count)))
        dataset.fit(algorithm, **arguments)
        max_bytes.append(max(dataset.bytes_sent))
    assert max_bytes[1] < 1.1 * max_bytes[0]


@pytest.mark.skipif(os.name != "posix", reason="requires SIGKILL")
def test_worker_crash_loses_and_duplicates_no_rows(client, con, tmp_path):
    def install_crash_hook(owner, name, marker_path):
        """Makes the first worker that calls the function a second time kill its own process."""
        original, calls = getattr(owner, name), []

        def call_or_crash(*arguments):
            calls.append(arguments)
            if len(calls) == 2:
                setattr(owner, name, original)
                with suppress(FileExistsError):
                    os.mkdir(marker_path)
                    os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments)

        setattr(owner, name, call_or_crash)

    dataset = Dataset(client, write_parquet_files(con, build_mixed_query(9000), tmp_path / "data"))
    client.run(install_crash_hook, worker, "normalize_array", tmp_path / "crashed_fit")  # In the middle of a scan.
    con.register("model", model := dataset.fit("mixture", k=3))
    assert fetch_rows(con, "FROM model") == fetch_rows(con, "FROM mixture_fit('all_rows', k := 3)")
    client.wait_for_workers(2)
    client.run(install_crash_hook, Path, "replace", tmp_path / "crashed_label")  # With one file done and one written.
    assert dataset.label(model, tmp_path / "out") == 9000
    assert fetch_rows(con, f"FROM '{tmp_path}/out/*.parquet' ORDER BY id") == fetch_rows(
        con, "FROM cluster_predict('all_rows', 'model')"
    )
    assert len(list(tmp_path.glob("crashed_*"))) == 2
    assert len(list(tmp_path.glob("out/*"))) == 5
    client.wait_for_workers(2)


def test_invalid_input_is_rejected_and_leaves_no_files(client, con, tmp_path):
    dataset = Dataset(client, files := write_parquet_files(con, "FROM customers", tmp_path / "data"))
    with pytest.raises(duckdb.Error, match='kmeans_fit: the source has no column "height"'):
        dataset.fit("kmeans", columns=["height"])
    with pytest.raises(ValueError, match="one of"):
        dataset.fit("stream")
    unrelated_model = con.sql("FROM kmeans_fit('events', k := 2)").to_arrow_table()
    with pytest.raises(FileExistsError):
        dataset.label(unrelated_model, tmp_path / "data")
    with pytest.raises(duckdb.Error, match='no column "latency"'):
        dataset.label(unrelated_model, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))
    con.execute("COPY (SELECT * REPLACE (age / 2 AS age) FROM customers) TO ?", [f"{tmp_path}/data/mismatched.parquet"])
    with pytest.raises(ValueError, match="differ in their columns"):
        Dataset(client, files)


def assert_equals_single_node(client, con, pattern, output_directory):
    dataset = Dataset(client, pattern)
    con.execute(f"CREATE OR REPLACE TABLE all_rows AS FROM '{pattern}'")
    con.register("model", model := dataset.fit("mixture", k=2))
    assert fetch_rows(con, "FROM model") == fetch_rows(con, "FROM mixture_fit('all_rows', k := 2)")
    assert dataset.label(model, output_directory) == fetch_value(con, "SELECT count(*) FROM all_rows")
    actual, expected = (
        con.sql(f"FROM '{output_directory}/*.parquet'"),
        con.sql("FROM cluster_predict('all_rows', 'model')"),
    )
    assert (actual.columns, actual.types, actual.fetchall()) == (expected.columns, expected.types, expected.fetchall())


def test_hive_columns_have_the_types_of_the_whole_data_set(client, con, tmp_path, monkeypatch):
    (working_directory := tmp_path / "run=[1]").mkdir()
    monkeypatch.chdir(working_directory)
    con.execute(f"""COPY (
        SELECT *, ['7', 'a/b', NULL][id % 3 + 1] AS region, nullif(id % 2, 1) AS part, DATE '2026-01-01' AS "the day"
        FROM ({build_blobs_query(300)})
    ) TO 'data' (FORMAT parquet, PARTITION_BY (region, part, "the day"))""")
    assert_equals_single_node(client, con, "data/**/*.parquet", "out")
    assert fetch_rows(con, "SELECT DISTINCT region FROM 'out/*.parquet' ORDER BY 1") == [("7",), ("a/b",), (None,)]


def test_files_are_read_by_name_and_columns_by_name_and_type(client, con, tmp_path):
    (directory := tmp_path / "it's").mkdir()
    for index, name in enumerate(["a1", "a[1]", *["a*", "a?"] * (os.name == "posix")]):
        values = np.sin(np.arange(50.0 + index)) + 9 * (index % 2)
        columns = {"x.y": values, 'Ä"B': values[::-1], "vec": [[value, 1] for value in values]}
        table = pa.table(
            {name.replace("x", "X"): column for name, column in reversed(columns.items())} if index % 2 else columns
        )
        pq.write_table(table, directory / f"{name}.parquet", use_compliant_nested_type=index < 1)
    (link := tmp_path / "data").symlink_to(directory)
    assert_equals_single_node(client, con, f"{link}/*.parquet", tmp_path / "out")
    dataset = Dataset(client, (directory / "*.parquet", directory / "a1.parquet"))
    assert sum(dataset.fit("kmeans", columns="vec", k=2)["n"].to_pylist()) == fetch_value(
        con, "SELECT count(*) FROM all_rows"
    )
    pq.write_table(table.rename_columns({"vec": "other"}), directory / "b.parquet")
    with pytest.raises(ValueError, match='differ in their columns or types: "other", "vec"'):
        Dataset(client, directory / "*.parquet")


def test_worker_database_stays_within_the_workers_limits(client):
    def get_settings():
        query = """SELECT current_setting('threads'), parse_formatted_bytes(current_setting('memory_limit')),
                   current_setting('temp_directory')"""
        return *fetch_rows(worker._get_connection(), query)[0], get_worker().local_directory

    for address in client.nthreads():
        thread_count, memory_bytes, spill_directory, local_directory = client.submit(
            get_settings, workers=[address], pure=False
        ).result()
        assert thread_count == 1
        assert 0 < memory_bytes < WORKER_MEMORY_BYTES / 2
        assert spill_directory.startswith(local_directory)
