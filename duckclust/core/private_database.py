"""An empty in-memory database with default settings, for DuckDB's parser and its time zone rules."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import duckdb
from duckdb import NotImplementedException

__all__ = ["NotImplementedException", "lock_private_database"]


@cache
def _open_database(process_id: int) -> tuple[duckdb.DuckDBPyConnection, threading.Lock]:
    """`process_id` is the cache key, so that a forked child opens its own."""
    connection = duckdb.connect(config={"threads": 1, "async_threads": 0, "enable_external_access": False})
    return connection.execute("SET Calendar = 'gregorian'"), threading.Lock()


@contextmanager
def lock_private_database() -> Iterator[duckdb.DuckDBPyConnection]:
    connection, lock = _open_database(os.getpid())
    with lock:
        yield connection
