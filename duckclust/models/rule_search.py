"""Kernels that find a short conjunction of ranges and value sets for a cluster, and count the rows that it matches."""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import nonallocating_kernel, reduction_kernel

MAX_CONDITIONS = 4  # Trades precision for a rule that is short enough to read.
BIN_COUNT = 64  # For a number: 6 standard deviations of the cluster to each side, in steps of a fifth.
BINS_PER_DEVIATION = 5
MIN_F1_GAIN = 0.005  # A condition or a bound that gains less does not justify a longer rule.
MIN_VALUE_SHARE = 0.015  # Of a cluster. A rarer value, such as a typo, does not belong in its rule.
RATIO_ITERATIONS = 4  # Of Dinkelbach's method, which converges superlinearly.
BLOCK_ROWS = 256  # 2 KB for each feature, so that a block stays in the L1 cache.


class RuleSearch(NamedTuple):
    """The input and the scratch space for one cluster. The bin after a feature's last is for missing values."""

    rows: Array  # Indices of drawn rows: first the cluster's, and then some of every group's.
    weights: Array
    member_weights: Array  # The same, and 0 outside the cluster.
    bins: Array  # Shape (candidate features, rows).
    bin_counts: Array
    is_ordered: Array
    violations: Array  # For each row, one bit for each condition that it fails.
    active_rows: Array
    histograms: Array  # Shape (2, bins): all the weight, and that of the cluster.
    masks: Array  # Shape (conditions + 1, bins): the bins that each condition accepts. The last is scratch space.


@nonallocating_kernel
def fill_bins(values: Array, rows: Array, center: float, spread: float, category_size: int, bins: Array) -> None:
    """`values` are codes if `category_size` is positive, and otherwise scaled numbers."""
    count = category_size or BIN_COUNT
    factor = 1.0 if category_size else BINS_PER_DEVIATION / max(spread, 1e-9)
    origin = 0.0 if category_size else BIN_COUNT / 2 + 0.5
    for index, row in enumerate(rows):
        position = min(max((values[row] - center) * factor + origin, 0.0), count - 1.0)
        bins[index] = np.int32(count if np.isnan(values[row]) else position)


@nonallocating_kernel
def _select_bins(histograms: Array, count: int, is_ordered: bool, size: float, mask: Array) -> float:
    """Marks the interval or the set of bins with the highest F1 score, and returns that score."""
    totals, members, score = histograms[0], histograms[1], 0.0
    start, stop, hits, matches = 0, 0, 0.0, 0.0
    for _ in range(RATIO_ITERATIONS):
        best_gain = gain = 0.0
        run_start = 0
        for index in range(count if is_ordered else 0):  # The maximum subarray.
            if gain <= 0:
                gain, run_start = 0.0, index
            gain += 2 * members[index] - score * totals[index]
            if gain > best_gain:
                best_gain, start, stop = gain, run_start, index + 1
        hits = matches = 0.0
        for index in range(count):
            is_useful = 2 * members[index] > score * totals[index] and members[index] >= MIN_VALUE_SHARE * size
            mask[index] = start <= index < stop if is_ordered else is_useful
            hits, matches = hits + members[index] * mask[index], matches + totals[index] * mask[index]
        score = 2 * hits / (matches + size)
    for side in range(2 if is_ordered else 0):  # Removes a bound that gains too little.
        first, last = (stop, count) if side else (0, start)
        more_hits, more_matches = hits, matches
        for index in range(first, last):
            more_hits, more_matches = more_hits + members[index], more_matches + totals[index]
        if 2 * more_hits / (more_matches + size) > score - MIN_F1_GAIN / 2:
            hits, matches, score = more_hits, more_matches, 2 * more_hits / (more_matches + size)
            for index in range(first, last):
                mask[index] = True
    mask[count] = False
    return score


@nonallocating_kernel
def _fit_condition(search: RuleSearch, slot: int, size: float, features: Array) -> float:
    """Fits condition `slot` to the rows that meet the others, and returns the rule's F1 score.

    It takes the best unused feature. `features[slot]` becomes -1 if none gains enough.
    """
    _, weights, member_weights, bins, bin_counts, is_ordered, violations, active_rows, histograms, masks = search
    active_count, hits, matches = 0, 0.0, 0.0
    for row in range(len(weights)):
        violations[row] &= ~(1 << slot)
        active_rows[active_count] = row
        active_count += violations[row] == 0
    for index in range(active_count):
        hits, matches = hits + member_weights[active_rows[index]], matches + weights[active_rows[index]]
    best_score = 2 * hits / (matches + size) + MIN_F1_GAIN
    features[slot] = best_feature = -1
    for feature in range(len(bins)):
        is_used = False
        for other in features:
            is_used |= other == feature
        if is_used or best_score >= 1:
            continue
        for index in range(bin_counts[feature] + 1):
            histograms[0, index] = histograms[1, index] = 0.0
        for index in range(active_count):
            row = active_rows[index]
            histograms[0, bins[feature, row]] += weights[row]
            histograms[1, bins[feature, row]] += member_weights[row]
        score = _select_bins(histograms, bin_counts[feature], is_ordered[feature], size, masks[-1])
        if score > best_score:
            best_score, best_feature = score, feature
            for index in range(bin_counts[feature] + 1):
                masks[slot, index] = masks[-1, index]
    features[slot] = best_feature
    for row in range(len(weights) if best_feature >= 0 else 0):
        violations[row] |= (not masks[slot, bins[best_feature, row]]) << slot
    return best_score


@nonallocating_kernel
def find_conditions(search: RuleSearch, size: float, features: Array) -> None:
    """Adds conditions greedily, and then refits each, because the first ones are too narrow beside the later ones.

    `features` starts as -1, and gets the candidate feature of each condition.
    """
    for row in range(len(search.violations)):
        search.violations[row] = 0
    count = 0
    for slot in range(len(features)):
        _fit_condition(search, slot, size, features)
        if features[slot] < 0:
            break
        count += 1
    for slot in range(count if count > 1 else 0):
        _fit_condition(search, slot, size, features)


@nonallocating_kernel
def find_gaps(search: RuleSearch, slot: int, feature: int, values: Array) -> tuple[float, float, float, float]:
    """Returns the values on both sides of a range's lower bound, and then of its upper bound."""
    below, first, last, above = -np.inf, np.inf, -np.inf, np.inf
    start = 0
    while not search.masks[slot, start]:
        start += 1
    for row in range(len(search.rows)):
        index, value = search.bins[feature, row], values[search.rows[row]]
        if not search.violations[row] & ~(1 << slot) and index < BIN_COUNT:
            if search.masks[slot, index]:
                first, last = min(first, value), max(last, value)
            elif index < start:
                below = max(below, value)
            else:
                above = min(above, value)
    return below, first, last, above


class Conditions(NamedTuple):
    """The conditions of all rules, sorted by cluster."""

    offsets: Array  # Of each cluster's conditions.
    slots: Array  # Each condition's index in `features`.
    features: Array  # The distinct features, which count the dimensions and then the categories.
    bounds: Array  # Shape (conditions, 2), for a number.
    accepted_codes: Array  # Shape (conditions, 2 + codes), starting with the two negative codes.


@nonallocating_kernel
def _apply_range(values: Array, low: float, high: float, matched: Array) -> None:
    for row in range(len(matched)):
        matched[row] *= (values[row] >= low) & (values[row] < high)


@reduction_kernel
def _sum_matches(matched: Array, labels: Array, label: int) -> tuple[float, float]:
    matches = hits = 0.0
    for row in range(len(matched)):
        matches += matched[row]
        hits += matched[row] * (labels[row] == label)
    return matches, hits


@nonallocating_kernel
def count_matches(
    conditions: Conditions, points: Array, codes: Array, weights: Array, labels: Array, block: Array, counts: Array
) -> None:
    """Adds the weight of the rows that each rule matches to `counts[0]`, and that of its cluster's to `counts[1]`."""
    width = points.shape[1]
    for start in range(0, len(weights), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(weights) - start)
        block_points, block_weights, matched = points[start:], weights[start:], block[-1, :count]
        for slot in range(len(conditions.features)):
            feature, values = np.uint64(conditions.features[slot]), block[slot]
            for row in range(count if feature < width else 0):
                values[row] = block_points[row, feature]
        for cluster in range(counts.shape[1]):
            for row in range(count):
                matched[row] = block_weights[row]
            for index in range(conditions.offsets[cluster], conditions.offsets[cluster + 1]):
                slot = conditions.slots[index]
                if conditions.features[slot] < width:
                    _apply_range(block[slot], conditions.bounds[index, 0], conditions.bounds[index, 1], matched)
                else:
                    accepted, block_codes = (
                        conditions.accepted_codes[index],
                        codes[conditions.features[slot] - width, start:],
                    )
                    for row in range(count):
                        matched[row] *= accepted[np.uint32(block_codes[row] + 2)]
            matches, hits = _sum_matches(matched, labels[start:], cluster + 1)
            counts[0, cluster] += matches
            counts[1, cluster] += hits
