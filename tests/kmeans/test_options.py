import json

import numpy as np
import pyarrow as pa
import pytest

from tests.kmeans.cases import create_blob_table
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value


def fetch_model(con, call):
    """Returns the sizes, the centers and the header."""
    sizes, centers, headers = zip(*fetch_rows(con, f"SELECT n, center, model FROM {call}"), strict=True)
    return list(sizes), np.array(centers), json.loads(headers[0])


@pytest.mark.parametrize("columns", ["NULL", "['age', 'income']"])
def test_weighted_row_equals_repeated_rows(con, columns):
    create_table(con, "blobs", create_blob_table())
    con.execute("""CREATE TABLE weighted AS SELECT age, income, if(truth = 2, 9, nullif(id % 5, 4)) AS w FROM blobs;
        CREATE TABLE repeated AS SELECT age, income FROM weighted, range(9) _(i) WHERE i < w""")
    sizes, centers, header = fetch_model(con, f"kmeans_fit('weighted', {columns}, weight_column := 'w')")
    expected_sizes, expected_centers, expected_header = fetch_model(con, f"kmeans_fit('repeated', {columns})")
    assert sizes == expected_sizes
    assert centers == pytest.approx(expected_centers)
    assert header["scale"] == expected_header["scale"]


@pytest.mark.parametrize("columns", ["['x']", "['vec']"])
def test_heavy_rows_count_past_the_sample_size(con, columns):
    con.execute("""CREATE TABLE t AS SELECT x, [x] AS vec, w FROM (
        SELECT i / 3e5 AS x, 1 + i % 3 AS w FROM range(300000) _(i) UNION ALL VALUES (50, 500000), (54, 1500000))""")
    sizes, centers, _ = fetch_model(con, f"kmeans_fit('t', {columns}, k := 2, weight_column := 'w')")
    assert sizes == [2_000_000, 600_000]
    assert centers[:, 0] == pytest.approx([53, 0.5], abs=0.02)


def test_column_weights_and_scale_set_the_distance(con):
    create_table(con, "t", create_blob_table())
    options = "scale := {'age': 'none', 'income': 'standard'}, column_weights := {'income': 3}"
    con.execute(f"CREATE TABLE m AS FROM kmeans_fit('t', ['age', 'income'], 3, {options})")
    deviation = fetch_value(con, "SELECT stddev_pop(income) FROM t")
    error = f"cluster_distance - sqrt((age - center[1]) ** 2 + (3 * (income - center[2]) / {deviation}) ** 2)"
    assert fetch_value(con, f"SELECT max(abs({error})) FROM cluster_predict('t', 'm') JOIN m USING (cluster)") < 1e-9


@pytest.mark.parametrize("row_count", [300, 60_000])
def test_cosine_metric_clusters_by_direction(con, row_count):
    random, truth = np.random.default_rng(0), np.arange(row_count) % 3
    directions = np.eye(4)[truth] + 0.05 * random.normal(size=(row_count, 4))
    vectors = directions * random.lognormal(0, 3, (row_count, 1))
    create_table(con, "t", {"truth": truth, "vec": pa.array(list(vectors))})
    con.execute("""INSERT INTO t VALUES (NULL, [0, 0, 0, 0]);
        CREATE TABLE m AS FROM kmeans_fit('t', metric := 'cosine');
        CREATE TABLE labeled AS FROM cluster_predict('t', 'm') LEFT JOIN m USING (cluster)""")
    assert fetch_value(con, "SELECT adjusted_rand_index(truth, cluster) FROM labeled") == 1
    assert fetch_rows(con, "SELECT cluster, cluster_distance FROM labeled WHERE truth IS NULL") == [(None, None)]
    assert (
        fetch_value(con, "SELECT max(abs(cluster_distance - list_cosine_distance(vec, center))) FROM labeled") < 1e-12
    )
    assert fetch_value(con, "SELECT avg(outlier_score) FROM labeled") == pytest.approx(0.5, abs=0.01)
    mean = (directions / np.linalg.norm(directions, axis=1, keepdims=True))[truth == 0].mean(0)
    center = fetch_value(con, "SELECT any_value(center) FROM labeled WHERE truth = 0")
    assert center == pytest.approx(mean / np.linalg.norm(mean), abs=1e-3)


def test_cosine_metric_handles_opposite_vectors_and_rejects_other_input(con):
    con.execute("CREATE TABLE t AS FROM (VALUES (1, [1e-200, 0]), (2, [-1e200, 0])) _(x, vec)")
    distances = fetch_rows(con, "SELECT cluster_distance FROM kmeans_cluster('t', k := 1, metric := 'cosine')")
    assert sorted(distances) == [(0,), (2,)]
    assert_query_fails(con, "FROM kmeans_fit('t', ['x'], metric := 'cosine')", "one list column")
    assert_query_fails(con, "FROM kmeans_fit('t', scale := 'log', metric := 'cosine')", "remove scale")
    assert_query_fails(con, "FROM kmeans_fit('t', metric := 'manhattan')", "metric", "'cosine'")


@pytest.mark.parametrize("row_count", [600, 90_000])
@pytest.mark.parametrize("missing", ["use", "skip"])
def test_counts_and_scores_agree_with_prediction(con, row_count, missing):
    random, truth = np.random.default_rng(0), np.arange(row_count) % 3
    points = 12 * truth[:, None] + random.normal(size=(row_count, 3))
    points[3:][random.random((row_count - 3, 3)) < 0.1] = np.nan
    points[:3, 0] = 1e6, -1e9, 1e300
    create_table(con, "t", {"id": np.arange(row_count), "truth": truth, **dict(zip("xyz", points.T, strict=True))})
    con.execute(f"""CREATE TABLE m AS FROM kmeans_fit('t', ['x', 'y', 'z'], missing := '{missing}');
        CREATE TABLE labeled AS FROM cluster_predict('t', 'm') WHERE cluster IS NOT NULL""")
    assert fetch_rows(con, "SELECT cluster, n FROM m") == fetch_rows(
        con, "SELECT cluster, count(*) FROM labeled GROUP BY 1 ORDER BY 1"
    )
    assert fetch_model(con, "m")[2]["fitted_rows"] == fetch_value(con, "SELECT count(*) FROM labeled")
    assert fetch_value(con, "SELECT adjusted_rand_index(truth, cluster) FROM labeled WHERE id > 2") == 1
    assert fetch_value(con, "SELECT min(outlier_score) FROM labeled WHERE id <= 2") > 0.99
    errors = "SELECT abs(outlier_score - percent_rank() OVER (ORDER BY cluster_distance)) AS error FROM labeled"
    assert fetch_value(con, f"SELECT max(error) FROM ({errors})") < 0.01
