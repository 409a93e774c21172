from datetime import date, datetime, timedelta

import pytest

from tests.support import assert_query_fails, fetch_rows


@pytest.fixture
def build_query(tmp_path):
    def write_csv(times, arguments="", values=None):
        lines = (f'"{time}","{value}"' for time, value in zip(times, values or range(len(times)), strict=True))
        (path := tmp_path / "it's.csv").write_text("\n".join(["t,v", *lines]))
        return f"to_series('{str(path).replace("'", "''")}', NULL, 't', 'v'{arguments})"

    return write_csv


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M",
        "%Y/%m/%d %H:%M:%S.%f",
        "%d-%m-%Y %H:%M",
        "%d.%m.%Y, %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%m/%d/%y %H:%M",
        "%d %b %Y %H:%M",
        "%B %d, %Y %I:%M:%S%p",
    ],
)
def test_timestamps_that_have_one_reading(con, build_query, time_format):
    start, step = datetime(2026, 3, 11, 0, 30), timedelta(hours=6)
    call = build_query([(start + index * step).strftime(time_format) for index in range(12)])
    assert fetch_rows(con, f"FROM {call}") == [(start, [*range(12)], step)]


def test_order_is_decided_by_a_row_after_the_csv_readers_sample(con, build_query):
    start, count = datetime(2026, 3, 1), 25_000
    call = build_query(
        [(start + timedelta(seconds=45 * index)).strftime("%m/%d/%Y %H:%M:%S") for index in range(count)]
    )
    assert fetch_rows(con, f"SELECT start_time, len(series) FROM {call}") == [(start, count)]


@pytest.mark.parametrize(
    ("times", "order", "start", "option"),
    [
        (["02/01/2026", "03/01/2026"], "mdy", "2026-02-01", "dateformat"),
        (["02/01/2026", "03/01/2026"], "dmy", "2026-01-02", "dateformat"),
        (["25.03.26", "26.03.26"], "dmy", "2026-03-25", "dateformat"),
        (["1/2/2026 1:00:00 PM", "1/2/2026 2:00:00 PM"], "dmy", "2026-02-01 13:00:00", "timestampformat"),
    ],
)
def test_ambiguous_dates_need_date_order(con, build_query, times, order, start, option):
    assert_query_fails(con, f"FROM {build_query(times)}", times[0].split()[0], "date_order", option)
    call = build_query(times, f", date_order := '{order}'")
    assert fetch_rows(con, f"SELECT start_time::VARCHAR, series FROM {call}") == [(start, [0, 1])]


def test_months_and_missing_cells(con, build_query):
    call = build_query(
        ["2026-01", "2026-02", "NA", "2026-03"], ", stop := DATE '2026-04-01'", ["1.5", "n/a", "9", " 3"]
    )
    assert fetch_rows(con, f"SELECT start_time::DATE, series FROM {call}") == [(date(2026, 1, 1), [1.5, None, 3, None])]


@pytest.mark.parametrize("day", ["2024-10-27T", "27.10.2024 "])
def test_offsets_tell_a_repeated_hour_apart(con, build_query, day):
    con.execute("SET TimeZone = 'Europe/Berlin'")
    call = build_query([f"{day}01:00:00+02:00", f"{day}00:00:00Z", f"{day}02:00:00+0100", f"{day}00:30:00-01:30"])
    assert fetch_rows(con, f"SELECT start_time::TIMESTAMP, series FROM {call}") == [
        (datetime(2024, 10, 27, 1), [0, 1, 2, 3])
    ]


@pytest.mark.parametrize("day", ["2026-03-25", "25/03/2026"])
def test_nanoseconds_in_a_file(con, build_query, day):
    call = build_query([f"{day} 00:00:00.0000001", f"{day} 00:00:00.000000300"], ", '100 ns'")
    assert fetch_rows(con, f"SELECT series, step FROM {call}") == [([0, None, 1], None)]


@pytest.mark.parametrize(
    ("times", "arguments", "values", "causes"),
    [
        (["25/03/2026", "03/26/2026"], "", None, ["'25/03/2026'", "'03/26/2026'", "one order"]),
        (["25/03/2026", "26/03/2026"], ", date_order := 'mdy'", None, ["'25/03/2026'", "date_order 'mdy'"]),
        (["2026-02-28", "2026-02-30"], "", None, ["'2026-02-30'", "not a date"]),
        (["2026-02-28 10:00", "2026-02-28 25:00"], "", None, ["'2026-02-28 25:00'"]),
        (["2026-02-27", "2026-02-28"], ", start := 'soon'", None, ["start must be a DATE", "'soon'"]),
        (["1", "2"], "", ["1", "2,5"], ["'2,5'", "decimal_separator"]),
        (["1", "2"], "", ["1", "fault"], ["'fault'", "nullstr"]),
    ],
)
def test_errors_quote_the_value(con, build_query, times, arguments, values, causes):
    assert_query_fails(con, f"FROM {build_query(times, arguments, values)}", "to_series: ", *causes)


def test_fraction_after_the_csv_readers_sample_is_not_rounded(con, build_query):
    numbers = [*range(25_000), 25_000.5]
    assert fetch_rows(con, f"SELECT series[-1] FROM {build_query(range(25_001), values=numbers)}") == [(25_000.5,)]
    assert_query_fails(con, f"FROM {build_query(numbers)}", "BIGINT only in its first rows")
