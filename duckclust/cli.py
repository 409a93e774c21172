"""The `duckclust` command."""

import argparse
import atexit
import gc
import os
import shutil
import signal
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

import duckclust
from duckclust import demo
from duckclust.errors import format_error
from duckclust.execution.declarations import load_declarations
from duckclust.output_file import replace_file

COPY_OPTIONS = {
    "csv": "FORMAT csv",
    "tsv": "FORMAT csv, DELIMITER '\t'",
    "json": "FORMAT json, ARRAY true",
    "jsonl": "FORMAT json",
    "parquet": "FORMAT parquet",
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("duckclust", description="Runs SQL on DuckDB, with duckclust's functions.")
    sql_source = parser.add_mutually_exclusive_group()
    sql_source.add_argument(
        "sql", nargs="?", help="SQL, 'report', 'demo' or 'functions' (default: read standard input)"
    )
    parser.add_argument("tables", nargs="*", metavar="SOURCE MODEL", help="for 'report': two tables, views or files")
    sql_source.add_argument("-f", "--file", type=Path, help="a file of SQL, in UTF-8")
    parser.add_argument("--db", default=":memory:", help="a database file, created if it does not exist")
    parser.add_argument("--read-only", action="store_true", help="open the database read-only")
    parser.add_argument("-o", "--output", type=Path, help="write the last result, or the report, to this file")
    parser.add_argument("--title", help="the report's title")
    parser.add_argument(
        "--format", choices=["table", *COPY_OPTIONS], help="default: by the output's extension, or table"
    )
    parser.add_argument("--max-rows", type=int, default=40, help="maximum rows per printed table (default: 40)")
    parser.add_argument("--version", action="version", version=f"duckclust {duckclust.__version__}")
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    atexit.register(gc.freeze)  # The interpreter's final collections would visit every object of numba and matplotlib.
    parser = _build_parser()
    options = parser.parse_intermixed_args(arguments)
    if options.sql != "report" and (options.tables or options.title):
        parser.error("only 'report' takes SOURCE, MODEL and --title; put SQL in one quoted argument")
    if options.sql is None and options.file is None and sys.stdin.isatty():
        parser.print_help()
        return 2
    try:
        (_write_report if options.sql == "report" else _run_command)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # Otherwise the interpreter's final flush of stdout raises again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except UnicodeDecodeError:
        print("duckclust: the SQL is not in UTF-8; save it with that encoding", file=sys.stderr)
        return 1
    except (duckdb.Error, OSError, ValueError) as error:
        print(f"duckclust: {format_error(error)}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "interrupted" not in str(error):
            raise
        return 128 + signal.SIGINT
    return 0


def _write_report(options: argparse.Namespace) -> None:
    if len(options.tables) != 2 or not options.output or options.format:
        raise ValueError("usage: duckclust report SOURCE MODEL -o report.html [--db FILE] [--title TEXT]")
    try:
        from duckclust import plot
    except ModuleNotFoundError as error:
        raise ValueError(f"the report requires {error.name}; install duckclust's plot extra") from None
    with _connect(options.db, read_only=options.db != ":memory:") as connection:
        plot.report(connection, options.tables[0], options.tables[1], options.output, options.title)


def _connect(database: str, read_only: bool) -> duckdb.DuckDBPyConnection:
    connection = duckclust.connect(database, read_only=read_only, config={"python_enable_replacements": False})
    connection.execute(f"SET enable_progress_bar = {sys.stdout.isatty()}")
    return connection


def _run_command(options: argparse.Namespace) -> None:
    output_format = options.format or (options.output.suffix[1:].lower() if options.output else "table")
    if options.output and output_format not in COPY_OPTIONS:
        raise ValueError(
            f"cannot infer the format of {options.output}; add --format with one of {', '.join(COPY_OPTIONS)}"
        )
    if (
        (output := options.output)
        and output.exists()
        and (not output.is_file() or output.resolve() == Path(options.db).resolve())
    ):
        raise ValueError(f"{output} is the database, or not a regular file; pass another --output path")
    if options.sql == "functions" and output_format == "table":
        return _print_functions()
    with _connect(options.db, options.read_only) as connection:
        if options.sql == "demo":
            return demo.run_demo(connection)
        statements = connection.extract_statements(_read_sql(options))
        only_last = options.output is not None or output_format == "parquet"
        for result in _execute_statements(connection, statements, only_last):
            if output_format == "table":
                result.show(max_rows=options.max_rows)
            else:
                _write_result(connection, result, output_format, options.output)


def _read_sql(options: argparse.Namespace) -> str:
    if options.sql not in (None, "-"):
        return "FROM duckclust_functions()" if options.sql == "functions" else options.sql
    return (options.file.read_bytes() if options.file else sys.stdin.buffer.read()).decode("utf-8-sig")


def _execute_statements(
    connection: duckdb.DuckDBPyConnection, statements: list[duckdb.Statement], only_last: bool
) -> Iterator[duckdb.DuckDBPyRelation]:
    """Runs `statements` in order, and yields the result of each query, or with `only_last` of the last statement."""
    for statement in statements:
        if only_last and statement is not statements[-1]:
            connection.execute(statement).fetchall()
            continue
        result = connection.sql(_strip_terminator(statement))
        # DDL and DML statements return a status column, which is not printed.
        is_query = statement.type == duckdb.StatementType.SELECT
        if is_query or result.columns not in (["Count"], ["Success"]):
            yield result
        elif only_last:
            raise ValueError("the last statement ran, but returns no rows to write; end with a query")


def _strip_terminator(statement: duckdb.Statement) -> duckdb.Statement | str:
    """Removes a query's final semicolons and the comments after them, because `show` embeds its text in a subquery."""
    text = statement.query.encode()  # Token offsets count bytes.
    end = None
    for offset, token_type in reversed(duckdb.tokenize(statement.query)):
        if token_type != duckdb.token_type.comment:
            if not text.startswith(b";", offset):
                break
            end = offset
    return statement if end is None or statement.type != duckdb.StatementType.SELECT else text[:end].decode()


def _write_result(
    connection: duckdb.DuckDBPyConnection, _dc_result: duckdb.DuckDBPyRelation, output_format: str, output: Path | None
) -> None:
    """Writes a result to `output` or to stdout, through a temporary file so that a failed query writes nothing."""
    with replace_file(output) if output else _copy_to_stdout() as temporary_path:
        # A replacement scan reads the local _dc_result; a view would appear in the user's SHOW TABLES.
        connection.execute("SET python_enable_replacements = true")
        connection.execute(
            f'COPY (FROM "_dc_result") TO ? ({COPY_OPTIONS[output_format]})', [str(temporary_path)]
        ).fetchall()
        connection.execute("SET python_enable_replacements = false")


@contextmanager
def _copy_to_stdout() -> Iterator[Path]:
    """Yields a temporary path, and copies that file to stdout if the block succeeds."""
    with tempfile.TemporaryDirectory() as directory:
        yield (temporary_path := Path(directory, "result"))
        with temporary_path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)


def _print_functions() -> None:
    for macro in load_declarations().public_macros:
        print(textwrap.fill(f"{macro.name}({macro.arguments})", 100, subsequent_indent=" " * (len(macro.name) + 1)))
        print(textwrap.indent(f"{textwrap.fill(macro.description, 96)}\n{macro.example}\n", "    "))
