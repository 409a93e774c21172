"""Compares nearest-neighbor search with FAISS, and with DuckDB's own join.

DUCKCLUST_SEARCH_SETS picks data sets, as in `minilm,sift`. The first run downloads models; see search_data.py.
"""

import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import faiss
import numpy as np

from benchmarks.harness import connect, measure_query_seconds, measure_seconds, print_table, run_benchmarks
from benchmarks.search_data import METRICS, get_faiss_metric, load_hnsw, load_vectors, to_faiss_vectors
from benchmarks.subspace import K, compute_recall, create_vector_table
from duckclust.subspace.search.jobs import loading

SET_NAMES = os.environ.get("DUCKCLUST_SEARCH_SETS", ",".join(METRICS)).split(",")
SYNTHETIC_SETS = ("planted", "uniform")
DISTANCE_FUNCTIONS = {
    "euclidean": "array_distance",
    "cosine": "array_cosine_distance",
    "dot": "array_negative_inner_product",
}
JOIN_QUERIES = 20
RECALL = 0.95
FIRST_QUERY_SCRIPT = """
import sys, time, duckclust
con = duckclust.connect(sys.argv[1], read_only=True)
start = time.perf_counter()
con.execute("WITH one AS (FROM q LIMIT 1) SELECT neighbor_id FROM subspace_search('one', 'i')").fetchall()
print(time.perf_counter() - start)
"""


@cache
def open_indexed_set(name):
    """Returns a connection with the tables t, q and i, and the seconds that building i took."""
    con, (queries, points) = connect(), load_vectors(name)
    create_vector_table(con, "t", points)
    create_vector_table(con, "q", queries)
    index_sql = f"subspace_index('t', metric := '{METRICS[name]}')"
    con.execute(f"WITH t AS (FROM main.t LIMIT 20000) SELECT count(*) FROM {index_sql}")  # Loads the kernels.
    repeats = 1 if points.size > 10**7 else 3
    return con, measure_seconds(lambda: con.execute(f"CREATE OR REPLACE TABLE i AS FROM {index_sql}"), repeats, False)


def build_search_sql(arguments="", queries="q"):
    return f"SELECT id, neighbor_id FROM subspace_search('{queries}', 'i', {K} {arguments})"


def fetch_neighbors(con, arguments=""):
    return con.sql(build_search_sql(arguments)).fetchnumpy()["neighbor_id"].reshape(-1, K)


def benchmark_exact():
    def compare_with_flat_index(name):
        (con, _), (queries, points) = open_indexed_set(name), load_vectors(name)
        flat, queries = faiss.IndexFlat(points.shape[1], get_faiss_metric(name)), to_faiss_vectors(name, queries)
        flat.add(to_faiss_vectors(name, points))
        shared = compute_recall(fetch_neighbors(con), flat.search(queries, K)[1])
        memory = loading.count_bytes([*loading._index_cache.values()][-1]) / points.nbytes
        repeats = 3 if points.size > 10**7 else 10
        seconds = measure_query_seconds(con, build_search_sql(), 2 * repeats)
        flat_seconds = measure_seconds(lambda: flat.search(queries, K), repeats, False)
        [(layout,)] = con.sql("SELECT DISTINCT model ->> 'layout' FROM i").fetchall()
        shape = f"{len(points):,} x {points.shape[1]}"
        return [
            name,
            shape,
            METRICS[name],
            layout,
            seconds,
            flat_seconds,
            flat_seconds / seconds,
            f"{shared:.4f}",
            memory,
        ]

    headings = ["Set", "Shape", "Metric", "Layout", "Exact", "FAISS flat", "Ratio", "Shared neighbors", "Memory"]
    print_table(headings, map(compare_with_flat_index, SET_NAMES))


def compare_with_hnsw(name):
    (con, build_seconds), (hnsw, hnsw_cpu_seconds) = open_indexed_set(name), load_hnsw(name)
    queries, truth, arguments = (
        to_faiss_vectors(name, load_vectors(name)[0]),
        fetch_neighbors(con),
        f", recall := {RECALL}",
    )
    recall = compute_recall(fetch_neighbors(con, arguments), truth)

    def search_hnsw(candidate_count):
        return hnsw.search(queries, K, params=faiss.SearchParametersHNSW(efSearch=int(candidate_count)))[1]

    low, high = K - 1, K  # Finds the lowest efSearch, to 5%, that reaches our measured recall.
    while (is_short := compute_recall(search_hnsw(high), truth) < recall) and high < 2000:
        low, high = high, 2 * high
    while not is_short and high - low > max(1, high // 20):
        middle = (low + high) // 2
        low, high = (middle, high) if compute_recall(search_hnsw(middle), truth) < recall else (low, middle)
    seconds = measure_query_seconds(con, build_search_sql(arguments), 10)
    hnsw_seconds = measure_seconds(lambda: search_hnsw(high), 1 if is_short else 5, False)
    hnsw_build_seconds = hnsw_cpu_seconds / os.cpu_count()
    search_cells = [recall, seconds, compute_recall(search_hnsw(high), truth), hnsw_seconds, hnsw_seconds / seconds]
    return [name, *search_cells, build_seconds, hnsw_build_seconds, hnsw_build_seconds / build_seconds]


def benchmark_recall():
    headings = ["Set", "Recall", "Search", "HNSW's recall", "HNSW", "Ratio", "Build", "HNSW's build", "Ratio"]
    print_table(headings, (compare_with_hnsw(name) for name in SET_NAMES if name not in SYNTHETIC_SETS))


def measure_single_queries(name):
    con, function = open_indexed_set(name)[0], DISTANCE_FUNCTIONS[METRICS[name]]

    def measure_median(sql):
        statements = [f"WITH one AS (FROM q WHERE id = {row}) {sql}" for row in range(11)]
        return float(np.median([measure_query_seconds(con, statement, 1, False) for statement in statements]))

    join_sql = f"SELECT one.id, t.id FROM one JOIN t EXACT NEAREST {K} BY DISTANCE {function}(one.vec, t.vec)"
    times = [measure_median(build_search_sql(arguments, "one")) for arguments in ("", f", recall := {RECALL}")]
    prefix = f"WITH one AS (FROM q WHERE id < {JOIN_QUERIES})"
    joined = np.array(con.sql(f"{prefix} {join_sql} ORDER BY ALL").fetchall())[:, 1].reshape(-1, K)
    shared = compute_recall(joined, fetch_neighbors(con)[:JOIN_QUERIES])
    join_times = [measure_median(join_sql), measure_query_seconds(con, f"{prefix} {join_sql}", 1, False)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "index.duckdb")
        con.execute(f"ATTACH '{path}' AS stored; CREATE TABLE stored.i AS FROM i; CREATE TABLE stored.q AS FROM q")
        con.execute("DETACH stored")
        first_seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_QUERY_SCRIPT, path]).split()[-1])
    return [name, first_seconds, *times, *join_times, shared]


def benchmark_single_query():
    headings = ["Set", "First in a process", "Exact", "Recall 0.95", "DuckDB's join", f"Its {JOIN_QUERIES} queries"]
    print_table([*headings, "Shared neighbors"], map(measure_single_queries, SET_NAMES))


def benchmark_filters():
    con, rows = open_indexed_set(SET_NAMES[0])[0], []
    for per_mille in (1, 10, 100, 200, 500, 900):
        con.execute(f"CREATE OR REPLACE TABLE allowed AS SELECT id FROM t WHERE hash(id) % 1000 < {per_mille}")
        settings = ", among := 'allowed'", f", among := 'allowed', recall := {RECALL}"
        truth, found = (fetch_neighbors(con, arguments) for arguments in settings)
        times = [measure_query_seconds(con, build_search_sql(arguments), 2, False) for arguments in settings]
        rows.append([f"{per_mille / 10:g}%", *times, compute_recall(found, truth)])
    print_table([f"Allowed rows of {SET_NAMES[0]}", "Exact", "Recall 0.95", "Measured recall"], rows)


def benchmark_updates():
    con, rows = open_indexed_set(SET_NAMES[0])[0], []
    con.execute("CREATE OR REPLACE TABLE original AS FROM i")
    batches = {
        "Insert 1 row": "SELECT id - 1000 AS id, vec FROM q LIMIT 1",
        "Insert 1,000": "SELECT id - 1000 AS id, vec FROM q",
        "Replace 100": "FROM q LIMIT 100",
        "Replace 1,000": "FROM q",
        "Delete 1,000, with `delete_missing`": "FROM t WHERE id >= 1000",
    }
    statements = {
        label: f"WITH batch AS ({batch}) FROM subspace_index_update('batch', 'original', {'delete' in label})"
        for label, batch in batches.items()
    } | {"Copy the table": "FROM original"}
    for label, statement in statements.items():
        store_sql = f"CREATE OR REPLACE TABLE updated AS {statement}"
        rows.append([label, measure_seconds(lambda sql=store_sql: con.execute(sql), 2, False)])
    print_table([f"On {SET_NAMES[0]}", "Seconds"], rows)


if __name__ == "__main__":
    run_benchmarks(benchmark_exact, benchmark_recall, benchmark_single_query, benchmark_filters, benchmark_updates)
