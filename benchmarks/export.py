"""The length of cluster_sql's expressions, and their time against cluster_predict."""

import shutil
import time

import numpy as np

from benchmarks.harness import connect, measure_seconds, print_table, run_benchmarks
from tests.export.comparison import fetch_expression, fit_model, predict_clusters
from tests.export.databases import Duckdb, Sqlite, start_postgres
from tests.support import create_table

# The fit, k, the column count, and the labeled rows.
CASES = [
    ("kmeans_fit", 5, 5, 100_000),
    ("kmeans_fit", 50, 50, 10_000),
    ("mixture_fit", 5, 5, 100_000),
    ("mixture_fit", 50, 50, 3000),
    ("categorical_fit", 50, 50, 10_000),
]


def create_source(con, fit, k, width, row_count):
    generator = np.random.default_rng(0)
    points = generator.normal(0, 3, (k, width))[np.arange(row_count) % k] + generator.normal(size=(row_count, width))
    if fit == "categorical_fit":
        points = np.array(list("abcde"))[np.digitize(points, [-3, -1, 1, 3])]
    create_table(con, "source", {"id": np.arange(row_count), **{f"x{j}": column for j, column in enumerate(points.T)}})
    con.execute("CREATE OR REPLACE TABLE fitted AS SELECT * EXCLUDE id FROM source LIMIT 5000")


def measure_case(con, databases, fit, k, width, row_count):
    create_source(con, fit, k, width, row_count)
    fit_model(con, f"{fit}('fitted', k := {k})")
    expected, table = predict_clusters(con, "source"), con.table("source").to_arrow_table()
    cells = [f"`{fit}`, {k} x {width}", f"{row_count:,}"]
    cells.append(1000 * measure_seconds(lambda: predict_clusters(con, "source")))
    for database in databases:
        expression = fetch_expression(con, database.dialect)
        database.load_table(table)
        start = time.perf_counter()
        actual = database.evaluate(expression)
        seconds = time.perf_counter() - start
        assert actual == expected
        cells.append(f"{1000 * seconds:,.0f} ({len(expression) / 1000:,.0f} KB)")
    return cells


def benchmark_speed():
    with start_postgres(shutil.which("initdb")) as postgres:
        con, databases = connect(), [Duckdb(), Sqlite(), postgres]
        headings = ["Model, k x columns", "Rows", "`cluster_predict`, ms", "DuckDB, ms", "SQLite, ms", "PostgreSQL, ms"]
        print_table(headings, (measure_case(con, databases, *case) for case in CASES))


if __name__ == "__main__":
    run_benchmarks(benchmark_speed)
