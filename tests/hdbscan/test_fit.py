import json

import numpy as np
import pytest
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

from duckclust.core.hashing import hash_points
from duckclust.hdbscan.jobs import fitting
from tests.hdbscan.shapes import SHAPES, add_background, generate_moons, generate_unequal_blobs
from tests.support import assert_query_fails, create_table, fetch_rows, fetch_value


def store_points(con, points, name="t", **other_columns):
    create_table(con, name, {**{f"x{j}": values for j, values in enumerate(points.T)}, **other_columns})


def fetch_labels(con, call="hdbscan_cluster('t')"):
    return con.sql(f"SELECT coalesce(cluster, 0) AS label FROM {call}").fetchnumpy()["label"]


def fetch_settings(con):
    return json.loads(fetch_value(con, "SELECT DISTINCT model FROM m"))["settings"]


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_SAMPLE_ROWS", 1000)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "arguments", ["min_cluster_size := NULL", "min_cluster_size := 15", "min_cluster_size := 40, min_samples := 5"]
)
def test_labels_of_a_small_table_equal_the_librarys(con, shape, arguments):
    points, _ = add_background(*SHAPES[shape](700))
    store_points(con, points)
    con.execute(f"CREATE TABLE m AS FROM hdbscan_fit('t', {arguments}, scale := 'none')")
    settings, labels = fetch_settings(con), fetch_labels(con, "cluster_predict('t', 'm')")
    estimator = HDBSCAN(settings["min_cluster_size"], settings["min_samples"], copy=True)
    assert adjusted_rand_score(estimator.fit_predict(points), labels) > 0.98
    # The library breaks ties by row order, so exact equality needs the order of the sample.
    order = np.argsort(hash_points(points, 0)[0])
    expected = estimator.fit_predict(points[order])
    assert adjusted_rand_score(expected, labels[order]) == 1
    assert ((expected == -1) == (labels[order] == 0)).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("has_extra_columns", [False, True])
def test_defaults_find_shapes_among_background_noise(con, shape, has_extra_columns):
    points, truth = add_background(*SHAPES[shape](1000))
    extra_columns = {"id": np.arange(len(points)), "noise": np.random.default_rng(1).random(len(points))}
    store_points(con, points, **extra_columns if has_extra_columns else {})
    labels = fetch_labels(con)
    assert labels.max() == truth.max() + 1
    assert adjusted_rand_score(truth[truth >= 0], labels[truth >= 0]) > 0.95
    assert (labels[truth < 0] == 0).any()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("flag_fraction", [0.05, 0.5])
def test_unrelated_flag_splits_no_cluster(con, shape, flag_fraction):
    points, truth = SHAPES[shape](1000)
    store_points(con, points, flag=np.random.default_rng(1).random(1000) < flag_fraction)
    assert adjusted_rand_score(truth, fetch_labels(con)) > 0.99


@pytest.mark.parametrize("width", [1, 2, 6])
@pytest.mark.parametrize("distribution", ["uniform", "normal", "rounded", "collinear", "constant"])
def test_data_without_groups_gives_one_cluster(con, distribution, width):
    random, shape = np.random.default_rng(width), (800, width)
    points = {
        "uniform": random.random(shape),
        "normal": random.normal(size=shape),
        "rounded": random.integers(1, 8, shape),
        "collinear": random.random((800, 1)) * np.arange(1, width + 1),
        "constant": np.ones(shape),
    }[distribution]
    store_points(con, points)
    assert (fetch_labels(con) == 1).mean() > 0.97


@pytest.mark.parametrize(
    ("values", "expected"),
    [([5], [1]), ([1, 2], [2]), ([1, 2, 3.5, 101, 102.2, 103], [3, 3]), ([0] * 50 + [7] * 30 + [9] * 20, [50, 30, 20])],
)
def test_few_distinct_rows(con, values, expected):
    create_table(con, "t", {"x": values})
    assert fetch_value(con, "SELECT list(n ORDER BY cluster) FROM hdbscan_fit('t', 'x')") == expected


def test_repeating_every_row_keeps_the_clusters(con):
    points, truth = generate_moons(300)
    store_points(con, np.tile(points, (10, 1)))
    assert adjusted_rand_score(np.tile(truth, 10), fetch_labels(con)) > 0.95


def test_weight_column_equals_repeated_rows(con):
    points, _ = generate_unequal_blobs(300)
    weights = np.random.default_rng(0).integers(0, 4, 300)
    store_points(con, points, visits=weights)
    store_points(con, np.repeat(points, weights, axis=0), "repeated")
    query = "SELECT cluster, n, center FROM hdbscan_fit({}, min_cluster_size := 30) ORDER BY cluster"
    expected = fetch_rows(con, query.format("'repeated'"))
    assert len(expected) == 3
    for columns in ("NULL", "['x0', 'x1']"):
        assert fetch_rows(con, query.format(f"'t', {columns}, weight_column := 'visits'")) == expected


def test_sampled_fit_counts_exactly_in_any_row_order(con, small_sample):
    points, truth = add_background(*generate_moons(60_000))
    store_points(con, points)
    con.execute("UPDATE t SET x0 = NULL WHERE rowid % 100 = 0; CREATE TABLE m AS FROM hdbscan_fit('t')")
    labels = fetch_labels(con, "cluster_predict('t', 'm')")
    assert adjusted_rand_score(truth[truth >= 0], labels[truth >= 0]) > 0.97
    assert fetch_value(con, "SELECT list(n ORDER BY cluster) FROM m") == np.bincount(labels)[1:].tolist()
    con.execute("SET threads = 1; CREATE TABLE shuffled AS FROM t ORDER BY hash(x1)")
    assert fetch_rows(con, "FROM hdbscan_fit('shuffled')") == fetch_rows(con, "FROM m")


@pytest.mark.parametrize(("min_cluster_size", "expected_count"), [(500, 3), (1100, 2), (3000, 2)])
def test_min_cluster_size_counts_source_rows(con, small_sample, min_cluster_size, expected_count):
    centers = np.repeat([[0, 0], [30, 0], [0, 30]], [12_000, 7000, 1000], axis=0)
    store_points(con, centers + np.random.default_rng(0).normal(size=centers.shape))
    assert len(fetch_rows(con, f"SELECT n FROM hdbscan_fit('t', NULL, {min_cluster_size})")) == expected_count


def test_far_and_incomplete_rows(con):
    store_points(con, generate_unequal_blobs(600)[0])
    con.execute("INSERT INTO t VALUES (1e9, 0); CREATE TABLE probes (x0 DOUBLE, x1 DOUBLE)")
    con.execute("INSERT INTO probes VALUES (0, 0), (10, NULL), (NULL, 9), (1e9, 0), (-60, 0), (NULL, 1e300)")
    for missing, expected in [("use", [1, 2, 3, 0, 0, 0]), ("skip", [1, 0, 0, 0, 0, 0])]:
        con.execute(f"CREATE OR REPLACE TABLE m AS FROM hdbscan_fit('t', missing := '{missing}')")
        assert fetch_labels(con, "cluster_predict('probes', 'm')").tolist() == expected


def test_outlier_score_rises_toward_the_edge_of_a_cluster(con):
    store_points(con, np.random.default_rng(0).normal(size=(1000, 2)))
    assert fetch_value(con, "SELECT corr(outlier_score, sqrt(x0 ** 2 + x1 ** 2)) FROM hdbscan_cluster('t')") > 0.8


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("'t', min_cluster_size := 1", "min_cluster_size must be at least 2"),
        ("'t', min_cluster_size := 601", "only 600 usable rows"),
        ("'t', min_samples := 501", "the limit for this source is 500"),
        ("'wide'", "the limit is 4096"),
    ],
)
def test_limits_are_enforced(con, arguments, expected_message):
    store_points(con, generate_moons(600)[0])
    con.execute("CREATE TABLE wide AS SELECT range(i, i + 4097) AS vec FROM range(5) _(i)")
    assert_query_fails(con, f"FROM hdbscan_fit({arguments})", "hdbscan_fit: ", expected_message)
