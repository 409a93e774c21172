import itertools
from statistics import NormalDist

import numpy as np
import pytest
from scipy.cluster.hierarchy import fcluster, ward

from duckclust.streams.lsearch import run_lsearch
from duckclust.streams.micro_clusters import MicroClusters, assign_points, compute_relevance_stamp
from duckclust.streams.time_frames import TimeFrame
from duckclust.streams.ward_reduction import find_ward_roots


def assign_points_reference(points, q, stale_age):
    """Returns each point's micro-cluster id, by the paper's online step on explicit lists of member rows."""
    members, assigned_ids, new_ids = {}, [], itertools.count(1)

    def compute_stamp(rows):
        return np.mean(rows) + (NormalDist().inv_cdf(1 - 50 / len(rows)) * np.std(rows) if len(rows) >= 200 else 0)

    def compute_distance(a, b):
        return np.linalg.norm(centers[a] - centers[b])

    for now, point in enumerate(points):
        centers = {cluster_id: points[rows].mean(0) for cluster_id, rows in members.items()}
        nearest_id = min(centers, key=lambda cluster_id: np.linalg.norm(point - centers[cluster_id]), default=None)
        if len(members) == q:
            radius = np.sqrt(points[members[nearest_id]].var(0).sum())
            if np.linalg.norm(point - centers[nearest_id]) > (
                2 * radius or min(compute_distance(nearest_id, c) for c in centers if c != nearest_id)
            ):
                nearest_id, oldest = None, min(members, key=lambda cluster_id: compute_stamp(members[cluster_id]))
                if compute_stamp(members[oldest]) < now - stale_age:
                    del members[oldest]
                else:
                    pair = min(itertools.combinations(members, 2), key=lambda pair: compute_distance(*pair))
                    target, source = sorted(pair, key=lambda cluster_id: (-len(members[cluster_id]), cluster_id))
                    members[target] += members.pop(source)
        else:
            nearest_id = None
        assigned_ids.append(nearest_id or next(new_ids))
        members.setdefault(assigned_ids[-1], []).append(now)
    return assigned_ids


@pytest.mark.parametrize(("width", "q", "stale_age"), [(1, 4, 50.0), (2, 9, 60.5), (7, 6, 1e9), (5, 12, 150.0)])
def test_assign_points_matches_reference_across_batches(width, q, stale_age):
    rng = np.random.default_rng(width)
    bursts = np.repeat(rng.normal(size=(50, width)) * 3, 10, axis=0)
    points = bursts + rng.normal(size=bursts.shape) * rng.choice([0.05, 1], (500, 1))
    clusters, assigned_ids, next_id = MicroClusters.create_empty(q, width), np.empty(500, np.int64), 1
    for start, stop in itertools.pairwise([0, 2, 170, 171, 500]):
        rows = points[start:stop]
        next_id = assign_points(clusters, rows, np.ones(len(rows)), start, next_id, stale_age, assigned_ids[start:stop])
    assert assigned_ids.tolist() == assign_points_reference(points, q, stale_age)


def test_outlier_causes_closest_pair_to_merge():
    clusters, assigned_ids = (
        MicroClusters.from_matrix(np.array([[1, 2, 2, 0, 0, 1], [2, 2, 2, 0, 0, 11.0]]), 2),
        np.empty(2, np.int64),
    )
    assign_points(clusters, np.array([[2.5], [30]]), np.ones(2), 4, 3, 1e9, assigned_ids)
    assert assigned_ids.tolist() == [1, 3]
    assert clusters.to_matrix()[:, [0, 1, 5]] == pytest.approx(np.array([[1, 5, 5.3], [3, 1, 30]]))


def test_ward_reduction_is_close_to_exact_ward():
    def compute_ssq(points, labels):
        return sum(points[labels == label].var(0).sum() * (labels == label).sum() for label in np.unique(labels))

    ratios = []
    for rng in map(np.random.default_rng, range(5)):
        points = rng.normal(size=(2000, 4)) + 6 * rng.normal(size=(10, 4))[np.sort(rng.integers(10, size=2000))]
        roots = find_ward_roots(np.ones(2000), points, 40)
        assert len(np.unique(roots)) == 40
        ratios.append(compute_ssq(points, roots) / compute_ssq(points, fcluster(ward(points), 40, "maxclust")))
    assert np.mean(ratios) < 1.12


def test_relevance_stamp_uses_upper_quantile():
    times = np.arange(1, 1001)
    assert compute_relevance_stamp(1000.0, times.mean(), times.var() * 1000) == pytest.approx(975.3, abs=0.2)


def test_pyramidal_frame_matches_paper_example():
    assert TimeFrame("pyramidal", 2, 2, 0).get_snapshot_ticks(55).tolist() == [
        0,
        16,
        24,
        32,
        36,
        40,
        44,
        46,
        48,
        *range(50, 56),
    ]


def test_progressive_frame_matches_textbook_example():
    expected = [0, 69, 67, 65, 70, 66, 62, 68, 60, 52, 56, 40, 24, 48, 16, 64, 32]
    assert TimeFrame("progressive", 2, 1, 0).get_snapshot_ticks(70).tolist() == sorted(expected)


@pytest.mark.parametrize(
    "frame", [TimeFrame("pyramidal", 2, 3, 0), TimeFrame("pyramidal", 3, 1, 20), TimeFrame("progressive", 3, 2, 5)]
)
def test_periods_never_split_and_satisfy_error_bound(frame):
    for now in range(-50, 400):
        ticks = np.arange(-200, now)
        period_keys, next_keys = frame.floor_to_snapshots(ticks, now), frame.floor_to_snapshots(ticks, now + 1)
        assert not (np.diff(next_keys) > 0)[np.diff(period_keys) == 0].any()
        assert (now - period_keys <= (1 + frame.max_relative_error) * (now - ticks)).all()


@pytest.mark.parametrize("is_squared", [True, False])
def test_lsearch_cost_is_close_to_exhaustive_search(is_squared):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        points, weights = rng.normal(size=(14, 2)), rng.integers(1, 9, 14).astype(float)
        costs = weights * np.linalg.norm(points[:, None] - points, axis=2) ** (1 + is_squared)
        optimal_cost = min(costs[list(centers)].min(0).sum() for centers in itertools.combinations(range(14), 3))
        solution = run_lsearch(points, weights, range(3, 4), 14, is_squared, 0.001, rng)
        assert len(solution.center_indices) == 3
        assert solution.cost == pytest.approx(costs[solution.center_indices].min(0).sum())
        assert solution.cost <= 1.25 * optimal_cost
