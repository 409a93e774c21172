"""CluStream and STREAM through SQL, compared with MOA, river and scikit-learn."""

import importlib.util
import subprocess
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min
lazy from river.cluster import CluStream, STREAMKMeans

from benchmarks.harness import (
    DATA_DIRECTORY,
    connect,
    measure_query_seconds,
    measure_seconds,
    print_table,
    run_benchmarks,
)

GROUND_TRUTH_K = {"kddcup99_10pct": 5, "moving_squares": 4, "interchanging_rbf": 15}
ASSUMED_K = {"electricity": 8, "weather": 6}
HORIZONS = (2000, 5000, 10_000, 20_000, 50_000)

MOA_BENCHMARK_SOURCE = """
import com.yahoo.labs.samoa.instances.*;
import java.io.*;
import java.util.*;
public class MoaBenchmark {
    public static void main(String[] arguments) throws IOException {
        int rows = Integer.parseInt(arguments[1]), width = Integer.parseInt(arguments[2]);
        var file = new DataInputStream(new BufferedInputStream(new FileInputStream(arguments[0])));
        var attributes = new ArrayList<Attribute>();
        for (int j = 0; j < width; j++) attributes.add(new Attribute("x" + j));
        var header = new InstancesHeader(new Instances("rows", attributes, 0));
        var instances = new ArrayList<Instance>();
        for (int i = 0; i < rows; i++) {
            var values = new double[width];
            for (int j = 0; j < width; j++) values[j] = file.readDouble();
            instances.add(new DenseInstance(1, values));
            instances.get(i).setDataset(header);
        }
        for (int count : new int[] {rows / 20, rows}) {
            var learner = new moa.clusterers.clustream.Clustream();
            learner.maxNumKernelsOption.setValue(100);
            learner.prepareForUse();
            long start = System.nanoTime();
            instances.subList(0, count).forEach(learner::trainOnInstance);
            System.out.println(count * 1e9 / (System.nanoTime() - start));
        }
    }
}
"""


def load_stream(con, name):
    """Creates the table `stream`. Returns its standardized features, and their means and standard deviations."""
    con.execute(
        f"CREATE OR REPLACE TABLE stream AS SELECT * EXCLUDE (label) FROM '{DATA_DIRECTORY}/streams/{name}.parquet'"
    )
    points = np.column_stack(list(con.sql("SELECT * EXCLUDE (t) FROM stream ORDER BY t").fetchnumpy().values()))
    mean, deviation = points.mean(0, np.float64), points.std(0, np.float64)
    deviation[deviation == 0] = 1
    return (points - mean) / deviation, mean, deviation


def compute_ssq(points, centers):
    return ((points - centers[pairwise_distances_argmin_min(points, centers)[0]]) ** 2).sum()


def measure_river_throughput(model, points):
    rows = [dict(enumerate(row)) for row in points.tolist()]
    return len(rows) / measure_seconds(lambda: [model.learn_one(row) for row in rows], 1, warm_up=False)


def measure_moa_throughput(points):
    [jar] = Path(importlib.util.find_spec("capymoa").origin).parent.rglob("moa.jar")
    with tempfile.TemporaryDirectory() as directory:
        points.astype(">f8").tofile(f"{directory}/rows")
        Path(directory, "MoaBenchmark.java").write_text(MOA_BENCHMARK_SOURCE)
        command = ["java", "-cp", jar, f"{directory}/MoaBenchmark.java", f"{directory}/rows", *map(str, points.shape)]
        return float(subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()[-1])


def benchmark_throughput():
    """Rows per second at q = 100. duckclust's time includes reading the table and storing the snapshots."""
    con, results = connect(), []
    for name in ("kddcup99_10pct", "moving_squares"):
        points, _, _ = load_stream(con, name)
        fit = "CREATE OR REPLACE TABLE s AS FROM clustream_fit('stream', 't', q := 100)"
        duckclust_result = len(points) / measure_seconds(partial(con.execute, fit), 15)
        moa = measure_moa_throughput(points)
        river = measure_river_throughput(CluStream(max_micro_clusters=100), points[:1000])
        results.append([name, duckclust_result, moa, duckclust_result / moa, river, duckclust_result / river])
    print_table(["stream", "duckclust", "MOA", "ratio", "river", "ratio"], results)


def benchmark_horizon_quality():
    """The ratio of a horizon's SSQ to that of scikit-learn's best of 10 restarts on the same rows, at five times."""
    con, results = connect(), []
    for name, k in (GROUND_TRUTH_K | ASSUMED_K).items():
        points, _, _ = load_stream(con, name)
        columns = {f"x{j}": column.copy() for j, column in enumerate(points.T)}
        con.register("standardized", {"t": np.arange(len(points)), **columns})
        ssq_pairs, ingested_count = [], 0
        for end in np.linspace(0, len(points), 6)[1:].astype(int):
            fit = "clustream_fit('batch', 't', tick := 100, scale := 'none')"
            step = "clustream_update('batch', 's')" if ingested_count else fit
            batch = f"FROM standardized WHERE t >= {ingested_count} AND t < {end}"
            con.execute(f"CREATE OR REPLACE TABLE s AS WITH batch AS ({batch}) FROM {step}")
            ingested_count = end
            for horizon in (horizon for horizon in HORIZONS if horizon <= end):
                sql = f"SELECT n, center, window_start, window_end FROM clustream_horizon('s', {horizon}, {k})"
                n, centers, starts, ends = zip(*con.execute(sql).fetchall(), strict=True)
                window = points[starts[0] : min(ends[0], end)]
                assert sum(n) == len(window)
                reference = KMeans(min(k, len(np.unique(window, axis=0))), n_init=10, random_state=0).fit(window)
                ssq_pairs.append(
                    [compute_ssq(window, np.array(centers)), compute_ssq(window, reference.cluster_centers_)]
                )
        duckclust_result, reference_result = np.array(ssq_pairs).T + 1e-9
        results.append(
            [
                name,
                k,
                len(ssq_pairs),
                f"{duckclust_result.sum() / reference_result.sum():.4f}",
                f"{(duckclust_result / reference_result).max():.3f}",
            ]
        )
    print_table(["stream", "k", "windows", "summed SSQ ratio", "worst window"], results)


def benchmark_latency():
    """Query and update latency in milliseconds, on the snapshots of a complete stream."""
    con, results = connect(), []
    for name, k in GROUND_TRUTH_K.items():
        last = len(load_stream(con, name)[0]) - 1000
        con.execute(
            f"CREATE OR REPLACE TABLE batch AS FROM stream WHERE t >= {last}; DELETE FROM stream WHERE t >= {last}"
        )
        con.execute("CREATE OR REPLACE TABLE s AS FROM clustream_fit('stream', 't')")
        queries = [f"FROM clustream_horizon('s', {horizon}, {k})" for horizon in (2000, 50_000)]
        queries += ["FROM clustream_horizon('s', 50000)", "FROM clustream_micro('s', 50000)"]
        update = "CREATE OR REPLACE TABLE next AS FROM clustream_update('batch', 's')"
        times = [
            *(measure_query_seconds(con, sql, 9) for sql in queries),
            measure_seconds(partial(con.execute, update), 9),
        ]
        results.append([name, len(con.table("s")), *(1000 * time for time in times)])
    headings = ["horizon 2,000", "horizon 50,000", "the same, k chosen", "micro-clusters", "update of 1,000"]
    print_table(["stream", "stored rows", *headings], results)


def benchmark_memory():
    """Peak Python memory of clustream_fit on unsorted rows with four features, under memory_limit = '1GB'."""
    results = []
    for count in (500_000, 5_000_000, 50_000_000):
        with tempfile.TemporaryDirectory() as directory:
            con = connect(memory_limit="1GB", temp_directory=directory)
            features = ", ".join(f"hash(i % 7, {j}) % 10 + hash(i, {j}) % 1000 / 1000 AS x{j}" for j in range(4))
            con.execute(f"CREATE VIEW big AS SELECT i * 7919 % {count} AS t, {features} FROM range({count}) _(i)")
            con.execute("WITH warm_up AS (FROM big LIMIT 9999) FROM clustream_fit('warm_up', 't')").fetchall()
            tracemalloc.start()
            start = time.perf_counter()
            [(n, stored)] = con.execute(
                "SELECT sum(n), count(*) FROM clustream_fit('big', 't', tick := 100)"
            ).fetchall()
            elapsed, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert n == count
            results.append([f"{count:,}", peak / 1e6, stored, elapsed])
    print_table(["rows", "Python's peak, MB", "stored rows", "seconds, traced"], results)


def benchmark_stream_fit():
    """The ratio of STREAM's SSQ to that of scikit-learn's best of 10 restarts on all rows, and its rows per second."""
    con, results = connect(), []
    for name, k in (GROUND_TRUTH_K | ASSUMED_K).items():
        points, mean, deviation = load_stream(con, name)
        con.execute("ALTER TABLE stream DROP t")
        fit = f"SELECT center FROM stream_fit('stream', {con.table('stream').columns}, k := {k}, scale := 'standard')"
        centers = (np.array([center for (center,) in con.execute(fit).fetchall()]) - mean) / deviation
        ratio = compute_ssq(points, centers) / KMeans(k, n_init=10, random_state=0).fit(points).inertia_
        duckclust_result, river = (
            len(points) / measure_query_seconds(con, fit, 7),
            measure_river_throughput(STREAMKMeans(n_clusters=k), points[:10_000]),
        )
        results.append([name, k, f"{ratio:.4f}", duckclust_result, river, duckclust_result / river])
    print_table(["stream", "k", "SSQ ratio", "duckclust", "river", "ratio"], results)


if __name__ == "__main__":
    run_benchmarks(
        benchmark_throughput, benchmark_horizon_quality, benchmark_latency, benchmark_memory, benchmark_stream_fit
    )
