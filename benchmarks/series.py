"""The time-series kernel and searches: speed, error and scale."""

import os
import pickle
import subprocess
from functools import partial

import numpy as np
import pyarrow as pa
lazy from numba import njit
lazy from polars_ts.clustering.shapelets import shapelet_cluster
lazy from threadpoolctl import threadpool_limits

from benchmarks.harness import (
    DATA_DIRECTORY,
    connect,
    measure_peak_megabytes,
    measure_query_seconds,
    measure_seconds,
    print_row,
    print_table,
    run_benchmarks,
)
from duckclust.core.simd import LANES, allocate_aligned_zeros
from duckclust.ushapelets.dot_products import PAIR_WIDTH, compute_direct_dot_products
lazy from tests.ushapelets.reference import compute_sdist

WILDBOAR_METRICS = ("scaled_euclidean", "mass")
WILDBOAR_SCRIPT = """
import pickle, sys, time
from wildboar.distance import pairwise_subsequence_distance
shapelets, series = pickle.load(sys.stdin.buffer)
start = time.perf_counter()
pairwise_subsequence_distance(shapelets, series, metric=sys.argv[1], n_jobs=-1)
print(time.perf_counter() - start)
"""


def generate_random_walks(count, length, seed=0):
    return np.random.default_rng(seed).normal(size=(count, length)).cumsum(1)


def sample_windows(series, count):
    """Returns `count` random windows with the paper's lengths, 1/11 to 1/2 of the series."""
    rng, n = np.random.default_rng(1), series.shape[1]
    lengths = rng.integers(n // 11, n // 2 + 1, count)
    starts, rows = rng.integers(n - lengths + 1), rng.integers(len(series), size=count)
    return [
        series[row, start : start + length].copy() for row, start, length in zip(rows, starts, lengths, strict=True)
    ]


def create_tables(con, series, shapelets):
    con.register("arrow_table", pa.table({"series": list(series)})).execute(
        "CREATE OR REPLACE TABLE t AS FROM arrow_table"
    )
    con.register("arrow_table", pa.table({"rank": range(len(shapelets)), "shapelet": shapelets}))
    con.execute("CREATE OR REPLACE TABLE s AS FROM arrow_table")


def measure_wildboar(shapelets, series, metric):
    """wildboar has no wheel for Python 3.15, so DUCKCLUST_WILDBOAR_PYTHON names an interpreter that has it."""
    command = [os.environ["DUCKCLUST_WILDBOAR_PYTHON"], "-c", WILDBOAR_SCRIPT, metric]
    return float(subprocess.check_output(command, input=pickle.dumps((shapelets, series)))), metric


def benchmark_distance_map():
    con, results = connect(), []
    for candidates, count, length in [(1000, 1000, 128), (1000, 200, 275), (200, 1000, 1024)]:
        series = generate_random_walks(count, length)
        create_tables(con, series, shapelets := sample_windows(series, candidates))
        duckclust_seconds = measure_query_seconds(con, "SELECT distances FROM ushapelet_distances('t', 's')", repeats=7)
        baseline_seconds, metric = min(measure_wildboar(shapelets, series, name) for name in WILDBOAR_METRICS)
        results.append(
            [
                f"{candidates} x {count} x {length}",
                duckclust_seconds * 1000,
                f"{baseline_seconds:.2f} ({metric})",
                baseline_seconds / duckclust_seconds,
            ]
        )
    print_table(["Shapelets x series x length", "duckclust, ms", "wildboar, s", "Ratio"], results)


def benchmark_inner_kernel():
    """Compares the direct dot-product kernel with sgemm, both on one core."""

    @njit
    def repeat_kernel(series, pair, length, window_count, out):
        for _ in range(2000):
            compute_direct_dot_products(
                series, pair, length, np.intp(0), window_count, np.intp(LANES), np.intp(LANES), out
            )

    length, window_count = 80, 198
    series, pair, out = (
        allocate_aligned_zeros(300 * LANES),
        np.ones(2 * length, np.float32),
        allocate_aligned_zeros(window_count * PAIR_WIDTH),
    )
    series[:] = generate_random_walks(1, len(series))
    kernel_gflops = (
        2000
        * 4
        * length
        * window_count
        * LANES
        / measure_seconds(lambda: repeat_kernel(series, pair, length, window_count, out), 20)
        / 1e9
    )
    matrix = generate_random_walks(1536, 1536).astype(np.float32)
    other = matrix.copy()
    with threadpool_limits(1):
        sgemm_gflops = 2 * 1536**3 / measure_seconds(lambda: matrix @ other, 10) / 1e9
    print_table(
        ["Kernel, GFLOP/s", "sgemm, GFLOP/s", "Ratio"], [[kernel_gflops, sgemm_gflops, kernel_gflops / sgemm_gflops]]
    )


def benchmark_error():
    con, results = connect(), []
    for offset, scale in [(0, 1), (1e8, 1), (0, 1e-12), (-1e15, 1e9)]:
        series = (
            np.vstack([generate_random_walks(3, 300), generate_random_walks(2, 300) + 1e5 * (np.arange(300) == 77)])
            * scale
            + offset
        )
        create_tables(con, series, shapelets := sample_windows(series, 20))
        expected = np.array([[compute_sdist(shapelet, row) for shapelet in shapelets] for row in series])
        scalar = con.sql(
            "SELECT list(sdist(shapelet, series) ORDER BY rank) FROM t, s GROUP BY t.rowid ORDER BY t.rowid"
        )
        mapped = con.sql("SELECT distances FROM ushapelet_distances('t', 's')")
        results.append(
            [
                f"{offset:g}",
                f"{scale:g}",
                *(np.abs(np.array(actual.fetchall())[:, 0] - expected).max() for actual in (scalar, mapped)),
            ]
        )
    print_table(["Offset", "Scale", "Largest error of sdist", "Of the distance map"], results)


def benchmark_discovery():
    con = connect()
    con.execute("CREATE TABLE trace AS FROM read_parquet(?)", [str(DATA_DIRECTORY / "ucr/Trace.parquet")])
    duckclust_seconds = measure_query_seconds(
        con, "FROM rls_ushapelets('trace', r := 1000, selection := 'gap')", repeats=5
    )
    long_table = con.sql(
        "SELECT id AS unique_id, unnest(range(len(series))) AS ds, unnest(series)::DOUBLE AS y FROM trace"
    ).pl()
    baseline_seconds = measure_seconds(partial(shapelet_cluster, long_table, k=4, n_candidates=100), 1, False)
    print_table(
        ["rls_ushapelets, r = 1000, s", "polars-timeseries, 100 candidates, s", "Ratio"],
        [[duckclust_seconds, baseline_seconds, baseline_seconds / duckclust_seconds]],
    )


def create_sine_table(con, count, length):
    """Creates the table t: noise series, each with a sine of one of three periods at a random offset."""
    rng, width = np.random.default_rng(0), length // 4
    con.execute("CREATE OR REPLACE TABLE t (truth BIGINT, series FLOAT[])")
    for size in np.diff([*range(0, count, 10_000), count]):
        truth, series = rng.integers(3, size=size), rng.standard_normal((size, length), np.float32) * 0.3
        indices = rng.integers(length - width, size=(size, 1)) + np.arange(width)
        series[np.arange(size)[:, None], indices] += 2 * np.sin(
            np.outer(np.array([1, 3, 6])[truth], np.arange(width)) * 2 * np.pi / width
        )
        lists = pa.FixedSizeListArray.from_arrays(series.ravel(), length)
        con.register("arrow_table", pa.table({"truth": truth, "series": lists})).execute(
            "INSERT INTO t FROM arrow_table"
        )


def benchmark_scale():
    con = connect()
    print_table(["Query", "Series x length", "Seconds", "Python's peak, MB", "ARI"], [], end="")
    for count in (100_000, 1_000_000):
        create_sine_table(con, count, 128)
        query = "SELECT adjusted_rand_index(truth, cluster) FROM ushapelet_cluster('t', k := 3)"
        memory = measure_peak_megabytes(lambda: con.sql(query).fetchall())  # noqa: B023
        print_row(
            [
                "ushapelet_cluster",
                f"{count:,} x 128",
                measure_query_seconds(con, query, 1, False),
                memory,
                con.sql(query).fetchall()[0][0],
            ]
        )
    create_sine_table(con, 9236, 1024)
    print_row(["rls_ushapelets", "9,236 x 1,024", measure_query_seconds(con, "FROM rls_ushapelets('t')", 1), "", ""])


if __name__ == "__main__":
    run_benchmarks(
        benchmark_distance_map,
        benchmark_inner_kernel,
        benchmark_error,
        benchmark_discovery,
        benchmark_scale,
    )
