import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from duckclust.core.k_selection import find_best_k
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value, get_data_path

NOISE_GENERATORS = {
    "gaussian": lambda random, shape: random.normal(size=shape),
    "correlated": lambda random, shape: random.normal(size=shape) @ random.normal(size=(shape[1], shape[1])),
    "uniform": lambda random, shape: random.random(shape),
    "log_normal": lambda random, shape: random.lognormal(size=shape),
    "heavy_tailed": lambda random, shape: random.standard_t(2, shape),
    "rounded": lambda random, shape: random.normal(size=shape).round(),
    "counts": lambda random, shape: random.poisson(2, shape) * 1.0,
}


def store_points(con, points):
    create_table(con, "t", {f"x{index}": column for index, column in enumerate(points.T)})


def fetch_labels(con, arguments=""):
    return [label for (label,) in fetch_rows(con, f"SELECT cluster FROM kmeans_cluster('t'{arguments})")]


def generate_blobs(row_count, width, k, distance=12):
    random, truth = np.random.default_rng(k), np.arange(row_count) % k
    grid = np.indices((k, k)).reshape(2, -1).T[random.permutation(k * k)[:k]] * distance
    rotation = np.linalg.qr(random.normal(size=(width, width)))[0][:2]
    return grid[truth] @ rotation + random.normal(size=(row_count, width)), truth


@pytest.mark.parametrize("name", NOISE_GENERATORS)
def test_noise_has_one_cluster(con, name):
    random = np.random.default_rng(0)
    for shape in (50, 1), (50, 50), (300, 2), (2000, 1), (2000, 10), (80_000, 3):
        store_points(con, NOISE_GENERATORS[name](random, shape))
        assert fetch_value(con, "SELECT count(*) FROM kmeans_fit('t')") == 1, shape


@pytest.mark.parametrize(("row_count", "width", "k"), [(12, 2, 3), (50, 20, 2), (400, 3, 7), (3000, 2, 12)])
@pytest.mark.parametrize("decimals", [0, 9])
def test_separate_blobs_are_found(con, row_count, width, k, decimals):
    points, truth = generate_blobs(row_count, width, k, distance=20)
    store_points(con, points.round(decimals))
    assert adjusted_rand_score(truth, fetch_labels(con)) == 1


@pytest.mark.parametrize(("name", "expected"), [("iris", (2, 3)), ("wine", (3,)), ("pendigits", range(4, 16))])
def test_overlapping_groups_are_found(con, name, expected):
    con.execute(f"CREATE TABLE t AS SELECT * EXCLUDE (label) FROM '{get_data_path(f'tables/{name}.parquet')}'")
    assert fetch_value(con, "SELECT count(*) FROM kmeans_fit('t')") in expected


@pytest.mark.parametrize(("row_count", "width"), [(1000, 1), (1000, 2), (2000, 10), (70_000, 4)])
@pytest.mark.parametrize("fractions", [[0.01], [0.02, 0.015]])
def test_small_distant_groups_get_clusters(con, row_count, width, fractions):
    sizes = [round(fraction * row_count) for fraction in fractions]
    truth = np.repeat(np.arange(len(sizes) + 1), [row_count - sum(sizes), *sizes])
    offsets = np.array([0, 9, -9])[truth, None] / np.sqrt(width)
    store_points(con, np.random.default_rng(width).normal(5, 1, (row_count, width)) + offsets)
    for arguments in "", f", k := {len(sizes) + 1}":
        assert adjusted_rand_score(truth, fetch_labels(con, arguments)) > 0.97, arguments


def test_groups_at_unequal_distances_and_repeated_values_are_counted():
    noise = np.random.default_rng(0).normal(size=(500, 2))
    centers = np.array([[0.0, 0], [9, 0], [0, 9], [200, 0], [200, 9]])
    assert find_best_k(np.tile(centers, (100, 1)) + noise, np.ones(500), seed=0).k == 5
    assert find_best_k(centers, np.full(5, 100.0), seed=0).k == 5
    assert find_best_k(centers, np.array([900.0, 50, 20, 20, 10]), seed=0).k == 5


@pytest.mark.parametrize("k", [1, 4])
def test_weighted_summaries_give_the_k_of_their_rows(k):
    points = generate_blobs(20_000, 2, k)[0]
    labels = ((points[:, None] - points[:100]) ** 2).sum(2).argmin(1)
    centers = np.array([points[labels == label].mean(0) for label in range(100)])
    assert find_best_k(centers, np.bincount(labels) * 1.0, seed=0).k == k


@pytest.mark.parametrize("count", range(1, 14))
def test_k_is_within_its_bounds_for_few_rows(count):
    for min_k in range(1, count + 1):
        assert min_k <= find_best_k(np.arange(count)[:, None] ** 2.0, np.ones(count), 0, min_k).k <= count


@pytest.mark.parametrize(("min_k", "max_k", "expected"), [(1, 9, [4]), (5, 7, [5, 6, 7]), (1, 3, [2, 3]), (1, 1, [1])])
def test_scores_cover_the_bounds_and_the_best_is_selected(con, min_k, max_k, expected):
    store_points(con, generate_blobs(400, 2, 4)[0])
    con.execute(f"CREATE TABLE m AS FROM kmeans_fit('t', min_k := {min_k}, max_k := {max_k})")
    scores = fetch_rows(con, "SELECT k, score, is_selected FROM cluster_k_scores('m') ORDER BY score DESC")
    assert sorted(k for k, _, _ in scores) == list(range(min_k, max_k + 1))
    assert [k for k, _, is_selected in scores if is_selected] == [scores[0][0]]
    assert fetch_value(con, "SELECT count(*) FROM m") == scores[0][0] in expected


def test_invalid_bounds_are_rejected(con):
    con.execute("CREATE TABLE t AS FROM (VALUES (1.5), (2.5), (7.5)) _(x)")
    assert_query_fails(con, "FROM kmeans_fit('t', min_k := 3, max_k := 2)", "min_k is 3", "max_k")
    assert_query_fails(con, "FROM kmeans_fit('t', min_k := 4)", "min_k is 4", "3 distinct rows")
    assert_query_fails(con, "FROM kmeans_fit('t', k := 3, max_k := 2)", "k is 3")
    assert_query_fails(con, "FROM kmeans_fit('t', max_k := 501)", "max_k", "500")
