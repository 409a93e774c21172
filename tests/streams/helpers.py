"""Helpers for a source table `t` with a time column, and a snapshot table `s` fitted on batches of it."""

from tests.support import fetch_value


def create_timed_rows(con, row_count=3000, time_expression="i // 3"):
    """Creates the table `t`, with three clusters that are 10 apart in x."""
    con.execute(
        f"""CREATE OR REPLACE TABLE t AS
            SELECT i, {time_expression} AS ts, i % 3 * 10 + hash(i, 1) % 1000 / 1000 AS x,
                   hash(i, 2) % 99991 / 99991 AS y
            FROM range({row_count}) _(i)"""
    )


def build_fit_query(where="true", settings="tick := 10", columns=("x", "y")):
    return f"WITH b AS (FROM t WHERE {where}) FROM clustream_fit('b', 'ts', {[*columns]}, {settings})"


def build_update_query(where, late="auto"):
    return f"WITH b AS (FROM t WHERE {where}) FROM clustream_update('b', 's', late := '{late}')"


def store_query(con, sql, name="s"):
    con.execute(f"CREATE OR REPLACE TABLE {name} AS {sql}")


def assert_periods_match_rows(con, where="true", name="s"):
    """Asserts that each period has the count and sum of its source rows, and that the periods cover all rows."""
    mismatch_count = fetch_value(
        con,
        f"""SELECT count(*) FROM (
                SELECT period_start, period_end, sum(n) AS n, sum(n * center[1]) AS x FROM {name} GROUP BY ALL
            ) p, LATERAL (
                SELECT count(*) AS n, sum(x) AS x FROM t WHERE ({where}) AND ts >= period_start AND ts < period_end
            ) raw WHERE p.n <> raw.n OR abs(p.x - raw.x) > 1e-6""",
    )
    assert mismatch_count == 0
    assert fetch_value(con, f"SELECT sum(n) FROM {name}") == fetch_value(con, f"SELECT count(*) FROM t WHERE {where}")


def assert_horizon_matches_rows(con, arguments, where="true"):
    """Asserts that sum(n) is the number of source rows in the horizon's window, and returns it."""
    actual_count, expected_count = con.execute(
        f"""WITH h AS MATERIALIZED (FROM clustream_horizon('s', {arguments}, k := 3))
            SELECT coalesce(sum(n), 0), (
                SELECT count(*) FROM t, (FROM h LIMIT 1) WHERE ({where}) AND ts >= window_start AND ts < window_end
            ) FROM h"""
    ).fetchone()
    assert actual_count == expected_count
    return actual_count
