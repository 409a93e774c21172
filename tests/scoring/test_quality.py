import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import davies_bouldin_score, silhouette_score
from sklearn.preprocessing import StandardScaler

from tests.support import assert_query_fails, create_table, fetch_rows


def create_labeled_table(con, row_count, dimension_count=3):
    """Creates table t with four overlapping clusters, and returns its points and labels."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, row_count)
    points = (
        random.normal(size=(row_count, dimension_count)) + 3 * random.normal(size=(4, dimension_count))[labels]
    ) * [1, 5, 40][:dimension_count]
    create_table(con, "t", {"cluster": labels, **dict(zip("xyz"[:dimension_count], points.T, strict=True))})
    return points, labels


def compute_ssq(points, labels):
    return sum(((points[labels == c] - points[labels == c].mean(0)) ** 2).sum() for c in set(labels))


def compute_expected_scores(points, labels):
    return [
        pytest.approx(
            (silhouette_score(points, labels), davies_bouldin_score(points, labels), compute_ssq(points, labels))
        )
    ]


def test_scores_match_scikit_learn(con):
    points, labels = create_labeled_table(con, 900)
    assert fetch_rows(con, "FROM cluster_quality('t', ['x', 'y', 'z'], scale := 'none')") == compute_expected_scores(
        points, labels
    )
    assert fetch_rows(con, "FROM cluster_quality('t')") == compute_expected_scores(
        StandardScaler().fit_transform(points), labels
    )


def test_duplicates_singleton_clusters_missing_values_and_text_labels(con):
    points = np.random.default_rng(1).integers(0, 4, (200, 2)) + 1e9
    labels = np.where(points[:, 0] > 1e9 + 1, "high", "low").astype(object)
    labels[:2] = "alone", "high"
    create_table(con, "t", {"kind": labels, "vec": pa.array(list(points))})
    con.execute("INSERT INTO t VALUES (NULL, [0, 0]), ('low', NULL), ('low', [1, 'nan'::DOUBLE])")
    assert fetch_rows(con, "FROM cluster_quality('t', cluster_column := 'KIND')") == compute_expected_scores(
        points - 1e9, labels
    )


def test_large_table_scores_are_deterministic_and_only_the_silhouette_is_sampled(con):
    points, labels = create_labeled_table(con, 200_000, 2)
    points = StandardScaler().fit_transform(points)
    [scores] = fetch_rows(con, "FROM cluster_quality('t', ['x', 'y'], scale := 'standard')")
    assert scores[0] == pytest.approx(silhouette_score(points[:4000], labels[:4000]), abs=0.02)
    assert scores[1:] == pytest.approx((davies_bouldin_score(points, labels), compute_ssq(points, labels)))
    con.execute("SET threads = 5; CREATE OR REPLACE TABLE t AS FROM t ORDER BY x")
    assert fetch_rows(con, "FROM cluster_quality('t', ['x', 'y'], scale := 'standard')") == [scores]


def test_label_columns_are_not_features_and_one_cluster_has_only_ssq(con):
    con.execute("CREATE TABLE t AS FROM (VALUES (0), (2)) _(x)")
    assert fetch_rows(con, "WITH l AS (FROM kmeans_cluster('t', k := 1)) FROM cluster_quality('l')") == [
        (None, None, 2)
    ]


def test_invalid_input_is_rejected(con):
    con.execute("CREATE TABLE t AS SELECT i AS id, i % 7 AS x, NULL::INTEGER AS nothing FROM range(11000) _(i)")
    assert_query_fails(con, "FROM cluster_quality('t', ['x'])", "cluster_quality: ", 'no column "cluster"')
    assert_query_fails(con, "FROM cluster_quality('t', ['x'], cluster_column := 'nothing')", "no row has")
    assert_query_fails(con, "FROM cluster_quality('t', ['x'], cluster_column := 'id')", "10000 clusters")


def test_equal_intervals_are_one_label(con):
    con.execute("""CREATE TABLE intervals AS
        SELECT [INTERVAL 30 DAY, INTERVAL 1 MONTH][i + 1] AS cluster, i AS x FROM range(2) _(i)""")
    assert fetch_rows(con, "SELECT ssq FROM cluster_quality('intervals', scale := 'none')") == [(pytest.approx(0.5),)]


@pytest.mark.parametrize(
    "options", ["seed := 0", "scale := {'spend': 'none'}", "scale := 'standard', column_weights := {'age': 2}"]
)
def test_ssq_is_that_of_a_fit_with_the_same_arguments(con, options):
    random, groups = np.random.default_rng(0), np.arange(600) % 3
    columns = {"age": 20 * groups + random.normal(size=600), "spend": random.lognormal(groups, 0.8)}
    create_table(con, "t", {"id": np.arange(600), "noise": random.random(600), **columns})
    con.execute(f"CREATE TABLE labeled AS FROM kmeans_cluster('t', k := 3, {options})")
    [expected] = fetch_rows(con, "SELECT sum(cluster_distance ** 2) FROM labeled")
    assert fetch_rows(con, f"SELECT ssq FROM cluster_quality('labeled', {options})") == [pytest.approx(expected, 1e-4)]
