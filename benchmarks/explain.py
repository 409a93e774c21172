"""Measures what docs/explain.md describes: `python -m benchmarks.explain [summaries] [rows] [reasons]`."""

import time
from unittest import mock

import numpy as np
import pyarrow as pa

from benchmarks.harness import connect, measure_seconds, print_table, run_benchmarks
from duckclust.models import summaries
from tests.models.test_explanation import CATEGORIES, NUMBERS, PLANTED_FITS, create_rows
from tests.support import create_table


def create_blobs(con, row_count, width, k):
    random = np.random.default_rng(0)
    points = 2 * random.standard_normal((k, width))[random.integers(0, k, row_count)]
    points += random.standard_normal(points.shape)
    create_table(con, "t", pa.table({f"x{j}": points[:, j] for j in range(width)}))


def time_calls(name, durations):
    """Patches a function of `summaries`, so that it appends its seconds to `durations`."""
    function = getattr(summaries, name)

    def call_timed(*arguments, **options):
        start = time.perf_counter()
        result = function(*arguments, **options)
        durations.append(time.perf_counter() - start)
        return result

    return mock.patch.object(summaries, name, call_timed)


def benchmark_summaries():
    """The milliseconds that a fit spends on its descriptions and statistics, and on its rules."""
    con, rows = connect(), []
    for row_count, width, k in [(1000, 4, 3), (1_000_000, 10, 5), (1_000_000, 10, 8), (100_000, 50, 20)]:
        create_blobs(con, row_count, width, k)
        totals, rules = [], []
        with time_calls("summarize_clusters", totals), time_calls("learn_rules", rules):
            fit = measure_seconds(lambda k=k: con.sql(f"FROM kmeans_fit('t', k := {k})").fetchall(), 9)
        rows.append([f"{row_count:,}", width, k, 1e3 * fit, 1e3 * min(np.subtract(totals, rules)), 1e3 * min(rules)])
    print_table(["Rows", "Columns", "k", "Whole fit", "Descriptions and statistics", "Rules"], rows)


def benchmark_rows():
    con = connect()
    create_blobs(con, 1_000_000, 10, 8)
    con.execute("CREATE TABLE m AS FROM kmeans_fit('t', k := 8)")
    queries = {
        "cluster_predict": "SELECT sum(cluster) FROM cluster_predict('t', 'm')",
        "cluster_explain": "SELECT sum(len(reasons)) FROM cluster_explain('t', 'm')",
        "cluster_explain ... WHERE outlier_score > 0.99": (
            "SELECT sum(len(reasons)) FROM cluster_explain('t', 'm') WHERE outlier_score > 0.99"
        ),
        "cluster_align": "FROM cluster_align('t', 'm', 'm')",
        "cluster_rules": "FROM cluster_rules('m')",
        "cluster_rules(source := ...)": "FROM cluster_rules('m', 't')",
    }
    times = [[f"`{name}`", measure_seconds(lambda sql=sql: con.sql(sql).fetchall())] for name, sql in queries.items()]
    print_table(["Function", "Seconds"], times)


def benchmark_reasons():
    """The fraction of rows whose first reason is the planted column, with a tenth of the other values missing."""
    con, rows = connect(), []
    create_table(con, "t", create_rows(5000, 2, (), 0.1) | {"position": np.arange(5000)})
    for name, (fit, columns) in PLANTED_FITS.items():
        create_table(con, "probes", create_rows(20_000, 3, columns, 0.1))
        con.execute(f"CREATE OR REPLACE TABLE m AS {fit}", {"columns": columns})
        query = "SELECT planted, avg((reasons[1].column_name = planted)::INTEGER) FROM cluster_explain('probes', 'm')"
        rates = dict(con.sql(f"{query} GROUP BY 1").fetchall())
        rows.append([name, *(f"{rates[column]:.3f}" if column in rates else "" for column in NUMBERS + CATEGORIES)])
    print_table(["Model", *NUMBERS, *CATEGORIES], rows)


if __name__ == "__main__":
    run_benchmarks(benchmark_summaries, benchmark_rows, benchmark_reasons)
