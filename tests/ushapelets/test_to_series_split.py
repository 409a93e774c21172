from datetime import date

import pytest

from tests.support import fetch_rows


def split_readings(con, arguments):
    return fetch_rows(con, f"SELECT start_time::VARCHAR, series FROM to_series('r', NULL, 't', 'v', {arguments})")


@pytest.mark.parametrize("zone", ["UTC", "Europe/Berlin", "America/Santiago", "America/Havana", "Australia/Lord_Howe"])
@pytest.mark.parametrize(("step", "minutes"), [("NULL", 30), ("INTERVAL 2 HOUR", 120)])
def test_index_is_the_local_time_of_day(con, zone, step, minutes):
    """Ids start late in a day, and lack single readings and whole days."""
    con.execute(f"""SET TimeZone = '{zone}';
        CREATE TABLE r AS SELECT id, make_timestamptz((1704067200 + i * 1800) * 1000000) AS t, i % 97 AS v
        FROM range(2) _(id), range(366 * 48) __(i)
        WHERE i > 30 + id * 70 AND hash(i, id) % 9 > 0 AND i // 200 % 20 <> 7""")
    sums = {}
    local = "SELECT id, epoch_us(t::DATE::TIMESTAMP::TIMESTAMPTZ), hour(t) * 60 + minute(t), v FROM r ORDER BY id, t"
    for id, midnight, minute, value in fetch_rows(con, local):
        series = sums.setdefault((id, midnight), [None] * (1440 // minutes))
        series[minute // minutes] = (series[minute // minutes] or 0) + value
    call = f"to_series('r', 'id', 't', 'v', {step}, aggregate := 'sum', split := INTERVAL 1 DAY)"
    actual = fetch_rows(con, f"SELECT id, epoch_us(start_time), series, epoch(step) FROM {call}")
    assert actual == [(*key, series, minutes * 60) for key, series in sums.items()]


def test_repeated_hour_keeps_its_own_series_when_split_by_hour(con):
    con.execute("""SET TimeZone = 'Europe/Berlin';
        CREATE TABLE r AS SELECT TIMESTAMPTZ '2024-10-27 02:00:00+02' + to_minutes(30 * i) AS t, i AS v
        FROM range(4) _(i)""")
    assert split_readings(con, "split := '1 hour'") == [
        ("2024-10-27 02:00:00+02", [0, 1]),
        ("2024-10-27 02:00:00+01", [2, 3]),
    ]


def test_step_is_inferred_from_readings_at_local_hours(con):
    con.execute("""SET TimeZone = 'Europe/Berlin';
        CREATE TABLE r AS SELECT (TIMESTAMP '2024-03-30' + to_hours(12 * i))::TIMESTAMPTZ AS t, i AS v
        FROM range(4) _(i)""")
    assert [series for _, series in split_readings(con, "split := '24 hours'")] == [[0, 1], [2, 3]]


def test_calendar_periods(con):
    con.execute("CREATE TABLE r AS SELECT DATE '2023-12-30' + i::INTEGER AS t, day(t) AS v FROM range(62) _(i)")
    assert split_readings(con, "split := '1 month'") == [
        ("2023-12-01", [*[None] * 29, 30, 31]),
        ("2024-01-01", [*range(1, 32)]),
        ("2024-02-01", [*range(1, 30)]),
    ]
    assert split_readings(con, "'6 months', aggregate := 'count', split := '1 year'") == [
        ("2023-01-01", [0, 2]),
        ("2024-01-01", [60, 0]),
    ]
    assert {date.fromisoformat(start).weekday() for start, _ in split_readings(con, "split := '1 week'")} == {0}


@pytest.mark.parametrize(("sql_type", "unit"), [("INTEGER", 1), ("DOUBLE", 0.1), ("DECIMAL(4, 1)", 0.1)])
def test_numeric_periods_count_from_zero_or_start(con, sql_type, unit):
    con.execute(f"CREATE TABLE r AS SELECT (i * {unit})::{sql_type} AS t, i AS v FROM range(-1, 7) _(i)")
    actual = split_readings(con, f"split := 3 * {unit}")
    assert [float(start) for start, _ in actual] == pytest.approx([-3 * unit, 0, 3 * unit, 6 * unit])
    assert [series for _, series in actual] == [[None, None, -1], [0, 1, 2], [3, 4, 5], [6, None, None]]
    bounded = split_readings(con, f"start := {unit}, stop := 4 * {unit}, fill := 0, split := 3 * {unit}")
    assert [series for _, series in bounded] == [[1, 2, 3], [4, None, None]]


def test_fill_crosses_midnight_but_not_an_outage(con):
    con.execute("""CREATE TABLE r AS SELECT TIMESTAMP '2024-01-01' + to_hours(i) AS t, i AS v FROM range(96) _(i)
        WHERE i NOT IN (23, 24) AND i NOT BETWEEN 47 AND 72""")
    assert [series for _, series in split_readings(con, "fill := 'linear', split := '1 day'")] == [
        [*range(24)],
        [*range(24, 47), None],
        [None, *range(73, 96)],
    ]
    filled = split_readings(con, "fill := 'linear', split := '1 day', max_gap := '26 hours'")
    assert [series for _, series in filled] == [[*range(start, start + 24)] for start in (0, 24, 72)]
