"""The native layer at the boundaries of a process: exit, fork, signals, file locks and other connections."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

from duckclust.udf.native import executors
from duckclust.udf.native.functions import create_native_functions
from duckclust.udf.native.system_macros import create_system_macros
from tests.native.paths import DATABASE_KINDS, connect_as
from tests.support import OFFLINE, connect, fetch_rows, fetch_value, run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
CREATE_TABLES = """CREATE TABLE points AS SELECT (i % 2 * 100 + i % 7)::DOUBLE AS x FROM range(30000) _(i);
    CREATE TABLE centers AS FROM kmeans_fit('points', ['x'], 2);
    CREATE VIEW endless AS SELECT i::DOUBLE AS x FROM range(1_000_000_000_000) _(i)"""
LABEL_QUERY = "SELECT count(*) FROM kmeans_cluster('points', ['x'], 2) GROUP BY cluster"
EXPECTED_COUNTS = [(15000,), (15000,)]
ENDLESS_QUERY = "SELECT count(cluster) FROM cluster_predict('endless', 'centers')"
STREAMED_QUERY = "FROM cluster_predict('endless', 'centers')"


def run_script(kind, script):
    """Runs a script with `con` and the tables, and returns the words of its standard output and error."""
    prelude = f"""
        import atexit, faulthandler, os, signal, sys, threading, time
        faulthandler.dump_traceback_later(200, exit=True)
        sys.stderr, exit_handlers = sys.stdout, []
        atexit.register(lambda: [handler() for handler in exit_handlers])  # Runs after duckclust's own.
        from tests.native.paths import connect_as
        con = connect_as({kind!r})
        con.execute("SET enable_progress_bar = false").execute({CREATE_TABLES!r})
    """
    return run_python(prelude.rstrip(" ") + script, is_connected=False).split()


def test_exit_with_unfinished_queries():
    script = f"""
        from duckclust.core.cancellation import raise_if_cancelled
        from duckclust.execution.runner import JobRunner
        exit_handlers.append(lambda: print(con.execute({LABEL_QUERY!r}).fetchall() == {EXPECTED_COUNTS}))
        reader = con.cursor().sql({STREAMED_QUERY!r}).to_arrow_reader(4096)
        reader.read_next_batch()

        adapter, finish_scan = connect_as("adapter"), JobRunner.finish_scan
        adapter.execute("SET enable_progress_bar = false").execute({CREATE_TABLES!r})
        def pause_fit(runner):
            JobRunner.finish_scan = finish_scan
            while True:
                adapter.interrupt()
                raise_if_cancelled()
        JobRunner.finish_scan = pause_fit
        try:
            adapter.execute({LABEL_QUERY!r}).fetchall()
        except Exception as error:
            print(type(error).__name__)

        def query_for_ever(cursor, query):
            try:
                while True:
                    cursor.execute(query).fetchall()
            except Exception:
                pass
        threading.Thread(target=query_for_ever, args=[con.cursor(), {ENDLESS_QUERY!r}], daemon=True).start()
        time.sleep(0.2)
    """
    assert run_script("native", script) == ["InterruptException", "True"]


@posix_only
def test_fork_during_a_streamed_query():
    script = f"""
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        con.execute({LABEL_QUERY!r}).fetchall()
        def count_labels():
            signal.alarm(60)
            child = connect_as("native").execute("SET enable_progress_bar = false").execute({CREATE_TABLES!r})
            print(child.execute({LABEL_QUERY!r}).fetchall() == {EXPECTED_COUNTS}, flush=True)
        reader = con.cursor().sql({STREAMED_QUERY!r}).to_arrow_reader(4096)
        reader.read_next_batch()
        child = multiprocessing.get_context("fork").Process(target=count_labels)
        child.start()
        child.join()
        print(child.exitcode, len(reader.read_next_batch()))
    """
    assert run_script("native", script) == ["True", "0", "4096"]


@posix_only
def test_sigint_stops_labelling_without_output():
    script = f"""
        from duckclust.execution.registry import job_registry
        from duckclust.udf.native.executors import LabelExecutor
        con.execute("SET threads = 1")  # DuckDB itself would wait for another thread's endless scan.
        set_step = LabelExecutor.set_step
        def set_step_and_signal(executor, step):
            set_step(executor, step)
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        LabelExecutor.set_step = set_step_and_signal
        for _ in range(3):
            try:
                con.execute({ENDLESS_QUERY!r}).fetchall()
            except BaseException as error:
                print("interrupt" in repr(error).lower() and not len(job_registry))
        LabelExecutor.set_step = set_step
        print(con.execute({LABEL_QUERY!r}).fetchall() == {EXPECTED_COUNTS})
    """
    assert run_script("native", script) == ["True"] * 4


@pytest.mark.parametrize("kind", DATABASE_KINDS)
def test_file_is_unlocked_after_close(kind, tmp_path):
    con = connect_as(kind, path := tmp_path / "points.duckdb").execute(CREATE_TABLES)
    assert fetch_rows(con, LABEL_QUERY) == EXPECTED_COUNTS
    con.cursor().execute(STREAMED_QUERY + " LIMIT 500000").fetchone()
    con.close()
    script = f"import duckdb, sys; print(len(duckdb.connect(sys.argv[1], config={OFFLINE}).table('centers')))"
    assert run_python(script, path, is_connected=False).split() == ["2"]


def test_threads_connect_and_query_concurrently(databases, monkeypatch):
    monkeypatch.setattr(executors, "WARMUP_CHUNKS", 1)

    def count_labels(index):
        with connect() if index % 3 == 0 else databases[DATABASE_KINDS[index % 3 - 1]].cursor() as con:
            return fetch_rows(con.execute(CREATE_TABLES.replace("CREATE", "CREATE TEMP")), LABEL_QUERY)

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(count_labels, range(12))) == [EXPECTED_COUNTS] * 12


def test_database_that_opens_during_a_registration_is_unchanged():
    function_counts = []

    def count_functions():
        with duckdb.connect(config=OFFLINE) as con:
            function_counts.append(fetch_value(con, "SELECT count(*) FROM duckdb_functions()"))

    class SlowConnection:
        """Opens a database on another thread in the middle of each LOAD."""

        def execute(self, sql):
            (thread := threading.Thread(target=count_functions)).start()
            thread.join()
            return registered.execute(sql)

    count_functions()
    with duckdb.connect(config=OFFLINE) as registered:
        assert create_native_functions(SlowConnection()) and create_system_macros(SlowConnection())
    assert function_counts == [function_counts[0]] * 3
