"""The median splits, against sorting."""

import numpy as np
import pytest

from duckclust.subspace.search.kd_partition import partition_by_median, split_at_median

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "values",
    [RANDOM.normal(size=1000), RANDOM.integers(3, size=1000), np.zeros(65), np.arange(5000), -np.arange(129) + 1e15],
)
def test_split_separates_the_lowest_values_of_the_widest_dimension(values):
    points = np.column_stack([values / 1024, values]).astype(float)
    left, right = split_at_median(points, np.arange(len(points)))
    assert len(left) % 64 == 0 and abs(len(left) - len(right)) <= 64
    assert sorted([*left, *right]) == [*range(len(points))]
    assert sorted(values[left]) == sorted(values)[: len(left)]


def test_leaves_of_one_dimension_are_sorted():
    points = RANDOM.permutation(10_000).astype(np.float32)[:, None]
    cells = partition_by_median(points, np.zeros(len(points), int))
    assert [len(cell) for cell in cells] == [2496, 2496, 2496, 2512]
    assert (points[np.concatenate(cells), 0] // 64 == np.arange(len(points)) // 64).all()
