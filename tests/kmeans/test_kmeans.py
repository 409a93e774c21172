import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from duckclust.core.assignment import CenterParameters, assign_to_centers
from duckclust.core.kmeans import fit_kmeans
from duckclust.core.lloyd import find_nearest_centers, run_lloyd
from duckclust.core.scaling import Scale
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value, get_data_path


def store_points(con, points):
    create_table(con, "t", {"vec": pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1])})


def compute_ssq(con, k, source="t"):
    return fetch_value(con, f"SELECT sum(cluster_distance ** 2) FROM kmeans_cluster('{source}', ['vec'], k := {k})")


def compute_reference_ssq(points, k):
    return KMeans(k, n_init=10, random_state=0).fit(points).inertia_


@pytest.mark.parametrize("dimension_count", [1, 4, 7])
def test_nearest_center_matches_brute_force(dimension_count):
    random = np.random.default_rng(dimension_count)
    points, centers = random.normal(size=(300, dimension_count)), random.normal(size=(9, dimension_count))
    squares = cdist(points, centers, "sqeuclidean")
    labels, min_squares = find_nearest_centers(points, centers)
    assert (labels == squares.argmin(1)).all()
    assert min_squares == pytest.approx(squares.min(1))
    assert (find_nearest_centers(points, centers, excluded=labels)[0] == squares.argsort(1)[:, 1]).all()


@pytest.mark.parametrize(("dimension_count", "k"), [(2, 60), (9, 5)])
@pytest.mark.parametrize("is_batched", [True, False])
def test_pruned_iterations_match_scikit_learn(monkeypatch, dimension_count, k, is_batched):
    if not is_batched:  # As for a large input, whose rows are reassigned in parts.
        monkeypatch.setattr("duckclust.core.lloyd.WORK_PER_CANCELLATION_CHECK", 1)
    random = np.random.default_rng(0)
    points, weights = random.normal(size=(2000, dimension_count)), random.uniform(1, 5, 2000)
    reference = KMeans(k, init=points[:k], tol=0).fit(points, sample_weight=weights)
    actual = run_lloyd(points, weights, points[:k], tolerance=0)
    assert (actual.labels == reference.labels_).all()
    assert actual.ssq == pytest.approx(reference.inertia_)


def test_centers_of_empty_clusters_are_relocated():
    points = np.arange(10.0)[:, None]
    assert len(set(run_lloyd(points, np.ones(10), np.array([[0.0], [0.0], [99.0], [99.0]])).labels)) == 4
    assert len(fit_kmeans(points // 5, np.ones(10), 4, seed=0).centers) == 2


def test_each_of_many_blobs_gets_a_center(con):
    grid = np.indices((10, 10)).reshape(2, -1).T * 6.0
    noise = np.random.default_rng(0).normal(size=(3000, 2))
    store_points(con, np.tile(grid, (30, 1)) + noise)
    assert compute_ssq(con, 100) < (noise**2).sum()


@pytest.mark.parametrize(("name", "k"), [("d31", 31), ("s1", 15), ("s3", 15), ("unbalance", 8)])
def test_public_data_sets_match_scikit_learn_ssq_and_true_k(con, name, k):
    path = get_data_path(f"vectors/{name}.parquet")
    points = np.array([vec for (vec,) in fetch_rows(con, f"SELECT vec FROM '{path}'")])
    assert compute_ssq(con, k, path) <= compute_reference_ssq(points, k) * (1 + 1e-5)
    assert fetch_value(con, f"SELECT count(*) FROM kmeans_fit('{path}')") == k


def test_far_rows_that_the_sample_misses_get_centers(con):
    points = np.random.default_rng(0).normal(size=(300_000, 2))
    points[:3] = [[1e5, 0], [0, 1e5], [-1e5, 0]]
    store_points(con, points)
    model = fetch_rows(con, "FROM kmeans_fit('t', k := 4)")
    assert [n for _, n, *_ in model] == [299_997, 1, 1, 1]
    con.execute("SET threads = 5; CREATE OR REPLACE TABLE t AS FROM t ORDER BY vec")
    assert fetch_rows(con, "FROM kmeans_fit('t', k := 4)") == model


def test_k_just_below_the_row_count_gives_no_empty_cluster(con):
    store_points(con, np.random.default_rng(0).normal(size=(200, 3)))
    assert fetch_value(con, "SELECT count(DISTINCT cluster) FROM kmeans_cluster('t', k := 199)") == 199


def test_invalid_k_is_rejected(con):
    con.execute("CREATE TABLE t AS SELECT 1 AS x")
    assert_query_fails(con, "FROM kmeans_fit('t', k := 2)", "kmeans_fit: ", "1 distinct row")
    assert_query_fails(con, "FROM kmeans_fit('t', k := 10001)", "at most 10000")


@pytest.mark.parametrize("scale_method", ["none", "standard", "log"])
@pytest.mark.parametrize("layout", "CF")
def test_assignment_matches_brute_force_on_scaled_points(scale_method, layout):
    points = np.random.default_rng(0).normal(5, 9, size=(300, 5)).copy(layout)
    scale = Scale.fit(scale_method, points, np.ones(300))
    centers = scale.transform(np.ascontiguousarray(points[:7]))
    distances = cdist(scale.transform(points), centers)
    points[-2:, 1] = np.nan, np.inf
    cluster_numbers, min_distances = assign_to_centers(points, CenterParameters.from_scale(scale, centers))
    assert cluster_numbers.tolist() == [*(distances.argmin(1)[:-2] + 1), 0, 0]
    assert min_distances[:-2] == pytest.approx(distances.min(1)[:-2])


def test_centers_are_in_source_units_with_exact_sizes(con):
    con.execute(
        """CREATE TABLE t AS SELECT (i % 4 = 0)::INTEGER * 1000 + i / 1e5 AS x, i % 2 AS y FROM range(120000) _(i);
        INSERT INTO t VALUES (NULL, 1); CREATE TABLE m AS FROM kmeans_fit('t', k := 3)"""
    )
    actual = fetch_rows(con, "SELECT n, round(center[1]), round(center[2]) FROM cluster_centers('m') ORDER BY ALL")
    assert actual == [(30_000, 1, 0), (30_000, 1001, 0), (60_001, 1, 1)]
