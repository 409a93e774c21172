"""Compares subspace clustering with ELKI, and indexes on different selections of clusters.

For ELKI, set ELKI_JAVA to a Java 8 and ELKI_CLASSPATH to the jars of Debian's `elki` and `libtrove3-java`.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness import (
    DATA_DIRECTORY,
    connect,
    measure_query_seconds,
    measure_seconds,
    print_table,
    run_benchmarks,
)
from duckclust.models.storage import build_model_table, read_model

K = 10  # Recall is conventionally reported at 10 neighbors.


def create_vector_table(con, name, points):
    vectors = pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1])
    table = pa.table({"id": np.arange(len(points)), "vec": vectors})
    con.from_arrow(table).query("given", f"CREATE OR REPLACE TABLE {name} AS FROM given")


def generate_gaussian_clusters(row_count, width, cluster_count, min_dimensions, max_dimensions):
    """A tenth of the rows are uniform. The others are Gaussian in their cluster's dimensions and uniform elsewhere."""
    random = np.random.default_rng(0)
    points = random.random((row_count, width), np.float32)
    labels = np.where(random.random(row_count) < 0.1, -1, random.integers(cluster_count, size=row_count))
    for cluster in range(cluster_count):
        rows = np.flatnonzero(labels == cluster)
        subspace = random.permutation(width)[: random.integers(min_dimensions, max_dimensions + 1)]
        points[np.ix_(rows, subspace)] = random.normal(
            random.uniform(0.1, 0.9, len(subspace)), 0.02, (len(rows), len(subspace))
        )
    return points


def generate_two_boxes(row_count, shift):
    random = np.random.default_rng(0)
    points, size = random.random((row_count, 10)), row_count * 3 // 10
    points[:size, [1, 4, 7]] = 0.2 + shift + random.random((size, 3)) / 10
    points[size : 2 * size, [2, 4, 8, 9]] = 0.6 + shift + random.random((size, 4)) / 10
    return random.permutation(points)


def benchmark_accuracy():
    con = connect()
    rows = []
    tables = {f"boxes moved by {shift}": generate_two_boxes(20_000, shift) for shift in (0, 0.02, 0.05)}
    for name, points in {**tables, "uniform": np.random.default_rng(0).random((20_000, 10))}.items():
        create_vector_table(con, "t", points)
        fits = (con.sql(f"SELECT positions FROM {fit}_fit('t')").fetchall() for fit in ("subspace", "mafia", "clique"))
        rows.append([name, *(sorted(positions for (positions,) in model) for model in fits)])
    print_table(["Planted in [2, 5, 8] and [3, 5, 9, 10]", "subspace_fit", "mafia_fit", "clique_fit"], rows)

    rows = []
    for name in ("D10", "D20", "D50", "N30", "S5500"):
        path = DATA_DIRECTORY / "vectors" / "opensubspace" / name
        fit = f"CREATE OR REPLACE TABLE m AS FROM subspace_fit('{path}.parquet', ['vec'], max_clusters := 15)"
        fit_seconds = measure_seconds(lambda fit=fit: con.execute(fit), repeats=1)
        regions = f"SELECT id, unnest(clusters) AS c FROM cluster_regions('{path}.parquet', 'm')"
        predicted = [set(ids) for (ids,) in con.sql(f"SELECT list(id) FROM ({regions}) GROUP BY c").fetchall()]
        truth = [set(ids) for (ids,) in con.sql(f"SELECT ids FROM '{path}_true.parquet'").fetchall()]
        scores = np.array([[2 * len(a & b) / (len(a) + len(b)) for b in predicted] for a in truth])
        rows.append([name, len(predicted), f"{scores.max(1).mean():.4f}", f"{scores.max(0).mean():.4f}", fit_seconds])
    print_table(["Set", "Clusters", "F1 of true clusters", "F1 of found clusters", "Seconds"], rows)


def time_elki(path, tau):
    """Returns the runtime in seconds that ELKI logs, which excludes JVM startup and parsing."""
    command = [os.environ["ELKI_JAVA"], "-cp", os.environ["ELKI_CLASSPATH"]]
    command += ["de.lmu.ifi.dbs.elki.application.KDDCLIApplication", "-dbc.in", str(path), "-time"]
    command += ["-algorithm", "clustering.subspace.CLIQUE", "-clique.xsi", "10", "-clique.tau", str(tau)]
    command += ["-evaluator", "NoAutomaticEvaluation", "-resulthandler", "DiscardResultHandler"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"CLIQUE\.runtime: (\d+) ms", log)[1]) / 1000


def benchmark_grids():
    con, points = connect(), generate_two_boxes(100_000, 0)
    con.from_arrow(pa.table({f"x{j}": column for j, column in enumerate(points.T)})).create("t")
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(path := Path(directory, "points.txt"), points, "%.7f")
        elki = {
            tau: min(time_elki(path, tau) for _ in range(2)) if "ELKI_JAVA" in os.environ else np.nan
            for tau in (0.2, 0.08)
        }
    calls = {f"clique_fit('t', tau := {tau})": tau for tau in elki} | {"mafia_fit('t')": 0.2}
    times = {call: measure_query_seconds(con, f"FROM {call}", 7) for call in calls}
    rows = [[call, times[call], elki[tau], elki[tau] / times[call]] for call, tau in calls.items()]
    print_table(["100,000 x 10", "Seconds", "ELKI's CLIQUE", "Ratio"], rows)


def build_search_sql(probes=None, index="i", queries="q"):
    return f"SELECT id, rank, neighbor_id FROM subspace_search('{queries}', '{index}', {K}, {probes or 'NULL'})"


def fetch_neighbors(con, *arguments):
    result = con.sql(f"{build_search_sql(*arguments)} ORDER BY id, rank").to_arrow_table()
    return result["neighbor_id"].to_numpy().reshape(-1, K)


def compute_recall(actual, truth):
    return float((actual[:, :, None] == truth[:, None, :]).any(2).mean())


def benchmark_selections():
    """The paper's experiment: an index on all of many clusters, on the best fifth, and on a random fifth."""
    con = connect()
    queries, points = np.split(generate_gaussian_clusters(201_000, 20, 40, 4, 10), [1000])
    create_vector_table(con, "t", points)
    create_vector_table(con, "q", queries)
    con.execute("CREATE TABLE all_clusters AS FROM clique_fit('t', xi := 10, tau := 0.008)")
    [(cluster_count,)] = con.sql("SELECT count(*) FROM all_clusters").fetchall()
    con.execute(f"CREATE TABLE best AS FROM subspace_select('t', 'all_clusters', max_clusters := {cluster_count // 5})")
    create_random_submodel(con, cluster_count)
    rows, truth = [], None
    for model in ("all_clusters", "best", "random"):
        con.execute(f"CREATE OR REPLACE TABLE i AS FROM subspace_index('t', model := '{model}')")
        truth = fetch_neighbors(con) if truth is None else truth
        probes = next(
            probes for probes in range(1, 1000) if compute_recall(fetch_neighbors(con, probes), truth) >= 0.95
        )
        [sizes] = con.sql(f"SELECT (SELECT count(*) FROM {model}), count(*) FROM i").fetchall()
        times = [measure_query_seconds(con, build_search_sql(setting), 5) for setting in (probes, None)]
        rows.append([model, *sizes, compute_recall(fetch_neighbors(con, 4), truth), probes, *times])
    headings = ["Model", "Clusters", "Cells", "Recall at 4 probes", "Probes for 0.95", "Seconds at 0.95", "Exact"]
    print_table(headings, rows)


def create_random_submodel(con, cluster_count):
    """Stores a random fifth of the clusters with a valid checksum, which no SQL function can do."""
    model = read_model(
        con.sql("FROM all_clusters ORDER BY cluster").to_arrow_table().to_struct_array().combine_chunks()
    )
    submodel = model.take(np.random.default_rng(0).permutation(cluster_count)[: cluster_count // 5])
    columns = {name: submodel.get_column(name) for name in model.header["table"]["columns"]}
    con.from_arrow(pa.table(build_model_table(model.algorithm, model.header, columns))).create("random")


if __name__ == "__main__":
    run_benchmarks(
        benchmark_accuracy,
        benchmark_grids,
        benchmark_selections,
    )
