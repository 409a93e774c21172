"""Categorical clustering through SQL, compared with GROUP BY, kmodes, and the ROCK of pyclustering and of cba (R).

cba is timed if DUCKCLUST_RSCRIPT, or else PATH, gives an Rscript that has the package.
"""

import os
import shutil
import subprocess
import tempfile
import tracemalloc
from itertools import combinations

import numpy as np
from sklearn.metrics import adjusted_rand_score
lazy from kmodes.kmodes import KModes
lazy from pyclustering.cluster.rock import rock

from benchmarks.harness import (
    DATA_DIRECTORY,
    connect,
    measure_query_seconds,
    measure_seconds,
    print_table,
    run_benchmarks,
)
from tests.categorical.synthetic_regions import PAPER_ARGUMENTS, REGION_CASES, make_paper_table

SMALL_DATASETS = [
    "breast_cancer_wisconsin",
    "car",
    "dermatology",
    "lymphography",
    "mushroom",
    "nursery",
    "soybean_large",
    "soybean_small",
    "splice",
    "votes",
    "zoo",
]
CBA_SCRIPT = """
suppressMessages(library(cba))
arguments <- commandArgs(TRUE)
x <- as.dummy(read.csv(arguments[1], colClasses = "factor", na.strings = ""))
sink(nullfile())
timing <- system.time(rockCluster(x, as.integer(arguments[2]), theta = as.numeric(arguments[3])))
sink()
cat(timing[["elapsed"]])
"""


def load_dataset(con, name):
    """Loads a public data set as table t. Returns its feature columns and its class count."""
    con.execute(f"CREATE OR REPLACE TABLE t AS FROM '{DATA_DIRECTORY}/categorical/{name}.parquet'")
    return con.table("t").columns[1:-1], fetch_row(con, "SELECT count(DISTINCT label) FROM t")[0]


def fetch_row(con, sql):
    return con.execute(sql).fetchall()[0]


def fetch_text_matrix(con):
    return con.sql("SELECT coalesce(COLUMNS(* EXCLUDE (id, label))::VARCHAR, '?') FROM t").df().to_numpy()


def fit_kmodes(values, k):
    return KModes(k, random_state=0).fit_predict(values)


def create_uniform_table(con, count):
    """Creates the paper's timing table as t: 10 columns of 100 values, and two regions with 5% of the rows each."""
    values = "CASE WHEN i % 20 < 2 THEN i % 20 * 10 + hash(i, {0}) // 7 % 10 ELSE hash(hash(i + {0}e9)) % 100 END::INT"
    columns = ", ".join(f"'v' || {values.format(j)} AS c{j}" for j in range(10))
    con.execute(f"CREATE OR REPLACE TABLE t AS SELECT {columns} FROM range({count}) _(i)")


def benchmark_region_recovery():
    con, results = connect(), []
    for name, (regions, expected) in REGION_CASES.items():
        table = make_paper_table(regions, seed=1)
        con.from_arrow(table.rows).query("source", "CREATE OR REPLACE TABLE t AS FROM source")
        sql = f"SELECT region FROM cactus_fit('t', {PAPER_ARGUMENTS})"
        actual = {table.decode_region(region) for (region,) in con.execute(sql).fetchall()}
        results.append([name, len(actual), actual == set(expected), measure_query_seconds(con, sql, 1, False)])
    print_table(["Test", "Regions", "Exact", "Seconds"], results)


def benchmark_region_quality():
    con, results = connect(), []
    for name in ["votes", "mushroom", "adult", "flights"]:
        columns, _ = load_dataset(con, name)
        elapsed = measure_query_seconds(con, f"FROM cactus_fit('t', {columns})", 1)
        count, column_count = fetch_row(
            con, f"SELECT count(*), avg(cardinality(region)) FROM cactus_fit('t', {columns})"
        )
        labelled = f"cactus_cluster('t', {columns}) WHERE cluster > 0"
        purity, covered = fetch_row(
            con, f"SELECT purity(label, cluster), count(*) / (SELECT count(*) FROM t) FROM {labelled}"
        )
        false_regions = 0
        for seed in range(5):
            shuffled_columns = (
                f"(SELECT \"{column}\" FROM t ORDER BY hash(hash(id, {seed}), '{column}'))" for column in columns
            )
            con.execute(f"CREATE OR REPLACE TABLE shuffled AS FROM {' POSITIONAL JOIN '.join(shuffled_columns)}")
            false_regions += fetch_row(con, "SELECT count(*) FROM cactus_fit('shuffled')")[0]
        results.append([name, count, column_count, purity, covered, elapsed, false_regions])
    print_table(["Set", "Regions", "Columns each", "Purity", "Covered", "Seconds", "Regions in 5 shuffles"], results)


def benchmark_cactus_speed():
    con = connect()
    create_uniform_table(con, 1_000_000)
    group_by_queries = [f"SELECT c{a}, c{b}, count(*) FROM t GROUP BY ALL" for a, b in combinations(range(10), 2)]
    fits = {"Defaults": "FROM cactus_fit('t')", "The paper's": f"FROM cactus_fit('t', {PAPER_ARGUMENTS})"}
    scripts = [group_by_queries, [" UNION ALL ".join(group_by_queries)], *([sql] for sql in fits.values())]
    # Interleaved, so that a load spike does not bias one side.
    rounds = [
        [sum(measure_query_seconds(con, sql, 1, False) for sql in script) for script in scripts] for _ in range(6)
    ]
    separate_seconds, union_seconds, *duckclust_seconds = np.min(rounds, axis=0).tolist()
    baseline_seconds = min(separate_seconds, union_seconds)
    results = [
        [name, len(con.execute(sql).fetchall()), elapsed, baseline_seconds, elapsed / baseline_seconds]
        for (name, sql), elapsed in zip(fits.items(), duckclust_seconds, strict=True)
    ]
    print_table(["1M x 10 x 100", "Regions", "cactus_fit, s", "45 GROUP BYs, s", "Ratio"], results)


def time_cba(con, k, theta):
    if not (rscript := os.environ.get("DUCKCLUST_RSCRIPT") or shutil.which("Rscript")):
        return np.nan
    with tempfile.TemporaryDirectory() as directory:
        con.sql("SELECT * EXCLUDE (id, label) FROM t").write_csv(path := f"{directory}/t.csv")
        return float(subprocess.check_output([rscript, "-e", CBA_SCRIPT, path, str(k), str(theta)]))


def time_pyclustering(con, k, theta):
    """pyclustering takes a radius, which for one-hot rows of m columns is sqrt(2 m (1 - theta) / (1 + theta))."""
    values = fetch_text_matrix(con)
    points = np.hstack([column[:, None] == np.unique(column) for column in values.T]).astype(float).tolist()
    radius = np.sqrt(2 * values.shape[1] * (1 - theta) / (1 + theta))
    return measure_seconds(lambda: rock(points, radius, k, theta).process(), 1, False)


def benchmark_rock():
    con, results = connect(), []
    for name, k, theta in [("votes", 2, 0.73), ("mushroom", 20, 0.8)]:
        columns, _ = load_dataset(con, name)
        labelled = f"rock_cluster('t', {columns}, k := {k}, theta := {theta})"
        duckclust_seconds = measure_query_seconds(con, f"SELECT cluster FROM {labelled}", 5)
        clusters = f"SELECT histogram(label) FROM {labelled} WHERE cluster > 0 GROUP BY cluster ORDER BY cluster"
        class_counts = [sorted(counts.values(), reverse=True) for (counts,) in con.execute(clusters).fetchall()]
        # pyclustering takes cubic time, too long for mushroom.
        baseline_seconds = time_cba(con, k, theta), time_pyclustering(con, k, theta) if name == "votes" else np.nan
        mixed = "; ".join(f"{counts[0]} + {counts[1]}" for counts in class_counts if len(counts) > 1)
        results.append(
            [
                name,
                len(class_counts),
                mixed,
                duckclust_seconds,
                *baseline_seconds,
                np.nanmin(baseline_seconds) / duckclust_seconds,
            ]
        )
    print_table(["Set", "Clusters", "Mixed ones", "rock_cluster, s", "cba, s", "pyclustering, s", "Speed-up"], results)


def benchmark_accuracy():
    con, results = connect(), []
    for name in SMALL_DATASETS:
        columns, k = load_dataset(con, name)
        score = "SELECT adjusted_rand_index(label, cluster), max(cluster) FROM categorical_cluster('t', {}, {}, {})"
        given_k_ari = np.mean([fetch_row(con, score.format(columns, k, seed))[0] for seed in range(5)])
        chosen_k_ari, chosen_k = fetch_row(con, score.format(columns, "NULL", 0))
        kmodes_ari = adjusted_rand_score(
            con.sql("SELECT label FROM t").df().label, fit_kmodes(fetch_text_matrix(con), k)
        )
        results.append([name, k, given_k_ari, kmodes_ari, chosen_k, chosen_k_ari])
    means = np.mean([row[1:] for row in results], axis=0)
    results.append(["Mean", "", means[1], means[2], "", means[4]])
    print_table(["Set", "Classes", "ARI, 5 seeds", "kmodes", "Chosen k", "ARI at that k"], results)


def benchmark_mixture_speed():
    con, results = connect(), []
    columns, _ = load_dataset(con, "adult")
    values = fetch_text_matrix(con)
    for k in (2, 8):
        duckclust_seconds = measure_query_seconds(
            con, f"SELECT cluster FROM categorical_cluster('t', {columns}, k := {k})", 5
        )
        baseline_seconds = measure_seconds(lambda k=k: fit_kmodes(values, k), 1, False)
        results.append([k, duckclust_seconds, baseline_seconds, baseline_seconds / duckclust_seconds])
    print_table(["k, on adult", "categorical_cluster, s", "kmodes, s", "Speed-up"], results)


def measure_time_and_memory(con, sql):
    elapsed = measure_query_seconds(con, sql, 1, False)
    tracemalloc.start()
    con.execute(sql).fetchall()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return elapsed, peak / 1e6


def benchmark_scaling():
    con, results = connect(), []
    fits = {"cactus_fit": "", "categorical_fit": ", k := 3"}
    load_dataset(con, "splice")
    con.execute("CREATE TABLE splice AS SELECT * EXCLUDE (id, label) FROM t")
    mutated_columns = ", ".join(
        f"if(hash(hash(i, n) % 1000003, {j}) % 53 = 0, 'N', #{j}) AS c{j}" for j in range(1, 61)
    )  # Mutations make the replicated rows distinct.
    for fit, arguments in fits.items():
        con.execute(f"FROM {fit}('splice'{arguments})").fetchall()
    for column_count, count in [(10, 1_000_000), (10, 10_000_000), (60, 63_800), (60, 319_000)]:
        if column_count == 10:
            create_uniform_table(con, count)
        else:
            replicated_rows = f"(SELECT *, rowid AS n FROM splice), range({count // 3190}) _(i)"
            con.execute(f"CREATE OR REPLACE TABLE t AS SELECT {mutated_columns} FROM {replicated_rows}")
        for fit, arguments in fits.items():
            elapsed, peak = measure_time_and_memory(con, f"FROM {fit}('t'{arguments})")
            results.append([fit, f"{count:,} x {column_count}", elapsed, elapsed / count * 1e6, peak])
    print_table(["Fit", "Table", "Seconds", "Seconds per 1M rows", "Python's peak, MB"], results)


def benchmark_latency():
    con, results = connect(), []
    columns, _ = load_dataset(con, "votes")
    con.execute("CREATE TABLE small AS FROM t LIMIT 200")
    create_uniform_table(con, 2_000_000)
    for name, k_argument in [("cactus", ""), ("categorical", ", k := 3"), ("rock", ", k := 3")]:
        small = measure_query_seconds(con, f"FROM {name}_cluster('small', {columns}{k_argument})", 10)
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM {name}_fit('t', ['c0', 'c1', 'c2']{k_argument})")
        labeling_seconds = measure_query_seconds(
            con, "WITH p AS (SELECT c0, c1, c2 FROM t) SELECT sum(cluster) FROM cluster_predict('p', 'm')", 2
        )
        results.append([name, 1000 * small, 2 / labeling_seconds])
    print_table(["Model", "200 x 16, ms", "Labelling 3 columns, M rows/s"], results)


if __name__ == "__main__":
    run_benchmarks(
        benchmark_region_recovery,
        benchmark_region_quality,
        benchmark_cactus_speed,
        benchmark_rock,
        benchmark_accuracy,
        benchmark_mixture_speed,
        benchmark_scaling,
        benchmark_latency,
    )
