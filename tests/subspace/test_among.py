"""`among`, against a scan of the allowed rows."""

import numpy as np
import pytest

from tests.subspace.datasets import create_vector_table, generate_embeddings
from tests.subspace.neighbors import fetch_neighbor_ids, scan_nearest
from tests.support import assert_query_fails, connect, fetch_rows

LINE_SQL = """CREATE TABLE t AS SELECT range AS id, range::DOUBLE AS x FROM range(10);
    CREATE TABLE i AS FROM subspace_index('t'); CREATE TABLE q AS SELECT 0 AS id, 0 AS x"""


@pytest.mark.parametrize(("metric", "width"), [("euclidean", 6), ("cosine", 64)])
def test_filtered_search_equals_a_scan(con, metric, width):
    queries, points = np.split(generate_embeddings(10_008, width), [8])
    create_vector_table(con, "t", points)
    create_vector_table(con, "q", queries)
    con.execute(f"CREATE TABLE i AS FROM subspace_index('t', metric := '{metric}')")
    for condition in ["true", "id % 10 > 0", "id % 7 = 0", "id % 9 = 0", "id % 1000 = 0", "id < 3", "vec[1] > 1"]:
        con.execute(f"CREATE OR REPLACE VIEW allowed AS FROM t WHERE {condition}")
        ids = np.ravel(fetch_rows(con, "SELECT id FROM allowed"))
        expected = [scan_nearest(points[ids], ids, query, 10, metric)[0] for query in queries]
        assert fetch_neighbor_ids(con, ", among := 'allowed'") == expected, condition
        for found in fetch_neighbor_ids(con, ", k := 300, probes := 1, among := 'allowed'"):
            assert len({*found} & {*ids}) == len(found) == min(300, len(ids)), condition


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ("SELECT unnest([7, 3, 3, NULL, 99]) AS id", [[3, 7]]),
        ("SELECT 'note' AS note, {'a': 1} AS nested, 4::TINYINT AS \"ID\", 1 AS other_id", [[4]]),
        ("SELECT unnest([2.0, 4.5]) AS id", [[2]]),
        ("SELECT unnest(['5', 'five']) AS id", [[5]]),
        ("SELECT 99 AS id", []),
        ("FROM t LIMIT 0", []),
    ],
)
def test_allowed_ids_are_matched_by_value(con, allowed, expected):
    con.execute(f"{LINE_SQL}; CREATE VIEW allowed AS {allowed}")
    assert fetch_neighbor_ids(con, ", among := 'allowed'") == expected


def test_filter_does_not_change_the_cached_index(con):
    con.execute(f"{LINE_SQL}; CREATE TABLE allowed AS FROM t WHERE id > 4")
    assert fetch_neighbor_ids(con, ", 2, among := 'allowed'") == [[5, 6]]
    assert fetch_neighbor_ids(con, ", 2") == [[0, 1]]
    con.execute("DELETE FROM allowed WHERE id = 5")
    assert fetch_neighbor_ids(con, ", 2, among := 'allowed'") == [[6, 7]]


def test_each_lateral_group_has_its_own_filter(con):
    con.execute(LINE_SQL)
    subquery = "WITH allowed AS (FROM t WHERE id > low) FROM subspace_search('q', 'i', 1, among := 'allowed')"
    actual = fetch_rows(con, f"SELECT low, neighbor_id FROM range(3) _(low), LATERAL ({subquery}) ORDER BY low")
    assert actual == [(0, 1), (1, 2), (2, 3)]


def test_default_collation_does_not_merge_ids():
    with connect() as con:
        con.execute("""SET default_collation = 'nocase';
            CREATE TABLE t AS FROM (VALUES ('a', 0), ('A', 1)) _(id, x); CREATE TABLE i AS FROM subspace_index('t');
            CREATE TABLE q AS SELECT 'A' AS id, 0 AS x""")
        assert fetch_neighbor_ids(con, ", among := 'q'") == [["A"]]


def test_invalid_tables_are_rejected(con):
    con.execute(f"{LINE_SQL}; CREATE TABLE allowed AS SELECT 1 AS code")
    assert_query_fails(con, "FROM subspace_search('q', 'i', among := 'allowed')", 'among has no column "id"', '"code"')
    assert_query_fails(con, "FROM subspace_search('q', 'i', among := [1, 2])", "among must name a table")
    assert_query_fails(con, "FROM subspace_search('q', 't', among := 't')", "subspace_search: ", "subspace_index")
