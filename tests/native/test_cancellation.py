"""DuckDB can stop a fit, and a fit stays within its query's threads and lifetime."""

import gc
import io
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

import duckdb
import pytest

from duckclust.core import lease
from duckclust.execution.runner import JobRunner
from tests.calls import CALLS, build_call_sql, create_call_tables
from tests.support import connect, fetch_rows, fetch_value

TIMEOUT_SECONDS = 120  # Only a failing test waits for it.
FIT_QUERY = "SELECT sum(n) FROM kmeans_fit('points', ['x'], 2)"
PER_GROUP_QUERY = """SELECT sum(n) FROM range({0}) _(selected), LATERAL (
    WITH part AS (FROM points WHERE id // 10 = selected) FROM {1}('part', ['x'], 2))"""


@pytest.fixture(scope="module")
def call_database():
    with connect() as con:
        create_call_tables(con)
        yield con


@pytest.fixture
def points(con):
    con.execute("CREATE TEMP TABLE points AS SELECT i AS id, hash(i) % 1000 AS x FROM range(25000) _(i)")


def block_at_cancellation_check(monkeypatch, skipped_count, on_block):
    """Holds the job in its check after `skipped_count` others. Returns a future of the exception that ends it."""
    outcome, checks, wait_until_valid = Future(), iter(range(skipped_count)), lease.Lease.wait_until_valid

    def wait_until_cancelled(self):
        if next(checks, None) is None:
            on_block()
            try:
                while not threading.Event().wait(0.005):
                    wait_until_valid(self)
            except CancelledError as error:
                outcome.done() or outcome.set_result(error)
                raise

    monkeypatch.setattr(lease.Lease, "wait_until_valid", wait_until_cancelled)
    return outcome


@pytest.mark.xdist_group("cancellation_database")
@pytest.mark.parametrize("name", ["kmeans_fit", "fuzzy_fit", "ushapelet_fit", "subspace_fit", "subspace_index"])
def test_interrupt_ends_a_fit_inside_its_algorithm(call_database, monkeypatch, name):
    """Each of a job's at most 5 steps begins with a check, so the sixth is the algorithm's own."""
    with call_database.cursor() as con, monkeypatch.context() as patch:
        outcome = block_at_cancellation_check(patch, 5, con.interrupt)
        with pytest.raises(duckdb.InterruptException):
            fetch_rows(con, build_call_sql(name))
        assert isinstance(outcome.result(TIMEOUT_SECONDS), CancelledError)


@pytest.mark.usefixtures("points")
def test_max_execution_time_ends_a_fit(con, monkeypatch):
    with monkeypatch.context() as patch:
        block_at_cancellation_check(patch, 0, int)
        with pytest.raises(duckdb.Error, match="execution time"):
            fetch_rows(con.execute("SET max_execution_time = 300"), FIT_QUERY)
    assert fetch_value(con.execute("RESET max_execution_time"), FIT_QUERY) == 25000


def test_expired_lease_pauses_until_it_is_renewed():
    expired_lease = lease.Lease()
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(expired_lease.wait_until_valid)
        with pytest.raises(TimeoutError):
            waiter.result(0.05)
        expired_lease.renew()
        assert waiter.result(TIMEOUT_SECONDS) is None


@pytest.mark.xdist_group("cancellation_database")
def test_no_function_uses_the_thread_pool_with_one_thread(call_database, monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    monkeypatch.setattr("duckclust.core.parallel._get_thread_pool", lambda: pytest.fail("used the thread pool"))
    call_database.execute("SET threads = 1")
    for name in CALLS:
        fetch_rows(call_database, build_call_sql(name))
    query = "SELECT max(sdist(range(200), list_transform(range(1000), lambda j: i + j))) FROM range(2000) _(i)"
    assert fetch_value(call_database, query) == pytest.approx(0, abs=1e-4)
    call_database.execute("RESET threads")


@pytest.mark.parametrize("con", ["native"], indirect=True)
@pytest.mark.usefixtures("points")
def test_groups_in_several_chunks_run_on_one_thread_at_a_time(con, monkeypatch):
    active_runners, active_counts, start = set(), set(), JobRunner.start

    def count_and_start(runner, *arguments):
        active_runners.add(runner)
        active_counts.add(len(active_runners))
        start(runner, *arguments)
        active_runners.remove(runner)

    monkeypatch.setattr(JobRunner, "start", count_and_start)
    query = """SELECT count(*) FROM range(4200) _(selected), LATERAL (
                   WITH model AS (FROM centers WHERE selected >= 0 AND cluster <= selected + 2)
                   FROM cluster_centers('model'))"""
    con.execute("CREATE TEMP TABLE centers AS FROM kmeans_fit('points', ['x'], 2); SET threads = 1")
    assert fetch_value(con, query) == 8400
    assert active_counts == {1}


@pytest.mark.parametrize("con", ["native"], indirect=True)
@pytest.mark.parametrize("query", ["FROM kmeans_cluster('points', ['x'], 2)", "FROM kmeans_fit('points', ['x'], 0)"])
def test_closed_cursor_retains_no_job(con, monkeypatch, query):
    runners, start = [], JobRunner.start
    monkeypatch.setattr(
        JobRunner, "start", lambda *arguments: runners.append(weakref.ref(arguments[0])) or start(*arguments)
    )
    with con.cursor() as cursor, suppress(duckdb.InvalidInputException):
        cursor.execute(f"WITH points AS (SELECT i AS x FROM range(30000) _(i)) {query}").fetchone()
    for thread in threading.enumerate():
        if thread.name == "duckclust-job":
            thread.join(0.1)
    gc.collect()
    assert runners and not any(runner() for runner in runners)


@pytest.mark.parametrize("con", ["native"], indirect=True)
@pytest.mark.parametrize("name", ["kmeans_fit", "fuzzy_fit"])
@pytest.mark.usefixtures("points")
def test_small_groups_allocate_little(con, name):
    assert fetch_value(con, PER_GROUP_QUERY.format(1, name)) == pytest.approx(10)  # Loads the kernels.
    tracemalloc.start()
    try:
        assert fetch_value(con, PER_GROUP_QUERY.format(50, name)) == pytest.approx(500)
        assert tracemalloc.get_traced_memory()[1] < 50 * 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("points")
def test_bar_moves_in_a_phase_without_countable_steps(con, monkeypatch):
    refreshes, finish_scan = threading.Semaphore(0), JobRunner.finish_scan

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "kmeans_fit: running" in text:
                refreshes.release()
            return super().write(text)

    def finish_after_two_refreshes(runner):
        assert all(refreshes.acquire(timeout=TIMEOUT_SECONDS) for _ in range(2))
        finish_scan(runner)

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr("duckclust.core.progress.PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(JobRunner, "finish_scan", finish_after_two_refreshes)
    assert fetch_value(con, FIT_QUERY) == 25000
    assert not terminal.getvalue().rstrip("\r").rpartition("\r")[2].strip()  # The bar is erased.
