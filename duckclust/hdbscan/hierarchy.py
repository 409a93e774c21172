"""scikit-learn's HDBSCAN, and the test of whether its clusters are more than chance."""

import math
from typing import NamedTuple

import numpy as np
lazy from sklearn.cluster import HDBSCAN

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled

MAX_PROBES = 32  # Members of a cluster whose neighbors are counted; their median is then stable.
MAX_TESTED_CLUSTERS = 50  # The largest ones. Two of them must pass, so more would only add false positives.
# In standard deviations of a log count. Samples of one group rarely reach these; on a line, any gap splits them.
MIN_EVIDENCE, MIN_EVIDENCE_ON_A_LINE = 1.9, 2.8
# A sparse cluster counts beside a dense one if it is this large, which a chance clump in the dense one's tail is not.
MIN_LARGE_NEIGHBORHOODS, MIN_LARGE_FRACTION = 3, 0.15
MIN_GAP_RATIO = 4.0  # Over a cluster's median reachability. So wide a gap needs no count, which a tiny cluster lacks.
# Over the median, in a lone cluster. These keep nearly all of a normal sample, whose tails are sparsest on a line.
MAX_REACHABILITY_RATIO, MAX_REACHABILITY_RATIO_ON_A_LINE = 10.0, 100.0


class DensityClusters(NamedTuple):
    points: Array  # Scaled.
    labels: Array  # From 1, with 0 for noise.
    reachabilities: Array  # The mutual reachability distance at which each point joins another.
    max_distances: Array  # For each cluster, the distance at which it merges with another.

    def select(self, numbers: Array) -> DensityClusters:
        """Renumbers the clusters `numbers` from 1. The others become noise."""
        new_numbers = np.zeros(len(self.max_distances) + 1, np.int64)
        new_numbers[numbers] = np.arange(1, len(numbers) + 1)
        return self._replace(labels=new_numbers[self.labels], max_distances=self.max_distances[numbers - 1])


def find_density_clusters(points: Array, min_cluster_size: int, min_samples: int) -> DensityClusters:
    """Returns the library's clusters, or one cluster if there are no groups. The result's points are distinct."""
    distinct, first_indices, counts = np.unique(points, axis=0, return_index=True, return_counts=True)
    if len(distinct) == 1:
        return DensityClusters(distinct, np.ones(1, np.int64), np.zeros(1), np.zeros(1))
    estimator = HDBSCAN(min_cluster_size=min_cluster_size, min_samples=min_samples, copy=False).fit(points)
    raise_if_cancelled()
    # The library's public attributes have no distances.
    labels, merges = estimator.labels_ + 1, estimator._single_linkage_tree_
    reachabilities, max_distances = _measure_merges(merges, labels)
    clusters = DensityClusters(distinct, labels[first_indices], reachabilities[first_indices], max_distances)
    return clusters if _has_groups(clusters, counts, min_samples) else _merge_into_one_cluster(clusters)


def _measure_merges(merges: Array, labels: Array) -> tuple[Array, Array]:
    """Returns the distance at which each point first merges, and at which each cluster merges with outside points."""
    node_labels, node_distances = labels.tolist(), np.zeros(2 * len(labels))
    max_distances = np.zeros(labels.max() + 1)
    for left, right, distance in merges[["left_node", "right_node", "value"]].tolist():
        node_distances[left] = node_distances[right] = distance
        is_pure = node_labels[left] == node_labels[right]
        if not is_pure:
            max_distances[node_labels[left]] = max_distances[node_labels[right]] = distance
        node_labels.append(node_labels[left] if is_pure else 0)
    return node_distances[: len(labels)], max_distances[1:]


def _has_groups(clusters: DensityClusters, counts: Array, min_samples: int) -> bool:
    """The library splits even uniform data, so its clusters must be denser than the valleys that bound them."""
    sizes = np.bincount(clusters.labels, counts, len(clusters.max_distances) + 1)[1:]
    tested = np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes), MAX_TESTED_CLUSTERS)]
    if len(tested) < 2:
        return False
    evidence, has_gap = np.empty(len(tested)), np.empty(len(tested), bool)
    for position, index in enumerate(tested):
        is_member, radius = clusters.labels == index + 1, clusters.max_distances[index]
        evidence[position] = _compute_evidence(clusters.points[is_member], counts[is_member], radius, min_samples)
        has_gap[position] = radius > MIN_GAP_RATIO * np.median(clusters.reachabilities[is_member])
    is_dense = evidence > (MIN_EVIDENCE_ON_A_LINE if _is_on_a_line(clusters) else MIN_EVIDENCE)
    is_large = sizes[tested] >= max(MIN_LARGE_NEIGHBORHOODS * min_samples, MIN_LARGE_FRACTION * counts.sum())
    return bool(has_gap.mean() >= 0.5 or (is_dense.any() and (is_dense | is_large).sum() >= 2))


def _is_on_a_line(clusters: DensityClusters) -> bool:
    """True if the points are much nearer to one straight line than to their neighbors."""
    offsets = clusters.points - clusters.points.mean(0)
    squares = (offsets**2).sum(1)
    projections = (offsets * (offsets[squares.argmax()] / (math.sqrt(squares.max()) or 1.0))).sum(1)
    return bool(np.median(squares - projections**2) <= (np.median(clusters.reachabilities) / 2) ** 2)


def _compute_evidence(members: Array, counts: Array, radius: float, min_samples: int) -> float:
    """Compares the points within `radius` of a typical member with the `min_samples` that the valley has at most.

    Counts at one radius need no estimate of the data's dimension. Duplicates are not independent, so they add nothing.
    """
    probes = members[:: -(-len(members) // MAX_PROBES)]
    neighbor_count = np.median([counts[((members - probe) ** 2).sum(1) <= radius**2].sum() for probe in probes])
    return math.log(neighbor_count / min_samples) * math.sqrt(min_samples / counts.mean())


def _merge_into_one_cluster(clusters: DensityClusters) -> DensityClusters:
    reachabilities = clusters.reachabilities
    ratio = MAX_REACHABILITY_RATIO_ON_A_LINE if _is_on_a_line(clusters) else MAX_REACHABILITY_RATIO
    max_distance = ratio * np.median(reachabilities[reachabilities > 0]) if reachabilities.any() else 0.0
    labels = (reachabilities <= max_distance).astype(np.int64)
    return clusters._replace(labels=labels, max_distances=np.array([max_distance]))
