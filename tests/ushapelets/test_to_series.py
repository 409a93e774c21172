from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value


def resample_readings(con, readings, arguments="", sql_type="TIMESTAMP"):
    """Returns the start time as text and the series that to_series makes from `readings`."""
    con.execute(f"CREATE OR REPLACE TABLE r AS SELECT t::{sql_type} AS t, v FROM (VALUES {readings}) _(t, v)")
    [actual] = fetch_rows(con, f"SELECT start_time::VARCHAR, series FROM to_series('r', NULL, 't', 'v'{arguments})")
    return actual


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        ("7 minutes", "7min"),
        ("1 hour", "h"),
        ("1 day", "D"),
        ("1 week", "W-MON"),
        ("1 month", "MS"),
        ("3 months", "QS"),
    ],
)
def test_equals_resampling_in_pandas(con, step, rule):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2023-11-20") + pd.to_timedelta(rng.integers(300 * 86400, size=600), "s")
    frame = pd.DataFrame({"site": rng.choice(["a", "b'"], 600), "t": times, "v": rng.normal(size=600)})
    create_table(con, "r", frame)
    actual = fetch_rows(con, f"FROM to_series('r', 'site', 't', 'v', INTERVAL '{step}')")
    assert [row[0] for row in actual] == ["a", "b'"]
    origin = pd.Timestamp("2000-01-03") if "min" in rule else "start_day"
    for site, start, series, _ in actual:
        expected = frame[frame.site == site].resample(rule, on="t", closed="left", label="left", origin=origin).v.mean()
        assert start == expected.index[0]
        np.testing.assert_allclose(np.array(series, float), expected, atol=1e-14)


@pytest.mark.parametrize("step", ["", ", INTERVAL 1 MONTH"])
def test_months_with_gaps(con, step):
    readings = "('2024-01-01', 1), ('2024-02-01', 2), ('2024-05-01', 5), ('2024-06-01', NULL)"
    assert resample_readings(con, readings, step, "DATE") == ("2024-01-01", [1, 2, None, None, 5, None])


def test_month_ends(con):
    readings = "('2024-01-31', 1), ('2024-02-29', 2), ('2024-04-30', 4)"
    for arguments in ("", ", '1 month', start := '2024-01-31'"):
        assert resample_readings(con, readings, arguments, "DATE") == ("2024-01-31", [1, 2, None, 4])


def test_daylight_saving_days(con):
    con.execute("SET TimeZone = 'Europe/Berlin'")
    days = "('2024-03-30 00:30', 1), ('2024-03-31 00:30', 2), ('2024-04-01 00:30', 3)"
    assert resample_readings(con, days, ", INTERVAL 1 DAY", "TIMESTAMPTZ") == ("2024-03-30 00:00:00+01", [1, 2, 3])
    assert resample_readings(con, days, "", "TIMESTAMPTZ") == ("2024-03-30 00:30:00+01", [1, 2, 3])
    hours = "('2024-10-27 02:10:00+02', 1), ('2024-10-27 02:10:00+01', 2), ('2024-10-27 03:10:00+01', 3)"
    assert resample_readings(con, hours, ", INTERVAL 1 HOUR", "TIMESTAMPTZ") == ("2024-10-27 02:00:00+02", [1, 2, 3])
    assert resample_readings(con, hours, "", "TIMESTAMPTZ") == ("2024-10-27 02:10:00+02", [1, 2, 3])


@pytest.mark.parametrize("sql_type", ["DOUBLE", "FLOAT", "DECIMAL(9, 2)"])
@pytest.mark.parametrize("step", ["", ", 0.1"])
def test_fractional_steps_tolerate_rounding_error(con, sql_type, step):
    con.execute(f"CREATE TABLE r AS SELECT (i * 0.1)::{sql_type} AS t, i AS v FROM range(3, 2000) _(i)")
    assert fetch_value(con, f"SELECT series FROM to_series('r', NULL, 't', 'v'{step})") == list(range(3, 2000))


@pytest.mark.parametrize(
    ("fill", "expected"),
    [
        ("NULL", [None, 2, None, None, 8, None]),
        ("0", [0, 2, 0, 0, 8, 0]),
        ("'previous'", [None, 2, 2, 2, 8, 8]),
        ("'linear'", [None, 2, 4, 6, 8, None]),
    ],
)
def test_start_stop_and_fill(con, fill, expected):
    con.execute(
        "CREATE TABLE r AS FROM (VALUES (2, 1), (2, 3), (5, 8), (0, 9), (7, 9), (NULL, 9)) _(t, v), range(2) __(id)"
    )
    actual = fetch_rows(con, f"FROM to_series('r', 'id', 't', 'v', 1, start := 1, stop := 6, fill := {fill})")
    assert actual == [(0, 1, expected, 1), (1, 1, expected, 1)]


def test_several_ids_keep_their_names_and_types(con):
    con.execute("""CREATE TABLE r AS SELECT DATE '2024-01-01' AS "The Day", nullif(i % 2, 0) AS start,
                   TIMESTAMP '2024-01-01' + to_hours(i // 2) AS "time", i AS "value" FROM range(4) _(i)""")
    result = con.sql("FROM to_series('r', ['the day', 'START'], 'Time', 'Value')")
    assert result.columns == ["The Day", "start", "start_time", "series", "step"]
    day, midnight, hour = date(2024, 1, 1), datetime(2024, 1, 1), timedelta(hours=1)
    assert result.fetchall() == [(day, 1, midnight, [1, 3], hour), (day, None, midnight, [0, 2], hour)]


def test_averages_ignore_row_order(con):
    con.execute("CREATE TABLE r AS SELECT i % 5 AS t, pow(-1.7, i % 60) AS v FROM range(9000) _(i)")
    query = "WITH s AS (FROM r ORDER BY hash(rowid, {})) SELECT series FROM to_series('s', NULL, 't', 'v', 1)"
    assert fetch_value(con, query.format(1)) == fetch_value(con, query.format(2))
    assert fetch_value(con, query.format(1)) == pytest.approx(
        fetch_value(con, "SELECT list(m ORDER BY t) FROM (SELECT t, favg(v) AS m FROM r GROUP BY t)")
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("'id', 'when', 'v'", 'no column "when"'),
        ("'id', 'text', 'v'", "'x', which is not a date"),
        ("'id', 't', 'text'", "'x', which is not a number"),
        ("'id'", "time_column must name"),
        ("'id', 't', 'v'", "not evenly spaced: some are 0:00:59 apart, and others 0:01:00"),
        ("'id', 't', 'v', 5", "must be an interval"),
        ("'id', 'v', 'v', INTERVAL 1 DAY", "must be a number"),
        ("'id', 't', 'v', INTERVAL 0 DAY", "above 0"),
        ("'id', 't', 'v', '1 month 1 day'", "in one of months"),
        ("'id', 't', 'v', '1 microsecond'", "limit of 1,000,000"),
        ("'id', 't', 'v', '1 day', start := 'soon'", "start must be a TIMESTAMP"),
        ("'id', 't', 'v', '1 day', start := '2025-01-01', stop := '2024-01-01'", "swap"),
        ("'id', 't', 'v', '1 day', fill := 'mean'", "'linear'"),
        ("'id', 't', 'v', '1 day', aggregate := 'median'", "aggregate must be one of"),
        ("'id', 't', 'v', '7 minutes', split := '1 day'", "not a whole number of steps of 0:07:00"),
        ("'id', 't', 'v', '1 week', split := '1 month'", "not a whole number of steps"),
        ("'id', 't', 'v', '1 month', split := '60 days'", "not a whole number of steps"),
        ("'id', 't', 'v', '1 second', split := '1 year'", "limit of 1,000,000"),
        ("'id', 't', 'v', '1 day', split := 7", "split must be an interval"),
        ("'id', 'v', 'v', 0.5, split := 1.5", "split of 1.5"),
        ("'id', 't', 'v', '1 day', max_gap := 2", "max_gap limits fill"),
        ("'id', 't', 'v', '1 day', fill := 0, max_gap := '-1 day'", "not be negative"),
        ("'v', 't', 'id', split := '1 day'", "set step"),
        ("'id', 't', ['v', 'id'], '1 day'", 'two columns named "id"'),
        ("'id', 't', ['v', 'w'], '1 day'", 'no column "w"'),
    ],
)
def test_invalid_input_is_rejected(con, arguments, cause):
    con.execute("""CREATE TABLE r AS SELECT 1 AS id, TIMESTAMP '2024-01-01' + to_seconds(s) AS t, s AS v, 'x' AS text
                   FROM unnest([0, 59, 120, 180]) _(s)""")
    assert_query_fails(con, f"FROM to_series('r', {arguments})", "to_series: ", cause)


def test_no_rows_give_no_series(con):
    con.execute("CREATE TABLE r (id INTEGER, t DATE, v DOUBLE)")
    assert fetch_rows(con, "FROM to_series('r', 'id', 't', 'v')") == []


@pytest.mark.parametrize(("first", "step"), [(17 * 10**14, 1), (17 * 10**17, 1000)])
def test_close_readings_of_a_large_epoch_keep_their_steps(con, first, step):
    readings = f"({first}, 1), ({first + step}, 2), ({first + 3 * step}, 3)"
    assert resample_readings(con, readings, sql_type="BIGINT") == (str(first), [1, 2, None, 3])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_extreme_numbers(con):
    assert resample_readings(con, "(0, 1e308), (1, NULL), (2, -1e308)", ", fill := 'linear'", "INTEGER")[1] == [
        1e308,
        0,
        -1e308,
    ]
    for times, cause in [("(-1e308), (1e308)", "limit is 1e+300"), ("(0), (1e-300), (1e300)", "longer step")]:
        assert_query_fails(con, f"WITH r(t) AS (VALUES {times}) FROM to_series('r', NULL, 't', 't')", cause)


# Santiago skips a midnight, Havana repeats one, and Lord Howe shifts by 30 minutes.
@pytest.mark.parametrize("zone", ["America/Santiago", "America/Havana", "Australia/Lord_Howe"])
@pytest.mark.parametrize("sql_type", ["TIMESTAMPTZ", "TIMESTAMPTZ_NS"])
def test_days_start_at_local_midnight_under_any_calendar(con, zone, sql_type):
    con.execute(f"""SET TimeZone = '{zone}';
        CREATE TABLE r AS SELECT day, (day + INTERVAL 12 HOUR)::TIMESTAMPTZ::{sql_type} AS t, 1 AS v
        FROM range(TIMESTAMP '2024-01-01', TIMESTAMP '2025-01-01', INTERVAL 1 DAY) _(day)""")
    expected = fetch_rows(con, "SELECT epoch_us(day::TIMESTAMPTZ), [1] FROM r ORDER BY day")
    con.execute("SET Calendar = 'hebrew'; SET disable_timestamptz_casts = true")
    query = "SELECT epoch_us(start_time::TIMESTAMPTZ), series FROM to_series('r', 'day', 't', 'v', INTERVAL 1 DAY)"
    assert fetch_rows(con, query) == expected


def test_step_has_the_type_that_suits_the_time_column(con):
    for readings, sql_type, expected in [
        ("('2024-01-01', 1), ('2024-04-01', 2), ('2024-07-01', 2), ('2024-10-01', 2)", "DATE", "3 months"),
        ("('2024-01-01', 1), ('2024-01-03', 2)", "TIMESTAMP_S", "2 days"),
        ("('2024-01-01 00:00', 1), ('2024-01-01 00:15', 2)", "TIMESTAMPTZ", "00:15:00"),
        ("(1.25, 1), (1.5, 2)", "DECIMAL(4, 2)", "0.25"),
        ("('2024-01-01', 1)", "DATE", None),
    ]:
        resample_readings(con, readings, sql_type=sql_type)
        result = con.sql(
            "SELECT step::VARCHAR, typeof(step), typeof(start_time) = typeof(t) FROM to_series('r', NULL, 't', 'v'), r"
        )
        assert result.fetchall()[0] == (expected, "DOUBLE" if "DECIMAL" in sql_type else "INTERVAL", True)


@pytest.mark.parametrize("aggregate", ["mean", "sum", "count", "min", "max", "first", "last"])
def test_aggregates_of_several_columns_equal_sql(con, aggregate):
    con.execute("""CREATE TABLE r AS SELECT i % 3 AS id, hash(i) % 400 // 20 * 40 + hash(i) % 20 AS t,
        if(i % 7 = 0, NULL, sin(i)) AS "It's", (i % 11)::DECIMAL(5, 1) AS b FROM range(600) _(i)""")
    result = con.sql(f"FROM to_series('r', 'id', 't', ['B', 'it''s'], 20, 0, 799, aggregate := '{aggregate}')")
    assert result.columns == ["id", "start_time", "It's", "b", "step"]
    for name in ('"It\'s"', "b"):
        call = f"{aggregate}({name} ORDER BY t, {name}) FILTER ({name} IS NOT NULL)::DOUBLE"
        expected = fetch_rows(
            con,
            f"""SELECT list((SELECT {call} FROM r WHERE id = i AND t // 20 = s) ORDER BY s)
            FROM range(3) _(i), range(40) __(s) GROUP BY i ORDER BY i""",
        )
        np.testing.assert_allclose(
            np.array(result.select(name).fetchall(), float), np.array(expected, float), atol=1e-14
        )


def test_count_takes_any_column_or_none(con):
    con.execute("CREATE TABLE r AS FROM (VALUES (1, 'a'), (1, NULL), (3, 'b')) _(t, v)")
    query = "SELECT series FROM to_series('r', NULL, 't', {}, 1, aggregate := 'count')"
    assert [fetch_value(con, query.format(column)) for column in ("'v'", "NULL")] == [[1, 0, 1], [2, 0, 1]]


@pytest.mark.parametrize(
    ("length", "gap", "arguments", "is_filled"),
    [
        (20, 3, "fill := 'linear'", True),
        (20, 4, "fill := 'linear'", False),
        (100, 10, "fill := 'previous'", True),
        (100, 11, "fill := 'previous'", False),
        (1000, 13, "fill := 'linear'", False),
        (100, 50, "fill := 0", True),
        (100, 50, "fill := 0, max_gap := 49", False),
        (100, 48, "fill := 'linear', max_gap := INTERVAL 2 DAY", True),
        (100, 49, "fill := 'linear', max_gap := INTERVAL 2 DAY", False),
        (100, 90, "fill := 'linear', max_gap := 'inf'::DOUBLE", True),
    ],
)
def test_gap_is_filled_whole_or_not_at_all(con, length, gap, arguments, is_filled):
    con.execute(f"""CREATE TABLE r AS SELECT TIMESTAMP '2024-01-01' + to_hours(i) AS t, i AS v FROM range({length}) _(i)
        WHERE i NOT BETWEEN 5 AND {4 + gap}""")
    series = fetch_value(con, f"SELECT series FROM to_series('r', NULL, 't', 'v', {arguments})")
    assert (len(series), series.count(None)) == (length, 0 if is_filled else gap)


def test_default_max_gap_allows_upsampling(con):
    series = resample_readings(con, "(0, 0), (60, 60), (120, 120), (900, 900)", ", 1, fill := 'linear'", "INTEGER")[1]
    assert series == [*range(121), *[None] * 779, 900]


def test_trailing_gap_is_measured_within_its_series(con):
    con.execute("CREATE TABLE r AS FROM (VALUES (1, 0, 1), (1, 1, 2), (2, 3, 3)) _(id, t, v)")
    query = "SELECT series FROM to_series('r', 'id', 't', 'v', 1, 0, 3, 'previous', max_gap := 2)"
    assert fetch_rows(con, query) == [([1, 2, 2, 2],), ([None, None, None, 3],)]


@pytest.mark.parametrize("sql_type", ["TIMESTAMP_NS", "TIMESTAMPTZ_NS", "DECIMAL(38, 9)", "BIGINT", "HUGEINT"])
def test_nanoseconds_are_kept(con, sql_type):
    con.execute("SET TimeZone = 'Asia/Kolkata'")
    prefix = {"T": "2026-01-01 00:00:00.000000", "D": "1767225600.000000"}.get(sql_type[0], "1767225600000000")
    readings = f"('{prefix}101', 1), ('{prefix}104', 2), ('{prefix}110', 3)"
    assert resample_readings(con, readings, sql_type=sql_type) == (
        fetch_value(con, "SELECT min(t)::VARCHAR FROM r"),
        [1, 2, None, 3],
    )
    step = {"T": "'5 nanoseconds'", "D": "0.000000005"}.get(sql_type[0], "5")
    assert resample_readings(con, readings, f", {step}, '{prefix}100'", sql_type)[1] == [1.5, None, 3]


def test_nanosecond_type_covers_centuries(con):
    start, series = resample_readings(con, "('1700-01-01', 1), ('2200-01-01', 2)", ", '1 year'", "TIMESTAMP_NS")
    assert (start, series) == ("1700-01-01 00:00:00", [1, *[None] * 499, 2])


@pytest.mark.parametrize("memory_limit", ["40MB", "4GB"])
def test_more_readings_than_memory_limit(con, tmp_path, memory_limit):
    con.execute(f"""SET memory_limit = '{memory_limit}'; SET temp_directory = '{tmp_path}/spill'; SET threads = 2;
        CREATE VIEW r AS SELECT i % 500 AS id, i // 500 AS t, i AS v FROM range(2000000) _(i)""")
    query = "SELECT id, series = range(id, 2000000, 500) FROM to_series('r', 'id', 't', 'v')"
    assert fetch_rows(con, query) == [(index, True) for index in range(500)]


def test_spilling_obeys_the_size_limit_and_encryption(con, tmp_path, monkeypatch):
    monkeypatch.setattr("duckclust.ushapelets.jobs.to_series.MEMORY_LIMIT_FRACTION", 0)
    con.execute(f"""SET temp_directory = '{tmp_path}'; SET max_temp_directory_size = '1KB';
        CREATE VIEW r AS SELECT i % 5 AS id, i // 5 AS t, i AS v FROM range(5000) _(i)""")
    query = "SELECT sum(len(series)) FROM to_series('r', 'id', 't', 'v')"
    assert_query_fails(con, query, "max_temp_directory_size")
    con.execute("SET temp_file_encryption = true")
    assert fetch_rows(con, query) == [(5000,)]


def test_ids_without_times_give_no_series_and_groups_are_independent(con):
    con.execute(
        "CREATE TABLE r AS SELECT i % 4 AS id, if(id = 1, NULL, i // 4 * (id + 1)) AS t, i AS v FROM range(8) _(i)"
    )
    assert fetch_rows(con, "SELECT id FROM to_series('r', 'id', 't', 'v')") == [(0,), (2,), (3,)]
    query = """SELECT series, step FROM range(4) _(i),
        LATERAL (WITH part AS (FROM r WHERE id = i) FROM to_series('part', 'id', 't', 'v')) ORDER BY i"""
    assert fetch_rows(con, query) == [([0, 4], 1), ([2, 6], 3), ([3, 7], 4)]
