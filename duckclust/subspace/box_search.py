"""The algorithm of `subspace_fit`: hill-climb from seed rows, drop redundant boxes, and refine the bounds.

Unlike a grid it needs no density threshold, so it finds small clusters and those with many dimensions.
"""

import math

import numpy as np

from duckclust.core import Array
from duckclust.core.cancellation import raise_if_cancelled
from duckclust.core.parallel import parallel_map, split_range
from duckclust.core.progress import track_progress
from duckclust.subspace.batching import map_in_batches
from duckclust.subspace.bitmaps import count_set_bits, unpack_bits
from duckclust.subspace.boxes import Cluster, is_integer_valued
from duckclust.subspace.hill_climbing import (
    MIN_BOX_ROWS,
    BinnedColumns,
    ScoredBox,
    Seeds,
    find_local_optima,
    get_trimmed_range,
)

MAX_SAMPLE_ROWS = 30_000  # Time is linear in this, and a cluster of 0.1% of the table still has 30 sampled rows.
MAX_SAMPLE_VALUES = 2_000_000  # Time is also linear in the width, so wide tables get fewer rows.
MIN_SAMPLE_ROWS = 2000  # Enough for the full number of bins at any width.
SEED_RADII = (0.06, 0.1, 0.16)  # Initial half-widths as fractions of a column's mass, for narrow to wide clusters.
SEEDS_PER_ROUND = 96  # 32 per radius. A round seeds a cluster with 3% of the uncovered rows with probability ~0.95.
SEEDS_PER_NEW_BOX = 9  # 3 per radius, to find a cluster nested in the box.
SEED_VALUES_PER_TASK = 500_000  # A task's seeds times the sample's size. Less does not repay a thread.
MAX_ROUNDS = 16  # Bounds the time on data where each round finds another box.
MAX_STALLED_ROUNDS = 2  # The seeds of a single round can miss a cluster by chance.
MIN_SCORE_RATIO = 1.002  # A smaller rise of the total score counts as a variation of known boxes, not as progress.
MIN_UNIQUE_FRACTION = 0.2  # Lower keeps near-duplicate boxes; higher drops clusters that overlap.
MAX_MARGIN_FRACTION = 0.1  # Of a side's length: room for unsampled members, at the cost of some background rows.


def get_sample_size(width: int) -> int:
    return min(MAX_SAMPLE_ROWS, max(MAX_SAMPLE_VALUES // width, MIN_SAMPLE_ROWS))


def find_box_clusters(columns: Array, max_clusters: int, seed: int) -> list[Cluster]:
    """Returns up to `max_clusters` single-box clusters, by descending score."""
    if len(columns) < 2 or columns.shape[1] < MIN_BOX_ROWS:
        return []
    sorted_columns = np.sort(columns, axis=1)
    binned = BinnedColumns.from_columns(columns, sorted_columns)
    boxes = _search_boxes(binned, max_clusters, np.random.default_rng(seed))
    return map_in_batches(lambda box: _refine_bounds(box, columns, sorted_columns), boxes, columns.size)


def _search_boxes(binned: BinnedColumns, max_clusters: int, random: np.random.Generator) -> list[ScoredBox]:
    """Hill-climbs in rounds, from rows outside all selected boxes and from a few rows inside each new box."""
    width, row_count = binned.bin_indices.shape
    selected: list[ScoredBox] = []
    new_boxes: list[ScoredBox] = []
    empty_bitmap, stalled_rounds = binned.cumulative_bitmaps[0, 0], 0
    for _ in track_progress(range(MAX_ROUNDS), "searching boxes"):
        is_covered = unpack_bits(np.bitwise_or.reduce([empty_bitmap, *(box.row_bitmap for box in selected)]), row_count)
        seed_rows = [_sample_indices(~is_covered, SEEDS_PER_ROUND, random)]
        for box in new_boxes:
            seed_rows.append(_sample_indices(unpack_bits(box.row_bitmap, row_count), SEEDS_PER_NEW_BOX, random))
        candidates = _climb_from_rows(binned, np.concatenate(seed_rows), random)
        previous, selected = selected, _drop_redundant_boxes(selected + candidates, width, max_clusters)
        previous_subspaces = {box.dimensions.tobytes() for box in previous}
        new_boxes = [box for box in selected if box.dimensions.tobytes() not in previous_subspaces]
        has_improved = _sum_scores(selected) > _sum_scores(previous) * MIN_SCORE_RATIO or len(selected) > len(previous)
        stalled_rounds = 0 if has_improved else stalled_rounds + 1
        if stalled_rounds == MAX_STALLED_ROUNDS + (not selected):
            break
    return selected


def _climb_from_rows(binned: BinnedColumns, rows: Array, random: np.random.Generator) -> list[ScoredBox]:
    orders = random.permuted(np.tile(np.arange(len(binned.bin_indices)), (len(rows), 1)), axis=1)
    radii = np.resize(SEED_RADII, len(rows))
    parts = split_range(len(rows), SEED_VALUES_PER_TASK // binned.bin_indices.size)
    results = parallel_map(lambda part: find_local_optima(binned, Seeds(rows[part], radii[part], orders[part])), parts)
    return [*boxes for boxes in results]


def _sample_indices(mask: Array, max_count: int, random: np.random.Generator) -> Array:
    return random.permutation(np.flatnonzero(mask))[:max_count]


def _sum_scores(boxes: list[ScoredBox]) -> float:
    return sum(box.score for box in boxes)


def _drop_redundant_boxes(boxes: list[ScoredBox], width: int, max_clusters: int) -> list[ScoredBox]:
    """Returns the best boxes that each cover enough (row, dimension) pairs that no other covers, by descending score.

    Counting pairs instead of rows retains a nested cluster that is bounded in additional dimensions.
    """
    if not boxes:
        return []

    def compute_uncovered_fraction(box: ScoredBox, covered: Array) -> float:
        uncovered_counts = count_set_bits(box.row_bitmap & ~covered[box.dimensions])
        return int(uncovered_counts.sum()) / len(box.dimensions) / int(count_set_bits(box.row_bitmap))

    selected: list[ScoredBox] = []
    max_candidates = 2 * max_clusters + 8  # The surplus replaces the boxes that the second loop removes.
    covered = np.zeros((width, len(boxes[0].row_bitmap)), np.int64)
    distinct_boxes: dict[tuple[bytes, bytes], ScoredBox] = {}  # Most seeds in one cluster reach the same box.
    for box in sorted(boxes, key=lambda box: -box.score):
        distinct_boxes.setdefault((box.dimensions.tobytes(), box.row_bitmap.tobytes()), box)
    for box in distinct_boxes.values():
        if len(selected) < max_candidates and compute_uncovered_fraction(box, covered) >= MIN_UNIQUE_FRACTION:
            selected.append(box)
            covered[box.dimensions] |= box.row_bitmap
    # A box common to two clusters can outscore both, but is redundant once both are selected.
    while True:
        covered, covered_twice = np.zeros_like(covered), np.zeros_like(covered)
        for box in selected:
            covered_twice[box.dimensions] |= covered[box.dimensions] & box.row_bitmap
            covered[box.dimensions] |= box.row_bitmap
        unique_fractions = [compute_uncovered_fraction(box, covered_twice) for box in selected]
        if min(unique_fractions) >= MIN_UNIQUE_FRACTION:
            return selected[:max_clusters]
        del selected[int(np.argmin(unique_fractions))]


def _refine_bounds(box: ScoredBox, columns: Array, sorted_columns: Array) -> Cluster:
    """Moves each bound from its bin edge to just beyond the cluster's outermost value."""
    row_count, columns, sorted_columns = columns.shape[1], columns[box.dimensions], sorted_columns[box.dimensions]
    members = columns[:, unpack_bits(box.row_bitmap, row_count)]
    minima, maxima = members.min(1), members.max(1)
    masses = np.array(list(map(_compute_interval_mass, sorted_columns, minima, maxima, strict=True)))
    violations = (columns < minima[:, None]) | (columns > maxima[:, None])
    violation_counts = violations.sum(0)
    low, high = np.empty(len(columns)), np.empty(len(columns))
    for j, values in enumerate(columns):
        raise_if_cancelled()
        violation_counts -= violations[j]
        candidates = np.sort(values[violation_counts == 0])  # The rows within all other sides.
        inside = candidates[(candidates >= minima[j]) & (candidates <= maxima[j])]
        log_background = math.log(row_count) + np.log(np.delete(masses, j)).sum()
        min_density = _compute_min_density(len(inside), len(candidates), masses[j], log_background)
        median, max_margin = inside[len(inside) // 2], MAX_MARGIN_FRACTION * (maxima[j] - minima[j])
        maxima[j], high[j] = _find_upper_bound(candidates, sorted_columns[j], median, min_density, max_margin)
        negated = _find_upper_bound(-candidates[::-1], -sorted_columns[j, ::-1], -median, min_density, max_margin)
        minima[j], low[j] = -negated[0], -negated[1]
        violation_counts += (values < minima[j]) | (values > maxima[j])
        if is_integer_valued(values):
            low[j], high[j] = np.ceil(low[j]), np.ceil(high[j])
    return Cluster(box.dimensions, low[None] + 0.0, high[None] + 0.0)  # Adding 0.0 normalizes -0.0.


def _compute_interval_mass(sorted_values: Array, minimum: float, maximum: Array | float) -> Array:
    """Returns the larger of the closed interval's fraction of the rows and its fraction of the range."""
    low, high = get_trimmed_range(sorted_values)
    row_count = np.searchsorted(sorted_values, maximum, "right") - np.searchsorted(sorted_values, minimum)
    return np.maximum(row_count / len(sorted_values), (maximum - minimum) / (high - low or np.inf))


def _compute_min_density(inside_count: int, candidate_count: int, mass: float, log_background: float) -> float:
    """Returns the rows per unit of mass that justify extending a side. `log_background` is the log expected density.

    The score's break-even density would trim a cluster's tails, so it applies only where the background is dense.
    """
    density = inside_count / mass
    log_ratio = math.log(density) - log_background
    break_even = density / max(log_ratio, 1e-3) * -math.expm1(-log_ratio)
    # The floor of 0.1 keeps the estimate stable for a side that spans almost the whole column.
    background = max(math.exp(log_background), (candidate_count - inside_count) / max(1 - mass, 0.1))
    # A tail must be 3 times as dense as the background, plus 3 rows per side length in case the background is empty.
    return min(break_even if break_even > 0 else density, 3 * background + 3 / mass)


def _find_upper_bound(
    candidates: Array, sorted_values: Array, median: float, min_density: float, max_margin: float
) -> tuple[float, float]:
    """Returns the largest of the sorted `candidates` to include, and a rounded exclusive bound below the next one."""
    upper_half = candidates[np.searchsorted(candidates, median) :]
    gains = np.arange(len(upper_half)) - min_density * _compute_interval_mass(sorted_values, median, upper_half)
    maximum = float(upper_half[np.argmax(gains)])
    excluded = upper_half[upper_half > maximum]
    gap = excluded[0] - maximum if len(excluded) else np.inf
    margin = min(gap * 0.9, max_margin or 1e-3 * abs(maximum) or 1e-3)
    # Rounding moves the bound by at most margin / 4, so from 0.7 * margin it stays inside the margin.
    bound = round(float(maximum + margin * 0.7), -math.floor(math.log10(max(margin / 2, 5e-324))))
    return maximum, max(bound, np.nextafter(maximum, np.inf))
