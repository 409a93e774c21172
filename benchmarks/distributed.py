"""Measures the bytes that each Dask worker sends to the driver, at two table sizes."""

import tempfile

from dask.distributed import Client, LocalCluster

from benchmarks.harness import connect, print_table, run_benchmarks
from benchmarks.sweep import NOISE_MACRO, build_table_query
from duckclust.distributed import Dataset

# Algorithm -> (table type, the parameter that names the features, other arguments).
FITS = {
    "ushapelet": ("series", "series", {"k": 5}),
    "cactus": ("categories", "columns", {}),
    "categorical": ("categories", "columns", {"k": 5}),
    "kmeans": ("numbers", "columns", {"k": 5}),
    "clustream": ("numbers", "columns", {"time_column": "ts"}),
}


def measure_megabytes_sent(client, algorithm, row_count):
    table_type, parameter, arguments = FITS[algorithm]
    query, feature_names = build_table_query(table_type, row_count, "plain")
    with connect() as con, tempfile.TemporaryDirectory() as directory:
        con.execute(f"{NOISE_MACRO}; CREATE TABLE t AS {query}")
        for part in range(4):
            con.execute(f"COPY (FROM t WHERE id % 4 = {part}) TO '{directory}/{part}.parquet'")
        dataset = Dataset(client, f"{directory}/*.parquet")
        dataset.fit(algorithm, **{parameter: feature_names}, **arguments)
    return max(dataset.bytes_sent) / 1e6


def benchmark_bytes_sent():
    """Prints the largest transfer from one partition. The series tables have a tenth of the stated rows."""
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        client = Client(cluster)
        results = [
            [name, *(measure_megabytes_sent(client, name, row_count) for row_count in (500_000, 5_000_000))]
            for name in FITS
        ]
    print_table(["Fit", "MB from each worker, 500,000 rows", "5,000,000 rows"], results)


if __name__ == "__main__":
    run_benchmarks(benchmark_bytes_sent)
