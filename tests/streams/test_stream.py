import numpy as np
import pytest
from sklearn.cluster import KMeans

from tests.streams.helpers import create_timed_rows, store_query
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value


@pytest.mark.parametrize(("objective", "expected_centers"), [("ssq", [2, 22]), ("median", [1, 21])])
def test_objective_determines_centers(con, objective, expected_centers):
    create_table(con, "t", {"x": [0, 1, 5, 20, 21, 25]})
    actual = fetch_rows(con, f"SELECT center[1] FROM stream_fit('t', k := 2, objective := '{objective}') ORDER BY 1")
    assert np.ravel(actual) == pytest.approx(expected_centers)


def test_levels_are_bounded_and_ssq_is_close_to_kmeans(con):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(12, 3))[rng.integers(12, size=200_000)] * 4 + rng.normal(size=(200_000, 3))
    create_table(con, "t", dict(zip("xyz", points.T.copy(), strict=True)))
    store_query(con, "FROM stream_fit('t', k := 12, scale := 'none')", "m")
    retained = np.array(fetch_value(con, "SELECT any_value(retained) FROM m"))
    assert retained[:, 0].max() == 2
    assert np.bincount(retained[:, 0].astype(int)).max() < 2048
    assert retained[:, 1].sum() == fetch_value(con, "SELECT sum(n) FROM m") == len(points)
    reference_ssq = -KMeans(12, n_init=5, random_state=0).fit(points[:10_000]).score(points)
    assert fetch_value(con, "SELECT sum(cluster_distance ^ 2) FROM cluster_predict('t', 'm')") <= 1.02 * reference_ssq


@pytest.mark.parametrize("objective", ["ssq", "median"])
def test_updates_preserve_cluster_ids_and_ignore_retries(con, objective):
    create_timed_rows(con, 9000)
    store_query(con, "FROM t WHERE i < 3000 AND (i % 3 = 0 OR i % 2 = 0)", "first")
    store_query(con, "FROM t WHERE i >= 3000 AND i % 3 > 0", "second")
    store_query(con, f"FROM stream_fit('first', ['x', 'y'], 3, '{objective}', scale := 'none')", "m")
    initial_centers = fetch_rows(con, "SELECT cluster, floor(center[1]) FROM m ORDER BY 1")
    store_query(con, "FROM stream_update('second', 'm')", "m")
    assert fetch_rows(con, "SELECT cluster, floor(center[1]) FROM m ORDER BY 1") == initial_centers
    assert fetch_rows(con, "SELECT n FROM m ORDER BY cluster") == [(1000,), (2500,), (2500,)]
    store_query(con, "FROM t LIMIT 0", "empty_batch")
    for batch in ("first", "second", "empty_batch"):
        assert fetch_rows(con, f"FROM stream_update('{batch}', 'm')") == fetch_rows(con, "FROM m")
    con.execute("UPDATE m SET retained = retained[2:]")
    assert_query_fails(con, "FROM stream_update('t', 'm')", "stream_update: ", "damaged")


def test_updated_centers_equal_means_of_labeled_rows(con):
    create_timed_rows(con, 6000)
    con.execute("UPDATE t SET x = x + 0.1 WHERE i >= 3000")
    store_query(con, "WITH b AS (FROM t WHERE i < 3000) FROM stream_fit('b', ['x', 'y'], 3, scale := 'none')", "m")
    store_query(con, "WITH b AS (FROM t WHERE i >= 3000) FROM stream_update('b', 'm')", "m")
    means = fetch_rows(con, "SELECT avg(x), avg(y) FROM cluster_predict('t', 'm') GROUP BY cluster ORDER BY cluster")
    assert np.ravel(fetch_rows(con, "SELECT center FROM m ORDER BY cluster")) == pytest.approx(np.ravel(means))


def test_repeated_table_is_rejected_and_equal_new_rows_are_accepted(con):
    create_timed_rows(con, 40_000)
    store_query(con, "WITH b AS (FROM t WHERE i < 200) FROM stream_fit('b', ['x', 'y'], 3)", "m")
    store_query(con, "WITH b AS (FROM t WHERE i >= 200 AND i < 300) FROM stream_update('b', 'm')", "m")
    assert_query_fails(con, "FROM stream_update('t', 'm')", "stream_update: ", "already counted", "repeats := 'absorb'")
    assert fetch_value(con, "SELECT sum(n) FROM stream_update('t', 'm', repeats := 'absorb')") == 40_300
    store_query(con, "SELECT i, hash(i) % 100 AS x FROM range(2000) _(i)", "t")
    store_query(con, "WITH b AS (FROM t WHERE i < 40) FROM stream_fit('b', 'x', 3)", "m")
    assert fetch_value(con, "WITH b AS (FROM t WHERE i >= 40) SELECT sum(n) FROM stream_update('b', 'm')") == 2000


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("k := 4", "2 distinct rows"),
        ("k := 501", "at most 500"),
        ("objective := 'l1'", "'ssq'"),
    ],
)
def test_invalid_fit_arguments_are_rejected(con, arguments, expected_message):
    create_table(con, "t", {"x": [1, 2] * 3000})
    assert_query_fails(con, f"FROM stream_fit('t', {arguments})", "stream_fit: ", expected_message)
