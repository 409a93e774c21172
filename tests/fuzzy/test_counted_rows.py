from pathlib import Path

import pytest

from duckclust.core import row_history
from tests.support import assert_query_fails, fetch_rows, fetch_value


def store_sales(con, start, stop, price="id % 2 * 50 + id % 7"):
    con.execute(f"CREATE OR REPLACE TABLE t AS SELECT id, {price} AS price FROM range({start}, {stop}) _(id)")


def fit_sales(con, row_count):
    store_sales(con, 0, row_count)
    con.execute("CREATE TABLE m AS FROM fuzzy_fit('t', ['price'], k := 2)")


def update_and_count(con, options=""):
    con.execute(f"CREATE OR REPLACE TABLE m AS FROM fuzzy_update('t', 'm'{options})")
    return fetch_value(con, "SELECT sum(n) FROM m")


def test_equal_features_with_new_ids_are_new_rows(con):
    fit_sales(con, 140)
    store_sales(con, 140, 280)
    assert update_and_count(con) == 280


@pytest.mark.parametrize("row_count", [140, 70_000])
def test_overlap_is_rejected_until_repeats_settles_it(con, row_count):
    fit_sales(con, row_count)
    store_sales(con, 0, row_count + 50)
    assert_query_fails(con, "FROM fuzzy_update('t', 'm')", "repeats := 'skip'", "repeats := 'absorb'")
    assert update_and_count(con, ", repeats := 'skip'") == row_count + 50
    assert update_and_count(con, ", repeats := 'absorb'") == 2 * (row_count + 50)


def test_skip_works_on_a_sampled_batch_with_a_frequent_row(con):
    fit_sales(con, 100)
    store_sales(con, 0, 140_000, "if(id < 100, id % 2 * 50 + id % 7, id % 2 * (53 + sin(id)))")
    con.execute("CREATE OR REPLACE TABLE m AS WITH s AS (FROM t WHERE id < 100) FROM fuzzy_fit('s', ['price'], k := 2)")
    assert update_and_count(con, ", repeats := 'skip'") == 140_000


def test_retry_is_recognized_beyond_the_shared_digest_limit(con, monkeypatch):
    monkeypatch.setattr(row_history, "MAX_BATCH_DIGESTS", 2)
    fit_sales(con, 100)
    for start in range(100, 500, 100):
        store_sales(con, start, start + 100)
        update_and_count(con)
    store_sales(con, 0, 100)
    assert fetch_rows(con, "FROM fuzzy_update('t', 'm')") == fetch_rows(con, "FROM m")


def test_returning_customers_are_counted_in_each_month(con):
    query = "CREATE OR REPLACE TABLE t AS SELECT id, {} AS month, id % 2 * 50 + id % 7 AS price FROM range(100) _(id)"
    con.execute(query.format(1) + "; CREATE TABLE m AS FROM fuzzy_fit('t', ['price'], k := 2);" + query.format(2))
    assert [update_and_count(con, ", decay := 0.9") for _ in range(2)] == [200, 200]


def test_other_columns_do_not_affect_the_centers_and_hashes_are_stored_once(con):
    fit_sales(con, 1000)
    con.execute("CREATE TABLE prices AS SELECT price FROM t")
    assert fetch_rows(con, "SELECT n, center FROM m") == fetch_rows(
        con, "SELECT n, center FROM fuzzy_fit('prices', k := 2)"
    )
    assert 16_000 < fetch_value(con, "SELECT sum(octet_length(counted)) FROM m") < 17_000


def test_format_1_model_keeps_its_history_and_recognizes_a_retry(con):
    # Release 0b6d2ba stored this table: a fit on the sales 0 to 99, and an update with 100 to 102.
    con.execute(
        "CREATE TABLE original AS FROM read_parquet(?)", [str(Path(__file__).with_name("format1_sales.parquet"))]
    )
    con.execute("CREATE TABLE m AS FROM original")
    store_sales(con, 0, 100)
    assert update_and_count(con) == 103
    for query in ("FROM fuzzy_history('{}')", "SELECT cluster, n, center, state, memory FROM {} ORDER BY 1"):
        assert fetch_rows(con, query.format("m")) == fetch_rows(con, query.format("original"))
    store_sales(con, 200, 250)
    assert update_and_count(con) == 153
    store_sales(con, 100, 103)
    assert_query_fails(con, "FROM fuzzy_update('t', 'm')", "format 1", "repeats := 'skip'")
    assert update_and_count(con, ", repeats := 'skip'") == 153
    assert update_and_count(con, ", repeats := 'absorb'") == 156
