"""Databases without duckclust that evaluate an expression on an Arrow table with an `id` column."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing, contextmanager
from datetime import date
from decimal import Decimal
from pathlib import Path

import duckdb
import psycopg
import pyarrow as pa

from tests.support import OFFLINE

POSTGRES_TYPES = {
    "bool": "bool", "int8": "int2", "int16": "int2", "int32": "int4", "int64": "int8", "float": "float4",
    "double": "float8", "string": "text", "date32[day]": "date", "timestamp[us]": "timestamp", "time64[us]": "time",
    "month_day_nano_interval": "interval",
}  # fmt: skip


def quote_name(name):
    return '"' + name.replace('"', '""') + '"'


def list_rows(table, convert_value):
    return [
        tuple(map(convert_value, row)) for row in zip(*(column.to_pylist() for column in table.columns), strict=True)
    ]


class Duckdb:
    dialect = "duckdb"

    def __init__(self):
        self.con = duckdb.connect(config=OFFLINE)

    def load_table(self, table):
        self.con.from_arrow(table).query("arrow_input", "CREATE OR REPLACE TABLE source AS FROM arrow_input")

    def evaluate(self, expression):
        return [value for (value,) in self.con.execute(f"SELECT {expression} FROM source ORDER BY id").fetchall()]


class Sqlite(Duckdb):
    dialect = "sqlite"

    def __init__(self):
        self.con = sqlite3.connect(":memory:")
        # SQLite's own defaults, which some builds raise.
        self.con.setlimit(sqlite3.SQLITE_LIMIT_EXPR_DEPTH, 1000)
        self.con.setlimit(sqlite3.SQLITE_LIMIT_FUNCTION_ARG, 127)

    def load_table(self, table):
        def convert_value(value):
            return float(value) if isinstance(value, Decimal) else str(value) if isinstance(value, date) else value

        self.con.execute("DROP TABLE IF EXISTS source")
        columns = ", ".join(f"{quote_name(name)} COLLATE NOCASE" for name in table.column_names)
        self.con.execute(f"CREATE TABLE source ({columns})")
        placeholders = ", ".join("?" * table.num_columns)
        self.con.executemany(f"INSERT INTO source VALUES ({placeholders})", list_rows(table, convert_value))


def get_postgres_type(arrow_type):
    if pa.types.is_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type):
        return f"{get_postgres_type(arrow_type.value_type)}[]"
    if pa.types.is_decimal(arrow_type):
        return "numeric"
    if pa.types.is_dictionary(arrow_type):
        return "text"
    return "timestamptz" if getattr(arrow_type, "tz", None) else POSTGRES_TYPES[str(arrow_type)]


class Postgres(Duckdb):
    dialect = "postgres"

    def __init__(self, con):
        self.con = con

    def load_table(self, table):
        def convert_value(value):
            is_interval = isinstance(value, pa.MonthDayNano)
            return f"{value[0]} months {value[1]} days {value[2] // 1000} microseconds" if is_interval else value

        columns = ", ".join(f"{quote_name(field.name)} {get_postgres_type(field.type)}" for field in table.schema)
        self.con.execute(f"DROP TABLE IF EXISTS source; CREATE TABLE source ({columns})")
        with self.con.cursor().copy("COPY source FROM STDIN") as copy:
            for row in list_rows(table, convert_value):
                copy.write_row(row)


@contextmanager
def start_postgres(initdb):
    """Runs a server that listens only on a Unix socket in a private directory."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(name, *arguments):
            command = [Path(initdb).resolve().with_name(name), "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_program("initdb", "--no-sync", "--auth=trust", "--username=tester", "--encoding=UTF8", "--locale=C")
        options = f"-c listen_addresses= -c unix_socket_directories={directory} -c fsync=off -c jit=off"
        run_program("pg_ctl", "start", "--log", f"{directory}/log", "--options", options)
        try:
            connection = psycopg.connect(host=directory, user="tester", dbname="postgres", autocommit=True)
            with closing(connection):
                yield Postgres(connection)
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")
