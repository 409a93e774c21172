import numpy as np
import pyarrow as pa
import pytest

from tests.streams.helpers import build_fit_query, build_update_query, store_query
from tests.support import fetch_rows, fetch_value

SCALED, UNSCALED = ["x", "y"], ["xy"]  # The default scale of a list column is 'none'.
CENTERS = np.array([[0, 0], [10, 0], [20, 8]])
EXTREME_POINTS = {
    "one_column": [[1000, 0], [1200, 1], [-1500, 0], [3000, 2]],
    "both_columns": [[1000, 0], [0, -1000], [1100, 1300], [-2000, 900]],
    "equal_rows": [[-9999, 0]] * 4,
    "mixed_magnitudes": [[400, 0], [1e4, 0], [1e7, 1], [1e12, 0]],
}


def create_points(con, points):
    con.register("points", pa.table({"i": np.arange(len(points)), "x": points[:, 0], "y": points[:, 1]}))
    store_query(con, "SELECT *, i AS ts, [x, y] AS xy FROM points", "t")


def draw_groups(row_count):
    return CENTERS[np.arange(row_count) % 3] + np.random.default_rng(0).normal(size=(row_count, 2))


def assert_horizon_has_centers(con, arguments, expected_centers, expected_count):
    store_query(con, f"FROM clustream_horizon('s', {arguments})", "h")
    centers = np.array([center for (center,) in fetch_rows(con, "SELECT center FROM h ORDER BY center")])
    assert centers == pytest.approx(np.array(expected_centers), abs=0.4)
    assert fetch_value(con, "SELECT sum(n) FROM h") == expected_count


@pytest.mark.parametrize("name", EXTREME_POINTS)
@pytest.mark.parametrize(("columns", "first_batch_size"), [(SCALED, 3000), (SCALED, 1000), (UNSCALED, 3000)])
def test_extreme_rows_do_not_take_or_move_clusters(con, name, columns, first_batch_size):
    points = draw_groups(3000)
    points[[1100, 1700, 2300, 2900]] = EXTREME_POINTS[name]
    create_points(con, points)
    store_query(con, build_fit_query(f"i < {first_batch_size}", "tick := 100", columns))
    store_query(con, build_update_query(f"i >= {first_batch_size}"))
    for k in ("NULL", 3):
        assert_horizon_has_centers(con, f"k := {k}", CENTERS, 3000)
        assert (
            fetch_value(con, "SELECT min(outlier_score) FROM cluster_predict('t', 'h') WHERE i IN (1100, 2900)") > 0.99
        )
    changes = fetch_rows(con, "SELECT change, n, n_before FROM clustream_evolution('s', horizon := 1500, k := 3)")
    assert [row[0] for row in changes] == ["retained"] * 3
    assert np.sum([row[1:] for row in changes], axis=0).tolist() == [1500, 1500]


@pytest.mark.parametrize("name", EXTREME_POINTS)
@pytest.mark.parametrize(("columns", "first_batch_size"), [(SCALED, 3000), (SCALED, 1000), (UNSCALED, 3000)])
def test_extreme_rows_do_not_take_stream_clusters(con, name, columns, first_batch_size):
    points = draw_groups(3000)
    points[[1100, 1700, 2300, 2900]] = EXTREME_POINTS[name]
    create_points(con, points)
    fit = f"stream_fit('b', {columns}, k := 3)"
    store_query(con, f"WITH b AS (FROM t WHERE i < {first_batch_size}) FROM {fit}")
    store_query(con, f"WITH b AS (FROM t WHERE i >= {first_batch_size}) FROM stream_update('b', 's')")
    assert np.array(fetch_value(con, "SELECT list(center ORDER BY center) FROM s")) == pytest.approx(CENTERS, abs=0.4)
    assert fetch_value(con, "SELECT sum(n) FROM s") == 3000


@pytest.mark.parametrize(
    ("step", "center", "columns"), [(100, [40, -20], SCALED), (50, [40, -20], SCALED), (100, [300, 0], UNSCALED)]
)
def test_small_cluster_is_found_beside_extreme_rows(con, step, center, columns):
    points = draw_groups(6000)
    points[::step] = center + np.random.default_rng(1).normal(size=(6000 // step, 2))
    points[[1101, 1702, 2303]] = [[0, 1000], [5000, 0], [0, -2000]]
    create_points(con, points)
    store_query(con, build_fit_query(settings="tick := 100", columns=columns))
    assert_horizon_has_centers(con, "k := 4", [*CENTERS, center], 6000)
    assert fetch_value(con, "SELECT min(n) FROM h") == pytest.approx(6000 // step, abs=3)


def test_scattered_extreme_rows_may_outnumber_a_small_cluster(con):
    points, angles = draw_groups(1500), np.arange(20) * np.pi / 10
    points[::75] = 1000 * np.column_stack([np.cos(angles), np.sin(angles)])
    create_points(con, points)
    store_query(con, build_fit_query(settings="tick := 100"))
    assert_horizon_has_centers(con, "k := 3", CENTERS, 1500)


def test_extreme_row_is_a_cluster_if_k_exceeds_the_other_distinct_rows(con):
    create_points(con, np.array([[0.0, 0], [1, 1]] * 200 + [[1000, 0]]))
    store_query(con, build_fit_query())
    assert_horizon_has_centers(con, "k := 3", [[0, 0], [1, 1], [1000, 0]], 401)
    assert_horizon_has_centers(con, "k := 2", [[0, 0], [1, 1]], 401)


def test_tail_of_a_skewed_column_is_not_extreme(con):
    points = np.random.default_rng(0).lognormal(0, 1.5, (5000, 2))
    create_points(con, points)
    store_query(con, build_fit_query(settings="tick := 100", columns=UNSCALED))
    assert fetch_value(con, "SELECT center FROM clustream_horizon('s', k := 1)") == pytest.approx(points.mean(0))
