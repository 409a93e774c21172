"""The report's time and size for a million rows, in this process and as a command."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import connect, measure_seconds, print_row, print_table, run_benchmarks
from duckclust import demo, plot

SETUP_SQL = """
CREATE MACRO draw_uniform(id, salt) AS (hash(id * 31 + salt) % 1000003 + 0.5) / 1000003;
CREATE MACRO draw_normal(id, salt) AS
sqrt(-2 * ln(draw_uniform(id, salt))) * cos(2 * pi() * draw_uniform(id, salt + 13));
CREATE TABLE mixed AS
SELECT id, 'user' || id || '@example.com' AS email, round([24, 41, 67, 35][segment] + 5 * draw_normal(id, 1)) AS age,
       round(exp([5.5, 7.2, 6.4, 4.5][segment] + 0.3 * draw_normal(id, 2)), 2) AS spend,
       if(draw_uniform(id, 3) < 0.03, NULL, round([14, 6, 3, 9][segment] + draw_normal(id, 4))) AS visits,
       ['basic', 'premium', 'family', 'free'][if(draw_uniform(id, 5) < 0.85, segment, 1 + id // 4 % 4)] AS plan,
       'region ' || hash(id) % 9 AS region, draw_uniform(id, 7) < segment / 5 AS has_card,
       DATE '2020-01-01' + round([1800, 700, 300, 2000][segment] + 150 * draw_normal(id, 8))::INTEGER AS joined
FROM (SELECT id, 1 + id % 4 AS segment FROM range(1000000) _(id));
CREATE TABLE wide AS SELECT {wide_columns} FROM range(1000000) _(id);
CREATE TABLE requests AS
SELECT TIMESTAMP '2026-01-01' + to_seconds(id) AS ts, 100 * (id % 3) + draw_normal(id, 1) AS latency,
       draw_normal(id, 2) AS size
FROM range(1000000) _(id);
CREATE TABLE many_series AS SELECT series[51:150]::FLOAT[] AS series FROM trace, range(5000);
"""
# Each entry: its description, the table that is fitted, the source of the report, and the fit's format.
CASES = [
    ("Mixture, 9 columns, 4 clusters", "mixed", "mixed", "mixture_fit('{}')"),
    ("Mixture, 9 columns, 40 clusters", "mixed", "mixed", "mixture_fit('{}', k := 40)"),
    ("The same, from a CSV file", "mixed", "mixed.csv", "mixture_fit('{}', k := 40)"),
    ("k-means, 30 columns, 40 clusters", "wide", "wide", "kmeans_fit('{}', k := 40)"),
    ("HDBSCAN, 2 columns", "mixed", "mixed", "hdbscan_fit('{}', ['age', 'spend'])"),
    ("CluStream snapshots", "requests", "requests", "clustream_fit('{}', 'ts')"),
    ("Series of 100 points, 40 clusters", "many_series", "many_series", "ushapelet_fit('{}', k := 40)"),
]


def benchmark_million_rows():
    with tempfile.TemporaryDirectory() as directory:
        database, page = Path(directory, "report.duckdb"), Path(directory, "report.html")
        with connect(database) as con:
            demo.create_tables(con)
            columns = (f"hash(id % 40, {index}) % 9 + draw_uniform(id, {index}) AS x{index}" for index in range(30))
            con.execute(SETUP_SQL.format(wide_columns=", ".join(columns)))
            con.execute("COPY mixed TO ?", [str(Path(directory, "mixed.csv"))])
            for index, (_, table, _, fit) in enumerate(CASES):
                con.execute(f"CREATE TABLE model{index} AS FROM {fit.format(table)}")
        print_table(["Model", "`plot.report`, s", "Command, s", "Page, MB"], [], end="")
        for index, (description, _, source, _) in enumerate(CASES):
            tables = [str(Path(directory, source)) if source.endswith(".csv") else source, f"model{index}"]
            with connect(database) as con:
                seconds = measure_seconds(partial(plot.report, con, *tables, page), repeats=1)
            command = [sys.executable, "-m", "duckclust", "report", *tables, "--db", database, "-o", page]
            command_seconds = measure_seconds(partial(subprocess.run, command, check=True), 1, warm_up=False)
            print_row([description, f"{seconds:.1f}", f"{command_seconds:.1f}", f"{page.stat().st_size / 1e6:.2f}"])


if __name__ == "__main__":
    run_benchmarks(benchmark_million_rows)
