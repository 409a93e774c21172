import pytest

from tests.streams.helpers import (
    assert_periods_match_rows,
    build_fit_query,
    build_update_query,
    create_timed_rows,
    store_query,
)
from tests.support import assert_query_fails, fetch_rows

DAY = "day(ts) = 4"


@pytest.fixture
def con(con):
    create_timed_rows(con, 1440, "TIMESTAMP '2026-01-01' + to_minutes(10 * i)")
    store_query(con, build_fit_query("day(ts) < 9", "tick := INTERVAL 1 DAY"))
    return con


def test_corrected_day_can_be_loaded_twice_and_updates_continue(con):
    con.execute(f"UPDATE t SET x = x + 1 WHERE {DAY} AND i % 2 = 0")
    store_query(con, build_update_query(f"{DAY} AND i % 7 > 0", "replace"))
    assert_periods_match_rows(con, f"day(ts) < 9 AND NOT ({DAY} AND i % 7 = 0)")
    assert fetch_rows(con, build_update_query(f"{DAY} AND i % 7 > 0", "replace")) == fetch_rows(con, "FROM s")
    store_query(con, build_update_query(f"{DAY} AND i % 7 = 0"))  # The replacement removed them from the history too.
    assert_query_fails(con, build_update_query(f"{DAY} AND i % 2 = 0"), "already counted")
    store_query(con, build_update_query("day(ts) = 9"))
    store_query(con, build_update_query(DAY, "replace"))
    store_query(con, build_update_query("true", "deduplicate"))
    assert_periods_match_rows(con)


@pytest.mark.parametrize("where", ["true", "day(ts) >= 8"])
def test_replacement_can_extend_the_stream(con, where):
    con.execute(f"UPDATE t SET x = -x WHERE {where}")
    store_query(con, build_update_query(where, "replace"))
    assert_periods_match_rows(con)


def test_small_stream_is_replaced_whole(con):
    store_query(con, build_fit_query("i < 5", "tick := NULL"))
    con.execute("UPDATE t SET x = -x")
    store_query(con, build_update_query("i < 5", "replace"))
    store_query(con, build_update_query("i >= 5"))
    assert_periods_match_rows(con)


def test_removed_row_beyond_the_exact_record_is_not_dropped_as_counted(con):
    create_timed_rows(con, 40_000, "i // 4000")
    store_query(con, build_fit_query(settings="tick := 1"))
    store_query(con, build_update_query("ts = 0 AND i > 0", "replace"))
    assert_periods_match_rows(con, "i > 0")
    assert_query_fails(con, build_update_query("i = 0", "deduplicate"), "late := 'absorb'")


def test_merged_period_is_rejected_with_the_range_to_load(con):
    store_query(con, build_fit_query("true", "tick := INTERVAL 1 DAY, l := 1"))
    assert_query_fails(con, build_update_query(DAY, "replace"), "merged", "from 2026-01-01 to 2026-01-05", "keep")


@pytest.mark.parametrize("year", [1970, 2099])
def test_wrong_time_does_not_delete_the_periods_in_between(con, year):
    con.execute(f"INSERT INTO t VALUES (-1, '{year}-01-04', 0, 0)")
    assert_query_fails(con, build_update_query(DAY, "replace"), f"the time {year}-01-04 is far")
