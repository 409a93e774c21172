import numpy as np
import pytest

from duckclust.hdbscan.kd_tree import LEAF_SIZE, MAX_DEPTH, build_kd_tree, find_nearest_point


@pytest.mark.parametrize("point_count", [1, 32, 33, 65, 1000])
@pytest.mark.parametrize("width", [1, 3, 12])
def test_nearest_point_equals_brute_force(point_count, width):
    random = np.random.default_rng(point_count)
    points, queries = random.normal(size=(point_count, width)).round(1), 2 * random.normal(size=(100, width))
    queries[random.random(queries.shape) < 0.2] = np.nan
    tree, scratch = build_kd_tree(points), (np.empty(MAX_DEPTH, np.int64), np.empty(MAX_DEPTH), np.empty(LEAF_SIZE))
    for query in queries:
        index, square = find_nearest_point(tree, query, *scratch)
        expected = np.nansum((points - query) ** 2, axis=1)
        assert [square, expected[index]] == pytest.approx([expected.min()] * 2)
