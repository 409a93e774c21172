"""ROCK (Guha, Rastogi and Shim, 1999): merges the clusters whose rows have the most common neighbors (links).

Each distinct row is one node. Its multiplicity is the number of times that it occurs.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from duckclust.categorical.encoding import draw_weighted_permutation
from duckclust.categorical.incomplete_rows import restrict_to_present_columns
from duckclust.categorical.jaccard import JaccardIndex
from duckclust.categorical.overlaps import count_overlaps
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.jit import kernel, reduction_kernel
from duckclust.core.parallel import split_range
from duckclust.core.progress import track_progress
from duckclust.core.ragged import Ragged

MAX_LINK_NODES = 3000  # The link matrix is dense float64: 72 MB at this size.
SUBSAMPLE_MARGIN = 0.97  # Aims below MAX_LINK_NODES, so that sampling noise rarely forces another subsample.
MERGES_PER_CALL = 100  # Cancellation is checked between kernel calls.
MODULARITY_RESOLUTION = 0.5  # For choosing k. At 1, modularity splits uniformly dense clusters.
THETA_SAMPLE_ROWS = 300  # Estimating theta is quadratic in this, and needs only two decimals.
NEIGHBOR_DIVISOR = 20  # The default theta gives a row 1/20 of the rows as neighbors. More would join clusters.
THETA_QUANTILE = 0.2  # The fraction of rows that may have fewer neighbors, so that outliers do not lower theta.
MIN_THETA_PERCENT, MAX_THETA_PERCENT = 5, 95  # At 0 all rows are neighbors, and at 1 only duplicates are.
DOMINANT_FRACTION = 0.99  # A cluster with more of the clustered rows means that theta separated nothing.
THETA_INCREMENTS = (0.1, 0.2)  # Each costs another fit, and a higher theta makes more outliers.
THETA_FACTORS = (0.75, 0.5, 0.3)  # Each costs another fit. Short sets have few distinct similarities, far apart.
MIN_COVERED_FRACTION = 0.8  # With fewer rows in the k largest clusters, theta has fragmented the groups.
MIN_CORE_FRACTION = 0.9  # If the k largest clusters hold this many rows, the others are their fringe.


def compute_size_exponent(theta: float) -> float:
    """Returns the paper's f(theta): a row in a cluster of n rows is assumed to have n^f neighbors in it."""
    return (1 - theta) / (1 + theta)


def estimate_theta(sets: Ragged, multiplicities: Array, code_count: int, seed: int) -> float:
    """Returns a similarity threshold at which most rows have 1 / NEIGHBOR_DIVISOR of the others as neighbors."""
    indices = draw_weighted_permutation(multiplicities, seed)[:THETA_SAMPLE_ROWS]
    row_weight = multiplicities.sum() / THETA_SAMPLE_ROWS if sets.row_count > THETA_SAMPLE_ROWS else 1
    sample, weights = sets.take(indices), np.maximum(multiplicities[indices], row_weight)
    similarities = np.vstack(JaccardIndex(sample, code_count).map_similarity_blocks(sample, lambda _, block: block))
    theta = _find_neighbor_threshold(similarities, weights, row_weight)
    if theta == 1:  # Duplicates alone are enough neighbors, and would make each distinct row a cluster.
        np.fill_diagonal(similarities, 0)
        theta = _find_neighbor_threshold(similarities, weights, 0)
    percent = int(100 * theta + 1e-4)  # The offset absorbs float32 rounding.
    return min(max(percent, MIN_THETA_PERCENT), MAX_THETA_PERCENT) / 100


def _find_neighbor_threshold(similarities: Array, weights: Array, own_weight: float) -> float:
    order = np.argsort(-similarities, kind="stable")
    ranks = (np.cumsum(weights[order], 1) - own_weight >= weights.sum() / NEIGHBOR_DIVISOR).argmax(1)
    thresholds = np.take_along_axis(similarities, order, 1)[np.arange(len(weights)), ranks]
    return float(np.quantile(thresholds, THETA_QUANTILE, weights=weights, method="inverted_cdf"))


def search_theta(
    fit_clusters: Callable[[float], list[Array]], multiplicities: Array, initial_theta: float, k: int | None
) -> tuple[float, list[Array]]:
    """Returns a theta and its clusters.

    That is `initial_theta`, a higher one that splits a dominant cluster, or a lower one that joins fragments into `k`.
    """

    def get_sorted_sizes(clusters: list[Array]) -> list[float]:
        return [*sorted((multiplicities[nodes].sum() for nodes in clusters), reverse=True), 0, 0]

    initial_clusters, row_count = fit_clusters(initial_theta), multiplicities.sum()
    sizes = get_sorted_sizes(initial_clusters)
    if sizes[0] > DOMINANT_FRACTION * sum(sizes):
        for theta in (round(initial_theta + step, 2) for step in THETA_INCREMENTS if initial_theta + step < 0.99):
            sizes = get_sorted_sizes(clusters := fit_clusters(theta))
            # Rejects a theta that only splits off a small cluster, or that makes most rows outliers.
            if sizes[1] >= row_count / 10 and sum(sizes) >= row_count / 2:
                return theta, clusters
    elif k and sum(sizes[:k]) < MIN_COVERED_FRACTION * sum(sizes):
        for theta in (round(initial_theta * factor, 2) for factor in THETA_FACTORS):
            sizes = get_sorted_sizes(clusters := fit_clusters(theta))
            if sizes[0] > DOMINANT_FRACTION * sum(sizes):
                break
            if sum(sizes[:k]) >= MIN_COVERED_FRACTION * sum(sizes):
                return theta, clusters
    return initial_theta, initial_clusters


class NeighborGraph:
    """A bit-packed adjacency matrix. A node with a multiplicity above 1 is its own neighbor."""

    def __init__(self, sets: Ragged, multiplicities: Array, code_count: int, theta: float) -> None:
        self.multiplicities = multiplicities
        index = JaccardIndex(sets, code_count)
        self.bits = np.vstack(
            index.map_similarity_blocks(sets, lambda _, block: np.packbits(block >= np.float32(theta), 1))
        )
        nodes = np.arange(sets.row_count)
        diagonal_bits = (128 >> nodes % 8).astype(np.uint8)
        self.bits[nodes, nodes // 8] &= ~diagonal_bits
        self.bits[nodes, nodes // 8] |= diagonal_bits * (multiplicities > 1)

    def find_neighbors(self, nodes: Array) -> Array:
        """Returns a mask of the nodes that are adjacent to any of `nodes`."""
        return np.unpackbits(np.bitwise_or.reduce(self.bits[nodes]), count=len(self.multiplicities)).view(bool)

    def iterate_components(self) -> Iterator[Array]:
        """Yields the connected components of the link graph, omitting nodes without neighbors."""
        is_unvisited, is_unexpanded = self.bits.max(1) > 0, np.ones(len(self.multiplicities), bool)
        while is_unvisited.any():
            frontiers = [np.argmax(is_unvisited, keepdims=True)]
            while len(frontiers[-1]):
                raise_if_cancelled()
                is_unvisited[frontiers[-1]] = False
                neighbors = np.flatnonzero(self.find_neighbors(frontiers[-1]) & is_unexpanded)
                is_unexpanded[neighbors] = False
                frontiers.append(np.flatnonzero(self.find_neighbors(neighbors) & is_unvisited))
            yield np.sort(np.concatenate(frontiers))

    def count_links(self, nodes: Array) -> Array:
        """Returns, for each pair of `nodes`, the common neighbors summed over all pairs of their rows."""
        adjacency = np.unpackbits(self.bits[nodes], 1, len(self.multiplicities))
        multiplicities, links = self.multiplicities[nodes], count_overlaps(adjacency, self.multiplicities)
        if (is_repeated := (multiplicities > 1).astype(np.uint8)).any():
            links -= adjacency[:, nodes] * (is_repeated + is_repeated[:, None])  # A row is not its own neighbor.
            links *= multiplicities
            links *= multiplicities[:, None]
        return links


class Dendrogram(NamedTuple):
    """At step i, node absorbed[i] is merged into node targets[i]."""

    targets: Array
    absorbed: Array
    goodness: Array
    links: Array


@kernel
def _update_best_partners(
    links: Array, sizes: Array, powers: Array, exponent: float, node: int, best_goodness: Array, partners: Array
) -> None:
    """Finds the best merge partner of `node`, and makes `node` the partner of each node that it improves."""
    best_goodness[node] = 0.0
    for other in range(len(sizes)):
        if links[node, other] > 0 and other != node and sizes[other] > 0:
            goodness = links[node, other] / ((sizes[node] + sizes[other]) ** exponent - (powers[node] + powers[other]))
            if goodness > best_goodness[node]:
                best_goodness[node], partners[node] = goodness, other
            if goodness > best_goodness[other]:
                best_goodness[other], partners[other] = goodness, node


@kernel
def _merge_best_pairs(
    links: Array, sizes: Array, powers: Array, exponent: float, best_goodness: Array, partners: Array, out: Array
) -> None:
    """Performs len(out) merges. Each row of `out` receives the fields of one Dendrogram step."""
    for step in range(len(out)):
        while True:
            target = 0
            for node in range(len(best_goodness)):
                target = node if best_goodness[node] > best_goodness[target] else target
            if partners[target] >= 0 or best_goodness[target] == 0:
                break
            # The target's partner was merged, so its goodness is only an upper bound.
            _update_best_partners(links, sizes, powers, exponent, target, best_goodness, partners)
        absorbed = partners[target]
        out[step, 0], out[step, 1] = target, absorbed
        out[step, 2], out[step, 3] = best_goodness[target], links[target, absorbed]
        sizes[target], sizes[absorbed], best_goodness[absorbed] = sizes[target] + sizes[absorbed], 0.0, 0.0
        powers[target] = sizes[target] ** exponent
        for node in range(len(best_goodness)):
            if links[absorbed, node] > 0 and sizes[node] > 0:
                links[node, target] = links[target, node] = links[target, node] + links[absorbed, node]
            if partners[node] == target or partners[node] == absorbed:
                partners[node] = -1
        _update_best_partners(links, sizes, powers, exponent, target, best_goodness, partners)


def build_dendrogram(links: Array, multiplicities: Array, theta: float) -> Dendrogram:
    """Merges the nodes of one component into one cluster, highest goodness first. Overwrites `links`."""
    exponent, sizes = 1 + 2 * compute_size_exponent(theta), multiplicities.astype(np.float64)
    powers, out = sizes**exponent, np.empty((len(sizes) - 1, 4))
    best_goodness, partners = np.full(len(sizes), np.inf), np.full(len(sizes), -1)
    for steps in split_range(len(out), MERGES_PER_CALL):
        raise_if_cancelled()
        _merge_best_pairs(links, sizes, powers, exponent, best_goodness, partners, out[steps])
    return Dendrogram(out[:, 0].astype(np.int64), out[:, 1].astype(np.int64), out[:, 2], out[:, 3])


def _cluster_components(
    graph: NeighborGraph, components: list[Array], theta: float, k: int | None, min_size: int
) -> Array:
    """Returns node labels after the last merge that leaves `k` clusters of `min_size`, or at the best modularity."""
    steps: list[tuple[float, int, int, float]] = []
    degrees = np.zeros(len(graph.multiplicities))
    for nodes in track_progress([nodes for nodes in components if len(nodes) > 1], "links"):
        links = graph.count_links(nodes)
        degrees[nodes] = links.sum(1)
        targets, absorbed, goodness, link_counts = build_dendrogram(links, graph.multiplicities[nodes], theta)
        # Goodness may rise after a merge. Its running minimum interleaves the components as one search would.
        steps += zip(-np.minimum.accumulate(goodness), nodes[targets], nodes[absorbed], link_counts, strict=True)
    steps.sort(key=lambda step: step[0])

    sizes, total_degree = graph.multiplicities * graph.bits.any(1), degrees.sum()
    cluster_counts, modularity = [int((sizes >= min_size).sum())], [0.0]
    for _, a, b, link_count in steps:
        change = int(sizes[a] + sizes[b] >= min_size) - int(sizes[a] >= min_size) - int(sizes[b] >= min_size)
        cluster_counts.append(cluster_counts[-1] + change)
        modularity.append(modularity[-1] + link_count - MODULARITY_RESOLUTION * degrees[a] * degrees[b] / total_degree)
        sizes[a], degrees[a] = sizes[a] + sizes[b], degrees[a] + degrees[b]

    def label_nodes(step_count: int) -> Array:
        labels = np.arange(len(sizes))
        for _, a, b, _ in reversed(steps[:step_count]):
            labels[b] = labels[a]
        return labels

    best_labels = label_nodes(int(np.argmax(modularity)))
    if k is None:
        return best_labels
    labels = label_nodes(np.flatnonzero(np.array(cluster_counts) >= min(k, max(cluster_counts)))[-1])
    return _prune_fringe(best_labels, labels, graph.multiplicities * graph.bits.any(1), k)


def _prune_fringe(best_labels: Array, labels: Array, weights: Array, k: int) -> Array:
    """Returns `labels`, unless they merge large clusters only because a fragment counts toward `k`.

    It then returns the `k` largest clusters of `best_labels`, and -1 for the other nodes, as the paper weeds outliers.
    """
    best_sizes, sizes = (np.bincount(variant, weights, k) for variant in (best_labels, labels))
    largest = np.argsort(-best_sizes, kind="stable")[:k]
    is_fragment = 2 * np.sort(sizes)[-k] < best_sizes[largest[-1]]
    if is_fragment and best_sizes[largest].sum() >= MIN_CORE_FRACTION * weights.sum():
        return np.where(np.isin(best_labels, largest), best_labels, -1)
    return labels


def fit_rock(
    sets: Ragged, multiplicities: Array, code_count: int, theta: float, k: int | None, min_size: int, seed: int
) -> list[Array]:
    """Returns the indices into `sets` of each cluster that has at least `min_size` rows."""
    graph = NeighborGraph(sets, multiplicities, code_count, theta)
    clusters = list(graph.iterate_components())
    # Merging ends at the components, so with k or more of them no links need to be counted.
    if clusters and (k is None or sum(multiplicities[nodes].sum() >= min_size for nodes in clusters) < k):
        if (max_nodes := max(map(len, clusters))) > MAX_LINK_NODES:
            subsample_size = int(SUBSAMPLE_MARGIN * sets.row_count * MAX_LINK_NODES / max_nodes)
            subsample = np.sort(draw_weighted_permutation(multiplicities, seed)[:subsample_size])
            clusters = fit_rock(sets.take(subsample), multiplicities[subsample], code_count, theta, k, min_size, seed)
            return [subsample[nodes] for nodes in clusters]
        labels, linked_nodes = _cluster_components(graph, clusters, theta, k, min_size), np.concatenate(clusters)
        linked_nodes = linked_nodes[labels[linked_nodes] >= 0]
        linked_nodes = linked_nodes[np.argsort(labels[linked_nodes], kind="stable")]
        clusters = np.split(linked_nodes, np.flatnonzero(np.diff(labels[linked_nodes])) + 1)
    return [nodes for nodes in clusters if multiplicities[nodes].sum() >= min_size]


@reduction_kernel
def _assign_by_neighbors(
    similarities: Array,
    multiplicities: Array,
    offsets: Array,
    theta: np.float32,
    expected_neighbors: Array,
    labels: Array,
    similarity_sums: Array,
) -> None:
    """Writes each row's cluster by normalized neighbor count, and its total similarity to that cluster's members."""
    for row in range(len(similarities)):
        best_score = 0.0
        for cluster in range(len(expected_neighbors)):
            member_similarities = similarities[row, offsets[cluster] : offsets[cluster + 1]]
            weights = multiplicities[offsets[cluster] : offsets[cluster + 1]]
            neighbor_count, equal_count = np.float32(0), np.float32(0)
            for member in range(len(member_similarities)):
                neighbor_count += weights[member] if member_similarities[member] >= theta else np.float32(0)
                equal_count += np.float32(member_similarities[member] == np.float32(1))
            if (score := np.inf if equal_count else neighbor_count / expected_neighbors[cluster]) > best_score:
                best_score, labels[row] = score, cluster
        if labels[row] >= 0:
            member_similarities = similarities[row, offsets[labels[row]] :]
            weights = multiplicities[offsets[labels[row]] : offsets[labels[row] + 1]]
            total = 0.0
            for member in range(len(weights)):
                total += np.float64(weights[member]) * member_similarities[member]
            similarity_sums[row] = total


class RockClassifier:
    """Labels rows by their neighbors among `members`, which are grouped by cluster as `multiplicities` is."""

    def __init__(
        self, members: Ragged, multiplicities: Ragged, code_count: int, theta: float, column_count: int = 0
    ) -> None:
        """A row with fewer than `column_count` items is compared only in the columns that it has."""
        self.column_count = column_count
        self.index, self.theta = JaccardIndex(members, code_count), np.float32(theta)
        self.weights, self.offsets = multiplicities.values.astype(np.float32), multiplicities.offsets
        self.cluster_sizes = np.add.reduceat(multiplicities.values, multiplicities.offsets[:-1])
        self.expected_neighbors = (self.cluster_sizes + 1) ** compute_size_exponent(theta)

    def classify_rows(self, sets: Ragged) -> tuple[Array, Array]:
        """Returns each row's cluster (or -1) and mean Jaccard distance to its members. A member keeps its cluster."""
        labels, sums, lengths = np.full(sets.row_count, -1), np.zeros(sets.row_count), sets.lengths

        def assign_block(block: slice, similarities: Array) -> None:
            restrict_to_present_columns(similarities, lengths[block], self.index.set_sizes, self.column_count)
            _assign_by_neighbors(
                similarities,
                self.weights,
                self.offsets,
                self.theta,
                self.expected_neighbors,
                labels[block],
                sums[block],
            )

        self.index.map_similarity_blocks(sets, assign_block)
        return labels, np.round(1 - sums / self.cluster_sizes[labels], 6)
