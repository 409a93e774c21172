"""Times the calls of `benchmarks.sweep` through each interface, from its input to its whole result.

SQL reads a stored table and fetches Arrow. pandas and Polars are both the source and the result. The command is a new
process, with cached kernels, which reads and writes Parquet. `ONLY` selects functions, and `ROWS` the row counts.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from benchmarks.harness import connect, measure_seconds, print_row, print_table, run_benchmarks
from benchmarks.sweep import ROW_COUNTS, create_tables, group_calls_by_table_type

FETCH_METHODS = {"SQL": "to_arrow_table", "pandas": "df", "Polars": "pl"}
INTERFACES = [*FETCH_METHODS, "Command"]


def fetch_result(con, query, method):
    return getattr(con.sql(query), method)()


def measure_interfaces(table_type, calls, row_count):
    """Yields each function's name, and its seconds through each of INTERFACES."""
    with tempfile.TemporaryDirectory() as directory, connect() as con:
        expand_placeholders = create_tables(con, directory, table_type, row_count)
        con.execute(f"CREATE TABLE sql_source AS FROM t; COPY t TO '{directory}/t.parquet'")
        con.register("pandas_source", con.table("t").df()).register("polars_source", con.table("t").pl())
        for name, (_, model, call) in calls.items():
            query = expand_placeholders(call).replace("FROM source", "FROM query_table('source')")
            if name == "to_series":  # Polars has no INTERVAL.
                query = f"SELECT * EXCLUDE (step) {query}"
            if model:
                con.execute(f"CREATE OR REPLACE TABLE m AS FROM {expand_placeholders(model)}")
                con.execute(f"COPY m TO '{directory}/m.parquet'")
            seconds = [
                measure_seconds(
                    partial(fetch_result, con, query.replace("'source'", f"'{interface}_source'"), method),
                    repeats=3 if row_count == ROW_COUNTS[0] else 1,
                    warm_up=interface == "SQL",
                )
                for interface, method in FETCH_METHODS.items()
            ]
            query = query.replace("'source'", f"'{directory}/t.parquet'").replace("'m'", f"'{directory}/m.parquet'")
            command = [sys.executable, "-m", "duckclust", query, "-o", f"{directory}/result.parquet"]
            yield name, [*seconds, measure_seconds(partial(subprocess.check_call, command), 1, warm_up=False)]


def benchmark_interfaces():
    summary = []
    print_table(["Function", "Rows", *(f"{interface}, ms" for interface in INTERFACES)], [], end="")
    for row_count in map(int, os.environ["ROWS"].split(",")) if "ROWS" in os.environ else ROW_COUNTS:
        results = {}
        for table_type, calls in group_calls_by_table_type():
            for name, seconds in measure_interfaces(table_type, calls, row_count):
                results[name] = 1000 * np.array(seconds)
                print_row([name, f"{row_count:,}", *results[name].tolist()])
        times = np.array([*results.values()])
        extra = times[:, 1:] - times[:, :1]
        cells = [f"{np.median(ms):,.0f} ({ms.max():,.0f}, `{[*results][ms.argmax()]}`)" for ms in extra.T]
        summary.append([f"{row_count:,}", f"{np.median(times[:, 0]):,.0f}", *cells])
    print()
    print_table(["Rows", "SQL", *(f"{interface} adds" for interface in INTERFACES[1:])], summary)


if __name__ == "__main__":
    run_benchmarks(benchmark_interfaces)
