"""Updates of tables that commit 0b6d2ba fitted on the rows i < 200 of `t`, and updated with the next 100 or 2,300."""

from pathlib import Path

import pytest

from tests.streams.helpers import assert_periods_match_rows, build_update_query, store_query
from tests.support import assert_query_fails, fetch_value

DECIMAL_FEATURES = "(i % 3 * 10 + i * 0.003)::DECIMAL(9, 3) AS x, (i % 7 * 0.1)::DECIMAL(4, 1) AS y"


def load_table(con, name):
    store_query(con, "SELECT i, i // 3 AS ts, i % 3 * 10 + i / 8192 AS x, i % 7 AS y FROM range(80000) _(i)", "t")
    con.execute("CREATE TABLE s AS FROM read_parquet(?)", [str(Path(__file__).parent / f"format1/{name}.parquet")])


def build_stream_query(where, repeats="auto"):
    return f"WITH b AS (FROM t WHERE {where}) FROM stream_update('b', 's', repeats := '{repeats}')"


def test_snapshots_notice_retries_and_overlaps(con):
    load_table(con, "clustream")
    for where in ("i < 200", "i BETWEEN 300 AND 399", "i BETWEEN 200 AND 299"):
        store_query(con, build_update_query(where))
    assert_query_fails(con, build_update_query("i = 5 OR i = 400"), "already counted")
    store_query(con, build_update_query("i < 500", "deduplicate"))
    assert_periods_match_rows(con, "i < 500")


@pytest.mark.parametrize(("name", "row_count"), [("stream_small", 300), ("stream", 2500)])
def test_stream_model_notices_retries_and_overlaps(con, name, row_count):
    load_table(con, name)
    for where in ("i < 200", f"i = {row_count}", f"i >= 200 AND i < {row_count}"):
        store_query(con, build_stream_query(where))
    assert fetch_value(con, "SELECT sum(n) FROM s") == row_count + 1
    assert_query_fails(con, build_stream_query("i BETWEEN 100 AND 290"), "already counted")
    for where in (f"i > {row_count} AND i < 79999", "i = 79999"):  # The first evicts the migrated hashes.
        store_query(con, build_stream_query(where))
    assert fetch_value(con, "SELECT sum(n) FROM s") == 80_000


def test_skip_is_rejected_if_the_repeated_rows_were_not_recorded(con):
    load_table(con, "stream")
    assert_query_fails(con, build_stream_query("i < 3000", "skip"), "format 1")


@pytest.mark.parametrize("family", ["clustream", "stream", "fuzzy"])
def test_retry_with_decimal_features_is_noticed(con, family):
    """These tables were fitted on i < 200 and updated with i < 400, with Arrow's inexact cast of DECIMAL."""
    load_table(con, f"{family}_decimal")
    store_query(con, f"SELECT i AS ts, {DECIMAL_FEATURES} FROM range(500) _(i)", "t")
    update = f"WITH b AS (FROM t WHERE {{}}) FROM {family}_update('b', 's')"
    assert fetch_value(con, f"SELECT sum(n) FROM ({update.format('ts BETWEEN 200 AND 399')})") == 400
    if family != "fuzzy":  # Format 1 recorded no single rows of a fuzzy model.
        option = "late := 'deduplicate'" if family == "clustream" else "repeats := 'skip'"
        assert fetch_value(con, f"SELECT sum(n) FROM {family}_update('t', 's', {option})") == 500
