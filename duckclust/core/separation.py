"""Tests whether clusters are separate groups, or parts of one mode that k-means has divided."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.evidence_sample import EvidenceSample
from duckclust.core.lloyd import compute_group_means, compute_group_sums, find_nearest_centers
from duckclust.core.modality import compute_valley_evidence

# Evidence is a log-likelihood ratio. Data of one mode reaches either bound in about one fit of a hundred.
MIN_VALLEY_EVIDENCE = 5.0
MIN_GAP_EVIDENCE = 7.5
VALLEY_BIN_COUNT = 16  # Over twice the distance between the centers. Finer bins would need more evidence.
MIN_GROUP_FRACTION = 0.005  # Fewer rows are outliers, as in the encoder.
MIN_GROUP_COUNT = 5  # The same for a small table, unless they are a tenth of it.
PULL_FACTOR = 1.3  # Over 1, because a point also attracts similar points to its cluster.
MAX_DISCRIMINANT_COLUMNS = 32  # The discriminant takes time in proportion to the square.
MIN_ROWS_PER_COLUMN = 5  # With fewer rows, the discriminant is mostly noise.
RIDGE_FRACTION = 0.01  # Of the mean variance, so that the discriminant ignores nearly constant directions.
MULTIPLE_TEST_PENALTY = 1.5  # Times the log of the number of boundaries. Over 1, because k-means seeks out gaps.


class Groups(NamedTuple):
    centers: Array
    sizes: Array
    row_sizes: Array  # The size of each row's group; infinite for an outlier.

    @classmethod
    def from_labels(cls, sample: EvidenceSample, labels: Array) -> Groups:
        sums, sizes = compute_group_sums(sample.points, sample.weights, labels, labels.max() + 1)
        return cls(sums / sizes[:, None], sizes, sizes[labels])


def get_min_group_count(total_count: float) -> float:
    return max(MIN_GROUP_FRACTION * total_count, min(MIN_GROUP_COUNT, total_count / 10), 2) - 0.5


def project_pair(first: EvidenceSample, second: EvidenceSample) -> tuple[Array, Array]:
    """Returns the positions of two clusters' points on the line from the first center, at 0, to the second, at 1.

    Each point's own pull on its center is removed, because in many dimensions that alone separates any two sets.
    """
    totals = first.weights.sum(), second.weights.sum()
    centers = [np.einsum("i,ij->j", side.weights, side.points) / side.weights.sum() for side in (first, second)]
    axis = centers[1] - centers[0]
    square, positions = max(float((axis * axis).sum()), 1e-300), []
    for index, side in enumerate((first, second)):
        residuals, weights = side.points - centers[index], side.weights
        leverage = weights / np.maximum(totals[index] - weights, weights) + weights / (totals[1 - index] + weights)
        pull = (0.5 - index) * leverage * np.einsum("ij,ij->i", residuals, residuals) * PULL_FACTOR
        positions.append(index + (np.einsum("ij,j->i", residuals, axis) + pull) / square)
    return positions[0], positions[1]


def compute_gap_evidence(positions: Array, count: float, gap: float) -> float:
    """Returns the evidence that a cluster of `count` observations would have had one in an adjacent empty interval."""
    return (count - 1) * float(np.log1p(gap / max(np.ptp(positions), 1e-6))) if gap > 0 else 0.0


def _is_pair_separated(first: EvidenceSample, second: EvidenceSample, total_count: float, k: int) -> bool:
    low, high = project_pair(first, second)
    gap, penalty = high.min() - low.max(), MULTIPLE_TEST_PENALTY * np.log(k - 1)
    evidence = min(
        compute_gap_evidence(low, first.counts.sum(), gap), compute_gap_evidence(high, second.counts.sum(), gap)
    )
    if evidence > min(MIN_GAP_EVIDENCE, 1 + total_count / 5) + penalty:  # A few rows have few gaps to choose from.
        return True
    counts, width = np.append(first.counts, second.counts), first.points.shape[1]

    def has_valley(positions: Array) -> bool:
        is_near = np.abs(positions - 0.5) < 1
        evidence = compute_valley_evidence(positions[is_near], counts[is_near], VALLEY_BIN_COUNT)
        return evidence > MIN_VALLEY_EVIDENCE + penalty

    has_discriminant = 1 < width <= min(MAX_DISCRIMINANT_COLUMNS, len(counts) / MIN_ROWS_PER_COLUMN)
    return has_valley(np.append(low, high)) or (
        has_discriminant and has_valley(_project_on_discriminant(first, second))
    )


def _project_on_discriminant(first: EvidenceSample, second: EvidenceSample) -> Array:
    """Like `project_pair` along Fisher's discriminant, which separates elongated groups: a leave-one-out regression."""
    points, targets = (
        np.vstack([first.points, second.points]),
        np.repeat([0, 1], [len(first.points), len(second.points)]),
    )
    residuals = points - points.mean(0)
    scatter = np.einsum("ij,ik->jk", residuals, residuals)
    ridge = RIDGE_FRACTION * np.trace(scatter) / len(scatter) + 1e-300
    solved = np.einsum("ij,jk->ik", residuals, np.linalg.inv(scatter + ridge * np.eye(len(scatter))))
    leverage, deviations = np.einsum("ij,ij->i", solved, residuals), targets - targets.mean()
    fitted = np.einsum("ij,j->i", solved, np.einsum("i,ij->j", deviations, residuals))
    positions = (fitted - leverage * deviations) / (1 - leverage)
    start, end = np.bincount(targets, positions) / np.bincount(targets)
    return (positions - start) / max(end - start, 1e-100)


def _find_adjacent_pairs(points: Array, labels: Array, centers: Array) -> list[tuple[int, int]]:
    """Returns a minimum spanning tree of the centers, then the other pairs that are some point's nearest two."""
    pairs, squares, parents = [], np.full(len(centers), np.inf), np.zeros(len(centers), np.int64)
    is_joined, newest = np.zeros(len(centers), bool), 0
    for _ in range(len(centers) - 1):
        is_joined[newest], new_squares = True, ((centers - centers[newest]) ** 2).sum(1)
        parents[new_squares < squares], squares = newest, np.minimum(squares, new_squares)
        newest = int(np.where(is_joined, np.inf, squares).argmin())
        pairs.append((min(newest, int(parents[newest])), max(newest, int(parents[newest]))))
    neighbors = find_nearest_centers(points, centers, excluded=labels)[0]
    codes = np.unique(np.minimum(labels, neighbors) * len(centers) + np.maximum(labels, neighbors))
    return list(dict.fromkeys([*pairs, *(divmod(code, len(centers)) for code in codes.tolist())]))


def find_separate_groups(sample: EvidenceSample, labels: Array) -> Groups:
    """Joins all adjacent clusters that have no sparser region between them. Clusters of outliers are left out."""
    total_count = sample.counts.sum()
    is_large = np.bincount(labels, sample.counts) >= get_min_group_count(total_count)
    if (k := int(is_large.sum())) < 2:
        return Groups.from_labels(sample, np.zeros(len(labels), np.int64))
    centers = compute_group_means(sample.points, sample.weights, labels, len(is_large))[is_large]
    nearest, squares = find_nearest_centers(sample.points, centers)
    # Leaving out a small cluster that lies between others would create a gap.
    is_used = is_large[labels] | (squares < (np.ptp(centers, axis=0) ** 2).sum() / 4)
    sample, labels = (
        sample.take(is_used),
        np.where(is_large[labels], (np.cumsum(is_large) - 1)[labels], nearest)[is_used],
    )
    clusters, roots = [sample.take(np.flatnonzero(labels == label)) for label in range(k)], np.arange(k)
    for a, b in _find_adjacent_pairs(sample.points, labels, centers):
        if roots[a] != roots[b] and not _is_pair_separated(clusters[a], clusters[b], total_count, k):
            roots[roots == roots[b]] = roots[a]
    groups, row_sizes = (
        Groups.from_labels(sample, np.unique(roots, return_inverse=True)[1][labels]),
        np.full(len(is_used), np.inf),
    )
    row_sizes[is_used] = groups.row_sizes
    return groups._replace(row_sizes=row_sizes)
