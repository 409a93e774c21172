"""For any sequence of batches, each row is counted exactly once or the update raises an error."""

import itertools
import subprocess
import sys

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duckclust.core import row_history, row_recorder
from duckclust.streams.jobs import batches
from tests.streams.helpers import (
    assert_horizon_matches_rows,
    assert_periods_match_rows,
    build_fit_query,
    build_update_query,
    create_timed_rows,
    store_query,
)
from tests.support import OFFLINE, ROOT, assert_query_fails, connect, fetch_rows, fetch_value


@pytest.fixture
def con(con):
    create_timed_rows(con)
    return con


def test_counts_are_exact_over_random_splits_horizons_and_retries(con):
    @settings(max_examples=15)
    @given(
        split_indices=st.sets(st.integers(1, 2999), max_size=4),
        parameters=st.tuples(
            st.integers(1, 40), st.integers(2, 30), st.integers(2, 4), st.integers(1, 3), st.integers(0, 99)
        ),
        frame=st.sampled_from(["pyramidal", "progressive"]),
        data=st.data(),
    )
    def check_counts(split_indices, parameters, frame, data):
        batch_filters = [
            f"i >= {start} AND i < {stop}" for start, stop in itertools.pairwise([0, *sorted(split_indices), 3000])
        ]
        arguments = "tick := {}, q := {}, alpha := {}, l := {}, keep := {}".format(*parameters)
        store_query(con, build_fit_query(batch_filters[0], f"{arguments}, frame := '{frame}'"))
        for index, batch in enumerate(batch_filters[1:], 2):
            store_query(con, build_update_query(batch))
            if retry := data.draw(st.none() | st.sampled_from(batch_filters[:index])):
                store_query(con, build_update_query(retry))
        assert_periods_match_rows(con)
        assert (
            fetch_value(con, "SELECT max(c) FROM (SELECT count(*) AS c FROM s GROUP BY period_start)") <= parameters[1]
        )
        horizon, as_of = data.draw(st.integers(1, 1200)), data.draw(st.integers(1, 1000))
        assert assert_horizon_matches_rows(con, f"{horizon}, tolerance := 1e6") > 0
        assert_horizon_matches_rows(con, f"{horizon + 1000}, as_of := {as_of}, tolerance := 1e6")

    check_counts()


@pytest.mark.parametrize(("seed", "capacity"), [(0, None), (1, 256), (2, 256)])
def test_unreliable_delivery_counts_each_row_once_in_every_horizon(con, monkeypatch, seed, capacity):
    for module in (row_history, row_recorder) if capacity else ():
        monkeypatch.setattr(module, "MAX_RECENT_ROWS", capacity)
        monkeypatch.setattr(module, "SEGMENT_ROWS", capacity // 8)
        monkeypatch.setattr(row_history, "MAX_SAMPLED_ROWS", capacity)
    con.execute("UPDATE t SET ts = i // 40, x = i % 3 * 10, y = 0")  # Only i tells most rows apart.
    store_query(con, build_fit_query("i < 10", "tick := 1"))
    random, counted, batches, outcomes = np.random.default_rng(seed), set(range(10)), [list(range(10))], set()
    for step in range(15):
        end = max(counted) + 1
        new_ids = [i for i in range(end, end + random.integers(1, 200)) if i == end or random.random() < 0.95]
        ids = {
            "new": new_ids,
            "late": new_ids + sorted(set(range(end)) - counted)[-3:],
            "overlap": new_ids + sorted(counted)[-random.integers(1, 400) :],
            "stray": [*new_ids, int(random.choice(sorted(counted)))],
            "retry": batches[random.integers(len(batches))],
        }[kind := ["new", "late", "overlap", "stray", "retry"][step % 5]]
        for late in ("auto", "deduplicate"):
            try:
                store_query(con, build_update_query(f"i IN {ids}", late))
            except duckdb.InvalidInputException as error:
                assert kind in ("overlap", "stray") or (kind == "late" and capacity)
                assert "late := 'absorb'" in str(error)
            else:
                counted.update(ids)
                batches.append(ids)
                outcomes.add(late)
                break
        assert_periods_match_rows(con, f"i IN {sorted(counted)}")
    assert outcomes == {"auto", "deduplicate"}
    for horizon in (1, 3, 10, 100):
        assert assert_horizon_matches_rows(con, f"{horizon}, tolerance := 1", f"i IN {sorted(counted)}") > 0


def test_rows_one_nanosecond_apart_are_different(con):
    store_query(con, "SELECT make_timestamp_ns(1000000000 + i) AS ts, 1 AS x, 1 AS y FROM range(3) _(i)", "t")
    store_query(con, build_fit_query("epoch_ns(ts) % 10 = 0", "tick := NULL"))
    store_query(con, build_update_query("epoch_ns(ts) % 10 = 1"))
    store_query(con, build_update_query("true", "deduplicate"))
    assert fetch_value(con, "SELECT sum(n) FROM s") == 3


def test_other_columns_do_not_change_the_summaries(con):
    store_query(con, "SELECT ts, x, y, md5(i::VARCHAR) AS note FROM t", "other")
    for call in ("clustream_fit('{}', 'ts', ['x', 'y'])", "stream_fit('{}', ['x', 'y'], 3)"):
        first, second = (
            fetch_rows(con, f"SELECT n, center FROM {call.format(name)} ORDER BY ALL") for name in ("t", "other")
        )
        assert first == second


def test_parts_that_share_rows_require_absorb(con):
    store_query(con, build_fit_query("i < 2000"))
    sql = """WITH b AS (FROM t WHERE i >= 1999), p AS (FROM s UNION ALL FROM clustream_part('b', 's'))
             SELECT sum(n) FROM clustream_merge('p', repeats := '{}')"""
    assert_query_fails(con, sql.format("auto"), "share rows: at least 1 ", "repeats := 'absorb'")
    assert fetch_value(con, sql.format("absorb")) == 3001


@pytest.mark.parametrize("row_count", [1, 5, 1001])
def test_weights_sum_to_row_count(con, row_count):
    store_query(con, build_fit_query(f"i < {row_count}", "tick := NULL"))
    assert fetch_value(con, "SELECT sum(n) FROM clustream_horizon('s')") == row_count
    assert (
        fetch_value(con, f"WITH b AS (FROM t LIMIT {row_count}) SELECT sum(n) FROM stream_fit('b', ['x', 'y'], 3)")
        == row_count
    )


@pytest.mark.parametrize("batch", ["false", "i < 1000", "i >= 1000 AND i < 2000"])
@pytest.mark.parametrize("late", ["auto", "skip", "deduplicate"])
def test_empty_and_retried_batches_change_nothing(con, batch, late):
    store_query(con, build_fit_query("i < 1000"))
    store_query(con, build_update_query("i >= 1000 AND i < 2000"))
    assert fetch_rows(con, build_update_query(batch, late)) == fetch_rows(con, "FROM s")


def test_late_rows_are_added_to_their_periods(con):
    store_query(con, build_fit_query("i >= 40 AND i < 2000 AND i % 500 <> 7"))
    store_query(con, build_update_query("i >= 2000 OR i % 500 = 7"))
    assert_periods_match_rows(con, "i >= 40 OR i = 7")


def test_any_number_of_new_late_rows_is_accepted(con):
    store_query(con, build_fit_query("i >= 2000 AND i < 2500"))
    store_query(con, build_update_query("i < 2000 OR i >= 2500"))
    assert_periods_match_rows(con)
    assert assert_horizon_matches_rows(con, "600") < 2300  # The time before the first batch has periods too.


@pytest.mark.parametrize("overlapping_filter", ["true", "i >= 1900", "i >= 1999", "i >= 2000 OR i = 17"])
def test_overlapping_batch_is_rejected_or_deduplicated(con, overlapping_filter):
    store_query(con, build_fit_query("i < 2000"))
    assert_query_fails(
        con, build_update_query(overlapping_filter), "clustream_update: ", "already counted", "late := 'skip'"
    )
    store_query(con, build_update_query(overlapping_filter, "skip"))
    assert_periods_match_rows(con)


def test_equal_new_rows_are_distinguished_from_repeated_rows(con):
    con.execute("UPDATE t SET ts = i // 1000, x = hash(i) % 40, y = 0")
    store_query(con, build_fit_query("i < 1500", "tick := 1"))
    store_query(con, build_update_query("i >= 1500 AND i < 1520"))
    assert_query_fails(con, build_update_query("i >= 1000"), "already counted")
    store_query(con, build_update_query("i >= 1000", "skip"))
    assert_periods_match_rows(con)
    con.execute("UPDATE t SET x = CASE WHEN i % 50 < 2 THEN 0 ELSE i END")
    store_query(con, build_fit_query("i < 1500", "tick := 1"))
    assert_query_fails(con, build_update_query("i >= 1490"), "already counted")


def test_rows_with_missing_values_are_skipped_and_counted(con):
    con.execute("UPDATE t SET ts = if(i % 100 = 0, NULL, ts), x = if(i % 100 = 1, 'nan'::DOUBLE, x)")
    store_query(con, build_fit_query("i < 2000"))
    store_query(con, build_update_query("i = 2000"))
    store_query(con, build_update_query("i > 2000"))
    assert_periods_match_rows(con, "i % 100 > 1")
    assert fetch_value(con, "SELECT max(ledger ->> 'missing_rows') FROM s") == "60"


def test_unbuffered_source_gives_same_table_as_buffered(con, monkeypatch):
    create_timed_rows(con, 70_000, "hash(i) % 5000 - 2500.5::DOUBLE")
    queries = [
        build_fit_query(settings="tick := 10, scale := 'none'"),
        "FROM stream_fit('t', ['x', 'y'], 3, scale := 'none')",
        build_update_query("true", "deduplicate"),
    ]
    store_query(con, build_fit_query("i < 500 AND i % 3 = 0"))
    expected = [fetch_rows(con, sql) for sql in queries]
    monkeypatch.setattr(batches, "MAX_BUFFER_VALUES", 0)
    assert [fetch_rows(con, sql) for sql in queries] == expected


@pytest.mark.parametrize("time", ["i", "hash(i) % 5000"])
def test_large_batch_is_exact_and_independent_of_threads_order_and_buffer(con, monkeypatch, time):
    for name, value in [("MIN_SEGMENTED_ROWS", 1), ("TARGET_BLOCK_VALUES", 1), ("MIN_BUFFER_VALUES", 1000)]:
        monkeypatch.setattr(batches, name, value)
    create_timed_rows(con, 70_000, time)
    con.execute("SET threads = 1; UPDATE t SET x = x + 50 WHERE i > 50000 AND i % 3 = 0")
    store_query(con, build_fit_query())
    assert_periods_match_rows(con)
    centers = fetch_value(con, "SELECT list(center[1] ORDER BY center) FROM clustream_horizon('s', k := 12)")
    assert {round(center - 0.5, -1) for center in centers} == {0, 10, 20, 50}
    expected = fetch_rows(con, "FROM s")
    con.execute("SET threads = 4; CREATE OR REPLACE TABLE t AS FROM t ORDER BY y")
    assert fetch_rows(con, build_fit_query()) == expected
    monkeypatch.setattr(batches, "MAX_BUFFER_VALUES", 0)
    assert fetch_rows(con, build_fit_query()) == expected


def test_scale_of_a_large_batch_of_repeated_rows(con, monkeypatch):
    monkeypatch.setattr(batches, "MIN_BUFFER_VALUES", 1000)
    store_query(con, "SELECT (i % 10 // 7)::DOUBLE AS x FROM range(10000) _(i)", "t")
    divisor = fetch_value(
        con, "SELECT (any_value(model) ->> '$.summary_scale.spread[0]')::DOUBLE FROM stream_fit('t', k := 2)"
    )
    assert divisor == pytest.approx(fetch_value(con, "SELECT stddev_pop(x) FROM t"))


def test_merged_parts_support_queries_and_updates(con, tmp_path):
    store_query(
        con, build_fit_query("i % 40 = 0 AND i > 1500 AND i < 1900", "tick := 5, q := 12, scale := 'none'"), "template"
    )
    for index, part_filter in enumerate(
        ["i < 700", "i >= 700 AND i < 2500 AND i % 2 = 0", "i >= 700 AND i < 2500 AND i % 2 = 1", "false"]
    ):
        part = f"WITH b AS (FROM t WHERE {part_filter}) FROM clustream_part('b', 'template')"
        con.execute(f"COPY ({part}) TO '{tmp_path}/{index}.parquet'")
    store_query(con, f"FROM clustream_merge('{tmp_path}/*.parquet')")
    assert_periods_match_rows(con, "i < 2500")
    assert fetch_rows(con, "SELECT round(center[1] - 0.5) FROM clustream_horizon('s', 300, 3) ORDER BY 1") == [
        (0,),
        (10,),
        (20,),
    ]
    assert_query_fails(con, build_update_query("true"), "already counted")
    store_query(con, build_update_query("i >= 2500"))
    assert_periods_match_rows(con)

    merge_query = "WITH p AS (FROM s UNION ALL FROM {}) FROM clustream_merge('p')"
    store_query(con, build_fit_query("i = 1"), "incompatible")
    assert_query_fails(con, merge_query.format("incompatible"), "clustream_merge: ", "scale or ticks")
    assert_query_fails(con, merge_query.format("s"), "stacked")
    assert_query_fails(con, merge_query.format(f"'{tmp_path}/0.parquet'"), "same batch")


def test_killed_update_preserves_table_and_can_be_retried(con, tmp_path):
    path = tmp_path / "stream.duckdb"
    with connect(path) as first:
        create_timed_rows(first)
        store_query(first, build_fit_query("i < 2000"))
    update = f"CREATE OR REPLACE TABLE s AS {build_update_query('i >= 2000')}"
    script = f"""
import time, duckclust
from duckclust.streams.jobs import ingest
ingest.build_snapshot_table = lambda _: (print('counted', flush=True), time.sleep(300))
duckclust.connect({str(path)!r}, config={OFFLINE}).execute({update!r})"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        output_line = process.stdout.readline()
        process.kill()
    assert output_line == "counted\n"

    store_query(con, build_fit_query("i < 2000"))
    with connect(path) as reopened:
        assert fetch_rows(reopened, "FROM s") == fetch_rows(con, "FROM s")
        reopened.execute(update)
        assert fetch_rows(reopened, "FROM s") == fetch_rows(con, build_update_query("i >= 2000"))
        assert_periods_match_rows(reopened)
