"""Fits on tables that exceed the sample size."""

import pytest

from tests.support import fetch_rows

FIT_QUERY = "SELECT n, center FROM kmeans_fit('{}', ['x', 'y'], k := 2)"


def test_sample_is_independent_of_row_order_and_thread_count(con):
    con.execute("CREATE TABLE t AS SELECT i % 3 // 2 * 50 + sin(i) AS x, cos(i * i) AS y FROM range(300000) _(i)")
    expected = fetch_rows(con, FIT_QUERY.format("t"))
    assert [n for n, _ in expected] == [200_000, 100_000]
    con.execute("SET threads = 5; CREATE TABLE shuffled AS FROM t ORDER BY hash(x)")
    assert fetch_rows(con, FIT_QUERY.format("shuffled")) == expected


def test_sample_includes_a_row_duplicated_over_half_the_table(con):
    con.execute("""CREATE TABLE t AS SELECT sin(i) AS x, cos(i * i) AS y FROM range(300000) _(i)
                   UNION ALL SELECT 9, 9 FROM range(300001)""")
    [duplicate_cluster, other_cluster] = fetch_rows(con, FIT_QUERY.format("t"))
    assert duplicate_cluster == (300_001, pytest.approx([9, 9]))
    assert other_cluster == (300_000, pytest.approx([0, 0], abs=0.05))
