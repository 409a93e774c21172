import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow as pa
import pytest

from duckclust.execution.registry import job_registry
from tests.calls import CALLS, build_call_sql, create_call_tables
from tests.native.paths import DATABASE_KINDS, connect_as
from tests.support import fetch_rows

THREAD_COUNT, QUERY_COUNT = 8, 1000  # Queries for each kind of database.


@pytest.mark.parametrize("kind", DATABASE_KINDS)
def test_mixed_queries_with_failures_and_interrupts_leak_nothing(kind, monkeypatch):
    monkeypatch.setattr("duckclust.udf.native.executors.WARMUP_CHUNKS", 1)
    con = connect_as(kind)
    create_call_tables(con)
    expected_row_counts = {name: len(fetch_rows(con, build_call_sql(name))) for name in CALLS}
    cursors, outcomes = [con.cursor() for _ in range(THREAD_COUNT)], set()

    def run_queries(cursor, seed, query_count):
        rng = random.Random(seed)
        for _ in range(query_count):
            name, scenario = rng.choice(list(CALLS)), rng.choices(["result", "failure", "interrupt"], [8, 1, 1])[0]
            overrides = (
                {"source": "'snapshots'", "seed": "'x'"} if scenario == "failure" and name.endswith("_fit") else {}
            )
            timer = threading.Timer(rng.random() / 20, cursor.interrupt if scenario == "interrupt" else int)
            timer.start()
            try:
                assert len(fetch_rows(cursor, build_call_sql(name, **overrides))) == expected_row_counts[name]
                outcomes.add("result")
            except duckdb.Error as error:
                assert scenario == "interrupt" or overrides, error
                outcomes.add(scenario)
            timer.cancel()
            timer.join()
        fetch_rows(cursor, build_call_sql("duckclust_functions"))  # A new call releases the connection's earlier jobs.

    def run_and_measure(query_count, seed):
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            list(
                pool.map(
                    run_queries, cursors, range(seed, seed + THREAD_COUNT), [query_count // THREAD_COUNT] * THREAD_COUNT
                )
            )
        gc.collect()
        return len(job_registry), pa.total_allocated_bytes(), len(gc.get_objects())

    job_count, arrow_bytes, object_count = run_and_measure(QUERY_COUNT // 5, 0)
    later_job_count, later_arrow_bytes, later_object_count = run_and_measure(
        QUERY_COUNT - QUERY_COUNT // 5, THREAD_COUNT
    )
    assert outcomes == {"result", "failure", "interrupt"}
    assert later_job_count <= job_count
    assert later_arrow_bytes < arrow_bytes + 100_000
    assert later_object_count < object_count + 1000
