"""Agreement between two labelings, computed from the non-empty cells of their contingency table."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array


class Contingency(NamedTuple):
    first_labels: Array  # Each cell's zero-based label in the first labeling.
    second_labels: Array
    counts: Array

    @classmethod
    def from_cells(cls, first_labels: Array, second_labels: Array, counts: Array) -> Contingency:
        first, second = (np.unique(labels, return_inverse=True)[1] for labels in (first_labels, second_labels))
        return cls(first, second, counts)

    @classmethod
    def from_labels(cls, first_labels: Array, second_labels: Array) -> Contingency:
        """Labels are integers from 0."""
        radix = second_labels.max(initial=0) + 1
        cells, counts = np.unique(first_labels * radix + second_labels, return_counts=True)
        return cls.from_cells(*np.divmod(cells, radix), counts)

    def compute_group_sizes(self) -> tuple[Array, Array, Array, Array]:
        """Returns the group sizes by both labels, by the first, by the second, and the total."""
        return (
            self.counts,
            np.bincount(self.first_labels, self.counts),
            np.bincount(self.second_labels, self.counts),
            self.counts.sum(keepdims=True),
        )


def _count_pairs(sizes: Array) -> int:
    return sum(size * (size - 1) // 2 for size in sizes.astype(np.int64).tolist())  # Python's integers do not overflow.


def _compute_entropy(sizes: Array) -> float:
    fractions = sizes / sizes.sum()
    return float(-(fractions * np.log(fractions)).sum())


def compute_rand_index(table: Contingency) -> float:
    joint_pairs, first_pairs, second_pairs, all_pairs = map(_count_pairs, table.compute_group_sizes())
    return (all_pairs + 2 * joint_pairs - first_pairs - second_pairs) / all_pairs if all_pairs else 1.0


def compute_adjusted_rand_index(table: Contingency) -> float:
    joint_pairs, first_pairs, second_pairs, all_pairs = map(_count_pairs, table.compute_group_sizes())
    denominator = (first_pairs + second_pairs) * all_pairs - 2 * first_pairs * second_pairs
    return 2 * (joint_pairs * all_pairs - first_pairs * second_pairs) / denominator if denominator else 1.0


def compute_nmi(table: Contingency) -> float:
    """Returns the mutual information divided by the mean of the two entropies."""
    joint, first, second, _ = map(_compute_entropy, table.compute_group_sizes())
    return min(max(2 - 2 * joint / (first + second), 0.0), 1.0) if first + second else 1.0


def compute_purity(table: Contingency) -> float:
    """Returns the fraction of rows that have their cluster's most frequent true label, the first labeling."""
    majority_counts = np.zeros(table.second_labels.max() + 1)
    np.maximum.at(majority_counts, table.second_labels, table.counts)
    return float(majority_counts.sum() / table.counts.sum())


MEASURES = {
    "rand_index": compute_rand_index,
    "adjusted_rand_index": compute_adjusted_rand_index,
    "nmi": compute_nmi,
    "purity": compute_purity,
}
