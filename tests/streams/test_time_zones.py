import zoneinfo

import numpy as np
import pytest

from duckclust.streams.time_grid import Duration, TimeGrid, TimeType
from tests.streams.helpers import (
    assert_horizon_matches_rows,
    assert_periods_match_rows,
    build_fit_query,
    build_update_query,
    create_timed_rows,
    store_query,
)
from tests.support import fetch_rows, fetch_value

TICKS = {"day": Duration(0, days=1), "week": Duration(0, days=7), "month": Duration(0, months=1)}


def test_daily_ticks_equal_date_trunc_in_every_zone(con):
    for (zone,) in fetch_rows(con, "SELECT name FROM pg_timezone_names()"):
        con.execute(f"SET TimeZone = '{zone}'")
        times, expected = fetch_rows(
            con,
            """SELECT list(epoch_us(ts)), list(epoch_us(date_trunc('day', ts)))
               FROM (SELECT TIMESTAMPTZ '2026-03-01 12:00' + to_days(7 * i) AS ts FROM range(12) _(i))""",
        )[0]
        time_type = TimeType("zoned", zone=zone)
        grid = TimeGrid(time_type, time_type.floor_to_tick(times[0], TICKS["day"]), TICKS["day"])
        assert grid.get_tick_starts(grid.to_ticks(np.array(times))).tolist() == expected, zone


@pytest.mark.parametrize(
    ("zone", "start"),
    [
        *((zone, "2026-03-01") for zone in ("GMT+5", "UTC+3", "gmt-5:30", "europe/berlin", "pst", "SystemV/EST5EDT")),
        ("America/Sao_Paulo", "2017-10-15"),  # The first day has no 00:00.
        ("America/Asuncion", "2017-10-01"),  # Nor has the first month.
        ("America/Havana", "2020-10-20"),  # November 1 has two.
        ("Pacific/Apia", "2011-09-01"),  # December 30 is skipped.
    ],
)
def test_periods_equal_date_trunc_without_a_system_zone_database(con, monkeypatch, zone, start):
    monkeypatch.setattr("duckclust.streams.time_grid.ZoneInfo", None)
    for unit in TICKS:
        con.execute(f"SET TimeZone = '{zone}'")
        create_timed_rows(con, 600, f"TIMESTAMPTZ '{start} 09:00' + to_hours(6 * i)")
        store_query(con, build_fit_query("i < 300", f"tick := INTERVAL 1 {unit}, keep := INTERVAL 1 YEAR"))
        con.execute("SET TimeZone = 'Asia/Tokyo'")
        store_query(con, build_update_query("i >= 300"))
        con.execute(f"SET TimeZone = '{zone}'")
        actual = fetch_rows(con, "SELECT epoch_us(period_start), sum(n) FROM s GROUP BY 1 ORDER BY 1")
        assert actual == fetch_rows(
            con, f"SELECT epoch_us(date_trunc('{unit}', ts)), count(*) FROM t GROUP BY 1 ORDER BY 1"
        )


@pytest.mark.parametrize("zone", ["America/Havana", "UTC"])
def test_format_1_grid_keeps_the_first_of_two_midnights(zone):
    def get_midnight(date):
        return int(np.datetime64(date, "us").item().replace(tzinfo=zoneinfo.ZoneInfo(zone)).timestamp()) * 10**6

    grid = TimeGrid.from_json(
        {
            "axis": {"kind": "zoned", "step": 1, "digits": 0, "zone": zone},
            "origin": get_midnight("2020-10-31"),
            "tick": {"units": 0, "days": 1, "months": 0},
        }
    )
    assert TimeGrid.from_json(grid.to_json()).get_tick_start(1) == get_midnight("2020-11-01")


@pytest.mark.parametrize(
    "setting",
    [
        "disable_timestamptz_casts = true",
        "Calendar = 'japanese'",
        "Calendar = 'hebrew'",
        "default_order = 'DESC'",
        "arrow_lossless_conversion = true",
        "arrow_output_version = '1.5'; SET arrow_output_list_view = true; SET produce_arrow_string_view = true",
    ],
)
@pytest.mark.parametrize("sql_type", ["TIMESTAMP_NS", "TIMESTAMPTZ_NS"])
def test_windows_are_independent_of_settings(con, setting, sql_type):
    con.execute("SET TimeZone = 'America/New_York'")
    create_timed_rows(con, 480, f"(TIMESTAMP '2026-03-01' + to_hours(i))::VARCHAR::{sql_type}")
    con.execute(f"SET {setting}")
    store_query(con, build_fit_query("i < 300", "tick := INTERVAL 1 DAY, keep := INTERVAL 30 DAY"))
    store_query(con, build_update_query("i >= 300"))
    assert_periods_match_rows(con)
    for as_of in (
        "DATE '2026-03-11'",
        "'2026-03-11'",
        "TIMESTAMP_NS '2026-03-11'",
        "'2026-03-11 00:00:00-04'::TIMESTAMPTZ_NS",
    ):
        assert assert_horizon_matches_rows(con, f"INTERVAL 2 DAY, as_of := {as_of}, tolerance := 0") == 48
    evolution = "clustream_evolution('s', DATE '2026-03-05', TIMESTAMPTZ '2026-03-12 00:00:00-04', INTERVAL 3 DAY, 3)"
    assert fetch_value(con, f"SELECT [sum(n) FILTER (change <> 'deleted'), sum(n_before)] FROM {evolution}") == [72, 72]
