"""The `duckclust demo` command and its synthetic tables."""

from importlib.resources import files

import duckdb

QUERIES = (
    "SELECT * FROM rls_ushapelets('trace') LIMIT 4",
    "SELECT cluster, label, count(*) AS n FROM ushapelet_cluster('trace', k := 4) GROUP BY ALL ORDER BY ALL",
)


def create_tables(connection: duckdb.DuckDBPyConnection) -> None:
    """Creates the synthetic tables that the docs use, in one transaction that fails if any already exists."""
    with connection.cursor() as cursor:
        cursor.execute(f"BEGIN; {files('duckclust').joinpath('demo.sql').read_text('utf-8')} COMMIT")


def run_demo(connection: duckdb.DuckDBPyConnection) -> None:
    """Creates the demo tables, then prints each of QUERIES and its result."""
    create_tables(connection)
    print("The table 'trace' is synthetic: 200 series of 275 points, each one of four transient shapes.")
    print("The first run compiles the kernels, which takes some seconds; later runs do not.")
    for query in QUERIES:
        print(f"\n{query};", flush=True)
        connection.sql(query).show()
