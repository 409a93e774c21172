import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

from duckclust.fuzzy.cmeans import compute_memberships
from tests.fuzzy.scenarios import PAPER_CENTERS, fit_model, generate_blobs, store_points
from tests.support import assert_query_fails, fetch_rows, fetch_value


def compute_reference_memberships(points, centers, m):
    distances = cdist(points, centers)
    return 1 / ((distances[:, :, None] / distances[:, None, :]) ** (2 / (m - 1))).sum(2)


def fetch_memberships(con):
    return np.array(
        [
            list(memberships.values())
            for (memberships,) in fetch_rows(con, "SELECT memberships FROM fuzzy_memberships('t', 'm')")
        ]
    )


@pytest.mark.parametrize("m", [1.25, 1.7, 2, 3])
def test_fit_converges_to_the_reference_iteration(con, m):
    points = np.repeat(
        generate_blobs(np.random.default_rng(0), PAPER_CENTERS, [90, 70, 50, 30], 3), [1, 2] * 120, axis=0
    )
    fit_model(con, points, f"m := {m}, start := {(PAPER_CENTERS + 1).tolist()}")
    centers = PAPER_CENTERS + 1
    for _ in range(200):
        coefficients = compute_reference_memberships(points, centers, m) ** m
        centers = coefficients.T @ points / coefficients.sum(0)[:, None]
    assert np.array(fetch_value(con, "SELECT list(center ORDER BY cluster) FROM m")) == pytest.approx(centers, abs=1e-6)
    assert fetch_memberships(con) == pytest.approx(compute_reference_memberships(points, centers, m), abs=1e-6)


def test_point_on_a_center_has_membership_one():
    assert compute_memberships(PAPER_CENTERS, PAPER_CENTERS, 2.0).tolist() == np.eye(4).tolist()


def test_row_with_a_missing_feature_has_no_memberships(con):
    fit_model(con, generate_blobs(np.random.default_rng(0), PAPER_CENTERS, 20), "k := 4")
    con.execute("CREATE OR REPLACE TABLE t AS FROM (VALUES ([0, NULL]), (NULL), (['inf'::DOUBLE, 1]), ([3, 3])) _(vec)")
    totals = fetch_rows(con, "SELECT list_sum(map_values(memberships)) FROM fuzzy_memberships('t', 'm')")
    assert totals == [(None,), (None,), (None,), (pytest.approx(1),)]


@pytest.mark.parametrize(("count", "dimension_count"), [(25, 8), (6, 100)])
def test_centers_do_not_collapse_in_many_dimensions(con, count, dimension_count):
    random = np.random.default_rng(0)
    store_points(
        con, generate_blobs(random, random.normal(size=(count, dimension_count)) * 9 / dimension_count**0.5, 40)
    )
    labels = [label for (label,) in fetch_rows(con, f"SELECT cluster FROM fuzzy_cluster('t', k := {count})")]
    assert len(set(labels)) == count
    assert adjusted_rand_score(np.repeat(range(count), 40), labels) > 0.95


@pytest.mark.parametrize(("dimension_count", "deviation"), [(2, 2), (2, 3), (10, 2)])
def test_k_is_selected_where_the_papers_structure_strength_fails(con, dimension_count, deviation):
    fit_model(
        con,
        generate_blobs(
            np.random.default_rng(0), np.pad(PAPER_CENTERS, [(0, 0), (0, dimension_count - 2)]), 500, deviation
        ),
    )
    assert fetch_value(con, "SELECT count(*) FROM m") == 4


def test_fuzzifier_near_one_gives_nearly_crisp_memberships(con):
    fit_model(con, generate_blobs(np.random.default_rng(0), PAPER_CENTERS, 50, 2), "k := 4, m := 1.001")
    assert fetch_memberships(con).max(1).min() > 0.999


def test_large_table_gets_exact_sizes_in_any_order(con):
    fit_model(
        con,
        generate_blobs(np.random.default_rng(0), PAPER_CENTERS, [40_000, 30_000, 20_000, 10_000]),
        "k := 4",
        as_list=False,
    )
    assert fetch_rows(con, "SELECT n FROM m") == [(40_000,), (30_000,), (20_000,), (10_000,)]
    con.execute("SET threads = 5; CREATE OR REPLACE TABLE t AS FROM t ORDER BY x1")
    assert fetch_rows(con, "FROM fuzzy_fit('t', k := 4)") == fetch_rows(con, "FROM m")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m := 0.8", "fuzzifier m must be above 1"),
        ("m := 1", "fuzzifier m must be above 1"),
        ("m := 21", "at most 20"),
        ("k := 1001", "at most 1000"),
        ("start := [[1, 2]]", "list of 1 finite numbers"),
        ("start := [[1], [NULL]]", "list of 1 finite numbers"),
        ("start := [[0], [1]], k := 1", "but k is 1"),
    ],
)
def test_invalid_arguments_are_rejected(con, arguments, message):
    con.execute("CREATE TABLE t AS SELECT i % 2 AS x FROM range(100) _(i)")
    assert_query_fails(con, f"FROM fuzzy_fit('t', {arguments})", "fuzzy_fit: ", message)
