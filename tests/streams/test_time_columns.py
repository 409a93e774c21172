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

MARCH_TIMESTAMPS = "TIMESTAMP '2026-03-01' + to_minutes(20 * i)"


@pytest.mark.parametrize(
    ("time", "tick", "horizon"),
    [
        *(
            (f"({MARCH_TIMESTAMPS})::{sql_type}", "INTERVAL 1 HOUR", "INTERVAL 3 DAY")
            for sql_type in ("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS")
        ),
        (f"({MARCH_TIMESTAMPS})::TIMESTAMPTZ", "INTERVAL 1 DAY", "INTERVAL 20 DAY"),
        (f"({MARCH_TIMESTAMPS})::TIMESTAMPTZ::TIMESTAMPTZ_NS", "INTERVAL 1 DAY", "INTERVAL 20 DAY"),
        ("TIME '15:40:05' + to_seconds(10 * i)", "INTERVAL 1 MINUTE", "INTERVAL 1 HOUR"),
        ("(TIME '01:00' + to_milliseconds(7 * i))::TIME_NS", "NULL", "INTERVAL 5 SECOND"),
        ("to_hours(i - 1000)", "INTERVAL 1 DAY", "INTERVAL 1 MONTH"),
        ("to_months(i // 100) + to_minutes(i)", "NULL", "INTERVAL 1 YEAR"),
        ("DATE '1965-01-31' + i::INTEGER", "INTERVAL 1 MONTH", "INTERVAL 1 YEAR"),
        ("DATE '2026-01-31' + (i // 30)::INTEGER", "NULL", "'7 days'"),
        ("(i - 1500)::SMALLINT", "7", "500"),
        ("i::UBIGINT + 1700000000000000000", "NULL", "500"),
        ("i::HUGEINT", "NULL", "500"),
        ("(i / 100)::DECIMAL(9, 2)", "0.25", "5"),
        ("i / 10 - 100", "0.1", "30"),
        ("(i / 10)::FLOAT", "0.3", "30"),
        ("(1.7e9 + i * 200)::FLOAT", "NULL", "2e5"),
    ],
)
def test_each_time_type_gives_exact_counts_and_is_preserved(con, time, tick, horizon):
    con.execute("SET TimeZone = 'Europe/Berlin'")
    create_timed_rows(con, time_expression=time)
    store_query(con, build_fit_query("i < 1700", f"tick := {tick}"))
    store_query(con, build_update_query("i >= 1700"))
    assert_periods_match_rows(con)
    assert 0 < assert_horizon_matches_rows(con, horizon) < 3000
    sql_type = fetch_value(con, "SELECT DISTINCT typeof(ts) FROM t")
    assert fetch_value(con, "SELECT DISTINCT typeof(window_end) FROM clustream_micro('s')") == sql_type


@pytest.mark.parametrize(("day", "hours"), [("2026-03-29", 23), ("2026-10-25", 25)])
def test_days_follow_daylight_saving_in_the_zone_of_the_fit(con, day, hours):
    con.execute("SET TimeZone = 'Europe/Berlin'")
    create_timed_rows(con, 200, f"TIMESTAMPTZ '{day}' + to_hours(i - 72)")
    midnight = fetch_value(con, f"SELECT (TIMESTAMPTZ '{day}' + INTERVAL 1 DAY)::VARCHAR")
    store_query(con, build_fit_query("i < 80", "tick := INTERVAL 1 DAY"))
    con.execute("SET TimeZone = 'Asia/Tokyo'")
    store_query(con, build_update_query("i >= 80"))
    assert assert_horizon_matches_rows(con, f"INTERVAL 1 DAY, as_of := TIMESTAMPTZ '{midnight}'") == hours


@pytest.mark.parametrize(
    ("time", "tick", "arguments", "expected_count"),
    [
        ("i + 1700000000000000001", "1", "7, as_of := 1700000000000000101", 7),
        ("i + 1700000000000000001", "1", "7.75, as_of := 1700000000000000101.75", 8),
        ("TIME '10:00' + to_minutes(i)", "'1 minute'", "'7 minutes', as_of := TIME '11:00'", 7),
        ("to_days(i)", "'1 day'", "'7 days', as_of := INTERVAL 2 MONTH", 7),
    ],
)
def test_as_of_is_exact(con, time, tick, arguments, expected_count):
    create_timed_rows(con, 120, time)
    store_query(con, build_fit_query(settings=f"tick := {tick}, l := 8"))
    assert assert_horizon_matches_rows(con, arguments) == expected_count


def test_ten_year_gap_gives_exact_counts_and_empty_windows(con):
    create_timed_rows(con, time_expression="TIMESTAMP '2016-01-01' + to_seconds(i) + to_years(if(i < 1500, 0, 10))")
    store_query(con, build_fit_query("i < 1500", "tick := INTERVAL 1 SECOND"))
    store_query(con, build_update_query("i >= 1500"))
    assert_periods_match_rows(con)
    assert assert_horizon_matches_rows(con, "INTERVAL 1 YEAR") == 1500
    assert fetch_rows(con, "FROM clustream_horizon('s', INTERVAL 1 DAY, as_of := DATE '2020-01-01')") == []


def test_clusters_are_independent_of_time_origin(con):
    results = []
    for origin in (0, 1.7e12):
        create_timed_rows(con, time_expression=f"i + {origin}::DOUBLE")
        store_query(con, build_fit_query())
        results.append(fetch_rows(con, "SELECT n, center, radius FROM clustream_horizon('s', 700)"))
    assert results[0] == results[1]


def test_nearest_window_is_not_a_gap_between_periods(con):
    create_timed_rows(con, 400, "i * 5")
    store_query(con, build_fit_query(settings="tick := 1"))
    assert_query_fails(con, "FROM clustream_horizon('s', 40, as_of := 530)", "the nearest is 385 to 636")


def test_keep_retains_periods_that_frame_would_merge(con):
    create_timed_rows(con)
    store_query(con, build_fit_query(settings="tick := 1"))
    assert_query_fails(con, "FROM clustream_horizon('s', 5, as_of := 203)", "the nearest is", "keep", "tolerance")
    store_query(con, build_fit_query(settings="tick := 1, keep := 900"))
    assert assert_horizon_matches_rows(con, "5, as_of := 203, tolerance := 0") == 15


@pytest.mark.parametrize(
    ("time", "settings", "expected_message"),
    [
        ("i::VARCHAR", "tick := 1", "VARCHAR"),
        ("TIMETZ '10:00:00+02'", "tick := NULL", "TIME WITH TIME ZONE"),
        ("NULL::DATE", "tick := NULL", "every row lacks"),
        ("i", "tick := INTERVAL 1 DAY", "tick must be a number"),
        (MARCH_TIMESTAMPS, "tick := 5", "tick must be an interval"),
        (f"({MARCH_TIMESTAMPS})::DATE", "tick := INTERVAL 1 HOUR", "cannot hold steps"),
        ("i", "tick := 0", "above 0"),
        ("i + 1e18::DOUBLE", "tick := 1", "too large"),
        ("1.7e308 * (i % 2 * 2 - 1)", "tick := NULL", "the limit is 1e+140"),
        ("(3.4e38 - i * 1e36)::FLOAT", "tick := 1e37", "the limit is 1e+38"),
        ("(127 - i)::TINYINT", "tick := 1", "TINYINT, cannot hold the time 128"),
        ("(99.9 - i)::DECIMAL(3, 1)", "tick := 1", "cannot hold the time 100.0"),
        ("TIMESTAMP_NS '2262-04-11 23:47:16'", "tick := '1 day'", "cannot hold the time 2262-04-12"),
        ("i", "tick := 1, keep := 1000000", "100,000"),
        ("i", "q := 5001", "at most 5000"),
        ("i", "q := 1", "at least 2"),
        ("i", "alpha := 10", "4096"),
        ("i", "frame := 'natural'", "'progressive'"),
    ],
)
def test_invalid_fit_arguments_are_rejected(con, time, settings, expected_message):
    create_timed_rows(con, 10, time)
    assert_query_fails(con, build_fit_query(settings=settings), "clustream_fit: ", expected_message)


@pytest.mark.parametrize(
    ("sql", "expected_message"),
    [
        ("FROM clustream_horizon('s', INTERVAL 1 DAY)", "horizon must be a number"),
        ("FROM clustream_micro('s', 5, DATE '2026-01-01')", "as_of must be a number"),
        ("FROM clustream_micro('s', as_of := 3e9)", "INTEGER, cannot hold the time"),
        ("WITH b AS (SELECT 3000000000 AS ts, 1 AS x, 1 AS y) FROM clustream_update('b', 's')", "a wider type"),
        ("FROM clustream_horizon('s', k := 1001)", "at most 1000"),
        ("WITH b AS (SELECT now() AS ts, 1 AS x, 1 AS y) FROM clustream_update('b', 's')", "cast it"),
        ("WITH b AS (SELECT 99 AS ts, 1 AS x) FROM clustream_update('b', 's')", 'no column "y"'),
        ("WITH b AS (SELECT 99 AS ts, 1e300 AS x, 1 AS y) FROM clustream_update('b', 's')", "too large"),
        (build_update_query("true", "drop"), "'absorb'"),
    ],
)
def test_invalid_queries_and_batches_are_rejected(con, sql, expected_message):
    create_timed_rows(con, 30, "i::INTEGER")
    store_query(con, build_fit_query())
    assert_query_fails(con, sql, "clustream_", expected_message)
