"""Helpers that the tests share."""

import importlib
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

import duckclust
from duckclust import demo

ROOT = Path(__file__).parent.parent
OFFLINE = {"autoinstall_known_extensions": False}


def connect(database=":memory:", **options):
    return duckclust.connect(database, config=OFFLINE, **options)


def fetch_rows(con, sql, parameters=None):
    return con.execute(sql, parameters).fetchall()


def fetch_value(con, sql, parameters=None):
    [(value,)] = fetch_rows(con, sql, parameters)
    return value


def create_table(con, name, table):
    """Stores an Arrow table, or a dict of columns, in DuckDB."""
    con.from_arrow(pa.table(table)).query("arrow_input", f"CREATE OR REPLACE TABLE {name} AS FROM arrow_input")


@cache
def _generate_demo_tables():
    with duckdb.connect(config=OFFLINE) as con:
        demo.create_tables(con)
        return {name: con.table(name).to_arrow_table() for (name,) in fetch_rows(con, "SHOW TABLES")}


def create_demo_tables(con):
    """Copies the tables from a cache, which is faster than generating them again."""
    for name, table in _generate_demo_tables().items():
        create_table(con, name, table)


def assert_query_fails(con, sql, *expected_texts):
    """Asserts that the error's first line contains each text, and that the connection stays usable."""
    with pytest.raises(duckdb.Error) as raised:
        fetch_rows(con, sql)
    message = str(raised.value).splitlines()[0]
    assert all(text in message for text in expected_texts), message
    assert fetch_value(con, "SELECT 1") == 1


def get_data_path(name):
    """Returns the path of a public data file. Skips the test if there is no data directory."""
    if not (data_directory := os.environ.get("DUCKCLUST_DATA")):
        pytest.skip("DUCKCLUST_DATA is not set")
    return str(Path(data_directory, name))


def run_python(script, *arguments, is_connected=True, **environment):
    """Runs a script in a new process, by default with `con` connected, and returns its standard output."""
    prelude = f"import duckclust; con = duckclust.connect(config={OFFLINE})\n"
    prelude += "con.execute('SET enable_progress_bar = false')\n"
    process = subprocess.run(
        [sys.executable, "-c", prelude * is_connected + textwrap.dedent(script), *map(str, arguments)],
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@dataclass(frozen=True)
class Case:
    """One algorithm's entry in the contract suite. Each family lists its own in `tests/<family>/cases.py`."""

    algorithm: str  # The X of X_fit.
    table: Callable[[], pa.Table]  # A few hundred rows: a unique integer `id`, a planted `truth`, and the features.
    features: tuple[str, ...]
    arguments: str
    min_agreement: float = 0.95  # The adjusted Rand index that the labels must reach against `truth`.
    has_distances: bool = True
    to_model: str = "FROM fitted"  # Turns the fit's result into a table that cluster_predict accepts.

    def format_call(self, function, source):
        return f"{self.algorithm}_{function}('{source}', {self.arguments})"

    def format_model_query(self, source):
        return f"WITH fitted AS MATERIALIZED (FROM {self.format_call('fit', source)}) {self.to_model}"


def load_cases():
    families = sorted(path.parent.name for path in ROOT.glob("tests/*/cases.py"))
    return [*importlib.import_module(f"tests.{family}.cases").CASES for family in families]
