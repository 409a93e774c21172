"""The encoder's decisions hold in a fit, in its updates and in the memberships."""

import numpy as np
import pytest

from tests.fuzzy.scenarios import generate_blobs, store_points
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value

CENTERS = [[0, 0], [12, 12], [24, 24]]


def create_batch(con, seed, sizes=(200, 200, 200)):
    """Creates table batch. A tenth of its rows lack x0, and three lack both features."""
    store_points(con, generate_blobs(np.random.default_rng(seed), CENTERS, list(sizes)), as_list=False)
    con.execute(f"""CREATE OR REPLACE TABLE batch AS SELECT {seed} * 1000 + rowid AS customer_id,
        if(rowid % 10 = 0 OR rowid < 3, NULL, x0) AS x0, if(rowid < 3, NULL, x1) AS x1 FROM t""")


def test_incomplete_rows_are_counted_once_and_create_no_class(con):
    create_batch(con, 0)
    con.execute("CREATE TABLE m AS FROM fuzzy_fit('batch', k := 3)")
    create_batch(con, 1)
    for _ in range(2):
        con.execute("CREATE OR REPLACE TABLE m AS FROM fuzzy_update('batch', 'm')")
    assert fetch_rows(con, "SELECT n FROM m ORDER BY n") == [(394,), (400,), (400,)]
    centers = fetch_value(con, "SELECT list(center ORDER BY center) FROM m")
    assert np.array(centers) == pytest.approx(np.array(CENTERS), abs=0.3)


@pytest.mark.parametrize(("missing", "labeled_count"), [("use", 597), ("skip", 538)])
def test_highest_membership_is_the_label(con, missing, labeled_count):
    create_batch(con, 0)
    con.execute(f"CREATE TABLE m AS FROM fuzzy_fit('batch', k := 3, missing := '{missing}')")
    query = """SELECT count(cluster), count(memberships), bool_and(memberships[cluster] > 0.5),
            bool_and(abs(list_sum(map_values(memberships)) - 1) < 1e-9)
        FROM cluster_predict('batch', 'm') JOIN fuzzy_memberships('batch', 'm') USING (customer_id)"""
    assert fetch_rows(con, query) == [(labeled_count, labeled_count, True, True)]


def test_updates_keep_column_weights(con):
    create_batch(con, 0)
    con.execute("CREATE TABLE m AS FROM fuzzy_fit('batch', k := 3, column_weights := {'x0': 0.1, 'x1': 30})")
    query = "SELECT any_value(model::JSON -> 'scale') FROM m"
    expected = fetch_value(con, query)
    create_batch(con, 1)
    con.execute("CREATE OR REPLACE TABLE m AS FROM fuzzy_update('batch', 'm')")
    assert fetch_value(con, query) == expected


def test_refit_from_centers_keeps_their_order(con):
    create_batch(con, 0, sizes=(100, 300, 200))
    rows = fetch_rows(con, f"SELECT cluster, n FROM fuzzy_fit('batch', start := {CENTERS}) ORDER BY cluster")
    assert rows == [(1, 97), (2, 300), (3, 200)]


@pytest.mark.parametrize(("bounds", "expected"), [("", 3), (", max_k := 2", 2), (", min_k := 5, max_k := 5", 5)])
def test_k_is_selected_within_its_bounds(con, bounds, expected):
    create_batch(con, 0)
    con.execute(f"CREATE TABLE m AS FROM fuzzy_fit('batch'{bounds})")
    assert fetch_value(con, "SELECT count(*) FROM m") == expected
    assert fetch_rows(con, "SELECT k FROM cluster_k_scores('m') WHERE is_selected") == [(expected,)]


def test_weight_column_equals_repeated_rows(con):
    for seed, centers in enumerate([CENTERS, [*CENTERS, [0, 40]]]):
        store_points(con, generate_blobs(np.random.default_rng(seed), centers, [100] * len(centers)), as_list=False)
        con.execute("""CREATE OR REPLACE TABLE weighted AS SELECT *, hash(rowid) % 4 AS visits FROM t;
            CREATE OR REPLACE TABLE repeated AS SELECT x0, x1 FROM weighted, range(visits::BIGINT)""")
        for source, argument in [("weighted", ", weight_column := 'visits'"), ("repeated", "")]:
            call = f"fuzzy_update('{source}', '{source}_model')" if seed else f"fuzzy_fit('{source}', k := 3{argument})"
            con.execute(f"CREATE OR REPLACE TABLE {source}_model AS FROM {call}")
        actual, expected = (
            np.array(fetch_rows(con, f"SELECT n, center[1], center[2] FROM {name}_model ORDER BY cluster"))
            for name in ("weighted", "repeated")
        )
        assert len(actual) == len(centers)
        assert actual == pytest.approx(expected, abs=0.01)
    assert_query_fails(con, "FROM fuzzy_update('t', 'weighted_model')", 'no column "visits"')


@pytest.mark.parametrize("k", ["3", "NULL"])
def test_tiny_first_batch_decides_neither_the_logarithm_nor_the_classes(con, k):
    label, (x, y) = np.arange(900) % 3, np.random.default_rng(0).normal(size=(2, 900))
    create_table(con, "t", {"id": np.arange(900), "label": label, "x": np.exp(2.5 * label + x / 3), "y": y})
    con.execute(f"CREATE TABLE m AS WITH b AS (FROM t WHERE id < 8) FROM fuzzy_fit('b', ['x', 'y'], k := {k})")
    con.execute("CREATE OR REPLACE TABLE m AS WITH b AS (FROM t WHERE id >= 8) FROM fuzzy_update('b', 'm')")
    assert fetch_value(con, "SELECT sum(n) FROM m") == 900
    assert fetch_value(con, "SELECT adjusted_rand_index(label, cluster) FROM cluster_predict('t', 'm')") > 0.97
