"""k-means through SQL, compared with scikit-learn."""

import numpy as np
import pyarrow as pa
from sklearn.cluster import KMeans

from benchmarks.harness import (
    DATA_DIRECTORY,
    connect,
    measure_query_seconds,
    measure_seconds,
    print_table,
    run_benchmarks,
)


def generate_blobs(row_count, dimension_count, k, center_deviation=4):
    random = np.random.default_rng(0)
    centers = center_deviation * random.normal(size=(k, dimension_count))
    points = centers[random.integers(0, k, row_count)] + random.normal(size=(row_count, dimension_count))
    return pa.table({f"x{j}": points[:, j] for j in range(dimension_count)})


def fetch_matrix(con):
    """Returns table t as a matrix, by the fastest method that we know."""
    return np.array(list(con.sql("FROM t").fetchnumpy().values())).T


def compute_ssq(con, k):
    sql = f"SELECT sum(cluster_distance ** 2) FROM kmeans_cluster('t', k := {k}, scale := 'none')"
    return con.execute(sql).fetchall()[0][0]


def benchmark_speed():
    """scikit-learn's time is the mean over three seeds, because it varies with the initial centers."""
    con, results = connect(), []
    cases = [(1_000_000, 8, 4), (1_000_000, 8, 1), (1_000_000, 50, 4), (30_000, 1000, 4), (200, 3, 4)]
    for row_count, k, center_deviation in cases:
        table = generate_blobs(row_count, 10, k, center_deviation)
        con.from_arrow(table).query("arrow_table", "CREATE OR REPLACE TABLE t AS FROM arrow_table")
        our_seconds = measure_query_seconds(con, f"SELECT cluster FROM kmeans_cluster('t', k := {k}, scale := 'none')")
        estimators = [KMeans(k, n_init=1, random_state=seed) for seed in range(3)]
        times = [
            measure_seconds(lambda estimator=estimator: estimator.fit_predict(fetch_matrix(con)), 2, warm_up=False)
            for estimator in estimators
        ]
        ratios = compute_ssq(con, k) / np.array([estimator.inertia_ for estimator in estimators])
        name = f"{row_count:,} x 10, k = {k}, {'overlapping' if center_deviation == 1 else 'apart'}"
        ratio_range = f"{ratios.min():.4f} to {ratios.max():.4f}"
        results.append([name, our_seconds, np.mean(times), np.mean(times) / our_seconds, ratio_range])
    print_table(
        ["Blobs", "kmeans_cluster, s", "Fetch and scikit-learn (one start), s", "Speed-up", "SSQ ratio"], results
    )


def benchmark_ssq():
    con, results = connect(), []
    query_template = "SELECT vec[1]::DOUBLE, vec[2]::DOUBLE FROM '{}/vectors/{}.parquet'"
    data_sets = [
        (name, k, query_template.format(DATA_DIRECTORY, name))
        for name, k in [("d31", 31), ("s1", 15), ("s3", 15), ("unbalance", 8)]
    ]
    kdd_query = f"SELECT COLUMNS(* EXCLUDE (t, label))::DOUBLE FROM '{DATA_DIRECTORY}/streams/kddcup99_10pct.parquet'"
    standardized_query = (
        f"SELECT (COLUMNS(*) - avg(COLUMNS(*)) OVER ()) / greatest(stddev(COLUMNS(*)) OVER (), 1e-9) FROM ({kdd_query})"
    )
    data_sets += [
        (name, k, sql) for name, sql in [("KDD", kdd_query), ("KDD, standardised", standardized_query)] for k in (5, 23)
    ]
    for name, k, sql in data_sets:
        con.execute(f"CREATE OR REPLACE TABLE t AS {sql}")
        estimator = KMeans(k, n_init=10, random_state=0).fit(fetch_matrix(con))
        results.append([name, k, f"{compute_ssq(con, k) / estimator.inertia_:.4f}"])
    print_table(["Set", "k", "SSQ over scikit-learn's best of 10 starts"], results)


if __name__ == "__main__":
    run_benchmarks(benchmark_speed, benchmark_ssq)
