"""Rows from a wrong clock are counted, and change nothing else. A real silence still advances the stream."""

import pytest

from tests.streams.helpers import (
    assert_horizon_matches_rows,
    assert_periods_match_rows,
    build_fit_query,
    build_update_query,
    create_timed_rows,
    store_query,
)
from tests.support import assert_query_fails, fetch_rows, fetch_value

HOURS = "TIMESTAMP '2026-01-01' + to_hours(i)"
PERIOD_QUERY = (
    "SELECT period_start, period_end, sum(n) FROM s WHERE year(period_start) = 2026 GROUP BY ALL ORDER BY ALL"
)


def insert_wrong_rows(con, year, row_count):
    con.execute(
        f"INSERT INTO t SELECT -1 - i, TIMESTAMP '{year}-01-01' + to_hours(i), 10, 0.5 FROM range({row_count}) _(i)"
    )


def get_default_end(con):
    return fetch_value(con, "SELECT DISTINCT window_end::DATE::VARCHAR FROM clustream_micro('s', INTERVAL 1 DAY)")


@pytest.mark.parametrize(("year", "wrong_count"), [(2099, 1), (2027, 5), (1970, 3)])
@pytest.mark.parametrize("route", ["fit", "update", "own_batch", "part", "own_part"])
def test_wrong_times_change_no_other_period(con, route, year, wrong_count):
    create_timed_rows(con, 288, HOURS)
    store_query(con, build_fit_query("i < 240", "tick := NULL"))
    store_query(con, build_update_query("i >= 240"))
    expected_periods = fetch_rows(con, PERIOD_QUERY)

    insert_wrong_rows(con, year, wrong_count)
    store_query(con, build_fit_query("i < 240" + ("" if route == "fit" else " AND i >= 0"), "tick := NULL"))
    where = "i < 0" if route.startswith("own") else "i < 0 OR i BETWEEN 240 AND 263"
    if route.endswith("part"):
        parts = f"WITH b AS (FROM t WHERE {where}), p AS (FROM s UNION ALL FROM clustream_part('b', 's'))"
        store_query(con, f"{parts} FROM clustream_merge('p')")
    elif route != "fit":
        store_query(con, build_update_query(where))
    if route != "own_batch":  # Alone, the rows may be the first after a silence.
        assert get_default_end(con) in ("2026-01-10", "2026-01-11")
    store_query(con, build_update_query("true", "skip"))
    assert fetch_rows(con, PERIOD_QUERY) == expected_periods
    assert_periods_match_rows(con)
    assert assert_horizon_matches_rows(con, "INTERVAL 1 DAY") in range(24, 28)
    assert fetch_value(con, "SELECT sum(n) FROM clustream_micro('s')") == 288 + wrong_count


def test_wrong_rows_in_every_batch_never_become_the_present(con):
    create_timed_rows(con, 360, HOURS)
    insert_wrong_rows(con, 2099, 100)
    store_query(con, build_fit_query("i BETWEEN 0 AND 239", "tick := NULL"))
    for day in range(5):
        store_query(con, build_update_query(f"i < 0 AND i % 5 = {-day}"))
        store_query(con, build_update_query(f"i // 24 = {10 + day}", "skip"))
    assert_periods_match_rows(con)
    assert assert_horizon_matches_rows(con, "INTERVAL 1 DAY, as_of := DATE '2026-01-14'") in range(18, 31)


@pytest.mark.parametrize("route", ["fit", "update", "own_batch"])
@pytest.mark.parametrize("late", ["auto", "skip"])
def test_many_wrong_rows_change_no_other_period(con, route, late):
    """There are more wrong rows than right ones, and than the history remembers exactly. No column is an id."""
    store_query(
        con,
        """SELECT if(i < 15000, TIMESTAMP '2026-01-01', TIMESTAMP '2099-01-01') + to_minutes(i) AS ts,
                  hash(i) % 1000 AS x, 0 AS y FROM range(95000) _(i)""",
        "t",
    )
    first, second = "ts < '2026-01-05'", "ts >= '2026-01-05' AND ts < '2026-01-10'"
    wrong = "year(ts) = 2099"
    store_query(con, build_fit_query("ts < '2026-01-10'", "tick := NULL"))
    store_query(con, build_update_query("ts >= '2026-01-10' AND year(ts) = 2026"))
    expected_periods = fetch_rows(con, PERIOD_QUERY)

    batches = {
        "fit": [f"{first} OR {second} OR {wrong}"],
        "update": [first, f"{second} OR {wrong}"],
        "own_batch": [first, second, wrong],
    }[route]
    store_query(con, build_fit_query(batches[0], "tick := NULL"))
    for batch in batches[1:]:
        store_query(con, build_update_query(batch))
    last_batch = "true" if late == "skip" else "ts >= '2026-01-10' AND year(ts) = 2026"
    store_query(con, build_update_query(last_batch, late))
    assert fetch_rows(con, PERIOD_QUERY) == expected_periods
    assert fetch_value(con, "SELECT sum(n) FROM s") == 95_000
    assert get_default_end(con) == "2026-01-11"
    assert_query_fails(con, build_update_query("ts = '2099-01-12'"), "late := 'absorb'")


@pytest.mark.parametrize("late", ["auto", "skip"])
def test_large_batch_after_a_long_silence_becomes_the_present(con, late):
    create_timed_rows(con, 90_000, "TIMESTAMP '2016-01-01' + to_minutes(i) + to_years(if(i < 5000, 0, 10))")
    store_query(con, build_fit_query("i < 89000", "tick := INTERVAL 1 MINUTE"))
    assert assert_horizon_matches_rows(con, "INTERVAL 10 MINUTE", "i < 89000") == 10
    store_query(con, build_update_query("true" if late == "skip" else "i >= 89000", late))
    assert fetch_value(con, "SELECT sum(n) FROM s") == 90_000
    assert fetch_value(con, "SELECT count(DISTINCT period_start) FROM s WHERE year(period_start) = 2016") == 1


@pytest.mark.parametrize("year", [2099, 1970])
def test_first_batch_of_one_wrong_row_is_outweighed(con, year):
    create_timed_rows(con, 288, HOURS)
    insert_wrong_rows(con, year, 1)
    store_query(con, build_fit_query("i < 0", "tick := NULL"))
    if year == 2099:
        assert_query_fails(con, build_update_query("true", "skip"), "2099-01-01", "late := 'deduplicate'")
    store_query(con, build_update_query("i BETWEEN 0 AND 239"))
    store_query(con, build_update_query("true", "skip"))
    assert_periods_match_rows(con)
    assert assert_horizon_matches_rows(con, "INTERVAL 1 DAY") in range(24, 28)


def test_wrong_row_does_not_widen_the_evicted_range(con):
    store_query(con, "SELECT i AS ts, i % 7 AS x, 0 AS y FROM range(90000) _(i) UNION ALL SELECT 1000000000, 1, 0", "t")
    store_query(con, build_fit_query("ts < 1000 OR ts > 90000"))
    store_query(con, build_update_query("ts BETWEEN 1000 AND 45000"))
    store_query(con, build_update_query("ts BETWEEN 45001 AND 89998"))
    store_query(con, build_update_query("ts = 89999"))
    assert fetch_value(con, "SELECT sum(n) FROM s") == 90_001


@pytest.mark.parametrize("first_count", [20, 240])
@pytest.mark.parametrize("resumed_count", [1, 5, 200])
def test_stream_resumes_after_a_long_silence(con, first_count, resumed_count):
    create_timed_rows(con, 1000, f"TIMESTAMP '2016-01-01' + to_minutes(i) + to_years(if(i < {first_count}, 0, 10))")
    store_query(con, build_fit_query(f"i < {first_count}", "tick := INTERVAL 1 MINUTE"))
    store_query(con, build_update_query(f"i >= {first_count} AND i < {first_count + resumed_count}"))
    assert assert_horizon_matches_rows(con, "INTERVAL 1 DAY", f"i < {first_count + resumed_count}") == resumed_count
    store_query(con, build_update_query(f"i >= {first_count + resumed_count}"))
    assert_periods_match_rows(con)
    assert assert_horizon_matches_rows(con, "INTERVAL 10 MINUTE") == 10
    assert fetch_value(con, "SELECT count(DISTINCT period_start) FROM s WHERE year(period_start) = 2016") == 1
