"""`subspace_index_update`, against a full scan of the rows that the index should hold."""

import numpy as np
import pytest

from duckclust.subspace.search.jobs import updating
from tests.subspace.datasets import create_vector_table, generate_embeddings, generate_two_boxes
from tests.subspace.neighbors import fetch_neighbor_ids, scan_nearest
from tests.support import ROOT, assert_query_fails, connect, fetch_rows, fetch_value


def update_index(con, source="batch", arguments=""):
    con.execute(f"CREATE OR REPLACE TABLE i AS FROM subspace_index_update('{source}', 'i' {arguments})")


def create_index_tables(con, metric="cosine"):
    create_vector_table(con, "t", generate_embeddings(3000, 16))
    con.execute(f"CREATE TABLE i AS FROM subspace_index('t', metric := '{metric}'); CREATE TABLE q AS FROM t LIMIT 3")


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_random_updates_equal_a_scan(con, metric):
    random = np.random.default_rng(0)

    def draw_rows(ids):  # Few distinct values, so that the order of the ids decides many ranks.
        return dict(zip(ids.tolist(), random.integers(1, 4, (len(ids), 5)).astype(np.float32), strict=True))

    def store_rows(name, rows):
        create_vector_table(con, name, np.array([*rows.values()]), [*rows])

    rows, queries = draw_rows(random.permutation(20_000)[:5000] - 10_000), draw_rows(np.arange(6))
    store_rows("q", queries)
    store_rows("t", rows)
    con.execute(f"CREATE TABLE i AS FROM subspace_index('t', metric := '{metric}')")
    for changed_count, deleted_count in [
        (1, 0),
        (1, 0),
        (300, 0),
        (0, 1),
        (20, 50),
        (40, 0),
        (900, 0),
        (0, 5000),
        (5, 0),
    ]:
        batch = draw_rows(random.permutation(20_000)[:changed_count] - 10_000)
        rows |= batch
        for deleted_id in random.permutation([*rows])[:deleted_count]:
            del rows[deleted_id]
        store_rows("batch", rows if deleted_count else batch)
        update_index(con, arguments=f", delete_missing := {deleted_count > 0}")
        assert fetch_value(con, "SELECT sum(n) FROM i") == len(rows)
        points, ids = np.array([*rows.values()]), np.array([*rows])
        expected = [scan_nearest(points, ids, query, 200, metric)[0] for query in queries.values()]
        assert fetch_neighbor_ids(con, ", 200") == expected


def test_small_update_reads_only_the_cells_that_it_changes(con, monkeypatch):
    create_index_tables(con)
    cell_counts, read_vectors = [], updating.read_vectors
    monkeypatch.setattr(
        updating, "read_vectors", lambda *arguments: cell_counts.append(len(arguments[1])) or read_vectors(*arguments)
    )
    cell_count = fetch_value(con, "SELECT count(*) FROM i")
    for new_id in (5000, 5001, 7):
        con.execute(f"CREATE OR REPLACE TABLE batch AS SELECT {new_id} AS id, vec FROM t WHERE id = 1")
        update_index(con)
    assert cell_counts == [0, 1, 2]
    assert fetch_value(con, "SELECT count(*) FROM i") == cell_count + 1
    assert fetch_neighbor_ids(con, ", 4")[1] == [1, 7, 5000, 5001]


@pytest.mark.parametrize("batch", ["FROM t LIMIT 0", "FROM t LIMIT 10", "FROM t"])
def test_update_without_a_change_returns_the_same_table(con, batch):
    create_index_tables(con)
    actual = fetch_rows(con, f"WITH batch AS ({batch}) FROM subspace_index_update('batch', 'i') ORDER BY cell")
    assert actual == fetch_rows(con, "FROM i ORDER BY cell")


def test_large_change_equals_a_new_build(con):
    create_index_tables(con)
    con.execute("DELETE FROM t WHERE id % 3 = 0")
    update_index(con, "t", ", delete_missing := true")
    assert fetch_rows(con, "FROM i ORDER BY cell") == fetch_rows(con, "FROM subspace_index('t', metric := 'cosine')")


def test_row_without_a_distance_deletes_its_id(con):
    create_index_tables(con)
    con.execute("CREATE TABLE batch AS FROM (VALUES (0, NULL), (1, [0 FOR _ IN range(16)]), (9999, NULL)) _(id, vec)")
    update_index(con)
    assert sorted(fetch_neighbor_ids(con, ", 5000")[0]) == [*range(2, 3000)]


def test_double_values_widen_a_float_index(con):
    create_index_tables(con, "euclidean")
    con.execute("CREATE TABLE batch AS SELECT 5000 AS id, [0.1::DOUBLE FOR _ IN vec] AS vec FROM t LIMIT 1")
    update_index(con)
    assert fetch_rows(con, "SELECT neighbor_id, neighbor_distance FROM subspace_search('batch', 'i', 1)") == [(5000, 0)]


@pytest.mark.parametrize(
    "key", ["md5(n::VARCHAR)", "md5(n::VARCHAR)::UUID", "n / 7", "{'a': -n, 'b': [n]}", "[n, 1]", "to_timestamp(n)"]
)
def test_ids_keep_their_type_and_order(key):
    with connect() as con:
        con.execute(f"""CREATE TABLE t AS SELECT n, {key} AS "Item code", 1 AS x FROM range(100) _(n);
            CREATE TABLE i AS WITH most AS (FROM t WHERE n > 3) FROM subspace_index('most', 'item code', 'x');
            CREATE TABLE batch AS FROM t WHERE n < 6; CREATE TABLE q AS SELECT 0 AS id, 1 AS x;
            SET TimeZone = 'Asia/Tokyo'""")
        update_index(con)
        assert fetch_value(
            con,
            """SELECT list(neighbor_id ORDER BY rank) = (SELECT list("Item code" ORDER BY "Item code") FROM t)
               FROM subspace_search('q', 'i', 200)""",
        )


def test_rebuild_keeps_the_clusters_of_a_model(con):
    create_vector_table(con, "t", generate_two_boxes(3000))
    con.execute("CREATE TABLE m AS FROM mafia_fit('t'); CREATE TABLE i AS FROM subspace_index('t', model := 'm')")
    con.execute("DELETE FROM t WHERE id % 2 = 0")
    update_index(con, "t", ", true")
    assert fetch_rows(con, "SELECT cluster, sum(n) FROM i GROUP BY 1 ORDER BY 1") == fetch_rows(
        con, "SELECT cluster, count(*) FROM cluster_predict('t', 'm') GROUP BY 1 ORDER BY 1"
    )


def test_format_1_index_accepts_updates_filters_and_recall(con):
    for name, part in {"i": "model", "q": "source"}.items():
        con.execute(f"CREATE TABLE {name} AS FROM '{ROOT}/tests/stored/format1/subspace_index.{part}.parquet'")
    con.execute("CREATE TABLE old AS SELECT unnest(ids) AS id FROM i; CREATE TABLE batch AS FROM q")
    expected, filtered = fetch_neighbor_ids(con, ", 2"), ", 2, recall := 0.5, among := 'old'"
    assert fetch_neighbor_ids(con, filtered) == expected
    update_index(con)
    assert fetch_neighbor_ids(con, ", 1") == [
        [query_id] for (query_id,) in fetch_rows(con, "SELECT id FROM q ORDER BY id")
    ]
    assert fetch_neighbor_ids(con, filtered) == expected


@pytest.mark.parametrize("changed_id", [0, 5000])
def test_update_does_not_hide_damaged_vectors(con, changed_id):
    create_index_tables(con)
    con.execute("UPDATE i SET vectors = [vectors[1][5:] || vectors[1][:4]] WHERE list_contains(ids, '0')")
    con.execute(f"CREATE TABLE batch AS SELECT {changed_id} AS id, vec FROM t WHERE id = 1")
    update_index(con)
    assert_query_fails(con, "FROM subspace_search('q', 'i')", "damaged")


@pytest.mark.parametrize(
    ("batch", "arguments", "cause"),
    [
        ("SELECT 7 AS id, vec FROM q", "'i'", "duplicate id '7'"),
        ("SELECT NULL AS id, vec FROM q", "'i'", "has a NULL"),
        ("SELECT id + 0.5 AS id, vec FROM q", "'i'", "id type cannot hold"),
        ("SELECT 'a' || id AS id, vec FROM q", "'i'", "id type cannot hold"),
        ("SELECT vec FROM q", "'i'", 'no column "id"'),
        ("SELECT id FROM q", "'i'", 'no column "vec"'),
        ("SELECT id, vec[:3] AS vec FROM q", "'i'", "3 numbers where 16"),
        ("FROM q LIMIT 0", "'i', true", "remove every row"),
        ("FROM q", "'i', NULL", "true or false"),
        ("FROM q", "'t'", 'no "model" column'),
        ("FROM i WHERE cell > 1", "'batch'", "damaged"),
        ("SELECT * REPLACE (list_reverse(ids) AS ids) FROM i", "'batch'", "damaged"),
    ],
)
def test_invalid_updates_are_rejected(con, batch, arguments, cause):
    create_index_tables(con)
    sql = f"WITH batch AS ({batch}) FROM subspace_index_update('batch', {arguments})"
    assert_query_fails(con, sql, "subspace_index_update: ", cause)


def test_memory_limit_admits_a_small_update_but_not_a_rebuild():
    with connect() as con:
        create_vector_table(con, "t", generate_embeddings(8000, 256))
        con.execute("""CREATE TABLE i AS FROM subspace_index('t', metric := 'cosine'); SET memory_limit = '80MB';
            CREATE TABLE batch AS SELECT id + 8000 AS id, vec FROM t LIMIT 1000""")
        assert_query_fails(con, "FROM subspace_index_update('batch', 'i')", "9,000 rows", "raise memory_limit")
        con.execute("DELETE FROM batch WHERE id >= 8010")
        assert fetch_value(con, "SELECT sum(n) FROM subspace_index_update('batch', 'i')") == 8010
