"""duckclust inside a user's process: connections, threads, signals and caches."""

import os
import shutil
import subprocess
import sys

import duckdb
import pytest

import duckclust
from tests.support import OFFLINE, ROOT, connect, create_demo_tables, fetch_rows, fetch_value, run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
FIT_QUERY = "SELECT count(*) FROM kmeans_fit('customers', ['age', 'spend'], k := 3)"
CREATE_TABLES = "from duckclust.demo import create_tables; create_tables(con)"


@pytest.fixture
def database_path(tmp_path):
    with duckdb.connect(path := tmp_path / "shop.duckdb", config=OFFLINE) as con:
        create_demo_tables(con)
    return path


@pytest.mark.parametrize("read_only", [False, True])
def test_repeated_registration_leaves_database_file_unchanged(database_path, read_only):
    before = database_path.read_bytes()
    with connect(database_path, read_only=read_only) as first, connect(database_path, read_only=read_only) as second:
        duckclust.register(first)
        assert fetch_value(first, FIT_QUERY) == fetch_value(second, FIT_QUERY) == 3
    assert database_path.read_bytes() == before


def test_functions_outlive_the_cursor_that_registered_them():
    script = f"""
        import duckdb, gc
        con = duckdb.connect(config={OFFLINE})
        duckclust.register(con.cursor())
        gc.collect()
        {CREATE_TABLES}
        assert con.sql({FIT_QUERY!r}).fetchall() == [(3,)]
    """
    run_python(script)


def test_persisted_macros_work_in_cursors_and_views(database_path):
    with connect(database_path, persist=True) as con:
        con.execute(f"CREATE VIEW v AS {FIT_QUERY}")
        assert fetch_value(con.cursor(), FIT_QUERY) == 3
    with connect(database_path, read_only=True) as con:
        assert fetch_value(con.cursor(), "FROM v") == 3


def test_registration_in_a_transaction_is_rejected():
    with duckdb.connect(config=OFFLINE) as con:
        con.begin()
        with pytest.raises(duckdb.TransactionException, match="before BEGIN"):
            duckclust.register(con)
        con.rollback()
        duckclust.register(con)
        assert fetch_value(con, "SELECT sdist([1, 2, 3], [2, 4, 6])") == pytest.approx(0)


def test_prepared_statement_sees_a_replaced_model_and_uncommitted_rows(con):
    create_demo_tables(con)
    create_model = "CREATE OR REPLACE TABLE m AS FROM kmeans_fit('customers', ['age', 'spend'], k := {})"
    con.execute(
        create_model.format(2) + "; PREPARE p AS SELECT count(DISTINCT cluster) FROM cluster_predict('customers', 'm')"
    )
    assert fetch_value(con, "EXECUTE p") == 2
    con.execute("BEGIN; " + create_model.format(3))
    assert fetch_value(con, "EXECUTE p") == 3
    con.execute("ROLLBACK")
    assert fetch_value(con, "EXECUTE p") == 2


def test_view_over_a_function_is_a_valid_source(con):
    create_demo_tables(con)
    con.execute(
        "CREATE VIEW part AS SELECT id, age FROM kmeans_cluster('customers', ['age', 'spend'], 3) WHERE cluster = 1"
    )
    assert fetch_value(con, "SELECT sum(n) FROM kmeans_fit('part', ['age'], 2)") == 200
    assert fetch_value(con, "WITH p AS (FROM part) SELECT count(cluster) FROM kmeans_cluster('p', ['age'], 2)") == 200


@posix_only
def test_concurrent_fits_in_threads_and_in_a_forked_child():
    script = f"""
        import os, signal
        from concurrent.futures import ThreadPoolExecutor
        {CREATE_TABLES}
        con.execute("SET threads = 8")
        query = '''SELECT rand_index(a.cluster, b.cluster) FROM ushapelet_cluster('trace', 4) a
                   JOIN ushapelet_cluster('trace', 4, seed := 1) b USING (id)'''
        print(set(ThreadPoolExecutor(8).map(lambda _: con.cursor().sql(query).fetchall()[0][0], range(8))), flush=True)
        if not (child := os.fork()):
            signal.alarm(60)
            child_connection = duckclust.connect(config={OFFLINE})  # Closing the inherited connection hangs in DuckDB.
            child_connection.execute("SET enable_progress_bar = false")
            create_tables(child_connection)
            print(child_connection.sql(query).fetchall(), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(script, NUMBA_THREADING_LAYER="workqueue").split() == ["{1.0}", "[(1.0,)]", "0"]


def test_register_does_not_import_numba_and_second_process_uses_kernel_cache():
    script = f"""
        import sys
        print("numba" in sys.modules)
        from numba.core import event
        {CREATE_TABLES}
        with event.install_recorder("numba:compile") as compilations:
            for query in duckclust.demo.QUERIES:
                con.execute(query).fetchall()
        print(len(compilations.buffer))
    """
    run_python(script)
    assert run_python(script).split() == ["False", "0"]


@posix_only
def test_runs_without_a_writable_cache_directory(tmp_path):
    for directory in ("duckclust", "sql"):
        shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for package in tmp_path.rglob("__init__.py"):
        package.with_name("__pycache__").touch()  # Unlike permissions, a file of this name also blocks root.
    query = "SELECT round(sdist(s, [3, 2, 1]), 6) AS d FROM unnest([[1, 2, 3], [3, 2, 1]]) _(s)"
    command = [sys.executable, "-m", "duckclust", query, "--format", "csv"]
    assert subprocess.check_output(command, cwd=tmp_path, env={"HOME": os.devnull}, text=True).split() == [
        "d",
        "2.0",
        "0.0",
    ]
    assert not list(tmp_path.rglob("*.nbi"))


SLOW_FIT_QUERY = "FROM ushapelets('trace', 'exhaustive', max_length := 130)"  # Runs for minutes unless interrupted.


@posix_only
def test_sigint_cancels_a_fit_and_connection_stays_usable():
    script = f"""
        import os, signal, threading, time
        {CREATE_TABLES}
        con.execute("FROM rls_ushapelets('trace', r := 10)").fetchall()
        signal.alarm(60)
        for threads in (1, 4):
            con.execute(f"SET threads = {{threads}}")
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                con.execute({SLOW_FIT_QUERY!r}).fetchall()
            except BaseException as error:
                print("interrupt" in repr(error).lower(), con.sql({FIT_QUERY!r}).fetchall())
    """
    assert run_python(script).split() == ["True", "[(3,)]"] * 2


@pytest.mark.parametrize(
    ("is_terminal", "quiet_seconds", "expects_progress"), [(True, 0, True), (False, 0, False), (True, 600, False)]
)
def test_progress_shows_only_for_long_work_on_a_terminal(
    con, monkeypatch, capsys, is_terminal, quiet_seconds, expects_progress
):
    create_demo_tables(con)
    monkeypatch.setattr("duckclust.core.progress.PROGRESS_DELAY_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    fetch_rows(con, "FROM rls_ushapelets('trace', r := 20)")
    assert ("rls_ushapelets: shapelets" in capsys.readouterr().err) == expects_progress
