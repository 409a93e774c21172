"""Selects the series that represent a cluster."""

import numpy as np

from duckclust.core import Array
from duckclust.ushapelets.series_matrix import SeriesMatrix, compute_row_means, compute_row_quantiles
from duckclust.ushapelets.series_set import SeriesSet

MIN_CANDIDATES = 8  # The prototype is one of the third of a cluster nearest to its center, but of at least this many.
MAX_CANDIDATES = 32  # More rarely include a better one.
MAX_CANDIDATE_POINTS = 1_000_000  # Bounds the time for long series or many channels.
MAX_EXAMPLES = 256  # Anomaly scores are ranks among these, with an error of about 0.03.
MIN_EXAMPLES = 32  # Overrides MAX_EXAMPLE_POINTS, which would leave too few long series to rank among.
MAX_EXAMPLE_POINTS = 64_000  # Adds 512 kB to a model, which every call that reads it must hash.
MIN_CLUSTER_EXAMPLES = 3  # With one left out, a window still has two neighbors in its own cluster.
MAX_EXAMPLE_LENGTH_FACTOR = 4  # Examples are padded to one length, so a rare, far longer series is left out.
CURVE_WEIGHT = 2  # The curve's shape and timing count as much as its level and its scale together.


def select_prototype(series_set: SeriesSet, members: Array, center_distances: Array) -> int:
    """Returns the central member with the fewest gaps and the most typical curve, level, scale and length."""
    max_count = min(
        MAX_CANDIDATES, max(MAX_CANDIDATE_POINTS // series_set.lengths[:, members].sum(0).max(initial=1), 1)
    )
    count = min(max(len(members) // 3, MIN_CANDIDATES), max_count)
    candidates = members[np.argsort(center_distances[members], kind="stable")[:count]]
    # Central members can be atypical in what the clustering ignores, so typical values come from all of the cluster.
    rows = np.concatenate([candidates, members[:: -(-len(members) // max_count)]])
    is_candidate = np.arange(len(rows)) < len(candidates)
    missing_fractions, costs = np.zeros((2, len(candidates)))
    for channel in series_set.take(rows).channels:
        matrix = SeriesMatrix.from_ragged(channel)
        own, sampled = matrix.take(is_candidate), matrix.take(~is_candidate)
        missing_fractions += 1 - np.isfinite(own.values).sum(1) / np.maximum(own.lengths, 1)
        median_curve = compute_row_quantiles(sampled.values.T, 0.5)
        costs += CURVE_WEIGHT * _rank(compute_row_means((own.values - median_curve) ** 2))
        for values in (matrix.lengths, matrix.means / 4, matrix.deviations / 4):  # Divided, so that no sum overflows.
            costs += _rank(np.abs(values[is_candidate] - np.median(values[~is_candidate])))
    return int(candidates[np.lexsort([costs, np.ceil(missing_fractions * 20)])[0]])


def _rank(values: Array) -> Array:
    return (values[:, None] > values).sum(1)


def sample_members(labels: Array, keys: Array, max_count: int) -> Array:
    """Returns up to `max_count` rows of each cluster: those with the lowest `keys`, which are random."""
    order = np.argsort(keys, kind="stable")
    return np.concatenate([order[labels[order] == label][:max_count] for label in range(labels.max() + 1)])


def select_examples(series_set: SeriesSet, labels: Array, keys: Array) -> Array:
    """Returns a random sample of the labeled rows, with a few of every cluster, in order of label."""
    lengths = series_set.lengths.sum(0)
    labels = np.where(lengths <= MAX_EXAMPLE_LENGTH_FACTOR * np.quantile(lengths[labels >= 0], 0.9), labels, -1)
    count = np.clip(MAX_EXAMPLE_POINTS // int(lengths[labels >= 0].mean()), MIN_EXAMPLES, MAX_EXAMPLES)
    is_selected = np.zeros(len(labels), bool)
    is_selected[sample_members(labels.clip(max=0), keys, count)] = True
    is_selected[sample_members(labels, keys, MIN_CLUSTER_EXAMPLES)] = True
    ordered = sample_members(labels, keys, len(labels))
    return ordered[is_selected[ordered]]
