"""Hill climbing from an initial box to boxes that contain significantly more rows than expected.

A box has one side per dimension: the bins from `start` up to, but excluding, `stop`. Its expected fraction of the rows
is the product of its sides' masses. Its score is the Poisson log-likelihood ratio of its row count.
"""

from typing import NamedTuple

import numpy as np

from duckclust.core import Array
from duckclust.core.jit import inline_kernel, nonallocating_kernel
from duckclust.subspace.bitmaps import count_common_bits, count_trailing_zeros, intersect_bitmaps, pack_bits

MAX_BINS = 128  # Resolves a side to under 1% of the rows, and a bin index fits uint8.
MIN_BINS = 4  # Leaves a choice of sides in a table of a few rows.
MIN_ROWS_PER_BIN = 8  # Finer bins would mostly fit noise, and they raise the side penalty.
MIN_BOX_ROWS = 10  # A few rows are close together in some subspace by chance.
MAX_GREEDY_SIDES = 64  # `_optimize_sides` adds any further dimensions at less cost.
MAX_PAIR_DIMENSIONS = 32  # Keeps the search for the first pair of sides linear in the width.
MAX_LOCAL_MAXIMA = 3  # More would find more deeply nested clusters, at one coordinate ascent each.
MAX_SWEEPS = 8  # Bounds the time of an ascent that does not converge.
SIDE_ITERATIONS = 3  # No iteration lowers the score, and the next sweep continues from the result.
TRIM_FRACTION = 0.005  # Per tail: excludes isolated outliers and keeps 99% of the values.
# Beyond the penalty, a side must gain the smaller of these two, or weak correlations would add sides to large boxes.
MIN_RELATIVE_GAIN = 0.05
MIN_GAIN_PER_ROW = 0.2
SIGNIFICANCE_LEVEL = 0.01  # The conventional level; the side penalties correct it for multiple testing.


class BinnedColumns(NamedTuple):
    """Columns discretized into equal-frequency bins. Tied values leave some bins empty."""

    bin_indices: Array  # Shape (dimensions, rows).
    cumulative_bitmaps: Array  # Per dimension and bin, the rows in all lower bins.
    cumulative_masses: Array  # Per dimension and bin, the mass of all lower bins.

    @classmethod
    def from_columns(cls, columns: Array, sorted_columns: Array) -> BinnedColumns:
        """Bins each column. A bin's mass is the larger of its fraction of the rows and its fraction of the range.

        A box must thus be dense by both measures, which rules out skewed columns and the background beside a cluster.
        """
        width, row_count = columns.shape
        bin_count = min(max(row_count // MIN_ROWS_PER_BIN, MIN_BINS), MAX_BINS)
        bin_indices = np.empty(columns.shape, np.uint8)
        bitmaps = np.empty((width, bin_count + 1, (row_count + 63) // 64), np.int64)
        masses = np.zeros((width, bin_count + 1))
        for j, values in enumerate(sorted_columns):
            bin_indices[j] = np.searchsorted(values, columns[j]) * bin_count // row_count
            bitmaps[j] = pack_bits(bin_indices[j] < np.arange(bin_count + 1, dtype=np.uint8)[:, None])
            sizes = np.bincount(bin_indices[j], minlength=bin_count)
            ends = np.cumsum(sizes)
            low, high = get_trimmed_range(values)
            clipped = np.clip(values, low, high)
            range_fractions = (clipped[ends - 1] - clipped[np.minimum(ends - sizes, ends - 1)]) / (high - low or 1)
            masses[j, 1:] = np.cumsum(np.maximum(sizes / row_count, range_fractions))
        return cls(bin_indices, bitmaps, masses)

    @property
    def side_penalty(self) -> float:
        """The score that one more side can gain by chance: the log of the number of possible sides."""
        width, edge_count = self.cumulative_masses.shape
        return float(np.log(width * edge_count**2 / 2))


def get_trimmed_range(sorted_values: Array) -> tuple[float, float]:
    """Returns the minimum and maximum after dropping `TRIM_FRACTION` of the values at each end."""
    trimmed_count = int(TRIM_FRACTION * len(sorted_values))
    return sorted_values[trimmed_count], sorted_values[-1 - trimmed_count]


class Seeds(NamedTuple):
    rows: Array
    radii: Array  # Of the initial box, as a fraction of each column's mass.
    dimension_orders: Array  # A random permutation for each seed.


class ScoredBox(NamedTuple):
    score: float
    dimensions: Array
    row_bitmap: Array


@inline_kernel
def _compute_score(row_count: int, log_expected: float) -> float:
    """Returns n ln(n / e) - (n - e), or 0 if n <= e. Takes ln e, because e underflows with hundreds of sides."""
    log_ratio = np.log(row_count) - log_expected
    return row_count * (log_ratio - 1) + np.exp(log_expected) if log_ratio > 0 else 0.0


@nonallocating_kernel
def _order_sides_greedily(
    side_bitmaps: Array, log_masses: Array, log_row_count: float, row_bitmap: Array, order: Array, scores: Array
) -> None:
    """Permutes `order` by forward selection from the best pair. `scores[i]` becomes the score of `order[: i + 1]`."""
    best_score, selected = 0.0, 0
    for a in range(min(len(order), MAX_PAIR_DIMENSIONS)):
        for b in range(a + 1, len(order)):
            i, j = order[a], order[b]
            row_count = count_common_bits(side_bitmaps[i], side_bitmaps[j])
            score = _compute_score(row_count, log_row_count + log_masses[i] + log_masses[j])
            if score > best_score:
                best_score, selected = score, a
    log_expected = log_row_count
    for step in range(1, len(scores)):
        order[step - 1], order[selected] = order[selected], order[step - 1]
        intersect_bitmaps(row_bitmap, side_bitmaps[order[step - 1]], row_bitmap)
        log_expected += log_masses[order[step - 1]]
        for candidate in range(step, len(order)):
            row_count = count_common_bits(row_bitmap, side_bitmaps[order[candidate]])
            score = _compute_score(row_count, log_expected + log_masses[order[candidate]])
            if row_count >= MIN_BOX_ROWS and score > scores[step]:
                scores[step], selected = score, candidate
        if scores[step] == 0:
            return
    order[len(scores) - 1], order[selected] = order[selected], order[len(scores) - 1]


@inline_kernel
def _improve_side(counts: Array, masses: Array, log_expected_without: float, start: int, stop: int) -> tuple[int, int]:
    """Returns the bin range that maximizes the score's tangent at (`start`, `stop`), as a maximum subarray.

    The score is convex, so the result scores at least as high. `counts` and `masses` are cumulative.
    """
    row_count, mass = counts[stop] - counts[start], min(masses[stop] - masses[start], 1.0)
    gain_per_row = np.log(row_count / mass) - log_expected_without
    cost_per_mass = row_count / mass - np.exp(log_expected_without)
    if gain_per_row > 0:
        best_gain, min_prefix, min_edge = 0.0, 0.0, 0
        for edge in range(len(counts)):
            prefix = gain_per_row * counts[edge] - cost_per_mass * masses[edge]
            if prefix <= min_prefix:
                min_prefix, min_edge = prefix, edge
            elif prefix - min_prefix > best_gain:
                best_gain, start, stop = prefix - min_prefix, min_edge, edge
    return start, stop


@nonallocating_kernel
def _optimize_sides(
    binned: BinnedColumns,
    side_penalty: float,
    start: Array,
    stop: Array,
    log_masses: Array,
    suffix_bitmaps: Array,
    counts: Array,
) -> float:
    """Optimizes or drops each side by coordinate ascent, in place, and returns the box's score.

    During a sweep, `suffix_bitmaps[j]` holds the rows within the old sides from dimension j on, and `suffix_bitmaps[0]`
    the rows within the sides updated so far. `counts` is scratch space for a cumulative histogram.
    """
    width, bin_count, score = len(start), len(counts) - 1, 0.0
    for _ in range(MAX_SWEEPS):
        log_expected, changed = np.log(binned.bin_indices.shape[1]), False
        for j in range(width - 1, -1, -1):
            log_expected += log_masses[j]
            upper, lower = binned.cumulative_bitmaps[j, stop[j]], binned.cumulative_bitmaps[j, start[j]]
            for word in range(len(upper)):
                suffix_bitmaps[j, word] = suffix_bitmaps[j + 1, word] & upper[word] & ~lower[word] if j else -1
        for j in range(width):
            bin_indices, masses = binned.bin_indices[j], binned.cumulative_masses[j]
            log_expected_without = log_expected - log_masses[j]
            for edge in range(bin_count + 1):
                counts[edge] = 0
            for word in range(suffix_bitmaps.shape[1]):
                row_bits = suffix_bitmaps[0, word] & suffix_bitmaps[j + 1, word]
                while row_bits:
                    counts[bin_indices[word * 64 + count_trailing_zeros(row_bits)] + 1] += 1
                    row_bits &= row_bits - 1
            for edge in range(bin_count):
                counts[edge + 1] += counts[edge]
            new_start, new_stop = start[j], stop[j]
            for _ in range(SIDE_ITERATIONS):
                new_start, new_stop = _improve_side(counts, masses, log_expected_without, new_start, new_stop)
            row_count = counts[new_stop] - counts[new_start]
            log_mass = np.log(min(masses[new_stop] - masses[new_start], 1.0))
            score = _compute_score(row_count, log_expected_without + log_mass)
            score_without = _compute_score(counts[bin_count], log_expected_without)
            min_gain = side_penalty + min(MIN_RELATIVE_GAIN * score_without, MIN_GAIN_PER_ROW * row_count)
            if row_count < MIN_BOX_ROWS or score - score_without <= min_gain:
                new_start, new_stop, log_mass, score = 0, bin_count, 0.0, score_without
            changed |= new_start != start[j] or new_stop != stop[j]
            start[j], stop[j], log_masses[j] = new_start, new_stop, log_mass
            log_expected = log_expected_without + log_mass
            upper, lower = binned.cumulative_bitmaps[j, new_stop], binned.cumulative_bitmaps[j, new_start]
            for word in range(len(upper)):
                suffix_bitmaps[0, word] &= upper[word] & ~lower[word]
        if not changed:
            break
    return score


class _Climb(NamedTuple):
    """The scratch space of one thread."""

    initial_sides: Array  # Shape (2, dimensions): the start and the stop.
    side_bitmaps: Array
    initial_log_masses: Array
    log_masses: Array
    suffix_bitmaps: Array
    counts: Array
    scores: Array  # Of the greedy order's prefixes, and then a zero.
    peaks: Array


@inline_kernel
def _place_initial_sides(binned: BinnedColumns, row: int, radius: float, climb: _Climb) -> None:
    """Spans `radius` of each column's mass to both sides of the row's bin."""
    for j in range(len(binned.bin_indices)):
        masses, own_bin = binned.cumulative_masses[j], np.intp(binned.bin_indices[j, row])
        total, start, stop = masses[-1], own_bin, own_bin + 1
        center = (masses[start] / total + masses[stop] / total) / 2
        while start > 0 and masses[start - 1] / total >= center - radius:
            start -= 1
        while stop < len(masses) - 1 and masses[stop + 1] / total <= center + radius:
            stop += 1
        climb.initial_sides[0, j], climb.initial_sides[1, j] = start, stop
        climb.initial_log_masses[j] = np.log(min(masses[stop] - masses[start], 1.0))
        upper, lower, side = (
            binned.cumulative_bitmaps[j, stop],
            binned.cumulative_bitmaps[j, start],
            climb.side_bitmaps[j],
        )
        for word in range(len(side)):
            side[word] = upper[word] & ~lower[word]


@inline_kernel
def _score_peaks(scores: Array, side_penalty: float, peaks: Array) -> None:
    """Writes the penalized score of each prefix that is a local maximum of it, and 0 for the others."""
    previous = 0.0
    for index in range(len(peaks)):
        current = scores[index] - side_penalty * (index + 1) / 2
        following = scores[index + 1] - side_penalty * (index + 2) / 2
        peaks[index] = current if current > max(previous, 0.0) and following <= current else 0.0
        previous = current


@nonallocating_kernel
def _climb_from_seeds(
    binned: BinnedColumns, side_penalty: float, seeds: Seeds, climb: _Climb, scores: Array, sides: Array, bitmaps: Array
) -> None:
    """Writes up to MAX_LOCAL_MAXIMA boxes for each seed, from subsets of its initial sides."""
    peaks, row_bitmap, log_row_count = climb.peaks, climb.suffix_bitmaps[0], np.log(binned.bin_indices.shape[1])
    for seed in range(len(seeds.rows)):
        order = seeds.dimension_orders[seed]
        _place_initial_sides(binned, seeds.rows[seed], seeds.radii[seed], climb)
        for word in range(len(row_bitmap)):
            row_bitmap[word] = -1
        for index in range(len(peaks)):
            climb.scores[index] = 0.0
        _order_sides_greedily(
            climb.side_bitmaps, climb.initial_log_masses, log_row_count, row_bitmap, order, climb.scores[:-1]
        )
        _score_peaks(climb.scores, side_penalty, peaks)
        for box in range(seed * MAX_LOCAL_MAXIMA, (seed + 1) * MAX_LOCAL_MAXIMA):
            last_side = 0
            for index in range(len(peaks)):
                last_side = index if peaks[index] > peaks[last_side] else last_side
            if peaks[last_side] == 0:
                break
            peaks[last_side], start, stop = 0.0, sides[box, 0], sides[box, 1]
            for index, j in enumerate(order):
                is_bounded = index <= last_side
                start[j] = climb.initial_sides[0, j] * is_bounded
                stop[j] = climb.initial_sides[1, j] if is_bounded else len(climb.counts) - 1
                climb.log_masses[j] = climb.initial_log_masses[j] * is_bounded
            scores[box] = _optimize_sides(
                binned, side_penalty, start, stop, climb.log_masses, climb.suffix_bitmaps, climb.counts
            )
            for word in range(len(row_bitmap)):
                bitmaps[box, word] = row_bitmap[word]


def find_local_optima(binned: BinnedColumns, seeds: Seeds) -> list[ScoredBox]:
    """Returns the significant boxes reached from boxes around the seed rows. Nested clusters give several a seed."""
    (width, edge_count, word_count), side_penalty = binned.cumulative_bitmaps.shape, binned.side_penalty
    box_count, greedy_count = len(seeds.rows) * MAX_LOCAL_MAXIMA, min(width, MAX_GREEDY_SIDES)
    climb = _Climb(
        np.empty((2, width), np.int64),
        np.empty((width, word_count), np.int64),
        np.empty(width),
        np.empty(width),
        np.repeat(binned.cumulative_bitmaps[0, -1:], width + 1, axis=0),
        np.empty(edge_count, np.int64),
        np.zeros(greedy_count + 1),
        np.empty(greedy_count),
    )
    scores, sides = np.zeros(box_count), np.zeros((box_count, 2, width), np.int64)
    bitmaps = np.empty((box_count, word_count), np.int64)
    _climb_from_seeds(binned, side_penalty, seeds, climb, scores, sides, bitmaps)
    is_bounded = sides[:, 1] - sides[:, 0] < edge_count - 1
    side_counts = is_bounded.sum(1)
    is_significant = (side_counts > 1) & (scores > np.log(1 / SIGNIFICANCE_LEVEL) + side_penalty * side_counts)
    return [
        ScoredBox(float(scores[box]), is_bounded[box].nonzero()[0], bitmaps[box].copy())
        for box in is_significant.nonzero()[0].tolist()
    ]
