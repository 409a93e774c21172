"""A code for "unknown" takes no cluster and moves no center, in every family that has updates."""

import numpy as np
import pytest

from tests.streams.helpers import store_query
from tests.support import create_table, fetch_rows, fetch_value

FITS = {
    "stream": "stream_fit('b', ['x', 'y', 'z'], k := 3{})",
    "clustream": "clustream_fit('b', 'ts', ['x', 'y', 'z']{})",
    "fuzzy": "fuzzy_fit('b', ['x', 'y', 'z'], k := 3{})",
}
CENTERS = np.array([[20, 5, 0], [30, 25, -10], [40, 15, 10]])


def create_points(con, points):
    create_table(con, "t", {"ts": np.arange(len(points)), **dict(zip("xyz", points.T.copy(), strict=True))})


def draw_groups(row_count):
    return CENTERS[np.arange(row_count) % 3] + np.random.default_rng(0).normal(size=(row_count, 3))


def fetch_centers(con, family, boundaries, arguments=""):
    """Fits the batches between `boundaries`, and returns the sorted centers. The model is `m`."""
    for start, stop in zip([0, *boundaries], boundaries, strict=False):
        call = f"{family}_update('b', 's')" if start else FITS[family].format(arguments)
        store_query(con, f"WITH b AS (FROM t WHERE ts >= {start} AND ts < {stop}) FROM {call}")
    store_query(con, "FROM clustream_horizon('s', k := 3)" if family == "clustream" else "FROM s", "m")
    assert fetch_value(con, "SELECT sum(n) FROM m") == boundaries[-1]
    return np.array(fetch_value(con, "SELECT list(center ORDER BY center) FROM m"))


@pytest.mark.parametrize("family", FITS)
@pytest.mark.parametrize(
    ("first_row", "boundaries"), [(0, [3000]), (0, [12, 3000]), (900, [900, 3000]), (90, [90, 95, 100, 105, 110])]
)
def test_frequent_codes_are_imputed(con, family, first_row, boundaries):
    points = draw_groups(3000)
    is_code = (np.random.default_rng(1).random((3000, 3)) < [0.25, 0.1, 0]) & (np.arange(3000) >= first_row)[:, None]
    create_points(con, np.where(is_code, [-9999, 999.9, 0], points))
    assert fetch_centers(con, family, boundaries) == pytest.approx(CENTERS, abs=0.6)
    assert "-9999 is imputed" in dict(fetch_rows(con, "SELECT column_name, reason FROM cluster_columns('m')"))["x"]


@pytest.mark.parametrize("family", FITS)
def test_level_of_99_is_a_value(con, family):
    points = draw_groups(900)
    points[:, 0] = np.where(np.arange(900) % 3 == 2, 99, np.arange(900) % 3 * 4 + np.arange(900) % 4)
    create_points(con, points)
    assert fetch_centers(con, family, [300, 303, 900])[2, 0] == pytest.approx(99, abs=0.1)


@pytest.mark.parametrize("family", FITS)
def test_explicit_scale_keeps_the_code(con, family):
    points = draw_groups(900)
    points[::4, 0] = -9999
    create_points(con, points)
    assert fetch_centers(con, family, [300, 900], ", scale := 'none'")[0, 0] == pytest.approx(-9999, abs=1)
