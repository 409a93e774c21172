"""Times the rejection of calls that exceed each documented limit, on large sources and under a memory limit."""

import resource
import signal
import time

import duckdb

from benchmarks.harness import connect, print_table, run_benchmarks
from benchmarks.sweep import NOISE_MACRO, build_table_query

MEMORY_LIMIT_BYTES = 4 << 30  # Fails a call that allocates for its oversized argument before validating it.
TIMEOUT_SECONDS = 30  # Ends the process if a call starts its work instead of raising.
TABLES = {
    "numbers": build_table_query("numbers", 1_000_000, "plain")[0],
    "categories": build_table_query("categories", 1_000_000, "plain")[0],
    "series": build_table_query("series", 1_000_000, "plain")[0],
    "long_series": "SELECT range(i, i + 100001) AS x0 FROM range(50) _(i)",
    "many_shapelets": "SELECT i AS rank, [1, 2, i] AS shapelet FROM range(5001) _(i)",
    "long_vectors": "SELECT i AS id, now()::TIMESTAMP AS ts, range(i, i + 10001) AS x0 FROM range(500) _(i)",
    "many_columns": f"SELECT {', '.join(f'i % 3 AS x{j}' for j in range(501))} FROM range(10000) _(i)",
    "more_columns": f"SELECT {', '.join(f'hash(i, {j}) % 9 AS x{j}' for j in range(2001))} FROM range(2000) _(i)",
    "grid": "SELECT i // 50 AS x0, i % 50 AS x1 FROM range(2001) _(i)",
    "wide_rows": "SELECT i AS id, [noise(i, j) FOR j IN range(10000)] AS x0 FROM range(81) _(i)",
    "first_series": "FROM series LIMIT 20",
    "many_clusters": "FROM kmeans_fit('grid', ['x0', 'x1'], 2001)",
    "wide_model": "FROM kmeans_fit('wide_rows', ['x0'], 81)",
    "series_model": "FROM ushapelet_fit('first_series', 2, r := 20)",
    "number_index": "FROM subspace_index('numbers', 'id', ['x0', 'x1'])",
    "long_source": "SELECT i AS id, [(i + j) % 7 FOR j IN range(200)]::FLOAT[] AS x0 FROM range(400000) _(i)",
    "first_vectors": "FROM long_source LIMIT 100",
    "wide_index": "FROM subspace_index('first_vectors', 'id', ['x0'])",
}
# Makes the limits that derive from it independent of the machine. It applies after the tables are built.
SET_MEMORY_LIMIT = "SET memory_limit = '1 GB'"
CALLS = [
    *(f"{name}_cluster('numbers', ['x0', 'x1'], 100000)" for name in ("kmeans", "fuzzy", "stream")),
    *(f"{name}_fit('long_vectors')" for name in ("kmeans", "fuzzy", "stream", "subspace", "mafia", "clique")),
    *(f"{name}_fit('categories', k := 5000)" for name in ("rock", "categorical")),
    *(f"{name}('many_columns')" for name in ("cactus_fit", "rock_fit", "categorical_fit", "stirr")),
    *(f"{name}_fit('numbers', max_k := 5000)" for name in ("kmeans", "fuzzy", "stream", "mixture", "categorical")),
    "kmeans_fit('long_vectors', metric := 'cosine')",
    "cluster_explain('numbers', 'many_clusters', top := 101)",
    "cluster_align('numbers', 'many_clusters', 'many_clusters')",
    "cluster_rules('many_clusters')",
    "cluster_rules('many_clusters', source := 'numbers')",
    "cluster_sql('wide_model')",
    "cluster_sql('many_clusters', 'postgres')",
    "cluster_sql('many_clusters', 'sqlite')",
    "cactus_fit('categories', kappa := 21)",
    "cactus_fit('categories', max_clusters := 1001)",
    "stirr('categories', basins := 101)",
    "clustream_fit('numbers', 'ts', q := 5001)",
    "clustream_fit('numbers', 'ts', alpha := 3, l := 12)",
    "clustream_fit('numbers', 'ts', tick := INTERVAL 1 SECOND, keep := INTERVAL 1 YEAR)",
    "clustream_fit('long_vectors', 'ts')",
    *(f"mixture_{verb}('categories', k := 201)" for verb in ("fit", "cluster")),
    "mixture_fit('more_columns')",
    *(f"hdbscan_{verb}('long_vectors')" for verb in ("fit", "cluster")),
    "hdbscan_fit('wide_rows')",
    "hdbscan_fit('numbers', min_samples := 100000)",
    "subspace_fit('numbers', max_clusters := 501)",
    "clique_fit('numbers', xi := 257)",
    "subspace_index('long_vectors')",
    "subspace_index_update('long_source', 'wide_index')",
    "subspace_search('numbers', 'number_index', k := 100000)",
    "subspace_search('numbers', 'number_index', k := 100000, recall := 0.9, among := 'numbers')",
    "ushapelet_cluster('series', 201)",
    "ushapelet_fit('series', r := 10001)",
    "ushapelet_fit('long_series')",
    "rls_ushapelets('series', r := 1000001)",
    "ushapelets('series', 'exhaustive')",
    "ushapelet_matches('series', 'many_shapelets')",
    "ushapelet_anomalies('long_series', 'series_model')",
    "ushapelet_fit('series', max_k := 201)",
    "to_series('numbers', NULL, 'ts', 'x0', INTERVAL 1 MILLISECOND)",
    "to_series('numbers', NULL, 'ts', 'x0', INTERVAL 1 MILLISECOND, split := INTERVAL 1 DAY)",
]


def time_rejection(con, call):
    """Returns the seconds until `call` raises an input error, and the message, which shows the limit that applied."""
    signal.alarm(TIMEOUT_SECONDS)
    start = time.perf_counter()
    try:
        con.execute(f"FROM {call}").fetchall()
    except duckdb.InvalidInputException as error:
        _, prefix, message = str(error).partition(f"{call.split('(')[0]}: ")
        assert prefix, error
        return time.perf_counter() - start, message.splitlines()[0]
    raise AssertionError(f"{call} did not raise an input error")


def benchmark_rejections():
    con = connect()
    con.execute(";".join([NOISE_MACRO, *(f"CREATE TABLE {name} AS {query}" for name, query in TABLES.items())]))
    con.execute(SET_MEMORY_LIMIT)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    # The first run may import and compile.
    print_table(
        ["Call", "Seconds", "Error"],
        ([f"`{call}`", *min(time_rejection(con, call) for _ in range(2))] for call in CALLS),
    )


if __name__ == "__main__":
    run_benchmarks(benchmark_rejections)
