"""Numerical edge cases, for every algorithm whose model is a set of centers."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value


@pytest.fixture(params=["kmeans", "fuzzy", "stream", "clustream"])
def algorithm(request):
    return request.param


def build_fit_query(algorithm, k, columns="NULL"):
    if algorithm == "clustream":
        batch = "SELECT *, 0 AS ts FROM t"
        snapshots = f"FROM clustream_fit('b', 'ts', {columns})"
        return f"WITH b AS ({batch}), s AS ({snapshots}) FROM clustream_horizon('s', k := {k})"
    return f"FROM {algorithm}_fit('t', {columns}, k := {k})"


def fit_model(con, algorithm, k, columns="NULL"):
    con.execute(f"CREATE TABLE m AS {build_fit_query(algorithm, k, columns)}")


def store_points(con, points):
    create_table(con, "t", {"vec": pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1])})


def test_large_offset_loses_no_precision(con, algorithm):
    store_points(con, np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]) + 1e9)
    fit_model(con, algorithm, 1)
    assert fetch_rows(con, "SELECT cluster_distance FROM cluster_predict('t', 'm')") == [(pytest.approx(2**0.5),)] * 4


def test_small_distance_is_accurate_in_many_float32_dimensions(con, algorithm):
    store_points(con, np.full((1, 1000), 1, np.float32))
    fit_model(con, algorithm, "NULL")
    store_points(con, np.full((1, 1000), 1.001, np.float32))
    assert fetch_value(con, "SELECT cluster_distance FROM cluster_predict('t', 'm')") == pytest.approx(0.0316, abs=1e-4)


def test_columns_are_standardized_despite_a_constant_column(con, algorithm):
    con.execute(
        "CREATE TABLE t AS SELECT 20 + i % 2 * 40 AS age, 3e4 + i % 4 // 2 * 5e4 + i AS pay, 7 AS c FROM range(80) _(i)"
    )
    fit_model(con, algorithm, 4, "['age', 'pay', 'c']")
    model = fetch_rows(con, "SELECT n, center[1], round(center[2], -3), center[3] FROM m")
    assert sorted(np.round(model).tolist()) == [[20, age, income, 7] for age in (20, 60) for income in (3e4, 8e4)]


@pytest.mark.parametrize("k", [37, 200])
def test_large_k_gives_no_empty_cluster(con, algorithm, k):
    store_points(con, np.random.default_rng(0).normal(size=(200, 3)))
    fit_model(con, algorithm, k)
    expected = min(k, 100) if algorithm == "clustream" else k  # One period has at most q rows.
    assert fetch_value(con, "SELECT count(DISTINCT cluster) FROM cluster_predict('t', 'm')") == expected


def test_invalid_k_is_rejected(con, algorithm):
    con.execute("CREATE TABLE t AS SELECT i % 2 AS x FROM range(100) _(i)")
    if algorithm == "clustream":  # A window with fewer than k distinct rows is valid.
        assert fetch_value(con, f"SELECT list(n) FROM ({build_fit_query(algorithm, 4)})") == [50, 50]
    else:
        assert_query_fails(con, build_fit_query(algorithm, 4), f"{algorithm}_fit: ", "2 distinct rows")
    assert_query_fails(con, build_fit_query(algorithm, 0), "k must be at least 1")
    con.execute("DELETE FROM t")
    assert_query_fails(con, build_fit_query(algorithm, 2), f"{algorithm}_fit: ", "no rows")
