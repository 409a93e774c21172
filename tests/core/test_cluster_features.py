import itertools

import numpy as np
import pytest

from duckclust.core.cluster_features import ClusterFeatures, merge_by_ward_cost


def compute_feature(points):
    return ClusterFeatures.from_groups(points, np.zeros(len(points), np.int64), 1)


def assert_feature_matches(features, row, points):
    assert features.n[row] == len(points)
    assert features.mean[row] == pytest.approx(points.mean(0))
    assert features.scatter[row] == pytest.approx(points.var(0) * len(points))


def test_sums_and_differences_match_the_statistics_of_their_rows():
    points = np.random.default_rng(0).normal(size=(60, 3))
    groups = np.arange(60) % 6
    pairs = ClusterFeatures.from_groups(points, groups, 6).sum_by_group(np.arange(6) // 2, 3)
    for pair in range(3):
        assert_feature_matches(pairs, pair, points[groups // 2 == pair])
    assert_feature_matches(compute_feature(points[:20]).add(compute_feature(points[20:])), 0, points)
    assert_feature_matches(compute_feature(points).subtract(compute_feature(points[:20])), 0, points[20:])


def test_large_offset_causes_no_cancellation():
    assert compute_feature(1e9 + np.arange(3.0)[:, None]).scatter.item() == 2


@pytest.mark.parametrize("group_count", [1, 4, 24, 30])
def test_ward_merging_matches_brute_force(group_count):
    random = np.random.default_rng(group_count)
    n, mean = random.integers(1, 50, 25).astype(float), random.normal(size=(25, 5))

    def compute_ssq(indices):
        return n[indices] @ ((mean[indices] - np.average(mean[indices], 0, n[indices])) ** 2).sum(1)

    def compute_merge_cost(pair):
        return compute_ssq(pair[0] + pair[1]) - compute_ssq(pair[0]) - compute_ssq(pair[1])

    groups = [[row] for row in range(25)]
    while len(groups) > group_count:
        a, b = min(itertools.combinations(groups, 2), key=compute_merge_cost)
        groups = [group for group in groups if group not in (a, b)] + [sorted(a + b)]
    representatives, labels = merge_by_ward_cost(n, mean, group_count)
    assert sorted(np.flatnonzero(labels == group).tolist() for group in range(len(representatives))) == sorted(groups)
