"""Short rules that select a cluster's rows, built greedily to maximize the F1 score."""

import numpy as np

from duckclust.categorical.encoding import Domains, EncodedRows
from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.ragged import Ragged

MAX_TERMS = 5  # Per conjunction. Trades precision for a rule that is short enough to read.
MAX_VALUES_PER_TERM = 20  # Trades recall for an IN list that is short enough to read.
MIN_F1_GAIN = 0.01  # A term that gains less does not justify a longer rule.
F1_PENALTY_PER_VALUE = 0.001  # Small, so that it only decides between sets of nearly equal F1.
MIN_VALUE_FRACTION = 0.01  # Of a cluster. A rarer value, such as a typo, does not describe it.
MIN_ROWS_FOR_SINGLETONS = 10  # From this cluster size on, a value of one row does not describe it either.
SMOOTHING_DIVISOR = 100  # Adds 1% of the cluster size as false positives, so that rare values do not rank first.


def _find_best_prefix(true_positives: Array, counts: Array, lengths: Array, cluster_size: float) -> tuple[int, float]:
    """Returns the index and penalized F1 of the best prefix. Prefix i has lengths[i] values and counts[i] rows."""
    scores = 2 * true_positives / (counts + cluster_size) - F1_PENALTY_PER_VALUE * lengths
    scores = np.where(lengths <= MAX_VALUES_PER_TERM, scores, -1)
    return int(scores.argmax()), float(scores.max())


def _is_rare(true_positives: Array, cluster_size: float) -> Array:
    min_count = max(MIN_VALUE_FRACTION * cluster_size, 2) if cluster_size >= MIN_ROWS_FOR_SINGLETONS else 1
    return true_positives < min_count


def _compute_smoothed_precision(true_positives: Array, counts: Array, cluster_size: float) -> Array:
    return true_positives / (counts + cluster_size / SMOOTHING_DIVISOR)


def learn_conjunction(rows: EncodedRows, is_member: Array, domains: Domains) -> Array:
    """Returns a region, as a mask over the codes, that approximates the rows marked by `is_member`."""
    code_mask, cluster_size = np.zeros(domains.code_count, bool), rows.weights[is_member].sum()
    score = 2 * cluster_size / (rows.weights.sum() + cluster_size)
    column_starts = domains.offsets[domains.column_by_code]
    for _ in range(MAX_TERMS if cluster_size else 0):
        raise_if_cancelled()
        true_positives = rows.take_rows(np.flatnonzero(is_member)).count_codes(domains.code_count)
        true_positives[_is_rare(true_positives, cluster_size)] = 0
        counts = rows.count_codes(domains.code_count)
        order = np.lexsort([-_compute_smoothed_precision(true_positives, counts, cluster_size), domains.column_by_code])
        true_positives, counts = (np.cumsum(np.append(0, by_code[order])) for by_code in (true_positives, counts))
        lengths = np.arange(1, domains.code_count + 1) - column_starts
        last, new_score = _find_best_prefix(
            true_positives[1:] - true_positives[column_starts],
            counts[1:] - counts[column_starts],
            lengths,
            cluster_size,
        )
        if new_score < score + MIN_F1_GAIN:
            break
        column, codes = domains.column_by_code[last], order[column_starts[last] : last + 1]
        code_mask[domains.get_code_slice(column)], code_mask[codes] = False, True
        selected = np.flatnonzero(np.append(code_mask, [False, False])[rows.codes[column]])
        rows, is_member = rows.take_rows(selected), is_member[selected]
        score = new_score + F1_PENALTY_PER_VALUE * len(codes)
    return code_mask


def learn_disjunction(baskets: Ragged, weights: Array, is_member: Array, code_count: int) -> Array:
    """Returns items, as a mask over the codes, such that containing any of them approximates `is_member`."""
    raise_if_cancelled()
    cluster_size, lengths = max(weights[is_member].sum(), 1), baskets.lengths
    weightings = (weights * is_member, weights)
    true_positives, counts = (
        np.bincount(baskets.values, np.repeat(weighting, lengths), code_count) for weighting in weightings
    )
    is_rare = _is_rare(true_positives, cluster_size)
    order = np.lexsort([-_compute_smoothed_precision(true_positives, counts, cluster_size), is_rare])
    max_length = np.count_nonzero(~is_rare) or code_count
    best_ranks = np.minimum.reduceat(np.argsort(order)[baskets.values], baskets.offsets[:-1])
    true_positives, counts = (np.cumsum(np.bincount(best_ranks, weighting, code_count)) for weighting in weightings)
    last, _ = _find_best_prefix(
        true_positives[:max_length], counts[:max_length], np.arange(1, max_length + 1), cluster_size
    )
    return np.isin(np.arange(code_count), order[: last + 1])
