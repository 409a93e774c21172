"""HDBSCAN through SQL, compared with scikit-learn on the whole table."""

import time

from sklearn.cluster import HDBSCAN
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

from benchmarks.harness import connect, measure_query_seconds, print_table, run_benchmarks
from tests.hdbscan.shapes import SHAPES, add_background
from tests.support import create_table, fetch_value

GENERATORS = {**SHAPES, "8 blobs in 10 columns": lambda row_count: make_blobs(row_count, 10, centers=8, random_state=0)}


def store_points(con, name, row_count):
    points, _ = add_background(*GENERATORS[name](row_count))
    create_table(con, "t", {f"x{j}": values for j, values in enumerate(points.T)})
    return points


def benchmark_agreement():
    """The adjusted Rand index between the two results, with noise as one more label."""
    con, results = connect(), []
    query = "SELECT coalesce(cluster, 0) AS label FROM hdbscan_cluster('t', min_cluster_size := 200, scale := 'none')"
    for name in GENERATORS:
        points = store_points(con, name, 40_000)
        our_seconds, start = measure_query_seconds(con, query, 1), time.perf_counter()
        expected = HDBSCAN(200, copy=True).fit_predict(points)
        their_seconds = time.perf_counter() - start
        agreement = adjusted_rand_score(expected, con.sql(query).fetchnumpy()["label"])
        results.append([name, our_seconds, their_seconds, agreement])
    print_table(["42,000 rows", "hdbscan_cluster, s", "scikit-learn, s", "Adjusted Rand index"], results)


def benchmark_speed():
    con, results = connect(), []
    for name in ["moons", "8 blobs in 10 columns"]:
        store_points(con, name, 1_000_000)
        fit_seconds = measure_query_seconds(con, "CREATE OR REPLACE TABLE m AS FROM hdbscan_fit('t'); SELECT 1", 1)
        predict_seconds = measure_query_seconds(con, "SELECT cluster FROM cluster_predict('t', 'm')", 1)
        results.append([name, fit_seconds, predict_seconds, fetch_value(con, "SELECT count(*) FROM m")])
    print_table(["1,050,000 rows", "hdbscan_fit, s", "cluster_predict, s", "Clusters"], results)


if __name__ == "__main__":
    run_benchmarks(benchmark_agreement, benchmark_speed)
